# %% [markdown]
# # The family of score estimators
#
# The last chapter built one estimator of a score, SSGE, and left us to guess a kernel's width and a number of terms. There are
# several other estimators, each with settings of its own. How do they differ, and which should you use?
#
# They all minimise one loss. The kernel estimators even solve one linear equation, and differ only in the kernel and in how they
# regularise it {cite:p}`zhou2020`. The same loss lets held-out samples choose the settings, with no knowledge of the truth.

# %% [markdown] tags=["finding"]
# That tuning matters. In {ref}`our comparison <gaussian-map>` a tuned kernel usually beats a Gaussian
# fitted to the samples. With their default settings, the kernels do worse than that Gaussian on average.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import time

import numpy as np
import pandas as pd
import torch
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report, scores

run = pb.runs.start(profile, device, seed)
torch.set_default_dtype(torch.float64)
seeds = range(seed, seed + run.size(quick=1, full=10))

# %% [markdown]
# (one-equation)=
# ## A loss that needs no truth
#
# In this chapter $s$ is an estimate, and $s_q$ the true score. If we knew $s_q$ at the samples, we would fit $s$ to it by least squares. We do not, but let us write
# down that loss anyway, and expand the square:
#
# $$
# \begin{aligned}
# \tfrac12 \E_q|s - s_q|^2 ={}& \tfrac12 \E_q|s|^2 - \E_q[s \cdot s_q] \\
# & + \tfrac12 \E_q|s_q|^2.
# \end{aligned}
# $$
#
# The first term needs only samples. The last does not depend on $s$. And the middle one is an inner product with the score, which
# Stein's identity {eq}`stein-identity` can measure: coordinate by coordinate, it gives $-\E_q[s \cdot s_q] = \E_q[\nabla \cdot s]$.
# Here $\nabla \cdot s = \sum_i \partial s_i / \partial x_i$ is the *divergence* of vector calculus, which has nothing to do with the KL
# divergence. The truth has dropped out:
#
# $$
# \begin{aligned}
# &\tfrac12 \E_q|s - s_q|^2 \\
# &\quad = \E_q\big[\tfrac12 |s|^2 + \nabla \cdot s\big] + \text{constant}.
# \end{aligned}
# $$ (score-matching)
#
# This is the **score-matching loss** of {cite:t}`hyvarinen2005`. It asks for arrows that are short at the samples and that converge
# on them, as they do at the top of a hill. We check it on the last chapter's banana, with $\sin x$ as an arbitrary wrong score.
# Subtracting the true score's loss removes the constant.

# %%
banana = pb.datasets.toy_density("banana")
many = banana.sample(100_000, seed=seed)

loss = (many.sin() ** 2 / 2 + many.cos()).sum(1)  # the derivative of sin is cos
assert_close(loss, scores.score_matching_loss(torch.sin, many))

gap = (loss - scores.score_matching_loss(banana.score, many)).mean()
half_squared_error = (many.sin() - banana.score(many)).square().sum(1).mean() / 2
print(f"by score matching {gap:.1f}, from the truth {half_squared_error:.1f}")
assert abs(gap / half_squared_error - 1) < 0.03

# %% [markdown]
# ## Minimising it in one dimension
#
# Return to the two modes, with $M = 200$ samples. Stack a few *basis functions* in a vector $h(x)$, and look for a score of the form
# $s(x) = c^\top h(x)$. In one dimension the divergence is just the slope, $c^\top h'(x)$. With means over the samples in place of
# expectations, the loss is a quadratic in $c$:
#
# $$
# \begin{aligned}
# \text{loss}(c) &= \tfrac12\, c^\top A\, c + b^\top c, \\
# A &= \frac1M \sum_m h(x_m)\, h(x_m)^\top, \\
# b &= \frac1M \sum_m h'(x_m).
# \end{aligned}
# $$
#
# Its minimum solves $A c = -b$. As in linear regression, we may add a penalty $\tfrac12 \gamma |c|^2$ on large coefficients. The number
# $\gamma$ is called a **ridge**, and it changes the equation to
#
# $$
# (A + \gamma I)\, c = -b.
# $$ (normal-equation)
#
# You have met two cases already, both with no ridge. If the basis is orthonormal, then $A = I$ and $c = -b$, which is SSGE's series {eq}`spectral-expansion`. And if
# it is $h = (1, x)$, the solution is the line $(\hat\mu - x) / \hat\sigma^2$, with the samples' mean and variance (exercise 1). So **a fitted Gaussian is
# the best linear score**, whatever the shape of the distribution.

# %%
modes = pb.datasets.toy_density("two modes", 1)
x, grid = modes.sample(200, seed=seed), torch.linspace(-6, 6, 201)[:, None]


def match(basis, x, ridge=0.0):
    """`basis` maps points [N, 1] to its values and slopes there, each [N, J]."""
    h, slopes = basis(x)
    A, b = h.T @ h / len(x), slopes.mean(0)
    c = torch.linalg.solve(A + ridge * torch.eye(len(b)), -b)
    return lambda z: basis(z)[0] @ c[:, None]


def line(x):
    one = torch.ones_like(x)
    return torch.cat([one, x], 1), torch.cat([0 * one, one], 1)


fitted_line = match(line, x)
rise = (fitted_line(torch.ones(1, 1)) - fitted_line(torch.zeros(1, 1))).item()
report.numbers(slope=rise, minus_one_over_variance=-1 / x.var(correction=0))
assert_close(fitted_line(grid), scores.Gaussian(shrink=False).fit(x)(grid))

# %% [markdown]
# A line cannot follow two modes, so we also try bell-shaped bumps, $e^{-(x - t)^2}$ around a centre $t$: first four, widened a little,
# and then a hundred (`hundred` in the code).


# %% tags=["hide-input"]
def bumps(centres, width, height=1.0):
    def basis(x):
        h = height * (-(((x - centres) / width) ** 2)).exp()
        return h, -2 * (x - centres) / width**2 * h

    return basis


centres = torch.linspace(-9, 9, 100)
hundred = bumps(centres, 1, height=((2 / np.pi) ** 0.5 * (centres[1] - centres[0])) ** 0.5)
panels = {
    "a line: the fitted Gaussian": match(line, x),
    "4 bumps": match(bumps(torch.tensor([-4.0, -1, 1, 4]), 1.5), x),
    "100 bumps, ridge 0.00001": match(hundred, x, 1e-5),
    "100 bumps, ridge 0.02": match(hundred, x, 0.02),
}
fig, axes = report.figure(2, 2, height=4.4, sharex=True, sharey=True)
for ax, (title, score) in zip(axes.flat, panels.items(), strict=True):
    ax.plot(grid, modes.score(grid), color=report.COLORS["truth"], label="true score")
    ax.plot(grid, score(grid), color=report.COLORS["Tikhonov"], lw=1.8, label="estimate")
    ax.plot(x, [-4.6] * len(x), "|", color=report.COLORS["data"], alpha=0.5)
    ax.set(title=title, xlim=(-6, 6), ylim=(-5, 5))
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
fig.supxlabel("$x$", fontsize="medium")
fig.supylabel("score", fontsize="medium")
report.glue_figure("basis-scores", fig)

