"""The calls of a union that are changed: uses of parameters are recorded, and sums stay within each graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fgrad import _torch
from fgrad._core.interceptor import Interceptor
from fgrad._factors import terms
from fgrad._factors.terms import Dense, Outer, Term
from fgrad._torch.calls import (
    TO_NUMPY,
    Args,
    Func,
    Kwargs,
    operands,
    registers,
    registers_each,
    setter,
    spellings,
)
from fgrad.errors import relays, users_line
from fgrad.per_example.union import sizes
from fgrad.per_example.union.owners import Owners, Rows
from fgrad.transforms.reverse import Reverse

# Called as `rule(cutter, *args, **kwargs)`. `NotImplemented` leaves the call as it is.
RULES: dict[Func, Func] = {}
_UNSEEN_BY_KERNELS = frozenset(
    [*TO_NUMPY, setter("data"), *spellings("tolist", "stride", "is_same_size", "untyped_storage", "__repr__")]
)
_ARITHMETIC = frozenset(
    spellings(
        *(name + end for name in ("add", "sub", "mul", "div", "pow", "clamp") for end in ("", "_")),
        *("maximum", "minimum", "true_divide", "__rsub__", "__rdiv__", "__pow__", "__rpow__"),
    )
)


class Segments:
    """Rows, grouped by their examples."""

    def __init__(self, owners: Tensor, size: int) -> None:
        self._owners, self._size = owners.clamp(min=0), size
        self._order = self._owners.argsort(stable=True)
        self._is_sorted = bool((self._owners.diff() >= 0).all())
        self._counts = torch.bincount(self._owners, minlength=size)
        self._longest = int(self._counts.max())

    def sum(self, rows: Tensor) -> Tensor:
        """(N, ...) -> (B, ...)"""
        return rows.new_zeros(self._size, *rows.shape[1:]).index_add(0, self._owners, rows)

    def padded(self, rows: Tensor) -> Tensor:
        """(N, ...) -> (B, T, ...), with zeros after each example's own."""
        padded = rows.new_zeros(self._size, self._longest, *rows.shape[1:])
        is_real = torch.arange(self._longest, device=rows.device) < self._counts[:, None]
        return padded.index_put_((is_real,), self._sorted(rows))

    def outer(self, left: Tensor, right: Tensor) -> Term:
        """The sum of each example's outer products, from (N, ..., O) and (N, ..., I)."""
        shape, each = (left.shape[-1], right.shape[-1]), left.shape[1:-1].numel()
        if self._longest * each * sum(shape) < shape[0] * shape[1]:
            return Outer(shape, *(self.padded(rows).flatten(1, -2) for rows in (left, right)))
        counts = (self._counts * each).tolist()
        parts = (self._sorted(rows).flatten(0, -2).split(counts) for rows in (left, right))
        values = left.new_empty(self._size, *shape)
        for a, b, out in zip(*parts, values, strict=True):
            torch.mm(a.T, b, out=out)
        return Dense.of(values)

    def _sorted(self, rows: Tensor) -> Tensor:
        return rows if self._is_sorted else rows[self._order]


class Record(NamedTuple):
    """Each `make(segments, the edge's gradient with its rows first)` is a term of that tensor's gradient."""

    edge: GradientEdge
    axis: int
    rows: Rows
    makers: list[tuple[Tensor, Callable[[Segments, Tensor], Term]]]


