# %% [markdown]
# # Partial Bayes by Backprop
#
# The BNN of the last chapter has two parameters for every weight, and a posterior with as many dimensions as the network has
# weights. But we want doubt about its *predictions*, and a few random weights are enough to make those random.
# {cite:t}`friedman_maz` therefore propose to make only some weights Bayesian.
#
# How then do we train the rest? By the same loss as before, it turns out: the plain weights and the parameters of the
# approximate posterior descend one objective together, and that objective is a lower bound on the evidence. We follow the paper's
# derivation equation by equation, on a network whose posterior is known exactly, and put right a few slips on the way. Then we
# {ref}`write the algorithm from scratch <pbbb-from-scratch>`, and train a network with it.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0

# %% tags=["hide-cell"]
import pandas as pd
import torch
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.func import grad
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import report

run = pb.runs.start(profile, device, seed)
torch.set_default_dtype(torch.float64)

# %% [markdown]
# (mask)=
# ## The mask
#
# A partial Bayesian network (PBNN) splits its $P$ weights and biases in two. A *mask* marks
# $\operatorname{round}(\rho P)$ of them, drawn at random without replacement, for a chosen fraction
# $\rho$. The marked weights $\wB$ have a prior and a posterior. The others, $w$, are *points*: plain
# numbers, with no prior. Fraction 0 is a plain network, and fraction 1 is the BNN of the last
# chapter.
#
# Let us build some, and look at their masks. Given a list of fractions, the package builds one network for each, and calls
# them the model's *members*. Its `posterior()` gives every weight's mean and std, and a point is a weight whose std is 0.

# %%
small = pb.PartialBayes(lambda: pb.mlp(2, 4, 4, 1), fraction=[1, 0.25], seed=seed)
large = pb.PartialBayes(lambda: pb.mlp(1, 40, 40, 1), fraction=0.1, seed=seed)

marked = sum(int((std > 0).sum()) for _, std in large.posterior().values())
total = sum(std.numel() for _, std in large.posterior().values())
assert marked == round(0.1 * total)
report.glue("marked", marked)
report.glue("total", total, ",")


# %% tags=["hide-input"]
def draw_mask(ax, member, color, thickness):
    masks = [std[0] > 0 for _, std in member.posterior().values()]
    widths = [masks[0].shape[1], *map(len, masks[1::2])]
    heights = [torch.arange(n) - (n - 1) / 2 for n in widths]
    ax.scatter([0] * widths[0], heights[0], 40 * thickness, "black", marker="s", zorder=3)
    for i, (weight, bias) in enumerate(zip(masks[::2], masks[1::2], strict=True)):
        for mask, shade, scale in ((~weight, "#cccccc", 0.45), (weight, color, 1)):
            lines = [[(i, heights[i][a]), (i + 1, heights[i + 1][b])] for b, a in mask.nonzero()]
            ax.add_collection(LineCollection(lines, colors=shade, linewidths=thickness * scale))
        fill = [color if is_marked else "white" for is_marked in bias]
        ax.scatter([i + 1] * len(bias), heights[i + 1], 60 * thickness, fill, ec="black", zorder=3)
    ax.set(xticks=range(4), xticklabels=["input", "hidden", "hidden", "output"], yticks=[])
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    ax.margins(0.12, 0.07)
    keys = [Line2D([], [], color=shade) for shade in (color, "#bbbbbb")]
    ax.legend(keys, ["Bayesian", "point"], loc="upper right", handlelength=1, borderaxespad=0)


fig, axes = report.figure(1, 2)
for ax, member, name in zip(axes, small, ("BNN", "25%"), strict=True):
    draw_mask(ax, member, report.COLORS[name], 1.8)
    ax.set_title(f"{'BNN' if name == 'BNN' else 'PBNN'}: {member.bayesian_counts[0]} Bayesian")
report.glue_figure("two-masks", fig)

fig, ax = report.figure(height=3.8)
draw_mask(ax, large, report.COLORS["10%"], 0.45)
report.glue_figure("paper-network", fig)

