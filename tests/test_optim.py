import collections
import dataclasses
import io
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

import fgrad
from fgrad import optim, tree
from tests.truth import assert_close

# torch warns when it batches an operation by looping.
pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error:.*performance drop")]


def with_l2(optimizer):
    return optim.chain(optim.add_decayed_weights(0.1), optimizer)


# Name: (ours from a learning rate, torch's class, its options).
OPTIMIZERS = {
    "sgd": (optim.sgd, SGD, {}),
    "momentum": (lambda lr: optim.sgd(lr, 0.9), SGD, {"momentum": 0.9}),
    "zero momentum": (lambda lr: optim.sgd(lr, 0.0), SGD, {}),
    "nesterov": (lambda lr: optim.sgd(lr, 0.9, True), SGD, {"momentum": 0.9, "nesterov": True}),
    "sgd l2": (lambda lr: with_l2(optim.sgd(lr, 0.5)), SGD, {"momentum": 0.5, "weight_decay": 0.1}),
    "ascent": (lambda lr: optim.chain(optim.scale(-1), optim.adam(lr)), Adam, {"maximize": True}),
    "adam": (optim.adam, Adam, {}),
    "adam options": (lambda lr: optim.adam(lr, 0.0, 0.9, 1e-3), Adam, {"betas": (0.0, 0.9), "eps": 1e-3}),
    "adam l2": (lambda lr: with_l2(optim.adam(lr)), Adam, {"weight_decay": 0.1}),
    "adamw": (optim.adamw, AdamW, {"weight_decay": 1e-4}),
    "adamw options": (
        lambda lr: optim.adamw(lr, 0.8, 0.95, 1e-4, weight_decay=0.3),
        AdamW,
        {"betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.3},
    ),
    "rmsprop": (optim.rmsprop, RMSprop, {"alpha": 0.9}),
    "rmsprop options": (lambda lr: optim.rmsprop(lr, 0.99, 1e-3), RMSprop, {"eps": 1e-3}),
    "centered": (lambda lr: optim.rmsprop(lr, 0.99, centered=True), RMSprop, {"centered": True}),
    "rmsprop momentum": (lambda lr: optim.rmsprop(lr, 0.99, momentum=0.5), RMSprop, {"momentum": 0.5}),
    "centered momentum": (
        lambda lr: optim.rmsprop(lr, 0.99, centered=True, momentum=0.5),
        RMSprop,
        {"centered": True, "momentum": 0.5},
    ),
}

# Every hyperparameter is a function of one number near 0.1, which may be a tensor.
TUNED = {
    "sgd": optim.sgd,
    "nesterov": lambda h: optim.sgd(h, 1 - h, nesterov=True),
    "adam": optim.adam,
    "adam options": lambda h: optim.adam(h, 1 - h, 1 - h / 8, h / 64, h / 128),
    "adamw": lambda h: optim.adamw(h, weight_decay=h, mask="w"),
    "rmsprop": optim.rmsprop,
    "centered": lambda h: optim.rmsprop(h, 1 - h, h / 64, centered=True, momentum=h),
    "blocks": lambda h: optim.chain(
        optim.clip_by_global_norm(h * 8), optim.add_decayed_weights(h), optim.scale(-h)
    ),
    "constant": lambda h: optim.sgd(optim.constant_schedule(h)),
    "linear": lambda h: optim.sgd(optim.linear_schedule(h, h / 2, 2)),
    "exponential": lambda h: optim.sgd(optim.exponential_decay(h, 2, h, end_value=h / 8)),
    "cosine": lambda h: optim.sgd(optim.cosine_decay_schedule(h, 2, h, 1 - h)),
    "warmup": lambda h: optim.adamw(optim.warmup_cosine_decay_schedule(h / 2, h, 1, 3, h / 4)),
    "no warmup": lambda h: optim.sgd(optim.warmup_cosine_decay_schedule(h / 2, h, 0, 3)),
    "piecewise": lambda h: optim.sgd(optim.piecewise_constant_schedule(h, {1: h})),
}
tuned = pytest.mark.parametrize("make", TUNED.values(), ids=TUNED)


def some_params():
    return {"w": torch.randn(3, 2), "scalar": torch.randn(()), "z": torch.randn(2, dtype=torch.complex128)}


def gradient(params, step):
    """Depends on the parameters, so that errors add up, and on the step, so that it never settles."""
    return {name: 0.5 * p + 0.1 * p.conj() + math.sin(step) for name, p in params.items()}


def train(optimizer, params, steps, gradient=gradient):
    state = optimizer.init(params)
    for step in range(steps):
        updates, state = optimizer.update(gradient(params, step), state, params)
        params = optim.apply_updates(params, updates)
    return params, state


def train_torch(make, params, steps, scheduler=None):
    params = tree.map(torch.clone, params)
    optimizer = make(params)
    scheduler = scheduler and scheduler(optimizer)
    for step in range(steps):
        for name, g in gradient(params, step).items():
            params[name].grad = g
        optimizer.step()
        if scheduler:
            scheduler.step()
    return params


def first_update(optimizer, grads):
    return optimizer.update(grads, optimizer.init(grads), grads)[0]


def layout(value):
    return tree.structure(value), [(leaf.shape, leaf.dtype, leaf.device) for leaf in tree.leaves(value)]


# Against torch.optim


@pytest.mark.parametrize(("ours", "theirs", "options"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_hundred_steps_match_torch(ours, theirs, options):
    params = some_params()
    expected = train_torch(lambda p: theirs(p.values(), lr=0.02, **options), params, 100)
    torch.testing.assert_close(train(ours(0.02), params, 100)[0], expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["nesterov", "adamw options", "centered momentum"])
def test_a_scheduled_rate_matches_torch(name):
    ours, theirs, options = OPTIMIZERS[name]
    params = some_params()
    expected = train_torch(
        lambda p: theirs(p.values(), lr=0.05, **options),
        params,
        100,
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 100),
    )
    actual, _ = train(ours(optim.cosine_decay_schedule(0.05, 100)), params, 100)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("mask", ["w", lambda name, p: p.ndim > 1, ~tree.select("z", "scalar")])
def test_a_mask_matches_parameter_groups(mask):
    def groups(p):
        return AdamW([{"params": [p["w"]]}, {"params": [p["z"], p["scalar"]], "weight_decay": 0}], lr=0.02)

    params = some_params()
    actual, _ = train(optim.adamw(0.02, weight_decay=0.01, mask=mask), params, 100)
    torch.testing.assert_close(actual, train_torch(groups, params, 100), rtol=0, atol=1e-10)


def test_eps_root_is_inside_the_root():
    g = torch.randn(4)
    assert_close(
        first_update(optim.adam(0.1, eps=0.2, eps_root=0.3), g), -0.1 * g / ((g**2 + 0.3).sqrt() + 0.2)
    )


@pytest.mark.parametrize("max_norm", [0.0, 0.5, 100.0, math.inf])
def test_clipping_matches_torch(max_norm):
    grads, holders = some_params(), some_params()
    for name, holder in holders.items():
        holder.grad = grads[name].clone()
    norm = torch.nn.utils.clip_grad_norm_(holders.values(), max_norm)
    clipped = first_update(optim.clip_by_global_norm(max_norm), grads)
    assert_close(clipped, {name: holder.grad for name, holder in holders.items()}, 1e-6)
    assert_close(tree.norm(clipped), norm.clamp_max(max_norm), 1e-14)


def test_clipping_does_not_overflow_in_float16():
    clipped = first_update(optim.clip_by_global_norm(1e-3), torch.full((4,), 6e4, dtype=torch.float16))
    torch.testing.assert_close(clipped, torch.full((4,), 5e-4, dtype=torch.float16), rtol=1e-3, atol=0)


def half_cosine(x):
    return (1 + math.cos(math.pi * min(x, 1))) / 2


SCHEDULES = [
    (optim.constant_schedule(0.3), lambda t: 0.3),
    (optim.linear_schedule(0.3, 0.1, 10, 5), lambda t: 0.3 - 0.02 * min(max(t - 5, 0), 10)),
    (optim.exponential_decay(0.3, 4, 0.7, 3), lambda t: 0.3 * 0.7 ** (max(t - 3, 0) / 4)),
    (optim.exponential_decay(0.3, 4, 0.7, 0, True, 0.1), lambda t: max(0.3 * 0.7 ** (t // 4), 0.1)),
    (optim.exponential_decay(0.3, 1, 1.1, end_value=0.9), lambda t: min(0.3 * 1.1**t, 0.9)),
    (optim.cosine_decay_schedule(0.3, 20, 0.1, 2), lambda t: 0.03 + 0.27 * half_cosine(t / 20) ** 2),
    (
        optim.warmup_cosine_decay_schedule(0.1, 0.3, 5, 25, 0.02, 0.5),
        lambda t: 0.1 + 0.04 * t if t < 5 else 0.02 + 0.28 * half_cosine((t - 5) / 20) ** 0.5,
    ),
    (optim.warmup_cosine_decay_schedule(0.0, 0.3, 0, 20), lambda t: 0.3 * half_cosine(t / 20)),
    (optim.piecewise_constant_schedule(0.3), lambda t: 0.3),
    (
        optim.piecewise_constant_schedule(0.3, {20: 0.1, 10: 0.5}),
        lambda t: 0.3 if t < 10 else 0.15 if t < 20 else 0.015,
    ),
]


@pytest.mark.parametrize(("schedule", "formula"), SCHEDULES)
def test_schedules_match_their_formulas_whatever_the_default_dtype(schedule, formula):
    expected = torch.tensor([formula(t) for t in range(30)])
    torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(schedule(torch.arange(30)), expected, rtol=1e-13, atol=1e-16)
    torch.testing.assert_close(schedule(7), expected[7], rtol=1e-13, atol=0)


# Precision


def test_a_schedule_counts_past_what_float32_can():
    assert optim.linear_schedule(0.0, 1.0, 2, 2**40)(torch.tensor(2**40 + 1)) == 0.5


@pytest.mark.parametrize("b2", [0.999999, torch.tensor(0.999999, dtype=torch.float32)])
def test_bias_correction_is_exact_in_float32(b2):
    torch.set_default_dtype(torch.float32)
    optimizer, g = optim.adam(1.0, b2=b2, eps=0.0), torch.tensor([3.0, -0.5])
    state = optimizer.init(g)
    for _ in range(5):
        updates, state = optimizer.update(g, state)
        torch.testing.assert_close(updates, -g.sign(), rtol=4e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_small_moments(dtype):
    g = torch.tensor([1e-4, 0.0, -300.0], dtype=dtype)
    torch.testing.assert_close(first_update(optim.adam(0.5), g), -0.5 * g.sign())


@tuned
def test_layouts_never_drift(make):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    params = {"w": [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in [(), (2,)]]}

    def step(h):
        optimizer = make(h)
        state = optimizer.init(params)
        updates, new_state = optimizer.update(params, state, params)
        return (params, params, state), (updates, optim.apply_updates(params, updates), new_state)

    for before, after in [step(0.1), step(torch.tensor(0.1)), fgrad.vmap(step)(torch.tensor([0.1, 0.2]))]:
        assert layout(after) == layout(before)


def test_wider_gradients_widen_neither_state_nor_parameters():
    optimizer, params = optim.adamw(0.1), {"w": torch.ones(2, dtype=torch.float32)}
    after = train(optimizer, params, 2, lambda params, step: {"w": torch.ones(2)})
    assert layout(after) == layout((params, optimizer.init(params)))


# Under transforms


@tuned
def test_nothing_is_written_to(make):
    optimizer = make(0.1)
    params, state = train(optimizer, some_params(), 1)
    given = (gradient(params, 1), state, params)
    before = tree.map(torch.clone, given)
    optim.apply_updates(params, optimizer.update(*given)[0])
    assert tree.allclose(given, before, rtol=0, atol=0)


@tuned
def test_mapping_over_hyperparameters_equals_one_run_each(make):
    params, values = some_params(), [0.05, 0.1, 0.2]
    together = fgrad.vmap(lambda h: train(make(h), params, 3)[0])(torch.tensor(values))
    assert_close(together, tree.stack([train(make(h), params, 3)[0] for h in values]), 1e-12)


@tuned
def test_one_trace_serves_every_step_and_hyperparameter(make):
    params = {"w": torch.randn(2)}
    leaves, structure = tree.flatten((params, make(0.1).init(params)))

    def step(h, leaves):
        params, state = tree.unflatten(structure, leaves)
        updates, state = make(h).update(gradient(params, 1), state, params)
        return tree.leaves((optim.apply_updates(params, updates), state))

    traced = make_fx(step)(torch.tensor(0.3), leaves)
    for _ in range(3):
        leaves = traced(torch.tensor(0.1), leaves)
    expected = train(make(0.1), params, 3, lambda params, step: gradient(params, 1))
    torch.testing.assert_close(leaves, tree.leaves(expected), rtol=0, atol=1e-12)


@tuned
def test_the_derivative_in_hyperparameters_matches_finite_differences(make):
    params = some_params()

    def outcome(h):
        return tree.norm(train(make(h), params, 4)[0])

    expected = (outcome(0.1 + 1e-6) - outcome(0.1 - 1e-6)) / 2e-6
    assert_close(fgrad.grad(outcome)(0.1), expected, 1e-6)
    assert_close(torch.func.jvp(outcome, (torch.tensor(0.1),), (torch.tensor(1.0),))[1], expected, 1e-6)


@tuned
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("live", [0.0, 1.0], ids=["all zero", "one zero"])
def test_derivatives_are_finite_at_a_zero_gradient(make, dtype, live):
    def outcome(point):
        def inner(params, step):
            return {"w": params["w"] * torch.tensor([0.0, live], dtype=dtype)}

        return train(make(point[2]), {"w": point[:2]}, 3, inner)[0]["w"].square().sum()

    point = torch.tensor([1.0, 2.0, 0.1], dtype=dtype)
    first = fgrad.grad(outcome)(point)
    second = fgrad.grad(lambda point: fgrad.grad(outcome)(point).sum())(point)
    assert first[0] != 0
    assert torch.cat([first, second]).isfinite().all()


def test_the_slope_of_adam_at_a_zero_gradient_is_the_true_one():
    slope = fgrad.grad(lambda g: first_update(optim.adam(0.1, eps=0.5), g))(torch.tensor(0.0))
    assert_close(slope, torch.tensor(-0.1 / 0.5))


@pytest.mark.parametrize("make", [optim.sgd, optim.adam])
def test_maml_through_five_inner_steps_matches_finite_differences(make):
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    apply, params, _ = fgrad.nn.make_functional(model)
    support, query = torch.randn(2, 3, 8, 2)  # 3 tasks
    support[..., 1] = 0  # A column of the first weight gets a gradient of exactly zero.

    def loss(params, x):
        return (apply(params, x) - x[:, :1].sin()).square().mean()

    def meta_loss(meta):
        def task(support, query):
            adapted, _ = train(
                make(meta["rate"]), meta["params"], 5, lambda p, _: fgrad.grad(loss)(p, support)
            )
            return loss(adapted, query)

        return fgrad.vmap(task)(support, query).mean()

    meta = {"params": params, "rate": torch.tensor(0.05)}
    meta_gradient = fgrad.grad(meta_loss)(meta)
    for _ in range(3):
        step = tree.map(lambda leaf: 1e-6 * torch.randn_like(leaf), meta)
        expected = (meta_loss(tree.add(meta, step)) - meta_loss(tree.sub(meta, step))) / 2
        assert_close(tree.vdot(meta_gradient, step), expected, 1e-6)


@tuned
def test_everything_stays_on_the_device_of_the_parameters(make):
    optimizer, params = make(torch.tensor(0.1)), {"w": torch.ones(2, device="meta")}
    assert {leaf.device.type for leaf in tree.leaves(train(optimizer, params, 2))} == {"meta"}


# Trees


@dataclasses.dataclass
class Layer:
    weight: torch.Tensor
    activation: str
    width: int
    bias: None = None


def test_any_tree_trains_and_other_leaves_pass_through():
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.1, mask=lambda _, p: p.ndim > 0))
    w = torch.randn(2)
    grad = fgrad.grad(lambda params: params[0]["layer"].weight.square().sum())
    params, state = train(optimizer, [{"layer": Layer(w, "relu", 2)}], 3, lambda params, _: grad(params))
    expected, _ = train(optimizer, w, 3, lambda w, _: 2 * w)
    assert tree.allclose(params, [{"layer": Layer(expected, "relu", 2)}], rtol=0, atol=1e-14)
    assert layout(state) == layout(optimizer.init(params))


def test_a_python_float_trains_only_if_its_gradient_is_a_tensor():
    grads = {"learnt": torch.tensor(1.0), "fixed": 0.25}
    params, _ = train(optim.adam(0.5, eps=0.0), {"learnt": 2.0, "fixed": 0.25}, 2, lambda *_: grads)
    assert params == {"learnt": pytest.approx(1.0), "fixed": 0.25}


def test_trees_are_matched_by_key():
    def reordered(params, step):
        return collections.OrderedDict(reversed(gradient(params, step).items()))

    optimizer, params = optim.adamw(0.1, weight_decay=0.5, mask="w"), some_params()
    actual, expected = train(optimizer, params, 3, reordered), train(optimizer, params, 3)
    assert tree.allclose(actual, expected, rtol=0, atol=0)
    assert layout(actual) == layout(expected)
    assert list(actual[0]) == list(actual[1].mu) == list(params)


def test_an_empty_tree_stays_empty():
    assert train(optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.1)), {}, 2)[0] == {}


def test_a_state_survives_a_file():
    optimizer, file = optim.chain(optim.clip_by_global_norm(1.0), optim.adam(0.1)), io.BytesIO()
    params, state = train(optimizer, some_params(), 2)
    torch.save(tree.to_flat(state), file)
    file.seek(0)
    assert tree.allclose(tree.replace(optimizer.init(params), torch.load(file)), state, rtol=0, atol=0)


# Errors

W = {"weight": torch.ones(2)}


def update(optimizer, grads=W, params=W, state_of=None):
    return optimizer.update(grads, (state_of or optimizer).init(W), params)


ERRORS = {
    "learning_rate must be at least 0, but is -0.1": lambda: optim.sgd(-0.1),
    "learning_rate must be at least 0, but is nan": lambda: optim.adam(math.nan),
    "learning_rate must be a real number .* a dict": lambda: optim.adam(W),
    r"learning_rate must be one number.*\(2,\).*vmap": lambda: optim.sgd(torch.ones(2)),
    "learning_rate must be real": lambda: optim.sgd(torch.tensor(1j)),
    "schedule's result must be at least 0": lambda: update(optim.sgd(lambda count: -1.0)),
    "b2 must be at least 0 and below 1": lambda: optim.adam(0.1, b2=1.0),
    "b1 must be a real number .* a tuple": lambda: optim.adam(0.1, (0.9, 0.999)),
    "rmsprop: momentum must be at least 0": lambda: optim.rmsprop(0.1, momentum=-1),
    "adamw: weight_decay must be at least 0": lambda: optim.adamw(0.1, weight_decay=-1),
    "max_norm must be at least 0": lambda: optim.clip_by_global_norm(-1),
    "nesterov=True needs a momentum": lambda: optim.sgd(0.1, nesterov=True),
    "transition_steps must be above 0": lambda: optim.linear_schedule(1, 0, 0),
    "decay_steps includes the warmup": lambda: optim.warmup_cosine_decay_schedule(0, 1, 10, 10),
    "a dict of step to factor": lambda: optim.piecewise_constant_schedule(1, [10]),
    "the scale at 10 must be at least 0": lambda: optim.piecewise_constant_schedule(1, {10: -1}),
    "chain: argument 2 is a function": lambda: optim.chain(optim.scale(1), optim.adam),
    "make_functional": lambda: optim.sgd(0.1).init(torch.nn.Linear(1, 1)),
    "a generator and holds no tensors": lambda: optim.sgd(0.1).init(torch.nn.Linear(1, 1).parameters()),
    'torch.int64 at "seen"': lambda: optim.adam(0.1).init({"seen": torch.tensor(1)}),
    'Did you mean "weight"': lambda: optim.adamw(0.1, mask="wieght").init(W),
    "Cannot use a dict as a filter": lambda: optim.adamw(0.1, mask={"weight": 1.0}),
    r"adamw .* update\(grads, state, params\)": lambda: update(optim.adamw(0.1), params=None),
    "add_decayed_weights .* needs them": lambda: update(with_l2(optim.sgd(0.1)), params=None),
    'state.mu does not match grads: missing "b"': lambda: update(optim.adam(0.1), {**W, "b": torch.ones(1)}),
    "params does not match grads": lambda: update(optim.adamw(0.1), params=[torch.ones(2)]),
    r'"weight", grads has .* \(3, 2\) and state.trace has .* \(2,\)': lambda: update(
        optim.sgd(0.1, 0.9), {"weight": torch.ones(3, 2)}
    ),
    "real, or both complex": lambda: update(optim.adam(0.1), {"weight": torch.ones(2) * 1j}),
    "should be AdamState, but is SgdState": lambda: update(optim.adam(0.1), state_of=optim.sgd(0.1)),
    "should be EmptyState, but is SgdState": lambda: update(optim.scale(1), state_of=optim.sgd(0.1)),
    "should be a tuple of length 2, but is SgdState": lambda: update(
        with_l2(optim.sgd(0.1)), state_of=optim.sgd(0.1)
    ),
    r"options need \['trace'\]": lambda: update(optim.sgd(0.1, 0.9), state_of=optim.sgd(0.1)),
    "should be SgdState, but is a dict": lambda: optim.sgd(0.1).update(optim.sgd(0.1).init(W), W),
    "the state is a stack": lambda: optim.sgd(0.1).update(W, tree.stack([optim.sgd(0.1).init(W)] * 2)),
    r"updates has .* \(1,\) and params has .* \(2,\)": lambda: optim.apply_updates(
        W, {"weight": torch.ones(1)}
    ),
    "updates has a float and params has a tensor": lambda: optim.apply_updates(W, {"weight": 1.0}),
    "params does not match updates: expected a tuple": lambda: optim.apply_updates(W, update(optim.sgd(0.1))),
}


@pytest.mark.parametrize(("message", "call"), ERRORS.items(), ids=ERRORS)
def test_errors_say_what_is_wrong(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
