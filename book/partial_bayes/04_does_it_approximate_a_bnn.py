# %% [markdown]
# # Does a partial ensemble approximate a BNN?
#
# We train a Bayesian network for the sake of its error bars. {cite:t}`friedman_maz` propose that an ensemble of
# networks that are only 10% Bayesian can stand in for one. If so, its error bars must be the right ones: a band that is too
# narrow misleads, and one that is too wide tells us nothing. The authors judged the likeness by eye, and asked
# for a measure of it.
#
# A fair test needs three things, and this chapter builds them in turn. It needs a *distance* between two models'
# predictions. It needs *controls*, to tell a small distance from a large one. And since the paper's BNN is itself an
# approximation, it needs the *exact posterior*, which we shall sample by Hamiltonian Monte Carlo.

# %% [markdown] tags=["finding"]
# Here is where that leads. After the paper's short training, the partial ensemble resembles the BNN hardly more than an
# ensemble of plain networks does. Trained for longer it can lie near the exact posterior, but only for a while: its point
# weights learn to silence the Bayesian ones, and its band ends up far too narrow. One short calculation explains why.
# {doc}`../together/20_what_a_small_posterior_buys` gives a method whose band does not depend on stopping at the right time.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import copy
import time

import numpy as np
import pandas as pd
import torch
from torch.distributions import Normal
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import metrics, report

run = pb.runs.start(profile, device, seed)
seeds = range(seed, seed + run.size(quick=1, full=5, paper=10))

# %% [markdown]
# (distances)=
# ## How far apart are two predictions?
#
# Fix an input $x$. Each draw of a model's weights gives one value of the function there, so the model predicts a whole
# distribution of values. We leave the observation noise out: this is the *epistemic* uncertainty of
# {ref}`chapter 1 <bayes-by-backprop>`, the model's doubt about the function itself. A *90% band* runs from the 5% to the 95% quantile
# of that distribution at each input.
#
# The last chapter measured the distance between two models' means. But models with equal means can have very different
# bands, so we want a distance between whole distributions. The KL divergence will not do. We have only draws, not
# densities, and a plain network predicts a single value, from which the divergence is infinite.
#
# Think instead of each distribution as a pile of sand, and ask how far the grains must travel to turn one pile into the
# other. The cheapest way keeps them in order: the lowest grain of one pile becomes the lowest of the other, the median
# becomes the median, and so on.

# %% tags=["hide-input"]
fig, ax = report.figure(height=2.4)
piles = {"first prediction": Normal(0.0, 0.6), "second prediction": Normal(4.0, 1.4)}
values, levels = torch.linspace(-2, 8.5, 200), torch.tensor([0.1, 0.5, 0.9])
for (label, pile), like in zip(piles.items(), ["10%", "BNN"], strict=True):
    density = pile.log_prob(values).exp()
    report.band(ax, values, density, 0 * density, density, like, label=label)
    ax.vlines(
        pile.icdf(levels), -0.3, pile.log_prob(pile.icdf(levels)).exp(), report.COLORS[like], ":"
    )
for i, level in enumerate(levels):
    height, (a, b) = -0.07 - 0.09 * i, (pile.icdf(level).item() for pile in piles.values())
    ax.annotate("", (b, height), (a, height), arrowprops={"arrowstyle": "->", "color": "black"})
    ax.text(6, height, f"{level:.0%} quantile", va="center")
ax.set(xlabel="the function's value at one input", ylabel="density", yticks=[0, 0.3, 0.6])
ax.legend()
report.glue_figure("transport", fig)

# %% [markdown]
# ```{glue:figure} transport
# :name: fig-transport
# :alt: A narrow bell curve and a wide one to its right. Three arrows beneath them lead from the 10%, 50% and 90% quantiles of the first to the same quantiles of the second.
#
# Turning one prediction into another. Each quantile moves to the same quantile of the other distribution, and the
# Wasserstein distance is the root mean square length of all such arrows.
# ```
#
# Write $Q(u)$ for the *quantile function*, the value below which a share $u$ of a distribution lies, and $m$ and $s$ for
# its mean and std. The (2-)*Wasserstein distance* $W$ is given by
#
# $$
# W^2 = \int_0^1 \big(Q_1(u) - Q_2(u)\big)^2\, du \;\ge\; (m_1 - m_2)^2 + (s_1 - s_2)^2.
# $$ (wasserstein)
#
# To see the inequality, let $u$ be uniform, so that $Q(u)$ is a draw from the distribution. The mean square of
# $Q_1 - Q_2$ is its squared mean plus its variance, $(m_1 - m_2)^2 + s_1^2 + s_2^2 - 2 c\, s_1 s_2$, where $c \le 1$ is the
# correlation of $Q_1$ and $Q_2$. For two Gaussians $c = 1$, and $W$ is the hypotenuse of the *distance between means*
# and the *distance between stds*.
#
# From draws, $W$ takes one line: sort both sets, and compare them in order. Between $\N(0, 1)$ and $\N(3, 5^2)$ the
# three distances should be 3, 4 and 5.


# %%
def wasserstein(first, second):  # equally many draws of each
    return (first.sort().values - second.sort().values).square().mean().sqrt()


def as_predictive(draws):  # [samples, members, rows, ...]
    return pb.Predictive(draws, pb.GaussianLikelihood(0.5))


DISTANCES = {
    "mean": metrics.mean_distance,
    "spread": metrics.spread_distance,
    "Wasserstein": metrics.wasserstein_distance,
}
z = torch.special.ndtri((torch.arange(20_000) + 0.5) / 20_000)  # evenly spaced quantiles of N(0, 1)
first, second = as_predictive(z.view(-1, 1, 1)), as_predictive(3 + 5 * z.view(-1, 1, 1))
gaps = [distance(first, second) for distance in DISTANCES.values()]
assert_close(gaps, [3.0, 4.0, 5.0], atol=1e-3, rtol=0)
assert abs(wasserstein(z, 3 - 5 * z) - gaps[2]) < 1e-3

# %% [markdown]
# All three are in the units of $y$. We report each as a root mean square over inputs, either *among the data*, on
# $[-15, 15]$, or *beyond the data*, out to $\pm 30$.
#
# ## Two controls
#
# Suppose that the ensemble turns out to be nearer to the BNN than a plain network is. That would not yet show that its
# Bayesian weights did anything. A trained network's prediction is partly an accident of its random start, and an average of
# several networks has less of that accident in it.
#
# To make this exact, let the members' mean predictions $f_m$ at some input be independent, with mean $\mu_f$ and variance
# $V_f$ over masks and starts. Their average has variance $V_f / M$. Let $g$ be the prediction of any other network, trained
# independently, with mean $\mu_g$ and variance $V_g$. The mean square of a difference is its squared mean plus its variance, so
#
# $$
# \E\Big[\Big(\frac1M \sum_m f_m - g\Big)^2\Big] = (\mu_f - \mu_g)^2 + \frac{V_f}{M} + V_g.
# $$ (averaging)

# %%
f, g = 1 + 2 * torch.randn(100_000, 10), 0.5 * torch.randn(100_000)
assert abs((f.mean(1) - g).square().mean() - (1 + 4 / 10 + 0.25)) < 0.03

# %% [markdown]
# Two of its terms call for a control each.
#
# - The term $V_f / M$ falls as members are added, whatever they are. Averaging alone brings an ensemble nearer to *every*
#   network, the BNN among them. So our first control is a **plain ensemble**: as many members, with no Bayesian weights. It is
#   known as a *deep ensemble* {cite:p}`lakshminarayanan2017`.
# - The term $V_g$ never goes away, since the BNN has accidents of its own. So our second control is a **second BNN**, trained
#   on the same data from another start. A model that is as near to the BNN as that one is near enough.
#
# (hmc)=
# ## The exact posterior, by Hamiltonian Monte Carlo
#
# Even a perfect copy of the BNN might not be what we want. In {doc}`chapter 1 <01_points_to_posteriors>` the mean-field
# approximation got the band wrong for a mere line. To learn which model is *right*, we need the posterior itself,
# $\pi(w) = p(w \mid \D)$.
#
# We cannot normalise it, but we can evaluate $\log \pi(w)$ up to a constant: it is the log-likelihood plus the log-prior. That is
# enough for *Markov chain Monte Carlo* (MCMC). An MCMC method wanders through the space of weights, by a random rule so made that in the long
# run it spends time in each region in proportion to $\pi$. The sequence of positions is a *chain*, and we use them as draws from the posterior.
# MCMC is much slower than variational inference, but its error vanishes as the chain grows longer.
#
# (hmc-from-scratch)=
# ### HMC from scratch
#
# We build the sampler on chapter 1's line, whose posterior we know from {eq}`exact-posterior`. The sampler will see only
# `log_posterior`.

# %%
generator = torch.Generator().manual_seed(0)  # chapter 1's eight points, whatever the seed
line_x = torch.linspace(0.5, 2.5, 8, dtype=torch.float64)
line_y = 0.8 * line_x - 0.5 + 0.5 * torch.randn(8, generator=generator, dtype=torch.float64)
Phi = torch.stack([line_x, torch.ones_like(line_x)], 1)


def log_posterior(w):  # w is [chains, 2]; the noise has std 0.5, and the prior std 1
    return -((w @ Phi.T - line_y) ** 2).sum(1) / (2 * 0.5**2) - (w**2).sum(1) / 2


Lambda = Phi.T @ Phi / 0.5**2 + torch.eye(2)
exact_mean, exact_covariance = torch.linalg.solve(Lambda, Phi.T @ line_y / 0.5**2), Lambda.inverse()

# %% [markdown]
# **The trouble with a random walk.** The simplest rule is that of {cite:t}`metropolis1953`. Propose a small random step from $w$ to $w'$.
# If $\pi$ is higher there, go. If it is lower, go with probability $\pi(w') / \pi(w)$, and otherwise stay and count $w$ again.
# Only a ratio is needed, so the unknown normaliser cancels.
#
# This is correct, but slow. Our posterior is a long, narrow valley, since the slope and the intercept can make up for each
# other. Steps must be about as small as the valley is narrow, or nearly all are rejected. And random steps keep undoing
# each other, so $n$ of them cover only about $\sqrt n$ times the length of one. A valley that is 100 times as long as it is wide
# takes some 10,000 steps to cross.
#
# **The cure is momentum.** Picture $-\log \pi$ as a landscape, and the weights as a puck that slides on it without friction.
# Give the puck a random kick. It swings from wall to wall across the valley, but *along* the valley it keeps going, so the distance
# that it covers grows like $n$, not $\sqrt n$. After a while, stop it, note where it is, and kick it again. That is
# *Hamiltonian Monte Carlo*, or HMC {cite:p}`duane1987,neal2011`.

