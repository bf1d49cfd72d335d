import collections
import copy
import dataclasses
import gc
import itertools
import linecache
import logging
import operator
import pathlib
import types
import warnings
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from fgrad import _torch
from fgrad._staging import compiling
from fgrad._staging import jit as cache
from tests.awkward_models import CASES
from tests.truth import functional

pytestmark = pytest.mark.usefixtures("float64")


def assert_same(found, expected):
    assert fgrad.tree.structure(found) == fgrad.tree.structure(expected)
    torch.testing.assert_close(fgrad.tree.leaves(found), fgrad.tree.leaves(expected), rtol=1e-10, atol=1e-10)


# ---------------------------------------------------------------- through Inductor


def test_a_training_step_with_keys_buffers_and_a_changing_rate(really_compiled):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2, bias=False))
    apply, params, buffers = fgrad.nn.make_functional(model, ["0.weight", "1", "3"])

    def step(params, buffers, state, rate, key, x):
        def loss(params):
            output, new = apply.using(key=key).with_updates(fgrad.merge(params, buffers), x)
            return (output - fgrad.random.normal(key, (2,))).square().mean(), new

        grads, new = fgrad.grad(loss, has_aux=True)(params)
        updates, state = fgrad.optim.adam(rate).update(grads, state)
        return fgrad.optim.apply_updates(params, updates), fgrad.tree.replace(buffers, new), state

    found = expected = (params, buffers, fgrad.optim.adam(0.1).init(params))
    for number, key in enumerate(fgrad.random.split(fgrad.random.key(0), 5)):
        inputs = (0.1 / (number + 1), key, torch.randn(6, 4))
        before = fgrad.tree.map(torch.clone, found)
        found, given, expected = fgrad.jit(step)(*found, *inputs), found, step(*expected, *inputs)
        assert_same(found, expected)
        assert_same(given, before)
    assert len(really_compiled) == 1


@pytest.mark.parametrize("compiler", ["compiled", pytest.param("really_compiled", marks=pytest.mark.slow)])
def test_every_per_example_reduction(request, compiler):
    graphs = request.getfixturevalue(compiler)
    model = nn.Sequential(nn.Embedding(30, 6), nn.Conv1d(3, 4, 2), nn.LayerNorm(5), nn.Linear(5, 20))
    loss, params = functional(model, lambda net, ids: net(ids).sin().mean())

    def reductions(params, ids, key):
        each = fgrad.per_example_grad(loss)(params, ids)
        trees = each.dense(), each.var(), each.mean(), each.clipped_sum(0.1)
        return each.loss, each.norm(), each.dot(params), each.gram(), each.project(4, key), trees

    for seed in range(2):
        args = params, torch.randint(30, (5, 3)), fgrad.random.key(seed)
        assert_same(fgrad.jit(reductions)(*args), reductions(*args))
    assert len(graphs) == 1


def test_random_bits_are_those_of_eager_mode(really_compiled):
    def draw(key):
        return (
            fgrad.random.split(key, 70),
            fgrad.random.bernoulli(key, 0.3, (33, 1000)),
            fgrad.vmap(fgrad.random.fold_in, (0, None))(fgrad.random.split(key, 3), 5),
        )

    key = fgrad.random.key(2**63 + 1)
    assert all(map(torch.equal, fgrad.jit(draw)(key), draw(key)))


@pytest.mark.slow
def test_padded_hugging_face_batches_compile_once(really_compiled):
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=1, n_embd=8, n_head=2, vocab_size=11, n_positions=5, bos_token_id=0, eos_token_id=0
    )
    loss, params = functional(
        GPT2LMHeadModel(config).eval(),
        lambda net, batch: net(**batch).logits[:, 0].sin().sum() + net(**batch).logits.mean(),
        "transformer.h",
    )

    def norms(params, batch):
        return fgrad.per_example_grad(loss)(params, batch).norm()

    for lengths in ([5, 3, 2], [1, 5, 5], [5, 5, 5]):
        mask = (torch.arange(5) < torch.tensor(lengths)[:, None]).long()
        batch = BatchEncoding({"input_ids": torch.randint(11, (3, 5)), "attention_mask": mask})
        assert_same(fgrad.jit(norms)(params, batch), norms(params, batch))
    assert len(really_compiled) == 1


