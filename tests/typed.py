"""What a type checker knows of transformed functions. `make lint` checks this file, and nothing runs it.

An `ignore` marks a call that must be refused: mypy reports one that is not needed.
"""

from typing import Any, NamedTuple, assert_type

import torch
from torch import Tensor

import fgrad


class Params(NamedTuple):
    w: Tensor


Aux = dict[str, Tensor]


def loss(params: Params, x: Tensor, *, power: int = 2) -> Tensor:
    return (params.w * x).pow(power).sum()


def with_aux(params: Params, x: Tensor) -> tuple[Tensor, Aux]:
    return loss(params, x), {"x": x}


def loosely(params: dict[str, Any], x: Tensor) -> Any:
    return params["w"] * x


def same_function(p: Params, x: Tensor) -> None:
    assert_type(fgrad.jit(loss)(p, x, power=3), Tensor)
    assert_type(fgrad.vmap(with_aux, (None, 0))(p, x), tuple[Tensor, Aux])
    assert_type(fgrad.checkpoint(loss)(p, x), Tensor)
    assert_type(fgrad.custom_vjp(loss)(p, x), Tensor)
    assert_type(fgrad.custom_jvp(loss)(p, x), Tensor)
    assert_type(fgrad.eval_shape(with_aux, p, x), tuple[Tensor, Aux])
    fgrad.jit(loss)(p, x, power="3")  # type: ignore[arg-type]
    fgrad.vmap(loss)(p)  # type: ignore[call-arg]
    fgrad.checkpoint(loss)(x, x)  # type: ignore[arg-type]
    fgrad.custom_vjp(loss)(x, x)  # type: ignore[arg-type]
    fgrad.eval_shape(loss, x, x)  # type: ignore[arg-type]


def gradients(p: Params, x: Tensor) -> None:
    assert_type(fgrad.grad(loss)(p, x, power=3), Params)
    assert_type(fgrad.jit(fgrad.vmap(fgrad.grad(loss)))(p, x), Params)
    assert_type(fgrad.grad(with_aux, has_aux=True)(p, x), tuple[Params, Any])
    assert_type(fgrad.grad(with_aux, has_aux=bool(x))(p, x), Any)
    assert_type(fgrad.grad(loss, wrt="w")(p, x), Any)
    assert_type(fgrad.value_and_grad(loss)(p, x), tuple[Tensor, Params])
    assert_type(fgrad.value_and_grad(with_aux, has_aux=True)(p, x), tuple[tuple[Tensor, Aux], Params])
    assert_type(fgrad.value_and_grad(loss, (0, 1))(p, x), tuple[Tensor, Any])
    assert_type(fgrad.per_example_grad(loss)(p, x), fgrad.ExampleGrads)
    assert_type(fgrad.per_example_grad(with_aux, has_aux=True)(p, x), tuple[fgrad.ExampleGrads, Aux])
    assert_type(fgrad.grad(loosely)({}, x), dict[str, Any])
    assert_type(fgrad.grad(loosely, has_aux=True)({}, x)[0], dict[str, Any])
    fgrad.per_example_grad(lambda p, x: loss(p, x))(p, x).norm()
    fgrad.vjp(torch.mul, x, 2.0)[1](x)
    fgrad.grad(torch.nn.Linear(1, 1))(x)
    fgrad.grad(lambda p, x: loss(p, x))(p, x)
    fgrad.grad(loss)(x, x)  # type: ignore[arg-type]
    fgrad.grad(loss, 1)(x, x)  # type: ignore[arg-type]
    fgrad.value_and_grad(loss)(p)  # type: ignore[call-arg]
    fgrad.per_example_grad(loss)(x, x)  # type: ignore[arg-type]


def derivatives(p: Params, x: Tensor) -> None:
    assert_type(fgrad.jacrev(loss)(p, x), Any)
    assert_type(fgrad.vjp(loss, p, x)[1](x), tuple[Params, Tensor])
    assert_type(fgrad.vjp(with_aux, p, x, has_aux=True)[2], Aux)
    assert_type(fgrad.linearize(loss, p, x)[1](p, x), Tensor)
    assert_type(fgrad.jvp(loss, (p, x), (p, x)), tuple[Tensor, Tensor])
    assert_type(fgrad.jvp(with_aux, (p, x), (p, x), has_aux=True), tuple[Tensor, Tensor, Aux])
    fgrad.jacrev(loss)(x, x)  # type: ignore[arg-type]
    fgrad.jacfwd(loss)(x, x)  # type: ignore[arg-type]
    fgrad.hessian(loss)(x, x)  # type: ignore[arg-type]
    fgrad.linearize(loss, p, x)[1](x, x)  # type: ignore[arg-type]


def trees(p: Params, x: Tensor) -> None:
    tree = fgrad.tree
    assert_type(tree.sub(tree.add(p, tree.zeros_like(p)), tree.scale(p, 0.1)), Params)
    assert_type(tree.replace(tree.to(p, "cpu"), {"w": x}), Params)
    assert_type(tree.unstack(tree.stack([p, p])), list[Params])
    assert_type(tree.ravel(p)[1](x), Params)
    assert_type(fgrad.stop_gradient(p), Params)
