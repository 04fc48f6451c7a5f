# %% [markdown]
# # From point estimates to posteriors
#
# A trained network gives an answer for any input, and gives it just as firmly where it has seen no data. If a decision
# rests on that answer, we also need to know how far to trust it. How does a network come to know what it does not know?
# It keeps a distribution over its weights in place of one value each. Every draw from that distribution is a network
# that could have produced the data, and where those networks disagree, the prediction is uncertain.
#
# This chapter builds a method that learns such a distribution by gradient descent, *Bayes by Backprop*
# {cite:p}`blundell2015`. We use a model so small that every quantity has a closed form, and follow each equation with a few
# lines that check it: `report.numbers` prints the numbers that should agree, and `assert_close` stops the notebook unless they do.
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
# \begin{aligned}
# &\log p(\D \mid w) \\
# &\quad = \sum_{i=1}^N \log \N\big(y_i;\, n(x_i, w),\, \sigma_y^2\big).
# \end{aligned}
# $$ (log-likelihood)
#
# Here $\N(y;\, a,\, b)$ is the density at $y$ of a Gaussian with mean $a$ and variance $b$.
# A plain network (NN) keeps the one $w$ that maximises the log-likelihood, which is the $w$ of least squared
# error. Such a single value is a *point estimate*. Our running example is the smallest network there is, a line: $n(x, w) = w_1 x + w_2$. With
# the rows $(x_i, 1)$ stacked in a matrix $\Phi$, its predictions are $\Phi w$. We stack the targets too, in a vector $y$.

# %%
torch.manual_seed(0)  # the running example is the same whatever the seed
noise_std, prior_std = 0.5, 1.0
x = torch.linspace(0.5, 2.5, 8)[:, None]
y = 0.8 * x[:, 0] - 0.5 + noise_std * torch.randn(8)
Phi = torch.cat([x, torch.ones_like(x)], 1)


def log_likelihood(w):  # w is [..., 2]
    return Normal(w @ Phi.T, noise_std).log_prob(y).sum(-1)


w_best = torch.linalg.solve(Phi.T @ Phi, Phi.T @ y)  # least squares
gradient = torch.func.grad(log_likelihood)(w_best)
report.numbers(best_weights=w_best, gradient_there=gradient)
assert_close(gradient, torch.zeros(2))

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
# away from them, which is the uncertainty that a single line hides.
# ```
#
# *Bayes' rule* says the same in symbols. It weighs the prior of each $w$ by how well that $w$ explains the data:
#
# $$
# \begin{aligned}
# p(w \mid \D) &= \frac{p(\D \mid w)\, p(w)}{p(\D)}, \\
# p(\D) &= \int p(\D \mid w)\, p(w)\, dw.
# \end{aligned}
# $$ (bayes-rule)
#
# The normaliser $p(\D)$ is the *evidence*, or *marginal likelihood*: how probable the data are under the model as a
# whole. For the line, the logarithm of the numerator is
# $-\tfrac12 w^\top \Lambda w + w^\top \Phi^\top y / \sigma_y^2$ plus a constant, where
# $\Lambda = \Phi^\top \Phi / \sigma_y^2 + I / \sigma_0^2$. Completing the square shows a Gaussian:
#
# $$
# \begin{aligned}
# p(w \mid \D) &= \N\big(w;\, m,\, \Lambda^{-1}\big), \\
# m &= \Lambda^{-1} \Phi^\top y / \sigma_y^2.
# \end{aligned}
# $$ (exact-posterior)
#
# The matrix $\Lambda$, the inverse of the covariance, is the *precision*. With two weights we can also integrate by brute force, on a grid, and compare.

# %%
prior = Normal(torch.zeros(2), prior_std)
Lambda = Phi.T @ Phi / noise_std**2 + torch.eye(2) / prior_std**2
m = torch.linalg.solve(Lambda, Phi.T @ y / noise_std**2)
posterior = MultivariateNormal(m, precision_matrix=Lambda)

