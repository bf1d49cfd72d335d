"""Optimizers that wrap others, against Optax in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import fgrad
from fgrad import optim, tree
from tests.test_optim import layout
from tests.truth import assert_close

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error:.*performance drop")]


@pytest.fixture(autouse=True)
def _jax_in_float64():
    with jax.enable_x64(True):
        yield


def some_params():
    return {
        "body": [torch.randn(3, 2), torch.randn(2)],
        "head": {"w": torch.randn(2, 2), "b": torch.randn(())},
    }


def to_jax(value):
    return jax.tree.map(lambda tensor: jnp.asarray(tensor.numpy()), value)


def assert_same(ours, theirs, tolerance=1e-10):
    for a, b in zip(tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=tolerance, atol=tolerance)


def matrices(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


def too_large(grads, step, params):
    return grads["head"]["b"] > 0.5, {"step": step}


def accumulating(o, *args, **options):
    """Optax would add up in float32."""
    return o.MultiSteps(*args, **options, **({"accumulator_dtype": jnp.float64} if o is optax else {}))


LABELS = {"body": "slow", "head": {"w": "fast", "b": "frozen"}}
# From the library and a number near 0.1. Optax's schedules would round to float32, so they are left out.
RECIPES = {
    "mask tree": lambda o, h: o.masked(o.adam(h), {"body": True, "head": {"w": False, "b": True}}),
    "mask function": lambda o, h: o.chain(o.masked(o.add_decayed_weights(h), matrices), o.sgd(h, 0.9)),
    "decay mask": lambda o, h: o.adamw(h, weight_decay=0.3, mask=matrices),
    "masked clip": lambda o, h: o.chain(o.masked(o.clip_by_global_norm(h), matrices), o.sgd(h)),
    "labels": lambda o, h: o.partition(
        {"slow": o.sgd(h, 0.5), "fast": o.adamw(h), "frozen": o.set_to_zero(), "idle": o.adam(h)}, LABELS
    ),
    "label function": lambda o, h: o.partition({True: o.adam(h), False: o.sgd(h)}, matrices),
    "accumulate": lambda o, h: accumulating(o, o.adamw(h, weight_decay=0.1), 3),
    "sum, growing": lambda o, h: accumulating(o, o.sgd(h, 0.5), lambda step: 1 + step % 3, False),
    "skip": lambda o, h: accumulating(o, o.adam(h), 2, should_skip_update_fn=too_large),
    "ema": lambda o, h: o.chain(o.sgd(h), o.ema(1 - h)),
    "biased ema": lambda o, h: o.chain(o.ema(1 - h, debias=False), o.sgd(h)),
    "inject": lambda o, h: o.inject_hyperparams(o.adamw)(
        h, b1=lambda t: 0.5 + (t % 4) * 0.125, weight_decay=h
    ),
    "inject sgd": lambda o, h: o.inject_hyperparams(o.sgd)(learning_rate=h, momentum=0.5, nesterov=True),
    "finite": lambda o, h: o.apply_if_finite(o.adam(h), 2),
    "nested": lambda o, h: o.apply_if_finite(
        accumulating(o, o.partition({True: o.inject_hyperparams(o.adam)(h), False: o.sgd(h)}, matrices), 2), 1
    ),
}
recipes = pytest.mark.parametrize("make", RECIPES.values(), ids=RECIPES)


def stepping(optimizer, library=optim, leaves=tree):
    def step(params, state, shift):
        grads = leaves.map(lambda p: 0.5 * p + shift, params)
        updates, state = optimizer.update(grads, state, params)
        return library.apply_updates(params, updates), state

    return step


def train(optimizer, params, shifts, wrap=lambda step: step):
    state, step = optimizer.init(params), wrap(stepping(optimizer))
    for shift in shifts:
        params, state = step(params, state, shift)
    return params, state


def train_optax(optimizer, params, shifts):
    params = to_jax(params)
    state, step = optimizer.init(params), jax.jit(stepping(optimizer, optax, jax.tree))
    for shift in shifts.numpy():
        params, state = step(params, state, shift)
    return params, state


@recipes
def test_sixty_steps_match_optax(make):
    params, shifts = some_params(), torch.randn(60)
    assert_same(train(make(optim, 0.1), params, shifts)[0], train_optax(make(optax, 0.1), params, shifts)[0])


@pytest.mark.slow
@recipes
def test_one_graph_serves_every_step(make, compiled):
    params, shifts = some_params(), torch.randn(7)
    optimizer = make(optim, 0.1)
    assert tree.allclose(train(optimizer, params, shifts, fgrad.jit), train(optimizer, params, shifts))
    assert len(compiled) == 1


@recipes
def test_mapping_and_differentiating(make):
    params, shifts, values = some_params(), torch.randn(2, 4), torch.tensor([0.1, 0.2])

    def outcome(h, shifts):
        return tree.norm(train(make(optim, h), params, shifts * (1 + h))[0])

    found = fgrad.vmap(fgrad.value_and_grad(outcome))(values, shifts)
    for value, slope, h, own in zip(*found, values, shifts, strict=True):
        assert_close(value, outcome(h, own))
        assert_close(slope, (outcome(h + 1e-6, own) - outcome(h - 1e-6, own)) / 2e-6, 1e-6)


@recipes
def test_a_state_is_left_alone_keeps_its_layout_and_survives_a_file(make, tmp_path):
    optimizer, params = make(optim, 0.1), tree.to(some_params(), dtype=torch.bfloat16)
    params, state = train(optimizer, params, [0.5, 1.0, -1.0])
    assert layout(state) == layout(optimizer.init(params))
    fgrad.save(tmp_path / "state", state)
    stepping(optimizer)(params, state, 1.0)
    loaded = fgrad.load(tmp_path / "state")
    assert layout(loaded) == layout(state)
    assert tree.allclose(loaded, state, rtol=0, atol=0)


def test_filters_choose_what_labels_do():
    params, shifts = some_params(), torch.randn(5)
    by_filters = optim.partition(
        {"**.b": optim.set_to_zero(), tree.select("head"): optim.adamw(0.1), ...: optim.sgd(0.1, 0.5)}
    )
    for ours, name in [
        (by_filters, "labels"),
        (optim.masked(optim.adam(0.1), ~tree.select("head.w")), "mask tree"),
        (optim.partition({lambda _, p: p.ndim > 1: optim.adam(0.1), ...: optim.sgd(0.1)}), "label function"),
    ]:
        assert tree.allclose(
            train(ours, params, shifts)[0], train(RECIPES[name](optim, 0.1), params, shifts)[0]
        )


def test_bad_gradients_are_skipped_and_counted_as_in_optax():
    params, nan = some_params(), torch.nan
    shifts = torch.tensor([1.0, nan, 0.5, torch.inf, nan, -1.0, nan, nan, nan])
    for count in 5, 8, 9:
        ours, theirs = (
            run(RECIPES["finite"](o, 0.1), params, shifts[:count])
            for run, o in [(train, optim), (train_optax, optax)]
        )
        assert_same((ours[0], ours[1][:3]), (theirs[0], theirs[1][:3]))
        assert ours[0]["head"]["b"].isnan() == (count == 9)


def unit_length():
    def update(grads, state, params=None):
        return tree.scale(grads, -1 / tree.vdot(grads, grads).sqrt()), state

    return optim.GradientTransformation(lambda params: (), update)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: optim.apply_if_finite(inner, 5),
        lambda inner: optim.MultiSteps(inner, 1, True, lambda g, *_: (~tree.norm(g).isfinite(), ())),
    ],
)
def test_a_skipped_step_gives_no_nan_to_a_derivative(wrap):
    def outcome(point, shifts):
        optimizer = wrap(optim.chain(optim.adam(point[0]), unit_length()))
        return tree.norm(train(optimizer, point[1:], shifts)[0])

    point, shifts = torch.tensor([0.1, 1.0, -2.0]), torch.tensor([torch.nan, 1.0, torch.inf, 0.3])
    assert_close(fgrad.grad(outcome)(point, shifts), fgrad.grad(outcome)(point, shifts[1::2]))


def test_accumulating_is_one_step_on_the_whole_batch():
    optimizer, w, grads = optim.MultiSteps(optim.adam(0.1), 4), torch.randn(3), torch.randn(4, 3)
    state, flags = optimizer.init(w), []
    for g in grads:
        updates, state = optimizer.update(g, state)
        flags.append(bool(optimizer.has_updated(state)))
    assert flags == [False, False, False, True]
    assert_close(updates, optimizer.inner_opt.update(grads.mean(0), optimizer.inner_opt.init(w))[0])


def test_a_hyperparameter_is_set_between_steps_without_compiling_again(compiled):
    optimizer, w = optim.inject_hyperparams(optim.adamw)(0.1, mask=lambda _, p: p.ndim > 0), torch.ones(2)
    state, update = optimizer.init(w), fgrad.jit(optimizer.update)
    for rate in 0.5, 0.25:
        state.hyperparams["learning_rate"] = torch.tensor(rate)
        updates, state = update(w, state, w)
        assert_close(updates, -rate * 1.0001 * w, 1e-7)
    assert len(compiled) == 1
    state.hyperparams["learning_rate"] = 2
    assert layout(optimizer.update(w, state, w)[1]) == layout(optimizer.init(w))


def test_joined_schedules_match_optax():
    def joined(o, h=0.3):
        parts = [o.linear_schedule(0.0, h, 5), lambda t: h / (t + 1.0) ** 0.5, o.constant_schedule(0.01)]
        return o.join_schedules(parts, [5, 12])

    assert_same(joined(optim)(torch.arange(20)), joined(optax)(jnp.arange(20.0)), 1e-14)
    assert joined(optim)(8) == 0.15
    assert_close(fgrad.grad(lambda h: joined(optim, h)(2))(0.3), torch.tensor(0.4))


@pytest.mark.parametrize("wrt", ["head.w", "body.1", ["body.0", "head"]])
@pytest.mark.parametrize("name", ["decay mask", "labels", "nested"])
def test_a_subset_trains_within_the_whole(wrt, name):
    def loss(params):
        return tree.norm(params) ** 3

    optimizer, start = RECIPES[name](optim, 0.1), some_params()
    params, (part, rest) = start, fgrad.partition(start, wrt)
    state = expected_state = optimizer.init(part)
    for _ in range(4):
        grads = fgrad.grad(loss, wrt=wrt)(params)
        updates, state = optimizer.update(grads, state, params)
        params = optim.apply_updates(params, updates)
        updates, expected_state = optimizer.update(grads, expected_state, part)
        part = tree.add(part, updates)
    assert not tree.allclose(params, start)
    assert tree.allclose(params, fgrad.merge(part, rest), rtol=0, atol=0)
    assert (list(params), list(params["head"])) == (["body", "head"], ["w", "b"])


def test_keywords_reach_the_parts_that_take_them():
    def by_value(grads, state, params=None, *, value):
        return tree.scale(grads, value), state

    inner = optim.chain(
        unit_length(), optim.GradientTransformation(lambda params: (), by_value), optim.sgd(1)
    )
    optimizer = optim.inject_hyperparams(lambda k: optim.MultiSteps(inner, k))(1)
    optimizer = optim.partition({"w": optim.masked(optim.apply_if_finite(optimizer, 1), True)})
    w = {"w": torch.tensor([3.0, 4.0])}
    assert_close(optimizer.update(w, optimizer.init(w), value=10.0, other=0)[0], {"w": 2 * w["w"]})


def test_keywords_like_the_gradients_can_be_masked():
    add = optim.GradientTransformation(lambda p: (), lambda g, s, p, more: (tree.add(g, more), s))
    optimizer, g = optim.masked(add, "0", mask_compatible_extra_args=True), [torch.ones(()), torch.ones(())]
    assert optimizer.update(g, optimizer.init(g), more=g)[0] == [2, 1]


W = {"weight": torch.ones(2), "bias": torch.ones(())}
SGD = optim.sgd(0.1)
COUNTING = optim.GradientTransformation(lambda params: 0, lambda g, count, params: (g, count + 1))


def update(optimizer, grads=W, change=lambda state: state):
    return optimizer.update(grads, change(optimizer.init(W)), W)


ERRORS = {
    'updates has "wieght", but params has no such path. Did you mean "weight"': lambda: optim.apply_updates(
        W, {"wieght": torch.ones(2)}
    ),
    "flat and the other nested": lambda: optim.apply_updates({"a": W}, {"a.bias": torch.ones(())}),
    "params does not match updates: expected None": lambda: optim.apply_updates(W, None),
    "call init on that part": lambda: update(optim.adam(0.1), {"bias": torch.ones(())}),
    'Did you mean "weight"': lambda: update(optim.masked(SGD, "wieght")),
    "inner is a function": lambda: optim.masked(optim.sgd, "weight"),
    r"predicate takes \(name, leaf\)": lambda: update(optim.masked(SGD, lambda name: "bias" in name)),
    'params has "bias", but mask has no': lambda: update(optim.masked(SGD, {"weight": True})),
    "mask has a tensor": lambda: update(optim.masked(SGD, lambda p: tree.map(torch.signbit, p))),
    'no filter selects "bias"': lambda: update(optim.partition({"weight": SGD})),
    "narrower one first": lambda: update(optim.partition({"*": SGD, "bias": SGD})),
    "must be the last key": lambda: optim.partition({...: SGD, "bias": SGD}),
    "label at \"bias\" is 'b'": lambda: update(optim.partition({"a": SGD}, {"weight": "a", "bias": "b"})),
    "transforms is a list": lambda: optim.partition([SGD]),
    "every_k_schedule must be a positive integer": lambda: optim.MultiSteps(SGD, 0),
    "must return a boolean tensor": lambda: update(optim.MultiSteps(SGD, 2, True, lambda *_: (False, ()))),
    "Keep all that changes as tensors": lambda: update(optim.MultiSteps(COUNTING, 2)),
    "the state is a stack": lambda: update(optim.ema(0.5), change=lambda state: tree.stack([state] * 2)),
    "decay must be at least 0 and below 1": lambda: optim.ema(1.0),
    "accumulator_dtype must be a floating": lambda: update(optim.ema(0.5, True, torch.int64)),
    "takes the function that makes an optimizer": lambda: optim.inject_hyperparams(SGD),
    'static_args names "lr"': lambda: optim.inject_hyperparams(optim.sgd, "lr"),
    "learning_rate must be at least 0": lambda: update(optim.inject_hyperparams(optim.sgd)(-1.0)),
    "not their names": lambda: update(
        optim.inject_hyperparams(optim.sgd)(0.1), change=lambda s: s._replace(hyperparams={"lr": 1.0})
    ),
    "not 2 for 2 schedules": lambda: optim.join_schedules([abs, abs], [1, 2]),
    "they must rise": lambda: optim.join_schedules([abs, abs, abs], [5, 2]),
    "use constant_schedule": lambda: optim.join_schedules([abs, 0.1], [5]),
}


@pytest.mark.parametrize(("message", "call"), ERRORS.items(), ids=ERRORS)
def test_errors_say_what_is_wrong(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
