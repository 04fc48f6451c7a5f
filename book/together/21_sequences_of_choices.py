# %% [markdown]
# # Sequences of discrete choices
#
# How can we train a model that makes many discrete choices in turn? A language model picks one word after another, and
# a player one move after another. When the result is poor, we must decide which of the choices to blame, a problem known
# as *credit assignment*. Part II's refinements assume independent bits, which leaves us with plain RLOO. It treats the whole sequence as one draw and blames every
# choice alike, so its noise grows with its length.
#
# {cite:t}`shi_talk` leaves open whether the structure of a sequence can remove that noise. It can: flip one choice, replay the rest with the same random
# numbers, and stop when the two paths meet. If they meet soon, the noise no longer grows with the length. But each gradient takes
# longer, and on our one real task the plain estimator gets further in equal time.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import gc
import time
import warnings

import numpy as np
import pandas as pd
import torch
from scipy.stats import gmean
from torch.distributions import Bernoulli, Normal
from torch.nn.functional import logsigmoid, pad
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report
from pbnn_core.estimators import Chain, Gibbs

with warnings.catch_warnings(action="ignore"):  # in a notebook it asks for a progress widget
    import pyro

run = pb.runs.start(profile, device, seed)
seeds = range(seed, seed + run.size(quick=1, full=5))

# %% [markdown]
# (chains)=
# ## A chain of choices
#
# In Part II all the bits were drawn at once. Now they come in turn, and each can depend on those before it.
# A *state* $h_t$ holds all that matters of the past. At step $t$, a
# *policy* turns the state into a logit $\eta_t$. We draw a bit $x_t$ with probability $\mu_t = \sigma(\eta_t)$, pay a
# cost $c_t$, and move on to the state $h_{t+1}$. The cost and the next state are functions of $h_t$ and $x_t$. We
# want the gradient of the expected total cost, $\E[C]$, where $C = c_0 + \dots + c_{T-1}$.
#
# Our running example is a {ref}`Markov chain <stein-operators>`: each bit depends on the past only through the bit before it. So the state is
# that last bit, $h_t = x_{t-1}$, which the next one tends to repeat:
# $\eta_t = a_t + J\,(2 h_t - 1)$. The cost is $(x_t - y_t)^2$. The parameters $a_t$ and the targets $y_t$ are standard
# Gaussian draws, and the *stickiness* $J$ is 1 unless we say otherwise.
#
# The expectation is a sum over $2^T$ sequences, or *paths*. With four steps we can list all 16, and have the exact gradient to
# check against. The same list gives each path's costs, and the scores of its bits, $s_t = x_t - \mu_t$.

# %%
T = 4
a, y = torch.randn(2, T, dtype=torch.float64)
a.requires_grad_()
x = torch.cartesian_prod(*[a.new_tensor([0, 1])] * T)  # [16, T]
q = Bernoulli(logits=a + 2 * pad(x, (1, -1)) - 1)  # pad delays x a step
p, c, s = q.log_prob(x).sum(1).exp(), (x - y).square(), x - q.probs
(exact,) = torch.autograd.grad(p @ c.sum(1), a)
report.numbers(exact=exact)

# %% [markdown]
# (whole-sequences)=
# ## Whole sequences
#
# We start from the {ref}`score-function estimator <score-function>`. Differentiate
# $\E[C] = \sum_x q(x)\, C$ by the product rule, and use $\nabla q = q\, \nabla \log q$. That gives
# $\E[\nabla C + C\, \nabla \log q]$. The probability $q(x)$ of a sequence is the product of its steps' probabilities, so
# its logarithm is a sum, in which step $t$ has the gradient $s_t\, \nabla \eta_t$. Thus
#
# $$
# \begin{aligned}
# &\nabla\, \E[C] \\
# &\quad = \E\Big[\nabla C + \sum_t C\, s_t\, \nabla \eta_t\Big].
# \end{aligned}
# $$ (chain-gradient)
#
# On the right the bits are held fixed. So $\nabla C$ and $\nabla \eta_t$ are ordinary derivatives, which backpropagation
# gives. All that we must supply is the factor $C s_t$. Our three estimators are three replacements $G_t$ for that factor. Each is unbiased if,
# *given the bits before step $t$*, it has the same mean as $C s_t$; those bits fix $\nabla \eta_t$.
#
# The first is the RLOO of {eq}`rloo`, applied to whole
# sequences. The package calls it `whole`. Draw $K$ independent paths, and average over them
#
# $$
# G_t = \big(C - \bar C\big)\, s_t,
# $$ (chain-whole)
#
# where $\bar C$ is the mean total of the *other* paths. It is unbiased because $\bar C$ is independent of this path,
# and $s_t$ has mean zero given the past. We check it over all pairs of sequences. In our example
# $\partial \eta_t / \partial a_t = 1$, so $G_t$ is itself the estimate for $a_t$.

# %%
C = c.sum(1, keepdim=True)
G = (C[:, None] - C) * s[:, None]  # [this path, the other, T]
mean = torch.einsum("i,j,ijt->t", p, p, G)
report.numbers(mean_of_whole=mean, exact=exact)
assert_close(mean, exact)

# %% [markdown]
# The trouble is that every bit is blamed for the luck of all $T$ steps. The variance of $C$ grows in proportion to $T$,
# and so does that of each $G_t$, while the gradient that we want stays the same size.
#
# (cost-to-go)=
# ## The cost to go
#
# A choice cannot change the costs that came before it. Given the past, those are constants, and a constant times
# $s_t$ has mean zero. So they add noise and nothing else. We drop them, and keep the *cost to go*,
# $C_t = c_t + \dots + c_{T-1}$, which reinforcement learning knows, with the opposite sign, as the *reward to go*. The
# baseline $\bar C_t$ is again the mean over the other paths:
#
# $$
# G_t = \big(C_t - \bar C_t\big)\, s_t.
# $$ (chain-to-go)

# %%
to_go = c.flip(1).cumsum(1).flip(1)
G = (to_go[:, None] - to_go) * s[:, None]
mean = torch.einsum("i,j,ijt->t", p, p, G)
report.numbers(mean_of_to_go=mean, exact=exact)
assert_close(mean, exact)

