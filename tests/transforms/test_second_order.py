"""Second derivatives through an `autograd.Function` are right, or an error that names it."""

import types

import numpy as np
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
        return torch.mul(g.detach(), ctx.saved_tensors[0].detach().cos(), out=torch.empty_like(g.detach()))


class Once(Kernel):
    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


class Stop(Kernel):
    @staticmethod
    def backward(ctx, g):
        return torch.zeros_like(g)


class NumpySlope(Kernel):
    @staticmethod
    def backward(ctx, g):
        return g * torch.from_numpy(np.cos(ctx.saved_tensors[0].detach().numpy()))


class SavesSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class SavesNumpySlope(SavesSlope):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.from_numpy(np.cos(x.detach().numpy())))
        return x.sin()


class SavesDetached(SavesSlope):
    @staticmethod
    def forward(ctx, x):
        with torch.no_grad():
            ctx.save_for_backward(x.detach().data.cos())
        return x.sin()


class SetsUpSlope(SavesSlope):
    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0].cos())


class HasOwnRules(SetsUpSlope):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(slope := inputs[0].cos())
        ctx.save_for_forward(slope)

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * ctx.saved_tensors[0]


class KeepsAttributes(torch.autograd.Function):
    """With its output, a factor that is no tensor, and a mask."""

    @staticmethod
    def forward(ctx, x):
        ctx.ratio, ctx.factor, ctx.mask = 1 / x.tan(), 1.0, (x != 0).to(x.dtype)
        ctx.save_for_backward(output := x.sin())
        return output

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] * ctx.ratio * ctx.factor * ctx.mask


class NumpyForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


def loss_through(activation):
    return lambda w, x: torch.nn.functional.mse_loss(activation(x * w) * w, x)


