"""`debug.print`, as an operator that traces keep."""

from __future__ import annotations

import itertools
import json
import string
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.output import Line, emit, output
from fgrad._core.trees import map_tensor_leaves, tensor_leaves
from fgrad._torch import library
from fgrad.tree.core import describe

_FORMATTER = string.Formatter()


def print(fmt: str, /, *args: Any, **kwargs: Any) -> None:
    """Print the values of tensors from inside `jit`, loops and other transforms.

    Unlike Python's `print`, it prints on every call of a compiled function, and only once where fgrad starts
    a function again. Under `vmap` and `per_example_grad`, a line with a mapped tensor is printed for each
    example. Inside a transform, the lines come in order when the transform has finished.

    >>> def loss(x):
    ...     fgrad.debug.print("x = {:.1f}", x)
    ...     return x**2
    >>> fgrad.vmap(fgrad.grad(loss))(torch.tensor([1.0, 2.0]))
    x = 1.0
    x = 2.0
    tensor([2., 4.])

    Args:
        fmt: A format string, as for `str.format`.
        *args: The values to format. They may be trees.
        **kwargs: The values to format, by name.
    """
    if not isinstance(fmt, str):
        raise TypeError(
            f'debug.print takes a format string first, but got {describe(fmt)}. Write debug.print("{{}}", x).'
        )
    if not output.is_muted:
        pieces = list(_pieces(fmt, args, kwargs))
        output.prints += 1
        template = json.dumps([output.prints, *(p if isinstance(p, str) else p[1:] for p in pieces)])
        torch.ops.fgrad.print(template, [p[0].detach() for p in pieces if not isinstance(p, str)], 0)


class _Hole(int):
    """Shows where a tensor stands in the text of a tree."""

    def __repr__(self) -> str:
        return f"\0{int(self)}\0"


def _pieces(
    fmt: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[str | tuple[Tensor, str | None, str]]:
    """Finished text, and each tensor with its conversion and format."""
    numbers, unused = itertools.count(), {*range(len(args)), *kwargs}

    def field(name: str) -> Any:
        try:
            value, key = _FORMATTER.get_field(
                name if name[:1] not in ".[" else f"{next(numbers)}{name}", args, kwargs
            )
        except LookupError:
            raise ValueError(f"debug.print has no value for {{{name}}} in {fmt!r}. Pass one.") from None
        unused.discard(key)
        return value

    for text, name, spec, conversion in _FORMATTER.parse(fmt):
        yield text
        if name is None:
            continue
        value = field(name)
        spec = "".join(
            part + ("" if inner is None else str(field(inner)))
            for part, inner, _, _ in _FORMATTER.parse(spec or "")
        )
        if not (tensors := tensor_leaves(value)):
            yield format(_FORMATTER.convert_field(value, conversion), spec)
        elif spec and not (isinstance(value, Tensor) and (conversion or not value.ndim)):
            raise TypeError(
                f"The format {spec!r} is for one number, but is given {describe(value)}. Drop it."
            )
        elif isinstance(value, Tensor):
            yield value, conversion, spec
        else:
            yield from _of_tree(value, tensors)
    if unused:
        raise ValueError(
            f"debug.print has no place in {fmt!r} for argument {min(unused, key=str)!r}. "
            "Write a {} for it, in a plain string and not an f-string."
        )


def _of_tree(value: Any, tensors: list[Tensor]) -> Iterator[str | tuple[Tensor, None, str]]:
    numbers = itertools.count()
    parts = repr(map_tensor_leaves(lambda _: _Hole(next(numbers)), value)).split("\0")
    for n, part in enumerate(parts):
        yield (tensors[int(part)], None, "") if n % 2 else part


def _write(template: str, tensors: Sequence[Tensor], mapped: int) -> None:
    """The first `mapped` axes of each tensor run over examples."""
    _, *pieces = json.loads(template)
    with _torch.functions_unwatched():
        for index in itertools.product(*map(range, tensors[0].shape[:mapped] if mapped else ())):
            values = (tensor.detach()[index] for tensor in tensors)
            texts = (
                p if isinstance(p, str) else format(_FORMATTER.convert_field(next(values), p[0]), p[1])
                for p in pieces
            )
            emit(Line("".join(texts), template))


def _write_mapped(
    info: Any, axes: tuple[Any, ...], template: str, tensors: Sequence[Tensor], mapped: int
) -> tuple[None, None]:
    spread = [
        tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(tensors, axes[1], strict=True)
    ]
    torch.ops.fgrad.print(template, spread, mapped + 1)
    return None, None


# The template holds all of the text, so a graph that was stored prints in any process.
_library = torch.library.Library("fgrad", "FRAGMENT")
_library.define("print(str template, Tensor[] tensors, int mapped) -> ()")
_library.impl("print", _write, "CompositeExplicitAutograd")
torch.library.register_fake("fgrad::print", lambda *arguments: None, lib=_library)
torch.library.register_vmap("fgrad::print", _write_mapped, lib=_library)
library.mark_as_effect(torch.ops.fgrad.print.default)
