# %% [markdown]
# # Bandits
#
# So far we have judged uncertainty by looking at it, or by comparing it with an exact posterior. Here is a harsher test: let a model *act* on it. A shop
# that recommends one product to each visitor learns only about the products that it recommends. If it is too sure of itself, it never tries the one that would
# have sold best. If it is too unsure, it keeps trying poor ones. Either mistake costs money.
#
# The talk {cite:p}`shi_talk` uses this test to argue for the functional BNN (fBNN) of {doc}`the last chapter <16_functional_bnns>`. Does a Bayesian network make better decisions
# than a plain one?

# %% [markdown] tags=["finding"]
# Often it does, but a simpler agent may do as well. Trained as long as in the talk, the fBNN makes the best decisions of all our agents, on average over the talk's six problems. Tuning the plain network's learning rate closes nearly half of that gap.
# Trained briefly, on a problem built to make exploring hard, the fBNN often gets stuck. There a linear model, or even a little random play, does better.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
downloads = ["mushroom", "covertype", "financial", "jester", "adult"]
long_runs = [
    "long-fbnn",
    "long-greedy",
    "long-bbb",
    "long-dropout",
    "long-linear",
    "long-neural-linear",
    "long-laplace",
    "long-gp",
    "long-bootstrap",
    "long-greedy-fast",
    "long-dropout-fast",
    "long-bbb-fast",
    "long-greedy-slow",
    "long-dropout-slow",
    "long-bbb-slow",
    "long-greedy-slower",
    "long-dropout-slower",
    "long-bbb-slower",
    "long-greedy-slowest",
    "long-dropout-slowest",
    "long-bbb-slowest",
]

# %% tags=["hide-cell"]
import json
import re
import time

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.patches import Circle
from scipy import stats

import pbnn_core as pb
from pbnn_core import bandits, report

run = pb.runs.start(profile, device, seed)

# %% [markdown]
# (thompson)=
# ## Explore or exploit?
#
# The shop's problem is called a **contextual bandit**, after the "one-armed bandit", a slot machine. In each round $t$ an *agent* sees a *context* $x_t$, such as
# a visitor's details. It plays one *arm* $a_t$, such as a product, and receives a random reward. It never learns what the other arms would have paid. One run through all the rounds is a *trial*.
#
# Let $r(x, a)$ be the expected reward. The agent's **regret** is what it loses against one that knew $r$ from the start:
#
# $$
# R = \sum_t \Big(\max_a r(x_t, a) - r(x_t, a_t)\Big).
# $$ (regret)
#
# Rewards have different units in different problems. So we report *relative regret*: $R$ as a percentage of the regret of *uniform play*, which picks arms at random. Then 0 is perfect,
# and 100 is no better than chance. Here is uniform play on three arms that always pay 1, 0 and 0.5.

# %%
pays = np.array([1.0, 0.0, 0.5])
shop = bandits.Problem(contexts=np.zeros((4000, 1)), rewards=np.tile(pays, (4000, 1)))
outcome = bandits.play(shop, bandits.Uniform(), seed=seed)
R = (pays.max() - pays[outcome.arms]).sum()

print(f"by the formula {R}, by the package {outcome.regret.sum()}")
print(f"relative regret {outcome.relative_regret:.0f}%")
assert outcome.regret.sum() == R and abs(outcome.relative_regret - 100) < 5

# %% [markdown]
# The obvious agent is **greedy**: it estimates each arm's reward, and plays the best. It only *exploits* what it knows. If the best arm was unlucky at first, a
# greedy agent stops playing it, and so never finds out. To *explore* is to play an arm that does not look best, in order to learn about it.
#
# **Thompson sampling** {cite:p}`thompson1933` explores by means of a posterior. In each round, draw one reward function from the posterior, and be greedy about *that*:
#
# $$
# \begin{aligned}
# \tilde r &\sim p(r \mid \text{rounds before } t), \\
# a_t &= \arg\max_a \tilde r(x_t, a).
# \end{aligned}
# $$ (thompson-rule)
#
# Each arm is then played with the probability that it is the best. The agent explores while its posterior is wide, and stops as it narrows.
#
# Here are both agents, with no context, and two arms that pay 0 and 0.5 plus noise of standard deviation (std) 1. With a standard Gaussian prior, an arm that has paid
# a total of $S$ in $n$ plays has the posterior $\N\big(S / (n + 1),\, 1 / (n + 1)\big)$. We play 300 trials at once.

# %%
rng, pays, each = np.random.default_rng(seed), np.array([0.0, 0.5]), np.arange(300)


def regrets(explore, rounds=500):
    totals, plays, lost = np.zeros((300, 2)), np.zeros((300, 2)), []
    for _ in range(rounds):
        mean, std = totals / (plays + 1), (plays + 1) ** -0.5
        arm = rng.normal(mean, std if explore else 1e-9).argmax(1)  # 1e-9 breaks ties
        totals[each, arm] += rng.normal(pays[arm], 1)
        plays[each, arm] += 1
        lost.append(pays.max() - pays[arm])
    return np.cumsum(lost, 0)  # [rounds, trials]


greedy, thompson = regrets(explore=False), regrets(explore=True)
print(f"mean regret: greedy {greedy[-1].mean():.0f}, Thompson {thompson[-1].mean():.0f}")
assert thompson[-1].mean() < greedy[-1].mean() / 2

# %% tags=["hide-input"]
fig, axes = report.figure(1, 2, height=2.8, sharey=True)
for ax, title, curves in zip(axes, ["Greedy", "Thompson"], [greedy, thompson], strict=True):
    ax.plot(curves[:, :40], color=report.COLORS["NN"], linewidth=0.5, alpha=0.6)
    ax.plot(curves.mean(1), color=report.COLORS["BNN"], linewidth=2, label="mean of 300 trials")
    ax.set(title=title, xlabel="round", ylim=(0, 100))
axes[0].set_ylabel("regret so far")
axes[1].legend(loc="upper right")
report.glue_figure("two-arms", fig)

