"""The default regressor against other probabilistic regressors, on the same UCI splits.

Every rival gives a mixture of Gaussians, as means and stds ``[components, rows]``.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from catboost import CatBoostRegressor
from ngboost import NGBRegressor
from scipy import special, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern, WhiteKernel
from sklearn.model_selection import train_test_split

import pbnn_core as pb
from benchmarks.record import headline, one_core, record

TABLES, SPLITS = ("concrete", "energy", "yacht"), 2
BDE_MEMBERS = 8
Array = np.ndarray
Mixture = tuple[Array, Array]


def ngboost(x: Array, y: Array, new: Array) -> Mixture:
    """As in its paper: a fifth of the rows choose the number of trees, and then all train."""
    x_fit, x_held, y_fit, y_held = train_test_split(x, y, test_size=0.2, random_state=0)
    trial = NGBRegressor(n_estimators=2000, verbose=False, random_state=0)
    trial.fit(x_fit, y_fit, x_held, y_held, early_stopping_rounds=100)
    model = NGBRegressor(n_estimators=trial.best_val_loss_itr + 1, verbose=False, random_state=0)
    normal = model.fit(x, y).pred_dist(new).params
    return normal["loc"][None], normal["scale"][None]


def catboost(x: Array, y: Array, new: Array) -> Mixture:
    """Five models. For each, another fifth of the rows chooses the depth, the rate and the stop."""
    options = {"loss_function": "RMSEWithUncertainty", "early_stopping_rounds": 100}
    quiet = {"thread_count": 1, "verbose": False, "allow_writing_files": False}
    found = []
    for seed in range(5):
        x_fit, x_held, y_fit, y_held = train_test_split(x, y, test_size=0.2, random_state=seed)
        models = [
            CatBoostRegressor(2000, rate, depth, random_seed=seed, **options, **quiet)
            for rate, depth in product((0.02, 0.1), (3, 6))
        ]
        for model in models:
            model.fit(x_fit, y_fit, eval_set=(x_held, y_held))
        best = min(models, key=lambda model: [*model.best_score_["validation"].values()])
        found.append(best.predict(new))
    means, variances = np.moveaxis(found, 2, 0)
    return means, np.sqrt(variances)


def gaussian_process(x: Array, y: Array, new: Array) -> Mixture:
    kernel = 1.0 * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel(0.1, (1e-6, 1))
    mean, std = GaussianProcessRegressor(kernel).fit(x, y).predict(new, return_std=True)
    return mean[None], std[None]


def bde(x: Array, y: Array, new: Array) -> Mixture:
    """With the settings of the example in its README."""
    from bde import BdeRegressor  # only now, since JAX reads its flags as it loads

    model = BdeRegressor(
        hidden_layers=[16, 16],
        n_members=BDE_MEMBERS,
        epochs=200,
        patience=10,
        lr=1e-3,
        weight_decay=1e-4,
        validation_split=0.15,
        warmup_steps=5000,
        n_samples=2000,
        n_thinning=2,
        seed=0,
    )
    raw = np.asarray(model.fit(x, y).predict(new, raw=True), float).reshape(-1, len(new), 2)
    return raw[..., 0], np.logaddexp(raw[..., 1], 0) + 1e-6


def rival(method: Callable[..., Mixture]) -> Callable[..., tuple[Array, ...]]:
    def run(X: Array, y: Array, new: Array, truth: Array) -> tuple[Array, ...]:
        x, new = ((rows - X.mean(0)) / X.std(0) for rows in (X, new))
        means, stds = method(x, (y - y.mean()) / y.std(), new)
        parts = stats.norm(y.mean() + y.std() * means, y.std() * stds)
        log_prob = special.logsumexp(parts.logpdf(truth), 0, b=1 / len(means))
        return parts.mean().mean(0), log_prob, parts.cdf(truth).mean(0)

    return run


def ours(X: Array, y: Array, new: Array, truth: Array, **settings: str) -> tuple[Array, ...]:
    pred = pb.PBNNRegressor(random_state=0, **settings).fit(X, y).predict_distribution(new)
    return tuple(map(torch.Tensor.numpy, (pred.mean, pred.log_prob(truth), pred.cdf(truth))))


METHODS = {
    "`PBNNRegressor`": ours,
    'The same, `"mcmc"`': partial(ours, inference="mcmc"),
    "NGBoost": rival(ngboost),
    "CatBoost": rival(catboost),
    "Gaussian process": rival(gaussian_process),
    "BDE": rival(bde),
}


def measure(table: str, method: str, split: int) -> dict[str, float]:
    X, y = pb.datasets.load(table)
    train, test = pb.datasets.standard_splits(len(y))[split]
    began = time.process_time()
    mean, log_prob, below = METHODS[method](X[train], y[train], X[test], y[test])
    return {
        "rmse": np.sqrt(np.mean((mean - y[test]) ** 2)),
        "log-likelihood": log_prob.mean(),
        "coverage": np.mean(abs(below - 0.5) <= 0.45),
        "seconds": time.process_time() - began,
    }


def main() -> int:
    one_core()
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={BDE_MEMBERS}"
    warnings.simplefilter("ignore")
    rows, seconds = [], dict.fromkeys(METHODS, 0.0)
    for table in TABLES:
        for method in METHODS:
            runs = pd.DataFrame([measure(table, method, split) for split in range(SPLITS)])
            seconds[method] += runs["seconds"].sum()
            rows.append(
                {
                    "Table": table,
                    "Method": method,
                    "RMSE": pb.report.mean_and_error(runs["rmse"]),
                    "Log-likelihood": pb.report.mean_and_error(runs["log-likelihood"]),
                    "90% intervals cover": f"{runs['coverage'].mean():.0%}",
                    "Time": f"{runs['seconds'].mean():.0f} s",
                }
            )
            print(*rows[-1].values(), sep=", ", file=sys.stderr)
    peer = "BDE, the only one about as accurate; with compiling"
    headline("Fitting a small table", peer, seconds["BDE"] / seconds["`PBNNRegressor`"])
    packages = "ngboost", "catboost", "scikit-learn", "sklearn-contrib-bde"
    return record("table_rivals", rows, *packages)


if __name__ == "__main__":
    sys.exit(main())
