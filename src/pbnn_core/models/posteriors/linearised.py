"""Predicting with the linearised network, as the Laplace posterior requires."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, Normal

from pbnn_core import _random
from pbnn_core.models._batched import chunks, jacobian, precision, units
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models._batched.rows import Probe
from pbnn_core.models.likelihoods import GaussianLikelihood, Likelihood, align
from pbnn_core.models.posteriors.laplace import Laplace
from pbnn_core.models.predictive import DRAWS, Predictive

_KEPT = 2**24  # numbers of a result that are kept, and so not computed again
_OUTPUTS = 2**20  # numbers in one block of draws


def outputs(
    network: BatchedNetwork, layout: Layout, x: Inputs, deviations: Tensor, per_member: bool = False
) -> Iterator[Tensor]:
    """Blocks of f(x; mode) + J(x) (w - mode), for ``deviations`` w - mode, ``[samples, K]``."""
    for _, output, gradients in jacobian.by_chunk(network, layout, x, per_member=per_member):
        rows = max(_OUTPUTS // (len(deviations) * output[:, :, 0].numel()), 1)
        for mode, part in zip(output.split(rows, 2), gradients.split(rows), strict=True):
            by = change(layout, part, deviations).view(len(deviations), *mode.shape[1:])
            yield units.moved(layout.units, mode, by)


def change(layout: Layout, gradients: Tensor, deviations: Tensor) -> Tensor:
    """J (w - mode), ``[samples, members, rows, D]``, from ``gradients`` ``[rows, D, K]``."""
    jacobians = gradients.permute(1, 2, 0).split(layout.counts, 1)
    pairs = zip(deviations.split(layout.counts, 1), jacobians, strict=True)
    return torch.stack([(deviation @ J).permute(1, 2, 0) for deviation, J in pairs], 1)


@torch.no_grad()
def variances(
    network: BatchedNetwork,
    layout: Layout,
    x: Inputs,
    roots: list[Tensor],
    directions: jacobian.Directions,
) -> Tensor:
    """The posterior variance of the outputs along D directions, ``[1, members, N, D]``."""
    blocks = []
    for _, _, gradients in jacobian.by_chunk(network, layout, x, directions=directions):
        pairs = zip(gradients.permute(1, 2, 0).split(layout.counts, 1), roots, strict=True)
        blocks.append(torch.stack([(R.T @ J).square_().sum(1).T for J, R in pairs]))
    return torch.cat(blocks, 1)[None]


def _moments(
    network: BatchedNetwork, layout: Layout, x: Inputs, roots: list[Tensor]
) -> Iterator[Tensor]:
    """Blocks ``[1, members, rows, ..., 1 + C]``: each output's mean, and its row of J R R' J'."""
    for _, output, gradients in jacobian.by_chunk(network, layout, x):
        scaled = [
            (J @ R).double() for J, R in zip(gradients.split(layout.counts, 2), roots, strict=True)
        ]
        covariance = torch.stack([each @ each.mT for each in scaled]).view(*output.shape, -1)
        yield torch.cat([output[..., None].double(), covariance], -1)


@torch.inference_mode(False)
@torch.no_grad()
def predict(
    network: BatchedNetwork,
    layout: Layout,
    posterior: Laplace,
    likelihood: Likelihood,
    x: Inputs,
    *,
    samples: int,
    seed: int,
    chunk_size: int | None,
) -> Predictive:
    """Like any prediction it works on copies, and ``chunk_size`` can only lower its memory."""
    parts, layout = chunks.parts(network, layout, x, chunk_size), layout.snapshot()
    Probe(network, layout, parts[0])  # a wrong x fails here
    zero = layout.loc.new_zeros(len(layout.index))
    deviations = posterior.draw(zero, samples, _random.generator(seed, zero.device))
    blocks = functools.partial(
        _Blocks, parts=parts, autocast=precision.autocast_as_now(zero.device)
    )
    draws = blocks(functools.partial(outputs, network, layout, deviations=deviations))
    if type(likelihood) is not GaussianLikelihood:
        return Predictive(draws, likelihood)
    moments = blocks(functools.partial(_moments, network, layout, roots=posterior.roots()))
    return _GaussianPredictive(draws, moments, likelihood, layout.loc.dtype)


