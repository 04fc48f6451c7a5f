# %% [markdown]
# # Which weights should be Bayesian?
#
# {cite:t}`friedman_maz` pick their Bayesian weights at random. That seems wasteful. Some weights are pinned down by the data, and some have no effect on any prediction, so surely a careful choice would do better.
#
# The choice is a {ref}`mask <mask>`: one bit for each weight. Part II showed how to differentiate through random bits, so we can *learn* the mask by gradient descent. We shall see that the obvious objective picks exactly the wrong
# weights, and mend that. Then we ask whether the result is worth its cost. You need Part I, and chapters 9 to 11.

# %% [markdown] tags=["finding"]
# It is not. A learned mask clearly beats a random one on one table of four, and on that table plain networks do at least as well. How *many* weights are Bayesian matters far more than which.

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
# We cannot try every mask: a network of 100 weights has more than $10^{13}$ ways to choose 10. So we make the mask random, and learn its probabilities. For a first phase of training, *every* weight has a mean $\mu_i$, a std $\sigma_i$,
# and a *gate* $z_i$, which is 1 with probability $p_i$:
#
# $$
# \begin{gathered}
# w_i = \mu_i + z_i\, \sigma_i\, \epsilon_i, \\
# z_i \sim \text{Bernoulli}(p_i).
# \end{gathered}
# $$ (gated-weights)
#
# Here $\epsilon_i$ is the Gaussian noise of the {ref}`reparameterisation trick <reparameterisation-trick>`. An open gate lets it through, and makes the weight Bayesian. A shut gate leaves a point weight. The formula also makes sense for $z_i$ between 0 and 1,
# so estimators such as {doc}`Double CV <../discrete/10_double_control_variates>` can use its derivative in $z$.
#
# We want only a fraction $\rho$ of the $P$ gates to be open. So we learn free numbers $a_i$, and shift them all by whatever $\lambda$ makes the probabilities add up:
#
# $$
# \begin{gathered}
# p_i = \frac{1}{1 + e^{-(a_i + \lambda)}}, \\
# \sum_i p_i = \rho P.
# \end{gathered}
# $$ (mask-budget)
#
# The sum rises steadily with $\lambda$, so there is one solution. A weight can now gain probability only at the others' expense. When the phase ends, the likeliest $\rho P$ weights become the mask, and the usual training follows.
# {class}`~pbnn_core.LearnedMask` does all this. We ask it for a quarter of 40 weights.

# %%
x = torch.linspace(-1, 1, 20)[:, None]
rule = pb.LearnedMask(x, x.sin(), steps=10, progress=False)
model = pb.PartialBayes(
    lambda: pb.mlp(1, 13, 1), fraction=0.25, select=rule, inference="mean_field"
)
total = sum(p.sum() for p in rule.probabilities.values())
print(f"the probabilities add up to {total:.1f}; {model.bayesian_counts[0]} weights are Bayesian")
assert abs(total - 10) < 0.01 and model.bayesian_counts == (10,)

# %% [markdown]
# (elbo-trap)=
# ## Why not the ELBO?
#
# What should the gates minimise? The obvious answer is the loss that trains the weights, the negative ELBO. To see what that would do, take a single weight. Let the negative log-likelihood rise as $\frac h2 (w - \hat w)^2$ around its best value $\hat w$.
# As in {ref}`chapter 5 <band-width>`, the curvature $h$ says how much the data care about this weight.
#
# In the paper's loss, a point weight sits at $\hat w$ and pays nothing. A Bayesian weight with the prior $\N(0, \sigma_0^2)$ can at best follow its exact posterior. The negative ELBO then equals minus the log-evidence, by {eq}`elbo`, and that is a Gaussian integral.
# So the price of opening the gate is
#
# $$
# \begin{aligned}
# &-\log \int e^{-\frac h2 (w - \hat w)^2}\, \N(w;\, 0, \sigma_0^2)\, dw \\
# &= \frac12 \log(1 + h \sigma_0^2) + \frac{h\, \hat w^2}{2\, (1 + h \sigma_0^2)}.
# \end{aligned}
# $$ (gate-price)
#
# We check it against the two terms of the loss, the expected misfit and the KL divergence.