axis = torch.linspace(-6, 6, 201)
grid, area = torch.cartesian_prod(axis, axis), (axis[1] - axis[0]) ** 2
log_joint = log_likelihood(grid) + prior.log_prob(grid).sum(-1)
log_evidence = (log_joint.exp().sum() * area).log()
report.numbers(mean_on_grid=(log_joint - log_evidence).exp() @ grid * area, m=m)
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
average = (posterior.log_prob(grid).exp() * (grid @ new)).sum() * area
report.numbers(average=average, line_at_m=m @ new)
assert_close(average, m @ new)

# %% [markdown]
# (variational-inference)=
# ## Variational inference and the ELBO
#
# A real network's posterior has no closed form. A grid over thousands of weights is out of the question, and no draw
# from the prior would ever survive the data. *Variational inference* turns the problem into one of optimisation,
# which we know how to do for networks. We take a family of simple distributions $q_\theta$, and look for the one
# nearest to the posterior in Kullback–Leibler (KL) divergence (paper, equation 3):
#
# $$
# \begin{gathered}
# \theta^* = \argmin_\theta \KL\big[q_\theta(w) \,\|\, p(w \mid \D)\big], \\
# \KL[q \,\|\, p] = \E_q\big[\log q - \log p\big].
# \end{gathered}
# $$ (variational-problem)
#
# The divergence is zero if the two distributions are equal, and otherwise positive. Our logarithms are natural, so
# its unit is the *nat*. It is large if $q$ puts probability where the posterior has little, so the best $q$ tends to
# keep inside the posterior.
#
# Our family is the *mean-field* Gaussian: weight $j$ is independent of the others, with
# mean $\mu_j$ and std $\sigma_j$, and $\theta = (\mu, \log \sigma)$.
#
# The divergence seems to need the posterior that we lack. But put {eq}`bayes-rule` into it. The
# evidence does not depend on $w$, so it comes out of the expectation:
#
# $$
# \begin{aligned}
# &\KL\big[q_\theta \,\|\, p(w \mid \D)\big] \\
# &\quad = \E_q\big[\log q_\theta(w) - \log p(w) \\
# &\qquad\quad - \log p(\D \mid w)\big] + \log p(\D) \\
# &\quad = \mathcal L(\theta) + \log p(\D), \\[1ex]
# &\mathcal L(\theta) = \E_q\big[-\log p(\D \mid w)\big] \\
# &\qquad\quad + \KL\big[q_\theta \,\|\, p(w)\big].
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
# \begin{aligned}
# &\KL\big[\N(\mu_j, \sigma_j^2) \,\|\, \N(0, \sigma_0^2)\big] \\
# &\quad = \log \frac{\sigma_0}{\sigma_j} + \frac{\sigma_j^2 + \mu_j^2}{2 \sigma_0^2} - \frac12.
# \end{aligned}
# $$ (gaussian-kl)
#
# For the line the first term is exact too, because the expected squared error is the squared error
# of the mean plus the variance, $\sum_j \Phi_{ij}^2 \sigma_j^2$ at row $i$.


# %%
def loss(mu, log_sigma):
    variance = Phi**2 @ (2 * log_sigma).exp()
    expected_nll = -log_likelihood(mu) + variance.sum() / (2 * noise_std**2)
    sigma = log_sigma.exp()
    kl = (prior_std / sigma).log() + (sigma**2 + mu**2) / (2 * prior_std**2) - 1 / 2
    return expected_nll + kl.sum()


def q(mu, log_sigma):
    return MultivariateNormal(mu, scale_tril=log_sigma.exp().diag())


theta = torch.tensor([0.3, -0.2]), torch.tensor([-1.0, -0.5])  # any mu and log sigma will do
divergence = kl_divergence(q(*theta), posterior)
report.numbers(left_side=divergence, right_side=loss(*theta) + log_evidence)
assert_close(divergence, loss(*theta) + log_evidence)

