"""A backward that leaves no graph gives first derivatives, and an error for second ones."""

import pytest
import torch
from torch.autograd.function import once_differentiable

import fgrad
from tests.truth import assert_close

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*plain loop")]


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return (g * ctx.saved_tensors[0].cos()).detach()


class Once(Kernel):
    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


class Stop(Kernel):
    @staticmethod
    def backward(ctx, g):
        return torch.zeros_like(g)


def loss_through(activation):
    return lambda w, x: torch.nn.functional.mse_loss(activation(x * w) * w, x)


SECOND = {
    "grad of grad": lambda f, w, x: fgrad.grad(lambda w: fgrad.grad(f)(w, x).square().sum())(w),
    "hessian": lambda f, w, x: fgrad.hessian(f)(w, x),
    "hvp": lambda f, w, x: fgrad.hvp(lambda w: f(w, x), (w,), (w,)),
    "grad of norms": lambda f, w, x: fgrad.grad(lambda w: fgrad.per_example_grad(f)(w, x).norm().sum())(w),
    "curvature": lambda f, w, x: fgrad.curvature.hessian(f, w, x)(w),
}


@pytest.mark.parametrize("is_bound_early", [False, True])
@pytest.mark.parametrize("function", [Kernel, Once])
@pytest.mark.parametrize("name", SECOND)
def test_second_derivatives_are_refused(name, function, is_bound_early):
    loss = loss_through(function.apply if is_bound_early else lambda x: function.apply(x))
    with pytest.raises(RuntimeError, match=f"backward of {function.__name__} cannot be differentiated"):
        SECOND[name](loss, torch.randn(3), torch.randn(4, 3))


@pytest.mark.parametrize("function", [Kernel, Once])
def test_first_derivatives_work_where_a_graph_is_kept(function):
    w, x = torch.randn(3, requires_grad=True), torch.randn(4, 3)
    loss, expected = loss_through(lambda x: function.apply(x)), fgrad.grad(loss_through(torch.sin))(w, x)
    assert_close(fgrad.grad(loss)(w, x), expected)
    assert_close(fgrad.per_example_grad(loss)(w, x).mean(), expected)


def test_a_backward_that_gives_zeros_is_no_fault():
    w, x, second = torch.randn(3), torch.randn(4, 3), SECOND["grad of grad"]
    assert_close(
        second(loss_through(Stop.apply), w, x), second(loss_through(lambda x: x.sin().detach()), w, x)
    )
