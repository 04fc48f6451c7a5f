# %% [markdown]
# # Bandits
#
# So far we have judged uncertainty by looking at it, or by comparing it with an exact posterior. Here is a harsher test: let a model *act* on it. A shop
# that recommends one product to each visitor learns only about the products that it recommends. If it is too sure of itself, it never tries the one that would
# have sold best. If it is too unsure, it keeps trying poor ones. Either mistake costs money.
#
# The talk {cite:p}`shi_talk` uses this test to argue for the functional BNN (fBNN) of the last chapter. We repeat its comparison, add Part I's partial networks, and
# ask two questions that a table of scores hides. Do the agents explore at all? And does the problem reward them if they do?

# %% [markdown] tags=["finding"]
# On the talk's six problems it turns out that exploring pays little: a network with no uncertainty at all does as well as the fBNN. On a problem that does
# need it, the variational networks often get stuck, and a Laplace posterior on a few weights does far better. So does playing at random in a fifth of the rounds, and a linear agent beats them all.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
downloads = ["mushroom", "covertype", "financial", "jester", "adult"]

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
verdicts = {}

# %% [markdown]
# (thompson)=
# ## Explore or exploit?
#
# The shop's problem is called a **contextual bandit**, after the "one-armed bandit", a slot machine. In each round $t$ an *agent* sees a *context* $x_t$, such as
# a visitor's details. It plays one *arm* $a_t$, such as a product, and receives a random reward. It never learns what the other arms would have paid.
#
# Let $r(x, a)$ be the expected reward. The agent's **regret** is what it loses against one that knew $r$ from the start:
#
# $$
# R = \sum_t \Big(\max_a r(x_t, a) - r(x_t, a_t)\Big).
# $$ (regret)
#
# Rewards have different units in different problems, so we report regret as a percentage of what *uniform play* has, which picks arms at random. Then 0 is perfect,
# and 100 is no better than chance.

# %%
own = bandits.Problem(contexts=np.zeros((4000, 1)), rewards=np.tile([1.0, 0.0, 0.5], (4000, 1)))
outcome = bandits.play(own, bandits.Uniform(), seed=seed)
assert outcome.regret.sum() == (1 - own.rewards[0, outcome.arms]).sum()
assert abs(outcome.relative_regret - 100) < 5

# %% [markdown]
# The obvious agent is **greedy**: it estimates each arm's reward, and plays the best. It only *exploits* what it knows. If the best arm was unlucky at first, a
# greedy agent stops playing it, and so never finds out.
#
# **Thompson sampling** {cite:p}`thompson1933` cures this with a posterior. In each round, draw one set of rewards from the posterior, and be greedy about *that*.
# Each arm is then played with the probability that it is the best. The agent *explores* while it is in doubt, and stops when the doubt is gone.
#
# Here are both, with no context, and two arms that pay 0 and 0.5 plus noise of standard deviation (std) 1. With a standard Gaussian prior, an arm that has paid
# a total of $s$ in $n$ plays has the posterior $\N\big(s / (n + 1),\, 1 / (n + 1)\big)$. We play 300 games at once.

# %%
rng, pays, games = np.random.default_rng(seed), np.array([0.0, 0.5]), np.arange(300)


def regrets(explore, rounds=500):
    totals, plays, lost = np.zeros((300, 2)), np.zeros((300, 2)), []
    for _ in range(rounds):
        mean, std = totals / (plays + 1), (plays + 1) ** -0.5
        ties = 1e-9 * rng.normal(size=mean.shape)
        arm = (rng.normal(mean, std) if explore else mean + ties).argmax(1)
        totals[games, arm] += rng.normal(pays[arm], 1)
        plays[games, arm] += 1
        lost.append(pays.max() - pays[arm])
    return np.cumsum(lost, 0)  # [rounds, games]


greedy, thompson = regrets(explore=False), regrets(explore=True)
assert thompson[-1].mean() < greedy[-1].mean() / 2