# %% [markdown]
# ```{glue:figure} basis-scores
# :name: fig-basis-scores
# :alt: Four estimates of the score of two modes. A line misses its bends. Four bumps follow them. A hundred bumps with almost no ridge oscillate wildly, and with a moderate ridge they follow the score among the samples.
#
# Four solutions of {eq}`normal-equation` from the same samples, which the ticks show. A rich basis needs a ridge.
# ```
#
# Four bumps do well, but only because we knew where to put them. The last panel needs no such knowledge: put bumps everywhere, and let
# the ridge keep them in check.
#
# ## From bumps to kernels
#
# In $d$ dimensions, "everywhere" takes exponentially many bumps. Fortunately we never need them one by one. Write
# $k(z, x) = h(z)^\top h(x)$, and multiply {eq}`normal-equation` on the left by $h(z)^\top$, for any point $z$. Its three terms become
#
# $$
# \begin{aligned}
# h(z)^\top A\, c &= \frac1M \sum_m k(z, x_m)\, s(x_m), \\
# h(z)^\top \gamma\, c &= \gamma\, s(z), \\
# h(z)^\top b &= \frac1M \sum_m \frac{\partial}{\partial x_m} k(z, x_m).
# \end{aligned}
# $$
#
# Only the function $k$ is left, and it is a kernel. For closely spaced bumps the sum $h(z)^\top h(x)$ becomes an integral over their
# centres, which is proportional to $e^{-(z - x)^2 / 2}$: the Gaussian kernel of the last chapter.
#
# In $d$ dimensions each basis function gives a vector, so the kernel $\mathcal K(z, x) = \sum_j h_j(z)\, h_j(x)^\top$ is a $d \times d$ matrix,
# and the derivative is a divergence. Call the first term $L s$ and the third $\zeta$. This is the equation of the whole family:
#
# $$
# \begin{aligned}
# (L + \gamma)\, s &= -\zeta, \\
# (L s)(z) &= \frac1M \sum_m \mathcal K(z, x_m)\, s(x_m), \\
# \zeta(z) &= \frac1M \sum_m \nabla_{x_m} \cdot \mathcal K(z, x_m).
# \end{aligned}
# $$ (kernel-field)
#
# At the samples, $L$ is the last chapter's kernel matrix $K$ over $M$, and $\zeta$ is its $G$ over $M$. So we solve $M$ linear equations for
# $s$ there. The first line then gives it anywhere else, as $s = -(L s + \zeta) / \gamma$.


# %%
def kernel_terms(z, x):
    """For a Gaussian kernel of width 1: the matrix of L, [N, M], and zeta, [N, d]."""
    L = (-(torch.cdist(z, x) ** 2) / 2).exp() / len(x)
    return L, L.sum(1, keepdim=True) * z - L @ x


L, zeta = kernel_terms(x, x)
at_samples = torch.linalg.solve(L + 0.02 * torch.eye(len(x)), -zeta)
L, zeta = kernel_terms(grid, x)
anywhere = -(L @ at_samples + zeta) / 0.02

from_bumps = match(hundred, x, ridge=0.02)(grid)
report.numbers(z=grid[50:151:50], kernel=anywhere[50:151:50], bumps=from_bumps[50:151:50])
assert_close(anywhere, from_bumps, atol=1e-5, rtol=0)

# %% tags=["hide-cell"]
diagonal = {"kernel": "gaussian", "width": 1, "curl_free": False}  # the package's names for it
assert_close(anywhere, scores.Tikhonov(ridge=0.02, tolerance=1e-12, **diagonal).fit(x)(grid))

# %% [markdown]
# There are two natural ways to make the matrix $\mathcal K$ from an ordinary kernel $k$.
#
# - The **diagonal kernel** $k(z, x)\, I$ estimates each coordinate of the score by itself. SSGE uses it, and so does our code; `**diagonal` asks the package for it.
# - The **curl-free kernel** $\nabla_z \nabla_x^\top k(z, x)$ takes the *gradients* of the bumps as its basis. Every estimate is then the
#   gradient of some function, as a true score is. That leaves one function to learn in place of $d$, which should help when $d$ is large.
#   The price is a system of $M d$ equations.
#
# (filters)=
# ## Four ways to regularise
#
# Why did the fit with almost no ridge oscillate? Split $\zeta$ along the eigenfunctions of $L$. To solve $L s = -\zeta$, we divide each part by its
# eigenvalue $\lambda$. The wiggly eigenfunctions have tiny eigenvalues, so whatever noise $\zeta$ has along them is magnified enormously.
#
# Every cure replaces $1 / \lambda$ by a **filter** $\varphi(\lambda)$, which is close to $1 / \lambda$ when $\lambda$ is large, and stays bounded
# when it is small. The product $\lambda\, \varphi(\lambda)$ is the share of each part that the estimator keeps.


# %% tags=["hide-input"]
def nu_filter(lam, T):
    former = now = 0 * lam
    for n in range(1, T + 1):
        shared = (2 * n + 1) / ((n + 1) * (2 * n + 3))
        momentum = shared * (n - 1) * (2 * n - 3) / (2 * n - 1)
        former, now = now, now + momentum * (now - former) + shared * 4 * n * (1 - lam * now)
    return now


lam = torch.logspace(-4, 0, 400)
shares = {
    "SSGE": ((lam > 0.01).double(), "cut-off at 0.01", "-"),
    "Tikhonov": (lam / (lam + 0.01), "ridge of 0.01", "--"),
    "Landweber": (1 - (1 - lam) ** 100, "100 steps", "-."),
    "ν-method": (lam * nu_filter(lam, 10), "10 steps", "-"),
}
fig, ax = report.figure(height=3.2)
for name, (share, setting, style) in shares.items():
    ax.plot(lam, share, style, color=report.COLORS[name], label=f"{name}, {setting}")
ax.set(xscale="log", xlabel=r"eigenvalue $\lambda$")
ax.set_ylabel(r"share kept, $\lambda\,\varphi(\lambda)$")
fig.legend(loc="outside upper center", ncols=2)
report.glue_figure("filters", fig)

# %% [markdown]
# ```{glue:figure} filters
# :name: fig-filters
# :alt: Four curves that rise from 0 to 1 around an eigenvalue of 0.01. SSGE's is a step, two are smooth, and the nu-method's overshoots a little.
#
# Four estimators, one idea: keep the smooth parts, on the right, and drop the wiggly ones, on the left.
# ```
#
# **SSGE** keeps the parts with the largest $J$ eigenvalues whole, and drops the rest. A ridge fades them out instead, which is known as
# **Tikhonov** regularisation. (With a curl-free kernel, it is the talk's *kernel exponential family*.) Its filter is
#
# $$
# \varphi(\lambda) = \frac1{\lambda + \gamma}.
# $$ (tikhonov)
#
# We apply both filters to 50 samples of the banana. Each of the next cells prints the estimated score at the first sample, beside the package's, and checks all 50.

# %%
x = banana.sample(50, seed=seed)
L, zeta = kernel_terms(x, x)
lam, U = torch.linalg.eigh(L)


def filtered(phi):
    return -U @ (phi[:, None] * (U.T @ zeta))


kept = lam > 0.01
ssge = scores.SSGE(terms=int(kept.sum()), width=1)
tikhonov = scores.Tikhonov(ridge=0.01, tolerance=1e-12, **diagonal)
for phi, estimator in [(kept / lam, ssge), (1 / (lam + 0.01), tikhonov)]:
    s, package = filtered(phi), estimator.fit(x).at_samples()
    print(type(estimator).__name__)
    report.numbers(ours=s[0], package=package[0])
    assert_close(s, package)

# %% [markdown]
# Both need to factorise a matrix, which is costly when it has $M d$ rows. **Landweber's** method only multiplies by it. It runs gradient descent on the
# coefficients, $c \leftarrow c - (A c + b)$, from zero, and stops early. Each step removes a share $\lambda$ of what is left to fit along an eigenfunction, so after $T$ steps
# $(1 - \lambda)^T$ is left:
#
# $$
# \begin{gathered}
# s \leftarrow s - (L s + \zeta), \\
# \varphi(\lambda) = \frac{1 - (1 - \lambda)^T}{\lambda}.
# \end{gathered}
# $$ (landweber)
#
# Parts with $\lambda$ well below $1 / T$ have had no time to grow. So stopping after $T$ steps acts like a ridge of $1 / T$.