# %%
h, best = torch.logspace(-2, 2, 101), 0.7  # with a prior std of 1
q = Normal(h * best / (1 + h), (1 + h) ** -0.5)  # the exact posterior
price = h / 2 * ((q.mean - best) ** 2 + q.variance) + kl_divergence(q, Normal(0.0, 1.0))
formula = (1 + h).log() / 2 + h * best**2 / (2 * (1 + h))
print(f"at h = 1: misfit plus KL {price[50]:.3f}, formula {formula[50]:.3f}")
assert_close(price, formula)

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
# The price is never negative, and it is zero only at $h = 0$. Left free, the ELBO would shut every gate. Made to open some, it picks the weights that the training data care least about, whether or not they matter anywhere else.
#
# (held-out-objective)=
# ## Ask points that the weights have not seen
#
# Uncertainty is there to predict new points, so let new points judge it. We hold out a fifth of the data, $H$. The means and stds follow the ELBO of the rest. The gates minimise $\E_z[f(z)]$, where $f$ is the negative log-likelihood of the held-out
# points under $S$ draws of the weights:
#
# $$
# \begin{gathered}
# f(z) = -\frac{1}{|H|} \sum_{(x, y) \in H} \log \bar p(y \mid x), \\
# \bar p(y \mid x) = \frac1S \sum_{s=1}^S p(y \mid x, w_s), \\
# w_s = \mu + z \odot \sigma \odot \epsilon_s.
# \end{gathered}
# $$ (mask-objective)
#
# The average over draws is *inside* the logarithm, as it is when we predict. So a weight earns credit if some of its draws explain a point that its mean misses.
#
# An expectation over bits, to be differentiated in their probabilities, is the problem of {eq}`exact-gradient`, with the gates for the bits and $a_i + \lambda$ for their logits. So every estimator of Part II applies. Here is $f$ for a network of four weights. That has only 16 masks, so `check_bias` can sum over all of them, and test
# each estimator against the exact gradient.

# %%
mean, deviations = torch.randn(4).double(), 0.5 * torch.randn(8, 4).double()  # S = 8


def f(z):
    w = (mean + z[..., None, :] * deviations)[..., None].unbind(-2)  # four of [..., S, 1]
    output = w[2] * (w[0] * x.T + w[1]).tanh() + w[3]
    return -Normal(output, 0.5).log_prob(x.T.sin()).exp().mean(-2).log().mean(-1)


logits = torch.randn(4).double().requires_grad_()
for estimator in (estimators.RLOO(), estimators.DoubleCV(), estimators.RODEO()):
    for _ in range(run.size(quick=3, full=20)):  # let the control variates move away from zero
        estimator(f, Bernoulli(logits=logits)).backward()
    unbiased = estimators.check_bias(estimator, f, Bernoulli(logits=logits)).passed
    print(f"{type(estimator).__name__}: {'no bias found' if unbiased else 'biased'}")
    assert unbiased

# %% [markdown]
# Does it find the right weights? Take a case with a known answer: a linear model with three inputs, of whose weights one may be Bayesian.
#
# - The first input varies at every point, so its weight is **known**.
# - The second hardly varies in the training data, but does in the held-out data. Its weight is **uncertain**, and that matters.
# - The third is always zero, so its weight is **unused**.


# %% tags=["hide-cell"]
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

# %% tags=["hide-input"]
picks = picks.drop(columns="seed").rename(columns={"in doubt": "uncertain", "idle": "unused"})
picks = picks.groupby("rule", sort=False)
chosen, errors = picks.mean(), picks.sem().fillna(0)
fig, axes = report.figure(1, 2, height=2.7, sharey=True)
PANELS = {"By the ELBO": "the ELBO, Double CV", "By held-out points": "held-out rows, Double CV"}
for ax, (title, way) in zip(axes, PANELS.items(), strict=True):
    ax.bar(chosen.columns, chosen.loc[way], yerr=errors.loc[way], color=report.COLORS["learned"])
    ax.set_title(title)
