# %% [markdown]
# # Which weights should be Bayesian?
#
# {cite:t}`friedman_maz` pick their Bayesian weights at random. That seems wasteful. Some weights are pinned down by the
# data, and some have no effect on any prediction, so surely a careful choice would do better.
#
# The choice is a {ref}`mask <mask>`: one bit for each weight. Part II showed how to differentiate through random bits, so we can
# *learn* the mask by gradient descent. Neither source makes that link. In this chapter we build it, find that the obvious
# objective picks exactly the wrong weights, and mend that. Then we ask whether the result is worth its cost.

# %% [markdown] tags=["finding"]
# Mostly it is not. A learned mask clearly beats a random one on one table of four, and is no nearer to the exact posterior overall. How *many* weights are
# Bayesian matters far more than which, so the paper's blind choice stands.

# %% [markdown]
# You need chapters 1, 2 and 7 from Part I, and chapters 9 and 10 from Part II.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
downloads = ["energy"]

# %% tags=["hide-cell"]
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.distributions import Bernoulli, Normal, kl_divergence
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import estimators, metrics, report

run = pb.runs.start(profile, device, seed)

# %% [markdown]
# (gates)=
# ## A gate on every weight
#
# We cannot try every mask: a network of 100 weights has more than $10^{13}$ ways to choose 10. So we make the mask random, and
# learn its probabilities. For a first phase of training, *every* weight has a mean $\mu_i$, a standard deviation (std) $\sigma_i$,
# and a **gate** $z_i$, which is 1 with probability $p_i$:
#
# $$
# w_i = \mu_i + z_i\, \sigma_i\, \epsilon_i, \qquad z_i \sim \text{Bernoulli}(p_i).
# $$ (gated-weights)
#
# Here $\epsilon_i$ is the standard Gaussian noise of the {ref}`reparameterisation trick <reparameterisation-trick>`. An open gate lets it
# through, and makes the weight Bayesian. A shut gate makes the weight a point. The formula also makes sense for $z_i$ between 0 and 1,
# so Double CV and RODEO can use its derivative in $z$.
#
# We want only a fraction $\rho$ of the $P$ gates to be open, and call that the **budget**. So we learn free numbers $a_i$, and shift
# them all by whatever $\lambda$ makes the probabilities add up:
#
# $$
# p_i = \frac{1}{1 + e^{-(a_i + \lambda)}}, \qquad \sum_i p_i = \rho P.
# $$ (mask-budget)
#
# The sum rises steadily with $\lambda$, so there is one solution, and Newton's method finds it. A weight can now gain probability
# only at the others' expense. When the phase ends, the likeliest $\rho P$ weights become the mask, and the usual training follows.
# {class}`~pbnn_core.LearnedMask` does all this. We check that it keeps to a budget of 10 weights in 40.

# %%
x = torch.linspace(-1, 1, 20)[:, None]
rule = pb.LearnedMask(x, x.sin(), steps=10, progress=False)
model = pb.PartialBayes(
    lambda: pb.mlp(1, 13, 1).to(run.device), fraction=0.25, select=rule, inference="mean_field"
)
assert abs(sum(p.sum() for p in rule.probabilities.values()) - 10) < 0.01
assert model.bayesian_counts == (10,)

# %% [markdown]
# (elbo-trap)=
# ## Why not the ELBO?
#
# What should the gates minimise? The obvious answer is the loss that trains the weights, the negative ELBO. To see what that
# would do, take a single weight. Let the negative log-likelihood rise as $\frac h2 (w - \hat w)^2$ around its best value $\hat w$. The
# *curvature* $h$ says how much the data care about this weight.
#
# As a point, the weight sits at $\hat w$ and pays nothing. As a Bayesian weight with the prior $\N(0, \sigma_0^2)$, the best that it can do
# is to follow its exact posterior. The negative ELBO then equals minus the log-evidence ({ref}`variational-inference`), which is a Gaussian
# integral:
#
# $$
# \begin{aligned}
# \text{price} &= -\log \int e^{-\frac h2 (w - \hat w)^2}\, \N(w;\, 0, \sigma_0^2)\, dw \\
# &= \frac12 \log(1 + h \sigma_0^2) + \frac{h\, \hat w^2}{2\, (1 + h \sigma_0^2)}.
# \end{aligned}
# $$ (gate-price)
#
# We check it against the two terms of the loss, the expected misfit and the KL divergence.

