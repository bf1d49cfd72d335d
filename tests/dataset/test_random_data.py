import contextlib
import random
import threading

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fgrad._dataset.checksums import checksum
from fgrad.influence import fit, load
from tests import truth

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*fork")]

W, X = torch.ones(3, dtype=torch.float64), torch.arange(36, dtype=torch.float64).reshape(12, 3).sin()
DRAWS = {"torch": lambda: torch.rand(()).item(), "numpy": np.random.rand, "python": random.random}


def loss(w, x):
    return (x @ w).sin().sum() / len(x)


def norms(data, **options):
    return fit(loss, W, data, method="dot", **options).self_influence()


def states():
    return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state()[1:3])


class Noisy:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return torch.ones(3) * self.draw()


@contextlib.contextmanager
def drawing_thread(draw):
    stop, drawn = threading.Event(), []

    def run():
        while not stop.wait(0.0002):
            drawn.append(draw())

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield drawn
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("source", DRAWS)
def test_draws_repeat_by_example(source, tmp_path):
    data, before = Noisy(DRAWS[source]), states()
    expected = norms(data)
    assert states() == before
    assert len(expected.unique()) == len(X)
    DRAWS[source]()
    truth.assert_close(norms(data, batch_size=5), expected)
    fit(loss, W, data, method="dot").save(tmp_path / "fit")
    truth.assert_close(load(tmp_path / "fit", loss, W, data).self_influence(), expected)


def test_workers_draw_the_same():
    data = Noisy(lambda: sum(draw() for draw in DRAWS.values()))
    truth.assert_close(norms(DataLoader(data, 4, num_workers=2, persistent_workers=True)), norms(data))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_collator_that_masks(side):
    def masking(rows):
        batch = pad_sequence(rows, True, padding_side=side)
        return batch * torch.rand(batch.shape)

    rows, before = [X[: 1 + n % 4] for n in range(9)], states()
    found = [norms(DataLoader(rows, size, collate_fn=masking)) for size in (1, 4)]
    truth.assert_close(*found)
    assert len(found[0].unique()) == 9
    assert states() == before


def test_a_collator_that_mixes_is_refused():
    def mixup(rows):
        return torch.stack(rows).lerp(torch.stack(rows).roll(1, 0), np.random.rand())

    with pytest.raises(ValueError, match="may mix"):
        norms(DataLoader(X, 4, collate_fn=mixup))


class Shuffled(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(X[self.order(len(X))])


@pytest.mark.parametrize(
    "data",
    [
        Shuffled(torch.randperm),
        DataLoader(Shuffled(np.random.permutation), 4, num_workers=1),
        Shuffled(np.random.default_rng(0).permutation),
        Noisy(random.Random(0).random),
        DataLoader(Noisy(np.random.default_rng(0).random), 4, num_workers=1),
    ],
    ids=["stream", "stream in a worker", "stream's generator", "dataset's generator", "that in a worker"],
)
def test_passes_that_differ_are_refused(data):
    before = states()
    with pytest.raises(ValueError, match="Two passes over data differ"):
        norms(data)
    with pytest.raises(ValueError, match="Two passes over queries differ"):
        fit(loss, W, X, method="dot").scores(data)
    assert states() == before


def test_a_stream_that_seeds_itself():
    truth.assert_close(
        norms(Shuffled(lambda n: np.random.seed(0) or np.random.rand(n).argsort())).sum(), norms(X).sum()
    )


def test_a_dataset_that_is_changed_in_place():
    data = TensorDataset(X.clone())
    fitted = fit(loss, W, data, method="dot", batch_size=1)
    fitted.self_influence()
    data.tensors[0].numpy()[10] *= -1
    with pytest.raises(ValueError, match="example 10"):
        fitted.self_influence()


def test_a_checksum_sees_order_in_large_tensors():
    x = torch.arange(3 * 1021 * 8.0).reshape(3, -1)
    assert len({checksum(each) for each in (x, x.flip(0), x.flip(1), x + 1)}) == 4
    assert checksum(x.T.contiguous().T) == checksum(x)


@pytest.mark.filterwarnings("ignore:.*plain loop")  # the engine cannot tell who draws
@pytest.mark.parametrize("source", DRAWS)
def test_another_thread_keeps_its_draws(source):
    def seed():
        torch.manual_seed(3), np.random.seed(3), random.seed(3)

    sets = [TensorDataset(X), Noisy(DRAWS["torch"])]
    expected = list(map(norms, sets))
    seed()
    with drawing_thread(DRAWS[source]) as drawn:
        truth.assert_close(torch.cat([norms(data, batch_size=2) for data in sets]), torch.cat(expected))
    seed()
    assert drawn == [DRAWS[source]() for _ in drawn]


def test_numpy_is_not_seeded_beside_a_thread():
    with drawing_thread(lambda: None), pytest.raises(ValueError, match="num_workers=1"):
        norms(Noisy(np.random.rand))


def test_a_dataset_that_seeds_itself_beside_a_thread():
    def draw():
        with torch.random.fork_rng([]):
            torch.manual_seed(77)
            return torch.rand(())

    expected = norms(torch.ones(len(X), 3) * draw())
    with drawing_thread(lambda: None):
        truth.assert_close(norms(Noisy(draw)), expected)
