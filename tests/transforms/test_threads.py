"""The transforms from several threads at once, and backward on a thread of autograd's."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fgrad


def f(w):
    return (w.sin() * w.roll(1)).sum()


def of_rows(w, x):
    return f(w * x[0])


CALLS = {
    "grad": fgrad.grad(f),
    "vmap": lambda w: fgrad.vmap(f)(w.outer(w)),
    "jvp": lambda w: fgrad.jvp(f, (w,), (w,)),
    "vjp": lambda w: fgrad.vjp(torch.sin, w)[1](w),
    "linearize": lambda w: fgrad.linearize(f, w)[1](w),
    "jacfwd": fgrad.jacfwd(f),
    "jacrev": fgrad.jacrev(f),
    "hessian": fgrad.hessian(f),
    "hvp": lambda w: fgrad.hvp(f, (w,), (w,)),
    "scan": fgrad.grad(lambda w: fgrad.scan(lambda total, x: (total * x + 1, None), w[0], w)[0]),
    "checkpoint": fgrad.grad(fgrad.checkpoint(f)),
    "per_example_grad": lambda w: fgrad.per_example_grad(of_rows)(w, w.outer(w)).dense(),
    "torch.func.jvp inside": lambda w: fgrad.jvp(lambda w: torch.func.jvp(f, (w,), (w,))[1], (w,), (w,)),
}


@pytest.fixture
def quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("quick_switches")
@pytest.mark.parametrize("calls", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_each_transform_beside_the_others(calls):
    points = torch.randn(5, 3)
    expected = {name: [call(w) for w in points] for name, call in CALLS.items()}
    jobs = [(name, number % len(points)) for number in range(calls) for name in CALLS]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: CALLS[job[0]](points[job[1]]), jobs))
    torch.testing.assert_close(found, [expected[name][number] for name, number in jobs])


@pytest.mark.parametrize("other", [fgrad.jvp, torch.func.jvp], ids=["fgrad", "torch"])
def test_tangents_outlive_the_forward_mode_of_a_thread_that_began_it(other):
    w, has_begun, may_end = torch.randn(3), threading.Event(), threading.Event()

    def waits(w):
        has_begun.set()
        may_end.wait(60)
        return f(w)

    def outlives(w):
        middle = w.cos()
        may_end.set()
        first.result()
        return f(middle)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(other, waits, (w,), (w,))
        has_begun.wait(60)
        found = fgrad.jvp(outlives, (w,), (w,))
    torch.testing.assert_close(found, torch.func.jvp(lambda w: f(w.cos()), (w,), (w,)))


@pytest.mark.parametrize("name", ["grad", "jacrev", "hvp", "per_example_grad", "inner backward"])
def test_backward_code_is_kept_from_the_threads_that_autograd_has_for_devices(name):
    """Those lack what fgrad knows of the running transforms."""
    seen = []

    def hooked(w, *_):
        middle = w * 2
        middle.register_hook(lambda g: seen.append(torch.autograd.is_multithreading_enabled()))
        return f(middle)

    def inner(w):
        leaf = w.detach().requires_grad_()
        return (torch.autograd.grad(hooked(leaf), leaf)[0] * w).sum()

    w = torch.randn(3)
    {
        "grad": fgrad.grad(hooked),
        "jacrev": fgrad.jacrev(hooked),
        "hvp": lambda w: fgrad.hvp(hooked, (w,), (w,)),
        "per_example_grad": lambda w: fgrad.per_example_grad(hooked)(w, w),
        "inner backward": fgrad.grad(inner),
    }[name](w)
    assert set(seen) == {False}
    assert torch.autograd.is_multithreading_enabled()
