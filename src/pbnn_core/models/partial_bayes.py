"""An ensemble of networks in which only some weights are Bayesian."""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pbnn_core import _checks, _random
from pbnn_core.models import _bayesian_state, _choices, _conditioning, _saving, _start, batches
from pbnn_core.models._batched import chunks, hooks, inputs, precision
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Dense, Layout
from pbnn_core.models._batched.template import Output
from pbnn_core.models.likelihoods import (
    GaussianLikelihood,
    Likelihood,
    for_members,
    log_prob_of_rows,
    with_member_axis,
)
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.posteriors import FAMILIES, Laplace, MeanField, Posterior, linearised
from pbnn_core.models.posteriors.conditioned import Conditioned
from pbnn_core.models.predictive import Predictive
from pbnn_core.models.priors import GaussianPrior, ScaleMixturePrior, SparseInputs, as_prior
from pbnn_core.models.selection import rules


class PartialBayes(nn.Module):
    """Independent copies of a network, each with a posterior on some of its weights.

    The other weights are points. Fraction 0 is a plain network and fraction 1 is Bayes by
    Backprop. The module that you pass is copied and never changed. Tied weights stay tied, frozen
    ones stay frozen and are never Bayesian, and layers handed over in eval mode stay in it.

    Args:
        network: A function that builds a module, called once a member, or a module, whose
            weights are every member's start. Its output has rows on the first axis.
        fraction: The share of the P trainable weights that is Bayesian, exactly
            ``round(fraction * P)`` of them; or a list, one a member. The default is all the
            weights that ``select`` names, or else 0.1; but ``fit`` may then choose another.
        count: The number of Bayesian weights, or a list of them, in place of ``fraction``.
        within: One or more names or patterns of layers or parameters, such as ``"encoder.*"``.
            Only their weights are chosen from, and P is their number.
        members: The size of the ensemble: 1, or the length of such a list, if not given.
        select: ``"random"``, with a fresh mask a member; ``"importance"``, which
            :meth:`condition` draws, favouring weights that the outputs depend on;
            ``"magnitude"``, the largest starting
            values; ``"last_layer"``, the last one defined; ``"biases"``; one or more patterns of
            parameter names, such as ``"head.*"``, of which a ``fraction`` or a ``count`` takes a
            random part; a dict from names to boolean masks or to
            scores (the highest are taken), each shaped like its parameter or ``[members, ...]``;
            or a :class:`LearnedMask`, which trains the networks first.
        prior: If not given it is inferred, or else ``GaussianPrior(1.0)``. A torch distribution
            may be over one weight, or over the vector of a member's Bayesian weights, in the
            order of its parameters.
        likelihood: If not given it is inferred, or else Gaussian with learned noise.
        inference: ``"auto"`` lets the first :func:`fit` or :meth:`condition` choose the posterior,
            and :ref:`infer what is not given <default-call>`. ``"laplace"``, a Gaussian with a full
            covariance around the trained weights, and ``"mcmc"``, a sampler's draws, name the
            posterior and infer the rest. Nothing is inferred with ``"mean_field"``, the paper's
            independent Gaussian on each weight, or with a subclass of :class:`Posterior`.
        rescale_prior: For ``"laplace"`` and ``"mcmc"``: divide each Bayesian weight's prior
            variance by its probability of being chosen, so that the subset stands for all
            P weights. By default this is done for a random choice and ``"importance"`` alone.
        kl: ``"closed"`` (for a :class:`GaussianPrior`), ``"sampled"``, or ``"auto"``, which is
            the closed form where there is one.
        prior_center: ``"zero"``, or ``"start"`` to shift the prior to the starting weights.
        weight_decay: Adds half of this, times the points' squared distance from the prior's
            centre, to the loss. ``1 / std**2`` puts the same prior on the points.
            With ``"laplace"`` and ``"mcmc"`` they have the prior unless this is given.
        train_points: ``False`` keeps the points fixed, stored once if the members agree on them.
        initial_std: The posterior's std before training.
        output: A key, position or function that picks a tensor from the network's result.
        independent_rows: Whether each row of the output comes from that row of the input alone,
            so that the input may be split. If not given, it is :ref:`found by trial <rows>`.
        seed: Fixes the starts and the masks.

    Example:
        >>> import pbnn_core as pb
        >>> model = pb.PartialBayes(lambda: pb.mlp(1, 40, 40, 1), fraction=[0, 0.1, 1], seed=0)
        >>> model.bayesian_counts
        (0, 176, 1761)
        >>> model(torch.zeros(7, 1), samples=5).shape
        torch.Size([5, 3, 7, 1])
        >>> model[1:].predict(torch.zeros(7, 1), seed=0).mean.shape
        torch.Size([7, 1])
    """

    #: What the last :meth:`condition` returned, also if :func:`fit` called it. It is not saved.
    diagnostics: dict[str, Tensor]
    inferred: dict[str, Any]

    def __init__(
        self,
        network: nn.Module | Callable[[], nn.Module],
        *,
        fraction: float | Sequence[float] | None = None,
        count: int | Sequence[int] | None = None,
        within: str | Sequence[str] | None = None,
        members: int | None = None,
        select: rules.Select | rules.Trained = "random",
        prior: GaussianPrior | ScaleMixturePrior | Distribution | None = None,
        likelihood: Likelihood | None = None,
        inference: str | type[Posterior] = "auto",
        rescale_prior: bool | None = None,
        kl: str = "auto",
        prior_center: str = "zero",
        weight_decay: float = 0.0,
        train_points: bool = True,
        initial_std: float = math.exp(-5),
        output: Output = None,
        independent_rows: bool | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        budgets = _start.budgets(fraction, count, members)
        _checks.one_of("independent_rows", independent_rows, (None, True, False))
        _checks.one_of("kl", kl, ("auto", "closed", "sampled"))
        _checks.one_of("prior_center", prior_center, ("zero", "start"))
        initial_std = _checks.positive("initial_std", initial_std)
        self.weight_decay = _checks.positive("weight_decay", weight_decay, or_zero=True)
        self.samples_kl = kl == "sampled"
        if not (isinstance(inference, type) and issubclass(inference, Posterior)):
            names = ("auto", *FAMILIES)
            _checks.one_of("inference (unless it is a subclass of Posterior)", inference, names)
        family = FAMILIES.get(inference, MeanField) if isinstance(inference, str) else inference
        self.inference, self.inferred, self.is_fitting = inference, {}, False
        is_unsaid = {
            "prior": prior is None,
            "likelihood": likelihood is None,
            "kl": kl == "auto",
            "subset": budgets[0] is None and rules.is_named(select, "random") and train_points,
        }
        self.unsaid = frozenset(name for name, holds in is_unsaid.items() if holds)
        self.prior = as_prior(prior)
        if kl == "closed" and not isinstance(self.prior, GaussianPrior):
            raise ValueError("kl='closed' needs a GaussianPrior; use kl='sampled' with this prior")
        likelihood = GaussianLikelihood() if likelihood is None else likelihood
        if not isinstance(likelihood, Likelihood):
            raise TypeError(f"likelihood must be an instance of Likelihood, got {likelihood!r}")
        self.likelihood = with_member_axis(likelihood, len(budgets))

        # What a checkpoint knows its model by.
        self.made_with = {
            "seed of the model": str(seed),
            "select": rules.summary(select) + ("" if within is None else f" within {within}"),
            "train_points": bool(train_points),
            "initial_std": initial_std,
        }
        self.starts_at_random = seed is None and not isinstance(network, nn.Module)
        self.selects_by_importance = rules.is_named(select, "importance")
        self.diagnostics, self.initial_std = {}, initial_std
        self.seed = seed = _random.resolve(seed)
        made = _start.networks(network, len(budgets), seed)
        self.batched_network = BatchedNetwork(made[0], output, independent_rows)
        trainable = {name: p for name, p in made[0].named_parameters() if p.requires_grad}
        rule, self.eligible = rules.narrow(select, within, list(trainable), budgets[0])
        start = functools.partial(_start.dense, made, centered=prior_center == "start", seed=seed)
        self._says_rescale = rescale_prior
        self._is_random = self.selects_by_importance or rules.is_named(rule, "random")
        build = functools.partial(self._build, trainable, family)
        means: dict[str, Tensor] = {}
        if isinstance(rule, rules.Trained):
            build(start([0] * len(made), "random", self.eligible), train_points=True)
            total = self.weight_layout.size_of(self.eligible)
            counts = [rules.exact_count(budget, total) for budget in budgets]
            scores, means = rule.learn(self, counts, initial_std, train_points, seed)
            dense = start(budgets, scores, self.eligible) | {"units": self.weight_layout.units}
        else:
            dense = start(budgets, rule, self.eligible)
        dense["mean"] = dense["mean"] | means
        build(dense, train_points=train_points)
        # By these, bayesian_state_dict knows which buffers training has changed.
        self.starting_buffers = {n: inputs.checksum(b[0]) for n, b in dense["buffer"].items()}
        if self.prior.dimension is not None and set(self.bayesian_counts) != {self.prior.dimension}:
            raise ValueError(
                f"prior is over {self.prior.dimension} weights, but the members have "
                f"{self.bayesian_counts} Bayesian ones"
            )
        _conditioning.check_options(self)

    def _build(
        self,
        trainable: Mapping[str, Tensor],
        family: type[Posterior],
        dense: Dense,
        *,
        train_points: bool,
    ) -> None:
        found = {name: hooks.of_tensor(p) for name, p in trainable.items() if hooks.of_tensor(p)}
        self.weight_layout = Layout(dense, list(trainable), train_points=train_points, hooks=found)
        self.set_posterior(family)

    def set_posterior(self, family: type[Posterior]) -> None:
        """A new one, for the weights that are Bayesian now.

        :meta private:
        """
        layout = self.weight_layout
        stds = torch.full_like(layout.index, self.initial_std, dtype=torch.float64)
        self.weight_posterior = posterior = family(layout.counts, stds)
        for part in (self.prior, self.likelihood, posterior):
            part.to(layout.loc)
        is_wanted = self._is_random if self._says_rescale is None else self._says_rescale
        self.rescale_prior = bool(is_wanted) and isinstance(posterior, Conditioned)
        if self.rescale_prior:
            shares = layout.loc.new_tensor(layout.counts) / layout.size_of(self.eligible)
            posterior.inclusion = shares.detach()[posterior.member]
        for name, tensor in self.weight_posterior.state().items():
            if tensor.shape[:1] != stds.shape:
                raise ValueError(
                    f"{family.__name__}.{name} must have a row for each of the {len(stds)} "
                    f"Bayesian weights, got shape {tuple(tensor.shape)}"
                )

    @property
    def infers_prior(self) -> bool:
        """:meta private:"""
        is_covered = bool(self.weight_decay) and not any(self.weight_layout.counts)
        return "prior" in self.unsaid and not is_covered or isinstance(self.prior, SparseInputs)

    @property
    def infers_noise(self) -> bool:
        """:meta private:"""
        return any(parameter.requires_grad for parameter in self.likelihood.parameters())

    @property
    def is_specified(self) -> bool:
        """:meta private:"""
        return not (self.infers_prior or self.infers_noise)

    @property
    def needs_kl(self) -> bool:
        """:meta private:"""
        return "kl" not in self.unsaid or not isinstance(self.prior, GaussianPrior)

    @property
    def needs_conditioning(self) -> bool:
        """:meta private:"""
        return bool(self._says_rescale or self.selects_by_importance)

    def moving(self) -> list[Tensor]:
        """All that training changes.

        :meta private:
        """
        return [*self.parameters(), *self.weight_layout.held("stateful").values()]

    def summary(self) -> str:
        """A few lines on the posterior, the likelihood, the prior and the training, as they were
        given or inferred."""
        return _choices.summary(self)

    @property
    def members(self) -> int:
        """The size of the ensemble."""
        return self.weight_layout.members

    @property
    def bayesian_counts(self) -> tuple[int, ...]:
        """How many Bayesian weights each member has."""
        return tuple(self.weight_layout.counts)

    @torch.no_grad()
    def posterior(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Copies of ``(mean, std)`` by parameter, each ``[members, *shape]``; points have std 0."""
        layout, posterior = self.weight_layout, self.weight_posterior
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

        old, posterior = self.weight_layout, copy.deepcopy(self.weight_posterior)
        dense = {kind: {n: pick(t) for n, t in part.items()} for kind, part in old.dense().items()}
        layout = old.repacked(dense)
        by_member = torch.arange(len(old.index), device=old.index.device).split(old.counts)
        rows = torch.cat([by_member[member] for member in index.tolist()])
        state = {name: tensor[rows] for name, tensor in posterior.state().items()}
        posterior.restore(layout.counts, posterior.std()[rows], state)
        replaced = {
            id(old): layout,
            id(self.weight_posterior): posterior,
            id(self.diagnostics): {name: pick(value) for name, value in self.diagnostics.items()},
            id(self.likelihood): for_members(self.likelihood, index),
        }
        return copy.deepcopy(self, replaced)

    def draw_weights(
        self, samples: int = 1, *, use_means: bool = False, generator: torch.Generator | None = None
    ) -> Tensor:
        """Differentiable draws ``[samples, members, P]`` of all the weights that training moves.

        With :meth:`outputs`, :meth:`log_likelihood` and :meth:`penalties` it makes an
        ``objective`` of your own. ``use_means=True`` puts each weight at its posterior mean.
        """
        return self.weight_layout.table(self._draw_bayesian(samples, use_means, generator))

    def _draw_bayesian(
        self, samples: int, use_means: bool, generator: torch.Generator | None
    ) -> Tensor:
        """``[samples, K]``"""
        samples, mean = _checks.count("samples", samples), self.weight_layout.bayesian_means()
        if use_means:
            return mean.expand(samples, -1)
        return self.weight_posterior.draw(mean, samples, generator)

    def _draw(self, samples: int, use_means: bool, generator: torch.Generator | None) -> Tensor:
        """A large network's draws leave out its fixed points."""
        if self.weight_layout.is_large:
            return self._draw_bayesian(samples, use_means, generator)
        return self.draw_weights(samples, use_means=use_means, generator=generator)

    def outputs(
        self, x: Inputs, draws: Tensor, *, per_member: bool = False, training: bool | None = None
    ) -> Tensor:
        """The networks' outputs ``[samples, members, N, ...]`` at the given ``draws``.

        With ``per_member``, ``x`` is ``[members, N, ...]``. ``training`` sets the layers' mode
        for this call, in place of the model's.
        """
        return self._outputs(x, draws, training, per_member=per_member)

    def _outputs(self, x: Inputs, draws: Tensor, training: bool | None, **how: bool) -> Tensor:
        layout, training = self.weight_layout, self.training if training is None else training
        shape = (layout.members, sum(layout.sizes))
        if draws.shape[1:] not in (shape, layout.index.shape):
            raise ValueError(
                f"draws must have shape [samples, {shape[0]}, {shape[1]}], as from draw_weights; "
                f"got {tuple(draws.shape)}"
            )
        return self.batched_network(layout, draws, x, training=training, **how)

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
        output = self._outputs(x, draws, training, per_member=per_member, widened=True)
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
        drawn = draws if draws.ndim == 2 else layout.gather(draws)
        mean, drawn = map(layout.from_center, (layout.bayesian_means(), drawn))
        if not isinstance(posterior, Conditioned):
            kl = Posterior.kl if self.samples_kl else type(posterior).kl
            terms = {"kl": kl(posterior, mean, drawn, self.prior)}
        elif layout.train_points and not self.weight_decay:
            means = layout.loc if layout.center is None else layout.loc - layout.center
            terms = {"prior": -self.prior.log_prob(means).sum(1)}
        else:
            terms = {"prior": -posterior.log_prior(self.prior, mean[None])[0]}
        if self.weight_decay:
            terms["decay"] = layout.squared_points() * (self.weight_decay / 2)
        return terms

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

        A conditioned Laplace posterior draws from the linearised network, in eval mode, and those
        outputs carry no gradient.
        """
        layout, posterior = self.weight_layout, self.weight_posterior
        if isinstance(posterior, Laplace) and posterior.deviations.numel() and not use_means:
            x = self.batched_network.prepared(x, layout)
            if per_member:
                inputs.check_members("x", x, self.members)
            draws = self._draw_bayesian(samples, False, generator)
            deviations = (draws - layout.bayesian_means()).detach()
            blocks = linearised.outputs(self.batched_network, layout, x, deviations, per_member)
            return torch.cat(list(blocks), 2)
        return self.outputs(x, self._draw(samples, use_means, generator), per_member=per_member)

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
        if isinstance(self.weight_posterior, Conditioned):  # these train the mode
            draws = self._draw(1, True, None)
        else:
            draws = self._draw(samples, False, generator)
        log_likelihood = self.log_likelihood(x, y, draws, per_member=per_member)
        penalties = self.penalties(draws)
        return negative_elbo(log_likelihood, penalties, dataset_size=dataset_size, weights=weights)

    def loss(
        self, x: Inputs, y: Tensor | None = None, *, dataset_size: int, **options: Any
    ) -> Tensor:
        """The negative ELBO, summed over members: the total of :meth:`loss_terms`."""
        terms = self.loss_terms(x, y, dataset_size=dataset_size, **options)
        return torch.stack(list(terms.values())).sum()

    def condition(
        self,
        x: Inputs,
        y: Any = None,
        *,
        batch_size: int | None = None,
        weights: Any = None,
        per_member: bool = False,
        seed: int | None = None,
        progress: bool = True,
        **options: Any,
    ) -> dict[str, Tensor]:
        """Find the ``"laplace"`` or ``"mcmc"`` posterior around the weights as they stand.

        :func:`fit` calls it. Call it yourself for a network that is trained already, and again
        after any training of your own. The data are given as to :func:`fit`. Layers are in eval
        mode. A prior or a noise that is neither given nor found by ``fit`` comes from these same
        rows. The time is linear in the rows. The memory does
        not grow with them, if ``"mcmc"`` has a ``batch_size`` or a DataLoader. Neither holds for
        a network whose :ref:`rows interact <rows>`.

        Args:
            options: For ``"laplace"``, ``tune_prior`` chooses each member's prior std by the
                marginal likelihood; by default, if no prior was given. For ``"mcmc"``: ``chains``
                (2), ``draws`` (200, and 1,000 if those do not mix),
                ``warmup`` (200), ``steps`` (32) and the other options of
                :func:`~pbnn_core.samplers.hmc`.

        Returns:
            Diagnostics with one value a member. ``"laplace"`` gives its ``"prior_std"``. ``"mcmc"``
            gives the ``"acceptance"``, the ``"divergences"``, and the worst ``"r_hat"`` and
            ``"effective_sample_size"`` of the predictions at some training rows. It warns if an
            R-hat exceeds 1.05. A member's chains start together, so they cannot see a far mode.
        """
        data = batches.for_model(self, x, y, weights, batch_size, per_member)
        seed = _random.resolve(seed)
        with _choices.undone_on_error(self):
            _conditioning.choose(self, data)
            self.diagnostics = _conditioning.condition(self, data, seed, progress, **options)
        return self.diagnostics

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
        options: dict[str, Any] = {"samples": _checks.count("samples", samples)}
        posterior: Posterior | None = self.weight_posterior
        is_missing = isinstance(posterior, Conditioned) and not posterior.is_ready
        if use_means or not any(self.bayesian_counts) or is_missing and self.is_fitting:
            posterior, options = None, {"seed": seed}
        elif is_missing:
            raise RuntimeError(
                "there is no posterior yet: call fit or condition first, or pass use_means=True"
            )
        else:
            options["seed"] = _random.derive(_random.resolve(seed), "predict")
        parts, likelihood = (
            (self.batched_network, self.weight_layout),
            copy.deepcopy(self.likelihood),
        )
        if isinstance(posterior, Laplace):
            return linearised.predict(
                *parts, posterior, likelihood, x, chunk_size=chunk_size, **options
            )
        return Predictive(
            chunks.outputs(*parts, posterior, x, chunk_size=chunk_size, **options), likelihood
        )

    def bayesian_state_dict(self) -> dict[str, Tensor]:
        """A copy of all that training has changed, without the network that it started from.

        For a mean-field posterior with ``train_points=False``, that is 16 bytes for each Bayesian
        weight of each member. Frozen weights are always left out. Store it with ``torch.save``.
        """
        return _bayesian_state.export(self)

    def load_bayesian_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take the masks and the posterior from a :meth:`bayesian_state_dict`.

        Raises:
            ValueError: This model was made from another base network, or has other members,
                another likelihood or another ``inference``. It is left as it was.
        """
        try:
            with _choices.undone_on_error(self):
                _bayesian_state.load(self, state)
        except ValueError as error:
            raise ValueError(f"cannot load this state: {error}") from None

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As for any module, but a state that is refused changes nothing."""
        with _choices.undone_on_error(self):
            self._prepare_for(state_dict)
            if strict and (problem := _saving.mismatch(state_dict, self.state_dict())):
                raise RuntimeError(f"cannot load this state_dict: {problem}")
            return super().load_state_dict(state_dict, strict, assign)

    def _prepare_for(self, state: Mapping[str, Any]) -> None:
        if "format_version" in state and int(state["format_version"]) <= _saving.VERSION:
            try:
                _choices.restore(self, state)
            except ValueError as error:
                raise RuntimeError(f"cannot load this state_dict: {error}") from None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Half precision is for the network alone."""
        for part in self.children() if recurse else ():
            part._apply(fn if part is self.weight_layout else precision.never_to_half(fn))  # noqa: SLF001 (as Module does)
        return super()._apply(fn, recurse=False)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        state = _saving.export(self.weight_layout, self.weight_posterior, _choices.export(self))
        destination.update({prefix + key: tensor for key, tensor in state.items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        self._prepare_for(state)
        own, parts = self.state_dict(), dict(self.named_children())
        try:
            _saving.load(state, own, self.weight_layout, self.weight_posterior)
        except ValueError as error:
            raise RuntimeError(f"cannot load this state_dict: {error}") from None
        for found, keys, known in ((missing, own, state), (unexpected, state, own)):
            # The likelihood reports its own keys.
            found += [prefix + k for k in keys if k not in known and k.split(".")[0] not in parts]
