# %% [markdown]
# # Binary VAEs
#
# Do the control variates of the last two chapters help a real model, with 200 bits and a neural network for $f$? They do, though far less than on the
# quadratic problem. RODEO removes about a third of RLOO's variance, and learns most in a given number of steps. But on a CPU, the much simpler DisARM learns more than RODEO in a given time.
#
# Small problems let us compute everything exactly, but they gave us two different winners. So we turn to the field's usual test, a
# model of handwritten digits whose hidden variables are bits. We build it, and ask three questions. Whose gradient varies least? Does less variance
# give a better model? And what does it cost?

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
downloads = ["mnist"]
long_runs = [
    "million-steps",
    "long-run",
    "rloo",
    "disarm",
    "double-cv",
    "rodeo",
    "relax-package",
    "relax-logits",
    "relax-weights",
    "relax-trains",
    "rodeo-last",
]

# %% tags=["hide-cell"]
import functools
import math
import time
import warnings

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.distributions import Bernoulli
from torch.nn.functional import adaptive_avg_pool2d, leaky_relu, pad, softplus
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import estimators, report

torch.set_flush_denormal(True)  # tiny gradients would otherwise slow a CPU down
run = pb.runs.start(profile, device, seed)

# %% [markdown]
# (vae)=
# ## An autoencoder with binary codes
#
# How might images of digits come about? A **variational autoencoder**, or VAE {cite:p}`kingma2014`, supposes that each image $y$ has a hidden cause, its *code* or
# *latent variable* $x$. In a *binary* VAE the code is $d$ flips of a fair coin, so the prior is $p(x) = 2^{-d}$. A network, the **decoder**, turns the code into a probability for each pixel to be black. That
# defines $p(y \mid x)$.
#
# We would like to maximise the likelihood of the images, $p(y) = \sum_x p(y \mid x)\, p(x)$. But that sum has $2^d$ terms, and sampling from the prior is no help, since almost no random code draws anything like
# the given image. We need the codes that could have made it, which is to say the posterior $p(x \mid y)$. So a second network, the **encoder**, reads the image and gives the logits $\eta$ of
# an approximate posterior $q(x \mid y)$, in which the bits are independent ({numref}`fig-vae-path`).


# %% tags=["hide-cell"]
def shrink(images):
    return adaptive_avg_pool2d(images[:, None].float(), 28).byte()


def pixels(name):
    """The training images and the held-out ones, as rows of bytes."""
    if not run.gives_verdicts:
        return np.split(pb.datasets.load("mnist_5k")[0][:300].reshape(300, -1), [250])
    parts = [torch.tensor(pb.datasets.load(name, part=p)[0]) for p in ("train", "test")]
    if name == "omniglot":
        parts = [torch.cat([shrink(images) for images in part.split(1000)]) for part in parts]
    return [part[:50_000].flatten(1).numpy() for part in parts]


sets = run.size(quick=["mnist"], full=["mnist"], paper=["mnist", "fashion_mnist", "omniglot"])
DATA = {name: pixels(name) for name in sets}
SIZES = run.size(quick={"latents": 10, "hidden": [12]}, full={})
BATCH = run.size(quick=10, full=100)
TRAINING, HELD_OUT = DATA["mnist"]
TURN = run.size(quick=2, full=100)  # steps whose random numbers are drawn together
DEVICE = run.device


# %% tags=["hide-cell"]
def compiles(dtype):
    """Whether `torch.compile` works on this device, with numbers of this format."""

    def trial(x):
        return (x @ x).sigmoid() + x, torch.compiler.is_compiling()

    torch.compiler.reset()  # or it would remember an earlier trial's failure
    try:
        with warnings.catch_warnings(action="ignore"):
            x = torch.ones(8, 8, dtype=dtype, device=DEVICE)
            return torch.compile(trial, fullgraph=True)(x)[1]
    except Exception:  # a missing compiler, a missing header and an old GPU each raise their own
        return False


def fastest(step):
    """The step, compiled if it can be, and the number format for its matrix products."""
    if torch.get_default_dtype() == torch.float64:  # `quick` compiles nothing
        return step, torch.float64
    for dtype in (torch.bfloat16, torch.float32):
        if compiles(dtype):
            return torch.compile(step, fullgraph=True), dtype
    warnings.warn("torch.compile does not work here, so training will be slower", stacklevel=2)
    return step, torch.float32


