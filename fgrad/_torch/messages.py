"""The errors of torch that only their text tells apart."""

from __future__ import annotations

_NO_FORWARD_RULE = (
    "forward AD",
    "forward mode AD",
    "must override the setup_context",  # a Function whose `apply` was bound before fgrad could route it
    "call Tensor.requires_grad_()",
    "mutating directly with `.data`",
    "Cannot access storage of TensorWrapper",  # by `deepcopy`
    "Cannot access data pointer",  # by NumPy in a backward
    "ZeroTensors are immutable",  # by the backward of `mse_loss`, if one side has no tangent
)


def lacks_forward_rule(error: BaseException) -> bool:
    """Whether torch refuses the code in forward mode only."""
    return any(sign in str(error) for sign in _NO_FORWARD_RULE)


def is_refused_draw(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "random operations inside of vmap" in str(error)


def lacks_batch_statistics(error: BaseException) -> bool:
    return "more than 1 value per channel" in str(error)


def wraps_interrupt(error: BaseException) -> bool:
    """As TorchScript does, which some of torch's batching rules use."""
    return "KeyboardInterrupt" in str(error)
