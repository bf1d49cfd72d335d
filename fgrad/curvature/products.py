"""Products with many vectors at once: by the Hessian of per-example values, and to probe a diagonal."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch, random
from fgrad._batching import batch
from fgrad._batching.driver import map_over
from fgrad._core.interceptor import Intercepting, Interceptor
from fgrad._dataset.passes import Batch
from fgrad._dataset.space import Space
from fgrad._dataset.training import Training
from fgrad._factors.leaf import add_up
from fgrad._factors.memory import pieces
from fgrad._torch.calls import Args, Func, Kwargs
from fgrad.curvature.solvers import Multiply
from fgrad.errors import is_out_of_memory, relays
from fgrad.per_example.values import batch_value, per_example_values
from fgrad.transforms.linear import Pull, pull_back
from fgrad.transforms.reverse import differentiate

# What the vectors that go through a batch's graph together may take, by a rough estimate.
_WORKING_BYTES = 2**29


class Activations(Interceptor):
    """Runs a function on each example, and measures what a vector through its graph will take."""

    def __init__(self, function: Callable[..., Tensor], training: Training, batch: Batch) -> None:
        self._function, self._params, self._examples = function, training.params, batch.examples
        self._bytes = 0

    def values(self, leaves: list[Tensor], in_loop: bool = False) -> Tensor:
        self._bytes = sum(leaf.nbytes for leaf in leaves)
        given = self._function, self._params, leaves, self._examples
        with Intercepting(self):
            if in_loop:
                return torch.stack([batch_value(*given, [row]) for row in range(self._examples.size)])
            found: Tensor = per_example_values(*given)
        return found

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            with _torch.functions_unwatched():
                raw = _torch.raw(result)
                if raw.requires_grad and _torch.view_base(raw) is None:
                    self._bytes += raw.numel() * raw.element_size()
        return result

    def in_groups(self, vectors: Tensor) -> Sequence[Tensor]:
        return torch.split(vectors, max(_WORKING_BYTES // max(self._bytes, 1), 1))


def first_that_works(make: Callable[[], Multiply], make_other: Callable[[Exception], Multiply]) -> Multiply:
    """The product from `make`, until making or using it fails. A backward can fail long after its forward."""
    current: Multiply | None = None
    has_failed = False

    def multiply(vectors: Tensor) -> Tensor:
        nonlocal current, has_failed
        try:
            current = current or make()
            return current(vectors)
        except (RuntimeError, FloatingPointError) as error:
            if has_failed or is_out_of_memory(error):
                raise
            failure = error.with_traceback(None)  # its frames hold the graph
        current = None
        current, has_failed = make_other(failure), True
        return current(vectors)

    return multiply


def hessian_of(function: Callable[..., Tensor], training: Training, batch: Batch) -> Multiply:
    """Of the sum over the batch. The graph is built once: under vmap, or else by the plain loop."""
    make = functools.partial(_hessian_of, function, training, batch)
    return first_that_works(lambda: make(False), lambda _: make(True))


def _hessian_of(function: Callable[..., Tensor], training: Training, batch: Batch, in_loop: bool) -> Multiply:
    activations = Activations(function, training, batch)

    def total(leaves: list[Tensor]) -> tuple[Tensor, None]:
        return batch.weighed(activations.values(leaves, in_loop)).sum(), None

    def gradient(leaves: list[Tensor]) -> tuple[list[Tensor], None]:
        found = differentiate(total, leaves, [])[2]
        return [torch.zeros_like(t) if g is None else g for t, g in zip(leaves, found, strict=True)], None

    pull = pull_back(gradient, training.params.marked, [])[2]
    space = training.space

    def multiply(vectors: Tensor) -> Tensor:
        parts = activations.in_groups(vectors)
        products = torch.cat([space.extract(for_each(pull, space.embed(part))) for part in parts])
        if not products.sum().isfinite() and vectors.isfinite().all():
            training.of_loss(batch)  # names the example, if its gradient is at fault
            first, last = training.data.sampling.indices([batch.start, batch.start + batch.examples.size - 1])
            raise FloatingPointError(
                f"The second derivatives are not finite for one of the training examples {first} to "
                f"{last}. Look for a norm, root or power at zero."
            )
        return products

    return multiply


def jacobian_of(function: Callable[..., Tensor], training: Training, batch: Batch) -> Tensor:
    """`(n, P)`, for a function that gives n numbers for the batch's one example."""
    activations, space = Activations(function, training, batch), training.space
    values, _, pull = pull_back(
        lambda leaves: (activations.values(leaves)[0], None), training.params.marked, []
    )
    units = torch.eye(len(values), dtype=values.dtype, device=values.device)
    return torch.cat([space.extract(for_each(pull, [part])) for part in activations.in_groups(units)])


def for_each(linear: Pull, stacks: list[Tensor]) -> list[Tensor]:
    if len(stacks[0]) == 1:
        return [result[None] for result in linear([stack[0] for stack in stacks])]
    results: list[Tensor] = map_over(lambda *vectors: linear(vectors), batch.Batch(tuple(stacks), 0))[0]
    return results


def unit_vectors(space: Space) -> Iterator[tuple[slice, Tensor]]:
    """The rows of the identity, a few at a time."""
    places = torch.arange(space.size, device=space.device)
    for rows in pieces(space.size, space.size // 8, space.device):
        yield rows, (places[rows, None] == places).to(space.dtype)


def probed_diagonal(multiply: Multiply, space: Space, samples: int | None) -> Tensor:
    """(P,): from every unit vector, or estimated from so many vectors of random signs."""
    if samples is None:
        return add_up((units * multiply(units)).sum(0) for _, units in unit_vectors(space))
    keys = random.split(random.key(0, device=space.device), samples)
    parts = (keys[part] for part in pieces(samples, space.size // 8, space.device))
    bits = (torch.stack([random.bits(key, space.size, space.device) for key in part]) for part in parts)
    signs = (((each & 2) - 1).to(space.dtype) for each in bits)
    return add_up((probes * multiply(probes)).sum(0) for probes in signs) / samples
