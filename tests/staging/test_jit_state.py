"""jit and Python state: each program runs twice over, plain and jitted, and both must end alike."""

import collections
import contextvars
import cProfile
import functools
import io
import itertools
import logging
import operator
import os
import queue
import random
import sys
import threading
import time
import types
import typing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.data import DataLoader

import fgrad
from fgrad._objects import dependencies
from tests.staging.test_jit import assert_same

pytestmark = pytest.mark.usefixtures("float64", "compiled")

STEPS = 0


class Box:
    shared = 0

    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("n",)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()

    def forward(self):
        return next(self.numbers)


class Printed(Box):
    def __str__(self):
        return str(self.n)


def count_in_text(s, x):
    s.n += 1
    return int(str(s))


def tagged():
    s = torch.ones(())
    s.n = 0
    return s


def put(owner, name, value):
    setattr(owner, name, value)
    return value


def descend(s, x):
    s.w = s.w - 0.1 * fgrad.grad(lambda w: (w - x).square().sum())(s.w)


def descend_by_entry(s, x):
    for name in s:
        s[name] = s[name] - x
    return x


def count_attribute(s, x):
    s.n += 1
    return s.n


def count_entry(s, x):
    s["n"] += 1
    return s["n"] > 3


def count_first(s, x):
    s[0] += 1
    return s[0]


def count_global(s, x):
    global STEPS
    STEPS += 1
    return STEPS


def count_on_class(s, x):
    type(s).shared += 1
    return s.shared


def count_on_function(s, x):
    count_on_function.n += 1
    return count_on_function.n


def split_key(s, x):
    s.key, key = fgrad.random.split(s.key)
    return fgrad.random.normal(key, ())


def count_later(s, x):
    if not hasattr(s, "n"):
        s.n = 0
    else:
        s.n += 1
    return s.n


def keep_previous(s, x):
    previous, s.last = s.last, x
    return 0 if previous is None else previous


def keep_last(s, x):
    s.last = x.sum()


def counter():
    n = 0

    def count():
        nonlocal n
        n += 1
        return n

    return count


def slotted():
    s = Slotted()
    s.n = 0
    return s


def filled_queue():
    items = queue.Queue()
    for n in range(9):
        items.put(n)
    return items


def local():
    s = threading.local()
    s.n = 0
    return s


