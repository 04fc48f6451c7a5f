"""The ways in which a neural agent explores. Each says only how it differs from Greedy.

One object serves all the trials that are played side by side. Trial t's networks are the members
``t * members`` onwards of one model, and see only that trial's history.
"""

import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from pbnn_core import _checks
from pbnn_core.bandits import _gp, _snapshot
from pbnn_core.bandits._linear import LinearPosterior
from pbnn_core.models.likelihoods import GaussianLikelihood
from pbnn_core.models.networks import mlp
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.priors import GaussianPrior
from pbnn_core.models.training.fit import fit
from pbnn_core.scores import entropy_surrogate

if TYPE_CHECKING:
    from pbnn_core.bandits._neural import Neural

Terms = tuple[Tensor, dict[str, Tensor]]
Rng = np.random.Generator


class _PlayedArm(GaussianLikelihood):
    """A row of targets is an arm's number and its reward; the other outputs go unobserved."""

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return self.distribution(_played(output, y[..., 0])).log_prob(y[..., 1])

    def check_targets(self, y: Tensor, output: Tensor) -> None:
        _checks.finite("the rewards", y)


def _played(output: Tensor, arms: Tensor) -> Tensor:
    return output.gather(-1, arms.long()[..., None].expand(*output.shape[:-1], 1))[..., 0]


class Greedy:
    """A plain network, trained on the squared error, that plays the arm it expects most of."""

    #: Defaults, which the agent's arguments replace.
    fraction, members, samples = 0.0, 1, 1
    fewest_samples, needs_bayesian_weights = 1, False
    #: A limit on the Bayesian weights of a member, unless the agent is given a fraction.
    most_weights: int | None = None
    #: Of the likelihood; None to learn it.
    noise_std: float | None = 1.0

    def __init__(self, agent: "Neural", context_size: int, trials: int) -> None:
        self.agent, self.context_size, self.trials = agent, context_size, trials
        options: dict[str, Any] = {"inference": "mean_field"} | self.model_options()
        self.model = PartialBayes(
            self.network,
            members=trials * agent.members,
            likelihood=_PlayedArm(self.noise_std),
            **options,
        ).to(agent.device)
        self.state: dict[str, Any] | None = None
        self.histories: list[tuple[Tensor, Tensor]] = []

    def network(self) -> nn.Sequential:
        return mlp(self.context_size, *self.agent.hidden, self.agent.arms, activation="relu")

    def model_options(self) -> dict[str, Any]:
        return {"fraction": self.agent.fraction}

    def hand_in(self, pairs: Tensor, rewards: Tensor) -> None:
        """The trials hand in their histories in turn, and the last starts the training."""
        self.histories.append((pairs, rewards))
        if len(self.histories) == self.trials:
            self.refit(*(torch.stack(parts) for parts in zip(*self.histories, strict=True)))
            self.histories = []

    def refit(self, pairs: Tensor, rewards: Tensor) -> None:
        """``pairs`` is ``[trials, N, d + 1]``, and ``rewards`` is ``[trials, N]``."""
        agent, targets = self.agent, torch.stack([pairs[..., -1], rewards], 2)
        self.state = fit(
            self.model,
            pairs[..., :-1].repeat_interleave(agent.members, 0),
            targets.repeat_interleave(agent.members, 0),
            steps=agent.steps,
            lr=agent.lr,
            samples=agent.samples,
            batch_size=agent.batch_size,
            weights=self.row_weights(rewards),
            per_member=True,
            objective=self.objective,
            condition=False,
            state=self.state,
            progress=False,
        ).state
        means, stds = zip(*self.model.posterior().values(), strict=True)
        self.means, self.variances = _snapshot.joined(means), _snapshot.joined(s**2 for s in stds)

    def row_weights(self, rewards: Tensor) -> Tensor | None:
        return None

    def objective(
        self,
        model: PartialBayes,
        x: Tensor,
        y: Tensor,
        *,
        dataset_size: int,
        samples: int,
        weights: Tensor | None,
        generator: torch.Generator,
        per_member: bool,
    ) -> dict[str, Tensor]:
        draws = model.draw_weights(samples, generator=generator)
        terms = self.terms(x, y, draws, dataset_size, generator)
        return negative_elbo(*terms, dataset_size=dataset_size, weights=weights)

    def terms(self, x: Tensor, y: Tensor, draws: Tensor, size: int, generator: Any) -> Terms:
        """The log-likelihood of each row, and the penalties."""
        return self.log_likelihood(x, y, draws), self.model.penalties(draws)

    def log_likelihood(self, x: Tensor, y: Tensor, draws: Tensor) -> Tensor:
        return self.model.likelihood.log_prob(self.model.outputs(x, draws, per_member=True), y)

    def observe(self, trial: int, context: np.ndarray, arm: int, reward: float) -> None:
        """For what learns between refits. Here and below, ``context`` is ``[1, d]``."""

    def best_guess(self, trial: int, context: np.ndarray) -> int:
        own = slice(trial * self.agent.members, (trial + 1) * self.agent.members)
        return int(_snapshot.outputs(self.layers(own), context).sum(0).argmax())

    def choose(self, trial: int, context: np.ndarray, rounds: int, rng: Rng) -> int:
        return int(self.draw(self.any_member(trial, rng), context, rng).argmax())

    def draw(self, member: int, context: np.ndarray, rng: Rng) -> np.ndarray:
        """Each arm's value, under one draw from a member's posterior."""
        if not self.agent.fraction:
            return _snapshot.outputs(self.layers(member), context)
        variances = [layer[member] for layer in self.variances]
        return _snapshot.noisy_outputs(self.layers(member), variances, context, rng)

    def any_member(self, trial: int, rng: Rng) -> int:
        return trial * self.agent.members + int(self.agent.members * rng.random())

    def layers(self, members: int | slice) -> list[np.ndarray]:
        return [layer[members] for layer in self.means]


