"""The three curvatures, from a loss, its parameters and the data."""

from __future__ import annotations

from typing import Any

from fgrad._batching.batch import Axes
from fgrad._core.results import Loss
from fgrad._dataset.entry import numerical
from fgrad._dataset.group import Group
from fgrad._dataset.identity import check_ranks_agree
from fgrad._dataset.objective.finding import find_objective
from fgrad._dataset.training import Training
from fgrad.curvature.gauss_newton import GaussNewton
from fgrad.curvature.matrix import Hessian, Matrix
from fgrad.curvature.operators import Curvature
from fgrad.curvature.squares import EmpiricalFisher
from fgrad.tree.core import Tree

KINDS: dict[str, type[Matrix]] = {kind.NAME: kind for kind in (GaussNewton, Hessian, EmpiricalFisher)}


def ggn(
    loss: Loss,
    params: Tree,
    data: Any,
    *,
    batch_size: int | None = None,
    in_axes: Axes = 0,
    group: Any = None,
    progress: bool = True,
) -> Curvature:
    """The Gauss-Newton matrix, or true Fisher, plus the Hessian of terms that depend on `params` alone.

    The model's output is what the loss marks with `output`, or gives to a standard loss of torch. In a loss
    that is written by hand it is searched for, and the repr says where it lies. One pass over the data checks
    that nothing else is left. The arguments are those of `fgrad.influence.fit`.

    >>> def loss(w, x, y):
    ...     return torch.nn.functional.mse_loss(x @ w, y) + w.square().sum()
    >>> fgrad.curvature.ggn(loss, torch.ones(2), (torch.eye(2), torch.ones(2))).diagonal()
    tensor([3., 3.])
    """
    return _made(GaussNewton, Group(group), loss, params, data, batch_size, in_axes, progress)


def hessian(
    loss: Loss,
    params: Tree,
    data: Any,
    *,
    batch_size: int | None = None,
    in_axes: Axes = 0,
    group: Any = None,
    progress: bool = True,
) -> Curvature:
    """The Hessian of the training objective. Away from a minimum it need not be positive.

    >>> fgrad.curvature.hessian(lambda w, x: (x @ w).pow(3).sum(), -torch.ones(2), torch.eye(2)).diagonal()
    tensor([-3., -3.])
    """
    return _made(Hessian, Group(group), loss, params, data, batch_size, in_axes, progress)


def empirical_fisher(
    loss: Loss,
    params: Tree,
    data: Any,
    *,
    batch_size: int | None = None,
    in_axes: Axes = 0,
    group: Any = None,
    progress: bool = True,
) -> Curvature:
    """The mean of `g gᵀ` over the examples' gradients g. It takes any loss, but is no Hessian in scale.

    >>> x = torch.tensor([[1.0, 2.0]])
    >>> fgrad.curvature.empirical_fisher(lambda w, x: (x @ w).sum(), torch.ones(2), x).dense()
    tensor([[1., 2.],
            [2., 4.]])
    """
    return _made(EmpiricalFisher, Group(group), loss, params, data, batch_size, in_axes, progress)


def _made(kind: type[Matrix], group: Group, *arguments: Any) -> Curvature:
    with group.jointly():
        training = Training(*arguments, group=group)  # type: ignore[misc]
        check_ranks_agree(training)
        find_objective(training)
        return Curvature(numerical(kind.checked)(training))
