"""Training batches, from tensors or from a DataLoader."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import chain, count, islice
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import data

from pbnn_core import _checks, _random
from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.rows import Layer, Probe
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.likelihoods import CategoricalLikelihood, check_members_are_apart

Batch = tuple[Inputs, Tensor, Tensor | None]
Rows = tuple[Inputs, Tensor]
_SAMPLE_NUMBERS = 2**24  # in the rows that stand for a data set
_MOST_NUMBERS = 2**26  # in a DataLoader that is read into memory
_MOST_BATCHES = 64  # that are held out of one


class _Data:
    """What a ``model`` and its data tell of each other."""

    per_member = False
    _has_labels = False  # whether the targets came among the inputs
    #: Inputs that the network takes in one call, and their targets.
    first_set: Rows

    def __init__(self, model: Ensemble) -> None:
        self.model, self._network, self._layout = model, model.batched_network, model.weight_layout

    def _prepared(self, x: Inputs, y: Any) -> Rows:
        return self._network.prepared(x, self._layout), inputs.as_targets(y, self._layout.loc)

    def _checksums_of(self, parts: Inputs) -> list[int]:
        like = self._layout.loc
        return [inputs.checksum(inputs.as_tensor("x", part, like)) for part in inputs.leaves(parts)]

    @functools.cached_property
    def probe(self) -> Probe:
        return Probe(self._network, self._layout, self.first_set[0])

    @property
    def example(self) -> Rows:
        """As many inputs and targets as are at hand."""
        return self.first_set

    def set_of(self, member: int) -> Rows:
        return self.first_set

    def some_rows(self, rows: slice) -> Rows:
        """Of the example; or a whole data set, if its rows cannot be parted."""
        return inputs.take(self.example, rows) if self.probe.is_independent else self.first_set

    def samples_by_member(self) -> list[Rows]:
        """As many rows of positive weight as are cheap to look at: of each member, or one set if
        all have the same."""
        raise NotImplementedError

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
    def ends(self) -> tuple[Layer | None, Layer | None]:
        return self.probe.ends()

    @property
    def first_weights(self) -> str | None:
        """The name of the trained matrix that has a column for each column of a table ``x``."""
        if not (first := self.ends[0]) or not self._layout.train_points:
            return None
        name, (x,) = f"{first.name}.weight".lstrip("."), inputs.leaves(self.first_set[0])
        is_table = issubclass(first.kind, nn.Linear) and first.shape[1:] == x.shape[1:]
        return name if is_table and x.ndim == 2 and name in self._layout.packed else None

    def indicators(self) -> Tensor:
        """Which columns of such a table take two values at most."""
        (x,) = inputs.leaves(self.samples_by_member()[0][0])
        return ((x == x.amin(0)) | (x == x.amax(0))).all(0)

    def checked(self) -> Self:
        """Against the model's network and likelihood."""
        likelihood, output, (x, y) = self.model.likelihood, self.first_output, self.example
        check_members_are_apart(likelihood, output, y)
        likelihood.check_targets(y, output)
        # A language model from Hugging Face shifts its labels inside its own loss, which is unused.
        tokens: Any = x.get("input_ids") if self._has_labels else None
        is_text = getattr(tokens, "shape", None) == y.shape and y.ndim == 2
        is_copy = is_text and (y >= 0).sum() > len(y) and (tokens == y)[y >= 0].all()
        if is_copy and not callable(self._network.template.output):
            raise ValueError(
                "the labels repeat input_ids, so the network would learn to copy its input; to "
                "predict the next token, shift them one place left and end each row with -100"
            )
        return self

    def check_batch_size(self) -> None:
        """For training, whose batches are not just a way to save memory."""