def draw_images(rng, images, count):
    """Random images, with each pixel drawn as black or white afresh; as bytes, on the CPU."""
    grey = images[rng.integers(len(images), size=count)]
    noise = rng.bit_generator.random_raw(grey.size // 4).view(np.uint16)
    return torch.from_numpy((noise.reshape(grey.shape) < grey * np.uint16(257)).view(np.uint8))


def as_input(y):
    return y.to(DEVICE, torch.get_default_dtype())


def draw_batch(rng):
    return as_input(draw_images(rng, TRAINING, BATCH))


def fresh_model(seed):
    return pb.BinaryVAE(784, seed=seed, **SIZES).to(DEVICE)


@torch.no_grad()
def elbos(model):
    """Of some training images and as many held-out ones, the same at every call."""
    rng, coins, found = np.random.default_rng(0), torch.Generator(DEVICE).manual_seed(0), {}
    for part, images in {"training": TRAINING, "held-out": HELD_OUT}.items():
        batches = as_input(draw_images(rng, images, 20 * BATCH)).chunk(4)
        values = [model.elbo(y, estimators.Reinforce(), generator=coins) for y in batches]
        found[part] = torch.cat(values).mean().item()
    return found


# %% tags=["hide-cell"]
# The long runs' step is written by hand, for speed. The full results check it against the package.
def adam_state(network, dtype):
    """For each parameter: itself, a rounded copy, and Adam's two moments."""
    return [
        (p.detach(), p.detach().to(dtype, copy=True), torch.zeros_like(p), torch.zeros_like(p))
        for p in network.parameters()
    ]


def run_network(network, x):
    """The output, and each layer's input."""
    inputs = []
    for (_, rounded, *_), (bias, *_) in zip(network[::2], network[1::2], strict=True):
        inputs.append((leaky_relu(x, 0.3) if inputs else x).to(rounded.dtype))
        x = (inputs[-1] @ rounded.T).to(bias.dtype) + bias
    return x, inputs


def update_network(network, inputs, slope, rate):
    """One Adam step, given the loss's gradient in the output. Returns that in the input."""
    gradients = []
    for depth in reversed(range(len(inputs))):
        rounded = slope.to(inputs[depth].dtype)
        gradients[:0] = (rounded.T @ inputs[depth]).to(slope.dtype), slope.sum(0)
        slope = (rounded @ network[2 * depth][1]).to(slope.dtype)
        if depth:
            slope = torch.where(inputs[depth].to(slope.dtype) > 0, slope, 0.3 * slope)
    for (value, rounded, first, second), gradient in zip(network, gradients, strict=True):
        first.mul_(0.9).add_(0.1 * gradient)
        second.mul_(0.999).add_(0.001 * gradient.square())
        rounded.copy_(value.sub_(rate * first / (second.sqrt() + 1e-7)))
    return slope


def formula_step(formula, state, encoder, decoder, y, noise, rate):
    """A whole step with two samples. The `formula` gives the gradient in the logits."""
    logits, encoder_inputs = run_network(encoder, y)

    def decode(uniform):
        """The codes, f at each, and its gradient there. The decoder takes its step."""
        x = (uniform < logits.sigmoid()).to(logits.dtype)
        output, inputs = run_network(decoder, x.flatten(0, 1))
        sign = 2 * y.to(x.dtype) - 1
        chance = (output.view(2, *y.shape) * sign).clamp_min(-80).sigmoid()
        slope = update_network(decoder, inputs, ((chance - 1) * sign / 2).flatten(0, 1), rate)
        log_q_over_prior = (x * logits - softplus(logits) + math.log(2)).sum(-1)
        return x, chance.log().sum(-1) - log_q_over_prior, -2 * slope.view_as(x) - logits

    update_network(encoder, encoder_inputs, -formula(state, logits, noise, decode), rate)


def leave_one_out(x, f):
    return (f[0] - f[1])[:, None] * (x[0] - x[1]) / 2


def rloo_formula(state, logits, noise, decode):
    x, f, _ = decode(noise)
    return leave_one_out(x, f)


def disarm_formula(state, logits, noise, decode):
    x, f, _ = decode(torch.stack([noise[0], 1 - noise[0]]))
    return leave_one_out(x, f) * logits.abs().sigmoid()


def double_cv_formula(state, logits, noise, decode):
    (x, f, g), mu, moments = decode(noise), logits.sigmoid(), state["moments"]
    G = leave_one_out(x, f)
    D = leave_one_out(x, (g.flip(0) * (x - mu)).sum(-1)) - mu * (1 - mu) * g.mean(0)
    alpha = -moments[0] * moments[1] / moments[2].clamp_min(1e-30)
    moments.lerp_(torch.stack([G.new_ones(()), (D * G).sum(), (D * D).sum()]).double(), 0.05)
    return G + alpha.to(G.dtype) * D


def inverse(scale):
    return torch.where(scale > 0, 1 / scale, 0)


def surrogates(theta, f, changes):
    """RODEO's h and h*, and a function from a gradient in them to that in `theta`.

    The compiler stores what is stacked. Anything else it works out again for each hidden unit.
    """
    on_f, on_change, bias, *outs = torch.stack([row.to(f.dtype) for row in theta.view(5, -1)])
    offset = f[..., None] * on_f + bias

    def units():  # [2, batch, 1 + neighbours, units]; too large to store
        return offset[..., None, :] + changes[..., None] * on_change

    def through_units(slope):
        return torch.where(units() > 0, slope[..., None], 0.3 * slope[..., None]).sum(-2)

    def backward(slopes):
        stored = torch.stack([*slopes, *(slope * changes for slope in slopes)])
        sums = [through_units(each) for each in stored]
        plain, weighted = sums[:2], sums[2:]
        of_offset = outs[0] * plain[0] + outs[1] * plain[1]
        of_change = outs[0] * weighted[0] + outs[1] * weighted[1]
        of_outs = [offset * a + on_change * b for a, b in zip(plain, weighted, strict=True)]
        parts = [of_offset * f[..., None], of_change, of_offset, *of_outs]
        return torch.cat([part.sum((0, 1)) for part in parts])

    return [(units().maximum(0.3 * units()) * out).sum(-1) for out in outs], backward


def rodeo_formula(state, logits, noise, decode):
    (x, f, g), moments = decode(noise), state["moments"]
    score, g = x - logits.sigmoid(), g.flip(0)
    means = moments[1:] * inverse(moments[0])
    variance = means[1] - means[0].square()
    per_std, per_change = inverse(torch.stack([variance, means[3]]).sqrt()).to(f.dtype)
    here = (g * (x - x.flip(0))).sum(-1, keepdim=True)
    changes = torch.cat([here * per_change, (here + g * (1 - 2 * x)) * per_change], -1)
    standardised = ((f.flip(0) - means[0].to(f.dtype)) * per_std).clamp(-5, 5)
    (h, h_star), backward = surrogates(state["theta"], standardised, changes)

    rates = torch.cat([-score.abs().sum(-1, keepdim=True), score.abs()], -1)
    Ah, Ah_star = ((rates * each).sum(-1, keepdim=True) for each in (h, h_star))
    control = score * (Ah_star - Ah.flip(0) - h_star[..., 1:])
    G = leave_one_out(x, f) + means[2].sqrt().to(f.dtype) * control.mean(0)

    along = G * score * means[2].sqrt().to(f.dtype)  # the variance's gradient starts here
    total = along.sum(-1, keepdim=True)
    slope = backward([-total.flip(0) * rates, total * rates - pad(along, (1, 0))]).double()
    (first, second), steps = state["adam"], state["steps"].add_(1)
    first.lerp_(slope, 0.1)
    second.lerp_(slope.square(), 0.001)
    rate = 3e-3 * (1 - 0.999**steps).sqrt() / (1 - 0.9**steps)
    state["theta"].sub_(rate * first * inverse(second.sqrt()))
    f = f.double()
    latest = [torch.ones_like(f), f, f**2, (f - f.flip(0)) ** 2, here[..., 0].double() ** 2]
    moments.lerp_(torch.stack(latest).mean((1, 2)), 0.01)
    return G


FORMULAS = {
    "RLOO": rloo_formula,
    "DisARM": disarm_formula,
    "Double CV": double_cv_formula,
    "RODEO": rodeo_formula,
}


def draw_steps(seed, last, latents):
    """For each step up to `last`: a batch, noise, and the rate with Adam's bias correction."""
    rng, t = np.random.default_rng([seed, last]), torch.arange(last - TURN, last) + 1
    batches = torch.stack([draw_images(rng, TRAINING, BATCH) for _ in t])
    noises = torch.from_numpy(rng.random((TURN, 2, BATCH, latents), np.float32))
    rates = 1e-3 * (1 - 0.999**t).sqrt() / (1 - 0.9**t)
    return batches.to(DEVICE), noises.to(DEVICE), [rate.clone() for rate in rates.to(DEVICE)]


def train(formula, make_estimator, stops, keep, steps, seed):
    """The ELBOs at each of the `stops`, and the weights, in float16, at those in `keep`."""
    (step, dtype), model, rows = fastest(formula_step), fresh_model(seed), []
    networks = adam_state(model.encoder, dtype), adam_state(model.decoder, dtype)
    estimator = make_estimator().to(DEVICE)
    state = dict(estimator.named_buffers())
    saved = torch.nn.ParameterList(t for network in networks for part in network for t in part)
    for last in pb.runs.resumable(range(TURN, steps + 1, TURN), saved, estimator, rows):
        for y, noise, rate in zip(*draw_steps(seed, last, model.latents), strict=True):
            step(formula, state, *networks, y, noise, rate)
        if last in stops:
            rows.append({"step": last} | elbos(model))
        if last in keep:
            rows[-1]["checkpoint"] = parameters_to_vector(model.parameters()).detach().half().cpu()
    return [{k: v.numpy() if torch.is_tensor(v) else v for k, v in row.items()} for row in rows]


# %% tags=["hide-cell"]
EARLY = run.size(quick=[2], full=[300, 1000, 3000, 10_000, 30_000])
LATE = run.size(quick=[4], full=[100_000, 1_000_000])
REGULAR = run.size(quick=[], full=[*range(2000, 200_000, 2000), *range(200_000, 10**6, 10_000)])
EVALUATED = sorted({*EARLY, *REGULAR, *LATE})
train_long = functools.partial(train, rloo_formula, estimators.RLOO, EVALUATED, LATE)
million = pb.runs.sweep(train_long, {"steps": [LATE[-1]]}, name="million-steps")
LATE_CHECKPOINTS = [*million.set_index("step")["checkpoint"][LATE]]
CHECKPOINT = LATE_CHECKPOINTS[-1]


def restored(checkpoint):
    model = fresh_model(0)
    vector_to_parameters(as_input(torch.tensor(checkpoint)), model.parameters())
    return model


trained = restored(CHECKPOINT)

# %% tags=["hide-input"]
with torch.no_grad():
    y = as_input(draw_images(np.random.default_rng(seed), HELD_OUT, 2))
    mu = trained.encoder(y).sigmoid()
    x = mu.bernoulli()
    stages = {"image $y$": y, r"encoder: $\sigma(\eta)$": mu, "coin flips: $x$": x}
    stages["decoder"] = trained.decoder(x).sigmoid()
fig, axes = report.figure(1, 1, height=2.9)
for column, (title, rows) in enumerate(stages.items()):
    axes.text(1.3 * column + 0.5, 2.2, title, ha="center")
    for height, row in zip((1.1, 0), rows.cpu(), strict=True):
        box = 1.3 * column, 1.3 * column + 1, height, height + 1
        grid = row.view(28, 28) if len(row) == 784 else row.view(-1, 10)
        axes.imshow(grid, cmap="gray_r", vmin=0, vmax=1, extent=box)
        axes.text(1.3 * column - 0.15, height + 0.5, "→" * (column > 0), ha="center", va="center")
axes.set(xlim=(0, 4.9), ylim=(0, 2.4))
axes.axis("off")
report.glue_figure("vae-path", fig)

# %% [markdown]
# ```{glue:figure} vae-path
# :name: fig-vae-path
# :alt: Two rows. In each, a handwritten digit becomes a grid of probabilities, most of them grey; then a grid of black and white bits; then a smooth copy of the digit.
#
# Two held-out images pass through the model that we train below. The encoder gives each of 200 bits a probability, the bits are drawn, and the decoder gives each pixel a probability. Black is 1.
# Most probabilities are grey, near a half, in both rows: the model has learned to ignore those bits, which will matter later.
# ```
#
# This is the variational inference of {ref}`chapter 1 <variational-inference>`, with a code for each image in place of the weights. As there, we raise a lower bound on the log-likelihood, the ELBO:
#
# $$
# \begin{aligned}
# \log p(y) &\ge \E_q[f(x)], \\
# f(x) &= \log p(y \mid x) + \log p(x) \\
# &\quad - \log q(x \mid y).
# \end{aligned}
# $$ (vae-objective)
#
# With four bits we can sum over all the codes. For three images, the package's {class}`~pbnn_core.BinaryVAE` computes this ELBO, and it lies below $\log p(y)$.

# %%
tiny = pb.BinaryVAE(6, latents=4, hidden=[5], seed=seed).to(run.device)
y = torch.rand(3, 6, device=run.device).round()
codes = torch.cartesian_prod(*[y.new_tensor([0, 1])] * 4)[:, None]
log_p = Bernoulli(logits=tiny.decoder(codes)).log_prob(y).sum(-1)
joint = log_p + math.log(1 / 16)
log_q = Bernoulli(logits=tiny.encoder(y)).log_prob(codes).sum(-1)
by_hand = (log_q.exp() * (joint - log_q)).sum(0)
elbo = tiny.elbo(y, estimators.Exact())
report.numbers(by_hand=by_hand, package=elbo, log_likelihood=joint.logsumexp(0))
assert_close(elbo, by_hand)
assert (elbo < joint.logsumexp(0)).all()

# %% [markdown]
# The bound has the form that we have studied since {ref}`chapter 9 <exact-sum>`. The decoder sits inside $f$, and gets an ordinary gradient. The encoder comes before the coin flips, so it needs an estimator. That gives $G$, the gradient in
# the logits, and backpropagation carries $G$ on to the encoder's weights. The logits also appear inside $f$, in $\log q$. But that part of their gradient is minus the score, whose mean is zero, so we drop it.
#
# (vae-experiment)=
# ## Training it
#
# We take the model of the talk's authors {cite:p}`shi2022`, as their code has it {cite:p}`rodeo_code`: 200 bits, two hidden layers of 200
# units in each network, and Adam on batches of 100 images from MNIST, the standard set of handwritten digits. `draw_batch` picks them, and makes each grey pixel black or white at random. A step of training is the same for every estimator. Only the
# argument of `model.elbo` changes.


# %%
def training_step(model, estimator, optimizer):
    def step(y):
        optimizer.zero_grad()
        (-model.elbo(y, estimator).sum()).backward()
        optimizer.step()

    return pb.runs.graphed(step, run.device)  # quicker on a GPU


model, rng = fresh_model(seed), np.random.default_rng(seed)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
step = training_step(model, estimators.RLOO(), optimizer)
before = elbos(model)["held-out"]
for _ in range(run.size(quick=3, full=100)):
    step(draw_batch(rng))
print(f"ELBO from {before:.0f} to {elbos(model)['held-out']:.0f}")

# %% [markdown]
# The ELBO is in *nats*, the unit of a natural logarithm, for each image. Its first hundreds come quickly, and the last few very slowly. So, like the authors, we train for a million steps
# ({numref}`fig-vae-million`). The weights at a given step are called a **checkpoint**. The book stores the last one, which is `trained` in this notebook.

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2, width_ratios=[3, 2])
for part, line in {"training": "-", "held-out": "--"}.items():
    left.plot(million["step"], million[part], line, color=report.COLORS["RLOO"], label=part)
