# %% [markdown]
# # Sampling with estimated scores
#
# Good samplers follow the gradient of the log-density, which is the score. What if that gradient is not available?
# This chapter treats two such cases, and in both an estimated score takes its place.
#
# In the first we can evaluate the density but not differentiate it, because it comes from a simulator, say, or from
# an inner optimisation. We shall see that Hamiltonian Monte Carlo then stays *exact* with any estimate of the score, and
# that a poor estimate only makes it slow. In the second we have no density at all, only data, and want more samples like
# them. A learned score then becomes a generative model, by the idea behind today's diffusion models. The first is one of
# the applications in the talk by {cite:t}`shi_talk`, and the second is one of its future directions.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import numpy as np
import pandas as pd
import torch
from sklearn.gaussian_process import GaussianProcessClassifier, kernels
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report, scores
from pbnn_core.samplers import annealed_langevin, hmc

run = pb.runs.start(profile, device, seed)
torch.set_default_dtype(torch.float64)
seeds = range(seed, seed + run.size(quick=1, full=5, paper=10))

# %% [markdown]
# (gradient-free)=
# ## HMC without gradients
#
# Recall Hamiltonian Monte Carlo (HMC) from {ref}`chapter 4 <hmc-from-scratch>`. To sample a density $\pi(w)$, we treat $w$ as the
# position of a puck, and kick it with a Gaussian momentum $r$. It slides under the force $F = \nabla \log \pi$, which we
# simulate by the leapfrog steps {eq}`leapfrog`. The end of its path is a *proposal*. The Metropolis test {eq}`metropolis`
# accepts it with probability $\min(1, e^{-\Delta H})$, where $\Delta H$ is the change in the energy
# $H = -\log \pi(w) + |r|^2 / 2$. Otherwise the chain stays where it was.
#
# The proof that this samples $\pi$ used two facts about the leapfrog steps: they can be run backwards, and they preserve
# volume. Both hold for *any* force that depends on the position alone. Nowhere did we need it to be $\nabla \log \pi$. That
# suggests a plan, due to {cite:t}`strathmann2015`:
#
# 1. Collect some *pilot* samples with a slow method that needs no gradient, such as a random walk.
# 2. Fit a score estimate $\hat s$ to them, and freeze it.
# 3. Run HMC with $\hat s$ as the force, and with the true density in the test.
#
# A path of a hundred steps then costs a hundred calls of the cheap estimate, and only one of the costly density. Here is one
# transition for many chains at once. It differs from ordinary HMC only in that `force` is an argument.


# %%
def slide(force, w, r, step_size=0.15, steps=15):
    """The positions and the momenta along a leapfrog path, each [steps + 1, chains, d]."""
    path, push = [(w, r)], force(w)
    for _ in range(steps):
        r = r + step_size / 2 * push
        w = w + step_size * r
        push = force(w)
        r = r + step_size / 2 * push
        path.append((w, r))
    return map(torch.stack, zip(*path, strict=True))


def energy(log_prob, w, r):
    return -log_prob(w) + r.square().sum(-1) / 2


def transition(log_prob, force, w):
    ws, rs = slide(force, w, torch.randn_like(w))
    change = energy(log_prob, ws[-1], rs[-1]) - energy(log_prob, w, rs[0])
    accept = torch.rand_like(change) < (-change).exp()
    return torch.where(accept[:, None], ws[-1], w)


# %% [markdown]
# To test the plan's exactness we use a force that is plainly wrong: a spring that pulls toward the point $(1, 1)$. The target is the
# banana of {ref}`chapter 13 <implicit-sampler>`, for which $\E[w] = (0, 1/2)$. We start 4,000 chains from exact samples, so a correct sampler
# must leave their mean where it is. Ours does, and so does the package's {func}`~pbnn_core.samplers.hmc`, which takes the same
# argument. Without the test, a single path drags the mean far away.

# %%
banana = pb.datasets.toy_density("banana")
start, true_mean = banana.sample(4000, seed=seed), torch.tensor([0, 0.5])


def wrong(w):
    return 1 - w


ours = start
for _ in range(5):
    ours = transition(banana.log_prob, wrong, ours)
theirs = hmc(banana.log_prob, start, force=wrong, draws=5, warmup=0, seed=seed).draws[-1]
untested, _ = slide(wrong, start, torch.randn_like(start))

