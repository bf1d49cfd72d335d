"""From a module to a tree of tensors and a pure function."""

from fgrad.nn.functional import Apply, make_functional
from fgrad.nn.initializing import init

__all__ = ["Apply", "init", "make_functional"]
