"""Each discrete estimator as one would write it for a single model, with no checks.

A formula takes ``f`` and the logits, ``[rows, d]`` for bits or ``[rows, d, classes]``, and calls
``backward`` for the loss that is minus the mean of ``f``. Each draws as many samples as
its counterpart in ``estimators.py``.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

Function = Callable[[Tensor], Tensor]
Formula = Callable[[Function, Tensor], None]


def probs(logits: Tensor, classes: bool) -> Tensor:
    return logits.softmax(-1) if classes else logits.sigmoid()


def jacobian(g: Tensor, mu: Tensor, classes: bool) -> Tensor:
    return mu * (g - (mu * g).sum(-1, keepdim=True)) if classes else g * mu * (1 - mu)


def one_hot(scores: Tensor) -> Tensor:
    return torch.zeros_like(scores).scatter_(-1, scores.argmax(-1, keepdim=True), 1)


def draw(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The samples and their mean."""
    logits, u = logits.detach(), torch.rand(count, *logits.shape)
    mu = probs(logits, logits.ndim == 3)
    return one_hot(logits - (-u.log()).log()) if logits.ndim == 3 else (u < mu).float(), mu


def times(values: Tensor, x: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (x.ndim - 2)) * x


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).flatten(2).sum(-1)


def leave_one_out(values: Tensor, score: Tensor) -> Tensor:
    return times(values - values.mean(0), score).sum(0) / (len(values) - 1)


def values_at(f: Function, x: Tensor) -> Tensor:
    values = f(x)
    (-values.mean()).backward()
    return values.detach()


def values_and_gradients(f: Function, x: Tensor) -> tuple[Tensor, Tensor]:
    values = values_at(f, x := x.detach().requires_grad_())
    return values, x.grad * -values.numel()


def ascend(logits: Tensor, G: Tensor) -> None:
    logits.backward(G / -len(logits))


class Reinforce:
    baseline: Tensor | None = None

    def __call__(self, f: Function, logits: Tensor) -> None:
        x, mu = draw(logits, 2)
        values = values_at(f, x)
        baseline = values.mean() if self.baseline is None else self.baseline
        ascend(logits, times(values - baseline, x - mu).mean(0))
        self.baseline = baseline.lerp(values.mean(), 0.1)


def rloo(f: Function, logits: Tensor) -> None:
    x, mu = draw(logits, 2)
    ascend(logits, leave_one_out(values_at(f, x), x - mu))


def disarm(f: Function, logits: Tensor) -> None:
    eta, u = logits.detach(), torch.rand_like(logits)
    x = (torch.stack([u, 1 - u]) < eta.sigmoid()).float()
    values = values_at(f, x)
    ascend(logits, (values[0] - values[1])[:, None] / 2 * (x[0] - x[1]) * eta.abs().sigmoid())


def arms(f: Function, logits: Tensor) -> None:
    eta, e = logits.detach(), -torch.rand(3, *logits.shape).log()
    m = (-eta.abs()).sigmoid()
    x = (((1 - e / e.sum(0)) ** 2 < m) ^ (eta > 0)).float()
    both = (2 * m.sqrt() - 1).clamp_min(0) ** 2
    G = leave_one_out(values_at(f, x), x - eta.sigmoid())
    ascend(logits, G * m * (1 - m) / (m - both + 1e-12))


class DoubleCV:
    def __init__(self) -> None:
        self.moments = torch.zeros(2)

    def __call__(self, f: Function, logits: Tensor) -> None:
        x, mu = draw(logits, 2)
        (values, g), score = values_and_gradients(f, x), x - mu
        G = leave_one_out(values, score)
        D = leave_one_out(dot(g.flip(0), score), score) - jacobian(g.mean(0), mu, mu.ndim == 3)
        ascend(logits, G - self.moments[0] / (self.moments[1] + 1e-30) * D)
        self.moments.lerp_(torch.stack([(G * D).sum(), D.square().sum()]), 0.05)