# %% tags=["hide-input"]
fig, axes = report.figure(1, 2, height=3.3, sharex=True, sharey=True)
angle = torch.linspace(0, 2 * np.pi, 100, dtype=torch.float64)
root = torch.linalg.cholesky(exact_covariance)
ring = torch.stack([angle.cos(), angle.sin()], 1) @ root.T
origin = exact_mean - 1.6 * root[:, 0]

walk = [origin]
for move in 0.1 * torch.randn(40, 2, generator=generator, dtype=torch.float64):
    here, there = log_posterior(torch.stack([walk[-1], walk[-1] + move]))
    chance = torch.rand((), generator=generator, dtype=torch.float64)
    walk.append(walk[-1] + move * (chance < (there - here).exp()))
axes[0].plot(*torch.stack(walk).T, "o-", color=report.COLORS["10%"], markersize=3, linewidth=1)

motion = torch.zeros(4, 4, dtype=torch.float64)  # on a Gaussian, the puck's motion is linear
motion[:2, 2:], motion[2:, :2] = torch.eye(2), -Lambda
flows, position = torch.linalg.matrix_exp(0.02 * torch.arange(51.0)[:, None, None] * motion), origin
for kick in torch.randn(4, 2, generator=generator, dtype=torch.float64):
    path = exact_mean + (flows @ torch.cat([position - exact_mean, kick]))[:, :2]
    axes[1].plot(*path.T, "o-", color=report.COLORS["HMC"], markersize=3, markevery=5, linewidth=1)
    position = path[-1]
    axes[1].plot(*position, "o", color=report.COLORS["BNN"], markersize=7, zorder=3)
for ax, title in zip(axes, ["A random walk: 40 steps", "HMC: 4 paths of 10 steps"], strict=True):
    for radius in (1, 2):
        ax.plot(*(exact_mean + radius * ring).T, color="#999999", linewidth=0.8, zorder=0)
    ax.plot(*origin, "s", color=report.COLORS["truth"], markersize=6)
    ax.set(title=title, xlabel="slope $w_1$")
axes[0].set_ylabel("intercept $w_2$")
report.glue_figure("puck", fig)

# %% [markdown]
# ```{glue:figure} puck
# :name: fig-puck
# :alt: Two panels with the same long, tilted ellipses. On the left a jagged walk stays in the part of the ellipse where it began. On the right four smooth, wavy paths run along its length.
#
# Two ways to explore the line's posterior, from the black square, with steps of about the same size. The ellipses lie one and
# two stds from the mean. HMC keeps only the end of each path (large dots).
# ```
#
# **The motion.** Give each weight a *momentum*, and collect them in a vector $r$. The puck's total energy, or *Hamiltonian*, is its
# height plus its kinetic energy (an unknown constant in $\log \pi$ does no harm, since only differences of $H$ will matter):
#
# $$
# H(w, r) = -\log \pi(w) + \tfrac12 |r|^2.
# $$ (hamiltonian)
#
# Why should a puck sample $\pi$? Consider the joint density proportional to $e^{-H} = \pi(w)\, e^{-|r|^2 / 2}$. Under it, $w$ follows the
# posterior and $r$ is independent standard Gaussian noise. So if we can sample the pair, we need only throw $r$ away. Both of our moves
# leave that density as it is. The kick draws $r$ afresh from its own distribution. The slide follows Newton's laws,
# $dw/dt = r$ and $dr/dt = F(w)$, with the *force* $F = \nabla \log \pi$. It conserves energy, since
# $dH/dt = -F \cdot r + r \cdot F = 0$, and so it only trades a state for another that is equally probable.
#
# A computer must follow the motion in steps of some size $\varepsilon$. The *leapfrog* step gives half a push, a whole move, and then the other
# half of the push:
#
# $$
# r \leftarrow r + \tfrac\varepsilon2 F(w), \qquad w \leftarrow w + \varepsilon r, \qquad
# r \leftarrow r + \tfrac\varepsilon2 F(w).
# $$ (leapfrog)
#
# It shares two properties with the true motion, exactly and at any step size. It is *reversible*: being symmetric, it retraces its path
# if we negate $r$. And it *preserves volume*: each of its three updates shifts one variable by a function of the other, which shears a region
# of $(w, r)$ without changing its size, so the Jacobian determinant is 1. We check both, on a density that is not Gaussian.


# %%
def leapfrog(F, w, r, step_size, steps):
    push = F(w)
    for _ in range(steps):
        r = r + step_size / 2 * push
        w = w + step_size * r
        push = F(w)
        r = r + step_size / 2 * push
    return w, r


def slide_and_turn(state):  # under the force of the density exp(-w^4 / 4)
    w, r = leapfrog(lambda w: -(w**3), *state, step_size=0.3, steps=10)
    return torch.stack([w, -r])


state = torch.tensor([1.0, 0.5], dtype=torch.float64)
assert_close(slide_and_turn(slide_and_turn(state)), state)
assert abs(torch.autograd.functional.jacobian(slide_and_turn, state).det().abs() - 1) < 1e-12

# %% [markdown]
# **The correction.** Leapfrog steps conserve energy only approximately, and that error would bias the draws. Metropolis's rule removes
# it. Treat the end of the path as a proposal, and accept it with probability
#
# $$
# \min\big(1,\, e^{H_{\text{start}} - H_{\text{end}}}\big).
# $$ (metropolis)
#
# Here is why this is exact. Suppose that the chain already has the density $e^{-H}$, up to a constant. The probability that flows from a small region
# around the start to one around the end is the region's volume, times $e^{-H_{\text{start}}}$, times {eq}`metropolis`. That is the volume times
# $\min(e^{-H_{\text{start}}}, e^{-H_{\text{end}}})$. By reversibility there is a path back, with the momentum negated, and its region has the same volume. So
# just as much flows back, and the density stays as it is. This condition is called *detailed balance*.
#
# That is the whole algorithm. We run many chains at once, one in each row of `w`, and get the force by backpropagation. The number of steps is drawn at random, since
# a path of fixed length might happen to bring the puck back to where it started every time.


# %%
def hmc(log_prob, w, *, draws, step_size, steps):
    def F(w):
        w = w.detach().requires_grad_()
        return torch.autograd.grad(log_prob(w).sum(), w)[0]

    def energy(w, r):
        return -log_prob(w) + (r**2).sum(1) / 2

    chain = []
    for length in torch.randint(1, steps + 1, (draws,)):
        r = torch.randn_like(w)  # the kick
        new_w, new_r = leapfrog(F, w, r, step_size, length)  # the slide
        accept = torch.rand(len(w)) < (energy(w, r) - energy(new_w, new_r)).exp()
        w = torch.where(accept[:, None], new_w, w)  # a rejected chain stays where it was
        chain.append(w)
    return torch.stack(chain)  # [draws, chains, weights]


# %% [markdown]
# A chain's first draws still remember its start, so we drop them as *warm-up*. The rest should have the exact posterior's
# mean and covariance. So should the draws of the package's {func}`~pbnn_core.samplers.hmc`, which is the same algorithm. It also uses the warm-up to tune
# $\varepsilon$, aiming to accept four proposals in five.

# %%
start = torch.zeros(500, 2, dtype=torch.float64)
ours = hmc(log_posterior, start, draws=80, step_size=0.12, steps=10)[20:]
packaged = pb.samplers.hmc(log_posterior, start, draws=60, warmup=30, steps=10, seed=seed).draws

moments = {"closed form": (exact_mean, exact_covariance)}
for name, draws in {"our HMC": ours, "the package's HMC": packaged}.items():
    draws = draws.flatten(0, 1)
    moments[name] = draws.mean(0), draws.T.cov()
    assert_close(draws.mean(0), exact_mean, atol=0.03, rtol=0)
    variances = torch.linalg.eigvalsh(draws.T.cov())  # across the valley, and along it
    assert_close(variances, torch.linalg.eigvalsh(exact_covariance), atol=0, rtol=0.1)

# %% tags=["hide-input"]
moments["mean-field (chapter 1)"] = exact_mean, (1 / Lambda.diag()).diag()
rows = {
    name: [*mean, *cov.diag().sqrt(), cov[0, 1] / cov.diag().prod().sqrt()]
    for name, (mean, cov) in moments.items()
}
names = ["slope, mean", "intercept, mean", "slope, std", "intercept, std", "correlation"]
report.table(pd.DataFrame(rows, names, dtype=float), title="The line's posterior, found four ways")

# %% [markdown]
# Both samplers recover the stds and the correlation that the mean-field approximation lost.
#
# ### Has the chain run long enough?
#
# HMC is exact in the limit of a long chain, and ours are finite. The worst danger is a posterior with several *modes*, or peaks, with
# improbable ground between them. No likely kick gives the puck the energy to cross, so the chain describes one mode only, and from the inside nothing looks wrong.
# The remedy is to run several chains from different starts, and see whether they agree. If they do, they are said to have *mixed*.

# %%
offset = torch.tensor([1.0] * 4 + [6.0] * 4)  # four chains for each of two densities


def two_modes(w):  # unit Gaussians at -offset and +offset
    return torch.logaddexp(-((w[:, 0] - offset) ** 2) / 2, -((w[:, 0] + offset) ** 2) / 2)


start = torch.tensor([[-6.0], [-2.0], [2.0], [6.0]]).repeat(2, 1)
near, apart = hmc(two_modes, start, draws=150, step_size=0.8, steps=4)[..., 0].chunk(2, 1)

# %% tags=["hide-input"]
fig, axes = report.figure(1, 2, height=2.5, sharey=True)
for ax, chains, title in zip(axes, (near, apart), ("Centres at ±1", "Centres at ±6"), strict=True):
    ax.plot(chains, linewidth=0.7)
    ax.set(xlabel="draw", title=f"{title}: $\\hat R$ = {pb.samplers.r_hat(chains):.2f}")
axes[0].set_ylabel("$w$")
report.glue_figure("mixing", fig)

# %% [markdown]
# ```{glue:figure} mixing
# :name: fig-mixing
# :alt: Two panels with four chains each, against the number of the draw. On the left all four overlap in one band. On the right they form two separate bands, and none crosses.
#
# Four chains of our sampler on each of two densities, both even mixtures of two Gaussians. On the left they have mixed. On the right each stays in the mode nearest to its start.
# ```
#
# The statistic $\hat R$ in the titles {cite:p}`gelman1992` puts a number on this. First cut each chain in half, so that a chain that is still drifting disagrees with
# itself. With $n$ draws in a half, let $V$ be the mean variance within a half, and $B$ the variance of the halves' means. The variance of all
# the draws together is then about $\frac{n - 1}{n} V + B$, and $\hat R$ compares it with $V$:
#
# $$
# \hat R = \sqrt{\frac{n - 1}{n} + \frac{B}{V}}.
# $$ (r-hat)
#
# It is near 1 if each half has seen all that the others have. The package follows {cite:t}`vehtari2021`: it first replaces each draw by the Gaussian quantile of its rank,
# so that outliers do not upset the formula. It also applies it to the draws' distances from the median, to catch chains that differ only in spread. Ranks forget how far apart two modes
# are, which is why $\hat R$ is below 2 even on the right of {numref}`fig-mixing`: anything much above 1 is a warning. For Gaussian chains that differ a little in their means, the two versions agree.

