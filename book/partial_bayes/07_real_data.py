# %% [markdown]
# # Real data
#
# Is partial Bayes any use beyond a toy curve? So far we have mostly fitted functions of one input, whose truth we
# knew. {cite:t}`friedman_maz` list what they left untried: many inputs, many outputs, sequences and other priors.
# This chapter tries each, and images too.
#
# A good score on real data is easy to misread, because a working model has many ingredients, and the one in its name
# need not be the one that matters. So we judge Bayesian weights against a *control*: plain networks,
# trained in the same way. Averaging several of those, each from its own random start, is called a *deep ensemble*
# {cite:p}`lakshminarayanan2017`, and it is hard to beat.

# %% [markdown] tags=["finding"]
# On standard tables our regressor does beat well-known published methods. But the control shows that the credit goes
# to a careful recipe, and not to the Bayesian weights. Those help a little where the data have a gap and a plain
# ensemble is too sure of itself. A rule of thumb helps more.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
downloads = ["energy", "kin8nm", "naval", "protein", "mnist", "fashion_mnist"]

# %% tags=["hide-cell"]
import math

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import pbnn_core as pb
from pbnn_core import metrics, report

run = pb.runs.start(profile, device, seed)


def summarise(frame, by, spec=".2f"):
    frame = frame.drop(columns=["seed", "split"], errors="ignore")
    return frame.groupby(by, sort=False).agg(report.mean_and_error, spec)


def regressor(seed, **settings):
    small = run.size(quick={"steps": 10, "hidden": (8,)}, full={})
    return pb.PBNNRegressor(**small, **settings, device=str(run.device), random_state=seed)


# %% [markdown]
# ## How to judge a prediction
#
# Real data have no true function to compare with. All we can do is to keep some rows back from training, the *test
# rows*, and see how well the model predicts them. For each, the model gives a *predictive distribution*
# $p(y \mid x)$, with the distribution function $F$. We score it in the three ways of
# {ref}`chapter 3 <concrete>`, which now deserve a closer look.
#
# The root mean squared error (RMSE) judges only the distribution's mean. The *test log-likelihood* judges all of it,
# by the density that it gave to what happened. A narrow distribution scores well when it is right, and very badly
# when it is wrong, so the best policy is to report your real uncertainty. The *coverage* is the share of targets that
# fall inside an interval which claims 90%. A model whose intervals cover what they claim is *calibrated*. Over $T$
# test rows,
#
# $$
# \begin{aligned}
# \text{log-likelihood} &= \frac1T \sum_i \log p(y_i \mid x_i), \\
# \text{coverage} &= \frac1T \sum_i \mathbf 1\big[0.05 \le F(y_i \mid x_i) \le 0.95\big].
# \end{aligned}
# $$ (test-scores)
#
# The log-likelihood is in *nats*, the unit of the natural logarithm, and higher is better. A lead of 0.7 nats a row
# means twice the density at the true value, as you would get from intervals that are half as wide and still
# calibrated. We need both scores, since coverage alone is easy to get: a model that ignores $x$ and reports the
# spread of all the targets is calibrated, and useless.
#
# One log-likelihood can be compared with another only if both come from true densities, in the same units. So let us
# fit the package's regressor briefly, and check that its density integrates to its own distribution function.

# %%
X, y = pb.datasets.load("yacht")
example = pb.PBNNRegressor(steps=10, hidden=(8,), device=str(run.device), random_state=seed)
lower, upper = example.fit(X, y).predict_interval(X[10:11], 0.8)[0]
values = np.linspace(lower, upper, 1001)
same_row = example.predict_distribution(X[[10] * len(values)])
area = torch.cumulative_trapezoid(same_row.log_prob(values).exp(), dx=values[1] - values[0])
assert (0.1 + area - same_row.cdf(values)[1:]).abs().max() < 1e-3

# %% [markdown]
# (recipe)=
# ## A recipe for tables
#
# When we applied the paper's method to {ref}`one real table <concrete>`, it had one noise level for all rows, no rule
# for when to stop, and no check on its intervals. {class}`~pbnn_core.PBNNRegressor` adds what a table needs, in seven
# steps. The first five have nothing Bayesian in them, and we call them *the recipe*. Each mends one way in which a
# plain network fails. Steps 3 to 6 are the work of {func}`~pbnn_core.fit`, which {ref}`by default <default-call>` takes them
# for any network with many rows.
#
# ### 1. Inputs that a network can use
#
# A network learns smooth functions quickly and sharp ones slowly, and tables are full of sharp ones: a tax bracket, a
# threshold, a round price. We can do some of the work for it. Cut a column's range at its quantiles, and give the
# network one more input for each piece. That input is a *ramp*: it is 0 below the piece, 1 above it, and rises in a
# straight line between. This is the *piecewise linear encoding* of {cite:t}`gorishniy2022`. A jump in the target now
# takes just one large weight, on the ramp that lies there. Even a linear model can find it:

# %%
column = np.linspace(0, 1, 200) ** 2  # skewed: most of its values are small
target = column + (column > 0.3)  # a slope, and a jump

