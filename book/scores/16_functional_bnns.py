# %% [markdown]
# # Functional BNNs
#
# Suppose that you know your data to be seasonal, or smooth, or flat with a few jumps. That is a belief
# about a *function*. A Bayesian neural network (BNN), as we built it in Part I, accepts beliefs only
# about its *weights*, and nobody knows which distribution of weights means "seasonal".
#
# A **functional BNN**, or fBNN, puts the prior on the function instead {cite:p}`sun2019`. It is trained by
# variational inference, as before. The price is that the network's distribution over functions has no
# formula, and this is where score estimation comes in. It is one of the applications in the talk
# {cite:p}`shi_talk`.
#
# We derive the method, and meet the objection that its objective can be infinite. Then we test it where the
# right answer is known.

# %% [markdown] tags=["finding"]
# It gets the mean right long before it gets the uncertainty right. We trace its narrow bands mainly to slow
# optimisation, and a few simple changes bring them near the exact ones. With a prior known only by its samples they
# remain unreliable in our runs.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import math

import numpy as np
import pandas as pd
import torch
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report
from pbnn_core.kernels import RBF, Linear, Periodic

run = pb.runs.start(profile, device, seed)
seeds = range(seed, seed + run.size(quick=1, full=5, paper=10))

# %% [markdown]
# (weight-priors)=
# ## What is wrong with a prior on weights
#
# A weight has no meaning by itself. Swap two hidden units, each with its incoming and outgoing weights, and
# the function is the same. So the posterior over weights has a copy of every mode for each ordering of the
# units, and a Gaussian $q$ can cover only one of them.

# %%
line = torch.linspace(-3, 3, 200)[:, None]
net = pb.mlp(1, 5, 1)
with torch.no_grad():
    before, order = net(line), torch.randperm(5)
    net[0].weight.data, net[0].bias.data = net[0].weight[order], net[0].bias[order]
    net[2].weight.data = net[2].weight[:, order]
assert_close(net(line), before)

# %% tags=["hide-input"]
fig, axes = report.figure(1, 4, height=2.2, sharex=True)
for ax, (activation, depth) in zip(axes, [("relu", 1), ("relu", 4), ("tanh", 4)], strict=False):
    for _ in range(4):
        network = pb.mlp(1, *[50] * depth, 1, activation=activation, weight_std=1.0)
        ax.plot(line, network(line).detach(), color=report.COLORS["BNN"], linewidth=0.8)
    ax.set(title=f"{activation}, {depth} × 50", xlabel="$x$")
covariance = Periodic(period=2.0)(line.double(), line.double()).detach() + 1e-8 * torch.eye(200)
drawn = torch.linalg.cholesky(covariance) @ torch.randn(200, 3, dtype=torch.float64)
axes[3].plot(line, drawn, color=report.COLORS["GP"], linewidth=0.8)
axes[3].set(title="a periodic GP", xlabel="$x$")
axes[0].set_ylabel("$f(x)$")
report.glue_figure("priors", fig)

# %% [markdown]
# A prior on weights does imply a prior on functions, and we can look at it: draw weights, and plot the
# network. {numref}`fig-priors` shows that what we get is an accident of the architecture. The same
# $\N(0, 1)$ means values in the tens in one network, and in the thousands in another. None of the three
# means "periodic".
#
# ```{glue:figure} priors
# :name: fig-priors
# :alt: Four panels of random functions: bent lines of size 20, bent lines of size thousands, jagged curves, and smooth repeating waves.
#
# Functions drawn from one weight prior in three networks, whose titles give the activation and the
# layers × units (note the scales). On the right, draws from a prior on functions.
# ```
#
# (gp)=
# ## A prior on functions
#
# How can we write down a distribution over functions? We only ever look at a function at finitely many
# inputs $X = (x_1, \dots, x_n)$. So it is enough to say, for every such list, how the vector of values
# $f_X = (f(x_1), \dots, f(x_n))$ is distributed.
#
# A **Gaussian process** (GP) gives the simplest answer: $f_X \sim \N(0, K_{XX})$ {cite:p}`rasmussen2006`. Entry
# $(i, j)$ of the covariance is a kernel, $k(x_i, x_j)$, which here says how alike the function's values at two
# inputs are. Each belief has its kernel:
#
# | Belief | Kernel $k(x, x')$, up to a factor | In the package |
# |---|---|---|
# | Smooth over distances of about $\ell$ | $\exp(-(x - x')^2 / 2\ell^2)$ | `RBF` |
# | Repeats with period $T$ | $\exp(-2 \sin^2(\pi (x - x') / T) / \ell^2)$ | `Periodic` |
# | A straight line | $x x'$ | `Linear` |
#
# Adding kernels adds independent functions, so `Linear() + Periodic()` is a trend with a cycle on top.
#
# Now observe $y = f_X + \text{noise}$, with Gaussian noise of standard deviation (std) $\sigma_y$. Covariances of
# independent terms add, so $y \sim \N(0, C)$ with $C = K_{XX} + \sigma_y^2 I$. Its log-density is the log-evidence,
#
# $$
# \log p(y) = -\tfrac12 y^\top C^{-1} y - \tfrac12 \log \det(2 \pi C),
# $$ (gp-evidence)
#
# which we maximise to choose the kernel's parameters, such as $\ell$ and $T$. The values $f_Z$ at new inputs $Z$ are
# jointly Gaussian with $y$, and their covariance with it is $K_{ZX}$. The rule for conditioning a Gaussian then gives
# the exact posterior:
#
# $$
# f_Z \mid y \sim \N\big(K_{ZX} C^{-1} y,\; K_{ZZ} - K_{ZX} C^{-1} K_{XZ}\big).
# $$ (gp-posterior)
#
# The mean is a weighted sum of the observations. The covariance is the prior's, less what the data have explained.

# %%
gp = pb.GaussianProcess(RBF(), noise_std=0.3).requires_grad_(False)
points, y = torch.tensor([[-1.0], [0.0], [0.7], [2.0]]).double(), torch.tensor([0.5, -0.2]).double()
K = gp.kernel(points, points)  # the first two points are the data
C = K[:2, :2] + 0.09 * torch.eye(2).double()
evidence = MultivariateNormal(0 * y, C).log_prob(y)
assert_close(gp.log_marginal_likelihood(points[:2], y), evidence)
mean, covariance = K[:, :2] @ C.inverse() @ y, K - K[:, :2] @ C.inverse() @ K[:2]
assert_close(gp.posterior(points[:2], y, points), (mean, covariance))

# %% [markdown]
# (functional-bound)=
# ## The functional ELBO
#
# Why not stop there? Inverting $C$ costs the cube of the number of observations, and the formula holds only for a GP
# prior and Gaussian noise. A network has neither limit. So we approximate the posterior by a network with random
# weights, and use problems that a GP can solve exactly to find out how well that works.
#
# Each draw of the weights gives one function, so the network defines a distribution $q$ over functions. The loss of {ref}`chapter 1 <variational-inference>` was a misfit plus the KL divergence from $q$ to the prior. We keep the misfit, and
# move the KL from the weights to the function's values. We cannot compare values everywhere, so each step compares
# them on a **measurement set** $X$: the training inputs, and some more drawn at random from the region where we shall
# want predictions. The loss is the negative of the **functional ELBO**:
#
# $$
# \mathcal L = -\E_q[\log p(y \mid f)] + \E_X\, \KL\big(q(f_X) \,\|\, p(f_X)\big).
# $$ (functional-elbo)
#
# Why should its minimum be the posterior? As $X$ holds the training inputs, the likelihood depends on $f$ only through
# $f_X$. Bayes' rule for that vector is $p(y \mid f_X)\, p(f_X) = p(f_X \mid y)\, p(y)$. So for each $X$ the two terms
# combine into
#
# $$
# \E_q\left[\log \frac{q(f_X)}{p(y \mid f_X)\, p(f_X)}\right]
# = \KL\big(q(f_X) \,\|\, p(f_X \mid y)\big) - \log p(y).
# $$
#
# The evidence is a constant. The loss is therefore least when $q$ agrees with the posterior wherever the random
# inputs fall. We check that on the four points above.


# %%
def loss(mean, covariance):
    misfit = ((y - mean[:2]) ** 2 + covariance.diagonal()[:2]) / (2 * 0.09)
    kl = kl_divergence(MultivariateNormal(mean, covariance), MultivariateNormal(0 * mean, K))
    return (misfit + math.log(2 * math.pi * 0.09) / 2).sum() + kl


