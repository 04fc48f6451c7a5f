# %% [markdown]
# # From points to posteriors
#
# A trained network gives an answer for any input, and gives it just as firmly where it has seen no data. If a decision
# rests on that answer, we also need to know how far to trust it. How does a network come to know what it does not know?
# It keeps a distribution over its weights in place of one value each. Every draw from that distribution is a network
# that could have produced the data, and where those networks disagree, we should be in doubt.
#
# This chapter builds a method that learns such a distribution by gradient descent, *Bayes by Backprop*
# {cite:p}`blundell2015`. We use a model so small that every quantity has a closed form, and follow each equation with a few
# lines that check it: `assert_close` stops the notebook unless its two arguments agree, so a cell that prints nothing has passed.
# You need only calculus, linear algebra, the Gaussian distribution and a little PyTorch.
# "Paper, equation 3" refers to {cite:t}`friedman_maz`, the paper that Part I follows, and {doc}`../notation` lists the symbols.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import numpy as np
import pandas as pd
import torch
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report

run = pb.runs.start(profile, device, seed)
torch.set_default_dtype(torch.float64)

# %% [markdown]
# (plain-network)=
# ## A plain network
#
# A network $n(x, w)$ maps an input to a prediction through its weights $w$. For regression we
# suppose that each target is the prediction plus Gaussian noise of standard deviation (*std*) $\sigma_y$. The
# log-likelihood of the data $\D = \{(x_i, y_i)\}_{i=1}^N$ is then
#
# $$
# \log p(\D \mid w) = \sum_{i=1}^N \log \N\big(y_i;\, n(x_i, w),\, \sigma_y^2\big).
# $$ (log-likelihood)
#
# A plain network (NN) keeps the one $w$ that maximises it, which is the $w$ of least squared
# error. Our running example is the smallest network there is, a line: $n(x, w) = w_1 x + w_2$. With
# the rows $(x_i, 1)$ stacked in a matrix $\Phi$, its predictions are $\Phi w$.

# %%
torch.manual_seed(0)  # the running example is the same whatever the seed
noise_std, prior_std = 0.5, 1.0
x = torch.linspace(0.5, 2.5, 8)[:, None]
y = 0.8 * x[:, 0] - 0.5 + noise_std * torch.randn(8)
Phi = torch.cat([x, torch.ones_like(x)], 1)


def log_likelihood(w):  # w is [..., 2]
    return Normal(w @ Phi.T, noise_std).log_prob(y).sum(-1)


w_best = torch.linalg.solve(Phi.T @ Phi, Phi.T @ y)  # least squares
assert_close(torch.func.grad(log_likelihood)(w_best), torch.zeros(2))

# %% [markdown]
# (posterior)=
# ## The posterior and its prediction
#
# Eight noisy points do not settle a line, and the best line does not tell us so. A Bayesian neural
# network (BNN) keeps all the lines that might be right. It starts from a *prior*, which says what weights are plausible
# before we see any data; ours is $p(w) = \N(0, \sigma_0^2 I)$. Imagine drawing a great many lines from the prior, and
# keeping each with a probability proportional to its likelihood. The survivors are draws from the *posterior*.

# %% tags=["hide-input"]
generator = torch.Generator().manual_seed(0)
drawn = prior_std * torch.randn(5000, 2, generator=generator)
chance = (log_likelihood(drawn) - log_likelihood(w_best)).exp()
kept = drawn[torch.rand(5000, generator=generator) < chance]

fig, axes = report.figure(1, 2, sharey=True)
ends = torch.tensor([[-2.0, 1.0], [5.0, 1.0]])
for ax, lines, title in zip(axes, (drawn, kept), ("Prior", "Posterior"), strict=True):
    ax.plot(ends[:, 0], ends @ lines[:30].T, color=report.COLORS["BNN"], alpha=0.4, linewidth=0.8)
    ax.plot(x, y, "o", color=report.COLORS["data"], markersize=4)
    ax.set(xlabel="$x$", title=title, ylim=(-5, 6))
axes[0].set_ylabel("$y$")
report.glue_figure("prior-and-posterior", fig)