# %% [markdown]
# Now minimise this loss. Its terms in $\mu$ are the squared error and $|\mu|^2 / 2\sigma_0^2$. Up to a constant they make the
# negative log-posterior, which is least at $\mu = m$. Its terms in $\sigma_j^2$ have the factor
# $\sum_i \Phi_{ij}^2 / 2\sigma_y^2 + 1 / 2\sigma_0^2$, which is $\tfrac12 \Lambda_{jj}$. So $\sigma_j$ must minimise
# $\tfrac12 \Lambda_{jj} \sigma_j^2 - \log \sigma_j$. The best mean-field approximation is therefore
#
# $$
# \mu^* = m, \qquad \sigma_j^* = \Lambda_{jj}^{-1/2}.
# $$ (mean-field-optimum)

# %%
best = m, -0.5 * Lambda.diag().log()
gradient = torch.cat(torch.func.grad(loss, (0, 1))(*best))
report.numbers(best_stds=best[1].exp(), gradient_size=gradient.norm())
assert_close(gradient, torch.zeros(4))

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
# \begin{aligned}
# w &= t(\theta, \epsilon) = \mu + \sigma \odot \epsilon, \\
# \epsilon &\sim \kappa = \N(0, I).
# \end{aligned}
# $$ (sampling-path)
#
# Here $\odot$ multiplies entry by entry. This $w$ has distribution $q_\theta$, so the mean of any function $f(w, \theta)$ under $q_\theta$
# is an integral over $\epsilon$, whose density stays fixed as $\theta$ moves. If $f$ is smooth and its derivative is integrable, the
# derivative passes under this integral (paper, equation 27):
#
# $$
# \begin{aligned}
# &\frac{\partial}{\partial \theta} \E_q\big[f(w, \theta)\big] \\
# &\quad = \E_\kappa\Big[\frac{d}{d \theta} f\big(t(\theta, \epsilon), \theta\big)\Big].
# \end{aligned}
# $$ (reparameterisation)
#
# We take $f = \log q_\theta(w) - \log p(w) - \log p(\D \mid w)$, whose expectation is $\mathcal L$.
# For the line it is quadratic in $\epsilon$, and the expectation of a quadratic depends only on the mean and covariance.
# So the four values $\epsilon = (\pm 1, \pm 1)$, which have the
# Gaussian's mean and covariance, give that expectation exactly.


# %%
def t(mu, log_sigma, eps):
    return mu + log_sigma.exp() * eps


def f(w, mu, log_sigma):
    log_q = Normal(mu, log_sigma.exp()).log_prob(w).sum(-1)
    return log_q - prior.log_prob(w).sum(-1) - log_likelihood(w)


eps = torch.tensor([[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]])
exact = torch.func.grad(loss, (0, 1))(*theta)
by_trick = torch.func.grad(lambda *th: f(t(*th, eps), *th).mean(), (0, 1))(*theta)
report.numbers(exact_in_mu=exact[0], by_the_trick=by_trick[0])
assert_close(by_trick, exact)

# %% [markdown]
# Now $\theta$ reaches $f$ by two routes, through the weight and directly. The chain rule adds them
# (paper, equation 28):
#
# $$
# \begin{aligned}
# &\frac{\partial}{\partial \theta} \E_q\big[f(w, \theta)\big] \\
# &\quad = \E_\kappa\Big[\frac{\partial f}{\partial w} \frac{\partial t}{\partial \theta}
# + \frac{\partial f}{\partial \theta}\Big].
# \end{aligned}
# $$ (chain-rule)
#
# Here $\partial t / \partial \mu = 1$ and $\partial t / \partial \log \sigma = \sigma \epsilon$. The
# factor $\partial f / \partial w$ is what ordinary backpropagation computes, which gives Bayes by
# Backprop its name.

# %%
for_each_draw = torch.vmap(torch.func.grad(f, (0, 1, 2)), (0, None, None))
df_dw, df_dmu, df_dlog_sigma = for_each_draw(t(*theta, eps), *theta)
in_mu = (df_dw + df_dmu).mean(0)
in_log_sigma = (df_dw * theta[1].exp() * eps + df_dlog_sigma).mean(0)
report.numbers(exact_in_mu=exact[0], by_two_routes=in_mu)
assert_close((in_mu, in_log_sigma), exact)

