"""Checkpoint files of any origin: safetensors, `torch.save`, shards with an index, folders of those."""

import json
import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fgrad.errors import summary
from fgrad.io import container, trees
from fgrad.io.errors import PathLike, StorageError, naming
from fgrad.tree.display import quoted

# What to take from a folder, best first.
_PATTERNS = (
    "model.safetensors",
    "*.safetensors.index.json",
    "*.safetensors",
    "pytorch_model.bin",
    "adapter_model.bin",
    "*index.json",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.bin",
)


def read_checkpoint(source: PathLike) -> Any:
    """Whatever is stored. Its tensors are on the CPU, and may still be mapped from the file."""
    path = Path(source)
    with naming(path, "read"):
        if path.is_dir():
            path = _main_file(path)
    return _shards(path) if path.suffix.lower() == ".json" else _file(path)


def _main_file(folder: Path) -> Path:
    for pattern in _PATTERNS:
        names = sorted(path.name for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(names) == 1:
            return folder / names[0]
        if names:
            raise StorageError(
                f"{folder} holds several checkpoints, or shards without their index: {quoted(names)}. "
                "Give the path of one file."
            )
    raise StorageError(f"{folder} holds no checkpoint: no .safetensors, .pt, .bin or index.json file.")


def _file(path: Path) -> Any:
    """Told apart by content, since people give any suffix to any format."""
    with naming(path, "read"), open(path, "rb") as file:
        start = file.read(64)
    if start[8:].startswith(container.SIGNATURE):
        return trees.read(path)[0]
    if start[8:9] == b"{":
        return _safetensors(path)
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return _weights_only(path)
    if start.startswith(b"version https://git-lfs"):
        raise StorageError(f"{path} is only a Git LFS pointer. Fetch the weights with `git lfs pull`.")
    raise StorageError(f"{path} is truncated or no checkpoint: neither safetensors nor from torch.save.")


def _safetensors(path: Path) -> Any:
    from safetensors.torch import load_file  # slow to import, and seldom needed

    try:
        return load_file(path)
    except Exception as error:
        raise StorageError(f"{path} is truncated or damaged. {summary(error)}") from error


def _weights_only(path: Path) -> Any:
    try:
        with open(path, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S{1,200})", str(error))
        raise StorageError(
            f"{path} {f'holds a pickled {found[1]}' if found else 'is damaged, or holds more than weights'}, "
            "and fgrad runs no code from a file. If you trust it, load it yourself and pass its state_dict."
        ) from error
    except Exception as error:  # torch raises every kind on a broken file
        raise StorageError(f"{path} is truncated, damaged or no state_dict. {summary(error)}") from error


def _shards(index: Path) -> dict[str, Any]:
    names_in: dict[str, list[str]] = {}
    for name, shard in _weight_map(index).items():
        # Links are followed, since a Hugging Face cache is made of them.
        if not isinstance(shard, str) or not re.fullmatch(r"[^/\\:\0]*[^/\\:\0. ]", shard):
            raise StorageError(
                f'{index} puts "{name}" in {shard!r:.100}, which is no file name in its folder.'
            )
        names_in.setdefault(shard, []).append(name)
    if missing := [shard for shard in names_in if not os.path.isfile(index.parent / shard)]:
        raise StorageError(f"{index} names shards that are missing from its folder: {quoted(missing)}.")
    tensors: dict[str, Any] = {}
    for shard, names in names_in.items():
        stored = _file(index.parent / shard)
        if absent := [name for name in names if not isinstance(stored, Mapping) or name not in stored]:
            raise StorageError(
                f"{index.parent / shard} lacks {quoted(absent)}, which {index.name} puts there."
            )
        tensors |= {name: stored[name] for name in names}
    return tensors


def _weight_map(index: Path) -> dict[str, Any]:
    with naming(index, "read"):
        if index.stat().st_size > container.MAX_HEADER:
            raise StorageError(f"{index} is no index of shards: it is past {container.MAX_HEADER:,} bytes.")
        text = index.read_bytes()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{index} is not valid JSON, or is nested too deeply. {summary(error)}") from error
    match content:
        case {"weight_map": dict(weight_map)} if weight_map:
            return weight_map
    raise StorageError(f'{index} is no index of shards: it has no "weight_map" from names to files.')
