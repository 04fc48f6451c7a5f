"""A posterior for a network that is trained already, in one call."""

import copy
import functools
import math
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pbnn_core as pb

FORMATS = Path(__file__).parents[1] / "formats"
RULES = {
    "default": {},
    "random": {"count": 300},
    "importance": {"count": 300, "select": "importance"},
    "last layer": {"select": "last_layer"},
    "named": {"inference": "laplace", "fraction": 0.05},
}


class Residual(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.hidden, self.head = nn.Linear(128, 32), nn.Linear(32, outputs)

    def forward(self, x):
        x = self.stem(x)
        x = nn.functional.max_pool2d((x + self.block(x)).relu_(), 2)
        return self.head(self.hidden(x.flatten(1)).relu())


def train(network, x, y, loss, epochs):
    optimizer = torch.optim.Adam(network.parameters(), 0.005)
    for rows in (rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(100)):
        optimizer.zero_grad()
        loss(network(x[rows]), y[rows]).backward()
        optimizer.step()
    return network.eval()


@functools.cache
def digits(smoothing=0.0):
    """A network that knows 0 to 6; its training, validation and test rows; and the other digits."""
    torch.manual_seed(0)
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    x, y = images[order].float().view(-1, 1, 8, 8) / 16, labels[order]
    x = x + 0.25 * torch.randn_like(x)
    sets = list(zip(*(each[y < 7].tensor_split([500, 800]) for each in (x, y)), strict=True))
    loss = nn.CrossEntropyLoss(label_smoothing=smoothing)
    return train(Residual(7), *sets[0], loss, 15), *sets, x[y >= 7]


def nll(logits, y):
    return nn.functional.cross_entropy(logits, y).item()


@pytest.mark.parametrize("smoothing", [0.0, 0.2], ids=["overconfident", "underconfident"])
@pytest.mark.parametrize("rule", RULES)
@torch.no_grad()
def test_a_classifier_is_never_the_worse_for_it(rule, smoothing):
    with torch.enable_grad():
        network, training, validation, (x, y), unfamiliar = digits(smoothing)
    logits, judged = network(x), network(validation[0])
    best = min(torch.logspace(-1, 1, 101), key=lambda t: nll(judged / t, validation[1]))
    for given, bound in [(validation, nll(logits / best, y) + 0.01), (None, 1.1 * nll(logits, y))]:
        model = pb.PartialBayes(network, seed=0, **RULES[rule])
        model.condition(*training, validation=given)
        pred, other = model.predict(x, seed=0), model.predict(unfamiliar, seed=0)
        assert -pb.metrics.log_likelihood(pred, y) <= bound
        assert torch.equal(pred.mean.argmax(1), logits.argmax(1))
        assert (pred.epistemic_entropy >= 0).all() and pred.epistemic_entropy.mean() > 0
        scores = torch.cat([pred.epistemic_entropy, other.epistemic_entropy])
        assert roc_auc_score(torch.arange(len(scores)) >= len(x), scores) > 0.75
        for name, parameter in network.named_parameters():
            assert torch.equal(model.posterior()[name][0][0], parameter)


@pytest.mark.parametrize("rule", ["random", "last layer"])
@pytest.mark.parametrize("outputs", [1, 2, 4])
def test_the_covariance_and_the_probabilities_are_those_of_the_formula(rule, outputs, float64):
    network, x = pb.mlp(3, 5, outputs, activation="tanh"), torch.randn(60, 3)
    y = torch.rand(60, 1) < 0.5 if outputs == 1 else torch.randint(outputs, (60,))
    options = {"count": 12} if rule == "random" else {"select": "last_layer"}
    model = pb.PartialBayes(network, rescale_prior=False, seed=0, **options)
    std = model.condition(x, y, validation=(x[:30], y[:30]))["prior_std"]
    temperature = model.state_dict()["posterior.temperature"][0]
    logits = network(x) if outputs > 1 else nn.functional.pad(network(x), (1, 0))
    top = nn.functional.one_hot(logits.argmax(1), logits.shape[1]).bool()
    margins = logits[top] - logits.masked_fill(top, -math.inf).logsumexp(1)
    lengths = torch.autograd.grad(margins.sum(), logits, retain_graph=True)[0].norm(dim=1)
    if rule == "random":
        rows = (torch.autograd.grad(m, [*network.parameters()], retain_graph=True) for m in margins)
        chosen = torch.cat([each.flatten() > 0 for _, each in model.posterior().values()])
        psi = torch.stack([torch.cat([g.flatten() for g in row])[chosen] for row in rows])
        psi = psi / lengths[:, None]
    else:
        psi = nn.functional.pad(network[:-1](x), (0, 1), value=1) / (2**0.5 if outputs == 1 else 1)
    fisher = margins.sigmoid() * (-margins).sigmoid() * lengths**2
    precision = psi.T @ (fisher[:, None] * psi) + torch.eye(psi.shape[1]) * (temperature / std) ** 2
    v = (psi @ precision.inverse() * psi).sum(1, keepdim=True)
    expected = (logits / temperature / (1 + math.pi / 4 * v).sqrt()).softmax(1)
    assert_close(model.predict(x).mean, expected[:, -outputs:])


@pytest.mark.parametrize("rule", ["random", "last layer"])
def test_draws_by_every_route_give_about_the_predicted_probabilities(rule):
    network, training, validation, _, unfamiliar = digits()
    model, x = pb.PartialBayes(network, seed=0, **RULES[rule]), unfamiliar[:20]
    model.condition(*training, validation=validation)
    pred, draws = model.predict(x, 1000, seed=0), model.draw_weights(1000).detach()
    routes = torch.cat([*pred.blocks()], 2), model(x, 1000), model.outputs(x, draws)
    for logits in routes:
        assert_close(logits.std(0), routes[0].std(0), rtol=0.15, atol=0)
        assert (logits.softmax(-1).mean((0, 1)) - pred.mean).abs().mean() < 0.03
    stds = torch.cat([std.flatten() for _, std in model.posterior().values()])
    assert_close(draws.std(0)[0], stds, rtol=0.15, atol=1e-6)


class Tokens(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embed = nn.Embedding(30, 40)
        self.layer = nn.TransformerEncoderLayer(40, 2, 16, batch_first=True)
        self.head = nn.Linear(40, classes)

    def forward(self, input_ids):
        return {"logits": self.head(self.layer(self.embed(input_ids)).mean(1))}


@pytest.mark.parametrize("classes", [2, 1000])
@pytest.mark.parametrize(("rule", "backward"), [("last layer", 0), ("random", 1)])
def test_a_row_takes_one_pass_whatever_the_classes(rule, backward, classes):
    class Counted(Tokens):
        def forward(self, input_ids):
            seen["forward"] += len(input_ids)
            result = super().forward(input_ids)
            if result["logits"].requires_grad:
                result["logits"].register_hook(lambda g: seen.update(back=seen["back"] + len(g)))
            return result

    seen, tokens = {"forward": 0, "back": 0}, torch.randint(30, (800, 5))
    loader = DataLoader([{"input_ids": row, "labels": row[0] % classes} for row in tokens], 40)
    model = pb.PartialBayes(Counted(classes).eval(), seed=0, **RULES[rule])
    for call in (lambda: model.condition(loader), lambda: model.predict(loader).mean):
        seen.update(forward=0, back=0)
        call()
        assert 800 <= seen["forward"] < 1.2 * 800
        assert backward * 800 <= seen["back"] < backward * 800 + 20


def test_a_loader_gives_what_its_tensors_give_and_a_second_call_what_the_first_did():
    network, training, validation, (x, _), _ = digits()
    models = [pb.PartialBayes(network, seed=0) for _ in range(2)]
    models[0].condition(*training, validation=validation)
    loaders = [DataLoader(TensorDataset(*rows), 64) for rows in (training, validation)]
    for _ in range(2):
        with torch.inference_mode():
            models[1].condition(loaders[0], validation=loaders[1])
        assert_close(models[1].predict(x).mean, models[0].predict(x).mean, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("rows", "noise", "epochs"), [(150, 0.3, 300), (60, 0, 600)])
def test_a_regressor_that_has_memorised_its_rows_needs_others_for_its_noise(rows, noise, epochs):
    x = torch.randn(rows + 1500, 4)
    y = (2 * x[:, :1]).sin() + x[:, 1:2] * x[:, 2:3] / 2 + noise * torch.randn(len(x), 1)
    parts = (each.tensor_split([rows, rows + 500]) for each in (x, y))
    training, validation, (x, y) = zip(*parts, strict=True)
    network = train(pb.mlp(4, 64, 64, 1, activation="relu"), *training, nn.MSELoss(), epochs)
    model = pb.PartialBayes(network, seed=0)
    with pytest.raises(ValueError, match="memorised.*validation="):
        model.condition(*training)
    model.condition(*training, validation=validation)
    std = (network(validation[0]) - validation[1]).square().mean().sqrt()
    plain = torch.distributions.Normal(network(x), std).log_prob(y).mean()
    assert pb.metrics.log_likelihood(pred := model.predict(x), y) > plain - 0.01
    assert 0.86 < pb.metrics.coverage(pred, y) < 0.95
    assert model.predict(3 * x).epistemic_std.mean() > 2 * pred.epistemic_std.mean()


def test_bad_validation_rows_are_named_and_change_nothing():
    network, training, (x, y), _, _ = digits()
    model = pb.PartialBayes(network, seed=0)
    before = copy.deepcopy(model.state_dict())
    for given, message in [(x, "a pair"), ((x, y[1:]), "y must have"), ((x, y + 5), "must lie in")]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.condition(*training, validation=given)
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_targets_of_0_and_1_are_labels_for_a_network_that_gives_logits(dtype):
    x = torch.randn(400, 2)
    y = torch.bernoulli((3 * x[:, :1]).sigmoid())
    network = train(pb.mlp(2, 8, 1), x, y, nn.BCEWithLogitsLoss(), 40)
    (model := pb.PartialBayes(network)).condition(x, y.to(dtype))
    plain = nn.functional.binary_cross_entropy_with_logits(network(x), y)
    assert -pb.metrics.log_likelihood(model.predict(x), y) < 1.1 * plain
    with pytest.raises(ValueError, match="gives probabilities|holds only 0 and 1"):
        pb.PartialBayes(nn.Sequential(network, nn.Sigmoid())).condition(x, y.to(dtype))


def test_what_would_be_misread_or_take_hours_is_refused():
    network, (x, y), *_ = digits()
    for module, targets, message in [
        (nn.Sequential(network, nn.Softmax(1)), y, "gives probabilities"),
        (network, nn.functional.one_hot(y).float(), "pass class numbers"),
        (nn.Conv2d(1, 3, 1), torch.randint(3, (len(x), 8, 8)), "192 outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            pb.PartialBayes(module).condition(x, targets)


@pytest.mark.parametrize("rule", ["importance", "last layer"])
def test_the_means_stay_the_users_network_even_if_it_came_in_train_mode(rule):
    network, training, validation, (x, _), _ = digits()
    with torch.inference_mode():
        model = pb.PartialBayes(copy.deepcopy(network).train(), seed=0, **RULES[rule])
    found = []
    for _ in range(2):
        model.condition(*training, validation=validation, seed=0)
        assert_close(model(3 * x, use_means=True)[0, 0], network(3 * x))
        found.append(model.predict(x).mean)
    assert_close(*found)
    model.load_state_dict({"buffer.stem.1.running_var": torch.ones(1, 8)}, strict=False)
    with pytest.raises(RuntimeError, match="call condition"):
        model.predict(x)


def test_padded_tokens_take_no_judges_place():
    network, tokens = (
        nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 9)),
        torch.randint(50, (1500, 200)),
    )
    logits = network(tokens[:, 0]).detach()
    labels = torch.full_like(tokens, -100)
    labels[:, 0] = y = torch.distributions.Categorical(logits=3 * logits).sample()
    model = pb.PartialBayes(network)
    model.condition(tokens[:500], labels[:500], validation=(tokens[500:], labels[500:]))
    assert model.bayesian_counts == (81,)
    assert nll(model.predict(tokens[:, :1]).mean[:, 0].log(), y) < nll(3 * logits, y) + 0.01


def saved_classifier(rule):
    torch.manual_seed(0)
    options = {"count": 9} if rule == "random" else {"select": "last_layer"}
    return pb.PartialBayes(pb.mlp(2, 4, 3), seed=0, **options)


@pytest.mark.parametrize("rule", ["random", "last layer"])
def test_a_state_dict_of_version_4_and_a_bayesian_part_of_version_3_open(rule):
    saved = torch.load(FORMATS / "partial_bayes_trained_v4.pt", weights_only=True)[rule]
    assert (saved["model"]["format_version"], saved["part"]["bayesian_format_version"]) == (4, 3)
    whole, part = saved_classifier(rule), saved_classifier(rule)
    whole.load_state_dict(saved["model"])
    part.load_bayesian_state_dict(saved["part"])
    for model in (whole, part, whole[[0, 0]][1]):
        assert_close(model.state_dict(), saved["model"])
        assert_close(model.predict(saved["x"]).mean, saved["mean"])
