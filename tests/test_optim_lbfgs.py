"""L-BFGS and its line search, against Optax in float64."""

import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import fgrad
from fgrad import optim, tree
from tests.test_optim import layout
from tests.test_optim_composed import _jax_in_float64, assert_same, to_jax  # noqa: F401
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")


def rosenbrock(params, xp=torch, depth=100.0):
    x = xp.concatenate([params["a"], params["b"].flatten()])
    return (depth * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def barrier(params, xp=torch, depth=9.0):
    """NaN outside a small box, which long steps leave."""
    return sum((depth * x - xp.log(1.6 - x) - xp.log(1.3 + x)).sum() for x in params.values())


def wavy(params, xp=torch, depth=3.0):
    return sum((xp.sin(depth * x) + 0.02 * x**2).sum() for x in params.values())


def start():
    return {"a": torch.tensor([-1.2, 1.0]), "b": torch.tensor([[0.3, -0.5], [0.8, 0.1]])}


def stepping(optimizer, loss, library=optim):
    def step(params, state, **more):
        value, grad = library.value_and_grad_from_state(loss)(params, state=state, **more)
        updates, state = optimizer.update(grad, state, params, value=value, grad=grad, value_fn=loss, **more)
        return library.apply_updates(params, updates), state

    return step


def train(optimizer, loss, params, steps, wrap=lambda step: step, **more):
    state, step = optimizer.init(params), wrap(stepping(optimizer, loss))
    for _ in range(steps):
        params, state = step(params, state, **more)
    return params, state


def zooming(o, rate, *args, **options):
    return o.chain(o.sgd(rate), o.scale_by_zoom_linesearch(*args, **options))


CASES = {
    "default": (lambda o: o.lbfgs(), rosenbrock, 30),
    "options": (lambda o: o.lbfgs(0.5, 3, False), rosenbrock, 20),
    "outside the domain": (lambda o: o.lbfgs(20.0), barrier, 8),
    "strict": (lambda o: zooming(o, 1.0, 15, curv_rtol=0.01, approx_dec_rtol=None), wavy, 8),
    "growing": (lambda o: zooming(o, 1e-6, 12, 300.0, 1e-9, 3.0, curv_rtol=0.1), rosenbrock, 12),
    "too few trials": (lambda o: zooming(o, 1e-2, 3, curv_rtol=1e-3), rosenbrock, 12),
    "too narrow": (lambda o: zooming(o, 1.0, 20, curv_rtol=1e-9, stepsize_precision=0.1), wavy, 6),
    "stuck": (lambda o: zooming(o, 1e3, 2, initial_guess_strategy="one"), barrier, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize(("make", "loss", "steps"), CASES.values(), ids=CASES)
def test_every_step_matches_optax(make, loss, steps):
    ours, theirs = (start(), make(optim).init(start())), (to_jax(start()), make(optax).init(to_jax(start())))
    their_step = jax.jit(stepping(make(optax), lambda params: loss(params, jnp), optax))
    for _ in range(steps):
        ours, theirs = stepping(make(optim), loss)(*ours), their_step(*theirs)
        (params, (*_, search)), (expected, (*_, their_search)) = ours, theirs
        assert_same((params, search.value), (expected, their_search.value), 1e-8)
        assert_same(search.learning_rate, their_search.learning_rate, 1e-6)
        assert int(search.info.num_linesearch_steps) == their_search.info.num_linesearch_steps


@pytest.mark.slow
def test_without_a_line_search_and_with_complex_parameters():
    z, scales = torch.randn(4, dtype=torch.complex128), torch.arange(1.0, 5)
    found = []
    for o, w, by in (optim, z, scales), (optax, *to_jax((z, scales))):
        optimizer = o.lbfgs(0.5, 3, linesearch=None)
        state = optimizer.init(w)
        for _ in range(10):
            updates, state = optimizer.update(by * w - 1j, state, w)
            w = o.apply_updates(w, updates)
        found.append(w)
    assert_same(*found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_stays_at_the_minimum_and_survives_a_file(dtype, tmp_path):
    params = {"w": torch.ones(3, dtype=dtype), "gain": 2.0, "name": "fc"}

    def loss(params):
        return (params["w"] * torch.arange(1, 4)).square().sum() + params["gain"] ** 2

    for given in params, params | {"gain": torch.zeros((), dtype=dtype)}:
        end, state = train(optim.lbfgs(), loss, given, 90 if dtype == torch.float32 else 20)
        assert loss(end) < 1e-20
        assert layout(state) == layout(optim.lbfgs().init(given))
    fgrad.save(tmp_path / "state", state)
    assert tree.allclose(fgrad.load(tmp_path / "state"), state, rtol=0, atol=0)


def test_one_graph_serves_every_step(compiled):
    found = train(optim.lbfgs(memory_size=3), rosenbrock, start(), 8, fgrad.jit)
    count = len(compiled)
    assert tree.allclose(found, train(optim.lbfgs(memory_size=3), rosenbrock, start(), 8))
    compiled.clear()
    train(optim.lbfgs(memory_size=3), lambda params: 2 * rosenbrock(params), start(), 1, fgrad.jit)
    assert len(compiled) == count > 0


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "rate"), [(rosenbrock, 3.0), (barrier, 20.0)])
def test_mapping_and_differentiating(loss, rate):
    def outcome(depth):
        return tree.norm(train(optim.lbfgs(rate, 2), loss, start(), 3, depth=depth)[0])

    depths = torch.tensor([2.0, 9.0])
    for value, slope, depth in zip(*fgrad.vmap(fgrad.value_and_grad(outcome))(depths), depths, strict=True):
        assert_close(value, outcome(depth))
        assert_close(slope, (outcome(depth + 1e-6) - outcome(depth - 1e-6)) / 2e-6, 1e-5)
        assert_close(fgrad.grad(outcome)(depth), slope)


def test_the_last_evaluation_is_used_again_only_at_the_same_parameters():
    params, state = train(optim.lbfgs(), rosenbrock, start(), 2)
    calls = []
    evaluate = optim.value_and_grad_from_state(lambda params: calls.append(1) or rosenbrock(params))
    for given, count in (params, 0), (tree.scale(params, 0.5), 1):
        assert tree.allclose(evaluate(given, state=state), fgrad.value_and_grad(rosenbrock)(given))
        assert len(calls) == count


def test_a_part_of_the_parameters():
    whole = start()
    expected = train(optim.lbfgs(), lambda part: rosenbrock(whole | part), {"a": whole["a"]}, 4)[0]
    frozen = optim.apply_if_finite(optim.partition({"a": optim.lbfgs(), ...: optim.set_to_zero()}), 1)
    assert_close(train(frozen, rosenbrock, whole, 4)[0], whole | expected)
    optimizer, params = optim.lbfgs(), whole
    state = optimizer.init({"a": whole["a"]})
    for _ in range(4):
        value, grad = fgrad.value_and_grad(rosenbrock, wrt="a")(params)
        updates, state = optimizer.update(grad, state, params, value=value, grad=grad, value_fn=rosenbrock)
        params = optim.apply_updates(params, updates)
    assert_close(params, whole | expected)


W = torch.ones(2)
ERRORS = {
    "needs the loss.*value_fn=loss": lambda: optim.lbfgs().update(W, optim.lbfgs().init(W), W),
    "needs the parameters": lambda: optim.lbfgs().update(W, optim.lbfgs().init(W)),
    "memory_size must be a positive": lambda: optim.lbfgs(memory_size=0),
    r"memory has shape \(3, 2\)": lambda: optim.lbfgs().update(W, optim.lbfgs(None, 3).init(W), W),
    'static_args="memory_size"': lambda: optim.inject_hyperparams(optim.lbfgs)().init(W),
    '"keep" or "one"': lambda: optim.scale_by_zoom_linesearch(5, initial_guess_strategy="last"),
    "one line search": lambda: optim.value_and_grad_from_state(torch.sum)(W, state=optim.sgd(1).init(W)),
}


@pytest.mark.parametrize(("message", "call"), ERRORS.items(), ids=ERRORS)
def test_errors_say_what_is_wrong(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