assert_close(loss(mean, covariance), -evidence)
assert loss(mean + 0.1, covariance) > -evidence < loss(mean, 0.9 * covariance)

# %% [markdown]
# (infinite-kl)=
# ## An objection: the KL can be infinite
#
# A network with one random weight can produce only a one-parameter family of functions. Its values at two inputs
# lie on a curve in the plane, while the prior spreads over the whole plane ({numref}`fig-infinite-kl`, left). A curve
# has no area. So $q$ puts all of its probability on a set to which the prior gives none, and
# $\KL(q \,\|\, p)$ is infinite.
#
# More weights only put this off. With $r$ random weights the values lie on a surface of at most $r$ dimensions, and the
# KL is infinite on every measurement set of more than $r$ inputs, unless the prior is confined to that same surface.
# {cite:t}`sun2019` prove that the KL between two distributions over whole functions is the supremum of the KLs over all
# finite sets. So, as {cite:t}`burt2020` point out, for a wide class of networks and GP priors it is infinite
# *whatever the weights' distribution*. It cannot tell a good $q$ from a bad one.
#
# Two things keep {eq}`functional-elbo` finite in practice. The measurement sets are small. And the authors' code
# adds **injected noise**: independent $\N(0, \gamma^2)$ on every value, of both $q$ and the prior, in the KL term only.
# That thickens the curve into a ribbon, which has an area.
#
# We can see what this does in a case with a formula. Let the prior's covariance on $X$ have eigenvalues $\lambda_j$, from
# the largest down. Let $q$ match it perfectly along the first $r$ eigenvectors, and not vary along the others. With the
# noise, each of those others compares $\N(0, \gamma^2)$ with $\N(0, \lambda_j + \gamma^2)$, and {eq}`gaussian-kl` gives
#
# $$
# \KL = \frac12 \sum_{j > r} \left[\log\Big(1 + \frac{\lambda_j}{\gamma^2}\Big)
# - \frac{\lambda_j}{\lambda_j + \gamma^2}\right].
# $$
#
# A direction in which the prior varies by much less than $\gamma$ costs almost nothing. Every other direction that $q$
# lacks costs more and more as $\gamma \to 0$.


# %%
def kl_of_truncation(K, rank, gamma):
    missing = torch.linalg.eigvalsh(K).flip(0)[rank:]
    return (torch.log1p(missing / gamma**2) - missing / (missing + gamma**2)).sum() / 2


variances, directions = torch.linalg.eigh(K)
rank_two = directions[:, 2:] * variances[2:] @ directions[:, 2:].T
q, p = (MultivariateNormal(0 * mean, each + 0.1**2 * torch.eye(4)) for each in (rank_two, K))
assert_close(kl_of_truncation(K, 2, 0.1), kl_divergence(q, p))

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2, height=3)
cloud = torch.randn(500, 2) @ torch.tensor([[1.0, 0.5], [0.0, 0.75**0.5]])
left.plot(*cloud.T, ".", color=report.COLORS["GP"], markersize=3, label="the prior")
weight = torch.linspace(-2.2, 2.2, 500)
curve = torch.stack([weight, 1.5 * weight.tanh()], 1)
ribbon = curve + 0.15 * torch.randn(500, 2)
left.plot(*ribbon.T, ".", color=report.COLORS["fBNN"], markersize=3, label="$q$ with noise")
left.plot(*curve.T, color="black", label="$q$")
left.set(xlabel="$f(x_1)$", ylabel="$f(x_2)$", ylim=(-3, 4.5), title="One random weight")
left.legend(loc="upper left", markerscale=2.5, labelspacing=0.2)
counts, rough = [5, 10, 20, 40, 80, 160], pb.kernels.Matern(nu=1.5).requires_grad_(False)
lines = [torch.linspace(-3, 3, count).double()[:, None] for count in counts]
for gamma, style in {0.001: "-", 0.01: "--", 0.1: ":"}.items():
    kls = [kl_of_truncation(rough(X, X), 10, gamma) for X in lines]
    right.plot(counts, kls, style, color=report.COLORS["fBNN"], label=f"γ = {gamma}")
right.set(xlabel="inputs in the measurement set", ylabel="KL, nats", title="Ten random weights")
right.legend()
report.glue_figure("infinite-kl", fig)

# %% [markdown]
# ```{glue:figure} infinite-kl
# :name: fig-infinite-kl
# :alt: Left, a broad cloud of points, crossed by a thin curve with a narrow ribbon of points around it. Right, three curves that are zero up to ten inputs and then rise, the more steeply the smaller the noise.
#
# Left: the values at two inputs. Right: the formula above for $r = 10$ and a prior on moderately rough functions (a
# Matérn kernel). Once there are more inputs than weights, the KL grows with their number, and as the noise shrinks.
# ```
#
# So what we minimise is not the KL between distributions over functions. It is a smoothed stand-in, and $\gamma$ and the
# size of $X$ are part of its definition. Whether it leads to the posterior is a matter for experiment.
#
# ## Build the gradient
#
# We can draw $f_X$ from the network, but have no formula for its density: $q(f_X)$ is implicit. That is the problem of {ref}`chapter 13 <two-levels>`, and {eq}`kl-gradient` solves it. The KL's gradient needs only the difference between two scores,
# $s_q - s_p$, at the draws. One step of training is then:
#
# 1. Choose the measurement set $X$, of $n$ inputs.
# 2. Draw $M$ sets of weights, and run each on *all* of $X$. That gives $M$ points in $n$ dimensions.
# 3. Add the noise, and estimate $s_q$ from those points. The source uses SSGE, {eq}`ssge`.
# 4. The GP's score is known: $s_p(f) = -(K_{XX} + \gamma^2 I)^{-1} f$.
# 5. Backpropagate $s_q - s_p$ through the draws, and add the gradient of the misfit.
#
# Here are steps 3 to 5, checked against {class}`~pbnn_core.FunctionalELBO`. The noise has mean zero and $s_p$ is linear, so
# we can leave the noise out of $f$ in step 4, which spares the gradient some variance.


# %%
def kl_surrogate(f, K, gamma, generator):
    """A number with the gradient of the KL, from draws f of shape [M, n]."""
    noisy = f + gamma * torch.empty_like(f).normal_(generator=generator)
    s_q = pb.scores.SSGE().fit(noisy).at_samples()
    s_p = -torch.linalg.solve(K + gamma**2 * torch.eye(len(K)), f.T).T
    return ((s_q - s_p).detach() * f).sum(1).mean()


f = torch.randn(50, 4, dtype=torch.float64, requires_grad=True)  # in place of a network's draws
elbo = pb.FunctionalELBO(gp, measure=(-3, 3), noise_std=0.125, estimator=pb.scores.SSGE())
ours = kl_surrogate(f, K, 0.125, torch.Generator().manual_seed(0))
theirs = elbo.kl(f, points, torch.Generator().manual_seed(0))
assert_close(torch.autograd.grad(ours, f), torch.autograd.grad(theirs, f))

# %% [markdown]
# In the package, that objective is handed to `pb.fit(model, x, y, objective=elbo, samples=100)`. Nothing in it needs every
# weight to be random, so the model may be any of Part I's partial BNNs.
#
# (no-sampling)=
# ### A version with no sampling
#
# One partial BNN will serve us as a control. Let only the last layer's weights be random, with independent Gaussians of
# stds $\sigma_k$. Then $f_X = \Phi w + b$, where the matrix $\Phi$ holds the last hidden layer's outputs, or *features*, at
# $X$. A linear map of a Gaussian is Gaussian. So $q(f_X) = \N(m, \Sigma)$, where $m$ is the output at the mean weights and
# $\Sigma = \Phi \operatorname{diag}(\sigma^2)\, \Phi^\top$, and every term of the loss has a formula. With the prior's
# precision matrix $P = (K_{XX} + \gamma^2 I)^{-1}$, and up to a constant,
#
# $$
# \begin{aligned}
# \mathcal L_X = {}& \sum_{i \in \text{data}} \frac{(y_i - m_i)^2 + \Sigma_{ii}}{2 \sigma_y^2} \\
# &+ \tfrac12 \big(m^\top P m + \operatorname{tr} P \Sigma\big) - \tfrac12 \log\det(\Sigma + \gamma^2 I).
# \end{aligned}
# $$ (gaussian-functional-loss)
#
# The first line is the misfit. The second is the KL, split into the *cross-entropy* $-\E_q[\log p]$, which pulls the
# functions toward the prior, less the entropy of $q$, which keeps them apart. Here is a whole fBNN built on it.


