"""Activation checkpoints save memory under `per_example_grad`, and change no number."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint

import fgrad
from tests.small_memory import Allocator
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")

WRAPPERS = {
    "torch": lambda f: lambda *args: torch.utils.checkpoint.checkpoint(f, *args, use_reentrant=False),
    "reentrant": lambda f: lambda *args: torch.utils.checkpoint.checkpoint(f, *args, use_reentrant=True),
    "fgrad": fgrad.checkpoint,
}


def plain(f):
    return f


class Living(Allocator):
    """Counts the bytes that are alive, of the tensors that were made under it."""

    def __init__(self):
        super().__init__()
        self._storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, *arguments, **keywords):
        result = super().__torch_dispatch__(func, *arguments, **keywords)
        if isinstance(result, torch.Tensor) and not func.is_view:
            self._storages.add(result.untyped_storage())
            self.peak = max(self.peak, self.bytes())
        return result

    def bytes(self):
        return sum(storage.nbytes() for storage in self._storages)


def task():
    return [torch.randn(4, 4) / 2 for _ in range(8)], torch.randn(5, 4)


def wide(h, w):
    """Its activations are far larger than its factors."""
    return (F.linear(h, w)[..., None] * torch.linspace(0, 2, 200)).sin().cos().mean(-1) + h


def stacked(wrap, block=wide, at_end=lambda: None):
    def loss(params, h):
        for w in params:
            h = wrap(block)(h, w)
        at_end()
        return F.mse_loss(h, torch.ones_like(h))

    return loss


def looped(loss, params, x):
    each = [torch.func.grad(loss)(params, row) for row in x.split(1)]
    return list(map(torch.stack, zip(*each, strict=True)))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_less_stays_saved_and_the_weights_keep_their_factors(kind):
    (params, x), saved, peaks = task(), [], []
    for wrap in plain, WRAPPERS[kind]:
        with Living() as living:
            loss = stacked(wrap, at_end=lambda: saved.append(living.bytes()))
            each = fgrad.per_example_grad(loss)(params, x)
        peaks.append(living.peak)
        assert set(fgrad.tree.leaves(each.routes)) == {"factored"}
        torch.testing.assert_close(each.dense(), looped(stacked(plain), params, x))
    assert len(saved) == 2  # no restart
    assert saved[1] < saved[0] / 10
    assert peaks[1] < peaks[0] / 2


def test_the_passes_of_a_fit_save_memory():
    (params, x), peaks, scores = task(), [], []
    for wrap in plain, WRAPPERS["torch"]:
        matrix = fgrad.curvature.ggn(stacked(wrap), params, x)
        fitted = fgrad.influence.fit(stacked(wrap), params, x, method="ekfac", damping=0.1)
        with Living() as living:
            matrix.ekfac()
            scores.append(fitted.scores(x))
        peaks.append(living.peak)
    assert_close(*scores)
    assert peaks[1] < peaks[0] / 2


def derived(h, w):
    return wide(h, w.tanh() @ w) * w.square().sum().log()


def nested(h, w):
    return WRAPPERS["torch"](wide)(h.tanh(), w).tanh()


def branching(h, w):
    return wide(h, w) if h.sum() > 0 else wide(-h, w.T)


def differentiating(h, w):
    return h + torch.func.grad(lambda h: wide(h, w).square().sum())(h) / 4


@pytest.mark.parametrize("block", [derived, nested, branching, differentiating])
def test_any_region_gives_the_numbers_of_the_plain_call(block):
    params, x = task()
    found, expected = (
        fgrad.per_example_grad(stacked(wrap, block))(params[:3], x).dense()
        for wrap in (WRAPPERS["torch"], plain)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "change", [lambda h, n: h * n, lambda h, n: h.tanh() if n > 1 else h, lambda h, n: h.add_(1)]
)
def test_a_region_that_does_not_repeat_itself_runs_as_a_plain_call(change):
    def loss(params, x, wrap=WRAPPERS["torch"]):
        calls, h = itertools.count(1), x * 2
        return wrap(lambda h: wide(change(h, next(calls)), params[0]))(h).square().sum()

    params, x = task()
    expected = looped(lambda *args: loss(*args, plain), params[:1], x)
    torch.testing.assert_close(fgrad.per_example_grad(loss)(params[:1], x).dense(), expected)


def test_a_region_draws_again_from_the_same_key():
    class Block(torch.nn.Linear):
        def forward(self, h):
            runs.append(None)
            return self.wrap(lambda h: F.dropout(super(Block, self).forward(h).tanh()).sin())(F.dropout(h))

    block, (_, x), found, runs = Block(4, 4), task(), [], []
    for block.wrap in plain, WRAPPERS["torch"]:
        apply, params, _ = fgrad.nn.make_functional(block)
        each = fgrad.per_example_grad(lambda p, x, key, apply=apply: apply.using(key=key)(p, x).sum())
        found.append(each(params, x, fgrad.random.split(fgrad.random.key(0), 5)).dense())
    torch.testing.assert_close(*found)
    assert len(runs) == 2


def test_norms_can_be_differentiated_through_a_checkpoint():
    params, x = task()
    found, expected = (
        fgrad.grad(lambda p, wrap=wrap: fgrad.per_example_grad(stacked(wrap))(p, x).norm().sum())(params[:2])
        for wrap in (WRAPPERS["torch"], plain)
    )
    torch.testing.assert_close(found, expected)


def test_nothing_outlives_the_pass():
    params, x = task()
    gc.disable()
    try:
        with Living() as living:
            fgrad.per_example_grad(stacked(WRAPPERS["torch"]))(params, x)
        assert living.bytes() < 200 * 8
    finally:
        gc.enable()


@pytest.mark.parametrize("autocast", [False, True])
def test_hugging_faces_checkpoints_save_memory(autocast):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 16, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, use_cache=False, **sizes)
    lora = peft.LoraConfig(r=2, init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).float().train()
    ids, saved, found = torch.randint(20, (3, 32)), [], []

    def loss(params, ids):
        with torch.autocast("cpu", enabled=autocast):
            value = apply(params | frozen, input_ids=ids, labels=ids).loss
        saved.append(living.bytes())
        return value

    for _ in range(2):
        apply, params, frozen = fgrad.nn.make_functional(model)
        with Living() as living:
            found.append(fgrad.per_example_grad(loss)(params, ids).dense())
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*found)
    assert len(saved) == 2
    assert saved[1] < saved[0] / 4
