"""Arguments, results and errors of `per_example_grad`, and how it nests in other transforms."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fgrad
from tests.truth import assert_close, assert_function_matches, flat, function_loop

pytestmark = pytest.mark.usefixtures("float64")


def loss(params, x):
    return F.linear(F.linear(x, params["w"], params["b"]).tanh(), params["w"].T).sin().mean()


@pytest.fixture
def params(float64):
    return {"w": torch.randn(9, 8), "b": torch.randn(9)}


@pytest.fixture
def x(float64):
    return torch.randn(5, 8)


@pytest.fixture
def each(params, x):
    return fgrad.per_example_grad(loss)(params, x)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_time_major_and_shared_arguments(params, chunk_size):
    def sequence_loss(params, steps, scale, weights):
        assert steps.shape == (3, 1, 8)
        return loss(params, steps * scale) * weights[-1, 0]

    batch = (torch.randn(3, 5, 8), torch.randn(8), torch.randn(2, 5))
    assert_function_matches(sequence_loss, params, batch, in_axes=(1, None, -1), chunk_size=chunk_size)


def test_params_and_batch_are_any_tree(params, x):
    @dataclass
    class Layer:
        weights: tuple
        name: str

    def tree_loss(layer, batch):
        assert (layer.name, batch["note"]) == ("first", "text")
        return loss(dict(zip("wb", layer.weights, strict=True)), batch["x"])

    each = fgrad.per_example_grad(tree_loss)(
        Layer((params["w"], params["b"]), "first"), {"x": x.numpy(), "note": "text"}
    )
    assert each.routes == {"weights.0": "factored", "weights.1": "factored"}
    assert_close(each.dense().weights[0], function_loop(loss, params, (x,))[1]["w"])
    assert_close(each.dot(each.sum()), each.gram().sum(1))


def test_lists_of_plain_values_belong_to_the_examples(params, x):
    def named_loss(params, x, names, scales):
        assert len(names) == len(scales) == 1
        return loss(params, x) * scales[0]

    scales = [1, 2, 1, 3, 2]
    each = fgrad.per_example_grad(named_loss)(params, x, tuple("abcde"), scales)
    assert_close(each.loss, function_loop(loss, params, (x,))[0] * torch.tensor(scales))
    assert "in 3 passes" in repr(each)


class Record:
    def __init__(self, scale):
        self.scale = scale

    def __repr__(self):
        return "Record"


SCALES = [1, 2, 1, 3, 2]


@pytest.mark.parametrize(
    ("column", "read"),
    [
        (list(np.array(SCALES)), float),
        (list(np.float32(SCALES)), float),
        ([None, 2, None, 3, 2], lambda entry: entry or 1),
        ([{"scale": scale} for scale in SCALES], lambda entry: entry["scale"]),
        ([[0] * scale for scale in SCALES], len),
        ([Record(torch.tensor(scale)) for scale in SCALES], lambda entry: entry.scale),
    ],
)
def test_any_list_without_tensors_belongs_to_the_examples(params, x, column, read):
    def scaled(params, x, entries):
        return loss(params, x) * (sum(map(read, entries)) if isinstance(entries, list) else 0)

    each = fgrad.per_example_grad(scaled)(params, x, column)
    assert_close(each.loss, function_loop(loss, params, (x,))[0] * torch.tensor(SCALES))


def test_a_list_reaches_a_model_and_aux(params, x):
    class Scaling(torch.nn.Module):
        def forward(self, x, scales):
            return x * scales[0]

    apply = fgrad.nn.make_functional(Scaling())[0]
    each = fgrad.per_example_grad(lambda p, x, scales: loss(p, apply({}, x, scales)))(params, x, SCALES)
    assert_close(each.loss, function_loop(loss, params, (x * torch.tensor(SCALES)[:, None],))[0])
    with pytest.raises(ValueError, match="aux at '0' differs between examples"):
        fgrad.per_example_grad(lambda p, x, scales: (loss(p, x), scales), has_aux=True)(params, x, SCALES)


@pytest.mark.parametrize(
    "hidden", [Record(torch.ones(5)), Record({"y": np.ones((5, 2))}), range(5), (1, 2) * 2 + (3,)]
)
def test_examples_that_cannot_be_split_are_refused(params, x, hidden):
    def ignoring(params, x, _):
        return loss(params, x)

    with pytest.raises(TypeError, match=r"argument 2 is .*None in in_axes"):
        fgrad.per_example_grad(ignoring)(params, x, hidden)
    assert len(fgrad.per_example_grad(ignoring, in_axes=(0, None))(params, x, hidden)) == 5
    assert len(fgrad.per_example_grad(ignoring)(params, x[:3], hidden)) == 3


def test_a_write_to_aux_does_not_reach_the_gradients(params, x):
    def with_features(params, x):
        features = x.tanh()
        return loss(params, features), features

    each, features = fgrad.per_example_grad(with_features, has_aux=True)(params, x)
    features.zero_()
    assert_close(each.dense(), function_loop(loss, params, (x.tanh(),))[1])


def test_chunks_never_mix_two_losses(params, x):
    scale = 1
    each = fgrad.per_example_grad(lambda p, x: scale * loss(p, x), chunk_size=2)(params, x)
    scale = 2
    assert_close(each.dense(), function_loop(loss, params, (x,))[1])


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_aux(params, x, chunk_size):
    def with_aux(params, x):
        sign = 1 if x.sum() > 0 else -1
        return loss(params, x), {"hidden": sign * F.linear(x, params["w"]), "note": "same"}

    each, aux = fgrad.per_example_grad(with_aux, has_aux=True, chunk_size=chunk_size)(params, x)
    assert_close(aux["hidden"], (F.linear(x, params["w"]) * x.sum(1, keepdim=True).sign())[:, None])
    assert (aux["note"], aux["hidden"].requires_grad, len(each)) == ("same", False, 5)


def test_dot_matches_trees_by_key_and_other_examples(params, x, each):
    rows = flat(each.dense(), 1)
    assert_close(each.dot({"b": params["b"], "w": params["w"]}), rows @ flat(params))
    queries = fgrad.per_example_grad(loss, chunk_size=2)(dict(reversed(params.items())), torch.randn(3, 4, 8))
    assert_close(each.dot(queries), rows @ flat(queries.dense(), 1).T)


def test_projection_keeps_dot_products_in_expectation(each):
    sketches = torch.stack([each.project(32, key) for key in fgrad.random.split(fgrad.random.key(0), 300)])
    assert_close((sketches @ sketches.mT).mean(0), each.gram(), 0.05)


def test_projection_of_a_leaf_ignores_the_other_leaves(params, x, each):
    key = fgrad.random.key(1)
    parts = [
        fgrad.per_example_grad(lambda part, x: loss({**params, **part}, x))({name: params[name]}, x).project(
            7, key
        )
        for name in params
    ]
    assert_close(sum(parts), each.project(7, key))


def test_derivatives_are_finite_at_a_zero_gradient(params, x):
    def penalty(params, x):
        each = fgrad.per_example_grad(lambda p, x: F.linear(x, p["w"], p["b"] * x[0, 0]).square().sum())(
            params, x
        )
        clipped = [each.clipped_sum(limit)["w"].sum() for limit in (0.0, 1.0, torch.inf)]
        return each.norm().sum() + each.norm(per_leaf=True)["w"].sum() + each.var()["w"].sum() + sum(clipped)

    x[0] = 0
    assert all(g.isfinite().all() for g in fgrad.tree.leaves(fgrad.grad(penalty, (0, 1))(params, x)))


def test_a_non_finite_example_stays_alone(params, x):
    x[2, 0] = torch.nan
    assert fgrad.per_example_grad(loss)(params, x).norm().isnan().tolist() == [
        False,
        False,
        True,
        False,
        False,
    ]


def test_an_unused_leaf_gives_zeros_and_a_warning(params, x):
    with pytest.warns(fgrad.FgradWarning, match='never reaches "spare".*closes over'):
        each = fgrad.per_example_grad(loss)({**params, "spare": torch.ones(2)}, x)
    assert each.routes["spare"] == "unused"
    assert torch.equal(each.dense()["spare"], torch.zeros(5, 2))


def test_no_leaves_and_empty_leaves(x):
    each = fgrad.per_example_grad(lambda params, x: x.sum())({}, x)
    assert (each.dense(), each.norm().tolist(), each.gram().shape) == ({}, [0] * 5, (5, 5))
    each = fgrad.per_example_grad(lambda w, x: F.linear(x, w).sum() + x.sum())(torch.ones(0, 8), x)
    assert (each.dense().shape, each.norm().tolist(), each.var().shape) == ((5, 0, 8), [0] * 5, (0, 8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda p, x: fgrad.per_example_grad(loss)({**p, "n": torch.tensor(1)}, x),
            TypeError,
            '"n".*int64.*partition',
        ),
        (
            lambda p, x: fgrad.per_example_grad(lambda p, x: x @ p["w"].T)(p, x),
            ValueError,
            r"\(1, 9\).*mean\(\)",
        ),
        (lambda p, x: fgrad.per_example_grad(lambda p, x: (x.sum(), x))(p, x), TypeError, "has_aux=True"),
        (lambda p, x: fgrad.per_example_grad(loss, has_aux=True)(p, x), TypeError, r"\(loss, aux\)"),
        (
            lambda p, x: fgrad.per_example_grad(loss)(p, x, {"y": x[:2]}),
            ValueError,
            'argument 2 at "y" has 2',
        ),
        (lambda p, x: fgrad.per_example_grad(loss)(p, x, [1, 2]), ValueError, "argument 2 lists 2"),
        (lambda p, x: fgrad.per_example_grad(loss)(p), ValueError, "nothing to map"),
        (lambda p, x: fgrad.per_example_grad(loss)(p, x, x[0, 0]), ValueError, "argument 2.*None in in_axes"),
        (lambda p, x: fgrad.per_example_grad(loss)(p, x, np.array(["a"] * 5)), TypeError, "NumPy array"),
        (lambda p, x: fgrad.per_example_grad(loss)(p, x=x), TypeError, "by position"),
        (
            lambda p, x: fgrad.per_example_grad(loss, in_axes=(None, 0))(p, x),
            ValueError,
            "parameters get none",
        ),
        (lambda p, x: fgrad.per_example_grad(loss, chunk_size=0), ValueError, "chunk_size"),
        (lambda p, x: fgrad.per_example_grad(loss)(torch.nn.Linear(1, 1), x), TypeError, "make_functional"),
        (
            lambda p, x: fgrad.per_example_grad(lambda p, x: torch.rand(()))(p, x),
            RuntimeError,
            "train=False.*key=",
        ),
    ],
)
def test_bad_calls(params, x, call, error, message):
    with pytest.raises(error, match=message):
        call(params, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda each, p: each.dot({"w": p["w"]}), 'missing "b"'),
        (lambda each, p: each.dot({**p, "w": p["w"].T}), r'\(8, 9\) at "w".*\(9, 8\)'),
        (lambda each, p: each.dot({**p, "w": p["w"][None]}), '"w"'),
        (
            lambda each, p: each.dot(
                fgrad.per_example_grad(lambda p, x: p["b"] @ x[0])({"b": p["b"]}, p["w"].T)
            ),
            '"w"',
        ),
        (lambda each, p: each.sum(torch.ones(4)), r"shape \(5,\)"),
        (lambda each, p: each.clipped_sum(-1), "max_norm"),
        (lambda each, p: each.project(0, fgrad.random.key(0)), "dim"),
    ],
)
def test_bad_reductions(each, params, call, message):
    with pytest.raises(ValueError, match=message):
        call(each, params)


# ---------------------------------------------------------------- nesting


def summary(params, x, chunk_size=None):
    each = fgrad.per_example_grad(loss, chunk_size=chunk_size)(params, x)
    trees = [each.var(), each.clipped_sum(0.5), each.dense()]
    return torch.cat([each.norm(), each.gram()[0], each.dot(params), *(flat(tree) for tree in trees)])


def reference(params, x):
    dense = torch.func.vmap(torch.func.grad(loss), (None, 0))(params, x[:, None])
    rows = flat(dense, 1)
    norms = rows.norm(dim=1)
    clipped = (0.5 / norms).clamp(max=1) @ rows
    return torch.cat(
        [norms, rows @ rows[0], rows @ flat(params), rows.var(0, correction=0), clipped, flat(dense)]
    )


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(
    "outer",
    [
        lambda f, p, x: torch.func.vmap(f, (None, 0))(p, torch.stack([x, x * 2])),
        lambda f, p, x: fgrad.vmap(f, (0, None))(fgrad.tree.stack([p, fgrad.tree.scale(p, 2)]), x),
        lambda f, p, x: torch.func.jvp(f, (p, x), (p, x))[1],
        lambda f, p, x: flat(torch.func.grad(lambda p: f(p, x).sum())(p)),
        lambda f, p, x: fgrad.grad(lambda x: f(p, x).sum())(x),
        lambda f, p, x: fgrad.grad(lambda x: fgrad.grad(lambda x: f(p, x).sum())(x).square().sum())(x),
        lambda f, p, x: fgrad.vmap(fgrad.grad(lambda x: f(p, x).sum()))(torch.stack([x, -x * 2])),
    ],
)
def test_inside_other_transforms(params, x, outer, chunk_size):
    assert_close(outer(lambda p, x: summary(p, x, chunk_size), params, x), outer(reference, params, x))


def test_a_closure_that_requires_grad_is_differentiated(params, x):
    scale = torch.tensor(1.5, requires_grad=True)
    norms = fgrad.per_example_grad(lambda p, x: loss(p, x) * scale)(params, x).norm()
    assert_close(torch.autograd.grad(norms.sum(), scale)[0], norms.sum() / scale)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_gradients_switched_off(params, x, mode):
    expected = reference(params, x)
    with mode():
        found = summary({name: tensor.clone().requires_grad_() for name, tensor in params.items()}, x.clone())
    assert not found.requires_grad
    assert_close(found, expected)


def test_two_threads(params, x):
    results = {}

    def work(scale):
        results[scale] = [summary(params, x * scale) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for scale in (1, 2):
        assert_close(torch.stack(results[scale]), reference(params, x * scale).expand(10, -1))


def test_on_a_device_without_values():
    params = {"w": torch.empty(9, 8, device="meta"), "b": torch.empty(9, device="meta")}
    assert summary(params, torch.empty(5, 2, 8, device="meta")).is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda(params, x):
    assert_close(summary(fgrad.tree.to(params, "cuda"), x.cuda()).cpu(), reference(params, x))


def test_the_tangent_of_the_data_reaches_a_model():
    apply, params, _ = fgrad.nn.make_functional(torch.nn.Linear(3, 3))
    x, tangent = torch.randn(2, 4, 3)

    def norms(x):
        return fgrad.per_example_grad(lambda params, x: F.mse_loss(apply(params, x), x))(params, x).norm()

    expected = (norms(x + 1e-6 * tangent) - norms(x - 1e-6 * tangent)) / 2e-6
    assert_close(fgrad.jvp(norms, (x,), (tangent,))[1], expected, 1e-7)


def test_a_list_of_weights_keeps_its_derivatives():
    each = fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(1), torch.tensor([[2.0], [3.0], [5.0]]))
    slopes = fgrad.grad(lambda a: each.sum([a[0], 1.0, a[1]]).sum())(torch.ones(2))
    assert slopes.tolist() == [2.0, 5.0]
