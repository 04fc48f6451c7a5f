"""What torch offers to a module works inside a model too, with torch's own results."""

import copy
import functools
import logging
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pbnn_core as pb
from pbnn_core.models import _fused_mlp as fused_mlp
from pbnn_core.models._batched import layout

pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed", "ignore::FutureWarning")
SHORT = {"chains": 2, "draws": 4, "warmup": 2, "steps": 2, "seed": 0, "progress": False}
X = torch.linspace(-1, 1, 24).view(8, 3).sin()
Y = X[:, :1]


def given(noise=1.0):
    """With these, nothing is left to infer."""
    return {"prior": pb.GaussianPrior(1.0), "likelihood": pb.GaussianLikelihood(noise)}


class Blocks(nn.Module):
    def __init__(self, reentrant=None, dropout=0.0):
        super().__init__()
        self.first, self.last, self.reentrant = nn.Linear(3, 4), nn.Linear(4, 1), reentrant
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(dropout))

    def forward(self, x):
        h = self.block(self.first(x))  # so its weights serve inside and outside the checkpoint
        if self.reentrant is None:
            return self.last(self.block(h))
        return self.last(checkpoint(self.block, h, use_reentrant=self.reentrant))


@pytest.mark.parametrize("inference", ["mean_field", "laplace", "mcmc"])
@pytest.mark.parametrize(("reentrant", "members"), [(False, 1), (False, 2), (True, 1), (True, 2)])
def test_checkpointing_changes_no_result(reentrant, members, inference, float64):
    def results(how):
        options = {"members": members, "inference": inference, "seed": 0}
        options |= {} if inference == "mean_field" else given()
        model = pb.PartialBayes(lambda: Blocks(how), **options)
        history = pb.fit(model, X, Y, steps=3, samples=members, seed=0, condition=False)
        if inference == "mean_field":
            reference = pb.HMCReference(model, X, Y, **SHORT).chains.draws
        else:
            reference = model.condition(X, Y, **SHORT if inference == "mcmc" else {})
        return history.state["adam"], reference, model.predict(X, 4, seed=0).std

    assert_close(results(reentrant), results(None))


