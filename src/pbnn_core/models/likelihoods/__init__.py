"""Likelihoods: the distribution of a target, given the network's output."""

from pbnn_core.models.likelihoods.base import Likelihood, align
from pbnn_core.models.likelihoods.classes import BernoulliLikelihood, CategoricalLikelihood
from pbnn_core.models.likelihoods.counts import NegativeBinomialLikelihood, PoissonLikelihood
from pbnn_core.models.likelihoods.members import for_members, log_prob_of_rows, with_member_axis
from pbnn_core.models.likelihoods.noise import (
    GaussianLikelihood,
    HeteroscedasticLikelihood,
    StudentTLikelihood,
    StudentTWithCDF,
)
from pbnn_core.models.likelihoods.skewed import SkewedLikelihood

__all__ = [
    "BernoulliLikelihood",
    "CategoricalLikelihood",
    "GaussianLikelihood",
    "HeteroscedasticLikelihood",
    "Likelihood",
    "NegativeBinomialLikelihood",
    "PoissonLikelihood",
    "SkewedLikelihood",
    "StudentTLikelihood",
    "StudentTWithCDF",
    "align",
    "for_members",
    "log_prob_of_rows",
    "with_member_axis",
]
