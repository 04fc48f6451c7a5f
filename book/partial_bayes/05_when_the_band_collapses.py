# %% [markdown]
# # When the band collapses
#
# In the last chapter, an ensemble of networks that are 10% Bayesian had about the right band, while the full BNN's was far too wide. Was that luck? A method that
# approximates the posterior should stay near it if we train for longer.

# %% [markdown] tags=["finding"]
# This one does not: **its band depends on when training stops.** One short calculation shows why. The band's variance is proportional to the number of Bayesian weights that matter to the fit, and the point
# weights learn to make fewer and fewer of them matter. A prior on the point weights slows that, but the right width still depends on the fraction and on the network's size.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import pandas as pd
import torch
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import metrics, report

run = pb.runs.start(profile, device, seed)

# %% [markdown]
# (exact-references)=
# ## Exact answers, ready made
#
# Sampling a network's posterior is slow, so the package ships 15 posteriors that {ref}`HMC <hmc>` has sampled already. All have the paper's network, inputs divided by 15, a prior std of 1 and
# a noise std of 0.5. They are for three of the {ref}`paper's functions <six-functions>`, with five noisy data sets each. The 8 of the 40 points with $3 < x < 9$ are left out, which makes a *gap* in the data.
#
# A reference scores any draws of the function in three regions: among the data, in the gap, and outside the data's range. Here it scores its own, on the rising wave $f_3$.

# %%
problem = metrics.ReferencePosterior.load("f3", seed=0)
for region, scores in problem.score(problem.quantiles).items():
    print(f"{region}: the exact posterior's std is {scores['std']:.2f}")

# %% [markdown]
# (weight-decay)=
# ## The band depends on when training stops
#
# We train ten 10% networks on $f_3$, for 1,500, 6,000 or 24,000 steps. In each run the learning rate falls from 0.01 to zero, so each is a finished training, and not a snapshot. The control is ten plain networks.
#
# We also try a repair. Nothing in the paper's loss restrains the point weights $w$. Giving them the Bayesian weights' prior adds $|w|^2 / 2\sigma_0^2$ to the loss, a penalty known as *weight decay*.

# %% tags=["hide-cell"]
LONG = run.size(quick=5, full=6000, paper=50_000)
WIDTHS = run.size(quick=(6, 6), full=(40, 40))


def network(widths=WIDTHS):
    return pb.mlp(1, *widths, 1, activation="rbf", weight_std=1.0)


def bands(width, fractions, members, steps, decay, noise_draw, seed):
    """An ensemble for each fraction, and its scores among the data."""
    problem = metrics.ReferencePosterior.load("f3", noise_draw)
    seed = 10 * seed + noise_draw
    model = pb.PartialBayes(
        lambda: network((width, width)),
        fraction=fractions * members,
        likelihood=pb.GaussianLikelihood(0.5),
        inference="mean_field",
        weight_decay=decay,
        seed=seed,
    ).to(run.device)
    pb.fit(model, problem.x, problem.y, steps=steps, schedule="cosine", seed=seed, progress=False)
    with torch.no_grad():
        f = model(problem.inputs, run.size(quick=3, full=100)).cpu()
    rows = []
    for i, fraction in enumerate(fractions):
        draws = f[:, i :: len(fractions)].flatten(0, 1)[..., 0]
        band = torch.cat([draws.mean(0)[None], draws.quantile(draws.new_tensor([0.05, 0.95]), 0)])
        rows.append({"fraction": fraction, "band": band} | problem.score(draws)["among"])
    return rows


