"""A pass that is replayed gives what the ordinary pass gives: its numbers, its errors and its effects."""

import collections
import functools
import itertools
import logging
import os
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from fgrad._staging import program, replay

BATCH, BATCHES = 3, 10
SIZE = BATCH * BATCHES
LATE = slice(7 * BATCH, 8 * BATCH)  # a batch after the recording and its check


@pytest.fixture
def replays(monkeypatch):
    """An entry for each run that a program has completed."""
    done, run = [], program.Program.__call__

    def counted(self, inputs):
        outputs = run(self, inputs)
        done.append(1)
        return outputs

    monkeypatch.setattr(program.Program, "__call__", counted)
    monkeypatch.setattr(replay, "LEAST_REPLAYS", 3)
    return done


def without_replay(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "LEAST_REPLAYS", 10**9)
        return run()


def problem():
    """The flags are 0 but in one late batch, so neither the recording nor its check meets a 1."""
    torch.manual_seed(0)
    flags = torch.zeros(SIZE, dtype=torch.int64)
    flags[LATE] = 1
    return torch.randn(4, 4).double(), torch.randn(SIZE, 4).double(), flags


def scores(loss, w, *data, method="dot"):
    fitted = fgrad.influence.fit(loss, w, data, method=method, batch_size=BATCH)
    return fitted.scores(tuple(part[:2] for part in data))


def assert_same(run):
    torch.testing.assert_close(run(), without_replay(run), rtol=1e-10, atol=1e-12)


def plain(w, x, flags=None):
    return F.linear(x, w).tanh().square().sum(1).mean()


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, flags):
        ctx.save_for_backward(flags)
        return h.clone()

    @staticmethod
    def backward(ctx, g):
        return g * (1 + ctx.saved_tensors[0].tolist()[0]), None


def hooked(h, flags):
    h.register_hook(lambda g: g * (1 + flags.tolist()[0]))
    return h


def written_through_data(h, flags):
    h = h.clone()
    h.data[:, 0] += flags
    return h


def catching(h, flags):
    try:
        return h * F.embedding(flags + 1, torch.ones(2, 1).double())
    except IndexError:
        return h * 3


# To a change of the hidden values that depends on the flags, and whether the other batches are replayed.
CHANGES = {
    "arithmetic": (lambda h, f: h * (1 + f[:, None]), True),
    "item": (lambda h, f: h * (1 + f[0].item()), True),
    "bool": (lambda h, f: h * 2 if f.any() else h, True),
    "tolist": (lambda h, f: h * (1 + f.tolist()[0]), True),
    "tolist from C": (lambda h, f: h * (1 + next(map(torch.Tensor.tolist, [f]))[0]), True),
    "format": (lambda h, f: h * (1 + int(f"{f[0]}")), True),
    "slice": (lambda h, f: h[:, f[0] :], True),
    "mask": (lambda h, f: h[:, torch.arange(4) >= f[0]], True),
    "nonzero": (lambda h, f: h * (1 + len(f[:1].nonzero())), True),
    "unique": (lambda h, f: h * len(F.pad(f[:1], (0, 1)).unique()), True),
    "tensor_split": (lambda h, f: h.tensor_split(f[:1], 1)[1], None),
    "tensor of tensors": (lambda h, f: h * torch.tensor([f[0] + 1]), None),
    "equal": (lambda h, f: h if torch.equal(f, 0 * f) else h * 2, True),
    "bits": (lambda h, f: h * (1 + f[:, None].view(torch.int32)[:, :1]), None),
    "conjugate": (lambda h, f: (torch.complex(h, h + f[:, None]).conj() * (1 + 2j)).imag, True),
    "data": (written_through_data, None),
    "numpy": (lambda h, f: h * (1 + int(f.numpy()[0])), False),
    # On an older torch, the pass that has no backward is replayed.
    "Function": (Scaled.apply, False if torch.__version__ >= (2, 14) else None),
    "hook": (hooked, False),
    "caught error": (catching, True),
    "dropout": (
        lambda h, f: h * fgrad.random.bernoulli(fgrad.random.fold_in(fgrad.random.key(0), f[0]), 0.5, (4,)),
        True,
    ),
}


@pytest.mark.filterwarnings("ignore::fgrad.FgradWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_value_that_changes_late_is_seen(name, replays):
    change, is_replayed = CHANGES[name]

    def loss(w, x, flags):
        rows = zip(x.split(1), flags.split(1), strict=True)
        return sum(change(F.linear(x, w), flag).tanh().square().sum() for x, flag in rows) / len(x)

    assert_same(lambda: scores(loss, *problem()))
    assert is_replayed is None or bool(replays) == is_replayed


@pytest.mark.parametrize("method", ["dot", "cos", "ekfac", "exact"])
@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2.0, 3.0]).double()])
def test_methods_on_a_model(method, weight, replays):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(5, 2), nn.Conv1d(3, 2, 1), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(4, 3)
    )
    apply, params, _ = fgrad.nn.make_functional(model.double())
    data = torch.randint(5, (SIZE + 1, 3)), torch.randint(3, (SIZE + 1,))

    def run():
        fitted = fgrad.influence.fit(
            lambda p, x, y: F.cross_entropy(apply(p, x), y, weight),
            params,
            data,
            method=method,
            batch_size=BATCH,
        )
        return fitted.scores(tuple(part[:2] for part in data)), fitted.self_influence()

    torch.testing.assert_close(run(), without_replay(run), rtol=1e-7, atol=1e-9)
    assert len(replays) >= 2 * (BATCHES - 2)


