import datasets
import pandas as pd
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

from fgrad.influence import fit
from tests import truth

pytestmark = pytest.mark.usefixtures("float64")

GENERATOR = torch.Generator().manual_seed(0)
W, X, Y = (torch.randn(shape, dtype=torch.float64, generator=GENERATOR) for shape in [(3,), (7, 3), (7,)])
PAIRS = TensorDataset(X, Y)
RAGGED = [X[:length] for length in (2, 5, 1, 7, 3)]


def loss(params, x, y):
    return (x @ params["w"] - y).square().mean()


def loss_of_mapping(params, batch):
    return loss(params, batch["x"], batch["y"])


def sequence_loss(params, steps):
    return (steps @ params["w"]).sin().sum()  # zero padding adds nothing


def gram(loss, *batches):
    rows = torch.cat([truth.function_loop(loss, {"w": W}, batch)[1]["w"] for batch in batches])
    return rows @ rows.T


def scores(data, loss=loss, **options):
    return fit(loss, {"w": W}, data, method="dot", **options).scores(data)


class Stream(torch_data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Duck:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index].numpy(), float(Y[index])


FORMS = {
    "tensors": lambda: (X, Y),
    "list": lambda: [X, Y],
    "numpy": lambda: (X.numpy(), Y.numpy()),
    "dataset": lambda: PAIRS,
    "list of pairs": lambda: list(PAIRS),
    "list of numbers": lambda: list(zip(X.tolist(), Y.tolist(), strict=True)),
    "pandas": lambda: (pd.DataFrame(X.numpy(), index=range(7, 0, -1)), pd.Series(Y.numpy())),
    "pandas with arrays": lambda: (pd.Series(list(X.numpy())), pd.Series(Y.numpy(), dtype="Float64")),
    "accelerate": lambda: prepare_data_loader(DataLoader(PAIRS, 3, shuffle=True), None, 2, 1),
    "accelerate's stream": lambda: prepare_data_loader(DataLoader(Stream(list(PAIRS)), 3), None, 2, 1),
    "batches by index": lambda: DataLoader(
        PAIRS, None, sampler=torch_data.BatchSampler(torch_data.RandomSampler(PAIRS), 4, False)
    ),
    "duck-typed dataset": Duck,
    "stream": lambda: Stream(list(PAIRS)),
    "short last batch": lambda: DataLoader(PAIRS, 3),
    "shuffled": lambda: DataLoader(PAIRS, 3, shuffle=True),
    "drop_last": lambda: DataLoader(PAIRS, 3, drop_last=True),
    "batch sampler": lambda: DataLoader(
        PAIRS, batch_sampler=torch_data.BatchSampler(torch_data.RandomSampler(PAIRS), 4, True)
    ),
    "ready batches": lambda: DataLoader([(X[:5], Y[:5]), (X[5:], Y[5:])], batch_size=None),
}


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("form", FORMS)
def test_forms_give_dataset_order_and_leave_the_generator(form, batch_size):
    data, state = FORMS[form](), torch.get_rng_state()
    truth.assert_close(scores(data, batch_size=batch_size), gram(loss, (X, Y)))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_process():
    truth.assert_close(scores(DataLoader(PAIRS, 3, num_workers=1)), gram(loss, (X, Y)))


def test_a_loader_keeps_its_own_generator():
    generator = torch.Generator()
    state = generator.get_state()
    scores(DataLoader(PAIRS, 3, shuffle=True, generator=generator))
    assert torch.equal(generator.get_state(), state)


def test_a_mapping_is_one_argument():
    rows = [{"x": x, "y": y, "name": str(y)} for x, y in PAIRS]
    whole = {"x": X, "y": Y, "name": [row["name"] for row in rows]}
    table = datasets.Dataset.from_dict({"x": X.numpy(), "y": Y.numpy()})
    columns = dict(pd.DataFrame({"x": X.tolist(), "y": Y.numpy(), "name": whole["name"]}))
    for data in (whole, DataLoader(rows, 3), rows, table, table.to_iterable_dataset(), columns):
        truth.assert_close(scores(data, loss_of_mapping, batch_size=2), gram(loss, (X, Y)))


def test_a_collate_function_that_pops_keys_leaves_the_dataset():
    def collate(rows):
        return torch.stack([row.pop("x") for row in rows]), torch.stack([row.pop("y") for row in rows])

    rows = [{"x": x, "y": y} for x, y in PAIRS]
    truth.assert_close(scores(DataLoader(rows, 3, collate_fn=collate)), gram(loss, (X, Y)))
    assert all(len(row) == 2 for row in rows)


def test_a_single_tensor():
    truth.assert_close(scores(X, sequence_loss), gram(sequence_loss, (X,)))


@pytest.mark.parametrize("batch_size", [None, 1, 5])
def test_ragged_time_major_batches(batch_size):
    loader = DataLoader(RAGGED, 2, collate_fn=pad_sequence)
    expected = gram(sequence_loss, *((steps[None],) for steps in RAGGED))
    truth.assert_close(scores(loader, sequence_loss, in_axes=1, batch_size=batch_size), expected)


