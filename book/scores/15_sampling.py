# %% [markdown]
# # Sampling with estimated scores
#
# Good samplers follow the gradient of the log-density, which is the score. What if that gradient is not available?
# An estimated score can take its place, and this chapter treats two such cases.
#
# In the first we can evaluate the density but not differentiate it, because it comes from a simulator, say.
# Hamiltonian Monte Carlo then stays *exact* with any estimate of the score, and a poor estimate only makes it slow.
# In the second we have no density at all, only data, and want more samples like them. A learned score then becomes a
# generative model, by the idea behind today's diffusion models. The first is one of the applications in the talk by
# {cite:t}`shi_talk`, and the second is one of its future directions.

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
from pbnn_core.samplers import annealed_langevin, effective_sample_size, hmc, r_hat

run = pb.runs.start(profile, device, seed)
torch.set_default_dtype(torch.float64)
seeds = range(seed, seed + run.size(quick=1, full=5, paper=10))
verdicts = {}

# %% [markdown]
# (gradient-free)=
# ## HMC without gradients
#
# Recall Hamiltonian Monte Carlo (HMC) from {ref}`chapter 4 <hmc-from-scratch>`. To sample a density $\pi(w)$, we treat $w$ as the
# position of a puck, and kick it with a Gaussian momentum $r$. It slides under the force $\nabla \log \pi$, which we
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
#
# To check the plan's exactness we use a force that is plainly wrong: a spring that pulls toward $(1, 1)$. The target is the
# banana of {ref}`chapter 13 <implicit-sampler>`, whose mean is $(0, 1/2)$. We start 4,000 chains from exact samples, so a correct sampler
# must leave their mean where it is. Ours does, and so does the package's {func}`~pbnn_core.samplers.hmc`.
# Without the Metropolis test, a single path drags the mean far away.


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


banana = pb.datasets.toy_density("banana")
start, true_mean = banana.sample(4000, seed=seed), torch.tensor([0, 0.5])


def wrong(w):
    return 1 - w


ours = start
for _ in range(5):
    ours = transition(banana.log_prob, wrong, ours)
theirs = hmc(banana.log_prob, start, force=wrong, draws=5, warmup=0, seed=seed).draws[-1]
untested, _ = slide(wrong, start, torch.randn_like(start))

report.numbers(by_hand=ours.mean(0), package=theirs.mean(0), no_test=untested[-1].mean(0))
for w in (ours, theirs):
    assert_close(w.mean(0), true_mean, atol=0.06, rtol=0)  # four standard errors
    assert (w != start).any(1).double().mean() > 0.3  # and not because the chains stood still
assert (untested[-1].mean(0) - true_mean).norm() > 1

# %% [markdown]
# (wrong-force)=
# ### What a wrong force costs
#
# The true force conserves energy, so that nearly every proposal is accepted. With an estimate, the motion is $dw/dt = r$ and
# $dr/dt = \hat s(w)$. By the chain rule the energy changes at the rate
#
# $$
# \begin{aligned}
# \frac{dH}{dt} &= -\nabla \log \pi(w) \cdot \frac{dw}{dt} + r \cdot \frac{dr}{dt} \\
# &= r \cdot \big(\hat s(w) - \nabla \log \pi(w)\big).
# \end{aligned}
# $$ (energy-drift)
#
# The estimate's error accumulates along the path, and smaller steps do not remove it. So the **acceptance rate**, the share of
# proposals that are accepted, measures how good the estimate is.

# %%
pilot = banana.sample(200, seed=seed + 1)
estimate = scores.NuMethod(bandwidth=1).fit(pilot)

w, r = torch.tensor([[-1.2, 0.9]]), torch.tensor([[1.3, -0.9]])
before, after = energy(banana.log_prob, *slide(estimate, w, r, step_size=1e-6, steps=1))
drift = (r * (estimate(w) - banana.score(w))).sum(1)
report.numbers(simulated=(after - before) / 1e-6, formula=drift)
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
# One kick from the square, under three forces. Both estimates were fitted to the same 200 samples. A path that ends with
# $\Delta H = 1$ is accepted 37% of the time, and one with $\Delta H = 3$ only 5%.
# ```
#
# One path is an anecdote, so we measure the acceptance rate of 100 chains. For each of five seeds we fit SSGE, the Stein estimator and
# Tikhonov's, with their defaults, to 200 new samples, and also `auto`, which tunes itself. All paths take the same steps, so their rates can be compared. There are two controls. With *no force* the puck flies straight, which makes the chain a random
# walk. And the *Gaussian* is the linear score of {eq}`shrunk-gaussian`.

