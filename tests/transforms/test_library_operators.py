"""Operators from `torch.library` have only a backward, from which all other derivatives must come."""

import pytest
import torch
from torch import Tensor

import fgrad
from tests.truth import assert_close

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*plain loop")]


def sine(name, save, slope):
    @torch.library.custom_op(f"fgrad_tests::{name}", mutates_args=())
    def operator(x: Tensor) -> Tensor:
        return x.sin()

    operator.register_autograd(
        lambda ctx, g: g * slope(*ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*save(inputs[0], output)),
    )
    return operator


saves_input = sine("saves_input", lambda x, y: [x], torch.cos)
saves_slope = sine("saves_slope", lambda x, y: [x.cos()], lambda slope: slope)
saves_from_output = sine("saves_from_output", lambda x, y: [y / x.tan()], lambda slope: slope)


@torch.library.custom_op("fgrad_tests::sines", mutates_args=())
def sines(xs: list[Tensor], scale: float = 1.0, *, shift: float = 0.0) -> list[Tensor]:
    return [scale * (x + shift).sin() for x in xs]


def _keep_slopes(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(*(inputs[1] * (x + keyword_only_inputs["shift"]).cos() for x in inputs[0]))


sines.register_autograd(
    lambda ctx, grads: ([g * slope for g, slope in zip(grads, ctx.saved_tensors, strict=True)], None),
    setup_context=_keep_slopes,
)


class CallsItInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return saves_input(x)

    @staticmethod
    def backward(ctx, g):
        return g * saves_input(ctx.saved_tensors[0] + torch.pi / 2)


SINES = {
    "input": saves_input,
    "slope": saves_slope,
    "from output": saves_from_output,
    "by name": lambda x: torch.ops.fgrad_tests.saves_slope(x=x),
    "lists": lambda x: sum(sines([x - 1, x - 1], scale=0.5, shift=1.0)),
    "in a Function": lambda x: CallsItInBackward.apply(x),
}
DERIVATIVES = {
    "jvp": lambda f, x: fgrad.jvp(f, (x,), (x,))[1],
    "jacfwd": lambda f, x: fgrad.jacfwd(f)(x),
    "jacrev": lambda f, x: fgrad.jacrev(f)(x),
    "hvp": lambda f, x: fgrad.hvp(f, (x,), (x,)),
    "hessian": lambda f, x: fgrad.hessian(f)(x),
    "jacfwd of grad": lambda f, x: fgrad.jacfwd(fgrad.grad(f))(x),
    "grad of mapped grad": lambda f, x: fgrad.grad(lambda x: fgrad.vmap(fgrad.grad(f))(x).square().sum())(x),
}


def loss_through(activation):
    return lambda x: (activation(x) + x).square().sum()


@pytest.mark.parametrize("operator", SINES)
@pytest.mark.parametrize("name", DERIVATIVES)
def test_every_derivative_comes_from_the_backward(name, operator):
    x, derivative = torch.randn(3), DERIVATIVES[name]
    assert_close(derivative(loss_through(SINES[operator]), x), derivative(loss_through(torch.sin), x))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_tangent_passes_an_operator_in_torchscript():
    x = torch.randn(3)
    traced = torch.jit.trace(lambda x: saves_input(x), x)
    assert_close(fgrad.jvp(traced, (x,), (x,))[1], x * x.cos())


@pytest.mark.parametrize("name", ["jvp", "jacfwd", "hvp"])
def test_a_backward_without_a_derivative_is_an_error(name):
    @torch.library.custom_op(f"fgrad_tests::kernel_for_{name}", mutates_args=())
    def kernel(g: Tensor, x: Tensor) -> Tensor:
        return g * x.cos()

    class Sine(CallsItInBackward):
        @staticmethod
        def backward(ctx, g):
            return kernel(g, *ctx.saved_tensors)

    for activation in (lambda x: Sine.apply(x), lambda x: kernel(x, x)):
        with pytest.raises(RuntimeError, match=r"kernel_for|backward of Sine"):
            DERIVATIVES[name](loss_through(activation), torch.randn(3))
