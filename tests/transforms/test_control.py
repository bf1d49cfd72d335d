"""Loops and branches against the same code in plain Python."""

import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from tests.live_bytes import LiveBytes

pytestmark = pytest.mark.usefixtures("float64", "compiled")


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


def loops_in(graphs):
    return sum("fgrad.loop" in graph.code or "printing_loop" in graph.code for graph in graphs)


def each(f, *batches):
    return fgrad.tree.stack([f(*row) for row in zip(*batches, strict=True)])


def both_ways(f):
    return [f, fgrad.jit(f)]


def recurrent(w, xs, **options):
    def step(h, x):
        h = torch.tanh(h @ w + x)
        return h, h.square().sum()

    last, ys = fgrad.scan(step, torch.zeros(xs.shape[1:]), xs, **options)
    return last.sum() + (ys * torch.arange(len(ys))).mean()


# ---------------------------------------------------------------- scan


def test_the_graphs_of_a_scan_do_not_grow_with_its_length(compiled):
    sizes, w = [], torch.randn(3, 3) / 2
    for steps in 20, 300:
        xs = torch.randn(steps, 3)
        assert_close(fgrad.jit(fgrad.grad(recurrent))(w, xs), fgrad.grad(recurrent)(w, xs))
        sizes.append([len(graph.graph.nodes) for graph in compiled])
        compiled.clear()
    assert sizes[0] == sizes[1]
    assert len(sizes[0]) == 3


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"checkpoint": True}, {"unroll": 4}, {"unroll": True}, {"unroll": 2, "checkpoint": True}],
    ids=str,
)
def test_the_options_of_a_scan_change_no_number(options, reverse):
    w, xs = torch.randn(3, 3) / 2, torch.randn(2, 19, 3)
    expected = each(lambda xs: fgrad.value_and_grad(recurrent, (0, 1))(w, xs, reverse=reverse), xs)
    loss = fgrad.value_and_grad(lambda w, xs: recurrent(w, xs, reverse=reverse, **options), (0, 1))
    for f in both_ways(lambda w, xs: (loss(w, xs[0]), fgrad.vmap(loss, (None, 0))(w, xs))):
        assert_close(f(w, xs), (fgrad.tree.map(lambda t: t[0], expected), expected))


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_checkpointed_scan_keeps_about_the_root_of_its_length(is_mapped):
    def peak(steps):
        def loss(w):
            step = lambda h, _: ((h * w).sin(), None)  # noqa: E731
            return fgrad.scan(step, torch.ones(500), length=steps, checkpoint=True)[0].sum()

        with LiveBytes() as meter:
            fgrad.vmap(fgrad.grad(loss))(torch.ones(3, 500)) if is_mapped else fgrad.grad(loss)(
                torch.ones(500)
            )
        return meter.peak

    assert peak(144) < 2.2 * peak(36)


def test_numbers_in_the_carry_of_a_compiled_scan(compiled):
    def run(xs, rate):
        def step(carry, x):
            total, time, scale, name = carry
            return (total + x * time * scale, time + rate / 3, scale, name), time

        return fgrad.scan(step, (0, 0.1, 2, "name"), xs)

    xs = torch.randn(12, dtype=torch.float32)
    for rate in 0.1, 0.7:
        (total, *rest), ys = fgrad.jit(run)(xs, rate)
        assert_close((total, ys), (run(xs, rate)[0][0], run(xs, rate)[1]))
        assert rest == list(run(xs, rate)[0][1:])
    assert loops_in(compiled) == 1


def test_an_output_without_a_gradient_puts_no_nan_into_the_others():
    def loss(w):
        def step(carry, _):
            return (carry[0] * w, (carry[0] - carry[0]).sqrt()), (0 * w).sqrt()

        return fgrad.scan(step, (w, w), length=9)[0][0]

    assert_close(fgrad.jit(fgrad.grad(loss))(torch.tensor(1.0)), torch.tensor(10.0))


@dataclasses.dataclass(frozen=True)
class Settings:
    weight: torch.Tensor


def in_a_class(w):
    class Holder:
        weight = w

    return lambda h: h * Holder.weight


