"""The data side of a recording: kept batches, the indices of their rows, and queries."""

import collections
import dataclasses
import pickle
import random
import sys

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

import fgrad
from fgrad.influence.recording.batches import Batch, arguments
from fgrad.influence.recording.loaders import Numbered, with_indices
from fgrad.influence.recording.queries import each_query

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

N = 22
IDS = torch.arange(N)
X = torch.randn(N, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, IDS)
# Each starts with 100 plus its index.
TEXTS = [torch.tensor([100 + n, *range(1, 7 + n * 7 % 5)]) for n in range(N)]
Pair = collections.namedtuple("Pair", ["x", "y"])


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    names: list
    scale: float = 2.0


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def states():
    return torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(np.random.get_state())


def assert_same(a, b):
    (ours, structure), (theirs, other) = fgrad.tree.flatten(a), fgrad.tree.flatten(b)
    assert structure == other
    for one, two in zip(ours, theirs, strict=True):
        assert type(one) is type(two)
        assert torch.equal(one, two) if torch.is_tensor(one) else np.array_equal(one, two)


def read(loader, in_axes=0, epochs=1):
    """As a recording does."""
    numbered, kept = Numbered(loader, in_axes), []
    for _ in range(epochs):
        for value, indices in numbered:
            kept.append(Batch(value, indices, in_axes, like=kept[-1] if kept else None))
    return kept


def assert_unchanged(make, ids=None, epochs=2, in_axes=0):
    """`make()` gives a loader, and `ids(batch)` the true indices."""
    seed()
    loader = make()
    plain = [(value, states()) for _ in range(epochs) for value in loader]
    seed()
    numbered = Numbered(make(), in_axes)
    found = [(value, indices, states()) for _ in range(epochs) for value, indices in numbered]
    assert len(found) == len(plain) > 0
    for (value, indices, after), (expected, state) in zip(found, plain, strict=True):
        assert_same(
            dict(value) if hasattr(value, "keys") else value,
            dict(expected) if hasattr(value, "keys") else expected,
        )
        assert after == state
        assert indices.dtype == torch.int64
        assert ids is None or indices.tolist() == ids(value).tolist()
    return numbered


@pytest.fixture(scope="module")
def tokenizer():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = ["[PAD]", "[MASK]", "[UNK]", *map(str, range(3, 130))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[PAD]", mask_token="[MASK]"
    )


# ---------------------------------------------------------------- batches

