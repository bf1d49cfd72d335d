"""Loops and branches."""

from fgrad.transforms.control.branches import cond, switch
from fgrad.transforms.control.loops import fori_loop, while_loop
from fgrad.transforms.control.scan import scan

__all__ = ["cond", "fori_loop", "scan", "switch", "while_loop"]