# %% [markdown]
# ```{glue:figure} two-arms
# :name: fig-two-arms
# :alt: Left, most greedy trials have flat regret, but some rise in a straight line off the top of the plot. Right, all of Thompson sampling's trials level off at a small regret.
#
# Forty trials of each agent. A flat line has found the better arm. The trials that are stuck on the worse one all lie on one rising line.
# ```
#
# Greedy play is often fine, and sometimes a disaster ({numref}`fig-two-arms`). So a comparison of agents needs many trials.
#
# (linear-agent)=
# ### With a context
#
# If each arm's reward is linear in the context, $r(x, a) = \beta_a^\top x$, the posterior is still exact {cite:p}`agrawal2013`. This is Bayesian linear regression, once for each
# arm, with a constant 1 added to $x$ for the intercept. The noise's variance $\sigma^2$ is unknown too. We give it an *inverse-gamma* prior, under which $1 / \sigma^2$ has a gamma distribution with shape $\alpha_0$ and rate $b_0$.
# The weights get the prior $\N(0, \sigma^2 I / \lambda)$. The posterior is then of the same kind as the prior.
#
# Suppose that an arm has been played $n$ times, with contexts in the rows of $X$ and rewards $y$. Write $\Lambda = X^\top X + \lambda I$, and let $m = \Lambda^{-1} X^\top y$ be
# the posterior mean of its weights. These are chapter 1's formulas, {eq}`exact-posterior`, with $\sigma^2$ taken out of $\Lambda$; we quote the posterior of $\sigma^2$ without proof.
# To sample, draw the noise's variance first and then the weights:
#
# $$
# \begin{aligned}
# b &= b_0 + \tfrac12 (y^\top y - m^\top \Lambda m), \\
# \sigma^2 &\sim \text{InvGamma}\big(\alpha_0 + \tfrac n2,\; b\big), \\
# \beta &\sim \N(m,\, \sigma^2 \Lambda^{-1}).
# \end{aligned}
# $$ (linear-thompson)
#
# The term $y^\top y - m^\top \Lambda m$ is the fit's squared error plus $\lambda |m|^2$. So a poor fit means more noise, and more exploring. The package's *linear agent* has
# $\lambda = 1/4$ and $\alpha_0 = b_0 = 6$. After eight plays of each of two arms, it should choose the second as often as draws from this formula favour it.

# %%
rng, agent = np.random.default_rng(seed), bandits.LinearPosterior()
agent.reset(context_size=1, arms=2, rng=rng)
values = []  # draws of each arm's expected reward at x = 2
for arm in range(2):
    X = np.column_stack([rng.normal(size=8), np.ones(8)])
    y = arm * X[:, 0] / 2 + rng.normal(size=8)
    for row, reward in zip(X, y, strict=True):
        agent.update(row[:1], arm, reward)
    precision = X.T @ X + 0.25 * np.eye(2)
    m = np.linalg.solve(precision, X.T @ y)
    b = 6 + (y @ y - m @ precision @ m) / 2
    variance = stats.invgamma(6 + 8 / 2, scale=b).rvs(20_000, rng)
    noise = rng.multivariate_normal([0, 0], np.linalg.inv(precision), 20_000)
    values.append((m + variance[:, None] ** 0.5 * noise) @ [2, 1])

favoured = np.mean(values[1] > values[0])
played = np.mean([agent.act(np.array([2.0])) for _ in range(5000)])
print(f"the formula favours arm 1 in {favoured:.0%} of draws; the agent plays it in {played:.0%}")
assert abs(played - favoured) < 0.03

# %% [markdown]
# (bandit-agents)=
# ## Agents with a network
#
# A network has no exact posterior, so a neural agent puts an approximate one into {eq}`thompson-rule`. Ours are settings of {class}`~pbnn_core.bandits.Neural`. They share a network with
# 50 hidden units and an output for each arm. Every so many rounds it goes on training, on all that the agent has seen. Each past round gives a target for one output: that of the arm played.
#
# | Agent | What it draws in each round |
# |---|---|
# | Greedy | Nothing: it is a plain network |
# | BBB | All weights, from the posterior of Bayes by Backprop {cite:p}`blundell2015` |
# | fBNN | All weights, trained by the functional ELBO, {eq}`functional-elbo` |
# | Neural linear | The last layer, by {eq}`linear-thompson` with the hidden units as the context {cite:p}`snoek2015` |
# | Laplace ensemble | Up to 40 weights in each of three networks, from {doc}`the Laplace posterior <../partial_bayes/06_the_laplace_posterior>` |
#
# BBB and the fBNN are *variational*: the width of their posterior is learned by gradient steps. The fBNN's prior is a Gaussian process over pairs of a context and an arm
# ({ref}`its kernel <bandit-settings>` is fitted to the rounds so far). In the talk, its spectral score estimator sees the function's values at 522 inputs: a batch of 512, and ten random ones.
# It gets only 100 draws of them, which span at most 100 of the 522 directions. In the other directions nothing pushes the draws apart. That may make the posterior too narrow, but we keep it as the talk has it.
#
# The last two agents *compute* their width from the data, after training. An arm that has never been tried in some region stays uncertain there. The Laplace ensemble is our own design, made from the package's default posterior.
# It plays the arm that is best on the *average* of its three networks' draws. That average predicts better than one network does, but it varies less, so the agent explores less than Thompson sampling would.
#
# Finally, the dullest way to explore needs no posterior at all: be greedy, but play at random in a share $\epsilon$ of the rounds. With $\epsilon = 0.2$ we call this control *Random 20%*.
# We count a round as *exploring* if the arm played is not the one that the agent's mean prediction favours. Among five arms, that should be four fifths of the random rounds.


# %%
class EpsilonGreedy(bandits.Neural):
    def __init__(self, epsilon, **options):
        super().__init__("greedy", **options)
        self.epsilon = epsilon

    def act(self, context):
        if self.rng.random() < self.epsilon:
            return int(self.rng.integers(self.arms))
        return super().act(context)


five_arms = bandits.Problem(contexts=np.zeros((1000, 1)), rewards=np.tile(range(5), (1000, 1)))
outcome = bandits.play(five_arms, EpsilonGreedy(0.2, every=1000, steps=1), seed=seed)
print(f"it explores in {outcome.exploration:.0f}% of the rounds, for an expected 16%")
assert abs(outcome.exploration - 16) < 4


# %% tags=["hide-cell"]
class NoDraws(bandits.Neural):
    def act(self, context):
        return self.best_guess(context)


SIX = ["mushroom", "statlog", "covertype", "financial", "jester", "adult"]
SIX, ROUNDS = run.size(quick=(["statlog"], 40), full=(SIX, 2000))
RADII = run.size(quick={"wheel 0.7": 0.7}, full={"wheel 0.7": 0.7, "wheel 0.95": 0.95})
SOURCE = {"every": 50, "steps": 100, "batch_size": 512, "lr": 0.001}
SHORT = {"every": 100, "steps": 40, "batch_size": 64, "lr": 0.01}
TINY = {"every": 25, "steps": 4, "batch_size": 16, "lr": 0.01}
SCHEDULE = run.size(quick=TINY, full=SHORT, paper=SOURCE)
clock = time.process_time if run.device.type == "cpu" else time.perf_counter


def problems(name, seed, trials):
    options = {"name": "wheel", "radius": RADII[name]} if name in RADII else {"name": name}
    first = 70_000 + 1000 * seed
    return [bandits.problem(rounds=ROUNDS, seed=first + i, **options) for i in range(trials)]


def make(method, options):
    if method == "linear":
        return bandits.LinearPosterior()
    if method == "gp":
        return bandits.MultitaskGP(device=run.device, **options)
    if method == "epsilon":
        return EpsilonGreedy(device=run.device, **options)
    if method == "no draws":
        return NoDraws("laplace", device=run.device, **options)
    return bandits.Neural(method, device=run.device, **options)


