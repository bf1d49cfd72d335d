"""`torch.compile` and the higher-order operators that are built on it, inside the transforms."""

import pytest
import torch
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops import scan as torch_scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fgrad
from tests.truth import assert_close

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:flex_attention called")]


def halve(h):
    return torch.while_loop(
        lambda n, h: h.abs().max() > 0.5, lambda n, h: (n + 1, h / 2), (torch.tensor(0), h)
    )[1]


def halve_plainly(h):
    while h.abs().max() > 0.5:
        h = h / 2
    return h


TOKENS = torch.arange(16.0, dtype=torch.float64).sin().reshape(8, 2)


def attend(bias):
    mask = create_block_mask(lambda b, head, q, k: q >= k, None, None, 8, 8, device="cpu")
    tokens = TOKENS[None, None]
    return flex_attention(tokens, tokens, tokens, lambda score, b, head, q, k: score + bias[k], mask)


def attend_plainly(bias):
    scores = TOKENS @ TOKENS.T / 2**0.5 + bias
    return scores.masked_fill(torch.ones(8, 8).triu(1).bool(), -torch.inf).softmax(1) @ TOKENS


PAIRS = {
    "while_loop": (halve, halve_plainly),
    "flex_attention": (attend, attend_plainly),
    "map": (lambda h: torch_map(torch.cos, h), torch.cos),
    "scan": (lambda h: torch_scan(lambda c, x: (c + x, c + x), torch.zeros(()), h)[1], lambda h: h.cumsum(0)),
    "compiled": (torch.compile(lambda h: h.sin().cumsum(0)), lambda h: h.sin().cumsum(0)),
    "compiled inside": (lambda h: torch.compile(torch.tanh)(h), torch.tanh),
}
TRANSFORMS = {
    "grad": fgrad.grad,
    "vmap": lambda loss: fgrad.vmap(loss, (None, 0)),
    "hvp": lambda loss: lambda w, x: fgrad.hvp(lambda w: loss(w, x), (w,), (w,)),
    "per_example_grad": lambda loss: lambda w, x: fgrad.per_example_grad(loss)(w, x).dense(),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PAIRS)
def test_it_runs_as_its_plain_spelling(name, transform):
    w, x = torch.randn(3, 8), torch.randn(3, 1, 3)
    ours, plain = (
        TRANSFORMS[transform](lambda w, x, f=f: f((x @ w).reshape(-1, 8).sum(0)).square().sum())(w, x)
        for f in PAIRS[name]
    )
    assert_close(ours, plain)


@pytest.mark.parametrize("name", ["while_loop", "flex_attention"])
def test_inside_a_model(name):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return PAIRS[name][0](super().forward(x))

    apply, params, _ = fgrad.nn.make_functional(Model(3, 8))
    x = torch.randn(3)
    assert_close(apply(params, x).flatten(), PAIRS[name][1](params["weight"] @ x + params["bias"]).flatten())
