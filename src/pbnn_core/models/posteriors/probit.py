"""A Laplace posterior for a trained classifier, with one variance v(x) for all of a row's logits.

The logits f that are uncertain by v give, on average, about the probabilities

    softmax(f / sqrt(1 + pi v / 4)),    v(x) = psi(x)' (sum_n w_n psi_n psi_n' + tau I)^-1 psi(x)

This is the probit approximation. It needs no draws, and never changes the likeliest class. The
features psi are the gradient of the margin, by which that class leads the others. So a row takes
one backward pass for any number of classes, and w is the Fisher information in its margin.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from pbnn_core import _progress, _random
from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.jacobian import Jacobian
from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.likelihoods import Likelihood, widened
from pbnn_core.models.likelihoods.base import ignored
from pbnn_core.models.posteriors.laplace import Blocks, Laplace
from pbnn_core.models.posteriors.prior_width import Judges, widest_harmless
from pbnn_core.models.predictive import DRAWS, Marginalised, Predictive

_PAIRS = (
    50  # pairs of draws of a row's logits, for the part of its entropy that comes from the weights
)


class Probit(Laplace):
    saved_as, has_shortcut = "probit_root", False

    def features(
        self, jacobian: Jacobian, x: Inputs, is_binary: bool
    ) -> Iterator[tuple[slice, Tensor, list[Tensor]]]:
        """Some rows, their outputs ``[1, members, rows, ...]``, and each member's psi."""

        def margin(output: Tensor) -> list[Tensor]:
            if is_binary:
                return [torch.full_like(output, 0.5**0.5)]
            unit = jacobian.layout.units.get("unit", torch.ones(1, 1)).to(output.device)
            slope = _margin(widened(output) / unit[:, None])[1]  # the same at any temperature
            return [slope / slope.norm(dim=-1, keepdim=True)]

        for rows, output, gradients in jacobian(x, directions=margin):
            yield rows, output, list(gradients[:, 0].split(self.counts, 1))

    def scales(self) -> list[Tensor]:
        """Each member's prior stds for the features' weights, up to one factor."""
        return list(self.inclusion.rsqrt().split(self.counts))

    def keep(self, roots: list[Tensor]) -> None:
        self.deviations = self.inclusion.new_zeros(len(self.inclusion), max(self.counts))
        for rows, root in zip(self.roots(), roots, strict=True):
            rows.copy_(root)

    def condition(
        self,
        model: Ensemble,
        data: Batches,
        seed: int,
        progress: bool,
        *,
        validation: Batches | None = None,
        **options: Any,
    ) -> dict[str, Tensor]:
        """It also sets tau and a temperature: see ``prior_width.py``."""
        self.check_options(options.keys() - {"tune_prior"})
        layout, scales = model.weight_layout, self.scales()
        unit = layout.units.get("unit", torch.ones(1, 1)) * model.inferred.get(
            "laplace_temperature", 1
        )
        layout.set_units(layout.units | {"unit": unit})  # as it was without any earlier posterior
        jacobian, judges = (
            Jacobian(model.batched_network, layout),
            Judges(data.first_output, (validation or data).size),
        )
        curvatures = [scale.new_zeros(len(scale), len(scale)).double() for scale in scales]
        for member, f, _, counts, psi in self._rows(model, jacobian, data, progress):
            top, slope = _margin(f)
            w = (counts * top * (1 - top) * slope.square().sum(2)).mean(1)
            curvatures[member] += (psi * w[:, None]).T @ psi
            if validation is None:
                judges.add(member, f, None, counts, psi, w)
        for member, f, y, counts, psi in (
            self._rows(model, jacobian, validation, progress) if validation else ()
        ):
            judges.add(member, f, y, counts, psi, 0 * psi[:, 0])
        if not all(curvature.isfinite().all() for curvature in curvatures):
            raise FloatingPointError("the network's outputs or gradients are not finite")
        spectra = [torch.linalg.eigh(curvature) for curvature in curvatures]
        tau, temperature = widest_harmless(judges, spectra)
        self.keep(
            [
                temperature * scale[:, None] * vectors * (values.clamp_min(0) + tau).rsqrt()
                for scale, (values, vectors) in zip(scales, spectra, strict=True)
            ]
        )
        layout.set_units(layout.units | {"unit": unit / temperature})
        model.inferred["laplace_temperature"], std = temperature, temperature / math.sqrt(tau)
        if "prior" in model.unsaid:
            model.inferred["prior_std"] = model.prior.std = std  # type: ignore[assignment]
        return {"prior_std": self.inclusion.new_full((model.members,), std)}

    def _rows(
        self, model: Ensemble, jacobian: Jacobian, data: Batches, progress: bool
    ) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
        """A member; logits ``[n, labels, classes]``; the labels and how much they count, each
        ``[n, labels]``; and the features in units of the prior, ``[n, k]``."""
        likelihood, scales = model.likelihood, self.scales()
        with _progress.bar(data.size, "condition", show=progress) as bar:
            for x, targets, weights in data.one_pass():
                inputs.check_finite(x)
                for rows, output, features in self.features(jacobian, x, is_binary(likelihood)):
                    likelihood.check_targets(targets[rows], output)
                    for member, psi in enumerate(features):
                        f = widened(output[0, member]).reshape(len(psi), -1)
                        f = torch.stack([0 * f, f], 2) if is_binary(likelihood) else f[:, None]
                        y = targets[rows].reshape(f.shape[:2])
                        counts = (~ignored(likelihood, y)).to(f)
                        if weights is not None:
                            counts *= weights[member, rows].repeat_interleave(
                                len(y) // output.shape[2]
                            )[:, None]
                        yield (
                            member,
                            f,
                            y.where(counts > 0, torch.zeros_like(y)),
                            counts,
                            psi * scales[member],
                        )
                    bar.update(output.shape[2])

    def marginalised(
        self, draws: Blocks, likelihood: Likelihood, jacobian: Jacobian, parts: list[Inputs]
    ) -> Predictive:
        def logits_and_variances() -> Iterator[Tensor]:
            for x in parts:
                for _, output, features in self.features(jacobian, x, is_binary(likelihood)):
                    pairs = zip(features, self.roots(), strict=True)
                    v = torch.stack([(psi @ R).square().sum(1) for psi, R in pairs])
                    f = widened(output).reshape(*v.shape, -1)
                    yield torch.stack([f, v[..., None].expand_as(f)], -1).view(*output.shape, 2)

        marginal = Predictive(logits_and_variances, _Averaged(likelihood))
        return _ProbitPredictive(draws, likelihood, marginal, self.inclusion.dtype)


