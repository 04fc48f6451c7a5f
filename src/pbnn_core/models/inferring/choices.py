"""Recording in ``model.inferred`` what was chosen, changing the model to match, and saying it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pbnn_core.models import _start, likelihoods
from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.posterior import Posterior
from pbnn_core.models.posteriors import FAMILIES
from pbnn_core.models.posteriors.last_layer import LastLayer
from pbnn_core.models.posteriors.probit import Probit
from pbnn_core.models.priors import GaussianPrior

#: The most weights of a member that a Laplace posterior takes, unless it is given more.
LAPLACE_WEIGHTS = 1000
#: With more than these, or so many outputs a row, it is too slow to be chosen unasked.
AFFORDABLE_WEIGHTS, AFFORDABLE_OUTPUTS = 3000, 100
#: Forms of the Laplace posterior that ``condition`` gives a classifier.
PROBIT: dict[str, Any] = {"probit": Probit, "last layer": LastLayer}
_LIKELIHOODS: dict[str, Any] = {
    "Gaussian": likelihoods.GaussianLikelihood,
    "skewed": likelihoods.SkewedLikelihood,
    "Bernoulli": likelihoods.BernoulliLikelihood,
    "categorical": likelihoods.CategoricalLikelihood,
}


def infers(model: Ensemble) -> bool:
    found_later = (name for name, family in FAMILIES.items() if not family.is_variational)
    return model.inference in ("auto", *found_later)


def needs_kl(model: Ensemble) -> bool:
    return "kl" not in model.unsaid or not isinstance(model.prior, GaussianPrior)


def infer_likelihood(model: Ensemble, data: Batches) -> None:
    """Booleans are Bernoulli; integers that lack one axis of the outputs are classes."""
    if not infers(model) or "likelihood" not in model.unsaid or "likelihood" in model.inferred:
        return
    y, shape = data.example[1], data.first_output.shape[3:]
    sizes = [size for size in y.shape[1:] if size != 1]
    axes = [
        axis
        for axis in range(len(shape))
        if shape[axis] > 1 and [n for i, n in enumerate(shape) if i != axis and n != 1] == sizes
    ]
    if axes and not y.is_floating_point():
        axis = -1 if axes[-1] == len(shape) - 1 and len(axes) == 1 else axes[0] + 1
        if len(axes) > 1:
            raise ValueError(
                f"the classes could lie on several axes of the outputs {tuple(shape)}; pass "
                "likelihood=CategoricalLikelihood(class_axis=...)"
            )
        set_likelihood(model, "categorical", {"class_axis": axis})
    elif y.dtype == torch.bool:
        set_likelihood(model, "Bernoulli", {})
    else:
        set_likelihood(model, "Gaussian", {"outputs": shape[0] if len(shape) == 1 else 1})


def laplace_count(model: Ensemble) -> int | None:
    """How many weights a Laplace posterior should take; None if the user has chosen them."""
    if "subset" not in model.unsaid:
        return None
    return min(model.weight_layout.size_of(model.eligible), LAPLACE_WEIGHTS)


def set_likelihood(model: Ensemble, name: str, options: Mapping[str, Any]) -> None:
    made = _LIKELIHOODS[name](**options)
    model.likelihood = likelihoods.with_member_axis(made, model.members).to(model.weight_layout.loc)
    model.inferred["likelihood"] = [name, dict(options)]


def set_family(model: Ensemble, name: str, *, count: int | None = None) -> None:
    """With a ``count``, that many random weights become the Bayesian ones."""
    if count is not None and set(model.bayesian_counts) != {count}:
        draw_masks(model, model.eligible, [count] * model.members)
    model.inferred["family"] = name
    if type(model.weight_posterior) is not (FAMILIES | PROBIT)[name]:
        new_posterior(model, name)


def draw_masks(model: Ensemble, names: list[str], counts: Sequence[int]) -> None:
    """So many random weights of those parameters become the only Bayesian ones."""
    layout, dense = model.weight_layout, model.weight_layout.dense()
    weights = {name: dense["mean"][name][0] for name in names}
    dense["mask"] = {name: mask & False for name, mask in dense["mask"].items()}
    dense["mask"] |= _start.masks([weights] * model.members, counts, "random", model.seed)
    layout.pack(dense)
    new_posterior(model, type(model.weight_posterior))


def new_posterior(model: Ensemble, family: str | type[Posterior]) -> None:
    """For the weights that are Bayesian now."""
    layout, kind = (
        model.weight_layout,
        (FAMILIES | PROBIT)[family] if isinstance(family, str) else family,
    )
    stds = torch.full_like(layout.index, model.initial_std, dtype=torch.float64)
    model.weight_posterior = posterior = kind(layout.counts, stds)
    for part in (model.prior, model.likelihood, posterior):
        part.to(layout.loc)
    posterior.check_state(posterior.state())
    if model.rescale_prior and not posterior.is_variational:
        shares = layout.loc.new_tensor(layout.counts) / layout.size_of(model.eligible)
        posterior.inclusion = shares[posterior.member]


def export(model: Ensemble) -> dict[str, Tensor]:
    """What a saved state needs besides the weights, the posterior and the likelihood's tensors."""
    units = model.weight_layout.units
    state = {f"units.{n}": t.detach().expand(model.members, -1).clone() for n, t in units.items()}
    if model.inferred:
        text = json.dumps(model.inferred).encode()
        state["inferred"] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
    return state


