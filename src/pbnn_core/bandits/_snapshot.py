"""Trained ReLU networks as NumPy arrays. A round needs one row of one network, and for so little
work torch's overhead would be most of a trial's time."""

from collections.abc import Iterator

import numpy as np
import torch

from pbnn_core.models.partial_bayes import PartialBayes


class Snapshot:
    """``means`` and ``variances`` are ``[members, P]``, and a context ``x`` is ``[N, d]``."""

    def __init__(self, model: PartialBayes) -> None:
        means, stds = zip(*model.posterior().values(), strict=True)
        self.shapes = [tuple(matrix.shape[1:]) for matrix in means[::2]]
        self.means = torch.cat([mean.flatten(1) for mean in means], 1).double().cpu().numpy()
        self.variances = torch.cat([std.flatten(1) ** 2 for std in stds], 1).double().cpu().numpy()

    def layers(self, weights: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """``weights`` as the W and b of each layer's ``x @ W + b``."""
        start = 0
        for units, inputs in self.shapes:
            matrix, end = start + units * inputs, start + units * (inputs + 1)
            W = weights[..., start:matrix].reshape(-1, units, inputs).swapaxes(1, 2)
            yield W, weights[..., None, matrix:end]
            start = end

    def features(self, members: int | slice, x: np.ndarray) -> np.ndarray:
        """The last hidden layer at the mean weights, ``[members, N, units]``."""
        for W, b in list(self.layers(self.means[members]))[:-1]:
            x = np.maximum(x @ W + b, 0)
        return x

    def outputs(
        self,
        members: int | slice,
        x: np.ndarray,
        noise: tuple[np.ndarray, np.random.Generator] | None = None,
        dropout: np.ndarray | None = None,
    ) -> np.ndarray:
        """At the mean weights; or at one draw of them, given their variances and a generator. For
        one row a layer's outputs are independent Gaussians, which are drawn in the weights' place.
        ``dropout`` multiplies the last hidden layer."""
        variances = self.layers(noise[0]) if noise else iter(())
        for i, (W, b) in enumerate(self.layers(self.means[members]), 1):
            if dropout is not None and i == len(self.shapes):
                x = x * dropout
            output = x @ W + b
            if noise:
                W_variance, b_variance = next(variances)
                std = np.sqrt(x**2 @ W_variance + b_variance)
                output += std * noise[1].standard_normal(std.shape)
            x = np.maximum(output, 0)
        return output

    def linearised(self, members: slice, x: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """f(x; mean) + J(x) (w - mean), given the ``deviations`` of the Bayesian weights."""
        moves, dx = np.zeros(self.means[members].shape), np.zeros_like(x)
        moves[self.variances[members] > 0] = deviations
        layers = zip(self.layers(self.means[members]), self.layers(moves), strict=True)
        for (W, b), (dW, db) in layers:
            output, change = x @ W + b, dx @ W + x @ dW + db
            x, dx = np.maximum(output, 0), change * (output > 0)
        return output + change
