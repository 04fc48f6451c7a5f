# %% [markdown]
# # A spectral score estimator
#
# Feed a network with noise, and it gives you samples of some distribution $q$. It does not give you the density $q(x)$. Yet
# many things that we would like to optimise contain that density, such as the KL divergence of Part I. How do you
# differentiate an objective whose density you cannot evaluate?
#
# The gradient needs only one thing from the density: its **score**, $s(x) = \nabla_x \log q(x)$. And the score can be
# estimated from samples alone. This is the second half of the talk by {cite:t}`shi_talk`, which Part III follows. Here we
# build the talk's estimator from scratch, find where it can be trusted, and train a network with it.

# %% [markdown] tags=["finding"]
# The estimator works well in one or two dimensions. In sixteen, a few hundred samples are no longer enough.

# %% [markdown]
# ```{note}
# In Part II the *score* was the gradient of $\log q$ in the distribution's parameters. From here on it is the gradient
# in $x \in \mathbb R^d$. Both uses are standard.
# ```

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import numpy as np
import torch
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report, scores

run = pb.runs.start(profile, device, seed)
torch.set_default_dtype(torch.float64)
seeds = range(seed, seed + run.size(quick=1, full=10))

# %% [markdown]
# ## What a score looks like
#
# The score is an arrow at each $x$, in the direction in which the density rises. For a Gaussian $\N(\mu, \sigma^2)$ it is the
# straight line $(\mu - x) / \sigma^2$: a spring that pulls toward the mean. Our running example, *two modes*, is an equal
# mixture of unit Gaussians at $-2$ and $2$. Its score is like a spring near each mode, and changes sides between them.

# %% tags=["hide-input"]
modes = pb.datasets.toy_density("two modes", 1)
grid = torch.linspace(-9, 9, 241)[:, None]
density, truth = modes.log_prob(grid).exp(), modes.score(grid)

fig, (left, right) = report.figure(1, 2, height=2.4, sharex=True)
left.plot(grid, density, color=report.COLORS["truth"])
left.plot(modes.sample(100, seed=seed), [-0.012] * 100, "|", color=report.COLORS["data"])
left.set(xlim=(-6, 6), xlabel="$x$", ylabel="density $q(x)$")
right.axhline(0, color="lightgrey", lw=0.8)
right.plot(grid, truth, color=report.COLORS["truth"])
right.set(ylim=(-4, 4), xlabel="$x$", ylabel="score $s(x)$")
report.glue_figure("two-modes-score", fig)

# %% [markdown]
# ```{glue:figure} two-modes-score
# :name: fig-two-modes-score
# :alt: Left, a density with two humps, above ticks for 100 samples. Right, its score, which falls through zero at each hump and rises through zero between them.
#
# The task of score estimation: given only the ticks on the left, draw the curve on the right.
# ```
#
# Multiplying $q$ by a constant adds a constant to $\log q$, which the gradient removes. So an estimate of a score, unlike
# one of a density, need not be normalised. In many dimensions that is a great convenience.
#
# (two-levels)=
# ## Why the score is all that we need
#
# Let $x = g_\phi(\epsilon)$ be the output of a network with weights $\phi$, fed with noise $\epsilon$. Its distribution
# $q_\phi$ is called **implicit**: we can sample from it, but have no formula for its density. In Part II we could evaluate each sample's loss, though not its
# expectation. A loss that contains $q_\phi(x)$ is out of reach even for one sample.
#
# The simplest objective that contains the density is the **entropy**, $H = -\E_q[\log q]$, which measures how spread out
# a distribution is. By the {ref}`reparameterisation trick <reparameterisation-trick>` it is an average over the noise,
# $H = -\E_\epsilon[\log q_\phi(g_\phi(\epsilon))]$. The weights appear twice: they shape the density, and they move the
# sample. The chain rule gives a term for each:
#
# $$
# \begin{aligned}
# \nabla_\phi H = &-\E_q\big[\nabla_\phi \log q_\phi(x)\big] \\
# &- \E_\epsilon\big[\nabla_x \log q_\phi(x) \cdot \nabla_\phi g_\phi(\epsilon)\big].
# \end{aligned}
# $$
#
# The first term vanishes, because $q_\phi \nabla_\phi \log q_\phi = \nabla_\phi q_\phi$, and $q_\phi$ integrates to 1 whatever
# $\phi$ is. With $s_q$ for the score of $q_\phi$, that leaves
#
# $$
# \nabla_\phi H = -\E_\epsilon\big[s_q(x) \cdot \nabla_\phi g_\phi(\epsilon)\big].
# $$ (entropy-gradient)
#
# In words: to raise the entropy, move each sample against the score, away from where the samples are
# crowded. Backpropagation supplies $\nabla_\phi g_\phi$, so the score is the only unknown.
#
# The KL divergence from $q_\phi$ to a *target density* $p$ is $-H - \E_q[\log p]$. Its second term depends on $\phi$ only
# through the sample. So, with $s_p$ for the score of $p$,
#
# $$
# \begin{aligned}
# &\nabla_\phi \KL(q_\phi \,\|\, p) \\
# &\quad = \E_\epsilon\big[(s_q(x) - s_p(x)) \cdot \nabla_\phi g_\phi(\epsilon)\big].
# \end{aligned}
# $$ (kl-gradient)
#
# Gradient descent thus pulls each sample up the target density, and pushes it away from the other samples. The two forces
# cancel when $q_\phi = p$.
#
# In code we hold the scores constant with `detach`, multiply them by $x$, and differentiate. Such a **surrogate loss** has
# the right gradient, though its value means nothing. We check it on $q = \N(\phi_0, \phi_1^2)$ and $p = \N(0, 1)$, whose KL
# divergence is {eq}`gaussian-kl`. In place of random noise we use *Gaussian quadrature*: a weighted mean over 40 fixed values
# of $\epsilon$, which is exact for polynomials.

