# %% [markdown]
# # What a small posterior buys
#
# Is there any reason to make only some weights Bayesian? Chapter 4 found none. With a mean-field posterior, a Bayesian tenth
# saved little time or memory, and the width of its band depended on when training stopped.
#
# This chapter tries another kind of posterior, which keeps the correlations between weights. We build it from
# scratch, show why a *random* subset can speak for the whole network, and compare it with its rivals and with simpler
# controls: first on small problems, where we know the exact answer, and then on {ref}`networks of millions of weights <at-scale>`.
# You need chapters 1 to 7, and nothing from Parts II and III. The chapter ends with
# {ref}`which method to use when <which-method>`.

# %% [markdown] tags=["finding"]
# On small problems a subset buys nothing: a band of constant width does almost as well among the data, and far from
# them only sampling comes near. On a large image classifier a random subset does pay. With 1,000 of a million weights it
# beats every cheaper method on corrupted images. On a fine-tuned language model it does no better than softening all predictions alike.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
downloads = ["energy", "mnist", "fashion_mnist", "vader"]

# %% tags=["hide-cell"]
import copyreg
import importlib
import itertools
import math
import os
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import ivon
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import metrics, report

run = pb.runs.start(profile, device, seed)
seeds = range(seed, seed + run.size(quick=1, full=5, paper=10))

# %% [markdown]
# ## Why correlations matter
#
# Our running example is small enough to do everything by hand: a network $n(x, w)$ with three hidden units and
# $P = 10$ weights, and $N = 12$ points with a gap in the middle. As in chapter 1, the noise has std $\sigma_y$ and
# each weight has the prior $\N(0, \sigma_0^2)$. By {eq}`bayes-rule` the posterior is proportional to $e^{-U(w)}$,
# where
#
# $$
# U(w) = \frac{1}{2 \sigma_y^2} \sum_{j=1}^N \big(y_j - n(x_j, w)\big)^2 + \frac{|w|^2}{2 \sigma_0^2}.
# $$ (laplace-energy)
#
# This is the ordinary training loss: squared error plus weight decay. So ordinary training finds a peak of the
# posterior. We call that peak the *mode* $\hat w$; it is also known as the maximum a posteriori (MAP) estimate.

# %%
x = torch.cat([torch.linspace(-2, -1, 6), torch.linspace(1, 2, 6)])[:, None].double()
y, new = (1.5 * x).sin(), torch.linspace(-3, 3, 61)[:, None].double()
noise = 0.1


def n(x, w):  # three input weights, three biases, three output weights, one output bias
    return torch.tanh(x * w[0:3] + w[3:6]) @ w[6:9] + w[9]


def U(w):  # the prior's std is 1
    return ((y[:, 0] - n(x, w)) / noise).square().sum() / 2 + w.square().sum() / 2


def loss_with_gradient():
    optimiser.zero_grad()
    loss = U(mode)
    loss.backward()
    return loss


mode = torch.linspace(-1, 1.2, 10, dtype=torch.float64).requires_grad_()
optimiser = torch.optim.LBFGS([mode], max_iter=500, line_search_fn="strong_wolfe")
optimiser.step(loss_with_gradient)  # any optimiser will do; this one is quick on small problems
mode = mode.detach()

# %% [markdown]
# The mode is one network, and says nothing about how sure we may be. For that we need the shape of the posterior around it.
# The left of {numref}`fig-correlations` shows that shape for two of the weights.

# %% tags=["hide-input"]
slopes, slopes_new = (torch.func.jacrev(n, argnums=1)(at, mode) for at in (x, new))
curvature = slopes.T @ slopes / noise**2 + torch.eye(10)
pair, GREEN, BLUE = [2, 5], report.COLORS["Laplace"], report.COLORS["10%"]

fig, (left, right) = report.figure(1, 2, height=3.2)
offsets = torch.cartesian_prod(torch.linspace(-0.35, 0.35, 121), torch.linspace(-0.5, 0.5, 121))
nearby = mode.repeat(len(offsets), 1)
nearby[:, pair] += offsets
density = (U(mode) - torch.vmap(U)(nearby)).exp()
left.contourf(*nearby[:, pair].T.reshape(2, 121, 121), density.view(121, 121), 12, cmap="Greys")
angle = torch.linspace(0, 2 * torch.pi, 100, dtype=torch.float64)
circle, block = torch.stack([angle.cos(), angle.sin()], 1), curvature[pair][:, pair]
for precision, color, style in ((block, GREEN, "-"), (block.diag().diag(), BLUE, "--")):
    ring = mode[pair] + 2 * circle @ torch.linalg.cholesky(precision.inverse()).T
    left.plot(*ring.T, style, color=color, linewidth=1.6)
left.set(xlabel="input weight of one hidden unit", ylabel="its bias", title="Weights")

