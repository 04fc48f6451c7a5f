"""Predicting with the linearised network, f(x; mode) + J(x) (w - mode), as Laplace requires."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, Normal

from pbnn_core.models._batched import units
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.jacobian import Jacobian
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.likelihoods import Likelihood, align

_OUTPUTS = 2**20  # numbers in one block of draws


def outputs(
    jacobian: Jacobian, x: Inputs, deviations: Tensor, per_member: bool = False
) -> Iterator[Tensor]:
    """Blocks of f(x; mode) + J(x) (w - mode), for ``deviations`` w - mode, ``[samples, K]``."""
    layout = jacobian.layout
    for _, output, gradients in jacobian(x, per_member=per_member):
        rows = max(_OUTPUTS // (len(deviations) * output[:, :, 0].numel()), 1)
        for mode, part in zip(output.split(rows, 2), gradients.split(rows), strict=True):
            by = change(layout, part, deviations).view(len(deviations), *mode.shape[1:])
            yield units.moved(layout.units, mode, by)


def change(layout: Layout, gradients: Tensor, deviations: Tensor) -> Tensor:
    """J (w - mode), ``[samples, members, rows, D]``, from ``gradients`` ``[rows, D, K]``."""
    jacobians = gradients.permute(1, 2, 0).split(layout.counts, 1)
    pairs = zip(deviations.split(layout.counts, 1), jacobians, strict=True)
    return torch.stack([(deviation @ J).permute(1, 2, 0) for deviation, J in pairs], 1)


def moments(jacobian: Jacobian, x: Inputs, roots: list[Tensor]) -> Iterator[Tensor]:
    """Blocks ``[1, members, rows, ..., 1 + C]``: each output's mean, and its row of J R R' J'."""
    layout = jacobian.layout
    for _, output, gradients in jacobian(x):
        scaled = [
            (J @ R).double() for J, R in zip(gradients.split(layout.counts, 2), roots, strict=True)
        ]
        covariance = torch.stack([each @ each.mT for each in scaled]).view(*output.shape, -1)
        yield torch.cat([output[..., None].double(), covariance], -1)


class WithWeightUncertainty(Likelihood):
    """Gaussian noise, around outputs that are Gaussian themselves and are given by ``moments``.

    Each member then predicts a Gaussian. So all that concerns one row at a time is exact, where a
    mixture of draws with little noise would be a row of spikes.
    """

    def __init__(self, noise: Likelihood) -> None:
        super().__init__()
        self.noise = noise

    def moments(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = output[..., 0]
        from_weights = _covariance(output).diagonal(0, -2, -1).view_as(mean)
        return mean, from_weights, self.noise.distribution(mean).variance

    def distribution(self, output: Tensor) -> Distribution:
        mean, from_weights, from_noise = self.moments(output)
        return Normal(mean, (from_weights + from_noise).sqrt(), validate_args=False)

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """A row's outputs are correlated, since they share the weights."""
        mean, _, noise = (each.reshape(*output.shape[:3], -1) for each in self.moments(output))
        covariance = _covariance(output) + noise.diag_embed()
        normal = MultivariateNormal(mean, covariance, validate_args=False)
        return normal.log_prob(align(y, self.distribution(output)).reshape(len(y), -1))


def _covariance(moments: Tensor) -> Tensor:
    return moments[..., 1:].reshape(*moments.shape[:3], -1, moments.shape[-1] - 1)