# %%
h, best = torch.logspace(-2, 2, 100), 0.7  # with a prior std of 1
q = Normal(h * best / (1 + h), (1 + h) ** -0.5)  # the exact posterior
price = h / 2 * ((q.mean - best) ** 2 + q.variance) + kl_divergence(q, Normal(0.0, 1.0))
assert_close(price, (1 + h).log() / 2 + h * best**2 / (2 * (1 + h)))

# %% tags=["hide-input"]
fig, ax = report.figure(height=2.4)
ax.semilogx(h, price, color=report.COLORS["learned"])
ax.annotate("the data ignore this weight", (h[0], price[0]), (0, 14), textcoords="offset points")
ax.annotate("the data pin it down ", (h[-5], price[-5]), ha="right")
ax.set(xlabel="curvature $h$", ylabel="price, nats")
report.glue_figure("gate-price", fig)

# %% [markdown]
# ```{glue:figure} gate-price
# :name: fig-gate-price
# :alt: A curve that starts at zero and rises steadily with the curvature.
#
# What the ELBO charges for making one weight Bayesian.
# ```
#
# The price is never negative, and it is zero only at $h = 0$. Left free, the ELBO would shut every gate. Made to open some, it picks the
# weights that the training data care least about, whether or not they matter anywhere else.
#
# (held-out-objective)=
# ## Ask rows that the weights have not seen
#
# Uncertainty is there to predict new rows, so let new rows judge it. We hold out a fifth of the rows, $H$. The means and stds follow the
# ELBO of the rest. The gates minimise $\E_z[f(z)]$, where $f$ is the negative log-likelihood of the held-out rows under $S$ draws of the weights:
#
# $$
# \begin{gathered}
# f(z) = -\frac{1}{|H|} \sum_{(x, y) \in H} \log \frac1S \sum_{s=1}^S p(y \mid x, w_s), \\
# w_s = \mu + z \odot \sigma \odot \epsilon_s.
# \end{gathered}
# $$ (mask-objective)
#
# The sign $\odot$ multiplies entry by entry. Note that the average over draws is *inside* the logarithm, as it is when we predict. So a weight earns
# credit if some of its draws explain a row that its mean misses.
#
# An expectation over bits, to be differentiated in their probabilities, is the problem of {eq}`exact-gradient`, and every estimator of Part II applies.
# Here is $f$ for a network of four weights. That has only 16 masks, so we can check that each estimator is unbiased by summing over all of them.

# %%
mean, deviations = torch.randn(4).double(), 0.5 * torch.randn(8, 4).double()  # S = 8


def f(z):
    w = (mean + z[..., None, :] * deviations)[..., None].unbind(-2)  # four of [..., S, 1]
    output = w[2] * (w[0] * x.T + w[1]).tanh() + w[3]
    return -Normal(output, 0.5).log_prob(x.T.sin()).exp().mean(-2).log().mean(-1)


logits = torch.randn(4).double().requires_grad_()
for estimator in (estimators.RLOO(), estimators.DoubleCV(), estimators.RODEO()):
    for _ in range(20):  # let the control variates move away from zero
        estimator(f, Bernoulli(logits=logits)).backward()
    assert estimators.check_bias(estimator, f, Bernoulli(logits=logits)).passed

# %% [markdown]
# Does it find the right weights? Take a case with a known answer: a linear model with three inputs, and a budget of one weight.
#
# - The first input varies in every row, so its weight is **known**.
# - The second hardly varies in the training rows, but does in the held-out ones. Its weight is **in doubt**, and the doubt matters.
# - The third is always zero, so its weight is **idle**.


