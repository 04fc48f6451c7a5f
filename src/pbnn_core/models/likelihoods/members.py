"""A likelihood as a model uses it: with parameters of its own for each member."""

import copy

import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core.models.likelihoods import base, information
from pbnn_core.models.likelihoods.base import Likelihood, widened


def with_member_axis(likelihood: Likelihood, members: int) -> Likelihood:
    """A model's own copy. A first axis of length 1 becomes the members'. A parameter without one
    gains it, and a buffer without one is a constant that all members share."""
    if likelihood.shared_buffers is None:
        likelihood = copy.deepcopy(likelihood)
        for name, parameter in likelihood.named_parameters():
            if parameter.shape[:1] != (1,) and name not in likelihood.checked_parameters:
                parameter.data = parameter.data[None]
        buffers = likelihood.named_buffers()
        likelihood.shared_buffers = frozenset(n for n, b in buffers if b.shape[:1] != (1,))
    return for_members(likelihood, torch.arange(members))


def for_members(likelihood: Likelihood, index: Tensor) -> Likelihood:
    """A copy for the given members; index 0 throughout turns one member into many."""
    other, shared = copy.deepcopy(likelihood), likelihood.shared_buffers or ()
    for name, tensor in (*other.named_parameters(), *other.named_buffers()):
        if tensor.ndim and name not in shared:
            tensor.data = tensor.data[index.to(tensor.device) % len(tensor)]
    return other


def log_prob_of_rows(
    likelihood: Likelihood, output: Tensor, y: Tensor, *, per_member: bool = False
) -> Tensor:
    """``likelihood.log_prob``, checked. With ``per_member``, ``y`` is ``[members, N, ...]``."""
    if not (torch.compiler.is_compiling() or output.is_cuda):  # a step must not wait for a GPU
        check_members_are_apart(likelihood, output, y[0] if per_member else y)
    if not base.has_own_log_prob(likelihood):
        log_prob = base.default_log_prob(likelihood, output, y if per_member else y[None])
    elif per_member:  # it takes one set of targets only
        each = [log_prob_of_rows(likelihood, output, own)[:, m] for m, own in enumerate(y)]
        log_prob = torch.stack(each, 1)
    else:
        log_prob = likelihood.log_prob(widened(output), y)
    name, advice = f"{type(likelihood).__name__}.log_prob", "; that is [samples, members, N]"
    return _checks.returned(name, log_prob, output.shape[:3], advice)


def check_members_are_apart(likelihood: Likelihood, output: Tensor, y: Tensor) -> None:
    """Once for each likelihood. A parameter ``[members]`` broadcasts without complaint against an
    axis of outputs or rows of the same length, and then every member uses all of its entries."""
    names = {name for name, _ in likelihood.named_parameters()} - likelihood.checked_parameters
    if not names or output.shape[1] == 1 or output.is_meta:
        return
    with torch.inference_mode(False), torch.enable_grad():
        output, y = widened(output[:1].detach()).clone(), y[: output.shape[2]].clone()
        trial = copy.deepcopy(likelihood).requires_grad_()
        alone = for_members(trial, torch.zeros(1, dtype=torch.long))
        if _attempt(alone, output[:, :1], y) is None:
            return  # a fault of another kind, which the caller will meet
        together = _attempt(trial, output, y)
        if together is None or any(_uses_others(trial, together, member) for member in (0, -1)):
            raise ValueError(
                f"the members would share the parameters of {type(likelihood).__name__}, whose "
                f"first axis is the members'. Write self.by_member(self.{min(names)}, output) "
                f"where you use self.{min(names)}, and likewise for any other"
            )
    likelihood.checked_parameters |= names


def _attempt(likelihood: Likelihood, output: Tensor, y: Tensor) -> Tensor | None:
    try:
        return _checks.returned("log_prob", likelihood.log_prob(output, y), output.shape[:3])
    except (RuntimeError, ValueError):
        return None


def _uses_others(likelihood: Likelihood, log_prob: Tensor, member: int) -> bool:
    """Whether that member's log_prob has a gradient in another's parameters."""
    likelihood.zero_grad()
    if log_prob.requires_grad:
        log_prob[:, member].sum().backward(retain_graph=True)
    gradients = [p.grad for p in likelihood.parameters() if p.grad is not None]
    return any(each.roll(-member, 0)[1:].nan_to_num().any() for each in gradients)


def curvature(
    likelihood: Likelihood, output: Tensor, y: Tensor, *, per_member: bool = False
) -> Tensor:
    """What the Laplace posterior sums: the Fisher information, unless the targets tell more than
    the distribution knows, such as which of them are ignored or censored."""

    def loss(moved: Tensor) -> Tensor:
        return -log_prob_of_rows(likelihood, moved, y.clone(), per_member=per_member)

    if not likelihood.knows_fisher:
        values, vectors = torch.linalg.eigh(information.hessian(loss, output))
        return vectors * values.clamp_min(0)[..., None, :] @ vectors.mT
    if base.ignored(likelihood, y).any():  # for logits, this is the Fisher information
        return information.hessian(loss, output)
    return likelihood.fisher(output)
