"""The step up from EK-FAC: a few steps of conjugate gradients, on a sample of the data."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from fgrad._core.arguments import require_counts
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.subset import can_sample
from fgrad.curvature.matrix import Matrix
from fgrad.curvature.solvers import conjugate_steps
from fgrad.influence.methods.base import Method, Plain, Probe
from fgrad.influence.methods.blockwise import Ekfac

# The state of a fit that was left to "auto" says up to how many queries are refined.
MOST_QUERIES = "refines"
# Beside a sample, EK-FAC counts as so many examples.
_WORTH = 2048


def most_refined(method: Method) -> int:
    """A stored fit may have been loaded beside a stream."""
    can_refine = type(method) is Ekfac and can_sample(method.matrix.training)
    return int(method.state.get(MOST_QUERIES, 0)) if can_refine else 0


def for_queries(method: Method, count: int) -> Method:
    """What answers a call with so many."""
    return (
        _sharing_the_fit(Refined, method)
        if isinstance(method, Ekfac) and count <= most_refined(method)
        else method
    )


def _sharing_the_fit(kind: type[Ekfac], method: Ekfac) -> Ekfac:
    options = {name: value for name, value in method.options.items() if name in kind.OPTIONS}
    other = kind(method.training, method.matrix, options)
    other.damping, other.state, other.blocks = method.damping, method.state, method.blocks
    return other


class Refined(Ekfac):
    """Inverts a mixture. The sample knows how layers act together, and EK-FAC what the sample lacks."""

    NAME = "ekfac_cg"
    OPTIONS: ClassVar[dict[str, Any]] = Ekfac.OPTIONS | {"sample_size": 256, "iterations": 5}
    COPIES = 10
    MAKES_PASSES = True
    STANDS_ALONE = False
    query_bytes = Method.query_bytes
    self_products = Method.self_products
    embedding = Method.embedding

    def needed_bytes(self) -> int:
        require_counts(sample_size=self.options["sample_size"], iterations=self.options["iterations"])
        if self.matrix.size > self.options["sample_size"] and not can_sample(self.matrix.training):
            raise ValueError(
                'method="ekfac_cg" cannot draw a sample from a stream, or from batches whose examples '
                f'interact. Use "ekfac", or pass sample_size={self.matrix.size} for all of the data.'
            )
        return super().needed_bytes()

    def inner_product(self) -> Method:
        return _sharing_the_fit(Ekfac, self)

    @functools.cached_property
    def _sample(self) -> Matrix:
        size = self.options["sample_size"]
        return self.matrix.of_sample(range(size)) if size < self.matrix.size else self.matrix

    def probe(self, queries: Gradients) -> Probe:
        blocks, sample = self.blocks, self._sample
        share = _WORTH / (_WORTH + sample.size)

        def multiply(rotated: Tensor) -> Tensor:
            sampled = blocks.enter(sample.multiply(blocks.leave(rotated))).mul_(1 - share)
            return sampled.addcmul_(rotated, blocks.values, value=share).add_(rotated, alpha=self.damping)

        precondition = functools.partial(torch.mul, blocks.inverse_values(self.damping))
        found = conjugate_steps(
            multiply, blocks.enter(queries.dense()), precondition, self.options["iterations"]
        )
        return Plain(queries.like(blocks.leave(found)))