# %%
nodes, masses = map(torch.tensor, np.polynomial.hermite_e.hermegauss(40))
quadrature = masses / masses.sum()

phi = torch.tensor([0.7, 1.5], requires_grad=True)
x = phi[0] + phi[1] * nodes
s_q, s_p = -(x - phi[0]) / phi[1] ** 2, -x
surrogate = quadrature @ ((s_q - s_p).detach() * x)

kl = (phi.square().sum() - 1) / 2 - phi[1].log()
(estimated,), (exact,) = torch.autograd.grad(surrogate, phi), torch.autograd.grad(kl, phi)
report.numbers(from_the_scores=estimated, from_the_formula=exact)
assert_close(estimated, exact)

# %% [markdown]
# (expansion)=
# ## The score as a series
#
# Estimating a score looks like regression without the labels: we never see the score's value at any sample. The way out is
# integration by parts. Take a smooth function $h$, in one dimension for now. Since $q s = q'$,
#
# $$
# \begin{aligned}
# \E_q[h s] &= \int h\, q' \, dx \\
# &= \big[h q\big]_{-\infty}^{\infty} - \int h'\, q \, dx.
# \end{aligned}
# $$
#
# If $h q$ vanishes far away, the bracket is zero. The same holds for each coordinate in $d$ dimensions, which
# gives **Stein's identity**, of which {eq}`gaussian-stein` was the Gaussian case:
#
# $$
# \E_q[h(x)\, s(x)] = -\E_q[\nabla h(x)].
# $$ (stein-identity)
#
# The left side involves the unknown score. The right side is the average of a known function, which samples
# can estimate. So although we cannot measure the score at a point, we can measure its inner product with any
# function that we like.
#
# That is enough to rebuild it, as a Fourier series rebuilds a signal from its inner products with sines. We need
# functions $\psi_1, \psi_2, \dots$ that are *orthonormal* under $q$: $\E_q[\psi_i \psi_j]$ is 1 if $i = j$, and
# otherwise 0. Write $s = \sum_j \beta_j \psi_j$, multiply by one $\psi_j$, and average. Only one term survives, so
# $\beta_j = \E_q[\psi_j s]$, and Stein's identity turns that into a vector that we can estimate:
#
# $$
# \begin{aligned}
# s(x) &= \sum_j \beta_j\, \psi_j(x), \\
# \beta_j &= -\E_q[\nabla \psi_j].
# \end{aligned}
# $$ (spectral-expansion)
#
# Where do we find functions that are orthonormal under a distribution that we do not know? A **kernel** supplies them. It
# measures how alike two points are, and ours is the Gaussian kernel of *width* $\ell$,
# $k(x, x') = \exp(-|x - x'|^2 / 2 \ell^2)$. Averaging a function against the kernel blurs it. That operation is
# linear and symmetric, so like a symmetric matrix it has orthonormal eigenvectors. These **eigenfunctions** keep
# their shape when blurred, and only shrink by their eigenvalue $\lambda_j$:
#
# $$
# \E_{x' \sim q}[k(x, x')\, \psi_j(x')] = \lambda_j\, \psi_j(x).
# $$ (eigenfunctions)
#
# We number them from the largest eigenvalue down. Blurring barely harms a smooth function and wipes out a wiggly
# one, so the smooth ones come first. The set of eigenvalues is called the *spectrum*, which names the method.
#
# Let us see the series at work where $q$ is known. On a fine grid, {eq}`eigenfunctions` is the eigenproblem of a matrix. We
# judge an estimate $\hat s$ by its **relative error**, $\E_q|\hat s - s|^2 / \E_q|s|^2$. That is 0 for a perfect estimate,
# and 1 for one that always answers zero.


# %%
def k(a, b, width=1.0):
    return (-((torch.cdist(a, b) / width) ** 2) / 2).exp()


mass = density * (grid[1] - grid[0])  # the probability of each cell of the grid
root = mass.sqrt()[:, None]  # scaling by it makes the matrix symmetric
lam, vectors = torch.linalg.eigh(root * k(grid, grid) * root.T)
lam, psi = lam.flip(0)[:24], (vectors / root).flip(1)[:, :24]
slopes = ((grid.T - grid) * k(grid, grid) * mass) @ psi / lam  # differentiate the kernel
beta = -mass @ slopes

for J in (2, 6, 16):
    missed = psi[:, :J] @ beta[:J] - truth[:, 0]
    print(f"{J:2} terms: relative error {mass @ missed**2 / (mass @ truth[:, 0] ** 2):.3f}")
assert_close(beta, (mass * truth[:, 0]) @ psi, atol=1e-5, rtol=0)  # Stein's identity
assert mass @ (psi @ beta - truth[:, 0]) ** 2 < 1e-3  # 24 terms rebuild the score

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2, height=3.2, sharex=True)
shades = [("#e69f00", "--"), ("#0072b2", "-"), ("#cc79a7", "-.")]
right.plot(grid, truth, color=report.COLORS["truth"], lw=2, label="true score")
for j, J, (color, style) in zip([1, 2, 6], [2, 6, 16], shades, strict=True):
    left.plot(grid, psi[:, j - 1], style, color=color, label=rf"$\psi_{j}$")
    right.plot(grid, psi[:, :J] @ beta[:J], style, color=color, label=f"{J} terms")
