"""The neural agent, and the methods by which it explores, :ref:`bandit-agents`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from pbnn_core import _checks, scores
from pbnn_core.bandits._agent import Refitting
from pbnn_core.bandits._gp import MultitaskPrior
from pbnn_core.bandits._linear import LinearPosterior
from pbnn_core.bandits._snapshot import Snapshot
from pbnn_core.models.functional_elbo import gaussian_prior_kl
from pbnn_core.models.likelihoods import GaussianLikelihood
from pbnn_core.models.networks import mlp
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.priors import GaussianPrior
from pbnn_core.models.training.fit import fit
from pbnn_core.models.training.step import Objective

Rng = np.random.Generator
Terms = dict[str, Tensor]
_UNPLAYED = -(2**20)  # the target of the arms that a round did not play
_CACHED = 2**19  # hidden activations


class Neural(Refitting):
    """A ReLU network with an output for each arm, trained by :func:`~pbnn_core.fit`.

    Each round it draws a member and its weights, and plays the best arm. ``"laplace"`` averages
    a draw from every member instead, so it explores less if it has more of them.
    :ref:`bandit-agents` describes the methods.

    Args:
        method: ``"pbnn"``, ``"laplace"``, ``"fbnn"``, ``"bbb"``, ``"alpha"``, ``"greedy"``,
            ``"dropout"``, ``"bootstrap"``, ``"parameter noise"`` or ``"neural linear"``.
        hidden: The widths of the hidden layers.
        fraction, members, samples: The Bayesian fraction, the size of the ensemble, and the weight
            draws in a step. Each method has its own defaults; those of ``"laplace"`` are three
            members, each with a tenth of its weights Bayesian but at most 40.
        every: Rounds between trainings.
        steps: In each training, which goes on from the last.
        batch_size: Rows in a step.
        lr: Adam's rate.
        prior_steps: For ``"fbnn"``, the steps of its GP prior before each training.
        device: Where it computes.

    Example:
        >>> from pbnn_core.bandits import play, problem
        >>> agent = Neural("pbnn", steps=20, lr=0.01)
        >>> play(problem("statlog", 200, seed=0), agent, seed=0).relative_regret < 70
        True
    """

    def __init__(
        self,
        method: str = "pbnn",
        *,
        hidden: Sequence[int] = (50,),
        fraction: float | None = None,
        members: int | None = None,
        samples: int | None = None,
        every: int = 50,
        steps: int = 100,
        batch_size: int = 512,
        lr: float = 1e-3,
        prior_steps: int = 100,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(every, device)
        _checks.one_of("method", method, METHODS)
        self.method, self.hidden = method, [_checks.count("each hidden width", w) for w in hidden]
        self.steps, self.lr = _checks.count("steps", steps), _checks.positive("lr", lr)
        self.batch_size = _checks.count("batch_size", batch_size)
        self.prior_steps = _checks.count("prior_steps", prior_steps)
        if not self.hidden or (fraction == 0 and method in ("parameter noise", "laplace", "fbnn")):
            raise ValueError(f"{method} needs a hidden layer, and Bayesian weights if it draws any")
        given: dict[str, Any] = {}
        if fraction is not None:
            given |= {"fraction": _checks.share("fraction", fraction), "most_weights": None}
        if members is not None:
            given["members"] = _checks.count("members", members)
        if samples is not None:
            given["samples"] = _checks.count("samples", samples, 10 if method == "fbnn" else 1)
        self._explorer, self._trial, self._trials = replace(METHODS[method], **given), 0, 1

    def copies(self, count: int) -> list[Self]:
        """They share one explorer, so that their networks train as one batch."""
        agents, shared = super().copies(count), replace(self._explorer)
        for trial, agent in enumerate(agents):
            agent._explorer, agent._trial, agent._trials = shared, trial, count  # noqa: SLF001 (of this class)
        return agents

    def reset(self, context_size: int, arms: int, rng: np.random.Generator) -> None:
        super().reset(context_size, arms, rng)
        if self._trial == 0:
            self._explorer.start(self, context_size, self._trials)

    def update(self, context: np.ndarray, arm: int, reward: float) -> None:
        if self._fitted:
            scaled = (reward - self._reward_centre) / self._reward_scale
            self._explorer.observe(self._trial, context[None] / self._context_scale, arm, scaled)
        super().update(context, arm, reward)

    def _refit(self, table: Tensor) -> None:
        tables = self._explorer.tables
        tables.append(table)
        if len(tables) == self._trials:  # the last trial to hand in its history trains them all
            self._explorer.refit(torch.stack(tables))
            tables.clear()

    def _choose(self, context: np.ndarray) -> int:
        return self._explorer.choose(self._trial, context, len(self._history), self.rng)

    def _best_guess(self, context: np.ndarray) -> int:
        return self._explorer.best_guess(self._trial, context)


class _PlayedArm(GaussianLikelihood):
    ignore_index = _UNPLAYED


@dataclass
class Thompson:
    """It draws a member and its Bayesian weights, and plays the best arm; with one member and no
    such weights, that is greedy play. Each other method says only how it differs.

    One object serves all the trials that are played side by side. Trial t's networks are the
    members ``t * members`` onwards of one model, and see only that trial's history.
    """

    fraction: float = 0.0
    members: int = 1
    samples: int = 1
    noise_std: float | None = 1.0
    #: A limit on the Bayesian weights of a member.
    most_weights: int | None = None
    #: The share of hidden units that are dropped, in training and in play.
    dropout: float = 0.0
    #: The share of the rounds that each member sees.
    bootstrap: float = 1.0
    #: Given an objective, ``fit`` infers nothing. For this one it has a fast step.
    objective: ClassVar[Objective] = staticmethod(PartialBayes.loss_terms)

    def start(self, agent: Neural, context_size: int, trials: int) -> None:
        """``agent`` is the first trial's, and has the rest of the settings."""
        self.agent, self.trials = agent, trials
        self.tables: list[Tensor] = []
        self.state: dict[str, Any] | None = None
        self.widths = context_size, *agent.hidden, agent.arms
        options: dict[str, Any] = self.posterior() | {"likelihood": _PlayedArm(self.noise_std)}
        self.model = PartialBayes(self.network, members=trials * self.members, **options)
        self.model.to(agent.device)
        self.seen = torch.empty(self.model.members, 0, device=agent.device)

    def network(self) -> nn.Sequential:
        *layers, last = network = mlp(*self.widths, activation="relu")
        return nn.Sequential(*layers, nn.Dropout(self.dropout), last) if self.dropout else network

    def posterior(self) -> dict[str, Any]:
        return {"inference": "mean_field", "fraction": self.fraction}

    def refit(self, tables: Tensor) -> None:
        """``tables`` is ``[trials, N, d + 2]``: each round's context, arm and reward."""
        agent, rows = self.agent, tables.repeat_interleave(self.members, 0)
        is_played = rows[..., -2:-1] == torch.arange(agent.arms, device=rows.device)
        x, y = rows[..., :-2], rows[..., -1:].where(is_played, _UNPLAYED)
        if self.bootstrap < 1:
            new = x.new_empty(len(x), x.shape[1] - self.seen.shape[1])
            self.seen = torch.cat([self.seen, new.bernoulli_(self.bootstrap)], 1)
        self.state = fit(
            self.model,
            x,
            y,
            steps=agent.steps,
            lr=agent.lr,
            samples=self.samples,
            batch_size=agent.batch_size,
            weights=self.seen if self.bootstrap < 1 else None,
            per_member=True,
            objective=self.objective,
            condition=False,
            state=self.state,
            progress=False,
        ).state
        self.condition(x, y)
        self.snapshot = Snapshot(self.model)

    def condition(self, x: Tensor, y: Tensor) -> None:
        """For a posterior that is found after training."""

    def observe(self, trial: int, context: np.ndarray, arm: int, reward: float) -> None:
        """For what learns between refits. Here and below, ``context`` is ``[1, d]``."""

    def best_guess(self, trial: int, context: np.ndarray) -> int:
        return int(self.snapshot.outputs(self.own(trial), context).sum(0).argmax())

    def choose(self, trial: int, context: np.ndarray, rounds: int, rng: Rng) -> int:
        return int(self.draw(self.any_member(trial, rng), context, rng).argmax())

    def draw(self, member: int, context: np.ndarray, rng: Rng) -> np.ndarray:
        kept = None
        if self.dropout:
            kept = (rng.random(self.widths[-2]) >= self.dropout) / (1 - self.dropout)
        noise = (self.snapshot.variances[member], rng) if self.fraction else None
        return self.snapshot.outputs(member, context, noise, kept)

    def own(self, trial: int) -> slice:
        return slice(trial * self.members, (trial + 1) * self.members)

    def any_member(self, trial: int, rng: Rng) -> int:
        return trial * self.members + int(self.members * rng.random())


