# %% [markdown]
# # The Laplace posterior
#
# A mean-field band is too wide or too narrow because it ignores the correlations between weights, and it drifts because the network trains under its own noise. Can we avoid both faults?
#
# We can. Train a plain network, and *afterwards* fit a Gaussian, correlations and all, to the peak of its posterior. That is the *Laplace approximation*. It takes one pass over the data, and a few lines of code.

# %% [markdown] tags=["finding"]
# Among the data, an ensemble of such posteriors comes nearer to the exact band than the paper's method, and stays there when we train for longer. But on our small problems a band of constant width does almost as well, and far from the data only sampling comes near.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import time
import warnings

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import metrics, report

run = pb.runs.start(profile, device, seed)

# %% [markdown]
# ## Why correlations matter
#
# Our running example is small enough to do everything by hand: a network $n(x, w)$ with three hidden units and $P = 10$ weights, and $N = 12$ points with a gap in the middle. The noise has std $\sigma_y$, and
# each weight has the prior $\N(0, \sigma_0^2)$. By {eq}`bayes-rule` the posterior is proportional to $e^{-U(w)}$, where
#
# $$
# \begin{aligned}
# U(w) &= \frac{1}{2 \sigma_y^2} \sum_{i=1}^N \big(y_i - n(x_i, w)\big)^2 \\
# &\quad + \frac{|w|^2}{2 \sigma_0^2}.
# \end{aligned}
# $$ (laplace-energy)
#
# This is the ordinary training loss: squared error plus weight decay. So ordinary training finds a peak of the posterior, a *mode* $\hat w$. It is also known as the maximum a posteriori (MAP) estimate.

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
print(f"root mean square error at the mode: {(y[:, 0] - n(x, mode)).square().mean().sqrt():.2f}")

# %% [markdown]
# The mode is one network, and says nothing about how sure we may be. For that we need the shape of the posterior around it.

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
left.set(xlabel="a unit's input weight", ylabel="its bias", title="Weights")

fit = n(new, mode)
correlated = ((slopes_new @ curvature.inverse()) * slopes_new).sum(1).sqrt()
independent = (slopes_new.square() / curvature.diag()).sum(1).sqrt()
ends = fit - 1.645 * correlated, fit + 1.645 * correlated
report.band(right, new, fit, *ends, "Laplace", label="with correlations")
right.plot(new, fit - 1.645 * independent, "--", color=BLUE, label="mean-field")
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
# Left: the exact posterior of two weights, in grey, with the other eight held at the mode. The ellipses are a Gaussian with their correlation, and the best mean-field approximation to it. Right: the 90% bands of
# the same two approximations, over all ten weights.
# ```
#
# The posterior is a long, thin ridge. Change the unit's input weight and its bias together, and its output at the training points hardly changes. So the data fix one *combination* of the two weights, and say little about either
# alone. Such ridges are where the uncertainty lies: a move along one leaves the fit alone at the data, but changes the function in the gap.
#
# A mean-field posterior cannot follow a ridge, and has to fit inside it. Its band is too wide at the data, where the weights' changes should have cancelled, and far too narrow elsewhere.
#
# (linearised-posterior)=
# ## The Laplace posterior from scratch
#
# The Laplace approximation is the Gaussian that has the same peak as the posterior, and the same curvature of the log-density there. It is the tilted ellipse of {numref}`fig-correlations`, and {cite:t}`mackay1992` brought
# it to neural networks. We have the peak already. Three steps remain, and none needs any more training.
#
# **Step 1. Make the network linear in its weights.** Chapter 1 found an exact Gaussian posterior for a line, because a line is linear in its weights. A network is not, but near the mode it almost is. If the weights move by a small
# $\delta$, the output is nearly
#
# $$
# f(x) = n(x, \hat w) + J(x)\, \delta.
# $$ (linearised-network)
#
# The *Jacobian* $J(x)$ is the row of the output's derivatives, one for each weight, and $f$ is the *linearised network*. It is still a curved function of $x$. Think of it as a linear regression with coefficients $\delta$, whose
# features $J(x)$ the network has learned. (Linearising drops a small part of the curvature, to which we {ref}`return below <laplace-likelihoods>`.)

# %%
jacobian = torch.func.jacrev(n, argnums=1)  # a row for each input, and a column for each weight
J, J_new = jacobian(x, mode), jacobian(new, mode)

delta = torch.full((10,), 1e-4, dtype=torch.float64)
change, linear_change = n(new, mode + delta) - n(new, mode), J_new @ delta
print(f"the output at x = 3 changes by {change[-1]:.2e}; linearised, by {linear_change[-1]:.2e}")
assert_close(change, linear_change, atol=1e-5, rtol=0)

