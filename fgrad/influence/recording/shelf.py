"""A place for values that may outgrow the memory."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from fgrad.io.errors import naming

# A shelf holds this much in memory, and the rest in temporary files.
MEMORY_BYTES = 2**30


class Shelf:
    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[Any, int]] = {}
        self._files: dict[Hashable, str] = {}
        self._bytes, self._numbers, self._folder = 0, itertools.count(), ""

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held or key in self._files

    def __getitem__(self, key: Hashable) -> Any:
        if key in self._held:
            return self._held[key][0]
        return torch.load(self._files[key], weights_only=False)  # from a folder that only this user can enter

    def put(self, key: Hashable, value: Any, tensors: Iterable[Tensor]) -> None:
        """`tensors` are those in the value."""
        self.drop(key)
        size = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        if self._bytes + size <= MEMORY_BYTES:
            self._held[key], self._bytes = (value, size), self._bytes + size
            return
        with naming(tempfile.gettempdir(), "write to", " Free some space there, or set TMPDIR."):
            if not self._folder:
                self._folder = tempfile.mkdtemp(prefix="fgrad-")
                weakref.finalize(self, _remove, self._folder, os.getpid())
            path = os.path.join(self._folder, str(next(self._numbers)))
            with open(path, "wb") as file:
                try:
                    torch.save(value, file)
                except RuntimeError as error:  # how torch reports a full disk
                    os.remove(path)
                    raise OSError(str(error)) from error
        self._files[key] = path

    def drop(self, key: Hashable) -> None:
        if key in self._held:
            self._bytes -= self._held.pop(key)[1]
        elif key in self._files:
            os.remove(self._files.pop(key))


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a loader's worker
        shutil.rmtree(folder, ignore_errors=True)
