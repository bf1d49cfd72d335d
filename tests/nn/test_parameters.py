"""A model that inspects its tensors, or keeps views of them, computes what it does without fgrad."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from tests.truth import assert_close, assert_matches, model_loop

pytestmark = pytest.mark.usefixtures("float64")

elsewhere = {}


class Scale(nn.Parameter):
    pass


class Net(nn.Module):
    """`prepare(net)` may add to it, and `more(net, x)` is added to its output."""

    def __init__(self, prepare, more):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.t = nn.Linear(3, 3), nn.Linear(3, 3), Scale(torch.tensor(0.3))
        self.b.bias.requires_grad_(False)
        self.more = more
        prepare(self)

    def forward(self, x):
        return (self.b(self.a(x).tanh()) * self.t + self.more(self, x)).square().mean()


def nothing(net):
    pass


def squares(tensors):
    return sum(tensor.square().sum() for tensor in tensors)


def tag(net):
    net.a.weight._no_decay = True


def closed_over(view):
    def prepare(net):
        weight = view(net.a.weight)
        net.decode = lambda x: x @ weight

    return prepare


def in_a_global(net):
    elsewhere[id(net)] = net.a.weight.t()
    net.place = id(net)


def overlapping(net):
    net.whole = torch.arange(4.0)
    net.left, net.right = net.whole[:3], net.whole[1:]


def write_one_read_another(net, x):
    net.left += 1
    return net.right * net.t


def freeze_and_restore(net, x):
    flags = [p.requires_grad for p in net.parameters()]
    net.requires_grad_(False)
    constant = net.a(x)
    for p, flag in zip(net.parameters(), flags, strict=True):
        p.requires_grad_(flag)
    return constant * net.a(x)


def tie(net, x):
    net.b.weight = net.a.weight
    return net.b(x)


def hook_if_tracked(net, x):
    h = net.a(x)
    if net.a.weight.requires_grad:
        h.retain_grad()
    return h


def inner_step(net, x):
    tracked = [p for p in net.a.parameters() if p.requires_grad]
    slopes = torch.autograd.grad(net.a(x).square().sum(), tracked, create_graph=True)
    return F.linear(x, *(p - 0.1 * slope for p, slope in zip(tracked, slopes, strict=True)))


def slope_in_the_input(net, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(net.b(net.a(x).tanh()).sum(), x, create_graph=True)[0]


CASES = {
    "isinstance": (nothing, lambda net, x: net.t.exp() if isinstance(net.t, nn.Parameter) else 0),
    "subclass": (nothing, lambda net, x: squares(p for p in net.parameters() if isinstance(p, Scale))),
    "no parameter": (nothing, lambda net, x: net.t * isinstance(net.t * 2, nn.Parameter)),
    "requires_grad": (nothing, lambda net, x: squares(p for p in net.parameters() if p.requires_grad)),
    "private attribute": (tag, lambda net, x: squares(p for p in net.a.parameters() if not vars(p))),
    "closure's transpose": (closed_over(torch.t), lambda net, x: net.decode(x)),
    "closure's slice": (closed_over(lambda w: w[:, 1:2]), lambda net, x: net.decode(x)),
    "closure's detached view": (closed_over(torch.detach), lambda net, x: net.decode(x)),
    "global's view": (in_a_global, lambda net, x: x @ elsewhere[net.place]),
    "overlapping attributes": (overlapping, write_one_read_another),
    "flags restored": (nothing, freeze_and_restore),
    "tied in forward": (nothing, tie),
    "awaits a gradient": (nothing, hook_if_tracked),
    "inner step": (nothing, inner_step),
    "slope in the input": (nothing, slope_in_the_input),
    "deep copy": (nothing, lambda net, x: copy.deepcopy(net.a)(x)),
}


@pytest.mark.filterwarnings("ignore:.*plain loop")
@pytest.mark.parametrize("trainable", [None, "b.weight"])
@pytest.mark.parametrize("name", CASES)
def test_every_transform_sees_the_same_model(name, trainable):
    x, model = torch.linspace(-1, 2, 12).reshape(4, 3), Net(*CASES[name])
    apply, params, frozen = fgrad.nn.make_functional(model, trainable)
    params = {name: 1.5 * tensor for name, tensor in params.items()}

    def moved():
        net = Net(*CASES[name])
        for key, tensor in params.items():
            net.get_parameter(key).data.copy_(tensor)
        return net

    def loss(params, x):
        return apply(params | frozen, x)

    losses, dense = model_loop(moved, lambda net, x: net(x), (x,), list(params))
    first = {name: rows[0] for name, rows in dense.items()}
    assert_close(loss(params, x[:1]), losses[0])
    assert_close(fgrad.grad(loss)(params, x[:1]), first)
    assert_close(fgrad.jacfwd(loss)(params, x[:1]), first)
    assert_close(fgrad.vmap(fgrad.grad(loss), (None, 0))(params, x[:, None]), dense)
    assert_matches(fgrad.per_example_grad(loss)(params, x), losses, dense)
    assert all(p.grad is None for p in model.parameters())
    assert not any(isinstance(t, nn.Parameter) or t.requires_grad or vars(t) for t in params.values())


@pytest.mark.parametrize("name", ["isinstance", "closure's transpose"])
def test_the_gradients_stay_in_factors(name):
    apply, params, frozen = fgrad.nn.make_functional(Net(*CASES[name]), "*.weight")
    each = fgrad.per_example_grad(lambda p, x: apply(p | frozen, x))(params, torch.randn(4, 3))
    assert set(each.routes.values()) == {"factored"}


def test_a_closure_over_what_was_computed_from_parameters_warns():
    model = Net(closed_over(lambda w: 2 * w), lambda net, x: net.decode(x))
    apply, params, frozen = fgrad.nn.make_functional(model)
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in params.items()}
    with pytest.warns(fgrad.FgradWarning, match="computed from parameters before make_functional"):
        apply(leaves | frozen, torch.ones(1, 3)).backward()
    assert model.a.weight.grad is None


def test_a_frozen_parameter_requires_grad_once_it_is_selected():
    def skip_the_graph_if_frozen(net, x):
        with torch.set_grad_enabled(net.b.bias.requires_grad):
            return net.b.bias.exp()

    x, model = torch.ones(1, 3), Net(nothing, skip_the_graph_if_frozen)
    apply, params, frozen = fgrad.nn.make_functional(model)
    with pytest.warns(fgrad.FgradWarning, match="Select it with trainable="):
        fgrad.grad(apply)(params | frozen, x)
    apply, params, frozen = fgrad.nn.make_functional(model, "b.bias")
    (expected,) = torch.autograd.grad(model.requires_grad_()(x), model.b.bias)
    assert_close(fgrad.grad(lambda p: apply(p | frozen, x))(params)["b.bias"], expected)


def test_a_function_that_skips_gradients_is_told_the_truth():
    class Times(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x if w.requires_grad else None)
            return x * w

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return None, None if x is None else (g * x).sum(0)

    def make():
        return Net(nothing, lambda net, x: Times.apply(x, net.b.bias))

    x, (apply, params, frozen) = torch.randn(2, 3), fgrad.nn.make_functional(make())
    model = make().requires_grad_()
    (expected,) = torch.autograd.grad(model(x), model.b.bias)
    assert_close(fgrad.grad(apply)(params | frozen, x)["b.bias"], expected)


def test_isinstance_is_torchs_own_after_a_call_that_fails():
    before = type(nn.Parameter).__instancecheck__
    apply, params, frozen = fgrad.nn.make_functional(Net(nothing, lambda net, x: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        apply(params | frozen, torch.ones(1, 3))
    assert type(nn.Parameter).__instancecheck__ is before


def test_attributes_of_an_argument_reach_the_model():
    def scaled(net, x):
        x.weights.mul_(x.scale)
        return x.weights

    x = torch.ones(1, 3)
    x.scale, x.weights = 3.0, torch.ones(3)
    apply, params, frozen = fgrad.nn.make_functional(model := Net(nothing, scaled))
    found = apply(params | frozen, x)
    assert x.weights.tolist() == [1, 1, 1]
    assert_close(found, model(x))


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        self.mean = x if self.mean is None else (self.mean + x) / 2
        return self.mean


def test_a_buffer_that_starts_as_none():
    apply, _, state = fgrad.nn.make_functional(nn.Sequential(Average()))
    for value in 4.0, 2.0:
        _, buffers = apply.with_updates(state, torch.tensor(value))
        state = state | buffers
    assert state == {"0.mean": 3.0}
    assert apply(state, torch.tensor(1.0)) == 2.0
    assert apply.to_module(state)[0].mean == 3.0
    assert apply.from_state_dict(apply.to_state_dict(state)) == ({}, state)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda net, x: net.register_buffer("late", x), "registers the new buffers"),
        (lambda net, x: setattr(net, "count", None), "removes the buffers"),
    ],
)
def test_updates_that_a_state_cannot_hold_warn(change, text):
    model = Net(lambda net: net.register_buffer("count", torch.zeros(())), lambda *both: change(*both) or 0)
    apply, params, frozen = fgrad.nn.make_functional(model)
    with pytest.warns(fgrad.FgradWarning, match=text):
        _, buffers = apply.with_updates(params | frozen, torch.ones(1, 3))
    assert buffers == {"count": 0}
