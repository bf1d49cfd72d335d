"""`jit` under plain autograd and inside transforms. A call that is not compiled warns, which fails a test."""

import copy
import gc
import itertools
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from fgrad import grad, jit, vmap

pytestmark = pytest.mark.usefixtures("float64")


def assert_same(found, expected):
    assert fgrad.tree.structure(found) == fgrad.tree.structure(expected)
    torch.testing.assert_close(fgrad.tree.leaves(found), fgrad.tree.leaves(expected), rtol=1e-10, atol=1e-10)


def as_is(f):
    return f


def uncompiled(reason):
    return pytest.warns(fgrad.FgradWarning, match=f"uncompiled.*{reason}")


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


# Each keeps a function from vectors to vectors one.
def gradient(f):
    return grad(lambda x: f(x).sin().sum())


def tangent(f):
    return lambda x: fgrad.jvp(f, (x,), (x.cos(),))[1]


def mapped(f):
    return lambda x: vmap(f, 1, 1)(torch.stack([x, x.sin()], 1)).prod(1)


def jacobian(f):
    return lambda x: fgrad.jacrev(f)(x).square().sum(0)


def autograd(f):
    def by_autograd(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)[0]

    return by_autograd


steep = fgrad.custom_jvp(torch.tanh)  # its rule is not the true one, so that it shows whether it is used
steep.defjvp(lambda primals, tangents: (steep(*primals), 2 * primals[0].cos() * tangents[0]))

TRANSFORMS = [gradient, tangent, mapped, jacobian]
STACKS = [
    *itertools.product(TRANSFORMS),
    *itertools.product(TRANSFORMS, repeat=2),
    (autograd, autograd),
    (autograd, mapped),
    (autograd, tangent),
    (autograd, autograd, autograd),
    (gradient, mapped, gradient),
    (tangent, mapped, tangent),
    (mapped, tangent, gradient),
]


def check_stack(stack, calls):
    def results(compiler, stack):
        inner = compiler(lambda x, rate: calls.append(1) or steep(F.layer_norm(x * state.w, (3,))) * rate)

        def f(x):
            state.w = x.cos()
            return inner(x, 0.5)

        for transform in reversed(stack):
            f = transform(f)
        first = f(torch.tensor([0.3, -1.0, 2.0]))
        calls.clear()
        return first, f(torch.tensor([0.1, 0.7, -0.4]))

    state = types.SimpleNamespace()
    # torch's own third derivative of layer_norm is wrong.
    expected = results(as_is, [gradient if t is autograd else t for t in stack])
    assert_same(results(jit, stack), expected)
    assert not calls


@pytest.mark.parametrize("stack", STACKS, ids=lambda stack: "-".join(t.__name__ for t in stack))
def test_transforms_of_arguments_and_closures_run_no_python(compiled, stack):
    check_stack(stack, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "stack", [(mapped, gradient), (tangent,), (autograd, autograd)], ids=["vmap", "jvp", "twice"]
)
def test_transforms_through_the_compiler(stack):
    check_stack(stack, [])


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_module_trains_as_it_does_uncompiled(request, is_real):
    graphs = [] if is_real else request.getfixturevalue("compiled")
    first = nn.Sequential(
        nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 9)
    )
    first[4].weight = first[0].weight
    first[0].unused = nn.Parameter(torch.ones(1))
    second, batches = copy.deepcopy(first), torch.randint(9, (4, 5))
    for model, compiler in (first, as_is), (second, jit):
        loss = compiler(lambda ids, model=model: F.cross_entropy(model(ids), ids.flip(0)))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        for ids in batches:
            loss(ids).backward()
            loss(ids.roll(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(second.state_dict(), first.state_dict())
    assert len(graphs) == (0 if is_real else 2)
    assert sum("addmm" in graph.code for graph in graphs) <= 1  # the forward pass is not repeated


def test_no_graph_gets_or_makes_zeros_without_memory(compiled):
    zeros = torch._efficientzerotensor(2)
    assert not jit(lambda x: x)(zeros)._is_zerotensor()
    jit(tangent(lambda x: x * torch.ones(2) - torch.ones(2)))(torch.ones(2))
    assert not any("efficientzero" in graph.code for graph in compiled)


def test_an_apply_and_keys(compiled):
    apply, params, _ = fgrad.nn.make_functional(nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1)))
    x, keys = torch.randn(5, 2, 3), fgrad.random.split(fgrad.random.key(0), 5)

    def loss(compiler, params):
        one = compiler(lambda x, key: apply.using(key=key)(params, x).square().sum())
        return vmap(one)(x, keys).sum()

    assert_same(grad(lambda p: loss(jit, p))(params), grad(lambda p: loss(as_is, p))(params))
    assert compiled


