import collections
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F

import fgrad
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")


def test_value_comes_first_and_aux_is_detached():
    (value, aux), grads = fgrad.value_and_grad(
        lambda x: (x.square().sum(), {"twice": 2 * x, "n": 3}), has_aux=True
    )(torch.tensor([1.0, 2.0]))
    assert (value.item(), aux["twice"].tolist(), aux["n"], grads.tolist()) == (5, [2, 4], 3, [2, 4])
    assert not any(tensor.requires_grad for tensor in (value, aux["twice"], grads))


def test_argnums_and_keywords():
    def f(x, y, z, *, scale):
        return x * y**2 * z**3 * scale

    assert [g.item() for g in fgrad.grad(f, (-1, 0))(2.0, 3.0, 1.0, scale=torch.tensor(2.0))] == [108, 18]


def test_wrt_returns_the_selected_part():
    Pair = collections.namedtuple("Pair", "w steps")
    state = {"a": Pair(torch.tensor(2.0), torch.tensor(3)), "b": torch.tensor(5.0), "name": "x"}
    grads = fgrad.grad(lambda s: s["a"].w * s["a"].steps * s["b"], wrt="a.w")(state)
    assert grads == {"a": Pair(torch.tensor(15.0), None)}


def test_higher_orders_and_nested_closures():
    assert fgrad.grad(fgrad.grad(fgrad.grad(lambda x: x**4)))(2.0).item() == 48
    # The inner derivative must not take the outer x for its own.
    assert fgrad.grad(lambda x: x * fgrad.grad(lambda y: x + y)(x))(1.0).item() == 1
    assert fgrad.grad(lambda x: fgrad.grad(lambda y: x * x * y)(1.0))(3.0).item() == 6


def test_second_derivatives_through_fused_attention():
    def energy(x, attend=F.scaled_dot_product_attention):
        return attend(x * scale, x, x).sin().sum()

    def plain(q, k, v):
        return (q @ k.mT / 2).softmax(-1) @ v

    x, scale = torch.randn(1, 2, 3, 4), torch.tensor(2.0, requires_grad=True)
    found, expected = (
        torch.autograd.grad(fgrad.grad(energy)(x, *a).norm(), scale)[0] for a in ((), (plain,))
    )
    assert_close(found, expected)


def test_gradients_are_dense_and_complex_ones_follow_torch():
    assert fgrad.grad(lambda w: F.embedding(torch.tensor([0]), w, sparse=True).sum())(
        torch.ones(2, 1)
    ).tolist() == [[1], [0]]
    assert fgrad.grad(lambda z: z.abs().square())(torch.tensor(1 + 2j)).item() == pytest.approx(2 + 4j)


