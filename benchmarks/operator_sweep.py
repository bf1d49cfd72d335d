"""Runs torch's own table of operators through the transforms, against plain autograd in float64.

python -m benchmarks.operator_sweep                  # every sample of every operator
python -m benchmarks.operator_sweep --samples 2      # a few samples of each
python -m benchmarks.operator_sweep roll as_strided  # some operators
"""

from __future__ import annotations

import argparse
import collections
import functools
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import fgrad
from fgrad import _torch
from fgrad._torch import messages
from fgrad._torch.calls import map_tensors, tensors_in
from fgrad.errors import MissingKeyError

SCALES = torch.tensor([1.0, 0.913, 0.827], dtype=torch.float64)  # by example; round ones would make ties
TOLERANCE = 1e-7
MAX_ENTRIES = 20_000


class Skip(Exception):
    """There is nothing to compare with."""


def noise(*shape: int, seed: int = 0) -> Tensor:
    """No draw, since one inside a loss would send it to the loop."""
    return (torch.arange(math.prod(shape), dtype=torch.float64) + 1 + seed / 7).square().sin().view(shape)


def plain(compute: Callable[[], Any], lack: str, *, finite: bool = True) -> Any:
    """What torch alone gives."""
    try:
        found = compute()
    except Exception:
        raise Skip(lack) from None
    if finite and not all(tensor.isfinite().all() for tensor in tensors_in([found])):
        raise Skip("not finite in torch")
    return found


def gradient(value: Tensor, leaves: list[Tensor], **options: bool) -> list[Tensor]:
    found = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True, **options)
    return [g.to_dense() for g in found]


def inner(first: list[Tensor], second: list[Tensor]) -> Tensor:
    return sum((a * b).sum() for a, b in zip(first, second, strict=True))


