"""Whether the Python state that a function depends on is still what it was."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fgrad._objects.comparisons import Test, is_same
from fgrad._objects.dependencies import GONE, Dependencies


class Guard:
    """It keeps no function or model alive. `tests` stand in for those at some places."""

    def __init__(
        self, dependencies: Dependencies, tests: Mapping[int, Test], environment: Mapping[str, str | None]
    ) -> None:
        self._checks = [
            (parent, step, tests.get(place, test), twin)
            for place, (parent, step, test, twin) in enumerate(dependencies.checks, 1)
        ]
        self._checks += [
            (0, functools.partial(_variable, name), functools.partial(operator.eq, value), 0)
            for name, value in environment.items()
        ]
        self._labels = [*dependencies.labels, *(f"${name}" for name in environment)]

    @classmethod
    def of_graph(
        cls, dependencies: Dependencies, read_anew: Collection[int], environment: Mapping[str, str | None]
    ) -> Guard:
        """A tensor whose id is not among `read_anew` must stay the same object."""
        found = enumerate(dependencies.objects)
        tests = {
            n: is_same(item) for n, item in found if isinstance(item, Tensor) and id(item) not in read_anew
        }
        return cls(dependencies, tests, environment)

    def change(self, roots: Sequence[Any]) -> str | None:
        """The name of something that has changed."""
        for place, _ in self.changes(roots):
            return self._labels[place]
        return None

    def changes(
        self, roots: Sequence[Any], ignored: Collection[int] = (), enters: Callable[[int], bool] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """The places that fail, with their values. What lies behind one is skipped, unless it `enters`."""
        found, skipped = [roots], set(ignored)
        value: Any
        for parent, step, test, twin in self._checks:
            value = None
            if skipped and not skipped.isdisjoint((parent, twin, len(found))):
                skipped.add(len(found))
                found.append(value)
                continue
            try:
                value = step(found[parent])
                if test(value) if test else value is found[twin]:
                    found.append(value)
                    continue
            except GONE:
                pass
            yield len(found), value
            if value is None or not (enters and enters(len(found))):
                skipped.add(len(found))
            found.append(value)

    def fetch(self, roots: Sequence[Any], place: int) -> Any:
        if not place:
            return roots
        parent, step, *_ = self._checks[place - 1]
        return step(self.fetch(roots, parent))


def _variable(name: str, _: object) -> str | None:
    return os.environ.get(name)
