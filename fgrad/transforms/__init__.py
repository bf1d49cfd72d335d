"""Function transforms."""

from fgrad.transforms import routing as _routing  # noqa: F401  (registers its interception)
from fgrad.transforms.checkpoint import checkpoint
from fgrad.transforms.control import cond, fori_loop, scan, switch, while_loop
from fgrad.transforms.custom import custom_jvp, custom_vjp, stop_gradient
from fgrad.transforms.eval_shape import eval_shape
from fgrad.transforms.grad import grad, value_and_grad
from fgrad.transforms.implicit import custom_root, fixed_point
from fgrad.transforms.jacobians import hessian, hvp, jacfwd, jacrev
from fgrad.transforms.jit import disable_jit, jit
from fgrad.transforms.linear import jvp, linearize, vjp
from fgrad.transforms.vmap import vmap

__all__ = [
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_root",
    "custom_vjp",
    "disable_jit",
    "eval_shape",
    "fixed_point",
    "fori_loop",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linearize",
    "scan",
    "stop_gradient",
    "switch",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