left.set(xlim=(-6, 6), ylim=(-3.5, 3.5), xlabel="$x$", ylabel="eigenfunction")
right.set(ylim=(-4, 4), xlabel="$x$", ylabel="score")
above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "columnspacing": 1, "handlelength": 1.5}
left.legend(ncols=3, **above)
right.legend(ncols=2, **above)
report.glue_figure("score-series", fig)

# %% [markdown]
# ```{glue:figure} score-series
# :name: fig-score-series
# :alt: Left, three eigenfunctions, each with more wiggles than the last. Right, sums of 2, 6 and 16 terms, which follow the true score ever more closely and ever further out.
#
# Left: three of the eigenfunctions for the two modes. Right: the series {eq}`spectral-expansion` with exact
# coefficients. It is right first where the density is high, and last in the tails.
# ```
#
# (nystrom-method)=
# ## Build it from samples
#
# Now suppose that we have only samples $x_1, \dots, x_M$. Three steps turn the series into an estimator.
#
# **Step 1: the eigenfunctions at the samples.** Replace the expectation in {eq}`eigenfunctions` by the mean over
# the samples, and ask only that the equation hold at the samples. With the $M \times M$ **kernel matrix**
# $K_{mn} = k(x_m, x_n)$, it says that the values of $\psi_j$ form an eigenvector of $K / M$. So solve
# $K u_j = w_j u_j$. Then $\lambda_j \approx w_j / M$. And $\psi_j(x_m) \approx \sqrt M u_{jm}$, with $u_{jm}$ for entry $m$
# of $u_j$, because $u_j$ has
# length 1 while $\psi_j$ must have a mean square of 1.
#
# **Step 2: the eigenfunctions everywhere.** We need their gradients, so values at the samples will not do. But read
# {eq}`eigenfunctions` from right to left: it gives $\psi_j$ at *any* point $z$ as an average of its values at the
# samples. This is the **Nyström method** {cite:p}`williams2001`:
#
# $$
# \hat\psi_j(z) = \frac{\sqrt M}{w_j} \sum_m k(z, x_m)\, u_{jm}.
# $$ (nystrom)
#
# We compare the first four with the exact ones. Eigenfunctions of nearly equal eigenvalues can swap or mix, so we
# check only that each estimate lies near the span of the exact four.

# %%
M = 400
x = modes.sample(M, seed=seed)
w, u = (part.flip(-1) for part in torch.linalg.eigh(k(x, x)))
psi_hat = M**0.5 * k(grid, x) @ u[:, :4] / w[:4]

report.numbers(exact_eigenvalues=lam[:4], estimated=w[:4] / M)
assert (w[:4] / M - lam[:4]).abs().max() < 0.08
overlap = psi_hat.T @ (mass[:, None] * psi[:, :4])
assert (overlap.square().sum(1) - 1).abs().max() < 0.4

# %% [markdown]
# **Step 3: the coefficients.** By {eq}`spectral-expansion`, $\beta_j$ is minus the mean gradient of $\psi_j$. In
# {eq}`nystrom` only the kernel depends on $z$, so we differentiate it and average over the samples:
#
# $$
# \begin{aligned}
# \hat\beta_j &= -\frac1M \sum_m \nabla \hat\psi_j(x_m) = -\frac{u_j^\top G}{\sqrt M\, w_j}, \\
# G_n &= \sum_m \nabla_{x_m} k(x_m, x_n).
# \end{aligned}
# $$
#
# For our kernel, row $n$ of the $M \times d$ matrix $G$ is $\sum_m K_{nm} (x_n - x_m) / \ell^2$. We need not store all those
# differences. With the samples as the rows of $X$,
#
# $$
# \begin{aligned}
# &\sum_m K_{nm}\, (x_n - x_m) \\
# &\quad = \Big(\sum_m K_{nm}\Big)\, x_n - (K X)_n.
# \end{aligned}
# $$ (differences)
#
# Put $\hat\beta_j$ and $\hat\psi_j$ into the series, and keep $J$ terms. The factors of $\sqrt M$ cancel. The
# result is the **spectral Stein gradient estimator**, or SSGE, of {cite:t}`shi2018`:
#
# $$
# \hat s(z) = -k(z, X) \sum_{j=1}^J \frac{u_j u_j^\top}{w_j^2}\; G.
# $$ (ssge)
#
# Here $k(z, X)$ is the row of kernel values between $z$ and the samples. Our code agrees with
# {class}`~pbnn_core.scores.SSGE` in the package. From 100 samples, both follow the true score only roughly.


# %%
def ssge(x, J, width=1.0):
    """From samples x [M, d], a function that estimates the score at points z [N, d]."""
    M, K = len(x), k(x, x, width)
    w, u = torch.linalg.eigh(K)  # step 1
    w, u = w[-J:], u[:, -J:]  # the J largest

    def psi(z):  # step 2, [N, J]
        return M**0.5 * k(z, x, width) @ u / w

    G = (K.sum(1, keepdim=True) * x - K @ x) / width**2
    beta = -u.T @ G / (M**0.5 * w[:, None])  # step 3, [J, d]
    return lambda z: psi(z) @ beta


few, z = modes.sample(100, seed=seed), torch.tensor([[-3.0], [-1.0], [1.0], [3.0]])
ours, package = ssge(few, J=6), scores.SSGE(terms=6, width=1).fit(few)
report.numbers(z=z, true_score=modes.score(z), ours=ours(z), package=package(z))
assert_close(ours(grid), package(grid))

