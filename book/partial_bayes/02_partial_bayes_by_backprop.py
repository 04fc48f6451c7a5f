# %% [markdown]
# # Partial Bayes by Backprop
#
# The BNN of the last chapter has two parameters for every weight. But we want uncertainty about its *predictions*, and a few
# random weights are enough to make those random. {cite:t}`friedman_maz` therefore propose to make only some weights Bayesian.
#
# How then do we train the rest? By the same loss as before: the ordinary weights and the approximate posterior descend the
# negative ELBO together. We derive that as the paper does, on a network whose posterior is known exactly. Then we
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
# $\operatorname{round}(\rho P)$ of them at random, for a chosen *fraction* $\rho$. These are the *Bayesian weights* $\wB$, which
# have a prior and a posterior. The others are *point weights*: each has one value, and no prior. In this chapter
# $w$ stands for those alone. Fraction 0 is a plain network,
# and fraction 1 is the BNN of the last chapter.
#
# Given a list of fractions, the package builds one network for each, and calls them the model's *members*. Its `posterior()`
# gives every weight's mean and std. A point weight has a std of 0.

# %%
small = pb.PartialBayes(lambda: pb.mlp(2, 4, 4, 1), fraction=[1, 0.25], seed=seed)
large = pb.PartialBayes(lambda: pb.mlp(1, 40, 40, 1), fraction=0.1, seed=seed)

marked = sum(int((std > 0).sum()) for _, std in large.posterior().values())
total = sum(std.numel() for _, std in large.posterior().values())
print(f"{marked} of the {total} weights are Bayesian")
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
    keys = [Line2D([], [], color=shade, linewidth=2) for shade in (color, "#bbbbbb")]
    names = ["Bayesian weight", "point weight"]
    ax.figure.legend(keys, names, loc="outside upper center", ncols=2)


fig, axes = report.figure(1, 2, height=3.2)
for ax, member, name in zip(axes, small, ("BNN", "PBNN"), strict=True):
    fig.legends.clear()  # one serves both panels
    draw_mask(ax, member, report.COLORS["25%"], 1.8)
    ax.set_title(f"{name}: {member.bayesian_counts[0]} Bayesian")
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
# The paper chooses the mask blindly, and the next chapter averages over several such choices. First we must train one network.
#
# (conditional-posterior)=
# ## A posterior that depends on the point weights
#
# To check each step we need a network that is not linear, but whose posterior we know. Ours has one point weight and two Bayesian ones:
# $n(x, \wB, w) = w^B_1 \tanh(w x) + w^B_2 x$. For a fixed $w$ it is linear in $\wB$, like the line of the last chapter, with the rows
# $(\tanh(w x), x)$ in its matrix $\Phi$. So {eq}`exact-posterior`, here with $\sigma_0 = 1$, gives its posterior $p(\wB \mid \D, w)$. The
# evidence $p(\D \mid w)$ is Gaussian too, since $y = \Phi \wB + \text{noise}$ is a sum of
# Gaussians. Its covariance is $\Phi \Phi^\top + \sigma_y^2 I$. What is new is that both depend on $w$.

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


for w in (0.3, 0.8, 2.0):
    first, second = posterior(w).mean
    print(f"w = {w}: posterior mean {first:.2f}, {second:.2f}")

# %% [markdown]
# A PBNN predicts by averaging over the Bayesian weights, with the point weights held at their trained
# value $w^*$ (paper, equation 2):
#
# $$
# \hat y = \E_{p(\wB \mid \D, w^*)}\big[n(\hat x, \wB, w^*)\big].
# $$ (partial-prediction)
#
# Everything that we shall average is quadratic in $\wB$. So the four values $\epsilon = (\pm 1, \pm 1)$ of
# {ref}`the last chapter <reparameterisation-trick>` again give exact expectations. We compare them with Bayes' rule on a grid.

# %%
corners = torch.tensor([[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]])


def expect(function, gaussian):
    return function(gaussian.mean + corners @ gaussian.scale_tril.T).mean(0)


