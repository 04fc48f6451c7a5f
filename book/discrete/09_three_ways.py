# %% [markdown]
# # Three ways to differentiate an expectation
#
# How do you train a model that flips coins? Gradient descent needs the gradient of an average over
# the flips, and there are three ways to get it. You can sum over every outcome, which is too slow; or
# move the samples smoothly, which coins do not allow; or weight each sample by its *score*, which
# always works, but is noisy. This chapter builds all three, and then the best-known remedies for the noise.
#
# (why-gradients)=
# ## Why this question matters
#
# Parts II and III follow a talk by {cite:t}`shi_talk`, which begins with a contrast. Deep learning
# practises *differentiable programming*: you assemble a model from differentiable parts, write down a
# loss, and one algorithm trains whatever you have built. Probabilistic models say how the data might have arisen, and how unsure
# they are, but each kind has come with an algorithm of its own.
#
# Could one algorithm train them all? A probabilistic model draws random variables $x$ from a distribution $q_\eta$, so its loss is an expectation,
# and that algorithm would need
#
# $$
# \nabla_\eta\, \E_{x \sim q_\eta}\big[f(x)\big].
# $$
#
# In Part I, $x$ was the weights, $q_\eta$ the approximate posterior and $f$ the term that the ELBO averages. In reinforcement learning, $x$ is an
# agent's actions, $q_\eta$ its rule for choosing them, and $f$ the reward.
#
# Backpropagation alone cannot supply this gradient, because $\eta$ only changes *how often* each $x$ occurs. The talk names two obstacles. The expectation may be a sum that we
# cannot compute, which is the subject of Part II. Or $f$ may involve a density that we cannot evaluate, which is that of Part III.
#
# ### The setting of Part II
#
# From here on, $x \in \{0, 1\}^d$ is a vector of independent bits. Its parameters $\eta$ are **logits**, or
# log-odds: bit $i$ is 1 with probability $\mu_i = \sigma(\eta_i)$, where $\sigma(z) = 1 / (1 + e^{-z})$ is the logistic
# function (and no longer a std). The bit's variance is $v_i = \mu_i (1 - \mu_i)$. A product of two vectors, such as $v\, g$, is
# taken entry by entry, and a dot product is written $v \cdot g$.
#
# A **gradient estimator** is a rule that turns a few samples into a random vector $G$, which the optimiser uses in
# place of the gradient. Its **bias** is $\E[G]$ less the true gradient, and it is **unbiased** if that is zero. Its
# **variance** says how much $G$ scatters from draw to draw; the *total variance* is the sum over its entries. Bias
# leads training to the wrong place, and variance makes it slow.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import numpy as np
import pandas as pd
import torch
from torch.distributions import Bernoulli, Normal
from torch.nn.functional import leaky_relu
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import estimators, report

run = pb.runs.start(profile, device, seed)
torch.set_default_dtype(torch.float64)  # identities are checked to many digits

# %% [markdown]
# (exact-sum)=
# ## Sum over everything
#
# An expectation over bits is a finite sum, $\sum_x q(x) f(x)$, so the first way is to differentiate it term by term. For that we need
# the gradient of $q$. A bit is 1 with probability $e^{\eta_i} / (1 + e^{\eta_i})$ and 0 with probability $1 / (1 + e^{\eta_i})$, so
#
# $$
# \log q(x) = \sum_i \big(x_i \eta_i - \log(1 + e^{\eta_i})\big).
# $$
#
# The gradient of this in $\eta$ is called the **score**. The derivative of $\log(1 + e^{\eta_i})$ is $\mu_i$, so the score is simply
# $s(x) = x - \mu$. By the chain rule $\nabla q = q\, \nabla \log q = q\, s$, and therefore
#
# $$
# \begin{aligned}
# \nabla_\eta \E_q[f] &= \sum_x f(x)\, \nabla_\eta q(x) \\
# &= \sum_x q(x)\, f(x)\, s(x).
# \end{aligned}
# $$ (exact-gradient)
#
# Our running example has three bits, so the sum has eight terms. Its $f$ is an arbitrary smooth function. We compute
# each estimator ourselves, and compare it with the package's. There an estimator is called with $f$ and a
# distribution, and returns an estimate of $\E[f]$ whose `backward()` leaves $G$ in the logits' `.grad`.

# %%
eta = torch.tensor([-1.3, 0.4, 2.1], device=run.device)
q, mu = Bernoulli(logits=eta), eta.sigmoid()


def f(x):
    return 5 + torch.sin(2 * x[..., 0] - x[..., 1]) + torch.exp(x[..., 1] * x[..., 2])


def package(estimator, draws=None):
    """The package's gradient; given draws [K, n, d], one for each of the n sets of K samples."""
    logits = (eta if draws is None else eta.expand_as(draws[0])).clone().requires_grad_()
    estimator(f, Bernoulli(logits=logits), draws=draws).sum().backward()
    return logits.grad


states = torch.cartesian_prod(*[eta.new_tensor([0, 1])] * 3)
p = q.log_prob(states).sum(1).exp()
exact = (p * f(states)) @ (states - mu)
report.numbers(our_sum=exact, the_package=package(estimators.Exact()))
assert_close(package(estimators.Exact()), exact)

# %% [markdown]
# With 200 bits, as in {ref}`chapter 12 <vae>`, the sum has about $10^{60}$ terms. So it serves
# only as the truth against which we check everything else.
#
# (pathwise)=
# ## Move the samples
#
# Suppose that $x = T(\epsilon, \eta)$, where $T$ is smooth and the noise $\epsilon$ does not depend on $\eta$.
# Then the gradient passes inside the expectation. This is the {ref}`reparameterisation trick <reparameterisation-trick>` of chapter 1. It is also called the **pathwise gradient**, because it follows each sample as $\eta$ moves it:
#
# $$
# \nabla_\eta \E[f(x)] = \E_\epsilon\big[\nabla_\eta f(T(\epsilon, \eta))\big].
# $$ (pathwise-gradient)
#
# A Gaussian with mean $m$ and variance 1 is $x = m + \epsilon$. It has $\E[x^2] = m^2 + 1$, so the gradient in $m$ should come out as $2m$.
#
# A bit can be written in this way too: $x = \mathbf 1[u < \mu]$, which is 1 if a uniform random number $u$ falls below $\mu$, and 0 otherwise. But that
# is a step. A small change of $\eta$ moves almost no sample, so the pathwise gradient is 0, and the true gradient is not. We check both cases.