# %% [markdown]
# (bayes-by-backprop)=
# ## Bayes by Backprop, against the exact answer
#
# That is the whole method: draw $\epsilon$, compute $f$, backpropagate, take a step, and repeat. We shall write that loop
# ourselves in {ref}`the next chapter <pbbb-from-scratch>`. Here we let this book's package, `pbnn_core`, run it. There a BNN is
# a {class}`~pbnn_core.PartialBayes` with `fraction=1`, meaning that all its weights are Bayesian. It takes a function that builds the network. `pb.mlp` builds
# a fully connected one from the widths of its layers, so `pb.mlp(1, 1)` is our line. The steps of {func}`~pbnn_core.fit` are those of
# Adam {cite:p}`kingma2015`, a form of gradient descent that scales each parameter's step by the recent size of its gradient. The package
# knows nothing of our closed forms, but it should arrive at {eq}`mean-field-optimum`. The {ref}`full results <line-results>` list the settings.


# %%
def train(x, steps):
    model = pb.PartialBayes(
        lambda: pb.mlp(1, 1),
        fraction=1,
        inference="mean_field",
        prior=pb.GaussianPrior(prior_std),
        likelihood=pb.GaussianLikelihood(noise_std),
        seed=seed,
    ).to(run.device)
    pb.fit(model, x, y, steps=steps, lr=0.05, samples=64, schedule="cosine", seed=seed)
    fitted = model.posterior().values()  # a mean and a std for the slope, and for the intercept
    mu, sigma = (torch.cat([pair[i].flatten() for pair in fitted]).cpu() for i in (0, 1))
    return model, mu, sigma


model, mu, sigma = train(x, steps=run.size(quick=1000, full=3000))
report.numbers(fitted_means=mu, best_means=m, fitted_stds=sigma, best_stds=best[1].exp())
assert_close(mu, m, atol=0.03, rtol=0)
assert_close(sigma, best[1].exp(), atol=0, rtol=0.05)

# %% [markdown]
# To predict, replace the posterior in {eq}`posterior-prediction` by $q$, and the expectation by an
# average over $S$ draws (paper, equation 6):
#
# $$
# \begin{aligned}
# \hat y &= \E_{q_{\theta^*}}\big[n(\hat x, w)\big] \\
# &\approx \frac1S \sum_{s=1}^S n\big(\hat x, t(\theta^*, \epsilon^{(s)})\big).
# \end{aligned}
# $$ (variational-prediction)
#
# The draws' own spread is the *epistemic* std, our uncertainty about the line itself. More data would
# shrink it, unlike the noise $\sigma_y$ in each target, which is called *aleatoric*. Averaging over random draws is called *Monte Carlo*
# estimation, and its typical error is the draws' std over $\sqrt S$.

# %%
draws = 4000
pred = model.predict(new[None, :1], samples=draws, seed=seed)
spread = (new * sigma).norm().item()
report.numbers(mean_of_draws=pred.mean, mean_under_q=mu @ new)
report.numbers(std_of_draws=pred.epistemic_std, std_under_q=spread)
assert abs(pred.mean.item() - mu @ new) < 4 * spread / draws**0.5
assert abs(pred.epistemic_std.item() / spread - 1) < 0.05

# %% [markdown]
# (mean-field-loses)=
# ## What the approximation loses
#
# Training finds the best distribution in the family, but the family is poor. A steeper line can fit these
# points if its intercept is lower, so the two weights have a posterior correlation of
# {glue:text}`correlation`, which independent Gaussians cannot express.

# %% tags=["hide-input"]
fig, ax = report.figure(height=3.2)
angle = torch.linspace(0, 2 * np.pi, 200)
circle = torch.stack([angle.cos(), angle.sin()], 1)
exact_style = {"color": report.COLORS["truth"], "linestyle": "--", "label": "exact"}
fitted_style = {"color": report.COLORS["BNN"], "label": "mean-field"}
for each, style in ((posterior, exact_style), (q(mu, sigma.log()), fitted_style)):
    ax.plot(*(each.mean + circle @ each.scale_tril.T).T, **style)
    ax.plot(*(each.mean + 2 * circle @ each.scale_tril.T).T, **style | {"label": None})
