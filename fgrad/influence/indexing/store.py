"""The files of an index: see docs/reference/formats.md. Each is written whole, or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fgrad import io
from fgrad.io import StorageError
from fgrad.io.atomic import replacing
from fgrad.tree.display import quoted

VERSION = 2
MANIFEST, FIT, LOCK = "index.safetensors", "index-fit.safetensors", "index.lock"
# Of a new index's shards. Each is held whole, and is the most work that a crash loses.
MAX_SHARD_ROWS, MAX_SHARD_BYTES = 4096, 2**24

_KIND = "fgrad index"
_DTYPES = {"float32": torch.float32, "float64": torch.float64}
_CHECKSUM_BYTES = 32
_MAX_MANIFEST_BYTES = 2**28  # with a bit for each example
_DIGEST = re.compile("[0-9a-f]{32,64}")
_SHARD = r"rows-[0-9a-f]{16}-[0-9]+\.bin"
_TEMPORARY = re.compile(rf"\.?({_SHARD}|index(-fit)?\.safetensors)\..*tmp")
_REMEDY = "Restore it from a copy, or build the index in a new folder."
_SHARD_REMEDY = "Rebuild it from the data: call fgrad.influence.index with repair=True."


class Part(NamedTuple):
    """The data of the first build, or of one `append`."""

    size: int
    digest: str


class Shard(NamedTuple):
    name: str
    part: Part
    number: int
    start: int  # within the part
    size: int


@dataclass(frozen=True)
class Store:
    """A folder, and its manifest as it was when read. `parts` are those that are finished."""

    folder: Path
    fit: str  # the digest of that file
    widths: list[int]
    dtype: torch.dtype
    shard_size: int
    parts: list[Part]
    version: int
    has_self_scores: bool  # as one more number at the end of each row
    has_losses: bool = False  # as one more number for each member, before that
    removed: Tensor | None = None  # booleans on the CPU, for the first so many examples

    @classmethod
    def create(
        cls,
        folder: Path,
        fit: Any,
        widths: list[int],
        dtype: torch.dtype,
        has_self_scores: bool,
        has_losses: bool,
    ) -> None:
        io.save(folder / FIT, fit)
        most = max(min(MAX_SHARD_ROWS, MAX_SHARD_BYTES // max(sum(widths) * dtype.itemsize, 1)), 1)
        # A power of two, so that the usual batches need no cutting.
        shard_size = 2 ** (most.bit_length() - 1)
        digest = _digest_of(folder / FIT)
        cls(folder, digest, widths, dtype, shard_size, [], VERSION, has_self_scores, has_losses).save()

    @classmethod
    def open(cls, folder: Path) -> Store:
        path = folder / MANIFEST
        if (size := _size_of(path)) > _MAX_MANIFEST_BYTES:
            raise StorageError(f"{path} has {size:,} bytes, too many for the manifest of an index. {_REMEDY}")
        found = io.load(path)
        if not isinstance(found, dict) or not isinstance(found.get("kind"), str) or found["kind"] != _KIND:
            raise StorageError(f"{path} is not the manifest of an index. {_REMEDY}")
        if _is_count(found.get("version")) and found["version"] > VERSION:
            raise StorageError(
                f"{path} has index format {found['version']}, but this fgrad reads up to {VERSION}. "
                "Upgrade fgrad."
            )
        if not _is_valid(found):
            raise StorageError(f"{path} is damaged: its entries do not describe an index. {_REMEDY}")
        parts = [Part(*part) for part in found["parts"]]
        bits = found.get("removed")
        return cls(
            folder,
            found["fit"],
            found["widths"],
            _DTYPES[found["dtype"]],
            found["shard_size"],
            parts,
            found["version"],
            found.get("self_scores", False),
            found.get("losses", False),
            None if bits is None else torch.from_numpy(np.unpackbits(bits.cpu().numpy())).bool(),
        )

    def check_sizes(self) -> None:
        for _, shard in self.finished():
            self._check_size(shard)

    def read_fit(self) -> dict[str, Any]:
        path = self.folder / FIT
        if _digest_of(path) != self.fit:
            raise StorageError(f"{path} is damaged, or is not the file that {MANIFEST} describes. {_REMEDY}")
        found = io.load(path)
        entries = {"dim", "seed", "data", "members", *["samples"] * (self.version == 1)}
        if not isinstance(found, dict) or set(found) != entries:
            raise StorageError(f"{path} does not hold the fit of an index. {_REMEDY}")
        return found

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def width(self) -> int:
        """Of a stored row."""
        return sum(self.widths) + self.has_losses * len(self.widths) + self.has_self_scores

    def shards(self, part: Part) -> Iterator[Shard]:
        for number, start in enumerate(range(0, part.size, self.shard_size)):
            name = f"rows-{part.digest[:16]}-{number:06}.bin"
            yield Shard(name, part, number, start, min(self.shard_size, part.size - start))

    def span(self, part: Part) -> range:
        """The indices of a finished part."""
        start = sum(earlier.size for earlier in self.parts[: self.parts.index(part)])
        return range(start, start + part.size)

    def removed_in(self, indices: range) -> Tensor:
        """A boolean for each."""
        found = torch.zeros(len(indices), dtype=torch.bool, device="cpu")
        if self.removed is not None:
            known = self.removed[indices.start : indices.stop]
            found[: len(known)] = known
        return found

    def remove(self, chosen: Tensor) -> Store:
        """By N booleans. The manifest decides, so a kill that spares some rows changes no answer."""
        store = replace(self, removed=chosen | self.removed_in(range(self.size)))
        store.save()
        for start, shard in store.finished():
            if chosen[start : start + shard.size].any():
                # A copy, since Windows cannot replace a file that is mapped.
                store.write(shard, store.read(shard).clone())
        return store

    def finished(self) -> Iterator[tuple[int, Shard]]:
        """Each shard, after the index of its first row."""
        offset = 0
        for part in self.parts:
            yield from ((offset + shard.start, shard) for shard in self.shards(part))
            offset += part.size

    def finish(self, part: Part) -> None:
        for shard in self.shards(part):  # other ranks may have written to a disk of their own
            self._check_size(shard)
        replace(self, parts=[*self.parts, part]).save()

    def write(self, shard: Shard, rows: Tensor) -> None:
        assert rows.shape == (shard.size, self.width)
        assert rows.dtype == self.dtype
        content = self._erased(shard, rows.cpu()).contiguous().view(torch.uint8).numpy().data
        with replacing(self.folder / shard.name) as file:
            file.write(content)
            file.write(self._checksum(shard, content))

    def read(self, shard: Shard) -> Tensor:
        """(size, width), mapped for as long as the tensor lives, so that resident pages do not add up."""
        path = self.folder / shard.name
        self._check_size(shard)
        with _reading(path, _SHARD_REMEDY), open(path, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._check_size(shard, len(mapped))
        if self._checksum(shard, memoryview(mapped)[:-_CHECKSUM_BYTES]) != mapped[-_CHECKSUM_BYTES:]:
            raise StorageError(
                f"{path} fails its checksum: it is damaged, renamed or from another index. {_SHARD_REMEDY}"
            )
        rows = torch.frombuffer(mapped, dtype=self.dtype, count=shard.size * self.width)
        return self._erased(shard, rows.view(shard.size, -1))

    def _erased(self, shard: Shard, rows: Tensor) -> Tensor:
        """With zeros for the removed examples."""
        if self.removed is None or shard.part not in self.parts:
            return rows
        removed = self.removed_in(self.span(shard.part)[shard.start : shard.start + shard.size])
        return rows.masked_fill(removed[:, None], 0) if removed.any() else rows

    def has(self, shard: Shard) -> bool:
        try:
            self.read(shard)
        except StorageError:
            return False
        return True

    def _checksum(self, shard: Shard, content: memoryview) -> bytes:
        digest = hashlib.sha256(f"{self.fit} {shard.part.digest} {shard.number}\n".encode())
        digest.update(content)
        return digest.digest()

    def _check_size(self, shard: Shard, size: int | None = None) -> None:
        path = self.folder / shard.name
        size = _size_of(path, _SHARD_REMEDY) if size is None else size
        if size != (expected := shard.size * self.width * self.dtype.itemsize + _CHECKSUM_BYTES):
            raise StorageError(f"{path} should have {expected:,} bytes, but has {size:,}. {_SHARD_REMEDY}")

    def save(self) -> None:
        manifest: dict[str, Any] = {
            "kind": _KIND,
            "version": self.version,
            "fit": self.fit,
            "widths": self.widths,
            "dtype": str(self.dtype).removeprefix("torch."),
            "shard_size": self.shard_size,
            "parts": [list(part) for part in self.parts],
        }
        if self.version > 1:
            manifest |= {"self_scores": self.has_self_scores, "losses": self.has_losses}
        if self.removed is not None:
            manifest["removed"] = torch.from_numpy(np.packbits(self.removed.numpy()))
        io.save(self.folder / MANIFEST, manifest)


def holds_index(folder: Path) -> bool:
    """False if one can be started there. A folder with other things in it is an error."""
    if not folder.exists():
        return False
    with _reading(folder):
        names = set(os.listdir(folder))
    if MANIFEST in names:
        return True
    if LOCK in names:  # a build that died before its manifest
        names = {name for name in names - {LOCK, FIT} if not _TEMPORARY.fullmatch(name)}
    if any(name == FIT or re.fullmatch(_SHARD, name) for name in names):
        raise StorageError(f"{folder / MANIFEST} is missing. {_REMEDY}")
    if names:
        raise StorageError(
            f"{folder} is not an index, and holds other files: {quoted(sorted(names))}. "
            "Pass a new or empty folder."
        )
    return False


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """For the only writer. The operating system ends the lock with its process, however that dies."""
    path = folder / LOCK
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
            stack.callback(os.close, descriptor)
            if not _takes_lock(descriptor, stack):
                raise StorageError(
                    f"{path} is held by another writer of this index. Wait for it, or end its process. "
                    "Ranks that build an index together need a fit with group=."
                )
            for name in filter(_TEMPORARY.fullmatch, os.listdir(folder)):  # left by a writer that died
                (folder / name).unlink(missing_ok=True)
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(f"Cannot lock {path} for writing: {error.strerror}.") from error
        yield


def _takes_lock(descriptor: int, stack: contextlib.ExitStack) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Closing is not enough: a loader's forked workers share the descriptor.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextlib.contextmanager
def _reading(path: Path, remedy: str = _REMEDY) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise StorageError(f"{path} is missing. {remedy}") from error
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error


def _size_of(path: Path, remedy: str = _REMEDY) -> int:
    with _reading(path, remedy):
        return path.stat().st_size


def _digest_of(path: Path) -> str:
    if not path.is_file():
        raise StorageError(f"{path} is missing. {_REMEDY}")
    with _reading(path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_digest(value: Any) -> bool:
    """Digests become part of file names, so nothing else may pass."""
    return isinstance(value, str) and _DIGEST.fullmatch(value) is not None


def _are_bits(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.uint8 and value.ndim == 1


def _is_valid(manifest: dict[str, Any]) -> bool:
    match manifest:
        case {"fit": fit, "widths": [_, *_] as widths, "dtype": str(dtype), "parts": list(parts)}:
            return (
                all(map(_is_count, [manifest.get("version"), manifest.get("shard_size"), *widths]))
                and _is_digest(fit)
                and dtype in _DTYPES
                and all(type(manifest.get(name, False)) is bool for name in ("self_scores", "losses"))
                and ("removed" not in manifest or _are_bits(manifest["removed"]))
                and all(
                    type(p) is list and len(p) == 2 and _is_count(p[0]) and _is_digest(p[1]) for p in parts
                )
            )
    return False
