"""Learning rates as functions of `t`, the number of steps taken so far. They give float64 tensors."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from fgrad._torch import devices
from fgrad.optim.scalars import Scalar, check
from fgrad.tree.core import describe

Schedule: TypeAlias = Callable[[Tensor], Scalar]
Curve: TypeAlias = Callable[[Scalar], Tensor]


def constant_schedule(value: Scalar) -> Curve:
    """Make a schedule that never changes.

    >>> fgrad.optim.constant_schedule(0.5)(7)
    tensor(0.5000, dtype=torch.float64)

    Args:
        value: The value at every step.

    Returns:
        A function from the step to the value.
    """
    check("constant_schedule", "at least 0", value=value)
    return _curve(lambda t, value: value * torch.ones_like(t), value)


def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: Scalar, transition_begin: Scalar = 0
) -> Curve:
    """Make a schedule that follows a line, and is constant before and after it.

    >>> fgrad.optim.linear_schedule(1.0, 0.0, 2)(torch.arange(4)).tolist()
    [1.0, 0.5, 0.0, 0.0]

    Args:
        init_value: The value until `transition_begin`.
        end_value: The value from `transition_begin + transition_steps` on.
        transition_steps: The length of the line.
        transition_begin: The step at which the line starts.

    Returns:
        A function from the step to the value.
    """
    name = "linear_schedule"
    check(name, "at least 0", init_value=init_value, end_value=end_value, transition_begin=transition_begin)
    check(name, "above 0", transition_steps=transition_steps)

    def value(t: Tensor, start: Tensor, end: Tensor, steps: Tensor, begin: Tensor) -> Tensor:
        return _blend(start, end, ((t - begin) / steps).clamp(0, 1))

    return _curve(value, init_value, end_value, transition_steps, transition_begin)


def exponential_decay(
    init_value: Scalar,
    transition_steps: Scalar,
    decay_rate: Scalar,
    transition_begin: Scalar = 0,
    staircase: bool = False,
    end_value: Scalar | None = None,
) -> Curve:
    """Make a schedule that changes by a constant factor::

        init_value * decay_rate ** (max(t - transition_begin, 0) / transition_steps)

    >>> fgrad.optim.exponential_decay(1.0, 1, 0.5, end_value=0.2)(torch.arange(4)).tolist()
    [1.0, 0.5, 0.25, 0.2]

    Args:
        init_value: The first value.
        transition_steps: The number of steps in which the value is multiplied by `decay_rate`.
        decay_rate: The factor.
        transition_begin: The step at which the change starts.
        staircase: Whether to round the exponent down.
        end_value: A value at which it stops, whether it falls or grows.

    Returns:
        A function from the step to the value.
    """
    name = "exponential_decay"
    bound = 0.0 if end_value is None else end_value
    check(name, "at least 0", init_value=init_value, transition_begin=transition_begin, end_value=bound)
    check(name, "above 0", transition_steps=transition_steps, decay_rate=decay_rate)

    def value(t: Tensor, start: Tensor, steps: Tensor, rate: Tensor, begin: Tensor, end: Tensor) -> Tensor:
        periods = (t - begin).clamp_min(0) / steps
        decayed: Tensor = start * rate ** (periods.floor() if staircase else periods)
        if end_value is None:
            return decayed
        return torch.where(rate < 1, torch.maximum(decayed, end), torch.minimum(decayed, end))

    return _curve(value, init_value, transition_steps, decay_rate, transition_begin, bound)


def cosine_decay_schedule(
    init_value: Scalar, decay_steps: Scalar, alpha: Scalar = 0.0, exponent: Scalar = 1.0
) -> Curve:
    """Make a schedule that falls along half a cosine::

        init_value * (alpha + (1 - alpha) * ((1 + cos(pi * min(t / decay_steps, 1))) / 2) ** exponent)

    >>> fgrad.optim.cosine_decay_schedule(1.0, 2)(torch.arange(4)).tolist()
    [1.0, 0.5, 0.0, 0.0]

    Args:
        init_value: The value at step 0.
        decay_steps: The number of steps over which it falls.
        alpha: The last value, as a fraction of `init_value`.
        exponent: The power to which the cosine is raised.

    Returns:
        A function from the step to the value.
    """
    name = "cosine_decay_schedule"
    check(name, "at least 0", init_value=init_value, alpha=alpha)
    check(name, "above 0", decay_steps=decay_steps, exponent=exponent)

    def value(t: Tensor, start: Tensor, steps: Tensor, alpha: Tensor, exponent: Tensor) -> Tensor:
        return _cosine(start, start * alpha, t / steps, exponent)

    return _curve(value, init_value, decay_steps, alpha, exponent)


def warmup_cosine_decay_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: Scalar,
    decay_steps: Scalar,
    end_value: Scalar = 0.0,
    exponent: Scalar = 1.0,
) -> Curve:
    """Make a schedule that rises along a line, and then falls along half a cosine::

        init_value + (peak_value - init_value) * t / warmup_steps    while t < warmup_steps, and then
        end_value + (peak_value - end_value) * ((1 + cos(pi * x)) / 2) ** exponent
        with x = min((t - warmup_steps) / (decay_steps - warmup_steps), 1)

    >>> fgrad.optim.warmup_cosine_decay_schedule(0.0, 1.0, 2, 4)(torch.arange(6)).tolist()
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]

    Args:
        init_value: The value at step 0.
        peak_value: The value at `warmup_steps`.
        warmup_steps: The length of the line.
        decay_steps: The step at which it reaches `end_value`. This count includes the warmup.
        end_value: The last value.
        exponent: The power to which the cosine is raised.

    Returns:
        A function from the step to the value.
    """
    name = "warmup_cosine_decay_schedule"
    check(name, "at least 0", init_value=init_value, peak_value=peak_value, end_value=end_value)
    check(name, "at least 0", warmup_steps=warmup_steps)
    check(name, "above 0", decay_steps=decay_steps, exponent=exponent)
    cosine_steps = decay_steps - warmup_steps
    if not isinstance(cosine_steps, Tensor) and cosine_steps <= 0:
        raise ValueError(
            f"{name}: decay_steps includes the warmup, so it must be above warmup_steps ({warmup_steps}), "
            f"but is {decay_steps}. Pass the total number of steps."
        )

    def value(
        t: Tensor, start: Tensor, peak: Tensor, end: Tensor, warmup: Tensor, total: Tensor, exponent: Tensor
    ) -> Tensor:
        warming = t < warmup
        rising = _blend(start, peak, t / torch.where(warming, warmup, 1.0))  # The warmup may be 0 steps.
        return torch.where(warming, rising, _cosine(peak, end, (t - warmup) / (total - warmup), exponent))

    return _curve(value, init_value, peak_value, end_value, warmup_steps, decay_steps, exponent)


def piecewise_constant_schedule(
    init_value: Scalar, boundaries_and_scales: Mapping[int, Scalar] | None = None
) -> Curve:
    """Make a schedule that is multiplied by given factors at given steps.

    >>> fgrad.optim.piecewise_constant_schedule(1.0, {1: 0.5, 3: 0.5})(torch.arange(4)).tolist()
    [1.0, 0.5, 0.5, 0.25]

    Args:
        init_value: The first value.
        boundaries_and_scales: A dict of step to factor. With `{1000: 0.1}`, the value is a tenth from step
            1000 on.

    Returns:
        A function from the step to the value.
    """
    name = "piecewise_constant_schedule"
    if not isinstance(boundaries_and_scales, Mapping | None):
        raise TypeError(
            f"{name}: boundaries_and_scales is {describe(boundaries_and_scales)}. "
            "Pass a dict of step to factor, such as {1000: 0.1}."
        )
    scales = dict(boundaries_and_scales or {})
    check(name, "at least 0", init_value=init_value)
    for boundary, scale in scales.items():
        check(name, "at least 0", **{"each boundary": boundary, f"the scale at {boundary}": scale})

    def value(t: Tensor, start: Tensor, *factors: Tensor) -> Tensor:
        rate = start * torch.ones_like(t)
        for boundary, factor in zip(scales, factors, strict=True):
            rate = torch.where(t >= boundary, rate * factor, rate)
        return rate

    return _curve(value, init_value, *scales.values())


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int | Tensor]) -> Curve:
    """Run several schedules one after another.

    >>> warmup, rest = fgrad.optim.linear_schedule(0.0, 1.0, 2), fgrad.optim.exponential_decay(1.0, 1, 0.5)
    >>> fgrad.optim.join_schedules([warmup, rest], [2])(torch.arange(5)).tolist()
    [0.0, 0.5, 1.0, 0.5, 0.25]

    Args:
        schedules: The schedules.
        boundaries: The steps at which the next schedule starts. It counts its own steps from there.

    Returns:
        A function from the step to the value.
    """
    name, schedules, boundaries = "join_schedules", list(schedules), list(boundaries)
    if not all(map(callable, schedules)):
        raise TypeError(f"{name}: each schedule must be a function. For a number, use constant_schedule.")
    if len(boundaries) != len(schedules) - 1:
        raise ValueError(
            f"{name}: give one boundary between each two schedules, not {len(boundaries)} for "
            f"{len(schedules)} schedules."
        )
    for boundary in boundaries:
        check(name, "at least 0", **{"each boundary": boundary})
    known = [boundary for boundary in boundaries if not isinstance(boundary, Tensor)]
    if any(first > second for first, second in itertools.pairwise(known)):
        raise ValueError(f"{name}: boundaries count from step 0, so they must rise, but are {known}.")

    def schedule(count: Scalar) -> Tensor:
        t = count if isinstance(count, Tensor) else torch.tensor(count, dtype=_dtype_of(count))
        rate = devices.widened(torch.zeros_like(t))
        for part, start, stop in zip(schedules, [0, *boundaries], [*boundaries, None], strict=True):
            is_now = t >= start if stop is None else (t >= start) & (t < stop)
            # Outside its own steps a schedule may be NaN, which a derivative would pick up.
            value = part(torch.where(is_now, t - start, 0))
            rate = torch.where(is_now.to(rate.device), _beside(rate, value), rate)
        return rate

    return schedule


def _dtype_of(count: float) -> torch.dtype:
    return torch.int64 if isinstance(count, int) else torch.float64


def _curve(formula: Callable[..., Tensor], *settings: Scalar) -> Curve:
    """`formula(t, *settings)` with every argument a float64 tensor."""

    def schedule(count: Scalar) -> Tensor:
        if isinstance(count, Tensor):
            t = devices.widened(count)
        else:
            t = torch.tensor(
                count, dtype=torch.float64, device=devices.float64_home(torch.get_default_device())
            )
        return formula(t, *(_beside(t, setting) for setting in settings))

    return schedule


def _beside(t: Tensor, value: Scalar) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(t.device).double()
    return torch.full((), value, dtype=torch.float64, device=t.device)


def _blend(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return start * (1 - share) + end * share


def _cosine(start: Tensor, end: Tensor, progress: Tensor, exponent: Tensor) -> Tensor:
    height = (1 + torch.cos(math.pi * progress.clamp(0, 1))) / 2
    # The inner `where` keeps the infinite derivatives of a power of zero out of the backward pass.
    is_over = height == 0
    return _blend(end, start, torch.where(is_over, 0.0, torch.where(is_over, 1.0, height) ** exponent))
