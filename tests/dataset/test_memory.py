"""Batches and groups of queries are sized from the memory, and halved when it runs out."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import fgrad
from fgrad._dataset import room, sizing
from fgrad._dataset.passes import Passes
from fgrad._factors import memory
from fgrad.influence import fit, queries
from fgrad.influence.methods.base import Dot
from tests.small_memory import WIDE, Allocator, wide_loss, wide_task
from tests.truth import assert_close

PARAMS, DATA = wide_task()
QUERIES = DATA[0][:7], DATA[1][:7]
EXAMPLE = 4 * WIDE  # the numbers in its largest tensor


def gradients(loss, params, data):
    rows = zip(*(part.split(1) for part in data), strict=True)
    each = (torch.func.grad(loss)(params, *row) for row in rows)
    return torch.stack([torch.cat([g.flatten() for g in grads.values()]) for grads in each])


DOTS = gradients(wide_loss, PARAMS, QUERIES) @ gradients(wide_loss, PARAMS, DATA).T


@pytest.fixture
def free(monkeypatch):
    """Sets the free memory."""
    monkeypatch.setattr(room, "_NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(sizing, "_FEW_BYTES", 0)
    return lambda size: monkeypatch.setattr(memory, "available", lambda device: size)


@pytest.fixture
def passes(monkeypatch):
    """The title of each pass, and the sizes of its batches."""
    found, batches = [], Passes.batches

    def noted(self, title, *arguments):
        found.append((title, sizes := []))
        for batch in batches(self, title, *arguments):
            sizes.append(batch.examples.size)
            yield batch

    monkeypatch.setattr(Passes, "batches", noted)
    return found


def test_a_small_model_keeps_its_batches(passes):
    params, data = wide_task(600)
    fit(wide_loss, params, data, method="dot").self_influence()
    assert [sizes for _, sizes in passes] == [[256, 256, 88]] * 2


@pytest.mark.parametrize("batch_size", [None, 24])
def test_batches_are_planned_within_the_free_memory(free, batch_size):
    free(30 * 8 * EXAMPLE * 5)
    fitted = fit(wide_loss, PARAMS, DATA, method="dot", batch_size=batch_size)
    with Allocator() as allocator:
        assert_close(fitted.scores(QUERIES), DOTS)
    assert 2 * EXAMPLE <= allocator.largest <= 8 * EXAMPLE


def test_the_peak_on_a_cpu_does_not_grow_with_the_data(monkeypatch):
    monkeypatch.setattr(sizing, "WORKING_BYTES", 20 * 8 * EXAMPLE)
    largest = []
    for size in (50, 200):
        with Allocator() as allocator:
            fit(wide_loss, *wide_task(size), method="dot").top_k(QUERIES, 3)
        largest.append(allocator.largest)
    assert max(largest) < 25 * EXAMPLE


def test_longer_examples_get_smaller_batches(free, passes):
    free(100 * 8 * EXAMPLE * 5)
    ready_made = [wide_task(16, length)[1] for length in (2, 32, 2)]
    found = fit(wide_loss, PARAMS, DataLoader(ready_made, None), method="dot").self_influence()
    assert_close(found, torch.cat([gradients(wide_loss, PARAMS, b) for b in ready_made]).square().sum(1))
    first, *long, last = passes[-1][1]
    assert first == last == 16 >= 4 * max(long)


def test_what_does_not_grow_with_the_batch_does_not_shrink_it(free, passes):
    def loss(table, ids):
        return F.embedding(ids, table).sum(1).sin().mean() + table.square().sum()

    free(20 * 400_000)
    fit(loss, torch.randn(50_000, 2), torch.arange(256), method="dot").self_influence()
    assert passes[-1][1] == [256]


QUESTIONS = {
    "scores": lambda fitted, folder: fitted.scores(QUERIES),
    "mean": lambda fitted, folder: fitted.top_k(QUERIES, 3, reduction="mean"),
    "measure": lambda fitted, folder: fitted.scores(QUERIES, lambda *args: wide_loss(*args).exp()),
    "self_influence": lambda fitted, folder: fitted.self_influence(),
    "token_scores": lambda fitted, folder: fitted.token_scores(QUERIES, DATA),
    "index": lambda fitted, folder: fgrad.influence.index(fitted, folder).scores(QUERIES),
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_question_that_runs_out_starts_again_and_remembers(question, tmp_path, monkeypatch):
    monkeypatch.setattr("fgrad.influence.indexing.store.MAX_SHARD_ROWS", 16)
    fitted, other = (fit(wide_loss, PARAMS, DATA, method="ekfac", damping=0.1) for _ in range(2))
    expected = QUESTIONS[question](other, tmp_path / "expected")
    with Allocator(8 * EXAMPLE if question != "scores" else EXAMPLE * 2) as allocator:
        torch.testing.assert_close(QUESTIONS[question](fitted, tmp_path / "first"), expected)
        failures = allocator.failures
        torch.testing.assert_close(QUESTIONS[question](fitted, tmp_path / "second"), expected)
    assert 0 < failures == allocator.failures


@pytest.mark.parametrize(
    "settings",
    [{"data": DATA}, {"data": DATA, "batch_size": 20}, {"data": DataLoader(TensorDataset(*DATA), 20)}],
)
def test_a_fit_that_runs_out_gives_the_same_numbers(settings):
    expected = fit(wide_loss, PARAMS, DATA, method="ekfac", damping=0.1).scores(QUERIES)
    with Allocator(6 * EXAMPLE) as allocator:
        assert_close(
            fit(wide_loss, PARAMS, method="ekfac", damping=0.1, **settings).scores(QUERIES), expected
        )
    assert allocator.failures


def test_second_derivatives_that_run_out_start_again():
    matrix = fgrad.curvature.hessian(wide_loss, PARAMS, DATA)
    expected = torch.func.jvp(lambda p: torch.func.grad(wide_loss)(p, *DATA), (PARAMS,), (PARAMS,))[1]
    with Allocator(6 * EXAMPLE) as allocator:
        torch.testing.assert_close(matrix(PARAMS), expected)
    assert allocator.failures


def test_a_stored_fit_does_not_depend_on_the_memory(free, tmp_path):
    for name, size in {"large": 2**40, "small": 10 * 8 * EXAMPLE * 5}.items():
        free(size)
        fit(wide_loss, PARAMS, DATA, method="dot").save(tmp_path / name)
    small, large = (fgrad.tree.leaves(fgrad.load(tmp_path / name)) for name in ("small", "large"))
    for ours, theirs in zip(small, large, strict=True):
        assert torch.allclose(ours, theirs) if isinstance(ours, torch.Tensor) else ours == theirs
    assert_close(fgrad.influence.load(tmp_path / "large", wide_loss, PARAMS, DATA).scores(QUERIES), DOTS)


def contrastive(params, x, y):
    hidden = (x[..., None] * torch.linspace(-1, 2, WIDE, dtype=x.dtype) * params["scale"]).sin().mean(2)
    points = hidden @ params["head"]
    return F.cross_entropy(points @ points.T, torch.arange(len(x)))


def test_examples_that_interact_stay_together(monkeypatch):
    expected = fit(contrastive, PARAMS, DATA, method="dot", batch_size=12).scores(QUERIES)
    whole = fit(contrastive, PARAMS, DATA, method="dot").scores(QUERIES)
    monkeypatch.setattr(sizing, "WORKING_BYTES", 1)
    assert_close(fit(contrastive, PARAMS, DATA, method="dot").scores(QUERIES), whole)
    fitted = fit(contrastive, PARAMS, DATA, method="dot", batch_size=12)
    with Allocator(8 * EXAMPLE), pytest.raises(MemoryError, match=r"interact.*smaller batch_size"):
        fitted.scores(QUERIES)
    assert_close(fitted.scores(QUERIES), expected)


def test_queries_that_a_measure_compares_stay_together(monkeypatch):
    expected = fit(wide_loss, PARAMS, DATA, method="dot").scores(QUERIES, contrastive)
    monkeypatch.setattr(sizing, "WORKING_BYTES", 1)
    assert_close(fit(wide_loss, PARAMS, DATA, method="dot").scores(QUERIES, contrastive), expected)


def test_a_batch_that_cannot_be_cut_is_refused_with_what_would_fit(free):
    free(50 * 8 * EXAMPLE)
    with pytest.raises(MemoryError, match=r"A batch of 200 examples needs.*up to about \d+ would fit"):
        fit(contrastive, *wide_task(200), method="dot")


def test_an_example_that_cannot_fit_is_refused(free):
    with Allocator(EXAMPLE // 2), pytest.raises(MemoryError, match="Select fewer parameters"):
        fit(wide_loss, PARAMS, DATA)
    free(8 * EXAMPLE)
    with pytest.raises(MemoryError, match=r"one example needs more.*activation checkpoints"):
        fit(wide_loss, PARAMS, DATA)


class Words(torch.nn.Sequential):
    def __init__(self):
        layers = torch.nn.Embedding(300, 40), torch.nn.Linear(40, 40), torch.nn.Linear(40, 300)
        super().__init__(*layers)
        self[2].weight = self[0].weight


@pytest.fixture
def words(float64):
    apply, params, _ = fgrad.nn.make_functional(Words())
    ids = torch.randint(300, (12, 3))

    def loss(params, ids):
        return F.cross_entropy(apply(params, ids).flatten(0, 1), ids.flip(1).flatten())

    rows = torch.stack([fgrad.tree.ravel(fgrad.grad(loss)(params, row))[0] for row in ids.split(1)])
    return fit(loss, params, ids, method="dot", batch_size=5), ids, rows @ rows.T


def test_groups_of_queries_follow_the_memory(words, free, passes):
    fitted, ids, expected = words
    counts = []
    for size in 2**30, 300_000:
        free(size)
        passes.clear()
        assert_close(fitted.scores(ids), expected)
        counts.append([title for title, _ in passes].count("training data"))
    assert counts[0] == 1 < counts[1] < len(ids)


def test_groups_of_queries_are_halved(words, monkeypatch):
    (fitted, ids, expected), sizes, probe = words, [], Dot.probe

    def short_of_memory(self, queries):
        sizes.append(queries.size)
        if queries.size > 4:
            raise MemoryError
        return probe(self, queries)

    monkeypatch.setattr(Dot, "probe", short_of_memory)
    assert_close(fitted.scores(ids), expected)
    assert sizes[0] == 12
    assert sizes[-4:] == [3] * 4


def test_a_sum_of_queries_stays_in_factors(words):
    fitted, ids, expected = words
    assert_close(fitted.scores(ids, reduction="mean"), expected.mean(0, keepdim=True))
    [[total]] = queries.gradients_of([fitted.members[0].scored], ids[:6], None, "sum")
    assert total.nbytes < 8 * total.space.size


def waves(p, x):
    hidden = x[..., None] * torch.linspace(0, 1, 500)
    for _ in range(8):
        hidden = (hidden * p["scale"]).sin()
    return hidden.mean(1)[:, :3]


def test_an_interaction_that_pieces_are_too_small_for_is_found(monkeypatch):
    def worst_16(p, x, y):
        return F.cross_entropy(waves(p, x), y, reduction="none").topk(min(16, len(y))).values.mean()

    params, data = {"scale": torch.tensor(1.5)}, (torch.randn(32, 4), torch.arange(32) % 3)
    want = fit(worst_16, params, data, method="dot", batch_size=32)
    monkeypatch.setattr(sizing.Sizing, "cut", lambda *_: sizing.Cut(8))
    found = fit(worst_16, params, data, method="dot", batch_size=32)
    assert "interact" in repr(found)
    assert_close(found.scores(data), want.scores(data), 1e-4)


def test_queries_for_a_measure_are_sized_by_the_measure(free):
    params, data = {"scale": torch.tensor(1.5)}, (torch.randn(4, 4), torch.arange(4) % 3)
    fitted = fit(lambda p, x, y: F.cross_entropy(waves(p, x), y), params, data, method="dot")
    asked = torch.randn(8, 32), lambda p, x: waves(p, x).sum()
    want = fitted.scores(*asked)
    free(10_000_000)
    assert_close(fitted.scores(*asked), want, 1e-4)


def test_a_call_that_cannot_fit_leaves_the_batches_as_they_were(passes):
    def too_large(*_):
        raise MemoryError

    fitted = fit(wide_loss, PARAMS, DATA, method="dot")
    with pytest.raises(MemoryError):
        fitted.scores(QUERIES, too_large)
    fitted.self_influence()
    assert passes[-1][1] == [len(DATA[0])]
