"""The steps of torch's optimizers as pure functions, to be differentiated. Replays call the real ones.

A removal is a finite change, and moves past the spike that the derivative of `g / |g|` has at zero. So each
rule puts a floor under its root: a `share` of the second moment at the end of the run, by coordinate.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad.tree.core import describe

Moments = dict[str, Tensor]


class Given(NamedTuple):
    """What a rule knows besides the parameter and its gradient."""

    options: Mapping[str, Any]
    moments: Mapping[str, Any]  # before the step. Empty at first
    last: Mapping[str, Any]  # after the last step of the run
    share: float

    @property
    def step(self) -> float:
        """Counted from 1."""
        return float(self.moments.get("step", 0)) + 1

    def averaged(self, name: str, value: Tensor, weight: float) -> Tensor:
        old = self.moments.get(name)
        return value * weight if old is None else torch.lerp(old, value, weight)

    def floor(self, name: str, filled: Callable[[float], float] = lambda step: 1.0) -> Tensor | float:
        """`filled(step)` is the moment after that many steps of size 1."""
        if not self.share or name not in self.last:
            return 0.0
        floor: Tensor = self.last[name] * (self.share * filled(self.step) / filled(float(self.last["step"])))
        return floor

    def plain(self, p: Tensor, g: Tensor) -> Tensor:
        """The gradient of what is minimized, with a weight decay that is not decoupled."""
        g, decay = -g if self.options.get("maximize") else g, self.options.get("weight_decay", 0)
        return torch.add(g, p, alpha=float(decay)) if decay and not self.is_decoupled else g

    @property
    def is_decoupled(self) -> bool:
        return bool(self.options.get("decoupled_weight_decay"))

    def decayed(self, p: Tensor, rate: float) -> Tensor:
        decay = float(self.options.get("weight_decay", 0))
        return p * (1 - rate * decay) if decay else p


# (parameter, gradient, the rest) -> the new parameter, and the new moments
Rule = Callable[[Tensor, Tensor, Given], tuple[Tensor, Moments]]


def _root(square: Tensor, floor: Tensor | float) -> Tensor:
    """Never of zero, where the slope is infinite."""
    return (square + (floor + torch.finfo(square.dtype).tiny)).sqrt()


def _rms(tensor: Tensor) -> Tensor:
    return _root(tensor.square().mean(), 0.0)


def _sgd(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments]:
    options, g, new = given.options, given.plain(p, g), {}
    if momentum := float(options["momentum"]):
        old = given.moments.get("momentum_buffer")
        trace = g.clone() if old is None else torch.add(old * momentum, g, alpha=1 - options["dampening"])
        g, new = (
            torch.add(g, trace, alpha=momentum) if options["nesterov"] else trace,
            {"momentum_buffer": trace},
        )
    return torch.add(p, g, alpha=-float(options["lr"])), new


def _adam_moments(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments, Tensor]:
    """The gradient, the new moments, and the root of the second before its correction."""
    g, (first, second) = given.plain(p, g), map(float, given.options["betas"])
    new = {"exp_avg": given.averaged("exp_avg", g, 1 - first)}
    square = new["exp_avg_sq"] = given.averaged("exp_avg_sq", g.square(), 1 - second)
    if given.options.get("amsgrad"):
        square = new["max_exp_avg_sq"] = torch.maximum(given.moments.get("max_exp_avg_sq", square), square)
    return g, new, _root(square, given.floor("exp_avg_sq", lambda step: 1 - second**step))


def _adam(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments]:
    _, new, root = _adam_moments(p, g, given)
    rate, (first, second) = (
        float(given.options["lr"]),
        (1 - float(b) ** given.step for b in given.options["betas"]),
    )
    direction = new["exp_avg"] / (root + given.options["eps"] * math.sqrt(second))
    p = given.decayed(p, rate) if given.is_decoupled else p
    return torch.add(p, direction, alpha=-rate * math.sqrt(second) / first), new


def _radam(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments]:
    _, new, root = _adam_moments(p, g, given)
    rate, (first, second), step = float(given.options["lr"]), given.options["betas"], given.step
    most = 2 / (1 - second) - 1
    length = most - 2 * step * second**step / (1 - second**step)
    direction = new["exp_avg"] / (1 - first**step)
    if length > 5:
        rectifier = (length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length)
        direction = direction * math.sqrt(rectifier * (1 - second**step)) / (root + given.options["eps"])
    return (given.decayed(p, rate) if given.is_decoupled else p) - rate * direction, new


def _nadam(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments]:
    g, new, root = _adam_moments(p, g, given)
    options, step = given.options, given.step
    rate, (first, second) = float(options["lr"]), options["betas"]
    now, then = (first * (1 - 0.5 * 0.96 ** (t * options["momentum_decay"])) for t in (step, step + 1))
    product = float(given.moments.get("mu_product", 1)) * now
    direction = g * ((1 - now) / (1 - product)) + new["exp_avg"] * (then / (1 - product * then))
    direction = direction / (root / math.sqrt(1 - second**step) + options["eps"])
    return (given.decayed(p, rate) if given.is_decoupled else p) - rate * direction, new


def _rmsprop(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments]:
    options, g = given.options, given.plain(p, g)
    new = {"square_avg": (square := given.averaged("square_avg", g.square(), 1 - options["alpha"]))}
    if options["centered"]:
        new["grad_avg"] = given.averaged("grad_avg", g, 1 - options["alpha"])
        square = (square - new["grad_avg"].square()).clamp_min(0)
    g = g / (_root(square, given.floor("square_avg", lambda t: 1 - options["alpha"] ** t)) + options["eps"])
    if options["momentum"] > 0:
        g = new["momentum_buffer"] = g + given.moments.get("momentum_buffer", 0) * options["momentum"]
    return p - float(options["lr"]) * g, new


def _adagrad(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments]:
    options, g = given.options, given.plain(p, g)
    total = given.moments.get("sum", options["initial_accumulator_value"]) + g.square()
    rate = float(options["lr"]) / (1 + (given.step - 1) * options["lr_decay"])
    return p - rate * g / (_root(total, given.floor("sum", lambda step: step)) + options["eps"]), {
        "sum": total
    }


def _adadelta(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments]:
    options, g = given.options, given.plain(p, g)
    square = given.averaged("square_avg", g.square(), 1 - options["rho"])
    floor = given.floor("square_avg", lambda step: 1 - options["rho"] ** step)
    change = (
        g
        * (given.moments.get("acc_delta", 0) + options["eps"]) ** 0.5
        / _root(square + options["eps"], floor)
    )
    new = {
        "square_avg": square,
        "acc_delta": given.averaged("acc_delta", change.square(), 1 - options["rho"]),
    }
    return p - float(options["lr"]) * change, new


def _adafactor(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments]:
    options = given.options
    g, rate, weight = (
        -g if options["maximize"] else g,
        float(options["lr"]),
        given.step ** options["beta2_decay"],
    )
    least = torch.finfo(p.dtype).eps if options["eps"][0] is None else options["eps"][0]
    if g.ndim > 1:
        axes = {"row_var": -1, "col_var": -2}
        new = {name: given.averaged(name, g.square().mean(axis, True), weight) for name, axis in axes.items()}
        rows, columns = (new[name] + given.floor(name) for name in axes)
        square = rows @ columns / rows.mean(-2, True).clamp_min(least)
    else:
        new = {"variance": given.averaged("variance", g.square(), weight)}
        square = new["variance"] + given.floor("variance")
    update = g * square.clamp_min(least**2).rsqrt()
    size = _rms(p).clamp_min(options["eps"][1]) * min(rate, given.step**-0.5)
    return given.decayed(p, rate) - update * (size / (_rms(update) / options["d"]).clamp_min(1)), new


def _adafactor_of_transformers(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments]:
    options, step = given.options, given.step
    rate: Any = options["lr"]
    if options["relative_step"]:
        rate = min(1e-6 * step if options["warmup_init"] else 1e-2, step**-0.5)
    rate = rate * _rms(p).clamp_min(options["eps"][1]) if options["scale_parameter"] else rate
    square, weight = g.square() + options["eps"][0], step ** options["decay_rate"]
    if g.ndim > 1:
        axes = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}
        new = {name: given.averaged(name, square.mean(axis), weight) for name, axis in axes.items()}
        rows, columns = (new[name] + given.floor(name) for name in axes)
        update = g / (rows / rows.mean(-1, True)).sqrt()[..., None] / columns.sqrt()[..., None, :]
    else:
        new = {"exp_avg_sq": given.averaged("exp_avg_sq", square, weight)}
        update = g / (new["exp_avg_sq"] + given.floor("exp_avg_sq")).sqrt()
    update = update * (rate / (_rms(update) / options["clip_threshold"]).clamp_min(1))
    if options["beta1"] is not None:
        update = new["exp_avg"] = given.averaged("exp_avg", update, 1 - options["beta1"])
    return given.decayed(p, rate) - update, new


def _muon(p: Tensor, g: Tensor, given: Given) -> tuple[Tensor, Moments]:
    """In the parameter's precision, where torch has bfloat16. Five iterations are smooth enough."""
    options, (rows, columns) = given.options, p.shape
    trace = given.averaged("momentum_buffer", g, 1 - options["momentum"])
    x = torch.lerp(g, trace, options["momentum"]) if options["nesterov"] else trace
    x, (a, b, c) = x.T if rows > columns else x, options["ns_coefficients"]
    x = x / _root(x.square().sum(), 0.0).clamp_min(options["eps"])
    for _ in range(options["ns_steps"]):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    squares = {"match_rms_adamw": 0.04 * max(rows, columns), "spectral_unclamped": rows / columns}
    rate, scale = (
        float(options["lr"]),
        math.sqrt(squares.get(options["adjust_lr_fn"], max(1, rows / columns))),
    )
    return given.decayed(p, rate) - rate * scale * (x.T if rows > columns else x), {"momentum_buffer": trace}


