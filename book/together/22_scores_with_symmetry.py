# %% [markdown]
# # Scores with symmetry
#
# A molecule has the same energy however it is turned, and two identical atoms can swap places unnoticed. The estimators of Part III learn
# the score $s(x) = \nabla \log q(x)$ from samples alone, so they must discover all this from the data. If we know that a density is
# symmetric, can we estimate its score from fewer samples?
#
# {cite:t}`shi_talk` leaves open how to use symmetry, and this chapter gives one answer: average any estimate over the symmetries. We prove
# that this can never raise its error.

# %% [markdown] tags=["finding"]
# On two small problems, with 100 samples and settings tuned on the true score, averaging does as much as a few times more data. Simply fitting to
# rotated copies of the samples, where we could afford it, usually does more. And a symmetry that the density lacks can do harm before a test notices.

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
# A kernel estimator learns the score at a point from the samples near it. But suppose that the density $q$ is a ring of eight equal Gaussians.
# Then the samples in one mode also tell us about the other seven, and the estimator makes no use of that.
#
# A rotation or a reflection is an *orthogonal* matrix $R$: it has $R^\top R = I$, and keeps lengths and volumes. It is a **symmetry** of $q$ if
# $q(Rx) = q(x)$ for every $x$. One symmetry after another is again a symmetry. A finite set of them is a **group** $\mathcal G$ if
# the product of any two members is also a member. We write $|\mathcal G|$ for its size. We use two examples:
#
# - **The ring.** Eight Gaussians of std 0.5, on a circle of radius 3. Its group has 8 rotations and 8 reflections.
# - **The particles.** Four particles on a line repel one another, and each is attracted to $-1$ or to $1$. A sample lists their four positions. They are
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
for name, group in GROUPS.items():
    print(f"{name}: {len(group)} matrices of {group.shape[1]} by {group.shape[2]}")

# %% tags=["hide-cell"]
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
# For brevity we say that $R$ *rotates* a point, even when it reflects or permutes.
#
# What does a symmetry of the density say about its score? Take the gradient in $x$ of $\log q(Rx) = \log q(x)$. By the
# chain rule the left side gives $R^\top s(Rx)$, and the right side gives $s(x)$. Multiply both by $R$:
#
# $$
# s(Rx) = R\, s(x).
# $$ (equivariance)
#
# Think of the score as a *vector field*, with an arrow at every point. Rotate the point, and its arrow rotates with it. A field that changes in step
# with its input like this is called **equivariant**. We check it on both examples, with `sample` for exact draws and `true_score` for the gradient of
# the log-density. Points are rows, so $Rx$ is `x @ R.T`.

# %%
for target, group in GROUPS.items():
    x = sample(target, 1)
    for R in group.to(x):
        turned_point, turned_arrow = true_score(target, x @ R.T), true_score(target, x) @ R.T
        assert_close(turned_point, turned_arrow)
    print(f"{target}, with the last R")
    report.numbers(point_turned=turned_point, arrow_turned=turned_arrow)

# %% [markdown]
# (averaging-scores)=
# ## Averaging over the group
#
# An estimate $\hat s$ is not equivariant, since its samples do not lie symmetrically. So each $R$ gives another opinion on the score at $x$: look at
# $Rx$, and rotate the arrow back. We take their mean,
#
# $$
# (P \hat s)(x) = \frac1{|\mathcal G|} \sum_{R \in \mathcal G} R^\top \hat s(Rx).
# $$ (group-average)
#
# The result is equivariant. To see why, put $Qx$ in place of $x$, for some $Q$ in the group, and write $R' = RQ$, so that
# $R^\top = Q R'^\top$. As $R$ runs through the group, so does $R'$, in another order. Therefore
#
# $$
# \begin{aligned}
# (P \hat s)(Qx) &= \frac1{|\mathcal G|} \sum_{R'} Q\, R'^\top \hat s(R'x) \\
# &= Q\, (P \hat s)(x).
# \end{aligned}
# $$
#
# This is why the set must be a group. {class}`~pbnn_core.scores.Equivariant` wraps any estimator in this way. Ours is the {ref}`ν-method <filters>`, which
# is regularised by stopping early: the more steps, the less it smooths.

