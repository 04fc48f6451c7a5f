# %% [markdown]
# # Does a partial ensemble approximate a BNN?
#
# We train a Bayesian network for the sake of its error bars. If an ensemble of networks that are 10% Bayesian is to stand in for
# one, its error bars must be the right ones. {cite:t}`friedman_maz` judged that by eye, and asked for a measure.
#
# A fair test needs a *distance* between two models' predictions, and *controls* that tell a small distance from a large one. And since the
# BNN is itself an approximation, it needs the *exact posterior*, which we shall sample by Hamiltonian Monte Carlo.

# %% [markdown] tags=["finding"]
# After the paper's short training, the partial ensemble resembles the BNN hardly more than an ensemble of plain networks does. With better-scaled settings and longer training, it comes nearer to the exact posterior than the BNN itself, but only if training stops at the right time.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import copy
import time

import numpy as np
import pandas as pd
import torch
from torch.distributions import Normal
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import metrics, report

run = pb.runs.start(profile, device, seed)
seeds = range(seed, seed + run.size(quick=1, full=5, paper=10))


def as_predictive(draws):  # [samples, members, rows, ...]
    return pb.Predictive(draws, pb.GaussianLikelihood(0.5))


DISTANCES = {
    "mean": metrics.mean_distance,
    "spread": metrics.spread_distance,
    "Wasserstein": metrics.wasserstein_distance,
}

# %% [markdown]
# (distances)=
# ## How far apart are two predictions?
#
# Fix an input $x$. Each draw of a model's weights gives one value of the function there, so the model predicts a whole distribution
# of values. Its *90% band* runs from the 5% to the 95% quantile of that distribution. Unlike the last chapter's intervals for a new target, a band leaves the noise out.
#
# Models with equal means can have very different bands, so we want a distance between whole distributions. The KL divergence will not do: we have only
# draws, and from a plain network's single value it is infinite. Think instead of each distribution as a pile of sand, and ask how far the grains must
# travel to turn one pile into the other. The cheapest way keeps them in order.

# %% tags=["hide-input"]
fig, ax = report.figure(height=2.8)
piles = {"first prediction": Normal(0.0, 0.6), "second prediction": Normal(4.0, 1.4)}
values, levels = torch.linspace(-2, 8.5, 200), torch.tensor([0.1, 0.5, 0.9])
for (label, pile), like in zip(piles.items(), ["10%", "BNN"], strict=True):
    density = pile.log_prob(values).exp()
    report.band(ax, values, density, 0 * density, density, like, label=label)
    ax.vlines(
        pile.icdf(levels), -0.36, pile.log_prob(pile.icdf(levels)).exp(), report.COLORS[like], ":"
    )
for i, level in enumerate(levels):
    height, (a, b) = -0.08 - 0.11 * i, (pile.icdf(level).item() for pile in piles.values())
    ax.annotate("", (b, height), (a, height), arrowprops={"arrowstyle": "->", "color": "black"})
    ax.text(6, height, f"{level:.0%} quantile", va="center")
ax.set(xlabel="the function's value at one input", ylabel="density", yticks=[0, 0.3, 0.6])
ax.legend()
report.glue_figure("transport", fig)

# %% [markdown]
# ```{glue:figure} transport
# :name: fig-transport
# :alt: A narrow bell curve and a wide one to its right. Three arrows beneath them lead from the 10%, 50% and 90% quantiles of the first to the same quantiles of the second.
#
# Each quantile moves to the same quantile of the other distribution. The Wasserstein distance is the root mean square length of all such arrows.
# ```
#
# Write $Q(u)$ for the value below which a share $u$ of a distribution lies, and $m$ and $s$ for its mean and std. The *Wasserstein distance* $W$ is given by
#
# $$
# \begin{aligned}
# W^2 &= \int_0^1 \big(Q_1(u) - Q_2(u)\big)^2\, du \\
# &\ge (m_1 - m_2)^2 + (s_1 - s_2)^2.
# \end{aligned}
# $$ (wasserstein)
#
# So it sees both a wrong mean and a wrong width. A Gaussian has $Q(u) = m + s\, z(u)$, where the standard Gaussian's quantile $z$ has mean 0 and mean square 1.
# So for two Gaussians the two sides are equal.
# From draws, $W$ takes one line. Between $\N(0, 1)$ and $\N(3, 5^2)$ it should be $\sqrt{3^2 + 4^2} = 5$.


# %%
def wasserstein(first, second):  # equally many draws of each
    return (first.sort().values - second.sort().values).square().mean().sqrt()


z = Normal(0, 1).icdf((torch.arange(20_000) + 0.5) / 20_000)  # evenly spaced quantiles
print(f"distance {wasserstein(z, 3 + 5 * z):.2f}")
assert abs(wasserstein(z, 3 + 5 * z) - 5) < 1e-3

# %% tags=["hide-cell"]
first, second = as_predictive(z.view(-1, 1, 1)), as_predictive(3 + 5 * z.view(-1, 1, 1))
gaps = [distance(first, second) for distance in DISTANCES.values()]  # the package's
assert_close(gaps, [3.0, 4.0, 5.0], atol=1e-3, rtol=0)

# %% [markdown]
# From now on, *distance* means $W$, in the units of $y$, as a root mean square over inputs.
#
# ## Two controls
#
# Suppose that the ensemble is nearer to the BNN than a plain network is. That would not yet show that its Bayesian weights did anything. A
# network's prediction is partly an accident of its random start, and an average of several has less of that accident in it.
#
# Let the $M$ members' predictions $a_i$ at some input be independent, with mean $\mu_a$ and variance $V_a$. Let $b$ be the prediction of any other
# network, with mean $\mu_b$ and variance $V_b$. The mean square of a difference is its squared mean plus its variance, so
#
# $$
# \begin{aligned}
# &\E\Big[\Big(\frac1M \sum_i a_i - b\Big)^2\Big] \\
# &\quad = (\mu_a - \mu_b)^2 + \frac{V_a}{M} + V_b.
# \end{aligned}
# $$ (averaging)

# %%
a, b = 1 + 2 * torch.randn(50_000, 10), 0.5 * torch.randn(50_000)
sampled_square, formula = (a.mean(1) - b).square().mean(), 1**2 + 2**2 / 10 + 0.5**2
print(f"sampled {sampled_square:.2f}, formula {formula:.2f}")
assert abs(sampled_square - formula) < 0.05

# %% [markdown]
# The term $V_a / M$ falls as members are added, whatever they are. So our first control is a **plain ensemble**, which has as many members but no Bayesian
# weights. It is also called a *deep ensemble* {cite:p}`lakshminarayanan2017`.
#
# The term $V_b$ never goes away, since the BNN has accidents of its own. So our second control is a **second BNN**, trained from another start.
# A model that is as near to the BNN as that one is near enough.
#
# (likeness)=
# ## How near is the ensemble to the BNN?
#
# We keep the last chapter's network, and its {ref}`two versions of the settings <two-readings>`: the text's and the code's. Every ensemble has ten members.
# We train for the paper's 600 steps on all six functions, and for 6,000 steps on $f_2$ and $f_3$, each time with five seeds ({ref}`details <experiment>`).

# %% tags=["hide-cell"]
READINGS = pb.datasets.TOY_SETTINGS  # "notebook", "printed" and "scaled"
PAPERS = ["notebook", "printed"]
FEW = run.size(quick=["f3"], full=["f2", "f3"], paper=pb.datasets.TOY_NAMES)
FRACTIONS = {"NN ensemble": 0, "10%": 0.1, "25%": 0.25, "50%": 0.5, "BNN ensemble": 1}
WIDTHS = run.size(quick=(6, 6), full=(40, 40))
xs = torch.linspace(-30, 30, run.size(quick=12, full=120))[:, None]
REGIONS = {"inside": xs.abs() <= 15, "outside": xs.abs() > 15, "all": xs.abs() >= 0}
LONG = run.size(quick=5, full=6000, paper=50_000)


