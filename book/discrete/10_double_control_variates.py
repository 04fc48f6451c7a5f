# %% [markdown]
# # Double control variates
#
# Can the gradient of $f$, which training computes anyway, make RLOO less noisy without biasing it?
# Yes: add to $f$ a linear term that cancels its fluctuations, and subtract that term's effect on the gradient,
# which is known exactly.
#
# The last chapter left us with a choice. RLOO is cheap and unbiased, but it credits every bit with the luck of
# all the others. The estimators that use $\nabla f$ to tell the bits apart are biased, or else they triple
# the evaluations of $f$. **Double control variates**, or Double CV {cite:p}`titsias2022`, need neither sacrifice. We derive the method in
# three steps, write it in twenty lines, and run it on the talk's test problem.
#
# We keep the three-bit example of {ref}`the last chapter <exact-sum>`, and assume that $f$ accepts real inputs and is
# differentiable. With two samples there are only 64 possible pairs, so every mean and variance on it is exact. The next cell
# gathers what we need from the last chapter.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import numpy as np
import torch
from torch.distributions import Bernoulli
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import estimators, report

run = pb.runs.start(profile, device, seed)
torch.set_default_dtype(torch.float64)

# %%
eta = torch.tensor([-1.3, 0.4, 2.1], device=run.device)
mu, v = eta.sigmoid(), eta.sigmoid() * (1 - eta.sigmoid())


def f(x):
    return 5 + torch.sin(2 * x[..., 0] - x[..., 1]) + torch.exp(x[..., 1] * x[..., 2])


states = torch.cartesian_prod(*[eta.new_tensor([0, 1])] * 3)
p = Bernoulli(logits=eta).log_prob(states).sum(1).exp()
exact = (p * f(states)) @ (states - mu)

index = torch.cartesian_prod(torch.arange(8), torch.arange(8)).T
x, weight = states[index], p[index].prod(0)  # all 64 pairs of samples, and their probabilities


def others(a):  # for each of the K samples, the mean over the others
    return (a.sum(0) - a) / (len(a) - 1)


def R(a, s):  # RLOO, for values a and scores s
    return ((a - others(a))[..., None] * s).mean(0)


def value_and_slope(f, x):  # one evaluation, and its backpropagation
    x = x.clone().requires_grad_()
    values = f(x)
    return values.detach(), torch.autograd.grad(values.sum(), x)[0]


def package(estimator, x):  # the package's gradient, for each tuple of samples in x
    logits = eta.repeat(x.shape[1], 1).requires_grad_()
    estimator(f, Bernoulli(logits=logits), draws=x).sum().backward()
    return logits.grad


report.numbers(exact_gradient=exact)

# %% [markdown]
# (sample-baseline)=
# ## A baseline that depends on the sample
#
# RLOO multiplies the score by a difference between values of $f$. So its noise comes from the *variation* of $f$ from sample
# to sample, which a constant baseline cannot touch. Yet much of that variation is predictable. Near the mean,
# $f(x) \approx f(\mu) + b(x)$, with the linear term
#
# $$
# b(x) = c \cdot (x - \mu), \quad c = \nabla f(\mu).
# $$
#
# Bits are never very near their mean, so this guess is rough. But it need only be correlated with $f$
# ({numref}`fig-linear-guess`). Then $f + \alpha b$ varies less than $f$ does, for some negative number $\alpha$.

# %% tags=["hide-input"]
guess, centred = (states - mu) @ value_and_slope(f, mu)[1], f(states) - p @ f(states)
multiple = -(p @ (guess * centred)) / (p @ guess**2)
fig, axes = report.figure(1, 2, sharex=True, sharey=True)
panels = {
    "RLOO": ("$f$", 0),
    "Double CV": (r"$f + \alpha b$", multiple),
}
for ax, (name, (title, share)) in zip(axes, panels.items(), strict=True):
    rest = centred + share * guess
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    ax.scatter(guess.cpu(), rest.cpu(), 15 + 900 * p.cpu(), color=report.COLORS[name], alpha=0.75)
    ax.set(title=f"{title}: variance {p @ rest**2:.2f}", xlabel="linear term $b(x)$")
    ax.margins(0.1)