# %% [markdown]
# **Step 2. Read off the covariance.** Stack the rows $J(x_i)$ of the training inputs in an $N \times P$ matrix $J$, and their residuals $y_i - n(x_i, \hat w)$ in a vector $r$. Put the linearised network into {eq}`laplace-energy`,
# and sort the terms by powers of $\delta$:
#
# $$
# \begin{aligned}
# U &\approx \frac{|r - J \delta|^2}{2 \sigma_y^2} + \frac{|\hat w + \delta|^2}{2 \sigma_0^2} \\
# &= U(\hat w) + \delta^\top \Big(\frac{\hat w}{\sigma_0^2} - \frac{J^\top r}{\sigma_y^2}\Big) \\
# &\quad + \frac12\, \delta^\top \Big(\frac{J^\top J}{\sigma_y^2} + \frac{I}{\sigma_0^2}\Big) \delta.
# \end{aligned}
# $$ (laplace-expansion)
#
# The first bracket is the gradient of $U$, which is zero at the mode. So $e^{-U}$ is a Gaussian around the mode, and the second bracket is its precision. Since $f(x)$ is linear in $\delta$, it is Gaussian too, with mean $n(x, \hat w)$. We write
# $v$ for the prior variance $\sigma_0^2$, because we shall soon want to change it:
#
# $$
# \begin{aligned}
# \Sigma &= \Big(\frac{J^\top J}{\sigma_y^2} + \frac{I}{v}\Big)^{-1}, \\
# \Var f(x) &= J(x)\, \Sigma\, J(x)^\top.
# \end{aligned}
# $$ (laplace-covariance)
#
# This is {eq}`exact-posterior` with $J$ for $\Phi$. In a direction that changes the outputs at the training points, $|J \delta|$ is large and the posterior is narrow. In a direction that changes none of them, the variance
# stays at the prior's. We check our two functions against the package, whose {meth}`~pbnn_core.PartialBayes.condition` computes the posterior of a trained network.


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
packaged = model.predict(new).epistemic_std[:, 0]
print(
    f"std in the middle of the gap: ours {whole[30].sqrt():.3f}, the package's {packaged[30]:.3f}"
)
assert_close(packaged, whole.sqrt())

# %% [markdown]
# **Step 3. Predict with the linearised network.** To draw a function, draw $\delta$ from $\N(0, \Sigma)$. It is tempting to put $\hat w + \delta$ into the real network, but that fails {cite:p}`immer2021`. The real ridges bend, and a
# long straight step falls off them. Here are both ways, with the same draws.

# %%
deltas = torch.randn(20, 10, dtype=torch.float64) @ torch.linalg.cholesky(Sigma).T
linearised = n(new, mode) + deltas @ J_new.T
real = torch.stack([n(new, mode + delta) for delta in deltas])

at_data = [draws[:, 10:21].std(0).mean() for draws in (linearised, real)]  # -2 <= x <= -1
print(f"std at the data: linearised {at_data[0]:.2f}, real {at_data[1]:.2f}")
assert at_data[1] > 3 * at_data[0]

# %% tags=["hide-input"]
fig, axes = report.figure(1, 2, sharex=True, sharey=True)
curves = {"Linearised network": linearised, "Real network": real}
for ax, (title, draws), color in zip(axes, curves.items(), (GREEN, "0.5"), strict=True):
    ax.plot(new, draws.T, color=color, linewidth=0.7, alpha=0.7)
    ax.plot(x, y, "o", color=report.COLORS["data"], markersize=3)
    ax.set(title=title, xlabel="$x$", ylim=(-3.5, 3.5))
axes[0].set_ylabel("$y$")
report.glue_figure("linearised", fig)

# %% [markdown]
# ```{glue:figure} linearised
# :name: fig-linearised
# :alt: Two panels of twenty curves. On the left all pass through the two clusters of points and fan out elsewhere. On the right most miss the points.
#
# Twenty draws of the weights from the Laplace posterior, put through the linearised network and through the real one.
# Only the first kind fits the data.
# ```
#
# (random-subset)=
# ## A subset of the weights
#
# For a million weights, $\Sigma$ would have $10^{12}$ entries. Here the paper's idea helps: make only $K$ of the weights Bayesian, and hold the others at the mode. Their $\delta$ is then zero, so their columns of $J$ drop out, and $\Sigma$
# is only $K \times K$. This is *subnetwork inference* {cite:p}`daxberger2021`. A popular subset is the last layer {cite:p}`kristiadi2020`; the paper would take a random one.
#
# A subset needs one correction. Before any data, $\Var f(x) = v \sum_k J_k(x)^2$, a sum with one term a weight. A random subset keeps a share $K/P$ of the terms, and so on average of the sum. To make up for the rest,
# give its weights the prior variance
#
# $$
# v = \frac{P}{K}\, \sigma_0^2.
# $$ (rescaled-prior)
#
# We call this *rescaling* the prior, and the package does it for every random subset. It changes only the covariance, and not the mode. {doc}`Chapter 20 <../together/20_what_a_small_posterior_buys>` asks how well a subset
# can stand for all the weights.