def test_branches_closures_and_odd_layouts(really_compiled):
    offset = torch.ones(())

    def f(x):
        return (x[x > 0].sum() if x.sum() > 0 else x.mean()) + offset, x

    for x in (
        torch.tensor([[1.0, 2], [-1, 3]]),
        torch.tensor([[1.0, -2], [5, 3]]).T,
        -torch.ones(1).expand(2, 2),
    ):
        offset = offset + 1
        assert_same(fgrad.jit(f)(x), f(x))
    assert len(really_compiled) == 2


def test_an_index_out_of_range_is_an_ordinary_error(really_compiled):
    def f(table, ids, labels):
        return F.cross_entropy(F.embedding(ids, table) + table[ids], labels)

    table, valid = torch.randn(5, 64), torch.zeros(20_000, dtype=torch.int64)
    step = fgrad.jit(fgrad.grad(f))
    assert_same(step(table, valid, valid), fgrad.grad(f)(table, valid, valid))
    for ids, labels in ((valid + 5, valid), (valid, valid + 64)):
        with pytest.raises(IndexError, match="out of"):
            step(table, ids, labels)
    assert_same(step(table, valid + 4, valid), fgrad.grad(f)(table, valid + 4, valid))
    assert len(really_compiled) == 1


def test_the_compiler_neither_merges_results_nor_rounds_floats_its_own_way(really_compiled):
    table = torch.ones(3)

    def f(x, a, b):
        written = x * 1
        written[0] = 5
        own = x * 1.0, x + 0, x.clone(), table * 1, x * 2, x * 2, (x * 2)[1:], torch.tensor([1.0]), written
        own += x // b, x // 0.1, x.div(-0.1, rounding_mode="floor"), (x * 2).floor_divide_(0.1), x // 0
        return own, (x[1:], table), (a / b, 0.3 / b, a / 0.1, a // b, 1.0 // b, a % b, a % -0.1, b**3, 3**a)

    x = torch.tensor([1.0, 2, 3])
    for a, b in [(1.0, 0.1), (0.3, 0.1), (-0.7, 0.3), (5.5, -1.1), (1e2, 1e-17)]:
        (own, views, floats), expected = fgrad.jit(f)(x, a, b), f(x, a, b)
        assert floats == expected[2]
        assert_same(own, expected[0])
        assert len(set(map(_torch.storage_key, (x, table, *own)))) == 2 + len(own)
        assert [_torch.storage_key(t) for t in views] == [_torch.storage_key(t) for t in (x, table)]
        for tensor in own:
            tensor.zero_()
    assert (x.tolist(), len(really_compiled)) == ([1, 2, 3], 1)


def test_fresh_functions_with_one_graph_share_its_code(really_compiled):
    def call(n):
        scale = torch.full((), n)
        assert fgrad.jit(lambda x: x * scale - 11)(torch.ones(1)) == n - 11
        return weakref.ref(scale)

    references, sources = [call(0)], len(linecache.cache)
    references += map(call, range(1, 4))
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert (len(really_compiled), len(linecache.cache)) == (1, sources)


def test_without_a_compiler_it_warns_once_and_runs_the_graph(monkeypatch):
    monkeypatch.setattr(compiling, "_warned_of_compiler", cache.threading.Event())
    settings = {"cpp.cxx": (None, "no-such-compiler"), "fx_graph_cache": False}
    with torch._inductor.config.patch(settings), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fgrad.FgradWarning)
        results = [fgrad.jit(lambda x: x.cos() * 7 + 3)(torch.zeros(size)).tolist() for size in (1, 2)]
    assert results == [[10], [10, 10]]
    assert ["no C++ compiler" in str(w.message) for w in caught if w.category is fgrad.FgradWarning] == [True]


# ---------------------------------------------------------------- tracing


