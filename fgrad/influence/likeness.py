"""Which examples are like a query: the cosine of two gradients, however well either has been learnt."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._core.interceptor import Interceptor
from fgrad._core.results import Loss
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.training import Training
from fgrad._torch.calls import Args, Func, Kwargs
from fgrad.errors import relays
from fgrad.influence.members import Member
from fgrad.influence.methods.base import Cosine, Directions, Method, Probe, State, inverse_lengths, unit


def for_likeness(member: Member, weight: float) -> Member:
    method, scored = member.method, member.scored
    if isinstance(method, Likeness):
        return member
    if not scored.objective.depends_on_batches:  # else an example has no gradient of its own
        scored = _AtEvenOdds(scored)
    return Member(Likeness(method), scored, weight)


class Likeness(Cosine):
    """The cosine in the inner product that another method gives, which discounts what all examples share."""

    NAME = "likeness"
    embedding = Method.embedding

    def __init__(self, method: Method) -> None:
        super().__init__(method.training, {})
        self._inner = method.inner_product()

    def query_bytes(self) -> int:
        return self._inner.query_bytes() if self._inner else 0

    def probe(self, queries: Gradients) -> Probe:
        if self._inner is None:
            return super().probe(queries)
        units = unit(queries)
        return Directions(self._inner.probe(units.scaled(self._inverse_roots(units))))

    def weights(self, batch: Gradients) -> Tensor:
        return inverse_lengths(batch) * (self._inverse_roots(unit(batch)) if self._inner else 1)

    def _inverse_roots(self, units: Gradients) -> Tensor:
        assert self._inner is not None
        squares = self._inner.self_products(units)
        return torch.where(squares > 0, squares.rsqrt(), 0)

    def portable_state(self) -> State:
        raise TypeError("The result of likeness() cannot be stored. Save or index the fit that it came from.")

    def settings(self) -> list[str]:
        return [f'of "{self._inner.NAME}"', *self._inner.settings()] if self._inner else []


class _AtEvenOdds(Training):
    """Each example's own loss, and any measure, under `_EvenOdds`."""

    def __init__(self, training: Training) -> None:
        vars(self).update(vars(training.with_plain_loss(functools.partial(_at_even_odds, training.loss))))
        self.notices = copy.copy(training.notices)

    def adopt(self, loss: Loss) -> Loss:
        return functools.partial(_at_even_odds, super().adopt(loss))


def _at_even_odds(loss: Loss, *args: Any) -> Any:
    return _EvenOdds().around(lambda: loss(*args))


class _EvenOdds(Interceptor):
    """Shifts each label's logit by a constant, until the label has a chance of one half.

    A cross-entropy's gradient is that of the log-odds times the chance of error. Without this, the tokens
    that a model has learnt would vanish beside those that it cannot predict.
    """

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func is not F.cross_entropy or args[1].is_floating_point():
            return func(*args, **kwargs)
        logits, labels, *others = args
        axis, fixed = min(1, logits.ndim - 1), logits.detach()
        places = labels.long().clamp(0, logits.shape[axis] - 1).unsqueeze(axis)
        shifts = fixed.scatter(axis, places, -math.inf).logsumexp(axis, True) - fixed.gather(axis, places)
        return func(logits.scatter_add(axis, places, shifts.nan_to_num(0, 0, 0)), labels, *others, **kwargs)
