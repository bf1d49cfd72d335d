"""The index against the fit that it stands for, and against crashes, damage and mix-ups."""

import errno
import os
import random
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fgrad
from fgrad._dataset.training import Training
from fgrad.influence import ensemble, fit
from fgrad.influence.indexing import identity, index, store
from fgrad.io import StorageError

pytestmark = pytest.mark.usefixtures("float64")
forks = pytest.mark.skipif(
    not hasattr(os, "fork") or torch.cuda.is_available(), reason="needs fork, which CUDA does not survive"
)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "index1"


def numbers(*shape, start=0):
    """The same on every machine, to the bit."""
    count = torch.Size(shape).numel()
    return ((torch.arange(start, start + count) ** 2 * 37 % 101 - 50) / 64).reshape(shape)


def examples(size, start=0):
    return numbers(size, 4, start=start), torch.arange(size) % 3


def weights(start=0):
    """43 parameters."""
    shapes = {"w1": (5, 4), "b1": (5,), "w2": (3, 5), "b2": (3,)}
    return {name: numbers(*shape, start=start + 7 * n) for n, (name, shape) in enumerate(shapes.items())}


def measure(p, x, y):
    return F.cross_entropy(F.linear(F.linear(x, p["w1"], p["b1"]).tanh(), p["w2"], p["b2"]), y)


def loss(p, x, y):
    return measure(p, x, y) + 0.05 * p["w1"].square().sum()


def fitted(method="dot", size=21, **given):
    given = {"loss": loss, "params": weights(), "data": examples(size), "batch_size": 6} | given
    return fit(method=method, **{"damping": 0.3, "progress": False} | given)


def queries():
    return examples(4, start=500)


def close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def shards(folder):
    return sorted(folder.glob("rows-*"))


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(store, "MAX_SHARD_ROWS", 8)
    monkeypatch.setattr(identity, "SAMPLES", (0, 16))


@pytest.fixture
def built(tmp_path, float64, _small_shards):
    return index(fitted(), tmp_path)


def full_disk(monkeypatch, after):
    """Lets so many shards through."""
    left, sync = [after], os.fsync

    def failing(descriptor):
        if os.fstat(descriptor).st_size == 8 * 44 * 8 + 32:
            left[0] -= 1
            if left[0] < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)


# Values

FITS = {
    "dot": lambda: fitted("dot"),
    "cos": lambda: fitted("cos"),
    "exact": lambda: fitted("exact", 25),
    "exact, kernel": lambda: fitted("exact", 10),
    "exact, Hessian": lambda: fitted("exact", curvature="hessian", damping=3.0),
    "trak, kernel": lambda: fitted("trak"),
    "trak, projected": lambda: fitted("trak", dim=32),
    "ekfac": lambda: fitted("ekfac"),
    "arnoldi": lambda: fitted("arnoldi", rank=5),
    "within": lambda: fitted("ekfac", within={"w1": slice(2)}),
    "on": lambda: fitted("ekfac").on(examples(9, start=40)),
}


@pytest.mark.parametrize("name", FITS)
def test_whole_rows_give_the_scores_of_the_fit(tmp_path, name):
    exact = FITS[name]()
    found = index(exact, tmp_path)
    close(found.scores(queries()), exact.scores(queries()))
    close(found.self_influence(), exact.self_influence())
    close(*(source.scores(queries(), measure, reduction="mean") for source in (found, exact)))


def test_ensembles_keep_their_weights(tmp_path):
    data = examples(12)
    exact = ensemble([fitted("ekfac", data=data), fitted("cos", data=data, params=weights(3))], [2.0, -0.5])
    found = index(exact, tmp_path)
    close(found.scores(queries()), exact.scores(queries()))
    close(found.self_influence(), exact.self_influence())
    assert repr(found).endswith("2 members, 12 examples, rows of 86 numbers)")


