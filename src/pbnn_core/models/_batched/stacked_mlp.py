"""The fast path: many copies of a plain multilayer network as batched matrix products."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pbnn_core.models._batched import hooks, inputs
from pbnn_core.models._batched.template import Template
from pbnn_core.models.networks import RBFActivation

_ELEMENTWISE = (
    RBFActivation, nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Sigmoid,
    nn.Softplus, nn.Identity, nn.Dropout,
)  # fmt: skip
#: Each linear layer's input and output, by its name.
Trace = dict[str, tuple[Tensor, Tensor]]


def supports(network: nn.Module) -> bool:
    """Exact types and no hooks, since a subclass or a hook may compute anything."""
    return (
        type(network) is nn.Sequential
        and [type(layer) for layer in network][:1] == [nn.Linear]
        and all(type(layer) in (nn.Linear, *_ELEMENTWISE) for layer in network)
        and not any(map(hooks.on_layer, network.modules()))
        and len({parameter.dtype for parameter in network.parameters()}) == 1
    )


def check_width(network: nn.Sequential, shape: torch.Size) -> None:
    width = next(network.children()).in_features
    if len(shape) < 2 or shape[-1] != width:
        raise ValueError(f"x must have shape [N, {width}], got {tuple(shape)}")


def numbers_per_row(network: nn.Sequential, x: Tensor) -> tuple[int, int]:
    """The activations and the outputs."""
    check_width(network, x.shape)
    widths = [layer.out_features for layer in network if isinstance(layer, nn.Linear)]
    return x.shape[1:-1].numel() * sum(widths), x.shape[1:-1].numel() * widths[-1]


def run(
    template: Template,
    tensors: Mapping[str, Tensor],
    x: Tensor,
    copies: int,
    training: bool,
    trace: Trace | None = None,
) -> Tensor:
    """``x`` is ``[data sets, N, inputs]``, and each tensor ``[copies or 1, ...]``; gives
    ``[copies, N, outputs]``.

    Activations are held as ``[copies, width, N]``. A first layer whose input all copies share is
    then one ordinary product, and a narrow last layer runs along contiguous rows.
    """
    rows, hidden = x.shape[1], x[0].T if len(x) == 1 else inputs.cycle(x.mT, copies)
    paths = {layer: path for path, layer in template.module.named_children()}
    for layer in template.module:
        if not isinstance(layer, nn.Linear):
            hidden = layer(hidden) if training or type(layer) is not nn.Dropout else hidden
            continue
        name, given = paths[layer], hidden
        weight = tensors[template.names[f"{name}.weight"]].expand(copies, -1, -1)
        bias = tensors.get(template.names.get(f"{name}.bias", ""))
        if bias is not None:
            bias = bias.expand(copies, -1).unsqueeze(-1)
        if hidden.ndim == 2:
            if bias is not None:
                weight = torch.cat([weight, bias], -1)
                hidden = torch.cat([hidden, hidden.new_ones(1, rows)])
            hidden = (weight.flatten(0, 1) @ hidden).view(copies, -1, rows)
        else:
            hidden = weight.bmm(hidden) if bias is None else torch.baddbmm(bias, weight, hidden)
        if trace is not None:
            trace[name], hidden = (given.expand(copies, -1, -1), hidden), hidden.clone()
    return hidden.mT