# %%
samples, group = sample("ring", 100), GROUPS["ring"].to(run.device)
plain = scores.NuMethod(bandwidth=0.5, steps=12).fit(samples)
averaged = scores.Equivariant(plain, group)

x = sample("ring", 200)
assert_close(averaged(x), sum(plain(x @ R.T) @ R for R in group) / len(group))
assert_close(averaged(x @ group[3].T), averaged(x) @ group[3].T)
for name, estimate in {"plain": plain, "averaged": averaged}.items():
    print(f"{name}: relative error {relative_error(estimate(x), true_score('ring', x)):.2f}")

# %% tags=["hide-input"]
points = torch.cartesian_prod(*[torch.linspace(-4.2, 4.2, 17)] * 2)
points = points[torch.cdist(points, centres).amin(1) < 1.05].to(run.device)
fields = {"truth": true_score("ring", points), "plain": plain(points), "averaged": averaged(points)}
titles = ["100 samples", "true score", "plain estimate", "averaged estimate"]
fig, axes = report.figure(2, 2, height=6.4, sharex=True, sharey=True)
axes[0, 0].scatter(*samples.cpu().T, s=14, color=report.COLORS["HMC"], linewidths=0)
for ax, (name, field) in zip(axes.flat[1:], fields.items(), strict=True):
    if name != "truth":
        ax.scatter(*samples.cpu().T, s=8, color=report.COLORS["HMC"], linewidths=0)
    look = {"color": report.COLORS[name], "scale": 6, "scale_units": "xy", "width": 0.007}
    ax.quiver(*points.cpu().T, *field.cpu().T, **look)
for ax, title in zip(axes.flat, titles, strict=True):
    ax.set(xlim=(-4.6, 4.6), ylim=(-4.6, 4.6), xticks=[-3, 0, 3], yticks=[-3, 0, 3], aspect=1)
    ax.set_title(title, size="x-large")
    ax.set_xlabel("$x_1$", size="x-large")
    ax.set_ylabel("$x_2$", size="x-large")
    ax.tick_params(labelsize="x-large")
    ax.label_outer()
report.glue_figure("ring-fields", fig)

# %% [markdown]
# ```{glue:figure} ring-fields
# :name: fig-ring-fields
# :alt: A ring of samples, and three fields of arrows on it. The true arrows point to eight centres. The plain estimate's are uneven, and follow chance clumps of the samples. The averaged ones are regular, like the true ones.
#
# The ring's score, and two estimates from the same samples. The plain one follows their chance clumps.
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
# &\E_q\big[R^\top \hat s(Rx) \cdot g(x)\big] \\
# &\quad = \E_q\big[\hat s(Rx) \cdot g(Rx)\big] \\
# &\quad = \E_q\big[\hat s(x) \cdot g(x)\big].
# \end{aligned}
# $$ (one-term)
#
# The first step moves $R$ across the dot product, and uses $R\, g(x) = g(Rx)$. The second holds because $Rx$ has the same distribution as $x$. Every term
# is thus $\langle \hat s, g \rangle$, and so $\langle \hat s - P \hat s, g \rangle = 0$. What averaging removes is at right angles to every equivariant
# field: $P$ is an *orthogonal projection*.
#
# The error that remains, $P \hat s - s$, is the difference of two equivariant fields, and so is one itself. The old error is the sum of that and the part
# removed, which are perpendicular. By Pythagoras,
#
# $$
# \begin{aligned}
# \|P \hat s - s\|^2 = {} & \|\hat s - s\|^2 \\
# & - \|\hat s - P \hat s\|^2.
# \end{aligned}
# $$ (average-error)
#
# The error falls by exactly the squared size of the part removed. This holds for every estimate, and not just on average. The proof needs only a
# symmetric distribution of $x$, so it is exact on any points together with all their rotated copies.

# %%
copies = (x @ group.mT).flatten(0, 1)
s, before, after = true_score("ring", copies), plain(copies), averaged(copies)


