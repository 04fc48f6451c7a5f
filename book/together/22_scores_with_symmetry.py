# %% [markdown]
# # Scores with symmetry
#
# If we know that a density is symmetric, can we estimate its score from fewer samples? Such knowledge is common. A molecule
# has the same energy however it is turned, and two identical atoms can swap places unnoticed. The estimators of Part III
# learn the score $s(x) = \nabla \log q(x)$ from samples alone, so they must discover all this from the data.
#
# {cite:t}`shi_talk` leaves open how to use symmetry in inference, and this chapter gives one answer: average any estimate
# over the symmetries. We prove that this can never raise its error, and in our examples it is worth as much as several
# times more data. But a symmetry that the density lacks does harm, and a test on the samples catches only the grosser mistakes.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import itertools
import math

import numpy as np
import pandas as pd
import torch
from scipy.stats import gmean
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report, scores
from pbnn_core.samplers import hmc

run = pb.runs.start(profile, device, seed)
torch.set_default_dtype(torch.float64)
seeds = range(seed, seed + run.size(quick=1, full=10))

# %% [markdown]
# (symmetric-densities)=
# ## What a symmetry says about the score
#
# A kernel estimator learns the score at a point from the samples near it. But suppose that the density $q$ is a ring
# of eight equal Gaussians. Then the samples in one mode also tell us about the other seven, and the estimator makes
# no use of that.
#
# A rotation or a reflection is an *orthogonal* matrix $R$: it has $R^\top R = I$, and keeps lengths and volumes. It
# is a *symmetry* of $q$ if $q(Rx) = q(x)$ for every $x$. One symmetry after another is again a symmetry, and a finite
# set that holds all its own products is a *group*, $\mathcal G$. We use two examples:
#
# - **The ring.** Eight Gaussians of std 0.5, on a circle of radius 3. Its group has 8 rotations and 8 reflections.
# - **The particles.** Four particles on a line repel one another, and each is drawn to one of two wells, at $-1$ and $1$. They are
#   *exchangeable*: their order does not matter. So the group holds the 24 matrices that permute the coordinates.

# %%
angle = torch.arange(8) * math.pi / 4
entries = [angle.cos(), -angle.sin(), angle.sin(), angle.cos()]
rotations = torch.stack(entries, 1).view(8, 2, 2)
orders = torch.tensor(list(itertools.permutations(range(4))))
GROUPS = {
    "ring": torch.cat([rotations, rotations * torch.tensor([1, -1])]),
    "particles": torch.eye(4)[orders],
}
centres = 3 * rotations[:, :, 0]


def ring(x):  # log-densities, up to constants
    return (-2 * (x[..., None, :] - centres.to(x)).square().sum(-1)).logsumexp(-1)


def wells(x):
    return (x**2 - 1) ** 2


def repulsion(x):  # over the six pairs
    closeness = (-((x[..., None] - x[..., None, :]) ** 2) / 2).exp()
    return closeness.triu(1).sum((-2, -1)) / 2


def particles(x):
    return -wells(x).sum(-1) - repulsion(x)


# %% tags=["hide-cell"]
LOG_DENSITIES = {"ring": ring, "particles": particles}


def true_score(target, x):
    return torch.func.grad(lambda x: LOG_DENSITIES[target](x).sum())(x)


