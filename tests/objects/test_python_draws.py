"""Each example gets its own draws from NumPy and `random`."""

import functools
import random
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fgrad
from fgrad._batching.watcher import Unsupported
from fgrad._objects.generators import GeneratorStates

GLOBAL = np.random.default_rng(0)


def held(generator, draw):
    return lambda: draw(generator)


DRAWS = {
    "numpy": lambda: np.random.rand(),
    "a spare normal value": lambda: np.random.randn(),
    "random": lambda: random.gauss(0, 1),
    "a global generator": lambda: GLOBAL.normal(),
    "a RandomState": held(np.random.RandomState(0), lambda generator: generator.beta(2, 2)),
    "in an object": held(types.SimpleNamespace(rng=[random.Random(0)]), lambda o: o.rng[0].random()),
    "a bound method": functools.partial(np.random.default_rng(1).uniform, 0, 1),
    "a bound method in C": random.Random(1).random,
    "unseeded": lambda: np.random.default_rng().random(),
    "an unseeded RandomState": lambda: np.random.RandomState(None).rand(),
    "unseeded beside seeded": lambda: sum(np.random.RandomState(seed).rand() for seed in (0, None, 1)),
    "unseeded before a seed": lambda: (np.random.RandomState().rand(), np.random.seed(0))[0],
    "an unseeded Random": lambda: random.Random().random(),
    "the system": random.SystemRandom().random,
}


@pytest.mark.parametrize("name", DRAWS)
def test_examples_do_not_share_a_draw(name):
    draw, x = DRAWS[name], torch.ones(6, 1, dtype=torch.float64)
    with pytest.warns(fgrad.FgradWarning, match="it draws from"):
        assert len(fgrad.vmap(lambda x: x * draw())(x).unique()) == 6
    with pytest.warns(fgrad.FgradWarning, match="it draws from"):
        each = fgrad.per_example_grad(lambda w, x: (x @ w).sum() * draw())(x[0], x)
    assert len(each.dense().unique()) == 6


class Noisy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x * GLOBAL.random())


@pytest.mark.filterwarnings("ignore:.*it draws from")
def test_a_generator_in_an_argument_or_behind_a_model():
    x = torch.ones(6, 1)
    assert (
        len(fgrad.vmap(lambda x, rng: x * rng.random(), (0, None))(x, np.random.default_rng(0)).unique()) == 6
    )
    apply, params, _ = fgrad.nn.make_functional(torch.nn.Sequential(Noisy(1, 1)))
    each = fgrad.per_example_grad(lambda params, x: apply(params, x).sum())(params, x)
    assert len(each.dense()["0.weight"].unique()) == 6


@pytest.mark.filterwarnings("ignore:.*it draws from")
@pytest.mark.parametrize("other", ["a service", "the user's"])
def test_the_draws_are_the_loops_unless_another_thread_may_have_seen_some(other):
    done, ours, theirs = threading.Event(), np.random.default_rng(3), np.random.default_rng(3)
    thread = threading.Thread(target=done.wait if other == "a service" else lambda: done.wait(60))
    thread.start()
    try:
        found = fgrad.vmap(lambda x: x + ours.random())(torch.zeros(4, dtype=torch.float64))
    finally:
        done.set()
        thread.join()
    assert found.tolist() == theirs.random(7).tolist()[0 if other == "a service" else 3 :][:4]


def test_draws_that_every_example_would_repeat_stay_vectorised():
    def seeded(x):
        np.random.seed(4)
        return x + np.random.rand() + np.random.default_rng(5).random()

    noise = functools.cache(lambda: random.random())
    x = torch.zeros(4)
    torch.testing.assert_close(fgrad.vmap(seeded)(x), seeded(x))
    torch.testing.assert_close(fgrad.vmap(lambda x: x + noise())(x), x + noise())


def test_each_single_draw_from_a_global_generator_shows():
    """The states are known by the memory that holds them, spare normal values included."""
    for draw in np.random.randn, np.random.rand, functools.partial(random.gauss, 0, 1), random.random:
        for _ in range(4):
            generators = GeneratorStates()
            assert generators.drawn_from() is None
            draw()
            assert generators.drawn_from()


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_the_columns_of_a_jacobian_share_one_draw(name, chunk_size):
    def f(x):
        y = x * DRAWS[name]()
        return y, y

    for jacobian in fgrad.jacfwd, fgrad.jacrev:
        found, y = jacobian(f, has_aux=True, chunk_size=chunk_size)(torch.ones(3))
        torch.testing.assert_close(found, y.diag())


def test_second_derivatives_and_the_loop_over_columns_share_one_draw(monkeypatch):
    def f(x):
        return (x * x).sum() * np.random.rand() / 2

    def assert_right(second):
        np.random.seed(0)
        torch.testing.assert_close(second(torch.ones(3)), torch.eye(3) * np.random.RandomState(0).rand())

    monkeypatch.setattr(threading, "active_count", lambda: 1)
    assert_right(fgrad.hessian(f, chunk_size=2))
    assert_right(fgrad.jacfwd(fgrad.grad(f)))
    assert_right(fgrad.jacfwd(fgrad.jacfwd(f, chunk_size=2), chunk_size=2))
    assert_right(lambda x: fgrad.vmap(fgrad.linearize(fgrad.grad(f), x)[1])(torch.eye(3)))
    monkeypatch.setattr("fgrad._batching.driver.vectorized", lambda *_: (Unsupported("of this test"), None))
    with pytest.warns(fgrad.FgradWarning, match="plain loop"):
        assert_right(fgrad.jacfwd(fgrad.grad(f)))


