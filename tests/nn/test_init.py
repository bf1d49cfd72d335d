"""`fgrad.nn.init`, against models that are really constructed anew."""

import copy
import functools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import fgrad
from fgrad.nn import init

KEY = fgrad.random.key(0)
W = 48


def assert_alike(found, expected):
    """Kolmogorov-Smirnov for each tensor, at a level of about 1e-6, and the same rows of zeros."""
    assert {k: (v.shape, v.dtype) for k, v in found.items()} == {
        k: (v.shape, v.dtype) for k, v in expected.items()
    }
    for name, tensor in found.items():
        a, b = (t.detach().flatten().sort().values for t in (tensor, expected[name]))
        both = torch.cat([a, b])
        gap = (torch.searchsorted(a, both) - torch.searchsorted(b, both)).abs().max() / len(a)
        assert gap < 3.8 / math.sqrt(len(a)), name
        assert torch.equal((tensor == 0).all(-1), (expected[name] == 0).all(-1)), name


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(7)
    return model


def assert_as_new(construct):
    model, expected = trained(construct()), fgrad.nn.make_functional(construct())[1]
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = init(model, KEY)
    assert list(found) == list(expected)
    assert_alike(found, expected)
    last = list(found)[-1]
    assert torch.equal(init(model, KEY, last)[last], found[last])
    assert torch.equal(torch.get_rng_state(), generator)
    assert fgrad.tree.allclose(model.state_dict(), before, rtol=0, atol=0)
    return found


def small(layer):
    if isinstance(layer, nn.Linear):
        nn.init.normal_(layer.weight, std=0.01)
    return layer


class Applying(nn.Module):
    def __init__(self):
        super().__init__()
        self.std = 3.0
        self.body = nn.Sequential(nn.Linear(W, W), nn.Linear(W, W))
        self.apply(self.draw)
        self.body.apply(small)
        self.head = nn.Linear(W, W)  # too late for those

    @torch.no_grad()
    def draw(self, module):
        if isinstance(module, nn.Linear):
            module.bias.fill_(self.std)


class Calling(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(W, W), nn.Linear(W, W)
        self.token = nn.Parameter(torch.empty(W, W))
        nn.init.trunc_normal_(self.token, std=0.5)
        nn.init.orthogonal_(self.a.weight, gain=4)
        self.b.bias.data.zero_()
        self.draw = functools.partial(nn.init.uniform_, a=3, b=4)
        self.draw(self.b.weight)


class Tied(nn.Module):
    def __init__(self, is_tied=True):
        super().__init__()
        self.table, self.head = nn.Embedding(W, W, padding_idx=0), nn.Linear(W, W)
        if is_tied:
            self.table.weight = self.head.weight


def tied_outside():
    model = nn.ModuleDict(Tied(False).named_children())
    model.head.weight = model.table.weight
    return model


class Overriding(nn.Linear):
    def reset_parameters(self):
        self.weight = nn.Parameter(torch.from_numpy(np.random.normal(size=(W, W))).float())
        nn.init.constant_(self.bias, 2)


MODELS = {
    "layers": lambda: nn.ModuleList(
        [nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.LSTM(8, 16, 2), nn.PReLU(), nn.LayerNorm(8).double()]
    ),
    "attention": lambda: nn.MultiheadAttention(W, 2, add_bias_kv=True),
    "transformer": lambda: nn.Transformer(W, 2, 2, 1, 4 * W, batch_first=True),
    "apply": Applying,
    "calls": Calling,
    "tied by the constructor": Tied,
    "tied outside": tied_outside,
    "subclass": lambda: Overriding(W, W),
}


@pytest.mark.parametrize("construct", MODELS.values(), ids=MODELS)
def test_it_is_the_model_constructed_anew(construct):
    found = assert_as_new(construct)
    assert_alike(init(construct, KEY), found)


def test_torchs_stacks_start_as_copies_of_one_layer():
    params = init(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2), KEY)
    assert torch.equal(params["layers.0.linear1.weight"], params["layers.1.linear1.weight"])


@pytest.mark.parametrize("model", [Overriding(W, W), lambda: Overriding(W, W), nn.Linear(3, 3)])
def test_keys_decide_and_make_an_ensemble(model):
    keys, states = fgrad.random.split(KEY, 3), (random.getstate(), np.random.get_state()[1].tolist())
    members = fgrad.tree.stack([init(model, key) for key in keys])
    assert len(members["weight"].unique(dim=0)) == 3
    for found in init(model, keys), fgrad.vmap(lambda key: init(model, key))(keys):
        assert fgrad.tree.allclose(found, members, rtol=0, atol=0)
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


def test_inside_grad_and_jit(compiled):
    model = nn.Linear(3, 3)

    def size(scale, key):
        return scale * fgrad.tree.norm(init(model, key))

    fast, keys = fgrad.jit(size), fgrad.random.split(KEY)
    expected = [size(1.0, key) for key in keys]
    torch.testing.assert_close([fgrad.grad(size)(torch.tensor(2.0), key) for key in keys], expected)
    with pytest.warns(fgrad.FgradWarning, match="uncompiled"):
        torch.testing.assert_close([fast(torch.tensor(1.0), key) for key in keys], expected)


