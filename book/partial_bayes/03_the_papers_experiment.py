# %% [markdown]
# # The paper's experiment
#
# We can now train a partial Bayesian network (PBNN). Is it any good? {cite:t}`friedman_maz` claim that an ensemble of them behaves like a fully Bayesian network (BNN), even if only a tenth of the weights are Bayesian. Their evidence is two figures, of
# fits to six functions of one variable. This chapter repeats that experiment at its own size, and measures what the figures leave to the eye.

# %% [markdown] tags=["finding"]
# **The fits are reproduced, but not the conclusion.** With the settings of the authors' code, all the models fit the data, and so all look alike there. But the ensembles are about as near to a plain network as to the BNN. With the settings
# of the paper's text, they are nearer to the plain network.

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
# A PBNN's mask is drawn at random, and one mask may be luckier than another. The paper's remedy is an *ensemble*: train $M$ PBNNs, its *members*, each with its own mask and starting weights, and average their predictions.
#
# Each member predicts a whole distribution for the target. To draw a target from the ensemble, pick a member at random, draw its Bayesian weights, run the network, and add the noise. The resulting density is the average of the members' densities, and is called their *mixture*.

# %% tags=["hide-input"]
example = Normal(torch.tensor([-1.5, -0.7, 2.0]), torch.tensor([0.5, 0.6, 0.5]))
values = torch.linspace(-4, 4.5, 400)
each = example.log_prob(values[:, None]).exp()
central = (example.cdf(values[:, None]).mean(1) - 0.5).abs() < 0.45

fig, ax = report.figure(height=2.6)
first, *_ = ax.plot(values, each, "--", color=report.COLORS["NN"], linewidth=1)
first.set_label("members")
style = {"color": report.COLORS["10%"]}
ax.plot(values, each.mean(1), linewidth=2, label="mixture", **style)
ax.fill_between(values, each.mean(1), where=central, alpha=0.28, label="90% interval", **style)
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
# With $S$ weight draws for each member, there are $MS$ equally likely outputs $n_k$. The noise is independent of them, so the two variances add:
#
# $$
# \Var[y] = \underbrace{\frac1{MS} \sum_k (n_k - \hat y)^2}_{\text{epistemic}}
# + \underbrace{\sigma_y^2}_{\text{noise}}.
# $$ (total-variance)
#
# The first part is our uncertainty about the function. It has two sources: the Bayesian weights within each member, and the disagreement between members. Keep the second in mind, since it needs no Bayesian weights at all.
#
# We check both equations on three members that are lines, for which each member's prediction is a known Gaussian.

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
mean, variance = centres.mean(), centres.var(correction=0) + variances.mean()
print(f"by hand: mean {mean:.2f}, variance {variance:.2f}")
print(f"sampled: mean {pred.mean.item():.2f}, variance {pred.std.item() ** 2:.2f}")
assert abs(pred.mean - mean) < 0.01 and abs(pred.std**2 - variance) < 0.02

# %% tags=["hide-cell"]
lower, upper = (Normal(centres, variances.sqrt()).cdf(end).mean() for end in pred.interval(0.9))
assert abs(lower - 0.05) < 0.003 and abs(upper - 0.95) < 0.003

