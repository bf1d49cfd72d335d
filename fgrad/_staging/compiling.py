"""From a traced graph to a function that runs it fast."""

from __future__ import annotations

import collections
import contextlib
import gc
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from fgrad import _torch
from fgrad._staging import store
from fgrad._staging.progress import Stages
from fgrad._torch.compiler import cpp, graphs, lowering, wrapper
from fgrad._torch.devices import autocast_settings, without_autocast
from fgrad._torch.dispatch import is_strided
from fgrad._torch.tracing import lacks_memory
from fgrad.errors import summary, warn

Compiled = Callable[..., Any]

_MOST_SHARED = 128
_NOT_SETTINGS = ("TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS")

_log = logging.getLogger("fgrad.jit")
_warned_of_compiler = threading.Event()
# Compiled code is never freed, so equal graphs share it. This holds no tensor of the user's.
_shared: collections.OrderedDict[Hashable, Compiled] = collections.OrderedDict()


def compile_graph(graph: GraphModule, inputs: list[Tensor]) -> Compiled:
    """A function of tensors that are laid out as `inputs` are, which gives the graph's outputs."""
    try:
        with _torch.untraced(), _torch.Suspension(1), _torch.Modes([]), without_autocast(), torch.no_grad():
            compiled = _compiled_once(graph, [tensor.detach() for tensor in inputs])
    except Exception as error:
        compiled = graph
        if not _torch.lacks_compiler(error):
            warn(f"jit runs the traced graph uncompiled, because Inductor failed ({summary(error)}).")
        elif not _warned_of_compiler.is_set():
            _warned_of_compiler.set()
            warn(
                "jit found no C++ compiler, so it runs traced graphs uncompiled. "
                "Install g++ or clang, or set CXX."
            )
    is_plain = compiled is not graph and not autocast_settings() and not any(t.requires_grad for t in inputs)
    if is_plain:
        return compiled

    def run(*tensors: Tensor) -> Any:
        with without_autocast(), torch.no_grad():  # the graph holds its own casts and derivatives
            return compiled(*tensors)

    return run


def laid_out(tensors: list[Tensor]) -> list[Tensor]:
    """Compiled code takes each input's memory at face value."""
    return [
        t
        if t.layout is not torch.strided
        or (t.is_contiguous() and not (t.is_conj() or t.is_neg() or lacks_memory(t)))
        else (t.clone() if lacks_memory(t) else t).resolve_conj().resolve_neg().contiguous()
        for t in tensors
    ]


def _compiled_once(module: GraphModule, inputs: list[Tensor]) -> Compiled:
    graph, constants = graphs.with_constants_as_inputs(module)
    if graph is not module.graph:
        constants = [tensor.detach() for tensor in constants]
        lifted = _compiled_once(graphs.copied(graph), inputs + constants)
        return lambda *tensors: lifted(*tensors, *constants)
    digest = _digest(graph, inputs)
    key = (digest, *graphs.operators(graph))  # a library's operator may have been defined again
    compiled = _shared.pop(key, None) or build(module, inputs, digest)
    if digest is not None and compiled is not module:
        _shared[key] = compiled
        if len(_shared) > _MOST_SHARED:
            _shared.popitem(last=False)
    return compiled


def _digest(graph: Graph, inputs: list[Tensor]) -> str | None:
    """Of all that decides the compiled code, in any process."""
    content = graphs.content(graph)
    if content is None or not all(map(is_strided, inputs)):
        return None
    variables = [name for name in os.environ if name.startswith("TORCHINDUCTOR_")]
    parts = (
        content,
        [(t.shape, t.stride(), t.dtype, t.device, t.is_conj(), t.is_neg()) for t in inputs],
        graphs.offsets(graph, inputs),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,  # it decides the layout of a convolution's result
        [(name, os.environ[name]) for name in sorted(variables) if name not in _NOT_SETTINGS],
        store.machine(),
        store.release(),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def build(module: GraphModule, inputs: list[Tensor], digest: str | None) -> Compiled:
    """From the disk, or else by Inductor's steps, or else by Inductor as a whole, which serves any device."""
    graph = module.graph
    with Stages(len(graph.nodes)) as stages, _collecting_rarely():
        if digest is not None and _is_plain(graph, inputs) and not lowering.is_customized():
            try:
                return _stored_or_built(graph, inputs, digest, stages)
            except Exception:
                _log.debug("This graph takes Inductor's ordinary path.", exc_info=True)
                lowering.forget_vector_instructions()
        stages.now = "running Inductor"
        return _torch.inductor(module, inputs)


def _is_plain(graph: Graph, inputs: list[Tensor]) -> bool:
    """Whether all is on the CPU, and shapes and strides say all about the inputs."""
    devices = (value for node in graph.nodes for value in (*node.args, *node.kwargs.values()))
    return (
        os.name == "posix"
        and all(t.is_cpu and not (t.is_conj() or t.is_neg()) for t in inputs)
        and not any(graphs.offsets(graph, inputs))
        and all(device.type == "cpu" for device in devices if isinstance(device, torch.device))
    )


def _stored_or_built(graph: Graph, inputs: list[Tensor], digest: str, stages: Stages) -> Compiled:
    if (entry := store.read(digest)) is not None:
        with contextlib.suppress(OSError):  # a library of the system has changed
            return _loaded(*entry)
    stages.now = "loading the compiler"
    with lowering.configured():
        compiler = cpp.Compiler(store.folder(), store.machine())
        stages.now = "generating code"
        python, kernels = wrapper.split(lowering.lower(graph, inputs), graph)
    stages.now = "compiling C++"
    pending = compiler.start(kernels)
    if gc.isenabled():
        gc.collect(1)  # it is due, and takes no time of its own now
    libraries = list(pending)
    compiled = _loaded(python, libraries)
    # The digest says nothing of how another library has defined its operators.
    if all(operator.namespace in ("aten", "prims", "fgrad") for operator in graphs.operators(graph)):
        store.write(digest, [python, libraries])
    return compiled


def _loaded(python: str, libraries: list[bytes]) -> Compiled:
    kernels: dict[str, Any] = {}
    for library in libraries:
        kernels |= cpp.load(library, store.folder())
    return wrapper.load(python, kernels)


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """The compiler makes millions of objects that live on, and each collection would visit them again."""
    before = gc.get_threshold()
    if not 0 < before[0] < 1_000_000:  # it is off, or another thread is compiling
        yield
        return
    gc.set_threshold(1_000_000, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
