"""Digests that tell whether stored results belong to these weights, this selection and this data."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fgrad import tree
from fgrad._dataset.collated import Collated
from fgrad._dataset.training import Training
from fgrad.per_example.examples import Examples
from fgrad.tree.display import quoted

_WITNESSES = 32


def _bytes(tensor: Tensor) -> Any:
    """A NumPy array with a row of bytes for each entry of the first axis."""
    values = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu()
    flat = values.new_empty(values.numel())  # a view as bytes needs a stride of 1, even for one value
    flat.view(values.shape).copy_(values)
    return flat.view(torch.uint8).reshape(len(values), flat.nbytes // max(len(values), 1)).numpy()


def hasher(content: bytes = b"") -> hashlib.blake2b:
    return hashlib.blake2b(content, digest_size=16)


def of_tensor(tensor: Tensor) -> str:
    digest = hasher(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    digest.update(_bytes(tensor.to_dense()[None]))
    return digest.hexdigest()


def of_params(training: Training) -> dict[str, str]:
    return dict(zip(training.space.names, map(of_tensor, training.params.marked), strict=True))


def of_selection(training: Training) -> dict[str, str]:
    """Each leaf's shape, and which of its entries count."""
    space = training.space
    return {
        name: f"{tuple(tensor.shape)}"
        + (f" {of_tensor(space.entries[n].mask)}" if n in space.entries else "")
        for n, (name, tensor) in enumerate(zip(space.names, training.params.marked, strict=True))
    }


def of_batch(examples: Examples) -> list[bytes]:
    """One for each example. Only padding makes it depend on the batch."""
    if isinstance(examples, Collated):
        each = map(examples.contents, range(examples.size))
        return [hasher(repr([*map(of_tensor, tensors), *plain]).encode()).digest() for tensors, plain in each]
    shared, parts = hasher(), []
    for tensor, axis in zip(examples.pick(range(examples.size)), examples.axes, strict=True):
        shared.update(
            (of_tensor(tensor) if axis is None else f"{tensor.dtype}{tuple(tensor.shape[1:])}").encode()
        )
        parts += [] if axis is None else [_bytes(tensor)]
    parts += [[repr(value).encode() for value in column] for column in examples.columns]
    plain = [leaf for leaf in tree.leaves(examples.constants) if isinstance(leaf, (str, bytes, int, float))]
    shared.update(repr(plain).encode())
    digests = []
    for rows in zip(*parts, strict=True):
        digest = shared.copy()
        for row in rows:
            digest.update(row)
        digests.append(digest.digest())
    return digests


def of_batches(batches: Iterable[Examples]) -> str:
    digest = hasher()
    for examples in batches:
        digest.update(b"".join(of_batch(examples)))
    return digest.hexdigest()


def of_data(training: Training) -> str:
    training.data_watch.check()
    digest = of_batches(examples for _, examples in training.data.for_digest())
    if (sampling := training.data.sampling).order is None and sampling.weights() is None:
        return digest
    drawn = [None if tensor is None else of_tensor(tensor) for tensor in (sampling.order, sampling.weights())]
    return hasher(repr([digest, sampling.length, *drawn]).encode()).hexdigest()


def directions(training: Training) -> Tensor:
    """`(2, P)`: a random one, and that of the parameters, along which weight decay shows."""
    space = training.space
    found = torch.cat([space.noise(1), space.extract([tensor[None] for tensor in training.params.marked])])
    return found.div_(found.norm(dim=1, keepdim=True).clamp(min=1e-30))


def of_loss(training: Training) -> Tensor:
    """The products of the first examples' gradients with `directions`: `(2, n)`."""
    along = directions(training)
    products = []
    for batch in training.batches("", training.data):
        count = min(batch.examples.size, _WITNESSES - batch.start)
        products.append(training.alone(batch.part(range(count))).dot(along).real)
        if batch.start + count == _WITNESSES:
            break
    return torch.cat(products).T.cpu().double()


def is_same_loss(stored: Tensor, now: Tensor, tolerance: float) -> bool:
    """Up to rounding. Products with the parameters can be all rounding, so the random ones set a floor."""
    sizes = stored.norm(dim=1).clamp(min=float(stored[0].norm()))
    return stored.shape == now.shape and bool(((stored - now).norm(dim=1) <= tolerance * sizes).all())


def differences(what: str, stored: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Such as 'the weights differ in "fc.weight"'. `what` is a plural."""
    names = [
        name
        for name in {**stored, **now}
        if name not in stored or name not in now or stored[name] != now[name]
    ]
    if not names:
        return None
    return f"{what} differ" + (f" in {quoted(names)}" if any(names) else "")
