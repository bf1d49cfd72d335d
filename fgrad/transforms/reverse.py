"""One level of reverse-mode differentiation, which nests inside any other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.driver import copies, until_done
from fgrad._core.plan import EMPTY, UNFUSED, Plan
from fgrad._core.trees import map_tensor_leaves, tensor_leaves
from fgrad._core.watcher import (
    Outcome,
    Restart,
    Watcher,
    backward_in_this_thread,
    running,
    tangents_are_stopped,
)
from fgrad._kernels.draws import Keys
from fgrad._objects.parts import reachable_tensors
from fgrad._torch import graph
from fgrad._torch.calls import requires_grad
from fgrad._torch.devices import without_autocast
from fgrad.transforms.observing import unobserved
from fgrad.tree.core import Tree

T = TypeVar("T")
_RETIRED = "fgrad_retired"
_NEAR = 1000  # objects that a hook can reach


class Reverse(contextlib.ExitStack):
    """Plain autograd when outermost, which is faster and accepts more; else a level of `torch.func`."""

    def __enter__(self) -> Self:
        self._outer_records = torch.is_grad_enabled()
        self._leaves: list[Tensor] = []
        self._level: int | None = None
        self._is_enclosed = running.is_in_reverse or _torch.has_grad_level()
        self.callback(setattr, running, "is_in_reverse", running.is_in_reverse)
        running.is_in_reverse = True
        # True once it is certain that the results will be differentiated again.
        self.keeps_graph = _torch.forward_mode_is_active()
        if self.keeps_graph and tangents_are_stopped():
            self.enter_context(_torch.forward_mode(False))
        if torch.is_inference_mode_enabled():
            self.enter_context(torch.inference_mode(False))
        if _torch.saves_through_hooks():  # else this backward would rerun the enclosing checkpoint
            self.enter_context(_torch.outside_checkpoints())
        if self.keeps_graph or _torch.current_level() is not None:
            self._level = self.enter_context(_torch.grad_level())
        self.enter_context(torch.enable_grad())
        self.callback(self._retire_leaves)
        return self

    def _retire_leaves(self) -> None:
        """They may stay in the graph of a result, but nobody will ask for their gradient."""
        for leaf in self._leaves:
            vars(leaf)[_RETIRED] = True
        torch.clear_autocast_cache()  # it holds each leaf that it has cast, until the outermost block ends

    def track(self, tensor: Tensor) -> Tensor:
        """A stand-in for the tensor, to differentiate with respect to."""
        if tensor.is_inference():
            tensor = tensor.clone()
        is_linked = self._outer_records and requires_grad(tensor)
        self.keeps_graph |= is_linked
        with _torch.functions_unwatched():
            if self._level is not None:
                return _torch.wrap_for_grad(tensor, self._level).requires_grad_()
            if is_linked:
                return tensor.view_as(tensor)
            self._leaves.append(tensor.detach().requires_grad_())
        return self._leaves[-1]

    def inspect(self, outputs: Sequence[Tensor], watcher: Watcher) -> Restart | None:
        """Decide whether to keep the graph, and whether the function must run again to allow that."""
        self._leaves += watcher.new_leaves
        with _torch.functions_unwatched():
            if self._outer_records and not self.keeps_graph:
                self.keeps_graph = self._depends_on_others(outputs, watcher.backward_code)
            observers = watcher.plan.observers
            if self._level is None and (self.keeps_graph or watcher.plan.unfused):
                observers |= unobserved(outputs)
        if observers != watcher.plan.observers or (self.keeps_graph and watcher.used_fused_kernel):
            return Restart(Plan(unfused=True, observers=observers))
        return None

    def _depends_on_others(self, outputs: Sequence[Tensor], backward_code: Sequence[Any]) -> bool:
        """Whether the gradients will depend on something else that requires grad, such as a closure."""
        if backward_code and self._is_enclosed:
            return True
        tensors = [*outputs, *reachable_tensors(backward_code, _NEAR)] if backward_code else outputs
        if self._level is None:
            return _has_other_leaves(tensors, set(map(id, self._leaves)))
        # What the backward code reaches may be left over from a level that has ended.
        return any(
            requires_grad(self.release(t) if _torch.level_of(t) == self._level else t) for t in tensors
        )

    def gradients(
        self, outputs: Any, inputs: Sequence[Any], cotangents: Any = None, *, again: bool = False
    ) -> Sequence[Tensor | None]:
        """`again` allows a further call on the same graph."""
        return gradients(outputs, inputs, cotangents, self.keeps_graph, again)

    def release(self, tensor: Tensor) -> Tensor:
        """A result as the caller sees it."""
        if self._level is not None:
            return _torch.unwrap_for_grad(tensor, self._level)
        return tensor.detach() if tensor.requires_grad and not self.keeps_graph else tensor


def gradients(
    outputs: Any, inputs: Sequence[Any], cotangents: Any, keep_graph: bool, again: bool
) -> list[Tensor | None]:
    if not inputs:
        return []
    with without_autocast(), backward_in_this_thread():
        found = torch.autograd.grad(
            outputs, inputs, cotangents, again or keep_graph, keep_graph, allow_unused=True
        )
    return [_densified(g) if g is not None and g.is_sparse else g for g in found]


def _densified(sparse: Tensor) -> Tensor:
    # `to_dense` loses a single value that has stride 0, as the gradient of a sum has.
    sparse = sparse.coalesce()
    return sparse.values().new_zeros(sparse.shape).index_put(tuple(sparse.indices()), sparse.values())


def _has_other_leaves(outputs: Sequence[Tensor], known: set[int]) -> bool:
    leaves: list[Any] = [tensor for tensor in outputs if tensor.requires_grad and tensor.grad_fn is None]
    leaves += [getattr(node, "variable", None) for node, edges in graph.nodes(outputs).items() if not edges]
    return any(id(leaf) not in known and not hasattr(leaf, _RETIRED) for leaf in leaves)


def record(
    function: Callable[[list[Tensor]], tuple[Tree, Tree]],
    marked: Sequence[Tensor],
    others: Sequence[Tensor],
    finish: Callable[[Reverse, list[Tensor], Tree], T],
    plan: Plan = EMPTY,
    keys: Keys | None = None,
) -> tuple[Tree, Tree, T]:
    """The output and aux of `function`, and `finish(scope, stand-ins for marked, output)`.

    `function` gets stand-ins for `[*marked, *others]`.
    """

    def attempt(plan: Plan) -> tuple[Tree, Tree, T] | Outcome:
        with Reverse() as scope:
            tracked = [scope.track(tensor) for tensor in marked]
            if scope.keeps_graph:
                plan |= UNFUSED
            watcher = Watcher([*tracked, *others], plan, keys)
            given = copies(watcher.protected, plan)
            result = watcher.run(lambda: function(given))
            if isinstance(result, Outcome):
                return result
            if restart := scope.inspect(tensor_leaves(result), watcher):
                return restart
            finished = finish(scope, tracked, result[0])
            output, aux = map_tensor_leaves(scope.release, result)
            return output, aux, finished

    return until_done(attempt, plan)


def differentiate(
    function: Callable[[list[Tensor]], tuple[Tensor, Tree]],
    marked: Sequence[Tensor],
    others: Sequence[Tensor],
    *,
    refuse_draws: bool = False,
) -> tuple[Tensor, Tree, list[Tensor | None]]:
    """The loss, its aux, and the gradient of each marked tensor, or None where the loss does not reach it."""

    def finish(scope: Reverse, tracked: list[Tensor], loss: Tensor) -> list[Tensor | None]:
        found = scope.gradients(loss, tracked) if loss.requires_grad else [None] * len(tracked)
        return [g if g is None else scope.release(g) for g in separate(found)]

    return record(function, marked, others, finish, EMPTY, Keys() if refuse_draws else None)


def separate(grads: Sequence[Tensor | None], others: Sequence[Tensor] = ()) -> list[Tensor | None]:
    """Each with memory of its own. Autograd gives one tensor to both sides of a sum, or an expanded one."""
    taken = set(map(_torch.storage_key, others))

    def own(g: Tensor) -> Tensor:
        storage = _torch.storage_key(g)
        is_shared = storage in taken or 0 in g.stride()
        taken.add(storage)
        return g.clone() if is_shared else g

    return [g if g is None else own(g) for g in grads]
