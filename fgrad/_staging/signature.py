"""What a compiled function depends on in its arguments, and the tensors that it takes from them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad import tree
from fgrad._objects.parts import is_library
from fgrad.tree.core import Tree, describe

_SIMPLE = frozenset({type(None), int, bool, str, complex, bytes})


class Static:
    """Wraps an argument that is compared as a whole."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Signature:
    """Unlike a tree's structure, the key includes the order of mappings, which a function can see."""

    def __init__(self, arguments: Tree) -> None:
        self.key: list[object] = []
        self.tensors: list[Tensor] = []
        self.floats: dict[int, float] = {}  # the tensors that stand for Python floats
        self.objects: list[Any] = []  # static, but they may hold tensors
        self._add(arguments)

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind is dict:
            self.key.append(tuple(value))
            children = value.values()
        elif kind is tuple or kind is list or hasattr(kind, "_make"):
            self.key.append((kind, len(value)))
            children = value
        elif isinstance(value, (Tensor, np.ndarray)):
            tensor = value if isinstance(value, Tensor) else torch.tensor(value.copy())
            self.key.append(outline(tensor))
            self.tensors.append(tensor)
            return
        elif isinstance(value, float):
            self.key.append(float)
            self.floats[len(self.tensors)] = value
            self.tensors.append(torch.scalar_tensor(value, dtype=torch.float64, device="cpu"))
            return
        elif kind in _SIMPLE:
            self.key.append((kind, value))
            return
        elif (opened := _opened(value)) is None:
            value = value.value if kind is Static else value
            parts = (value.start, value.stop, value.step) if type(value) is slice else value
            self.key.append((type(value), parts, *map(type, parts if isinstance(parts, tuple) else ())))
            self.objects.append(value)
            return
        else:
            children, structure = opened
            self.key.append((structure, tuple(value) if isinstance(value, Mapping) else None))
        if kind is not dict and kind is not tuple and not is_library(kind.__module__):
            # Its methods may name state.
            self.objects += [] if any(known is kind for known in self.objects) else [kind]
        for child in children:
            if type(child) is Tensor:
                self.key.append(outline(child))
                self.tensors.append(child)
            else:
                self._add(child)


def outline(tensor: Tensor) -> Hashable:
    return (
        tensor.shape,
        tensor.dtype,
        tensor.device,
        tensor.requires_grad and torch.is_grad_enabled(),
        tensor.layout,
    )


def _opened(value: Any) -> tuple[list[Any], Any] | None:
    """One level of any other container."""
    children, structure = tree.flatten(value, is_leaf=lambda child: child is not value)
    return None if structure.is_leaf() else (children, structure)


def substituted(value: Any, tensors: Iterator[Tensor]) -> Any:
    """The arguments with these in place of `Signature.tensors`."""
    kind = type(value)
    if kind is dict:
        return {name: substituted(child, tensors) for name, child in value.items()}
    if kind is tuple or kind is list or hasattr(kind, "_make"):
        return getattr(kind, "_make", kind)([substituted(child, tensors) for child in value])
    if isinstance(value, (Tensor, np.ndarray, float)):
        return next(tensors)
    if (opened := _opened(value)) is None:
        return value.value if kind is Static else value
    return tree.unflatten(opened[1], [substituted(child, tensors) for child in opened[0]])


def static_names(
    f: Callable[..., Any], numbers: int | Sequence[int], names: str | Sequence[str]
) -> set[int | str]:
    """Each static argument by position and by name, since it may be passed either way."""
    found: set[int | str] = {
        *([numbers] if isinstance(numbers, int) else numbers),
        *([names] if isinstance(names, str) else names),
    }
    try:
        parameters = list(inspect.signature(f).parameters.values()) if found else []
    except ValueError:  # a builtin
        return found
    kinds = {parameter.kind for parameter in parameters}
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    for static in list(found):
        if isinstance(static, str):
            is_known = any(p.name == static for p in parameters) or inspect.Parameter.VAR_KEYWORD in kinds
            found.update([positional.index(static)] if static in positional else [])
        elif is_known := -len(positional) <= static < len(positional):
            if inspect.Parameter.VAR_POSITIONAL not in kinds or static >= 0:
                found.discard(static)
                found.update([static % len(positional), positional[static]])
        else:
            is_known = inspect.Parameter.VAR_POSITIONAL in kinds
        if not is_known:
            raise ValueError(
                f"The static argument {static!r} is none of the function's: "
                f"{', '.join(p.name for p in parameters)}."
            )
    return found


def with_statics(args: tuple[Any, ...], kwargs: dict[str, Any], statics: Collection[int | str]) -> Tree:
    def marked(name: int | str, value: Any) -> Any:
        if name not in statics and not (isinstance(name, int) and name - len(args) in statics):
            return value
        if isinstance(value, Tensor):
            raise TypeError(
                f"Argument {name!r} is static, but it is a tensor. Pass a number, or do not mark it."
            )
        return Static(value)

    return tuple(map(marked, range(len(args)), args)), {
        name: marked(name, value) for name, value in kwargs.items()
    }


def descriptions(arguments: Tree) -> dict[str, str]:
    """What each leaf contributes to the key, in words. Refuses a leaf that cannot be hashed."""
    args, kwargs = arguments
    found = {}
    for name, argument in (*enumerate(args), *kwargs.items()):
        for path, leaf in tree.leaves_with_path(argument):
            where = f"argument {name!r}" + (f' at "{path}"' if path else "")
            value = leaf.value if isinstance(leaf, Static) else leaf
            if isinstance(leaf, (Tensor, np.ndarray)):
                found[where] = f"shape {tuple(leaf.shape)} of {leaf.dtype} on {leaf.device}"
                continue
            try:
                hash(None if type(value) is slice else value)
            except TypeError:
                raise TypeError(
                    f"jit compiles once for each value of {where}, but that is {describe(value)}, which "
                    "cannot be hashed. Use a tuple or a frozen dataclass, or close over it."
                ) from None
            found[where] = "a float" if isinstance(leaf, float) else repr(value)[:80]
    return found
