"""How sharply a log-likelihood curves in a row's C outputs: ``[samples, members, N, C, C]``."""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch import distributions as D

from pbnn_core import _random

_DRAWS = 512
_NUMBERS = 2**20  # in one round of draws


@torch.inference_mode(False)
@torch.enable_grad()
def fisher(distribution: Callable[[Tensor], D.Distribution], output: Tensor) -> Tensor:
    """The Hessian of the KL from the distribution at ``output``; else the score's covariance."""
    fixed = distribution(output.detach().clone())
    # torch's KL sees neither the parameters of a transform, nor the log_prob of a subclass.
    is_transformed = type(fixed) is D.TransformedDistribution
    is_torchs = type(fixed).log_prob.__module__.startswith("torch.") and not is_transformed
    family = getattr(fixed, "base_dist", fixed)
    if is_torchs and isinstance(family, D.ExponentialFamily | D.Categorical):
        with contextlib.suppress(NotImplementedError):
            return hessian(lambda moved: D.kl_divergence(fixed, distribution(moved)), output)
    size = min(max(_NUMBERS // output.numel(), 1), _DRAWS)
    rounds, total = math.ceil(_DRAWS / size), output.new_zeros(())
    copies = torch.cat([output.detach()] * size).requires_grad_()
    # Seeded by the outputs, so that the errors of different chunks of rows average out.
    seed = _random.derive(0, float(output.sum()))
    with contextlib.suppress(NotImplementedError), _random.seeded(seed, output.device):
        for _ in range(rounds):
            draws = distribution(copies)
            (score,) = torch.autograd.grad(draws.log_prob(draws.sample()).sum(), copies)
            score = score.reshape(size, *output.shape[:3], -1)
            total = total + torch.einsum("d...i,d...j->...ij", score, score)
        return total / (rounds * size)
    raise ValueError(
        f"the Fisher information of {type(fixed).__name__} is not known, and it cannot be "
        "sampled: give the likelihood a method fisher(output), or use inference='mcmc'"
    )


@torch.inference_mode(False)
@torch.enable_grad()
def hessian(loss: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
    """Of a sum with a term for each row, so that one backward pass serves all rows."""
    moved, shape = output.detach().clone().requires_grad_(), (*output.shape[:3], -1)
    (gradient,) = torch.autograd.grad(loss(moved).sum(), moved, create_graph=True)
    slopes = (gradient + 0 * moved).reshape(shape).sum((0, 1, 2))  # it may not depend on `moved`
    rows = [torch.autograd.grad(slope, moved, retain_graph=True)[0] for slope in slopes]
    return torch.stack([row.reshape(shape) for row in rows], -2)


def diagonal(each: Tensor, output: Tensor) -> Tensor:
    """From the information in each output alone."""
    return each.to(output.dtype).expand_as(output).reshape(*output.shape[:3], -1).diag_embed()