def changed_later(w):
    options = {"power": 2}
    return (lambda h: (h * w) ** options["power"]), lambda: options.update(power=3)


def counting(w):
    count = 0

    def f(h):
        nonlocal count
        count += 1
        return h * w + count

    return f


def logging(w):
    log = []
    return (lambda h: log.append(h * w) or h + w), lambda: sum(log).sum()


def writing(w):
    total = torch.zeros(3)
    return (lambda h: h * w + total.add_(1)), total.sum


def custom_rule(w):
    """Only its backward uses the weight."""
    f = fgrad.custom_vjp(torch.sin)
    scale = w.detach() * 2
    f.defvjp(lambda x: (x.sin(), None), lambda _, g: (g * scale,))
    return lambda h: f(h) + w


STEPS = {
    "object": lambda w: (lambda settings=Settings(w): lambda h: h * settings.weight)(),
    "method": lambda w: w.mul,
    "inner grad": lambda w: lambda h: fgrad.grad(lambda v: (v * h).sin().sum())(w),
    "inner vmap": lambda w: lambda h: fgrad.vmap(torch.mul)(w, h),
    "no_grad": lambda w: lambda h: h * w + torch.no_grad()(torch.mul)(h, w),
    "norm": lambda w: lambda h: F.layer_norm(h, (3,), w),
    "custom rule": custom_rule,
    "class": in_a_class,
    "changed later": changed_later,
    "counter": counting,
    "log": logging,
    "write": writing,
    "branch": lambda w: lambda h: h * w if h.sum() > 2.4 else h + w,
    "view": lambda w: lambda h: (h[h.argmax()].mul_(0.5), h * w)[1],
}
UNROLLED = ["class", "changed later", "counter", "log", "write", "branch", "view"]


@pytest.mark.parametrize("name", STEPS)
def test_a_compiled_scan_does_what_the_python_loop_does(compiled, name):
    def loss(w):
        made = STEPS[name](w * 1)
        f, afterwards = made if isinstance(made, tuple) else (made, None)
        last = fgrad.scan(lambda h, _: (f(h).sin(), None), w, length=8)[0].sum()
        return last if (more := afterwards and afterwards()) is None else last + more

    compiled_loss = fgrad.jit(fgrad.value_and_grad(loss))
    for w in torch.tensor([[1.1, 0.9, 1.3], [1.2, 1.0, 1.4]]):
        assert_close(compiled_loss(w), fgrad.value_and_grad(loss)(w))
    assert bool(loops_in(compiled)) == (name not in UNROLLED)


@pytest.mark.parametrize("use", ["branch", "index", "caught error"])
def test_the_code_behind_a_compiled_loop_sees_its_values(use):
    def f(x):
        total = fgrad.scan(lambda total, _: (total + x, None), x, length=9)[0]
        if use != "caught error":
            return (
                torch.arange(20.0)[total.long()[None] - 1] if use == "index" else total * (2 if total else 3)
            )
        try:
            return torch.linalg.cholesky(total.view(1, 1))
        except torch.linalg.LinAlgError:
            return -total.view(1, 1)

    assert_close(fgrad.jit(f)(torch.tensor(1.0)), f(torch.tensor(1.0)))


def test_a_long_scan_says_why_it_is_unrolled():
    def count(x):
        return fgrad.scan(lambda carry, _: ((carry[0] * 2, carry[1] * 2), None), (1, x), length=50)[0]

    with pytest.warns(fgrad.FgradWarning, match='unrolls the 50 steps at .*test_control.py.* at "0"'):
        assert fgrad.jit(count)(torch.tensor(1.0)) == (2**50, 2.0**50)