class Dropout(Greedy):
    """Dropout before the last layer stays on while it plays."""

    rate = 0.2

    def network(self) -> nn.Sequential:
        *layers, last = super().network()
        return nn.Sequential(*layers, nn.Dropout(self.rate), last)

    def draw(self, member: int, context: np.ndarray, rng: Rng) -> np.ndarray:
        layers = self.layers(member)
        kept = np.append((rng.random(self.agent.hidden[-1]) >= self.rate) / (1 - self.rate), 1)
        layers[-1], variances = layers[-1] * kept, [layer[member] for layer in self.variances]
        if not self.agent.fraction:
            return _snapshot.outputs(layers, context)
        variances[-1] = variances[-1] * kept**2
        return _snapshot.noisy_outputs(layers, variances, context, rng)


class Bootstrap(Greedy):
    """Each member sees a random 95% of the rounds."""

    members = 3

    def __init__(self, agent: "Neural", context_size: int, trials: int) -> None:
        super().__init__(agent, context_size, trials)
        self.seen = torch.empty(self.model.members, 0, device=agent.device)

    def row_weights(self, rewards: Tensor) -> Tensor:
        new = rewards.new_empty(len(self.seen), rewards.shape[1] - self.seen.shape[1])
        self.seen = torch.cat([self.seen, new.bernoulli_(0.95)], 1)
        return self.seen


class ParameterNoise(Greedy):
    """It trains as a plain network, and plays with noise on its weights. The noise adapts, so that
    it changes the choice in a share of the rounds that falls with time."""

    fraction, needs_bayesian_weights = 1.0, True

    def __init__(self, agent: "Neural", context_size: int, trials: int) -> None:
        super().__init__(agent, context_size, trials)
        self.log_stds = [math.log(0.05)] * trials

    def terms(self, x: Tensor, y: Tensor, draws: Tensor, size: int, generator: Any) -> Terms:
        return self.log_likelihood(x, y, self.model.draw_weights(use_means=True)), {}

    def choose(self, trial: int, context: np.ndarray, rounds: int, rng: Rng) -> int:
        member, variance = self.any_member(trial, rng), math.exp(2 * self.log_stds[trial])
        layers = self.layers(member)
        variances = [variance * (layer[member] > 0) for layer in self.variances]
        plain = _snapshot.outputs(layers, context).argmax()
        arm = _snapshot.noisy_outputs(layers, variances, context, rng).argmax()
        self.log_stds[trial] += 0.1 * (min(0.1, 10 / rounds) - float(arm != plain))
        return int(arm)


