"""`jit` and `disable_jit`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from fgrad import _torch
from fgrad._core.arguments import check_callable, transformed
from fgrad._core.output import muted
from fgrad._core.trees import tensor_leaves
from fgrad._core.watcher import running
from fgrad._objects.dependencies import Dependencies
from fgrad._objects.parts import reachable
from fgrad._staging.effects import Effects
from fgrad._staging.jit import Cache, Entry, cache_of, call_on_copies, call_uncompiled
from fgrad._staging.nested import Declined
from fgrad._staging.signature import Signature, static_names, with_statics
from fgrad.debug import nans
from fgrad.errors import users_line
from fgrad.transforms.jit_rules import call_nested, may_compile
from fgrad.tree.core import Tree

P = ParamSpec("P")
T = TypeVar("T")


class _Setting(threading.local):
    is_disabled = False


_setting = _Setting()


def jit(
    f: Callable[P, T], *, static_argnums: int | Sequence[int] = (), static_argnames: str | Sequence[str] = ()
) -> Callable[P, T]:
    """Compile a function, so that later calls run faster.

    The first call traces `f` and compiles it with Inductor, which takes seconds to minutes. It is compiled
    again for each new tree structure, shape, dtype, device, static value, default device, grad mode or
    autocast setting. :doc:`/docs/explanation/jit` is the introduction. The notes below have the details.

    >>> step = fgrad.jit(lambda w, rate: w - rate * fgrad.grad(lambda w: w.square().sum())(w))
    >>> step(torch.ones(2), 0.25)
    tensor([0.5000, 0.5000])

    Args:
        f: The function. It should take its state as arguments and return the new state.
        static_argnums: The positions of arguments to treat as constants. They must be hashable, and each new
            value compiles again. Leaves other than tensors, NumPy arrays and floats are always static.
        static_argnames: The same, by name.

    Returns:
        A function with the same arguments and results. Its results share memory with the arguments, the
        closures or each other only where those of `f` do.

    Notes:
        **Floats.** A Python float among the arguments becomes a scalar tensor that widens no dtype and
        computes as Python does. Mark it static if `f` uses it in `isinstance`, `str` or a look-up in a dict
        or set.

        **Closures and globals.** `jit` follows those that `f`, or a function that it names, names, also into
        containers, objects and your own classes and modules.

        - Tensors there are read anew on each call, whether you changed them in place or replaced them.
        - Other values are compared with those at tracing, and a change compiles again. This covers numbers,
          strings, functions, containers, NumPy arrays, pandas tables, what a `functools.cache` holds, and the
          environment variables that `f` reads. An equal value in the place of the old one is no change.
        - Only the attributes and parts that the code names are compared, such as `len(data)` or
          `data["scale"]`. With `vars`, `asdict`, `__dict__`, `globals()` or a computed `getattr`, all are.
        - State that only C code holds is not seen, nor are settings of libraries that your code does not
          name. Set those before the first call.

        **Side effects.** A function that fills a cache or sets something once is traced again, and then
        compiled. Tensors or floats that `f` appends to a list that it never reads are appended on each call,
        but constants only at tracing. Changes to an argument go to a copy, so return it.

        **Running uncompiled.** `f` runs as plain Python, with a warning that names the cause, if:

        - it keeps changing Python state, uses an iterator or a queue, draws from NumPy or `random`, or reads
          a clock or a file;
        - it cannot be traced, because it uses NumPy, `.grad`, a `torch.Generator`, packed sequences or an
          operation such as `unique` or torch's `scan`, or needs a real Python float;
        - a tensor value that it reads in Python needs more than four graphs;
        - a closure or global keeps changing. Each signature gets eight compilations, and one more for every
          1,000 calls;
        - it reads too much Python data to compare on each call, about 100,000 objects, two million numbers in
          lists or 50 MB of NumPy arrays. Keep such data in tensors;
        - its result holds tensors but is not a tree. Reduce an `ExampleGrads` inside `f`;
        - plain autograd records it, and one result is computed from another, as a loss is from logits. Detach
          the logits.

        It does so silently inside `per_example_grad`, `checkpoint`, `eval_shape`, a model's `apply`, another
        `jit`, the transforms of `torch.func`, and the passes of `curvature` and `influence` that look at a
        model's layers. Put `jit` outside these.

        **Derivatives.** `f` is also compiled under plain autograd and inside `grad`, `vmap` and `jvp`, to any
        order. Only a first derivative by `backward()` or an outermost `grad` keeps the activations. Every
        other one computes them again, and raises :class:`ChangedError` if something that `f` reads has
        changed since the call. A module that updates its buffers in place must go through `make_functional`.

        **Reuse.** A function keeps its 32 most recently used signatures, so `jit(f)(x)` in a loop compiles
        once. A new function is traced again, but reuses the code of an equal graph. Threads share all of it.
        While tracing, `torch.compiler.is_compiling()` is true, so Hugging Face models skip their checks for
        padding.

        **The disk cache.** A stored step is reused if the traced operations, the inputs' layouts, the CPU,
        the number of threads and the versions of Python, torch and fgrad are the same. It then gives the same
        bits.

        - The cache holds code with the shapes, texts and Python numbers of the trace, including numbers that
          `f` read from tensors. It holds no tensors.
        - It takes at most 1 GiB, and the least recently used files go first. About 150 MB are a precompiled
          header, which adds a few seconds to the very first compilation.
        - Any number of your processes can share it, and a damaged entry is compiled again. If other users can
          write to it, `jit` warns and uses a temporary folder.
        - It serves the CPU on Linux, and on macOS, where it is untested. On a GPU, on Windows or with a
          changed `torch._inductor.config`, Inductor's own cache is used. A step with another library's custom
          operator is compiled in each process.
    """
    check_callable(f)
    statics = static_names(f, static_argnums, static_argnames)
    cache = cache_of(f)

    def otherwise(entry: Entry, f: Callable[..., Any], arguments: Tree, signature: Signature) -> Any:
        if entry.is_recorded and may_compile():
            with contextlib.suppress(Declined):
                return call_nested(cache, f, arguments, (signature, entry))
        return call_uncompiled(entry, f, arguments, signature)

    @transformed(f)
    def compiled(*args: P.args, **kwargs: P.kwargs) -> Any:
        is_nested = running.watchers or _torch.current_level() is not None
        if is_nested and (_setting.is_disabled or not may_compile()):
            return f(*args, **kwargs)
        check = nans.current.check
        if not is_nested and (not check.is_alone if check else _torch.sees_every_operation()):
            return f(*args, **kwargs)
        arguments = with_statics(args, kwargs, statics) if statics else (args, kwargs)
        if is_nested:
            with contextlib.suppress(Declined):
                return call_nested(cache, f, arguments)
            return f(*args, **kwargs)
        if _setting.is_disabled:
            return call_on_copies(f, arguments, Signature(arguments))
        return _checked_for_nans(check, cache, f, arguments) if check else cache.call(f, arguments, otherwise)

    return compiled


@contextlib.contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Run jitted functions as plain Python inside this context, so that `print` and a debugger work.

    It affects only this thread.

    >>> with fgrad.disable_jit():
    ...     fgrad.jit(lambda x: print(x) or x + 1)(torch.ones(2))
    tensor([1., 1.])
    tensor([2., 2.])

    Args:
        disable: Pass False to compile again inside another such block.
    """
    before, _setting.is_disabled = _setting.is_disabled, disable
    try:
        yield
    finally:
        _setting.is_disabled = before


def _checked_for_nans(check: nans.NanCheck, cache: Cache, f: Callable[..., Any], arguments: Tree) -> Tree:
    """The graph runs unwatched. Only if it gives a NaN does the function run again, to show the cause."""
    was_checked = False

    def checked(entry: Entry, f: Callable[..., Any], arguments: Tree, signature: Signature) -> Tree:
        nonlocal was_checked
        was_checked = True
        with check.resumed():
            return call_uncompiled(entry, f, arguments, signature)

    with check.paused():
        result = cache.call(f, arguments, checked)
        if was_checked or not any(map(nans.has_nan, tensor_leaves(result))):
            return result
        signature = Signature(arguments)
        roots = (f, *signature.objects)
        effects = Effects(Dependencies(roots), reachable(roots))
        try:
            with muted(), nans.debug_nans():
                again = call_on_copies(f, arguments, signature)
        finally:
            effects.undo()
        if any(map(nans.has_nan, tensor_leaves(again))):  # it was given that NaN
            return result
    raise FloatingPointError(
        f"The compiled function called at {users_line()} made a NaN, but makes none uncompiled. "
        "Compiled code rounds differently, so look for a value near overflow, or at the edge of a domain."
    )