for w in (ours, theirs):
    assert_close(w.mean(0), true_mean, atol=0.06, rtol=0)  # four standard errors
    assert (w != start).any(1).double().mean() > 0.3  # and not because the chains stood still
assert (untested[-1].mean(0) - true_mean).norm() > 1

# %% [markdown]
# ### What a wrong force costs
#
# The true force conserves energy, so that nearly every proposal is accepted. With an estimate, the motion is $dw/dt = r$ and
# $dr/dt = \hat s(w)$. By the chain rule the energy changes at the rate
#
# $$
# \frac{dH}{dt} = -\nabla \log \pi(w) \cdot \frac{dw}{dt} + r \cdot \frac{dr}{dt}
# = r \cdot \big(\hat s(w) - \nabla \log \pi(w)\big).
# $$ (energy-drift)
#
# The estimate's error accumulates along the path, and gets proposals rejected. Unlike the leapfrog's own error, it does not go away
# with smaller steps. So the **acceptance rate**, the share of proposals that are accepted, measures how good the estimate is.

# %%
pilot = banana.sample(200, seed=seed + 1)
estimate = scores.NuMethod(bandwidth=1).fit(pilot)

w, r = torch.tensor([[-1.2, 0.9]]), torch.tensor([[1.3, -0.9]])
before, after = energy(banana.log_prob, *slide(estimate, w, r, step_size=1e-6, steps=1))
drift = (r * (estimate(w) - banana.score(w))).sum(1)
assert_close((after - before) / 1e-6, drift, atol=1e-4, rtol=0)

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2, height=3.1)
plane = torch.stack(
    torch.meshgrid(torch.linspace(-3, 3, 60), torch.linspace(-2, 4, 60), indexing="xy"), -1
)
height = banana.log_prob(plane)
levels = height.max() - torch.tensor([4.6, 2.3, 0.69])
left.contour(*plane.unbind(-1), height, levels, colors="silver", linewidths=0.7, linestyles="-")
for name, force, color, style in [
    ("true score", banana.score, "truth", "-"),
    ("kernel estimate", estimate, "ν-method", "-"),
    ("fitted Gaussian", scores.Gaussian().fit(pilot), "Gaussian", "--"),
]:
    ws, rs = slide(force, w, r, step_size=0.1, steps=25)
    H, line = energy(banana.log_prob, ws, rs), {"color": report.COLORS[color], "linestyle": style}
    left.plot(*ws[:, 0].T, marker="o", markevery=[-1], label=name, **line)
    right.plot(H - H[0], **line)
left.plot(*w.T, "s", color=report.COLORS["truth"])
left.set(xlabel="$w_1$", ylabel="$w_2$")
right.set(xlabel="leapfrog step", ylabel=r"change in energy $\Delta H$")
fig.legend(loc="outside upper center", ncols=3)
report.glue_figure("estimated-paths", fig)

# %% [markdown]
# ```{glue:figure} estimated-paths
# :name: fig-estimated-paths
# :alt: Left, three paths from one start on the contours of a banana. The true and the kernel paths turn back inside it, and the Gaussian path leaves it. Right, the energy stays level on the true path, wanders a little on the kernel path, and climbs on the Gaussian path.
#
# One kick from the black square, under three forces. Both estimates were fitted to the same 200 samples. A path that ends with
# $\Delta H = 1$ is accepted 37% of the time, and one with $\Delta H = 3$ only 5%.
# ```
#
# One path is an anecdote, so we now measure the acceptance rate. For each of five seeds we fit the estimators of the last
# chapter to 200 new samples, with their default settings, and run 100 chains with paths of up to 20 steps. There are two controls.
# With *no force* the puck flies straight, which makes the chain a random walk. And the *Gaussian* is the linear score of
# {eq}`shrunk-gaussian`.
#
# Any sampler can have a high acceptance rate if it hardly moves. So we also measure the **squared jump**: the mean squared
# distance between successive positions of a chain, with a rejection counted as zero. It says how far the chain travels for each
# evaluation of the density.

# %% tags=["hide-input"]
FITS = {
    "no force": lambda samples: torch.zeros_like,
    "Gaussian": lambda samples: scores.Gaussian().fit(samples),
    "SSGE": lambda samples: scores.SSGE().fit(samples),
    "Stein": lambda samples: scores.Stein().fit(samples),
    "Tikhonov": lambda samples: scores.Tikhonov().fit(samples),
    "auto": lambda samples: scores.auto(samples, progress=False),
}
KERNELS = ["SSGE", "Stein", "Tikhonov", "auto"]


