"""Partial Bayesian networks, discrete gradient estimators and score estimators for PyTorch.

Importing the package loads torch and numpy only; the rest loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pbnn_core.models.functional_elbo import FunctionalELBO
from pbnn_core.models.gaussian_process import GaussianProcess
from pbnn_core.models.hmc_reference import HMCReference
from pbnn_core.models.learned_mask import LearnedMask
from pbnn_core.models.likelihoods import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    HeteroscedasticLikelihood,
    Likelihood,
    NegativeBinomialLikelihood,
    PoissonLikelihood,
    StudentTLikelihood,
)
from pbnn_core.models.networks import mlp
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors import Posterior
from pbnn_core.models.predictive import Predictive
from pbnn_core.models.priors import GaussianPrior, PiecewisePrior, ScaleMixturePrior
from pbnn_core.models.training.fit import History, fit
from pbnn_core.models.vae import BinaryVAE

if TYPE_CHECKING:
    from pbnn_core import (
        bandits,
        datasets,
        estimators,
        kernels,
        metrics,
        report,
        runs,
        samplers,
        scores,
    )
    from pbnn_core.tabular import PBNNClassifier, PBNNRegressor, load

__version__ = "0.1.0"

__all__ = [
    "BernoulliLikelihood",
    "BinaryVAE",
    "CategoricalLikelihood",
    "FunctionalELBO",
    "GaussianLikelihood",
    "GaussianPrior",
    "GaussianProcess",
    "HMCReference",
    "HeteroscedasticLikelihood",
    "History",
    "LearnedMask",
    "Likelihood",
    "NegativeBinomialLikelihood",
    "PBNNClassifier",
    "PBNNRegressor",
    "PartialBayes",
    "PiecewisePrior",
    "PoissonLikelihood",
    "Posterior",
    "Predictive",
    "ScaleMixturePrior",
    "StudentTLikelihood",
    "bandits",
    "datasets",
    "estimators",
    "fit",
    "kernels",
    "load",
    "metrics",
    "mlp",
    "report",
    "runs",
    "samplers",
    "scores",
]


def __getattr__(name: str) -> Any:
    if name in ("PBNNClassifier", "PBNNRegressor", "load"):
        return getattr(importlib.import_module(f"{__name__}.tabular"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
