"""fgrad: a JAX-style, pure-functional layer over PyTorch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from fgrad import debug, nn, optim, random, tree
from fgrad.debug.nans import debug_nans
from fgrad.errors import ChangedError, FgradWarning, MissingKeyError, WriteToClosureError
from fgrad.io import StorageError, load, save
from fgrad.per_example import ExampleGrads, Report, check, per_example_grad
from fgrad.transforms import (
    checkpoint,
    cond,
    custom_jvp,
    custom_root,
    custom_vjp,
    disable_jit,
    eval_shape,
    fixed_point,
    fori_loop,
    grad,
    hessian,
    hvp,
    jacfwd,
    jacrev,
    jit,
    jvp,
    linearize,
    scan,
    stop_gradient,
    switch,
    value_and_grad,
    vjp,
    vmap,
    while_loop,
)
from fgrad.tree import merge, partition

if TYPE_CHECKING:
    from fgrad import curvature, influence, plot

__version__ = "0.1.0"

__all__ = [
    "ChangedError",
    "ExampleGrads",
    "FgradWarning",
    "MissingKeyError",
    "Report",
    "StorageError",
    "WriteToClosureError",
    "check",
    "checkpoint",
    "cond",
    "curvature",
    "custom_jvp",
    "custom_root",
    "custom_vjp",
    "debug",
    "debug_nans",
    "disable_jit",
    "eval_shape",
    "fixed_point",
    "fori_loop",
    "grad",
    "hessian",
    "hvp",
    "influence",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linearize",
    "load",
    "merge",
    "nn",
    "optim",
    "partition",
    "per_example_grad",
    "plot",
    "random",
    "save",
    "scan",
    "stop_gradient",
    "switch",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]


def __getattr__(name: str) -> ModuleType:
    """These load at first use, which keeps `import fgrad` quick."""
    if name in ("curvature", "influence", "plot"):
        return importlib.import_module(f"fgrad.{name}")
    raise AttributeError(f"module 'fgrad' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
