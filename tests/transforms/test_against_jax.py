"""The same programs in JAX and in fgrad.

Each transform is wrapped so that it takes a function from 3 numbers to 3 numbers and gives another.
Any stack of them is then a program. Inner functions also close over outer variables.
"""

import itertools
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fgrad
from fgrad._staging.bodies import Site

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)  # each program runs once
pytestmark = pytest.mark.usefixtures("float64")

MATRIX = np.random.default_rng(0).normal(size=(3, 3)) / 2
POINT = np.array([0.3, -0.7, 0.5])


def jax_reductions(loss, params, rows):
    each = jax.vmap(jax.grad(loss), (None, 0))(params, rows[:, None])
    return jnp.sqrt((each**2).sum((1, 2))), each.var(0), (each * params).sum((1, 2))


def fgrad_reductions(loss, params, rows):
    each = fgrad.per_example_grad(loss)(params, rows)
    return each.norm(), each.var(), each.dot(params)


def jax_hvp(f, primals, tangents):
    return jax.jvp(jax.grad(f), primals, tangents)[1]


def jax_while_loop(goes_on, step, value):
    """JAX's own has no reverse mode. No loop here takes more than five steps."""
    return jax.lax.fori_loop(0, 5, lambda _, v: jax.lax.cond(goes_on(v), step, lambda v: v, v), value)


def jax_fixed_point(f, guess):
    def iterate(residual, x):
        return jax.lax.fori_loop(0, 60, lambda _, x: x + residual(x), x)

    def solve(g, y):
        return jnp.linalg.solve(jax.jacfwd(g)(y), y)

    return jax.lax.custom_root(lambda x: f(x) - x, guess, iterate, solve)


JAX = SimpleNamespace(t=jax, lax=jax.lax, np=jnp, array=jnp.asarray, reductions=jax_reductions, hvp=jax_hvp)
JAX.while_loop, JAX.fixed_point = jax_while_loop, jax_fixed_point
FGRAD = SimpleNamespace(
    t=fgrad, lax=fgrad, np=torch, array=torch.tensor, reductions=fgrad_reductions, hvp=fgrad.hvp
)
FGRAD.while_loop, FGRAD.fixed_point = fgrad.while_loop, fgrad.fixed_point


def base(lib):
    return lambda x: lib.np.sin(lib.array(MATRIX) @ x) * x + lib.np.tanh(x)


def grad(lib, f):
    return lambda x: lib.t.grad(lambda y: (f(y) * lib.np.cos(x)).sum())(x)


def jvp(lib, f):
    return lambda x: lib.t.jvp(lambda y: f(y) * x, (x,), (lib.np.cos(x),))[1]


def vmap(lib, f):
    def mapped(x):
        columns = lib.np.stack([x, 0.5 * x + 0.2], 1)
        return lib.t.vmap(lambda y, shared: f(y * shared) + x, (1, None), 1)(columns, x).sum(1) / 2

    return mapped


def jit(lib, f):
    return lambda x: lib.t.jit(lambda y, scale: f(y) * scale + x)(x, 0.75)


def checkpoint(lib, f):
    return lambda x: lib.t.checkpoint(f)(lib.t.checkpoint(lambda y: f(y) * x)(x))


def scan(lib, f):
    def scanned(x):
        def step(carry, scale):
            return {"state": f(carry["state"]) * scale + x / 2}, carry["state"]

        carry, ys = lib.lax.scan(step, {"state": x}, x[:2], reverse=True)
        return carry["state"] + ys[0]

    return scanned


def long_scan(lib, f):
    def scanned(x):
        def step(carry, scale):
            state, time = carry
            return (lib.np.sin(f(state)) * scale + x * time, time + 0.05), state * scale

        scales = lib.np.cos(lib.np.arange(9) + x[0]) / 2
        (state, time), ys = lib.lax.scan(step, (x, 0.1), scales, reverse=True)
        return state * time + ys[2]

    return scanned


def fori_loop(lib, f):
    return lambda x: lib.lax.fori_loop(2, 10, lambda i, y: lib.np.sin(f(y)) * x[i % 3] / 2 + x, x)