@pytest.mark.filterwarnings(
    "ignore::fgrad.FgradWarning", "ignore:Full backward hook", "ignore:There is a performance"
)
@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, 2) for name in CASES if name not in ("moe_routing", "gru_cell_loop")),  # long to trace
        *(pytest.param(name, None, marks=pytest.mark.slow) for name in CASES),
    ],
)
def test_awkward_models_are_right_on_new_data(compiled, name, size):
    case = CASES[name]()
    loss, params = functional(case.model, case.loss)

    def gradients(params, *batch):
        each = fgrad.per_example_grad(loss)(params, *batch).dense()
        return each if size else (each, fgrad.grad(loss)(params, *batch))

    for shift in range(2):
        args = (
            fgrad.tree.scale(params, 1 + shift),
            *fgrad.tree.map(lambda t, n=shift: t.roll(n, 0)[:size], case.batch),
        )
        assert_same(fgrad.jit(gradients)(*args), gradients(*args))


def test_it_compiles_once_for_each_signature(compiled):
    f = fgrad.jit(lambda tree, n, *, mode="a": fgrad.tree.map(lambda x: x * n * len(mode), tree))
    x = torch.ones(2)
    calls = [([x], 2), ((x,), 2), ([x.float()], 2), ([x[:1]], 2), ([x], True)]
    for _ in range(2):
        assert [f(*args)[0].tolist() for args in calls] == [[2, 2], [2, 2], [2, 2], [2], [1, 1]]
        assert len(compiled) == 5


def test_the_order_of_a_dict_is_seen(compiled):
    first = fgrad.jit(lambda d: next(iter(d.values())) + 0)
    a, b = torch.tensor(1), torch.tensor(2)
    assert (first({"a": a, "b": b}).item(), first({"b": b, "a": a}).item()) == (1, 2)


def test_static_arguments_go_by_position_or_name(compiled):
    def f(x, power, scale=1.0):
        assert isinstance(power, float)
        return x**power * scale

    for jitted in (fgrad.jit(f, static_argnums=1), fgrad.jit(f, static_argnames="power")):
        assert [jitted(torch.tensor(2.0), 3.0, 2.0).item(), jitted(torch.tensor(2.0), power=2.0).item()] == [
            16,
            4,
        ]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, rate: x.float() * rate,
        lambda x, rate: x.float().sum() * (1 - rate / 2) ** 2,
        lambda x, rate: x.bfloat16()[0] + 2 / rate,
        lambda x, rate: x.long() * -rate,
        lambda x, rate: x.sum() * (rate // 0.125 + 1 % rate) * torch.tensor(rate),
        lambda x, rate: x * ((rate > 0) + (rate < 3)),
        lambda x, rate: x.float().clamp(max=rate) if rate > 0 else x,
        lambda x, rate: x * 2 if rate == "auto" else x * (rate != "auto"),
        lambda x, rate: (torch.div(rate, 3), torch.asarray(rate), torch.ones(2).long() // rate),
        lambda x, rate: torch.distributions.Normal(x, rate).log_prob(x * 2),
        lambda x, rate: torch.distributions.Normal(rate, rate).log_prob(x),
    ],
)
def test_a_float_is_traced_and_widens_nothing(compiled, f):
    torch.set_default_dtype(torch.float32)
    x = torch.tensor([1.0, 2.0])
    for rate in (0.5, 0.25, 2.0):
        torch.testing.assert_close(fgrad.jit(f)(x, rate), f(x, rate))
    assert len(compiled) == 1


def test_floats_keep_their_value_semantics(compiled):
    def f(x, rate):
        total = rate
        total += x
        half = rate
        half /= 2
        return total * half, rate

    result, rate = fgrad.jit(f)(torch.ones(2), 3.0)
    assert (result.tolist(), rate, type(rate)) == ([6, 6], 3.0, float)


