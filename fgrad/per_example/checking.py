"""`check`: per-example gradients beside the plain loop, in float64, with a diagnosis."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fgrad._batching.batch import Axes
from fgrad._core.arguments import check_callable
from fgrad._core.trees import map_tensor_leaves
from fgrad.errors import FgradWarning, tolerating
from fgrad.per_example.engine import Block, GradientPass
from fgrad.per_example.examples import Examples
from fgrad.per_example.float64 import as_float64, in_float64
from fgrad.transforms.grad import MarkedCall
from fgrad.tree.core import Tree
from fgrad.tree.display import Shown, Table, counted, quoted

_TOLERANCE = 1e-9
_TINY = 1e-6  # prints as zero
_SPARSE = 0.05  # of the entries


@dataclass
class _Finding:
    """About one leaf, over all examples."""

    path: str
    route: str
    why: str
    error: float = 0.0
    largest: float = 0.0
    nonzero: float = 0.0  # the mean share of entries
    is_finite: bool = True

    @property
    def status(self) -> str:
        if not self.is_finite:
            return "non-finite"
        if self.route == "unused":
            return "unused"
        if self.largest < _TINY:
            return "tiny" if self.largest else "zero"
        return "sparse" if self.nonzero < _SPARSE else "fine"


_MEANINGS = {
    "unused": "The loss never reaches {}: it may use the original model or other parameters, or detach them.",
    "zero": "The loss reaches {}, but the gradient is exactly zero, as behind a zero weight or a dead unit.",
    "tiny": "The gradient of {} is tiny but not zero. Print it with torch.set_printoptions(sci_mode=True).",
    "sparse": "The gradient of {} is sparse: an example touches few entries, so a print shows mostly zeros.",
}


class Report(Shown):
    """What :func:`check` found. Print it to see a table with a row for each leaf.

    A leaf's status is one of these:

    - "fine": there is nothing to report.
    - "sparse": an example touches under 5% of the entries, as in an embedding table.
    - "tiny": the gradient is below 1e-6.
    - "zero": the gradient is exactly zero.
    - "unused": the loss does not reach the leaf. It may call the original model, or close over other
      parameters.
    - "non-finite": the gradient has NaN or infinity. The table names the examples.

    >>> def loss(w, x):
    ...     return ((x - x.mean(0) + 1) @ w).square().sum()
    >>> report = fgrad.check(loss, torch.tensor([1.0, 2.0]), torch.eye(2))
    >>> report.ok, report.coupled
    (False, True)

    Attributes:
        ok: True if the gradients match the loop to 1e-9, are finite and are not all unused, and the examples
            are not coupled.
        status: A dict from each leaf's path to its status.
        coupled: Whether one example's loss depends on the others in the batch, as with a wrong `batch_first`
            or batch norm in train mode. None if that could not be tested.
        error: The largest difference from the loop, relative to the largest entry of the gradients.
    """

    def __init__(
        self, findings: Sequence[_Finding], non_finite: Sequence[int], coupled: bool | None, size: int
    ) -> None:
        self._findings, self._non_finite, self._size = findings, non_finite, size
        self._scale = max((finding.largest for finding in findings), default=0) or 1
        self.status = {finding.path: finding.status for finding in findings}
        self.coupled = coupled
        self.error = max((finding.error for finding in findings), default=0) / self._scale
        is_used = set(self.status.values()) != {"unused"}
        self.ok = self.error <= _TOLERANCE and not non_finite and not coupled and is_used

    def _table(self) -> Table:
        agreement = "match" if self.error <= _TOLERANCE else "DO NOT match"
        verdict = (
            "ok: the" if self.ok else "NOT ok: the" if self.error > _TOLERANCE else "NOT ok, as below. The"
        )
        lines = [
            f"{verdict} gradients of {counted(self._size, 'example')} {agreement} the float64 loop "
            f"(relative difference {self.error:.0e})."
        ]
        if self.coupled:
            lines.append(
                "The examples are coupled: in a batch, one example's loss depends on the others, while each "
                "gradient here is of an example alone. Look for a wrong batch_first or in_axes, batch norm "
                "in train mode, or a mean over the batch."
            )
        if self.coupled is None:
            lines.append(
                "Coupling was not tested: that needs two examples, and a loss that runs on both at once."
            )
        if self._non_finite:
            shown = ", ".join(map(str, self._non_finite[:10]))
            lines.append(
                f"Non-finite loss or gradient in {counted(len(self._non_finite), 'example')}: {shown}."
            )
        for status, meaning in _MEANINGS.items():
            if paths := [path for path, found in self.status.items() if found == status]:
                lines.append(meaning.format(quoted(paths)))
        rows = [
            (
                f.path,
                f.route,
                f.status,
                f"{f.largest:.1e}",
                f"{f.nonzero:.1%}",
                f"{f.error / self._scale:.0e}",
                f.why,
            )
            # What needs a look comes first, since a long table leaves out its middle.
            for f in sorted(
                self._findings, key=lambda f: f.status == "fine" and f.error <= _TOLERANCE * self._scale
            )
        ]
        return Table(
            "\n".join(lines), ("name", "route", "status", "largest", "nonzero", "difference", "why"), rows
        )


def check(loss: Callable[..., Tensor], params: Tree, *batch: Any, in_axes: Axes = 0) -> Report:
    """Compare the per-example gradients of your loss with a plain autograd loop, and report on each leaf.

    Everything runs in float64, including the tensors that `loss` closes over. A few examples are enough.

    >>> params = {"w": torch.ones(2, 1), "spare": torch.ones(2)}
    >>> report = fgrad.check(lambda p, x: (x @ p["w"]).tanh().mean(), params, torch.eye(2))
    >>> report.ok, report.status
    (True, {'w': 'fine', 'spare': 'unused'})

    Args:
        loss: The function `loss(params, *batch)`, as for :func:`per_example_grad`.
        params: The tree of tensors to differentiate.
        *batch: The other arguments of `loss`.
        in_axes: The example axis of each batch argument, as for :func:`per_example_grad`.

    Returns:
        A :class:`Report`. Print it, or test its `ok`.
    """
    check_callable(loss)
    params, batch = map_tensor_leaves(as_float64, (params, batch))
    gradient_pass, examples = (
        GradientPass(in_float64(loss), MarkedCall((params,), {})),
        Examples(batch, in_axes, splits_graphs=True),
    )
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FgradWarning)
        block = gradient_pass(examples)
        findings = [
            _Finding(path, *route)
            for path, route in zip(gradient_pass.params.paths(), block.routes, strict=True)
        ]
        non_finite = [
            index
            for index in range(examples.size)
            if not _compare(gradient_pass, examples, block, index, findings)
        ]
        findings = [findings[n] for n in gradient_pass.params.stored_order()]
        return Report(findings, non_finite, _are_coupled(gradient_pass, examples), examples.size)


def _compare(
    gradient_pass: GradientPass, examples: Examples, block: Block, index: int, findings: Sequence[_Finding]
) -> bool:
    """Add one example to the findings. True if all its numbers are finite."""
    loss, truth = gradient_pass.ordinary(examples, [index])
    is_finite = bool(loss.isfinite())
    for finding, ours, theirs in zip(findings, block.leaves, truth, strict=True):
        if not theirs.numel():
            continue
        own, expected = ours[slice(index, index + 1)], theirs[None]
        if not expected.isfinite().all():
            finding.is_finite = is_finite = False
            continue
        norm_error = (own.square_norms().sqrt() - expected.norm()).abs() / math.sqrt(expected.numel())
        error = torch.maximum((own.dense() - expected).abs().max(), norm_error).nan_to_num(math.inf)
        finding.error = max(finding.error, float(error))
        finding.largest = max(finding.largest, float(expected.abs().max()))
        finding.nonzero += float((expected != 0).double().mean()) / examples.size
    return is_finite


def _are_coupled(gradient_pass: GradientPass, examples: Examples) -> bool | None:
    """Whether the loss of two examples together is no weighted sum of theirs alone."""

    def evaluate(*indices: int) -> Tensor:
        loss, grads = gradient_pass.ordinary(examples, list(indices))
        parts = [torch.view_as_real(g.resolve_conj()) if g.is_complex() else g for g in grads]
        return torch.cat([part.reshape(-1).to(loss.device) for part in (loss, *parts)])

    verdict = None
    for second in range(1, min(examples.size, 4)):
        first = second - 1
        with tolerating():  # the loss may take single examples only
            together = evaluate(first, second)
            # A sum or mean, with any penalty added: swapping partners changes nothing in total.
            swapped = together + evaluate(second, first) - evaluate(first, first) - evaluate(second, second)
            # A mean over tokens weighs the examples unevenly, but stays in their span.
            alone = torch.stack([evaluate(first), evaluate(second)], 1)
            outside = together - alone @ (torch.linalg.pinv(alone) @ together)
            if swapped.isfinite().all():
                limit = _TOLERANCE * together.norm()
                if swapped.norm() > limit and (outside.norm() > limit or len(together) <= 2):
                    return True
                verdict = False
    return verdict
