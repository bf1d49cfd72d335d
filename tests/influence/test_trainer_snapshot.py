"""A Trainer keeps the recipe that it was given, or names what has changed."""

import pytest
import torch
from torch.utils.data import DataLoader

import fgrad
from fgrad.influence.evaluate import Trainer
from tests.truth import assert_close

SGD = fgrad.optim.sgd(0.1)


def test_trainers_made_in_a_loop_keep_their_variables():
    x, trainers, settings = torch.randn(6, 3), [], [(0.0, 1.0, 0.1), (1.0, 2.0, 0.2)]
    for decay, start, rate in settings:
        trainers.append(
            Trainer(
                lambda w, x: (x @ w).mean() + decay * w.square().sum(),  # noqa: B023
                lambda key: torch.full((3,), start),  # noqa: B023
                x,
                optimizer=fgrad.optim.sgd(lambda step: rate),  # noqa: B023
                epochs=1,
            )
        )
    for trainer, (d, s, r) in zip(trainers, settings, strict=True):
        w = s - r * (x.mean(0) + 2 * d * s)
        assert_close(trainer.train(), w)
        assert_close(trainer.retrain([[True] * 6], x)[0, 0], x @ w + d * w.square().sum())


@pytest.mark.parametrize("name", ["x", "scale", "start"])
def test_what_is_changed_in_place_is_refused(name):
    x, scale, start = torch.randn(6, 3), torch.ones(3), torch.ones(3)
    trainer = Trainer(lambda w, x: (x @ (w * scale)).mean(), lambda key: start, x, optimizer=SGD, epochs=1)
    trainer.train()
    {"x": x, "scale": scale, "start": start}[name][-1] += 1
    for call in (trainer.train, trainer.replay, lambda: trainer.retrain([[True] * 6], x)):
        with pytest.raises(ValueError, match="of the data" if name == "x" else f"`{name}`"):
            call()


def test_items_that_are_collated_at_each_step_are_watched():
    rows = [torch.randn(n, 3) for n in (1, 2, 3, 4)]
    loader = DataLoader(rows, 2, collate_fn=torch.cat)
    trainer = Trainer(lambda w, x: (x @ w).mean(), torch.ones(3), loader, optimizer=SGD, epochs=1)
    trainer.train()
    rows[3] += 1
    with pytest.raises(ValueError, match="changed in place"):
        trainer.train()


def test_initial_parameters_are_copied_and_a_log_may_grow():
    x, w, log = torch.randn(6, 3), torch.ones(3), []

    def loss(w, x):
        log.append(len(x))
        return (x @ w).mean()

    trainer = Trainer(loss, w, x, optimizer=SGD, epochs=1)
    w += 1
    for _ in range(2):
        assert_close(trainer.train(), 1 - 0.1 * x.mean(0))