# %% [markdown]
# A mixture of Gaussians is not Gaussian. So our *90% interval* for a new target is not a multiple of the std. It runs between the mixture's own 5% and 95% quantiles.
#
# (six-functions)=
# ## Six functions
#
# With one input we can plot everything that a model believes, and with made-up data we know the right answer. Each of the paper's data sets has 40 inputs in $[-15, 15]$. Its targets are one of these functions (paper, equations 21 to 26) plus Gaussian noise of std 0.5.
#
# $$ f_1(x) = x $$ (f1)
#
# $$ f_2(x) = x^2 / 10 $$ (f2)
#
# $$ f_3(x) = 3 \sin x + x $$ (f3)
#
# $$ f_4(x) = 3 \log x^2 $$ (f4)
#
# $$ f_5(x) = 6 \sin \frac{x^2}{15} + 6 \cos \frac{x^2}{15} $$ (f5)
#
# $$
# \begin{aligned}
# f_6(x) &= \frac{x^2}{10} \sin\Big(\frac{x^2}{20} + x\Big) \\
# &\quad + \frac{x}{20} + \cos x
# \end{aligned}
# $$ (f6)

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
# The paper fits five models to each data set: a plain network, a BNN, and three ensembles. These have ten members that are 10% Bayesian, six that are 25% Bayesian, and three that are 50% Bayesian. All use the network of {numref}`fig-paper-network`, and about
# 600 steps of Adam. Its activation is unusual: each hidden unit is a bump, $e^{-z^2}$.
#
# The paper's text leaves several settings unsaid. The authors' code {cite:p}`friedman_maz_code` supplies them, and in places differs from the text. We run both versions ({ref}`all the settings <all-settings>`).
#
# | Setting | The text's | The code's |
# |---|---|---|
# | Prior std | 0.082 | 3.3 |
# | Assumed noise std | not given; we take 0.5 | 0.1 |
# | Inputs | random | evenly spaced |
#
# The prior matters most. The text's says that a weight is unlikely to exceed 0.2 in size, while the targets reach 20. The code's hardly restrains the weights at all. Here is the 10% ensemble, with the code's settings. The package calls the two versions the *readings* `"printed"` and `"notebook"`, and the bump `"rbf"`.

# %%
x, y = pb.datasets.toy("f3", reading="notebook", seed=seed)  # the code is a notebook
ensemble = pb.PartialBayes(
    lambda: pb.mlp(1, 40, 40, 1, activation="rbf", weight_std=1.0),
    fraction=0.1,
    members=10,
    prior=pb.GaussianPrior(3.3),
    likelihood=pb.GaussianLikelihood(0.1),
    inference="mean_field",
    seed=seed,
)
steps = run.size(quick=2, full=600)
pb.fit(ensemble, x, y, steps=steps, lr=0.005, samples=10, seed=seed, progress=False)
for at in (10.0, 25.0):
    pred = ensemble.predict(torch.tensor([[at]]), seed=seed)
    print(
        f"at x = {at:.0f}: mean {pred.mean.item():.1f}, epistemic std {pred.epistemic_std.item():.1f}"
    )

# %% tags=["hide-cell"]
READINGS = {reading: pb.datasets.TOY_SETTINGS[reading] for reading in ("printed", "notebook")}
MODELS = {"NN": [0], "BNN": [1], "10%": range(2, 12), "25%": range(12, 18), "50%": range(18, 21)}
xs = torch.linspace(-30, 30, run.size(quick=20, full=300))[:, None]
WIDTH = run.size(quick=5, full=40)


def fractions(tenth=0.1):
    return [0, 1] + [tenth] * 10 + [0.25] * 6 + [0.5] * 3


def trained(reading, function, seed, fraction, inference="mean_field", samples=10):
    settings = READINGS[reading]
    model = pb.PartialBayes(  # a network for each fraction, all trained at once
        lambda: pb.mlp(1, WIDTH, WIDTH, 1, activation="rbf", weight_std=1.0),
        fraction=fraction,
        prior=pb.GaussianPrior(settings.prior_std),
        likelihood=pb.GaussianLikelihood(settings.noise_std),
        inference=inference,
        initial_std=math.exp(-5),
        seed=seed,
    ).to(run.device)
    x, y = pb.datasets.toy(function, reading=reading, seed=seed)
    steps = run.size(quick=3, full=settings.steps[function])
    pb.fit(model, x, y, steps=steps, lr=settings.lr, samples=samples, seed=seed, progress=False)
    return model