# %%
model = pb.PartialBayes(tiny, fraction=0.4, inference="laplace", seed=seed, **given)
model.condition(x, y)
S = torch.cat([std.flatten() for _, std in model.posterior().values()]) > 0  # the package's mask

subset = variance(J_new[:, S], covariance(J[:, S], noise, v=10 / 4))
packaged = model.predict(new).epistemic_std[:, 0]
print(f"with 4 of 10 weights: ours {subset[30].sqrt():.3f}, the package's {packaged[30]:.3f}")
assert_close(packaged, subset.sqrt())

# %% [markdown]
# That is far below the std over all ten weights: twelve points can pin four weights down. A subset needs many more weights than that, and our experiment will take 176.
#
# (laplace-likelihoods)=
# ## Other likelihoods
#
# Targets need not be Gaussian. In general $J^\top J / \sigma_y^2$ becomes $\sum_i J(x_i)^\top F_i\, J(x_i)$, where $F_i$ is the *Fisher information*: the expected curvature of the negative log-likelihood in the network's outputs. For Gaussian noise it
# is $1 / \sigma_y^2$. A classifier has one output, or *logit*, for each class, and the classes' probabilities $p$ are proportional to the logits' exponentials. $J(x)$ then has a row for each
# output, and $F = \operatorname{diag}(p) - p p^\top$.
#
# That sum is called the *generalised Gauss–Newton* matrix. It lacks one term of the loss's exact second derivatives, or *Hessian*: the network's own curvature, which linearising drops. In return it needs only first derivatives, and gives a valid
# precision even if training stopped short of the mode.
#
# (small-posterior-methods)=
# ## How near is it to the exact posterior?
#
# We use all {ref}`15 reference problems <exact-references>`. Each method is an ensemble of ten of the paper's networks, trained for 6,000 steps, with the same likelihood as HMC.
#
# - **Plain ensemble:** networks with weight decay, so that each finds a mode.
# - **Constant band:** the dullest control. It adds Gaussian noise to their outputs, with the same std of {glue:text}`constant-std` at every input. That is their typical distance from the true function, measured on other data sets.
# - **Mean-field 10%:** the paper's method.
# - **Laplace 10% and 100%:** a Laplace posterior at each plain network's mode, over a random tenth of the weights or over all.
# - **Short HMC:** one chain of 60 draws from each mode.

# %% tags=["hide-cell"]
FUNCTIONS = run.size(quick=["f3"], full=["f1", "f2", "f3"])
WIDTH, MEMBERS, NOISE_DRAWS = run.size(quick=(10, 2, 1), full=(40, 10, 5))
SHORT, LONG = run.size(quick=(2, 3), full=(6000, 24_000))
SAMPLES = run.size(quick=3, full=100)
TRAINED = {
    "plain ensemble": {"fraction": 0, "weight_decay": 1},
    "mean-field 10%": {"fraction": 0.1},
    "mean-field 10%, decay": {"fraction": 0.1, "weight_decay": 1},
    "anchored": {"fraction": 0, "weight_decay": 1, "prior_center": "start"},
}
CONDITIONED = {
    "Laplace 10%": {"fraction": 0.1},
    "Laplace 100%": {"fraction": 1},
    "Laplace 10%, not rescaled": {"fraction": 0.1, "rescale_prior": False},
    "Laplace, biases": {"select": "biases", "rescale_prior": True},
    "Laplace, last layer": {"select": "last_layer"},
    "short HMC": {"fraction": 1, "inference": "mcmc"},
}
SHORT_CHAINS = {"chains": 1, "step_size": 1e-3, "adapt_mass": False} | run.size(
    quick={"draws": 4, "warmup": 1, "steps": 1}, full={"draws": 60, "warmup": 40, "steps": 300}
)
STDS = run.size(quick=[0.1, 0.3], full=[n / 20 for n in range(21)])


def network():
    return pb.mlp(1, WIDTH, WIDTH, 1, activation="rbf", weight_std=1.0)


def with_a_gap(function, seed):
    x, y = pb.datasets.toy(function, reading="notebook", seed=seed)
    kept = ((x < 3) | (x > 9)).flatten()
    return x[kept] / 15, y[kept]


def ensemble(build, **options):
    given = {"prior": pb.GaussianPrior(1.0), "likelihood": pb.GaussianLikelihood(0.5)}
    return pb.PartialBayes(build, **given, **options).to(run.device)


