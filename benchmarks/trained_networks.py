"""The networks of ``trained.py``, and their data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader

import pbnn_core as pb

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Problem(NamedTuple):
    network: nn.Module
    training: Any
    validation: Any
    test: Any
    unfamiliar: Any
    is_regression: bool = False


class Batches(DataLoader):
    """They are made beforehand, so that no time is that of loading."""

    def __init__(self, batches: list[Any], rows: int) -> None:
        super().__init__(range(rows))
        self.batches = batches

    def __iter__(self) -> Any:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


def loader(x: Tensor, y: Tensor, size: int) -> Batches:
    return Batches(list(zip(x.split(size), y.split(size), strict=True)), len(y))


def shuffled(name: str, **options: Any) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    x, y = map(torch.as_tensor, pb.datasets.load(name, **options))
    order = torch.randperm(len(y))
    return x[order], y[order]


def trained(
    network: nn.Module,
    x: Tensor,
    y: Tensor,
    other: Tensor,
    sizes: list[int],
    epochs: int,
    size: int,
) -> Problem:
    sets = list(zip(x[: sum(sizes)].split(sizes), y[: sum(sizes)].split(sizes), strict=True))
    loss = nn.MSELoss() if y.is_floating_point() else nn.CrossEntropyLoss()
    order = [rows for _ in range(epochs) for rows in torch.randperm(sizes[0]).split(64)]
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=len(order))
    for rows in order:
        optimizer.zero_grad()
        loss(network(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    sets.append((other[: sizes[2]], sets[2][1]))
    return Problem(network.eval(), *(loader(*each, size) for each in sets), y.is_floating_point())


def incomes() -> Problem:
    torch.manual_seed(0)
    frame, labels = pb.datasets.load("adult", as_frame=True)
    x = torch.tensor(pd.get_dummies(frame).to_numpy(float)).float()
    x, y = (x - x.mean(0)) / x.std(0).clamp_min(0.2), torch.tensor(pd.factorize(labels)[0])
    network = pb.mlp(x.shape[1], 16, 16, 2, activation="relu")
    return trained(network, x, y, columns_shuffled(x), [10_000, 2000, 5000], 10, 1000)


def columns_shuffled(x: Tensor) -> Tensor:
    return x.gather(0, torch.rand_like(x).argsort(0))


def proteins() -> Problem:
    x, y = (((a - a.mean(0)) / a.std(0)).float() for a in shuffled("protein"))
    network = pb.mlp(x.shape[1], 256, 256, 1, activation="relu")
    return trained(network, x, y.view(-1, 1), columns_shuffled(x), [10_000, 2000, 5000], 40, 1000)


def convolution(before: int, after: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = convolution(before, after, stride), convolution(after, after)
        self.skip = nn.Conv2d(before, after, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


def pixels(images: Tensor, channels: int, side: int) -> Tensor:
    images = images.float() / images.max()
    if images.ndim == 4 and images.shape[-1] == channels:
        images = images.movedim(-1, 1)
    return images.reshape(len(images), channels, side, side).contiguous()


def photographs() -> Problem:
    other, (x, y) = shuffled("cifar100")[0][:2000], shuffled("cifar10")
    blocks = Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    network = nn.Sequential(convolution(3, 16, 2), nn.ReLU(), *blocks, *head)
    x, other = pixels(x[:9500], 3, 32), pixels(other, 3, 32)
    return trained(network, x, y.long(), other, [6500, 1000, 2000], 8, 250)


def characters() -> Problem:
    x, y = shuffled("omniglot")
    small = [nn.functional.adaptive_avg_pool2d(pixels(part, 1, 105), 28) for part in x.split(2000)]
    x, y = torch.cat(small), y.long()
    layers = [
        each for a, b in [(1, 16), (16, 32), (32, 48)] for each in (convolution(a, b, 2), nn.ReLU())
    ]
    network = nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(768, 128), nn.ReLU(), nn.Linear(128, 1000)
    )
    return trained(network, x[y < 1000], y[y < 1000], x[y >= 1000], [14_000, 3000, 3000], 8, 250)


class Logits(nn.Module):
    """laplace-torch needs a network that takes one dict, and gives a tensor."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.inner(batch["input_ids"], batch["attention_mask"]).logits


def reviews() -> Problem:
    transformers.logging.set_verbosity_error()
    network = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenize = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    frame, rating = pb.datasets.load("vader", as_frame=True)
    frame = frame.assign(label=rating > 0)[rating.abs() > 0.5].sample(frac=1, random_state=0)

    def batches(corpus: str, start: int, stop: int) -> Batches:
        rows = frame[frame["corpus"] == corpus][start:stop]
        rows, made = rows.sort_values("text", key=lambda text: text.str.len()), []
        for part in (rows[i : i + 25] for i in range(0, len(rows), 25)):
            how: Any = {"padding": True, "truncation": True, "max_length": 32}
            tokens = tokenize(part["text"].tolist(), return_tensors="pt", **how)
            made.append({**tokens, "labels": torch.tensor(part["label"].to_numpy()).long()})
        return Batches(made, len(rows))

    sets = (batches("products", *ends) for ends in [(0, 250), (250, 500), (500, 900)])
    return Problem(Logits(network).eval(), *sets, batches("editorials", 0, 150))


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "Small MLP": incomes,
    "Regression MLP": proteins,
    "ResNet": photographs,
    "1,000 classes": characters,
    "DistilBERT": reviews,
}
