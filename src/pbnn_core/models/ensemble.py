"""The mathematics of a partial Bayesian ensemble: its draws, its loss and its predictions."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from pbnn_core import _checks, _random
from pbnn_core.models._batched import chunks, inputs, precision
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.likelihoods import Likelihood, for_members, log_prob_of_rows
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.posterior import Posterior
from pbnn_core.models.predictive import Predictive
from pbnn_core.models.priors import Prior, SparseInputs

_MISSING = "there is no posterior yet: call fit or condition first, or pass use_means=True"
_STALE = (
    "the weights have changed since the posterior was found: call condition or fit again, or pass "
    "use_means=True"
)


class Ensemble(nn.Module):
    """All of :class:`PartialBayes` but how it is made, conditioned and saved."""

    batched_network: BatchedNetwork
    weight_layout: Layout  # the deterministic weights ("points"), and the Bayesian ones' means
    weight_posterior: Posterior  # how the Bayesian weights vary around those means
    prior: Prior
    likelihood: Likelihood

    # What its maker said.
    inference: str | type[Posterior]
    weight_decay: float
    initial_std: float
    monte_carlo_kl: bool
    rescale_prior: bool
    selects_at_random: bool
    selects_by_importance: bool
    needs_conditioning: bool  # by an option that only Laplace and MCMC have
    eligible: list[str]  # the parameters from which Bayesian weights are chosen
    unsaid: frozenset[str]  # any of "prior", "likelihood", "kl", "count" and "subset"
    seed: int

    inferred: dict[str, Any]  # plain data, which is saved as JSON
    is_fitting = False
    #: What the last :meth:`condition` returned, also if :func:`fit` called it. It is not saved.
    diagnostics: dict[str, Tensor]

    @property
    def members(self) -> int:
        """The size of the ensemble."""
        return self.weight_layout.members

    @property
    def bayesian_counts(self) -> tuple[int, ...]:
        """How many Bayesian weights each member has."""
        return tuple(self.weight_layout.counts)

    def draw_weights(
        self, samples: int = 1, *, use_means: bool = False, generator: torch.Generator | None = None
    ) -> Tensor:
        """Differentiable draws ``[samples, members, P]`` of all the weights that training moves.

        With :meth:`outputs`, :meth:`log_likelihood` and :meth:`penalties` it makes an
        ``objective`` of your own. ``use_means=True`` puts each weight at its posterior mean.
        """
        return self.weight_layout.table(self._draw(samples, use_means, generator))

    def _draw(self, samples: int, use_means: bool, generator: torch.Generator | None) -> Tensor:
        """``[samples, K]``, the Bayesian weights alone. Every method takes these too."""
        samples, mean = _checks.count("samples", samples), self.weight_layout.bayesian_means()
        if use_means:
            return mean.expand(samples, -1)
        posterior = self.current_posterior()
        if posterior is not self.weight_posterior and samples > 1:  # one may be for a training step
            raise RuntimeError(_STALE)
        return posterior.draw(mean, samples, generator)

    def current_posterior(self) -> Posterior:  # one that was found for other weights is forgotten
        return self.weight_posterior.at(self.weight_layout)

    def outputs(
        self, x: Inputs, draws: Tensor, *, per_member: bool = False, training: bool | None = None
    ) -> Tensor:
        """The networks' outputs ``[samples, members, N, ...]`` at the given ``draws``.

        With ``per_member``, ``x`` is ``[members, N, ...]``. ``training`` sets the layers' mode
        for this call, in place of the model's.
        """
        return self._run(x, draws, training, per_member=per_member)

    def _run(self, x: Inputs, draws: Tensor, training: bool | None, **how: bool) -> Tensor:
        layout, training = self.weight_layout, self.training if training is None else training
        shape = (layout.members, sum(layout.sizes))
        if draws.shape[1:] not in (shape, layout.index.shape):
            raise ValueError(
                f"draws must have shape [samples, {shape[0]}, {shape[1]}], as from draw_weights; "
                f"got {tuple(draws.shape)}"
            )
        how["training"] = training
        return self.current_posterior().outputs(self.batched_network, layout, draws, x, **how)

    def forward(
        self,
        x: Inputs,
        samples: int = 1,
        *,
        use_means: bool = False,
        generator: torch.Generator | None = None,
        per_member: bool = False,
    ) -> Tensor:
        """Differentiable outputs ``[samples, members, N, ...]``, one weight draw for all rows.

        ``x`` is a tensor, a tuple of arguments or a dict of keyword arguments. Weights are drawn
        in ``eval()`` mode too; ``use_means=True`` puts each at its posterior mean. With
        ``per_member``, ``x`` is ``[members, N, ...]``, and each member sees its own rows.

        A Laplace posterior draws from the linearised network, here and in :meth:`outputs` and
        :meth:`log_likelihood`. With that or a sampled one, layers are in eval mode.
        """
        draws = self._draw(samples, use_means, generator)
        is_variational = self.weight_posterior.is_variational
        # A posterior that was found after training belongs to the running statistics as they are.
        training = self.training and (is_variational or not self.current_posterior().is_ready)
        how = {"training": training, "per_member": per_member}
        if use_means:
            return self.batched_network(self.weight_layout, draws, x, **how)
        return self.outputs(x, draws, **how)

    def log_likelihood(
        self,
        x: Inputs,
        y: Any,
        draws: Tensor,
        *,
        per_member: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        """Of each row, at each of the ``draws``: ``[samples, members, N]``."""
        output = self._run(x, draws, training, per_member=per_member, widened=True)
        y = inputs.as_targets(self.batched_network.signature.targets(x, y), self.weight_layout.loc)
        if per_member:
            inputs.check_members("y", y, self.members)
        return log_prob_of_rows(self.likelihood, output, y, per_member=per_member)

    def penalties(self, draws: Tensor) -> dict[str, Tensor]:
        """``"kl"``, and ``"decay"`` if the model has weight decay, each ``[members]``.

        Where the KL has no closed form, it is estimated from the ``draws``. With ``"laplace"``
        and ``"mcmc"``, ``"prior"`` takes its place: the negative log-prior of the means.
        """
        layout, posterior = self.weight_layout, self.weight_posterior
        mean = layout.from_center(layout.bayesian_means())
        if posterior.is_variational:
            drawn = layout.from_center(draws if draws.ndim == 2 else layout.gather(draws))
            kl = posterior.monte_carlo_kl if self.monte_carlo_kl else posterior.kl
            terms = {"kl": kl(mean, drawn, self.prior)}
        elif layout.train_points and not self.weight_decay:  # the points have the prior too
            means = layout.loc if layout.center is None else layout.loc - layout.center
            terms = {"prior": -self.prior.log_prob(means).sum(1)}
        else:
            terms = {"prior": -posterior.log_prior(self.prior, mean[None])[0]}
        if self.weight_decay:
            terms["decay"] = layout.squared_points() * (self.weight_decay / 2)
        return terms

    def loss_terms(
        self,
        x: Inputs,
        y: Tensor | None = None,
        *,
        dataset_size: int,
        samples: int = 1,
        weights: Tensor | None = None,
        generator: torch.Generator | None = None,
        per_member: bool = False,
    ) -> dict[str, Tensor]:
        """The parts of :eq:`joint-objective` on a batch, each ``[members]``.

        ``"nll"`` is the expected negative log-likelihood, scaled from the batch up to
        ``dataset_size`` rows; ``"kl"`` is summed over the Bayesian weights; ``"decay"`` is there
        if the model has weight decay. ``weights``, ``[members, N]``, multiplies the rows' terms.
        With ``per_member``, ``x`` and ``y`` are ``[members, N, ...]``. A dict ``x`` may hold
        the targets as ``"labels"``.
        """
        # A posterior that is found after training needs the mode alone.
        if self.weight_posterior.is_variational:
            draws = self._draw(samples, False, generator)
        else:
            draws = self.weight_layout.loc[None]
        log_likelihood = self.log_likelihood(x, y, draws, per_member=per_member)
        penalties = self.penalties(draws)
        return negative_elbo(log_likelihood, penalties, dataset_size=dataset_size, weights=weights)

    def loss(
        self, x: Inputs, y: Tensor | None = None, *, dataset_size: int, **options: Any
    ) -> Tensor:
        """The negative ELBO, summed over members: the total of :meth:`loss_terms`."""
        terms = self.loss_terms(x, y, dataset_size=dataset_size, **options)
        return torch.stack(list(terms.values())).sum()

    def predict(
        self,
        x: Inputs,
        samples: int = 100,
        *,
        use_means: bool = False,
        chunk_size: int | None = None,
        seed: int | None = None,
    ) -> Predictive:
        """The mixture over ``samples`` weight draws of each member, with layers in eval mode.

        ``x`` may be a DataLoader, whose targets are ignored, and whose rows come out in the order
        in which it gives them. Later training does not change the result. It is computed
        ``chunk_size`` rows at a time, by default as many as fit in some tens of megabytes, unless
        the :ref:`rows interact <rows>`. ``use_means=True`` takes each member's posterior means in
        place of draws.

        A Laplace posterior predicts with the linearised network. With a :class:`GaussianLikelihood`
        its means, stds, densities and intervals are then exact, whatever ``samples`` is.
        """
        samples, posterior = _checks.count("samples", samples), self.current_posterior()
        parts = self.batched_network, self.weight_layout
        likelihood = copy.deepcopy(self.likelihood).requires_grad_(False)
        how: dict[str, Any] = {"seed": seed, "chunk_size": chunk_size}
        at_means = use_means or not any(self.bayesian_counts)
        with torch.set_grad_enabled(has_gradient := inputs.need_gradient(x)):
            if at_means or self.is_fitting and not posterior.is_ready:
                pred = Predictive(chunks.outputs(*parts, None, x, **how), likelihood)
            elif posterior.is_ready:
                how["seed"] = _random.derive(_random.resolve(seed), "predict")
                pred = posterior.predict(*parts, likelihood, x, samples=samples, **how)
            else:
                raise RuntimeError(_MISSING if posterior is self.weight_posterior else _STALE)
        pred.has_gradient = has_gradient
        return pred

    @torch.no_grad()
    def posterior(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Copies of ``(mean, std)`` by parameter, each ``[members, *shape]``; points have std 0."""
        layout, posterior = self.weight_layout, self.current_posterior()
        averages = layout.table(layout.bayesian_means()[None] + posterior.shift())[0]
        means, stds = (
            layout.dense()["mean"] | layout.split(averages),
            layout.scatter(posterior.std()),
        )
        return {name: (mean.clone(), stds[name].to(mean).clone()) for name, mean in means.items()}

    def __len__(self) -> int:
        return self.members

    def __getitem__(self, members: int | slice | Sequence[int]) -> Self:
        """A copy of some members, as a model of its own."""
        index = torch.arange(self.members)[members].reshape(-1)
        if len(index) == 0:
            raise IndexError(f"{members} selects none of the {self.members} members")

        def pick(tensor: Tensor) -> Tensor:
            if tensor.stride(0) == 0:  # shared, and to remain so
                return tensor[:1].expand(len(index), *tensor.shape[1:])
            return tensor[index.to(tensor.device)]

        old, posterior = self.weight_layout, copy.deepcopy(self.current_posterior())
        dense = {kind: {n: pick(t) for n, t in part.items()} for kind, part in old.dense().items()}
        layout = old.repacked(dense)
        by_member = torch.arange(len(old.index), device=old.index.device).split(old.counts)
        rows = torch.cat([by_member[member] for member in index.tolist()])
        state = {name: tensor[rows] for name, tensor in posterior.state().items()}
        posterior.restore(layout.counts, posterior.std()[rows], state)
        posterior.settle(layout)
        replaced = {
            id(old): layout,
            id(self.weight_posterior): posterior,
            id(self.diagnostics): {name: pick(value) for name, value in self.diagnostics.items()},
            id(self.likelihood): for_members(self.likelihood, index),
        }
        return copy.deepcopy(self, replaced)

    @property
    def infers_prior(self) -> bool:
        is_covered = bool(self.weight_decay) and not any(self.bayesian_counts)
        return "prior" in self.unsaid and not is_covered or isinstance(self.prior, SparseInputs)

    @property
    def infers_noise(self) -> bool:
        return any(parameter.requires_grad for parameter in self.likelihood.parameters())

    @property
    def is_specified(self) -> bool:
        return not (self.infers_prior or self.infers_noise)

    def moving(self) -> list[Tensor]:  # all that training changes
        return [*self.parameters(), *self.weight_layout.held("stateful").values()]

    def snapshot(self) -> Callable[[], None]:  # a function that puts the model back as it is now
        attributes = [
            (part, {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(part).items()})
            for part in self.modules()
        ]
        values = [(t, t.detach().clone()) for t in (*self.moving(), *self.likelihood.buffers())]
        values += [(t, t.detach()) for t in self.weight_posterior.buffers()]  # never overwritten

        def restore() -> None:
            for part, saved in attributes:
                vars(part).clear()
                vars(part).update(saved)
            for tensor, value in values:
                tensor.data, tensor.grad = value, None

        return restore

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.callback(self.snapshot())
            yield
            undo.pop_all()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Half precision is for the network alone."""
        for part in self.children() if recurse else ():
            part._apply(fn if part is self.weight_layout else precision.never_to_half(fn))  # noqa: SLF001 (as Module does)
        return super()._apply(fn, recurse=False)