# %% [markdown]
# ```{glue:figure} prior-and-posterior
# :name: fig-prior-and-posterior
# :alt: Two panels with the same eight points. On the left thirty lines run in all directions. On the right thirty lines all run among the points, and fan out on either side of them.
#
# Thirty lines from the prior, and thirty that survived the data. The survivors agree near the points and fan out
# away from them, which is the doubt that a single line hides.
# ```
#
# *Bayes' rule* says the same in symbols. It weighs the prior of each $w$ by how well that $w$ explains the data:
#
# $$
# p(w \mid \D) = \frac{p(\D \mid w)\, p(w)}{p(\D)}, \qquad
# p(\D) = \int p(\D \mid w)\, p(w)\, dw.
# $$ (bayes-rule)
#
# The normaliser $p(\D)$ is the *evidence*, or *marginal likelihood*: how probable the data are under the model as a
# whole. For the line, the logarithm of the numerator is
# $-\tfrac12 w^\top \Lambda w + w^\top \Phi^\top y / \sigma_y^2$ plus a constant, where
# $\Lambda = \Phi^\top \Phi / \sigma_y^2 + I / \sigma_0^2$. Completing the square shows a Gaussian:
#
# $$
# p(w \mid \D) = \N\big(w;\, m,\, \Lambda^{-1}\big), \qquad m = \Lambda^{-1} \Phi^\top y / \sigma_y^2.
# $$ (exact-posterior)
#
# The matrix $\Lambda$, the inverse of the covariance, is the *precision*. With two weights we can also integrate by brute force, on a grid, and compare.

# %%
prior = Normal(torch.zeros(2), prior_std)
Lambda = Phi.T @ Phi / noise_std**2 + torch.eye(2) / prior_std**2
m = torch.linalg.solve(Lambda, Phi.T @ y / noise_std**2)
posterior = MultivariateNormal(m, precision_matrix=Lambda)

axis = torch.linspace(-6, 6, 401)
grid, area = torch.cartesian_prod(axis, axis), (axis[1] - axis[0]) ** 2
log_joint = log_likelihood(grid) + prior.log_prob(grid).sum(-1)
log_evidence = (log_joint.exp().sum() * area).log()
assert_close(log_joint - log_evidence, posterior.log_prob(grid))

# %% [markdown]
# The BNN predicts at a new input $\hat x$ by averaging over the posterior (paper, equation 1):
#
# $$
# \hat y = \E_{p(w \mid \D)}\big[n(\hat x, w)\big].
# $$ (posterior-prediction)
#
# A line is linear in its weights, so this average is the line at $m$.

# %%
new = torch.tensor([4.0, 1.0])  # the row of Phi for x = 4
assert_close((posterior.log_prob(grid).exp() * (grid @ new)).sum() * area, m @ new)

# %% [markdown]
# (variational-inference)=
# ## Variational inference and the ELBO
#
# A real network's posterior has no closed form. A grid over thousands of weights is out of the question, and no draw
# from the prior would ever survive the data. *Variational inference* turns the problem into one of optimisation,
# which we know how to do for networks. We take a family of simple distributions $q_\theta$, and look for the member
# nearest to the posterior in Kullback–Leibler (KL) divergence (paper, equation 3):
#
# $$
# \theta^* = \argmin_\theta \KL\big[q_\theta(w) \,\|\, p(w \mid \D)\big], \qquad
# \KL[q \,\|\, p] = \E_q\big[\log q - \log p\big].
# $$ (variational-problem)
#
# The divergence is zero if the two distributions are equal, and otherwise positive. Our logarithms are natural, so
# its unit is the *nat*. It is large if $q$ puts weight where the posterior has little, so the best $q$ tends to
# keep inside the posterior.
#
# The family in this chapter and the next three is *mean-field* Gaussian: weight $j$ is independent of the others, with
# mean $\mu_j$ and std $\sigma_j$, and $\theta = (\mu, \log \sigma)$.
#
# The divergence seems to need the posterior that we lack. But put {eq}`bayes-rule` into it. The
# evidence does not depend on $w$, so it comes out of the expectation:
#
# $$
# \begin{aligned}
# \KL\big[q_\theta \,\|\, p(w \mid \D)\big]
# &= \E_q\big[\log q_\theta(w) - \log p(w) - \log p(\D \mid w)\big] + \log p(\D) \\
# &= \underbrace{\E_q\big[-\log p(\D \mid w)\big] + \KL\big[q_\theta \,\|\, p(w)\big]}_{\mathcal L(\theta)} + \log p(\D).
# \end{aligned}
# $$ (elbo)
#
# Nor does the evidence depend on $\theta$, so minimising the loss $\mathcal L$ solves
# {eq}`variational-problem`. A divergence is never negative, so $-\mathcal L \le \log p(\D)$: hence
# the name of $-\mathcal L$, the evidence lower bound or ELBO. The first term of $\mathcal L$ asks
# for a good fit. The second keeps $q$ near the prior. To compute it for one weight, subtract the two
# Gaussian log-densities, and use $\E_q[(w_j - \mu_j)^2] = \sigma_j^2$ and $\E_q[w_j^2] = \sigma_j^2 + \mu_j^2$. The
# whole term is the sum over the weights of
#
# $$
# \KL\big[\N(\mu_j, \sigma_j^2) \,\|\, \N(0, \sigma_0^2)\big]
# = \log \frac{\sigma_0}{\sigma_j} + \frac{\sigma_j^2 + \mu_j^2}{2 \sigma_0^2} - \frac12.
# $$ (gaussian-kl)
#
# For the line the first term is exact too, because the expected squared error is the squared error
# of the mean plus the variance, $\sum_j \Phi_{ij}^2 \sigma_j^2$ at row $i$.


