"""Looking at values inside transformed and compiled functions."""

from fgrad.debug.printing import print

__all__ = ["print"]