def test_an_ensemble_and_its_index_under_a_weighted_sampler(replays, tmp_path):
    w, x, _ = problem()
    sampler = torch.utils.data.WeightedRandomSampler(x[:, 0].abs(), SIZE)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), BATCH, sampler=sampler)
    folders = iter("ab")

    def run():
        fitted = fgrad.influence.ensemble(
            fgrad.influence.fit(plain, v, loader, method="dot") for v in (w, w.T)
        )
        index = fgrad.influence.index(fitted, tmp_path / next(folders))
        return fitted.scores(x[:2]), fitted.top_k(x[:2], 3), index.scores(x[:2]), index.self_influence()

    assert_same(run)
    assert len(replays) >= 4 * (BATCHES - 2)


def test_images_keep_their_memory_format(replays):
    images = torch.randn(SIZE, 2, 3, 3).double().contiguous(memory_format=torch.channels_last)

    def loss(w, x):
        return F.conv2d(x * x.stride(1), w).square().mean()

    assert_same(lambda: scores(loss, torch.ones(1, 2, 2, 2).double(), images))
    assert replays


def test_autocast(replays):
    w, x, _ = problem()

    def run():
        with torch.autocast("cpu", torch.bfloat16):
            return scores(plain, w.float(), x.float())

    assert_same(run)
    assert replays


def test_inputs_that_share_memory_with_each_other_and_with_the_closure(replays):
    w, x, _ = problem()

    def loss(w, first, second):
        return plain(w, torch.cat([first, second], 1) + x[BATCH])

    assert_same(lambda: scores(loss, w, x[:, :2], x[:, 1:3]))
    assert replays


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, batches, before=lambda number: None):
        self.batches, self.before = batches, before

    def __iter__(self):
        for number, batch in enumerate(self.batches):
            self.before(number)
            yield batch
        self.before(0)


def of_stream(loss, w, stream):
    loader = torch.utils.data.DataLoader(stream, batch_size=None)
    return fgrad.influence.fit(loss, w, loader, method="dot").scores(stream.batches[0])


@pytest.mark.parametrize(
    "odd",
    [
        lambda x, names: (x[:, :3], names),
        lambda x, names: (x.T.contiguous().T, names),
        lambda x, names: (x.float(), names),
        lambda x, names: (x, ["b"] * BATCH),
    ],
    ids=["shape", "strides", "dtype", "strings"],
)
def test_a_batch_of_another_kind(odd, replays):
    w, x, _ = problem()
    batches = [(part, ["a"] * BATCH) for part in x.split(BATCH)]
    batches[7] = odd(*batches[7])

    def loss(w, x, names):
        scales = torch.tensor([[ord(name) / 100] for name in names]).double()
        return plain(w[:, : x.shape[1]], x * scales * x.itemsize)

    assert_same(lambda: of_stream(loss, w, Stream(batches)))
    assert replays


@pytest.mark.parametrize("holder", [lambda: [1.0], lambda: torch.ones(1), lambda: np.ones(1)])
def test_state_that_the_data_changes_between_batches(holder, replays):
    w, x, _ = problem()
    scale = holder()
    stream = Stream([(part,) for part in x.split(BATCH)], lambda n: scale.__setitem__(0, 1.0 + (n == 7)))
    assert_same(lambda: of_stream(lambda w, x: plain(w, x * scale[0]), w, stream))
    assert replays


class Tally:
    count = total = 0


def effects():
    """Pairs of an effect and of what counts how often it has happened."""
    log, numbers, table, tally, total = [], itertools.count(), {"calls": 0}, Tally(), torch.zeros(())
    count, generator = 0, np.random.default_rng(0)

    recent, array, marks = collections.deque(), np.zeros(1), []
    model = nn.Identity()
    model.register_forward_hook(lambda *args: marks.extend([1]))
    apply, params, _ = fgrad.nn.make_functional(model)

    def add_to_class():
        Tally.total += 1

    def add():
        nonlocal count
        count += 1

    def add_to_attribute():
        tally.count += 1

    def add_to_entry():
        table["calls"] += 1

    return {
        "log": (lambda: log.append(1), log.__len__),
        "iterator": (lambda: next(numbers), lambda: next(numbers)),
        "variable": (add, lambda: count),
        "attribute": (add_to_attribute, lambda: tally.count),
        "class": (add_to_class, lambda start=Tally.total: Tally.total - start),
        "deque": (lambda: recent.append(1), recent.__len__),
        "array": (lambda: np.add(array, 1, out=array), array.item),
        "model's hook": (lambda: apply(params, total), marks.__len__),
        "entry": (add_to_entry, lambda: table["calls"]),
        "tensor": (lambda: total.add_(1), total.item),
        "generator": (generator.random, generator.random),
    }