def measured(log_prob, start, **options):
    """The acceptance rate, and the mean squared distance that a proposal moves a chain."""
    chains = hmc(log_prob, start, warmup=0, progress=False, **options)
    jumps = torch.cat([start[None], chains.draws]).diff(dim=0).square().sum(-1)
    return {"acceptance": chains.acceptance.mean(), "squared jump": jumps.mean()}


def on_banana(seed):
    sizes = run.size(quick=[12, 4], full=[200, 100])
    pilot, start = banana.sample(sum(sizes), seed=seed).to(run.device).split(sizes)
    names = run.size(quick=["no force", "Gaussian", "SSGE"], full=list(FITS))
    forces = {name: FITS[name](pilot) for name in names} | {"true score": banana.score}
    path = {"draws": run.size(quick=1, full=20), "steps": 20, "step_size": 0.15, "seed": seed}
    return [
        {"force": name} | measured(banana.log_prob, start, force=force, **path)
        for name, force in forces.items()
    ]


def summary(results, title):
    columns = results.groupby("force", sort=False)[["acceptance", "squared jump"]]
    report.table(columns.agg(report.mean_and_error).rename_axis(None), title=title)
    return results.pivot(index="seed", columns="force")


bent = pb.runs.sweep(on_banana, {}, seeds=seeds, name="banana")
bent = summary(bent, "HMC on the banana, ± the standard error (higher is better)")["acceptance"]
verdicts = {}
verdicts["banana"] = report.claim(
    run,
    "gradient-free",
    "On a curved density in two dimensions, Hamiltonian Monte Carlo accepts more proposals with a "
    "kernel estimate of the score than with a fitted Gaussian's score.",
    source="book",
    measure="acceptance rate, less the Gaussian's",
    values={name: bent[name] - bent["Gaussian"] for name in KERNELS if name in bent},
    above=0,
)

# %% tags=["hide-cell"]
rate = bent.mean()
report.glue("bent-none", rate["no force"], ".0%")
report.glue("bent-gaussian", rate["Gaussian"], ".0%")
report.glue("bent-low", rate.filter(KERNELS).min(), ".0%")
report.glue("bent-high", rate.filter(KERNELS).max(), ".0%")
report.glue("bent-true", rate["true score"], ".0%")
if run.gives_verdicts:
    assert verdicts["banana"] == "holds" and rate["no force"] < rate["Gaussian"]

# %% [markdown] tags=["finding"]
# Flying straight, {glue:text}`bent-none` of the proposals are accepted, and with the Gaussian's force
# {glue:text}`bent-gaussian`. The kernels can follow the bend, and reach {glue:text}`bent-low` to {glue:text}`bent-high`, where
# the true score has {glue:text}`bent-true`. Their chains also travel further. That is what {ref}`the last chapter's map <gaussian-map>` predicts
# for a curved target in two dimensions. Let us see what is left of it in nine.

# %% [markdown]
# (glass)=
# ## A real posterior: the length-scales of a classifier
#
# The talk's application is a posterior whose every evaluation needs an inner optimisation. The Glass table has nine measurements
# on each of 214 fragments of glass, and we want to tell window glass from the rest. Which measurements matter?
#
# The model is a *Gaussian-process classifier* {cite:p}`rasmussen2006`. Each fragment $n$ has a hidden value $f_n$, and its label
# $y_n = \pm 1$ has probability $\sigma(y_n f_n)$, with $\sigma$ the logistic function. The prior says that similar fragments have similar
# values: the vector $f$ is Gaussian, and its covariance $K_\theta$ is a kernel matrix,
#
# $$
# (K_\theta)_{mn} = 9 \exp\Big(-\frac12 \sum_{i=1}^9 \frac{(x_{mi} - x_{ni})^2}{e^{2 \theta_i}}\Big).
# $$
#
# Each measurement has its own width $e^{\theta_i}$, called its *length-scale*. A long one makes that measurement irrelevant, so our
# question is about the posterior of $\theta$. Its likelihood $p(y \mid \theta) = \int p(y \mid f)\, \N(f; 0, K_\theta)\, df$ is an integral
# in 214 dimensions. The *Laplace approximation*, which Part I applied to weights, finds the integrand's peak $\hat f$ by Newton's method, and replaces the integrand by the
# Gaussian with the same height and curvature there. With $W$ the diagonal matrix of $\sigma(\hat f)\, \sigma(-\hat f)$, that gives
#
# $$
# \begin{aligned}
# \log p(y \mid \theta) \approx{}& \log p(y \mid \hat f) - \tfrac12 \hat f^\top K_\theta^{-1} \hat f \\
# & - \tfrac12 \log \det\big(I + W^{1/2} K_\theta W^{1/2}\big).
# \end{aligned}
# $$ (laplace-evidence)
#
# The details do not matter here, since we treat this function as a black box with no gradient; the folded code checks it against
# scikit-learn's. The settings are ours: the kernel's variance of 9, standardised measurements, and the prior $\theta_i \sim \N(1, 1)$.

