# %% [markdown]
# # The paper's experiment
#
# We can now train a partial Bayesian network (PBNN). Is it any good? {cite:t}`friedman_maz` claim that an ensemble of them
# behaves like a fully Bayesian network (BNN), even if only a tenth of the weights are Bayesian. Their evidence is a set of
# pictures, of fits to six functions of one variable.
#
# This chapter repeats that experiment, and then tries the same models on real data. Repeating it takes some care, because the
# paper's text and its authors' code use different settings, and the result depends on which we follow.

# %% [markdown] tags=["finding"]
# With the code's settings, all the models fit the data, and so all look alike there. With the text's, the ensembles resemble
# a plain network more than the BNN. With both, they are far less sure than the BNN where there are no data.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import math

import numpy as np
import pandas as pd
import torch
from torch.distributions import Normal
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report

run = pb.runs.start(profile, device, seed)

# %% [markdown]
# (ensemble)=
# ## An ensemble is a mixture
#
# A PBNN's mask is drawn at random, and one mask may be luckier than another. The paper's remedy is an *ensemble*: train $M$
# PBNNs, its *members*, each with its own mask and starting weights, and average their predictions.
#
# Each member predicts a whole distribution for the target, so we should say what it means to average them. To draw a target from the ensemble, pick a
# member at random, draw its Bayesian weights, run the network, and add the observation noise. The resulting density is the
# average of the members' densities, and is called their *mixture*.

# %% tags=["hide-input"]
example = Normal(torch.tensor([-1.5, -0.7, 2.0]), torch.tensor([0.5, 0.6, 0.5]))
values = torch.linspace(-4, 4.5, 400)
each = example.log_prob(values[:, None]).exp()
central = (example.cdf(values[:, None]).mean(1) - 0.5).abs() < 0.45

fig, ax = report.figure(height=2.4)
first, *_ = ax.plot(values, each, "--", color=report.COLORS["NN"], linewidth=1)
first.set_label("three members")
style = {"color": report.COLORS["10%"]}
ax.plot(values, each.mean(1), linewidth=2, label="their mixture", **style)
ax.fill_between(values, each.mean(1), where=central, alpha=0.28, label="its 90% interval", **style)
ax.set(xlabel="the target $y$ at one input", ylabel="density", ylim=(0, None))
fig.legend(loc="outside upper center", ncols=3)
report.glue_figure("mixture", fig)

# %% [markdown]
# ```{glue:figure} mixture
# :name: fig-mixture
# :alt: Three narrow dashed bell curves, two close together and one apart. Their average is a lower, wider curve with two peaks, whose central part is shaded.
#
# Three members that are each sure of themselves make an ensemble that is not, if they disagree.
# ```
#
# The mixture's mean is the average of the members' means (paper, equation 7):
#
# $$
# \hat y = \frac1M \sum_{m=1}^M \E_{q_{\theta_m^*}}\big[n(\hat x, w^B_m, w_m^*)\big].
# $$ (ensemble-prediction)
#
# With $S$ weight draws for each member, there are $MS$ equally likely outputs $n_k$ of the networks. The noise is independent of them, so
# the two variances add:
#
# $$
# \Var[y] = \underbrace{\frac1{MS} \sum_k (n_k - \hat y)^2}_{\text{epistemic}}
# + \underbrace{\sigma_y^2}_{\text{noise}}.
# $$ (total-variance)
#
# The first part is our doubt about the function. It has two sources: the Bayesian weights within each member, and the disagreement
# between members. Keep the second in mind, since it needs no Bayesian weights at all.
#
# As {numref}`fig-mixture` shows, a mixture of Gaussians is not Gaussian. So our 90% intervals are not a multiple of this std, but run
# between the mixture's own 5% and 95% quantiles. We check the mean, the variance and the interval on three members that are lines,
# for which each member's prediction is a known Gaussian.

