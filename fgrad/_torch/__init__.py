"""Every private name of torch that fgrad relies on. A new torch release can break only this package."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _functorch as functorch
from torch._compile import _disable_dynamo
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from fgrad.interrupts import Shield

_P = ParamSpec("_P")
_T = TypeVar("_T")
_C: Any = torch._C
_load_batching_rules = vars(torch._functorch.vmap)["lazy_load_decompositions"]  # those of several losses

# ---------------------------------------------------------------- transform levels

current_level: Callable[[], int | None] = functorch.maybe_current_level
level_of: Callable[[Tensor], int] = functorch.maybe_get_level
is_wrapped: Callable[[Tensor], bool] = functorch.is_functorch_wrapped_tensor


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as each transform sees it, from the innermost transform to plain torch."""
    yield tensor
    while is_wrapped(tensor):
        tensor = functorch.get_unwrapped(tensor)
        yield tensor


def raw(tensor: Tensor) -> Tensor:
    while is_wrapped(tensor):
        tensor = functorch.get_unwrapped(tensor)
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
            tensor = functorch.get_unwrapped(tensor)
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
            tensor = functorch.get_unwrapped(tensor)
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
        for _ in range(self.number, (current_level() or 0) + 1):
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
    while (top := hooks._top_saved_tensors_default_hooks(False)) and getattr(
        top[0], "__module__", ""
    ) == "torch.utils.checkpoint":
        popped.append(top)
        hooks._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(popped):
            hooks._push_saved_tensors_default_hooks(*pair)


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


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share memory, for as long as they live."""
    tensor = raw(tensor)
    try:
        return int(_C._storage_address(tensor))
    except RuntimeError:  # sparse layouts have no storage
        return id(tensor)


def version(tensor: Tensor) -> int:
    return raw(tensor)._version


_unsafe_view = torch.ops.aten._unsafe_view.default


def reshape_untracked(fresh: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape a tensor that nobody else holds. Writing to the result then costs no copy in backward."""
    result: Tensor = _unsafe_view(fresh, shape)
    return result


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

# ---------------------------------------------------------------- random draws

# Under this dispatch key torch refuses to draw, also in TorchScript and C++, and in this thread only.
_NO_DRAWS = _C._parse_dispatch_key("VmapMode")


def draws_refused() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C._IncludeDispatchKeyGuard(_NO_DRAWS)
    return guard


def draws_allowed() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_NO_DRAWS))
    return guard


def is_refused_draw(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "random operations inside of vmap" in str(error)


# ---------------------------------------------------------------- modules

BatchNorm = nn.modules.batchnorm._BatchNorm
BackwardHookFunction: Any = nn.modules._functions.BackwardHookFunction
WRAPPER_SEGMENTS = {"OptimizedModule": "_orig_mod", "DataParallel": "module"}


def eager_attributes(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, changed so that it runs uncompiled and in the calling thread."""
    attributes = dict(vars(module))
    attributes.pop("_compiled_call_impl", None)
    if isinstance(module, nn.DataParallel):
        attributes["device_ids"] = module.device_ids[:1]
    if _is_compiled(module):
        attributes["forward"] = module._orig_mod
        attributes.pop("_forward", None)
    if "torch._dynamo" in sys.modules:
        innermost = torch._dynamo.eval_frame.innermost_fn
        attributes.update(
            {k: innermost(v) for k, v in attributes.items() if isinstance(v, types.FunctionType)}
        )
    return attributes


class _EagerEverywhere:
    """Before torch 2.13 the only switch is for all threads, so the last of them to leave turns it back."""

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_EAGER_EVERYWHERE = _EagerEverywhere()


def compiler_off() -> contextlib.AbstractContextManager[None]:
    """Compiled functions run as plain Python."""
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return contextlib.nullcontext()
    return getattr(frames, "_use_eager_on_nested_compile", lambda: _EAGER_EVERYWHERE)()


def independent_class(module: nn.Module) -> type:
    """The module's class. A parametrized module's is made anew: it holds the module, and changes with it."""
    cls = type(module)
    if not nn.utils.parametrize.is_parametrized(module):
        return cls
    names: Any = module.parametrizations
    members = {name: _parametrized(name) for name in names}
    return type(cls.__name__, cls.__bases__, {**vars(cls), **members})


def _parametrized(name: str) -> property:
    parametrize: Any = nn.utils.parametrize

    def read(module: Any) -> Any:
        compute = module.parametrizations[name]
        if not parametrize._cache_enabled:
            return compute()
        cache = parametrize._cache
        return cache[compute] if compute in cache else cache.setdefault(compute, compute())

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


def weak_backward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Those from the older `register_backward_hook`."""
    return module._backward_hooks if getattr(module, "_is_full_backward_hook", None) is False else {}


def mark_as_parameter(tensor: Any) -> None:
    """`isinstance(tensor, nn.Parameter)` then holds."""
    tensor._is_param = True


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def restore_wrapper(module: Any, device_ids: list[int] | None) -> None:
    """Undo `eager_attributes` on a copy of a module, and stop sharing a class with other copies."""
    if (cls := independent_class(module)) is not type(module):
        module.__class__ = cls
    if _is_compiled(module):
        module._initialize()
    if device_ids is not None:
        module.device_ids = device_ids


def _is_compiled(module: nn.Module) -> bool:
    return "torch._dynamo" in sys.modules and isinstance(module, torch._dynamo.OptimizedModule)


def is_compiler_state(value: object) -> bool:
    """Or an operator, as in an exported module."""
    homes = ("torch._dynamo", "torch._inductor", "torch._ops")
    return type(value).__module__.startswith(homes) and not isinstance(value, nn.Module)


def has_setup_context(function: Any) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


# ---------------------------------------------------------------- tracing and compiling

DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
untraced = torch.utils._python_dispatch._disable_current_modes
read_scalar = torch.ops.aten._local_scalar_dense.default
_TRACER = _C._TorchDispatchModeKey.PROXY


def is_tracing() -> bool:
    return _C._get_dispatch_mode(_TRACER) is not None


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


# ---------------------------------------------------------------- state dicts

EXTRA_STATE = "_extra_state"
CHECKPOINT_SEGMENT = "_checkpoint_wrapped_module"


def persistent_buffers(model: nn.Module) -> Iterator[Tensor]:
    """Those that `state_dict` holds, found without running the model's hooks."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in module._non_persistent_buffers_set:
                yield buffer


def vacant_buffers(module: nn.Module) -> list[str]:
    """The names of the module's own buffers that are `None`."""
    return [name for name, buffer in module._buffers.items() if buffer is None]


# ---------------------------------------------------------------- what tensors look like

ParameterMeta: Any = type(nn.Parameter)
# Attributes that libraries put on tensors, some on every parameter, and that no forward reads.
BOOKKEEPING = ("_is_param", "_is_hf_initialized", "_dynamo_", "fgrad_")