# %%
m = eta.clone().requires_grad_()
estimators.Pathwise(100_000)(lambda x: x.square().sum(-1), Normal(m, 1)).backward()
report.numbers(pathwise=m.grad, twice_the_mean=2 * eta)
assert_close(m.grad, 2 * eta, atol=0.03, rtol=0)

u = torch.rand(100, 3, device=run.device)
moved = (u < (eta + 1e-8).sigmoid()) != (u < mu)
print(f"bits moved by a tiny step: {moved.sum()} of 300")
assert not moved.any()

# %% [markdown]
# (score-function)=
# ## Weight the samples by their score
#
# The right side of {eq}`exact-gradient` is itself an expectation, so $K$ samples $x_1, \dots, x_K$ estimate it. (The indices $k$ and $j$ count whole samples, and $i$ counts bits.) This
# is the **score-function estimator**, or REINFORCE {cite:p}`williams1992`. Taking $f = 1$ there shows that
# $\E[s] = 0$, so we may also subtract any **baseline** $b$ that does not depend on the sample:
#
# $$
# G = \frac1K \sum_{k=1}^K \big(f(x_k) - b\big)\, s(x_k).
# $$ (reinforce)
#
# The score $x_k - \mu$ is the direction in which the logits must move to make $x_k$ more likely. So $G$ makes the samples
# that beat the baseline more likely, and the others less. We check a mean or a variance exactly, by listing all $8^K$ possible sets of $K$ samples, or *tuples*, with their
# probabilities.


# %%
def tuples(K):
    index = torch.cartesian_prod(*[torch.arange(8)] * K).view(-1, K).T
    return states[index], p[index].prod(0)  # [K, tuples, d] and [tuples]


x, weight = tuples(2)
for b in (0.0, 7.0):
    G = ((f(x) - b)[..., None] * (x - mu)).mean(0)
    print(f"baseline {b:.0f}: total variance {weight @ (G - exact).square().sum(1):.2f}")
    assert_close(weight @ G, exact)
    assert_close(package(estimators.Reinforce(2, baseline=b), x), G)
report.numbers(mean_estimate=weight @ G, exact=exact)

# %% [markdown]
# The baseline leaves the mean alone, but not the variance. Our $f$ is positive, so with $b = 0$ *every* sample is made more likely, and the
# gradient is only the small imbalance between these large pushes. The natural choice is
# $b = \E[f]$. We call that estimator **R\***. It is a yardstick only, as $\E[f]$ is unknown.
#
# (leave-one-out)=
# ## Leave one out
#
# The other samples estimate $\E[f]$, and are independent of $x_k$. Using their mean as the baseline
# gives *REINFORCE leave-one-out*, or **RLOO** {cite:p}`kool2019`. We
# write it as an operation $R$ on any $K$ numbers $a_k$, because the next chapter needs that. $R(f)$ means $a_k = f(x_k)$:
#
# $$
# \begin{aligned}
# R(a) &= \frac1K \sum_k \Big(a_k - \sum_{j \ne k} \frac{a_j}{K-1}\Big)\, s(x_k), \\
# G &= R(f).
# \end{aligned}
# $$ (rloo)


# %%
def R(a, x):
    others = (a.sum(0) - a) / (len(a) - 1)
    return ((a - others)[..., None] * (x - mu)).mean(0)


report.numbers(mean_of_RLOO=weight @ R(f(x), x), exact=exact)
assert_close(weight @ R(f(x), x), exact)
assert_close(package(estimators.RLOO(2), x), R(f(x), x))

# %% [markdown]
# (room)=
# ### What the estimated baseline costs
#
# RLOO's baseline is itself noisy, so RLOO has more variance than R\*, as the talk states. For bit $i$ the excess is exactly
#
# $$
# \begin{aligned}
# &\Var(\text{RLOO}_i) - \Var(\text{R}^*_i) \\
# &\quad = \frac{\Var(f)\, v_i + (\partial \E[f] / \partial \eta_i)^2}{K(K-1)}.
# \end{aligned}
# $$ (rloo-gap)
#
# The full results have {ref}`the proof <rloo-gap-proof>`, and here is the check.

# %%
mean_f = p @ f(states)
variances = {}
for K in range(2, run.size(quick=4, full=7)):
    xs, weights = tuples(K)
    kinds = {
        "REINFORCE": estimators.Reinforce(K),
        "RLOO": estimators.RLOO(K),
        "R*": estimators.Reinforce(K, baseline=mean_f),
    }
    variance = {name: weights @ (package(kind, xs) - exact) ** 2 for name, kind in kinds.items()}
    gap = p @ (f(states) - mean_f) ** 2 * mu * (1 - mu) + exact**2
    excess = variance["RLOO"] - variance["R*"]
    print(f"K = {K}: excess {excess.sum():.4f}, formula {gap.sum() / (K * (K - 1)):.4f}")
    assert_close(excess, gap / (K * (K - 1)))
    variances[K] = {name: value.sum().item() for name, value in variance.items()}
variances = pd.DataFrame(variances).T

# %% [markdown]
# How does that compare with the pathwise gradient, where both exist? We differentiate
# $\E|x|^2$ for a $d$-dimensional Gaussian in its mean, both ways, with two samples. The score of $x = m + \epsilon$ is $\epsilon$.

