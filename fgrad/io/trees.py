"""`save` and `load`."""

from __future__ import annotations

import io
import os
from typing import Any

import torch

from fgrad.errors import warn
from fgrad.io import container
from fgrad.io.decoding import Decoder
from fgrad.io.encoding import encode
from fgrad.io.errors import PathLike
from fgrad.tree.display import quoted


def save(path: PathLike, tree: Any) -> None:
    """Store a tree of tensors and plain values in one safetensors file, without pickle.

    The file is replaced atomically, so readers and a crash see either the old file or the new one.
    :func:`fgrad.load` gives these values back:

    - `None`, `bool`, `int`, `float`, `complex`, `str`, `bytes`, `torch.dtype` and `torch.Size`.
    - `dict`, `list`, `tuple`, `OrderedDict`, `deque` and the states of `fgrad.optim`, in the same order. Keys
      may be plain values or tuples of them.
    - Tensors and parameters, as detached tensors with the same dtype, shape and bits. One tensor under
      several names, as with tied weights, stays one tensor. Any other view becomes a tensor of its own, and
      an expanded axis stays expanded.
    - Sparse tensors, in the same layout. COO is coalesced, and indices are sorted.
    - NumPy arrays and scalars of booleans, numbers, strings or times.
    - Your own named tuples, dataclasses and other containers, if `load` gets `like=`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fgrad.save(f"{folder}/run.safetensors", {"w": torch.ones(2), "step": 3})
    ...     fgrad.load(f"{folder}/run.safetensors")
    {'w': tensor([1., 1.]), 'step': 3}

    Args:
        path: The file to write.
        tree: What to store.

    Raises:
        TypeError: The tree holds a function, a module, a set, an enum, a long double, or a quantized, nested,
            distributed or meta tensor. The message names its path.
        StorageError: The file cannot be written, as on a full disk.

    Note:
        `save` writes a temporary file in the same folder, so the disk needs room for both. A killed process
        leaves a `.NAME.*.tmp` file that you can delete. On Windows, `save` waits up to five seconds for a
        reader to close the file. It copies at most one tensor at a time, besides NumPy arrays and `bytes`.
        :doc:`/docs/reference/formats` has the format and its size limits.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first, as in fgrad.save(path, tree), but got {type(path).__name__}.")
    container.write(path, *encode(tree))


def load(path: PathLike, *, like: Any = None, device: torch.device | str | None = None) -> Any:
    """Read a tree that :func:`fgrad.save` stored.

    Loading runs no code from the file and imports no class. To get your own classes back, pass `like`.
    Without it they become dicts and lists, with a warning. For a model's checkpoint from another program, use
    `apply.from_state_dict`.

    >>> import collections, tempfile
    >>> Run = collections.namedtuple("Run", ["weights", "step"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fgrad.save(f"{folder}/run.safetensors", Run(torch.ones(2), 3))
    ...     fgrad.load(f"{folder}/run.safetensors", like=Run(None, None))
    Run(weights=tensor([1., 1.]), step=3)

    Args:
        path: The file. All of it is read into host memory.
        like: A tree that supplies the classes, while the values come from the file. Its keys, lengths and
            tensor shapes must match the file's, and `None` in it takes that part as stored. It also supplies
            attributes of a container that could not be stored, such as a function.
        device: Where the tensors go. The default is the CPU.

    Returns:
        The stored tree.

    Raises:
        StorageError: The file is missing, truncated, damaged, not fgrad's, or of a newer format.
    """
    if isinstance(like, type):
        raise TypeError(f"like must be an instance, not the class {like.__name__}. Its fields may be None.")
    tree, unknown_classes = read(path, like, device)
    if unknown_classes:
        warn(
            f"{os.fspath(path)} holds instances of {quoted(unknown_classes)}, which are loaded as plain "
            "dicts and lists. To get the classes back, pass like=, a tree of the same structure."
        )
    return tree


def read(path: PathLike, like: Any = None, device: torch.device | str | None = None) -> tuple[Any, list[str]]:
    """The tree, and the classes in it that plain containers stand in for."""
    # A device that is not there is no fault of the file, so torch gets to say so first.
    target = torch.empty(0, device="cpu" if device is None else device).device
    name = os.fspath(path)
    description, arrays = container.read(path)
    decoder = Decoder(name, arrays, target)
    return decoder.tree(description, like), list(decoder.unknown_classes)


def to_bytes(tree: Any, name: str) -> bytes:
    """What `save` would write. `name` is for errors."""
    container.write_to(file := io.BytesIO(), name, *encode(tree))
    return file.getvalue()


def from_bytes(data: bytes, name: str) -> Any:
    description, arrays = container.read_from(io.BytesIO(data), name, len(data))
    return Decoder(name, arrays, torch.device("cpu")).tree(description, None)
