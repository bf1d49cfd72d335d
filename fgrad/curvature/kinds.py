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
    """Make the Gauss-Newton matrix of a loss, which for a likelihood is the true Fisher.

    It is the Hessian that the loss would have if the model were linear up to its output. Terms of the
    parameters alone, such as weight decay, add their own Hessian.

    >>> def loss(w, x, y):
    ...     return torch.nn.functional.mse_loss(x @ w, y) + w.square().sum()
    >>> fgrad.curvature.ggn(loss, torch.ones(2), (torch.eye(2), torch.ones(2))).diagonal()
    tensor([3., 3.])

    Args:
        loss: The training loss of a batch, `loss(params, *batch)`.
        params: The parameters. They must be real, so pass `torch.view_as_real` of complex ones.
        data: The training data, in any form of :doc:`/docs/reference/data`.
        batch_size: The most examples to run at a time, as for :func:`fgrad.influence.fit`.
        in_axes: The example axis of each batch argument, or `None` for one that all examples share.
        group: A process group of `torch.distributed`, whose ranks share each pass over the data.
        progress: Whether to show a bar during long passes.

    Returns:
        A :class:`Curvature`.

    Raises:
        NoOutputError: The model's output was not found. Mark it with :func:`output`.
        CurvatureError: The loss has no curvature in the output, as with L1 or a hinge.

    .. rubric:: How the output is found

    These places are tried in turn. A pass over the data checks each: with the outputs held constant, only a
    penalty may be left. The repr names the place, unless it is a mark or a standard loss.

    1. What the loss marks with :func:`output`. Then nothing else is tried.
    2. What the loss gives to a standard loss, and then only scales and adds, as Hugging Face's `.loss` does.
    3. What it gives to the last convex operations: a square, `logsigmoid`, `softplus`, `log_softmax` or a
       standard loss. That covers squared error, masked means, DPO and pairwise ranking.
    4. The input of `logsumexp`, as in InfoNCE or cross-entropy written by hand.
    5. What `apply` returns, or the logits before its last sigmoid or softmax. That covers focal loss,
       log-cosh, Gaussian likelihoods and Cox's loss.
    6. The results of the last operations in which parameters meet the data, for a loss without an `apply`.

    In the last three places the loss need not be convex. Each example then keeps the positive part of its
    Hessian in the outputs, and the repr says so.

    A call that sees no data, such as `mse_loss(weight, start)`, is a penalty and not an output. If your
    function takes a gradient step inside, as MAML does, that step's loss counts as part of the model. Outputs
    are found inside `fgrad.vmap`, `checkpoint` and `jit`, but not inside `torch.vmap`.

    .. rubric:: The standard losses

    They count as functions or as modules, with their weights, masks, label smoothing and reductions.

    - `cross_entropy` and `linear_cross_entropy`.
    - `nll_loss` and `kl_div`, whose log-probabilities count as the logits behind them.
    - `mse_loss`, `huber_loss` and `smooth_l1_loss`, of which both sides may depend on the parameters.
    - `binary_cross_entropy_with_logits`, `soft_margin_loss` and `multilabel_soft_margin_loss`.
    - `binary_cross_entropy`, `poisson_nll_loss` and `gaussian_nll_loss`, by their Fisher information. A
      predicted variance counts too.
    - `l1_loss`, `hinge_embedding_loss` and `margin_ranking_loss`. They have no curvature, so alone they are
      an error.

    .. rubric:: Limits

    - A loss written by hand may couple at most 1,024 outputs of one example, or of one batch if examples
      interact. There is no limit for the convex operations above, for outputs that each have a term of their
      own, or for a function of each row's cross-entropy, such as focal loss on a language model.
    - If the model has no second derivatives, products take one gradient for each output. That is right but
      slow, and warns.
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
    """Make the Hessian of a loss. Away from a minimum it can have negative eigenvalues.

    The loss needs second derivatives, which `ctc_loss` and the multi-margin losses lack.

    >>> fgrad.curvature.hessian(lambda w, x: (x @ w).pow(3).sum(), -torch.ones(2), torch.eye(2)).diagonal()
    tensor([-3., -3.])

    Args:
        loss: The training loss of a batch, `loss(params, *batch)`.
        params: The parameters. They must be real, so pass `torch.view_as_real` of complex ones.
        data: The training data, in any form of :doc:`/docs/reference/data`.
        batch_size: The most examples to run at a time, as for :func:`fgrad.influence.fit`.
        in_axes: The example axis of each batch argument, or `None` for one that all examples share.
        group: A process group of `torch.distributed`, whose ranks share each pass over the data.
        progress: Whether to show a bar during long passes.

    Returns:
        A :class:`Curvature`.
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
    """Make the empirical Fisher of a loss, the mean of `g gᵀ` over the examples' gradients g.

    It takes any loss. Its scale is not that of a Hessian, so influence scores from it only rank examples.
    Each example counts with its weight in the loss. Where an example has no single weight, g is its share of
    the whole loss's gradient.

    >>> x = torch.tensor([[1.0, 2.0]])
    >>> fgrad.curvature.empirical_fisher(lambda w, x: (x @ w).sum(), torch.ones(2), x).dense()
    tensor([[1., 2.],
            [2., 4.]])

    Args:
        loss: The training loss of a batch, `loss(params, *batch)`.
        params: The parameters. They must be real, so pass `torch.view_as_real` of complex ones.
        data: The training data, in any form of :doc:`/docs/reference/data`.
        batch_size: The most examples to run at a time, as for :func:`fgrad.influence.fit`.
        in_axes: The example axis of each batch argument, or `None` for one that all examples share.
        group: A process group of `torch.distributed`, whose ranks share each pass over the data.
        progress: Whether to show a bar during long passes.

    Returns:
        A :class:`Curvature`.
    """
    return _made(EmpiricalFisher, Group(group), loss, params, data, batch_size, in_axes, progress)


def _made(kind: type[Matrix], group: Group, *arguments: Any) -> Curvature:
    with group.jointly():
        training = Training(*arguments, group=group)  # type: ignore[misc]
        check_ranks_agree(training)
        find_objective(training)
        return Curvature(numerical(kind.checked)(training))