def square(field):
    return field.square().sum(1).mean()


old, removed, new = square(before - s), square(before - after), square(after - s)
report.numbers(old_error=old, removed=removed, difference=old - removed, new_error=new)
assert_close(new, old - removed)
assert new < old

# %% [markdown]
# (worth-of-symmetry)=
# ## How many samples is it worth?
#
# The proof does not say how large the gain is. An estimate has *variance*, the noise from its particular samples, and *bias*, because its regulariser
# smooths it. Smoothing flattens all eight modes alike, so that error is already equivariant, and averaging leaves it. Only the noise shrinks. So the
# averaged estimate should want *less* smoothing than the plain one.
#
# We therefore tune each method for itself, at each number of samples. **The true score chooses its width and steps**, on samples kept for that purpose.
# That is fair between the methods, but you could not do it on real data.
#
# The control is the obvious rival, **data augmentation**: fit the plain estimator to all $|\mathcal G|$ rotated copies of the samples. Its kernel matrix is
# $|\mathcal G|^2$ times as large, so we run it only up to 50 samples.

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

NAMES = {"ring": "a ring of Gaussians", "particles": "four particles"}
LABELS = {"plain": "plain", "averaged": "averaged", "copies": "augmented"}
fig, axes = report.figure(1, 2, height=3.4, sharey=True)
for ax, target in zip(axes, GROUPS, strict=True):
    for method, part in errors[errors["target"] == target].groupby("method", sort=False):
        curve = part.groupby("size")["error"].agg(["mean", "min", "max"])
        look = {"marker": "o", "markersize": 4, "label": LABELS[method]}
        report.band(ax, np.array(curve.index), *np.array(curve).T, method, **look)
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
# :alt: Error against the number of samples, for the ring and the particles. The averaged estimate lies well below the plain one at every size, and the augmented one lower still.
#
# The relative error, which is 1 for an estimate of zero, with every method tuned on the true score. Lines are means over ten seeds, and bands their range.
# ```
#
# Go right from the averaged curve until you meet the plain one: that is how many samples the plain estimator needs to do as well. This number over the
# number used is the **relative efficiency**. If every rotated copy were as good as a new sample, it would be 16 for the ring and 24 for the particles.
# The plain curve ends at 800 samples, and an error below its end counts as 800. That understates augmentation on the ring.

# %% [markdown] tags=["finding"]
# **Averaging is worth a few times the samples, and augmentation is worth more.** With 100 samples and tuning on the truth, averaging has a relative
# efficiency of {glue:text}`worth-ring` on the ring and {glue:text}`worth-particles` on the particles. The second is uncertain: {ref}`its interval <symmetry-efficiency>` reaches below 2.
#
# With 50 samples we can compare the two methods. On the ring, augmentation has {glue:text}`ring-copies` against averaging's {glue:text}`ring-averaged`. On the particles it has
# {glue:text}`particles-copies` against {glue:text}`particles-averaged`.
#
# As expected, the averaged estimate wants less smoothing. At a given width and number of samples, it is best with more steps than the plain one in
# {glue:text}`more-steps` of {glue:text}`tunings` cases.

# %% [markdown]
# (symmetric-hmc)=
# ## A better force for HMC
#
# Does the smaller error help where a score is used? Hamiltonian Monte Carlo (HMC) proposes a move by letting the score push $x$, as a *force*, and then
# accepts or rejects the move by the true density. As {ref}`chapter 15 <gradient-free>` showed, an estimated force still gives correct samples
# {cite:p}`strathmann2015`, and its error costs only rejections. So the share of proposals accepted measures how good a force is.
#
# We fit each force to 100 exact samples. Besides the estimates that were tuned on the truth, we try what you could do without it:
# {func}`~pbnn_core.scores.auto`, which tunes by cross-validation. The controls are no force at all, and a fitted Gaussian's score.