axes[0].set_ylabel("gate's probability")
report.glue_figure("three-weights", fig)
if run.gives_verdicts:
    assert (chosen["uncertain"].iloc[1:] > 0.9).all()
    assert chosen["known"].iloc[0] < 0.1 and chosen["unused"].iloc[0] > 0.4

# %% [markdown]
# ```{glue:figure} three-weights
# :name: fig-three-weights
# :alt: Two panels of three bars. Under the ELBO the uncertain and the unused weight share the probability. Under held-out points the uncertain weight has nearly all of it.
#
# What the gates learn under each objective, with Double CV. Black lines are standard errors over five seeds.
# ```

# %% [markdown] tags=["finding"]
# The held-out points find the uncertain weight. The ELBO shuns the known weight, and often picks the unused one: to the training data, the last two look alike.

# %% [markdown]
# (mask-contest)=
# ## Against simpler rules
#
# That example was built to have a right answer. On ordinary problems, we set the learned mask against four simple rules, and a control.
#
# - **Random:** any weights, as in the paper.
# - **Magnitude:** those with the largest absolute values in a trained plain network.
# - **Last layer**, or **biases:** those, and then random ones up to the fraction.
# - **None**, the control: plain networks, with `fraction=0`.
#
# Learning a mask trains the means too. That would be a head start, so every rule starts from the same weights and gets a first phase of the same length ({ref}`details <mask-settings>`). We try fractions of 2%, 10% and 50%. Each model is an ensemble of two networks, with weight decay.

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
# ### Distance from the exact posterior
#
# The first test is the {ref}`Wasserstein distance <distances>` from the {ref}`15 reference posteriors <exact-references>`: among their data, in the gap, and outside.

# %% tags=["hide-cell"]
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
fig, axes = report.figure(1, 3, height=3.5)
for ax, (region, title) in zip(axes, REGIONS.items(), strict=True):
    against_budget(ax, distance[region], title)
    ax.set_ylim(0)
axes[0].set_ylabel("distance from HMC")
fig.supxlabel("Bayesian fraction", fontsize="medium")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("masks-toys", fig)

# %% [markdown]
# ```{glue:figure} masks-toys
# :name: fig-masks-toys
# :alt: Three panels of distance against the fraction. The five rules' curves mostly lie near one another. Among the data they rise with the fraction. Outside the data they fall, except for magnitude's.
#
# Distance from the exact posterior, averaged over the three functions. Lower is better. Bars are standard errors over the five draws of the noise.
# ```

# %% tags=["hide-cell"]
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

# %% [markdown] tags=["finding"]
# **The fraction matters more than the rule.** From the smallest fraction to the largest, the random mask's distance among the data rises from {glue:text}`among-least` to {glue:text}`among-most`, while outside them it falls from
# {glue:text}`outside-least` to {glue:text}`outside-most`. Learning the mask changes a distance by at most {glue:text}`learned-change`, and not always for the better.

# %% [markdown]
# (masks-on-tables)=
# ### Real tables
#
# The second test is the log-likelihood of test points, on four small tables of {doc}`chapter 7 <../partial_bayes/07_real_data>`. A *standard split* tests on a random tenth of the points. A *gap split* sorts them by one input and tests on the middle third, so the model must know what it has
# not seen. Tables differ far more than rules do, so we subtract the random mask's score on the same split.

# %% tags=["hide-cell"]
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

# %% tags=["hide-input"]
scored = tables.set_index(["kind", "name", "rule", "budget", "split"])[
    "log-likelihood"
].sort_index()
by_rule = scored.unstack("rule")
gains = by_rule.sub(by_rule["random"], axis=0)
KINDS = ["standard", "gap"]
over_budgets = gains.groupby(["kind", "name", "split"]).mean()
for kind in KINDS:
    fig, axes = report.figure(2, 2, height=4, sharey=True, sharex=kind == "standard")
    for ax, name in zip(axes.flat, NAMES, strict=False):
        for rule in ["learned", *RULES[1:4], "none"]:
            gain = over_budgets.loc[(kind, name), rule]
            color = report.COLORS["NN" if rule == "none" else rule]
            ax.barh(rule, gain.mean(), xerr=gain.sem(), color=color)
        ax.axvline(0, color="0.6", linewidth=0.8)
        ax.set_title(name)
    ax.invert_yaxis()
    fig.supxlabel("gain over a random mask, nats a point", fontsize="medium")
    report.glue_figure(f"masks-{kind}", fig)

