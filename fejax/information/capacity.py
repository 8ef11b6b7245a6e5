"""The capacity of a known channel, ``max_p I(X; Y)``, by Blahut (1972) and Arimoto (1972).

A step is ``p(x) ← p(x)·exp(gain(x))``, normalised, where ``gain(x) = KL(p(y | x)‖p(y))``. The
capacity lies between the mean gain and the largest.
"""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from fejax._base import inputs
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul
from fejax._base.solver import Solution, report
from fejax.core.free_energy import gibbs
from fejax.information import blahut_arimoto, tables
from fejax.information.blahut_arimoto import FLOOR, Alternation, Iterate

__all__ = ["Capacity", "channel_capacity", "init", "result", "step"]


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


class _Channel(Alternation):
    """The table is ``p(y | x)``, and the point is the source."""

    def update(self, source: Array) -> tuple[Array, Array]:
        gain = tables.row_divergences(source, self.table)
        return jnp.maximum(gibbs(-gain, 1.0, source), FLOOR), gain.max() - matmul(source, gain)

    def advance(self, tol: Array, state: Iterate) -> Iterate:
        new = super().advance(tol, state)
        # The gap certifies the source at which it was measured, and the next may have a wider one.
        return new.replace(point=jnp.where(new.converged, state.point, new.point))

    def result(self, state: Iterate) -> Capacity:
        gap = jnp.maximum(lax.stop_gradient(self).update(state.point)[1], 0)
        source = blahut_arimoto.fixed_point(state.point, self, gap)
        lower = blahut_arimoto.optimal_value(tables.rate, source, self.table)
        return Capacity(lower, lower + gap, source, status=state.status, num_steps=state.num_steps)

    def normalised(self) -> Self:
        validity = inputs.nan_unless(inputs.is_distribution(self.table, -1), self.dtype)
        return self.replace(table=tables.as_shares(self.table.astype(self.dtype), -1) * validity)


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
    name, problem = "channel_capacity", _checked(channel)
    return report(name, blahut_arimoto.solve(name, problem, tol, max_steps, problem.table.size))


def init(channel: ArrayLike) -> Iterate:
    """The state from which `channel_capacity` starts, for your own loop over `step`."""
    return blahut_arimoto.first_state(_checked(channel))


def step(state: Iterate, channel: ArrayLike, *, tol: ArrayLike = 1e-5) -> Iterate:
    """One step of `channel_capacity`. Go on while ``state.status == Status.RUNNING``."""
    return blahut_arimoto.next_state(_checked(channel), state, inputs.as_scalar("tol", tol))


def result(state: Iterate, channel: ArrayLike) -> Capacity:
    """The bounds on the capacity at a state."""
    return report("channel_capacity", blahut_arimoto.result_of(_checked(channel), state))


def _checked(channel: ArrayLike) -> _Channel:
    layout = "p(y | x), with one row for each input x"
    channel = tables.as_table("channel", channel, layout)
    if inputs.on_host(channel):
        advice = f"is not 1. Pass {layout}."
        inputs.require("channel.sum(1)", channel.sum(1), lambda t: abs(t - 1) <= 1e-3, advice)
    return _Channel(inputs.as_distribution("channel", channel), 1.0, channel.shape[:1])
