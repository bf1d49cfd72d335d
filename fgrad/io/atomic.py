"""Writing a file so that readers, and a crash, see all of the old or all of the new."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fgrad.io.errors import PathLike, naming

# Seconds between attempts to replace a file that is in use.
PAUSES = tuple(0.01 * 2**n for n in range(9))


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """An open binary file that takes the place of `path` if the block ends without an error.

    An `OSError` becomes a `StorageError` that names `path`. A link is written through.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with replacing(f"{folder}/note") as file:
    ...         _ = file.write(b"whole")
    ...     pathlib.Path(folder, "note").read_bytes()
    b'whole'
    """
    target = Path(os.path.realpath(path))
    # Cut short, since the target's name may already be as long as a name can be.
    temporary = target.parent / f".{target.name[:40]}.{os.urandom(6).hex()}.tmp"
    with naming(path, "write", " Nothing that was stored there has changed."):
        if target.exists() and not target.is_file():
            raise OSError("it is a folder or a device, not a file")
        try:
            with open(temporary, "xb") as file:
                with contextlib.suppress(OSError):  # there is no old file, or the disk has no permissions
                    os.chmod(temporary, stat.S_IMODE(target.stat().st_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(temporary, target)
        except BaseException:
            with contextlib.suppress(OSError):
                temporary.unlink()
            raise
    sync_folder(target.parent)


def _replace(new: Path, target: Path) -> None:
    """Windows refuses while anybody has the target open, which a reader does only briefly."""
    for pause in PAUSES:
        try:
            return os.replace(new, target)
        except PermissionError:
            time.sleep(pause)
    os.replace(new, target)


def sync_folder(folder: PathLike) -> None:
    """Make a folder's list of names survive a power cut, where the system can: Windows cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