# %% tags=["hide-cell"]
cloud, z = torch.randn(50, 3), torch.randn(7, 3)  # they agree in three dimensions too
assert_close(ssge(cloud, J=10, width=2)(z), scores.SSGE(terms=10, width=2).fit(cloud)(z))

# %% [markdown]
# (how-many-terms)=
# ## How many terms?
#
# With exact coefficients, every further term helped. Estimated ones bring noise. Suppose for a moment that the
# eigenfunctions are exact. They are orthonormal, so squared errors add up term by term:
#
# $$
# \begin{aligned}
# \E_q|\hat s - s|^2 = {} & \sum_{j \le J} |\hat\beta_j - \beta_j|^2 \\
# & + \sum_{j > J} |\beta_j|^2.
# \end{aligned}
# $$ (truncation)
#
# The second sum is the bias from what we leave out, and it falls as $J$ grows. The first is the noise in what we keep. It
# grows, and fast: late eigenfunctions oscillate, so their gradients are large, and step 2 divides by their tiny $w_j$.
# Cutting the series short is a form of **regularisation**: it accepts some bias in return for less noise.

# %% tags=["hide-cell"]
guess = beta[:6] + 0.1  # the equation above, with an error of 0.1 in each of six coefficients
dropped = mass @ truth[:, 0] ** 2 - beta[:6].square().sum()
assert abs(mass @ (psi[:, :6] @ guess - truth[:, 0]) ** 2 - (6 * 0.1**2 + dropped)) < 1e-5

TERMS = run.size(quick=[1, 4, 8], full=range(1, 21))
SIZES = run.size(quick=[30, 60], full=[100, 500])


def truncated(M, seed):
    x = modes.sample(M, seed=seed).to(run.device)
    fits = {J: scores.SSGE(terms=J, width=1).fit(x)(grid).cpu() for J in TERMS}
    size = mass @ truth**2
    return [{"J": J, "error": (mass @ (s - truth) ** 2 / size)[0]} for J, s in fits.items()]


cuts = pb.runs.sweep(truncated, {"M": SIZES}, seeds=seeds, name="truncation")
errors = cuts.pivot_table("error", "J", "M", "median")
best = errors.idxmin()

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2, height=3.4)
few = modes.sample(SIZES[0], seed=seed)
left.plot(grid, truth, color=report.COLORS["truth"], lw=2, label="true score")
shown = {"too few": 2, "best": best[SIZES[0]], "too many": 14}
for (name, J), (color, style) in zip(shown.items(), shades, strict=True):
    line = {"color": color, "lw": 2 if name == "best" else 1.1, "label": f"$J = {J}$"}
    left.plot(grid, ssge(few, J)(grid), style, **line)
left.plot(few, [-4.7] * len(few), "|", color=report.COLORS["data"])
left.set(xlim=(-6, 6), ylim=(-5, 5), xlabel="$x$", ylabel="score")
left.legend(ncols=2, **above)
for M, color, style in zip(SIZES, [report.COLORS["SSGE"], "#009e73"], ["-", "--"], strict=True):
    right.plot(errors[M], style, color=color, label=f"{M} samples")
    right.fill_between(
        errors.index,
        *cuts[cuts["M"] == M].groupby("J")["error"].quantile([0.25, 0.75]).unstack().to_numpy().T,
        color=color,
        alpha=0.2,
        lw=0,
    )
    right.plot(best[M], errors[M].min(), "o", color=color)
right.set(xlabel="terms $J$", ylabel="relative error", yscale="log", ylim=(0.02, 30))
right.set_xticks([1, 5, 10, 15, 20])
right.legend(**above)
report.glue_figure("truncation", fig)

# %% [markdown]
# ```{glue:figure} truncation
# :name: fig-truncation
# :alt: Left, the true score of two modes with three estimates: two terms are almost flat, the best number follows it among the samples, and fourteen oscillate. Right, error against terms is U-shaped, and lower for more samples.
#
# SSGE on the two modes. Left: three estimates from the same samples, which the ticks show. Right: the median error
# over ten sets of samples, with a band between the quartiles and a dot at the best $J$.
# ```

# %% tags=["hide-cell"]
for name, M in zip(["few", "many"], SIZES, strict=True):
    report.glue(f"best-{name}", best[M])
    report.glue(f"least-{name}", errors[M].min(), ".2f")
if run.gives_verdicts:
    assert all(errors[M].min() < errors[M][[1, 20]].min() / 4 for M in SIZES)
    assert errors[500].min() < errors[100].min() and errors[500][14] < errors[100][14] / 4

# %% [markdown] tags=["finding"]
# With 100 samples the best $J$ is {glue:text}`best-few`, for a relative error of {glue:text}`least-few`. With 500 it is
# {glue:text}`best-many`, for {glue:text}`least-many`. Too few terms cost an error of about 1 at most, but too many can cost
# far more. And beyond the samples the estimate cannot be trusted: it fades to zero with its kernel, while the true score
# keeps growing.