fit = n(new, mode)
correlated = ((slopes_new @ curvature.inverse()) * slopes_new).sum(1).sqrt()
independent = (slopes_new.square() / curvature.diag()).sum(1).sqrt()
ends = fit - 1.645 * correlated, fit + 1.645 * correlated
report.band(right, new, fit, *ends, "Laplace", label="with correlations (Laplace)")
right.plot(new, fit - 1.645 * independent, "--", color=BLUE, label="without (mean-field)")
right.plot(new, fit + 1.645 * independent, "--", color=BLUE)
right.plot(x, y, "o", color=report.COLORS["data"], markersize=3, label="data")
right.set(xlabel="$x$", ylabel="$y$", title="Predictions")
fig.legend(*right.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("correlations", fig)
assert independent[15] > correlated[15] and independent[30] < correlated[30] / 2  # x = -1.5, 0

# %% [markdown]
# ```{glue:figure} correlations
# :name: fig-correlations
# :alt: Left, a long thin diagonal ridge of probability. A tilted ellipse follows it, and a small upright one covers only its middle. Right, a band that is thin at two clusters of points and wide between and beyond them, and a dashed band that stays narrow everywhere.
#
# Left: the exact posterior of two weights, in grey, with the other eight held at the mode. The ellipses, at two stds,
# are a Gaussian with their correlation and the best mean-field approximation to it. Right: the 90% bands of the same
# two approximations, over all ten weights. The next section shows how to compute them.
# ```
#
# The posterior is a long, thin ridge. Raise the unit's input weight and lower its bias, and its output at the
# training points hardly changes. So the data fix one *combination* of the two weights, and say little about either
# alone. Networks are full of such combinations, and they are where the uncertainty lies: a move along a ridge leaves
# the fit alone at the data, but changes the function in the gap.
#
# A mean-field posterior moves each weight independently. It cannot follow a ridge, and has to fit inside it. Its band
# is too wide at the data, where the weights' changes should have cancelled, and far too narrow elsewhere.
# Chapter 4 traced {ref}`the troubles of the paper's method <band-width>` to this.
#
# The cure is a Gaussian with a full covariance matrix, which has a row and a column for each Bayesian weight. For a
# million weights that is $10^{12}$ numbers. We shall meet two ways round that: make only $K$ of the $P$ weights
# Bayesian, or, if the data are few, use a matrix with a row for each data point.
#
# (linearised-posterior)=
# ## The Laplace posterior from scratch
#
# The *Laplace approximation* replaces a distribution by the Gaussian that has the same peak, and the same curvature
# of the log-density there. It is the tilted ellipse of {numref}`fig-correlations`, and {cite:t}`mackay1992` brought
# it to neural networks. We have the peak already. Three steps remain, and none of them needs any more training.
#
# **Step 1. Make the network linear in its weights.** Chapter 1 found an exact Gaussian posterior for a line, because
# a line is linear in its weights. A network is not, but near the mode it almost is. If the weights move by a small
# $\delta$, then
#
# $$
# n(x, \hat w + \delta) \approx f(x) = n(x, \hat w) + J(x)\, \delta.
# $$ (linearised-network)
#
# The *Jacobian* $J(x)$ is the row of the output's derivatives, one for each weight, and $f$ is the *linearised
# network*. It is still a curved function of $x$. Think of it as a linear regression with coefficients $\delta$, whose
# features $J(x)$ the network has learned.


# %%
def jacobian(n, x, w):
    """A row for each input, and a column for each weight."""
    return torch.func.jacrev(n, argnums=1)(x, w)


J, J_new = jacobian(n, x, mode), jacobian(n, new, mode)
delta = 1e-4 * torch.randn(10, dtype=torch.float64)
assert_close(n(new, mode + delta), n(new, mode) + J_new @ delta, atol=1e-5, rtol=0)

# %% [markdown]
# **Step 2. Read off the covariance.** Stack the rows $J(x_j)$ of the training inputs in an $N \times P$ matrix $J$,
# and their residuals $y_j - n(x_j, \hat w)$ in a vector $r$. Put the linearised network into {eq}`laplace-energy`,
# and sort the terms by powers of $\delta$:
#
# $$
# \begin{aligned}
# U(\hat w + \delta) &\approx \frac{|r - J \delta|^2}{2 \sigma_y^2} + \frac{|\hat w + \delta|^2}{2 \sigma_0^2} \\
# &= U(\hat w) + \delta^\top \Big(\frac{\hat w}{\sigma_0^2} - \frac{J^\top r}{\sigma_y^2}\Big)
# + \frac12\, \delta^\top \Big(\frac{J^\top J}{\sigma_y^2} + \frac{I}{\sigma_0^2}\Big) \delta.
# \end{aligned}
# $$
#
# The first bracket is the gradient of $U$, which is zero at the mode. So $e^{-U}$ is a constant times
# $e^{-\delta^\top \Sigma^{-1} \delta / 2}$: a Gaussian around the mode, whose inverse covariance, or *precision*, is
# the second bracket. And since $f(x)$ is linear in $\delta$, it is Gaussian too, with mean $n(x, \hat w)$. We write
# $v$ for the prior variance $\sigma_0^2$, because we shall soon want to change it:
#
# $$
# \Sigma = \Big(\frac{J^\top J}{\sigma_y^2} + \frac{I}{v}\Big)^{-1}, \qquad
# \Var f(x) = J(x)\, \Sigma\, J(x)^\top.
# $$ (laplace-covariance)
#
# This is {eq}`exact-posterior` with $J$ for $\Phi$. In a direction $\delta$ that changes the outputs at the training
# points, $|J \delta|$ is large and the posterior is narrow. In a direction that changes none of them, the variance
# stays at the prior's $v$. The code is two functions, and we check them against the package, whose
# {meth}`~pbnn_core.PartialBayes.condition` computes the posterior of a trained network.


# %%
def covariance(J, noise, v):
    identity = torch.eye(J.shape[1], dtype=J.dtype)
    return torch.linalg.inv(J.T @ J / noise**2 + identity / v)


def variance(J_new, Sigma):
    return ((J_new @ Sigma) * J_new).sum(1)  # J(x) Sigma J(x)' for each row


residual = y[:, 0] - n(x, mode)
assert (mode - J.T @ residual / noise**2).abs().max() < 0.01  # the first bracket
Sigma = covariance(J, noise, v=1)
whole = variance(J_new, Sigma)

tiny = pb.mlp(1, 3, 1, activation="tanh").double()  # the same network, as a torch module
nn.utils.vector_to_parameters(mode.clone(), tiny.parameters())
given = {"prior": pb.GaussianPrior(1.0), "likelihood": pb.GaussianLikelihood(noise)}
model = pb.PartialBayes(tiny, fraction=1, inference="laplace", **given)
model.condition(x, y)
assert_close(model.predict(new).epistemic_std[:, 0], whole.sqrt())

# %% [markdown]
# **Step 3. Predict with the linearised network.** To draw a function, draw $\delta$ from $\N(0, \Sigma)$. It is
# tempting to put $\hat w + \delta$ into the real network, but that fails {cite:p}`immer2021`. The Gaussian is wide in
# the directions that leave the *linearised* fit alone. The real ridges bend, and a long straight step falls off them.
# Here are both ways, with the same draws.


# %%
def draw_deltas(Sigma, count):
    return torch.randn(count, len(Sigma), dtype=Sigma.dtype) @ torch.linalg.cholesky(Sigma).T


deltas = draw_deltas(Sigma, 20)
linearised = n(new, mode) + deltas @ J_new.T
unlinearised = torch.stack([n(new, mode + delta) for delta in deltas])

# %% tags=["hide-input"]
fig, axes = report.figure(1, 2, sharex=True, sharey=True)
curves = {"Linearised network": linearised, "Real network": unlinearised}
for ax, (title, draws), color in zip(axes, curves.items(), (GREEN, "0.5"), strict=True):
    ax.plot(new, draws.T, color=color, linewidth=0.7, alpha=0.7)
    ax.plot(x, y, "o", color=report.COLORS["data"], markersize=3)
    ax.set(title=title, xlabel="$x$", ylim=(-3.5, 3.5))
axes[0].set_ylabel("$y$")
report.glue_figure("linearised", fig)
assert unlinearised[:, 10:21].std(0).mean() > 3 * linearised[:, 10:21].std(0).mean()  # at the data

# %% [markdown]
# ```{glue:figure} linearised
# :name: fig-linearised
# :alt: Two panels of twenty curves. On the left all pass through the two clusters of points and fan out elsewhere. On the right most miss the points.
#
# Twenty draws of the weights from the Laplace posterior, put through the linearised network and through the real one.
# Only the first kind fits the data.
# ```
#
# **A subset of the weights.** To make only the weights in a set $S$ Bayesian, hold the others at the mode. Their
# $\delta$ is then zero, so their columns of $J$ drop out of every formula, and $\Sigma$ is only $K \times K$. This is
# *subnetwork inference* {cite:p}`daxberger2021`. A popular choice of $S$ is the last layer {cite:p}`kristiadi2020`,
# which here is the last four weights.


# %%
def subset_variance(J, J_new, noise, S, v):
    return variance(J_new[:, S], covariance(J[:, S], noise, v))


last_layer = subset_variance(J, J_new, noise, S=[6, 7, 8, 9], v=1)

model = pb.PartialBayes(tiny, select="last_layer", inference="laplace", **given)
model.condition(x, y)
assert_close(model.predict(new).epistemic_std[:, 0], last_layer.sqrt())

# %% [markdown]
# ```{note}
# The textbook Laplace approximation uses the exact second derivatives of $U$, its *Hessian*. That has one more term
# than our precision: the network's own second derivatives, weighted by the residuals. Dropping it, as linearising
# does, gives the *generalised Gauss–Newton* matrix. It needs only first derivatives, and it is always a valid
# precision, even if training stopped short of the mode.
#
# For another likelihood, $J^\top J / \sigma_y^2$ becomes $\sum_j J(x_j)^\top F_j\, J(x_j)$. Here $F_j$ is the *Fisher
# information*: the expected curvature of the negative log-likelihood in the network's outputs. For Gaussian noise it
# is $1 / \sigma_y^2$, and for classes with probabilities $p$ it is $\operatorname{diag}(p) - p p^\top$. Either way
# the sum takes one pass over the data.
# ```
#
# (random-subset)=
# ## Why a random subset can stand for all the weights
#
# Why should a tenth of the weights know what all of them know? A poll of a thousand people can speak for a country,
# because the quantity of interest is a sum over people. The same holds here: the band depends on the weights only
# through sums with one term a weight.
#
# To see it, forget the weights and look at the function. Before any data, $\delta$ has covariance $v I$. So by
# {eq}`linearised-network` the function's values at two inputs have the covariance
#
# $$
# k(x, x') = v\, J(x) J(x')^\top = \sum_{i=1}^P v\, J_i(x) J_i(x').
# $$
#
# This is the *tangent kernel* {cite:p}`jacot2018`. It is large if the same weights move the output at $x$ and at
# $x'$, so that data at one tell us about the other. Since $\delta$ is Gaussian, the function's values at any
# set of inputs are jointly Gaussian. Such a random function is called a *Gaussian process*, and its mean and its kernel
# say all there is to know about it.
#
# Now use the rule for conditioning jointly Gaussian variables. Observing $B$ lowers the variance of $A$ by
# $\operatorname{Cov}(A, B) \Var(B)^{-1} \operatorname{Cov}(B, A)$. Let $A$ be $f(x)$, and $B$ the targets at the
# training inputs $X$, whose covariance is the $N \times N$ matrix $k(X, X)$ plus that of the noise. We get the
# variance of {eq}`laplace-covariance` in a second form, in which only the kernel appears:
#
# $$
# \Var f(x) = k(x, x) - k(x, X)\, \big(k(X, X) + \sigma_y^2 I\big)^{-1}\, k(X, x).
# $$ (kernel-variance)


# %%
def kernel_variance(J, J_new, noise):  # with v = 1
    k_xx, k_xX, k_XX = J_new.square().sum(1), J_new @ J.T, J @ J.T
    a = torch.linalg.solve(k_XX + noise**2 * torch.eye(len(J), dtype=J.dtype), k_xX.T).T
    return k_xx - (a * k_xX).sum(1)


assert_close(kernel_variance(J, J_new, noise), whole)

# %% [markdown]
# So a subset gives the right band if it has the right kernel. Its kernel has only $K$ of the $P$ terms, and is too
# small. The pollster's remedy is to let each respondent count for many. If weight $i$ enters the subset with
# probability $\pi_i$, give it the larger prior variance $v_i = \sigma_0^2 / \pi_i$. Each term is then present with
# probability $\pi_i$ and enlarged by $1 / \pi_i$. The two cancel, so the subset's kernel $k_S$ is *unbiased*, which
# means right on average over subsets:
#
# $$
# \begin{aligned}
# \E\, k_S(x, x') &= \E \sum_{i \in S} \frac{\sigma_0^2}{\pi_i} J_i(x) J_i(x') \\
# &= \sum_{i=1}^P \pi_i\, \frac{\sigma_0^2}{\pi_i} J_i(x) J_i(x') = k(x, x').
# \end{aligned}
# $$ (unbiased-kernel)
#
# For a uniform choice $\pi_i = K/P$, so a random tenth gets ten times the prior variance. We call this *rescaling*
# the prior (`rescale_prior` in the package). It changes only the covariance: the mode is still that of the original
# prior. Our example has only 210 subsets of four weights, so we can average over them all.

# %%
subsets = [list(subset) for subset in itertools.combinations(range(10), 4)]
kernels = torch.stack([10 / 4 * J_new[:, S] @ J_new[:, S].T for S in subsets])
assert_close(kernels.mean(0), J_new @ J_new.T)

# %% [markdown]
# This gives the paper's idea a precise form: *a random share of the weights has, on average, the whole network's
# prior*. It holds only for a random choice. For a fixed one, such as the last layer, the package rescales only if asked.
# The choice need not be uniform, though. With `select="importance"`, $\pi_i$ grows with the size of $J_i$, which
# makes the estimate less noisy (see exercise 3).
#
# (subset-shortfall)=
# ### On average, a subset is too sure of itself
#
# The variance {eq}`kernel-variance` is not linear in the kernel, so an unbiased kernel does not give an unbiased
# variance. We can tell which way it errs, by reading the variance as the error of the best possible guess. Suppose
# that we guess $f(x)$ by a weighted sum $a^\top y$ of the targets, with both measured from their prior means.
# Expanding the square gives the expected squared error,
#
# $$
# e(a, k) = k(x, x) - 2 a^\top k(X, x) + a^\top \big(k(X, X) + \sigma_y^2 I\big)\, a.
# $$
#
# Its derivative in $a$ is zero at $a^* = (k(X, X) + \sigma_y^2 I)^{-1} k(X, x)$, which is the `a` of
# `kernel_variance`. Put that in, and $e$ becomes {eq}`kernel-variance`. So the posterior variance is
# $\min_a e(a, k)$.
#
# Now take a subset. Its best $a$ does at least as well under $k_S$ as $a^*$ does, which gives the inequality below.
# And for a fixed $a$, the error *is* linear in the kernel, so the average over subsets turns $k_S$ into $k$:
#
# $$
# \begin{aligned}
# \E \Var_S f(x) &= \E \min_a e(a, k_S) \\
# &\le \E\, e(a^*, k_S) = e(a^*, k) = \Var f(x).
# \end{aligned}
# $$ (subset-bias)
#
# A rescaled subset thus underestimates the variance on average, though a single one may overshoot. Without rescaling,
# $k_S$ simply lacks some terms. Each of them would add a square to $e$, and so *every* subset is then too sure.

# %%
rescaled = torch.stack([subset_variance(J, J_new, noise, S, v=10 / 4) for S in subsets])
unscaled = torch.stack([subset_variance(J, J_new, noise, S, v=1) for S in subsets])
assert (rescaled.mean(0) < whole).all() and (rescaled > whole).any()
assert (unscaled < whole).all()

# %% [markdown]
# ### The same code on the paper's network
#
# How large is the shortfall? It vanishes if $k_S$ is always near $k$, and a poll is accurate when it asks many
# people, whatever the size of the country. Four weights are a very small poll. So let us try the paper's network,
# where a tenth is 176 of 1,761 weights. The data are 32 noisy points of the rising wave $f_3$, again with a gap; the
# next section describes them. We let the package train the network and draw a random subset. Then we compute the
# posterior with our own functions, and check that the two agree.

# %%
problem = metrics.ReferencePosterior.load("f3", seed=0)
given = {"prior": pb.GaussianPrior(1.0), "likelihood": pb.GaussianLikelihood(0.5)}
model = pb.PartialBayes(
    lambda: problem.network().double(), fraction=0.1, inference="laplace", seed=seed, **given
)
options = {"steps": run.size(quick=20, full=2000), "schedule": "cosine", "progress": False}
pb.fit(model, problem.x, problem.y, seed=seed, **options)  # trains, then calls condition

w_hat = torch.cat([mean.flatten() for mean, _ in model.posterior().values()])
S = torch.cat([std.flatten() for _, std in model.posterior().values()]).nonzero()[:, 0]
P, K = len(w_hat), len(S)


def n_paper(x, w):  # two hidden layers of 40 units, with the activation exp(-z^2)
    W1, b1, W2, b2, W3, b3 = w.split([40, 40, 1600, 40, 40, 1])
    hidden = torch.exp(-((x * W1 + b1) ** 2))
    hidden = torch.exp(-((hidden @ W2.view(40, 40).T + b2) ** 2))
    return hidden @ W3 + b3


x_train, x_test = problem.x.double(), problem.inputs.double()
J_train, J_test = jacobian(n_paper, x_train, w_hat), jacobian(n_paper, x_test, w_hat)
ours = subset_variance(J_train, J_test, 0.5, S, v=P / K)
assert_close(model.predict(x_test).epistemic_std[:, 0], ours.sqrt(), rtol=1e-4, atol=0)

# %% tags=["hide-input"]
tenths = [torch.randperm(P)[:K] for _ in range(run.size(quick=2, full=100))]
at_size = [kernel_variance(J_train, J_test, 0.5)] + [
    torch.stack([subset_variance(J_train, J_test, 0.5, S, v) for S in tenths]) for v in (P / K, 1)
]
panels = {
    "4 of 10 weights": (new, whole, rescaled[::10], rescaled, unscaled),
    f"{K} of {P:,} weights": (15 * x_test, at_size[0], at_size[1][:21], *at_size[1:]),
}
fig, axes = report.figure(1, 2, height=3.2)
for ax, (title, (at, every, some, scaled, bare)) in zip(axes, panels.items(), strict=True):
    ax.plot(at, some.sqrt().T, color="0.85", linewidth=0.6)
    ax.plot(at, every.sqrt(), color=report.COLORS["truth"], label="all weights")
    ax.plot(at, scaled.mean(0).sqrt(), color=GREEN, label="subset, prior rescaled")
    ax.plot(at, bare.mean(0).sqrt(), "--", color=report.COLORS["sampled"], label="not rescaled")
    ax.set(title=title, xlabel="$x$", ylabel="std of $f(x)$")
axes[0].set_ylim(0)
axes[1].set(xlim=(-15, 15), ylim=(0, 1.3 * at_size[0][problem.regions["gap"]].max().sqrt()))
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("subsets", fig)

kept_in_gap = [(v.mean(0) / at_size[0]).sqrt()[problem.regions["gap"]].mean() for v in at_size[1:]]
report.glue("kept-rescaled", kept_in_gap[0], ".0%")
report.glue("kept-unscaled", kept_in_gap[1], ".0%")
if run.gives_verdicts:
    assert kept_in_gap[0] > 0.75 and kept_in_gap[0] > kept_in_gap[1] + 0.2

# %% [markdown]
# ```{glue:figure} subsets
# :name: fig-subsets
# :alt: Two panels of the std against the input, each with a peak in the gap. With 4 of 10 weights both subset curves are far below that for all weights. With 176 of 1,761 the rescaled curve is close to it, and the one without rescaling reaches about half of its peak.
#
# The std of the Laplace posterior, for the running example (left) and the paper's network (right). The coloured
# curves are the root of the mean variance over subsets: all 210 on the left, and 100 random ones on the right. Grey
# lines are single rescaled subsets.
# ```

# %% [markdown] tags=["finding"]
# With four weights the shortfall is large. With 176 it is small, provided that we rescale: in the gap a random tenth
# has {glue:text}`kept-rescaled` of the whole network's std, against {glue:text}`kept-unscaled` without rescaling.

# %% [markdown]
# (exact-references)=
# ## An exact answer to compare with
#
# So far we have compared only posteriors of the *linearised* network. Chapter 4 sampled the real network's posterior with
# {ref}`Hamiltonian Monte Carlo <hmc>` (HMC), which is slow, but exact if it runs for long enough.
#
# We take the setting in which chapter 4 could both fit the data and sample the posterior: the paper's network, inputs
# divided by 15, a prior std of 1, and the true noise std of 0.5. To test the uncertainty *between* data too, we
# remove the 8 of the 40 points with $3 < x < 9$. Three of the {ref}`paper's functions <six-functions>`, a line $f_1$,
# a parabola $f_2$ and a rising wave $f_3$, with five draws of the noise each, make 15 problems. These are the
# smoother functions. On $f_5$ the chains mix too slowly to give an exact answer.
#
# On each problem we run eight chains, and lengthen them until they agree. The measure of agreement is $\hat R$, which
# is 1 for chains that cannot be told apart; we ask for less than 1.05 at all 120 test inputs. The *effective sample
# size* (ESS) is the number of independent draws that would be as informative as the chains' correlated ones.

# %% tags=["hide-input"]
FUNCTIONS = run.size(quick=["f3"], full=["f1", "f2", "f3"])
WIDTH = run.size(quick=10, full=40)
inputs = torch.linspace(-2, 2, run.size(quick=24, full=120))[:, None]


def network():
    return pb.mlp(1, WIDTH, WIDTH, 1, activation="rbf", weight_std=1.0)


def with_a_gap(function, seed):
    x, y = pb.datasets.toy(function, reading="notebook", seed=seed)
    kept = ((x < 3) | (x > 9)).flatten()
    return x[kept] / 15, y[kept]


def exact_posterior(function, seed):
    x, y = with_a_gap(function, seed)
    options = {"likelihood": pb.GaussianLikelihood(0.5), "weight_decay": 1, "seed": seed}
    starts = pb.PartialBayes(network, fraction=0, members=8, **options).to(run.device)
    pb.fit(starts, x, y, steps=run.size(quick=3, full=1000), seed=seed, progress=False)
    options = {"over": "all", "chains": 1, "step_size": 1e-3, "adapt_mass": False, "seed": seed}
    options |= run.size(quick={"warmup": 2, "steps": 2}, full={"warmup": 60, "steps": 400})
    for length in run.size(quick=[4], full=[200, 800, 3200], paper=[3200, 12_800]):
        began = clock()
        exact = pb.HMCReference(starts, x, y, draws=length, progress=False, **options)
        seconds, mixing = clock() - began, exact.mixing(inputs)
        if mixing["r_hat"].max() < 1.05:
            break
    f = torch.cat(list(exact.predict(inputs).blocks()), 2).cpu()  # [draws, chains, inputs, 1]
    levels = (torch.arange(100) + 0.5) / 100
    return {
        "x": x,
        "y": y,
        "inputs": inputs,
        "truth": pb.datasets.toy_function(function, reading="notebook")(15 * inputs),
        "quantiles": f.flatten(0, 1).quantile(levels, 0),
        "r_hat": mixing["r_hat"],
        "draws a chain": length,
        "smallest ESS": mixing["effective_sample_size"].min(),
        "seconds": seconds,
        "MB": exact.chains.draws.nbytes / 1e6,
    } | {
        f"halves, {region}": metrics.wasserstein_distance(
            *(pb.Predictive(half, starts.likelihood) for half in f.chunk(2, 1)), rows=rows
        )
        for region, rows in metrics.ReferencePosterior(x, y, inputs, *[None] * 3).regions.items()
    }


clock = time.process_time if run.device.type == "cpu" else time.perf_counter
exact = pb.runs.sweep(
    exact_posterior, {"function": FUNCTIONS}, seeds=seeds, name="references", timings=["seconds"]
)
FIELDS = ["x", "y", "inputs", "truth", "quantiles", "r_hat"]
references = {
    (row["function"], row["seed"]): [torch.tensor(row[name]) for name in FIELDS]
    for _, row in exact.iterrows()
}

health = exact.assign(**{"largest R-hat": exact["r_hat"].map(np.max)}).groupby("function")
health = health.agg({"draws a chain": "max", "largest R-hat": "max", "smallest ESS": "min"})
title = "How well the HMC chains mixed, in the worst of each function's problems"
report.table(health.astype({"smallest ESS": int}).rename_axis(None), ".3f", title=title)
if run.gives_verdicts:
    assert health["largest R-hat"].max() < 1.05

# %% [markdown]
# (small-posterior-methods)=
# ## The methods, against HMC
#
# Every method below is an ensemble of ten networks, trained for 6,000 steps while the learning rate falls along a
# cosine. All have the same likelihood as HMC, and wherever they use a prior it is HMC's, so all are trying to find
# the same thing. A percentage in a name is the share of the weights that is Bayesian.
#
# | Method | What it does |
# |---|---|
# | plain | Ordinary networks that differ only by their random starts: a *deep ensemble* {cite:p}`lakshminarayanan2017`. *With prior* adds the prior as weight decay, so that each finds a mode. |
# | mean-field | The paper's method, from chapter 2. *With prior* gives the point weights the prior too. |
# | Laplace | What we have just built, at each plain network's mode, over a random subset with a rescaled prior. *Last layer* takes those 41 weights, not rescaled. |
# | sampled | From the same modes, a short run of HMC over the same subset, with the same rescaled prior: one chain of 60 draws a member. It shows what linearising costs. |
#
# A good score means little if something simpler gets it too. So we add four *controls*.
#
# | Control | What it does |
# |---|---|
# | constant band | Adds Gaussian noise with one std, {glue:text}`constant-std`, to the outputs of the plain networks with the prior. That is their root-mean-square error from the true functions, on other draws of the noise than those we test on. |
# | Laplace, biases | Takes the 81 biases, rescaled, in place of a random subset. |
# | kernel form | Laplace on all the weights by {eq}`kernel-variance`, whose matrix is only 32 × 32. A folded cell checks that it equals the 1,761 × 1,761 form. |
# | anchored | Each plain network decays towards its own start, a draw from the prior {cite:p}`pearce2020`, and has fresh noise added to its targets. For a linear model, each would be an exact posterior draw. |

# %% tags=["hide-cell"]
TRAINED = {
    "plain": {"fraction": 0},
    "plain, with prior": {"fraction": 0, "decay": True},
    "mean-field 10%": {"fraction": 0.1},
    "mean-field 10%, with prior": {"fraction": 0.1, "decay": True},
    "mean-field 100%": {"fraction": 1},
}
CONDITIONED = {
    **{f"Laplace {n}%": {"fraction": n / 100} for n in (1, 10, 100)},
    "Laplace 10%, not rescaled": {"fraction": 0.1, "rescale_prior": False},
    "Laplace, biases": {"select": "biases", "rescale_prior": True},
    "Laplace, last layer": {"select": "last_layer"},
    **{f"sampled {n}%": {"fraction": n / 100, "inference": "mcmc"} for n in (10, 100)},
}


@dataclass
class Task:
    build: object
    x: torch.Tensor
    y: torch.Tensor
    likelihood: pb.Likelihood
    prior_std: float
    members: int
    steps: int
    batch_size: int | None
    seed: int
    for_hmc: dict
    for_ivon: dict

    def model(self, build=None, decay=False, **options):
        shared = {"prior": pb.GaussianPrior(self.prior_std), "likelihood": self.likelihood}
        shared |= {"members": self.members, "weight_decay": decay / self.prior_std**2}
        options = shared | {"inference": "mean_field"} | options
        return pb.PartialBayes(build or self.build, seed=self.seed, **options).to(run.device)

    def fit(self, model, x, y, **how):
        how |= {"steps": self.steps, "batch_size": self.batch_size, "schedule": "cosine"}
        pb.fit(model, x, y, seed=self.seed, progress=False, **how)
        return model.eval()

    def trained(self, **options):
        return self.fit(self.model(**options), self.x, self.y)

    def anchored(self):
        """Each member has its own centre for the prior, and its own noise on the targets."""
        model = self.model(fraction=0, decay=True, prior_center="start")
        y = self.y + self.likelihood.std * torch.randn(self.members, *self.y.shape)
        return self.fit(model, self.x.expand(self.members, -1, -1), y, per_member=True)

    def conditioned(self, modes, inference="laplace", **options):
        networks = iter(as_modules(modes, self.build))
        model = self.model(lambda: next(networks), inference=inference, **options)
        how = self.for_hmc if inference == "mcmc" else {}
        with warnings.catch_warnings():  # we report R-hat ourselves
            warnings.filterwarnings("ignore", "the chains have not mixed")
            model.condition(self.x, self.y, seed=self.seed, progress=False, **how)
        return model.eval()

    def by_ivon(self):
        """IVON treats each weight alone, so one optimiser serves all the members."""
        model, rows = self.model(fraction=0), len(self.x)
        x, y = self.x.to(run.device), self.y.to(run.device)
        prior = {"ess": rows, "weight_decay": 1 / (rows * self.prior_std**2)}
        how = {"beta2": 0.999, "clip_radius": 0.1, "rescale_lr": False} | self.for_ivon
        optimiser = ivon.IVON([p for p in model.parameters() if p.numel()], **prior, **how)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, self.steps)
        for _ in range(self.steps):
            batch = torch.randperm(rows)[: self.batch_size].to(run.device)
            with optimiser.sampled_params(train=True):
                optimiser.zero_grad()
                (model.loss(x[batch], y[batch], dataset_size=rows) / rows).backward()
            optimiser.step()
            schedule.step()

        def one_draw(x):
            with optimiser.sampled_params():
                return model(x)

        model.eval()
        return model, lambda x, samples: torch.cat([one_draw(x) for _ in range(samples)])