# %%
def loss(mu, log_sigma):
    variance = Phi**2 @ (2 * log_sigma).exp()
    expected_nll = -log_likelihood(mu) + variance.sum() / (2 * noise_std**2)
    return expected_nll + pb.GaussianPrior(prior_std).kl(mu, log_sigma).sum()


def q(mu, log_sigma):
    return MultivariateNormal(mu, scale_tril=log_sigma.exp().diag())


theta = torch.tensor([0.3, -0.2]), torch.tensor([-1.0, -0.5])  # any mu and log sigma will do
assert_close(kl_divergence(q(*theta), posterior), loss(*theta) + log_evidence)

# %% [markdown]
# As a function of $\mu$ this loss is the negative log-posterior plus a constant, so it is least at
# $\mu = m$. As a function of $\sigma_j$ it is $\tfrac12 \Lambda_{jj} \sigma_j^2 - \log \sigma_j$ plus
# a constant. The best mean-field approximation is therefore
#
# $$
# \mu^* = m, \qquad \sigma_j^* = \Lambda_{jj}^{-1/2}.
# $$ (mean-field-optimum)

# %%
best = m, -0.5 * Lambda.diag().log()
assert_close(torch.func.grad(loss, (0, 1))(*best), (torch.zeros(2), torch.zeros(2)))

# %% [markdown]
# (reparameterisation-trick)=
# ## The reparameterisation trick
#
# For a real network the expectation in $\mathcal L$ must be sampled, and we need its gradient in
# $\theta$. The trouble is that $\theta$ sits in the distribution that we sample from, and backpropagation
# cannot pass through the act of sampling. The *reparameterisation trick* {cite:p}`kingma2014,rezende2014` moves the
# randomness out of the way. Draw standard noise first, and then stretch and shift it. The weight becomes a
# differentiable function of $\theta$, and of noise whose density $\kappa$ is free of $\theta$:
#
# $$
# w = t(\theta, \epsilon) = \mu + \sigma \odot \epsilon, \qquad \epsilon \sim \kappa = \N(0, I).
# $$ (sampling-path)
#
# Here $\odot$ multiplies entry by entry. This $w$ has distribution $q_\theta$, so $\E_q[f(w, \theta)] = \int f(t(\theta, \epsilon), \theta)\,
# \kappa(\epsilon)\, d\epsilon$ for any $f$. If $f$ is smooth and its derivative is integrable, the
# derivative passes under this integral (paper, equation 27):
#
# $$
# \frac{\partial}{\partial \theta} \E_q\big[f(w, \theta)\big]
# = \E_\kappa\Big[\frac{d}{d \theta} f\big(t(\theta, \epsilon), \theta\big)\Big].
# $$ (reparameterisation)
#
# We take $f = \log q_\theta(w) - \log p(w) - \log p(\D \mid w)$, whose expectation is $\mathcal L$.
# It is quadratic in $\epsilon$, so the four points $\epsilon = (\pm 1, \pm 1)$, which have the
# Gaussian's first two moments, give its expectation exactly.


# %%
def t(mu, log_sigma, eps):
    return mu + log_sigma.exp() * eps


def f(w, mu, log_sigma):
    log_q = Normal(mu, log_sigma.exp()).log_prob(w).sum(-1)
    return log_q - prior.log_prob(w).sum(-1) - log_likelihood(w)


eps = torch.tensor([[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]])
exact = torch.func.grad(loss, (0, 1))(*theta)
pathwise = torch.func.grad(lambda *th: f(t(*th, eps), *th).mean(), (0, 1))(*theta)
assert_close(pathwise, exact)

# %% [markdown]
# Now $\theta$ reaches $f$ by two routes, through the weight and directly. The chain rule adds them
# (paper, equation 28):
#
# $$
# \frac{\partial}{\partial \theta} \E_q\big[f(w, \theta)\big]
# = \E_\kappa\Big[\frac{\partial f}{\partial w} \frac{\partial t}{\partial \theta}
# + \frac{\partial f}{\partial \theta}\Big].
# $$ (chain-rule)
#
# Here $\partial t / \partial \mu = 1$ and $\partial t / \partial \log \sigma = \sigma \epsilon$. The
# factor $\partial f / \partial w$ is what ordinary backpropagation computes, which gives Bayes by
# Backprop its name.