def is_binary(likelihood: Likelihood) -> bool:
    """A single logit is the difference of two, and so has the variance 2 v."""
    return likelihood.class_axis is None


def _margin(f: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest class's probability p, and the gradient of log(p / (1 - p)) in the logits."""
    top, which = f.softmax(-1).max(-1, keepdim=True)
    others = f.scatter(-1, which, -math.inf).softmax(-1)
    return top[..., 0], (-others).scatter(-1, which, 1.0)


class _Averaged(Likelihood):
    """The likelihood of classes, for logits that each come with their v."""

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__()
        self.likelihood, self.ignore_index = likelihood, likelihood.ignore_index

    def distribution(self, output: Tensor) -> Distribution:
        f, v = output.unbind(-1)
        return self.likelihood.distribution(f * (1 + math.pi / 4 * v).rsqrt())


class _ProbitPredictive(Marginalised):
    """The formula gives the mean alone. How far draws disagree needs some, of one row at a time."""

    @functools.cached_property
    def mean(self) -> Tensor:  # alone, since the stds cost several times as much
        return self.by_row(lambda likelihood, f: [likelihood.target_mean(f).mean(DRAWS)])[0]

    @functools.cached_property
    def _drawn(self) -> Predictive:
        def blocks() -> Iterator[Tensor]:
            for block in self.marginal.blocks():
                noise = torch.randn(
                    _PAIRS, 1, 1, *block.shape[3:-1], generator=_random.generator(0)
                )
                noise = (
                    torch.cat([noise, -noise]).to(block) * (1 + is_binary(self.likelihood)) ** 0.5
                )
                for part in block.split(max(2**22 // (noise.numel() * block.shape[1]), 1), 2):
                    yield part[..., 0] + (part[..., 1] + 1e-30).sqrt() * noise

        drawn = Predictive(blocks, self.likelihood)
        drawn.has_gradient = self.marginal.has_gradient = self.has_gradient
        return drawn

    @property
    def epistemic_std(self) -> Tensor:
        return self._drawn.epistemic_std.minimum(self.std)

    @property
    def aleatoric_std(self) -> Tensor:
        return (self.std.square() - self.epistemic_std.square()).sqrt()

    @property
    def std(self) -> Tensor:
        return self._moments[2]

    @property
    def epistemic_entropy(self) -> Tensor:
        return self._drawn.epistemic_entropy.minimum(self.entropy)