def test_freezing_and_thawing_parameters(compiled):
    model, x = nn.Linear(2, 2).requires_grad_(False), torch.randn(3, 2, requires_grad=True)
    for parameter in model.bias, model.weight, model.bias:
        parameter.requires_grad_(not parameter.requires_grad)
        wanted = [x, *(p for p in model.parameters() if p.requires_grad)]
        assert_same(*(torch.autograd.grad(f(x).sin().sum(), wanted) for f in (jit(model), model)))
    model.weight = nn.Parameter(torch.ones(2, 2))
    assert_same(*(torch.autograd.grad(f(x).sum(), model.weight) for f in (jit(model), model)))


def test_an_unused_output_adds_no_nan_and_constants_stay_constants(compiled):
    def f(x):
        return (x * 2).sum(), {"root": x.sqrt(), "sign": x > 0, "stopped": x.detach() + 1, "count": 3}

    jitted = jit(f)
    for _ in range(3):
        assert_same(*(grad(g, has_aux=True)(torch.zeros(2)) for g in (jitted, f)))
    assert_same(*(vmap(grad(g, has_aux=True))(torch.zeros(3, 2))[0] for g in (jitted, f)))
    assert not jitted(torch.zeros(2, requires_grad=True))[1]["stopped"].requires_grad
    pushed = fgrad.jvp(
        lambda x: jit(lambda a, b: a + b.sqrt())(x, torch.zeros(2)), (torch.ones(2),), (torch.ones(2),)
    )
    assert pushed[1].tolist() == [1, 1]


def test_backward_passes_of_every_kind(compiled):
    def run(compiler):
        f, x = compiler(lambda x: (x.sin(), x.exp())), torch.arange(3.0, requires_grad=True)
        for _ in range(2):
            a, b = f(x)
            a.sum().backward()
            b.sum().backward()
        a, b = f(x)
        (a * b).sum().backward(retain_graph=True)
        rows = torch.autograd.grad(a + b, x, torch.eye(3), is_grads_batched=True, retain_graph=True)
        (a + b).sum().backward()
        with pytest.raises(RuntimeError, match="second"):
            (a + b).sum().backward()
        return x.grad, rows

    assert_same(run(jit), run(as_is))


def test_results_and_gradients_have_memory_of_their_own(compiled):
    a, b = leaves((2,), (2,))
    f = jit(lambda a, b: (a.view(2, 1) + b.view(2, 1)).tanh())
    for _ in range(2):
        f(a, b).mul_(3).sum().backward()
    assert_same([a.grad, b.grad], [6 / (a + b).cosh() ** 2] * 2)
    assert_same(grad(jit(lambda x: x.mul_(3).sin().sum()))(torch.zeros(1)), torch.tensor([3.0]))


def test_state_that_changes_before_backward(compiled):
    def total(compiler, x):
        outputs = []
        for power in 2, 3:
            shift = x * power
            outputs.append(compiler(lambda y: (y + shift) ** power)(x))  # noqa: B023
        return sum(outputs).sum()

    x = torch.randn(2)
    for transform in grad, fgrad.hessian:
        assert_same(*(transform(lambda x, c=c: total(c, x))(x) for c in (jit, as_is)))

    state = types.SimpleNamespace(scale=2)
    y = jit(lambda x: (x * x * state.scale).sum())(x.requires_grad_())
    state.scale = 3
    assert_same(torch.autograd.grad(y, x, retain_graph=True)[0], 4 * x)
    with pytest.raises(fgrad.ChangedError, match=r"state\.scale"):
        torch.autograd.grad(y, x, create_graph=True)


def test_a_hook_does_not_use_stale_state(compiled):
    def f(x):
        (hidden := x * 2).register_hook(lambda g: g * state.scale)
        return hidden.sum()

    state, x = types.SimpleNamespace(scale=2), torch.ones((), requires_grad=True)
    assert torch.autograd.grad(jit(f)(x), x) == (4,)
    y = jit(f)(x)
    state.scale = 3
    with pytest.raises(fgrad.ChangedError, match=r"state\.scale"):
        y.backward()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("changed", [0, 1])
def test_a_write_before_backward_is_an_error(compiled, create_graph, changed):
    x, mask = torch.ones(2, requires_grad=True), torch.ones(2)
    y = jit(lambda x: (x.square() * mask).sum())(x)
    with torch.no_grad():
        (x, mask)[changed].add_(1)
    with pytest.raises(fgrad.ChangedError):
        torch.autograd.grad(y, x, create_graph=create_graph)


