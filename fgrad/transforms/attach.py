"""Giving tensors a derivative of one's own, in a form that every transform accepts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fgrad import _torch
from fgrad._batching import MapWatcher
from fgrad._batching.batch import Batch
from fgrad._batching.driver import map_over, vectorized
from fgrad._core.plan import EMPTY
from fgrad._core.trees import zeros_maker
from fgrad._core.watcher import Outcome, is_differentiated
from fgrad.transforms.linear import transpose

Tensors = Sequence[Tensor]
# (saved tensors, vectors at one end) -> vectors at the other end, with None for zero
Linear = Callable[[Tensors, Tensors], Sequence[Tensor | None]]


@dataclass(frozen=True)
class _Rule:
    backward: Linear
    forward: Linear
    inputs: int
    outputs: int
    # For each saved tensor, which output it is, if any. Second derivatives flow through those.
    saved_outputs: Sequence[int | None]
    needs_one_pass: bool
    wants_zeros: bool


def attach(
    inputs: Tensors,
    outputs: Tensors,
    saved: Tensors,
    backward: Linear | None = None,
    forward: Linear | None = None,
    *,
    needs_one_pass: bool = False,
    wants_zeros: bool = True,
) -> Tensors:
    """The outputs, now also depending on the inputs by these rules. Each defaults to the other's transpose.

    With `needs_one_pass`, `backward` keeps state between calls, and so cannot be run group by group.
    Without `wants_zeros`, it gets None for an output that nothing used.
    """
    backward = backward or functools.partial(_transposed, forward, list(map(zeros_maker, inputs)))
    forward = forward or functools.partial(_transposed, backward, list(map(zeros_maker, outputs)))
    positions = {id(output): index for index, output in enumerate(outputs)}
    saved_outputs = [positions.get(id(tensor)) for tensor in saved]
    rule = _Rule(backward, forward, len(inputs), len(outputs), saved_outputs, needs_one_pass, wants_zeros)
    with _torch.functions_unwatched():
        results: Tensors = _Attach.apply(rule, *inputs, *outputs, *saved)
    return results


def _refuse_closure(saved: Tensors, vectors: Tensors) -> Tensors:
    raise RuntimeError(
        "A function with a custom derivative closes over a tensor that is differentiated twice. "
        "Pass that tensor as an argument."
    )


def _transposed(linear: Any, zeros: Sequence[Any], saved: Tensors, vectors: Tensors) -> Tensors:
    return transpose(lambda given: linear(saved, given), [make() for make in zeros], vectors)


class _Attach(torch.autograd.Function):
    """Takes a rule, then the inputs, the outputs and the saved tensors. Gives the outputs."""

    @staticmethod
    def forward(rule: _Rule, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.detach() for output in tensors[rule.inputs : rule.inputs + rule.outputs])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.rule = rule = inputs[0]
        pairs = zip(inputs[1 + rule.inputs + rule.outputs :], rule.saved_outputs, strict=True)
        saved = [tensor if index is None else output[index] for tensor, index in pairs]
        ctx.set_materialize_grads(rule.wants_zeros or _torch.forward_mode_is_active())
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rule = ctx.rule
        if all(g is None for g in grads):
            return (None,) * len(ctx.needs_input_grad)
        found = rule.backward(ctx.saved_tensors, grads)
        # The outputs' own graph leads to what their function closed over, with the inputs held constant.
        reaches_closure = any(ctx.needs_input_grad[1 + rule.inputs : 1 + rule.inputs + rule.outputs])
        if reaches_closure and (varying := list(filter(is_differentiated, ctx.saved_tensors))):
            grads = tuple(attach(varying, grads, [], _refuse_closure, _refuse_closure))
        return None, *found, *grads, *[None] * len(rule.saved_outputs)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        rule = ctx.rule
        # torch switches forward mode off here, which would make derivatives of higher order zero.
        with _torch.forward_mode(True), _torch.functions_watched():
            saved = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            found = rule.forward(saved, tangents[: rule.inputs])
            own = tangents[rule.inputs : rule.inputs + rule.outputs]
            return tuple(mine if t is None else t + mine for t, mine in zip(found, own, strict=True))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], rule: _Rule, *tensors: Tensor) -> tuple[Any, Any]:
        count = rule.inputs + rule.outputs
        pairs = zip(in_dims[1 + count :], rule.saved_outputs, strict=True)
        axes = [axis if index is None else 0 for axis, index in pairs]
        spread = [
            tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors[:count], in_dims[1:], strict=False)
        ]
        mapped = dataclasses.replace(
            rule,
            backward=functools.partial(_mapped, rule.backward, axes, rule.needs_one_pass),
            forward=functools.partial(_mapped, rule.forward, axes, False),
        )
        return _Attach.apply(mapped, *spread, *tensors[count:]), (0,) * rule.outputs


def _mapped(
    linear: Linear, axes: list[int | None], needs_one_pass: bool, saved: Tensors, vectors: Tensors
) -> Any:
    batch = Batch((list(saved), list(vectors)), (axes, 0))
    if not needs_one_pass:
        return map_over(linear, batch)[0]
    result, _ = vectorized(lambda _, args, __: linear(*args), batch, range(batch.size), EMPTY, (), MapWatcher)
    if isinstance(result, Outcome):
        raise RuntimeError(
            "A module's backward hook branches on values or writes in place, which cannot be mapped. "
            "Use torch.where in it, or a hook on the tensor."
        )
    return result
