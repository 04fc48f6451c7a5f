# %% [markdown]
# # Stein operators and RODEO
#
# Double CV's control variate had to be linear, so that its mean was known. Can it be any function
# at all? A Stein operator turns any function into one whose mean is exactly zero, and RODEO applies
# one to a small network that learns to cancel the noise.
#
# A control variate must meet two demands that pull against each other. It must follow the noise closely, which calls for a
# flexible function. And its mean must be known, which for a flexible function is as hard as the problem that we began with. This
# chapter follows {cite:t}`shi2022` in meeting both. We first build the operators, then ask which function to give them, and
# then write the estimator from scratch. The example is still {ref}`the one with three bits <exact-sum>`.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import numpy as np
import pandas as pd
import torch
from torch.distributions import Bernoulli
from torch.nn.functional import leaky_relu
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import estimators, report

run = pb.runs.start(profile, device, seed)
torch.set_default_dtype(torch.float64)

# %%
eta = torch.tensor([-1.3, 0.4, 2.1], device=run.device)
q, mu, d = Bernoulli(logits=eta), eta.sigmoid(), 3


def f(x):
    return 5 + torch.sin(2 * x[..., 0] - x[..., 1]) + torch.exp(x[..., 1] * x[..., 2])


states = torch.cartesian_prod(*[eta.new_tensor([0, 1])] * d)
p, s = q.log_prob(states).sum(1).exp(), states - mu
exact = (p * f(states)) @ s
report.numbers(exact_gradient=exact)

# %% [markdown]
# (stein-operators)=
# ## From the Gaussian to Markov chains
#
# An *operator* takes a function $h$ and returns another, $Ah$. A **Stein operator** for a distribution $q$ returns only functions with
# mean zero: $\E_q[(Ah)(x)] = 0$ for every $h$ in some large class. So it is a factory for control variates.
#
# The first was for the standard Gaussian {cite:p}`stein1972`. Its density has $q' = -x q$, so $(h q)' = (h' - x h)\, q$. The left side is a
# derivative, and integrates to zero if $h q$ vanishes at both ends. The right side integrates to the mean of
#
# $$
# (Ah)(x) = h'(x) - x\, h(x).
# $$ (gaussian-stein)
#
# We try it on $h(x) = \sin(x + 1)$, whose own mean is not zero.

# %%
nodes, masses = np.polynomial.hermite_e.hermegauss(60)  # a weighted sum for a Gaussian's integrals
masses /= masses.sum()
h, Ah = np.sin(nodes + 1), np.cos(nodes + 1) - nodes * np.sin(nodes + 1)
report.numbers(mean_of_h=masses @ h, mean_of_Ah=masses @ Ah)
assert abs(masses @ Ah) < 1e-12

# %% [markdown]
# Bits have no derivative, but there is another route. Suppose that we draw $x$ from $q$, and then move it by a random rule that leaves the distribution
# as it was. The new state $x'$ is as good a draw from $q$ as $x$ is, so $h(x')$ and $h(x)$ have the same mean, whatever $h$ is. Therefore *the expected change of $h$ in
# one move* has mean zero.
#
# Such a rule, applied again and again, is a **Markov chain** with $q$ as its *stationary distribution*. Its *transition matrix* $P$ holds the
# probability $P_{xy}$ of moving from $x$ to $y$. With $h$ written as a vector of its values at all states, $Ph$ is the expected value of $h$ after a move, and the Stein operator is $A = P - I$.
#
# The simplest such rule is the **Gibbs sampler** {cite:p}`geman1984`: pick one of the $d$ bits at random, and draw it afresh. It either stays where it is, or moves to a
# *neighbour*, a state that differs in one bit ({numref}`fig-gibbs`).

# %% tags=["hide-input"]
names = ["".join(str(int(bit)) for bit in state) for state in states]
corners = states.cpu().numpy() @ np.array([[0.45, 0.4], [0, 1], [1, 0]])
fig, (left, right) = report.figure(1, 2, height=3.3, width_ratios=[1, 1])
for k, (name, corner) in enumerate(zip(names, corners, strict=True)):
    for bit in (1, 2, 4):
        left.plot(*corners[[k, k ^ bit]].T, color="0.8", linewidth=0.8, zorder=0)
    left.annotate(name, corner, (-15, 11), textcoords="offset points", ha="center")
