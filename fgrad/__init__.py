"""Transforms of pure functions, and per-example gradients.

A transform takes a function and returns a function. The transforms have JAX's names and argument order, take
any tree of tensors, and nest in any order. :doc:`/docs/reference/jax` lists where they differ from JAX.

- Gradients: :func:`grad`, :func:`value_and_grad`, :func:`stop_gradient`.
- Per-example gradients: :func:`per_example_grad`, :class:`ExampleGrads`, :func:`check`, :class:`Report`.
- Mapping and compiling: :func:`vmap`, :func:`jit`, :func:`checkpoint`, :func:`eval_shape`.
- Other derivatives: :func:`jvp`, :func:`vjp`, :func:`linearize`, :func:`jacfwd`, :func:`jacrev`,
  :func:`hessian`, :func:`hvp`, :class:`custom_jvp`, :class:`custom_vjp`.
- Loops and branches: :func:`scan`, :func:`fori_loop`, :func:`while_loop`, :func:`cond`, :func:`switch`.
- Solvers: :func:`custom_root`, :func:`fixed_point`.
- Trees and files: :func:`partition`, :func:`merge`, :func:`save`, :func:`load`.
- Debugging: :func:`disable_jit`, :func:`debug_nans`.
- Errors and warnings: :class:`ChangedError`, :class:`MissingKeyError`, :class:`StorageError`,
  :class:`WriteToClosureError`, :class:`FgradWarning`.

In shapes, B counts the examples of a batch, N the training examples, Q the queries, P the entries of
`params`, and T the positions in an example.
"""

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
