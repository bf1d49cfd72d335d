"""However a parameter is used, the numbers are the loop's, by the cheapest route."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from fgrad._factors.terms import LowRank, Outer, Rows
from tests.truth import assert_close, assert_function_matches, assert_model_matches, function_loop

pytestmark = pytest.mark.usefixtures("float64")


def ids(x):
    return (x[..., 0] * 3).long().remainder(12)


# x is (1, 2, 12) for one example, w is (12, 12) and b is (12,)
FACTORED = {
    "linear": lambda w, b, x: F.linear(x, w, b),
    "linear, transposed": lambda w, b, x: F.linear(x, w.T, b),
    "matmul": lambda w, b, x: x @ w,
    "matmul, transposed twice": lambda w, b, x: x @ w.t().transpose(0, 1),
    "matmul on the left": lambda w, b, x: (w @ x.mT).view(-1),
    "matrix times vector": lambda w, b, x: w.permute(1, 0) @ x[0, 0],
    "mm": lambda w, b, x: torch.mm(x[0], w),
    "addmm": lambda w, b, x: torch.addmm(b, x[0], w),
    "addmm with a residual": lambda w, b, x: torch.addmm(x[0], x[0], w.T, beta=0.5, alpha=2),
    "slices of rows": lambda w, b, x: F.linear(x, w[2:9], b[2:9]).sum() + F.linear(x, w.chunk(2)[1]).tanh(),
    "a copy": lambda w, b, x: F.linear(x, w.clone().T.contiguous()),
    "called twice": lambda w, b, x: F.linear(F.linear(x, w, b).tanh(), w.T, b),
    "tied table": lambda w, b, x: F.linear(F.embedding(ids(x), w).tanh(), w),
    "indexed table": lambda w, b, x: w[ids(x) - 6] * x,
    "a constant input": lambda w, b, x: F.linear(torch.ones(12), w, b) * x,
    "weight decay": lambda w, b, x: F.linear(x, w, b).tanh().sum() + 0.1 * (w.square().sum() + b.abs().sum()),
    "a penalty scaled by the example": lambda w, b, x: (x @ w).tanh().sum() + w.norm() * x.mean(),
    "two penalties": lambda w, b, x: (x @ w).tanh().sum() + w.norm() * x.mean() + w.abs().sum() * x.std(),
    "a penalty alone": lambda w, b, x: (w @ w.T - torch.eye(12)).norm() * x.mean(),
    "a bias for each example": lambda w, b, x: F.linear(x, w, b.clone().mul_(x[0, 0])),
    "a stopped gradient": lambda w, b, x: F.linear(x, w) * F.linear(x, w.detach()) * F.linear(x, w.data),
}
DENSE = {
    "elementwise": lambda w, b, x: x[0, :1] * w,
    "factored and elementwise": lambda w, b, x: (x @ w)[0, :1] * w + w.square().sum(),
    "a normalized weight": lambda w, b, x: F.linear(x, w / w.norm(), b),
    "a product of weights": lambda w, b, x: x @ (w @ w),
    "columns": lambda w, b, x: x @ w[:, 3:5],
    "a reshaped weight": lambda w, b, x: F.conv1d(x.mT, w[..., None]),
    "single entries": lambda w, b, x: w[0, 1] * x + w[2, 2],
}


def case(use):
    def loss(params, x):
        return use(params["w"], params["b"], x).sin().sum() + F.linear(x, torch.eye(12), params["b"]).sum()

    return loss, {"w": torch.randn(12, 12) / 3, "b": torch.randn(12)}, (torch.randn(5, 2, 12),)


@pytest.mark.parametrize("chunk_size", [None, 1, 3])
@pytest.mark.parametrize("name", [*FACTORED, *DENSE])
def test_uses_of_a_weight(name, chunk_size):
    each = assert_function_matches(*case({**FACTORED, **DENSE}[name]), chunk_size=chunk_size)
    assert each.routes["w"] == ("factored" if name in FACTORED else "dense")


@pytest.mark.parametrize("name", [*FACTORED, *DENSE])
def test_every_reduction_has_the_loops_derivative(name):
    loss, params, (x,) = case({**FACTORED, **DENSE}[name])
    probe = torch.randn(12, 12)

    def by_fgrad(params, x):
        each = fgrad.per_example_grad(loss)(params, x)
        trees = (
            each.var()["w"] + each.clipped_sum(20.0)["w"] + each.dense()["w"][1] + each.sum(x[:, 0, 0])["w"]
        )
        return (trees * probe).sum() + (each.norm() + each.dot(params) + each.loss + each.gram()[0]).sum()

    def by_loop(params, x):
        losses = torch.stack([loss(params, example[None]) for example in x])
        grads = [
            torch.autograd.grad(value, (params["w"], params["b"]), create_graph=True) for value in losses
        ]
        w, b = map(torch.stack, zip(*grads, strict=True))
        rows = torch.cat([w.flatten(1), b], 1)
        norms, own = rows.norm(dim=1), torch.cat([params["w"].flatten(), params["b"]])
        weights = (20 / norms).clamp(max=1) + x[:, 0, 0]
        trees = w.var(0, correction=0) + (w * weights[:, None, None]).sum(0) + w[1]
        return (trees * probe).sum() + (norms + rows @ own + losses + rows @ rows[0]).sum()

    found = fgrad.grad(by_fgrad, (0, 1))(params, x)
    inputs = [tensor.requires_grad_() for tensor in (params["w"], params["b"], x)]
    expected = torch.autograd.grad(by_loop(params, x), inputs)
    for ours, theirs in zip((found[0]["w"], found[0]["b"], found[1]), expected, strict=True):
        assert_close(ours, theirs)


def test_weight_decay_is_one_term_and_tables_stay_sparse():
    def loss(params, index):
        penalty = 0
        for tensor in params.values():
            penalty += tensor.square().sum()
        return F.linear(F.embedding(index, params["table"]), params["w"]).tanh().sum() + 0.1 * penalty

    params = {"table": torch.randn(50, 8), "w": torch.randn(9, 8)}
    each = assert_function_matches(loss, params, (torch.randint(50, (6,)),))
    [(_, block)] = each._blocks
    assert [{type(term) for term in leaf.terms} for leaf in block.leaves] == [
        {Rows, LowRank},
        {Outer, LowRank},
    ]


def test_a_table_too_large_for_dense_gradients():
    table, index = torch.ones(2_000_000, 4, dtype=torch.float32), torch.arange(20_000)
    each = fgrad.per_example_grad(lambda table, index: F.embedding(index, table).sum())(table, index)
    assert torch.equal(each.norm(), torch.full((20_000,), 2.0, dtype=torch.float32))
    assert each.sum().sum() == 80_000
    with pytest.raises(MemoryError, match=r"needs 640\.0 GB.*norm\(\)"):
        each.dense()


def test_layers_before_the_selection_get_no_backward():
    model, reached = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), []
    model[1].register_forward_hook(lambda module, args, output: reached.append(output.requires_grad))
    apply, params, frozen = fgrad.nn.make_functional(model, model[-1])
    fgrad.per_example_grad(lambda p, x: apply(fgrad.merge(p, frozen), x).sum())(params, torch.randn(4, 3))
    assert reached == [False]


def test_the_repr_says_why():
    each = assert_function_matches(*case(DENSE["elementwise"]))
    assert repr(each).splitlines()[2].split() == ["w", "(12,", "12)", "dense", "used", "by", "mul"]


# ---------------------------------------------------------------- traps


@pytest.mark.parametrize("table", [lambda w: w, lambda w: w * 2])
def test_the_padding_row_gets_no_gradient(table):
    def loss(params, index, scale):
        return F.embedding(index, table(params["w"]) * scale, padding_idx=1).sin().sum()

    index = torch.tensor([[1, 2], [0, 1], [1, 1], [3, 2]])
    each = assert_function_matches(loss, {"w": torch.randn(4, 3)}, (index, torch.randn(4)))
    assert not each.dense()["w"][:, 1].any()


def test_an_in_place_relu_on_a_view_of_a_layers_output():
    def loss(params, x):
        hidden = F.linear(x, params["w"])
        hidden.view(-1)[2:].relu_()
        return hidden.square().sum()

    assert_function_matches(loss, {"w": torch.randn(7, 6)}, (torch.randn(4, 2, 6),))


def test_an_input_that_is_overwritten_after_its_layer():
    def loss(params, x, in_place):
        hidden = F.linear(x, params["first"])
        step = F.linear(hidden, params["second"]).tanh()
        return (hidden.add_(step) if in_place else hidden + step).square().sum()

    params, x = {"first": torch.randn(5, 5), "second": torch.randn(5, 5)}, torch.randn(4, 5)
    each = fgrad.per_example_grad(loss)(params, x, True)
    assert_close(each.dense(), function_loop(lambda p, x: loss(p, x, False), params, (x,))[1])
    assert set(each.routes.values()) == {"factored"}


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("size", [1, 4])
def test_the_result_is_a_snapshot(chunk_size, size):
    def loss(params, x, shared):
        return (
            F.linear(x, params["w"]) * F.linear(shared, params["w"]) * F.linear(params["v"], params["w"])
        ).sum()

    params, x, shared = {"w": torch.randn(9, 9), "v": torch.randn(9)}, torch.randn(size, 9), torch.randn(9)
    expected = function_loop(loss, params, (x, shared), (0, None))[1]
    each = fgrad.per_example_grad(loss, in_axes=(0, None), chunk_size=chunk_size)(params, x, shared)
    for tensor in (x, shared, *params.values(), *each.dense().values()):
        tensor.numpy()[...] = 7  # bumps no version
    assert_close(each.dense(), expected)


def test_chunks_notice_a_changed_closure():
    scale = torch.ones(())
    each = fgrad.per_example_grad(lambda w, x: (x @ w).sum() * scale, chunk_size=2)(
        torch.ones(3), torch.ones(4, 3)
    )
    scale += 1
    with pytest.raises(RuntimeError, match="closes over must not change"):
        each.norm()


@pytest.mark.parametrize("distance", [1e-2, 1e-3, 1e-4])
@pytest.mark.parametrize("layer", [nn.Linear, lambda *sizes, bias: nn.Conv1d(*sizes, 1, bias=bias)])
def test_similar_siamese_inputs_do_not_cancel_in_float32(layer, distance):
    model, left = layer(64, 64, bias=False).float(), torch.randn(6, 64).float()
    right = left + distance * torch.randn(6, 64).float()
    shape = (1, 64) if isinstance(model, nn.Linear) else (1, 64, 1)
    apply, params, _ = fgrad.nn.make_functional(model)

    def loss(params, left, right):
        return (apply(params, left.view(shape)) - apply(params, right.view(shape))).sum()

    rows = function_loop(loss, fgrad.tree.to(params, dtype=torch.float64), (left.double(), right.double()))[1]
    rows = rows["weight"].flatten(1)
    each = fgrad.per_example_grad(loss)(params, left, right)
    assert_close(each.norm(), rows.norm(dim=1), 1e-4)
    assert_close(each.gram(), rows @ rows.T, 1e-2)
    mapped = fgrad.vmap(lambda *pair: fgrad.per_example_grad(loss)(params, *pair).norm())(
        left[None], right[None]
    )
    assert_close(mapped[0], rows.norm(dim=1), 1e-4)


@pytest.mark.parametrize("chunk_size", [None, 5])
def test_the_variance_of_similar_gradients_does_not_cancel_in_float32(chunk_size):
    x = (1 + 1e-3 * torch.randn(20, 8)).float()
    each = fgrad.per_example_grad(lambda w, x: (x @ w).sum(), chunk_size=chunk_size)(
        torch.ones(8, 8).float(), x
    )
    assert_close(each.var()[:, 0], x.double().var(0, correction=0), 1e-3)


def test_a_bare_except_does_not_hide_a_restart_or_a_split():
    class Net(nn.Linear):
        def forward(self, x):
            total = torch.zeros(len(x), 2)
            try:
                total += super().forward(x)
                total = total * 2 if x.sum() > 0 else total
            except:  # noqa: E722
                pass
            return total + super().forward(x).tanh()

    each = assert_model_matches(Net(3, 2), lambda net, x: net(x).square().sum(), (torch.randn(6, 3),))
    assert set(each.routes.values()) == {"factored"}


def test_an_error_that_only_some_examples_catch():
    def loss(params, matrix):
        try:
            factor = torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            factor = matrix
        return (factor @ params["w"]).square().sum()

    matrices = torch.eye(2) * torch.tensor([4.0, -1.0, 9.0])[:, None, None]
    assert_function_matches(loss, {"w": torch.randn(2, 2)}, (matrices,), allow=["plain loop"])


def test_the_mean_over_tokens_is_taken_per_example():
    def loss(params, x, y):
        return F.cross_entropy((x @ params["w"]).flatten(0, 1), y.flatten())

    params, x, y = {"w": torch.randn(4, 3)}, torch.randn(2, 3, 4), torch.tensor([[0, 1, 2], [1, -100, -100]])
    each = assert_function_matches(loss, params, (x, y))
    assert_close(each.sum([3 / 4, 1 / 4]), fgrad.grad(loss)(params, x, y))


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_dense_results_large_enough_for_their_own_pages(chunk_size):
    def loss(params, index):
        return F.linear(F.embedding(index, params["table"]), params["w"]).sin().sum()

    params, index = (
        {"table": torch.randn(400, 400), "w": torch.randn(400, 400) / 20},
        torch.randint(9, (5, 2)),
    )
    dense = fgrad.per_example_grad(loss, chunk_size=chunk_size)(params, index).dense()
    assert_close(dense, function_loop(loss, params, (index,))[1])


def _doubled_in_place(x):
    return x.mul_(2)


@pytest.mark.parametrize("writer", ["model", "script", "loss", "loss, through the output"])
def test_a_model_and_its_loss_never_see_each_others_writes_to_the_batch(writer):
    write = torch.jit.script(_doubled_in_place) if writer == "script" else _doubled_in_place

    class Passing(nn.Linear):
        def forward(self, x):
            x = write(x) if writer in ("model", "script") else x
            return super().forward(x.sin()), x

    apply, params, _ = fgrad.nn.make_functional(Passing(3, 3))

    def loss(params, x):
        output, passed = apply(params, x)
        if writer.startswith("loss"):
            write(x if writer == "loss" else passed)
        return (output * x + output.square() * passed).sum()

    assert_function_matches(loss, params, (torch.randn(4, 3),))


@pytest.mark.parametrize("form", [lambda job: job.loss, lambda job: functools.partial(job.loss, scale=2)])
def test_only_the_first_call_of_a_method_or_partial_starts_twice(form):
    class Job:
        runs = 0

        def loss(self, w, x, scale=1):
            self.runs += 1
            total = torch.zeros(1)
            total += scale * x @ w
            return total.sum()

    job = Job()
    for _ in range(3):
        fgrad.per_example_grad(form(job))(torch.ones(2), torch.randn(4, 2))
    assert job.runs == 4
