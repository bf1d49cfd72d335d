"""A kept copy of a training batch, which knows where its rows are."""

from __future__ import annotations

import collections
import contextlib
import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._dataset.collated import as_arguments
from fgrad._objects.parts import held_arrays
from fgrad.io import classes
from fgrad.io.encoding import NUMPY_DTYPE
from fgrad.tree.core import broadcast_prefix, describe, join
from fgrad.tree.nodes import MappingState, Node, _handler_for, open_node

_PLAIN = frozenset([str, bytes, bool, int, float, complex, type(None), torch.Size, torch.dtype])
_ARRAYS = (Tensor, np.ndarray)
_OF_LISTS = (list, tuple)
_DICT: Any = open_node({})
_AXES = "Give its example axis in in_axes, or None there if all examples share it."


def arguments(value: Any) -> tuple[Any, ...]:
    """For `loss(model, *arguments)`."""
    return as_arguments(value)


class _Leaf(NamedTuple):
    value: Any  # also a whole list of plain values
    axis: int | None = None
    device: str | None = None  # if it was on an accelerator


class _Branch(NamedTuple):
    cls: type
    keys: list[Any]
    children: list[Any]
    is_column: bool  # a list with a child for each example
    attributes: dict[str, Any]
    form: Any  # how a mapping or a registered class holds its children


class Batch:
    """An immutable CPU copy of what a loader gave, and which training examples its rows are.

    Pass the loader's previous batch as `like`. It settles what one batch cannot show, as when the last
    batch of an epoch is a list of three images with three channels.
    """

    _known: dict[str, bool]

    def __init__(self, value: Any, indices: Tensor, in_axes: Axes = 0, like: Batch | None = None) -> None:
        self.indices = indices.to("cpu", torch.int64, copy=True)
        self.size = len(indices)
        layout = Layout(value, self.size, in_axes, like._known if like else {})
        self._known, self._root = layout.known, _kept(layout.root)

    def value(self, rows: Sequence[int] | None = None, device: torch.device | None = None) -> Any:
        """A fresh copy, of these rows only if given. What was on an accelerator goes to `device`."""
        return _built(self._root, None if rows is None else [int(row) for row in rows], device)

    def tensors(self) -> list[Tensor]:
        return [
            part.value for part in _parts(self._root) if type(part) is _Leaf and torch.is_tensor(part.value)
        ]

    def stored(self) -> Any:
        return {"indices": self.indices, "value": _stored(self._root)}

    @classmethod
    def restored(cls, stored: Any) -> Batch:
        batch = object.__new__(cls)
        batch.indices, batch.size = stored["indices"], len(stored["indices"])
        batch._known, batch._root = {}, _restored(stored["value"])
        return batch


# ---------------------------------------------------------------- where the rows are


