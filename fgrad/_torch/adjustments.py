"""What a private copy of a module needs in order to behave as the original does."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fgrad._torch import modules
from fgrad._torch.calls import requires_grad


def adjustments(
    model: nn.Module, is_trained: Callable[[Tensor], bool]
) -> Iterator[tuple[str, Callable[[Any], None]]]:
    """The path of a submodule, and what to do to its copy."""
    for path, module in model.named_modules():
        if modules.weak_backward_hooks(module):
            yield path, _keep_alive
        if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
            first = (p for name, p in module.named_parameters() if name.startswith("layers.0."))
            is_frozen = not any(map(is_trained, first))
            yield path, functools.partial(_zero_padding, is_frozen)


def _keep_alive(module: nn.Module) -> None:
    """The graph holds these hooks, but their module only weakly, and nobody else holds the copy."""
    hooks = modules.weak_backward_hooks(module)
    for number, hook in hooks.items():
        hooks[number] = lambda _, *grads, hook=hook: hook(module, *grads)


def _zero_padding(was_frozen: bool, encoder: Any) -> None:
    encoder.use_nested_tensor, encoder.fgrad_was_frozen = False, was_frozen
    cls: Any = type(encoder)
    if cls is nn.TransformerEncoder:
        vars(encoder).setdefault("forward", types.MethodType(_Padding.forward, encoder))
    else:
        encoder.__class__ = _with_padding(cls)


@functools.lru_cache(maxsize=64)
def _with_padding(cls: type) -> type:
    """A class like `cls`, whose `super().forward` is ours."""
    return type(cls.__name__, (cls, _Padding), {"__module__": cls.__module__})


class _Padding(nn.TransformerEncoder):
    """Where it needs no gradient, torch's encoder skips padding and gives zeros there. A mode stops that."""

    def forward(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        first = self.layers[0]
        needs_graph = torch.is_grad_enabled() and (not self.fgrad_was_frozen or requires_grad(src))
        is_fast = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
        run = functools.partial(
            nn.TransformerEncoder.forward, self, src, mask, src_key_padding_mask, is_causal
        )
        if (
            needs_graph
            or not is_fast
            or first.training
            or src.ndim != 3
            or mask is not None
            or src_key_padding_mask is None
        ):
            return run()
        padding = src_key_padding_mask != 0
        if getattr(self, "mask_check", True):  # only if all of it comes last
            padding = padding & (padding[:, 1:] >= padding[:, :-1]).all()
        norm, self.norm = self.norm, None
        try:
            output = run().masked_fill(padding[..., None], 0)
        finally:
            self.norm = norm
        return output if norm is None else norm(output)
