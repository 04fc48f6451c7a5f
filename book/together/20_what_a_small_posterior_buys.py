# %% [markdown]
# # What a small posterior buys
#
# Is there any reason to make only some weights Bayesian? Part I found none. A mean-field tenth saved little time or memory, and on a small network a {ref}`Laplace posterior <linearised-posterior>` can simply take all the weights.
#
# But a network of millions of weights leaves no such choice. This chapter shows why a *random* subset can speak for the whole network, and tests on two large classifiers whether it does better than cheaper tricks. You need only Part I.

# %% [markdown] tags=["finding"]
# On an image classifier it does: with 1,000 of a million weights it beats every cheaper method on corrupted images, though mostly on one kind of corruption. On a language model it does no better than softening all predictions alike.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
downloads = ["mnist", "fashion_mnist", "vader"]

# %% tags=["hide-cell"]
import copyreg
import importlib
import itertools
import math
import os
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import metrics, report

run = pb.runs.start(profile, device, seed)

# %% [markdown]
# (subset-kernel)=
# ## Why a random subset can stand for all the weights
#
# A poll of a thousand people can speak for a country, because the quantity of interest is a sum over people. The same holds here: the band depends on the weights only through sums with one term a weight.
#
# Our example is the paper's network, trained on one of the {ref}`reference problems <exact-references>`. We need its Jacobian $J(x)$, the derivatives of the output in the $P$ weights, at the $N$ training inputs and at new ones.

# %%
problem = metrics.ReferencePosterior.load("f3", seed=0)
small = problem.network().double()
given = {"prior": pb.GaussianPrior(1.0), "likelihood": pb.GaussianLikelihood(0.5), "seed": seed}
tenth = pb.PartialBayes(small, fraction=0.1, inference="laplace", **given)
steps = run.size(quick=3, full=2000)
pb.fit(tenth, problem.x, problem.y, steps=steps, schedule="cosine", seed=seed, progress=False)
mode = {name: mean[0] for name, (mean, _) in tenth.posterior().items()}


def jacobian(x):
    parts = torch.func.jacrev(torch.func.functional_call, argnums=1)(small, mode, x.double())
    return torch.cat([part.flatten(1) for part in parts.values()], 1)


J, J_new = jacobian(problem.x), jacobian(problem.inputs)
N, P = J.shape
print(f"{N} points, {P} weights")

# %% [markdown]
# Now forget the weights, and look at the function. Before any data, the weights' change $\delta$ in {eq}`linearised-network` has covariance $v I$. So the function's values at two inputs have the covariance
#
# $$
# k(x, x') = \sum_{i=1}^P v\, J_i(x) J_i(x').
# $$ (tangent-kernel)
#
# This is the *tangent kernel* {cite:p}`jacot2018`. It is large if the same weights move the output at $x$ and at $x'$, so that data at one tell us about the other.
#
# The function's values and the targets are jointly Gaussian. For such variables, observing $B$ lowers the variance of $A$ by $\operatorname{Cov}(A, B) \Var(B)^{-1} \operatorname{Cov}(B, A)$. Let $A$ be $f(x)$, and $B$ the targets at the
# training inputs $X$, whose covariance is $C = k(X, X) + \sigma_y^2 I$. We get the variance of {eq}`laplace-covariance` in a second form:
#
# $$
# \begin{aligned}
# \Var f(x) &= k(x, x) \\
# &\quad - k(x, X)\, C^{-1}\, k(X, x).
# \end{aligned}
# $$ (kernel-variance)
#
# We check it against the package, on the package's random tenth $S$.


# %%
def kernel_variance(S, v):  # over the weights S, with the prior variance v
    train, new = v**0.5 * J[:, S], v**0.5 * J_new[:, S]
    C, k_xX = train @ train.T + 0.5**2 * torch.eye(N), new @ train.T
    a = torch.linalg.solve(C, k_xX.T).T
    return new.square().sum(1) - (a * k_xX).sum(1)


S = torch.cat([std.flatten() for _, std in tenth.posterior().values()]) > 0
ours = kernel_variance(S, v=P / int(S.sum())).sqrt()
packaged = tenth.predict(problem.inputs).epistemic_std[:, 0]
print(f"std in the gap: by the kernel {ours[71]:.3f}, by the package {packaged[71]:.3f}")
assert_close(ours, packaged, rtol=1e-4, atol=0)

# %% [markdown]
# This form inverts an $N \times N$ matrix, whatever the number of weights. With 32 points, it handles all 1,761 weights in a smaller matrix than the tenth's $176 \times 176$. **So a subset can pay only if points and weights are both many.**
#
# It also shows that a subset gives the right band if it has the right kernel. Its kernel has only $K$ of the $P$ terms, and the pollster's remedy is to let each respondent count for many. If weight $i$ enters the subset with
# probability $p_i$, give it the prior variance $\sigma_0^2 / p_i$. The two factors cancel, so the subset's kernel $k_S$ is *unbiased*, or right on average over subsets:
#
# $$
# \begin{aligned}
# \E\, k_S(x, x') &= \sum_{i=1}^P p_i\, \frac{\sigma_0^2}{p_i} J_i(x) J_i(x') \\
# &= k(x, x').
# \end{aligned}
# $$ (unbiased-kernel)
#
# For a uniform choice $p_i = K/P$, which gives the {ref}`rescaled prior of chapter 6 <random-subset>`. To check it exactly, pretend that the network has only ten weights, and average over all 210 subsets of four.

# %%
ten = list(range(10))
fours = [list(four) for four in itertools.combinations(ten, 4)]
average = torch.stack([10 / 4 * J[:, S] @ J[:, S].T for S in fours]).mean(0)
kernel = J[:, ten] @ J[:, ten].T
print(
    f"k(x, x) at the first point: mean over subsets {average[0, 0]:.2f}, whole {kernel[0, 0]:.2f}"
)
assert_close(average, kernel)

