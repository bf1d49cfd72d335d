"""Every way in which a model can hold and reach its tensors, against plain autograd on the model."""

import copy
import dataclasses
import functools
import gc
import inspect
import pickle
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fgrad
from tests.truth import assert_close

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]
GLOBALS = {}
MODELS = {}


def case(make):
    MODELS[make.__name__] = make
    return make


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)
        self.middle = middle

    def forward(self, x):
        h = self.a(x).tanh()
        return self.b(h if self.middle is None else self.middle(self, h))

    def scaled(self, _, h):
        return h * self.a.bias


def having(middle, /, **attributes):
    model = Net(middle)
    for name, make in attributes.items():
        setattr(model, name, make(model))
    return model


class Slotted:
    __slots__ = ("layer",)

    def __init__(self, layer):
        self.layer = layer


@dataclasses.dataclass(frozen=True)
class Named:
    name: str


class AttributeDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Marker:
    pass


MARKER = Marker()
MODELS |= {
    "two_names": lambda: having(lambda m, h: m.again(h), again=lambda m: m.a),
    "list": lambda: having(lambda m, h: m.held[0](h) * m.held[1], held=lambda m: [m.a, m.b.bias]),
    "dict": lambda: having(lambda m, h: h @ m.held["w"][0], held=lambda m: {"w": (m.a.weight,)}),
    "object": lambda: having(lambda m, h: m.held.layer(h), held=lambda m: types.SimpleNamespace(layer=m.a)),
    "slots": lambda: having(lambda m, h: m.held.layer(h), held=lambda m: Slotted(m.a)),
    "object_as_key": lambda: having(lambda m, h: m.held[Named("a")](h), held=lambda m: {Named("a"): m.a}),
    "frozen_set": lambda: having(
        lambda m, h: h * (1 + (Named("a") in m.held)), held=lambda m: frozenset([Named("a")])
    ),
    "attribute_dict": lambda: having(lambda m, h: m.held.layer(h), held=lambda m: AttributeDict(layer=m.a)),
    "marker": lambda: having(lambda m, h: h * (2 if m.held is MARKER else 3), held=lambda m: MARKER),
    "closure": lambda: having(None, middle=lambda m: lambda _, h: h * m.a.bias),
    "default": lambda: having(None, middle=lambda m: lambda _, h, bias=m.a.bias: h * bias),
    "bound_method": lambda: having(None, middle=lambda m: m.scaled),
    "partial": lambda: having(
        lambda m, h: m.f(h), f=lambda m: functools.partial(F.linear, weight=m.a.weight)
    ),
    "tensor_method": lambda: having(lambda m, h: m.f(h), f=lambda m: m.a.bias.mul),
    "weak": lambda: having(lambda m, h: m.weak()(h), weak=lambda m: weakref.ref(m.a)),
    "proxy": lambda: having(lambda m, h: m.held[0].a(h), held=lambda m: [weakref.proxy(m)]),
    "memoized": lambda: having(lambda m, h: h * m.f(), f=lambda m: functools.cache(lambda: m.a.bias.exp())),
    "view": lambda: having(lambda m, h: h @ m.view, view=lambda m: m.a.weight.t()),
    "slice": lambda: having(lambda m, h: h * m.view, view=lambda m: m.a.weight[1:, 1].expand(3, 2).t()[0]),
    "detached_view": lambda: having(lambda m, h: h * m.view, view=lambda m: m.a.weight.data[2]),
    "constant": lambda: having(lambda m, h: h * m.constant, constant=lambda m: torch.randn(3)),
    "unregistered": lambda: having(lambda m, h: m.held[0](h), held=lambda m: [nn.Linear(3, 3)]),
    "batch_norm": lambda: nn.Sequential(Net(), nn.BatchNorm1d(3), Net()),
    "lstm": lambda: having(lambda m, h: m.rnn(h)[0], rnn=lambda m: nn.LSTM(3, 3, 2)),
    "weight_norm": lambda: nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 3))),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(3, 3)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(3, 3)),
    "old_weight_norm": lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "pruned": lambda: prune.random_unstructured(nn.Linear(3, 3), "weight", 0.5),
    "compiled": lambda: torch.compile(Net(), backend="eager"),
    "compiled_child": lambda: nn.Sequential(torch.compile(Net(), backend="eager"), Net()),
    "compiled_attribute": lambda: having(None, forward=lambda m: torch.compile(m.forward, backend="eager")),
    "data_parallel": lambda: nn.DataParallel(Net()),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))),
    "scripted_child": lambda: nn.Sequential(torch.jit.script(nn.Linear(3, 3)), Net()),
    "traced": lambda: torch.jit.trace(Net(), torch.ones(2, 3)),
    "fx": lambda: torch.fx.symbolic_trace(Net()),
}