def as_modules(model, build):
    """The members of an ensemble of plain networks, as ordinary modules."""
    state = model.state_dict().items()
    state = {key.partition(".")[2]: v for key, v in state if key.startswith(("mean.", "buffer."))}
    modules = [build() for _ in range(len(model))]
    for i, module in enumerate(modules):
        module.load_state_dict({name: values[i] for name, values in state.items()})
    return modules


def fitted(task, names, controls=None):
    """For each method: a function that draws outputs, and what the method cost.

    A control turns the task and the modes into such a function, and the tensors that it keeps.
    """
    began = clock()
    modes = task.trained(**TRAINED["plain, with prior"])
    training, controls = clock() - began, controls or {}
    for name in names:
        began, kept = clock(), []
        if name == "IVON":
            model, draw = task.by_ivon()
            kept = list(model.parameters())  # it has a curvature for each weight
        elif name == "anchored":
            model = draw = task.anchored()
        elif name == "plain, with prior":
            model = draw = modes
        elif name in controls:
            model, (draw, kept) = modes, controls[name](task, modes)
        elif name in TRAINED:
            model = draw = task.trained(**TRAINED[name])
        else:
            model = draw = task.conditioned(modes, **CONDITIONED[name])
        seconds = clock() - began
        from_modes = model is modes or name in CONDITIONED
        row = {"method": name, "seconds": seconds + training * from_modes}
        row["seconds after training"] = seconds * from_modes
        row["MB"] = sum(t.nbytes for t in (*model.parameters(), *model.buffers(), *kept)) / 1e6
        if "r_hat" in model.diagnostics:
            row["R-hat"] = model.diagnostics["r_hat"].median()
        yield torch.no_grad()(draw), row


# %% tags=["hide-cell"]
def on_curves(x, y, steps, seed):
    lengths = {"draws": 60, "warmup": 40, "steps": 300}
    lengths = run.size(quick={"draws": 4, "warmup": 1, "steps": 1}, full=lengths)
    return Task(
        network,
        x,
        y,
        pb.GaussianLikelihood(0.5),
        prior_std=1.0,
        members=run.size(quick=2, full=10),
        steps=steps,
        batch_size=None,
        seed=seed,
        for_hmc={"chains": 1, "step_size": 1e-3, "adapt_mass": False} | lengths,
        for_ivon={},
    )


def error_on_other_noise(function, seed):
    """The mean squared error of plain networks, each fitted to noise that no test problem has."""
    task = on_curves(None, None, SHORT, seed)
    others = [with_a_gap(function, 1000 + seed + member) for member in range(task.members)]
    x, y = map(torch.stack, zip(*others, strict=True))
    model = task.fit(task.model(**TRAINED["plain, with prior"]), x, y, per_member=True)
    truth = pb.datasets.toy_function(function, reading="notebook")(15 * x)
    return {"squared error": (model(x, per_member=True).detach().cpu() - truth).square().mean()}


