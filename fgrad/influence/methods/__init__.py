"""The ways to turn a query's gradient and a training example's into a score."""

from fgrad.influence.methods.base import Cosine, Dot, Method, Probe
from fgrad.influence.methods.blockwise import DataInf, Ekfac
from fgrad.influence.methods.direct import Exact, Trak
from fgrad.influence.methods.inverse import Inverse
from fgrad.influence.methods.iterative import Arnoldi, ConjugateGradients, Lissa
from fgrad.influence.methods.refined import Refined

METHODS: dict[str, type[Method]] = {
    method.NAME: method
    for method in (Dot, Cosine, Exact, ConjugateGradients, Lissa, Arnoldi, Ekfac, Refined, DataInf, Trak)
}

__all__ = ["METHODS", "Inverse", "Method", "Probe"]