def curves(model, groups, seed, with_intervals=False):
    stds = torch.cat([std.flatten() for _, std in model[1].posterior().values()])
    rows = []
    for name, members in groups.items():
        pred = model[list(members)].predict(xs, samples=run.size(quick=3, full=100), seed=seed)
        row = {"model": name, "log_std": stds.log().median()}
        row |= {"mean": pred.mean, "spread": pred.epistemic_std}
        rows.append(row | {"interval": torch.stack(pred.interval(0.9)) if with_intervals else None})
    return rows


def experiment(reading, function, seed):
    model = trained(reading, function, seed, fractions(READINGS[reading].tenth))
    if function != "f3":
        return curves(model, MODELS, seed)
    members = {f"member {i + 1}": [2 + i] for i in range(4)}
    return curves(model, MODELS | members, seed, with_intervals=True)


seeds = range(seed, seed + run.size(quick=1, full=5))
grid = {"reading": list(READINGS), "function": pb.datasets.TOY_NAMES}
fits = pb.runs.sweep(experiment, grid, seeds=seeds, name="toy-fits")
fits = fits.set_index([*grid, "seed", "model"]).sort_index()
report.glue("seeds", len(seeds))

# %% [markdown]
# ## The paper's figures, drawn again
#
# Like the paper, we plot out to $\pm 30$, twice the range of the data. Begin with single members of the 10% ensemble.


# %% tags=["hide-input"]
def show_data(ax, reading, function):
    truth = pb.datasets.toy_function(function, reading=reading)(xs)
    x, y = pb.datasets.toy(function, reading=reading, seed=seed)
    ax.plot(xs, truth, "--", color="#999999", linewidth=0.8, zorder=0)
    ax.plot(x, y, "o", color=report.COLORS["data"], markersize=2.5, zorder=3)
    ax.set(xlim=(-30, 30), ylim=(-30, 30), xticks=[-30, -15, 0, 15, 30])


def show_fit(ax, reading, model, color, **line):
    fit = fits.loc[reading, "f3", seed, model]
    report.band(ax, xs, fit["mean"], *fit["interval"], color, **line)


fig, ax = report.figure(height=3.2)
show_data(ax, "notebook", "f3")
for i, dashes in enumerate(["-", "--", "-.", ":"], start=1):
    show_fit(ax, "notebook", f"member {i}", "10%", linestyle=dashes)
ax.set(xlabel="$x$", ylabel="$y$")
report.glue_figure("members", fig)

# %% [markdown]
# ```{glue:figure} members
# :name: fig-members
# :alt: Four curves, each with a thin band, that coincide along forty points of a rising wave and go separate ways on both sides of them.
#
# Our version of the paper's figure 3: four members on $f_3$ (grey), with the code's settings. As the paper says, they all fit the data, in slightly different ways. Beyond the data they differ by far more than their own shaded 90% intervals.
# ```
#
# The paper's figure 4 draws the means of all five models. If its claim is right, the ensembles should follow the BNN, and not the plain network.

# %% tags=["hide-input"]
NAMES = {"NN": "plain network", "BNN": "BNN"} | {m: f"{m} ensemble" for m in list(MODELS)[2:]}


def all_five(curves, reading, name):
    fig, axes = report.figure(3, 2, height=6.6, sharex=True, sharey=True)
    for ax, function in zip(axes.flat, pb.datasets.TOY_NAMES, strict=True):
        show_data(ax, reading, function)
        for model, dashes in zip(MODELS, ["-", "-", "--", "-.", ":"], strict=True):
            line = {"color": report.COLORS[model], "linewidth": 2 if model == "BNN" else 1.2}
            ax.plot(
                xs, curves.loc[function, seed, model]["mean"], dashes, label=NAMES[model], **line
            )
        ax.set(ylabel=f"$f_{function[1]}$", xticks=[-15, 0, 15])
    fig.supxlabel("$x$", fontsize="medium")
    fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    report.glue_figure(name, fig)


all_five(fits.loc["notebook"], "notebook", "fits-notebook")

