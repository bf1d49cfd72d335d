"""Implicit derivatives against closed forms, and against autograd through the solver."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import torch
from torch import nn

import fgrad
from fgrad.transforms import linear_solve

pytestmark = pytest.mark.usefixtures("float64", "compiled")


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9)


def test_a_scipy_solver_that_reads_the_parameters_has_derivatives_of_every_order():
    def cube_root(a):
        return fgrad.custom_root(lambda x: x**3 - a, 1.0, lambda f, _: scipy.optimize.brentq(f, 0, a.item()))

    a, found, expected = torch.tensor(8.0), cube_root, lambda a: a ** (1 / 3)
    for transform in fgrad.grad, fgrad.jacfwd, fgrad.grad:
        found, expected = transform(found), transform(expected)
        assert_close(found(a), expected(a))
    many = torch.tensor([8.0, 27.0])
    assert_close(fgrad.vmap(fgrad.grad(cube_root))(many), many ** (-2 / 3) / 3)
    with pytest.warns(fgrad.FgradWarning, match="uncompiled"):
        assert_close(fgrad.jit(fgrad.grad(cube_root))(a), torch.tensor(1 / 12))


def by_gmres(g, y):
    operator = scipy.sparse.linalg.LinearOperator((3, 3), g, dtype=float)
    return scipy.sparse.linalg.gmres(operator, y.numpy(), rtol=1e-14)[0]


@pytest.mark.parametrize("solver", ["dense", "gmres", "scipy", "knows the matrix"])
def test_each_kind_of_tangent_solve_on_a_matrix_that_is_not_symmetric(monkeypatch, solver):
    monkeypatch.setattr(linear_solve, "MOST_DENSE", 0 if solver == "gmres" else 3)

    def solved(a, b):
        tangent_solve = {"scipy": by_gmres, "knows the matrix": lambda _, y: torch.linalg.solve(a, y)}.get(
            solver
        )
        return fgrad.custom_root(lambda x: a @ x - b, b, scipy.optimize.fsolve, tangent_solve)

    def derivatives(f):
        slope = fgrad.grad(lambda a, b: f(a, b).sin().sum(), (0, 1))
        return fgrad.jvp(f, (a, b), (a.T, b))[1], fgrad.grad(lambda a: fgrad.tree.norm(slope(a, b)))(a)

    a, b = torch.randn(3, 3) + 3 * torch.eye(3), torch.randn(3)
    assert_close(derivatives(solved), derivatives(torch.linalg.solve))


class Equilibrium(nn.Module):
    def __init__(self, size, steps=None):
        super().__init__()
        self.inner, self.given, self.steps = nn.Linear(size, size), nn.Linear(2, size), steps

    def forward(self, x):
        def f(z):
            return torch.tanh(self.inner(z) + self.given(x))

        start = x.new_zeros(len(x), self.inner.in_features)
        z = (
            fgrad.fixed_point(f, start)
            if self.steps is None
            else fgrad.fori_loop(0, self.steps, lambda _, z: f(z), start)
        )
        return z.square().mean()


def test_an_equilibrium_model_in_plain_autograd_and_with_per_example_gradients():
    model, unrolled, x = Equilibrium(5), Equilibrium(5, steps=80), torch.randn(4, 2)
    (apply, params, _), truth = fgrad.nn.make_functional(model), fgrad.nn.make_functional(unrolled)[0]
    model(x).backward()
    assert_close({name: p.grad for name, p in model.named_parameters()}, fgrad.grad(truth)(params, x))
    expected = fgrad.per_example_grad(truth)(params, x).dense()
    assert_close(fgrad.per_example_grad(apply)(params, x).dense(), expected)
    assert_close(fgrad.jit(lambda *args: fgrad.per_example_grad(apply)(*args).dense())(params, x), expected)


def test_a_large_equilibrium_takes_gmres_also_under_jit():
    (apply, params, _), x = fgrad.nn.make_functional(Equilibrium(40)), torch.randn(30, 2)
    expected = fgrad.grad(fgrad.nn.make_functional(Equilibrium(40, steps=80))[0])(params, x)
    assert_close(fgrad.grad(apply)(params, x), expected)
    assert_close(fgrad.jit(fgrad.grad(apply))(params, x), expected)


def test_a_tree_with_complex_leaves_and_aux():
    def root(a):
        def f(x):
            return {"z": x["z"] * 2 + x["z"].conj() - a, "r": x["r"] - x["z"].abs()}

        z = torch.complex(a.real / 3, a.imag)
        guess = {"r": 0.0, "z": a}
        found, aux = fgrad.custom_root(f, guess, lambda *_: ({"r": z.abs(), "z": z}, "aux"), has_aux=True)
        assert aux == "aux"
        return found["r"] + found["z"].imag

    a = torch.tensor(1 + 2j)
    assert_close(fgrad.grad(root)(a), fgrad.grad(lambda a: torch.hypot(a.real / 3, a.imag) + a.imag)(a))


def test_later_changes_do_not_reach_the_derivative():
    def loss(a):
        given, shift, total = {}, torch.zeros(()), 0
        for power in 1, 2:
            given["a"] = a**power
            total = total + fgrad.fixed_point(lambda x: x / 2 + given["a"] * (1 + shift), a).mul_(power)  # noqa: B023
            shift += 1
        return total

    assert_close(fgrad.grad(loss)(torch.tensor(3.0)), torch.tensor(2 + 8 * 6.0))


def hidden(a):
    class Holder:
        value = a

    return fgrad.fixed_point(lambda x: x / 2 + Holder.value, 0.0)


A = torch.ones((), dtype=torch.float64)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (hidden, ValueError, "through a class"),
        (lambda a: fgrad.fixed_point(lambda x: a - x, a, max_steps=9), RuntimeError, "max_steps=9"),
        (lambda a: fgrad.fixed_point(lambda x: (x - 2 * a).log(), a), RuntimeError, "NaN"),
        (lambda a: fgrad.custom_root(lambda x: 0 * x + a - 1, a, lambda _, x: x), RuntimeError, "singular"),
        (
            lambda a: fgrad.custom_root(lambda x: x - a, a, lambda *_: np.ones(2)),
            ValueError,
            "result of solve",
        ),
        (lambda a: fgrad.custom_root(lambda x: (x - a)[None], a, lambda _, x: x), ValueError, "result of f"),
        (lambda a: fgrad.custom_root(lambda x: x - a, 1, lambda _, x: x), TypeError, "floating"),
        (
            lambda a: fgrad.custom_root(lambda x: x - a, a, lambda _, x: x, lambda _, y: y.item()),
            ValueError,
            "transposed",
        ),
    ],
)
def test_bad_calls(f, error, message):
    with pytest.raises(error, match=message):
        fgrad.grad(f)(A)


def test_a_jitted_equilibrium_model_is_compiled_under_autograd(compiled):
    layer, x = nn.Linear(3, 3), torch.randn(3)

    def loss(x):
        return fgrad.fixed_point(lambda z: (layer(z) / 3 + x).tanh(), x).square().sum()

    assert_close(*(torch.autograd.grad(f(x), layer.weight) for f in (fgrad.jit(loss), loss)))
    assert compiled