SHORT, LONG = run.size(quick=(3, 4), full=(6000, 24_000))
errors = pb.runs.sweep(error_on_other_noise, {"function": FUNCTIONS}, seeds=[seed], name="errors")
CONSTANT = round(float(errors["squared error"].mean()) ** 0.5, 2)
report.glue("constant-std", CONSTANT, ".2f")


# %% tags=["hide-cell"]
def widened(f, std, samples):
    """Draws [samples, members, N, 1] around each member's output f."""
    return f + std * torch.randn(samples, *f.shape[-3:]).to(f)


def constant_band(task, modes):
    return lambda x, samples: widened(modes(x), CONSTANT, samples), []


def jacobians(task, modes, x):
    """Each member's, in all of its weights, times the prior's std."""
    for module in as_modules(modes, task.build):

        def output(weights, row, module=module):
            return torch.func.functional_call(module, weights, row[None]).sum()

        parts = torch.vmap(torch.func.grad(output), (None, 0))(module.state_dict(), x)
        yield task.prior_std * torch.cat([p.flatten(1) for p in parts.values()], 1).double()


def in_kernel_form(task, modes):
    """It keeps an N x N matrix a member, and computes the Jacobians again for each prediction."""
    of_noise = task.likelihood.std**2 * torch.eye(len(task.x))
    inverses = [(J @ J.T + of_noise).inverse() for J in jacobians(task, modes, task.x)]

    def std(x):
        both, variances = jacobians(task, modes, torch.cat([task.x, x])), []
        for J_both, inverse in zip(both, inverses, strict=True):
            J, J_new = J_both.split([len(task.x), len(x)])
            variances.append(J_new.square().sum(1) - variance(J_new @ J.T, inverse))
        return torch.stack(variances).sqrt()[..., None]

    return std, [task.x, *inverses]


def kernel_laplace(task, modes):
    """The draws are independent from input to input, which none of our scores can see."""
    std, kept = in_kernel_form(task, modes)
    return lambda x, samples: widened(f := modes(x), std(x).to(f), samples), kept


# The kernel form gives the same std as the package's P x P matrix.
task = replace(on_curves(problem.x, problem.y, run.size(quick=3, full=300), seed), members=1)
modes = task.trained(**TRAINED["plain, with prior"])
by_weights = task.conditioned(modes, fraction=1).predict(inputs).epistemic_std.cpu()
by_kernel = in_kernel_form(task, modes)[0](inputs)[0]
assert_close(by_kernel.to(by_weights), by_weights, rtol=1e-3, atol=0)

# %% tags=["hide-cell"]
KERNEL = "Laplace 100%, kernel form"
CONTROLS = {"constant band": constant_band, KERNEL: kernel_laplace}
METHODS = {
    SHORT: [
        *("plain", "plain, with prior", "constant band", "anchored"),
        *("mean-field 10%", "mean-field 10%, with prior", "mean-field 100%"),
        *("Laplace 10%", "Laplace 10%, not rescaled", "Laplace, biases", "Laplace, last layer"),
        *("Laplace 100%", KERNEL, "sampled 10%", "sampled 100%"),
    ],
    LONG: [
        *("plain, with prior", "constant band"),
        *("mean-field 10%", "mean-field 10%, with prior", "Laplace 10%"),
    ],
}
STDS = run.size(quick=[0.1, 0.3], full=[n / 20 for n in range(21)])
TIMES = ["seconds", "seconds after training"]


def against_hmc(function, steps, seed):
    reference = metrics.ReferencePosterior(*references[function, seed])
    task = on_curves(reference.x, reference.y, steps, seed)
    rows, samples = [], run.size(quick=3, full=100)
    for draw, row in fitted(task, METHODS[steps], CONTROLS):
        began = clock()
        f = draw(inputs, samples)
        row["seconds after training"] += clock() - began
        for region, scores in reference.score(f).items():
            row |= {f"{name}, {region}": value for name, value in scores.items()}
        if row["method"] == "plain, with prior":  # constant bands of other widths
            scores = [reference.score(widened(f[:1], std, samples)) for std in STDS]
            row["by std"] = np.array([[s["distance"] for s in each.values()] for each in scores])
        f = f.flatten(0, 1)[..., 0]
        band = torch.cat([f.mean(0, keepdim=True), f.quantile(f.new_tensor([0.05, 0.95]), 0)])
        rows.append(row | {"band": band if seed == seeds[0] else None})
    return rows


grid = {"function": FUNCTIONS, "steps": list(METHODS)}
toy = pb.runs.sweep(against_hmc, grid, seeds=seeds, name="against-hmc", timings=TIMES)

# %% [markdown]
# At each input, a method gives a distribution of the function's value, and so does HMC. We compare the two by the
# {ref}`Wasserstein distance <distances>`, which is zero only if they are the same, and which sees a wrong mean as
# well as a wrong width. We report it in three regions: *among* the data, in the *gap*, and *outside* their range, up
# to twice as far. Values are means over the three functions, ± the standard error over five seeds. The first row is
# the distance between two halves of HMC's own chains, so differences as small as that mean nothing.

# %% tags=["hide-input"]
REGIONS = ["among", "gap", "outside"]
by_seed = toy.groupby(["steps", "method", "seed"], sort=False).mean(numeric_only=True).sort_index()
itself = exact[["seed", "seconds", "MB"]].assign(
    **{f"distance, {region}": exact[f"halves, {region}"] for region in REGIONS}
)
for region in REGIONS:
    scores = [metrics.ReferencePosterior(*r).score(r[4])[region] for r in references.values()]
    for name in ("coverage", "std"):
        itself[f"{name}, {region}"] = [score[name] for score in scores]
itself = itself.groupby("seed").mean()
results = {"HMC": itself} | {method: by_seed.loc[SHORT, method] for method in METHODS[SHORT]}
DISTANCE = "Distance from the exact posterior, in the units of y (lower is better)"
WHERE = {"among": "among the data", "gap": "in the gap", "outside": "outside the data"}


def distances(methods):
    def row(method):
        return [
            report.mean_and_error(results[method][f"distance, {region}"], spec)
            for region, spec in zip(REGIONS, (".3f", ".2f", ".2f"), strict=True)
        ]

    return pd.DataFrame({method: row(method) for method in methods}, REGIONS).rename(WHERE).T


def coverage_and_cost(methods):
    means = pd.DataFrame({method: results[method].mean() for method in methods}).T
    columns = {WHERE[r]: means[f"coverage, {r}"].map("{:.0%}".format) for r in REGIONS[:2]}
    return pd.DataFrame(columns | costs(means))


def costs(means):
    return {"seconds": means["seconds"].map("{:.1f}".format), "MB": means["MB"]}


report.table(distances(results), title=DISTANCE)

# %% [markdown]
# A band's *coverage* is the share of inputs at which it holds the true function. Time is that of one thread of a busy
# CPU, training included, and HMC's is from a separate run. Memory is what the fitted ensemble keeps; the kernel form
# also needs its Jacobians while it predicts.

# %% tags=["hide-input", "nbval-ignore-output"]
COVERAGE = "Coverage of the 90% band in two regions (90% is right), time and memory"
report.table(coverage_and_cost(results), ".2f", title=COVERAGE)
after_training = toy.query("steps == @SHORT").groupby("method")["seconds after training"].median()
for key, method in {"tenth": "Laplace 10%", "all": "Laplace 100%", "kernel": KERNEL}.items():
    report.glue(f"seconds-{key}", after_training[method], ".2f")
    report.glue(f"mb-{key}", results[method]["MB"].mean(), ".3g" if key == "all" else ".2f")
if run.profile == "full":
    assert after_training[KERNEL] < after_training["Laplace 100%"] / 10
    assert results[KERNEL]["MB"].mean() < results["Laplace 10%"]["MB"].mean()

# %% tags=["hide-input"]
COLOR_OF = {"constant band": "NN ensemble", "anchored": "NN", "mean-field 10%": "10%"}
COLOR_OF |= {"Laplace 10%": "Laplace", "sampled 10%": "sampled"}
first = metrics.ReferencePosterior(*references["f3", seed])
bands = toy.query("function == 'f3' and seed == @seed and steps == @SHORT").set_index("method")[
    "band"
]
quantiles = first.quantiles[..., 0].numpy()
bands = {"HMC": np.stack([quantiles.mean(0), *np.quantile(quantiles, [0.05, 0.95], 0)])} | {
    m: bands[m] for m in COLOR_OF
}
fig, axes = report.figure(2, 3, height=4.2, sharex=True, sharey=True)
for ax, (method, band) in zip(axes.flat, bands.items(), strict=True):
    ax.axvspan(3, 9, color="0.93")
    report.band(ax, 15 * inputs, *(band - first.truth.numpy().T), COLOR_OF.get(method, method))
    ax.axhline(0, color=report.COLORS["truth"], linewidth=0.8)
    ax.set(title=method, xlim=(-16, 16), ylim=(-7, 7))
fig.supxlabel("$x$", fontsize="medium")
fig.supylabel("fit minus the true function", fontsize="medium")
report.glue_figure("bands", fig)

plain = toy.query("steps == @SHORT and method == 'plain, with prior'")
by_std = np.stack([np.stack(rows).mean(0) for _, rows in plain.groupby("seed")["by std"]])
fig, axes = report.figure(1, 3, height=3)
for ax, region, curve in zip(axes, REGIONS, by_std.mean(0).T, strict=True):
    ax.plot(STDS, curve, color=report.COLORS["NN ensemble"], label="constant band")
    for method, color, style in (
        ("Laplace 10%", "Laplace", "--"),
        ("sampled 100%", "sampled", ":"),
    ):
        level = results[method][f"distance, {region}"].mean()
        ax.axhline(level, color=report.COLORS[color], linestyle=style, label=method)
    ax.axvline(CONSTANT, color="0.7", linewidth=0.8)
    ax.set(title=WHERE[region].capitalize(), ylim=(0, 1.1 * ax.get_ylim()[1]))
axes[0].set_ylabel("distance from HMC")
fig.supxlabel("std of the constant band", fontsize="medium")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("by-std", fig)


# %% [markdown]
# ```{glue:figure} bands
# :name: fig-bands
# :alt: Six bands around a zero line. HMC's is thin at the data and wide in the gap. The Laplace and sampled tenths look much the same. The constant band is about as wide at the data, but hardly widens in the gap.
#
# 90% bands on $f_3$ for the first seed, with the true function subtracted. The gap is shaded. It hides a whole wave,
# which not even the exact posterior can guess: the aim is to match HMC's panel, and not the zero line.
# ```
#
# ```{glue:figure} by-std
# :name: fig-by-std
# :alt: Three panels of distance against the constant band's std. Among the data the curve dips to the level of the Laplace tenth. In the gap it falls slowly and crosses that level. Outside it is flat, just below it. Sampling is far lower in all three.
#
# The constant band at a range of widths. The upright line marks the width in the tables. Each panel has its own scale.
# ```
#
# Does the Laplace tenth beat its controls? By the rule of the {ref}`ledger <ledger>`, the answer is yes only if the
# whole 95% interval over seeds says so.


# %% tags=["hide-input"]
def tenth_over(rival):
    ratios = results["Laplace 10%"] / results[rival]
    return {WHERE[region]: ratios[f"distance, {region}"] for region in REGIONS}


best_std = by_std[..., 0].mean(0).argmin()  # chosen by these very scores, which flatters it
hindsight = results["Laplace 10%"]["distance, among"] / by_std[:, best_std, 0]
AGAINST = {
    "a plain ensemble with a band of constant width": tenth_over("constant band")
    | {"among the data, with the width that is best in hindsight": hindsight},
    "one over the biases alone": tenth_over("Laplace, biases"),
}
for rival, ratios in AGAINST.items():
    report.claim(
        run,
        "small-posterior-methods",
        "A Laplace posterior over a random tenth of the weights is nearer to the exact posterior "
        f"than {rival}.",
        source="book",
        measure="ratio of distances",
        values=ratios,
        below=1,
        log=True,
    )

# %% tags=["hide-cell"]
mean_of = by_seed.groupby(["steps", "method"]).mean()
near, in_gap, far = (mean_of.loc[SHORT, f"distance, {region}"] for region in REGIONS)
NAMED = {"tenth": "Laplace 10%", "all": KERNEL, "biases": "Laplace, biases"}
NAMED |= {"paper": "mean-field 10%", "constant": "constant band", "last": "Laplace, last layer"}
NAMED |= {"anchored": "anchored", "sampled": "sampled 10%", "sampled-all": "sampled 100%"}
for key, method in NAMED.items():
    report.glue(f"near-{key}", near[method], ".3f")
    report.glue(f"far-{key}", far[method], ".1f")