axes[0].set(ylabel="value less its mean")
report.glue_figure("linear-guess", fig)

# %% [markdown]
# ```{glue:figure} linear-guess
# :name: fig-linear-guess
# :alt: Two scatter plots of the eight states. Left, the value of f rises with the linear term. Right, with a multiple of the linear term taken away, the likely states lie nearer to zero.
#
# The eight states of the running example; a larger dot is a likelier state. Left: $f$ rises with the linear term.
# Right: taking that trend away leaves less variation for the score to multiply. Here $\alpha$ makes the *values* vary least; below we choose it to make the *gradient* vary least.
# ```
#
# Unlike a constant, a baseline that follows the sample changes the estimator's mean. This is why we chose a linear one: its
# effect is known. The score is $s(x) = x - \mu$, and the bits are independent, so their covariance matrix is diagonal:
#
# $$
# \begin{aligned}
# \E[b(x)\, s(x)] &= \E[(x - \mu)(x - \mu)^\top]\, c \\
# &= v\, c.
# \end{aligned}
# $$ (linear-correction)

# %%
c = torch.randn(3, device=run.device)  # it holds for any slope
effect = (p * ((states - mu) @ c)) @ (states - mu)
report.numbers(left_side=effect, right_side=v * c)
assert_close(effect, v * c)

# %% [markdown]
# Now apply RLOO, the operation $R$ of {eq}`rloo`, to the steadier function $f + \alpha b$. RLOO is unbiased for any function, so its mean is $\E[(f + \alpha b)\, s]$. That is the gradient that we want plus
# $\alpha\, v\, c$, and we take that known part away. This is Double CV with the *slope at the mean*. (The talk and the package call this form
# "mean-field", which here has nothing to do with Part I's posterior.)
#
# $$
# G = R(f + \alpha b) - \alpha\, v\, \nabla f(\mu).
# $$ (mean-field-cv)
#
# Why "double"? Write out what multiplies the score of sample $k$:
#
# $$
# \begin{aligned}
# &f(x_k) + \underbrace{\alpha b(x_k)}_{\text{local}} \\
# &- \frac1{K-1} \sum_{j \ne k} \big(f(x_j) + \underbrace{\alpha b(x_j)}_{\text{global}}\big).
# \end{aligned}
# $$
#
# The *local* control variate steadies the sample's own value. The *global* one steadies the baseline that is made from the
# other samples, whose noise is what separates RLOO from R\* in {eq}`rloo-gap`.

# %%
alpha, c = -0.6, value_and_slope(f, mu)[1]
G = R(f(x) + alpha * (x - mu) @ c, x - mu) - alpha * v * c
report.numbers(mean_estimate=weight @ G, exact=exact)
assert_close(weight @ G, exact)
assert_close(package(estimators.DoubleCV(slope="mean-field", alpha=alpha), x), G)

# %% [markdown]
# (free-gradients)=
# ## Without the extra evaluation
#
# $\nabla f(\mu)$ costs one more evaluation of $f$. Can we get a slope for nothing? In practice $f$ is a network with weights of its own,
# and backpropagating to those weights yields $g_k = \nabla f(x_k)$ on the way.
#
# A sample must not use its own $g_k$, because {eq}`linear-correction` needs a slope that does not depend on $x$. We have met this
# difficulty before, and the cure is the same: leave one out. Each sample takes its slope from the others:
#
# $$
# \begin{aligned}
# b_k &= \Big(\frac1{K-1} \sum_{j \ne k} g_j\Big) \cdot (x_k - \mu), \\
# G &= R(f + \alpha b) - \alpha\, v\, \frac1K \sum_k g_k.
# \end{aligned}
# $$ (double-cv)
#
# Why is this still unbiased? Write $s_k$ for the score $s(x_k)$. There are two kinds of term in $R(b)$.
#
# 1. In $b_k s_k$ the slope is independent of $x_k$. By {eq}`linear-correction` its mean is
#    $v\, \E[g]$, which the last term cancels.
# 2. In $b_j s_k$, with $j \ne k$, the slope contains $g_k$, so it does depend on $x_k$. But the factor
#    $x_j - \mu$ is independent of everything else in the product, and has mean zero.
#
# $R$ is linear, so we can write the estimator as $G = R(f) + \alpha D$. The vector $D = R(b) - v \sum_k g_k / K$ has
# mean zero, so it is a {ref}`control variate <control-variates>` for RLOO.