# %% tags=["hide-input"]
repeats = run.size(quick=200, full=20_000)
by_size = {}
for d in (1, 3, 10, 30, 100):
    m = torch.ones(repeats, d, device=run.device, requires_grad=True)
    estimators.Pathwise(2)(lambda z: z.square().sum(-1), Normal(m, 1)).sum().backward()
    first, second = torch.randn(2, repeats, d, device=run.device)  # a Gaussian's score is its noise
    difference = ((1 + first).square() - (1 + second).square()).sum(1, keepdim=True)
    rloo = difference * (first - second) / 2
    by_size[d] = {"Pathwise": m.grad.var(0).mean().item(), "RLOO": rloo.var(0).mean().item()}
by_size = pd.DataFrame(by_size).T

fig, (left, right) = report.figure(1, 2, height=3.3)
for ax, frame in ((left, variances), (right, by_size)):
    for name in frame:
        style = "o:" if name == "R*" else "o-"
        label = None if ax is right and name == "RLOO" else name
        ax.plot(frame[name], style, color=report.COLORS[name], markersize=3, label=label)
fig.legend(loc="outside upper center", ncols=4, columnspacing=1)
left.set(title="Three bits", xlabel="samples $K$", ylabel="total variance", yscale="log")
left.set_xticks(variances.index)
right.set(title="A Gaussian", xlabel="dimension $d$", ylabel="variance of one entry")
right.set(xscale="log", yscale="log")
report.glue_figure("three-ways", fig)

# %% [markdown]
# ```{glue:figure} three-ways
# :name: fig-three-ways
# :alt: Left, variance against samples: REINFORCE is far above RLOO, which approaches R star from above. Right, variance against dimension: RLOO rises in proportion and the pathwise gradient stays level.
#
# A baseline removes most of the noise, but what is left grows with the dimension. Left: exact variances on the running example. Right: measured variances on a Gaussian.
# ```

# %% tags=["hide-cell"]
baseline_helps = report.claim(
    run,
    "score-function",
    "Subtracting the objective's mean as a baseline lowers the variance of REINFORCE.",
    source="talk",
    measure="variance with the baseline, over that without",
    values={"the three-bit example": variances["R*"][2] / variances["REINFORCE"][2]},
    below=1,
    spec=".3f",
)
room_is_left = report.claim(
    run,
    "room",
    "RLOO, which estimates its baseline, has more variance than if it knew the objective's mean.",
    source="talk",
    measure="variance of RLOO, over that with the true mean",
    values={f"{K} samples": row["RLOO"] / row["R*"] for K, row in variances.iterrows()},
    above=1,
)
report.glue("baseline-gain", variances["REINFORCE"][2] / variances["RLOO"][2], ".0f")
report.glue("room", variances["RLOO"][2] / variances["R*"][2], ".1f")
if run.gives_verdicts:
    assert baseline_helps == room_is_left == "holds"
    assert (by_size["RLOO"] / (8 + 6 * by_size.index) - 1).abs().max() < 0.2  # the closed forms
    assert (by_size["Pathwise"] - 2).abs().max() < 0.1

# %% [markdown] tags=["finding"]
# With two samples RLOO has {glue:text}`baseline-gain` times less variance than REINFORCE, and still
# {glue:text}`room` times that of R\*. So there is room to improve, most of all at the small $K$ that
# training can afford. The right panel shows the deeper weakness. A score-function estimator credits
# every entry of $x$ with the luck of all the others, so its variance grows with $d$. The pathwise
# gradient uses $\nabla f$, which says what each entry contributed, and its variance stays level.

# %% [markdown]
# (comparators)=
# ## Better samples: DisARM
#
# The rest of this chapter builds the best-known remedies, among them the rivals of the talk's own estimators. The first keeps RLOO's formula, and changes how the samples are drawn.
#
# With two samples $x$ and $x'$, {eq}`rloo` becomes $G = \tfrac12 \big(f(x) - f(x')\big)(x - x')$. Wherever the
# samples agree, that entry of $G$ is zero, and the step learns nothing about that bit. Independent samples differ
# in a bit with probability $2v$, which is never more than a half.
#
# So let us make them differ. Draw one uniform number $u$ for each bit, and use it twice: $x = \mathbf 1[u < \mu]$ and
# $x' = \mathbf 1[1 - u < \mu]$. Each sample alone still has the distribution $q$, but the two lean opposite
# ways; such samples are called **antithetic**. Now let $m = \min(\mu, 1 - \mu)$ be the probability of a bit's rarer
# value. They differ with probability $2m$ ({numref}`fig-antithetic`, left). A fair coin differs every time.
#
# When a bit does differ, it tells us on average just what it did before: the sample with the 1 and the sample with the 0 each have their other bits drawn from $q$.
# Only the frequency has changed, from $2v$ to $2m$. So we keep the mean right by multiplying RLOO's formula by $v / m = 1 - m = \sigma(|\eta|)$.
# The result is **DisARM** {cite:p}`dong2020`:
#
# $$
# G = \tfrac12 \big(f(x) - f(x')\big)\, (x - x')\, \sigma(|\eta|).
# $$ (disarm)
#
# With continuous noise such as $u$, we cannot list every outcome. So we draw `N` independent estimates, and allow their mean an error of five *standard errors*,
# each of which is the estimates' std over the root of `N`.

# %%
N = run.size(quick=5000, full=200_000)


def uniform(*shape):
    return torch.rand(*shape, 3, device=run.device)


def has_mean(G, wanted):  # G is [N, d]
    return ((G.mean(0) - wanted).abs() < 5 * G.std(0) / len(G) ** 0.5).all()


def disarm(n):
    u = uniform(n)
    x = torch.stack([u < mu, 1 - u < mu]).double()
    return x, (f(x[0]) - f(x[1]))[:, None] * (x[0] - x[1]) / 2 * eta.abs().sigmoid()


x, G = disarm(N)
report.numbers(mean_of_DisARM=G.mean(0), exact=exact)
assert has_mean(G, exact)
assert_close(package(estimators.DisARM(), x), G)

