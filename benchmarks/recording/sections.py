"""The tables: agreement with real reruns, the time that recording and scoring take, and kills."""

import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.contest import Failure, Figure, ratio
from benchmarks.recording import kills as killing
from benchmarks.recording.methods import METHODS, RECORDED, Scores, is_installed
from benchmarks.recording.tasks import QUERIES, TASKS, Language, Task
from benchmarks.recording.truth import RERUNS, truth_of
from benchmarks.report import Cell, Missed, at_most, table
from benchmarks.timing import interleaved

# For the language tasks, at the default smoothing.
LDS_TARGET, SLOPE_TARGET = 0.9, (0.75, 1.33)
OVERHEAD_TARGET = 1.05
KILLS = 20

NOT_INSTALLED = Failure("not run", "it is not installed")


@dataclass(frozen=True)
class Choice:
    """What the command line chose."""

    tasks: Sequence[str]
    methods: Sequence[str]
    recompute: Sequence[str]
    rounds: int


def quality(choice: Choice) -> None:
    tasks = [TASKS[name]() for name in choice.tasks]
    columns, reused = [Scores(task, truth_of(task)) for task in tasks], {}

    def scores(method: str, column: Scores) -> Tensor | Failure:
        if method not in choice.recompute and (found := column.cached(method)) is not None:
            reused.setdefault(method, []).append(column.task.name)
            return found
        try:
            return column.computed(method) if is_installed(method) else NOT_INSTALLED
        except Exception as error:
            return Failure.of(error)

    def cells(method: str, column: Scores) -> tuple[Cell, Cell]:
        if not isinstance(column.task, METHODS[method][1]):
            return "", ""
        has_target = method == "recorded" and isinstance(column.task, Language)
        if isinstance(found := scores(method, column), Failure):
            return (Missed(found) if has_target else found), ""
        lds, slope = column.truth.lds(found), column.truth.slope(found)
        if not has_target:
            return f"{lds}", f"{slope:.2f}"
        low, high = SLOPE_TARGET
        return (
            _judged(f"{lds} (≥ {LDS_TARGET:g})", lds.value >= LDS_TARGET),
            _judged(f"{slope:.2f} ({low:g} to {high:g})", low <= slope <= high),
        )

    def rows() -> Iterator[list[Cell]]:
        for method in choice.methods:
            each = [cells(method, column) for column in columns]
            yield [METHODS[method][0], *(lds for lds, _ in each)]
            if method in RECORDED:
                yield ["its slope", *(slope for _, slope in each)]

    caption = (
        f"Linear datamodeling score over {RERUNS} reruns, with its 95% interval. "
        "The slope is that of the real changes on the predicted ones."
    )
    table(caption, ["", *choice.tasks], rows())
    if reused:
        listed = "; ".join(f"{method} on {', '.join(names)}" for method, names in reused.items())
        print(f"\nThese scores came from the cache: {listed}.")


def cost(choice: Choice) -> None:
    def row(task: Task) -> list[Cell]:
        with tempfile.TemporaryDirectory() as folder:
            contenders = {
                "plain": task.train,
                # Asking for the steps makes the recording close its last one.
                "memory": lambda: task.record().steps,
                "path": lambda: task.record(tempfile.mkdtemp(dir=folder)).steps,
            }
            contenders["path"]()  # warms up all three
            seconds = interleaved(contenders, 0.0, choice.rounds, warm_up=False)
        plain = seconds["plain"]
        return [
            task.name,
            f"{plain:.2f} s",
            *(at_most(seconds[name] / plain, OVERHEAD_TARGET) for name in ("memory", "path")),
            *(at_most(ratio(_scoring_time(task, count), plain), 2 + 2 * count) for count in (1, QUERIES)),
        ]

    header = ["", "plain training", "recorded in memory", "recorded with `path=`"]
    header += ["scores of 1 query", f"scores of {QUERIES} queries"]
    table("Times, in units of one plain training.", header, (row(TASKS[name]()) for name in choice.tasks))


def kills(_: Choice) -> None:
    with killing.trial() as undisturbed:
        expected, seconds = undisturbed.finish()
    moments, outcomes = random.Random(0), []

    def row(number: int) -> list[Cell]:
        phase, kill = (killing.TRAINING, killing.BACK)[number % 2], None
        while kill is None:
            with killing.trial() as trial:
                if kill := trial.kill(phase, moments.uniform(0, seconds[phase])):
                    outcomes.append(_resumed(trial, expected))
        stored = [f"checkpoint {kill.checkpoint}" if kill.checkpoint else "no checkpoint"]
        stored += ["a torn one"] * kill.is_torn + ["some of the way back"] * kill.has_progress
        where = f"{kill.seconds:.2f} s into {phase}"
        return [f"{number + 1}", where, f"{kill.steps}", ", ".join(stored), outcomes[-1]]

    caption = (
        f"SIGKILL, and a new start. Undisturbed, {killing.STEPS} steps of training took "
        f"{seconds[killing.TRAINING]:.2f} s, and the way back {seconds[killing.BACK]:.2f} s."
    )
    table(caption, ["", "killed", "steps trained", "on disk", "final scores"], map(row, range(KILLS)))
    equal = outcomes.count("equal")
    print(f"\n{_judged(f'{equal} of {KILLS}', equal == KILLS)} resumed to the same scores, bit for bit.")


def _resumed(trial: killing.Trial, expected: Tensor) -> Cell:
    try:
        scores, _ = trial.finish()
    except RuntimeError as error:
        return Missed(Failure.of(error))
    if torch.equal(scores, expected):
        return "equal"
    return _judged(f"off by {(scores - expected).norm() / expected.norm():.1e} of their norm", False)


def _scoring_time(task: Task, count: int) -> Figure:
    """Of the first `count` queries. The run is new, since a run keeps its results."""
    run, queries = task.record(), task.queries
    queries = tuple(part[:count] for part in queries) if isinstance(queries, tuple) else queries[:count]
    start = time.perf_counter()
    try:
        run.scores(queries, task.measure)
    except Exception as error:
        return Failure.of(error)
    return time.perf_counter() - start


def _judged(text: str, is_met: bool) -> str:
    return text if is_met else f"**{text} miss**"