w = torch.tensor(0.8)  # any value will do
axis = torch.linspace(-5, 5, 301)
grid, area = torch.cartesian_prod(axis, axis), (axis[1] - axis[0]) ** 2
density = (log_likelihood(grid, w) + prior.log_prob(grid).sum(-1) - log_evidence(w)).exp()
new = features(w, torch.tensor(4.0))
on_grid = (density * (grid @ new)).sum() * area
prediction = expect(lambda wB: wB @ new, posterior(w))
report.numbers(four_values=prediction, on_a_grid=on_grid)
assert_close(prediction, on_grid)

# %% [markdown]
# (two-problems)=
# ## Two problems that need each other
#
# Given the point weights, we want the $q$ nearest to the posterior (paper, equation 4):
#
# $$
# \theta^* = \argmin_\theta \KL\big[q_\theta \,\|\, p(\wB \mid \D, w^*)\big].
# $$ (partial-variational-problem)
#
# For our example, {eq}`mean-field-optimum` gives the answer at any $w$.


# %%
def q(theta):  # theta is (mu_1, mu_2, log sigma_1, log sigma_2)
    return MultivariateNormal(theta[:2], scale_tril=theta[2:].exp().diag())


def best_theta(w):
    exact = posterior(w)
    return torch.cat([exact.mean, -0.5 * exact.precision_matrix.diag().log()])


def divergence(theta, w):
    return kl_divergence(q(theta), posterior(w))


gradient = grad(divergence)(best_theta(w), w)
report.numbers(least_KL=divergence(best_theta(w), w), gradient_size=gradient.norm())
assert_close(gradient, torch.zeros(4))

# %% [markdown]
# Given the posterior, we want the point weights that do best on average over the Bayesian ones. With
# $\mathcal J$ for the cost of a fit, such as its squared error, that is (paper, equation 5):
#
# $$
# w^* = \argmin_w \E_{p(\wB \mid \D, w^*)}\big[\mathcal J(w, \wB)\big].
# $$ (point-problem)
#
# The posterior is held fixed while $w$ varies, so $w^*$ stands on both sides. We could solve this by turns: find the posterior for the
# present point weights, then the best point weights for that posterior, and repeat. If the cost is the negative log-likelihood,
# this is the *expectation–maximisation* (EM) algorithm {cite:p}`dempster1977`.
#
# Where does it come to rest? The evidence is the integral of likelihood times prior. Differentiate under that integral, and write the
# likelihood's gradient as the likelihood times the gradient of its logarithm. Dividing by the evidence then
# turns likelihood times prior into the posterior:
#
# $$
# \begin{aligned}
# &\nabla_w \log p(\D \mid w) \\
# &\; = \E_{p(\wB \mid \D, w)}\big[\nabla_w \log p(\D \mid w, \wB)\big].
# \end{aligned}
# $$ (evidence-gradient)
#
# EM rests when no change of $w$ lowers the expected cost, so that the right side is zero. Then the evidence is level too: EM looks for the point weights that make the data most probable.


# %%
def expected_cost(w, gaussian):
    return expect(lambda wB: -log_likelihood(wB, w), gaussian)


left, right = grad(log_evidence)(w), -grad(expected_cost)(w, posterior(w))
report.numbers(left_side=left, right_side=right)
assert_close(left, right)

# %% [markdown]
# Each problem needs the other's answer, and both need the exact posterior, which a real network does not give us. The
# way out is to rewrite each, until both ask us to minimise the same function.
#
# (variational-half)=
# ## The problem for the Bayesian weights
#
# This half repeats the last chapter's derivation of the ELBO. Take {eq}`partial-variational-problem` at any fixed $w$ (paper, equation 8),
#
# $$
# \theta^* = \argmin_\theta \KL\big[q_\theta \,\|\, p(\wB \mid \D, w)\big],
# $$ (kl-at-any-point)
#
# and write out the divergence (paper, equation 9):
#
# $$
# \begin{aligned}
# \theta^* = \argmin_\theta &\int q_\theta(\wB) \\
# &\times \log \frac{q_\theta(\wB)}{p(\wB \mid \D, w)} \, d\wB.
# \end{aligned}
# $$ (kl-integral)
#
# By Bayes' rule the denominator is prior times likelihood, over the evidence. So the evidence adds
# $\log p(\D \mid w)$ to the integral. That is free of $\theta$, and we may drop it *as long as $w$ stays
# fixed* (paper, equation 10):
#
# $$
# \begin{aligned}
# \theta^* = {}&\argmin_\theta \E_q\big[\log q_\theta(\wB) \\
# &- \log\big(p(\wB)\, p(\D \mid w, \wB)\big)\big].
# \end{aligned}
# $$ (evidence-dropped)
#
# Splitting the logarithm gives (paper, equation 11)
#
# $$
# \begin{aligned}
# \theta^* &= \argmin_\theta \E_q\big[f(\wB, w, \theta)\big], \\
# f &= \log q_\theta(\wB) - \log p(\wB) \\
# &\quad - \log p(\D \mid w, \wB).
# \end{aligned}
# $$ (variational-objective)
#
# With the evidence put back, each of the four forms should give the same number.