# %% tags=["hide-cell"]
X, kind = (part[:: run.size(quick=8, full=1)] for part in pb.datasets.load("glass"))
X = torch.tensor((X - X.mean(0)) / X.std(0), device=run.device)
window = torch.tensor(kind <= 4, device=run.device).double()


def log_evidence(theta):  # [9]
    scaled = X / theta.exp()
    K = 9 * (-(torch.cdist(scaled, scaled) ** 2) / 2).clamp_min(-100).exp()
    f = torch.zeros_like(window)
    for _ in range(50):  # Newton's method
        p = f.sigmoid()
        root = (p * (1 - p)).sqrt()
        B = (K * root).mul_(root[:, None])
        B.diagonal().add_(1)
        L, b = torch.linalg.cholesky(B), root**2 * f + window - p
        half = torch.linalg.solve_triangular(L, (root * (K @ b))[:, None], upper=False)
        a = b - root * torch.linalg.solve_triangular(L.T, half, upper=True)[:, 0]
        f, former = K @ a, f  # so a is K^-1 f
        if (f - former).abs().max() < 1e-3:
            break
    fit = torch.nn.functional.logsigmoid((2 * window - 1) * f).sum() - a @ f / 2
    return fit - L.diagonal().log().sum()


def log_posterior(thetas):  # [chains, 9]
    return torch.stack([log_evidence(t) for t in thetas]) - (thetas - 1).square().sum(1) / 2


theta = 1 + torch.randn(9, device=run.device)
kernel = 9 * kernels.RBF(theta.exp().cpu().numpy())
theirs = GaussianProcessClassifier(kernel, optimizer=None).fit(X.cpu(), window.cpu())
assert abs(log_evidence(theta) - theirs.log_marginal_likelihood_value_) < 0.01

# %% [markdown]
# A random walk of 10 chains supplies 200 pilot samples. Each estimator is fitted to them with its defaults, and then drives the same
# chains for 16 proposals, each of up to 100 steps of size 0.05. We repeat everything with five seeds.
#
# Flying straight for so long is a poor way to walk at random, and would be too easy to beat. So we add a fairer control: the ordinary
# random walk with one short step. We try steps of std 0.4, 0.6 and 0.8, and report the best. Every sampler evaluates the
# density once for each proposal, so their squared jumps can be compared directly.

# %% tags=["hide-input"]
CHAINS, BURN, THIN, DRAWS = run.size(
    quick=(2, 1, 1, 1), full=(10, 60, 10, 16), paper=(10, 2000, 100, 500)
)


def on_glass(seed):
    start = 1 + torch.randn(CHAINS, 9, device=run.device)
    walk = {"force": torch.zeros_like, "steps": 1}
    options = {
        "draws": BURN + run.size(quick=3, full=20) * THIN,
        "warmup": 0,
        "seed": seed,
        "progress": False,
    }
    walked = hmc(log_posterior, start, step_size=0.5, **walk, **options).draws
    pilot, start = walked[BURN::THIN].flatten(0, 1), walked[-1]
    pilot = pilot if run.gives_verdicts else 1 + torch.randn(12, 9, device=run.device)
    samplers = {f"walk {size}": walk | {"step_size": size} for size in (0.4, 0.6, 0.8)}
    path = {"steps": run.size(quick=5, full=100), "step_size": 0.05}
    samplers |= {name: path | {"force": fit(pilot)} for name, fit in FITS.items()}
    return [
        {"force": name} | measured(log_posterior, start, draws=DRAWS, seed=seed + 1000, **options)
        for name, options in samplers.items()
    ]