@pytest.mark.parametrize(
    ("method", "options", "dim"),
    [
        ("dot", {}, 1024),
        ("ekfac", {}, 1024),
        ("trak", {}, 1024),
        ("exact", {}, 1024),
        ("trak", {"dim": 512}, 256),
    ],
)
def test_projected_scores_are_near(tmp_path, method, options, dim):
    params = {"w1": torch.randn(128, 4), "b1": torch.randn(128), "w2": torch.randn(3, 128) / 16}
    exact = fitted(method, 12, params=params | {"b2": torch.zeros(3)}, batch_size=12, **options)
    found = index(exact, tmp_path, dim=dim)
    data, expected = examples(12), exact.self_influence()
    errors = (found.scores(data) - exact.scores(data)) / (expected[:, None] * expected).sqrt()
    assert 1e-4 < errors.square().mean().sqrt() < 3 / dim**0.5


def test_float32_keeps_its_digits_at_small_damping(tmp_path):
    params, (x, y), (qx, qy) = {k: v.float() for k, v in weights().items()}, examples(10), queries()
    found = index(fitted("exact", params=params, data=(x.float(), y), damping=1e-6), tmp_path)
    expected = fitted("exact", 10, damping=1e-6).scores(queries())
    close(found.scores((qx.float(), qy)), expected.float(), 1e-3)


@pytest.mark.parametrize("method", ["ekfac", "trak", "exact"])
def test_a_float32_table_with_automatic_damping_opens_at_another_batch_size(tmp_path, method):
    def of_tokens(p, tokens):
        return F.cross_entropy(F.linear(F.embedding(tokens[:, :-1], p["in"]), p["out"]).mT, tokens[:, 1:])

    params = {name: torch.randn(9, 4, dtype=torch.float32) for name in ("in", "out")}
    tokens = torch.randint(9, (20, 4))
    first, second = (fit(of_tokens, params, tokens, method=method, batch_size=size) for size in (20, 7))
    index(first, tmp_path)
    close(index(second, tmp_path).scores(tokens), second.scores(tokens), 1e-3)


@pytest.mark.slow
def test_a_kernel_at_small_damping_opens_after_a_refit_that_rounds_otherwise(tmp_path):
    shapes = {"w1": (128, 4), "b1": (128,), "w2": (3, 128), "b2": (3,)}
    params = {name: torch.randn(shape, dtype=torch.float32) for name, shape in shapes.items()}
    params["w2"] /= 16
    data = torch.randn(300, 4, dtype=torch.float32), torch.randint(3, (300,))
    first, second = (fitted("exact", params=params, data=data, damping=1e-5, batch_size=n) for n in (300, 77))
    expected = index(first, tmp_path).self_influence()
    close(index(second, tmp_path).scores(data).diagonal(), expected, 1e-3)


def test_a_kernel_opens_at_another_batch_size(tmp_path):
    index(fitted("exact", 10), tmp_path)
    refit = fitted("exact", 10, batch_size=4)
    close(index(refit, tmp_path).scores(queries()), refit.scores(queries()))
    # The stored damping is the one that counts.
    close(index(fitted("exact", 10, damping=0.3001), tmp_path).scores(queries()), refit.scores(queries()))


def test_complex_parameters(tmp_path):
    x = torch.randn(5, 3, dtype=torch.complex128)
    exact = fit(lambda w, x: (x @ w).abs().square().sum(), x[0], x, method="dot")
    close(index(exact, tmp_path).scores(x), exact.scores(x))


@pytest.mark.parametrize("largest", [True, False])
def test_top_k_is_exact_and_ties_go_by_index(tmp_path, largest):
    x = torch.randint(-1, 2, (30, 2)).double()
    found = index(fit(lambda w, x: (x @ w).sum(), torch.ones(2), x, method="dot"), tmp_path)
    values, order = (x[:5] @ x.T).sort(dim=1, descending=largest, stable=True)
    top = found.top_k(x[:5], 12, largest=largest)
    assert torch.equal(top.indices, order[:, :12])
    assert torch.equal(top.values, values[:, :12])
    with pytest.raises(ValueError, match="k is 31"):
        found.top_k(x, 31)