LENGTHS = [LONG // 4, LONG, 4 * LONG]
grid = {"width": WIDTHS[:1], "fractions": [[0, 0.1]], "members": [run.size(quick=2, full=10)]}
grid |= {"steps": LENGTHS, "decay": [0, 1], "noise_draw": range(run.size(quick=1, full=5))}
stopped = pb.runs.sweep(bands, grid, seeds=[seed], name="lengths")

# %% tags=["hide-input"]
inside = problem.regions["among"] | problem.regions["gap"]
at, truth = 15 * problem.inputs[inside], problem.truth[inside, 0].numpy()
exact_ends = problem.quantiles[:, inside, 0].quantile(torch.tensor([0.05, 0.95]), 0).numpy() - truth
shown = stopped.query("fraction > 0 and noise_draw == 0").set_index(["decay", "steps"])["band"]
DECAYS = {0: "no decay", 1: "weight decay"}
fig, axes = report.figure(2, 3, height=4.2, sharex=True, sharey=True)
for (decay, steps), ax in zip(shown.sort_index().index, axes.flat, strict=True):
    ax.axvspan(3, 9, color="0.93")
    report.band(ax, at, *(shown[decay, steps][:, inside] - truth), "10%", label="10% ensemble")
    for end, label in zip(exact_ends, ["exact band", None], strict=True):
        ax.plot(at, end, color=report.COLORS["HMC"], linewidth=1.2, label=label)
    ax.set(title="" if decay else f"{steps:,} steps", ylim=(-2.5, 2.5), xlim=(-15, 3))
    axes[decay, 0].set_ylabel(DECAYS[decay])
fig.supxlabel("$x$", fontsize="medium")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
report.glue_figure("shrinking", fig)

# %% [markdown]
# ```{glue:figure} shrinking
# :name: fig-shrinking
# :alt: Two rows of three bands, each beside the exact band. In the top row the band is too wide, then about right, then thin and jagged. In the bottom row, with weight decay, it shrinks to about the exact one.
#
# The ensemble's 90% band to the left of the gap, with the true function subtracted. The paper's method is in the top row.
# ```

# %% tags=["hide-input"]
scores = stopped.set_index(["fraction", "decay", "steps", "noise_draw"]).sort_index()
problems = [metrics.ReferencePosterior.load("f3", draw) for draw in grid["noise_draw"]]
exact = pd.DataFrame(each.score(each.quantiles)["among"] for each in problems).mean()
ENSEMBLES = {(0.1, 0): "10%", (0.1, 1): "10%, decay", (0, 0): "plain", (0, 1): "plain, decay"}
MEASURES = {"std": "the band's std", "coverage": "holds the true function"}
fig, axes = report.figure(1, 2, height=3.4)
for ax, (measure, label) in zip(axes, MEASURES.items(), strict=True):
    for (fraction, decay), name in ENSEMBLES.items():
        values = scores.loc[(fraction, decay), measure].groupby("steps")
        style = {"color": report.COLORS["10%" if fraction else "NN ensemble"], "label": name}
        ax.errorbar(range(3), values.mean(), values.sem(), fmt="s--" if decay else "o-", **style)
    ax.axhline(exact[measure], color=report.COLORS["HMC"], label="exact")
    ax.set_xticks(range(3), [f"{steps:,}" for steps in LENGTHS])
    ax.set(xlabel="steps", ylabel=label, ylim=(0, None), xmargin=0.12)
axes[1].yaxis.set_major_formatter("{x:.0%}")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("stopping", fig)

# %% [markdown]
# ```{glue:figure} stopping
# :name: fig-stopping
# :alt: Two panels against the length of training. The 10% ensemble's std falls through the exact level, and the share of inputs at which it holds the truth falls with it. With weight decay both stay near the exact level. The plain ensembles end far below it.
#
# Among the data, with standard errors over the five data sets.
# ```

# %% tags=["hide-cell"]
typical = scores[["distance", "std", "coverage"]].groupby(["fraction", "decay", "steps"]).mean()
for key, row in {
    "holds-early": (0.1, 0, LONG),
    "holds-late": (0.1, 0, 4 * LONG),
    "holds-late-decay": (0.1, 1, 4 * LONG),
    "holds-late-plain": (0, 1, 4 * LONG),
}.items():
    report.glue(key, typical.loc[row, "coverage"], ".0%")
report.glue("holds-exact", exact["coverage"], ".0%")
report.claim(
    run,
    "weight-decay",
    "Among the data, the 90% band of ten networks that are 10% Bayesian holds the true function at over 80% of the inputs.",
    source="book",
    measure="share of inputs",
    values={
        f"{steps:,} steps, {DECAYS[decay]}": scores.loc[(0.1, decay, steps), "coverage"]
        for decay in DECAYS
        for steps in LENGTHS[1:]
    },
    above=0.8,
)
if run.profile == "full":
    holds, stds = typical["coverage"], typical.loc[0.1, "std"].unstack("decay")
    assert min(holds[0.1, 0, LONG], holds[0.1, 1, 4 * LONG]) > 0.8 > 0.6 > holds[0.1, 0, 4 * LONG]
    assert holds[0, 1, 4 * LONG] < 0.4 and (stds.diff().dropna() < 0).all(axis=None)

# %% [markdown] tags=["finding"]
# The paper's band shrinks as training goes on, and only passes through the right width. It holds the true function at {glue:text}`holds-early` of the inputs after 6,000 steps, and at
# {glue:text}`holds-late` after 24,000. The exact band holds it at {glue:text}`holds-exact`.
#
# With weight decay it still holds the truth at {glue:text}`holds-late-decay` after 24,000 steps, though it too is shrinking. Weight decay alone is not enough: with it, plain networks reach only {glue:text}`holds-late-plain`.

# %% [markdown]
# (band-width)=
# ## What sets the width of the band
#
# We have three things to explain. Why is the full BNN's band too wide? Why can a tenth of the weights give the right width? And why does it not last?
#
# Take a model that is linear in its weights, for which the calculation is exact, and write $f(x) = \sum_k w_k\, \phi_k(x)$ for its output. The $\phi_k$ are fixed functions, or *features*. In a network, think of $\phi_k(x)$ as the derivative
# of the output in weight $k$.
#
# **The std of one weight** is settled by a tug of war between the two terms of the loss {eq}`joint-objective`. Noise in the weight spoils the fit, so the first term pulls $\sigma_k$ towards 0. The KL term pulls it
# towards the prior's $\sigma_0$.
#
# This *weight noise* adds $\sigma_k^2\, \phi_k(x_i)^2$ to the expected squared error at point $i$. So it adds $\sigma_k^2 h_k / 2$ to the loss, where the *curvature* $h_k = \sum_i \phi_k(x_i)^2 / \sigma_y^2$ says how sensitive the fit is to
# this weight. With {eq}`gaussian-kl`, the part of the loss that depends on $\sigma_k$ is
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
# To check it, we train three linear models, with fractions 10%, 50% and 100%, on features of very different sizes.

# %%
features = torch.randn(20, 60) * torch.logspace(-2, 0, 60)  # N = 20 points, P = 60 weights
h = features.square().sum(0) / 0.5**2  # the noise has std 0.5, and the prior std 1
given = {"likelihood": pb.GaussianLikelihood(0.5), "inference": "mean_field", "initial_std": 0.3}
linear = pb.PartialBayes(
    lambda: torch.nn.Linear(60, 1, bias=False), fraction=[0.1, 0.5, 1], **given
)
how = {"samples": 30, "lr": 0.03, "schedule": "cosine", "progress": False}
pb.fit(linear, features, torch.zeros(20), steps=400, **how)

std = linear.posterior()["weight"][1][:, 0]  # [3 models, 60 weights]; 0 for a point weight
best = (h + 1).rsqrt()
for k in (0, 30, 59):
    print(f"weight {k}: learned std {std[2, k]:.2f}, formula {best[k]:.2f}")
assert_close(std, (std > 0) * best, rtol=0.1, atol=0)

# %% [markdown]
# **The width of the band** follows. Under mean-field the weights are independent, so their contributions add up: $\Var f(x) = \sum_k \sigma_k^2\, \phi_k(x)^2$. Averaged over the $N$ training points, the term of
# weight $k$ is $\sigma_k^2 h_k\, \sigma_y^2 / N$. So
#
# $$
# \begin{gathered}
# \frac1N \sum_i \Var f(x_i) = \frac{\sigma_y^2}{N} \sum_{k \text{ Bayesian}} \gamma_k, \\
# \gamma_k = \frac{h_k}{h_k + 1/\sigma_0^2} = 1 - \frac{\sigma_k^2}{\sigma_0^2}.
# \end{gathered}
# $$ (band-variance)
#
# Here $\gamma_k$ is near 1 for a weight that the data constrain, and near 0 for one that does nothing and keeps its prior std. So the sum *counts the constrained Bayesian weights*, and each adds the same
# $\sigma_y^2 / N$ to the variance. With a random mask, the variance is on average proportional to the Bayesian fraction. An ensemble adds its members' disagreement, which is small among the data, as the plain ensembles showed.

# %%
count = ((std > 0) * h / (h + 1)).sum(1)
variance, formula = linear(features, 5000).var(0).mean((1, 2)), 0.5**2 / 20 * count
for i, name in enumerate(["10%", "50%", "100%"]):
    print(f"{name}: count {count[i]:.0f}, variance {variance[i]:.2f}, formula {formula[i]:.2f}")
assert_close(variance, formula, rtol=0.15, atol=0)

# %% [markdown]
# **The exact posterior counts differently.** By {eq}`exact-posterior` its precision is $\Phi^\top \Phi / \sigma_y^2 + I / \sigma_0^2$, where row $i$ of $\Phi$ holds the features of $x_i$. Along the eigenvectors of that matrix
# the exact posterior *is* independent. So {eq}`band-variance` holds for it too, with the eigenvalues of $\Phi^\top \Phi / \sigma_y^2$ in place of the $h_k$. It counts constrained *directions*, and $N$ points can constrain
# at most $N$ directions. So its variance at the data never exceeds $\sigma_y^2$, however many weights there are.

# %%
curvature = features.T @ features / 0.5**2
eigenvalues = torch.linalg.eigvalsh(curvature)
directions = (eigenvalues / (eigenvalues + 1)).sum()
exact_variance = (features @ (curvature + torch.eye(60)).inverse() @ features.T).diag().mean()
print(f"exact: count {directions:.0f}, variance {exact_variance:.2f}")
assert_close(exact_variance, 0.5**2 / 20 * directions, rtol=1e-3, atol=0)
assert directions < 20 < count[2]

# %% [markdown]
# Mean-field cannot know that many weights do the same job, and that under the true posterior an excess in one is offset by the others. The paper's network has 1,761 weights for 40 points, so there the overcount can be far worse.
#
# That answers two of our questions. The full BNN is too wide because it overcounts. And *some* fraction has the right width because leaving weights out undercounts, so that at one fraction the two mistakes cancel.
#
# (band-collapse)=
# ## Why the band collapses
#
# Put the best std {eq}`best-std` back into {eq}`std-loss`. The two terms in $\sigma_k^2$ add up to $\tfrac12$, which cancels the $-\tfrac12$. What remains is the price that the loss pays for the noise of weight $k$:
#
# $$
# \log \frac{\sigma_0}{\sigma_k} = \tfrac12 \log\big(1 + \sigma_0^2\, h_k\big).
# $$ (noise-price)

# %%
price = best**2 * h / 2 + pb.GaussianPrior(1.0).kl(torch.zeros(60), best.log())
for k in (0, 30, 59):
    print(f"curvature {h[k]:.2f}: price {price[k]:.2f} nats")
assert_close(price, (1 + h).log() / 2)

# %% [markdown]
# A Bayesian weight is expensive if the fit is sensitive to it, and free if not. In a linear model $h_k$ is fixed. But in a network it depends on the other weights: a weight matters little if the unit that it feeds is
# switched off, or is ignored by the next layer. So training can lower the loss by *routing the fit around the Bayesian weights*. That takes $h_k$, and with it the band, towards zero. The point weights have no prior, so they may grow as large as a detour needs. Switching off a unit, for instance, takes a large input to it.
#
# So far that is a hypothesis. To test it, we take the suspected cause away, and see whether the effect goes too. We train single 10% networks on all 40 points of $f_3$, in three ways:
#
# 1. **As in the paper.**
# 2. **With the weight noise hidden.** The point weights get their gradient from a second pass, in which each Bayesian weight is at its mean. They cannot learn to avoid noise that they never see.
# 3. **With weight decay**, which puts a price on detours.
#
# As training goes on we watch the count $\sum_k \gamma_k$, which {eq}`band-variance` lets us read from the learned stds.

# %% tags=["hide-cell"]
READINGS = pb.datasets.TOY_SETTINGS


def data(reading, function, seed):
    x, y = pb.datasets.toy(function, reading=READINGS[reading].reading, seed=seed)
    return x / READINGS[reading].input_scale, y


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
seeds = range(seed, seed + run.size(quick=1, full=3))
traces = pb.runs.sweep(collapse, {"variant": CAUSES}, seeds=seeds, name="collapse")

# %% tags=["hide-input"]
traces["predicted"] = (0.5**2 / 40 * traces["constrained"].clip(lower=0)) ** 0.5
mean_trace = traces.groupby(["variant", "step"]).mean()
labels = ["as in the paper", "noise hidden", "weight decay"]
fig, axes = report.figure(1, 2, height=3.3)
for variant, label, like, marker in zip(CAUSES, labels, ["10%", "BNN", "25%"], "os^", strict=True):
    trace, style = mean_trace.loc[variant], {"color": report.COLORS[like], "markersize": 4}
    axes[0].plot(trace.index / 1000, trace["constrained"], marker=marker, label=label, **style)
    axes[1].plot(trace.index / 1000, trace["std"], marker=marker, **style)
    axes[1].plot(trace.index / 1000, trace["predicted"], ":", **style)
axes[0].set(xlabel="thousands of steps", ylabel="constrained weights", ylim=(0, None))
axes[1].set(xlabel="thousands of steps", ylabel="std at the data", ylim=(0, None))
fig.legend(loc="outside upper center", ncols=3)
report.glue_figure("collapse", fig)

# %% [markdown]
# ```{glue:figure} collapse
# :name: fig-collapse
# :alt: Two panels against the training step. With the paper's method the count of constrained weights and the std fall towards zero. With the noise hidden both stay high. With weight decay they fall and then level off. Dotted predictions run a little above the measured stds.
#
# How many of a network's 176 Bayesian weights the data constrain (left), and the std that they give (right), averaged over twelve networks. Dotted lines are what {eq}`band-variance` predicts from the count. The learning rate
# falls to zero, so every curve must flatten at the end.
# ```

# %% tags=["hide-cell"]
final = traces[traces["step"] == 4 * LONG].set_index(["variant", "seed"])
cures = ["hiding the noise from the point weights", "giving those weights a prior"]
verdict = report.claim(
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

left = final["constrained"].groupby("variant").mean()
for key, variant in zip(["paper", "blind", "prior"], CAUSES, strict=True):
    report.glue(f"count-{key}", left[variant], ".0f")
if run.profile == "full":
    assert verdict == "holds" and left[CAUSES[1]] > 5 * left[CAUSES[0]]
    assert (mean_trace["std"] / mean_trace["predicted"]).between(0.6, 1).all()
    assert final.loc[CAUSES[1], "std"].mean() > 0.5

# %% [markdown] tags=["finding"]
# The hypothesis survives. With the paper's method, only about {glue:text}`count-paper` of the 176 Bayesian weights still matter at the end: the network has made itself almost a plain one. With the weight noise hidden, {glue:text}`count-blind` do. So it is not long training as such that shrinks the band. Weight decay keeps {glue:text}`count-prior`. And our formula, though derived for a linear model, follows the network's std throughout.
#
# Hiding the weight noise is a test, and not a cure. It keeps the overcount, and leaves a std above the targets' own $\sigma_y = 0.5$.

# %% [markdown]
# (fraction-map)=
# ## Is there a right fraction?
#
# Perhaps weight decay and a well-chosen fraction would always do. But {eq}`band-variance` says that the band depends on a *number* of weights, so the same fraction should give a wider band in a larger network.
# We vary both, with weight decay and 24,000 steps.

# %% tags=["hide-cell"]
grid = {"width": run.size(quick=[3, 6], full=[20, 40, 80]), "fractions": [[0.03, 0.1, 0.3]]}
grid |= {"members": [4], "steps": [4 * LONG], "decay": [1]}
grid |= {"noise_draw": range(run.size(quick=1, full=2))}
widened = pb.runs.sweep(bands, grid, seeds=[seed], name="widths")

# %% tags=["hide-input"]
by_width = widened.groupby(["fraction", "width"])[["std", "coverage"]].mean()
fig, ax = report.figure(height=3)
for (fraction, rows), like, marker in zip(
    by_width.groupby("fraction"), ["25%", "10%", "50%"], "^os", strict=True
):
    style = {"color": report.COLORS[like], "marker": marker, "label": f"{fraction:.0%}"}
    ax.plot([str(width) for width in grid["width"]], rows["std"], **style)
ax.axhline(exact["std"], color=report.COLORS["HMC"], label="exact, 40 units")
ax.set(xlabel="units in each hidden layer", ylabel="the band's std", ylim=(0, None), xmargin=0.15)
fig.legend(loc="outside upper center", ncols=4)
report.glue_figure("map", fig)

narrowest, *_, widest = by_width.loc[0.1, "std"]
report.glue("std-narrow", narrowest, ".2f")
report.glue("std-wide", widest, ".2f")
if run.profile == "full":
    assert widest > 1.3 * narrowest and by_width["std"].max() > 0.5

# %% [markdown]
# ```{glue:figure} map
# :name: fig-map
# :alt: The band's std against the network's size, for fractions of 3%, 10% and 30%. Each rises with the size, and a larger fraction always gives a larger std.
#
# The band among the data, for three Bayesian fractions. Each ensemble has four members, and we average two data sets.
# ```

# %% [markdown] tags=["finding"]
# The size of the network matters, as predicted. At 10%, the std grows from {glue:text}`std-narrow` to {glue:text}`std-wide`. The exact posterior's cannot go on growing like that: for a linear model it stays
# below $\sigma_y$ at any size. So no one fraction is right for all networks.

# %% [markdown]
# (advice)=
# ## What to use when

# %% [markdown] tags=["finding"]
# - **If you use the paper's method, add weight decay**, with `weight_decay=1 / prior_std**2`.
# - **Treat the fraction and the length of training as settings to tune**, and check the intervals on held-out data.
# - **For a band that needs no such tuning, keep the correlations between the weights.** The posterior of {doc}`the next chapter <06_the_laplace_posterior>` does, and so counts directions. It is also computed after training, so the
#   network never sees weight noise that it could avoid.

# %% [markdown]
# ## Exercises
#
# **1.** Would the band collapse in a linear model, however long we trained it?
#
# ```{dropdown} Solution
# No. Its features are fixed, and so is every $h_k$. The stds settle at {eq}`best-std`, whatever the point weights do.
# ```
#
# **2.** A network with 100 constrained Bayesian weights is trained on 40 points. By what factor is its mean-field std at the data too large, at least?
#
# ```{dropdown} Solution
# The exact posterior counts at most 40 directions, so by {eq}`band-variance` the factor is at least $\sqrt{100 / 40} \approx 1.6$.
# ```
#
# **3.** Give the linear model each feature twice, divided by $\sqrt2$. The prior over functions is then unchanged, and so is the exact band. Train it with all weights Bayesian. What happens to the mean-field variance?

# %% tags=["solution"]
doubled = features.repeat(1, 2) / 2**0.5
twice = pb.PartialBayes(lambda: torch.nn.Linear(120, 1, bias=False), fraction=1, **given)
pb.fit(twice, doubled, torch.zeros(20), steps=run.size(quick=5, full=400), **how)
growth = twice(doubled, 5000).var(0).mean() / variance[2]
predicted = 2 * (h / (h + 2)).sum() / count[2]
print(f"the variance grows {growth:.1f} times; the formula says {predicted:.1f}")
if run.gives_verdicts:
    assert growth > 1.4 and abs(growth / predicted - 1) < 0.1

# %% [markdown] tags=["solution"]
# There are twice as many terms in {eq}`band-variance`. Each curvature is halved, but a weight with a large one still has $\gamma_k \approx 1$.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`trippe2018` describe *over-pruning* in fully Bayesian variational networks, which is worth comparing with this collapse.
# - {cite:t}`sharma2023` ask whether a BNN needs all its weights to be random, and find no systematic benefit in it.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# ### By length of training
#
# Each ensemble has ten members, and trains with one weight draw a step. The problems are the five references for $f_3$; {ref}`chapter 6's results <making-the-references>` say how they were sampled.

# %% tags=["hide-input"]
rows = {
    f"{name}, {steps:,} steps": scores.loc[(*key, steps), list(typical)].agg(report.mean_and_error)
    for key, name in ENSEMBLES.items()
    for steps in LENGTHS
}
names = {"distance": "distance to HMC", "coverage": "holds the truth"}
title = "Among the data: distance and std in units of y, and share of inputs, ± the standard error"
report.table(pd.DataFrame(rows).T.rename(columns=names), title=title)

# %% [markdown]
# ### By size and fraction

# %% tags=["hide-input"]
holding = by_width["coverage"].unstack("width")
holding = holding.rename(index="{:.0%}".format, columns="{} units".format)
title = "Share of inputs among the data at which the 90% band holds the true function"
report.table(holding.rename_axis(index=None, columns=None), ".0%", title=title)

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
