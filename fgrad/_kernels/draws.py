"""torch's random functions, redone with keys.

Each replacement takes a `Keys` and the call's arguments. It gives `NotImplemented` where the call would
draw nothing, such as dropout in eval mode.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch, random
from fgrad._kernels import attention, recurrent
from fgrad._torch import devices, frames
from fgrad._torch.calls import Func, operands, registers, registers_each, spellings
from fgrad.errors import MissingKeyError, users_line


def missing_key(line: str) -> MissingKeyError:
    return MissingKeyError(
        f"Random numbers are drawn without a key at {line}. Turn dropout and the like off with "
        "apply.using(train=False), or pass a key with apply.using(key=fgrad.random.key(0)). "
        "Outside a model, draw with fgrad.random. TorchScript and C++ code cannot take a key."
    )


@dataclass
class Keys:
    """The n-th draw of a call uses `fold_in(key, n)`."""

    key: Tensor | None = None
    drawn: int = 0

    def next(self) -> Tensor:
        if self.key is None:
            raise missing_key(users_line())
        self.drawn += 1
        return random.fold_in(self.key, self.drawn)


DRAWS: dict[Func, Func] = {}


# ---------------------------------------------------------------- dropout

_SELU_FLOOR = -1.7580993408473766  # the limit of SELU towards minus infinity


def _dropout(
    mask_axes: Callable[[int], int],
    is_alpha: bool,
    keys: Keys,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> Any:
    if not (training and train and 0 < p < 1 and input.numel()):
        return NotImplemented
    axes = min(mask_axes(input.ndim), input.ndim)
    shape = (*input.shape[:axes], *[1] * (input.ndim - axes))
    keep = random.bernoulli(keys.next(), 1 - p, shape, device=input.device).to(input.dtype)
    if not is_alpha:
        return input.mul_(keep / (1 - p)) if inplace else input * (keep / (1 - p))
    scale = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
    output = input * (keep * scale) + (1 - keep - p) * (_SELU_FLOOR * scale)
    return input.copy_(output) if inplace else output


_DROPOUTS: dict[str, tuple[Callable[[int], int], bool]] = {
    "dropout": (lambda ndim: ndim, False),
    "dropout1d": (lambda ndim: ndim - 1, False),
    "dropout2d": (lambda ndim: 2, False),
    "dropout3d": (lambda ndim: 2 if ndim == 5 else 1, False),
    "feature_dropout": (lambda ndim: 2, False),
    "alpha_dropout": (lambda ndim: ndim, True),
    "feature_alpha_dropout": (lambda ndim: 2, True),
}
for _name, _kind in _DROPOUTS.items():
    for _owner, _suffix in ((F, ""), (torch, ""), (torch, "_")):
        if hasattr(_owner, _name + _suffix):
            DRAWS[getattr(_owner, _name + _suffix)] = functools.partial(
                _dropout, *_kind, inplace=bool(_suffix)
            )


@registers(DRAWS, torch.native_dropout)
def _native_dropout(keys: Keys, input: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return NotImplemented
    keep = random.bernoulli(keys.next(), 1 - p, input.shape, device=input.device)
    return input * keep * (1 / (1 - p) if p < 1 else 0), keep


@registers(DRAWS, F.rrelu, torch.rrelu)
def _rrelu(
    keys: Keys,
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool | None = False,
    generator: None = None,
) -> Tensor:
    if not training:  # vmap takes even this case for a draw
        return F.leaky_relu(input, (lower + upper) / 2, bool(inplace))
    slope = random.uniform(keys.next(), input.shape, input.dtype, lower, upper, device=input.device)
    slope = torch.where(input > 0, 1, slope)
    return input.mul_(slope) if inplace else input * slope


DRAWS[torch.rrelu_] = functools.partial(_rrelu, inplace=True)

# ---------------------------------------------------------------- new tensors


def _finish(values: Tensor, options: dict[str, Any]) -> Tensor:
    if options.get("out") is not None:
        out = options["out"]
        values = (out if out.shape == values.shape else out.resize_(values.shape)).copy_(values)
    return values.requires_grad_() if options.get("requires_grad") else values


def _new(sample: Func, keys: Keys, *sizes: Any, size: Any = None, **options: Any) -> Tensor:
    shape = size if size is not None else sizes[0] if isinstance(sizes[0], Sequence) else sizes
    return _finish(sample(keys.next(), shape, _dtype(options), device=_device(options)), options)


def _like(make: Func, keys: Keys, input: Tensor, *bounds: int, **options: Any) -> Any:
    options["dtype"] = options.get("dtype") or input.dtype
    if options.get("device") is None:
        options["device"] = input.device
    return make(keys, *bounds, size=input.shape, **options)


def _dtype(options: dict[str, Any]) -> Any:
    return options.get("dtype") if options.get("out") is None else options["out"].dtype


def _device(options: dict[str, Any]) -> Any:
    return torch.get_default_device() if options.get("device") is None else options["device"]


def _require(holds: Tensor | bool, message: str) -> None:
    """Checks what torch's own function would, for all examples at once."""
    if isinstance(holds, Tensor):
        with _torch.functions_unwatched(), _torch.Suspension(1):
            holds = _torch.raw(holds).all()
            if _torch.is_tracing():
                return devices.assert_later(holds, message)
            holds = not _torch.is_readable(holds) or bool(holds)
    if not holds:
        raise RuntimeError(message)


