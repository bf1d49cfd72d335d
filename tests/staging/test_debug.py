import inspect
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from fgrad import debug

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def printed(capsys):
    return lambda: capsys.readouterr().out.splitlines()


def noisy(x):
    debug.print("in {:.0f}", x)
    y = x**3
    debug.print("out {y:.0f}", y=y)
    return y


# ---------------------------------------------------------------- disable_jit


def test_disable_jit_runs_python_in_this_thread_only(compiled, printed):
    f, x = fgrad.jit(lambda x, rate: print(type(rate).__name__) or x.mul_(rate)), torch.ones(())
    with fgrad.disable_jit():
        assert (f(x, 2.0), f(x, 3.0), x, len(compiled)) == (2, 3, 1, 0)
        assert fgrad.grad(lambda x: f(x * 1, 2.0))(x) == 2
        assert (printed(), len(compiled)) == (["float"] * 3, 0)
        (thread := threading.Thread(target=fgrad.jit(lambda x: x + 1), args=(x,))).start()
        thread.join()
        assert len(compiled) == 1
        with fgrad.disable_jit(False):
            f(x, 2.0)
    assert (f(x, 4.0), len(compiled)) == (4, 2)


# ---------------------------------------------------------------- debug.print


@pytest.mark.parametrize("outer", [lambda f: f, fgrad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        fgrad.grad,
        fgrad.hessian,
        fgrad.jacfwd,
        lambda f: fgrad.grad(fgrad.grad(f)),
        lambda f: fgrad.grad(fgrad.checkpoint(f)),
        lambda f: fgrad.grad(lambda x: f(x + 0) + x.mul_(2)),
        lambda f: fgrad.jacfwd(lambda x: f(x)[None, None].det()),
        lambda f: fgrad.grad(fgrad.jit(f)),
        lambda f: fgrad.grad(fgrad.grad(fgrad.jit(f))),
        lambda f: fgrad.jacfwd(fgrad.jit(f)),
    ],
)
def test_each_call_prints_once_and_in_order(compiled, printed, outer, transform):
    f = outer(transform(lambda x: noisy(x)))
    for value in 2, 3:
        f(torch.tensor(float(value)))
        assert printed() == [f"in {value}", f"out {value**3}"]


def test_prints_survive_the_compiler(printed):
    @fgrad.jit
    def step(x, rate):
        debug.print("start")
        debug.print("start")
        debug.print("{}", x * rate)  # nothing else uses it
        x = x + 1
        debug.print("{}", x)
        x += 1
        return fgrad.vmap(noisy)(x)

    for rate in 2.0, 3.0:
        step(torch.zeros(2) + 1, rate)
        assert printed() == [
            *["start", "start", f"tensor([{rate:.0f}., {rate:.0f}.])", "tensor([2., 2.])"],
            *["in 3", "in 3", "out 27", "out 27"],
        ]


def test_a_graph_whose_assumption_fails_prints_nothing(compiled, printed):
    @fgrad.jit
    def f(x):
        debug.print("first {:.0f}", x)
        debug.print("positive") if x > 0 else debug.print("negative")

    for value in 1, -1, 2, -2:
        f(torch.tensor(float(value)))
        assert printed() == [f"first {value}", "positive" if value > 0 else "negative"]
    assert len(compiled) == 2


def test_a_function_that_is_traced_twice_or_in_vain_prints_once(compiled, printed):
    cache = {}
    fgrad.jit(lambda x: noisy(x) * cache.setdefault("scale", 2))(torch.tensor(2.0))
    with pytest.warns(fgrad.FgradWarning, match="uncompiled"):
        fgrad.jit(lambda x: noisy(x).numpy())(torch.tensor(2.0))
    assert printed() == ["in 2", "out 8"] * 2


