"""A Laplace posterior for a trained classifier, with one variance v(x) for all of a row's logits.

The logits f that are uncertain by v give, on average, about the probabilities

    softmax(f / sqrt(1 + pi v / 4)),    v(x) = psi(x)' (sum_n w_n psi_n psi_n' + tau I)^-1 psi(x)

This is the probit approximation. It needs no draws, and never changes the likeliest class. The
features psi are the gradient of the margin, by which that class leads the others. So a row takes
one backward pass for any number of classes, and w is the Fisher information in its margin.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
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
from pbnn_core.models.posteriors.prior_width import Judges, Rows, widest_harmless
from pbnn_core.models.predictive import DRAWS, Marginalised, Predictive, root

_PAIRS = 50  # of draws of a row's logits, for the entropy that comes from the weights


class Probit(Laplace):
    saved_as, has_shortcut = "probit_root", False
    #: It divides the logits of every draw. It is saved once for each weight, as all state is.
    temperature: Tensor

    def __init__(self, counts: Sequence[int], std: Tensor) -> None:
        super().__init__(counts, std)
        self.register_buffer("temperature", std.new_ones(1))

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"temperature": self.temperature.expand_as(self.member)}

    def restore(self, counts: Sequence[int], std: Tensor, state: Mapping[str, Tensor]) -> None:
        super().restore(counts, std, state)
        self.temperature = state["temperature"][:1].to(self.temperature, copy=True)

    def blocks(self, *arguments: Any, **options: Any) -> Iterator[Tensor]:
        return (block / self.temperature[0] for block in self.logits(*arguments, **options))

    def logits(
        self, jacobian: Jacobian, x: Inputs, deviations: Tensor, per_member: bool = False
    ) -> Iterator[Tensor]:
        return super().blocks(jacobian, x, deviations, per_member)

    def features(
        self, jacobian: Jacobian, x: Inputs, is_binary: bool
    ) -> Iterator[tuple[slice, Tensor, list[Tensor]]]:
        """Some rows, their outputs ``[1, members, rows, ...]``, and each member's psi."""

        def margin(output: Tensor) -> list[Tensor]:
            if is_binary:
                return [torch.full_like(output, 0.5**0.5)]
            slope = _margin(widened(output))[1]
            return [slope / slope.norm(dim=-1, keepdim=True)]

        for rows, output, gradients in jacobian(x, directions=margin):
            yield rows, output, list(gradients[:, 0].split(self.counts, 1))

    def scales(self) -> list[Tensor]:
        """Each member's prior stds for the features' weights, up to one factor."""
        return list(self.inclusion.rsqrt().split(self.counts))

    def keep(self, roots: list[Tensor]) -> None:
        columns = max(math.ceil(R.numel() / k) for R, k in zip(roots, self.counts, strict=True))
        self.deviations = self.inclusion.new_zeros(len(self.inclusion), columns)
        for rows, R in zip(self.roots(), roots, strict=True):
            rows.copy_(R)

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
        jacobian, scales = Jacobian(model.batched_network, model.weight_layout), self.scales()
        curvatures = [scale.new_zeros(len(scale), len(scale)).double() for scale in scales]
        judges = Judges()
        for member, rows in self._rows(model, jacobian, data, progress):
            top, slope = _margin(rows.f)
            w = (rows.counts * top * (1 - top) * slope.square().sum(2)).mean(1)
            curvatures[member] += (rows.psi * w[:, None]).T @ rows.psi
            if validation is None:
                judges.add(member, rows._replace(w=w))
        if validation is not None:
            for member, rows in self._rows(model, jacobian, validation, progress):
                judges.add(member, rows)
        if not all(curvature.isfinite().all() for curvature in curvatures):
            raise FloatingPointError("the network's outputs or gradients are not finite")
        spectra = [torch.linalg.eigh(curvature) for curvature in curvatures]
        tau, temperature = widest_harmless(judges, spectra, has_labels=validation is not None)
        roots = (vectors * (values.clamp_min(0) + tau).rsqrt() for values, vectors in spectra)
        self.keep([temperature * s[:, None] * R for s, R in zip(scales, roots, strict=True)])
        self.temperature, std = self.inclusion.new_full((1,), temperature), temperature / tau**0.5
        if "prior" in model.unsaid:
            model.inferred["prior_std"] = model.prior.std = std
        return {"prior_std": self.inclusion.new_full((model.members,), std)}

    def _rows(
        self, model: Ensemble, jacobian: Jacobian, data: Batches, progress: bool
    ) -> Iterator[tuple[int, Rows]]:
        """Some rows of one member at a time. Each token of a sequence counts as a row."""
        likelihood, scales = model.likelihood, self.scales()
        with _progress.bar(data.size, "condition", show=progress) as bar:
            for x, targets, weights in data.one_pass():
                inputs.check_finite(x)
                for some, output, features in self.features(jacobian, x, is_binary(likelihood)):
                    likelihood.check_targets(targets[some], output)
                    for member, psi in enumerate(features):
                        f = widened(output[0, member]).reshape(len(psi), -1)
                        f = torch.stack([0 * f, f], 2) if is_binary(likelihood) else f[:, None]
                        counts = (~ignored(likelihood, targets[some])).to(f)
                        counts = counts.reshape(output.shape[2], -1)
                        counts = counts if weights is None else counts * weights[member, some, None]
                        y, counts = (each.reshape(f.shape[:2]) for each in (targets[some], counts))
                        psi = psi * scales[member]
                        yield member, Rows(f, y.long() * (counts > 0), counts, psi, 0 * psi[:, 0])
                    bar.update(output.shape[2])

    def marginalised(
        self, draws: Blocks, likelihood: Likelihood, jacobian: Jacobian, parts: list[Inputs]
    ) -> Predictive:
        def logits_and_variances() -> Iterator[Tensor]:
            for x in parts:
                for _, output, features in self.features(jacobian, x, is_binary(likelihood)):
                    pairs = zip(features, self.roots(), strict=True)
                    v = torch.stack([(psi @ R).square().sum(1) for psi, R in pairs])
                    f = widened(output).reshape(*v.shape, -1) / self.temperature[0]
                    v = v / self.temperature[0] ** 2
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

    def describe(self) -> str:
        return self.likelihood.describe()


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
        return root(self.std.square() - self.epistemic_std.square())

    @property
    def std(self) -> Tensor:
        return self._moments[2]

    @property
    def epistemic_entropy(self) -> Tensor:
        return self._drawn.epistemic_entropy.minimum(self.entropy)
