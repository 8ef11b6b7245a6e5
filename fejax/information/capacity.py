"""The capacity of a known channel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul
from fejax._base.solver import Solution, report
from fejax.core.divergences import kl_divergence
from fejax.core.free_energy import gibbs
from fejax.information import blahut_arimoto, tables
from fejax.information.blahut_arimoto import FLOOR, Outcome, State


class Capacity(Solution):
    """The result of `channel_capacity`.

    Attributes:
        lower: The information that ``source`` sends, in nats.
        upper: What no source can exceed.
        source: The best distribution of inputs found.
    """

    lower: Array
    upper: Array
    source: Array

    @property
    def value(self) -> Array:
        """The capacity, as its lower bound."""
        return self.lower


def channel_capacity(
    channel: ArrayLike, *, tol: ArrayLike = 1e-5, max_steps: int = 100_000
) -> Capacity:
    """Maximise ``I(X; Y)`` over the distribution of ``x``.

    Args:
        channel: ``p(y | x)``, shape ``(X, Y)``. Each row sums to 1.
        tol: How far apart the bounds may end, in nats.
        max_steps: The step limit.

    Example:
        >>> round(float(channel_capacity([[1.0, 0.0], [0.5, 0.5]]).value), 4)  # log 1.25
        0.2231
    """
    channel = inputs.as_array("channel", channel)
    if np.ndim(channel) != 2 or 0 in channel.shape:
        raise ValueError(f"channel has shape {np.shape(channel)}. Pass p(y | x) as (X, Y).")
    if inputs.on_host(channel):
        advice = "is not 1. Pass p(y | x), with one row for each input x."
        inputs.require("channel.sum(1)", channel.sum(1), lambda t: abs(t - 1) <= 1e-3, advice)
    channel, tol = inputs.as_distribution("channel", channel), inputs.as_non_negative("tol", tol)
    like = jax.ShapeDtypeStruct((2, len(channel)), inputs.float_dtype(channel))
    result = blahut_arimoto.run(
        "channel_capacity", _channel_capacity, (channel, tol), max_steps, (), like, channel.size
    )
    return report("channel_capacity", result)


def _gains(source: Array, channel: Array) -> Array:
    return kl_divergence(channel, jnp.maximum(matmul(source, channel), FLOOR**1.5))


def _information(source: Array, channel: Array) -> Array:
    return matmul(source, _gains(source, channel))


def _update(source: Array, channel: Array) -> tuple[Array, Array]:
    gain = _gains(source, channel)
    # The source is the encoder of a single symbol, whose distortion is minus the gain.
    return jnp.maximum(gibbs(-gain, 1.0, source), FLOOR), gain.max() - matmul(source, gain)


@kernels.jit
def _channel_capacity(channel: Array, tol: Array, state: State, max_steps: int) -> Outcome:
    dtype = inputs.float_dtype(channel)
    is_valid = inputs.is_distribution(channel, -1).all() & (channel.sum(1) > 0).all()
    channel = tables.rows_normalised(channel.astype(dtype)) * inputs.nan_unless(is_valid, dtype)

    def update(pair: Array, channel: Array) -> tuple[Array, Array]:
        # The error is that of the older source, so both are kept.
        new, error = _update(pair[1], channel)
        return jnp.stack([pair[1], new]), error

    uniform, constant = jnp.asarray(1 / len(channel), dtype), lax.stop_gradient(channel)
    state = blahut_arimoto.solve(update, constant, uniform, state, tol, max_steps)
    source = state.iterate[0]
    gain = _gains(source, constant)
    gap = jnp.maximum(gain.max() - matmul(source, gain), 0)
    source = blahut_arimoto.fixed_point(_update, source, channel, jnp.ones((), dtype), gap)
    lower = blahut_arimoto.optimal_value(_information, source, channel)
    return Outcome(state, blahut_arimoto.finished(Capacity, state, lower, lower + gap, source))