# %%
s = torch.zeros_like(x)
for _ in range(100):
    s = s - (L @ s + zeta)

package = scores.Landweber(steps=100, **diagonal).fit(x).at_samples()
report.numbers(ours=s[0], package=package[0])
assert_close(s, package)
assert_close(s, filtered((1 - (1 - lam) ** 100) / lam))

# %% [markdown]
# A small ridge then takes many steps. The **ν-method** adds momentum, and does in $T$ steps what Landweber's does in about $T^2$. Its coefficients
# come from the theory of orthogonal polynomials, and we only quote them, for the usual choice $\nu = 1$. Starting from $s_0 = 0$,
#
# $$
# \begin{aligned}
# s_n ={}& s_{n-1} + u_n\, (s_{n-1} - s_{n-2}) \\
# & - \omega_n\, (L s_{n-1} + \zeta), \\
# u_n ={}& \frac{(n - 1)(2n - 3)(2n + 1)}{(n + 1)(2n + 3)(2n - 1)}, \\
# \omega_n ={}& \frac{4n\, (2n + 1)}{(n + 1)(2n + 3)}.
# \end{aligned}
# $$ (nu-method)

# %%
former = s = torch.zeros_like(x)
for n in range(1, 11):
    shared = (2 * n + 1) / ((n + 1) * (2 * n + 3))
    u, omega = shared * (n - 1) * (2 * n - 3) / (2 * n - 1), shared * 4 * n
    former, s = s, s + u * (s - former) - omega * (L @ s + zeta)

package = scores.NuMethod(steps=10, **diagonal).fit(x).at_samples()
report.numbers(ours=s[0], package=package[0])
assert_close(s, package)
assert_close(s, filtered(nu_filter(lam, 10)))

# %% [markdown]
# (stein-gradient)=
# ### The Stein estimator
#
# {cite:t}`li2018` reached a member of the family by another road. Apply Stein's identity to each of the $M$ functions $k(\cdot, x_m)$, with sample
# means for expectations. That gives $K S \approx -G$, where the rows of $S$ are the scores at the samples. Solve it with a ridge $\eta$:
#
# $$
# S = -(K + \eta I)^{-1} G.
# $$ (stein-estimator)
#
# Divide $K$, $\eta$ and $G$ by $M$, and you see that this **Stein estimator** is Tikhonov's, with a diagonal kernel and $\gamma = \eta / M$. It is
# solved at the samples only. To reach a new point, it {ref}`adds that point to the samples <family-new-point>`.

# %%
K, G, eta = len(x) * L, len(x) * zeta, 0.1
S = -torch.linalg.solve(K + eta * torch.eye(len(x)), G)
package = scores.Stein(ridge=eta, width=1).fit(x).at_samples()
report.numbers(ours=S[0], package=package[0])
assert_close(S, package)

# %% [markdown]
# (denoiser)=
# ### A network instead
#
# One estimator in the talk uses no kernel. Add Gaussian noise of std $\tau$ to the samples, and train a network $r$ to recover each clean $x$ from its
# noisy copy $z$. Such a **denoising autoencoder** must move points toward where the data are dense, which is the direction of the score
# {cite:p}`vincent2011,alain2014`.
#
# To make that exact, differentiate the density of the noisy copies, $q_\tau(z) = \E_x[\N(z; x, \tau^2 I)]$. Each Gaussian gains a factor
# $(x - z) / \tau^2$. Dividing by $q_\tau(z)$ turns the average into one over the posterior of $x$ given $z$, so the score is
# $(\E[x \mid z] - z) / \tau^2$. And $\E[x \mid z]$ is the best denoiser under squared loss. Hence
#
# $$
# \nabla \log q_\tau(z) = \frac{r(z) - z}{\tau^2}.
# $$ (denoising)
#
# This is the score of the *blurred* distribution. A small $\tau$ blurs less, but magnifies the network's errors more. We check the formula with
# $q$ spread evenly over our 50 samples, for which the best denoiser is a weighted mean.

# %%
tau, z = 0.5, torch.tensor([0.3, -0.2], requires_grad=True)
log_weights = -(z - x).square().sum(1) / (2 * tau**2)
(noisy_score,) = torch.autograd.grad(log_weights.logsumexp(0), z)
r = log_weights.softmax(0) @ x
report.numbers(from_the_denoiser=(r - z) / tau**2, from_the_density=noisy_score)
assert_close((r - z) / tau**2, noisy_score)

# %% [markdown]
# (held-out-scores)=
# ## Letting held-out samples choose
#
# Every estimator has a setting that trades bias against noise, and there is no truth to tune it by. But {eq}`score-matching` *is* the error, up to a
# constant, and samples can estimate it. They must be samples that the fit has not seen, just as in regression. Here are the hundred bumps again, at
# many ridges.

# %% tags=["hide-input"]
x, held_out = modes.sample(400, seed=seed).split(200)
mass = modes.log_prob(grid).softmax(0)
ridges, curves = torch.logspace(-4, 0.5, run.size(quick=4, full=40)), []
for ridge in ridges:
    score = match(hundred, x, ridge)
    exact = mass @ (score(grid) ** 2 / 2 - score(grid) * modes.score(grid))[:, 0]
    curves.append([exact, *(scores.score_matching_loss(score, p).mean() for p in (held_out, x))])

fig, ax = report.figure(height=3.1)
looks = [
    ("exact", report.COLORS["truth"], "-"),
    ("200 held-out samples", "#0072b2", "--"),
    ("200 fitted samples", "#d55e00", "-."),
]
for curve, (label, color, style) in zip(torch.tensor(curves).T, looks, strict=True):
    ax.plot(ridges, curve, style, color=color, label=label, marker="o", markevery=[curve.argmin()])
ax.set(xscale="log", xlabel=r"ridge $\gamma$", ylabel="score-matching loss", ylim=(-0.8, 0.4))
fig.legend(loc="outside upper center", ncols=3, columnspacing=1)
report.glue_figure("held-out-loss", fig)

# %% [markdown]
# ```{glue:figure} held-out-loss
# :name: fig-held-out-loss
# :alt: Three curves of loss against the ridge. The exact and the held-out curves have a minimum at a moderate ridge. The curve on the fitted samples keeps falling as the ridge shrinks.
#
# The loss on the fitted samples always prefers a smaller ridge. The held-out loss follows the exact one, with some noise. Dots mark the minima.
# ```
#
# *Cross-validation* holds out each part of the samples in turn, and averages the losses. {func}`~pbnn_core.scores.auto` uses it to choose among
# the ν-method, the Stein estimator and SSGE, and among their widths and regularisers. We call its choice the **tuned kernel**.
#
# Our control deserves the same care. A fitted Gaussian's score needs the *inverse* of the samples' covariance $\hat\Sigma$. Unless $M$ is much
# larger than $d$, some directions look far thinner than they are, and the inverse blows up along them. The usual remedy is to *shrink* the
# covariance toward a multiple of the identity {cite:p}`ledoit2004`. So {class}`~pbnn_core.scores.Gaussian` has a ridge $\gamma$ and a scale $\kappa$,
# and cross-validates both:
#
# $$
# s(z) = -\kappa\, (\hat\Sigma + \gamma I)^{-1} (z - \hat\mu).
# $$ (shrunk-gaussian)
#
# This is the fitted Gaussian for the rest of the chapter. Here is its relative error, which is 1 for an estimate that always answers zero, from 40
# samples of a standard Gaussian in 30 dimensions.


# %%
def error(estimate, truth):
    return (estimate - truth).square().sum() / truth.square().sum()


