# %% [markdown]
# # Functional BNNs
#
# Suppose that you know your data to be seasonal, or smooth, or flat with a few jumps. That is a belief
# about a *function*. A Bayesian neural network (BNN), as we built it in Part I, accepts beliefs only
# about its *weights*, and nobody knows which distribution of weights means "seasonal".
#
# A **functional BNN**, or fBNN, puts the prior on the function instead {cite:p}`sun2019`. The price is that the
# network's distribution over functions has no formula, so training needs an estimate of its score. This is one of the
# applications in the talk {cite:p}`shi_talk`. Does it find the posterior? We test it where the right answer is known.

# %% [markdown] tags=["finding"]
# It finds the mean quickly, and the uncertainty slowly and only roughly. With a prior known only by its samples, the authors' estimator keeps widening the
# uncertainty past the posterior's. The package's default stops that, but does no better than a Gaussian process.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
long_runs = ["periodic-long", "cubic-ssge", "cubic-gaussian", "pieces-ssge", "pieces-whitened"]

# %% tags=["hide-cell"]
import copy
import math
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report
from pbnn_core.kernels import RBF, Linear, Matern, Periodic

run = pb.runs.start(profile, device, seed)
seeds = range(seed, seed + run.size(quick=1, full=3, paper=10))
verdicts = {}

# %% [markdown]
# (weight-priors)=
# ## What is wrong with a prior on weights
#
# A prior on weights does imply a prior on functions, and we can look at it: draw weights, and plot the
# network. {numref}`fig-priors` shows that what we get is an accident of the architecture. The same
# $\N(0, 1)$ means values in the tens in one network, and in the thousands in another. Neither means "periodic".

# %% tags=["hide-input"]
fig, axes = report.figure(1, 3, height=2.4, sharex=True)
line = torch.linspace(-3, 3, 200)[:, None]
for ax, depth in zip(axes, [1, 4], strict=False):
    for _ in range(4):
        network = pb.mlp(1, *[50] * depth, 1, activation="relu", weight_std=1.0)
        ax.plot(line, network(line).detach(), color=report.COLORS["BNN"], linewidth=1)
    ax.set(title="one layer" if depth == 1 else "four layers", xlabel="$x$")
covariance = Periodic(period=2.0)(line.double(), line.double()).detach() + 1e-8 * torch.eye(200)
drawn = torch.linalg.cholesky(covariance) @ torch.randn(200, 3, dtype=torch.float64)
axes[2].plot(line, drawn, color=report.COLORS["GP"], linewidth=1)
axes[2].set(title="a periodic prior", xlabel="$x$")
axes[0].set_ylabel("$f(x)$")
report.glue_figure("priors", fig)

# %% [markdown]
# ```{glue:figure} priors
# :name: fig-priors
# :alt: Three panels of random functions: bent lines of size 20, bent lines of size thousands, and smooth repeating waves.
#
# Functions drawn from one weight prior in two ReLU networks with hidden layers of 50 units (note the scales), and from a prior on functions.
# ```
#
# (gp)=
# ## A prior on functions
#
# We only ever look at a function at finitely many inputs $X = (x_1, \dots, x_n)$. So to define a distribution over functions it is
# enough to say, for every such list, how the vector of values $f_X = (f(x_1), \dots, f(x_n))$ is distributed.
#
# A **Gaussian process** (GP) gives the simplest answer: $f_X \sim \N(0, K_{XX})$ {cite:p}`rasmussen2006`. Entry
# $(i, j)$ of the covariance is a kernel, $k(x_i, x_j)$, which here says how alike the function's values at two
# inputs are. `RBF`, the radial basis function $\exp(-(x - x')^2 / 2\ell^2)$, means "smooth over distances of about $\ell$". `Periodic` means "it repeats", and
# `Linear` a straight line. Adding kernels adds independent functions.
#
# Now observe $y = f_X + \text{noise}$, with Gaussian noise of standard deviation (std) $\sigma_y$. Then $y \sim \N(0, C)$ with
# $C = K_{XX} + \sigma_y^2 I$. We choose the kernel's parameters, such as $\ell$, to maximise the log-evidence,
#
# $$
# \log p(y) = -\tfrac12 y^\top C^{-1} y - \tfrac12 \log \det(2 \pi C).
# $$ (gp-evidence)
#
# The values $f_Z$ at new inputs $Z$ are jointly Gaussian with $y$. The rule for conditioning a Gaussian then gives the exact posterior, a Gaussian with
#
# $$
# \begin{aligned}
# \text{mean} &= K_{ZX} C^{-1} y, \\
# \text{covariance} &= K_{ZZ} - K_{ZX} C^{-1} K_{XZ}.
# \end{aligned}
# $$ (gp-posterior)
#
# Here $K_{ZX}$ holds the kernel between the new inputs and the observed ones. The mean is a weighted sum of the observations. The covariance is the prior's, less what the data have explained.

# %%
gp = pb.GaussianProcess(RBF(), noise_std=0.3).requires_grad_(False)
inputs = torch.tensor([[-1.0], [0.0], [0.7], [2.0]]).double()
y = torch.tensor([0.5, -0.2]).double()  # seen at the first two
K = gp.kernel(inputs, inputs)
C = K[:2, :2] + 0.09 * torch.eye(2).double()
evidence = MultivariateNormal(0 * y, C).log_prob(y)
mean, covariance = K[:, :2] @ C.inverse() @ y, K - K[:, :2] @ C.inverse() @ K[:2]

package = gp.posterior(inputs[:2], y, inputs)
report.numbers(mean_by_hand=mean, package=package[0])
assert_close(package, (mean, covariance))
assert_close(gp.log_marginal_likelihood(inputs[:2], y), evidence)

# %% [markdown]
# (functional-bound)=
# ## The functional ELBO
#
# Why not stop there? Inverting $C$ costs the cube of the number of observations, and the formula holds only for a GP
# prior and Gaussian noise. A network with random weights takes any noise, and can learn from a small batch of observations at a time, though our examples are small enough to use them all. Each draw of the weights gives one function, so the network
# defines a distribution $q$ over functions, which we train to approximate the posterior.
#
# The loss of {ref}`chapter 1 <variational-inference>` was a misfit plus the KL divergence from $q$ to the prior. We keep the misfit, and
# move the KL from the weights to the function's values. We cannot compare values everywhere, so each step compares
# them on a **measurement set** $X$: the training inputs, and some more drawn at random from the region where we shall
# want predictions. The loss is the negative of the **functional ELBO**:
#
# $$
# \begin{aligned}
# \mathcal L = {}& -\E_q[\log p(y \mid f)] \\
# &+ \E_X\, \KL\big(q(f_X) \,\|\, p(f_X)\big).
# \end{aligned}
# $$ (functional-elbo)
#
# As $X$ holds the training inputs, the likelihood depends on $f$ only through $f_X$. So by Bayes' rule, as in chapter 1, the two terms are
# the KL from $q(f_X)$ to the posterior $p(f_X \mid y)$, less the constant $\log p(y)$. The loss is therefore least when $q$ is the posterior.


# %%
def loss(mean, covariance):
    misfit = ((y - mean[:2]) ** 2 + covariance.diagonal()[:2]) / (2 * 0.09)
    kl = kl_divergence(MultivariateNormal(mean, covariance), MultivariateNormal(0 * mean, K))
    return (misfit + math.log(2 * math.pi * 0.09) / 2).sum() + kl


cost_of_narrowing = loss(mean, 0.5 * covariance) - loss(mean, covariance)
report.numbers(
    minus_log_evidence=-evidence,
    loss_of_the_posterior=loss(mean, covariance),
    loss_if_too_narrow=loss(mean, 0.5 * covariance),
)
assert_close(loss(mean, covariance), -evidence)
assert loss(mean + 0.1, covariance) > -evidence < loss(mean, 0.9 * covariance)

# %% [markdown]
# There is a catch. A network with one random weight makes a one-parameter family of functions, so its values at two inputs lie on a curve.
# The prior gives a curve no probability, and the KL is infinite. With $r$ random weights the same happens once there are more than $r$ inputs {cite:p}`burt2020`. So the fBNN's authors add
# **injected noise**, $\N(0, \gamma^2)$ on every value of both $q$ and the prior, in the KL only. That thickens the curve into a ribbon
# ({ref}`a picture and a formula <infinite-kl>`).
#
# ## Build the gradient
#
# We can draw $f_X$ from the network, but have no formula for its density: $q(f_X)$ is implicit. That is the problem of {ref}`chapter 13 <two-levels>`, and
# {eq}`kl-gradient` solves it. The KL's gradient needs only the difference of two scores, $s_q - s_p$, at the draws. Think of them as two forces.
# The prior's score $s_p$ *pulls* each draw toward likely functions, and $-s_q$ *pushes* the draws apart. One step of training is:
#
# 1. Choose the measurement set $X$, of $n$ inputs.
# 2. Draw $M$ sets of weights, and run each on *all* of $X$. That gives $M$ samples in $n$ dimensions.
# 3. Add the noise, and estimate $s_q$ from those samples by the spectral estimator SSGE, {eq}`ssge`. Its kernel compares whole draws; it is not the GP's, which compares inputs.
# 4. The GP's score is known: $s_p(f) = -(K_{XX} + \gamma^2 I)^{-1} f$.
# 5. Backpropagate $s_q - s_p$ through the draws, and add the gradient of the misfit.
#
# Here are steps 3 to 5. `spectral(samples, at, share)` is SSGE with {ref}`the authors' settings <fbnn-settings>`. It returns the scores, and the number of terms that hold that `share` of the eigenvalues' total.
#
# For a check, let $q$ be the prior with its stds multiplied by $c$. The KL is then $n\,[(c^2 - 1)/2 - \log c]$. Its derivative in $\log c$ is $n(c^2 - 1)$, which is 12 for $c = 2$ and four inputs.