left.scatter(*corners.T, 10 + 700 * p.cpu(), color=report.COLORS["RLOO"])
for bit in (1, 2, 4):
    arrow = {"arrowstyle": "-|>", "color": report.COLORS["RODEO"], "shrinkA": 9, "shrinkB": 8}
    left.annotate("", corners[1 ^ bit], corners[1], arrowprops=arrow | {"linewidth": 1.5})
left.set(xlim=(-0.3, 1.6), ylim=(-0.15, 1.6), title="The moves from 001")
left.axis("off")
shares = (p * estimators.Gibbs()(f, q, states).scalar).cpu()
right.barh(names, shares, color=report.COLORS["RODEO"])
right.axvline(0, color="0.3", linewidth=0.8)
right.set(xlabel="$q(x)$ × expected change", ylabel="state $x$", title="The bars sum to zero")
report.glue_figure("gibbs", fig)

# %% [markdown]
# ```{glue:figure} gibbs
# :name: fig-gibbs
# :alt: Left, the eight states as the corners of a cube, with arrows from one corner to its three neighbours. Right, a bar for each state, some positive and some negative.
#
# Left: the states of three bits are the corners of a cube; a larger dot is a likelier state. Right: from some states a move tends to raise $f$, and from others to lower it.
# Weighted by the states' probabilities, these changes cancel exactly. They would for any other function too.
# ```
#
# Write $y^i$ for $x$ with bit $i$ flipped, and $t_i = 1 - 2 x_i$ for the direction of that flip. A fresh draw of bit $i$ differs from the old one with
# probability $w_i = \sigma(t_i \eta_i)$, which is $\mu_i$ if the bit is 0, and $1 - \mu_i$ if it is 1. So the expected change is
#
# $$
# (Ah)(x) = \frac1d \sum_i w_i\, \big(h(y^i) - h(x)\big).
# $$ (gibbs-operator)
#
# It needs $h$ at just $d + 1$ states, and not at all $2^d$. With three bits we can also write $A$ out as a matrix.

# %%
t = 1 - 2 * states
w = (t * eta).sigmoid()
flips = torch.arange(8)[:, None] ^ torch.tensor([4, 2, 1])  # the row of each neighbour
A = eta.new_zeros(8, 8).scatter(1, flips.to(run.device), w / d) - w.mean(1).diag()

report.numbers(mean_of_f=p @ f(states), mean_of_Af=p @ A @ f(states))
assert (p @ A).abs().max() < 1e-15  # mean zero for every h at once
assert_close(estimators.Gibbs()(f, q, states).scalar, A @ f(states))

# %% [markdown]
# (four-operators)=
# ## Four operators, one form
#
# Why exactly do the bars cancel? Take two neighbours $x$ and $y$, and call the factor that the operator at $x$ gives to $h(y)$ the *rate* $r(x \to y)$. In $\E_q[Ah]$, the
# edge between them contributes
#
# $$
# \begin{aligned}
# &\big(q(x)\, r(x \to y) - q(y)\, r(y \to x)\big) \\
# &\quad \times \big(h(y) - h(x)\big).
# \end{aligned}
# $$
#
# This vanishes if as much probability flows from $x$ to $y$ as back, which is called **detailed balance**. Any rates with that property will do. They need not even be
# probabilities; then they say how often a chain in continuous time jumps. With $\rho_i = q(y^i) / q(x) = e^{t_i \eta_i}$, the package's four
# operators are all of the form
#
# $$
# (Ah)(x) = \sum_i \big(r_i\, h(y^i) - c_i\, h(x)\big).
# $$ (stein-form)
#
# Here $r_i$ is the rate from $x$ to its neighbour $y^i$, and $c_i$ is the matching factor on $h(x)$.
#
# | Operator | $r_i$ | $c_i$ |
# |---|---|---|
# | Gibbs | $w_i / d$ | the same |
# | MPF | $\sqrt{\rho_i}$ | the same |
# | Birth-death | $(1 + \rho_i) / d$ | the same |
# | Difference | $1 / d$ | $\rho_i / d$ |
#
# The first three have detailed balance. With *minimum probability flow* (MPF) {cite:p}`sohldickstein2009`, for example, the flow is $\sqrt{q(x)\, q(y^i)}$ in both directions. The last is not a chain, but its
# {ref}`two terms have the same mean <why-zero>`. Only Gibbs keeps $r_i$ and $c_i$ bounded. In the others they can grow exponentially with $|\eta|$, so once the bits are nearly certain, a rare sample gets a huge factor.
#
# A gradient has $d$ entries, so it needs a vector of control variates. REINFORCE's sample is $f s$, and so we apply $A$ to each entry of a function of the same shape, $h s$.
# At a neighbour the score differs in one entry only: $s(y^i) = s(x) + t_i e_i$, where $e_i$ is the $i$th unit vector. Putting that into {eq}`stein-form` gives
#
# $$
# A(h s)_i = (Ah)\, s_i + r_i\, t_i\, h(y^i).
# $$ (stein-vector)
#
# So all $d$ entries come from the same $d + 1$ values of $h$.