# %%
df_dw, df_dmu, df_dlog_sigma = torch.vmap(torch.func.grad(f, (0, 1, 2)), (0, None, None))(
    t(*theta, eps), *theta
)
assert_close((df_dw + df_dmu).mean(0), exact[0])
assert_close((df_dw * theta[1].exp() * eps + df_dlog_sigma).mean(0), exact[1])

# %% [markdown]
# (bayes-by-backprop)=
# ## Bayes by Backprop, against the exact answer
#
# That is the whole method: draw $\epsilon$, compute $f$, backpropagate, take a step, and repeat. We shall write that loop
# ourselves in {ref}`the next chapter <pbbb-from-scratch>`. Here we let this book's package, `pbnn_core`, run it. There a BNN is
# a {class}`~pbnn_core.PartialBayes` with `fraction=1`, meaning that all its weights are Bayesian. It takes a function that builds the network. `pb.mlp` builds
# a fully connected one from the widths of its layers, so `pb.mlp(1, 1)` is our line. The steps of {func}`~pbnn_core.fit` are those of
# Adam {cite:p}`kingma2015`, a form of gradient descent that scales each parameter's step by the recent size of its gradient. The package
# knows nothing of our closed forms, but it should arrive at {eq}`mean-field-optimum`.

# %%
model = pb.PartialBayes(
    lambda: pb.mlp(1, 1),
    fraction=1,
    inference="mean_field",
    prior=pb.GaussianPrior(prior_std),
    likelihood=pb.GaussianLikelihood(noise_std),
    seed=seed,
).to(run.device)
steps = run.size(quick=1000, full=3000)
history = pb.fit(model, x, y, steps=steps, lr=0.05, samples=64, schedule="cosine", seed=seed)

fitted = model.posterior().values()
mu, sigma = (torch.cat([pair[i].flatten() for pair in fitted]).cpu() for i in (0, 1))
assert_close(mu, m, atol=0.03, rtol=0)
assert_close(sigma, best[1].exp(), atol=0, rtol=0.05)
columns = {
    "exact mean": m,
    "fitted mean": mu,
    "exact std": posterior.stddev,
    "best mean-field std": best[1].exp(),
    "fitted std": sigma,
}
title = "The line's two weights: what training found, beside the closed forms"
report.table(pd.DataFrame(columns, index=["slope", "intercept"]), ".3f", title=title)

# %% [markdown]
# To predict, replace the posterior in {eq}`posterior-prediction` by $q$, and the expectation by an
# average over $S$ draws (paper, equation 6):
#
# $$
# \hat y = \E_{q_{\theta^*}}\big[n(\hat x, w)\big]
# \approx \frac1S \sum_{s=1}^S n\big(\hat x, t(\theta^*, \epsilon^{(s)})\big).
# $$ (variational-prediction)
#
# The draws' own spread is the *epistemic* std, our uncertainty about the line itself. More data would
# shrink it, unlike the noise $\sigma_y$ in each target, which is called *aleatoric*. The Monte Carlo error of the
# draws' average is their spread over $\sqrt S$.

# %%
draws = 4000
pred = model.predict(new[None, :1], samples=draws, seed=seed)
spread = (new * sigma).norm().item()
assert abs(pred.mean.item() - mu @ new) < 4 * spread / draws**0.5
assert abs(pred.epistemic_std.item() / spread - 1) < 0.05

# %% tags=["hide-input"]
fig, (left, middle, right) = report.figure(1, 3, height=3)
angle = torch.linspace(0, 2 * np.pi, 200)
circle = torch.stack([angle.cos(), angle.sin()], 1)
exact_style = {"color": report.COLORS["truth"], "linestyle": "--", "linewidth": 1}
fitted_style = {"color": report.COLORS["BNN"]}
for each, style in ((posterior, exact_style), (q(mu, sigma.log()), fitted_style)):
    for radius in (1, 2):
        left.plot(*(each.mean + radius * circle @ each.scale_tril.T).T, **style)
left.plot(*w_best, "x", color=report.COLORS["NN"], markersize=7, label="plain network")
left.set(xlabel="slope $w_1$", ylabel="intercept $w_2$", title="Weights")