def test_loaders_and_streams_open_the_same_index(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*examples(21), strict=True)

    expected = fitted().scores(queries())
    for data in (Stream(), DataLoader(TensorDataset(*examples(21)), 5, shuffle=True)):
        close(index(fitted(data=data, batch_size=None), tmp_path).scores(queries()), expected)


@pytest.mark.parametrize("method", ["cg", "lissa", "datainf"])
def test_methods_that_solve_for_each_gradient_are_refused(tmp_path, method):
    with pytest.raises(ValueError, match=f'"{method}".*"ekfac"'):
        index(fitted(method), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_gradient_that_is_not_finite_is_named(tmp_path):
    x, y = examples(21)
    x[13] = torch.nan
    with pytest.raises(FloatingPointError, match="training example 13"):
        index(fitted(data=(x, y)), tmp_path)


# Mismatches

CHANGES = {
    'weights differ in "b2"': lambda: fitted("ekfac", params=weights() | {"b2": torch.zeros(3)}),
    'selected parameters differ in "w1"': lambda: fitted("ekfac", within={"w1": 0}),
    "method is 'dot', but was 'ekfac'": lambda: fitted("dot"),
    "damping is 0.4, but was 0.3": lambda: fitted("ekfac", damping=0.4),
    "curvature is 'empirical_fisher'": lambda: fitted("ekfac", curvature="empirical_fisher"),
    "samples is 2, but was 1": lambda: fitted("ekfac", samples=2),
    "20 examples, but had 21": lambda: fitted("ekfac").on(examples(20)),
    "examples or their order": lambda: fitted("ekfac", data=tuple(t.flip(0) for t in examples(21))),
    "curvature was fitted on": lambda: fitted("ekfac", data=examples(21, start=1)).on(examples(21)),
    "the loss": lambda: fitted("ekfac", loss=measure),
    "number of members": lambda: ensemble([fitted("ekfac")] * 2),
}


def test_what_changed_is_named(tmp_path):
    same = fitted("ekfac")
    index(same, tmp_path)
    before = contents(tmp_path)
    for message, other in CHANGES.items():
        with pytest.raises(ValueError, match=re.escape(message)):
            index(other(), tmp_path)
    with pytest.raises(ValueError, match="dim is 8, but was 4096; seed is 1, but was 0"):
        index(same, tmp_path, dim=8, seed=1)
    assert contents(tmp_path) == before


def test_a_loss_that_changes_later_is_noticed(tmp_path):
    scale = [1.0]
    found = index(fitted(loss=lambda p, x, y: scale[0] * loss(p, x, y)), tmp_path)
    scale[0] = 2.0
    for call in (found.scores, found.append):
        with pytest.raises(ValueError, match="the loss"):
            call(queries())


def test_a_refit_with_another_basis_uses_the_stored_one(tmp_path):
    expected = index(fitted("ekfac"), tmp_path).scores(queries())
    refit = fitted("ekfac", damping=0.30001)
    method = refit.members[0].method
    method.state["bases"][2][0][:, 0] *= -1  # as good an eigenvector
    own = refit.scores(queries())
    assert torch.equal(index(refit, tmp_path).scores(queries()), expected)
    assert torch.equal(refit.scores(queries()), own)


# Appending


def test_appended_examples_follow_and_are_not_added_twice(tmp_path):
    exact, more = fitted("ekfac"), examples(11, start=200)
    found, stale = index(exact, tmp_path), index(exact, tmp_path)
    assert found.append(more) == range(21, 32)
    for data, indices in ((more, range(21, 32)), (examples(21), range(21))):
        with pytest.warns(fgrad.FgradWarning, match="Nothing was added"):
            assert stale.append(data) == indices
    expected = torch.cat([exact.scores(queries()), exact.on(more).scores(queries())], 1)
    for opened in (found, stale, index(exact, tmp_path)):
        assert len(opened) == 32
        close(opened.scores(queries()), expected)


def test_an_index_that_was_replaced_is_not_appended_to(tmp_path, built):
    shutil.rmtree(tmp_path)
    index(fitted("cos"), tmp_path)
    with pytest.raises(StorageError, match="another index"):
        built.append(queries())
    with pytest.raises(StorageError, match="another index"):
        built.scores(queries())


# Interruptions


def test_a_full_disk_loses_nothing_and_resuming_repeats_no_shard(tmp_path, monkeypatch, built):
    exact, more = fitted(), examples(24, start=200)
    with monkeypatch.context() as patch:
        full_disk(patch, after=2)
        with pytest.raises(StorageError, match=r"rows-\w+-000002\.bin: No space"):
            built.append(more)
    close(index(exact, tmp_path).scores(queries()), exact.scores(queries()))
    seen, of_loss = [], Training.of_loss

    def spy(self, batch):
        seen.extend(range(batch.start, batch.start + batch.examples.size))
        return of_loss(self, batch)

    monkeypatch.setattr(Training, "of_loss", spy)
    assert built.append(more) == range(21, 45)
    assert seen == list(range(16, 24))
    close(built.scores(queries())[:, 21:], exact.on(more).scores(queries()))


def test_an_unfinished_build_refuses_other_data_and_redoes_a_damaged_shard(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        full_disk(patch, after=1)
        with pytest.raises(StorageError, match="No space"):
            index(fitted(), tmp_path)
    with pytest.raises(ValueError, match="their order differ"):
        index(fitted(data=examples(21, start=1)), tmp_path)
    shards(tmp_path)[0].write_bytes(b"")
    close(index(fitted(), tmp_path).scores(queries()), fitted().scores(queries()))


def steps_of(work, dies_at=None):
    """Counts the calls and returns in the code that writes."""
    count = 0

    def step(frame, event, argument):
        nonlocal count
        if frame.f_code.co_filename.endswith(("store.py", "atomic.py", "building.py")):
            count += 1
            if count == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(step)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@forks
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*Nothing was added")
@pytest.mark.parametrize("count", [10, pytest.param(40, marks=pytest.mark.slow)])
def test_a_killed_build_resumes_to_the_same_bytes(tmp_path, request, count):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)  # a forked child has no thread pool
    exact, more = fitted("ekfac", batch_size=12), examples(10, start=200)

    def work(name):
        index(exact, tmp_path / name, dim=16).append(more)

    steps = steps_of(lambda: work("whole"))
    expected, states, torn = contents(tmp_path / "whole"), set(), 0
    for point in range(steps // count // 2, steps, steps // count):
        if not (child := os.fork()):
            try:
                steps_of(lambda point=point: work(str(point)), point)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        folder = tmp_path / str(point)
        states.add(len(shards(folder)))
        torn += any(folder.glob("*.tmp"))
        work(str(point))
        assert contents(folder) == expected
    assert len(states) > 3
    assert torn


def test_a_second_writer_is_refused_but_a_reader_is_not(tmp_path, built):
    with store.locked(tmp_path / "new"), pytest.raises(StorageError, match=r"index\.lock is held"):
        index(fitted(), tmp_path / "new")
    with store.locked(tmp_path):
        with pytest.raises(StorageError, match=r"index\.lock is held"):
            built.append(queries())
        assert len(index(fitted(), tmp_path)) == 21
    assert built.append(queries()) == range(21, 25)


# Damage


@pytest.mark.parametrize("name", ["notes.txt", store.FIT, store.MANIFEST])
def test_an_unrelated_folder_is_left_alone(tmp_path, name):
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(StorageError, match=re.escape(str(tmp_path))):
        index(fitted(), tmp_path)
    with pytest.raises(StorageError, match=name):
        index(fitted(), tmp_path / name)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_missing_or_truncated_file_is_named_on_opening(tmp_path, built):
    exact, before = fitted(), contents(tmp_path)
    for name in before.keys() - {store.LOCK}:
        (tmp_path / name).unlink()
        with pytest.raises(StorageError, match=f"{name} is missing"):
            index(exact, tmp_path)
        (tmp_path / name).write_bytes(before[name][:-1])
        with pytest.raises(StorageError, match=name):
            index(exact, tmp_path)
        (tmp_path / name).write_bytes(before[name])
    assert contents(tmp_path) == before


def test_shards_cannot_change_places(tmp_path, built):
    first, second, _ = shards(tmp_path)
    second.write_bytes(first.read_bytes())
    with pytest.raises(StorageError, match=f"{second.name} fails its checksum"):
        built.top_k(queries(), 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "format 3.*Upgrade"),
        ({"kind": "other"}, "not the manifest"),
        ({"parts": [[21, "../" * 11]]}, "damaged"),
        ({"shard_size": 0}, "damaged"),
        ({"removed": [3]}, "damaged"),
        ({"dtype": "int8"}, "damaged"),
    ],
)
def test_a_manifest_with_other_entries_is_refused(tmp_path, built, change, message):
    path = tmp_path / store.MANIFEST
    fgrad.io.save(path, fgrad.io.load(path) | change)
    with pytest.raises(StorageError, match=f"{store.MANIFEST}.*{message}"):
        index(fitted(), tmp_path)