class _Blocks:
    """Calling it yields the blocks of all chunks. They are computed when they are first needed,
    and kept if they are small."""

    def __init__(
        self,
        compute: Callable[[Inputs], Iterator[Tensor]],
        parts: list[Inputs],
        autocast: dict[str, Any],
    ) -> None:
        self._compute, self._parts, self._autocast = compute, parts, autocast
        self._kept: list[Tensor] = []

    def __call__(self) -> Iterator[Tensor]:
        if self._kept:
            yield from self._kept
            return
        kept: list[Tensor] = []
        numbers = 0
        for block in self._computed():
            numbers += block.numel()
            kept = [*kept, block] if numbers <= _KEPT else []
            yield block
        self._kept = kept

    def _computed(self) -> Iterator[Tensor]:
        """Under the autocast of the call of predict, which must not reach the blocks' reader."""
        for blocks in map(self._compute, self._parts):
            step = torch.autocast(**self._autocast)(functools.partial(next, blocks, None))
            while (block := step()) is not None:
                yield block


class _WithWeightUncertainty(Likelihood):
    """Gaussian noise, around outputs that are Gaussian themselves and are given by ``_moments``."""

    def __init__(self, noise: Likelihood) -> None:
        super().__init__()
        self.noise = noise

    def variances(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        """From the weights, and from the noise."""
        mean = moments[..., 0]
        return _covariance(moments).diagonal(0, -2, -1).view_as(mean), self.noise.distribution(
            mean
        ).variance

    def distribution(self, output: Tensor) -> Distribution:
        return Normal(
            output[..., 0], torch.add(*self.variances(output)).sqrt(), validate_args=False
        )

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """A row's outputs are correlated, since they share the weights."""
        shape = (*output.shape[:3], -1)
        covariance = _covariance(output) + self.variances(output)[1].reshape(shape).diag_embed()
        normal = MultivariateNormal(output[..., 0].reshape(shape), covariance, validate_args=False)
        return normal.log_prob(align(y, self.distribution(output)).reshape(len(y), -1))


def _covariance(moments: Tensor) -> Tensor:
    return moments[..., 1:].reshape(*moments.shape[:3], -1, moments.shape[-1] - 1)


class _GaussianPredictive(Predictive):
    """With Gaussian noise each member predicts a Gaussian. So all that concerns one row at a time
    is exact, where a mixture of draws with little noise would be a row of spikes."""

    def __init__(
        self, draws: _Blocks, moments: _Blocks, noise: Likelihood, dtype: torch.dtype
    ) -> None:
        super().__init__(draws, noise)
        self._widened, self._dtype = _WithWeightUncertainty(noise), dtype
        self._exact = Predictive(moments, self._widened)

    def log_prob(self, y: Any) -> Tensor:
        return self._exact.log_prob(y).to(self._dtype)

    def cdf(self, y: Any) -> Tensor:
        return self._exact.cdf(y).to(self._dtype)

    def quantile(self, levels: float | Iterable[float]) -> Tensor:
        return self._exact.quantile(levels).to(self._dtype)

    @functools.cached_property
    def _moments(self) -> list[Tensor]:
        def block(moments: Tensor) -> list[Tensor]:
            mean, (weights, noise) = moments[..., 0], self._widened.variances(moments)
            epistemic = mean.var(DRAWS, correction=0) + weights.mean(DRAWS)
            return [mean.mean(DRAWS), epistemic.sqrt(), noise.mean(DRAWS).sqrt()]

        return [moment.to(self._dtype) for moment in self._exact.map_blocks(block)]
