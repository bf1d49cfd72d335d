"""From a tree to a JSON description and named arrays."""

import json
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad import _torch
from fgrad.io import classes
from fgrad.io.container import CODES, METADATA
from fgrad.tree.core import MAX_DEPTH, describe, join
from fgrad.tree.display import place
from fgrad.tree.nodes import open_node

# Booleans, numbers, strings and times. Long doubles differ between machines.
NUMPY_DTYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16|[SU]\d{1,9}|[Mm]8(\[\w{1,12}\])?)")

_ROWS, _COLUMNS = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
SPARSE_PARTS = {
    torch.sparse_coo: ("indices", "values"),
    torch.sparse_csr: _ROWS,
    torch.sparse_bsr: _ROWS,
    torch.sparse_csc: _COLUMNS,
    torch.sparse_bsc: _COLUMNS,
}


def torch_name(value: torch.dtype | torch.layout) -> str:
    return str(value).removeprefix("torch.")


def encode(tree: Any) -> tuple[str, dict[str, Tensor]]:
    encoder = _Encoder()
    return json.dumps(encoder.value(tree, "", 0), separators=(",", ":")), encoder.arrays


class _Encoder:
    def __init__(self, is_trial: bool = False) -> None:
        self.arrays: dict[str, Tensor] = {}
        self._is_trial = is_trial  # of `_is_plain`, which the first class of a user ends
        # Each with its owner, so that no address is used again by something else.
        self._seen: dict[Hashable, tuple[Any, Any]] = {}

    def value(self, value: Any, path: str, depth: int) -> Any:
        cls = type(value)
        if value is None or cls in (bool, str):
            return value
        if cls is int:
            # Other JSON readers round past 2**53, and Python limits the length of decimal numbers.
            return value if abs(value) < 2**53 else {"int": hex(value)}
        if cls is list and depth < MAX_DEPTH and all(type(n) is int and abs(n) < 2**53 for n in value):
            return value
        if cls is float:
            return {"float": repr(value)}
        if cls is complex:
            return {"complex": [repr(value.real), repr(value.imag)]}
        if cls is bytes:
            return {"bytes": self._bytes(value, path)}
        if cls is torch.dtype:
            return {"dtype": torch_name(value)}
        if cls is torch.Size:
            return {"size": list(value)}
        if cls in (np.ndarray, np.memmap) or isinstance(value, Tensor | np.generic):
            key = _identity(value, path)
            if key not in self._seen:
                describe_it = self._tensor if isinstance(value, Tensor) else self._numpy
                self._seen[key] = describe_it(value, path), value
            return self._seen[key][0]
        return self._container(value, path, depth)

    def _container(self, value: Any, path: str, depth: int) -> Any:
        node = open_node(value)
        if node is None:
            advice = (
                "Save its state from fgrad.nn.make_functional."
                if isinstance(value, torch.nn.Module)
                else "Turn it into tensors and plain values, or describe it with fgrad.tree.register_node."
            )
            raise _refusal(describe(value), path, advice)
        if depth >= MAX_DEPTH:
            raise ValueError(
                f'Cannot save a tree that is more than {MAX_DEPTH} containers deep, at "{path[:40]}...". '
                "Does it contain itself?"
            )
        name = classes.name_of(node.cls)
        if self._is_trial and node.cls not in (dict, list, tuple) and name not in classes.BUILT_IN:
            raise TypeError(name)
        children = [self.value(child, join(path, key), depth + 1) for key, child in node.entries.items()]
        entries: Any = children
        if not classes.is_positional(node):
            keys = [self._key(key, path, depth + 1) for key in node.entries]
            entries = {"dict": list(zip(keys, children, strict=True))}
        if node.cls in (dict, list):
            return entries
        if node.cls is tuple:
            return {"tuple": children}
        static = {
            key: self.value(part, f"{path}:{key}", depth + 1)
            for key, part in classes.static_of(node).items()
            if self._is_trial or _is_plain(part, depth + 1)
        }
        return {"object": {"class": name, "entries": entries, "static": static}}

    def _key(self, key: Any, path: str, depth: int) -> Any:
        if type(key) not in (str, int) and (isinstance(key, Tensor) or not _is_plain(key, depth)):
            raise _refusal(f"{describe(key)} as a key", path, "Use strings, numbers or tuples of them.")
        return self.value(key, f"{path}:key", depth)

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.layout in SPARSE_PARTS:
            tensor = _sorted(tensor.detach())
            parts = [self._tensor(getattr(tensor, p)(), f"{path}:{p}") for p in SPARSE_PARTS[tensor.layout]]
            return {"sparse": {"layout": torch_name(tensor.layout), "shape": [*tensor.shape], "parts": parts}}
        array = tensor.detach().as_subclass(Tensor)
        for axis, stride in enumerate(tensor.stride()):
            if stride == 0 and tensor.numel() > 0:
                array = array.narrow(axis, 0, 1)
        fields: dict[str, Any] = {"array": self._array(array, path)}
        if tensor.dtype not in CODES:
            fields["dtype"] = torch_name(tensor.dtype)
        if array.shape != tensor.shape:
            fields["expand"] = [*tensor.shape]
        return {"tensor": fields}

    def _numpy(self, value: Any, path: str) -> Any:
        array = np.asarray(value)
        if not NUMPY_DTYPE.fullmatch(array.dtype.str):
            raise _refusal(f"NumPy's dtype {array.dtype}", path, "Convert it with astype() or tolist().")
        fields = {"array": self._bytes(array.tobytes(), path), "dtype": array.dtype.str}
        return {"numpy": fields if isinstance(value, np.generic) else fields | {"shape": [*array.shape]}}

    def _bytes(self, data: bytes, path: str) -> str:
        return self._array(torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)), path)

    def _array(self, array: Tensor, path: str) -> str:
        """Named by its path where possible, so that other programs see a flat state as it is."""
        name = path.encode(errors="backslashreplace").decode()
        while name in self.arrays or name in ("", METADATA):
            name += f"#{len(self.arrays)}"
        self.arrays[name] = array
        return name


