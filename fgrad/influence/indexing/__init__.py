"""Projected, preconditioned training gradients on disk: built once, queried many times."""

from fgrad.influence.indexing.asking import Index
from fgrad.influence.indexing.public import index

__all__ = ["Index", "index"]