# %% tags=["hide-input"]
def three_weights(rule, seed):
    x, held_out = torch.randn(200, 3) * torch.tensor([1, 1, 0]), torch.arange(200) < 100
    x[~held_out, 1] *= 0.03
    y = x[:, :1] + 0.7 * x[:, 1:2] + 0.3 * torch.randn(200, 1)
    options = {"steps": run.size(quick=3, full=300), "lr": 0.03, "progress": False}
    rule = pb.LearnedMask(x, y, held_out=held_out, **WAYS[rule], **options)
    line, noise = nn.Linear(3, 1, bias=False).to(run.device), pb.GaussianLikelihood(0.3)
    pb.PartialBayes(
        line, fraction=1 / 3, select=rule, likelihood=noise, inference="mean_field", seed=seed
    )
    return dict(zip(["known", "in doubt", "idle"], rule.probabilities["weight"][0, 0], strict=True))


WAYS = {
    "the ELBO, Double CV": {"objective": "elbo"},
    "held-out rows, RLOO": {"estimator": estimators.RLOO()},
    "held-out rows, Double CV": {},
    "held-out rows, RODEO": {"estimator": estimators.RODEO()},
}
repeats = range(seed, seed + run.size(quick=1, full=5))
picks = pb.runs.sweep(three_weights, {"rule": list(WAYS)}, seeds=repeats, name="three-weights")
picks = picks.drop(columns="seed").groupby("rule", sort=False)
title = "Each gate's final probability, by objective and estimator, ± the standard error over seeds"
report.table(picks.agg(report.mean_and_error).rename_axis(None), title=title)
if run.gives_verdicts:
    chosen = picks.mean()
    assert (chosen["in doubt"].iloc[1:] > 0.9).all()
    assert chosen["known"].iloc[0] < 0.1 and chosen["idle"].iloc[0] > 0.4

# %% [markdown] tags=["finding"]
# With each estimator, the held-out rows find the weight in doubt. The ELBO shuns the known weight, and often spends its budget on the idle one.
# To the training rows, the last two look much alike.

# %% [markdown]
# (mask-contest)=
# ## A fair contest
#
# That example was built to have a right answer. On ordinary problems, we set the learned mask against four simple rules, and against no mask at all.
#
# | Rule | Its Bayesian weights |
# |---|---|
# | Random | Any, as in the paper |
# | Magnitude | Those with the largest absolute values in a trained plain network |
# | Last layer | The output layer's, and then random ones until the budget is spent |
# | Biases | The biases, and then random ones likewise |
# | Learned | Those that {eq}`mask-objective` prefers, by Double CV |
# | None | None: an ensemble of plain networks, as a control |
#
# Learning a mask trains the means too, so a fair contest must give the rivals as much training. It would not do to hand them the learned phase's means,
# which have adapted to noise in *other* weights. So every rule starts from the same initial weights, and has a first phase of its own, of 1,000 steps: with
# its own mask, or for magnitude with none. Then it keeps its means, starts its stds afresh, and trains on all the training rows.
#
# We try budgets of 2%, 10% and 50%. Each model is an ensemble of two networks, whose point weights have the same prior as the Bayesian ones.

# %% tags=["hide-cell"]
BUDGETS = run.size(quick=[0.1, 0.5], full=[0.02, 0.1, 0.5])
MEMBERS, SELECTION = run.size(quick=(1, 2), full=(2, 1000), paper=(10, 10_000))
FRACTIONS = [budget for budget in BUDGETS for _ in range(MEMBERS)]


def means_of(model):
    return {name: mean for name, (mean, _) in model.posterior().items()}