# %% tags=["hide-input"]
SIZE = SIZES["averaged"][-1]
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
accepted = driven.set_index(["target", "force", "seed"])["accepted"].sort_index()
FORCES = {  # each one's label and colour
    "none": ("no force", "data"),
    "Gaussian": ("fitted Gaussian", "Gaussian"),
    "auto": ("cross-validated, plain", "plain"),
    "auto, averaged": ("cross-validated, averaged", "averaged"),
    "tuned, plain": ("tuned on truth, plain", "plain"),
    "tuned, averaged": ("tuned on truth, averaged", "averaged"),
}
fig, axes = report.figure(1, 2, height=3, sharex=True, sharey=True)
for ax, target in zip(axes, GROUPS, strict=True):
    for force, (label, color) in FORCES.items():
        shares = 100 * accepted[target, force]
        ax.barh(label, shares.mean(), xerr=np.nan_to_num(shares.sem()), color=report.COLORS[color])
    ax.axvline(100 * accepted[target, "true"].mean(), color=report.COLORS["truth"], ls=":")
    ax.set(title=target, xlabel="accepted, %", xlim=(0, 105), ylim=(5.6, -0.6))
report.glue_figure("symmetric-forces", fig)

# %% [markdown]
# ```{glue:figure} symmetric-forces
# :name: fig-symmetric-forces
# :alt: Bars of the share of proposals accepted, for six forces on two densities. The fitted Gaussian is little better than no force. Each averaged estimate is ahead of its plain one, and all fall short of the true score.
#
# The share of HMC's proposals that are accepted: means over ten seeds, with their standard errors. The dotted line is the true score's.
# ```

# %% [markdown] tags=["finding"]
# **Averaging helps with or without the truth to tune on.** With cross-validation it raises the share accepted from {glue:text}`accepted-ring-auto` to
# {glue:text}`accepted-ring-auto-averaged` on the ring, and from {glue:text}`accepted-particles-auto` to {glue:text}`accepted-particles-auto-averaged` on the particles.
# A fitted Gaussian is far behind, since these densities have several modes. We did not try augmentation here. Each averaged force costs $|\mathcal G|$ plain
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
# \begin{aligned}
# \delta_i &= f_i(x_i) - \frac1{|\mathcal G|} \sum_R f_i(R x_i), \\
# Z &= \frac{\sum_i \delta_i}{\sqrt{\sum_i \delta_i^2}}.
# \end{aligned}
# $$ (symmetry-test)
#
# If the symmetry holds, each $\delta_i$ has mean zero whatever came before. The terms are then uncorrelated, so $\sum_i \delta_i^2$ estimates the variance of
# their sum. Thus $Z$ is roughly a standard Gaussian, and is rarely above 3. If it does not hold, the samples are nearer to one another than to their copies,
# and $Z$ grows with their number. Here it is for the ring, and for a ring that is stretched by 50% along one axis.


# %%
def Z(x, width=0.7):
    def f(z):
        k = (-((torch.cdist(z, x) / width) ** 2) / 2).exp()
        return k.tril(-1).sum(-1)

    delta = f(x) - f(x @ group.mT).mean(0)
    return delta.sum() / delta.norm()


x = sample("ring", 500)
stretched = x * x.new_tensor([1.5, 1])
print(f"Z is {Z(x):.1f} for the ring, and {Z(stretched):.1f} for the stretched one")
assert Z(x) < 4 < Z(stretched)


# %% tags=["hide-cell"]
def is_refused(x):
    try:
        scores.Equivariant(scores.NuMethod(steps=1), group).fit(x)
    except ValueError as error:
        assert "contradict the symmetry" in str(error)
        return True
    return False


assert is_refused(stretched) and not is_refused(x)

# %% [markdown]
# `Equivariant` runs this test when it is fitted, with seven kernels so as to see both fine and coarse departures. It refuses the group if any $Z$ exceeds about 3.6,
# which a true symmetry should cause at most about once in a thousand fits. Does the refusal come before the
# harm? We stretch the ring by more and more, and keep the settings that were tuned for the round one. To see the harm, we pass `check=False`, which averages
# whatever the test would say.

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
fig.legend(loc="outside upper left", ncols=2)
report.glue_figure("stretched-ring", fig)

