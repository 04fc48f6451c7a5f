"""The ELBO with a prior on functions, in place of one on weights."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from pbnn_core import _checks, scores
from pbnn_core.models.gaussian_process import GaussianProcess, cholesky
from pbnn_core.models.likelihoods import log_prob_of_rows
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.scores._surrogates import fewest_prior_samples, fitted_copy

Estimator = scores.ScoreEstimator | Literal["gaussian"] | None


class FunctionalELBO:
    """An ``objective`` for :func:`fit`, :eq:`functional-elbo`, which makes a functional BNN.

    Any Bayesian fraction will do. The model's own prior and weight decay are not used. The network
    maps ``[N, d]`` to ``[N, outputs]``, and the outputs are independent under the prior. Give
    ``fit`` more ``samples`` than a batch and the extra points have rows. With fewer the
    posterior comes out too narrow, so the default estimator refuses them. A batch counts as the
    whole data set in the balance of the two terms, so smaller batches lean more on the prior.

    The history has ``"nll"``, and ``"kl"``, which is always 0: only its gradient is known.

    Args:
        prior: A :class:`GaussianProcess` on the model's device; or, for an implicit prior, a
            function ``(x, count)`` that gives ``[count, N]`` values of random functions at ``x``.
        measure: Where the posterior must agree with the prior, besides the batch: the corners
            ``(low, high)`` of a box, as numbers or one a column; or a function ``(x, count)``
            that gives ``[count, d]`` inputs, given the batch's. Functions may use torch's global
            generator, which ``fit`` seeds.
        points: How many such inputs to draw in each step.
        noise_std: Added to the values of both, in the KL only, so that each has a density. It may
            be 0 if both scores come from a score estimator.
        estimator: Of the scores; by default that of :func:`~pbnn_core.scores.kl_surrogate`.
            ``"gaussian"`` fits a Gaussian to the values, and adds the noise's variance to its
            covariance in place of drawing the noise. That needs fewer ``samples``. It suits
            values that are Gaussian, as with ``select="last_layer"``, and sees only the mean and
            covariance of any others, an implicit prior's included.

    Example:
        >>> import pbnn_core as pb
        >>> x = torch.linspace(-1, 1, 10)[:, None]
        >>> objective = FunctionalELBO(pb.GaussianProcess(pb.kernels.RBF()), measure=(-3, 3))
        >>> model = pb.PartialBayes(lambda: pb.mlp(1, 20, 1), fraction=0.5, seed=0)
        >>> pb.fit(model, x, x.sin(), objective=objective, samples=50, steps=5).nll.shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        prior: GaussianProcess | Callable[[Tensor, int], Tensor],
        *,
        measure: tuple[Any, Any] | Callable[[Tensor, int], Tensor],
        points: int = 20,
        noise_std: float = 0.01,
        estimator: Estimator = None,
    ) -> None:
        is_gp = isinstance(prior, GaussianProcess)
        if not is_gp and (not callable(prior) or isinstance(prior, torch.nn.Module)):
            raise TypeError(f"prior must be a GaussianProcess or a function, got {prior!r:.80}")
        if not callable(measure):
            corners = [torch.as_tensor(corner, dtype=torch.float64) for corner in measure]
            if len(corners) != 2 or not (corners[0] <= corners[1]).all():
                raise ValueError(f"measure must be (low, high) or a function, got {measure!r}")
            measure = corners[0], corners[1]
        if isinstance(estimator, str):
            _checks.one_of("estimator (unless it is a score estimator)", estimator, ["gaussian"])
        inverts = is_gp or estimator == "gaussian"
        self.prior, self.measure, self.estimator = prior, measure, estimator
        self.points = _checks.count("points", points)
        self.noise_std = _checks.positive("noise_std", noise_std, or_zero=not inverts)

    def __call__(
        self,
        model: PartialBayes,
        x: Tensor,
        y: Tensor,
        *,
        dataset_size: int,
        samples: int,
        weights: Tensor | None = None,
        generator: torch.Generator | None = None,
        per_member: bool = False,
    ) -> dict[str, Tensor]:
        """The terms on a batch, each ``[members]``, as from :meth:`PartialBayes.loss_terms`."""
        if per_member:
            raise ValueError("a functional prior needs the same x for all members: no per_member")
        if not isinstance(x, Tensor) or x.ndim != 2 or not x.is_floating_point():
            raise ValueError("a functional prior needs x as one floating-point tensor [N, d]")
        if samples < 10 or 0 in model.bayesian_counts:
            raise ValueError(
                "a functional ELBO needs samples of at least 10, and Bayesian weights in every "
                f"member; got samples={samples} and {model.bayesian_counts} such weights"
            )
        inputs = torch.cat([x, self.measurement_points(x, generator)])
        if self.estimator is None and samples <= len(inputs):
            raise ValueError(
                f"a batch of {len(x)} rows and {self.points} points need samples of at least "
                f"{len(inputs) + 1}, got {samples}: with fewer, the posterior is too narrow. Give "
                "fit more samples or a smaller batch_size, or lower points"
            )
        output = model(inputs, samples, generator=generator)
        log_likelihood = log_prob_of_rows(model.likelihood, output[:, :, : len(x)], y)
        values = output.reshape(*output.shape[:3], -1).permute(1, 3, 0, 2)
        kl = self.kl(values, inputs, generator).sum(1) * (dataset_size / len(x))
        return negative_elbo(log_likelihood, {"kl": kl}, dataset_size=dataset_size, weights=weights)

    def measurement_points(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        shape = (self.points, x.shape[1])
        if callable(self.measure):
            return _checks.returned("measure", self.measure(x, self.points), shape).to(x)
        low, high = (corner.to(x) for corner in self.measure)
        if {low.shape, high.shape} - {(), (1,), shape[1:]}:
            raise ValueError(f"each corner of measure must be one number or {shape[1]}, as x has")
        return torch.lerp(low, high, x.new_empty(shape).uniform_(generator=generator))

    def kl(self, values: Tensor, inputs: Tensor, generator: torch.Generator | None) -> Tensor:
        """Zeros ``[...]`` with the gradient of the KL of ``values``, ``[..., samples, N]``."""
        std, estimator = self.noise_std, self.estimator
        if isinstance(self.prior, GaussianProcess):
            with torch.no_grad():
                K = self.prior.kernel(inputs.double(), inputs.double())
            return gaussian_prior_kl(values, K, std, estimator, generator)
        f = values if isinstance(estimator, str) else _noisy(values, std, generator)
        count, size = f.shape[-2:]
        if isinstance(estimator, scores.Whitened | None):
            count = max(count, fewest_prior_samples(size))
        elif isinstance(estimator, str):  # the covariance's inverse is then at most 12% too large
            count = max(count, 10 * (size + 2))
        drawn = _checks.returned("prior", self.prior(inputs, count), (count, size)).to(f)
        if isinstance(estimator, str):
            drawn = drawn.detach().double()
            return gaussian_prior_kl(
                f, _covariance(drawn), std, estimator, generator, drawn.mean(0)
            )
        drawn = _noisy(drawn, std, generator)
        kl = scores.kl_surrogate(f, prior_samples=drawn, estimator=estimator)
        return kl - kl.detach()


def gaussian_prior_kl(
    f: Tensor,
    K: Tensor,
    noise_std: float,
    estimator: Estimator,
    generator: torch.Generator | None,
    mean: Tensor | float = 0.0,
) -> Tensor:
    """Zeros ``[...]`` with the gradient of KL[q || N(mean, K)], where both have noise added. The
    draws ``f`` from q are ``[..., samples, N]``, and ``K`` is ``[..., N, N]``, in float64."""
    exact, count = f.detach().double(), f.shape[-2]
    # Noise on f would add only a constant to the cross-entropy, so it is left out there.
    s_p = _gaussian_score(exact - mean, K.detach(), noise_std)
    if isinstance(estimator, str):  # the gradient of :eq:`gaussian-functional-loss`
        centred = exact - exact.mean(-2, keepdim=True)
        s_q = _gaussian_score(centred, _covariance(exact), noise_std) * count / (count - 1)
    else:
        s_q = fitted_copy(estimator, _noisy(f.detach(), noise_std, generator)).at_samples()
    kl = ((s_q - s_p).to(f.dtype) * f).sum(-1).mean(-1)  # :eq:`kl-gradient`
    return kl - kl.detach()


def _gaussian_score(deviations: Tensor, covariance: Tensor, noise_std: float) -> Tensor:
    """That of N(0, covariance + noise) at ``[..., samples, N]``."""
    noisy = covariance.clone()
    noisy.diagonal(0, -2, -1).add_(noise_std**2)
    L = cholesky(noisy)
    half = torch.linalg.solve_triangular(L, deviations.mT, upper=False)
    return torch.linalg.solve_triangular(L.mT, half, upper=True).mT.neg_()


def _noisy(f: Tensor, std: float, generator: torch.Generator | None) -> Tensor:
    return f + std * f.new_empty(f.shape).normal_(generator=generator)


def _covariance(f: Tensor) -> Tensor:
    centred = f - f.mean(-2, keepdim=True)
    return centred.mT @ centred / (f.shape[-2] - 1)