def while_loop(lib, f):
    def looped(x):
        def step(state):
            return state[0] + 0.25, lib.np.sin(f(state[1])) * x + state[0]

        return lib.while_loop(lambda state: state[0] < 1, step, (x[2] ** 2 / (x[2] ** 2 + 0.1), x))[1]

    return looped


def cond(lib, f):
    return lambda x: lib.lax.cond(x[0] * x[1] < -0.05, lambda y: f(y) * x, lambda y: lib.np.cos(y) + x, x / 2)


def switch(lib, f):
    branches = [lambda y: f(y) * y, lambda y: lib.np.sin(y), lambda y: f(y) + y[0]]
    return lambda x: lib.lax.switch((x > 0.2).sum() * 2 - 1, branches, x) + f(x)


def custom_root(lib, f):
    def newton(g, x):
        return lib.lax.fori_loop(0, 8, lambda _, x: x - lib.np.linalg.solve(lib.t.jacfwd(g)(x), g(x)), x)

    def tangent_solve(g, y):
        return lib.np.linalg.solve(lib.t.jacrev(g)(y), y)

    def solved(x):
        target = lib.np.sin(f(x))
        matrix = lib.array(MATRIX) * x + 3 * lib.np.eye(3)
        return lib.lax.custom_root(lambda y: matrix @ y + y**3 - target, 0 * x, newton, tangent_solve)

    return solved


def fixed_point(lib, f):
    return lambda x: lib.fixed_point(lambda y: lib.np.sin(f(y / 20 + x / 2)) / 2, x)


def per_example_grad(lib, f):
    def reduced(x):
        def loss(weight, rows):
            return (f((rows @ weight)[0]) * x).sum() + lib.np.sin(rows @ weight).sum()

        norms, variance, dots = lib.reductions(loss, lib.array(MATRIX) + x, lib.np.stack([x, x * x, 1 - x]))
        # Bounded, so that deep stacks stay well conditioned.
        return (norms + variance.sum(0) + dots) / (1 + (norms**2).sum())

    return reduced


def value_and_grad(lib, f):
    def both(x):
        function = lib.t.value_and_grad(lambda a, b: ((f(a) * b["b"]).sum(), f(b["b"])), (1, 0), has_aux=True)
        (value, aux), (second, first) = function(x, {"b": 2 * x})
        return value + aux * first - second["b"]

    return both


def vjp(lib, f):
    def pulled(x):
        output, pullback = lib.t.vjp(lambda a, b: {"u": f(a) * b, "v": b.sum()}, x, x + 1)
        first, second = pullback({"v": x[0], "u": output["u"]})
        return first + second * pullback(output)[0]

    return pulled


def linearize(lib, f):
    def pushed(x):
        output, push = lib.t.linearize(f, x)
        return push(x) + push(output)

    return pushed


def jacfwd(lib, f):
    return lambda x: lib.t.jacfwd(lambda p: (f(p["a"])[:2] * p["b"],))({"a": x, "b": x[0]})[0]["a"][1] + x


def jacrev(lib, f):
    return lambda x: lib.t.jacrev(lambda a, b: {"u": f(a)[:2] * b}, (0, 1))(x, x[0])["u"][0][1] + x


def hessian(lib, f):
    return lambda x: lib.t.hessian(lambda p: (f(p[0]) * p[1]).sum())((x, x * x))[0][1] @ x


def hvp(lib, f):
    return lambda x: lib.hvp(lambda y: (f(y) ** 2).sum(), (x,), (lib.np.cos(x),))


def stop_gradient(lib, f):
    return lambda x: f(x) * lib.lax.stop_gradient({"y": f(x)})["y"]


def custom_jvp(lib, f):
    @lib.t.custom_jvp
    def custom(x):
        return f(x)

    @custom.defjvp
    def rule(primals, tangents):  # not the true derivative, so that it shows whether it is used
        return custom(*primals), lib.np.cos(primals[0]) * (lib.array(MATRIX) @ tangents[0])

    return custom