# %%
lines = pb.PartialBayes(
    lambda: pb.mlp(1, 1),
    fraction=0.5,
    members=3,
    likelihood=pb.GaussianLikelihood(0.5),
    inference="mean_field",
    initial_std=0.2,
    seed=seed,
)
(slope, slope_std), (intercept, intercept_std) = lines.posterior().values()
centres = 2 * slope.flatten() + intercept.flatten()  # each member at x = 2
variances = (2 * slope_std.flatten()) ** 2 + intercept_std.flatten() ** 2 + 0.5**2

pred = lines.predict(torch.tensor([[2.0]]), samples=10_000, seed=seed)
assert abs(pred.mean - centres.mean()) < 0.01
assert abs(pred.std**2 - centres.var(correction=0) - variances.mean()) < 0.02
lower, upper = (Normal(centres, variances.sqrt()).cdf(end).mean() for end in pred.interval(0.9))
assert abs(lower - 0.05) < 0.003 and abs(upper - 0.95) < 0.003

# %% [markdown]
# (six-functions)=
# ## Six functions
#
# With one input we can plot everything that a model believes, and with made-up data we know the right answer.
# Each of the paper's data sets has 40 inputs in $[-15, 15]$. Its targets are one of these functions (paper,
# equations 21 to 26) plus Gaussian noise of std 0.5.
#
# $$ f_1(x) = x $$ (f1)
#
# $$ f_2(x) = x^2 / 10 $$ (f2)
#
# $$ f_3(x) = 3 \sin x + x $$ (f3)
#
# $$ f_4(x) = 3 \log x^2 $$ (f4)
#
# $$ f_5(x) = 6 \sin(x^2 / 15) + 6 \cos(x^2 / 15) $$ (f5)
#
# $$ f_6(x) = \frac{x^2}{10} \sin\Big(\frac{x^2}{20} + x\Big) + \frac{x}{20} + \cos x $$ (f6)

# %% tags=["hide-input"]
formulas = {
    "f1": lambda x: x,
    "f2": lambda x: x**2 / 10,
    "f3": lambda x: 3 * np.sin(x) + x,
    "f4": lambda x: 3 * np.log(x**2),
    "f5": lambda x: 6 * np.sin(x**2 / 15) + 6 * np.cos(x**2 / 15),
    "f6": lambda x: x**2 / 10 * np.sin(x**2 / 20 + x) + x / 20 + np.cos(x),
}
for name, formula in formulas.items():  # the package's data follow these formulas
    x, y = pb.datasets.toy(name, rows=5000, seed=seed)
    assert_close(pb.datasets.toy_function(name)(x.double()).numpy(), formula(x.double().numpy()))
    assert abs((y.numpy() - formula(x.numpy())).std() - 0.5) < 0.02

fig, axes = report.figure(2, 3, height=3.8, sharex=True)
values = np.linspace(-15, 15, 200)
for ax, (name, formula) in zip(axes.flat, formulas.items(), strict=True):
    ax.plot(values, formula(values), color="#999999", linewidth=1)
    ax.plot(*pb.datasets.toy(name, seed=seed), "o", color=report.COLORS["data"], markersize=2.5)
    ax.set_title(f"$f_{name[1]}$")
fig.supxlabel("$x$", fontsize="medium")
fig.supylabel("$y$", fontsize="medium")
report.glue_figure("six-functions", fig)

