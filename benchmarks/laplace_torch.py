"""The Laplace posterior of ten small networks, against laplace-torch's subnetwork posterior.

Both get the same trained weights, subsets, noise and prior. It stops with an error if their
predictive stds differ by more than 1%.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import laplace
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import pbnn_core as pb
from benchmarks.record import headline, judged, one_core, record

MEMBERS, NOISE_STD, PRIOR_STD = 10, 0.3, 1.0


def problem(name: str) -> tuple[Tensor, Tensor, Callable[[], torch.nn.Module]]:
    if name == "concrete":
        x, y = (torch.tensor(part).float() for part in pb.datasets.load(name))
    else:
        x, y = pb.datasets.toy(name, seed=0)
    x, y = ((part - part.mean(0)) / part.std(0) for part in (x, y.reshape(-1, 1)))
    return x, y, lambda: pb.mlp(x.shape[1], 40, 40, 1, activation="tanh")


def ours(model: pb.PartialBayes, x: Tensor, y: Tensor) -> Tensor:
    model.condition(x, y, progress=False)
    return model.predict(x, seed=0).epistemic_std


def theirs(networks: list[Any], subsets: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
    moments = []
    for network, subset in zip(networks, subsets, strict=True):
        posterior = laplace.Laplace(
            network,
            "regression",
            subset_of_weights="subnetwork",
            hessian_structure="full",
            subnetwork_indices=subset,
            sigma_noise=NOISE_STD,
            prior_precision=PRIOR_STD**-2,
        )
        posterior.fit(DataLoader(TensorDataset(x, y), batch_size=256))
        parts = zip(*(posterior(rows) for rows in x.split(256)), strict=True)
        moments.append(torch.stack([torch.cat(part).view(len(x), 1) for part in parts]))
    means, variances = torch.stack(moments, 1)
    return (means.var(0, correction=0) + variances.mean(0)).sqrt()


def fastest(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    times = []
    for _ in range(3):
        began = time.process_time()
        result = call()
        times.append(time.process_time() - began)
    return min(times), result


def row(name: str) -> dict[str, str]:
    x, y, build = problem(name)
    model = pb.PartialBayes(
        build,
        members=MEMBERS,
        inference="laplace",
        rescale_prior=False,
        prior=pb.GaussianPrior(PRIOR_STD),
        likelihood=pb.GaussianLikelihood(NOISE_STD),
        seed=0,
    )
    pb.fit(model, x, y, steps=500, batch_size=128, seed=0, progress=False)
    marginals, networks, subsets = model.posterior(), [], []
    for member in range(MEMBERS):
        networks.append(build())
        networks[-1].load_state_dict({n: mean[member] for n, (mean, _) in marginals.items()})
        stds = torch.cat([std[member].flatten() for _, std in marginals.values()])
        subsets.append(stds.nonzero()[:, 0])
    own, std = fastest(lambda: ours(model, x, y))
    peer, expected = fastest(lambda: theirs(networks, subsets, x, y))
    if (gap := (std / expected - 1).abs().max()) > 0.01:
        sys.exit(f"error: on {name} the stds differ from laplace-torch's by {gap:.1%}")
    headline(f"A Laplace posterior of ten networks, {len(x):,} rows", "laplace-torch", peer / own)
    return {
        "Data": f"`{name}`, {len(x):,} rows",
        "Largest relative gap in a std": f"{gap:.0e}",
        "`pbnn_core`": f"{own:.3f} s",
        "laplace-torch": f"{peer:.3f} s",
        "Speed-up": judged(peer / own, ".1f", least=5),
    }


def main() -> int:
    one_core()
    return record("laplace_torch", [row("f3"), row("concrete")], "laplace-torch")


if __name__ == "__main__":
    sys.exit(main())
