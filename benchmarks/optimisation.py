"""The default call as the surrogate in Bayesian optimisation of Branin's function."""

import sys
import warnings
from collections.abc import Callable

import numpy as np
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern, WhiteKernel

import pbnn_core as pb
from benchmarks.record import judged, one_core, record

Array = np.ndarray
#: From the points so far, their values, the candidates and a seed, to a mean and a std at each.
Surrogate = Callable[[Array, Array, Array, int], tuple[Array, Array]]
SEEDS, FIRST, LATER, CANDIDATES = 10, 6, 20, 2000
MINIMUM = 5 / (4 * np.pi)


def branin(x: Array) -> Array:
    a, b = x.T
    valley = b - 5.1 * (a / (2 * np.pi)) ** 2 + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def ours(x: Array, y: Array, new: Array, seed: int) -> tuple[Array, Array]:
    model = pb.PartialBayes(lambda: pb.mlp(2, 40, 40, 1), seed=seed)
    pb.fit(model, x, y, seed=seed, progress=False)
    pred = model.predict(new, seed=seed)
    return pred.mean[:, 0].numpy(), pred.epistemic_std[:, 0].numpy()


def gaussian_process(x: Array, y: Array, new: Array, seed: int) -> tuple[Array, Array]:
    kernel = 1.0 * Matern([5, 5], nu=2.5) + WhiteKernel(1e-4, (1e-8, 1))
    return GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y).predict(new, True)


def no_model(x: Array, y: Array, new: Array, seed: int) -> tuple[Array, Array]:
    return np.zeros(len(new)), np.ones(len(new))


def regret(surrogate: Surrogate, seed: int) -> float:
    """Each later point has the most expected improvement among fresh uniform candidates."""
    rng = np.random.default_rng(seed)
    x = rng.uniform((-5, 0), (10, 15), (FIRST, 2))
    for _ in range(LATER):
        new, y = rng.uniform((-5, 0), (10, 15), (CANDIDATES, 2)), branin(x)
        mean, std = surrogate(x, y, new, int(rng.integers(2**31)))
        z = (y.min() - mean) / std
        x = np.vstack([x, new[(std * (z * stats.norm.cdf(z) + stats.norm.pdf(z))).argmax()]])
    return branin(x).min() - MINIMUM


def main() -> int:
    one_core()
    warnings.simplefilter("ignore")
    surrogates = {"The default call": ours, "Gaussian process": gaussian_process}
    rows = []
    for name, surrogate in (surrogates | {"None: random search": no_model}).items():
        regrets = [regret(surrogate, seed) for seed in range(SEEDS)]
        median = judged(np.median(regrets), ".3f", most=0.25 if surrogate is ours else np.inf)
        rows.append({"Surrogate": name, "Median regret": median, "Worst": f"{max(regrets):.3f}"})
    return record("optimisation", rows, "scikit-learn")


if __name__ == "__main__":
    sys.exit(main())