@pytest.mark.filterwarnings("ignore::fgrad.FgradWarning")
@pytest.mark.parametrize("name", effects())
def test_effects_happen_as_often(name, replays):
    def run():
        effect, count = effects()[name]
        scores(lambda w, x, flags: (effect(), plain(w, x))[1], *problem())
        return count()

    assert run() == without_replay(run)
    assert not replays


@pytest.mark.parametrize(
    "effect",
    [
        lambda: print("called"),
        lambda: warnings.warn("called", stacklevel=1),
        lambda: logging.getLogger("loss").warning("called"),
        lambda: time.time(),
        lambda: os.listdir(),
    ],
    ids=["print", "warning", "logger", "clock", "file"],
)
@pytest.mark.filterwarnings("ignore:called")
def test_a_loss_that_deals_with_the_outside_is_not_replayed(effect, replays):
    scores(lambda w, x, flags: (effect(), plain(w, x))[1], *problem())
    assert not replays


def test_a_global_hook_sees_every_batch(replays):
    apply, params, _ = fgrad.nn.make_functional(nn.Linear(4, 1).double())
    with nn.modules.module.register_module_forward_hook(lambda *args: None):
        scores(lambda p, x: apply(p, x).mean(), params, problem()[1])
    assert not replays


def test_a_rare_branch_may_change_what_later_batches_read(replays):
    def run():
        state = {"scale": 1.0}

        def loss(w, x, flags):
            if flags.all():
                state["scale"] = 2.0
            return plain(w, x * state["scale"])

        w, x, flags = problem()
        batches = list(zip(x.split(BATCH), flags.split(BATCH), strict=True))
        return of_stream(loss, w, Stream(batches, lambda number: number or state.update(scale=1.0)))

    assert_same(run)
    assert replays


def unused_lookup(w, x, ids):
    F.embedding(ids, w.detach())
    return plain(w, x)


@pytest.mark.parametrize("loss", [lambda w, x, ids: F.embedding(ids, w).sum(1).mean(), unused_lookup])
def test_an_index_out_of_range_raises(loss, replays):
    w, x, ids = problem()
    ids[LATE] = torch.tensor([0, 4, 0])
    with pytest.raises(IndexError, match="index out of range in self"):
        of_stream(loss, w, Stream(list(zip(x.split(BATCH), ids.split(BATCH), strict=True))))
    assert replays


def test_a_nan_names_its_example(replays):
    w, x, _ = problem()
    x[22, 1] = torch.nan
    with pytest.raises(FloatingPointError, match="training example 22 is not finite"):
        of_stream(plain, w, Stream([(part,) for part in x.split(BATCH)]))
    assert replays


def test_a_program_that_differs_from_the_function_is_dropped(replays):
    def scaled(scale, tensors):
        return [tensors[0] * next(scale)]

    replayer, scale = replay.Replayer(), itertools.count()  # which no root leads to
    replayer.left = 100
    function = functools.partial(scaled, scale)
    for number in range(6):
        [result] = replayer.call("key", function, [torch.ones(())], lambda f, result: list(map(f, result)))
        assert result == number


def test_nothing_is_replayed_between_calls_or_in_short_loops(replays):
    w, x, _ = problem()
    for _ in range(BATCHES):
        fgrad.per_example_grad(plain)(w, x).norm()
    scores(plain, w, x[: 4 * BATCH])
    assert not replays


def _first_flag(flags):
    values: list[int] = flags.tolist()
    return float(values[0])


class _FirstFlag(nn.Module):
    def forward(self, flags):
        return _first_flag(flags)


RAW_READS = {
    "apply_": lambda: lambda flags: flags.clone().apply_(lambda flag: 3 * flag)[0],
    "map_": lambda: lambda flags: torch.ones_like(flags).map_(flags, lambda a, b: a + b)[0],
    "script function": lambda: torch.jit.script(_first_flag),
    "script module": lambda: torch.jit.script(_FirstFlag()),
}


@pytest.mark.filterwarnings("ignore:.*(plain loop|uncompiled|deprecated)")
@pytest.mark.parametrize("name", RAW_READS)
def test_reads_that_pass_the_dispatcher_by(name, replays):
    read, (w, x, flags) = RAW_READS[name](), problem()

    def loss(w, x, flags):
        pairs = zip(x.split(1), flags.split(1), strict=True)
        return torch.stack([plain(w, row) * (1 + read(flag)) for row, flag in pairs]).mean()

    assert_same(lambda: scores(loss, w, x, flags))
    jitted = fgrad.jit(loss)
    for rows in slice(BATCH), LATE:
        torch.testing.assert_close(jitted(w, x[rows], flags[rows]), loss(w, x[rows], flags[rows]))
