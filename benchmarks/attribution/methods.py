"""fgrad's rows, and what they should reach."""

from collections.abc import Callable

import fgrad
from benchmarks.attribution.tasks import Task
from fgrad.influence import Fitted, Unrolled, ensemble, fit, unrolled

MEMBERS = 12
# Averaging removes noise that damping would otherwise have to, so members take less of it.
MEMBER_DAMPING = 0.02


def single(**options: object) -> Callable[[Task], Fitted]:
    return lambda task: fit(
        task.loss, task.params, task.train, batch_size=task.scoring_batch_size, progress=False, **options
    )


def of_halves(task: Task) -> Fitted:
    halves = map(task.half, range(MEMBERS))
    return ensemble(
        fit(task.loss, params, half, method="trak", damping=MEMBER_DAMPING, progress=False).on(task.train)
        for params, half in halves
    )


def through_training(task: Task) -> Unrolled:
    """A run of its own, with as many steps as a run on a half takes."""
    start, order = fgrad.random.split(task.key(1))
    decay = fgrad.optim.add_decayed_weights(task.settings.weight_decay)
    schedule = {"epochs": task.epochs // 2, "batch_size": task.batch_size, "key": order}
    optimizer = fgrad.optim.chain(decay, task.optimizer)
    return unrolled(task.measure, task.init(start), task.train, optimizer, progress=False, **schedule)


METHODS: dict[str, Callable[[Task], Fitted | Unrolled]] = {
    "dot": single(method="dot"),
    "defaults": single(),
    "ekfac": single(method="ekfac"),
    "exact": single(method="exact"),
    "ensemble": of_halves,
    "unrolled": through_training,
}
# These take minutes or need a small model, so each runs on one task, and for quality alone.
ONLY_ON = {"exact": "logistic", "ensemble": "mlp", "unrolled": "logistic"}

BEST = "best of the above"

LDS_TARGETS = {"defaults": {"logistic": 0.72, "mlp": 0.45}, BEST: {"logistic": 0.82, "mlp": 0.65}}
# None for the survey, whose own labels are too noisy for a flipped one to stand out.
AUC_TARGETS = {BEST: {"logistic": 0.98, "mlp": 0.98, "cnn": 0.98}}
# How many times as fast as the peer.
EKFAC_TARGETS = {"mlp": 5.0, "cnn": 2.0, "gpt2": 2.0}
DOT_TARGETS = {"mlp": 20.0}