@case
def tied():
    model = Net()
    model.b.weight = model.a.weight
    return model


@case
def tied_in_forward():
    def tie(model, h):
        model.b.bias = model.a.bias
        return h

    return Net(lambda m, h: tie(m, h * m.b.bias))


@case
def hooks():
    model = Net()
    model.a.register_forward_hook(lambda module, args, output: output * model.b.bias)
    model.b.register_forward_pre_hook(lambda module, args: args[0] + module.bias)
    model.b.register_full_backward_hook(lambda module, into, out: (into[0] * 3,))
    return model


@case
def hook_on_parameter():
    model = Net()
    model.a.weight.register_hook(lambda g: g.clamp(-0.1, 0.1))
    return model


@case
def attribute_on_parameter():
    model = Net(lambda m, h: h * getattr(m.a.weight, "gain", 1))
    model.a.weight.gain = 3
    return model


@case
def through_a_global():
    GLOBALS["model"] = Net(lambda m, h: GLOBALS["model"].a(h))
    return GLOBALS["model"]


@case
def view_in_flat_storage():
    model = Net(lambda m, h: h * m.view)
    nn.utils.vector_to_parameters(torch.randn(24), model.parameters())
    model.view = model.b.weight[1]
    return model


@case
def write_through_a_view():
    model = Net(lambda m, h: h * m.view.add_(1).sum() * m.counts.sum())
    model.register_buffer("counts", torch.ones(2, 2))
    model.view = model.counts[1]
    return model


@case
def differentiates_an_attribute():
    def penalty(model, h):
        return h * torch.autograd.grad((h * model.scale).square().sum(), model.scale, create_graph=True)[0]

    return having(penalty, scale=lambda m: torch.ones((), requires_grad=True))


@case
def freezes_in_forward():
    def frozen_pass(model, h):
        model.a.requires_grad_(False)
        h = model.a(h)
        model.a.requires_grad_(True)
        return h

    return Net(frozen_pass)


@case
def compiled_in_place():
    model = Net()
    model.compile(backend="eager")
    return model


@case
def compiled_method():
    class Compiled(Net):
        @torch.compile(backend="eager", fullgraph=True)
        def forward(self, x):
            return self.b(self.a(x).tanh())

    return Compiled()


@case
def compiled_helper():
    helper = torch.compile(lambda h, bias: h.sin() * bias, backend="eager", fullgraph=True)
    return Net(lambda m, h: helper(h, m.a.bias))


def seeded(name):
    torch.manual_seed(1)
    return MODELS[name]()