class _Head(LinearPosterior):
    def start_from(self, features: np.ndarray, arms: np.ndarray, rewards: np.ndarray) -> None:
        """After a reset: what an update with each row would give, by :eq:`linear-thompson`."""
        rows = np.column_stack([features, np.ones(len(features))])
        for arm in range(self.arms):
            X, y = rows[arms == arm], rewards[arms == arm]
            self._covariance[arm] = np.linalg.inv(X.T @ X + self.precision * np.eye(X.shape[1]))
            self._mean[arm] = self._covariance[arm] @ (X.T @ y)
            self._shape[arm] += len(y) / 2
            self._scale[arm] += y @ (y - X @ self._mean[arm]) / 2


class NeuralLinear(Greedy):
    """Bayesian linear regression on the last hidden layer, which learns in every round."""

    def refit(self, pairs: Tensor, rewards: Tensor) -> None:
        super().refit(pairs, rewards)
        self.heads = [_Head() for _ in pairs]
        for trial, (rows, y) in enumerate(zip(pairs.cpu(), rewards.cpu().double(), strict=True)):
            self.heads[trial].reset(self.agent.hidden[-1], self.agent.arms, self.agent.rng)
            features = self.features(trial, rows[:, :-1].numpy())
            self.heads[trial].start_from(features, rows[:, -1].numpy(), y.numpy())

    def observe(self, trial: int, context: np.ndarray, arm: int, reward: float) -> None:
        self.heads[trial].update(self.features(trial, context)[0], arm, reward)

    def best_guess(self, trial: int, context: np.ndarray) -> int:
        return self.heads[trial].best_guess(self.features(trial, context)[0])

    def choose(self, trial: int, context: np.ndarray, rounds: int, rng: Rng) -> int:
        return self.heads[trial].act(self.features(trial, context)[0])

    def features(self, trial: int, contexts: np.ndarray) -> np.ndarray:
        return _snapshot.activations(self.layers(trial * self.agent.members), contexts)[-1]


class BayesByBackprop(Greedy):
    """Every weight is Bayesian, with the benchmark's fixed noise."""

    fraction, noise_std = 1.0, 0.1


class AlphaDivergence(BayesByBackprop):
    """Black-box alpha: a power mean of the draws' likelihoods, in place of the geometric one."""

    samples, alpha = 20, 0.1

    def terms(self, x: Tensor, y: Tensor, draws: Tensor, size: int, generator: Any) -> Terms:
        log_likelihood, penalties = super().terms(x, y, draws, size, generator)
        total = (self.alpha * log_likelihood).logsumexp(0, keepdim=True)
        return (total - math.log(len(draws))) / self.alpha, penalties


class PartialEnsemble(Greedy):
    """Ten networks that are 10% Bayesian, and learn their noise."""

    fraction, members, noise_std = 0.1, 10, None