# By package and class. AdamW is an Adam.
RULES: dict[tuple[str, str], Rule] = {
    ("torch", "SGD"): _sgd,
    ("torch", "Adam"): _adam,
    ("torch", "RAdam"): _radam,
    ("torch", "NAdam"): _nadam,
    ("torch", "RMSprop"): _rmsprop,
    ("torch", "Adagrad"): _adagrad,
    ("torch", "Adadelta"): _adadelta,
    ("torch", "Adafactor"): _adafactor,
    ("torch", "Muon"): _muon,
    ("transformers", "Adafactor"): _adafactor_of_transformers,
}


def rule_of(optimizer: Any) -> Rule:
    for cls in type(optimizer).__mro__:
        if rule := RULES.get((cls.__module__.partition(".")[0], cls.__name__)):
            return rule
    raise TypeError(
        f"The optimizer is {describe(optimizer)}, whose step fgrad cannot differentiate. Train with torch's "
        "SGD, Adam, AdamW, NAdam, RAdam, RMSprop, Adagrad, Adadelta, Adafactor or Muon, or a list of them."
    )


def follows_rule(optimizer: Any, step: Callable[[], object]) -> bool:
    """Takes the step, and compares a few parameters with their rule. A subclass may step otherwise."""
    expected = []
    for group in optimizer.param_groups:
        given = (p for p in group["params"] if p.grad is not None and p.itemsize >= 4)
        for p in {p.ndim: p for p in sorted(given, key=Tensor.numel, reverse=True)}.values():
            known = Given(group, optimizer.state.get(p, {}), {}, 0.0)
            expected.append(
                (p, p.detach().clone(), rule_of(optimizer)(p.detach(), p.grad.to_dense(), known)[0])
            )
    step()
    tolerance = 0.5 if rule_of(optimizer) is _muon else 0.01  # which rounds to bfloat16
    return all(
        (p.detach() - new).norm()
        <= tolerance * (new - old).norm() + 4 * torch.finfo(p.dtype).eps * old.norm()
        for p, old, new in expected
    )