def network(widths=WIDTHS):
    return pb.mlp(1, *widths, 1, activation="rbf", weight_std=1.0)


def data(reading, function, seed):
    x, y = pb.datasets.toy(function, reading=READINGS[reading].reading, seed=seed)
    return x / READINGS[reading].input_scale, y


def trained(reading, function, seed, *, steps=None, samples=3, build=network, **options):
    """Trained as in the paper or, given ``steps``, for that many on a cosine."""
    settings = READINGS[reading]
    prior, noise = pb.GaussianPrior(settings.prior_std), pb.GaussianLikelihood(settings.noise_std)
    model = pb.PartialBayes(
        build, prior=prior, likelihood=noise, inference="mean_field", seed=seed, **options
    )
    short = run.size(quick=3, full=settings.steps[function])
    how = {"steps": short, "lr": settings.lr, "samples": run.size(quick=1, full=samples, paper=10)}
    if steps:
        how = {"steps": steps, "lr": 0.01, "samples": 1, "schedule": "cosine"}
    x, y = data(reading, function, seed)
    return model, pb.fit(model.to(run.device), x, y, seed=seed, progress=False, **how)


def pool_of(size):
    return [0, 1, 1] + [fraction for fraction in FRACTIONS.values() for _ in range(size)]


@torch.no_grad()
def draws_of(model, reading, sizes):
    """Function draws of the three single networks and of every ensemble, by (name, size)."""
    x, samples = xs / READINGS[reading].input_scale, run.size(quick=3, full=50)
    singles = model[:3](x, 10 * samples).split(1, 1)
    draws = {(name, 1): v for name, v in zip(["NN", "BNN", "second BNN"], singles, strict=True)}
    pools = model[3:](x, samples).chunk(len(FRACTIONS), 1)
    for name, pool in zip(FRACTIONS, pools, strict=True):
        draws |= {(name, size): pool[:, :size] for size in sizes}
    return draws


def measured(draws, references, reading, function):
    truth = pb.datasets.toy_function(function, reading=READINGS[reading].reading)(xs).to(run.device)
    references = {name: as_predictive(values) for name, values in references.items()}
    rows = []
    for (name, size), values in draws.items():
        pred, levels = as_predictive(values), values.new_tensor([0.05, 0.95])
        lower, upper = values.flatten(0, 1).quantile(levels, 0)
        for region, mask in REGIONS.items():
            row = {"model": name, "size": size, "region": region}
            row["error"] = (pred.mean - truth)[mask].square().mean().sqrt()
            row["std"] = pred.epistemic_std[mask].mean()
            row["covers"] = ((lower <= truth) & (truth <= upper))[mask].double().mean()
            for other, reference in references.items():
                for kind, distance in DISTANCES.items():
                    row[f"{kind} to {other}"] = distance(pred, reference, rows=mask)
            rows.append(row)
    return rows


def short_run(reading, function, seed):
    model, _ = trained(reading, function, seed, fraction=pool_of(20))
    draws = draws_of(model, reading, run.size(quick=[3, 6, 10], full=[1, 2, 3, 6, 10, 20]))
    return measured(draws, {"BNN": draws["BNN", 1], "NN": draws["NN", 1]}, reading, function)


def sampled(model, reading, function, seed, lengths=(200, 800, 3200)):
    """Function draws, or None if not even the longest run mixes; and the sampler's health."""
    steps = run.size(quick=2, full=64 if reading == "printed" else 400)
    options = {"steps": steps, "step_size": 1e-3, "adapt_mass": False, "chains": 1, "over": "all"}
    options |= {"warmup": run.size(quick=2, full=60), "seed": seed, "progress": False}
    x = xs / READINGS[reading].input_scale
    lengths = run.size(quick=[4], full=lengths, paper=[4 * n for n in lengths])
    exact = pb.HMCReference(
        model, *data(reading, function, seed), draws=lengths, watch=x, **options
    )
    draws, mixing = exact.predict(x).sample(2000, noise=False, seed=seed)[:, None], exact.mixing(x)
    return draws if exact.has_mixed(x) or not run.gives_verdicts else None, {
        "draws a chain": len(exact.chains.draws),
        "largest R-hat": mixing["r_hat"].max(),
        "smallest ESS": mixing["effective_sample_size"].min(),
        "divergences": exact.chains.divergences.sum(),
    }


@torch.no_grad()
def controls(function, seed):
    """Function draws of the same models trained four times as long, and of ensembles whose point
    weights have the prior too."""
    x, samples = xs / READINGS["scaled"].input_scale, run.size(quick=3, full=50)
    longer, _ = trained("scaled", function, seed, steps=4 * LONG, fraction=[1] + [0, 0.1] * 10)
    draws = {("BNN, longer", 1): longer[0](x, 10 * samples)}
    decay = {"fraction": [0, 0.1] * 10, "weight_decay": READINGS["scaled"].prior_std ** -2}
    variants = {
        "longer": longer[1:],
        "decay": trained("scaled", function, seed, steps=LONG, **decay)[0],
    }
    for variant, model in variants.items():
        draws[f"NN ensemble, {variant}", 10] = model[0::2](x, samples)
        draws[f"10%, {variant}", 10] = model[1::2](x, samples)
    return draws


def long_run(reading, function, seed):
    model, _ = trained(reading, function, seed, steps=LONG, fraction=pool_of(10))
    draws, health = draws_of(model, reading, [3, 6, 10]), {}
    if reading != "notebook":  # chains start at eight of the 50% members
        exact, health = sampled(model[33:41], reading, function, seed)
        draws |= {} if exact is None else {("HMC", 1): exact}
    if reading == "scaled":
        draws |= controls(function, seed)
    references = {name: draws[name, 1] for name in ("BNN", "NN", "HMC") if (name, 1) in draws}
    rows = measured(draws, references, reading, function)
    for row in rows:
        values = draws[row["model"], row["size"]].flatten(0, 1)
        ends = values.quantile(values.new_tensor([0.05, 0.95]), 0)
        band = torch.cat([values.mean(0, keepdim=True), ends])
        row |= health | {"band": band if row["region"] == "all" else None}
    return rows


functions = run.size(quick=FEW, full=pb.datasets.TOY_NAMES)
grid = {"reading": PAPERS, "function": functions}
short = pb.runs.sweep(short_run, grid, seeds=seeds, name="short-training")
grid = {"reading": list(READINGS), "function": FEW}
long = pb.runs.sweep(long_run, grid, seeds=seeds, name="long-training")

# %% tags=["hide-input"]
true_curve = pb.datasets.toy_function("f3")(xs).numpy()[:, 0]
bands = long.query("function == 'f3' and region == 'all' and size in (1, 10)")
shown = bands.query("reading == 'notebook' and seed == @seed").set_index("model")["band"]
TITLES = {
    "NN": "One plain network",
    "BNN": "One BNN",
    "NN ensemble": "Ten plain networks",
    "10%": "Ten, 10% Bayesian",
}
fig, axes = report.figure(2, 2, height=4.8, sharex=True, sharey=True)
for ax, (model, title) in zip(axes.flat, TITLES.items(), strict=True):
    ax.plot(xs, true_curve, "--", color="#999999", linewidth=1)
    report.band(ax, xs, *shown[model], model, linewidth=2)
    ax.plot(*data("notebook", "f3", seed), "o", color=report.COLORS["data"], ms=3)
    ax.set(xlim=(-30, 30), ylim=(-27, 27), xticks=[-15, 0, 15], yticks=[-20, 0, 20])
    ax.set_title(title, fontsize=16)
    ax.tick_params(labelsize=13)
