"""From a JSON description and named arrays to a tree. Names in a file are only ever looked up in tables."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fgrad.errors import summary
from fgrad.io import classes
from fgrad.io.encoding import NUMPY_DTYPE, SPARSE_PARTS, torch_name
from fgrad.io.errors import StorageError
from fgrad.tree.core import MAX_DEPTH, describe, join
from fgrad.tree.display import place, quoted
from fgrad.tree.nodes import open_node

_DTYPES = {torch_name(value): value for value in vars(torch).values() if type(value) is torch.dtype}
_LAYOUTS = {torch_name(layout): layout for layout in SPARSE_PARTS}


class Decoder:
    def __init__(self, name: str, arrays: dict[str, Tensor], device: torch.device) -> None:
        self._name, self._arrays, self._device = name, arrays, device
        self._made: dict[str, Any] = {}
        self.unknown_classes: dict[str, None] = {}

    def tree(self, description: str, like: Any) -> Any:
        try:
            return self._value(json.loads(description), like, "", 0)
        except RecursionError as error:
            raise self._too_deep() from error
        except torch.OutOfMemoryError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise StorageError(f"Cannot rebuild the tree in {self._name}. {summary(error)}") from error

    def _value(self, item: Any, like: Any, path: str, depth: int) -> Any:
        match item:
            case list() | {"tuple": list()} | {"dict": list()}:
                return self._container(item, None, {}, like, path, depth)
            case {"object": {"class": str(name), "entries": entries, "static": dict(static)}}:
                return self._container(entries, name, static, like, path, depth)
        leaf = self._leaf(item)
        if like is not None and open_node(like):
            raise self._unlike(describe(leaf), describe(like), path)
        if isinstance(like, Tensor) and not (isinstance(leaf, Tensor) and leaf.shape == like.shape):
            raise self._unlike(describe(leaf), describe(like), path)
        return leaf

    def _container(
        self, item: Any, name: str | None, static: dict[str, Any], like: Any, path: str, depth: int
    ) -> Any:
        if depth >= MAX_DEPTH:
            raise self._too_deep()
        plain: type
        match item:
            case {"dict": list(pairs)}:
                plain, stored = dict, {self._value(k, None, path, depth + 1): child for k, child in pairs}
            case {"tuple": list(children)}:
                plain, stored = tuple, dict(enumerate(children))
            case list():
                plain, stored = list, dict(enumerate(item))
            case _:
                raise ValueError(f"unknown entries at {place(path)}")
        example = open_node(like) if like is not None else None
        if like is not None and (example is None or classes.is_positional(example) == (plain is dict)):
            raise self._unlike(f"a {name or plain.__name__}", describe(like), path)
        if example is not None and example.entries.keys() != stored.keys():
            only_here = [str(key) for key in stored if key not in example.entries]
            only_there = [str(key) for key in example.entries if key not in stored]
            raise self._unlike(quoted(only_here) or "nothing", quoted(only_there) or "nothing", path)
        likes = example.entries if example else {}
        entries = {
            key: self._value(child, likes.get(key), join(path, key), depth + 1)
            for key, child in stored.items()
        }
        if example is None and name in classes.BUILT_IN:
            example = open_node(classes.BUILT_IN[name])
        if example is not None:
            parts = {key: self._value(part, None, path, depth + 1) for key, part in static.items()}
            return classes.rebuilt(example, entries, parts)
        if name is not None:
            self.unknown_classes[name] = None
        return entries if plain is dict else plain(entries.values())

    def _leaf(self, item: Any) -> Any:
        match item:
            case None | bool() | int() | str():
                return item
            case {"int": str(digits)}:
                return int(digits, 16)
            case {"float": str(digits)}:
                return float(digits)
            case {"complex": [str(real), str(imaginary)]}:
                return complex(float(real), float(imaginary))
            case {"bytes": str(name)}:
                return self._once(item, lambda: self._arrays[name].numpy().tobytes())
            case {"dtype": str(name)}:
                return _DTYPES[name]
            case {"size": list(sizes)}:
                return torch.Size(sizes)
            case {"tensor": dict(fields)}:
                return self._once(item, lambda: self._tensor(fields, self._device))
            case {"sparse": {"layout": str(layout), "shape": list(shape), "parts": list(parts)}}:
                return self._once(item, lambda: self._sparse(_LAYOUTS[layout], shape, parts))
            case {"numpy": {"array": str(name), "dtype": str(dtype)} as fields} if NUMPY_DTYPE.fullmatch(
                dtype
            ):
                return self._once(item, lambda: self._numpy(name, dtype, fields.get("shape")))
        raise ValueError(f"unknown value {item!r:.80}")

    def _once(self, item: Any, make: Callable[[], Any]) -> Any:
        """What was saved under two names comes back as one object."""
        key = repr(item)
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _tensor(self, fields: dict[str, Any], device: torch.device) -> Tensor:
        tensor = self._arrays[fields["array"]].to(device)
        if "dtype" in fields:
            dtype = _DTYPES[fields["dtype"]]
            if tensor.shape[-1] != dtype.itemsize or fields["dtype"].startswith("q"):
                raise ValueError(f"an array does not hold values of {dtype}")
            tensor = tensor.view(dtype).squeeze(-1)
        return (tensor.expand(fields["expand"]) if "expand" in fields else tensor).detach()

    def _sparse(self, layout: torch.layout, shape: list[int], parts: list[Any]) -> Tensor:
        tensors: list[Any] = [self._tensor(part["tensor"], torch.device("cpu")) for part in parts]
        # Checked, since torch's kernels trust the indices.
        options: dict[str, Any] = {"size": shape, "device": "cpu", "check_invariants": True}
        if layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(*tensors, is_coalesced=True, **options).to(self._device)
        return torch.sparse_compressed_tensor(*tensors, layout=layout, **options).to(self._device)

    def _numpy(self, name: str, dtype: str, shape: list[int] | None) -> Any:
        values = self._arrays[name].numpy().view(dtype)
        return values.reshape(())[()] if shape is None else values.reshape(shape)

    def _too_deep(self) -> StorageError:
        return StorageError(f"{self._name} is damaged: its tree is more than {MAX_DEPTH} containers deep.")

    def _unlike(self, stored: str, wanted: str, path: str) -> StorageError:
        return StorageError(
            f"At {place(path)}, {self._name} has {stored} where `like` has {wanted}. "
            "Put None in `like` to take a part as it is stored."
        )