# %% [markdown]
# ```{glue:figure} two-masks
# :name: fig-two-masks
# :alt: Two small networks. In the first every connection is coloured. In the second a scattered quarter is coloured and the rest are grey.
#
# The paper's figure 1, drawn from the two members of `small`. Lines are weights and circles are
# biases; the coloured ones are Bayesian.
# ```
#
# ```{glue:figure} paper-network
# :name: fig-paper-network
# :alt: A network with one input, two hidden layers of forty units and one output, with a tenth of its connections in blue.
#
# The paper's figure 2: the network of its experiment, with the mask of `large`. Of
# {glue:text}`total` weights and biases, {glue:text}`marked` are Bayesian.
# ```
#
# Other work chooses the Bayesian weights with care, after fitting a plain network
# {cite:p}`daxberger2021,sharma2023`. The paper's proposal is to choose blindly, and then to average
# over several choices.
#
# (conditional-posterior)=
# ## A posterior that depends on the points
#
# To check the derivation we need a network that is not linear, but whose posterior we know.
# Our example has one point and two Bayesian weights:
# $n(x, \wB, w) = w^B_1 \tanh(w x) + w^B_2 x$. For a fixed $w$ it is linear in $\wB$, with features
# $\Phi_w = (\tanh(w x), x)$. So {eq}`exact-posterior` gives its posterior $p(\wB \mid \D, w)$. The
# evidence $p(\D \mid w)$ is Gaussian too, since $y = \Phi_w \wB + \text{noise}$ is a sum of
# Gaussians. Both now depend on $w$.

# %%
torch.manual_seed(0)  # the running example is the same whatever the seed
noise_std = 0.3
x = torch.linspace(-3, 3, 20)
y = 1.5 * torch.tanh(1.2 * x) - 0.3 * x + noise_std * torch.randn(20)
prior = Normal(torch.zeros(2), 1.0)


def features(w, x=x):
    return torch.stack([torch.tanh(w * x), x], -1)


def log_likelihood(wB, w):  # wB is [..., 2]
    return Normal(wB @ features(w).T, noise_std).log_prob(y).sum(-1)


def posterior(w):
    Lambda = features(w).T @ features(w) / noise_std**2 + torch.eye(2)
    m = torch.linalg.solve(Lambda, features(w).T @ y / noise_std**2)
    return MultivariateNormal(m, precision_matrix=Lambda)


def log_evidence(w):
    covariance = features(w) @ features(w).T + noise_std**2 * torch.eye(20)
    return MultivariateNormal(torch.zeros(20), covariance).log_prob(y)


# %% [markdown]
# Everything that we shall average is quadratic in $\wB$, so the four points $\epsilon = (\pm 1, \pm 1)$ of
# {ref}`the last chapter <reparameterisation-trick>` again give an exact expectation. That lets us check each step with no sampling error.

# %%
corners = torch.tensor([[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]])


def expect(function, gaussian):
    return function(gaussian.mean + corners @ gaussian.scale_tril.T).mean(0)


def q(theta):  # theta is (mu_1, mu_2, log sigma_1, log sigma_2)
    return MultivariateNormal(theta[:2], scale_tril=theta[2:].exp().diag())


w, theta = torch.tensor(0.8), torch.tensor([1.0, -0.2, -2.0, -2.5])  # any values will do

# %% [markdown]
# A PBNN predicts by averaging over the Bayesian weights, with the points held at their trained
# value $w^*$ (paper, equation 2):
#
# $$
# \hat y = \E_{p(\wB \mid \D, w^*)}\big[n(\hat x, \wB, w^*)\big].
# $$ (partial-prediction)
#
# We check it against Bayes' rule on a grid.

# %%
axis = torch.linspace(-5, 5, 301)
grid, area = torch.cartesian_prod(axis, axis), (axis[1] - axis[0]) ** 2
density = (log_likelihood(grid, w) + prior.log_prob(grid).sum(-1) - log_evidence(w)).exp()
new = features(w, torch.tensor(4.0))
assert_close((density * (grid @ new)).sum() * area, expect(lambda wB: wB @ new, posterior(w)))

