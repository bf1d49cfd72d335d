"""Plans, their cache, and the driver that runs a function until its plan is enough."""

import functools
import gc
import weakref

import pytest
import torch

import fgrad
from fgrad._core.driver import until_done
from fgrad._core.plan import EMPTY, UNFUSED, Plan, recall, remember
from fgrad._core.watcher import Restart


def test_a_restart_adds_its_needs_to_the_plan():
    asked = [Plan(copies=frozenset([0])), UNFUSED, Plan(copies=frozenset([2]))]
    last = until_done(lambda plan: Restart(asked.pop()) if asked else plan)
    assert last == Plan(copies=frozenset([0, 2]), unfused=True)


def test_a_restart_that_asks_for_nothing_new_ends():
    with pytest.raises(fgrad.WriteToClosureError):
        until_done(lambda plan: Restart(UNFUSED))


def test_a_plan_belongs_to_what_a_function_stands_on_and_does_not_keep_it_alive():
    class Model:
        def loss(self, w):
            return w

    model = Model()
    remember(functools.partial(model.loss, 1), UNFUSED)
    assert (recall(fgrad.grad(model.loss)), recall(Model().loss)) == (UNFUSED, EMPTY)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("transform", [fgrad.per_example_grad, lambda loss: fgrad.vmap(loss, (None, 0))])
def test_only_the_first_call_starts_again(transform):
    runs = []

    def loss(w, x):
        runs.append(None)
        total = torch.zeros(())
        total += (x @ w).sum()
        return total

    counts = []
    for _ in range(2):
        transform(loss)(torch.arange(2.0), torch.eye(2))
        counts.append(len(runs))
    assert counts == [2, 3]