class RODEO:
    """With the Gibbs operator, and the network run on every neighbour."""

    def __init__(self) -> None:
        self.H = nn.Sequential(nn.Linear(2, 100), nn.LeakyReLU(0.3), nn.Linear(100, 2))
        self.optimizer = torch.optim.Adam(self.H.parameters(), fused=True)

    def __call__(self, f: Function, logits: Tensor) -> None:
        (x, mu), classes, d = draw(logits, 2), logits.ndim == 3, logits.shape[1]
        (values, g), score = values_and_gradients(f, x), x - mu
        g = g.flip(0)
        here = dot(g, x - x.flip(0))[..., None]
        onwards = g - (g * x).sum(-1, keepdim=True) if classes else g * (1 - 2 * x)
        changes = torch.cat([here, here + onwards.flatten(2)], -1)
        inputs = torch.stack([values.flip(0)[..., None].expand_as(changes), changes], -1)
        h = self.H(inputs).movedim(-1, 0)
        rates = (mu * (1 - x) if classes else score.abs()) / d
        Ah = (rates.flatten(2) * (h[..., 1:] - h[..., :1])).sum(-1)
        u = rates * h[1, ..., 1:].view_as(x)
        moves = u - x * u.sum(-1, keepdim=True) if classes else u * (1 - 2 * x)
        G = (times(values - (values + Ah[0]).flip(0) + Ah[1], score) + moves).mean(0)
        ascend(logits, G.detach())
        descend(self.optimizer, G)


class RELAX:
    def __init__(self, width: int) -> None:
        self.network = nn.Sequential(
            nn.Linear(2 * width, 137), nn.LeakyReLU(0.3), nn.Linear(137, 1)
        )
        self.scalars = torch.tensor([1, math.log(0.1)], requires_grad=True)
        self.optimizer = torch.optim.Adam([self.scalars, *self.network.parameters()], fused=True)

    def __call__(self, f: Function, logits: Tensor) -> None:
        eta, classes = logits.detach().requires_grad_(), logits.ndim == 3
        mu, (u, v) = probs(eta, classes), torch.rand(2, 1, *logits.shape).clamp_min(1e-7)
        if classes:
            x = one_hot(z := eta.log_softmax(-1) - (-u.log()).log())
            top = -(v.log() * x).sum(-1, keepdim=True)
            z_tilde = -(top - (1 - x) * v.log() / mu).log()
        else:
            x = ((z := eta + u.logit()) > 0).float()
            z_tilde = eta + torch.where(z > 0, 1 - mu * v, (1 - mu) * v).logit(1e-7)
        soft = probs(torch.cat([z, z_tilde]) / self.scalars[1].exp(), classes)
        inputs = torch.cat([soft.flatten(2), mu.detach().expand_as(soft).flatten(2)], -1)
        c = self.scalars[0] * f(soft) + self.network(inputs)[..., 0]
        (pathwise,) = torch.autograd.grad((c[0] - c[1]).sum(), eta, create_graph=True)
        G = times(values_at(f, x) - c[1:], x - mu.detach())[0] + pathwise
        descend(self.optimizer, G)
        ascend(logits, G.detach())


def descend(optimizer: torch.optim.Optimizer, G: Tensor) -> None:
    optimizer.zero_grad()
    G.square().mean().backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def straight_through(f: Function, logits: Tensor) -> None:
    x, mu = draw(logits, 1)
    ascend(logits, jacobian(values_and_gradients(f, x)[1][0], mu, mu.ndim == 3))


def reinmax(f: Function, logits: Tensor) -> None:
    (x, mu), classes = draw(logits, 1), logits.ndim == 3
    g = values_and_gradients(f, x)[1][0]
    ascend(logits, 2 * jacobian(g, (mu + x[0]) / 2, classes) - jacobian(g, mu, classes) / 2)


def gumbel_softmax(f: Function, logits: Tensor, hard: bool = False) -> None:
    """For classes, torch's own."""
    if logits.ndim == 3:
        x = functional.gumbel_softmax(logits, tau=0.5, hard=hard)
    else:
        x = ((logits + torch.rand_like(logits).logit()) / 0.5).sigmoid()
        x = x + (x.round() - x).detach() if hard else x
    (-f(x[None]).mean()).backward()