# %% tags=["hide-cell"]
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


on_curve = pb.runs.sweep(on_banana, {}, seeds=seeds, name="banana")

# %% tags=["hide-cell"]
bent = on_curve.pivot(index="seed", columns="force")["acceptance"]
verdicts["banana"] = report.claim(
    run,
    "wrong-force",
    "On a curved density in two dimensions, Hamiltonian Monte Carlo accepts more proposals with a "
    "kernel estimate of the score than with a fitted Gaussian's score.",
    source="book",
    measure="acceptance rate, less the Gaussian's",
    values={name: bent[name] - bent["Gaussian"] for name in KERNELS if name in bent},
    above=0,
)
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
# {glue:text}`bent-gaussian`. The kernel estimators can follow the bend, and reach {glue:text}`bent-low` to {glue:text}`bent-high`, where
# the true score has {glue:text}`bent-true` ({ref}`full table <banana-results>`). A curved target in two dimensions is where
# {ref}`the last chapter <gaussian-map>` found kernels at their best. Let us see what is left of that in nine.

# %% [markdown]
# ## A real posterior
#
# The Glass table has nine measurements on each of 214 fragments, and we want to tell window glass from the rest. Which measurements matter?
#
# The talk's model is a *Gaussian-process classifier* {cite:p}`rasmussen2006`, which gives like labels to fragments with like
# measurements. It has one parameter $\theta_i$ for each measurement, the log of a *length-scale*: the distance at which two values of that
# measurement stop being alike. A long one makes the measurement irrelevant, so we want the posterior of $\theta$.
#
# Each evaluation of that posterior solves an optimisation problem in 214 dimensions ({ref}`the details <glass-model>`). We treat it as a costly
# black box. Its gradient can be derived with some work, which gives us *exact HMC* to compare with.
#
# ### How much is a draw worth?
#
# A sampler can have a high acceptance rate by hardly moving. What counts is how well its draws estimate a mean. Let $\rho_k$ be the correlation
# between draws that are $k$ steps apart. The mean of $N$ draws then has the variance of a mean of
#
# $$
# \text{ESS} = \frac{N}{1 + 2 \sum_{k \ge 1} \rho_k}
# $$ (effective-sample-size)
#
# independent ones. This is the **effective sample size**. A chain that keeps 0.8 of its last position has $\rho_k = 0.8^k$, so nine of its
# draws are worth one.

# %%
chains = torch.randn(1000, 40)  # [draws, chains]
for step in range(1, 1000):
    chains[step] = 0.8 * chains[step - 1] + 0.6 * chains[step]

formula = 1 / (1 + 2 * sum(0.8**k for k in range(1, 100)))
estimated = effective_sample_size(chains) / chains.numel()
report.numbers(formula=formula, package=estimated)
assert abs(estimated / formula - 1) < 0.2

# %% [markdown]
# (glass)=
# ### The experiment
#
# A random walk of 2,600 evaluations, thinned, supplies 200 pilot samples. We leave that cost out of the count. Each estimator is fitted to them with its defaults. Every sampler then runs five chains. We take
# the ESS of the worst of the nine parameters, and divide it by the number of evaluations of the black box. Exact HMC needs the density and its
# gradient at every leapfrog step, and we count each such step as one evaluation.
#
# The dullest control is a random walk whose step is tuned on a separate run. Exact HMC tunes its step in a warm-up. We repeat everything with
# five seeds ({ref}`settings and tables <glass-results>`).

# %% tags=["hide-cell"]
X, kind = (part[:: run.size(quick=8, full=1)] for part in pb.datasets.load("glass"))
dtype = run.size(quick=torch.float64, full=torch.float32)
X = torch.tensor((X - X.mean(0)) / X.std(0), device=run.device, dtype=dtype)
window = torch.tensor(kind <= 4, device=run.device, dtype=dtype)


