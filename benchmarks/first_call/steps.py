"""Four training steps, each written once for both libraries. `np` is torch or jax.numpy."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy


@dataclass
class Library:
    np: Any
    transforms: Any  # grad, vmap, jit, tree and random
    optim: Any
    array: Callable[[numpy.ndarray], Any]
    log_softmax: Callable[[Any], Any]
    clipped_sum: Callable[..., Any]  # of a loss's per-example gradients
    wait: Callable[[Any], Any]


def with_fgrad() -> Library:
    import torch

    import fgrad

    def clipped_sum(loss, params, x, y, max_norm):
        return fgrad.per_example_grad(loss)(params, x, y).clipped_sum(max_norm)

    return Library(
        torch, fgrad, fgrad.optim, torch.from_numpy, lambda x: x.log_softmax(-1), clipped_sum, lambda x: x
    )


def with_jax() -> Library:
    import jax
    import jax.numpy as jnp
    import optax

    def clipped_sum(loss, params, x, y, max_norm):
        each = jax.vmap(jax.grad(loss), (None, 0, 0))(params, x[:, None], y[:, None])
        leaves, structure = jax.tree.flatten(each)
        return structure.unflatten(optax.per_example_global_norm_clip(leaves, max_norm)[0])

    return Library(jnp, jax, optax, jnp.asarray, jax.nn.log_softmax, clipped_sum, jax.block_until_ready)


def _draws(lib):
    generator = numpy.random.default_rng(0)
    return lambda *shape, scale=1.0: lib.array((generator.normal(size=shape) * scale).astype("float32"))


def _layers(draw, sizes, stacked=()):
    return [
        (draw(*stacked, m, n, scale=m**-0.5), draw(*stacked, n, scale=0.1))
        for m, n in itertools.pairwise(sizes)
    ]


def _mlp(lib, params, x):
    for weight, bias in params[:-1]:
        x = lib.np.tanh(x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


def _training(lib, gradient, params, *batch):
    """A step of Adam and its arguments. It returns the new parameters and the new state."""
    adam = lib.optim.adam(1e-3)

    def step(params, state, *batch):
        updates, state = adam.update(gradient(params, *batch), state)
        return lib.optim.apply_updates(params, updates), state

    return step, (params, adam.init(params), *batch)


def pinn(lib):
    """Burgers' equation at 256 points, with a 2-32-32-32-1 network."""
    draw, grad, vmap = _draws(lib), lib.transforms.grad, lib.transforms.vmap

    def loss(params, t, x):
        def u(t, x):
            return _mlp(lib, params, lib.np.stack([t, x]))[0]

        def residual(t, x):
            u_x = grad(u, argnums=1)
            return grad(u)(t, x) + u(t, x) * u_x(t, x) - 0.01 * grad(u_x, argnums=1)(t, x)

        return (vmap(residual)(t, x) ** 2).mean()

    return _training(lib, grad(loss), _layers(draw, [2, 32, 32, 32, 1]), draw(256), draw(256))


def maml(lib):
    """16 tasks of 10 points and one inner step, to second order, with a 1-40-40-1 network."""
    draw, grad, vmap = _draws(lib), lib.transforms.grad, lib.transforms.vmap

    def error(params, x, y):
        return ((_mlp(lib, params, x) - y) ** 2).mean()

    def adapted(params, x, y, x_test, y_test):
        inner = lib.transforms.tree.map(lambda p, g: p - 0.01 * g, params, grad(error)(params, x, y))
        return error(inner, x_test, y_test)

    def loss(params, *tasks):
        return vmap(adapted, (None, 0, 0, 0, 0))(params, *tasks).mean()

    return _training(lib, grad(loss), _layers(draw, [1, 40, 40, 1]), *(draw(16, 10, 1) for _ in range(4)))


def ensemble(lib):
    """8 stacked 16-64-64-1 networks on one batch of 64."""
    draw = _draws(lib)

    def loss(params, x, y):
        return ((_mlp(lib, params, x) - y) ** 2).mean()

    gradient = lib.transforms.vmap(lib.transforms.grad(loss), (0, None, None))
    return _training(lib, gradient, _layers(draw, [16, 64, 64, 1], [8]), draw(64, 16), draw(64, 1))


def dp_sgd(lib):
    """A 64-128-128-10 classifier on 128 examples. The last argument is the scale of the noise."""
    draw, tree, random = _draws(lib), lib.transforms.tree, lib.transforms.random

    def loss(params, x, y):
        return -(lib.log_softmax(_mlp(lib, params, x)) * y).sum()

    def gradient(params, x, y, key, noise):
        leaves, structure = tree.flatten(lib.clipped_sum(loss, params, x, y, 1.0))
        pairs = zip(leaves, random.split(key, len(leaves)), strict=True)
        return tree.unflatten(structure, [(g + noise * random.normal(k, g.shape)) / 128 for g, k in pairs])

    labels = lib.array(numpy.eye(10, dtype="float32")[numpy.arange(128) % 10])
    # The libraries draw other bits, so their values agree only if the noise counts for nothing.
    noise = lib.array(numpy.zeros((), "float32"))
    return _training(
        lib, gradient, _layers(draw, [64, 128, 128, 10]), draw(128, 64), labels, random.key(0), noise
    )


def unrelated(lib):
    return lambda x: (lib.np.exp(x) * 2).sum(), (_draws(lib)(100),)


def another(lib):
    return lambda x: (lib.np.sin(x) + 1).max(), (_draws(lib)(100),)


STEPS = {step.__name__: step for step in (pinn, maml, ensemble, dp_sgd)}