def contest(network, x, y, seed, steps, batch_size=None, **options):
    """Trained ensembles by (rule, budget)."""
    common = {"batch_size": batch_size, "progress": False}

    def start(select, means=None):
        """A model with fresh stds. With no rule, it has no Bayesian weights."""
        mask = {"fraction": FRACTIONS, "select": select}
        if select is None:
            mask = {"fraction": 0, "members": len(FRACTIONS)}
        model = pb.PartialBayes(
            lambda: network().to(run.device),
            inference="mean_field",
            weight_decay=1.0,
            seed=seed,
            **mask,
            **options,
        )
        if means:
            model.load_state_dict(model.state_dict() | {f"mean.{k}": v for k, v in means.items()})
        return model

    def first_phase(select):
        model = start(select)
        assert_close(means_of(model), initial, rtol=0, atol=0)
        pb.fit(model, x, y, steps=SELECTION, schedule="cosine", seed=seed, **common)
        return means_of(model)

    initial = means_of(start(None))
    preferred = {
        "random": [],
        "last layer": list(initial)[-2:],
        "biases": [name for name in initial if name.endswith("bias")],
    }
    plain = first_phase(None)
    models = {
        "none": start(None, plain),
        "magnitude": start({name: mean.abs() for name, mean in plain.items()}, plain),
        "learned": start(pb.LearnedMask(x, y, steps=SELECTION, **common)),
    }
    for rule, names in preferred.items():
        scores = {name: torch.rand_like(mean) + (name in names) for name, mean in initial.items()}
        models[rule] = start(scores, first_phase(scores))
    for model in models.values():
        pb.fit(model, x, y, steps=steps, schedule="cosine", seed=seed + 1000, **common)
    return {
        (rule, budget): model[i * MEMBERS : (i + 1) * MEMBERS]
        for rule, model in models.items()
        for i, budget in enumerate(BUDGETS)
    }


# %% [markdown]
# (masks-and-hmc)=
# ## Distance from the exact posterior
#
# The first test is how near each ensemble comes to the exact posterior, as {ref}`Hamiltonian Monte Carlo <hmc>` (HMC) finds it. The package ships
# 15 such posteriors, which {ref}`the next chapter <exact-references>` computes. They are for three of the paper's functions, with five draws of the noise each,
# and for its network of two hidden layers of 40 units. The data have a gap in the middle. The second phase takes 2,000 steps, and we measure the Wasserstein distance
# {eq}`wasserstein` among the data, in their gap, and outside them.

# %% tags=["hide-input"]
TOY_STEPS = run.size(quick=3, full=2000, paper=50_000)


def on_toy(function, noise_draw, seed):
    exact = metrics.ReferencePosterior.load(function, noise_draw)
    network = run.size(quick=lambda: pb.mlp(1, 4, 4, 1, activation="rbf"), full=exact.network)
    target = {"prior": pb.GaussianPrior(1.0), "likelihood": pb.GaussianLikelihood(0.5)}
    models = contest(network, exact.x, exact.y, 10 * seed + noise_draw, TOY_STEPS, **target)
    rows = []
    for (rule, budget), model in models.items():
        pred = model.predict(exact.inputs, run.size(quick=4, full=200), seed=seed)
        scored = exact.score(torch.cat(list(pred.blocks()), 2))
        row = {region: measures["distance"] for region, measures in scored.items()}
        rows.append({"rule": rule, "budget": budget} | row)
    return rows


grid = {
    "function": run.size(quick=["f3"], full=["f1", "f2", "f3"]),
    "noise_draw": range(run.size(quick=1, full=5)),
}
toys = pb.runs.sweep(on_toy, grid, seeds=[seed], name="toy-problems")

# %% tags=["hide-input"]
RULES = ["random", "magnitude", "last layer", "biases", "learned"]
REGIONS = {"among": "among the data", "gap": "in the gap", "outside": "outside"}


def against_budget(ax, values, title):
    """Each rule's mean and its standard error, from values by rule, budget and repeat."""
    for place, rule in enumerate(RULES):
        repeats, at = values[rule].groupby("budget"), np.arange(len(BUDGETS)) + 0.06 * (place - 2)
        style = {"color": report.COLORS[rule], "marker": "os^vD"[place], "ms": 3.5, "lw": 1}
        ax.errorbar(at, repeats.mean(), repeats.sem(), label=rule, **style)
    none = values["none"].groupby("budget").mean()
    ax.plot(range(len(BUDGETS)), none, ":", color=report.COLORS["NN"], label="none")
    ax.set_xticks(range(len(BUDGETS)), [f"{budget:.0%}" for budget in BUDGETS])
    ax.set_title(title)


