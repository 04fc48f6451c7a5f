"""What every family of posteriors provides: draws, a KL and a state."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from pbnn_core import _random
from pbnn_core.models._batched import chunks
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.likelihoods import Likelihood
from pbnn_core.models.predictive import Predictive
from pbnn_core.models.priors import Prior


class Posterior(nn.Module):
    """The base class of a distribution over the Bayesian weights, for ``inference=``.

    The K Bayesian weights of all members lie in one vector, member after member, and members are
    independent. The model holds their means, and a posterior holds the rest. For a family of your
    own, write :meth:`draw`, :meth:`log_prob` and :meth:`std`. Give each parameter and buffer one
    row for each weight, ``[K, ...]``: saving and ``model[members]`` then need nothing more.

    Args:
        counts: How many Bayesian weights each member has. They sum to K.
        std: The std of each weight before training, ``[K]``, in float64. The model converts
            the posterior to its own dtype.

    Example:
        >>> import pbnn_core as pb
        >>> class FixedStd(Posterior):
        ...     def __init__(self, counts, std):
        ...         super().__init__(counts, std)
        ...         self.register_buffer("scale", std.clone())
        ...     def std(self):
        ...         return self.scale
        ...     def draw(self, mean, samples, generator):
        ...         noise = mean.new_empty(samples, len(mean)).normal_(generator=generator)
        ...         return mean + self.scale * noise
        ...     def log_prob(self, mean, draws):
        ...         normal = torch.distributions.Normal(mean, self.scale, validate_args=False)
        ...         return self.sum_by_member(normal.log_prob(draws))
        >>> model = pb.PartialBayes(pb.mlp(1, 1), fraction=1, inference=FixedStd, initial_std=0.5)
        >>> history = pb.fit(model, torch.ones(3, 1), torch.ones(3), steps=5)
        >>> model.posterior()["0.bias"][1]
        tensor([[0.5000]])
    """

    #: The member that each weight belongs to, ``[K]``.
    member: Tensor
    #: Whether it is trained with the network, by the ELBO. If not, it is found afterwards.
    is_variational = True
    is_ready = True

    def __init__(self, counts: Sequence[int], std: Tensor) -> None:
        super().__init__()
        self._set_counts(counts, std.device)

    def draw(self, mean: Tensor, samples: int, generator: torch.Generator | None) -> Tensor:
        """``[samples, K]`` draws around ``mean``, ``[K]``, differentiable in it and in the
        posterior's parameters."""
        raise NotImplementedError

    def log_prob(self, mean: Tensor, draws: Tensor) -> Tensor:
        """Each member's log-density at each of the ``draws``: ``[samples, members]``."""
        raise NotImplementedError

    def std(self) -> Tensor:
        """Each weight's marginal std, ``[K]``."""
        raise NotImplementedError

    def shift(self) -> Tensor | float:
        """How far the average draw lies from the ``mean`` that :meth:`draw` is given."""
        return 0

    def kl(self, mean: Tensor, draws: Tensor, prior: Prior) -> Tensor:
        """Each member's KL to the prior, ``[members]``. Override it to use a closed form.

        ``mean`` and ``draws`` are measured from the prior's centre.
        """
        return self.monte_carlo_kl(mean, draws, prior)

    def monte_carlo_kl(self, mean: Tensor, draws: Tensor, prior: Prior) -> Tensor:
        return (self.log_prob(mean, draws) - self.log_prior(prior, draws)).mean(0)

    def log_prior(self, prior: Prior, draws: Tensor) -> Tensor:
        """``[samples, members]``"""
        if prior.dimension is None:
            return self.sum_by_member(prior.log_prob(draws))
        return prior.log_prob(draws.view(len(draws), len(self.counts), -1))

    def sum_by_member(self, values: Tensor) -> Tensor:
        """From ``[..., K]`` to ``[..., members]``."""
        if values.ndim == 1 and values.is_cpu and not torch.is_grad_enabled():  # it is faster
            return torch.segment_reduce(values, "sum", lengths=torch.tensor(self.counts))
        totals = values.new_zeros(*values.shape[:-1], len(self.counts))
        return totals.index_add(-1, self.member, values)

    def draws_in_groups(self, mean: Tensor, samples: int, size: int, seed: int) -> Iterator[Tensor]:
        """A prediction's draws, ``size`` at a time. They must not depend on ``size``."""
        generator = _random.generator(seed, mean.device)
        for start in range(0, samples, size):
            count = min(size, samples - start)
            yield torch.cat([self.draw(mean, 1, generator) for _ in range(count)])

    def settle(self, layout: Layout) -> None:
        """Note the weights to which it now belongs."""

    def at(self, layout: Layout) -> Self:
        """Itself; or one that is not ready, if it belongs to other weights."""
        return self

    def outputs(
        self, network: BatchedNetwork, layout: Layout, draws: Tensor, x: Inputs, **how: Any
    ) -> Tensor:
        return network(layout, draws, x, **how)

    def predict(
        self, network: BatchedNetwork, layout: Layout, likelihood: Likelihood, x: Inputs, **how: Any
    ) -> Predictive:
        return Predictive(chunks.outputs(network, layout, self, x, **how), likelihood)

    def state(self) -> dict[str, Tensor]:
        """What is saved besides the means and the marginal stds, each ``[K, ...]``."""
        tensors = {**dict(self.named_parameters()), **dict(self.named_buffers())}
        return {name: tensor for name, tensor in tensors.items() if name != "member"}

    def restore(self, counts: Sequence[int], std: Tensor, state: Mapping[str, Tensor]) -> None:
        """Become the posterior of other weights. Parameters stay the same objects."""
        self._set_counts(counts, std.device)
        self.check_state(state)
        for name, tensor in self.state().items():
            tensor.data, tensor.grad = state[name].detach().to(tensor, copy=True), None

    def check_state(self, state: Mapping[str, Tensor]) -> None:
        for name, own in self.state().items():
            columns = own.shape[1:] if self.is_variational else state[name].shape[1:]
            if state[name].shape != (len(self.member), *columns):
                raise ValueError(
                    f"{type(self).__name__}.{name} must have a row for each Bayesian weight: shape "
                    f"{(len(self.member), *columns)}; got {tuple(state[name].shape)}"
                )

    def _set_counts(self, counts: Sequence[int], device: torch.device) -> None:
        self.counts = tuple(counts)
        member = torch.repeat_interleave(torch.tensor(self.counts, device="cpu"))
        self.register_buffer("member", member.to(device))

    def _save_to_state_dict(self, *args: Any) -> None:
        """PartialBayes saves ``state()``."""

    def _load_from_state_dict(self, *args: Any) -> None:
        """PartialBayes calls ``restore``."""
