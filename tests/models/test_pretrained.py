"""A tiny stand-in for a classifier from Hugging Face, with batches as its collators give them."""

import io
from collections import UserDict
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils import data

import pbnn_core as pb
from pbnn_core.models import selection

pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed")
SHORT = {"chains": 2, "draws": 4, "warmup": 2, "steps": 2, "seed": 0, "progress": False}
FORMATS = Path(__file__).parents[1] / "formats"


class Classifier(nn.Module):
    def __init__(self, width=4, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.body = nn.Embedding(9, width), pb.mlp(width, width, width)
        self.norm, self.head = nn.BatchNorm1d(width), nn.Linear(width, 2)
        self.register_buffer("positions", torch.linspace(1, 2, 512))

    def forward(self, input_ids, attention_mask=None, labels=None, **others):
        assert labels is None and not others
        weights = (attention_mask * self.positions[: input_ids.shape[1]])[..., None]
        pooled = (self.body(self.embed(input_ids)) * weights).sum(1) / weights.sum(1)
        return {"logits": self.head(self.norm(pooled))}


ROWS = [{"tokens": torch.arange(1, 3 + row % 5), "label": row % 2} for row in range(10)]


def collate(rows):
    tokens = nn.utils.rnn.pad_sequence([row["tokens"] for row in rows], batch_first=True)
    labels = torch.tensor([row["label"] for row in rows])
    return UserDict(input_ids=tokens, attention_mask=(tokens > 0).long(), labels=labels)


BATCH = collate(ROWS)
INPUTS = {name: BATCH[name] for name in ("input_ids", "attention_mask")}


def wrap(network=None, **options):
    usual = {"members": 2, "output": "logits", "likelihood": pb.CategoricalLikelihood(), "seed": 0}
    return pb.PartialBayes(network or Classifier().eval(), **usual | options)


def masks(model):
    return {key[5:]: mask for key, mask in model.state_dict().items() if key.startswith("mask.")}


@pytest.mark.parametrize("inference", ["mean_field", "laplace", "mcmc"])
def test_a_batch_or_a_loader_of_them_does_what_tensors_do(inference, float64):
    def results(*whole, parts=None):
        model = wrap(inference=inference, prior=pb.GaussianPrior(1.0))
        history = pb.fit(model, *whole, steps=2, seed=0, condition=False)
        if inference != "mean_field":
            model.condition(*parts or whole, **SHORT if inference == "mcmc" else {})
        return history.terms, model.predict((parts or whole)[0], 4, seed=0).mean

    expected = results(INPUTS, BATCH["labels"])
    whole, parts = (data.DataLoader(ROWS, size, collate_fn=collate) for size in (10, 3))
    assert_close(results(BATCH), expected)
    assert_close(results(whole, parts=[parts]), expected)


def test_a_loss_a_reference_and_a_learned_mask_find_the_labels_too():
    def results(*given):
        model = wrap(select=pb.LearnedMask(*given, steps=1, samples=2))
        loss = model.loss(*given, dataset_size=10, generator=torch.Generator().manual_seed(0))
        return loss, pb.HMCReference(model, *given, **SHORT).predict(given[0]).mean

    assert_close(results(BATCH), results(INPUTS, BATCH["labels"]))


def test_labels_that_are_missing_or_not_shifted_are_refused():
    class Tokens(nn.Embedding):
        def forward(self, input_ids):
            return super().forward(input_ids)

    with pytest.raises(ValueError, match="no targets.*'labels'; it has .'input_ids'"):
        pb.fit(wrap(), data.DataLoader([INPUTS], None))
    model, tokens = wrap(Tokens(9, 9), output=None), BATCH["input_ids"]
    with pytest.raises(ValueError, match="shift them"):
        pb.fit(model, {"input_ids": tokens, "labels": tokens})
    pb.fit(model, {"input_ids": tokens, "labels": tokens.roll(-1, 1)}, steps=1)
    ragged = data.DataLoader([tokens, tokens[:, :1]], None)
    with pytest.raises(ValueError, match="pad all batches to one length"):
        list(model.predict(ragged).blocks())


class Stream(data.IterableDataset):
    def __len__(self):
        return 99

    def __iter__(self):
        return iter([(torch.ones(1), torch.ones(1))] * 7)


SAME = data.TensorDataset(torch.ones(40, 1), torch.ones(40, 1))


@pytest.mark.parametrize(
    ("rows", "loader"),
    [
        (10, data.DataLoader(SAME, 4, sampler=range(10))),
        (12, data.DataLoader(SAME, 4, sampler=data.RandomSampler(SAME, num_samples=12))),
        (90, data.DataLoader(SAME, 4, sampler=data.WeightedRandomSampler(torch.ones(40), 90))),
        (10, data.DataLoader(SAME, 4, sampler=data.DistributedSampler(SAME, 4, 0))),
        (5, data.DataLoader(SAME, batch_sampler=[[0, 1], [5, 6, 7]])),
        (9, data.DataLoader(SAME, batch_sampler=data.BatchSampler(range(10), 3, True))),
        (32, data.DataLoader(SAME, 16, drop_last=True)),
        (20, data.DataLoader(SAME, 4, collate_fn=lambda rows: data.default_collate(rows[::2]))),
        (6, data.DataLoader([SAME[:2], SAME[:4]], None)),
        (7, data.DataLoader(Stream(), 2)),
    ],
)
def test_a_loaders_size_is_the_rows_that_it_yields(rows, loader):
    model = pb.PartialBayes(nn.Linear(1, 1), fraction=0, inference="mean_field")
    one = model.loss_terms(*SAME[:1], dataset_size=1)["nll"].detach()
    assert len(model.predict(loader).mean) == rows
    assert_close(pb.fit(model, loader, steps=1).nll[0], rows * one)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"select": "body.*", "fraction": 0.25}, 10),
        ({"select": "body", "count": 7}, 7),
        ({"within": ["body.0", "body.2"], "fraction": 0.25}, 10),
        ({"within": "body", "select": "biases"}, 8),
        ({"within": "body", "select": "magnitude", "count": 5}, 5),
        ({"within": "body", "select": "importance", "count": 5, "inference": "laplace"}, 5),
        ({"within": "body", "select": pb.LearnedMask(BATCH, steps=2), "fraction": 0.5}, 20),
    ],
)
def test_a_fraction_or_a_count_lies_within_the_named_layers(options, count):
    model = wrap(**options)
    pb.fit(model, BATCH, steps=1)
    inside = sum(m.flatten(1).sum(1) for name, m in masks(model).items() if "body" in name)
    assert model.bayesian_counts == (count, count) == tuple(inside.tolist())
    if isinstance(rule := options.get("select"), pb.LearnedMask):
        total = sum(p[0].sum() for name, p in rule.probabilities.items() if "body" in name)
        assert total == pytest.approx(count, abs=0.01)