distance = toys.groupby(["rule", "budget", "noise_draw"])[list(REGIONS)].mean()
fig, axes = report.figure(1, 3, height=3)
for ax, (region, title) in zip(axes, REGIONS.items(), strict=True):
    against_budget(ax, distance[region], title)
    ax.set(xlabel="budget", ylim=(0, None))
axes[0].set_ylabel("distance from HMC")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
report.glue_figure("masks-toys", fig)

# %% [markdown]
# ```{glue:figure} masks-toys
# :name: fig-masks-toys
# :alt: Three panels of distance against budget. The five rules' curves mostly lie near one another. Among the data they rise with the budget. Outside the data they fall, except for magnitude's.
#
# Distance from the exact posterior, averaged over the three functions. Lower is better. Bars are standard errors over the five draws of the noise.
# ```

# %% tags=["hide-input"]
verdicts = {}
verdicts["toys"] = report.claim(
    run,
    "masks-and-hmc",
    "A learned mask brings an ensemble nearer to the exact posterior than a random mask does.",
    source="book",
    measure="distance, over the random mask's",
    values={
        f"{title}, {budget:.0%}": distance[region]["learned", budget]
        / distance[region]["random", budget]
        for region, title in REGIONS.items()
        for budget in BUDGETS
    },
    below=1,
    log=True,
)

# %% tags=["hide-cell"]
typical = distance.groupby(["rule", "budget"]).mean()
for key, budget in {"least": BUDGETS[0], "most": BUDGETS[-1]}.items():
    for region in ("among", "outside"):
        report.glue(f"{region}-{key}", typical.loc[("random", budget), region], ".2f")
change = (typical.loc["learned"] / typical.loc["random"] - 1).abs().max(axis=None)
report.glue("learned-change", change, ".0%")
if run.profile == "full":
    assert verdicts["toys"] == "holds under conditions"
    assert typical.loc["random", "among"].is_monotonic_increasing
    assert typical.loc["random", "outside"].is_monotonic_decreasing
    assert (typical["outside"].unstack().loc[RULES, BUDGETS[1:]].idxmax() == "magnitude").all()

# %% [markdown] tags=["finding"]
# **The budget matters more than the rule.** From the smallest budget to the largest, the random mask's distance among the data rises from {glue:text}`among-least`
# to {glue:text}`among-most`, while outside them it falls from {glue:text}`outside-least` to {glue:text}`outside-most`. Learning the mask changes a distance by at
# most {glue:text}`learned-change`, and not always for the better. One rule does stand out, for the worse: outside the data, the largest weights gain little from a larger budget.

# %% [markdown]
# (masks-on-tables)=
# ## Real tables, with and without a gap
#
# The second test is prediction. We take the four small tables of {ref}`chapter 7 <uci>`, standardised, and a network with two hidden layers of 32 units. It learns
# the noise's std, and is not calibrated afterwards. The second phase takes 1,500 steps, in batches of 64. Each table is split in two ways, five times each:
#
# - A **standard** split tests on a random tenth of the rows.
# - A **gap** split ({ref}`gaps`) sorts the rows by one of the first five inputs, and tests on the middle third. The model must then know what it has not seen.

# %% tags=["hide-input"]
NAMES = run.size(quick=["yacht"], full=["concrete", "energy", "wine", "yacht"])
TABLES = {name: pb.datasets.load(name) for name in NAMES}
HIDDEN, TABLE_STEPS = run.size(quick=(3, 3), full=(32, 1500), paper=(64, 20_000))


