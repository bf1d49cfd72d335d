"""Whether a loss is the one that a stored result, or another rank, has.

What it reads is compared first, and then its gradients on the first examples. If its code or anything that it
names differs in some other way, which a new name is enough for, its values on all the examples decide.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fgrad._core.results import split_loss
from fgrad._dataset import fingerprint, reads, rounding
from fgrad._dataset.entry import numerical
from fgrad._dataset.training import Training
from fgrad.errors import tolerating
from fgrad.per_example.engine import GradientPass
from fgrad.per_example.values import per_example_values

OTHER_GRADIENTS = "the loss, or the frozen state that it uses, gives other gradients"
_MOST_IN_BATCH, _MOST_BYTES = 8, 2**29


def of_loss(training: Training) -> dict[str, Any]:
    """All that takes no pass of the loss over the data."""
    training.check_unchanged()
    assert training.watch is not None
    first = next(iter(training.data))[1]
    # This depends on the model alone, and not on the memory that happens to be free.
    is_large = training.sizing and _MOST_IN_BATCH * training.sizing.first_bytes > _MOST_BYTES
    count = 2 if is_large and not training.objective.depends_on_batches else first.size
    count = min(max(count, 2), _MOST_IN_BATCH)
    return {
        "objective": training.objective.kind,
        "batches": batch_sizes(training),
        "batch_size": training.data.batch_size if training.objective.depends_on_batches else None,
        "tolerance": training.tolerance,
        "reads": reads.of_watch(training.watch),
        "alone": fingerprint.of_loss(training) if training.objective.kind == "plain" else None,
        "count": count,
        "together": _of_first_batch(training, count),
    }


def batch_sizes(training: Training) -> list[list[int]] | None:
    """If they matter: each size, and how many batches in a row have it."""
    if not training.objective.depends_on_batches:
        return None
    sizes = (examples.size for _, examples in training.data)
    return [[size, len(list(run))] for size, run in itertools.groupby(sizes)]


def values(training: Training, *, is_shared: bool = True) -> Tensor:
    """The objective's terms, one for each example or batch. With `is_shared`, all ranks call this."""
    curved = training.objective.curved(training)

    def value(*args: Any) -> Tensor:
        return split_loss(curved.loss(*args), False)[0]

    found = []
    for batch in curved.batches("the loss's values", None if is_shared else curved.data):
        with torch.enable_grad():  # the loss may differentiate by itself
            each = per_example_values(value, curved.params, curved.params.marked, batch.examples)
        found.append((batch.start, each.detach().to("cpu", training.space.dtype.to_real())))
    parts = itertools.chain(*training.group.gather(found)) if is_shared else found
    return torch.cat([part for _, part in sorted(parts, key=lambda pair: pair[0])])


def change(training: Training, stored: Mapping[str, Any]) -> str | None:
    """On the same data and weights. `stored` has `values` too. All ranks call this together."""
    training.check_unchanged()
    assert training.watch is not None
    now = reads.of_watch(training.watch)
    if found := next(filter(None, training.group.gather(_quick_change(training, stored, now))), None):
        return found
    if all(training.group.gather(_is_identical(training, stored, now))):
        return None
    return _change_of_values(training, stored, stored["values"], values(training))


@numerical
def check_ranks_agree(training: Training, **settings: Any) -> None:
    """On all but the loss."""
    if training.group.size == 1:
        return
    data = training.data
    first = {
        "the number of examples": data.size,
        "the first batch": fingerprint.of_batches([next(iter(data))[1]]),
        "later examples": fingerprint.of_batches(data.sample()),
    }
    given = training.group.gather(
        first | settings | {"within": fingerprint.of_selection(training)} | fingerprint.of_params(training)
    )
    for rank, theirs in enumerate(given):
        if difference := fingerprint.differences(f"Ranks 0 and {rank}", given[0], theirs):
            raise ValueError(
                f"{difference}. Give every rank the same params and settings, and all of the data: "
                "fgrad deals out the batches."
            )


def check_ranks_have_one_loss(training: Training) -> None:
    group, own = training.group, of_loss(training)
    first = group.gather(own)[0]
    changes = group.gather(_quick_change(training, first, own["reads"]) if group.rank else None)
    if not any(changes) and not all(group.gather(_is_identical(training, first, own["reads"]))):
        found = group.gather(values(training, is_shared=False))
        changes = [_change_of_values(training, first, found[0], theirs) for theirs in found]
    for rank, difference in enumerate(changes):
        if difference:
            raise ValueError(
                f"Ranks 0 and {rank} get other gradients from the same examples: on rank {rank}, "
                f"{difference}. Give every rank the same loss and frozen state: after "
                "DistributedDataParallel, buffers can differ."
            )


def _is_identical(training: Training, stored: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return now["all"] is not None and (now["all"], training.objective.kind) == (
        stored["reads"]["all"],
        stored["objective"],
    )


def _quick_change(training: Training, stored: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    tolerance = max(stored["tolerance"], training.tolerance)

    def differs(name: str, compute: Callable[[], Tensor | None]) -> bool:
        found = None
        with tolerating():
            found = None if stored[name] is None else compute()
        if found is None or stored[name] is None:
            return stored[name] is not None
        return not fingerprint.is_same_loss(stored[name], found, tolerance)

    if training.objective.depends_on_batches != (stored["objective"] == "coupled"):
        return "the loss combines the examples of a batch in another way"
    if (sizes := batch_sizes(training)) != stored["batches"]:
        assert sizes is not None
        old = stored["batches"]
        which, place = ("first", 0) if sizes[0][0] != old[0][0] else ("last", -1)
        return (
            f"the examples of a batch interact, and the batches are not the same: the {which} has "
            f"{sizes[place][0]:,} examples, and had {old[place][0]:,}"
        )
    if found := reads.replaced(stored["reads"], now):
        return found
    if differs("alone", lambda: fingerprint.of_loss(training)):
        return OTHER_GRADIENTS
    if differs("together", lambda: _of_first_batch(training, stored["count"])):
        return f"{OTHER_GRADIENTS} on a batch"
    return None


def _change_of_values(training: Training, stored: Mapping[str, Any], old: Tensor, new: Tensor) -> str | None:
    # Values round less than gradients do.
    if rounding.are_close(old, new, max(stored["tolerance"], training.tolerance) / 3):
        return None
    place = int((new - old).abs().nan_to_num(torch.inf).argmax()) if old.shape == new.shape else 0
    what = "batch" if training.objective.depends_on_batches else "example"
    place = training.data.sampling.indices([place])[0] if what == "example" else place
    return f"the loss, or the frozen state that it uses, gives another value for {what} {place:,}"


def _of_first_batch(training: Training, count: int) -> Tensor | None:
    """`(3, 1)`: the norm and two products of the first examples' gradient as one batch, if it has one."""
    batch = training.moved(*next(iter(training.data.for_digest())))
    found = None
    with tolerating():  # the loss may take one example only
        rows = range(min(count, batch.examples.size))
        _, gradients = GradientPass(training.loss, training.params).ordinary(batch.examples, rows)
        row = training.space.extract([g[None] for g in gradients])
        directions = fingerprint.directions(training)
        # One product may be all but zero by chance, so the norm sets the scale.
        found = torch.cat([row.norm(dim=1), (directions @ row[0].conj()).real]).cpu().double()[:, None]
    return found if found is not None and found.isfinite().all() else None