def _is_plain(value: Any, depth: int) -> bool:
    """Whether it can be stored, and comes back without the help of `like`."""
    try:
        _Encoder(is_trial=True).value(value, "", depth)
    except (TypeError, ValueError):
        return False
    return True


def _identity(value: Any, path: str) -> Hashable:
    """Equal for tensors that show the same memory in the same way, as tied ones in a `state_dict` do."""
    if not isinstance(value, Tensor):
        return id(value)
    if _torch.is_wrapped(value) or _torch.is_tracing():
        raise _refusal("a tensor inside a transform", path, "Return it, and save it outside.")
    if value.is_meta or torch.nn.parameter.is_lazy(value):
        raise _refusal("a tensor without values", path, "Save a tensor on a real device.")
    if value.is_quantized:
        raise _refusal("a quantized tensor", path, "Save its dequantize() or its int_repr().")
    if value.layout in SPARSE_PARTS:
        return id(value)
    has_own_kernels = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if value.is_nested or value.layout != torch.strided or has_own_kernels:
        raise _refusal("a nested, distributed or opaque tensor", path, "Convert it to ordinary tensors.")
    view = value.storage_offset(), value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
    return _torch.storage_key(value), view


def _refusal(what: str, path: str, advice: str) -> TypeError:
    return TypeError(f"Cannot save {what}, at {place(path)}. {advice}")


def _sorted(sparse: Tensor) -> Tensor:
    """Loading insists on sorted indices, which a product of sparse tensors need not have."""
    if sparse.is_sparse:
        return sparse.coalesce()
    compressed, plain, values = (getattr(sparse, part)() for part in SPARSE_PARTS[sparse.layout])
    try:
        torch.sparse_compressed_tensor(
            compressed, plain, values, sparse.shape, layout=sparse.layout, check_invariants=True
        )
    except RuntimeError:
        entries = sparse.to_sparse_coo().coalesce()  # which may only claim to be sorted
        entries = torch.sparse_coo_tensor(
            entries.indices(), entries.values(), sparse.shape, check_invariants=True
        )
        has_blocks = sparse.layout in (torch.sparse_bsr, torch.sparse_bsc)
        return entries.coalesce().to_sparse(
            layout=sparse.layout, blocksize=values.shape[1:3] if has_blocks else None
        )
    return sparse