# %%
def rloo_and_control(f, mu, x):  # x is [K, ..., d]
    values, g = value_and_slope(f, x)
    s = x - mu
    b = (others(g) * s).sum(-1)
    return R(values, s), R(b, s) - mu * (1 - mu) * g.mean(0)


rloo, D = rloo_and_control(f, mu, x)
report.numbers(mean_of_D=weight @ D)
assert_close(weight @ (rloo + alpha * D), exact)
assert_close(package(estimators.DoubleCV(alpha=alpha), x), rloo + alpha * D)

g = value_and_slope(f, x)[1]  # with a sample's own slope, the mean is not zero
wrong = weight @ (R((g * (x - mu)).sum(-1), x - mu) - v * g.mean(0))
report.numbers(with_own_slope=wrong)
assert wrong.abs().max() > 0.01

# %% [markdown]
# (alpha)=
# ## Choosing $\alpha$
#
# Every $\alpha$ gives the same mean, so the one with the least variance is the one with the least mean square:
#
# $$
# \begin{aligned}
# \E|G|^2 = {}&\E|R(f)|^2 + 2 \alpha\, \E[R(f) \cdot D] \\
# &+ \alpha^2\, \E[D \cdot D].
# \end{aligned}
# $$
#
# That is a parabola in $\alpha$ ({numref}`fig-alpha`, left). Setting its derivative to zero gives the coefficient of a least-squares
# regression of $R(f)$ on $D$, with its sign changed:
#
# $$
# \alpha^* = -\frac{\E[R(f) \cdot D]}{\E[D \cdot D]}.
# $$ (best-alpha)
#
# For a linear $f$ it is $-1$, and the variance is zero. If the slopes tell us nothing, it is 0, which is RLOO. So with the right
# $\alpha$, Double CV is never worse than RLOO.


# %%
def variance(G):  # the total, over all 64 pairs
    return (weight @ (G - exact).square().sum(-1)).item()


best = -(weight @ (rloo * D).sum(1)) / (weight @ D.square().sum(1))
for tried in (0, best, -1):
    print(f"alpha {tried:5.2f}: total variance {variance(rloo + tried * D):.3f}")
for other in (0, best - 0.01, best + 0.01):
    assert variance(rloo + best * D) < variance(rloo + other * D)

# %% [markdown]
# (own-double-cv)=
# ## Double CV from scratch
#
# In a real problem we cannot compute those two expectations, and they drift as training moves the logits. So we estimate them as we go, by
# **moving averages**: at each step an average keeps 95% of its value, and takes 5% from the new samples. The first few samples are poor evidence, so we also shrink $\alpha$ by a factor, `warm_up`, that rises from 0 to 1. (The authors take gradient
# steps on $|G|^2$ instead. The regression needs no learning rate, and works at any scale of $f$.)
#
# The order matters. We form $G$ first and update $\alpha$ afterwards, so that $\alpha$ comes from *earlier* samples only. If it were fitted to the
# present ones, it would be correlated with $D$, and $\alpha D$ would not have mean zero.
#
# That is the whole method. We give it and the package's {class}`~pbnn_core.estimators.DoubleCV` the same samples, 32 pairs at a step to steady the averages, and they agree at every step.


# %%
class OurDoubleCV:
    def __init__(self):
        self.alpha = self.cross = self.square = self.warm_up = 0.0

    def __call__(self, f, mu, x):
        rloo, D = rloo_and_control(f, mu, x)
        G = rloo + self.alpha * D
        self.cross = 0.95 * self.cross + 0.05 * (rloo * D).sum().item()
        self.square = 0.95 * self.square + 0.05 * (D * D).sum().item()
        self.warm_up = 0.95 * self.warm_up + 0.05  # rises to 1: the first samples move alpha little
        self.alpha = -self.warm_up * self.cross / self.square
        return G


ours, theirs, alphas = OurDoubleCV(), estimators.DoubleCV(), []
for _ in range(run.size(quick=10, full=200)):
    alphas.append(ours.alpha)
    draws = Bernoulli(logits=eta).sample((2, 32))
    assert_close(ours(f, mu, draws), package(theirs, draws))