class Case:
    """One sample of one operator. `turn` decides which of its tensors differ between the examples."""

    def __init__(self, info: Any, sample: Any, turn: int) -> None:
        self.operator, self.turn = info.op, turn
        self.is_symmetric = "hermitian" in info.gradcheck_wrapper.__name__  # its input must be
        self.ran_alone = False
        self.arguments = ((sample.input, *sample.args), dict(sample.kwargs))
        found = tensors_in([*self.arguments[0], *self.arguments[1].values()])
        self.given = list({id(t): t for t in found if t.layout == torch.strided}.values())
        self.tensors = [t.detach().clone() for t in self.given]
        # Statistics and class weights have no derivative. torch's samples mark those that do.
        self.marked = [i for i, t in enumerate(self.given) if t.requires_grad and t.dtype == torch.float64]
        self.params = [self.tensors[i] for i in self.marked]

    def call(self, tensors: list[Tensor]) -> list[Tensor]:
        # The last call tells, since a curvature first checks its loss on a plain batch.
        self.ran_alone = _torch.current_level() is None
        by_id = {id(old): new for old, new in zip(self.given, tensors, strict=True)}
        args, kwargs = map_tensors(lambda t: by_id[id(t)] if id(t) in by_id else t.detach(), self.arguments)
        result = self.operator(*args, **kwargs)
        parts = [torch.tensor(result)] if isinstance(result, (int, float)) else tensors_in([result])
        return [part if part.layout == torch.strided else part.to_dense() for part in parts]

    @functools.cached_property
    def tolerance(self) -> float:
        """Wider for an operator that gives less than float64."""
        results = self.call([t.clone() for t in self.tensors])
        dtypes = [t.dtype for t in results if t.is_floating_point() or t.is_complex()]
        return max([TOLERANCE, *(10 * torch.finfo(dtype).eps for dtype in dtypes)])

    def varying(self, count: int) -> list[bool]:
        """All, the first, or all but the first."""
        way = self.turn % 3 if count > 1 else 0
        return [way == 0 or (way == 1) == (place == 0) for place in range(count)]

    # A model, for the derivatives

    def predict(self, params: list[Tensor], scale: Tensor) -> Tensor:
        """Two numbers that depend on every entry of the operator's results."""
        tensors = [t.clone() for t in self.tensors]
        is_shared = len(params) == 1 and self.turn % 3 == 2
        for place, param, varies in zip(self.marked, params, self.varying(len(params)), strict=True):
            tensors[place] = param * scale[0] if varies and not is_shared else param
        parts = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in self.call(tensors)]
        flat = torch.cat([part.reshape(-1).double() for part in parts if part.is_floating_point()])
        return scale[0] * noise(2, len(flat)) @ flat / math.sqrt(len(flat) + 1)

    def loss(self, params: list[Tensor], scale: Tensor) -> Tensor:
        return (self.predict(params, scale) - 0.5).square().sum() / 2

    def mean_loss(self, params: list[Tensor]) -> Tensor:
        return sum(self.loss(params, scale) for scale in SCALES.split(1)) / len(SCALES)

    @functools.cached_property
    def leaves(self) -> list[Tensor]:
        if not any(param.numel() for param in self.params):
            raise Skip("no derivative in torch")
        plain(lambda: [self.predict(self.params, s) for s in SCALES.split(1)], "no derivative in torch")
        return [param.clone().requires_grad_() for param in self.params]

    @functools.cached_property
    def vectors(self) -> list[list[Tensor]]:
        """One vector goes through a graph as it is, and several go under vmap."""
        found = [[noise(*p.shape, seed=1 + n + 2 * i) for i, p in enumerate(self.params)] for n in range(2)]
        return [[first + first.mT, *rest] for first, *rest in found] if self.is_symmetric else found

    @functools.cached_property
    def rows(self) -> list[list[Tensor]]:
        """Of the Jacobian of `predict`, example after example, from first derivatives alone."""
        leaves = self.leaves
        return plain(
            lambda: [gradient(z, leaves) for s in SCALES.split(1) for z in self.predict(leaves, s)],
            "no derivative in torch",
        )

    @functools.cached_property
    def hessian_products(self) -> list[list[Tensor]]:
        leaves = self.leaves
        slopes = plain(
            lambda: gradient(self.mean_loss(leaves), leaves, create_graph=True),
            "no derivative in torch",
        )
        return plain(
            lambda: [gradient(inner(slopes, v), leaves) for v in self.vectors],
            "no second derivative in torch",
        )

    def differences(self, function: Callable[[list[Tensor]], list[Tensor]]) -> list[list[Tensor]]:
        """Its derivative along each vector, with no autograd of its own."""

        def at(vector: list[Tensor], step: float) -> list[Tensor]:
            return function(
                [(p + step * v).requires_grad_() for p, v in zip(self.params, vector, strict=True)]
            )

        sides = [zip(at(v, 1e-6), at(v, -1e-6), strict=True) for v in self.vectors]
        return [[(up - down).detach() / 2e-6 for up, down in pairs] for pairs in sides]

    def products(self, kind: Callable[..., Any], loss: Callable[..., Tensor], data: Any) -> list[Tensor]:
        matrix = kind(loss, self.params, data, progress=False)
        return matrix(self.vectors[0] if self.turn % 2 else stacked(self.vectors))

    def expected(self, products: list[list[Tensor]]) -> list[Tensor]:
        return products[0] if self.turn % 2 else stacked(products)


def stacked(rows: list[list[Tensor]]) -> list[Tensor]:
    return [torch.stack(column) for column in zip(*rows, strict=True)]


# Each check gives what plain torch finds, and a function that asks fgrad.
Check = tuple[list[Tensor], Callable[[], list[Tensor]]]


def check_vmap(case: Case) -> Check:
    if not case.tensors:
        raise Skip("no tensor to map")
    varying, axis = case.varying(len(case.tensors)), -(case.turn % 2)

    def example(tensor: Tensor, number: int) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        # Reversed, so that orders and signs differ too.
        turned = tensor.flip(list(range(tensor.ndim))) if number == 1 else tensor
        return turned.contiguous() * float(SCALES[number])

    examples = [
        [example(t, number) if varies else t.clone() for t, varies in zip(case.tensors, varying, strict=True)]
        for number in range(len(SCALES))
    ]
    batch = [
        torch.stack(column, axis) if varies else column[0].clone()
        for column, varies in zip(zip(*examples, strict=True), varying, strict=True)
    ]
    want = plain(lambda: stacked(list(map(case.call, examples))), "torch's loop fails", finite=False)
    return want, lambda: fgrad.vmap(case.call, ([axis if varies else None for varies in varying],))(batch)