x, z = torch.randn(2, 40, 30)
shrunk, unshrunk = scores.Gaussian().fit(x), scores.Gaussian(shrink=False).fit(x)
print(f"shrunk {error(shrunk(z), -z):.2f}, not shrunk {error(unshrunk(z), -z):.0f}")
assert error(shrunk(z), -z) < 0.15 and error(unshrunk(z), -z) > 1

# %% tags=["hide-cell"]
# The score's matrix has the form above: its inverse is Sigma / c plus a multiple of I.
inverse, Sigma = -shrunk(x.mean(0) + torch.eye(30)).inverse(), x.T.cov(correction=0)
rest = inverse - Sigma * inverse[0, 1] / Sigma[0, 1]
assert_close(rest, rest[0, 0] * torch.eye(30))

# %% [markdown]
# (properties)=
# ## What more samples buy, and what they cost
#
# {cite:t}`shi_talk` quotes theory by which the square root of a kernel estimator's error falls as $M^{-a}$, with a *rate* $a$ between $1/4$ and
# $1/2$. We measure it on the banana. The theory assumes the best regulariser for each $M$, so we choose it by the true error, on separate samples.

# %% tags=["hide-input"]
SETTINGS = {  # from the strongest regularisation to the weakest
    "Gaussian": [scores.Gaussian()],
    "SSGE": [scores.SSGE(bandwidth=1, terms=J) for J in (4, 6, 9, 13, 19, 28)],
    "Stein": [scores.Stein(bandwidth=1, ridge=8.1 / 3**i) for i in range(6)],
    "Tikhonov": [scores.Tikhonov(ridge=0.1 / 2.5**i, tolerance=1e-5) for i in range(7)],
    "ν-method": [scores.NuMethod(steps=T) for T in (4, 6, 9, 13, 19, 28, 42)],
}
COUNTS = run.size(quick=[16, 32], full=[32, 64, 128, 256, 512], paper=[2**i for i in range(5, 14)])