glass = pb.runs.sweep(on_glass, {}, seeds=seeds, name="glass")
walks = glass[glass["force"].str.startswith("walk")].groupby("force")["squared jump"].mean()
glass["force"] = glass["force"].replace(walks.idxmax(), "best short walk")
glass = summary(
    glass[~glass["force"].isin(walks.index)],
    "HMC on the Glass posterior, ± the standard error (higher is better)",
)
accepted, jump = glass["acceptance"], glass["squared jump"]
verdicts["glass"] = report.claim(
    run,
    "glass",
    "With the spectral score estimator (SSGE) in place of the gradient, Hamiltonian Monte Carlo "
    "moves further than a random walk in the posterior of a classifier's length-scales.",
    source="talk",
    measure="squared jump per evaluation, less the walk's",
    values={
        "against the best short steps": jump["SSGE"] - jump["best short walk"],
        "against steps as long as HMC's paths": jump["SSGE"] - jump["no force"],
    },
    above=0,
)
verdicts["gaussian"] = report.claim(
    run,
    "glass",
    "On the posterior of a classifier's nine length-scales, Hamiltonian Monte Carlo accepts more "
    "proposals with a kernel estimate of the score than with a fitted Gaussian's score.",
    source="book",
    measure="acceptance rate, less the Gaussian's",
    values={name: accepted[name] - accepted["Gaussian"] for name in KERNELS},
    above=0,
    spec=".3f",
)

# %% tags=["hide-cell"]
rate, travel = accepted.mean(), jump.mean()
report.glue("glass-ssge", rate["SSGE"], ".0%")
report.glue("glass-gaussian", rate["Gaussian"], ".0%")
report.glue("glass-best", rate[KERNELS].max(), ".0%")
report.glue("glass-gain", travel["SSGE"] / travel["best short walk"], ".0f")
report.glue("glass-gaussian-gain", travel["Gaussian"] / travel["best short walk"], ".0f")
if run.gives_verdicts:
    assert verdicts["glass"] == "holds" and abs(rate["SSGE"] - rate["Gaussian"]) < 0.05
    assert verdicts["gaussian"] != "holds" and rate[KERNELS].max() - rate["Gaussian"] < 0.12

# %% [markdown] tags=["finding"]
# The talk's application works. With SSGE, {glue:text}`glass-ssge` of these long proposals are accepted, and the squared jump is
# {glue:text}`glass-gain` times that of the best random walk, for the same number of evaluations.
#
# But the credit does not go to the kernel. The fitted Gaussian has {glue:text}`glass-gaussian` accepted, and
# {glue:text}`glass-gaussian-gain` times the walk's squared jump. The best of the four kernels has
# {glue:text}`glass-best` accepted, and five seeds cannot show that kernels do better here. On a posterior like this one, try the Gaussian first.

# %% [markdown]
# These chains are short: they measure the size of a move, and not how well a long run mixes. The talk shows this application as a
# picture without numbers, so there is no figure of its own to match. An effective sample size would take the `paper` profile, with
# 500 proposals a chain after a longer pilot, at about twenty times the cost for each seed.
#
# (generative)=
# ## A score as a generative model
#
# Now suppose that we have data and no density. If we can learn their score, and sample by following it, we have a model that
# generates new data. That takes three ideas: a way to train a network as a score, a sampler that needs no Metropolis test, and a remedy
# for what the score cannot see.
#
# **Training a network.** Data sets are large, and a kernel estimator compares every sample with every other. So let $s$ be a neural
# network, and train it on mini-batches with the score-matching loss {eq}`score-matching`. The obstacle is that loss's divergence, the trace of the
# $d \times d$ Jacobian $\nabla s$. Backpropagation gives one row of a Jacobian at a time, so the trace would take $d$ passes.
#
# But we need only an unbiased estimate of it. Let $v$ be a vector of random signs. Then $\E[v_i v_j]$ is 1 if $i = j$ and otherwise 0,
# so $\E[v^\top A v]$ is the trace of any matrix $A$. And $v^\top \nabla s\, v$ takes a single pass: differentiate the number $v \cdot s$,
# and multiply by $v$. This is **sliced score matching** {cite:p}`song2019sliced`, so called because it compares the scores along one random
# direction at a time:
#
# $$
# \E_x \E_v\big[v^\top \nabla s(x)\, v + \tfrac12 (v \cdot s(x))^2\big].
# $$ (sliced)
#
# In two dimensions there are four vectors of signs, so we can check the average exactly. The second term has the known mean
# $\tfrac12 |s(x)|^2$, and {class}`~pbnn_core.scores.Sliced` uses that, to lower the variance.


