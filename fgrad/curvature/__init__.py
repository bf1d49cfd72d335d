"""The curvature of a training loss in the chosen parameters, as a matrix that you need not build.

You can multiply by it, solve with it, find its top eigenpairs, or pass it to :func:`fgrad.influence.fit`.
:doc:`/docs/explanation/curvature` compares the three kinds.

- Make a :class:`Curvature`: :func:`ggn`, :func:`hessian` and :func:`empirical_fisher`.
- Tell `ggn` where the model ends: :func:`output`.
- Results: :class:`Kronecker`, :class:`Solution` and :class:`Eigenpairs`.
- Errors: :class:`CurvatureError`, :class:`NoOutputError` and :class:`NotPositiveError`.
"""

from fgrad.curvature.eigen import Eigenpairs
from fgrad.curvature.errors import CurvatureError, NoOutputError, NotPositiveError
from fgrad.curvature.kinds import empirical_fisher, ggn, hessian
from fgrad.curvature.operators import Curvature, Kronecker
from fgrad.curvature.outputs.detaching import output
from fgrad.curvature.solvers import Solution

__all__ = [
    "Curvature",
    "CurvatureError",
    "Eigenpairs",
    "Kronecker",
    "NoOutputError",
    "NotPositiveError",
    "Solution",
    "empirical_fisher",
    "ggn",
    "hessian",
    "output",
]