def play(name, trials, method, options, seed):
    games, began = problems(name, seed, trials), clock()
    outcomes = bandits.play_trials(games, make(method, json.loads(options)), seed=seed)
    seconds = (clock() - began) / trials
    return [
        {
            "trial": trial,
            "regret": outcome.relative_regret,
            "exploration": outcome.exploration,
            "curve": outcome.regret.reshape(20, -1).sum(1).cumsum().astype(np.float32),
            "last arms": outcome.arms[-ROUNDS // 4 :].astype(np.int8),
            "found": len(set(outcome.arms[game.expected[range(ROUNDS), outcome.arms] == 50])),
            "seconds": seconds,
        }
        for trial, (game, outcome) in enumerate(zip(games, outcomes, strict=True))
    ]


def experiment(part, agent, names, trials):
    method, options = AGENTS[agent]
    grid = {"name": names, "trials": [trials], "method": [method], "options": [json.dumps(options)]}
    label = "-".join([part, *re.findall(r"\w+", agent.lower())])
    found = pb.runs.sweep(play, grid, seeds=[seed], name=label, timings=["seconds"])
    return found.assign(agent=agent)


KERNEL_STEPS = run.size(quick=1, full=10, paper=100)
GP = {"every": SCHEDULE["every"], "steps": KERNEL_STEPS}
GP |= run.size(quick={}, full={"batch_size": 256, "memory": 600}, paper={})
FBNN = {"samples": run.size(quick=10, full=40, paper=100), "prior_steps": KERNEL_STEPS}
AGENTS = {
    "Greedy": ("greedy", SCHEDULE),
    "Laplace ensemble": ("laplace", SCHEDULE),
    "Laplace, no draws": ("no draws", SCHEDULE),
    "Laplace, one network": ("laplace", SCHEDULE | {"members": 1}),
    "Linear": ("linear", {}),
    "Random 20%": ("epsilon", SCHEDULE | {"epsilon": 0.2}),
    "Neural linear": ("neural linear", SCHEDULE),
    "BBB": ("bbb", SCHEDULE),
    "Dropout": ("dropout", SCHEDULE),
    "Bootstrap": ("bootstrap", SCHEDULE),
    "Parameter noise": ("parameter noise", SCHEDULE),
    "PBNN": ("pbnn", SCHEDULE),
    "Alpha": ("alpha", SCHEDULE | {"samples": run.size(quick=2, full=5, paper=20)}),
    "fBNN": ("fbnn", SCHEDULE | FBNN),
    "GP": ("gp", GP),
}
LAPLACES = [agent for agent in AGENTS if agent.startswith("Laplace")]
WHEELS, FEW, MANY = run.size(quick=(2, 1, 1), full=(30, 5, 60), paper=(100, 10, 60))
OF_THE_LECTURE = ["Greedy", "Random 20%", "Linear", "BBB", "fBNN", "Neural linear"]
OF_THE_LECTURE += ["Laplace ensemble"]


def dot_plot(ax, rows, published=None):
    """A row for each entry: its trials, their mean with its interval, and the talk's figure."""
    for place, trials in enumerate(rows.values()):
        mean, _, high = report.confidence_interval(trials)
        spread = place + np.linspace(-0.25, 0.25, len(trials))
        dots = ax.plot(trials, spread, ".", color=report.COLORS["10%"], alpha=0.5, mew=0, ms=8)
        ours = ax.errorbar(mean, place, xerr=high - mean, color="black", marker="o", ms=4)
    ax.set(yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5))
    if published is not None:
        marks = published.reindex(list(rows)), range(len(rows))
        talk = ax.plot(*marks, "D", color=report.COLORS["BNN"], ms=6, zorder=1)
        labels = ["a trial", "mean, 95% interval", "the talk"]
        ax.figure.legend([*dots, ours, *talk], labels, loc="outside upper right", ncols=3)


# %% [markdown]
# (wheel)=
# ## A problem that needs exploring
#
# The **wheel** of {cite:t}`riquelme2018` is built to punish overconfidence. The context is a random position in a disc of radius 1, and there are five arms. One is safe, and always pays 1.2. The other four pay 1, except
# that each pays 50 in its own quarter of the disc's rim. So wherever an agent first looks, the safe arm is likely to be the best. Only by trying "worse" arms will it find the four large rewards.
#
# In the *easy wheel* the rim starts at a radius of 0.7, and holds half of the contexts. In the *hard wheel* it starts at 0.95, and holds a tenth. Every agent plays the same 30 trials of each, of 2,000 rounds.
# A trial opens by playing each arm twice, and the networks train for 40 steps every 100 rounds. {numref}`fig-wheel-choices` shows what getting stuck looks like.

# %% tags=["hide-input"]
ON_THE_WHEEL = dict.fromkeys([*OF_THE_LECTURE, *LAPLACES, "PBNN"])
wheel = pd.concat(experiment("wheel", agent, list(RADII), WHEELS) for agent in ON_THE_WHEEL)
wheel = wheel.set_index(["agent", "name", "trial"]).sort_index()
easiest, hardest = list(RADII)[0], list(RADII)[-1]