# %%
def sliced_loss(score, x, v):
    along = (v * score(x)).sum(1)
    (slope,) = torch.autograd.grad(along.sum(), x, create_graph=True)
    return ((slope * v).sum(1) + along**2 / 2).mean()


signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 2)
point = torch.tensor([[0.4, -1.1]], requires_grad=True)
exact = scores.score_matching_loss(banana.score, point)[0]
assert_close(sliced_loss(banana.score, point.repeat(4, 1), signs), exact)

# %% [markdown]
# **Sampling without a test.** With no density there is no Metropolis test, so we must keep the steps small enough to do without one. Take HMC with
# a single leapfrog step, of size $\sqrt\alpha$, and a fresh momentum $\epsilon$ each time. The position then moves by
#
# $$
# x \leftarrow x + \tfrac\alpha2\, s(x) + \sqrt\alpha\, \epsilon.
# $$ (langevin)
#
# This is **Langevin dynamics**: gradient ascent on the log-density, plus just enough noise to keep the samples from piling up at the mode.
# It is exact only in the limit of small $\alpha$. For a standard Gaussian, with $s(x) = -x$, the variance $V$ settles where
# $V = (1 - \alpha/2)^2 V + \alpha$. That is at $1 / (1 - \alpha/4)$, a little more than the true 1.

# %%
alpha, x = 0.8, torch.zeros(20_000, 1)
for _ in range(12):
    x = x + alpha / 2 * -x + alpha**0.5 * torch.randn_like(x)

theirs = annealed_langevin(lambda x, _: -x, 0 * x, [1], steps=12, step_size=alpha, seed=seed)
assert abs(x.var() - 1 / (1 - alpha / 4)) < 0.05 and abs(theirs.var() - x.var()) < 0.07

# %% [markdown]
# **What the score cannot see.** Suppose that the data have two distant modes, with 80% of the points in one. Near either mode the density is
# that mode's own, times its weight, and a constant factor does not change a score. So the weights show only in the gap between the modes, where
# there are no data to learn from, and which a chain hardly ever crosses. Each chain just falls into the nearer mode.
#
# Blurring cures this. Add Gaussian noise of std $\tau$ to the data. If $\tau$ is large the modes overlap, the gap fills with samples, and the
# weights affect the score over a wide region.

# %% tags=["hide-input"]
fig, axes = report.figure(1, 2, height=2.7, sharex=True)
axis = torch.linspace(-10, 10, 401)
for ax, tau in zip(axes, [0, 4], strict=True):
    variance = 1 + tau**2
    for weight, color, style in [(0.8, "#0072b2", "-"), (0.5, "#d55e00", "--")]:
        heavy = (10 * axis / variance + np.log(weight / (1 - weight))).sigmoid()
        label = f"{weight:.0%} of the data in the right-hand mode"
        ax.plot(axis, (10 * heavy - 5 - axis) / variance, style, color=color, label=label)
    ax.axhline(0, color="lightgrey", lw=0.8, zorder=0)
    ax.set(xlabel="$x$", ylabel="score", title=f"noise of std {tau}" if tau else "no noise")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
report.glue_figure("blurred-scores", fig)

# %% [markdown]
# ```{glue:figure} blurred-scores
# :name: fig-blurred-scores
# :alt: Left, without noise, the scores of two mixtures with different weights lie on top of each other. Right, with noise, they are clearly apart over the whole middle range.
#
# The scores of two mixtures of unit Gaussians at $\pm 5$. Without noise they can hardly be told apart. With noise, the heavier mode
# draws chains from well beyond the midpoint.
# ```
#
# We want samples of the clean data, though. So {cite:t}`song2019` use a falling sequence of stds. **Annealed Langevin dynamics** runs
# {eq}`langevin` at each $\tau$ in turn, from the largest down, with steps to match: we take $\alpha = 0.1 \tau^2$. The early levels share the
# chains out between the modes, and the late ones fill in the detail.
#
# One **noise-conditional** network $s(z, \tau)$ learns the scores at all the levels. By {eq}`denoising`, the score at a noisy point
# $z = x + \tau \epsilon$ is the mean of $(x - z) / \tau^2 = -\epsilon / \tau$, given $z$. A mean is what least squares finds, so no divergence is needed.
# We regress on the noise that we added, and multiply by $\tau$ so that all levels count alike:
#
# $$
# \E_{\tau, x, \epsilon}\; \tfrac12 \big|\tau\, s(x + \tau \epsilon, \tau) + \epsilon\big|^2.
# $$ (noise-conditional)
#
# For standard Gaussian data the noisy score is $-z / (1 + \tau^2)$. Minimising the loss over the slope $c$ of a line $s = c z$ finds it.

