"""A jitted function inside transforms and under autograd: each rule runs a compiled transform of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fgrad import _torch
from fgrad._batching import MapWatcher
from fgrad._batching.batch import Batch
from fgrad._batching.driver import map_over
from fgrad._core.output import Held, muted
from fgrad._core.trees import Layout, has_gradient, map_tensor_leaves, tensor_leaves
from fgrad._core.watcher import Watcher, running
from fgrad._staging.closures import stop_tracing
from fgrad._staging.jit import Cache, Entry
from fgrad._staging.nested import Call, Declined, Function, Programs, Step, versions
from fgrad._staging.recording import Trace, Uncompiled
from fgrad._staging.signature import Signature, descriptions
from fgrad._staging.splitting import Backward, cotangent, split
from fgrad._staging.tracing import tracers
from fgrad._torch import dispatch, graph
from fgrad._torch.calls import requires_grad
from fgrad._torch.devices import under_autocast, without_autocast
from fgrad.errors import ChangedError
from fgrad.transforms.linear import pull_back, push_forward
from fgrad.transforms.reverse import Reverse, record
from fgrad.tree.core import Tree

Places = tuple[int, ...]


def may_compile() -> bool:
    """Not where anything but `grad`, `vmap` and `jvp` is looking at the function's calls."""
    watchers = running.watchers
    for watcher in watchers:
        is_plain = type(watcher) is Watcher or (type(watcher) is MapWatcher and not watcher.unwritten)
        if not is_plain or (watcher.keys is not None and watcher.keys.key is not None):
            return False
    if _torch.forward_mode_is_active() and not (
        torch.is_grad_enabled() and any(watcher.is_forward for watcher in watchers)
    ):
        return False
    return (
        (bool(watchers) or _torch.current_level() is None)  # or it is one of torch's own transforms
        and not (dispatch.count_modes() or running.example_notes or running.function)
        and not _torch.saves_through_hooks()
        and all(isinstance(mode, _torch.DefaultDevice) or mode in watchers for mode in _torch.mode_stack())
    )


def call_nested(
    cache: Cache, f: Callable[..., Any], arguments: Tree, found: tuple[Signature, Entry] | None = None
) -> Tree:
    """Where it `may_compile`. Raises `Declined` if the function must run as it is."""
    is_first_order = not any(watcher.plan.unfused for watcher in running.watchers)
    is_plain = not running.is_in_reverse
    with _unwatched(), Held() as lines:
        try:
            with _torch.Suspension(1):
                signature, entry = found or cache.find(arguments)
        except TypeError:  # an argument that cannot be hashed
            raise Declined from None
        if (programs := entry.nested) is None:
            programs = entry.nested = Programs()
            cache.count(descriptions(arguments), None)
        while True:
            call = Call(f, arguments, signature, programs)
            try:
                return _Node(call, (), is_first_order, is_plain).run(call.tensors)
            except Declined:
                lines.clear()
                if programs.reader is call.reader:
                    raise


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """The tracer guards the function itself, and the transforms further out need only see the results."""
    if not running.watchers and not running.is_in_reverse:
        yield
        return
    before = running.watchers, running.is_in_reverse, running.outermost
    modes = [mode for mode in _torch.mode_stack() if not isinstance(mode, Watcher)]
    try:
        running.watchers, running.is_in_reverse = [], False
        with _torch.Modes(modes), _torch.DrawsAsUsual():
            yield
    finally:
        running.watchers, running.is_in_reverse, running.outermost = before


# ---------------------------------------------------------------- transforms of a function of tensors


@dataclass(frozen=True)
class _Mapped:
    axes: tuple[int | None, ...]

    def __call__(self, function: Function, tensors: Sequence[Tensor]) -> Tree:
        result, loop_reason = map_over(lambda *given: function(given), Batch(tuple(tensors), self.axes))
        if loop_reason:
            stop_tracing(f"under vmap {loop_reason}")
        return map_tensor_leaves(lambda t: t.clone() if 0 in t.stride() else t, result)


@dataclass(frozen=True)
class _Pushed:
    """Takes the tangents of the `varied` tensors too, and gives those of the floating outputs."""

    varied: Places

    def __call__(self, function: Function, tensors: Sequence[Tensor]) -> Tree:
        count = len(tensors) - len(self.varied)
        flat, marked, others = _marked(function, tensors[:count], self.varied)
        with muted():
            return push_forward(lambda given: (flat(given), None), marked, others, tensors[count:])[2]


@dataclass(frozen=True)
class _Pulled:
    """Takes the cotangents of the `used` outputs too, and gives those of the `varied` tensors."""

    varied: Places
    used: Places

    def __call__(self, function: Function, tensors: Sequence[Tensor]) -> Tree:
        count = len(tensors) - len(self.used)
        flat, marked, others = _marked(function, tensors[:count], self.varied)
        with muted():
            pull = pull_back(
                lambda given: (_at(tensor_leaves(flat(given)), self.used), None), marked, others
            )[2]
        return pull(tensors[count:])