# %% tags=["hide-input"]
fig, axes = report.figure(1, 2, height=2.6, sharey=True)
for ax, title, curves in zip(axes, ["Greedy", "Thompson"], [greedy, thompson], strict=True):
    ax.plot(curves[:, :40], color=report.COLORS["NN"], linewidth=0.5, alpha=0.6)
    ax.plot(curves.mean(1), color=report.COLORS["BNN"], linewidth=2, label="mean of all games")
    ax.set(title=title, xlabel="round", ylim=(0, 100))
axes[0].set_ylabel("regret so far")
axes[1].legend(loc="upper right")
report.glue_figure("two-arms", fig)

# %% [markdown]
# ```{glue:figure} two-arms
# :name: fig-two-arms
# :alt: Left, most greedy games have flat regret, but some rise in a straight line off the top of the plot. Right, all of Thompson sampling's games level off at a small regret.
#
# Forty games of each agent. A flat line has found the better arm, and those that are stuck on the worse all lie on one straight line.
# ```
#
# Greedy play is often fine, and sometimes a disaster. So its mean regret has a large variance, and a comparison needs many trials.
#
# (linear-agent)=
# ### With a context
#
# If each arm's reward is linear in the context, $r(x, a) = \beta_a^\top x$, the posterior is still exact {cite:p}`agrawal2013`. This is Bayesian linear regression, once for each
# arm. The noise's variance $\sigma^2$ is unknown too. We give it an *inverse-gamma* prior with parameters $a_0$ and $b_0$, since the posterior is then of the same kind,
# and give the weights the prior $\N(0, \sigma^2 I / \lambda)$.
#
# Suppose that an arm has been played $n$ times, with contexts in the rows of $X$ and rewards $y$. Write $\Lambda = X^\top X + \lambda I$, and let $m = \Lambda^{-1} X^\top y$ be
# the ridge-regression fit. To draw from the posterior, draw the noise first and then the weights:
#
# $$
# \begin{aligned}
# \sigma^2 &\sim \text{InvGamma}\big(a_0 + \tfrac n2,\; b_0 + \tfrac12 (y^\top y - m^\top \Lambda m)\big), \\
# \beta &\sim \N(m,\, \sigma^2 \Lambda^{-1}).
# \end{aligned}
# $$ (linear-thompson)
#
# The term $y^\top y - m^\top \Lambda m$ is the fit's squared error plus its penalty, so a poor fit means more noise, and more exploring. We check that the package's linear agent, which has
# $\lambda = 1/4$ and $a_0 = b_0 = 6$, plays an arm as often as draws from this formula favour it.

# %%
rng, agent = np.random.default_rng(seed), bandits.LinearPosterior()
agent.reset(1, 2, rng)
values, context = [], np.array([2.0])
for arm in range(2):
    X = np.column_stack([rng.normal(size=8), np.ones(8)])
    y = arm * X[:, 0] / 2 + rng.normal(size=8)
    for row, reward in zip(X, y, strict=True):
        agent.update(row[:1], arm, reward)
    precision = X.T @ X + 0.25 * np.eye(2)
    m = np.linalg.solve(precision, X.T @ y)
    variance = stats.invgamma(6 + 4, scale=6 + (y @ y - m @ precision @ m) / 2).rvs(20_000, rng)
    noise = rng.multivariate_normal([0, 0], np.linalg.inv(precision), 20_000)
    values.append((m + variance[:, None] ** 0.5 * noise) @ [2, 1])
assert (
    abs(np.mean([agent.act(context) for _ in range(5000)]) - np.mean(values[1] > values[0])) < 0.03
)

