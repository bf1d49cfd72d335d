"""Why a loss has no such curvature, or a curvature no inverse."""

from __future__ import annotations


class CurvatureError(ValueError):
    """The loss has no curvature of the kind that was asked for.

    An L1 or hinge loss, for example, has no curvature in the model's output. The empirical Fisher takes any
    loss.

    >>> try:
    ...     fgrad.curvature.ggn(lambda w, x: (x @ w).abs().sum(), torch.ones(2), torch.eye(2))
    ... except fgrad.curvature.CurvatureError as error:
    ...     print(str(error).partition(", ")[0])
    The loss has no curvature in the model's output
    """


class NoOutputError(CurvatureError):
    """The model's output was not found in the loss. Mark it with :func:`output`, or use :func:`hessian`.

    >>> def loss(w, x):
    ...     hidden = x @ w
    ...     return (hidden.cosh() + (hidden @ w).cosh()).mean()
    >>> try:
    ...     fgrad.curvature.ggn(loss, torch.eye(2), torch.eye(2))
    ... except fgrad.curvature.NoOutputError:
    ...     fgrad.curvature.hessian(loss, torch.eye(2), torch.eye(2))
    Curvature("hessian", 2 training examples, 4 parameters)
    """


class NotPositiveError(ValueError):
    """The curvature plus the damping is singular or indefinite, so it is not inverted. Raise the damping.

    >>> matrix = fgrad.curvature.hessian(lambda w, x: -(x @ w).square().sum(), torch.ones(2), torch.eye(2))
    >>> try:
    ...     matrix.solve(torch.ones(2), damping=0.5)
    ... except fgrad.curvature.NotPositiveError:
    ...     matrix.solve(torch.ones(2), damping=2.0).converged
    True
    """


def not_positive() -> NotPositiveError:
    return NotPositiveError(
        "The damped curvature is not positive definite, as with no damping, a penalty that is not "
        'convex, or the Hessian away from a minimum. Raise the damping, or leave it to "auto".'
    )


def no_output(reason: str) -> CurvatureError:
    return CurvatureError(
        f"{reason}. Wrap the model's outputs in fgrad.curvature.output(...), or pass "
        'curvature="hessian" or curvature="empirical_fisher", which take any loss.'
    )