@registers(DRAWS, torch.randint)
def _randint(keys: Keys, *positional: Any, **options: Any) -> Tensor:
    bounds = list(positional)
    size = options["size"] if "size" in options else bounds.pop()
    high = options["high"] if "high" in options else bounds.pop()
    low = bounds.pop() if bounds else options.get("low", 0)
    _require(low < high, "randint needs low < high.")
    values = random.integers(keys.next(), size, high - low, _device(options)) + low
    return _finish(values.to(options.get("dtype") or torch.int64), options)


@registers(DRAWS, torch.randperm)
def _randperm(keys: Keys, n: int, **options: Any) -> Tensor:
    order = random.permutation(keys.next().to(_device(options)), int(n))
    return _finish(order.to(options.get("dtype") or torch.int64), options)


DRAWS[torch.rand] = functools.partial(_new, random.uniform)
DRAWS[torch.randn] = functools.partial(_new, random.normal)
for _name in ("rand", "randn", "randint"):
    DRAWS[getattr(torch, f"{_name}_like")] = functools.partial(_like, DRAWS[getattr(torch, _name)])


@registers(DRAWS, *spellings("bernoulli"))
def _bernoulli(keys: Keys, input: Tensor, p: float | Tensor | None = None, **options: Any) -> Tensor:
    p = input if p is None else p
    _require((p >= 0) & (p <= 1), "bernoulli needs probabilities between 0 and 1.")
    drawn = random.bernoulli(keys.next(), p, input.shape, device=input.device)
    return _finish(drawn.to(input.dtype), options)


