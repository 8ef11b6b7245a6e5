"""The rate-distortion function of a known source."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels, labels
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import weigh
from fejax._base.solver import Solution, Status, first_status, report
from fejax.core.arguments import as_loss
from fejax.core.free_energy import min_free_energy
from fejax.information import blahut_arimoto, tables
from fejax.information.blahut_arimoto import FLOOR, Outcome, State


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
    temperature = inputs.as_non_negative("temperature", temperature)
    batch, advice = np.shape(temperature), "Pass fewer temperatures at a time, or a coarser grid."
    blahut_arimoto.require_room("rate_distortion", batch + distortion.shape, advice)
    result = blahut_arimoto.run(
        "rate_distortion",
        _rate_distortion,
        (
            source,
            as_loss("distortion", distortion),
            temperature,
            inputs.as_non_negative("tol", tol),
        ),
        max_steps,
        batch,
        jax.ShapeDtypeStruct(distortion.shape[1:], inputs.float_dtype(source, distortion)),
        distortion.size,
    )
    message = "distortion is infinite along a whole row. Give each x some z that it may take."
    return report("rate_distortion", result, {Status.INFEASIBLE: lambda: message})


def _update(marginal: Array, problem: tuple) -> tuple[Array, Array]:
    new = blahut_arimoto.step(marginal, *problem)[0]
    # Blahut's bound: no marginal lowers the free energy by more than T times this.
    return jnp.maximum(new, FLOOR), jnp.log(jnp.max(new / marginal))


def _free_energy(marginal: Array, problem: tuple) -> Array:
    source, distortion, temperature = problem
    return weigh(source, min_free_energy(distortion, temperature, marginal)).sum()


@kernels.jit
def _rate_distortion(
    source: Array, distortion: Array, temperature: Array, tol: Array, state: State, max_steps: int
) -> Outcome:
    dtype = inputs.float_dtype(source, distortion)
    source = source.astype(dtype) / source.sum() * inputs.nan_unless((source >= 0).all(), dtype)
    distortion = distortion.astype(dtype)
    is_infeasible = jnp.any((distortion == jnp.inf).all(1) & (source > 0))
    constants = lax.stop_gradient((source, distortion))

    def solve(state: State, temperature: Array) -> State:
        problem = *constants, temperature
        uniform = jnp.asarray(1 / distortion.shape[1], dtype)
        state = blahut_arimoto.solve(_update, problem, uniform, state, tol, max_steps)
        return state.replace(
            status=first_status((is_infeasible, Status.INFEASIBLE), default=state.status)
        )

    def result(state: State, temperature: Array) -> RateDistortion:
        problem = source, distortion, temperature
        # At the optimum the gap is 0 for every problem, so it has no slope.
        gap = jnp.maximum(_update(state.iterate, lax.stop_gradient(problem))[1], 0)
        one = jnp.ones((), dtype)
        marginal = blahut_arimoto.fixed_point(_update, state.iterate, problem, one, gap)
        encoder = blahut_arimoto.step(marginal, *problem)[1]
        rate = tables.rate(source, encoder)
        mean = weigh(source[:, None] * encoder, distortion).sum()
        free_energy = blahut_arimoto.optimal_value(_free_energy, marginal, problem)
        fields = rate, mean, free_energy, gap, encoder
        return blahut_arimoto.finished(RateDistortion, state, *fields)

    temperature = jnp.asarray(temperature, dtype)
    state = blahut_arimoto.sweep(solve, state, temperature)
    return Outcome(state, blahut_arimoto.for_each(result, state, temperature))
