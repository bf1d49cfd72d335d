"""Every private name of torch that fgrad relies on. A new torch release can break only this package."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _functorch as functorch
from torch._compile import _disable_dynamo
from torch._functorch import eager_transforms
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from fgrad._torch.interrupts import Shield

_P = ParamSpec("_P")
_T = TypeVar("_T")
_C: Any = torch._C
_load_batching_rules = vars(torch._functorch.vmap)["lazy_load_decompositions"]  # those of several losses

# ---------------------------------------------------------------- transform levels

current_level: Callable[[], int | None] = functorch.maybe_current_level
level_of: Callable[[Tensor], int] = functorch.maybe_get_level
is_wrapped: Callable[[Tensor], bool] = functorch.is_functorch_wrapped_tensor
is_batched_by_autograd: Callable[[Tensor], bool] = functorch.is_legacy_batchedtensor  # `is_grads_batched`
_unwrapped: Callable[[Tensor], Tensor] = functorch.get_unwrapped


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as each transform sees it, from the innermost transform to plain torch."""
    yield tensor
    while is_wrapped(tensor):
        tensor = _unwrapped(tensor)
        yield tensor


def raw(tensor: Tensor) -> Tensor:
    while is_wrapped(tensor):
        tensor = _unwrapped(tensor)
    return tensor


def is_mapped(tensor: Tensor) -> bool:
    return any(map(functorch.is_batchedtensor, layers(tensor)))


def outside_derivatives(tensor: Tensor) -> Tensor | None:
    """The plain values of a tensor under some level, unless it is mapped."""
    if current_level() is None or is_mapped(tensor):
        return None
    with functions_unwatched(), Suspension(1):
        return raw(tensor).detach().requires_grad_(tensor.requires_grad)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can branch on the tensor's values at no risk."""
    if is_tracing() or is_mapped(tensor):
        return False
    return type(raw(tensor)) in (Tensor, nn.Parameter) and not tensor.is_meta


def has_grad_level() -> bool:
    return _has_level(functorch.TransformType.Grad)


def _has_level(kind: Any) -> bool:
    return any(level.key() == kind for level in functorch.get_interpreter_stack() or ())


class _DualLevel:
    """torch has one for the process, and closing it erases all tangents. So the last thread to leave does."""

    def __init__(self) -> None:
        self.lock, self.is_ours = threading.Lock(), False
        self.threads: list[int] = []

    def __enter__(self) -> None:
        with self.lock:
            if forward_ad._current_level < 0:
                self.is_ours = True
                forward_ad.enter_dual_level()
            self.threads.append(threading.get_ident())
            eager_transforms.JVP_NESTING += 1  # or `torch.func.jvp` would open a second one

    def __exit__(self, *error: object) -> None:
        with self.lock:
            eager_transforms.JVP_NESTING -= 1
            self.threads.remove(threading.get_ident())
            if self.is_ours and not self.threads:
                forward_ad.exit_dual_level()
                self.is_ours = False


dual_level = _DualLevel()


def forward_mode_is_active() -> bool:
    """In this thread. A level that was opened through torch counts for all."""
    if forward_ad._current_level < 0:
        return False
    with dual_level.lock:
        if threading.get_ident() in dual_level.threads:
            return True
        if not dual_level.is_ours:
            return bool(forward_ad._current_level >= 0)
    return _has_level(functorch.TransformType.Jvp)


forward_mode_is_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled


def forward_mode(enabled: bool) -> contextlib.AbstractContextManager[None]:
    return forward_ad._set_fwd_grad_enabled(enabled)