def test_an_unused_leaf_gives_zeros_and_a_warning():
    with pytest.warns(fgrad.FgradWarning, match='never reaches "b"'):
        assert fgrad.grad(lambda p: p["a"])({"a": 1.0, "b": torch.ones(2)})["b"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fgrad.grad(lambda x: x)(torch.ones(2)), ValueError, r"scalar.*\(2,\)"),
        (lambda: fgrad.grad(lambda x: x.item())(1.0), TypeError, r"no \.item\(\)"),
        (lambda: fgrad.grad(lambda x: x * 1j)(1.0), TypeError, "real"),
        (
            lambda: fgrad.grad(lambda p: p["n"])({"n": torch.tensor(1)}),
            TypeError,
            '"n" has dtype torch.int64',
        ),
        (lambda: fgrad.grad(lambda x: x)(1), TypeError, "nothing to differentiate"),
        (lambda: fgrad.grad(lambda x: x)(x=1.0), TypeError, "by position"),
        (lambda: fgrad.grad(lambda x: x, (0, -1))(1.0), ValueError, "twice"),
        (
            lambda: fgrad.grad(lambda p: p["head"], wrt="haed")({"head": 1.0}),
            ValueError,
            'Did you mean "head"',
        ),
        (lambda: fgrad.grad(torch.ones(())), TypeError, "function"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


WRITES = [
    lambda t: t.data.mul_(2),
    lambda t: t.detach().view(-1)[1:].zero_(),
    lambda t: t.detach().__setitem__((..., 0), 5),
    lambda t: torch.add(t.detach(), 1, out=t.detach()),
    lambda t: F.relu(t.detach(), inplace=True),
    lambda t: t.detach().numpy().fill(3),
    lambda t: torch.ops.aten.neg_.default(t.detach()),
    lambda t: t.requires_grad_(),
    lambda t: t.requires_grad and t.register_hook(torch.neg),
    lambda t: None,
]
TRANSFORMS = [
    fgrad.grad,
    lambda f: fgrad.vmap(f, (None, 0, None)),
    lambda f: fgrad.vmap(fgrad.grad(f), (None, 0, None), chunk_size=2),
    lambda f: lambda *args: fgrad.per_example_grad(f, in_axes=(0, None))(*args).dense(),
    lambda f: lambda *args: fgrad.per_example_grad(f, in_axes=(0, None), chunk_size=1)(*args).dense(),
]


@pytest.mark.filterwarnings("ignore:.*plain loop", "ignore:There is a performance drop")
@pytest.mark.parametrize("seed", range(100))
def test_nothing_passed_in_is_ever_changed(seed):
    chooser = random.Random(seed)
    writes, transform, fails = (
        chooser.choices(WRITES, k=3),
        chooser.choice(TRANSFORMS),
        chooser.random() < 0.2,
    )

    def f(*tensors):
        for write, tensor in zip(writes, tensors, strict=True):
            write(tensor)
        if fails:
            raise KeyError("the user's")
        w, x, shared = tensors
        return ((x + shared) @ w).sin().sum()

    args = [torch.randn(3, 3), torch.randn(3, 3), torch.randn(3)]
    before, generator = [arg.clone() for arg in args], torch.get_rng_state()
    if fails:
        with pytest.raises(KeyError, match="the user's"):
            transform(f)(*args)
    else:
        transform(f)(*args)
    for arg, old in zip(args, before, strict=True):
        assert torch.equal(arg, old)
        assert (arg.requires_grad, arg.grad, arg._version, arg._backward_hooks) == (False, None, 0, None)
    assert torch.equal(torch.get_rng_state(), generator)


def test_each_gradient_has_memory_of_its_own():
    grads = fgrad.grad(lambda p: (p[0] + p[1]).exp().sum() + p[2].sum())(list(torch.zeros(3, 2)))
    assert [g.mul_(3).tolist() for g in grads] == [[3, 3]] * 3
    mapped = fgrad.vmap(fgrad.grad(lambda w, x: w.sum() * x), (None, 0))(torch.ones(2), torch.arange(3.0))
    assert mapped.tolist() == [[0, 0], [1, 1], [2, 2]]


def test_a_gradient_penalty_through_fused_attention():
    def loss(w, x, attend=F.scaled_dot_product_attention):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(attend(x * w, x, x).sin().sum(), x, create_graph=True)[0].norm()

    w, x = torch.tensor(2.0), torch.randn(1, 2, 3, 4)
    assert_close(
        fgrad.grad(loss)(w, x), fgrad.grad(loss)(w, x, lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v)
    )


def test_autocast_keeps_no_weight_after_the_call():
    seen = []

    def loss(w, x):
        seen.append(weakref.ref(w))
        return (x @ w).float().sum()

    with torch.autocast("cpu", torch.bfloat16):
        fgrad.value_and_grad(loss)(torch.randn(3, 2), torch.ones(4, 3))
        fgrad.jacrev(loss)(torch.randn(3, 2), torch.ones(4, 3))
        gc.collect()
        assert [ref() for ref in seen] == [None, None]


def test_plain_backward_reaches_what_only_a_hook_closes_over():
    scale = torch.tensor(3.0, requires_grad=True)

    def loss(x):
        y = x * 1
        y.register_hook(lambda g: g * scale)
        return y.square().sum()

    fgrad.grad(loss)(torch.tensor([1.0, 2.0])).sum().backward()
    assert scale.grad == 6


@pytest.mark.parametrize("outer", [fgrad.jacrev, fgrad.hessian])
def test_a_checkpoint_recomputes_an_inner_grad_as_it_first_ran(outer):
    def block(x):
        def hooked(z):
            y = z * 2
            y.register_hook(lambda g: g * x)
            return y.cos().sum()

        return fgrad.grad(hooked)(torch.ones(2)).exp().sum()

    x = torch.randn(2)
    torch.testing.assert_close(outer(fgrad.checkpoint(block))(x), outer(block)(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torchscript_writes_to_a_copy_too(transform):
    @torch.jit.script
    def shift(x, shared):
        shared.view(-1)[1:].mul_(2)
        return x.add_(1)

    args = [torch.randn(3, 3), torch.randn(3, 3), torch.randn(3)]
    before = [arg.clone() for arg in args]
    found = transform(lambda w, x, shared: ((shift(x, shared) + shared) @ w).sin().sum())(*args)
    factors = torch.tensor([1.0, 2.0, 2.0])
    torch.testing.assert_close(args, before, rtol=0, atol=0)
    expected = transform(lambda w, x, shared: ((x + 1 + shared * factors) @ w).sin().sum())(*args)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("factor", [torch.linalg.cholesky, torch.linalg.eigvalsh])
def test_both_modes_agree_off_the_symmetric_matrices(factor):
    a = torch.eye(3) * torch.arange(2.0, 5) + 0.3
    torch.testing.assert_close(fgrad.jacfwd(factor)(a), fgrad.jacrev(factor)(a))
