"""What `compile_graph` builds, keeps on disk and shows meanwhile."""

import collections
import concurrent.futures
import io
import os
import subprocess
import sys
import threading

import pytest
import torch

import fgrad
from fgrad import _torch
from fgrad._staging import compiling, progress, store
from fgrad._torch import tracing
from fgrad._torch.compiler import cpp, graphs, lowering

aten = torch.ops.aten


def traced(f, *inputs):
    return tracing.trace(lambda *args: list(f(*args)), inputs)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache. Only the precompiled header comes from the shared one, since it takes seconds."""
    shared, compiler = store.folder(), cpp.Compiler
    monkeypatch.setattr(cpp, "Compiler", lambda folder, machine: compiler(shared, machine))
    monkeypatch.setenv("FGRAD_CACHE_DIR", str(tmp_path))
    return store.folder()


@pytest.fixture
def lowered(monkeypatch):
    """The graphs that Inductor writes code for. Each compilation finds the memory of a new process."""

    class Forgetful(collections.OrderedDict):
        def __setitem__(self, key, value):
            pass

    found, lower = [], lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda graph, inputs: found.append(graph) or lower(graph, inputs))
    monkeypatch.setattr(compiling, "_shared", Forgetful())
    monkeypatch.setattr(_torch, "inductor", lambda *args: pytest.fail("It took the ordinary path."))
    return found


# ---------------------------------------------------------------- the tracer


def test_a_trace_repeats_writes_lists_of_results_and_constants():
    table = torch.arange(3.0)

    def f(x):
        fresh = torch.tensor([1.0, 2, 3])
        fresh[1:] += x[0, :2]
        in_place = x.clone().t_().unsqueeze_(0).transpose_(0, 2).squeeze_()
        return fresh, *(x @ table).split(1), x.max(1).indices, in_place

    graph, x = traced(f, torch.randn(2, 3)), torch.randn(2, 3)
    for _ in range(2):
        torch.testing.assert_close(graph(x), list(f(x)))
        table += 1


def test_traces_nest_and_are_known_as_such():
    def outer(x):
        with _torch.untraced():
            assert not _torch.is_tracing()
            inner.append(traced(lambda y: [y.cos() * _torch.is_tracing()], x))
        return [x.sin()]

    inner, x = [], torch.ones(2)
    assert list(graphs.operators(traced(outer, x).graph)) == [aten.sin.default]
    assert torch.equal(inner[0](x)[0], x.cos())


def test_a_trace_never_bakes_in_a_value():
    with pytest.raises(RuntimeError, match="reads a value"):
        traced(lambda x: [x * x.item()], torch.ones(()))
    with torch.inference_mode(), pytest.raises(RuntimeError, match="reads a value"):
        traced(lambda x: [x[:1] * x[:1].is_nonzero()], torch.ones(2))


# ---------------------------------------------------------------- simplifying


def test_equal_small_results_are_computed_once_and_unused_ones_never():
    def f(small, large):
        small.exp()
        alike = small.t().t().detach().unsqueeze(0).view(6).view(2, 3).sin(), small.sin()
        different = small.long() * 1, small.long() * 1.0, 1 / (small * 0.0), 1 / (small * -0.0)
        return *alike, *different, large.cos(), large.cos()

    inputs = torch.rand(2, 3), torch.rand(300, 300)
    graph = traced(f, *inputs)
    graphs.simplify(graph.graph)
    graph.recompile()
    counts = collections.Counter(op.overloadpacket for op in graphs.operators(graph.graph))
    assert [counts[op] for op in (aten.sin, aten.cos, aten.exp, aten.view, aten.t)] == [1, 2, 0, 0, 0]
    torch.testing.assert_close(graph(*inputs), list(f(*inputs)))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.clone().add_(1),
        lambda x: torch.rand_like(x),
        lambda x: torch.batch_norm(x, None, None, x[0].clone(), x[1].clone(), True, 0.1, 1e-5, False),
        lambda x: torch._assert_async(x.sum() > 0) or x,
        lambda x: fgrad.debug.print("{}", x) or x,
    ],
)
def test_graphs_with_effects_are_not_pure(f):
    assert not graphs.is_pure(traced(lambda x: [f(x)], torch.ones(2, 2)).graph)


# ---------------------------------------------------------------- the cache


def test_all_that_decides_the_code_is_in_the_digest(monkeypatch):
    def digest(f=lambda x, y: x * 2 - y, x=None):
        inputs = [torch.ones(2, 2) if x is None else x, torch.rand(2, 2)]
        return compiling._digest(traced(lambda *args: [f(*args)], *inputs).graph, inputs)

    assert digest() == digest(lambda a, b: a.mul(2).sub(b), torch.zeros(2, 2))
    found = [
        digest(),
        digest(lambda x, y: y * 2 - x),
        digest(lambda x, y: x * 2.0 - y),
        digest(lambda x, y: x * 2.0000000000000004 - y),
        digest(lambda x, y: (x * 2).sub(y, alpha=3)),
        *(digest(x=x) for x in (torch.ones(2, 2).T, torch.ones(2, 2).double(), torch.ones(1, 2))),
    ]
    for owner, name, value in [
        (torch, "get_num_threads", lambda: 99),
        (torch, "get_default_dtype", lambda: torch.float16),
        (torch, "are_deterministic_algorithms_enabled", lambda: True),
        (store, "machine", lambda: "another CPU"),
        (store, "release", lambda: "another fgrad"),
    ]:
        monkeypatch.setattr(owner, name, value)
        found.append(digest())
    monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE", "1")
    assert len({*found, digest(), None}) == len(found) + 2


def test_a_stored_graph_gives_the_same_bits_and_holds_no_tensor(folder, lowered):
    def run(secret):
        graph = traced(lambda x: [(x @ x).tanh() * secret[0] + secret, x.detach(), x], x)
        found = compiling.compile_graph(graph, [x])(x)
        torch.testing.assert_close(list(found), graph(x))
        assert (found[1] is x, found[2] is x) == (False, True)
        return found[0]

    x, secret = torch.randn(2, 2), torch.tensor([1234.5678, 8765.4321])
    cold, warm, _ = run(secret), run(secret), run(secret + 1)
    (entry,) = folder.iterdir()
    assert (torch.equal(cold, warm), len(lowered)) == (True, 1)
    assert not any(text in entry.read_bytes() for text in (secret[0].numpy().tobytes(), b"1234.5"))
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.write_bytes(entry.read_bytes()[:-100])
    assert (torch.equal(run(secret), cold), torch.equal(run(secret), cold), len(lowered)) == (True, True, 2)


def test_forward_mode_complex_numbers_and_graphs_without_kernels(lowered):
    x = torch.randn(3, 3, dtype=torch.float64)
    for f in (
        fgrad.hessian(lambda x: (x @ x).tanh().sum()),
        lambda x: (z := torch.complex(x, x.T)).conj() @ z + z.conj().imag,
        lambda x: (x @ x, x.T),
        lambda x: x,
    ):
        torch.testing.assert_close(fgrad.jit(f)(x), f(x))


def test_operators_of_other_libraries_are_compiled_but_not_stored(folder, lowered):
    library = torch.library.Library("fgrad_tests_compiling", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
    x, twice = torch.ones(2), torch.ops.fgrad_tests_compiling.twice
    assert compiling.compile_graph(traced(lambda x: [twice(x)], x), [x])(x)[0].tolist() == [2, 2]
    assert list(folder.iterdir()) == []


def test_strides_that_count_from_the_start_of_an_inputs_memory():
    def digest(x):
        return compiling._digest(traced(lambda x: [x.as_strided((2,), (1,), 2) + 1], x).graph, [x])

    x = torch.arange(8.0)
    graph = traced(lambda x: [x.as_strided((2,), (1,), 2)], x).graph
    assert digest(x[:4]) != digest(x[2:6])
    assert [compiling._is_plain(graph, [part]) for part in (x[:4], x[2:6])] == [True, False]


def test_a_wrong_layout_is_refused(lowered):
    x = torch.ones(2, 3)
    with pytest.raises(AssertionError, match="stride"):
        compiling.compile_graph(traced(lambda x: [x + 1], x), [x])(torch.ones(3, 2).T)


def test_entries_that_are_damaged_renamed_or_open_to_others_are_ignored(folder):
    path = folder / "key.step"
    for spoil in (
        lambda: path.write_bytes(b""),
        lambda: path.write_bytes(path.read_bytes().replace(b"code", b"cody")),
        lambda: store.write("other", ["code"]) or (folder / "other.step").replace(path),
        lambda: path.chmod(0o666),
    ):
        store.write("key", ["code", [b"library"]])
        assert store.read("key") == ["code", [b"library"]]
        spoil()
        assert store.read("key") is None


def test_writers_at_the_same_time_leave_whole_entries(folder):
    def work(n):
        store.write("key", [bytes([n]) * 100_000])
        return len(set(store.read("key")[0]))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(40))) == {1}
    assert [path.name for path in folder.iterdir()] == ["key.step"]


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 3500)
    (folder / "tmp_of_a_killed_process").mkdir()
    for age, name in enumerate("abc"):
        store.write(name, [bytes(1000)])
        os.utime(folder / f"{name}.step", (age, age))
    os.utime(folder / "tmp_of_a_killed_process", (0, 0))
    store.read("a")
    store.write("d", [bytes(1000)])
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d"]


def test_the_folder_is_the_users_own(folder, tmp_path, monkeypatch):
    folder.chmod(0o777)
    with pytest.warns(fgrad.FgradWarning, match="other users can write to it.*FGRAD_CACHE_DIR"):
        store.write("key", ["code"])
    assert (store.read("key"), list(folder.iterdir())) == (["code"], [])
    monkeypatch.delenv("FGRAD_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert store.folder() == tmp_path / "xdg/fgrad/jit"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert store.folder() == tmp_path / ".cache/fgrad/jit"


PROGRAM = """
import sys, torch, fgrad

