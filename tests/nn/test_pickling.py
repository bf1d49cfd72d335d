import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn

import fgrad


class Knotted(nn.Module):
    """Ties, a view, a constant, a recurrent layer and a hook that leads back to the model."""

    def __init__(self):
        super().__init__()
        self.model, self.tied, self.rnn = nn.Linear(3, 3), nn.Linear(3, 3), nn.GRU(3, 3)
        self.tied.weight, self.norm, self.drop = self.model.weight, nn.BatchNorm1d(3), nn.Dropout()
        self.row, self.shift = self.model.weight.detach()[1], torch.randn(3)
        self.tied.register_forward_hook(self.scaled)

    def scaled(self, layer, inputs, output):
        return output * self.model.bias

    def forward(self, x):
        return self.drop(self.norm(self.rnn(self.tied(self.model(x)))[0])) * self.row + self.shift


model = Knotted()  # named like an attribute, which is no use of it


@pytest.mark.parametrize("route", [lambda apply: pickle.loads(pickle.dumps(apply)), copy.deepcopy])
def test_a_copy_does_what_the_apply_does(route):
    apply, params, frozen = fgrad.nn.make_functional(model, trainable="model")
    apply, x = apply.using(train=True, key=fgrad.random.key(1)), torch.randn(4, 3)
    state, twin = fgrad.tree.scale(params, 2.0) | frozen, route(route(apply))
    assert fgrad.tree.allclose(twin.with_updates(state, x), apply.with_updates(state, x))
    assert fgrad.tree.allclose(
        *(fgrad.grad(lambda s, f=f: f(s | frozen, x).sum())(params) for f in (twin, apply))
    )
    assert list(twin.select(nn.GRU)) == list(apply.select(nn.GRU))
    assert list(twin.from_state_dict(twin.to_state_dict(state))[0]) == list(params)


def test_a_pickle_holds_no_weights():
    assert len(pickle.dumps(fgrad.nn.make_functional(nn.Linear(300, 300))[0])) < 10_000


def test_cloudpickle_takes_closures():
    cloudpickle = pytest.importorskip("cloudpickle")
    net, x = nn.Linear(2, 2), torch.randn(2)
    net.register_forward_hook(lambda layer, inputs, output: output * net.bias)
    apply, params, _ = fgrad.nn.make_functional(net)
    apply, params = apply.using(method=lambda net, x: net(x).sin()), fgrad.tree.scale(params, 3.0)
    assert torch.equal(pickle.loads(cloudpickle.dumps(apply))(params, x), apply(params, x))
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pickle.dumps(apply)


def through_a_global(_, x):
    return x @ model.model.weight


def test_code_that_reaches_the_original_is_refused():
    with pytest.raises(pickle.PicklingError, match="through a global"):
        pickle.dumps(fgrad.nn.make_functional(model)[0].using(method=through_a_global))


@pytest.mark.slow
def test_a_spawned_worker():
    apply, params, _ = fgrad.nn.make_functional(nn.LSTM(2, 2))
    x = torch.randn(3, 2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert fgrad.tree.allclose(pool.submit(apply, params, x).result(), apply(params, x))