class ParameterNoise(Thompson):
    """It trains as a plain network, and plays with noise on its weights. The noise adapts, so that
    it changes the choice in a share of the rounds that falls with time."""

    def start(self, agent: Neural, context_size: int, trials: int) -> None:
        super().start(agent, context_size, trials)
        self.log_stds = [math.log(0.05)] * trials

    def objective(self, model: PartialBayes, x: Tensor, y: Tensor, **step: Any) -> Terms:
        log_p = model.log_likelihood(x, y, model.draw_weights(use_means=True), per_member=True)
        return negative_elbo(log_p, {}, dataset_size=step["dataset_size"])

    def choose(self, trial: int, context: np.ndarray, rounds: int, rng: Rng) -> int:
        member = self.any_member(trial, rng)
        variances = math.exp(2 * self.log_stds[trial]) * (self.snapshot.variances[member] > 0)
        plain = self.snapshot.outputs(member, context).argmax()
        arm = self.snapshot.outputs(member, context, (variances, rng)).argmax()
        self.log_stds[trial] += 0.1 * (min(0.1, 10 / rounds) - float(arm != plain))
        return int(arm)


class NeuralLinear(Thompson):
    """Bayesian linear regression on the last hidden layer, which learns in every round."""

    def refit(self, tables: Tensor) -> None:
        super().refit(tables)
        self.heads = [LinearPosterior() for _ in tables]
        for trial, rows in enumerate(tables.double().cpu().numpy()):
            self.heads[trial].reset(self.widths[-2], self.agent.arms, self.agent.rng)
            self.heads[trial].regress(self.features(trial, rows[:, :-2]), rows[:, -2], rows[:, -1])

    def observe(self, trial: int, context: np.ndarray, arm: int, reward: float) -> None:
        self.heads[trial].update(self.features(trial, context)[0], arm, reward)

    def best_guess(self, trial: int, context: np.ndarray) -> int:
        return self.heads[trial].best_guess(self.features(trial, context)[0])

    def choose(self, trial: int, context: np.ndarray, rounds: int, rng: Rng) -> int:
        return self.heads[trial].act(self.features(trial, context)[0])

    def features(self, trial: int, contexts: np.ndarray) -> np.ndarray:
        return self.snapshot.features(trial * self.members, contexts)[0]


