"""What the comparison with JAX does not reach: torch models, memory, options and errors."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from tests.live_bytes import LiveBytes
from tests.truth import assert_close, flat, functional

pytestmark = pytest.mark.usefixtures("float64")


class Accumulating(nn.Linear):
    def forward(self, x):
        total = torch.zeros(2, 3, 4)
        total += super().forward(x)
        total[0] = total[0] * 2
        return F.relu(total * 1, inplace=True) + total


MODELS = {
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu", batch_first=True).eval(),
    "lstm": lambda: nn.LSTM(4, 3, 2, bidirectional=True),
    "gru": lambda: nn.GRU(4, 3),
    "convolution": lambda: nn.Sequential(nn.Conv1d(3, 4, 2), nn.GroupNorm(2, 4), nn.BatchNorm1d(4).eval()),
    "in place": lambda: Accumulating(4, 4),
}


@pytest.mark.parametrize("name", MODELS)
def test_forward_mode_and_second_derivatives_match_finite_differences(name):
    loss, params = functional(MODELS[name](), lambda net, x: fgrad.tree.leaves(net(x))[0].sin().sum())
    x, direction = torch.randn(2, 3, 4), fgrad.tree.map(torch.randn_like, params)
    vector, unravel = fgrad.tree.ravel(params)

    def f(params):
        return loss(params, x)

    def slope(function):
        ends = [function(fgrad.tree.add(params, fgrad.tree.scale(direction, step))) for step in (1e-6, -1e-6)]
        return (ends[0] - ends[1]) / 2e-6

    assert_close(fgrad.jvp(f, (params,), (direction,))[1], slope(f), 1e-6)
    assert_close(fgrad.linearize(f, params)[1](direction), slope(f), 1e-6)
    assert_close(fgrad.jacfwd(f)(params), fgrad.grad(f)(params))
    curvature = slope(lambda params: flat(fgrad.grad(f)(params)))
    assert_close(flat(fgrad.hvp(f, (params,), (direction,))), curvature, 1e-6)
    assert_close(fgrad.hessian(lambda v: f(unravel(v)))(vector) @ flat(direction), curvature, 1e-6)


def standardized(x, axes):
    return (x - x.mean(axes, keepdim=True)) / (x.var(axes, correction=0, keepdim=True) + 1e-5).sqrt()


NORMS = {
    "layer": (lambda x, w: F.layer_norm(x, (3,), w, w), lambda x, w: standardized(x, 2) * w + w),
    "group": (lambda x, w: F.group_norm(x, 1, w), lambda x, w: standardized(x, (1, 2)) * w[:, None]),
    "instance": (lambda x, w: F.instance_norm(x, weight=w), lambda x, w: standardized(x, 2) * w[:, None]),
    "batch": (
        lambda x, w: F.batch_norm(x, None, None, w, None, True),
        lambda x, w: standardized(x, (0, 2)) * w[:, None],
    ),
    "weight": (
        lambda x, w: torch._weight_norm(x[0], w[:, None]),
        lambda x, w: x[0] * (w / x[0].square().sum(1).sqrt())[:, None],
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_higher_derivatives_of_norms_which_torch_gets_wrong(name):
    point, direction = torch.randn(2, 21)
    orders = [
        lambda f: fgrad.grad(lambda v: f(v) @ direction),
        lambda f: lambda v: fgrad.jvp(f, (v,), (direction,))[1],
        lambda f: lambda v: fgrad.jacrev(f)(v) @ direction,
        lambda f: lambda v: fgrad.per_example_grad(lambda v, d: f(v) @ d[0])(v, direction[None]).sum(),
    ]
    for stack in [*itertools.product(orders, repeat=2), *itertools.product(orders[:2], repeat=3)]:
        results = []
        for norm in NORMS[name]:

            def f(v, norm=norm):
                return norm(v[:18].view(2, 3, 3), v[18:]).sin().sum() * v

            for order in stack:
                f = order(f)
            results.append(f(point))
        assert_close(*results)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_under_forward_mode(layer):
    apply, params, frozen = fgrad.nn.make_functional(layer(3, affine=True, track_running_stats=True))
    state, x = fgrad.merge(params, frozen), torch.randn(2, 3, 4)
    found = fgrad.jvp(lambda x: apply.with_updates(state, x), (x,), (x,))[0]
    assert fgrad.tree.allclose(found, apply.with_updates(state, x))


@pytest.mark.parametrize("jacobian", [fgrad.jacfwd, fgrad.jacrev])
@pytest.mark.parametrize("chunk_size", [None, 1, 4])
def test_jacobian_blocks(jacobian, chunk_size):
    def f(params, x):
        return {"y": x @ params["w"] * params["s"], "z": params["w"].sum()}, {"n": len(x), "x": x}

    params, x = {"w": torch.randn(3, 2), "s": 2.0, "other": torch.tensor(1)}, torch.randn(4, 3)
    blocks, aux = jacobian(f, has_aux=True, wrt=["w", "s"], chunk_size=chunk_size)(params, x)
    assert_close(blocks["y"]["w"], 2 * torch.einsum("ni,oj->noij", x, torch.eye(2)))
    assert_close(blocks["y"]["s"], x @ params["w"])
    assert (blocks["z"]["w"].tolist(), blocks["z"]["s"].item()) == ([[1, 1]] * 3, 0)
    assert (aux["n"], aux["x"].tolist()) == (4, x.tolist())


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="grid_sample has no second derivative yet")
def test_forward_mode_where_torch_has_no_rule_for_it():
    x, y, tangent = torch.randn(3, 2), torch.randn(4, 2), torch.randn(3, 2)

    def f(x):
        return (
            torch.special.zeta(2, x.square() + 1).sum()
            + F.grid_sample(y[None, None], x[None, None] / 3, align_corners=True).sum()
        )

    assert_close(fgrad.jvp(f, (x,), (tangent,))[1], (fgrad.grad(f)(x) * tangent).sum())


def test_forward_mode_through_an_old_style_function():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g * ctx.saved_tensors[0]

    x = torch.randn(3)
    assert_close(fgrad.jacfwd(lambda x: Square.apply(x))(x), torch.diag(2 * x))
    assert_close(fgrad.hvp(lambda x: Square.apply(x).sum(), (x,), (x,)), 2 * x)


def test_a_custom_rule_leaves_closures_to_ordinary_derivatives():
    def f(x, scale):
        scaled = fgrad.custom_vjp(lambda x: x * scale)
        scaled.defvjp(lambda x: (x * scale, None), lambda _, g: (-g,))
        return scaled(x)

    assert [g.item() for g in fgrad.grad(f, (0, 1))(2.0, 3.0)] == [-1, 2]
    assert fgrad.jvp(f, (2.0, 3.0), (1.0, 10.0))[1].item() == 19
    with pytest.raises(RuntimeError, match="Pass that tensor as an argument"):
        fgrad.grad(fgrad.grad(lambda w: f(w * w, w)))(2.0)


def test_custom_vjp_on_trees_with_keywords_and_none():
    @fgrad.custom_vjp
    def f(params, index, scale=2):
        return {"y": params["a"][index] * params["b"] * scale, "index": index}

    f.defvjp(lambda *args: (f(*args), None), lambda _, g: ({"a": None, "b": g["y"] + 5}, None, None))
    with pytest.warns(fgrad.FgradWarning, match='never reaches "a"'):
        grads = fgrad.grad(lambda p: f(p, index=torch.tensor(1))["y"])({"a": torch.ones(2), "b": 1.0})
    assert (grads["a"].tolist(), grads["b"].item()) == ([0, 0], 6)


def test_a_nonlinear_backward_acts_on_each_example():
    clip = fgrad.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (g / g.norm(),))
    each = fgrad.per_example_grad(lambda w, x: (clip(w) * x).sum())(torch.ones(3), torch.randn(4, 3))
    assert_close(each.norm(), torch.ones(4))


@pytest.mark.parametrize("outer", ["grad", "grad of vmap", "vmap of grad"])
def test_checkpoint_saves_memory(outer):
    def block(w, x):
        for _ in range(12):
            x = (x * w).sin()
        return x

    def peak(wrap):
        def f(w, x):
            for _ in range(12):
                x = wrap(block)(w, x)
            return x.sum()

        w, x = torch.tensor(1.1), torch.ones(2, 2000)
        with LiveBytes() as meter:
            if outer == "vmap of grad":
                g = fgrad.vmap(fgrad.grad(f), (None, 0))(w, x).sum()
            else:
                g = fgrad.grad(f if outer == "grad" else lambda w, x: fgrad.vmap(f, (None, 0))(w, x).sum())(
                    w, x
                )
        return meter.peak, g

    (plain, expected), (saved, found) = peak(lambda f: f), peak(fgrad.checkpoint)
    assert_close(found, expected, scale=1)
    assert saved < plain / 4


def test_checkpoint_keeps_the_weights_that_functional_call_lent():
    class Twice(nn.Linear):
        def forward(self, x):
            return fgrad.checkpoint(lambda x: F.linear(F.linear(x, self.weight).sin(), self.weight))(x).sum()

    model, w, x = Twice(2, 2), torch.randn(2, 2), torch.randn(2)
    found = fgrad.grad(lambda w: torch.func.functional_call(model, {"weight": w}, x))(w)
    torch.testing.assert_close(found, fgrad.grad(lambda w: (w @ (w @ x).sin()).sum())(w))


def test_scan_without_inputs_with_numbers_and_with_no_steps():
    carry, ys = fgrad.scan(lambda n, _: (n + 1, n), 0, length=3)
    assert (carry, ys.tolist()) == (3, [0, 1, 2])
    carry, ys = fgrad.scan(lambda total, x: (total + x.sum(), x * 2), 0.0, torch.ones(0, 2))
    assert (carry, ys.shape) == (0, (0, 2))


def test_scan_may_write_to_its_carry_and_its_inputs():
    def step(total, x):
        x *= 2
        total += x
        return total, total

    init, xs = torch.zeros(()), torch.ones(3)
    assert fgrad.scan(step, init, xs)[1].tolist() == [2, 4, 6]
    assert (init.item(), xs.tolist()) == (0, [1, 1, 1])


def test_eval_shape_of_a_gradient_too_large_to_compute():
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout())
    loss, params = functional(model, lambda net, x: net(x).sum(), key=fgrad.random.key(0))
    value, grads = fgrad.eval_shape(fgrad.value_and_grad(loss), params, torch.empty(10**11, 4, device="meta"))
    assert (value.shape, grads["0.weight"].shape, value.dtype, value.is_meta) == (
        (),
        (5, 4),
        torch.float64,
        True,
    )


@pytest.mark.parametrize(
    "name",
    [
        "grad",
        "value_and_grad",
        "vmap",
        "jit",
        "jacfwd",
        "jacrev",
        "hessian",
        "checkpoint",
        "per_example_grad",
        "custom_vjp",
        "custom_jvp",
    ],
)
def test_signatures_and_docstrings_survive(name):
    def loss(params: dict, x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        """What it computes."""

    result = getattr(fgrad, name)(loss)
    assert (result.__name__, result.__doc__, inspect.signature(result)) == (
        "loss",
        loss.__doc__,
        inspect.signature(loss),
    )


def without_rule():
    return fgrad.custom_vjp(torch.sin)


def with_backward(bwd):
    f = fgrad.custom_vjp(lambda p: p["w"].sum())
    f.defvjp(lambda p: (p["w"].sum(), None), bwd)
    return fgrad.grad(f)({"w": torch.ones(2)})


X = torch.ones(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fgrad.jvp(torch.sin, X, X), TypeError, r"primals must be a tuple.*\(x,\)"),
        (lambda: fgrad.jvp(len, ({"a": X},), ({"b": X},)), ValueError, 'tangents.*missing "0.a"'),
        (
            lambda: fgrad.jvp(len, ({"a": X},), ({"a": X[:1]},)),
            ValueError,
            r'\(2,\) at "argument 0.a".*\(1,\)',
        ),
        (
            lambda: fgrad.vjp(lambda x: {"y": x}, X)[1]({"y": X[:1]}),
            ValueError,
            r'cotangent.*\(2,\) at "y".*\(1,\)',
        ),
        (lambda: fgrad.jacrev(lambda x: (x, x.argmax()))(X), TypeError, '"1".*has_aux'),
        (lambda: fgrad.jacrev(lambda x: x * 1j)(X), TypeError, "real output"),
        (lambda: fgrad.jacfwd(torch.sin)(X * 1j), TypeError, "real arguments"),
        (
            lambda: fgrad.scan(lambda c, x: ({"h": c["h"][:1]}, x), {"h": X}, X),
            ValueError,
            r'"h".*\(2,\).*became.*\(1,\)',
        ),
        (lambda: fgrad.scan(lambda c, x: (c.long(), x), X, X), ValueError, "became.*int64"),
        (lambda: fgrad.scan(lambda c, x: c.sum(), X, X), TypeError, r"\(carry, y\)"),
        (lambda: fgrad.scan(torch.add, X, (X, X[:1])), ValueError, r'\(2,\) at "0" and.*\(1,\) at "1"'),
        (lambda: fgrad.scan(torch.add, X), ValueError, "neither xs nor length"),
        (lambda: fgrad.eval_shape(lambda x: x[x > 0], X), ValueError, r"test_toolbox.py:\d+ needs"),
        (lambda: without_rule()(X), TypeError, "defvjp"),
        (lambda: with_backward(lambda _, g: g), TypeError, "tuple of 1"),
        (lambda: with_backward(lambda _, g: ({"w": g},)), ValueError, r'\(2,\) at "0.w".*\(\)'),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


# ---------------------------------------------------------------- living with ordinary PyTorch


def program(lib, params, x):
    def loss(params, x):
        return F.linear(x, params["w"]).sin().sum()

    each = lib.vmap(lib.grad(loss), (None, 0))(params, x)["w"]
    return each + lib.jvp(lib.grad(loss), (params, x), (params, x))[1]["w"] + lib.jacrev(loss)(params, x)["w"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_with_any_grad_mode(mode):
    params, x = {"w": torch.randn(2, 3)}, torch.randn(4, 3)
    with mode():
        found = program(fgrad, params, x)
    assert_close(found, program(torch.func, params, x))
    assert not found.requires_grad


@pytest.mark.parametrize(
    "outer",
    [
        lambda lib, f, x: lib.grad(lambda x: f(x).sum())(x),
        lambda lib, f, x: lib.vmap(f)(torch.stack([x, 2 * x])),
        lambda lib, f, x: lib.jvp(f, (x,), (x,))[1],
    ],
)
@pytest.mark.parametrize(("first", "second"), [(fgrad, torch.func), (torch.func, fgrad)])
def test_mixed_with_torch_func(outer, first, second):
    params, x = {"w": torch.randn(2, 3)}, torch.randn(4, 3)
    expected = outer(torch.func, lambda x: program(torch.func, params, x), x)
    assert_close(outer(first, lambda x: program(second, params, x), x), expected)


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_inside_torch_compile():
    loss, params = functional(nn.Linear(3, 2), lambda net, x: net(x).sin().sum())

    def f(params, x):
        norms = fgrad.per_example_grad(loss)(params, x * 2).norm()
        return program(fgrad, {"w": params["weight"]}, x).sum() + norms + loss(params, x)

    x = torch.randn(4, 3)
    assert_close(torch.compile(f, backend="aot_eager")(params, x), f(params, x))


def test_plain_backward_through_transforms():
    params, x = {"w": torch.randn(2, 3, requires_grad=True)}, torch.randn(4, 3)
    found, expected = (
        torch.autograd.grad(program(lib, params, x).sum(), params["w"])[0] for lib in (fgrad, torch.func)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("outer", [lambda f: f, fgrad.vmap])
def test_checkpoint_reruns_with_the_loop_variable_of_its_call(outer):
    def loss(h, wrap):
        for scale in (1.0, 2.0, 3.0):
            h = wrap(lambda h: (h * scale).sin())(h)  # noqa: B023
        return h.sum()

    x = torch.randn(2, 3)
    found, expected = (
        outer(fgrad.grad(lambda h, w=w: loss(h, w)))(x) for w in (fgrad.checkpoint, lambda f: f)
    )
    assert_close(found, expected)


def test_a_write_after_an_identity_rule():
    flip = fgrad.custom_vjp(lambda x: x)
    flip.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    assert fgrad.grad(lambda x: flip(x * 2).relu_().sum())(torch.tensor([1.0, -1.0])).tolist() == [-2, 0]


@pytest.mark.parametrize(
    "layer",
    [
        F.hardsigmoid,
        F.glu,
        lambda x: torch.cdist(x, x.sin()).sin(),
        lambda x: torch.logdet(x @ x.T),
        lambda x: torch.linalg.solve(x @ x.T, x),
        lambda x: x[0].scatter_reduce(0, torch.tensor([0, 0, 1, 2]), x[1], "prod"),
        lambda x: torch.batch_norm(x.T, None, None, None, None, True, 0.1, 1e-5, False) * x.T,
        pytest.param(
            lambda x: F.linear_cross_entropy(
                x, x.T @ x, torch.tensor([0, 3]), options=nn.LinearCrossEntropyOptions()
            ),
            marks=pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in torch 2.13"),
        ),
    ],
)
def test_derivatives_that_a_kernel_lacks_or_gets_wrong(layer):
    def f(x):
        return layer(x).square().sum()

    x, v = torch.randn(2, 2, 4)
    slope = (fgrad.grad(f)(x + 1e-6 * v) - fgrad.grad(f)(x - 1e-6 * v)) / 2e-6
    assert_close(fgrad.hvp(f, (x,), (v,)), slope, 1e-6)
    assert_close(fgrad.grad(lambda x: fgrad.jvp(f, (x,), (v,))[1])(x), slope, 1e-6)
    assert_close(torch.tensordot(fgrad.jacfwd(fgrad.jacfwd(f))(x), v), slope, 1e-6)