def restore(model: Ensemble, state: Mapping[str, Tensor]) -> None:
    """Become a model that can take ``state``. One with no record had nothing inferred."""
    record = json.loads(bytes(state["inferred"].tolist())) if "inferred" in state else {}
    layout, default = model.weight_layout, ["Gaussian", {"outputs": 1}]
    wanted = record.get("likelihood", default)
    if "likelihood" in model.unsaid and wanted != model.inferred.get("likelihood", default):
        set_likelihood(model, *wanted)
    if "prior" in model.unsaid:
        model.prior.std = record.get("prior_std", 1.0)
    families = FAMILIES | PROBIT
    saved = [
        n for n, kind in families.items() if f"posterior.{getattr(kind, 'saved_as', '')}" in state
    ]
    if (
        model.inference == "auto"
        or model.inference == "laplace"
        and {*saved} <= {"laplace", *PROBIT}
        and saved
    ):
        set_family(model, saved[0] if saved else "mean_field")
    units = {k.removeprefix("units."): t for k, t in state.items() if k.startswith("units.")}
    if any(len(values) != model.members for values in units.values()):
        raise ValueError(f"its units are not those of {model.members} members")
    layout.set_units(units)
    model.inferred = record


def summary(model: Ensemble) -> str:
    record, layout = model.inferred, model.weight_layout
    family = type(model.weight_posterior).__name__
    family = {"MeanField": "mean-field Gaussian", "Samples": "sampled"}.get(family, family)
    family = {"Probit": "Laplace", "LastLayer": "Laplace of the last layer"}.get(family, family)
    counts = " to ".join(f"{count:,}" for count in sorted({min(layout.counts), max(layout.counts)}))
    each = f" in each of {model.members}" if model.members > 1 else ""
    lines = [
        f"Posterior: {family}, over {counts} of {layout.size:,} weights{each}",
        f"Likelihood: {model.likelihood.describe()}",
    ]
    scaled = [
        n for n, key in (("inputs", "input_scale"), ("targets", "centre")) if key in layout.units
    ]
    lines.append(f"Standardised: {' and '.join(scaled) or 'nothing'}")
    if record.get("method") == "sampling" and model.infers_prior:
        lines.append("Prior: a scale for each layer and each input, sampled with the weights")
    else:
        how = "inferred" if "prior_std" in record else "given" * ("prior" not in model.unsaid)
        lines.append(f"Prior: {model.prior}, {how or 'the default'}")
    if record.get("method") == "sampling" and "steps" in record:
        chains = record["chains"] * model.members
        lines.append(f"Training: {chains} Langevin chains of {record['steps']:,} steps")
    elif record.get("method") == "held out" and "steps" in record:
        rows = record.get("held_out", 0)
        lines.append(f"Training: {record['steps']:,} steps, judged on {rows:,} held-out rows")
    if "r_hat" in model.diagnostics:
        lines[-1] += f"; R-hat of the predictions is up to {model.diagnostics['r_hat'].max():.2f}"
    return "\n".join(lines)
