"""Likelihoods: the distribution of a target, given the network's output."""

# ruff: noqa: F401

from pbnn_core.models.likelihoods.base import Likelihood, align, widened
from pbnn_core.models.likelihoods.discrete import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    NegativeBinomialLikelihood,
    PoissonLikelihood,
)
from pbnn_core.models.likelihoods.members import (
    check_members_are_apart,
    curvature,
    for_members,
    log_prob_of_rows,
    with_member_axis,
)
from pbnn_core.models.likelihoods.noise import (
    GaussianLikelihood,
    HeteroscedasticLikelihood,
    SkewedLikelihood,
    StudentTLikelihood,
    StudentTWithCDF,
)
