"""``min_q E_q[L] + T·D(q)`` as the kernels hold it: a loss, a temperature and a prior.

The minimiser depends on the loss and the temperature only through the scores ``−(L − min L)/T``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import inputs
from fejax._base.derivatives import is_perturbed
from fejax._base.numerics import difference, positive_or_one
from fejax._base.platform import flushed, materialised_before_0_12
from fejax._base.records import Record, static, transient
from fejax.core.laplace import Levels


class GibbsProblem(Record):
    """``min_q E_q[L] + T·D(q)``. Arrays with one value per problem keep ``axis`` with length 1.

    Attributes:
        loss: The loss as it was given.
        least: The least loss that ``q`` can reach, but less than infinity; if weights have a cap,
            that of the last state to be filled. It has no gradient.
        temperature: ``T``.
        prior: Normalised weights, or None.
        is_empty: Whether every state is removed.
        is_valid: Whether the input other than the loss was valid.
        axis: The axis of the states, negative.
        handicap: A log prior too small for a float is raised to `least_prior`. This cost per unit
            of ``q`` is added to ``D``, and taken from the state's score, to undo that.
        levels: A few weighted gaps that stand for all the states in sums, if they pay.
    """

    loss: Array
    least: Array
    temperature: Array
    prior: Array | None
    is_empty: Array
    is_valid: Array
    axis: int = static()
    handicap: Array | None = None
    levels: Levels | None = transient()

    @classmethod
    def of(
        cls, loss: Array, temperature: Any, prior: Array | None, axis: int, support: Callable
    ) -> Self:
        """Normalise the prior, and find the least loss among the states in its ``support``."""
        temperature, is_valid, reachable = jnp.asarray(temperature, loss.dtype), True, loss
        if prior is not None:
            prior, is_valid = normalised(prior, axis)  # type: ignore[assignment]
            reachable = jnp.where(support(prior) | jnp.isnan(loss), loss, jnp.inf)
        least = jnp.min(lax.stop_gradient(reachable), axis, keepdims=True)
        batch = inputs.broadcast_shape(
            "Pass one temperature, one for each problem, or add axes to sweep them all.",
            **{"temperature": temperature.shape, "the batch of losses": least.squeeze(axis).shape},
        )
        temperature = for_each_problem(temperature, len(batch), axis)
        is_empty, least = least == jnp.inf, jnp.minimum(least, jnp.finfo(loss.dtype).max)
        return cls(loss, least, temperature, prior, is_empty, is_valid & (temperature >= 0), axis)

    @property
    def gap(self) -> Array:
        """The loss above the least. Subtracting before dividing keeps a tiny ``T`` finite."""
        return difference(self.loss, self.least)

    @property
    def score(self) -> Array:
        """``-gap / T``, with the limits at ``T = 0`` and ``T = inf``."""
        scores = score(self.gap, self.temperature)
        return scores if self.handicap is None else scores - self.handicap - self.peak

    @property
    def peak(self) -> Array:
        """The best score after the handicap, which `score` moves back to 0."""
        assert self.handicap is not None
        scores = lax.stop_gradient(score(self.gap, self.temperature) - self.handicap)
        peak = jnp.max(jnp.where(self.gap >= 0, scores, -jnp.inf), self.axis, keepdims=True)
        return jnp.where(jnp.isinf(peak), 0, peak)

    @property
    def reference(self) -> Array:
        """The prior, or the uniform weight if there is none."""
        uniform = jnp.asarray(1 / self.loss.shape[self.axis], self.loss.dtype)
        return uniform if self.prior is None else self.prior

    @property
    def finite_temperature(self) -> Array:
        """``T``, made `finite`."""
        return finite(self.temperature)

    def sum(self, values: Array) -> Array:
        """The sum over states."""
        return jnp.sum(values, self.axis, keepdims=True)

    def checked(self, values: Array) -> Array:
        """``values``, but NaN for the problems whose input was not valid."""
        return values * inputs.nan_unless(self.is_valid & (self.least > -jnp.inf), values.dtype)

    def result(self, values: Array) -> Array:
        """One checked value per problem, in the batch's shape."""
        return self.checked(values).squeeze(self.axis)


def normalised(weights: Array, axis: int) -> tuple[Array, Array]:
    """Weights divided by their sum, and whether they were valid."""
    total = jnp.sum(weights, axis, keepdims=True)
    valid = (jnp.min(weights, axis, keepdims=True) >= 0) & (total > 0) & (total < jnp.inf)
    # As two factors, since the derivative of `1 / total` leaves float32's range long before it.
    scale = 1 / lax.stop_gradient(total)
    return flushed(weights * scale / (total * scale)), valid


def for_each_problem(values: Array, batch_rank: int, axis: int) -> Array:
    """Values that broadcast against a batch, made to broadcast against its states."""
    return jnp.expand_dims(lax.broadcast_to_rank(values, batch_rank), axis)


def finite(temperature: Array) -> Array:
    """``T``, with infinity replaced by a number at which results have reached their limits."""
    return jnp.where(temperature == jnp.inf, jnp.finfo(temperature.dtype).max ** 0.8, temperature)


def least_prior(dtype: Any) -> float:
    """The least weight that a log prior is turned into. Their sum is far below any rounding."""
    return float(jnp.finfo(dtype).tiny) ** 0.625


def lowest_score(dtype: Any) -> float:
    """The score below which a state counts as removed. Its square is still finite."""
    return -(float(jnp.finfo(dtype).max) ** 0.5) / 16


@jax.custom_jvp
def score(gap: Array, temperature: Array) -> Array:
    """``-gap / T``, where ``0 / 0`` is 0 and ``inf / inf`` is inf."""
    limits = jnp.finfo(gap.dtype)
    return gap * -jnp.clip(1 / jnp.abs(temperature), limits.tiny, limits.max)


@partial(score.defjvp, symbolic_zeros=True)
def _score_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (gap, temperature), (d_gap, d_temperature) = primals, tangents
    value = score(gap, temperature)
    change = d_gap if is_perturbed(d_gap) else 0
    if is_perturbed(d_temperature):
        is_frozen = jnp.abs(value) > -lowest_score(value.dtype)
        change = jnp.where(is_frozen, 0, change + jnp.where(is_frozen, 0, value) * d_temperature)
    slope = jnp.where(temperature == 0, 0, -1 / positive_or_one(temperature))
    return value, jnp.broadcast_to(change * materialised_before_0_12(slope), value.shape)


class Optimum(NamedTuple):
    """What is known at the minimiser of a `GibbsProblem`.

    Attributes:
        excess: ``J*`` less the least loss, at the finite temperature.
        divergence: ``D(q*)``.
        threshold: The shift ``τ`` of the scores that makes ``q*`` sum to 1.
    """

    excess: Array
    divergence: Array
    threshold: Array