def test_time_major_and_shared_tensors():
    def scaled(params, x, y, scale):
        return loss(params, x.T, y) * scale.sum()

    found = scores((X.T, Y, torch.ones(2)), scaled, in_axes=(1, 0, None), batch_size=3)
    truth.assert_close(found, 4 * gram(loss, (X, Y)))


def test_batches_move_to_the_parameters():
    def report_device(params, x, y):
        raise LookupError(x.device.type, y.device.type)

    with pytest.raises(LookupError, match="'meta', 'meta'"):
        fit(report_device, W.to("meta"), PAIRS, method="dot").self_influence()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([(X, Y)]), "one-shot iterator"),
        ([{"x": X}, (X, Y)], r"pass tuple\(data\)"),
        ([(steps,) for steps in RAGGED], "collate_fn"),
        (DataLoader(Stream(PAIRS), num_workers=2), "2 workers"),
        ((X, Y[:3]), "different numbers of examples"),
        ((X[:0], Y[:0]), "empty"),
        (TensorDataset(X[:0], Y[:0]), "data is empty"),
    ],
)
def test_refused_at_once(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(loss, {"w": W}, data, method="dot")


def test_a_dataset_is_not_time_major():
    with pytest.raises(ValueError, match="stacked on axis 0"):
        fit(loss, {"w": W}, PAIRS, method="dot", in_axes=(1, 0))


def test_a_stream_that_runs_dry():
    with pytest.raises(ValueError, match="data is empty"):
        scores(Stream(iter(list(PAIRS))))
    fitted = fit(loss, {"w": W}, Stream(list(PAIRS)), method="dot")
    assert "7 training examples" in repr(fitted)
    fitted = fitted.on(Stream(list(PAIRS)))
    assert "a stream" in repr(fitted)
    with pytest.raises(ValueError, match="k is 8, but data has 7"):
        fitted.top_k((X, Y), 8)


def test_a_collate_function_that_drops_examples():
    loader = DataLoader(RAGGED, 3, collate_fn=lambda rows: pad_sequence(rows[1:], batch_first=True))
    with pytest.raises(ValueError, match="fails on example 0 alone"):
        scores(loader, sequence_loss)


def test_a_loader_with_an_iteration_of_its_own_is_refused():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    with pytest.raises(TypeError, match="collate_fn"):
        fit(lambda w, x: (w * x).sum(), torch.ones(1), Doubling(torch.ones(3)), method="dot")


@pytest.mark.parametrize("data", [(X, Y), PAIRS, DataLoader(PAIRS, 3)], ids=["tensors", "dataset", "loader"])
def test_one_row_as_a_query(data):
    fitted, expected = fit(loss, {"w": W}, data, method="dot"), gram(loss, (X, Y))[2:3]
    for row in (PAIRS[2], (X[2].numpy(), float(Y[2])), [PAIRS[2]], (X[2:3], Y[2:3])):
        truth.assert_close(fitted.scores(row), expected)
        truth.assert_close(fitted.scores(row, loss), expected)
    truth.assert_close(fitted.on(PAIRS[2]).scores((X, Y)), expected.T)


def test_one_row_of_a_mapping_and_of_time_major_data():
    fitted = fit(loss_of_mapping, {"w": W}, {"x": X, "y": Y, "name": list("abcdefg")}, method="dot")
    truth.assert_close(fitted.scores({"x": X[2], "y": Y[2], "name": "c"}), gram(loss, (X, Y))[2:3])
    fitted = fit(lambda p, x, y: loss(p, x.T, y), {"w": W}, (X.T, Y), method="dot", in_axes=(1, 0))
    truth.assert_close(fitted.scores((X[2], Y[2])), gram(loss, (X, Y))[2:3])


def test_a_row_that_a_measure_may_take_as_several_queries():
    fitted = fit(sequence_loss, {"w": W}, X, method="dot")
    truth.assert_close(fitted.scores(X[0]), fitted.scores(X[:1]))
    assert fitted.scores(torch.arange(2), lambda p, i: p["w"][i].sum()).shape == (2, 7)
    with pytest.raises(ValueError, match="may also take it as 3 queries"):
        fitted.scores(torch.arange(3), lambda p, i: p["w"][i].sum())


def test_a_list_of_batches_is_no_list_of_queries():
    with pytest.raises(TypeError, match="look like batches"):
        fit(loss, {"w": W}, (X, Y), method="dot").scores([(X[:2], Y[:2]), (X[2:4], Y[2:4])])


def test_a_dataset_that_pads_what_is_read_together():
    rows = [X[:1]] * 17 + [X]

    class Padding(torch_data.Subset):
        def __getitems__(self, indices):
            return list(pad_sequence([rows[index] for index in indices], batch_first=True))

    expected = gram(sequence_loss, *((steps[None],) for steps in rows))
    truth.assert_close(scores(Padding(rows, range(18)), sequence_loss), expected)
