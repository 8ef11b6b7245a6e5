"""The rate-distortion function of a known source, ``min E[d(X, Z)] + T·I(X; Z)`` (Blahut 1972).

It is `blahut_arimoto.step` as it stands, repeated until Blahut's lower bound meets the value.
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, labels
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import weigh
from fejax._base.solver import Solution, Status, first_status, report
from fejax.core.arguments import as_loss
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.information import blahut_arimoto, tables
from fejax.information.blahut_arimoto import FLOOR, Alternation, Iterate

__all__ = ["RateDistortion", "init", "rate_distortion", "result", "step"]


class RateDistortion(Solution):
    """The result of `rate_distortion`. Every field has the temperature's shape in front.

    Attributes:
        rate: ``I(X; Z)``, in nats.
        distortion: The mean distortion.
        free_energy: ``distortion + T·rate``.
        gap: ``rate`` exceeds the least rate for this distortion by at most this.
        encoder: ``q(z | x)``, with one row for each ``x``.
    """

    rate: Array
    distortion: Array
    free_energy: Array
    gap: Array
    encoder: Array


class _Compression(Alternation):
    """The table is the source ``p(x)``, and the point is the marginal ``q(z)``."""

    distortion: Array
    is_infeasible: Array | None = None

    @property
    def dtype(self) -> np.dtype:
        return inputs.float_dtype(self.table, self.distortion)

    def update(self, marginal: Array) -> tuple[Array, Array]:
        new, _ = blahut_arimoto.step(marginal, self.table, self.distortion, self.temperature)
        # Blahut's bound: no marginal lowers the free energy by more than T times this.
        return jnp.maximum(new, FLOOR), jnp.log(jnp.max(new / marginal))

    def advance(self, tol: Array, state: Iterate) -> Iterate:
        new = super().advance(tol, state)
        status = first_status((self.is_infeasible, Status.INFEASIBLE), default=new.status)
        return new.replace(status=status)

    def result(self, state: Iterate) -> RateDistortion:
        # At the optimum the gap is 0 for every problem, so it has no slope.
        gap = jnp.maximum(lax.stop_gradient(self).update(state.point)[1], 0)
        marginal = blahut_arimoto.fixed_point(state.point, self, gap)
        encoder = gibbs(self.distortion, self.temperature, marginal)
        rate = tables.rate(self.table, encoder)
        mean = weigh(self.table[:, None] * encoder, self.distortion).sum()
        free_energy = blahut_arimoto.optimal_value(_free_energy, marginal, self)
        fields = rate, mean, free_energy, gap, encoder
        return RateDistortion(*fields, status=state.status, num_steps=state.num_steps)

    def normalised(self) -> Self:
        source = tables.as_shares(self.table.astype(self.dtype))
        is_infeasible = jnp.any((self.distortion == jnp.inf).all(1) & (source > 0))
        distortion = self.distortion.astype(self.dtype)
        return self.replace(table=source, distortion=distortion, is_infeasible=is_infeasible)


def _free_energy(marginal: Array, problem: _Compression) -> Array:
    minima = min_free_energy(problem.distortion, problem.temperature, marginal)
    return weigh(problem.table, minima).sum()


def rate_distortion(
    source: ArrayLike,
    distortion: ArrayLike,
    temperature: ArrayLike = 1.0,
    *,
    tol: ArrayLike = 1e-4,
    max_steps: int = 100_000,
) -> RateDistortion:
    """Minimise ``E[d(X, Z)] + T·I(X; Z)`` over encoders: the point of ``R(D)`` with slope ``−1/T``.

    Args:
        source: The weights of ``x``, shape ``(X,)``.
        distortion: ``d(x, z)``, shape ``(X, Z)``. ``inf`` forbids a pair.
        temperature: ``1/β``. A vector gives a curve.
        tol: The certified ``gap`` to reach, in nats.
        max_steps: The step limit.

    Example:
        >>> print(rate_distortion([1, 1], [[0, 1], [1, 0]], [0.0, 0.5]).distortion)
        [0.     0.1192]
    """
    problem = _checked(source, distortion, temperature)
    size = problem.distortion.size
    return _reported(blahut_arimoto.solve("rate_distortion", problem, tol, max_steps, size))


def init(source: ArrayLike, distortion: ArrayLike, temperature: ArrayLike = 1.0) -> Iterate:
    """The state from which `rate_distortion` starts, for your own loop over `step`."""
    return blahut_arimoto.first_state(_checked(source, distortion, temperature))


def step(
    state: Iterate,
    source: ArrayLike,
    distortion: ArrayLike,
    temperature: ArrayLike = 1.0,
    *,
    tol: ArrayLike = 1e-4,
) -> Iterate:
    """One step of `rate_distortion`. Go on while any ``state.status == Status.RUNNING``."""
    problem = _checked(source, distortion, temperature)
    return blahut_arimoto.next_state(problem, state, inputs.as_scalar("tol", tol))


def result(
    state: Iterate, source: ArrayLike, distortion: ArrayLike, temperature: ArrayLike = 1.0
) -> RateDistortion:
    """The rate, distortion and encoder at a state."""
    return _reported(blahut_arimoto.result_of(_checked(source, distortion, temperature), state))


def _checked(source: ArrayLike, distortion: ArrayLike, temperature: ArrayLike) -> _Compression:
    rows = labels.of(distortion.T) if hasattr(distortion, "columns") else None
    source = inputs.as_weights("source", labels.in_order("source", source, rows))
    distortion = tables.as_table("distortion", distortion, "d(x, z), with one row for each x")
    if distortion.shape[:1] != np.shape(source):
        raise ValueError(
            f"source has shape {np.shape(source)} and distortion {distortion.shape}. Pass a "
            "vector, and a matrix with one row for each of its entries."
        )
    temperature = inputs.as_non_negative("temperature", temperature)
    advice = "Pass fewer temperatures at a time, or a coarser grid."
    blahut_arimoto.require_room("rate_distortion", np.shape(temperature) + distortion.shape, advice)
    return _Compression(
        source, temperature, distortion.shape[1:], as_loss("distortion", distortion)
    )


def _reported(curve: RateDistortion) -> RateDistortion:
    message = "distortion is infinite along a whole row. Give each x some z that it may take."
    return report("rate_distortion", curve, {Status.INFEASIBLE: lambda: message})
