"""A user's own `__torch_function__`, of a mode or a subclass, sees the calls that the plain loop makes."""

import functools

import pytest
import torch
import torch.nn.functional as F

import fgrad
from tests.truth import assert_close, function_loop

pytestmark = pytest.mark.usefixtures("float64")


def quantized(func, args):
    """With a scale from the whole tensor, so that examples would mix."""
    if func not in (F.linear, F.cross_entropy):
        return args
    scale = args[0].detach().abs().max()
    return (args[0] + (4 * args[0] / scale).round().detach(), *args[1:])


class Quantizing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*quantized(func, args), **(kwargs or {}))


class Quantized(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, quantized(func, args), kwargs)


def loss(params, x, y):
    return F.cross_entropy(F.linear(x, params["w"]), y)


def problem():
    return {"w": torch.randn(3, 4)}, (torch.randn(5, 4), torch.arange(5) % 3)


def test_a_mode_around_the_call():
    params, batch = problem()
    with torch.device("cpu"), Quantizing():
        losses, dense = function_loop(loss, params, batch)
        each = fgrad.per_example_grad(loss)(params, *batch)
        values = fgrad.vmap(lambda x, y: loss(params, x[None], y[None]))(*batch)
        assert len(torch.overrides._get_current_function_mode_stack()) == 2
    assert_close(each.dense(), dense)
    assert_close(values, losses)
    assert each.routes == {"w": "factored"}


def test_a_subclass_inside_the_loss():
    def of_subclass(params, x, y):
        return loss(params, x.as_subclass(Quantized), y).as_subclass(torch.Tensor)

    params, batch = problem()
    dense = function_loop(of_subclass, params, batch)[1]
    assert_close(fgrad.per_example_grad(of_subclass)(params, *batch).dense(), dense)


def test_what_one_loss_needed_does_not_change_another():
    def squeezing(params, x, y, fails_alone):
        scores = F.linear(x, params["w"]).squeeze()
        return scores.softmax(1)[:, 0].mean() if fails_alone else scores.square().mean(0).sum()

    params, batch = problem()
    first, second = (functools.partial(squeezing, fails_alone=flag) for flag in (True, False))
    fgrad.per_example_grad(first)(params, *batch)
    assert_close(
        fgrad.per_example_grad(second)(params, *batch).dense(), function_loop(second, params, batch)[1]
    )


@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_a_constructor_that_tries_several_conversions():
    def scaled(params, x, y):
        return loss(params, x, y) * torch.DoubleTensor([value + 1 for value in x[:, 0]]).sum()

    params, batch = problem()
    assert_close(
        fgrad.per_example_grad(scaled)(params, *batch).dense(), function_loop(scaled, params, batch)[1]
    )