# %%
rho = (t * eta).exp()
OPERATORS = {
    estimators.Gibbs(): (w / d, w / d),
    estimators.MPF(): (rho.sqrt(), rho.sqrt()),
    estimators.BirthDeath(): ((1 + rho) / d, (1 + rho) / d),
    estimators.Difference(): (1 / d, rho / d),
}
h = f(states)
for operator, (r, c) in OPERATORS.items():
    scalar = (r * h[flips] - c * h[:, None]).sum(1)
    vector = scalar[:, None] * s + r * t * h[flips]
    print(f"{type(operator).__name__:<11} mean {p @ scalar:z.3f}, std {(p @ scalar**2).sqrt():.3f}")
    assert_close(tuple(operator(f, q, states)), (scalar, vector))
    assert abs(p @ scalar) < 1e-12 and (p @ vector).abs().max() < 1e-12

# %% [markdown]
# (poisson)=
# ## Which function should the operator get?
#
# Every function gives an unbiased estimator, but most will add noise and not remove it. To see what to aim for, start with the ideal. Add $A \tilde h$ to a sample of
# REINFORCE, $f s$, where $\tilde h$ is any function with $d$ outputs. The sum equals the true gradient at every state, with no variance at all, if $\tilde h$ solves the **Poisson equation**
#
# $$
# A \tilde h = \E_q[f s] - f s.
# $$ (poisson-equation)
#
# A solution exists. The chain reaches every state, so $A$ sends only the constants to zero, and its outputs fill all the other $2^d - 1$ dimensions: they are all the functions with mean
# zero. So Stein operators lose nothing in principle. But we cannot solve the equation in practice: it has $2^d$ unknowns, and its right side contains the very gradient that we seek.

# %%
plain = f(states)[:, None] * s
solution = torch.linalg.pinv(A) @ (exact - plain)
perfect = plain + A @ solution
report.numbers(at_state_000=perfect[0], at_state_111=perfect[7], exact=exact)
assert_close(perfect, exact.expand(8, d))

# %% [markdown]
# A more practical choice is $\tilde h = h s$, with $h = f$. Since $A = P - I$, the estimator becomes
# $f s + (P - I)(f s) = P(f s)$. In words: in place of REINFORCE at $x$, use its average over the chain's next state $x'$. That state is
# also drawn from $q$. In each entry, the variance of $f(x')\, s(x')$ splits into the part that $x$ explains and the rest:
#
# $$
# \begin{aligned}
# \Var[f s] &= \Var\big[P(f s)\big] \\
# &\quad + \E\big[\Var(f(x')\, s(x') \mid x)\big] \\
# &\ge \Var\big[P(f s)\big].
# \end{aligned}
# $$ (rao-blackwell-theorem)
#
# Replacing a random quantity by its conditional mean can only help. This is the **Rao–Blackwell** theorem, and it tells us that an $h$ which resembles $f$ is a good aim. The talk states this result and that on the Poisson equation, and
# both hold on our example.

# %%
P = A + torch.eye(8, device=run.device)
smoothed = plain + estimators.Gibbs()(f, q, states).vector
assert_close(smoothed, P @ plain)


def variance(G):
    return p @ (G - exact) ** 2


report.numbers(variance=variance(plain), after_a_move=variance(smoothed))
assert_close(variance(plain), variance(smoothed) + p @ (P @ plain**2 - smoothed**2))