for i in range(2):
    axes[1, i].set_xlabel("$x$", fontsize=14)
    axes[i, 0].set_ylabel("$y$", fontsize=14)
report.glue_figure("headline", fig)

# %% [markdown]
# ```{glue:figure} headline
# :name: fig-headline
# :alt: Four fits to the same points on a rising wave. All follow the points. Beyond them the single plain network has no band and the BNN a thin one, while the ten plain networks and the ten partial networks both have wide bands.
#
# Means and 90% bands on $f_3$ (dashed), after 6,000 steps with the code's settings. The wide band beyond the data appears with or without Bayesian weights: it comes
# from members that disagree.
# ```

# %% tags=["hide-input"]
results = pd.concat([short.assign(training="600 steps"), long.assign(training="6,000 steps")])
keys = ["reading", "training", "model", "size", "region", "seed"]
by_seed = results.groupby(keys).mean(numeric_only=True)
CONDITIONS = [
    (reading, training) for reading in PAPERS for training in ("600 steps", "6,000 steps")
]
theirs, later, printed = CONDITIONS[:3]
SETTINGS = {"notebook": "the code's", "printed": "the text's", "scaled": "ours"}
NAMES = {"NN": "plain network", "NN ensemble": "plain ensemble"}
NAMES |= {name: f"{name} ensemble" for name in ("10%", "25%", "50%")}
WHERE = {"inside": "among the data", "outside": "beyond the data"}


def get(column, condition, model, region, size=10, table=by_seed):
    """One value a seed."""
    size = size if model.partition(",")[0] in FRACTIONS else 1
    return table.loc[(*condition, model, size, region), column]


COMPARED = {"NN": "NN", "NN ensemble": "NN ensemble", "10%": "10%", "second BNN": "BNN"}
PANELS = {theirs: "Code, 600", later: "Code, 6,000", printed: "Text, 600"}
fig, axes = report.figure(1, 3, height=2.6, sharey=True)
for ax, (condition, title) in zip(axes, PANELS.items(), strict=True):
    for model, like in COMPARED.items():
        values = get("Wasserstein to BNN", condition, model, "inside")
        ax.barh(
            NAMES.get(model, model), values.mean(), xerr=values.sem(), color=report.COLORS[like]
        )
    ax.set_title(title)
axes[0].invert_yaxis()
fig.supxlabel("distance to the BNN, among the data", fontsize="medium")
report.glue_figure("likeness", fig)

# %% [markdown]
# ```{glue:figure} likeness
# :name: fig-likeness
# :alt: Three panels of four bars. In the first the plain ensemble, the 10% ensemble and the second BNN are about equal. In the second the 10% ensemble matches the second BNN and beats the plain ensemble. In the third only the second BNN is near.
#
# The 10% ensemble should match the second BNN, and beat the plain ensemble. Titles give the settings and the steps, and each panel has its own scale. Black lines are standard errors over the seeds.
# ```


# %% tags=["hide-cell"]
def typical(column, condition, model, region):
    return get(column, condition, model, region).mean()


def gain(column, worse, better, region):
    return lambda c: get(column, c, worse, region) - get(column, c, better, region)


def against_second_bnn(c):
    tenth, second = (get("Wasserstein to BNN", c, m, "inside") for m in ("10%", "second BNN"))
    return tenth / second


for key, (condition, model) in {
    "tenth": (theirs, "10%"),
    "second": (theirs, "second BNN"),
    "plain": (theirs, "NN ensemble"),
    "later-tenth": (later, "10%"),
    "later-second": (later, "second BNN"),
    "later-plain": (later, "NN ensemble"),
}.items():
    report.glue(key, typical("Wasserstein to BNN", condition, model, "inside"), ".2f")

same_functions = short.query(
    "function in @FEW and reading == 'notebook' and region == 'inside' and size == 10"
)
early = same_functions.groupby("model")["Wasserstein to BNN"].mean()
early_lead = early["NN ensemble"] - early["10%"]
later_lead = gain("Wasserstein to BNN", "NN ensemble", "10%", "inside")(later).mean()
report.glue("early-lead", early_lead, ".2f")
report.glue("later-lead", later_lead, ".2f")
if run.gives_verdicts:
    assert against_second_bnn(printed).mean() > 5 and against_second_bnn(later).mean() < 1.25
    near = [
        typical("Wasserstein to BNN", theirs, m, "inside")
        for m in ("10%", "second BNN", "NN ensemble")
    ]
    assert max(near) < 1.2 * min(near)
    assert later_lead > max(early_lead, 0)
    assert gain("mean to BNN", "10%", "50%", "all")(printed).mean() > 0
    for c in CONDITIONS:
        assert typical("std", c, "10%", "outside") > 4 * typical("std", c, "BNN", "outside")

# %% [markdown] tags=["finding"]
# **After 600 steps, the likeness is mostly averaging.** With the code's settings the 10% ensemble is {glue:text}`tenth` from the BNN, as near as a second
# BNN ({glue:text}`second`). But so is the plain ensemble ({glue:text}`plain`).
#
# **Longer training lets the Bayesian weights show.** After 6,000 steps the 10% ensemble is at {glue:text}`later-tenth` and a second BNN at {glue:text}`later-second`,
# but the plain ensemble at {glue:text}`later-plain`. On the same two functions, the 10% ensemble's lead over the plain one grows from {glue:text}`early-lead` to {glue:text}`later-lead`.
#
# **With the text's settings there is no likeness.** The narrow prior flattens the BNN, while the ensemble's point weights, which have no prior, escape it.
#
# Beyond the data even two BNNs can be several units apart, so a picture of one run could come out either way ({ref}`all the distances <likeness-tables>`).

# %% [markdown]
# (hmc)=
# ## The exact posterior, by Hamiltonian Monte Carlo
#
# Even a perfect copy of the BNN might not be what we want. In {doc}`chapter 1 <01_points_to_posteriors>`, mean-field got the band wrong for a mere line. To
# learn which model is *right*, we need the posterior itself, $\pi(w) = p(w \mid \D)$.
#
# We can evaluate $\log \pi(w)$ up to a constant: it is the log-likelihood plus the log-prior. That is enough for *Markov chain Monte Carlo* (MCMC), which wanders through the
# space of weights so that, in the long run, it spends time in each region in proportion to $\pi$. The sequence of positions is a *chain*, and we use them as draws. MCMC is
# slow, but its error vanishes as the chain grows.
#
# (hmc-from-scratch)=
# ### HMC from scratch
#
# We build the sampler on chapter 1's line, whose posterior we know from {eq}`exact-posterior`.
#
# The simplest rule is a random walk {cite:p}`metropolis1953`. Propose a small step from $w$ to $w'$. Go there with probability $\min(1, \pi(w') / \pi(w))$, and otherwise stay
# and count $w$ again. The unknown constant cancels in the ratio. But our posterior is a long, narrow valley. Steps must be as small as the valley is narrow, and since random steps keep undoing
# each other, $n$ of them cover only about $\sqrt n$ times the length of one.
#
# The cure is momentum. Picture $-\log \pi$ as a landscape, and the weights as a puck that slides on it without friction. Give the puck a random kick. It swings from wall to wall, but
# *along* the valley it keeps going. After a while, note where it is, and kick it again. That is *Hamiltonian Monte Carlo*, or HMC {cite:p}`duane1987,neal2011`.