class VmapLevel:
    """One level of vmap. A *physical* tensor is a batched one seen from outside, example axis included."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.number = -1

    def __enter__(self) -> VmapLevel:
        _load_batching_rules()
        self.number = functorch._vmap_increment_nesting(self.size, "error")
        return self

    def __exit__(self, *error: object) -> None:
        functorch._vmap_decrement_nesting()

    @property
    def is_innermost(self) -> bool:
        return current_level() == self.number

    @property
    def is_only(self) -> bool:
        return current_level() == self.number == 1

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor has a value per example of this level."""
        level = level_of(tensor)
        while level > self.number:
            tensor = _unwrapped(tensor)
            level = level_of(tensor)
        return level == self.number

    def wrap(self, physical: Tensor, axis: int = 0) -> Tensor:
        return functorch._add_batch_dim(physical, axis, self.number)

    def open(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """The very tensor that autograd tracks, and its example axis if it has one."""
        return functorch._unwrap_batched(tensor, self.number)

    def unwrap(self, tensor: Tensor) -> Tensor:
        """The physical tensor with the example axis first. A shared tensor is expanded."""
        physical, axis = self.open(tensor)
        if axis is None:
            return physical.expand(self.size, *physical.shape)
        return physical.movedim(axis, 0) if axis else physical

    def peel(self, tensor: Tensor) -> Tensor:
        """Drop the wrappers of derivatives taken inside this level, keeping the values."""
        while level_of(tensor) > self.number and functorch.is_gradtrackingtensor(tensor):
            tensor = _unwrapped(tensor)
        return tensor

    def suspended(self) -> Suspension:
        """A context in which this level, and any inside it, is off."""
        return Suspension(self.number)


class Suspension:
    """Switches off the levels from `number` inwards."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.popped: list[Any] = []

    def __enter__(self) -> None:
        while (current_level() or 0) >= self.number:
            self.popped.append(functorch.pop_dynamic_layer_stack())

    def __exit__(self, *error: object) -> None:
        while self.popped:
            functorch.push_dynamic_layer_stack(self.popped.pop())


@contextlib.contextmanager
def grad_level() -> Iterator[int]:
    """A level of reverse mode that nests inside other transforms."""
    level = functorch._grad_increment_nesting()
    try:
        with requires_grad_allowed():
            yield level
    finally:
        functorch._grad_decrement_nesting()


@contextlib.contextmanager
def requires_grad_allowed() -> Iterator[None]:
    before = functorch.get_inplace_requires_grad_allowed()
    functorch.set_inplace_requires_grad_allowed(True)
    try:
        yield
    finally:
        functorch.set_inplace_requires_grad_allowed(before)


@contextlib.contextmanager
def outside_checkpoints() -> Iterator[None]:
    """Autograd saves tensors as usual, also inside a region that is checkpointed."""
    hooks, popped = _C._autograd, []
    modules = "torch.utils.checkpoint", checkpoint_hooks.__module__
    while (top := hooks._top_saved_tensors_default_hooks(False)) and getattr(
        top[1], "__module__", ""
    ) in modules:
        popped.append(top)
        hooks._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(popped):
            hooks._push_saved_tensors_default_hooks(*pair)


def checkpoint_hooks(
    pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]
) -> contextlib.AbstractContextManager[None]:
    """For saved tensors. The lambda is how `outside_checkpoints` knows them."""
    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: unpack(saved))


def saves_through_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def saving_copies() -> contextlib.AbstractContextManager[None]:
    """Autograd's kernels save copies, so that the tensors may be overwritten. Not inside `torch.func`."""

    def copy(tensor: Tensor) -> Tensor:
        # The level that saves it restores its own graph. Those further out must see the copy being made.
        with functions_unwatched(), torch.enable_grad(), forward_mode(True), _C._AutoDispatchBelowAutograd():
            return tensor.clone()

    if not _C._autograd._saved_tensors_hooks_is_enabled():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(copy, lambda tensor: tensor)


wrap_for_grad = functorch._wrap_for_grad
unwrap_for_grad = functorch._unwrap_for_grad

# ---------------------------------------------------------------- tensors


_storage_address: Callable[[Tensor], int] = _C._storage_address


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share memory, for as long as they live."""
    while is_wrapped(tensor):
        tensor = _unwrapped(tensor)
    try:
        return _storage_address(tensor)
    except RuntimeError:  # sparse layouts have no storage
        return id(tensor)


def version(tensor: Tensor) -> int:
    return raw(tensor)._version


_unsafe_view = torch.ops.aten._unsafe_view.default._op


def reshape_untracked(fresh: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape a tensor that nobody else holds. Writing to the result then costs no copy in backward."""
    result: Tensor = _unsafe_view(fresh, shape)
    return result


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def has_setup_context(function: Any) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


def tensor_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def mutated_arguments(operator: object) -> list[tuple[int, str]]:
    """Position and name of each argument that a `torch.ops` operator declares it writes."""
    if isinstance(operator, torch._ops.OpOverloadPacket):
        overloads = [getattr(operator, name) for name in operator.overloads()]
    elif isinstance(operator, torch._ops.OpOverload):
        overloads = [operator]
    else:
        return []
    found = {
        (position, argument.name)
        for overload in overloads
        for position, argument in enumerate(overload._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write and not argument.kwarg_only
    }
    return sorted(found)


pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence
custom_function_call = torch._functorch.autograd_function.custom_function_call
is_left_aligned = torch._nested_tensor_from_mask_left_aligned
weight_norm = torch._weight_norm
make_dual = torch._make_dual
flatten_rnn_weights = torch._cudnn_rnn_flatten_weight
GAMMA_SAMPLERS = (torch._standard_gamma, torch._sample_dirichlet)
functions_unwatched: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
functions_watched: Callable[[], contextlib.AbstractContextManager[None]] = _C._EnableTorchFunction
autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled

# ---------------------------------------------------------------- modes

_PLAIN_DISPATCH = vars(Tensor)["__torch_function__"].__func__
DefaultDevice = DeviceContext
push_mode: Callable[[TorchFunctionMode], None] = _C._push_on_torch_function_stack
pop_mode: Callable[[], TorchFunctionMode] = _C._pop_torch_function_stack


mode_stack: Callable[[], list[TorchFunctionMode]] = torch.overrides._get_current_function_mode_stack


class Modes:
    """Puts these in the place of the running modes, outermost first."""

    def __init__(self, modes: Sequence[TorchFunctionMode]) -> None:
        self._modes = modes

    def __enter__(self) -> None:
        modes, self._modes = self._modes, [pop_mode() for _ in mode_stack()][::-1]
        for mode in modes:
            push_mode(mode)

    def __exit__(self, *error: object) -> None:
        self.__enter__()


def overriding_class(tensors: Iterable[Tensor]) -> Any:
    """The subclass whose own `__torch_function__` a call on these would reach, if there is one."""
    for tensor in tensors:
        if type(tensor) is not Tensor and _C._is_torch_function_enabled():
            method = getattr(tensor.__torch_function__, "__func__", _PLAIN_DISPATCH)
            if method is not _PLAIN_DISPATCH:
                return type(tensor)
    return None


def next_mode() -> TorchFunctionMode | None:
    """The one that would see a call made now."""
    depth = _C._len_torch_function_stack()
    return _C._get_function_stack_at(depth - 1) if depth else None


# ---------------------------------------------------------------- random draws

# Under this dispatch key torch refuses to draw, also in TorchScript and C++, and in this thread only.
_NO_DRAWS = _C._parse_dispatch_key("VmapMode")


def draws_refused() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C._IncludeDispatchKeyGuard(_NO_DRAWS)
    return guard


class DrawsAsUsual:
    """Lifts the refusal. Unlike in `draws_allowed`, code inside may refuse them again."""

    def __enter__(self) -> None:
        self._were_refused = _C._dispatch_tls_is_dispatch_key_included(_NO_DRAWS)
        _C._dispatch_tls_set_dispatch_key_included(_NO_DRAWS, False)

    def __exit__(self, *error: object) -> None:
        _C._dispatch_tls_set_dispatch_key_included(_NO_DRAWS, self._were_refused)


def draws_allowed() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_NO_DRAWS))
    return guard


