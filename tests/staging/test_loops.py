"""Loops through the real compiler, whose small steps all run on the same memory."""

import pytest
import torch

import fgrad
from fgrad._staging.loops import running

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]


@pytest.fixture
def in_place(monkeypatch):
    answers, run = [], running._ran_in_place
    monkeypatch.setattr(running, "_ran_in_place", lambda *args: answers.append(run(*args)) or answers[-1])
    return answers


def test_carries_that_change_places_and_products_of_each_size(in_place):
    def loss(params, xs):
        def step(carry, x):
            a, b, c = carry
            new = torch.addmm(params["bias"], c, params["w"]).tanh() + x @ params["u"]
            return (b, new, a), (a, new.sum(), x[0])

        (a, b, c), ys = fgrad.scan(step, (torch.ones(16, 40),) * 3, xs, reverse=True)
        return (a * b - c).mean() + ys[0].square().mean() + ys[1] @ ys[2][:, 0]

    params, xs = (
        {"w": torch.randn(40, 40) / 9, "u": torch.randn(2, 40), "bias": torch.randn(40)},
        torch.randn(11, 16, 2),
    )
    both = fgrad.value_and_grad(loss, (0, 1))
    for scale in 1, 2:
        torch.testing.assert_close(
            fgrad.jit(both)(params, xs * scale), both(params, xs * scale), rtol=1e-10, atol=1e-10
        )
    assert in_place.count(True) >= 4
    assert xs.untyped_storage().resizable()


def test_a_mapped_while_loop_with_indices(in_place):
    def walk(table, start):
        return fgrad.while_loop(lambda s: s[0] != 0, lambda s: (table[s[0]], s[1] + 1), (start, 0))[1]

    f, table = fgrad.jit(fgrad.vmap(walk, (None, 0))), torch.arange(-1, 19)
    assert f(table, torch.tensor([3, 0, 17])).tolist() == [3, 0, 17]
    assert all(in_place)
    assert in_place
    table[2] = 20
    with pytest.raises(IndexError):
        f(table, torch.tensor([3, 0, 17]))


def test_a_branch_and_a_print_in_a_loop(capsys):
    def loss(x):
        def step(i, y):
            fgrad.debug.print("{}", i)
            return fgrad.cond(y > 1, torch.sqrt, lambda y: 3 * y, y)

        return fgrad.fori_loop(0, 8, step, x)

    for x in torch.tensor([0.01, 5.0]):
        expected, printed = fgrad.grad(loss)(x), capsys.readouterr().out
        torch.testing.assert_close(fgrad.jit(fgrad.grad(loss))(x), expected)
        assert capsys.readouterr().out == printed == "".join(f"{n}\n" for n in range(8))