def loss(w, key):
    value = (w @ fgrad.random.normal(key, (4, 4))).tanh().sum()
    fgrad.debug.print("loss {}", value)
    return value

print(fgrad.jit(fgrad.grad(loss))(torch.ones(4, 4), fgrad.random.key(0)).tolist())
print([name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules])
"""


@pytest.mark.slow
def test_a_new_process_loads_the_step_without_the_compiler(tmp_path):
    def run(program=PROGRAM):
        settings = {**os.environ, "FGRAD_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", program], env=settings, text=True).splitlines()

    cold, warm = run(), run()
    assert (len(cold), cold[:2], warm[2]) == (3, warm[:2], "[]")
    (header,), (entry,) = tmp_path.glob("jit/*.gch"), tmp_path.glob("jit/*.step")
    entry.unlink()
    os.truncate(header, 1_000_000)
    assert (run()[:2], entry.exists(), header.exists()) == (cold[:2], True, False)


# ---------------------------------------------------------------- progress


def test_only_a_long_compilation_shows_its_stage(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "compiling C++" in text:
                shown.set()
            return super().write(text)

    shown = threading.Event()
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    with progress.Stages(1200):
        pass
    assert terminal.getvalue() == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.Stages(1200) as stages:
        stages.now = "compiling C++"
        assert shown.wait(60)
    assert "jit is compiling 1,200 operations: compiling C++ [" in terminal.getvalue()
