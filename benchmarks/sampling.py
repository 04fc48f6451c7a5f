"""Sampling a small network until it is near its HMC reference, against NumPyro and blackjax.

A sampler is a generator. After each stage it gives all the draws of the function that it keeps, and
the clock stops while they are scored. `python -m benchmarks.sampling tune` tries three settings of
each on f1, and prints their times; the table has the fastest, on f2 and f3.
"""

import itertools
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import torch
from blackjax.mcmc.integrators import isokinetic_mclachlan
from numpyro.infer import NUTS

import pbnn_core as pb
from benchmarks.record import headline, judged, one_core, record
from pbnn_core.metrics import ReferencePosterior

DISTANCES = ROUGH, NEAR = 0.5, 0.25  # of the reference's std, in each of its three regions
MOST_SECONDS = 8
NOISE_STD, SIZES = 0.5, [40, 40, 1600, 40, 40, 1]
GIVEN: dict[str, Any] = {
    "prior": pb.GaussianPrior(),
    "likelihood": pb.GaussianLikelihood(NOISE_STD),
}
Stages = Iterator[Any]
compiling: list[float] = []  # seconds, of the present race


def langevin(problem: ReferencePosterior, seed: int, chains: int, warmup: int) -> Stages:
    """The default sampler. Its warm-up is 30% of the steps that it is first asked for."""
    model = pb.PartialBayes(problem.network, members=chains, seed=seed, **GIVEN)
    fit = partial(pb.fit, model, problem.x, problem.y, seed=seed, progress=False)
    state = fit(steps=round(warmup / 0.3)).state
    while True:
        yield torch.cat(list(model.predict(problem.inputs, len(state["positions"])).blocks()), 2)
        state = fit(steps=state["step"] // 4, state=state).state


def hmc(problem: ReferencePosterior, seed: int, chains: int, warmup: int, steps: int) -> Stages:
    """It cannot go on from where it stopped, so each stage starts afresh, and so does the clock."""
    for draws in (round(8 * 1.5**stage) for stage in itertools.count()):
        model = pb.PartialBayes(
            problem.network, fraction=0, members=chains, weight_decay=1, seed=seed, **GIVEN
        )
        pb.fit(model, problem.x, problem.y, steps=300, lr=0.03, seed=seed, progress=False)
        options = {"warmup": warmup, "steps": steps, "step_size": 1e-3, "adapt_mass": False}
        options |= {"over": "all", "chains": 1, "draws": draws, "seed": seed, "progress": False}
        exact = pb.HMCReference(model, problem.x, problem.y, **options)
        yield torch.cat(list(exact.predict(problem.inputs).blocks()), 2)


def in_jax(problem: ReferencePosterior) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The log-posterior of a vector of weights, and their function at the reference's inputs."""
    x, y, inputs = (part.numpy()[:, 0] for part in (problem.x, problem.y, problem.inputs))

    def function(w: Any, x: Any) -> Any:
        w1, b1, w2, b2, w3, b3 = jnp.split(w, np.cumsum(SIZES)[:-1])
        hidden = jnp.exp(-jnp.square(x[:, None] * w1 + b1))
        return jnp.exp(-jnp.square(hidden @ w2.reshape(40, 40).T + b2)) @ w3 + b3

    def log_posterior(w: Any) -> Any:
        return -(jnp.square((function(w, x) - y) / NOISE_STD).sum() + w @ w) / 2

    return log_posterior, partial(function, x=inputs)


def start(seed: int) -> tuple[Any, Any]:
    """A key, and weights from the prior. NumPy makes them, so that nothing is compiled for that."""
    generator = np.random.default_rng(seed)
    key = generator.integers(2**32, size=2, dtype=np.uint32)
    return key, generator.standard_normal(sum(SIZES), np.float32)


def compiled(function: Any, *arguments: Any) -> Any:
    began = time.process_time()
    program = jax.jit(function).lower(*arguments).compile()
    compiling.append(time.process_time() - began)
    return program


def in_stages(stage: Any, first: Any, seed: int, warmup: int) -> Stages:
    """``stage`` takes a state to the next, and some draws. A fifth or more are dropped."""
    state, found = compiled(first, *start(seed))(*start(seed)), []
    stage = compiled(stage, state)
    while True:
        state, draws = stage(state)
        found += list(np.asarray(draws))
        if len(found) > warmup:
            yield np.stack(found[max(warmup, len(found) // 5) :])


def nuts(problem: ReferencePosterior, seed: int, warmup: int, depth: int) -> Stages:
    """One chain, as under vmap each waits for the longest tree. One program adapts and draws."""
    log_posterior, function = in_jax(problem)
    kernel = NUTS(
        potential_fn=lambda w: -log_posterior(w), max_tree_depth=depth, adapt_mass_matrix=False
    )

    def draw(state: Any, _: None) -> Any:
        state = kernel.sample(state, (), {})
        return state, function(state.z)

    stage = partial(jax.lax.scan, draw, length=25)
    return in_stages(stage, lambda key, w: kernel.init(key, warmup, w), seed, warmup)


def mclmc(problem: ReferencePosterior, seed: int, step: float | None) -> Stages:
    """Without a ``step``, blackjax tunes that and the momentum's lifetime, in one more program."""
    log_posterior, function = in_jax(problem)
    kernel = partial(blackjax.mclmc.build_kernel, log_posterior, integrator=isokinetic_mclachlan)

    def first(key: Any, w: Any) -> Any:
        state = blackjax.mclmc.init(w, log_posterior, key)
        if step:
            return key, state, jnp.sqrt(sum(SIZES)), jnp.float32(step)
        options = {"desired_energy_var": 1e-5, "diagonal_preconditioning": False}
        options |= {"frac_tune1": 0.5, "frac_tune2": 0.5, "frac_tune3": 0}
        state, found = blackjax.mclmc_find_L_and_step_size(kernel, 2000, state, key, **options)
        return key, state, found.L, found.step_size

    def move(_: int, carried: Any) -> Any:
        (key, own), (_, state, *settings) = jax.random.split(carried[0]), carried
        return key, kernel(1.0)(own, state, *settings)[0], *settings

    def draw(carried: Any, _: None) -> Any:
        carried = jax.lax.fori_loop(0, 25, move, carried)
        return carried, function(carried[1].position)

    return in_stages(partial(jax.lax.scan, draw, length=100), first, seed, 40 if step else 0)


def distance(problem: ReferencePosterior, draws: Any) -> float:
    """The Wasserstein distance over the reference's std, in the region where that is largest."""
    found, stds = problem.score(draws), problem.quantiles.std(0, correction=0)
    return max(
        found[n]["distance"] / float(stds[rows].mean()) for n, rows in problem.regions.items()
    )


def race(sampler: Any, problem: ReferencePosterior, seed: int) -> dict[float, float]:
    """The seconds until the draws are within each of the DISTANCES; infinite if they never are."""
    jax.clear_caches()
    compiling.clear()
    stages, reached = sampler(problem, seed), dict.fromkeys(DISTANCES, math.inf)
    seconds = scored = 0.0
    while seconds < MOST_SECONDS and reached[NEAR] == math.inf:
        began = time.process_time()
        draws = next(stages)
        seconds = time.process_time() - began + (0 if sampler.func is hmc else seconds)
        if seconds > 1.05 * scored or sampler.func is hmc:  # scoring costs more than a stage
            left, scored = distance(problem, draws), seconds
            reached |= {d: min(seconds, reached[d]) for d in DISTANCES if left <= d}
    return reached


#: The settings that were tried. The first of each was the fastest on f1.
SAMPLERS = {
    "`pbnn_core`, HMC": [
        partial(hmc, chains=16, warmup=15, steps=150),
        partial(hmc, chains=8, warmup=15, steps=300),
        partial(hmc, chains=4, warmup=20, steps=300),
    ],
    "`pbnn_core`, Langevin": [
        partial(langevin, chains=4, warmup=150),
        partial(langevin, chains=16, warmup=150),
        partial(langevin, chains=8, warmup=600),
    ],
    "NumPyro's NUTS": [partial(nuts, warmup=50, depth=depth) for depth in (7, 8, 9)],
    "blackjax's microcanonical sampler": [partial(mclmc, step=step) for step in (0.4, 0.2, None)],
}


def tune() -> int:
    for sampler in itertools.chain(*SAMPLERS.values()):
        seconds = race(sampler, ReferencePosterior.load("f1", 0), 0)[NEAR]
        print(f"{sampler.func.__name__} {sampler.keywords}: {seconds:.1f} s", flush=True)
    return 0


def shown(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < math.inf else f"over {MOST_SECONDS} s"


def table() -> list[dict[str, str]]:
    runs: dict[str, list[list[float]]] = {name: [] for name in SAMPLERS}
    for function, seed, name in itertools.product(("f2", "f3"), range(3), SAMPLERS):
        reached = race(SAMPLERS[name][0], ReferencePosterior.load(function, seed), seed)
        runs[name].append([*reached.values(), reached[NEAR] - sum(compiling)])
        print(function, seed, name, *map(shown, runs[name][-1]), file=sys.stderr)
    medians = {name: np.median(seconds, 0) for name, seconds in runs.items()}
    rows = [
        {
            "": name,
            f"To {ROUGH}": shown(rough),
            f"To {NEAR}": shown(near),
            "Slowest run": shown(max(run[1] for run in runs[name])),
            f"To {NEAR}, compiled already": shown(warm),
        }
        for name, (rough, near, warm) in medians.items()
    ]
    ours, approximate, *rivals = SAMPLERS
    task = "Sampling a small network"
    for column, how, own, least in [
        (1, "by HMC, compiling included", ours, 2),
        (1, "by Langevin dynamics, compiling included", approximate, 2),
        (2, "by HMC, the peer compiled already", ours, 0),
    ]:
        peer = min(rivals, key=lambda name: medians[name][column])
        ratio = medians[peer][column] / medians[own][column]
        headline(f"{task} {how}", peer, ratio)
        label = f"To {NEAR}, compiled already" if column == 2 else f"To {NEAR}"
        rows.append({"": f"**Speed-up {how}**", label: f"**{judged(ratio, '.1f', least=least)}**"})
    return rows


def main() -> int:
    one_core()
    warnings.filterwarnings("ignore", "the chains have not mixed")
    torch.optim.Adam([torch.zeros(1)])  # one-off imports, for which nobody pays
    jax.jit(jnp.sum)(np.ones(2))
    if sys.argv[1:] == ["tune"]:
        return tune()
    return record("sampling", table(), "numpyro", "blackjax", "jax")


if __name__ == "__main__":
    sys.exit(main())
