"""Joint tables of two discrete variables."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul, positive_or_one
from fejax.core.divergences import kl_divergence


def mutual_information(joint: ArrayLike) -> Array:
    """``I(X; Y)`` in nats, of a table of probabilities or counts with shape ``(..., X, Y)``.

    Example:
        >>> round(float(mutual_information([[5, 0], [0, 5]])), 4)  # log 2
        0.6931
    """
    return _mutual_information(as_joint(joint))


def as_joint(joint: ArrayLike) -> Array:
    """Checked probabilities or counts, with shape ``(..., X, Y)``."""
    joint = inputs.as_array("joint", joint)
    if np.ndim(joint) < 2 or 0 in joint.shape:
        raise ValueError(f"joint has shape {np.shape(joint)}. Pass a table of shape (X, Y).")
    advice = "is not a weight. Pass probabilities or counts."
    inputs.require("joint", joint, lambda v: (v >= 0) & (v < np.inf), advice)
    return inputs.as_weights("joint", joint.reshape(*joint.shape[:-2], -1)).reshape(joint.shape)


def rows_normalised(table: Array) -> Array:
    """Each row over its sum. A row of zeros stays so."""
    return table / positive_or_one(table.sum(-1, keepdims=True))


def rate(source: Array, encoder: Array) -> Array:
    """``I(X; Z)``. Unlike that of the joint table, it has a slope where ``source`` is zero."""
    marginal = matmul(source, encoder)
    # Smaller probabilities add nothing, and their reciprocals would overflow second derivatives.
    least = float(jnp.finfo(encoder.dtype).tiny) ** 0.45
    divergences = kl_divergence(
        jnp.where(encoder < least, 0, encoder), jnp.maximum(marginal, least)
    )
    return matmul(source, divergences)


@kernels.jit
def _mutual_information(joint: Array) -> Array:
    joint = joint.astype(inputs.float_dtype(joint))
    joint /= joint.sum((-2, -1), keepdims=True)
    joint *= inputs.nan_unless((joint >= 0).all((-2, -1), keepdims=True), joint.dtype)
    divergences = kl_divergence(rows_normalised(joint), joint.sum(-2, keepdims=True))
    return jnp.sum(joint.sum(-1) * divergences, -1)
