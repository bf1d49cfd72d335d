"""A result keeps the loss and the data that it was made from, or names what has changed."""

import array
import dataclasses
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from fgrad._objects.checksums import Checksum
from fgrad.influence import ensemble, fit, tracin, unrolled
from tests.truth import assert_close


def task():
    """Only example 7 has class 2, and no sample holds it."""
    y = torch.arange(12) % 2
    y[7] = 2
    return torch.randn(4, 3), (torch.randn(12, 4), y), (torch.randn(2, 4), y[:2].clone())


def plain(w, x, y):
    return F.cross_entropy(x @ w, y)


def dot(loss, w, data):
    return fit(loss, w, data, method="dot")


def scores(result, queries):
    return lambda: result.scores(queries)


# Each gives a question that can be asked again.
RESULTS = {
    "fit": lambda f, w, data, q, _: scores(fit(f, w, data, damping=0.1), q),
    "self_influence": lambda f, w, data, q, _: (
        ensemble([dot(plain, w, data), dot(f, w, data)]).self_influence
    ),
    "tracin": lambda f, w, data, q, _: scores(tracin(f, [w, 2 * w], data), q),
    "curvature": lambda f, w, data, q, _: functools.partial(fgrad.curvature.hessian(f, w, data), w),
    "index": lambda f, w, data, q, path: scores(fgrad.influence.index(dot(f, w, data), path), q),
    "unrolled": lambda f, w, data, q, _: scores(
        unrolled(f, w, data, fgrad.optim.sgd(0.1), batches=[range(6), range(6, 12)]), q
    ),
    "chunks": lambda f, w, data, q, _: fgrad.per_example_grad(f, chunk_size=5)(w, *data).norm,
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_new_binding_changes_nothing_and_a_write_is_named(name, tmp_path):
    w, data, queries = task()
    offsets = kept = torch.randn(3, 4)
    ask = RESULTS[name](lambda w, x, y: plain(w, x + offsets[y], y), w, data, queries, tmp_path)
    before = ask()
    offsets = torch.zeros(3, 4)
    assert_close(ask(), before)
    kept.numpy()[2, 0] *= -1
    with pytest.raises(RuntimeError, match="`offsets`"):
        ask()
    kept.data[2, 0] *= -1
    assert_close(ask(), before)
    data[0].numpy()[7] = 0
    if name in ("index", "chunks"):  # they need it no longer
        assert_close(ask(), before)
    else:
        with pytest.raises(RuntimeError, match="Tensor 0 of the data"):
            ask()


CELL = """
def logits(w, x):
    return (x @ body) @ w

def count():
    global calls
    calls += 1

def loss(w, x, y):
    count()
    return F.cross_entropy(logits(w, x), y)
"""


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial, fgrad.jit], ids=["bare", "partial", "jit"])
def test_a_notebook_may_run_its_cells_again(wrap):
    w, data, queries = task()
    names = {"F": F, "calls": 0, "body": torch.randn(4, 4), "unrelated": torch.ones(1)}
    exec(CELL, names)
    fitted, unrelated = dot(wrap(names["loss"]), w, data), weakref.ref(names.pop("unrelated"))
    before, calls, old = fitted.scores(queries), names["calls"], names["loss"]
    exec(CELL, names)
    assert_close(fitted.scores(queries, names["loss"]), before)
    names["body"] = torch.randn(4, 4)
    assert_close(fitted.scores(queries), before)
    assert names["calls"] > calls > 0
    with pytest.raises(RuntimeError, match="The measure shares `body`"):
        fitted.scores(queries, lambda *given: 2 * old(*given))
    gc.collect()
    assert unrelated() is None


@dataclasses.dataclass
class Config:
    scale: float = 2.0
    other: int = 1