# %% [markdown]
# ```{glue:figure} six-functions
# :name: fig-six-functions
# :alt: Six curves with forty points on each. They are a line, a parabola, a rising wave, a narrow funnel, a wave that quickens towards both ends, and a wave that quickens and grows.
#
# The six functions, each with one data set. The rising wave $f_3$ will be our running example.
# ```
#
# (two-readings)=
# ## Two versions of one experiment
#
# The paper fits five models to each data set: a plain network (NN), a BNN, and three ensembles. These have ten members that are 10% Bayesian,
# six that are 25% Bayesian, and three that are 50% Bayesian. All use the network of {numref}`fig-paper-network`, and Adam at rate
# 0.005.
#
# The text leaves several settings unsaid. The authors' code, a notebook {cite:p}`friedman_maz_code`, supplies
# them, and in places differs from the text. We run both versions, and call them the *printed settings* and the
# *notebook settings*.
#
# | Setting | Printed | Notebook |
# |---|---|---|
# | Prior variance | $e^{-5}$ | 11 |
# | Noise std that the likelihood assumes | not given; we take the true one, 0.5 | 0.1 |
# | Inputs | random; we draw them uniformly | evenly spaced |
# | $f_5$ | {eq}`f5` | its sine is squared |
# | Steps | 600; 1,000 for $f_5$ | 601; 1,001 for $f_6$ |
# | Bayesian weights at 10% | 176 | 180 |
# | Activation | not given; we take the notebook's | $e^{-z^2}$ |
# | Start | not given; we take the notebook's | means $\N(0, 1)$, $\log \sigma = -5$ |
# | Weight draws a step | not given; we take the notebook's | 10 |
#
# The prior matters most: the two variances differ by a factor of over a thousand. The printed prior says that a weight is unlikely to exceed 0.2
# in size, while the targets reach 20. The notebook's hardly restrains the weights at all. (Its
# 11 appears to be a std of 10, squared with `^`, which in Python is exclusive-or.) Note also the unusual activation: each hidden unit is a bump, which
# responds to a limited range of its input.
#
# In one respect we follow neither version. The notebook's $\log q$ is not quite the Gaussian log-density: it
# lacks the factor $\tfrac12$, and takes one entry where the diagonal is needed. That drives the stds
# down, so the BNN in the paper's figures is likely to be close to a plain network. It is an easy
# slip in code written by hand, and no fault of the method. We train the objective that the paper
# derives, {eq}`joint-objective`.

# %% tags=["hide-cell"]
READINGS = {reading: pb.datasets.TOY_SETTINGS[reading] for reading in ("printed", "notebook")}
MODELS = {"NN": [0], "BNN": [1], "10%": range(2, 12), "25%": range(12, 18), "50%": range(18, 21)}
xs = torch.linspace(-30, 30, run.size(quick=40, full=300))[:, None]


def fractions(tenth=0.1):
    return [0, 1] + [tenth] * 10 + [0.25] * 6 + [0.5] * 3


def curve(model, seed):
    pred = model.predict(xs, samples=run.size(quick=5, full=100), seed=seed)
    lower, upper = pred.interval(0.9)
    return {"mean": pred.mean, "spread": pred.epistemic_std, "lower": lower, "upper": upper}


def experiment(reading, function, seed):
    settings = READINGS[reading]
    x, y = pb.datasets.toy(function, reading=reading, seed=seed)
    model = pb.PartialBayes(  # all 21 networks, trained at once
        lambda: pb.mlp(1, 40, 40, 1, activation="rbf", weight_std=1.0),
        fraction=fractions(settings.tenth),
        prior=pb.GaussianPrior(settings.prior_std),
        likelihood=pb.GaussianLikelihood(settings.noise_std),
        inference="mean_field",
        initial_std=math.exp(-5),
        seed=seed,
    ).to(run.device)
    steps = run.size(quick=10, full=settings.steps[function])
    pb.fit(
        model,
        x,
        y,
        steps=steps,
        lr=settings.lr,
        samples=settings.samples,
        seed=seed,
        progress=False,
    )

    stds = torch.cat([std.flatten() for _, std in model[1].posterior().values()])
    groups = MODELS | {f"member {i + 1}": [2 + i] for i in range(4)}
    return [
        {"model": name, "log_std": stds.log().median(), **curve(model[list(members)], seed)}
        for name, members in groups.items()
    ]


seeds = range(seed, seed + run.size(quick=1, full=5))
grid = {"reading": list(READINGS), "function": pb.datasets.TOY_NAMES}
fits = pb.runs.sweep(experiment, grid, seeds=seeds, name="toy-fits")
fits = fits.set_index([*grid, "seed", "model"]).sort_index()
report.glue("seeds", len(seeds))

# %% [markdown]
# These are the paper's own sizes. It shows one run; we make {glue:text}`seeds`, each from another random *seed*, which gives new data,
# masks and starts. (Each chapter's first folded cell names a *profile*, which sets the size of the experiments. This page shows
# `full`; `quick` is a tiny run that only shows that the code works, and `paper` is the largest.) The figures show the first run, and the tables use them all. We plot out to $\pm 30$, twice the range of the data,
# because a model's doubt matters most where it has seen nothing.
#
# ## What the fits look like
#
# Begin with single members of the 10% ensemble.