class Cutter(Interceptor):
    """Rules use detached parameters. So a gradient that reaches one shows a use that has no rule."""

    keeps_tensors = True

    def __init__(self, owners: Owners, scope: Reverse) -> None:
        self.owners, self.scope = owners, scope
        self.records: list[Record] = []
        # A sum over all rows is one number for each graph. From the first on, vmap keeps those apart.
        self.level: _torch.VmapLevel | None = None
        self.levels = contextlib.ExitStack()
        self.inputs: list[tuple[Tensor, int]] = []  # with their versions

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in sizes.READS:
            is_mapped = self.level and args and self.level.holds(args[0])
            return func(*args, **kwargs) if is_mapped else sizes.read(self.owners, func, args, kwargs)
        self.owners.is_watched = True
        try:
            if sizes.are_in(args, kwargs):
                return sizes.call(self.owners, self._call, func, args, kwargs)
            return self._call(func, args, kwargs)
        finally:
            self.owners.is_watched = False

    @relays
    def _call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in _UNSEEN_BY_KERNELS and any(map(self.owners.of, args)):
            self.owners.fail(f"it reads a graph's value in Python at {users_line()}")
        if func is torch.autograd.grad:
            self.owners.fail("the loss calls autograd.grad")
        result = self._by_rule(func, args, kwargs) if func in RULES else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result

    def _by_rule(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if self.level is None:
            return RULES[func](self, *args, **kwargs)
        tensors = operands(args, kwargs)
        if not any(map(self.level.holds, tensors)):
            with self.level.suspended():
                return RULES[func](self, *args, **kwargs)
        if func not in _ARITHMETIC or any(t.ndim for t in tensors) or not any(map(self.is_shared, tensors)):
            return NotImplemented
        given = [self.level.unwrap(x) if isinstance(x, Tensor) and self.level.holds(x) else x for x in args]
        with self.level.suspended():  # such as a penalty that is added to the loss
            result = RULES[func](self, *given, **kwargs)
        return result if result is NotImplemented else self.level.wrap(result)

    def mapped(self, values: Tensor) -> Tensor:
        """What the code sees of (B, ...) values, one for each graph."""
        self.level = self.level or self.levels.enter_context(_torch.VmapLevel(self.owners.size))
        return self.level.wrap(values)

    def stacked(self, tensor: Tensor) -> Tensor:
        """A result of the code, with the graphs on the first axis."""
        if self.level and self.level.holds(tensor):
            return self.level.unwrap(tensor)
        return tensor if self.owners.of(tensor) else tensor.expand(self.owners.size, *tensor.shape)

    def is_shared(self, value: Any) -> bool:
        """Whether it is a parameter, or is computed from parameters alone."""
        is_tracked = isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
        return is_tracked and self.owners.of(value) is None

    def record(self, output: Tensor, axis: int, rows: Rows, *makers: tuple[Any, Any]) -> Tensor:
        """The output, as one that has a gradient."""
        if not output.requires_grad:
            output = self.scope.track(output).clone()
        assert output.grad_fn is not None
        wanted = [(tensor, make) for tensor, make in makers if self.is_shared(tensor)]
        self.records.append(Record(GradientEdge(output.grad_fn, output.output_nr), axis, rows, wanted))
        return output

    def keep(self, input: Tensor) -> Tensor:
        self.inputs.append((input, _torch.version(input)))
        return input.detach()

    @contextlib.contextmanager
    def unfollowed(self) -> Iterator[None]:
        self.owners.is_paused = True
        try:
            with _torch.functions_unwatched():
                yield
        finally:
            self.owners.is_paused = False


# ---------------------------------------------------------------- parameters


def _project(cutter: Cutter, x: Tensor, weight: Tensor, bias: Tensor | None, is_on_right: bool) -> Any:
    found = cutter.owners.of(x)
    if not found or found[0] != 0 or x.ndim < 2 or weight.ndim != 2 or (bias is not None and bias.ndim != 1):
        return NotImplemented
    if any(map(cutter.owners.of, (weight, bias))) or not any(map(cutter.is_shared, (weight, bias))):
        return NotImplemented
    matrix, inputs = weight.detach(), cutter.keep(x)
    shape = (*x.shape[:-1], matrix.shape[is_on_right])

    def weight_term(segments: Segments, g: Tensor) -> Term:
        factors = g.reshape(shape), inputs
        return segments.outer(*(factors[::-1] if is_on_right else factors))

    def bias_term(segments: Segments, g: Tensor) -> Term:
        return Dense.of(segments.sum(g if x.ndim == 2 else g.reshape(shape).flatten(1, -2).sum(1)))

    # The kernel's own result is recorded: an in-place write to a view would bypass the view's edge.
    shift = None if bias is None else bias.detach()
    output = F.linear(x.flatten(0, -2), matrix.T if is_on_right else matrix, shift)
    output = cutter.record(output, 0, found[1], (weight, weight_term), (bias, bias_term))
    return output if x.ndim == 2 else output.view(shape)


@registers(RULES, F.linear)
def _linear(cutter: Cutter, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _project(cutter, input, weight, bias, is_on_right=False)


@registers(RULES, *spellings("matmul", "__matmul__", "mm"))
def _matmul(cutter: Cutter, input: Tensor, other: Tensor) -> Any:
    if other.ndim != 1 or not cutter.is_shared(other):
        return _project(cutter, input, other, None, is_on_right=True)
    column = _project(cutter, input, other[:, None], None, is_on_right=True)
    return column if column is NotImplemented else column.squeeze(-1)


@registers(RULES, F.embedding)
def _embedding(cutter: Cutter, input: Tensor, weight: Tensor, **options: Any) -> Any:
    found = cutter.owners.of(input)
    is_plain = options["max_norm"] is None and not options["scale_grad_by_freq"]
    if not (found and found[0] == 0 and is_plain and cutter.is_shared(weight)):
        return NotImplemented
    ids, padding = cutter.keep(input).long(), options["padding_idx"]

    def term(segments: Segments, g: Tensor) -> Term:
        if padding is not None:
            g = g.masked_fill((ids == padding % len(weight))[..., None], 0)
        return terms.Rows(
            tuple(weight.shape), segments.padded(ids).flatten(1), segments.padded(g).flatten(1, -2)
        )

    return cutter.record(F.embedding(input, weight.detach()), *found, (weight, term))


@registers_each(RULES, *_ARITHMETIC)
def _broadcast(func: Func, cutter: Cutter, *args: Any, **kwargs: Any) -> Any:
    """A parameter that all rows share gets a copy for each row."""
    if len(args) != 2 or cutter.is_shared(args[0]) == cutter.is_shared(args[1]):
        return NotImplemented
    side = int(cutter.is_shared(args[1]))
    shared, other = args[side], args[1 - side]
    if not (found := cutter.owners.of(other)):
        return NotImplemented
    ndim = max(shared.ndim, other.ndim)
    axis, shape = found[0] + ndim - other.ndim, [1] * (ndim - shared.ndim) + list(shared.shape)
    if shape[axis] != 1:
        return NotImplemented
    shape[axis] = len(found[1])

    def term(segments: Segments, g: Tensor) -> Term:
        return Dense.of(segments.sum(g).reshape(-1, *shared.shape))

    value = shared.detach() if shared.ndim else shared.detach().to(torch.result_type(shared, other))
    copies = cutter.record(cutter.scope.track(value).expand(shape), axis, found[1], (shared, term))
    return func(other, copies, **kwargs) if side else func(copies, other, **kwargs)


def _combined(cutter: Cutter, func: Func, x: Tensor, parameter: Tensor) -> Any:
    result = _broadcast(func, cutter, x, parameter)
    return func(x, parameter) if result is NotImplemented else result


def _affine(cutter: Cutter, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Any:
    x = x if weight is None else _combined(cutter, torch.mul, x, weight)
    return x if bias is None else _combined(cutter, torch.add, x, bias)


@registers(RULES, F.layer_norm)
def _layer_norm(cutter: Cutter, input: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    return _affine(cutter, F.layer_norm(input, shape, eps=eps), weight, bias)


@registers(RULES, F.batch_norm)
def _batch_norm(
    cutter: Cutter, input: Tensor, *statistics: Any, weight: Any, bias: Any, **options: Any
) -> Any:
    if options["training"] and cutter.owners.of(input):
        cutter.owners.fail("a batch norm layer uses the statistics of all graphs together")
    if input.ndim != 2:
        return NotImplemented
    return _affine(cutter, F.batch_norm(input, *statistics, **options), weight, bias)


# ---------------------------------------------------------------- sizes


@registers_each(RULES, *spellings("expand_as", "view_as", "reshape_as"))
def _shaped_as(func: Func, cutter: Cutter, input: Tensor, other: Tensor) -> Any:
    result = func(input, other)
    if (label := cutter.owners.of(other)) and not cutter.owners.of(result):
        cutter.owners.label(result, *label)
    return result


@registers(RULES, torch.broadcast_tensors)
def _broadcast_all(cutter: Cutter, *tensors: Tensor) -> Any:
    results = torch.broadcast_tensors(*tensors)
    like = next(filter(cutter.owners.of, results), results[0])
    return tuple(_shaped_as(Tensor.expand_as, cutter, result, like) for result in results)


@registers(RULES, Tensor.max)
def _last_graph(cutter: Cutter, input: Tensor, *dims: Any, **options: Any) -> Any:
    """The library counts the graphs by `batch.max() + 1`."""
    if dims or options or not (cutter.owners.is_position(input) and sizes.is_audited()):
        return NotImplemented
    with cutter.unfollowed():
        label = cutter.owners.of(input)
        is_batch = label and cutter.owners.counts(label.rows).all() and torch.equal(input, label.rows.owners)
        return input.max() if is_batch else NotImplemented


# ---------------------------------------------------------------- sums


def _per_example(cutter: Cutter, values: Tensor, dims: list[int], keepdim: bool, is_mean: bool) -> Tensor:
    """Over `dims`, which include that of the rows. The examples take its place, or else come first."""
    owners, found = cutter.owners, cutter.owners.of(values)
    assert found is not None
    axis, rows = found
    with cutter.unfollowed():
        counts = owners.counts(rows)
        if (is_mean and not counts.all()) or owners.is_position(values):
            owners.fail(f"not every graph has rows of its own in the sum at {users_line()}")
        others = [dim for dim in dims if dim != axis]
        values = values if values.is_floating_point() else values.long()
        partial = (values.mean if is_mean else values.sum)(others, keepdim=True) if others else values
        partial = partial.movedim(axis, 0)
        result = partial.new_zeros(owners.size, *partial.shape[1:]).index_add(0, rows.owners, partial)
        if is_mean:
            result = result / counts.reshape(-1, *[1] * (result.ndim - 1))
        kept = [size for dim, size in enumerate(values.shape) if dim not in dims]
        result = result.movedim(0, axis) if keepdim else result.reshape(owners.size, *kept)
    owners.label(result, axis if keepdim else 0, owners.each)
    return result


@registers_each(RULES, *spellings("sum", "mean"))
def _reduce(
    func: Func, cutter: Cutter, input: Tensor, dim: Any = None, keepdim: bool = False, **more: Any
) -> Any:
    if more.keys() - {"dtype"} or not (found := cutter.owners.of(input)):
        return NotImplemented
    dims = [d % input.ndim for d in ([dim] if isinstance(dim, int) else dim or range(input.ndim))]
    if found[0] not in dims:
        return NotImplemented
    values = input.to(more.get("dtype") or input.dtype)
    result = _per_example(cutter, values, dims, keepdim, is_mean=func.__name__ == "mean")
    return result if result.ndim > 1 or keepdim else cutter.mapped(result)


@registers_each(
    RULES,
    F.cross_entropy,
    F.nll_loss,
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
)
def _loss(func: Func, cutter: Cutter, input: Tensor, target: Tensor, **options: Any) -> Any:
    reduction, weight = options["reduction"], options.get("weight")
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    has_odd_mean = weight is not None and func in (F.mse_loss, F.l1_loss, F.huber_loss)
    if reduction not in ("mean", "sum") or is_legacy or has_odd_mean or not cutter.owners.of(input):
        return NotImplemented
    losses = func(input, target, **options | {"reduction": "none"})
    dims = list(range(losses.ndim))
    if reduction == "sum" or "ignore_index" not in options or target.is_floating_point():
        return cutter.mapped(_per_example(cutter, losses, dims, False, reduction == "mean"))
    is_counted = target != options["ignore_index"]
    shares = is_counted if weight is None else weight[target * is_counted] * is_counted
    total, divisor = (_per_example(cutter, part, dims, False, False) for part in (losses, shares))
    return cutter.mapped(total / divisor)