@pytest.mark.filterwarnings("ignore::fgrad.FgradWarning")
@pytest.mark.parametrize("name", ["truediv", "floordiv", "mod", "pow", "ifloordiv", "imod"])
def test_arithmetic_on_floats_is_pythons(compiled, name):
    def outcome(function, *args):
        try:
            return repr(function(*args))
        except ArithmeticError as error:
            return type(error)

    op = getattr(operator, name)
    for f in (lambda a, b: op(a, b), lambda a, b: op(0.3, b), lambda a, b: op(a, 0.1)):
        for args in itertools.product([1.0, 0.1, -0.3, 0.0, 1e300, torch.inf], repeat=2):
            assert outcome(fgrad.jit(f), *args) == outcome(f, *args), args
    assert len(compiled) == 3


CLAMPS = [
    lambda w, c: w.clamp(-c, c),
    lambda w, c: torch.clip(input=w, min=-1, max=c),
    lambda w, c: w.clamp_min(c) + torch.clamp_max(w, -c),
    lambda w, c: (w * 1).clamp_(None, c),
    lambda w, c: fgrad.vmap(lambda v: v.clamp(c, -c) + v.clamp(min=c))(w),
]


@pytest.mark.parametrize("f", CLAMPS)
def test_a_float_as_a_bound_gives_the_same_derivatives(compiled, f):
    def both(w, c):
        return f(w, c), fgrad.grad(lambda w, c: f(w, c).sum())(w, c)

    w = torch.tensor([0.5, 1, -1, 2, torch.nan])
    for c in (1.0, 0.5):
        torch.testing.assert_close(fgrad.jit(both)(w, c), both(w, c), equal_nan=True)
    assert len(compiled) == 1


def test_a_float_keeps_its_range_beside_half_precision(compiled):
    def f(x, scale):
        return x * scale, scale * x, x.clone().mul_(scale), (x * 1e5) / scale

    x = torch.tensor(0.25, dtype=torch.float16)
    assert_same(fgrad.jit(f)(x, 2.0**16), f(x, 2.0**16))


TABLE = {"scale": torch.ones(())}


def scaled(x):
    return x * TABLE["scale"]


def test_closures_and_globals_are_read_anew(compiled, monkeypatch):
    @dataclass
    class Holder:
        shift: torch.Tensor

    holder, first = Holder(torch.zeros(())), torch.ones(3)
    second = first
    f = fgrad.jit(lambda x: fgrad.vmap(scaled)(x) + holder.shift + first.sum() - second.sum() + len(first))
    x = torch.ones(1)
    assert f(x).item() == 4
    holder.shift += 1
    monkeypatch.setitem(TABLE, "scale", torch.full_like(TABLE["scale"], 10))
    assert f(x).item() == 14
    holder = Holder(torch.tensor(5.0))
    monkeypatch.setitem(globals(), "TABLE", {"scale": torch.zeros_like(TABLE["scale"])})
    assert (f(x).item(), len(compiled)) == (8, 1)
    second = torch.zeros(3)  # was the same tensor as `first`
    assert f(x).item() == 11
    first = torch.ones(4)
    assert f(x).item() == 13


@dataclasses.dataclass
class Config:
    rate: int = 1


class Cached:
    base, square = 2, None

    def __call__(self):
        self.square = self.square or self.base**2
        return self.square