FORMS = {
    "tensor": lambda rows: X[rows],
    "list": lambda rows: [X[rows], IDS[rows]],
    "namedtuple": lambda rows: Pair(X[rows], IDS[rows].numpy()),
    "dataclass": lambda rows: Record(X[rows], [f"n{r}" for r in rows]),
    "ordered": lambda rows: collections.OrderedDict(b=X[rows], a=None, c=torch.tensor(1.0), d=torch.ones(7)),
    "user dict": lambda rows: collections.UserDict(
        x=X[rows].bfloat16(), tokens=[[r] * (r + 1) for r in rows]
    ),
    "views": lambda rows: [[X[rows], -X[rows]], tuple(map(str, rows))],
    "detection": lambda rows: (
        tuple(torch.full((3, 2 + r, 2), r) for r in rows),
        tuple({"boxes": torch.full((r, 4), r), "id": r} for r in rows),
    ),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_batch_gives_its_rows_in_the_same_containers(form, tmp_path):
    batch = Batch(form([4, 5, 6, 7]), IDS[4:8])
    fgrad.save(tmp_path / "batch", batch.stored())
    for each in batch, pickle.loads(pickle.dumps(batch)), Batch.restored(fgrad.load(tmp_path / "batch")):
        assert (each.size, each.indices.tolist()) == (4, [4, 5, 6, 7])
        assert_same(each.value(), form([4, 5, 6, 7]))
        assert_same(each.value([3, 0, 0]), form([7, 4, 4]))


def test_a_batch_shares_nothing_with_the_loop():
    value = {"x": X[:2].clone(), "array": np.zeros(2), "names": ["a", "b"]}
    batch = Batch(value, IDS[:2])
    for each in value, batch.value(), batch.value([0, 1]):
        each["x"].zero_(), each["array"].fill(1), each["names"].clear()
    assert_same(batch.value(), {"x": X[:2], "array": np.zeros(2), "names": ["a", "b"]})
    assert batch.tensors()[0] is batch.tensors()[0]
    assert arguments([1, 2]) == (1, 2)
    assert arguments(value) == (value,)


def test_only_tensors_of_an_accelerator_move():
    stored = Batch({"a": X[:2], "b": X[:2]}, IDS[:2]).stored()
    children = stored["value"][2]
    children[0] = (*children[0][:2], "cuda:3", None)
    value = Batch.restored(stored).value([1], torch.device("meta"))
    assert value["a"].is_meta
    assert value["b"].is_cpu


def test_strides_and_sparse_tensors_survive(tmp_path):
    images = torch.arange(48.0).view(2, 3, 2, 4).contiguous(memory_format=torch.channels_last)
    fgrad.save(tmp_path / "batch", Batch((images, X[:2].to_sparse()), IDS[:2]).stored())
    batch = Batch.restored(fgrad.load(tmp_path / "batch"))
    assert batch.value()[0].stride() == images.stride()
    assert torch.equal(batch.value()[0], images)
    assert torch.equal(batch.value([1])[1].to_dense(), X[1:2])


def test_in_axes_name_the_rows():
    value = (X[:4].T, {"y": IDS[:4], "shared": IDS[:4]})
    found = Batch(value, IDS[:4], (1, {"y": 0, "shared": None})).value([2])
    assert_same(found, (X[2:3].T, {"y": IDS[2:3], "shared": IDS[:4]}))
    with pytest.raises(ValueError, match="in_axes"):
        Batch(value, IDS[:4])
    with pytest.raises((TypeError, ValueError), match="in_axes does not fit"):
        Batch(value, IDS[:4], (0, 0, 0))


@pytest.mark.parametrize(("name", "size"), [("detection", 3), ("views", 2)])
def test_the_last_batch_settles_what_one_batch_cannot_show(name, size):
    form, rows = FORMS[name], list(range(size))
    with pytest.raises(ValueError, match="another batch size"):
        Batch(form(rows), IDS[:size])
    batch = Batch(form(rows), IDS[:size], like=Batch(form([0, 1, 2, 3, 4]), IDS[:5]))
    assert_same(batch.value([1]), form([1]))


def test_a_shared_tensor_stays_whole_when_the_last_batch_has_its_size():
    first = Batch((X[:4], torch.ones(2)), IDS[:4])
    assert Batch((X[:2], torch.ones(2)), IDS[:2], like=first).value([0])[1].shape == (2,)


def test_what_cannot_be_stored_says_so():
    local = collections.namedtuple("local", ["x"])
    with pytest.raises(TypeError, match="top level of a module"):
        Batch(local(X), IDS).stored()
    with pytest.raises(TypeError, match="Cannot store a batch that holds"):
        Batch((X, object()), IDS).stored()


@pytest.mark.parametrize(
    "name", [("this", "s"), ("builtins", "print"), ("collections", "Missing"), ("random", "Random")]
)
def test_a_file_can_name_only_imported_containers(name):
    stored, modules = Batch([X], IDS).stored(), set(sys.modules)
    stored["value"][0] = name
    with pytest.raises(TypeError, match="no imported module"):
        Batch.restored(stored)
    assert set(sys.modules) == modules


# ---------------------------------------------------------------- indices


class Augmented:
    scale = 1

    def __len__(self):
        return N

    def __getitem__(self, index):
        return self.scale * X[index] + torch.rand(()) + random.random() + np.random.rand(), IDS[index]


class AtOnce(Augmented):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Sorting(Augmented):
    def __getitems__(self, indices):
        return X[sorted(indices)], IDS[sorted(indices)]


def start_worker(_):
    dataset = get_worker_info().dataset
    assert isinstance(dataset, Augmented)
    dataset.scale = 5


def by_first_value(rows):
    rows.sort(key=lambda row: float(row[0][0]))
    return default_collate(rows)


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "own generator": lambda: DataLoader(DATA, 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "with repeats": lambda: DataLoader(DATA, 4, sampler=RandomSampler(DATA, True, 30), drop_last=True),
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=[[3, 1], [-1, 0, 7], [2]]),
    "index lists": lambda: DataLoader(DATA, None, sampler=BatchSampler(RandomSampler(DATA), 4, False)),
    "index tensors": lambda: DataLoader(DATA, None, sampler=torch.randperm(N).split(5)),
    "getitems": lambda: DataLoader(AtOnce(), 4, shuffle=True),
    "sorting getitems": lambda: DataLoader(Sorting(), 4, shuffle=True, collate_fn=lambda batch: batch),
    "workers": lambda: DataLoader(Augmented(), 4, True, num_workers=2, worker_init_fn=start_worker),
    "persistent": lambda: DataLoader(
        Augmented(), 4, True, num_workers=1, persistent_workers=True, collate_fn=by_first_value
    ),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_loader_gives_the_same_batches_with_their_indices(make):
    assert assert_unchanged(make, lambda batch: batch[1]).length == N


@pytest.mark.slow
def test_spawned_workers():
    def make():
        return DataLoader(DATA, 4, True, num_workers=1, multiprocessing_context="spawn")

    assert_unchanged(make, lambda batch: batch[1], epochs=1)


def test_batches_out_of_order_keep_their_indices():
    for value, indices in Numbered(DataLoader(DATA, 2, True, num_workers=2, in_order=False)):
        assert torch.equal(value[1], indices)


def test_equal_rows_and_subsets_are_known_by_position():
    loader = DataLoader(Subset(DATA, [5, 5, 5, 9]), 3, collate_fn=by_first_value)
    before, numbered = dict(vars(loader)), Numbered(loader)
    numbered.remember(1 / 0 for _ in "x")
    assert [indices.tolist() for _, indices in numbered] == [[0, 1, 2], [3]]
    assert numbered.length == 4
    assert vars(loader) == before


def test_loaders_that_cannot_be_followed_are_refused():
    class Own(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    started = DataLoader(DATA, 4, num_workers=1, persistent_workers=True)
    next(iter(started))
    with pytest.raises(ValueError, match="already started"):
        Numbered(started)
    with pytest.raises(TypeError, match="__iter__ of its own"):
        Numbered(Own(DATA))
    with pytest.raises(TypeError, match="keys such as 'a'"):
        read(DataLoader({"a": X[0]}, sampler=["a"]))
    with pytest.raises(TypeError, match="IterableDataset"):
        with_indices(DataLoader(Stream()))
    with pytest.raises(TypeError, match="ready-made"):
        list(with_indices(DataLoader([X], None)))


def test_accelerate_keeps_its_epochs_and_can_skip():
    accelerate = pytest.importorskip("accelerate")
    from accelerate.data_loader import prepare_data_loader

    accelerate.PartialState(cpu=True)

    def make():
        loader = DataLoader(DATA, 4, shuffle=True)
        return prepare_data_loader(loader, torch.device("cpu"), put_on_device=True, use_seedable_sampler=True)

    assert_unchanged(make, lambda batch: batch[1], epochs=3)
    plain, paired = make(), with_indices(make())
    assert type(paired) is type(plain)
    plain, paired = (accelerate.skip_first_batches(loader, 2) for loader in (plain, paired))
    plain.set_epoch(3), paired.set_epoch(3)
    for expected, (value, indices) in zip(plain, paired, strict=True):
        assert_same(value, expected)
        assert torch.equal(indices, value[1])


# ---------------------------------------------------------------- collate functions


def padded(rows, side="right"):
    return pad_sequence(rows, batch_first=True, padding_side=side)


def longest_first(rows):
    return sorted(rows, key=len, reverse=True)


def first_tokens(batch):
    return (batch if torch.is_tensor(batch) else batch[0]).max(1).values - 100


def masked(rows):
    tokens = padded(rows)
    return tokens, tokens * (torch.rand(tokens.shape) < 0.5)


class Stateful:
    def __init__(self):
        self.calls, self.rng, self.generator = 0, np.random.default_rng(0), None

    def __call__(self, rows):
        self.calls += 1
        self.generator = self.generator or torch.Generator().manual_seed(0)
        return padded(rows), torch.rand(len(rows), generator=self.generator) + self.rng.random() + self.calls


def word_dropout(rows):
    return padded(
        [torch.tensor([t for t in row.tolist() if t > 99 or random.random() < 0.8]) for row in rows]
    )


def with_positions(rows):
    tokens = padded(longest_first(rows))
    return tokens, torch.arange(tokens.shape[1])[None], tokens.shape[1]


COLLATORS = {
    "padding": lambda: padded,
    "sorting": lambda: lambda rows: padded(longest_first(rows)),
    "sorting, left padding": lambda: lambda rows: padded(longest_first(rows), "left"),
    "sorting, shared positions": lambda: with_positions,
    "reversing": lambda: lambda rows: padded(rows[::-1]),
    "masking": lambda: masked,
    "word dropout": lambda: word_dropout,
    "state": Stateful,
    "writing": lambda: lambda rows: padded([rows.pop(0) for _ in range(len(rows))]),
    "batch statistics": lambda: lambda rows: (padded(rows), padded(rows) / padded(rows).float().std()),
}


@pytest.mark.parametrize("size", [2, 3, 9])
@pytest.mark.parametrize("make", COLLATORS.values(), ids=COLLATORS)
def test_rows_get_the_right_indices_whatever_the_collate_function(make, size):
    assert_unchanged(lambda: DataLoader(TEXTS, size, True, collate_fn=make()), first_tokens, epochs=1)


def test_noise_from_the_system_is_no_obstacle():
    def collate(rows):
        x, y = default_collate(rows)
        return x + np.random.default_rng().random(), y

    for batch in read(DataLoader(DATA, 4, True, collate_fn=collate)):
        assert torch.equal(batch.indices, batch.value()[1])


def test_time_first_batches_need_in_axes():
    def make():
        return DataLoader(TEXTS, 4, True, collate_fn=lambda rows: pad_sequence(longest_first(rows)))

    assert_unchanged(make, lambda batch: batch[0] - 100, epochs=1, in_axes=1)
    with pytest.raises(ValueError, match="in_axes"):
        read(make())


def mixup(rows):
    tokens, share = padded(rows).float(), random.random()
    return share * tokens + (1 - share) * tokens.roll(1, 0), torch.stack([row[0] for row in rows])


UNREADABLE = {
    "flattening": lambda rows: {"input_ids": torch.cat(rows)[None]},
    "offsets": lambda rows: (torch.tensor(list(map(len, rows))), torch.cat(rows)),
    "sorted offsets": lambda rows: (torch.tensor(sorted(map(len, rows))), torch.cat(sorted(rows, key=len))),
    "packing": lambda rows: pack_sequence(rows, enforce_sorted=False),
    "dropping": lambda rows: padded(rows[1:]),
    "doubling": lambda rows: padded(rows + rows),
    "places": lambda rows: (padded(rows), torch.arange(len(rows))),
    "mixup": mixup,
    "shuffling": lambda rows: padded(random.sample(rows, len(rows))),
    "sorting and masking": lambda rows: masked(longest_first(rows)),
    "hidden sorting and masking": lambda rows: (masked(longest_first(rows))[1], torch.ones(len(rows))),
}


@pytest.mark.parametrize("collate", UNREADABLE.values(), ids=UNREADABLE)
def test_rows_that_cannot_be_told_apart_are_refused_at_once(collate):
    for number in range(5):
        seed(number)
        with pytest.raises(ValueError, match="collate_fn"):
            next(iter(Numbered(DataLoader(TEXTS, 4, True, collate_fn=collate))))


def test_sorting_that_starts_late():
    rows = [text[:3] for text in TEXTS[:12]] + TEXTS[12:]
    for batch in read(DataLoader(rows, 2, collate_fn=lambda rows: padded(longest_first(rows)))):
        assert torch.equal(batch.indices, first_tokens(batch.value()))
    rows = [(torch.tensor([-n if n > 11 else 0]), n) for n in range(N)]
    with pytest.raises(ValueError, match="first batches did not show"):
        read(DataLoader(rows, 2, collate_fn=by_first_value))


def test_masking_does_not_hide_sorting_that_starts_late():
    rows = [text[:3] for text in TEXTS[:4]] + TEXTS[4:]
    with pytest.raises(ValueError, match="both reorders and draws"):
        read(DataLoader(rows, 4, collate_fn=UNREADABLE["hidden sorting and masking"]))


def test_few_batches_are_tried(capsys):
    def collate(rows):
        print("call")
        return default_collate(rows)

    read(DataLoader(DATA, 2, collate_fn=collate), epochs=30)
    assert 330 < capsys.readouterr().out.count("call") < 390


@pytest.mark.slow
def test_graphs_are_refused():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(x=X[:n]) for n in range(1, 5)]
    with pytest.raises(ValueError, match="told apart"):
        read(geometric.loader.DataLoader(graphs, 2))


@pytest.mark.slow
@pytest.mark.parametrize("own_seed", [None, 3])
def test_masked_language_modelling(tokenizer, own_seed):
    transformers, datasets = pytest.importorskip("transformers"), pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"input_ids": [text.tolist() for text in TEXTS]})

    def collator():
        return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4, seed=own_seed)

    def ids(batch):
        return torch.where(batch["labels"] < 0, batch["input_ids"], batch["labels"])[:, 0] - 100

    for size in 2, 3, 8:
        assert_unchanged(lambda size=size: DataLoader(data, size, True, collate_fn=collator()), ids)
    used, other = collator(), collator()
    used([data[0]]), other([data[0]])
    expected = each_query(data, collator())
    assert_same(list(map(dict, each_query(data[:], used))), list(map(dict, expected)))
    assert own_seed is None or torch.equal(used.generator.get_state(), other.generator.get_state())
    with pytest.raises(ValueError, match="packs"):
        read(DataLoader(data, 4, collate_fn=transformers.DataCollatorWithFlattening()))