def log_evidence(theta):
    """Of [9] log length-scales, by Laplace's approximation; differentiable."""
    scaled = X / theta.to(dtype).exp()
    half_squares = scaled.square().sum(1) / 2
    exponent = torch.addmm(-half_squares, scaled, scaled.T).sub_(half_squares[:, None])
    K = 9 * exponent.clamp_(min=-18).exp_()
    with torch.no_grad():
        f = 3 * (2 * window - 1)
        for _ in range(50):  # Newton's method
            p = f.sigmoid()
            root = (p * (1 - p)).sqrt()
            B = (K * root).mul_(root[:, None])
            B.diagonal().add_(1)
            L, b = torch.linalg.cholesky(B), root**2 * f + window - p
            half = torch.linalg.solve_triangular(L, (root * (K @ b))[:, None], upper=False)
            a = b - root * torch.linalg.solve_triangular(L.T, half, upper=True)[:, 0]
            f, former = K @ a, f  # so a is K^-1 f
            if (f - former).abs().max() < 3e-3:
                break
        fit = torch.nn.functional.logsigmoid((2 * window - 1) * f).sum() - a @ f / 2
        value = fit - L.diagonal().log().sum()
        if not theta.requires_grad:
            return value
        inverse = torch.cholesky_inverse(L)
        R = root[:, None] * inverse * root
        moved = (inverse.diagonal() - 1) * (0.5 - p)  # the determinant's slope in the peak
        slope = (a / 2 + moved - R @ (K @ moved)).outer(a) - R / 2  # the value's slope in K
    return value + (slope * (K - K.detach())).sum()


def log_posterior(thetas):  # [chains, 9]
    return torch.stack([log_evidence(t) for t in thetas]) - (thetas - 1).square().sum(1) / 2


theta = (1 + torch.randn(9, device=run.device)).requires_grad_()
kernel = 9 * kernels.RBF(theta.detach().exp().cpu().numpy())
theirs = GaussianProcessClassifier(kernel, optimizer=None).fit(X.double().cpu(), window.cpu())
value, gradient = theirs.log_marginal_likelihood(kernel.theta, eval_gradient=True)
ours = log_evidence(theta)
assert abs(ours.item() - value) < 0.02
assert np.allclose(torch.autograd.grad(ours, theta)[0].cpu(), gradient[1:], atol=0.02)


def on_glass(seed):
    def sample(density, start, draws, stage, warmup=0, **options):
        options |= {"seed": 10 * seed + stage, "adapt_mass": False, "progress": False}
        return hmc(density, start, draws=run.size(quick=4, full=draws), warmup=warmup, **options)

    walk = {"force": torch.zeros_like, "steps": 1}
    start = 1 + torch.randn(run.size(quick=3, full=10), 9, device=run.device)
    walked = sample(log_posterior, start, 260, 0, step_size=0.5, **walk).draws
    pilot = run.size(quick=walked + torch.randn_like(walked), full=walked[60::10]).flatten(0, 1)
    scale, calls = pilot.std(0), []  # every sampler moves in units of the pilot's stds
    pilot, start = pilot / scale, walked[-1, : run.size(quick=1, full=5)] / scale

    def density(z):
        calls.append(len(z))
        return log_posterior(z * scale)

    def squared_jump(size):
        return sample(density, start, 80, 1, step_size=size, **walk).draws.diff(dim=0).norm()

    best = max(run.size(quick=[0.8], full=[0.5, 0.65, 0.8, 1.0]), key=squared_jump)
    samplers = {"random walk": walk | {"draws": 1200, "step_size": best}}
    for name in run.size(
        quick=["Gaussian", "SSGE"], full=["Gaussian", "SSGE", "Stein", "Tikhonov"]
    ):
        path = {"steps": run.size(quick=2, full=40), "step_size": 0.1}
        samplers[name] = path | {"draws": 200, "force": FITS[name](pilot)}
    exact = {"steps": run.size(quick=1, full=7), "step_size": 0.5}
    tuned = sample(density, start, 4, 2, warmup=run.size(quick=1, full=20), **exact).step_size
    samplers["exact HMC"] = exact | {"draws": 80, "step_size": tuned.median().item()}
    rows = []
    for name, options in samplers.items():
        calls.clear()
        chains = sample(density, start, stage=3, **options)
        draws = chains.draws * scale + 1e-9 * torch.randn_like(chains.draws)  # no constant chain
        row = {"sampler": name, "acceptance": chains.acceptance.mean(), "evaluations": sum(calls)}
        row |= {"proposals": draws[..., 0].numel(), "R-hat": r_hat(draws).max()}
        row |= {"ESS": effective_sample_size(draws), "mean": draws.mean((0, 1))}
        rows.append(row | {"std": draws.std((0, 1))})
    return rows