# %% [markdown]
# (two-problems)=
# ## Two problems that need each other
#
# Given the points, we want the $q$ nearest to the posterior (paper, equation 4):
#
# $$
# \theta^* = \argmin_\theta \KL\big[q_\theta(\wB) \,\|\, p(\wB \mid \D, w^*)\big].
# $$ (partial-variational-problem)
#
# By {eq}`mean-field-optimum` we know the answer for any $w$.


# %%
def best_theta(w):
    exact = posterior(w)
    return torch.cat([exact.mean, -0.5 * exact.precision_matrix.diag().log()])


def divergence(theta, w):
    return kl_divergence(q(theta), posterior(w))


assert_close(grad(divergence)(best_theta(w), w), torch.zeros(4))

# %% [markdown]
# Given the posterior, we want the points that do best on average over the Bayesian weights. With
# $\mathcal J$ for the cost of a fit, such as its squared error, that is (paper, equation 5):
#
# $$
# w^* = \argmin_w \E_{p(\wB \mid \D, w^*)}\big[\mathcal J(w, \wB)\big].
# $$ (point-problem)
#
# The paper writes $w$ under the expectation too. We read that posterior as held fixed while $w$
# varies, as the paper's later steps do, so $w^*$ stands on both sides of {eq}`point-problem`. One could
# solve it by turns: find the posterior for the present points, then the best points for that posterior, and repeat. If
# the cost is the negative log-likelihood, this is the *expectation–maximisation* (EM) algorithm {cite:p}`dempster1977`, and the place where it comes
# to rest has a clean meaning.
#
# To see it, differentiate $p(\D \mid w) = \int p(\D \mid w, \wB)\, p(\wB)\, d\wB$ under the integral, and write the
# likelihood's gradient as the likelihood times the gradient of its logarithm. Then divide by $p(\D \mid w)$, which
# turns likelihood times prior into the posterior:
#
# $$
# \nabla_w \log p(\D \mid w) = \E_{p(\wB \mid \D, w)}\big[\nabla_w \log p(\D \mid w, \wB)\big].
# $$ (evidence-gradient)
#
# So the expected cost is stationary exactly where the evidence is.


# %%
def expected_cost(w, gaussian):
    return expect(lambda wB: -log_likelihood(wB, w), gaussian)


assert_close(grad(expected_cost)(w, posterior(w)), -grad(log_evidence)(w))

# %% [markdown]
# Each problem needs the other's answer, and both need the exact posterior, which a real network does not give us. The
# way out is to rewrite each of them, a small step at a time, until both ask us to minimise the same function. The next two
# sections take those steps as the paper does. On a first reading you may skip to {ref}`the result <one-objective>`.
#
# (variational-half)=
# ## The variational half
#
# Take {eq}`partial-variational-problem` at any fixed $w$ (paper, equation 8),
#
# $$
# \theta^* = \argmin_\theta \KL\big[q_\theta(\wB) \,\|\, p(\wB \mid \D, w)\big],
# $$ (kl-at-any-point)
#
# and write out the divergence (paper, equation 9). The integral is over the Bayesian weights; the
# paper prints $dw$.
#
# $$
# \theta^* = \argmin_\theta \int q_\theta(\wB) \log \frac{q_\theta(\wB)}{p(\wB \mid \D, w)} \, d\wB.
# $$ (kl-integral)

# %%
log_q = q(theta).log_prob(grid)
integral = (log_q.exp() * (log_q - posterior(w).log_prob(grid))).sum() * area
assert_close(integral, divergence(theta, w))

# %% [markdown]
# By Bayes' rule the denominator is $p(\wB)\, p(\D \mid w, \wB) / p(\D \mid w)$. The evidence adds
# $\log p(\D \mid w)$ to the integral. It is free of $\theta$, so we may drop it *as long as $w$ stays
# fixed* (paper, equation 10):
#
# $$
# \theta^* = \argmin_\theta \E_q\Big[\log q_\theta(\wB) - \log\big(p(\wB)\, p(\D \mid w, \wB)\big)\Big].
# $$ (evidence-dropped)
#
# Splitting the logarithm gives (paper, equation 11)
#
# $$
# \begin{aligned}
# \theta^* &= \argmin_\theta \E_q\big[f(\wB, w, \theta)\big], \\
# f &= \log q_\theta(\wB) - \log p(\wB) - \log p(\D \mid w, \wB).
# \end{aligned}
# $$ (variational-objective)


