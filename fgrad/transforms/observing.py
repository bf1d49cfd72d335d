"""Noting the arguments of the `autograd.Function`s that torch runs itself, for their second derivatives."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fgrad import _torch
from fgrad._core.watcher import running
from fgrad._torch import graph
from fgrad._torch.calls import Args, Kwargs
from fgrad._torch.patches import Patches
from fgrad.transforms.second_order import Call

_OBSERVED = "fgrad_is_observed"


@dataclass(frozen=True)
class Observe:
    """Its `apply` may have been bound too early to be routed, but torch looks up its forward each time."""

    function: Any

    def __call__(self) -> Patches:
        name = "setup_context" if _torch.has_setup_context(self.function) else "forward"
        owner = next(cls for cls in self.function.__mro__ if name in vars(cls))
        return _patches(owner, name)


@functools.lru_cache(maxsize=1024)  # one for each method, since all threads must count on the same
def _patches(owner: Any, name: str) -> Patches:
    def observed(original: Any) -> Any:
        method = original.__get__(None, owner)

        @functools.wraps(method)
        def with_note(ctx: Any, *args: Any, **kwargs: Any) -> Any:
            if running.watchers and (made_by := graph.function_of(ctx)):
                # Under a transform, torch makes the node by a Function of its own.
                function = made_by if issubclass(made_by, owner) else running.function or owner
                _note(ctx, function, *((args, kwargs) if name == "forward" else (args[0], {})))
            return method(ctx, *args, **kwargs)

        return staticmethod(with_note)

    return Patches((owner, name, observed))


def is_users(function: Any) -> bool:
    return function is not None and not function.__module__.startswith(("fgrad.", "torch."))


def unobserved(outputs: Iterable[Tensor]) -> frozenset[Observe]:
    """An observer for every Function that these depend on."""
    functions = (graph.function_of(node) for node in graph.nodes(outputs) if not hasattr(node, _OBSERVED))
    return frozenset(Observe(function) for function in functions if is_users(function))


def _note(node: Any, function: Any, args: Args, kwargs: Kwargs) -> None:
    if hasattr(node, _OBSERVED) or not any(node.needs_input_grad):
        return
    setattr(node, _OBSERVED, True)
    node.register_hook(
        functools.partial(_after_backward, Call.of(function, args, kwargs, node.needs_input_grad))
    )


def _after_backward(call: Call, found: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
    """A hook gets an entry for each tensor argument only."""
    remaining = iter(found)
    spread = [next(remaining) if isinstance(arg, Tensor) else None for arg in call.args]
    results = call.differentiable(spread, cotangents)
    return tuple(result for result, arg in zip(results, call.args, strict=False) if isinstance(arg, Tensor))