for key, method in {"rescaled": "Laplace 10%", "unscaled": "Laplace 10%, not rescaled"}.items():
    report.glue(f"gap-band-{key}", mean_of.loc[(SHORT, method), "coverage, gap"], ".0%")
report.glue("sampled-r-hat", toy["R-hat"].median(), ".2f")
report.glue("best-std", STDS[best_std], ".2f")
report.glue("near-best-std", by_std[:, best_std, 0].mean(), ".3f")
if run.profile == "full":
    alike = near[["Laplace 10%", "Laplace 100%", KERNEL, "Laplace, biases"]]
    assert alike.max() < 1.1 * alike.min() and near["Laplace, last layer"] > 1.1 * alike.max()
    assert near["sampled 100%"] < near["sampled 10%"] < alike.min()
    assert near["Laplace 10%"] < near["constant band"] < 1.15 * near["Laplace 10%"]
    assert near["constant band"] < near["mean-field 10%"] and abs(hindsight.mean() - 1) < 0.05
    problems = [metrics.ReferencePosterior(*fields) for fields in references.values()]
    stds = torch.stack([p.quantiles.std(0)[p.regions["among"]] for p in problems])
    assert (stds.std(1) / stds.mean(1)).mean() < 0.25  # the exact band is nearly flat
    assert in_gap["Laplace 10%"] < by_std[:, best_std, 1].mean()
    assert all(abs(ratio.mean() - 1) < 0.1 for ratio in tenth_over("Laplace, biases").values())
    assert near["anchored"] > 1.5 * alike.max() and far["anchored"] < 0.6 * far["Laplace 10%"]
    assert near["mean-field 100%"] > 3 * near["mean-field 10%"]
    assert far["Laplace 10%"] > 2 * far["mean-field 10%"]
    assert in_gap["Laplace 10%"] > in_gap["mean-field 10%, with prior"]
    gap_coverage = mean_of.loc[SHORT, "coverage, gap"]
    assert near["Laplace 10%, not rescaled"] < 1.15 * near["Laplace 10%"]
    assert gap_coverage["Laplace 10%, not rescaled"] < gap_coverage["Laplace 10%"] - 0.05
    assert in_gap.idxmin() == far.idxmin() == "sampled 100%"

# %% [markdown] tags=["finding"]
# **Among the data, a constant band does almost as well as Laplace.** The Laplace tenth is at a distance of
# {glue:text}`near-tenth` from HMC, and the paper's method at {glue:text}`near-paper`. But the constant band is at
# {glue:text}`near-constant`. With a std of {glue:text}`best-std`, picked from {numref}`fig-by-std` in hindsight, it
# ties, at {glue:text}`near-best-std`. Our points are evenly spaced and equally noisy, so the exact band is nearly flat
# among them, and this test can hardly tell a posterior from a constant. What Laplace adds is to find the width without
# knowing the true function, and to widen in the gap. Rescaling helps there: it raises the coverage from
# {glue:text}`gap-band-unscaled` to {glue:text}`gap-band-rescaled`.
#
# **Here a random subset buys nothing.** The biases do as well in every region ({glue:text}`near-biases` among the
# data), though the last layer does worse ({glue:text}`near-last`). And with 32 rows we need no subset. The kernel form
# handles all the weights in {glue:text}`mb-kernel` MB, where the tenth keeps {glue:text}`mb-tenth` MB and the full
# matrix {glue:text}`mb-all` MB. After training, the three take {glue:text}`seconds-kernel`, {glue:text}`seconds-tenth`
# and {glue:text}`seconds-all` seconds to predict. A subset can pay only if
# {ref}`rows and weights are both many <at-scale>`.
#
# **The remaining error comes from the Gaussian at the mode.** Taking all the weights does not remove it
# ({glue:text}`near-all`), but sampling the same tenth in the real network removes much of it
# ({glue:text}`near-sampled`). Mean-field over all the weights is far too wide, as {eq}`band-variance` predicts.
#
# **Away from the data, do not trust the Laplace posterior.** Its band widens, but it is centred on the plain
# networks' prediction, which is itself far from HMC's there. A mode need not look like a typical draw: the mode of a
# standard Gaussian in 1,761 dimensions is zero, while its draws have a length of about 42. In the gap, the Laplace
# tenth is further from HMC than mean-field with a prior on the point weights. Outside the data it is {glue:text}`far-tenth`
# away, against {glue:text}`far-paper` for the paper's method. The anchored ensemble does better than Laplace there
# ({glue:text}`far-anchored`), and worse among the data ({glue:text}`near-anchored`). Only
# sampling everything comes near ({glue:text}`far-sampled-all`).
#
# **On a network this small, just sample.** Short chains over all the weights are best in every region, and take only
# a few times as long as training. But a sampled member's $\hat R$ is typically {glue:text}`sampled-r-hat`,
# so the package warns about them. We can trust them here only because we have the exact answer.

# %% [markdown]
# (longer-training)=
# ### Does it survive longer training?
#
# In chapter 4 the paper's band looked right after 6,000 steps, and had collapsed after 24,000. A Laplace
# posterior is computed after training, so the network has no noise to learn to avoid.

# %% tags=["hide-input"]
among = by_seed[["distance, among", "std, among", "coverage, among"]]
among = among.rename(columns=lambda name: name.partition(",")[0])
rows = {
    (method, f"{steps:,} steps"): among.loc[steps, method].agg(report.mean_and_error)
    for method in METHODS[LONG]
    for steps in METHODS
}
title = "Among the data: distance from HMC, the band's std (both in units of y), and its coverage"
report.table(pd.DataFrame(rows).T, title=title)


def over_the_best_of(rivals, steps):
    distance = among.loc[steps, "distance"].unstack("method")
    return distance["Laplace 10%"] / distance.filter(rivals).min(axis=1)


RIVALS = ["mean-field 10%", "plain", "plain, with prior"]
LENGTHS = {f"{steps:,} training steps": steps for steps in METHODS}
_ = report.claim(
    run,
    "longer-training",
    "Among the data, a Laplace posterior over a random tenth of the weights is at most 0.6 times "
    "as far from the exact posterior as the better of the paper's method and a plain ensemble.",
    source="book",
    measure="ratio of distances",
    values={name: over_the_best_of(RIVALS, steps) for name, steps in LENGTHS.items()},
    below=0.6,
    log=True,
)
_ = report.claim(
    run,
    "longer-training",
    "Among the data, the 90% band of a Laplace posterior over a random tenth of the weights holds "
    "the true function at 85% to 97% of the inputs.",
    source="book",
    measure="share of inputs covered",
    values={name: among.loc[(n, "Laplace 10%"), "coverage"] for name, n in LENGTHS.items()},
    above=0.85,
    below=0.97,
)
repaired = ["mean-field 10%, with prior"]
_ = report.claim(
    run,
    "longer-training",
    "Among the data, a Laplace posterior over a random tenth of the weights is nearer to the exact "
    "posterior than the paper's method is with weight decay added.",
    source="book",
    measure="ratio of distances",
    values={name: over_the_best_of(repaired, steps) for name, steps in LENGTHS.items()},
    below=1,
    log=True,
)

# %% tags=["hide-cell"]
for key, steps in {"short": SHORT, "long": LONG}.items():
    report.glue(f"covers-{key}", among.loc[(steps, "Laplace 10%"), "coverage"].mean(), ".0%")
late = mean_of.loc[LONG, "distance, among"]
report.glue("covers-exact", itself["coverage, among"].mean(), ".0%")
report.glue("late-tenth", late["Laplace 10%"], ".3f")
report.glue("late-cured", late["mean-field 10%, with prior"], ".3f")
if run.profile == "full":
    covers = among["coverage"].xs("Laplace 10%", level="method").groupby("steps").mean()
    assert (
        covers.between(0.85, 0.97).all() and abs(late["Laplace 10%"] - near["Laplace 10%"]) < 0.03
    )
    assert 0.5 < over_the_best_of(["mean-field 10%", "plain, with prior"], SHORT).mean() < 0.7
    assert over_the_best_of(["mean-field 10%", "plain, with prior"], LONG).mean() < 0.6
    assert late["constant band"] < 1.15 * late["Laplace 10%"]
    assert late["mean-field 10%"] > 2 * late["Laplace 10%"]
    assert late["mean-field 10%, with prior"] < 1.25 * late["Laplace 10%"]

# %% [markdown] tags=["finding"]
# **The Laplace tenth hardly notices the length of training.** Its band covers {glue:text}`covers-short` and then
# {glue:text}`covers-long`, and HMC's own covers {glue:text}`covers-exact`. The constant band is as steady. Mean-field with a
# prior on the point weights, chapter 4's repair, is too wide at first, and about right by 24,000 steps: it is then
# {glue:text}`late-cured` from HMC, against {glue:text}`late-tenth` for Laplace. But its right fraction and length of
# training {ref}`depend on the network <fraction-map>`, and in practice you have no exact answer to find them by.

# %% [markdown]
# (small-posterior-tables)=
# ## Real tables
#
# On real data we have no exact posterior, so we score each method by the test log-likelihood of {eq}`test-scores`. As in
# chapter 7, a *standard split* tests on a random tenth of the rows, and a *gap split* {cite:p}`foong2019` on the middle
# third of one input's range. We use three splits of each kind, on four tables.
#
# The ensembles have five ordinary networks of two layers of 32 ReLU units, trained for 2,000 steps with a prior std of 0.3.
# One rival is new. IVON {cite:p}`shen2024` is an Adam-like optimiser that learns a mean-field Gaussian over all weights;
# we chose its settings on data that we do not test on. Its package, `ivon-opt`, is under the GPL (version 3 or later), and
# `pbnn_core` never imports it.
#
# A method could lose merely by having the wrong noise level. So each predicts a Gaussian with the mean and variance of its
# draws, plus whatever noise best suits a held-out eighth of the training rows. We report its *gain* over the plain
# ensemble on the same split. One split can dominate a mean, so the median is there too.

# %% tags=["hide-cell"]
TABLES = run.size(quick=["yacht"], full=["concrete", "energy", "wine", "yacht"])
tables = {name: [torch.tensor(part) for part in pb.datasets.load(name)] for name in TABLES}
ON_TABLES = [
    *("plain, with prior", "anchored", "mean-field 10%, with prior", "IVON"),
    *("Laplace 10%", "Laplace 100%", "Laplace, last layer"),
]