# %%
tau, (x, e) = 2, torch.randn(2, 50_000)
z = x + tau * e
c = -(z @ e) / (tau * z @ z)
assert abs(c + 1 / (1 + tau**2)) < 0.005

# %% [markdown]
# We train a sliced network and a noise-conditional one ({class}`~pbnn_core.scores.NoiseConditional`) on 5,000 points, from three seeds. Each
# then moves 2,000 chains for 1,000 steps from a uniform start: the first by plain Langevin dynamics, and the second by annealing. One data set
# has two modes in the plane, with 80% of its points in one. The other is the spiral of {ref}`the last chapter <grid-and-spiral>`. The control draws from a Gaussian
# fitted to 2,000 of the points. We count a sample as *on the data* if it is within three stds of a mode, or of the spiral's curve.

# %% tags=["hide-input"]
ROWS, STEPS, COUNT = run.size(quick=(100, 5, 50), full=(5000, 3000, 2000))
spiral = pb.datasets.toy_density("spiral")
turn = torch.linspace(3, 15, 2000)
curve = torch.stack([2 * turn * turn.cos() - 2, 2 * turn * turn.sin()], 1)


def generate(data, seed):
    if data == "spiral":
        x, reach = spiral.sample(ROWS, seed=seed), 32
    else:
        x, reach = torch.randn(ROWS, 2) + torch.where(torch.rand(ROWS, 1) < 0.8, 5, -5), 8
    x = x.float().to(run.device)
    start = reach * (2 * torch.rand_like(x[:COUNT]) - 1)
    options = {"hidden": (96, 96, 96), "steps": STEPS, "seed": seed, "progress": False}
    plain = scores.Sliced(**options).fit(x)
    ladder = scores.NoiseConditional(smallest=0.02, **options).fit(x)
    steps = run.size(quick=2, full=100)
    drawn = {
        "data": x[:COUNT],
        "sliced, plain": annealed_langevin(
            lambda x, _: plain(x), start, [1], steps=10 * steps, seed=seed
        ),
        "annealed": annealed_langevin(ladder, start, ladder.noise_levels, steps=steps, seed=seed),
    }
    rows = []
    for name, points in drawn.items():
        points = points.cpu().double()
        near = torch.cdist(points, curve).amin(1) < 3 * np.exp(-1)
        share = (near if data == "spiral" else points.sum(1) > 0).double().mean()
        rows.append({"sampler": name, "points": points, "share": share})
    return rows


def judged(data, points):
    if data == "spiral":
        near = torch.cdist(points, curve).amin(1) < 3 * np.exp(-1)
        return {"on the spiral": near.double().mean().item()}
    distances = torch.cdist(points, torch.tensor([[5.0, 5.0], [-5.0, -5.0]]))
    heavy, light = (distances < 3).double().mean(0).tolist()
    return {"on a mode": heavy + light, "on the heavy mode": heavy}


repeats = seeds[: run.size(quick=1, full=3, paper=10)]
grid = {"data": ["two modes", "spiral"]}
samples = pb.runs.sweep(generate, grid, seeds=repeats, name="generation")
clouds = {
    (row.data, row.seed, row.sampler.replace("sliced, ", "")): torch.tensor(row.points)
    for row in samples.itertuples()
}
for (data, repeat, sampler), x in list(clouds.items()):
    if sampler == "data":
        noise = torch.randn_like(x) @ torch.linalg.cholesky(x.T.cov()).T
        clouds[data, repeat, "Gaussian"] = x.mean(0) + noise
shares = pd.DataFrame(
    {"seed": repeat, "sampler": sampler} | judged(data, points)
    for (data, repeat, sampler), points in clouds.items()
)
shares = shares.groupby(["sampler", "seed"]).first().loc[["data", "Gaussian", "plain", "annealed"]]
report.table(
    shares.groupby("sampler", sort=False).agg(report.mean_and_error).rename_axis(None),
    title="Shares of the samples, ± the standard error (the first row is the aim)",
)
gain = shares.loc["annealed"] - shares.loc["Gaussian"]
verdicts["generative"] = report.claim(
    run,
    "generative",
    "A network that is trained as a score generates samples that lie on two-dimensional data more "
    "often than a fitted Gaussian's do.",
    source="talk",
    measure="share of samples on the data, less the Gaussian's",
    values={"two modes": gain["on a mode"], "a spiral": gain["on the spiral"]},
    above=0,
)

