"""What each rank runs in the tests of `group=`. With no group, it gives the results to compare with."""

import contextlib
import datetime
import sys
import unittest.mock
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fgrad
from fgrad.curvature import basis, blocks
from fgrad.influence import fit
from fgrad.influence.indexing import store
from fgrad.influence.methods import METHODS
from tests.influence import stored, test_large
from tests.small_memory import WIDE, Allocator, wide_loss, wide_task


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return zip(*self.data, strict=True)


def loss(params, x, y):
    hidden = (x @ params["w1"] + params["rare"] if y == 2 else x @ params["w1"]).tanh()
    return F.cross_entropy(hidden @ params["w2"], y) + 0.01 * params["w1"].square().sum()


def smooth(params, x, y):
    """With no branch, so that the many passes of an iteration are quick."""
    hidden = (x @ params["w1"] + params["rare"]).tanh()
    return F.cross_entropy(hidden @ params["w2"], y) + 0.01 * params["w1"].square().sum()


def task():
    keys = fgrad.random.split(fgrad.random.key(0), 4)
    shapes = (3, 4), (4, 3), (4,), (14, 3)
    w1, w2, rare, x = (
        fgrad.random.normal(key, shape, torch.float64) for key, shape in zip(keys, shapes, strict=True)
    )
    y = torch.tensor([2, 0, 1, 0, 1, 1, 0, 0, 1, 0, 1, 2, 0, 1])  # only the first batch reaches "rare"
    return {"w1": w1, "w2": w2, "rare": rare}, (x[:11], y[:11]), (x[11:], y[11:])


def results(group, folder):
    (params, data, queries), found = task(), {}
    for method in ["auto", *METHODS]:
        options = {"damping": 3.0, "tolerance": 1e-8} if method in ("cg", "lissa") else {}
        function, size = (smooth, 6) if method in ("cg", "lissa", "arnoldi") else (loss, 3)
        fitted = fit(function, params, data, method=method, batch_size=size, group=group, **options)
        found[method] = fitted.scores(queries, reduction="sum" if method == "lissa" else None)
        if method in ("cg", "trak", "ekfac"):  # with "cg", each of the two batches takes a solve
            scored = fitted.on((data[0][:7], data[1][:7])) if method == "cg" else fitted
            found[f"{method} self"] = scored.self_influence()
    sources = {
        "one batch": data,
        "loader": DataLoader(TensorDataset(*data), 6, shuffle=True),
        "stream": DataLoader(Stream(data), 4),
    }
    for name, source in sources.items():
        fitted = fit(loss, params, source, method="ekfac", group=group)
        found[name] = [
            fitted.top_k(queries, 7, largest=False),
            fitted.scores_by(queries),
            fitted.group_effect(queries, [[0, 10], [4]]),
            fitted.token_scores(queries, queries),
        ]
    found["projected"] = fit(loss, params, data, method="trak", dim=5, batch_size=4, group=group).scores(
        queries
    )
    found["hessian"] = fgrad.curvature.hessian(loss, params, data, batch_size=6, group=group).dense()
    fit(loss, params, data, method="trak", group=group).save(folder / "fit")
    found["loaded"] = fgrad.influence.load(folder / "fit", loss, params, data, group=group).self_influence()
    found["sampled"] = sampled(group)
    return (
        found | objectives(group, folder) | running_out(group) | {"index": indexed(group, folder / "index")}
    )


def objectives(group, folder):
    """At batch size 6, a third rank has no batch."""
    found, arguments = {}, (stored.W, stored.DATA)
    found["dot"] = fit(stored.tokens, *arguments, method="dot", batch_size=6, group=group).scores(
        stored.QUERIES
    )
    for name in ("tokens", "two_divisors", "negatives"):
        rank = [0 if group is None else group.rank()]

        def own(w, x, y, name=name, rank=rank):  # what it names differs by rank, and its values do not
            return stored.LOSSES[name](w, x, y) + 0 * rank[0]

        fitted = fit(own, *arguments, batch_size=6, group=group)
        fitted.save(folder / name)
        loaded = fgrad.influence.load(folder / name, own, *arguments, batch_size=6, group=group)
        with unittest.mock.patch.object(store, "MAX_SHARD_ROWS", 4):
            index = fgrad.influence.index(fitted, folder / f"{name} index")
        index.append(stored.examples(3, start=90))
        found[name] = [(f.scores(stored.QUERIES), f.self_influence()) for f in (fitted, loaded, index)]
    return found


