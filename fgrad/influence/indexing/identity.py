"""What an index was built from, and the check that a fit still is that."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from fgrad._dataset import fingerprint, identity
from fgrad._dataset.passes import Batch
from fgrad._dataset.training import Training
from fgrad.influence import loading, saving
from fgrad.influence.indexing.byproducts import with_weighing
from fgrad.influence.indexing.store import Part, Store
from fgrad.influence.members import Member
from fgrad.influence.methods import METHODS, Inverse
from fgrad.influence.methods.base import placed
from fgrad.influence.methods.refined import MOST_QUERIES, most_refined
from fgrad.io import StorageError

# Format 1 knows a loss by the rows of these examples, each computed alone.
SAMPLES = (0, 1, 2, 3, 16, 64, 256, 1024)
# damping="auto" is an estimate, which rounding moves.
_DAMPING_TOLERANCE = 1e-3
# What method="auto" could choose for an index of format 1.
_CHOSEN_IN_FORMAT_1 = ("exact", "trak", "ekfac")


def part_of(members: Sequence[Member], training: Training, digest: str) -> Part:
    """`digest` is of the examples. Where they interact, the same ones in other batches are other data."""
    for member in members:
        if sizes := identity.batch_sizes(member.scored.beside(training)):
            digest = fingerprint.hasher(f"{digest} {sizes}".encode()).hexdigest()
            break
    return Part(training.data.length or training.size, digest)


def of_appended(members: Sequence[Member], training: Training) -> Part:
    part = part_of(members, training, fingerprint.of_data(training))
    if any(theirs != part for theirs in training.group.gather(part)):
        raise ValueError("The ranks append different data. Give every rank all of it.")
    return part


def describe_data(members: Sequence[Member]) -> dict[str, Any]:
    """Of the scored examples, and of those behind each member's curvature, which `.on` leaves in place."""
    scored = members[0].scored
    digest = fingerprint.of_data(scored)

    def fitted_on(member: Member) -> str | None:
        if not isinstance(member.method, Inverse):
            return None
        training = member.method.training.origin
        return digest if training.reads(scored.source) else fingerprint.of_data(training)

    return {"size": scored.size, "digest": digest, "curvatures": list(map(fitted_on, members))}


def check(folder: Path, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{name} is {now[name]}, but was {stored[name]}"
        for name in ("dim", "seed")
        if now[name] != stored[name]
    ]
    count = len(now["members"])
    if count != len(stored["members"]):
        _refuse(folder, f"the number of members is {count}, but was {len(stored['members'])}")
    for number, pair in enumerate(zip(stored["members"], now["members"], strict=True)):
        changes += [change if count == 1 else f"in member {number}, {change}" for change in _changes(*pair)]
    if changes:
        _refuse(folder, "; ".join(changes))