ax.plot(*w_best, "x", color=report.COLORS["NN"], markersize=8, mew=2, label="plain network")
ax.set(xlabel="slope $w_1$", ylabel="intercept $w_2$")
fig.legend(loc="outside upper center", ncols=3)
report.glue_figure("mean-field-weights", fig)

# %% [markdown]
# ```{glue:figure} mean-field-weights
# :name: fig-mean-field-weights
# :alt: Small level contours and long tilted ones with the same centre. A cross near the centre marks the plain network.
#
# The exact posterior and the fitted mean-field one, with contours at one and two stds.
# ```
#
# Each std shrinks to {glue:text}`shrinkage` of its true size, and the ELBO stays {glue:text}`gap` nats below the log
# evidence. What does that do to the predictions? We draw them as a *band*: the mean, with two epistemic stds on either side.

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2, height=3.2)
xs = torch.linspace(-2, 5, 100)[:, None]
rows = torch.cat([xs, torch.ones_like(xs)], 1)
exact_std = (rows @ posterior.scale_tril).norm(dim=1)
line = model.predict(xs, samples=1000, seed=seed)
reach = 2 * line.epistemic_std
report.band(left, xs, line.mean, line.mean - reach, line.mean + reach, "BNN", label=None)
for sign in (-2, 2):
    left.plot(xs, rows @ m + sign * exact_std, **exact_style | {"label": None})
left.plot(x, y, "o", color=report.COLORS["data"], markersize=3, label="data")
left.set(xlabel="$x$", ylabel="$y$")

right.axvspan(x.min(), x.max(), color="0.93")
right.plot(xs, exact_std, **exact_style)
right.plot(xs, line.epistemic_std.cpu(), **fitted_style)
right.set(xlabel="$x$", ylabel="epistemic std", ylim=(0, None))
fig.legend(loc="outside upper center", ncols=3)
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
# :alt: Left, a band around a line, narrower than the exact band far from the data. Right, the two stds against the input, where the mean-field one is the larger only near the centre of the data.
#
# The mean-field band is too wide at the centre of the data, and too narrow far from it. Left: the two bands.
# Right: their stds alone; the range of the data is shaded.
# ```
#
# It may seem odd that smaller stds give a wider band anywhere. Under the exact posterior, a draw with too steep a slope has
# a low intercept, and at the centre of the data the two errors cancel. Drawn independently, they do not.
#
# So use the exact posterior when the model is linear in its weights, and Bayes by Backprop when it is not. But when later
# chapters compare a method with "the BNN", keep in mind that this BNN is itself an approximation.
#
# ## Exercises
#
# **1.** Change the inputs so that the mean-field posterior of the line is exact. Train on them, and compare the fitted stds
# with the exact ones.

# %% tags=["solution"]
centred = x - x.mean()
_, _, centred_sigma = train(centred, steps=run.size(quick=20, full=3000))

features = torch.cat([centred, torch.ones_like(x)], 1)
precision = features.T @ features / noise_std**2 + torch.eye(2) / prior_std**2
centred_exact = precision.inverse().diag().sqrt()
report.numbers(fitted_stds=centred_sigma, exact_stds=centred_exact)
if run.gives_verdicts:
    assert (centred_sigma / centred_exact - 1).abs().max() < 0.05

# %% [markdown] tags=["solution"]
# Mean-field is exact when $\Lambda$ is diagonal. The off-diagonal entry is $\sum_i x_i / \sigma_y^2$, so
# subtract the inputs' mean.

# %% [markdown]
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

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (line-results)=
# ### The line's posterior
#
# Training takes 3,000 steps of Adam with 64 draws each. Its rate starts at 0.05, and falls to zero along a cosine.

# %% tags=["hide-input"]
rows = {
    "exact mean": m,
    "fitted mean": mu,
    "exact std": posterior.stddev,
    "best mean-field std": best[1].exp(),
    "fitted std": sigma,
}
title = "The line's two weights: what training found, beside the closed forms"
report.table(pd.DataFrame(rows, index=["slope", "intercept"]).T, ".3f", title=title)

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
