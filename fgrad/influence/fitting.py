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
    """Prepare to score the N training examples in `data` against queries, through `params`.

    A score is the predicted change of the query's measurement if the training example is removed:
    `g_q · (H + damping * I)⁻¹ g_i / N`, with H the `curvature` of the mean loss in `params`: "ggn",
    "hessian" or "empirical_fisher". "auto" is "ggn" if the model's output can be found, else "hessian".
    It may also be a `Curvature` at the same `params`, such as that of a sample of the data, or its `ekfac()`.
    `method` says how H is inverted: "exact", "cg", "lissa", "arnoldi", "ekfac", "ekfac_cg", "datainf" or
    "trak", each with its `options`. "dot" and "cos" use no curvature and have no unit.

    `loss(params, *batch)` is an ordinary batch loss. `data` is a tuple of tensors or NumPy arrays, one
    tensor, a mapping, a list of rows, a `Dataset` or a `DataLoader`; indices follow the dataset, however a
    loader shuffles. A sampler weighs each example by its chance, and one that is never drawn scores 0.
    `batch_size` defaults to a loader's own, else 256; fewer run at once where memory requires. `in_axes` is
    as for `per_example_grad`. `within` maps names to indices, and narrows those tensors to these entries.
    `group` is a process group of `torch.distributed`, whose ranks then share the work. `params` is copied,
    `data` is not.

    >>> def loss(mean, y):
    ...     return torch.nn.functional.mse_loss(mean.expand_as(y), y)
    >>> y = torch.tensor([0.0, 1.0, 5.0])
    >>> fitted = fgrad.influence.fit(loss, y.mean(), y, damping=0.0)
    >>> fitted.scores(torch.tensor([5.0]))  # without the last example, the loss at 5 would rise
    tensor([[-4.0000, -2.0000,  6.0000]])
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
    """The mean of several fits' scores, or their sum with `weights`. All must score the same `data`.

    Models trained from other seeds average out the noise of a single run. One that was fitted on a part of
    the data scores all of it after `.on(data)`.

    >>> loss, x = lambda w, x: (x @ w).square().sum() / 2, torch.eye(2)
    >>> fits = [fgrad.influence.fit(loss, w, x, method="dot") for w in (torch.ones(2), 3 * torch.ones(2))]
    >>> fgrad.influence.ensemble(fits).scores(x[:1])
    tensor([[5., 0.]])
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