# %%
chains = torch.randn(1000, 4) + 0.4 * torch.arange(4)
halves = torch.cat(chains.chunk(2), 1)
by_hand = (499 / 500 + halves.mean(0).var() / halves.var(0).mean()).sqrt()
assert abs(pb.samplers.r_hat(chains) - by_hand) < 0.01
assert pb.samplers.r_hat(near) < 1.1 and pb.samplers.r_hat(apart) > 1.5

# %% [markdown]
# Two more diagnostics will appear below. Successive draws are correlated, and the *effective sample size* (ESS) says how many independent ones would do as
# well. A *divergence* (no relation to the KL divergence) is a path whose energy blew up, because the step was too large for some sharply curved part of the posterior.
#
# (experiment)=
# ## The experiment
#
# We keep the last chapter's six functions, its network of 1,761 weights, and its {ref}`two versions of the settings <two-readings>`. Neither
# version suits a test against the exact posterior. The *printed* settings have so narrow a prior that a BNN cannot fit the data. The *notebook*
# settings assume five times less noise than the data have, and we shall see that HMC fails on them. So we add a third version, the *scaled* settings, which
# are what one would choose in practice.
#
# | Settings | Prior std | Assumed noise std | Inputs |
# |---|---|---|---|
# | Printed in the paper | 0.082 | 0.5, the true one | random, in $[-15, 15]$ |
# | The authors' notebook | 3.3 | 0.1 | evenly spaced, in $[-15, 15]$ |
# | Scaled (ours) | 1 | 0.5, the true one | evenly spaced, and divided by 15 |
#
# On each data set we train a plain network (NN), the BNN and a second BNN. We also train ensembles whose members are 0%, 10%, 25%, 50% and 100%
# Bayesian. The paper's training is very short, so we do all this twice:
#
# | | Short training | Long training |
# |---|---|---|
# | Steps | 600, or 1,000 on one function, as in the paper | 6,000 |
# | Learning rate | 0.005 | from 0.01 down to 0, along a cosine |
# | Weight draws a step | 3 (the authors use 10) | 1 |
# | Functions | all six | $f_2$ and $f_3$ |
# | Members of an ensemble | up to 20 | up to 10 |
#
# Everything is repeated with five seeds, each with new data. We average each measure over the functions, and take its uncertainty from the
# seeds: "±" is a standard error. An ensemble has ten members unless we say otherwise. (The `paper` profile has ten seeds, 10 draws a step in
# short training, and longer runs on all six functions.)

# %% tags=["hide-cell"]
READINGS = pb.datasets.TOY_SETTINGS  # "notebook", "printed" and "scaled"
PAPERS = ["notebook", "printed"]
FEW = run.size(quick=["f3"], full=["f2", "f3"], paper=pb.datasets.TOY_NAMES)
FRACTIONS = {"NN ensemble": 0, "10%": 0.1, "25%": 0.25, "50%": 0.5, "BNN ensemble": 1}
WIDTHS = run.size(quick=(6, 6), full=(40, 40))
xs = torch.linspace(-30, 30, run.size(quick=12, full=120))[:, None]
REGIONS = {"inside": xs.abs() <= 15, "outside": xs.abs() > 15, "all": xs.abs() >= 0}


def network(widths=WIDTHS):
    return pb.mlp(1, *widths, 1, activation="rbf", weight_std=1.0)


def data(reading, function, seed):
    x, y = pb.datasets.toy(function, reading=READINGS[reading].reading, seed=seed)
    return x / READINGS[reading].input_scale, y


def trained(reading, function, seed, *, steps=None, samples=3, build=network, **options):
    """Trained as in the paper or, given ``steps``, for that many on a cosine."""
    settings = READINGS[reading]
    prior, noise = pb.GaussianPrior(settings.prior_std), pb.GaussianLikelihood(settings.noise_std)
    model = pb.PartialBayes(
        build, prior=prior, likelihood=noise, inference="mean_field", seed=seed, **options
    )
    short = run.size(quick=3, full=settings.steps[function])
    how = {"steps": short, "lr": settings.lr, "samples": run.size(quick=1, full=samples, paper=10)}
    if steps:
        how = {"steps": steps, "lr": 0.01, "samples": 1, "schedule": "cosine"}
    x, y = data(reading, function, seed)
    return model, pb.fit(model.to(run.device), x, y, seed=seed, progress=False, **how)


def pool_of(size):
    return [0, 1, 1] + [fraction for fraction in FRACTIONS.values() for _ in range(size)]


@torch.no_grad()
def draws_of(model, reading, sizes):
    """Function draws of the three single networks and of every ensemble, by (name, size)."""
    x, samples = xs / READINGS[reading].input_scale, run.size(quick=3, full=50)
    singles = model[:3](x, 10 * samples).split(1, 1)
    draws = {(name, 1): v for name, v in zip(["NN", "BNN", "second BNN"], singles, strict=True)}
    pools = model[3:](x, samples).chunk(len(FRACTIONS), 1)
    for name, pool in zip(FRACTIONS, pools, strict=True):
        draws |= {(name, size): pool[:, :size] for size in sizes}
    return draws


def measured(draws, references, reading, function):
    truth = pb.datasets.toy_function(function, reading=READINGS[reading].reading)(xs).to(run.device)
    references = {name: as_predictive(values) for name, values in references.items()}
    rows = []
    for (name, size), values in draws.items():
        pred, levels = as_predictive(values), values.new_tensor([0.05, 0.95])
        lower, upper = values.flatten(0, 1).quantile(levels, 0)
        for region, mask in REGIONS.items():
            row = {"model": name, "size": size, "region": region}
            row["error"] = (pred.mean - truth)[mask].square().mean().sqrt()
            row["std"] = pred.epistemic_std[mask].mean()
            row["covers"] = ((lower <= truth) & (truth <= upper))[mask].double().mean()
            for other, reference in references.items():
                for kind, distance in DISTANCES.items():
                    row[f"{kind} to {other}"] = distance(pred, reference, rows=mask)
            rows.append(row)
    return rows


def short_run(reading, function, seed):
    model, _ = trained(reading, function, seed, fraction=pool_of(20))
    draws = draws_of(model, reading, run.size(quick=[3, 6, 10], full=[1, 2, 3, 6, 10, 20]))
    return measured(draws, {"BNN": draws["BNN", 1], "NN": draws["NN", 1]}, reading, function)


functions = run.size(quick=FEW, full=pb.datasets.TOY_NAMES)
grid = {"reading": PAPERS, "function": functions}
short = pb.runs.sweep(short_run, grid, seeds=seeds, name="short-training")

# %% [markdown]
# ### Sampling the network's posterior
#
# {class}`~pbnn_core.HMCReference` runs the sampler on a network. We give *all* its weights the prior, and start eight chains from eight different
# trained networks. This posterior is a far narrower valley than the line's. Forty points pin down a few directions, which forces a small step, while in
# all the others the weights are free to roam over the prior. So we take long paths, of up to 400 steps (64 with the printed settings, whose prior is narrow).
#
# We compute $\hat R$ on *predictions*, not on weights. Swapping two hidden units changes the weights but not the function, so chains that disagree about the
# weights may agree about all that matters. A run counts as mixed if $\hat R < 1.05$ at every input. It starts with 200 draws a chain, and if it has not mixed we repeat it at
# four times the length, up to 3,200. Nothing is judged against a run that has not mixed by then.
#
# With the notebook settings, pilot runs on other data did not mix. We show that here on one data set, with 400 draws a chain, for the paper's network and
# two smaller ones.

# %% tags=["hide-cell"]
LONG = run.size(quick=5, full=6000, paper=50_000)


def sampled(model, reading, function, seed, lengths=(200, 800, 3200)):
    """Function draws, or None if not even the longest run mixes; and the sampler's health."""
    steps = run.size(quick=2, full=64 if reading == "printed" else 400)
    options = {"steps": steps, "step_size": 1e-3, "adapt_mass": False, "chains": 1, "over": "all"}
    options |= {"warmup": run.size(quick=2, full=60), "seed": seed, "progress": False}
    x = xs / READINGS[reading].input_scale
    for length in run.size(quick=[4], full=lengths, paper=[4 * n for n in lengths]):
        exact = pb.HMCReference(model, *data(reading, function, seed), draws=length, **options)
        mixing = exact.mixing(x)
        if mixed := bool(mixing["r_hat"].max() < 1.05):
            break
    draws = exact.predict(x).sample(2000, noise=False, seed=seed)[:, None]
    return draws if mixed or not run.gives_verdicts else None, {
        "draws a chain": length,
        "largest R-hat": mixing["r_hat"].max(),
        "smallest ESS": mixing["effective_sample_size"].min(),
        "divergences": exact.chains.divergences.sum(),
    }


@torch.no_grad()
def controls(function, seed):
    """Function draws of the same models trained four times as long, and of ensembles whose point
    weights have the prior too."""
    x, samples = xs / READINGS["scaled"].input_scale, run.size(quick=3, full=50)
    longer, _ = trained("scaled", function, seed, steps=4 * LONG, fraction=[1] + [0, 0.1] * 10)
    draws = {("BNN, longer", 1): longer[0](x, 10 * samples)}
    decay = {"fraction": [0, 0.1] * 10, "weight_decay": READINGS["scaled"].prior_std ** -2}
    variants = {
        "longer": longer[1:],
        "decay": trained("scaled", function, seed, steps=LONG, **decay)[0],
    }
    for variant, model in variants.items():
        draws[f"NN ensemble, {variant}", 10] = model[0::2](x, samples)
        draws[f"10%, {variant}", 10] = model[1::2](x, samples)
    return draws


def long_run(reading, function, seed):
    model, _ = trained(reading, function, seed, steps=LONG, fraction=pool_of(10))
    draws, health = draws_of(model, reading, [3, 6, 10]), {}
    if reading != "notebook":  # chains start at eight of the 50% members
        exact, health = sampled(model[33:41], reading, function, seed)
        draws |= {} if exact is None else {("HMC", 1): exact}
    if reading == "scaled":
        draws |= controls(function, seed)
    references = {name: draws[name, 1] for name in ("BNN", "NN", "HMC") if (name, 1) in draws}
    rows = measured(draws, references, reading, function)
    for row in rows:
        values = draws[row["model"], row["size"]].flatten(0, 1)
        ends = values.quantile(values.new_tensor([0.05, 0.95]), 0)
        band = torch.cat([values.mean(0, keepdim=True), ends])
        row |= health | {"band": band if row["region"] == "all" else None}
    return rows


