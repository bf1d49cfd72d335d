"""A floor under the root of Adam and RMSprop, for the way back through a run.

In their first steps the update is nearly `sign(g)`, whose slope is a spike at zero. Removing an example is a
finite change that moves past the spike, and the floor widens it to about the size of that change.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from fgrad._torch import devices
from fgrad.optim.scalars import Scalar, fitted, precise

# On the tensor and not in the state, whose structure an optimizer around ours may rely on.
_FLOOR = "fgrad_floor"


class Floor(NamedTuple):
    """`share` times the second moment `nu` that a tensor had after `steps` steps."""

    nu: Tensor
    steps: Tensor
    share: float

    def put_under(self, nu: Tensor) -> None:
        """For any `update` that gets this very tensor, which must be the caller's own."""
        vars(nu)[_FLOOR] = self

    def at(self, count: Tensor, decay: Scalar) -> Tensor:
        """With the bias that the second moment has after `count` steps."""
        decay = precise(decay, count)
        bias = (1 - decay ** devices.widened(count)) / (1 - decay ** devices.widened(self.steps.clamp(min=1)))
        return self.nu * fitted(self.share * bias, self.nu)


def floor_under(nu: Tensor) -> Floor | None:
    return getattr(nu, _FLOOR, None)