# %%
def f(wB, w, theta):
    log_q = Normal(theta[:2], theta[2:].exp()).log_prob(wB).sum(-1)
    return log_q - prior.log_prob(wB).sum(-1) - log_likelihood(wB, w)


def loss(theta, w):
    return expect(lambda wB: f(wB, w, theta), q(theta))


def joint(wB):
    return prior.log_prob(wB).exp().prod(-1) * log_likelihood(wB, w).exp()


assert_close(expect(lambda wB: q(theta).log_prob(wB) - joint(wB).log(), q(theta)), loss(theta, w))
assert_close(loss(theta, w) + log_evidence(w), divergence(theta, w))

# %% [markdown]
# (point-half)=
# ## The point half
#
# Now start from {eq}`point-problem`, writing the cost with the data that it depends on (paper,
# equation 12):
#
# $$
# w^* = \argmin_w \E_{p(\wB \mid \D, w^*)}\big[\mathcal J(w \mid \D, \wB)\big].
# $$ (expected-cost)
#
# We do not have the posterior, so we use its approximation (paper, equation 13):
#
# $$
# w^* \approx \argmin_w \E_{q_{\theta^*}}\big[\mathcal J(w \mid \D, \wB)\big].
# $$ (approximate-cost)
#
# This is the only approximate step. In our example the gradient in $w$ changes by the gradient of
# the divergence, which vanishes if $q$ is the posterior.

# %%
change = grad(expected_cost)(w, q(best_theta(w))) - grad(expected_cost)(w, posterior(w))
assert_close(change, grad(divergence, 1)(best_theta(w), w))

# %% [markdown]
# The paper lets $q$ depend on $w$ up to here, and restates the problem as exact for that $q$ (paper,
# equation 14):
#
# $$
# w^* = \argmin_w \E_{q(\wB \mid w, \theta^*)}\big[\mathcal J(w \mid \D, \wB)\big].
# $$ (cost-under-q)
#
# It then assumes that $q$ depends on $\theta$ alone, as ours has all along, and that the cost is
# the negative log-likelihood (paper, equation 15):
#
# $$
# w^* = \argmin_w \E_{q_{\theta^*}}\big[-\log p(\D \mid w, \wB)\big].
# $$ (expected-nll)
#
# Neither the prior nor $q$ now involves $w$, so adding their logarithms moves no minimum (paper,
# equation 16):
#
# $$
# \begin{aligned}
# w^* = \argmin_w \E_{q_{\theta^*}}\big[ &-\log p(\D \mid w, \wB) \\
# &- \log p(\wB) + \log q_{\theta^*}(\wB)\big].
# \end{aligned}
# $$ (point-objective)

# %%
added = [loss(theta, v) - expected_cost(v, q(theta)) for v in torch.tensor([0.3, 0.8, 2.0])]
assert_close(torch.stack(added), pb.GaussianPrior(1.0).kl(theta[:2], theta[2:]).sum().expand(3))
assert_close(grad(loss, 1)(theta, w), grad(expected_cost)(w, q(theta)))

# %% [markdown]
# (one-objective)=
# ## One objective
#
# The expectations in {eq}`variational-objective` and {eq}`point-objective` are the same. So a joint
# minimum of that one function solves both halves at once (paper, equation 17):
#
# $$
# \begin{aligned}
# \theta^*, w^* &= \argmin_{\theta, w} \mathcal L(\theta, w), \\
# \mathcal L &= \E_q\big[-\log p(\D \mid w, \wB)\big] + \KL\big[q_\theta \,\|\, p(\wB)\big].
# \end{aligned}
# $$ (joint-objective)
#
# What does it do to the points? Put back the term that {eq}`evidence-dropped` left out:
#
# $$
# -\mathcal L(\theta, w) = \log p(\D \mid w) - \KL\big[q_\theta \,\|\, p(\wB \mid \D, w)\big].
# $$ (evidence-bound)
#
# Over $\theta$, minimising $\mathcal L$ minimises the divergence. Over $w$ it does not: it maximises
# a lower bound on the evidence, and so trades a higher evidence against a posterior that $q$ can
# match. So there are three candidates for $w$: that of the highest evidence, of the highest bound,
# and of the least divergence. We find them by trying many values, each with its best $\theta$.

