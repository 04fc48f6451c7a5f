"""Families of distributions over the Bayesian weights."""

from pbnn_core.models.posterior import Posterior
from pbnn_core.models.posteriors.laplace import Laplace
from pbnn_core.models.posteriors.mean_field import MeanField
from pbnn_core.models.posteriors.samples import Samples

#: The families that ``inference=`` knows by name.
FAMILIES: dict[str, type[Posterior]] = {
    "mean_field": MeanField,
    "laplace": Laplace,
    "mcmc": Samples,
}
