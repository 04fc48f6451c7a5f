"""How well a predictive distribution foresees held-out targets."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical
from torch.nn.functional import one_hot

from pbnn_core import _checks, _random
from pbnn_core.models import _quantiles
from pbnn_core.models._batched import inputs
from pbnn_core.models.likelihoods.base import Likelihood, align, ignored, support_of
from pbnn_core.models.predictive import DRAWS, Predictive, of_classes, with_targets


def log_likelihood(pred: Predictive, y: Any) -> float:
    """The mean log-density (or log-probability) of a row, in nats. Higher is better.

    Here and below, labels that equal the likelihood's ``ignore_index`` are left out.

    Example:
        >>> import pbnn_core as pb
        >>> pred = pb.Predictive(torch.zeros(1, 1, 4), pb.GaussianLikelihood(std=1.0))
        >>> round(log_likelihood(pred, torch.tensor([-1.0, 1.0, -1.0, 5.0])), 2)
        -4.42
    """
    log_prob = pred.log_prob(y)
    is_ignored = ignored(pred.likelihood, inputs.as_targets(y, log_prob))
    return float(log_prob[_observed(is_ignored.reshape(len(log_prob), -1).all(1))].mean())


def rmse(pred: Predictive, y: Any) -> float:
    """The root-mean-square error of the predictive mean, over all rows and targets.

    Example:
        >>> import pbnn_core as pb
        >>> pred = pb.Predictive(torch.zeros(1, 1, 4), pb.GaussianLikelihood(std=1.0))
        >>> round(rmse(pred, torch.tensor([-1.0, 1.0, -1.0, 5.0])), 2)
        2.65
    """
    (y,) = pred.by_row(lambda *block: with_targets(*block)[1:], y)
    return float((pred.mean.double() - y).square().mean().sqrt())


def crps(pred: Predictive, y: Any, *, draws: int = 2000, seed: int = 0) -> float:
    """The continuous ranked probability score, in the units of ``y``. Lower is better.

    It is :math:`E|Y - y| - E|Y - Y'| / 2` for independent draws from the mixture, estimated
    without bias from at least ``draws`` of them a row.

    Example:
        >>> import pbnn_core as pb
        >>> pred = pb.Predictive(torch.zeros(1, 1, 4), pb.GaussianLikelihood(std=1.0))
        >>> round(crps(pred, torch.tensor([-1.0, 1.0, -1.0, 5.0])), 1)
        1.6
    """
    draws = _checks.count("draws", draws)

    def block(likelihood: Likelihood, output: Tensor, y: Tensor) -> list[Tensor]:
        components, y = with_targets(likelihood, output, y)
        count = output.shape[:2].numel()
        weights = torch.arange(1 - count, count, 2, dtype=y.dtype, device=output.device)
        rounds, total = math.ceil(draws / count), torch.zeros_like(y)
        with _random.seeded(next(seeds), output.device):
            for _ in range(rounds):
                first, second = (components.sample().flatten(0, 1) - y for _ in range(2))
                # Pairs from two components come from one sorted round; those from one need two.
                gaps = torch.tensordot(weights, first.sort(0).values, 1)
                gaps += (first - second).abs().sum(0) / 2
                total += first.abs().mean(0) - gaps / count**2
        return [total / rounds]

    seeds = (_random.derive(seed, "crps", block) for block in range(2**62))
    return float(pred.by_row(block, y)[0].mean())


def coverage(pred: Predictive, y: Any, level: float = 0.9) -> float:
    """The share of targets inside the central interval that claims to hold ``level`` of them.

    An interval of counts includes its ends, so even a perfect model covers more than ``level``.

    Example:
        >>> import pbnn_core as pb
        >>> pred = pb.Predictive(torch.zeros(1, 1, 4), pb.GaussianLikelihood(std=1.0))
        >>> coverage(pred, torch.tensor([-1.0, 1.0, -1.0, 5.0]), 0.9)
        0.75
    """
    return float(calibration_curve(pred, y, [level])[0])


def calibration_curve(pred: Predictive, y: Any, levels: Any) -> Tensor:
    """The :func:`coverage` at each of ``levels``.

    Example:
        >>> import pbnn_core as pb
        >>> pred = pb.Predictive(torch.zeros(1, 1, 4), pb.GaussianLikelihood(std=1.0))
        >>> calibration_curve(pred, torch.tensor([-1.0, 1.0, -1.0, 5.0]), [0.5, 0.9]).tolist()
        [0.0, 0.75]
    """
    levels = [_checks.share("level", level, ends=False) for level in levels]
    below, up_to = pred.by_row(_cdf_around, y)
    centrality = torch.maximum(1 - 2 * up_to, 2 * below - 1)
    return torch.stack([(centrality <= level).double().mean() for level in levels]).cpu()


def calibration_error(pred: Predictive, y: Any, *, bins: int = 10) -> float:
    """The mean gap between claimed and observed frequency.

    For regression it is averaged over central intervals at the midpoints of ``bins`` equal parts
    of (0, 1). A count at an interval's end counts in part, so that a perfect model scores 0.
    For classes it is the expected calibration error: rows are binned by the probability of their
    likeliest class, which is compared with the accuracy in each bin.

    Example:
        >>> import pbnn_core as pb
        >>> pred = pb.Predictive(torch.full((1, 1, 4), 0.8).logit(), pb.BernoulliLikelihood())
        >>> round(calibration_error(pred, torch.tensor([1.0, 1.0, 1.0, 0.0])), 2)
        0.05
    """
    bins = _checks.count("bins", bins)
    if not isinstance(pred.likelihood.distribution(next(pred.blocks())), Bernoulli | Categorical):
        levels = (torch.arange(bins, dtype=torch.float64) + 0.5) / bins
        below, up_to = pred.by_row(_cdf_around, y)
        shares = torch.stack([_share_inside(below, up_to, level) for level in levels.tolist()])
        return float((shares.cpu() - levels).abs().mean())
    probs, labels = _classes(pred, y)
    confidence, guess = probs.max(1)
    bin_of = (confidence * bins).long().clamp_max(bins - 1)
    gaps = probs.new_zeros(bins).index_add(0, bin_of, confidence - (guess == labels).to(probs))
    return float(gaps.abs().sum() / len(probs))


def accuracy(pred: Predictive, y: Any) -> float:
    """The share of labels that are the likeliest class.

    Example:
        >>> import pbnn_core as pb
        >>> pred = pb.Predictive(torch.full((1, 1, 4), 0.8).logit(), pb.BernoulliLikelihood())
        >>> accuracy(pred, torch.tensor([1.0, 1.0, 1.0, 0.0]))
        0.75
    """
    probs, labels = _classes(pred, y)
    return float((probs.argmax(1) == labels).double().mean())


def brier_score(pred: Predictive, y: Any) -> float:
    """The squared error of the probabilities, summed over all classes (both, if two): 0 to 2.

    Example:
        >>> import pbnn_core as pb
        >>> pred = pb.Predictive(torch.full((1, 1, 4), 0.8).logit(), pb.BernoulliLikelihood())
        >>> round(brier_score(pred, torch.tensor([1.0, 1.0, 1.0, 0.0])), 2)
        0.38
    """
    probs, labels = _classes(pred, y)
    return float((probs - one_hot(labels, probs.shape[1])).square().sum(1).mean())


def epistemic_share(pred: Predictive) -> float:
    """The share of the rows' total entropy that comes from disagreement between draws.

    Example:
        >>> import pbnn_core as pb
        >>> opposed = torch.tensor([-20.0, 20.0]).view(1, 2, 1)  # two members, each sure
        >>> round(epistemic_share(pb.Predictive(opposed, pb.BernoulliLikelihood())), 2)
        1.0
    """
    total = float(pred.entropy.sum())
    return float(pred.epistemic_entropy.sum()) / total if total else 0.0


def _cdf_around(likelihood: Likelihood, output: Tensor, y: Tensor) -> list[Tensor]:
    """The probabilities of less than ``y``, and of at most ``y``. They differ for counts."""
    components, y = with_targets(likelihood, output, y)
    up_to, is_count = _quantiles.cdf(components, y), support_of(components).is_discrete
    return [_quantiles.cdf(components, y - 1) if is_count else up_to, up_to]


def _share_inside(below: Tensor, up_to: Tensor, level: float) -> Tensor:
    """Of all targets, if each is spread evenly over its step of the cdf."""
    low, high = (1 - level) / 2, (1 + level) / 2
    part = (up_to.clamp(low, high) - below.clamp(low, high)) / (up_to - below)
    return torch.where(up_to > below, part, (2 * up_to - 1).abs() <= level).double().mean()


def _observed(is_ignored: Tensor) -> Tensor:
    if is_ignored.all():
        raise ValueError("every label of y equals the likelihood's ignore_index")
    return ~is_ignored


def _classes(pred: Predictive, y: Any) -> tuple[Tensor, Tensor]:
    """Probabilities ``[labels, classes]`` and the labels."""

    def block(output: Tensor, y: Tensor) -> list[Tensor]:
        components = of_classes(pred.likelihood, output)
        pred.likelihood.check_targets(y, output)
        return [components.probs.mean(DRAWS), align(y, components).long()]

    probs, labels = pred.map_blocks(block, y)
    is_observed = _observed(ignored(pred.likelihood, labels))
    return probs[is_observed], labels[is_observed]