# %%
ws = torch.linspace(0.02, 4, run.size(quick=100, full=400))
pairs = [(best_theta(v), v) for v in ws]
evidence = torch.stack([log_evidence(v) for v in ws])
bound = torch.stack([-loss(*pair) for pair in pairs])
gap = torch.stack([divergence(*pair) for pair in pairs])
assert_close(bound, evidence - gap)
w_evidence, w_bound, w_gap = ws[evidence.argmax()], ws[bound.argmax()], ws[gap.argmin()]
assert evidence[bound.argmax()] > evidence[gap.argmin()] + 5

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2)
left.plot(ws, evidence, color=report.COLORS["truth"], label="log evidence")
left.plot(ws, bound, color=report.COLORS["10%"], label="bound, $-\\mathcal{L}$")
left.plot(w_evidence, evidence.max(), "o", color=report.COLORS["truth"])
left.plot(w_bound, bound.max(), "o", color=report.COLORS["10%"])
left.set(xlabel="point weight $w$", ylabel="nats", ylim=(bound.max() - 12, evidence.max() + 1))
left.legend(loc="lower right")
right.plot(ws, gap, color=report.COLORS["10%"])
right.plot(w_gap, gap.min(), "o", color=report.COLORS["10%"])
right.set(xlabel="point weight $w$", ylabel="KL to the posterior, nats")
report.glue_figure("bound", fig)
for name, value in {"w-evidence": w_evidence, "w-bound": w_bound, "w-gap": w_gap}.items():
    report.glue(name, value, ".2f")

# %% [markdown]
# ```{glue:figure} bound
# :name: fig-bound
# :alt: Left, the log evidence and its lower bound against the point weight, peaking close together. Right, the gap between them, which is smallest at the left edge, far from both peaks.
#
# The evidence peaks at $w =$ {glue:text}`w-evidence` and the bound at {glue:text}`w-bound`. The
# divergence is least at {glue:text}`w-gap`, the edge of the range, where the first feature all but
# vanishes and the network fits badly.
# ```
#
# Note also what $\mathcal L$ lacks: the prior is on no point weight. Nothing regularises the points,
# and at a fraction of 10% they are nine tenths of the network. {ref}`Chapter 4 <band-collapse>` shows what they do
# with that freedom.
#
# (algorithm)=
# ## The algorithm
#
# Write $\wB = t(\theta, \epsilon)$ as in {eq}`sampling-path`. The noise depends on neither $\theta$
# nor $w$, so {eq}`reparameterisation` gives both gradients (paper, equation 18):
#
# $$
# \nabla_{w, \theta}\, \E_q\big[f(\wB, w, \theta)\big]
# = \E_\kappa\big[\nabla_{w, \theta}\, f(t(\theta, \epsilon), w, \theta)\big].
# $$ (joint-gradient)
#
# An average over $S$ independent draws estimates it without bias (paper, equation 19):
#
# $$
# \hat g = \frac1S \sum_{s=1}^S \nabla_{w, \theta}\, f\big(t(\theta, \epsilon^{(s)}), w, \theta\big).
# $$ (monte-carlo-gradient)
#
# The paper's sum runs over $n$ while its terms are indexed by $i$, here and in the next equation,
# and it uses $M$ both for draws and for ensemble members. We keep $M$ for members.


# %%
def one_draw(both, eps):  # both is (theta, w) in one vector
    theta, w = both[:4], both[4]
    return f(theta[:2] + theta[2:].exp() * eps, w, theta)