# %% [markdown]
# ```{glue:figure} masks-standard
# :name: fig-masks-standard
# :alt: Four panels of five bars. The learned mask's bar is near zero except on yacht, where the bar for no Bayesian weights is longer still.
#
# Standard splits, averaged over the three fractions. Right of zero is better. Black lines are standard errors over five splits.
# ```
#
# ```{glue:figure} masks-gap
# :name: fig-masks-gap
# :alt: The same four panels for gap splits. On every table the bar for no Bayesian weights points far to the left, and the others are short, with wide errors.
#
# Gap splits. Each panel has its own scale.
# ```

# %% tags=["hide-cell"]
WORDS = {"learned": "A learned mask", "magnitude": "A mask of the largest weights"}
WHERE = {"standard": "on points like the training data", "gap": "in a gap of the data"}
for rule, kind in [("learned", "standard"), ("learned", "gap"), ("magnitude", "gap")]:
    verdicts[rule, kind] = report.claim(
        run,
        "masks-on-tables",
        f"{WORDS[rule]} predicts better than a random mask {WHERE[kind]}.",
        source="book",
        measure="gain in nats a point",
        values={name: over_budgets[rule][kind, name] for name in NAMES},
        above=0,
    )
over_none = over_budgets["learned"] - over_budgets["none"]
report.claim(
    run,
    "masks-on-tables",
    "A learned mask predicts better than no Bayesian weights at all, on points like the training data.",
    source="book",
    measure="gain in nats a point",
    values={name: over_none["standard", name] for name in NAMES},
    above=0,
)

covered = tables.query("rule == 'random'").pivot_table("coverage", ["kind", "budget"], "name")
usual = over_budgets.groupby(["kind", "name"]).mean()
report.glue("table-gain", usual.loc[("standard", "yacht"), "learned"], ".2f")
report.glue("table-gain-none", usual.loc[("standard", "yacht"), "none"], ".2f")
report.glue("table-gain-none-error", over_budgets["none"]["standard", "yacht"].sem(), ".2f")
for key, budget in {"least": BUDGETS[0], "most": BUDGETS[-1]}.items():
    report.glue(f"covers-{key}", covered.loc["gap", budget].mean(), ".0%")
if run.profile == "full":
    assert verdicts["learned", "standard"] == "holds in some cases, unresolved in the rest"
    assert verdicts["learned", "gap"] == verdicts["magnitude", "gap"] == "not testable at this size"
    assert usual.loc["standard"]["learned"].drop("yacht").abs().max() < 0.02
    assert usual.loc["standard", "yacht"].idxmax() == "none"
    assert (usual.loc["gap"].idxmin(axis=1) == "none").all()
    assert by_rule.loc["gap", "energy"].mean().max() < -50

# %% [markdown] tags=["finding"]
# **On standard splits, a learned mask helps on one table, where plain networks gain as much.** It gains {glue:text}`table-gain` nats a point on yacht, and next to nothing on the others. On yacht, plain networks gain {glue:text}`table-gain-none` ±
# {glue:text}`table-gain-none-error`. So the learned mask has probably found where noise does least harm, and not where uncertainty is needed.
#
# **In a gap, any rule is better than none, and we cannot rank the rules.** On `energy` the differences are huge, because every model is confidently wrong in some of its gaps. Again the fraction counts: from the smallest to the largest, the coverage of the random mask's 90% intervals rises from
# {glue:text}`covers-least` to {glue:text}`covers-most`.

# %% [markdown]
# (mask-advice)=
# ## What to use when

# %% [markdown] tags=["finding"]
# - **Keep `select="random"`.** It costs nothing, and no rule beat it reliably.
# - **Spend your effort on the fraction**, and try 0 too. More widens the bands, which helps in gaps, but can blur the fit where the data are dense. Judge it on held-out points.
# - **Learn the mask** only if you have held-out points that show the uncertainty you care about, as the three-weight example had. Never learn it by the ELBO.
#
# These are small networks with a mean-field posterior. In a large network, a few weights may matter much more.

