"""What training minimises: the negative ELBO."""

from collections.abc import Mapping

from torch import Tensor

from pbnn_core import _checks


def negative_elbo(
    log_likelihood: Tensor,
    penalties: Mapping[str, Tensor],
    *,
    dataset_size: int,
    weights: Tensor | None = None,
) -> dict[str, Tensor]:
    """The terms of :eq:`joint-objective`, the paper's equation 17, each ``[..., members]``:

        L = E_q[-log p(D | w)] + KL[q || p]

    Args:
        log_likelihood: log p(y_n | x_n, w) for draws w from q, ``[..., samples, members, N]``.
        penalties: The KL, and any weight decay.
        dataset_size: The rows in D, of which these N are a batch.
        weights: How many times each row counts, ``[members, N]``.
    """
    rows = log_likelihood.shape[-1]
    expected = log_likelihood.mean(-3)
    if weights is not None:
        if weights.shape != expected.shape[-2:]:
            raise ValueError(
                f"weights must have shape {tuple(expected.shape[-2:])}, got {tuple(weights.shape)}"
            )
        expected = expected * weights
    batches = _checks.count("dataset_size", dataset_size, minimum=rows) / rows
    return {"nll": -batches * expected.sum(-1), **penalties}
