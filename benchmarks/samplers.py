"""HMC and Langevin dynamics on a logistic regression's posterior, against NumPyro and a bare loop.

Both sides take the same steps from the same start. It stops with an error if their samples differ
in mean or spread.
"""

import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpyro.infer.hmc import hmc as numpyro_hmc
from torch import Tensor

from benchmarks.record import headline, one_core, record
from pbnn_core import samplers

SIZES = {"small": (8, 5, 100), "large": (64, 100, 1000)}  # chains, weights and rows
DRAWS, LEAPS, LANGEVIN_STEPS = 300, 8, 1000


def timed(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    began, result = time.process_time(), call()
    return time.process_time() - began, result


def compiled_hmc(signed: Tensor, start: Tensor, step: float) -> Callable[[], Tensor]:
    rows, starts = jnp.asarray(signed.numpy()), jnp.asarray(start.numpy())
    begin, advance = numpyro_hmc(lambda w: jax.nn.softplus(-rows @ w).sum() + w @ w / 2, algo="HMC")
    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "trajectory_length": None}

    def chain(w: jax.Array, key: jax.Array) -> jax.Array:
        state = begin(w, 0, step_size=step, num_steps=LEAPS, rng_key=key, **fixed)
        return jax.lax.scan(lambda old, _: (advance(old), old.z), state, length=DRAWS)[1]

    sample = jax.jit(jax.vmap(chain, out_axes=1))
    keys = jax.random.split(jax.random.PRNGKey(0), len(start))
    return lambda: torch.from_numpy(np.array(sample(starts, keys)))


def compare(size: str) -> list[tuple[str, str, float, float]]:
    """Each task, its peer, and the seconds of both."""
    chains, weights, count = SIZES[size]
    x = torch.randn(count, weights) / weights**0.5
    signed = x * ((x @ torch.randn(weights)).sigmoid().bernoulli() * 2 - 1)[:, None]
    start, step = torch.zeros(chains, weights), 0.4 * (weights / count) ** 0.5

    def log_prob(w: Tensor) -> Tensor:
        return -torch.nn.functional.softplus(-w @ signed.T).sum(1) - w.square().sum(1) / 2

    def score(w: Tensor, level: float = 1) -> Tensor:
        return (-w @ signed.T).sigmoid() @ signed - w

    def our_hmc() -> Tensor:
        path = {"steps": 2 * LEAPS - 1, "step_size": step}  # LEAPS on average
        return samplers.hmc(log_prob, start, draws=DRAWS, warmup=0, progress=False, **path).draws

    def our_langevin() -> Tensor:
        return samplers.annealed_langevin(
            score, start, [1], steps=LANGEVIN_STEPS, step_size=step**2
        )

    def bare_langevin() -> Tensor:
        w = start
        for _ in range(LANGEVIN_STEPS):
            w = w + step**2 / 2 * score(w) + step * torch.randn_like(w)
        return w

    theirs = compiled_hmc(signed, start, step)
    (cold, exact), (seconds, ours), (warm, _) = timed(theirs), timed(our_hmc), timed(theirs)
    exact = exact[DRAWS // 5 :].flatten(0, 1)
    (guarded, last), (bare, other) = timed(our_langevin), timed(bare_langevin)
    for samples, slack in [(ours[DRAWS // 5 :].flatten(0, 1), 0.1), (last, 0.4), (other, 0.4)]:
        z = (samples - exact.mean(0)) / exact.std(0)
        if z.mean(0).abs().mean() > 1.5 * slack or abs(z.std() - 1) > slack:
            sys.exit(f"error: the samplers disagree on the {size} problem")
    return [
        ("HMC", "NumPyro, with compiling", seconds, cold),
        ("HMC", "NumPyro, compiled already", seconds, warm),
        ("Langevin dynamics", "a bare loop", guarded, bare),
    ]


def main() -> int:
    one_core()
    torch.manual_seed(0)
    rows = []
    for size in SIZES:
        for task, peer, ours, theirs in compare(size):
            headline(f"{task} on a {size} logistic regression", peer, theirs / ours)
            row = {"": f"{task}, {size}", "Peer": peer, "Ours": f"{ours:.2f} s"}
            rows.append(row | {"Theirs": f"{theirs:.2f} s", "Speed-up": f"{theirs / ours:.2f}"})
    return record("samplers", rows, "numpyro", "jax")


if __name__ == "__main__":
    sys.exit(main())