def gradients(both, eps):
    return torch.vmap(grad(one_draw), (None, 0))(both, eps)


both = torch.cat([theta, w[None]])
exact = grad(lambda both: divergence(both[:4], both[4]) - log_evidence(both[4]))(both)
assert_close(gradients(both, corners).mean(0), exact)

sampled = gradients(both, torch.randn(20_000, 2))
assert ((sampled.mean(0) - exact).abs() < 4 * sampled.std(0) / 20_000**0.5).all()

# %% [markdown]
# Gradient descent with rate $\alpha$ then moves both at once (paper, equation 20):
#
# $$
# (w, \theta) \leftarrow (w, \theta) - \alpha\, \hat g.
# $$ (update)
#
# This is the paper's algorithm, *Partial Bayes by Backprop*. Given the same noise, one step on the loss of
# `pbnn_core` is exactly this step. To show it, we write our example as a PyTorch module, and name its
# Bayesian weights with `select`. The option `kl="sampled"` asks for the paper's $f$, with $\log q - \log p$ taken at the draws.


# %%
class Example(nn.Module):
    def __init__(self):
        super().__init__()
        self.point, self.marked = nn.Parameter(w.clone()), nn.Parameter(theta[:2].clone())

    def forward(self, x):
        return features(self.point, x) @ self.marked


def build(kl):
    likelihood = pb.GaussianLikelihood(noise_std)
    return pb.PartialBayes(
        Example(), select="marked", likelihood=likelihood, inference="mean_field", kl=kl
    )


def unpack(model):
    (point, _), (mu, sigma) = model.posterior().values()
    return torch.cat([mu[0], sigma[0].log(), point]).cpu()


model = build("sampled")
start, generator = unpack(model), torch.Generator()
model.loss(x, y, dataset_size=20, samples=10, generator=generator.manual_seed(seed)).backward()
torch.optim.SGD(model.parameters(), lr=1e-3).step()

eps = torch.randn(10, 2, generator=generator.manual_seed(seed))
assert_close(unpack(model), start - 1e-3 * gradients(start, eps).mean(0))

# %% [markdown]
# (pbbb-from-scratch)=
# ## Partial Bayes by Backprop from scratch
#
# We now have all that we need to train any network, and it fits in a page of plain PyTorch. Keep the $P$ weights in one
# vector, `mean`. For a point, the entry is the weight itself. For a Bayesian weight it is $\mu$, and a second, shorter vector holds
# $\log \sigma$. We learn the logarithm so that no step can make a std negative. To draw a network, add noise where the mask is
# true, as in {eq}`sampling-path`.


# %%
def draw(mean, log_sigma, mask, samples, generator):
    eps = torch.randn(samples, len(log_sigma), generator=generator)
    noise = torch.zeros(samples, len(mean))
    noise[:, mask] = log_sigma.exp() * eps
    return mean + noise  # [samples, P]


# %% [markdown]
# The loss is {eq}`joint-objective`. We estimate its first term from a few draws. The paper samples the second term too, as
# $\log q - \log p$, but between Gaussians we have the closed form {eq}`gaussian-kl`, which adds no noise. It runs over the
# Bayesian weights alone, and our prior has $\sigma_0 = 1$.
#
# Backpropagation then gives the gradient {eq}`monte-carlo-gradient` for points, means and stds at once. We take Adam steps, as the
# paper's experiment does, and lower the rate to zero along a cosine so that the noise of the gradient dies away. The stds start
# tiny, so that the network can first find a fit.