class LaplaceEnsemble(Greedy):
    """Networks at their mode, each with the linearised Laplace posterior on a random subset.

    The covariance is the one that ``PartialBayes.condition`` finds. That differentiates every arm
    of every row, and only the arm played carries information, so it is worked out here.

    It plays the average of a draw from each member. The members overfit noisy rewards in different
    ways, so one picked at random would add their errors to the posterior's doubt.
    """

    fraction, members, noise_std, needs_bayesian_weights = 0.1, 3, None, True
    prior_std, most_weights = 3.0, 40

    def model_options(self) -> dict[str, Any]:
        size = sum(parameter.numel() for parameter in self.network().parameters())
        count = min(math.ceil(self.agent.fraction * size), self.agent.most_weights or size)
        self.prior_variance = self.prior_std**2 * size / count
        return {"count": count, "inference": "laplace", "prior": GaussianPrior(self.prior_std)}

    def refit(self, pairs: Tensor, rewards: Tensor) -> None:
        super().refit(pairs, rewards)
        layout, table = self.model.weight_layout, pairs.cpu().numpy()
        masks = _snapshot.joined(layout.dense()["mask"].values())
        noise_stds = cast(Any, self.model.likelihood).std[:, 0].tolist()
        self.chosen = [[mask[m].nonzero() for mask in masks] for m in range(layout.members)]
        self.roots = []
        for member, chosen in enumerate(self.chosen):
            rows = table[member // self.agent.members]
            J = _snapshot.jacobian(
                self.layers(member), chosen, rows[:, :-1], rows[:, -1].astype(int)
            ).astype(float)
            precision = J.T @ J / noise_stds[member] ** 2 + np.eye(J.shape[1]) / self.prior_variance
            self.roots.append(np.linalg.inv(np.linalg.cholesky(precision)).T)

    def choose(self, trial: int, context: np.ndarray, rounds: int, rng: Rng) -> int:
        own = range(trial * self.agent.members, (trial + 1) * self.agent.members)
        return int(np.mean([self.draw(member, context, rng) for member in own], 0).argmax())

    def draw(self, member: int, context: np.ndarray, rng: Rng) -> np.ndarray:
        layers, arms, root = self.layers(member), self.agent.arms, self.roots[member]
        J = _snapshot.jacobian(
            layers, self.chosen[member], context.repeat(arms, 0), np.arange(arms)
        )
        return _snapshot.outputs(layers, context) + J @ (root @ rng.standard_normal(len(root)))


class Functional(Greedy):
    """A functional BNN, whose prior is a Gaussian process that is tuned before each refit."""

    fraction, samples, noise_std = 1.0, 100, None
    fewest_samples, needs_bayesian_weights = 10, True
    source_batch_size, points, kl_noise_std = 512, 10, 0.01

    def __init__(self, agent: "Neural", context_size: int, trials: int) -> None:
        super().__init__(agent, context_size, trials)
        self.priors = [
            _gp.multitask_prior(context_size, agent.arms, agent.device) for _ in range(trials)
        ]

    def around(self, pairs: Tensor, count: int) -> Tensor:
        """Random arms, at contexts in the batch's bounding box widened by half on each side."""
        low, high = pairs.aminmax(dim=-2, keepdim=True)
        shape = (*pairs.shape[:-2], count, pairs.shape[-1])
        extra = torch.lerp(low, high, pairs.new_empty(shape).uniform_(-0.5, 1.5))
        extra[..., -1] = torch.randint(self.agent.arms, shape[:-1], device=pairs.device)
        return extra

    def refit(self, pairs: Tensor, rewards: Tensor) -> None:
        for history in zip(self.priors, pairs, rewards, strict=True):
            _gp.tune(*history, max(self.agent.batch_size, 256), self.agent.prior_steps)
        super().refit(pairs, rewards)

    def terms(self, x: Tensor, y: Tensor, draws: Tensor, size: int, generator: Any) -> Terms:
        members = self.agent.members
        pairs = torch.cat([x, y[..., :1]], 2)[::members]
        pairs = torch.cat([pairs, self.around(pairs, self.points)], 1)
        inputs = pairs.repeat_interleave(members, 0)
        output = self.model.outputs(inputs[..., :-1], draws, per_member=True)
        kl = self.kl(_played(output, inputs[..., -1]).transpose(0, 1), pairs, generator)
        # Smaller batches than the source's must not lean more on the prior than its do.
        penalties = {"kl": kl * max(1, size / self.source_batch_size)}
        return self.model.likelihood.log_prob(output[:, :, : x.shape[1]], y), penalties

    def kl(self, values: Tensor, pairs: Tensor, generator: Any) -> Tensor:
        """``FunctionalELBO.kl`` of ``values``, ``[members, samples, N]``, with a prior a trial."""
        with torch.no_grad():
            trials = zip(self.priors, pairs.double(), strict=True)
            covariance = torch.stack([gp.kernel(at, at) for gp, at in trials])
            covariance.diagonal(0, 1, 2).add_(self.kl_noise_std**2)
            root = torch.linalg.cholesky(covariance).repeat_interleave(self.agent.members, 0)
        whitened = torch.linalg.solve_triangular(root, values.double().mT, upper=False)
        noise = self.kl_noise_std * values.new_empty(values.shape).normal_(generator=generator)
        total = whitened.square().sum(1).mean(1).to(values) / 2 - entropy_surrogate(values + noise)
        return total - total.detach()


METHODS: dict[str, type[Greedy]] = {
    "greedy": Greedy,
    "dropout": Dropout,
    "bootstrap": Bootstrap,
    "parameter noise": ParameterNoise,
    "neural linear": NeuralLinear,
    "bbb": BayesByBackprop,
    "alpha": AlphaDivergence,
    "fbnn": Functional,
    "pbnn": PartialEnsemble,
    "laplace": LaplaceEnsemble,
}
