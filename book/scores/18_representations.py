# %% [markdown]
# # Learning representations
#
# You have a pile of photographs and no labels, and want a network to sum each one up in a few useful numbers. Such a network is an
# **encoder**, and its output is a **code**, or *representation*. What should it be trained to do?
#
# The talk {cite:p}`shi_talk` gives two answers. Keep as much *information* about the photograph as possible. Or make the codes follow a
# Gaussian, so that a second network can turn Gaussian draws into new images. Both objectives contain a density that we cannot evaluate,
# and an estimated score gives both their gradients.

# %% [markdown] tags=["finding"]
# Both train, but in our small runs simple controls do about as well. On photographs the score-based encoder, whose details we had to guess,
# does no better than a classical linear code. A rival that uses no score beats them both.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
downloads = ["cifar10", "cifar100", "mnist"]

# %% tags=["hide-cell"]
import copy
import math

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report, scores

run = pb.runs.start(profile, device, seed)
seeds = range(seed, seed + run.size(quick=1, full=5))
ESTIMATORS = {
    "Gaussian": scores.Gaussian(shrink=False),
    "SSGE": scores.SSGE(bandwidth=1),
    "ν-method": scores.NuMethod(),
    "whitened Stein": scores.Whitened(),
}
COLORS = report.COLORS | {"whitened Stein": report.COLORS["Stein"]}
verdicts = {}

# %% [markdown]
# (mige-and-mine)=
# ## Two ways to raise an information
#
# The {ref}`mutual information <score-gradients>` $I(x; y)$ between an input and its code is also a KL divergence: that from the distribution of
# true pairs, $p(x, y)$, to that of pairs matched at random, $p(x)\, p(y)$. So it measures how easily true pairs can be told from shuffled
# ones. {numref}`fig-pairs` shows both kinds, for two numbers with a correlation of 0.9.

# %% tags=["hide-input"]
x, noise = torch.randn(2, 300)
y = 0.9 * x + 0.19**0.5 * noise
fig, axes = report.figure(1, 3, height=2.6)
for ax, title, codes in zip(axes, ["True pairs", "Shuffled pairs"], [y, y.roll(1)], strict=False):
    ax.scatter(x, codes, s=5, color=COLORS["data"], lw=0)
    ax.set(title=title, xlabel="input $x$", ylabel="code $y$", xlim=(-3, 3), ylim=(-3, 3))
log_ratio = (y[:8] ** 2 - (y[:8] - 0.9 * x[:8, None]) ** 2 / 0.19 - math.log(0.19)) / 2
image = axes[2].imshow(log_ratio, cmap="RdBu_r", vmin=-3, vmax=3)
axes[2].set(title="Log ratio", xlabel="code $j$", ylabel="input $i$")
fig.colorbar(image, shrink=0.7, extend="min")
report.glue_figure("pairs", fig)

# %% [markdown]
# ```{glue:figure} pairs
# :name: fig-pairs
# :alt: True pairs lie along a diagonal line, and shuffled pairs fill a round cloud. A matrix of eight inputs by eight codes is red on its diagonal, and deep blue in many other places.
#
# Shuffling keeps the distribution of $x$ and that of $y$, and destroys what they share. Right: the log of the ratio
# $p(x, y) / p(x) p(y)$ for every input and code in a batch of eight. The true pairs are on the diagonal.
# ```
#
# ### Learn a bound, and differentiate it
#
# Train a second network, the **critic** $T(x, y)$, to give high values to true pairs and low values to shuffled ones. The better it
# can do, the more information there must be.
#
# To make that exact, let the critic reweight the shuffled pairs into a model of the true ones:
# $r(x, y) = p(x)\, p(y)\, e^{T(x, y)} / Z$, where $Z = \E_{p(x) p(y)}[e^T]$ makes it integrate to one. Like any KL
# divergence, that from the truth to this model is not negative:
#
# $$
# \begin{aligned}
# 0 &\le \E_{p(x, y)}\Big[\log \frac{p(x, y)}{r(x, y)}\Big] \\
# &= I(x; y) - \E_{p(x, y)}[T] + \log Z.
# \end{aligned}
# $$
#
# Rearranged, this is a lower bound on the information that holds for every critic:
#
# $$
# \begin{aligned}
# I(x; y) \ge {} & \E_{p(x, y)}[T] \\
# & - \log \E_{p(x) p(y)}\big[e^T\big].
# \end{aligned}
# $$ (mine)
#
# It is an equality when $r$ is the truth, that is, when $T$ is the log of the ratio $p(x, y) / p(x) p(y)$. We check
# both statements on a small table of probabilities, where the expectations are sums.

# %%
joint = (2 * torch.randn(3, 4)).softmax(1) / 3
shuffled = joint.sum(1, keepdim=True) * joint.sum(0)
information = (joint * (joint / shuffled).log()).sum()


def lower_bound(T):
    return (joint * T).sum() - (shuffled * T.exp()).sum().log()


best, random = lower_bound((joint / shuffled).log()), lower_bound(torch.randn(3, 4))
report.numbers(information=information, best_critic=best, random_critic=random)
assert_close(best, information)
assert random < information

# %% [markdown]
# The bound contains no density, only averages, so a batch can estimate it. Apply the critic to every input and every
# code of $n$ pairs, as in the figure. The diagonal of that matrix holds the true pairs, and the rest are shuffled
# ones. Maximising the result over the critic is **mutual information neural estimation**, or MINE
# {cite:p}`belghazi2018`. To train an encoder, maximise it over the encoder's weights as well.
#
# MINE averages $e^T$, which a few large values can dominate. **InfoNCE** {cite:p}`oord2018` is a steadier bound. It
# sets a multiple-choice question: given a code, which of the $n$ inputs did it come from? A softmax of the critic's
# values gives each input a probability. The bound, which we only quote, is $\log n$ plus the mean log-probability of the right one:
#
# $$
# \begin{aligned}
# &I(x; y) \ge \log n \\
# &\quad + \E\Big[\log \frac{e^{T(x_j, y_j)}}{\sum_{i=1}^n e^{T(x_i, y_j)}}\Big].
# \end{aligned}
# $$ (info-nce)
#
# The fraction is at most 1, so **this bound can never exceed $\log n$**, however much information there is. Once the
# critic gets every question right, it has nothing more to teach the encoder.


# %%
def mine(T):
    """T[i, j] is the critic's value for input i and code j, so true pairs are on the diagonal."""
    n = len(T)
    unpaired = T.masked_fill(torch.eye(n, dtype=torch.bool, device=T.device), -math.inf)
    return T.diagonal().mean() - unpaired.logsumexp((0, 1)) + math.log(n * (n - 1))


def info_nce(T):
    """T is as for `mine`, or a stack of such matrices."""
    return T.log_softmax(-2).diagonal(0, -2, -1).mean() + math.log(T.shape[-1])


perfect = info_nce(100 * torch.eye(8)).item()
report.numbers(perfect_critic=perfect, log_n=math.log(8))
assert_close(perfect, math.log(8))
assert abs(info_nce(torch.zeros(8, 8))) < 1e-6  # one that can only guess

# %% [markdown]
# ### Or estimate the gradient itself
#
# Training never needs the information's value, only its gradient. Mutual information gradient estimation, or
# MIGE {cite:p}`wen2020`, goes straight for that. By
# {eq}`mige` it is the gradient of the codes' entropy less that of the pairs' entropy, and by {eq}`entropy-gradient`
# each of those needs only a score. There is no critic to train, and no ceiling.
#
# Here is all of MIGE, with the simplest estimate of a score, the fitted Gaussian's.


# %%
def gaussian_score(z):
    centred = z - z.mean(0)
    return -torch.linalg.solve(centred.T @ centred / len(z), centred.T).T


def entropy(z, score):
    """A surrogate: its gradient estimates the entropy's, and its value means nothing."""
    return -(score(z.detach()) * z).sum(1).mean()


def mige(x, y, score):
    return entropy(y, score) - entropy(torch.cat([x, y], 1), score)