def check_data(folder: Path, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if now["size"] != stored["size"]:
        _refuse(folder, f"the data has {now['size']:,} examples, but had {stored['size']:,}")
    if now["digest"] != stored["digest"]:
        _refuse(folder, "the data's examples or their order differ")
    if now["curvatures"] != stored["curvatures"]:
        _refuse(folder, "the data that the curvature was fitted on differs")


def with_objectives(members: Sequence[Member], stored: Mapping[str, Any]) -> list[Member]:
    """Scoring the objective that the rows were computed for."""
    return [
        member._replace(scored=_as_stored(member.scored, entry))
        for member, entry in zip(members, stored["members"], strict=True)
    ]


def _as_stored(training: Training, entry: Mapping[str, Any]) -> Training:
    if saving.is_of_format_1(entry) and training.objective.kind != "plain":
        return saving.as_in_format_1(training, is_plain=False)
    return training


def of_loss(training: Training, has_losses: bool) -> dict[str, Any]:
    """With `has_losses`, the rows hold the loss's values, which saves a pass over the data."""
    if not has_losses:
        return saving.of_loss(training)
    return identity.of_loss(training) | {"format 1": isinstance(training.objective, saving.Format1)}


def check_losses(store: Store, members: Sequence[Member], stored: Mapping[str, Any]) -> None:
    for number, (member, entry) in enumerate(zip(members, stored["members"], strict=True)):
        if "loss" in entry:
            values = functools.partial(_values, store, stored["data"]["digest"], member.scored, number)
            if change := identity.change(member.scored, _Loss(entry["loss"], values)):
                _refuse(store.folder, change)


class _Loss(dict[str, Any]):
    """As a stored fit has it. Values in the rows are read only if they are needed."""

    def __init__(self, stored: Mapping[str, Any], values: Callable[[], Tensor]) -> None:
        super().__init__(stored)
        self._values = values

    def __missing__(self, name: str) -> Tensor:
        if name != "values":
            raise KeyError(name)
        return self._values()


def _values(store: Store, digest: str, training: Training, member: int) -> Tensor:
    """Of the first part. Where a row is not there to say otherwise, the value is as it is now."""
    part = Part(training.data.length or training.size, digest)
    found = torch.zeros(part.size, dtype=store.dtype, device="cpu")
    is_unknown = store.removed_in(range(part.size))
    for shard in store.shards(part):
        own = slice(shard.start, shard.start + shard.size)
        try:
            found[own] = store.read(shard)[:, sum(store.widths) + member]
        except StorageError:
            is_unknown[own] = True
    found, is_unknown = map(training.data.sampling.taken, (found, is_unknown))
    if any(training.group.gather(bool(is_unknown.any()))):
        return torch.where(is_unknown, identity.values(training), found)
    return found


def restored(folder: Path, members: Sequence[Member], stored: Mapping[str, Any]) -> list[Member]:
    """With the stored state. A refit can turn a basis at will, and rows of two bases do not multiply."""
    found = []
    for member, entry in zip(members, stored["members"], strict=True):
        if isinstance(method := member.method, Inverse):
            given, origin = entry["settings"], method.training.origin
            training = _as_stored(origin, entry)
            is_alike = (given["method"], given["curvature"]) == (method.NAME, method.matrix.NAME)
            if is_alike and training is origin:
                state = placed(entry["state"], method.space.device)
                if "folds" in entry:  # these rows suit any queries, so they step up when this fit's do
                    state[MOST_QUERIES] = most_refined(method)
                method = method.restored(state, given["damping"])
            else:
                method = loading.restored(folder, entry, training)
        found.append(member._replace(method=method, scored=with_weighing(member.scored, entry)))
    return found


def samples(training: Training) -> list[Batch]:
    found = []
    for batch in training.batches("samples", training.data):
        stop = batch.start + batch.examples.size
        rows = [index - batch.start for index in SAMPLES if batch.start <= index < stop]
        found += [batch.part(range(row, row + 1)) for row in rows]
        if stop > SAMPLES[-1]:
            break
    return found


def check_samples(folder: Path, members: Sequence[Member], stored: Tensor, now: Tensor) -> None:
    """Judges the rows together, since one alone may be all but zero, and so all rounding."""
    tolerance = max(member.scored.tolerance for member in members)
    stored, now = stored.cpu().double(), now.cpu().double()
    if stored.shape != now.shape or not (stored - now).norm() <= tolerance * stored.norm():
        _refuse(folder, identity.OTHER_GRADIENTS)


def _changes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    selection = fingerprint.differences("the selected parameters", stored["selection"], now["selection"])
    if change := selection or fingerprint.differences("the weights", stored["weights"], now["weights"]):
        yield change
    # What fgrad chooses by itself may differ from one release to the next. The stored choice stands.
    left = [name for name in now["automatic"] if name in _automatic(stored)]
    left += ["options"] * ("method" in left)
    old, new = _flat(stored["settings"]), _flat(now["settings"] | {n: stored["settings"][n] for n in left})
    for name in ["method"] if old["method"] != new["method"] else {**old, **new}:
        before, after = old.get(name), new.get(name)
        if name == "damping" and math.isclose(old[name], new[name], rel_tol=_DAMPING_TOLERANCE):
            continue
        if before != after:
            label = "the size of the fitted data" if name == "size" else name
            yield f"{label} is {after!r}, but was {before!r}"


def _automatic(entry: Mapping[str, Any]) -> list[str]:
    """Format 1 does not tell, so there it is all that may have been."""
    given = entry["settings"]
    if "automatic" in entry or "damping" not in given:
        return list(entry.get("automatic", ()))
    name = given["method"]
    is_chosen = name in _CHOSEN_IN_FORMAT_1 and given["options"].items() <= METHODS[name].OPTIONS.items()
    return ["damping", *["method"] * is_chosen, *["curvature"] * (given["curvature"] == "ggn")]


def _flat(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {f"the method's {name}": value for name, value in given["options"].items()}
    return {name: value for name, value in given.items() if name != "options"} | options


def _refuse(folder: Path, change: str) -> NoReturn:
    raise ValueError(
        f"The index in {folder} was built from something else: {change}. Pass what it was built from, or "
        "build in a new folder."
    )