# A state, what the function does with it, and the name in the warning.
PROGRAMS = {
    "params": (lambda: Box(w=torch.ones(2)), descend, r"s\.w"),
    "entries": (lambda: {"w": torch.ones(2)}, descend_by_entry, r"s\['w'\]"),
    "attribute": (lambda: Box(n=0), count_attribute, r"s\.n"),
    "tensor": (tagged, count_attribute, r"s\.n"),
    "text": (lambda: Printed(n=0), count_in_text, r"s\.n"),
    "member": (lambda: {Box(n=0)}, lambda s, x: count_attribute(*s, x), r"s\[0\]\.n"),
    "model": (lambda: fgrad.nn.make_functional(Counting())[0], lambda s, x: s({}), "iterator"),
    "slot": (slotted, count_attribute, r"s\.n"),
    "thread local": (local, count_attribute, r"s\.n"),
    "entry": (collections.Counter, count_entry, r"s\['n'\]"),
    "array": (lambda: np.zeros(3000), count_first, "`s`"),
    "long list": (lambda: [0] * 3000, count_first, "`s`"),
    "global": (Box, count_global, "STEPS"),
    "nonlocal": (counter, lambda s, x: s(), "`n`"),
    "class": (lambda: type("Own", (Box,), {"shared": 0})(), count_on_class, "shared"),
    "function": (Box, count_on_function, r"act\.n"),
    "key": (lambda: Box(key=fgrad.random.key(0)), split_key, r"s\.key"),
    "second call": (Box, count_later, r"s\.n"),
    "previous": (lambda: Box(last=None), keep_previous, r"s\.last"),
    "only written": (Box, keep_last, r"s\.last"),
    "unnamed": (lambda: Box(ab=x_()), lambda s, x: put(s, "".join("ab"), x + 1), r"s\.ab"),
    "list": (list, lambda s, x: s.append(x) or sum(s), "`s`"),
    "window": (lambda: collections.deque(maxlen=2), lambda s, x: s.append(x) or sum(s), "`s`"),
    "set": (set, lambda s, x: s.add(len(s)) or len(s), "`s`"),
    "pop": (lambda: list(range(9)).pop, lambda s, x: s(), "`s`"),
    "generator": (lambda: (n for n in range(9)), lambda s, x: next(s), "iterator `s`"),
    "cycle": (lambda: Box(it=itertools.cycle([1, 2])), lambda s, x: next(s.it), r"iterator `s\.it`"),
    "bound next": (lambda: iter(range(9)).__next__, lambda s, x: s(), "iterator"),
    "partial next": (lambda: functools.partial(next, itertools.count()), lambda s, x: s(), "iterator"),
    "loader": (lambda: iter(DataLoader(torch.arange(9.0))), lambda s, x: next(s), "iterator"),
    "file": (lambda: io.StringIO("123456789"), lambda s, x: int(s.read(1)), "iterator"),
    "queue": (filled_queue, lambda s, x: s.get(), "iterator"),
    "numpy": (Box, lambda s, x: np.random.rand(), "NumPy's global"),
    "random": (Box, lambda s, x: random.gauss(0, 1), "Python's `random`"),
    "Generator": (lambda: Box(rng=np.random.default_rng(0)), lambda s, x: s.rng.random(), "Generator"),
    "bound draw": (lambda: np.random.RandomState(0).rand, lambda s, x: s(), "draws from"),
    "Random": (lambda: random.Random(0).random, lambda s, x: s(), "draws from"),
}


def x_():
    return torch.ones(2)


# What else the function does, which decides whether its trace can stand as a call.
ENDINGS = {
    "plain": lambda x, rate: x,
    "float": lambda x, rate: x * rate,
    "untraceable": lambda x, rate: torch.from_numpy(x.numpy()),
    "writes": lambda x, rate: x.mul_(2),
}


def history(transform, make, act, ending):
    global STEPS
    STEPS = count_on_function.n = 0
    random.seed(0)
    np.random.seed(0)
    s, end = make(), ENDINGS[ending]

    def f(x, rate):
        return act(s, x + 0), end(x, rate)

    g = transform(f)
    results = [g(x_() * n, 0.5 if ending == "float" else None) for n in range(4)]
    state = vars(s) if isinstance(s, Box) else s if isinstance(s, (dict, list)) else {}
    return results, [leaf for leaf in fgrad.tree.leaves(state) if isinstance(leaf, (torch.Tensor, int))]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    "ending", ["plain", "float", *(pytest.param(name, marks=pytest.mark.slow) for name in list(ENDINGS)[2:])]
)
def test_a_function_that_changes_state_does_so_once_on_each_call(monkeypatch, name, ending):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # or draws are not taken back
    make, act, named = PROGRAMS[name]
    with pytest.warns(fgrad.FgradWarning, match=named if ending != "untraceable" else "uncompiled") as caught:
        found = history(fgrad.jit, make, act, ending)
    assert_same(found, history(lambda f: f, make, act, ending))
    assert len(caught) == 1


def test_a_stored_float_stays_a_float_and_a_refusal_changes_nothing():
    s, total = Box(rate=None, n=0), torch.zeros(2)

    def stores(x, rate):
        s.rate = rate
        return x

    def refused(x):
        s.n += 1
        s.rate = x
        return total.add_(x)

    fgrad.jit(stores)(x_(), 0.5)
    with pytest.raises(RuntimeError, match="closure"):
        fgrad.jit(refused)(x_())
    assert (type(s.rate), s.rate, s.n) == (float, 0.5, 0)


