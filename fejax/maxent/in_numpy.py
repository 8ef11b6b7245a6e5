"""The commonest dual, KL with exact targets, in NumPy: ``q ∝ exp(λ·z + log p)``.

Newton's steps take a few times as long here, but a hundred such fits end before one has compiled.
"""

import math
from typing import Any, Self

import numpy as np
from jax import Array

from fejax._base import host, inputs
from fejax._base.numerics import positive_or_one
from fejax._base.platform import on_cpu
from fejax._base.records import static
from fejax.core.penalties import KL
from fejax.maxent.dual import Dual, Problem, Weights
from fejax.maxent.features import Elementwise, Features, SparseFeatures, Tabulated, identity

# Features that are already on a device are taken as a sign of many calls, which repay a kernel.
_MOST_HOST_VALUES, _MOST_DEVICE_VALUES = 2**18, 2**15
# SciPy's products are as fast as a CPU's scatters of every entry, but take more memory.
_MOST_SPARSE_WORK, _MOST_SCATTERED_WORK = 2**22, 2**26


def suits(problem: Problem) -> bool:
    """Whether a problem is of this kind, and small enough."""
    features, is_kl = problem.features, type(problem.penalty) is KL
    most = _MOST_HOST_VALUES if inputs.on_host(features.values) else _MOST_DEVICE_VALUES
    if isinstance(features, SparseFeatures):
        is_scattered = on_cpu() and not isinstance(features, Tabulated)
        is_small = features.work <= (_MOST_SCATTERED_WORK if is_scattered else _MOST_SPARSE_WORK)
    else:
        is_small = features.is_small and features.values.size <= most
    return is_small and is_kl and problem.bounds is None and not problem.is_loose


class _Compressed(SparseFeatures):
    """``values`` is one of SciPy's matrices, whose sums in float64 are all accurate enough."""

    magnitudes: Any = None
    squares: Any = None

    @classmethod
    def of(cls, features: SparseFeatures, centre: Any) -> Self:
        matrix = features.in_scipy()
        magnitudes, largest = _holding(matrix, abs(matrix.data)), abs(centre).astype(float)
        np.maximum.at(largest, matrix.indices, magnitudes.data)
        # What each entry adds to the square that a zero in its place would have.
        squares = _holding(matrix, matrix.data * (matrix.data - 2 * centre[matrix.indices]))
        scale = 1 / positive_or_one(largest.astype(centre.dtype))
        return cls(matrix, centre, scale, None, None, features.shape, magnitudes, squares)

    def packed(self) -> Self:
        return self

    def scores(self, multipliers: Array) -> Array:
        scaled = (multipliers * self.scale).astype(float)
        return (self.values @ scaled - self.centre @ scaled).astype(multipliers.dtype)

    def sum(self, weights: Array, fn: Elementwise = identity) -> Array:
        matrix = self.values if fn is identity else self.squares
        at_zero, unit = (fn(a.astype(float)) for a in (-self.centre, self.scale))
        return self._sum(matrix, at_zero, weights, unit)

    def mean_and_spread(self, probs: Array) -> list[Array]:
        return [self.sum(probs), self._sum(self.magnitudes, abs(self.centre), probs, self.scale)]

    @staticmethod
    def _sum(matrix: Any, at_zero: Any, weights: Any, unit: Any) -> Array:
        wide = weights.astype(float)
        return ((wide @ matrix + at_zero * wide.sum()) * unit).astype(weights.dtype)


def _holding(matrix: Any, entries: np.ndarray) -> Any:
    return type(matrix)((entries, matrix.indices, matrix.indptr), matrix.shape)


class HostDual(Dual):
    """All of the prior is in ``tilt``. Input that is not valid makes the scores NaN."""

    has_prior: bool = static()

    @classmethod
    def of(cls, problem: Problem) -> "HostDual":
        dtype = inputs.float_dtype(problem.features.values, problem.lower)
        tilt, zeros = (np.zeros(size, dtype) for size in problem.features.shape)
        centre = zeros + np.asarray(problem.lower, dtype)
        if isinstance(problem.features, SparseFeatures):
            features: Features = _Compressed.of(problem.features, centre)
        else:
            # NumPy is slow along short rows.
            values = np.asarray(problem.features.values, dtype, order="F")
            features = Features(values).centred_on(centre)
        log_prior = (
            problem.log_prior if problem.prior is None else np.log(problem.prior, dtype=float)
        )
        if log_prior is not None:
            log_prior = np.asarray(log_prior, float)
            tilt += log_prior - _log_mean_exp(log_prior)
        filled: dict[str, Any] = {"lower": zeros, "upper": zeros, "rounding": (zeros, zeros)}
        filled |= {"tilt": tilt, "has_room": np.True_, "tol": problem.tol, "penalty": KL()}
        filled |= dict.fromkeys(["slack", "base", "is_real"])
        return cls(features, has_prior=log_prior is not None, **filled)

    @property
    def is_valid(self) -> Any:
        return np.True_

    def weights(self, scores: Array) -> Weights:
        probs, log_total = host.softmax(scores)
        return Weights(probs, log_total - math.log(len(scores)), probs)

    def shortfall(self, multipliers: Array, scores: Array, threshold: Array) -> Array:
        return -scores.max(where=np.asarray(self.tilt) > -np.inf, initial=-np.inf)

    def minimum(self, scores: Array) -> Array:
        prior = _log_mean_exp(self.tilt) if self.has_prior else -math.log(len(scores))
        return scores.dtype.type(prior - _log_mean_exp(scores))

    def divergence(self, probs: Array) -> Array:
        q, tilt = probs / probs.sum(dtype=float), np.asarray(self.tilt, float)
        log_prior = tilt - _log_mean_exp(tilt) - math.log(len(q)) if self.has_prior else 0
        total = np.sum(q * (np.log(q) - log_prior), where=q > 0)
        return probs.dtype.type(max(total, 0) if self.has_prior else total)


def _log_mean_exp(scores: Any) -> Any:
    return host.softmax(scores.astype(float))[1] - math.log(len(scores))
