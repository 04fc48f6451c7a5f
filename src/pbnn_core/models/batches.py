"""Training batches, from tensors or from a DataLoader."""

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import count, islice
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    default_collate,
)

from pbnn_core import _checks, _random
from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models._batched.rows import Ends, Probe
from pbnn_core.models.likelihoods import CategoricalLikelihood
from pbnn_core.models.likelihoods.members import check_members_are_apart

Batch = tuple[Inputs, Tensor, Tensor | None]
_SAMPLE_NUMBERS = 2**24  # in the rows that stand for a data set


class Model(Protocol):
    """What the data ask of a ``PartialBayes``."""

    batched_network: BatchedNetwork
    weight_layout: Layout
    likelihood: Any

    @property
    def members(self) -> int: ...

    def predict(self, x: Inputs, *, use_means: bool, seed: int) -> Any: ...


class _Data:
    per_member = False
    _has_labels = False  # whether the targets came among the inputs

    def __init__(self, model: Model) -> None:
        self.model, self._network, self._layout = model, model.batched_network, model.weight_layout

    def _prepared(self, x: Inputs, y: Any) -> tuple[Inputs, Tensor]:
        return self._network.prepared(x, self._layout), inputs.as_targets(y, self._layout.loc)

    def _checksums_of(self, parts: Inputs) -> list[int]:
        like = self._layout.loc
        return [inputs.checksum(inputs.as_tensor("x", part, like)) for part in inputs.leaves(parts)]

    @property
    def first_set(self) -> tuple[Inputs, Tensor]:
        """Inputs that the network takes in one call, and their targets."""
        raise NotImplementedError

    @functools.cached_property
    def probe(self) -> Probe:
        return Probe(self._network, self._layout, self.first_set[0]).settled()

    @property
    def example(self) -> tuple[Inputs, Tensor]:
        """As many inputs and targets as are at hand."""
        return self.first_set

    def some_rows(self, rows: slice) -> tuple[Inputs, Tensor]:
        """Of the example; or a whole data set, if its rows cannot be parted."""
        return inputs.take(self.example, rows) if self.probe.is_independent else self.first_set

    @functools.cached_property
    def first_output(self) -> Tensor:
        """``[1, members, rows, ...]``, for the first rows of the example."""
        x, y = self.some_rows(slice(self.probe.fewest_rows))
        output = next(self.model.predict(x, use_means=True, seed=0).blocks())
        if not self.probe.is_independent and y.shape[:1] != output.shape[2:3]:
            raise ValueError(
                f"y must have {output.shape[2]} rows, as the network's output has for an x of "
                f"shapes {inputs.shapes(x)}; got {tuple(y.shape)}. Recurrent and attention layers "
                "may need batch_first=True"
            )
        return output

    @property
    def has_one_label(self) -> bool:
        """Whether a row's outputs are the logits of a single class label."""
        return type(self.model.likelihood) is CategoricalLikelihood and self.first_output.ndim == 4

    @functools.cached_property
    def ends(self) -> Ends:
        return self.probe.ends()

    @property
    def first_weights(self) -> str | None:
        """The name of the trained matrix that has a column for each column of a table ``x``."""
        if not (first := self.ends.first) or not self._layout.train_points:
            return None
        name, (x,) = f"{first.name}.weight".lstrip("."), inputs.leaves(self.first_set[0])
        is_table = issubclass(first.kind, nn.Linear) and first.shape[1:] == x.shape[1:]
        return name if is_table and x.ndim == 2 and name in self._layout.packed else None

    def indicators(self) -> Tensor:
        """Which columns of such a table take two values at most."""
        (x,) = inputs.leaves(self.samples_by_member()[0][0])
        return ((x == x.amin(0)) | (x == x.amax(0))).all(0)

    def set_of(self, member: int) -> tuple[Inputs, Tensor]:
        return self.first_set

    def samples_by_member(self) -> list[tuple[Inputs, Tensor]]:
        """As many rows of positive weight as are cheap to look at: of each member, or one set if
        all have the same."""
        raise NotImplementedError

    def checked(self) -> Self:
        """Against the model's network and likelihood."""
        likelihood, output, (x, y) = self.model.likelihood, self.first_output, self.example
        check_members_are_apart(likelihood, output, y)
        likelihood.check_targets(y, output)
        if self._has_labels and not callable(self._network.template.output):
            _check_shifted(x, y)
        return self