glass = pb.runs.sweep(on_glass, {}, seeds=seeds, name="glass")
glass["worst ESS"] = glass["ESS"].map(np.min)
glass["per evaluation"] = 1000 * glass["worst ESS"] / glass["evaluations"]
glass["per proposal"] = 1000 * glass["worst ESS"] / glass["proposals"]
efficiency = glass.pivot(index="seed", columns="sampler", values="per evaluation")
efficiency = efficiency[glass["sampler"].unique()]

# %% tags=["hide-input"]
fig, ax = report.figure(height=2.8)
for place, name in enumerate(efficiency):
    color = report.COLORS[{"random walk": "NN", "exact HMC": "HMC"}.get(name, name)]
    ax.plot(efficiency[name], [place] * len(efficiency), "o", color=color, alpha=0.7)
    ax.plot(efficiency[name].mean(), place, "|", color="black", markersize=15, markeredgewidth=1.5)
ax.set_yticks(range(efficiency.shape[1]), efficiency.columns)
ax.set(xlabel="effective samples in 1,000 evaluations", xlim=(0, None))
ax.set_ylim(efficiency.shape[1] - 0.5, -0.5)
report.glue_figure("glass-efficiency", fig)

# %% [markdown]
# ```{glue:figure} glass-efficiency
# :name: fig-glass-efficiency
# :alt: A dot plot with a row for each sampler. The random walk has the fewest effective samples, and exact HMC has the most. Those with estimated scores lie between, and scatter widely.
#
# Samplers on the Glass posterior; further right is better. Each dot is a seed, and the tick is their mean. The four in the middle are HMC with an
# estimated score.
# ```

# %% tags=["hide-cell"]
RIVALS = {"walk": "random walk", "exact": "exact HMC", "gaussian": "Gaussian"}
gains = {key: efficiency["SSGE"] / efficiency[name] for key, name in RIVALS.items()}
for key, rival, source in [
    ("walk", "a tuned random walk", "talk"),
    ("exact", "Hamiltonian Monte Carlo with the exact gradient", "book"),
]:
    verdicts[key] = report.claim(
        run,
        "glass",
        "With the spectral score estimator (SSGE) in place of the gradient, Hamiltonian Monte "
        f"Carlo draws more effective samples for each evaluation of a posterior than {rival} does.",
        source=source,
        measure="effective sample size per evaluation, over the rival's",
        values={"a classifier's nine length-scales, the pilot run not counted": gains[key]},
        above=1,
        log=True,
    )
verdicts["gaussian"] = report.claim(
    run,
    "glass",
    "On the posterior of a classifier's nine length-scales, Hamiltonian Monte Carlo draws more "
    "effective samples with a kernel estimate of the score than with a fitted Gaussian's score.",
    source="book",
    measure="effective sample size, over the Gaussian's",
    values={k: efficiency[k] / efficiency["Gaussian"] for k in KERNELS if k in efficiency},
    above=1,
    log=True,
)
for key, gain in gains.items():
    mean, low, high = np.exp(report.confidence_interval(np.log(gain)))
    report.glue(f"glass-{key}", mean, ".1f")
    report.glue(f"glass-{key}-interval", f"{low:.1f} to {high:.1f}")
report.glue("glass-r-hat", glass["R-hat"].max(), ".1f")
if run.gives_verdicts:
    assert verdicts["walk"] == "holds" and verdicts["gaussian"] != "holds"
    assert gains["exact"].max() < 1 and glass["R-hat"].max() > 1.1

# %% [markdown] tags=["finding"]
# **The talk's application works.** With SSGE, HMC draws {glue:text}`glass-walk` times the random walk's effective samples for each evaluation
# (95% interval {glue:text}`glass-walk-interval`). It has {glue:text}`glass-exact` times those of exact HMC ({glue:text}`glass-exact-interval`). So use the gradient if you have it.
#
# **The kernel may not deserve the credit.** SSGE has {glue:text}`glass-gaussian` times the fitted Gaussian's effective samples ({glue:text}`glass-gaussian-interval`), and five seeds cannot show that the kernel
# estimators as a group do better.
#
# The dots scatter widely, and $\hat R$, {eq}`r-hat`, which should be near 1, reaches {glue:text}`glass-r-hat`. Chains this short have not fully mixed, so read each ESS as rough. Nor is the pilot free: its 2,600 evaluations pay off only in a longer run.