class TensorBatches(_Data):
    """Batches cut from an endless run of shuffles, so that every one has the same shape. Rows that
    interact are never parted, whatever ``batch_size`` is."""

    def __init__(
        self,
        model: Ensemble,
        x: Inputs,
        y: Any,
        weights: Any = None,
        batch_size: int | None = None,
        per_member: bool = False,
    ) -> None:
        super().__init__(model)
        self.x, self.y = self._prepared(x, self._network.signature.targets(x, y))
        self._has_labels, self.per_member, members = y is None, per_member, model.members
        if per_member:
            inputs.check_members("x", self.x, members)
            inputs.check_members("y", self.y, members)
        inputs.check_finite(self._swapped(self.x))
        self.first_set = x, y = self.set_of(0)
        self.size = len(torch.atleast_1d(y))
        if y.shape[:1] != (self.probe.rows,) and self.probe.is_independent:
            shape = tuple(self.y.shape)
            raise ValueError(f"y must have {self.probe.rows} rows, as x has; got {shape}")
        self._asked = self.size if batch_size is None else _checks.count("batch_size", batch_size)
        is_cut = self._asked < self.size and self.probe.is_independent
        self.batch_size = self._asked if is_cut else self.size
        if weights is not None:
            weights = inputs.as_tensor("weights", weights, self._layout.loc).to(self._layout.loc)
            if weights.shape not in ((self.size,), (members, self.size)):
                raise ValueError(
                    f"weights must have shape {(members, self.size)} or {(self.size,)}, "
                    f"got {tuple(weights.shape)}"
                )
            if not weights.is_meta and not (weights.isfinite() & (weights >= 0)).all():
                raise ValueError("weights must be finite and not negative")
        self.weights = None if weights is None else weights.expand(members, -1)

    def check_batch_size(self) -> None:
        if self._asked < self.batch_size:
            raise ValueError(
                "batch_size parts rows that the network takes together, and so changes its "
                "answers. Leave it out; or pass a DataLoader of inputs that stand alone, such as "
                "whole graphs; or, if any batch will do, make the model with independent_rows=True"
            )

    def in_memory(self) -> Self:
        return self

    def set_of(self, member: int) -> Rows:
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

    def samples_by_member(self) -> list[Rows]:
        found = []
        for member in self.team.unique().tolist():
            (x, y), rows = self.set_of(member), self.weights_or_ones()[member].nonzero()[:, 0]
            if self.probe.is_independent:
                rows = rows[:: _numbers((x, y)) // _SAMPLE_NUMBERS + 1]
                x = inputs.take(x, rows)
            found.append((x, y[rows]))
        return found

    def subset(self, rows: Tensor) -> "TensorBatches":
        return TensorBatches(self.model, *self.take(rows), self.batch_size, self.per_member)

    def repeated(self, times: int) -> Batch:
        """All rows, for a model that has each member so many times."""
        count = times * self.model.members
        x, y = inputs.cycle((self.x, self.y), count) if self.per_member else (self.x, self.y)
        return x, y, inputs.cycle(self.weights, count)

    @property
    def example(self) -> Rows:
        rows = self._swapped((self.x, self.y))
        return inputs.apply(lambda part: part.flatten(0, 1), rows) if self.per_member else rows

    def _swapped(self, parts: Inputs) -> Inputs:
        """Between members first and rows first."""
        return inputs.apply(lambda part: part.transpose(0, 1), parts) if self.per_member else parts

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
        queue = self.y.new_empty(0, dtype=torch.long)
        for epoch in count(first):
            generator = _random.generator(_random.derive(seed, "shuffle", epoch), queue.device)
            order = torch.randperm(self.size, generator=generator, device=queue.device)
            queue, skip = torch.cat([queue, order[skip:]]), 0
            while len(queue) >= self.batch_size:
                rows, queue = queue[: self.batch_size], queue[self.batch_size :]
                yield self.take(rows)


class LoaderBatches(_Data):
    """A DataLoader's batches, pass after pass. Its size is the rows of targets in one pass."""

    def __init__(self, model: Ensemble, loader: data.DataLoader[Any], size: int = 0) -> None:
        """A ``size`` spares reading the loader to count its rows."""
        super().__init__(model)
        self.loader, sampler = loader, loader.batch_sampler
        try:
            self._batches = len(loader)
        except TypeError:  # it may never end
            raise ValueError(
                "the DataLoader's data set and sampler must have a length, to weigh the likelihood "
                "against the KL; otherwise call model.loss(..., dataset_size=...) in a loop of "
                "your own"
            ) from None
        # Only torch's own batching is known without reading a pass.
        is_usual = type(loader) is data.DataLoader and loader.collate_fn is data.default_collate
        self._is_stream = isinstance(loader.dataset, data.IterableDataset)
        if not size and is_usual and not self._is_stream and type(sampler) is data.BatchSampler:
            size = min(len(sampler.sampler), len(loader) * sampler.batch_size)  # type: ignore[arg-type]
        if not size:
            with _random.seeded(0):
                sizes = [len(torch.atleast_1d(y)) for _, y, _ in self.one_pass()]
            size, self._batches = sum(sizes), len(sizes)
        self.size = size
        if not self._batches:
            raise ValueError("the DataLoader must give at least one batch")
        with _random.seeded(0):
            self.first_set = self._next(self.one_pass())[:2]

    def _next(self, batches: Iterator[Any]) -> Any:
        if (batch := next(batches, None)) is None:
            raise ValueError("the DataLoader gave no batch on another pass over its data")
        return batch

    def summary(self) -> dict[str, Any]:
        loader = self.loader
        return {
            "data": [self.size, self._batches],
            "DataLoader": [loader.batch_size, loader.drop_last, type(loader.sampler).__name__],
            "rows": self._checksums(0) if self._checksums(0) == self._checksums(0) else None,
        }

    def _checksums(self, seed: int) -> list[int] | None:
        """Of rows from all over the data set, since reading it whole may take long."""
        loader, dataset = self.loader, self.loader.dataset
        if self._is_stream or not loader.batch_size:
            return None
        is_subset = isinstance(loader.sampler, data.SubsetRandomSampler | Sequence)
        with _random.seeded(seed):
            is_whole = isinstance(dataset, Sized) and not is_subset
            numbers = range(len(dataset)) if is_whole else sorted(loader.sampler)  # type: ignore[arg-type]
            items = [dataset[i] for i in numbers[:: max(len(numbers) // 256, 1)]]
            return self._checksums_of(self._batch(loader.collate_fn(items)))

    def _joined(self, most: int | None) -> tuple[Rows, bool]:
        """Of the first batches, those whose rows have the usual shapes; and whether all do."""
        with _random.seeded(0):
            batches = [inputs.leaves(batch) for batch in islice(self.one_pass(), most)]
        first = inputs.leaves(self.first_set)
        alike = [b for b in batches if [p.shape[1:] for p in b] == [p.shape[1:] for p in first]]
        parts = map(torch.cat, zip(*alike or [first], strict=True))
        return inputs.rebuilt(self.first_set, parts), len(alike) == len(batches)

    def samples_by_member(self) -> list[Rows]:
        most = min(_SAMPLE_NUMBERS // _numbers(self.first_set) + 1, 100)
        return [self._joined(most)[0] if self.probe.is_independent else self.first_set]

    def in_memory(self) -> "Batches":
        """As tensors, in batches of the same size, if they are small and that changes nothing."""
        rows = len(self.first_set[1])
        if _numbers(self.first_set) * self.size // rows > _MOST_NUMBERS:
            return self
        is_augmented = self._checksums(0) != self._checksums(1)
        if is_augmented or not self.probe.is_independent:
            return self
        (x, y), is_all = self._joined(None)
        return TensorBatches(self.model, x, y, batch_size=rows) if is_all else self

    def one_pass(self) -> Iterator[Batch]:
        return map(self._batch, self.loader)

    def start_at(self, step: int, seed: int) -> Iterator[Batch]:
        first, skip = divmod(step, self._batches)
        for epoch in count(first):
            # A loader draws its shuffle from the global generator as it gives its first batch.
            with _random.seeded(_random.derive(seed, "shuffle", epoch)):
                batches = islice(self.loader, skip, None)
                head = list(islice(batches, 1)) if skip else [self._next(batches)]
            yield from map(self._batch, chain(head, batches))
            skip = 0

    def _batch(self, given: Any) -> Batch:
        self._has_labels = isinstance(given, Mapping)
        return *self._prepared(*self._network.signature.inputs_and_targets(given)), None

    def split(self, rows: int) -> tuple["LoaderBatches", list[Batch]]:
        """The data without items of about so many ``rows``, and the batches of those.

        A stream's items have no numbers, so its batches are read into memory and become the items.
        """
        loader: Any = self.loader
        if self._is_stream or type(loader) is not data.DataLoader:
            with _random.seeded(0):
                loader = data.DataLoader(list(loader), None, True, collate_fn=lambda b: b)  # type: ignore[arg-type]
        with _random.seeded(0):
            is_batched = loader.batch_sampler is not None
            sampler = loader.batch_sampler if is_batched else loader.sampler
            drawn = [list(each) if is_batched else [each] for each in sampler]
            items, size = sorted({item for each in drawn for item in each}, key=repr), len(drawn[0])
            most = min(math.ceil(rows / self.size * len(items)), _MOST_BATCHES * size)
            held = [items[i] for i in torch.randperm(len(items))[: min(most, len(items) - 1)]]

            def loading(order: Any) -> data.DataLoader[Any]:
                kept = ("collate_fn", "num_workers", "pin_memory", "worker_init_fn")
                options = {name: getattr(loader, name) for name in kept}
                if is_batched:
                    return data.DataLoader(loader.dataset, batch_sampler=order, **options)
                return data.DataLoader(loader.dataset, None, sampler=order, **options)

            order = data.BatchSampler(held, size, drop_last=False) if is_batched else held
            batches = list(map(self._batch, loading(order)))
        rest = loading(_Without(sampler, set(held), is_batched))
        return LoaderBatches(self.model, rest, self.size - sum(len(b[1]) for b in batches)), batches


class _Without:
    """A sampler less some items. Its batches are filled up again, so that they keep their size."""

    def __init__(self, sampler: Any, held: set[Any], is_batched: bool) -> None:
        self.sampler, self.held, self.is_batched = sampler, held, is_batched

    def __iter__(self) -> Iterator[Any]:
        waiting: list[Any] = []
        for drawn in self.sampler:
            batch = drawn if self.is_batched else [drawn]
            waiting += [item for item in batch if item not in self.held]
            while len(waiting) >= len(batch) > 0:
                yield waiting[: len(batch)] if self.is_batched else waiting[0]
                del waiting[: len(batch)]

    def __len__(self) -> int:
        with _random.seeded(0):
            return sum(1 for _ in self)


Batches = TensorBatches | LoaderBatches


def for_model(
    model: Ensemble, x: Inputs, y: Any, weights: Any, batch_size: int | None, per_member: bool
) -> Batches:
    """They are yet to be checked, since the likelihood may depend on them."""
    if not isinstance(x, data.DataLoader):
        return TensorBatches(model, x, y, weights, batch_size, per_member)
    if y is None and weights is None and batch_size is None and not per_member:
        return LoaderBatches(model, x)
    raise ValueError("with a DataLoader, leave out y, batch_size, weights and per_member")


def for_validation(model: Any, given: Any, per_member: bool) -> Batches:
    if isinstance(given, data.DataLoader | Mapping):
        given = given, None
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"validation must be a DataLoader or a pair (x, y), got {given!r:.60}")
    return for_model(model, given[0], given[1], None, None, per_member)


def _numbers(rows: Rows) -> int:
    return sum(part.numel() for part in inputs.leaves(rows))