def split_rows(X, kind, number):
    """Rows to train on, to choose the noise by, and to test on."""
    if kind == "standard":
        rest, test = map(torch.tensor, pb.datasets.standard_splits(len(X), number + 1)[number])
    else:  # along the inputs with the most distinct values
        distinct = torch.tensor([len(column.unique()) for column in X.T])
        column = distinct.argsort(descending=True, stable=True)[number % len(distinct)]
        low, test, high = X[:, column].argsort(stable=True).tensor_split(3)
        rest = torch.cat([low, high])
    rest = rest[torch.randperm(len(rest))]
    return rest[len(rest) // 8 :], rest[: len(rest) // 8], test


def on_a_table(table, kind, seed):
    X, y = tables[table]
    train, held, test = split_rows(X, kind, seed)
    X, y = (
        ((v - v[train].mean(0)) / v[train].std(0).clamp_min(1e-9)).to(torch.get_default_dtype())
        for v in (X, y[:, None].double())
    )
    width = run.size(quick=8, full=32)
    task = Task(
        lambda: pb.mlp(X.shape[1], width, width, 1, activation="relu", weight_std=0.3),
        X[train],
        y[train],
        pb.GaussianLikelihood(),
        prior_std=0.3,
        members=run.size(quick=2, full=5),
        steps=run.size(quick=2, full=2000),
        batch_size=128,
        seed=seed,
        for_hmc={},
        for_ivon={"lr": 0.03, "hess_init": 1.0},
    )
    first = task.trained(**TRAINED["plain, with prior"]).predict(X[held]).mean.cpu()
    noise = (first - y[held]).square().mean().sqrt().item()
    task, rows = replace(task, likelihood=pb.GaussianLikelihood(noise)), []
    for draw, row in fitted(task, ON_TABLES):
        f = draw(X[torch.cat([held, test])], run.size(quick=2, full=40)).flatten(0, 1).cpu()
        noises = noise * torch.logspace(-2, 1, 61).view(-1, 1, 1)
        normal = torch.distributions.Normal(f.mean(0), (f.var(0) + noises**2).sqrt())
        targets = y[torch.cat([held, test])]
        log_prob, level = normal.log_prob(targets), normal.cdf(targets)
        best = log_prob[:, : len(held)].mean((1, 2)).argmax()
        row["log-likelihood"] = log_prob[best, len(held) :].mean()
        row["coverage"] = ((level[best, len(held) :] - 0.5).abs() <= 0.45).double().mean()
        rows.append(row)
    return rows


grid = {"table": TABLES, "kind": ["standard", "gap"]}
real = pb.runs.sweep(on_a_table, grid, seeds=seeds[:3], name="tables", timings=TIMES)

# %% tags=["hide-input"]
by_split = real.set_index(["kind", "method", "table", "seed"]).sort_index()
log_likelihood = by_split["log-likelihood"].unstack("method")
gain = log_likelihood.sub(log_likelihood["plain, with prior"], axis=0)
columns = {}
for kind in grid["kind"]:
    columns[f"{kind} splits", "mean"] = gain.loc[kind].agg(report.mean_and_error)
    columns[f"{kind} splits", "median"] = gain.loc[kind].median()
    covered = by_split.loc[kind, "coverage"].groupby("method").mean()
    columns[f"{kind} splits", "coverage"] = covered.map("{:.0%}".format)
title = "Gain in test log-likelihood, nats a row (higher is better), and coverage of 90% intervals"
report.table(pd.DataFrame(columns).loc[ON_TABLES[1:]].rename_axis(None), title=title)

_ = report.claim(
    run,
    "small-posterior-tables",
    "On real tables, a Laplace posterior over a random tenth of the weights predicts better than "
    "the plain ensemble that it is built on.",
    source="book",
    measure="gain in log-likelihood, nats a row",
    values={
        "random test rows": gain.loc["standard", "Laplace 10%"],
        "test rows in a gap": gain.loc["gap", "Laplace 10%"],
    },
    above=0,
)

# %% tags=["hide-cell"]
in_gaps = by_split.loc["gap", "coverage"].groupby("method").mean()
for key, method in {
    "plain": "plain, with prior",
    "tenth": "Laplace 10%",
    "all": "Laplace 100%",
}.items():
    report.glue(f"gap-covers-{key}", in_gaps[method], ".0%")
if run.profile == "full":
    mean_gain = gain.groupby(["kind", "table"]).mean()
    assert mean_gain.loc["standard"].max().max() < 0.1
    assert mean_gain.loc[("standard", "yacht"), ["Laplace 10%", "Laplace 100%"]].max() < -0.1
    assert mean_gain.loc["gap", "Laplace 10%"].drop("energy").abs().max() < 0.1
    assert (
        mean_gain.loc[("gap", "energy"), "Laplace 10%"]
        > 1
        > -5
        > log_likelihood.loc[("gap", "energy"), "Laplace 10%"].mean()
    )
    assert in_gaps.idxmax() == "Laplace 100%" and in_gaps["Laplace 10%"] < 0.85

# %% [markdown] tags=["finding"]
# **On rows like the training rows, no posterior helps.** Once the noise is set on held-out rows, no method gains a
# tenth of a nat on any table. On `yacht` the Laplace posterior does worse on average, though three splits cannot
# settle that.
#
# **In gaps a tenth is not enough.** Its mean gain comes from one table, `energy`, on which the plain ensemble is
# wildly overconfident and the tenth only less so. Its 90% intervals cover {glue:text}`gap-covers-tenth` of the
# targets, against {glue:text}`gap-covers-plain` with no posterior. Only the posterior over all weights comes near
# 90%, at {glue:text}`gap-covers-all`. With three splits a table, most differences between the other methods are
# unresolved.
#
# Our guess is that the subset is too small. On the curves it had 176 weights for 32 rows, and here it has some 140 for
# hundreds of rows, which can pin all of them down, as on the left of {numref}`fig-subsets`.
# {ref}`Chapter 7's regressor <table-laplace>` takes more weights, and even so needs a {ref}`rule of thumb <gap-allowance>` to cover its gaps.

# %% [markdown]
# (at-scale)=
# ## Large networks: does a subset pay?
#
# A subset can pay only where rows and weights are both many. There we have no exact posterior, but we can ask what a
# posterior is for: a trained classifier should be less sure of itself on inputs that are unlike its training data.
# Such a change in the inputs is called a *shift*. We train two networks in the ordinary way, each with three seeds.
#
# | | Images | Texts |
# |---|---|---|
# | Network | A convolutional one of 1.0 million weights | `all-MiniLM-L6-v2` {cite:p}`wang2020`, a pretrained transformer. We train the 10.8 million weights outside its embeddings. |
# | Task | Name the garment, in Fashion-MNIST | Say whether people rated a sentence as positive {cite:p}`hutto2014` |
# | Training | 58,000 images, 8 epochs | 8,566 sentences of film reviews, 2 epochs |
# | Validation | 2,000 more | 1,000 more |
# | Familiar test rows | 10,000 more | 1,000 more |
# | Shifted test rows | The same images, a quarter each made noisy, blurred or faint, or moved by two pixels | 500 sentences each from product reviews, editorials and tweets |
#
# Each sentence's label comes from the mean rating of 20 or more people. The `full` profile downloads the sentences and
# the model, and needs `transformers`; `quick` uses tiny stand-ins. Trained networks are kept in
# `_build/networks`, or in the folder `PBNN_NETWORKS`.


# %% tags=["hide-cell"]
def shuffled(*columns):
    """The same order for every seed, so that all networks share their validation rows."""
    order = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0))
    return [column[order] for column in columns]


def pixels(name, part):
    if run.gives_verdicts:
        x, y = pb.datasets.load(name, part=part)
    else:  # a few bundled digits stand in for each set
        start = 24 * (len(name) + len(part))
        x, y = (column[start : start + 24] for column in pb.datasets.load("mnist_5k"))
    return shuffled(torch.tensor(x)[:, None] / 255, torch.tensor(y))


def corrupted(x):
    """Each quarter of the images suffers in one way."""
    noisy, blurred, faint, moved = x.tensor_split(4)
    static = torch.randn(noisy.shape, generator=torch.Generator().manual_seed(0))
    return {
        "noisy": (noisy + 0.2 * static).clamp(0, 1),
        "blurred": nn.functional.avg_pool2d(blurred, 5, stride=1, padding=2),
        "faint": 0.3 * faint + 0.2,
        "moved": moved.roll((2, 2), (2, 3)),
    }


def image_rows():
    (x, y), (x_test, y_test) = pixels("fashion_mnist", "train"), pixels("fashion_mnist", "test")
    held = run.size(quick=8, full=2000)
    rows = {"train": (x[held:], y[held:]), "validation": (x[:held], y[:held])}
    rows["familiar"] = x_test, y_test
    for (kind, x), y in zip(corrupted(x_test).items(), y_test.tensor_split(4), strict=True):
        rows[kind] = x, y
    return rows | {"foreign": [column[:held] for column in pixels("mnist", "test")]}


def tokens():
    """For each corpus: its texts as token numbers, padded with 0, and whether each is positive."""
    if not run.gives_verdicts:
        x = torch.randint(1, 20, (4, 32, 5), generator=torch.Generator().manual_seed(0))
        return dict(zip(CORPORA, zip(x, x[..., 0] % 2, strict=True), strict=True))
    from transformers import AutoTokenizer

    texts, rating = pb.datasets.load("vader", as_frame=True)
    how = {"padding": "max_length", "truncation": True, "max_length": 48, "return_tensors": "pt"}
    x = AutoTokenizer.from_pretrained(MINILM)(texts["text"].tolist(), **how)["input_ids"]
    y, kept = torch.tensor(rating.to_numpy() > 0).long(), (rating != 0) & ~texts.duplicated()
    rows = {name: texts.index[kept & (texts["corpus"] == name)].tolist() for name in CORPORA}
    return {name: shuffled(x[each], y[each]) for name, each in rows.items()}


def text_rows():
    corpora, held = tokens(), run.size(quick=8, full=1000)
    parts = (column.tensor_split([held, 2 * held]) for column in corpora.pop("films"))
    rows = dict(zip(["validation", "familiar", "train"], zip(*parts, strict=True), strict=True))
    each = run.size(quick=4, full=500, paper=5000)
    return rows | {name: (x[:each], y[:each]) for name, (x, y) in corpora.items()}


def batches(x, y, size=None):
    """Texts of about one length share a batch, which is then padded no more than it must be."""
    if x.is_floating_point():
        parts = torch.arange(len(x)).split(size or 128)
        return [(x[part].to(run.device), y[part].to(run.device)) for part in parts]
    lengths = x.count_nonzero(1)
    parts = lengths.argsort(stable=True).split(size or 32)
    return [(x[p, : lengths[p].max()].to(run.device), y[p].to(run.device)) for p in parts]