# %% tags=["hide-input"]
def show_data(ax, reading, function):
    truth = pb.datasets.toy_function(function, reading=reading)(xs)
    x, y = pb.datasets.toy(function, reading=reading, seed=seed)
    ax.plot(xs, truth, "--", color="#999999", linewidth=0.8, label="true function", zorder=0)
    ax.plot(x, y, "o", color=report.COLORS["data"], markersize=2.5, label="data", zorder=3)
    ax.set(xlim=(-30, 30), ylim=(-27, 27), xticks=[-30, -15, 0, 15, 30])


def show_fit(ax, reading, function, model, color, **line):
    fit = fits.loc[reading, function, seed, model]
    report.band(ax, xs, fit["mean"], fit["lower"], fit["upper"], color, **line)


fig, ax = report.figure(height=3.2)
show_data(ax, "notebook", "f3")
for i, dashes in enumerate(["-", "--", "-.", ":"], start=1):
    show_fit(ax, "notebook", "f3", f"member {i}", "10%", linestyle=dashes, label=f"member {i}")
ax.set(xlabel="$x$", ylabel="$y$")
ax.legend(loc="upper left", ncols=2)
report.glue_figure("members", fig)

# %% [markdown]
# ```{glue:figure} members
# :name: fig-members
# :alt: Four curves, each with a thin band, that coincide along forty points of a rising wave and go separate ways on both sides of them.
#
# Four members of the 10% ensemble on $f_3$ with the notebook settings, as in the paper's figure 3. Each has a shaded band, its 90% interval for a new target.
# The members agree among the data, but for some wiggles near zero. Beyond them they differ by far more than the width of their own bands.
# ```
#
# You will see those wiggles in most of the fits. A likely cause is that the inputs are not scaled. A first-layer unit $e^{-(ax + b)^2}$ is a bump
# centred at $x = -b/a$, and with $a$ and $b$ drawn from $\N(0, 1)$, half of the bumps start within 1 of zero. So the network is far more flexible there
# than it needs to be. The next chapter also tries scaled inputs.
#
# Now the paper's main comparison, for the same function. If its claim is right, the ensemble on the right should look like the BNN in the middle, and not like the plain
# network on the left.

# %% tags=["hide-input"]
NAMES = {"NN": "plain network", "BNN": "BNN"} | {m: f"{m} ensemble" for m in list(MODELS)[2:]}
fig, axes = report.figure(2, 3, height=5, sharex=True, sharey=True)
for row, reading in zip(axes, ["notebook", "printed"], strict=True):
    for ax, model in zip(row, ["NN", "BNN", "10%"], strict=True):
        show_data(ax, reading, "f3")
        show_fit(ax, reading, "f3", model, model)
        ax.set(title=f"{NAMES[model]}\n{reading} settings", xticks=[-15, 0, 15])
    row[0].set_ylabel("$y$")
fig.supxlabel("$x$", fontsize="medium")
report.glue_figure("three-models", fig)

# %% [markdown]
# ```{glue:figure} three-models
# :name: fig-three-models
# :alt: Two rows of three fits to a rising wave. In the top row all three models follow the points. In the bottom row the BNN is a smooth curve that misses many of them. In both rows only the ensemble has a wide band beyond the points.
#
# Three models of $f_3$, with their 90% intervals; the dashed line is the true function. With the notebook settings (top) all three fit the data. With the printed
# settings (bottom) the BNN does not. With both, only the ensemble's band widens much beyond the data.
# ```
#
# The paper's figure 4 draws the means of all five models, for all six functions. Here is our version of it, among the data.