# %% [markdown]
# This gives the paper's idea a precise form: *a random share of the weights has, on average, the whole linearised network's prior*. A fixed choice, such as the last layer, has no such guarantee.
#
# (subset-shortfall)=
# ## On average, a subset is too sure of itself
#
# The variance {eq}`kernel-variance` is not linear in the kernel, so an unbiased kernel does not give an unbiased variance. To see which way it errs, guess $f(x)$ by a weighted sum $a^\top y$ of the targets, both measured from their prior means.
# The expected squared error is
#
# $$
# \begin{aligned}
# e(a, k) &= k(x, x) - 2 a^\top k(X, x) \\
# &\quad + a^\top C\, a.
# \end{aligned}
# $$ (guess-error)
#
# It is least at $a^* = C^{-1} k(X, x)$, where it equals {eq}`kernel-variance`. So the posterior variance is the error of the best guess.
#
# A subset's own best guess does at least as well under $k_S$ as $a^*$ does. And for a fixed $a$, the error *is* linear in the kernel, so the average over subsets turns $k_S$ into $k$:
#
# $$
# \begin{aligned}
# \E \Var_S f(x) &= \E \min_a e(a, k_S) \\
# &\le \E\, e(a^*, k_S) \\
# &= e(a^*, k) = \Var f(x).
# \end{aligned}
# $$ (subset-bias)
#
# A rescaled subset thus underestimates the variance on average, though a single one may overshoot. Without rescaling, *every* subset is too sure, since fixing weights only removes variance from every guess's error.

# %%
of_ten = kernel_variance(ten, v=1)
rescaled = torch.stack([kernel_variance(S, v=10 / 4) for S in fours])
unscaled = torch.stack([kernel_variance(S, v=1) for S in fours])
for name, variance in {"all ten": of_ten, "rescaled": rescaled, "not rescaled": unscaled}.items():
    print(f"{name}: mean variance in the gap {variance[..., 71].mean():.3f}")
assert (rescaled.mean(0) <= of_ten).all() and (rescaled > of_ten).any()
assert (unscaled <= of_ten + 1e-9).all()

# %% [markdown]
# The shortfall vanishes if $k_S$ is always near $k$. A poll is accurate when it asks many people, whatever the size of the country.

# %% tags=["hide-input"]
at, whole, gap = 15 * problem.inputs, kernel_variance(slice(None), v=1), problem.regions["gap"]
fig, axes = report.figure(1, 2, height=3.3, sharey=True)
for ax, K in zip(axes, (18, 176), strict=True):
    chosen = [torch.randperm(P)[:K] for _ in range(run.size(quick=2, full=100))]
    rescaled, unscaled = (torch.stack([kernel_variance(S, v) for S in chosen]) for v in (P / K, 1))
    ax.plot(at, rescaled[:20].sqrt().T, color="0.85", linewidth=0.6)
    ax.plot(at, whole.sqrt(), color=report.COLORS["truth"], label="all weights")
    ax.plot(at, rescaled.mean(0).sqrt(), color=report.COLORS["Laplace"], label="rescaled")
    ax.plot(at, unscaled.mean(0).sqrt(), "--", color=report.COLORS["sampled"], label="not rescaled")
    ax.set(title=f"{K} of {P:,} weights", xlabel="$x$", xlim=(-15, 15))
axes[0].set(ylabel="std of $f(x)$", ylim=(0, 1.3 * whole[gap].max().sqrt()))
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
report.glue_figure("subsets", fig)

kept_in_gap = [(v.mean(0) / whole).sqrt()[gap].mean() for v in (rescaled, unscaled)]
report.glue("kept-rescaled", kept_in_gap[0], ".0%")
report.glue("kept-unscaled", kept_in_gap[1], ".0%")
if run.gives_verdicts:
    assert kept_in_gap[0] > 0.75 and kept_in_gap[0] > kept_in_gap[1] + 0.2

# %% [markdown]
# ```{glue:figure} subsets
# :name: fig-subsets
# :alt: Two panels of the std against the input, each with a peak in the gap. With 18 weights both subset curves are far below that for all weights. With 176 the rescaled curve is close to it, and the one without rescaling reaches about half of its peak.
#
# The std of the Laplace posterior. The coloured curves are the root of the mean variance over 100 random subsets. Grey lines are single rescaled subsets.
# ```

# %% [markdown] tags=["finding"]
# With 176 weights the shortfall is small, provided that we rescale. In the gap a random tenth has {glue:text}`kept-rescaled` of the whole network's std, against {glue:text}`kept-unscaled` without rescaling.

# %% [markdown]
# ## Softening a classifier's prediction
#
# For a large network we have no exact posterior to compare with. But we can ask what a posterior is for: a classifier should be less sure of inputs that are unlike its training data. Such a change in the inputs is called a *shift*.
#
# A classifier's outputs are *logits* $f(x)$, and its probabilities are proportional to $e^{f(x)}$, which is called the *softmax*. The simplest cure for overconfidence is *temperature scaling* {cite:p}`guo2017`: divide all logits by one number $T$, chosen on held-out *validation* data.
#
# A Laplace posterior makes the logits Gaussian. If each has variance $s^2(x)$ after the division by $T$, averaging the softmax over them gives, approximately,
#
# $$
# \begin{gathered}
# p(y \mid x) = \operatorname{softmax}\big(f(x) / T(x)\big), \\
# T(x) = T \sqrt{1 + \pi s^2(x) / 4}.
# \end{gathered}
# $$ (softened-softmax)