# %% tags=["hide-input"]
generator = torch.Generator().manual_seed(0)  # chapter 1's eight points, whatever the seed
line_x = torch.linspace(0.5, 2.5, 8, dtype=torch.float64)
line_y = 0.8 * line_x - 0.5 + 0.5 * torch.randn(8, generator=generator, dtype=torch.float64)
Phi = torch.stack([line_x, torch.ones_like(line_x)], 1)


def log_posterior(w):  # w is [chains, 2]; the noise has std 0.5, and the prior std 1
    return -((w @ Phi.T - line_y) ** 2).sum(1) / (2 * 0.5**2) - (w**2).sum(1) / 2


Lambda = Phi.T @ Phi / 0.5**2 + torch.eye(2)
exact_mean, exact_covariance = torch.linalg.solve(Lambda, Phi.T @ line_y / 0.5**2), Lambda.inverse()

fig, axes = report.figure(1, 2, height=3.3, sharex=True, sharey=True)
angle = torch.linspace(0, 2 * np.pi, 100, dtype=torch.float64)
root = torch.linalg.cholesky(exact_covariance)
ring = torch.stack([angle.cos(), angle.sin()], 1) @ root.T
origin = exact_mean - 1.6 * root[:, 0]

walk = [origin]
for move in 0.1 * torch.randn(40, 2, generator=generator, dtype=torch.float64):
    here, there = log_posterior(torch.stack([walk[-1], walk[-1] + move]))
    chance = torch.rand((), generator=generator, dtype=torch.float64)
    walk.append(walk[-1] + move * (chance < (there - here).exp()))
axes[0].plot(*torch.stack(walk).T, "o-", color=report.COLORS["10%"], markersize=3, linewidth=1)

motion = torch.zeros(4, 4, dtype=torch.float64)  # on a Gaussian, the puck's motion is linear
motion[:2, 2:], motion[2:, :2] = torch.eye(2), -Lambda
flows, position = torch.linalg.matrix_exp(0.02 * torch.arange(51.0)[:, None, None] * motion), origin
for kick in torch.randn(4, 2, generator=generator, dtype=torch.float64):
    path = exact_mean + (flows @ torch.cat([position - exact_mean, kick]))[:, :2]
    axes[1].plot(*path.T, "o-", color=report.COLORS["HMC"], markersize=3, markevery=5, linewidth=1)
    position = path[-1]
    axes[1].plot(*position, "o", color=report.COLORS["BNN"], markersize=7, zorder=3)
for ax, title in zip(axes, ["Random walk: 40 steps", "HMC: 4 paths of 10 steps"], strict=True):
    for radius in (1, 2):
        ax.plot(*(exact_mean + radius * ring).T, color="#999999", linewidth=0.8, zorder=0)
    ax.plot(*origin, "s", color=report.COLORS["truth"], markersize=6)
    ax.set(title=title, xlabel="slope $w_1$")
axes[0].set_ylabel("intercept $w_2$")
report.glue_figure("puck", fig)

# %% [markdown]
# ```{glue:figure} puck
# :name: fig-puck
# :alt: Two panels with the same long, tilted ellipses. On the left a jagged walk stays in the part of the ellipse where it began. On the right four smooth, wavy paths run along its length.
#
# Two ways to explore the line's posterior, from the black square. HMC keeps only the end of each path (large dots).
# ```
#
# **The motion.** Give the weights a *momentum* $r$. The puck's total energy, or *Hamiltonian*, is its height plus its kinetic energy:
#
# $$
# H(w, r) = -\log \pi(w) + \tfrac12 |r|^2.
# $$ (hamiltonian)
#
# Under the density proportional to $e^{-H} = \pi(w)\, e^{-|r|^2 / 2}$, $w$ follows the posterior and $r$ is independent Gaussian noise. So we sample the pair, and throw $r$ away. Both of
# our moves leave that density as it is. The kick draws $r$ afresh. The slide follows Newton's laws, $dw/dt = r$ and $dr/dt = F(w)$, with the *force* $F = \nabla \log \pi$. It conserves energy and volume, so it only trades one state for another that is equally probable.
#
# A computer follows the motion in steps of some size $\varepsilon$. The *leapfrog* step gives half a push, a whole move, and the other half of the push:
#
# $$
# \begin{aligned}
# r &\leftarrow r + \tfrac\varepsilon2 F(w), \\
# w &\leftarrow w + \varepsilon r, \\
# r &\leftarrow r + \tfrac\varepsilon2 F(w).
# \end{aligned}
# $$ (leapfrog)
#
# Like the true motion it is *reversible*: negate $r$, and it retraces its path. And it *preserves volume*: each update shifts one variable by a function of the other, which shears
# a region of $(w, r)$ without changing its size. We check both.


# %%
def leapfrog(F, w, r, step_size, steps):
    push = F(w)
    for _ in range(steps):
        r = r + step_size / 2 * push
        w = w + step_size * r
        push = F(w)
        r = r + step_size / 2 * push
    return w, r


def slide_and_turn(state):  # under the force of the density exp(-w^4 / 4)
    w, r = leapfrog(lambda w: -(w**3), *state, step_size=0.3, steps=10)
    return torch.stack([w, -r])


state = torch.tensor([1.0, 0.5], dtype=torch.float64)
back = slide_and_turn(slide_and_turn(state))
volume = torch.autograd.functional.jacobian(slide_and_turn, state).det().abs()
print(f"there and back: {back[0]:.3f}, {back[1]:.3f}; volume times {volume:.3f}")
assert_close(back, state)
assert abs(volume - 1) < 1e-12

# %% [markdown]
# **The correction.** Leapfrog steps conserve energy only approximately. To remove that error, treat the end of the path as a proposal, and accept it with probability
#
# $$
# \min\big(1,\, e^{H_{\text{start}} - H_{\text{end}}}\big).
# $$ (metropolis)
#
# Why is this exact? If the chain has the density $e^{-H}$, the probability that flows from start to end is proportional to $e^{-H_{\text{start}}}$ times {eq}`metropolis`,
# which is $\min(e^{-H_{\text{start}}}, e^{-H_{\text{end}}})$. The reversed path joins regions of the same volume, and carries just as much back. So the density stays as it is. This is called *detailed balance*.
#
# That is the whole algorithm. We run many chains at once, and vary the number of steps, lest a path always end where it began. A chain's first
# draws still remember its start, so we drop them as *warm-up*.


# %%
def hmc(log_prob, w, *, draws, step_size, steps):
    def F(w):
        w = w.detach().requires_grad_()
        return torch.autograd.grad(log_prob(w).sum(), w)[0]

    def energy(w, r):
        return -log_prob(w) + (r**2).sum(1) / 2

    chain = []
    for length in torch.randint(1, steps + 1, (draws,)):
        r = torch.randn_like(w)  # the kick
        new_w, new_r = leapfrog(F, w, r, step_size, length)  # the slide
        accept = torch.rand(len(w)) < (energy(w, r) - energy(new_w, new_r)).exp()
        w = torch.where(accept[:, None], new_w, w)  # a rejected chain stays where it was
        chain.append(w)
    return torch.stack(chain)  # [draws, chains, weights]


start = torch.zeros(500, 2, dtype=torch.float64)
ours = hmc(log_posterior, start, draws=80, step_size=0.12, steps=10)[20:].flatten(0, 1)
for name, covariance in {"HMC": ours.T.cov(), "exact": exact_covariance}.items():
    stds = covariance.diag().sqrt()
    print(
        f"{name}: stds {stds[0]:.2f}, {stds[1]:.2f}; correlation {covariance[0, 1] / stds.prod():.2f}"
    )
