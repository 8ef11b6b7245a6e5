"""The information bottleneck of a known joint table."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul, weigh
from fejax._base.solver import Solution, report
from fejax.information import blahut_arimoto, tables
from fejax.information.blahut_arimoto import FLOOR, Outcome, State

# Like `FLOOR`, but its reciprocal has a finite square, which second derivatives need.
_LEAST_SHARE = 1e-18


class Bottleneck(Solution):
    """The result of `bottleneck`. Every field has the temperature's shape in front.

    Attributes:
        rate: ``I(X; Z)``, in nats.
        relevance: ``I(Z; Y)``.
        free_energy: ``T·rate − relevance``.
        encoder: ``q(z | x)``, with one row for each ``x``.
    """

    rate: Array
    relevance: Array
    free_energy: Array
    encoder: Array


def bottleneck(
    key: Array,
    joint: ArrayLike,
    temperature: ArrayLike,
    *,
    num_codes: int | None = None,
    num_starts: int = 3,
    tol: ArrayLike = 1e-7,
    max_steps: int = 10_000,
) -> Bottleneck:
    """Minimise ``T·I(X; Z) − I(Z; Y)`` over encoders ``q(z | x)``. It is not convex.

    Args:
        key: A PRNG key, for the starts.
        joint: Probabilities or counts, shape ``(X, Y)``.
        temperature: ``1/β``. A vector gives a curve. From 1 up, the best code is empty.
        num_codes: The number of values of ``z``; that of ``x`` by default.
        num_starts: The starts at each temperature, of which the best is kept.
        tol: A start ends when a step moves the encoder by less than this, in nats.
        max_steps: The step limit.

    Example:
        >>> print(bottleneck(jax.random.key(0), [[1, 0], [0, 1]], [0.1, 2.0]).relevance.round(3))
        [0.693 0.   ]
    """
    key, joint = inputs.as_key(key), tables.as_joint(joint)
    if joint.ndim != 2:
        raise ValueError(f"joint has shape {joint.shape}. Pass one table, or use `jax.vmap`.")
    temperature = inputs.as_non_negative("temperature", temperature)
    batch = *np.shape(temperature), inputs.as_count("num_starts", num_starts)
    shape = len(joint), len(joint) if num_codes is None else inputs.as_count("num_codes", num_codes)
    advice = "Pass a smaller num_codes, or fewer temperatures or starts."
    blahut_arimoto.require_room("bottleneck", batch + shape, advice)
    result = blahut_arimoto.run(
        "bottleneck",
        _bottleneck,
        (key, joint, temperature, inputs.as_non_negative("tol", tol)),
        max_steps,
        batch,
        jax.ShapeDtypeStruct(shape, inputs.float_dtype(joint)),
        shape[0] * shape[1] * (1 + joint.shape[1] // 16),
    )
    return report("bottleneck", result)


def _update(encoder: Array, problem: tuple) -> tuple[Array, Array]:
    joint, source, conditional, temperature = problem
    codes = jnp.maximum(matmul(encoder.T, joint), _LEAST_SHARE)
    marginal = codes.sum(1)
    log_decoder = jnp.log(codes / marginal[:, None])
    # KL(p(y | x)‖q(y | z)), less a term in x alone.
    distortion = -matmul(conditional, log_decoder.T)
    new = blahut_arimoto.step(marginal, source, distortion, temperature)[1]
    # About KL(new‖old). Unlike a difference of objectives, it is not lost in rounding.
    return new, matmul(source, (new - encoder) ** 2 / (new + encoder + FLOOR)).sum()


def _normalised_update(encoder: Array, problem: tuple) -> tuple[Array, Array]:
    """`_update`, which ignores a change in a row's sum, so that its Jacobian is symmetric."""
    return _update(tables.rows_normalised(encoder), problem)


def _rate_and_relevance(encoder: Array, problem: tuple) -> tuple[Array, Array]:
    joint, source, *_ = problem
    given_y = matmul(tables.rows_normalised(joint.T), encoder)
    return tables.rate(source, encoder), tables.rate(joint.sum(0), given_y)


def _free_energy(encoder: Array, problem: tuple) -> Array:
    (rate, relevance), temperature = _rate_and_relevance(encoder, problem), problem[-1]
    return jnp.where(jnp.isinf(temperature), 0, weigh(rate, temperature) - relevance)


def _only_where_seen(joint: Array) -> Array:
    """An empty row or column has no conditional, so no linear rule says what filling it does."""
    is_seen = (joint.sum(1, keepdims=True) > 0) & (joint.sum(0, keepdims=True) > 0)
    return joint * inputs.nan_unless(is_seen, joint.dtype)


@kernels.jit
def _bottleneck(
    key: Array, joint: Array, temperature: Array, tol: Array, state: State, max_steps: int
) -> Outcome:
    dtype, (num_starts, _, num_codes) = inputs.float_dtype(joint), state.iterate.shape[-3:]
    joint = joint.astype(dtype)
    joint = with_derivatives_of(_only_where_seen, joint, joint)
    joint = joint / joint.sum() * inputs.nan_unless((joint >= 0).all(), dtype)
    source, conditional = joint.sum(1), tables.rows_normalised(joint)

    def start(index: Array) -> Array:
        # Codes merge easily but split slowly, so every start is nearly hard. The first is sharpest.
        order_key, noise_key = jax.random.split(jax.random.fold_in(key, index))
        own = jax.nn.one_hot(jax.random.permutation(order_key, len(joint)) % num_codes, num_codes)
        noise = tables.rows_normalised(jax.random.exponential(noise_key, own.shape, dtype) ** 4)
        return tables.rows_normalised(own.astype(dtype) + jnp.where(index == 0, 1e-3, 1) * noise)

    starts = jax.vmap(start)(jnp.arange(num_starts))
    constants = lax.stop_gradient((joint, source, conditional))

    def solve(state: State, temperature: Array, index: Array) -> State:
        problem = *constants, temperature
        return blahut_arimoto.solve(_update, problem, starts[index], state, tol, max_steps)

    def result(states: State, temperature: Array) -> Bottleneck:
        problem = joint, source, conditional, temperature
        constant = lax.stop_gradient(problem)
        values = jax.vmap(_free_energy, (0, None))(states.iterate, constant)
        best = jax.tree.map(lambda a: a[jnp.argmin(values)], states)
        error = jnp.sqrt(_update(best.iterate, constant)[1])
        encoder = blahut_arimoto.fixed_point(
            _normalised_update, best.iterate, problem, source[:, None], error
        )
        free_energy = blahut_arimoto.optimal_value(_free_energy, encoder, problem)
        fields = *_rate_and_relevance(encoder, problem), free_energy, encoder
        return blahut_arimoto.finished(Bottleneck, best, *fields)

    temperature = jnp.asarray(temperature, dtype)
    state = blahut_arimoto.sweep(solve, state, temperature[..., None], jnp.arange(num_starts))
    return Outcome(state, blahut_arimoto.for_each(result, state, temperature))
