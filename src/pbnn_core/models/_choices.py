"""Recording what was inferred for a model, changing the model to match, and saying it in words.

``model.inferred`` is plain data, and is saved as JSON. It is empty until something is inferred.
"""

import contextlib
import copy
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core.models import likelihoods
from pbnn_core.models.posteriors import FAMILIES
from pbnn_core.models.selection import rules

if TYPE_CHECKING:
    from pbnn_core.models.batches import Batches
    from pbnn_core.models.partial_bayes import PartialBayes

#: The most weights of a member that a Laplace posterior takes, unless it is given more.
LAPLACE_WEIGHTS = 1000
#: The values of ``inference=`` with which anything is inferred.
INFERRING = ("auto", "laplace", "mcmc")
_LIKELIHOODS: dict[str, Any] = {
    "Gaussian": likelihoods.GaussianLikelihood,
    "skewed": likelihoods.SkewedLikelihood,
    "Bernoulli": likelihoods.BernoulliLikelihood,
    "categorical": likelihoods.CategoricalLikelihood,
}


def infer_likelihood(model: "PartialBayes", data: "Batches") -> None:
    """Booleans are Bernoulli; integers that lack one axis of the outputs are classes."""
    if "likelihood" not in model.unsaid or "likelihood" in model.inferred:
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


def laplace_count(model: "PartialBayes") -> int | None:
    """How many weights a Laplace posterior should take; None if the user has chosen them."""
    if "subset" not in model.unsaid:
        return None
    return min(model.weight_layout.size_of(model.eligible), LAPLACE_WEIGHTS)


def set_likelihood(model: "PartialBayes", name: str, options: Mapping[str, Any]) -> None:
    made = _LIKELIHOODS[name](**options)
    model.likelihood = likelihoods.with_member_axis(made, model.members).to(model.weight_layout.loc)
    model.inferred["likelihood"] = [name, dict(options)]


def set_family(model: "PartialBayes", name: str, *, count: int | None = None) -> None:
    """With a ``count``, that many random weights become the Bayesian ones."""
    layout = model.weight_layout
    model.inferred["family"] = name
    if count is not None and set(layout.counts) != {count}:
        dense = layout.dense()
        weights = {name: dense["mean"][name][0] for name in model.eligible}
        how: dict[str, Any] = {"members": model.members}
        masks = [
            rules.choose("random", count, weights, member=m, generator=stream, **how)
            for m in range(model.members)
            for stream in [_random.generator(_random.derive(model.seed, "mask", m))]
        ]
        dense["mask"] |= {
            n: torch.stack([m[n] for m in masks]).to(layout.index) > 0 for n in weights
        }
        layout.pack(dense)
    elif type(model.weight_posterior) is FAMILIES[name]:
        return
    model.set_posterior(FAMILIES[name])


def export(model: "PartialBayes") -> dict[str, Tensor]:
    """What a saved state needs besides the weights, the posterior and the likelihood's tensors."""
    units = model.weight_layout.units
    state = {f"units.{n}": t.detach().expand(model.members, -1).clone() for n, t in units.items()}
    if model.inferred:
        text = json.dumps(model.inferred).encode()
        state["inferred"] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
    return state


def restore(model: "PartialBayes", state: Mapping[str, Tensor]) -> None:
    """Become a model that can take ``state``. One with no record had nothing inferred."""
    record = json.loads(bytes(state["inferred"].tolist())) if "inferred" in state else {}
    layout, default = model.weight_layout, ["Gaussian", {"outputs": 1}]
    wanted = record.get("likelihood", default)
    if "likelihood" in model.unsaid and wanted != model.inferred.get("likelihood", default):
        set_likelihood(model, *wanted)
    if "prior" in model.unsaid:
        model.prior.std = record.get("prior_std", 1.0)
    if model.inference == "auto":
        keys = {"posterior.root": "laplace", "posterior.draws": "mcmc"}
        set_family(model, next((name for key, name in keys.items() if key in state), "mean_field"))
    units = {k.removeprefix("units."): t for k, t in state.items() if k.startswith("units.")}
    if any(len(values) != model.members for values in units.values()):
        raise ValueError(f"its units are not those of {model.members} members")
    layout.set_units(units)
    model.inferred = record


@contextlib.contextmanager
def undone_on_error(model: "PartialBayes") -> Iterator[None]:
    """Whatever goes wrong inside the block, the model is as it was."""
    attributes = [
        (module, {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(module).items()})
        for module in model.modules()
    ]
    tensors = [*model.moving(), *model.likelihood.buffers()]
    values = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    except BaseException:
        for module, saved in attributes:
            vars(module).clear()
            vars(module).update(saved)
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data, tensor.grad = value, None
        raise


def summary(model: "PartialBayes") -> str:
    record, layout, likelihood = model.inferred, model.weight_layout, model.likelihood
    family = {kind: name for name, kind in FAMILIES.items()}.get(type(model.weight_posterior))
    names = {"mean_field": "mean-field Gaussian", "laplace": "Laplace", "mcmc": "sampled"}
    counts = " to ".join(f"{count:,}" for count in sorted({min(layout.counts), max(layout.counts)}))
    lines = [
        f"Posterior: {names.get(str(family), type(model.weight_posterior).__name__)}, over "
        f"{counts} of {layout.size:,} weights" + (model.members > 1) * f" in each of {len(model)}",
        f"Likelihood: {type(likelihood).__name__.removesuffix('Likelihood')}",
    ]
    if isinstance(likelihood, likelihoods.SkewedLikelihood):
        lines[-1] = "Likelihood: Gaussian on a logarithmic scale; for a typical target"
    if isinstance(likelihood, likelihoods.GaussianLikelihood):
        stds = torch.atleast_2d(torch.as_tensor(likelihood.std)).mean(0).tolist()
        lines[-1] += f", noise std {', '.join(f'{std:.3g}' for std in stds[:6])}"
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