assert_close(ours.T.cov(), exact_covariance, atol=0, rtol=0.1)

# %% tags=["hide-cell"]
packaged = pb.samplers.hmc(log_posterior, start, draws=60, warmup=30, steps=10, seed=seed).draws
for draws in (ours, packaged.flatten(0, 1)):
    assert_close(draws.mean(0), exact_mean, atol=0.03, rtol=0)
    variances = torch.linalg.eigvalsh(draws.T.cov())  # across the valley, and along it
    assert_close(variances, torch.linalg.eigvalsh(exact_covariance), atol=0, rtol=0.1)

# %% [markdown]
# HMC recovers the correlation that mean-field lost. The package's {func}`~pbnn_core.samplers.hmc` is the same algorithm, and tunes $\varepsilon$ during the warm-up.
#
# ### Has the chain run long enough?
#
# The worst danger is a posterior with several *modes*, or peaks, with improbable ground between them. The chain then describes one mode only, and nothing looks wrong. So we
# run several chains from different starts. If they agree, they have *mixed*.

# %% tags=["hide-input"]
offset = torch.tensor([1.0] * 4 + [6.0] * 4)  # four chains for each of two densities


def two_modes(w):  # unit Gaussians at -offset and +offset
    return torch.logaddexp(-((w[:, 0] - offset) ** 2) / 2, -((w[:, 0] + offset) ** 2) / 2)


start = torch.tensor([[-6.0], [-2.0], [2.0], [6.0]]).repeat(2, 1)
near, apart = hmc(two_modes, start, draws=150, step_size=0.8, steps=4)[..., 0].chunk(2, 1)
assert pb.samplers.r_hat(near) < 1.1 and pb.samplers.r_hat(apart) > 1.5

fig, axes = report.figure(1, 2, height=2.5, sharey=True)
for ax, chains, title in zip(axes, (near, apart), ("Mixed", "Not mixed"), strict=True):
    ax.plot(chains, linewidth=0.7)
    ax.set(xlabel="draw", title=f"{title}: $\\hat R$ = {pb.samplers.r_hat(chains):.2f}")
axes[0].set_ylabel("$w$")
report.glue_figure("mixing", fig)

# %% [markdown]
# ```{glue:figure} mixing
# :name: fig-mixing
# :alt: Two panels with four chains each, against the number of the draw. On the left all four overlap in one band. On the right they form two separate bands, and none crosses.
#
# Four chains on a mixture of two Gaussians, with centres at ±1 (left) and ±6 (right).
# ```
#
# The statistic $\hat R$ {cite:p}`gelman1992` puts a number on this. Cut each chain into two halves of $n$ draws. Let $V$ be the mean variance within a half, and $B$ the variance of
# the halves' means. $\hat R$ compares the std of all draws with that within a half:
#
# $$
# \hat R = \sqrt{\frac{n - 1}{n} + \frac{B}{V}}.
# $$ (r-hat)
#
# It is near 1 if each half has seen all that the others have, and we ask for less than 1.05. The package works on the draws' ranks {cite:p}`vehtari2021`, which changes little for Gaussian draws.

# %%
chains = torch.randn(1000, 4) + 0.4 * torch.arange(4)  # four chains that disagree a little
halves = torch.cat(chains.chunk(2), 1)
by_hand = (499 / 500 + halves.mean(0).var() / halves.var(0).mean()).sqrt()
print(f"by hand {by_hand:.2f}, the package {pb.samplers.r_hat(chains):.2f}")
assert abs(pb.samplers.r_hat(chains) - by_hand) < 0.01

# %% [markdown]
# Successive draws are correlated. The *effective sample size* (ESS) says how many independent ones would do as well. It takes the place of $S$ in the Monte Carlo error of chapter 1.
#
# (against-hmc)=
# ## How near is either to the exact posterior?
#
# {class}`~pbnn_core.HMCReference` runs the sampler on all the weights of a network. We start eight chains from different trained networks, and compute $\hat R$ on their *predictions*,
# since different weights can give the same function.
#
# Neither version of the paper's settings suits this test. With the code's, the chains do not mix. With the text's, the prior is so narrow that even the exact posterior misses the data
# ({ref}`diagnostics <hmc-diagnostics>`). So we use *our settings*, which are what one would choose in practice: inputs divided by 15, a prior std of 1, and the true noise std of 0.5. We train for 6,000 steps.

# %% tags=["hide-input"]
has_reference = results[results["Wasserstein to HMC"].notna()].groupby(keys).mean(numeric_only=True)
narrow, scaled = ("printed", "6,000 steps"), ("scaled", "6,000 steps")


def judged(column, condition, model, region="inside"):
    """One value a seed, from the data sets on which HMC mixed."""
    return get(column, condition, model, region, table=has_reference)


everyone = {model: NAMES.get(model, model) for model in ["HMC", "BNN", *FRACTIONS]}
four = dict(list(everyone.items())[:4])
shown = bands[bands["reading"] == "scaled"]
shown = shown[shown["seed"] == shown["seed"][shown["model"] == "HMC"].min()].set_index("model")
inside = REGIONS["inside"][:, 0].numpy()
fig, axes = report.figure(2, 2, height=4.2, sharex=True, sharey=True)
for ax, (model, title) in zip(axes.flat, four.items(), strict=True):
    report.band(ax, xs[inside], *(shown.loc[model, "band"][..., 0] - true_curve)[:, inside], model)
    ax.axhline(0, color=report.COLORS["truth"], linewidth=0.8)
    ax.set_title(title)
fig.supxlabel("$x$", fontsize="medium")
fig.supylabel("prediction minus the true function", fontsize="medium")
report.glue_figure("posteriors", fig)

# %% [markdown]
# ```{glue:figure} posteriors
# :name: fig-posteriors
# :alt: Four bands around a zero line. HMC's holds the line. The BNN's is over three times as wide. The plain ensemble's is thin and often misses the line. The 10% ensemble's is like HMC's.
#
# The 90% bands on $f_3$, with the true function subtracted. A good band holds the black line at nine inputs in ten, and is no wider than that takes.
# ```


# %% tags=["hide-input"]
def score_table(condition, models, region, title):
    def row(model):
        columns = {"distance to HMC": "Wasserstein to HMC", "std": "std"}
        cells = {name: judged(column, condition, model, region) for name, column in columns.items()}
        cells = {name: report.mean_and_error(values) for name, values in cells.items()}
        holds = 100 * judged("covers", condition, model, region)
        return cells | {"holds the truth, %": report.mean_and_error(holds, ".0f")}

    report.table(pd.DataFrame({label: row(m) for m, label in models.items()}).T, title=title)


six = {model: label for model, label in everyone.items() if model != "BNN ensemble"}
score_table(scaled, six, "inside", "Among the data, in units of y, ± the standard error over seeds")

# %% tags=["hide-cell"]
named = {"hmc": "HMC", "bnn": "BNN", "tenth": "10%", "plain": "NN ensemble"}
named |= {"longer": "10%, longer", "decay": "NN ensemble, decay"}
to_exact, covers, stds = (
    pd.Series({key: judged(column, scaled, model).mean() for key, model in named.items()})
    for column in ("Wasserstein to HMC", "covers", "std")
)
for key in named:
    report.glue(f"{key}-to-hmc", to_exact[key], ".2f")
    report.glue(f"{key}-covers", covers[key], ".0%")