@pytest.mark.parametrize("name", DRAWS)
def test_backward_through_a_checkpoint_sees_the_draws_of_forward(name):
    f = fgrad.checkpoint(lambda x: (x * torch.tensor(DRAWS[name]())).sum())
    x = torch.ones(1, requires_grad=True)
    with pytest.warns(fgrad.FgradWarning, match="checkpoint saves no memory"):
        torch.testing.assert_close(*fgrad.value_and_grad(f)(torch.ones(())))
    with pytest.warns(fgrad.FgradWarning, match="checkpoint saves no memory"):
        value = f(x)
    torch.testing.assert_close(torch.autograd.grad(value, x)[0][0], value)


@pytest.mark.parametrize("seed", [0, [1, 2], np.int64(3)])
def test_a_seeded_generator_that_is_made_inside_is_no_draw(compiled, seed):
    def f(x):
        return x + np.random.RandomState(seed).rand() + np.random.RandomState(seed=7).rand()

    x = torch.zeros(4)
    torch.testing.assert_close(fgrad.vmap(f)(x), f(x))
    torch.testing.assert_close(fgrad.jit(f)(x), f(x))
    assert len(compiled) == 1


@pytest.fixture
def prefetcher():
    """Another thread, which draws whenever torch lets it run."""
    stop, interval = threading.Event(), sys.getswitchinterval()

    def draw():
        while not stop.wait(1e-4):
            random.random(), np.random.rand(), GLOBAL.random()

    thread = threading.Thread(target=draw)
    sys.setswitchinterval(10)
    thread.start()
    yield
    stop.set()
    thread.join()
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("prefetcher")
def test_the_draws_of_another_thread_do_not_count(compiled):
    def f(x, unused=GLOBAL):
        return (x @ x).tanh().sum()

    x = torch.randn(4, 200, 200)
    jitted = fgrad.jit(fgrad.grad(f))
    for _ in range(3):
        torch.testing.assert_close(jitted(x), fgrad.grad(fgrad.checkpoint(f))(x))
    assert len(compiled) == 1
    torch.testing.assert_close(fgrad.vmap(f)(x), torch.stack(list(map(f, x))))


@pytest.mark.usefixtures("prefetcher", "compiled")
@pytest.mark.filterwarnings("ignore:.*it (draws from|changes|uses the iterator)")
@pytest.mark.parametrize("name", [*DRAWS, "a helper thread"])
def test_own_draws_count_beside_those_of_another_thread(name):
    def by_helper():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(np.random.rand).result()

    draw, x = DRAWS.get(name, by_helper), torch.ones(4, dtype=torch.float64)
    assert len(fgrad.vmap(lambda x: x * draw())(x).unique()) == 4
    jitted = fgrad.jit(lambda x: x * draw())
    assert len({jitted(x[0]).item() for _ in range(4)}) == 4


def stream():
    rng = np.random.default_rng(0)
    while True:
        yield rng.random()


class Lazy:
    @functools.cached_property
    def rng(self):
        return random.Random(0)

    def draw(self):
        if not hasattr(self, "own"):
            self.own = np.random.RandomState(0)
        return self.own.rand()


HIDDEN = {
    "cached": lambda: held(functools.cache(lambda: np.random.default_rng(0)), lambda get: get().random()),
    "in a bounded cache": lambda: held(
        functools.lru_cache(lambda n: random.Random(n)), lambda get: get(1).random()
    ),
    "a cached property": lambda: held(Lazy(), lambda o: o.rng.random()),
    "an attribute": lambda: Lazy().draw,
    "a cached maker": lambda: held(functools.cache(np.random.default_rng), lambda get: get(0).random()),
    "spawned": lambda: held(np.random.default_rng(0), lambda root: root.spawn(1)[0].random()),
    "spawned seeds": lambda: held(
        np.random.SeedSequence(0), lambda s: np.random.default_rng(*s.spawn(1)).random()
    ),
    "in a Python generator": lambda: held(stream(), next),
    "in nested iterators": lambda: held(map(float, (value for value in stream())), next),
}


@pytest.mark.usefixtures("compiled")
@pytest.mark.filterwarnings("ignore::fgrad.FgradWarning")
@pytest.mark.parametrize("name", HIDDEN)
def test_generators_that_are_made_on_first_use_or_held_out_of_sight(name):
    x, draw, ours, theirs = torch.ones(6, dtype=torch.float64), *(HIDDEN[name]() for _ in range(3))
    for _ in range(2):
        assert len(fgrad.vmap(lambda x: x * draw())(x).unique()) == 6
    jitted = fgrad.jit(lambda x: x * ours())
    assert [jitted(x[0]).item() for _ in range(4)] == [theirs() for _ in range(4)]