# %% tags=["hide-cell"]
IDEALS = {
    "that solves the Poisson equation removes all of": (perfect, 1e-20),
    "that is built from the objective itself lowers": (smoothed, 1),
}
for words, (G, limit) in IDEALS.items():
    ratio = (variance(G) / variance(plain)).max().item()
    _ = report.claim(
        run,
        "poisson",
        f"A Stein control variate {words} REINFORCE's variance.",
        source="talk",
        measure="variance over REINFORCE's, in the worst entry",
        values={"the three-bit example": ratio},
        below=limit,
    )
    assert ratio < limit

# %% [markdown]
# (rodeo)=
# ## RODEO
#
# With $h = f$, each sample would cost $d$ more evaluations of $f$, one for each neighbour. We need a **surrogate**: a function that resembles $f$, and is cheap
# to evaluate at $d + 1$ states.
#
# Double CV showed where to get one. At another sample $x_j$ we already know the value $f(x_j)$ and the slope $g_j$, so we can guess that
# $f(y) \approx f(x_j) + g_j \cdot (y - x_j)$. But far from $x_j$ that guess may need shrinking or bending. So **RODEO** gives its two terms to a small network $H$, which learns how to combine them:
#
# $$
# h_k(y) = \sum_{j \ne k} \frac{H\big(f(x_j),\; g_j \cdot (y - x_j)\big)}{K-1}.
# $$ (rodeo-surrogate)
#
# This is the surrogate for sample $k$. A second output of the network, $H^*$, gives $h^*_k$ in the same way. Their Stein terms take the places of Double CV's two
# control variates. The scalar $(A h_j)(x_j)$ is the *global* one, which steadies RLOO's baseline. The vector $A(h^*_k s)(x_k)$ is the *local* one, which steadies the sample's own term:
#
# $$
# \begin{aligned}
# b_k &= \sum_{j \ne k} \frac{f(x_j) + (A h_j)(x_j)}{K-1}, \\
# G &= \frac1K \sum_k \Big[ \big(f(x_k) - b_k\big)\, s(x_k) \\
# &\qquad\qquad + A(h^*_k s)(x_k) \Big].
# \end{aligned}
# $$ (rodeo-gradient)
#
# Unlike Double CV, this needs no correction. The surrogate $h_j$ does not use $x_j$, so once the other samples are fixed it is a fixed function, and $(A h_j)(x_j)$ has mean zero. That holds whatever $x_k$ is, so
# the term still has mean zero when $b_k$ is multiplied by $s(x_k)$. Likewise $h^*_k$ does not use $x_k$, so the local term has mean zero.
#
# Here are both formulas for $K = 2$, where the mean over the others is just the other sample, `flip(0)`. The neighbours cost almost nothing: flipping bit $i$ adds
# $t_i$ times entry $i$ of $g_j$ to the network's second input. We check the mean over all 64 pairs of samples, with an arbitrary function as $H$.


# %%
def inputs(f, x):
    """f at the samples x, [2, ..., d]; and the other's linear guess at x and at its neighbours."""
    x = x.clone().requires_grad_()
    values = f(x)
    g, x = torch.autograd.grad(values.sum(), x)[0].flip(0), x.detach()
    here = (g * (x - x.flip(0))).sum(-1, keepdim=True)
    return values.detach(), torch.cat([here, here + g * (1 - 2 * x)], -1)


def gibbs(h, x, mu):
    """Ah and A(hs), from the values of h at x and at its neighbours, [..., 1 + d]."""
    r = (x - mu).abs() / x.shape[-1]
    Ah = (r * (h[..., 1:] - h[..., :1])).sum(-1)
    return Ah, Ah[..., None] * (x - mu) + r * (1 - 2 * x) * h[..., 1:]


def rodeo(H, values, changes, x, mu):
    h, h_star = H(values.flip(0)[..., None], changes)
    baseline = (values + gibbs(h, x, mu)[0]).flip(0)
    return ((values - baseline)[..., None] * (x - mu) + gibbs(h_star, x, mu)[1]).mean(0)


def arbitrary(value, change):
    return value * change.sin(), value + change**2


index = torch.cartesian_prod(torch.arange(8), torch.arange(8)).T
pairs, weight = states[index], p[index].prod(0)
G = rodeo(arbitrary, *inputs(f, pairs), pairs, mu)
report.numbers(mean_estimate=weight @ G, exact=exact)
assert_close(weight @ G, exact)

