"""The loop in which an agent plays a bandit, and its regret."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
import torch

from pbnn_core import _checks, _progress, _random
from pbnn_core.bandits._agent import Agent
from pbnn_core.bandits._problems import Problem


@dataclass(frozen=True, eq=False)
class Outcome:
    """What :func:`play` returns.

    Example:
        >>> from pbnn_core.bandits import Uniform
        >>> outcome = play(Problem(contexts=[[0]] * 4, rewards=[[1, 0]] * 4), Uniform())
        >>> outcome.arms, outcome.regret
        (array([0, 1, 0, 1]), array([0., 1., 0., 1.]))
    """

    #: The arm played in each round.
    arms: np.ndarray = field(repr=False)
    #: Each round's best expected reward, less that of the arm played, :eq:`regret`.
    regret: np.ndarray = field(repr=False)
    #: The total regret, as a percentage of what uniform play has on average; 0 if all arms tie.
    relative_regret: float
    #: The percentage of rounds in which it did not play its :meth:`~Agent.best_guess`, among those
    #: after the opening in which it had one; None if it never had.
    exploration: float | None = None


def play(
    problem: Problem,
    agent: Agent,
    *,
    opening: int = 2,
    seed: int | None = None,
    progress: bool = True,
) -> Outcome:
    """Reset ``agent``, and let it play every round of ``problem``.

    Args:
        opening: First each arm is played this many times, in turn.
        seed: Fixes the agent's ``rng``, and torch's global generator while it plays.
        progress: Show a bar on stderr if it takes more than two seconds.

    Example:
        >>> from pbnn_core.bandits import LinearPosterior, problem
        >>> play(problem("statlog", 500, seed=0), LinearPosterior(), seed=0).relative_regret < 70
        True
    """
    _check([problem], agent)
    return _play([problem], [agent], opening, seed, progress)[0]


def play_trials(
    problems: Sequence[Problem],
    agent: Agent,
    *,
    opening: int = 2,
    seed: int | None = None,
    progress: bool = True,
) -> list[Outcome]:
    """Let a copy of ``agent`` :func:`play` each of ``problems``, which must be of one size.

    No copy sees another's rewards. The networks of a :class:`Neural` agent's copies train as one
    batch, which for small ones is several times faster than a loop over :func:`play`. The copies
    share ``seed``, so a trial's random numbers depend on how many there are.

    Example:
        >>> from pbnn_core.bandits import Neural, problem
        >>> wheels = [problem("wheel", 30, seed=seed) for seed in range(4)]
        >>> [each.exploration for each in play_trials(wheels, Neural("greedy", steps=2), seed=0)]
        [0.0, 0.0, 0.0, 0.0]
    """
    _check(problems, agent)
    return _play(problems, agent.copies(len(problems)), opening, seed, progress)


def _check(problems: Sequence[Problem], agent: Agent) -> None:
    if not isinstance(problems, Sequence):
        raise TypeError(f"play_trials takes a list of problems, got {problems!r:.60}")
    for each in problems:
        if not isinstance(each, Problem) or not isinstance(agent, Agent):
            raise TypeError(f"play takes a Problem and an Agent, got {each!r:.60}, {agent!r:.60}")
    sizes = sorted({(*each.contexts.shape, each.rewards.shape[1]) for each in problems})
    if len(sizes) != 1:
        raise ValueError(f"give one or more problems, all with the same (rounds, d, arms): {sizes}")


def _play(
    problems: Sequence[Problem],
    agents: Sequence[Agent],
    opening: int,
    seed: int | None,
    progress: bool,
) -> list[Outcome]:
    (rounds, count), size = problems[0].rewards.shape, problems[0].contexts.shape[1]
    forced = _checks.count("opening", opening, minimum=0) * count
    seed = _random.derive(_random.resolve(seed), "play")
    arms, guesses = np.full((2, len(agents), rounds), -1)
    device = torch.device(getattr(agents[0], "device", "cpu"))
    with _random.seeded(seed, device), _progress.bar(rounds, "play", show=progress) as bar:
        for i, agent in enumerate(agents):
            agent.reset(size, count, np.random.default_rng([seed, i] if i else seed))
        for t in range(rounds):
            for i, (problem, agent) in enumerate(zip(problems, agents, strict=True)):
                context, arm = problem.contexts[t], t % count
                if t >= forced:
                    guess, arm = agent.best_guess(context), agent.act(context)
                    guesses[i, t] = -1 if guess is None else guess
                if not isinstance(arm, int | Integral) or not 0 <= int(arm) < count:
                    raise ValueError(
                        f"act must return an integer below {count}; got {arm!r} in round {t}"
                    )
                arms[i, t] = arm
                agent.update(context, int(arm), float(problem.rewards[t, int(arm)]))
            bar.update()
    return [_outcome(*each) for each in zip(problems, arms, guesses, strict=True)]


def _outcome(problem: Problem, arms: np.ndarray, guesses: np.ndarray) -> Outcome:
    gaps = problem.expected.max(1, keepdims=True) - problem.expected
    regret, uniform = gaps[np.arange(len(arms)), arms], gaps.mean(1).sum()
    departs = (arms != guesses)[guesses >= 0]
    return Outcome(
        arms,
        regret,
        float(100 * regret.sum() / uniform) if uniform else 0.0,
        float(100 * departs.mean()) if len(departs) else None,
    )