# %%
def train(n, start, mask, *, steps, samples=32, lr=0.05):
    """n(x, weights) maps N inputs and [samples, P] weights to [samples, N] predictions."""
    mean = start.clone().requires_grad_()
    log_sigma = torch.full_like(start[mask], -5.0).requires_grad_()
    optimiser = torch.optim.Adam([mean, log_sigma], lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    generator, losses = torch.Generator().manual_seed(seed), []
    for _ in range(steps):
        weights = draw(mean, log_sigma, mask, samples, generator)
        fit = -Normal(n(x, weights), noise_std).log_prob(y).sum(1).mean()
        kl = (-log_sigma + ((2 * log_sigma).exp() + mean[mask] ** 2) / 2 - 1 / 2).sum()
        optimiser.zero_grad()
        (fit + kl).backward()
        optimiser.step()
        schedule.step()
        losses.append([fit.item(), kl.item()])
    return mean.detach(), log_sigma.detach(), torch.tensor(losses)


# %% [markdown]
# ### On the example, against the exact answer
#
# On our three-weight network, training should reach the top of the bound in {numref}`fig-bound`. So should the package's
# {func}`~pbnn_core.fit`, with the divergence sampled as in the paper or in closed form, which is its default.


# %%
def example(x, weights):  # each row is (wB_1, wB_2, w)
    return weights[:, :1] * torch.tanh(weights[:, 2:] * x) + weights[:, 1:2] * x


steps = run.size(quick=600, full=3000)
start, mask = torch.cat([theta[:2], w[None]]), torch.tensor([True, True, False])
mean, log_sigma, _ = train(example, start, mask, steps=steps)

found = {"exact optimum": torch.cat([best_theta(w_bound), w_bound[None]])}
found["from scratch"] = torch.cat([mean[:2], log_sigma, mean[2:]])
for kl in ("sampled", "closed"):
    model = build(kl).to(run.device)
    pb.fit(model, x, y, steps=steps, lr=0.05, samples=32, schedule="cosine", seed=seed)
    found[f"package, {kl} KL"] = unpack(model)

rows = {name: [*v[:2], *v[2:4].exp(), v[4], -loss(v[:4], v[4])] for name, v in found.items()}
results = pd.DataFrame(rows, index=["μ₁", "μ₂", "σ₁", "σ₂", "w", "bound"], dtype=float).T
assert (results["bound"] > bound.max().item() - 0.05).all()
report.table(results, ".2f", title="Where training ends (the bound is in nats; higher is better)")

# %% [markdown]
# ### On a neural network
#
# Our `train` takes any network. Here is a network with one hidden layer of 16 units, and so 49 weights and biases.
# We make a random quarter of them Bayesian, and fit the same 20 points.


# %%
def network(x, weights):
    slope, shift, height, offset = weights[:, None].split([16, 16, 16, 1], -1)
    return (height * torch.tanh(slope * x[:, None] + shift)).sum(-1) + offset[..., 0]


start, mask = 0.5 * torch.randn(49), torch.randperm(49) < round(0.25 * 49)
mean, log_sigma, losses = train(network, start, mask, steps=run.size(quick=200, full=1000))

xs = torch.linspace(-6, 6, 100)
curves = network(xs, draw(mean, log_sigma, mask, 200, None))  # 200 networks from the posterior
error = (network(x, draw(mean, log_sigma, mask, 200, None)).mean(0) - y).square().mean().sqrt()
assert error < 1.5 * noise_std and log_sigma.min() > -5

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2, height=3)
left.plot(
    losses[:, 0],
    color=report.COLORS["25%"],
    linewidth=0.8,
    label="expected negative\nlog-likelihood",
)
left.plot(losses[:, 1], "--", color=report.COLORS["truth"], label="KL to the prior")
left.set(xlabel="step", ylabel="nats", title="The two terms of the loss", ylim=(0, 70))
left.legend()
right.plot(xs, curves[:30].T, color=report.COLORS["25%"], alpha=0.35, linewidth=0.7)
right.plot(x, y, "o", color=report.COLORS["data"], markersize=3)
right.set(xlabel="$x$", ylabel="$y$", title="Thirty draws of the network")
report.glue_figure("from-scratch", fig)

# %% [markdown]
# ```{glue:figure} from-scratch
# :name: fig-from-scratch
# :alt: Left, two curves against the training step. The negative log-likelihood drops within the first steps, and the KL term falls more slowly. Right, thirty similar curves that run among twenty points, and rise steeply in the middle.
#
# A partial Bayesian network trained by our own code. The fit comes first. Then the stds grow from their tiny start,
# which lowers the KL term, until their noise begins to spoil the fit.
# ```
#
# This network has no exact answer, but we can still check our code against the package's. Give both the same start, mask and noise, and
# they should take the same steps, to rounding error.