def test_a_model_without_values():
    with torch.device("meta"):
        model = Calling()
    assert fgrad.tree.allclose(init(model, KEY), init(Calling(), KEY), rtol=0, atol=0)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.head = nn.Parameter(torch.randn(W, W)), nn.Linear(W, W)


class Wrapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = small(nn.Linear(W, W))
        self.head = nn.Linear(W, W)


class Copying(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Embedding.from_pretrained(torch.eye(W), freeze=False)
        self.head = nn.Linear(W, W)


class Replacing(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.head = nn.Linear(W, W), nn.Linear(W, W)
        self.a.weight = nn.Parameter(torch.eye(W))


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(W, W)
        for layer in self.children():
            small(layer)
        self.head = nn.Linear(W, W)


class Branching(nn.Module):
    def __init__(self, is_small=False):
        super().__init__()
        self.a = nn.Linear(W, W)
        if is_small:
            self.a.apply(small)
        self.head = nn.Linear(W, W)


class Scaling(nn.Module):
    def __init__(self, gain=5):
        super().__init__()
        self.a = nn.Linear(W, W)
        nn.init.xavier_normal_(self.a.weight, gain)
        self.head = nn.Linear(W, W)


class Given(nn.Module):
    def __init__(self, draw=nn.init.eye_):
        super().__init__()
        self.a = nn.Linear(W, W)
        draw(self.a.weight)
        self.head = nn.Linear(W, W)


class Named(nn.Module):
    def __init__(self, name="eye_"):
        super().__init__()
        self.a = nn.Linear(W, W)
        getattr(nn.init, name)(self.a.weight)
        self.head = nn.Linear(W, W)


def normalized():
    return nn.ModuleDict(
        {"a": nn.utils.parametrizations.weight_norm(nn.Linear(W, W)), "head": nn.Linear(W, W)}
    )


@pytest.mark.parametrize(
    "construct", [Bare, Wrapping, Copying, Replacing, Looping, Branching, Scaling, Given, Named, normalized]
)
def test_an_unknown_initializer_is_an_error_whose_remedies_work(construct):
    model = construct()
    with pytest.raises(ValueError, match=r'no initializer for "a.*init\(lambda: Net'):
        init(model, KEY)
    assert_alike(init(construct, KEY), dict(model.named_parameters()))
    assert_alike(init(model, KEY, "head"), dict(model.head.named_parameters("head")))


def test_a_constructor_that_seeds_leaves_the_generator():
    before = torch.get_rng_state()
    init(lambda: (torch.manual_seed(5), nn.Linear(2, 2))[1], KEY)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("model", "key", "message"),
    [
        ({}, KEY, "takes a module"),
        (dict, KEY, "returned a dict"),
        (nn.Linear(1, 1), 0, "Expected a key"),
        (nn.Linear(1, 1), fgrad.random.split(KEY, 0), "at least one key"),
        (nn.LazyLinear(1), KEY, "lazy module"),
    ],
)
def test_bad_input(model, key, message):
    with pytest.raises((TypeError, ValueError), match=message):
        init(model, key)


def pretrained(kind, head="AutoModelForCausalLM", **options):
    import transformers

    sizes = {"vocab_size": 99, "hidden_size": W, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, pad_token_id=0, **options)
    return getattr(transformers, head).from_config(config)


def adapted(kind="llama", head="AutoModelForCausalLM", **options):
    import peft

    return peft.get_peft_model(pretrained(kind, head, intermediate_size=W), peft.LoraConfig(r=16, **options))


def graph_network():
    import torch_geometric.nn as layers

    convolutions = [
        layers.GCNConv(W, W),
        layers.GATConv(W, W),
        layers.GINConv(nn.Linear(W, W), train_eps=True),
    ]
    return nn.ModuleList([*convolutions, layers.GraphSAGE(W, W, 2)])


LIBRARIES = {
    "gpt2": lambda: pretrained("gpt2"),
    "bert": lambda: pretrained("bert", "AutoModelForMaskedLM", intermediate_size=W),
    "llama": lambda: pretrained("llama", intermediate_size=W, tie_word_embeddings=True),
    "t5": lambda: pretrained("t5", "AutoModelForSeq2SeqLM", d_ff=W),
    "lora": adapted,
    "lora and base": lambda: adapted("gpt2", fan_in_fan_out=True).requires_grad_(),
    "lora, embedding": lambda: adapted(
        init_lora_weights="gaussian", target_modules=["embed_tokens", "q_proj"]
    ),
    "lora, head": lambda: adapted("bert", "AutoModelForSequenceClassification", task_type="SEQ_CLS"),
    "graphs": graph_network,
}


@pytest.mark.slow
@pytest.mark.parametrize("construct", LIBRARIES.values(), ids=LIBRARIES)
def test_models_of_libraries(construct):
    assert_alike(assert_as_new(construct), init(construct, KEY))


@pytest.mark.slow
def test_an_adapter_that_depends_on_the_base_is_unknown():
    with pytest.raises(ValueError, match="lora_magnitude_vector"):
        init(adapted(use_dora=True), KEY)