def check_per_example_grad(case: Case) -> Check:
    leaves = case.leaves
    want = plain(
        lambda: stacked([gradient(case.loss(leaves, s), leaves) for s in SCALES.split(1)]),
        "no derivative in torch",
    )
    return want, lambda: fgrad.per_example_grad(case.loss)(case.params, SCALES).dense()


def check_hessian(case: Case) -> Check:
    want = case.expected(case.hessian_products)
    return want, lambda: case.products(fgrad.curvature.hessian, case.loss, SCALES)


def _gauss_newton(case: Case) -> list[Tensor]:
    rows = case.rows
    columns = stacked(rows)
    weights = [torch.stack([inner(row, v) for row in rows]) / len(SCALES) for v in case.vectors]
    return case.expected([[torch.tensordot(w, column, 1) for column in columns] for w in weights])


def check_ggn(case: Case) -> Check:
    def loss(params: list[Tensor], scale: Tensor) -> Tensor:
        return (fgrad.curvature.output(case.predict(params, scale)) - 0.5).square().sum() / 2

    return _gauss_newton(case), lambda: case.products(fgrad.curvature.ggn, loss, SCALES)


def check_perfect_fit(case: Case) -> Check:
    """Every cotangent is zero there, and the Hessian is the Gauss-Newton matrix."""

    def loss(params: list[Tensor], scale: Tensor) -> Tensor:
        predicted = case.predict(params, scale)
        return (predicted - predicted.detach()).square().sum() / 2

    check_hessian(case)  # skips what has none
    return _gauss_newton(case), lambda: case.products(fgrad.curvature.hessian, loss, SCALES)


def check_jacrev(case: Case) -> Check:
    """Only the cotangents are mapped."""
    return stacked(case.rows[:2]), lambda: fgrad.jacrev(case.predict)(case.params, SCALES[:1])


def check_linearize(case: Case) -> Check:
    check_hessian(case)  # it takes reverse mode twice
    want = torch.stack([inner(row, case.vectors[0]) for row in case.rows[:2]])
    predict = functools.partial(case.predict, scale=SCALES[:1])
    return [want], lambda: [fgrad.linearize(predict, case.params)[1](case.vectors[0])]


def check_jvp(case: Case) -> Check:
    """Only the tangents are mapped."""
    check_hessian(case)  # without a forward rule, it takes reverse mode twice
    want = torch.stack([torch.stack([inner(row, v) for row in case.rows[:2]]) for v in case.vectors])
    predict = functools.partial(case.predict, scale=SCALES[:1])
    push = fgrad.vmap(lambda v: fgrad.jvp(predict, (case.params,), (v,))[1])
    return [want], lambda: [push(stacked(case.vectors))]


def by_differences(check: Callable[[Case], Check], case: Case) -> list[Tensor] | None:
    """A second opinion, where fgrad does not use the formula of torch that it is compared with."""
    if check is check_jvp:
        return stacked(case.differences(lambda params: [case.predict(params, SCALES[:1])]))
    if check is check_hessian:
        return case.expected(case.differences(lambda params: gradient(case.mean_loss(params), params)))
    return None


CHECKS = {
    name.removeprefix("check_"): check for name, check in list(globals().items()) if name.startswith("check_")
}
_NEVER_MAPPED = (check_jacrev, check_linearize, check_jvp)  # their function runs outside vmap anyway