# %%
module = pb.mlp(1, 16, 1, activation="tanh")
nn.utils.vector_to_parameters(start, module.parameters())
parts = zip(module.named_parameters(), mask.split([16, 16, 16, 1]), strict=True)
masks = {name: part.view_as(weight) for (name, weight), part in parts}
model = pb.PartialBayes(
    module, select=masks, likelihood=pb.GaussianLikelihood(noise_std), inference="mean_field"
)

optimiser = torch.optim.Adam(model.parameters(), 0.05)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 30)
generator.manual_seed(seed)
for _ in range(30):
    optimiser.zero_grad()
    model.loss(x[:, None], y, dataset_size=20, samples=32, generator=generator).backward()
    optimiser.step()
    schedule.step()

mean, log_sigma, _ = train(network, start, mask, steps=30)
assert_close(mean, torch.cat([m.flatten() for m, _ in model.posterior().values()]))
assert_close(log_sigma.exp(), torch.cat([s.flatten() for _, s in model.posterior().values()])[mask])

# %% [markdown]
# From here on we use the package. It does the same for any PyTorch module, and can train many networks at once. It can also work on a
# *mini-batch* of $B$ of the $N$ rows. It then multiplies the log-likelihood by $N / B$, which keeps the gradient unbiased.

# %% [markdown]
# ## What agrees with the paper
#
# The method does: one loss trains both kinds of weight, by the algorithm of Bayes by Backprop. The
# slips in its equations 9, 19 and 20 are only of notation. What needs care is the meaning. The
# derivation starts from a divergence, but the evidence that it drops depends on the points, so
# {eq}`joint-objective` is best described as *variational EM*, which is EM with $q$ in place of the
# posterior. It is approximate maximum likelihood for the
# points, with the Bayesian weights integrated out.
#
# ## Exercises
#
# **1.** What is left of {eq}`joint-objective` at fraction 0?
#
# ```{dropdown} Solution
# There is nothing to average over and the divergence is an empty sum, so
# $\mathcal L = -\log p(\D \mid w)$. That is maximum likelihood, with no penalty on large weights.
# ```
#
# **2.** Is a point the limit of a Bayesian weight whose $\sigma$ goes to 0?
#
# ```{dropdown} Solution
# In its predictions, yes. In the loss, no: {eq}`gaussian-kl` grows like $-\log \sigma$ without
# limit, and it keeps a term $\mu^2 / 2\sigma_0^2$ that a point never pays. So a lower
# $\mathcal L$ at a smaller fraction does not mean a better model. That second term is known as
# *weight decay*, and `weight_decay=1 / prior_std**2` gives it to the points too.
# ```
#
# **3.** A unit has 40 incoming weights and a bias. At a fraction of 10%, about how often is none of
# them Bayesian?
#
# ```{dropdown} Solution
# About $0.9^{41} \approx 1.3\%$ of the time. For a unit of the first layer, with one weight and a
# bias, it is $0.9^2 = 81\%$: in {numref}`fig-paper-network` most of that layer is deterministic.
# ```
#
# **4.** Change `train` to use a random batch of 5 of the 20 rows in each step. What goes wrong if you leave the loss as it is?
#
# ```{dropdown} Solution
# The first term of the loss is a sum over rows, so it shrinks to a quarter on average, while the KL term does not. Training then finds
# the posterior for a quarter as much data, with stds up to twice too large. Multiply `fit` by $20 / 5$.
# ```
#
# ## Further reading
#
# - {cite:t}`neal1998` show that both steps of EM climb one function, which is the bound {eq}`evidence-bound`.
# - {cite:t}`daxberger2021` fit a plain network first, and then put a Gaussian with a full covariance on a chosen subset of its weights.
#   {doc}`../together/20_what_a_small_posterior_buys` takes up that idea.
# - {cite:t}`sharma2023` prove that a few random biases are enough for a network to approximate any predictive distribution.
#
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