# %% tags=["hide-input"]
inside = (xs.abs() <= 15).numpy()
for reading in ("notebook", "printed"):
    fig, axes = report.figure(3, 2, height=6, sharex=True)
    for ax, function in zip(axes.flat, pb.datasets.TOY_NAMES, strict=True):
        for model, dashes in zip(MODELS, ["-", "-", "--", "-.", ":"], strict=True):
            fit, width = fits.loc[reading, function, seed, model], 2 if model == "BNN" else 1
            line = {"color": report.COLORS[model], "linewidth": width, "label": NAMES[model]}
            ax.plot(xs.numpy()[inside], fit["mean"][inside], dashes, **line)
        x, y = pb.datasets.toy(function, reading=reading, seed=seed)
        ax.plot(x, y, "o", color=report.COLORS["data"], markersize=2.5)
        ax.set_ylabel(f"$f_{function[1]}$")
    fig.supxlabel("$x$", fontsize="medium")
    fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    report.glue_figure(f"fits-{reading}", fig)

# %% [markdown]
# ```{glue:figure} fits-notebook
# :name: fig-fits-notebook
# :alt: Six panels, one for each function, with five curves in each. The curves lie almost on top of each other and follow the points, except for spikes near zero and at the fastest waves.
#
# With the notebook settings, all five models fit the data, and so they all resemble each other.
# ```
#
# ```{glue:figure} fits-printed
# :name: fig-fits-printed
# :alt: The same six panels with the printed settings. The BNN's thick curve is smooth and misses many points, while the plain network and the three ensembles follow them.
#
# With the printed settings, the BNN is the odd one out, and the ensembles side with the plain network.
# ```
#
# ## Putting numbers on the likeness
#
# The paper compares such curves by eye. We measure the distance between two models' means: the root mean square of their difference over $[-15, 15]$. To compare
# their doubt, we average the epistemic std of {eq}`total-variance` over that range, and over the rest of $[-30, 30]$. Each entry is averaged over the six functions, and is given as the mean over seeds
# ± its standard error.


# %% tags=["hide-input"]
def measure(reading, function, seed, model):
    def distance(other):
        return np.sqrt(np.mean((fit["mean"] - other)[inside] ** 2))

    fit = fits.loc[reading, function, seed, model]
    return {
        "to BNN": distance(fits.loc[reading, function, seed, "BNN"]["mean"]),
        "to NN": distance(fits.loc[reading, function, seed, "NN"]["mean"]),
        "to truth": distance(pb.datasets.toy_function(function, reading=reading)(xs).numpy()),
        "std inside": fit["spread"][inside].mean(),
        "std outside": fit["spread"][~inside].mean(),
    }


measures = pd.DataFrame([measure(*key) for key in fits.index], index=fits.index, dtype=float)
by_seed = measures.groupby(["reading", "model", "seed"]).mean()
order = pd.MultiIndex.from_product([["notebook", "printed"], MODELS])
summary = by_seed.groupby(["reading", "model"]).agg(report.mean_and_error).loc[order].rename(NAMES)
summary = summary.rename_axis([None, None])
distances = {"to BNN": "to the BNN", "to NN": "to the plain network", "to truth": "to the truth"}
title = "Distance between means among the data, in units of y (lower is nearer)"
report.table(summary[list(distances)].rename(columns=distances), title=title)

regions = {"std inside": "among the data", "std outside": "beyond the data"}
spreads = summary[list(regions)].rename(columns=regions).unstack(0).swaplevel(axis=1)
spreads = spreads.sort_index(axis=1).loc[list(NAMES.values())[1:]]
report.table(spreads, title="Epistemic std, in units of y (a plain network's is 0)")

# %% tags=["hide-cell"]
mean = by_seed.groupby(["reading", "model"]).mean()
notebook, printed, ensembles = mean.loc["notebook"], mean.loc["printed"], ["10%", "25%", "50%"]
widening = (
    mean["std outside"].unstack()[ensembles].div(mean["std outside"].unstack()["BNN"], axis=0)
)
log_std = fits["log_std"].xs(("notebook", "BNN"), level=("reading", "model")).median()
if run.gives_verdicts:
    near = notebook.loc[ensembles]
    assert (near["to BNN"] < notebook.loc["NN", "to BNN"]).all()
    assert ((near["to BNN"] - near["to NN"]).abs() < 0.25).all()
    assert near["to BNN"].max() - near["to BNN"].min() < 0.15
    assert (printed.loc[ensembles, "to NN"] < printed.loc[ensembles, "to BNN"]).all()
    assert printed.loc[ensembles, "to BNN"].is_monotonic_decreasing
    assert printed["to truth"].idxmax() == "BNN"
    assert widening.min().min() > 3
    assert log_std > -3.5