# %% [markdown]
# In practice there is no truth to choose $J$ by. By default the package keeps the eigenvalues that make up 99% of the total.
# It sets the width to a multiple of the median distance between samples. That multiple is the `bandwidth`, and is 2 by
# default. The next chapter lets held-out samples choose both.
#
# (score-gradients)=
# ## A good score can give a bad gradient
#
# We wanted the score for the sake of a gradient, and there is a trap here. Regularisation removes noise by shrinking the
# estimate toward zero. But {eq}`entropy-gradient` averages over the samples. That would have removed much of the noise anyway,
# and it does nothing about the shrinkage. So the gradient can come out far too small.
#
# Part of the shrinkage can be undone exactly. First **whiten** the samples: shift them and map them linearly to have mean 0 and covariance $I$.
# Call them $z$, and estimate their score; the chain rule converts it back to that of $x$. Stein's identity with $h = 1$ says that
# $\E[s] = 0$, and with each coordinate of $z$ as $h$, that
# $\E[s z^\top] = -I$. The true score obeys both, and a shrunken estimate does not. Adding a constant and a linear term makes
# it obey them. With bars for means over the samples,
#
# $$
# \tilde s(z) = \hat s(z) - \overline{\hat s} - \big(I + \overline{\hat s\, z^\top}\big)\, z.
# $$ (affine-repair)

# %%
z = (few - few.mean()) / few.std(correction=0)
s = scores.SSGE().fit(z).at_samples()
repaired = s - s.mean() - (1 + (s * z).mean()) * z

report.numbers(mean_of_sz=(s * z).mean(), after_the_repair=(repaired * z).mean())
assert abs(repaired.mean()) < 1e-12 and abs((repaired * z).mean() + 1) < 1e-12
assert_close(scores.Whitened(scores.SSGE()).fit(z).at_samples(), repaired)

# %% [markdown]
# When a parameter only shifts, stretches or rotates the samples, {eq}`entropy-gradient` uses nothing but those two means. So
# the entropy's gradient is then exact, whatever the shape of the distribution. This correction is not in the talk. The package
# applies it to the *Stein estimator*, a relative of SSGE that the next chapter derives, and we call the result **whitened
# Stein**. It is the default of {func}`~pbnn_core.scores.entropy_surrogate` and the other surrogate losses.
#
# A hard test is the **mutual information** between an input $x$ and a network's output $y$, which says how much one tells
# about the other. It is $I(x; y) = H(x) + H(y) - H(x, y)$, a difference of entropies that can nearly cancel. The input's entropy does
# not depend on $\phi$, so the gradient takes two score estimates, one for the outputs and one for the pairs. This is **mutual
# information gradient estimation**, or MIGE {cite:p}`wen2020`:
#
# $$
# \nabla_\phi I(x; y) = \nabla_\phi H(y) - \nabla_\phi H(x, y).
# $$ (mige)
#
# Its authors try it on $y = \rho x + \sqrt{1 - \rho^2}\, \epsilon$, where $x$ and $\epsilon$ are standard Gaussians in $d$
# dimensions. The derivative in the correlation $\rho$ is then $d \rho / (1 - \rho^2)$.

# %%
rho, (x, noise) = torch.tensor(0.8, requires_grad=True), torch.randn(2, 256, 8)
y = rho * x + (1 - rho**2).sqrt() * noise
(scores.entropy_surrogate(y) - scores.entropy_surrogate(torch.cat([x, y], 1))).backward()
exact = 8 * 0.8 / (1 - 0.8**2)
print(f"MIGE: {rho.grad:.1f}, exact: {exact:.1f}")

# %% [markdown]
# That problem is Gaussian and linear, which favours the correction {eq}`affine-repair`. So we add two entropies that are neither:
#
# - **Cubic:** that of $\epsilon + a \epsilon^3$ in each of $d$ coordinates, differentiated at $a = 0.3$.
# - **Two modes:** that of unit Gaussians at $\pm a$ along the first of $d$ axes, at $a = 2$.
#
# Each estimate has 256 samples. The control is the **fitted Gaussian**, the dullest estimator possible: pretend that the
# samples are Gaussian, and take the score $-\Sigma^{-1} (x - \mu)$ of their mean and covariance.

# %% tags=["hide-input"]
assert abs(rho.grad / exact - 1) < 0.15

CANDIDATES = {
    "ν-method": scores.NuMethod(),
    "SSGE": scores.SSGE(bandwidth=1),
    "corrected": None,  # the surrogates' default
    "Gaussian": scores.Gaussian(shrink=False),
}
CASES = [("information", d) for d in run.size(quick=[32], full=[8, 32])] + [
    (kind, d) for kind in ("cubic", "two modes") for d in run.size(quick=[16], full=[1, 4, 16])
]


def gradient_ratio(kind, d, estimator, seed):
    options = {"estimator": CANDIDATES[estimator]}
    x, noise = torch.randn(2, run.size(quick=70, full=256), d, device=run.device)
    a = torch.tensor({"information": 0.8, "cubic": 0.3, "two modes": 2.0}[kind], requires_grad=True)
    if kind == "information":
        total = scores.mutual_information_surrogate(x, a * x + (1 - a**2).sqrt() * noise, **options)
        exact = d * a / (1 - a**2)
    elif kind == "cubic":  # by the change of variables
        total = scores.entropy_surrogate(noise + a * noise**3, **options)
        exact = d * quadrature @ (3 * nodes**2 / (1 + 3 * a * nodes**2))
    else:  # by the true score
        side = x.sign() * (torch.arange(d, device=run.device) == 0)
        total = scores.entropy_surrogate(noise + a * side, **options)
        exact = -quadrature @ modes.score((2 + nodes)[:, None])[:, 0]
    total.backward()
    return {"ratio": a.grad / exact.detach()}