xs = torch.linspace(-2, 5, 100)[:, None]
rows = torch.cat([xs, torch.ones_like(xs)], 1)
exact_std = (rows @ posterior.scale_tril).norm(dim=1)
line = model.predict(xs, samples=1000, seed=seed)
reach = 2 * line.epistemic_std
report.band(middle, xs, line.mean, line.mean - reach, line.mean + reach, "BNN", label=None)
for sign in (-2, 2):
    middle.plot(xs, rows @ m + sign * exact_std, **exact_style)
middle.plot(x, y, "o", color=report.COLORS["data"], markersize=3, label="data")
middle.set(xlabel="$x$", ylabel="$y$", title="Predictions")

right.axvspan(x.min(), x.max(), color="0.93")
right.plot(xs, exact_std, label="exact", **exact_style)
right.plot(xs, line.epistemic_std.cpu(), label="mean-field", **fitted_style)
right.set(xlabel="$x$", ylabel="epistemic std", title="Their spread", ylim=(0, None))
fig.legend(loc="outside upper center", ncols=4)
report.glue_figure("mean-field", fig)

correlation = posterior.covariance_matrix[0, 1] / posterior.stddev.prod()
shrinkage = best[1].exp() / posterior.stddev
assert_close(shrinkage, (1 - correlation**2).sqrt().expand(2))
too_narrow = (rows * best[1].exp()).norm(dim=1) < exact_std
assert too_narrow[[0, -1]].all() and not too_narrow[(xs[:, 0] > 1) & (xs[:, 0] < 2)].any()
report.glue("correlation", correlation, ".2f")
report.glue("shrinkage", shrinkage[0], ".0%")
report.glue("gap", loss(*best) + log_evidence, ".2f")

# %% [markdown]
# ```{glue:figure} mean-field
# :name: fig-mean-field
# :alt: Left, round contours beside long tilted ones with the same centre. Middle, a band around a line, narrower than the exact band far from the data. Right, the two stds against the input, where the mean-field one is the larger only among the data.
#
# The exact posterior and the fitted mean-field one. Left: contours at one and two stds. Middle: the
# predicted line, with two epistemic stds on either side. Right: that std alone; the range of the data is shaded.
# ```
#
# ## What the approximation loses
#
# Training finds the best member of the family, but the family is poor. A steeper line can fit these
# points if its intercept is lower, so the two weights have a posterior correlation of
# {glue:text}`correlation`, which independent Gaussians cannot express. Each std shrinks to
# {glue:text}`shrinkage` of its true size, and the ELBO stays {glue:text}`gap` nats below the log
# evidence. In {numref}`fig-mean-field` the band is too wide at the centre of the data, and too narrow far
# from it.
#
# It may seem odd that smaller stds give a wider band anywhere. Under the exact posterior, a draw with too steep a slope has
# a low intercept, and at the centre of the data the two errors cancel. Drawn independently, they do not.
#
# Keep this in mind when later chapters compare a method with "the BNN". That BNN is itself an
# approximation.
#
# ## Exercises
#
# **1.** Change the inputs so that the mean-field posterior of the line is exact.
#
# ```{dropdown} Solution
# It is exact when $\Lambda$ is diagonal. The off-diagonal entry is $\sum_i x_i / \sigma_y^2$, so
# subtract the inputs' mean.
# ```
#
# **2.** Show that the last term of {eq}`chain-rule`, $\partial f / \partial \theta$, has
# expectation zero for our $f$.
#
# ```{dropdown} Solution
# Only $\log q_\theta(w)$ depends on $\theta$ directly, and
# $\E_q[\partial_\theta \log q_\theta] = \int \partial_\theta q_\theta \, dw = \partial_\theta 1 = 0$.
# The term changes the variance of the gradient, not its mean.
# ```
#
# **3.** With two weights of posterior correlation $c$, show that each mean-field std is
# $\sqrt{1 - c^2}$ times the true one.
#
# ```{dropdown} Solution
# Inverting a $2 \times 2$ covariance with stds $s_1, s_2$ gives
# $\Lambda_{jj} = 1 / (s_j^2 (1 - c^2))$. Now use {eq}`mean-field-optimum`.
# ```
#
# ## Further reading
#
# - {cite:t}`blei2017` review variational inference for statisticians, and are the place to go next.
# - {cite:t}`mackay1992` is a classic Bayesian treatment of neural networks. {cite:t}`graves2011` applied variational inference
#   to them before {cite:t}`blundell2015`, whose method we follow.
# - {cite:t}`foong2020` show what mean-field loses in a real network. With one hidden layer and the activation $\max(0, z)$, there are simple cases in which
#   it cannot be much less sure between two clusters of data than at them.
# - The reparameterisation trick is one of several ways to differentiate an expectation. {doc}`../discrete/09_three_ways` compares them.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
