"""KL's minimiser without a prior, ``exp(−L/T)`` over its sum, as one pass over each row.

On a CPU, JAX 0.12 runs a softmax as a single call of a library whose exponential is twice as fast,
but only if nothing comes between a reduction and its use. So the guards against an empty row are
the values that the reductions start from.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base.derivatives import with_derivatives_of
from fejax._base.platform import fuses_softmax
from fejax.core.penalties import KL, Penalty
from fejax.core.problem import GibbsProblem

_LIMITS = np.finfo(np.float32)


def fused(penalty: Penalty, problem: GibbsProblem) -> tuple[Penalty, GibbsProblem]:
    """The same problem, in this form where that is faster. It serves only for the minimiser."""
    is_plain = type(penalty) is KL and problem.prior is None and problem.axis == -1
    if not (is_plain and fuses_softmax(problem.loss)):
        return penalty, problem
    least = _reduced(lambda a, b: lax.min(a, b), lax.stop_gradient(problem.loss), _LIMITS.max)
    return _FusedKL(), _FusedProblem(**vars(problem.replace(least=least)))


class _FusedProblem(GibbsProblem):
    @property
    def gap(self) -> Array:
        # As in `difference`, the maximum changes no value.
        loss = jnp.maximum(lax.stop_gradient(self.loss), self.least)
        return with_derivatives_of(lambda loss: loss, loss - self.least, self.loss)


class _FusedKL(KL):
    def solve(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        weights = jnp.exp(score)
        total = _reduced(lambda a, b: a + b, weights, _LIMITS.tiny)
        return weights / total, jnp.log(total) + jnp.log(prior)


def _reduced(combine: Callable[[Array, Array], Array], rows: Array, start: Any) -> Array:
    return lax.reduce(rows, start, combine, [rows.ndim - 1])[..., None]