def difference(got: list[Tensor], want: list[Tensor], rounding: float) -> str | None:
    outlines = [[(tuple(t.shape), t.dtype) for t in side] for side in (got, want)]
    if outlines[0] != outlines[1]:
        return f"{outlines[0]} instead of {outlines[1]}"
    got, want = ([t.to(torch.complex128) for t in side if t.numel()] for side in (got, want))
    size = max([1.0, *(float(t.abs().nan_to_num(0, 0, 0).max()) for t in want)])
    for mine, theirs in zip(got, want, strict=True):
        pair = torch.view_as_real(mine.resolve_conj()), torch.view_as_real(theirs.resolve_conj())
        if not torch.allclose(*pair, rtol=0, atol=rounding * size, equal_nan=True):
            return f"off by {float((mine - theirs).abs().max()):.1e} of {size:.1e}"
    return None


def verdict(check: Callable[[Case], Check], case: Case) -> tuple[str, str]:
    try:
        want, ask = check(case)
    except Skip as skip:
        return f"skipped: {skip}", ""
    tolerance, case.ran_alone = case.tolerance, False
    try:
        fault = difference(got := ask(), want, tolerance)
        if fault and (other := by_differences(check, case)) and not difference(got, other, tolerance):
            return "right by finite differences, where torch is not", ""
    except Exception as error:
        if isinstance(error, MissingKeyError) and not any(t.numel() for t in want):
            return "skipped: random", ""  # a draw of no numbers, which leaves no trace in torch
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if fault:
        return "wrong", fault
    return "right, by the loop" if case.ran_alone and check not in _NEVER_MAPPED else "right", ""


def unfit(info: Any, case: Case) -> str | None:
    """Why no two runs of the sample need agree, or why it is left out for its size."""
    if info.has_nondeterministic_output:
        return "uninitialised memory"
    if sum(t.numel() for t in case.tensors) > MAX_ENTRIES:
        return f"over {MAX_ENTRIES:,} entries"
    state = torch.get_rng_state()
    try:
        with _torch.draws_refused():
            case.call([t.clone() for t in case.tensors])
    except Exception as error:
        return "random" if messages.is_refused_draw(error) else "torch's loop fails"
    return None if torch.equal(state, torch.get_rng_state()) else "random"


def cases(info: Any, limit: int | None) -> Iterator[tuple[int, Case]]:
    """With a limit, samples spread evenly over the operator's list."""
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd))
    numbers = range(len(samples))
    if limit is not None and limit < len(samples):
        numbers = [(2 * n + 1) * len(samples) // (2 * limit) for n in range(limit)]
    for number in numbers:
        yield number, Case(info, samples[number], number + len(info.name))


def sweep(names: list[str], limit: int | None, checks: list[str]) -> dict[str, Any]:
    # The import changes global settings of torch, and takes seconds.
    from torch.testing._internal import common_methods_invocations as table

    # Random operators are wrapped to reseed torch, which would hide their draws.
    table.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)
    counts: dict[str, collections.Counter[str]] = {name: collections.Counter() for name in checks}
    compared, looped, wrong = set(), set(), []
    for info in table.op_db:
        if (names and info.name not in names) or torch.float64 not in info.supported_dtypes("cpu"):
            continue
        for number, case in cases(info, limit):
            reason = unfit(info, case)
            for name in checks:
                outcome, detail = (f"skipped: {reason}", "") if reason else verdict(CHECKS[name], case)
                counts[name][outcome] += 1
                if not outcome.startswith("skipped"):
                    compared.add(info.full_name)
                if outcome == "right, by the loop":
                    looped.add(info.full_name)
                if outcome == "wrong":
                    wrong.append(f"{info.full_name}, sample {number}, {name}: {detail}")
                    print(wrong[-1], file=sys.stderr, flush=True)
    return {
        "operators": len(compared),
        "counts": counts,
        "looped": " ".join(sorted(looped)),
        "wrong": len(wrong),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("operators", nargs="*", help="names in torch's table; by default all")
    parser.add_argument("--samples", type=int, help="at most so many for each operator")
    parser.add_argument("--checks", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    found = sweep(options.operators, options.samples, options.checks)
    print(json.dumps(found, indent=2))
    sys.exit(bool(found["wrong"]))


if __name__ == "__main__":
    main()