# %% [markdown]
# ```{glue:figure} fits-notebook
# :name: fig-fits-notebook
# :alt: Six panels, one for each function, with five curves in each. Among the points the curves lie almost on top of each other. Beyond them they level off at different heights.
#
# Our version of the paper's figure 4, with the code's settings. Among the data all five models agree. Beyond them each goes its own way.
# ```
#
# Means hide the uncertainty, so here are three of the models with their intervals, under both versions.

# %% tags=["hide-input"]
VERSIONS = {"notebook": "code's settings", "printed": "text's settings"}
fig, axes = report.figure(2, 3, height=4.4, sharex=True, sharey=True)
for row, (reading, version) in zip(axes, VERSIONS.items(), strict=True):
    for ax, model in zip(row, ["NN", "BNN", "10%"], strict=True):
        show_data(ax, reading, "f3")
        show_fit(ax, reading, model, model)
        ax.set(title=NAMES[model] if reading == "notebook" else "", xticks=[-15, 0, 15])
    row[0].set_ylabel(version)
fig.supxlabel("$x$", fontsize="medium")
report.glue_figure("three-models", fig)

# %% [markdown]
# ```{glue:figure} three-models
# :name: fig-three-models
# :alt: Two rows of three fits to a rising wave. In the top row all three models follow the points. In the bottom row the BNN is a smooth curve that misses many of them. In both rows only the ensemble has a wide band beyond the points.
#
# With the text's settings the BNN cannot fit the data. With both versions, only the ensemble's interval widens much beyond the data.
# ```
#
# ## Putting numbers on the likeness
#
# One run can mislead. So we make {glue:text}`seeds` runs, each from another random *seed*, which gives new data, masks and starts. We measure the distance between two models' means, as the root mean square of their difference among the data,
# and average it over the six functions. Each entry is a mean over the seeds ± its *standard error*, the std of that mean.

# %% tags=["hide-input"]
inside = (xs.abs() <= 15).numpy()


def measured(curves):
    """Each model's distances and stds, by seed."""

    def row(function, seed, model):
        fit, found = curves.loc[function, seed, model], {}
        for other in {"BNN", "NN", "second NN"} & set(curves.index.get_level_values("model")):
            squares = (fit["mean"] - curves.loc[function, seed, other]["mean"]) ** 2
            found[f"to {other}"] = np.sqrt(squares[inside].mean())
            found[f"to {other}, all"] = np.sqrt(squares.mean())
        stds = {
            "std inside": fit["spread"][inside].mean(),
            "std outside": fit["spread"][~inside].mean(),
        }
        return found | stds | {"log std": fit["log_std"]}

    rows = pd.DataFrame([row(*key) for key in curves.index], index=curves.index, dtype=float)
    return rows.groupby(["model", "seed"]).mean()


def distance_table(by_seed, title):
    cells = (
        by_seed.groupby("model")
        .agg(report.mean_and_error)
        .loc[list(MODELS)[2:], ["to BNN", "to NN"]]
    )
    columns = {"to BNN": "to the BNN", "to NN": "to the plain network"}
    report.table(cells.rename(index=NAMES, columns=columns).rename_axis(None), title=title)


by_seed = {reading: measured(fits.loc[reading]) for reading in VERSIONS}
for reading, version in VERSIONS.items():
    distance_table(by_seed[reading], f"Distance between means with the {version}, in units of y")

# %% tags=["hide-cell"]
notebook, printed = (by_seed[reading].groupby("model").mean() for reading in VERSIONS)
ensembles = list(MODELS)[2:]
widening = pd.concat(
    each.loc[ensembles, "std outside"] / each.loc["BNN", "std outside"]
    for each in (notebook, printed)
)
if run.gives_verdicts:
    near = notebook.loc[ensembles]
    assert (near["to BNN"] < notebook.loc["NN", "to BNN"]).all()
    assert ((near["to BNN"] - near["to NN"]).abs() < 0.25).all()
    assert near["to BNN"].max() - near["to BNN"].min() < 0.15
    assert (printed.loc[ensembles, "to NN"] < printed.loc[ensembles, "to BNN"]).all()
    assert printed.loc[ensembles, "to BNN"].is_monotonic_decreasing
    assert widening.min() > 3