for reading in READINGS:
    report.glue(f"{reading}-to-bnn", mean.loc[(reading, "10%"), "to BNN"], ".2f")
    report.glue(f"{reading}-to-nn", mean.loc[(reading, "10%"), "to NN"], ".2f")
report.glue("nn-to-bnn", notebook.loc["NN", "to BNN"], ".2f")
report.glue("least-widening", widening.min().min(), ".0f")
report.glue("most-widening", widening.max().max(), ".0f")
report.glue("log-std", log_std, ".1f")

# %% [markdown] tags=["finding"]
# **With the notebook settings, the means partly bear the paper out.** The 10% ensemble is
# {glue:text}`notebook-to-bnn` from the BNN, nearer than the plain network is
# ({glue:text}`nn-to-bnn`). But it is about as near to the plain network
# ({glue:text}`notebook-to-nn`), and a larger fraction brings it no nearer to the BNN. An average of
# several networks tends to be close to any one network, so averaging alone could explain this.
#
# **With the printed settings, they do not.** The narrow prior keeps the BNN from fitting the data,
# while the ensembles' point weights, which have no prior, fit them freely. The 10% ensemble is
# {glue:text}`printed-to-bnn` from the BNN and only {glue:text}`printed-to-nn` from the plain network.
# Here a larger fraction does move it towards the BNN, as the paper expects.
#
# **With both, the uncertainty differs.** Beyond the data the ensembles' epistemic std is
# {glue:text}`least-widening` to {glue:text}`most-widening` times the BNN's. It comes from members
# that disagree, as {numref}`fig-members` shows.
#
# **And the BNN has not finished training.** With the notebook settings its median $\log \sigma$ has only risen from $-5$ to
# {glue:text}`log-std`, which is about as far as 600 steps can take it (exercise 3).

# %% [markdown]
# The paper's experiment leaves two questions open. Would an ensemble of *plain* networks do just as well? And is this BNN worth imitating in the first place?
# {doc}`The next chapter <04_does_it_approximate_a_bnn>` answers both.
#
# (concrete)=
# ## The same five models on real data
#
# Curves in one dimension can mislead, so we also try a real table. The `concrete` data give the compressive strength of 1,030 concrete mixes, in megapascals (MPa), with eight
# measurements of each. We keep the paper's hidden layers, activation, fractions and learning rate, and train for 3,000 steps on batches of 128 rows.
#
# A real table has no known noise and no natural scale. So we *standardise* each column, to mean 0 and std 1 on the training rows, and let each member learn its own
# noise std. We use a prior std of 1, and start from PyTorch's usual weights. None of this was tuned.
#
# There is no true function to compare with either. Instead we hold out a tenth of the rows, and score the predictions for them in three ways.
#
# - The *root mean square error* (RMSE) judges the mean alone. Lower is better.
# - The *log-likelihood* is the mean log-density that the model gave to the true targets. It judges the whole predicted distribution, and punishes both
#   confident mistakes and needless doubt. Higher is better.
# - The *coverage* is the share of targets that fall in their 90% intervals. It should be near 90%.

# %% tags=["hide-input"]
X, strength = pb.datasets.load("concrete")
splits = pb.datasets.standard_splits(len(X), run.size(quick=1, full=10, paper=20))


