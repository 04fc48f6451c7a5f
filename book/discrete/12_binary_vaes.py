# %% [markdown]
# # Binary VAEs
#
# Do the control variates of the last two chapters help a real model, with 200 bits and a neural network for $f$? They do, though far less than on the
# quadratic problem. Their ranking by variance also changes as training goes on: DisARM starts ahead of Double CV, and RELAX ahead of RODEO, and both end behind.
#
# Toy problems let us compute everything exactly, but they have given us two different winners. So this chapter turns to the field's usual test, a
# model of handwritten digits whose hidden variables are bits. We build the model, and then put three questions to the estimators. Whose gradient varies least? Does less variance
# give a better model? And what does it cost?

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
downloads = ["mnist"]

# %% tags=["hide-cell"]
import functools
import os
import time
import warnings

import numpy as np
import pandas as pd
import torch
from torch.distributions import Bernoulli
from torch.nn.functional import adaptive_avg_pool2d, leaky_relu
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
# the given image. We need the codes that could have made it, which is to say the posterior $p(x \mid y)$. So a second network, the **encoder**, reads the image and gives the logits $\eta(y)$ of
# an approximate posterior $q(x \mid y)$:
#
# $$
# \text{image } y \;\xrightarrow{\text{encoder}}\; \eta
# \;\xrightarrow{\text{coin flips}}\; x
# \;\xrightarrow{\text{decoder}}\; p(y \mid x).
# $$
#
# This is the variational inference of {ref}`chapter 1 <variational-inference>`, with a code for each image in place of the weights. As there, both networks are trained to raise a lower bound on the log-likelihood, the ELBO:
#
# $$
# \begin{aligned}
# \log p(y) &\ge \E_q[f(x)], \\
# f(x) &= \log p(y \mid x) + \log p(x) - \log q(x \mid y).
# \end{aligned}
# $$ (vae-objective)
#
# This has the form that we have studied since {ref}`chapter 9 <exact-sum>`. The decoder sits inside $f$, and gets an ordinary gradient. The encoder comes before the coin flips, so it needs an estimator: that gives $G$, the gradient in
# the logits, and backpropagation carries $G$ on to the encoder's weights. The logits also appear inside $f$, in $\log q$. But that part of their gradient is minus the score, whose mean is zero, so we drop it.
#
# With four bits we can sum over all the codes. We check that the package's {class}`~pbnn_core.BinaryVAE` computes this ELBO, and that it is a lower bound.

# %%
tiny = pb.BinaryVAE(6, latents=4, hidden=[5], seed=seed).to(run.device)
y = torch.rand(3, 6, device=run.device).round()
codes = torch.cartesian_prod(*[y.new_tensor([0, 1])] * 4)[:, None]
log_p = Bernoulli(logits=tiny.decoder(codes)).log_prob(y).sum(-1)
joint = log_p + np.log(1 / 16)
log_q = Bernoulli(logits=tiny.encoder(y)).log_prob(codes).sum(-1)
elbo = tiny.elbo(y, estimators.Exact())
assert_close(elbo, (log_q.exp() * (joint - log_q)).sum(0))
assert (elbo < joint.logsumexp(0)).all()

# %% [markdown]
# (vae-experiment)=
# ## The experiment
#
# The model and its training are those of the talk's authors {cite:p}`shi2022,rodeo_code`: 200 bits, two hidden layers of 200
# units in each network, batches of 100 from MNIST's first 50,000 images, and Adam. Each pixel is redrawn
# as black or white at every use, with its grey level as the probability.
#
# Estimators are compared at an equal number of passes through the decoder. One group has $K = 2$ samples for each image. The other has
# $K = 3$, to match RELAX, whose one sample costs three passes. A step of training is the same for all of them: only the
# argument of `model.elbo` changes.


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


