"""The commonest dual, KL with exact targets, in NumPy: ``q ∝ exp(λ·z + log p)``.

Newton's steps take a few times as long here, but a hundred such fits end before one has compiled.
"""

import math
from typing import Any

import numpy as np
from jax import Array

from fejax._base import host, inputs
from fejax._base.records import static
from fejax.core.penalties import KL
from fejax.maxent import newton
from fejax.maxent.dual import Dual, Problem, Weights
from fejax.maxent.features import Features

# Features that are already on a device are taken as a sign of many calls, which repay a kernel.
_MOST_HOST_VALUES, _MOST_DEVICE_VALUES = 2**18, 2**15


def suits(problem: Problem) -> bool:
    """Whether a problem is of this kind, and small enough."""
    features, is_kl = problem.features, type(problem.penalty) is KL
    most = _MOST_HOST_VALUES if inputs.on_host(features.values) else _MOST_DEVICE_VALUES
    is_small = newton.is_formed(features) and features.is_small and features.values.size <= most
    return is_small and is_kl and problem.bounds is None and not problem.is_loose


class HostDual(Dual):
    """All of the prior is in ``tilt``. Input that is not valid makes the scores NaN."""

    has_prior: bool = static()

    @classmethod
    def of(cls, problem: Problem) -> "HostDual":
        dtype = inputs.float_dtype(problem.features.values, problem.lower)
        # NumPy is slow along short rows.
        features = Features(np.asarray(problem.features.values, dtype, order="F"))
        tilt, zeros = (np.zeros(size, dtype) for size in features.shape)
        log_prior = problem.log_prior if problem.prior is None else np.log(problem.prior)
        if log_prior is not None:
            log_prior = np.asarray(log_prior, float)
            tilt += log_prior - _log_mean_exp(log_prior)
        features = features.centred_on(zeros + np.asarray(problem.lower, dtype))
        fields: Any = zeros, zeros, (zeros, zeros), None, KL(), None, tilt, np.True_, problem.tol
        return cls(features, *fields, None, log_prior is not None)

    @property
    def is_valid(self) -> Any:
        return np.True_

    def weights(self, scores: Array) -> Weights:
        probs, log_total = host.softmax(scores)
        return Weights(probs, log_total - math.log(len(scores)), probs)

    def minimum(self, scores: Array) -> Array:
        prior = _log_mean_exp(self.tilt) if self.has_prior else -math.log(len(scores))
        return scores.dtype.type(prior - _log_mean_exp(scores))

    def divergence(self, probs: Array) -> Array:
        q, tilt = probs / probs.sum(dtype=float), np.asarray(self.tilt, float)
        log_prior = tilt - _log_mean_exp(tilt) - math.log(len(q)) if self.has_prior else 0
        total = np.sum(q * (np.log(q) - log_prior), where=q > 0)
        return probs.dtype.type(max(total, 0) if self.has_prior else total)


def _log_mean_exp(scores: Any) -> Any:
    return host.softmax(np.asarray(scores, float))[1] - math.log(len(scores))