knots = np.quantile(column, np.linspace(0, 1, 13))
ramps = ((column[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)


def linear_fit(inputs):
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    return inputs @ np.linalg.lstsq(inputs, target, rcond=None)[0]


assert np.std(linear_fit(ramps) - target) < np.std(linear_fit(column) - target) / 2

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2)
left.plot(column, ramps, color="0.7", linewidth=0.9)
left.plot(column, ramps[:, 6], color=report.COLORS["10%"], linewidth=2)
left.set(xlabel="the column's value", ylabel="input to the model", title="Twelve ramps")
right.plot(column, target, ".", color=report.COLORS["data"], markersize=3, label="target")
right.plot(column, linear_fit(column), "--", color=report.COLORS["BNN"], label="from the value")
right.plot(column, linear_fit(ramps), color=report.COLORS["10%"], label="from the ramps")
right.set(xlabel="the column's value", ylabel="target", title="Two linear fits")
right.legend()
report.glue_figure("ramps", fig)

# %% [markdown]
# ```{glue:figure} ramps
# :name: fig-ramps
# :alt: Left, twelve curves that each rise from 0 to 1 over their own stretch of the axis, steeply at small values. Right, points with a jump. A straight line misses it, and the fit from the ramps follows it.
#
# Left: the ramps of a skewed column are packed closely where its values are. Right: the coloured ramp lets a linear
# model follow the jump.
# ```
#
# The regressor gives the network both the ramps and the *standardised* value, which is the value less its mean, over
# its std. The ramps add up to the value's rank, which no skew or outlier distorts.
#
# ```{dropdown} Other kinds of column
# A column's commonest values, if they occur in 20 rows or more, also get an *indicator* each: an input that is 1 for
# that value and 0 otherwise. A date gets sine waves with the period of a year, a week and a day. A blank becomes
# the mean, with an indicator that says so.
#
# Text becomes indicators too, if it has up to 100 *levels*, or different values. Of more levels, only the common ones
# do. The others share one input, the level's *effect*: how far its rows lie above a linear model of the other columns.
# A level with few rows may lie there by chance, so the fewer it has, the more its effect is shrunk towards zero. And a
# training row gets its effect from the other rows alone, since its own target would give the answer away.
# ```
#
# ### 2. Noise that depends on the input
#
# The price of a mansion is harder to predict than that of a flat. Noise whose size depends on the input is called
# *heteroscedastic*, and to model it the network must output a width as well as a location. Real errors are also
# seldom Gaussian. A few are huge, and one such row can ruin a Gaussian's log-likelihood. *Student's t* distribution
# is a bell with heavier tails, the heavier the fewer its *degrees of freedom* $\nu$. So the network outputs the
# weights $\pi_c$, locations $m_c$ and scales $s_c$ of a mixture of three of those, which can also be skewed or have
# two peaks:
#
# $$
# p(z \mid x, w) = \sum_{c=1}^3 \pi_c(x)\, t_\nu\big(z;\, m_c(x),\, s_c(x)\big).
# $$ (mixture-noise)
#
# Here $z$ is the standardised target. If a linear model fits the target's log better, $z$ is the standardised log. A
# target that can be negative gets a curve that is straight in the middle and a log in both tails. So the networks can
# learn a few huge customers beside many small ones.
#
# ```{dropdown} Typing errors, and several targets
# Heavy tails keep an interval safe from one absurd target, but not the mean. So the regressor looks for targets that
# lie over 50 times further out than the rest. If a small decision tree can tell their rows from the others, or if there
# are many, they are data. Otherwise it leaves them out, and warns.
#
# Each of several targets has its own mixture. A *Gaussian copula* joins them: each target's $F(y \mid x)$ is turned into
# the standard Gaussian value with the same $F$, and those values get the correlation that they had in training.
# ```
#
# So flexible a likelihood can cheat in two ways. It can declare a hard region noisy, and stop learning it, because
# the gradient of a row's loss shrinks as its predicted noise grows. To counter that, training weights each row by the
# square root of its predicted std, a mild form of the *β-NLL* loss of {cite:t}`seitzer2022`. And if the targets are
# whole-number grades, it can put a spike on each, and earn a density that means nothing. So no scale may fall below
# half the smallest step between two targets, unless the errors themselves are smaller.
#
# ### 3. Every row trains, and every row validates
#
# A network that trains for too long memorises its rows. To know when to stop we need *held-out* rows, which it has
# not trained on, and a small table has none to spare. But we want an ensemble anyway. So there are eight networks,
# and each holds out a different eighth of the training rows, as in *cross-validation*. Each row then trains seven
# networks and checks the eighth. The test rows have no part in any of this.
#
# A network has two hidden layers of 64 units, or three from 5,000 rows. In a large table only 4,000 rows are held
# out, since more would tell no more, and a sample of 4,000 stands for the rest in step 6.
#
# ### 4. Training that suits the table
#
# Neighbouring ramps are strongly correlated, which makes the loss a narrow, slanting valley. Adam scales each
# weight's step separately, so it crosses such a valley many times and moves along it slowly. We use SOAP
# {cite:p}`vyas2025`, which is Adam in coordinates that are rotated to follow the valley. Training stops when the
# held-out score has long ceased to rise, and we keep a running average of the weights, which lacks the jitter of
# single steps.
#
# The ramps help where the function is sharp, and overfit where it is smooth, so a network should be able to switch an
# input off. A *group lasso* {cite:p}`yuan2006` does that. It penalises the length of the vector of weights that leave each input, which
# pushes them to zero together. Up to 10,000 rows we train twice, with a weak penalty and a strong one, and the
# held-out rows choose.
#
# ### 5. Calibration
#
# A network fits its own rows better than new ones, and so learns too little noise. The held-out rows show by how
# much. After training, they choose the degrees of freedom $\nu$, and a factor and a floor for the scales, so that the
# usual intervals cover what they claim.
#
# (table-laplace)=
# ### 6. Bayesian weights
#
# Calibration speaks only for rows like the training rows. It cannot say how wrong the networks may be where there
# were none, such as in the gap of {numref}`fig-one-input`. That is a job for a posterior.


# %% tags=["hide-input"]
STEPS = {
    "recipe": {"laplace": False, "gaps": False},
    "with Laplace": {"laplace": True, "gaps": False},
    "with allowance": {"laplace": False, "gaps": True},
    "default": {"laplace": True, "gaps": True},
}


def in_a_gap(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 3, 200) * rng.choice([-1, 1], 200)
    y = np.sin(2.5 * x) + rng.normal(0, 0.1, 200)
    model, grid = regressor(seed).fit(x[:, None], y), np.linspace(-3, 3, 121)
    row = {"x": x, "y": y, "grid": grid}
    for name, options in STEPS.items():
        pred = model.predict_distribution(grid[:, None], **options)
        row[name] = torch.stack([pred.mean, *pred.interval(0.9)])
    return row


toy = pb.runs.sweep(in_a_gap, {}, seeds=[seed], name="one-input").iloc[0]
fig, axes = report.figure(1, 3, sharex=True, sharey=True)
COLORS = {"recipe": "NN ensemble", "with Laplace": "Laplace", "default": "10%"}
TITLES = {"recipe": "The recipe", "with Laplace": "With step 6", "default": "With steps 6 and 7"}
for ax, (name, color) in zip(axes, COLORS.items(), strict=True):
    report.band(ax, toy["grid"], *toy[name], color)
    ax.plot(toy["grid"], np.sin(2.5 * toy["grid"]), "--", color=report.COLORS["truth"], linewidth=1)
    ax.scatter(toy["x"], toy["y"], color=report.COLORS["data"], s=3, zorder=3)
    ax.set(title=TITLES[name], xlabel="$x$")
axes[0].set_ylabel("$y$")
report.glue_figure("one-input", fig)

# %% [markdown]
# ```{glue:figure} one-input
# :name: fig-one-input
# :alt: Three panels with the same points on a sine wave, and none in the middle third. In that gap the band grows wider from the left panel to the right.
#
# The same networks with 90% intervals, and the true function, dashed. Steps 6 and 7 change little among the data,
# and widen the band in the gap.
# ```
#
# Chapter 4 showed that the width of the paper's mean-field posterior depends on when training stops. So the regressor
# uses another kind, the *Laplace posterior* {cite:p}`mackay1992`, which is computed once, after training. The idea
# takes only chapter 1. There we found the exact posterior of a model that is linear in its weights. A network is not
# linear in its weights, but it nearly is if they stay close to their trained values $\hat w$. Move the Bayesian
# weights by a small $\delta$, and the predicted mean becomes
#
# $$
# n(x, \hat w + \delta) \approx n(x, \hat w) + J(x)\, \delta,
# $$
#
# where $J(x)$, the *Jacobian*, is the row of its derivatives in those weights. This is a linear model with the coefficients $\delta$
# and the features $J(x)$. So {eq}`exact-posterior` applies, with those features in place of $\Phi$. For Gaussian
# noise of std $\sigma_y$ and a prior std of $\sigma_0$, it gives the weights the covariance
#
# $$
# \Sigma = \Big(\frac{1}{\sigma_y^2} \sum_{i=1}^N J(x_i)^\top J(x_i) + \frac{I}{\sigma_0^2}\Big)^{-1}.
# $$
#
# Each training row adds a term to the sum, which pins down the one combination of weights that would change the
# prediction at that row. Combinations that no row pins down stay as uncertain as the prior. At a new input $x$, the
# prediction then has the variance $J(x)\, \Sigma\, J(x)^\top$. It is small if $x$ depends on the same combinations as
# the training rows do, and large if it depends on others, as in a gap.
#
# The matrix $\Sigma$ has a row and a column for each Bayesian weight, which is a good reason to have few of them. The
# regressor takes a random tenth of each network's weights, and 1,000 at most, and uses each row's own noise in place
# of $\sigma_y$. Every component of {eq}`mixture-noise` then gains the variance
#
# $$
# v(x) = \lambda\, J(x)\, \Sigma\, J(x)^\top.
# $$ (table-doubt)
#
# The factor $\lambda$ is 1, or less if $v$ would claim over 15% of a typical held-out squared error.
# {doc}`Chapter 20 <../together/20_what_a_small_posterior_buys>` builds this posterior from scratch, and compares a
# random tenth with all the weights, and with a band of constant width.
#
# ```{dropdown} How the prior is set
# Rows like the training rows say nothing about gaps, so they can choose neither $\lambda$ nor the width of the prior.
# The eight networks therefore get prior variances that range over four orders of magnitude.
#
# Ramps hide a gap, because ranks have none. So each column gets one more input, its distance from the
# nearest training value. That is zero in every training row, so the data never narrow the prior of its
# weights. We make that prior the wider, the more the column's effect bends elsewhere.
# ```
#
# (gap-allowance)=
# ### 7. An allowance for gaps
#
# The posterior knows only what these networks could do in a gap, and they like to cross it smoothly. A real gap may
# hide a step. How large might the error be? The std $a(x)$ of the eight networks' means is too little, since they
# share that taste. The column's whole effect is too much. We measure that as $b(x)$, the std of the prediction when eight
# ordinary values take the place of the value in the gap. So we settle between them, and add the variance
#
# $$
# v_\text{gap}(x) = 4\, d(x)\, a(x)\, b(x).
# $$ (gap-variance)
#
# The *depth* $d$ is 0 within 0.05 stds of a training value, and rises to 1 at 0.3 stds. So the allowance vanishes among the
# data, and for a column that has no effect. As with the prior, the networks get unequal shares of it, so that some stay
# sharp in case the gap hides nothing. This is a rule of thumb and no posterior. We chose its form and its numbers on gap
# splits of 16 other problems, nine real and seven simulated.
#
# Some rows are unlike the training rows in a plainer way: a new category, a blank in a column that
# had none, or a value far out of range. No posterior is needed to notice those. The model tries
# eight ordinary values in that cell, widens its interval by how much their predictions differ, and
# warns. {meth}`~pbnn_core.PBNNRegressor.unfamiliar` tells you which rows they are.

# %% [markdown]
# (uci)=
# ## Eight tables
#
# How good is the result? Papers on uncertainty in regression mostly share one benchmark, that of
# {cite:t}`hernandezlobato2015`. It is known as the *UCI* benchmark, after the repository that holds most of its
# tables. We use eight of them.
#
# | Table | Rows | What is predicted |
# |---|---|---|
# | `concrete` | 1,030 | The strength of a concrete mixture |
# | `energy` | 768 | The heating load of a building |
# | `wine` | 1,599 | The grade of a red wine |
# | `yacht` | 308 | The resistance of a yacht's hull |
# | `kin8nm` | 8,192 | The position of a simulated robot arm |
# | `naval` | 11,934 | The decay of a compressor in a ship's turbine |
# | `power` | 9,568 | The output of a power plant |
# | `protein` | 45,730 | The error of a predicted protein structure |
#
# A *split* deals a table's rows at random, 90% for training and 10% for testing. The benchmark has 20 standard splits
# (5 for `protein`). This page takes the first ten for the four small tables, and only the first for the four large
# ones. The `paper` profile takes 20 and five.
#
# One default setting serves every table. We chose it on some twenty other tables, and on validation rows of
# six of these eight that lie in none of their first five test sets. That is not a clean separation. Those rows
# return in the later test sets, and it was poor test scores on `yacht`, `naval` and `protein` that sent us
# looking for faults. Test scores also made us reject a narrower calibration. So expect a table of your own to be a little less kind.
#
# Each fit also predicts with the recipe alone, without steps 6 and 7. That is our control, and has its own calibration.

# %% tags=["hide-cell"]
SMALL, LARGE = ["concrete", "energy", "wine", "yacht"], ["kin8nm", "naval", "power", "protein"]
tables = {name: pb.datasets.load(name) for name in run.size(quick=["yacht"], full=SMALL + LARGE)}


def scores(pred, y):
    return {
        "log-likelihood": metrics.log_likelihood(pred, y),
        "RMSE": metrics.rmse(pred, y),
        "coverage": metrics.coverage(pred, y, 0.9),
        "half coverage": metrics.coverage(pred, y, 0.5),
    }


def on_table(name, split, seed):
    X, y = tables[name]
    train, test = pb.datasets.standard_splits(len(X))[split]
    model = regressor(seed + split).fit(X[train], y[train])
    return [
        {"model": steps} | scores(model.predict_distribution(X[test], **STEPS[steps]), y[test])
        for steps in ("recipe", "default")
    ]


small = [name for name in SMALL if name in tables]
grid = {"name": small, "split": range(run.size(quick=1, full=10, paper=20))}
uci = pb.runs.sweep(on_table, grid, seeds=[seed], name="small-tables")
large = run.size(quick=small, full=LARGE)
grid = {"name": large, "split": range(run.size(quick=1, full=1, paper=5))}
uci = pd.concat([uci, pb.runs.sweep(on_table, grid, seeds=[seed], name="large-tables")])

# %% [markdown]
# We set the default beside the published scores of four methods.
#
# - *MC dropout* {cite:p}`gal2016` switches off random units of a network at test time, as dropout does in training,
#   and averages many such passes.
# - *Deep ensembles* {cite:p}`lakshminarayanan2017` average plain networks, each of which predicts a mean and a variance.
# - *NGBoost* {cite:p}`duan2020` and *WGBoost* {cite:p}`matsubara2024` use no network. They add up many small decision
#   trees, which together predict a distribution.
#
# The scores of MC dropout are its tuned ones {cite:p}`gal_benchmarks`, on exactly these splits, all 20. The others
# are as tabulated by {cite:t}`matsubara2024`, and followed the same protocol, perhaps with other rows. Here and
# below, ± is the standard error over splits or seeds.

# %% tags=["hide-input"]
RIVALS = ["MC dropout", "Deep ensembles", "NGBoost", "WGBoost"]
PUBLISHED = {  # (RMSE, log-likelihood); naval's RMSE was published as 0.00
    "concrete": [(4.82, -2.93), (6.03, -3.06), (5.06, -3.04), (4.15, -2.83)],
    "energy": [(0.54, -1.21), (2.09, -1.38), (0.46, -0.60), (0.42, -0.53)],
    "wine": [(0.62, -0.93), (0.64, -0.94), (0.63, -0.91), (0.61, -0.95)],
    "yacht": [(0.67, -1.25), (1.58, -1.18), (0.50, -0.20), (0.48, -0.16)],
    "kin8nm": [(0.08, 1.14), (0.09, 1.20), (0.16, 0.49), (0.15, 0.44)],
    "naval": [(math.nan, 4.45), (math.nan, 5.63), (math.nan, 5.34), (math.nan, 5.47)],
    "power": [(4.01, -2.80), (4.11, -2.79), (3.79, -2.79), (3.19, -2.60)],
    "protein": [(4.27, -2.87), (4.71, -2.83), (4.33, -2.81), (4.09, -2.70)],
}
published = {
    score: pd.DataFrame({name: [pair[i] for pair in PUBLISHED[name]] for name in tables}, RIVALS).T
    for i, score in enumerate(["RMSE", "log-likelihood"])
}


def by_table(results, score, how="mean"):
    frame = results.pivot_table(score, "name", "model", how, sort=False)
    return frame.rename_axis(index=None, columns=None)


ours = by_table(uci, "log-likelihood", report.mean_and_error)["default"].to_frame("ours")
title = "Test log-likelihood, nats a row (higher is better)"
report.table(ours.join(published["log-likelihood"]), title=title)

best_rmse = published["RMSE"].min(axis=1)
errors = {
    "ours": by_table(uci, "RMSE")["default"].map("{:.3g}".format),
    "best of the four": best_rmse.map("{:.2f}".format).replace("nan", "under 0.005"),
}
title = "Test RMSE, in the target's units (lower is better)"
report.table(pd.DataFrame(errors, uci["name"].unique()), title=title)

# %% tags=["hide-cell"]
likelihood, coverage = by_table(uci, "log-likelihood"), by_table(uci, "coverage")["default"]
ours, rivals = likelihood["default"], published["log-likelihood"].loc[likelihood.index]
counts = {
    "over-dropout": ours > rivals["MC dropout"],
    "over-all": ours > rivals.max(axis=1),
    "rmse-best": by_table(uci, "RMSE")["default"].round(2) < best_rmse[likelihood.index],
    "covered": coverage.between(0.86, 0.94),
}
for name, met in counts.items():
    report.glue(name, met.sum())
report.glue("laplace-gap", (ours - likelihood["recipe"]).abs().max(), ".2f")
report.glue("half-coverage", by_table(uci, "half coverage")["default"].mean(), ".0%")
if run.gives_verdicts:
    assert (~counts["over-all"]).sum() <= 1 and not counts["over-all"]["wine"]
    assert (ours - likelihood["recipe"]).abs().max() < 0.05 and ours["naval"] > math.log(1000)
    too_wide = set(coverage.index[coverage > 0.94])
    assert too_wide == {"energy", "naval"} and coverage.min() > 0.86

# %% [markdown] tags=["finding"]
# The default beats tuned MC dropout in log-likelihood on {glue:text}`over-dropout` of the eight tables,
# and the best of the four methods on {glue:text}`over-all`; the exception is `wine`. In RMSE it beats the
# best of them on {glue:text}`rmse-best`. Our splits are not their 20, so ignore small differences, above all
# where there is one split. {cite:t}`matsubara2024` lists further methods, some of which do better on some tables.
#
# This compares whole methods, and not posteriors. MC dropout's network, for one, has a single hidden layer and Gaussian
# noise, where ours is deeper and its noise can take almost any shape. And discount `naval`. Its targets lie on a grid
# with steps of 0.001, and our errors are far smaller than a step, so a density there says little.

# %% [markdown]
# Now the control. Do the Laplace posterior and the allowance have any share in those scores, and are the intervals calibrated?

# %% tags=["hide-input"]
both = {s: by_table(uci, s, report.mean_and_error) for s in ("log-likelihood", "coverage")}
SCORES = "test log-likelihood, nats a row, and coverage of the 90% intervals"
report.table(pd.concat(both, axis=1), title=f"On random test rows: {SCORES}")

# %% [markdown] tags=["finding"]
# Together they move the log-likelihood by {glue:text}`laplace-gap` nats at most, so on rows like the
# training rows they hardly help or hurt.
#
# The 90% intervals cover 86% to 94% on {glue:text}`covered` tables. On `energy` and `naval`, which have almost no
# noise, they are too wide. Calibration aims at levels of 80% to 95%, and is less exact at others: the intervals that
# claim 50% cover {glue:text}`half-coverage` on average.

# %% [markdown]
# ## Where the lead comes from
#
# If the lead does not come from the posterior, it should vanish when we take the recipe away. Removing one ingredient
# to see what it was worth is called an *ablation*. We add two models, on the small tables' first two splits. The
# *bare* ensemble has the same layers and eight plain networks, but standardised inputs only, one Gaussian noise level
# and a fixed 1,500 steps. The other model is the default with the paper's own posterior, `inference="mean_field"`, in
# place of the Laplace one.


# %% tags=["hide-input"]
def controls(name, split, seed):
    X, y = tables[name]
    train, test = pb.datasets.standard_splits(len(X))[split]
    mean_field = regressor(seed + split, inference="mean_field").fit(X[train], y[train])
    rows = [
        {"model": "with mean-field"} | scores(mean_field.predict_distribution(X[test]), y[test])
    ]

    x, z = ((v - v[train].mean(0)) / v[train].std(0) for v in (X, y))
    bare = pb.PartialBayes(
        lambda: pb.mlp(X.shape[1], 64, 64, 1),
        fraction=0,
        members=8,
        inference="mean_field",
        weight_decay=1,
        seed=seed + split,
    ).to(run.device)
    options = {"batch_size": 128, "schedule": "cosine", "seed": seed, "progress": False}
    pb.fit(bare, x[train], z[train], steps=run.size(quick=5, full=1500), **options)
    found, unit = scores(bare.predict(x[test]), z[test]), y[train].std()
    found["log-likelihood"] -= math.log(unit)
    found["RMSE"] *= unit
    return [*rows, {"model": "bare"} | found]


grid = {"name": small, "split": range(run.size(quick=1, full=2, paper=20))}
others = pb.runs.sweep(controls, grid, seeds=[seed], name="controls")
paired = pd.concat([others, uci.merge(others[["name", "split"]].drop_duplicates())])
ladder = by_table(paired, "log-likelihood")[["bare", "recipe", "default", "with mean-field"]]
ladder.loc["mean"] = ladder.mean()
report.table(ladder, title="Test log-likelihood on the same rows, nats a row (higher is better)")

# %% tags=["hide-cell"]
steps = ladder.loc["mean"] - ladder.loc["mean", "recipe"]
report.glue("recipe-gain", -steps["bare"], ".2f")
report.glue("laplace-gain", steps["default"], "+.2f")
report.glue("mean-field-gain", steps["with mean-field"], "+.2f")
if run.gives_verdicts:
    assert -steps["bare"] > 5 * abs(steps["default"]) and steps["with mean-field"] < 0

# %% [markdown] tags=["finding"]
# The recipe gains {glue:text}`recipe-gain` nats a row over the bare ensemble. On top of it, the default
# changes the score by {glue:text}`laplace-gain`, and its mean-field version by
# {glue:text}`mean-field-gain`. So the lead on these benchmarks belongs to the recipe, and not to Bayes.
# Two splits a table are enough to see that, but not to rank close scores.

# %% [markdown]
# (gaps)=
# ## Where the data have a gap
#
# Random test rows resemble the training rows, so even a model that knows nothing of its own ignorance can pass. The
# rows that you care about are often different: a mixture or a design that nobody has tried. A *gap split*
# {cite:p}`foong2019` imitates that. It sorts the rows by one input, trains on the lowest and the highest third, and
# tests on the middle one. We do so for four inputs of each of six tables, evenly spaced from the first input to the
# last, and take 1,000 rows of a table at most. No gap split of these tables had any part in choosing steps 6 and 7.
#
# Coverage alone is easy to buy, so we need a second control. It takes the predictions without the allowance, and
# stretches every one about its mean by the same factor. We choose that factor in hindsight, so that these gaps are
# covered as often as by the default. The allowance earns its place only if its log-likelihood is higher, which means
# that it widens the right rows.


# %% tags=["hide-input"]
FACTORS = np.geomspace(1, 8, 22)


def on_gap(name, column, seed):
    X, y = tables[name]
    some = np.random.default_rng(seed).permutation(len(X))[: run.size(quick=90, full=1000)]
    low, test, high = np.array_split(some[X[some, column].argsort(kind="stable")], 3)
    train = np.concatenate([low, high])
    model = regressor(seed).fit(X[train], y[train])
    preds = {steps: model.predict_distribution(X[test], **STEPS[steps]) for steps in STEPS}
    rows = [{"model": steps} | scores(pred, y[test]) for steps, pred in preds.items()]
    # To stretch a prediction is to move the target towards its mean, and to thin the density.
    pred = preds["with Laplace"]
    mean = pred.mean.cpu().numpy()
    for factor in FACTORS:
        found = scores(pred, mean + (y[test] - mean) / factor)
        found["log-likelihood"] -= math.log(factor)
        rows.append({"model": "stretched", "factor": factor} | found)
    return [{"factor": 1.0} | row for row in rows]


gapped = run.size(quick=["yacht"], full=[*SMALL, "kin8nm", "power"])
grid = [
    {"name": name, "column": int(column), "seed": seed}
    for name in gapped
    for column in np.linspace(0, tables[name][0].shape[1] - 1, run.size(quick=1, full=4)).round()
]
gaps = pb.runs.sweep(on_gap, grid, name="gaps")
reached = gaps.query("model == 'stretched'").groupby("factor")["coverage"].mean()
factor = (reached - gaps.query("model == 'default'")["coverage"].mean()).abs().idxmin()
gaps = gaps[(gaps["model"] != "stretched") | (gaps["factor"] == factor)]

overall = gaps.groupby("model", sort=False).agg(
    **{"log-likelihood": ("log-likelihood", "mean"), "coverage": ("coverage", "mean")},
    **{"worst coverage": ("coverage", "min")},
)
report.table(overall.rename_axis(None), title=f"Over all the gaps: {SCORES}")
in_gaps = {score: by_table(gaps, score) for score in ("log-likelihood", "coverage")}
shown = {score: frame[["recipe", "default", "stretched"]] for score, frame in in_gaps.items()}
report.table(pd.concat(shown, axis=1), title="The same for each table, over its four gaps")

fig, ax = report.figure(height=5.2)
covered = gaps.pivot(index=["name", "column"], columns="model", values="coverage")
covered = covered.sort_values("recipe", ascending=False)
places = [f"{name}, {column}" for name, column in covered.index]
ax.axvline(0.9, color=report.COLORS["truth"], linewidth=0.7)
ax.hlines(places, covered["recipe"], covered["default"], color=report.COLORS["NN"])
for (name, color), marker in zip(COLORS.items(), "sDo", strict=True):
    ax.plot(covered[name], places, marker, color=report.COLORS[color], markersize=5, label=name)
ax.set(xlabel="coverage of the 90% intervals", ylabel="table, and the number of the input")
ax.legend(loc="lower left")
report.glue_figure("gaps", fig)

# %% [markdown]
# ```{glue:figure} gaps
# :name: fig-gaps
# :alt: A row for each gap split, with its coverage under three models, and a vertical line at 90%. The recipe mostly lies left of the line. The Laplace posterior moves the worst gaps a little to the right, and the default moves them much further.
#
# Coverage in each of the 24 gaps. Left of the vertical line, the model is too sure of itself.
# ```

# %% tags=["hide-cell"]
KEYS = {
    "recipe": "plain",
    "with Laplace": "laplace",
    "default": "default",
    "stretched": "stretched",
}
for name, key in KEYS.items():
    report.glue(f"gap-{key}-coverage", overall["coverage"][name], ".0%")
    report.glue(f"gap-{key}-worst", overall["worst coverage"][name], ".0%")
lead = in_gaps["log-likelihood"]["default"] - in_gaps["log-likelihood"]["stretched"]
report.glue("gap-factor", factor, ".1f")
report.glue("gap-lead", lead.mean(), ".2f")
report.glue("gap-lead-error", lead.sem() if len(lead) > 1 else 0, ".2f")
if run.gives_verdicts:
    ordered = overall.loc[["recipe", "with Laplace", "with allowance", "default"]]
    assert (
        ordered["coverage"].is_monotonic_increasing and covered["default"].idxmin()[0] == "energy"
    )
    assert overall["coverage"]["default"] > 0.85 and covered["default"].min() > 0.7
    assert 0 < lead.mean() < 2 * lead.sem() and lead.idxmax() == "energy"
    assert lead.drop("energy").sum() < 0

# %% [markdown] tags=["finding"]
# The recipe alone covers {glue:text}`gap-plain-coverage` of these rows on average. The Bayesian weights raise that to
# {glue:text}`gap-laplace-coverage`, but leave the worst gap at {glue:text}`gap-laplace-worst`. With the allowance too, the
# average is {glue:text}`gap-default-coverage`, and the worst gap, in `energy`, has {glue:text}`gap-default-worst`.
#
# The control needs a stretch of {glue:text}`gap-factor` for that average, and its worst gap still has only
# {glue:text}`gap-stretched-worst`. The default's log-likelihood is higher by {glue:text}`gap-lead` nats a row. But that lead
# has a standard error of {glue:text}`gap-lead-error` over the tables, and it all comes from `energy`: on the other five together,
# plain stretching scores better. So the allowance is like insurance. It costs a little in most gaps, and pays in the one that
# hides a surprise. Unlike the stretch, it needs no hindsight, and it leaves ordinary rows alone.

# %% [markdown]
# (images)=
# ## Images, familiar and not
#
# A classifier must name one of its classes, whatever it is shown. We should like it at least to be unsure about an
# input that is unlike all its training data, which is called *out of distribution*. To test that, we train a small
# convolutional network on MNIST's handwritten digits, and then show it the clothes of Fashion-MNIST, whose images
# have the same size.
#
# For classes, the usual measure of uncertainty is the *entropy* $H[p] = -\sum_c p(c) \log p(c)$ of the predicted
# probabilities. It is 0 for a sure answer, and $\log 10 \approx 2.3$ nats if all ten digits are equally likely. It
# can be high for two reasons. Every draw of the weights may find the image ambiguous, as with a scrawl between 4 and 9.
# Or each draw may be sure, but of a different answer, which shows that the data have not settled the matter. So the
# entropy splits as the variance did in {eq}`total-variance`. With $p_k$ the class probabilities of draw $k$, and a
# bar for the mean over draws,
#
# $$
# H[\bar p] = \underbrace{H[\bar p] - \overline{H[p_k]}}_{\text{epistemic}}
# + \underbrace{\overline{H[p_k]}}_{\text{ambiguity of the image}}.
# $$ (entropy-split)
#
# The epistemic part is also called the *mutual information* between the class and the weights. Two draws that are
# sure and disagree make nearly all of the entropy epistemic:

# %%
draws = torch.tensor([[0.99, 0.01], [0.01, 0.99]])  # each is sure, and they disagree
split = pb.Predictive(draws.log().view(1, 2, 1, 2), pb.CategoricalLikelihood())
assert abs(split.epistemic_entropy - (math.log(2) + (draws * draws.log()).sum(1).mean())) < 1e-6

# %% [markdown]
# From here on we use the paper's mean-field posterior and no recipe. {class}`~pbnn_core.PartialBayes` takes any torch
# module as it is, including layers such as batch normalisation, which standardises a layer's outputs over the rows of a batch.
# This is the network:


# %%
def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5, stride=2), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(400, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


# %% [markdown]
# We compare four models, each trained with three seeds for about one and a half passes over the data.
#
# | Name | Model |
# |---|---|
# | 10% ensemble | Three networks, each with a Bayesian tenth and a prior std of 1 |
# | plain ensemble | The control: three plain networks |
# | plain network | One of those three |
# | BNN | One network with all its weights Bayesian |
#
# As {ref}`chapter 4 advised <advice>`, the point weights of the first three get that prior too, as weight decay.
# A full BNN has no point weights that could work around a bad prior. To be fair to it, we hold out 1,000 training
# images, and let them choose its prior's std.
#
# We test on the first 2,000 test images of each set. On the digits we report the accuracy, the log-likelihood and the
# *calibration error*, which is the average gap between the probability that the model gives its answer and how often
# such answers are right. For telling clothes from digits we report the *AUROC* (the area under the receiver operating
# characteristic curve). It is the chance that a random garment gets a higher entropy than a random digit, so 1 is
# perfect and 0.5 is guessing. (The `quick` profile has no clothes, and turns digits into negatives instead.)

# %% tags=["hide-cell"]
FRACTIONS = [0.1] * 3 + [0] * 3
MODELS = {"10%": slice(0, 3), "NN ensemble": slice(3, 6), "NN": 3}
seeds = range(seed, seed + run.size(quick=1, full=3, paper=5))
if run.gives_verdicts:
    digits, labels = pb.datasets.load("mnist", part="train")
    test_digits, test_labels = (part[:2000] for part in pb.datasets.load("mnist", part="test"))
    clothes = pb.datasets.load("fashion_mnist", part="test")[0][:2000]
else:
    digits, labels = (part[:250] for part in pb.datasets.load("mnist_5k"))
    digits, labels, test_digits, test_labels = digits[50:], labels[50:], digits[:50], labels[:50]
    clothes = 255 - test_digits


def pixels(images):
    return torch.tensor(images)[:, None] / 255


def trained_on_digits(seed, **settings):
    model = pb.PartialBayes(
        cnn, likelihood=pb.CategoricalLikelihood(), inference="mean_field", seed=seed, **settings
    )
    options = {"batch_size": 64, "schedule": "cosine", "seed": seed, "progress": False}
    x, y = pixels(digits[:-SPARE]), labels[:-SPARE]
    pb.fit(model.to(run.device), x, y, steps=run.size(quick=5, full=1500), **options)
    return model


def judged_on_images(model, seed):
    spare, known, unknown = (
        model.predict(pixels(images), run.size(quick=2, full=8), seed=seed)
        for images in (digits[-SPARE:], test_digits, clothes)
    )
    entropies = torch.stack([known.entropy, unknown.entropy]).cpu()
    return {
        "validation": metrics.log_likelihood(spare, labels[-SPARE:]),
        "accuracy": metrics.accuracy(known, test_labels),
        "log-likelihood": metrics.log_likelihood(known, test_labels),
        "calibration error": metrics.calibration_error(known, test_labels),
        "AUROC": roc_auc_score([0] * len(clothes) + [1] * len(clothes), entropies.flatten()),
        "entropies": entropies,
    }


def ensembles_on_images(seed):
    model = trained_on_digits(seed, fraction=FRACTIONS, weight_decay=1)
    return [{"model": name} | judged_on_images(model[m], seed) for name, m in MODELS.items()]


def bnn_on_images(prior_std, seed):
    model = trained_on_digits(seed, fraction=1, prior=pb.GaussianPrior(prior_std))
    return {"model": "BNN"} | judged_on_images(model, seed)


SPARE = run.size(quick=20, full=1000)  # training images that no model trains on
ensembles = pb.runs.sweep(ensembles_on_images, {}, seeds=seeds, name="images")
grid = {"prior_std": run.size(quick=[0.1], full=[0.03, 0.1, 1.0])}
bnns = pb.runs.sweep(bnn_on_images, grid, seeds=seeds, name="images-bnn")
best_prior = bnns.groupby("prior_std")["validation"].mean().idxmax()
images = pd.concat([ensembles, bnns[bnns["prior_std"] == best_prior]], join="inner")
images = images.drop(columns="validation")

# %% tags=["hide-input"]
NAMES = {"10%": "10% ensemble", "NN ensemble": "plain ensemble", "NN": "plain network"}
tuning = bnns.groupby("prior_std")[["validation", "accuracy"]].mean().rename("std {:g}".format)
tuning.columns = ["held-out log-likelihood, nats", "test accuracy"]
report.table(tuning.rename_axis(None), ".3f", title="The full BNN by its prior (higher is better)")
shown = summarise(images.drop(columns="entropies"), "model", ".3f").rename_axis(None)
title = "On the test images (log-likelihood in nats); higher is better, but for calibration error"
report.table(shown.rename(NAMES), title=title)

fig, axes = report.figure(1, 2, sharex=True, sharey=True)
STYLES = {"10%": "-", "NN ensemble": "--", "NN": ":", "BNN": "-."}
for i, (ax, title) in enumerate(zip(axes, ["Digits", "Clothes"], strict=True)):
    for model, style in STYLES.items():
        entropy = np.concatenate([e[i] for e in images[images["model"] == model]["entropies"]])
        levels = np.linspace(0, math.log(10), 200)
        above = (entropy >= levels[:, None]).mean(1)
        ax.plot(levels, above, style, color=report.COLORS[model], label=NAMES.get(model, model))
    ax.set(title=title, xlabel="entropy, nats", xlim=(0, math.log(10)), ylim=(0, 1))
axes[0].set_ylabel("share of images above it")
axes[0].legend()
report.glue_figure("entropy", fig)

# %% [markdown]
# ```{glue:figure} entropy
# :name: fig-entropy
# :alt: Two panels of falling curves. For digits almost no image has a high entropy. For clothes most images do.
#
# How many images exceed each predictive entropy. On clothes a higher curve is better, and on digits a lower one.
# ```

# %% tags=["hide-cell"]
seen = images.drop(columns="entropies").groupby("model").mean()
for model, key in {"10%": "tenth", "NN ensemble": "plain", "NN": "single", "BNN": "bnn"}.items():
    report.glue(f"auroc-{key}", seen["AUROC"][model], ".3f")
report.glue("bnn-accuracy", seen["accuracy"]["BNN"], ".1%")
report.glue("tenth-accuracy", seen["accuracy"]["10%"], ".1%")
report.glue("bnn-prior", best_prior, "g")
report.glue("bnn-wide-accuracy", bnns.groupby("prior_std")["accuracy"].mean().iloc[-1], ".0%")
if run.gives_verdicts:
    assert seen["accuracy"].min() > 0.97 and best_prior == 0.1
    assert seen["AUROC"].idxmax() == seen["log-likelihood"].idxmax() == "NN ensemble"
    assert seen["AUROC"].idxmin() == "BNN"

# %% [markdown] tags=["finding"]
# The prior decides whether the full BNN is a fair rival. With a std of 1 it classifies only
# {glue:text}`bnn-wide-accuracy` of the digits correctly. With the {glue:text}`bnn-prior` that the held-out images choose, it
# reaches {glue:text}`bnn-accuracy`, close to the partial ensemble's {glue:text}`tenth-accuracy`.
#
# Bayesian weights do not help to spot clothes here. In {numref}`fig-entropy` they do raise the entropy of the
# clothes, but they raise that of the digits too. The plain ensemble has the best AUROC, {glue:text}`auroc-plain`, and
# the best log-likelihood. The partial ensemble has {glue:text}`auroc-tenth`, one plain network
# {glue:text}`auroc-single`, and the full BNN {glue:text}`auroc-bnn`. The partial ensemble varies so much between
# seeds that its place in this order is open.

# %% [markdown]
# (sequences)=
# ## A sequence in, twelve numbers out
#
# Two more items on the paper's list are sequences and many outputs, and a forecast has both. Our series is the
# concentration of CO₂ at Mauna Loa, in parts per million (ppm), which rises every year and swings with the seasons.
# The network is an *LSTM* (long short-term memory) {cite:p}`hochreiter1997`, a recurrent network that reads a sequence one step at a time and keeps a summary of what
# it has read. It reads the last 24 monthly changes, and forecasts the next 12 months at once. Far months are harder
# than near ones, so each of the twelve outputs has its own learned noise.


# %%
class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 16, batch_first=True), nn.Linear(16, 12)

    def forward(self, changes):
        return self.head(self.lstm(changes)[0][:, -1])