class _Outline(NamedTuple):
    """Of a function's result, and its dependence on the function's tensors."""

    layout: Layout
    differentiable: Places  # outputs
    used: Places  # of those, the ones whose cotangents the backward graph takes
    reached: Places  # tensors on which any output depends
    found: Places  # of those, the ones whose gradients the backward graph gives
    has_backward_code: bool  # hooks and Functions, which read their state only in backward


@dataclass(frozen=True)
class _Joint:
    """Gives the outputs, then gradients, for `split`. None for `used` means all outputs."""

    varied: Places
    used: Places | None
    is_plain: bool  # the user holds autograd's graph, and so may start and stop at any output
    outlines: list[_Outline] = field(default_factory=list, compare=False)

    def __call__(self, function: Function, tensors: Sequence[Tensor]) -> Tree:
        flat, marked, others = _marked(function, tensors, self.varied)
        output, _, grads = record(lambda given: (flat(given), None), marked, others, self._gradients)
        return tensor_leaves(output) + grads

    def _gradients(self, scope: Reverse, leaves: list[Tensor], output: Tree) -> list[Tensor]:
        with _torch.functions_unwatched():
            outputs = tensor_leaves(output)
            differentiable = _where(t.requires_grad for t in outputs)
            edges = [torch.autograd.graph.get_gradient_edge(t) for t in _at(outputs, differentiable)]
            histories = [
                {edge.node, *graph.nodes([outputs[n]])} for n, edge in zip(differentiable, edges, strict=True)
            ]
            ends = [torch.autograd.graph.get_gradient_edge(leaf).node for leaf in leaves]
        reaches = {_where(end in history for end in ends) for history in histories}
        is_chained = sum(edge.node in history for edge in edges for history in histories) > len(edges)
        if self.is_plain and (len(reaches) > 1 or is_chained):
            stop_tracing(
                "autograd could not tell its results apart: one is computed from another, or they depend on "
                "different tensors. Detach those that need no gradient"
            )
        used = tuple(n for n in differentiable if self.used is None or n in self.used)
        grads: Sequence[Tensor | None] = ()
        if used:
            cotangents = [cotangent(outputs[n].detach()) for n in used]
            with without_autocast():
                grads = torch.autograd.grad(_at(outputs, used), leaves, cotangents, allow_unused=True)
        if any(g is not None and g.layout is not torch.strided for g in grads):
            stop_tracing("it has a sparse gradient")
        reached = tuple(_at(self.varied, sorted(set().union(*reaches))))
        found = tuple(_at(self.varied, _where(g is not None for g in grads)))
        has_code = any(not getattr(c, "closes_over_nothing", False) for c in tracers()[0].backward_code)
        self.outlines.append(_Outline(Layout(output), differentiable, used, reached, found, has_code))
        return [g for g in grads if g is not None]

    def finish(self, joint: Trace) -> tuple[Trace, tuple[_Outline, Backward]] | Uncompiled:
        outline = self.outlines.pop()
        parts = split(joint, len(outline.layout))
        return parts if isinstance(parts, Uncompiled) else (parts[0], (outline, parts[1]))


def _marked(
    function: Function, tensors: Sequence[Tensor], places: Places
) -> tuple[Function, list[Tensor], list[Tensor]]:
    """The same function of the tensors at these places followed by the others, and those two lists."""
    order = [*places, *sorted(set(range(len(tensors))) - set(places))]
    back = sorted(range(len(order)), key=order.__getitem__)
    return lambda given: function(_at(given, back)), _at(tensors, places), _at(tensors, order[len(places) :])