# %% [markdown]
# (bandit-agents)=
# ## Agents with a network
#
# A network has no exact posterior, so every neural agent is a guess at how to draw from one. Ours are settings of {class}`~pbnn_core.bandits.Neural`. They share a network with
# 50 hidden units and an output for each arm, which is trained at intervals on all that the agent has seen. The first group follows the benchmark of {cite:t}`riquelme2018`.
#
# | Agent | What it draws in each round |
# |---|---|
# | Greedy | Nothing |
# | Dropout {cite:p}`gal2016` | A random four fifths of the hidden units |
# | Bootstrap {cite:p}`osband2016` | One of three networks, each trained on a random 95% of the rounds |
# | Parameter noise {cite:p}`plappert2018` | Noise on all weights, sized to change the choice ever more rarely |
# | Neural linear {cite:p}`snoek2015` | The last layer, by {eq}`linear-thompson` with the hidden units as the context |
# | BBB {cite:p}`blundell2015` | All weights, trained by Bayes by Backprop |
# | Alpha {cite:p}`hernandezlobato2016` | The same, with $10 \log \E_q[p^{0.1}]$ for each row's $\E_q[\log p]$, which is meant to give a wider $q$ |
# | fBNN {cite:p}`sun2019` | All weights, trained by {eq}`functional-elbo` |
# | PBNN | One of ten networks, and its Bayesian tenth, as in Part I |
# | Laplace ensemble | Up to 40 weights in each of three networks, from a Gaussian with all their correlations |
#
# The last needs a word more. Each of its networks is trained as a plain one. The *Laplace approximation* then takes the curvature of the loss in a random subset of the weights as
# the inverse covariance of a Gaussian, and {ref}`chapter 20 <random-subset>` builds it from scratch. What matters here is that its doubt is computed from the data, and is not learned by gradient
# steps: an arm that has never been tried in some region stays uncertain there.
#
# It plays the arm that is best on the *average* of its three networks' draws. A network fits some of the noise in its rewards, and each fits it differently, so their average predicts better than a typical one of them.
# But an average of three independent draws also has only $1 / \sqrt 3$ of their std. So this agent explores less than Thompson sampling would, and we shall see what that gains and what it costs.
#
# The fBNN needs a prior on functions of a context and an arm. It is a Gaussian process (GP) that learns a vector $e_a$ for each arm, so that arms with nearby vectors share what they learn
# {cite:p}`bonilla2007`. Its kernel adds a moderately rough one (Matérn) to a linear one:
#
# $$
# \begin{aligned}
# k\big((x, a), (x', a')\big) = {}& \big(k_{\text{Matérn}}(x, x') + k_{\text{linear}}(x, x')\big) \\
# & \times e^{-|e_a - e_{a'}|^2}.
# \end{aligned}
# $$ (multitask-kernel)
#
# The agent *GP* samples from that prior's exact posterior. Finally there are some controls, which also show how to write an agent of your own. *Random 5%* and *Random 20%* are greedy, except that they
# play at random in that share of the rounds. A posterior that cannot beat them is not earning its keep. And *Laplace, no draws* is the Laplace ensemble playing its mean, which tells us whether any
# gain is due to exploring, or only to its networks. *Laplace, one network* has the draws without the average.


# %%
class EpsilonGreedy(bandits.Neural):
    def __init__(self, epsilon, **options):
        super().__init__("greedy", **options)
        self.epsilon = epsilon

    def act(self, context):
        if self.rng.random() < self.epsilon:
            return int(self.rng.integers(self.arms))
        return super().act(context)


class NoDraws(bandits.Neural):
    def act(self, context):
        return self.best_guess(context)