# %% [markdown]
# A random split would let the network train on the months on either side of a test month. So we split by time: it
# trains on windows that end before 1990, and is tested on forecasts that start from 1990 on. A few early months with
# no reading are interpolated. The four models are as above, now all with a prior std of 1. Any forecast should also
# beat a baseline that needs no training. Ours repeats the last year, raised by the last year's growth.

# %% tags=["hide-cell"]
dates, ppm = pb.datasets.load("co2")
weekly = pd.Series(ppm, pd.to_datetime(dates[:, 0].astype(str)))
monthly = weekly.resample("MS").mean().interpolate()
windows = torch.tensor(monthly.to_numpy()).unfold(0, 37, 1)  # 25 months known, 12 to come
past, future = windows[:, :25].diff()[..., None], windows[:, 25:] - windows[:, 24:25]
is_train = torch.tensor(monthly.index[36:].year < 1990)
is_test = torch.tensor(monthly.index[25:-11].year >= 1990)
naive = windows[:, 13:25] - windows[:, 12:13]


def on_co2(seed):
    model = pb.PartialBayes(
        Forecaster,
        fraction=[*FRACTIONS, 1],
        likelihood=pb.GaussianLikelihood(outputs=12),
        inference="mean_field",
        weight_decay=1,
        seed=seed,
    ).to(run.device)
    steps = run.size(quick=3, full=1000)
    options = {"batch_size": 64, "schedule": "cosine", "seed": seed, "progress": False}
    pb.fit(model, past[is_train], future[is_train], steps=steps, lr=0.02, **options)
    rows = []
    for name, members in (MODELS | {"BNN": -1}).items():
        pred = model[members].predict(past[is_test], run.size(quick=2, full=30), seed=seed)
        rows.append(
            {
                "model": name,
                "RMSE, ppm": metrics.rmse(pred, future[is_test]),
                "log-likelihood, a year": metrics.log_likelihood(pred, future[is_test]),
                "coverage": metrics.coverage(pred, future[is_test], 0.9),
                "bands": torch.stack([pred.mean, *pred.interval(0.9)]),
            }
        )
    return rows