def on_table(name, kind, split, seed):
    x, y = TABLES[name][0], TABLES[name][1][:, None]
    if kind == "gap":
        low, test, high = np.array_split(x[:, split].argsort(kind="stable"), 3)
        train = np.concatenate([low, high])
    else:
        train, test = pb.datasets.standard_splits(len(x))[split]
    x, y = ((v - v[train].mean(0)) / (v[train].std(0) + 1e-8) for v in (x, y))

    def network():
        return pb.mlp(x.shape[1], HIDDEN, HIDDEN, 1)

    models = contest(network, x[train], y[train], 10 * seed + split, TABLE_STEPS, 64)
    rows = []
    for (rule, budget), model in models.items():
        pred = model.predict(x[test], run.size(quick=4, full=200), seed=seed)
        row = {"rule": rule, "budget": budget, "coverage": metrics.coverage(pred, y[test], 0.9)}
        rows.append(row | {"log-likelihood": metrics.log_likelihood(pred, y[test])})
    return rows


SPLITS = range(run.size(quick=1, full=5, paper=6))
tables = pd.concat(
    pb.runs.sweep(
        on_table, {"name": NAMES, "kind": [kind], "split": SPLITS}, seeds=[seed], name=kind
    )
    for kind in ("standard", "gap")
)

# %% [markdown]
# We score the test rows by their log-likelihood, in nats a row, where higher is better. Tables differ far more than rules do, so we subtract the random
# mask's score on the same split and at the same budget, and keep the tables apart: an average over them could hide gains and losses alike.

# %% tags=["hide-input"]
scored = tables.set_index(["kind", "name", "rule", "budget", "split"])[
    "log-likelihood"
].sort_index()
by_rule = scored.unstack("rule")
gains = by_rule.sub(by_rule["random"], axis=0)
KINDS = ["standard", "gap"]
fig, axes = report.figure(2, len(NAMES), height=4.8, sharex=True, squeeze=False)
for row, kind in zip(axes, KINDS, strict=True):
    for ax, name in zip(row, NAMES, strict=True):
        against_budget(ax, gains.loc[kind, name], f"{name}, {kind}")
fig.supylabel("gain over random, nats a row", fontsize="medium")
fig.supxlabel("budget", fontsize="medium")
fig.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
report.glue_figure("masks-tables", fig)

# %% [markdown]
# ```{glue:figure} masks-tables
# :name: fig-masks-tables
# :alt: Eight panels, for four tables and two kinds of split, of each rule's gain over the random mask against the budget. No rule is above zero in all of them.
#
# Each rule's gain over the random mask, with its standard error over five splits. Above zero is better. Note the scales.
# ```

# %% tags=["hide-input"]
over_budgets = gains.groupby(["kind", "name", "split"]).mean()
for kind in KINDS:
    cells = over_budgets.loc[kind].groupby("name").agg(report.mean_and_error)
    cells = cells[[*RULES[1:], "none"]].T.rename_axis(index=None, columns=None)
    title = f"{kind.capitalize()} splits: gain over random, averaged over budgets, ± standard error"
    report.table(cells, title=title)

WORDS = {"learned": "A learned mask", "magnitude": "A mask of the largest weights"}
WHERE = {"standard": "on rows like the training rows", "gap": "in a gap of the data"}
for rule, kind in [("learned", "standard"), ("learned", "gap"), ("magnitude", "gap")]:
    verdicts[rule, kind] = report.claim(
        run,
        "masks-on-tables",
        f"{WORDS[rule]} predicts better than a random mask {WHERE[kind]}.",
        source="book",
        measure="gain in nats a row",
        values={name: over_budgets[rule][kind, name] for name in NAMES},
        above=0,
    )

# %% [markdown]
# For scale, here is what the budget does to the random mask. The numbers are the share of test rows inside the 90% intervals.

# %% tags=["hide-input"]
covered = tables.query("rule == 'random'").pivot_table("coverage", ["kind", "budget"], "name")
cells = covered.map("{:.0%}".format).rename(index="{:.0%}".format, level="budget").loc[KINDS]
title = "Coverage with a random mask, by kind of split and budget (90% is right)"
report.table(cells.rename_axis(index=[None, None], columns=None), title=title)