def hard_case(widths, seed):
    options = {"fraction": 0.5, "members": 8, "build": lambda: network(widths)}
    model, _ = trained("notebook", "f3", seed, steps=LONG, **options)
    return sampled(model, "notebook", "f3", seed, lengths=[400])[1]


grid = {"reading": list(READINGS), "function": FEW}
long = pb.runs.sweep(long_run, grid, seeds=seeds, name="long-training")
hard = pb.runs.sweep(
    hard_case, {"widths": [WIDTHS, (10,), (3,)]}, seeds=[seed], name="hard-posteriors"
)

# %% tags=["hide-input"]
exact = long[long["reading"] != "notebook"].drop_duplicates(["reading", "function", "seed"])
exact = exact.assign(network="-".join(map(str, (1, *WIDTHS, 1))))
hard["network"] = ["-".join(map(str, (1, *widths, 1))) for widths in hard["widths"]]
health = pd.concat([exact, hard.assign(reading="notebook")], ignore_index=True)
health["mixed"] = health["largest R-hat"] < 1.05
how = {"draws a chain": "max", "largest R-hat": "max", "smallest ESS": "min", "divergences": "sum"}
grouped = health.groupby(["reading", "network"], sort=False)
mixing = grouped.agg(how).astype({"draws a chain": int, "smallest ESS": int, "divergences": int})
mixing["runs mixed"] = grouped["mixed"].agg(lambda mixed: f"{mixed.sum()} of {len(mixed)}")
title = (
    "HMC's diagnostics, by settings and layer widths: the worst of all runs, and total divergences"
)
report.table(mixing.rename_axis([None, None]), title=title)

mixed = health.groupby("reading")["mixed"].sum()
report.glue("mixed-scaled", mixed["scaled"])
report.glue("mixed-printed", mixed["printed"])
if run.gives_verdicts:
    assert mixed["notebook"] == 0 and min(mixed["scaled"], mixed["printed"]) >= len(seeds)

# %% [markdown] tags=["finding"]
# With the scaled settings, {glue:text}`mixed-scaled` of the ten runs mixed, so there we have an exact answer to compare with. With the printed settings
# {glue:text}`mixed-printed` did, and we use those alone. With the notebook settings nothing mixed, not even a network of three hidden units. The likely
# reason is that so small an assumed noise splits the posterior into narrow, separate modes, as on the right of {numref}`fig-mixing`. Those settings have no exact reference.

# %% [markdown]
# ### Has training converged?
#
# Training, too, can be stopped too early. To find out, we train the BNN on $f_3$ for three lengths of time, and compare the final losses.