@pytest.mark.parametrize("lr", [None, 0.01], ids=["sampling", "held out"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing_that_is_inferred(reentrant, lr, float64):
    def results(how):
        model = pb.PartialBayes(lambda: Blocks(how), members=2, seed=0)
        history = pb.fit(model, X, Y, steps=3, lr=lr, seed=0)
        return history.terms, model.predict(X, 4, seed=0).std

    assert_close(results(reentrant), results(None))


def test_a_checkpoint_around_a_bare_product_gets_its_weights(float64):
    class Bare(nn.Linear):
        def forward(self, x):
            return checkpoint(lambda x: (x @ self.weight.T).tanh(), x, use_reentrant=False)

    network = Bare(3, 1, bias=False)
    model = pb.PartialBayes(network, fraction=0)
    for each in (network, model):
        each(X.double()).sum().backward()
    assert_close(model.weight_layout.loc.grad, network.weight.grad)


def test_a_view_of_a_weight_from_before_the_call_is_refused():
    class Stale(nn.Linear):
        def forward(self, x):
            return x @ self.view

    network = Stale(3, 1)
    network.view = network.weight.T
    with pytest.raises(ValueError, match="computed from its weights before this call"):
        pb.PartialBayes(network, fraction=1, members=2).predict(X)


def test_a_learned_mask_passes_through_a_checkpoint(float64):
    rule, chances = pb.LearnedMask(X, Y, steps=2, samples=2), []
    for how in (None, False, True):
        pb.PartialBayes(lambda how=how: Blocks(how), select=rule, seed=0)
        chances.append(rule.probabilities)
    assert_close(chances[1:], chances[:1] * 2)


def test_the_gradient_of_a_second_run_is_for_the_dropout_of_the_first(float64):
    def loss(*_):
        torch.manual_seed(1)
        return model(x, 2, use_means=True).square().sum()

    model = pb.PartialBayes(lambda: Blocks(False, dropout=0.5), members=2)
    x = X.double().requires_grad_()
    assert torch.autograd.gradcheck(loss, (x, model.weight_layout.loc), fast_mode=True)


class Average(nn.Module):
    """It replaces its buffer, where BatchNorm updates its own in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, h):
        if self.training:
            self.mean = (self.mean + h.detach().mean(0)) / 2
        return h - self.mean


class Reversal(nn.Module):
    def forward(self, h):
        if h.requires_grad:
            h.register_hook(torch.neg)
        return h


def scaled(layer, module, given, output):
    return output * layer.scale


def with_scale(layer, hook):
    layer.scale = nn.Parameter(torch.ones(4))
    layer.register_forward_hook(hook)
    return layer


def with_gradient_hook(layer):
    layer.weight.register_hook(lambda gradient: gradient.tril())
    return layer


def with_backward_hook(layer):
    layer.register_full_backward_hook(lambda module, given, after: (-given[0],))
    return layer


CHANGES = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "parametrized weight_norm": parametrizations.weight_norm,
    "parametrized spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "positive": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus()),
    "hook": lambda layer: with_scale(layer, lambda module, given, output: output * module.scale),
    "partial": lambda layer: with_scale(layer, functools.partial(scaled, layer)),
    "gradient hook": with_gradient_hook,
    "backward hook": with_backward_hook,
    "hook in forward": lambda layer: nn.Sequential(layer, Reversal()),
    "replaced buffer": lambda layer: nn.Sequential(layer, Average()),
    "replaced buffer in a loop": lambda layer: nn.Sequential(with_backward_hook(layer), Average()),
    "compiled": lambda layer: torch.compile(layer, backend="eager"),
}


def changed(case):
    return nn.Sequential(
        nn.Linear(3, 4), CHANGES[case](nn.Linear(4, 4)), nn.Tanh(), nn.Linear(4, 1)
    )


@pytest.mark.parametrize("case", CHANGES)
def test_training_follows_torchs_own(case, float64):
    network, x, y = changed(case), X.double(), Y.double()
    network(x)  # which leaves tensors with a history behind
    model = pb.PartialBayes(network, fraction=0, members=2, inference="mean_field", **given())[:]
    pb.fit(model, x, y, steps=4)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(4):
        optimizer.zero_grad()
        ((network(x) - y).square().sum() / 2).backward()
        optimizer.step()
    assert_close(model[1].predict(x).mean, network.eval()(x))


def by_a_global(layer):
    return eval("lambda *call: scaled(layer, *call)", {"scaled": scaled, "layer": layer})


def by_an_object(layer):
    holder = types.SimpleNamespace(layers=[layer])
    return lambda *call: scaled(holder.layers[0], *call)


@pytest.mark.parametrize(
    "hook",
    [
        lambda layer: lambda *call: scaled(layer, *call),
        lambda layer: lambda module, given, output, bias=layer.bias: output * bias,
        lambda layer: functools.partial(lambda *call: scaled(layer, *call)),
        by_a_global,
        by_an_object,
    ],
)
def test_a_function_that_holds_the_originals_layers_is_refused(hook):
    network = pb.mlp(3, 4, 1)
    with_scale(network[0], hook(network[0]))
    with pytest.raises(ValueError, match="a function of 0 holds the network's own layers"):
        pb.PartialBayes(network)


def test_a_hook_may_hold_anything_else():
    network, seen, log = pb.mlp(3, 4, 1), [], logging.getLogger(__name__)
    network[0].register_forward_hook(lambda *call: log.debug(seen.append(call[2].shape)))
    pb.PartialBayes(network, members=2)(X)
    assert seen[-1] == (8, 4)


@pytest.mark.parametrize("case", ["weight_norm", "spectral_norm", "pruned", "orthogonal"])
def test_the_laplace_posterior_is_over_the_underlying_parameters(case, float64):
    network, x = changed(case).eval(), X[:1].double()
    model = pb.PartialBayes(network, fraction=1, inference="laplace", **given(1e6))
    model.condition(X, Y)  # with so much noise, the posterior is the prior
    J = nn.utils.parameters_to_vector(
        [g.contiguous() for g in torch.autograd.grad(network(x), list(network.parameters()))]
    )
    assert_close(model.predict(x).epistemic_std[0, 0], J.norm(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
def test_a_model_that_has_run_can_be_pickled(inference):
    model = pb.PartialBayes(changed("weight_norm"), members=2, inference=inference)
    pb.fit(model, X, Y, steps=1)
    expected = model.predict(X, 2, seed=0).mean
    assert_close(pickle.loads(pickle.dumps(model)).predict(X, 2, seed=0).mean, expected)


def test_a_gradient_hook_of_the_network_reaches_bayesian_weights_among_fixed_points():
    network = changed("gradient hook")
    model = pb.PartialBayes(
        network, fraction=0.5, members=2, train_points=False, inference="mean_field"
    )
    pb.fit(model, X, Y, steps=2)
    mean, std = model.posterior()["1.weight"]
    assert torch.equal(mean != network[1].weight, (std > 0).tril())


@pytest.mark.parametrize(
    "hook",
    [
        lambda p: p.register_hook(torch.zeros_like),
        lambda p: p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", 0 * p.grad)),
    ],
)
def test_a_hook_on_the_models_parameters_turns_the_hand_made_gradient_off(hook):
    model = pb.PartialBayes(pb.mlp(3, 4, 1, activation="tanh"), inference="mean_field")
    assert fused_mlp.serves(model, X)
    before = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        hook(parameter)
    pb.fit(model, X, Y, steps=2)
    assert_close(model.state_dict(), before)


def test_a_global_hook_and_a_large_network_turn_it_off_too(monkeypatch):
    model = pb.PartialBayes(pb.mlp(3, 4, 1, activation="tanh"), inference="mean_field")
    with nn.modules.module.register_module_forward_hook(lambda module, given, out: 0 * out):
        assert not fused_mlp.serves(model, X) and not model.predict(X).mean.any()
    monkeypatch.setattr(fused_mlp, "_MOST_WEIGHTS", 20)
    assert not fused_mlp.serves(model, X)


def test_a_global_backward_hook_reaches_a_plain_mlp():
    model, seen = pb.PartialBayes(pb.mlp(3, 4, 1, activation="tanh"), members=2), []
    with nn.modules.module.register_module_full_backward_hook(lambda layer, *_: seen.append(layer)):
        model(X.clone().requires_grad_()).sum().backward()
    assert any(isinstance(layer, nn.Tanh) for layer in seen)


def test_a_compiled_objective_holds_the_network_and_trains_as_the_plain_one():
    def backend(graph, examples):
        operations.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    operations, states = [], []
    for objective in (None, torch.compile(pb.PartialBayes.loss_terms, backend=backend)):
        model = pb.PartialBayes(Blocks, members=3, inference="mean_field", seed=0)
        pb.fit(model, X, Y, steps=3, objective=objective, seed=0, progress=False)
        states.append(model.state_dict())
    assert_close(*states)
    assert any("tanh" in operation for operation in operations)


@pytest.mark.parametrize("network", [lambda: changed("backward hook"), lambda: Blocks(False)])
def test_a_network_that_vmap_cannot_batch_stays_uncompiled(network):
    def backend(graph, examples):
        operations.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    operations, states = [], []
    for objective in (None, torch.compile(pb.PartialBayes.loss_terms, backend=backend)):
        model = pb.PartialBayes(network, members=3, inference="mean_field", seed=0)
        pb.fit(model, X, Y, steps=3, objective=objective, seed=0, progress=False)
        states.append(model.state_dict())
    assert_close(*states)
    assert operations and not any("tanh" in operation for operation in operations)


@pytest.mark.parametrize("inference", ["mean_field", "laplace", "auto"])
def test_threads_get_the_serial_results(inference):
    def predict(seed):
        pred = model.predict(X + seed, 3, seed=seed, chunk_size=3)
        return pred.std, pred.sample(2, seed=seed)

    model = pb.PartialBayes(Blocks, members=2, inference=inference, initial_std=0.5)
    pb.fit(model, X, Y, steps=1)
    before = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(predict, range(16)))
    assert_close(together, list(map(predict, range(16))), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("moved", ["network", "model"])
def test_half_precision_learns_the_posterior_of_single_precision(dtype, moved):
    network = pb.mlp(3, 4, 1, activation="tanh")
    single = pb.PartialBayes(network, fraction=0.5, inference="mean_field", seed=0)
    half = pb.PartialBayes(network.to(dtype), fraction=0.5, inference="mean_field", seed=0)
    half = half if moved == "network" else copy.deepcopy(single).to(dtype)
    assert_close(half(X, use_means=True)[0, 0], network(X.to(dtype)), atol=0.01, rtol=0)
    for model in (single, half):
        pb.fit(model, X, Y, steps=40, seed=0)
    assert_close(half.posterior(), single.posterior(), atol=1e-2, rtol=0)
    std = half[0].posterior()["0.weight"][1]
    assert std[std > 0].min() > 1.3 * torch.tensor(-5.0).exp()
    assert half[0].predict(X).mean.dtype == dtype and half.float()(X).dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_default_model_learns_in_half_precision_as_in_single(dtype):
    x = torch.randn(60, 3)
    y = x[:, :1] + 0.1 * torch.randn(60, 1)
    single = pb.PartialBayes(pb.mlp(3, 4, 1, activation="tanh"), seed=0)
    half = copy.deepcopy(single).to(dtype)
    for model in (single, half):
        pb.fit(model, x, y, steps=100, lr=0.03, seed=0)
    got, expected = (model.predict(x, seed=0) for model in (half, single))
    assert (got.mean - expected.mean).square().mean().sqrt() < 0.1
    assert (got.std / expected.std).log().mean().abs() < 0.5


@pytest.mark.parametrize("autocast", [False, True])
def test_float16_gives_the_gradient_of_a_sum_that_it_cannot_hold(autocast):
    def gradient(model):
        model.loss(X, Y + 3, dataset_size=10**6).backward()
        return model.weight_layout.loc.grad

    model = pb.PartialBayes(Blocks, fraction=0, members=2)
    expected = gradient(model[:])
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        got = gradient(model if autocast else model.half())
    assert expected.max() > 65_504
    assert_close(got, expected, rtol=0.02, atol=1e-3 * float(expected.abs().max()))


def test_layers_may_differ_in_precision():
    network = nn.Sequential(
        nn.Linear(3, 4).bfloat16(), nn.BatchNorm1d(4), nn.Linear(4, 1).bfloat16()
    )
    model, x = pb.PartialBayes(network, members=2, inference="laplace"), X.bfloat16()
    assert_close(model.predict(x, use_means=True).mean, network.eval()(x), atol=0.02, rtol=0)
    pb.fit(model, x, Y, steps=2, batch_size=4)
    assert (model.predict(x).epistemic_std > 0).any()


def test_a_prediction_keeps_the_autocast_of_its_call():
    model = pb.PartialBayes(Blocks, inference="laplace")
    model.condition(X, Y)
    with torch.autocast("cpu", torch.bfloat16):
        now, later = model.predict(X), model.predict(X)
        expected = now.mean
    assert torch.equal(later.mean, expected) and not torch.equal(model.predict(X).mean, expected)


@pytest.mark.parametrize("inference", ["mean_field", "laplace", "mcmc"])
def test_a_large_network_runs_its_copies_in_turn_to_the_same_result(
    inference, monkeypatch, float64
):
    def network():
        layers = (
            nn.Linear(3, 4, bias=False),
            nn.BatchNorm1d(4),
            Average(),
            nn.Tanh(),
            nn.Linear(4, 1),
        )
        return nn.Sequential(*layers)

    def results():
        options = {"train_points": False, "prior_center": "start", "weight_decay": 1, "seed": 0}
        options |= {"kl": "sampled"} if inference == "mean_field" else {}
        model = pb.PartialBayes(network, fraction=[0.3, 0, 0.6], inference=inference, **options)
        history = pb.fit(model, X, Y, steps=3, samples=2, seed=0, condition=False)
        if inference != "mean_field":
            model.condition(X, Y, **SHORT if inference == "mcmc" else {})
        return history.terms, model.state_dict(), model.predict(X, 5, seed=0, chunk_size=3).std

    expected = results()
    monkeypatch.setattr(layout, "_LARGE", 1)
    monkeypatch.setattr(layout.Layout, "tensors", None)  # which would make a table for each draw
    assert_close(results(), expected)