# %% [markdown]
# (own-rodeo)=
# ## RODEO from scratch
#
# It remains to learn $H$. The mean of $G$ does not depend on $H$, so we lower the variance by descending on $|G|^2$, as RELAX did in {ref}`chapter 9 <control-variates>`. The
# network has one layer of 100 units, and takes one Adam step after each estimate. Its output weights start at zero, so that RODEO starts as RLOO.
#
# A network learns best when its inputs and outputs are of order 1, whereas $f$ may have any size. So we keep four moving averages. They standardise the two inputs, and
# give the outputs the size of a typical difference between two values of $f$. The outputs are also multiplied by $d$, to undo the $1/d$ in {eq}`gibbs-operator`. Like the weights, these averages come from *earlier* samples
# only, or the surrogate would depend on its own sample.
#
# We start our class from the same weights as the package's {class}`~pbnn_core.estimators.RODEO`, and give both the same samples, 32 pairs at a step. They learn alike, so their
# estimates agree step after step.


# %%
class OurRODEO:
    def __init__(self, theta):  # its rows: two of input weights, the biases, two of output weights
        self.theta = theta.clone().requires_grad_()
        self.adam = torch.optim.Adam([self.theta], lr=3e-3, eps=1e-100)  # G may be tiny
        self.averages, self.steps = theta.new_zeros(4), 0

    def H(self, value, change):
        mean, square, gap_square, change_square = self.averages
        value = ((value - mean) / (square - mean**2).clamp_min(1e-30).sqrt()).clamp(-5, 5)
        change = change / change_square.clamp_min(1e-30).sqrt()
        units = value[..., None] * self.theta[0] + change[..., None] * self.theta[1] + self.theta[2]
        outputs = leaky_relu(units, 0.3) @ self.theta[3:].T
        return (outputs * gap_square.sqrt() * (change.shape[-1] - 1)).unbind(-1)

    def __call__(self, f, mu, x):
        values, changes = inputs(f, x)
        G = rodeo(self.H, values, changes, x, mu)  # first the estimate, and then the learning
        self.adam.zero_grad()
        G.square().mean().backward()
        self.adam.step()
        self.steps += 1
        latest = [values, values**2, (values[0] - values[1]) ** 2, changes[..., 0] ** 2]
        share = 0.01 / (1 - 0.99**self.steps)  # 1 at the first step, and 0.01 in the end
        self.averages = self.averages.lerp(torch.stack([a.mean() for a in latest]), share)
        return G.detach()


def package(estimator, x):
    logits = eta.repeat(x.shape[1], 1).requires_grad_()
    estimator(f, Bernoulli(logits=logits), draws=x).sum().backward()
    return logits.grad


def all_estimates(estimator):  # one for each of the 64 pairs
    return rodeo(estimator.H, *inputs(f, pairs), pairs, mu)


def total_variance(G):
    return (weight @ (G - exact).square().sum(-1)).item()


theirs = estimators.RODEO(seed=seed)
start = theirs.theta.detach().view(5, 100).to(run.device).clone()
ours, progress = OurRODEO(start), {}
steps, every = run.size(quick=(10, 2), full=(1000, 20))
for step in range(steps + 1):
    if step % every == 0:
        progress[step] = total_variance(all_estimates(ours))
    x = q.sample((2, 32))
    G = ours(f, mu, x)
    if step < 100:
        assert_close(G, package(theirs, x))
report.numbers(first_variance=progress[0], last_variance=progress[steps])
assert_close(weight @ all_estimates(ours), exact)  # still unbiased

# %% tags=["hide-input"]
rloo = package(estimators.RLOO(), pairs)
D = package(estimators.DoubleCV(alpha=1), pairs) - rloo
best = -(weight @ (rloo * D).sum(1)) / (weight @ D.square().sum(1))
levels = {
    "RLOO": ("-", total_variance(rloo)),
    "Double CV": ("--", total_variance(rloo + best * D)),
    "R*": (":", total_variance(package(estimators.Reinforce(2, baseline=p @ f(states)), pairs))),
}
fig, ax = report.figure(height=3.2)
for name, (style, level) in levels.items():
    ax.axhline(level, color=report.COLORS[name], linestyle=style, label=name)
