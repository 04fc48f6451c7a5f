"""Networks trained to be the score. Their cost does not grow with the number of samples."""

import copy
import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pbnn_core import _checks, _cuda_graph, _progress, _random
from pbnn_core.scores._base import ScoreEstimator, checked_samples
from pbnn_core.scores._degenerate import Span, groups, shuffled


class _Neural(ScoreEstimator):
    """One network and one training, on standardised samples. A subclass gives the loss."""

    _default_noise = 0.0  # of a call, as a multiple of the data's std
    _least_precision = torch.float32
    _divides_by_noise = False

    def __init__(
        self,
        *,
        hidden: Sequence[int] = (64, 64),
        steps: int = 1000,
        batch_size: int = 128,
        lr: float = 0.005,
        seed: int | None = None,
        progress: bool = True,
    ) -> None:
        self.hidden = tuple(_checks.count("each hidden width", width) for width in hidden)
        self.steps, self.lr = _checks.count("steps", steps), _checks.positive("lr", lr)
        self.batch_size = _checks.count("batch_size", batch_size)
        self.seed, self.progress = seed, progress

    def _fit(self, samples: Tensor) -> None:
        if checked_samples("samples", samples, minimum=10).ndim != 2:
            name = type(self).__name__
            raise ValueError(f"{name} fits one sample [M, d] at a time, got {tuple(samples.shape)}")
        self._centre = samples.double().mean(0)
        self._scale = samples.double().var(0).mean().sqrt().item()
        self._dtype = torch.promote_types(samples.dtype, self._least_precision)
        seed = _random.derive(_random.resolve(self.seed), "score network")
        with _random.seeded(seed, samples.device):
            places, rows = shuffled(groups(samples))
            fifth = max(len(places.unique()) // 5, 1)
            held_out = min(int((places < fifth).sum()), 2000)
            validation, x = rows[:held_out], rows[places > places[held_out - 1]]
            self._train(self._standardise(samples[x]), self._standardise(samples[validation]), seed)

    def _train(self, x: Tensor, validation: Tensor, seed: int) -> None:
        layers = []
        for inputs, outputs in itertools.pairwise([x.shape[1] + 1, *self.hidden, x.shape[1]]):
            layers += [nn.Linear(inputs, outputs), nn.SiLU()]
        self._network = network = nn.Sequential(*layers[:-1]).to(x)
        for parameter in network[-1].parameters():
            parameter.zero_()
        optimizer = torch.optim.Adam(network.parameters(), self.lr, fused=True)
        # On a finite sample these losses reward spikes at the samples, so validation rows decide
        # when to stop. They are repeated, to average over the loss's own noise.
        validation = validation.repeat(math.ceil(2000 / len(validation)), 1)
        best_loss, best_state = math.inf, network.state_dict()

        def update() -> None:
            optimizer.zero_grad()
            with torch.enable_grad():
                rows = torch.randint(len(x), (self.batch_size,), device=x.device)
                self._loss(x[rows]).backward()
            optimizer.step()

        graphed_update = _cuda_graph.graphed(update, x.device, self.steps)
        with _progress.bar(self.steps, type(self).__name__, show=self.progress) as bar:
            for step in range(self.steps + 1):
                if step % math.ceil(self.steps / 40) == 0 or step == self.steps:
                    with _random.seeded(seed, x.device):
                        loss = self._loss(validation).item()
                    if not math.isfinite(loss):
                        raise FloatingPointError(f"the loss is {loss} at step {step}; lower lr")
                    if loss < best_loss:
                        best_loss, best_state = loss, copy.deepcopy(network.state_dict())
                optimizer.param_groups[0]["lr"] = self.lr * (1 - step / self.steps)
                graphed_update()
                bar.update(step > 0)
        network.load_state_dict(best_state)
        network.requires_grad_(False)

    def _standardise(self, z: Tensor) -> Tensor:
        return ((z - self._centre) / self._scale).to(self._dtype)

    def _standardised_score(self, x: Tensor, noise: Tensor) -> Tensor:
        """A standard Gaussian's score at this noise, plus the network's correction."""
        per_std = (1 + noise.square()).rsqrt()
        level = (noise + 1e-3).log().expand(*x.shape[:-1], 1) / 2
        correction = self._network(torch.cat([x * per_std, level], -1))
        correction = correction / noise if self._divides_by_noise else correction
        return (correction - x * per_std) * per_std

    def _score(self, z: Tensor, noise: float | None = None) -> Tensor:
        x, tau = self._standardise(z), self._default_noise if noise is None else noise / self._scale
        return self._standardised_score(x, x.new_full((1,), tau)) / self._scale

    def _denoising_loss(self, x: Tensor, noise: Tensor) -> Tensor:
        # Opposite draws cancel the part of the gradient that grows as the noise shrinks.
        e = torch.randn_like(x)
        e = torch.stack([e, -e])
        s = self._standardised_score(x + noise * e, noise)
        return (noise * s + e).square().sum(-1).mean() / 2

    @abstractmethod
    def _loss(self, x: Tensor) -> Tensor: ...


class Sliced(_Neural):
    """Sliced score matching, :eq:`sliced`.

    It takes ``[M, d]`` with no batch dimensions, as do :class:`Denoising` and
    :class:`NoiseConditional`. A fifth of the rows (2,000 at most) is held out, with their
    repeats, to choose when to stop. These three share the options from ``hidden`` on.

    Args:
        reduce_variance: Use the exact squared norm of the score, not that of its projection.
        hidden: The widths of the network's layers.
        steps: Of Adam.
        batch_size: Rows a step.
        lr: The first learning rate, which falls linearly to 0.
        seed: Fixes the start, the batches and the noise.
        progress: Show a bar on stderr if fitting takes more than two seconds.

    Example:
        >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
        >>> Sliced(steps=20, seed=0).fit(x)(torch.ones(1, 2)).round()
        tensor([[-1., -1.]])
    """

    def __init__(self, *, reduce_variance: bool = True, **options: Any) -> None:
        self.reduce_variance = reduce_variance
        super().__init__(**options)

    def _fit(self, samples: Tensor) -> None:
        self._span = Span(samples, len(samples.unique(dim=0)))
        super()._fit(samples)

    def _standardised_score(self, x: Tensor, noise: Tensor) -> Tensor:
        return self._span.project(super()._standardised_score(self._span.project(x), noise))

    @torch.enable_grad()
    def _loss(self, x: Tensor) -> Tensor:
        x, v = x.detach().requires_grad_(), torch.randn_like(x).sign()
        s = self._standardised_score(x, x.new_zeros(1))
        along = (s * v).sum(-1)
        (slope,) = torch.autograd.grad(along.sum(), x, create_graph=True)
        square = s.square().sum(-1) if self.reduce_variance else along.square()
        return ((slope * v).sum(-1) + square / 2).mean()


class Denoising(_Neural):
    """A denoising autoencoder, :eq:`denoising`. It estimates the score of the *noisy* data.

    Args:
        noise: The noise's std, as a multiple of the data's (the root mean over coordinates).
            Below 0.01 the network works in float64, and anything below 1e-5 counts as 1e-5.
        options: As for :class:`Sliced`.

    Example:
        >>> x = torch.randn(2000, 1, generator=torch.Generator().manual_seed(0))
        >>> Denoising(noise=1, steps=20, seed=0).fit(x)([[2.0]]).round()  # -x / (1 + 1)
        tensor([[-1.]])
    """

    def __init__(self, *, noise: float = 0.1, **options: Any) -> None:
        self.noise = _checks.positive("noise", noise)
        # The part of the loss that depends on the score is of size noise^2, beside a constant near
        # 1. Float32 would round it away, and unscaled its gradient would sink below Adam's eps.
        self._default_noise = max(self.noise, 1e-5)
        self._least_precision = torch.float64 if self.noise < 0.01 else torch.float32
        super().__init__(**options)

    def _loss(self, x: Tensor) -> Tensor:
        tau = self._default_noise
        return self._denoising_loss(x, x.new_full((1,), tau)) * max(0.01 / tau, 1) ** 2


class NoiseConditional(_Neural):
    """One network for the score at many levels of noise, :eq:`noise-conditional`.

    Pass it and its :attr:`noise_levels` to :func:`~pbnn_core.samplers.annealed_langevin`.

    Args:
        largest, smallest: The ends of a geometric sequence of stds, as multiples of the data's.
        levels: Its length.
        options: As for :class:`Sliced`.

    Example:
        >>> x = torch.randn(500, 1, generator=torch.Generator().manual_seed(0))
        >>> score = NoiseConditional(steps=20, seed=0).fit(x)
        >>> score([[10.0]], noise=3.0).round()  # -x / (1 + 9)
        tensor([[-1.]])
    """

    _divides_by_noise = True  # near a thin ridge of the data, the score grows as 1 / noise

    def __init__(
        self, *, largest: float = 4.0, smallest: float = 0.03, levels: int = 10, **options: Any
    ) -> None:
        self.largest = _checks.positive("largest", largest)
        self.smallest = self._default_noise = _checks.positive("smallest", smallest)
        if largest <= smallest:
            raise ValueError(f"largest must exceed smallest, got {largest} and {smallest}")
        self.levels = _checks.count("levels", levels, minimum=2)
        super().__init__(**options)

    @property
    def noise_levels(self) -> list[float]:
        """The stds in the data's own units, from the largest down."""
        self._fitted()
        return [self._scale * self._noise_std(i) for i in range(self.levels)]

    def __call__(self, z: Any, noise: float | None = None) -> Tensor:
        """The score of the data plus noise of this std, in their units; by default the smallest."""
        z, noise = self._points(z), None if noise is None else _checks.positive("noise", noise)
        return self._score(z, noise).to(z.dtype)

    def _noise_std(self, index: Any) -> Any:
        return self.largest * (self.smallest / self.largest) ** (index / (self.levels - 1))

    def _loss(self, x: Tensor) -> Tensor:
        index = torch.randint(self.levels, (len(x), 1), device=x.device)
        return self._denoising_loss(x, self._noise_std(index.to(x.dtype)))
