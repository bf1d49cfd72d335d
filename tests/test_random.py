import itertools
import math

import pytest
import torch

import fgrad
from fgrad import random

KEY = random.key(0)
N = 20_000


def assert_uniform(values):
    """Kolmogorov-Smirnov, at a level of about 1e-5."""
    values = values.double().flatten().sort().values
    steps = (torch.arange(len(values)) + 0.5) / len(values)
    assert (values - steps).abs().max() < 2.5 / math.sqrt(len(values))


def assert_frequencies(indices, probabilities):
    found = torch.bincount(indices.flatten(), minlength=len(probabilities)) / indices.numel()
    assert ((found - probabilities).abs() <= 5 * (probabilities / indices.numel()).sqrt()).all()


def bit_columns(words):
    return (words[..., None] >> torch.arange(64) & 1).flatten(1).float() * 2 - 1


def test_the_streams_do_not_change():
    assert KEY.tolist() == [-2152535657050944081, 7960286522194355700]  # SplitMix64's first words for seed 0
    assert random.permutation(random.fold_in(random.split(KEY)[1], 7), 8).tolist() == [5, 4, 3, 2, 1, 7, 6, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_uniform_and_normal(dtype):
    assert_uniform(random.uniform(KEY, N, dtype))
    assert_uniform((random.uniform(KEY, N, dtype, -2, 3) + 2) / 5)
    assert_uniform(torch.special.ndtr(random.normal(KEY, N, dtype)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_dtype_gives_the_same_values(dtype):
    for draw in (random.uniform, random.normal):
        values, eps = draw(KEY, 1000, dtype), torch.finfo(dtype).eps
        assert values.dtype == dtype
        torch.testing.assert_close(values.double(), draw(KEY, 1000, torch.float64), rtol=eps, atol=eps)


@pytest.mark.parametrize("bounds", [(0, 1), (1, 2), (-9, -8), (torch.ones(()), torch.tensor(2.0))])
def test_uniform_never_rounds_up_to_its_bound(bounds):
    values = random.uniform(KEY, N, torch.bfloat16, *bounds)
    assert bounds[0] <= values.min() < values.max() < bounds[1]


def test_complex_normals_have_unit_variance():
    parts = torch.view_as_real(random.normal(KEY, N, torch.complex128))
    assert_uniform(torch.special.ndtr(parts * math.sqrt(2)))


def test_tensor_parameters_get_a_draw_for_each_entry():
    high = torch.full((N,), 2.0, requires_grad=True)
    values = random.uniform(KEY, maxval=high)
    assert_uniform(values.detach() / 2)
    torch.testing.assert_close(torch.autograd.grad(values.sum(), high)[0], values / 2)
    assert_frequencies(random.bernoulli(KEY, torch.full((N,), 0.3), (1,)).long(), torch.tensor([0.7, 0.3]))


def test_discrete_distributions():
    assert_frequencies(random.bernoulli(KEY, 0.1, N).long(), torch.tensor([0.9, 0.1]))
    assert random.bernoulli(KEY, 1.0, N).all()
    assert not random.bernoulli(KEY, 0.0, N).any()
    weights = torch.tensor([0.1, 0.0, 0.6, 0.3])
    assert_frequencies(random.categorical(KEY, weights.log() + 5, shape=N), weights)
    assert_frequencies(random.categorical(KEY, weights.log()[:, None].expand(4, N), axis=0), weights)


def test_all_permutations_are_equally_likely():
    orders = fgrad.vmap(lambda key: random.permutation(key, 3))(random.split(KEY, N))
    assert_frequencies(orders.unique(dim=0, return_inverse=True)[1], torch.full((6,), 1 / 6))
    table = torch.arange(12).reshape(2, 6)
    assert torch.equal(random.permutation(KEY, table, axis=1), table[:, random.permutation(KEY, 6)])


@pytest.mark.parametrize(
    ("low", "high"), [(-3, 4), (2**30 - 2, 2**30 + 5), (0, 3 * 2**61), (-(2**63), 2**63), (2**63 - 7, 2**63)]
)
def test_randint_is_exact_and_uniform_over_any_range(low, high):
    values = random.randint(KEY, N, low, high)
    words = (random.bits(KEY, (N, 2)) & (2**60 - 1)).tolist()
    assert values.tolist() == [low + ((a + (b << 60)) * (high - low) >> 120) for a, b in words]
    sevenths = torch.tensor([(value - low) * 7 // (high - low) for value in values.tolist()])
    assert_frequencies(sevenths, torch.full((7,), 1 / 7))
    if high < 2**63:
        assert torch.equal(random.randint(KEY, N, torch.tensor(low), torch.tensor(high)), values)


def test_randint_with_tensor_bounds_and_narrow_dtypes():
    values = random.randint(KEY, (N, 1), torch.tensor([5, 0, 250]), torch.tensor([2, 3, 999]), torch.uint8)
    assert values.dtype == torch.uint8
    assert [column.unique().tolist() for column in values.T] == [[5], [0, 1, 2], list(range(250, 256))]
    assert len(random.randint(KEY, N, 0, 256, torch.uint8).unique()) == 256


@pytest.mark.parametrize("p", [None, torch.tensor([0.0, 1.0, 6.0, 0.0, 3.0, 0.0])])
def test_choice_has_the_probabilities_of_drawing_in_turn(p):
    shares = torch.full((6,), 1 / 6) if p is None else p / p.sum()
    assert_frequencies(random.choice(KEY, 6, N, p=p), shares)
    pairs = fgrad.vmap(lambda key: random.choice(key, 6, 2, False, p))(random.split(KEY, N))
    expected = (shares[:, None] * shares / (1 - shares[:, None])).fill_diagonal_(0)
    assert_frequencies(pairs[:, 0] * 6 + pairs[:, 1], expected.flatten())


@pytest.mark.parametrize("shape", [(), (3,), (2, 2), (0, 2)])
@pytest.mark.parametrize("replace", [True, False])
def test_choice_along_an_axis(shape, replace):
    table = torch.randn(2, 5, 3)
    picked = random.choice(KEY, table, shape, replace, axis=-2)
    assert picked.shape == (2, *shape, 3)
    assert torch.equal(picked, table[:, random.choice(KEY, 5, shape, replace)])


def discrete(key, high, p):
    weighted = [random.choice(key, p, 3, replace, p) for replace in (True, False)]
    return random.randint(key, 9, -2, high), random.choice(key, 5, 3, False), *weighted


def test_bounds_and_weights_can_be_mapped_and_traced(compiled):
    given = random.split(KEY, 3), torch.tensor([1, 7, 2**62]), torch.rand(3, 5)
    expected = fgrad.tree.stack(list(map(discrete, *given)))
    for found in fgrad.vmap(discrete)(*given), fgrad.tree.stack(list(map(fgrad.jit(discrete), *given))):
        assert all(map(torch.equal, found, expected))
    assert len(compiled) == 1


def test_every_bit_of_a_seed_counts():
    seeds = [0, *(2**bit for bit in range(64)), 2**64 - 1]
    for make in (random.key, lambda seed: random.fold_in(KEY, seed)):
        draws = torch.stack([random.normal(make(seed), 2000) for seed in seeds])
        assert (torch.corrcoef(draws) - torch.eye(len(seeds))).abs().max() < 5 / math.sqrt(2000)


def test_no_two_bits_of_related_streams_are_correlated():
    words = random.bits(KEY, N + 1)
    split, folded = random.split(KEY, N), fgrad.vmap(lambda n: random.fold_in(KEY, n))(torch.arange(N))
    streams = [words[:-1, None], words[1:, None], split, folded]
    streams += [fgrad.vmap(lambda key: random.bits(key, 2))(keys) for keys in (split, folded)]
    columns = bit_columns(torch.cat(streams, 1))
    assert columns.mean(0).abs().max() < 5 / math.sqrt(N)
    assert (columns.T @ columns / N - torch.eye(columns.shape[1])).abs().max() < 6 / math.sqrt(N)


def test_paths_of_splits_and_folds_give_distinct_keys():
    steps = [lambda key, n=n: random.split(key, 3)[n] for n in range(3)]
    steps += [lambda key, n=n: random.fold_in(key, n) for n in range(3)]
    keys = [KEY]
    for depth in (1, 2, 3):
        for path in itertools.product(steps, repeat=depth):
            key = KEY
            for step in path:
                key = step(key)
            keys.append(key)
    assert len(torch.stack(keys).unique()) == 2 * len(keys)


@pytest.mark.parametrize(
    "draw",
    [
        random.split,
        lambda key: random.fold_in(key, 5),
        lambda key: random.uniform(key, (2, 3), minval=-1),
        lambda key: random.normal(key, 3),
        lambda key: random.bernoulli(key, 0.5, 9),
        lambda key: random.categorical(key, torch.zeros(9, 4)),
        lambda key: random.permutation(key, torch.arange(9.0)),
    ],
)
def test_mapping_over_keys_equals_the_loop(draw):
    keys, before = random.split(KEY, 5), torch.get_rng_state()
    expected = torch.stack([draw(key[None]) for key in keys])
    for chunk_size in (None, 2):
        assert torch.equal(fgrad.vmap(draw, chunk_size=chunk_size)(keys), expected)
    assert torch.equal(torch.get_rng_state(), before)


def test_empty_shapes():
    assert random.normal(KEY, (0, 3)).shape == (0, 3)
    assert random.split(KEY, 0).shape == (0, 2)
    assert random.uniform(KEY).shape == ()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: random.key(1.5), TypeError, "seed must be an integer"),
        (lambda: random.key(2**64), ValueError, "64 bits"),
        (lambda: random.normal(0, 3), TypeError, r"fgrad.random.key\(seed\)"),
        (lambda: random.normal(torch.ones(2)), TypeError, "Expected a key"),
        (lambda: random.normal(random.split(KEY)), ValueError, "fgrad.vmap"),
        (lambda: random.normal(KEY, 2, 3), TypeError, "shape as one tuple"),
        (lambda: random.normal(KEY, 2.5), TypeError, "A shape is"),
        (lambda: random.normal(KEY, (2, -1)), ValueError, "negative"),
        (lambda: random.uniform(KEY, 2, torch.int64), TypeError, "floating"),
        (lambda: random.bernoulli(KEY, 1.5), ValueError, "between 0 and 1"),
        (lambda: random.randint(KEY, 2, 3, 3), ValueError, "must be above 3"),
        (lambda: random.randint(KEY, 2, 0, 2.5), TypeError, "maxval must be an integer"),
        (lambda: random.randint(KEY, 2, torch.zeros(()), 2), TypeError, "minval must be an integer"),
        (lambda: random.randint(KEY, 2, 0, 300, torch.uint8), ValueError, "wider dtype"),
        (lambda: random.randint(KEY, 2, 0, 3, torch.float32), TypeError, "integer dtype"),
        (lambda: random.choice(KEY, [1, 2]), TypeError, "got a list"),
        (lambda: random.choice(KEY, 0), ValueError, "1 of 0"),
        (lambda: random.choice(KEY, 2, 3, False), ValueError, "3 of 2 entries without"),
        (lambda: random.choice(KEY, 2, p=[1.0]), ValueError, "each of the 2"),
        (lambda: random.choice(KEY, 2, p=[1.0, -1.0]), ValueError, "at least 0"),
        (lambda: random.choice(KEY, 2, 2, False, [1.0, 0.0]), ValueError, "there are 1"),
        (lambda: random.fold_in(KEY, torch.arange(2)), TypeError, "one integer"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