# %% tags=["hide-cell"]
def spectral(samples, at, share, terms=None):
    """SSGE's scores at the rows of `at`, and its number of terms, by the fBNN's authors' rules."""
    pooled = samples if at is samples else torch.cat([samples, at])
    gaps = (pooled - pooled.roll(len(pooled) // 4, 0)).abs()  # they take all pairs
    width = gaps.median(0).values * samples.shape[1] ** 0.5
    width = width + (width < 1e-6)

    def kernel(a, b):
        return (torch.cdist(a, b).square_() / -2).clamp_min_(-30).exp_()

    centre = samples.mean(0)
    x = (samples - centre) / width
    K = kernel(x, x)
    w, u = torch.linalg.eigh(K)
    terms = terms or int((w.flip(0).cumsum(0) < share * w.sum()).sum())
    w, u = w[-terms:, None], u[:, -terms:]
    G = K.sum(1, keepdim=True) * x - K @ x
    near = K if at is samples else kernel((at - centre) / width, x)
    return -(near @ u) @ (u.T @ G / w**2) / width, terms


# %%
def gp_kl(f, X, gp, gamma=0.01):
    """A number with the KL's gradient, from draws f [M, n] at inputs X."""
    f = f + gamma * torch.randn_like(f)
    with torch.no_grad():
        s_q, _ = spectral(f, f, share=0.99)
        K = gp.kernel(X.double(), X.double()) + gamma**2 * torch.eye(len(X))
        s_p = -torch.linalg.solve(K, f.double(), left=False).to(f)
    return ((s_q - s_p) * f).sum(1).mean()


log_width = torch.tensor(2.0).log().requires_grad_()
f = log_width.exp() * torch.randn(300, 4) @ torch.linalg.cholesky(K).T.to(log_width)
(slope,) = torch.autograd.grad(gp_kl(f, inputs, gp), log_width)
report.numbers(estimated=slope, exact=4 * (2**2 - 1))
assert abs(slope - 12) < 2.5

# %% [markdown]
# In the package this loss is {class}`~pbnn_core.FunctionalELBO`, which exercise 3 hands to `pb.fit`.
#
# (smooth-and-periodic)=
# ## With a GP prior
#
# The talk has two examples, each with 20 observations: $y = 2 \sin 4x$ with the prior `Periodic() + RBF()`, and $y = x^3$ with `Linear() + RBF()`.
# The exact GP is what the fBNN should become. The dullest control is Bayes by Backprop (BBB): the same network, with the prior $\N(0, 1)$ on its weights.
# The periodic example comes first. We train the fBNN once briefly, for 1,000 steps, and once as the authors do, for 50,000 at a lower rate. Our network is much smaller than theirs.

# %% tags=["hide-cell"]
PROBLEMS = {  # the function, the noise, the data's two intervals, and the plotted range
    "cubic": (lambda x: x**3, 3.0, (1.0, 4.0), 6.0),
    "periodic": (lambda x: 2 * (4 * x).sin(), 0.2, (0.5, 2.0), 5.0),
}


def best_gp(kernels, x, y, noise, **options):
    steps = run.size(quick=1, full=150)
    fits = [pb.GaussianProcess(kernel, noise_std=noise, **options) for kernel in kernels]
    fits = [gp.fit(x, y, steps=steps, progress=False) for gp in fits]
    return max(fits, key=lambda gp: gp.log_marginal_likelihood(x, y).item()).requires_grad_(False)


def toy_problem(problem, seed):
    """Standardised data, a grid, the truth on it, and the fitted prior."""
    torch.manual_seed(seed)
    function, noise, (near, far), reach = PROBLEMS[problem]
    x = (near + (far - near) * torch.rand(20, 1)) * torch.tensor([-1, 1]).repeat(10)[:, None]
    y, grid = function(x) + noise * torch.randn(20, 1), torch.linspace(-reach, reach, 121)[:, None]
    unit, scale, shift = x.std(), y.std(), y.mean()
    parts = x / unit, (y - shift) / scale, grid / unit, (function(grid) - shift) / scale
    kernels = [Linear() + RBF()]
    if problem == "periodic":
        kernels = [Periodic(period=p) + RBF(variance=0.1) for p in (0.5, 0.8, 1.2, 1.8)]
    return *parts, best_gp(kernels, *parts[:2], noise / scale.item(), learn_noise=False)


SSGE = pb.scores.SSGE(bandwidth=1, width="per_column")
FALLING, STEADY = {"lr": 0.01, "schedule": "cosine"}, {"lr": 0.001, "schedule": "constant"}
FBNNS = {  # the estimator, the injected noise, the draws, the steps and Adam's rate
    "fBNN": (SSGE, 0.01, 100, 1000, FALLING),
    "last layer": ("gaussian", 0.04, 60, 2000, FALLING),
    "fBNN, 50,000 steps": (SSGE, 0.01, 100, 50_000, STEADY),
}
BRIEF, LONG = ("GP", "BBB", "fBNN", "last layer"), "fBNN, 50,000 steps"


def trained(method, build, x, y, gp, seed, measure):
    """Bayes by Backprop, or one of the functional BNNs."""
    objective, draws, steps, rate = None, 5, 2000, FALLING
    if method in FBNNS:
        estimator, gamma, draws, steps, rate = FBNNS[method]
        prior = copy.deepcopy(gp).to(run.device)
        objective = pb.FunctionalELBO(prior, measure=measure, noise_std=gamma, estimator=estimator)
    settings = {"select": "last_layer"} if method == "last layer" else {"fraction": 1}
    settings |= {"likelihood": pb.GaussianLikelihood(gp.noise_std), "initial_std": 0.02}
    model = pb.PartialBayes(build, inference="mean_field", seed=seed, **settings).to(run.device)
    options = {"steps": run.size(quick=1, full=steps), "samples": run.size(quick=10, full=draws)}
    pb.fit(model, x, y, objective=objective, seed=seed, progress=False, **options, **rate)
    return model


def predictions(build, x, y, gp, seed, measure, new, methods=BRIEF):
    count = run.size(quick=10, full=2000)
    for method in methods:
        if method == "GP":
            yield method, gp.predict(x, y, new, count, seed=seed)
        else:
            model = trained(method, build, x, y, gp, seed, measure)
            yield method, model.predict(new, count, seed=seed)


def on_periodic(methods, seed):
    x, y, grid, truth, gp = toy_problem("periodic", seed)
    edge, beyond, rows = grid.max().item(), grid.abs() > x.abs().max(), []

    def build():
        network = pb.mlp(1, 40, 40, 1)
        network[1] = pb.mlp(1, 1, 1, activation="rbf")[1]
        network[0].weight.data.fill_(4)
        network[0].bias.data = 4 * torch.linspace(-edge, edge, 40)
        return network

    exact = gp.posterior(x, y, grid)[1].diagonal().sqrt().mean()
    for name, prediction in predictions(build, x, y, gp, seed, (-edge, edge), grid, methods):
        mean, std = prediction.mean.cpu(), prediction.epistemic_std.cpu()
        row = {"model": name, "std ratio": std.mean() / exact, "data": torch.cat([x, y], 1)}
        row["error"] = (mean - truth)[beyond].norm() / truth[beyond].norm()
        rows.append(row | {"curves": torch.cat([grid, truth, mean, std], 1)})
    return rows


repeats = range(seed, seed + run.size(quick=1, full=5, paper=10))
FIXED = range(run.size(quick=1, full=3))  # the long runs' seeds
periodic = pd.concat(
    [
        pb.runs.sweep(partial(on_periodic, BRIEF), {}, seeds=repeats, name="periodic"),
        pb.runs.sweep(partial(on_periodic, [LONG]), {}, seeds=FIXED, name="periodic-long"),
    ]
)

# %% tags=["hide-input"]
COLORS = report.COLORS | {"BBB": report.COLORS["BNN"], LONG: report.COLORS["fBNN"]}
fig, axes = report.figure(4, 1, height=5.8, sharex=True, sharey=True)
shown = periodic.drop_duplicates("model").set_index("model")
for ax, model in zip(axes, ["BBB", "GP", "fBNN", LONG], strict=True):
    grid, truth, centre, std = shown.loc[model, "curves"].T
    ax.fill_between(
        grid, centre - 1.645 * std, centre + 1.645 * std, color=COLORS[model], alpha=0.4
    )
    ax.plot(grid, centre, color=COLORS[model])
    ax.plot(grid, truth, "--", color="black", linewidth=0.7)
    ax.plot(*shown.loc[model, "data"].T, "o", color="black", markersize=3.5)
    ax.set(title=model + ", 1,000 steps" * (model == "fBNN"), ylabel="$f(x)$", ylim=(-3, 3))
ax.set_xlabel("$x$, standardised")
report.glue_figure("functional", fig)

# %% [markdown]
# ```{glue:figure} functional
# :name: fig-functional
# :alt: Four fits to a sine wave. Bayes by Backprop loses the wave beyond the data, while the GP and both functional networks go on oscillating with the true function.
#
# Each model's mean, and a band that holds 90% of its functions, for the first seed. The truth is dashed.
# ```


# %% tags=["hide-cell"]
def by_seed(frame, column, *by):
    return frame.set_index([*by, "seed"])[column].sort_index()


def glue_ratio(name, ratios, spec=".2f"):
    mean, low, high = np.exp(report.confidence_interval(np.log(ratios)))
    report.glue(name, mean, spec)
    high = float(f"{high:.4g}")  # a quick run can give millions, whose last digits are rounding
    report.glue(f"{name}-interval", f"{low:{spec}} to {high:{spec}}")


error = by_seed(periodic, "error", "model")
after_brief = error["fBNN"] / error["BBB"]
report.claim(
    run,
    "smooth-and-periodic",
    "A functional BNN with a periodic prior predicts a sine wave beyond the data with less than "
    "half the error of Bayes by Backprop.",
    source="talk",
    measure="error, over Bayes by Backprop's",
    values={
        "1,000 steps": after_brief,
        "the source's 50,000 steps": error[LONG] / error["BBB"].mean(),
    },
    below=0.5,
    log=True,
)
if run.profile == "full":
    assert report.confidence_interval(np.log(after_brief))[2] < np.log(0.5)
    assert error["BBB"].mean() > 1
    assert all(abs(error[name].mean() - error["GP"].mean()) < 0.05 for name in ("fBNN", LONG))

# %% [markdown] tags=["finding"]
# **The prior on functions does its job.** The fBNN carries the wave on beyond the data about as accurately as the GP does. BBB does worse there than
# predicting zero ({ref}`table <periodic-results>`). The long run does as well as the brief one, though with only three seeds its lead over BBB is less certain.

# %% [markdown]
# (narrow-bands)=
# ### Is the band right?
#
# We measure the **std ratio**: the average std of a model's functions over that of the exact posterior's. So 1 is right, and less is overconfident.
# We do so on both examples. The cubic one runs for the authors' full 10,000 steps, but with two layers of 32 units where they have 100.
#
# To see what SSGE is to blame for, we train the same network with a **fitted Gaussian** in its place: $s_q$ is then the score of the Gaussian that has the draws' mean and covariance.


# %% tags=["hide-cell"]
class RandomNetwork(torch.nn.Module):
    """Two hidden layers, with a Gaussian for every weight, started as the authors start theirs."""

    def __init__(self, activation, width=32):
        super().__init__()
        self.activation, self.means = activation, torch.nn.ParameterList()
        for shape in [(1, width), (width, width), (width, 1)]:
            self.means.append(torch.nn.init.xavier_uniform_(torch.empty(shape)))
            self.means.append(torch.zeros(1, shape[1]))
        self.log_stds = torch.nn.ParameterList(torch.full_like(m, -5) for m in self.means)

    def forward(self, X, draws):
        """The values [draws, n] of that many functions at the inputs [n, 1]."""
        w1, b1, w2, b2, w3, b3 = (
            mean.addcmul(log_std.exp(), torch.randn(draws, *mean.shape))
            for mean, log_std in zip(self.means, self.log_stds, strict=True)
        )
        hidden = self.activation(b2.baddbmm(self.activation(b1.addcmul(X, w1)), w2))
        return (w3.mT @ hidden.mT + b3)[:, 0]


def tanh(z):  # torch's own takes twice as long on some processors
    return (2 * z).sigmoid_().mul(2).sub_(1)


def train(network, kl, x, y, noise, grid, steps, lr):
    """Adam on the functional ELBO. Gives draws on the grid after each thirtieth of the steps."""
    optimizer, kept = torch.optim.Adam(network.parameters(), lr, fused=True), []
    draws, shown = run.size(quick=(44, 8), full=(100, 500))
    for step in range(1, steps + 1):
        X = torch.cat([x, torch.lerp(grid[0], grid[-1], torch.rand(20, 1))])
        f = network(X, draws)
        misfit = (f[:, : len(x)] - y.T).square().sum(1).mean() / (2 * noise**2)
        optimizer.zero_grad()
        (misfit + kl(f, X)).backward()
        optimizer.step()
        if step * 30 % steps < 30:
            with torch.no_grad():
                kept.append(network(grid, shown))
    return torch.stack(kept)


def described(history, x, y):
    row = {"means": history.mean(1), "stds": history.std(1), "draws": history[-1, :200].clone()}
    return row | {"data": torch.cat([x, y], 1)}


def on_cubic(estimator, seed):
    x, y, grid, _, gp = toy_problem("cubic", seed)
    fitted = pb.FunctionalELBO(gp, measure=(0, 1), estimator="gaussian")

    def kl(f, X):
        return gp_kl(f, X, gp) if estimator == "SSGE" else fitted.kl(f, X, None)

    steps = run.size(quick=2, full=10_000)
    history = train(RandomNetwork(torch.relu_), kl, x, y, gp.noise_std, grid, steps, lr=0.001)
    mean, covariance = gp.posterior(x, y, grid)
    exact = {"grid": grid[:, 0], "exact mean": mean, "exact std": covariance.diagonal().sqrt()}
    return described(history, x, y) | exact


cubic = pd.concat(
    pb.runs.sweep(on_cubic, {"estimator": [name]}, seeds=FIXED, name=f"cubic-{name.lower()}")
    for name in ("SSGE", "Gaussian")
)

# %% tags=["hide-input"]
cubic["ratios"] = [
    s.mean(1) / e.mean() for s, e in zip(cubic["stds"], cubic["exact std"], strict=True)
]
cubic["std ratio"] = [ratios[-1] for ratios in cubic["ratios"]]
cubic["mean gap"] = [
    np.mean(abs(row["means"][-1] - row["exact mean"]) / row["exact std"])
    for _, row in cubic.iterrows()
]


def against_steps(ax, histories, steps, **line):
    for index, ratios in enumerate(histories):
        at = np.linspace(0, steps, len(ratios) + 1)[1:]
        ax.plot(at, ratios, **line | ({"label": None} if index else {}))


fig, ax = report.figure(height=3)
for name, label, style in [("SSGE", "SSGE", "-"), ("Gaussian", "fitted Gaussian", "--")]:
    ratios = cubic.loc[cubic["estimator"] == name, "ratios"]
    against_steps(ax, ratios, 10_000, color=COLORS[name], linestyle=style, label=label)
ax.axhline(1, color=COLORS["GP"], label="exact GP")
ax.set(xlabel="training step", ylabel="std ratio", ylim=(0, 1.1))
fig.legend(loc="outside upper center", ncols=3)
report.glue_figure("cubic-width", fig)

# %% [markdown]
# ```{glue:figure} cubic-width
# :name: fig-cubic-width
# :alt: Six curves of the std ratio that rise with training, and stay below 1.
#
# The band's width on the cubic example, for three seeds.
# ```

# %% tags=["hide-cell"]
width = by_seed(cubic, "std ratio", "estimator")
widest = by_seed(periodic, "std ratio", "model")
verdicts["width"] = report.claim(
    run,
    "narrow-bands",
    "With a Gaussian process prior and the spectral estimator, a functional BNN's std is within "
    "15% of the exact posterior's.",
    source="book",
    measure="std, over the GP's",
    values={
        "the cubic, the source's 10,000 steps, 2 × 32 units": width["SSGE"],
        "the sine wave, the source's 50,000 steps, 2 × 40 units": widest[LONG],
    },
    above=0.85,
    below=1.15,
    log=True,
)
glue_ratio("cubic-ssge", width["SSGE"])
glue_ratio("cubic-gaussian", width["Gaussian"])
report.glue("cubic-gap", by_seed(cubic, "mean gap", "estimator")["SSGE"].mean(), ".1f")
glue_ratio("periodic-brief", widest["fBNN"])
glue_ratio("periodic-long", widest[LONG])
report.glue("last-layer", widest["last layer"].mean(), ".2f")
if run.profile == "full":
    assert verdicts["width"] == "does not hold" and cubic["mean gap"].mean() < 0.5
    assert width["SSGE"].mean() < width["Gaussian"].mean() < 0.85
    assert widest["last layer"].min() > widest["fBNN"].max()
    assert widest["fBNN"].max() < 0.65 and widest[LONG].between(0.75, 1).all()

# %% [markdown] tags=["finding"]
# **The mean is right, and the band is too narrow.** On the sine wave most of that is a matter of training. The std ratio is {glue:text}`periodic-brief` after the brief run, and
# {glue:text}`periodic-long` after our run of 50,000 steps (95% interval {glue:text}`periodic-long-interval`).
#
# On the cubic the fBNN's mean is close to the GP's, {glue:text}`cubic-gap` posterior stds away. But its band levels off too narrow: with SSGE the std ratio ends at {glue:text}`cubic-ssge`
# (95% interval {glue:text}`cubic-ssge-interval`). The fitted Gaussian is too narrow as well, at {glue:text}`cubic-gaussian` ({glue:text}`cubic-gaussian-interval`), and three seeds cannot tell the two apart. So much of the cause lies with this
# network or its training, and the authors' wider one may do better.
#
# On the sine wave it helps to make only the *last layer* random, so that $q$ is Gaussian, and to inject more noise. With a fitted Gaussian, {ref}`that version <mended-fbnn>` has a ratio of {glue:text}`last-layer` after only 2,000 steps.
# In {ref}`a forecast of CO₂ <functional-co2>` its 90% intervals cover {glue:text}`covers-mended` of the months, and the GP's {glue:text}`covers-gp`.

# %% [markdown]
# (implicit-priors)=
# ## With a prior known only by its samples
#
# So far a GP could have done the job. The fBNN's real promise is *implicit* priors, which can be sampled but have no formula. Here are the authors' two.
# Break $[0, 1]$ at about three random places. Then give each piece a random level between 0 and 1 (*piecewise constant*), or join such levels by straight
# lines (*piecewise linear*). Only step 4 changes: we draw functions from the prior too, and estimate $s_p$ from them. The authors inject no noise here, so strictly this prior has no score (exercise 2), and we rely on the estimator's smoothing.


# %%
def implicit_kl(f, X, prior):
    with torch.no_grad():
        s_q, terms = spectral(f, f, share=0.9)
        s_p, _ = spectral(prior(X, len(f)), f, share=0.9, terms=terms)
    return ((s_q - s_p) * f).sum(1).mean()


print("three functions at five inputs:")
print(pb.PiecewisePrior()(torch.linspace(0, 1, 5)[:, None], 3).numpy().round(2))

# %% [markdown]
# The data are one such function, seen at ten inputs near each end. What happens in the gap between? The *reference* posterior comes from
# {ref}`a sampler <piecewise-reference>` that works on the breaks and levels directly. The dullest control is the **matched GP**, which has the prior's mean and covariance and knows nothing else of it.
#
# We train for the authors' 30,000 steps, on five problems of each kind. But our network has 2 × 32 units and takes 100 draws at 40 inputs, where theirs has 2 × 100 and takes 500 at 140.


# %% tags=["hide-cell"]
def joined(knots, levels, x, linear):
    """The values [functions, N] at x of piecewise functions, given by their sorted knots."""
    at = x[:, 0].expand(len(knots), -1).contiguous()
    right = torch.searchsorted(knots, at).clamp_min(1)
    start, end = knots.gather(1, right - 1), knots.gather(1, right)
    along = (at - start) / (end - start) if linear else torch.zeros_like(at)
    return torch.lerp(levels.gather(1, right - 1), levels.gather(1, right), along)


def propose(knots, levels):
    """One random change to each function, and the odds that it has before the data are seen."""
    knots, levels, rows = knots.clone(), levels.clone(), torch.arange(len(knots))
    count = (knots < 2).sum(1) - 2  # change points: the ends are knots too, and unused ones are 2
    kind, (u, v) = torch.randint(4, count.shape), torch.rand(2, len(knots))
    step = torch.randn(len(knots)) * 10 ** (-2.5 * v)
    birth, death, slide = kind == 0, (kind == 1) & (count > 0), (kind == 2) & (count > 0)
    inner, any_knot = 1 + (u * count).long(), (u * (count + 2)).long()
    knots[birth, -1], levels[birth, -1] = u[birth], v[birth]
    knots[rows, inner] += slide * step
    levels[rows, any_knot] += (kind == 3) * step
    place, level = knots[rows, inner], levels[rows, any_knot]
    outside = slide & ((place <= 0) | (place >= 1)) | (level < 0) | (level > 1)
    knots[rows[death], inner[death]] = 2
    odds = torch.where(birth, 3 / (count + 1), torch.where(death, count / 3, 1.0))
    knots, order = knots.sort(dim=1, stable=True)
    return knots, levels.gather(1, order), odds * ~outside * ~(birth & (count == 18))


def reference(x, y, noise, linear):
    """Knots and levels of posterior draws, by sequential Monte Carlo."""
    count, stages, moves = run.size(quick=(12, 2, 2), full=(500, 100, 15))
    inner = torch.empty(count, 18).exponential_(3).cumsum(1)
    ends = torch.tensor([0.0, 1.0]).expand(count, 2)
    knots = torch.cat([ends, inner.where(inner < 1, 2)], 1).sort(1).values
    levels, before = torch.rand_like(knots), 0

    def misfit(knots, levels):
        return (joined(knots, levels, x, linear) - y.T).square().sum(1) / 2

    for precision in torch.logspace(-1, -2 * math.log10(noise), stages):
        cost = misfit(knots, levels)
        shares = ((before - precision) * cost).softmax(0).cumsum(0)
        kept = torch.searchsorted(shares, (torch.arange(count) + torch.rand(1)) / count)
        kept = kept.clamp_max(count - 1)
        knots, levels, cost, before = knots[kept], levels[kept], cost[kept], precision
        for _ in range(moves):
            new_knots, new_levels, odds = propose(knots, levels)
            new_cost = misfit(new_knots, new_levels)
            accept = torch.rand(count) < odds * (precision * (cost - new_cost)).exp()
            knots[accept], levels[accept] = new_knots[accept], new_levels[accept]
            cost = torch.where(accept, new_cost, cost)
    return knots, levels


UNIT, SHAPES = torch.linspace(0, 1, 81)[:, None], ["constant", "linear"]


def piecewise_problem(shape, seed, noise=0.02):
    torch.manual_seed(2 * seed + SHAPES.index(shape))
    prior = pb.PiecewisePrior(linear=shape == "linear")
    x = 0.2 * torch.rand(20, 1) + 0.8 * (torch.arange(20) % 2)[:, None]
    return prior, x, prior(x, 1).T + noise * torch.randn(20, 1)


def on_pieces(estimator, shape, seed):
    prior, x, y = piecewise_problem(shape, seed)
    default = pb.FunctionalELBO(prior, measure=(0, 1))

    def kl(f, X):
        return implicit_kl(f, X, prior) if estimator == "SSGE" else default.kl(f, X, None)

    steps = run.size(quick=2, full=30_000)
    return described(train(RandomNetwork(tanh), kl, x, y, 0.02, UNIT, steps, lr=0.003), x, y)


def on_every_problem(function, name, **grid):
    problems = range(run.size(quick=1, full=5))
    return pb.runs.sweep(function, grid | {"shape": SHAPES}, seeds=problems, name=f"pieces-{name}")


def matched_gp(prior, x, y, count):
    """Posterior draws of the GP that has the prior's mean, which is 0.5, and its covariance."""
    f = prior(torch.cat([x, UNIT]), run.size(quick=60, full=20_000)).double()
    K = f.T.cov()
    variances, directions = torch.linalg.eigh(K)
    f = 0.5 + torch.randn(count, len(K)).double() * variances.clamp_min(0).sqrt() @ directions.T
    seen = f[:, :20] + 0.02 * torch.randn(count, 20)
    gain = torch.linalg.solve(K[:20, :20] + 0.02**2 * torch.eye(20), K[:20, 20:])
    return (f[:, 20:] + (y.T - seen) @ gain).to(y)


def controls(shape, seed):
    prior, x, y = piecewise_problem(shape, seed)
    drawn = {
        name: joined(*reference(x, y, 0.02, prior.linear), UNIT, prior.linear)
        for name in ("reference", "reference, again")
    }
    drawn["matched GP"] = matched_gp(prior, x, y, len(drawn["reference"]))
    return [{"model": name, "draws": f[torch.randperm(len(f))]} for name, f in drawn.items()]


compared = pd.concat(
    [
        on_every_problem(controls, "controls"),
        on_every_problem(on_pieces, "ssge", estimator=["SSGE"]).assign(model="fBNN"),
        on_every_problem(on_pieces, "whitened", estimator=["whitened"]).assign(model="whitened"),
    ]
).set_index(["model", "shape", "seed"])
GAP, draws = ((UNIT[:, 0] - 0.5).abs() < 0.25).numpy(), compared["draws"].to_dict()
true_draws = {key: draws["reference", *key[1:]][:, GAP] for key in draws}
bands = {key: np.quantile(f, [0.05, 0.95], axis=0) for key, f in draws.items()}
compared["std ratio"] = [
    f[:, GAP].std(0).mean() / true_draws[k].std(0).mean() for k, f in draws.items()
]
compared["share held"] = [
    np.mean((lower[GAP] <= true_draws[key]) & (true_draws[key] <= upper[GAP]))
    for key, (lower, upper) in bands.items()
]

# %% tags=["hide-input"]
PICTURED = {"reference": "NN", "matched GP": "GP", "fBNN": "SSGE"}
fig, axes = report.figure(3, 2, height=5.4, sharex=True, sharey=True)
for pair, (model, color) in zip(axes, PICTURED.items(), strict=True):
    for ax, shape in zip(pair, SHAPES, strict=True):
        ax.fill_between(UNIT[:, 0], *bands[model, shape, 0], color=COLORS[color], alpha=0.25, lw=0)
        ax.plot(UNIT[:, 0], draws[model, shape, 0][:4].T, color=COLORS[color], linewidth=0.9)
        ax.plot(*compared["data"].to_dict()["fBNN", shape, 0].T, "o", color="black", markersize=3)
        ax.set(title=f"{shape}: {model}", ylim=(-0.4, 1.4))
    pair[0].set_ylabel("$f(x)$")
for ax in axes[-1]:
    ax.set_xlabel("$x$")
report.glue_figure("piecewise", fig)

# %% [markdown]
# ```{glue:figure} piecewise
# :name: fig-piecewise
# :alt: Three rows of two fits to points at both ends of the unit interval. The reference's draws are steps or bent lines. The matched GP's are irregular curves. The fBNN's are curves in a band of roughly the same width.
#
# Four function draws, and the band that holds 90% of them, for the first problem of each kind.
# ```

# %% tags=["hide-cell"]
in_gap, held = compared["std ratio"], compared["share held"]
off = compared["factor off"] = np.maximum(in_gap, 1 / in_gap)
for key, model, how, source in [
    ("implicit", "fBNN", "the spectral estimator", "talk"),
    ("whitened", "whitened", "the package's default estimator", "book"),
]:
    verdicts[key] = report.claim(
        run,
        "implicit-priors",
        f"With a piecewise prior known only by its samples, and {how}, a functional BNN finds the "
        "posterior: its std in a gap of the data is within 15% of the true one.",
        source=source,
        measure="factor by which the std is off, either way",
        values={"the source's 30,000 steps, with fewer units, draws and inputs": off[model]},
        below=1.15,
        log=True,
    )
NAMED = {"ssge": "fBNN", "gp": "matched GP", "whitened": "whitened", "again": "reference, again"}
for key, model in NAMED.items():
    glue_ratio(f"off-{key}", off[model], ".1f")
    report.glue(f"held-{key}", held[model].mean(), ".0%")
report.glue("gap-range", f"{in_gap['fBNN'].min():.1f} to {in_gap['fBNN'].max():.1f}")
histories = {
    key: stds[:, GAP].mean(1) / true_draws[key].std(0).mean()
    for key, stds in compared["stds"].dropna().items()
}
early = [ratios[len(ratios) // 10 - 1] for key, ratios in histories.items() if key[0] == "fBNN"]
report.glue("gap-early", max(early), ".1f")
late = pd.Series({key: r[-1] / r[2 * len(r) // 3 - 1] - 1 for key, r in histories.items()})
for model in ("fBNN", "whitened"):
    report.glue(f"late-{model.lower()}", late[model].median(), ".0%")
if run.profile == "full":
    assert verdicts["implicit"] == verdicts["whitened"] == "does not hold"
    assert max(early) < in_gap["fBNN"].min() and off["reference, again"].mean() < 1.15
    assert abs(late["whitened"].median()) < 0.05 and late["fBNN"].median() > 0.1
    _, low, high = report.confidence_interval(np.log(off["whitened"] / off["matched GP"]))
    assert low < 0 < high
    assert held["matched GP"].mean() > max(held["fBNN"].mean(), held["whitened"].mean())

# %% [markdown] tags=["finding"]
# **At our smaller size, long training gives a band, but not the posterior's.** After a tenth of the steps, the std ratio in the gap is at most {glue:text}`gap-early`. At the end it is {glue:text}`gap-range`, depending on the problem.
# On average it is too wide or too narrow by a factor of {glue:text}`off-ssge` (95% interval {glue:text}`off-ssge-interval`), where a second run of the reference is off by {glue:text}`off-again`.
# The 90% band holds {glue:text}`held-ssge` of the reference's values. The matched GP, which needs no training, is off by {glue:text}`off-gp` and holds {glue:text}`held-gp`.
#
# Most bands are already wider than the posterior's, and still widening ({ref}`the curves <piecewise-results>`). Would more training bring them back?

# %% [markdown]
# (gradient-test)=
# ## Test the gradient where it is known
#
# Whether more training would help depends on where the estimated gradient leads. To find out, we take a GP prior and *pretend* that it is implicit. Ours, `test_prior`, has the same covariance as the
# piecewise constant prior, and `sampled(X, count)` draws its functions. Then we drop the network, and let $q$ be any Gaussian on 40 inputs, so that it can equal the posterior exactly. It starts half as wide.
# A true gradient must take the std ratio to 1, and leave it there.
#
# We compare `gp_kl`, which uses SSGE for $q$ alone, and `implicit_kl`, which uses it for both scores. The control has *no SSGE*: it uses a fitted Gaussian for $q$, and the prior's formula. The last contender is the package's default, which
# *whitens* both sets of draws before it estimates their scores ({ref}`chapter 13 <score-gradients>`).

# %% tags=["hide-cell"]
test_prior = pb.GaussianProcess(Matern(1 / 3, nu=0.5, variance=1 / 12), noise_std=0.02)


def sampled(X, count):  # all that an implicit prior offers
    K = test_prior.kernel(X.double(), X.double()).detach()
    return torch.randn(count, len(X)) @ torch.linalg.cholesky(K).T.to(X)


def widths(kl, n=40, draws=100):
    """Descend the loss with a free Gaussian as q. Gives its std ratio in the gap at each step."""
    X = torch.linspace(0, 1, n)[:, None]
    seen, gap = (X[:, 0] - 0.5).abs() > 0.3, (X[:, 0] - 0.5).abs() < 0.25
    y = sampled(X, 1)[0, seen] + 0.02 * torch.randn(int(seen.sum()))
    mean, covariance = (part.to(X) for part in test_prior.posterior(X[seen], y, X))
    root, ratios = torch.linalg.cholesky(covariance), []
    shift, stretch = torch.zeros(n).requires_grad_(), (torch.eye(n) / 2).requires_grad_()
    optimizer = torch.optim.SGD([shift, stretch], lr=0.15)
    for _ in range(run.size(quick=2, full=400)):
        f = mean + (shift + torch.randn(draws, n) @ stretch.T) @ root.T
        optimizer.zero_grad()
        ((f[:, seen] - y).square().sum(1).mean() / (2 * 0.02**2) + kl(f, X)).backward()
        optimizer.step()
        ratios.append(
            (root @ stretch.detach()).norm(dim=1)[gap].sum() / root.norm(dim=1)[gap].sum()
        )
    return torch.stack(ratios)


SOURCE_SIZE = run.size(quick=(40, 20), full=(140, 500))


def without_a_network(seed):
    exact = pb.FunctionalELBO(test_prior, measure=(0, 1), noise_std=1e-4, estimator="gaussian")
    default = pb.FunctionalELBO(sampled, measure=(0, 1), noise_std=0)
    tests = {
        "no kernel": widths(lambda f, X: exact.kl(f, X, None)),
        "SSGE for q": widths(lambda f, X: gp_kl(f, X, test_prior, gamma=0)),
        "SSGE for both": widths(lambda f, X: implicit_kl(f, X, sampled)),
        "source's size": widths(lambda f, X: implicit_kl(f, X, sampled), *SOURCE_SIZE),
        "whitened": widths(lambda f, X: default.kl(f, X, None)),
    }
    return [{"scores": name, "ratios": ratios} for name, ratios in tests.items()]


SCALES = run.size(quick=[1, 4], full=[0.25, 0.5, 1, 2, 4])


def prior_pull(seed):
    """The estimated pull of the prior over the true one, along each of its principal directions,
    on draws that are the prior's own times each scale."""

    def by_spectral(f, drawn):
        return spectral(drawn, f, 0.9, spectral(f, f, 0.9)[1])[0]

    def by_default(f, drawn):
        kl = pb.scores.kl_surrogate(f.requires_grad_(), prior_samples=drawn)
        return -len(f) * torch.autograd.grad(kl + pb.scores.entropy_surrogate(f), f)[0]

    rows = []
    for name, score, (n, draws), prior_draws in [
        ("SSGE for both", by_spectral, (40, 100), 100),
        ("source's size", by_spectral, SOURCE_SIZE, SOURCE_SIZE[1]),
        ("whitened", by_default, (40, 100), 130),
    ]:
        X, shares = torch.linspace(0, 1, n)[:, None], []
        K = test_prior.kernel(X.double(), X.double()).detach()
        variances, axes = (part.flip(-1).to(X) for part in torch.linalg.eigh(K))
        for scale in SCALES * run.size(quick=1, full=4):
            f = scale * sampled(X, draws)
            estimate, along = score(f, sampled(X, prior_draws)) @ axes, f.detach() @ axes
            shares.append(-variances * (estimate * along).sum(0) / along.square().sum(0))
        by_scale = torch.stack(shares).view(-1, len(SCALES), n).mean(0)
        rows.append({"scores": name, "shares": by_scale[:, :40].clone()})
    return rows


free = pb.runs.sweep(without_a_network, {}, seeds=seeds, name="no-network")
pulls = pb.runs.sweep(prior_pull, {}, seeds=seeds, name="prior-pull")

# %% tags=["hide-input"]
LINES = {  # the colour and the style of each
    "no kernel": ("Gaussian", "--"),
    "SSGE for q": ("Landweber", "-"),
    "SSGE for both": ("SSGE", "-"),
    "source's size": ("SSGE", ":"),
    "whitened": ("Stein", "-"),
}
LABELS = {name: name for name in LINES} | {"no kernel": "no SSGE", "source's size": "authors' size"}
fig, ax = report.figure(height=3.5)
for name, (color, style) in LINES.items():
    ratios = np.stack(free.loc[free["scores"] == name, "ratios"]).mean(0)
    against_steps(
        ax, [ratios], len(ratios), color=COLORS[color], linestyle=style, label=LABELS[name], lw=1.8
    )
ax.set(xlabel="step of gradient descent", ylabel="std ratio in the gap")
fig.legend(loc="outside upper center", ncols=3)
report.glue_figure("no-network", fig)

# %% [markdown]
# ```{glue:figure} no-network
# :name: fig-no-network
# :alt: Five curves of the std ratio. Three level off near 1. The two that estimate the prior's score by SSGE pass 1 and go on rising.
#
# The width of a Gaussian $q$ that could be exact, averaged over three seeds. "Authors' size" is SSGE for both scores, with 500 draws at 140 inputs.
# ```

# %% tags=["hide-cell"]
free["std ratio"] = [ratios[-max(1, len(ratios) // 10) :].mean() for ratios in free["ratios"]]
free["halfway"] = [ratios[len(ratios) // 2] for ratios in free["ratios"]]
settled, halfway = (by_seed(free, column, "scores") for column in ("std ratio", "halfway"))
verdicts["gradient"] = report.claim(
    run,
    "gradient-test",
    "When the spectral estimator gives the score of a prior from its samples, the functional "
    "ELBO's gradient widens a Gaussian beyond the exact posterior, by more than 15%.",
    source="book",
    measure="std after 400 steps, over the posterior's",
    values={
        "100 draws at 40 inputs": settled["SSGE for both"],
        "the source's 500 draws at 140 inputs": settled["source's size"],
    },
    above=1.15,
    log=True,
)
for key, name in zip(["none", "q", "both", "source", "whitened"], LINES, strict=True):
    report.glue(f"free-{key}", settled[name].mean(), ".2f")
if run.profile == "full":
    assert settled["no kernel"].between(0.95, 1.05).all() and settled["whitened"].max() < 1.15
    assert settled["SSGE for q"].between(0.8, 1).all() and settled["SSGE for both"].min() > 1.3
    assert all((settled[name] > halfway[name]).all() for name in ("SSGE for both", "source's size"))

# %% [markdown] tags=["finding"]
# **The gradient fails even without a network, mainly through the prior's score.** With no SSGE the ratio settles at {glue:text}`free-none`. SSGE for $q$ alone settles a little narrow, at
# {glue:text}`free-q`. With SSGE for the prior too, it does not settle: it is at {glue:text}`free-both` and still rising. The authors' size only slows that
# ({glue:text}`free-source`). The package's default gives {glue:text}`free-whitened`.

# %% [markdown]
# Why? Let the prior's covariance have eigenvalues $\lambda_j$. Its eigenvectors are waves: slow ones with large $\lambda_j$, and fast wiggles with small. Write $f_j$ for the component of $f$ along eigenvector $j$. That of the true score is
#
# $$
# s_p(f)_j = -f_j / \lambda_j.
# $$ (pull-by-direction)
#
# So the prior pulls hardest where its draws vary least. That is how it says "few wiggles". But SSGE's kernel measures the distances between draws, to which those directions add almost nothing.
# And SSGE keeps only the leading terms of its series. We compare its pull with the true one, direction by direction.

# %%
X = torch.linspace(0, 1, 40)[:, None]
variances, waves = torch.linalg.eigh(test_prior.kernel(X.double(), X.double()).detach().to(X))
f = sampled(X, 500)
estimate, _ = spectral(sampled(X, 100), f, share=0.9)

true, estimated = -(f @ waves) / variances, estimate @ waves
kept = (estimated * true).sum(0) / true.square().sum(0)  # the slope of one against the other
report.numbers(three_slowest=kept[-3:].mean(), twenty_fastest=kept[:20].mean())
assert kept[-3:].mean() > 0.6 and kept[:20].mean() < 0.05

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2, height=3.1, sharey=True)
pull = {
    name: np.stack(rows["shares"]).mean(0) for name, rows in pulls.groupby("scores", sort=False)
}
for name, shares in pull.items():
    style = {"color": COLORS[LINES[name][0]], "linestyle": LINES[name][1], "linewidth": 1.8}
    left.plot(np.arange(1, 41), shares[SCALES.index(1)], label=LABELS[name], **style)
    right.semilogx(SCALES, shares[:, :5].mean(1), **style)
left.set(xlabel="direction, slow to fast", ylabel="estimated pull / true pull")
right.set(xlabel="$q$'s width / the prior's", title="five slowest")
right.set_xticks(SCALES, [f"{scale:g}" for scale in SCALES])
right.minorticks_off()
for ax in (left, right):
    ax.axhline(1, color="black", linewidth=0.6)
left.set_title("each direction")
fig.legend(loc="outside upper center", ncols=3)
report.glue_figure("prior-pull", fig)

# %% [markdown]
# ```{glue:figure} prior-pull
# :name: fig-prior-pull
# :alt: Left, SSGE's share of the true pull is about 1 in the first few directions and falls to 0 by the twentieth, while the whitened estimator's stays near 1. Right, SSGE's share falls as the draws grow wider.
#
# How much of the prior's pull is estimated; 1 is right. Left: at the prior's own draws. Right: at draws that are narrower or wider.
# ```

# %% tags=["hide-cell"]
if run.gives_verdicts:
    own = SCALES.index(1)
    for name in ("SSGE for both", "source's size"):
        assert pull[name][own, :3].mean() > 0.8 and pull[name][own, 20:].mean() < 0.05
        assert (np.diff(pull[name][:, :5].mean(1)) < 0).all()
    assert 0.8 < pull["whitened"][own, 20:].mean() < 1.2

# %% [markdown] tags=["finding"]
# **SSGE's prior has no objection to wiggles, and its pull fades as $q$ widens.** It has the slow directions right, and misses the fast ones altogether. And a kernel estimate decays far from its samples,
# whereas the push is estimated from $q$'s own draws, and does not. So the push wins. Whitening gives every direction the same variance first, and recovers the pull in all of them.
#
# **The package's default stops the drift in the network too.** We trained it again on the ten piecewise problems. Over the last third of training the median band changes by {glue:text}`late-whitened`, where SSGE's grows by {glue:text}`late-fbnn`.
# But it settles at a width that is off by a factor of {glue:text}`off-whitened`, which is no better than the matched GP. Besides whitening, the default has another kernel estimator, more draws of the prior and a little injected noise. We did not test these apart.

# %% [markdown]
# ## What to use when
#
# | Your prior | Use |
# |---|---|
# | A GP, with up to a few thousand points and Gaussian noise | The exact posterior, {eq}`gp-posterior`. |
# | A GP, with more points or another likelihood | An fBNN with {ref}`a Bayesian last layer <mended-fbnn>` and a fitted Gaussian. Train until the band stops widening. We tried it only on small problems with Gaussian noise. |
# | Known only by its samples | The matched GP, or a sampler on the prior's own variables. An fBNN needs long training; keep the package's default estimator, and first test it on a problem whose answer you know. |
#
# ## Exercises
#
# **1.** In step 2, each draw of the weights is shared by all the inputs. What would go wrong with a fresh draw for each input?
#
# ```{dropdown} Solution
# Each value would keep its distribution, so the misfit would be the same. But the values would be independent, and
# $q(f_X)$ would look like white noise around the mean. A smooth prior allows such wiggles only the injected variance $\gamma^2$, so the stds would
# collapse to about $\gamma$ or less.
# ```
#
# **2.** Why has the piecewise constant prior no score at all, unless noise is injected?
#
# ```{dropdown} Solution
# Two nearby inputs usually lie in one piece, so their values are exactly equal. The draws lie on flat surfaces of a few dimensions, and have no density. Across
# those surfaces $\lambda_j$ is in effect 0, and the pull of {eq}`pull-by-direction` is infinite.
# ```
#
# **3.** Train an fBNN on ten points in $[-1, 1]$, with random inputs from that range alone. Train another with inputs from $[-3, 3]$. Compare their stds at $x = \pm 3$ with the GP's.

# %% tags=["solution"]
x = torch.linspace(-1, 1, 10)[:, None]
y, far = (2 * x).sin(), torch.tensor([[-3.0], [3.0]])
prior, stds = pb.GaussianProcess(RBF(), noise_std=0.2), {}
for name, edge in {"narrow_box": 1, "wide_box": 3}.items():
    model = pb.PartialBayes(
        lambda: pb.mlp(1, 30, 30, 1),
        select="last_layer",
        likelihood=pb.GaussianLikelihood(0.2),
        seed=seed,
    )
    elbo = pb.FunctionalELBO(prior, measure=(-edge, edge), noise_std=0.1, estimator="gaussian")
    steps = run.size(quick=2, full=800)
    pb.fit(model, x, y, objective=elbo, samples=40, steps=steps, lr=0.02, seed=seed, progress=False)
    stds[name] = model.predict(far, seed=seed).epistemic_std[:, 0]

exact = prior.posterior(x, y, far)[1].diagonal().sqrt()
report.numbers(GP=exact, **stds)
if run.gives_verdicts:
    assert (stds["wide_box"] - exact).norm() < (stds["narrow_box"] - exact).norm()

# %% [markdown] tags=["solution"]
# No term of {eq}`functional-elbo` looks outside the box, so there the network does whatever it happens to do. Draw the inputs from wherever you will want predictions.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`sun2019` introduce functional BNNs, and apply them to regression tables and to the bandits of
#   {doc}`the next chapter <17_bandits>`.
# - {cite:t}`rasmussen2006` is the standard book on Gaussian processes.
# - {cite:t}`burt2020` show when the functional KL is infinite, and propose testing such methods where the posterior is known.
# - {cite:t}`cinquin2025` replace it by a regularised KL, which stays finite.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# Tables give the mean over the seeds and its standard error. Where the chapter gives an interval for a ratio, it takes the geometric mean, which is a little smaller. The *mean gap* is the average distance between a model's mean and the GP's, in the GP's stds.
#
# (fbnn-settings)=
# ### Settings, beside the authors'
#
# | | Cubic | Periodic | Piecewise |
# |---|---|---|---|
# | Steps | 10,000 | 50,000; or 1,000 | 30,000 |
# | Hidden units | 2 × 32 (2 × 100), ReLU | 2 × 40 (5 × 500) | 2 × 32 (2 × 100), tanh |
# | Draws | 100 | 100 | 100 (500) |
# | Observations | 20 | 20 | 20 (40) |
# | Random inputs | 20 | 20 (40) | 20 (100) |
# | Injected noise | 0.01 | 0.01 | 0 |
# | SSGE's share | 0.99 | 0.99 | 0.9 |
# | Adam's rate | 0.001 | 0.001; or 0.01, falling | 0.003 |
#
# The authors' values are in brackets where they differ. The periodic network's first layer starts as bumps, $e^{-z^2}$, spread over the plotted range, so that it can learn six periods quickly.
#
# `spectral` follows the authors' code. Each input has its own kernel width: $\sqrt n$ times the median distance between the draws' values there. For the prior's score, that median pools the draws of
# the prior and of $q$, and the number of terms is the one chosen for $q$. They take the median over all pairs of draws, and we over one pair for each draw. In the package,
# `SSGE(bandwidth=1, width="per_column")` has such widths, without the pooling.

# %% tags=["hide-input"]
f = torch.randn(60, 5, dtype=torch.float64) * torch.arange(1, 6)
ours, terms = spectral(f, f, share=0.99)
scale = (f - f.roll(15, 0)).abs().median(0).values * 5**0.5
assert_close(ours, pb.scores.SSGE(terms=terms, width=1.0).fit(f / scale).at_samples() / scale)

# %% [markdown]
# (periodic-results)=
# ### The two examples with a GP prior
#
# The *error* is that of the mean beyond the data, relative to the truth's size, so predicting zero scores 1. BBB takes 2,000 steps. The long run has three seeds, and the others five.


# %% tags=["hide-input"]
def summary(frame, by, columns, title):
    means = frame.groupby(by, sort=False)[columns].agg(report.mean_and_error)
    report.table(means.rename_axis(None), title=title)


summary(periodic, "model", ["error", "std ratio"], "The periodic example")
summary(cubic, "estimator", ["mean gap", "std ratio"], "The cubic example after 10,000 steps")

# %% [markdown]
# (no-sampling)=
# ### The loss of a Gaussian
#
# If $q(f_X) = \N(m, \Sigma)$, every term of the loss has a formula. With the prior's precision matrix $P = (K_{XX} + \gamma^2 I)^{-1}$, and up to a constant,
#
# $$
# \begin{aligned}
# \mathcal L_X = {}& \sum_{i \in \text{data}} \frac{(y_i - m_i)^2 + \Sigma_{ii}}{2 \sigma_y^2} \\
# &+ \tfrac12 \big(m^\top P m + \operatorname{tr} P \Sigma\big) \\
# &- \tfrac12 \log\det(\Sigma + \gamma^2 I).
# \end{aligned}
# $$ (gaussian-functional-loss)
#
# The lines are the misfit, the pull of the prior, and the entropy of $q$. The fitted Gaussian, `estimator="gaussian"`, descends this with the draws' mean and covariance.


# %%
def gaussian_loss(mean, covariance, K, y, sigma_y, gamma):
    """The loss on a measurement set that starts with the training inputs, less a constant."""
    n, noise = len(y), gamma**2 * torch.eye(len(K)).to(K)
    misfit = ((y - mean[:n]) ** 2 + covariance.diagonal()[:n]).sum() / (2 * sigma_y**2)
    precision = torch.cholesky_inverse(torch.linalg.cholesky(K + noise))
    cross_entropy = (mean @ precision @ mean + (precision * covariance).sum()) / 2
    entropy = (covariance + noise).logdet() / 2
    return misfit + cross_entropy - entropy


seen = torch.tensor([0.5, -0.2]).double()
mean, covariance = gp.posterior(inputs[:2], seen, inputs)
wide, narrow = (gaussian_loss(mean, c * covariance, K, seen, 0.3, gamma=0) for c in (1, 0.5))
report.numbers(formula=narrow - wide, direct=cost_of_narrowing)
assert_close(narrow - wide, cost_of_narrowing)

# %% [markdown]
# (mended-fbnn)=
# ### A Bayesian last layer
#
# If only the last layer's weights are random, $q(f_X)$ is exactly Gaussian, and the draws share all the earlier layers' work. The rows named "last layer" use that, with a fitted Gaussian, 60 draws, 2,000 steps and
# $\gamma = 0.04$.
#
# The larger $\gamma$ speeds training. The precision $P$ is nearly $1 / \gamma^2$ in every direction that the prior rules out, and about 1 in those that it favours, and gradient descent crawls on a loss whose
# curvatures differ so much. But the noise also moves the loss's minimum, as if the data's noise had the variance $\sigma_y^2 + \gamma^2$. So keep $\gamma$ well below $\sigma_y$.
#
# (functional-co2)=
# ### A forecast of the CO₂ record
#
# We train on two months in every five of the Mauna Loa record from 1980 to 1994, and forecast 1995 to 2001. The prior is a trend, plus a slow wobble, plus a yearly cycle. Each network has
# one hidden layer of 40 units, and is given the time, the season as a sine and a cosine, and a bump centred on each year. The other settings are those of the periodic example's brief runs. The three seeds share one record, so they
# show the luck of training and not that of the data.

# %% tags=["hide-input"]
dates, ppm = pb.datasets.load("co2")
weekly = pd.Series(ppm, pd.to_datetime(dates[:, 0].astype(str)))
monthly = weekly.resample("MS").mean()["1980":].dropna()
years = torch.tensor((monthly.index.year + (monthly.index.month - 0.5) / 12).tolist())
level = torch.tensor(monthly.tolist())[:, None]
past, future = (years < 1995) & (torch.arange(len(years)) % 5 < 2), years >= 1995


def calendar(years):
    """The time, the season as a sine and a cosine, and a bump at each year."""
    angle = 2 * math.pi * (years % 1)
    near = torch.exp(-(((years[:, None] - torch.arange(1980, 2003)) / 1.5) ** 2))
    return torch.cat([torch.stack([(years - 1987.5) / 5, angle.sin(), angle.cos()], 1), near], 1)


def on_co2(seed):
    shift, scale, time = level[past].mean(), level[past].std(), {"columns": [0]}
    x, y = calendar(years[past]), (level[past] - shift) / scale
    cycle = Periodic(period=0.2, variance=0.1, **time)
    cycle.log_period.requires_grad_(False)  # a year is known
    gp = best_gp([Linear(**time) + RBF(0.5, variance=0.01, **time) + cycle], x, y, 0.05)
    setting = (lambda: pb.mlp(26, 40, 1)), x, y, gp, seed
    drawn = dict(
        predictions(
            *setting, lambda _, count: calendar(1980 + 22 * torch.rand(count)), calendar(years)
        )
    )
    exact, rows = drawn["GP"].epistemic_std.cpu()[future].mean(), []
    for name, pred in drawn.items():
        mean, lower, upper = (v.cpu() * scale + shift for v in (pred.mean, *pred.interval(0.9)))
        row = {"model": name, "band": torch.stack([mean, lower, upper])[..., 0]}
        row["RMSE, ppm"] = (mean - level)[future].square().mean().sqrt()
        row["coverage"] = ((lower <= level) & (level <= upper))[future].double().mean()
        rows.append(row | {"std ratio": pred.epistemic_std.cpu()[future].mean() / exact})
    return rows


co2 = pb.runs.sweep(on_co2, {}, seeds=seeds, name="co2")

fig, axes = report.figure(2, 2, height=4.4, sharex=True, sharey=True)
for ax, (_, row) in zip(axes.flat, co2[co2["seed"] == seed].iterrows(), strict=True):
    report.band(ax, years, *row["band"], row["model"].replace("BBB", "BNN"), linewidth=0.8)
    ax.plot(years[past], level[past], "o", color="black", markersize=2.5)
    ax.plot(years[future], level[future], "x", color="black", markersize=2.5, markeredgewidth=0.6)
    ax.set(title=row["model"], xlim=(1993, 2002), ylim=(352, 377), xticks=[1995, 1998, 2001])
fig.supylabel("CO$_2$, ppm", fontsize="medium")
report.glue_figure("functional-co2", fig)

# %% [markdown]
# ```{glue:figure} functional-co2
# :name: fig-functional-co2
# :alt: Four forecasts of a rising seasonal wave from 1995 on, each with a band and the observed record.
#
# The last years of training (dots), and the months to be forecast (crosses), with 90% intervals for the first seed.
# ```

# %% tags=["hide-input"]
summary(co2, "model", ["RMSE, ppm", "coverage", "std ratio"], "The forecast of 1995 to 2001")
coverage = by_seed(co2, "coverage", "model")
verdicts["co2"] = report.claim(
    run,
    "narrow-bands",
    "A functional BNN's 90% intervals cover at least 80% of a seven-year forecast of CO₂.",
    source="book",
    measure="share of months covered",
    values={
        "last layer, fitted Gaussian, 2,000 steps": coverage["last layer"],
        "all weights, SSGE, 1,000 steps": coverage["fBNN"],
    },
    above=0.8,
)
report.glue("covers-mended", coverage["last layer"].mean(), ".0%")
report.glue("covers-gp", coverage["GP"].mean(), ".0%")

# %% [markdown]
# (infinite-kl)=
# ### The KL can be infinite
#
# With $r$ random weights the values lie on a surface of at most $r$ dimensions, and the
# KL is infinite on every measurement set of more than $r$ inputs, unless the prior is confined to that same surface.
# {cite:t}`sun2019` prove that the KL between two distributions over whole functions is the supremum of the KLs over all
# finite sets. So, as {cite:t}`burt2020` point out, for a wide class of networks and GP priors it is infinite
# *whatever the weights' distribution*. It cannot tell a good $q$ from a bad one.
#
# What the injected noise does has a formula in one case. Let the prior's covariance on $X$ have eigenvalues $\lambda_j$, from
# the largest down. Let $q$ match it perfectly along the first $r$ eigenvectors, and not vary along the others. With the
# noise, each of those others compares $\N(0, \gamma^2)$ with $\N(0, \lambda_j + \gamma^2)$, and {eq}`gaussian-kl` gives
#
# $$
# \begin{aligned}
# \KL = \frac12 \sum_{j > r} \Big[& \log\Big(1 + \frac{\lambda_j}{\gamma^2}\Big) \\
# &- \frac{\lambda_j}{\lambda_j + \gamma^2}\Big].
# \end{aligned}
# $$
#
# A direction in which the prior varies by much less than $\gamma$ costs almost nothing. Every other direction that $q$
# lacks costs more and more as $\gamma \to 0$.


# %%
def kl_of_truncation(K, rank, gamma):
    missing = torch.linalg.eigvalsh(K).flip(0)[rank:]
    return (torch.log1p(missing / gamma**2) - missing / (missing + gamma**2)).sum() / 2


variances, directions = torch.linalg.eigh(K)
rank_two = directions[:, 2:] * variances[2:] @ directions[:, 2:].T
q, p = (MultivariateNormal(0 * mean, each + 0.1**2 * torch.eye(4)) for each in (rank_two, K))
report.numbers(formula=kl_of_truncation(K, 2, 0.1), direct=kl_divergence(q, p))
assert_close(kl_of_truncation(K, 2, 0.1), kl_divergence(q, p))

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2, height=3.4)
cloud = torch.randn(500, 2) @ torch.tensor([[1.0, 0.5], [0.0, 0.75**0.5]])
left.plot(*cloud.T, ".", color=report.COLORS["GP"], markersize=3, label="the prior")
weight = torch.linspace(-2.2, 2.2, 500)
curve = torch.stack([weight, 1.5 * weight.tanh()], 1)
ribbon = curve + 0.15 * torch.randn(500, 2)
left.plot(*ribbon.T, ".", color=report.COLORS["fBNN"], markersize=3, label="$q$ with noise")
left.plot(*curve.T, color="black", label="$q$")
left.set(xlabel="$f(x_1)$", ylabel="$f(x_2)$", ylim=(-3, 6.5), title="One random weight")
left.legend(loc="upper left", markerscale=2.5, labelspacing=0.2)
counts, rough = [5, 10, 20, 40, 80, 160], Matern(nu=1.5).requires_grad_(False)
lines = [torch.linspace(-3, 3, count).double()[:, None] for count in counts]
for gamma, style in {0.001: "-", 0.01: "--", 0.1: ":"}.items():
    kls = [kl_of_truncation(rough(X, X), 10, gamma) for X in lines]
    right.plot(counts, kls, style, color=report.COLORS["fBNN"], label=f"γ = {gamma}")
right.set(xlabel="inputs in the set", ylabel="KL, nats", title="Ten random weights")
right.legend()
report.glue_figure("infinite-kl", fig)

# %% [markdown]
# ```{glue:figure} infinite-kl
# :name: fig-infinite-kl
# :alt: Left, a broad cloud of points, crossed by a thin curve with a narrow ribbon of points around it. Right, three curves that are zero up to ten inputs and then rise, the more steeply the smaller the noise.
#
# Left: the values at two inputs. Right: the formula above for $r = 10$ and a prior on moderately rough functions (a
# Matérn kernel). Once there are more inputs than weights, the KL grows with their number, and as the noise shrinks.
# ```
#
# So the loss is not the KL between distributions over functions. It is a smoothed stand-in, and $\gamma$ and the size of $X$ are part of its definition.
#
# (piecewise-results)=
# ### The piecewise priors
#
# The gap is the range from 0.25 to 0.75. The *share held* is that of the reference's values which lie in a model's 90% band. A second run of the reference shows how much of a difference is chance.
#
# The *factor off* is the std ratio or its inverse, whichever is larger. We chose that measure after seeing the ratios, whose plain average lets bands that are too wide cancel bands that are too narrow.
#
# "Whitened" has the fBNN's network and training, with the default KL of {class}`~pbnn_core.FunctionalELBO`. That injects noise of std $\gamma = 0.01$, and takes 130 draws of the prior.

# %% tags=["hide-input"]
rivals = compared.reset_index().query("model != 'reference'")
summary(
    rivals, "model", ["std ratio", "factor off", "share held"], "The gap, over the ten problems"
)

fig, axes = report.figure(1, 2, height=3, sharey=True)
for ax, shape in zip(axes, SHAPES, strict=True):
    for model, label, color in [("fBNN", "SSGE", "SSGE"), ("whitened", "whitened", "Stein")]:
        own = [ratios for key, ratios in histories.items() if key[:2] == (model, shape)]
        against_steps(ax, own, 30_000, color=COLORS[color], label=label)
    ax.axhline(1, color=COLORS["NN"], label="reference")
    ax.set(title=shape, xlabel="training step")
axes[0].set_ylabel("std ratio in the gap")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("piecewise-width", fig)

# %% [markdown]
# ```{glue:figure} piecewise-width
# :name: fig-piecewise-width
# :alt: Two panels with ten curves each of the std ratio against the training step. Those of the whitened estimator level off, and most of SSGE's go on rising. A few of both end far above 1.
#
# The fBNN's width during training, on each of the ten problems.
# ```
#
# (piecewise-reference)=
# ### The reference posterior
#
# A piecewise function is a short list of breaks and levels, which we sample by sequential Monte Carlo {cite:p}`delmoral2006`. We draw 500 functions from the prior, and
# pretend that the data are very noisy. Then we lower the noise to its true std of 0.02 in 100 stages. At each stage the
# functions that fit better are copied, and the others dropped. Metropolis moves make the copies differ again: each shifts a level or a break, or adds or removes a break
# {cite:p}`green1995`.
#
# If the noise really is large, weighting 100,000 draws from the prior by their likelihood gives the posterior too. The two methods should agree.


# %% tags=["hide-input"]
def check_reference(shape, seed):
    """With far more noise, weighting the prior's own draws gives the posterior too."""
    prior, x, y = piecewise_problem(shape, seed, noise=0.5)
    f = prior(torch.cat([x, UNIT[::4]]), run.size(quick=50, full=100_000))
    weights = (-(f[:, :20] - y.T).square().sum(1) / (2 * 0.5**2)).softmax(0)
    mean = weights @ f[:, 20:]
    std = (weights @ (f[:, 20:] - mean) ** 2).sqrt()
    ours = joined(*reference(x, y, 0.5, prior.linear), UNIT[::4], prior.linear)
    gap = (ours.mean(0) - mean).abs().mean() / std.mean()
    return {"std ratio": ours.std(0).mean() / std.mean(), "mean gap": gap}


checked = pb.runs.sweep(check_reference, {"shape": SHAPES}, seeds=[seed], name="reference-check")

# %% tags=["hide-input"]
title = "The sampler against weighted draws from the prior, with noise of std 0.5"
report.table(checked.set_index("shape")[["std ratio", "mean gap"]].rename_axis(None), title=title)
if run.gives_verdicts:
    assert checked["std ratio"].between(0.9, 1.1).all() and (checked["mean gap"] < 0.15).all()

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
