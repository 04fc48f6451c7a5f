"""Partial Bayesian networks, discrete gradient estimators and score estimators for PyTorch.

Each name loads on first use, so that importing the package, as ``pbnn --help`` does, takes no time.
"""

from importlib import import_module, util
from typing import TYPE_CHECKING, Any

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
#: The modules of those classes and functions. Those that load more than torch come last.
_HOMES = (
    "models.gaussian_process",
    "models.hmc_reference",
    "models.learned_mask",
    "models.likelihoods",
    "models.networks",
    "models.partial_bayes",
    "models.posteriors",
    "models.predictive",
    "models.priors",
    "models.training.fit",
    "models.vae",
    "models.functional_elbo",
    "tabular",
)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if util.find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    homes = (import_module(f"{__name__}.{home}") for home in _HOMES)
    globals()[name] = next(getattr(home, name) for home in homes if hasattr(home, name))
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