# %% [markdown]
# ## Exercises
#
# **1.** Move the average over draws outside the logarithm in {eq}`mask-objective`. Which gates open now?
#
# ```{dropdown} Solution
# The unused weights' again. Near a minimum, noise on a weight raises the *expected* loss by about $h \sigma^2 / 2$, on held-out points too. Only a mixture gains from having several guesses.
# ```
#
# **2.** Adding the same constant to every $a_i$ in {eq}`mask-budget` changes nothing. What does that imply for the gradient of any loss in the $a_i$?
#
# ```{dropdown} Solution
# The loss is flat in that direction, so the gradient's entries sum to zero. A gate is pushed open only if opening it helps more than opening the others.
# ```
#
# **3.** A linear model has ten inputs, all of which matter. In half of the data the fourth input hardly varies. Hold out the other half, and learn which one weight should be Bayesian. (`LearnedMask` takes a boolean `held_out`, and keeps its result in `probabilities`.)

# %% tags=["solution"]
inputs, held_out = torch.randn(400, 10), torch.arange(400) < 200
inputs[~held_out, 3] *= 0.01
targets = inputs.sum(1, keepdim=True) + 0.3 * torch.randn(400, 1)
steps = run.size(quick=3, full=600)
rule = pb.LearnedMask(inputs, targets, held_out=held_out, steps=steps, lr=0.03, progress=False)
options = {"likelihood": pb.GaussianLikelihood(0.3), "inference": "mean_field", "seed": seed}
pb.PartialBayes(nn.Linear(10, 1, bias=False), fraction=0.1, select=rule, **options)
gates = rule.probabilities["weight"].flatten()
print(
    f"the likeliest gate is that of input {gates.argmax() + 1}, with probability {gates.max():.2f}"
)
if run.gives_verdicts:
    assert gates[3] > 0.8

# %% [markdown] tags=["solution"]
# The fourth: the training half says little about its weight, and the held-out half needs it.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`daxberger2021` choose the Bayesian weights of a trained network by their posterior variance, and give them a full covariance. The {doc}`next chapter <20_what_a_small_posterior_buys>` asks what such a subset buys.
# - {cite:t}`sharma2023` ask how many of a network's weights need to be random at all.
# - {cite:t}`foong2019` introduce gap splits.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (mask-settings)=
# ### Settings
#
# Every rule has a first phase of 1,000 steps: with its own mask, or for magnitude with none. It then keeps its means, starts its stds afresh, and trains on all the training data. The learned mask uses Double CV.
#
# On the reference problems the second phase takes 2,000 steps. On the tables it takes 1,500, in batches of 64, with two hidden layers of 32 units and standardised columns. The noise's std is learned, and not calibrated afterwards. The five gap splits sort by the first five inputs.
#
# ### Three weights, by estimator

# %% tags=["hide-input"]
cells = picks.agg(report.mean_and_error).rename(lambda way: way.replace("rows", "points"))
title = "Each gate's final probability, by objective and estimator, ± the standard error over seeds"
report.table(cells.rename_axis(None), title=title)

# %% [markdown]
# ### The tables

# %% tags=["hide-input"]
for kind in KINDS:
    cells = over_budgets.loc[kind].groupby("name").agg(report.mean_and_error)
    cells = cells[[*RULES[1:], "none"]].T.rename_axis(index=None, columns=None)
    title = f"{kind.capitalize()} splits: gain over random in nats a point, averaged over fractions"
    report.table(cells, title=title)

cells = gains["learned"].groupby(["kind", "budget", "name"]).agg(report.mean_and_error).unstack()
cells = cells.rename(index="{:.0%}".format, level="budget").loc[KINDS]
title = "The learned mask's gain over random in nats a point, by kind of split and fraction"
report.table(cells.rename_axis(index=[None, None], columns=None), title=title)

cells = covered.map("{:.0%}".format).rename(index="{:.0%}".format, level="budget").loc[KINDS]
title = "Coverage with a random mask, by kind of split and fraction (90% is right)"
report.table(cells.rename_axis(index=[None, None], columns=None), title=title)

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