# %% [markdown]
# This method, `to_go`, is free, and assumes nothing about the state. But on average it drops only half of the costs. The far future
# stays in, although our chain soon forgets any one bit.
#
# (coupled-paths)=
# ## Coupled paths
#
# What did the bit $x_t$ really change? To see, replay the path with that bit flipped, and *with the same luck*. Draw
# a uniform number $u_t$ for each step in advance, and let $x_t = 1$ if $u_t < \mu_t$. Two paths that use the same
# numbers are called *coupled*, or said to have *common random numbers*. We call the path that we drew the *main path*,
# and the replay a *side path*. Once they reach the same state they make the same choices for ever, so all their later
# costs cancel.

# %% tags=["hide-input"]
luck = torch.tensor([0.6, 0.1, 0.5, 0.45, 0.6, 0.35, 0.85, 0.5, 0.15, 0.6, 0.9, 0.4])
flipped, paths = 2, torch.zeros(2, 13)
for t, number in enumerate(luck):  # with every a_t = 0
    paths[:, t + 1] = number < (2 * paths[:, t] - 1).sigmoid()
    paths[1, t + 1] = (paths[1, t + 1] - float(t == flipped)).abs()
chances, paths = (2 * paths[:, :-1] - 1).sigmoid(), paths[:, 1:]
fig, (above, below) = report.figure(2, 1, height=4, sharex=True)
looks = [("main path", "truth", "-o"), ("side path", "coupled", "--s")]
for chance, path, (label, color, style) in zip(chances, paths, looks, strict=True):
    look = {"color": report.COLORS[color], "label": label, "markersize": 4}
    above.plot(chance, style[:-1], drawstyle="steps-mid", **look)
    below.plot(path, style, **look)