report.numbers(our_alpha=ours.alpha, the_package=theirs.alpha)

# %% tags=["hide-input"]
r_star = variance(((f(x) - p @ f(states))[..., None] * (x - mu)).mean(0))
grid, blue = np.linspace(-0.9, 0.15, 50), report.COLORS["Double CV"]
fig, (left, right) = report.figure(1, 2, height=3.3)
left.plot(grid, [variance(rloo + a * D) for a in grid], color=blue, label="Double CV")
left.plot(0, variance(rloo), "o", color=report.COLORS["RLOO"], label="RLOO")
left.axhline(r_star, color=report.COLORS["R*"], linestyle=":", label="R*")
left.set(xlabel=r"coefficient $\alpha$", ylabel="total variance", ylim=0, xticks=[-0.8, -0.4, 0])
right.plot(alphas, color=blue)
right.axhline(best.item(), color=report.COLORS["truth"], linestyle="--", label=r"best, $\alpha^*$")
right.set(xlabel="step", ylabel=r"coefficient $\alpha$")
fig.legend(loc="outside upper center", ncols=4, columnspacing=1)
report.glue_figure("alpha", fig)
report.glue("best-alpha", best, ".2f")
report.glue("best-ratio", variance(rloo + best * D) / variance(rloo), ".2f")
if run.gives_verdicts:
    assert abs(np.mean(alphas[100:]) - best) < 0.04 and variance(rloo + best * D) < r_star

# %% [markdown]
# ```{glue:figure} alpha
# :name: fig-alpha
# :alt: Left, variance against the coefficient is a parabola that passes through RLOO's variance at zero, and has its minimum at a negative value. Right, the learned coefficient falls from zero and settles at the best value.
#
# The running example, with two samples and slopes from each other. Left: the exact variance at each $\alpha$. Right: our estimator finds the bottom of that parabola.
# ```

# %% [markdown] tags=["finding"]
# The best coefficient is {glue:text}`best-alpha`, and it leaves {glue:text}`best-ratio` of RLOO's variance. That is even less than R\* has, though R\* knows the true mean of $f$.

# %% [markdown]
# (quadratic)=
# ## The quadratic problem
#
# The talk's test is to maximise the mean of $f(x) = \frac1d \sum_i (x_i - 0.499)^2$ over $d = 200$ logits,
# from $\eta = 0$, with two samples a step. A 1 is slightly farther from 0.499 than a 0 is, so the answer is to set every bit to 1. What
# makes it hard is that each bit's small effect must be found amid the noise of the other 199.
#
# Here is our own estimator at work, with the authors' settings {cite:p}`double_cv_code`. Their optimiser is *RMSprop*, which, like Adam, divides each
# gradient by the root of its recent mean square. So the noisier the gradient, the slower the progress.

# %%
STEPS = run.size(quick=8, full=2000)


def quadratic(x):
    return (x - 0.499).square().mean(-1)


def rmsprop(logits):
    return torch.optim.RMSprop([logits], lr=0.01, alpha=0.9, eps=1e-7, maximize=True)


def maximise(f, steps):
    logits = torch.zeros(200, device=run.device)
    estimator, optimizer = OurDoubleCV(), rmsprop(logits)
    for _ in range(steps):
        q = Bernoulli(logits=logits)
        logits.grad = estimator(f, q.probs, q.sample((2,)))
        optimizer.step()
    return logits.sigmoid().mean()


reached = maximise(quadratic, STEPS)
print(f"mean probability of a 1: {reached:.3f}")

# %% [markdown]
# Now we train with each of the package's estimators, with five seeds. Every 100 steps we pause, and redraw the gradient 2,000 times to measure its variance.
#
# Raw variances would flatter whichever estimator is ahead, because every variance falls as the bits become certain. So we
# divide each by what RLOO would have *at the same logits*, which on this problem has {ref}`a closed form <quadratic-closed-forms>`. We average such ratios
# over the seeds on a log scale, which gives their *geometric mean*.

# %% tags=["hide-cell"]
EVERY, REPEATS = run.size(quick=(2, 20), full=(100, 2000))


