"""How many examples run at once, from what they were measured to take and the memory that is there.

The data is always read in the same batches, which decide padding and digests. A pass cuts those into pieces.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from fgrad._dataset.group import Group
from fgrad._dataset.peak import Peak
from fgrad._dataset.room import SMALLER_BATCHES, Room
from fgrad._factors.memory import TooLargeError
from fgrad.errors import unless_out_of_memory
from fgrad.per_example.engine import GradientPass
from fgrad.per_example.examples import Examples

# For the gradients of a batch on a CPU, where more examples at once are no faster.
WORKING_BYTES = 2**29
# Of the free memory. A product with second derivatives takes up to four times as much as the gradients.
_SHARE = 1 / 5
_FEW_BYTES = 2**19  # for one example, which need no closer look
LEAST_SAMPLE = 8  # examples on which a loss is checked


class Cut(NamedTuple):
    """Of one batch. Below `least` examples, a piece would be of no use."""

    most: int
    bytes_each: int = 1
    least: int = 1

    @classmethod
    def none(cls, examples: Examples) -> Cut:
        return cls(examples.size, least=examples.size)

    def pieces(self, size: int) -> list[range]:
        count = -(-size // self.most)
        ends = [-(-size * number // count) for number in range(count + 1)]
        return list(itertools.starmap(range, itertools.pairwise(ends)))


class Sizing:
    """Knows what the gradient of an example takes. They are moved to `device` for that, if there is one."""

    def __init__(self, run: GradientPass, room: Room, device: torch.device | None) -> None:
        self._run, self.room, self._device = run, room, device
        self._known: dict[int, int] = {}  # the bytes of an example, by its length

    def start(self, sample: Examples, group: Group) -> None:
        """All ranks call this together."""
        if not self._known:
            self._measure(sample)
        self._known = group.gather(self._known)[0]

    def of_another(self, run: GradientPass) -> Sizing:
        """For a measure, which starts from what the loss takes."""
        other = Sizing(run, self.room, self._device)
        other._known = dict(self._known)
        return other

    def for_values(self, examples: Examples, is_own: bool, run: Callable[[Examples], object]) -> Cut:
        """As many as can go through `run`, which takes no gradients."""
        pair = self._placed(examples.part(range(min(examples.size, 2))))
        each = max(Peak(lambda: run(pair), self.room).most // 2, 1)
        wanted = min(examples.size * each, math.inf if is_own else 2 * WORKING_BYTES)
        return Cut(max(int(self.room.granted("batch", wanted, 0.8) // each), 2), each, 2)

    def cut(self, examples: Examples, is_own: bool, is_check: bool = False) -> Cut:
        """`is_own` if the user chose the batches. A check looks for interaction, and takes few gradients."""
        room = self.room
        most = WORKING_BYTES if room.device.type == "cpu" and not is_own else math.inf

        def count(wanted: int, most: float, share: float) -> int:
            each = self.bytes_each(examples)
            return int(room.granted("batch", min(wanted * each, most), share) // each)

        if count(examples.size, most, _SHARE) < examples.size and self._is_new(examples):
            self._measure(examples)
        found = count(examples.size, most, 1 if is_check and is_own else _SHARE)
        if found < examples.size:  # a power of 2, so that it seldom moves with the free memory
            found = 2 ** (max(found, 1).bit_length() - 1)
        if is_check:
            found = max(found, count(LEAST_SAMPLE, math.inf, 2 * _SHARE), 2)
        return Cut(found, self.bytes_each(examples), 1 + is_check)

    @property
    def first_bytes(self) -> int:
        return next(iter(self._known.values()))

    def bytes_each(self, examples: Examples) -> int:
        """Attention grows with the square of the length, and some costs do not fall with it."""
        length = _length(examples)
        return min(math.ceil(each * max(length / known, 1) ** 2) for known, each in self._known.items())

    def require_whole(self, examples: Examples, size: int) -> None:
        """For a batch of so many that cannot be cut. It takes an ordinary gradient at the least."""
        self.room.look_again()
        if self.room.has(size * self.bytes_each(examples)):
            return
        few = self._placed(examples.part(range(min(examples.size, 4))))
        two, four = (
            Peak(lambda n=n: self._run.ordinary(few, [i % few.size for i in range(n)]), self.room)  # type: ignore[misc]
            for n in (2, 4)
        )
        if not self.room.has(needed := size * (each := max(four.most - two.most, 2) // 2)):
            raise TooLargeError(
                f"A batch of {size:,} examples needs {needed / 1e9:,.1f} GB on {self.room.device}, but "
                f"{self.room.free / 1e9:,.1f} GB are free. {SMALLER_BATCHES} Pass the batch_size of the "
                f"training: up to about {max(int(_SHARE * self.room.free // each), 2):,} would fit."
            )

    def _placed(self, examples: Examples) -> Examples:
        return examples if self._device is None else examples.to(self._device)

    def _is_new(self, examples: Examples) -> bool:
        """Ranks see different batches, so they keep to the measurement that they share."""
        length = _length(examples)
        return not (self.room.is_agreed or any(known / 2 < length <= 1.25 * known for known in self._known))

    def _measure(self, examples: Examples) -> None:
        sizes = [0]

        def peak(count: int) -> Peak:
            def run() -> None:
                leaves = self._run(self._placed(examples.part([0] * count))).leaves
                parts = (part for leaf in leaves for term in leaf.terms for part in term.parts)
                sizes.append(sum(part.nbytes for part in parts) // count)  # torch need not have made them

            return Peak(run, self.room)

        one = peak(1)
        each = one.most
        if self._known and len(sizes) == 1:  # it failed part of the way
            return
        if each > _FEW_BYTES and self.room.has(2 * each):
            # Some of it may not grow with the batch, such as the gradient of a penalty.
            with unless_out_of_memory():
                two = peak(2)
                each = max(two.most - one.most, two.most * (two.total - one.total) // max(two.total, 1))
        self._known[_length(examples.part([0]))] = max(each, *sizes, 1)


def _length(examples: Examples) -> int:
    """The numbers in an example."""
    pairs = zip(examples.tensors, examples.axes, strict=True)
    return max(sum(tensor.numel() for tensor, axis in pairs if axis is not None) // examples.size, 1)
