"""Optimizers as pure functions, in the style of Optax.

An optimizer is a pair of functions, and you hold its state::

    state = optimizer.init(params)
    updates, state = optimizer.update(grads, state, params)
    params = apply_updates(params, updates)

- Optimizers: :func:`sgd`, :func:`adam`, :func:`adamw`, :func:`rmsprop`, :func:`lbfgs`.
- Applying and combining them: :func:`apply_updates`, :func:`chain`, :func:`partition`, :func:`masked`,
  :class:`GradientTransformation`.
- Parts of a chain: :func:`clip_by_global_norm`, :func:`add_decayed_weights`, :func:`scale`,
  :func:`set_to_zero`, :func:`ema`, :func:`scale_by_zoom_linesearch`.
- Wrappers: :class:`MultiSteps`, :func:`apply_if_finite`, :func:`inject_hyperparams`,
  :func:`value_and_grad_from_state`.
- Schedules: :func:`constant_schedule`, :func:`linear_schedule`, :func:`exponential_decay`,
  :func:`cosine_decay_schedule`, :func:`warmup_cosine_decay_schedule`, :func:`piecewise_constant_schedule`,
  :func:`join_schedules`.

:doc:`/docs/how-to/optimizers` has examples.

In the formulas, `g` is the gradient, `p` the parameter, `u` the update and `t` the step. Names, argument
order and defaults are Optax's. The formulas are torch's: over 100 steps in float64, the results agree with
`torch.optim` to 1e-10.

**Parameters** are any tree of floating or complex tensors, matched with the gradients by key. Other leaves
pass through. A Python float is trained if its gradient is a tensor, and then becomes a float64 tensor. The
real and imaginary parts of a complex parameter have a second moment each, unlike in Optax. If the parameters
require grad, autograd records every step. Those from `make_functional` do not.

**A state** is a named tuple of `count` and the moments `mu`, `nu` or `trace`, which are kept in at least
float32. Its structure, shapes and dtypes never change, so a step compiles once. `fgrad.save` stores any
state. Where only a plain dict will do, store `flat = fgrad.tree.to_flat(state)`, and restore it with
`fgrad.tree.replace(optimizer.init(params), flat)`.

**A hyperparameter** is a number, or a tensor with no axes that can be mapped or differentiated. Only a number
is checked for its range.

**A schedule** is any function of the number of steps taken so far, an int64 tensor that starts at 0. In your
own, write `10.0 ** -step`, since `10 ** -step` is 0 for an integer tensor. Those here also take an int or a
tensor of many steps, and return float64. Unlike in Optax, a schedule over zero steps is an error, though a
warmup may be zero.
"""

from fgrad.optim.averaging import ema
from fgrad.optim.conditional import MultiSteps, apply_if_finite
from fgrad.optim.groups import masked, partition
from fgrad.optim.injecting import inject_hyperparams
from fgrad.optim.linesearch import scale_by_zoom_linesearch, value_and_grad_from_state
from fgrad.optim.optimizers import adam, adamw, rmsprop, sgd
from fgrad.optim.quasi_newton import lbfgs
from fgrad.optim.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    piecewise_constant_schedule,
    warmup_cosine_decay_schedule,
)
from fgrad.optim.transformations import (
    GradientTransformation,
    add_decayed_weights,
    apply_updates,
    chain,
    clip_by_global_norm,
    scale,
    set_to_zero,
)

__all__ = [
    "GradientTransformation",
    "MultiSteps",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_if_finite",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "ema",
    "exponential_decay",
    "inject_hyperparams",
    "join_schedules",
    "lbfgs",
    "linear_schedule",
    "masked",
    "partition",
    "piecewise_constant_schedule",
    "rmsprop",
    "scale",
    "scale_by_zoom_linesearch",
    "set_to_zero",
    "sgd",
    "value_and_grad_from_state",
    "warmup_cosine_decay_schedule",
]