x, noise = torch.randn(2, 256, 4, dtype=torch.float64)
rho = torch.tensor(0.8, dtype=torch.float64, requires_grad=True)
y = rho * x + (1 - rho**2).sqrt() * noise
package = scores.mutual_information_surrogate(x, y, estimator=scores.Gaussian(shrink=False))
ours, theirs = (
    torch.autograd.grad(total, rho, retain_graph=True)[0]
    for total in (mige(x, y, gaussian_score), package)
)
report.numbers(ours=ours, package=theirs, exact=4 * 0.8 / (1 - 0.8**2))
assert_close(ours, theirs)

# %% [markdown]
# ### Which gradient is more accurate?
#
# That cell used the *linear* problem of chapter 13: $y = \rho x + \sqrt{1 - \rho^2}\, \epsilon$ in $d$ dimensions, for which
# $I = -\frac d2 \log(1 - \rho^2)$. A fitted Gaussian is exactly right for it, which is hardly fair to the others. So in the *cubic* problem we
# replace each coordinate of $y$ by $y + y^3$, scaled back to unit variance. That map can be undone, so the information stays the same, but the
# pairs are no longer Gaussian.
#
# Every method gets the same 256 pairs, and MINE first trains a small critic for 200 steps on others. MIGE gets three scores: SSGE, as in MIGE's paper;
# the fitted Gaussian's; and {ref}`whitened Stein <score-gradients>`, the package's default.

# %% tags=["hide-input"]
TOY_SCORES = ["SSGE", "whitened Stein", "Gaussian"]


def correlated(shape, d, rho, seed):
    def pairs(rho):
        x, noise = torch.randn(2, 256, d, device=run.device)
        y = rho * x + (1 - rho**2) ** 0.5 * noise
        return x, (y + y**3) / 22**0.5 if shape == "cubic" else y

    def bound(x, y):
        return mine(left(x) @ right(y).T)

    steps, width, lr = run.size(quick=(2, 8, 3e-3), full=(200, 64, 3e-3), paper=(200, 512, 1e-4))
    left, right = (pb.mlp(d, width, width, 20, activation="relu").to(run.device) for _ in range(2))
    optimizer = torch.optim.Adam([*left.parameters(), *right.parameters()], lr, maximize=True)
    for _ in range(steps):
        optimizer.zero_grad()
        bound(*pairs(rho)).backward()
        optimizer.step()
    at = torch.tensor(rho, requires_grad=True)
    x, y = pairs(at)
    totals = {"MINE": bound(x, y)} | {
        score: scores.mutual_information_surrogate(x, y, estimator=ESTIMATORS[score])
        for score in TOY_SCORES
    }
    return [
        {"method": name, "slope": torch.autograd.grad(total, at, retain_graph=True)[0]}
        for name, total in totals.items()
    ]


DIMENSIONS = run.size(quick=[2], full=[2, 8, 32], paper=[2, 8, 16, 32])
RHOS = run.size(quick=[0.8], full=[0.2, 0.5, 0.8], paper=np.linspace(-0.8, 0.8, 32).tolist())
grid = {"shape": ["linear", "cubic"], "d": DIMENSIONS, "rho": RHOS}
slopes = pb.runs.sweep(correlated, grid, seeds=seeds, name="information-gradients")

exact = slopes["d"] * slopes["rho"] / (1 - slopes["rho"] ** 2)
slopes["ratio"] = slopes["slope"] / exact
slopes["miss"] = (slopes["ratio"] - 1).abs()
miss = slopes.groupby(["method", "shape", "d", "seed"])["miss"].mean()
LOOKS = {
    name: {"color": COLORS[name], "marker": marker, "ls": "--" if name == "Gaussian" else "-"}
    for name, marker in zip(["MINE", *TOY_SCORES], "^oDs", strict=True)
}
fig, axes = report.figure(1, 2, height=3.4, sharey=True)
for ax, shape in zip(axes, ["linear", "cubic"], strict=True):
    for name, look in LOOKS.items():
        curve = (100 * miss[name, shape]).groupby("d")
        label = name if name == "MINE" else f"MIGE, {name.replace('Gaussian', 'fitted Gaussian')}"
        ax.errorbar(list(map(str, DIMENSIONS)), curve.mean(), curve.sem(), label=label, **look)
    ax.set(title=shape, xlabel="dimension $d$", xmargin=0.1)
axes[0].set(ylabel="error, % of the gradient", ylim=(0, None))
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
report.glue_figure("mige", fig)

# %% [markdown]
# ```{glue:figure} mige
# :name: fig-mige
# :alt: The gradient's error against the dimension, on the linear and the cubic problem. MINE's grows fastest with the dimension. MIGE's is lower in 8 and 32 dimensions with any of the three scores.
#
# The size of the error in $dI / d\rho$, as a percentage of the true value, averaged over $\rho = 0.2$, 0.5 and 0.8. Means over five seeds, with their standard errors.
# ```

# %% [markdown] tags=["finding"]
# **From eight dimensions on, MIGE's gradient is more accurate than MINE's,** which {ref}`fades where the information is large <representation-gradients>`. On the
# linear problem in 32 dimensions, MINE finds {glue:text}`share-MINE` of the true gradient, and MIGE with SSGE {glue:text}`share-SSGE`.
#
# But that problem needs no kernel, and the fitted Gaussian finds {glue:text}`share-Gaussian`. On the cubic problem whitened Stein beats the Gaussian in 2 and in 8
# dimensions. By 32 they are level, and SSGE is worse than both.

# %% [markdown]
# (encoders)=
# ## An encoder for photographs
#
# An accurate gradient is only a means. What we want is a useful code, so we turn to real images: CIFAR-10 and
# CIFAR-100, colour photographs of $32 \times 32$ pixels in 10 and in 100 classes.
#
# Our encoder is a convolutional network. A *convolution* slides one small linear map over its input, and gives a *feature map*: a grid with a vector of
# features at each place. After two of them our grid is $4 \times 4$, and each vector has seen only a **patch** of $8 \times 8$ pixels. From this layer,
# "conv", a fully connected one, "dense", leads to the code.