def test_settings_modes_and_rarely_read_values_are_named():
    w, data, queries = task()
    model, config = nn.Sequential(nn.Dropout()).eval(), Config()
    table, listed, extra = np.ones((3, 5000), np.float32), [1.0] * 200, {}

    def loss(w, x, y):
        weights = [float(table[c, 0]) * listed[c] * extra.get(c, 1.0) for c in y.tolist()]
        return (
            F.cross_entropy(model(x) @ w, y, reduction="none") * torch.tensor(weights)
        ).mean() * config.scale

    fitted = dot(loss, w, data)
    before = fitted.scores(queries)
    for name, change, undo in [
        ("config.scale", lambda: setattr(config, "scale", 2.0001), lambda: setattr(config, "scale", 2.0)),
        ("training", model.train, model.eval),
        ("table", lambda: table[2].fill(3), lambda: table.fill(1)),
        ("listed", lambda: listed.insert(2, 5.0), lambda: listed.pop(2)),
        ("extra", lambda: extra.update({2: 4.0}), extra.clear),
    ]:
        change()
        with pytest.raises(ValueError, match=f"{name}`"):
            fitted.scores(queries)
        undo()
    config.other = 2
    assert_close(fitted.scores(queries), before)


def test_logs_counters_caches_and_further_training_are_no_change():
    _, data, queries = task()
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    apply, params, _ = fgrad.nn.make_functional(model, trainable=model[-1])
    state = model.state_dict()
    log, cache, stats, seen, rows, target = [], {}, {"scale": 2.0}, set(), 0, 0

    def loss(params, x, y):
        nonlocal rows
        rows += len(x)
        log.append(len(log))
        seen.add(len(x))
        stats["last"] = len(x)
        if len(x) not in cache:
            cache[len(x)] = torch.ones(len(x), 1)
        return F.cross_entropy(apply(state | params, x * cache[len(x)]), y) * stats["scale"]

    def measure(params, x, y):
        return apply(state | params, x)[:, target].sum()

    fits = [dot(loss, params, data) for _ in range(2)]
    before = fits[0].scores(queries)
    loss(params, data[0][:9], data[1][:9])
    log.clear()
    model[-1].weight.data += 1
    model.eval()
    first = fits[1].scores(queries, measure)
    target = 1
    assert not torch.allclose(fits[1].scores(queries, measure), first)
    cache.clear()
    for fitted in fits:
        assert_close(fitted.scores(queries), before)
    stats["scale"] = 3.0
    with pytest.raises(ValueError, match="scale"):
        fits[0].scores(queries)


def test_a_variable_that_a_hook_sets_is_read_afresh():
    _, data, queries = task()
    model, hidden = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), None

    def keep(module, args, output):
        nonlocal hidden
        hidden = output

    model[0].register_forward_hook(keep)
    apply, params, _ = fgrad.nn.make_functional(model)

    def loss(params, x, y):
        apply(params, x)
        return F.cross_entropy(hidden, y)

    def direct(params, x, y):
        return F.cross_entropy(F.linear(x, *params.values()), y)

    assert_close(dot(loss, params, data).scores(queries), dot(direct, params, data).scores(queries))


def test_what_cannot_be_compared_shows_in_the_value(tmp_path):
    w, data, queries = task()
    (tmp_path / "scale").write_text("1")
    fitted = dot(lambda *given: plain(*given) * int((tmp_path / "scale").read_text()), w, data)
    (tmp_path / "scale").write_text("2")
    with pytest.raises(ValueError, match="another value"):
        fitted.scores(queries)


def test_a_kernel_holds_no_view_of_the_data(tmp_path):
    _, (x, y), queries = task()
    x, queries = x.repeat(1, 20), (queries[0].repeat(1, 20), queries[1])
    moved = fit(plain, torch.randn(80, 3) / 9, (x, y), method="exact", damping=1.0).on(queries)
    before = moved.scores(queries)
    x.zero_()
    assert_close(moved.scores(queries), before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64])
def test_checksums_see_signs_and_order(dtype):
    for tensor in (torch.randn(101, 400).to(dtype), torch.randn(5, 7).to(dtype)[1:].T):
        checksum = Checksum(tensor)
        assert checksum.matches(tensor.clone())
        assert not any(map(checksum.matches, (-tensor, tensor.flip(0), tensor.roll(1, 1), tensor[1:])))
    for item in (torch.eye(3).to_sparse(), torch.ones(1).expand(10**12), torch.ones(0), array.array("b")):
        assert Checksum(item).matches(item)
