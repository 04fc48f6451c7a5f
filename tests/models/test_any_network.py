"""Every kind of module, against a plain loop that loads each draw into a copy of it."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pbnn_core as pb

pytestmark = pytest.mark.usefixtures("float64")


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(3, 4, 2, batch_first=True, bidirectional=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class NormalisedRecurrent(Recurrent):
    def __init__(self):
        super().__init__(nn.GRU)
        self.norm = nn.BatchNorm1d(2)

    def forward(self, x):
        return self.norm(super().forward(x))


class TiedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(2, 4), nn.Linear(4, 2)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        return self.out(self.layer(self.embed(tokens)).mean(1))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.bilinear = nn.Bilinear(3, 1, 2)

    def forward(self, left, right):
        return {"logits": self.bilinear(left, right), "other": None}


def frozen():
    network = pb.mlp(3, 4, 2, activation=nn.PReLU())
    network[0].requires_grad_(False)
    return network


def reused():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(3, 2, bias=False))


def convolution():
    layers = nn.Conv2d(1, 2, (1, 3)), nn.BatchNorm2d(2), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 2))


def rows(*shape):
    return lambda: torch.randn(6, *shape)


CASES = {
    "mlp": (lambda: pb.mlp(3, 5, 4, 2, activation="rbf"), rows(3)),
    "rbf under vmap": (lambda: nn.Sequential(pb.mlp(3, 5, 2, activation="rbf")), rows(3)),
    "frozen": (frozen, rows(3)),
    "reused": (reused, rows(3)),
    "convolution": (convolution, rows(1, 4, 4)),
    "lstm": (lambda: Recurrent(nn.LSTM), rows(5, 3)),
    "gru with batch norm": (NormalisedRecurrent, rows(5, 3)),
    "transformer": (TiedTransformer, lambda: torch.randint(2, (6, 5))),
    "tuple": (TwoInputs, lambda: (torch.randn(6, 3), torch.randn(6, 1))),
    "dict": (TwoInputs, lambda: {"right": torch.randn(6, 1), "left": torch.randn(6, 3)}),
}


def wrap(network, **options):
    output = "logits" if network is TwoInputs else None
    usual = {"fraction": [0.3, 1], "initial_std": 0.1, "inference": "mean_field", "seed": 0}
    options = usual | {"output": output} | options
    return pb.PartialBayes(network, likelihood=pb.CategoricalLikelihood(), **options)


def call(network, x):
    result = network(**x) if isinstance(x, dict) else network(*x if isinstance(x, tuple) else [x])
    return result["logits"] if isinstance(result, dict) else result


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_batched_equals_a_loop(case, training):
    factory, inputs = CASES[case]
    model, x = wrap(factory).train(training), inputs()
    posterior, generator = model.posterior(), torch.Generator()
    output = model(x, samples=3, generator=generator.manual_seed(0))
    output.square().sum().backward()
    noise = torch.randn(3, sum(model.bayesian_counts), generator=generator.manual_seed(0))
    for member, eps in enumerate(noise.split(model.bayesian_counts, 1)):
        network = factory().train(training)
        for sample in range(3):
            left = eps[sample]
            for name, parameter in network.named_parameters():
                mean, std = (t[member].clone() for t in posterior[name])
                count = int((std > 0).sum())
                mean[std > 0] += std[std > 0] * left[:count]
                parameter.data.copy_(mean)
                left = left[count:]
            expected = call(network, x)
            assert_close(output[sample, member], expected)
            expected.square().sum().backward()
        gradient = torch.cat([p.grad.flatten() for p in network.parameters() if p.requires_grad])
        assert_close(model.weight_layout.loc.grad[member], gradient)


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
@pytest.mark.parametrize("case", CASES)
def test_training_lowers_the_loss_and_leaves_the_module_alone(case, inference):
    factory, inputs = CASES[case]
    network, x = factory(), inputs()
    before = copy.deepcopy(network.state_dict())
    output = "logits" if isinstance(network, TwoInputs) else None
    model = pb.PartialBayes(
        network,
        members=2,
        fraction=0.2,
        likelihood=pb.CategoricalLikelihood(),
        output=output,
        inference=inference,
    )
    assert_close(model.predict(x, use_means=True).mean, call(network.eval(), x).softmax(1))
    history = pb.fit(model, x, torch.tensor([0, 0, 0, 0, 0, 1]), steps=15, samples=2, lr=0.03)
    assert (history.nll[-1] < history.nll[0]).all()
    assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert model.predict(x, samples=2).mean.dtype == torch.float64
    for name, parameter in network.named_parameters():
        mean, std = model.posterior()[name]
        assert parameter.requires_grad or ((mean == parameter).all() and not std.any())
    assert_close(copy.deepcopy(model).state_dict(), model.state_dict())


@pytest.mark.parametrize("case", ["convolution", "gru with batch norm"])
def test_each_member_keeps_the_running_statistics_of_a_plain_network(case):
    factory, inputs = CASES[case]
    networks, x = [factory(), factory()], inputs()
    model = pb.PartialBayes(iter(networks).__next__, fraction=0, members=2)
    model(x, samples=3)
    for member, network in enumerate(networks):
        network(x)
        for name, buffer in network.named_buffers():
            assert_close(model.state_dict()[f"buffer.{name}"][member], buffer)


def test_dropout_acts_in_training_only_and_not_if_given_in_eval_mode():
    network = nn.Sequential(nn.Linear(3, 50), nn.Dropout(), nn.LayerNorm(50), nn.Linear(50, 1))
    model, x = pb.PartialBayes(network, fraction=0, members=2), torch.randn(4, 3)
    assert model(x, samples=2)[:, :, 0].unique().numel() == 4
    assert not model.predict(x).epistemic_std.any()
    assert pb.PartialBayes(network.eval(), fraction=0)(x, samples=2)[:, :, 0].unique().numel() == 1


def test_a_pretrained_network_keeps_its_points_fixed_and_stored_once():
    network, x = pb.mlp(3, 200, 200, 1), torch.randn(32, 3)
    size = sum(p.numel() for p in network.parameters())
    for select, fraction in (("last_layer", None), ("random", 0.002)):
        model = pb.PartialBayes(
            network,
            members=10,
            select=select,
            fraction=fraction,
            train_points=False,
            prior_center="start",
        )
        assert sum(t.numel() for t in (*model.parameters(), *model.buffers())) < 2.3 * size
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        losses = []
        for _ in range(10):
            for xb, yb in DataLoader(TensorDataset(x, x[:, 0] + 1), batch_size=16):
                optimizer.zero_grad()
                losses.append(model.loss(xb, yb, dataset_size=32))
                losses[-1].backward()
                optimizer.step()
        assert losses[-2] < losses[0]
        for name, (mean, std) in model[3:].posterior().items():
            assert torch.equal(mean != network.get_parameter(name), std > 0)
        assert sum(t.numel() for t in model[3:].buffers()) < 2.3 * size


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
def test_a_loader_may_give_several_inputs(inference):
    data = TensorDataset(torch.randn(8, 3), torch.randn(8, 1), torch.randint(2, (8,)))
    first, second = (wrap(TwoInputs, fraction=0, inference=inference) for _ in range(2))
    history = pb.fit(first, DataLoader(data, 8), steps=5)
    expected = pb.fit(second, data.tensors[:2], data.tensors[2], steps=5)
    assert_close(history.nll, expected.nll)


def test_a_hook_is_not_skipped_by_the_fast_path():
    network = pb.mlp(3, 4, 1)
    network[2].register_forward_hook(lambda module, inputs, output: output * 0 + 7)
    assert (pb.PartialBayes(network, members=2)(torch.randn(5, 3)) == 7).all()


def test_an_output_that_is_no_tensor_asks_for_output():
    x = (torch.randn(6, 3), torch.randn(6, 1))
    assert wrap(TwoInputs, output=None)(x).shape == wrap(TwoInputs, output="logits")(x).shape
    with pytest.raises(TypeError, match=r"keys \['other'\]; pass output="):
        wrap(TwoInputs, output=lambda result: {"other": result["other"]})(x)
    with pytest.raises(ValueError, match="output must be one of"):
        wrap(TwoInputs, output="logit")(x)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in CASES if case not in ("tuple", "dict")])
def test_a_gpu_agrees_with_the_cpu(case):
    factory, inputs = CASES[case]
    x, y = inputs(), torch.randint(2, (6,))
    cpu, gpu = wrap(factory, fraction=[0, 0]), wrap(factory, fraction=[0, 0]).cuda()
    assert_close(pb.fit(gpu, x, y, steps=3).nll, pb.fit(cpu, x, y, steps=3).nll, atol=1e-5, rtol=0)
    assert gpu.predict(x).mean.is_cuda
