"""Loading a fit beside the loss, parameters and data that it was made from."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from fgrad import io, tree
from fgrad._batching.batch import Axes
from fgrad._core.results import Loss
from fgrad._dataset import fingerprint, identity
from fgrad._dataset.entry import numerical
from fgrad._dataset.group import Group
from fgrad._dataset.identity import check_ranks_agree
from fgrad._dataset.objective.finding import find_objective
from fgrad._dataset.training import Training
from fgrad.curvature.kinds import KINDS
from fgrad.errors import tolerating
from fgrad.influence.fitted import Fitted
from fgrad.influence.members import Member
from fgrad.influence.methods import METHODS, Inverse, Method
from fgrad.influence.methods.base import placed
from fgrad.influence.saving import KIND, VERSION, as_in_format_1, is_of_format_1
from fgrad.io.errors import PathLike
from fgrad.tree.core import Tree
from fgrad.tree.display import counted


def load(
    path: PathLike,
    loss: Loss | Sequence[Loss],
    params: Tree,
    data: Any,
    *,
    batch_size: int | None = None,
    in_axes: Axes = 0,
    group: Any = None,
    progress: bool = True,
) -> Fitted:
    """Read a fit that :meth:`Fitted.save` has stored.

    The file holds no code, weights or data, so you pass those again, and `load` checks that they are the
    same.

    >>> import tempfile
    >>> loss, w, x = lambda w, x: (x @ w).sum(), torch.ones(2), torch.eye(2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fgrad.influence.fit(loss, w, x, method="cos").save(f"{folder}/fit.safetensors")
    ...     fgrad.influence.load(f"{folder}/fit.safetensors", loss, w, x)
    Fitted(method="cos", 2 training examples, 2 parameters in 1 tensor)

    Args:
        path: The file.
        loss: The loss of the fit. For an ensemble whose members have different losses, a list of them.
        params: The parameters of the fit. For an ensemble or `tracin`, a list with those of each member.
        data: The training data of the fit, in the same order.
        batch_size: As for :func:`fit`. If examples interact, it defaults to the stored size and must equal
            it.
        in_axes: As for :func:`fit`.
        group: A process group whose ranks share the work, as for :func:`fit`. It may differ from the fit's.
        progress: Whether to show a bar during long passes.

    Returns:
        The :class:`Fitted`.

    Raises:
        fgrad.StorageError: The file holds no fit, or an argument differs. The message says what has changed.

    Note:
        The parameters, the data and the tensors that the loss reads, such as frozen weights, must be equal,
        on whichever device. Numbers such as weight decay must agree to six digits. The loss's code is checked
        by the gradients of the first 32 examples, and if anything in it differs, by its value on every
        example. Gradients must agree within 0.1%: within 0.0001% in float64, 3% with TF32, and 10% in half
        precision. Values must agree within a third of that.
    """
    ranks = Group(group)
    with ranks.jointly():
        stored = _read(path)
        count = len(stored["members"])
        losses = list(loss) if isinstance(loss, Sequence) else [loss] * count
        is_listed = (
            isinstance(params, list)
            and len(params) == 1
            and set(tree.paths(params)) != set(stored["members"][0]["selection"])
        )
        trees = [params] if count == 1 and not is_listed else params
        if len(losses) != count or not isinstance(trees, (list, tuple)) or len(trees) != count:
            raise ValueError(
                f"{os.fspath(path)} holds {counted(count, 'fit')}. Pass params, and any losses that differ, "
                "as a list with an entry for each."
            )
        entries, trainings = stored["members"], list[Training]()
        for entry, own_loss, own_params in zip(entries, losses, trees, strict=True):
            size = batch_size
            if size is None and (batches := entry.get("loss", {}).get("batches")):
                size = entry["loss"].get("batch_size", batches[0][0])
            training = Training(own_loss, own_params, data, size, in_axes, progress, ranks)
            _check_selection(path, entry, training)
            training.narrow(
                {functools.partial(_is_named, name): mask for name, mask in entry["within"].items()}
            )
            check_ranks_agree(training)
            if not trainings:
                _check_data(path, stored, training)
            trainings.append(_with_objective(path, entry, training))
        # Where the batches matter to one member, all read those.
        first = max(trainings, key=lambda training: training.objective.depends_on_batches)
        members = [
            Member(restored(path, entry, training), training.beside(first), entry["settings"]["weight"])
            for entry, training in zip(entries, trainings, strict=True)
        ]
    return Fitted(members)


def _read(path: PathLike) -> Mapping[str, Any]:
    stored = io.load(path)
    if not isinstance(stored, dict) or not isinstance(stored.get("kind"), str) or stored["kind"] != KIND:
        raise io.StorageError(f"{os.fspath(path)} holds no fit. Read other trees with fgrad.load.")
    if stored.get("version") not in range(1, VERSION + 1):
        raise io.StorageError(
            f"{os.fspath(path)} holds a fit of version {stored.get('version')}, but this fgrad reads up to "
            f"{VERSION}. Upgrade fgrad."
        )
    return stored


def _is_named(wanted: str, name: str, leaf: Any) -> bool:
    return name == wanted


def _refuse(path: PathLike, change: str | None) -> None:
    if change is not None:
        raise io.StorageError(f"{os.fspath(path)} does not belong to these arguments: {change}. Fit again.")


def _check_selection(path: PathLike, entry: Mapping[str, Any], training: Training) -> None:
    shapes = {name: text.rpartition(")")[0] + ")" for name, text in entry["selection"].items()}
    _refuse(path, fingerprint.differences("the selected tensors", shapes, fingerprint.of_selection(training)))
    _refuse(path, fingerprint.differences("the weights", entry["weights"], fingerprint.of_params(training)))


@numerical
def _check_data(path: PathLike, stored: Mapping[str, Any], training: Training) -> None:
    if training.size != stored["size"]:
        _refuse(path, f"the data has {counted(training.size, 'example')}, and had {stored['size']:,}")
    if fingerprint.of_data(training) != stored["data"]:
        _refuse(path, "the examples or their order differ")


@numerical
def _with_objective(path: PathLike, entry: Mapping[str, Any], training: Training) -> Training:
    """The objective that the member was stored for, once the loss is known to be the same."""
    if is_of_format_1(entry):
        training.start_watching(training.spread().examples)
        trial, is_plain = copy.copy(training), False
        with tolerating():  # format 1 took losses that fit refuses now
            find_objective(trial)
            is_plain = trial.objective.kind == "plain"
        training = as_in_format_1(training, is_plain)
    else:
        find_objective(training)
    if "loss" in entry:
        _refuse(path, identity.change(training, entry["loss"]))
    elif not fingerprint.is_same_loss(entry["gradients"], fingerprint.of_loss(training), training.tolerance):
        _refuse(path, identity.OTHER_GRADIENTS)
    return training


@numerical
def restored(path: PathLike, entry: Mapping[str, Any], training: Training) -> Method:
    given = entry["settings"]
    kind = METHODS.get(given["method"])
    if kind is None or given.get("curvature", "ggn") not in KINDS:
        raise io.StorageError(f"{os.fspath(path)} uses a method that this fgrad lacks. Upgrade fgrad.")
    if issubclass(kind, Inverse):
        method: Method = kind(training, KINDS[given["curvature"]](training), given["options"])
        assert isinstance(method, Inverse)
        method.damping, method.given = given["damping"], given.get("the given curvature")
    else:
        method = kind(training, given["options"])
    method.automatic = list(entry.get("automatic", ()))
    method.restore(placed(entry["state"], training.space.device))
    return method
