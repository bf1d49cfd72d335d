"""Outputs are found under transforms and beside inner derivatives, vectorised and in the loop alike."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fgrad
from fgrad.curvature import CurvatureError, ggn, output
from tests.curvature.test_losses import assert_matrix, examples
from tests.dense_curvature import decay, dense_ggn, small_network
from tests.truth import assert_close, flat

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:.*plain loop"),
]


@pytest.fixture(params=["vectorised", "loop"])
def check(request):
    is_loop = request.param == "loop"  # a loss that held the request would hold all of pytest

    def check(loss, model, head, params, penalty=None):
        def routed(p, x, y, t):
            if is_loop:
                x = x + 0 * torch.rand(3, generator=torch.Generator())
            return loss(p, x, y, t)

        # One example alone has its data traced, which is the same on either route.
        for data in map(examples, [2] if is_loop else [3, 1]):
            expected = dense_ggn(model, lambda o, x, y, t: head(o, y, t), params, data, penalty)
            assert_matrix(ggn(routed, params, data), expected, params)

    return check


HEADS = {
    "standard": lambda o, y, t: F.cross_entropy(o, y),
    "marked": lambda o, y, t: (output(o) - t).cosh().sum(-1).mean(),
}
WRAPPERS = {
    "vmap": lambda f: lambda p, *batch: fgrad.vmap(f, (None, 0, 0, 0))(p, *(t[None] for t in batch)).mean(),
    "a vmap of two, around another": lambda f: (
        lambda p, *batch: fgrad.vmap(fgrad.vmap(lambda *one: f(p, *one)))(
            *(t.expand(2, 1, *t.shape) for t in batch)
        ).mean()
    ),
    "checkpoint": fgrad.checkpoint,
    "torch's checkpoint": lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False),
    "jit": fgrad.jit,
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_loss_under_a_transform(check, wrapper, head):
    model, params = small_network()
    loss = WRAPPERS[wrapper](lambda p, x, y, t: HEADS[head](model(p, x), y, t))
    check(lambda p, *batch: loss(p, *batch) + decay(p), model, HEADS[head], params, decay)


def test_torchs_own_vmap_is_named():
    (model, params), head = small_network(), HEADS["marked"]
    with pytest.raises(CurvatureError, match=r"map with fgrad\.vmap"):
        ggn(lambda p, x, *rest: torch.vmap(head)(model(p, x), *rest).mean(), params, examples())


def test_a_loss_and_a_penalty_from_one_line(check):
    model, params = small_network()

    def penalty(p):
        return F.mse_loss(p["w1"][:1], torch.ones(1, 3))

    def loss(p, x, y, t):
        return sum(F.mse_loss(*pair) for pair in [(p["w1"][:1], torch.ones(1, 3)), (model(p, x), t)])

    check(loss, model, lambda o, y, t: F.mse_loss(o, t), params, penalty)


@pytest.mark.parametrize("name", HEADS)
def test_a_factor_that_is_learned_but_not_selected(check, name):
    (model, params), log_scale = small_network(), nn.Parameter(torch.tensor(0.3))

    def head(o, y, t):
        return log_scale.exp() * HEADS[name](o, y, t) - log_scale

    check(lambda p, x, y, t: head(model(p, x), y, t), model, head, params)
    assert log_scale.grad is None


def with_slope(model, p, x, first):
    x = x.clone().requires_grad_()
    u = model(p, x)
    return first(u), torch.autograd.grad(u.sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("mark", [lambda o: o, output])
def test_a_data_term_before_a_derivative_in_the_input(check, mark):
    model, params = small_network()

    def loss(p, x, y, t):
        fitting, slope = with_slope(model, p, x, lambda u: F.mse_loss(mark(u), t))
        return fitting + F.mse_loss(mark(slope), t)

    def both(p, x, *_):
        return torch.cat(with_slope(model, p, x, lambda u: u))

    check(loss, both, lambda o, y, t: (o - t).square().sum() / 3, params)


def test_a_derivative_through_a_mark_is_refused():
    model, params = small_network()

    def loss(p, x, y, t):
        u, slope = with_slope(lambda p, x: output(model(p, x)), p, x, lambda u: u)
        return F.mse_loss(u, t) + F.mse_loss(output(slope), t)

    with pytest.raises(CurvatureError, match="take such derivatives before marking"):
        ggn(loss, params, examples())


def by_autograd(f):
    def grad(p, *batch):
        p = {name: tensor + torch.zeros(tensor.shape, requires_grad=True) for name, tensor in p.items()}
        return dict(
            zip(p, torch.autograd.grad(f(p, *batch), list(p.values()), create_graph=True), strict=True)
        )

    return grad


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("grad", [fgrad.grad, by_autograd])
def test_the_loss_of_an_inner_step_is_part_of_the_model(check, grad, head):
    model, params = small_network()

    def base(p, x, y, t):
        return HEADS[head](model(p, x), y, t)

    def adapted(grad, p, x, y, t):
        slopes = grad(base)(p, 2 * x, y, t)
        return {name: p[name] - 0.01 * slopes[name] for name in p}

    check(
        # The step is taken on one example, so that the examples do not interact.
        lambda p, *batch: base(adapted(grad, p, *(t[:1] for t in batch)), *(t[:1] for t in batch)),
        lambda p, *batch: model(adapted(by_autograd, p, *batch), *batch),
        HEADS[head],
        params,
    )


@pytest.mark.parametrize("index", [0, (0, 0)])
def test_a_complex_output_counts_as_its_two_parts(check, index):
    model, params = small_network()

    def wave(p, x, *_):
        return (model(p, x) * (0.3 + 1j)).exp()[index].conj()

    def head(z, t):
        return (z - t[index]).abs().pow(3).sum()

    check(
        lambda p, x, y, t: head(output(wave(p, x)), t),
        lambda *args: torch.view_as_real(wave(*args).resolve_conj()),
        lambda o, y, t: head(torch.view_as_complex(o), t),
        params,
    )


REMAINDERS = {
    "of the output": lambda p, o, x: o.logsumexp(1).square().mean(),
    "linear": lambda p, o, x: (p["w1"] @ x[0]).sum(),
    "of second order": lambda p, o, x: (o - o.detach()).square().sum(),
    "of one number": lambda p, o, x: (p["b1"][0] + x.sum()).square(),
    "written": lambda p, o, x: torch.zeros(4).add_(x[0, 0]).mul(p["b1"]).sum(),
}


@pytest.mark.parametrize("name", REMAINDERS)
@pytest.mark.parametrize("count", [1, 3])
def test_a_remainder_is_refused_where_no_example_differs(name, count):
    model, params = small_network()

    def loss(p, x, y):
        return F.cross_entropy(output(o := model(p, x)), y) + REMAINDERS[name](p, o, x)

    with pytest.raises(CurvatureError, match="Part of the loss"):
        ggn(loss, params, (torch.randn(1, 3).expand(count, 3), torch.arange(count)))


def test_a_penalty_of_one_example_may_borrow_from_the_data():
    (model, params), (x, y, _) = small_network(), examples(1)

    def loss(p, x, y):
        total = x.new_zeros(())
        total += (p["w1"].to(x) - x.new_ones(4, 3)).square().sum()
        total += F.cross_entropy(o := model(p, x), y) + 0 * o.sum()
        return torch.cat([total[None], decay(p).expand(2) / 2 / len(x)]).sum()

    expected = dense_ggn(
        model,
        lambda o, x, y: F.cross_entropy(o, y),
        params,
        (x, y),
        lambda p: decay(p) + p["w1"].square().sum(),
    )
    assert_close(flat(ggn(loss, params, (x, y)).diagonal()), expected.diagonal())
