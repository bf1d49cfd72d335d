"""The random numbers of a batch, for runs that could not draw the same ones by themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._core.interceptor import Interceptor
from fgrad._torch import frames
from fgrad._torch.calls import Args, Func, Kwargs
from fgrad._torch.dispatch import Dispatching
from fgrad.errors import relays, users_line

T = TypeVar("T")
_aten: Any = torch.ops.aten


class Draws:
    """Keeps what a run on the whole batch draws, and gives a run on some rows their part of it."""

    def __init__(self, size: int) -> None:
        self._size = size
        # Whether an axis with several entries for each example has blocks of all, as after `cat`.
        self._is_tiled = False
        self._inputs: list[Tensor | None] = []  # of the call that made each draw, which tell that
        self.kept: list[Tensor] = []
        self._rows: list[int] | None = None
        self._count, self._is_drawing = 0, False

    def around(self, function: Callable[[], T], rows: list[int] | None = None) -> T:
        self._rows, self._count = rows, 0
        if rows is None:
            self.kept, self._inputs = [], []
        with Dispatching(self._handle):
            self._calls = Attention(self._pinned)
            return self._calls.around(function)

    def _handle(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        if self._is_drawing or torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        if operator.overloadpacket is _aten.native_dropout and args[2] is not False:
            mask = self._pinned(lambda: operator(*args, **kwargs)[1])
            return args[0] * mask / (1 - args[1]), mask
        result = operator(*args, **kwargs)
        if not isinstance(result, Tensor):  # a fused kernel, which here has no dropout
            return result
        if operator.overloadpacket is _aten.randperm and self._rows is not None:
            return result.copy_(self._permutation(len(result)))
        return result.copy_(self._pinned(result.clone))

    def _pinned(self, draw: Callable[[], Tensor]) -> Tensor:
        self._is_drawing = True
        try:
            own = draw()
        finally:
            self._is_drawing = False
        if self._rows is None:
            self.kept.append(own)
            self._inputs.append(None if (given := self._calls.input) is None else given.detach().clone())
            return own
        kept = self._next()
        for axis, (whole, part) in enumerate(zip(kept.shape, own.shape, strict=False)):
            if whole != part and whole * len(self._rows) == part * self._size:
                self._is_tiled = self._find_layout(axis, whole) if whole > self._size else self._is_tiled
                kept = kept.index_select(axis, self._entries(whole, self._is_tiled).to(kept.device))
        if kept.shape != own.shape:
            raise _unmatched()
        return kept

    def _find_layout(self, axis: int, length: int) -> bool:
        """The one in which the rows that remain have more nearly the input that they had."""
        before, now = self._inputs[self._count - 1], self._calls.input
        if before is None or now is None or before.ndim <= axis or before.shape[axis] != length:
            return self._is_tiled
        misses = []
        for is_tiled in (False, True):
            picked = before.index_select(axis, self._entries(length, is_tiled).to(before.device))
            misses.append(
                float((picked.double() - now.detach()).norm()) if picked.shape == now.shape else 0.0
            )
        return misses[1] < misses[0]

    def _permutation(self, length: int) -> Tensor:
        """As for mixup: an entry whose partner is gone gets the partner's partner."""
        kept = self._next().tolist()
        places = {old: new for new, old in enumerate(self._entries(len(kept), self._is_tiled).tolist())}
        if length == len(kept) or length != len(places):
            return torch.tensor(kept if length == len(kept) else _raise(), device="cpu")
        found = []
        for entry in places:
            while (entry := kept[entry]) not in places:
                pass
            found.append(places[entry])
        return torch.tensor(found, device="cpu")

    def _next(self) -> Tensor:
        self._count += 1
        return self.kept[self._count - 1] if self._count <= len(self.kept) else _raise()

    def _entries(self, length: int, is_tiled: bool) -> Tensor:
        places = torch.arange(length - length % self._size, device="cpu")
        return (
            places.view(-1, self._size)[:, self._rows]
            if is_tiled
            else places.view(self._size, -1)[self._rows]
        ).flatten()


def _unmatched() -> ValueError:
    return ValueError(
        f"The random numbers that are drawn at {users_line()} cannot be divided among the examples of the "
        "batch, so one cannot be removed while the others keep theirs. Draw a row for each example."
    )


def _raise() -> Any:
    raise _unmatched()


class Attention(Interceptor):
    """On an accelerator, attention draws inside a kernel with no second derivative. This reads its mask."""

    def __init__(self, through: Callable[[Callable[[], Tensor]], Tensor] = lambda draw: draw()) -> None:
        super().__init__()
        self._through = through
        self.input: Tensor | None = None  # of the call that is running

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        self.input = args[0] if args and isinstance(args[0], Tensor) else None
        if func is F.multi_head_attention_forward and args[0].device.type != "cpu":
            return self.around(functools.partial(frames.body_of(func), *args, **kwargs))
        if func is F.scaled_dot_product_attention and args and args[0].device.type != "cpu":
            return self.attend(*args, **kwargs)
        return func(*args, **kwargs)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        kernel: Callable[..., Tensor] = functools.partial(
            F.scaled_dot_product_attention, attn_mask=attn_mask, is_causal=is_causal, **options
        )
        if not dropout_p:
            return kernel(query, key, value)
        is_kept = self._through(
            lambda: _kept_by(functools.partial(kernel, dropout_p=dropout_p), query, key, value)
        )
        identity = torch.eye(key.shape[-2], dtype=value.dtype, device=value.device)
        weights = kernel(query, key, identity.expand(*value.shape[:-1], -1)) * is_kept / (1 - dropout_p)
        if options.get("enable_gqa"):
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        return weights @ value


def _kept_by(kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The output is linear in the values, so rows of the identity show which weights were dropped."""
    module = torch.get_device_module(query.device) if query.device.type != "cpu" else torch
    state, (length, width) = module.get_rng_state(), value.shape[-2:]
    columns = F.pad(torch.eye(length, dtype=value.dtype, device=value.device), (0, -length % width))
    blocks = []
    with torch.no_grad():
        for block in columns.split(width, 1):
            module.set_rng_state(state)
            blocks.append(
                kernel(torch.zeros_like(query), torch.zeros_like(key), torch.zeros_like(value) + block)
            )
    return torch.cat(blocks, -1)[..., :length] != 0
