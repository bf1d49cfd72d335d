"""The curvature of a training loss in the chosen parameters: operators, approximations and solvers."""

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
