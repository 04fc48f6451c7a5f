"""``condition`` on trained networks, against temperature scaling and laplace-torch's last layer.

It stops with an error if ours changes a network's answer.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import laplace
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.distributions import Categorical, Normal

import pbnn_core as pb
from benchmarks.record import judged, one_core, record
from benchmarks.trained_networks import PROBLEMS, Problem

#: From a DataLoader to the distribution of its targets.
Predictor = Callable[[Any], Any]
PRECISIONS = torch.logspace(-3, 4, 15).tolist()


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    began = time.process_time()
    return call(), time.process_time() - began


def targets(loader: Any) -> Tensor:
    return torch.cat([batch["labels"] if isinstance(batch, dict) else batch[1] for batch in loader])


def each_input(function: Callable[[Any], Any], loader: Any) -> list[Any]:
    return [function(batch if isinstance(batch, dict) else batch[0]) for batch in loader]


def nll(pred: Any, loader: Any) -> float:
    return float(-pred.log_prob(targets(loader)).mean())


@torch.no_grad()
def plain(problem: Problem, loader: Any) -> Tensor:
    return torch.cat(each_input(problem.network, loader))


def scaled(problem: Problem) -> tuple[Callable[[Tensor], Any], float]:
    """With the best temperature or noise on the validation rows, and that number."""
    f, y = plain(problem, problem.validation), targets(problem.validation)
    if y.is_floating_point():
        std = float((f - y).square().mean().sqrt())
        return lambda f: Normal(f, std), std
    losses = {t: torch.nn.functional.cross_entropy(f / t, y) for t in torch.logspace(-1, 1, 101)}
    best = float(min(losses, key=lambda t: losses[t]))
    return lambda f: Categorical(logits=f / best), best


def kfac(problem: Problem, noise: float) -> tuple[Predictor, float]:
    """And the time of its fit. Its prior is tuned on saved features, and that is not timed."""
    options: Any = {"sigma_noise": noise} if problem.is_regression else {}
    kind = "regression" if problem.is_regression else "classification"

    if not problem.is_regression and targets(problem.training).max() > 100:
        options["backend_kwargs"] = {"stochastic": True}  # or it takes a pass for each class

    def predictor(posterior: Any) -> Predictor:
        def predict(loader: Any) -> Any:
            if not problem.is_regression:
                return Categorical(torch.cat(each_input(posterior, loader)))
            mean, variance = map(torch.cat, zip(*each_input(posterior, loader), strict=True))
            return Normal(mean, (variance[..., 0] + noise**2).sqrt())

        return predict

    posterior = laplace.Laplace(problem.network, kind, "last_layer", "kron", **options)
    _, seconds = timed(lambda: posterior.fit(problem.training))
    with torch.no_grad():
        features = each_input(
            lambda x: posterior.model.forward_with_features(x), problem.validation
        )
    f, psi = map(torch.cat, zip(*features, strict=True))

    def loss(precision: float) -> float:
        posterior.prior_precision = precision
        v = last_layer_variances(posterior, psi)
        tuned = Normal(f, (v + noise**2).sqrt()) if problem.is_regression else probit(f, v)
        return nll(tuned, problem.validation)

    posterior.prior_precision = min(PRECISIONS, key=loss)
    if f.shape[1] <= 100:
        return predictor(posterior), seconds

    @torch.no_grad()
    def by_formula(
        loader: Any,
    ) -> Any:  # its own route holds a Jacobian of 250 million numbers a row
        parts = each_input(posterior.model.forward_with_features, loader)
        f, psi = map(torch.cat, zip(*parts, strict=True))
        return probit(f, last_layer_variances(posterior, psi))

    return by_formula, seconds


def last_layer_variances(posterior: Any, psi: Tensor) -> Tensor:
    """Of each output, from the Kronecker factors of the weights' and the biases' precisions."""
    precision, total = posterior.posterior_precision, 0
    factors = zip(precision.eigenvectors, precision.eigenvalues, precision.deltas, strict=True)
    for vectors, values, delta in factors:
        if len(vectors) == 1:
            total += vectors[0].square() @ (1 / (values[0] + delta))
        else:
            inverse = 1 / (values[0][:, None] * values[1] + delta)
            total = total + (psi @ vectors[1]).square() @ (vectors[0].square() @ inverse).T
    return total


def probit(f: Tensor, v: Tensor) -> Any:
    return Categorical(logits=f / (1 + torch.pi / 8 * v).sqrt())


def spread(pred: Any) -> Tensor:
    if isinstance(pred, pb.Predictive):
        return pred.std[:, 0] if pred.likelihood.is_gaussian else pred.entropy
    return pred.entropy().flatten()


def auroc(familiar: Any, unfamiliar: Any) -> float:
    scores = torch.cat([spread(familiar), spread(unfamiliar)])
    return roc_auc_score(torch.arange(len(scores)) >= len(spread(familiar)), scores)


def rows(name: str, problem: Problem) -> list[dict[str, str]]:
    test, size = problem.test, len(targets(problem.test))
    f, a_pass = min((timed(lambda: plain(problem, test)) for _ in range(2)), key=lambda r: r[1])
    f_other, (scale, number) = plain(problem, problem.unfamiliar), scaled(problem)
    raw = scale if problem.is_regression else lambda f: Categorical(logits=f)

    def passes(seconds: float, *loaders: Any) -> float:
        return seconds / a_pass * size / sum(len(targets(loader)) for loader in loaders)

    def row(method: str, pred: Any, other: Any) -> dict[str, str]:
        scores = {"NLL": f"{nll(pred, test):.3f}", "AUROC": f"{auroc(pred, other):.3f}"}
        return {"Network": "", "Method": method} | scores

    found = [row("Noise fitted" if problem.is_regression else "Plain", raw(f), raw(f_other))]
    found += [] if problem.is_regression else [row("Temperature", scale(f), scale(f_other))]
    predict, fitting = kfac(problem, number)
    (pred, predicting), other = timed(lambda: predict(test)), predict(problem.unfamiliar)
    least = auroc(pred, other)
    found.append(row("laplace-torch", pred, other))
    found[-1]["`condition`"] = f"{passes(fitting, problem.training):.1f}"
    found[-1]["`predict`"] = f"{passes(predicting, test):.1f}" if f.shape[1] <= 100 else "too large"

    for method, options, validation, most in [
        ("**Default**", {}, problem.validation, (8, 5)),
        ("Default, no validation", {}, None, (8, 5)),
        ("Last layer", {"select": "last_layer"}, problem.validation, (1.5, 1.5)),
    ][: 1 if problem.is_regression else 3]:
        model = pb.PartialBayes(problem.network, seed=0, **options)
        how = {"validation": validation, "progress": False}
        _, fitting = timed(lambda: model.condition(problem.training, **how))  # noqa: B023
        (pred, _), predicting = timed(lambda: (p := model.predict(test), p.mean))  # noqa: B023
        if not problem.is_regression and not pred.mean.argmax(1).equal(f.argmax(1)):
            raise AssertionError(f"{name}: {method} changed an answer")
        bound = nll(scale(f), test) + 0.01 if validation else 1.1 * nll(raw(f), test)
        seen = [problem.training] + ([validation] if validation else [])
        other = model.predict(problem.unfamiliar)
        found.append(
            {
                "Method": method,
                "NLL": judged(nll(pred, test), ".3f", least=-torch.inf, most=bound),
                "AUROC": judged(auroc(pred, other), ".3f", least=0 if options else least),
                "`condition`": judged(passes(fitting, *seen), ".1f", most=most[0]),
                "`predict`": judged(passes(predicting, test), ".1f", most=most[1]),
            }
        )
    found[0]["Network"] = name
    print(*found, sep="\n", file=sys.stderr, flush=True)
    return found


if __name__ == "__main__":
    one_core()
    table = [row for name, make in PROBLEMS.items() for row in rows(name, make())]
    sys.exit(record("trained", table, "laplace-torch", "transformers"))