def observe(images, rng, likelihood="bernoulli", device=run.device):
    """Each pixel black or white afresh, as bytes; or scaled to [-1, 1]."""
    if likelihood == "gaussian":
        return torch.tensor(images, device=device) / 127.5 - 1
    noise = rng.bit_generator.random_raw(images.size // 4).view(np.uint16)
    black = noise.reshape(images.shape) < images * np.uint16(257)
    return torch.from_numpy(black.view(np.uint8)).to(device)


def draw_batch(rng, data="mnist", likelihood="bernoulli", device=run.device):
    images = DATA[data][0]
    return observe(images[rng.integers(len(images), size=BATCH)], rng, likelihood, device)


def real(y):
    return y.to(torch.get_default_dtype())


def new_model(seed, likelihood="bernoulli"):
    return pb.BinaryVAE(784, likelihood=likelihood, seed=seed, **SIZES).to(run.device)


@torch.no_grad()
def elbos(model, count, data="mnist"):
    """Of `count` training images and as many held-out ones, the same at every call."""
    rng, found = np.random.default_rng(0), {}
    for part, images in zip(("training", "held-out"), DATA[data], strict=True):
        chosen = images[rng.permutation(len(images))[:count]]
        y = real(observe(chosen, rng, model.likelihood))
        values = [model.elbo(rows, estimators.Reinforce()) for rows in y.split(500)]
        found[part] = torch.cat(values).mean().item()
    return found


sets = run.size(quick=["mnist"], full=["mnist"], paper=["mnist", "fashion_mnist", "omniglot"])
DATA = {name: pixels(name) for name in sets}
SIZES = run.size(quick={"latents": 10, "hidden": [12]}, full={})
BATCH = run.size(quick=10, full=100)

# %%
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


def training_step(model, estimator, optimizer):
    def step(y):
        optimizer.zero_grad()
        (-model.elbo(y, estimator).sum()).backward()
        optimizer.step()

    return pb.runs.graphed(step, run.device)  # a GPU replays its kernels


# %% [markdown]
# The authors train a model with every estimator, five times over and on six problems, which would take
# one CPU thread {glue:text}`vae-cost-all` days. We ask their two questions separately, on one of the problems.
#
# | Question | Models | Steps |
# |---|---|---|
# | Which gradient varies least? | One, trained with RLOO | 1,000,000 |
# | Which estimator learns most? | RLOO, DisARM and Double CV, three seeds each | 30,000 |
#
# To save time, these runs replace `training_step` by a faster version, which is folded below. You need not read it to follow the chapter. Where it can, it is compiled, and multiplies
# matrices in bfloat16, a number format with only 8 significant bits, as it did for the published results. On a GPU without that format, such as Colab's T4, it uses float32.
# Where nothing can be compiled, it runs uncompiled in float32, which is slower. None of this has been tried on a real GPU.
#
# In float64 its gradients are the package's. In this run's format, at the start of training, they differ by at most
# {glue:text}`vae-rounding` of their length. Every measurement is made by the package itself, in float32.


# %% tags=["hide-cell"]
def compiles(dtype):
    """Whether `torch.compile` works on this device, with numbers of this format."""

    def trial(x):
        return (x @ x).sigmoid() + x, torch.compiler.is_compiling()

    torch.compiler.reset()  # or it would remember an earlier trial's failure
    try:
        with warnings.catch_warnings(action="ignore"):
            x = torch.ones(8, 8, dtype=dtype, device=run.device)
            return torch.compile(trial, fullgraph=True)(x)[1]
    except Exception:  # a missing compiler, a missing header and an old GPU each raise their own
        return False


def number_format(*choices):
    """The first that compiles. If none does, float32, and compiling is turned off."""
    for dtype in choices:
        if compiles(dtype):
            return dtype
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # the sweeps' workers start later, and inherit this
    warnings.warn("torch.compile does not work here, so training will be slower", stacklevel=2)
    return torch.float32


FORMATS = run.size(quick=[], full=[torch.bfloat16, torch.float32], paper=[torch.float32])
LOW = number_format(*FORMATS) if FORMATS else torch.float64  # `quick` compiles nothing
TURN = run.size(quick=2, full=100)  # steps between chances to save


def adam_rates(last):
    """The learning rates of the turn that ends at this step, with Adam's bias correction."""
    t = torch.arange(last - TURN, last, device=run.device) + 1
    return [rate.clone() for rate in 1e-3 * (1 - 0.999**t).sqrt() / (1 - 0.9**t)]


def with_state(network):
    """For each parameter: itself, a rounded copy, and Adam's two moments."""
    return [
        (p.detach(), p.detach().to(LOW, copy=True), torch.zeros_like(p), torch.zeros_like(p))
        for p in network.parameters()
    ]


def forward(network, x):
    """The output, and each layer's input."""
    inputs = []
    for (_, rounded, *_), (bias, *_) in zip(network[::2], network[1::2], strict=True):
        inputs.append((leaky_relu(x, 0.3) if inputs else x).to(LOW))
        x = (inputs[-1] @ rounded.T).to(bias.dtype) + bias
    return x, inputs


def descend(network, inputs, slope, rate):
    """One Adam step, given the loss's gradient in the output. Returns that in the input."""
    gradients = []
    for depth in reversed(range(len(inputs))):
        rounded = slope.to(LOW)
        gradients[:0] = (rounded.T @ inputs[depth]).to(slope.dtype), slope.sum(0)
        slope = (rounded @ network[2 * depth][1]).to(slope.dtype)
        if depth:
            slope = torch.where(inputs[depth].to(slope.dtype) > 0, slope, 0.3 * slope)
    for (value, rounded, first, second), gradient in zip(network, gradients, strict=True):
        first.mul_(0.9).add_(0.1 * gradient)
        second.mul_(0.999).add_(0.001 * gradient.square())
        rounded.copy_(value.sub_(rate * first / (second.sqrt() + 1e-7)))
    return slope


def train_decoder(decoder, x, y, rate):
    """One step on the codes `x`. Returns log p(y | x), and its gradient in x."""
    output, inputs = forward(decoder, x.flatten(0, 1))
    sign = 2 * y.to(x.dtype) - 1
    chance = (output.view(len(x), *y.shape) * sign).clamp_min(-80).sigmoid()
    slope = descend(decoder, inputs, ((chance - 1) * sign / len(x)).flatten(0, 1), rate)
    return chance.log().sum(-1), -len(x) * slope.view_as(x)


def rloo(x, f):
    return (f[0] - f[1])[:, None] * (x[0] - x[1]) / 2


def fast_step(name, encoder, decoder, moments, y, noise, rate):
    """A whole step with two samples. `moments` are those of Double CV's regression."""
    logits, inputs = forward(encoder, y)
    mean = logits.sigmoid()
    if name == "DisARM":
        noise = torch.stack([noise[0], 1 - noise[0]])
    x = (noise < mean).to(logits.dtype)
    fit, slope = train_decoder(decoder, x, y, rate)
    G = rloo(x, fit - (x * logits).sum(-1))  # f, up to a constant
    if name == "DisARM":
        G = G * logits.abs().sigmoid()
    if name == "Double CV":
        other = (slope - logits).flip(0)
        control = rloo(x, (other * (x - mean)).sum(-1)) - mean * (1 - mean) * other.mean(0)
        alpha = -moments[0] * moments[1] / moments[2].clamp_min(1e-30)
        latest = torch.stack([G.new_ones(()), (control * G).sum(), control.square().sum()])
        moments.lerp_(latest, 0.05)
        G = G + alpha * control
    descend(encoder, inputs, -G, rate)


def draw_turn(rng, latents):
    """Every step's batch and noise. They are drawn on the CPU, and moved together."""
    batches, noises = [], []
    for _ in range(TURN):
        batches.append(draw_batch(rng, device="cpu"))
        noises.append(torch.from_numpy(rng.random((2, BATCH, latents), np.float32)))
    return torch.stack(batches).to(run.device), torch.stack(noises).to(run.device)


def fast_training(model, name, seed):
    """A function that trains for the turn that ends at a given step, and the state to save."""
    encoder, decoder = with_state(model.encoder), with_state(model.decoder)
    moments = torch.zeros(3, device=run.device)
    step = torch.compile(fast_step, fullgraph=True) if run.gives_verdicts else fast_step

    def turn(last):
        batches, noises = draw_turn(np.random.default_rng([seed, last]), model.latents)
        for y, noise, rate in zip(batches, noises, adam_rates(last), strict=True):
            step(name, encoder, decoder, moments, y, noise, rate)

    tensors = [tensor for state in encoder + decoder for tensor in state]
    return turn, [torch.nn.ParameterList(tensors), torch.nn.ParameterList([moments])]


def gradient_errors(name):
    """How far the fast step's gradients are from the package's, with the same samples."""
    model, estimator, rng = new_model(seed), ESTIMATORS[name](2), np.random.default_rng(seed)
    networks = with_state(model.encoder), with_state(model.decoder)
    moments, shape = torch.zeros(3, device=run.device), (BATCH, model.latents)
    for repeat in range(3):  # at a rate of 0, Adam's first moment just averages the gradients
        y = draw_batch(rng)
        torch.manual_seed(repeat)
        (-0.1 * 0.9 ** (2 - repeat) * model.elbo(real(y), estimator).sum()).backward()
        torch.manual_seed(repeat)
        noise = torch.rand(1 if name == "DisARM" else 2, *shape, device=run.device)
        fast_step(name, *networks, moments, y, noise, 0)
    for part, network in zip((model.encoder, model.decoder), networks, strict=True):
        wanted = parameters_to_vector(p.grad for p in part.parameters())
        found = parameters_to_vector(first for _, _, first, _ in network)
        yield ((found - wanted).norm() / wanted.norm()).item()


FAST = ["RLOO", "DisARM", "Double CV"]
rounding = max(error for name in FAST for error in gradient_errors(name))
assert rounding < {torch.float64: 1e-10, torch.float32: 0.01, torch.bfloat16: 0.15}[LOW]

# %% [markdown]
# (vae-variances)=
# ## Two ways to measure variance
#
# An estimator gives a gradient $G$ in the logits of each image. So far we have fixed the problem, redrawn
# the samples, and averaged the variance over the entries of $G$. Call that the variance **in the logits**.
#
# But the optimiser never sees $G$. It sees the gradient in the encoder's weights, which backpropagation
# computes from $G$ and averages over a batch that changes at every step. The authors report the variance
# **in the weights**, averaged over the weights. The two can rank estimators differently. Two reasons come to mind:
#
# - The choice of the batch adds noise that no estimator can remove.
# - A hidden unit's gradient is a weighted sum $w \cdot G$, whose variance is $w^\top \mathrm{Cov}(G)\, w$. So
#   it depends on how the entries of $G$ vary *together*, and not only on the variance of each.
#
# We measure both variances. To test the first reason, we also measure the weights' variance with the batch held fixed. To test the second, we
# then give each logit's error a random sign, which keeps its size and removes all correlation.


# %% tags=["hide-cell"]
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


# %% [markdown]
# Variance depends on the model as well as on the estimator, so all the estimators should be measured on the same model. We train one with RLOO for a million steps, and keep its weights at
# eight **checkpoints**. At each we hold the model still. Double CV, RODEO and RELAX have control variates to learn, so they first adapt to it for 200 steps, starting from
# what they learned at the checkpoint before. Then every estimator is measured on 6 *blocks* of 10 batches each. At the last checkpoint they
# adapt for 2,000 steps more, and are measured again on 40 blocks.
#
# Within a block all the estimators get the same images. So we take ratios block by block, which cancels the luck of the images, and find their 95% intervals on a log scale. These intervals cover the noise of the
# measurement. They do not cover the difference between one trained model and another.

# %% tags=["hide-cell"]
STOPS = run.size(quick=[2, 4], full=[300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000])
ADAPT, LONGER = run.size(quick=(2, 2), full=(200, 2000), paper=(3000, 30_000))
BLOCKS, LAST_BLOCKS = run.size(quick=(2, 2), full=(6, 40), paper=(100, 100))


def long_run(seed):
    """The weights at each of the stops."""
    model, kept = new_model(seed), []
    turn, (state, _) = fast_training(model, "RLOO", seed)  # RLOO has no regression
    for last in pb.runs.resumable(range(TURN, STOPS[-1] + 1, TURN), state, kept):
        turn(last)
        if last in STOPS:
            kept.append(parameters_to_vector(model.parameters()).detach())
    return kept


def adapt(model, rivals, draw, steps):
    """The model stands still, and the estimators learn their control variates."""
    for left in range(steps, 0, -1):
        y = real(draw())
        logits = model.encoder(y)
        for (_, name), estimator in rivals.items():
            if name in ("RODEO", "RELAX") or (name == "Double CV" and left <= 100):  # it forgets
                logit_gradient(model, estimator.train(), y, logits)


def measure(model, rivals, draw, blocks):
    """Within a block, the estimators get the same images and the same random numbers."""
    rows = []
    for block in range(blocks):
        images = [real(draw()) for _ in range(run.size(quick=2, full=10))]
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
    model, rows = new_model(seed), []
    rivals = {(K, name): ESTIMATORS[name](K) for K in GROUPS for name in GROUPS[K]}
    stages = [(*stop, ADAPT) for stop in zip(STOPS, long_run(seed), strict=True)]
    stages.append((*stages[-1][:2], LONGER))
    for stage in pb.runs.resumable(range(len(stages)), rows, *rivals.values()):
        (step, weights, steps), longer = stages[stage], stage == len(STOPS)
        vector_to_parameters(weights.to(run.device), model.parameters())
        draw = functools.partial(draw_batch, np.random.default_rng([seed, 0, stage]))
        adapt(model, rivals, draw, steps)
        found = measure(model, rivals, draw, LAST_BLOCKS if longer else BLOCKS)
        found[0] |= elbos(model, 10_000) | {"images": (255 * model.sample(12, seed=0)).tolist()}
        rows += [{"step": step, "longer": longer} | row for row in found]
    return [row | {"images": np.uint8(row["images"])} if "images" in row else row for row in rows]


probes = pb.runs.sweep(follow, [{"seed": seed}], name="long-run")

# %% tags=["hide-input"]
stops = probes[~probes["longer"]].dropna(subset="images").set_index("step")
shown = stops.iloc[[0, 2, 4, -1]] if run.gives_verdicts else stops
fig, axes = report.figure(len(shown), 1, height=0.1 + 0.5 * len(shown))
for ax, (step, row) in zip(axes, shown.iterrows(), strict=True):
    ax.imshow(np.hstack(row["images"].reshape(-1, 28, 28)), cmap="gray_r", vmin=0, vmax=255)
    ax.set(xticks=[], yticks=[], frame_on=False)
    label = f"step {step:,}\nELBO −{-row['training']:.1f}"
    ax.set_ylabel(label, rotation=0, ha="right", va="center", fontsize="small")
report.glue_figure("vae-samples", fig)

# %% [markdown]
# ```{glue:figure} vae-samples
# :name: fig-vae-samples
# :alt: Four rows of twelve small grey images, which sharpen from smudges into handwritten digits.
#
# What the model learns, at four of its checkpoints: the decoder's mean image for twelve random codes, and the
# ELBO of training images, in nats an image (higher is better).
# ```
#
# (vae-results)=
# ## Variance over a million steps
#
# {numref}`fig-vae-curves` follows each estimator through the checkpoints. We divide by RLOO's variance with as many samples, so a value below 1 is an improvement on it.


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


MARKERS = {"DisARM": "s", "ARMS": "^", "Double CV": "o", "RODEO": "D", "RELAX": "v"}
TICKS = {2: [0.3, 0.4, 0.5, 0.7, 1], 3: [0.25, 0.5, 1, 2, 4]}
fig, axes = report.figure(2, 2, height=5.8, sharex=True, sharey="row")
for row, K in zip(axes, GROUPS, strict=True):
    for ax, where in zip(row, ("weights", "logits"), strict=True):
        ax.axhline(1, color=report.COLORS["RLOO"], linewidth=1)
        for name in GROUPS[K][1:]:
            style = {"marker": MARKERS[name], "markersize": 4}
            report.band(ax, STOPS, *path(K, name, where=where), name, **style)
        ax.set(title=f"$K = {K}$, in the {where}", xscale="log", yscale="log")
    row[0].set(ylabel="variance over RLOO's")
    row[0].set_yticks(TICKS[K], [f"{tick:g}" for tick in TICKS[K]])
    row[0].minorticks_off()
    row[0].legend(fontsize="small", loc="lower right" if K == 2 else "upper left")
for ax in axes[1]:
    ax.set(xlabel="training step")
report.glue_figure("vae-curves", fig)

# %% [markdown]
# ```{glue:figure} vae-curves
# :name: fig-vae-curves
# :alt: Four panels of variance relative to RLOO against the training step, for two and three samples, in the weights and in the logits. With two samples RODEO is lowest throughout. RELAX stays lowest in the logits, but in the weights it climbs from lowest to highest.
#
# Each estimator's variance over RLOO's, for the same model, with 95% intervals. Lower is better. The left
# column is the authors' measure. The two rows have different scales.
# ```
#
# Here is the end of the run beside the authors' numbers, which we read from their figure to within about 3%
# {cite:p}`rodeo_code`. Theirs are running averages during training, so they also count the true gradient's change
# from step to step. Counting all of the true gradient as noise would add about {glue:text}`vae-mean-share` to ours.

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


def with_interval(mean, low, high):
    return f"{mean:.2f} ({low:.2f} to {high:.2f})"


end = probes[probes["longer"]]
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

# %% [markdown]
# We judge each of the talk's comparisons at that step, by the authors' measure.

# %% tags=["hide-input"]
COMPARISONS = [
    ("Double CV", "RLOO", [2, 3]),
    ("Double CV", "DisARM", [2]),
    ("Double CV", "ARMS", [3]),
    ("RODEO", "Double CV", [2, 3]),
    ("RODEO", "DisARM", [2]),
    ("RODEO", "ARMS", [3]),
    ("RODEO", "RELAX", [3]),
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

# %% [markdown] tags=["finding"]
# **The authors' order comes out, but only late.** With two samples, RODEO ends with {glue:text}`rodeo-ratio` of
# RLOO's variance, Double CV with {glue:text}`double-ratio` and DisARM with {glue:text}`disarm-ratio`. DisARM leads
# Double CV for the first 10,000 steps, and RELAX leads RODEO. Both pairs have crossed by step 100,000, so a short
# benchmark ranks them the wrong way round. Except for RELAX's, our variances are within
# {glue:text}`vae-agreement` of the published ones.
#
# **The measure matters.** In the logits, Double CV only draws level with DisARM, and RELAX stays the best to the
# end, with {glue:text}`relax-logits` of RLOO's variance. In the weights it has {glue:text}`relax-weights` times
# RLOO's. Neither of our two reasons explains that: the batches make only {glue:text}`relax-batch` of its variance,
# and removing the correlations changes the rest by {glue:text}`relax-correlation`. What remains is *where* the
# noise lies. Backpropagation multiplies the errors of some images and logits by far more than others, so we infer that RELAX's noise lies more in those. We have not measured that directly.

# %% [markdown]
# ### Did they adapt for long enough?
#
# The authors' estimators adapt at every one of the million steps. If ours were short of training, the
# 2,000 further steps should lower their variance.

# %% tags=["hide-input"]
before = probes[(probes["step"] == STOPS[-1]) & ~probes["longer"]]
cells = {
    f"{name}, K = {K}": {
        "before": with_interval(*geometric(ratios(before, K, name))),
        "after": with_interval(*geometric(ratios(end, K, name))),
    }
    for K, name in [(2, "RODEO"), (3, "RODEO"), (3, "RELAX")]
}
title = "Variance in the weights over RLOO's, before and after the longer adaptation"
report.table(pd.DataFrame(cells).T, title=title)

# %% [markdown] tags=["finding"]
# RODEO gains nothing more, so it had adapted. **RELAX is our one disagreement with the authors**: it still has
# {glue:text}`relax-published` times their variance, and may still be improving. So trust the direction of its
# comparison with RODEO, which is theirs too, and not the size. Our guess is that the cause is ours: the package's RELAX
# sees only the logits and learns to lower their variance, whereas the authors' lowers that of the weights. A million
# steps of training with each kind would tell, at {glue:text}`vae-cost-one-relax` hours apiece.

# %% [markdown]
# (vae-learning)=
# ## Does less variance mean more learning?
#
# Low variance is only a means; what we want is a better model. So now RLOO, DisARM, Double CV and RODEO each train a model of their own, with two samples, for 30,000 steps.
# RODEO has no fast step, and takes the package's own, which rounds less. To see whether that favours it, we also train RLOO that way.
#
# The differences between them are small beside the ELBO's rise during training. To see them we *pair* the runs: those of one seed start from the same weights and see the
# same batches, and we subtract RLOO's ELBO seed by seed. Every 1,000 steps we evaluate it on 2,000 training
# images, since their ELBO is what the estimators optimise, and on 2,000 held-out ones. A run's final ELBO
# is the mean over its last 6,000 steps.

# %% tags=["hide-cell"]
EVERY = run.size(quick=2, full=1000, paper=20_000)
USE_FAST = run.profile != "paper"


def plain_training(model, estimator, data, seed):
    """Like `fast_training`, with the package's own step."""
    likelihood = model.likelihood
    lr = 1e-4 if likelihood == "gaussian" else 3e-4 if data == "fashion_mnist" else 1e-3
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    step = training_step(model, estimator, optimizer)

    def turn(last):
        rng = np.random.default_rng([seed, last])
        for _ in range(TURN):
            step(real(draw_batch(rng, data, likelihood)))
            rng.random((2, BATCH, model.latents), np.float32)  # to get `fast_training`'s batches

    return turn, [model, estimator, optimizer]


def race(data, likelihood, K, name, steps, seed):
    model, estimator, rows = new_model(seed, likelihood), ESTIMATORS[name](K), []
    rivals = {(K, other): ESTIMATORS[other](K) for other in GROUPS[K][:3]}
    if name in FAST and (likelihood, K) == ("bernoulli", 2) and USE_FAST:
        turn, state = fast_training(model, name, seed)
    else:
        turn, state = plain_training(model, estimator, data, seed)
        rivals[K, name] = estimator
    for last in pb.runs.resumable(range(TURN, steps + 1, TURN), rows, *state):
        turn(last)
        if last % EVERY == 0:
            rows.append({"step": last} | elbos(model, 2000, data))
    draw = functools.partial(draw_batch, np.random.default_rng([seed, 0]), data, likelihood)
    adapt(model, rivals, draw, run.size(quick=1, full=100))
    return rows + measure(model, rivals, draw, BLOCKS)


def plain_rloo(steps, seed):
    model, rows = new_model(seed), []
    turn, state = plain_training(model, ESTIMATORS["RLOO"](2), "mnist", seed)
    for last in pb.runs.resumable(range(TURN, steps + 1, TURN), rows, *state):
        turn(last)
        if last % EVERY == 0:
            rows.append({"step": last} | elbos(model, 2000, "mnist"))
    return rows


def entries(name):
    steps = run.size(quick=4, full=30_000, paper=1_000_000)
    problems = run.size(
        quick=[("mnist", "bernoulli", 2), ("mnist", "gaussian", 3)],
        full=[("mnist", "bernoulli", 2)],
        paper=[(d, lik, K) for d in DATA for lik in ("bernoulli", "gaussian") for K in GROUPS],
    )
    return [
        {"data": data, "likelihood": likelihood, "K": K, "name": name, "steps": steps}
        for data, likelihood, K in problems
        if name in GROUPS[K]
    ]


seeds = range(seed, seed + run.size(quick=2, full=3, paper=5))
races = pd.concat(
    pb.runs.sweep(race, entries(name), seeds=seeds, name=name.lower().replace(" ", "-"))
    for name in run.size(quick=GROUPS[2], full=GROUPS[2], paper=ESTIMATORS)
)
CONTROL, grid = "RLOO, the package's step", {"steps": [run.size(quick=4, full=30_000)]}
control = pb.runs.sweep(plain_rloo, grid, seeds=seeds, name="rloo-plain")
control = control.assign(data="mnist", likelihood="bernoulli", K=2, name=CONTROL)
races = pd.concat([races, control])

# %% tags=["hide-input"]
PROBLEM, PARTS = ["data", "likelihood", "K"], ["training", "held-out"]
curves = races.dropna(subset="step").pivot(
    index=[*PROBLEM, "seed", "step"], columns="name", values=PARTS
)
fig, axes = report.figure(1, 2, height=3.4, sharey=True)
for ax, part in zip(axes, PARTS, strict=True):
    elbo = curves[part].sort_index().loc["mnist", "bernoulli", 2].dropna(axis=1, how="all")
    ax.axhline(0, color=report.COLORS["RLOO"], linewidth=1)
    for name in elbo.columns.intersection(ESTIMATORS).drop("RLOO"):
        gain = (elbo[name] - elbo["RLOO"]).dropna().unstack("seed")
        bounds = (np.array(gain.agg(how, axis=1)) for how in ("mean", "min", "max"))
        style = {"marker": MARKERS[name], "markersize": 4, "markevery": 4}
        report.band(ax, np.array(gain.index), *bounds, name, **style)
    ax.set(title=f"{part} images", xlabel="training step")
    ax.locator_params(axis="x", nbins=4)
axes[0].set(ylabel="ELBO less RLOO's (nats)")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
report.glue_figure("vae-gains", fig)

# %% [markdown]
# ```{glue:figure} vae-gains
# :name: fig-vae-gains
# :alt: Two panels, for training and held-out images, of each estimator's ELBO less RLOO's against the training step.
#
# The gain over RLOO with two samples. Lines are means over three seeds, and bands their range. Higher is
# better.
# ```


# %% tags=["hide-input"]
def final_gains(name, over="RLOO", part="training"):
    """By problem, a number a seed: the mean over the last fifth of the steps that both took."""
    gain = (curves[part][name] - curves[part][over]).dropna()
    steps = gain.index.get_level_values("step")
    means = gain[steps > 0.8 * steps.max()].groupby([*PROBLEM, "seed"]).mean()
    return {problem: np.array(values) for problem, values in means.groupby(PROBLEM)}


cells = {}
for name in curves["training"].columns.drop("RLOO"):
    for part in PARTS:
        for (data, likelihood, K), gains in final_gains(name, part=part).items():
            label = name if run.profile == "full" else f"{name}, {data}, {likelihood}, K = {K}"
            cells.setdefault(label, {})[part] = with_interval(*report.confidence_interval(gains))
title = "Final ELBO less RLOO's, in nats, with 95% intervals over the seeds (higher is better)"
report.table(pd.DataFrame(cells).T, title=title)

# %% [markdown]
# The authors compare ELBOs after a million steps. We ask the same questions at the length that we have, so these three claims are ours.

# %% tags=["hide-input"]
MAIN = "mnist", "bernoulli", 2
learns = {
    (name, over): report.claim(
        run,
        "vae-learning",
        f"After 30,000 steps, a binary VAE has a better ELBO with {name} than with {over}.",
        source="book",
        measure="gain in the ELBO, in nats an image",
        values={f"{p} images": final_gains(name, over, p)[MAIN] for p in PARTS},
        above=0,
    )
    for name, over in [("Double CV", "RLOO"), ("Double CV", "DisARM"), ("RODEO", "Double CV")]
}

# %% [markdown] tags=["finding"]
# **All three estimators with less variance train a better model than RLOO does, and RODEO the best.** On the training images Double CV ends {glue:text}`double-gain` nats ahead of RLOO, DisARM
# {glue:text}`disarm-gain` and RODEO {glue:text}`rodeo-gain`. Rounding does not explain RODEO's lead: with the package's step RLOO gains only {glue:text}`control-gain`, which may be chance.
#
# **But Double CV has not caught up with DisARM.** DisARM is well ahead for the first 10,000 steps, when it also has the lower variance. Its lead then shrinks, yet is still there at the end, in all three seeds. On
# the held-out images it is {glue:text}`disarm-lead` nats, and its interval excludes zero; on the training images the interval does not.
# This need not contradict the authors, since these runs show early training only. The long run gains another {glue:text}`vae-still` nats after this point.

# %% [markdown]
# ### Does it matter who trained the model?
#
# Our long run was trained with RLOO, whereas the authors measure each estimator on the model that it
# trained. The short runs let us try both ways: the entries whose row and column name the same estimator are their way, and the first row is ours.

# %% tags=["hide-input"]
ends = races.dropna(subset="block").set_index(PROBLEM).sort_index().loc[MAIN]
by_model = 100 * ends.pivot_table("weights", ["name", "seed"], "estimator")
by_model = by_model.loc[GROUPS[2], FAST]
cells = by_model.groupby("name", sort=False).agg(report.mean_and_error)
cells = cells.rename(index="trained with {}".format).rename_axis(index=None, columns=None)
report.table(cells, title="Variance in the weights × 100 at the end, ± its standard error")

# %% [markdown] tags=["finding"]
# The variance depends more on the estimator that is measured, across a row, than on the one that trained the
# model, down a column. So at this stage one model can stand in for all. We have not checked that after a million
# steps, or for a model trained with RELAX.

# %% [markdown]
# (vae-cost)=
# ## What a step costs
#
# Equal passes through the decoder do not mean equal time, since a control variate has to be computed too. We time `training_step`, in float32 on one CPU thread. The estimators take turns, so that a busy moment
# slows them all.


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
        model = new_model(seed)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        steps[K, name] = training_step(model, ESTIMATORS[name](K), optimizer)
    for turn in range(run.size(quick=3, full=21)):
        batches = [real(draw_batch(rng)) for _ in range(run.size(quick=1, full=10))]
        for (K, name), step in steps.items():
            began = clock()
            for y in batches:
                step(y)
            seconds = (clock() - began) / len(batches)
            rows.append({"turn": turn, "K": K, "name": name, "seconds": seconds})
    return rows[len(steps) :]


times = pb.runs.sweep(timing, [{"seed": seed}], name="step-times", timings=["seconds"])
# %% tags=["hide-input", "nbval-ignore-output"]
seconds = times.pivot(index="turn", columns=["K", "name"], values="seconds")
cost = seconds.div(seconds[2, "RLOO"], axis=0)
cells = {
    f"{name}, K = {K}": {
        "milliseconds": f"{1000 * seconds[K, name].mean():.1f}",
        "over RLOO's": with_interval(*geometric(cost[K, name])),
    }
    for K, name in seconds
}
report.table(pd.DataFrame(cells).T, title="Time of a training step, with 95% intervals")

# %% [markdown]
# The talk calls Double CV's gradients free: its step takes 1.03 times as long as RLOO's. We allow up to 1.1.

# %% tags=["hide-input", "nbval-ignore-output"]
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

# %% [markdown] tags=["finding"]
# Here it takes {glue:text}`double-cost` times RLOO's, which is too near our limit to call. This ratio depends on the
# machine and its load: the {doc}`benchmark <../reference/benchmarks>` measures it too.

# %% [markdown]
# A slower step has to earn its time, since RLOO could use that time for more steps. So we compare the ELBOs again, and stop each estimator when it has used as much time as RLOO had,
# at the costs above.


# %% tags=["hide-input", "nbval-ignore-output"]
def gain_at_equal_time(name):
    """For each seed, over the last fifth of RLOO's steps."""
    found = []
    for _, elbo in curves["training"].sort_index().loc[MAIN].groupby("seed"):
        steps = elbo.index.get_level_values("step")
        late = steps > 0.8 * steps.max()
        reached = np.interp(steps[late] / geometric(cost[2, name])[0], steps, elbo[name])
        found.append((reached - elbo["RLOO"][late]).mean())
    return report.confidence_interval(found)


equal_time = {name: gain_at_equal_time(name) for name in GROUPS[2][1:]}
cells = {name: {"gain": with_interval(*gain)} for name, gain in equal_time.items()}
title = "Training ELBO less RLOO's at equal time, in nats, with 95% intervals (higher is better)"
report.table(pd.DataFrame(cells).T, title=title)

# %% [markdown] tags=["finding"]
# DisARM costs almost nothing, and keeps its gain. Double CV's shrinks to {glue:text}`double-equal-time` nats, which three seeds cannot tell from none. RODEO's slower steps use up its
# whole gain, and leave it at {glue:text}`rodeo-equal-time`. So this early in training, on a CPU, DisARM is the best buy.

# %% tags=["hide-cell", "nbval-ignore-output"]
hours = seconds.mean() * 1_000_000 / 3600  # for one run of the authors' length
# With three samples, the cheap estimators are taken to cost half as much again.
one_problem = 5 * (hours.sum() + 1.5 * hours[2][FAST].sum())
report.glue("vae-rounding", rounding, ".0%")
report.glue("vae-cost-all", 6 * one_problem / 24, ".0f")
report.glue("vae-cost-two", 5 * hours[2].sum(), ".0f")
report.glue("vae-cost-relax", 5 * hours[3].sum(), ".0f")
report.glue("vae-cost-one-relax", hours[3, "RELAX"], ".0f")
report.glue("vae-cost-others", 5 * hours[2, "RLOO"], ".0f")
report.glue("double-cost", geometric(cost[2, "Double CV"])[0], ".2f")
report.glue("rodeo-cost", geometric(cost[2, "RODEO"])[0], ".1f")
report.glue("rodeo-equal-time", equal_time["RODEO"][0], ".1f")
report.glue("double-equal-time", equal_time["Double CV"][0], ".1f")
if run.profile == "full":
    assert equal_time["Double CV"][1] < 0 < equal_time["DisARM"][1]
    assert run.device.type != "cpu" or equal_time["RODEO"][1] < 0

# %% tags=["hide-cell"]
for key, name in {"double": "Double CV", "disarm": "DisARM", "rodeo": "RODEO"}.items():
    report.glue(f"{key}-ratio", geometric(ratios(end, 2, name))[0], ".2f")
    report.glue(f"{key}-gain", final_gains(name)[MAIN].mean(), ".1f")
report.glue("control-gain", final_gains(CONTROL)[MAIN].mean(), ".1f")
report.glue("disarm-lead", final_gains("DisARM", "Double CV", "held-out")[MAIN].mean(), ".1f")
for where in ("weights", "logits"):
    report.glue(f"relax-{where}", geometric(ratios(end, 3, "RELAX", where=where))[0], ".2f")
ours = {key: geometric(100 * by_block(end)[key])[0] / value for key, value in PUBLISHED.items()}
report.glue("relax-published", ours.pop((3, "RELAX")), ".1f")
report.glue("vae-agreement", np.ceil(100 * max(abs(v - 1) for v in ours.values())) / 100, ".0%")
relax = end[end["estimator"] == "RELAX"].mean(numeric_only=True)
report.glue("relax-batch", 1 - relax["batch fixed"] / relax["weights"], ".0%")
report.glue("relax-correlation", abs(relax["uncorrelated"] / relax["batch fixed"] - 1), ".0%")
report.glue("vae-mean-share", (1 - end["weights"] / end["mean square"]).mean(), ".0%")
still = stops["training"].iloc[-1] - np.interp(30_000, STOPS, stops["training"])
report.glue("vae-still", still, ".0f")
if run.profile == "full":
    assert verdicts == {"holds"} and ratios(end, 3, "RELAX").min() > 1
    for pair in [(2, "Double CV", "DisARM"), (3, "RODEO", "RELAX")]:
        assert (path(*pair)[0, :4] > 1).all() and (path(*pair)[0, 5:] < 1).all()
    _, low, high = geometric(ratios(end, 2, "Double CV", "DisARM", "logits"))
    assert low < 1 < high and by_block(end, "logits")[3].mean().idxmin() == "RELAX"
    assert abs(relax["uncorrelated"] / relax["weights"] - 1) < 0.1
    for K in GROUPS:
        _, low, high = geometric(ratios(before, K, "RODEO"))
        assert low < geometric(ratios(end, K, "RODEO"))[0] < high
    assert list(learns.values()) == ["holds", "does not hold", "holds"]
    assert final_gains("RODEO", "DisARM")[MAIN].min() > final_gains(CONTROL)[MAIN].mean()
    assert report.confidence_interval(final_gains(CONTROL)[MAIN])[1] < 0
    assert final_gains("Double CV", "DisARM")[MAIN].max() < 0
    assert final_gains("DisARM")[MAIN].min() > 0
    means = by_model.groupby("name").mean()
    assert np.ptp(means.mean(axis=1)) < np.ptp(means.mean())

# %% [markdown]
# (vae-open)=
# ## What these runs leave open
#
# The questions below need more training. The costs are for one CPU thread, at the times above.
# The `paper` profile has the authors' runs, which cover them all, and has never been run.
#
# | The claim | The run that would settle it | Hours |
# |---|---|---|
# | With $K = 2$, RODEO ends with the best ELBO, then Double CV | A million steps with each of the four, five seeds | {glue:text}`vae-cost-two` |
# | With $K = 3$, RODEO ends with a better ELBO than RELAX | The same for these two | {glue:text}`vae-cost-relax` |
# | RODEO varies least on Fashion-MNIST and Omniglot too, and with Gaussian likelihoods | Our long run on each of these five problems | {glue:text}`vae-cost-others` |
#
# Our Omniglot is the original background set, shrunk to 28 × 28, and not the authors' split.
#
# (choosing)=
# ## Which estimator?

# %% [markdown] tags=["finding"]
# | If | Take |
# |---|---|
# | There are few states, up to some thousands | `Exact` |
# | $f$ has no gradient in $x$, or training is short | `DisARM` for bits, and `RLOO` for classes |
# | $f$ is a network and training is long; or $f$ is nearly linear, as in {ref}`the quadratic problem <quadratic>` | `DoubleCV` |
# | You want the least variance from two samples, and can pay for it (here, {glue:text}`rodeo-cost` times RLOO's time) | `RODEO` |
# | $f$ makes sense between 0 and 1, and training is short | Try `RELAX` too |
#
# The advice for long training rests on variances, and not on ELBOs. The order depends on the problem, and on the stage of training.
# {func}`~pbnn_core.estimators.gradient_variance` measures the variance in the logits on yours. If a network
# computes the logits, check its weights too, as this chapter's `variances` does.

# %% [markdown]
# ## Exercises
#
# **1.** The model's method `log_ratio` computes $f$. It writes $\log q$ as $x \cdot \eta - \sum_i \log(1 + e^{\eta_i})$. Why not call
# `Bernoulli.log_prob`?
#
# ```{dropdown} Solution
# Double CV and RODEO differentiate $f$ in $x$, and the mean-field form and RELAX call it between 0 and
# 1, where torch's validation refuses. This form is linear in $x$, so its gradient is exactly the effect
# of a flip.
# ```
#
# **2.** Add a second layer of bits, whose logits depend on the first. How do you call the estimators?
#
# ````{dropdown} Solution
# Nest them, with an instance for each layer. The inner call sees the outer samples as a batch.
# ```python
# def f(first):  # [K, rows, d]
#     q = Bernoulli(logits=upper_encoder(first))
#     return inner(lambda second: log_ratio(first, second), q)
#
# elbo = outer(f, Bernoulli(logits=encoder(images)))
# ```
# ````
#
# **3.** Two estimators each have variance 1 in every one of $d$ logits. The first one's errors are independent,
# and the second makes the same error in every logit. Compare their variances in $w \cdot G$.
#
# ```{dropdown} Solution
# They are $\sum_i w_i^2$ and $(\sum_i w_i)^2$. If the weights are all equal, the second is $d$ times the first.
# If they sum to zero, it vanishes. The variance in the logits cannot tell these cases apart.
# ```
#
# ## Further reading
#
# {cite:t}`kingma2014` introduce the VAE, with continuous codes and pathwise gradients. The experiments that we follow are in {cite:t}`titsias2022` and {cite:t}`shi2022`.
# The authors' repositories hold the commands for all their runs: {cite:t}`double_cv_code` for Double CV, and
# {cite:t}`rodeo_code` for RODEO. The second also has VAEs with several layers of bits, as in exercise 2.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