co2 = pb.runs.sweep(on_co2, {}, seeds=seeds, name="co2")

# %% tags=["hide-input"]
naive_rmse = (naive - future)[is_test].square().mean().sqrt().item()
shown = summarise(co2.drop(columns="bands"), "model").rename_axis(None)
shown.loc["baseline"] = [f"{naive_rmse:.2f}", "", ""]
title = "Twelve-month forecasts: error, log-likelihood in nats, and coverage of the 90% intervals"
report.table(shown.rename(NAMES), title=title)

fig, (top, bottom) = report.figure(2, 1, height=4, sharex=True, height_ratios=[3, 2])
bands, observed = co2["bands"][0], windows[is_test].numpy()
for origin in range(0, len(observed), 12):
    months = 1990 + (origin + np.arange(12)) / 12
    level = bands[:, origin] + observed[origin, 24]
    report.band(top, months, *level, "10%", label=None if origin else "10% ensemble")
    report.band(bottom, months, *(level - level[0]), "10%")
    dots = {"color": report.COLORS["data"], "s": 5, "zorder": 3}
    top.scatter(months, observed[origin, 25:], label=None if origin else "observed", **dots)
    bottom.scatter(months, observed[origin, 25:] - level[0], **dots)
top.set(ylabel="CO$_2$, ppm")
top.legend()
bottom.set(xlabel="year", ylabel="error, ppm")
report.glue_figure("co2", fig)