COUNTING = {
    "unused": lambda i, h, xs: h,
    "index": lambda i, h, xs: h + xs[i % 7] + xs[-i // 4, 1],
    "float": lambda i, h, xs: h / (1 - 0.9**i) + 1 / i + h**i / 3**i,
    "large": lambda i, h, xs: h + (i * 2**70) % 11,
    "branch": lambda i, h, xs: fgrad.switch(i % 3, [torch.cos, torch.neg, lambda h: h * i], h),
    "flag": lambda i, h, xs: fgrad.cond(i < 9, torch.cos, torch.neg, h) * ((i > 4) + (i > 8)),
    "bound": lambda i, h, xs: fgrad.fori_loop(0, i % 3, lambda j, h: h.cos() + j, h),
    "kind": lambda i, h, xs: h * 2 if isinstance(i, int) and i > 0 else h,
    "if": lambda i, h, xs: h * 2 if i % 3 else h,
    "set": lambda i, h, xs: h * 2 if i in {7, 9} else h,
    "text": lambda i, h, xs: h * len(str(i)),
    "shift": lambda i, h, xs: h.roll(i),
    "byte": lambda i, h, xs: h + (torch.tensor(250, dtype=torch.uint8) + i),
}


@pytest.mark.parametrize("name", COUNTING)
def test_a_python_counter_computes_as_python_does(compiled, name):
    def loss(w):
        def step(carry, x):
            i, h = carry
            return (i + 2, (COUNTING[name](i, h, xs) * w + x).sin()), i

        (count, h), ys = fgrad.scan(step, (1, w), xs, reverse=name == "index", checkpoint=name == "float")
        return h.sum(), (count, ys)

    w, xs, f = torch.rand(3), torch.randn(9, 3), fgrad.grad(loss, has_aux=True)
    assert_close(found := fgrad.jit(f)(w), f(w))
    assert type(found[1][0]) is int
    assert bool(loops_in(compiled)) == (name not in ("if", "set", "text", "shift", "byte"))


def test_a_compiled_step_keeps_the_checks_of_torch(compiled):
    def loss(scales, labels):
        def step(h, x):
            return h.sin() + F.one_hot(x[1], 3), torch.distributions.Normal(
                h, x[0], validate_args=True
            ).log_prob(h * h).sum()

        return fgrad.scan(step, torch.ones(3), (scales, labels))[1].sum()

    scales, labels, f = torch.rand(9) + 1, torch.arange(9) % 3, fgrad.jit(fgrad.grad(loss))
    assert_close(f(scales, labels), fgrad.grad(loss)(scales, labels))
    assert loops_in(compiled)
    with pytest.raises(ValueError, match="scale"):
        f(scales - 2 * (labels == 2), labels)
    with pytest.raises(RuntimeError, match="Class values"):
        f(scales, labels + 1)


def test_a_checkpointed_scan_goes_back_with_the_weights_that_it_had():
    class Recurrent(nn.Linear):
        def forward(self, h, checkpoint):
            step = lambda h, _: (F.linear(h, self.weight).tanh(), None)  # noqa: E731
            return fgrad.scan(step, h, length=9, checkpoint=checkpoint)[0].sum()

    def loss(w, checkpoint):
        return torch.func.functional_call(model, {"weight": w}, (torch.ones(3), checkpoint))

    model, w = Recurrent(3, 3), torch.randn(3, 3)
    assert_close(fgrad.grad(loss)(w, True), fgrad.grad(loss)(w, False))


def test_a_step_that_draws_from_python_draws_each_time():
    def noisy(x):
        return fgrad.scan(lambda h, _: (h + random.random(), h), x, length=9)[1].diff()

    with pytest.warns(fgrad.FgradWarning, match="draws"):
        assert len(torch.cat([fgrad.jit(noisy)(torch.zeros(())) for _ in range(3)]).unique()) == 24


class Sequence(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(5, 3), nn.GRUCell(3, 3), nn.Linear(3, 5)
        self.drop = nn.Dropout(dropout)

    def forward(self, tokens):
        def step(h, token):
            h = self.drop(self.cell(self.embed(token), h))
            return h, F.cross_entropy(self.head(h), token)

        return fgrad.scan(step, torch.zeros(len(tokens), 3), tokens.T)[1].mean()


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_scan_inside_a_model(compiled, dropout):
    apply, params, _ = fgrad.nn.make_functional(Sequence(dropout))
    loss, tokens = apply.using(key=fgrad.random.key(0)), torch.randint(5, (4, 9))

    def both(params, tokens):
        return fgrad.grad(loss)(params, tokens), fgrad.per_example_grad(loss)(params, tokens).norm()

    assert_close(fgrad.jit(both)(params, tokens), both(params, tokens))
    assert bool(loops_in(compiled)) == (not dropout)
    with pytest.raises(IndexError):
        fgrad.jit(both)(params, tokens + 5)


def test_training_in_a_scan_with_keys_and_a_closure_that_changes(compiled):
    apply, params, _ = fgrad.nn.make_functional(nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.Linear(3, 1)))
    optimizer, data = fgrad.optim.adam(0.1), torch.randn(4, 2)

    def train(params, key):
        def step(carry, key):
            loss, grads = fgrad.value_and_grad(lambda p: apply.using(key=key)(p, data).square().mean())(
                carry[0]
            )
            updates, state = optimizer.update(grads, carry[1])
            return (fgrad.optim.apply_updates(carry[0], updates), state), loss

        return fgrad.scan(step, (params, optimizer.init(params)), fgrad.random.split(key, 10))

    for seed in range(2):
        data = torch.randn(4, 2)
        assert_close(fgrad.jit(train)(params, fgrad.random.key(seed)), train(params, fgrad.random.key(seed)))
    assert loops_in(compiled) == 1


def test_loops_print_once_for_each_step(capsys):
    def loss(x):
        def halve(y):
            fgrad.debug.print("{:.0f}", y)
            return y / 2

        x = fgrad.fori_loop(0, 8, lambda _, y: halve(y), x)
        return fgrad.cond(x > 9, halve, torch.neg, fgrad.while_loop(lambda y: y > 1, halve, x))

    for f in both_ways(fgrad.grad(loss)):
        for power in 10, 11:
            f(torch.tensor(2.0**power))
            assert capsys.readouterr().out.split() == [str(2**n) for n in range(power, 0, -1)]


# ---------------------------------------------------------------- cond and switch


def guarded_root(w, x):
    y = x * 1
    return fgrad.cond(x > 0, lambda: (w * y).sqrt(), lambda: (-w * y).log())


@pytest.mark.parametrize("xs", [[4.0, -3.0, 1.0], [4.0, 3.0, 1.0], [-4.0, -3.0, -1.0]], ids=str)
def test_the_branch_that_is_not_taken_gives_no_nan(xs):
    def plain(w, x):
        return (w * x).sqrt() if x > 0 else (-w * x).log()

    def derivatives(f, mapped, w, xs):
        return (
            mapped(lambda x: fgrad.value_and_grad(f, (0, 1))(w, x), xs),
            fgrad.hessian(lambda w, xs: mapped(lambda x: f(w, x), xs).sum(), (0, 1))(w, xs),
        )

    w, xs = torch.tensor(2.0), torch.tensor(xs)
    for f in both_ways(lambda w, xs: derivatives(guarded_root, lambda g, xs: fgrad.vmap(g)(xs), w, xs)):
        assert_close(f(w, xs), derivatives(plain, each, w, xs))


def test_a_branch_under_two_maps():
    ws, xs = torch.tensor([1.0, 2.0]), torch.tensor([[4.0, -3.0, 1.0], [-1.0, -2.0, -3.0]])
    expected = each(lambda w, row: each(lambda x: fgrad.grad(guarded_root)(w, x), row), ws, xs)
    for f in both_ways(fgrad.vmap(fgrad.vmap(fgrad.grad(guarded_root), (None, 0)))):
        assert_close(f(ws, xs), expected)


def test_a_mapped_branch_runs_once_and_keeps_the_factors():
    def loss(params, x):
        return fgrad.cond(x[0, 0] > 0, lambda: F.linear(x, params["a"]), lambda: x @ params["b"]).sin().sum()

    params, x, calls = {"a": torch.randn(3, 3), "b": torch.randn(3, 3)}, torch.randn(16, 3), []
    grads = fgrad.per_example_grad(lambda *args: calls.append(1) or loss(*args))(params, x)
    assert (len(calls), set(grads.routes.values())) == (1, {"factored"})
    with pytest.warns(fgrad.FgradWarning):  # each example leaves one weight unused
        assert_close(grads.dense(), each(lambda row: fgrad.grad(loss)(params, row[None]), x))


def test_a_mapped_branch_may_change_python_state():
    def f(x):
        options = {"scale": 1}

        def double():
            nonlocal x
            x = x * 2

        fgrad.cond(x > 0, double, lambda: None)
        fgrad.cond(x > 3, lambda: options.update(scale=10), lambda: None)
        return x * options["scale"]

    assert fgrad.vmap(f)(torch.tensor([-1.0, 1.0, 2.0])).tolist() == [-1, 2, 40]


def test_one_compilation_serves_every_branch(compiled):
    table = torch.arange(3.0)

    def pick(n):
        return fgrad.switch(n - 2, [lambda: table[n], lambda: 7.0, lambda: table[n - 4] * 2])

    assert [fgrad.jit(pick)(n).item() for n in torch.arange(7)] == [0, 1, 2, 7, 0, 2, 4]
    assert fgrad.vmap(pick)(torch.arange(7)).tolist() == [0, 1, 2, 7, 0, 2, 4]
    assert loops_in(compiled) == 1
    with pytest.raises(IndexError):
        fgrad.jit(pick)(torch.tensor(7))


def test_a_mapped_branch_may_write_to_its_operands_and_its_closure():
    def f(x):
        total = x * 1
        doubled = fgrad.cond(x > 0, lambda y: y.mul_(2), lambda y: total.add_(10) * 1, x)
        return torch.stack([x, total, doubled])

    xs = torch.tensor([1.0, -1.0, 2.0])
    assert fgrad.vmap(f)(xs).tolist() == [[1, 1, 2], [-1, 9, 9], [2, 2, 4]]


# ---------------------------------------------------------------- while_loop and fori_loop


def collatz(n):
    """It would never end for 0, nor once it has reached 1 and gone on."""

    def step(state):
        return fgrad.cond(state[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, state[0]), state[1] + 1

    return fgrad.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def test_each_example_stops_at_its_own_step(compiled):
    def careful(n):
        return fgrad.cond(n > 0, collatz, lambda n: n, n)

    for f in both_ways(fgrad.vmap(careful)):
        assert f(torch.tensor([0, 1, 6, 7])).tolist() == [0, 0, 8, 16]
        assert f(torch.tensor([27, 0, 0, 2])).tolist() == [111, 0, 0, 1]
    assert loops_in(compiled) == 3  # the function, its branch, and the step of the loop


def test_each_example_writes_at_its_own_position(compiled):
    def decode(token):
        def step(state):
            position, tokens = state
            tokens[position + 1] = tokens[position] // 2
            return position + 1, tokens

        start = torch.cat([token[None], token.new_zeros(4)])
        return fgrad.while_loop(lambda state: state[1][state[0]] > 1, step, (0, start))[1]

    for f in both_ways(fgrad.vmap(decode)):
        assert f(torch.tensor([9, 1, 4])).tolist() == [[9, 4, 2, 1, 0], [1, 0, 0, 0, 0], [4, 2, 1, 0, 0]]
    assert loops_in(compiled) == 1


def test_a_loop_behind_a_python_branch_does_not_start_when_that_is_not_taken():
    f = fgrad.jit(lambda n: collatz(n) if n > 0 else n)
    assert [f(torch.tensor(n)).item() for n in (6, 0, 7)] == [8, 0, 16]


def test_finished_examples_give_no_nan():
    def logs(w, x):
        return fgrad.while_loop(lambda y: y > 0, lambda y: (w * y).log(), x)

    w, xs = torch.tensor(1.1), torch.tensor([-1.0, 0.5, 50.0])
    expected = sum(fgrad.grad(logs)(w, x) for x in xs[1:])
    for f in both_ways(fgrad.grad(lambda w: fgrad.vmap(logs, (None, 0))(w, xs).sum())):
        assert_close(f(w), expected)


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_gradient_of_a_compiled_loop_that_outgrows_its_room(is_nested):
    def power(x, n):
        return fgrad.fori_loop(0, n, lambda _, y: y * x, torch.ones(2**13)).mean()

    def slope(x, n):
        if not is_nested:
            return fgrad.grad(power)(x, n)
        return fgrad.cond(n > 0, fgrad.grad(power), lambda x, _: 0 * x, x, n)

    f, x = fgrad.jit(slope), torch.tensor(1.001)
    for n in 3, 0, 100, 5:
        assert_close(f(x, torch.tensor(n)), n * x ** (n - 1))


def test_indices_in_a_compiled_loop(compiled):
    def run(x):
        def step(i, value):
            table, row = value
            table[i, i - 1] = x[i] * row[-i]
            table[:, i] += x[i - 2]
            return table, row + table[i].sin()

        return fgrad.fori_loop(1, 9, step, (torch.zeros(9, 9), x * 1))

    def plain(x):
        table, row = torch.zeros(9, 9), x * 1
        for i in range(1, 9):
            table[i, i - 1] = x[i] * row[-i]
            table[:, i] += x[i - 2]
            row = row + table[i].clone().sin()
        return table, row

    xs = torch.randn(2, 9)
    assert_close(fgrad.jit(fgrad.vmap(run))(xs), each(plain, xs))
    assert_close(fgrad.jit(fgrad.jacrev(run))(xs[0]), fgrad.jacrev(plain)(xs[0]))
    assert loops_in(compiled) == 2


def test_numbers_take_the_dtype_that_the_body_gives_them():
    torch.set_default_dtype(torch.float32)
    x = torch.tensor([1.0, 2.0], dtype=torch.float64)
    for f in both_ways(
        lambda x: fgrad.fori_loop(0, 8, lambda i, v: (v[0] + x[i % 2], v[1] + x[0]), (0.1, 0))
    ):
        assert_close(f(x), (x.new_tensor(12.1), x.new_tensor(8)))


def test_a_fraction_is_not_cut_off_to_fit_an_integer():
    assert fgrad.fori_loop(0, 2, lambda *_: 0.5, 0) == 0.5
    with pytest.raises(ValueError, match="int64 became"):
        fgrad.fori_loop(0, 2, lambda *_: 0.5, torch.tensor(0))


def test_a_loop_that_cannot_be_compiled_runs_as_it_is():
    def run(x):
        return fgrad.while_loop(lambda y: y < 10, lambda y: y + math.sqrt(y), x)

    with pytest.warns(fgrad.FgradWarning, match="loop at .* cannot be compiled.*value of a tensor"):
        assert fgrad.jit(run)(torch.tensor(9.0)) == 12


def test_shapes_without_values():
    def f(x):
        return fgrad.cond(x.sum() > 0, torch.sin, torch.cos, fgrad.while_loop(torch.any, torch.floor, x))

    assert fgrad.eval_shape(f, torch.ones(2, 3)).shape == (2, 3)


X = torch.ones(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fgrad.cond(X > 0, torch.sin, torch.cos, X), TypeError, r"one truth value.*\(2,\).*any"),
        (lambda: fgrad.cond(True, X, torch.cos, X), TypeError, "function"),
        (lambda: fgrad.switch(X[0], [torch.sin], X), TypeError, "one integer.*float"),
        (lambda: fgrad.switch(0, [], X), ValueError, "at least one"),
        (lambda: fgrad.while_loop(torch.any, torch.sum, X), ValueError, r"like init_val.*\(2,\).*became"),
        (lambda: fgrad.jit(lambda x: fgrad.while_loop(torch.any, torch.sum, x))(X), ValueError, "init_val"),
        (lambda: fgrad.while_loop(torch.sin, torch.sin, X), TypeError, "result of cond_fun"),
        (lambda: fgrad.fori_loop(0, 2.5, torch.add, X), TypeError, "upper must be one integer"),
        (lambda: fgrad.fori_loop(0, X.long()[0], torch.add, X, checkpoint=True), ValueError, "integers"),
        (lambda: fgrad.scan(torch.add, X, X, unroll=0), ValueError, "unroll must be"),
        (
            lambda: fgrad.vmap(lambda p: fgrad.cond(p, torch.sum, torch.sin, X))(torch.tensor([True, False])),
            ValueError,
            "shape",
        ),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