# %% tags=["hide-input"]
fig, axes = report.figure(2, 3, height=4.9, sharex="row", sharey="row")
titles = {"Gaussian": "fitted Gaussian", "plain": "plain Langevin", "annealed": "annealed Langevin"}
for row, (data, reach) in zip(axes, [("two modes", 12), ("spiral", 36)], strict=True):
    for ax, (sampler, title) in zip(row, titles.items(), strict=True):
        ax.scatter(*clouds[data, seed, "data"].T, s=22, color="#dddddd", linewidths=0)
        ax.scatter(*clouds[data, seed, sampler][:500].T, s=2.5, color="#0072b2", linewidths=0)
        ax.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect=1)
        ax.set_title(title if data == "two modes" else "")
fig.supxlabel("$x_1$", fontsize="medium")
fig.supylabel("$x_2$", fontsize="medium")
report.glue_figure("generated", fig)

# %% [markdown]
# ```{glue:figure} generated
# :name: fig-generated
# :alt: Two rows of scatter plots, for two unequal clusters and for a spiral. The Gaussian's samples fill the gaps. Those of plain Langevin dynamics lie on the data but fill both clusters alike. The annealed ones lie on the data and favour the heavy cluster.
#
# The data in grey, and 500 samples from each model in blue.
# ```

# %% tags=["hide-cell"]
share = shares.groupby("sampler").mean()
heavy = share["on the heavy mode"]
report.glue("plain-share", heavy["plain"], ".0%")
report.glue("annealed-share", heavy["annealed"], ".0%")
report.glue("data-share", heavy["data"], ".0%")
if run.gives_verdicts:
    assert verdicts["generative"] == "holds"
    assert share.loc[["plain", "annealed"], ["on a mode", "on the spiral"]].min(axis=None) > 0.9
    assert heavy["plain"] < 0.65 and abs(heavy["annealed"] - heavy["data"]) < 0.06

# %% [markdown] tags=["finding"]
# Both networks learn where the data lie, which the Gaussian cannot. Only annealing also learns how much lies where. It puts
# {glue:text}`annealed-share` of its samples on the heavy mode, where {glue:text}`data-share` of the data are. Plain Langevin dynamics puts
# {glue:text}`plain-share` there, as the blindness of the score led us to expect.

# %% [markdown]
# ## Exercises
#
# **1.** Why must the estimate be frozen, and not refitted to the chain as it runs?
#
# ```{dropdown} Solution
# The force would then depend on the chain's past, so a path run backwards would meet another force, and the
# proof of exactness fails. Adapting during a warm-up is safe, if those draws are dropped.
# ```
#
# **2.** What does a kernel estimator's force do to a chain that strays far from the pilot samples?
#
# ```{dropdown} Solution
# Almost nothing, as the estimate decays to zero there. The chain becomes a random walk: still exact,
# but slow to return. So a short run can look well mixed and yet miss the tails. A Gaussian's force keeps
# growing, and pulls the chain back.
# ```
#
# **3.** Suppose that the estimate is the gradient of some log-density $\log \hat\pi$, as a curl-free one is. Show that with small
# steps $\Delta H$ depends only on the two ends of a path, however long it is.
#
# ```{dropdown} Solution
# In {eq}`energy-drift`, $r$ is $dw/dt$, so the right side is the time derivative of $\log \hat\pi(w) - \log \pi(w)$. Hence
# $\Delta H$ is the change in $\log(\hat\pi / \pi)$ from the start to the end. A force that is not a gradient can instead add energy on
# every lap of an orbit.
# ```
#
# ## Further reading
#
# - {cite:t}`strathmann2015` introduce HMC with a kernel estimate of the score, and let it adapt as the chain runs.
# - {cite:t}`rasmussen2006` derive the classifier and its Laplace approximation in their chapter 3.
# - {cite:t}`song2019sliced` introduce sliced score matching, and {cite:t}`song2019` the noise-conditional network.
#   {cite:t}`song2021` let the noise vary continuously, which turns the sampler into a stochastic differential equation.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