def on_concrete(split, seed):
    train, test = splits[split]
    unit = strength[train].std()
    x = (X - X[train].mean(0)) / X[train].std(0)
    y = (strength - strength[train].mean()) / unit
    model = pb.PartialBayes(
        lambda: pb.mlp(8, 40, 40, 1, activation="rbf"),
        fraction=fractions(),
        inference="mean_field",
        seed=seed,
    ).to(run.device)
    steps = run.size(quick=20, full=3000)
    pb.fit(model, x[train], y[train], steps=steps, lr=0.005, batch_size=128, seed=seed)
    rows = []
    for name, members in MODELS.items():
        pred = model[list(members)].predict(x[test], samples=run.size(quick=5, full=100), seed=seed)
        level = pred.cdf(y[test])
        rows.append(
            {
                "model": name,
                "RMSE, MPa": unit
                * np.sqrt(np.mean((pred.mean[:, 0].cpu().numpy() - y[test]) ** 2)),
                "log-likelihood": pred.log_prob(y[test]).mean() - math.log(unit),
                "90% coverage": ((level > 0.05) & (level < 0.95)).double().mean(),
            }
        )
    return rows


concrete = pb.runs.sweep(on_concrete, {"split": range(len(splits))}, seeds=[seed], name="concrete")
concrete = concrete.drop(columns="seed").set_index(["model", "split"])
shown = concrete.groupby("model", sort=False).agg(report.mean_and_error).rename_axis(None)
shown = shown.rename(index=NAMES, columns={"log-likelihood": "log-likelihood, nats a row"})
title = f"Held-out rows of concrete: mean ± standard error over {len(splits)} random splits"
report.table(shown, title=title)

# %% tags=["hide-cell"]
scores = concrete.groupby("model").mean()
if run.gives_verdicts:
    assert scores["log-likelihood"].nlargest(3).index.isin(ensembles).all()
    assert scores.loc[ensembles, "90% coverage"].between(0.83, 0.95).all()
    assert scores.loc["NN", "90% coverage"] < 0.8 and scores.loc["BNN", "90% coverage"] > 0.95
    assert scores["RMSE, MPa"].idxmax() == "BNN"
for name, model in {"nn": "NN", "bnn": "BNN", "tenth": "10%"}.items():
    report.glue(f"coverage-{name}", scores.loc[model, "90% coverage"], ".0%")

# %% [markdown] tags=["finding"]
# The three ensembles have the best log-likelihoods. The plain network is overconfident: its 90%
# intervals hold {glue:text}`coverage-nn` of the test rows. The BNN errs the other way, with the
# largest error and intervals that hold {glue:text}`coverage-bnn`. The 10% ensemble's hold
# {glue:text}`coverage-tenth`. So here too the ensembles do not imitate the mean-field BNN, and on
# this table that is to their credit. Whether the credit belongs to their Bayesian weights is a question for
# {doc}`chapter 7 <07_real_data>`.

# %% [markdown]
# ## Exercises
#
# **1.** Two members predict $-4$ and $4$, with noise of std 0.1. Compare the mixture's 90% interval
# with $\hat y \pm 1.645$ stds.
#
# ```{dropdown} Solution
# Each tail of 5% is the outer 10% of one component, so the interval is
# $\pm(4 + 0.1 \times 1.28) = \pm 4.13$. The std is about 4, so the Gaussian rule gives $\pm 6.58$,
# most of it where no member expects anything.
# ```
#
# **2.** Why does no model continue the line $f_1$ beyond the data?
#
# ```{dropdown} Solution
# A first-layer unit is $e^{-(ax + b)^2}$, which vanishes for large $|x|$ unless $a$ is near 0. The
# later layers then see a constant input. Only the members' disagreement about that constant, and
# the few Bayesian weights that touch it, can widen the band there.
# ```
#
# **3.** Adam moves a parameter by about the learning rate a step, at most. How large can a std be
# after 600 steps?
#
# ```{dropdown} Solution
# $\log \sigma$ rises from $-5$ to about $-5 + 600 \times 0.005 = -2$ at most, so
# $\sigma \lesssim 0.14$. Under the notebook's prior, a weight that the data do not constrain should
# reach $\sqrt{11} \approx 3.3$. That BNN is far from converged.
# ```
#
# ## Further reading
#
# - {cite:t}`lakshminarayanan2017` get their uncertainty from an ensemble of plain networks alone. Such *deep ensembles* are the baseline that any method of this part must beat.
# - {cite:t}`wilson2020` argue that a deep ensemble is itself an effective approximation to the Bayesian average over networks.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
