"""Inductor's Python around the kernels, cut down to one function that loads without Inductor."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from fgrad._torch.compiler.lowering import Source


def split(source: Source, graph: Graph) -> tuple[str, dict[str, str]]:
    """Python that defines `call(*inputs)`, and the C++ of the kernels that it names."""
    statements = ast.parse(source.code).body
    (call,) = (s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "call")
    _take_inputs_singly(call, graph)
    _call_torch_directly(call)
    needed = _names(call) - {"assert_tensor_metadata", *source.constants}
    kernels, head = {}, []
    for statement in statements[: statements.index(call)]:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"), [_, code])):
                kernels[name] = ast.literal_eval(code)
            case ast.Assign([ast.Name(name)]) | ast.FunctionDef(name) if name in needed:
                head.append(ast.unparse(statement))
            case ast.Import(names) | ast.ImportFrom(_, names):
                if needed & {alias.asname or alias.name.partition(".")[0] for alias in names}:
                    head.append(ast.unparse(statement))
    for name, tensor in source.constants.items():
        empty = f"torch.empty_strided({tuple(tensor.shape)}, {tensor.stride()}, dtype={tensor.dtype})"
        head.append(f"{name} = {empty}.copy_(torch.tensor({tensor.tolist()}, dtype={tensor.dtype}))")
    body = ast.unparse(call)
    if re.search(r"torch\.ops\.(?!aten\.|fgrad\.)|inductor_ops", body):  # Inductor defines some of these
        head.append("import torch._inductor.lowering")
    return "\n".join(["import torch", "from math import inf, nan", *head, body]), kernels


def load(python: str, kernels: dict[str, Any]) -> Callable[..., Any]:
    names: dict[str, Any] = {**kernels, "assert_tensor_metadata": _check_result}
    with torch.device("cpu"):
        exec(compile(python, "<compiled by fgrad.jit>", "exec"), names)
    call: Callable[..., Any] = names["call"]
    return call


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _take_inputs_singly(call: ast.FunctionDef, graph: Graph) -> None:
    """In place of a list that it empties. An input comes back as itself only where the graph says so."""
    match call.body:
        case [ast.Assign([ast.Tuple(targets)], ast.Name("args")), ast.Expr(), *body]:
            inputs, call.body = list(map(ast.unparse, targets)), body
        case _:
            inputs = []
    if "args" in _names(call) or len(inputs) != len(graph.find_nodes(op="placeholder")):
        raise NotImplementedError("Inductor's wrapper takes its inputs in an unknown way.")
    call.args.args = [ast.arg(name) for name in inputs]
    match call.body[-1]:
        case ast.Return(ast.Tuple(results)):
            for n, node in enumerate(graph.find_nodes(op="output")[0].args[0]):
                if (name := ast.unparse(results[n])) in inputs and node.op != "placeholder":
                    results[n] = ast.parse(f"{name}.detach()", mode="eval").body


def _call_torch_directly(call: ast.FunctionDef) -> None:
    """Most of Inductor's `extern_kernels` are torch's functions of the same name."""
    from torch._inductor.select_algorithm import extern_kernels

    for node in ast.walk(call):
        match node:
            case ast.Attribute(ast.Name("extern_kernels") as owner, name):
                if getattr(extern_kernels, name) is getattr(torch, name, None):
                    owner.id = "torch"


def _check_result(
    result: Tensor | None, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, name: str = ""
) -> None:
    """The kernels take its memory at face value."""
    if result is not None:
        if result.dtype != dtype:
            raise RuntimeError(f"{name} gave {result.dtype}, but its fake kernel promised {dtype}.")
        torch._C._dynamo.guards.assert_size_stride(result, shape, strides, name)  # type: ignore[arg-type]