# %% tags=["hide-cell"]
DENSE, CODE = run.size(quick=(8, 4), full=(128, 32), paper=(1024, 64))
FILTERS = run.size(  # each convolution's channels, size and stride
    quick=[(2, 4, 4), (2, 2, 2)],
    full=[(32, 4, 4), (32, 2, 2)],
    paper=[(64, 4, 2), (128, 4, 2), (256, 4, 2)],
)
PATCH, CONV = FILTERS[1][0], 4 * 4 * FILTERS[-1][0]  # how many features each has


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, inputs = nn.Sequential(), 3
        for channels, size, stride in FILTERS:
            conv = nn.Conv2d(inputs, channels, size, stride, (size - stride) // 2, bias=False)
            self.blocks.append(nn.Sequential(conv, nn.BatchNorm2d(channels), nn.ReLU()))
            inputs = channels
        self.dense = nn.Sequential(nn.Linear(CONV, DENSE), nn.BatchNorm1d(DENSE), nn.ReLU())
        self.code = nn.Linear(DENSE, CODE)

    def forward(self, images):  # [n, 32, 32, 3]
        grid = self.blocks[:2](images.permute(0, 3, 1, 2))  # [n, PATCH, height, width]
        patches = grid.permute(2, 3, 0, 1).flatten(0, 1)  # [places, n, PATCH]
        conv = self.blocks[2:](grid).permute(0, 2, 3, 1).flatten(1)  # [n, CONV]
        dense = self.dense(conv)
        return {"patches": patches, "conv": conv, "dense": dense, "code": self.code(dense)}


TRAIN, TEST = run.size(quick=(70, 20), full=(7500, 2000), paper=(50_000, 10_000))
STEPS = run.size(quick=2, full=2000, paper=100_000)
STAGES = run.size(quick=[2, 8], full=[125, 500, 2000, 8000], paper=[2000, 15_000, 100_000])
LONGER = ["DIM, local", "MIGE, SSGE"]  # these go on to the last stage
DATA = {"CIFAR-10": "cifar10", "CIFAR-100": "cifar100"}
LAYERS = ["conv", "dense", "code"]


def load(part, count):
    """Images [2, count, 32, 32, 3] and labels [2, count], of the two data sets."""
    if not run.gives_verdicts:  # digits stand in
        rows = slice(2 * count) if part == "train" else slice(-2 * count, None)
        x, y = (torch.tensor(a[rows]) for a in pb.datasets.load("mnist_5k"))
        x = functional.pad(x, [2] * 4).view(2, count, 32, 32, 1).repeat(1, 1, 1, 1, 3)
        return x, y.view(2, count).long()
    both = [pb.datasets.load(name, part=part) for name in DATA.values()]
    x, y = (torch.stack([torch.tensor(each[i][:count]) for each in both]) for i in (0, 1))
    return x.movedim(2, -1).contiguous(), y.long()


photographs, classes = (
    torch.cat(both, 1) for both in zip(load("train", TRAIN), load("test", TEST), strict=True)
)

# %% [markdown]
# ### With MIGE, as we guess it
#
# **MIGE's authors published no implementation for CIFAR, so ours is a guess.** Two things stand between {eq}`mige` and a photograph. First, a batch of 128
# images says next to nothing about a score in 3,072 dimensions. So each step projects the images onto 32 fresh random directions, and raises the information
# between the code and those 32 numbers. Second, a code that is an exact function of a continuous input holds infinite information about it: every further
# decimal place tells more. So we confine the code to a bounded range, and add a little noise.


# %%
def mige_objective(images, layers, score):
    x = images.flatten(1) @ torch.randn(3072, 32, device=images.device)
    x = (x - x.mean(0)) / x.std(0)
    y = 2 * layers["code"].sigmoid() + 0.1 * torch.randn_like(layers["code"])
    return scores.mutual_information_surrogate(x, y, estimator=ESTIMATORS[score])


images = photographs[0, :128] / 127.5 - 1
layers = Encoder()(images)
for name in ("conv", "dense", "code"):
    print(f"{name}: {layers[name].shape[1]} features an image")
(gradient,) = torch.autograd.grad(mige_objective(images, layers, "SSGE"), layers["code"])
print("MIGE's gradient in the codes has shape", list(gradient.shape))

# %% [markdown]
# ### With Deep InfoMax
#
# The talk's rival is **Deep InfoMax**, or DIM {cite:p}`hjelm2019`, which trains the encoder and a critic together on a
# bound such as {eq}`info-nce`. It comes in two forms.
#
# The **global** form asks which of the batch's whole feature maps a code came from. That question may be too easy. The
# code was computed from that very map, so any fingerprint will do, even one made of noise, and seven bits are enough
# to pick one image out of a batch of $2^7 = 128$.
#
# The **local** form asks instead which *patch* belongs to the code ({numref}`fig-patches`), and asks it at every place
# in the image. The code is too short to memorise all the patches. To answer well it should keep what the patches of
# an image have in common, and the hope is that this is what the image shows.

# %% tags=["hide-input"]
fig, axes = report.figure(2, 1, height=2.9, height_ratios=[3, 2])
examples = photographs[0, :6]
for ax, pictures in zip(axes, [examples, examples[:, 16:24, 8:16]], strict=True):
    size = pictures.shape[1]
    for i, picture in enumerate(pictures):
        ax.imshow(picture, extent=(i - size**0.5 / 13, i + size**0.5 / 13, 0, size**0.5 / 6.5))
    ax.set(xlim=(-0.5, 5.5), xticks=[], yticks=[], frame_on=False)
axes[0].set_title("Global: which of these images did the code come from?")
axes[1].set_title("Local: which of these patches is part of the code's image?")
report.glue_figure("patches", fig)

# %% [markdown]
# ```{glue:figure} patches
# :name: fig-patches
# :alt: Six small photographs in a row, and beneath each a blurred patch cut from it.
#
# The two questions of Deep InfoMax, with six choices in place of 128. Each patch is cut from the same place in the
# image above it. The critic sees the encoder's features of these pixels.
# ```
#
# The critic maps the features and the code into a common space and takes their dot product, so that one matrix product rates all pairs. To save time, each
# step asks the local question at four random places. A blind guess gives a bound of 0, and an untrained critic can do worse.


# %% tags=["hide-cell"]
class Critic(nn.Module):
    """The dot product of two embeddings, each a linear map plus a small network."""

    def __init__(self, features):
        super().__init__()
        sizes, width = (features, CODE), 2 * CODE
        self.linear = nn.ModuleList(nn.Linear(n, width, bias=False) for n in sizes)
        self.network = nn.ModuleList(pb.mlp(n, width, width, activation="relu") for n in sizes)

    def forward(self, features, codes):
        left = self.linear[0](features) + self.network[0](features)
        right = self.linear[1](codes) + self.network[1](codes)
        return left @ right.T


# %%
def infomax_objective(layers, critic, local):
    if not local:
        return info_nce(critic(layers["conv"], layers["code"]))
    places = torch.randint(len(layers["patches"]), (4,), device=layers["code"].device)
    return info_nce(critic(layers["patches"][places], layers["code"]))


for form, features in {"global": CONV, "local": PATCH}.items():
    bound = infomax_objective(layers, Critic(features), local=form == "local")
    print(f"{form} bound before training: {bound.item():.1f}")
print(f"its ceiling: {math.log(len(images)):.1f}")

# %% [markdown]
# ### The test, and two controls
#
# The labels play no part in training. Afterwards we freeze the encoder and fit a **linear probe**: a linear classifier that predicts the class from one
# layer's features. If so simple a classifier does well on held-out images, the layer has made the class easy to read.
#
# An accuracy means little until we know what comes for free. One control is the **untrained** encoder, with its random initial weights. The other is the
# classical linear code, the **principal components**: an image's coordinates along the directions in which the training images vary most. We take as many as
# the code has entries. {ref}`No method was tuned <representation-probes>`, and our run is far smaller than the talk's:
#
# | | Ours | The talk's |
# |---|---|---|
# | MIGE's implementation | our guess | unpublished |
# | Dense layer | 128 | 1,024 |
# | Code | 32 | 64 |
# | Training images | 7,500 | not given; 50,000 exist |
# | Steps | up to 8,000 | not given |
# | CIFAR-10, from MIGE's code | {glue:text}`code-mige`% | 53.75% |


# %% tags=["hide-input"]
def split(seed):
    """Training rows and test rows. The test rows move with the seed, as in cross-validation."""
    rows = torch.randperm(TRAIN + TEST, generator=torch.Generator().manual_seed(0))
    return rows.roll(seed * TEST).split([TRAIN, TEST])


def scaled(images):
    return (images.to(run.device) / 127.5).sub_(1)


def ridge(train, targets, test, penalty):
    mean = train.mean(0)
    std = (train - mean).square().mean(0).sqrt() + 1e-3
    train, test = (train - mean) / std, (test - mean) / std
    gram = train.T @ train / len(train) + penalty * torch.eye(train.shape[1], device=run.device)
    return test @ torch.linalg.solve(gram, train.T @ targets / len(train))


def probe(features, seed):
    """Each data set's test accuracy in percent, by a ridge regression on its one-hot classes."""
    (train, test), accuracy = split(seed), {}
    for name, x, y in zip(DATA, features, classes, strict=True):
        guess = ridge(x[train], functional.one_hot(y[train]).to(x), x[test], 0.1).argmax(1).cpu()
        accuracy[name] = 100 * (guess == y[test]).double().mean().item()
    return accuracy


def explained(codes, seed):
    """The share of the variance of CIFAR-10's pixels that is linear in the code."""
    train, test = (rows[:2500] for rows in split(seed))
    known, wanted = (scaled(photographs[0, rows]).flatten(1) for rows in (train, test))
    missed = ridge(codes[0, train], known, codes[0, test], 1e-3) - wanted
    return (1 - missed.var(0).sum() / wanted.var(0).sum()).item()


def encode(encoder, names):
    parts = []
    for batch in photographs.flatten(0, 1).split(125):
        layers = encoder(scaled(batch))
        parts.append([layers[name] for name in names])
    return [torch.cat(layer).unflatten(0, (2, -1)) for layer in zip(*parts, strict=True)]


def represent(method, seed):
    family, _, variant = method.partition(", ")
    encoder = Encoder().to(run.device, memory_format=torch.channels_last)
    stages = [stage for stage in STAGES if stage <= STEPS or method in LONGER]
    stages = [run.size(quick=2, full=50)] if method == "untrained" else stages
    batches = torch.randint(2 * TRAIN, (STAGES[-1], 128))
    train, test = split(seed)
    critic = Critic(PATCH if variant == "local" else CONV).to(run.device)
    optimizer = torch.optim.Adam([*encoder.parameters(), *critic.parameters()], 1e-3, fused=True)

    def update(images):
        layers = encoder(images)
        if method == "untrained":  # only the batch normalisation's statistics settle
            return
        if family == "MIGE":
            objective = mige_objective(images, layers, variant)
        else:
            objective = infomax_objective(layers, critic, variant == "local")
        optimizer.zero_grad()
        (-objective).backward()
        optimizer.step()

    @torch.no_grad()
    def evaluate(last):
        names, extra = LAYERS if last else ["code"], {"bound": math.nan, "explained": math.nan}
        layers = encode(encoder, names)
        if family == "DIM":
            mixed = photographs[:, test[:640]].transpose(0, 1).flatten(0, 1).split(128)
            bounds = [
                infomax_objective(encoder(scaled(x)), critic, variant == "local") for x in mixed
            ]
            extra["bound"] = torch.stack(bounds).mean().item()
        if last:
            extra["explained"] = explained(layers[-1], seed)
        return [
            {"layer": name, "data": data, "accuracy": accuracy} | extra
            for name, features in zip(names, layers, strict=True)
            for data, accuracy in probe(features, seed).items()
        ]

    step, rows = update if family == "MIGE" else pb.runs.graphed(update, run.device), []
    for i in pb.runs.resumable(range(stages[-1]), encoder, critic, optimizer, rows):
        step(scaled(photographs[batches[i] % 2, train[batches[i] // 2]]))
        if i + 1 in stages:
            encoder.eval()
            rows += [{"step": i + 1} | row for row in evaluate(i + 1 in (STEPS, stages[-1]))]
            encoder.train()
    return rows


def principal_components(seed):
    pixels = scaled(photographs[:, split(seed)[0]]).flatten(2).flatten(0, 1)
    pixels -= pixels.mean(0)
    directions = torch.svd_lowrank(pixels, 2 * CODE, niter=2)[2][:, :CODE]
    codes = torch.stack([scaled(images).flatten(1) @ directions for images in photographs])
    share = explained(codes, seed)
    return [
        {"data": data, "accuracy": accuracy, "explained": share}
        for data, accuracy in probe(codes, seed).items()
    ]


control = pb.runs.sweep(principal_components, {}, seeds=seeds, name="principal-components")
METHODS = {
    "untrained": "untrained",
    "DIM, local": "infomax-local",
    "MIGE, SSGE": "mige-ssge",
    "DIM, global": "infomax-global",
    "MIGE, Gaussian": "mige-gaussian",
}
probes = pd.concat(
    pb.runs.sweep(represent, {"method": [method]}, seeds=seeds, name=name)
    for method, name in METHODS.items()
)

PCA = "principal components"
final = probes[probes["explained"].notna()].copy()
final.loc[(final["step"] > STEPS) & final["method"].isin(LONGER), "method"] += ", 4 × steps"
final = pd.concat([final, control.assign(method=PCA, layer="code")])
accuracy = final.set_index(["method", "data", "layer", "seed"])["accuracy"].sort_index()
TRAINED = {
    "DIM, global": {"color": COLORS["MINE"], "ls": "--"},
    "DIM, local": {"color": COLORS["MINE"]},
    "MIGE, SSGE": {"color": COLORS["SSGE"]},
    "MIGE, Gaussian": {"color": COLORS["Gaussian"], "ls": "--"},
}
ROWS = ["untrained", PCA, *TRAINED]
LATE = [name for name in final["method"].unique() if name not in ROWS]
GUESS = {"MIGE": "our guess at MIGE"}

fig, axes = report.figure(1, 2, height=4)
curves = probes[probes["layer"] == "code"]
for ax, data in zip(axes, DATA, strict=True):
    for name, style in TRAINED.items():
        rows = curves[(curves["method"] == name) & (curves["data"] == data)]
        values = rows.groupby("step")["accuracy"]
        at = list(values.groups)
        ax.errorbar(at, values.mean(), values.sem(), marker="o", ms=3, label=name, **style)
    for name, color in {PCA: COLORS["GP"], "untrained": COLORS["truth"]}.items():
        ax.axhline(accuracy[name, data, "code"].mean(), color=color, ls=":", label=name)
    ax.set(title=data, xscale="log", xlabel="training step")
    ax.set_xticks(STAGES, STAGES)
    ax.minorticks_off()
axes[0].set_ylabel("accuracy from the code (%)")
lines = dict(zip(*axes[0].get_legend_handles_labels()[::-1], strict=True))
labels = pd.Series(ROWS).replace(GUESS, regex=True)
fig.legend([lines[name] for name in ROWS], labels, loc="outside upper center", ncols=2)
report.glue_figure("probes", fig)

# %% [markdown]
# ```{glue:figure} probes
# :name: fig-probes
# :alt: The probe's accuracy against the training step on two data sets. Local Deep InfoMax rises above the level line of the principal components. Our guess at MIGE levels off near that line, global Deep InfoMax below it, and the untrained encoder is lowest.
#
# Our guess at MIGE beside Deep InfoMax, on 7,500 images of each set and with a code of 32 numbers (the talk's has 64). Means over five seeds, with their
# standard errors. Chance is 10% and 1%. The dashed runs stop at 2,000 steps.
# ```

# %% [markdown] tags=["finding"]
# **Only local Deep InfoMax beats the principal components.** On CIFAR-10 its code classifies {glue:text}`code-local`% of the images after 8,000 steps, and is still
# improving. The components give {glue:text}`code-components`%. Our guess at MIGE gives {glue:text}`code-mige`%, and does as well with a fitted Gaussian as with SSGE.
#
# **The talk has MIGE ahead of DIM at every layer,** but does not say whether its DIM is global or local. Our guess loses to the local form at every layer, on both data sets. On average it is ahead
# of the global form, whose code gives {glue:text}`code-global`% after 2,000 steps. That form's bound {ref}`reaches its ceiling at once <representation-ceiling>`, which leaves it little to learn.
# None of this refutes the talk, whose encoder is larger, and whose MIGE may differ from ours.
#
# **Keeping more of the image does not make a better code.** From the code of our guess at MIGE, a linear map recovers {glue:text}`explained-mige` of the pixels' variance,
# nearly the {glue:text}`explained-components` of the principal components (exercise 2 suggests why). From local DIM's it recovers only {glue:text}`explained-local`. Local DIM throws
# much of the image away, and what it keeps says more about the class.

# %% [markdown]
# (wae)=
# ## A Wasserstein autoencoder
#
# An **autoencoder** pairs an encoder $E$ with a *decoder* $D$, and trains them to rebuild each image from its code. To
# make *new* images we would like to feed the decoder random codes. But nothing tells us where the real codes lie, and
# between them the decoder has never been trained.
#
# The VAE of {ref}`chapter 12 <vae>` makes each image's code random, and pulls each of those distributions toward the prior. That works against reconstruction,
# since it asks different images to have similar codes. A **Wasserstein autoencoder** {cite:p}`tolstikhin2018` asks for less: only the codes of *all* images
# together must follow the prior. (The name comes from a derivation that we do not need.) With $q(z)$ for the distribution of $z = E(x)$ over the data, it adds a
# penalty of strength $c$ to the *reconstruction error*:
#
# $$
# \begin{aligned}
# \mathcal L = {} & \E_x \big|x - D(E(x))\big|^2 \\
# & + c\; \KL\big(q(z) \,\|\, \N(0, I)\big).
# \end{aligned}
# $$ (wae-loss)
#
# Now $q(z)$ is an implicit distribution, and a batch of codes gives samples of it. So {eq}`kl-gradient` gives the penalty's gradient from an estimate of its
# score. We check that on Gaussian codes with std $\sigma$ in $d$ dimensions, where by {eq}`gaussian-kl` the derivative in $\sigma$ is $d\, (\sigma - 1/\sigma)$.


# %%
def log_prior(z):
    return -z.square().sum(-1) / 2


def wae_loss(x, encoder, decoder, score, c):
    z = encoder(x)
    error = (x - decoder(z)).square().sum(1).mean()
    if score == "no penalty":
        return error
    return error + c * scores.kl_surrogate(z, log_prob=log_prior, estimator=ESTIMATORS[score])


std = torch.tensor(2.0, requires_grad=True)
scores.kl_surrogate(std * torch.randn(1000, 8), log_prob=log_prior).backward()
print(f"estimated {std.grad:.1f}, exact {8 * (2 - 1 / 2):.1f}")
assert abs(std.grad - 8 * (2 - 1 / 2)) < 1

# %% [markdown]
# What can a kernel add here? The penalty moves each code along $s_p - s_q$, the prior's score less the codes' own. If we
# take $s_q$ from a fitted Gaussian, that force vanishes as soon as the codes have mean 0 and covariance $I$, whatever their
# shape. A kernel can also see clumps, and spread them into the gaps ({numref}`fig-forces`).

# %% tags=["hide-input"]
angles = torch.arange(120) % 3 * 2 * math.pi / 3
z = torch.stack([angles.sin(), angles.cos()], 1) + 0.2 * torch.randn(120, 2)
z = (z - z.mean(0)) @ torch.linalg.inv(torch.linalg.cholesky(z.T.cov(correction=0))).T
fig, axes = report.figure(1, 3, height=2.8, sharex=True, sharey=True)
axes[0].scatter(*torch.randn(2, 120), s=6, color=COLORS["data"], lw=0)
axes[0].set(title="Draws of the prior", ylabel="$z_2$")
for ax, score in zip(axes[1:], ["Gaussian", "whitened Stein"], strict=True):
    force = -z - copy.copy(ESTIMATORS[score]).fit(z).at_samples()
    ax.quiver(*z.T, *force.T, color=COLORS[score], angles="xy", scale_units="xy", scale=8)
    ax.scatter(*z.T, s=6, color=COLORS["data"], lw=0)
    ax.set_title(score.replace("Gaussian", "fitted Gaussian"))
for ax in axes:
    ax.set(xlim=(-3, 3), ylim=(-3, 3), aspect=1, xlabel="$z_1$")
report.glue_figure("forces", fig)

# %% [markdown]
# ```{glue:figure} forces
# :name: fig-forces
# :alt: A round cloud of draws, and twice the same three clumps of codes. With the Gaussian score they have no arrows. With the kernel score arrows point outward from each clump.
#
# Three clumps of made-up codes with the prior's mean and covariance. The arrows show where the penalty moves them. With a
# Gaussian's score it sees nothing wrong.
# ```
#
# That is in two dimensions. Real codes have more, and a kernel then {ref}`sees less and less of a shape <score-gradients>`. So we train on MNIST digits with codes
# of 8, 32 and 64 dimensions, and four scores: the fitted Gaussian's, SSGE, whitened Stein, and the {ref}`ν-method <filters>` with its default settings. We take 800 steps, and 3,200
# for the largest code. The experiment that we follow {cite:p}`song2019sliced` takes 100,000, with {ref}`larger networks <representation-autoencoders>`.
#
# One control has no penalty. It is easy to beat, since its codes can lie anywhere. The stronger control takes that same plain autoencoder, fits a Gaussian to
# its training codes *afterwards*, and decodes draws of that {cite:p}`ghosh2020`.

# %% tags=["hide-input"]
if run.gives_verdicts:
    digits, kinds = (torch.tensor(part) for part in pb.datasets.load("mnist", part="train"))
    held_out = torch.tensor(pb.datasets.load("mnist", part="test")[0][:2000])
else:
    digits, kinds = (torch.tensor(part[:150]) for part in pb.datasets.load("mnist_5k"))
    held_out = digits
SIDE = run.size(quick=14, full=14, paper=28)


def shrunk(images):
    """Means of squares of pixels, in whole numbers."""
    k = 28 // SIDE
    return (images.view(-1, SIDE, k, SIDE, k).sum((2, 4), dtype=torch.int16) // k**2).flatten(1)


digits, held_out = shrunk(digits), shrunk(held_out)


def digit_features():
    """The last hidden layer of a small classifier of digits."""
    steps, width = run.size(quick=(1, 4), full=(300, 64))
    body = nn.Sequential(pb.mlp(SIDE**2, width, width, activation="relu"), nn.ReLU())
    classifier = nn.Sequential(body, nn.Linear(width, 10)).to(run.device)
    optimizer = torch.optim.Adam(classifier.parameters(), 3e-3, fused=True)
    for rows in torch.randint(len(digits), (steps, 128)):
        optimizer.zero_grad()
        logits = classifier(digits[rows].to(run.device) / 255)
        functional.cross_entropy(logits, kinds[rows].to(run.device).long()).backward()
        optimizer.step()
    return body


def frechet_distance(a, b):
    """The squared Wasserstein distance between Gaussians fitted to two samples."""
    A, B = (torch.linalg.qr((v - v.mean(0)).double() / len(v) ** 0.5).R for v in (a, b))
    spread = A.square().sum() + B.square().sum() - 2 * torch.linalg.svdvals(A @ B.T).sum()
    return (a.mean(0) - b.mean(0)).square().sum() + spread


def energy_distance(a, b):
    return 2 * torch.cdist(a, b).mean() - torch.pdist(a).mean() - torch.pdist(b).mean()


def autoencode(d, score, seed, length=1):
    steps, width = run.size(quick=(2, 8), full=(800, 128), paper=(100_000, 256))
    steps, features = length * steps, digit_features()
    encoder = pb.mlp(SIDE**2, width, width, d).to(run.device)
    decoder = nn.Sequential(pb.mlp(d, width, width, SIDE**2), nn.Sigmoid()).to(run.device)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batches = torch.randint(len(digits), (steps, 128))

    def update(x):
        optimizer.zero_grad()
        wae_loss(x, encoder, decoder, score, c=10 * SIDE**2 / 784).backward()
        optimizer.step()

    # A GPU can record a step's kernels and replay them, but not those of a score estimator.
    step = pb.runs.graphed(update, run.device) if score == "no penalty" else update
    for rows in pb.runs.resumable(batches, encoder, decoder, optimizer, schedule):
        step(digits[rows].to(run.device) / 255)
        schedule.step()
    with torch.no_grad():
        x = held_out.to(run.device) / 255
        z, seen = encoder(x), encoder(digits[:5000].to(run.device) / 255)
        prior = torch.randn_like(z)
        fitted = seen.mean(0) + prior @ torch.linalg.cholesky(seen.double().T.cov()).T.to(z)
        return {
            "error": (x - decoder(z)).square().sum(1).mean(),
            "std": z.std(0).mean(),
            "energy": energy_distance(z, prior),
            "frechet": frechet_distance(features(x), features(decoder(prior))),
            "frechet, fitted": frechet_distance(features(x), features(decoder(fitted))),
            "samples": (255 * decoder(prior[:6])).round().to(torch.uint8),
        }


LATENTS = run.size(quick=[4], full=[8, 32, 64])
PENALTIES = ["no penalty", *ESTIMATORS]
grid = {"d": LATENTS, "score": PENALTIES}
repeats = seeds[: run.size(quick=1, full=3, paper=5)]
autoencoders = pb.runs.sweep(autoencode, grid, seeds=repeats, name="autoencoders")
grid = {"d": LATENTS[-1:], "score": PENALTIES, "length": [4]}
longer = pb.runs.sweep(autoencode, grid, seeds=repeats, name="autoencoders-longer")
quality = autoencoders.set_index(["score", "d", "seed"]).sort_index()

fig, axes = report.figure(1, 2, height=2.5, sharey=True)
fig.get_layout_engine().set(wspace=0.08)
for ax, d in zip(axes, [LATENTS[0], LATENTS[-1]], strict=True):
    samples = np.stack([quality["samples"][score, d, seed] for score in PENALTIES])
    sheet = samples.reshape(5, 6, SIDE, SIDE).swapaxes(1, 2).reshape(5 * SIDE, 6 * SIDE)
    ax.imshow(sheet, cmap="gray_r")
    ax.set(title=f"$d = {d}$", xticks=[], frame_on=False)
    ax.set_yticks(SIDE * (np.arange(5) + 0.5), PENALTIES)
    ax.tick_params(length=0)
report.glue_figure("wae", fig)

# %% [markdown]
# ```{glue:figure} wae
# :name: fig-wae
# :alt: Generated digits for codes of 8 and 64 dimensions, with one row for no penalty and one for each of four scores.
#
# New digits after 800 steps: the first six draws of the prior, decoded by the first seed's networks. Each row has another score in its penalty.
# ```
#
# To judge new images by a number, we pass them and real ones through a small digit classifier, and fit a Gaussian to each set's hidden features. The
# **Fréchet distance** says how far apart those two Gaussians are. It is the usual measure, known as FID {cite:p}`heusel2017`, but with a much smaller classifier, so our values
# cannot be compared with published ones.

# %% tags=["hide-input"]
AFTER = "Gaussian fitted afterwards"
frechet = pd.concat(
    [quality["frechet"], pd.concat({AFTER: quality["frechet, fitted"]["no penalty"]})]
)
frechet = frechet.rename_axis(quality.index.names).sort_index()
afterwards = longer[longer["score"] == "no penalty"].copy()
afterwards[["score", "frechet"]] = afterwards.assign(score=AFTER)[["score", "frechet, fitted"]]
longer = pd.concat([longer, afterwards])
later = longer.set_index(["score", "seed"])["frechet"].sort_index()

panels = {f"$d = {d}$\n800 steps": frechet.xs(d, level="d") for d in (LATENTS[0], LATENTS[-1])}
panels[f"$d = {LATENTS[-1]}$\n3,200 steps"] = later
fig, axes = report.figure(1, 3, height=3.2, sharex=True, sharey=True)
for ax, (title, distances) in zip(axes, panels.items(), strict=False):
    for row, name in enumerate([*PENALTIES, AFTER]):
        color = COLORS.get(name, COLORS["Tikhonov" if name == AFTER else "data"])
        ax.plot(distances[name], [row] * len(repeats), "o", color=color, alpha=0.7)
    ax.set(title=title, xscale="log", xlim=(1, 700), ylim=(5.5, -0.5))
    ax.set_xticks([1, 10, 100], ["1", "10", "100"])
    ax.grid(axis="x")
axes[0].set_yticks(range(6), [*PENALTIES, "Gaussian fitted\nafterwards"])
axes[1].set_xlabel("Fréchet distance (lower is better)")
report.glue_figure("frechet", fig)

# %% [markdown]
# ```{glue:figure} frechet
# :name: fig-frechet
# :alt: Three panels of Fréchet distances for six methods. With no penalty they are in the tens or hundreds. With 8 dimensions the four scores are level. With 64, SSGE and the nu-method are far behind after 800 steps; after 3,200 SSGE has caught up, and the Gaussian fitted afterwards is best.
#
# The distance from new digits to real ones, with a dot for each of three seeds. The middle four rows name the penalty's score. These runs have at most a thirtieth of the published experiment's steps.
# ```

# %% [markdown] tags=["finding"]
# **Every score brings the codes near the prior,** and turns smudges into something like digits. With 8 dimensions the four are about level.
#
# **With 64 dimensions a kernel can do harm at first.** After 800 steps SSGE's Fréchet distance is {glue:text}`wae-ssge`, against the fitted Gaussian's
# {glue:text}`wae-gaussian`. Its codes have a std of only {glue:text}`wae-std`, the mark of a shrunken score (exercise 3). Whitened Stein cannot shrink in this way,
# and stays level with the Gaussian.
#
# **The ranking depends on the length of training.** After 3,200 steps SSGE is at {glue:text}`later-ssge`, ahead of the fitted Gaussian's {glue:text}`later-gaussian`. But
# the plain autoencoder with a Gaussian fitted afterwards is now the best of all, at {glue:text}`later-after`. The order may change again by 100,000 steps.

# %% [markdown]
# ## What to use when
#
# - **For the gradient of an information between short vectors,** use {func}`~pbnn_core.scores.mutual_information_surrogate`. It needs no critic, and has no ceiling.
# - **For features of images,** start from an objective that asks about patches, and check that you beat the principal components.
# - **To generate from an autoencoder,** compare with a Gaussian fitted to its codes afterwards. If you need the codes themselves to be Gaussian, add
#   {func}`~pbnn_core.scores.kl_surrogate` with its default score.
#
# ## Exercises
#
# **1.** In the linear problem with $d = 32$ and $\rho = 0.8$, how large a batch would InfoNCE need before its ceiling
# reached the true information?
#
# ```{dropdown} Solution
# The information is $-16 \log 0.36$, or 16.3 nats. The ceiling is $\log n$, so $n$ must be $0.36^{-16}$, about 13 million.
# With 256 pairs it is 5.5 nats.
# ```
#
# **2.** Show that MIGE with a fitted Gaussian's score follows the gradient of
# $\frac12 \log\det \Sigma_y - \frac12 \log\det \Sigma_{(x, y)}$, where each $\Sigma$ is a covariance of the batch. What kind of
# dependence between $x$ and $y$ does it reward?
#
# ```{dropdown} Solution
# Moving the samples by $dz_i$ changes $\frac12 \log\det \Sigma$ by
# $\frac12 \operatorname{tr}(\Sigma^{-1} d\Sigma) = \frac1n \sum_i (z_i - \mu)^\top \Sigma^{-1} dz_i$, which is the change in
# `entropy(z, gaussian_score)`. By the formula for the determinant of a block matrix, the difference is
# $-\frac12 \log\det \Sigma_{x \mid y}$ plus a constant, where $\Sigma_{x \mid y}$ is the covariance of the residuals in a *linear*
# regression of $x$ on $y$. So it rewards only a code from which the input can be predicted linearly.
# ```
#
# **3.** A score estimator shrinks the true score by a factor $k < 1$. If the penalty of {eq}`wae-loss` acts alone on Gaussian
# codes, at what std do they settle?
#
# ```{dropdown} Solution
# The prior's part of the derivative is exact and the entropy's is shrunk, which gives $d\, (\sigma - k / \sigma)$. That is zero at
# $\sigma = \sqrt k$. So codes that are too narrow reveal a shrunken score.
# ```
#
# **4.** Shuffle the pixels of every image by one fixed permutation. What happens to the information that a code can hold, to the
# principal components' accuracy, and to local Deep InfoMax's question?
#
# ```{dropdown} Solution
# The permutation can be undone, so the information is the same. The principal directions are permuted with the pixels, so that
# code and its accuracy do not change either. But a patch is now a scatter of pixels from all over the image, and the question
# is a different one. The local objective uses something that mutual information cannot see: which pixels are neighbours.
# ```
#
# **5.** Train a critic on InfoNCE for the linear problem, with $\rho = 0.8$ and batches of 64, in 2 and in 32 dimensions. How near does each bound come to the
# true information?

# %% tags=["solution"]
reached = {}
for d in (2, 32):
    torch.manual_seed(seed)
    left, right = (pb.mlp(d, 64, 32, activation="relu") for _ in range(2))
    optimizer = torch.optim.Adam([*left.parameters(), *right.parameters()], 0.003, maximize=True)
    values = []
    for _ in range(run.size(quick=3, full=500)):
        x, noise = torch.randn(2, 64, d)  # fresh pairs, so each value is a held-out one
        bound = info_nce(left(x) @ right(0.8 * x + 0.6 * noise).T)
        optimizer.zero_grad()
        bound.backward()
        optimizer.step()
        values.append(bound.item())
    reached[d] = np.mean(values[-100:])
    print(f"d = {d:2}: bound {reached[d]:.1f}, information {-d * math.log(0.6):.1f} nats")
if run.gives_verdicts:
    assert abs(reached[2] + 2 * math.log(0.6)) < 0.15 and 0 < math.log(64) - reached[32] < 0.2

# %% [markdown] tags=["solution"]
# In 2 dimensions the bound is nearly exact. In 32 it stops just under its ceiling of $\log 64 = 4.16$ nats, a quarter of the truth.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`wen2020` introduce MIGE, and {cite:t}`hjelm2019` Deep InfoMax, with the variants that we left out.
# - {cite:t}`poole2019` put MINE, InfoNCE and other bounds in one framework, and show that all of them suffer from bias or
#   variance when the information is large.
# - {cite:t}`tschannen2020` argue that such methods owe their success as much to the design of the encoder and the critic as to
#   mutual information.
# - {cite:t}`tolstikhin2018` derive the Wasserstein autoencoder. {cite:t}`song2019sliced` and {cite:t}`zhou2020` train it with estimated
#   scores, and {cite:t}`ghosh2020` make the case for fitting the codes' density afterwards.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (representation-gradients)=
# ### The gradient of an information
#
# MINE's critic is the dot product of two networks, trained afresh for each problem. Ours have hidden layers of 64 units and a learning rate of 0.003. The `paper`
# profile has the MIGE authors' 512 and 0.0001.

# %% tags=["hide-input"]
fig, axes = report.figure(2, len(DIMENSIONS), height=4.8, sharex=True, sharey=True, squeeze=False)
for ax, ((shape, d), rows) in zip(
    axes.flat, slopes.groupby(["shape", "d"], sort=False), strict=True
):
    ax.axhline(1, color=COLORS["truth"], lw=0.8, ls=":")
    for name, curve in rows.groupby("method", sort=False):
        ratio = curve.groupby("rho")["ratio"]
        label = name if name == "MINE" else f"MIGE, {name.replace('Gaussian', 'fitted Gaussian')}"
        ax.errorbar(RHOS, ratio.mean(), ratio.sem(), label=label, ms=3, **LOOKS[name])
    ax.set(title=f"{shape}, $d = {d}$")
fig.supxlabel(r"correlation $\rho$", size="medium")
fig.supylabel("estimate / exact gradient", size="medium")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
report.glue_figure("mige-by-correlation", fig)

# %% [markdown]
# ```{glue:figure} mige-by-correlation
# :name: fig-mige-by-correlation
# :alt: Six panels of the estimated gradient over the exact one against the correlation, for the linear and the cubic problem in 2, 8 and 32 dimensions, for MINE and for MIGE with three scores.
#
# Estimates of $dI / d\rho$ as a share of the exact value, so that 1 is perfect. Means over five seeds, with their
# standard errors.
# ```

# %% tags=["hide-cell"]
CASES = [(shape, d) for shape in ("linear", "cubic") for d in DIMENSIONS]


def more_accurate(statement, method, rival):
    ratios = {f"{s}, d = {d}": miss[method, s, d] / miss[rival, s, d] for s, d in CASES}
    options = {"measure": "ratio of the errors", "values": ratios, "below": 1, "log": True}
    return report.claim(run, "mige-and-mine", statement, source="book", **options)


verdicts["mine"] = more_accurate(
    "From 256 pairs, MIGE with SSGE estimates the gradient of a mutual information more accurately "
    "than MINE does with a small critic (64 units a layer, for the MIGE authors' 512).",
    "SSGE",
    "MINE",
)
for score in TOY_SCORES[:2]:
    verdicts[score] = more_accurate(
        f"MIGE's gradient is more accurate with the {score} score than with a fitted Gaussian's.",
        score,
        "Gaussian",
    )

share = slopes.groupby(["method", "shape", "d"])["ratio"].mean()
for name in ("MINE", "SSGE", "Gaussian"):
    report.glue(f"share-{name}", share[name, "linear", DIMENSIONS[-1]], ".0%")
if run.profile == "full":
    error = miss.groupby(["method", "shape", "d"]).mean().unstack("method")
    assert (error["SSGE"] < 0.6 * error["MINE"]).drop(2, level="d").all()
    assert (error["whitened Stein"] < 0.7 * error["Gaussian"])["cubic"][[2, 8]].all()
    assert (error["SSGE"] > error["Gaussian"])[:, 32].all()
    assert abs(error["whitened Stein"] / error["Gaussian"] - 1)["cubic", 32] < 0.25

# %% [markdown]
# (representation-probes)=
# ### The probes of every layer
#
# For each seed, all methods start from the same weights and see the same batches. One encoder, with batch normalisation, is trained on the images of both data
# sets, and probed on each by a ridge regression on the one-hot labels. The held-out images change with the seed, so the intervals include the luck of the test set.
#
# | Size of the experiment | `full` | `paper` |
# |---|---|---|
# | Training and test images, of each set | 7,500 and 2,000 | 50,000 and 10,000 |
# | Channels of the convolutions | 32, 32 | 64, 128, 256 |
# | Dense layer and code | 128 and 32 | 1,024 and 64 |
# | Steps of 128 images | 2,000, and 8,000 for the two main rivals | 100,000 |
#
# The published run used subsets with equally many images of each class. Given the whole files, `full` takes their first images, so your numbers will differ a little.
# The `paper` profile has the talk's dense layer and code; the rest of it is our choice, and its MIGE is still our guess. It has not been run. From a few timed steps,
# one encoder would take about 6 hours on a CPU thread, and the four methods with five seeds about 120.
#
# The last two rows of each table are the talk's, from its larger encoder; its DIM is the best of four at each layer.

# %% tags=["hide-input"]
TALK = {  # conv, dense and code, from the talk's table
    "CIFAR-10": {"MIGE": ["57.95", "57.09", "53.75"], "DIM": ["56.77", "52.84", "43.17"]},
    "CIFAR-100": {"MIGE": ["29.86", "27.91", "25.84"], "DIM": ["28.41", "22.16", "16.50"]},
}
for data in DATA:
    cells = accuracy.xs(data, level="data").groupby(["method", "layer"])
    cells = cells.agg(report.mean_and_error, ".1f").unstack(fill_value="–").loc[ROWS + LATE, LAYERS]
    cells = cells.rename(lambda name: name.replace("MIGE", "MIGE (our guess)"))
    for name, published in TALK[data].items():
        cells.loc[f"the talk's {name}"] = published
    title = f"{data}: the probe's accuracy in percent, ± the standard error over seeds"
    report.table(cells.rename_axis(index=None, columns=None), title=title)


# %% tags=["hide-cell"]
def more_useful(statement, source, pairs):
    """Each pair names two rows of accuracies, which are compared seed by seed."""
    gains = {case: accuracy[ours] - accuracy[rival] for case, (ours, rival) in pairs.items()}
    options = {"measure": "gain in percentage points", "values": gains, "above": 0, "spec": ".1f"}
    return report.claim(run, "encoders", statement, source=source, **options)


SCALE = (
    f"The run has {TRAIN:,} of each set's 50,000 training images, and a dense layer and code of "
    f"{DENSE} and {CODE} for the talk's 1,024 and 64."
)
for form, late in {"global": "", "local": ", 4 × steps" if LATE else ""}.items():
    rivals, steps = ("MIGE, SSGE", f"DIM, {form}"), STAGES[-1] if late else STEPS
    verdicts[form] = more_useful(
        f"In {steps:,} steps, our guess at MIGE learns features of photographs that classify "
        f"better than {form} Deep InfoMax's. MIGE's authors published no implementation for "
        f"CIFAR. {SCALE}",
        "talk",
        {
            f"{data}, {layer}": [(name + late, data, layer) for name in rivals]
            for data in DATA
            for layer in LAYERS
        },
    )
for name, words in zip(LONGER, ["local Deep InfoMax", "our guess at MIGE"], strict=True):
    verdicts[name] = more_useful(
        f"In {STAGES[-1]:,} steps, {words} learns a code that classifies photographs better than "
        f"as many principal components. {SCALE}",
        "book",
        {data: [(name + late, data, "code"), (PCA, data, "code")] for data in DATA},
    )
verdicts["code"] = more_useful(
    "Our guess at MIGE learns a better code for photographs with SSGE than with a fitted "
    f"Gaussian's score. {SCALE}",
    "book",
    {data: [("MIGE, SSGE", data, "code"), ("MIGE, Gaussian", data, "code")] for data in DATA},
)

code = accuracy.xs("code", level="layer").groupby(["method", "data"]).mean().unstack()
linear_share = final.groupby("method")["explained"].mean()
KEYS = {"components": PCA, "global": "DIM, global"}
KEYS |= {"mige": "MIGE, SSGE" + late, "local": "DIM, local" + late}
for key, name in KEYS.items():
    report.glue(f"code-{key}", code.loc[name, "CIFAR-10"], ".1f")
    report.glue(f"explained-{key}", linear_share[name], ".0%")
if run.profile == "full":
    assert verdicts["local"] == "does not hold" and verdicts["DIM, local"] == "holds"
    assert verdicts["global"] == "holds in some cases, unresolved in the rest"
    assert (code.loc[KEYS["mige"]] - code.loc[PCA]).abs().max() < 1.5
    assert (code.loc[KEYS["mige"]] - code.loc["MIGE, SSGE"]).abs().max() < 0.5
    assert (code.loc["MIGE, Gaussian"] - code.loc["MIGE, SSGE"]).abs().max() < 0.5
    assert (code.loc["DIM, global"] < code.loc[PCA]).all()
    bounds = probes.groupby(["method", "step"])["bound"].mean()
    assert bounds["DIM, global"].min() > math.log(128) - 0.1 > bounds["DIM, local"].max() + 1
    assert linear_share[KEYS["local"]] < 0.6 * linear_share[KEYS["mige"]]

# %% [markdown]
# (representation-ceiling)=
# ### Deep InfoMax's ceiling

# %% tags=["hide-input"]
fig, ax = report.figure()
for name in ("DIM, global", "DIM, local"):
    held_out_bound = curves[curves["method"] == name].groupby("step")["bound"].mean()
    ax.plot(held_out_bound, marker="o", label=name, **TRAINED[name])
ax.axhline(math.log(128), color=COLORS["truth"], lw=0.8, label="ceiling, log 128")
ax.set(xscale="log", xlabel="training step", ylabel="InfoNCE (nats)", ylim=(0, 5.5))
ax.set_xticks(STAGES, STAGES)
ax.minorticks_off()
fig.legend(loc="outside upper center", ncols=3)
report.glue_figure("infomax-bounds", fig)

# %% [markdown]
# ```{glue:figure} infomax-bounds
# :name: fig-infomax-bounds
# :alt: The global bound lies on its ceiling from the first measurement. The local one rises slowly, well below it.
#
# The two forms' bounds on held-out images, as means over five seeds.
# ```
#
# (representation-autoencoders)=
# ### The autoencoders
#
# Both networks have two hidden layers of 128 units, and take batches of 128 digits, shrunk to $14 \times 14$ pixels. The `paper` profile follows
# {cite:t}`song2019sliced`, with 256 units, 100,000 steps, $28 \times 28$ pixels and $c = 10$. With a quarter of the pixels we take a quarter of that $c$.
# The measures use 2,000 test images, and the first four tables are after 800 steps. The {ref}`energy distance <implicit-sampler>` is between the images' codes and
# draws of the prior.

# %% tags=["hide-input"]
for title, values, spec, rows in [
    ("Reconstruction error", quality["error"], ".1f", PENALTIES),
    ("Std of the codes, which should be 1", quality["std"], ".2f", PENALTIES),
    ("Energy distance from the codes to the prior", quality["energy"], ".3f", PENALTIES),
    ("Fréchet distance from new digits to real ones", frechet, ".1f", [*PENALTIES, AFTER]),
]:
    cells = values.groupby(["score", "d"]).agg(report.mean_and_error, spec).unstack().loc[rows]
    cells = cells.rename(columns="d = {}".format).rename_axis(index=None, columns=None)
    report.table(cells, title=f"{title} (± the standard error over seeds)")

columns = {"error": "reconstruction error", "std": "std of codes", "frechet": "Fréchet distance"}
title = f"Four times the steps, with d = {LATENTS[-1]} (± the standard error over seeds)"
cells = longer.groupby("score", sort=False)[list(columns)].agg(report.mean_and_error)
report.table(cells.rename(columns=columns).rename_axis(None), title=title)

# %% tags=["hide-cell"]
KERNELS = PENALTIES[2:]


def closer(statement, source, measure, values, rival, below=1, spec=".2f"):
    ratios = {f"{k}, d = {d}": values[k, d] / values[rival, d] for k in KERNELS for d in LATENTS}
    options = {"measure": measure, "values": ratios, "below": below, "log": True, "spec": spec}
    return report.claim(run, "wae", statement, source=source, **options)


verdicts["wae"] = closer(
    "A kernel score can fit an autoencoder's codes to their prior. The run has 800 steps for the "
    "source's 100,000, on digits of a quarter of the pixels.",
    "talk",
    "energy distance, over that with no penalty",
    quality["energy"],
    "no penalty",
    below=0.1,
    spec=".3f",
)
verdicts["digits"] = closer(
    "After 800 steps (of the source's 100,000), a Wasserstein autoencoder generates better digits "
    "with a kernel score than with a fitted Gaussian's.",
    "book",
    "ratio of Fréchet distances",
    frechet,
    "Gaussian",
)
verdicts[AFTER] = closer(
    "After 800 steps (of the source's 100,000), a Wasserstein autoencoder with a kernel score "
    "generates better digits than a plain autoencoder with a Gaussian fitted to its codes "
    "afterwards.",
    "book",
    "ratio of Fréchet distances",
    frechet,
    AFTER,
)

typical = quality[["std", "error"]].groupby(["score", "d"]).mean()
new_digits = frechet.groupby(["score", "d"]).mean().unstack()
report.glue("wae-std", typical["std"]["SSGE", LATENTS[-1]], ".2f")
for key, score in {"ssge": "SSGE", "gaussian": "Gaussian", "after": AFTER}.items():
    report.glue(f"wae-{key}", new_digits.loc[score, LATENTS[-1]], ".1f")
if run.profile == "full":
    over_gaussian = new_digits / new_digits.loc["Gaussian"]
    assert verdicts["wae"] == "holds" and over_gaussian.loc[KERNELS].min(axis=None) > 0.75
    assert (over_gaussian.loc[["SSGE", "ν-method"], 64] > 3).all()
    assert over_gaussian.loc["whitened Stein"].between(0.9, 1.1).all()
    assert over_gaussian.loc[AFTER, 8] > 1.2 and (over_gaussian.loc[AFTER, [32, 64]] < 1.2).all()

for rival, words in {
    "Gaussian": "one with a fitted Gaussian's score",
    AFTER: "a plain autoencoder with a Gaussian fitted to its codes afterwards",
}.items():
    verdicts["later", rival] = report.claim(
        run,
        "wae",
        "After 3,200 steps (of the source's 100,000), a Wasserstein autoencoder with a kernel "
        f"score and 64 dimensions generates better digits than {words}.",
        source="book",
        measure="ratio of Fréchet distances",
        values={score: later[score] / later[rival] for score in KERNELS},
        below=1,
        log=True,
    )

typical = later.groupby("score").mean()
for key, score in {"ssge": "SSGE", "gaussian": "Gaussian", "after": AFTER}.items():
    report.glue(f"later-{key}", typical[score], ".1f")
if run.profile == "full":
    assert typical[AFTER] < typical["SSGE"] < typical["Gaussian"] < typical["ν-method"]
    assert typical.idxmin() == AFTER and verdicts["later", AFTER] == "does not hold"

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
