"""Random numbers as pure functions of a key.

The same key always gives the same numbers, and torch's global generator is never used. Split a key to get new
ones. To feed a model's dropout from a key, use :meth:`fgrad.nn.Apply.using`.

- Keys: :func:`key`, :func:`split`, :func:`fold_in`.
- Numbers: :func:`uniform`, :func:`normal`, :func:`randint`, :func:`bernoulli`.
- Choices: :func:`choice`, :func:`categorical`, :func:`permutation`.

Each function takes one key, which may have leading axes of size 1. For a batch of keys, use `fgrad.vmap`.
Results lie on the device of the tensor arguments, or else of the key. For a device without float64, such as
Apple's MPS, values that need it are made on the CPU and rounded to float32.

The generator is counter-based and built on the SplitMix64 mixer. It is not fit for cryptography, and so not
for the noise of differential privacy against a real adversary.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._torch import devices

__all__ = [
    "bernoulli",
    "categorical",
    "choice",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]

Shape = int | Sequence[int]
Device = torch.device | str | None


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


_STEP = _signed(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = _signed(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = _signed(0x94D049BB133111EB)
# Separate streams, so that a key's draws say nothing of the keys made from it.
_DRAWS, _SPLITS, _FOLDS = 0, 0x243F6A8885A308D3, 0x13198A2E03707344
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_DIGIT = 2**30 - 1


def key(seed: int, *, device: Device = None) -> Tensor:
    """Make a key from a seed.

    >>> fgrad.random.key(0).shape
    torch.Size([2])

    Args:
        seed: An integer. All its 64 bits count.
        device: The device of the key, and so of the draws from it.

    Returns:
        A key, which is an int64 tensor of shape `(2,)`.
    """
    words = torch.tensor([_word(seed, "seed"), 0], device=device)
    return _words(words, torch.arange(1, 3, device=device), _DRAWS)


def split(key: Tensor, n: int = 2) -> Tensor:
    """Split a key into independent keys.

    >>> first, second = fgrad.random.split(fgrad.random.key(0))
    >>> torch.equal(first, second)
    False

    Args:
        key: A random key.
        n: The number of new keys.

    Returns:
        A tensor `(n, 2)`, with a key in each row.
    """
    key = single(key)
    if not hasattr(n, "__index__"):
        raise TypeError(f"split takes the number of keys to make, but got a {type(n).__name__}.")
    return _words(key, _counters((n, 2), key.device), _SPLITS)


def fold_in(key: Tensor, data: int | Tensor) -> Tensor:
    """Make a new key from a key and an integer.

    >>> key = fgrad.random.key(0)
    >>> torch.equal(fgrad.random.fold_in(key, 3), fgrad.random.fold_in(key, torch.tensor(3)))
    True

    Args:
        key: A random key.
        data: An int or an integer tensor, such as the step or an example's index.

    Returns:
        A key.
    """
    key = single(key)
    if isinstance(data, Tensor):
        if data.is_floating_point() or data.is_complex() or data.numel() != 1:
            raise TypeError(
                f"fold_in takes one integer, not a {data.dtype} tensor of shape {tuple(data.shape)}. "
                "Map over several with fgrad.vmap."
            )
        counters = data.to(key.device, torch.int64).reshape(1).expand(2)
    else:
        counters = torch.full((2,), _word(data, "data"), device=key.device)
    return _words(key, counters, torch.tensor([_FOLDS, _signed(2 * _FOLDS)], device=key.device))


def uniform(
    key: Tensor,
    shape: Shape = (),
    dtype: torch.dtype | None = None,
    minval: float | Tensor = 0.0,
    maxval: float | Tensor = 1.0,
    *,
    device: Device = None,
) -> Tensor:
    """Draw uniform values in `[minval, maxval)`.

    >>> values = fgrad.random.uniform(fgrad.random.key(0), (100,))
    >>> bool(((0 <= values) & (values < 1)).all())
    True

    Args:
        key: A random key.
        shape: The shape of the result.
        dtype: By default torch's default dtype. Every dtype gives the same values, up to its precision.
        minval: The lower bound. A tensor broadcasts with `shape`.
        maxval: The upper bound. A tensor broadcasts with `shape`.
        device: The device of the result.

    Returns:
        A floating tensor.
    """
    dtype = _floating(dtype)
    if dtype.is_complex:
        shape, device = _covering(shape, device, minval, maxval)
        minval, maxval = (b[..., None] if isinstance(b, Tensor) else b for b in (minval, maxval))
        return _complex(uniform(key, (*shape, 2), dtype.to_real(), minval, maxval, device=device))
    precision = 1 - round(math.log2(torch.finfo(dtype).eps))
    unit = _top(bits(key, *_covering(shape, device, minval, maxval)), precision).to(dtype) * 2.0**-precision
    if not isinstance(minval, Tensor) and not isinstance(maxval, Tensor) and (minval, maxval) == (0, 1):
        return unit
    values = (unit * (maxval - minval) + minval).to(dtype)
    low, high = (torch.zeros_like(values).add(bound).to(dtype).detach() for bound in (minval, maxval))
    rounded_up = torch.where(values == high, high - torch.nextafter(high, low), 0)
    return values - rounded_up


def normal(
    key: Tensor, shape: Shape = (), dtype: torch.dtype | None = None, *, device: Device = None
) -> Tensor:
    """Draw standard normal values.

    >>> fgrad.random.normal(fgrad.random.key(0), (2, 3)).shape
    torch.Size([2, 3])

    Args:
        key: A random key.
        shape: The shape of the result.
        dtype: By default torch's default dtype. Every real dtype gives the same values, up to its precision.
        device: The device of the result.

    Returns:
        A tensor of that shape.
    """
    dtype = _floating(dtype)
    if dtype.is_complex:
        return _complex(normal(key, (*_sizes(shape), 2), dtype.to_real(), device=device)) * math.sqrt(0.5)
    return by_quantile(_normal_quantile, key, shape, device).to(dtype)


def normal_from(key: Tensor, start: int, count: int, device: Device) -> Tensor:
    """So many of the values of `normal`, flattened, from entry `start` on."""
    return by_quantile(_normal_quantile, key, count, device, start)


def _normal_quantile(unit: Tensor) -> Tensor:
    return torch.erfinv(2 * unit - 1) * math.sqrt(2)


def bernoulli(
    key: Tensor, p: float | Tensor = 0.5, shape: Shape | None = None, *, device: Device = None
) -> Tensor:
    """Draw booleans that are true with probability `p`.

    >>> fgrad.random.bernoulli(fgrad.random.key(0), torch.tensor([0.0, 1.0]))
    tensor([False,  True])

    Args:
        key: A random key.
        p: The probability. A tensor broadcasts with `shape`.
        shape: The shape of the result. The default is that of `p`.
        device: The device of the result.

    Returns:
        A boolean tensor.
    """
    if isinstance(p, Tensor):
        # The comparison of `by_quantile`'s unit value with p, exactly, in integers.
        bound = p.detach().to(torch.promote_types(p.dtype, torch.float32)).nan_to_num().clamp(0, 1) * 2.0**53
        words = bits(key, *_covering(() if shape is None else shape, device, p))
        return 2 * _top(words, 52) + 1 < bound.ceil().long()
    if not 0 <= p <= 1:
        raise ValueError(f"bernoulli takes a probability between 0 and 1, not {p}.")
    return _top(bits(key, () if shape is None else shape, device), 52) < round(p * 2**52)


def categorical(key: Tensor, logits: Tensor, axis: int = -1, shape: Shape | None = None) -> Tensor:
    """Draw indices with the probabilities `softmax(logits, axis)`.

    >>> fgrad.random.categorical(fgrad.random.key(0), torch.tensor([-torch.inf, 0.0]), shape=(3,))
    tensor([1, 1, 1])

    Args:
        key: A random key.
        logits: Log-probabilities, which need not be normalized.
        axis: The axis of the categories.
        shape: The shape of the result. The default is that of `logits` without `axis`, which must broadcast
            to it.

    Returns:
        An int64 tensor.
    """
    logits = logits.movedim(axis, -1)
    full = (*(logits.shape[:-1] if shape is None else _sizes(shape)), logits.shape[-1])
    return (logits.expand(full) + gumbel(key, full, logits.device)).argmax(-1)


def permutation(key: Tensor, x: int | Tensor, axis: int = 0) -> Tensor:
    """Shuffle a tensor.

    >>> sorted(fgrad.random.permutation(fgrad.random.key(0), 4).tolist())
    [0, 1, 2, 3]

    Args:
        key: A random key.
        x: A tensor, or an int that stands for `arange(x)`.
        axis: The axis to shuffle along.

    Returns:
        A shuffled copy.
    """
    if isinstance(x, Tensor) and x.ndim:
        return x.index_select(axis, bits(key, x.shape[axis], x.device).argsort())
    return bits(key, operator.index(x)).argsort()


def randint(
    key: Tensor,
    shape: Shape,
    minval: int | Tensor,
    maxval: int | Tensor,
    dtype: torch.dtype = torch.int64,
    *,
    device: Device = None,
) -> Tensor:
    """Draw integers in `[minval, maxval)`, all equally likely.

    Bounds that are tensors broadcast with `shape`, and are clamped to what `dtype` holds. Where such a range
    is empty, the result is `minval`.

    >>> fgrad.random.randint(fgrad.random.key(0), (100,), 1, 4).unique()
    tensor([1, 2, 3])

    Args:
        key: A random key.
        shape: The shape of the result.
        minval: The lowest value.
        maxval: One more than the highest value.
        dtype: An integer dtype.
        device: The device of the result.

    Returns:
        An integer tensor.
    """
    if dtype not in _INTEGERS:
        raise TypeError(f"randint takes (key, shape, minval, maxval) and an integer dtype, not {dtype!r}.")
    shape, device = _covering(shape, device, minval, maxval)
    words = bits(key, (*shape, 2), device)
    low = _bound(minval, "minval", dtype, words.device)
    last = _bound(maxval, "maxval", dtype, words.device, excluded=1)
    if isinstance(low, Tensor) or isinstance(last, Tensor):
        last = last.clamp(min=low) if isinstance(last, Tensor) else low.clamp(min=last)
    elif last < low:
        raise ValueError(f"randint leaves maxval out, so it must be above {minval}, but is {maxval}.")
    return _between(words, low, last).to(dtype)


def choice(
    key: Tensor,
    a: int | Tensor,
    shape: Shape = (),
    replace: bool = True,
    p: Tensor | Sequence[float] | None = None,
    axis: int = 0,
) -> Tensor:
    """Draw entries of a tensor, with or without replacement.

    >>> fgrad.random.choice(fgrad.random.key(0), 4, (2,), replace=False, p=[0, 1, 0, 1]).sort().values
    tensor([1, 3])

    Args:
        key: A random key.
        a: A tensor, or an int that stands for `arange(a)`.
        shape: The shape of the draws.
        replace: Whether an entry can come twice. If not, each is drawn from those that are left.
        p: A weight for each entry, by default all the same. The weights need not add up to 1. Negative
            weights, or too few above zero, are an error, except under `jit` or when they are mapped.
        axis: The axis of `a` to draw along.

    Returns:
        A tensor like `a`, with `shape` in the place of `axis`.
    """
    if not isinstance(a, Tensor | numbers.Integral):
        raise TypeError(f"choice draws from a tensor or from arange(a), but got a {type(a).__name__}.")
    table = a if isinstance(a, Tensor) and a.ndim else None
    size, shape = operator.index(a) if table is None else table.size(axis), _sizes(shape)
    count, device = math.prod(shape), next(x for x in (table, p, single(key)) if isinstance(x, Tensor)).device
    if size < (min(count, 1) if replace else count):
        raise ValueError(
            f"choice cannot draw {count} of {size} entries{'' if replace else ' without replacement'}."
        )
    if not count:
        indices = bits(key, shape, device)
    elif p is not None:
        indices = _weighted(key, _weights(p, size, 1 if replace else count, device), count, replace)
    elif replace:
        indices = randint(key, count, 0, size, device=device)
    else:
        indices = bits(key, size, device).topk(count).indices
    indices = indices.to(device).reshape(shape)
    if table is None:
        return indices
    axis %= table.ndim
    picked = table.index_select(axis, indices.flatten())
    return picked.reshape((*table.shape[:axis], *shape, *table.shape[axis + 1 :]))


def _bound(value: int | Tensor, name: str, dtype: torch.dtype, device: Device, excluded: int = 0) -> Any:
    """The first or last value of a range."""
    info = torch.iinfo(dtype)
    if isinstance(value, Tensor):
        if value.dtype not in _INTEGERS:
            raise TypeError(f"The {name} must be an integer, not a {value.dtype} tensor.")
        return (value.to(device, torch.int64).clamp(min=info.min + excluded) - excluded).clamp(max=info.max)
    _word(value, name)
    if not info.min <= operator.index(value) - excluded <= info.max:
        raise ValueError(f"The {name} {value} is beyond {dtype}. Pass a wider dtype.")
    return operator.index(value) - excluded


def _between(words: Tensor, low: Any, last: Any) -> Tensor:
    """`low + floor(u * (last - low + 1))`, for a fraction u of 120 bits from each pair of words.

    The remainder of one word would favour some values of a wide range. This is long multiplication, in digits
    of 30 bits, so that nothing overflows.
    """

    def digits(number: Any) -> list[Any]:
        return [number & _DIGIT, (number >> 30) & _DIGIT, number >> 60]

    fraction = [digit for word in words.unbind(-1) for digit in digits(word)[:2]]
    start = digits(low)
    span = [end - begin for end, begin in zip(digits(last), start, strict=True)]
    span[0] = span[0] + 1
    columns: list[Any] = [0, 0, 0, 0, start[0], start[1] + start[2] * 2**30]
    for place, factor in enumerate(span):
        if isinstance(factor, Tensor) or factor:
            for shift, digit in enumerate(fraction, place):
                columns[shift] = columns[shift] + digit * factor
    for place in range(5):
        columns[place + 1] = columns[place + 1] + (columns[place] >> 30)
    result: Tensor = columns[5] * 2**30 + (columns[4] & _DIGIT)
    return result


def _weights(p: Tensor | Sequence[float], size: int, needed: int, device: torch.device) -> Tensor:
    given = p.detach() if isinstance(p, Tensor) else torch.tensor(p, dtype=torch.float64, device="cpu")
    weights = given.to(devices.float64_home(device)).double()
    if weights.shape != (size,):
        raise ValueError(
            f"p needs a weight for each of the {size} entries, not the shape {tuple(given.shape)}."
        )
    if _torch.is_readable(weights):
        if not (weights.isfinite() & (weights >= 0)).all():
            raise ValueError("p must be finite and at least 0. For logits, use fgrad.random.categorical.")
        if (possible := int((weights > 0).sum())) < needed:
            raise ValueError(f"choice needs {needed} entries with p above 0, but there are {possible}.")
    return weights


def _weighted(key: Tensor, weights: Tensor, count: int, replace: bool) -> Tensor:
    if not replace:  # The order of the perturbed logits is that of drawing one after another.
        return (weights.log() + gumbel(key, len(weights), weights.device)).topk(count).indices
    ends = (weights / weights.max()).cumsum(0)
    return torch.searchsorted(ends, by_quantile(lambda unit: unit * ends[-1], key, count, weights.device))


def single(key: Tensor) -> Tensor:
    """The key without leading axes of size 1."""
    if not isinstance(key, Tensor) or key.dtype != torch.int64 or key.shape[-1:] != (2,):
        found = f"a {key.dtype} tensor of shape {tuple(key.shape)}" if isinstance(key, Tensor) else repr(key)
        raise TypeError(f"Expected a key but got {found}. Make one with fgrad.random.key(seed).")
    if key.numel() != 2:
        raise ValueError(
            f"Expected one key but got a batch of shape {tuple(key.shape[:-1])}. "
            "Pick one, or map over them with fgrad.vmap or fgrad.per_example_grad."
        )
    return key.reshape(2)


def bits(key: Tensor, shape: Shape, device: Device = None, start: int = 0) -> Tensor:
    """64 random bits for each entry, after those of `start` entries."""
    key = single(key).to(device)
    counters = _counters(_sizes(shape), key.device)
    return _words(key, counters + start if start else counters, _DRAWS)


def integers(key: Tensor, shape: Shape, bound: int | Tensor, device: Device = None) -> Tensor:
    """Integers in `[0, bound)`."""
    return torch.remainder(_top(bits(key, shape, device), 63), bound)


def by_quantile(
    quantile: Callable[[Tensor], Tensor], key: Tensor, shape: Shape, device: Device, start: int = 0
) -> Tensor:
    """A function of float64 values strictly between 0 and 1. A device without float64 gets it rounded."""
    target = single(key).device if device is None else torch.device(device)
    unit = (_top(bits(key, shape, devices.float64_home(target), start), 52).double() + 0.5) * 2.0**-52
    return devices.delivered(quantile(unit), target)


def gumbel(key: Tensor, shape: Shape, device: Device) -> Tensor:
    return by_quantile(lambda unit: -(-unit.log()).log(), key, shape, device)


def _words(key: Tensor, counters: Tensor, stream: int | Tensor) -> Tensor:
    # Compiled C++ may assume that products never overflow, so a trace gets one opaque operation.
    mix = torch.ops.fgrad.mix if _torch.is_tracing() else _mix
    words: Tensor = mix(counters, key[0], key[1] ^ stream)
    return words


def _mix(counters: Tensor, first: Tensor, second: Tensor) -> Tensor:
    word = counters * _STEP + first
    word = (word ^ _top(word, 34)) * _FIRST_MULTIPLIER ^ second
    word = (word ^ _top(word, 37)) * _SECOND_MULTIPLIER
    return word ^ _top(word, 33)


def _mix_mapped(info: object, axes: Sequence[int | None], *parts: Tensor) -> tuple[Tensor, int]:
    pairs = zip(parts, axes, strict=True)
    leading = [part[None] if axis is None else part.movedim(axis, 0) for part, axis in pairs]
    ndim = max(part.ndim for part in leading)
    return torch.ops.fgrad.mix(*(part[:, *[None] * (ndim - part.ndim)] for part in leading)), 0


torch.library.define("fgrad::mix", "(Tensor counters, Tensor first, Tensor second) -> Tensor")
torch.library.impl("fgrad::mix", "default", lambda *parts: _mix(*parts).contiguous())
torch.library.register_vmap("fgrad::mix", _mix_mapped)


def _top(words: Tensor, count: int) -> Tensor:
    """The highest `count` bits. The mask undoes the sign that `>>` drags along."""
    return (words >> (64 - count)) & ((1 << count) - 1)


def _counters(shape: tuple[int, ...], device: torch.device) -> Tensor:
    if any(size < 0 for size in shape):
        raise ValueError(f"Sizes cannot be negative, but the shape is {shape}.")
    return torch.arange(math.prod(shape), device=device).reshape(shape)


def _word(value: int, name: str) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"The {name} must be an integer, not {value!r}.") from None
    if not -(2**63) <= value < 2**64:
        raise ValueError(f"The {name} must fit in 64 bits, but is {value}.")
    return _signed(value)


def _sizes(shape: Shape) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape)) if isinstance(shape, Sequence) else (operator.index(shape),)
    except TypeError:
        raise TypeError(f"A shape is an integer or a tuple of integers, not {shape!r}.") from None


def _covering(shape: Shape, device: Device, *parameters: float | Tensor) -> tuple[tuple[int, ...], Device]:
    """The shape and device at which each entry of a distribution's parameters gets a draw of its own."""
    sizes = _sizes(shape)
    for parameter in parameters:
        if isinstance(parameter, Tensor):
            if parameter.shape != sizes:
                sizes = tuple(torch.broadcast_shapes(sizes, parameter.shape))
            device = parameter.device if device is None else device
    return sizes, device


def _floating(dtype: torch.dtype | None) -> torch.dtype:
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"Expected a dtype after the shape, not {dtype!r}. Give the shape as one tuple.")
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"Expected a floating or complex dtype, not {dtype}.")
    return dtype


def _complex(pairs: Tensor) -> Tensor:
    return torch.complex(pairs[..., 0], pairs[..., 1])
