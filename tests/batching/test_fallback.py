"""The loop stands in for what vmap refuses, but not for lacking memory or for a bug of fgrad's."""

import pytest
import torch

import fgrad
from fgrad.per_example.tape import Tape


def too_large():
    return torch.empty(2**60, dtype=torch.uint8)


def raises(kind):
    def fail():
        raise kind("no room")

    return fail


@pytest.mark.parametrize("fail", [too_large, raises(torch.OutOfMemoryError), raises(MemoryError)])
@pytest.mark.parametrize("name", ["vmap", "per_example_grad", "hessian"])
def test_nothing_else_is_tried_once_memory_has_run_out(name, fail):
    calls = []

    def loss(w, x):
        calls.append(None)
        try:
            fail()
        finally:
            x = x @ w
        return x.sum()

    run = {
        "vmap": fgrad.vmap(loss, (None, 0)),
        "per_example_grad": fgrad.per_example_grad(loss),
        "hessian": lambda w, x: fgrad.curvature.hessian(loss, w, x)(w),
    }[name]
    with pytest.raises((RuntimeError, MemoryError), match=r"no room|allocate"):
        run(torch.ones(3), torch.ones(5, 3))
    assert len(calls) == 1


def test_a_bug_of_fgrads_is_raised_as_one(monkeypatch):
    monkeypatch.delattr(Tape, "record")
    with pytest.raises(AttributeError, match="record") as caught:
        fgrad.per_example_grad(lambda w, x: (x @ w).sum())(torch.ones(3, 2), torch.ones(5, 3))
    assert "a bug in fgrad" in caught.value.__notes__[0]


def test_an_error_that_the_loop_has_too_is_the_users():
    with pytest.raises(IndexError) as caught:
        fgrad.per_example_grad(lambda w, i: torch.nn.functional.embedding(i, w).sum())(
            torch.ones(3, 2), torch.arange(5)
        )
    assert not hasattr(caught.value, "__notes__")