def trained(method, data, steps, seed, members=MEMBERS):
    """An ensemble for each pair (x, y). They all train at once."""
    x, y = (torch.stack(part).repeat_interleave(members, 0) for part in zip(*data, strict=True))
    if method == "anchored":
        y = y + 0.5 * torch.randn_like(y)
    model = ensemble(network, members=len(x), inference="mean_field", seed=seed, **TRAINED[method])
    pb.fit(model, x, y, per_member=True, steps=steps, schedule="cosine", seed=seed, progress=False)
    return [model[first : first + members] for first in range(0, len(x), members)]


def conditioned(method, modes, problem, seed):
    """A posterior around each of the plain networks ``modes``."""
    networks = [network() for _ in range(len(modes))]
    for i, each in enumerate(networks):
        each.load_state_dict({name: mean[i] for name, (mean, _) in modes.posterior().items()})
    options = {"inference": "laplace", "weight_decay": 1} | CONDITIONED[method]
    model = ensemble(iter(networks).__next__, members=len(modes), seed=seed, **options)
    how = SHORT_CHAINS if method == "short HMC" else {}
    with warnings.catch_warnings():  # we report R-hat ourselves
        warnings.filterwarnings("ignore", "the chains have not mixed")
        model.condition(problem.x, problem.y, seed=seed, progress=False, **how)
    return model.eval()


def scored(method, f, problem):
    f = f.flatten(0, 1)[..., 0].cpu()
    row = {"method": method}
    for region, scores in problem.score(f).items():
        row |= {f"{name}, {region}": value for name, value in scores.items()}
    return row | {"band": torch.cat([f.mean(0)[None], f.quantile(f.new_tensor([0.05, 0.95]), 0)])}


def from_modes(modes, problem, methods, seed):
    f = modes(problem.inputs).detach()
    noise = torch.randn(SAMPLES, *f.shape[1:]).to(f)
    by_std = [[s["distance"] for s in problem.score(f + std * noise).values()] for std in STDS]
    yield scored("constant band", f + CONSTANT * noise, problem) | {"by std": np.array(by_std)}
    for method in methods:
        model = conditioned(method, modes, problem, seed)
        row = scored(method, model(problem.inputs, SAMPLES).detach(), problem)
        yield row | {"R-hat": model.diagnostics["r_hat"].median() if "HMC" in method else None}


def against_hmc(training, steps, function, seed):
    problems = [metrics.ReferencePosterior.load(function, draw) for draw in range(NOISE_DRAWS)]
    seed = 100 * seed + 10 * int(function[1])
    models, rows = trained(training, [(p.x, p.y) for p in problems], steps, seed), []
    for draw, (model, problem) in enumerate(zip(models, problems, strict=True)):
        found = [scored(training, model(problem.inputs, SAMPLES).detach(), problem)]
        if training == "plain ensemble":
            posteriors = CONDITIONED if steps == SHORT else ["Laplace 10%"]
            found += from_modes(model, problem, posteriors, seed + draw)
        rows += [row | {"noise draw": draw} for row in found]
    return rows


def error_on_other_noise(function, seed):
    """The mean squared error of plain networks, each fitted to noise that no test problem has."""
    data = [with_a_gap(function, 1000 + seed + member) for member in range(MEMBERS)]
    x, models = data[0][0], trained("plain ensemble", data, SHORT, seed, members=1)
    truth = pb.datasets.toy_function(function, reading="notebook")(15 * x)
    return {
        "squared error": (torch.cat([m(x).detach().cpu() for m in models]) - truth).square().mean()
    }


errors = pb.runs.sweep(error_on_other_noise, {"function": FUNCTIONS}, seeds=[seed], name="errors")
CONSTANT = round(float(errors["squared error"].mean()) ** 0.5, 2)
SWEEPS = {
    "from-modes": {"training": ["plain ensemble"], "steps": [SHORT, LONG]},
    "mean-field": {"training": ["mean-field 10%", "mean-field 10%, decay"], "steps": [SHORT, LONG]},
    "anchored": {"training": ["anchored"], "steps": [SHORT]},
}
toy = pd.concat(
    pb.runs.sweep(against_hmc, grid | {"function": FUNCTIONS}, seeds=[seed], name=name)
    for name, grid in SWEEPS.items()
)

# %% tags=["hide-input"]
REGIONS = {"among": "among the data", "gap": "in the gap", "outside": "outside"}
by_draw = toy.groupby(["steps", "method", "noise draw"]).mean(numeric_only=True)
results, mean_of = by_draw.loc[SHORT], by_draw.groupby(["steps", "method"]).mean()
COLOR_OF = {"plain ensemble": "NN ensemble", "constant band": "NN", "mean-field 10%": "10%"}
COLOR_OF |= {"Laplace 10%": "Laplace", "Laplace 100%": "Laplace", "short HMC": "HMC"}