# %% [markdown]
# ```{glue:figure} stretched-ring
# :name: fig-stretched-ring
# :alt: Left, the averaged estimate's error rises with the stretch, and crosses the plain one's level line at about 20%. Right, the share of fits that are refused stays near zero up to 30%, and reaches 100% at 60%.
#
# A stretched ring, averaged over the round one's group. Each dot is from 30 fits, to 100 samples each; the bands are their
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
# refusal. But with few samples, passing the test does not show that the symmetry holds.

# %% [markdown]
# ## What to use when
#
# - **Take the symmetry from what you know of the problem,** and not from a test that passed.
# - **If you can afford a kernel fit to $|\mathcal G|$ times the rows,** try augmentation first.
# - **If you cannot, or the estimate is already fitted,** average it with `Equivariant`. That needs no new fit, and it alone comes with a guarantee.
#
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
# **4.** For a network, augmentation costs nothing: rotate each batch by a random member of the group. Train a {ref}`denoising network <denoiser>` on 100
# samples of the ring, without and with it. Does averaging still help afterwards?

# %% tags=["solution"]
torch.manual_seed(seed)
x, z, tau = sample("ring", 100), sample("ring", 1000), 0.25
truth, network_errors = true_score("ring", z), {}
for training in ("plain", "augmented"):
    torch.manual_seed(seed)
    network = pb.mlp(2, 64, 64, 2).to(run.device)
    optimizer = torch.optim.Adam(network.parameters(), 0.005)
    for index in torch.randint(len(group), (run.size(quick=3, full=1500),)).tolist():
        batch = x @ group[index].T if training == "augmented" else x
        noisy = batch + tau * torch.randn_like(batch)
        denoised = noisy + tau**2 * network(noisy)  # so the network's output is the score
        optimizer.zero_grad()
        (denoised - batch).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        alone = relative_error(network(z), truth)
        after = relative_error(sum(network(z @ R.T) @ R for R in group) / len(group), truth)
    network_errors[training] = alone, after
    print(f"{training} training: relative error {alone:.2f}, and {after:.2f} after averaging")
if run.gives_verdicts:
    assert all(after < alone for alone, after in network_errors.values())
    assert network_errors["augmented"][0] < network_errors["plain"][0]

# %% [markdown] tags=["solution"]
# It does. Augmentation makes the network only roughly equivariant, and by {eq}`average-error` averaging can only help. This is one sample and one
# seed, so it cannot say whether augmenting or averaging is the better for a network: repeat it with other seeds to see.

# %% [markdown]
# ## Further reading
#
# {cite:t}`elesedy2021` study averaging over a group in supervised learning, and work out its gain for linear models.
# Instead of averaging afterwards, one can build a network that is equivariant from the start, as {cite:t}`kohler2020`
# do to sample systems of particles.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (symmetry-efficiency)=
# ### The relative efficiency
#
# Each method's bandwidth is one of three, and its number of steps one of ten. The true error chooses them on 400 or more samples that are used for nothing
# else, and on 50 or 75 for augmentation. Each seed's relative efficiency is read off the plain estimator's mean curve in {numref}`fig-symmetry-errors`, and the table
# gives their geometric mean. That curve ends at 800 samples, which caps them.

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
        LABELS[method]: "{:.1f} ({:.1f} to {:.1f})".format(
            *np.exp(report.confidence_interval(np.log(worth(target, method, size))))
        )
        for method in ("averaged", "copies")
        if size in SIZES[method]
    }
title = "Relative efficiency with tuning on the true score, and its 95% interval"
report.table(pd.DataFrame(rows).T.fillna("not run"), title=title)