class AlphaDivergence(Thompson):
    """Black-box alpha: a power mean of the draws' likelihoods, in place of the geometric one."""

    alpha = 0.1

    def objective(self, model: PartialBayes, x: Tensor, y: Tensor, **step: Any) -> Terms:
        draws = model.draw_weights(self.samples, generator=step["generator"])
        log_p = model.log_likelihood(x, y, draws, per_member=True)
        log_mean = (self.alpha * log_p).logsumexp(0, keepdim=True) - math.log(self.samples)
        penalties = model.penalties(draws)
        return negative_elbo(log_mean / self.alpha, penalties, dataset_size=step["dataset_size"])


class LaplaceEnsemble(Thompson):
    """Networks at their mode, each with the linearised Laplace posterior on a random subset.

    It plays the average of a draw from each member. The members overfit noisy rewards in different
    ways, so one picked at random would add their errors to the posterior's uncertainty.
    """

    def posterior(self) -> dict[str, Any]:
        size = sum(parameter.numel() for parameter in self.network().parameters())
        count = min(math.ceil(self.fraction * size), self.most_weights or size)
        return {"inference": "laplace", "count": count, "prior": GaussianPrior(3.0)}

    def condition(self, x: Tensor, y: Tensor) -> None:
        self.model.likelihood.requires_grad_(False)  # so that the trained noise counts as given
        self.model.condition(x, y, per_member=True, seed=0, progress=False)
        self.model.likelihood.requires_grad_(True)
        self.deviations: list[list[np.ndarray]] = [[] for _ in range(self.trials)]

    def choose(self, trial: int, context: np.ndarray, rounds: int, rng: Rng) -> int:
        if not self.deviations[trial]:  # draw for all trials and many rounds at once
            zero = torch.zeros(sum(self.model.bayesian_counts), device=self.agent.device)
            drawn = self.model.weight_posterior.draw(zero, self.agent.every, None).cpu()
            self.deviations = [list(own.numpy()) for own in drawn.chunk(self.trials, 1)]
        values = self.snapshot.linearised(self.own(trial), context, self.deviations[trial].pop())
        return int(values.sum(0).argmax())


