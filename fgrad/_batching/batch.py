"""The arguments of a map: which leaves have an example axis, and how to pick examples from them."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fgrad import tree
from fgrad._batching.watcher import MapWatcher
from fgrad._core.indices import Indices, in_order, pick
from fgrad._objects.parts import CODE, held_arrays
from fgrad.tree.core import Tree, broadcast_prefix, describe

Axes = Any  # an int, None, or a tree of them that is a prefix of the arguments


class Batch:
    """`tensors[i]` has its examples on axis `axes[i]`, or is shared by all examples if that is None."""

    def __init__(
        self,
        args: tuple[Any, ...],
        in_axes: Axes,
        kwargs: Tree = None,
        first_argument: int = 0,
        *,
        may_be_empty: bool = False,
    ) -> None:
        self._first_argument = first_argument
        if isinstance(in_axes, (list, tuple)) and len(in_axes) != len(args):
            raise ValueError(
                f"in_axes has {len(in_axes)} entries, but there are {len(args)} arguments for it to cover"
                f"{' (the parameters get none)' if first_argument else ''}. Give one entry each, or one int."
            )
        self._leaves, self._structure = tree.flatten((args, kwargs or None))
        axes = broadcast_prefix(in_axes, args, "in_axes does not fit the arguments")
        axes += [0] * (len(self._leaves) - len(axes))  # keywords are mapped on axis 0, as in JAX
        self._leaf_axes = axes

        self._slots: list[int] = []
        self.tensors: list[Tensor] = []
        self.axes: list[int | None] = []
        for slot, (leaf, axis) in enumerate(zip(self._leaves, axes, strict=True)):
            if axis is not None and isinstance(leaf, np.ndarray) and leaf.ndim:
                leaf = self._from_numpy(slot, leaf)
            if isinstance(leaf, Tensor):
                self._slots.append(slot)
                self.tensors.append(leaf)
                self.axes.append(None if axis is None else self._checked_axis(slot, leaf, axis))
        self.size = self._common_size()
        if not (self.size or may_be_empty):
            raise ValueError("The batch is empty. Pass at least one example.")
        self.is_ragged = any(
            t.is_nested for t, axis in zip(self.tensors, self.axes, strict=True) if axis is not None
        )
        if self.size > 1 and len(self._slots) < len(self._leaves):
            self._refuse_hidden_examples()

    @property
    def objects(self) -> list[Any]:
        """The leaves that are no tensors."""
        return [leaf for leaf in self._leaves if not isinstance(leaf, (Tensor, np.ndarray))]

    def pick(self, indices: Indices) -> list[Tensor]:
        """The tensors for these examples, with the example axis first."""
        layouts: dict[int, Tensor] = {}
        return [
            tensor
            if axis is None
            else _pick_nested(tensor, indices, layouts)
            if tensor.is_nested
            else pick(tensor.movedim(axis, 0) if axis else tensor, indices)
            for tensor, axis in zip(self.tensors, self.axes, strict=True)
        ]

    def alike(self, examples: range) -> list[Indices] | None:
        """The groups of examples that can be mapped together, if they are known to differ in shape."""
        return None

    def stacks(self, group: Indices) -> tuple[list[Tensor], Sequence[int | None]]:
        """What a vectorised pass maps over, and the example axis that each tensor had."""
        return self.pick(group), self.axes

    def enter(self, watcher: MapWatcher, stack: Tensor, axis: int) -> Tensor:
        """What the function gets for a stack. Hooks and `requires_grad_` must not reach the caller's."""
        return watcher.level.wrap(stack.view_as(stack))

    def call(
        self, function: Callable[..., Tree], tensors: Sequence[Tensor], group: Indices, watcher: MapWatcher
    ) -> Tree:
        """`function(args, kwargs)` in a vectorised pass."""
        return function(*self.arguments(tensors))

    def tensors_of(self, index: int) -> list[Tensor]:
        """For one example alone. They are copies, since `as_strided` counts from the start of the storage."""
        return [
            t if axis is None else (t.unbind()[index] if t.is_nested else t.select(axis, index)).clone()
            for t, axis in zip(self.tensors, self.axes, strict=True)
        ]

    def arguments_of(self, index: int, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.arguments(tensors)

    def made_up(self) -> Self:
        """For an empty batch, one example of zeros, which shows the shapes of the results."""
        twin = copy.copy(self)
        pairs = zip(self.tensors, self.axes, strict=True)
        twin.tensors = [t if axis is None else t.sum(axis, keepdim=True).to(t.dtype) for t, axis in pairs]
        twin.size = 1
        return twin

    def arguments(
        self, tensors: Sequence[Tensor], others: dict[int, Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`(args, kwargs)` with these in place of `self.tensors`, and `others` in place of other leaves."""
        leaves = list(self._leaves)
        for slot, leaf in (*zip(self._slots, tensors, strict=True), *(others or {}).items()):
            leaves[slot] = leaf
        args, kwargs = tree.unflatten(self._structure, leaves)
        return args, kwargs or {}

    def _name(self, slot: int) -> str:
        group, head, *rest = tree.paths(self._structure.unflatten(self._leaves))[slot].split(".")
        name = f"argument {int(head) + self._first_argument}" if group == "0" else f'argument "{head}"'
        return f'{name} at "{".".join(rest)}"' if rest else name

    def _from_numpy(self, slot: int, array: np.ndarray[Any, Any]) -> Tensor:
        if array.dtype.kind not in "biufc":
            raise TypeError(
                f"Cannot map over {self._name(slot)}, a NumPy array of {array.dtype}. "
                "Encode it as numbers, or give it None in in_axes."
            )
        return torch.from_numpy(array.copy())

    def _checked_axis(self, slot: int, tensor: Tensor, axis: Any) -> int:
        if type(axis) is not int:
            raise TypeError(f"in_axes holds ints and None, but has {describe(axis)} for {self._name(slot)}.")
        if tensor.is_nested:
            if axis:
                raise ValueError(
                    f"Cannot map over axis {axis} of {self._name(slot)}, which is nested. Use axis 0."
                )
            return axis
        if not -tensor.ndim <= axis < tensor.ndim:
            raise ValueError(
                f"Cannot map over axis {axis} of {self._name(slot)}, which has shape {tuple(tensor.shape)}. "
                "If all examples share it, give it None in in_axes."
            )
        if tensor.layout != torch.strided:
            raise TypeError(
                f"Cannot map over {self._name(slot)}, which is sparse. "
                "Call .to_dense() on it, or give it None in in_axes."
            )
        return axis % tensor.ndim

    def _refuse_hidden_examples(self) -> None:
        """An object that is no tree goes whole to every example, which is wrong if it holds them all."""
        for slot, (leaf, axis) in enumerate(zip(self._leaves, self._leaf_axes, strict=True)):
            holder = leaf.__self__ if isinstance(leaf, types.MethodType) else leaf
            if axis is None or isinstance(holder, (Tensor, np.ndarray, str, bytes, *CODE)):
                continue
            if any(_length(part, axis) == self.size for part in (holder, *held_arrays(holder))):
                raise TypeError(
                    f"{self._name(slot)} is {describe(leaf)}, which seems to hold all {self.size} examples "
                    "but cannot be split. Pass tensors or NumPy arrays, in dicts, tuples, dataclasses or a "
                    "class known to fgrad.tree.register_node. If all examples share it, give it None in "
                    "in_axes."
                )

    def _common_size(self) -> int:
        sizes: dict[int, int] = {}  # to the first tensor that has it
        for index, (tensor, axis) in enumerate(zip(self.tensors, self.axes, strict=True)):
            if axis is not None:
                sizes.setdefault(tensor.size(axis), index)
        if len(sizes) > 1:
            found = "; ".join(
                f"{self._name(self._slots[i])} has {size}"
                + (
                    ""
                    if self.tensors[i].is_nested
                    else f" (axis {self.axes[i]} of {tuple(self.tensors[i].shape)})"
                )
                for size, i in sizes.items()
            )
            raise ValueError(
                f"The arguments have different numbers of examples: {found}. "
                "Set in_axes to each one's example axis, or to None for shared values."
            )
        return next(iter(sizes)) if sizes else self._size_without_tensors()

    def _size_without_tensors(self) -> int:
        raise ValueError("There is nothing to map over: pass at least one tensor whose in_axes is not None.")


def _pick_nested(tensor: Any, indices: Indices, layouts: dict[int, Tensor]) -> Tensor:
    """Jagged tensors fit together only if they share their offsets, so those that did still do."""
    rows = tensor.unbind()
    picked: Any = torch.nested.as_nested_tensor([rows[index] for index in indices], layout=tensor.layout)
    if tensor.layout == torch.jagged:
        offsets = layouts.setdefault(id(tensor.offsets()), picked.offsets())
        return torch.nested.nested_tensor_from_jagged(picked.values(), offsets)
    return picked  # type: ignore[no-any-return]


def _length(item: Any, axis: int) -> int | None:
    with contextlib.suppress(IndexError, TypeError):
        return int(item.shape[axis]) if hasattr(item, "shape") else len(item)
    return None


def join_trees(trees: Sequence[Tree], groups: Sequence[Indices], what: str) -> Tree:
    """`in_order` on each tensor. All else must be the same in every group."""
    if len(trees) == 1:
        return trees[0]

    def join(path: str, *parts: Any) -> Any:
        seen = [tuple(part.shape[1:]) if isinstance(part, Tensor) else part for part in parts]
        other = next(
            (item for item in seen if item is not seen[0] and not np.array_equal(item, seen[0])), seen[0]
        )
        if other is not seen[0]:
            raise ValueError(
                f"{what}{f' at {path!r}' if path else ''} differs between examples in shape or plain value: "
                f"{seen[0]!r} and {other!r}. Return tensors of one shape, padded if need be."
            )
        return in_order(parts, groups) if isinstance(parts[0], Tensor) else parts[0]

    return tree.map_with_path(join, *trees)