left.set(xscale="log", xlabel="training step", ylabel="ELBO (nats)")
left.legend()
images = trained.sample(16, seed=0).view(4, 4, 28, 28).transpose(1, 2).reshape(112, 112)
right.imshow(images.cpu(), cmap="gray_r", vmin=0, vmax=1)
right.axis("off")
report.glue_figure("vae-million", fig)

# %% [markdown]
# ```{glue:figure} vae-million
# :name: fig-vae-million
# :alt: Left, the ELBO of training and held-out images rises together, ever more slowly, over a million steps. Right, sixteen grey images that look like handwritten digits.
#
# Left: the ELBO of a model trained with RLOO; higher is better. Right: what its decoder makes of sixteen random codes at the end.
# ```
#
# (vae-variances)=
# ## Which variance matters?
#
# So far we have judged an estimator by the variance of $G$, averaged over its entries. Call that the variance **in the logits**. But the optimiser never sees $G$. It sees the gradient in the encoder's weights $w$, which by
# the chain rule is $\sum_i G_i J_i$, with $J_i = \nabla_w \eta_i$. The variance of that, summed over the weights, is
#
# $$
# \begin{aligned}
# V &= \sum_{i,j} (J_i \cdot J_j)\, \mathrm{Cov}(G_i, G_j) \\
# &\approx \sum_i |J_i|^2\, \Var(G_i).
# \end{aligned}
# $$ (vae-weight-variance)
#
# The second line holds if the errors of different logits are nearly uncorrelated. It says that noise in logit $i$ is multiplied by a **gain**, $|J_i|^2$, and that some logits may matter far more than others.
# We check both lines on the tiny model, with many estimates for one image (`log_ratio` is $f$).

# %%
weights, eta = [*tiny.encoder.parameters()], tiny.encoder(y[0])
rows = [torch.autograd.grad(each, weights, retain_graph=True) for each in eta]
J = torch.stack([parameters_to_vector(row) for row in rows])
logits = eta.detach().repeat(5000, 1).requires_grad_()
q = Bernoulli(logits=logits)
estimators.RLOO()(lambda x: tiny.log_ratio(x, y[0], eta), q).sum().backward()
G = logits.grad
measured, first = (G @ J).var(0).sum(), (J @ J.T * G.T.cov()).sum()
second = J.square().sum(1) @ G.var(0)
report.numbers(measured=measured, first_line=first, second_line=second)
assert_close(measured, first, rtol=1e-3, atol=0)

# %% [markdown]
# The authors report this variance **in the weights**, as a mean over the weights, and with a fresh batch of images for each estimate. So do we. It then includes the noise of choosing the batch, which no estimator can remove.
#
# (vae-results)=
# ## Variance over a million steps
#
# Variance depends on the model as well as on the estimator, so we measure all the estimators on the same checkpoints of a run with RLOO. At each we hold the model still, and
# first let those that learn a control variate adapt to it. They get equally many passes through the decoder: $K = 2$ samples an image, or $K = 3$ to match RELAX, whose one sample costs three passes.
# With three samples ARMS stands in for DisARM. The authors rank RODEO first, then Double CV, then DisARM. Our control is RLOO with as many samples ({numref}`fig-vae-curves`).

# %% tags=["hide-cell"]
ESTIMATORS = {
    "RLOO": estimators.RLOO,
    "DisARM": estimators.DisARM,
    "ARMS": estimators.ARMS,
    "Double CV": estimators.DoubleCV,
    "RODEO": estimators.RODEO,
    "RELAX": lambda K: estimators.RELAX(1),
}
GROUPS = {
    2: ["RLOO", "DisARM", "Double CV", "RODEO"],
    3: ["RLOO", "ARMS", "Double CV", "RODEO", "RELAX"],
}


def logit_gradient(model, estimator, y, logits):
    q = Bernoulli(logits=logits.detach().requires_grad_(), validate_args=False)
    elbo = estimator(lambda x: model.log_ratio(x, y, logits), q)
    return torch.autograd.grad(elbo.sum(), q.logits)[0]


def weight_gradients(model, batches, in_logits):
    weights, found = [*model.encoder.parameters()], []
    for (y, logits), G in zip(batches, in_logits, strict=True):
        parts = torch.autograd.grad(logits, weights, G / len(y), retain_graph=True)
        found.append(parameters_to_vector(parts))
    return torch.stack(found)


def variances(model, estimator, batches):
    """From two independent estimates for each batch of images and their logits."""
    G1, G2 = (
        torch.stack([logit_gradient(model, estimator, *batch) for batch in batches])
        for _ in range(2)
    )
    g = torch.stack([weight_gradients(model, batches, G) for G in (G1, G2)])
    flipped = (G1 - G2) * torch.randn_like(G1).sign()
    n = len(batches)
    return {
        "logits": (G1 - G2).square().mean() / 2,
        "weights": (g - g.mean(1, keepdim=True)).square().mean() * n / (n - 1),
        "batch fixed": (g[0] - g[1]).square().mean() / 2,
        "uncorrelated": weight_gradients(model, batches, flipped).square().mean() / 2,
        "mean square": g.square().mean(),
    }


STOPS = EARLY + LATE
ADAPT, LONGER = run.size(quick=(2, 2), full=(200, 2000))
BLOCKS, LAST_BLOCKS = run.size(quick=(2, 2), full=(6, 40))


def adapt(model, rivals, draw, steps):
    """The model stands still, and the estimators learn their control variates."""
    for left in range(steps, 0, -1):
        y = draw()
        logits = model.encoder(y)
        for (_, name), estimator in rivals.items():
            if name in ("RODEO", "RELAX") or (name == "Double CV" and left <= 100):  # it forgets
                logit_gradient(model, estimator.train(), y, logits)


def measure(model, rivals, draw, blocks):
    """Within a block, the estimators get the same images and the same random numbers."""
    rows = []
    for block in range(blocks):
        images = [draw() for _ in range(run.size(quick=2, full=10))]
        batches, stream = [(y, model.encoder(y)) for y in images], torch.randint(2**31, ()).item()
        for (K, name), estimator in rivals.items():
            torch.manual_seed(stream)
            found = {
                key: v.item() for key, v in variances(model, estimator.eval(), batches).items()
            }
            rows.append({"samples": K, "estimator": name, "block": block} | found)
    return rows


