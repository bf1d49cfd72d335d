"""From a graph to the source that Inductor writes for it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from fgrad._torch.compiler import graphs
from fgrad._torch.patches import Patches

aten = torch.ops.aten


@dataclass
class Source(BaseException):
    """It is raised to leave torch's pipeline before that builds anything, and so is no `Exception`."""

    code: str
    constants: dict[str, Tensor]  # those that Inductor made itself


def is_customized() -> bool:
    """Whether the user has changed Inductor's settings in Python. They may hold any function."""
    config = sys.modules.get("torch._inductor.config")
    if config is None:
        return False
    entries = config._config
    return any(
        value not in (entries[name].default, entries[name].env_value_default, entries[name].env_value_force)
        for name, value in config._get_dict(skip_default=True).items()
    )


@contextlib.contextmanager
def configured() -> Iterator[None]:
    from torch._dynamo.convert_frame import compile_lock
    from torch._inductor import config

    settings = {
        "cpp.vec_isa_ok": True,  # its trial builds take seconds, and the real one fails just as well
        "cpp.descriptive_names": False,
        "comprehensive_padding": False,  # as torch's pipeline does for the CPU
        "graph_partition": False,
    }
    with compile_lock, config.patch(settings), torch.no_grad():
        yield


def forget_vector_instructions() -> None:
    """After a failure, so that Inductor tries out what `configured` took for granted."""
    if (module := sys.modules.get("torch._inductor.cpu_vec_isa")) is not None:
        module.valid_vec_isa_list.cache_clear()


def lower(graph: Graph, inputs: Sequence[Tensor]) -> Source:
    """Inside `configured`. Of the inputs, only the layouts count."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._inductor.compile_fx import compile_fx
    from torch.fx._lazy_graph_module import _use_lazy_graph_module

    def finish(module: GraphModule, fakes: Sequence[Tensor], **options: Any) -> NoReturn:
        if (len(fakes), _output_count(module.graph)) != (len(inputs), _output_count(graph)):
            raise NotImplementedError("The graph needs the wrappers that torch puts around it.")
        raise _generate(module, fakes)

    sys.setrecursionlimit(max(sys.getrecursionlimit(), 2000))  # as Inductor's own entry does
    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cpu") for t in inputs]
    try:
        with _shortcuts(graph), enable_python_dispatcher():
            module = graphs.copied(graph)
            with _use_lazy_graph_module(True):
                if (decomposed := _decomposed(module, fakes, mode)) is not None:
                    finish(decomposed, fakes)
            # AOTAutograd removes writes and orders effects, for which it traces twice.
            compile_fx(graphs.copied(graph), fakes, inner_compile=finish)
    except Source as source:
        return source.with_traceback(None)
    raise NotImplementedError("torch did not hand the graph to Inductor.")


def _output_count(graph: Graph) -> int:
    return len(graph.find_nodes(op="output")[0].args[0])


def _decomposed(module: GraphModule, fakes: Sequence[Tensor], mode: Any) -> GraphModule | None:
    """A pure graph in the operators that Inductor knows, by one trace. None for any other."""
    from torch._inductor import compile_fx
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.virtualized import V
    from torch.fx.experimental.proxy_tensor import make_fx

    if not graphs.is_pure(module.graph):
        return None
    graphs.simplify(module.graph)
    run = torch.fx.Interpreter(module).run
    traced: GraphModule = make_fx(lambda *args: run(*args), select_decomp_table(), "fake")(*fakes)
    values = (node.meta.get("val") for node in traced.graph.nodes)
    # Conjugation and negation may be flags on a view, which AOTAutograd resolves.
    if not graphs.is_pure(traced.graph) or any(
        isinstance(value, Tensor) and (value.is_complex() or value.is_neg()) for value in values
    ):
        return None
    traced.graph.set_codegen(torch.fx.graph.CodeGen())
    graphs.simplify(traced.graph)
    traced.recompile()
    output = traced.graph.find_nodes(op="output")[0]
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # they keep their strides
    with V.set_fake_mode(mode):
        compile_fx._recursive_record_original_output_strides(traced)
        return compile_fx._recursive_joint_graph_passes(traced)


def _generate(module: GraphModule, fakes: Sequence[Tensor]) -> Source:
    from torch._inductor import compile_fx
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    compile_fx.view_to_reshape(module)  # type: ignore[attr-defined, no-untyped-call]
    mode = compile_fx.fake_tensor_prop(module, fakes)
    compile_fx._recursive_record_original_output_strides(module)
    with V.set_fake_mode(mode), DebugContext():
        compile_fx._recursive_post_grad_passes(module, is_inference=True)
        lowering = GraphLowering(module, example_inputs=fakes, is_inference=True)
        lowering.freeze_runtime_asserts()
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*fakes)
            return Source(lowering.codegen()[0].value, lowering.constants)


# ---------------------------------------------------------------- work that changes nothing in the source


@contextlib.contextmanager
def _shortcuts(graph: Graph) -> Iterator[None]:
    """Each is left out in a release of torch that lacks its place."""
    from torch._inductor import codecache, dtype_propagation, select_algorithm
    from torch._inductor.codegen import cpp
    from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad

    def skipped(original: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: None

    dtype_propagation.DtypePropagationOpsHandler()
    rows: list[tuple[object, str, Callable[..., Any]]] = [
        # These trace patterns for seconds. They are for GPUs, for frozen weights, and for attention.
        (pre_grad, "lazy_init", skipped),
        (post_grad, "lazy_init", skipped),
        *([] if _may_fuse_attention(graph) else [(joint_graph, "lazy_init", skipped)]),
        # A singleton, which fills its tables again for each operation.
        (dtype_propagation.DtypePropagationOpsHandler, "__init__", skipped),
        # The store of tuning results reads all of Triton for its key, though nothing is tuned here.
        (codecache.CacheBase, "__init__", skipped),
        (select_algorithm, "_ALGORITHM_SELECTOR_CACHE", lambda original: original),
        (cpp, "stride_at_vec_range", _reading_linear_strides),
    ]
    with Patches(*(row for row in rows if row[1] in vars(row[0]))):
        yield


def _may_fuse_attention(graph: Graph) -> bool:
    """Inductor can do that only where no derivative needs the weights."""
    used = set(graphs.operators(graph))
    has_softmax = bool(used & {aten._softmax.default, aten._safe_softmax.default})
    return has_softmax and aten.bmm.default in used and aten._softmax_backward_data.default not in used


def _reading_linear_strides(original: Callable[..., Any]) -> Callable[..., Any]:
    """The original calls `sympy.simplify`, also on an index as plain as `32*i + j`."""

    def stride(index: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        terms = index.as_coefficients_dict()
        if all((term.is_Symbol or term == 1) and factor.is_Integer for term, factor in terms.items()):
            return index.coeff(variable)
        return original(index, variable, *args, **kwargs)

    return stride
