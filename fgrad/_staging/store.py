"""The folder that keeps compiled graphs for later processes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import marshal
import os
import platform
import shutil
import stat
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from fgrad._torch import compiler
from fgrad.errors import summary, warn

MOST_BYTES = 2**30
_ABANDONED_AFTER = 24 * 3600  # seconds, for what a killed process has left


def folder() -> Path:
    """It holds code that will run, so nobody else may write to it."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = Path(os.path.expanduser(os.environ.get("FGRAD_CACHE_DIR") or f"{home}/fgrad"), "jit").absolute()
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(path.stat()):
            raise PermissionError("other users can write to it")
        if not os.access(path, os.W_OK | os.X_OK):
            raise PermissionError("it is read-only")
        if os.statvfs(path).f_flag & getattr(os, "ST_NOEXEC", 0):
            raise PermissionError("its file system forbids running code")
    except OSError as error:
        return _temporary_folder(path, summary(error))
    return path


@functools.cache
def _temporary_folder(unusable: Path, reason: str) -> Path:
    warn(
        f"jit cannot keep compiled code in {unusable} ({reason}), so each process compiles anew. "
        "Set FGRAD_CACHE_DIR to a folder of your own."
    )
    path = tempfile.mkdtemp(prefix="fgrad-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def machine() -> str:
    """The CPU, the system, Python and torch."""
    cpu: dict[str, str] = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in iter(lines.readline, ""):
            if not line.strip():  # the next core follows
                break
            name, _, value = line.partition(":")
            cpu[name.strip()] = value.strip()
    parts = (
        (str(torch.__version__), torch.version.git_version, torch.backends.cpu.get_cpu_capability()),
        (sys.version, sys.platform, platform.machine(), platform.libc_ver()),
        [cpu.get(name) for name in ("model name", "CPU part", "flags", "Features", "features", "cpu", "isa")],
        None if cpu else platform.node(),  # the CPU is unknown, so share nothing with other hosts
    )
    return repr(parts)


@functools.cache
def release() -> tuple[str, str]:
    """Of fgrad. Between releases, its version does not tell whether the way of compiling has changed."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(compiler.__file__).parent.glob("*.py")))
    return sys.modules["fgrad"].__version__, hashlib.sha256(sources).hexdigest()


def read(key: str) -> Any:
    """None if there is no such entry, or it is damaged."""
    path = folder() / f"{key}.step"
    try:
        with path.open("rb") as file:
            checksum, data = file.read(32), file.read()
            if not _is_private(os.fstat(file.fileno())) or checksum != _checksum(key, data):
                return None
        os.utime(path)
    except OSError:
        return None
    return marshal.loads(data)


def write(key: str, entry: Any) -> None:
    """`entry` is made of strings, bytes and lists. A full disk only costs the next process its time."""
    place, data = folder(), marshal.dumps(entry)
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=place) as scratch:
        path = Path(scratch, "entry")
        path.touch(0o600)
        path.write_bytes(_checksum(key, data) + data)
        os.replace(path, place / f"{key}.step")
    _trim(place)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _trim(place: Path) -> None:
    """Deletes the least recently used entries and precompiled headers. Other processes may do so too."""
    files = []
    for path in place.glob("*"):
        with contextlib.suppress(OSError):
            status = path.lstat()
            if path.suffix in (".step", ".gch"):
                files.append((status.st_mtime, status.st_size, path))
            elif path.name.startswith("tmp") and time.time() - status.st_mtime > _ABANDONED_AFTER:
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