report.glue("narrow-covers", judged("covers", narrow, "HMC").mean(), ".0%")
if run.gives_verdicts:
    errors = {model: judged("error", narrow, model).mean() for model in four}
    assert min(errors["HMC"], errors["BNN"]) > 1.5 * max(errors["10%"], errors["NN ensemble"])
    assert judged("covers", narrow, "HMC").mean() < 0.3
    assert 2 * stds["plain"] < stds["hmc"] < stds["bnn"] / 2
    assert to_exact["tenth"] < to_exact["plain"] < to_exact["bnn"]
    assert by_seed.xs("outside", level="region")["covers"].groupby(keys[:4]).mean().max() < 0.3
if run.profile == "full":
    assert covers["tenth"] > 0.8 > 0.6 > covers["longer"]
    assert to_exact["longer"] > max(1.4 * to_exact["tenth"], to_exact["decay"])
    assert covers["decay"] < 0.5 and judged("std", scaled, "10%, decay").mean() > stds["tenth"]
    errors = [judged("error", scaled, model).mean() for model in ("NN ensemble, decay", "10%")]
    assert errors[0] < errors[1]

# %% [markdown] tags=["finding"]
# **The BNN is not worth imitating.** Its band is far too wide, and the plain ensemble's far too narrow. The 10% ensemble lies between them, only {glue:text}`tenth-to-hmc` from HMC.
#
# **But that depends on when training stops.** After 6,000 steps its band holds the true function at {glue:text}`tenth-covers` of the inputs, and after 24,000 at only {glue:text}`longer-covers`.
# {doc}`The next chapter <05_when_the_band_collapses>` explains why, and shows that a prior on the point weights slows the fall.

# %% [markdown]
# ## What to use when

# %% [markdown] tags=["finding"]
# - **To judge an approximation**, compare it with HMC on a problem that is small enough to sample, and beside a plain ensemble. Check $\hat R$ first.
# - **Give each member its own start.** Members differ mostly by their starting weights, and hardly by their masks ({ref}`member-variance`).
# - **Do not use a partial ensemble to save time.** Every member still multiplies by every weight. Ten take {glue:text}`ensemble-time` times one BNN's time, and
#   {glue:text}`ensemble-memory` times its memory ({ref}`cost`).
# - **Do not trust any of these bands far from the data**, not even HMC's. These networks level off there, and cannot continue a trend.

# %% [markdown]
# ## Exercises
#
# **1.** Make our `hmc` accept every proposal. Which way is the result wrong? Take $\pi = \N(0, s^2)$, and show that a leapfrog step conserves
# $r^2 / 2 + (1 - \varepsilon^2 / 4 s^2)\, w^2 / 2 s^2$ exactly.
#
# ```{dropdown} Solution
# With $a = \varepsilon^2 / 2 s^2$, a step gives $w' = (1 - a)\, w + \varepsilon r$ and $r' = (1 - a)\, r - \varepsilon (1 - a/2)\, w / s^2$. Substitute these, and the
# cross terms cancel. So the chain samples a Gaussian of variance $s^2 / (1 - \varepsilon^2 / 4 s^2)$, which is too wide. For $\varepsilon > 2 s$ the path blows up: the narrowest direction limits the step.
# ```
#
# **2.** All eight chains start from the same trained network, and $\hat R$ is 1.01. What could still be wrong?
#
# ```{dropdown} Solution
# They may all be in one mode. $\hat R$ cannot see a mode that no chain visits.
# ```
#
# **3.** By {eq}`averaging`, how much nearer to a plain network is the mean of ten others than a single other? Train 40 plain networks on $f_3$, and check.

# %% tags=["solution"]
x, y = pb.datasets.toy("f3", reading="notebook", seed=seed)
plain = pb.PartialBayes(
    lambda: pb.mlp(1, 20, 20, 1, activation="rbf", weight_std=1.0),
    fraction=0,
    members=40,
    likelihood=pb.GaussianLikelihood(0.1),
    inference="mean_field",
    seed=seed,
)
pb.fit(plain, x, y, steps=run.size(quick=5, full=600), lr=0.005, seed=seed, progress=False)
ten, others = plain(torch.linspace(-30, 30, 100)[:, None])[0].detach().split([10, 30])
ratio = (ten.mean(0) - others).square().mean() / (ten[:, None] - others).square().mean()
print(f"ratio of squared distances {ratio:.2f}, predicted {(1 / 10 + 1) / 2:.2f}")
if run.gives_verdicts:
    assert 0.35 < ratio < 0.8

# %% [markdown] tags=["solution"]
# With $\mu_a = \mu_b$ and $V_a = V_b$, the squared distance falls from $2 V_b$ to $1.1\, V_b$, with no Bayesian weight anywhere.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`neal2011` is the standard account of HMC, and {cite:t}`betancourt2017` a conceptual introduction.
# - The No-U-Turn Sampler of {cite:t}`hoffman2014` chooses the length of each path for you.
# - {cite:t}`izmailov2021` run HMC on modern architectures, to learn what their posteriors are like.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (experiment)=
# ### Settings
#
# | Settings | Prior std | Assumed noise std | Inputs |
# |---|---|---|---|
# | The text's | 0.082 | 0.5, the true one | random, in $[-15, 15]$ |
# | The code's | 3.3 | 0.1 | evenly spaced, in $[-15, 15]$ |
# | Ours | 1 | 0.5, the true one | evenly spaced, and divided by 15 |
#
# | | Short training | Long training |
# |---|---|---|
# | Steps | 600, or 1,000 on one function, as in the paper | 6,000 |
# | Learning rate | 0.005 | from 0.01 down to 0, along a cosine |
# | Weight draws a step | 3 (the authors use 10) | 1 |
# | Functions | all six | $f_2$ and $f_3$ |
#
# Each measure is averaged over the functions, and "±" is its standard error over five seeds, each with new data. *Among the data* is $[-15, 15]$, and *beyond the data* the
# rest of $[-30, 30]$. The `paper` profile has ten seeds, 10 draws a step in short training, and longer runs on all six functions.
#
# (likeness-tables)=
# ### Distances to the BNN

# %% tags=["hide-input"]
models = ["second BNN", "NN", "NN ensemble", "10%", "50%"]
for region, where in WHERE.items():
    cells = {
        (SETTINGS[c[0]], c[1]): [
            report.mean_and_error(get("Wasserstein to BNN", c, m, region)) for m in models
        ]
        for c in CONDITIONS
    }
    title = f"Distance to the BNN {where}, by settings and steps, in units of y (lower is nearer)"
    report.table(pd.DataFrame(cells, models).rename(NAMES), title=title)

fig, axes = report.figure(1, 2, height=3.3)
sizes = sorted(set(short["size"][short["model"] == "10%"]))
panels = {"Means": ("mean to BNN", "inside"), "Stds": ("spread to BNN", "outside")}
for ax, (part, (column, region)) in zip(axes, panels.items(), strict=True):
    for model, marker, shift in (("NN ensemble", "s", 0.96), ("10%", "o", 1.04)):
        values = [get(column, theirs, model, region, size) for size in sizes]
        mean, _, high = np.array([report.confidence_interval(v) for v in values]).T
        style = {"color": report.COLORS[model], "marker": marker, "label": NAMES[model]}
        ax.errorbar(shift * np.array(sizes), mean, np.nan_to_num(high - mean, posinf=0), **style)
    second = typical(column, theirs, "second BNN", region)
    ax.axhline(second, color=report.COLORS["BNN"], linestyle="--", label="second BNN")
    ax.set(xscale="log", ylim=(0, None), xlabel="members", title=f"{part}, {WHERE[region]}")
    ax.set_xticks(sizes, sizes)
    ax.minorticks_off()
axes[0].set_ylabel("distance to the BNN")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("by-size", fig)