# %%
logits, s = torch.tensor([2.0, 0.0]), 1.5  # two classes, and T = 1
averaged = (logits + s * torch.randn(100_000, 2)).softmax(1).mean(0)[0]
softened = (logits / math.sqrt(1 + math.pi * s**2 / 4)).softmax(0)[0]
print(f"plain {logits.softmax(0)[0]:.2f}, averaged {averaged:.2f}, formula {softened:.2f}")
assert abs(averaged - softened) < 0.015

# %% [markdown]
# The package takes one $s^2(x)$ for all classes, from the variance of the likeliest class's lead over the others. So the posterior acts as *a temperature that depends on the input*. It never changes the likeliest class, and it can beat
# temperature scaling only if $s^2(x)$ is larger where the network is more often wrong.
#
# (at-scale)=
# ## Does a subset pay on large networks?
#
# We train two networks in the ordinary way, each with three seeds ({ref}`details <at-scale-settings>`).
#
# - **Images.** A convolutional network of a million weights names the garments of Fashion-MNIST. The shifted test images are corrupted in four ways.
# - **Texts.** MiniLM {cite:p}`wang2020`, a language model, has already been trained on general text. We train 10.8 million of its weights further, to say whether a sentence from a film review is positive {cite:p}`hutto2014`. The shifted sentences come from product
#   reviews, editorials and tweets.


# %% tags=["hide-cell"]
clock = time.process_time if run.device.type == "cpu" else time.perf_counter


def shuffled(*columns):
    """The same order for every seed, so that all networks share their validation rows."""
    order = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0))
    return [column[order] for column in columns]


def pixels(name, part):
    if run.gives_verdicts:
        x, y = pb.datasets.load(name, part=part)
    else:  # a few bundled digits stand in for each set
        start = 24 * (len(name) + len(part))
        x, y = (column[start : start + 24] for column in pb.datasets.load("mnist_5k"))
    return shuffled(torch.tensor(x)[:, None] / 255, torch.tensor(y))


def corrupted(x):
    """Each quarter of the images suffers in one way."""
    noisy, blurred, faint, moved = x.tensor_split(4)
    static = torch.randn(noisy.shape, generator=torch.Generator().manual_seed(0))
    return {
        "noisy": (noisy + 0.2 * static).clamp(0, 1),
        "blurred": nn.functional.avg_pool2d(blurred, 5, stride=1, padding=2),
        "faint": 0.3 * faint + 0.2,
        "moved": moved.roll((2, 2), (2, 3)),
    }


def image_rows():
    (x, y), (x_test, y_test) = pixels("fashion_mnist", "train"), pixels("fashion_mnist", "test")
    held = run.size(quick=8, full=2000)
    rows = {"train": (x[held:], y[held:]), "validation": (x[:held], y[:held])}
    rows["familiar"] = x_test, y_test
    for (kind, x), y in zip(corrupted(x_test).items(), y_test.tensor_split(4), strict=True):
        rows[kind] = x, y
    return rows | {"foreign": [column[:held] for column in pixels("mnist", "test")]}


def tokens():
    """For each corpus: its texts as token numbers, padded with 0, and whether each is positive."""
    if not run.gives_verdicts:
        x = torch.randint(1, 20, (4, 32, 5), generator=torch.Generator().manual_seed(0))
        return dict(zip(CORPORA, zip(x, x[..., 0] % 2, strict=True), strict=True))
    from transformers import AutoTokenizer

    texts, rating = pb.datasets.load("vader", as_frame=True)
    how = {"padding": "max_length", "truncation": True, "max_length": 48, "return_tensors": "pt"}
    x = AutoTokenizer.from_pretrained(MINILM)(texts["text"].tolist(), **how)["input_ids"]
    y, kept = torch.tensor(rating.to_numpy() > 0).long(), (rating != 0) & ~texts.duplicated()
    rows = {name: texts.index[kept & (texts["corpus"] == name)].tolist() for name in CORPORA}
    return {name: shuffled(x[each], y[each]) for name, each in rows.items()}


def text_rows():
    corpora, held = tokens(), run.size(quick=8, full=1000)
    parts = (column.tensor_split([held, 2 * held]) for column in corpora.pop("films"))
    rows = dict(zip(["validation", "familiar", "train"], zip(*parts, strict=True), strict=True))
    each = run.size(quick=4, full=500, paper=5000)
    return rows | {name: (x[:each], y[:each]) for name, (x, y) in corpora.items()}


def batches(x, y, size=None):
    """Texts of about one length share a batch, which is then padded no more than it must be."""
    if x.is_floating_point():
        parts = torch.arange(len(x)).split(size or 128)
        return [(x[part].to(run.device), y[part].to(run.device)) for part in parts]
    lengths = x.count_nonzero(1)
    parts = lengths.argsort(stable=True).split(size or 32)
    return [(x[p, : lengths[p].max()].to(run.device), y[p].to(run.device)) for p in parts]


