"""Whether training has stopped early, which a few examples' gradients show."""

from __future__ import annotations

from torch import Tensor

from fgrad._dataset.subset import can_sample, sampled
from fgrad._dataset.training import Training

_EXAMPLES = 16
# Of the square of a gradient's length, what an example shares with the others.
_LEAST_SHARED = 0.25


def is_early(training: Training) -> bool:
    """Then the gradients still point one way, and not even the sharpest directions have converged."""
    if training.objective.depends_on_batches:
        return False
    sample = sampled(training, range(_EXAMPLES)) if can_sample(training) else training
    total: Tensor | None = None
    count, squares = 0, 0.0
    for batch in sample.batches("comparing gradients", sample.data):
        gradients = sample.of_loss(batch.part(range(min(batch.examples.size, _EXAMPLES - count))))
        total = gradients.sum() if total is None else total.add_(gradients.sum())
        count, squares = count + gradients.size, squares + float(gradients.square_norms.sum())
        if count == _EXAMPLES:
            break
    assert total is not None
    pairs = float(total.norm()) ** 2 - squares
    return training.group.gather(count > 1 and pairs > _LEAST_SHARED * (count - 1) * squares)[0]
