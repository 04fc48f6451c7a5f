"""Holding rows out of a DataLoader, which does not say which rows a batch has."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from pbnn_core import _random
from pbnn_core.models._batched import inputs
from pbnn_core.models.batches import Batch, Batches, LoaderBatches, TensorBatches

_MOST_NUMBERS = 2**26  # in a data set that is read into memory
_MOST_BATCHES = 64  # that are held out


def in_memory(data: LoaderBatches) -> Batches:
    """One pass as tensors, in batches of the same size, if that is small and changes nothing.

    It would change something if the rows are augmented at random, interact, or differ in shape.
    """
    x, y = data.first_set
    numbers = sum(part.numel() for part in inputs.leaves((x, y))) * data.size // len(y)
    if numbers > _MOST_NUMBERS or not data.probe.is_independent or data.is_augmented():
        return data
    with _random.seeded(0):
        batches = [inputs.leaves(batch) for batch in data.one_pass()]
    if len({tuple(part.shape[1:] for part in batch) for batch in batches}) > 1:
        return data
    all_x, all_y = inputs.rebuilt((x, y), map(torch.cat, zip(*batches, strict=True)))
    return TensorBatches(data.model, all_x, all_y, batch_size=len(y))


def split(data: LoaderBatches, rows: int) -> tuple[LoaderBatches, list[Batch]]:
    """The data without items of about so many ``rows``, and the batches of those.

    A stream's items have no numbers, so its batches are read into memory and become the items.
    """
    loader = data.loader
    if isinstance(loader.dataset, IterableDataset) or type(loader) is not DataLoader:
        with _random.seeded(0):
            loader = DataLoader(list(loader), None, shuffle=True, collate_fn=lambda batch: batch)  # type: ignore[arg-type]
    is_batched = loader.batch_sampler is not None
    sampler: Any = loader.batch_sampler if is_batched else loader.sampler
    with _random.seeded(0):
        drawn = [list(each) if is_batched else [each] for each in sampler]
        items = sorted({item for each in drawn for item in each}, key=repr)
        size = len(drawn[0])
        count = min(math.ceil(rows / data.size * len(items)), _MOST_BATCHES * size, len(items) - 1)
        held = [items[i] for i in torch.randperm(len(items))[:count].tolist()]

        def loading(order: Any) -> DataLoader[Any]:
            how = {"batch_sampler": order} if is_batched else {"sampler": order, "batch_size": None}
            kept = ("collate_fn", "num_workers", "pin_memory", "worker_init_fn")
            return DataLoader(loader.dataset, **how, **{k: getattr(loader, k) for k in kept})

        order = [held[i : i + size] for i in range(0, count, size)] if is_batched else held
        batches = list(LoaderBatches(data.model, loading(order)).one_pass()) if held else []
    rest = loading(_Without(sampler, set(held), is_batched))
    return LoaderBatches(data.model, rest, data.size - sum(len(y) for _, y, _ in batches)), batches


class _Without:
    """A sampler less some items. Its batches are filled up again, so that they keep their size."""

    def __init__(self, sampler: Any, held: set[Any], is_batched: bool) -> None:
        self.sampler, self.held, self.is_batched = sampler, held, is_batched

    def __iter__(self) -> Iterator[Any]:
        if not self.is_batched:
            yield from (item for item in self.sampler if item not in self.held)
            return
        waiting: list[Any] = []
        for batch in self.sampler:
            waiting += [item for item in batch if item not in self.held]
            while len(waiting) >= len(batch) > 1 or (waiting and len(batch) == 1):
                yield waiting[: len(batch)]
                del waiting[: len(batch)]

    def __len__(self) -> int:
        with _random.seeded(0):
            return sum(1 for _ in self)