# %% [markdown]
# ```{glue:figure} co2
# :name: fig-co2
# :alt: A rising seasonal wave from 1990 to 2001 with forecasts that follow it. Below, the errors against bands that widen through each year; in some years the points leave the band.
#
# Each year forecast from the December before it, with 90% intervals. The lower panel shows the same with the forecast
# subtracted.
# ```

# %% tags=["hide-cell"]
ahead = co2.drop(columns="bands").groupby("model").mean()
report.glue("co2-coverage", ahead["coverage"]["10%"], ".0%")
report.glue("co2-bnn-coverage", ahead["coverage"]["BNN"], ".0%")
if run.gives_verdicts:
    assert (ahead["RMSE, ppm"] < naive_rmse).all() and (ahead["coverage"] < 0.9).all()
    assert (ahead["coverage"].idxmax(), ahead["coverage"].idxmin()) == ("BNN", "NN")

# %% [markdown] tags=["finding"]
# All four beat the baseline's error, and all are too sure of a decade that they have not seen. The partial
# ensemble's 90% intervals cover {glue:text}`co2-coverage`. Here the full BNN comes nearest, with
# {glue:text}`co2-bnn-coverage`, and the single network is worst.

# %% [markdown]
# (priors)=
# ## The effect of the prior
#
# The last item on the list is the prior. Few of us have real beliefs about a network's weights, so it matters how
# much the choice changes the result. We try three Gaussians of very different widths, and two priors that favour
# small weights while allowing a few large ones. One is the *scale mixture* of {cite:t}`blundell2015`, a blend of a
# wide Gaussian and a narrow one. The other is the Laplace *distribution*, with density $e^{-|w|} / 2$, which shares
# only its name with the Laplace posterior.

