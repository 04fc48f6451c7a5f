"""Multilayer networks, and the paper's radial activation."""

import copy
import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pbnn_core import _checks


def rbf(z: Tensor, out: Tensor | None = None) -> Tensor:
    """exp(-z^2) in few passes over memory, on ``exp2``, which is far cheaper than ``exp``."""
    exponent = torch.addcmul(z.new_zeros(()), z, z, value=-math.log2(math.e), out=out)
    # The floor is far below rounding error. It keeps the product of two activations out of the
    # denormal range, where a CPU is many times slower.
    return exponent.clamp_min_(-400 if z.dtype == torch.float64 else -50).exp2_()


class _RBF(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(z: Tensor) -> Tensor:
        return rbf(z)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        z, value = ctx.saved_tensors
        return torch.addcmul(z.new_zeros(()), grads[0], z, value=-2).mul_(value)


class RBFActivation(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return _RBF.apply(z)


_ACTIVATIONS = {"rbf": RBFActivation, "relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU}


def mlp(
    *sizes: int, activation: str | nn.Module = "gelu", weight_std: float | None = None
) -> nn.Sequential:
    """A fully connected network from ``[N, sizes[0]]`` to ``[N, sizes[-1]]``.

    Args:
        sizes: Widths of the input, the hidden layers and the output.
        activation: ``"gelu"``, ``"relu"``, ``"tanh"``, ``"rbf"`` (:math:`e^{-z^2}`), or a
            module, which is copied for each hidden layer.
        weight_std: If given, weights and biases start from a centred Gaussian with this std.
            Otherwise they start as PyTorch's do.

    Example:
        >>> network = mlp(1, 40, 40, 1, activation="rbf")
        >>> sum(p.numel() for p in network.parameters())
        1761
    """
    if len(sizes) < 2:
        raise ValueError(f"sizes needs an input and an output width, as in mlp(3, 1); got {sizes}")
    widths = [_checks.count("each of sizes", size) for size in sizes]
    if not isinstance(activation, nn.Module):
        _checks.one_of("activation (unless it is a module)", activation, _ACTIVATIONS)
        activation = _ACTIVATIONS[activation]()
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), copy.deepcopy(activation)]
    network = nn.Sequential(*layers[:-1])
    if weight_std is not None:
        std = _checks.positive("weight_std", weight_std)
        for parameter in network[::2].parameters():
            nn.init.normal_(parameter, std=std)
    return network