# %% [markdown]
# ```{glue:figure} by-size
# :name: fig-by-size
# :alt: Two panels of distance to the BNN against the number of members. The curves of the plain and the 10% ensemble nearly coincide in both. On the left they fall below a second BNN's level, and on the right they rise far above it.
#
# What adding members does, after 600 steps with the code's settings. The bars are 95% intervals over seeds.
# ```

# %% [markdown] tags=["finding"]
# More members bring the mean nearer to the BNN's, as {eq}`averaging` says, but beyond the data they take the std further from it.

# %% [markdown]
# The paper's figure 4 shows means over $[-30, 30]$, so the {ref}`ledger <ledger>` tests its first two claims on those. "As near as a second BNN" allows a quarter more. These measures and ranges were chosen
# after trial runs.


# %% tags=["hide-cell"]
IN_WORDS = {
    "notebook": "the settings of the authors' code",
    "printed": "the settings of the paper's text",
}


def under_each(measure):
    return {f"{IN_WORDS[c[0]]}, {c[1]}": measure(c) for c in CONDITIONS}


def nearer_the_bnn(c):
    gaps = [
        get("mean to NN", c, model, "all", size) - get("mean to BNN", c, model, "all", size)
        for model, size in {"10%": 10, "25%": 6, "50%": 3}.items()
    ]
    return sum(gaps) / 3


verdicts = {}
verdicts["resemble"] = report.claim(
    run,
    "likeness",
    "An ensemble of partly Bayesian networks predicts more like a fully Bayesian network than like a plain one.",
    source="paper",
    measure="how much nearer its mean is to the Bayesian network's, in units of y",
    values=under_each(nearer_the_bnn),
    above=0,
)
verdicts["fraction"] = report.claim(
    run,
    "likeness",
    "The more of an ensemble's weights are Bayesian, the more it predicts like a fully Bayesian network.",
    source="paper",
    measure="how much nearer its mean is at 50% than at 10%, in units of y",
    values=under_each(gain("mean to BNN", "10%", "50%", "all")),
    above=0,
)
verdicts["tenth"] = report.claim(
    run,
    "likeness",
    "Among the data, ten networks that are 10% Bayesian come as near to a fully Bayesian network as a second such network does.",
    source="paper",
    measure="their Wasserstein distance, as a multiple of the second network's",
    values=under_each(against_second_bnn),
    below=1.25,
    log=True,
)
verdicts["control"] = report.claim(
    run,
    "likeness",
    "Among and beyond the data together, ten networks that are 10% Bayesian come nearer to a fully Bayesian network than ten plain ones do.",
    source="book",
    measure="how much nearer, by Wasserstein distance, in units of y",
    values=under_each(gain("Wasserstein to BNN", "NN ensemble", "10%", "all")),
    above=0,
)
if run.gives_verdicts:
    assert verdicts["resemble"] == "does not hold" and verdicts["tenth"] == "holds under conditions"

# %% [markdown]
# (hmc-diagnostics)=
# ### The sampler's diagnostics
#
# Paths have up to 400 steps, or 64 with the text's settings. A run has mixed if $\hat R < 1.05$ at every input. It starts with 200 draws a chain, and is repeated at four times the length, up to 3,200. Nothing is
# judged against a run that has not mixed by then. With the code's settings we sample one data set, with 400 draws a chain, for the paper's network and two smaller ones. A *divergence* is a path whose energy blew up.


# %% tags=["hide-input"]
def hard_case(widths, seed):
    options = {"fraction": 0.5, "members": 8, "build": lambda: network(widths)}
    model, _ = trained("notebook", "f3", seed, steps=LONG, **options)
    return sampled(model, "notebook", "f3", seed, lengths=[400])[1]


hard = pb.runs.sweep(
    hard_case, {"widths": [WIDTHS, (10,), (3,)]}, seeds=[seed], name="hard-posteriors"
)

exact = long[long["reading"] != "notebook"].drop_duplicates(["reading", "function", "seed"])
exact = exact.assign(network="-".join(map(str, (1, *WIDTHS, 1))))
hard["network"] = ["-".join(map(str, (1, *widths, 1))) for widths in hard["widths"]]
health = pd.concat([exact, hard.assign(reading="notebook")], ignore_index=True)
health["mixed"] = health["largest R-hat"] < 1.05
how = {"draws a chain": "max", "largest R-hat": "max", "smallest ESS": "min", "divergences": "sum"}
grouped = health.groupby(["reading", "network"], sort=False)
mixing = grouped.agg(how).astype({"draws a chain": int, "smallest ESS": int, "divergences": int})
mixing["runs mixed"] = grouped["mixed"].agg(lambda mixed: f"{mixed.sum()} of {len(mixed)}")
title = "HMC, by settings and layer widths: the worst of all runs, and total divergences"
report.table(mixing.rename(SETTINGS).rename_axis([None, None]), title=title)

mixed = health.groupby("reading")["mixed"].sum()
if run.gives_verdicts:
    assert mixed["notebook"] == 0 and min(mixed["scaled"], mixed["printed"]) >= len(seeds)

# %% [markdown]
# ### Distances to the exact posterior
#
# *Weight decay* gives the point weights the Bayesian weights' prior.

# %% tags=["hide-input"]
VARIANTS = {"": "6,000 steps", ", longer": "24,000 steps", ", decay": "weight decay"}
models = {"HMC": "HMC"} | {
    model + variant: f"{everyone[model]}, {training}"
    for model in ("BNN", "BNN ensemble", "10%", "NN ensemble")
    for variant, training in VARIANTS.items()
    if model + variant in set(long["model"])
}
score_table(scaled, models, "inside", "Our settings, among the data, in units of y")
score_table(scaled, four, "outside", "Our settings, 6,000 steps, beyond the data, in units of y")
score_table(
    narrow, four, "inside", "The text's settings, 6,000 steps, among the data, in units of y"
)
errors = {
    SETTINGS[c[0]]: {name: report.mean_and_error(judged("error", c, m)) for m, name in four.items()}
    for c in (scaled, narrow)
}
title = "Root mean square error from the true function among the data, by settings, in units of y"
report.table(pd.DataFrame(errors), title=title)

# %% [markdown] tags=["finding"]
# With the text's settings, the exact band holds the true function at only {glue:text}`narrow-covers` of the inputs, so the fault lies with the prior and not with variational inference.
# With ours, plain networks with weight decay have a smaller error than the 10% ensemble, and are {glue:text}`decay-to-hmc` from HMC. The 10% ensemble is at {glue:text}`longer-to-hmc` after 24,000 steps.

# %% [markdown]
# ### Has training converged?