# %%
def f(wB, w, theta):
    log_q = Normal(theta[:2], theta[2:].exp()).log_prob(wB).sum(-1)
    return log_q - prior.log_prob(wB).sum(-1) - log_likelihood(wB, w)


def loss(theta, w):
    return expect(lambda wB: f(wB, w, theta), q(theta))


def joint(wB):
    return prior.log_prob(wB).exp().prod(-1) * log_likelihood(wB, w).exp()


theta = torch.tensor([1.0, -0.2, -2.0, -2.5])  # any values will do
log_q = q(theta).log_prob
forms = {
    "divergence": divergence(theta, w),
    "integral": log_q(grid).exp() @ (log_q(grid) - posterior(w).log_prob(grid)) * area,
    "by_Bayes_rule": expect(lambda wB: log_q(wB) - joint(wB).log(), q(theta)) + log_evidence(w),
    "with_f": loss(theta, w) + log_evidence(w),
}
report.numbers(**forms)
for value in forms.values():
    assert_close(value, forms["divergence"])

# %% [markdown]
# (point-half)=
# ## The problem for the point weights
#
# Now start from {eq}`point-problem`, and list after a bar what else the cost depends on (paper,
# equation 12):
#
# $$
# \begin{aligned}
# w^* = {}&\argmin_w \\
# &\E_{p(\wB \mid \D, w^*)}\big[\mathcal J(w \mid \D, \wB)\big].
# \end{aligned}
# $$ (expected-cost)
#
# We do not have the posterior, so we use its approximation (paper, equation 13):
#
# $$
# w^* \approx \argmin_w \E_{q_{\theta^*}}\big[\mathcal J(w \mid \D, \wB)\big].
# $$ (approximate-cost)
#
# This is the only approximate step. How much does it change the gradient in $w$? The divergence depends on $w$ through two terms, the
# expected cost under $q$ and the log evidence. By {eq}`evidence-gradient`, its gradient is therefore the cost's under $q$ less the cost's under
# the posterior. So the change is the gradient of the divergence, which vanishes if $q$ is the posterior.

# %%
change = grad(expected_cost)(w, q(best_theta(w))) - grad(expected_cost)(w, posterior(w))
report.numbers(change=change, gradient_of_KL=grad(divergence, 1)(best_theta(w), w))
assert_close(change, grad(divergence, 1)(best_theta(w), w))

# %% [markdown]
# From here on we take the approximation as the definition of $w^*$. The paper first allows $q$ to depend on $w$,
# as the posterior does (paper,
# equation 14):
#
# $$
# \begin{aligned}
# w^* = {}&\argmin_w \\
# &\E_{q(\wB \mid w, \theta^*)}\big[\mathcal J(w \mid \D, \wB)\big].
# \end{aligned}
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
# w^* = {}&\argmin_w \E_{q_{\theta^*}}\big[\log q_{\theta^*}(\wB) \\
# &- \log p(\wB) - \log p(\D \mid w, \wB)\big].
# \end{aligned}
# $$ (point-objective)
#
# What we have added is the KL divergence from the prior, and it is the same at any $w$. We try three.

# %%
added = [loss(theta, v) - expected_cost(v, q(theta)) for v in torch.tensor([0.3, 0.8, 2.0])]
report.numbers(added_at_each_w=torch.stack(added))
assert_close(torch.stack(added), pb.GaussianPrior(1.0).kl(theta[:2], theta[2:]).sum().expand(3))
assert_close(grad(loss, 1)(theta, w), grad(expected_cost)(w, q(theta)))