def image_network():
    first, second, hidden = run.size(quick=(2, 2, 8), full=(32, 64, 320))
    return nn.Sequential(
        *(nn.Conv2d(1, first, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(first, second, 4, stride=2, padding=1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(49 * second, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
    )


def half_precision():
    """It is three times as fast on processors that have it, and very slow on others."""
    is_fast = run.device.type == "cuda" or torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.autocast(run.device.type, torch.bfloat16, enabled=is_fast and run.gives_verdicts)


class MiniLM(nn.Module):
    def __init__(self):
        super().__init__()
        from transformers import AutoModelForSequenceClassification

        self.model = AutoModelForSequenceClassification.from_pretrained(MINILM)
        self.model.bert.embeddings.requires_grad_(False)

    def forward(self, x):
        with half_precision():
            return self.model(input_ids=x, attention_mask=x != 0).logits.float()


def text_network():
    if run.gives_verdicts:
        return MiniLM()
    embedding = nn.Embedding(20, 4).requires_grad_(False)
    return nn.Sequential(embedding, nn.Linear(4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(20, 2))


def trained_once(name, model, loss, rows, epochs, rate):
    """The model and the seconds that its training took. A large one is kept in a folder, which
    you must empty if you change the data or this function."""
    folder = Path(os.environ.get("PBNN_NETWORKS", "_build/networks"))
    path = folder / f"{name}-{len(rows[0])}-{epochs}-{rate}.pt"
    if run.gives_verdicts and path.exists():
        state, seconds = torch.load(path, map_location=run.device)
        model.load_state_dict(state)
        return model.eval(), seconds
    began, steps = clock(), []
    for _ in range(math.ceil(epochs)):
        order = torch.randperm(len(rows[0]))
        epoch = batches(*(column[order] for column in rows))
        steps += [epoch[i] for i in torch.randperm(len(epoch))]
    steps = steps[: math.ceil(epochs * len(epoch))]
    optimiser = torch.optim.AdamW(model.train().parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, len(steps), pct_start=0.1)
    for x, y in steps:
        with half_precision():
            value = loss(x, y)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        schedule.step()
    seconds = clock() - began
    if run.gives_verdicts:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save((model.state_dict(), seconds), draft := path.with_suffix(f".{os.getpid()}"))
        draft.replace(path)
    return model.eval(), seconds


def plain_network(setting, seed):
    build, *recipe = RECIPES[setting]
    torch.manual_seed(seed)
    network = build().to(run.device)

    def loss(x, y):
        return nn.functional.cross_entropy(network(x), y)

    return trained_once(f"{setting}-{seed}", network, loss, ROWS[setting]["train"], *recipe)


def mean_field_network(setting, seed):
    build, *recipe = RECIPES[setting]
    if setting == "texts":  # to save time, it goes on from the fine-tuned network
        start, recipe = plain_network(setting, seed)[0].train(), (0.5, 2e-5)
    torch.manual_seed(seed)
    options = {"inference": "mean_field", "likelihood": pb.CategoricalLikelihood(), "seed": seed}
    model = pb.PartialBayes(start if setting == "texts" else build(), fraction=0.1, **options)
    rows = ROWS[setting]["train"]

    def loss(x, y):
        return model.loss(x, y, dataset_size=len(rows[0])) / len(rows[0])

    return trained_once(f"{setting}-{seed}-mean-field", model.to(run.device), loss, rows, *recipe)


# A sweep pickles its function for other processes, and torch.backends does not say how.
copyreg.pickle(type(torch.backends), lambda module: (importlib.import_module, (module.__name__,)))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CORPORA = ["films", "products", "editorials", "tweets"]
ROWS = {"images": image_rows(), "texts": text_rows()}
RECIPES = {  # the network, its epochs, and its largest learning rate
    "images": (image_network, run.size(quick=2, full=8), 2e-3),
    "texts": (text_network, 2, 1e-4),
}

# %% tags=["hide-input"]
image = ROWS["images"]["familiar"][0][:1]
examples = {"familiar": image} | corrupted(image.expand(4, -1, -1, -1))
fig, axes = report.figure(1, 5, height=1.6)
for ax, (name, example) in zip(axes, examples.items(), strict=True):
    ax.imshow(example[0, 0], cmap="gray", vmin=0, vmax=1)
    ax.set_title(name)
    ax.set_axis_off()
report.glue_figure("corruptions", fig)

# %% [markdown]
# ```{glue:figure} corruptions
# :name: fig-corruptions
# :alt: One garment five times: as it is, with noise, blurred, with low contrast, and moved by two pixels.
#
# A test image, and its four corruptions.
# ```
#
# Against a Laplace posterior over **1,000 random weights** we set:
#
# - **Highest temperature**, the dullest control. It softens all predictions as far as the validation data allow.
# - **Last layer:** a Laplace posterior over that layer.
# - **KFAC** {cite:p}`ritter2018`: a Laplace posterior over all the layers. It ignores correlations between layers, and builds each layer's precision from two small matrices.
# - **Mean-field 10%:** the paper's method.
# - **Three networks:** a plain ensemble.
#
# Each method has a dial for how much it softens: for Laplace, the prior's variance. Validation data are familiar, so they cannot show a gain under shift. We therefore turn every dial as far as does
# no clear harm there, with the best $T$ for each setting. The package does this when you call `condition(train, validation=held_out)`.
#
# We score by the negative log-likelihood (NLL) of the true class, in nats, and report each method's gain over temperature scaling.


# %% tags=["hide-cell"]
def layer_terms(network, x):
    """The logits; the Fisher information in their margin; and for each linear or convolutional
    layer its inputs and the margin's gradient at its outputs, each [rows, positions, units]."""
    layers, calls = [m for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d)], []
    hooks = [m.register_forward_hook(lambda *call: calls.append(call)) for m in layers]
    with torch.enable_grad():
        f = network(x)
    for hook in hooks:
        hook.remove()
    p, top = f.detach().softmax(1).max(1, keepdim=True)
    slope = (-f.detach().scatter(1, top, -torch.inf).softmax(1)).scatter(1, top, 1.0)
    length, terms = slope.norm(dim=1, keepdim=True), []
    gradients = torch.autograd.grad(f, [result for *_, result in calls], slope / length)
    for (layer, (a,), _), g in zip(calls, gradients, strict=True):
        if isinstance(layer, nn.Conv2d):
            a = nn.functional.unfold(a, layer.kernel_size, 1, layer.padding, layer.stride).mT
            g = g.flatten(2).mT
        a = nn.functional.pad(a.detach(), (0, 1), value=1)  # the bias's input
        terms.append([each.reshape(len(x), -1, each.shape[-1]).to(f) for each in (a, g)])
    return f.detach(), p * (1 - p) * length**2, terms


def kfac(network, setting, seed):
    """A layer's curvature is taken to be the Kronecker product of its inputs' second moments, A,
    and its gradients', G. A quarter of the training rows estimates them."""
    x, y = (column[::4] for column in ROWS[setting]["train"])
    A, G, positions = defaultdict(int), defaultdict(int), defaultdict(int)
    for batch, _ in batches(x, y):
        _, fisher, terms = layer_terms(network, batch)
        for i, (a, g) in enumerate(terms):
            a, g = a.flatten(0, 1), (g * fisher[..., None].sqrt()).flatten(0, 1)
            A[i], G[i], positions[i] = A[i] + a.T @ a, G[i] + 4 * g.T @ g, positions[i] + len(a)
    spectra = [[*torch.linalg.eigh(A[i] / positions[i]), *torch.linalg.eigh(G[i])] for i in A]

    def variances(x, inverses):  # a column for each prior; the eigenvectors make Sigma diagonal
        f, _, terms = layer_terms(network, x)
        v = 0
        for (a, g), (_, U, _, V), inverse in zip(terms, spectra, inverses, strict=True):
            if a.shape[1] == 1:  # a row's Jacobian is then one outer product
                v += (((g[:, 0] @ V).square() @ inverse) * (a[:, 0] @ U).square()).sum(2)
                continue
            with half_precision():
                squares = ((g @ V).mT @ (a @ U)).square_().flatten(1)
                v += (squares @ inverse.flatten(1).T).T.to(f)
        return f, v

    def with_widths(widths):
        eigenvalues = (of_G.clamp_min(0).outer(of_A.clamp_min(0)) for of_A, _, of_G, _ in spectra)
        prior = widths.view(-1, 1, 1) / typical
        inverses = [prior / (1 + prior * each) for each in eigenvalues]

        def logits(x):
            f, v = variances(x, inverses)
            return (f / (1 + torch.pi / 4 * v[..., None]).sqrt())[:, None]

        return logits

    ones = [U.new_ones(1, len(V), len(U)) for _, U, _, V in spectra]
    some = batches(*(column[:128] for column in ROWS[setting]["validation"]))
    typical = torch.cat([variances(batch, ones)[1] for batch, _ in some], 1).median()
    return with_widths, VARIANCES, sum(t.nbytes for each in spectra for t in each), 0


def stretched(draw):
    """A method that draws logits gets a width too: a factor on their spread around their mean."""

    def with_widths(widths):
        return lambda x: (f := draw(x)).mean(0) + widths.view(-1, 1, 1, 1) * (f - f.mean(0))

    return with_widths


def size_of(model):
    return sum(t.nbytes for t in (*model.parameters(), *model.buffers()))


def ensemble(network, setting, seed):
    others = [plain_network(setting, other) for other in THREE if other != seed]
    members = [network, *(member for member, _ in others)]
    kept = sum(p.nbytes for member in members[1:] for p in member.parameters() if p.requires_grad)
    draw = stretched(lambda x: torch.stack([member(x) for member in members]))
    return draw, VARIANCES.sqrt(), kept, sum(seconds for _, seconds in others)


def mean_field(network, setting, seed):
    model, seconds = mean_field_network(setting, seed)
    torch.manual_seed(seed)
    draw = stretched(lambda x: model(x, run.size(quick=2, full=5, paper=30))[:, 0])
    return draw, VARIANCES.sqrt(), size_of(model) - size_of(network), seconds


def tuned(with_widths, widths, setting, temperatures):
    """The package's rule. Each width gets its best temperature, and we take the widest whose
    validation NLL, plus a standard error, is within 0.003 of the best."""
    rows, logits = batches(*ROWS[setting]["validation"]), with_widths(widths.to(run.device))
    f = torch.cat([logits(x) for x, _ in rows], 2)  # [widths, draws, rows, classes]
    y, found = torch.cat([y for _, y in rows]), []
    for each in f:
        losses = torch.stack([nll(log_mean_softmax(each / T), y) for T in temperatures])
        best = losses.mean(1).argmin()
        found.append((losses[best], temperatures[best]))
    harm = torch.stack([loss for loss, _ in found])
    harm = harm - harm[harm.mean(1).argmin()]
    widest = int((harm.mean(1) + harm.std(1) / len(y) ** 0.5 <= 0.003).nonzero().max())
    logits, T = with_widths(widths[[widest]].to(run.device)), found[widest][1]
    return lambda rows: torch.cat([log_mean_softmax(logits(x)[0] / T) for x, _ in rows])


def log_mean_softmax(f):
    return f.log_softmax(-1).logsumexp(0) - math.log(len(f))


def nll(log_p, y):
    return nn.functional.nll_loss(log_p, y, reduction="none")


def scored(predict, setting):
    """``predict`` gives the log-probabilities of the classes for a list of batches."""
    row, entropy = {}, {}
    for name in [name for name in ROWS[setting] if name not in ("train", "validation")]:
        rows = batches(*ROWS[setting][name])
        log_p, y = predict(rows), torch.cat([y for _, y in rows])
        entropy[name] = torch.special.entr(log_p.exp()).sum(1).cpu()
        if name != "foreign":
            row[f"NLL, {name}"] = nll(log_p, y).mean().item()
            row[f"accuracy, {name}"] = (log_p.argmax(1) == y).double().mean().item()
    if "foreign" in entropy:
        is_foreign = [0] * len(entropy["familiar"]) + [1] * len(entropy["foreign"])
        row["AUROC"] = roc_auc_score(
            is_foreign, torch.cat([entropy["familiar"], entropy["foreign"]])
        )
    return row


def rival_at_scale(setting, method, seed):
    (network, _), temperatures = plain_network(setting, seed), TEMPERATURES
    if method in BUILT_HERE:
        began = clock()
        with_widths, widths, kept, training = BUILT_HERE[method](network, setting, seed)
        if training:  # it has only loaded its networks, or trained them
            began = clock() - training
    else:  # these widths are temperatures
        began, kept, widths = clock(), 0, TEMPERATURES if "highest" in method else torch.ones(1)
        temperatures = temperatures if method == "temperature" else [1]

        def with_widths(widths):
            return lambda x: network(x) / widths.view(-1, 1, 1, 1)

    with torch.no_grad():
        row = scored(tuned(with_widths, widths, setting, temperatures), setting)
    return row | {"seconds": clock() - began, "MB": kept / 1e6}


THREE = range(seed, seed + run.size(quick=2, full=3))
VARIANCES = torch.tensor([0, *(10 ** (half / 2) for half in range(-4, 7))])
TEMPERATURES = torch.logspace(-2, 1, run.size(quick=7, full=301)).to(run.device)
BUILT_HERE = {"KFAC": kfac, "mean-field 10%": mean_field, "three networks": ensemble}


def laplace_at_scale(setting, method, seed):
    network, _ = plain_network(setting, seed)
    train, validation = (batches(*ROWS[setting][part]) for part in ("train", "validation"))
    began = clock()
    model = pb.PartialBayes(network, seed=seed, **SUBSETS[method])
    model.condition(loader(train), validation=loader(validation), seed=seed, progress=False)
    row = scored(lambda rows: model.predict(loader(rows)).mean.log(), setting)
    return row | {"seconds": clock() - began, "MB": (size_of(model) - size_of(network)) / 1e6}


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


COUNT = run.size(quick=10, full=1000)
SUBSETS = {
    "last layer": {"select": "last_layer"},
    "random 1,000": {"count": COUNT},
    "importance 1,000": {"count": COUNT, "select": "importance"},
}
grid = {"setting": list(ROWS), "method": list(SUBSETS)}
subsets = pb.runs.sweep(
    laplace_at_scale, grid, seeds=THREE, name="subsets-at-scale", timings=["seconds"]
)
grid = [
    {"setting": setting, "method": method, "seed": each}
    for setting in ROWS
    for method in ["plain network", "temperature", "highest temperature", *BUILT_HERE]
    for each in (THREE[:1] if method == "three networks" else THREE)
]
rivals = pb.runs.sweep(rival_at_scale, grid, name="rivals-at-scale", timings=["seconds"])

# %% tags=["hide-input"]
large = pd.concat([rivals, subsets], ignore_index=True)
SHIFTS = {"images": ["noisy", "blurred", "faint", "moved"], "texts": CORPORA[1:]}
large = large.rename(columns=lambda name: name.removeprefix("NLL, "))
large["shifted"] = large[SHIFTS["images"] + SHIFTS["texts"]].mean(axis=1)
means = large.groupby(["setting", "method"]).mean()
STYLES = {  # a colour of the book's, and a marker
    "temperature": ("plain", "o"),
    "highest temperature": ("truth", "^"),
    "last layer": ("last layer", "s"),
    "random 1,000": ("random", "*"),
    "importance 1,000": ("biases", "P"),
    "KFAC": ("Laplace", "D"),
    "mean-field 10%": ("BNN", "v"),
    "three networks": ("NN ensemble", "X"),
}


def by_seed_of(setting, column):
    """A column for each method. The one ensemble stands against every seed."""
    rows = large[large["setting"] == setting]
    return rows.pivot(index="seed", columns="method", values=column).ffill()


LECTURE = ["random 1,000", "highest temperature", "last layer", "KFAC", "mean-field 10%"]
fig, axes = report.figure(1, 2, height=3, sharey=True)
for ax, setting in zip(axes, ROWS, strict=True):
    shifted = by_seed_of(setting, "shifted")
    for method in [*LECTURE, "three networks"]:
        gain = shifted["temperature"] - shifted[method]
        error = gain.sem() if method in LECTURE else None
        ax.barh(
            method, gain.mean(), xerr=error, color=report.COLORS[STYLES[method][0]], ecolor="0.6"
        )
    ax.axvline(0, color="0.6", linewidth=0.8)
    ax.set_title(setting.capitalize())
axes[0].invert_yaxis()
fig.supxlabel("gain under shift, nats", fontsize="medium")
report.glue_figure("under-shift", fig)

fig, ax = report.figure(height=2.6)
for kind in ["familiar", *SHIFTS["images"]]:
    losses = by_seed_of("images", kind)
    gain = losses["highest temperature"] - losses["random 1,000"]
    ax.bar(kind, gain.mean(), yerr=gain.sem(), color=report.COLORS["random"])
ax.axhline(0, color="0.6", linewidth=0.8)
ax.set_ylabel("gain, nats")
report.glue_figure("by-corruption", fig)

# %% [markdown]
# ```{glue:figure} under-shift
# :name: fig-under-shift
# :alt: Two panels of six bars. On images the random subset has the longest bar. On texts all gains are below 0.02, and the highest temperature is best.
#
# How far each method's NLL on the shifted inputs lies below temperature scaling's. Grey lines are standard errors over three seeds. The two panels have different scales.
# ```
#
# ```{glue:figure} by-corruption
# :name: fig-by-corruption
# :alt: Five bars. Those for familiar, noisy and blurred images are near zero, that for moved images is small, and that for faint images is large.
#
# Where the random subset's gain over the highest temperature comes from.
# ```


# %% tags=["hide-cell"]
def lead(setting, column):
    """For each seed, how far the random subset is below the best rival that costs no more."""
    cost = means.loc[setting, run.size(quick=["MB"], full=["seconds", "MB"])]
    is_cheap = (cost <= 1.25 * cost.loc["random 1,000"]).all(axis=1).drop("random 1,000")
    losses = by_seed_of(setting, column)
    return losses[losses.mean()[is_cheap[is_cheap].index].idxmin()] - losses["random 1,000"]


NAMED = {"random": "random 1,000", "highest": "highest temperature", "last": "last layer"}
for setting, (key, method) in itertools.product(ROWS, NAMED.items()):
    report.glue(f"{setting}-{key}", means.loc[(setting, method), "shifted"], ".2f")
    if setting == "images":
        report.glue(f"auroc-{key}", means.loc[(setting, method), "AUROC"], ".2f")
gains = means.loc["images"].loc["highest temperature"] - means.loc["images"].loc["random 1,000"]
report.glue("gain-without-faint", gains[["noisy", "blurred", "moved"]].mean(), ".2f")
if run.profile == "full":
    images, texts = means.loc["images"], means.loc["texts"]
    assert lead("images", "shifted").min() > 0.1 and abs(lead("texts", "shifted").mean()) < 0.02
    assert min(lead(setting, "familiar").mean() for setting in ROWS) > -0.005
    assert images["shifted"].idxmin() == "random 1,000" and images["faint"].min() > math.log(10)
    assert gains[["noisy", "blurred"]].max() < 0.01 and gains["moved"] > 0.05
    assert np.ptp(images.loc[["random 1,000", "importance 1,000", "KFAC"], "AUROC"]) < 0.03
    assert images["familiar"].idxmin() == texts["familiar"].idxmin() == "three networks"
    assert texts["shifted"].min() > texts.loc["highest temperature", "shifted"] - 0.005

# %% [markdown] tags=["finding"]
# **On images, the random subset pays.** Under shift its NLL is {glue:text}`images-random`, against {glue:text}`images-highest` for the highest temperature and {glue:text}`images-last` for the last layer. No costlier method does
# better, not even KFAC with all the weights. On familiar images it loses nothing.
#
# **But it only limits the damage.** Most of the gain is on the faint images, where every method is still worse than a blind guess, whose NLL is $\log 10 = 2.3$. Without them the gain over the highest temperature is
# {glue:text}`gain-without-faint` nats.
#
# **On texts it buys nothing that we can measure.** It has {glue:text}`texts-random` under shift, and the highest temperature has {glue:text}`texts-highest`. Our guess is that a tweet is unlike a film review, but not unlike the texts on which MiniLM
# was first trained.
#
# **On familiar inputs, three networks are best** in both settings. This is a small study: one network of each kind, one size of subset, and three seeds ({ref}`scores and costs <subset-test>`).

# %% [markdown]
# (which-method)=
# ## What to use when

# %% [markdown] tags=["finding"]
# | You want | Use |
# |---|---|
# | Intervals for new points like the old ones | A plain ensemble, with the noise set on held-out points ({doc}`chapter 7 <../partial_bayes/07_real_data>`) |
# | A band for the function, near the data | `inference="laplace"`, on all weights if they fit |
# | The posterior itself, also far from the data | `inference="mcmc"` with `fraction=1`, if the network is small |
# | A classifier that is as sure as it should be on familiar inputs | Temperature scaling, on an ensemble if you can afford one |
# | The same, and less sure of unfamiliar inputs | `condition` with validation data, on 1,000 random weights. On texts the last layer did as well. |
# | Uncertainty that is learned during training | Mean-field with weight decay, and a tuned fraction |

# %% [markdown]
# ## Exercises
#
# **1.** The choice need not be uniform. Take each weight independently, with probability $p_i$. If $c_i$ is its term of $k(x, x)$, which $p_i$ make $k_S(x, x)$ least noisy, for a given mean size of the subset?
#
# ```{dropdown} Solution
# Term $i$ is $c_i / p_i$ with probability $p_i$ and 0 otherwise, so the variance of the sum is $\sum_i c_i^2 (1/p_i - 1)$. With a Lagrange multiplier $\lambda$ for $\sum_i p_i = K$, the derivative gives
# $c_i^2 / p_i^2 = \lambda$. So $p_i$ is proportional to $c_i$, up to a cap of 1. That is the idea of `select="importance"`.
# ```
#
# **2.** How much memory does the covariance of 1,000 weights take, at 4 bytes a number? And the matrix $C$ of {eq}`kernel-variance`, for 58,000 images?
#
# ```{dropdown} Solution
# 4 MB, against 13 GB for a single output.
# ```
#
# **3.** Train a small classifier of handwritten digits, and give 500 random weights a Laplace posterior. How sure is it of test digits, and of their negatives, with black and white swapped? Compare it with the plain network.

# %% tags=["solution"]
digits, labels = shuffled(*map(torch.tensor, pb.datasets.load("mnist_5k")))
third = run.size(quick=30, full=1500)
train, validation, (test, _) = list(
    zip((digits.flatten(1) / 255).split(third), labels.split(third), strict=True)
)[:3]
classifier = pb.mlp(784, run.size(quick=4, full=100), 10, activation="relu")
optimiser = torch.optim.Adam(classifier.parameters(), 0.003)
for _ in range(run.size(quick=2, full=200)):
    optimiser.zero_grad()
    nn.functional.cross_entropy(classifier(train[0]), train[1]).backward()
    optimiser.step()

posterior = pb.PartialBayes(classifier, count=run.size(quick=10, full=500), seed=seed)
posterior.condition(*train, validation=validation, seed=seed, progress=False)
fall = {}
for name, x in {"digits": test, "negatives": 1 - test}.items():
    plain = classifier(x).softmax(1).amax(1).mean()
    bayesian = posterior.predict(x).mean.amax(1).mean()
    fall[name] = plain - bayesian
    print(f"{name}: the plain network is {plain:.0%} sure, and with the posterior {bayesian:.0%}")
if run.gives_verdicts:
    assert fall["negatives"] > 2 * fall["digits"]

# %% [markdown] tags=["solution"]
# The confidence falls much further on the negatives. Their bright pixels meet weights that no training image constrained, so $s^2(x)$ is large.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`daxberger2021` introduced the Laplace posterior over a subset of the weights, which they choose to keep as much uncertainty as possible.
# - {cite:t}`raha2026` prove that such subsets underestimate the variance, and choose them by their gradients.
# - {cite:t}`sharma2023` ask in general whether a network needs to be fully Bayesian.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (at-scale-settings)=
# ### Settings
#
# | | Images | Texts |
# |---|---|---|
# | Network | Convolutional, 1.0 million weights | `all-MiniLM-L6-v2`, with its embeddings frozen |
# | Training | 58,000 images, 8 epochs | 8,566 sentences, 2 epochs |
# | Validation | 2,000 more | 1,000 more |
# | Familiar test inputs | 10,000 more | 1,000 more |
# | Shifted test inputs | The same images, a quarter for each corruption | 500 sentences from each other source |
#
# Each sentence's label comes from the mean rating of 20 or more people. The `full` profile downloads the sentences and the model, and needs `transformers`; `quick` uses tiny stand-ins. Trained networks are kept in
# `_build/networks`, or in the folder `PBNN_NETWORKS`.
#
# A setting of a dial *does no clear harm* if its validation NLL, plus a standard error, is within 0.003 nats of the best.
#
# - **Random** and **importance** take 1,000 weights of the linear and convolutional layers, evenly or by the size of their derivatives.
# - **Last layer** has one covariance for all classes.
# - **KFAC** estimates its matrices from a quarter of the training data.
# - **Mean-field 10%** predicts with five draws. The image network is trained afresh. MiniLM goes on from its fine-tuned weights for half an epoch, in which the stds hardly move.
# - **Three networks** are the three seeds' networks, so they have no error bar. Their dial, like mean-field's, is a factor on the spread of the logits.
#
# (subset-test)=
# ### Scores and costs
#
# *Cost* is what a method needs beyond one trained network: the CPU seconds to fit it, tune it and predict every test input, and the memory that it keeps. A rival *costs no more* if it is within 1.25 times the subset in both.
#
# A subset *pays* if its mean NLL over the shifted sets is at least 0.02 below that of the best rival that costs no more, and if it loses less than 0.01 on familiar inputs. This test was fixed before the run.

# %% tags=["hide-input", "nbval-ignore-output"]
fig, axes = report.figure(2, 2, height=6, sharey="row")
for (setting, cost), ax in zip(itertools.product(ROWS, ["seconds", "MB"]), axes.flat, strict=True):
    shifted = by_seed_of(setting, "shifted")
    for method, (color, marker) in STYLES.items():
        gain = shifted["temperature"] - shifted[method]
        error = 0 if method == "three networks" else gain.sem()
        style = {"color": report.COLORS[color], "markersize": 11 if marker == "*" else 6}
        at = means.loc[(setting, method), cost]
        ax.errorbar(at, gain.mean(), error, fmt=marker, linewidth=1, label=method, **style)
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    ax.set_title(setting.capitalize())
    if cost == "MB":
        ax.set_xscale("symlog", linthresh=0.5, linscale=0.4)
        ax.set(xlabel="memory, MB", xlim=(-0.3, 300), xticks=[0, 1, 10, 100])
    else:
        ax.set(xscale="log", xlabel="time, CPU seconds", ylabel="gain under shift, nats")
    ax.xaxis.set_major_formatter("{x:g}")
fig.legend(
    *ax.get_legend_handles_labels(),
    loc="outside upper center",
    ncols=3,
    columnspacing=0.8,
    handletextpad=0.2,
)
report.glue_figure("at-scale", fig)

for setting, shifts in SHIFTS.items():
    shown = means.loc[setting].loc[["plain network", *STYLES], ["familiar", *shifts, "AUROC"]]
    title = f"{setting.capitalize()}: NLL in nats an input (lower is better)"
    title += ", and AUROC on digits (higher is better)" * (setting == "images")
    report.table(shown.dropna(axis=1).rename_axis(None), ".3f", title=title)

# %% [markdown]
# The *AUROC* is the chance that one of 2,000 handwritten digits gets a less certain prediction, by its entropy, than a garment
# does: 1 is perfect, and 0.5 is guessing.
#
# ```{glue:figure} at-scale
# :name: fig-at-scale
# :alt: Four scatter plots of gain against time or memory. On images the random subset is highest, at a middling cost. On texts all gains are below 0.02, and the highest temperature is both cheapest and best.
#
# How far each method's NLL under shift lies below temperature scaling's, against its cost. Higher and further left is
# better. Bars are standard errors over three seeds. The two rows have different scales.
# ```

# %% tags=["hide-cell"]
NETWORKS = {"images": "the CNN", "texts": "MiniLM"}
for column, margin, words in (
    ("shifted", 0.02, "Under shift, {} gains at least 0.02 nats over"),
    ("familiar", -0.01, "On familiar inputs, {} loses less than 0.01 nats to"),
):
    report.claim(
        run,
        "subset-test",
        words.format("a Laplace posterior over 1,000 random weights of a large network")
        + " the best method that costs no more.",
        source="book",
        measure="gain in log-likelihood, nats an input",
        values={network: lead(setting, column) for setting, network in NETWORKS.items()},
        above=margin,
        spec=".3f",
    )

# %% [markdown] tags=["finding"]
# The random subset tells digits from garments with an AUROC of {glue:text}`auroc-random`, about as well as KFAC, where the last layer has {glue:text}`auroc-last`. Choosing by importance does worse under shift. On texts, three seeds cannot
# rule out a gain of 0.02.

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