report.glue("nn-to-bnn", notebook.loc["NN", "to BNN"], ".2f")
report.glue("least-widening", widening.min(), ".0f")
report.glue("most-widening", widening.max(), ".0f")

# %% [markdown] tags=["finding"]
# **With the code's settings**, the ensembles are nearer to the BNN than the plain network is ({glue:text}`nn-to-bnn`). But they are about as near to the plain network, and a larger fraction brings them no nearer to the BNN.
#
# **With the text's settings**, they side with the plain network. The narrow prior keeps the BNN from fitting the data, while the ensembles' point weights, which have no prior, fit them freely.
#
# **With both, the uncertainty differs.** Beyond the data, the ensembles' epistemic std is {glue:text}`least-widening` to {glue:text}`most-widening` times the BNN's.

# %% [markdown]
# (their-log-q)=
# ## Does a slip in the authors' code explain their figure?
#
# So far we have trained the loss that the paper derives, {eq}`joint-objective`. The authors' code differs from it in one more way. For $K$ Bayesian weights, its log-density of $q$ is, up to a constant,
#
# $$
# \log \tilde q = -\sum_{k=1}^K \Big(\log \sigma_k + \frac{(w^B_k - \mu_k)^2}{\sigma_1^2}\Big).
# $$ (authors-log-q)
#
# A Gaussian has $2 \sigma_k^2$ in that denominator. The code means to build a diagonal matrix of all the variances, and gets only the first. In backpropagation, the gradient that belongs to $\sigma_1$ is then applied to every $\sigma_k$. It is an easy slip, and
# no fault of the method.
#
# A draw has $(w^B_k - \mu_k) / \sigma_k = \epsilon_k$, so in the right $\log q$ only $-\log \sigma_k$ depends on the std. Its gradient in $\log \sigma_k$ is $-1$, and descent widens the posterior. The slip adds the
# gradient in $\log \sigma_1$ of all $K$ squares. With equal stds, each is about 2.


# %% tags=["hide-cell"]
class AuthorsPosterior(pb.Posterior):
    """A mean-field Gaussian whose log-density has the value and the gradient of the authors'."""

    def __init__(self, counts, std):
        super().__init__(counts, std)
        self.log_std = torch.nn.Parameter(std.log())

    def std(self):
        return self.log_std.exp()

    def draw(self, mean, samples, generator):
        return mean + self.std() * mean.new_empty(samples, len(mean)).normal_(generator=generator)

    def log_prob(self, mean, draws):
        squares, precision = (draws - mean) ** 2, (-2 * self.log_std).exp()
        first = precision.detach()[torch.searchsorted(self.member, self.member)]
        value = -self.sum_by_member(self.log_std + squares * first + math.log(2 * math.pi) / 2)
        every = self.sum_by_member(precision - precision.detach())  # zero, but it has a gradient
        return value - self.sum_by_member(squares).detach() * every


# %%
K = 1761
q = AuthorsPosterior([K], torch.full((K,), math.exp(-5)))  # defined in the folded cell above
mu = torch.zeros(K)
w = q.draw(mu, 10, generator=None)
for name, log_q in {
    "right": Normal(mu, q.std()).log_prob(w).sum(1),
    "theirs": q.log_prob(mu, w),
}.items():
    (gradient,) = torch.autograd.grad(log_q.mean(), q.log_std, retain_graph=True)
    print(f"{name}: the gradient in log std is {gradient.mean():,.0f}")
assert abs(gradient.mean() / (2 * K) - 1) < 0.05

# %% [markdown]
# So the slip drives every std down. Could that make the ensembles resemble the BNN? We repeat the experiment with the authors' $\log q$ and their settings. As a control we train a second plain network, and put it in the BNN's place. The ensembles have no
# reason to resemble that one more than the first.