class Layout:
    """Finds the rows in a batch of `size` examples, and copies nothing.

    `known` says which paths had rows in earlier batches. `rows` has the entries that do, with the example
    axis first, and `shared` the others.
    """

    def __init__(self, value: Any, size: int, in_axes: Axes, known: dict[str, bool]) -> None:
        self.size, self.known = size, dict(known)
        self.rows: dict[str, Any] = {}
        self.shared: dict[str, Any] = {}
        self.misfits: dict[str, Any] = {}  # the shared ones that in_axes gives an example axis
        if isinstance(in_axes, _OF_LISTS):
            broadcast_prefix(in_axes, arguments(value), "in_axes does not fit the batch")
            in_axes = in_axes if isinstance(value, _OF_LISTS) else in_axes[0]
        self.root = self._open(value, in_axes, "batch")
        if not self.rows:
            raise ValueError(
                f"The loader read {size} examples, but no entry of the batch has {size} rows"
                f"{''.join(f'; {path} is {describe(part)}' for path, part in self.misfits.items())}. "
                "If the examples are on another axis, pass in_axes. A collate_fn that packs, drops or "
                "repeats examples cannot be recorded: pad them, and filter or repeat them in the dataset."
            )

    def _open(self, value: Any, axes: Axes, path: str) -> _Leaf | _Branch:
        if isinstance(value, _ARRAYS):
            return _Leaf(value, self._axis(value, axes, path))
        node = None if type(value) in _PLAIN else open_node(value)
        is_opaque = node is None and type(value) not in _PLAIN and bool(held_arrays(value))
        if axes is not None and (is_opaque or isinstance(value, PackedSequence)):
            raise ValueError(
                f"{path} is {describe(value)}, whose examples cannot be told apart by slicing. Let the "
                "collate_fn give padded tensors, or a list with an entry for each example, and build it "
                "in the loss."
            )
        is_list = type(value) in _OF_LISTS
        is_column = is_list and isinstance(axes, int) and self._is_column(value, axes, path)
        if is_column:
            self.rows[path] = value
        if node is None or (is_list and _PLAIN.issuperset(map(type, value))):
            if not is_column and path:
                self.shared[path] = value
            return _Leaf(value, 0 if is_column else None)
        if is_column or axes is None or isinstance(axes, int):
            axes = None if is_column else axes
            each = dict.fromkeys(node.entries, axes)
        elif isinstance(axes, _OF_LISTS):
            each, axes = dict(zip(node.entries, axes, strict=True)), 0
        else:
            each, axes = open_node(axes).entries, 0  # type: ignore[union-attr]
        inner = "" if is_column else path  # what lies inside a column has no path
        children = [self._open(v, each[k], inner and join(inner, k)) for k, v in node.entries.items()]
        form: Any = None
        if isinstance(state := node.static, MappingState):
            form = state.mirrored, state.own_namespace, state.store and state.store[0]
        elif node.handler.kind == "custom":
            form, axes = state[0], None
        attributes = {
            # A tokenizer's record of offsets is large, and cannot be stored.
            name: self._open(None if name == "_encodings" else part, axes, inner and join(inner, name))
            for name, part in classes.static_of(node).items()
        }
        return _Branch(node.cls, list(node.entries), children, is_column, attributes, form)

    def _axis(self, array: Any, axis: int | None, path: str) -> int | None:
        if axis is not None and -array.ndim <= axis < array.ndim:
            length, is_new = _length(array, axis), path not in self.known
            if self._settled(path, length, length == self.size):
                self.rows[path] = array.swapaxes(0, axis) if axis else array
                return int(axis % array.ndim)
            if is_new and length != 1 and self.size in array.shape:
                raise ValueError(
                    f"The batch has {self.size} examples, but {path} is {describe(array)}. {_AXES}"
                )
            self.misfits[path] = array
        if path:
            self.shared[path] = array
        return None

    def _is_column(self, value: Any, axis: int, path: str) -> bool:
        guess = len(value) == self.size
        if guess and path not in self.known:
            fits = {fit for entry in value if (fit := self._fits(entry, axis)) is not None}
            is_top = path == "batch"  # which mostly holds the loss's arguments
            if self.size > 1 and fits == ({True, False} if is_top else {True}):
                raise ValueError(
                    f"{path} has {self.size} entries, which may be the batch's {self.size} examples or have "
                    "a row for each. Use another batch size, or spell it out in in_axes, as in "
                    "((0, 0), 0) for two views and their labels."
                )
            guess = not (is_top and True in fits)
        return self._settled(path, len(value), guess)

    def _fits(self, value: Any, axis: int) -> bool | None:
        """Whether it may have a row for each example. None for what broadcasts."""
        if isinstance(value, _ARRAYS):
            length = _length(value, axis) if -value.ndim <= axis < value.ndim else None
            return True if length == self.size else None if length in (None, 1) else False
        if type(value) in _OF_LISTS and len(value) == self.size:
            return True
        if value is None or (node := open_node(value)) is None:
            return None
        return {self._fits(child, axis) for child in node.entries.values()} - {None} == {True}

    def _settled(self, path: str, length: int, guess: bool) -> bool:
        # A batch of one shows too little for later ones.
        has_rows = self.known.setdefault(path, guess) if self.size > 1 else self.known.get(path, guess)
        if has_rows and length != self.size:
            raise ValueError(
                f"{path} had a row for each example, but now has {length} for {self.size} examples. {_AXES} "
                "If the collate_fn drops examples, filter them in the dataset."
            )
        return has_rows


def _length(array: Any, axis: int) -> int:
    return int(array.size(axis) if isinstance(array, Tensor) else array.shape[axis])


def layout_of(value: Any, in_axes: Axes, role: str, like: Layout | None = None) -> Layout:
    """Of a ready-made batch, whose number of examples nobody has told. `like` is that of the last one."""
    known = like.known if like else {}
    if like and any(known.values()):
        with contextlib.suppress(ValueError):
            return Layout(value, like.size, in_axes, known)
    sizes, found, errors = _sizes(value), [], []
    for size in sorted(sizes - {0}):
        try:
            layout = Layout(value, size, in_axes, known)
        except ValueError as error:
            errors.append(error)
            continue
        counts_arguments = isinstance(layout.root, _Branch) and layout.root.is_column
        if not counts_arguments and all(1 in array.shape[:1] for array in layout.misfits.values()):
            found.append(layout)
    found = [layout for layout in found if len(layout.shared) == min(len(f.shared) for f in found)]
    if len(found) == 1:
        return found[0]
    # Any other error says only that a guess at the size was wrong.
    if reasons := [error for error in errors if "told apart" in str(error) or "fit the batch" in str(error)]:
        raise reasons[0]
    parts = ", ".join(map(describe, tree.leaves(value)[:8])) or "nothing"
    raise ValueError(
        f"Cannot tell how many examples there are in {role}, which holds {parts}. Each tensor and list needs "
        "a row for each of at least one example. Name other example axes in in_axes, with None for what "
        "all examples share."
    )


def _sizes(value: Any) -> set[int]:
    if isinstance(value, _ARRAYS):
        return {_length(value, 0)} if getattr(value, "is_nested", False) else set(value.shape)
    if type(value) in _PLAIN:
        return set()
    node = open_node(value)
    return {1} if node is None else {len(node.entries)}.union(*map(_sizes, node.entries.values()))


# ---------------------------------------------------------------- copies


