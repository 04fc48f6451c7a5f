"""Contextual bandits, and agents that explore them by Thompson sampling."""

from pbnn_core.bandits._agent import Agent, Uniform
from pbnn_core.bandits._gp import MultitaskGP
from pbnn_core.bandits._linear import LinearPosterior
from pbnn_core.bandits._neural import Neural
from pbnn_core.bandits._play import Outcome, play, play_trials
from pbnn_core.bandits._problems import Problem, problem

__all__ = [
    "Agent",
    "LinearPosterior",
    "MultitaskGP",
    "Neural",
    "Outcome",
    "Problem",
    "Uniform",
    "play",
    "play_trials",
    "problem",
]