problem = metrics.ReferencePosterior.load("f3", seed=0)
at, truth = 15 * problem.inputs, problem.truth.numpy().T
exact_ends = np.quantile(problem.quantiles[..., 0], [0.05, 0.95], 0) - truth
bands = toy.query("function == 'f3' and `noise draw` == 0 and steps == @SHORT").set_index("method")
fig, axes = report.figure(3, 2, height=5.6, sharex=True, sharey=True)
for ax, (method, like) in zip(axes.flat, COLOR_OF.items(), strict=True):
    ax.axvspan(3, 9, color="0.93")
    report.band(ax, at, *(bands.loc[method, "band"] - truth), like)
    ax.plot(at, exact_ends.T, color=report.COLORS["truth"], linewidth=0.6)
    ax.set(title=method, xlim=(-15, 15), ylim=(-6, 6))
fig.supxlabel("$x$", fontsize="medium")
fig.supylabel("prediction minus the true function", fontsize="medium")
report.glue_figure("bands", fig)

# %% [markdown]
# ```{glue:figure} bands
# :name: fig-bands
# :alt: Six bands, each beside the outline of the exact one, which is thin at the data and wide in the gap. The plain ensemble's is too thin, and the constant band does not widen in the gap. The two Laplace bands look alike, and short HMC fills the outline.
#
# 90% bands on $f_3$, with the true function subtracted. The aim is to match the exact band, drawn in black. The shaded gap hides a whole wave, which not even the exact posterior can guess.
# ```

# %% tags=["hide-input"]
fig, axes = report.figure(1, 3, height=3, sharey=True)
for ax, (region, title) in zip(axes, REGIONS.items(), strict=True):
    for method, like in COLOR_OF.items():
        values = results.loc[method, f"distance, {region}"]
        ax.barh(method, values.mean(), xerr=values.sem(), color=report.COLORS[like])
    ax.set_title(title.split(" the data")[0])
axes[0].invert_yaxis()
fig.supxlabel("distance from the exact posterior", fontsize="medium")
report.glue_figure("distances", fig)

# %% [markdown]
# ```{glue:figure} distances
# :name: fig-laplace-distances
# :alt: Three panels of six bars. Among the data both Laplace posteriors and the constant band are about equal, and nearer than mean-field and the plain ensemble. In the gap most are alike. Outside, mean-field is much nearer than Laplace. Short HMC is by far the nearest everywhere.
#
# The {ref}`Wasserstein distance <distances>` among the data, in their gap and outside them, averaged over the three functions. Black lines are standard errors over the five data sets. Each panel has its own scale.
# ```

# %% tags=["hide-cell"]
near, in_gap, far = (mean_of.loc[SHORT, f"distance, {region}"] for region in REGIONS)
NAMED = {"tenth": "Laplace 10%", "all": "Laplace 100%", "biases": "Laplace, biases"}
NAMED |= {"paper": "mean-field 10%", "constant": "constant band", "sampled-all": "short HMC"}
for key, method in NAMED.items():
    report.glue(f"near-{key}", near[method], ".3f")
    report.glue(f"far-{key}", far[method], ".1f")
report.glue("constant-std", CONSTANT, ".2f")
report.glue("sampled-r-hat", toy["R-hat"].median(), ".2f")
constant = toy.query("steps == @SHORT and method == 'constant band'").groupby("noise draw")
by_std = np.stack([np.stack(rows).mean(0) for _, rows in constant["by std"]])
best_std = by_std[..., 0].mean(0).argmin()  # chosen by these very scores, which flatters it
hindsight = results.loc["Laplace 10%", "distance, among"] / by_std[:, best_std, 0]
report.glue("near-best-std", by_std[:, best_std, 0].mean(), ".3f")
if run.profile == "full":
    alike = near[["Laplace 10%", "Laplace 100%", "Laplace, biases"]]
    assert alike.max() < 1.1 * alike.min() and abs(hindsight.mean() - 1) < 0.05
    assert near["Laplace 10%"] < near["constant band"] < 1.15 * near["Laplace 10%"]
    assert near["constant band"] < near["mean-field 10%"]
    assert in_gap["Laplace 10%"] < by_std[:, best_std, 1].mean()
    assert far["Laplace 10%"] > 2 * far["mean-field 10%"]
    assert near.idxmin() == in_gap.idxmin() == far.idxmin() == "short HMC"
    assert toy["R-hat"].median() > 1.05
    problems = [metrics.ReferencePosterior.load(f, draw) for f in FUNCTIONS for draw in range(5)]
    stds = torch.stack([p.quantiles.std(0)[p.regions["among"]] for p in problems])
    assert (stds.std(1) / stds.mean(1)).mean() < 0.25  # the exact band is nearly flat