def mean_value(q):  # the baseline of R*
    return 0.499**2 + 0.002 * q.probs.mean(-1)


def known_variances(q):  # each is the mean over the bits
    v, m = q.variance.detach(), (-q.logits.detach().abs()).sigmoid()
    factor = (0.002 / len(v)) ** 2 * v / 2
    return {
        "R*": (factor * (v.sum() + 1 - 5 * v)).mean(),
        "RLOO": (factor * (2 * v.sum() + 1 - 4 * v)).mean(),
        "DisARM": (factor * (1 - m) * (2 * m.sum() + 1 - 4 * m)).mean(),
    }


ESTIMATORS = {
    "REINFORCE": lambda: estimators.Reinforce(2),
    "RLOO": estimators.RLOO,
    "DisARM": estimators.DisARM,
    "R*": lambda: estimators.Reinforce(2, baseline=mean_value),
    "Double CV": estimators.DoubleCV,
    "Double CV, mean-field": lambda: estimators.DoubleCV(slope="mean-field"),
}


def train(name, seed):
    logits = torch.zeros(200, device=run.device, requires_grad=True)
    estimator, optimizer, rows = ESTIMATORS[name](), rmsprop(logits), []
    for step in range(STEPS + 1):
        q = Bernoulli(logits=logits)
        if step % EVERY == 0:
            found = estimators.gradient_variance(estimator, quadratic, q, repeats=REPEATS).mean()
            row = {"step": step, "mean": q.probs.mean(), "variance": found}
            row |= {f"over {rival}": found / known for rival, known in known_variances(q).items()}
            rows.append(row | {"alpha": float(getattr(estimator, "alpha", 0))})
        optimizer.zero_grad()
        estimator(quadratic, q).backward()
        optimizer.step()
    return rows


seeds = range(seed, seed + run.size(quick=1, full=5))
paths = pb.runs.sweep(train, {"name": list(ESTIMATORS)}, seeds=seeds, name="quadratic")


# %% tags=["hide-input"]
def geometric(values):
    return np.exp(np.log(values).mean())


STYLES = {
    "DisARM": {"linestyle": "none", "marker": "s", "markersize": 3.5, "markevery": 2},
    "R*": {"linestyle": ":"},
    "Double CV, mean-field": {"linestyle": "--", "label": "slope at the mean"},
}
fig, (left, right) = report.figure(1, 2, height=3.8)
for name, path in paths.groupby("name", sort=False):
    for ax, column, centre in [(left, "mean", "mean"), (right, "over RLOO", geometric)]:
        if name != "REINFORCE" or ax is left:
            curve = path.groupby("step")[column].agg([centre, "min", "max"])
            report.band(ax, np.array(curve.index), *np.array(curve).T, name, **STYLES.get(name, {}))
left.set(xlabel="step", ylabel="mean probability of a 1")
right.set(xlabel="step", ylabel="variance over RLOO's", yscale="log")
fig.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("quadratic", fig)

# %% [markdown]
# ```{glue:figure} quadratic
# :name: fig-quadratic
# :alt: Two panels against steps. Left, both forms of Double CV bring the probabilities to 1, while RLOO and DisARM reach about three quarters and REINFORCE stays at a half. Right, Double CV's variance falls by orders of magnitude, while DisARM's stays at RLOO's and R star's at half of it.
#
# Both forms of Double CV solve the quadratic problem, and the others are far behind. Left: progress towards the answer, which is 1. Right: variance over RLOO's at the
# same logits; DisARM's squares lie on RLOO's line, and REINFORCE is far above the panel. Shading is the range over five seeds.
# ```

