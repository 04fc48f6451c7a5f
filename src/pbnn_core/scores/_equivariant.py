"""A score estimate that is averaged over a group of symmetries."""

from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbnn_core import _checks, _random
from pbnn_core._pairwise import rbf, squared_distances
from pbnn_core.scores._base import ScoreEstimator, copied
from pbnn_core.scores._degenerate import first_rows, groups

_TOLERANCE = 1e-4  # in any entry of a matrix; generous for products in float32
_WIDTHS = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)  # of the test's Gaussian kernels, in median distances
_POWERS = (1, 2)  # of its polynomial kernels, which see a wrong mean or covariance sooner


class Equivariant(ScoreEstimator):
    """Another estimator, averaged over symmetries of the density by :eq:`group-average`.

    If the density has them, the mean squared error cannot rise, :eq:`average-error`. The matrices
    act about the origin, so shift the samples if the centre of symmetry lies elsewhere. Each point
    costs G calls of the estimator. Averaging removes noise and not smoothing, so it gains most
    with a weaker regulariser than the estimator would want alone.

    Args:
        estimator: It is copied. If it is fitted already, as the result of :func:`auto` is, this
            one is ready too. Put :class:`Whitened` inside, since it changes the coordinates.
        group: Orthogonal matrices, ``[G, d, d]``, each once, with every product among them.
        check: Whether to test the symmetry, by :eq:`symmetry-test` on up to 2,000 distinct rows.
            It refuses the group if held-out rows lie clearly nearer to the other samples than their
            rotated copies do. Few rows can miss a wrong symmetry. It is set to refuse a right one
            in at most one fit in a thousand, so turn it off in a training loop.

    Example:
        >>> from pbnn_core.scores import SSGE
        >>> x = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
        >>> score = Equivariant(SSGE(), [torch.eye(2), -torch.eye(2)]).fit(x)
        >>> torch.allclose(score(-x), -score(x))
        True
    """

    def __init__(self, estimator: ScoreEstimator, group: Any, *, check: bool = True) -> None:
        self.estimator, self.group, self.check = copied(estimator), _checked_group(group), check
        if (samples := vars(estimator).get("_samples")) is not None:
            self._test_symmetry(samples)
            self._inner, self._samples = self.estimator, samples

    def __call__(self, z: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The score at ``[..., N, d]``. Other arguments, such as ``noise``, are passed on."""
        z = self._points(z)
        return self._score(z, *args, **kwargs).to(z.dtype)

    def __repr__(self) -> str:
        return f"Equivariant({self.estimator!r}, a group of {len(self.group)})"

    def _fit(self, samples: Tensor) -> None:
        self._test_symmetry(samples)
        self._inner = copied(self.estimator, discounts_repeats=self._discounts_repeats).fit(samples)

    def _score(self, z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        R = self.group.to(z.device)
        moved = torch.einsum("gij,...nj->...gni", R, z.double())
        s = self._inner(moved.flatten(-3, -2), *args, **kwargs).unflatten(-2, moved.shape[-3:-1])
        return torch.einsum("gij,...gni->...nj", R, s.double()) / len(R)

    def _test_symmetry(self, samples: Tensor) -> None:
        if (d := self.group.shape[-1]) != (columns := samples.shape[-1]):
            raise ValueError(f"the group acts on {d} dimensions, but the samples have {columns}")
        sets = samples.reshape(-1, *samples.shape[-2:])
        limit = -NormalDist().inv_cdf(1e-3 / len(sets) / len(_WIDTHS + _POWERS))
        for index, x in enumerate(sets if self.check and len(self.group) > 1 else []):
            if (evidence := _asymmetry(x, self.group)) > limit:
                raise ValueError(
                    f"held-out samples{f' of set {index}' if len(sets) > 1 else ''} contradict the "
                    f"symmetry, by {evidence:.1f} standard errors, so averaging over the group "
                    "would add bias. Is the group right, and is the centre of symmetry at the "
                    "origin? To average all the same, pass check=False"
                )


def _asymmetry(samples: Tensor, group: Tensor) -> float:
    """The largest value of :eq:`symmetry-test` over the kernels, for samples ``[M, d]``."""
    generator = _random.generator(_random.derive(0, "symmetry"))

    def some(values: Tensor, most: int) -> Tensor:
        order = torch.randperm(len(values), generator=generator, device="cpu")
        return values[order[:most]].to(samples.device)

    # Of rows that repeat one another, only one: the test needs independent rows.
    x = samples[some(first_rows(groups(samples).cpu()), 2000)].double()
    x = x - group.mean(0).to(x) @ x.mean(0)  # a shift that every matrix leaves in place
    t = squared_distances(x, x)
    scale = t[t > 0].median()

    def nearness(z: Tensor) -> Tensor:
        """Of each row of ``z`` to the rows of ``x`` before it, ``[kernels, M]``."""
        t, products = squared_distances(z, x) / scale, z @ x.T / scale
        sums = [rbf(t / width**2).tril_(-1).sum(1) for width in _WIDTHS]
        return torch.stack(sums + [(products**power).tril_(-1).sum(1) for power in _POWERS])

    own = nearness(x)
    moved = [nearness(x @ R.T) for R in some(group, min(2**25 // len(x) ** 2, 64))]  # for speed
    excess = own - torch.stack(moved).mean(0)
    rounding = 1e-3 * own.norm(dim=1)  # lest it count, where the group leaves the rows in place
    return float((excess.sum(1) / (excess.norm(dim=1) + rounding)).nan_to_num().max())


def _checked_group(group: Any) -> Tensor:
    """The matrices as ``[G, d, d]``, in float64 on the CPU."""
    from scipy.spatial import KDTree

    try:
        R = torch.stack([torch.as_tensor(g, dtype=torch.float64) for g in group]).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"group must hold matrices of one shape, [G, d, d]: {error}") from None
    if R.ndim != 3 or R.shape[1] != R.shape[2] or not R.numel():
        raise ValueError(f"group must have shape [G, d, d], got {tuple(R.shape)}")
    _checks.finite("group", R)
    identity = torch.eye(R.shape[1]).to(R)
    gap, worst = (R.mT @ R - identity).abs().amax((1, 2)).max(0)
    if gap > _TOLERANCE:
        raise ValueError(f"group[{worst}] is not orthogonal: R.T @ R is {gap:.2g} from I")
    tree = KDTree(R.flatten(1) + 2)  # SciPy crashes on a split at 0 if denormals are flushed

    def missing(wanted: Tensor) -> np.ndarray:
        distances, _ = tree.query(wanted.flatten(1) + 2, p=np.inf, distance_upper_bound=_TOLERANCE)
        return np.flatnonzero(np.isinf(distances))

    if pairs := tree.query_pairs(_TOLERANCE, p=np.inf):
        raise ValueError("group[{}] and group[{}] are equal; list each once".format(*min(pairs)))
    if len(missing(identity[None])):
        raise ValueError("the matrices do not form a group: the identity is missing")
    # The matrices whose products all lie in the set are a subgroup: all of it, or at most half.
    # So 32 random ones show as much as all G would.
    for i in np.random.default_rng(0).permutation(len(R))[:32]:
        if len(outside := missing(R[i] @ R)):
            raise ValueError(
                f"the matrices do not form a group: group[{i}] @ group[{outside[0]}] is not among "
                "them; list every product"
            )
    return R