def gradients(output, tensors):
    found = torch.autograd.grad(output.sin().sum(), list(tensors.values()), materialize_grads=True)
    return dict(zip(tensors, found, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_apply_and_to_module_act_as_a_model_that_holds_the_state(name):
    x = torch.randn(4, 3)
    truth = seeded(name)
    with torch.no_grad():
        for parameter in truth.parameters():
            parameter.data.add_(torch.randn_like(parameter) / 3)
    state = {key: p.detach().clone().requires_grad_() for key, p in truth.named_parameters()}
    parameters = dict(truth.named_parameters())
    with torch.compiler.set_stance("force_eager"):
        expected = truth(x)
        expected_grads = gradients(expected, parameters)

        model = seeded(name)
        apply, params, frozen = fgrad.nn.make_functional(model)
        if name != "through_a_global":
            module = apply.to_module(fgrad.merge(state, frozen))
            parameters = dict(module.named_parameters())
            output = module(x)
            assert_close(output, expected)
            assert_close(gradients(output, parameters), expected_grads)

    assert list(params) == list(state)
    apply(fgrad.merge(params, frozen), x)  # leaves nothing behind for the next call
    output = apply(fgrad.merge(state, frozen), x)
    assert_close(output, expected)
    assert_close(gradients(output, state), expected_grads)
    assert_close(fgrad.grad(lambda p: apply(fgrad.merge(p, frozen), x).sin().sum())(state), expected_grads)

    for key, tensor in [*model.named_parameters(), *model.named_buffers()]:
        assert torch.equal(tensor, (params | frozen)[key])
        assert tensor.grad is None
    model.load_state_dict(apply.to_state_dict(fgrad.merge(state, frozen)))
    assert all(torch.equal(p, state[key]) for key, p in model.named_parameters())


@pytest.mark.parametrize("name", ["view", "slice", "detached_view", "lstm", "compiled_method", "list"])
def test_a_stack_of_states_can_be_mapped(name):
    apply, params, _ = fgrad.nn.make_functional(seeded(name))
    states, x = [fgrad.tree.scale(params, factor) for factor in (1.0, 2.0)], torch.randn(4, 3)
    mapped = fgrad.vmap(apply, in_axes=(0, None))(fgrad.tree.stack(states), x)
    assert_close(mapped, torch.stack([apply(state, x) for state in states]))


def test_the_original_model_can_be_collected():
    # A global, the nodes of an fx graph and the compiler's caches hold their models, whatever fgrad does.
    names = [name for name in MODELS if name not in ("through_a_global", "fx") and "compiled" not in name]
    applies, references = {}, {}
    for name in names:
        model = seeded(name)
        applies[name] = fgrad.nn.make_functional(model)
        references[name] = [weakref.ref(item) for item in (model, *model.parameters())]
    del model
    if cache := getattr(inspect, "_shadowed_dict_from_mro_tuple", None):  # of classes, in early Python 3.12
        cache.cache_clear()
    gc.collect()
    assert [name for name in names if any(reference() is not None for reference in references[name])] == []
    for apply, params, frozen in applies.values():
        assert apply(fgrad.merge(params, frozen), torch.ones(2, 3)).shape == (2, 3)


@pytest.mark.parametrize(
    "name", ["tied", "batch_norm", "lstm", "old_spectral_norm", "data_parallel", "compiled", "weight_norm"]
)
def test_to_module_can_be_copied_and_pickled(name):
    apply, params, frozen = fgrad.nn.make_functional(seeded(name))
    state, x = fgrad.merge(params, frozen), torch.randn(4, 3)
    with torch.compiler.set_stance("force_eager"):
        assert_close(copy.deepcopy(apply.to_module(state))(x), apply(state, x))
        if name not in ("lstm", "weight_norm"):  # the originals refuse too
            assert_close(pickle.loads(pickle.dumps(apply.to_module(state)))(x), apply(state, x))


@pytest.mark.parametrize("name", ["tied", "view", "closure", "pruned", "lstm", "scripted"])
def test_to_module_trains_as_the_original(name):
    model, x = seeded(name), torch.randn(4, 3)
    apply, params, frozen = fgrad.nn.make_functional(model)
    module = apply.to_module(fgrad.merge(params, frozen))
    before = copy.deepcopy(params)
    for trained in (model, module):
        optimizer = torch.optim.SGD(trained.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            trained(x).sin().sum().backward()
            optimizer.step()
    assert_close(module(x), model(x))
    assert_close(params, before, 0)


def test_parametrizations_of_model_module_and_apply_are_independent():
    model, x = parametrizations.weight_norm(nn.Linear(3, 3)), torch.randn(4, 3)
    apply, params, _ = fgrad.nn.make_functional(model)
    expected, doubled = model(x), fgrad.tree.scale(params, 2)
    with parametrize.cached():
        assert_close(apply(params, x), expected)
        assert_close(apply(doubled, x), 2 * expected)
    parametrize.remove_parametrizations(apply.to_module(params), "weight")
    assert_close(model(x), expected)
    parametrize.remove_parametrizations(model, "weight")
    assert_close(apply(params, x), expected)


def test_a_weak_reference_out_of_the_model_stays_valid():
    parent = Net()
    parent.a.parent = weakref.ref(parent)
    apply, params, _ = fgrad.nn.make_functional(parent.a)
    assert apply.using(method=lambda m: m.parent())(params) is parent


def test_a_tensor_computed_from_parameters_before_conversion_warns():
    model = having(lambda m, h: h * m.stale, stale=lambda m: m.a.bias.exp())
    apply, params, _ = fgrad.nn.make_functional(model)
    with pytest.warns(fgrad.FgradWarning, match="test_conversion.py.*compute it in forward"):
        apply(params, torch.ones(3))


class PooledEncoder(nn.TransformerEncoder):
    def forward(self, x, src_key_padding_mask):
        return super().forward(2 * x, src_key_padding_mask=src_key_padding_mask).mean(1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", [nn.TransformerEncoder, PooledEncoder])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_transformer_encoder_treats_padded_positions_as_the_original_does(mode, kind):
    model = kind(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False] * 3])
    apply, params, _ = fgrad.nn.make_functional(model)
    with mode():
        assert_close(apply(params, x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))


def test_an_exported_module():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double(), torch.randn(5, 3).double()
    apply, params, frozen = fgrad.nn.make_functional(torch.export.export(model, (x[:1],)).module())
    each = fgrad.per_example_grad(lambda p, x: apply(fgrad.merge(p, frozen), x).sum())(params, x)
    model(x).sum().backward()
    assert_close(each.sum(), {name: p.grad for name, p in model.named_parameters()})