# %% tags=["hide-cell"]
at = paths.set_index(["name", "step", "seed"]).sort_index()
MARKS = [STEPS // 4, STEPS // 2, STEPS]
ratios = at["over RLOO"].groupby(["name", "step"]).agg(geometric).unstack().loc[list(ESTIMATORS)]
RIVALS = {"RLOO": "RLOO", "DisARM": "DisARM", "R*": "REINFORCE with the true mean as its baseline"}
verdicts = {
    report.claim(
        run,
        "quadratic",
        f"On the talk's quadratic problem, Double CV has less gradient variance than {words}.",
        source="talk",
        measure="ratio of variances at the same logits",
        values={f"step {n:,}": at.loc[("Double CV", n), f"over {rival}"] for n in MARKS},
        below=1,
        log=True,
        spec=".2g",
    )
    for rival, words in RIVALS.items()
}

final = at.xs(STEPS, level="step").groupby("name").mean()
report.glue("halfway", ratios.loc["Double CV", STEPS // 2], ".2g")
report.glue("reached", final["mean"]["Double CV"], ".3f")
report.glue("rloo-reached", final["mean"]["RLOO"], ".2f")
report.glue("final-alpha", final["alpha"]["Double CV"], ".4f")
if run.gives_verdicts:
    assert verdicts == {"holds"} and at.loc[("Double CV", STEPS // 2), "over RLOO"].max() <= 0.05
    assert final["mean"]["Double CV"] > 0.99 and final["mean"]["RLOO"] < 0.85
    assert reached > 0.99  # the estimator from scratch
    assert (ratios.loc["R*"] - 0.5).abs().max() < 0.05
    assert (ratios.loc["DisARM"] - 1).abs().max() < 0.1
    assert abs(final["alpha"]["Double CV"] + 0.002) < 2e-4

# %% [markdown] tags=["finding"]
# This agrees with the talk, which shows Double CV below RLOO, DisARM and R\*. DisARM has as much variance as RLOO, and even R\*, which knows the true mean of $f$, only halves it. By step 1,000
# Double CV has {glue:text}`halfway` of RLOO's. It ends with the bits' probabilities at {glue:text}`reached` on average, where RLOO has
# reached {glue:text}`rloo-reached`. The full results have {ref}`the table <quadratic-table>`.
#
# Why is the gain so large? On bits $x_i^2 = x_i$, so this $f$ is a constant plus $\kappa \sum_i x_i$, with $\kappa = 0.002 / d$. Its values are linear, which is the ideal case for a linear control variate.
#
# Then why does the gain build up so slowly, and why is $\alpha$ not $-1$? Because backpropagation differentiates the formula, and the formula is
# a parabola. Its tangent at a 1 has slope $2 \times 0.501 / d$, about 500 times the chord's slope $\kappa$, and its tangent at a 0 points the opposite
# way. While the bits are fair coins, the other sample's slopes have random signs and are of no use. As the bits lean towards 1, the slopes
# come to agree, and in the end $\alpha$ has only to shrink them 500 times. Indeed it ends at {glue:text}`final-alpha`.

# %% [markdown]
# ## What to use when
#
# Double CV needs $f$ to have a slope, and then it costs no more evaluations than RLOO. If the slopes are useless, $\alpha$ stays near 0 and we have RLOO again.
# Take the slopes from the other samples, unless one more evaluation of $f$ is cheap.
#
# The talk's problem shows how much the method can give, and not how much it usually gives. {ref}`Chapter 12 <vae>` is the realistic test. First, the
# next chapter asks whether the control variate has to be linear.
#
# ## Exercises
#
# **1.** Write the quadratic problem's $f$ as a straight line, with the same values on the bits. Does that change the estimator's mean, or its variance? Train on both for 500 steps.


# %% tags=["solution"]
def straight(x):  # equal to `quadratic` on the bits
    return 0.499**2 + 0.002 * x.mean(-1)


steps = run.size(quick=8, full=500)
on_parabola, on_line = maximise(quadratic, steps), maximise(straight, steps)
print(f"mean probability of a 1, parabola: {on_parabola:.2f}")
print(f"mean probability of a 1, line: {on_line:.2f}")
if run.gives_verdicts:
    assert on_parabola < 0.8 and on_line > 0.95

coins = Bernoulli(logits=torch.zeros(200, device=run.device))
left_over = estimators.gradient_variance(estimators.DoubleCV(alpha=-1), straight, coins, repeats=20)
assert left_over.mean() < 1e-12 * known_variances(coins)["RLOO"]

# %% [markdown] tags=["solution"]
# The mean depends only on the values at the bits, so it is the same. But the control variate is made from the slopes there. On the line every tangent is the chord,
# so $\alpha = -1$ removes all the variance, even for fair coins.

# %% [markdown]
# **2.** Show that fitting $\alpha$ to the present pair of samples biases the estimator.

# %% tags=["solution"]
fitted_now = -(rloo * D).sum(1, keepdim=True) / (D * D).sum(1, keepdim=True)
its_mean = weight @ (rloo + fitted_now * D)
report.numbers(its_mean=its_mean, exact=exact)
assert (its_mean - exact).abs().max() > 0.01

# %% [markdown] tags=["solution"]
# Such an $\alpha$ removes from $R(f)$ its whole component along $D$, signal as well as noise.

# %% [markdown]
# **3.** A *one-hot* variable picks one of several classes, and is written as a vector with a single 1. Its class probabilities $\mu_i$ are proportional to
# $e^{\eta_i}$. What replaces $v\, c$ in {eq}`linear-correction`?
#
# ```{dropdown} Solution
# The score is still $x - \mu$, and its covariance is $\operatorname{diag}(\mu) - \mu \mu^\top$. So
# the correction is $\mu\, (c - \mu \cdot c)$.
# ```
#
# ## Further reading
#
# The method and its experiments are in {cite:t}`titsias2022`, and the commands for their runs in {cite:t}`double_cv_code`. An earlier
# unbiased estimator that is built on a Taylor expansion of $f$ is MuProp {cite:p}`gu2016`. {cite:t}`mohamed2020` place control
# variates among the other ways to lower a gradient's variance.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (quadratic-table)=
# ### The quadratic problem
#
# RMSprop has a rate of 0.01, a decay of 0.9 and $\epsilon = 10^{-7}$. The entries are geometric means over five seeds.

# %% tags=["hide-input"]
shown = ratios[[0, *MARKS]].rename(columns="step {:,}".format).rename_axis(index=None, columns=None)
shown = shown.rename(index={"Double CV, mean-field": "Double CV, slope at the mean"})
report.table(shown, ".2g", title="Variance over RLOO's at the same logits (lower is better)")

# %% [markdown]
# (quadratic-closed-forms)=
# ### The rivals' variances in closed form
#
# On bits, $f$ is a constant plus $\kappa \sum_i x_i$, with $\kappa = 0.002 / d$. With two samples and $m_i = \min(\mu_i, 1 - \mu_i)$,
#
# $$
# \begin{aligned}
# &\Var(\text{R}^*_i) \\
# &\quad = \tfrac12 \kappa^2 v_i \big(\textstyle\sum_j v_j + 1 - 5 v_i\big), \\
# &\Var(\text{RLOO}_i) \\
# &\quad = \tfrac12 \kappa^2 v_i \big(2 \textstyle\sum_j v_j + 1 - 4 v_i\big), \\
# &\Var(\text{DisARM}_i) = \tfrac12 \kappa^2 v_i (1 - m_i) \\
# &\qquad \times \big(2 \textstyle\sum_j m_j + 1 - 4 m_i\big).
# \end{aligned}
# $$ (quadratic-variance)
#
# The sums over $j$ are the noise of the other bits. R\*'s variance follows from expanding $\E[(f - \E f)^2 s_i^2]$, and RLOO's then from {eq}`rloo-gap`.
#
# For DisARM, let $\delta = x - x'$. Its entries are independent, with mean 0, and $\delta_j^2$ is 1 with probability $2 m_j$ and otherwise 0.
# By {eq}`disarm`, $G_i = \tfrac12 \kappa (1 - m_i)\, \delta_i \sum_j \delta_j$. Its mean square is
# $\tfrac12 \kappa^2 (1 - m_i)^2\, m_i$ times $1 + \sum_{j \ne i} 2 m_j$. Subtract the squared mean
# $\kappa^2 v_i^2$, and use $v_i = m_i (1 - m_i)$.
#
# We check the formulas with {func}`~pbnn_core.estimators.gradient_variance`, which redraws an estimator's gradient many times.

# %%
few = Bernoulli(logits=torch.linspace(-2, 3, 5, device=run.device))
for name, formula in known_variances(few).items():
    measured = estimators.gradient_variance(ESTIMATORS[name](), quadratic, few, repeats=50_000)
    print(f"{name}: measured over formula {measured.mean() / formula:.2f}")
    assert abs(measured.mean() / formula - 1) < 0.03

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