# %% tags=["hide-cell"]
verdicts = {}
verdicts["worth"] = report.claim(
    run,
    "worth-of-symmetry",
    "With settings tuned on the true score, averaging an estimate over the density's symmetries "
    "lowers its error more than doubling 100 samples does. Its control, data augmentation, was "
    "run only up to 50 samples, where it is worth more.",
    source="book",
    measure="relative efficiency",
    values={NAMES[target]: worth(target, "averaged", SIZE) for target in GROUPS},
    above=2,
    log=True,
    spec=".1f",
)
verdicts["augmentation"] = report.claim(
    run,
    "worth-of-symmetry",
    "With settings tuned on the true score, fitting to symmetric copies of the samples (data "
    "augmentation) gives a lower error than averaging the estimate over the symmetries.",
    source="book",
    measure="relative error, augmented over averaged",
    values={
        f"{NAMES[t]}, {size} samples": error[t, "copies", size] / error[t, "averaged", size]
        for t, size in itertools.product(GROUPS, SIZES["copies"])
    },
    below=1,
    log=True,
)

for target in GROUPS:
    report.glue(f"worth-{target}", gmean(worth(target, "averaged", SIZE)), ".1f")
    for method in ("averaged", "copies"):
        report.glue(f"{target}-{method}", gmean(worth(target, method, SIZES["copies"][-1])), ".1f")
keys = ["target", "size", "bandwidth"]
chosen = tried.loc[tried.groupby([*keys, "method"])["error"].idxmin()]
chosen = chosen.pivot(index=keys, columns="method", values="steps").dropna(subset="averaged")
report.glue("more-steps", (chosen["averaged"] > chosen["plain"]).sum())
report.glue("tunings", len(chosen))
if run.gives_verdicts:
    assert verdicts["augmentation"] == "holds in some cases, unresolved in the rest"
    assert all(2 < gmean(worth(t, "averaged", SIZE)) < len(GROUPS[t]) / 2 for t in GROUPS)
    for target, size in itertools.product(GROUPS, SIZES["copies"]):
        assert gmean(worth(target, "copies", size)) > gmean(worth(target, "averaged", size))
    assert (chosen["averaged"] > chosen["plain"]).mean() > 2 / 3

# %% [markdown]
# (symmetry-forces)=
# ### The forces
#
# Each force drives 100 chains for 10 proposals, each of up to 20 steps of size 0.1. The errors come from other samples than those of
# {numref}`fig-symmetry-errors`, so they differ a little.

# %% tags=["hide-input"]
table = {
    f"{target}: {column}": part.groupby("force", sort=False)[column].agg(report.mean_and_error)
    for target, part in driven.groupby("target", sort=False)
    for column in ("error", "accepted")
}
title = "Each force's relative error, and the share of proposals accepted, ± the standard error"
table = pd.DataFrame(table).rename({force: label for force, (label, _) in FORCES.items()})
report.table(table.rename({"true": "true score"}).rename_axis(None), title=title)

# %% tags=["hide-cell"]
verdicts["hmc"] = report.claim(
    run,
    "symmetric-hmc",
    "When an estimated score drives Hamiltonian Monte Carlo, averaging it over the density's "
    "symmetries gets more proposals accepted.",
    source="book",
    measure="share accepted, averaged less plain",
    values={
        f"{NAMES[t]}, {settings}": accepted[t, after] - accepted[t, before]
        for settings, before, after in [
            ("tuned on the true score", "tuned, plain", "tuned, averaged"),
            ("cross-validated", "auto", "auto, averaged"),
        ]
        for t in GROUPS
    },
    above=0,
)

rate = accepted.groupby(["target", "force"]).mean()
for key, force in {"auto": "auto", "auto-averaged": "auto, averaged"}.items():
    for target in GROUPS:
        report.glue(f"accepted-{target}-{key}", rate[target, force], ".0%")
if run.gives_verdicts:
    assert verdicts["hmc"] == "holds"
    assert all(rate[target, "Gaussian"] < rate[target, "auto"] for target in GROUPS)

# %% [markdown]
# ### The test's kernels
#
# Any kernel will do in {eq}`symmetry-test`. `Equivariant` tries five widths, and also $x \cdot x_j$ and its square, which are quick to see a wrong mean or
# covariance. Its limit on $Z$ allows for trying seven. The test needs no fit, so it also sees what a smooth estimator would miss.
#
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