# %% tags=["hide-cell"]
usual = over_budgets.groupby(["kind", "name"]).mean()
report.glue("table-gain", usual.loc[("standard", "yacht"), "learned"], ".2f")
for key, budget in {"least": BUDGETS[0], "most": BUDGETS[-1]}.items():
    report.glue(f"covers-{key}", covered.loc["gap", budget].mean(), ".0%")
if run.profile == "full":
    assert verdicts["learned", "standard"] == "holds in some cases, unresolved in the rest"
    assert verdicts["learned", "gap"] == verdicts["magnitude", "gap"] == "not testable at this size"
    assert usual.loc["standard"]["learned"].drop("yacht").abs().max() < 0.02
    assert usual.loc["standard", "yacht"].idxmax() == "none"
    assert (usual.loc["gap"].idxmin(axis=1) == "none").all()
    assert (usual.loc["gap"]["magnitude"] > 0).all()
    assert (usual.loc["standard"].loc[["energy", "yacht"]].idxmin(axis=1) == "magnitude").all()
    assert by_rule.loc["gap", "energy"].mean().max() < -50

# %% [markdown] tags=["finding"]
# **On standard splits, a learned mask helps on one table of the four.** It gains {glue:text}`table-gain` nats a row on yacht, and next to nothing on the others. On yacht, though,
# having no Bayesian weights at all does better still. So our guess is that the learned mask has found where noise does least harm, and not where doubt is needed.
#
# **In a gap, any rule is better than none, and we cannot rank the rules.** Magnitude is ahead of random on all four tables, but every interval includes zero, and on
# standard splits it is the worst rule for energy and yacht. Energy's huge numbers mean that every model is confidently wrong in some of its gaps, so a gain there is a smaller disaster.
# Again the budget counts: from the smallest to the largest, the random mask's coverage in the gaps rises from {glue:text}`covers-least` to {glue:text}`covers-most`.

# %% [markdown]
# (mask-advice)=
# ## Which rule?

# %% [markdown] tags=["finding"]
# - **Keep `select="random"`.** It costs nothing, and no rule beat it reliably.
# - **Spend your effort on the fraction.** A tenth is a fair start. More widens the bands, which helps in gaps, but can blur the fit where the data are dense. Judge it on held-out rows.
# - **Learn the mask** only if you have held-out rows that show the doubt you care about, as the three-weight example had. Never learn it by the ELBO.
#
# These are small networks with a mean-field posterior, on small tables. In a large network, a few weights may matter much more.

# %% [markdown]
# ## Exercises
#
# **1.** Move the average over draws outside the logarithm in {eq}`mask-objective`. Which gates open now?
#
# ```{dropdown} Solution
# The idle ones again. Near a minimum, noise on a weight raises the *expected* loss by about
# $h \sigma^2 / 2$, on held-out rows too. Only a mixture gains from having several guesses.
# ```
#
# **2.** You know that the model will be asked about a gap in one input. How do you tell the gates?
#
# ````{dropdown} Solution
# Hold out the rows nearest to the gap, in place of a random fifth.
# ```python
# distance = (x[:, 0] - middle).abs()
# rule = pb.LearnedMask(x, y, held_out=distance < distance.quantile(0.2))
# ```
# We have not tested whether that helps.
# ````
#
# **3.** Adding the same constant to every $a_i$ in {eq}`mask-budget` changes nothing. What does that imply for the gradient of any loss in the $a_i$?
#
# ```{dropdown} Solution
# The shift $\lambda$ absorbs the constant, so the loss is flat in that direction, and the gradient's entries sum to zero. A gate is pushed open only if
# opening it helps more than opening the others.
# ```
#
# ## Further reading
#
# - {cite:t}`daxberger2021` choose the Bayesian weights of a trained network by their posterior variance, and give them a full covariance. The
#   {doc}`next chapter <20_what_a_small_posterior_buys>` follows that road.
# - {cite:t}`sharma2023` ask how many of a network's weights need to be random at all.
# - {cite:t}`foong2019` introduce gap splits.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
