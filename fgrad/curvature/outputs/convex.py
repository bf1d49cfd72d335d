"""The convex operations in which a loss that is written by hand may end."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._torch.calls import Args, Func, Kwargs, spellings
from fgrad.curvature.outputs.losses import Call, Logits, Output
from fgrad.curvature.outputs.roots import Root

_SQUARES = frozenset(spellings("square"))
_POWERS = frozenset(spellings("pow", "__pow__"))
_PRODUCTS = frozenset(spellings("mul", "multiply", "__mul__"))
_LOG_SOFTMAXES = frozenset([F.log_softmax, torch.special.log_softmax, *spellings("log_softmax")])
# The square of a length has curvature in every direction of the vector, and the length shows just one.
LENGTHS = frozenset(
    [torch.linalg.norm, torch.linalg.vector_norm, torch.linalg.matrix_norm, F.pairwise_distance]
).union(spellings("norm", "dist", "cdist", "sqrt"))
# A length that is scaled or reshaped is still one.
KEEP_LENGTHS = _PRODUCTS.union(
    spellings("div", "__truediv__", "__rmul__", "to", "float", "double", "clone", "clamp", "clamp_min"),
    spellings("squeeze", "unsqueeze", "view", "reshape", "flatten", "__getitem__"),
)
LOG_SUM_EXPS = frozenset([torch.special.logsumexp, *spellings("logsumexp")])
# A likelihood has its proper curvature in the logits, not in the probabilities.
LINKS = frozenset([F.softmax, torch.special.expit, *_LOG_SOFTMAXES, *spellings("sigmoid", "softmax")])


class Concave(Output):
    @property
    def _is_subtracted(self) -> Tensor:
        return self.weight > 0


class LogSoftmax(Logits):
    @property
    def _axis(self) -> int:
        return int(self.arguments["dim"])

    @property
    def _is_subtracted(self) -> Tensor:
        weights = self.rows(self.weight)
        return weights.sum(1) > 1e-4 * weights.abs().sum(1)

    def root(self) -> Root:
        return Root(self.rows(self.value), -self.rows(self.weight).sum(1), is_softmax=True)


def as_convex(func: Func, args: Args, kwargs: Kwargs) -> Call | None:
    if not (args and isinstance(input := args[0], Tensor) and input.is_floating_point()) or "out" in kwargs:
        return None
    second = args[1] if len(args) > 1 else kwargs.get("exponent", kwargs.get("dim"))
    is_power = func in _POWERS and isinstance(second, (int, float)) and second == 2
    if func in _SQUARES or is_power or (func in _PRODUCTS and second is input):
        return Call(Output, torch.square, {"input": input})
    if func is F.logsigmoid:
        return Call(Concave, func, {"input": input})
    if func is F.softplus:
        return Call(Output, func, dict(zip(("input", "beta", "threshold"), args, strict=False)) | kwargs)
    if func in _LOG_SOFTMAXES and isinstance(second, int) and input.ndim:
        dtype = args[2] if len(args) > 2 else kwargs.get("dtype")
        return Call(LogSoftmax, F.log_softmax, {"input": input, "dim": second, "dtype": dtype})
    return None