above.plot(luck, "x", color=report.COLORS["NN"], label="number $u_t$", mew=1.5)
apart = (paths[0] != paths[1]).nonzero()[:, 0].tolist()
below.axvspan(apart[0] - 0.5, apart[-1] + 0.5, color="0.92", zorder=0)
below.text(np.mean(apart), 0.5, "costs differ", ha="center", va="center")
above.set(ylabel="chance $\\mu_t$", ylim=(0, 1))
below.set(xlabel="step $t$", ylabel="bit $x_t$", yticks=[0, 1], xticks=range(12))
fig.legend(*above.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("coupled-picture", fig)

# %% [markdown]
# ```{glue:figure} coupled-picture
# :name: fig-coupled-picture
# :alt: Two paths of bits over twelve steps. They agree until step 2, differ from step 2 to step 5, and agree from step 6 on, where the shared random number lies above both of their probabilities.
#
# The side path has bit 2 flipped. A bit is 1 if the cross lies below its path's line. The paths stay apart while the
# crosses fall between the two lines, and merge at the first one that does not.
# ```
#
# To turn this into an estimator, fix the past and the later numbers $u_{t+1}, u_{t+2}, \dots$. The total cost is then
# a function $F(x_t)$ of one bit. That bit is still 1 with probability $\mu_t$, since it does not depend on the later
# numbers. So we need not rely on the one value that it happened to take. We can average $F s$ over both, where the score
# is $1 - \mu_t$ for a 1 and $-\mu_t$ for a 0:
#
# $$
# \begin{aligned}
# G_t &= \mu_t\, F(1)\, (1 - \mu_t) \\
# &\quad + (1 - \mu_t)\, F(0)\, (0 - \mu_t) \\
# &= \mu_t\, (1 - \mu_t)\, \big(F(1) - F(0)\big).
# \end{aligned}
# $$ (chain-coupled)
#
# This method is called `coupled`. We have replaced a random quantity by its conditional mean, so $G_t$ is unbiased, and by the Rao–Blackwell theorem,
# {eq}`rao-blackwell-theorem`, its variance is at most that of $C s_t$. No baseline is
# needed, since any constant cancels in the difference. One of $F(1)$ and $F(0)$ is the cost of the main path, which we drew
# anyway. The other takes a side path, and only until the two merge.
#
# Here is the slow way, which replays everything. We compare it with the package's {class}`~pbnn_core.estimators.Chain`, which takes a policy, a function
# `step` and the first state.


# %%
def markov(a, y, J=1.0):  # a is [T, *batch, 1], and y is [T]
    a = a.unbind()

    def policy(h, t):
        return Bernoulli(logits=a[t] + J * (2 * h - 1))

    def step(h, x, t):  # gives the next state, and the cost
        return x, (x - y[t]).square().sum(-1)

    return policy, step, torch.zeros_like(a[0])  # and the first state


def replay(u, at, bit):  # the total cost and the logits; one bit is forced
    h, total, logits = 0.0, 0.0, []
    for t in range(T):
        logits.append(a[t].detach() + 2 * h - 1)
        h = bit if t == at else (u[t] < logits[t].sigmoid()).double()
        total = total + (h - y[t]) ** 2
    return total, logits


both = a.new_tensor([0, 1])
luck = torch.Generator().manual_seed(seed)
u, G, replayed = torch.rand(T, dtype=a.dtype, generator=luck), [], []
for t in range(T):
    F, logits = replay(u, t, both)
    mu = logits[t].sigmoid()
    G.append(mu * (1 - mu) * (F[1] - F[0]))
    replayed.append((F, logits[t]))

chain = Chain("coupled", samples=1)
cost = chain(*markov(a[:, None], y), T, generator=luck.manual_seed(seed))
(by_package,) = torch.autograd.grad(cost, a)
report.numbers(by_replay=torch.stack(G), the_package=by_package)
assert_close(by_package, torch.stack(G))

# %% [markdown]
# `Chain` does not replay. It starts a side path at every step, and moves all of them
# together. Side paths that meet *each other* also share a future, so it keeps one for each distinct
# state. Our chain has two states. So at each $t$ it evaluates `step` three times: for the main path, for the new flip, and
# for all the older side paths at once.
#
# The full results {ref}`extend the method to several bits or classes <coupled-extensions>`, and show that it is a Stein control variate.
#
# (forward-check)=
# ## An exact answer at any length
#
# For a chain with few states, the *forward recursion* needs no list of paths. Let $m_t$
# be the probability that $x_t = 1$, and $\mu_t(h)$ that probability given the state $h$. Then
#
# $$
# \begin{aligned}
# m_t = {}&m_{t-1}\, \mu_t(1) \\
# &+ (1 - m_{t-1})\, \mu_t(0),
# \end{aligned}
# $$ (forward-recursion)
#
# and the expected costs follow from the $m_t$. Backpropagation through this gives the exact gradient. At 50 steps, all three estimators
# {ref}`agree with it on average <chain-unbiased>`.


# %%
def expected_cost(logits, costs):
    """From state 0. Logits [T, ..., state]; costs [T, ..., state, bit]."""
    m, total = torch.zeros_like(logits[0, ..., 0]), 0
    for eta, cost in zip(logits, costs, strict=True):
        joint = torch.stack([1 - m, m], -1)[..., None]
        joint = joint * torch.stack([-eta, eta], -1).sigmoid()
        m, total = joint[..., 1].sum(-1), total + (joint * cost).sum((-2, -1))
    return total


def exact_gradient(a, y):
    bits = torch.arange(2).to(a)
    value = expected_cost(a[:, None] + 2 * bits - 1, (bits - y[:, None]) ** 2)
    return torch.autograd.grad(value, a)[0]


report.numbers(by_recursion=exact_gradient(a, y), by_listing=exact)
assert_close(exact_gradient(a, y), exact)

# %% [markdown]
# (chain-variance)=
# ## How much variance is saved?
#
# Side paths are not free, so we compare at *equal evaluations*. We count the evaluations of `step` that `coupled` makes for
# one main path, and give the other two methods that many paths. We measure the variance of one $G_t$, averaged over $t$. The *gain* of a method is the variance of `whole`
# divided by its own. We take geometric means over five seeds, each with new $a_t$ and $y_t$.

# %% tags=["hide-input"]
REPEATS = run.size(quick={"Markov": 10, "recurrent": 10}, full={"Markov": 2000, "recurrent": 300})


def estimates(chain, problem, a, y, repeats):  # [T, repeats]
    copies = a.detach()[:, None, None].repeat(1, repeats, 1).requires_grad_()
    cost = chain(*problem(copies, y), len(a))
    return torch.autograd.grad(cost.sum(), copies)[0][..., 0]


METHODS = ["whole", "to_go", "coupled"]


def recurrent(a, y, g, W, v):
    a = a.unbind()

    def step(h, x, t):
        h = torch.tanh(g * h @ W + (2 * x - 1) * v)
        return h, (h[..., 1] - y[t]).square()

    start = v.new_zeros(len(a[0]), len(v))
    return lambda h, t: Bernoulli(logits=a[t] + h[..., :1]), step, start


def variances(state, length, memory, seed):
    a, y = torch.randn(2, length).to(run.device)
    W, v = torch.linalg.qr(torch.randn(16, 16)).Q.to(a), torch.randn(16).to(a) / 2
    paths = []

    def problem(a, y):
        is_markov = state == "Markov"
        policy, step, start = markov(a, y, memory) if is_markov else recurrent(a, y, memory, W, v)
        return policy, lambda h, x, t: paths.append(len(h)) or step(h, x, t), start

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the states of this Chain")
        G = {"coupled": estimates(Chain("coupled", 1), problem, a, y, REPEATS[state])}
    evaluations = sum(paths) / length
    for method in ("whole", "to_go"):
        G[method] = estimates(Chain(method, round(evaluations)), problem, a, y, REPEATS[state])
    return {"evaluations": evaluations} | {name: G[name].var(1).mean() for name in METHODS}


LENGTHS = run.size(quick=[5, 50], full=[5, 10, 20, 50, 100, 200])
STICKINESS = run.size(quick=[1.0, 3.0], full=[0.5, 1.0, 2.0, 3.0, 4.0, 5.0])
SCALES = run.size(quick=[0.1, 3.0], full=[0.1, 0.5, 1.0, 3.0])
cases = [("Markov", length, 1.0) for length in LENGTHS]
cases += [("Markov", 50, J) for J in STICKINESS if J != 1]
cases += [("recurrent", run.size(quick=8, full=50), g) for g in SCALES]
grid = [dict(zip(["state", "length", "memory"], case, strict=True)) for case in cases]
noise = pb.runs.sweep(variances, grid, seeds=seeds, name="variances")
noise["gain"], noise["gain of to_go"] = (noise["whole"] / noise[m] for m in ("coupled", "to_go"))
of_markov = noise[noise["state"] == "Markov"]
by_length = of_markov[of_markov["memory"] == 1].groupby("length")
by_stickiness = of_markov[of_markov["length"] == 50].groupby("memory")
by_scale = noise[noise["state"] == "recurrent"].groupby("memory")


def draw(ax, groups, column, method):
    curve = groups[column].agg([gmean, "min", "max"])
    report.band(ax, np.array(curve.index), *np.array(curve).T, method, marker="o", markersize=3)


fig, (left, right) = report.figure(1, 2, height=3.4)
for method in METHODS:
    draw(left, by_length, method, method)
draw(right, by_stickiness, "gain", "coupled")
draw(right, by_stickiness, "gain of to_go", "to_go")
right.axhline(1, color=report.COLORS["whole"], linewidth=1.3)
left.set(xlabel="length $T$", ylabel="variance", xscale="log", yscale="log", title="$J = 1$")
left.set_xticks(LENGTHS, map(str, LENGTHS))
left.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
right.set(xlabel="stickiness $J$", ylabel="gain over whole", yscale="log", title="$T = 50$")
fig.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("chain-variances", fig)

# %% [markdown]
# ```{glue:figure} chain-variances
# :name: fig-chain-variances
# :alt: Left, the variance of whole and of to_go rises in proportion to the length, while that of coupled stays level. Right, the gain of coupled falls as the chain gets stickier, and turns up again at the end; that of to_go is about two or less.
#
# On the Markov chain, the variance of `coupled` levels off as the length grows. Every method has three evaluations a step. Shading is the range over the seeds.
# ```

# %% tags=["hide-cell"]
verdicts = {}
verdicts["markov"] = report.claim(
    run,
    "chain-variance",
    "On a Markov chain of 50 steps, replaying each flipped choice with the same random numbers "
    "(coupled paths) cuts the variance of RLOO's gradient at least twentyfold, for equal "
    "evaluations (not equal time).",
    source="book",
    measure="variance ratio, RLOO over coupled",
    values={"a two-state chain of stickiness 1": by_length.get_group(50)["gain"]},
    above=20,
    log=True,
    spec=".0f",
)

gain, sticky_gain = by_length["gain"].agg(gmean), by_stickiness["gain"].agg(gmean)
for key, length in {"short": LENGTHS[0], "fifty": 50, "long": LENGTHS[-1]}.items():
    report.glue(f"gain-{key}", gain[length], ".0f")
report.glue("gain-to-go", by_length["gain of to_go"].agg(gmean)[50], ".1f")
report.glue("gain-loose", sticky_gain.iloc[0], ".0f")
report.glue("gain-sticky", sticky_gain.min(), ".0f")
if run.gives_verdicts:
    assert verdicts["markov"] == "holds" and gain.is_monotonic_increasing
    assert 0.5 < by_length["coupled"].mean()[200] / by_length["coupled"].mean()[20] < 2
    assert sticky_gain.idxmax() == 0.5 and 1 < sticky_gain.min() < gain[50] / 3

# %% [markdown] tags=["finding"]
# Beyond about 20 steps the variance of `coupled` stops growing, while that of `whole` grows on. So the gain is {glue:text}`gain-short` at 5 steps,
# {glue:text}`gain-fifty` at 50 and {glue:text}`gain-long` at 200. At 50 steps, `to_go` gains only
# {glue:text}`gain-to-go`. These are ratios of variances, and not of speeds: in equal time, on {ref}`the real task below <regimes>`, `coupled` loses to `whole`.
#
# What counts is how long the chain is, compared with the time that it takes to forget. A stickier chain keeps its side paths apart
# for longer, so more costs enter each difference. The gain falls from {glue:text}`gain-loose` at $J = 0.5$ to
# {glue:text}`gain-sticky` at its lowest. In the stickiest chain it rises again, perhaps because the other methods must wait for a rare flip, while `coupled` tries one at every step.

# %% [markdown]
# What if the state remembers for longer? In a *recurrent network* the state is a vector, which each step passes through the same layer:
# $h_{t+1} = \tanh(g\, W h_t + (2 x_t - 1)\, v)$, where $W$ is a random orthogonal matrix and $v$ a random vector. One entry of the state is added to the logit, and another is compared with the target. The scale $g$ sets its memory.
# With a small $g$ the network soon forgets a bit. With a large one it is *chaotic*: the smallest difference between two states grows, so it never forgets.
#
# Its side paths merge only when their states agree to the last digit. Many of them therefore run at once, and `whole` and `to_go` get as many paths.

# %% tags=["hide-input"]
fig, ax = report.figure(height=3.1)
ax.axhline(1, color=report.COLORS["whole"], linewidth=1.3, label="whole")
draw(ax, by_scale, "gain of to_go", "to_go")
draw(ax, by_scale, "gain", "coupled")
ax.set(xlabel="scale $g$ (longer memory to the right)", ylabel="gain over whole")
ax.set(xscale="log", yscale="log")
ax.set_xticks(SCALES, map("{:g}".format, SCALES))
fig.legend(loc="outside upper center", ncols=3)
report.glue_figure("recurrent-gain", fig)

# %% [markdown]
# ```{glue:figure} recurrent-gain
# :name: fig-recurrent-gain
# :alt: The gain of coupled falls steadily as the network's memory grows, and ends below one. That of to_go stays near two.
#
# The longer a recurrent network remembers, the less coupling gains. The paths have 50 steps, and the full results give {ref}`the numbers <recurrent-table>`.
# ```

# %% tags=["hide-cell"]
MEMORIES = {0.1: "very short memory", 0.5: "short memory", 1: "long memory", 3: "a chaotic state"}
verdicts["recurrent"] = report.claim(
    run,
    "chain-variance",
    "When the state is a recurrent network's, coupled paths give a less noisy gradient than "
    "charging each choice with all later costs (the cost to go), for equal evaluations.",
    source="book",
    measure="variance ratio, cost to go over coupled",
    values={f"{MEMORIES[g]} (g = {g:g})": part["to_go"] / part["coupled"] for g, part in by_scale},
    above=1,
    log=True,
)

report.glue("gain-chaotic", by_scale["gain"].agg(gmean).iloc[-1], ".1f")
if run.gives_verdicts:
    assert by_scale["gain"].mean().is_monotonic_decreasing
    assert by_scale["gain"].max()[3] < 1 < 10 < by_scale["gain"].mean()[0.1]

# %% [markdown] tags=["finding"]
# A network that forgets quickly behaves like the Markov chain. In the chaotic one, a side path soon has nothing in
# common with its main path, and is just one more sample. It serves one bit, whereas each path of `whole` serves all
# 50. The gain is then {glue:text}`gain-chaotic`: a loss. `Chain` warns when its side paths do not merge.

# %% [markdown]
# (regimes)=
# ## Does it save time? Regimes in the CO₂ record
#
# The CO₂ at Mauna Loa rises for part of each year, and falls for the rest. A *regime-switching model* describes that
# with a hidden bit $z_t$ for each week, its *regime*. The bits form a Markov chain, and the week's change $y_t$ is Gaussian, with a
# mean and a std that depend on $z_t$. We fit this model by maximum likelihood to {glue:text}`training-years` years, freeze it, and hold out
# {glue:text}`held-out-years` more.
#
# Given a year of changes, which regime was each week in? The answer is a posterior over $2^{52}$ sequences.

# %% tags=["hide-input"]
dates, ppm = pb.datasets.load("co2")
weekly = pd.Series(ppm, pd.to_datetime(dates[:, 0].astype(str))).asfreq("7D").diff()
whole_years = {
    year: part.to_numpy()[:52]
    for year, part in weekly.groupby(weekly.index.year)
    if len(part) >= 52 and part.notna().all()
}
WEEKS = run.size(quick=8, full=52)
changes = torch.tensor(np.stack(list(whole_years.values())).T[:WEEKS])  # [weeks, years]
is_held_out = torch.arange(changes.shape[1]) % 3 == 1
train, held_out = changes[:, ~is_held_out], changes[:, is_held_out]


def log_joint(model, y):
    """Of a week's regime and change, given the last regime: [weeks, years, last, this]."""
    switch, mean, log_std = model
    emission = Normal(mean, log_std.exp()).log_prob(y[..., None, None])
    return logsigmoid(torch.stack([-switch, switch], -1)) + emission


def log_evidence(model, y):
    first, *rest = log_joint(model, y)
    forward = first[:, 0]
    for week in rest:
        forward = (forward[..., None] + week).logsumexp(-2)
    return forward.logsumexp(-1)


model = torch.tensor([[-2, 2], [0.2, -0.3], [-1, -1]], dtype=torch.float64, requires_grad=True)
fitting = torch.optim.LBFGS(
    [model], max_iter=run.size(quick=2, full=60), line_search_fn="strong_wolfe"
)


def misfit():
    fitting.zero_grad()
    loss = -log_evidence(model, train).mean()
    loss.backward()
    return loss


fitting.step(misfit)
model = model.detach().round(decimals=3)
report.glue("training-years", train.shape[1])
report.glue("held-out-years", held_out.shape[1])

year = held_out[:, -1:]
weeks = log_joint(model, year)[:, 0].requires_grad_()
forward = weeks[0, 0]
for week in weeks[1:]:
    forward = (forward[:, None] + week).logsumexp(0)
# The evidence's gradient in a week's log-probabilities is the posterior of its two regimes.
falling = torch.autograd.grad(forward.logsumexp(0), weeks)[0].sum(1)[:, 1]
fig, (above, below) = report.figure(2, 1, height=3.8, sharex=True, height_ratios=[3, 2])
above.plot(year, "o", color=report.COLORS["data"], markersize=3)
for mean, name, style in zip(model[1], ["rising", "falling"], ["--", ":"], strict=True):
    above.axhline(mean, color="0.4", linestyle=style, label=f"mean when {name}")
below.fill_between(range(WEEKS), falling, color=report.COLORS["HMC"], step="mid")
above.set(ylabel="change $y_t$, ppm")
below.set(xlabel="week of the year $t$", ylabel="P(falling)", ylim=(0, 1))
fig.legend(loc="outside upper center", ncols=2)
report.glue_figure("regime-picture", fig)

# %% [markdown]
# ```{glue:figure} regime-picture
# :name: fig-regime-picture
# :alt: Above, the noisy weekly changes of one year, around the means of two regimes. Below, the probability of the falling regime, which is near one in the summer and near zero in the rest of the year.
#
# A held-out year, and the exact posterior probability that each week is in the falling regime. One week's change is too
# noisy to tell, so it must be read with its neighbours'.
# ```
#
# As in a {ref}`variational autoencoder <vae>`, we train a network to approximate that posterior. It reads the
# changes of this week and the next seven, and gives the logit of $z_t$ for each value of $z_{t-1}$. That defines a
# chain of choices $q$. Its negative ELBO is a sum over the weeks, so it is an expected total cost:
#
# $$
# \begin{aligned}
# -\text{ELBO} = \E_q \sum_t \big[&\log q(z_t \mid z_{t-1}) \\
# - {}&\log p(z_t, y_t \mid z_{t-1})\big].
# \end{aligned}
# $$ (regime-elbo)
#
# With two regimes, the forward recursion gives both this and the evidence $p(y)$ exactly. The *inference gap*,
# $\log p(y) - \text{ELBO}$, is the KL divergence from $q$ to the true posterior, so 0 is perfect. Nobody needs an
# estimator for so small a model. We use it because it tells us how far each estimator is from the right answer.
#
# Here is {eq}`regime-elbo` as a policy and a step for `Chain`. This cost depends on the logits directly, through
# $\log q$, so {eq}`chain-gradient` has a term $\nabla C$. But that term is a sum of scores, whose mean is zero. We
# detach the logits in the cost, which drops it and loses only noise.

# %%
AHEAD = 8


def regime_logits(network, y):  # [weeks, years, last regime]
    return network(pad(y, (0, 0, 0, AHEAD - 1)).unfold(0, AHEAD, 1))


def weekly_costs(logits, y):  # log q - log p: [weeks, years, last, this]
    log_q = logsigmoid(torch.stack([-logits, logits], -1))
    return log_q - log_joint(model.to(y), y)


def negative_elbo(chain, network, y):
    logits = regime_logits(network, y)
    costs, logits = weekly_costs(logits.detach(), y), logits[..., None].unbind()
    years = torch.arange(y.shape[1])

    def policy(h, t):
        return Bernoulli(logits=logits[t][years, h[..., 0]], validate_args=False)

    def step(h, x, t):
        return x.long(), costs[t][years, h[..., 0], x[..., 0].long()]

    return chain(policy, step, torch.zeros(len(years), 1).long(), len(y)).sum()


def exact_negative_elbo(network, y):
    logits = regime_logits(network, y)
    return expected_cost(logits, weekly_costs(logits, y)).sum()


network = pb.mlp(AHEAD, 32, 2).double()
with torch.no_grad():
    sampled = negative_elbo(Chain(samples=1000), network, train)
    by_recursion = exact_negative_elbo(network, train)
print(f"sampled {sampled:.0f}, by the recursion {by_recursion:.0f}")
assert abs(sampled / by_recursion - 1) < 0.02

# %% [markdown]
# We train the network with each of our three methods, on two paths for each year. We add two controls: the exact gradient, and `whole` with six paths, which takes as many
# evaluations as `coupled`. The full results give {ref}`the settings, and two estimators from the library Pyro <regime-table>`.


# %% tags=["hide-cell"]
def in_pyro(method, network, y):
    """A function that adds Pyro's estimate to the network's gradients."""
    switch, mean, log_std = model.to(y)
    years, std = torch.arange(y.shape[1]), log_std.exp()
    baseline = {"baseline": {"use_decaying_avg_baseline": True}}

    def generate():
        z = torch.zeros_like(years)
        with pyro.plate("years", len(years)):
            for t, change in enumerate(y):
                z = pyro.sample(f"z{t}", pyro.distributions.Bernoulli(logits=switch[z])).long()
                pyro.sample(f"y{t}", pyro.distributions.Normal(mean[z], std[z]), obs=change)

    def guide():
        pyro.module("network", network)
        z = torch.zeros_like(years)
        with pyro.plate("years", len(years)):
            for t, logits in enumerate(regime_logits(network, y)):
                q = pyro.distributions.Bernoulli(logits=logits[years, z])
                z = pyro.sample(f"z{t}", q, infer=baseline).long()

    pyro.clear_param_store()
    elbo = pyro.infer.TraceGraph_ELBO() if method == "Pyro, TraceGraph" else pyro.infer.Trace_ELBO()
    return pyro.validation_enabled(False)(lambda: elbo.loss_and_grads(generate, guide))


CHAINS = {method: (method, 2) for method in METHODS} | {"whole, 6 paths": ("whole", 6)}
UPDATES = dict.fromkeys([*CHAINS, "exact"], 200) | {"Pyro, TraceGraph": 30, "Pyro, Trace": 100}
UPDATES = run.size(
    quick=dict.fromkeys(UPDATES, 2), full=UPDATES, paper=dict.fromkeys(UPDATES, 1000)
)


def gap(network, y):  # in nats a year
    with torch.no_grad():
        y = y.to(network[0].weight)
        return exact_negative_elbo(network, y) / y.shape[1] + log_evidence(model.to(y), y).mean()


def infer(method, seed):
    network, y = pb.mlp(AHEAD, 32, 2), train.to(torch.get_default_dtype())
    if method == "exact":
        backward = lambda: exact_negative_elbo(network, y).backward()  # noqa: E731
    elif method in CHAINS:
        chain = Chain(*CHAINS[method])
        backward = lambda: negative_elbo(chain, network, y).backward()  # noqa: E731
    else:
        backward = in_pyro(method, network, y)
    optimizer = torch.optim.Adam(network.parameters(), 0.03, betas=(0.9, 0.9))
    seconds, rows = 0.0, []
    for update in range(1, UPDATES[method] + 1):
        began = time.process_time()
        optimizer.zero_grad()
        backward()
        optimizer.step()
        seconds += time.process_time() - began
        if update < 10 or update % 5 == 0:
            rows.append({"update": update, "seconds": seconds, "gap": gap(network, held_out)})
    return rows


training = pb.runs.sweep(
    infer, {"method": list(UPDATES)}, seeds=seeds[:3], name="regimes", timings=["seconds"], jobs=1
)

# %% tags=["hide-input"]
curves = training.groupby(["method", "update"], sort=False)
curves = curves.agg(seconds=("seconds", "mean"), gap=("gap", "mean"))
fig, axes = report.figure(1, 2, height=3.8, sharey=True)
for method in [*CHAINS, "exact"]:
    curve = curves.loc[method].reset_index()
    color = report.COLORS[{"exact": "truth"}.get(method, method.split(",")[0])]
    style = "--" if method in ("exact", "whole, 6 paths") else "-"
    for ax, column in zip(axes, ["update", "seconds"], strict=True):
        ax.loglog(curve[column], curve["gap"], style, color=color, label=method)
axes[0].set(xlabel="updates", ylabel="inference gap, nats a year")
axes[1].set(xlabel="seconds")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("regime-training", fig)

# %% [markdown]
# ```{glue:figure} regime-training
# :name: fig-regime-training
# :alt: The gap against updates and against seconds, on logarithmic axes. Per update, coupled follows the exact gradient closely, and whole and to_go level off above it. Against time, coupled lags behind them all.
#
# Of the three estimators, `coupled` is the best for its updates and the worst for its time. The gap is on the held-out years, as a mean over three seeds on one CPU thread. Lower is better.
# ```

# %% tags=["hide-cell", "nbval-ignore-output"]
runs = training.set_index(["method", "seed"]).sort_index()
last = runs[runs["update"] > 0.85 * runs.index.get_level_values("method").map(UPDATES)]
final = last["gap"].groupby(["method", "seed"]).mean()
ends = runs.groupby(["method", "seed"]).last()
budget = ends.loc["whole", "seconds"].mean()
in_time = runs.groupby(["method", "seed"]).apply(
    lambda part: np.interp(budget, part["seconds"], part["gap"])
)
ms = (1000 * ends["seconds"] / ends["update"]).groupby("method").mean()
verdicts["equal time"] = report.claim(
    run,
    "regimes",
    "In inferring hidden regimes of the CO₂ record, coupled paths reach a better ELBO than RLOO "
    "on whole sequences in equal time.",
    source="book",
    measure="ELBO of coupled paths less RLOO's, nats a year",
    values={
        "RLOO with two paths": in_time["whole"] - in_time["coupled"],
        "RLOO with six paths": in_time["whole, 6 paths"] - in_time["coupled"],
    },
    above=0,
)

ended, soon = final.groupby("method").mean(), in_time.groupby("method").mean()
for key, method in {"coupled": "coupled", "whole": "whole", "six": "whole, 6 paths"}.items():
    report.glue(f"gap-{key}", ended[method], ".2f")
    report.glue(f"equal-time-{key}", soon[method], ".2f")
report.glue("gap-exact", ended["exact"], ".2f")
report.glue("coupled-update", ms["coupled"] / ms["whole"], ".0f")
if run.gives_verdicts:
    assert verdicts["equal time"] == "does not hold"
    assert ended["exact"] < ended["coupled"] < min(ended["whole"], ended["to_go"])
    assert ended["to_go"] > 0.8 * ended["whole"] and soon["whole, 6 paths"] < soon["coupled"]
    assert ended["whole, 6 paths"] < 2 * ended["coupled"]

# %% [markdown] tags=["finding"]
# Update for update, `coupled` follows the exact gradient closely. It ends at a gap of {glue:text}`gap-coupled` nats a
# year, against {glue:text}`gap-exact` for the exact gradient, {glue:text}`gap-whole` for `whole` and {glue:text}`gap-six` for `whole` with six paths. And `to_go` does no better than `whole`.
#
# **But in equal time, coupled paths lose.** Keeping track of side paths makes each update take {glue:text}`coupled-update` times as long as one of `whole`. In the time of `whole`'s run,
# `coupled` has only reached a gap of {glue:text}`equal-time-coupled`, where `whole` has {glue:text}`equal-time-whole`, or {glue:text}`equal-time-six` with six paths.
# Its lower final gap comes only later, and we did not run the others for that long.
#
# Why does `whole` do so well here? Probably because the cost is a negative ELBO. If $q$ is the true posterior, the total cost
# $\log q(z) - \log p(z, y)$ equals $-\log p(y)$ on *every* path, so $C - \bar C$ is zero. The noise of `whole` thus
# fades as $q$ nears the posterior. A cost to go has no such property.

# %% [markdown]
# ## What to use when
#
# | If | Take |
# |---|---|
# | There are few states, and you can list them | No estimator: the forward recursion |
# | The state soon forgets, and evaluations are what is costly | `coupled`; time it against `whole` |
# | The state remembers, or a step has many classes, each of which would need a side path | `to_go` |
# | The cost is a negative ELBO, whose total becomes nearly constant | `whole` first, with several paths |
#
# ## Exercises
#
# **1.** All the cost falls at the last step, as in a game that is won or lost. What do `to_go` and `coupled` gain?
#
# ```{dropdown} Solution
# Then $C_t = C$, so `to_go` is `whole`. But `coupled` still gains: a side path that merges before the end has a
# difference of exactly zero. If the state must remember every move until the end, none merges.
# ```
#
# **2.** In the running example, let every $a_t$ be 0. For how many steps does a flip keep two paths apart, on average?
#
# ```{dropdown} Solution
# They stay apart when $u_t$ falls between $\sigma(-J)$ and $\sigma(J)$, which has probability $r = \tanh(J/2)$. So
# they differ in $1 / (1 - r) = (1 + e^J) / 2$ bits on average, the flipped one included: about 2 at $J = 1$, and 28
# at $J = 4$.
# ```
#
# **3.** You add the cost so far to the state, to log it. What happens?
#
# ```{dropdown} Solution
# Two paths that have once paid different costs no longer have equal states, so they do not merge. Their later costs
# still cancel, and the estimate is the same. But `Chain` cannot know that, and follows every side path to the end, in
# a time that grows as $T^2$.
# ```
#
# **4.** Train the $a_t$ of a Markov chain of 30 steps to lower its cost, with each method at three evaluations a step. How near does each come to the least possible cost in 40 updates?

# %% tags=["solution"]
targets, bits = torch.randn(30, dtype=torch.float64), torch.tensor([0.0, 1.0])
costs = (bits - targets[:, None]) ** 2
excess = {}
for method, samples in {"whole": 3, "to_go": 3, "coupled": 1}.items():
    a = torch.zeros(30, 20, 1, dtype=torch.float64, requires_grad=True)  # 20 separate runs
    chain, optimizer = Chain(method, samples), torch.optim.Adam([a], lr=0.2)
    for _ in range(run.size(quick=2, full=40)):
        optimizer.zero_grad()
        chain(*markov(a, targets), 30).sum().backward()
        optimizer.step()
    cost = expected_cost(a.detach() + 2 * bits - 1, costs).mean()
    excess[method] = cost - costs.amin(1).sum()
    print(f"{method}: {excess[method]:.2f} above the least cost")
if run.gives_verdicts:
    assert excess["coupled"] < excess["to_go"] < excess["whole"]

# %% [markdown] tags=["solution"]
# The less noise, the further the same updates go. These are equal evaluations, not equal times, so time the three loops before you choose.

# %% [markdown]
# ## Further reading
#
# {cite:t}`schulman2015` derive unbiased gradients for any graph of random and deterministic steps; a chain is the
# simplest such graph. {cite:t}`titsias2015` sum exactly over one variable at a time, as {eq}`chain-coupled` does, and
# note the likeness to Gibbs sampling. {cite:t}`mohamed2020` survey Monte Carlo gradients, with coupling among the
# ways to lower their variance. {cite:t}`arya2022` make automatic differentiation follow discrete changes through
# whole programs, Markov chains among them.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (coupled-extensions)=
# ### More on coupled paths
#
# With several bits a step, `Chain` flips each in turn. If a step picks one of several classes, with probabilities $\mu_k$,
# it tries every other class, and {eq}`chain-coupled` becomes $G_{t,k} = \mu_k \big(F(k) - \sum_j \mu_j F(j)\big)$.
#
# The estimator is also a Stein control variate. The Gibbs operator $A$ of {eq}`gibbs-operator`
# draws a bit afresh, and measures the mean change that this makes. With only one bit, $A(F s)$ is the mean of $F s$ less
# its drawn value, so $G_t = F s + A(F s)$, whichever value was drawn. We check that at each step of the chapter's replay.

# %%
for t, (F, eta) in enumerate(replayed):
    coin, at_flip = Bernoulli(logits=eta[None]), F.flip(0)[:, None]
    A_Fs = Gibbs().from_values(F, at_flip, coin, both[:, None]).vector
    by_operator = F * (both - eta.sigmoid()) + A_Fs[:, 0]
    assert_close(by_operator, G[t].expand(2))
report.numbers(by_operator=by_operator, by_replay=G[-1])

# %% [markdown]
# (chain-unbiased)=
# ### No bias at 50 steps
#
# We compare the mean of 10,000 estimates with the forward recursion's gradient. If an estimator is unbiased, its errors are about one standard error in size.

# %% tags=["hide-input"]
repeats = run.size(quick=300, full=10_000)
a, y = torch.randn(2, 50, device=run.device)
exact, rows = exact_gradient(a.requires_grad_(), y), {}
for method in METHODS:
    G = estimates(Chain(method), markov, a, y, repeats)
    z = (G.mean(1) - exact) / (G.std(1) / repeats**0.5 + 1e-6)
    assert z.abs().max() < 5
    rows[method] = [z.square().mean().sqrt().item(), z.abs().max().item()]
columns = ["root mean square", "largest of the 50 steps"]
title = "Distance of the mean estimate from the exact gradient, in standard errors"
report.table(pd.DataFrame(rows, columns).T, title=title)

# %% [markdown]
# (recurrent-table)=
# ### The recurrent network
#
# It has 16 units. One feeds the logit, and another is charged its squared distance from $y_t$. Each variance is a mean over the $a_t$, from 300 estimates
# (2,000 for the Markov chain).

# %% tags=["hide-input"]
columns = {"evaluations": "evaluations a step", "gain": "gain of coupled"}
table = by_scale[["evaluations", "gain of to_go", "gain"]].agg(gmean)
table = table.rename(columns=columns, index=lambda g: f"g = {g:g}").rename_axis(None)
report.table(table, ".1f", title="A recurrent network over 50 steps; a gain above 1 beats whole")

# %% [markdown]
# (chain-cost)=
# ### Time and memory
#
# Without `Chain`, we could handle one step at a time with an estimator of Part II, whose $f$ calls the estimator of the
# next step. But with two samples at each level the paths double at every step, and take $2^T$ evaluations. `Chain` should
# take time and memory in proportion to $T$, provided that the side paths merge. We run the Markov chain at two lengths, with a
# batch of 100 and two paths, on one CPU thread. The time includes `backward`. The memory is that of all tensors alive
# at the last step.

# %% tags=["hide-input"]
SHORT, LONG = run.size(quick=(5, 20), full=(100, 1000))


def tensor_bytes():
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    storages = [each.untyped_storage() for each in tensors if not each.is_meta]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def effort(method, length, seed):
    a, y = torch.randn(length, 100, 1, requires_grad=True), torch.randn(length)
    policy, step, start = markov(a, y)
    Chain(method)(*markov(a, y), 2).sum().backward()  # the first call of a process is slow
    row = {}

    def watched(h, x, t):
        if t == length - 1:
            row["MB"] = tensor_bytes() / 1e6
        return step(h, x, t)

    gc.freeze()  # hides all older objects from tensor_bytes
    began = time.process_time()
    Chain(method)(policy, step, start, length).sum().backward()
    row["seconds"] = time.process_time() - began
    # The hooks make the tensors that autograd keeps visible to Python.
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
        Chain(method)(policy, watched, start, length)
    gc.unfreeze()
    return row


grid = {"method": METHODS, "length": [SHORT, LONG]}
efforts = pb.runs.sweep(effort, grid, seeds=seeds, name="effort", timings=["seconds", "MB"], jobs=1)

# %% tags=["hide-input", "nbval-ignore-output"]
table = efforts.pivot_table(["seconds", "MB"], "method", "length", sort=False)
table.columns = [f"{unit}, {length:,} steps" for unit, length in table.columns]
report.table(table.rename_axis(None), ".3f", title="The cost of one gradient")

# %% [markdown]
# Linear growth would multiply each cost by 10, and quadratic growth by 100. We ask for less than 20.

# %% tags=["hide-cell", "nbval-ignore-output"]
at = efforts.set_index(["length", "method", "seed"]).sort_index()
growth = at.loc[LONG] / at.loc[SHORT]
NAMES = {"whole": "whole sequences", "to_go": "the cost to go", "coupled": "coupled paths"}
for what, column in {"time": "seconds", "memory": "MB"}.items():
    verdicts[what] = report.claim(
        run,
        "chain-cost",
        f"The {what} needed for a Markov chain's gradient grows about linearly with its length.",
        source="book",
        measure=f"{what} at 1,000 steps over that at 100",
        values={NAMES[method]: growth.loc[method, column] for method in METHODS},
        below=20,
        log=True,
        spec=".1f",
    )

seconds = at.loc[LONG, "seconds"].groupby("method").mean()
report.glue("slower", seconds["coupled"] / seconds["whole"], ".0f")
if run.gives_verdicts:
    assert growth.groupby("method").median().max().max() < 20

# %% [markdown] tags=["finding"]
# Ten times the steps cost about ten times as much. With so cheap a
# `step`, the bookkeeping of side paths shows: `coupled` takes {glue:text}`slower` times as long as `whole`, for three
# times the evaluations.

# %% [markdown]
# (regime-table)=
# ### The CO₂ record
#
# We take the calendar years that have no missing week, and hold out every third. All methods use Adam with a rate of 0.03 and $\beta_2 = 0.9$, which were chosen with the exact
# gradient on the training years. They run on the CPU, with torch's and Pyro's checks of the drawn distributions off.
#
# Pyro {cite:p}`bingham2019` is a library for probabilistic programming, and its two estimators draw one path. `TraceGraph_ELBO` finds out
# which costs depend on each choice, and we give it a moving average as the baseline. `Trace_ELBO` has no baseline.
#
# The final gap is the mean over the last 15% of a run. "Equal time" is the length of the run of `whole`; only `coupled` and `TraceGraph_ELBO` were run for much longer than that.

# %% tags=["hide-input", "nbval-ignore-output"]
table = {
    "updates": pd.Series(UPDATES),
    "ms an update": ms,
    "final gap": final.groupby("method").agg(report.mean_and_error),
    "gap in equal time": in_time.groupby("method").agg(report.mean_and_error),
}
title = "Inference gaps in nats a year, ± the standard error over seeds (lower is better)"
report.table(pd.DataFrame(table).loc[list(UPDATES)], ".0f", title=title)

# %% tags=["hide-cell", "nbval-ignore-output"]
verdicts["pyro"] = report.claim(
    run,
    "regime-table",
    "In inferring hidden regimes of the CO₂ record, our estimators for chains reach a better ELBO "
    "than Pyro's TraceGraph_ELBO in equal time.",
    source="book",
    measure="our ELBO less Pyro's, nats a year",
    values={NAMES[m]: in_time["Pyro, TraceGraph"] - in_time[m] for m in METHODS},
    above=0,
    spec=".1f",
)
report.glue("pyro-update", ms["Pyro, TraceGraph"] / ms["to_go"], ".0f")
if run.gives_verdicts:
    assert soon[METHODS].max() < soon["Pyro, TraceGraph"] / 5

# %% [markdown] tags=["finding"]
# All three methods beat `TraceGraph_ELBO` by far in equal time, mostly because one of its updates takes
# {glue:text}`pyro-update` times as long as one of `to_go`. The plainer `Trace_ELBO` has quick updates, and is the closer
# rival. Pyro's runs were stopped while they were still improving,
# so they say nothing of where it would end.

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