def test_a_counter_counts_even_if_only_the_caller_reads_it():
    calls, s, notes = 0, Box(n=0), {"steps": 0}

    def in_a_variable(x):
        nonlocal calls
        calls += 1
        return x + 1

    def in_an_attribute(x):
        s.n += 1
        return x + 1

    def in_a_dict(x):
        notes["steps"] += 1
        return x + 1

    for f in in_a_variable, in_an_attribute, in_a_dict:
        with pytest.warns(fgrad.FgradWarning, match="it changes"):
            assert [fgrad.jit(f)(torch.tensor(n)) for n in range(4)] == [1, 2, 3, 4]
    assert (calls, s.n, notes["steps"]) == (4, 4, 4)


def test_logs_that_are_only_written_stay_compiled(compiled):
    notes, shapes, losses = {"scale": 2}, [], []

    def f(x, rate):
        shapes.append(x.shape)
        logging.getLogger("jit").warning("tracing")
        losses.append({"loss": x.sum(), "rate": rate})
        return x.mul_(notes["scale"])

    for n in range(4):
        assert fgrad.jit(f)(x_() * n, n / 2).tolist() == [2 * n] * 2
    assert len(shapes) == len(compiled) == 1
    assert losses == [{"loss": 2 * n, "rate": n / 2} for n in range(4)]


def test_a_log_of_numbers_gets_every_entry():
    losses = []
    f = fgrad.jit(lambda x: losses.append(x.sum().item()) or x + 1)
    for n in (1, 1, 2, 1):
        f(x_() * n)
    assert losses == [2, 2, 4, 2]


def test_a_cache_filled_on_first_use_is_compiled_at_once(compiled):
    table, masks, s = None, {}, Box()

    def f(x):
        nonlocal table
        table = x + 1 if table is None else table
        if len(x) not in masks:
            masks[len(x)] = torch.arange(len(x))
        if not hasattr(s, "scale"):
            s.scale = 3
        return x * table + masks[len(x)] * s.scale

    assert (fgrad.jit(f)(x_()).tolist(), len(compiled)) == ([2, 5], 1)
    assert (fgrad.jit(f)(x_() * 2).tolist(), len(compiled)) == ([4, 7], 1)
    table = None
    assert fgrad.jit(f)(x_() * 2).tolist() == [6, 9]


def test_state_that_comes_to_rest_is_compiled(compiled):
    model = nn.Dropout()

    def f(x):
        np.random.seed(1)
        return model.eval()(x) * np.random.rand()

    assert_same([fgrad.jit(f)(x_()) for _ in range(3)], [f(x_())] * 3)
    assert len(compiled) == 1


def test_clocks_files_and_entropy_are_read_on_each_call(tmp_path):
    path = tmp_path / "scale"
    reads = (time.perf_counter, lambda: float(path.read_text()), random.SystemRandom().random)
    for read in (*reads, lambda: np.random.default_rng().random()):
        f, seen = fgrad.jit(lambda x, read=read: x * read()), set()
        with pytest.warns(fgrad.FgradWarning, match="uncompiled"):  # noqa: PT031
            for n in range(4):
                path.write_text(str(n))
                seen.add(f(torch.ones(())).item())
        assert len(seen) == 4


class Batch(typing.NamedTuple):
    x: torch.Tensor

    def counted(self):
        return self.x * count_global(None, None)