def custom_vjp(lib, f):
    custom = lib.t.custom_vjp(lambda scale, x: f(x) * scale, nondiff_argnums=(0,))
    custom.defvjp(
        lambda scale, x: (custom(scale, x), lib.np.sin(x)), lambda scale, kept, g: (g * kept * scale,)
    )
    return lambda x: custom(2.0, x)


CORE = [grad, jvp, vmap, jit, checkpoint, scan, per_example_grad]
OTHERS = [value_and_grad, vjp, linearize, jacfwd, jacrev, hessian, hvp, stop_gradient, custom_jvp]


def assert_agree(*stack, also_under_jit=False):
    def program(lib):
        f = base(lib)
        for transform in reversed(stack):
            f = transform(lib, f)
        return f

    expected = np.asarray(jax.jit(lambda: program(JAX)(JAX.array(POINT)))())
    assert np.abs(expected).max() > 1e-6
    for f in [program(FGRAD), *[fgrad.jit(program(FGRAD))] * also_under_jit]:
        found = f(FGRAD.array(POINT))
        assert not found.requires_grad
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10 * max(np.abs(expected).max(), 1))


def named(stack):
    return "-".join(transform.__name__ for transform in stack)


@pytest.mark.parametrize("stack", [(transform,) for transform in (*CORE, *OTHERS, custom_vjp)], ids=named)
def test_each_transform(stack):
    assert_agree(*stack)


@pytest.mark.parametrize("stack", list(itertools.product(CORE, repeat=2)), ids=named)
def test_every_ordered_pair(compiled, stack):
    assert_agree(*stack)


@pytest.mark.parametrize(
    "stack",
    [
        *itertools.product([grad, jvp, vmap, per_example_grad], OTHERS),
        *itertools.product([grad, jvp], [grad, jvp], [custom_jvp]),
        *itertools.product([grad, jvp], [vmap], [custom_jvp]),
        *itertools.product([grad, vjp, jacrev, per_example_grad], [custom_vjp]),
        *itertools.product([grad, vmap], [grad], [custom_vjp]),
        (grad, vmap, custom_vjp),
        (jit, grad, custom_vjp),
        (jit, hessian, custom_jvp),
        (jit, jacfwd),
    ],
    ids=named,
)
def test_the_rest_of_the_toolbox(compiled, stack):
    assert_agree(*stack)


CONTROL = [long_scan, fori_loop, while_loop, cond, switch, custom_root, fixed_point]
AROUND = [grad, jvp, vmap, per_example_grad]


def control_stack(seed):
    chooser = random.Random(seed)
    stack = [
        *chooser.choices([*AROUND, checkpoint, jacrev, custom_jvp], k=2),
        *chooser.sample(CONTROL[:5], 2),
    ]
    return chooser.sample(stack, 4)


def slow(stacks):
    return [pytest.param(stack, marks=pytest.mark.slow) for stack in stacks]


@pytest.mark.parametrize(
    "stack",
    [
        *itertools.product(AROUND, CONTROL),
        *slow(itertools.product([grad, jvp, vmap], [grad, vmap], [long_scan, while_loop, cond, fixed_point])),
        *slow(map(control_stack, range(8))),
    ],
    ids=named,
)
def test_loops_branches_and_roots(compiled, monkeypatch, stack):
    monkeypatch.setattr(Site, "refuse", lambda site, reason: pytest.fail(reason))
    assert_agree(*stack, also_under_jit=True)


def random_stack(seed):
    chooser = random.Random(seed)
    stack = chooser.choices(
        [*CORE, *CORE, vjp, jacfwd, jacrev, linearize, custom_jvp], k=chooser.choice([3, 3, 4])
    )
    # A `jit` that is outermost really compiles, which takes seconds, so few stacks get one.
    return stack if seed < 4 or stack[0] is not jit else [vmap, *stack[1:]]


@pytest.mark.parametrize("stack", [random_stack(seed) for seed in range(12)], ids=named)
def test_random_deeper_stacks(compiled, stack):
    assert_agree(*stack)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stack", [*itertools.product([jit], CORE), *(random_stack(seed) for seed in range(40))], ids=named
)
def test_more_stacks_through_the_compiler(stack):
    assert_agree(*stack)
