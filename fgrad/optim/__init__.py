"""Optimizers as pairs of pure functions, `init` and `update`, with explicit state."""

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