def follow(seed):
    """The estimators carry what they have learned from each stop to the next."""
    early = train(rloo_formula, estimators.RLOO, EARLY, EARLY, EARLY[-1], seed)
    checkpoints = [row["checkpoint"] for row in early] + LATE_CHECKPOINTS
    rivals, rows = {(K, name): ESTIMATORS[name](K) for K in GROUPS for name in GROUPS[K]}, []
    stages = [(*stop, ADAPT) for stop in zip(STOPS, checkpoints, strict=True)]
    stages.append((*stages[-1][:2], LONGER))
    for stage in pb.runs.resumable(range(len(stages)), rows, *rivals.values()):
        (step, checkpoint, steps), longer = stages[stage], stage == len(STOPS)
        model = restored(checkpoint)
        draw = functools.partial(draw_batch, np.random.default_rng([seed, 0, stage]))
        adapt(model, rivals, draw, steps)
        found = measure(model, rivals, draw, LAST_BLOCKS if longer else BLOCKS)
        rows += [{"step": step, "longer": longer} | row for row in found]
    return rows


probes = pb.runs.sweep(follow, [{"seed": 0}], name="long-run")


# %% tags=["hide-input"]
def by_block(rows, where="weights"):
    return rows.pivot(index="block", columns=["samples", "estimator"], values=where)


def geometric(values):
    """The geometric mean, and the ends of its 95% interval."""
    return np.exp(report.confidence_interval(np.log(values)))


def ratios(rows, K, name, over="RLOO", where="weights"):
    found = by_block(rows, where)[K]
    return found[name] / found[over]


def path(K, name, over="RLOO", where="weights"):
    """A ratio and its interval at each stop."""
    by_stop = probes[~probes["longer"]].groupby("step")
    return np.array([geometric(ratios(rows, K, name, over, where)) for _, rows in by_stop]).T


def draw_paths(where, ticks):
    fig, axes = report.figure(1, 2, height=3.5)
    for ax, K in zip(axes, GROUPS, strict=True):
        ax.axhline(1, color=report.COLORS["RLOO"], linewidth=1)
        for name in GROUPS[K][1:]:
            style = {"marker": MARKERS[name], "markersize": 4}
            report.band(ax, STOPS, *path(K, name, where=where), name, **style)
        ax.set(title=f"$K = {K}$", xscale="log", yscale="log", xlabel="training step")
        ax.set_yticks(ticks[K], [f"{tick:g}" for tick in ticks[K]])
        ax.minorticks_off()
    axes[0].set(ylabel="variance over RLOO's")
    lines = {line.get_label(): line for ax in axes for line in ax.lines[1:]}
    fig.legend(handles=[lines[name] for name in MARKERS], loc="outside upper center", ncols=3)
    return fig


MARKERS = {"DisARM": "s", "ARMS": "^", "Double CV": "o", "RODEO": "D", "RELAX": "v"}
end = probes[probes["longer"]]
TICKS = {2: [0.4, 0.5, 0.7, 1], 3: [0.25, 0.5, 1, 2, 4]}
report.glue_figure("vae-curves", draw_paths("weights", TICKS))

# %% [markdown]
# ```{glue:figure} vae-curves
# :name: fig-vae-curves
# :alt: Two panels of variance relative to RLOO against the training step. With two samples RODEO is lowest throughout, and Double CV passes DisARM. With three, RELAX climbs from lowest to highest.
#
# Variance in the weights over RLOO's, with 95% intervals for the noise of the measurement. Lower is better. The panels have different scales.
# ```

# %% [markdown] tags=["finding"]
# **The authors' order comes out, but not at first.** With two samples, RODEO ends with {glue:text}`rodeo-ratio` of
# RLOO's variance, Double CV with {glue:text}`double-ratio` and DisARM with {glue:text}`disarm-ratio`. For the first 10,000 steps DisARM leads
# Double CV, so a short benchmark ranks those two the other way round. RODEO leads Double CV throughout, the reverse of {ref}`the quadratic problem <rodeo-quadratic>`, probably because this $f$ is far from linear.
#
# Except for RELAX's, our final variances are within {glue:text}`vae-agreement` of {ref}`the published ones <vae-published>`, though the authors measure each estimator on the model that it trained.

# %% [markdown]
# (vae-relax)=
# ## Why RELAX falls behind
#
# RELAX is the odd one out. It learns its control variate in order to lower the variance, and yet it ends as the noisiest. The gains of {eq}`vae-weight-variance` say where to look. Call a bit **active** if the encoder uses it, so that its logit has a
# standard deviation above 1 across images. The others are the grey ones of {numref}`fig-vae-path`. We split each variance into the parts that come from the two kinds ({numref}`fig-vae-split`).


# %% tags=["hide-cell"]
class AuthorsRELAX(nn.Module):
    """Its network reads the image and the noisy logits. It lowers the variance `where` we say."""

    def __init__(self, latents, where):
        super().__init__()
        inner, outer = nn.Linear(784 + latents, 137), nn.Linear(137, 1)
        for layer in (inner, outer):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.network, self.where = nn.Sequential(inner, nn.LeakyReLU(0.3), outer), where
        self.multiple = nn.Parameter(torch.ones(()))
        self.log_tau = nn.Parameter(torch.tensor(0.1).log())
        self.to(DEVICE)
        self.adam = torch.optim.Adam(self.parameters(), 1e-3, (0.999, 0.999), 1e-7, fused=True)

    def forward(self, model, y, logits):
        """The value of f, and the gradient in the logits."""
        eta = logits.detach().requires_grad_()
        mu, (u, v) = eta.sigmoid(), torch.rand(2, *eta.shape, device=DEVICE)
        x = u > 1 - mu
        uniform = torch.stack([u, torch.where(x, 1 - v * mu, v * (1 - mu))])
        z = eta + uniform.clamp(1e-6, 1 - 1e-6).logit()  # drawn freely, and drawn given x
        soft = (z / self.log_tau.exp()).sigmoid()
        # Unlike the package, they differentiate the relaxed log q in its logits too.
        relaxed = model.log_ratio(soft, y, eta) - (soft * (eta - eta.detach())).sum(-1)
        learned = self.network(torch.cat([y.expand(2, -1, -1), z], -1))[..., 0]
        free, given = self.multiple * (relaxed + learned)
        (pathwise,) = torch.autograd.grad((free - given).sum(), eta, create_graph=self.training)
        f = model.log_ratio(as_input(x), y, eta)
        G = (f.detach() - given)[:, None] * (as_input(x) - mu.detach()) + pathwise
        if self.training:
            self.learn(model, logits, G)
        return f, G.detach()

    def learn(self, model, logits, G):
        parts = [G]
        if self.where == "weights":
            parts = torch.autograd.grad(logits, [*model.encoder.parameters()], G, create_graph=True)
        self.adam.zero_grad()
        squares = sum(part.square().sum() for part in parts)
        squares.backward(inputs=[*self.parameters()], retain_graph=True)
        self.adam.step()


def estimate(model, estimator, y, logits):
    if isinstance(estimator, estimators.Estimator):
        return logit_gradient(model, estimator, y, logits)
    return estimator(model, y, logits)[1]


def split_variances(model, estimator, batches):
    """Like `variances`, with the parts that come from the active bits."""
    G1, G2 = torch.stack([estimate(model, estimator, *batch) for batch in 2 * batches]).chunk(2)
    g, error = torch.stack([weight_gradients(model, batches, G) for G in (G1, G2)]), G1 - G2
    is_active, n = torch.cat([logits for _, logits in batches]).std(0) > 1, len(batches)
    found = {
        "logits": error.square().mean() / 2,
        "logits, active": (error * is_active).square().mean() / 2,
        "weights": (g - g.mean(1, keepdim=True)).square().mean() * n / (n - 1),
        "batch fixed": (g[0] - g[1]).square().mean() / 2,
        "batch fixed, active": weight_gradients(model, batches, error * is_active).square().mean()
        / 2,
        "active bits": is_active.sum(),
    }
    return {key: value.item() for key, value in found.items()}


def beside_rloo(model, estimator, blocks, seed):
    """A block has the same images at every call."""
    rivals = {"RLOO": estimators.RLOO(3), "learned": estimator.eval()}
    for block in range(blocks):
        rng = np.random.default_rng([seed, 1, block])
        images = as_input(draw_images(rng, TRAINING, BATCHES * BATCH)).split(BATCH)
        batches = [(y, model.encoder(y)) for y in images]
        for name, rival in rivals.items():
            row = {"samples": 3, "estimator": name, "block": block}
            yield row | split_variances(model, rival, batches)