# %%
PRIORS = {
    "Gaussian, std 0.1": pb.GaussianPrior(0.1),
    "Gaussian, std 1": pb.GaussianPrior(1.0),
    "Gaussian, std 10": pb.GaussianPrior(10.0),
    "mixture, stds 1 and 0.1": pb.ScaleMixturePrior(1.0, 0.1),
    "Laplace, scale 1": torch.distributions.Laplace(0.0, 1.0),
}

# %% [markdown]
# We go back to `concrete`, on its first three splits, with the paper's method and no recipe. The models are an
# ensemble of three networks with a Bayesian tenth each, and one full BNN. Each network has two hidden layers of 64
# units and learns one noise level. As in the paper, the point weights have no prior.

# %% tags=["hide-input"]
mixes, strength = pb.datasets.load("concrete")


def with_prior(prior, split, seed):
    train, test = pb.datasets.standard_splits(len(mixes))[split]
    unit = strength[train].std()
    x = (mixes - mixes[train].mean(0)) / mixes[train].std(0)
    y = (strength - strength[train].mean()) / unit
    model = pb.PartialBayes(
        lambda: pb.mlp(8, 64, 64, 1),
        fraction=[0.1] * 3 + [1],
        prior=PRIORS[prior],
        inference="mean_field",
        seed=seed + split,
    ).to(run.device)
    options = {"batch_size": 128, "schedule": "cosine", "seed": seed, "progress": False}
    pb.fit(model, x[train], y[train], steps=run.size(quick=5, full=1500), **options)
    row = {}
    for name, members in {"10%": model[:3], "BNN": model[3]}.items():
        pred = members.predict(x[test], run.size(quick=2, full=30), seed=seed)
        row[name] = metrics.log_likelihood(pred, y[test]) - math.log(unit)
    return row