# %% [markdown]
# With more samples DisARM can only average separate pairs. **ARMS** {cite:p}`dimitriev2021` makes all $K$ samples antithetic to one another, and
# at $K = 2$ it is DisARM. The full results {ref}`derive it <arms-derived>`.


# %% tags=["hide-input"]
def arms(K, n):
    pieces = -(1 - uniform(K, n)).log()  # exponential draws, which we scale to a sum of 1
    u = (1 - pieces / pieces.sum(0)) ** (K - 1)
    m, rarer = torch.minimum(mu, 1 - mu), (mu < 0.5).double()
    x = torch.where(u < m, rarer, 1 - rarer)
    P = (2 * m ** (1 / (K - 1)) - 1).clamp_min(0) ** (K - 1)
    return x, R(f(x), x) * mu * (1 - mu) / (m - P)


def total_variance(G):
    return G.var(0).sum().item()


def independent_rloo(K, n):
    x = (uniform(K, n) < mu).double()
    return R(f(x), x)


def disarm_pairs(K, n):
    return sum(disarm(n)[1] for _ in range(K // 2)) / (K // 2)


budgets = run.size(quick=[2, 3, 4], full=range(2, 9))
per_sample = {
    "RLOO": {K: K * total_variance(independent_rloo(K, N)) for K in budgets},
    "DisARM": {K: K * total_variance(disarm_pairs(K, N)) for K in budgets if K % 2 == 0},
    "ARMS": {K: K * total_variance(arms(K, N)[1]) for K in budgets},
}
fig, (left, right) = report.figure(1, 2, height=3.3)
chance = np.linspace(0, 1, 101)
left.plot(chance, 1 - abs(2 * chance - 1), color=report.COLORS["DisARM"])
left.plot(chance, 2 * chance * (1 - chance), color=report.COLORS["RLOO"])
left.text(0.5, 1.03, "antithetic", ha="center")
left.text(0.5, 0.08, "independent", ha="center")
left.set(xlabel=r"probability $\mu$ of a 1", ylabel="chance of differing", ylim=(0, 1.15))
for (name, curve), style in zip(per_sample.items(), ["o-", "s:", "^-"], strict=True):
    right.plot([*curve], [*curve.values()], style, color=report.COLORS[name], label=name)
right.set(xlabel="samples $K$", ylabel=r"total variance $\times\ K$", ylim=0, xticks=budgets)
fig.legend(loc="outside upper right", ncols=3)
report.glue_figure("antithetic", fig)
report.glue("disarm-three-bits", per_sample["DisARM"][2] / per_sample["RLOO"][2], ".2f")
if run.gives_verdicts:
    assert per_sample["DisARM"][2] < per_sample["RLOO"][2]
    assert per_sample["ARMS"][8] < per_sample["RLOO"][8] < per_sample["DisARM"][8]

# %% [markdown]
# ```{glue:figure} antithetic
# :name: fig-antithetic
# :alt: Left, the chance that two samples differ in a bit: a triangle that peaks at 1 for antithetic samples, above a parabola that peaks at a half for independent ones. Right, variance times the number of samples: DisARM stays level, while RLOO falls below it, and ARMS is lowest.
#
# Left: antithetic samples differ more often, most of all for a fair coin. Right: the variance on the running example,
# multiplied by $K$, so that merely averaging more estimates gives a level line. Lower is better.
# ```

# %% [markdown] tags=["finding"]
# With two samples DisARM has {glue:text}`disarm-three-bits` of RLOO's variance. With eight, its separate pairs lose to plain RLOO,
# and ARMS beats both. Neither cures the deeper weakness, however: every bit is still credited with the whole difference
# between two values of $f$.

# %% [markdown]
# (relaxations)=
# ## Using the slope of $f$, at the price of a bias
#
# Often $f$ is a formula or a network that would accept any real input, though we only give it bits. Then
# backpropagation gives its **slope** $g = \nabla f(x)$, which has an entry for each bit. The next two estimators use it as the
# pathwise gradient does.
#
# ### Straight-through: a tangent for a chord
#
# Take a single bit. Then $\E[f] = (1 - \mu) f(0) + \mu f(1)$ and $d\mu / d\eta = v$, so the true gradient is
# $v\, \big(f(1) - f(0)\big)$: it is $v$ times the slope of the *chord* from 0 to 1 ({numref}`fig-tangents`, left).
# With many bits, measuring every chord would take $d$ more evaluations of $f$. The **straight-through** estimator
# {cite:p}`bengio2013` takes the *tangent* at the sample instead, $G = v\, g$. In effect it samples a bit on the way
# forward, and on the way back pretends that it had used the mean $\mu$.
#
# If $f$ is curved, a tangent is not the chord, and the estimator is biased. **ReinMax** {cite:p}`liu2023` does better by
# {ref}`averaging the tangents at 0 and at 1 <reinmax-derived>`.


# %%
def slope(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x)[0]


def straight_through(f, x, mu):
    return mu * (1 - mu) * slope(f, x)


G = straight_through(f, states, mu)
report.numbers(its_mean=p @ G, exact=exact)
assert_close(package(estimators.StraightThrough(), states[None]), G)


# %% tags=["hide-input"]
def reinmax(f, x, mu):
    return (x - mu).abs() / 2 * slope(f, x)


def curved(x):
    return (x - 0.4) ** 2 + 0.1 * x**3


grid, ends = torch.linspace(0, 1, 101), torch.tensor([0.0, 1.0])
fig, (left, right) = report.figure(1, 2, height=3.3)
left.plot(grid, curved(grid), color=report.COLORS["RLOO"])
left.plot(ends, curved(ends), "o--", color=report.COLORS["truth"])
for end, near in zip(ends, (grid[:31], grid[70:]), strict=True):
    tangent = curved(end) + slope(curved, end) * (near - end)
    left.plot(near, tangent, color=report.COLORS["Straight-through"])
left.text(0.3, 0.33, "chord", ha="center")
left.text(0.45, -0.08, "tangents", color=report.COLORS["Straight-through"])
left.set(xlabel="input $x$", ylabel="$f(x)$")
right.axhline(0, color="0.8", linewidth=0.8)
truth = grid * (1 - grid) * curved(ends).diff()
right.plot(grid, truth, "--", color=report.COLORS["truth"], label="true gradient")
for name, rule in {"Straight-through": straight_through, "ReinMax": reinmax}.items():
    mean = (1 - grid) * rule(curved, ends[0], grid) + grid * rule(curved, ends[1], grid)
    right.plot(grid, mean, color=report.COLORS[name], label=name)
right.set(xlabel=r"probability $\mu$ of a 1", ylabel="mean estimate")
fig.legend(loc="outside upper center", ncols=3, columnspacing=1)
report.glue_figure("tangents", fig)

# %% [markdown]
# ```{glue:figure} tangents
# :name: fig-tangents
# :alt: Left, a U-shaped function whose chord rises gently, while its tangent at 0 falls and that at 1 rises steeply. Right, the true gradient is a low arch, which ReinMax follows closely. Straight-through is negative for small probabilities and far too large for big ones.
#
# One bit, with $f(x) = (x - 0.4)^2 + 0.1 x^3$. Left: the gradient needs the chord's slope, and backpropagation gives a
# tangent's. Right: where the bit is usually 0, straight-through has the wrong sign. ReinMax is close everywhere, because this $f$ is
# nearly quadratic.
# ```
#
# ### Gumbel-Softmax: soften the step
#
# Straight-through has whatever bias $f$ gives it, and we cannot turn that down. A **relaxation** gives us a dial. It replaces the
# bits by continuous variables that are nearly bits, to which the pathwise gradient applies.
#
# Add noise to the logit: $z = \eta - \log \frac{u}{1 - u}$, with $u$ uniform. Then $z > 0$ exactly when $u < \mu$, so
# $\mathbf 1[z > 0]$ is a bit with the right probability. Now replace that step by the smooth $\sigma(z / \tau)$
# ({numref}`fig-temperature`, left). The **temperature** $\tau$ sets its width. This is **Gumbel-Softmax**
# {cite:p}`jang2017`, also called the Concrete relaxation {cite:p}`maddison2017`; the name comes from its form for more than two classes.
#
# $$
# G = \nabla_\eta f\big(\sigma(z / \tau)\big).
# $$ (gumbel-softmax)
#
# The package draws noise of its own, so `is_like` compares its mean and mean square with ours. The two agree, and both are biased.


# %%
def gumbel_softmax(tau, n):
    logits = eta.repeat(n, 1).requires_grad_()
    z = logits - uniform(n).logit()
    return torch.autograd.grad(f((z / tau).sigmoid()).sum(), logits)[0]


def is_like(G, estimator):
    logits = eta.repeat(len(G), 1).requires_grad_()
    estimator(f, Bernoulli(logits=logits)).sum().backward()
    return has_mean(G - logits.grad, 0) and has_mean(G**2 - logits.grad**2, 0)


G = gumbel_softmax(0.5, N)
report.numbers(its_mean=G.mean(0), exact=exact)
assert is_like(G, estimators.GumbelSoftmax(temperature=0.5))


# %% tags=["hide-input"]
def bias_and_variance(G):
    return {"bias": (G.mean(0) - exact).norm().item(), "variance": total_variance(G)}


temperatures = run.size(quick=[0.1, 0.5, 2], full=[0.05, 0.1, 0.2, 0.5, 1, 2])
soft = pd.DataFrame({tau: bias_and_variance(gumbel_softmax(tau, N)) for tau in temperatures}).T
fig, (left, right) = report.figure(1, 2, height=3.3)
z, color = torch.linspace(-4, 4, 401), report.COLORS["Gumbel-Softmax"]
left.plot(z, z > 0, color=report.COLORS["truth"], linewidth=1, label="the bit")
for tau, style in [(0.2, "-"), (1, "--")]:
    left.plot(z, (z / tau).sigmoid(), style, color=color, label=rf"$\tau = {tau}$")
left.set(xlabel="noisy logit $z$", ylabel="input to $f$")
left.legend(loc="upper left", handlelength=1.2, borderaxespad=0)
right.plot(soft["variance"] ** 0.5, "o-", color=color, label="std")
right.plot(soft["bias"], "s--", color=color, markerfacecolor="white", label="bias")
right.set(xlabel=r"temperature $\tau$", ylabel="size of the error", xscale="log", yscale="log")
right.legend(loc="lower right", borderaxespad=0)
report.glue_figure("temperature", fig)
if run.gives_verdicts:
    assert soft["variance"].is_monotonic_decreasing and soft["bias"][2] > 5 * soft["bias"][0.1]

# %% [markdown]
# ```{glue:figure} temperature
# :name: fig-temperature
# :alt: Left, a step and two S-shaped curves, of which the colder is nearer to the step. Right, as the temperature rises the noise falls and the bias grows.
#
# Left: a colder relaxation is closer to the bit. Right: on the running example it has less bias, and more noise.
# ```
#
# No temperature gives us both. A cold step is flat for most draws of $z$, which give no gradient, and very steep for a
# few, which give a huge one.
#
# (control-variates)=
# ## Removing the bias: REBAR and RELAX
#
# There is a way to profit from a biased estimator without taking on its bias. A **control variate** is a random
# term with mean zero that we add to an estimator. It leaves the mean alone, and if it moves against the
# estimator's noise, it cancels some of it. A baseline is the simplest example, since it adds $-b\, s(x)$.
#
# ### REBAR: the relaxation as a control variate
#
# Let $c(z) = f(\sigma(z / \tau))$ be the relaxed value, and split the objective in two:
#
# $$
# \E[f(x)] = \E[c(z)] + \E\big[f(x) - c(z)\big].
# $$
#
# The first part has a pathwise gradient, which is Gumbel-Softmax. The second is what Gumbel-Softmax leaves out. It needs the score
# function, but $f - c$ is small, and so is the noise that it brings.
#
# One step remains. The score $s(x)$ belongs to the bits, so we write the second part as an average over $x$ first, and then over
# a noisy logit $\tilde z$ drawn *given* $x$. To draw it, confine $u$ to $(0, \mu)$ if the bit is 1, and to $(\mu, 1)$ if it
# is 0. The logits now act in two places: on the probability of $x$, which gives a score term, and on $\tilde z$, which
# gives a pathwise one. Together with the first part, that makes **REBAR** {cite:p}`tucker2017`:
#
# $$
# \begin{aligned}
# G = {}&\big(f(x) - c(\tilde z)\big)\, s(x) \\
# &+ \nabla_\eta c(z) - \nabla_\eta c(\tilde z).
# \end{aligned}
# $$ (relax)
#
# The three terms with $c$ add the gradient of $\E[c]$ and take it away again, so they are a control variate for REINFORCE. We have used nothing about $c$ but its smoothness, so $G$ is
# unbiased at every temperature. It costs three evaluations of $f$.


# %%
def rebar(c, n):
    logits = eta.repeat(n, 1).requires_grad_()
    chance, (u, u2) = logits.sigmoid(), uniform(2, n)
    z = logits - u.logit()
    x = (z > 0).double()
    z_given_x = logits - torch.where(z > 0, chance * u2, 1 - (1 - chance) * u2).logit()
    free, given = c(z), c(z_given_x)
    (pathwise,) = torch.autograd.grad((free - given).sum(), logits, create_graph=True)
    return (f(x) - given)[:, None] * (x - mu) + pathwise


def relaxed(f, tau):
    return lambda z: f((z / tau).sigmoid())


G = rebar(relaxed(f, 0.5), N)
report.numbers(mean_of_REBAR=G.mean(0), exact=exact)
assert has_mean(G, exact) and not has_mean(gumbel_softmax(0.5, N), exact)
assert is_like(G, estimators.RELAX(hidden=0, temperature=0.5))  # with no network, it is REBAR

# %% [markdown]
# ### RELAX: learn the control variate
#
# REBAR's $c$ is tied to the values of $f$ between 0 and 1, which nobody chose with this use in mind. To see the harm, add ripples
# $\sum_i \sin(4 \pi x_i)$ to our $f$. They vanish on the bits, so the problem is unchanged, but the slopes become useless.
#
# Since any $c$ gives the right mean, **RELAX** {cite:p}`grathwohl2018` learns it. Here $c$ is a multiple of the
# relaxed value plus a small network. We train the multiple, the temperature and the network to lower the variance.
#
# How do we get the gradient of a variance? The total variance is $\E|G|^2 - |\E G|^2$, and the second term is the true gradient's
# square whatever $c$ is. So it is enough to descend on $|G|^2$, which every step has at hand. Both of the next two
# chapters use this idea.
#
# REBAR's authors tune its multiple and its temperature in this way too, so RELAX's own contribution is the network. To see what that adds, we train with it and without.


# %%
def rippled(x):
    return f(x) + torch.sin(4 * torch.pi * x).sum(-1)


def train_relax(f, units=30):
    multiple, log_tau = eta.new_ones(()), eta.new_zeros(())
    inner, outer = torch.randn(4, units, device=run.device), eta.new_zeros(units)  # REBAR at first

    def c(z):
        soft = (z / log_tau.exp()).sigmoid()
        return multiple * f(soft) + leaky_relu((soft - 0.5) @ inner[:3] + inner[3], 0.3) @ outer

    parameters = [each.requires_grad_() for each in (multiple, log_tau, inner, outer)]
    optimizer, progress = torch.optim.Adam(parameters, lr=0.01), {}
    steps = run.size(quick=20, full=1000)
    for step in range(steps + 1):
        if step % (steps // 10) == 0:
            progress[step] = total_variance(rebar(c, N // 10))
        optimizer.zero_grad()
        rebar(c, 100).square().mean().backward()
        optimizer.step()
    return c, pd.Series(progress)


learned, with_network = train_relax(rippled)
_, no_network = train_relax(rippled, units=0)
G = rebar(learned, N // 4)
report.numbers(mean_of_RELAX=G.mean(0), exact=exact)
assert has_mean(G, exact)


# %% tags=["hide-input"]
def fixed_rebar(f):
    variances = [total_variance(rebar(relaxed(f, tau), N // 4)) for tau in temperatures]
    return pd.Series(variances, temperatures)


fixed = fixed_rebar(rippled)
fig, ax = report.figure(height=3.4)
ax.axhline(fixed.min(), linestyle=":", color=report.COLORS["truth"], label="REBAR, best fixed")
ax.plot(no_network, "s--", color=report.COLORS["REBAR"], label="REBAR, learned")
ax.plot(with_network, "o-", color=report.COLORS["RELAX"], label="RELAX")
ax.set(xlabel="training step of the control variate", ylabel="total variance", yscale="log")
ax.locator_params(axis="x", integer=True)
ax.set_yticks([0.2, 0.5, 1, 2, 5], ["0.2", "0.5", "1", "2", "5"])
ax.minorticks_off()
fig.legend(loc="outside upper center", ncols=3, columnspacing=1, handlelength=1.5)
report.glue_figure("rebar-relax", fig)
report.glue("relax-gain", fixed.min() / with_network.iloc[-1], ".0f")
report.glue("rebar-tuned-gain", fixed.min() / no_network.iloc[-1], ".0f")
if run.gives_verdicts:
    assert max(with_network[1000], no_network[1000]) < fixed.min() / 3

# %% [markdown]
# ```{glue:figure} rebar-relax
# :name: fig-rebar-relax
# :alt: Variance against training steps. RELAX and the learned REBAR both start above the level line of the best fixed REBAR and fall far below it. RELAX falls sooner.
#
# On the function with ripples, training the control variate lowers the variance. The dotted line is REBAR with a multiple of 1, at the best
# of the temperatures in {numref}`fig-temperature`. All three are unbiased.
# ```

# %% [markdown] tags=["finding"]
# RELAX ends with {glue:text}`relax-gain` times less variance than the dotted line. But without the network we gain about as much,
# {glue:text}`rebar-tuned-gain` times, though it takes longer. So on this small problem it is the learning that matters, more than the network.

# %% [markdown]
# (side-by-side)=
# ## The estimators side by side
#
# We return to the running example, without ripples. Averaging two independent estimates halves the variance and doubles the cost. So for a fair comparison we multiply each
# variance by the number of evaluations of $f$.

# %% tags=["hide-input"]
learned_smooth, smooth_progress = train_relax(f)
x = (uniform(N) < mu).double()
ESTIMATES = {
    "REINFORCE": (1, f(x)[:, None] * (x - mu)),
    "RLOO": (2, independent_rloo(2, N)),
    "DisARM": (2, disarm(N)[1]),
    "ARMS": (3, arms(3, N)[1]),
    "Straight-through": (1, straight_through(f, x, mu)),
    "ReinMax": (1, reinmax(f, x, mu)),
    "Gumbel-Softmax": (1, gumbel_softmax(0.5, N)),
    "REBAR": (3, rebar(relaxed(f, 0.5), N).detach()),
    "RELAX": (3, rebar(learned_smooth, N // 4).detach()),
}
summary = pd.DataFrame(
    [
        (count, "yes" if has_mean(G, exact) else "no", *bias_and_variance(G).values())
        for count, G in ESTIMATES.values()
    ],
    index=list(ESTIMATES),
    columns=["evaluations", "unbiased", "bias", "variance"],
)
summary["variance"] *= summary["evaluations"]

six = summary.drop(["ARMS", "ReinMax", "REBAR"])[::-1]
colors = [report.COLORS[name] for name in six.index]
fig, (left, right) = report.figure(1, 2, height=3, sharey=True)
bars = left.barh(six.index, six["bias"].where(six["unbiased"] == "no", 0), color=colors)
left.bar_label(bars, [" none found" if word == "yes" else "" for word in six["unbiased"]])
right.scatter(six["variance"], six.index, 70, colors, zorder=2)
right.grid(axis="y")
left.set(xlabel="length of the bias")
right.set(xlabel="variance × evaluations", xscale="log", xlim=(0.05, 80))
report.glue_figure("side-by-side", fig)
report.glue("gradient-length", exact.norm(), ".2f")
report.glue("straight-through-bias", summary["bias"]["Straight-through"], ".2f")
if run.gives_verdicts:
    biased = summary.index[summary["unbiased"] == "no"]
    assert [*biased] == ["Straight-through", "ReinMax", "Gumbel-Softmax"]
    assert {*summary["variance"].nsmallest(3).index} == {*biased}
    assert summary["variance"].drop(biased).idxmin() == "ARMS"
    assert summary["bias"]["ReinMax"] > 0.2 * exact.norm()

# %% [markdown]
# ```{glue:figure} side-by-side
# :name: fig-side-by-side
# :alt: Six estimators. Left, only straight-through and Gumbel-Softmax have a bar of bias. Right, those two have the least variance, REINFORCE has by far the most, and the other three lie close together between.
#
# The estimators with the least variance are the biased ones. For the others, any bias is within five standard errors.
# The {ref}`full table <all-estimators>` adds ARMS, ReinMax and REBAR.
# ```

# %% [markdown] tags=["finding"]
# Straight-through is off by {glue:text}`straight-through-bias`, in a gradient of length {glue:text}`gradient-length`, and averaging will never mend that.
# RELAX only matches the far simpler DisARM, and in the full table ARMS beats both. But three bits cannot rank estimators, and
# {ref}`chapter 12 <vae>` does so on a real model.

# %% [markdown]
# ## What to use when
#
# With few states, take the exact sum. With continuous variables, take the pathwise gradient. With many bits, start from RLOO or DisARM, which need nothing
# of $f$ but its values. Trust a biased estimator only after comparing it with an unbiased one; {func}`~pbnn_core.estimators.check_bias` does that on a small problem.
#
# The slope of $f$ can lower the variance, and a control variate is the way to use it without a bias. REBAR and RELAX pay for that with
# two more evaluations of $f$ for each sample. The next chapter uses the slope with no more evaluations than RLOO.
#
# ## Exercises
#
# **1.** A shortcut subtracts the mean of all $K$ values, the sample's own included. What goes wrong?
#
# ```{dropdown} Solution
# $f_k - \bar f$ is $(K - 1)/K$ times the bracket in {eq}`rloo`. The direction is right and the size
# too small: by half at $K = 2$. That matters when another term of the loss has its full gradient.
# ```
#
# **2.** Is $\E[f]$ the best constant baseline?
#
# ```{dropdown} Solution
# Not quite. Minimising $\E[(f - b)^2 s_i^2]$ gives $b = \E[f s_i^2] / \E[s_i^2]$, which differs by
# bit. The two agree at $\mu_i = 1/2$, where $s_i^2$ is constant.
# ```
#
# **3.** Let $f(x) = \sum_i x_i$, with $d$ fair coins. DisARM's samples then differ in every bit. Does it have less variance than RLOO?
#
# ```{dropdown} Solution
# Hardly. Let $\delta = x - x'$. DisARM's entry $i$ is $\tfrac14 \delta_i \sum_j \delta_j$, with every $\delta_j = \pm 1$, and has variance
# $(d - 1) / 16$. RLOO's is $\tfrac12 \delta_i \sum_j \delta_j$, with half of the $\delta_j$ zero on average, and has variance $d / 16$.
# Making every bit differ gives bit $i$ more signal, but also more noise from all the others.
# ```
#
# **4.** Train one bit to minimise the mean of the $f$ in {numref}`fig-tangents`, which is `curved` in the code. The answer is a bit that is always 0. Where does straight-through end,
# and where does RLOO?


# %% tags=["solution"]
def train(estimator):
    logits = torch.zeros(100, 1, device=run.device, requires_grad=True)  # 100 separate runs
    optimizer = torch.optim.Adam([logits], lr=0.03)
    for _ in range(run.size(quick=10, full=1000)):
        optimizer.zero_grad()
        estimator(lambda x: curved(x).sum(-1), Bernoulli(logits=logits)).sum().backward()
        optimizer.step()
    return logits.sigmoid().mean().item()


with_bias, without = train(estimators.StraightThrough()), train(estimators.RLOO())
print(f"probability of a 1, straight-through: {with_bias:.2f}")
print(f"probability of a 1, RLOO: {without:.2f}")
if run.gives_verdicts:
    assert abs(with_bias - 0.8 / 2.3) < 0.03 and without < 0.03

# %% [markdown] tags=["solution"]
# Straight-through stops where its mean is zero. The tangents' slopes are $-0.8$ at 0 and $1.5$ at 1, so that is at
# $\mu = 0.8 / 2.3$. Longer training would not move it.

# %% [markdown]
# ## Further reading
#
# {cite:t}`mohamed2020` survey Monte Carlo gradients, and are the best place to go on from here. {cite:t}`schulman2015`
# combine the pathwise and the score-function gradient in any graph of random and deterministic steps. For variables with more than
# two classes, see {cite:t}`jang2017`, {cite:t}`maddison2017` and {cite:t}`liu2023`; of this chapter's estimators, the
# package has all but DisARM and ARMS in that form too.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (rloo-gap-proof)=
# ### The proof of RLOO's excess variance
#
# Fix one bit $i$, and let $\phi_k = f(x_k) - \E[f]$. Constants cancel in $R$, so
#
# $$
# \begin{aligned}
# \text{RLOO} &= \text{R}^* - U, \\
# \text{R}^* &= \frac1K \sum_k \phi_k s_k, \\
# U &= \frac1{K(K-1)} \sum_{j \ne k} \phi_j s_k.
# \end{aligned}
# $$ (rloo-split)
#
# Both $\phi$ and $s$ have mean zero, so a product has mean zero whenever some sample appears in it
# just once.
#
# 1. Each term of $\E[\text{R}^* U]$ is $\phi_l s_l \phi_j s_k$ with $j \ne k$. At least one of $j$
#    and $k$ is not $l$, so R\* and $U$ are uncorrelated.
# 2. In $\E[U^2]$ the pair $(j, k)$ survives only with itself, giving $\Var(f)\, v_i$, or with
#    $(k, j)$, giving $\E[\phi s]^2$. That is the square of the true gradient.
#
# There are $K(K-1)$ pairs, which gives {eq}`rloo-gap`.
#
# (arms-derived)=
# ### ARMS
#
# Break a stick of length 1 at $K - 1$ random places. If one piece is long, the others must be short. A piece
# exceeds a length $\ell$ with probability $(1 - \ell)^{K-1}$, so applying that function to the pieces' lengths gives $K$
# numbers $u_k$ that are each uniform, and that avoid being small together. Sample $k$ takes the bit's rarer value if $u_k < m$.
#
# That needs a piece longer than $\ell = 1 - m^{1/(K-1)}$. Two given pieces are both so long with probability
# $P = \max(0,\, 1 - 2\ell)^{K-1}$, so two samples differ with probability $2(m - P)$ in place of $2v$. As before,
# we undo the difference by a factor:
#
# $$
# G = R(f)\, \frac{v}{m - P}.
# $$ (arms)
#
# At $K = 2$ we have $P = 0$, and this is DisARM. The chapter's function `arms` follows these steps.

# %%
x, G = arms(3, N)
report.numbers(mean_of_ARMS=G.mean(0), exact=exact)
assert has_mean(G, exact)
assert_close(package(estimators.ARMS(3), x), G)

# %% [markdown]
# (reinmax-derived)=
# ### ReinMax
#
# Straight-through sees the tangent at 1 a share $\mu$ of
# the time, so a bit that is usually 0 is judged almost wholly by the tangent at 0. The plain average of the
# two tangents would be a much better guess at the chord: that is the trapezoid rule for $\int_0^1 f'$. To get it, give a 1 the
# weight $(1 - \mu) / 2$ and a 0 the weight $\mu / 2$. Multiplied by their probabilities, both weights come to $v / 2$. For bits, this is
# ReinMax {cite:p}`liu2023`:
#
# $$
# G = \tfrac12\, |x - \mu|\, g.
# $$ (reinmax)
#
# For one bit its mean is $\tfrac12 v\, \big(f'(0) + f'(1)\big)$. The trapezoid rule is exact for a linear $f'$, so ReinMax is unbiased for a quadratic $f$.
# The running example is far from quadratic.

# %%
G = reinmax(f, states, mu)
report.numbers(its_mean=p @ G, exact=exact)
assert_close(package(estimators.ReinMax(), states[None]), G)

# %% [markdown]
# (rebar-temperatures)=
# ### REBAR and RELAX, with and without ripples
#
# Without ripples there is little for RELAX to mend. The package's {class}`~pbnn_core.estimators.RELAX` takes one training step in every `backward()`;
# {ref}`chapter 12 <vae>` compares it with its authors'.

# %% tags=["hide-input"]
by_function = pd.DataFrame({"smooth": fixed_rebar(f), "with ripples": fixed})
least_smooth = by_function["smooth"].min()
by_function = by_function.rename(index="REBAR, τ = {:g}".format)
by_function.loc["RELAX"] = smooth_progress.iloc[-1], with_network.iloc[-1]
report.table(by_function, title="Total variance on the three bits (lower is better)")
if run.gives_verdicts:
    assert 0.8 < smooth_progress[1000] / least_smooth < 1.1

# %% [markdown]
# (all-estimators)=
# ### All nine estimators
#
# The bias is the length of the mean's error, over 200,000 estimates (50,000 for RELAX). "Unbiased" means that every entry is within five standard errors.
# Gumbel-Softmax and REBAR have $\tau = 0.5$.

# %% tags=["hide-input"]
report.table(summary, ".3f", title="Bias, and total variance times evaluations, on the three bits")

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