def sampled(group):
    """Lean bases and the step up, for one cross-entropy. A sample has fewer batches than there are ranks."""
    torch.manual_seed(0)
    params, data = test_large.problem(20)
    params = fgrad.tree.map(torch.Tensor.double, params)
    with (
        unittest.mock.patch.multiple(basis, _MAX_ENTRIES=0, _DIRECTIONS_EACH=3),
        unittest.mock.patch.multiple(blocks, _LEAST_EXAMPLES=4, _POSITIONS_EACH=1),
    ):
        options = {"method": "ekfac_cg", "sample_size": 6, "iterations": 2, "batch_size": 8, "group": group}
        fitted = fit(test_large.loss, params, data, **options)
    return [each.scores(test_large.first(data, 2)) for each in (fitted, fitted.likeness())]


def running_out(group):
    """Only one rank runs out of memory, and all start again with the same smaller batches."""
    params, data = wide_task()
    queries, is_short = (data[0][:7], data[1][:7]), group is not None and group.rank() == 1
    settings = {"method": "datainf", "damping": 0.1, "batch_size": 12, "group": group}
    fitted = fit(wide_loss, params, data, **settings)
    dots = fit(wide_loss, params, data, method="dot", batch_size=12, group=group)
    found = []
    for call in (
        lambda: fit(wide_loss, params, data, **settings).scores(queries),
        fitted.self_influence,
        lambda: dots.scores(queries),
    ):
        with Allocator(8 * 4 * WIDE if is_short else torch.inf) as allocator:
            found.append(call())
        assert bool(allocator.failures) == is_short
    return {"running out": found}


def indexed(group, folder):
    """Builds or resumes an index of six shards."""
    params, data, queries = task()
    fitted = fit(loss, params, data, method="ekfac", batch_size=2, group=group)
    with unittest.mock.patch.object(store, "MAX_SHARD_ROWS", 2):
        index = fgrad.influence.index(fitted, folder, dim=8)
    index.remove([4])
    if group is None or group.rank() == 0:
        for shard in sorted(folder.glob("rows-*"))[1:3]:
            shard.unlink()
    index = fgrad.influence.index(fitted, folder, dim=8, repair=True)
    return [index.scores(queries), index.top_k(queries, 3, candidates=4), index.self_influence()]


def interrupted(folder):
    """An index that one process has begun."""
    write, written = store.Store.write, []

    def write_three(*arguments):
        if len(written) == 3:
            raise KeyboardInterrupt
        written.append(write(*arguments))

    with (
        unittest.mock.patch.object(store.Store, "write", write_three),
        contextlib.suppress(KeyboardInterrupt),
    ):
        indexed(None, folder)
    assert len(list(folder.glob("rows-*"))) == 3


def errors(group, rank):
    """Each must raise on every rank, and leave the group fit for the next."""
    params, (x, y), queries = task()
    broken = x.repeat(4, 1)
    broken[40] = torch.nan
    fitted = fit(loss, params, (x, y), method="dot", batch_size=3, group=group)
    late = x.repeat(4, 1), y.repeat(4)
    late[0][-1] += rank
    table, found = torch.tensor([0, 0, 0, rank]), []
    for attempt in (
        lambda: fit(loss, params, (broken, y.repeat(4)), batch_size=3, group=group),
        lambda: fit(loss, params, None if rank else (x, y), group=group),
        lambda: fit(loss, fgrad.tree.scale(params, rank + 1), (x, y), group=group),
        lambda: fit(loss, params, (x[rank::2][:5], y[:5]), group=group),
        lambda: fit(lambda *given: (1 + rank) * loss(*given), params, (x, y), group=group),
        lambda: fit(lambda p, x, y: loss(p, x, y) + table[y].sum(), params, (x, y), group=group),
        lambda: fit(loss, params, (x, y), damping=1.0 + rank, group=group),
        lambda: fitted.on((x[rank::2][:5], y[:5])),
        lambda: fitted.on(late),
        lambda: fitted.on(TensorDataset(*late)),
        lambda: fitted.on(Stream(late)),
        lambda: fitted.scores((queries[0] + rank, queries[1])),
    ):
        try:
            attempt()
        except Exception as error:
            found.append(str(error))
    return found


def main(rank, size, folder):
    warnings.simplefilter("error", fgrad.FgradWarning)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, size, rank)
    group = dist.group.WORLD
    torch.save((errors(group, rank), results(group, folder)), folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
