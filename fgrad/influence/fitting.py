"""`fit`, and `ensemble`, which puts fits together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from fgrad._batching.batch import Axes
from fgrad._core.results import Loss
from fgrad._dataset.entry import numerical
from fgrad._dataset.group import Group
from fgrad._dataset.identity import check_ranks_agree
from fgrad._dataset.objective.finding import check_slope, find_objective
from fgrad._dataset.training import Training
from fgrad._dataset.watch import one_call
from fgrad._factors import memory
from fgrad.curvature.kinds import KINDS
from fgrad.curvature.matrix import check_amount
from fgrad.curvature.operators import Curvature
from fgrad.curvature.squares import EmpiricalFisher
from fgrad.influence.damping import choose_damping
from fgrad.influence.defaults import choose_curvature, choose_method, choose_most_refined
from fgrad.influence.fitted import Fitted
from fgrad.influence.given import Given
from fgrad.influence.members import Member
from fgrad.influence.methods import METHODS, Inverse, Method
from fgrad.influence.methods.blockwise import DataInf, Ekfac
from fgrad.influence.methods.iterative import ConjugateGradients, Lissa
from fgrad.influence.methods.refined import MOST_QUERIES
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import counted, quoted, suggest


def fit(
    loss: Loss,
    params: Tree,
    data: Any,
    *,
    method: str = "auto",
    curvature: str | Curvature = "auto",
    damping: float | Literal["auto"] = "auto",
    batch_size: int | None = None,
    in_axes: Axes = 0,
    within: Mapping[Any, Any] | None = None,
    group: Any = None,
    progress: bool = True,
    **options: Any,
) -> Fitted:
    """Prepare to score a trained model's training examples against queries.

    A score is the predicted change of a query's measurement if the training example is removed:
    `g_q · (H + damping * I)⁻¹ g_i / N`. Here H is the curvature of the training loss in `params`, and N is
    the number of training examples. See :doc:`/docs/explanation/influence`.

    >>> def loss(mean, y):
    ...     return torch.nn.functional.mse_loss(mean.expand_as(y), y)
    >>> y = torch.tensor([0.0, 1.0, 5.0])
    >>> fitted = fgrad.influence.fit(loss, y.mean(), y, damping=0.0)
    >>> fitted.scores(torch.tensor([5.0]))  # without the last example, the loss at 5 would rise
    tensor([[-4.0000, -2.0000,  6.0000]])

    Args:
        loss: The training loss of a batch, `loss(params, *batch)`. It may not draw random numbers without a
            key, so put the model in eval mode.
        params: The trained parameters to score through, as a tensor or a tree of them. They are copied.
        data: The training data, in any form of :doc:`/docs/reference/data`. Do not change it in place later.
        method: How the curvature is inverted. The methods are listed below.
        curvature: `"ggn"`, `"hessian"`, `"empirical_fisher"` or a :class:`~fgrad.curvature.Curvature`.
            `"auto"` is `"ggn"` if the model's output is found in the loss, and otherwise `"hessian"`.
        damping: The number that is added to the curvature's diagonal, or `"auto"`.
        batch_size: The most examples to run at a time. The default is a loader's own size, or else 256, and
            fewer run where memory requires. It changes the scores only if the examples of a batch interact.
            Then pass the size of the training; without any size, up to 8,192 examples count as one batch.
        in_axes: The example axis of each batch argument, in the data and in the queries: `1` for time-major
            arguments, and `None` for those that all examples share.
        within: A mapping from filters to indices, such as `{"fc.weight": np.s_[:, :8]}`. Only those entries
            of the named tensors count. Other tensors count whole.
        group: A process group of `torch.distributed`, whose ranks share the work. Every rank makes the same
            calls with all of the data. See :doc:`/docs/how-to/large-models`.
        progress: Whether to show a bar once a pass has taken two seconds, in a terminal or a notebook.
        **options: The options of the chosen method.

    Returns:
        A :class:`Fitted`, which answers queries. Its repr shows the method, the curvature and the damping.

    Raises:
        FloatingPointError: A gradient holds NaN or inf. The message has the index of the example.
        MemoryError: The method would not fit in memory. The message names one that does.
        fgrad.curvature.CurvatureError: The loss has no curvature that the method can use.
        fgrad.curvature.NotPositiveError: The damped curvature is not positive definite. Raise `damping`.

    .. rubric:: Methods

    P is the number of parameters, and C is the number of outputs of one example.

    - `"exact"` factors a matrix whose side is the smaller of P and N·C. It suits a side of up to about
      10,000.
    - `"trak"` keeps one direction of each example's curvature, which for a classifier is the margin. It suits
      classifiers and regression. With `dim`, or beyond 8,192 examples, it projects the gradients at random.
      Options: `dim=None` (4,096 where needed) and `seed=0`.
    - `"ekfac"` inverts a Kronecker block for each tensor. It suits large models, large data and sequences.
      Options: `samples=1`, as for :meth:`~fgrad.curvature.Curvature.ekfac`, and `tolerance`. That is the
      share by which an inverted eigenvalue may move where this makes a dense layer faster to score. It
      defaults to 0.01 in float32, and to 0 in float64.
    - `"ekfac_cg"` refines EK-FAC for each query, by a few steps of conjugate gradients on a fixed sample of
      the data. A query costs about `3 * iterations * sample_size` gradients of one example, whatever N is.
      The steps need not converge, so its scores add up over queries only approximately. It cannot sample a
      stream, or examples that interact. Options: those of `"ekfac"`, `sample_size=256` and `iterations=5`.
    - `"cg"` solves for each query by conjugate gradients, with a pass over the data for each iteration. It
      gives exact results for a few queries, and warns if it does not converge. Options: `tolerance` (1e-3 in
      float32, 1e-8 in float64) and `iterations=200`.
    - `"lissa"` solves by LiSSA's recursion, and is there for comparison. It has the options of `"cg"`, which
      needs fewer passes.
    - `"arnoldi"` inverts the top eigenpairs. In other directions only the damping counts, and under `"ggn"`
      the weight decay. It suits many queries under the Hessian. Options: `rank=100`, and those of `"cg"`.
    - `"datainf"` averages the examples' own inverses for each tensor, with one more pass for each call. It
      is there for comparison on LoRA.
    - `"dot"` and `"cos"` give the product and the cosine of the two gradients. Their scores have no unit.
      They ignore `curvature` and `damping`, and they alone take complex parameters.

    `"trak"`, `"ekfac"`, `"ekfac_cg"` and `"datainf"` do not take the Hessian. `"trak"` and `"datainf"` take
    no penalty but weight decay, and no loss in which examples interact.

    .. rubric:: What "auto" chooses

    **The method** is `"exact"` up to a side of 4,096, then `"trak"` up to 8,192 examples of at most 100
    outputs, and otherwise `"ekfac"`. The first two are passed over if they need more than 4 GiB or 5·10¹¹
    multiplications. Under the Hessian it is `"exact"` up to 2,048 parameters, and otherwise `"cg"`.

    Where it has chosen `"ekfac"`, a call with few queries *steps up* to `"ekfac_cg"`, and the repr says how
    few. **So a query's scores can differ between a small call and a large one.** Name a method to avoid that.
    The step up is for at most 8 queries and 2²⁴ parameters, and may cost 5·10¹² operations or two passes over
    the data. A reduction counts as one query. It is left out if the gradients show that training stopped
    early, since EK-FAC alone then predicts retraining better.

    **The curvature** is also the Hessian for a linear model of up to 2,048 parameters whose loss is not
    convex, if the method takes the Hessian.

    **The damping** is 1% of the curvature's largest eigenvalue. Under EK-FAC it is 4 times the mean
    eigenvalue and at most 0.3% of the largest; if training stopped early, it is that 0.3%. Where the training
    gradients cancel, as at a true minimum, it shrinks by up to 1,000 times, except under EK-FAC of a network.
    For a convex model, `"exact"`, `"cg"`, `"ekfac"` and `"trak"` may lower it further, so that unscaled
    features keep their effect. It also makes up for negative eigenvalues of the Hessian or of a penalty.

    .. rubric:: A curvature of your own

    - It stands for H alone. The gradients and N are those of this call's `loss` and `data`.
    - It must be made at the same `params` and with the same `group`, and cannot be combined with `within`.
    - The result of `kfac()` or `ekfac()` is inverted by `"ekfac"`, and can serve several fits at any damping.
    - If it comes from other data or another loss, the automatic damping never shrinks, and the fit can be
      saved or indexed only with `"ekfac"` or `"arnoldi"`.

    .. rubric:: Limits

    - A loss whose gradient is not its slope, as with a target under `detach()`, is an error except for
      `"dot"`, `"cos"` and the empirical Fisher. :func:`unrolled` scores such a loss.
    - `fit` finds out how the loss combines its examples, and checks that on every batch, which takes one to
      three forward passes. It misses weights such as `s / s.max()` if they differ only between batches.
      Whether the model mixes its rows is checked on the first batches, as far as they fit in memory.
    - If it cannot tell what the loss divides by, it treats the examples as interacting, and the repr says so.
      That happens with a Python loop that skips the tasks which a batch lacks. Write
      `((losses * mask).sum(0) / mask.sum(0).clamp(min=1)).sum()` instead. Such a divisor for each column is
      recognised up to 2²⁸ columns times parameters.
    - Where examples interact, the part of the loss after `apply` runs once for each example. If the model
      itself mixes its rows, as batch norm does in train mode, the whole loss does.
    - Tensors in `params` that no batch reaches are named in a warning.
    """
    _check_choice("method", method, ["auto", *METHODS])
    if not isinstance(curvature, Curvature):
        _check_choice("curvature", curvature, ["auto", *KINDS])
    is_auto = isinstance(damping, str) and damping == "auto"
    given = None if is_auto else check_amount('damping, unless "auto",', damping)
    _check_options(method, options)
    ranks = Group(group)
    with ranks.jointly(), one_call():
        training = Training(loss, params, data, batch_size, in_axes, progress, ranks)
        training.narrow(within)
        name = curvature if isinstance(curvature, str) else repr(curvature)
        check_ranks_agree(training, method=method, curvature=name, damping=given, **options)
        find_objective(training)
        return Fitted([Member(_prepared(training, method, curvature, given, options), training, 1.0)])


@numerical
def _prepared(
    training: Training,
    name: str,
    curvature: str | Curvature,
    damping: float | None,
    options: Mapping[str, Any],
) -> Method:
    kind = METHODS.get(name)
    if kind is not None and not issubclass(kind, Inverse):
        return kind(training, options)
    given = None
    if isinstance(curvature, str):
        matrix = (
            choose_curvature(training, kind) if curvature == "auto" else KINDS[curvature].checked(training)
        )
    else:
        matrix = (given := Given(curvature, training, name, options)).matrix
    if not isinstance(matrix, EmpiricalFisher):
        check_slope(training)
    draft = 1.0 if damping is None else damping  # sizes depend only on whether it is zero
    kind = Ekfac if given and given.blocks else kind or choose_method(training, matrix, draft)
    method = kind(training, matrix, options)
    method.damping, method.given = draft, given.describe() if given else None
    if given and given.blocks:
        method.blocks = given.blocks
    is_left = {"method": name == "auto", "curvature": curvature == "auto", "damping": damping is None}
    method.automatic = [setting for setting in is_left if is_left[setting]]
    _check_memory(method)
    if damping is None:
        method.damping = choose_damping(method, is_own=given is None or given.is_own)
    method.state = method.prepare()
    if name == "auto" and given is None and isinstance(method, Ekfac):
        method.state[MOST_QUERIES] = choose_most_refined(method)
    return method


def _check_memory(method: Inverse) -> None:
    device, needed, fitting = method.space.device, method.needed_bytes(), "dot"
    if (free := memory.available(device)) is not None and needed > free:
        kinds = (kind for kind in (Ekfac, ConjugateGradients, Lissa, DataInf) if kind.takes(method.matrix))
        others = (kind(method.training, method.matrix, {}) for kind in kinds)
        fitting = next((other.NAME for other in others if other.needed_bytes() <= free), fitting)
    remedy = f'method="{fitting}" fits. Or select fewer parameters.'
    memory.require(needed, device, f'method="{method.NAME}"', remedy)


def _check_choice(argument: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        hint = suggest(str(value), choices)
        raise ValueError(
            f"{argument} must be one of {quoted(choices, len(choices))}, but is {value!r}.{hint}"
        )


def _check_options(method: str, options: Mapping[str, Any]) -> None:
    known = list(METHODS[method].OPTIONS) if method in METHODS else []
    for name in options:
        if name not in known:
            owners = [other for other, kind in METHODS.items() if name in kind.OPTIONS]
            near = suggest(name, [*known, *(fit.__kwdefaults__ or ())])
            hint = f" It belongs to {quoted(owners)}." if owners else near
            raise TypeError(f'method="{method}" has no option "{name}".{hint}')


def ensemble(members: Iterable[Fitted], weights: Sequence[float] | Tensor | None = None) -> Fitted:
    """Average the scores of several fits, such as those of models that were trained from other seeds.

    That averages out the noise of a single run. All fits must score the same data objects. A model that was
    fitted on a part of the data scores all of it after :meth:`Fitted.on`.

    >>> loss, x = lambda w, x: (x @ w).square().sum() / 2, torch.eye(2)
    >>> fits = [fgrad.influence.fit(loss, w, x, method="dot") for w in (torch.ones(2), 3 * torch.ones(2))]
    >>> fgrad.influence.ensemble(fits).scores(x[:1])
    tensor([[5., 0.]])

    Args:
        members: The fits.
        weights: A factor for each fit in the sum of their scores. The default gives the mean.

    Returns:
        A :class:`Fitted`.
    """
    fits = list(members)
    if not fits or not all(isinstance(fitted, Fitted) for fitted in fits):
        found = next((describe(fitted) for fitted in fits if not isinstance(fitted, Fitted)), "none")
        raise TypeError(f"ensemble takes results of fgrad.influence.fit, but got {found}.")
    first = fits[0].members[0].scored
    scoreds = (member.scored for fitted in fits for member in fitted.members)
    lead = max(scoreds, key=lambda scored: scored.data.is_settled)  # all read the batches that matter
    joined: list[Member] = []
    for number, (fitted, share) in enumerate(
        zip(fits, checked_weights(weights, len(fits), "fit"), strict=True)
    ):
        for member in fitted.members:
            if not member.scored.reads(first.source) or member.scored.in_axes != first.in_axes:
                raise ValueError(
                    f"Member {number} of the ensemble scores other data than member 0. Fit all on the same "
                    "objects, or call .on(data) on each."
                )
            if member.scored.objective.depends_on_batches and member.scored.batch_size != first.batch_size:
                raise ValueError(
                    f"Member {number} of the ensemble has another batch size than member 0, and its examples "
                    "interact. Fit all with the same batch_size."
                )
            joined.append(Member(member.method, member.scored.beside(lead), member.weight * share))
    return Fitted(joined)


def checked_weights(weights: Sequence[float] | Tensor | None, count: int, noun: str) -> list[float]:
    shares = [1 / count] * count if weights is None else [float(weight) for weight in weights]
    if len(shares) != count or not all(map(math.isfinite, shares)):
        raise ValueError(
            f"Give one finite weight or rate for each of the {counted(count, noun)}, not {shares}."
        )
    return shares
