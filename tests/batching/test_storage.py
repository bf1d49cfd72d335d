"""Calls that address storage, and 0-dim examples: no example may see another."""

import warnings

import pytest
import torch

import fgrad

pytestmark = pytest.mark.usefixtures("float64")


def windows(x):
    return x.as_strided((5, 3), (2 * x.stride(-1), x.stride(-1)))


def written_through(x):
    y = x.clone()
    y.as_strided((3,), (4,), 1).zero_()
    return y


MAPPED = {
    "windows": lambda x: windows(x.sin()),
    "of an argument": lambda x: x.as_strided((2, 2), (1, 5), 3),
    "of a transpose": lambda x: x.sin().T.as_strided((4,), (3,)),
    "of a row": lambda x: x.sin()[1].as_strided((2, 3), (1, 1)),
    "own offset": lambda x: x.as_strided((3,), (2,), x.storage_offset() + 1),
    "copy": lambda x: torch.as_strided_copy(x.sin(), (2, 3), (1, 2), 4),
    "aten": lambda x: torch.ops.aten.as_strided.default(x.sin(), [2], [7], 2),
    "scatter": lambda x: x.sin().as_strided_scatter(x[0, :3], (3,), (2,), 5),
    "written through": written_through,
    "same count": lambda x: x.detach().clone().resize_(2, 6) * x.sum(),
}
LOOPED = {
    "beyond a row": lambda x: x.sin()[0].as_strided((6,), (2,)),
    "before a row": lambda x: x.sin()[2].as_strided((3,), (1,), 1),
    "offset of a row": lambda x: x * x.sin()[1].storage_offset(),
    "scatter into a row": lambda x: (
        x.detach().sin()[1].as_strided_scatter(x[0, :2].detach(), (2,), (1,), 5) * x[0]
    ),
    "in place": lambda x: x.sin().as_strided_((2, 2), (3, 1), 2),
    "set_": lambda x: x.new_empty(0).set_(x.detach().sin().untyped_storage(), 2, (3,), (2,)) * x.sum(),
    "shrunk": lambda x: x.detach().sin().resize_(5) * x.sum(),
    "shrunk like": lambda x: x.detach().sin().resize_as_(x[0]) * x.sum(),
    "grown": lambda x: x.detach().sin()[0].resize_(7) * x.sum(),
}


@pytest.mark.parametrize("name", [*MAPPED, *LOOPED])
def test_each_example_has_storage_of_its_own(name):
    f, x, w = (MAPPED | LOOPED)[name], torch.randn(4, 3, 4), torch.randn(3, 4, requires_grad=True)

    def loss(w, x):
        return f(w * x[0]).cos().sum()

    with warnings.catch_warnings():
        if name in LOOPED:
            warnings.simplefilter("ignore", fgrad.FgradWarning)
        values, each = fgrad.vmap(f)(x), fgrad.per_example_grad(loss)(w.detach(), x).dense()
    torch.testing.assert_close(values, torch.stack([f(one.clone()) for one in x]))
    torch.testing.assert_close(
        each, torch.stack([torch.autograd.grad(loss(w, one), w)[0] for one in x.split(1)])
    )


@pytest.mark.filterwarnings("ignore::fgrad.FgradWarning")
@pytest.mark.parametrize("name", ["of an argument", "own offset", "windows", "scatter"])
def test_storage_whatever_the_layout_of_the_batch(name):
    f, x = MAPPED[name], torch.randn(2, 4, 3, 4)
    want = torch.stack([f(one.clone()) for one in x.flatten(0, 1)]).unflatten(0, (2, 4))
    torch.testing.assert_close(fgrad.vmap(fgrad.vmap(f))(x), want)
    torch.testing.assert_close(fgrad.vmap(f, chunk_size=3)(x[1]), want[1])
    torch.testing.assert_close(fgrad.vmap(f, 2)(x[0].movedim(0, 2).contiguous()), want[0])
    slope = fgrad.grad(lambda one: f(one).cos().sum())
    torch.testing.assert_close(fgrad.vmap(slope)(x[1]), torch.stack([slope(one.clone()) for one in x[1]]))


@pytest.mark.parametrize("roll", [lambda v: torch.roll(v, -2), lambda v: torch.ops.aten.roll(v, [1])])
def test_roll_of_a_scalar(roll):
    x = torch.randn(3, 5)
    torch.testing.assert_close(fgrad.vmap(fgrad.vmap(roll))(x), x)
    for jacobian in fgrad.jacrev, fgrad.jacfwd:
        torch.testing.assert_close(jacobian(lambda v: roll(v[0]) * x[0])(x[1])[:, 0], x[0])
    each = fgrad.per_example_grad(lambda w, x: roll((x @ w).sum()) * x.sum())(torch.ones(5), x)
    torch.testing.assert_close(each.dense(), x * x.sum(1, keepdim=True))