SECOND = {
    "grad of grad": lambda f, w, x: fgrad.grad(lambda w: fgrad.grad(f)(w, x).square().sum())(w),
    "hessian": lambda f, w, x: fgrad.hessian(f)(w, x),
    "hvp": lambda f, w, x: fgrad.hvp(lambda w: f(w, x), (w,), (w,)),
    "grad of jvp": lambda f, w, x: fgrad.grad(lambda w: fgrad.jvp(lambda w: f(w, x), (w,), (w,))[1])(w),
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


@pytest.mark.parametrize("is_bound_early", [False, True])
@pytest.mark.parametrize(
    "function", [SavesSlope, SavesDetached, SetsUpSlope, HasOwnRules, KeepsAttributes, NumpyForward]
)
@pytest.mark.parametrize("name", SECOND)
def test_what_forward_saves_is_differentiated_too(name, function, is_bound_early):
    w, x = torch.randn(3), torch.randn(4, 3)
    loss = loss_through(function.apply if is_bound_early else lambda x: function.apply(x))
    assert_close(SECOND[name](loss, w, x), SECOND[name](loss_through(torch.sin), w, x))


@pytest.mark.parametrize("function", [Kernel, NumpySlope, SavesNumpySlope])
@pytest.mark.parametrize("rest", [torch.sum, lambda y: y.square().sum()], ids=["last", "not last"])
@pytest.mark.parametrize("name", ["grad of grad", "hessian", "hvp"])
def test_a_slope_from_outside_autograd_is_refused_wherever_it_stands(name, rest, function):
    w, x = torch.randn(3), torch.randn(4, 3)
    with pytest.raises(RuntimeError, match=f"backward of {function.__name__} cannot be differentiated"):
        SECOND[name](lambda w, x: rest(function.apply(x * w)), w, x)


def test_a_slope_from_outside_autograd_serves_derivatives_that_do_not_need_its_own():
    w, x = torch.randn(3), torch.randn(4, 3)
    expected = fgrad.jvp(torch.sin, (w,), (x[0],))
    assert_close(fgrad.linearize(lambda w: SavesNumpySlope.apply(w), w)[1](x[0]), expected[1])


def test_a_third_derivative_and_a_gradient_penalty():
    def third(f):
        return fgrad.grad(fgrad.grad(fgrad.grad(f)))(torch.tensor(0.7))

    def penalty(f):
        def loss(w, x):
            x = x.clone().requires_grad_()
            return torch.autograd.grad(f(x * w).sum(), x, create_graph=True)[0].square().sum()

        w, x = torch.tensor([0.3, -1.2]), torch.tensor([[0.5, 2.0], [1.0, -0.4]])
        return fgrad.grad(loss)(w, x), fgrad.per_example_grad(loss)(w, x).dense()

    for second in (third, penalty):
        torch.testing.assert_close(second(lambda x: SavesSlope.apply(x)), second(torch.sin))


def test_a_random_mask_stays_the_one_that_forward_drew():
    masks = []

    class Drop(SavesSlope):
        @staticmethod
        def forward(ctx, x):
            masks.append(torch.rand_like(x))
            ctx.save_for_backward(masks[-1])
            return x * masks[-1]

    found = fgrad.hessian(lambda x: Drop.apply(x).square().sum())(torch.randn(5))
    assert_close(found, torch.diag(2 * masks[0].square()))


def sine(save, backward):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.kept = save(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return backward(ctx.kept, g)

    return lambda x: Sine.apply(x)


def checked(x):
    assert x.abs().max().item() < 1e9
    assert np.isfinite(x.detach().numpy()).all()
    return x, 1.0


def overwritten(x):
    slope = x.exp()
    slope /= x.exp() / x.cos()
    return slope


def recomputed(x, g):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return g * torch.autograd.grad(x.sin().sum(), x)[0]


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy().astype("float32")).to(x.dtype)


FOLLOWED = {
    "saves detached": sine(lambda x: x.detach(), lambda x, g: g * x.cos()),
    "saves data": sine(lambda x: x.data, lambda x, g: g * x.cos()),
    "in an object": sine(lambda x: types.SimpleNamespace(slope=x.cos()), lambda kept, g: g * kept.slope),
    "in a closure": sine(lambda x: lambda g, slope=x.cos(): g * slope, lambda kept, g: kept(g)),  # noqa: B008
    "reads data": sine(lambda x: x, lambda x, g: g * x.data.cos()),
    "detaches a part": sine(lambda x: x, lambda x, g: (g + g.detach()) / 2 * x.cos()),
    "no_grad in backward": sine(lambda x: x, lambda x, g: g * torch.no_grad()(torch.cos)(x)),
    "recomputes": sine(lambda x: x, recomputed),
    "checks in forward": sine(checked, lambda kept, g: g * kept[0].cos() * kept[1]),
    "checks in backward": sine(lambda x: x, lambda x, g: checked(g)[0] * x.cos()),
    "in place": sine(overwritten, lambda slope, g: g * slope),
}
LOST = {
    "a float": sine(lambda x: (x, x.sum().item()), lambda k, g: g * (k[0] + k[1] - k[0].sum()).cos()),
    "in an object": sine(lambda x: types.SimpleNamespace(x=through_numpy(x)), lambda k, g: g * k.x.cos()),
    "a new tensor": sine(lambda x: torch.tensor(list(x.detach())), lambda x, g: g * x.cos()),
    "a part": sine(lambda x: x, lambda x, g: (g + through_numpy(g)) / 2 * x.cos()),
}


@pytest.mark.parametrize("function", FOLLOWED)
@pytest.mark.parametrize("name", ["hessian", "hvp", "grad of norms"])
def test_autograd_follows_however_the_slope_is_kept(name, function):
    w, x = torch.randn(3), torch.randn(4, 3)
    expected = SECOND[name](loss_through(torch.sin), w, x)
    assert_close(SECOND[name](loss_through(FOLLOWED[function]), w, x), expected)


@pytest.mark.parametrize("function", LOST)
@pytest.mark.parametrize("name", ["hessian", "grad of jvp"])
def test_values_that_leave_autograd_and_reach_the_gradient_are_refused(name, function):
    with pytest.raises(RuntimeError, match="backward of Sine cannot be differentiated"):
        SECOND[name](loss_through(LOST[function]), torch.randn(3), torch.randn(3))


def test_forward_mode_needs_all_of_the_cotangent():
    x = torch.randn(3)
    assert_close(fgrad.jvp(FOLLOWED["detaches a part"], (x,), (x,))[1], x * x.cos())
    with pytest.raises(RuntimeError, match="backward of Sine cannot be differentiated"):
        fgrad.jvp(LOST["a part"], (x,), (x,))


@pytest.mark.parametrize("function", ["in place", "in an object"])
def test_every_level_of_a_nest_follows_the_slope(function):
    def nest(activation):
        def pushed(x):
            return fgrad.vmap(lambda v: fgrad.linearize(lambda x: activation(x) ** 2, x)[1](v))(torch.eye(2))

        return fgrad.grad(lambda x: pushed(x).sum())(torch.tensor([0.3, -1.1]))

    assert_close(nest(FOLLOWED[function]), nest(torch.sin))


def test_a_slope_in_an_object_stays_with_its_example():
    x = torch.randn(3)
    assert_close(fgrad.jacrev(fgrad.vmap(FOLLOWED["in an object"]))(x), x.cos().diag())


def test_an_intermediate_that_is_returned_only_to_be_saved_is_refused():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(slope := x.cos())
            return x.sin(), slope

        @staticmethod
        def backward(ctx, g, _):
            return g * ctx.saved_tensors[0]

    with pytest.raises(RuntimeError, match="backward of Pair cannot be differentiated"):
        fgrad.hessian(lambda x: Pair.apply(x)[0].sum())(torch.randn(3))