# %% tags=["hide-cell"]
def with_their_log_q(function, seed):
    fraction = [*fractions(READINGS["notebook"].tenth), 0]
    model = trained("notebook", function, seed, fraction, AuthorsPosterior, samples=1)
    return curves(model, MODELS | {"second NN": [21]}, seed)


grid = {"function": pb.datasets.TOY_NAMES}
slipped = pb.runs.sweep(with_their_log_q, grid, seeds=seeds, name="their-log-q")
slipped = slipped.set_index(["function", "seed", "model"]).sort_index()

# %% tags=["hide-input"]
theirs, right = measured(slipped), by_seed["notebook"]


def nearer(by_seed, other, region):
    """How much nearer the ensembles are to ``other`` than to the plain network."""
    gaps = by_seed[f"to NN{region}"] - by_seed[f"to {other}{region}"]
    return gaps.loc[ensembles].groupby("seed").mean()


RANGES = {"": "among the data", ", all": "out to ±30"}
CASES = {
    "BNN, right $\\log q$": (right, "BNN"),
    "BNN, their $\\log q$": (theirs, "BNN"),
    "second plain network": (theirs, "second NN"),
}
fig, axes = report.figure(1, 2, height=2.5, sharey=True)
for ax, (region, title) in zip(axes, RANGES.items(), strict=True):
    for name, (values, other) in CASES.items():
        middle, low, _ = report.confidence_interval(nearer(values, other, region))
        color = report.COLORS[other.split()[-1]]
        ax.errorbar(middle, name, xerr=np.nan_to_num(middle - low, posinf=0), fmt="o", color=color)
    ax.axvline(0, color="0.6", linewidth=0.8)
    ax.set(title=title, ymargin=0.3)
ax.invert_yaxis()
fig.supxlabel("how much nearer than to the plain network", fontsize="medium")
report.glue_figure("their-log-q", fig)

# %% [markdown]
# ```{glue:figure} their-log-q
# :name: fig-their-log-q
# :alt: Two panels of three estimates with intervals, beside a line at zero. The estimates for the BNN with the authors' log q and for a second plain network both lie near zero.
#
# How much nearer the ensembles' means are to each of three networks than to the plain network, in units of $y$. The paper's claim needs a value above zero. Each line is a *95% confidence interval*: a range, a few standard errors wide, that would hold the true mean in 95% of such experiments.
# ```

# %% tags=["hide-cell"]
for key, values in {"right": right, "theirs": theirs}.items():
    report.glue(f"log-std-{key}", values.loc["BNN", "log std"].mean(), ".1f")
kept = theirs.loc["BNN", "std inside"] / right.loc["BNN", "std inside"]
report.glue("std-kept", kept.mean(), ".1%")
for key, other in {"bnn": "BNN", "control": "second NN"}.items():
    report.glue(f"nearer-{key}", report.mean_and_error(nearer(theirs, other, ", all")))
is_plain = report.claim(
    run,
    "their-log-q",
    "The log-density in the authors' code leaves their fully Bayesian network less than a tenth of the epistemic std that the right one gives.",
    source="book",
    measure="ratio of the stds",
    values={"among the data": kept},
    below=0.1,
    log=True,
    spec=".3f",
)
resembles = report.claim(
    run,
    "their-log-q",
    "Trained with the log-density of the authors' code, an ensemble of partly Bayesian networks predicts more like a fully Bayesian network than like a plain one.",
    source="paper",
    measure="how much nearer its mean is to the Bayesian network's, in units of y",
    values={f"inputs {name}": nearer(theirs, "BNN", region) for region, name in RANGES.items()},
    above=0,
)
if run.profile == "full":
    assert is_plain == "holds" and not resembles.startswith("holds")
    assert theirs.loc["BNN", "log std"].max() < -7.5 and right.loc["BNN", "log std"].min() > -3.5