@pytest.mark.parametrize(
    ("before", "read", "change"),
    [
        ([], sum, lambda s: s.append(torch.ones(()))),
        ({}, lambda s: sum(s.values()), lambda s: s.update(a=torch.ones(()))),
        (collections.OrderedDict(a=torch.ones(())), lambda s: sum(s.values()), lambda s: s.update(b=s["a"])),
        (collections.UserDict(), lambda s: sum(s.values()), lambda s: s.update(a=torch.ones(()))),
        ({"a": 1}, lambda s: s.get("b", 0), lambda s: s.update(b=s.pop("a"))),
        ([[None]], lambda s: s[0][0] is None, lambda s: s[0].__setitem__(0, torch.ones(()))),
        ([torch.ones(())], lambda s: s[0] is None, lambda s: s.__setitem__(0, None)),
        (types.SimpleNamespace(a=0.0), lambda s: s.a, lambda s: setattr(s, "a", torch.ones(()))),
        (types.SimpleNamespace(), lambda s: getattr(s, "a", 0), lambda s: setattr(s, "a", torch.ones(()))),
        (types.SimpleNamespace(a=1), lambda s: sum(vars(s).values()), lambda s: setattr(s, "a", 2)),
        (types.SimpleNamespace(a=1), lambda s: sum(s.__dict__.values()), lambda s: setattr(s, "b", 2)),
        (types.SimpleNamespace(a0=1), lambda s: getattr(s, f"a{0}"), lambda s: setattr(s, "a0", 2)),
        (Config(), lambda s: sum(dataclasses.astuple(s)), lambda s: setattr(s, "rate", 2)),
        (Cached(), lambda s: s(), lambda s: vars(s).update(square=None, base=3)),
        ({"a"}, len, lambda s: s.add("b")),
        (np.zeros(1), lambda s: s[0], lambda s: s.fill(1)),
        (nn.Sequential(nn.Tanh()), lambda s: s(torch.ones(())), lambda s: s.__setitem__(0, nn.ReLU())),
        (nn.LeakyReLU(), lambda s: s(-torch.ones(())), lambda s: setattr(s, "negative_slope", 0.5)),
        (nn.ReLU(), lambda s: s(torch.ones(())), lambda s: s.register_forward_hook(lambda *a: a[2] * 2)),
    ],
)
def test_a_change_inside_what_it_names_is_seen(compiled, before, read, change):
    def f(x):
        return x + read(before)

    x = torch.ones(())
    first = fgrad.jit(f)(x)
    change(before)
    assert first != fgrad.jit(f)(x) == fgrad.jit(f)(x) == f(x)
    assert len(compiled) == 2


SETTING = None


class Scaled(nn.Module):
    def forward(self, x):
        return x if SETTING is None else x * SETTING


@pytest.mark.parametrize("value", [torch.tensor(2.0), 2.0, 2, False])
def test_a_rebound_variable_is_seen(compiled, monkeypatch, value):
    apply, cell = fgrad.nn.make_functional(Scaled())[0], None
    functions = [
        lambda x: x if cell is None else x * cell,
        lambda x: x if SETTING is None else x * SETTING,
        lambda x: apply({}, x),
    ]
    x = torch.ones(())
    assert [fgrad.jit(f)(x) for f in functions] == [1] * 3
    monkeypatch.setitem(globals(), "SETTING", cell := value)
    assert [fgrad.jit(f)(x) for f in functions * 2] == [value] * 6
    assert len(compiled) == 6


def test_a_rebuilt_model_or_function_is_traced_again(compiled):
    def f(x):
        return finish(apply({}, x))

    x = torch.tensor(-2.0)
    for layer, finish in [(nn.Tanh(), torch.neg), (nn.ELU(), torch.neg)]:  # noqa: B007
        apply = fgrad.nn.make_functional(layer)[0]
        assert fgrad.jit(f)(x) == fgrad.jit(f)(x) == f(x)
    for finish in (torch.exp, lambda x: x + 1, lambda x: x + 2):  # noqa: B007
        assert fgrad.jit(f)(x) == fgrad.jit(f)(x) == f(x)
    assert len(compiled) == 5


def test_what_is_equal_or_unread_compiles_nothing(compiled):
    class Trainer:
        steps = 0

        def loss(self, x):
            logger.debug("tracing")
            return finish(noisy({}, x)) * len(str(folder))

        def train(self, x):
            self.steps += 1
            return step(x)

    apply, logger, trainer = fgrad.nn.make_functional(nn.Dropout())[0], logging.getLogger("jit"), Trainer()
    step, x = fgrad.jit(trainer.loss), torch.ones(20)
    for seed in range(3):
        noisy, finish = apply.using(key=fgrad.random.key(seed)), lambda x, scale=2.0: x * scale
        folder = pathlib.Path("runs")
        logging.getLogger(f"jit.{seed}")
        assert_same(trainer.train(x), trainer.loss(x))
    assert len(compiled) == 1


