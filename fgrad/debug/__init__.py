"""Look at values inside transformed and compiled functions.

- :func:`fgrad.debug.print` prints the values of every call.
- :func:`fgrad.disable_jit` runs jitted functions as plain Python.
- :func:`fgrad.debug_nans` finds the operation that made a NaN.
"""

from fgrad.debug.printing import print

__all__ = ["print"]