def test_a_rescaled_prior_stands_for_the_named_layers_alone():
    noise = pb.GaussianLikelihood(1e5)
    prior = pb.GaussianPrior(1.0)
    model = wrap(select="body.*", count=10, inference="laplace", likelihood=noise, prior=prior)
    model.condition(INPUTS, torch.zeros(10, 2))
    assert_close(model.weight_posterior.std(), torch.full((20,), (40 / 10) ** 0.5))


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=12), st.data())
def test_the_highest_scores_are_those_of_a_stable_sort(scores, data):
    count = data.draw(st.integers(0, len(scores)))
    chosen = selection._highest(torch.tensor(scores).float(), count).nonzero()[:, 0].tolist()
    assert chosen == sorted(sorted(range(len(scores)), key=lambda i: -scores[i])[:count])


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True), file.tell()


@pytest.mark.parametrize("inference", ["mean_field", "laplace", "mcmc", "auto"])
@pytest.mark.parametrize("train_points", [False, True])
def test_the_bayesian_part_restores_the_model_on_its_base(inference, train_points):
    def build(**options):
        network = Classifier()  # in training mode, so that its running statistics move
        network.embed.requires_grad_(False)
        options |= {"inference": inference, "train_points": train_points, "prior_center": "start"}
        return wrap(network, **options)

    model, other = build(count=[3, 9, 5], members=3), build(select="head.*", seed=1)
    for each in (model, other):
        pb.fit(each, BATCH, steps=2, condition=False)
    if inference != "mean_field":
        model.condition(BATCH, **SHORT if inference == "mcmc" else {})
    other.load_bayesian_state_dict(stored(model[1:].bayesian_state_dict())[0])
    assert_close(other.state_dict(), model[1:].state_dict(), atol=0, rtol=0)


def test_the_bayesian_part_takes_under_20_bytes_a_weight():
    model = wrap(Classifier(64).eval(), fraction=0.05, members=4, train_points=False)
    assert stored(model.bayesian_state_dict())[1] < 20 * sum(model.bayesian_counts)


def nudged(name):
    network = Classifier().eval()
    network.state_dict()[name].view(-1)[0] += 1e-4
    return network


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: {"network": Classifier(seed=1)}, "another base network"),
        (lambda: {"network": Classifier(5)}, "another base network"),
        (lambda: {"network": nudged("body.0.weight")}, "another base network"),
        (lambda: {"network": nudged("norm.running_var")}, "another base network"),
        (lambda: {"prior_center": "start"}, "prior's centre"),
        (lambda: {"members": 3}, "counts must have shape.*number of members"),
        (lambda: {"train_points": True}, "mean must have shape.*train_points"),
        (lambda: {"inference": "laplace"}, "posterior.root"),
        (lambda: {"likelihood": pb.GaussianLikelihood()}, "likelihood.log_scale"),
    ],
)
def test_the_bayesian_part_is_refused_by_another_model_and_changes_nothing(other, message):
    options = {"select": "head.*", "train_points": False}
    state, model = wrap(**options).bayesian_state_dict(), wrap(**options | other())
    with pytest.raises(ValueError, match=message):
        model.load_bayesian_state_dict(state)
    assert_close(model.state_dict(), wrap(**options | other()).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: wrap().state_dict(), "does not come from bayesian_state_dict"),
        (lambda state: state | {"bayesian_format_version": torch.tensor(9)}, "upgrade"),
        (lambda state: state | {"places": state["places"].flip(0)}, "damaged"),
        (lambda state: state | {"std": -state["std"]}, "positive"),
    ],
)
def test_a_state_of_another_kind_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        wrap().load_bayesian_state_dict(change(wrap().bayesian_state_dict()))


def test_a_bayesian_part_of_version_1_opens():
    saved, network = torch.load(FORMATS / "bayesian_part_v1.pt", weights_only=True), pb.mlp(2, 3, 1)
    network.load_state_dict(saved["base"])
    model = pb.PartialBayes(network, members=2, train_points=False)
    model.load_bayesian_state_dict(saved["part"])
    assert_close(model.state_dict(), saved["whole"])