def test_state_behind_an_arguments_method_or_a_late_import(tmp_path, monkeypatch):
    def imports(batch):
        from late_settings import state

        state["n"] += 1
        return batch.x * state["n"]

    (tmp_path / "late_settings.py").write_text("state = {'n': 0}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(globals(), "STEPS", 0)
    for f in (lambda batch: batch.counted(), imports):
        with pytest.warns(fgrad.FgradWarning, match="it changes"):
            assert [fgrad.jit(f)(Batch(torch.ones(()))).item() for _ in range(4)] == [1, 2, 3, 4]
    del sys.modules["late_settings"]


def test_a_profiler_keeps_running():
    with cProfile.Profile() as profile:
        fgrad.jit(lambda x: x + 1)(x_())
        counter()
    assert any(entry.code is counter.__code__ for entry in profile.getstats())


def scaled(x):
    return x * scaled.by


def installed():
    module = types.ModuleType("installed")
    module.__file__, module.scale = "site-packages/installed.py", 1
    return module


def last_is(value):
    return lambda s: s.__setitem__(-1, value)


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: [1.0] * 3000, sum, last_is(5.0)),
        (lambda: [1.0] * 3000, lambda s: s[-1], last_is(5.0)),
        (lambda: np.ones(3000), lambda s: s.sum(), last_is(5.0)),
        (lambda: np.ones(3000), lambda s: s[-2:].sum(), last_is(5.0)),
        (lambda: dict.fromkeys(range(-1, 3000), 1), lambda s: sum(s.values()), last_is(5)),
        (lambda: set(range(3000)), lambda s: -1 in s, lambda s: s.symmetric_difference_update({0, -1})),
        (lambda: [[1, 2] for _ in range(3000)], lambda s: sum(map(sum, s)), lambda s: s[-1].append(3)),
        (
            lambda: [Box(n=1) for _ in range(300)],
            lambda s: sum(b.n for b in s),
            lambda s: put(s[-1], "n", 2),
        ),
        (lambda: Box(w0=1), lambda s: getattr(s, "w" + str(0)), lambda s: put(s, "w0", 2)),
        (lambda: Box(w0=1), lambda s: getattr(s, "w{}".format(0), 3), lambda s: put(s, "w0", 2)),  # noqa: UP032
        (lambda: Box(w0=1), lambda s: operator.attrgetter("W0".lower())(s), lambda s: put(s, "w0", 2)),
        (lambda: Box(o=Box(w0=1)), lambda s: operator.attrgetter("o.w0")(s), lambda s: put(s.o, "w0", 2)),
        (lambda: Box(o=Box(w0=1)), operator.attrgetter("o.w0"), lambda s: put(s.o, "w0", 2)),
        (
            lambda: type("A", (), {"w0": 1})(),
            lambda s: getattr(s, "W0".lower()),
            lambda s: put(type(s), "w0", 2),
        ),
        (lambda: functools.cache(lambda: {"t": 1}), lambda s: s()["t"], lambda s: s().update(t=2)),
        (lambda: functools.lru_cache(lambda: Box(t=1)), lambda s: s().t, lambda s: put(s(), "t", 2)),
        (lambda: bytearray(3000), sum, last_is(5)),
        (lambda: {"a": None}, lambda s: s.get("a", 1) or 0, dict.clear),
        (lambda: put(scaled, "by", 1), lambda s: scaled(1), lambda s: put(scaled, "by", 2)),
        (installed, lambda s: s.scale, lambda s: put(s, "scale", 2)),
        (lambda: contextvars.ContextVar("scale"), lambda s: s.get(1), lambda s: s.set(2)),
        (Box, lambda s: int(os.getenv("FGRAD_SCALE", "1")), lambda s: os.environ.update(FGRAD_SCALE="2")),
    ],
)
def test_a_change_is_seen_however_far_away(compiled, monkeypatch, make, read, change):
    monkeypatch.setenv("FGRAD_SCALE", "1")
    s = make()
    f = fgrad.jit(lambda x: x + read(s))
    first = f(torch.zeros(()))
    change(s)
    assert first != f(torch.zeros(())) == f(torch.zeros(())) == read(s)
    assert len(compiled) == 2