late, games = slice(-ROUNDS // 4, None), problems(easiest, seed, WHEELS)
panels = {"Perfect play": (games[0], games[0].expected[late].argmax(1))}
for agent in ["Greedy", "BBB", "fBNN", "Random 20%", "Laplace ensemble"]:
    poor = wheel.loc[agent, easiest].sort_values("regret").iloc[3 * WHEELS // 4]
    panels[agent] = games[poor.name], poor["last arms"]
arm_colors = ListedColormap(["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#cccccc"])
fig, axes = report.figure(2, 3, height=4.6)
for ax, (title, (game, arms)) in zip(axes.flat, panels.items(), strict=True):
    ax.scatter(*game.contexts[late].T, c=arms, s=14, lw=0, cmap=arm_colors, vmin=0, vmax=4)
    ax.add_patch(Circle((0, 0), RADII[easiest], fill=False, color="black", linewidth=0.6))
    ax.set(title=title, aspect=1, xticks=[], yticks=[], frame_on=False)
report.glue_figure("wheel-choices", fig)

# %% [markdown]
# ```{glue:figure} wheel-choices
# :name: fig-wheel-choices
# :alt: Six discs of dots, coloured by the arm played. Perfect play has a different colour in each quarter of the rim, and grey inside. The greedy agent's disc is all grey. The Laplace ensemble's rim is like that of perfect play, and so is that of Random 20%, but with specks of the wrong colours.
#
# The last 500 contexts of the easy wheel, coloured by the arm played; the safe arm is grey. Each agent is shown in a poor trial, at the upper quartile of its regret. A mistake inside the circle costs little.
# ```

# %% tags=["hide-input"]
on_wheels = wheel["regret"].groupby(["agent", "name"]).mean().unstack()
ranked = on_wheels.loc[OF_THE_LECTURE, hardest].sort_values().index
fig, axes = report.figure(1, len(RADII), height=3.6, sharey=True, squeeze=False)
for ax, name, title in zip(axes.flat, RADII, ["Easy wheel", "Hard wheel"], strict=False):
    dot_plot(ax, {agent: wheel["regret"][agent, name] for agent in ranked})
    ax.set(title=title, xlim=(0, 135), xlabel="relative regret, %")
report.glue_figure("wheel-regret", fig)

# %% [markdown]
# ```{glue:figure} wheel-regret
# :name: fig-wheel-regret
# :alt: Two dot plots of regret, with a row for each of seven agents. The linear agent is at the top with the lowest regret, then the neural linear one, Random 20% and the Laplace ensemble. The greedy and variational networks are lower down, with many trials near 120.
#
# Lower is better. Each blue dot is a trial, and black shows the mean with its 95% confidence interval. The dots near 120 are trials that never found a large reward.
# ```

# %% [markdown] tags=["finding"]
# **Here exploring pays** ({numref}`fig-wheel-regret`). On the hard wheel the greedy network has a relative regret of {glue:text}`wheel-greedy`, and the Laplace ensemble {glue:text}`wheel-laplace-ensemble`.
# That gain comes from its draws: the same networks playing their mean have {glue:text}`wheel-laplace-no-draws`.
#
# **But it takes no Bayesian network.** *Random 20%* has {glue:text}`wheel-random-20`, which our trials cannot tell from the Laplace ensemble, though on the easy wheel the ensemble does beat it.
# On the hard wheel the linear agent is the best of all, with {glue:text}`wheel-linear`. Its model is wrong, but to choose an arm it needs only a plane that tilts toward the right quarter.
#
# **The variational networks often get stuck.** On the hard wheel BBB has {glue:text}`wheel-bbb`, and the fBNN {glue:text}`wheel-fbnn`. So the fBNN does improve on greedy play, but both are worse than *Random 20%*.
# They train only briefly here, and longer training may widen their posteriors. The {ref}`full results <wheel-results>` have the other agents.

# %% [markdown]
# (bandit-problems)=
# ## The talk's problems
#
# The talk compares agents on six problems that are made from ordinary data sets. In a classification table, for example, the arms are the classes, and the right one pays 1.
#
# | Problem | Context size | Arms | Reward |
# |---|---|---|---|
# | `statlog` | 9 | 7 | 1 for a space shuttle's true state |
# | `covertype` | 54 | 7 | 1 for the true type of forest |
# | `adult` | 92 | 14 | 1 for a person's true occupation |
# | `financial` | 21 | 8 | A portfolio's return |
# | `jester` | 32 | 8 | A user's rating of the chosen joke |
# | `mushroom` | 117 | 2 | 0 for abstaining; 5 for eating, or −35 half the time if it is poisonous |
#
# In the talk's table the fBNN's mean relative regret is {glue:text}`talk-bbb` percentage points below BBB's, and {glue:text}`talk-greedy` below the greedy network's. It is level with *dropout*, an agent that switches off a
# random fifth of its hidden units for each decision {cite:p}`gal2016`. We test that **on the talk's own training schedule**: 100 steps on batches of 512 every 50 rounds, for 2,000 rounds. Each agent plays ten trials of each problem.
# Our `covertype` is a subset of the talk's, and our `jester` a stand-in with other users and jokes ({ref}`all the differences <bandit-settings>`).
#
# The trials are *paired*: all agents meet the same contexts and rewards, so a lucky trial cancels from the difference between two agents.

# %% tags=["hide-cell"]
LONG_TRIALS, LONG = run.size(quick=(1, TINY), full=(10, SOURCE))
DRAWS = {"samples": run.size(quick=10, full=100), "prior_steps": run.size(quick=1, full=10)}


def play_long(name, trials, method, options, seed):
    trials, began = json.loads(trials), clock()
    games = [bandits.problem(name, ROUNDS, seed=90_000 + trial) for trial in trials]
    outcomes = bandits.play_trials(games, make(method, json.loads(options)), seed=seed)
    return [
        {
            "trial": trial,
            "regret": outcome.relative_regret,
            "exploration": outcome.exploration,
            "curve": outcome.regret.reshape(20, -1).sum(1).cumsum().astype(np.float32),
            "seconds": (clock() - began) / len(trials),
        }
        for trial, outcome in zip(trials, outcomes, strict=True)
    ]


def long_experiment(label, method, options, batches):
    """The trials of a batch are played side by side."""
    agent = {"method": method, "options": json.dumps(options)}
    grid = [
        {"name": name, "trials": json.dumps(batch), **agent, "seed": batch[0]}
        for batch in batches
        for name in SIX
    ]
    return pb.runs.sweep(play_long, grid, name=f"long-{label}", timings=["seconds"])


singly, together = [[t] for t in range(LONG_TRIALS)], [list(range(LONG_TRIALS))]
REPEATS = run.size(quick=2, full=5)
long = {
    "fBNN": long_experiment("fbnn", "fbnn", LONG | DRAWS, singly),
    "Greedy": long_experiment("greedy", "greedy", LONG, [REPEATS * together[0]]),
    "BBB": long_experiment("bbb", "bbb", LONG, together),
    "Dropout": long_experiment("dropout", "dropout", LONG, together),
    "Linear": long_experiment("linear", "linear", {}, together),
    "Neural linear": long_experiment("neural-linear", "neural linear", LONG, together),
    "Laplace ensemble": long_experiment("laplace", "laplace", LONG, together),
}
long = pd.concat(long, names=["agent"]).reset_index("agent")
by_problem = long.pivot_table("regret", ["agent", "trial"], "name")[SIX]
overall = by_problem.mean(axis=1)

TALK = {
    "fBNN": [21.38, 8.85, 47.16, 9.90, 75.55, 88.43],
    "Greedy": [15.29, 11.38, 58.96, 10.46, 72.09, 95.29],
    "BBB": [24.41, 25.67, 58.25, 37.69, 75.39, 95.07],
    "Linear": [14.71, 19.24, 58.69, 10.69, 77.76, 95.00],
    "Neural linear": [16.56, 13.96, 64.96, 18.57, 82.14, 96.87],
    "GP": [20.75, 7.25, 48.37, 8.07, 76.99, 88.64],
    "Dropout": [12.53, 12.01, 48.95, 14.64, 71.38, 90.62],
    "Bootstrap": [18.05, 6.13, 53.63, 8.69, 74.71, 94.18],
    "Parameter noise": [20.33, 13.27, 65.07, 17.63, 74.94, 95.90],
    "Alpha": [61.00, 70.91, 97.63, 85.94, 87.80, 99.60],
}
TALK = pd.DataFrame(TALK, ["mushroom", "statlog", "covertype", "financial", "jester", "adult"]).T

# %% tags=["hide-input"]
means = by_problem.groupby("agent").mean()
order = means.mean(axis=1).sort_values().index
explores = long.groupby("agent")["exploration"].mean()
cells = {
    "ours": overall.groupby("agent").agg(report.mean_and_error, ".1f"),
    "talk's": TALK[SIX].mean(axis=1),
    "mean rank": means.rank().mean(axis=1),
    "explores, %": explores,
}
title = "Mean relative regret of the six problems, in percent, ± the standard error over trials"
report.table(
    pd.DataFrame(cells).loc[order].astype(object).fillna("–").rename_axis(None), ".1f", title=title
)

# %% [markdown]
# The *mean rank* is an agent's place among the seven agents of this table, from 1 for the best, averaged over the problems. The last column is the share of exploring rounds.

# %% tags=["hide-input"]
leads = {agent: overall[agent] - overall["fBNN"] for agent in order.drop("fBNN")}
talk_leads = (TALK[SIX] - TALK.loc["fBNN", SIX]).mean(axis=1)
fig, ax = report.figure(height=3.1)
dot_plot(ax, leads, talk_leads)
ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
ax.set_xlabel("the fBNN's lead, in percentage points")
report.glue_figure("fbnn-leads", fig)

# %% [markdown]
# ```{glue:figure} fbnn-leads
# :name: fig-fbnn-leads
# :alt: A dot plot with a row for each of six rivals. All the intervals are to the right of zero. The talk's lead is to the left of ours for dropout and the greedy network, and far to the right of ours for BBB.
#
# Each agent's relative regret less the fBNN's, on the mean of the six problems. To the right of the line the fBNN is better.
# ```

# %% [markdown] tags=["finding"]
# **The fBNN comes first** ({numref}`fig-fbnn-leads`). It leads the greedy network by {glue:text}`lead-greedy` ± {glue:text}`lead-greedy-error` percentage points (a 95% interval), where the talk has {glue:text}`talk-greedy`.
# It leads dropout by {glue:text}`lead-dropout` ± {glue:text}`lead-dropout-error`, and our Laplace ensemble by {glue:text}`lead-laplace-ensemble` ± {glue:text}`lead-laplace-ensemble-error`, at about {glue:text}`fbnn-cost` times the ensemble's computing time.
#
# **It leads BBB too, but by far less than published.** We measure {glue:text}`lead-bbb` ± {glue:text}`lead-bbb-error`, where the talk has {glue:text}`talk-bbb`. Our BBB is far better than the talk's. One difference is that our rivals share the fBNN's learning rate,
# and the authors' start at a hundred times that.
#
# **A tuned rival comes closer.** At the best of {ref}`five learning rates <further-rivals>`, the greedy network is only {glue:text}`lead-tuned-greedy` ± {glue:text}`lead-tuned-greedy-error` points behind the fBNN, and about level with dropout, BBB and the Laplace ensemble.

# %% tags=["hide-input"]
over_greedy = by_problem.loc["Greedy"] - by_problem.loc["fBNN"]
fig, ax = report.figure(height=3.1)
dot_plot(ax, dict(over_greedy.items()), TALK.loc["Greedy"] - TALK.loc["fBNN"])
ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
ax.set_xlabel("the fBNN's lead over greedy, in percentage points")
report.glue_figure("lead-by-problem", fig)

# %% [markdown]
# ```{glue:figure} lead-by-problem
# :name: fig-lead-by-problem
# :alt: A dot plot with a row for each of six problems. The lead is largest on covertype, about twelve percentage points, both in our trials and in the talk. On mushroom and jester our interval includes zero, and the talk's lead is negative.
#
# The greedy network's relative regret less the fBNN's, problem by problem.
# ```

# %% [markdown] tags=["finding"]
# **The lead depends on the problem** ({numref}`fig-lead-by-problem`). It is largest on `covertype`, as in the talk. On `mushroom` and our stand-in for `jester` we cannot tell the two apart. There the talk's fBNN loses to greedy play, which is the main reason why our mean lead is larger.
# And on `mushroom` the linear agent beats the fBNN ({ref}`each problem <long-bandit-results>`).
#
# **Is the lead due to exploring?** The fBNN explores in only {glue:text}`explores-fbnn`% of the rounds. Its prior and small starting weights also guard against overfitting, and the greedy network has no such guard.
# A rough control is that network on the wheel's schedule, with a fifth of the steps, smaller batches and a higher rate, in {ref}`60 other trials <short-bandit-results>`. On `covertype` its regret falls from {glue:text}`covertype-long` to {glue:text}`covertype-short`, which closes about half of the gap.
# But it loses elsewhere, and its mean of the six hardly moves: from {glue:text}`greedy-long` to {glue:text}`greedy-short`. Part of the lead may still be better prediction; our runs cannot separate that from exploring.
# Unlike on the wheel, greedy play is never far behind here, perhaps because varied contexts lead it to try every arm anyway {cite:p}`bastani2021`.

# %% [markdown]
# ## What to use when
#
# - **Start with the linear agent.** It is exact, fast and has no network to train.
# - **Then try a network.** It gained most on `statlog` and `covertype`. `Neural("laplace")` is cheap, and beat a greedy network on both kinds of problem. But on tables most of that gain remains without its draws, and a greedy network with a tuned learning rate does about as well.
#   `Neural("fbnn")` was the best on the talk's problems, if you can afford it.
# - **Always run the controls,** a greedy network and one that sometimes plays at random. If greedy play does well, the problem is no test of uncertainty.
# - **Check that an agent explores.** `outcome.exploration` gives the share of such rounds. A posterior that never changes a decision is doing nothing.
#
# ## Exercises
#
# **1.** A greedy agent eats one poisonous mushroom early, and gets −35. What may happen next?
#
# ```{dropdown} Solution
# It may abstain for ever. Abstaining teaches it nothing about eating, so its mistake is never corrected.
# A few such trials among good ones give a large standard error.
# ```
#
# **2.** What is the least relative regret that *Random 20%* can have, however well its network learns?
#
# ```{dropdown} Solution
# In a fifth of the rounds it plays uniformly, so on average it has at least 20% of uniform play's regret. Thompson sampling has no such floor, because it
# explores less as its posterior narrows.
# ```
#
# **3.** Why is the relative regret on the wheel above 100 for an agent that always plays the safe arm?
#
# ```{dropdown} Solution
# On the rim it always loses 48.8, where uniform play gets the large reward one time in five, and loses about 39. Inside the rim uniform play loses only 0.16. So the ratio is about
# $48.8 / 39$, or 125%. That is the easy wheel. On the hard one the inside counts for more, and the ratio is 120%.
# ```
#
# **4.** Can a greedy network be saved by exploring first? Train it on the easy wheel for 1,000 rounds, once with the usual opening of two plays an arm, and once with 20. What does the longer opening cost, and what would happen on the hard wheel?

# %% tags=["solution"]
trials, rounds, steps = run.size(quick=(2, 120, 2), full=(20, 1000, 40))
wheels = [bandits.problem("wheel", rounds, radius=0.7, seed=seed + i) for i in range(trials)]
agent = bandits.Neural("greedy", every=100, steps=steps, batch_size=64, lr=0.01)
regret = {}
for opening in (2, 20):
    outcomes = bandits.play_trials(wheels, agent, opening=opening, seed=seed)
    regret[opening] = np.mean([outcome.relative_regret for outcome in outcomes])
    print(f"{opening} plays of each arm first: relative regret {regret[opening]:.0f}%")
if run.gives_verdicts:
    assert regret[20] < regret[2]

# %% [markdown] tags=["solution"]
# An arm's quarter of the rim holds an eighth of the contexts, so 20 plays find it with probability $1 - (7/8)^{20} \approx 0.93$. The opening takes a tenth of the rounds, and so costs about 10 percentage points.
# On the hard wheel that quarter holds a fortieth, and 20 plays find it with probability 0.4. The right length depends on a problem that we do not know in advance. Thompson sampling needs no such setting, but it does need a posterior that is wide enough.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`russo2018` is a tutorial on Thompson sampling.
# - {cite:t}`riquelme2018` introduce these problems, and compare many more neural agents on them.
# - {cite:t}`bastani2021` show that greedy play can be enough when the contexts are varied enough to do the exploring for it.
# - {cite:t}`zhang2021` draw rewards from a linearised network, much as our Laplace agent does, and bound the regret.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (bandit-settings)=
# ### Settings
#
# | | Short schedule | The talk's schedule |
# |---|---|---|
# | Training | 40 steps every 100 rounds | 100 steps every 50 rounds |
# | Batch, and learning rate | 64 and 0.01 | 512 and 0.001 |
# | The fBNN's draws in a step | 40 | 100 |
# | Used for | The wheel; the six problems, with more agents | The six problems |
#
# The fBNN agent follows {cite:t}`sun2019`: weights that start with a std of 0.05, biases that are not random, a measurement set of the batch and ten random pairs, noise of std 0.01 in the KL, and the spectral estimator with a kernel width for each input.
# Our runs differ from theirs in these ways.
#
# - Before each training, the prior's kernel takes 10 steps of Adam from a rate of 0.05. Theirs takes 100 smaller ones.
# - Our networks use Adam at the fBNN's rate, except in the {ref}`search over rates <further-rivals>`, and none clips its gradients. In the authors' script the rivals start at a rate of 0.1, and the fBNN at 0.001.
# - Rewards are standardised, all arms together.
# - `covertype` is drawn from a subset of its rows, and `jester` from a stand-in with other users and jokes. So their regrets are not comparable with the published ones.
#
# No agent has settings of its own for any problem. The Laplace ensemble was designed on these problems with the short schedule, and the others were not tuned on it at all, which favours it. The trials on the talk's schedule played no part in its design.
# The `paper` profile, which has not been run, gives the short runs' agents the talk's schedule too, with 100 kernel steps and at least ten trials.
#
# The fBNN's prior learns a vector $e_a$ for each arm, so that arms with nearby vectors share what they learn {cite:p}`bonilla2007`. On the contexts it adds a moderately rough kernel (Matérn) to a linear one:
#
# $$
# \begin{aligned}
# &k\big((x, a), (x', a')\big) = e^{-|e_a - e_{a'}|^2} \\
# &\quad \times \big(k_{\text{Matérn}}(x, x') + k_{\text{linear}}(x, x')\big).
# \end{aligned}
# $$ (multitask-kernel)
#
# The tables below have these further agents. The first four are in the talk's table, and follow {cite:t}`riquelme2018`.
#
# | Agent | What it draws in each round |
# |---|---|
# | GP | The rewards, from the exact posterior of the fBNN's prior, given at most 600 rounds |
# | Bootstrap | One of three networks, each trained on a random 95% of the rounds {cite:p}`osband2016` |
# | Parameter noise | Noise on all weights, sized to change the choice ever more rarely {cite:p}`plappert2018` |
# | Alpha | As BBB, with $10 \log \E_q[p^{0.1}]$ for each row's $\E_q[\log p]$ {cite:p}`hernandezlobato2016` |
# | PBNN | One of ten networks, and its Bayesian tenth, as in Part I |
# | Laplace, no draws | Nothing: the Laplace ensemble plays its mean |
# | Laplace, one network | The Laplace ensemble's draws, without the average |
#
# (wheel-results)=
# ### The wheel

# %% tags=["hide-input"]
hard = wheel.xs(hardest, level="name").groupby("agent")
cells = {
    "easy": wheel.xs(easiest, level="name").groupby("agent")["regret"],
    "hard": hard["regret"],
    "hard: explores, %": hard["exploration"],
    "hard: large rewards found, of 4": hard["found"],
}
cells = pd.DataFrame({name: by.agg(report.mean_and_error, ".1f") for name, by in cells.items()})
title = "Relative regret on the wheels in percent, ± the standard error over trials"
report.table(cells.loc[on_wheels[hardest].sort_values().index].rename_axis(None), title=title)

# %% tags=["hide-cell"]
UNIT = {"measure": "regret saved, in percentage points", "spec": ".1f"}
verdicts, saved = {}, {}
for agent, rival, statement in [
    ("Laplace ensemble", "Greedy", "a Laplace ensemble has less regret than a greedy network."),
    (
        "Laplace ensemble",
        "Random 20%",
        "a Laplace ensemble has less regret than a network that plays at random in 20% of rounds.",
    ),
    ("Laplace ensemble", "Linear", "a Laplace ensemble has less regret than a linear agent."),
    ("PBNN", "Greedy", "a mean-field partial ensemble has less regret than a greedy network."),
    ("fBNN", "Greedy", "a functional BNN has less regret than a greedy network."),
]:
    gains = saved[agent, rival] = wheel["regret"][rival] - wheel["regret"][agent]
    values = {f"a rim from radius {radius}": gains[name] for name, radius in RADII.items()}
    statement = f"On the wheel bandit, {statement}"
    verdicts[agent, rival] = report.claim(
        run, "wheel", statement, source="book", values=values, above=0, **UNIT
    )

for agent, value in on_wheels[hardest].items():
    report.glue("wheel-" + "-".join(re.findall(r"\w+", agent.lower())), value, ".0f")
if run.profile == "full":
    assert all(
        report.confidence_interval(saved[agent, "Greedy"][hardest])[1] > 0
        for agent in ("Laplace ensemble", "fBNN")
    )
    against_chance = saved["Laplace ensemble", "Random 20%"]
    _, low, high = report.confidence_interval(against_chance[hardest])
    assert low < 0 < high and report.confidence_interval(against_chance[easiest])[1] > 0
    assert on_wheels[hardest].idxmin() == "Linear"
    assert on_wheels[hardest]["Laplace, no draws"] > on_wheels[hardest]["Greedy"] - 10
    for agent in ("BBB", "fBNN"):
        behind = wheel["regret"][agent, hardest] - wheel["regret"]["Random 20%", hardest]
        assert report.confidence_interval(behind)[1] > 0

# %% [markdown]
# (long-bandit-results)=
# ### The six problems on the talk's schedule
#
# The greedy network is cheap, so it plays each trial five times, from different starting weights. Its regret in a trial is their mean, which narrows the interval of the fBNN's lead over it.

# %% tags=["hide-input"]
cells = by_problem.groupby("agent").agg(report.mean_and_error, ".1f").loc[order]
title = "Relative regret in percent, ± the standard error over trials"
report.table(cells.rename_axis(index=None, columns=None), title=title)

in_both = order.drop("Laplace ensemble")
ranks = {
    "our mean rank": means.loc[in_both].rank().mean(axis=1),
    "the talk's": TALK.loc[in_both, SIX].rank().mean(axis=1),
}
cells = TALK.loc[in_both, SIX].assign(**ranks).rename_axis(None)
title = "The talk's relative regret in percent, and the mean ranks among these six agents"
report.table(cells, ".1f", title=title)

# %% [markdown]
# (further-rivals)=
# ### Stronger rivals
#
# The talk's two other leading agents play the same trials. So do three of the rivals above at four more learning rates, since their rate was the fBNN's and may not suit them.
# A rival's *best rate* is chosen on these very trials, which flatters it a little. The fBNN is too slow to be given the same search.

# %% tags=["hide-input"]
EXACT = {"every": LONG["every"], "steps": DRAWS["prior_steps"]}
PACES = {"slowest": 0.03, "slower": 0.1, "slow": 0.3, "fast": 10}


def mean_of_six(results):
    return results.groupby("trial")["regret"].mean()


further = {
    "GP": mean_of_six(long_experiment("gp", "gp", EXACT, singly)),
    "Bootstrap": mean_of_six(long_experiment("bootstrap", "bootstrap", LONG, together)),
}
by_rate, tuned = {}, {}
for agent in ("Greedy", "Dropout", "BBB"):
    by_rate[agent] = pd.DataFrame({LONG["lr"]: overall[agent]})
    for pace, factor in PACES.items():
        method, options = agent.lower(), LONG | {"lr": factor * LONG["lr"]}
        results = long_experiment(f"{method}-{pace}", method, options, together)
        by_rate[agent][options["lr"]] = mean_of_six(results)
    tuned[agent] = further[f"{agent}, best rate"] = min(
        (regret for _, regret in by_rate[agent].items()), key=np.mean
    )

cells = {agent: rates.apply(report.mean_and_error, spec=".1f") for agent, rates in by_rate.items()}
title = "Mean relative regret at each learning rate, in percent, ± the standard error over trials"
report.table(pd.DataFrame(cells).sort_index().rename(index="{:.5f}".format), title=title)

further = pd.DataFrame(further)
further_leads = further.sub(overall["fBNN"], axis=0)
cells = {
    "regret": further.apply(report.mean_and_error, spec=".1f"),
    "the fBNN's lead": further_leads.apply(report.mean_and_error, spec=".1f"),
    "the talk's lead": talk_leads[["GP", "Bootstrap"]],
}
cells = pd.DataFrame(cells).loc[further.columns].astype(object).fillna("–")
title = "Mean relative regret of the six problems, in percent, ± the standard error over trials"
report.table(cells, ".1f", title=title)

# %% [markdown] tags=["finding"]
# The fBNN leads all five. That includes the GP, which is the exact posterior of the fBNN's own prior and is level with it in the talk. But our GP keeps at most 600 rounds, and the fBNN learns from all.
# The three networks do best at a lower rate than the fBNN's. There our trials cannot tell the greedy network from dropout, BBB or the Laplace ensemble.
# That ensemble's rate was not searched. On the short schedule, for which it was designed, its regret is {glue:text}`laplace-short` in 60 other trials: closer to the fBNN's than any here.

# %% tags=["hide-cell"]
AS_IN_THE_TALK = "the mean of the six, on the talk's training schedule"
AT_ITS_BEST = "the same, with the rival at its best learning rate"
tested = {rival: {AS_IN_THE_TALK: lead} for rival, lead in leads.items()}
for rival, regret in tuned.items():
    tested[rival][AT_ITS_BEST] = regret - overall["fBNN"]
for rival, in_words in {
    "BBB": "Bayes by Backprop",
    "Greedy": "a greedy network",
    "Linear": "a linear agent",
    "Neural linear": "a network with a Bayesian last layer",
}.items():
    verdicts[rival] = report.claim(
        run,
        "bandit-problems",
        f"On bandit problems made from tables, a functional BNN has less regret than {in_words}.",
        source="talk",
        values=tested[rival],
        above=0,
        **UNIT,
    )
for rival, in_words in {"Greedy": "a greedy network", "BBB": "Bayes by Backprop"}.items():
    verdicts[rival, "size"] = report.claim(
        run,
        "bandit-problems",
        f"A functional BNN's lead over {in_words} on bandit problems is as large as published.",
        source="talk",
        values=tested[rival],
        above=round(talk_leads[rival], 1),
        **UNIT,
    )
    report.glue(f"talk-{rival.lower()}", talk_leads[rival], ".1f")
verdicts["leaders"] = report.claim(
    run,
    "bandit-problems",
    "Over six bandit problems, a functional BNN's regret is at most 3 percentage points above "
    "that of the talk's other leading agents.",
    source="talk",
    values={f"against {a}": further_leads[a] for a in ("GP", "Bootstrap", "Dropout, best rate")},
    above=-3,
    **UNIT,
)
laplace_lead = overall["Greedy"] - overall["Laplace ensemble"]
for name, lead in (leads | {"tuned greedy": tested["Greedy"][AT_ITS_BEST]}).items():
    name = "lead-" + name.lower().replace(" ", "-")
    mean, low, high = report.confidence_interval(lead)
    report.glue(name, mean, ".1f")
    report.glue(f"{name}-error", high - mean, ".1f")
report.glue("explores-fbnn", explores["fBNN"], ".0f")
if run.profile == "full":
    assert order[0] == "fBNN" == means.rank().mean(axis=1).idxmin()
    assert over_greedy.mean().idxmax() == "covertype"
    excess = over_greedy.mean() - (TALK.loc["Greedy"] - TALK.loc["fBNN"])
    assert excess[["mushroom", "jester"]].sum() > excess.sum() / 2
    assert all(report.confidence_interval(lead)[1] > 0 for lead in [*leads.values(), laplace_lead])
    assert report.confidence_interval(leads["Greedy"])[1] > talk_leads["Greedy"]
    assert verdicts["Greedy", "size"] == "holds in some cases, unresolved in the rest"
    assert verdicts["BBB", "size"] == "does not hold" and verdicts["leaders"] == "holds"
    assert all(report.confidence_interval(lead)[1] > 0 for _, lead in further_leads.items())
    assert 0.5 < tested["Greedy"][AT_ITS_BEST].mean() / leads["Greedy"].mean() < 0.6
    assert all(min(by_rate[agent]) < best.name < LONG["lr"] for agent, best in tuned.items())
    for other in (tuned["Dropout"], tuned["BBB"], overall["Laplace ensemble"]):
        _, low, high = report.confidence_interval(tuned["Greedy"] - other)
        assert low < 0 < high
    for name in ("mushroom", "jester"):
        _, low, high = report.confidence_interval(over_greedy[name])
        assert low < 0 < high
    on_mushroom = by_problem["mushroom"]
    assert report.confidence_interval(on_mushroom["fBNN"] - on_mushroom["Linear"])[1] > 0

# %% [markdown]
# (short-bandit-results)=
# ### The six problems on the short schedule
#
# The greedy, linear and Laplace agents play 60 trials of each problem, and the others the first five. A star marks a problem for which this run had fewer rows than the whole data set.

# %% tags=["hide-input"]
OFTEN = ("Greedy", "Linear", *LAPLACES)
tables = pd.concat(
    experiment("tables", agent, SIX, MANY if agent in OFTEN else FEW)
    for agent in AGENTS
    if agent != "Random 20%"
)
marks = {}
for name in run.size(quick=[], full=["covertype", "jester"]):
    had, whole = len(pb.datasets.load(name)[0]), pb.datasets.catalogue()["rows"][name]
    print(f"{name}: {had:,} of {whole:,} rows")
    marks[name] = name + "*" * (had < whole)

everything = tables.pivot(index=["agent", "trial"], columns="name", values="regret")[SIX]
first = everything[everything.index.get_level_values("trial") < FEW]
of_six = first.mean(axis=1)
typical = of_six.groupby("agent").mean().sort_values()
cells = first.groupby("agent").mean().rename(columns=marks).loc[typical.index]
title = "Relative regret in the first five trials, in percent"
report.table(cells.rename_axis(index=None, columns=None), ".1f", title=title)

cells = {
    "ours": of_six.groupby("agent").agg(report.mean_and_error, ".1f"),
    "the talk's": TALK.mean(axis=1),
    "mean rank": cells.rank().mean(axis=1),
    "explores, %": tables[tables["trial"] < FEW].groupby("agent")["exploration"].mean(),
}
cells = pd.DataFrame(cells).loc[typical.index].astype(object).fillna("–").rename_axis(None)
title = "The mean of the six problems, ± the standard error over those trials"
report.table(cells, ".1f", title=title)

# %% [markdown]
# The linear agent has nothing to tune, so it should have the published regret wherever the data are the same.

# %% tags=["hide-input"]
KNOWN = TALK.loc["Linear", ["mushroom", "statlog", "financial"]].filter(SIX)
linear = everything.loc["Linear", KNOWN.index]
cells = pd.DataFrame({"ours": linear.agg(report.mean_and_error), "the talk's": KNOWN})
report.table(
    cells, title="The linear agent's relative regret in percent, ± the standard error over trials"
)
apart = KNOWN - linear.mean()
report.glue("linear-apart", apart.max(), ".1f")
if run.gives_verdicts:
    assert (apart.drop("mushroom").abs() < 1.5).all() and apart.idxmax() == "mushroom"

# %% [markdown] tags=["finding"]
# Two of them agree closely. On `mushroom` ours is {glue:text}`linear-apart` percentage points lower. That may be chance: its regret varies much between trials, and the talk's figure has an error too. But
# we cannot rule out a difference in the problem.

# %% tags=["hide-cell"]
report.claim(
    run,
    "bandit-problems",
    "On bandit problems made from tables, a functional BNN has less regret than a variational "
    "network trained by an alpha-divergence.",
    source="talk",
    values={"all six problems, with short training": of_six["Alpha"] - of_six["fBNN"]},
    above=0,
    **UNIT,
)
gains = {}
for rival, in_words in {
    "Greedy": "a greedy network",
    "Laplace, one network": "a single Laplace network",
    "Laplace, no draws": "the same networks playing their mean",
}.items():
    gain = gains[rival] = everything.loc[rival] - everything.loc["Laplace ensemble"]
    values = {"the mean of the six": gain.mean(axis=1)} | dict(gain.items())
    if rival == "Greedy":
        values[AS_IN_THE_TALK] = laplace_lead
        values[AT_ITS_BEST] = tuned["Greedy"] - overall["Laplace ensemble"]
    statement = (
        f"On bandit problems made from tables, a Laplace ensemble has less regret than {in_words}."
    )
    report.claim(run, "bandit-problems", statement, source="book", values=values, above=0, **UNIT)

for agent in ("fBNN", "PBNN", "Greedy", "BBB"):
    report.glue(f"value-{agent}", typical[agent], ".1f")
overfitted = over_greedy.mean().idxmax()  # covertype, or in a quick run the only problem
at_length, briefly = means.loc["Greedy"], everything.loc["Greedy"].mean()
for length, regret in {"long": at_length, "short": briefly}.items():
    report.glue(f"covertype-{length}", regret[overfitted], ".0f")
    report.glue(f"greedy-{length}", regret.mean(), ".1f")
laplace_briefly = everything.loc["Laplace ensemble"].mean(axis=None)
report.glue("laplace-short", laplace_briefly, ".1f")
report.glue("laplace-gain", gains["Greedy"].mean(axis=None), ".1f")
report.glue("average-gain", gains["Laplace, one network"].mean(axis=None), ".1f")
by_draws = gains["Laplace, no draws"].mean()
report.glue("draws-gain", by_draws.mean(), ".1f")
report.glue("draws-worst", -by_draws.min(), ".1f")
if run.profile == "full":
    assert all(report.confidence_interval(gain.mean(axis=1))[1] > 0 for gain in gains.values())
    assert (gains["Greedy"].mean() > 0).all() and gains["Greedy"].std().idxmax() == "mushroom"
    assert 0.4 < (at_length - briefly)["covertype"] / over_greedy["covertype"].mean() < 0.6
    assert abs(at_length.mean() - briefly.mean()) < 1
    assert overall["fBNN"].mean() < laplace_briefly < further.mean().min()
    assert by_draws.mean() < gains["Greedy"].mean(axis=None) / 2
    assert set(by_draws.nlargest(2).index) == {"mushroom", "financial"}
    assert (by_draws[["covertype", "jester"]] < 0).all()

# %% tags=["hide-cell", "nbval-ignore-output"]
seconds = long.groupby("agent")["seconds"].mean()
report.glue("fbnn-cost", float(f"{seconds['fBNN'] / seconds['Laplace ensemble']:.1g}"), ".0f")

# %% [markdown] tags=["finding"]
# With short training the fBNN has {glue:text}`value-fBNN`, BBB {glue:text}`value-BBB`, the PBNN {glue:text}`value-PBNN` and the greedy network {glue:text}`value-Greedy`. Five trials cannot show small differences.
#
# Over all 60 trials, the Laplace ensemble's mean regret is below the greedy network's on each of the six problems, by {glue:text}`laplace-gain` percentage points on average. Averaging three networks, in place of one, saves {glue:text}`average-gain`.
# Playing their draws, in place of their mean, saves {glue:text}`draws-gain`, nearly all of it on `mushroom` and `financial`. On `covertype` and `jester` they cost up to {glue:text}`draws-worst`.
#
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
