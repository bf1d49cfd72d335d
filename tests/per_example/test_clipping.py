"""`clipped_sum` by layer and with a mask, against the loop."""

import pytest
import torch
from torch import nn

import fgrad
from tests.truth import assert_close, flat, function_loop, functional

pytestmark = pytest.mark.usefixtures("float64")


class Mixed(nn.Module):
    """It has a term of every kind."""

    def __init__(self):
        super().__init__()
        self.table, self.conv, self.head = nn.Embedding(40, 8), nn.Conv1d(8, 16, 2), nn.Linear(32, 5)
        self.gain = nn.Parameter(torch.ones(5))

    def forward(self, ids, x):
        hidden = self.conv((self.table(ids) * x).mT).flatten(1)
        return (
            self.head(hidden) * self.gain
        ).square().mean() + x.mean() * self.head.weight.square().sum() / 50


@pytest.fixture
def problem():
    loss, params = functional(Mixed(), lambda forward, *batch: forward(*batch))
    return loss, params, (torch.randint(40, (6, 3)), torch.randn(6, 3, 8))


def clipped(dense, groups):
    found = {}
    for names, bound in groups:
        scales = (bound / flat({name: dense[name] for name in names}, 1).norm(dim=1)).clamp(max=1)
        found |= {name: torch.tensordot(scales, dense[name], 1) for name in names}
    return found


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_bounds_for_leaves_and_groups(problem, chunk_size):
    loss, params, batch = problem
    dense = function_loop(loss, params, batch)[1]
    each = fgrad.per_example_grad(loss, chunk_size=chunk_size)(params, *batch)
    bounds = fgrad.tree.map(torch.median, each.norm(per_leaf=True))
    assert_close(each.clipped_sum(bounds), clipped(dense, [([name], b) for name, b in bounds.items()]))
    assert_close(each.clipped_sum(0.1, per_leaf=True), clipped(dense, [([name], 0.1) for name in params]))
    groups = [
        (["conv.bias", "head.bias"], 0.05),
        (["head.weight"], torch.inf),
        (["gain", "table.weight", "conv.weight"], 0.3),
    ]
    assert_close(each.clipped_sum({"**.bias": 0.05, "head": torch.inf, ...: 0.3}), clipped(dense, groups))


def test_nested_parameters_with_settings():
    params = {"a": [torch.ones(2), torch.ones(())], "name": "fc"}
    x = torch.tensor([[3.0, 4.0]])
    each = fgrad.per_example_grad(lambda p, x: x[0] @ p["a"][0] + 12 * p["a"][1])(params, x)
    assert_close(each.clipped_sum({"a": 1.3})["a"][0], x[0] / 10)
    assert_close(each.clipped_sum({"a": [1.0, 2.0], "name": "fc"})["a"][0], x[0] / 5)


@pytest.mark.parametrize("bound", [0.5, {"conv": 0.2, ...: 0.4}])
@pytest.mark.parametrize("padding", [torch.nan, torch.inf, 1e200])
def test_padding_adds_nothing_and_compiles_once(problem, bound, padding, compiled):
    loss, params, (ids, x) = problem

    def step(x, mask, chunk_size=None):
        return fgrad.per_example_grad(loss, chunk_size=chunk_size)(params, ids, x).clipped_sum(
            bound, mask=mask
        )

    fast = fgrad.jit(step)
    for mask in torch.tensor([[1, 0, 1, 1, 0, 1], [0, 1, 0, 0, 0, 0], [0] * 6]).bool():
        expected = fgrad.per_example_grad(loss)(params, ids[mask], x[mask]).clipped_sum(bound)
        padded = x.masked_fill(~mask[:, None, None], padding)
        for found in step(padded, mask), step(padded, mask.tolist(), 4), fast(padded, mask):
            assert_close(found, expected)
    assert len(compiled) == 1


def test_the_derivative_in_the_bounds(problem):
    loss, params, batch = problem

    def size(bounds):
        each = fgrad.per_example_grad(loss)(params, *batch)
        return fgrad.tree.norm(
            each.clipped_sum({"conv": bounds[0], ...: bounds[1]}, mask=torch.arange(6) < 4)
        )

    assert torch.autograd.gradcheck(size, torch.tensor([0.1, 0.2], requires_grad=True))


@pytest.mark.parametrize(
    ("bound", "mask", "message"),
    [
        ({"conv": 1.0}, None, 'no filter selects "gain"'),
        ({"cnov": 1.0, ...: 1.0}, None, 'Did you mean "conv"'),
        ({"conv": -1.0, ...: 1.0}, None, "max_norm for 'conv' must be one number"),
        ([1.0, 2.0], None, "neither a tree like the parameters nor"),
        (1.0, torch.ones(6), r"mask.bool\(\)"),
        (1.0, [True], r"shape \(6,\)"),
    ],
)
def test_bad_input(problem, bound, mask, message):
    loss, params, batch = problem
    with pytest.raises(ValueError, match=message):
        fgrad.per_example_grad(loss)(params, *batch).clipped_sum(bound, mask=mask)