grid = {"prior": list(PRIORS), "split": range(run.size(quick=1, full=3, paper=20))}
priors = pb.runs.sweep(with_prior, grid, seeds=[seed], name="priors")
title = "Test log-likelihood on concrete under each prior, nats a row (higher is better)"
report.table(summarise(priors, "prior").rename_axis(None).rename(columns=NAMES), title=title)

# %% tags=["hide-cell"]
by_prior = priors.drop(columns=["seed", "split"]).groupby("prior").mean()
ranges = by_prior.max() - by_prior.min()
report.glue("prior-range", ranges["10%"], ".2f")
report.glue("bnn-prior-range", ranges["BNN"], ".2f")
if run.gives_verdicts:
    assert by_prior["10%"].min() > by_prior["BNN"].max() and ranges["10%"] < ranges["BNN"]
    assert ranges["10%"] < priors.groupby("prior")["10%"].sem().max()

# %% [markdown] tags=["finding"]
# The prior matters little to the partial ensemble, which beats the full BNN under all five. Its log-likelihood moves
# by {glue:text}`prior-range` nats across them, less than its largest standard error, and the full BNN's moves by
# {glue:text}`bnn-prior-range`. That is convenient, and also a warning. Nine weights in ten have no prior, and chapter
# 4 showed that they learn to work around the tenth. So the prior of a partial network is a poor way to state what you
# know.

