"""Trees in files: `save` and `load`. docs/reference/formats.md describes the format."""

from fgrad.io.errors import StorageError
from fgrad.io.trees import load, save

__all__ = ["StorageError", "load", "save"]