# %% [markdown]
# (one-objective)=
# ## One objective
#
# The bracket in {eq}`point-objective` is the $f$ of {eq}`variational-objective`. So a joint
# minimum of its expectation solves both problems at once (paper, equation 17):
#
# $$
# \begin{aligned}
# \theta^*, w^* &= \argmin_{\theta, w} \mathcal L(\theta, w), \\
# \mathcal L &= \E_q\big[-\log p(\D \mid w, \wB)\big] \\
# &\quad + \KL\big[q_\theta \,\|\, p(\wB)\big].
# \end{aligned}
# $$ (joint-objective)
#
# This is the last chapter's loss, with the KL term on the Bayesian weights alone. What does it ask of the point weights? Put back the term that {eq}`evidence-dropped` left out:
#
# $$
# \begin{aligned}
# -\mathcal L(\theta, w) &= \log p(\D \mid w) \\
# &\quad - \KL\big[q_\theta \,\|\, p(\wB \mid \D, w)\big].
# \end{aligned}
# $$ (evidence-bound)
#
# We set out to minimise the divergence, and over $\theta$ we do. Over $w$ we do not: we maximise the ELBO, $-\mathcal L$,
# which trades a higher evidence against a posterior that $q$ can match. This is *variational EM*, or EM with $q$ in place of the posterior.
# To see the difference, we try many values of $w$, each with its best $\theta$, and print the $w$ that each of three criteria would choose.

# %%
ws = torch.linspace(0.02, 4, run.size(quick=40, full=400))
pairs = [(best_theta(v), v) for v in ws]
evidence = torch.stack([log_evidence(v) for v in ws])
bound = torch.stack([-loss(*pair) for pair in pairs])
gap = torch.stack([divergence(*pair) for pair in pairs])
assert_close(bound, evidence - gap)
w_evidence, w_bound, w_gap = ws[evidence.argmax()], ws[bound.argmax()], ws[gap.argmin()]
report.numbers(best_evidence=w_evidence, best_ELBO=w_bound, least_KL=w_gap)
assert evidence[bound.argmax()] > evidence[gap.argmin()] + 5

# %% tags=["hide-input"]
fig, (left, right) = report.figure(1, 2, height=3.2)
left.plot(ws, evidence, "--", color=report.COLORS["truth"], label="log evidence")
left.plot(ws, bound, color=report.COLORS["10%"], label="ELBO")
left.plot(w_evidence, evidence.max(), "o", color=report.COLORS["truth"])
left.plot(w_bound, bound.max(), "o", color=report.COLORS["10%"])
left.set(xlabel="point weight $w$", ylabel="nats", ylim=(bound.max() - 12, evidence.max() + 1))
right.plot(ws, gap, color=report.COLORS["NN"])
right.plot(w_gap, gap.min(), "o", color=report.COLORS["NN"])
right.set(xlabel="point weight $w$", ylabel="KL to posterior, nats")
fig.legend(loc="outside upper center", ncols=2)
report.glue_figure("bound", fig)
for name, value in {"w-evidence": w_evidence, "w-bound": w_bound, "w-gap": w_gap}.items():
    report.glue(name, value, ".2f")

# %% [markdown]
# ```{glue:figure} bound
# :name: fig-bound
# :alt: Left, the log evidence and its lower bound against the point weight, peaking close together. Right, the gap between them, which is smallest at the left edge, far from both peaks.
#
# The ELBO picks nearly the same point weight as the evidence, and the divergence alone would not. The evidence peaks at $w =$ {glue:text}`w-evidence` and the ELBO at {glue:text}`w-bound`. Their
# difference, the divergence, is least at {glue:text}`w-gap`, the edge of the range, where $\tanh(w x)$ all but
# vanishes and the network fits badly.
# ```
#
# Note also what $\mathcal L$ lacks. The prior keeps the Bayesian weights small, but nothing restrains the point weights,
# and at a fraction of 10% they are nine tenths of the network. {ref}`Chapter 5 <band-collapse>` shows what they do
# with that freedom.
#
# (algorithm)=
# ## The algorithm
#
# Write $\wB = t(\theta, \epsilon)$ as in {eq}`sampling-path`. The noise depends on neither $\theta$
# nor $w$, so {eq}`reparameterisation` gives both gradients (paper, equation 18):
#
# $$
# \begin{aligned}
# &\nabla_{w, \theta}\, \E_q\big[f(\wB, w, \theta)\big] \\
# &\quad = \E_\kappa\big[\nabla_{w, \theta}\, f(t(\theta, \epsilon), w, \theta)\big].
# \end{aligned}
# $$ (joint-gradient)
#
# An average over $S$ independent draws estimates it, and is *unbiased*, which means right on average (paper, equation 19):
#
# $$
# \hat g = \frac1S \sum_{s=1}^S \nabla_{w, \theta}\, f\big(t(\theta, \epsilon^{(s)}), w, \theta\big).
# $$ (monte-carlo-gradient)