class TensorBatches(_Data):
    """Batches cut from an endless run of shuffles, so that every one has the same shape. Rows that
    interact are never parted, whatever ``batch_size`` is."""

    def __init__(
        self,
        model: Model,
        x: Inputs,
        y: Any,
        weights: Any = None,
        batch_size: int | None = None,
        per_member: bool = False,
    ) -> None:
        super().__init__(model)
        self.x, self.y = self._prepared(x, self._network.signature.targets(x, y))
        self._has_labels = y is None
        self.per_member, like, members = per_member, self._layout.loc, model.members
        if per_member:
            inputs.check_members("x", self.x, members)
            inputs.check_members("y", self.y, members)
        inputs.check_finite(self._swapped(self.x))
        x, y = self.first_set
        self.size = self.batch_size = len(torch.atleast_1d(y))
        if self.probe.is_independent and y.shape[:1] != (self.probe.rows,):
            shape = tuple(self.y.shape)
            raise ValueError(f"y must have {self.probe.rows} rows, as x has; got {shape}")
        if batch_size is not None:
            batch_size = _checks.count("batch_size", batch_size)
            if self.probe.is_independent:
                self.batch_size = min(batch_size, self.size)
        self.weights = None
        if weights is not None:
            weights = inputs.as_tensor("weights", weights, like).to(like.dtype)
            if weights.shape not in ((self.size,), (members, self.size)):
                raise ValueError(
                    f"weights must have shape {(members, self.size)} or {(self.size,)}, "
                    f"got {tuple(weights.shape)}"
                )
            if not weights.is_meta and not (weights.isfinite() & (weights >= 0)).all():
                raise ValueError("weights must be finite and not negative")
            self.weights = weights.expand(members, -1)

    @property
    def first_set(self) -> tuple[Inputs, Tensor]:
        return self.set_of(0)

    def set_of(self, member: int) -> tuple[Inputs, Tensor]:
        return inputs.take((self.x, self.y), member) if self.per_member else (self.x, self.y)

    def weights_or_ones(self) -> Tensor:
        ones = self._layout.loc.new_ones(1, self.size).expand(self.model.members, -1)
        return ones if self.weights is None else self.weights

    @functools.cached_property
    def team(self) -> Tensor:
        """A number for each member: 0 for all if they have the same rows, and otherwise its own."""
        counted = self.weights_or_ones() > 0
        if not counted.any(1).all():
            raise ValueError("weights must be above 0 in some row of every member")
        return torch.arange(len(counted)) * (self.per_member or bool((counted != counted[0]).any()))

    def samples_by_member(self) -> list[tuple[Inputs, Tensor]]:
        found = []
        for member in self.team.unique().tolist():
            (x, y), rows = self.set_of(member), self.weights_or_ones()[member].nonzero()[:, 0]
            if self.probe.is_independent:
                numbers = sum(part.numel() for part in inputs.leaves((x, y)))
                rows = rows[:: numbers // _SAMPLE_NUMBERS + 1]
                x = inputs.take(x, rows)
            found.append((x, y[rows]))
        return found

    def subset(self, rows: Tensor) -> Self:
        other = copy.copy(self)
        other.x, other.y, other.weights = self.take(rows)
        other.size, other.batch_size = len(rows), min(self.batch_size, len(rows))
        other.probe = Probe(self._network, self._layout, other.first_set[0]).settled()
        return other

    def repeated(self, times: int) -> Batch:
        """All rows, for a model that has each member so many times."""
        count = times * self.model.members
        x, y = inputs.cycle((self.x, self.y), count) if self.per_member else (self.x, self.y)
        return x, y, inputs.cycle(self.weights, count)

    @property
    def example(self) -> tuple[Inputs, Tensor]:
        if not self.per_member:
            return self.x, self.y
        return inputs.apply(lambda part: part.flatten(0, 1), self._swapped((self.x, self.y)))

    def _swapped(self, data: Inputs) -> Inputs:
        """Between members first and rows first."""
        return inputs.apply(lambda part: part.transpose(0, 1), data) if self.per_member else data

    def summary(self) -> dict[str, Any]:
        """Numbers that differ if the data or the batches do."""
        parts = self._swapped((self.x, self.y)), self.weights
        return {"data": [self.batch_size, *self._checksums_of(parts)]}

    def one_pass(self) -> Iterator[Batch]:
        if self.batch_size == self.size:
            return iter([(self.x, self.y, self.weights)])
        return map(self.take, self.probe.slices(self.batch_size))

    def take(self, rows: Tensor | slice) -> Batch:
        x, y = self._swapped(inputs.take(self._swapped((self.x, self.y)), rows))
        return x, y, None if self.weights is None else self.weights[:, rows]

    def start_at(self, step: int, seed: int) -> Iterator[Batch]:
        while self.batch_size == self.size:
            yield self.x, self.y, self.weights
        first, skip = divmod(step * self.batch_size, self.size)
        device = self.y.device
        queue = torch.empty(0, dtype=torch.long, device=device)
        for epoch in count(first):
            generator = _random.generator(_random.derive(seed, "shuffle", epoch), device)
            order = torch.randperm(self.size, generator=generator, device=device)
            queue, skip = torch.cat([queue, order[skip:]]), 0
            while len(queue) >= self.batch_size:
                rows, queue = queue[: self.batch_size], queue[self.batch_size :]
                yield self.take(rows)


class LoaderBatches(_Data):
    """A DataLoader's batches, pass after pass. Its size is the rows of targets in one pass."""

    def __init__(self, model: Model, loader: DataLoader[Any], size: int = 0) -> None:
        """A ``size`` spares reading the loader to count its rows."""
        super().__init__(model)
        self.loader = loader
        try:
            len(loader)
        except TypeError:  # it may never end
            raise ValueError(
                "the DataLoader's data set and sampler must have a length, to weigh the likelihood "
                "against the KL; otherwise call model.loss(..., dataset_size=...) in a loop of "
                "your own"
            ) from None
        self.size, self._batches = (size, len(loader)) if size else self._count()
        if not self._batches:
            raise ValueError("the DataLoader must give at least one batch")

    def _count(self) -> tuple[int, int]:
        """The rows and the batches. Only torch's own batching is known without reading a pass."""
        loader, sampler = self.loader, self.loader.batch_sampler
        is_usual = type(loader) is DataLoader and loader.collate_fn is default_collate
        is_usual = is_usual and not isinstance(loader.dataset, IterableDataset)
        if is_usual and type(sampler) is BatchSampler and isinstance(sampler.sampler, Sized):
            return min(len(sampler.sampler), len(loader) * sampler.batch_size), len(loader)
        with _random.seeded(0):
            targets = (self._network.signature.inputs_and_targets(batch)[1] for batch in loader)
            sizes = [len(torch.atleast_1d(inputs.as_targets(y, self._layout.loc))) for y in targets]
        return sum(sizes), len(sizes)

    @functools.cached_property
    def first_set(self) -> tuple[Inputs, Tensor]:
        with _random.seeded(0):
            for x, y, _ in self.one_pass():
                return x, y
        raise ValueError("the DataLoader gave no batch on another pass over its data")

    def summary(self) -> dict[str, Any]:
        loader = self.loader
        return {
            "data": [self.size, self._batches],
            "DataLoader": [loader.batch_size, loader.drop_last, type(loader.sampler).__name__],
            "rows": self._checksums(0) if self._checksums(0) == self._checksums(0) else None,
        }

    def is_augmented(self) -> bool:
        """Whether an item of the data set differs from one reading to the next."""
        return self._checksums(0) != self._checksums(1)

    def samples_by_member(self) -> list[tuple[Inputs, Tensor]]:
        first = inputs.leaves(self.first_set)
        if not self.probe.is_independent:
            return [self.first_set]
        with _random.seeded(0):
            count = min(_SAMPLE_NUMBERS // sum(part.numel() for part in first) + 1, 100)
            batches = [inputs.leaves(batch) for batch in islice(self.one_pass(), count)]
        shapes = [part.shape[1:] for part in first]
        alike = [batch for batch in batches if [part.shape[1:] for part in batch] == shapes]
        return [inputs.rebuilt(self.first_set, map(torch.cat, zip(*alike or [first], strict=True)))]

    def _checksums(self, seed: int) -> list[int] | None:
        """Of rows from all over the data set, since reading it whole may take long."""
        loader, dataset = self.loader, self.loader.dataset
        if isinstance(dataset, IterableDataset) or not loader.batch_size:
            return None
        is_subset = isinstance(loader.sampler, SubsetRandomSampler | Sequence)
        with _random.seeded(seed):
            is_whole = isinstance(dataset, Sized) and not is_subset
            numbers = range(len(dataset)) if is_whole else sorted(loader.sampler)  # type: ignore[arg-type]
            items = [dataset[i] for i in numbers[:: max(len(numbers) // 256, 1)]]
            return self._checksums_of(self._split(loader.collate_fn(items)))

    def one_pass(self) -> Iterator[Batch]:
        return map(self._split, self.loader)

    def start_at(self, step: int, seed: int) -> Iterator[Batch]:
        first, skip = divmod(step, self._batches)
        for epoch in count(first):
            # A loader draws its shuffle from the global generator as it gives its first batch.
            with _random.seeded(_random.derive(seed, "shuffle", epoch)):
                batches: Iterable[Any] = iter(self.loader)
                head = list(islice(batches, skip + 1))[skip:] if skip else list(islice(batches, 1))
            if not head and not skip:
                raise ValueError("the DataLoader gave no batch on another pass over its data")
            skip = 0
            yield from map(self._split, head)
            yield from map(self._split, batches)

    def _split(self, batch: Any) -> Batch:
        self._has_labels = isinstance(batch, Mapping)
        return *self._prepared(*self._network.signature.inputs_and_targets(batch)), None


Batches = TensorBatches | LoaderBatches


def for_model(
    model: Model, x: Inputs, y: Any, weights: Any, batch_size: int | None, per_member: bool
) -> Batches:
    """They are yet to be checked, since the likelihood may depend on them."""
    if not isinstance(x, DataLoader):
        return TensorBatches(model, x, y, weights, batch_size, per_member)
    if y is None and weights is None and batch_size is None and not per_member:
        return LoaderBatches(model, x)
    raise ValueError("with a DataLoader, leave out y, batch_size, weights and per_member")


def _check_shifted(x: Inputs, labels: Tensor) -> None:
    """A language model from Hugging Face shifts its labels inside its own loss, which is unused."""
    tokens = x.get("input_ids") if isinstance(x, Mapping) else None
    if isinstance(tokens, Tensor) and tokens.shape == labels.shape and tokens.ndim == 2:
        is_known = labels >= 0
        if is_known.sum() > len(labels) and (tokens == labels)[is_known].all():
            raise ValueError(
                "the labels repeat input_ids, so the network would learn to copy its input; to "
                "predict the next token, shift them one place left and end each row with -100"
            )
