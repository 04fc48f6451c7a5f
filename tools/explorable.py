"""The fits behind the front page's explorable, with chapter 4's scaled inputs."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

import pbnn_core as pb
from tools import store
from tools.options import ROOT, read

RECORD = Path("book/results/explorable/fits.json")
SCRIPT = Path("book/_static/explorable-data.js")
FRACTIONS = {"10%": 0.1, "25%": 0.25, "50%": 0.5, "100%": 1}
SIZES = [1, 3, 10]
STEPS, LONGER = 6000, 4  # the longer training takes this many times the steps
SETTINGS = pb.datasets.TOY_SETTINGS["scaled"]
RUNS = [{"function": function, "seed": 0} for function in pb.datasets.TOY_NAMES]
GRID = torch.linspace(-24, 24, 96, dtype=torch.float64)[:, None]  # not 0, where f4 is infinite


def _network() -> torch.nn.Module:
    return pb.mlp(1, 40, 40, 1, activation="rbf", weight_std=1.0)


def _ensemble(build: Callable[[], torch.nn.Module], seed: int, **options: Any) -> pb.PartialBayes:
    prior = pb.GaussianPrior(SETTINGS.prior_std)
    likelihood = pb.GaussianLikelihood(SETTINGS.noise_std)
    options = {"inference": "mean_field"} | options
    return pb.PartialBayes(build, prior=prior, likelihood=likelihood, seed=seed, **options)


def _at(modes: pb.PartialBayes) -> Callable[[], torch.nn.Module]:
    """Each call of the result gives the next member, as an ordinary network."""
    state, members = modes.state_dict(), iter(range(len(modes)))

    def build() -> torch.nn.Module:
        network, member = _network(), next(members)
        network.load_state_dict({k: state[f"mean.{k}"][member] for k in network.state_dict()})
        return network

    return build


def _trained(
    x: torch.Tensor, y: torch.Tensor, steps: int, most: int, seed: int
) -> dict[str, pb.PartialBayes]:
    shares = [share for share in (0, *FRACTIONS.values()) for _ in range(most)]
    mean_field = _ensemble(_network, seed, fraction=shares)
    modes = _ensemble(_network, seed, fraction=[0] * most, weight_decay=SETTINGS.prior_std**-2)
    for model in (mean_field, modes):
        pb.fit(model, x, y, steps=steps, schedule="cosine", seed=seed, progress=False)
    ensembles = {"plain": mean_field[:most]}
    for i, (name, share) in enumerate(FRACTIONS.items(), 1):
        ensembles[f"mean-field {name}"] = mean_field[most * i : most * (i + 1)]
        laplace = _ensemble(_at(modes), seed, fraction=[share] * most, inference="laplace")
        laplace.condition(x, y, seed=seed, progress=False)
        ensembles[f"Laplace {name}"] = laplace
    return ensembles


def fits(
    function: str,
    seed: int,
    steps: int = STEPS,
    draws: int = 2400,
    samples: int = 400,
    members: int = max(SIZES),
) -> list[dict[str, Any]]:
    """Each model's mean and 90% band, and its distance from HMC among the data."""
    x, y = pb.datasets.toy(function, reading=SETTINGS.reading, seed=seed)
    x, grid = x / SETTINGS.input_scale, GRID / SETTINGS.input_scale
    trained = {length: _trained(x, y, length, members, seed) for length in (steps, LONGER * steps)}
    options: dict[str, Any] = {"draws": draws, "warmup": draws // 2, "step_size": 1e-3}
    options |= {"steps": min(draws, 64), "seed": seed, "progress": False}
    start = trained[steps]["mean-field 50%"][:8]
    exact = pb.HMCReference(start, x, y, over="all", chains=1, **options)
    reference, r_hat = exact.predict(grid), exact.mixing(grid)["r_hat"].max()
    predictions = {
        f"{name} {size} {length}": ensemble[:size].predict(grid, samples, seed=seed)
        for length, ensembles in trained.items()
        for name, ensemble in ensembles.items()
        for size in SIZES
    }
    rows = []
    for name, pred in (predictions | {"HMC": reference}).items():
        values = pred.sample(10 * samples, noise=False, seed=seed)[..., 0]
        band = torch.stack([values.mean(0), *values.quantile(torch.tensor([0.05, 0.95]), 0)])
        distance = pb.metrics.wasserstein_distance(pred, reference, rows=grid.abs() <= 1)
        rows.append({"model": name, "band": band, "distance": distance, "R-hat": r_hat})
    return rows


def quick_digest() -> str:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        tiny = [{"function": "f3", "steps": 2, "draws": 4, "samples": 3, "members": 2}]
        rows = pb.runs.sweep(fits, tiny, jobs=1, progress=False).to_dict("records")
        data = [
            pb.datasets.toy(name, reading=SETTINGS.reading, seed=0)
            for name in pb.datasets.TOY_NAMES
        ]
    finally:
        torch.set_default_dtype(usual)
    points = [{"points": torch.cat(pair, 1).numpy()} for pair in data]
    return store.digest([rows, points])  # type: ignore[list-item]


def is_current(root: Path) -> bool:
    stored = store.read(root / RECORD)
    return stored is not None and stored[0]["key"] == store.key(fits, RUNS, quick_digest())


def write_script(root: Path) -> None:
    """A script, which a page opened from a folder may load where it could not fetch JSON."""

    def rounded(values: Any) -> list[Any]:
        return list(np.asarray(values, dtype=float).round(2).tolist())

    if not (stored := store.read(root / RECORD)):
        return
    functions = {}
    for function, rows in zip(pb.datasets.TOY_NAMES, stored[1], strict=True):
        points = pb.datasets.toy(function, reading=SETTINGS.reading, seed=0)
        truth = pb.datasets.toy_function(function, reading=SETTINGS.reading)
        functions[function] = {
            "points": rounded(torch.cat(points, 1)),
            "noise": rounded((points[1] - truth(points[0]))[:, 0]),
            "truth": rounded(truth(GRID[:, 0])),
            "rHat": round(rows[0]["R-hat"], 2),
            "fits": {
                row["model"]: {"band": rounded(row["band"]), "distance": round(row["distance"], 2)}
                for row in rows
            },
        }
    colors = {"mean-field": "10%", "Laplace": "Laplace", "plain": "NN ensemble", "HMC": "HMC"}
    content = {
        "x": rounded(GRID[:, 0]),
        "fractions": list(FRACTIONS),
        "sizes": SIZES,
        "steps": [STEPS, LONGER * STEPS],
        "colors": {key: pb.report.COLORS[method] for key, method in colors.items()},
        "functions": functions,
    }
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    (root / SCRIPT).write_text(f"const EXPLORABLE = {text};\n", encoding="utf-8")


def main() -> None:
    options = read(os.environ, ROOT)
    kept = {"folder": str(ROOT / RECORD.parent), "quick": {RECORD.stem: quick_digest()}}
    os.environ.update(store.hook())
    os.environ["PBNN_STORE"] = json.dumps(kept | {"device": "cpu", "fresh": options.fresh})
    resume, jobs = ROOT / "_build" / "resume" / "explorable", options.jobs or joblib.cpu_count()
    pb.runs.sweep(fits, RUNS, name=RECORD.stem, jobs=jobs, resume=resume)
    shutil.rmtree(resume, ignore_errors=True)


if __name__ == "__main__":
    main()