ax.plot(pd.Series(progress), color=report.COLORS["RODEO"], linewidth=2, label="our RODEO")
ax.set(xlabel="training step of the surrogate", ylabel="total variance", ylim=(0, 0.5))
fig.legend(loc="outside upper center", ncols=4, columnspacing=1)
report.glue_figure("rodeo-learns", fig)
learned = np.mean([*progress.values()][-10:])
report.glue("rodeo-three-bits", learned / levels["RLOO"][1], ".2f")
report.glue("double-three-bits", levels["Double CV"][1] / levels["RLOO"][1], ".2f")
if run.gives_verdicts:
    assert learned < min(level for _, level in levels.values())

# %% [markdown]
# ```{glue:figure} rodeo-learns
# :name: fig-rodeo-learns
# :alt: RODEO's variance starts at RLOO's, and falls as it trains, first below that of R star and then below Double CV's.
#
# The exact variance on the running example, with two samples. Double CV has its best coefficient.
# ```

# %% [markdown] tags=["finding"]
# On this curved $f$ the flexibility pays. RODEO ends with {glue:text}`rodeo-three-bits` of RLOO's variance, where Double CV at its best has
# {glue:text}`double-three-bits`.

# %% [markdown]
# (rodeo-quadratic)=
# ## The quadratic problem again
#
# Is the more flexible control variate always the better one? The talk does not run RODEO on {ref}`the last chapter's quadratic problem <quadratic>`, so we do. The set-up is the same, and
# the full results give {ref}`the settings <rodeo-settings>`.
#
# As before, variances are compared at the same logits. For that, a Double CV runs beside RODEO: it adapts its $\alpha$ at every step, but does not move the logits.

# %% tags=["hide-cell"]
ESTIMATORS = {
    "RLOO": lambda seed: estimators.RLOO(),
    "Double CV": lambda seed: estimators.DoubleCV(),
    "RODEO": lambda seed: estimators.RODEO(seed=seed),
    "MPF": lambda seed: estimators.RODEO(operator=estimators.MPF(), seed=seed),
    "birth-death": lambda seed: estimators.RODEO(operator=estimators.BirthDeath(), seed=seed),
    "difference": lambda seed: estimators.RODEO(operator=estimators.Difference(), seed=seed),
}
STEPS, EVERY, REPEATS = run.size(quick=(10, 5, 20), full=(2000, 200, 1000))


def quadratic(x):
    return (x - 0.499).square().mean(-1)


def over_rloo(estimator, q):
    rloo = 1e-10 * q.variance / 2 * (2 * q.variance.sum() + 1 - 4 * q.variance)
    found = estimators.gradient_variance(estimator, quadratic, q, repeats=REPEATS)
    return found.mean() / rloo.mean()


def train(name, seed):
    logits = torch.zeros(200, device=run.device, requires_grad=True)
    optimizer = torch.optim.RMSprop([logits], lr=0.01, alpha=0.9, eps=1e-7, maximize=True)
    estimator, companion, rows = ESTIMATORS[name](seed), estimators.DoubleCV(), []
    for step in range(STEPS + 1):
        q = Bernoulli(logits=logits)
        if step % EVERY == 0:
            rows.append({"step": step, "mean": q.probs.mean(), "ratio": over_rloo(estimator, q)})
            if name == "RODEO":
                rows[-1]["Double CV's ratio"] = over_rloo(companion, q)
        if name == "RODEO":
            companion(quadratic, Bernoulli(logits=logits.detach().requires_grad_())).backward()
        optimizer.zero_grad()
        estimator(quadratic, q).backward()
        optimizer.step()
    return rows


seeds = range(seed, seed + run.size(quick=1, full=5))
paths = pb.runs.sweep(train, {"name": [*ESTIMATORS][:3]}, seeds=seeds, name="quadratic")
variants = pb.runs.sweep(train, {"name": [*ESTIMATORS][3:]}, seeds=seeds, name="operators")


# %% tags=["hide-input"]
def geometric(values):
    return np.exp(np.log(values).mean())


def draw(ax, rows, column, centre, name):
    curve = rows.groupby("step")[column].agg([centre, "min", "max"])
    style = "--" if name == "Double CV" else "-"
    report.band(ax, np.array(curve.index), *np.array(curve).T, name, linestyle=style)