def test_state_that_keeps_changing_runs_uncompiled_until_it_rests(compiled, monkeypatch):
    monkeypatch.setattr(cache, "CALLS_PER_COMPILATION", 20)
    f, x = fgrad.jit(lambda x: x * rate), torch.ones(())
    with pytest.warns(fgrad.FgradWarning, match="`rate` (changed|keeps changing)") as caught:  # noqa: PT031
        for rate in range(12):
            assert f(x) == rate
    assert (len(caught), len(compiled)) == (2, cache.FREE_COMPILATIONS)
    assert [f(x) for _ in range(10)] == [11] * 10
    assert len(compiled) == cache.FREE_COMPILATIONS + 1


def test_the_cache_keeps_no_function_or_model_alive(compiled):
    def used():
        model = nn.Sequential(Scaled())

        def f(x):
            return model(x) if x.ndim else f(x[None])

        fgrad.jit(f)(torch.ones(()))
        return weakref.ref(f), weakref.ref(model)

    references = used()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_tensor_that_is_both_passed_and_closed_over(compiled):
    x = torch.ones(2)
    f = fgrad.jit(lambda a, b: a - 2 * b + 10 * x)
    assert (f(x, x).tolist(), f(2 * x, 3 * x).tolist()) == ([9, 9], [6, 6])


READS = {
    "item": lambda x: x * x[0].item(),
    "tolist": lambda x: x * sum(x.tolist()),
    "new tensor": lambda x: torch.tensor([x[0], x[1]]),
    "new": lambda x: x.new([x[0], x[1]]) + torch.tensor(data=[x[1]]),
    "legacy tensor": lambda x: torch.Tensor([x[0]]),
    "index": lambda x: torch.arange(20)[x[0].long()],
    "list of indices": lambda x: torch.arange(20)[None][:, [x[0].long(), 1]],
    "size": lambda x: torch.zeros(x[0].long()),
    "split": lambda x: torch.arange(20).tensor_split(x[:1].long())[0],
    "mask": lambda x: torch.arange(20)[torch.arange(20) < x[0]],
    "masked_select": lambda x: torch.arange(20).masked_select(torch.arange(20) < x[0]),
    "text": lambda x: x * float(f"{x[0]:.1f}"),
    "numpy": lambda x: torch.from_numpy(np.sin(x.numpy())),
    "unique": lambda x: (torch.arange(20) % x[0]).unique(),
}


@pytest.mark.parametrize("name", READS)
def test_values_that_keep_changing_stay_right_and_name_the_line(compiled, name):
    f = READS[name]
    inputs = [torch.tensor([n, n + 1.0]) for n in range(1, 8)]
    with pytest.warns(fgrad.FgradWarning, match=r"uncompiled.*test_jit.py:\d+") as caught:
        assert_same([fgrad.jit(f)(x) for x in inputs], [f(x) for x in inputs])
    assert len(caught) == 1
    assert len(compiled) <= cache.MOST_BRANCHES


def test_a_few_branches_each_compile_once(compiled):
    def f(x):
        return x * 2 if torch.equal(x, x.abs()) else x * 3 if torch.allclose(x, -x.abs()) else x

    inputs = [torch.tensor(values) * scale for scale in (1.0, 2.0) for values in ([1, 2], [-1, -2], [1, -1])]
    assert_same([fgrad.jit(f)(x) for x in inputs], [f(x) for x in inputs])
    assert len(compiled) == 3


def test_recompiling_warns_with_the_argument_and_the_cache_is_bounded(compiled):
    def f(x, step):
        return x["ids"] + step

    x = {"ids": torch.zeros(())}
    with pytest.warns(fgrad.FgradWarning, match="argument 1 went from 4 to 5") as caught:
        assert [fgrad.jit(f)(x, step).item() for step in range(40)] == list(range(40))
    assert (len(caught), len(cache._caches[f]._entries)) == (1, cache.MOST_SIGNATURES)


