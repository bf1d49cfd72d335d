"""Warnings and errors, and finding the user's line for them."""

from __future__ import annotations

import contextlib
import dis
import errno
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_RELAYS: set[CodeType] = set()
# The CPU's allocator, C++, MPS and CUDA's libraries all raise a plain RuntimeError.
_OUT_OF_MEMORY = ("DefaultCPUAllocator", "std::bad_alloc", "out of memory", "_STATUS_ALLOC_FAILED")
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__))


class FgradWarning(UserWarning):
    """The category of fgrad's warnings: the numbers are right, but may be slow or not what you meant.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", fgrad.FgradWarning)
    ...     fgrad.grad(lambda x: torch.ones(()))(torch.ones(2))
    tensor([0., 0.])
    """


class MissingKeyError(RuntimeError):
    """Raised when code draws random numbers and has no key to draw them from.

    For a model, turn dropout off with `apply.using(train=False)`, or pass a key with `apply.using(key=...)`.
    In a function under `vmap` or `jit`, use :mod:`fgrad.random` in place of `torch.randn` and its like.

    >>> apply, params, _ = fgrad.nn.make_functional(torch.nn.Dropout())
    >>> try:
    ...     apply(params, torch.ones(3))
    ... except fgrad.MissingKeyError:
    ...     apply.using(train=False)(params, torch.ones(3))
    tensor([1., 1., 1.])
    """


class WriteToClosureError(RuntimeError):
    """Raised when a transformed function writes in place to a tensor that it closes over.

    fgrad can give the function copies of its arguments, but not of such a tensor. Pass the tensor as an
    argument, or use an operation that is not in place.

    >>> w = torch.ones(2)
    >>> try:
    ...     fgrad.grad(lambda x: (x * w.mul_(2)).sum())(w)
    ... except fgrad.WriteToClosureError:
    ...     w
    tensor([1., 1.])
    """


class ChangedError(RuntimeError, ValueError):
    """Raised when a result needs a tensor or variable again, and that has changed in the meantime.

    Some results are computed on demand, such as per-example gradients with `chunk_size`. The message names
    what changed. Compute the result again.

    >>> scale = torch.ones(())
    >>> in_chunks = fgrad.per_example_grad(lambda w, x: scale * x[0] @ w, chunk_size=1)
    >>> each = in_chunks(torch.ones(2), torch.eye(2))
    >>> try:
    ...     scale += 1
    ...     each.norm()
    ... except fgrad.ChangedError:
    ...     in_chunks(torch.ones(2), torch.eye(2)).norm()
    tensor([2., 2.])
    """


def warn(message: str) -> None:
    """Warn at the user's line that called into fgrad."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    depth = next((depth for depth, frame in enumerate(frames, 1) if is_users(frame)), 1)
    warnings.warn(message, FgradWarning, stacklevel=depth)


def users_line(error: BaseException | None = None) -> str:
    """`file:line` of the innermost frame outside torch and fgrad, in the error's traceback or the stack."""
    frames: Iterable[tuple[FrameType, int]] = traceback.walk_stack(sys._getframe())
    if error is not None:
        frames = [*reversed(list(traceback.walk_tb(error.__traceback__))), *frames]
    return next((_place(f.f_code.co_filename, line) for f, line in frames if is_users(f)), "an unknown line")


def users_place() -> tuple[str, int] | None:
    """A quick `users_line`, to compare with others."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


def _place(file: str, line: int) -> str:
    """A notebook's cell runs under the name of a file that does not exist."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and getattr(shell.compile, "format_code_name", lambda file: None)(file)
    return f"{' '.join(cell)}, line {line}" if cell else f"{file}:{line}"


def is_users(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return not name.startswith(_LIBRARIES) and not name.endswith("contextlib.py")


def summary(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY):
        return True
    is_unmapped = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return is_unmapped or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def is_own_bug(error: BaseException) -> bool:
    """Whether fgrad's code failed without meaning to. A `RuntimeError` is how torch refuses an operation."""
    if isinstance(error, RuntimeError):
        return False
    place, entry = None, error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_LIBRARIES[1]):
            place = entry
        entry = entry.tb_next
    if place is None or not place.tb_frame.f_code.co_filename.startswith(_LIBRARIES[0]):
        return False
    code = place.tb_frame.f_code
    is_raised = dis.opname[code.co_code[place.tb_lasti]] == "RAISE_VARARGS"
    return (
        isinstance(error, AssertionError)
        if is_raised
        else not (code in _RELAYS or code.co_name == "__torch_function__")
    )


def relays(function: F) -> F:
    """Marks a function that makes the user's own call, whose errors are therefore not fgrad's."""
    _RELAYS.add(function.__code__)
    return function


@contextlib.contextmanager
def unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise


@contextlib.contextmanager
def tolerating() -> Iterator[None]:
    """For an attempt that may fail on the user's code. Running out of memory and fgrad's bugs get through."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or is_own_bug(error):
            raise