# %%
def one_draw(both, eps):  # both is (theta, w) in one vector
    theta, w = both[:4], both[4]
    return f(theta[:2] + theta[2:].exp() * eps, w, theta)


def gradients(both, eps):
    return torch.vmap(grad(one_draw), (None, 0))(both, eps)


both = torch.cat([theta, w[None]])
exact = grad(lambda both: divergence(both[:4], both[4]) - log_evidence(both[4]))(both)
sampled = gradients(both, torch.randn(20_000, 2))
report.numbers(exact_in_w=exact[4], from_draws=sampled.mean(0)[4])
assert_close(gradients(both, corners).mean(0), exact)
assert ((sampled.mean(0) - exact).abs() < 4 * sampled.std(0) / 20_000**0.5).all()

# %% [markdown]
# Gradient descent with rate $\alpha$ then moves both at once (paper, equation 20):
#
# $$
# (w, \theta) \leftarrow (w, \theta) - \alpha\, \hat g.
# $$ (update)
#
# This is the paper's algorithm, *Partial Bayes by Backprop*. Given the same noise, a step on the package's loss takes $w$ to the same place.


# %% tags=["hide-input"]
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
updated = start - 1e-3 * gradients(start, eps).mean(0)
report.numbers(w_before=start[4], by_formula=updated[4], by_package=unpack(model)[4])
assert_close(unpack(model), updated)

# %% [markdown]
# (pbbb-from-scratch)=
# ## Partial Bayes by Backprop from scratch
#
# The whole method fits in a page of PyTorch. Keep the $P$ weights in one
# vector, `mean`. For a point weight, the entry is the weight itself. For a Bayesian weight it is $\mu$, and a second, shorter vector holds
# $\log \sigma$. We learn the logarithm so that no step can make a std negative. To draw a network, add noise where the mask is
# true.
#
# The loss is {eq}`joint-objective`. We estimate its first term from a few draws. The paper samples the second term too, but the closed form
# {eq}`gaussian-kl`, here with $\sigma_0 = 1$, adds no noise. We take Adam steps, and lower the rate to zero along a cosine so that the noise of the gradient dies away. The stds start
# tiny, so that the network can first find a fit.
#
# On our three-weight example, training should reach the top of the ELBO in {numref}`fig-bound`.


# %%
def draw(mean, log_sigma, mask, samples, generator):
    eps = torch.randn(samples, len(log_sigma), generator=generator)
    noise = torch.zeros(samples, len(mean))
    noise[:, mask] = log_sigma.exp() * eps
    return mean + noise  # [samples, P]