# %% [markdown] tags=["finding"]
# **Among the data, Laplace beats mean-field, but hardly a constant.** A tenth of the weights does as well as all: it is {glue:text}`near-tenth` from HMC, against {glue:text}`near-paper` for the paper's method.
# But the constant band is close behind, at {glue:text}`near-constant`, and ties if its width is picked in hindsight. Our points are evenly spaced and equally noisy, so the exact band is nearly flat among them.
# What Laplace adds is to find the width without knowing the true function, and to widen in the gap.
#
# **Far from the data, do not trust it.** Outside the data it is {glue:text}`far-tenth` from HMC, against {glue:text}`far-paper` for the paper's method. Its band is centred on the mode, and a mode need not look like a typical draw: the mode of a
# standard Gaussian in 1,761 dimensions is zero, while its draws have a length of about 42.
#
# **On a network this small, just sample.** Short chains are best in every region. But their $\hat R$ is typically {glue:text}`sampled-r-hat`, so we can trust them here only because we have the exact answer.

# %% [markdown]
# (longer-training)=
# ### Does it survive longer training?
#
# The paper's band collapsed when we trained four times as long. We repeat that test, with the last chapter's repair, weight decay, as a rival.

# %% tags=["hide-input"]
LONGER = {"mean-field 10%": "10%", "mean-field 10%, decay": "10%", "Laplace 10%": "Laplace"}
LONGER |= {"constant band": "NN"}
among = by_draw[["distance, among", "std, among", "coverage, among"]]
among = among.rename(columns=lambda name: name.partition(",")[0])
LENGTHS = {f"{steps:,} steps": steps for steps in (SHORT, LONG)}
fig, ax = report.figure(height=3.2)
for (method, like), line in zip(LONGER.items(), ["o-", "s--", "D-", "^:"], strict=True):
    values = among["distance"].xs(method, level="method").groupby("steps")
    style = {"color": report.COLORS[like], "label": method}
    ax.errorbar(list(LENGTHS), values.mean(), values.sem(), fmt=line, **style)
ax.set(ylabel="distance from HMC", ylim=(0, None), xmargin=0.2)
fig.legend(loc="outside upper center", ncols=2)
report.glue_figure("longer", fig)

for key, steps in {"short": SHORT, "long": LONG}.items():
    report.glue(f"covers-{key}", among.loc[(steps, "Laplace 10%"), "coverage"].mean(), ".0%")
late = mean_of.loc[LONG, "distance, among"]
report.glue("late-tenth", late["Laplace 10%"], ".3f")
report.glue("late-cured", late["mean-field 10%, decay"], ".3f")
if run.profile == "full":
    covers = among["coverage"].xs("Laplace 10%", level="method").groupby("steps").mean()
    assert covers.between(0.85, 0.97).all()
    assert abs(late["Laplace 10%"] - near["Laplace 10%"]) < 0.03
    assert late["constant band"] < 1.15 * late["Laplace 10%"]
    assert late["mean-field 10%"] > 2 * late["Laplace 10%"]
    assert late["mean-field 10%, decay"] < 1.25 * late["Laplace 10%"]

# %% [markdown]
# ```{glue:figure} longer
# :name: fig-laplace-longer
# :alt: Distance from HMC at two lengths of training. Laplace and the constant band stay level. Mean-field nearly doubles, and with weight decay it falls to their level.
#
# Distance from the exact posterior among the data, with standard errors.
# ```

# %% [markdown] tags=["finding"]
# The Laplace posterior hardly notices. Its band holds the true function at {glue:text}`covers-short` of the inputs after 6,000 steps, and at {glue:text}`covers-long` after 24,000. The constant band is as steady. With weight decay, mean-field has caught up by 24,000 steps:
# it is {glue:text}`late-cured` from HMC, against {glue:text}`late-tenth` for Laplace. But its right fraction {ref}`depends on the network <fraction-map>`, and in practice you have no exact answer to find it by.

# %% [markdown]
# ## What to use when

# %% [markdown] tags=["finding"]
# - **For the posterior of a small network**, sample it: `inference="mcmc"`, with `fraction=1`.
# - **For a band near the data, from a network that is trained already**, use `inference="laplace"`. Take all the weights if their matrix fits in memory, and otherwise a subset. We measured ensembles of ten, in which the biases alone did as well as a random tenth ({ref}`all the methods <laplace-tables>`).
# - **Compare any band with a constant one** before you credit it to the posterior.
#
# So far the noise and the prior were given. {doc}`The next chapter <07_real_data>` infers them from real data.