@pytest.mark.parametrize("outer", [lambda f: f, fgrad.jit], ids=["eager", "jit"])
def test_maps_print_each_example(compiled, printed, outer):
    x = torch.arange(6.0).view(2, 3)
    inner = fgrad.vmap(lambda a, b: debug.print("{:.0f} {:.0f}", a, b) or a, (0, None))
    outer(fgrad.vmap(inner, (1, 0)))(x, x[1])
    assert printed() == ["0 3", "3 3", "1 4", "4 4", "2 5", "5 5"]

    def loss(w, x):
        debug.print("shared {:.0f}", w)
        debug.print("x {:.0f}", x[0])
        return w * x.sum()

    outer(lambda w, x: fgrad.per_example_grad(loss)(w, x).norm())(torch.tensor(7.0), x[0])
    assert printed() == ["shared 7", "x 0", "x 1", "x 2"]


def test_groups_and_chunks_print_each_example_once(printed):
    def loss(w, x):
        debug.print("{:.0f}", x[0])
        return w * x.sum() if x.sum() > 1 else w

    each = fgrad.per_example_grad(loss, chunk_size=3)(torch.ones(()), torch.arange(5.0))
    each.norm(), each.mean()
    assert sorted(printed()) == list("01234")


@pytest.mark.parametrize(
    "transform", [lambda f: fgrad.jit(fgrad.grad(f)), lambda f: fgrad.grad(fgrad.jit(f))]
)
def test_a_compiled_loop_prints_each_turn(compiled, printed, transform):
    f = transform(lambda x: fgrad.while_loop(lambda y: y < 10, noisy, x))
    f(torch.tensor(2.0)), f(torch.tensor(3.0))
    assert printed() == ["in 2", "out 8", "in 8", "out 512", "in 3", "out 27"]


def test_chunks_and_draws_repeat_no_print(printed):
    fgrad.jacfwd(lambda x: noisy(x.sum()), chunk_size=1)(torch.ones(2))
    assert printed() == ["in 2", "out 8"]
    with pytest.warns(fgrad.FgradWarning, match="plain loop"):
        fgrad.vmap(lambda x: noisy(x) * random.random())(torch.tensor([2.0, 3.0]))
    assert printed() == ["in 2", "out 8", "in 3", "out 27"]


def test_backward_rules_print_and_so_does_a_run_that_fails(compiled, printed):
    f = fgrad.custom_vjp(lambda x: x * 2)
    f.defvjp(lambda x: (x * 2, None), lambda _, g: (debug.print("cotangent {}", g) or g * 2,))
    step = fgrad.jit(fgrad.grad(lambda x: f(x) * 3))
    step(torch.ones(())), step(torch.ones(()))
    assert printed() == ["cotangent 3.0"] * 2
    with pytest.raises(ZeroDivisionError):
        fgrad.grad(lambda x: noisy(x) * (1 / 0))(torch.tensor(2.0))
    assert printed() == ["in 2", "out 8"]
    fgrad.eval_shape(noisy, torch.ones(()))
    assert printed() == []


def test_formats_and_trees(compiled, printed):
    def f(p, rate):
        debug.print("{} | {rate:{width}.2f} {{}} {p[w].shape} {p[b]!r}", p, rate=rate, width=5, p=p)

    for call in f, fgrad.jit(f):
        call({"b": torch.tensor(1.5), "n": (3, "a"), "w": torch.ones(2)}, 0.5)
        assert printed() == [
            "{'b': 1.5, 'n': (3, 'a'), 'w': tensor([1., 1.])} |  0.50 {} torch.Size([2]) tensor(1.5000)"
        ]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((torch.ones(2),), TypeError, "format string first"),
        (("{} {}", 1), ValueError, "no value"),
        (("loss", 1), ValueError, "no place"),
        (("{:.2f}", torch.ones(2)), TypeError, "for one number"),
    ],
)
def test_a_bad_print_is_explained(args, error, message):
    with pytest.raises(error, match=message):
        debug.print(*args)


# ---------------------------------------------------------------- debug_nans


def logs(x):
    y = x.log()
    return (y * 2).sum()


def roots(x):
    y = x.abs().sqrt()
    return (y * x).sum()


def at(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + 1}"