@pytest.mark.slow
def test_tokenizing_in_the_collate_function(tokenizer, tmp_path):
    def collate(rows):
        return tokenizer(longest_first(rows), padding=True, return_tensors="pt")

    texts = [" ".join(map(str, text.tolist())) for text in TEXTS]
    for batch in read(DataLoader(texts, 4, True, collate_fn=collate)):
        fgrad.save(tmp_path / "batch", batch.stored())
        value = Batch.restored(fgrad.load(tmp_path / "batch")).value([1])
        assert type(value) is type(collate(texts))
        assert value.to("cpu").input_ids[0, 0] == 100 + batch.indices[1]
    assert [q.input_ids[0, 0] for q in each_query(texts[:2], collate)] == [100, 101]
    assert len(each_query(collate(texts), collate)) == N


# ---------------------------------------------------------------- other iterables


class Stream(IterableDataset):
    def __iter__(self):
        return iter([DATA[0]] * 8 + [DATA[n] for n in range(3)])


def numbers(numbered):
    return [indices.tolist() for _, indices in numbered]


def test_a_stream_is_numbered_by_arrival():
    numbered = assert_unchanged(lambda: DataLoader(Stream(), 4))
    assert numbers(numbered) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    assert numbered.length == 11
    assert numbers(Numbered(DATA[n : n + 2] for n in (0, 4))) == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="batch_size is 2"):
        read(DataLoader(Stream(), 2, collate_fn=lambda rows: default_collate(rows)[0].T))