# %% [markdown]
# (score-your-own)=
# ## Exercises
#
# **1.** A model is linear in its weights, and all of them are Bayesian. How far is its Laplace posterior from the exact one?
#
# ```{dropdown} Solution
# It is the exact one. {eq}`linearised-network` then holds for any $\delta$, so $U$ really is the quadratic that we took it for.
# ```
#
# **2.** Make just one weight Bayesian, with a very wide prior. Can the band be wide in a gap, and thin at the data on both sides?
#
# ```{dropdown} Solution
# Only by luck. The variance is $J_1(x)^2\, \Sigma$, one fixed shape. With many weights, *combinations* of them can cancel at the data and add up in the gap. That needs more weights than the data can pin
# down, so the number $K$ matters, and not the share.
# ```
#
# **3.** Score a method of your own. Load a {class}`~pbnn_core.metrics.ReferencePosterior`, fit its `network` to its `x` and `y`, and give `score` your draws of the function at its `inputs`. Try a Laplace posterior over the last layer, and one
# over a random tenth. Which is wider in the gap?

# %% tags=["solution"]
problem = metrics.ReferencePosterior.load("f3", seed=0)
given = {"prior": pb.GaussianPrior(1.0), "likelihood": pb.GaussianLikelihood(0.5), "seed": seed}
SUBSETS = {"last layer": {"select": "last_layer"}, "random tenth": {"fraction": 0.1}}
in_the_gap = {}
for name, subset in SUBSETS.items():
    model = pb.PartialBayes(problem.network, inference="laplace", **subset, **given)
    steps = run.size(quick=3, full=2000)  # fit trains the network, and then calls condition
    pb.fit(model, problem.x, problem.y, steps=steps, schedule="cosine", seed=seed, progress=False)
    in_the_gap[name] = problem.score(model(problem.inputs, 500))["gap"]["std"]
in_the_gap["exact"] = problem.score(problem.quantiles)["gap"]["std"]
for name, std in in_the_gap.items():
    print(f"{name}: std {std:.1f} in the gap")
if run.gives_verdicts:
    assert in_the_gap["last layer"] < min(in_the_gap["random tenth"], in_the_gap["exact"])

# %% [markdown] tags=["solution"]
# The last layer can only reweight the features that the network has. Earlier weights can also move them. For scores that compare with ours, take ten members, and average over `"f1"` to `"f3"` and the seeds 0 to 4.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`mackay1992` is the classic account. {cite:t}`daxberger2021redux` review its use in deep learning, and provide the library `laplace-torch`.
# - {cite:t}`immer2021` explain why one should predict with the linearised network, and {cite:t}`foong2019` why mean-field posteriors fail in gaps.
# - {cite:t}`kristiadi2020` show that a posterior over the last layer is enough to mend a ReLU classifier's overconfidence far from the data.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (making-the-references)=
# ### The reference posteriors
#
# On each problem we run eight chains with paths of up to 400 steps, and lengthen them until $\hat R < 1.05$ at all 120 test inputs. The package's file `reference_posteriors.npz` is a copy of these results. The functions are the three smoothest: on $f_5$ the chains mix too slowly.
# The last three columns are the distance between two halves of the chains, so differences as small as that mean nothing.

# %% tags=["hide-input"]
inputs = torch.linspace(-2, 2, run.size(quick=24, full=120))[:, None]