def from_the_checkpoint(make_estimator, stops, blocks, trains, seed):
    """A fresh control variate adapts to the trained model. It may go on training the model too."""
    model, rng, rows = restored(CHECKPOINT), np.random.default_rng([seed, 2]), []
    estimator, optimizer = make_estimator(), torch.optim.Adam(model.parameters(), fused=True)
    for step in range(1, stops[-1] + 1):
        logits = model.encoder(y := as_input(draw_images(rng, TRAINING, BATCH)))
        if trains:
            f, G = estimator.train()(model, y, logits)
            optimizer.param_groups[0]["lr"] = 1e-3 * min(step / 300, 1)  # Adam starts afresh
            optimizer.zero_grad()
            (-f.sum() - (G * logits).sum()).backward()
            optimizer.step()
        else:
            estimate(model, estimator.train(), y, logits)
        if step in stops:
            state = {"step": step} | elbos(model)
            if hasattr(estimator, "log_tau"):
                state["temperature"] = estimator.log_tau.exp().item()
            found = beside_rloo(model, estimator, blocks[step == stops[-1]], seed)
            rows += [state | row for row in found]
    return rows


def study(name, make_estimator, steps, trains=False):
    stops = run.size(quick=[2], full=[n for n in (250, 500, 1000, 2000, 4000) if n <= steps])
    blocks = run.size(quick=(2, 2), full=(3, 12))
    function = functools.partial(from_the_checkpoint, make_estimator, stops, blocks)
    return pb.runs.sweep(function, [{"trains": trains, "seed": 0}], name=name)


BATCHES = run.size(quick=2, full=10)  # in a block
in_logits = functools.partial(AuthorsRELAX, trained.latents, "logits")
in_weights = functools.partial(AuthorsRELAX, trained.latents, "weights")
versions = {
    "the package's": study("relax-package", estimators.RELAX, 2000),
    "authors', tuned in the logits": study("relax-logits", in_logits, 2000),
    "authors'": study("relax-weights", in_weights, 4000),
    "authors', training the model": study("relax-trains", in_weights, 4000, trains=True),
}
rodeo_last = study("rodeo-last", functools.partial(estimators.RODEO, 3), 1000)


def at_the_end(rows):
    return rows[rows["step"] == rows["step"].max()]


# %% tags=["hide-input"]
split = at_the_end(versions["the package's"]).replace("learned", "RELAX")
split = split.groupby("estimator").mean(numeric_only=True)
fig, axes = report.figure(1, 2, height=2.3, sharey=True)
for ax, title, where in zip(axes, ["logits", "weights"], ["logits", "batch fixed"], strict=True):
    parts = split / split.loc["RLOO", where]
    ax.barh(parts.index, parts[where], color="0.8", label="inactive bits")
    ax.barh(parts.index, parts[f"{where}, active"], color="0.25", label="active bits")
    ax.set(title=f"in the {title}", xlabel="variance over RLOO's")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2, reverse=True)
report.glue_figure("vae-split", fig)

# %% [markdown]
# ```{glue:figure} vae-split
# :name: fig-vae-split
# :alt: Two panels of stacked bars. In the logits RLOO's bar is the longer, and nearly all from inactive bits. In the weights RELAX's bar is the longer, and nearly all from active bits.
#
# Where the noise comes from, at the last checkpoint, for a fixed batch and three passes through the decoder.
# ```

# %% [markdown] tags=["finding"]
# Only {glue:text}`vae-active` of the 200 bits are active, but their gain is about {glue:text}`vae-gain` times the others'. An active logit must respond strongly to the hidden units, so its noise flows back into every layer. These few bits make {glue:text}`vae-active-logits` of RLOO's variance in the logits, and
# {glue:text}`vae-active-weights` of it in the weights. The package's RELAX sees only the logits, so it learns to quiet the many bits that hardly matter. In the logits it has just {glue:text}`relax-logits` of RLOO's variance,
# the least of all the estimators. In the weights it has {glue:text}`relax-weights` times RLOO's.

# %% [markdown]
# The talk's authors ran a RELAX of their own, which descends on the variance *in the weights* instead. Its network also reads other inputs, and it trains the model on which it is measured. Which of these differences matters? We rebuild their version, start it
# afresh at the last checkpoint, and change one thing at a time ({numref}`fig-vae-versions`).

# %% tags=["hide-input"]
fig, ax = report.figure(height=3.6)
ax.axhline(1, color=report.COLORS["RLOO"], linewidth=1)
styles = [("RELAX", "v:"), ("REBAR", "s:"), ("RELAX", "o-"), ("REINFORCE", "D-")]
for (label, rows), (color, style) in zip(versions.items(), styles, strict=True):
    found = {step: geometric(ratios(part, 3, "learned")) for step, part in rows.groupby("step")}
    mean, low, high = np.array([*found.values()]).T
    ax.plot([*found], mean, style, color=report.COLORS[color], label=label, linewidth=1.5)
    ax.vlines(max(found), low[-1], high[-1], color=report.COLORS[color], linewidth=3, alpha=0.5)
ax.set(xlabel="steps of adaptation", ylabel="variance over RLOO's", ylim=(0, None))
fig.legend(loc="outside upper center", ncols=2)
report.glue_figure("vae-versions", fig)

# %% [markdown]
# ```{glue:figure} vae-versions
# :name: fig-vae-versions
# :alt: The variance of four versions of RELAX, relative to RLOO's, against the steps of adaptation. The two that are tuned in the weights end far lower than the two that are tuned in the logits.
#
# Four versions of RELAX, all measured in the weights. The dotted ones are tuned in the logits, and the solid ones in the weights. A line's last point has its 95% interval; the earlier ones are rougher.
# ```

# %% [markdown] tags=["finding"]
# **What matters is which variance RELAX is told to lower.** Tuned in the weights, it ends with {glue:text}`relax-tuned` times RLOO's variance. That is still worse than RLOO, but it matches the authors' own figure: ours is {glue:text}`relax-authors` times theirs, where the package's RELAX is {glue:text}`relax-published` times. It gets there by raising
# its temperature, and accepts more noise in the inactive bits. The same network tuned in the logits is as noisy as the package's. Letting RELAX train the model changes little in these 4,000 steps.
#
# With three passes each, RODEO has {glue:text}`rodeo-over-relax` of the variance of the authors' RELAX; they report 0.62. So RODEO's lead is real, but smaller than {numref}`fig-vae-curves` suggests. The lesson is wider than RELAX: a learned control variate lowers the variance that it is given, which need not be the one that matters.

# %% [markdown]
# (vae-learning)=
# ## Does less variance mean more learning?
#
# Low variance is only a means; what we want is a better model. So now RLOO, DisARM, Double CV and RODEO each train a model of their own, with two samples. We take three seeds, and 100,000 steps where the authors take a million.
#
# The differences are small beside the ELBO's rise during training. To see them we *pair* the runs: those of one seed start from the same weights and see the
# same batches, and we subtract RLOO's ELBO seed by seed ({numref}`fig-vae-gains`).

# %% tags=["hide-cell"]
EVERY, steps = run.size(quick=(2, 4), full=(2000, 100_000))


def race(formula, make_estimator, steps, seed):
    """The ELBOs along the way, and at the end the variances of the cheaper estimators."""
    rows = train(formula, make_estimator, range(EVERY, steps + 1, EVERY), [steps], steps, seed)
    model = restored(rows[-1].pop("checkpoint"))
    rivals = {(2, name): ESTIMATORS[name](2) for name in GROUPS[2][:3]}
    draw = functools.partial(draw_batch, np.random.default_rng([seed, 0]))
    adapt(model, rivals, draw, run.size(quick=1, full=100))
    return rows + measure(model, rivals, draw, BLOCKS)


races, seeds = {}, range(run.size(quick=2, full=3))
for name, formula in FORMULAS.items():
    function = functools.partial(race, formula, ESTIMATORS[name])
    label = name.lower().replace(" ", "-")
    races[name] = pb.runs.sweep(function, {"steps": [steps]}, seeds=seeds, name=label)
races = pd.concat(races, names=["name"]).reset_index("name")