# %% [markdown] tags=["finding"]
# **The slip makes the authors' BNN a plain network in all but name.** Its typical $\log \sigma$ falls from $-5$ to {glue:text}`log-std-theirs`, where with the right $\log q$ it rises to {glue:text}`log-std-right`. Its epistemic std is {glue:text}`std-kept` of the right one.
#
# **But it does not produce the likeness that they saw.** Out to $\pm 30$, the measure of {numref}`fig-their-log-q` is {glue:text}`nearer-bnn` for that BNN, and {glue:text}`nearer-control` for a second plain network. Neither can be told from zero, though five seeds cannot rule out a small
# lead. If the paper's figure 4 came from this code, all its curves are nearly plain networks or their averages, and in a single run any of them may happen to lie together.

# %% [markdown]
# The book judges every claim in this way. We turn it into a measure, and a range in which the measure lies if the claim is true. The claim holds if the whole 95% interval is in that range, and fails if none of it is. Otherwise it is undecided, as the paper's is here. The {ref}`ledger <ledger>` collects the verdicts.
#
# (concrete)=
# ## The same five models on real data
#
# Curves in one dimension can mislead, so we also try a real table. The `concrete` data give the strength of 1,030 concrete mixes, in megapascals (MPa), with eight measurements of each. We *standardise* each column, to mean 0 and std 1, and let each member learn its own noise std.
#
# There is no true function to compare with. Instead we hold out a tenth of the points, and score the predictions for them in three ways.
#
# - The *root mean square error* (RMSE) judges the mean alone. Lower is better.
# - The *log-likelihood* is the mean log-density that the model gave to the true targets. It punishes both confident mistakes and needless caution. Higher is better.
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
title = f"Held-out points of concrete, over {len(splits)} random splits (log-likelihood in nats a point)"
report.table(shown.rename(index=NAMES, columns={"90% coverage": "coverage"}), title=title)

# %% tags=["hide-cell"]
scores = concrete.groupby("model").mean()
if run.gives_verdicts:
    assert scores["log-likelihood"].nlargest(3).index.isin(ensembles).all()
    assert scores.loc[ensembles, "90% coverage"].between(0.83, 0.95).all()
    assert scores.loc["NN", "90% coverage"] < 0.8 and scores.loc["BNN", "90% coverage"] > 0.95
    assert scores["RMSE, MPa"].idxmax() == "BNN"

# %% [markdown] tags=["finding"]
# The plain network is overconfident. The BNN errs the other way, and has the largest error. So here too the ensembles do not imitate the BNN, and on this table that is to their credit: they have the best log-likelihoods.

# %% [markdown]
# ## What to take from it
#
# An ensemble of PBNNs fits well, and grows less sure away from the data. But two questions are open. Would an ensemble of *plain* networks do just as well? And is this BNN worth imitating in the first place?
# {doc}`The next chapter <04_does_it_approximate_a_bnn>` answers both for the curves, and {doc}`chapter 7 <07_real_data>` returns to real tables.
#
# ## Exercises
#
# **1.** Two members predict $-4$ and $4$, with noise of std 0.1. Compare the mixture's 90% interval with $\hat y \pm 1.645$ stds.
#
# ```{dropdown} Solution
# Each tail of 5% is the outer 10% of one component, so the interval is $\pm(4 + 0.1 \times 1.28) = \pm 4.13$. The std is about 4, so the Gaussian rule gives $\pm 6.58$.
# ```
#
# **2.** Why does no model continue the line $f_1$ beyond the data?
#
# ```{dropdown} Solution
# A first-layer unit is $e^{-(ax + b)^2}$, which vanishes for large $|x|$ unless $a$ is near 0. The later layers then see a constant input.
# ```
#
# **3.** Adam moves a parameter by about the learning rate a step, at most. Each $\log \sigma$ starts at $-5$. How large can it be after 600 steps at a rate of 0.005? Train the BNN for 600 steps and for 3,000. Had it converged?

