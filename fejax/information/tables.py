"""Information in a known table: ``I(X; Y) = Σ_x p(x)·KL(p(y | x)‖p(y))`` (Shannon 1948)."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels
from fejax._base.derivatives import unknown_slope, with_derivatives_of
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul, positive_or_one, xlogx
from fejax.core.divergences import kl_divergence


def mutual_information(joint: ArrayLike) -> Array:
    """``I(X; Y)`` in nats, of a table of probabilities or counts with shape ``(..., X, Y)``.

    The derivative in an entry that is 0 is NaN.

    Example:
        >>> round(float(mutual_information([[5, 0], [0, 5]])), 4)  # log 2
        0.6931
    """
    return _mutual_information(as_joint(joint, is_batch=True))


@kernels.jit
def _mutual_information(table: Array) -> Array:
    table = table.astype(inputs.float_dtype(table))
    joint = as_shares(table, (-2, -1))
    terms = kl_divergence(rows_normalised(joint), joint.sum(-2, keepdims=True))
    return without_slopes_at_zeros(jnp.sum(joint.sum(-1) * terms, -1), table, (-2, -1))


def rate(source: Array, encoder: Array) -> Array:
    """``I(X; Z)`` of ``p(x)`` and ``q(z | x)``."""
    return matmul(source, row_divergences(source, encoder))


def row_divergences(source: Array, encoder: Array) -> Array:
    """``KL(q(z | x)‖q(z))`` for each ``x``."""
    marginal = jnp.maximum(matmul(source, encoder), _least(encoder))
    return with_derivatives_of(_rescaled_kl, kl_divergence(encoder, marginal), encoder, marginal)


def _rescaled_kl(rows: Array, marginal: Array) -> Array:
    """A form of KL whose derivatives never square ``1/marginal``, which would overflow."""
    # By a product, since XLA would merge two divisions into one by the square.
    rows, scale = jnp.where(rows < _least(rows), 0, rows), 1 / lax.stop_gradient(marginal)
    return xlogx(rows).sum(-1) - matmul(rows, jnp.log(marginal * scale) - jnp.log(scale))


def _least(table: Array) -> float:
    """Smaller probabilities count as 0, since their reciprocals are about to overflow."""
    return float(jnp.finfo(table.dtype).tiny) ** 0.9


def without_slopes_at_zeros(
    value: Array, table: Array, axis: tuple[int, ...] | None = None
) -> Array:
    """``value``, with first and second derivatives of NaN in the entries of ``table`` that are 0.

    Information has a one-sided slope of ``−inf`` there, or one that is not linear in the change.
    """
    total = table.sum(axis, keepdims=True)
    moved = unknown_slope(jnp.where(table < _least(table) * total, table, 0)).sum(axis)
    # Both terms are 0. The first reaches every first derivative, and the product the mixed ones.
    others = total.squeeze(axis) + jnp.where(jnp.isfinite(value), value, 0)
    return value + unknown_slope(jnp.broadcast_to(moved, value.shape)) + moved * others


def as_table(name: str, table: ArrayLike, layout: str, *, is_batch: bool = False) -> Array:
    """A matrix that is not empty, or a batch of them. ``layout`` says what to pass."""
    table = inputs.as_array(name, table)
    if np.ndim(table) < 2 or 0 in table.shape or (table.ndim > 2 and not is_batch):
        raise ValueError(f"{name} has shape {np.shape(table)}. Pass {layout}.")
    return table


def as_joint(joint: ArrayLike, *, is_batch: bool = False) -> Array:
    """Checked probabilities or counts."""
    layout = "a table of shape (X, Y)" + ("" if is_batch else "; `jax.vmap` takes several")
    joint = as_table("joint", joint, layout, is_batch=is_batch)
    advice = "is not a weight. Pass probabilities or counts."
    inputs.require("joint", joint, lambda v: (v >= 0) & (v < np.inf), advice)
    return inputs.as_weights("joint", joint.reshape(*joint.shape[:-2], -1)).reshape(joint.shape)


def as_shares(weights: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """Weights over their sum. They are NaN if one is negative, or all are 0."""
    validity = inputs.nan_unless((weights >= 0).all(axis, keepdims=True), weights.dtype)
    return weights / weights.sum(axis, keepdims=True) * validity


def rows_normalised(table: Array) -> Array:
    """Each row over its sum. A row of zeros stays so."""
    return table / positive_or_one(table.sum(-1, keepdims=True))