def train(data_term, start, mask, *, steps, samples=32, lr=0.05):
    """data_term maps [samples, P] weights to [samples] log-likelihoods."""
    mean = start.clone().requires_grad_()
    log_sigma = torch.full_like(start[mask], -5.0).requires_grad_()
    optimiser = torch.optim.Adam([mean, log_sigma], lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        weights = draw(mean, log_sigma, mask, samples, generator)
        kl = (-log_sigma + ((2 * log_sigma).exp() + mean[mask] ** 2) / 2 - 1 / 2).sum()
        optimiser.zero_grad()
        (kl - data_term(weights).mean()).backward()
        optimiser.step()
        schedule.step()
    return mean.detach(), log_sigma.detach()


def example(weights, x=x, y=y):  # each row is (wB_1, wB_2, w)
    output = weights[:, :1] * torch.tanh(weights[:, 2:] * x) + weights[:, 1:2] * x
    return Normal(output, noise_std).log_prob(y).sum(1)


steps = run.size(quick=300, full=1500)
start, mask = torch.cat([theta[:2], w[None]]), torch.tensor([True, True, False])
mean, log_sigma = train(example, start, mask, steps=steps)
elbo = -loss(torch.cat([mean[:2], log_sigma]), mean[2])
report.numbers(trained_w=mean[2], best_w=w_bound, trained_ELBO=elbo, best_ELBO=bound.max())
assert elbo > bound.max() - 0.05

# %% [markdown]
# (three-fractions)=
# ## On a neural network
#
# Our `train` takes any network. Here is one with a hidden layer of 16 units, and so 49 weights and biases. We fit it to the same 20 points
# with a random quarter of them Bayesian. For comparison we also train the two extremes, from the same start: a plain network and a BNN.


# %%
def network(x, weights):
    slope, shift, height, offset = weights[:, None].split([16, 16, 16, 1], -1)
    return (height * torch.tanh(slope * x[:, None] + shift)).sum(-1) + offset[..., 0]


def data_term(weights):
    return Normal(network(x, weights), noise_std).log_prob(y).sum(1)


initial, order = 0.5 * torch.randn(49), torch.randperm(49)
xs, curves, spreads = torch.linspace(-6, 6, 100), [], []
for fraction in (0, 0.25, 1):
    chosen = order < round(fraction * 49)
    trained = train(data_term, initial, chosen, steps=run.size(quick=60, full=1000))
    weights = draw(*trained, chosen, 200, None)  # 200 networks from q
    curves.append(network(xs, weights))
    spreads.append(network(x, weights).std(0).mean())
    error = (network(x, weights).mean(0) - y).square().mean().sqrt()
    print(f"fraction {fraction:.2f}: error {error:.2f}, std {spreads[-1]:.2f}")
    assert error < 1.5 * noise_std

# %% tags=["hide-input"]
fig, axes = report.figure(1, 3, height=3, sharey=True)
titles = {"NN": "Plain network", "25%": "25% Bayesian", "BNN": "BNN"}
for ax, drawn, (name, title) in zip(axes, curves, titles.items(), strict=True):
    ax.plot(xs, drawn[:30].T, color=report.COLORS[name], alpha=0.35, linewidth=0.7)
    ax.plot(x, y, "o", color=report.COLORS["data"], markersize=3)
    ax.set(xlabel="$x$", title=title)
axes[0].set_ylabel("$y$")
report.glue_figure("from-scratch", fig)
report.glue("partial-std", spreads[1], ".2f")
report.glue("full-std", spreads[2], ".2f")
if run.gives_verdicts:
    assert spreads[0] < 1e-9 and 0.05 < spreads[1] < spreads[2]

# %% [markdown]
# ```{glue:figure} from-scratch
# :name: fig-from-scratch
# :alt: Three panels with the same twenty points. The plain network is one curve. The partial network's thirty curves form a narrow bundle, and the BNN's a wider one.
#
# Thirty draws from each network, trained by our own code. The plain network's draws are all the same.
# ```

# %% [markdown] tags=["finding"]
# All three fit the data: the printed error is the root mean square of the residuals, and the noise has a std of 0.3. A quarter of the weights is enough to make the
# predictions random, with an epistemic std of {glue:text}`partial-std` at the data, where the BNN has {glue:text}`full-std`. This is one
# mask on one data set, and it does not tell us which std is right. The next two chapters take up that question.

# %% [markdown]
# Use a loop like ours to learn or to change the method, and the package for the rest. It takes any PyTorch module, and trains many networks at once.
# Given the same noise, it {ref}`takes the same steps as our code <same-steps>`. The full results also list
# {ref}`where we depart from the paper <paper-notation>`.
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
# **2.** Is a point weight the limit of a Bayesian weight whose $\sigma$ goes to 0?
#
# ```{dropdown} Solution
# In its predictions, yes. In the loss, no: {eq}`gaussian-kl` grows like $-\log \sigma$ without
# limit, and it keeps a term $\mu^2 / 2\sigma_0^2$ that a point weight never pays. So a lower
# $\mathcal L$ at a smaller fraction does not mean a better model. The term in $\mu^2$ is known as
# *weight decay*, and `weight_decay=1 / prior_std**2` gives it to the point weights too.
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
# **4.** On large data, each step uses a random *mini-batch* of $B$ of the $N$ rows. Train the three-weight example on mini-batches of 5 rows.
# What happens to the stds, and how do you mend it?


# %% tags=["solution"]
def stds_with_batches(factor):
    def one_batch(weights):
        rows = torch.randperm(20)[:5]
        return factor * example(weights, x[rows], y[rows])

    return train(one_batch, start, mask, steps=run.size(quick=10, full=1500))[1].exp()


as_it_is, mended = stds_with_batches(1), stds_with_batches(20 / 5)
report.numbers(all_rows=log_sigma.exp(), batches=as_it_is, times_N_over_B=mended)
if run.gives_verdicts:
    assert (as_it_is / log_sigma.exp() - 2).abs().max() < 0.3
    assert (mended / log_sigma.exp() - 1).abs().max() < 0.15

# %% [markdown] tags=["solution"]
# The log-likelihood is a sum over rows, so it shrinks to a quarter on average, while the KL term does not. Training then finds
# the posterior for a quarter as much data, with stds about twice too large. Multiply the log-likelihood by $N / B$, as the package does.

# %% [markdown]
# ## Further reading
#
# - {cite:t}`neal1998` show that both steps of EM raise one function, which is the bound {eq}`evidence-bound`.
# - {cite:t}`daxberger2021` choose the Bayesian weights with care, after fitting a plain network, and give them a Gaussian with a full covariance.
#   {doc}`../together/20_what_a_small_posterior_buys` takes up that idea.
# - {cite:t}`sharma2023` prove that a few random biases are enough for a large network to approximate any predictive distribution.

# %% [markdown] tags=["appendix"]
# ## Full results
#
# (paper-notation)=
# ### Where we depart from the paper
#
# The method is the paper's. The third of these differences concerns its meaning, and the others only its notation.
#
# | The paper's equation | There | Here |
# |---|---|---|
# | 5 and 12 | The posterior under the expectation is that of $w$ | It is held at $w^*$, as in the paper's later steps |
# | 9 | The integral is over $w$ | It is over $\wB$ |
# | 17 | It is reached from a divergence | It bounds the evidence, because the term dropped in equation 10 depends on $w$ |
# | 19 and 20 | The sum runs over $n$, and its terms are indexed by $i$ | Both are $s$ |
# | 19 and 20 | $M$ counts draws, and elsewhere members | $S$ counts draws |
#
# (same-steps)=
# ### Our code against the package
#
# On the three-weight example, {func}`~pbnn_core.fit` reaches the same optimum, whether it samples the KL term as the paper does
# (`kl="sampled"`) or takes the closed form, which is its default.

# %% tags=["hide-input"]
found = {"exact optimum": torch.cat([best_theta(w_bound), w_bound[None]])}
found["from scratch"] = torch.cat([mean[:2], log_sigma, mean[2:]])
for kl in ("sampled", "closed"):
    model = build(kl).to(run.device)
    pb.fit(model, x, y, steps=steps, lr=0.05, samples=32, schedule="cosine", seed=seed)
    found[f"package, {kl} KL"] = unpack(model)

rows = {name: [*v[:2], *v[2:4].exp(), v[4], -loss(v[:4], v[4])] for name, v in found.items()}
results = pd.DataFrame(rows, index=["μ₁", "μ₂", "σ₁", "σ₂", "w", "ELBO"], dtype=float).T
assert (results["ELBO"] > bound.max().item() - 0.05).all()
report.table(results, ".2f", title="Where training ends (the ELBO is in nats; higher is better)")

# %% [markdown]
# The network of 49 weights has no exact answer. Given the same start, mask and noise, our code and the package agree after 30 steps, to rounding error.

# %% tags=["hide-input"]
quarter = order < round(0.25 * 49)
module = pb.mlp(1, 16, 1, activation="tanh")
nn.utils.vector_to_parameters(initial, module.parameters())
parts = zip(module.named_parameters(), quarter.split([16, 16, 16, 1]), strict=True)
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

ours = train(data_term, initial, quarter, steps=30)
theirs = [torch.cat([pair[i].flatten() for pair in model.posterior().values()]) for i in (0, 1)]
report.numbers(our_first_means=ours[0][:3], the_package=theirs[0][:3])
assert_close(ours[0], theirs[0])
assert_close(ours[1].exp(), theirs[1][quarter])

# %% [markdown]
# ### How this page was made

# %% tags=["hide-cell", "nbval-ignore-output"]
report.provenance(run)