# %% tags=["solution"]
x, y = pb.datasets.toy("f3", reading="notebook", seed=seed)
medians = []
for steps in run.size(quick=[2, 4], full=[600, 3000]):
    bnn = pb.PartialBayes(
        lambda: pb.mlp(1, 40, 40, 1, activation="rbf", weight_std=1.0),
        fraction=1,
        prior=pb.GaussianPrior(3.3),
        likelihood=pb.GaussianLikelihood(0.1),
        inference="mean_field",
        initial_std=math.exp(-5),
        seed=seed,
    )
    pb.fit(bnn, x, y, steps=steps, lr=0.005, seed=seed, progress=False)
    medians.append(torch.cat([std.flatten() for _, std in bnn.posterior().values()]).log().median())
    print(f"after {steps} steps the median log std is {medians[-1]:.1f}")
if run.gives_verdicts:
    assert medians[0] < -1.9 and medians[1] > medians[0] + 0.5

# %% [markdown] tags=["solution"]
# It can reach about $-5 + 600 \times 0.005 = -2$. A weight that the data do not constrain should end at the prior's $\log 3.3 = 1.2$. So after the paper's 600 steps the BNN is far from converged.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`lakshminarayanan2017` get their uncertainty from an ensemble of plain networks alone. Such *deep ensembles* are the baseline that any method of this part must beat.
# - {cite:t}`wilson2020` argue that a deep ensemble is itself an effective approximation to the Bayesian average over networks.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (all-settings)=
# ### Settings
#
# | Setting | The text's | The code's |
# |---|---|---|
# | Prior variance | $e^{-5}$ | 11 |
# | Assumed noise std | not given; we take the true one, 0.5 | 0.1 |
# | Inputs | random; we draw them uniformly | evenly spaced |
# | $f_5$ | {eq}`f5` | its sine is squared |
# | Learning rate | 0.005 | 0.005 |
# | Steps | 600; 1,000 for $f_5$ | 601; 1,001 for $f_6$ |
# | Bayesian weights at 10% | 176 | 180 |
# | Activation | not given; we take the code's | $e^{-z^2}$ |
# | Start | not given; we take the code's | means $\N(0, 1)$, $\log \sigma = -5$ |
# | Weight draws a step | not given; we take the code's | 10 |
#
# The code's 11 appears to be a std of 10, squared with `^`, which in Python is exclusive-or. We compare our figures with the paper's description of its own.
#
# The run with the authors' $\log q$ takes one weight draw a step. Their code takes ten for the likelihood and the prior, and one for $\log q$.
#
# On `concrete` we keep the paper's hidden layers, activation, fractions and learning rate, and train for 3,000 steps on batches of 128 points. The prior std is 1, and the networks start from PyTorch's usual weights. None of this was tuned.
#
# ### Figure 4 under the other settings

# %% tags=["hide-input"]
all_five(fits.loc["printed"], "printed", "fits-printed")
all_five(slipped, "notebook", "fits-their-log-q")

# %% [markdown]
# ```{glue:figure} fits-printed
# :name: fig-fits-printed
# :alt: Six panels with five curves each. The BNN's thick curve is smooth and misses many points, while the plain network and the three ensembles follow them.
#
# With the text's settings, the BNN is the odd one out.
# ```
#
# ```{glue:figure} fits-their-log-q
# :name: fig-fits-their-log-q
# :alt: Six panels with five curves each. Among the points all five agree, and beyond them they level off at different heights.
#
# With the code's settings and its $\log q$.
# ```
#
# ### Distances and stds

# %% tags=["hide-input"]
COLUMNS = {"to BNN": "to the BNN", "to NN": "to the plain network"}
COLUMNS |= {"std inside": "std among the data", "std outside": "std beyond them"}
runs = {f"The {version}": by_seed[reading] for reading, version in VERSIONS.items()}
for title, values in (runs | {"The code's settings and its log q": theirs}).items():
    cells = values.groupby("model").agg(report.mean_and_error).loc[list(MODELS), list(COLUMNS)]
    cells = cells.rename(index=NAMES, columns=COLUMNS).rename_axis(None)
    report.table(cells, title=f"{title}: distance between means, and epistemic std, in units of y")

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