# %% [markdown]
# For each agent we also record how often it **explores**: the share of rounds in which it does not play the arm that its own mean prediction favours.
#
# Every trial has 2,000 rounds, and opens by playing each arm twice. All agents meet the same trials, so we can compare them in pairs. At the source's settings one fBNN trial takes minutes, and we need
# many, so **our agents train much less than the source's**.
#
# | Size of the experiment | `full` | The source, and `paper` |
# |---|---|---|
# | Training | 40 steps every 100 rounds | 100 steps every 50 rounds |
# | Batch, and learning rate | 64 and 0.01 | 512 and 0.001 |
# | The fBNN's draws in a step | 40 | 100 |
# | Steps on the kernel before each training | 10 | 100 |
# | Rows in the exact GP | At most 600 | All |
#
# Unlike the source's, our agents all standardise the rewards, use Adam, and do not clip gradients. No agent has settings of its own for any problem. But the Laplace ensemble is our own design, developed on other
# trials of these problems, and the others were not tuned at all. That favours it. What led us to average its networks was a weakness seen in the trials below, so we also ran
# the whole chapter with `SEED=1`, whose trials played no part in the design. Every finding held there.

# %% tags=["hide-cell"]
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
    "Random 5%": ("epsilon", SCHEDULE | {"epsilon": 0.05}),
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


# %% [markdown]
# (wheel)=
# ## A problem that needs exploring
#
# The **wheel** of {cite:t}`riquelme2018` is built to punish overconfidence. The context is a random point in a disc of radius 1, and there are five arms. One is safe, and always pays 1.2. The other four pay 1, except
# that each pays 50 in its own quarter of the disc's rim. So wherever an agent first looks, the safe arm is likely to be the best, and only by trying "worse" arms will it find the four prizes.
#
# The rim starts at a radius of 0.7 in our easy version, and holds half of the contexts. In the hard one it starts at 0.95, and holds a tenth. Every agent plays 30 trials of each.

# %% tags=["hide-input"]
wheel = pd.concat(experiment("wheel", agent, list(RADII), WHEELS) for agent in AGENTS)
wheel = wheel.set_index(["agent", "name", "trial"]).sort_index()

by_agent = wheel.groupby(["agent", "name"])
hardest = list(RADII)[-1]
ranked = by_agent["regret"].mean()[:, hardest].sort_values().index

fig, axes = report.figure(1, len(RADII), height=4.2, sharey=True, squeeze=False)
for ax, (name, radius) in zip(axes.flat, RADII.items(), strict=True):
    for place, agent in enumerate(ranked):
        trials = wheel["regret"][agent, name]
        mean, _, high = report.confidence_interval(trials)
        spread = place + np.linspace(-0.25, 0.25, len(trials))
        ax.plot(trials, spread, ".", color=report.COLORS["10%"], alpha=0.35, markeredgewidth=0)
        ax.errorbar(mean, place, xerr=high - mean, color="black", marker="o", markersize=3)
    ax.set(title=f"rim from radius {radius}", xlim=(0, 135), xlabel="regret, % of uniform play's")
axes[0, 0].set(yticks=range(len(ranked)), yticklabels=ranked, ylim=(len(ranked) - 0.5, -0.5))
report.glue_figure("wheel-regret", fig)

# %% [markdown]
# ```{glue:figure} wheel-regret
# :name: fig-wheel-regret
# :alt: Two dot plots of regret, with a row for each of 16 agents. The linear agent is at the top with the lowest regret, then the neural linear one, the two drawing Laplace agents and Random 20%. The greedy and variational networks are lower down, with many trials near 120.
#
# Lower is better. Each blue dot is a trial, and black shows the mean with its 95% interval. The dots near 120 are trials that found no prize.
# ```
#
# To see what lies behind those numbers, here is where four agents play each arm late in a trial.

