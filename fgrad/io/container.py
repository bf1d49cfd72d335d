"""The bytes of a file: named arrays and one description, in safetensors' layout, under a checksum.

The safetensors package reads these files, but is not used on them. It wants all tensors contiguous in host
memory at once, and it opens and maps a file by name, which may meanwhile be replaced or cut short.
"""

import io
import json
import math
import os
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

from fgrad.io.atomic import replacing
from fgrad.io.errors import PathLike, StorageError, naming

VERSION = 1
MAX_HEADER = 100_000_000  # bytes; safetensors' own limit
MAX_AXES = 256
METADATA = "__metadata__"

CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}

SIGNATURE = b'{"__metadata__":{"format":"pt","fgrad":'
# Every header starts so. Eight digits follow: the checksum of all that comes after them.
_START = SIGNATURE + b'"%d","crc32":"' % VERSION
_CHECKED_FROM = len(_START) + 8
_OTHER_FILES = "A model's checkpoint is read by apply.from_state_dict(path)."


def write(path: PathLike, description: str, arrays: Mapping[str, Tensor]) -> None:
    """Arrays may have any strides and device. Those of a dtype without a code get a last axis of bytes."""
    with replacing(path) as file:
        write_to(file, os.fspath(path), description, arrays)


def write_to(file: BinaryIO, path: str, description: str, arrays: Mapping[str, Tensor]) -> None:
    """From the start of the file. `path` is for errors."""
    # Widest first, so that every array is aligned for readers that map the file.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    table: dict[str, Any] = {
        METADATA: {"format": "pt", "fgrad": str(VERSION), "crc32": "0" * 8, "tree": description}
    }
    end = 0
    for name, array in arrays.items():
        start, end = end, end + array.numel() * array.itemsize
        shape = [*array.shape] if array.dtype in CODES else [*array.shape, array.itemsize]
        if len(shape) > MAX_AXES:
            raise StorageError(f'Cannot write {path}: "{name}" has more than {MAX_AXES} axes.')
        table[name] = {"dtype": CODES.get(array.dtype, "U8"), "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER:
        raise StorageError(
            f"Cannot write {path}: describing this tree takes {len(header):,} bytes, and the "
            f"limit is {MAX_HEADER:,}. Keep long lists of numbers in tensors."
        )
    file.write(len(header).to_bytes(8, "little") + header)
    checksum = zlib.crc32(header[_CHECKED_FROM:])
    for array in arrays.values():
        data = _memory(_packed(array))
        file.write(data)
        checksum = zlib.crc32(data, checksum)
    file.seek(8 + len(_START))
    file.write(b"%08x" % checksum)


def read(path: PathLike) -> tuple[str, dict[str, Tensor]]:
    """The description, and the arrays, each in memory of its own."""
    with naming(path, "read"), open(path, "rb") as file:
        return read_from(file, os.fspath(path), os.fstat(file.fileno()).st_size)


def read_from(file: io.BufferedIOBase, name: str, size: int) -> tuple[str, dict[str, Tensor]]:
    header, table = _header(file, name, size)
    metadata = table.pop(METADATA, None)
    if not isinstance(metadata, dict) or "fgrad" not in metadata:
        raise StorageError(f"{name} was not written by fgrad.save. {_OTHER_FILES}")
    if metadata["fgrad"] != str(VERSION):
        raise StorageError(
            f"{name} has format version {metadata['fgrad']!s:.20}, and this fgrad reads version "
            f"{VERSION}. Upgrade fgrad."
        )
    checksum = zlib.crc32(header[_CHECKED_FROM:])
    arrays = _allocated(table, name, size - file.tell())
    for array in arrays.values():
        data = _memory(array)
        if file.readinto(data) != len(data):
            raise StorageError(f"{name} was truncated while it was being read.")
        checksum = zlib.crc32(data, checksum)
    if not header.startswith(_START + b"%08x" % checksum) or not isinstance(metadata.get("tree"), str):
        raise StorageError(f"{name} is damaged, or another program changed it: its checksum is wrong.")
    return metadata["tree"], arrays


def _header(file: io.BufferedIOBase, name: str, size: int) -> tuple[bytes, dict[str, Any]]:
    start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if len(start) < 9:
        raise StorageError(f"{name} is truncated: it has only {size} bytes.")
    if start[8:] != b"{":
        raise StorageError(
            f"{name} is not a safetensors file, so fgrad.save did not write it. {_OTHER_FILES}"
        )
    if length > MAX_HEADER:
        raise StorageError(f"{name} is damaged: its header claims {length:,} bytes, past {MAX_HEADER:,}.")
    if 8 + length > size:
        raise StorageError(
            f"{name} is truncated: it has {size:,} bytes, and its header needs {8 + length:,}."
        )
    file.seek(8)
    header = file.read(length)
    try:
        return header, json.loads(header.decode())
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{name} is damaged: its header is not JSON, or is nested too deeply.") from error


def _allocated(table: dict[str, Any], name: str, available: int) -> dict[str, Tensor]:
    """Nothing is allocated until the table is known to ask for exactly the bytes that are there."""
    try:
        end = 0
        for entry in table.values():
            shape = entry["shape"]
            if len(shape) > MAX_AXES or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
                raise ValueError("bad shape")
            start, end = end, end + math.prod(shape) * _DTYPES[entry["dtype"]].itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError("bad offsets")
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{name} is damaged: its table of arrays makes no sense.") from error
    if end != available:
        problem = "truncated" if end > available else "damaged"
        raise StorageError(f"{name} is {problem}: it has {available:,} bytes of data instead of {end:,}.")
    try:
        return {
            key: torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="cpu")
            for key, entry in table.items()
        }
    except RuntimeError as error:
        raise StorageError(f"Cannot read {name}: {error}") from error


def _packed(array: Tensor) -> Tensor:
    array = array.resolve_conj().resolve_neg()
    if array.itemsize <= 2:  # the rarer narrow dtypes have no kernel for copying
        array = array.view(torch.uint8 if array.itemsize == 1 else torch.int16)
    return array.contiguous().cpu()


def _memory(array: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU."""
    if array.numel() == 0:
        return memoryview(bytearray())
    # Not `reshape`: an axis of size 1 may have any stride, and `view` needs it to be 1.
    return array.as_strided((array.numel(),), (1,)).view(torch.uint8).numpy().data
