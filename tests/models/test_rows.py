"""Networks whose rows interact, or that fail on a part of their input, against plain calls."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import pbnn_core as pb
from pbnn_core.models._batched import chunks
from pbnn_core.models._batched.rows import Probe

pytestmark = pytest.mark.usefixtures("float64")
ROWS, NOISE = 9, 0.5
SHORT = {"chains": 2, "draws": 4, "warmup": 2, "steps": 2, "seed": 0, "progress": False}
EDGES = torch.tensor([[0, 1, 2, 3, 8, 8, 5], [1, 2, 3, 0, 4, 7, 6]])
ADJACENCY = torch.zeros(ROWS, ROWS).index_put((*EDGES,), torch.ones(())).double()


class Net(nn.Module):
    """``mix(self, hidden, *others)`` stands between two layers."""

    def __init__(self, mix, **buffers):
        super().__init__()
        self.first, self.last, self.mix = nn.Linear(2, 3), nn.Linear(3, 2), mix
        self.gate = nn.Parameter(torch.zeros(()))
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x, *others):
        return self.last(self.mix(self, self.first(x).tanh(), *others))


def by_edges(net, h, edges):
    return h.index_add(0, edges[1], h[edges[0]])


def cached(net, h):
    if not hasattr(net, "band"):
        net.band = torch.ones(len(h), len(h)).tril(1)
    return net.band @ h


def squeezed(net, h):
    return h[:, :, None].squeeze().softmax(1)


#: A network, and its arguments after the first.
INTERACTING = {
    "attention over rows": (lambda: Net(lambda net, h: (h @ h.T).softmax(1) @ h), ()),
    "running sum": (lambda: Net(lambda net, h: h.cumsum(0)), ()),
    "position": (lambda: Net(lambda net, h: h + torch.arange(len(h))[:, None]), ()),
    "count": (lambda: Net(lambda net, h: h / len(h)), ()),
    "shut gate": (lambda: Net(lambda net, h: h + net.gate * h.mean(0)), ()),
    "cache": (lambda: Net(cached), ()),
    "edges": (lambda: Net(by_edges), (EDGES,)),
    "edges in a buffer": (lambda: Net(lambda net, h: by_edges(net, h, net.e), e=EDGES), ()),
    "adjacency": (lambda: Net(lambda net, h, a: a @ h), (ADJACENCY,)),
    "sparse input": (lambda: Net(lambda net, h, a: a @ h), (ADJACENCY.to_sparse(),)),
    "sparse buffer": (lambda: Net(lambda net, h: net.a @ h, a=ADJACENCY.to_sparse()), ()),
    "a row for each graph": (
        lambda: Net(lambda net, h, graph, n: h.new_zeros(n, 3).index_add(0, graph, h)),
        (torch.arange(ROWS) % 4, 4),
    ),
}
INDEPENDENT = {
    "plain": (lambda: Net(lambda net, h: h), ()),
    "squeeze": (lambda: Net(squeezed), ()),
    "constants": (lambda: Net(lambda net, h, scale, unused: scale * h), (2.0, None)),
}
CASES = INTERACTING | INDEPENDENT


def problem(case, **options):
    factory, others = CASES[case]
    network, x = factory(), (torch.randn(ROWS, 2), *others)
    options = {"fraction": 1, "members": 2, "seed": 0} | options
    model = pb.PartialBayes(network, likelihood=pb.GaussianLikelihood(NOISE), **options)
    return network, model, x, torch.randn_like(network(*x))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("inference", ["mean_field", "auto"])
def test_a_prediction_is_that_of_forward(case, inference, monkeypatch):
    monkeypatch.setitem(chunks._ACTIVATIONS, "cpu", 1)
    network, model, x, y = problem(case, initial_std=0.3, inference=inference)
    assert_close(model.predict(x, use_means=True).mean, network(*x))
    pb.fit(model, x, y, steps=2)
    whole = next(model.predict(x, 3, chunk_size=ROWS, seed=0).blocks())
    for size in (None, 1, 4):
        blocks = list(model.predict(x, 3, chunk_size=size, seed=0).blocks())
        assert_close(torch.cat(blocks, 2), whole)
        assert (len(blocks) == 1) == (case in INTERACTING)


@pytest.mark.parametrize("case", CASES)
def test_the_laplace_posterior_is_that_of_the_whole_jacobian(case):
    network, model, x, y = problem(case, inference="laplace", prior=pb.GaussianPrior(1.0))
    model.condition(x, y, batch_size=4)
    parameters, output = list(network.parameters()), network(*x)
    J = torch.stack(
        [
            nn.utils.parameters_to_vector(
                torch.autograd.grad(entry, parameters, retain_graph=True, materialize_grads=True)
            )
            for entry in output.flatten()
        ]
    )
    covariance = torch.linalg.inv(J.T @ J / NOISE**2 + torch.eye(J.shape[1]))
    pred = model.predict(x, chunk_size=2)
    assert_close(pred.mean, output)
    assert_close(pred.epistemic_std.flatten(), (J @ covariance @ J.T).diag().sqrt())


@pytest.mark.filterwarnings("ignore:the chains have not mixed")
@pytest.mark.parametrize("case", ["running sum", "edges", "a row for each graph", "squeeze"])
def test_the_samplers_see_all_rows_together(case):
    _, model, x, y = problem(case, inference="mcmc")
    other = model[:]
    model.condition(x, y, batch_size=4, **SHORT)
    other.condition(x, y, **SHORT)
    assert_close(model.state_dict(), other.state_dict())
    exact = pb.HMCReference(model, x, y, **SHORT)
    assert_close(exact.predict(x, chunk_size=2).mean, exact.predict(x).mean)


@pytest.mark.parametrize("case", ["running sum", "edges"])
def test_a_learned_mask_holds_rows_out_of_the_loss_and_not_of_the_input(case):
    def learned(y):
        rule = pb.LearnedMask(x, y, held_out=is_held, steps=1, samples=2)
        model = pb.PartialBayes(network, fraction=0.3, select=rule, seed=0)
        return model.draw_weights(use_means=True), rule.probabilities["last.weight"]

    network, _, x, y = problem(case)
    is_held, lengths = torch.arange(ROWS) % 3 == 0, set()
    network.register_forward_pre_hook(
        lambda net, given: lengths.add(len(given[0])) if net.training else None
    )
    (means, chances), (others, other_chances) = learned(y), learned(y + 50 * is_held[:, None])
    assert_close(means, others)
    assert lengths == {ROWS} and not torch.equal(chances, other_chances)


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
def test_batches_of_rows_that_interact_are_refused(inference):
    for case in ("edges", "attention over rows"):
        _, model, x, y = problem(case, inference=inference)
        with pytest.raises(ValueError, match="batch_size parts rows.*independent_rows=True"):
            pb.fit(model, x, y, batch_size=4)
        pb.fit(model, x, y, batch_size=ROWS, steps=1)
    pb.fit(problem("attention over rows", independent_rows=True)[1], x, y, batch_size=4, steps=1)
    pb.fit(problem("squeeze")[1], x, y, batch_size=4, steps=1)
    with pytest.raises(ValueError, match="independent_rows=True, all tensors"):
        problem("edges", independent_rows=True)[1].predict((x[0], EDGES))


def test_a_weight_at_the_edge_of_its_range_is_not_taken_for_rows_that_interact():
    model = pb.PartialBayes(Net(lambda net, h: h + (-net.gate.abs()).sqrt()))
    assert Probe(model.batched_network, model.weight_layout, torch.randn(9, 2)).is_independent


def test_a_network_that_is_said_to_mix_rows_never_sees_a_part_of_them():
    def whole_only(net, h):
        seen.add(len(h))
        return h

    seen, x = set(), torch.randn(ROWS, 2)
    model = pb.PartialBayes(Net(whole_only), inference="laplace", independent_rows=False)
    pb.fit(model, x, x, steps=1)
    assert model.predict(x, chunk_size=2).std.shape == (ROWS, 2) and seen == {ROWS}


def test_a_loader_of_graphs_counts_their_nodes_and_keeps_each_whole():
    network, model, x, y = problem("edges", fraction=0, inference="mean_field")
    loader = DataLoader([(*x, y), (*x, y)], batch_size=None)
    twice = 2 * model.loss_terms(x, y, dataset_size=ROWS)["nll"].detach()
    assert_close(model.predict(loader).mean, network(*x).repeat(2, 1))
    assert_close(pb.fit(model, loader, steps=1).nll[0], twice)


def test_members_may_each_have_a_graph():
    network, model, (x, _), y = problem("edges", inference="laplace")
    graphs = torch.stack([x, -x]), torch.stack([EDGES, EDGES.flip(0)])
    alone = model[1]
    pb.fit(model, graphs, torch.stack([y, y]), per_member=True, steps=2)
    pb.fit(alone, (-x, EDGES.flip(0)), y, steps=2)
    assert_close(model[1].posterior(), alone.posterior())


@pytest.mark.parametrize("mixes", [False, True])
def test_noise_in_eval_mode_is_not_taken_for_rows_that_interact(mixes):
    network = Net(lambda net, h: nn.functional.dropout(h) + mixes * h.mean(0))
    model, x = pb.PartialBayes(network), torch.randn(40, 2)
    assert Probe(model.batched_network, model.weight_layout, x).is_independent != mixes
    before = torch.get_rng_state()
    assert_close(model.predict(x, 2, seed=0).mean, model.predict(x, 2, seed=0).mean)
    assert torch.equal(torch.get_rng_state(), before)


@given(st.integers(2, 30), st.integers(1, 8))
def test_the_parts_cover_the_rows_and_none_is_too_small(rows, size):
    model, x = pb.PartialBayes(Net(squeezed)), torch.randn(rows, 2)
    parts = Probe(model.batched_network, model.weight_layout, x).split(size)
    assert torch.equal(torch.cat(parts), x)
    assert all(2 <= len(part) <= max(size, 2) + 1 for part in parts)


class Slope(nn.Module):
    """It takes a derivative in its input, in the ways that users write one."""

    def __init__(self, way):
        super().__init__()
        self.curve, self.way = pb.mlp(1, 4, 1, activation="tanh"), way

    def forward(self, t):
        if self.way == "func":
            return torch.func.grad(lambda t: self.curve(t).sum())(t)
        t = t.requires_grad_() if self.way == "in place" else t
        return torch.autograd.grad(self.curve(t).sum(), t, create_graph=True)[0]


@pytest.mark.filterwarnings("ignore:the chains have not mixed")
@pytest.mark.parametrize("inference", ["mean_field", "laplace", "mcmc"])
@pytest.mark.parametrize("way", ["in place", "the caller's", "func"])
def test_a_network_may_differentiate_in_forward(way, inference):
    network, t = Slope(way), torch.linspace(-1, 1, 6)[:, None]
    model = pb.PartialBayes(network, fraction=0.5, members=2, inference=inference)
    with torch.inference_mode():
        mean = model.predict(t, use_means=True, chunk_size=4).mean
    assert_close(mean, network(t.clone().requires_grad_()))
    history = pb.fit(model, t, t, steps=10, condition=False, seed=0)
    if inference != "mean_field":
        model.condition(t, t, **SHORT if inference == "mcmc" else {})
    assert (history.nll[-1] < history.nll[0]).all() and not t.requires_grad
    assert (model.predict(t, 4).epistemic_std > 0).all()


def test_a_network_may_change_its_input_in_place():
    class Doubling(nn.GRU):
        def forward(self, x):
            return super().forward(x.mul_(2))[0][:, -1]

    network, x = Doubling(1, 1, batch_first=True), torch.randn(5, 2, 1)
    model, expected = pb.PartialBayes(network, members=3), network(x.clone())
    assert_close(model(x, use_means=True)[0, 2], expected)
    assert_close(model.predict(x, use_means=True, chunk_size=2).mean, expected)


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


@pytest.mark.parametrize("kind", [Pair, dict])
def test_a_container_may_be_the_networks_one_argument(kind):
    class Takes(nn.Linear):
        def forward(self, batch):
            parts = batch if kind is dict else vars(batch)
            return super().forward(parts["left"] * parts["right"])

    network, x = Takes(2, 1), kind(left=torch.randn(5, 2), right=torch.randn(5, 2))
    model = pb.PartialBayes(network, fraction=1, members=2)
    assert_close(model.predict(x, use_means=True, chunk_size=2).mean, network(x))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (nn.utils.rnn.pack_sequence([torch.ones(2, 2)]), "PackedSequence; pass the padded"),
        (torch.utils.data.TensorDataset(torch.ones(2, 2)), "TensorDataset; put it in a DataLoader"),
        (iter([torch.ones(2, 2)]), "list_iterator; .* by a DataLoader"),
        (object(), "object; pass its tensors as a tuple or a dict"),
        ({"x": [[1, 2]]}, "holds none; a tokenizer needs return_tensors"),
    ],
)
def test_an_input_that_cannot_work_is_named_with_a_remedy(x, message):
    with pytest.raises(TypeError, match=message):
        problem("plain")[1].predict(x)
