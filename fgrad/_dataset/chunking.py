"""Where batches end if their examples interact. All count alike, so a short one counts too much."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from fgrad._core.indices import chunks

_FEWEST = 3  # examples, so that there are two left to compare without one


def least_to_stand(batch_size: int) -> int:
    return min(max(_FEWEST, -(-batch_size // 4)), batch_size)


class Chunking(NamedTuple):
    """A leftover of fewer than `least` joins the last batch. With `is_even`, there is none."""

    least: int = 1
    is_even: bool = False

    def cut(self, size: int, batch_size: int | None) -> list[range]:
        parts = chunks(size, batch_size)
        if batch_size is None or len(parts) < 2:
            return parts
        if self.is_even:
            count = min(round(size / batch_size), size // min(_FEWEST, batch_size))
            ends = [-(-size * number // count) for number in range(count + 1)]
            return list(itertools.starmap(range, itertools.pairwise(ends)))
        return parts if len(parts[-1]) >= self.least else [*parts[:-2], range(parts[-2].start, size)]