def converge(method, M, seed):
    repeats = run.size(quick=1, full=max(1, 256 // M))  # small samples are noisier, and cheaper
    x = banana.sample(repeats * M, seed=10_000 * seed + M).view(repeats, M, 2).to(run.device)
    z = banana.sample(run.size(quick=50, full=1000), seed=seed).to(run.device)
    at_x, at_z = banana.score(x), banana.score(z).expand(repeats, -1, 2)
    return [
        {
            "setting": setting,
            "new": error(estimator.fit(x)(z), at_z),
            "own": error(estimator.at_samples(), at_x),
        }
        for setting, estimator in enumerate(SETTINGS[method][: run.size(quick=2, full=7)])
    ]


fits = pb.runs.sweep(converge, {"method": list(SETTINGS), "M": COUNTS}, seeds=seeds, name="rates")
by_size = [fits["method"], fits["M"]]
elsewhere = fits.groupby([*by_size, "setting"])["new"].transform("sum") - fits["new"]
tuned = fits.loc[elsewhere.groupby([*by_size, fits["seed"]], sort=False).idxmin()]

fig, ax = report.figure(height=3.2)
for name, marker in zip(SETTINGS, "soD^v", strict=True):
    curve = tuned[tuned["method"] == name].groupby("M")["new"].mean()
    label = name.replace("Gaussian", "fitted Gaussian")
    ax.loglog(curve, marker=marker, color=report.COLORS[name], label=label)
ax.set(xlabel="samples $M$", ylabel="relative error")
ax.minorticks_off()
ax.set_xticks(COUNTS, map(str, COUNTS))
ax.set_yticks([0.1, 0.2, 0.4, 0.8], ["0.1", "0.2", "0.4", "0.8"])
fig.legend(loc="outside right center")
report.glue_figure("properties", fig)

# %% [markdown]
# ```{glue:figure} properties
# :name: fig-properties
# :alt: Error against the number of samples, on log scales. It falls steadily and at much the same slope for the four kernel estimators, and stays level for the fitted Gaussian.
#
# The error on the banana at 1,000 new points, as a mean over ten seeds. Here and below, Tikhonov and the ν-method use curl-free kernels.
# ```

# %% [markdown] tags=["finding"]
# The four kernel estimators improve alike. Their rates run from {glue:text}`rate-low` to {glue:text}`rate-high`, at the slow end of the
# talk's range. At $1/4$, cutting the error to a quarter takes 16 times the samples. Each does about as well at new points as at its own samples. The fitted
# Gaussian does not improve, since no line fits a banana's score.
#
# The kernel estimators' {ref}`time <family-cost>` grows about linearly with the dimension. Tikhonov's is cubic, as the talk says, only if its
# equations are solved directly.

# %% [markdown]
# (grid-and-spiral)=
# ## The width matters
#
# {cite:t}`kscore` have two benchmarks. The *grid* is a mixture of $d$ unit Gaussians, centred on random corners of the unit cube in $d$ dimensions, with
# 128 samples. The *spiral* is a thin curve in the plane, with 200. From here on, no estimator sees the truth.

# %% tags=["hide-input"]
METHODS = {
    "Gaussian": scores.Gaussian,
    "SSGE": scores.SSGE,
    "Stein": scores.Stein,
    "Tikhonov": scores.Tikhonov,
    "ν-method": scores.NuMethod,
}
BENCHMARKS = [{"target": "grid", "d": d} for d in run.size(quick=[], full=[2, 8, 32, 128])]
plane = torch.cartesian_prod(*[torch.linspace(-32, 32, run.size(quick=9, full=29))] * 2)


def benchmark(target, d, seed):
    density = pb.datasets.toy_density(target, d)
    M, N = run.size(quick=(20, 50), full=(128 if target == "grid" else 200, 1024))
    x, z = density.sample(M + N, seed=seed).to(run.device).split([M, N])
    networks = {"steps": run.size(quick=3, full=500), "seed": seed, "progress": False}
    kinds = METHODS | {"Landweber": scores.Landweber}
    fitted = {name: kind().fit(x) for name, kind in kinds.items()}
    fitted["Denoising"] = scores.Denoising(**networks).fit(x)
    fitted["auto"] = scores.auto(x, progress=False)
    if target == "spiral":  # the authors' own setting, in our units
        fitted["authors' setting"] = scores.NuMethod(width=8, steps=40).fit(x)
    truth, is_drawn = density.score(z), target == "spiral" and seed == run.seed
    return [
        {"method": name, "error": error(score(z), truth)}
        | ({"field": score(plane), "samples": x} if is_drawn else {})
        for name, score in fitted.items()
    ]


results = pb.runs.sweep(
    benchmark, [*BENCHMARKS, {"target": "spiral", "d": 2}], seeds=seeds[:8], name="benchmarks"
)

shown = results[(results["target"] == "spiral") & (results["seed"] == seed)].set_index("method")
fields = {"truth": pb.datasets.toy_density("spiral").score(plane).numpy()} | dict(shown["field"])
titles = {
    "truth": "true score",
    "Gaussian": "fitted Gaussian",
    "ν-method": "ν-method, default width",
    "auto": "tuned kernel",
}
fig, axes = report.figure(2, 2, height=6.4, sharex=True, sharey=True)
for ax, (name, title) in zip(axes.flat, titles.items(), strict=True):
    length = np.linalg.norm(fields[name], axis=1, keepdims=True)
    arrows = fields[name] / np.maximum(length, np.quantile(length, 0.5))
    color = "grey" if name in ("truth", "Gaussian") else report.COLORS[name]
    ax.quiver(
        *plane.T, *arrows.T, color=color, angles="xy", scale_units="xy", scale=0.55, width=0.004
    )
    ax.scatter(*shown["samples"][name if name in shown.index else "auto"].T, s=6, c="k", lw=0)
    ax.set(title=title, aspect=1)
fig.supxlabel("$x_1$", fontsize="medium")
fig.supylabel("$x_2$", fontsize="medium")
report.glue_figure("spiral", fig)

# %% [markdown]
# ```{glue:figure} spiral
# :name: fig-spiral
# :alt: Four fields of arrows around a spiral of points. The true arrows point at the nearest arm. Those of the Gaussian and of the default kernel point at the centre. Those of the tuned kernel point at the arms.
#
# Scores around the spiral. In each panel the longer half of the arrows is cut to one length.
# ```

# %% [markdown] tags=["finding"]
# On the spiral the fitted Gaussian does no better than answering zero, and nor does any kernel at its default width. That width comes from the median
# distance, which measures the whole spiral, while the score lives in the thickness of an arm. The tuned kernel finds that scale by itself, for a relative
# error of {glue:text}`spiral-auto`.
#
# {ref}`The grid <family-benchmarks>` gives the opposite answer. In 128 dimensions the curl-free kernels have under half the error of the diagonal ones, as we
# hoped. But in no dimension does any estimator beat the fitted Gaussian.

# %% [markdown]
# (gaussian-map)=
# ## When does a kernel beat a Gaussian?
#
# To find out, we take five densities that can have any even dimension $d$. The first is Gaussian, and each of the others departs from that in one way.
#
# - **Gaussian:** independent coordinates, with stds that fall from 1 to 0.1.
# - **Heavy tails:** Student's $t$ with five degrees of freedom, a Gaussian whose overall scale is random.
# - **Two modes:** unit Gaussians at $(2, \dots, 2)$ and at its negative.
# - **Bananas:** $d / 2$ independent bananas.
# - **Ring:** a circle of radius 5 in two of the coordinates, plus unit noise in all.
#
# Four values of $d$ and three of $M$ make 60 cases. In each, the tuned kernel and the fitted Gaussian get the same samples, and we measure their
# errors at 500 new points.


# %% tags=["hide-input"]
def draw(target, count, d):
    """Samples of a target in d dimensions, and its true score at them."""
    noise = torch.randn(count, d)
    if target == "Gaussian":
        stds = torch.logspace(0, -1, d)
        return noise * stds, -noise / stds
    if target == "heavy tails":
        x = noise / torch.randn(count, 5).square().mean(1, keepdim=True).sqrt()
        return x, -(5 + d) * x / (5 + x.square().sum(1, keepdim=True))
    if target == "bananas":
        x = banana.sample(count * d // 2)
        return x.view(count, d), banana.score(x).view(count, d)
    if target == "two modes":
        centres = torch.tensor([[-2.0], [2.0]]).expand(2, d)
    else:  # 200 centres around a ring
        angles, centres = torch.arange(200) * torch.pi / 100, torch.zeros(200, d)
        centres[:, 0], centres[:, 1] = 5 * angles.cos(), 5 * angles.sin()
    x = centres[torch.randint(len(centres), (count,))] + noise
    return x, (-(torch.cdist(x, centres) ** 2) / 2).softmax(1) @ centres - x


TARGETS = run.size(
    quick=["bananas"], full=["Gaussian", "heavy tails", "two modes", "bananas", "ring"]
)
DIMENSIONS = run.size(quick=[2], full=[2, 8, 32, 128])
SIZES = run.size(quick=[12], full=[30, 100, 300], paper=[30, 100, 300, 1000, 3000])


def contest(target, d, M, seed):
    parts = [M, M // 4, run.size(quick=20, full=500)]
    points, truth = (part.to(run.device).split(parts) for part in draw(target, sum(parts), d))
    x, held_out, z = points
    fitted = {name: METHODS[name]().fit(x) for name in ("Gaussian", "SSGE", "Stein", "ν-method")}
    fitted["unshrunk"] = scores.Gaussian(shrink=False).fit(x)
    fitted["auto"] = scores.auto(x, progress=False)
    losses = {
        f"held-out loss, {name}": scores.score_matching_loss(fitted[name], held_out, seed=0).mean()
        for name in ("Gaussian", "auto")
    }
    return {name: error(score(z), truth[2]) for name, score in fitted.items()} | losses


contests = pb.runs.sweep(
    contest, {"target": TARGETS, "d": DIMENSIONS, "M": SIZES}, seeds=seeds[:6], name="map"
)
cases = contests.set_index(["target", "d", "M", "seed"]).sort_index()
ratios = cases[["auto", "ν-method", "Stein", "SSGE", "unshrunk"]].div(cases["Gaussian"], axis=0)
by_case = np.log(ratios).groupby(["target", "d", "M"])
typical = np.exp(by_case.mean())


def side(logs):
    _, low, high = report.confidence_interval(logs)
    return "better" if high < 0 else "worse" if low > 0 else "unresolved"


sides = by_case.agg(side)

fig, axes = report.figure(3, 2, height=6.4)
for ax, target in zip(axes.flat, TARGETS, strict=False):
    cells, clear = typical["auto"][target].unstack("d"), sides["auto"][target].unstack("d")
    image = ax.imshow(np.log2(cells), cmap="RdBu_r", vmin=-3, vmax=3, origin="lower", aspect="auto")
    for (row, column), value in np.ndenumerate(cells):
        text = f"{value:.2f}" if value < 9.995 else f"{value:.0f}"
        color = "white" if abs(np.log2(value)) > 1.8 else "black"
        if clear.iloc[row, column] == "unresolved":
            text = f"({text})"
        ax.text(column, row, text, ha="center", va="center", color=color)
    ax.set_xticks(range(len(DIMENSIONS)), DIMENSIONS)
    ax.set_yticks(range(len(SIZES)), SIZES)
    ax.set(title=target, xlabel="dimension $d$", ylabel="samples $M$")
axes[2, 1].axis("off")
bar = fig.colorbar(image, axes[2, 1].inset_axes([0.05, 0, 0.1, 1]), extend="both")
labels = ["1/4: kernel better", "1: a tie", "4: Gaussian better"]
bar.set_ticks([-2, 0, 2], labels=labels)
report.glue_figure("gaussian-map", fig)

# %% [markdown]
# ```{glue:figure} gaussian-map
# :name: fig-gaussian-map
# :alt: Five grids of error ratios, by dimension and number of samples. The Gaussian density's is red, and that of heavy tails is deep blue. The other three are blue with few dimensions and many samples, and fade to a tie in the opposite corner.
#
# The tuned kernel's error over the fitted Gaussian's, as a geometric mean over six seeds. A number is in brackets if its 95% interval includes 1. Among 60
# such intervals, a few will exclude it by chance.
# ```

# %% [markdown] tags=["finding"]
# **A tuned kernel usually wins, unless the density is Gaussian.** Of the {glue:text}`map-cases` other cases its interval shows a gain in
# {glue:text}`map-wins`, and a loss in {glue:text}`map-losses`. The gain can be tiny or large.
#
# - **In two dimensions it sees any of these shapes.** From 300 samples it has at most a third of the Gaussian's error.
# - **It cannot see many bends at once.** From 32 dimensions on, the bananas are nearly a tie, because {ref}`both fail <family-map-errors>`.
# - **It can see one departure among many dimensions, if it has the samples.** The ring and the two modes are Gaussian in all but one or two directions. In 128
#   dimensions the Gaussian is ahead on both with 30 samples, and the kernel with 300.
# - **Heavy tails suit it in any dimension.** Their score is directed at the centre, with a length that depends only on the distance from it. That is one
#   function of one number to learn, however large $d$ is.
#
# The word *tuned* matters. SSGE with its default settings is clearly worse than the fitted Gaussian in {glue:text}`map-ssge` of all {glue:text}`map-all` cases.
# Keep that in mind in the next chapters, which call an estimator at every step of training, and have no time to cross-validate.

# %% [markdown]
# (choosing-a-score)=
# ## What to use when
#
# You will not know which of these densities your data resemble. But you can compare estimators without the truth: keep the one with the lower score-matching loss on
# samples that neither has seen.

# %%
x, held_out = banana.sample(250, seed=seed).split([200, 50])
for fit in (scores.Gaussian().fit(x), scores.Stein().fit(x)):  # or scores.auto(x)
    loss = scores.score_matching_loss(fit, held_out, seed=0).mean()
    print(f"held-out loss of {type(fit).__name__}: {loss:.2f}")

# %% [markdown] tags=["finding"]
# {ref}`Over the 60 cases <family-choice>`, that rule has {glue:text}`choice-excess` more error than choosing with the truth in hand. Always taking the tuned kernel
# has {glue:text}`auto-excess` more, so there is little between them. Always taking the fitted Gaussian gives {glue:text}`gaussian-excess` times the error, and yet that is
# better on average than any kernel at its default settings.
#
# So **use `scores.auto` if you can afford a search**. If you cannot, start from `scores.Gaussian`, and turn to a fixed kernel only in few dimensions, or if its
# held-out loss is lower.

# %% [markdown]
# ## Exercises
#
# **1.** Solve {eq}`normal-equation` for $h = (1, x - \hat\mu)$ and no ridge, where $\hat\mu$ is the samples' mean.
#
# ```{dropdown} Solution
# The centred samples have mean 0 and mean square $\hat\sigma^2$, so $A$ is diagonal, with entries 1 and $\hat\sigma^2$. The slopes are $b = (0, 1)$. Hence
# $c = (0, -1 / \hat\sigma^2)$, and $s(x) = (\hat\mu - x) / \hat\sigma^2$.
# ```
#
# **2.** Why is {eq}`score-matching` useless for choosing a kernel's width on the samples that were fitted?
#
# ```{dropdown} Solution
# A narrow hill of density on each sample has $s = 0$ there, and a very negative divergence. So the loss falls without limit as the width shrinks.
# ```
#
# **3.** Landweber's iteration is stable only if no eigenvalue of $L$ exceeds 2. Why does that always hold for our diagonal kernel?
#
# ```{dropdown} Solution
# As $k(x, x) = 1$, the matrix $L = K / M$ has trace 1. Its eigenvalues are not negative and sum to that trace, so none exceeds 1.
# ```
#
# **4.** With unlimited samples, what is the fitted Gaussian's relative error on the banana? There $x_1 \sim \N(0, 1)$ and $x_2 \sim \N(x_1^2 / 2, 1/4)$.
#
# ```{dropdown} Solution
# The Gaussian's score is a least-squares fit to the true one, so its squared error is $\E|s_q|^2$ less its own mean square, which is the trace of
# $\Sigma^{-1}$. The coordinates are uncorrelated, with variances 1 and $3/4$, so that trace is $7/3$. With $e = x_2 - x_1^2 / 2$, the true score is
# $(-x_1 + 4 e x_1, -4 e)$, whose mean square is $1 + 4 + 4 = 9$. The error is $1 - 7/27 \approx 0.74$, the level line in {numref}`fig-properties`.
# ```
#
# **5.** Train a small network on the loss {eq}`score-matching`, with only 50 samples of the two modes. Follow its loss on those samples and on held-out ones.
# What regularises it?

# %% tags=["solution"]
torch.manual_seed(seed)
x, held_out = modes.sample(1050, seed=seed).split([50, 1000])
network = pb.mlp(1, 32, 32, 1)
optimizer = torch.optim.Adam(network.parameters(), 0.01)


def matching_loss(x):
    x = x.clone().requires_grad_()
    s = network(x)
    (slopes,) = torch.autograd.grad(s.sum(), x, create_graph=True)
    return (s**2 / 2 + slopes).mean()


losses = []
for step in range(run.size(quick=3, full=600)):
    optimizer.zero_grad()
    (loss := matching_loss(x)).backward()
    if step % 10 == 0:
        losses.append([step, loss.item(), matching_loss(held_out).item()])
    optimizer.step()
steps, on_fitted, on_held_out = np.array(losses).T
for i in (0, on_held_out.argmin(), -1):
    print(f"step {steps[i]:3.0f}: fitted {on_fitted[i]:.2f}, held out {on_held_out[i]:.2f}")
if run.gives_verdicts:
    assert on_fitted[-1] < on_fitted[on_held_out.argmin()]
    assert on_held_out[-1] > on_held_out[0] > on_held_out.min()

# %% [markdown] tags=["solution"]
# Only stopping early does, as in Landweber's method. The middle line is the best step. After it the network grows a steep slope at each sample, as in
# exercise 2, and ends worse than it began.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`hyvarinen2005` introduces score matching, as a way to fit a model whose normalising constant is unknown.
# - {cite:t}`zhou2020` give the unified view of this chapter, with rates of convergence and the iterative curl-free estimators.
# - {cite:t}`sriperumbudur2017` analyse the kernel exponential family.
# - {cite:t}`vincent2011` shows that training a denoising autoencoder is a form of score matching. The {doc}`next chapter <15_sampling>` builds a
#   generative model on that.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (family-new-point)=
# ### The Stein estimator at a new point
#
# For a new point $z$, one can add $z$ to the samples and solve again. The talk counts this as unprincipled, since $z$ need not come from $q$. It
# is at least cheap, because a matrix with one more row and column can be inverted from the old inverse. With $k_m = k(z, x_m)$ and
# $a = (K + \eta I)^{-1} k$, the new row of $S$ is
#
# $$
# \begin{aligned}
# s(z) &= -\frac{k^\top S - v}{1 + \eta - a^\top k}, \\
# v &= \sum_m (a_m + 1)\, \nabla_z k_m.
# \end{aligned}
# $$ (stein-new-point)

# %%
x, z = banana.sample(50, seed=seed), torch.tensor([[0.3, -0.2]])  # the samples of K and S
k = (-(z - x).square().sum(1) / 2).exp()
a = torch.linalg.solve(K + eta * torch.eye(len(x)), k)
at_z = -(k @ S + ((a + 1) * k) @ (z - x)) / (1 + eta - a @ k)

stein = scores.Stein(ridge=eta, width=1)
assert_close(at_z, stein.fit(x)(z)[0])
refitted = stein.fit(torch.cat([x, z])).at_samples()[-1]
report.numbers(by_the_formula=at_z, by_a_new_fit=refitted)
assert_close(at_z, refitted)

# %% [markdown]
# (family-cost)=
# ### The talk's table, and the cost
#
# {cite:t}`shi_talk` compares four estimators in this table. We measure its last three rows.
#
# | | Denoising | Tikhonov | Stein | SSGE |
# |---|---|---|---|---|
# | Closed form | no | yes | yes | yes |
# | Cost linear in $d$ | yes | no, cubic | yes | yes |
# | Principled at new points | yes | yes | no | yes |
# | Rate $r$ | | $[1/4, 1/3]$ | | $[1/4, 1/2)$ |
#
# Tikhonov's cubic cost is that of solving the curl-free kernel's $M d$ equations directly. The package solves them by *conjugate gradients*, an
# iteration that only multiplies by the kernel, as Landweber's does. We time both on 100 samples. If the time grows as $d^p$, then $p$ is the slope of
# log time against $\log d$, which we take between the two largest sizes.


# %% tags=["hide-cell"]
def direct_tikhonov(x):
    """The score at the samples, for a Gaussian curl-free kernel of width 1 and a ridge of 3 / M."""
    (M, d), r = x.shape, x[:, None] - x
    t = r.square().sum(-1, keepdim=True)
    zeta = ((d + 2 - t) * (-t / 2).exp() * r).mean(1)
    blocks = (-t[..., None] / 2).exp() * (torch.eye(d) - r[..., None] * r[..., None, :])
    gram = blocks.transpose(1, 2).reshape(M * d, M * d)
    c = torch.linalg.solve(gram + 3 * torch.eye(M * d), zeta.flatten() * M / 3)
    return (gram @ c).view(M, d) - zeta * M / 3


TIMED = {name: lambda x, kind=kind: kind().fit(x).at_samples() for name, kind in METHODS.items()}
TIMED["Tikhonov, direct"] = direct_tikhonov


def timed(method, seed):  # always on one CPU thread, where time follows the arithmetic
    sizes = [4, 8, 16, 32] if method == "Tikhonov, direct" else [16, 64, 256, 1024, 4096]
    rows = []
    for d in run.size(quick=[2, 4], full=sizes):
        x, began = torch.randn(run.size(quick=10, full=100), d) / d**0.5, time.perf_counter()
        spent = time.process_time()
        TIMED[method](x)
        rows.append({"d": d, "seconds": time.process_time() - spent or time.perf_counter() - began})
    return rows


times = pb.runs.sweep(
    timed, {"method": list(TIMED)}, seeds=seeds[:5], jobs=1, name="times", timings=["seconds"]
)

x = banana.sample(20, seed=seed)
iterative = scores.Tikhonov(kernel="gaussian", width=1, tolerance=1e-12)
assert_close(direct_tikhonov(x), iterative.fit(x).at_samples())


# %% tags=["hide-cell", "nbval-ignore-output"]
def slope(x, y):
    return np.polyfit(np.log(x), np.log(y), 1)[0]


exponents = times.groupby(["method", "seed"])[["d", "seconds"]].apply(
    lambda rows: slope(rows["d"][-2:], rows["seconds"][-2:])
)
verdicts = {}
verdicts["linear"] = report.claim(
    run,
    "properties",
    "The time that a score estimator with a diagonal kernel takes grows about linearly with the "
    "dimension, or more slowly.",
    source="talk",
    measure="exponent of the dimension",
    values={
        "the spectral estimator (SSGE)": exponents["SSGE"],
        "the Stein estimator": exponents["Stein"],
    },
    below=1.3,
)
verdicts["cubic"] = report.claim(
    run,
    "properties",
    "The time that the kernel exponential family takes to estimate a score grows faster than the "
    "square of the dimension.",
    source="talk",
    measure="exponent of the dimension",
    values={
        "a direct solver": exponents["Tikhonov, direct"],
        "conjugate gradients": exponents["Tikhonov"],
    },
    above=2,
)
report.glue("direct", exponents["Tikhonov, direct"].mean(), ".1f")
report.glue("iterative", exponents["Tikhonov"].mean(), ".1f")

# %% tags=["hide-input"]
fig, ax = report.figure(height=3)
for name in TIMED:
    style = {"color": report.COLORS[name.partition(",")[0]], "marker": "o", "markersize": 3}
    style["linestyle"] = "--" if "direct" in name else "-"
    seconds = times[times["method"] == name].groupby("d")["seconds"].median()
    ax.loglog(seconds, label=name.replace("Gaussian", "fitted Gaussian"), **style)
ax.set(xlabel="dimension $d$", ylabel="CPU seconds")
fig.legend(loc="outside right center")
report.glue_figure("score-times", fig)

# %% [markdown]
# ```{glue:figure} score-times
# :name: fig-score-times
# :alt: Time against the dimension, on log scales. It is steep only for the direct Tikhonov solver.
#
# The time to fit 100 samples and give the score at them, on one CPU thread: the median of five runs.
# ```

# %% [markdown] tags=["finding"]
# The direct solver's exponent is {glue:text}`direct`. With conjugate gradients it is {glue:text}`iterative`.

# %% [markdown]
# (family-rates)=
# ### New points, and rates
#
# For {numref}`fig-properties` each kernel estimator tries six or seven regularisers, and each of ten seeds gets the one that does best on the other nine. The rate
# is minus the slope of the log of the root error against $\log M$. A rate describes the limit of many samples, and we stop at 512; the `paper` profile goes on to 8,192.
#
# The package builds its curl-free kernels from the *inverse multiquadric*, $k = (1 + |z - x|^2 / \ell^2)^{-1/2}$, which fades more slowly than a Gaussian.

# %% tags=["hide-input"]
rates = tuned.groupby(["method", "seed"])[["M", "new"]].apply(
    lambda rows: -slope(rows["M"], rows["new"]) / 2
)
largest = tuned[tuned["M"] == COUNTS[-1]].set_index(["method", "seed"])
summary = {
    "error at the samples": largest["own"].groupby("method").agg(report.mean_and_error, ".3f"),
    "error at new points": largest["new"].groupby("method").agg(report.mean_and_error, ".3f"),
    "rate": rates.groupby("method").agg(report.mean_and_error),
}
report.table(
    pd.DataFrame(summary).loc[list(SETTINGS)].rename_axis(None),
    title=f"The banana: relative error from {COUNTS[-1]} samples (lower is better) and its rate "
    "of fall, ± the standard error",
)

# %% tags=["hide-cell"]
NAMES = {"SSGE": "the spectral estimator (SSGE)", "Tikhonov": "the kernel exponential family"}
verdicts["new"] = report.claim(
    run,
    "properties",
    "A kernel estimate of a score is nearly as accurate at new points as at its own samples.",
    source="talk",
    measure="relative error at new points, less that at the samples",
    values={words: (largest["new"] - largest["own"])[name] for name, words in NAMES.items()},
    below=0.1,
    spec=".3f",
)
verdicts["rate"] = report.claim(
    run,
    "properties",
    "From 32 to 512 samples, the root error of a kernel estimate of a score falls at least as fast "
    "as the fourth root of their number grows.",
    source="talk",
    measure="fitted rate",
    values={words: rates[name] for name, words in NAMES.items()},
    above=0.25,
)

rate = rates.groupby("method").mean()
report.glue("rate-low", rate.drop("Gaussian").min(), ".2f")
report.glue("rate-high", rate.drop("Gaussian").max(), ".2f")
if run.gives_verdicts:
    assert verdicts["cubic"] == "holds under conditions" and verdicts["new"] == "holds"
    assert exponents.groupby("method").mean()[list(METHODS)].max() < 1.3
    assert (rate.drop("Gaussian") - 0.26).abs().max() < 0.06 and rate["Gaussian"] < 0.03
    assert abs((largest["new"] - largest["own"])["Stein"].mean()) < 0.03

# %% [markdown]
# (family-benchmarks)=
# ### The grid and the spiral
#
# Every estimator but the tuned kernel has its default settings. On the spiral we add the ν-method with the width and the number of steps that
# {cite:t}`kscore` chose for it. The table gives medians, because the denoising network now and then fails badly.

# %% tags=["hide-input"]
results["case"] = results["target"] + ", d = " + results["d"].astype(str)
errors = results.pivot(index=["case", "seed"], columns="method", values="error")
median = errors.groupby("case").median().loc[results["case"].unique(), results["method"].unique()]
cells = median.rename(columns={"auto": "tuned kernel"}).T
report.table(
    cells.map(lambda v: "" if np.isnan(v) else f"{v:.3f}").rename_axis(index=None, columns=None),
    title="Relative error at new points: the median of eight seeds (lower is better)",
)

# %% tags=["hide-cell"]
verdicts["benchmarks"] = report.claim(
    run,
    "grid-and-spiral",
    "On the benchmarks of kernel score estimators, a cross-validated kernel is more accurate than "
    "a fitted Gaussian.",
    source="book",
    measure="error over the Gaussian's",
    values={case: (errors["auto"] / errors["Gaussian"])[case] for case in median.index},
    below=1,
    log=True,
    spec=".3f",
)

on_spiral = median.loc["spiral, d = 2"]
report.glue("spiral-auto", on_spiral["auto"], ".2f")
report.glue("spiral-authors", on_spiral["authors' setting"], ".2f")
if run.gives_verdicts:
    low, high = median.loc["grid, d = 2"], median.loc["grid, d = 128"]
    plain, curl_free = ["SSGE", "Stein"], ["Tikhonov", "ν-method", "Landweber"]
    assert low[plain].max() < low[curl_free].min() and high[plain].min() > 2 * high[curl_free].max()
    grids = median.drop("spiral, d = 2")
    assert (grids["Gaussian"] < 1.05 * grids.min(axis=1)).all()
    assert abs(high["Gaussian"] - 0.2) < 0.01
    assert on_spiral[["Gaussian", *plain, *curl_free]].min() > 0.95
    assert on_spiral["auto"] < 1.1 * on_spiral["authors' setting"]

# %% [markdown] tags=["finding"]
# In two dimensions the diagonal kernels, SSGE and Stein, are ahead of the curl-free ones. There the grid's components overlap, and the mixture is nearly Gaussian.
# In 128 they are well apart, but one sample for each cannot locate them. What is left is to treat each coordinate as a Gaussian of variance $1 + 1/4$. That
# gives an error of $1 - 1 / 1.25 = 0.2$, which is where all the best estimators end up.
#
# On the spiral the tuned kernel matches the {glue:text}`spiral-authors` of the authors' setting.

# %% [markdown]
# (family-map-errors)=
# ### The errors behind the ratios
#
# A ratio does not say whether either estimate is any good. These are the errors themselves, along the top row of each panel of {numref}`fig-gaussian-map`.

# %% tags=["hide-input"]
most = cases.xs(SIZES[-1], level="M")
typical_error = np.exp(np.log(most[["Gaussian", "auto"]]).groupby(["target", "d"]).mean())
fig, axes = report.figure(2, 3, height=4.4, sharey=True)
for ax, target in zip(axes.flat, TARGETS, strict=False):
    for name, label, style in [
        ("Gaussian", "fitted Gaussian", "s--"),
        ("auto", "tuned kernel", "o-"),
    ]:
        logs = np.log(most[name][target]).groupby("d")
        _, low, high = np.exp([report.confidence_interval(values) for _, values in logs]).T
        ax.loglog(typical_error[name][target], style, color=report.COLORS[name], label=label)
        if run.gives_verdicts:
            ax.fill_between(DIMENSIONS, low, high, color=report.COLORS[name], alpha=0.2, lw=0)
    ax.minorticks_off()
    ax.set_xticks(DIMENSIONS, DIMENSIONS)
    ax.set_yticks([0.01, 0.1, 1], ["0.01", "0.1", "1"])
    ax.set(title=target, xlabel="dimension $d$")
axes[1, 2].axis("off")
axes[1, 2].legend(*axes[0, 0].get_legend_handles_labels(), loc="center")
fig.supylabel("relative error", fontsize="medium")
report.glue_figure("map-errors", fig)

# %% [markdown]
# ```{glue:figure} map-errors
# :name: fig-map-errors
# :alt: Five panels of error against the dimension. On the bananas the kernel's error climbs to meet the Gaussian's at 0.75. On two modes and the ring both fall and draw together. With heavy tails the kernel stays far below.
#
# The errors from 300 samples, with 95% intervals. An error of 1 is no better than answering zero.
# ```

# %% tags=["hide-cell"]
CORNERS = {
    "few dimensions": (DIMENSIONS[0], SIZES[-1]),
    "few samples": (DIMENSIONS[0], SIZES[0]),
    "many dimensions": (DIMENSIONS[-1], SIZES[-1]),
}
for corner, (d, M) in CORNERS.items():
    verdicts[corner] = report.claim(
        run,
        "gaussian-map",
        f"With {corner} ({M} samples in {d} dimensions), a cross-validated kernel estimates a score "
        "more accurately than a fitted Gaussian does.",
        source="book",
        measure="error over the Gaussian's",
        values={
            target.replace("Gaussian", "a Gaussian density"): ratios["auto"][target, d, M]
            for target in TARGETS
        },
        below=1,
        log=True,
    )

wins = sides["auto"].drop("Gaussian", errors="ignore")
report.glue("map-wins", (wins == "better").sum(), "d")
report.glue("map-losses", (wins == "worse").sum(), "d")
report.glue("map-cases", len(wins), "d")
report.glue("map-ssge", (sides["SSGE"] == "worse").sum(), "d")
report.glue("map-all", len(sides), "d")
if run.profile == "full":
    kernel = typical["auto"]
    assert (wins == "better").mean() > 0.6 and (wins == "worse").mean() < 0.15
    assert (kernel["Gaussian"] > 1).all() and (kernel["heavy tails"] < 0.6).all()
    assert (kernel.drop("Gaussian")[:, 2, 300] < 0.34).all()
    assert kernel["bananas"].loc[32:].between(0.85, 1.1).all()
    assert (kernel[["two modes", "ring"]][:, 128, 30] > 1).all()
    assert (sides["SSGE"] == "worse").mean() > 0.5
    assert (typical_error.loc["bananas"].loc[32:] > 0.6).all(axis=None)

# %% [markdown]
# (family-choice)=
# ### Choosing by the held-out loss
#
# In every run of the 60 cases, a further $M / 4$ samples were held out to choose between the tuned kernel and the fitted Gaussian. The table sets that choice
# beside always using one estimator. Each error is divided by the smaller of those two estimators' errors in that run, so 1 is as good as a choice made with the
# truth in hand.

# %% tags=["hide-input"]
prefers_kernel = cases["held-out loss, auto"] < cases["held-out loss, Gaussian"]
policies = {
    "the held-out choice": cases["auto"].where(prefers_kernel, cases["Gaussian"]),
    "always the tuned kernel": cases["auto"],
    "always the Gaussian": cases["Gaussian"],
    "default ν-method": cases["ν-method"],
    "default Stein": cases["Stein"],
    "default SSGE": cases["SSGE"],
    "unshrunk Gaussian": cases["unshrunk"],
}
excess = pd.DataFrame(policies).div(cases[["auto", "Gaussian"]].min(axis=1), axis=0)
by_size = np.exp(np.log(excess).groupby(["M", "seed"]).mean())
table = by_size.groupby("M").agg(report.mean_and_error).T.add_prefix("M = ")
report.table(
    table.rename_axis(columns=None),
    title="Error over that of the better choice (lower is better): the geometric mean over "
    "densities and dimensions, ± the standard error",
)

# %% tags=["hide-cell"]
overall = np.exp(np.log(excess).groupby("seed").mean())
verdicts["choice"] = report.claim(
    run,
    "choosing-a-score",
    "Choosing between a kernel score and a fitted Gaussian by their loss on held-out samples gives "
    "a lower error, over five kinds of density, than always using the same one.",
    source="book",
    measure="error of the choice over the fixed rule's",
    values={
        f"against {name}": overall["the held-out choice"] / overall[name]
        for name in ("always the tuned kernel", "always the Gaussian")
    },
    below=1,
    log=True,
)

typical_excess = overall.mean()
report.glue("choice-excess", typical_excess["the held-out choice"] - 1, ".0%")
report.glue("auto-excess", typical_excess["always the tuned kernel"] - 1, ".0%")
report.glue("gaussian-excess", typical_excess["always the Gaussian"], ".1f")
if run.profile == "full":
    assert typical_excess[["the held-out choice", "always the tuned kernel"]].max() < 1.2
    defaults = typical_excess.filter(like="default")
    assert defaults.idxmin() == "default ν-method"
    assert 1.5 < typical_excess["always the Gaussian"] < defaults.min()

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