@pytest.mark.parametrize("transform", [gradient, jacobian, lambda f: vmap(gradient(f))])
def test_an_argument_may_be_overwritten_afterwards(compiled, transform):
    def residual(f, x):
        hidden = x * 2
        hidden += f(hidden)
        return hidden

    x = torch.randn(3)
    assert_same(*(transform(lambda x, f=f: residual(f, x))(x) for f in (jit(torch.tanh), torch.tanh)))


def test_branches_on_values(compiled):
    a, b = leaves((), ())

    def f(x):
        return x * a if x > 0 else x * x * b

    for value in 1.0, -2.0, 3.0:
        x = torch.tensor(value)
        assert_same(*(torch.autograd.grad(g(x), (a, b), allow_unused=True) for g in (jit(f), f)))
    assert_same(vmap(jit(f))(x := torch.tensor([1.0, -1.0])), vmap(f)(x))


def test_a_scan_stays_one_loop(compiled):
    def f(xs):
        return fgrad.scan(lambda carry, x: ((carry * w + x).sin(), None), xs[0], xs)[0].sum()

    w, xs = leaves((), (200, 2))
    total = jit(f)(xs)
    gc.collect()
    assert_same(*(torch.autograd.grad(y, (w, xs)) for y in (total, f(xs))))
    assert_same(vmap(grad(jit(f)))(xs.T), vmap(grad(f))(xs.T))
    assert 0 < max(len(graph.graph.nodes) for graph in compiled) < 200


def test_mapped_branches_and_loops_need_one_graph_for_all_values(compiled):
    def f(x):
        x = fgrad.cond(x > 0, lambda y: y.sqrt() * state.w, lambda y: -y, x)
        return fgrad.while_loop(lambda y: y < 3, lambda y: y * 2 + state.w, x)

    def total(g, w, x):
        state.w = w
        return vmap(g)(x).sum()

    state, counts = types.SimpleNamespace(), set()
    for x in torch.randn(6, 8):
        assert_same(*(grad(total, 1)(g, torch.tensor(0.5), x) for g in (jit(f), f)))
        counts.add(len(compiled))
    assert counts == {len(compiled)} != {0}


def test_a_function_that_differentiates_by_itself(compiled):
    w, x = leaves((), (3,))

    def slope(u, x):
        return torch.autograd.grad((u * x * w).sin().sum(), x, create_graph=True)[0].square().sum()

    assert_same(*(torch.autograd.grad(f(torch.ones(3), x), (w, x)) for f in (jit(slope), slope)))
    with uncompiled("calls torch's autograd"):
        assert_same(*(torch.autograd.grad(f(x.exp(), x), (w, x)) for f in (jit(slope), slope)))


def test_results_that_autograd_must_tell_apart(compiled):
    def f(x):
        return (hidden := x.sin()), hidden.square().sum()

    with uncompiled("computed from another"):
        hidden, total = jit(f)(*leaves((2,)))
    assert_same(torch.autograd.grad(total, hidden)[0], 2 * hidden)


def test_effects_happen_once_for_each_call(compiled):
    seen, norm = [], nn.BatchNorm1d(1, affine=False)
    with uncompiled("stores"):
        assert grad(lambda x: jit(lambda y: seen.append(y * 2) or y)(x) + seen[-1])(torch.ones(())) == 3
    with uncompiled("writes to a tensor"):
        grad(lambda x: jit(norm)(x).sum())(torch.randn(3, 1))
    assert (len(seen), norm.num_batches_tracked) == (1, 1)


def test_a_followed_tensor_that_no_name_leads_to(compiled):
    def outer(x):
        hidden = weakref.ref(w := x * 2)
        return jit(lambda y: y * hidden())(x) + w

    for transform, x in (grad, torch.tensor(3.0)), (vmap, torch.arange(2.0)):
        with uncompiled(""):
            assert_same(transform(outer)(x), transform(lambda x: 2 * x * x + 2 * x)(x))


def test_where_each_call_must_be_seen_it_calls_the_function(compiled):
    loss, w, x = jit(lambda w, x: F.linear(x, w).sin().sum()), torch.randn(2, 3), torch.randn(4, 3)
    assert fgrad.per_example_grad(loss)(w, x).routes == {"": "factored"}
    fgrad.eval_shape(loss, w, x), torch.func.grad(loss)(w, x)
    assert not compiled


def test_backward_frees_the_inputs(compiled):
    w, x = torch.ones(2, requires_grad=True), torch.ones(2)
    f = jit(lambda x: (x * w).sum())
    f(torch.ones(2))
    (loss := f(x)).backward()
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert (alive(), loss.requires_grad) == (None, True)