fig, (left, right) = report.figure(1, 2, height=3.4)
for name, path in paths.groupby("name", sort=False):
    draw(left, path, "mean", "mean", name)
own = paths[paths["name"] == "RODEO"]
right.axhline(1, color=report.COLORS["RLOO"])
draw(right, own, "ratio", geometric, "RODEO")
draw(right, own, "Double CV's ratio", geometric, "Double CV")
left.set(xlabel="step", ylabel="mean probability of a 1")
right.set(xlabel="step", ylabel="variance over RLOO's", yscale="log")
fig.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("rodeo-quadratic", fig)

# %% [markdown]
# ```{glue:figure} rodeo-quadratic
# :name: fig-rodeo-quadratic
# :alt: Two panels against steps. RODEO raises the probabilities faster than RLOO and slower than Double CV. Its variance drops to half of RLOO's early and falls further late, but Double CV's falls much further.
#
# On the quadratic problem RODEO lies between RLOO and Double CV. Left: each estimator's own training. Right: variances at the logits that RODEO has reached.
# Shading is the range over five seeds.
# ```

# %% tags=["hide-cell"]
at = own.set_index(["step", "seed"])
over_double = at["ratio"] / at["Double CV's ratio"]
beats_double = report.claim(
    run,
    "rodeo-quadratic",
    "On the talk's quadratic problem, RODEO has less gradient variance than Double CV.",
    source="book",
    measure="ratio of variances at the same logits",
    values={f"step {n:,}": over_double[n] for n in (STEPS // 2, STEPS)},
    below=1,
    log=True,
    spec=".1f",
)

every = pd.concat([own.assign(name="Gibbs"), variants])
ratios = every.set_index(["name", "step", "seed"])["ratio"].sort_index()
means = ratios.groupby(["name", "step"]).agg(geometric).unstack().loc[every["name"].unique()]
_ = report.claim(
    run,
    "rodeo-quadratic",
    "On the talk's quadratic problem, RODEO ends with under a quarter of RLOO's gradient variance.",
    source="book",
    measure="ratio of variances at the same logits",
    values={f"the {name} operator": ratios[name, STEPS] for name in means.index},
    below=0.25,
    log=True,
)

report.glue("early", means.loc["Gibbs", EVERY], ".2f")
report.glue("final", means.loc["Gibbs", STEPS], ".2f")
report.glue("rodeo-over-double", geometric(over_double[STEPS]), ".0f")
report.glue("difference", means.loc["difference", STEPS], ".1f")
if run.gives_verdicts:
    assert ratios["Gibbs", STEPS].max() < 0.25 and abs(means.loc["Gibbs", EVERY] - 0.5) < 0.1
    assert beats_double == "does not hold" and means[STEPS].idxmax() == "difference"

# %% [markdown] tags=["finding"]
# Within 200 steps RODEO has {glue:text}`early` of RLOO's variance, which is about the level of R\*, and it ends at {glue:text}`final`. But that is
# {glue:text}`rodeo-over-double` times the variance of Double CV. So flexibility does not always pay. The likely reason is that this $f$ is linear on the bits: one
# coefficient is all there is to learn, and a regression finds it more precisely than gradient steps on 500 weights do.
#
# The operator matters most late in training, when the logits are large and so are the unbounded rates. Of {ref}`the four <operator-table>`, the difference operator does worst: it ends at
# {glue:text}`difference` times RLOO's variance on average, and differs widely from seed to seed.
#
# So RODEO beats Double CV on our curved $f$, and loses on the linear one. The talk claims that it has the lower variance on a real model, which
# {ref}`the next chapter <vae-results>` tests.

# %% [markdown]
# ## What to use when
#
# If $f$ is nearly linear, Double CV is simpler and better. If it is far from linear, try RODEO: it needs no more evaluations of $f$, though its own network takes time. Keep the
# Gibbs operator, which is the package's default, since its rates are bounded.

# %% [markdown]
# ## Exercises
#
# **1.** What does the Gibbs operator make of a linear $h(x) = a \cdot x$?
#
# ```{dropdown} Solution
# Here $h(y^i) - h(x) = a_i t_i$, and $w_i t_i = \mu_i - x_i$. So $Ah = -a \cdot (x - \mu) / d$: Double
# CV's baseline, divided by $-d$. That is why we multiply the network's outputs by $d$.
# ```
#
# **2.** A bit has logit 10. How large can the difference operator's $c_i$ be, and how often?
#
# ```{dropdown} Solution
# When the bit is 0, $c_i$ is $e^{10} / d$, or about $22{,}000 / d$, which happens once in about 22,000 draws. The
# mean is right, but the variance is of the order of $e^{10}$, and a short run will not reveal it.
# ```
#
# **3.** Why may $h_k$ not use $f(x_k)$, which is known and would be more informative? Try it: remove `.flip(0)` from the first line of `rodeo`.
#
# ```{dropdown} Solution
# The mean of $Ah$ is zero for a *fixed* $h$. If $h$ changes with the point at which $Ah$ is taken, the
# flows between neighbours no longer cancel, and the check over all 64 pairs fails.
# ```
#
# **4.** Which of RODEO's two control variates does the work on the three bits? Train the surrogate with each alone.


# %% tags=["solution"]
class OnlyOne(OurRODEO):
    def __init__(self, kept):
        super().__init__(start)
        self.kept = kept

    def H(self, value, change):
        h, h_star = super().H(value, change)
        return (h, 0 * h_star) if self.kept == "global" else (0 * h, h_star)


alone = {}
for kept in ("global", "local"):
    estimator = OnlyOne(kept)
    for _ in range(steps):
        estimator(f, mu, q.sample((2, 32)))
    alone[kept] = total_variance(all_estimates(estimator))
report.numbers(neither=progress[0], **alone, both=progress[steps])
if run.gives_verdicts:
    assert progress[steps] < alone["local"] < alone["global"] < progress[0]

# %% [markdown] tags=["solution"]
# The local one does most of it. Each lowers the total variance, and neither matches the two together.

# %% [markdown]
# ## Further reading
#
# {cite:t}`shi2022` is the paper behind this chapter, and {cite:t}`rodeo_code` its code. {cite:t}`stein1972` introduced his operator for another purpose: to bound how far a sum of
# random variables is from a Gaussian. We meet {eq}`gaussian-stein` again in Part III, where it lets us estimate the gradient of a log-density from samples. {cite:t}`titsias2015` pays for the $d$ more
# evaluations of $f$, and sums exactly over one variable at a time.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (why-zero)=
# ### Why each operator has mean zero
#
# | Operator | The flow between $x$ and a neighbour $y$, in either direction |
# |---|---|
# | Gibbs | $q(x)\, q(y) / \big(d\, (q(x) + q(y))\big)$ |
# | MPF | $\sqrt{q(x)\, q(y)}$ |
# | Birth-death | $\big(q(x) + q(y)\big) / d$ |
#
# For the difference operator, both terms of bit $i$ have the mean $\sum_x q(x)\, h(y^i) / d$.
#
# (operator-table)=
# ### The four operators on the quadratic problem
#
# The entries are geometric means over five seeds.

# %% tags=["hide-input"]
shown = means[sorted({EVERY, STEPS // 2, STEPS})].rename(columns="step {:,}".format)
shown["worst seed at the end"] = ratios.xs(STEPS, level="step").groupby("name").max()
title = "RODEO's variance over RLOO's at the same logits, by operator (lower is better)"
report.table(shown.rename_axis(index=None, columns=None), title=title)

# %% [markdown]
# (rodeo-settings)=
# ### Settings, and how they differ from the authors'
#
# Each variance comes from 1,000 redraws. The package's default learning rate for the surrogate, 0.003, was chosen on this problem and on the kind of model in
# {ref}`chapter 12 <vae>`, with other seeds. None of the following differences touches the mean.
#
# - The authors {cite:p}`rodeo_code` do not scale the network's inputs and outputs, and their Adam adds the usual small $\epsilon$ to its divisor. With that $\epsilon$
#   the network would hardly learn on the quadratic problem, where $|G|^2$ is about $10^{-9}$ in each entry.
# - They start from RLOO by means of two more coefficients that start at zero, and their learning rate is 0.001.
# - The package takes any $K$, any of the operators, and variables with more than two classes. It is also faster than our class. For a given $f(x_j)$ the network is piecewise linear in its
#   second input, so it sorts the 100 kinks once and looks the $d + 1$ inputs up among them, instead of running every unit on every input.
#
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