# %% tags=["hide-input"]
def final_loss(reading, steps, seed):
    _, history = trained(reading, "f3", seed, steps=steps, fraction=1, members=3)
    return {"loss": history.loss[-max(len(history.loss) // 50, 1) :].mean()}


lengths = {0: "600 steps", LONG: "6,000 steps", 4 * LONG: "24,000 steps"}
grid = {"reading": list(READINGS), "steps": lengths}
losses = pb.runs.sweep(final_loss, grid, seeds=[seed], name="final-losses")
losses = losses.pivot(index="reading", columns="steps", values="loss").rename(columns=lengths)
title = "The BNN's final loss on the rising wave, by settings, in nats (compare along a row)"
report.table(losses.rename(SETTINGS).rename_axis(index=None, columns=None), ",.0f", title=title)
if run.profile == "full":
    fall = 1 - losses["24,000 steps"] / losses["6,000 steps"]
    assert fall["printed"] < 0.01 and fall[["notebook", "scaled"]].min() > 0.1
    assert (losses["600 steps"] > 1.2 * losses["6,000 steps"]).all()

# %% [markdown] tags=["finding"]
# After the paper's 600 steps nothing has converged, and after 6,000 only the BNN with the text's settings has.

# %% [markdown]
# (member-variance)=
# ### Why members differ
#
# The paper uses an ensemble because a random mask makes a random model. But a member's starting weights are random too, and so is its Monte Carlo noise. We train every pairing of 20 masks (of 10%) with
# 3 starts, twice, for 600 steps. An *analysis of variance* splits the mean prediction $f_{abc}$, for mask $a$, start $b$ and repeat $c$, into uncorrelated effects:
#
# $$
# \begin{aligned}
# f_{abc} &= \mu + A_a + B_b \\
# &\quad + (AB)_{ab} + C_{abc}, \\
# \Var f &= V_A + V_B + V_{AB} + V_C.
# \end{aligned}
# $$ (variance-split)
#
# The two repeats differ only by $C$, which gives $V_C$. Average them, and subtract the means of each mask and each start: what is left has variance $V_{AB} + V_C / 2$. A mask's mean over the three starts has
# $V_A$ plus a third of that, and likewise for a start's mean. The folded cell tries this on effects of known variance.


# %% tags=["hide-input"]
def split_variance(f):  # [masks, starts, repeats, inputs]
    masks, starts, repeats = f.shape[:3]
    noise, cells = f.var(2).mean(), f.mean(2)
    left = cells - cells.mean(0) - cells.mean(1, keepdim=True) + cells.mean((0, 1))
    both = left.square().sum((0, 1)).mean() / ((masks - 1) * (starts - 1))
    return {
        "mask": cells.mean(1).var(0).mean() - both / starts,
        "start": cells.mean(0).var(0).mean() - both / masks,
        "mask with start": both - noise / repeats,
        "Monte Carlo": noise,
    }


shapes = [(20, 1, 1), (1, 3, 1), (20, 3, 1), (20, 3, 2)]
known = sum(v**0.5 * torch.randn(*shape, 5000) for v, shape in enumerate(shapes, start=1))
assert_close(
    [v.item() for v in split_variance(known).values()], [1.0, 2.0, 3.0, 4.0], atol=0.15, rtol=0
)


def crossed(reading, function, seed):
    masked = pb.PartialBayes(network, fraction=0.1, members=20, seed=seed).posterior()
    masks = {name: (std > 0).repeat_interleave(6, 0) for name, (_, std) in masked.items()}
    starts = [network() for _ in range(3)]
    order = (starts[member // 2 % 3] for member in range(120))
    options = {"select": masks, "members": 120, "build": lambda: copy.deepcopy(next(order))}
    model, _ = trained(reading, function, seed, **options)
    with torch.no_grad():
        f = model(xs, run.size(quick=2, full=50)).mean(0).view(20, 3, 2, -1)
    parts = split_variance(f)
    row = {name: part / sum(parts.values()) for name, part in parts.items()}
    ensembles = f.unflatten(0, (2, 10)).mean(1)  # the same start, and other masks
    return row | {"kept": ensembles.var(0).mean() / f.var(0).mean()}


shares = pb.runs.sweep(
    crossed, {"reading": PAPERS, "function": FEW}, seeds=seeds, name="variance-shares"
)
shares = shares.groupby(["reading", "seed"]).mean(numeric_only=True)
by_reading = shares.drop(columns="kept").groupby("reading")
percent = by_reading.agg(lambda share: report.mean_and_error(100 * share, "z.1f"))
title = "Sources of the variance between members, by settings, as percentages of it"
report.table(percent.rename_axis(None).rename(SETTINGS), title=title)
verdicts["variance"] = report.claim(
    run,
    "member-variance",
    "An ensemble reduces the variance that comes from choosing the Bayesian weights at random.",
    source="paper",
    measure="that variance for ten networks, as a multiple of one network's",
    values={IN_WORDS[reading]: shares.loc[reading, "kept"] for reading in PAPERS},
    below=1,
    log=True,
)
parts = by_reading.mean()
if run.gives_verdicts:
    assert verdicts["variance"] == "holds" and (parts.idxmax(axis=1) == "start").all()
    assert parts["mask"].abs().max() < 0.05

# %% [markdown] tags=["finding"]
# Averaging over ten masks does cut their variance, as it must. But the start is the main reason why members differ. A mask matters only in combination with a start.

# %% [markdown]
# (cost)=
# ### What it costs
#
# We train each model alone, with the authors' 600 steps of 10 draws. *Variational parameters* are the means and stds of the Bayesian weights. Memory counts the parameters, their gradients, Adam's two running
# averages, and all that one step keeps for backpropagation.

# %% tags=["hide-cell"]
SIZES = {"BNN": (1, 1), "10% member": (0.1, 1), "10% ensemble": (0.1, 10), "50% ensemble": (0.5, 3)}
clock = time.process_time if run.device.type == "cpu" else time.perf_counter


def memory(model, x, y):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.loss(x, y, dataset_size=len(x), samples=10)
    return sum(kept.values()) + 4 * sum(p.nbytes for p in model.parameters())


def cost(seed):
    trained("notebook", "f3", seed, steps=2)  # the first fit of a process is slow
    rows = []
    for name, (fraction, members) in SIZES.items():
        began = clock()
        model, _ = trained("notebook", "f3", seed, samples=10, fraction=fraction, members=members)
        row = {"model": name, "seconds": clock() - began}
        row["kB"] = memory(model, *data("notebook", "f3", seed)) / 1000
        row["variational parameters"] = 2 * sum(model.bayesian_counts)
        rows.append(row | {"all parameters": sum(p.numel() for p in model.parameters())})
    return rows


costs = pb.runs.sweep(cost, {}, seeds=seeds, name="costs", timings=["seconds"], jobs=1)

# %% tags=["hide-input", "nbval-ignore-output"]
costs = costs.set_index(["model", "seed"])
mean_cost = costs.groupby("model", sort=False).mean().rename_axis(None)
mean_cost = mean_cost.astype(dict.fromkeys(mean_cost.columns[1:], int))
mean_cost = mean_cost.rename(columns={"seconds": "time, s", "kB": "memory, kB"})
report.table(mean_cost, title="The cost of training (the ensembles have ten and three members)")
ratios = costs / costs.loc["BNN"]
for name, subject in {
    "10% member": "One network that is 10% Bayesian costs",
    "10% ensemble": "Ten networks that are 10% Bayesian together cost",
}.items():
    verdicts[name] = report.claim(
        run,
        "cost",
        f"{subject} less to train than one fully Bayesian network.",
        source="paper",
        measure="cost, as a multiple of the fully Bayesian network's",
        values={"time": ratios.loc[name, "seconds"], "memory": ratios.loc[name, "kB"].iloc[0]},
        below=1,
        log=True,
    )

cost_of = np.exp(np.log(ratios).groupby("model").mean())
for key, name in {"member": "10% member", "ensemble": "10% ensemble"}.items():
    report.glue(f"{key}-time", cost_of["seconds"][name], ".1f")
    report.glue(f"{key}-memory", cost_of["kB"][name], ".1f")
if run.gives_verdicts:
    assert cost_of["kB"]["10% member"] < 1 < cost_of["kB"]["10% ensemble"]
    assert run.device.type != "cpu" or cost_of["seconds"]["10% ensemble"] > 1

# %% [markdown] tags=["finding"]
# One member takes {glue:text}`member-time` of the BNN's time and {glue:text}`member-memory` of its memory. Ten members do ten times the arithmetic of one. They probably take less than ten times as long only because a
# step of so small a network is mostly overhead, which they share.

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