class Functional(Thompson):
    """A functional BNN, :eq:`functional-elbo`. Each trial's prior is a Gaussian process over pairs
    of a context and an arm, which is tuned before each refit.

    The settings are those of Sun et al. (2019). They draw fewer functions than a batch has rows,
    which :class:`~pbnn_core.FunctionalELBO` advises against, as it narrows the posterior.
    """

    source_batch_size, points, kl_noise_std = 512, 10, 0.01
    estimator = scores.SSGE(share=0.99, bandwidth=1, width="per_column")

    def network(self) -> nn.Sequential:
        return mlp(*self.widths, activation="relu", weight_std=0.05)

    def posterior(self) -> dict[str, Any]:
        return super().posterior() | {"select": "*.weight"}

    def start(self, agent: Neural, context_size: int, trials: int) -> None:
        super().start(agent, context_size, trials)
        self.priors = [
            MultitaskPrior(context_size, agent.arms).to(agent.device) for _ in range(trials)
        ]

    def refit(self, tables: Tensor) -> None:
        for prior, table in zip(self.priors, tables, strict=True):
            prior.tune(table, max(self.agent.batch_size, 256), self.agent.prior_steps)
        super().refit(tables)

    def measurement_points(self, pairs: Tensor) -> Tensor:
        """Random arms, at contexts in the batch's bounding box widened by half on each side."""
        low, high = pairs.aminmax(dim=1, keepdim=True)
        shape = (len(pairs), self.points, pairs.shape[2])
        extra = torch.lerp(low, high, pairs.new_empty(shape).uniform_(-0.5, 1.5))
        extra[..., -1] = torch.randint(self.agent.arms, shape[:-1], device=pairs.device)
        return extra

    def values(self, pairs: Tensor, draws: Tensor) -> Tensor:
        """``[samples, members, N]``. A CPU takes as many draws at a time as stay in its cache."""
        fitting = math.ceil(_CACHED / (pairs.shape[:2].numel() * sum(self.agent.hidden)))
        parts = draws.split(fitting if pairs.is_cpu else len(draws))
        outputs = [self.model.outputs(pairs[..., :-1], part, per_member=True) for part in parts]
        return torch.cat(outputs).take_along_dim(pairs[None, ..., -1:].long(), 3)[..., 0]

    def objective(self, model: PartialBayes, x: Tensor, y: Tensor, **step: Any) -> Terms:
        rewards, arms = y.max(2)  # any reward is above that of an unplayed arm
        pairs = torch.cat([x, arms[..., None]], 2)[:: self.members]
        pairs = torch.cat([pairs, self.measurement_points(pairs)], 1)
        with torch.no_grad():
            trials = zip(self.priors, pairs.double(), strict=True)
            K = torch.stack([prior.kernel(at, at) for prior, at in trials])
        pairs, K = (each.repeat_interleave(self.members, 0) for each in (pairs, K))
        f = self.values(pairs, model.draw_weights(self.samples, generator=step["generator"]))
        log_p = model.likelihood.distribution(f[..., : x.shape[1]]).log_prob(rewards)
        by_member = f.transpose(0, 1)
        kl = gaussian_prior_kl(by_member, K, self.kl_noise_std, self.estimator, step["generator"])
        # Smaller batches than the source's must not lean more on the prior than its do.
        size = step["dataset_size"]
        penalties = {"kl": kl * max(1, size / self.source_batch_size)}
        return negative_elbo(log_p, penalties, dataset_size=size)


METHODS = {
    "greedy": Thompson(),
    "dropout": Thompson(dropout=0.2),
    "bootstrap": Thompson(members=3, bootstrap=0.95),
    "parameter noise": ParameterNoise(fraction=1.0),
    "neural linear": NeuralLinear(),
    "bbb": Thompson(fraction=1.0, noise_std=0.1),
    "alpha": AlphaDivergence(fraction=1.0, samples=20, noise_std=0.1),
    "fbnn": Functional(fraction=1.0, samples=100, noise_std=None),
    "pbnn": Thompson(fraction=0.1, members=10, noise_std=None),
    "laplace": LaplaceEnsemble(fraction=0.1, members=3, noise_std=None, most_weights=40),
}