# %% tags=["hide-input"]
easiest = next(iter(RADII))
contexts = [game.contexts[-ROUNDS // 4 :] for game in problems(easiest, seed, WHEELS)]
arm_colors = ListedColormap(["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#cccccc"])
fig, axes = report.figure(1, 4, height=2.2)
for ax, agent in zip(axes, ["Greedy", "fBNN", "Random 20%", "Laplace ensemble"], strict=True):
    trials = wheel.loc[agent, easiest].sort_values("regret")
    typical = trials.iloc[3 * len(trials) // 4]
    ax.scatter(*contexts[typical.name].T, c=typical["last arms"], s=7, lw=0, cmap=arm_colors)
    ax.collections[0].set_clim(0, 4)
    ax.add_patch(Circle((0, 0), RADII[easiest], fill=False, color="black", linewidth=0.6))
    ax.set(title=agent, aspect=1, xticks=[], yticks=[], frame_on=False)
report.glue_figure("wheel-choices", fig)

# %% [markdown]
# ```{glue:figure} wheel-choices
# :name: fig-wheel-choices
# :alt: Four discs of points, coloured by the arm played. The greedy agent's is all grey. The other three have a different colour in each quarter of the rim, that of Random 20% with specks of the wrong colours.
#
# The last 500 rounds of the easy wheel, in a poor trial of each agent: its 23rd best of 30. The safe arm is grey. Perfect play has another colour in each quarter of the rim, and
# grey inside, though a mistake there costs little.
# ```

# %% tags=["hide-input"]
on_hardest = wheel.xs(hardest, level="name").groupby("agent")
columns = {"regret": "regret, %", "exploration": "explores, % of rounds", "found": "prizes found"}
cells = on_hardest[list(columns)].agg(report.mean_and_error, ".1f").loc[ranked]
title = f"The wheel with its rim from radius {RADII[hardest]}, ± the standard error over trials"
report.table(cells.rename(columns=columns).rename_axis(None), title=title)


def on_the_wheel(statement, agent, rival):
    gains = wheel["regret"][rival] - wheel["regret"][agent]
    values = {f"a rim from radius {radius}": gains[name] for name, radius in RADII.items()}
    options = {"measure": "regret saved, in points", "values": values, "above": 0, "spec": ".1f"}
    return report.claim(run, "wheel", f"On the wheel bandit, {statement}", source="book", **options)


for agent, rival, statement in [
    ("Laplace ensemble", "Greedy", "a Laplace ensemble has less regret than a greedy network."),
    (
        "Laplace ensemble",
        "Random 20%",
        "a Laplace ensemble has less regret than a network that plays at random in 20% of rounds.",
    ),
    ("PBNN", "Greedy", "a mean-field partial ensemble has less regret than a greedy network."),
    ("fBNN", "Greedy", "a functional BNN has less regret than a greedy network."),
]:
    verdicts[agent, rival] = on_the_wheel(statement, agent, rival)

# %% tags=["hide-cell"]
hard = on_hardest[list(columns)].mean()
for agent in (*LAPLACES, "Greedy", "Linear", "Random 20%"):
    report.glue(
        "wheel-" + "-".join(re.findall(r"\w+", agent.lower())), hard["regret"][agent], ".0f"
    )
report.glue("found-laplace", hard["found"]["Laplace ensemble"], ".1f")
report.glue("found-greedy", hard["found"]["Greedy"], ".1f")
if run.profile == "full":
    assert verdicts["Laplace ensemble", "Greedy"] == "holds"
    for agent, rival in [
        ("Laplace ensemble", "Random 20%"),
        ("PBNN", "Greedy"),
        ("fBNN", "Greedy"),
    ]:
        saved = wheel["regret"][rival, easiest] - wheel["regret"][agent, easiest]
        assert report.confidence_interval(saved)[1] > 0
    with_draws = ["Laplace ensemble", "Laplace, one network"]
    assert ranked[0] == "Linear" and set(ranked[1:5]) == {
        "Neural linear",
        "Random 20%",
        *with_draws,
    }
    for agent in with_draws:
        saved = wheel["regret"]["Random 20%", hardest] - wheel["regret"][agent, hardest]
        _, low, high = report.confidence_interval(saved)
        assert low < 0 < high
    assert hard["exploration"]["Laplace ensemble"] < hard["exploration"]["Laplace, one network"]
    assert hard["regret"]["Laplace, no draws"] > hard["regret"]["Greedy"] - 10
    both = by_agent["regret"].mean().unstack()
    assert (both.loc[["BBB", "Alpha", "PBNN", "fBNN"]] > both.loc["Random 5%"]).all(axis=None)

# %% [markdown] tags=["finding"]
# **The Laplace ensemble beats the greedy network beyond doubt.** On the hard wheel it finds {glue:text}`found-laplace` of the four prizes on average, where the greedy network finds
# {glue:text}`found-greedy`. Its regret is {glue:text}`wheel-laplace-ensemble`, against {glue:text}`wheel-greedy`. The gain comes from its draws: the same networks playing their mean have
# {glue:text}`wheel-laplace-no-draws`. On the easy wheel it also explores to better effect than chance does. On the hard one *Random 20%* has {glue:text}`wheel-random-20`, and our trials cannot tell the two apart.
#
# **It is not the best agent, though.** The plain linear one has {glue:text}`wheel-linear`. Then come the neural linear agent, *Random 20%* and the two Laplace agents: a single network explores more than the
# average of three, and has {glue:text}`wheel-laplace-one-network`. A few stuck trials decide these means, so thirty trials cannot rank them.
#
# **The variational networks explore too little, or in the wrong places.** The PBNN and the fBNN do improve on greedy play, clearly so on the easy wheel. But at both radii they, BBB and Alpha have more regret on average than playing at random in 5% of the rounds. In many trials they stay with the safe
# arm for good, as the greedy network does. Our guess is that this is the narrow band of the last chapter. Longer training widened that band, so these agents may do better on the source's schedule.

# %% [markdown]
# (bandit-problems)=
# ## The talk's six problems
#
# The talk's table uses six problems that are made from ordinary data sets. In a classification table, for example, the arms are the classes, and the right one pays 1.
#
# | Problem | Context | Arms | Reward |
# |---|---|---|---|
# | `mushroom` | 117 indicators | 2 | 0 for abstaining; 5 for eating, or −35 half the time if it is poisonous |
# | `statlog` | 9 readings | 7 | 1 for a space shuttle's true state |
# | `covertype` | 54 features | 7 | 1 for the true type of forest |
# | `financial` | 21 stocks | 8 | A portfolio's return, with a little noise |
# | `jester` | 32 ratings | 8 | The user's rating of the chosen joke |
# | `adult` | 92 features | 14 | 1 for the true occupation |
#
# The greedy, linear and Laplace agents play 60 trials of each, and the others the first five. We drew `covertype` from a subset of its rows, and `jester` from a stand-in with other users and jokes, so
# **those two are not comparable with the published figures**. A star marks a problem for which this run had fewer rows than the whole data set.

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

PUBLISHED = {
    "GP": 41.7,
    "Dropout": 41.7,
    "fBNN": 41.9,
    "Bootstrap": 42.6,
    "Greedy": 43.9,
    "Linear": 46.0,
    "Parameter noise": 47.9,
    "Neural linear": 48.8,
    "BBB": 52.7,
    "Alpha": 83.8,
}

everything = tables.pivot(index=["agent", "trial"], columns="name", values="regret")[SIX]
regret = everything[everything.index.get_level_values("trial") < FEW]
value = regret.mean(axis=1)
order = value.groupby("agent").mean().sort_values().index
cells = regret.groupby("agent").mean().rename(columns=marks).loc[order]
title = "Regret in the first five trials, as a percentage of uniform play's (lower is better)"
report.table(cells.rename_axis(index=None, columns=None), ".1f", title=title)

explores = tables[tables["trial"] < FEW].groupby("agent")["exploration"].mean()
cells = {
    "ours": value.groupby("agent").agg(report.mean_and_error, ".1f"),
    "the talk's": pd.Series(PUBLISHED).map("{:.1f}".format),
    "explores, % of rounds": explores,
}
title = "The mean regret of the six problems, ± the standard error over trials"
report.table(pd.DataFrame(cells).loc[order].fillna("–").rename_axis(None), ".1f", title=title)

# %% [markdown]
# Are our problems really the source's? The linear agent has nothing to tune, so it should have the published regret wherever the data are the same.

# %% tags=["hide-input"]
KNOWN = pd.Series({"mushroom": 14.71, "statlog": 19.24, "financial": 10.69}).filter(SIX)
linear = everything.loc["Linear", KNOWN.index]
cells = pd.DataFrame({"ours": linear.agg(report.mean_and_error), "the talk's": KNOWN})
report.table(cells, title="The linear agent's regret in percent, ± the standard error over trials")
apart = KNOWN - linear.mean()
report.glue("linear-apart", apart.max(), ".1f")
if run.gives_verdicts:
    assert (apart.drop("mushroom").abs() < 1.5).all() and apart.idxmax() == "mushroom"

# %% [markdown] tags=["finding"]
# Two of them agree closely. On `mushroom` ours is {glue:text}`linear-apart` points lower. That may be chance, since its regret varies much between trials and the published figure is a mean of only ten, but
# we cannot rule out a difference in the problem.

# %% [markdown]
# The talk's claims are about the mean of the six, so we compare agents by that, trial by trial. For the Laplace ensemble we have enough trials to look at each problem, and
# to ask which of its parts does the work.

# %% tags=["hide-input"]
points = {"measure": "difference in regret, in points", "spec": ".1f"}
verdicts["bbb"] = report.claim(
    run,
    "bandit-problems",
    "Over six bandit problems, a functional BNN has less regret than a variational network with a "
    "prior on its weights.",
    source="talk",
    values={
        "against Bayes by Backprop": value["fBNN"] - value["BBB"],
        "against its alpha-divergence variant": value["fBNN"] - value["Alpha"],
    },
    below=0,
    **points,
)
verdicts["best"] = report.claim(
    run,
    "bandit-problems",
    "Over six bandit problems, a functional BNN's regret is at most 3 points above that of the "
    "talk's other leading agents.",
    source="talk",
    values={f"against {a}": value["fBNN"] - value[a] for a in ("GP", "Dropout", "Bootstrap")},
    below=3,
    **points,
)
changes = {}
for rival, in_words in {
    "Greedy": "a greedy network",
    "Laplace, one network": "a single Laplace network",
    "Laplace, no draws": "the same networks playing their mean",
}.items():
    change = changes[rival] = everything.loc["Laplace ensemble"] - everything.loc[rival]
    report.claim(
        run,
        "bandit-problems",
        f"On bandit problems made from tables, a Laplace ensemble has less regret than {in_words}.",
        source="book",
        values={"the mean of the six": change.mean(axis=1)} | dict(change.items()),
        below=0,
        **points,
    )

# %% tags=["hide-cell", "nbval-ignore-output"]
typical = value.groupby("agent").mean()
for agent in ("fBNN", "PBNN", "Greedy", "BBB"):
    report.glue(f"value-{agent}", typical[agent], ".1f")
report.glue("explores-fbnn", explores["fBNN"], ".0f")
report.glue("explores-bbb", explores["BBB"], ".0f")
report.glue("laplace-gain", -changes["Greedy"].mean(axis=None), ".1f")
report.glue("average-gain", -changes["Laplace, one network"].mean(axis=None), ".1f")
by_draws = changes["Laplace, no draws"].mean()
report.glue("draws-gain", -by_draws.mean(), ".1f")
report.glue("draws-worst", by_draws.max(), ".1f")
seconds = tables.groupby("agent")["seconds"].mean()
report.glue("laplace-time", seconds["Laplace ensemble"] / seconds["Greedy"], ".1f")
# Five times the steps, eight times the rows and 2.5 times the draws, in 60 trials.
report.glue("fbnn-hours", 5 * 8 * 2.5 * 60 * seconds["fBNN"] / 3600, ".0f")
if run.profile == "full":
    assert np.ptp(typical[["fBNN", "PBNN", "Greedy", "BBB"]]) < 2
    assert abs(typical["fBNN"] - PUBLISHED["fBNN"]) < 3 and typical.idxmax() == "Alpha"
    assert all(report.confidence_interval(each.mean(axis=1))[2] < 0 for each in changes.values())
    assert (changes["Greedy"].mean() < 0).all()
    assert set(by_draws.nsmallest(2).index) == {"mushroom", "financial"}
    assert (by_draws[["covertype", "jester"]] > 0).all()

# %% [markdown] tags=["finding"]
# **The fBNN's regret is near the published one, but its lead is gone.** It has {glue:text}`value-fBNN`. Bayes by Backprop, eleven points behind it in the talk, has {glue:text}`value-BBB` here, the PBNN
# {glue:text}`value-PBNN`, and the greedy network {glue:text}`value-Greedy`. The fBNN explores in only {glue:text}`explores-fbnn`% of the rounds, and Bayes by Backprop in {glue:text}`explores-bbb`%, so both are
# close to greedy. The talk's own table has the greedy network only two points behind the fBNN. These problems say little about uncertainty.
#
# Why so little? A likely reason is that varied contexts lead even a greedy agent to try every arm {cite:p}`bastani2021`. We have not tested that.
#
# **The Laplace ensemble loses nothing to the greedy network.** Over all 60 trials, its mean regret is lower on each of the six problems, by {glue:text}`laplace-gain` points on average, for {glue:text}`laplace-time` times the computing time.
#
# **Much of that is due to the average, and exploring is not free everywhere.** Three networks save {glue:text}`average-gain` points on one Laplace network. The draws save {glue:text}`draws-gain` on playing the mean, nearly all of it on
# `mushroom` and `financial`. On `covertype` and `jester` they cost up to {glue:text}`draws-worst`. That is the price of an agent which also finds the wheel's prizes.
# The five trials of the table above are too few to show effects of this size, and some of its cells point the other way.
#
# Our Bayes by Backprop does much better than the talk's, and ours trains far less. To settle whether the fBNN's lead returns on the source's schedule takes the `paper` profile, which has never been run. Scaling our times by its
# steps, rows and draws gives about {glue:text}`fbnn-hours` CPU hours for the fBNN's row alone.

# %% [markdown]
# ## Exercises
#
# **1.** A greedy agent eats one poisonous mushroom early, and gets −35. What may happen next?
#
# ```{dropdown} Solution
# It may abstain for ever. Abstaining teaches it nothing about eating, so its mistake is never corrected.
# A few such trials among good ones give a large standard error.
# ```
#
# **2.** What is the least regret that *Random 20%* can have, however well its network learns?
#
# ```{dropdown} Solution
# In a fifth of the rounds it plays uniformly, so on average it has at least 20% of uniform play's regret. Thompson sampling has no such floor, because it
# explores less as its posterior narrows.
# ```
#
# **3.** Why is the regret on the wheel above 100 for an agent that always plays the safe arm?
#
# ```{dropdown} Solution
# On the rim it always loses 48.8, where uniform play finds the prize one time in five, and loses about 39. Inside the rim uniform play loses only 0.16. So the ratio is about
# $48.8 / 39$, or 120 to 125%.
# ```
#
# ## Further reading
#
# - {cite:t}`russo2018` is a tutorial on Thompson sampling.
# - {cite:t}`riquelme2018` introduce these problems, and compare many more neural agents on them.
# - {cite:t}`bastani2021` show that greedy play can be enough when the contexts are varied enough to do the exploring for it.
# - {cite:t}`zhang2021` draw rewards from a linearised network, much as our Laplace agent does, and bound the regret.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
