"""The one error of stored files."""

import contextlib
import os
from collections.abc import Iterator

PathLike = str | os.PathLike[str]


class StorageError(OSError):
    """A file cannot be written or read, or does not hold what it should.

    This `OSError` names the file. It is raised for a file that is missing, truncated, damaged, foreign or of
    a newer format, for a missing shard, and for a full disk. The files of other programs have no checksum, so
    changed values in them may go unnoticed.

    >>> try:
    ...     fgrad.load("absent.safetensors")
    ... except fgrad.StorageError as error:
    ...     print(error)
    Cannot read absent.safetensors: No such file or directory.
    """


@contextlib.contextmanager
def naming(path: PathLike, verb: str, advice: str = "") -> Iterator[None]:
    """Turn the system's errors, which often name no file, into a `StorageError`."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot {verb} {os.fspath(path)}: {error.strerror or error}.{advice}") from error