def image_network():
    first, second, hidden = run.size(quick=(2, 2, 8), full=(32, 64, 320))
    return nn.Sequential(
        *(nn.Conv2d(1, first, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(first, second, 4, stride=2, padding=1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(49 * second, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
    )


def half_precision():
    """It is three times as fast on processors that have it, and very slow on others."""
    is_fast = run.device.type == "cuda" or torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.autocast(run.device.type, torch.bfloat16, enabled=is_fast and run.gives_verdicts)


class MiniLM(nn.Module):
    def __init__(self):
        super().__init__()
        from transformers import AutoModelForSequenceClassification

        self.model = AutoModelForSequenceClassification.from_pretrained(MINILM)
        self.model.bert.embeddings.requires_grad_(False)

    def forward(self, x):
        with half_precision():
            return self.model(input_ids=x, attention_mask=x != 0).logits.float()


def text_network():
    if run.gives_verdicts:
        return MiniLM()
    embedding = nn.Embedding(20, 4).requires_grad_(False)
    return nn.Sequential(embedding, nn.Linear(4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(20, 2))


def trained_once(name, model, loss, rows, epochs, rate):
    """The model and the seconds that its training took. A large one is kept in a folder, which
    you must empty if you change the data or this function."""
    folder = Path(os.environ.get("PBNN_NETWORKS", "_build/networks"))
    path = folder / f"{name}-{len(rows[0])}-{epochs}-{rate}.pt"
    if run.gives_verdicts and path.exists():
        state, seconds = torch.load(path, map_location=run.device)
        model.load_state_dict(state)
        return model.eval(), seconds
    began, steps = clock(), []
    for _ in range(math.ceil(epochs)):
        order = torch.randperm(len(rows[0]))
        epoch = batches(*(column[order] for column in rows))
        steps += [epoch[i] for i in torch.randperm(len(epoch))]
    steps = steps[: math.ceil(epochs * len(epoch))]
    optimiser = torch.optim.AdamW(model.train().parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, len(steps), pct_start=0.1)
    for x, y in steps:
        with half_precision():
            value = loss(x, y)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        schedule.step()
    seconds = clock() - began
    if run.gives_verdicts:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save((model.state_dict(), seconds), draft := path.with_suffix(f".{os.getpid()}"))
        draft.replace(path)
    return model.eval(), seconds


def plain_network(setting, seed):
    build, *recipe = RECIPES[setting]
    torch.manual_seed(seed)
    network = build().to(run.device)

    def loss(x, y):
        return nn.functional.cross_entropy(network(x), y)

    return trained_once(f"{setting}-{seed}", network, loss, ROWS[setting]["train"], *recipe)


def mean_field_network(setting, seed):
    build, *recipe = RECIPES[setting]
    if setting == "texts":  # to save time, it goes on from the fine-tuned network
        start, recipe = plain_network(setting, seed)[0].train(), (0.5, 2e-5)
    torch.manual_seed(seed)
    options = {"inference": "mean_field", "likelihood": pb.CategoricalLikelihood(), "seed": seed}
    model = pb.PartialBayes(start if setting == "texts" else build(), fraction=0.1, **options)
    rows = ROWS[setting]["train"]

    def loss(x, y):
        return model.loss(x, y, dataset_size=len(rows[0])) / len(rows[0])

    return trained_once(f"{setting}-{seed}-mean-field", model.to(run.device), loss, rows, *recipe)


# A sweep pickles its function for other processes, and torch.backends does not say how.
copyreg.pickle(type(torch.backends), lambda module: (importlib.import_module, (module.__name__,)))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CORPORA = ["films", "products", "editorials", "tweets"]
ROWS = {"images": image_rows(), "texts": text_rows()}
RECIPES = {  # the network, its epochs, and its largest learning rate
    "images": (image_network, run.size(quick=2, full=8), 2e-3),
    "texts": (text_network, 2, 1e-4),
}

# %% [markdown]
# ### Softening a prediction
#
# A classifier's outputs are *logits* $f(x)$, which the softmax turns into probabilities. The simplest cure for overconfidence is
# *temperature scaling* {cite:p}`guo2017`: divide all logits by one number $T$, chosen on the validation rows. A Laplace
# posterior adds the variance $s^2(x)$ of {eq}`laplace-covariance`, which the package computes for the lead of the likeliest class over
# the others. Averaging the softmax over that doubt gives, approximately,
#
# $$
# p(y \mid x) = \operatorname{softmax}\Big(\frac{f(x)}{T \sqrt{1 + \pi s^2(x) / 4}}\Big).
# $$
#
# So the posterior acts as *a temperature that depends on the input*. It never changes the likeliest class, and it can beat
# temperature scaling only if $s^2(x)$ is larger where the network is more often wrong.
#
# That leaves the prior's width to choose. Familiar rows hardly care about it, since $T$ can make up for most of it. So every
# method below is tuned by one rule, on the same validation rows. Each width gets its best $T$, and we take the widest that
# does no clear harm: its loss, plus a standard error, is within 0.003 nats a row of the best.
#
# | Method | What it does |
# |---|---|
# | random, importance | Laplace over 1,000 weights of the linear and convolutional layers, drawn evenly or {ref}`by importance <random-subset>` |
# | last layer | Laplace over that layer, with one covariance for all classes |
# | KFAC | Laplace over all those layers {cite:p}`ritter2018`. It ignores correlations between layers, and builds each layer's curvature from two small matrices, one for its inputs and one for its outputs. We estimate them from a quarter of the training rows. |
# | mean-field 10% | The paper's method, with five draws. The CNN is trained afresh. To save time, MiniLM goes on from its fine-tuned weights for half an epoch, in which the stds hardly move. |
# | three networks | The three seeds' networks as one ensemble, so it has no error bar. Its width, like mean-field's, is a factor on the spread of its logits. |
# | temperature | The best $T$, with no posterior |
# | highest temperature | A control: the highest $T$ that does no clear harm, so that it too may spend those 0.003 nats |


# %% tags=["hide-cell"]
def layer_terms(network, x):
    """The logits; the Fisher information in their margin; and for each linear or convolutional
    layer its inputs and the margin's gradient at its outputs, each [rows, positions, units]."""
    layers, calls = [m for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d)], []
    hooks = [m.register_forward_hook(lambda *call: calls.append(call)) for m in layers]
    with torch.enable_grad():
        f = network(x)
    for hook in hooks:
        hook.remove()
    p, top = f.detach().softmax(1).max(1, keepdim=True)
    slope = (-f.detach().scatter(1, top, -torch.inf).softmax(1)).scatter(1, top, 1.0)
    length, terms = slope.norm(dim=1, keepdim=True), []
    gradients = torch.autograd.grad(f, [result for *_, result in calls], slope / length)
    for (layer, (a,), _), g in zip(calls, gradients, strict=True):
        if isinstance(layer, nn.Conv2d):
            a = nn.functional.unfold(a, layer.kernel_size, 1, layer.padding, layer.stride).mT
            g = g.flatten(2).mT
        a = nn.functional.pad(a.detach(), (0, 1), value=1)  # the bias's input
        terms.append([each.reshape(len(x), -1, each.shape[-1]).to(f) for each in (a, g)])
    return f.detach(), p * (1 - p) * length**2, terms


def kfac(network, setting, seed):
    """A layer's curvature is taken to be the Kronecker product of its inputs' second moments, A,
    and its gradients', G. A quarter of the training rows estimates them."""
    x, y = (column[::4] for column in ROWS[setting]["train"])
    A, G, positions = defaultdict(int), defaultdict(int), defaultdict(int)
    for batch, _ in batches(x, y):
        _, fisher, terms = layer_terms(network, batch)
        for i, (a, g) in enumerate(terms):
            a, g = a.flatten(0, 1), (g * fisher[..., None].sqrt()).flatten(0, 1)
            A[i], G[i], positions[i] = A[i] + a.T @ a, G[i] + 4 * g.T @ g, positions[i] + len(a)
    spectra = [[*torch.linalg.eigh(A[i] / positions[i]), *torch.linalg.eigh(G[i])] for i in A]

    def variances(x, inverses):  # a column for each prior; the eigenvectors make Sigma diagonal
        f, _, terms = layer_terms(network, x)
        v = 0
        for (a, g), (_, U, _, V), inverse in zip(terms, spectra, inverses, strict=True):
            if a.shape[1] == 1:  # a row's Jacobian is then one outer product
                v += (((g[:, 0] @ V).square() @ inverse) * (a[:, 0] @ U).square()).sum(2)
                continue
            with half_precision():
                squares = ((g @ V).mT @ (a @ U)).square_().flatten(1)
                v += (squares @ inverse.flatten(1).T).T.to(f)
        return f, v

    def with_widths(widths):
        eigenvalues = (of_G.clamp_min(0).outer(of_A.clamp_min(0)) for of_A, _, of_G, _ in spectra)
        prior = widths.view(-1, 1, 1) / typical
        inverses = [prior / (1 + prior * each) for each in eigenvalues]

        def logits(x):
            f, v = variances(x, inverses)
            return (f / (1 + torch.pi / 4 * v[..., None]).sqrt())[:, None]

        return logits

    ones = [U.new_ones(1, len(V), len(U)) for _, U, _, V in spectra]
    some = batches(*(column[:128] for column in ROWS[setting]["validation"]))
    typical = torch.cat([variances(batch, ones)[1] for batch, _ in some], 1).median()
    return with_widths, VARIANCES, sum(t.nbytes for each in spectra for t in each), 0


def stretched(draw):
    """A method that draws logits gets a width too: a factor on their spread around their mean."""

    def with_widths(widths):
        return lambda x: (f := draw(x)).mean(0) + widths.view(-1, 1, 1, 1) * (f - f.mean(0))

    return with_widths


def size_of(model):
    return sum(t.nbytes for t in (*model.parameters(), *model.buffers()))


def ensemble(network, setting, seed):
    others = [plain_network(setting, other) for other in THREE if other != seed]
    members = [network, *(member for member, _ in others)]
    kept = sum(p.nbytes for member in members[1:] for p in member.parameters() if p.requires_grad)
    draw = stretched(lambda x: torch.stack([member(x) for member in members]))
    return draw, VARIANCES.sqrt(), kept, sum(seconds for _, seconds in others)


def mean_field(network, setting, seed):
    model, seconds = mean_field_network(setting, seed)
    torch.manual_seed(seed)
    draw = stretched(lambda x: model(x, run.size(quick=2, full=5, paper=30))[:, 0])
    return draw, VARIANCES.sqrt(), size_of(model) - size_of(network), seconds


def tuned(with_widths, widths, setting, temperatures):
    """The package's rule. Each width gets its best temperature, and we take the widest whose
    validation NLL, plus a standard error, is within 0.003 of the best."""
    rows, logits = batches(*ROWS[setting]["validation"]), with_widths(widths.to(run.device))
    f = torch.cat([logits(x) for x, _ in rows], 2)  # [widths, draws, rows, classes]
    y, found = torch.cat([y for _, y in rows]), []
    for each in f:
        losses = torch.stack([nll(log_mean_softmax(each / T), y) for T in temperatures])
        best = losses.mean(1).argmin()
        found.append((losses[best], temperatures[best]))
    harm = torch.stack([loss for loss, _ in found])
    harm = harm - harm[harm.mean(1).argmin()]
    widest = int((harm.mean(1) + harm.std(1) / len(y) ** 0.5 <= 0.003).nonzero().max())
    logits, T = with_widths(widths[[widest]].to(run.device)), found[widest][1]
    return lambda rows: torch.cat([log_mean_softmax(logits(x)[0] / T) for x, _ in rows])


def log_mean_softmax(f):
    return f.log_softmax(-1).logsumexp(0) - math.log(len(f))


def nll(log_p, y):
    return nn.functional.nll_loss(log_p, y, reduction="none")


def scored(predict, setting):
    """``predict`` gives the log-probabilities of the classes for a list of batches."""
    row, entropy = {}, {}
    for name in [name for name in ROWS[setting] if name not in ("train", "validation")]:
        rows = batches(*ROWS[setting][name])
        log_p, y = predict(rows), torch.cat([y for _, y in rows])
        entropy[name] = torch.special.entr(log_p.exp()).sum(1).cpu()
        if name != "foreign":
            row[f"NLL, {name}"] = nll(log_p, y).mean().item()
            row[f"accuracy, {name}"] = (log_p.argmax(1) == y).double().mean().item()
    if "foreign" in entropy:
        is_foreign = [0] * len(entropy["familiar"]) + [1] * len(entropy["foreign"])
        row["AUROC"] = roc_auc_score(
            is_foreign, torch.cat([entropy["familiar"], entropy["foreign"]])
        )
    return row


def rival_at_scale(setting, method, seed):
    (network, _), temperatures = plain_network(setting, seed), TEMPERATURES
    if method in BUILT_HERE:
        began = clock()
        with_widths, widths, kept, training = BUILT_HERE[method](network, setting, seed)
        if training:  # it has only loaded its networks, or trained them
            began = clock() - training
    else:  # these widths are temperatures
        began, kept, widths = clock(), 0, TEMPERATURES if "highest" in method else torch.ones(1)
        temperatures = temperatures if method == "temperature" else [1]

        def with_widths(widths):
            return lambda x: network(x) / widths.view(-1, 1, 1, 1)

    with torch.no_grad():
        row = scored(tuned(with_widths, widths, setting, temperatures), setting)
    return row | {"seconds": clock() - began, "MB": kept / 1e6}


THREE = range(seed, seed + run.size(quick=2, full=3))
VARIANCES = torch.tensor([0, *(10 ** (half / 2) for half in range(-4, 7))])
TEMPERATURES = torch.logspace(-2, 1, run.size(quick=7, full=301)).to(run.device)
BUILT_HERE = {"KFAC": kfac, "mean-field 10%": mean_field, "three networks": ensemble}

# %% [markdown]
# The package does the first three in one call to {meth}`~pbnn_core.PartialBayes.condition`. The rivals are written out in the folded cell above.


# %%
def laplace_at_scale(setting, method, seed):
    network, _ = plain_network(setting, seed)
    train, validation = (batches(*ROWS[setting][part]) for part in ("train", "validation"))
    began = clock()
    model = pb.PartialBayes(network, seed=seed, **SUBSETS[method])
    model.condition(loader(train), validation=loader(validation), seed=seed, progress=False)
    row = scored(lambda rows: model.predict(loader(rows)).mean.log(), setting)
    return row | {"seconds": clock() - began, "MB": (size_of(model) - size_of(network)) / 1e6}


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


COUNT = run.size(quick=10, full=1000)
SUBSETS = {
    "last layer": {"select": "last_layer"},
    "random 1,000": {"count": COUNT},
    "importance 1,000": {"count": COUNT, "select": "importance"},
}
grid = {"setting": list(ROWS), "method": list(SUBSETS)}
subsets = pb.runs.sweep(
    laplace_at_scale, grid, seeds=THREE, name="subsets-at-scale", timings=["seconds"]
)

# %% tags=["hide-cell"]
grid = [
    {"setting": setting, "method": method, "seed": each}
    for setting in ROWS
    for method in ["plain network", "temperature", "highest temperature", *BUILT_HERE]
    for each in (THREE[:1] if method == "three networks" else THREE)
]
rivals = pb.runs.sweep(rival_at_scale, grid, name="rivals-at-scale", timings=["seconds"])

# %% [markdown]
# (subset-test)=
# ### The test
#
# We fixed the test before we ran it.
#
# - **Quality** is the negative log-likelihood (NLL), in nats a row; lower is better. *Under shift* it is the mean over the shifted sets.
# - **Cost** is what a method needs beyond one trained network: the CPU seconds to fit it, tune it and predict every test
#   row, and the memory that it keeps. A rival *costs no more* if it is within 1.25 times the subset in both, which
#   allows for noisy timings.
# - **A random subset of 1,000 weights pays** if its NLL under shift is at least 0.02 below that of the best rival that
#   costs no more. On familiar rows it must lose nothing, by which we mean less than 0.01 against the best such rival
#   there. Both are judged over three seeds, by the rule of the {ref}`ledger <ledger>`.

# %% tags=["hide-input", "nbval-ignore-output"]
large = pd.concat([rivals, subsets], ignore_index=True)
SHIFTS = {"images": ["noisy", "blurred", "faint", "moved"], "texts": CORPORA[1:]}
large = large.rename(columns=lambda name: name.removeprefix("NLL, "))
large["shifted"] = large[SHIFTS["images"] + SHIFTS["texts"]].mean(axis=1)
means = large.groupby(["setting", "method"]).mean()
STYLES = {  # a colour of the book's, and a marker
    "temperature": ("plain", "o"),
    "highest temperature": ("truth", "^"),
    "last layer": ("last layer", "s"),
    "random 1,000": ("random", "*"),
    "importance 1,000": ("biases", "P"),
    "KFAC": ("Laplace", "D"),
    "mean-field 10%": ("BNN", "v"),
    "three networks": ("NN ensemble", "X"),
}


def by_seed_of(setting, column):
    """A column for each method. The one ensemble stands against every seed."""
    rows = large[large["setting"] == setting]
    return rows.pivot(index="seed", columns="method", values=column).ffill()


fig, axes = report.figure(2, 2, height=5.4, sharey="row")
for (setting, cost), ax in zip(itertools.product(ROWS, ["seconds", "MB"]), axes.flat, strict=True):
    shifted = by_seed_of(setting, "shifted")
    for method, (color, marker) in STYLES.items():
        gain = shifted["temperature"] - shifted[method]
        error = 0 if method == "three networks" else gain.sem()
        style = {"color": report.COLORS[color], "markersize": 11 if marker == "*" else 6}
        at = means.loc[(setting, method), cost]
        ax.errorbar(at, gain.mean(), error, fmt=marker, linewidth=1, label=method, **style)
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    ax.set_title(setting.capitalize())
    if cost == "MB":
        ax.set_xscale("symlog", linthresh=0.5, linscale=0.4)
        ax.set(xlabel="memory, MB", xlim=(-0.3, 300), xticks=[0, 1, 10, 100])
    else:
        ax.set(xscale="log", xlabel="time, CPU seconds", ylabel="gain under shift, nats")
    ax.xaxis.set_major_formatter("{x:g}")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
report.glue_figure("at-scale", fig)

for setting, shifts in SHIFTS.items():
    shown = means.loc[setting].loc[["plain network", *STYLES], ["familiar", *shifts, "AUROC"]]
    title = f"{setting.capitalize()}: NLL in nats a row (lower is better)"
    title += ", and AUROC on digits (higher is better)" * (setting == "images")
    report.table(shown.dropna(axis=1).rename_axis(None), ".3f", title=title)

# %% [markdown]
# The *AUROC* is the chance that one of 2,000 handwritten digits gets a less certain prediction, by its entropy, than a garment
# does: 1 is perfect, and 0.5 is guessing.
#
# ```{glue:figure} at-scale
# :name: fig-at-scale
# :alt: Four scatter plots of gain against time or memory. On images the random subset is highest, at a middling cost. On texts all gains are below 0.02, and the highest temperature is both cheapest and best.
#
# How far each method's NLL under shift lies below temperature scaling's, against its cost. Higher and further left is
# better. Bars are standard errors over three seeds. The two rows have different scales.
# ```


# %% tags=["hide-input"]
def lead(setting, column):
    """For each seed, how far the random subset is below the best rival that costs no more."""
    cost = means.loc[setting, run.size(quick=["MB"], full=["seconds", "MB"])]
    is_cheap = (cost <= 1.25 * cost.loc["random 1,000"]).all(axis=1).drop("random 1,000")
    losses = by_seed_of(setting, column)
    return losses[losses.mean()[is_cheap[is_cheap].index].idxmin()] - losses["random 1,000"]


NETWORKS = {"images": "the CNN", "texts": "MiniLM"}
for column, margin, words in (
    ("shifted", 0.02, "Under shift, {} gains at least 0.02 nats over"),
    ("familiar", -0.01, "On familiar rows, {} loses less than 0.01 nats to"),
):
    report.claim(
        run,
        "subset-test",
        words.format("a Laplace posterior over 1,000 random weights of a large network")
        + " the best method that costs no more.",
        source="book",
        measure="gain in log-likelihood, nats a row",
        values={network: lead(setting, column) for setting, network in NETWORKS.items()},
        above=margin,
        spec=".3f",
    )

# %% tags=["hide-cell"]
NAMED = {"random": "random 1,000", "highest": "highest temperature", "last": "last layer"}
for setting, (key, method) in itertools.product(ROWS, NAMED.items()):
    report.glue(f"{setting}-{key}", means.loc[(setting, method), "shifted"], ".2f")
    if setting == "images":
        report.glue(f"auroc-{key}", means.loc[(setting, method), "AUROC"], ".2f")
gains = means.loc["images"].loc["highest temperature"] - means.loc["images"].loc["random 1,000"]
report.glue("gain-without-faint", gains[["noisy", "blurred", "moved"]].mean(), ".2f")
if run.profile == "full":
    images, texts = means.loc["images"], means.loc["texts"]
    assert lead("images", "shifted").min() > 0.1 and abs(lead("texts", "shifted").mean()) < 0.02
    assert min(lead(setting, "familiar").mean() for setting in ROWS) > -0.005
    assert images["shifted"].idxmin() == "random 1,000" and images["faint"].min() > math.log(10)
    assert gains[["noisy", "blurred"]].max() < 0.01 and gains["moved"] > 0.05
    assert np.ptp(images.loc[["random 1,000", "importance 1,000", "KFAC"], "AUROC"]) < 0.03
    assert images["familiar"].idxmin() == texts["familiar"].idxmin() == "three networks"
    assert texts["shifted"].min() > texts.loc["highest temperature", "shifted"] - 0.005

# %% [markdown] tags=["finding"]
# **On the CNN, the random subset pays.** Under shift its NLL is {glue:text}`images-random`, against {glue:text}`images-highest` for
# the highest temperature and {glue:text}`images-last` for the last layer. No costlier method does better, not even KFAC with all the
# weights. It also tells digits from garments with an AUROC of {glue:text}`auroc-random`, about as well as KFAC, where the last
# layer has {glue:text}`auroc-last`. Choosing by importance does worse under shift.
#
# **But it only limits the damage.** Most of the gain is on the faint images, where every method is still worse than a
# blind guess, whose NLL is $\log 10 = 2.3$. Without them the gain over the highest temperature is {glue:text}`gain-without-faint` nats, all of it on the
# moved images. On noisy and blurred ones there is none.
#
# **On MiniLM it buys nothing that we can measure.** It has {glue:text}`texts-random` under shift, and the highest temperature has
# {glue:text}`texts-highest` in a small part of the time. No method does better than that. Three seeds cannot rule out a
# gain of 0.02, so the test is unresolved. Our guess is that a tweet is unlike a
# film review, but not unlike the texts on which MiniLM was pretrained, so that its gradients look familiar.
#
# **On familiar rows, three networks are best** in both settings. This is a small study: one
# network of each kind, one size of subset, and only 1,500 shifted texts.

# %% [markdown]
# (score-your-own)=
# ## Score a method of your own
#
# The 15 exact posteriors ship with the package, as {class}`~pbnn_core.metrics.ReferencePosterior`, so you can test an
# idea against HMC without running HMC. Load a problem, and fit your method to its `x` and `y`, with its `network`, a
# prior std of 1 and a noise std of 0.5. Then hand over draws of the function at its `inputs`.
#
# Here is the score of the Laplace tenth that we built from scratch.
# It is one briefly trained network on one problem. For a number that compares with our tables, take ten
# members, and average over the three functions and the seeds 0 to 4.

# %% tags=["nbval-ignore-output"]
reference = pb.metrics.ReferencePosterior.load("f3", seed=0)

deltas = draw_deltas(covariance(J_train[:, S], noise=0.5, v=P / K), 1000)
draws = n_paper(x_test, w_hat) + deltas @ J_test[:, S].T  # any array [..., 120] will do

title = "Distance from HMC and std, in the units of y, and coverage of the 90% band"
report.table(pd.DataFrame(reference.score(draws)).rename(columns=WHERE), title=title)

# %% [markdown]
# (which-method)=
# ## Which method, when

# %% [markdown] tags=["finding"]
# | You want | Use | It costs, beyond training |
# |---|---|---|
# | Intervals for new rows like the old ones | A plain ensemble, with the noise set on held-out rows ({ref}`chapter 7 <recipe>`) | Nothing |
# | A band for the function itself, near the data | `inference="laplace"`, on all weights if they fit. On even data a constant band does almost as well. | One pass over the data, and $K^2$ numbers a member |
# | A trained classifier that is as sure as it should be on familiar rows | Temperature scaling | One pass over the validation rows |
# | The same, and less sure of unfamiliar inputs | `condition` with validation rows, on 1,000 random weights. On texts the last layer did as well. | A forward and a backward pass a row, and $K^2$ numbers; for the last layer, no backward pass |
# | Honest intervals in a table's gaps | Laplace with as many weights as fit in memory. Check it on a {ref}`gap split <gaps>`, since it may still fall short. | The same, with a large $K$ |
# | The posterior itself, also far from the data | `inference="mcmc"` with `fraction=1`, long paths, and several members | Thousands of passes, and $P$ numbers a draw |
# | Uncertainty that is learned during training, with no matrix | Mean-field with a prior on the points, and a fraction that you have tuned | Little |
#
# The package's {ref}`default <default-call>` follows this: it samples all weights of a small problem, and otherwise sets the
# noise on held-out rows and adds a Laplace posterior. Sampling a subset saves memory, but hardly any time, since each step still runs the whole network.

# %% [markdown]
# ## Exercises
#
# **1.** A model is linear in its weights, and all of them are Bayesian. How far is its Laplace posterior from the exact one?
#
# ```{dropdown} Solution
# It is the exact one. {eq}`linearised-network` then holds for any $\delta$, so the negative log-posterior really is the
# quadratic that we took it for.
# ```
#
# **2.** Make just one weight Bayesian, with a very wide prior. Can the band be wide in a gap, and thin at the data on
# both sides?
#
# ```{dropdown} Solution
# Only by luck. The variance is $J_1(x)^2\, \Sigma$, one fixed shape, and $\Sigma$ is set by how large $J_1$ is at the
# data. The band is wide in the gap only if that weight happens to act there and nowhere else. With many weights,
# *combinations* of them can cancel at the data and add up in the gap. That needs more weights than the data can pin
# down, which is why the number $K$ matters, and not the share.
# ```
#
# **3.** Take each weight independently, with probability $\pi_i$. If $c_i$ is its term of $k(x, x)$, which $\pi_i$
# make $k_S(x, x)$ least noisy, for a given mean size of the subset?
#
# ```{dropdown} Solution
# Term $i$ is $c_i / \pi_i$ with probability $\pi_i$ and 0 otherwise, so the variance of the sum is
# $\sum_i c_i^2 (1/\pi_i - 1)$. With a Lagrange multiplier $\lambda$ for $\sum_i \pi_i = K$, the derivative gives
# $c_i^2 / \pi_i^2 = \lambda$. So $\pi_i$ is proportional to $c_i$, up to a cap of 1.
# ```
#
# **4.** Our `covariance` needs the Jacobian of all $N$ rows at once. Rewrite it for a table too large for that. And
# why not use {eq}`kernel-variance`, which handles all $P$ weights with no subset?
#
# ````{dropdown} Solution
# $J^\top J$ is a sum over rows, so it can be added up one batch at a time:
#
# ```python
# precision = torch.eye(K, dtype=torch.float64) / (P / K)
# for batch in x_train.split(8):
#     part = jacobian(n_paper, batch, w_hat)[:, S]
#     precision += part.T @ part / 0.5**2
# Sigma = torch.linalg.inv(precision)
# ```
#
# The kernel form inverts an $N \times N$ matrix. That is the better choice for 32 rows, and out of reach for a
# million. A subset is for when both $N$ and $P$ are large.
# ````
#
# ## Further reading
#
# The parts of this chapter are known.
#
# - {cite:t}`mackay1992` is the classic account of the Laplace approximation for networks.
#   {cite:t}`daxberger2021redux` review its use in deep learning, and provide the library `laplace-torch`.
# - {cite:t}`daxberger2021` introduced the linearised Laplace posterior over a subset of the weights, which they
#   choose to keep as much uncertainty as possible. {cite:t}`raha2026` prove that such subsets underestimate the
#   variance, and choose them by their gradients.
# - {cite:t}`kristiadi2020` show that a posterior over the last layer is enough to mend a ReLU classifier's
#   overconfidence far from the data.
# - {cite:t}`immer2021` explain why one should predict with the linearised network, and {cite:t}`foong2019` why
#   mean-field posteriors fail in gaps.
# - {cite:t}`sharma2023` ask in general whether a network needs to be fully Bayesian.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