def test_plain_autograd_sees_through_it(compiled):
    f = fgrad.jit(lambda x: (x * x.detach()).sum())
    x = torch.tensor([2.0], requires_grad=True)
    with torch.no_grad():
        assert not f(x).requires_grad
    f(x).backward()
    assert x.grad.item() == 2


def test_autocast_is_part_of_the_signature(compiled):
    f, x = fgrad.jit(lambda x: F.linear(x, x)), torch.ones(2, 2, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert f(x).dtype == torch.bfloat16
    assert f(x).dtype == torch.float32


def test_nothing_is_changed_in_place(compiled):
    x = torch.ones(2)
    f = fgrad.jit(lambda y: y.mul_(2))
    assert (f(x).tolist(), f(x).tolist(), x.tolist()) == ([2, 2], [2, 2], [1, 1])
    with pytest.raises(RuntimeError, match="closure"):
        fgrad.jit(lambda y: x.add_(y))(torch.ones(2))
    assert x.tolist() == [1, 1]


def test_a_result_that_hides_tensors_is_never_stale(compiled):
    f = fgrad.jit(fgrad.per_example_grad(lambda w, x: (x @ w).sum()))
    with pytest.warns(fgrad.FgradWarning, match="ExampleGrads, which holds tensors"):
        assert [f(torch.ones(1), torch.full((1, 1), n)).norm().item() for n in (2.0, 3.0)] == [2, 3]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: fgrad.jit(lambda x, sizes: x, static_argnums=1)(1, [2]),
            TypeError,
            "argument 1.*list.*hashed",
        ),
        (lambda: fgrad.jit(lambda tree: 1)({"a": {1, 2}}), TypeError, 'argument 0 at "a".*set'),
        (
            lambda: fgrad.jit(lambda x: x, static_argnums=0)(torch.ones(1)),
            TypeError,
            "static, but it is a tensor",
        ),
        (lambda: fgrad.jit(lambda x: x, static_argnames="y"), ValueError, "'y' is none of"),
        (lambda: fgrad.jit(lambda x: x, static_argnums=1), ValueError, "1 is none of"),
        (lambda: fgrad.jit(lambda x: x + torch.rand(1))(torch.ones(1)), RuntimeError, "without a key"),
        (lambda: fgrad.jit(lambda x: x @ x)(torch.ones(2, 3)), RuntimeError, "cannot be multiplied"),
    ],
)
def test_bad_calls(compiled, call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_tensors_of_modules_classes_and_properties_are_read_anew(compiled):
    settings = types.ModuleType("settings")

    class Holder:
        @property
        def value(self):
            return settings.second

    holder, queue = Holder(), collections.deque(maxlen=1)
    f = fgrad.jit(lambda x: x + settings.first + Holder.shared + holder.value + queue[-1])
    for value in (1.0, 2.0):
        settings.first, settings.second, Holder.shared, last = (torch.tensor(value) for _ in range(4))
        queue.append(last)
        assert f(torch.zeros(())).item() == 4 * value
    assert len(compiled) == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda x, rate: nn.Parameter(x, requires_grad=False) * 2,
        lambda x, rate: nn.Parameter(x + 1, requires_grad=False) * 2,
        lambda x, rate: x * round(rate * 10),
    ],
)
def test_what_cannot_be_traced_runs_uncompiled(compiled, f):
    calls = [(torch.ones(2), 0.1), (torch.zeros(2), 0.2)]
    with pytest.warns(fgrad.FgradWarning, match="uncompiled"):
        assert_same([fgrad.jit(f)(*args) for args in calls], [f(*args) for args in calls])


def test_deep_copies_slices_and_tuples_of_other_types(compiled):
    f = fgrad.jit(lambda x, part, scales: copy.deepcopy(x)[part] * scales[0], static_argnums=2)
    assert f(torch.arange(3), slice(1, None), (2,)).dtype == torch.int64
    found = f(torch.arange(3) + 1, slice(1, None), (2.0,))
    assert (found.dtype, found.tolist()) == (torch.float64, [4, 6])