# %% [markdown]
# (generative)=
# ## A score as a generative model
#
# Now suppose that we have data and no density. If we can learn their score, and sample by following it, we have a model that
# generates new data. That takes three ideas: a way to train a network as a score, a sampler that needs no Metropolis test, and a remedy
# for what the score cannot see.
#
# (sliced-matching)=
# ### Training a network
#
# A kernel estimator compares every sample with every other, which is too slow for a large data set. So let $s$ be a neural
# network, and train it on mini-batches with the score-matching loss {eq}`score-matching`. The obstacle is that loss's divergence, the trace of the
# $d \times d$ Jacobian $\nabla s$. Backpropagation gives one row of a Jacobian at a time, so the trace would take $d$ passes.
#
# But we need only an unbiased estimate of it. Let $v$ be a vector of random signs. Then $\E[v_i v_j]$ is 1 if $i = j$ and otherwise 0,
# so $\E[v^\top A v]$ is the trace of any matrix $A$. In the same way, $(v \cdot s)^2$ has the mean $|s|^2$. And $v^\top \nabla s\, v$ takes a single pass: differentiate the number $v \cdot s$,
# and multiply by $v$. This is **sliced score matching** {cite:p}`song2019sliced`, so called because it compares the scores along one random
# direction at a time:
#
# $$
# \E_x \E_v\big[v^\top \nabla s(x)\, v + \tfrac12 (v \cdot s(x))^2\big].
# $$ (sliced)
#
# In two dimensions there are four vectors of signs, so we can check the average exactly. In the package this is
# {class}`~pbnn_core.scores.Sliced`.


# %%
def sliced_loss(score, x, v):
    along = (v * score(x)).sum(1)
    (slope,) = torch.autograd.grad(along.sum(), x, create_graph=True)
    return ((slope * v).sum(1) + along**2 / 2).mean()


signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 2)
point = torch.tensor([[0.4, -1.1]], requires_grad=True)
exact = scores.score_matching_loss(banana.score, point)[0]
sliced = sliced_loss(banana.score, point.repeat(4, 1), signs).detach()
report.numbers(sliced=sliced, exact=exact)
assert_close(sliced, exact)

# %% [markdown]
# (langevin-dynamics)=
# ### Sampling without a test
#
# With no density there is no Metropolis test, so we must keep the steps small enough to do without one. Take HMC with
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
report.numbers(formula=1 / (1 - alpha / 4), by_hand=x.var(), package=theirs.var())
assert abs(x.var() - 1 / (1 - alpha / 4)) < 0.05 and abs(theirs.var() - x.var()) < 0.07

# %% [markdown]
# (annealing)=
# ### What the score cannot see
#
# Suppose that the data have two distant modes, with 80% of the points in one. Near either mode the density is
# that mode's own, times its *share* of the points, and a constant factor does not change a score. So the shares show only in the gap between the modes, where
# there are no data to learn from, and which a chain hardly ever crosses. Each chain just falls into the nearer mode.
#
# Blurring cures this. Add Gaussian noise of std $\tau$ to the data. If $\tau$ is large the modes overlap, the gap fills with samples, and the
# shares affect the score over a wide region.

# %% tags=["hide-input"]
fig, axes = report.figure(1, 2, height=2.7, sharex=True)
axis = torch.linspace(-10, 10, 401)
for ax, tau in zip(axes, [0, 4], strict=True):
    variance = 1 + tau**2
    for weight, color, style in [(0.8, "#0072b2", "-"), (0.5, "#d55e00", "--")]:
        heavy = (10 * axis / variance + np.log(weight / (1 - weight))).sigmoid()
        label = f"{weight:.0%} in the right mode"
        ax.plot(axis, (10 * heavy - 5 - axis) / variance, style, color=color, label=label)
    ax.axhline(0, color="lightgrey", lw=0.8, zorder=0)
    ax.set(xlabel="$x$", ylabel="score", title=f"noise of std {tau}" if tau else "no noise")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
report.glue_figure("blurred-scores", fig)