# %% tags=["hide-input"]
def final_loss(reading, steps, seed):
    _, history = trained(reading, "f3", seed, steps=steps, fraction=1, members=3)
    return {"loss": history.loss[-max(len(history.loss) // 50, 1) :].mean()}


lengths = {0: "600 steps", LONG: "6,000 steps", 4 * LONG: "24,000 steps"}
grid = {"reading": list(READINGS), "steps": lengths}
losses = pb.runs.sweep(final_loss, grid, seeds=[seed], name="final-losses")
losses = losses.pivot(index="reading", columns="steps", values="loss").rename(columns=lengths)
title = "The BNN's final loss, in nats (lower is better; compare along a row)"
report.table(losses.rename_axis(index=None, columns=None), ",.0f", title=title)
if run.profile == "full":
    fall = 1 - losses["24,000 steps"] / losses["6,000 steps"]
    assert fall["printed"] < 0.01 and fall[["notebook", "scaled"]].min() > 0.1
    assert (losses["600 steps"] > 1.2 * losses["6,000 steps"]).all()

# %% [markdown] tags=["finding"]
# After the paper's 600 steps nothing has converged, and after 6,000 only the BNN with the printed settings has. With the other two the loss is still
# falling. So whatever we find at 6,000 steps, we shall have to ask whether it lasts.

# %% [markdown]
# (likeness)=
# ## How near is the ensemble to the BNN?
#
# Before measuring, let us look at one data set, with the plain ensemble beside the partial one.

# %% tags=["hide-input"]
true_curve = pb.datasets.toy_function("f3")(xs).numpy()[:, 0]
bands = long.query("function == 'f3' and region == 'all' and size in (1, 10)")
shown = bands.query("reading == 'notebook' and seed == @seed").set_index("model")["band"]
TITLES = {
    "NN": "One plain network",
    "BNN": "One network, all weights Bayesian",
    "NN ensemble": "Ten plain networks",
    "10%": "Ten networks, each 10% Bayesian",
}
fig, axes = report.figure(2, 2, height=4.6, sharex=True, sharey=True)
for ax, (model, title) in zip(axes.flat, TITLES.items(), strict=True):
    ax.plot(xs, true_curve, "--", color="#999999", linewidth=0.8, label="true function")
    report.band(ax, xs, *shown[model], model, label=None)
    ax.plot(*data("notebook", "f3", seed), "o", color=report.COLORS["data"], ms=2.5, label="data")
    ax.set(title=title, xlim=(-30, 30), ylim=(-27, 27))
axes[0, 0].legend(loc="upper left")
for i in range(2):
    axes[1, i].set_xlabel("$x$")
    axes[i, 0].set_ylabel("$y$")
report.glue_figure("headline", fig)

# %% [markdown]
# ```{glue:figure} headline
# :name: fig-headline
# :alt: Four fits to the same points on a rising wave. All follow the points. Beyond them the single plain network has no band and the BNN a thin one, while the ten plain networks and the ten partial networks both have wide bands.
#
# Four models of $f_3$, with their means and 90% bands, after long training with the notebook settings. The wide band beyond the data
# appears with or without Bayesian weights: it comes from members that disagree.
# ```
#
# Now for the distances. In each column of these tables, compare the 10% ensemble with the two controls: the second BNN, which it should match,
# and the plain ensemble, which it should beat.

# %% tags=["hide-input"]
results = pd.concat([short.assign(training="600 steps"), long.assign(training="6,000 steps")])
keys = ["reading", "training", "model", "size", "region", "seed"]
by_seed = results.groupby(keys).mean(numeric_only=True)
CONDITIONS = [
    (reading, training) for reading in PAPERS for training in ("600 steps", "6,000 steps")
]
NAMES = {"NN": "plain network", "NN ensemble": "plain ensemble"}
NAMES |= {name: f"{name} ensemble" for name in ("10%", "25%", "50%")}
WHERE = {"inside": "among the data", "outside": "beyond the data"}


def get(column, condition, model, region, size=10, table=by_seed):
    """One value a seed."""
    size = size if model.partition(",")[0] in FRACTIONS else 1
    return table.loc[(*condition, model, size, region), column]


models = ["second BNN", "NN", "NN ensemble", "10%", "50%"]
for region, where in WHERE.items():
    cells = {
        c: [report.mean_and_error(get("Wasserstein to BNN", c, m, region)) for m in models]
        for c in CONDITIONS
    }
    title = f"Wasserstein distance to the BNN {where}, in units of y (lower is nearer)"
    report.table(pd.DataFrame(cells, models).rename(NAMES), title=title)


# %% tags=["hide-cell"]
def typical(column, condition, model, region):
    return get(column, condition, model, region).mean()


def gain(column, worse, better, region):
    return lambda c: get(column, c, worse, region) - get(column, c, better, region)


def against_second_bnn(c):
    tenth, second = (get("Wasserstein to BNN", c, m, "inside") for m in ("10%", "second BNN"))
    return tenth / second


theirs, later, printed = CONDITIONS[:3]
for key, (condition, model) in {
    "tenth": (theirs, "10%"),
    "second": (theirs, "second BNN"),
    "plain": (theirs, "NN ensemble"),
    "later-tenth": (later, "10%"),
    "later-second": (later, "second BNN"),
    "later-plain": (later, "NN ensemble"),
    "printed-tenth": (printed, "10%"),
    "printed-second": (printed, "second BNN"),
}.items():
    report.glue(key, typical("Wasserstein to BNN", condition, model, "inside"), ".2f")

same_functions = short.query(
    "function in @FEW and reading == 'notebook' and region == 'inside' and size == 10"
)
early = same_functions.groupby("model")["Wasserstein to BNN"].mean()
early_lead = early["NN ensemble"] - early["10%"]
later_lead = gain("Wasserstein to BNN", "NN ensemble", "10%", "inside")(later).mean()
report.glue("early-lead", early_lead, ".2f")
report.glue("later-lead", later_lead, ".2f")
if run.gives_verdicts:
    assert against_second_bnn(printed).mean() > 5 and against_second_bnn(later).mean() < 1.25
    near = [
        typical("Wasserstein to BNN", theirs, m, "inside")
        for m in ("10%", "second BNN", "NN ensemble")
    ]
    assert max(near) < 1.2 * min(near)
    assert later_lead > max(early_lead, 0)
    assert gain("mean to BNN", "10%", "50%", "all")(printed).mean() > 0
    for c in CONDITIONS:
        assert typical("std", c, "10%", "outside") > 4 * typical("std", c, "BNN", "outside")

# %% [markdown] tags=["finding"]
# **With the notebook settings the paper's picture is right, but it shows little.** After 600 steps, among the data, the 10%
# ensemble is {glue:text}`tenth` from the BNN, as near as a second BNN ({glue:text}`second`). But the plain ensemble is about as near too
# ({glue:text}`plain`). The likeness is mostly the averaging of {eq}`averaging`.
#
# **Longer training lets the Bayesian weights show.** After 6,000 steps the 10% ensemble is {glue:text}`later-tenth` from the BNN and a second BNN
# {glue:text}`later-second`, while the plain ensemble stays at {glue:text}`later-plain`. On the two functions that both experiments share, the partial
# ensemble's lead over the plain one grows from {glue:text}`early-lead` to {glue:text}`later-lead`.
#
# **With the printed settings there is no likeness.** After 600 steps the ensemble is {glue:text}`printed-tenth` from the
# BNN, against {glue:text}`printed-second` for a second BNN. The narrow prior flattens the BNN, while the ensemble's
# point weights, which have no prior, escape it. A larger fraction helps, but only a little.

# %% [markdown]
# We can watch the averaging at work by adding members one at a time, and splitting the distance into its two parts.

# %% tags=["hide-input"]
fig, axes = report.figure(1, 2, height=3.1)
sizes = sorted(set(short["size"][short["model"] == "10%"]))
panels = {"means": ("mean to BNN", "inside"), "stds": ("spread to BNN", "outside")}
for ax, (part, (column, region)) in zip(axes, panels.items(), strict=True):
    for model, marker, shift in (("NN ensemble", "s", 0.96), ("10%", "o", 1.04)):
        values = [get(column, theirs, model, region, size) for size in sizes]
        mean, _, high = np.array([report.confidence_interval(v) for v in values]).T
        style = {"color": report.COLORS[model], "marker": marker, "label": NAMES[model]}
        ax.errorbar(shift * np.array(sizes), mean, np.nan_to_num(high - mean, posinf=0), **style)
    second = typical(column, theirs, "second BNN", region)
    ax.axhline(second, color=report.COLORS["BNN"], linestyle="--", label="second BNN")
    ax.set(xscale="log", ylim=(0, None), xlabel="members", ylabel="distance to the BNN")
    ax.set_title(f"The {part}, {WHERE[region]}")
    ax.set_xticks(sizes, sizes)
    ax.minorticks_off()
axes[0].legend(loc="lower left")
report.glue_figure("by-size", fig)

# %% [markdown]
# ```{glue:figure} by-size
# :name: fig-by-size
# :alt: Two panels of distance to the BNN against the number of members. The curves of the plain and the 10% ensemble nearly coincide in both. On the left they fall below a second BNN's level, and on the right they rise far above it.
#
# What adding members does, after short training with the notebook settings. The bars are 95% intervals over seeds.
# ```

# %% [markdown] tags=["finding"]
# The plain and the partial ensemble move together. More members bring the *mean* nearer to the BNN's, as {eq}`averaging` says. But beyond the data, members
# disagree far more than one BNN's draws do, so more members take the *std* further from the BNN's.

# %% [markdown]
# ### The paper's claims, tested
#
# Throughout the book we test a claim in the same way. We turn it into a measure, and a range in which the measure lies if the claim is true. Then we compute a 95%
# confidence interval for the measure, from the seeds. The answer is *yes* if the whole interval is in the range, *no* if none of it is, and otherwise
# *unresolved*. The {ref}`ledger <ledger>` collects all the answers.
#
# The paper's figure shows mean predictions over the whole range $[-30, 30]$, so we test its first two claims on those. The first is averaged over the paper's three
# ensembles. For the third, "as near as a second BNN" allows a quarter more. The fourth is our own control. We fixed these measures and ranges after pilot runs.

# %% tags=["hide-input"]
SETTINGS = {"notebook": "the authors' notebook settings", "printed": "the paper's printed settings"}


def under_each(measure):
    return {f"{SETTINGS[c[0]]}, {c[1]}": measure(c) for c in CONDITIONS}


def nearer_the_bnn(c):
    gaps = [
        get("mean to NN", c, model, "all", size) - get("mean to BNN", c, model, "all", size)
        for model, size in {"10%": 10, "25%": 6, "50%": 3}.items()
    ]
    return sum(gaps) / 3


verdicts = {}
verdicts["resemble"] = report.claim(
    run,
    "likeness",
    "An ensemble of partly Bayesian networks predicts more like a fully Bayesian network than like a plain one.",
    source="paper",
    measure="how much nearer its mean is to the Bayesian network's, in units of y",
    values=under_each(nearer_the_bnn),
    above=0,
)
verdicts["fraction"] = report.claim(
    run,
    "likeness",
    "The more of an ensemble's weights are Bayesian, the more it predicts like a fully Bayesian network.",
    source="paper",
    measure="how much nearer its mean is at 50% than at 10%, in units of y",
    values=under_each(gain("mean to BNN", "10%", "50%", "all")),
    above=0,
)
verdicts["tenth"] = report.claim(
    run,
    "likeness",
    "Among the data, ten networks that are 10% Bayesian come as near to a fully Bayesian network as a second such network does.",
    source="paper",
    measure="their Wasserstein distance, as a multiple of the second network's",
    values=under_each(against_second_bnn),
    below=1.25,
    log=True,
)
verdicts["control"] = report.claim(
    run,
    "likeness",
    "Among and beyond the data together, ten networks that are 10% Bayesian come nearer to a fully Bayesian network than ten plain ones do.",
    source="book",
    measure="how much nearer, by Wasserstein distance, in units of y",
    values=under_each(gain("Wasserstein to BNN", "NN ensemble", "10%", "all")),
    above=0,
)
if run.gives_verdicts:
    assert verdicts["resemble"] == "does not hold" and verdicts["tenth"] == "holds under conditions"

# %% [markdown] tags=["finding"]
# Many answers are unresolved, and the table of distances beyond the data shows why. There even two BNNs can be several units apart, and over the whole range those accidents
# swamp the differences among the data. A picture of one run, like the paper's, could come out either way.

# %% [markdown]
# (against-hmc)=
# ## How near is either to the exact posterior?
#
# So far the BNN has been the standard. Now HMC is, and the BNN is one more contestant. Since we made the data, we can also compare each model with the true
# function. Its *error* is the root mean square distance of its mean from that function. Its *coverage* is the share of inputs at which its 90% band holds that
# function. A good band covers about 90%, and is no wider than that takes.

# %% tags=["hide-input"]
MEASURES = {"distance to HMC": "Wasserstein to HMC", "error": "error", "std": "std"}
has_reference = results[results["Wasserstein to HMC"].notna()].groupby(keys).mean(numeric_only=True)
narrow, scaled = ("printed", "6,000 steps"), ("scaled", "6,000 steps")


def judged(column, condition, model, region="inside"):
    """One value a seed, from the data sets on which HMC mixed."""
    return get(column, condition, model, region, table=has_reference)


def score_table(condition, models, region, title):
    rows = {}
    for model, label in models.items():
        row = {name: judged(column, condition, model, region) for name, column in MEASURES.items()}
        row = {name: report.mean_and_error(values) for name, values in row.items()}
        covers = 100 * judged("covers", condition, model, region)
        rows[label] = row | {"coverage, %": report.mean_and_error(covers, ".0f")}
    report.table(pd.DataFrame(rows).T, title=f"{title} (all but the coverage in units of y)")


everyone = {model: NAMES.get(model, model) for model in ["HMC", "BNN", *FRACTIONS]}
four = dict(list(everyone.items())[:4])
score_table(narrow, four, "inside", "Printed settings, 6,000 steps, among the data")
score_table(scaled, everyone, "inside", "Scaled settings, 6,000 steps, among the data")

# %% tags=["hide-cell"]
named = {"hmc": "HMC", "bnn": "BNN", "tenth": "10%", "plain": "NN ensemble"}
named |= {"longer": "10%, longer", "decay": "NN ensemble, decay"}
to_exact, covers, stds = (
    pd.Series({key: judged(column, scaled, model).mean() for key, model in named.items()})
    for column in ("Wasserstein to HMC", "covers", "std")
)
for key in named:
    report.glue(f"{key}-to-hmc", to_exact[key], ".2f")
    report.glue(f"{key}-covers", covers[key], ".0%")
    report.glue(f"{key}-std", stds[key], ".2f")
report.glue("narrow-covers", judged("covers", narrow, "HMC").mean(), ".0%")
if run.gives_verdicts:
    errors = {model: judged("error", narrow, model).mean() for model in four}
    assert min(errors["HMC"], errors["BNN"]) > 1.5 * max(errors["10%"], errors["NN ensemble"])
    assert judged("covers", narrow, "HMC").mean() < 0.3
    assert 2 * stds["plain"] < stds["hmc"] < stds["bnn"] / 2
    assert to_exact["tenth"] < to_exact["plain"] < to_exact["bnn"]
    assert by_seed.xs("outside", level="region")["covers"].groupby(keys[:4]).mean().max() < 0.3
if run.profile == "full":
    assert covers["tenth"] > 0.8 > 0.6 > covers["longer"]
    assert to_exact["longer"] > max(1.4 * to_exact["tenth"], to_exact["decay"])
    assert covers["decay"] < 0.5 and judged("std", scaled, "10%, decay").mean() > stds["tenth"]
    errors = [judged("error", scaled, model).mean() for model in ("NN ensemble, decay", "10%")]
    assert errors[0] < errors[1]

# %% [markdown] tags=["finding"]
# **With the printed settings, the exact posterior is itself a poor model.** Its band holds the true function at only {glue:text}`narrow-covers` of the inputs.
# The BNN's error is much the same as HMC's, so the fault lies with the prior and not with variational inference. The ensembles fit better only because
# most of their weights ignore that prior.
#
# **With the scaled settings the exact posterior is a good model, and the partial ensemble looks like its best imitation.** HMC's band has a std of
# {glue:text}`hmc-std` and covers {glue:text}`hmc-covers`. The BNN's is far too wide, with a std of {glue:text}`bnn-std`, and the plain ensemble's far too narrow, with
# {glue:text}`plain-std`. The 10% ensemble lies between them, only {glue:text}`tenth-to-hmc` from HMC, and it covers {glue:text}`tenth-covers`.

# %% [markdown]
# ### Does it last?
#
# A method that approximates the posterior should stay near it if we train for longer, and we saw that training has not converged. So we train the same models for
# 24,000 steps.
#
# We also try one repair. Nothing in the paper's loss restrains the point weights. Giving them the Bayesian weights' prior adds $|w|^2 / 2\sigma_0^2$ to the loss, a
# penalty known as *weight decay*.

# %% tags=["hide-input"]
VARIANTS = {"": "6,000 steps", ", longer": "24,000 steps", ", decay": "6,000 steps, weight decay"}
models = {"HMC": "HMC"} | {
    model + variant: f"{everyone[model]}, {training}"
    for model in ("BNN", "10%", "NN ensemble")
    for variant, training in VARIANTS.items()
    if model + variant in set(long["model"])
}
score_table(scaled, models, "inside", "Scaled settings, among the data")

PANELS = {
    "HMC": "Exact posterior (HMC)",
    "BNN": "BNN",
    "NN ensemble, decay": "Plain, weight decay",
    "10%": "10%, 6,000 steps",
    "10%, longer": "10%, 24,000 steps",
    "10%, decay": "10%, weight decay",
}
shown = bands[bands["reading"] == "scaled"]
shown = shown[shown["seed"] == shown["seed"][shown["model"] == "HMC"].min()].set_index("model")
inside = REGIONS["inside"][:, 0].numpy()
fig, axes = report.figure(2, 3, height=4, sharex=True, sharey=True)
for ax, (model, title) in zip(axes.flat, PANELS.items(), strict=True):
    residual = (shown.loc[model, "band"][..., 0] - true_curve)[:, inside]
    report.band(ax, xs[inside], *residual, model.partition(",")[0])
    ax.axhline(0, color=report.COLORS["truth"], linewidth=0.8)
    ax.set_title(title)
fig.supxlabel("$x$", fontsize="medium")
fig.supylabel("prediction minus the true function", fontsize="medium")
report.glue_figure("posteriors", fig)

# %% [markdown]
# ```{glue:figure} posteriors
# :name: fig-posteriors
# :alt: Six bands around a zero line. HMC's holds the line. The BNN's is over three times as wide. The plain ensemble's is thin and often misses the line. The 10% ensemble's is like HMC's after 6,000 steps and thin after 24,000, and with weight decay it is a little wider than HMC's.
#
# The 90% bands for $f_3$ among the data, with the scaled settings. We subtract the true function so that the bands can be seen: a good one holds the black line
# nine times in ten. All but HMC and the BNN are ensembles of ten.
# ```

# %% [markdown] tags=["finding"]
# **It does not last.** Trained four times as long, the 10% ensemble is {glue:text}`longer-to-hmc` from HMC, and its coverage falls from {glue:text}`tenth-covers` to
# {glue:text}`longer-covers`. Even plain networks with weight decay are nearer to HMC than that, at {glue:text}`decay-to-hmc`, though their band is too narrow as well. The partial ensemble's band shrinks as
# training goes on ({numref}`fig-posteriors`), and our shorter run happened to stop when it had about the right width. Weight decay leaves the 10% ensemble's band a little wider
# at 6,000 steps; we shall see below how far that helps in longer training.
#
# Beyond the data every band misses the truth at most inputs, even HMC's (next table). That is a limit of the model, not of inference: these networks level off far from the data, and cannot continue a trend.

# %% tags=["hide-input"]
score_table(scaled, four, "outside", "Scaled settings, 6,000 steps, beyond the data")

# %% [markdown]
# (band-width)=
# ## What sets the width of the band
#
# We have three things to explain. Why is the full BNN's band too wide? Why should a tenth of the weights give about the right width? And why does that width not
# last? One calculation answers all three. We do it for a model that is linear in its weights, $f(x) = \sum_k w_k\, \phi_k(x)$, where it is exact. The $\phi_k$ are fixed
# functions, or *features*; in a network, think of $\phi_k(x)$ as the derivative of the output in weight $k$.
#
# **The std of one weight** is settled by a tug of war between the two terms of the loss {eq}`joint-objective`. Noise in the weight spoils the fit, so the first term pulls
# $\sigma_k$ towards 0. The KL term pulls it towards the prior's $\sigma_0$.
#
# The noise adds $\sigma_k^2\, \phi_k(x_n)^2$ to the expected squared error at row $n$. So it adds $\sigma_k^2 h_k / 2$ to the loss, where
# $h_k = \sum_n \phi_k(x_n)^2 / \sigma_y^2$ says how sensitive the fit is to this weight. With {eq}`gaussian-kl`, the part of the loss that depends on $\sigma_k$ is
#
# $$
# \underbrace{\frac{\sigma_k^2\, h_k}{2}}_{\text{fit}}
# + \underbrace{\frac{\sigma_k^2}{2 \sigma_0^2} + \log \frac{\sigma_0}{\sigma_k} - \frac12}_{\text{KL}}.
# $$ (std-loss)
#
# Its derivative is $\sigma_k (h_k + 1/\sigma_0^2) - 1/\sigma_k$, which is zero at
#
# $$
# \sigma_k^2 = \frac{1}{h_k + 1/\sigma_0^2}.
# $$ (best-std)
#
# **The width of the band** follows. Under mean-field the weights are independent, so their contributions to the variance of $f$ add up:
# $\Var f(x) = \sum_k \sigma_k^2\, \phi_k(x)^2$. Averaged over the $N$ training rows, the term of weight $k$ is $\sigma_k^2 h_k\, \sigma_y^2 / N$. So
#
# $$
# \begin{aligned}
# \frac1N \sum_n \Var f(x_n) &= \frac{\sigma_y^2}{N} \sum_{k \text{ Bayesian}} \gamma_k, \\
# \text{where} \quad \gamma_k &= \frac{h_k}{h_k + 1/\sigma_0^2} = 1 - \frac{\sigma_k^2}{\sigma_0^2}.
# \end{aligned}
# $$ (band-variance)
#
# Here $\gamma_k$ is near 1 for a weight that the data constrain, and near 0 for one that does nothing and keeps its prior std. The sum thus
# *counts the constrained Bayesian weights*, and each of them adds the same $\sigma_y^2 / N$ to the variance. A random mask holds each
# weight with probability $\rho$, so on average **the variance is proportional to the Bayesian fraction**.
#
# To check both formulas, we train three linear models with fractions 10%, 50% and 100%, on features of very different sizes.

# %%
features = torch.randn(20, 60) * torch.logspace(-2, 0, 60)  # N = 20 rows, P = 60 weights
h = features.square().sum(0) / 0.5**2  # the noise has std 0.5, and the prior std 1
linear = pb.PartialBayes(
    lambda: torch.nn.Linear(60, 1, bias=False),
    fraction=[0.1, 0.5, 1],
    likelihood=pb.GaussianLikelihood(0.5),
    inference="mean_field",
    initial_std=0.3,
)
how = {"steps": 400, "samples": 30, "lr": 0.03, "schedule": "cosine", "progress": False}
pb.fit(linear, features, torch.zeros(20), **how)
std = linear.posterior()["weight"][1][:, 0]  # [3 models, 60 weights], and 0 for a point
assert_close(std, (std > 0) * (h + 1).rsqrt(), rtol=0.1, atol=0)

variance = linear(features, 5000).var(0).mean((1, 2))
assert_close(variance, 0.5**2 / 20 * ((std > 0) * h / (h + 1)).sum(1), rtol=0.15, atol=0)

# %% [markdown]
# **The exact posterior counts differently.** By {eq}`exact-posterior` its precision matrix is $\Phi^\top \Phi / \sigma_y^2 + I / \sigma_0^2$, where row $n$ of $\Phi$ holds
# the features of $x_n$. Rotate the weights to the eigenvectors of that matrix. Along those directions the exact posterior *is* independent, so
# {eq}`band-variance` holds for it too, with the eigenvalues of $\Phi^\top \Phi / \sigma_y^2$ in place of the $h_k$. It counts constrained *directions*, and $N$ rows can
# constrain at most $N$ directions. So its variance at the data never exceeds the noise's, however many weights there are.

# %%
curvature = features.T @ features / 0.5**2
eigenvalues = torch.linalg.eigvalsh(curvature)
directions, weights = (eigenvalues / (eigenvalues + 1)).sum(), (h / (h + 1)).sum()
exact_variance = (features @ (curvature + torch.eye(60)).inverse() @ features.T).diag().mean()
assert_close(exact_variance, 0.5**2 / 20 * directions, rtol=1e-3, atol=0)
assert directions < 20 < weights
report.glue("directions", directions, ".0f")
report.glue("weights", weights, ".0f")

# %% [markdown]
# In this example the data constrain {glue:text}`directions` directions, but mean-field counts {glue:text}`weights` weights. It cannot know that many weights do the same
# job, and that under the true posterior an excess in one is offset by the others. The paper's network has 1,761 weights for 40 rows, so the overcount can be far worse.
# We met a mild case in {numref}`fig-mean-field`, where each weight's std was too small, and yet the band was too wide at the centre of the data.
#
# That answers two of our questions. The full BNN is too wide because it overcounts. And *some* fraction has the right width because leaving weights out undercounts,
# so that at one fraction the two mistakes cancel.
#
# (band-collapse)=
# ### Why the band collapses
#
# Put the best std {eq}`best-std` back into {eq}`std-loss`. The two terms in $\sigma_k^2$ add up to $\tfrac12$, which cancels the $-\tfrac12$. What remains is the price
# that the loss pays for the noise of weight $k$:
#
# $$
# \log \frac{\sigma_0}{\sigma_k} = \tfrac12 \log\big(1 + \sigma_0^2\, h_k\big).
# $$ (noise-price)

# %%
best = (h + 1).rsqrt()
price = best**2 * h / 2 + pb.GaussianPrior(1.0).kl(torch.zeros(60), best.log())
assert_close(price, (1 + h).log() / 2)

# %% [markdown]
# A Bayesian weight is expensive if the fit is sensitive to it, and free if not. In a linear model nothing can be done about that, since $h_k$ is fixed. But in a network
# $h_k$ depends on the other weights: a weight matters little if the unit that it feeds is switched off, or is ignored by the next layer. So training can lower the loss by
# *routing the fit around the Bayesian weights*, which takes $h_k$, and with it $\gamma_k$ and the band, towards zero. The point weights have no prior, so such a detour costs
# them nothing.
#
# So far that is a hypothesis. We can test it by taking the suspected cause away, and seeing whether the effect goes too. We train 10% networks on $f_3$ in three ways, with
# the scaled settings, four networks a seed and three seeds:
#
# 1. **As in the paper.**
# 2. **With the noise hidden from the points.** They get their gradient from a second pass, in which each Bayesian weight is at its mean. They train as long and as freely as
#    before, but cannot learn to avoid noise that they never see.
# 3. **With a prior on the points**, which puts a price on detours.
#
# As training goes on we watch the count $\sum_k \gamma_k$, which {eq}`band-variance` lets us read from the learned stds.


# %% tags=["hide-cell"]
def bayesian_std(model):
    """Of every weight, as [members, weights]; it is 0 for the points."""
    return torch.cat([std.flatten(1) for _, std in model.posterior().values()], 1)


def blind_points(model, x, y, *, generator, **_):
    """The usual loss, except that the points get their gradient from a pass without noise."""
    noisy, quiet = model.draw_weights(generator=generator), model.draw_weights(use_means=True)
    bayesian = noisy != quiet
    for_bayesian = torch.where(bayesian, noisy, noisy.detach())
    for_points = torch.where(bayesian, quiet.detach(), quiet)
    log_likelihood = model.log_likelihood(x, y, torch.cat([for_bayesian, for_points]))
    return {"nll": -log_likelihood.sum((0, 2))} | model.penalties(noisy)


def collapse(variant, seed):
    x, y = data("scaled", "f3", seed)
    options = {"likelihood": pb.GaussianLikelihood(0.5), "members": 4, "seed": seed}
    model = pb.PartialBayes(
        network,
        inference="mean_field",
        weight_decay=float(variant == "prior on the points"),
        **options,
    )
    rows = []

    @torch.no_grad()
    def look(step, model):
        std = bayesian_std(model)
        constrained = ((1 - std**2) * (std > 0)).sum(1).mean()
        spread = model(x, run.size(quick=3, full=200)).var(0).mean().sqrt()
        rows.append({"step": step, "constrained": constrained, "std": spread})

    pb.fit(
        model.to(run.device),
        x,
        y,
        steps=4 * LONG,
        schedule="cosine",
        objective=blind_points if variant == "points blind to the noise" else None,
        callback=look,
        callback_every=[round(LONG * n / 5) for n in (1, 2, 3, 5, 7, 10, 15, 20)],
        seed=seed,
        progress=False,
    )
    return rows


CAUSES = ["as in the paper", "points blind to the noise", "prior on the points"]
traces = pb.runs.sweep(collapse, {"variant": CAUSES}, seeds=seeds[:3], name="collapse")

# %% tags=["hide-input"]
traces["predicted"] = (0.5**2 / 40 * traces["constrained"].clip(lower=0)) ** 0.5
mean_trace = traces.groupby(["variant", "step"]).mean()
labels = ["as in the paper", "noise hidden from the points", "prior on the points"]
fig, axes = report.figure(1, 2, height=3.2)
for variant, label, like, marker in zip(CAUSES, labels, ["10%", "BNN", "25%"], "os^", strict=True):
    trace, style = mean_trace.loc[variant], {"color": report.COLORS[like], "markersize": 4}
    axes[0].plot(trace.index / 1000, trace["constrained"], marker=marker, label=label, **style)
    axes[1].plot(trace.index / 1000, trace["std"], marker=marker, **style)
    axes[1].plot(trace.index / 1000, trace["predicted"], ":", **style)
axes[0].set(xlabel="thousands of steps", ylabel="constrained Bayesian weights", ylim=(0, None))
axes[1].set(xlabel="thousands of steps", ylabel="a network's std at the data", ylim=(0, None))
fig.legend(loc="outside upper center", ncols=3)
report.glue_figure("collapse", fig)

# %% [markdown]
# ```{glue:figure} collapse
# :name: fig-collapse
# :alt: Two panels against the training step. With the paper's method the count of constrained weights and the std fall towards zero. With the noise hidden from the points both stay high. With a prior on the points they fall and then level off. Dotted predictions run a little above the measured stds.
#
# Of a network's 176 Bayesian weights, how many the data constrain (left), and the std that they give (right). Dotted
# lines are what {eq}`band-variance` predicts from the count. The learning rate falls to zero along a cosine, so every curve must flatten at the end.
# ```

# %% tags=["hide-input"]
final = traces[traces["step"] == 4 * LONG].set_index(["variant", "seed"])
cures = ["hiding the noise from the non-Bayesian weights", "giving those weights a prior"]
verdicts["cause"] = report.claim(
    run,
    "band-collapse",
    "A partly Bayesian network keeps more of its uncertainty in long training if its other weights are hindered from suppressing the Bayesian weights' noise.",
    source="book",
    measure="final std, as a multiple of that with the paper's method",
    values={
        cure: final.loc[variant, "std"] / final.loc[CAUSES[0], "std"]
        for cure, variant in zip(cures, CAUSES[1:], strict=True)
    },
    above=1,
    log=True,
)

count = final["constrained"].groupby("variant").mean()
for key, variant in zip(["paper", "blind", "prior"], CAUSES, strict=True):
    report.glue(f"count-{key}", count[variant], ".0f")
exact_std = long.query("reading == 'scaled' and function == 'f3' and model == 'HMC'")
exact_std = exact_std[exact_std["region"] == "inside"]["std"].mean()
too_wide = final.loc[CAUSES[1], "std"].mean() / exact_std
report.glue("blind-over-hmc", too_wide, ".1f")
if run.profile == "full":
    assert verdicts["cause"] == "holds" and count[CAUSES[1]] > 5 * count[CAUSES[0]]
    assert (mean_trace["std"] / mean_trace["predicted"]).between(0.6, 1).all() and too_wide > 1.5

# %% [markdown] tags=["finding"]
# The hypothesis survives. With the paper's method only about {glue:text}`count-paper` of the 176 Bayesian weights still
# matter at the end: the network has made itself almost a plain one. With the noise hidden from the points,
# {glue:text}`count-blind` do, and the band keeps its width. So it is not long training as such that shrinks the band. A prior on the
# points slows the fall, to {glue:text}`count-prior`. And our formula, though derived for a linear
# model, follows the network's std throughout, though it runs somewhat high.
#
# Hiding the noise is a diagnostic, not a cure. It keeps the overcount, and leaves a std {glue:text}`blind-over-hmc` times HMC's.

# %% [markdown]
# (fraction-map)=
# ### Is there a right fraction?
#
# Perhaps a prior on the points and a well-chosen fraction would do. But {eq}`band-variance` says that the band depends on a *number* of weights, so the same fraction should
# give a wider band in a wider network. To test this we vary the fraction, the width of the hidden layers and the length of training together, with and without the prior on
# the points. Each ensemble has four members, trained on $f_3$, and we average two seeds.

# %% tags=["hide-cell"]
MAPPED = [0.03, 0.1, 0.3]


def mapped(width, steps, decay, seed):
    options = {
        "fraction": MAPPED * 4,
        "weight_decay": decay,
        "build": lambda: network((width,) * 2),
    }
    model, _ = trained("scaled", "f3", seed, steps=steps, **options)
    with torch.no_grad():
        f = model(xs / READINGS["scaled"].input_scale, run.size(quick=3, full=100))
    draws = {(f"{fraction:.0%}", 4): f[:, i::3] for i, fraction in enumerate(MAPPED)}
    return [row for row in measured(draws, {}, "scaled", "f3") if row["region"] == "inside"]


widths = run.size(quick=[4], full=[20, 40, 80])
grid = {"width": widths, "steps": [LONG // 4, LONG, 4 * LONG], "decay": [0, 1]}
the_map = pb.runs.sweep(mapped, grid, seeds=seeds[:2], name="map")

# %% tags=["hide-input"]
cells = the_map.groupby(["decay", "width", "model", "steps"])[["std", "covers"]].mean()
middle = widths[len(widths) // 2]
slices = {
    f"No prior on points,\nwidth {middle}": cells["std"].loc[0, middle].unstack("model"),
    f"Prior on points,\nwidth {middle}": cells["std"].loc[1, middle].unstack("model"),
    f"Prior on points,\n{4 * LONG:,} steps": cells["std"].loc[1, :, :, 4 * LONG].unstack("model"),
}
fig, axes = report.figure(1, 3, height=3.3, sharey=True)
for ax, (title, lines) in zip(axes, slices.items(), strict=True):
    ticks = [f"{value:,}" for value in lines.index]
    for name, like, marker in zip(["3%", "10%", "30%"], ["25%", "10%", "50%"], "^os", strict=True):
        ax.plot(ticks, lines[name], color=report.COLORS[like], marker=marker, label=name)
    ax.axhline(exact_std, color=report.COLORS["HMC"], linestyle="--", label="HMC, width 40")
    ax.set(title=title, xlabel=lines.index.name, xmargin=0.15)
axes[0].set(ylim=(0, None), ylabel="std among the data")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
report.glue_figure("map", fig)

# %% [markdown]
# ```{glue:figure} map
# :name: fig-map
# :alt: Three panels of the ensemble's std for fractions of 3%, 10% and 30%. In the first it falls with the steps of training, and in the second, with a prior on the points, it falls more slowly. In the third it rises with the network's width. A larger fraction always gives a larger std.
#
# The width of the band, for three Bayesian fractions, against the length of training (left and middle) and the width of the network (right). The dashed line is the exact
# posterior's std, which we sampled at width 40 only.
# ```

# %% tags=["hide-input"]
priors = {0: "no prior on points", 1: "prior on points"}
covered = cells["covers"].rename(priors, level="decay").rename("{:,}".format, level="steps")
covered = covered.unstack(["decay", "steps"]).reindex(["3%", "10%", "30%"], level="model")
covered = covered.rename("width {}".format, level="width")
title = "Coverage among the data, by width, Bayesian fraction and steps of training (90% is right)"
report.table(covered.rename_axis(index=[None, None], columns=[None, None]), ".0%", title=title)

std_of = cells["std"].xs("10%", level="model").xs(4 * LONG, level="steps")
for key, width in {"narrow": widths[0], "wide": widths[-1]}.items():
    report.glue(f"std-{key}", std_of[1, width], ".2f")
if run.profile == "full":
    by_length = cells["std"].unstack("steps")
    kept = by_length[4 * LONG] / by_length[LONG]
    assert (kept < 1).all() and kept[1].mean() > kept[0].mean() + 0.1
    assert std_of[1, widths[-1]] > 1.5 * std_of[1, widths[0]]

# %% [markdown] tags=["finding"]
# At every width and fraction, the band is still shrinking after 6,000 steps. A prior on the points slows that, but does not stop it. And the width of the network matters, as
# predicted: at 10%, with the prior and the longest training, the std grows from {glue:text}`std-narrow` at width 20 to {glue:text}`std-wide` at width 80. The exact
# posterior's cannot go on growing like that. As we saw, for a linear model it stays below the noise's 0.5 at any size. No one fraction is right for all networks.

# %% [markdown]
# (member-variance)=
# ## Why members differ
#
# The paper makes two more claims. The first is its reason for using an ensemble at all: a random mask makes a random model, and averaging should tame that. But the mask is
# only one of three things that are random in a member. There are also its starting weights, and the Monte Carlo noise of its training and prediction. Which matters most?
#
# To separate them, we train a network for every pairing of 20 masks (of 10%) with 3 starts, and we train each pairing twice, for 600 steps. Write $f_{abc}$ for the mean
# prediction at some input, with mask $a$, start $b$ and repeat $c$. An *analysis of variance* splits it into uncorrelated effects, whose variances add up:
#
# $$
# \begin{aligned}
# f_{abc} &= \mu + A_a + B_b + (AB)_{ab} + C_{abc}, \\
# \Var f &= V_A + V_B + V_{AB} + V_C.
# \end{aligned}
# $$ (variance-split)
#
# Here $\mu$ is the overall mean, $A_a$ is what mask $a$ does on average over all starts, and $B_b$ what start $b$ does on average over all masks. The *interaction* $(AB)_{ab}$ is what the pair does
# beyond that, and $C_{abc}$ is the Monte Carlo noise.
#
# We estimate the variances from the last to the first, using the fact that an average of $n$ independent terms keeps $1/n$ of their variance. The two repeats differ only by
# $C$, which gives $V_C$. Average them, and subtract the means of each mask and each start: what is left has variance $V_{AB} + V_C / 2$. A mask's mean over the three starts has
# $V_A$ plus a third of that, and likewise for a start's mean. We try the arithmetic on effects whose variances are 1, 2, 3 and 4.


# %%
def split_variance(f):  # [masks, starts, repeats, inputs]
    masks, starts, repeats = f.shape[:3]
    noise, cells = f.var(2).mean(), f.mean(2)
    left = cells - cells.mean(0) - cells.mean(1, keepdim=True) + cells.mean((0, 1))
    both = left.square().sum((0, 1)).mean() / ((masks - 1) * (starts - 1))
    return {
        "mask": cells.mean(1).var(0).mean() - both / starts,
        "start": cells.mean(0).var(0).mean() - both / masks,
        "mask with start": both - noise / repeats,
        "Monte Carlo": noise,
    }


shapes = [(20, 1, 1), (1, 3, 1), (20, 3, 1), (20, 3, 2)]
known = sum(v**0.5 * torch.randn(*shape, 5000) for v, shape in enumerate(shapes, start=1))
assert_close(
    [v.item() for v in split_variance(known).values()], [1.0, 2.0, 3.0, 4.0], atol=0.15, rtol=0
)


# %% tags=["hide-input"]
def crossed(reading, function, seed):
    masked = pb.PartialBayes(network, fraction=0.1, members=20, seed=seed).posterior()
    masks = {name: (std > 0).repeat_interleave(6, 0) for name, (_, std) in masked.items()}
    starts = [network() for _ in range(3)]
    order = (starts[member // 2 % 3] for member in range(120))
    options = {"select": masks, "members": 120, "build": lambda: copy.deepcopy(next(order))}
    model, _ = trained(reading, function, seed, **options)
    with torch.no_grad():
        f = model(xs, run.size(quick=2, full=50)).mean(0).view(20, 3, 2, -1)
    parts = split_variance(f)
    row = {name: part / sum(parts.values()) for name, part in parts.items()}
    ensembles = f.unflatten(0, (2, 10)).mean(1)  # the same start, and other masks
    return row | {"kept": ensembles.var(0).mean() / f.var(0).mean()}


shares = pb.runs.sweep(
    crossed, {"reading": PAPERS, "function": FEW}, seeds=seeds, name="variance-shares"
)
shares = shares.groupby(["reading", "seed"]).mean(numeric_only=True)
by_reading = shares.drop(columns="kept").groupby("reading")
percent = by_reading.agg(lambda share: report.mean_and_error(100 * share, "z.1f"))
title = "Sources of the variance between members, as percentages of it"
report.table(percent.rename_axis(None).rename("{} settings".format), title=title)
verdicts["variance"] = report.claim(
    run,
    "member-variance",
    "An ensemble reduces the variance that comes from choosing the Bayesian weights at random.",
    source="paper",
    measure="that variance for ten networks, as a multiple of one network's",
    values={SETTINGS[reading]: shares.loc[reading, "kept"] for reading in PAPERS},
    below=1,
    log=True,
)

parts = by_reading.mean()
report.glue("start-notebook", parts["start"]["notebook"], ".0%")
report.glue("start-printed", parts["start"]["printed"], ".0%")
report.glue("with-start", parts["mask with start"]["printed"], ".0%")
if run.gives_verdicts:
    assert verdicts["variance"] == "holds" and (parts.idxmax(axis=1) == "start").all()
    assert parts["mask"].abs().max() < 0.05

# %% [markdown] tags=["finding"]
# Averaging over ten masks does cut their variance to about a tenth, as it must. But the mask is not the main reason
# why members differ. The start accounts for {glue:text}`start-notebook` of the variance with the notebook
# settings, and {glue:text}`start-printed` with the printed ones. A mask has almost no effect of its own. It matters
# only in combination with a start, and that interaction accounts for {glue:text}`with-start` with the printed settings.

# %% [markdown]
# (cost)=
# ## What it costs
#
# The paper's last claim is its motive: fewer Bayesian weights should be cheaper. A 10% network does have a tenth of the *variational parameters*, the means and stds of its
# Bayesian weights. But every pass through it still multiplies by every weight, and an ensemble does so once for each member.
#
# We train each model alone, with the authors' 600 steps of 10 draws. Memory counts the parameters, their gradients, Adam's two running averages, and all that one step
# keeps for backpropagation.

# %% tags=["hide-cell"]
SIZES = {"BNN": (1, 1), "10% member": (0.1, 1), "10% ensemble": (0.1, 10), "50% ensemble": (0.5, 3)}
clock = time.process_time if run.device.type == "cpu" else time.perf_counter


def memory(model, x, y):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.loss(x, y, dataset_size=len(x), samples=10)
    return sum(kept.values()) + 4 * sum(p.nbytes for p in model.parameters())


def cost(seed):
    trained("notebook", "f3", seed, steps=2)  # the first fit of a process is slow
    rows = []
    for name, (fraction, members) in SIZES.items():
        began = clock()
        model, _ = trained("notebook", "f3", seed, samples=10, fraction=fraction, members=members)
        row = {"model": name, "seconds": clock() - began}
        row["kB"] = memory(model, *data("notebook", "f3", seed)) / 1000
        row["variational parameters"] = 2 * sum(model.bayesian_counts)
        rows.append(row | {"all parameters": sum(p.numel() for p in model.parameters())})
    return rows


costs = pb.runs.sweep(cost, {}, seeds=seeds, name="costs", timings=["seconds"], jobs=1)

# %% tags=["hide-input", "nbval-ignore-output"]
costs = costs.set_index(["model", "seed"])
mean_cost = costs.groupby("model", sort=False).mean().rename_axis(None)
mean_cost = mean_cost.astype(dict.fromkeys(mean_cost.columns[1:], int))
mean_cost = mean_cost.rename(columns={"seconds": "time, s", "kB": "memory, kB"})
report.table(mean_cost, title="The cost of training (the ensembles have ten and three members)")
ratios = costs / costs.loc["BNN"]
for name, subject in {
    "10% member": "One network that is 10% Bayesian costs",
    "10% ensemble": "Ten networks that are 10% Bayesian together cost",
}.items():
    verdicts[name] = report.claim(
        run,
        "cost",
        f"{subject} less to train than one fully Bayesian network.",
        source="paper",
        measure="cost, as a multiple of the fully Bayesian network's",
        values={"time": ratios.loc[name, "seconds"], "memory": ratios.loc[name, "kB"].iloc[0]},
        below=1,
        log=True,
    )

cost_of = np.exp(np.log(ratios).groupby("model").mean())
for key, name in {"member": "10% member", "ensemble": "10% ensemble"}.items():
    report.glue(f"{key}-time", cost_of["seconds"][name], ".1f")
    report.glue(f"{key}-memory", cost_of["kB"][name], ".1f")
if run.gives_verdicts:
    assert cost_of["kB"]["10% member"] < 1 < cost_of["kB"]["10% ensemble"]
    assert run.device.type != "cpu" or cost_of["seconds"]["10% ensemble"] > 1

# %% [markdown] tags=["finding"]
# One member saves a little: it takes {glue:text}`member-time` of the BNN's time and {glue:text}`member-memory` of its memory. Ten members have as
# many variational parameters as one BNN, and take {glue:text}`ensemble-time` times its time and
# {glue:text}`ensemble-memory` times its memory. Ten members do ten times the arithmetic of one. They probably take less than ten times as long only because a step of so small a network
# is mostly overhead, which they share. Do not count on that for a large network.

# %% [markdown]
# (advice)=
# ## Advice

# %% [markdown] tags=["finding"]
# - **For a band that stands for the posterior among the data, use `inference="laplace"`**, as in
#   {doc}`../together/20_what_a_small_posterior_buys`. It keeps the correlations between the Bayesian weights, and so does not overcount. The mean-field band's width
#   depends on the fraction, the network's size and the length of training.
# - **If you use mean-field, give the points the prior too**, with `weight_decay=1 / prior_std**2`. Then treat the
#   fraction as a setting to tune, and check the coverage on held-out rows.
# - **Take five to ten members, each with its own start.** Most of the change in {numref}`fig-by-size` has come
#   by then. To get different starts, pass `PartialBayes` a function that builds the network, not one module.
# - **Scale the inputs, and use or learn the true noise.** Only the settings that did so had a posterior
#   that both fitted the data and could be sampled.
# - **Do not use a partial ensemble to save time or memory** over one BNN.
# - **Do not expect a better mean** than plain networks with weight decay give. If you need only intervals for new rows like the old ones, it is enough to
#   fit their width on held-out rows, as {ref}`the next chapter <uci>` does.
# - **Do not trust any of these bands far from the data.** They widen, but not enough.

# %% [markdown]
# ## Exercises
#
# **1.** An ensemble's members are themselves full BNNs. How far is its mean from the reference BNN's,
# as $M$ grows, compared with a second BNN?
#
# ```{dropdown} Solution
# In {eq}`averaging`, $\mu_f = \mu_g$ and $V_f = V_g$. The squared distance falls from $2 V_g$ at
# $M = 1$ to $V_g$, so the distance falls to $1/\sqrt2$ of a second BNN's, and no further.
# ```
#
# **2.** Two predictions have the same mean and std. Can their Wasserstein distance be large?
#
# ```{dropdown} Solution
# Up to $\sqrt2$ stds. With equal means and stds, $W^2 = 2 s^2 (1 - c)$. The two quantile functions both rise, so their correlation $c$ is not negative. A distribution
# whose variance comes from one rare, far outlier, against one with two equal modes, comes close to $c = 0$.
# ```
#
# **3.** Make our `hmc` accept every proposal, and sample the line's posterior again. Which way is the result wrong? For the theory, take $\pi = \N(0, s^2)$, and show that
# a leapfrog step conserves $r^2 / 2 + (1 - \varepsilon^2 / 4 s^2)\, w^2 / 2 s^2$ exactly.
#
# ```{dropdown} Solution
# With $F = -w / s^2$ and $a = \varepsilon^2 / 2 s^2$, a step gives $w' = (1 - a)\, w + \varepsilon r$ and $r' = (1 - a)\, r - \varepsilon (1 - a/2)\, w / s^2$. Substitute these, and the
# cross terms cancel. So the uncorrected chain samples the Gaussian with *that* energy, whose variance is $s^2 / (1 - \varepsilon^2 / 4 s^2)$. It is too wide, and most of all in the
# narrowest direction: the valley gets fatter, and the correlation weaker. For $\varepsilon > 2 s$ the path diverges, which is why the narrowest direction limits the step.
# ```
#
# **4.** All eight chains start from the same fitted network, and $\hat R$ is 1.01. What could still
# be wrong?
#
# ```{dropdown} Solution
# They may all be in one mode, and $\hat R$ cannot see a mode that no chain visits. That is why ours
# start from networks with different initial weights.
# ```
#
# **5.** Make each of a linear model's features appear twice, and halve the prior's variance so that the prior over
# functions is unchanged. What happens to the exact posterior's band, and to the mean-field one?
#
# ```{dropdown} Solution
# The exact posterior over functions depends only on the prior over functions, so it stays as it is. In
# {eq}`band-variance` there are twice as many terms, and a weight with a large $h_k$ still has $\gamma_k \approx 1$.
# So the mean-field variance nearly doubles.
# ```
#
# ## Further reading
#
# - {cite:t}`neal2011` is the standard account of HMC, and {cite:t}`betancourt2017` a conceptual introduction. The No-U-Turn Sampler of {cite:t}`hoffman2014` chooses the length of
#   each path for you.
# - {cite:t}`vehtari2021` give the version of $\hat R$ that we use.
# - {cite:t}`izmailov2021` run HMC on modern architectures, to learn what their posteriors are like.
# - {cite:t}`trippe2018` describe *over-pruning* in fully Bayesian variational networks, which is worth comparing with the collapse that we found here.
# - {cite:t}`sharma2023` ask whether a BNN needs all its weights to be random, and find no systematic benefit in it.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