@registers(DRAWS, torch.normal)
def _normal(keys: Keys, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    _require(std >= 0, "normal needs std >= 0.")
    given = [part for part in (mean, std) if isinstance(part, Tensor)]
    if given and size is None:
        size = torch.broadcast_shapes(*(part.shape for part in given))
        options.update(dtype=given[0].dtype, device=given[0].device)
    noise = random.normal(keys.next(), size, _dtype(options), device=_device(options))
    return _finish((noise * std + mean).detach(), options)  # torch.normal passes no gradient on


@registers(DRAWS, *spellings("multinomial"))
def _multinomial(
    keys: Keys, input: Tensor, num_samples: int, replacement: bool = False, **options: Any
) -> Tensor:
    weights = input.detach().contiguous()
    weights = weights.double() if devices.has_float64(input.device) else weights.float()
    totals = weights.cumsum(-1)
    _require(
        (weights >= 0) & weights.isfinite() & (totals[..., -1:] > 0),
        "multinomial needs finite weights that are not negative, and not all zero.",
    )
    if replacement:  # a Gumbel draw for each sample and category would not fit in memory
        unit = random.by_quantile(lambda u: u, keys.next(), (*input.shape[:-1], num_samples), input.device)
        return _finish(torch.searchsorted(totals, unit * totals[..., -1:]), options)
    gumbel = random.gumbel(keys.next(), input.shape, input.device)
    return _finish((weights.log() + gumbel).topk(num_samples).indices, options)


# ---------------------------------------------------------------- filling a tensor


@registers(DRAWS, Tensor.bernoulli_)
def _fill_bernoulli(keys: Keys, tensor: Tensor, p: float | Tensor = 0.5, **options: Any) -> Tensor:
    return tensor.copy_(_bernoulli(keys, tensor, p))


@registers(DRAWS, Tensor.uniform_)
def _fill_uniform(keys: Keys, tensor: Tensor, start: float = 0, to: float = 1, **options: Any) -> Tensor:
    start = options.get("from", start)
    return tensor.copy_(
        random.uniform(keys.next(), tensor.shape, tensor.dtype, start, to, device=tensor.device)
    )


@registers(DRAWS, Tensor.normal_)
def _fill_normal(keys: Keys, tensor: Tensor, mean: float = 0, std: float = 1, **options: Any) -> Tensor:
    return tensor.copy_(
        random.normal(keys.next(), tensor.shape, tensor.dtype, device=tensor.device) * std + mean
    )


@registers(DRAWS, Tensor.log_normal_)
def _fill_log_normal(keys: Keys, tensor: Tensor, mean: float = 1, std: float = 2, **options: Any) -> Tensor:
    return torch.exp_(_fill_normal(keys, tensor, mean, std))


def _fill(keys: Keys, tensor: Tensor, quantile: Callable[[Tensor], Tensor]) -> Tensor:
    return tensor.copy_(random.by_quantile(quantile, keys.next(), tensor.shape, tensor.device))


@registers(DRAWS, Tensor.exponential_)
def _fill_exponential(keys: Keys, tensor: Tensor, lambd: float = 1, **options: Any) -> Tensor:
    return _fill(keys, tensor, lambda unit: -unit.log() / lambd)


@registers(DRAWS, Tensor.cauchy_)
def _fill_cauchy(keys: Keys, tensor: Tensor, median: float = 0, sigma: float = 1, **options: Any) -> Tensor:
    return _fill(keys, tensor, lambda unit: median + sigma * (math.pi * (unit - 0.5)).tan())


@registers(DRAWS, Tensor.geometric_)
def _fill_geometric(keys: Keys, tensor: Tensor, p: float, **options: Any) -> Tensor:
    return _fill(keys, tensor, lambda unit: (unit.log() / math.log1p(-p)).ceil())


@registers(DRAWS, Tensor.random_)
def _fill_integers(keys: Keys, tensor: Tensor, *bounds: int | None, **options: Any) -> Tensor:
    given = [*bounds, *(options[name] for name in ("from", "to") if name in options)]
    low, high = [0, *given][-2:] if given else (0, None)
    assert low is not None
    if high is None:  # up to the last integer that the dtype holds exactly
        if tensor.is_floating_point():
            high = round(2 / torch.finfo(tensor.dtype).eps) + 1
        else:
            high = 2 if tensor.dtype == torch.bool else min(torch.iinfo(tensor.dtype).max + 1, 2**63 - 1)
    return tensor.copy_(_randint(keys, low, high, tensor.shape, device=tensor.device))


# These three reach a mode whole. The other initialisers reach it as the fills above.


@registers(DRAWS, torch.nn.init.uniform_)
def _init_uniform(keys: Keys, tensor: Tensor, a: float, b: float, **options: Any) -> Any:
    with torch.no_grad():
        return _fill_uniform(keys, tensor, a, b)


@registers(DRAWS, torch.nn.init.normal_)
def _init_normal(keys: Keys, tensor: Tensor, **options: Any) -> Any:
    with torch.no_grad():
        return _fill_normal(keys, tensor, **options)


@registers(DRAWS, torch.nn.init.kaiming_uniform_)
def _init_kaiming(keys: Keys, tensor: Tensor, a: float, mode: str, nonlinearity: Any, **options: Any) -> Any:
    if tensor.ndim < 2 or not tensor.numel() or mode.lower() not in ("fan_in", "fan_out"):
        return NotImplemented
    fan = tensor.numel() / tensor.shape[0 if mode.lower() == "fan_in" else 1]
    bound = torch.nn.init.calculate_gain(nonlinearity, a) * math.sqrt(3 / fan)
    return _init_uniform(keys, tensor, -bound, bound)


# ---------------------------------------------------------------- rejection samplers


@registers_each(DRAWS, torch.poisson, torch.binomial, *_torch.GAMMA_SAMPLERS)
def _seeded(sampler: Func, keys: Keys, *args: Any, **kwargs: Any) -> Any:
    """These take an unknown number of draws, so they get a torch generator seeded from the key."""
    generator = torch.Generator(operands(args, kwargs)[0].device).manual_seed(int(keys.next()[0]))
    return sampler(*args, **{**kwargs, "generator": generator})


# ---------------------------------------------------------------- functions that draw inside


@registers(DRAWS, F.scaled_dot_product_attention)
def _attention(keys: Keys, *args: Any, **kwargs: Any) -> Any:
    dropout = args[4] if len(args) > 4 else kwargs.get("dropout_p")
    return attention.scaled_dot_product_attention(*args, **kwargs) if dropout else NotImplemented


@registers_each(DRAWS, *recurrent.LAYERS)
def _recurrent(kernel: Func, keys: Keys, *args: Any) -> Any:
    call = recurrent.Call.parse(args)
    has_dropout = call.train and call.dropout and call.num_layers > 1
    return recurrent.LAYERS[kernel](*args) if has_dropout else NotImplemented


_POOLS: dict[Func, Func] = {
    F.fractional_max_pool2d: F.fractional_max_pool2d_with_indices,
    F.fractional_max_pool3d: F.fractional_max_pool3d_with_indices,
}


@registers_each(DRAWS, F.multi_head_attention_forward, F.gumbel_softmax, *_POOLS.values())
def _opened(function: Func, keys: Keys, *args: Any, **kwargs: Any) -> Any:
    return frames.body_of(function)(*args, **kwargs)


@registers_each(DRAWS, *_POOLS)
def _pool(pool: Func, keys: Keys, *args: Any, **kwargs: Any) -> Any:
    return _POOLS[pool](*args, **kwargs)[0]