# %% tags=["hide-input"]
PARTS = ["training", "held-out"]
curves = races.dropna(subset="step").pivot(index=["seed", "step"], columns="name", values=PARTS)
fig, axes = report.figure(1, 2, height=3.4, sharey=True)
for ax, part in zip(axes, PARTS, strict=True):
    ax.axhline(0, color=report.COLORS["RLOO"], linewidth=1)
    for name in GROUPS[2][1:]:
        gain = (curves[part][name] - curves[part]["RLOO"]).unstack("seed")
        gain = gain.groupby(np.arange(len(gain)) // 5).mean().set_axis(gain.index[::5] + 2 * EVERY)
        bounds = np.array([report.confidence_interval(row) for row in gain.to_numpy()]).T
        report.band(ax, np.array(gain.index), *bounds, name, marker=MARKERS[name], markersize=4)
    ax.set(title=f"{part} images", xlabel="training step")
    ax.locator_params(axis="x", nbins=3)
axes[0].set(ylabel="ELBO less RLOO's (nats)")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("vae-gains", fig)

# %% [markdown]
# ```{glue:figure} vae-gains
# :name: fig-vae-gains
# :alt: Two panels, for training and held-out images, of each estimator's ELBO less RLOO's against the training step. All three lie above zero, with RODEO highest. Double CV starts below DisARM, and draws level with it.
#
# The lead over RLOO, in stretches of 10,000 steps, with 95% intervals over the seeds. Higher is better.
# ```

# %% [markdown] tags=["finding"]
# **All three train a better model than RLOO does, and RODEO the best.** On the training images Double CV ends {glue:text}`double-gain` nats ahead of RLOO, DisARM
# {glue:text}`disarm-gain` and RODEO {glue:text}`rodeo-gain`.
#
# The curves follow the variances in part. DisARM is the less noisy of the two cheap estimators at first, and leads Double CV by {glue:text}`double-behind` nats in the first 20,000 steps. Then their variances cross, and the two run level.
# The authors find Double CV ahead after a million steps, by which the ELBO has risen {glue:text}`vae-still` nats more. Our runs show no such lead yet.

# %% [markdown]
# (vae-cost)=
# ## What a step costs
#
# Equal passes through the decoder do not mean equal time, since a control variate has to be computed too. A slower step has to earn its time, which RLOO could spend on more steps. So we time `training_step` on one CPU thread, and
# read each estimator's ELBO off its curve, at the step by which it would have used as much time as RLOO did.


# %% tags=["hide-cell"]
def clock():
    if run.device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(run.device)
    return time.perf_counter()


def timing(seed):
    """The estimators take turns of ten steps, after one turn to warm up."""
    steps, rows, rng = {}, [], np.random.default_rng(seed)
    for K, name in [*((2, name) for name in GROUPS[2]), (3, "RODEO"), (3, "RELAX")]:
        model = fresh_model(seed)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        steps[K, name] = training_step(model, ESTIMATORS[name](K), optimizer)
    for turn in range(run.size(quick=3, full=21)):
        batches = [draw_batch(rng) for _ in range(run.size(quick=1, full=10))]
        for (K, name), step in steps.items():
            began = clock()
            for y in batches:
                step(y)
            seconds = (clock() - began) / len(batches)
            rows.append({"turn": turn, "K": K, "name": name, "seconds": seconds})
    return rows[len(steps) :]


times = pb.runs.sweep(timing, [{"seed": seed}], name="step-times", timings=["seconds"])


# %% tags=["hide-input", "nbval-ignore-output"]
def with_interval(mean, low, high, spec=".2f"):
    return f"{mean:{spec}} ({low:{spec}} to {high:{spec}})".replace("-", "−")


def gain_of(name, over="RLOO", part="training", cost=1):
    """For each seed, over the last fifth of the steps. At a higher `cost` it takes fewer."""
    found = []
    for _, elbo in curves[part].groupby("seed"):
        steps = elbo.index.get_level_values("step")
        late = steps > 0.8 * steps.max()
        found.append((np.interp(steps[late] / cost, steps, elbo[name]) - elbo[over][late]).mean())
    return np.array(found)


seconds = times.pivot(index="turn", columns=["K", "name"], values="seconds")
cost = seconds.div(seconds[2, "RLOO"], axis=0)
equal_time = {name: gain_of(name, cost=geometric(cost[2, name])[0]) for name in GROUPS[2][1:]}
cells = {
    name: {
        "time over RLOO's": geometric(cost[2, name])[0],
        "lead at equal time": with_interval(*report.confidence_interval(gains), ".1f"),
    }
    for name, gains in equal_time.items()
}
title = "A step's time, and the training ELBO less RLOO's in nats, with its 95% interval"
report.table(pd.DataFrame(cells).T, title=title)

# %% [markdown] tags=["finding"]
# All three still beat RLOO. DisARM costs nothing more, and keeps its lead. The talk calls Double CV's slopes free, but its step takes about a tenth longer.
# RODEO's slower steps use up most of its lead, and leave it behind DisARM. So for a run of this length, on a CPU, DisARM is a better buy than RODEO. Three seeds cannot separate it from Double CV.

# %% [markdown]
# (choosing)=
# ## Which estimator?

# %% [markdown] tags=["finding"]
# - With few states, up to some thousands, take `Exact`.
# - If $f$ has no gradient in $x$, or steps must be cheap, take `DisARM` for bits and `RLOO` for classes.
# - If $f$ is nearly linear, as in {ref}`the quadratic problem <quadratic>`, take `DoubleCV`. Try it too on a network that trains far beyond 100,000 steps, where the authors find it ahead of DisARM.
# - If $f$ is a network, and you can pay for the least variance, take `RODEO`.
# - If $f$ makes sense between 0 and 1, and training is short, try `RELAX` too.
#
# The advice on RELAX rests on variances, and not on ELBOs. The order depends on the problem and on the stage of training.
# {func}`~pbnn_core.estimators.gradient_variance` measures the variance in the logits on yours. If a network computes the logits, measure it in that network's weights too.

# %% [markdown]
# ## Exercises
#
# **1.** RLOO was our control throughout. How much does even its baseline matter? Train a small VAE, with 20 bits, for 800 steps: once with RLOO, and once with plain REINFORCE and as many samples.

# %% tags=["solution"]
final = {}
for estimator in (estimators.RLOO(2), estimators.Reinforce(2)):
    model = pb.BinaryVAE(784, latents=20, hidden=[50], seed=seed).to(run.device)
    step = training_step(model, estimator, torch.optim.Adam(model.parameters(), fused=True))
    rng = np.random.default_rng(seed)
    for _ in range(run.size(quick=3, full=800)):
        step(draw_batch(rng))
    final[type(estimator).__name__] = elbos(model)["held-out"]
print({name: round(value) for name, value in final.items()})
if run.gives_verdicts:
    assert final["RLOO"] > final["Reinforce"] + 10

# %% [markdown] tags=["solution", "finding"]
# It is worth more than ten nats, far more than any refinement in this chapter. Without it, every score is multiplied by an $f$ in the hundreds.

# %% [markdown]
# **2.** Two estimators each have variance 1 in every one of $d$ logits. The first one's errors are independent,
# and the second makes the same error in every logit. For one weight, so that each $J_i$ is a number, compare their variances by {eq}`vae-weight-variance`.
#
# ```{dropdown} Solution
# They are $\sum_i J_i^2$ and $(\sum_i J_i)^2$. If the $J_i$ are all equal, the second is $d$ times the first.
# If they sum to zero, it vanishes. The variance in the logits cannot tell these cases apart.
# ```
#
# **3.** Add a second layer of bits, whose logits depend on the first. How do you call the estimators? Hint: an estimator's result can be backpropagated, so it can itself be part of an $f$.
#
# ````{dropdown} Solution
# Nest two estimators, `outer` and `inner`, around the $f$ of both layers, here `log_ratio`. The inner call sees the outer samples as a batch.
# ```python
# def f(first):  # [K, rows, d]
#     q = Bernoulli(logits=upper_encoder(first))
#     return inner(lambda second: log_ratio(first, second), q)
#
# elbo = outer(f, Bernoulli(logits=encoder(images)))
# ```
# ````
#
# ## Further reading
#
# {cite:t}`kingma2014` introduce the VAE, with continuous codes and pathwise gradients. The experiments that we follow are in {cite:t}`titsias2022` and {cite:t}`shi2022`.
# The authors' repositories hold the commands for all their runs: {cite:t}`double_cv_code` for Double CV, and
# {cite:t}`rodeo_code` for RODEO. The second also has VAEs with several layers of bits, as in exercise 3.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (vae-settings)=
# ### Settings
#
# | What | How |
# |---|---|
# | Data | MNIST's first 50,000 images; its test images are held out. Each pixel is redrawn as black or white at every use, with its grey level as the probability |
# | Training | Adam at a rate of 0.001 |
# | The long run | A million steps with RLOO. Its weights after 100,000 and 1,000,000 steps are stored in float16, in `million-steps.npz`; its first 30,000 steps are trained again for the five earlier checkpoints |
# | {numref}`fig-vae-curves` | At each checkpoint the control variates adapt for 200 steps from where they were, and are measured on 6 blocks of 10 batches. At the last they adapt for 2,000 more, and are measured on 40 blocks |
# | The study of RELAX | From the last checkpoint, on 3 blocks and at the end on 12 |
# | Intervals of variances | From ratios block by block, on a log scale. They cover the noise of the measurement, and not the difference between trained models |
# | Each estimator's own runs | Evaluated every 2,000 steps on 2,000 training and 2,000 held-out images. A final ELBO is the mean over the last 20,000 steps |
#
# The long run and the four estimators' own runs replace `training_step` by one step that is written by hand and compiled, with matrix products in bfloat16, a format of 8 significant bits. Where that
# cannot be compiled it takes float32. In float64 its gradients are the package's; in this run's format they differ from the package's by at most {glue:text}`vae-rounding`, at the start of training. Every measurement is made by autograd, in float32.
# None of this has run on a real GPU.


# %% tags=["hide-cell", "nbval-ignore-output"]
def gradient_errors(name, dtype):
    """How far the hand-written step's gradients are from the package's, with the same samples."""
    model, estimator, rng = fresh_model(seed), ESTIMATORS[name](2), np.random.default_rng(seed)
    networks = adam_state(model.encoder, dtype), adam_state(model.decoder, dtype)
    state = dict(ESTIMATORS[name](2).to(DEVICE).named_buffers())
    for repeat in range(6):  # at a rate of 0, Adam's first moment just averages the gradients
        y = draw_batch(rng)
        torch.manual_seed(repeat)
        (-0.1 * 0.9 ** (5 - repeat) * model.elbo(y, estimator).sum()).backward()
        torch.manual_seed(repeat)
        noise = torch.rand(1 if name == "DisARM" else 2, BATCH, model.latents, device=DEVICE)
        formula_step(FORMULAS[name], state, *networks, y, noise, 0)
    for part, network in zip((model.encoder, model.decoder), networks, strict=True):
        wanted = parameters_to_vector(p.grad for p in part.parameters())
        found = parameters_to_vector(first for _, _, first, _ in network)
        yield ((found - wanted).norm() / wanted.norm()).item()


_, dtype = fastest(formula_step)
rounding = max(error for name in FORMULAS for error in gradient_errors(name, dtype))
report.glue("vae-rounding", rounding, ".0%")
assert rounding < {torch.float64: 1e-10, torch.float32: 0.01, torch.bfloat16: 0.15}[dtype]

# %% [markdown]
# (vae-published)=
# ### Variances beside the published ones
#
# We read the authors' numbers from their figure, to within about 3% {cite:p}`rodeo_code`. They are running averages during training, so they also count the true gradient's change
# from step to step. Counting all of the true gradient as noise would add about {glue:text}`vae-mean-share` to ours. RELAX is the package's.

# %% tags=["hide-input"]
PUBLISHED = {
    (2, "DisARM"): 1.37,
    (2, "Double CV"): 1.32,
    (2, "RODEO"): 1.07,
    (3, "ARMS"): 0.78,
    (3, "Double CV"): 0.74,
    (3, "RODEO"): 0.68,
    (3, "RELAX"): 1.09,
}


cells = {
    f"{name}, K = {K}": {
        "weights × 100": with_interval(*geometric(100 * by_block(end)[K, name])),
        "published": PUBLISHED.get((K, name), "–"),
        "logits": with_interval(*geometric(by_block(end, "logits")[K, name])),
    }
    for K in GROUPS
    for name in GROUPS[K]
}
report.table(pd.DataFrame(cells).T, title="Gradient variance at the last step, with 95% intervals")
report.glue_figure("vae-logits", draw_paths("logits", {2: [0.3, 0.5, 0.7, 1], 3: [0.25, 0.5, 1]}))

# %% [markdown]
# ```{glue:figure} vae-logits
# :name: fig-vae-logits
# :alt: Two panels of variance in the logits relative to RLOO against the training step. RODEO is lowest with two samples, and RELAX with three.
#
# As {numref}`fig-vae-curves`, but in the logits. Here Double CV only draws level with DisARM.
# ```
#
# The next table checks the approximation in {eq}`vae-weight-variance`, by giving each logit's error a random sign, which removes all correlation. It also shows what the 2,000 further steps of adaptation changed.

# %% tags=["hide-input"]
before = probes[(probes["step"] == STOPS[-1]) & ~probes["longer"]]
means = end.groupby(["samples", "estimator"]).mean(numeric_only=True)
cells = {
    f"{name}, K = {K}": {
        "before": with_interval(*geometric(ratios(before, K, name))),
        "after": with_interval(*geometric(ratios(end, K, name))),
        "batch fixed": means["batch fixed"][K, name] / means["weights"][K, "RLOO"],
        "and uncorrelated": means["uncorrelated"][K, name] / means["weights"][K, "RLOO"],
    }
    for K, name in [(2, "RODEO"), (3, "RODEO"), (3, "RELAX")]
}
report.table(pd.DataFrame(cells).T, title="Variance in the weights at the last step, over RLOO's")

# %% [markdown]
# (vae-versions)=
# ### The versions of RELAX
#
# The authors' network reads the image and the noisy logits, where the package's reads the relaxed sample and the probabilities. Their Adam has a first decay of 0.999, they do not centre or scale $f$, and they
# differentiate the relaxed $\log q$ in its logits. We follow their code in all of this {cite:p}`rodeo_code`. Their control variate adapts for a million steps, and ours for a few thousand, after which its temperature $\tau$ is still rising. The last row is RODEO with three samples, on the same checkpoint and images.

# %% tags=["hide-input"]
finals = {label: at_the_end(rows) for label, rows in (versions | {"RODEO": rodeo_last}).items()}
cells = {
    label: {
        "steps": rows["step"].max(),
        "weights × 100": with_interval(*geometric(100 * by_block(rows)[3, "learned"])),
        "RLOO's": geometric(100 * by_block(rows)[3, "RLOO"])[0],
        "logits": geometric(by_block(rows, "logits")[3, "learned"])[0],
        "τ": rows["temperature"].mean() if "temperature" in rows else "–",
        "ELBO": f"−{-rows['training'].mean():.1f}",
    }
    for label, rows in finals.items()
}
report.table(pd.DataFrame(cells).T, title="Variance after adapting at the stored checkpoint")

# %% [markdown]
# (vae-short-runs)=
# ### Each estimator's own runs

# %% tags=["hide-input"]
cells = {
    name: {p: with_interval(*report.confidence_interval(gain_of(name, part=p))) for p in PARTS}
    for name in GROUPS[2][1:]
}
title = "Final ELBO less RLOO's, in nats, with 95% intervals over the seeds (higher is better)"
report.table(pd.DataFrame(cells).T, title=title)

# %% [markdown]
# Can a model that RLOO trained stand in for the others? Below, the variance depends more on the estimator that is measured, across a row, than on the one that trained the model, down a column.

# %% tags=["hide-input"]
by_model = 100 * races.dropna(subset="block").pivot_table("weights", ["name", "seed"], "estimator")
by_model = by_model.loc[GROUPS[2], GROUPS[2][:3]]
cells = by_model.groupby("name", sort=False).agg(report.mean_and_error)
cells = cells.rename(index="trained with {}".format).rename_axis(index=None, columns=None)
report.table(cells, title="Variance in the weights × 100 at the end, ± its standard error")

# %% tags=["hide-input", "nbval-ignore-output"]
cells = {
    f"{name}, K = {K}": {
        "milliseconds": f"{1000 * seconds[K, name].mean():.1f}",
        "over RLOO's": with_interval(*geometric(cost[K, name])),
    }
    for K, name in seconds
}
report.table(pd.DataFrame(cells).T, title="Time of a training step, with 95% intervals")

# %% [markdown]
# (vae-open)=
# ### What these runs leave open
#
# The costs are for one CPU thread, at the times of the package's step. The `paper` profile has the authors' runs, which cover both rows, and has never been run.
#
# | The claim | The run that would settle it | Hours |
# |---|---|---|
# | With $K = 2$, RODEO keeps the best ELBO to the end, and Double CV passes DisARM | A million steps with each of the four, five seeds | {glue:text}`vae-cost-two` |
# | RODEO has the best ELBO with $K = 3$, on Fashion-MNIST and Omniglot, and with Gaussian likelihoods | Every estimator on three data sets, with two likelihoods | {glue:text}`vae-cost-all` |
#
# That profile's RELAX is the package's. Its Omniglot is the original background set, shrunk to 28 × 28, and not the authors' split.


# %% tags=["hide-input"]
def authors_run(data, likelihood, K, name, steps, seed):
    """With the package's own step, which serves every problem."""
    model = pb.BinaryVAE(784, likelihood=likelihood, seed=seed, **SIZES).to(DEVICE)
    lr = 1e-4 if likelihood == "gaussian" else 3e-4 if data == "fashion_mnist" else 1e-3
    estimator, optimizer = ESTIMATORS[name](K), torch.optim.Adam(model.parameters(), lr, fused=True)
    step = training_step(model, estimator, optimizer)

    def draw(rng, images, count):
        if likelihood == "bernoulli":
            return as_input(draw_images(rng, images, count))
        return as_input(torch.tensor(images[rng.integers(len(images), size=count)])) / 127.5 - 1

    for turn in pb.runs.resumable(range(steps // TURN), model, estimator, optimizer):
        for y in draw(np.random.default_rng([seed, turn]), DATA[data][0], TURN * BATCH).chunk(TURN):
            step(y)
    rng = np.random.default_rng(0)
    with torch.no_grad():
        ends = [model.elbo(draw(rng, part, 100 * BATCH), estimators.RLOO()) for part in DATA[data]]
    return {part: values.mean() for part, values in zip(PARTS, ends, strict=True)}


grid = [
    {"data": data, "likelihood": likelihood, "K": K, "name": name}
    for data in DATA
    for likelihood in ("bernoulli", "gaussian")
    for K in GROUPS
    for name in GROUPS[K]
]
if run.profile == "quick":  # a trial of that code
    ends = [authors_run(**each, steps=2, seed=seed) for each in grid[::6]]
    report.table(pd.DataFrame(ends).astype(float), title="ELBO after two steps, in nats")
if run.profile == "paper":
    grid = [each | {"steps": 1_000_000} for each in grid]
    rows = pb.runs.sweep(authors_run, grid, seeds=range(seed, seed + 5), name="authors-runs")
    cells = rows.groupby(["data", "likelihood", "K", "name"])[PARTS].agg(report.mean_and_error)
    report.table(cells, title="ELBO at the end, in nats, ± its standard error")

# %% tags=["hide-cell"]
COMPARISONS = [
    ("Double CV", "RLOO", [2, 3]),
    ("Double CV", "DisARM", [2]),
    ("Double CV", "ARMS", [3]),
    ("RODEO", "Double CV", [2, 3]),
    ("RODEO", "DisARM", [2]),
    ("RODEO", "ARMS", [3]),
]
verdicts = {
    report.claim(
        run,
        "vae-results",
        f"On a fully trained binary VAE, {name} has less gradient variance than {over}.",
        source="talk",
        measure="ratio of variances in the encoder's weights",
        values={f"{K} decoder passes an image": ratios(end, K, name, over) for K in budgets},
        below=1,
        log=True,
    )
    for name, over, budgets in COMPARISONS
}
learned = {label: by_block(rows)[3, "learned"] for label, rows in finals.items()}
over_relax = learned["RODEO"] / learned["authors'"]
over_published = 100 * learned["authors'"] / PUBLISHED[3, "RELAX"]
verdicts.add(
    report.claim(
        run,
        "vae-relax",
        "On a fully trained binary VAE, RODEO has less gradient variance than RELAX.",
        source="talk",
        measure="ratio of variances in the encoder's weights",
        values={"RELAX as its authors tune it, 3 decoder passes an image": over_relax},
        below=1,
        log=True,
    )
)
report.glue("rodeo-over-relax", geometric(over_relax)[0], ".2f")
report.glue("relax-tuned", geometric(ratios(finals["authors'"], 3, "learned"))[0], ".1f")
report.glue("relax-authors", geometric(over_published)[0], ".2f")
if run.profile == "full":  # the published numbers are good to 3%
    assert 0.85 < geometric(over_published)[0] < 1.15 and 0.5 < geometric(over_relax)[0] < 0.7
    assert 0.85 < geometric(learned["authors', training the model"] / learned["authors'"])[0] < 1.15
    at_2000 = {
        label: geometric(ratios(rows.query("step == 2000"), 3, "learned"))[0]
        for label, rows in versions.items()
    }
    assert 0.8 < at_2000["authors', tuned in the logits"] / at_2000["the package's"] < 1.25
    assert at_2000["authors'"] < at_2000["authors', tuned in the logits"] / 1.5
    tuned, untuned = (
        finals[label].query("estimator == 'learned'")
        for label in ("authors'", "authors', tuned in the logits")
    )
    assert tuned["temperature"].min() > 0.2 and tuned["logits"].mean() > untuned["logits"].mean()
learns = [
    report.claim(
        run,
        "vae-learning",
        f"A binary VAE trains to a better ELBO with {name} than with {over}.",
        source="talk",
        measure="gain in the ELBO, in nats an image",
        values={f"{p} images, a tenth of the talk's steps": gain_of(name, over, p) for p in PARTS},
        above=0,
    )
    for name, over in [("Double CV", "RLOO"), ("Double CV", "DisARM"), ("RODEO", "Double CV")]
]

# %% tags=["hide-cell", "nbval-ignore-output"]
_ = report.claim(
    run,
    "vae-cost",
    "A binary VAE's training step takes at most a tenth longer with Double CV than with RLOO.",
    source="talk",
    measure="time over RLOO's",
    values={"two samples, on one CPU thread": cost[2, "Double CV"]},
    below=1.1,
    log=True,
)
hours = seconds.mean() * 1_000_000 / 3600  # for one run of the authors' length
# With three samples, the cheap estimators are taken to cost half as much again.
one_problem = 5 * (hours.sum() + 1.5 * hours[2][GROUPS[2][:3]].sum())
report.glue("vae-cost-all", 6 * one_problem, ".0f")
report.glue("vae-cost-two", 5 * hours[2].sum(), ".0f")
if run.profile == "full":
    lowest = {name: report.confidence_interval(gains)[1] for name, gains in equal_time.items()}
    assert lowest["DisARM"] > 0
    if run.device.type == "cpu":
        assert min(lowest.values()) > 0 and equal_time["RODEO"].mean() < gain_of("RODEO").mean() / 2
        assert report.confidence_interval(equal_time["DisARM"] - equal_time["RODEO"])[1] > 0

# %% tags=["hide-cell"]
for key, name in {"double": "Double CV", "disarm": "DisARM", "rodeo": "RODEO"}.items():
    report.glue(f"{key}-ratio", geometric(ratios(end, 2, name))[0], ".2f")
    report.glue(f"{key}-gain", gain_of(name).mean(), ".1f")
ours = {key: geometric(100 * by_block(end)[key])[0] / value for key, value in PUBLISHED.items()}
report.glue("relax-published", ours.pop((3, "RELAX")), ".1f")
report.glue("vae-agreement", np.ceil(100 * max(abs(v - 1) for v in ours.values())) / 100, ".0%")
report.glue("vae-mean-share", (1 - end["weights"] / end["mean square"]).mean(), ".0%")
still = million["training"].iloc[-1] - np.interp(steps, million["step"], million["training"])
report.glue("vae-still", still, ".0f")
behind = curves["training"]["DisARM"] - curves["training"]["Double CV"]
behind = behind[behind.index.get_level_values("step") <= 20_000].groupby("seed").mean()
report.glue("double-behind", behind.mean(), ".1f")
rloo = split.loc["RLOO"]
shares = {where: rloo[f"{where}, active"] / rloo[where] for where in ("logits", "batch fixed")}
gain = shares["batch fixed"] * (1 - shares["logits"])
gain /= max(shares["logits"] * (1 - shares["batch fixed"]), 1e-30)
report.glue("vae-active", rloo["active bits"], ".0f")
report.glue("vae-active-logits", shares["logits"], ".0%")
report.glue("vae-active-weights", shares["batch fixed"], ".0%")
report.glue("vae-gain", float(f"{gain:.2g}"), ".0f")
for key, where in {"logits": "logits", "weights": "batch fixed"}.items():
    report.glue(f"relax-{key}", split[where]["RELAX"] / rloo[where], ".2g")
if run.profile == "full":
    assert verdicts == {"holds"} and ratios(end, 3, "RELAX").min() > 1
    assert 0.6 < geometric(ratios(end, 2, "RODEO"))[0] < 0.72
    crossing = path(2, "Double CV", "DisARM")[0]
    assert (crossing[:4] > 1).all() and (crossing[5:] < 1).all()
    assert all((path(K, "RODEO", "Double CV")[0] < 1).all() for K in GROUPS)
    _, low, high = geometric(ratios(end, 2, "Double CV", "DisARM", "logits"))
    assert low < 1 < high and by_block(end, "logits")[3].mean().idxmin() == "RELAX"
    assert (means["uncorrelated"] / means["batch fixed"]).between(0.9, 1.1).all()
    assert shares["logits"] < 0.5 < shares["batch fixed"] and rloo["active bits"] < 100
    assert learns == ["holds", "not testable at this size", "holds"]
    assert gain_of("RODEO", "DisARM").min() > 0 and gain_of("DisARM").min() > 0
    assert report.confidence_interval(behind)[1] > 0
    assert abs(gain_of("Double CV", "DisARM").mean()) < behind.mean() / 3
    is_active = trained.encoder(draw_batch(rng)).std(0) > 1
    response = trained.encoder[-1].weight.norm(dim=1)
    assert response[is_active].median() > 3 * response[~is_active].median()
    by_trainer = by_model.groupby("name").mean()
    assert np.ptp(by_trainer.mean(axis=1)) < np.ptp(by_trainer.mean())

# %% [markdown]
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