# ---------------------------------------------------------------- tracing and compiling

read_scalar = torch.ops.aten._local_scalar_dense.default
is_all_true = torch._is_all_true  # how torch's Python code checks arguments
_TRACER = _C._TorchDispatchModeKey.PROXY


def is_tracing() -> bool:
    """Whether fgrad's tracer or torch's is on."""
    depth = _C._len_torch_dispatch_stack()
    return depth > 0 and (
        any(getattr(_C._get_dispatch_stack_at(n), "is_tracer", False) for n in range(depth))
        or _C._get_dispatch_mode(_TRACER) is not None
    )


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Switches all dispatch modes off. torch's own context for that imports much of the compiler."""
    modes = torch.utils._python_dispatch
    popped = [modes._pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(popped):
            modes._push_mode(mode)


def sees_every_operation() -> bool:
    """Whether forward mode, a tracer or another dispatch mode is on, from which compiled code would hide."""
    return bool(_C._len_torch_dispatch_stack()) or forward_mode_is_active()


@contextlib.contextmanager
def announced_as_compiling() -> Iterator[None]:
    """Libraries ask `torch.compiler.is_compiling()`, and then skip shortcuts that branch on values."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def inductor(graph: Any, inputs: list[Tensor]) -> Callable[..., Any]:
    from torch._inductor import compile

    return compile(graph, inputs)  # type: ignore[no-any-return, arg-type]


def lacks_compiler(error: Exception) -> bool:
    from torch._inductor.exc import InvalidCxxCompiler

    return isinstance(getattr(error, "inner_exception", error), InvalidCxxCompiler)


def without_values() -> Any:
    """A context in which tensors have shapes only. Its `from_tensor` converts one."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def needs_values(error: Exception) -> bool:
    return type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException")


def entry_point(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Wraps each way into fgrad: it is shielded from interrupts, and runs as it is inside `torch.compile`.

    Unlike `compiler.disable`, this imports nothing.
    """

    @functools.wraps(function, updated=())
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if torch.compiler.is_dynamo_compiling() or _C._dynamo.eval_frame.get_eval_frame_callback():
            return _call_uncompiled(function, args, kwargs)  # type: ignore[no-any-return]
        with Shield():
            return function(*args, **kwargs)

    return call


@_disable_dynamo
def _call_uncompiled(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with Shield():
        return function(*args, **kwargs)