# %%
def gaussian_loss(mean, covariance, K, y, sigma_y, gamma):
    """The loss on a measurement set that starts with the training inputs, less a constant."""
    n, noise = len(y), gamma**2 * torch.eye(len(K)).to(K)
    misfit = ((y - mean[:n]) ** 2 + covariance.diagonal()[:n]).sum() / (2 * sigma_y**2)
    precision = torch.cholesky_inverse(torch.linalg.cholesky(K + noise))
    cross_entropy = (mean @ precision @ mean + (precision * covariance).sum()) / 2
    entropy = (covariance + noise).logdet() / 2
    return misfit + cross_entropy - entropy


def exact_last_layer(network, gp, x, y, edge, gamma, steps, lr):
    """Train a Bayesian last layer with no draws at all, and return its weights' stds."""
    log_std = torch.full_like(network[-1].weight[0], math.log(0.02)).requires_grad_()
    optimizer = torch.optim.Adam([*network.parameters(), log_std], lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    body, y = network[:-1], y[:, 0].double()
    for _ in range(steps):
        X = torch.cat([x, edge * (2 * torch.rand_like(x) - 1)])  # the measurement set
        features, K = body(X), gp.kernel(X.double(), X.double())
        mean, root = network[-1](features)[:, 0].double(), (features * log_std.exp()).double()
        optimizer.zero_grad()
        gaussian_loss(mean, root @ root.T, K, y, gp.noise_std, gamma).backward()
        optimizer.step()
        schedule.step()
    return log_std.detach().exp()


ours = [gaussian_loss(mean, c * covariance, K, y, 0.3, gamma=0) for c in (1, 0.5)]
assert_close(ours[0] - ours[1], loss(mean, covariance) - loss(mean, 0.5 * covariance))

# %% [markdown]
# Between the two versions lies a third. Take $m$ and $\Sigma$ to be the mean and covariance of the $M$ draws, and use the
# KL of {eq}`gaussian-functional-loss`. This **fitted Gaussian** needs no kernel estimator, and works with any network,
# though it ignores whatever is not Gaussian about $q$. It is `FunctionalELBO(..., estimator="gaussian")`.
#
# (smooth-and-periodic)=
# ## A smooth function and a periodic one
#
# These are the talk's two examples, each with 20 observations: $y = x^3$ with noise of std 3, and $y = 2 \sin 4x$ with noise
# of std 0.2. The priors are `Linear() + RBF()` and `Periodic() + RBF()`, with parameters chosen by {eq}`gp-evidence`. Each seed
# draws new data.
#
# The fBNN follows the source: all weights random, SSGE with a kernel width for each coordinate, 100 draws, and
# $\gamma = 0.01$. We add 20 random inputs to each measurement set. But our run is far smaller. The source trains ReLU networks of
# up to 5 × 500 units for up to 50,000 steps, and we train 2 × 40 units for 1,000. To learn six periods that fast, the first
# layer starts as bumps, $e^{-z^2}$, spread over the plotted range.
#
# There are two controls. The exact GP is what the fBNN should become. Bayes by Backprop (BBB) shows what the same network
# does with the prior $\N(0, 1)$ on its weights, in 2,000 steps.


# %% tags=["hide-cell"]
class SourceSSGE(pb.scores.ScoreEstimator):
    """SSGE with a kernel width for each coordinate, from the samples and the queries together."""

    def __init__(self, share):
        self.share = share

    def _fit(self, samples):
        self.samples = samples

    def _score(self, z):
        pooled = torch.cat([self.samples.expand_as(z), z], -2)
        shifts = [z.shape[-2] * eighths // 8 for eighths in (1, 3, 5, 7)]  # some pairs, not all
        gaps = torch.cat([(pooled - pooled.roll(shift, -2)).abs() for shift in shifts], -2)
        width = z.shape[-1] ** 0.5 * gaps.mT.contiguous().median(-1).values[..., None, :]
        width = width + (width < 1e-6)
        score = pb.scores.SSGE(share=self.share, width=1.0).fit(self.samples / width)
        return score(z / width) / width


PROBLEMS = {  # the function, the noise, the data's two intervals, and the plotted range
    "smooth": (lambda x: x**3, 3.0, (1.0, 4.0), 6.0),
    "periodic": (lambda x: 2 * (4 * x).sin(), 0.2, (0.5, 2.0), 5.0),
}
STEPS, LR = run.size(quick=(2, 0.01), full=(1000, 0.01), paper=(25_000, 0.001))
TEST_DRAWS = run.size(quick=30, full=2000)
SOURCE = {"score": "SSGE", "gamma": 0.01, "draws": 100, "length": 1, "last_layer": False}
MENDED = {"score": "gaussian", "gamma": 0.04, "draws": 60, "length": 2, "last_layer": True}
WEIGHT_SPACE = SOURCE | {"score": None, "draws": 5, "length": 2}


def best_gp(kernels, x, y, noise, **options):
    steps = run.size(quick=2, full=150)
    fits = [pb.GaussianProcess(k, noise_std=noise, **options).to(run.device) for k in kernels]
    fits = [gp.fit(x, y, steps=steps, progress=False) for gp in fits]
    return max(fits, key=lambda gp: gp.log_marginal_likelihood(x, y).item()).requires_grad_(False)


def toy_problem(problem):
    """Standardised data, a grid, the truth on it and the fitted prior."""
    function, noise, (near, far), reach = PROBLEMS[problem]
    x = (near + (far - near) * torch.rand(20, 1)) * torch.tensor([-1, 1]).repeat(10)[:, None]
    y, grid = function(x) + noise * torch.randn(20, 1), torch.linspace(-reach, reach, 161)[:, None]
    unit, scale, shift = x.std(), y.std(), y.mean()
    parts = x / unit, (y - shift) / scale, grid / unit, (function(grid) - shift) / scale
    kernels = [Linear() + RBF()]
    if problem == "periodic":
        kernels = [Periodic(period=p) + RBF(variance=0.1) for p in (0.5, 0.8, 1.2, 1.8)]
    gp = best_gp(kernels, *parts[:2], noise / scale.item(), learn_noise=False)
    return *(part.to(run.device) for part in parts), gp


def bumps(reach, width):
    if run.profile == "paper":
        return pb.mlp(1, *[500] * 5, 1, activation="relu")
    network = pb.mlp(1, 40, 40, 1)
    network[1] = pb.mlp(1, 1, 1, activation="rbf")[1]
    network[0].weight.data.fill_(1 / width)
    network[0].bias.data = torch.linspace(-reach, reach, 40) / width
    return network


def trained(build, x, y, noise, seed, prior, score, gamma, draws, length, last_layer, **where):
    """An fBNN or, with no score, Bayes by Backprop, after `length` times STEPS."""
    objective = None
    if score:
        share = 0.99 if isinstance(prior, pb.GaussianProcess) else 0.9
        estimator = SourceSSGE(share) if score == "SSGE" else score
        objective = pb.FunctionalELBO(prior, noise_std=gamma, estimator=estimator, **where)
    weights = {"select": "last_layer"} if last_layer else {"fraction": 1}
    likelihood = pb.GaussianLikelihood(noise)
    model = pb.PartialBayes(
        build, likelihood=likelihood, inference="mean_field", initial_std=0.02, seed=seed, **weights
    )
    options = {"steps": round(length * STEPS), "lr": LR, "schedule": "cosine", "progress": False}
    options["samples"] = run.size(quick=10 + draws // 30, full=draws)
    pb.fit(model.to(run.device), x, y, objective=objective, seed=seed, **options)
    return model


def function_draws(model, x, seed):
    with torch.no_grad():
        generator = torch.Generator(run.device).manual_seed(seed)
        parts = [model(x, TEST_DRAWS // 10, generator=generator) for _ in range(10)]
    return torch.cat(parts)[:, 0, :, 0]


def on_toy(problem, models, seed):
    """A row for each model and for the GP. Within a seed they all have the same data."""
    x, y, grid, truth, gp = toy_problem(problem)
    edge, inputs = grid.max().item(), torch.cat([x, grid])
    K = gp.kernel(inputs.double(), inputs.double())
    count = run.size(quick=1, full=20)
    sets = [torch.cat([torch.arange(20), 20 + torch.randperm(161)[:20]]) for _ in range(count)]
    mean, covariance = gp.posterior(x, y, inputs)
    std = covariance.diagonal().sqrt()
    blurred = pb.GaussianProcess(gp.kernel, noise_std=math.hypot(gp.noise_std, MENDED["gamma"]))
    moved = blurred.to(run.device).posterior(x, y, grid)[1].diagonal().sqrt()

    def build():
        return bumps(edge, 0.25 if problem == "periodic" else 1)

    def draws_of(how):
        if how["score"] != "exact":
            model = trained(build, x, y, gp.noise_std, seed, gp, measure=(-edge, edge), **how)
            return function_draws(model, inputs, seed)
        torch.manual_seed(seed)
        network, steps = build().to(run.device), how["length"] * STEPS
        spread = exact_last_layer(network, gp, x, y, edge, how["gamma"], steps, LR)
        noise = spread * torch.randn(TEST_DRAWS, len(spread)).to(spread)
        return (network(inputs).T + noise @ network[:-1](inputs).T).detach()

    root = torch.linalg.cholesky(covariance + 1e-8 * torch.eye(len(K)).to(K))
    drawn = {"GP": mean + torch.randn(TEST_DRAWS, len(K)).to(K) @ root.T}
    drawn |= {name: draws_of(how).double() for name, how in models.items()}
    beyond, rows = grid[:, 0].abs() > x.abs().max(), []
    for name, f in drawn.items():
        moments = [(f[:, at].mean(0), f[:, at].T.cov(), K[at][:, at]) for at in sets]
        losses = [gaussian_loss(*each, y[:, 0], gp.noise_std, 0.01) for each in moments]
        f, miss = f[:, 20:], (f[:, 20:].mean(0) - truth[:, 0])[beyond]
        row = {"model": name, "loss": torch.stack(losses).mean()}
        row["std ratio"] = f.std(0).mean() / std[20:].mean()
        row["mean gap"] = ((f.mean(0) - mean[20:]).abs() / std[20:]).mean()
        row["error"] = miss.norm() / truth[beyond].norm()
        row["moved target"] = moved.mean() / std[20:].mean()
        curves = {"mean": f.mean(0), "std": f.std(0), "draws": f[:4], "truth": truth[:, 0]}
        curves |= {"grid": grid[:, 0], "data": torch.cat([x, y], 1)}
        rows.append(row | {key: curve.to(x) for key, curve in curves.items()})
    return rows


# %% tags=["hide-input"]
def standard(problem, seed):
    return on_toy(problem, {"BBB": WEIGHT_SPACE, "fBNN": SOURCE}, seed)


toys = pb.runs.sweep(standard, {"problem": list(PROBLEMS)}, seeds=seeds, name="standard")
COLORS = {"BBB": "BNN", "GP": "GP", "matched GP": "GP", "reference": "NN"}


def panel(ax, grid, lower, upper, row):
    color = report.COLORS[COLORS.get(row["model"], "fBNN")]
    ax.fill_between(grid, lower, upper, color=color, alpha=0.25, linewidth=0)
    ax.plot(grid, row["draws"].T, color=color, linewidth=0.7)
    ax.plot(*row["data"].T, "o", color="black", markersize=2.5, markeredgewidth=0)


def summary(frame, by, columns, title):
    means = frame.groupby(by, sort=False)[list(columns)].agg(report.mean_and_error)
    report.table(means.rename(columns=columns).rename_axis([None] * len(by)), title=title)


def by_seed(frame, column, *by):
    return frame.set_index([*by, "seed"])[column].sort_index()


fig, axes = report.figure(2, 3, height=4.4, sharex="row", sharey="row")
shown = toys[toys["seed"] == seed].set_index(["problem", "model"], drop=False)
for pair, problem in zip(axes, PROBLEMS, strict=True):
    for ax, model in zip(pair, ["BBB", "GP", "fBNN"], strict=True):
        row = shown.loc[problem, model]
        panel(ax, row["grid"], *(row["mean"] + z * row["std"] for z in (-1.645, 1.645)), row)
        ax.plot(row["grid"], row["truth"], "--", color="black", linewidth=0.6)
        ax.set(title=model) if problem == "smooth" else ax.set(xlabel="$x$, standardised")
    pair[0].set_ylabel(f"{problem} $f(x)$")
report.glue_figure("functional", fig)

# %% [markdown]
# ```{glue:figure} functional
# :name: fig-functional
# :alt: Two rows of three fits. On the periodic data Bayes by Backprop loses the wave beyond the data, while the GP and the functional network go on oscillating with the true function.
#
# The first seed: four function draws in each panel, a band of ±1.645 stds (90% of a Gaussian), and the truth, dashed.
# ```
#
# We measure three things over the plotted range. The **std ratio** is the average std of a model's functions over that of
# the GP's, so 1 is right and less is overconfident. The **mean gap** is the average distance between its mean and the GP's,
# in the GP's stds. The **error** is that of its mean beyond the data, relative to the truth's size, so predicting zero scores
# 1. Tables give the mean over five seeds and its standard error.

# %% tags=["hide-input"]
MEASURES = {"std ratio": "std ratio", "mean gap": "mean gap"}
title = "Two networks beside the exact GP"
summary(toys, ["problem", "model"], MEASURES | {"error": "error beyond the data"}, title)
error, width = (by_seed(toys, column, "problem", "model") for column in ("error", "std ratio"))
verdicts = {}
verdicts["period"] = report.claim(
    run,
    "smooth-and-periodic",
    "A functional BNN with a periodic prior predicts a sine wave beyond the data with less than "
    "half the error of Bayes by Backprop.",
    source="talk",
    measure="error, over Bayes by Backprop's",
    values={"20 observations": error["periodic", "fBNN"] / error["periodic", "BBB"]},
    below=0.5,
    log=True,
)

# %% tags=["hide-cell"]
for problem in PROBLEMS:
    report.glue(f"width-{problem}", width[problem, "fBNN"].mean(), ".0%")
if run.profile == "full":
    assert verdicts["period"] == "holds" and error["periodic", "BBB"].mean() > 1
    assert abs(error["periodic", "fBNN"].mean() - error["periodic", "GP"].mean()) < 0.05
    assert all(width[problem, "fBNN"].mean() < 0.8 for problem in PROBLEMS)

# %% [markdown] tags=["finding"]
# **The prior on functions does its job.** The fBNN carries the wave on beyond the data as accurately as the GP does. The same
# network with a prior on its weights does worse there than predicting zero.
#
# **But the fBNN is too sure of itself.** Its std is {glue:text}`width-smooth` of the GP's on the smooth problem, and only
# {glue:text}`width-periodic` on the periodic one.

# %% [markdown]
# (narrow-bands)=
# ## Why is the band too narrow?
#
# There are four suspects, and each predicts a different cure.
#
# - **The score estimator.** Regularisation shrinks an estimated score ({ref}`score-gradients`), and $s_q$ is the only force
#   that keeps the draws apart. If so, a fitted Gaussian should do better than SSGE.
# - **Too few draws.** $M$ draws span at most $M - 1$ directions, and the entropy cannot push along the others. If so, more
#   draws should help, and the version with no sampling should be right.
# - **Too little injected noise.** The precision $P$ is nearly $1 / \gamma^2 = 10{,}000$ in every direction that the prior
#   rules out, and nearly 1 or less in those that it favours. Any randomness of the wrong shape is fined heavily, and the quick
#   way to avoid the fine is to shrink all the stds. If so, a larger $\gamma$ should help.
# - **Too few steps.** A loss that is so much steeper in some directions than in others is called *ill-conditioned*, and
#   gradient descent crawls on it. If so, the narrow band is not the loss's minimum, and longer training should widen it.
#
# We try them on the periodic problem. The baseline is the cheapest fBNN: a fitted Gaussian, 30 draws, $\gamma = 0.01$ and
# 1,000 steps. We change one thing at a time, on the same data. "Exact" is `exact_last_layer`, which changes more: it has neither draws nor an estimator,
# and only its last layer is random.


# %% tags=["hide-input"]
def varied(seed):
    base = SOURCE | {"score": "gaussian", "draws": 30}
    exact = SOURCE | {"score": "exact", "last_layer": True}
    models = {
        "baseline": base,
        "100 draws": base | {"draws": 100},
        "4 × noise": base | {"gamma": 0.04},
        "3 × steps": base | {"length": 3},
        "exact": exact,
        "exact, 3 × steps": exact | {"length": 3},
    }
    return on_toy("periodic", models, seed)


changes = pb.runs.sweep(varied, {}, seeds=seeds, name="varied")
with_ssge = toys.query("problem == 'periodic' and model == 'fBNN'").assign(model="100 draws, SSGE")
tried = pd.concat([changes[changes["model"] != "GP"], with_ssge])
ratio, gap = (by_seed(tried, column, "model") for column in MEASURES)
order = ["baseline", "100 draws", "100 draws, SSGE", "4 × noise", "3 × steps"]
order += ["exact", "exact, 3 × steps"]

fig, axes = report.figure(1, 2, height=2.9, sharey=True)
for ax, values, ideal in zip(axes, (ratio, gap), (1, 0), strict=True):
    for place, model in enumerate(order):
        ax.plot(values[model], [place] * len(seeds), "o", color=report.COLORS["fBNN"], alpha=0.6)
        ax.plot(values[model].mean(), place, "|", color="black", markersize=13, markeredgewidth=1.5)
    ax.axvline(ideal, color=report.COLORS["GP"])
axes[0].set(yticks=range(len(order)), yticklabels=order, ylim=(len(order) - 0.5, -0.5))
axes[0].set_xlabel("std ratio (1 is right)")
axes[1].set_xlabel("mean gap, in the GP's stds (0 is right)")
report.glue_figure("suspects", fig)

# %% [markdown]
# ```{glue:figure} suspects
# :name: fig-suspects
# :alt: Two dot plots with a row for each of seven settings. More noise and more steps move the std ratio toward 1 and the mean gap toward 0.
#
# One change at a time on the periodic problem. Each dot is a seed, the black tick is their mean, and the orange line is the GP.
# ```

# %% tags=["hide-input"]
for key, change, pairs in [
    ("score", "A fitted Gaussian in place of SSGE", {"100 draws": "100 draws, SSGE"}),
    ("draws", "Drawing 100 functions a step in place of 30", {"100 draws": "baseline"}),
    ("noise", "Injecting noise of std 0.04 in place of 0.01", {"4 × noise": "baseline"}),
    (
        "steps",
        "Training for 3,000 steps in place of 1,000",
        {"3 × steps": "baseline", "exact, 3 × steps": "exact"},
    ),
]:
    verdicts[key] = report.claim(
        run,
        "narrow-bands",
        f"{change} widens a functional BNN's band on the periodic problem.",
        source="book",
        measure="std after the change, over before",
        values={
            "no sampling" if old == "exact" else "all weights random": ratio[new] / ratio[old]
            for new, old in pairs.items()
        },
        above=1,
        log=True,
    )

# %% tags=["hide-cell"]
keys = ["baseline", "draws", "ssge", "noise", "steps", "exact", "exact-steps"]
typical = ratio.groupby("model").mean()
for key, model in zip(keys, order, strict=True):
    report.glue(f"suspect-{key}", typical[model], ".2f")
losses = changes.groupby("model")["loss"].mean()
for key, model in {"baseline": "baseline", "steps": "3 × steps"}.items():
    report.glue(f"excess-{key}", losses[model] - losses["GP"], ".0f")
if run.profile == "full":
    assert {verdicts[key] for key in ("score", "draws", "noise", "steps")} == {"holds"}
    assert typical[["4 × noise", "3 × steps", "exact"]].min() > typical["100 draws"] + 0.1
    assert losses["GP"] < losses["3 × steps"] < losses["baseline"] and typical.max() < 0.95

# %% [markdown] tags=["finding"]
# **All four suspects have a share, and the score estimator's is among the smallest.** The baseline's std ratio is
# {glue:text}`suspect-baseline`. With 100 draws it is {glue:text}`suspect-draws`, and with SSGE on those draws {glue:text}`suspect-ssge`. More noise
# takes it to {glue:text}`suspect-noise`, and more steps to {glue:text}`suspect-steps`.
#
# **The narrow band is not the loss's minimum.** The baseline's loss is {glue:text}`excess-baseline` nats above that of the exact
# posterior. After three times the steps it is {glue:text}`excess-steps` above, and the band is wider. Even the version with no
# sampling is slow: its ratio is {glue:text}`suspect-exact` at first, and {glue:text}`suspect-exact-steps` after three times the steps. So the
# trouble is mainly one of optimisation, and the source's far longer training may well avoid it.

# %% [markdown]
# (mended-fbnn)=
# ### Putting the cures together
#
# Our **mended fBNN** takes $\gamma = 0.04$ and 2,000 steps. To pay for the steps, only its last layer is random, so
# that the draws share all the earlier layers' work. Its $q(f_X)$ is then Gaussian, and we fit a Gaussian to 60 draws. We chose
# these settings from pilot runs on other seeds than those reported here. If they really lead to the posterior, then more
# training should do no harm, so we also train four times as long.


# %% tags=["hide-input"]
def mended(problem, seed):
    return on_toy(problem, {"mended fBNN": MENDED}, seed)


def mended_longer(problem, seed):
    return on_toy(problem, {"4 × steps": MENDED | {"length": 4 * MENDED["length"]}}, seed)


grid = {"problem": list(PROBLEMS)}
cured = pd.concat(
    [
        pb.runs.sweep(mended, grid, seeds=seeds, name="mended"),
        pb.runs.sweep(mended_longer, grid, seeds=seeds, name="mended-longer"),
    ]
)
cured = cured[cured["model"] != "GP"]
summary(cured, ["model", "problem"], MEASURES, "The mended fBNN beside the exact GP")
mended_width = by_seed(cured, "std ratio", "problem", "model")
LENGTHS = {"2,000 steps": "mended fBNN", "8,000 steps": "4 × steps"}
verdicts["mended"] = report.claim(
    run,
    "mended-fbnn",
    "A functional BNN with a Bayesian last layer and injected noise of std 0.04 has a std within "
    "15% of the exact GP's.",
    source="book",
    measure="std, over the GP's",
    values={
        f"{problem}, {length}": mended_width[problem, model]
        for length, model in LENGTHS.items()
        for problem in PROBLEMS
    },
    above=0.85,
    below=1.15,
    log=True,
)

fig, axes = report.figure(1, 2, height=2.8)
for ax, problem in zip(axes, PROBLEMS, strict=True):
    rows = [shown.loc[problem, "GP"], shown.loc[problem, "fBNN"]]
    rows.append(cured[cured["problem"] == problem].iloc[0])
    for row, style in zip(rows, ["-", ":", "-"], strict=True):
        color = report.COLORS[COLORS.get(row["model"], "fBNN")]
        ax.plot(row["grid"], row["std"], style, color=color, label=row["model"])
    ax.plot(row["data"][:, 0], [0] * 20, "|", color="black", clip_on=False)
    ax.set(title=problem, xlabel="$x$, standardised", ylim=(0, None))
axes[0].set_ylabel("std of $f(x)$")
axes[0].legend(loc="upper center")
report.glue_figure("mended", fig)

# %% [markdown]
# ```{glue:figure} mended
# :name: fig-mended
# :alt: Two panels of std against the input. The dotted curve of the fBNN lies below the GP's, and that of the mended fBNN lies closer to it.
#
# The band's width along the input, for the first seed. The ticks are the training inputs.
# ```

# %% tags=["hide-cell"]
typical = mended_width.groupby(["problem", "model"]).mean().unstack()
for problem in PROBLEMS:
    for key, model in zip(["mended", "longer"], LENGTHS.values(), strict=True):
        report.glue(f"{key}-{problem}", typical.loc[problem, model], ".0%")
worst = mended_width.xs("4 × steps", level="model").min()
report.glue("longer-worst", worst, ".0%")
report.glue("moved-target", cured["moved target"].max() - 1, ".0%")
if run.profile == "full":
    assert typical.min(axis=None) > 0.85 and typical.max(axis=None) < 1
    assert (typical["4 × steps"] > typical["mended fBNN"]).all()
    assert worst == mended_width["periodic", "4 × steps"].min() < 0.85

# %% [markdown] tags=["finding"]
# **On average, the mended band is within 15% of the GP's, and more training brings it nearer.** Its std is {glue:text}`mended-smooth` of the
# GP's on the smooth problem and {glue:text}`mended-periodic` on the periodic one. After four times the steps these are {glue:text}`longer-smooth` and
# {glue:text}`longer-periodic`. Not every data set is that easy: one periodic seed has then reached only {glue:text}`longer-worst`.
#
# Has the extra noise merely inflated the band? It does move the posterior that we aim at (exercise 3), but widens it by at most
# {glue:text}`moved-target` here.

# %% [markdown]
# (functional-co2)=
# ## A forecast of the CO₂ record
#
# Do the cures carry over to real data? We take the monthly CO₂ at Mauna Loa, train on two months in every five from 1980 to
# 1994, and forecast 1995 to 2001. The prior is a trend, plus a slow wobble, plus a yearly cycle, and the random inputs cover
# all 22 years.
#
# Each network has one hidden layer of 40 units. Besides the time, it is given the season as a sine and a cosine, and a bump
# centred on each year. So all three *can* carry the cycle on, and can be unsure about one year and sure about another. The
# settings are those of the last sections. A good forecast has a small root mean squared error (RMSE), and its 90% intervals
# *cover*, or contain, about 90% of the months.

# %% tags=["hide-input"]
dates, ppm = pb.datasets.load("co2")
weekly = pd.Series(ppm, pd.to_datetime(dates[:, 0].astype(str)))
monthly = weekly.resample("MS").mean()["1980":].dropna()
years = torch.tensor((monthly.index.year + (monthly.index.month - 0.5) / 12).tolist())
level = torch.tensor(monthly.tolist())[:, None]
past, future = (years < 1995) & (torch.arange(len(years)) % 5 < 2), years >= 1995


def calendar(years):
    """The time, the season as a sine and a cosine, and a bump at each year."""
    angle = 2 * math.pi * (years % 1)
    near = torch.exp(-(((years[:, None] - torch.arange(1980, 2003)) / 1.5) ** 2))
    return torch.cat([torch.stack([(years - 1987.5) / 5, angle.sin(), angle.cos()], 1), near], 1)


def on_co2(seed):
    shift, scale, time = level[past].mean(), level[past].std(), {"columns": [0]}
    x, y = calendar(years[past]), (level[past] - shift) / scale
    cycle = Periodic(period=0.2, variance=0.1, **time)
    cycle.log_period.requires_grad_(False)  # a year is known
    gp = best_gp([Linear(**time) + RBF(0.5, variance=0.01, **time) + cycle], x, y, 0.05)
    predictions = {"GP": gp.predict(x, y, calendar(years), TEST_DRAWS, seed=seed)}
    setting = (lambda: pb.mlp(26, 40, 1)), x, y, gp.noise_std, seed, gp
    where = {"measure": lambda _, count: calendar(1980 + 22 * torch.rand(count))}
    for name, how in {"BBB": WEIGHT_SPACE, "fBNN": SOURCE, "mended fBNN": MENDED}.items():
        model = trained(*setting, **how, **where)
        predictions[name] = model.predict(calendar(years), TEST_DRAWS, seed=seed)
    exact, rows = predictions["GP"].epistemic_std.cpu()[future].mean(), []
    for name, pred in predictions.items():
        mean, lower, upper = (v.cpu() * scale + shift for v in (pred.mean, *pred.interval(0.9)))
        row = {"model": name, "band": torch.stack([mean, lower, upper])[..., 0]}
        row["RMSE, ppm"] = (mean - level)[future].square().mean().sqrt()
        row["coverage"] = ((lower <= level) & (level <= upper))[future].double().mean()
        rows.append(row | {"std ratio": pred.epistemic_std.cpu()[future].mean() / exact})
    return rows


co2 = pb.runs.sweep(on_co2, {}, seeds=seeds[: run.size(quick=1, full=3, paper=10)], name="co2")

fig, axes = report.figure(2, 2, height=4.4, sharex=True, sharey=True)
for ax, (_, row) in zip(axes.flat, co2[co2["seed"] == seed].iterrows(), strict=True):
    report.band(ax, years, *row["band"], COLORS.get(row["model"], "fBNN"), linewidth=0.8)
    ax.plot(years[past], level[past], "o", color="black", markersize=2.5)
    ax.plot(years[future], level[future], "x", color="black", markersize=2.5, markeredgewidth=0.6)
    ax.set(title=row["model"], xlim=(1993, 2002), ylim=(352, 377), xticks=[1995, 1998, 2001])
fig.supylabel("CO$_2$, ppm", fontsize="medium")
report.glue_figure("functional-co2", fig)

# %% [markdown]
# ```{glue:figure} functional-co2
# :name: fig-functional-co2
# :alt: Four forecasts of a rising seasonal wave from 1995 on, each with a band and the observed record.
#
# The last years of training (dots), and the months to be forecast (crosses), with 90% intervals for the first seed.
# ```

# %% tags=["hide-input"]
columns = {name: name for name in ("RMSE, ppm", "coverage", "std ratio")}
summary(co2, ["model"], columns, "The forecast of 1995 to 2001")
coverage = by_seed(co2, "coverage", "model")
verdicts["co2"] = report.claim(
    run,
    "functional-co2",
    "A functional BNN's 90% intervals cover at least 80% of a seven-year forecast of CO₂.",
    source="book",
    measure="share of months covered",
    values={
        "last layer, noise 0.04, 2,000 steps": coverage["mended fBNN"],
        "all weights, noise 0.01, 1,000 steps": coverage["fBNN"],
    },
    above=0.8,
)

# %% tags=["hide-cell"]
forecasts = co2.groupby("model")[list(columns)].mean()
for key, model in {"source": "fBNN", "mended": "mended fBNN", "gp": "GP"}.items():
    report.glue(f"covers-{key}", forecasts.loc[model, "coverage"], ".0%")
if run.profile == "full":
    rmse = forecasts["RMSE, ppm"] / forecasts.loc["GP", "RMSE, ppm"]
    assert rmse[["fBNN", "mended fBNN"]].between(0.9, 1.1).all() and rmse["BBB"] > 5
    assert coverage["fBNN"].mean() < 0.8 < coverage["mended fBNN"].min()

# %% [markdown] tags=["finding"]
# **The cures carry over.** Both fBNNs forecast as accurately as the GP, and Bayes by Backprop is far off. With the source's settings
# the intervals cover {glue:text}`covers-source` of the months. Mended, they cover {glue:text}`covers-mended`, near the GP's
# {glue:text}`covers-gp`. The three seeds here share one record, so they show the luck of training and not that of the data.

# %% [markdown]
# (implicit-priors)=
# ## Priors known only by their samples
#
# So far a GP could have done the job. The fBNN's real promise is priors that have no formula. Here is one, as a recipe. Break
# $[0, 1]$ at a few random **change points**, whose number is Poisson with mean 3. Then give each piece a random level between 0
# and 1, or else join such levels by straight lines. This is {class}`~pbnn_core.PiecewisePrior`. The only change to the method is
# in step 4: we draw functions from the prior too, and estimate $s_p$ from them.
#
# The data are one such function, seen at 20 inputs near each end with noise of std 0.02. What happens in the gap between?
#
# ### A reference posterior
#
# To judge the network we need the right answer. A piecewise function is a short list of change points and levels, so we can
# sample that list directly, by **sequential Monte Carlo** {cite:p}`delmoral2006`. We draw 500 functions from the prior, and
# pretend at first that the data are very noisy. Then we lower the noise to its true value in 100 stages. At each stage the
# functions that fit better are copied, and the others dropped. The copies are made to differ again by Metropolis moves, which
# accept or reject a random change as HMC did. A move shifts a level or a change point, or adds or removes a change point
# {cite:p}`green1995`.
#
# We check the sampler where a simpler method works. If the noise really is large, we can draw 100,000 functions from the prior
# and weight each by its likelihood. The two methods should agree.


# %% tags=["hide-input"]
def joined(knots, levels, x, linear):
    """The values [functions, N] at x of piecewise functions, given by their sorted knots."""
    at = x[:, 0].expand(len(knots), -1).contiguous()
    right = torch.searchsorted(knots, at).clamp_min(1)
    start, end = knots.gather(1, right - 1), knots.gather(1, right)
    along = (at - start) / (end - start) if linear else torch.zeros_like(at)
    return torch.lerp(levels.gather(1, right - 1), levels.gather(1, right), along)


def propose(knots, levels):
    """One random change to each function, and the odds that it has before the data are seen."""
    knots, levels, rows = knots.clone(), levels.clone(), torch.arange(len(knots))
    count = (knots < 2).sum(1) - 2  # change points: the ends are knots too, and unused ones are 2
    kind, (u, v) = torch.randint(4, count.shape), torch.rand(2, len(knots))
    step = torch.randn(len(knots)) * 10 ** (-2.5 * v)
    birth, death, slide = kind == 0, (kind == 1) & (count > 0), (kind == 2) & (count > 0)
    inner, any_knot = 1 + (u * count).long(), (u * (count + 2)).long()
    knots[birth, -1], levels[birth, -1] = u[birth], v[birth]
    knots[rows, inner] += slide * step
    levels[rows, any_knot] += (kind == 3) * step
    place, level = knots[rows, inner], levels[rows, any_knot]
    outside = slide & ((place <= 0) | (place >= 1)) | (level < 0) | (level > 1)
    knots[rows[death], inner[death]] = 2
    odds = torch.where(birth, 3 / (count + 1), torch.where(death, count / 3, 1.0))
    knots, order = knots.sort(dim=1, stable=True)
    return knots, levels.gather(1, order), odds * ~outside * ~(birth & (count == 18))


def reference(x, y, noise, linear):
    """Knots and levels of posterior draws, by sequential Monte Carlo."""
    count, stages, moves = run.size(quick=(12, 2, 2), full=(500, 100, 15))
    inner = torch.empty(count, 18).exponential_(3).cumsum(1)
    ends = torch.tensor([0.0, 1.0]).expand(count, 2)
    knots = torch.cat([ends, inner.where(inner < 1, 2)], 1).sort(1).values
    levels, before = torch.rand_like(knots), 0

    def misfit(knots, levels):
        return (joined(knots, levels, x, linear) - y.T).square().sum(1) / 2

    for precision in torch.logspace(-1, -2 * math.log10(noise), stages):
        cost = misfit(knots, levels)
        shares = ((before - precision) * cost).softmax(0).cumsum(0)
        kept = torch.searchsorted(shares, (torch.arange(count) + torch.rand(1)) / count)
        kept = kept.clamp_max(count - 1)
        knots, levels, cost, before = knots[kept], levels[kept], cost[kept], precision
        for _ in range(moves):
            new_knots, new_levels, odds = propose(knots, levels)
            new_cost = misfit(new_knots, new_levels)
            accept = torch.rand(count) < odds * (precision * (cost - new_cost)).exp()
            knots[accept], levels[accept] = new_knots[accept], new_levels[accept]
            cost = torch.where(accept, new_cost, cost)
    return knots, levels


UNIT, SHAPES = torch.linspace(0, 1, 161)[:, None], ["constant", "linear"]


def piecewise_problem(shape, noise):
    prior = pb.PiecewisePrior(linear=shape == "linear")
    x = 0.2 * torch.rand(40, 1) + 0.8 * (torch.arange(40) % 2)[:, None]
    seen, truth = prior(torch.cat([x, UNIT]), 1).T.split([40, 161])
    return prior, x, seen + noise * torch.randn(40, 1), truth[:, 0]


def check_reference(shape, seed):
    """With far more noise, weighting the prior's own draws gives the posterior too."""
    prior, x, y, _ = piecewise_problem(shape, 0.5)
    f = prior(torch.cat([x, UNIT[::8]]), run.size(quick=50, full=100_000))
    weights = (-(f[:, :40] - y.T).square().sum(1) / (2 * 0.5**2)).softmax(0)
    mean = weights @ f[:, 40:]
    std = (weights @ (f[:, 40:] - mean) ** 2).sqrt()
    ours = joined(*reference(x, y, 0.5, prior.linear), UNIT[::8], prior.linear)
    gap = (ours.mean(0) - mean).abs().mean() / std.mean()
    return {
        "std ratio": ours.std(0).mean() / std.mean(),
        "mean gap": gap,
        "effective draws": 1 / weights.square().sum(),
    }


checked = pb.runs.sweep(check_reference, {"shape": SHAPES}, seeds=[seed], name="reference-check")
title = "The sampler against weighted draws from the prior, with noise of std 0.5"
report.table(checked.set_index("shape")[list(MEASURES)].rename_axis(None), title=title)
if run.gives_verdicts:
    assert checked["std ratio"].between(0.9, 1.1).all() and (checked["mean gap"] < 0.15).all()

# %% [markdown]
# ### The network against the reference
#
# We follow the source's method: SSGE for both scores, keeping 90% of the eigenvalues' total, 100 random inputs, and no
# injected noise. The run is again far smaller. It has 100 draws for the source's 500, 2 × 40 tanh units for 2 × 100, and 600
# steps for 30,000. To make up some of that, both networks start from a least-squares fit to the data. We also train the fBNN
# four times as long.
#
# A further control is the **matched GP**, which has the piecewise prior's mean and covariance. It is what a method would reach
# that saw nothing else of the prior.


# %% tags=["hide-input"]
def steps_network(x, y):
    """A steep unit at each of many places, and a head start from least squares."""
    network = pb.mlp(1, *run.size(quick=[8], full=[40, 40], paper=[100, 100]), 1, activation="tanh")
    network[0].weight.data.normal_(0, 60)
    network[0].bias.data = -network[0].weight[:, 0].detach() * torch.rand_like(network[0].bias)
    optimizer = torch.optim.Adam(network.parameters(), 0.01, fused=True)
    for _ in range(run.size(quick=1, full=600)):
        optimizer.zero_grad()
        (network(x) - y).square().mean().backward()
        optimizer.step()
    return network


def matched_gp(prior, x, y, count):
    """Posterior draws of the GP that has the prior's mean, which is 0.5, and its covariance."""
    f = prior(torch.cat([x, UNIT]), run.size(quick=60, full=20_000)).double()
    K = f.T.cov()
    variances, directions = torch.linalg.eigh(K)
    f = 0.5 + torch.randn(count, len(K)).double() * variances.clamp_min(0).sqrt() @ directions.T
    seen = f[:, :40] + 0.02 * torch.randn(count, 40)
    gain = torch.linalg.solve(K[:40, :40] + 0.02**2 * torch.eye(40), K[:40, 40:])
    return (f[:, 40:] + (y.T - seen) @ gain).to(y)


STRETCHES = run.size(quick=[0.25, 1], full=[0.25, 0.5, 1, 2, 4])


def pushes(prior, x, posterior):
    """Minus the slope of the estimated KL in log c, if the gap's draws are stretched c times."""
    inputs = torch.cat([x, torch.rand(100, 1)])
    f, gap = joined(*posterior, inputs, prior.linear), (inputs[:, 0] - 0.5).abs() < 0.3
    objective = pb.FunctionalELBO(prior, measure=(0, 1), noise_std=0, estimator=SourceSSGE(0.9))
    log_c = torch.tensor(STRETCHES).log().requires_grad_()
    for c in log_c.exp():
        stretched = f + gap * (c - 1) * (f - f.mean(0))
        objective.kl(stretched, inputs, None).backward(retain_graph=True)
    return -log_c.grad


def on_pieces(shape, seed):
    prior, x, y, truth = piecewise_problem(shape, 0.02)
    first, second = (reference(x, y, 0.02, prior.linear) for _ in range(2))
    exact, again = (joined(*each, UNIT, prior.linear) for each in (first, second))
    drawn = {"reference": exact, "reference, again": again}
    drawn["matched GP"] = matched_gp(prior, x, y, len(exact))
    push, network = pushes(prior, x, first), steps_network(x, y)
    draws, length = run.size(quick=(100, 0.5), full=(100, 0.6), paper=(500, 1.2))
    source = SOURCE | {"gamma": 0, "draws": draws, "length": length}
    longer = run.size(quick={}, full={"fBNN, 4 × steps": source | {"length": 4 * length}}, paper={})
    for name, how in ({"BBB": WEIGHT_SPACE, "fBNN": source} | longer).items():
        model = trained(network, x, y, 0.02, seed, prior, measure=(0, 1), points=100, **how)
        drawn[name] = function_draws(model, UNIT.to(run.device), seed).cpu()
    gap, rows = (UNIT[:, 0] - 0.5).abs() < 0.25, []
    for name, f in drawn.items():
        lower, upper = f.quantile(torch.tensor([0.05, 0.95]), 0)
        row = {"model": name, "std ratio": f.std(0)[gap].mean() / exact.std(0)[gap].mean()}
        row["holds"] = ((lower <= exact) & (exact <= upper))[:, gap].double().mean()
        row |= {"band": torch.stack([lower, upper]), "draws": f[torch.randperm(len(f))[:4]]}
        rows.append(row | {"data": torch.cat([x, y], 1), "truth": truth, "push": push})
    return rows


pieces = pb.runs.sweep(on_pieces, {"shape": SHAPES}, seeds=seeds, name="pieces")

PICTURED = [model for model in pieces["model"].unique() if model not in ("reference, again", "BBB")]
fig, axes = report.figure(len(PICTURED), 2, height=6.6, sharex=True, sharey=True)
shown = pieces[pieces["seed"] == seed].set_index(["shape", "model"], drop=False)
for pair, model in zip(axes, PICTURED, strict=True):
    for ax, shape in zip(pair, SHAPES, strict=True):
        panel(ax, UNIT[:, 0], *shown.loc[shape, model]["band"], shown.loc[shape, model])
        ax.set(title=f"piecewise {shape}: {model}", ylim=(-0.3, 1.3))
    pair[0].set_ylabel("$f(x)$")
for ax in axes[-1]:
    ax.set_xlabel("$x$")
report.glue_figure("piecewise", fig)

# %% [markdown]
# ```{glue:figure} piecewise
# :name: fig-piecewise
# :alt: Four rows of two fits to points at both ends of the unit interval. The reference's draws are steps or bent lines in a wide band. The matched GP's are irregular curves in a similar band. The fBNN's are curves in a narrow band, which is wider after longer training.
#
# Four function draws, and the band that holds 90% of them, for the first seed.
# ```
#
# The table looks at the gap, between 0.25 and 0.75. It gives the std ratio, now against the reference, and the share of the
# reference's values that a model's 90% band holds. A second run of the sampler shows how much of a difference is chance.

# %% tags=["hide-input"]
columns = {"std ratio": "std ratio", "holds": "share held (0.90 is right)"}
rivals = pieces[pieces["model"] != "reference"]
summary(rivals, ["shape", "model"], columns, "The gap, against the reference posterior")
in_gap = by_seed(pieces, "std ratio", "shape", "model")
verdicts["implicit"] = report.claim(
    run,
    "implicit-priors",
    "With a piecewise prior known only by its samples, a functional BNN's std in a gap of the data "
    "is within 15% of the true posterior's.",
    source="book",
    measure="std, over the reference's",
    values={
        f"{shape}, {steps} steps": in_gap[shape, model]
        for model, steps in {"fBNN": "600", "fBNN, 4 × steps": "2,400"}.items()
        for shape in SHAPES
        if (shape, model) in in_gap
    },
    above=0.85,
    below=1.15,
    log=True,
)

# %% tags=["hide-cell"]
late = in_gap.xs(PICTURED[-1], level="model")
held = pieces.groupby("model")["holds"].mean()
report.glue("gap-short", in_gap.xs("fBNN", level="model").mean(), ".0%")
report.glue("gap-least", late.min(), ".1f")
report.glue("gap-most", late.max(), ".1f")
report.glue("gap-holds", held[PICTURED[-1]], ".0%")
report.glue("gap-holds-gp", held["matched GP"], ".0%")
if run.profile == "full":
    assert verdicts["implicit"] == "does not hold" and held[PICTURED[-1]] < 0.75
    assert (late > in_gap.xs("fBNN", level="model")).all()
    assert in_gap.xs("matched GP", level="model").mean() > 1.3

# %% [markdown] tags=["finding"]
# **In these runs the fBNN does not find the posterior.** After 600 steps its std in the gap averages {glue:text}`gap-short` of the reference's. Four times
# the steps widen the band in every run, but to anything from {glue:text}`gap-least` to {glue:text}`gap-most` times the right width, and it holds only
# {glue:text}`gap-holds` of the reference's values. The matched GP holds {glue:text}`gap-holds-gp`, with a band that is on average too wide.
#
# The draws show what a band hides. The true posterior's have a few sharp steps or bends, and the matched GP's wiggle everywhere. The fBNN's come to look like
# rounded steps under *both* priors. Our guess is that this shape comes from the network, whose first layer starts with steep units, and not from the prior.


# %% [markdown]
# ### Would the source's size be enough?
#
# We can ask one question at the source's size without training anything. Suppose that the network were perfect, and produced
# the reference's 500 draws. Would the estimated gradient leave it there? We stretch those draws about their mean by a factor $c$,
# in the gap only, so that the misfit does not change. Then we compute the **push**, $-\partial \KL / \partial \log c$, with the
# source's estimator. The posterior minimises the loss, so a faithful push would be positive below $c = 1$ and negative above it.

# %% tags=["hide-input"]
fig, axes = report.figure(1, 2, height=2.5, sharey=True)
push = {}
for ax, shape in zip(axes, SHAPES, strict=True):
    push[shape] = np.stack(pieces.query("shape == @shape and model == 'reference'")["push"])
    ax.axhline(0, color="black", linewidth=0.6)
    ax.axvline(1, color=report.COLORS["NN"], linestyle=":")
    ax.semilogx(STRETCHES, push[shape].T, "o-", color=report.COLORS["SSGE"])
    ax.set(title=f"piecewise {shape}", xlabel="stretch $c$ (1 is the posterior)")
    ax.set_xticks(STRETCHES, [f"{c:g}" for c in STRETCHES])
    ax.minorticks_off()
axes[0].set_ylabel("push (positive widens)")
report.glue_figure("push", fig)

# %% [markdown]
# ```{glue:figure} push
# :name: fig-push
# :alt: Two panels, each with five curves of push against stretch.
#
# The estimated push on the band's width, from 500 draws at 140 inputs. Each curve is a seed.
# ```

# %% tags=["hide-input"]
verdicts["push"] = report.claim(
    run,
    "implicit-priors",
    "With a piecewise prior and 500 draws, SSGE's gradient would widen even the true posterior.",
    source="book",
    measure="push at the true posterior",
    values={f"piecewise {shape}": push[shape][:, STRETCHES.index(1)] for shape in SHAPES},
    above=0,
    spec=".1f",
)

# %% tags=["hide-cell"]
if run.profile == "full":
    assert all((push[shape][:, :2] > 0).all() for shape in SHAPES)
    assert (push["constant"][:, 3:] < 0).all() and (push["linear"][:, 2] > 0).all()
    assert verdicts["push"] == "holds in some cases, unresolved in the rest"

# %% [markdown] tags=["finding"]
# A band that is half as wide as it should be, or less, is pushed wider in every seed. For the piecewise constant prior the push changes sign near the true
# posterior, as it should. For the piecewise linear one it is still positive there, so the estimated gradient aims at too *wide* a band. Along this one direction, then, we
# see nothing that would keep a long run too narrow.

# %% [markdown]
# Only the source's own runs would settle it. They are the `paper` profile, which has never been run. We timed a few of its steps on one CPU thread. At that
# rate, one fBNN with a piecewise prior takes about 2.5 hours, and one of 5 × 500 units on the periodic problem about 30.


# %% [markdown]
# ## Exercises
#
# **1.** What does an fBNN predict outside the region from which the random inputs are drawn?
#
# ```{dropdown} Solution
# Whatever the network happens to do there: no term of {eq}`functional-elbo` looks. It has learned six
# periods, not periodicity. In many dimensions a box is mostly empty, so draw the inputs near the data
# that you expect to meet.
# ```
#
# **2.** In step 2, each draw of the weights is shared by all the inputs. What would go wrong with a fresh draw for each input?
#
# ```{dropdown} Solution
# Each value would keep its distribution, so the misfit would be the same. But the values would be independent, and
# $q(f_X)$ would look like white noise around the mean. A smooth prior fines that at $1 / \gamma^2$, so the stds would
# collapse to about $\gamma$ or less.
# ```
#
# **3.** Show that the injected noise moves the target. If $\Sigma$ could be any matrix, which one would minimise
# {eq}`gaussian-functional-loss`?
#
# ```{dropdown} Solution
# Let $H$ be diagonal, with $1 / \sigma_y^2$ at the training inputs and 0 elsewhere. The derivative in $\Sigma$ is
# $\frac12 [H + P - (\Sigma + \gamma^2 I)^{-1}]$, which vanishes at $\Sigma + \gamma^2 I = (P + H)^{-1}$. That is the posterior
# covariance of $f + \text{injected noise}$, if this sum is what we observe with noise $\sigma_y$. Away from the training inputs,
# $\Sigma$ is therefore {eq}`gp-posterior` with $\sigma_y^2 + \gamma^2$ in place of $\sigma_y^2$. So keep $\gamma$ well
# below $\sigma_y$ if you can.
# ```
#
# ## Further reading
#
# - {cite:t}`sun2019` introduce functional BNNs, and apply them to regression tables and to the bandits of
#   {doc}`the next chapter <17_bandits>`.
# - {cite:t}`rasmussen2006` is the standard book on Gaussian processes.
# - {cite:t}`burt2020` show when the functional KL is infinite, and propose testing such methods where the posterior is known.
# - {cite:t}`cinquin2025` replace it by a regularised KL, which stays finite.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
