"""`save` and `load`."""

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
    """Store a tree of tensors and plain values in one safetensors file, atomically and without pickle.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fgrad.save(f"{folder}/run.safetensors", {"w": torch.ones(2), "step": 3})
    ...     fgrad.load(f"{folder}/run.safetensors")
    {'w': tensor([1., 1.]), 'step': 3}
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first, as in fgrad.save(path, tree), but got {type(path).__name__}.")
    container.write(path, *encode(tree))


def load(path: PathLike, *, like: Any = None, device: torch.device | str | None = None) -> Any:
    """The tree that `save` stored, with its tensors on `device`, by default the CPU.

    A file cannot ask for a class of yours. `like` is a tree of the same structure and shapes, whose classes
    are used; `None` in it takes that part as stored. Without it they become dicts and lists, with a warning.

    >>> import collections, tempfile
    >>> Run = collections.namedtuple("Run", ["weights", "step"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fgrad.save(f"{folder}/run.safetensors", Run(torch.ones(2), 3))
    ...     fgrad.load(f"{folder}/run.safetensors", like=Run(None, None))
    Run(weights=tensor([1., 1.]), step=3)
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