settings = [{"kind": kind, "d": d, "estimator": e} for kind, d in CASES for e in CANDIDATES]
ratios = pb.runs.sweep(gradient_ratio, settings, seeds=seeds, name="gradients")
NAMES = {"Gaussian": "fitted Gaussian", "corrected": "whitened Stein"}
LOOKS = {
    "SSGE": {"color": report.COLORS["SSGE"], "marker": "o"},
    "corrected": {"color": report.COLORS["Stein"], "marker": "D"},
    "Gaussian": {"color": report.COLORS["Gaussian"], "marker": "s", "ls": "--", "ms": 4},
}
fig, axes = report.figure(1, 3, height=3.2, sharey=True)
for ax, (kind, rows) in zip(axes, ratios.groupby("kind", sort=False), strict=True):
    ax.axhline(1, color=report.COLORS["truth"], lw=0.8, ls=":")
    for name, look in LOOKS.items():
        curve = rows[rows["estimator"] == name].groupby("d")["ratio"]
        sizes = [str(d) for d in curve.groups]
        ax.errorbar(sizes, curve.mean(), curve.sem(), label=NAMES.get(name, name), **look)
    ax.set(title=kind, xlabel="dimension $d$", xmargin=0.15)
axes[0].set(ylabel="estimate / exact gradient", ylim=(0, None))
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("gradient-ratios", fig)

# %% [markdown]
# ```{glue:figure} gradient-ratios
# :name: fig-gradient-ratios
# :alt: Three panels of the estimated gradient over the exact one, against the dimension. For the information SSGE falls below 1 and the others stay at 1. For the two entropies the fitted Gaussian is far above 1, and the kernels start near 1 and rise toward the Gaussian.
#
# The estimated gradient over the exact one, so that the dotted line is right. Means over ten seeds, with their standard errors.
# ```

# %% [markdown] tags=["finding"]
# **Shrinkage does spoil the gradient.** In 32 dimensions SSGE keeps only {glue:text}`spectral` of the information's gradient, as it does in the
# MIGE authors' own saved run. Whitened Stein keeps {glue:text}`repaired`, but so does the fitted Gaussian.
#
# **A kernel is accurate only in few dimensions.** On the two entropies, whitened Stein is accurate in one dimension, where the fitted
# Gaussian is far off. By 16 no estimator is right. For two modes whitened Stein is then {glue:text}`modes-16` times too large,
# and the Gaussian {glue:text}`modes-gaussian` times. A Gaussian's entropy keeps growing as the modes move apart, while the true
# entropy levels off once they no longer overlap. {ref}`The full table <spectral-gradient-table>` has the numbers.

# %% [markdown]
# (implicit-sampler)=
# ## Training a network to sample
#
# We can now do something that Part I could not: variational inference with *any* network in place of the Gaussian $q$. The
# network turns noise into samples, and {eq}`kl-gradient` trains it. It never sees a sample of the target density, only its
# logarithm.
#
# Our target density is a *banana*: $x_1$ is a standard Gaussian, and $x_2$ is $x_1^2 / 2$ plus noise of std 0.5. With the `ssge`
# that we wrote, the loss takes two lines. It has the gradient of the package's {func}`~pbnn_core.scores.kl_surrogate`.

# %%
banana = pb.datasets.toy_density("banana")


def kl_loss(x, J):  # x = g(noise), [M, 2]
    s_q = ssge(x.detach(), J)(x.detach())
    return ((s_q * x).sum(1) - banana.log_prob(x)).mean()


x = torch.randn(50, 2, requires_grad=True)
package = scores.kl_surrogate(x, log_prob=banana.log_prob, estimator=scores.SSGE(terms=8, width=1))
ours, theirs = (torch.autograd.grad(loss, x)[0] for loss in (kl_loss(x, J=8), package))
report.numbers(our_first_row=ours[0], package=theirs[0])
assert_close(ours, theirs)

# %% [markdown]
# We train a small network for 1,000 steps of 128 samples, with SSGE and with whitened Stein. One control drops the entropy, and
# another takes the fitted Gaussian's score. We then measure the *thickness* of the network's banana, the std of
# $x_2 - x_1^2 / 2$, which should be 0.5. To judge the whole shape we use the **energy distance**,
#
# $$
# 2\, \E|x - y| - \E|x - x'| - \E|y - y'|,
# $$
#
# where $x$ and $x'$ are samples of the network, and $y$ and $y'$ true ones. It is zero only if the two distributions are equal.

# %% tags=["hide-input"]
STEPS, COUNT = run.size(quick=(3, 200), full=(1000, 2000))


def energy_distance(x, y):
    return 2 * torch.cdist(x, y).mean() - torch.pdist(x).mean() - torch.pdist(y).mean()