def backward(f):
    return lambda x: f(x.requires_grad_()).backward()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        fgrad.grad,
        fgrad.vmap,
        fgrad.jacfwd,
        fgrad.jit,
        lambda f: fgrad.jit(fgrad.vmap(fgrad.grad(lambda x: f(x) ** 2))),
        lambda f: fgrad.grad(fgrad.jit(f)),
        lambda f: backward(fgrad.jit(f)),
        lambda f: lambda x: fgrad.per_example_grad(lambda w, x: f(w * x))(torch.ones(()), x),
    ],
)
def test_a_nan_is_traced_to_its_operation_and_line(compiled, transform):
    f = transform(logs)
    f(torch.tensor([1.0, 2.0]))
    with fgrad.debug_nans():
        f(torch.tensor([1.0, 3.0]))
        with pytest.raises(FloatingPointError, match=f"made by log at {at(logs)}"):
            f(torch.tensor([1.0, -1.0]))


@pytest.mark.parametrize(
    "transform",
    [
        fgrad.grad,
        backward,
        lambda f: backward(fgrad.jit(f)),
        lambda f: fgrad.vmap(fgrad.grad(f)),
        lambda f: fgrad.jit(fgrad.grad(f)),
    ],
)
def test_a_nan_in_backward_names_the_line_of_forward(compiled, transform):
    with pytest.raises(FloatingPointError, match=f"SqrtBackward0.* at {at(roots)}"), fgrad.debug_nans():
        transform(roots)(torch.tensor([1.0, 0.0]))


def test_a_compiled_step_runs_again_only_for_a_nan(compiled, printed):
    losses = []

    @fgrad.jit
    def step(x):
        print("python")
        debug.print("step")
        losses.append(loss := logs(x))
        return loss

    step(torch.ones(2))
    assert printed() == ["python", "step"]
    with fgrad.debug_nans():
        step(torch.ones(2))
        assert step(torch.full((2,), torch.nan)).isnan()
    assert (printed(), len(losses), len(compiled)) == (["step", "step", "python"], 3, 1)


def test_a_nan_that_only_compiled_code_makes(monkeypatch):
    monkeypatch.setattr("fgrad._staging.compiling.build", lambda *args: lambda x: [x * torch.nan])
    with pytest.raises(FloatingPointError, match="makes none uncompiled"), fgrad.debug_nans():
        fgrad.jit(lambda x: x.exp2() - 71)(torch.ones(()))


def test_layers_writes_and_optimizers_are_checked_too():
    inf = torch.full((1, 2), torch.inf)
    for name, run in [
        ("layer_norm", lambda: nn.LayerNorm(2)(inf)),
        ("sub", lambda: inf.clone()[0].sub_(inf[0])),
        ("div", lambda: (adam := fgrad.optim.adam(0.1)).update(inf, adam.init(inf))),
    ]:
        with pytest.raises(FloatingPointError, match=f"{name}.* at {__file__}"), fgrad.debug_nans():
            _ = run()


def test_no_false_alarms():
    zeros, missing = torch.zeros(3), torch.tensor([1.0, torch.nan])
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.LSTM(4, 2))
    apply, params, _ = fgrad.nn.make_functional(model)
    q, mask = torch.randn(1, 2, 3), torch.tensor([[True, True], [False, False]])
    with fgrad.debug_nans():
        for size in range(1, 50):
            torch.full((size,), torch.inf)  # for `empty` to find
            (torch.empty(size) * 0).fill_(1)
        assert (missing * 2).nansum() == zeros.masked_fill(zeros == 0, torch.nan).nansum() + 2
        for f in (
            torch.norm,
            torch.std,
            lambda x: (x**0).sum(),
            lambda x: torch.xlogy(x.detach(), x + 1).sum(),
        ):
            fgrad.grad(f)(zeros)
            fgrad.vmap(fgrad.grad(f))(zeros[None])
        fgrad.hessian(lambda q: F.scaled_dot_product_attention(q, q, q, mask).square().sum())(q)
        each = fgrad.per_example_grad(lambda p, x: (apply(p, x)[0] * x.sum()).sum())(
            params, torch.zeros(2, 3)
        )
        each.norm(), each.clipped_sum(1.0), each.var()
        with fgrad.debug_nans(False):
            assert (zeros / 0).isnan().all()
    assert (zeros / 0).isnan().all()
