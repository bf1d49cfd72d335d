"""Batch and instance norm in every layout. torch's kernel can be wrong here, so the truth is a formula."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fgrad
from tests.truth import assert_close, function_loop, run

pytestmark = pytest.mark.usefixtures("float64")

SHAPES = [(1, 4, 3, 2), (2, 4, 3, 1), (2, 4, 1, 3), (1, 4, 2, 1, 3)]
LAYOUTS = {
    "as it is": lambda t: t,
    "permuted": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    "from tokens": lambda t: t.flatten(2).mT.contiguous().mT.reshape(t.shape),
    "squeezed": lambda t: t.squeeze(-1).movedim(1, -1).contiguous().movedim(-1, 1).reshape(t.shape),
}
READERS = {
    "as it is": lambda t: t,
    "tokens": lambda t: t.flatten(2).mT.contiguous(),
    "first alone": lambda t: torch.stack([item.movedim(0, -1).contiguous() for item in t]),
    "squeezed": lambda t: t.squeeze(-1).movedim(1, -1).contiguous(),
}


def per_channel(values, like):
    return values.view(-1, *[1] * (like.ndim - 2))


def standardized(x, axes):
    return (x - x.mean(axes, keepdim=True)) / (x.var(axes, correction=0, keepdim=True) + 1e-5).sqrt()


def norms():
    mean, variance = torch.randn(4), torch.rand(4) + 0.5

    def by_running(x):
        return (x - per_channel(mean, x)) / (per_channel(variance, x) + 1e-5).sqrt()

    return {
        "eval": (lambda x, w: F.batch_norm(x, mean, variance, w), by_running),
        "train": (
            lambda x, w: F.batch_norm(x, None, None, w, training=True),
            lambda x: standardized(x, (0, *range(2, x.ndim))),
        ),
        "native": (
            lambda x, w: torch.native_batch_norm(x, w, None, None, None, True, 0.1, 1e-5)[0],
            lambda x: standardized(x, (0, *range(2, x.ndim))),
        ),
        "instance": (
            lambda x, w: F.instance_norm(x, weight=w),
            lambda x: standardized(x, tuple(range(2, x.ndim))),
        ),
        "instance, eval": (lambda x, w: F.instance_norm(x, mean, variance, w, None, False), by_running),
    }


@pytest.mark.parametrize("kind", ["eval", "train", "native", "instance", "instance, eval"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_selected", [True, False])
def test_gradients(kind, shape, is_selected):
    (kernel, formula), scale, x = norms()[kind], torch.randn(4), torch.randn(3, *shape)
    params = {"front": torch.randn(shape)} | ({"scale": scale} if is_selected else {})

    def loss_by(normalize, lay_out, read, params, x):
        output = read(normalize(lay_out(x[0] * params["front"]), params.get("scale", scale)))
        return (output.sin() * torch.arange(output.numel()).view(output.shape)).sum()

    for around in itertools.product(LAYOUTS.values(), READERS.values()):
        truth = partial(loss_by, lambda x, w: formula(x) * per_channel(w, x), *around)
        expected = function_loop(truth, params, [x])[1]
        first, loss = {name: g[:1] for name, g in expected.items()}, partial(loss_by, kernel, *around)
        assert_close(run(loss, params, [x]).dense(), expected)
        assert_close(run(loss, params, [x[:1]]).dense(), first)
        assert_close(fgrad.vmap(fgrad.grad(loss), (None, 0))(params, x[:, None]), expected)
        assert_close(fgrad.grad(loss)(params, x[:1]), {name: g[0] for name, g in first.items()})


def test_the_second_derivative_in_a_shift_without_a_scale():
    def loss(shift):
        return F.batch_norm(torch.randn(2, 3), torch.zeros(3), torch.ones(3), bias=shift).square().sum()

    assert_close(fgrad.jacrev(fgrad.grad(loss))(torch.randn(3)), 4 * torch.eye(3))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", [torch.nn.BatchNorm2d, torch.nn.InstanceNorm2d])
def test_the_output_keeps_its_layout_and_the_statistics_their_values(shape, layout, kind):
    x, layer = LAYOUTS[layout](torch.randn(shape[:4])), kind(4, affine=True, track_running_stats=True)
    apply, params, frozen = fgrad.nn.make_functional(layer)
    output, (mean, variance) = apply.using(
        method=lambda model, x: (model(x), (model.running_mean, model.running_var))
    )(fgrad.merge(params, frozen), x.requires_grad_())
    expected = layer(x).detach()
    assert_close(output, expected)
    assert_close(torch.cat([mean, variance]), torch.cat([layer.running_mean, layer.running_var]))
    for memory_format in torch.contiguous_format, torch.channels_last:
        assert output.is_contiguous(memory_format=memory_format) == expected.is_contiguous(
            memory_format=memory_format
        )