def exact_posterior(function, seed):
    x, y = with_a_gap(function, seed)
    options = {"likelihood": pb.GaussianLikelihood(0.5), "weight_decay": 1, "seed": seed}
    starts = pb.PartialBayes(network, fraction=0, members=8, **options).to(run.device)
    pb.fit(starts, x, y, steps=run.size(quick=3, full=1000), seed=seed, progress=False)
    options = {"over": "all", "chains": 1, "step_size": 1e-3, "adapt_mass": False, "seed": seed}
    options |= run.size(quick={"warmup": 2, "steps": 2}, full={"warmup": 60, "steps": 400})
    lengths, began = run.size(quick=[4], full=[200, 800, 3200], paper=[3200, 12_800]), clock()
    exact = pb.HMCReference(starts, x, y, draws=lengths, watch=inputs, progress=False, **options)
    seconds, mixing = clock() - began, exact.mixing(inputs)
    f = torch.cat(list(exact.predict(inputs).blocks()), 2).cpu()  # [draws, chains, inputs, 1]
    levels = (torch.arange(100) + 0.5) / 100
    return {
        "x": x,
        "y": y,
        "inputs": inputs,
        "truth": pb.datasets.toy_function(function, reading="notebook")(15 * inputs),
        "quantiles": f.flatten(0, 1).quantile(levels, 0),
        "r_hat": mixing["r_hat"],
        "draws a chain": len(exact.chains.draws),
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
seeds = range(seed, seed + run.size(quick=1, full=5))
exact = pb.runs.sweep(
    exact_posterior, {"function": FUNCTIONS}, seeds=seeds, name="references", timings=["seconds"]
)
health = exact.assign(**{"largest R-hat": exact["r_hat"].map(np.max)}).groupby("function")
halves = {f"halves, {region}": "mean" for region in REGIONS}
health = health.agg({"largest R-hat": "max", "smallest ESS": "min"} | halves)
title = "How well the chains mixed, over each function's problems"
report.table(health.astype({"smallest ESS": int}).rename_axis(None), ".3f", title=title)
if run.gives_verdicts:
    assert health["largest R-hat"].max() < 1.05

# %% [markdown]
# (laplace-tables)=
# ### All the methods
#
# *Decay* adds weight decay. *Biases* takes the 81 biases, rescaled; *last layer* takes those 41 weights, not rescaled. In the *anchored* ensemble each plain network decays towards its own start, a draw from the prior {cite:p}`pearce2020`, and has fresh noise
# added to its targets. For a linear model, each would be an exact posterior draw. Values are means over the three functions, ± the standard error over five draws of the noise.

# %% tags=["hide-input"]
METHODS = ["constant band", *TRAINED, *CONDITIONED]
for measure, spec, title in (
    ("distance", ".3f", "Distance from the exact posterior, in units of y (lower is better)"),
    ("coverage", ".2f", "Share of inputs at which the 90% band holds the true function"),
):
    columns = {f"{measure}, {region}": where for region, where in REGIONS.items()}
    cells = results[list(columns)].groupby("method").agg(report.mean_and_error, spec)
    report.table(cells.loc[METHODS].rename(columns=columns).rename_axis(None), title=title)

cells = among.groupby(["method", "steps"]).agg(report.mean_and_error)
cells = cells.loc[["plain ensemble", *LONGER]].rename("{:,} steps".format, level="steps")
title = "Among the data, by length of training: distance and std in units of y, and share of inputs"
cells = cells.rename(columns={"coverage": "holds the truth"}).rename_axis([None, None])
report.table(cells, title=title)

fig, axes = report.figure(1, 3, height=3)
for ax, (region, title), curve in zip(axes, REGIONS.items(), by_std.mean(0).T, strict=True):
    ax.plot(STDS, curve, color=report.COLORS["NN"], label="constant band")
    for method, line in {"Laplace 10%": "--", "short HMC": ":"}.items():
        level = results.loc[method, f"distance, {region}"].mean()
        ax.axhline(level, color=report.COLORS[COLOR_OF[method]], linestyle=line, label=method)
    ax.axvline(CONSTANT, color="0.7", linewidth=0.8)
    ax.set(title=title, ylim=(0, 1.1 * ax.get_ylim()[1]))
axes[0].set_ylabel("distance from HMC")
fig.supxlabel("std of the constant band", fontsize="medium")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("by-std", fig)

# %% [markdown]
# ```{glue:figure} by-std
# :name: fig-by-std
# :alt: Three panels of distance against the constant band's std. Among the data the curve dips to the level of the Laplace tenth. In the gap it falls slowly and crosses that level. Outside it is flat, just below it. Sampling is far lower in all three.
#
# The constant band at a range of widths. The upright line marks the width in the tables. Each panel has its own scale.
# ```


# %% tags=["hide-cell"]
def tenth_over(rival):
    ratios = results.loc["Laplace 10%"] / results.loc[rival]
    words = REGIONS | {"outside": "outside the data"}
    return {where: ratios[f"distance, {region}"] for region, where in words.items()}


def over_the_best_of(rivals, steps):
    distance = among.loc[steps, "distance"].unstack("method")
    return distance["Laplace 10%"] / distance[rivals].min(axis=1)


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
RIVALS, repaired = ["mean-field 10%", "plain ensemble"], ["mean-field 10%, decay"]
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

gap_coverage = mean_of.loc[SHORT, "coverage, gap"]
for key, method in {"rescaled": "Laplace 10%", "unscaled": "Laplace 10%, not rescaled"}.items():
    report.glue(f"gap-band-{key}", gap_coverage[method], ".0%")
if run.profile == "full":
    assert all(abs(ratio.mean() - 1) < 0.1 for ratio in tenth_over("Laplace, biases").values())
    assert near["Laplace, last layer"] > 1.1 * alike.max()
    assert near["anchored"] > 1.5 * alike.max() and far["anchored"] < 0.6 * far["Laplace 10%"]
    assert in_gap["Laplace 10%"] > in_gap["mean-field 10%, decay"]
    assert gap_coverage["Laplace 10%, not rescaled"] < gap_coverage["Laplace 10%"] - 0.05

# %% [markdown] tags=["finding"]
# The biases do as well as a random tenth in every region, and the last layer does worse among the data. In the gap, rescaling raises the share of inputs at which the band holds the truth from {glue:text}`gap-band-unscaled` to
# {glue:text}`gap-band-rescaled`, but mean-field with weight decay is nearer to HMC than Laplace is. The anchored ensemble beats Laplace outside the data, and loses among them.

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
