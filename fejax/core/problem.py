"""A loss, a temperature and a prior, checked and brought to one shape and type."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, labels
from fejax._base.derivatives import is_perturbed
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import difference, positive_or_one
from fejax._base.records import Record, static


def checked(
    loss: ArrayLike, temperature: ArrayLike, prior: ArrayLike | None, axis: int
) -> tuple[Numbers, Numbers, Numbers | None, Numbers | None]:
    """The host's share of the work: returns the loss, temperature, prior and the loss's offset."""
    temperature = inputs.as_non_negative("temperature", temperature)
    if prior is None and isinstance(loss, Array):
        return loss, temperature, None, None
    loss, prior = labels.alike(axis, loss=loss, prior=prior)
    loss = as_loss("loss", loss)
    if prior is not None:
        prior = inputs.as_weights("prior", prior, inputs.states_axis("loss", np.shape(loss), axis))
    if not inputs.is_narrowed(loss):
        return loss, temperature, prior, None
    offset = loss.min(inputs.states_axis("loss", loss.shape, axis), keepdims=True)
    if prior is not None and not (inputs.on_host(prior) and prior.all()):
        # The best state may be one that the prior removes. This offset enlarges no loss.
        highest = loss.max(axis, keepdims=True, where=loss < np.inf, initial=-np.inf)
        offset = np.minimum(np.maximum(offset, 0), highest)
    offset = np.where(np.isfinite(offset), offset, 0)
    _require_range(loss, offset, temperature)
    # A difference beyond float32 removes its state, as it should.
    with np.errstate(over="ignore"):
        return (loss - offset).astype(np.float32), temperature, prior, offset


def _require_range(loss: np.ndarray, offset: np.ndarray, temperature: Numbers) -> None:
    """Raise if a temperature is outside float32's range, and the losses are on its scale."""
    values = np.ravel(temperature).astype(float) if inputs.on_host(temperature) else np.empty(0)
    for value in values[(values < 1e-34) | (values > 1e34)]:
        gap = loss - offset
        if np.any((gap > value / 1e7) & (gap / 100 < value)):
            raise ValueError(
                f"temperature = {value:g} and the losses are outside the range of float32. Divide "
                "both by one number, or enable float64."
            )


def as_loss(name: str, loss: ArrayLike) -> Numbers:
    """Real numbers, or ``+inf`` for a state that is removed."""
    loss = inputs.as_array(name, loss)
    advice = "is not a valid loss. Pass real numbers, or +inf to remove a state."
    inputs.require(name, loss, lambda values: values > -np.inf, advice)
    return loss


def along(name: str, weights: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Weights that broadcast against ``shape``; a vector is laid along the (negative) axis."""
    given = weights.shape
    if weights.ndim == 1:
        weights = jnp.expand_dims(weights, range(axis + 1, 0))
    if weights.ndim < -axis or weights.shape[axis] != shape[axis]:
        raise ValueError(
            f"{name} has shape {given}, but there are {shape[axis]} states along axis {axis} of "
            f"shape {shape}. Pass one value for each state."
        )
    advice = "Give both the same batch axes."
    inputs.broadcast_shape(advice, **{name: weights.shape, "the states": shape})
    return weights


def normalised(weights: Array, axis: int) -> tuple[Array, Array]:
    """Weights divided by their sum, and whether they were valid."""
    total = jnp.sum(weights, axis, keepdims=True)
    valid = (jnp.min(weights, axis, keepdims=True) >= 0) & (total > 0) & (total < jnp.inf)
    # As two factors, since the derivative of `1 / total` leaves float32's range long before it.
    scale = 1 / lax.stop_gradient(total)
    return weights * scale / (total * scale), valid


class Problem(Record):
    """``min_q E_q[L] + T·D(q)``. Arrays with one value per problem keep ``axis`` with length 1.

    Attributes:
        loss: The loss as it was given.
        least: The least loss that ``q`` can reach, but less than infinity. It has no gradient.
        temperature: ``T``.
        prior: Normalised weights, or None.
        is_empty: Whether every state is removed.
        is_valid: Whether the input other than the loss was valid.
        axis: The axis of the states, negative.
    """

    loss: Array
    least: Array
    temperature: Array
    prior: Array | None
    is_empty: Array
    is_valid: Array
    axis: int = static()

    @property
    def gap(self) -> Array:
        """The loss above the least. Subtracting before dividing keeps a tiny ``T`` finite."""
        return difference(self.loss, self.least)

    @property
    def score(self) -> Array:
        """``-gap / T``, with the limits at ``T = 0`` and ``T = inf``."""
        return score(self.gap, self.temperature)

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


def pose(
    loss: Array,
    temperature: Array,
    prior: Array | None,
    axis: int,
    support: Callable[[Array], Any] = lambda prior: prior > 0,
) -> Problem:
    """The kernel's share of the work. ``support`` tells which states a prior leaves to ``q``."""
    axis = inputs.states_axis("loss", jnp.shape(loss), axis)
    dtype = inputs.float_dtype(loss, prior)
    loss, temperature = jnp.asarray(loss, dtype), jnp.asarray(temperature, dtype)
    is_valid, reachable = jnp.asarray(True), loss
    if prior is not None:
        prior = along("prior", jnp.asarray(prior, dtype), loss.shape, axis)
        prior, is_valid = normalised(prior, axis)
        reachable = jnp.where(support(prior) | jnp.isnan(loss), loss, jnp.inf)
    least = jnp.min(lax.stop_gradient(reachable), axis, keepdims=True)
    batch = inputs.broadcast_shape(
        "Pass one temperature, one for each problem, or add axes to sweep them all.",
        **{"temperature": temperature.shape, "the batch of losses": least.squeeze(axis).shape},
    )
    padding = (1,) * (len(batch) - temperature.ndim)
    temperature = jnp.expand_dims(temperature.reshape(padding + temperature.shape), axis)
    is_empty = least == jnp.inf
    is_valid &= temperature >= 0
    least = jnp.minimum(least, jnp.finfo(dtype).max)
    return Problem(loss, least, temperature, prior, is_empty, is_valid, axis)


def finite(temperature: Array) -> Array:
    """``T``, with infinity replaced by a number at which results have reached their limits."""
    return jnp.where(temperature == jnp.inf, jnp.finfo(temperature.dtype).max ** 0.8, temperature)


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
    is_frozen = (jnp.abs(value) > -lowest_score(value.dtype)) | (temperature == 0)
    change = d_gap if is_perturbed(d_gap) else 0
    if is_perturbed(d_temperature):
        change = change + jnp.where(is_frozen, 0, value) * d_temperature
    return value, jnp.where(is_frozen, 0, change) * (-1 / positive_or_one(temperature))


class Optimum(NamedTuple):
    """What is known at the minimiser of a `Problem`.

    Attributes:
        excess: ``J*`` less the least loss, at the finite temperature.
        divergence: ``D(q*)``.
        threshold: The shift ``τ`` of the scores that makes ``q*`` sum to 1.
    """

    excess: Array
    divergence: Array
    threshold: Array