def sample(target, count):
    """Exact draws. For the particles, by rejection: first for the wells, then for the repulsion."""
    if target == "ring":
        return (centres[torch.randint(8, (count,))] + torch.randn(count, 2) / 2).to(run.device)
    x = 5 * torch.rand(200 * count + 2000) - 2.5
    x = x[torch.rand_like(x) < (-wells(x)).exp()]
    x = x[: len(x) // 4 * 4].view(-1, 4)
    x = x[torch.rand(len(x)) < (-repulsion(x)).exp()]
    assert len(x) >= count
    return x[:count].to(run.device)


def relative_error(estimate, truth):
    """The mean squared error over the true score's mean square, so that 0 everywhere scores 1."""
    return ((estimate - truth).square().mean() / truth.square().mean()).item()


# %% [markdown]
# What does a symmetry of the density say about its score? Take the gradient in $x$ of $\log q(Rx) = \log q(x)$. By the
# chain rule the left side gives $R^\top s(Rx)$, and the right side gives $s(x)$. Multiply both by $R$:
#
# $$
# s(Rx) = R\, s(x).
# $$ (equivariance)
#
# Think of the score as a *vector field*, with an arrow at every point. Rotate the point, and its arrow rotates with it. The
# density is *invariant*, since it does not change at all; a field that changes in step with its input is *equivariant*. We
# check this on both examples, with `sample` for exact draws and `true_score` for the gradient of the log-density.

# %%
for target, group in GROUPS.items():
    x = sample(target, 5)
    for R in group.to(x):
        assert_close(true_score(target, x @ R.T), true_score(target, x) @ R.T)

# %% [markdown]
# (averaging-scores)=
# ## Averaging over the group
#
# An estimate $\hat s$ from a finite sample is not equivariant, since the sample is not symmetric. So each $R$ gives
# another opinion on the score at $x$: look at $Rx$, and rotate the arrow back. We take their mean,
#
# $$
# (P \hat s)(x) = \frac1{|\mathcal G|} \sum_{R \in \mathcal G} R^\top \hat s(Rx).
# $$ (group-average)
#
# The result is equivariant. To see why, put $Qx$ in place of $x$, for some $Q$ in the group, and write $R' = RQ$, so that
# $R^\top = Q R'^\top$. As $R$ runs through the group, so does $R'$, in another order. Therefore
#
# $$
# (P \hat s)(Qx) = \frac1{|\mathcal G|} \sum_{R'} Q\, R'^\top \hat s(R'x) = Q\, (P \hat s)(x).
# $$
#
# This is why the set must be a group.
# {class}`~pbnn_core.scores.Equivariant` wraps any estimator in this way.

# %%
samples, group = sample("ring", 100), GROUPS["ring"].to(run.device)
plain = scores.NuMethod(bandwidth=0.5, steps=12).fit(samples)
averaged = scores.Equivariant(plain, group)

x = sample("ring", 200)
assert_close(averaged(x), sum(plain(x @ R.T) @ R for R in group) / len(group))
assert_close(averaged(x @ group[3].T), averaged(x) @ group[3].T)

# %% tags=["hide-input"]
points = torch.cartesian_prod(*[torch.linspace(-4.2, 4.2, 19)] * 2)
points = points[torch.cdist(points, centres).amin(1) < 1.05].to(run.device)
fields = {"truth": true_score("ring", points), "plain": plain(points), "averaged": averaged(points)}
fig, axes = report.figure(1, 3, height=2.8, sharey=True)
for ax, (name, field) in zip(axes, fields.items(), strict=True):
    ax.scatter(*samples.cpu().T, s=4, color=report.COLORS["HMC"], linewidths=0)
    look = {"color": report.COLORS[name], "scale": 7, "scale_units": "xy", "width": 0.005}
    ax.quiver(*points.cpu().T, *field.cpu().T, **look)
    ax.set(title=name, xlabel="$x_1$", aspect=1, xlim=(-4.6, 4.6), ylim=(-4.6, 4.6))
axes[0].set(ylabel="$x_2$")
report.glue_figure("ring-fields", fig)

# %% [markdown]
# ```{glue:figure} ring-fields
# :name: fig-ring-fields
# :alt: Three fields of arrows on a ring. The true arrows point to eight centres. The plain estimate's are uneven, and follow chance clumps of the samples. The averaged ones are regular, like the true ones.
#
# The ring's score, and two estimates from the same 100 samples (dots).
# ```
#
# (never-worse)=
# ## It cannot raise the error
#
# The averaged field looks better, but is it always? The idea of the proof is geometric. The equivariant fields form a flat
# subspace, like a plane, and the true score lies in it. If averaging drops an estimate straight down onto that plane, it must
# bring the estimate nearer to every point of the plane, the truth included.
#
# To speak of right angles between fields, we use the inner product $\langle f, g \rangle = \E_q[f(x) \cdot g(x)]$, so that $\|\hat s - s\|^2$ is
# the mean squared error. Let $g$ be any equivariant field, and look at one term of $\langle P \hat s, g \rangle$:
#
# $$
# \begin{aligned}
# \E_q\big[R^\top \hat s(Rx) \cdot g(x)\big] &= \E_q\big[\hat s(Rx) \cdot g(Rx)\big] \\
# &= \E_q\big[\hat s(x) \cdot g(x)\big].
# \end{aligned}
# $$ (one-term)
#
# The first step moves $R$ across the dot product, and uses $R\, g(x) = g(Rx)$. The second holds because $Rx$ has the
# same distribution as $x$. Every term is thus $\langle \hat s, g \rangle$, and so
# $\langle \hat s - P \hat s, g \rangle = 0$: what averaging removes is at right angles to every equivariant field. In
# other words, $P$ is an orthogonal projection. The error that remains, $P \hat s - s$, is the difference of two
# equivariant fields, and so is one itself. The old error is the sum of these two perpendicular parts, and by Pythagoras,
#
# $$
# \|P \hat s - s\|^2 = \|\hat s - s\|^2 - \|\hat s - P \hat s\|^2.
# $$ (average-error)
#
# The error falls by exactly the squared size of the part removed. This holds for every estimate, and not just on
# average over samples. The proof needs only a symmetric distribution of $x$, so we can check it to rounding error on
# any points together with all their rotated copies.

# %%
copies = (x @ group.mT).flatten(0, 1)
s, before, after = true_score("ring", copies), plain(copies), averaged(copies)


def square(field):
    return field.square().sum(1).mean()


assert_close(square(after - s), square(before - s) - square(before - after))
assert square(after - s) < square(before - s)

# %% [markdown]
# (worth-of-symmetry)=
# ## How many samples is it worth?
#
# The proof does not say how large the gain is. An estimate errs in two ways. It has *variance*, the noise from the
# particular sample, and *bias*, because its regulariser smooths it. Smoothing flattens all eight modes alike,
# so that error is already equivariant, and averaging leaves it. Only the noise shrinks. It follows that the averaged
# estimate should want *less* smoothing than the plain one.
#
# So we tune each method for itself. The estimator is the ν-method of {eq}`nu-method` {cite:p}`zhou2020`, an iteration that is stopped early:
# the more steps, the less smoothing. For each method and sample size, we choose among three bandwidths and ten numbers of steps, by the true
# error on pilot samples. Then we measure on new samples and new test points, with ten seeds. The control is the
# obvious rival, *data augmentation*: fit the plain estimator to all $|\mathcal G|$ rotated *copies* of the sample. Its kernel matrix is
# $|\mathcal G|^2$ times as large, so we run it at the two smallest sizes only, and tune it on fewer pilot samples.

# %% tags=["hide-input"]
SIZES = run.size(
    quick={"plain": [10, 40], "averaged": [10], "copies": [10]},
    full={"plain": [25, 50, 100, 200, 400, 800], "averaged": [25, 50, 100], "copies": [25, 50]},
)
BANDWIDTHS = {"ring": [0.25, 0.5, 1], "particles": [0.5, 1, 2]}
STEPS, POINTS = run.size(quick=([5], 20), full=([5, 7, 10, 14, 20, 28, 40, 56, 80, 112], 500))
cases = [
    {"target": target, "method": method, "size": size}
    for target, method in itertools.product(GROUPS, SIZES)
    for size in SIZES[method]
]


def fitted(target, method, x, bandwidth, steps):
    estimator = scores.NuMethod(bandwidth=bandwidth, steps=steps)
    if method == "averaged":
        estimator = scores.Equivariant(estimator, GROUPS[target], check=False)
    if method == "copies":
        x = (x[..., None, :, :] @ GROUPS[target].to(x).mT).flatten(-3, -2)
    return estimator.fit(x)


def tune(target, method, size, seed):
    pilots = max(1, (75 if method == "copies" else 400) // size)
    x, z = sample(target, pilots * size).view(pilots, size, -1), sample(target, POINTS // 2)
    truth, rows = true_score(target, z), []
    for bandwidth, steps in itertools.product(BANDWIDTHS[target], STEPS):
        error = relative_error(fitted(target, method, x, bandwidth, steps)(z), truth)
        rows.append({"bandwidth": float(bandwidth), "steps": steps, "error": error})
    return rows


tried = pb.runs.sweep(tune, cases, seeds=[seed + 1000], name="tuning")
best = tried.loc[tried.groupby(["target", "method", "size"])["error"].idxmin()]
SETTINGS = {(r.target, r.method, r.size): (r.bandwidth, r.steps) for r in best.itertuples()}


def accuracy(target, method, size, seed):
    z, x = sample(target, POINTS), sample(target, size)
    estimate = fitted(target, method, x, *SETTINGS[target, method, size])
    return {"error": relative_error(estimate(z), true_score(target, z))}


errors = pb.runs.sweep(accuracy, cases, seeds=seeds, name="errors")

fig, axes = report.figure(1, 2, height=3.1, sharey=True)
for ax, target in zip(axes, GROUPS, strict=True):
    for method, part in errors[errors["target"] == target].groupby("method", sort=False):
        curve = part.groupby("size")["error"].agg(["mean", "min", "max"])
        report.band(ax, np.array(curve.index), *np.array(curve).T, method, marker="o", markersize=3)
    ax.set(title=target, xlabel="samples", xscale="log", yscale="log")
    ax.set_xticks(SIZES["plain"], map(str, SIZES["plain"]))
    ax.set_yticks([0.05, 0.1, 0.2, 0.5, 1], ["0.05", "0.1", "0.2", "0.5", "1"])
    ax.minorticks_off()
axes[0].set(ylabel="relative error")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("symmetry-errors", fig)

# %% [markdown]
# ```{glue:figure} symmetry-errors
# :name: fig-symmetry-errors
# :alt: Error against the number of samples, for the ring and the particles. The averaged estimate lies well below the plain one at every size, and the fit to rotated copies lower still.
#
# The mean squared error, over the true score's mean square. An estimate of zero would score 1. Lines are means over
# the seeds, and bands their range.
# ```
#
# We read the *worth* of the symmetry off this figure. Go right from a point of the averaged curve until you meet the plain
# one: that is how many samples the plain estimator needs to do as well. The worth is this number over the number used. If
# every rotated copy were as good as a new sample, it would be 16 for the ring and 24 for the particles. Worths are ratios, so
# we take their geometric mean over the seeds. The plain curve ends at 800 samples, which caps them.

# %% tags=["hide-input"]
error = errors.set_index(["target", "method", "size", "seed"])["error"].sort_index()


def worth(target, method, size):
    """For each seed, from the plain curve; beyond its ends, the end counts."""
    curve = error[target, "plain"].groupby("size").mean()[::-1].cummax()
    logs = np.interp(np.log(error[target, method, size]), np.log(curve), np.log(curve.index))
    return np.exp(logs) / size


rows = {}
for target, size in itertools.product(GROUPS, SIZES["averaged"]):
    rows[f"{target}, {size} samples"] = {
        method: "{:.1f} ({:.1f} to {:.1f})".format(
            *np.exp(report.confidence_interval(np.log(worth(target, method, size))))
        )
        for method in ("averaged", "copies")
        if size in SIZES[method]
    }
title = "Worth of the symmetry, as a multiple of the sample, with its 95% interval"
report.table(pd.DataFrame(rows).T.fillna("not run"), title=title)

# %% tags=["hide-input"]
SIZE, verdicts = SIZES["averaged"][-1], {}
NAMES = {"ring": "a ring of Gaussians", "particles": "four particles"}
verdicts["worth"] = report.claim(
    run,
    "worth-of-symmetry",
    "Averaging a score estimate over the density's symmetries lowers its error more than doubling "
    "a sample of 100 does.",
    source="book",
    measure="worth, as a multiple of the sample",
    values={NAMES[target]: worth(target, "averaged", SIZE) for target in GROUPS},
    above=2,
    log=True,
    spec=".1f",
)

# %% tags=["hide-cell"]
for target in GROUPS:
    report.glue(f"worth-{target}", gmean(worth(target, "averaged", SIZE)), ".1f")
for method in ("averaged", "copies"):
    report.glue(
        f"particles-{method}", gmean(worth("particles", method, SIZES["copies"][-1])), ".1f"
    )
keys = ["target", "size", "bandwidth"]
chosen = tried.loc[tried.groupby([*keys, "method"])["error"].idxmin()]
chosen = chosen.pivot(index=keys, columns="method", values="steps").dropna(subset="averaged")
report.glue("more-steps", (chosen["averaged"] > chosen["plain"]).sum())
report.glue("tunings", len(chosen))
if run.gives_verdicts:
    mean_error = error.groupby(["target", "method", "size"]).mean()
    assert all(2 < gmean(worth(t, "averaged", SIZE)) < len(GROUPS[t]) / 2 for t in GROUPS)
    assert mean_error["particles", "copies", 50] < mean_error["particles", "averaged", 50]
    assert (chosen["averaged"] > chosen["plain"]).mean() > 2 / 3

# %% [markdown] tags=["finding"]
# At 100 samples, averaging is worth {glue:text}`worth-ring` times the data on the ring, and
# {glue:text}`worth-particles` times on the particles. The particles' interval is wide, and reaches below 2. Both are well
# short of the groups' sizes. As expected, the averaged estimate wants
# less smoothing: at a given bandwidth and size, its best number of steps is larger than the plain estimator's in
# {glue:text}`more-steps` of {glue:text}`tunings` cases.
#
# Data augmentation can do better still. On 50 samples of the particles, the copies are worth {glue:text}`particles-copies` against
# {glue:text}`particles-averaged`. So if you can afford a fit to $|\mathcal G|$ times the rows, try it. Averaging
# needs no new fit, and it alone comes with the guarantee.

# %% [markdown]
# (symmetric-hmc)=
# ## A better force for HMC
#
# Does the smaller error help where a score is used? Hamiltonian Monte Carlo, or HMC {cite:p}`duane1987`, proposes a move by simulating a particle
# that the score pushes, as a *force*, and then accepts or rejects the move by the true density. As {ref}`chapter 15 <gradient-free>`
# showed, an estimated force still gives correct samples {cite:p}`strathmann2015`, and its error costs only rejections. So the share of proposals
# accepted measures how good a force is.
#
# We fit each force to 100
# exact samples, and run 100 chains for 10 proposals, each of up to 20 steps of size 0.1. Besides the tuned estimates
# we try what you could do with no true score to tune on: {func}`~pbnn_core.scores.auto`, alone and averaged. The
# controls are no force at all, a fitted Gaussian's score, and the true one.

# %% tags=["hide-input"]
CHAINS, DRAWS = run.size(quick=(4, 1), full=(100, 10))


def drive(target, seed):
    x, start, z = (sample(target, count) for count in (SIZE, CHAINS, POINTS))
    mean, precision = x.mean(0), x.T.cov().inverse()
    forces = {"none": torch.zeros_like, "Gaussian": lambda z: (mean - z) @ precision}
    independent = {"groups": range(SIZE), "progress": False}  # no row repeats another
    forces["auto"] = scores.auto(x, **independent) if run.gives_verdicts else scores.SSGE().fit(x)
    forces["auto, averaged"] = scores.Equivariant(forces["auto"], GROUPS[target], check=False)
    for method in ("plain", "averaged"):
        forces[f"tuned, {method}"] = fitted(target, method, x, *SETTINGS[target, method, SIZE])
    forces["true"] = lambda z: true_score(target, z)
    options = {"draws": DRAWS, "warmup": 0, "steps": 20, "step_size": 0.1, "seed": seed}
    rows = []
    for name, force in forces.items():
        chains = hmc(LOG_DENSITIES[target], start, force=force, progress=False, **options)
        row = {"force": name, "error": relative_error(force(z), true_score(target, z))}
        rows.append(row | {"accepted": chains.acceptance.mean()})
    return rows


driven = pb.runs.sweep(drive, {"target": list(GROUPS)}, seeds=seeds, name="hmc")
table = {
    f"{target}: {column}": part.groupby("force", sort=False)[column].agg(report.mean_and_error)
    for target, part in driven.groupby("target", sort=False)
    for column in ("error", "accepted")
}
title = "Each force's relative error, and the share of proposals accepted, ± the standard error"
report.table(pd.DataFrame(table).rename_axis(None), title=title)

# %% [markdown]
# These errors come from other samples than those of {numref}`fig-symmetry-errors`, so they differ a little. The claim
# compares each averaged force with the plain one from the same sample.

# %% tags=["hide-input"]
accepted = driven.set_index(["target", "force", "seed"])["accepted"].sort_index()
verdicts["hmc"] = report.claim(
    run,
    "symmetric-hmc",
    "When an estimated score drives Hamiltonian Monte Carlo, averaging it over the density's "
    "symmetries gets more proposals accepted.",
    source="book",
    measure="share accepted, averaged less plain",
    values={
        f"{NAMES[t]}, {settings} settings": accepted[t, after] - accepted[t, before]
        for settings, before, after in [
            ("tuned", "tuned, plain", "tuned, averaged"),
            ("automatic", "auto", "auto, averaged"),
        ]
        for t in GROUPS
    },
    above=0,
)

# %% tags=["hide-cell"]
rate = accepted.groupby(["target", "force"]).mean()
for key, force in {"plain": "tuned, plain", "averaged": "tuned, averaged"}.items():
    for target in GROUPS:
        report.glue(f"accepted-{target}-{key}", rate[target, force], ".0%")
if run.gives_verdicts:
    assert verdicts["hmc"] == "holds"
    assert all(rate[target, "Gaussian"] < rate[target, "auto"] for target in GROUPS)

# %% [markdown] tags=["finding"]
# With tuned settings, averaging raises the acceptance from {glue:text}`accepted-ring-plain` to
# {glue:text}`accepted-ring-averaged` on the ring, and from {glue:text}`accepted-particles-plain` to
# {glue:text}`accepted-particles-averaged` on the particles. It helps `auto` too, with no tuning at all. A fitted
# Gaussian is far behind, since these densities have several modes. Each averaged force costs $|\mathcal G|$ plain
# ones, so this pays when the density, and not the force, is the slow part.

# %% [markdown]
# (wrong-symmetry)=
# ## When the symmetry is wrong
#
# If $q$ lacks the symmetry, its score is not equivariant. The average always is, so it has an error that no number of
# samples removes. Can the samples warn us?
#
# Under the symmetry, a new sample $x_i$ is no different from its copy $R x_i$. In particular it is no nearer to the
# samples that came before it. So take the samples in random order, and treat each as held out from those before.
# Measure its nearness to them with a Gaussian kernel, as $f_i(x) = \sum_{j < i} k(x, x_j)$. Then compare it with its
# copies:
#
# $$
# \delta_i = f_i(x_i) - \frac1{|\mathcal G|} \sum_R f_i(R x_i),
# \qquad Z = \frac{\sum_i \delta_i}{\sqrt{\sum_i \delta_i^2}}.
# $$ (symmetry-test)
#
# If the symmetry holds, each $\delta_i$ has mean zero whatever came before. The terms are then uncorrelated, so
# $\sum_i \delta_i^2$ estimates the variance of their sum. Thus $Z$ is roughly a standard Gaussian, and is rarely above 3. If it does not hold, the samples are nearer to one another than to their
# copies, and $Z$ grows with their number. Here it is for the ring, and for a ring that is stretched by half.


# %%
def Z(x, width=0.7):
    def f(z):
        k = (-((torch.cdist(z, x) / width) ** 2) / 2).exp()
        return k.tril(-1).sum(-1)

    delta = f(x) - f(x @ group.mT).mean(0)
    return delta.sum() / delta.norm()


x = sample("ring", 500)
stretched = x * x.new_tensor([1.5, 1])
assert Z(x) < 4 < Z(stretched)


def is_refused(x):
    try:
        scores.Equivariant(scores.NuMethod(steps=1), group).fit(x)
    except ValueError as error:
        assert "contradict the symmetry" in str(error)
        return True
    return False


assert is_refused(stretched) and not is_refused(x)

# %% [markdown]
# Any kernel will do. `Equivariant` tries five widths, and also $x \cdot x_j$ and its square, which are quick to see a
# wrong mean or covariance. It refuses the group if any $Z$ exceeds about 3.6, a limit that allows for trying seven. The test needs no fit, so it also sees what a
# smooth estimator would miss.
#
# Does the refusal come before the harm? We stretch the ring by more and more, and keep the settings that were tuned for
# the round one. To see the harm, we pass `check=False`, which averages whatever the test would say.

# %% tags=["hide-input"]
STRETCHES = run.size(quick=[0.0, 0.5], full=[0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6])


def mistaken(stretch, seed):
    x, z = sample("ring", SIZE), sample("ring", POINTS)
    axes = x.new_tensor([1 + stretch, 1])
    x, z, truth = x * axes, z * axes, true_score("ring", z) / axes
    row = {
        method: relative_error(fitted("ring", method, x, *SETTINGS["ring", method, SIZE])(z), truth)
        for method in ("plain", "averaged")
    }
    return row | {"refused": is_refused(x)}


many_seeds = range(seed, seed + 3 * len(seeds))
wrong = pb.runs.sweep(mistaken, {"stretch": STRETCHES}, seeds=many_seeds, name="wrong-symmetry")
by_stretch = wrong.groupby("stretch")
fig, (left, right) = report.figure(1, 2, height=3, sharex=True)
percent = 100 * np.array(STRETCHES)
for method in ("plain", "averaged"):
    curve = by_stretch[method].agg(["mean", "min", "max"])
    report.band(left, percent, *np.array(curve).T, method, marker="o", markersize=3)
right.plot(percent, 100 * by_stretch["refused"].mean(), "-o", color="black", markersize=3)
left.set(xlabel="stretch, %", ylabel="relative error", ylim=(0, None))
right.set(xlabel="stretch, %", ylabel="fits refused, %", ylim=(-4, 104))
left.legend()
report.glue_figure("stretched-ring", fig)

# %% [markdown]
# ```{glue:figure} stretched-ring
# :name: fig-stretched-ring
# :alt: Left, the averaged estimate's error rises with the stretch, and crosses the plain one's level line at about 20%. Right, the share of fits that are refused stays near zero up to 30%, and reaches 100% at 60%.
#
# A stretched ring, averaged over the round one's group. Each point is from 30 fits, to 100 samples each; the bands are their
# range.
# ```

# %% tags=["hide-cell"]
means = by_stretch[["plain", "averaged", "refused"]].mean()
report.glue("false-alarms", by_stretch.get_group(0)["refused"].sum())
report.glue("harm", means["averaged"][0.5] / means["plain"][0.5], ".1f")
report.glue("refused", means["refused"][0.5], ".0%")
if run.gives_verdicts:
    helps = means["averaged"] < means["plain"]
    assert helps[0.1] and not helps[0.3] and means["refused"][0.3] < 0.3
    assert means["refused"][0] < 0.05 and means["refused"][0.5] > 0.7

# %% [markdown] tags=["finding"]
# A symmetry that is nearly right still helps: at a stretch of 10%, the noise removed outweighs the bias added. By 30%
# averaging does harm, and the test seldom notices. At 50% the error is {glue:text}`harm` times the plain one, and
# {glue:text}`refused` of the fits are refused. On the round ring, {glue:text}`false-alarms` of the 30 are. So believe a
# refusal, but with few samples take silence for no proof. The symmetry should come from what you know of the problem.

# %% [markdown]
# ## Exercises
#
# **1.** The group is $\{I, -I\}$. What does averaging do to the fitted Gaussian's score,
# $\hat s(x) = -\Sigma^{-1}(x - m)$?
#
# ```{dropdown} Solution
# It gives $\tfrac12\big(\hat s(x) - \hat s(-x)\big) = -\Sigma^{-1} x$. The estimated mean is set to zero, and its
# error is gone. The error of $\Sigma$ is untouched, since this symmetry says nothing about it.
# ```
#
# **2.** Ten particles have 3,628,800 permutations, which are too many. May we average over the ten cyclic shifts
# alone? Over ten permutations drawn at random?
#
# ```{dropdown} Solution
# The shifts form a group, so everything above holds for them. Random permutations do not. Each term
# $R^\top \hat s(Rx)$ still has the same error as $\hat s$, so their mean is no worse, as the square is convex. But it
# is not equivariant, and {eq}`average-error` fails. `Equivariant` refuses such a set.
# ```
#
# **3.** You fit to rotated copies, and let cross-validation choose the smoothing. What must you watch for?
#
# ```{dropdown} Solution
# Hold each sample out together with all its copies. Otherwise a held-out point's copies are among the training rows,
# and the two sets are not independent. The measured loss is then no longer that of new data.
# ```
#
# ## Further reading
#
# {cite:t}`elesedy2021` study averaging over a group in supervised learning, and work out its gain for linear models.
# Instead of averaging afterwards, one can build a network that is equivariant from the start, as {cite:t}`kohler2020`
# do to sample systems of particles.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
