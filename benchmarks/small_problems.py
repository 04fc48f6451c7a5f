"""Eighteen small problems for the default call, in their own units.

The defaults were chosen on ``TUNING``. ``REPORTED`` was fixed beforehand, and chose nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn import datasets

import pbnn_core as pb

Array = np.ndarray
Source = Callable[[np.random.Generator, int], tuple[Array, Array]]
TEST_ROWS = 1000


@dataclass(frozen=True)
class Problem:
    name: str
    rows: int
    #: Gives that many rows, or all that it has.
    source: Source

    def split(self, seed: int) -> tuple[Array, Array, Array, Array]:
        """Training inputs and targets, then test inputs and targets. Classes are integers."""
        x, y = self.source(np.random.default_rng(seed), self.rows + TEST_ROWS)
        return x[: self.rows], y[: self.rows], x[self.rows :], y[self.rows :]


def simulated(inputs: int, target: Callable[..., Array], units: tuple[float, float]) -> Source:
    """``target(u, e)`` has uniform inputs ``u`` in [0, 1], inputs first, and standard normal noise.
    The model sees those inputs stretched to the range ``units``."""

    def source(rng: np.random.Generator, rows: int) -> tuple[Array, Array]:
        u = rng.random((rows, inputs))
        return np.interp(u, (0, 1), units), target(u.T, rng.normal(size=rows))

    return source


def table(load: Callable[[], tuple[Array, Array]]) -> Source:
    def source(rng: np.random.Generator, rows: int) -> tuple[Array, Array]:
        x, y = load()
        some = rng.permutation(len(y))[:rows]
        return x[some], y[some]

    return source


def uci(name: str) -> Source:
    return table(lambda: pb.datasets.load(name))


def from_sklearn(name: str) -> Source:
    return table(lambda: getattr(datasets, f"load_{name}")(return_X_y=True))


def wave(u: Array, e: Array) -> Array:
    return np.sin(9 * u[0]) + u[0] + 0.2 * e


def bump(u: Array, e: Array) -> Array:
    return 20 + 5 * np.exp(-(((u[0] - 0.4) / 0.2) ** 2)) + 0.5 * e


def idle(u: Array, e: Array) -> Array:
    return np.sin(6 * u[0]) + 2 * u[1] * u[2] + 0.2 * e


def friedman(u: Array, e: Array) -> Array:
    return 10 * np.sin(np.pi * u[0] * u[1]) + 20 * (u[2] - 0.5) ** 2 + 10 * u[3] + 5 * u[4] + e


def faint(u: Array, e: Array) -> Array:
    return u[0] - u[1] + 0.7 * e


def drowned(u: Array, e: Array) -> Array:
    return 100 * (0.4 * np.cos(4 * u[0]) + 0.6 * u[1] + e)


def clean(u: Array, e: Array) -> Array:
    return np.sin(5 * u[0]) * np.cos(4 * u[1]) + np.abs(u[2] - 0.5) + 0.02 * e


def circuit(u: Array, e: Array) -> Array:
    return np.arctan((6 * u[0] * u[1] - 2) / (0.5 + 2 * u[2])) + 0.01 * e


def prices(u: Array, e: Array) -> Array:
    return 1e5 * np.exp(2 * u[0] + np.sin(4 * u[1]) - u[2] + 0.25 * e)


def incomes(u: Array, e: Array) -> Array:
    return 3e4 * (0.5 + 3 * u[0] * u[1] + u[2] ** 2) * np.exp(0.5 * e)


def ring(u: Array, e: Array) -> Array:
    return (np.hypot(u[0] - 0.5, u[1] - 0.5) + 0.08 * e > 0.38).astype(int)


TUNING = [
    Problem("a wave", 20, simulated(1, wave, (-3, 3))),
    Problem("idle inputs", 200, simulated(12, idle, (0, 1))),
    Problem("much noise", 300, simulated(6, faint, (-2, 2))),
    Problem("little noise", 500, simulated(3, clean, (0, 100))),
    Problem("prices", 150, simulated(5, prices, (1950, 2020))),
    Problem("concrete", 400, uci("concrete")),
    Problem("two classes in a ring", 100, simulated(4, ring, (0, 10))),
    Problem("glass, six classes", 120, uci("glass")),
]
REPORTED = [
    Problem("a bump", 15, simulated(1, bump, (0, 500))),
    Problem("Friedman's, five idle inputs", 100, simulated(10, friedman, (0, 1))),
    Problem("drowned in noise", 250, simulated(4, drowned, (-50, 50))),
    Problem("almost no noise", 300, simulated(4, circuit, (0, 0.01))),
    Problem("skewed incomes", 500, simulated(6, incomes, (18, 65))),
    Problem("diabetes", 60, from_sklearn("diabetes")),
    Problem("yacht", 150, uci("yacht")),
    Problem("power", 2000, uci("power")),
    Problem("breast cancer, two classes", 150, from_sklearn("breast_cancer")),
    Problem("digits, ten classes", 400, from_sklearn("digits")),
]
