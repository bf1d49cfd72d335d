"""torch's random functions inside a model, against torch's own and against the loop over keys."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn
from torch.utils.checkpoint import checkpoint

import fgrad
from tests.truth import assert_close, assert_function_matches, flat

pytestmark = pytest.mark.usefixtures("float64")
KEY = fgrad.random.key(0)


def keyed(draw, key=KEY):
    apply, state, _ = fgrad.nn.make_functional(nn.Identity())
    return lambda *args: apply.using(key=key, method=lambda _, *args: draw(*args))(state, *args)


def stochastic_depth(x):
    return pytest.importorskip("torchvision").ops.stochastic_depth(x, 0.3, "row")


def filled(name, *args, **kwargs):
    return lambda x: getattr(torch.empty(x.shape), name)(*args, **kwargs)


# Each takes values between 0 and 1, of shape (rows, 2, 3).
DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout_in_place": lambda x: F.dropout(x * 1, 0.3, inplace=True),
    "torch_dropout": lambda x: torch.dropout(x, 0.3, True),
    "torch_dropout_": lambda x: torch.dropout_(x * 1, 0.3, train=True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "dropout1d": lambda x: F.dropout1d(x, 0.3),
    "dropout1d_unbatched": lambda x: F.dropout1d(x[:, 0], 0.3),
    "dropout2d": lambda x: F.dropout2d(x[..., None], 0.3),
    "dropout3d": lambda x: F.dropout3d(x[..., None, None], 0.3),
    "dropout3d_unbatched": lambda x: F.dropout3d(x[..., None], 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x, 0.3, True),
    "stochastic_depth": stochastic_depth,
    "rrelu": lambda x: F.rrelu(x - 0.5, training=True),
    "rrelu_": lambda x: torch.rrelu_(x - 0.5, 0.2, 0.6, True, generator=None),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x, 0.5),
    "gumbel_softmax_hard": lambda x: F.gumbel_softmax(x, hard=True),
    "fractional_pool": lambda x: F.fractional_max_pool2d(
        x.flatten(1)[:, None].expand(-1, 2, 6), (2, 1), (1, 4)
    ),
    "rand": lambda x: torch.rand(*x.shape),
    "rand_out": lambda x: torch.rand(x.shape, out=torch.empty(x.shape, dtype=torch.float32)),
    "randn": lambda x: torch.randn(size=x.shape, dtype=torch.float32),
    "randint": lambda x: torch.randint(-2, 5, x.shape),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, 4),
    "randperm": lambda x: torch.randperm(x.numel()).view(x.shape),
    "bernoulli": torch.bernoulli,
    "normal": lambda x: torch.normal(x, 2.0),
    "normal_std": lambda x: torch.normal(1.0, x),
    "normal_size": lambda x: torch.normal(1.0, 2.0, x.shape),
    "multinomial": lambda x: torch.multinomial(x.flatten(1), 3),
    "multinomial_replaced": lambda x: (x.flatten(1) - 0.3).relu().multinomial(8, replacement=True),
    "bernoulli_": filled("bernoulli_", 0.2),
    "uniform_": filled("uniform_", -1, 3),
    "normal_": filled("normal_", 1, std=3),
    "log_normal_": filled("log_normal_"),
    "exponential_": filled("exponential_", 2),
    "cauchy_": filled("cauchy_", 1, 2),
    "geometric_": filled("geometric_", 0.3),
    "random_": filled("random_"),
    "random_to": filled("random_", 5),
    "random_between": filled("random_", -2, to=5),
    "random_bytes": lambda x: torch.empty(x.shape, dtype=torch.uint8).random_(),
    "kaiming_uniform_": lambda x: nn.init.kaiming_uniform_(torch.empty(x.shape)),
    "init_normal_": lambda x: nn.init.normal_(torch.empty(x.shape), 1, 2),
    "init_uniform_": lambda x: nn.init.uniform_(torch.empty(x.shape), 1, 2),
    "xavier_normal_": lambda x: nn.init.xavier_normal_(torch.empty(x.shape)),
    "Normal": lambda x: D.Normal(x, x).rsample(),
    "Normal_sample": lambda x: D.Normal(x, x).sample(),
    "Uniform": lambda x: D.Uniform(-x, x).rsample(),
    "Laplace": lambda x: D.Laplace(x, x).rsample(),
    "Exponential": lambda x: D.Exponential(x).rsample(),
    "Bernoulli": lambda x: D.Bernoulli(x).sample(),
    "Categorical": lambda x: D.Categorical(x).sample(),
    "RelaxedBernoulli": lambda x: D.RelaxedBernoulli(torch.tensor(0.5), x).rsample(),
    "MultivariateNormal": lambda x: D.MultivariateNormal(x, torch.eye(3) + 1).rsample(),
}
REJECTION = {
    "Gamma": lambda x: D.Gamma(x + 1, x).rsample(),
    "Beta": lambda x: D.Beta(x + 1, x + 2).rsample(),
    "Poisson": lambda x: D.Poisson(5 * x).sample(),
    "Binomial": lambda x: D.Binomial(7, x).sample(),
}
EVERY = DRAWS | REJECTION


def rows(count):
    return torch.tensor([[0.1, 0.8, 0.4], [0.9, 0.2, 0.6]]).repeat(count, 1, 1)


def assert_same_distribution(first, second):
    """Kolmogorov-Smirnov on each column, and on a mix of them, which shows how they depend on each other."""
    columns = [part.detach().double().reshape(len(part), -1) for part in (first, second)]
    mix = torch.linspace(1, 2, columns[0].shape[1]).sqrt()
    samples = [torch.cat([c, c @ mix[:, None]], 1).T.round(decimals=6).sort().values for c in columns]
    points = torch.cat(samples, 1)
    below = [torch.searchsorted(sample.contiguous(), points, right=True) / len(first) for sample in samples]
    assert (below[0] - below[1]).abs().max() < 2.7 * math.sqrt(2 / len(first))


def with_gradient(draw, x):
    x = x.clone().requires_grad_()
    output = draw(x)
    if not output.requires_grad:
        return output, torch.zeros_like(x)
    return output, torch.autograd.grad(output.sin().sum(), x, materialize_grads=True)[0]


@pytest.mark.parametrize("name", EVERY)
def test_values_and_gradients_are_distributed_as_torchs_own(name):
    x, before = rows(4000), torch.get_rng_state()
    actual = with_gradient(keyed(EVERY[name]), x)
    assert torch.equal(keyed(EVERY[name])(x), actual[0])
    assert not torch.equal(keyed(EVERY[name], fgrad.random.key(1))(x), actual[0])
    assert torch.equal(torch.get_rng_state(), before)
    for ours, torchs in zip(actual, with_gradient(EVERY[name], x), strict=True):
        assert (ours.shape, ours.dtype) == (torchs.shape, torchs.dtype)
        assert_same_distribution(ours, torchs)


@pytest.mark.parametrize("name", EVERY)
def test_a_keyless_draw_names_both_remedies(name):
    before = torch.get_rng_state()
    with pytest.raises(RuntimeError, match=r"without a key at .*\.py:\d+.*train=False.*key="):
        keyed(EVERY[name], None)(rows(2))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", DRAWS)
def test_one_key_per_example_equals_the_loop(name):
    def loss(params, x, key):
        h = x[0] * params["w"]
        return (keyed(DRAWS[name], key)(h).double().sin().sum() + 1) * h.sum()

    x, keys, params = torch.stack([rows(2)] * 3), fgrad.random.split(KEY, 3), {"w": torch.tensor(0.9)}
    before = torch.get_rng_state()
    each = assert_function_matches(loss, params, (x, keys))
    assert each.routes["w"] != "loop"
    mapped = fgrad.vmap(lambda x, key: loss(params, x[None], key), chunk_size=2)(x, keys)
    assert_close(mapped, each.loss)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore::fgrad.FgradWarning")
@pytest.mark.parametrize("name", REJECTION)
def test_rejection_samplers_equal_the_loop(name):
    def loss(params, x, key):
        return (keyed(REJECTION[name], key)(x * params["w"]) * params["w"]).sin().sum()

    each = assert_function_matches(
        loss, {"w": torch.tensor(0.9)}, (rows(3), fgrad.random.split(KEY, 3)), allow=[""]
    )
    assert len(each.loss.unique()) == 3


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


LAYERS = {
    "lstm": lambda: Recurrent(3, 3, 2, dropout=0.5, batch_first=True),
    "transformer": lambda: nn.TransformerEncoderLayer(3, 1, 4, dropout=0.3, batch_first=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_dropout_inside_a_layer(name):
    model, x = LAYERS[name](), rows(4000)
    apply, params, _ = fgrad.nn.make_functional(model)
    assert_same_distribution(apply.using(key=KEY)(params, x), model(x))
    assert_close(apply.using(train=False)(params, x[:2]), model.eval()(x[:2]))
    with pytest.raises(RuntimeError, match=r"train=False.*key="):
        apply(params, x[:2])

    def loss(params, x, key):
        return apply.using(key=key)(params, x).sin().sum()

    for chunk_size in (None, 2):
        each = assert_function_matches(
            loss, params, (x[:3], fgrad.random.split(KEY, 3)), chunk_size=chunk_size
        )
        assert "loop" not in each.routes.values()
        assert len(each.loss.unique()) == 3


def test_a_shared_key_gives_every_example_the_same_mask():
    masks = fgrad.vmap(keyed(F.dropout))(torch.ones(3, 50))
    assert torch.equal(masks, keyed(F.dropout)(torch.ones(50)).expand(3, 50))


def test_draws_within_one_call_are_independent():
    draws = keyed(lambda: torch.stack([torch.randn(4000) for _ in range(5)]))()
    assert (torch.corrcoef(draws) - torch.eye(5)).abs().max() < 0.07


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(x, 0.0),
        lambda x: F.dropout(x, 1.0),
        lambda x: F.dropout(x, 0.5, training=False),
        lambda x: F.dropout2d(x[..., None], 1.0),
        lambda x: F.alpha_dropout(x, 0.5),
        lambda x: F.rrelu(x - 0.5),
        lambda x: torch.native_dropout(x, 0.5, False)[0],
        lambda x: F.scaled_dot_product_attention(x, x, x),
    ],
)
def test_what_draws_nothing_needs_no_key(draw):
    x = rows(2)
    assert_close(keyed(draw, None)(x), draw(x))
    assert_close(fgrad.vmap(keyed(draw, None))(x[None])[0], draw(x))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(x, 1.5),
        lambda x: torch.bernoulli(x + 1),
        lambda x: torch.normal(x, -x),
        lambda x: torch.randint(3, 3, (2,)),
        lambda x: torch.multinomial(x[0] - 0.15, 1),
        lambda x: torch.multinomial(x[0] * 0, 1, True),
        lambda x: torch.multinomial(x[0] * math.nan, 1),
        lambda x: torch.multinomial(x[0], 4),
    ],
)
def test_what_torch_refuses_is_refused(draw):
    with pytest.raises((RuntimeError, ValueError)) as torchs:
        draw(rows(2))
    with pytest.raises(torchs.type):
        keyed(draw)(rows(2))


def test_many_samples_of_many_categories_fit_in_memory():
    drawn = keyed(lambda: torch.multinomial(torch.ones(100_000), 100_000, True))()
    assert abs(drawn.double().mean() - 50_000) < 500


@pytest.mark.parametrize("draw", [torch.bernoulli, lambda p: p.multinomial(1), lambda p: torch.normal(p, p)])
@pytest.mark.parametrize("transform", [fgrad.vmap, fgrad.jit])
def test_invalid_values_are_errors_under_transforms_too(transform, draw):
    run, p = transform(keyed(draw)), torch.rand(3, 2)
    run(p)
    p[2, 0] = -0.5
    with pytest.raises(RuntimeError, match="needs"):
        run(p)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_cannot_draw():
    apply, state, _ = fgrad.nn.make_functional(torch.jit.script(nn.Dropout()))
    assert apply.using(train=False)(state, torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="TorchScript and C"):
        apply.using(key=KEY)(state, torch.ones(2))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_replays_the_same_masks(reentrant):
    def checkpointed(model, x):
        def nested(h):
            return checkpoint(model[3:5], model[2](h), use_reentrant=reentrant)

        return model[5:](checkpoint(nested, model[:2](x), use_reentrant=reentrant))

    model = nn.Sequential(
        *(layer for _ in range(3) for layer in (nn.Linear(3, 3), nn.Dropout(0.3))), nn.Tanh()
    )
    apply, params, _ = fgrad.nn.make_functional(model)

    def loss(params, x, key, method=checkpointed):
        return apply.using(key=key, method=method)(params, x).sum()

    x, before = rows(3), torch.get_rng_state()
    expected = fgrad.grad(loss)(params, x, KEY, None)
    assert flat(expected).count_nonzero() == 36
    assert_close(fgrad.grad(loss)(params, x, KEY), expected)
    leaves = {name: p.clone().requires_grad_() for name, p in params.items()}
    total = loss(leaves, x, KEY)
    total.backward(retain_graph=True)
    total.backward()
    assert_close({name: p.grad / 2 for name, p in leaves.items()}, expected)
    assert_function_matches(loss, params, (x, fgrad.random.split(KEY, 3)))
    assert torch.equal(torch.get_rng_state(), before)