def test_a_list_keeps_the_order_of_its_construction():
    batches = [DATA[:2], DATA[:2], DATA[2:5]]
    numbered = Numbered(batches)
    batches.reverse()
    assert numbered.length == 7
    assert numbers(numbered) == [[4, 5, 6], [2, 3], [0, 1]]


def test_ready_batches_keep_their_numbers_in_a_new_process():
    def make():
        return DataLoader([DATA[:2], DATA[2:5], DATA[5:9], DATA[9:10]], None, shuffle=True)

    seed()
    kept = read(make(), epochs=2)
    first = {int(batch.value()[1][0]): batch.indices.tolist() for batch in kept[:4]}
    later = Numbered(make())
    later.remember(iter(kept[:3]))
    assert later.length == sum(batch.size for batch in kept[:3])
    for value, indices in [*later, *((batch.value(), batch.indices) for batch in kept)]:
        assert indices.tolist() == first[int(value[1][0])]


def test_ready_batches_of_unclear_size_are_refused():
    with pytest.raises(ValueError, match="Cannot tell how many examples"):
        read([(X[:4], IDS[:5])])
    assert read([(X[:4], IDS[:5])], (0, None))[0].size == 4
    assert [b.size for b in read([FORMS["detection"](list(range(n))) for n in (4, 3, 2, 1)])] == [4, 3, 2, 1]


