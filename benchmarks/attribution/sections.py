"""The tables: agreement with retraining, speed, and finding flipped labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

import fgrad
from benchmarks.attribution import methods, peers
from benchmarks.attribution.language import LanguageTask
from benchmarks.attribution.tasks import TASKS, Task, load
from benchmarks.checks import WrongNumbers
from benchmarks.contest import Contender, Failure, race, ratio, ready
from benchmarks.options import Options
from benchmarks.report import Cell, Missed, at_least, milliseconds, table
from fgrad.influence import Fitted, evaluate

RESAMPLES = 1000
FLIPPED = 0.1
KRONFLUENCE_DAMPINGS = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
DAMPING_MULTIPLES = (0.3, 3, 10)  # of fgrad's automatic one
DATTRI_DAMPING = 1e-2

NOT_RUN = Failure("not run", "left out for its time")

Result = evaluate.Estimate | Failure


@dataclass(frozen=True)
class Choice:
    """What the command line chose."""

    tasks: Sequence[str]
    methods: Sequence[str]
    peers: bool

    @property
    def with_truth(self) -> list[str]:
        """The tasks that are trained, and so have scores to judge."""
        return [name for name in self.tasks if name in TASKS]


def quality(choice: Choice) -> None:
    tasks = [load(name) for name in choice.with_truth]

    def judge(task: Task, fitted: Fitted) -> evaluate.Estimate:
        return task.lds(fitted.scores(task.queries, task.measure), RESAMPLES)

    def at_best_damping(task: Task) -> str:
        auto = methods.single()(task)
        found = {1: judge(task, auto)}
        found |= {n: judge(task, methods.single(damping=n * auto.damping)(task)) for n in DAMPING_MULTIPLES}
        best = max(found, key=lambda times: found[times].value)
        return f"{found[best]} at {best:g} times"

    def rows() -> Iterator[list[Cell]]:
        yield from _fgrad_rows(choice.methods, tasks, judge, methods.LDS_TARGETS)
        if "defaults" in choice.methods:
            yield ["fgrad, defaults at the best damping in hindsight", *map(at_best_damping, tasks)]
        if choice.peers:
            yield from _kronfluence_rows(tasks)
            for name, score in {
                f"dattri, damping {DATTRI_DAMPING:g}": lambda task: peers.dattri(task, DATTRI_DAMPING),
                "Captum TracInCP": peers.captum,
            }.items():
                yield [name, *(_cell(_attempt(_lds_by, score, task)) for task in tasks)]

    table("Linear datamodeling score, with its 95% interval.", ["", *choice.with_truth], rows())


def speed(choice: Choice) -> None:
    def rows() -> Iterator[list[Cell]]:
        for method, peer, contenders, targets in (
            ("ekfac", "kronfluence", _ekfac_contenders, methods.EKFAC_TARGETS),
            ("dot", "Captum TracInCP", _dot_contenders, methods.DOT_TARGETS),
        ):
            for name in choice.tasks:
                if name in targets and method in choice.methods:
                    seconds = race(contenders(load(name) if name in TASKS else LanguageTask()), Options())
                    ours, theirs = seconds["fgrad"], seconds["peer"]
                    speedup = at_least(ratio(theirs, ours), targets[name])
                    yield [f"{method} on {name}", milliseconds(ours), peer, milliseconds(theirs), speedup]

    if choice.peers:
        header = ["", "fgrad", "peer", "its time", "times as fast"]
        table("From the trained model to all scores, fitting included.", header, rows())


def mislabels(choice: Choice) -> None:
    tasks = [load(name, FLIPPED) for name in choice.with_truth]

    def judge(task: Task, fitted: Fitted | peers.Kronfluence) -> evaluate.Estimate:
        return evaluate.mislabel_auc(fitted.self_influence(), task.is_mislabelled, resamples=RESAMPLES)

    def by_kronfluence(task: Task) -> evaluate.Estimate:
        with peers.kronfluence(task) as fitted:
            return judge(task, fitted)

    def rows() -> Iterator[list[Cell]]:
        names = [name for name in choice.methods if name not in methods.ONLY_ON]
        yield from _fgrad_rows(names, tasks, judge, methods.AUC_TARGETS)
        if choice.peers:
            yield ["kronfluence, defaults", *(_cell(_attempt(by_kronfluence, task)) for task in tasks)]

    caption = f"AUC of self-influence with {FLIPPED:.0%} of the labels flipped, with its 95% interval."
    table(caption, ["", *choice.with_truth], rows())


def _fgrad_rows(
    names: Sequence[str],
    tasks: Sequence[Task],
    judge: Callable[[Task, Fitted], evaluate.Estimate],
    targets: Mapping[str, Mapping[str, float]],
) -> Iterator[list[Cell]]:
    def run(name: str, task: Task) -> Result:
        if methods.ONLY_ON.get(name, task.name) != task.name:
            return NOT_RUN
        return judge(task, methods.METHODS[name](task))

    def row(name: str, results: Sequence[Result]) -> list[Cell]:
        wanted = [targets.get(name, {}).get(task.name) for task in tasks]
        return [f"fgrad, {name}", *map(_cell, results, wanted)]

    found = []
    for name in names:
        found.append([_attempt(run, name, task) for task in tasks])
        yield row(name, found[-1])
    yield row(methods.BEST, [max(column, key=_value) for column in zip(*found, strict=True)])


def _kronfluence_rows(tasks: Sequence[Task]) -> Iterator[list[Cell]]:
    def cells(task: Task) -> tuple[Cell, Cell]:
        with peers.kronfluence(task) as fitted:
            default = task.lds(fitted.scores(), RESAMPLES)
            swept = {damping: fitted.scores(damping) for damping in KRONFLUENCE_DAMPINGS}
        best = max(swept, key=lambda damping: task.lds(swept[damping]).value)
        return f"{default}", f"{task.lds(swept[best], RESAMPLES)} at {best:g}"

    columns = [_attempt(cells, task) for task in tasks]
    for index, name in enumerate(["kronfluence, defaults", "kronfluence, best damping in hindsight"]):
        yield [name, *(column if isinstance(column, Failure) else column[index] for column in columns)]


def _ekfac_contenders(task: Task) -> dict[str, Contender]:
    def theirs() -> Tensor:
        with peers.kronfluence(task) as fitted:
            return fitted.scores()

    def check(scores: Tensor) -> None:
        # Their numbers differ by design, in damping and in sampled labels. `quality` judges them.
        if scores.shape != (len(task.queries[0]), len(task.train[0])) or not scores.isfinite().all():
            raise WrongNumbers("The scores are not a finite (Q, N) matrix")

    def ours() -> Tensor:
        return methods.METHODS["ekfac"](task).scores(task.queries, task.measure)

    return {"fgrad": ready(ours, check), "peer": ready(theirs, check)}


def _dot_contenders(task: Task) -> dict[str, Contender]:
    def ours() -> Tensor:
        # Captum's loss sees only outputs and labels, so both go without weight decay.
        fitted = fgrad.influence.fit(task.measure, task.params, task.train, method="dot", progress=False)
        return fitted.scores(task.queries)

    def check(scores: Tensor) -> None:
        expected = ours()
        if not (error := float((scores - expected).norm() / expected.norm())) < 1e-4:
            raise WrongNumbers(f"Captum's scores and fgrad's differ by {error:.1e} of their norm")

    return {"fgrad": ready(ours), "peer": ready(lambda: peers.captum(task), check)}


def _lds_by(score: Callable[[Task], Tensor], task: Task) -> evaluate.Estimate:
    return task.lds(score(task), RESAMPLES)


def _attempt(run: Callable, *args: object) -> object:
    try:
        return run(*args)
    except Exception as error:
        return Failure.of(error)


def _value(result: Result) -> float:
    return -float("inf") if isinstance(result, Failure) else result.value


def _cell(result: Result, target: float | None = None) -> Cell:
    if isinstance(result, Failure):
        return result if target is None else Missed(result)
    if target is None:
        return f"{result}"
    return f"{result} (≥ {target:g})" if result.value >= target else f"**{result} (≥ {target:g}) miss**"
