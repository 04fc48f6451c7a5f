"""What every posterior promises, however it was found."""

import functools
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import pbnn_core as pb

pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed")
STREAM = torch.Generator().manual_seed(0)
X = 4 * torch.rand(80, 2, generator=STREAM) - 2
Y = X[:, :1].sin() + 0.2 * torch.randn(80, 1, generator=STREAM)
NEW = 4 * torch.rand(30, 2, generator=STREAM) - 2
#: The options of the model and of fit.
KINDS = {
    "sampled": ({}, {"steps": 500}),
    "laplace": ({"inference": "laplace"}, {"steps": 150}),
    "mean_field": ({"inference": "mean_field"}, {"steps": 150, "schedule": "cosine"}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
found_after_training = pytest.mark.parametrize("kind", ["sampled", "laplace"])


def new(kind, network=lambda: pb.mlp(2, 8, 1, activation="tanh")):
    return pb.PartialBayes(network, members=4, seed=0, **KINDS[kind][0])


def fit(kind, x=X, y=Y):
    pb.fit(model := new(kind), x, y, seed=0, **KINDS[kind][1])
    return model


_fitted = functools.cache(fit)


def fitted(kind):
    return _fitted(kind)[:]


def assert_alike(pred, expected, scale=1, shift=0):
    """Two runs of a sampler differ by about this much."""
    assert ((pred.mean - shift) / scale - expected.mean).abs().mean() < 0.2 * expected.std.mean()
    assert_close(pred.std.mean() / scale, expected.std.mean(), rtol=0.1, atol=0)


@found_after_training  # the paper's method takes the units as they are given
@pytest.mark.parametrize(("scale", "shift"), [(1e4, -3e4), (1e-3, -0.05)])
def test_the_units_of_the_targets_do_not_matter(kind, scale, shift):
    pred = fit(kind, y=scale * Y + shift).predict(NEW, seed=0)
    assert_alike(pred, fitted(kind).predict(NEW, seed=0), scale, shift)


@each_kind
def test_the_order_of_the_rows_does_not_matter(kind):
    order = torch.randperm(len(X))
    assert_alike(
        fit(kind, X[order], Y[order]).predict(NEW, seed=0), fitted(kind).predict(NEW, seed=0)
    )


@each_kind
def test_batches_do_not_matter(kind):
    model = fitted(kind)
    whole, parts = model.predict(NEW, seed=0), [model.predict(x, seed=0) for x in NEW.split(7)]
    assert_close(torch.cat([part.std for part in parts]), whole.std)
    for pred in (
        model.predict(torch.utils.data.DataLoader(NEW, 4), seed=0),
        model.predict(NEW, chunk_size=9, seed=0),
    ):
        assert_close((pred.mean, pred.interval(0.9)), (whole.mean, whole.interval(0.9)))


@each_kind
def test_a_state_saved_by_safetensors_predicts_the_same(kind):
    model, other = fitted(kind), new(kind)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert_close(other.predict(NEW, seed=0).std, model.predict(NEW, seed=0).std, rtol=0, atol=0)


@each_kind
def test_every_route_draws_from_one_posterior(kind):
    model, x = fitted(kind), 3 * NEW
    expected, draws = model.predict(x, 1000, seed=0), model.draw_weights(1000)
    for output in (model(x, 1000), model.outputs(x, draws)):
        assert_close(output.std((0, 1)), expected.epistemic_std, rtol=0.1, atol=0)
    y = expected.mean + expected.std
    by_draws = model.log_likelihood(x, y, draws).exp().mean((0, 1)).log()
    assert_close(by_draws, expected.log_prob(y), rtol=0, atol=0.2)


def check_gradients(model, x):
    def routes(x):
        pred, draws = model.predict(x, 5, seed=0), model(x, 3, generator=torch.manual_seed(0))
        return draws, pred.mean, pred.std, pred.epistemic_std

    x = x.double().requires_grad_()
    assert all(each.requires_grad for each in routes(x))
    assert torch.autograd.gradcheck(routes, x, fast_mode=True)
    assert not model.predict(x.detach()).mean.requires_grad


@each_kind
def test_draws_means_and_stds_are_differentiable_in_the_input(kind):
    check_gradients(fitted(kind).double(), NEW[:3])


class Attending(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(2, 4), nn.LayerNorm(4), nn.Linear(4, outputs)

    def forward(self, x):
        tokens = self.norm(self.first(x)).view(-1, 1, 2, 2)
        return self.last(nn.functional.scaled_dot_product_attention(*[tokens] * 3).flatten(1))


@pytest.mark.parametrize("select", ["first", "norm", "last"])
@pytest.mark.parametrize("independent", [None, False])
@pytest.mark.parametrize("outputs", [1, 3])
def test_so_they_are_for_any_conditioned_network(select, independent, outputs, float64):
    model = pb.PartialBayes(Attending(outputs), select=select, independent_rows=independent)
    y = Y if outputs == 1 else torch.randint(3, (len(X),))
    model.condition(X[:20], y[:20], validation=(X[20:40], y[20:40]))
    check_gradients(model, NEW[:3])


def train_on(model):
    optimizer = torch.optim.Adam(model.parameters())
    (model(X).mean() + model.loss(X, Y, dataset_size=len(X))).backward()
    optimizer.step()
    model(X).sum().backward()  # a loop of one's own can go on


def load_a_part(model):
    model.load_state_dict({"mean.0.bias": model.state_dict()["mean.0.bias"] + 1}, strict=False)


@found_after_training
@pytest.mark.parametrize("change", [train_on, load_a_part])
def test_a_posterior_of_other_weights_is_refused(kind, change):
    change(model := fitted(kind))
    (again := new(kind)).load_state_dict(model.state_dict())
    for call in (model.predict, model[0].predict, again.predict, lambda x: model(x, 10)):
        with pytest.raises(RuntimeError, match="call (fit or )?condition"):
            call(NEW)
    assert model.predict(NEW, use_means=True).mean.isfinite().all()
    model.condition(X, Y, **({"draws": 4, "warmup": 0} if kind == "sampled" else {}))
    assert model.predict(NEW).mean.isfinite().all()


class Serving(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x, use_means=True)[0].mean(0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["export", "trace"])
def test_a_module_of_ones_own_can_be_served(route):
    model = new("laplace", lambda: nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Linear(4, 1)))
    pb.fit(model, X, Y, steps=5)
    module, file = Serving(model).eval(), io.BytesIO()
    if route == "export":
        rows = ({0: torch.export.Dim.AUTO},)
        torch.export.save(torch.export.export(module, (X,), dynamic_shapes=rows), file)
    else:
        torch.jit.save(torch.jit.trace(module, X), file)
    file.seek(0)
    served = torch.export.load(file).module() if route == "export" else torch.jit.load(file)
    assert_close(served(NEW), model.predict(NEW, use_means=True).mean)