def fit_sampler(entropy, seed):
    sampler = pb.mlp(4, 32, 32, 2).to(run.device)
    optimizer = torch.optim.Adam(sampler.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        x = sampler(torch.randn(128, 4, device=run.device))
        if entropy == "no entropy":
            loss = -banana.log_prob(x).mean()
        else:
            loss = scores.kl_surrogate(x, log_prob=banana.log_prob, estimator=CANDIDATES[entropy])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    x = sampler(torch.randn(COUNT, 4, device=run.device)).detach().cpu()
    return {
        "drawn": x[:500],
        "energy distance": energy_distance(x, banana.sample(COUNT, seed=seed)),
        "length": x[:, 0].std(),
        "thickness": (x[:, 1] - x[:, 0] ** 2 / 2).std(),
    }


ENTROPIES = ["no entropy", "Gaussian", "SSGE", "corrected"]
samplers = pb.runs.sweep(fit_sampler, {"entropy": ENTROPIES}, seeds=seeds[:5], name="samplers")

fig, axes = report.figure(2, 2, height=4.8, sharex=True, sharey=True)
plane = torch.stack(
    torch.meshgrid(torch.linspace(-4, 4, 99), torch.linspace(-2, 6, 99), indexing="xy"), -1
)
height = banana.log_prob(plane)
for ax, (_, row) in zip(axes.flat, samplers[samplers["seed"] == seed].iterrows(), strict=True):
    levels = height.max() - torch.tensor([4.6, 2.3, 0.69])
    ax.contour(*plane.unbind(-1), height, levels, colors="grey", linewidths=0.6, linestyles="-")
    name = row["entropy"]
    color = LOOKS[name]["color"] if name in LOOKS else report.COLORS["data"]
    ax.scatter(*row["drawn"].T, s=6 if name in LOOKS else 40, color=color, lw=0, zorder=3)
    ax.set(title=NAMES.get(name, name), xlabel="$x_1$", ylabel="$x_2$", xlim=(-4, 4), ylim=(-2, 6))
    ax.label_outer()
report.glue_figure("sampler", fig)

# %% [markdown]
# ```{glue:figure} sampler
# :name: fig-sampler
# :alt: Four panels with the contours of a banana shape. Without the entropy all samples sit on one point. With the fitted Gaussian they lie on a thin curve. With SSGE they fill its core, and with whitened Stein all of it.
#
# Samples of the trained networks, by the estimator of the entropy's gradient. The contours hold 50%, 90% and 99% of
# the target density.
# ```

# %% [markdown] tags=["finding"]
# Without the entropy, nothing pushes the samples apart, and they collapse onto the mode. A Gaussian's entropy depends only on
# the covariance, which a thin curve can have as well as a thick one. So the network trained with it crowds its samples on the banana's centre line,
# with a thickness of {glue:text}`thickness-Gaussian`. **Both kernel estimators beat both controls.**
#
# Over {ref}`five seeds <spectral-sampler-table>`, the energy distance is {glue:text}`distance-Gaussian` with the fitted Gaussian.
# With SSGE it ranges from {glue:text}`ssge-least` to {glue:text}`ssge-most`, and the banana is too thin on average. With whitened Stein
# it is at most {glue:text}`corrected-most`, and the thickness is {glue:text}`thickness-corrected`.

# %% [markdown]
# ## What to use when
#
# - **If you have a formula for the density,** differentiate it. No estimate is needed.
# - **For the gradient of an entropy, a KL divergence or an information,** use the surrogate losses with their default, and more
#   samples than dimensions. Beyond about ten dimensions, expect little more than a fitted Gaussian gives.
# - **For the score itself,** read {doc}`the next chapter <14_family_of_estimators>`, which compares SSGE with its relatives.
#
# ## Exercises
#
# **1.** Take $q = \N(0, 1)$ and the functions $\psi_1 = 1$ and $\psi_2 = x$. Check that they are orthonormal, and
# compute the series {eq}`spectral-expansion`.
#
# ```{dropdown} Solution
# $\E[1] = \E[x^2] = 1$ and $\E[x] = 0$. Their derivatives are 0 and 1, so $\beta_1 = 0$ and $\beta_2 = -1$. The
# series is $-x$, which is the whole score. Any orthonormal functions will do; the kernel is only a way to find some
# without knowing $q$.
# ```
#
# **2.** The target density $p$ is implicit too. How do you get the gradient of $\KL(q \,\|\, p)$?
#
# ```{dropdown} Solution
# Fit a second estimator to samples of $p$, and evaluate it at the samples of $q$: pass
# `prior_samples=` to {func}`~pbnn_core.scores.kl_surrogate`. Those are new points, so this needs an
# estimator that predicts away from its samples, as SSGE does by step 2, and samples of $p$ that cover them.
# ```
#
# **3.** What is {eq}`affine-repair` if $\hat s = 0$?
#
# ```{dropdown} Solution
# It is $-z$, the score of the Gaussian with the samples' mean and covariance. So where the kernel
# learns nothing, whitened Stein falls back on a fitted Gaussian.
# ```
#
# **4.** Why does Stein's identity fail for the uniform distribution on $[0, 1]$?
#
# ```{dropdown} Solution
# Its score is 0 inside, yet $\E[h'] = h(1) - h(0)$: the boundary terms do not vanish. An estimator
# that enforces the identity puts spikes at the two edges, which is just what an entropy's gradient
# needs, since only moving the edges changes this entropy to first order.
# ```
#
# **5.** Train a network to sample the banana with our own `kl_loss`, once with 3 terms and once with 20. Which banana will be
# thinner, and why?

# %% tags=["solution"]
thickness = {}
for J in (3, 20):
    torch.manual_seed(seed)
    sampler = pb.mlp(4, 32, 2)
    optimizer = torch.optim.Adam(sampler.parameters(), 0.01)
    for _ in range(run.size(quick=3, full=400)):
        optimizer.zero_grad()
        kl_loss(sampler(torch.randn(100, 4)), J).backward()
        optimizer.step()
    x = sampler(torch.randn(2000, 4)).detach()
    thickness[J] = (x[:, 1] - x[:, 0] ** 2 / 2).std()
    print(f"{J:2} terms: thickness {thickness[J]:.2f}")
if run.gives_verdicts:
    assert thickness[3] < 0.25 and abs(thickness[20] - 0.5) < 0.15

# %% [markdown] tags=["solution"]
# The first eigenfunctions vary along the banana, and hardly across it. With three of them the estimate misses the force that
# pushes the samples off the centre line, while the target density pulls them onto it as hard as ever.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`shi2018` introduce SSGE. {cite:t}`li2018` had earlier used Stein's identity to estimate the score of an
#   implicit model, by a method that the next chapter derives.
# - {cite:t}`mohamed2016` survey another way to train implicit models, by comparing their samples with the data, as
#   generative adversarial networks do.
# - {cite:t}`williams2001` brought the Nyström method to machine learning, to speed up kernel methods.
# - {cite:t}`wen2020` apply {eq}`mige` to images, as does {doc}`chapter 18 <18_representations>`.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (spectral-gradient-table)=
# ### The gradients of entropies and informations
#
# These are the numbers behind {numref}`fig-gradient-ratios`, from ten seeds. The information is differentiated at $\rho = 0.8$.
# SSGE has a bandwidth of 1, as in the MIGE authors' implementation. The {ref}`ν-method <filters>` has its default settings, which
# suit the score itself and not a gradient.

# %% tags=["hide-input"]
ratios["case"] = ratios["kind"] + ", d = " + ratios["d"].astype(str)
ratios = ratios.groupby(["case", "estimator"], sort=False)["ratio"]
table = ratios.agg(report.mean_and_error).unstack(sort=False).rename(columns=NAMES)
report.table(
    table.rename_axis(index=None, columns=None),
    title="The estimated gradient over the exact one (1 is right), ± its standard error",
)

# %% tags=["hide-cell"]
verdict = report.claim(
    run,
    "score-gradients",
    "From 256 samples, the package's default score estimator (whitened Stein) gives the gradient "
    "of an entropy or a mutual information to within 12%.",
    source="book",
    measure="estimated gradient over the exact one",
    values={case: v for (case, estimator), v in ratios if estimator == "corrected"},
    above=0.88,
    below=1.12,
    log=True,
)

ratio = ratios.mean()
shrunk, spectral, default, gaussian = (ratio["information, d = 32", name] for name in CANDIDATES)
report.glue("shrunk", shrunk, ".0%")
report.glue("spectral", spectral, ".0%")
report.glue("repaired", default, ".0%")
report.glue("modes-16", ratio["two modes, d = 16", "corrected"], ".1f")
report.glue("modes-gaussian", ratio["two modes, d = 16", "Gaussian"], ".1f")
if run.gives_verdicts:
    assert shrunk < 0.1 and abs(spectral - 48 / 71.1) < 0.05
    assert abs(default - 1) < 0.05 and abs(gaussian - 1) < 0.05
    assert verdict == "holds under conditions"
    for kind in ("cubic", "two modes"):
        one, many = ratio[f"{kind}, d = 1"], ratio[f"{kind}, d = 16"]
        assert abs(one["corrected"] - 1) < 0.12 and one["Gaussian"] > 1.3 and many.min() > 1.2
        assert one["corrected"] < ratio[f"{kind}, d = 4", "corrected"] < many["corrected"]

# %% [markdown] tags=["finding"]
# In 32 dimensions the ν-method keeps only {glue:text}`shrunk` of the information's gradient.

# %% [markdown]
# (spectral-sampler-table)=
# ### The networks that sample the banana
#
# Each network maps 4 Gaussian numbers through two hidden layers of 32 units. Adam's learning rate falls from 0.01 along a cosine.
# The measures use 2,000 samples and five seeds. The *length* is the std of $x_1$.

# %% tags=["hide-input"]
measures = samplers.groupby("entropy", sort=False)[["energy distance", "length", "thickness"]]
table = measures.agg(lambda values: report.mean_and_error(values, ".3f"))
table.loc["the target density"] = ["0", "1", "0.5"]
title = "The trained networks' samples, ± the standard error"
report.table(table.rename(NAMES).rename_axis(None), title=title)

# %% tags=["hide-cell"]
distance = samplers.pivot(index="seed", columns="entropy", values="energy distance")
verdicts = {}
for name, source, estimator in [
    ("SSGE", "talk", "the spectral score estimator (SSGE)"),
    ("corrected", "book", "the package's default score estimator (whitened Stein)"),
]:
    verdicts[name] = report.claim(
        run,
        "implicit-sampler",
        f"A network learns to sample a curved density better with {estimator} in its KL gradient "
        "than without a kernel.",
        source=source,
        measure="energy distance to the target, less the control's",
        values={
            "against no entropy term": distance[name] - distance["no entropy"],
            "against a fitted Gaussian's entropy": distance[name] - distance["Gaussian"],
        },
        below=0,
        spec=".3f",
    )

shapes = measures.mean()
for name in ("Gaussian", "corrected"):
    report.glue(f"thickness-{name}", shapes.loc[name, "thickness"], ".2f")
report.glue("distance-Gaussian", distance["Gaussian"].mean(), ".2f")
report.glue("ssge-least", distance["SSGE"].min(), ".3f")
report.glue("ssge-most", distance["SSGE"].max(), ".3f")
report.glue("corrected-most", distance["corrected"].max(), ".3f")
if run.gives_verdicts:
    assert verdicts == {"SSGE": "holds", "corrected": "holds"}
    assert shapes.loc["no entropy", "length"] < 0.01
    assert shapes.loc["Gaussian", "length"] > 1.3 and shapes.loc["Gaussian", "thickness"] < 0.25
    assert shapes.loc["SSGE", "thickness"] < 0.47 and distance["corrected"].max() < 0.01
    assert distance["SSGE"].max() > 5 * distance["SSGE"].min()
    assert abs(shapes.loc["corrected", "thickness"] - 0.5) < 0.03

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