def test_an_oversized_header_is_refused(tmp_path, built):
    path = tmp_path / store.MANIFEST
    path.write_bytes((2**60).to_bytes(8, "little") + path.read_bytes()[8:])
    with pytest.raises(StorageError, match=store.MANIFEST):
        index(fitted(), tmp_path)


@pytest.mark.parametrize("count", [30, pytest.param(2000, marks=pytest.mark.slow)])
def test_mutated_files_give_a_clean_error_or_the_right_scores(tmp_path, count):
    exact, draws = fitted("ekfac"), random.Random(0)
    expected = index(exact, tmp_path, dim=16).scores(queries())
    files = {name: content for name, content in sorted(contents(tmp_path).items()) if content}
    for _ in range(count):
        name, old = draws.choice(list(files.items()))
        at, length = draws.randrange(len(old)), draws.randint(1, 16)
        mutations = [
            old[:at] + bytes([old[at] ^ 1 << draws.randrange(8)]) + old[at + 1 :],
            old[:at] + draws.randbytes(length) + old[at + length :],
            old[:at] + bytes(length) + old[at:],
            old[:at] + old[at + length :],
            old[:at],
            draws.choice(list(files.values())),
        ]
        (tmp_path / name).write_bytes(draws.choice(mutations))
        try:
            outcome = index(exact, tmp_path, dim=16).scores(queries())
        except StorageError as error:
            outcome = str(error)
        assert name in outcome if isinstance(outcome, str) else torch.equal(outcome, expected)
        (tmp_path / name).write_bytes(old)


# Format version 1


def stored_fit():
    """Its members take each way to a row: factors, built gradients, a sketch of a sketch, a kernel."""
    data = examples(10)
    options = {"dot": {}, "ekfac": {}, "trak": {"dim": 16}, "exact": {}, "arnoldi": {"rank": 3}}
    return ensemble([fitted(method, data=data, **given) for method, given in options.items()])


def test_an_index_of_version_1_opens_and_grows(tmp_path, monkeypatch):
    monkeypatch.undo()
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    found = index(stored_fit(), folder, dim=8, seed=5)
    scores = found.scores(queries())
    close(scores[0, [0, 5, 9, 12]], torch.tensor(PINNED), 1e-8)
    # Rows computed today must be those that were stored then.
    assert found.append(examples(9)) == range(13, 22)
    close(found.scores(queries())[:, 13:], scores[:, :9])


PINNED = [0.1540067882, -0.1732158572, 0.1155015112, -0.4234547768]
