"""The rate-distortion function of a known source."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, labels
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import weigh
from fejax._base.solver import Solution, Status, first_status, report
from fejax.core.free_energy import min_free_energy
from fejax.core.problem import as_loss
from fejax.information import blahut_arimoto, tables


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
    rows = labels.of(distortion.T) if hasattr(distortion, "columns") else None
    source = inputs.as_weights("source", labels.in_order("source", source, rows))
    distortion = inputs.as_array("distortion", distortion)
    if np.ndim(distortion) != 2 or np.shape(distortion)[:1] != np.shape(source):
        raise ValueError(
            f"source has shape {np.shape(source)} and distortion {np.shape(distortion)}. Pass a "
            "vector, and a matrix with one row for each of its entries."
        )
    result = _rate_distortion(
        source,
        as_loss("distortion", distortion),
        inputs.as_non_negative("temperature", temperature),
        inputs.as_non_negative("tol", tol),
        max_steps,
    )
    message = "distortion is infinite along a whole row. Give each x some z that it may take."
    return report("rate_distortion", result, {Status.INFEASIBLE: lambda: message})


@jax.jit
def _rate_distortion(
    source: Array, distortion: Array, temperature: Array, tol: Array, max_steps: int
) -> RateDistortion:
    dtype = inputs.float_dtype(source, distortion)
    source = source.astype(dtype) / source.sum() * inputs.nan_unless((source >= 0).all(), dtype)
    distortion = distortion.astype(dtype)
    is_infeasible = jnp.any((distortion == jnp.inf).all(1) & (source > 0))

    def solve(temperature: Array) -> RateDistortion:
        problem = lax.stop_gradient((source, distortion, temperature))

        def update(marginal: Array) -> tuple[Array, Array]:
            new = blahut_arimoto.step(marginal, *problem)[0]
            # Blahut's bound: no marginal lowers the free energy by more than T times this.
            return jnp.maximum(new, blahut_arimoto.FLOOR), jnp.log(jnp.max(new / marginal))

        state = blahut_arimoto.solve(
            update, jnp.full_like(distortion[0], 1 / distortion.shape[1]), tol, max_steps
        )
        state = state.replace(
            status=first_status((is_infeasible, Status.INFEASIBLE), default=state.status)
        )
        encoder = blahut_arimoto.step(state.iterate, *problem)[1]
        rate = tables.mutual_information(problem[0][:, None] * encoder)
        mean = weigh(problem[0][:, None] * encoder, problem[1]).sum()
        free_energy = weigh(source, min_free_energy(distortion, temperature, state.iterate)).sum()
        gap = jnp.maximum(update(state.iterate)[1], 0)
        return blahut_arimoto.finished(RateDistortion, state, rate, mean, free_energy, gap, encoder)

    return blahut_arimoto.sweep(solve, jnp.asarray(temperature, dtype))