def _at(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [items[place] for place in places]


def _where(flags: Iterable[object]) -> Places:
    return tuple(place for place, flag in enumerate(flags) if flag)


# ---------------------------------------------------------------- the rules


@dataclass(eq=False)
class _Node:
    """The function under some steps, applied to tensors that transforms further out may follow.

    With `is_first_order`, its derivative is not expected to be mapped or differentiated.
    """

    call: Call
    steps: tuple[Step, ...]
    is_first_order: bool = True
    is_plain: bool = False
    layout: Layout | None = None  # of the result, once it has run

    def then(self, step: Step) -> _Node:
        return _Node(self.call, (*self.steps, step), self.is_first_order, self.is_plain)

    def run(self, tensors: Sequence[Tensor]) -> Tree:
        if _torch.current_level() is None and not any(map(_torch.is_wrapped, tensors)):
            varied = _where(t.requires_grad for t in tensors) if torch.is_grad_enabled() else ()
            if not varied:
                return self.call.run(self.steps, tensors).result
            if self.is_first_order and not _torch.forward_mode_is_active():
                return self._with_residuals(tensors, varied)
        if torch.is_grad_enabled() and not self.steps and any(map(requires_grad, tensors)):
            tensors = [tensor.clone() for tensor in tensors]  # backward needs them, also after `h += f(h)`
        if torch.is_grad_enabled():
            self.call.keep_variables()
        outputs = _Transformed.apply(self, *tensors)
        assert self.layout is not None
        return self.layout.filled(outputs)

    def _with_residuals(self, tensors: Sequence[Tensor], varied: Places) -> Tree:
        """Its backward graph is for the outputs that were used last time."""
        joint = _Joint(varied, self.call.programs.predictions.get(self.steps), self.is_plain)
        (residuals, outputs), inputs, (outline, backward) = self.call.run(
            (*self.steps, joint), tensors, joint.finish
        )
        if outline.reached:
            self.call.keep_variables()
            state = _State(self, tensors, versions(tensors), outline, backward)
            results = _at(outputs, outline.differentiable), backward.needed(inputs) + residuals
            attached = _WithResiduals.apply(state, results, *_at(tensors, outline.reached))
            for place, output in zip(outline.differentiable, attached, strict=True):
                outputs[place] = output
        return outline.layout.filled(outputs)

    def pull_back(
        self, tensors: Sequence[Tensor], varied: Places, cotangents: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        """By running the function again, which serves for any use of the gradients."""
        if not (cotangents and varied):
            return {}
        call, given = self.call, [*tensors, *cotangents.values()]
        node = _Node(call, (*self.steps, _Pulled(varied, tuple(cotangents))))
        is_free = may_compile() and not any(map(_torch.is_batched_by_autograd, given))
        with without_autocast(), under_autocast(call.autocast):
            with _unwatched():
                call.go_back()
                with contextlib.suppress(Declined):
                    if is_free:
                        return dict(zip(varied, node.run(given), strict=True))
            return dict(zip(varied, call.run_uncompiled(node.steps, given), strict=True))


@dataclass(eq=False)
class _State:
    node: _Node
    tensors: Sequence[Tensor]
    versions: list[int]
    outline: _Outline
    backward: Backward


class _WithResiduals(torch.autograd.Function):
    """Plain autograd's node for a forward graph that has run. Takes the tensors on which it depends."""

    @staticmethod
    def forward(ctx: Any, state: _State, results: Any, *reached: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results[1])
        return tuple(output.detach() for output in results[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        state: _State | None = ctx.state
        if state is None:
            raise RuntimeError(
                "This is a second backward pass through a jitted function. Give the first retain_graph=True."
            )
        node, outline = state.node, state.outline
        cotangents = {n: g for n, g in zip(outline.differentiable, grads, strict=True) if g is not None}
        used, saved = tuple(cotangents), None
        if used == outline.used and not torch.is_grad_enabled() and _are_ordinary(cotangents.values()):
            with contextlib.suppress(RuntimeError):  # freed or overwritten, which the other way checks too
                saved = ctx.saved_tensors
        if saved is not None:
            with _unwatched():
                if outline.has_backward_code:
                    node.call.go_back()
                found = dict(
                    zip(outline.found, state.backward(saved, list(cotangents.values())), strict=True)
                )
        else:
            if used and used != outline.used:
                node.call.programs.predictions[node.steps] = used
            if versions(state.tensors) != state.versions:
                raise ChangedError(
                    "A tensor was changed in place between the call of a jitted function and its backward "
                    "pass. Change a clone, or change it afterwards."
                )
            found = node.pull_back(state.tensors, outline.reached, cotangents)
        if used == outline.differentiable and not graph.is_retained():
            ctx.state = None
        return None, None, *map(found.get, outline.reached)


def _are_ordinary(cotangents: Iterable[Tensor]) -> bool:
    is_observed = _torch.current_level() is not None or _torch.sees_every_operation()
    return not is_observed and all(
        type(g) is Tensor
        and dispatch.is_strided(g)
        and not (_torch.is_wrapped(g) or _torch.is_batched_by_autograd(g))
        for g in cotangents
    )


class _Transformed(torch.autograd.Function):
    """Takes a node and its tensors. torch calls one rule for each transform that is on, innermost first."""

    @staticmethod
    def forward(node: _Node, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = node.call.run(node.steps, tensors).result
        node.layout = Layout(result)
        # An output that shares memory would hide writes from autograd.
        taken = set(map(_torch.storage_key, tensors))
        outputs = []
        for output in tensor_leaves(result):
            outputs.append(output.clone() if _torch.storage_key(output) in taken else output.detach())
            taken.add(_torch.storage_key(output))
        return tuple(outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        ctx.node, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        cotangents = {n: g for n, g in enumerate(grads) if has_gradient(g)}
        found = ctx.node.pull_back(tensors, _where(ctx.needs_input_grad[1:]), cotangents)
        return None, *map(found.get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        varied = _where(tangent is not None for tangent in tangents)
        # torch switches forward mode off here, which would make derivatives of higher order zero.
        with _torch.forward_mode(True):
            primals = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            pushed = iter(ctx.node.then(_Pushed(varied)).run([*primals, *_at(tangents, varied)]))
        return tuple(next(pushed) if is_floating else None for is_floating in ctx.node.layout.is_floating)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], node: _Node, *tensors: Tensor) -> tuple[Any, Any]:
        result = node.then(_Mapped(tuple(in_dims[1:]))).run(tensors)
        node.layout, outputs = Layout(result), tuple(tensor_leaves(result))
        return outputs, (0,) * len(outputs)
