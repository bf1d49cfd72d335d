"""What is stored of a fit, in a file of its own or in an index."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from fgrad import io
from fgrad._dataset import fingerprint, identity
from fgrad._dataset.space import Space
from fgrad._dataset.training import Objective, Training
from fgrad.influence.members import Member
from fgrad.influence.methods import Inverse
from fgrad.io.errors import PathLike

KIND = "fgrad.influence.Fitted"
VERSION = 2


class Format1(Objective):
    """Stands where the loss has another objective than the plain mean, which is all that format 1 knew."""

    def describe(self) -> list[str]:
        return [
            "Stored in format 1, so for the plain mean of one-example losses, which this loss is not. "
            "Make it anew to score the loss itself"
        ]


def as_in_format_1(training: Training, is_plain: bool) -> Training:
    other = copy.copy(training)
    other.objective = Objective() if is_plain else Format1()
    return other


def is_of_format_1(entry: Mapping[str, Any]) -> bool:
    """Whether a stored member is for the plain mean, whatever its loss."""
    return "loss" not in entry or bool(entry["loss"]["format 1"])


def of_loss(training: Training) -> dict[str, Any]:
    """It takes a pass over the data, which all ranks share."""
    return identity.of_loss(training) | {
        "values": identity.values(training),
        "format 1": isinstance(training.objective, Format1),
    }


def describe(member: Member) -> dict[str, Any]:
    """All that takes no pass over the data."""
    method = member.method
    settings = {"method": method.NAME, "options": dict(method.options), "weight": member.weight}
    if isinstance(method, Inverse):
        settings |= {
            "curvature": method.matrix.NAME,
            "damping": method.damping,
            "size": method.training.size,
        }
        settings |= {"the given curvature": method.given} if method.given else {}
    return {
        "settings": settings,
        "automatic": method.automatic,
        "selection": fingerprint.of_selection(member.scored),
        "weights": fingerprint.of_params(member.scored),
        "state": method.portable_state(),
    }


def save(members: Sequence[Member], path: PathLike) -> None:
    for member in members:
        if isinstance(member.method, Inverse) and not member.method.training.reads(member.scored.source):
            raise ValueError(
                "This fit scores other data than it was fitted on, and loading needs the latter. Save each "
                "fit as fit() returned it, and call .on(data) and ensemble() again after loading."
            )
    losses = [of_loss(member.scored) for member in members]
    if members[0].scored.group.rank:
        return
    stored = [
        describe(member) | {"within": _masks(member.scored.space), "loss": loss}
        for member, loss in zip(members, losses, strict=True)
    ]
    data = fingerprint.of_data(members[0].scored)
    size = members[0].scored.size
    io.save(path, {"kind": KIND, "version": VERSION, "size": size, "data": data, "members": stored})


def _masks(space: Space) -> dict[str, Any]:
    return {space.names[n]: entries.mask for n, entries in space.entries.items()}