def test_a_data_set_that_is_not_read_is_not_compared(compiled, monkeypatch):
    monkeypatch.setattr(dependencies, "MOST_CHECKS", 200)

    class Data:
        def __init__(self):
            self.rows, self.images = [Box(n=n) for n in range(500)], np.zeros((500, 100))

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, n):
            return self.rows[n], self.images[n]

    data = Data()
    config = {"scale": 2, "rows": data.rows}
    f = fgrad.jit(lambda x: x * config["scale"] / len(data) + data.images.shape[1] + data.rows[3].n)
    assert (f(torch.tensor(500.0)), f(torch.tensor(0.0)), len(compiled)) == (105, 103, 1)
    with pytest.warns(fgrad.FgradWarning, match=r"`data\.(rows|images)` is too large"):
        assert fgrad.jit(lambda x: x + data[7][0].n)(torch.zeros(())) == 7


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "f",
    [
        lambda x: flex_attention(x, x, x),
        lambda x: flex_attention(x, x, torch.from_numpy(x.numpy())),
        lambda x: torch.while_loop(lambda y: y.norm() > 1, lambda y: (y / 2,), (x,))[0],
    ],
)
def test_higher_order_operators_run(f):
    for x in torch.randn(2, 1, 1, 4, 16, dtype=torch.float32):
        torch.testing.assert_close(fgrad.jit(f)(x), f(x))


def test_the_default_device_is_part_of_the_signature():
    f = fgrad.jit(lambda: torch.ones(2) + 1)
    assert not f().is_meta
    with torch.device("meta"):
        assert f().is_meta


def test_threads_share_compilations_and_logs(compiled):
    apply, params, _ = fgrad.nn.make_functional(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    sizes = []

    def gradient(x):
        return fgrad.grad(lambda params: apply(params, x).sum())(params)

    def step(x):
        time.sleep(0.01)  # the others run while this is traced
        sizes.append(x.sum())
        return gradient(x)

    def is_right(n):
        x = torch.ones(1 + n % 4 * n // 100, 2)
        assert_same(fgrad.jit(step)(x), gradient(x))
        return x.sum().item()

    with ThreadPoolExecutor(4) as pool:
        expected = list(pool.map(is_right, range(160)))
    assert sorted(size.item() for size in sizes) == sorted(expected)
    assert len(compiled) == len(set(expected))


def test_a_log_that_a_defaultdict_makes_gets_every_entry(compiled):
    history = collections.defaultdict(list)
    f = fgrad.jit(lambda x: history["loss"].append(x * 2) or x + 1)
    for _ in range(2):
        for n in range(4):
            f(torch.tensor(float(n)))
        assert history.pop("loss") == [0, 2, 4, 6]
    assert compiled


@pytest.mark.filterwarnings("ignore:.*it changes")
def test_a_change_to_a_pandas_table_is_seen(compiled):
    pd = pytest.importorskip("pandas")
    row, table = pd.Series({"lr": 1.0, "n": 0.0}), pd.DataFrame({"wt": np.ones(300), "name": "a"})

    def count(x, rate):
        row["n"] += 1
        return x * rate

    x = torch.ones(())
    reads = lambda: row["lr"], lambda: row.lr, lambda: table.wt.sum(), lambda: table["wt"][7]
    for read in reads:
        f, before = fgrad.jit(lambda x, read=read: x * read()), len(compiled)
        for _ in range(2):
            assert f(x) == f(x) == read()
            row["lr"] += 1
            table.loc[7, "wt"] += 1
        assert len(compiled) <= before + 2
    for _ in range(3):
        fgrad.jit(count)(x, 0.5)
    assert row["n"] == 3


def test_an_attribute_that_an_argument_names_is_seen_and_a_written_name_hides_the_rest(compiled):
    s, x = Box(alpha=1, step=0, act="relu"), torch.ones(())
    by_name = fgrad.jit(lambda name, x: x * getattr(s, name))
    assert by_name("alpha", x) == 1
    s.alpha = 2
    assert by_name("alpha", x) == 2
    written = fgrad.jit(lambda x: getattr(torch, s.act)(x) * getattr(s, "beta", 3))
    for s.step in range(10):
        assert written(x) == 3
    assert len(compiled) == 3


def test_a_global_with_a_computed_name_is_seen():
    module = types.ModuleType("settings")
    exec("w0 = 1\ndef read(): return globals()['w' + str(0)]", vars(module))
    for read in module.read, lambda: getattr(module, "w" + str(0)):
        f = fgrad.jit(lambda x, read=read: x * read())
        for module.w0 in 1, 2:
            assert f(torch.ones(())) == module.w0