def test_a_wrapper_that_hides_shuffling_is_pointed_out():
    class Wrapper:
        def __iter__(self):
            return iter(DataLoader(DATA, 8, shuffle=True))

    seed()
    with pytest.warns(fgrad.FgradWarning, match="new examples"):
        read(Wrapper(), epochs=2)


# ---------------------------------------------------------------- queries

QUERIES = {
    "tuple": (X, IDS),
    "list": [X, IDS],
    "dataset": DATA,
    "rows": [DATA[n] for n in range(N)],
    "shuffled": DataLoader(DATA, 4, shuffle=True),
    "index lists": LOADERS["index lists"](),
    "ready batches": DataLoader([DATA[:9], DATA[9:]], None),
}


@pytest.mark.parametrize("queries", QUERIES.values(), ids=QUERIES)
def test_each_form_gives_one_batch_for_each_query(queries):
    before = states()
    assert_same(list(map(list, each_query(queries, None))), [list(DATA[n : n + 1]) for n in range(N)])
    assert states() == before


def test_queries_in_mappings_and_sequences():
    assert_same(each_query({"x": X, "name": list("ab") * 11}, None)[1], {"x": X[1:2], "name": ["b"]})
    assert_same(each_query({"y": [4, 5]}, None)[1], {"y": IDS[5:6]})
    assert_same(each_query(X.T, None, 1)[1], X[1:2].T)
    assert_same(each_query(TEXTS, padded)[1], TEXTS[1][None])
    assert len(each_query(DataLoader(Stream(), 4), None)) == 11
    assert len(each_query(DataLoader(DATA, 2, sampler=[4, 2, 9]), None)) == 3


def test_random_queries_repeat_and_leave_no_trace():
    used, other = Stateful(), Stateful()
    seed(1)
    first = each_query(Augmented(), None), each_query(TEXTS, masked), each_query(TEXTS, used)
    seed(2)
    before = states()
    assert_same((each_query(Augmented(), None), each_query(TEXTS, masked), each_query(TEXTS, used)), first)
    assert states() == before
    assert_same(used(TEXTS), other(TEXTS))


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ([], "empty"),
        ({}, "empty"),
        ((), "at least one"),
        ((X[:0], IDS[:0]), "at least one"),
        ([IDS[:4], IDS[:5]], "Cannot tell how many"),
        (DATA[0], "looks like one example"),
        ({"a": [1], "b": [1, 2]}, "differ in length"),
        ([object()], "fails on query 0"),
        (iter([1]), "use up"),
        ("text", "Pass a batch"),
        (None, "Pass a batch"),
    ],
)
def test_malformed_queries(queries, message):
    with pytest.raises((TypeError, ValueError), match=message):
        each_query(queries, None)