# %% [markdown]
# ## What to take away

# %% [markdown] tags=["finding"]
# - For new rows like the old ones, spend your effort on the inputs, the noise and calibration. A plain ensemble with
#   those does as well as one with Bayesian weights.
# - For rows in a gap, a Laplace posterior helps a little, and an allowance for what the gap may hide helps more. The
#   intervals then hold on average, but can still be too narrow in one gap.
# - The paper's method runs on convolutional and recurrent networks as they are. It had no clear lead over a plain
#   ensemble on the images, and its forecasts were still too sure.

# %% [markdown]
# The {doc}`next chapter <08_your_own_data>` applies the regressor to a table of your own.
#
# ## Exercises
#
# **1.** A model is fitted to $z = (y - a) / b$. What is its log-likelihood in the units of $y$?
#
# ```{dropdown} Solution
# $p(y) = p(z) / b$, so subtract $\log b$. That is why `naval`, whose targets lie within 0.05 of one
# another, has positive log-likelihoods.
# ```
#
# **2.** A perfectly calibrated model is tested on 155 rows. How far from 90% may its coverage be?
#
# ```{dropdown} Solution
# The standard error is $\sqrt{0.9 \times 0.1 / 155} = 2.4$ points, so anything from 85% to 95% is
# ordinary. Five splits of `yacht` have that many test rows.
# ```
#
# **3.** Why is the epistemic share of a plain network exactly 0, even on clothes?
#
# ```{dropdown} Solution
# It has one draw, so $\bar p = p_1$ in {eq}`entropy-split`. It can be unsure, but it cannot tell an
# ambiguous image from an unfamiliar one.
# ```
#
# **4.** In step 6, let a network have one Bayesian weight, and $J(x_i) = 0$ at every training row. What is $v(x)$ at
# a new input with $J(x) = 2$? How does it change with ten times as many such rows?
#
# ```{dropdown} Solution
# The sum in $\Sigma$ is zero, so $\Sigma = \sigma_0^2$ and $v(x) = 4 \lambda \sigma_0^2$. More rows of the same kind
# change nothing. In a gap the prior sets the width of the interval, however large the table is.
# ```
#
# ## Further reading
#
# - {cite:t}`lakshminarayanan2017` introduce deep ensembles, the control of this chapter.
# - {cite:t}`gneiting2007` give the theory of *proper* scores, which, like the log-likelihood, reward a forecaster for
#   being honest.
# - {cite:t}`gorishniy2022` compare ways to feed a table's numbers to a network, and {cite:t}`seitzer2022` show how
#   learning the noise can go wrong.
# - {cite:t}`foong2019` introduce gap splits, and show where mean-field posteriors fail on them.
# - The {ref}`benchmarks <table-rivals>` set the regressor beside boosted trees, a Gaussian process and a sampled ensemble.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