# %% [markdown]
# ```{glue:figure} blurred-scores
# :name: fig-blurred-scores
# :alt: Left, without noise, the scores of two mixtures with different shares lie on top of each other. Right, with noise, they are clearly apart over the whole middle range.
#
# The scores of two mixtures of unit Gaussians at $\pm 5$. Without noise they can hardly be told apart. With noise, the heavier mode
# draws chains from well beyond the midpoint.
# ```
#
# We want samples of the clean data, though. So {cite:t}`song2019` use a falling sequence of stds. **Annealed Langevin dynamics** runs
# {eq}`langevin` at each $\tau$ in turn, from the largest down, with steps to match: we take $\alpha = 0.1 \tau^2$. The early levels share the
# chains out between the modes, and the late ones fill in the detail.
#
# One **noise-conditional** network $s(z, \tau)$ learns the scores at all the levels. By {eq}`denoising`, the score at a noisy sample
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
report.numbers(least_squares=c, formula=-1 / (1 + tau**2))
assert abs(c + 1 / (1 + tau**2)) < 0.005

# %% [markdown]
# (generated-samples)=
# ### Two modes and a spiral
#
# We train a sliced network and a noise-conditional one ({class}`~pbnn_core.scores.NoiseConditional`) on 5,000 points. Each
# then moves 2,000 chains for 1,000 steps from a uniform start: the first by plain Langevin dynamics, and the second by annealing. One data set
# has two modes in the plane, with 80% of its points in one. The other is the spiral of {ref}`the last chapter <grid-and-spiral>`. The control draws from a Gaussian
# fitted to the data.

# %% tags=["hide-cell"]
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
gain = shares.loc["annealed"] - shares.loc["Gaussian"]
verdicts["generative"] = report.claim(
    run,
    "generated-samples",
    "A network that is trained as a score generates samples that lie on two-dimensional data more "
    "often than a fitted Gaussian's do.",
    source="talk",
    measure="share of samples on the data, less the Gaussian's",
    values={"two modes": gain["on a mode"], "a spiral": gain["on the spiral"]},
    above=0,
)

# %% tags=["hide-input"]
fig, axes = report.figure(2, 3, height=4.6, sharex="row", sharey="row")
titles = {"Gaussian": "fitted Gaussian", "plain": "plain Langevin", "annealed": "annealed"}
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
# {glue:text}`plain-share` there, as the blindness of the score led us to expect ({ref}`full table <generation-results>`).

# %% [markdown]
# ## What to use when
#
# | You have | Use |
# |---|---|
# | A density and a cheap gradient | Exact HMC. It needs no pilot run. |
# | A costly density, and no gradient | HMC with a fitted Gaussian's score. Try a kernel estimator if the pilot samples are curved and have few dimensions. |
# | Data, and no density | A noise-conditional network, with annealed Langevin dynamics. |
#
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
# **4.** Join the chapter's two halves. Train a small network on 1,000 samples of the banana with `sliced_loss`, and use it as the force of HMC.
# How many proposals are accepted before and after training?

# %% tags=["solution"]
data, network = banana.sample(1000, seed=seed + 2), pb.mlp(2, 32, 32, 2, activation="tanh")
path = {"draws": run.size(quick=1, full=10), "steps": 20, "step_size": 0.15, "seed": seed}


def acceptance():
    return hmc(banana.log_prob, start[:200], force=network, warmup=0, **path).acceptance.mean()


before, optimizer = acceptance(), torch.optim.Adam(network.parameters(), 0.01)
for _ in range(run.size(quick=3, full=600)):
    batch = data[torch.randint(1000, (200,))].requires_grad_()
    optimizer.zero_grad()
    sliced_loss(network, batch, torch.randn_like(batch).sign()).backward()
    optimizer.step()

after = acceptance()
report.numbers(untrained=before, trained=after)
if run.gives_verdicts:
    assert after > 2 * before

# %% [markdown] tags=["solution", "finding"]
# Training more than doubles the acceptance rate. Compare it with the {glue:text}`bent-gaussian` of the fitted Gaussian above, which had a fifth of the samples.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`strathmann2015` introduce HMC with a kernel estimate of the score, and let it adapt as the chain runs.
# - {cite:t}`rasmussen2006` derive the classifier, and the optimisation inside our black box, in their chapter 3.
# - {cite:t}`song2019sliced` introduce sliced score matching, and {cite:t}`song2019` the noise-conditional network.
#   {cite:t}`song2021` let the noise vary continuously, which turns the sampler into a stochastic differential equation.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# Tables give the mean over the seeds and its standard error.
#
# (banana-results)=
# ### HMC on the banana
#
# Each chain makes 20 proposals, of up to 20 steps of size 0.15. The estimators have their default settings; `auto` tunes itself by cross-validation. The
# *squared jump* is the mean squared distance between a chain's successive positions, with a rejection counted as zero.


