"""What an index was built from, and the check that a fit still is that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from fgrad.data import fingerprint
from fgrad.data.training import Batch, Training
from fgrad.influence.fitted import Member
from fgrad.influence.indexing.store import Part
from fgrad.influence.methods import Inverse
from fgrad.influence.methods.base import placed
from fgrad.influence.storing import settings

# A function cannot be hashed, so a loss is known by the rows of these examples, each computed alone.
SAMPLES = (0, 1, 2, 3, 16, 64, 256, 1024)
# damping="auto" is an estimate, which rounding moves.
_DAMPING_TOLERANCE = 1e-3


def part_of(training: Training) -> Part:
    return Part(training.size, fingerprint.of_data(training))


def describe(members: Sequence[Member], dim: int, seed: int) -> dict[str, Any]:
    """All that takes no pass over the data."""
    entries = [
        {
            "settings": settings(member),
            "selection": fingerprint.of_selection(member.scored),
            "weights": fingerprint.of_params(member.scored),
            "state": member.method.portable_state(),
        }
        for member in members
    ]
    return {"dim": dim, "seed": seed, "members": entries}


def describe_data(members: Sequence[Member]) -> dict[str, Any]:
    """Of the scored examples, and of those behind each member's curvature, which `.on` leaves in place."""
    scored = members[0].scored
    part = part_of(scored)

    def fitted_on(member: Member) -> str | None:
        if not isinstance(member.method, Inverse):
            return None
        training = member.method.training
        return part.digest if training.reads(scored.source) else fingerprint.of_data(training)

    return {"size": part.size, "digest": part.digest, "curvatures": list(map(fitted_on, members))}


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


def restored(members: Sequence[Member], stored: Mapping[str, Any]) -> list[Member]:
    """With the stored state. A refit can turn a basis at will, and rows of two bases do not multiply."""
    found = []
    for member, entry in zip(members, stored["members"], strict=True):
        if isinstance(method := member.method, Inverse):
            state = placed(entry["state"], method.space.device)
            method = method.restored(state, entry["settings"]["damping"])
        found.append(member._replace(method=method))
    return found


def samples(training: Training) -> list[Batch]:
    found = []
    for batch in training.batches("samples", training.data):
        stop = batch.start + batch.examples.size
        rows = [index - batch.start for index in SAMPLES if batch.start <= index < stop]
        found += [training.part(batch, range(row, row + 1)) for row in rows]
        if stop > SAMPLES[-1]:
            break
    return found


def check_loss(folder: Path, members: Sequence[Member], stored: Tensor, now: Tensor) -> None:
    """Judges the rows together, since one alone may be all but zero, and so all rounding."""
    is_double = all(member.scored.space.dtype.to_real() == torch.float64 for member in members)
    tolerance = 0.05 if any(m.scored.is_low_precision for m in members) else 1e-6 if is_double else 1e-3
    stored, now = stored.cpu().double(), now.cpu().double()
    if stored.shape != now.shape or not (stored - now).norm() <= tolerance * stored.norm():
        _refuse(folder, "the loss, or the frozen state that it uses, gives other gradients")


def _changes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    selection = fingerprint.differences("the selected parameters", stored["selection"], now["selection"])
    if change := selection or fingerprint.differences("the weights", stored["weights"], now["weights"]):
        yield change
    old, new = (_flat(entry["settings"]) for entry in (stored, now))
    for name in ["method"] if old["method"] != new["method"] else {**old, **new}:
        before, after = old.get(name), new.get(name)
        if name == "damping" and math.isclose(old[name], new[name], rel_tol=_DAMPING_TOLERANCE):
            continue
        if before != after:
            label = "the size of the fitted data" if name == "size" else name
            yield f"{label} is {after!r}, but was {before!r}"


def _flat(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {f"the method's {name}": value for name, value in given["options"].items()}
    return {name: value for name, value in given.items() if name != "options"} | options


def _refuse(folder: Path, change: str) -> NoReturn:
    raise ValueError(
        f"The index in {folder} was built from something else: {change}. Pass what it was built from, or "
        "build in a new folder."
    )
