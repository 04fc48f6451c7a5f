# The public names. This one list serves both the type checker and __init__.py.

from . import bandits as bandits
from . import datasets as datasets
from . import estimators as estimators
from . import kernels as kernels
from . import metrics as metrics
from . import report as report
from . import runs as runs
from . import samplers as samplers
from . import scores as scores
from .models.functional_elbo import FunctionalELBO as FunctionalELBO
from .models.gaussian_process import GaussianProcess as GaussianProcess
from .models.hmc_reference import HMCReference as HMCReference
from .models.learned_mask import LearnedMask as LearnedMask
from .models.likelihoods import BernoulliLikelihood as BernoulliLikelihood
from .models.likelihoods import CategoricalLikelihood as CategoricalLikelihood
from .models.likelihoods import GaussianLikelihood as GaussianLikelihood
from .models.likelihoods import HeteroscedasticLikelihood as HeteroscedasticLikelihood
from .models.likelihoods import Likelihood as Likelihood
from .models.likelihoods import NegativeBinomialLikelihood as NegativeBinomialLikelihood
from .models.likelihoods import PoissonLikelihood as PoissonLikelihood
from .models.likelihoods import StudentTLikelihood as StudentTLikelihood
from .models.networks import mlp as mlp
from .models.partial_bayes import PartialBayes as PartialBayes
from .models.posteriors import Posterior as Posterior
from .models.predictive import Predictive as Predictive
from .models.priors import GaussianPrior as GaussianPrior
from .models.priors import PiecewisePrior as PiecewisePrior
from .models.priors import ScaleMixturePrior as ScaleMixturePrior
from .models.training.fit import History as History
from .models.training.fit import fit as fit
from .models.vae import BinaryVAE as BinaryVAE
from .tabular import PBNNClassifier as PBNNClassifier
from .tabular import PBNNRegressor as PBNNRegressor
from .tabular import load as load

__version__: str