# %% tags=["hide-input"]
def summary(frame, by, title, spec=".2f"):
    means = frame.groupby(by, sort=False).agg(lambda values: report.mean_and_error(values, spec))
    report.table(means.rename_axis(None), title=title)


summary(on_curve[["force", "acceptance", "squared jump"]], "force", "HMC on the banana")

# %% [markdown]
# (glass-model)=
# ### The Glass posterior
#
# Each fragment $n$ has a hidden value $f_n$, and its label $y_n = \pm 1$ has probability $\sigma(y_n f_n)$, with $\sigma$ the logistic function.
# Under the prior the vector $f$ is Gaussian, with the covariance
#
# $$
# (K_\theta)_{mn} = 9 \exp\Big(-\sum_{i=1}^9 \frac{(x_{mi} - x_{ni})^2}{2 e^{2 \theta_i}}\Big).
# $$
#
# The likelihood $p(y \mid \theta)$ is an integral over $f$. The Laplace approximation finds the integrand's peak $\hat f$ by Newton's method, and replaces the integrand by the
# Gaussian with the same height and curvature there. With $W$ the diagonal matrix of $\sigma(\hat f)\, \sigma(-\hat f)$, that gives
#
# $$
# \begin{aligned}
# &\log p(y \mid \theta) \\
# &\approx \log p(y \mid \hat f) - \tfrac12 \hat f^\top K_\theta^{-1} \hat f \\
# &\quad - \tfrac12 \log \det\big(I + W^{1/2} K_\theta W^{1/2}\big).
# \end{aligned}
# $$ (laplace-evidence)
#
# The chapter checks this value and its gradient against scikit-learn's. The talk shows the application as a picture without numbers, so the settings are ours:
# the variance of 9, standardised measurements, and the prior $\theta_i \sim \N(1, 1)$.
#
# (glass-results)=
# ### The samplers on it
#
# The pilot is 10 random walks of 260 steps, of which every tenth after the first 60 is kept. Five of them go on under each sampler, in units of the pilot's stds.
#
# | Sampler | Proposals a chain | Steps a proposal | Step size |
# |---|---|---|---|
# | Random walk | 1,200 | 1 | 0.5, 0.65, 0.8 or 1, by the squared jump of a separate run |
# | Estimated score | 200 | 1 to 40 | 0.1 |
# | Exact HMC | 80 | 1 to 7 | Tuned for an acceptance rate of 0.8 |
#
# The lengths of HMC's paths are not tuned. Neither the pilot nor the tuning counts among the evaluations.

# %% tags=["hide-input"]
columns = {"worst ESS": "in all", "per proposal": "in 1,000 proposals"}
columns["per evaluation"] = "in 1,000 evaluations"
title = "Effective samples of the worst parameter"
summary(glass[["sampler", *columns]].rename(columns=columns), "sampler", title, ".0f")

means, stds = (glass.groupby("sampler", sort=False)[c].agg(list) for c in ("mean", "std"))
exact_mean, exact_std = (np.mean(each["exact HMC"], 0) for each in (means, stds))
glass["error of the mean"] = [np.max(abs(m - exact_mean) / exact_std) for m in glass["mean"]]
columns = ["sampler", "acceptance", "R-hat", "error of the mean"]
summary(glass[columns], "sampler", "Checks of the chains")
if run.gives_verdicts:
    assert all(np.max(abs(np.mean(m, 0) - exact_mean) / exact_std) < 0.25 for m in means)

# %% [markdown]
# The column R-hat, $\hat R$, is that of the worst parameter. So is the error of the mean: its distance from that of all five runs of exact HMC, in posterior stds.
#
# (generation-results)=
# ### The generated samples
#
# There are three seeds. A sample is on a mode, or on the spiral's curve, if it is within three stds of it.

# %% tags=["hide-input"]
summary(shares, "sampler", "Shares of the samples (the first row is the aim)")

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