def _parts(part: _Leaf | _Branch) -> Iterator[_Leaf | _Branch]:
    yield part
    for child in (*part.children, *part.attributes.values()) if isinstance(part, _Branch) else ():
        yield from _parts(child)


def _kept(part: _Leaf | _Branch) -> _Leaf | _Branch:
    if isinstance(part, _Branch):
        attributes = {name: _kept(child) for name, child in part.attributes.items()}
        return part._replace(children=list(map(_kept, part.children)), attributes=attributes)
    if isinstance(value := part.value, Tensor):
        return _Leaf(
            value.detach().to("cpu", copy=True), part.axis, None if value.is_cpu else str(value.device)
        )
    return _Leaf(_copy(value), part.axis)


def _copy(value: Any) -> Any:
    return value[:] if type(value) in _OF_LISTS else copy.deepcopy(value)


def _built(part: _Leaf | _Branch, rows: list[int] | None, device: torch.device | None) -> Any:
    if isinstance(part, _Leaf):
        is_whole = rows is None or part.axis is None
        value = part.value if rows is None or part.axis is None else _picked(part.value, part.axis, rows)
        if isinstance(value, Tensor):
            return value.to((device or part.device) if part.device else "cpu", copy=is_whole)
        return _copy(value)
    children = [part.children[row] for row in rows] if part.is_column and rows is not None else part.children
    keys = range(len(children)) if part.is_column else part.keys
    entries = {key: _built(child, rows, device) for key, child in zip(keys, children, strict=True)}
    static: Any = {name: _built(child, rows, device) for name, child in part.attributes.items()}
    handler = _handler_for(part.cls)
    assert handler is not None
    if handler.kind == "custom":
        static = part.form, static["static"]
    elif part.cls is collections.deque:
        static = static["maxlen"]
    elif part.form is not None:
        mirrored, own_namespace, store = part.form
        static = MappingState(static, mirrored, own_namespace, store and (store, _DICT))
    return Node(part.cls, handler, entries, static).rebuild(entries)


def _picked(value: Any, axis: int, rows: list[int]) -> Any:
    if isinstance(value, np.ndarray):
        return value.take(np.array(rows, np.int64), axis)
    if not isinstance(value, Tensor):
        return type(value)(value[row] for row in rows)
    if value.is_nested:
        return torch.nested.nested_tensor(_picked(value.unbind(), 0, rows), layout=value.layout)
    chosen = torch.tensor(rows, dtype=torch.int64, device="cpu")
    if value.layout == torch.strided:
        return value.index_select(axis, chosen)
    return value.to_sparse_coo().index_select(axis, chosen).to_sparse(layout=value.layout)


# ---------------------------------------------------------------- files


def _stored(part: _Leaf | _Branch) -> Any:
    if isinstance(part, _Branch):
        name = part.cls.__module__, part.cls.__qualname__
        if _container(*name, part.form) is not part.cls or not _PLAIN.issuperset(map(type, part.keys)):
            raise TypeError(
                f"Cannot store a batch with a {name[1]}, which another process could not rebuild. Define the "
                "class at the top level of a module, under that name, or use a dict with strings as keys."
            )
        attributes = {key: _stored(child) for key, child in part.attributes.items()}
        return [name, part.keys, list(map(_stored, part.children)), part.is_column, attributes, part.form]
    value = part.value
    if isinstance(value, Tensor) and not (value.is_nested or value.is_quantized):
        # Files hold contiguous tensors, and kernels round in another way for other strides.
        is_usual = value.layout != torch.strided or value.is_contiguous()
        return (*part, None if is_usual else list(value.stride()))
    is_numpy = isinstance(value, (np.ndarray, np.generic)) and NUMPY_DTYPE.fullmatch(value.dtype.str)
    if not (is_numpy or type(value) in _PLAIN or type(value) in _OF_LISTS):
        raise TypeError(
            f"Cannot store a batch that holds {describe(value)}. Let the collate_fn give ordinary tensors, "
            "numbers and strings, describe the class with fgrad.tree.register_node, or record without path=."
        )
    return (*part, None)


def _restored(stored: Any) -> _Leaf | _Branch:
    if isinstance(stored, tuple):
        value, axis, device, strides = stored
        if strides is not None:
            value = torch.empty_strided(value.shape, strides, dtype=value.dtype, device="cpu").copy_(value)
        return _Leaf(value, axis, device)
    (module, name), keys, children, is_column, attributes, form = stored
    if (cls := _container(module, name, form)) is None:
        raise TypeError(
            f"The recorded batches hold a {module}.{name}, but no imported module has a container class of "
            "that name. Import or define it before opening the recording."
        )
    attributes = {key: _restored(child) for key, child in attributes.items()}
    return _Branch(cls, keys, list(map(_restored, children)), is_column, attributes, form)


def _container(module: str, name: str, form: Any) -> type | None:
    """Looked up without `getattr`, which can import. It must be one that is built without its constructor."""
    found: Any = sys.modules.get(module)
    for step in name.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    if not isinstance(found, type) or (handler := _handler_for(found)) is None:
        return None
    needs_constructor = handler.kind == "mapping" and not (issubclass(found, dict) or form[0] or form[2])
    return None if needs_constructor else found
