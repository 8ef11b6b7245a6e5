"""The information bottleneck of a known joint table."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import inputs
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul, weigh
from fejax._base.solver import Solution, report
from fejax.information import blahut_arimoto, tables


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
    result = _bottleneck(
        key,
        joint,
        inputs.as_non_negative("temperature", temperature),
        inputs.as_non_negative("tol", tol),
        max_steps,
        len(joint) if num_codes is None else inputs.as_count("num_codes", num_codes),
        inputs.as_count("num_starts", num_starts),
    )
    return report("bottleneck", result)


@partial(jax.jit, static_argnames=("num_codes", "num_starts"))
def _bottleneck(
    key: Array,
    joint: Array,
    temperature: Array,
    tol: Array,
    max_steps: int,
    num_codes: int,
    num_starts: int,
) -> Bottleneck:
    dtype = inputs.float_dtype(joint)
    joint = joint.astype(dtype) / joint.sum() * inputs.nan_unless((joint >= 0).all(), dtype)
    table = lax.stop_gradient(joint)
    source, conditional = table.sum(1), tables.rows_normalised(table)

    def start(index: Array) -> Array:
        # Codes merge easily but split slowly, so every start is nearly hard. The first is sharpest.
        order_key, noise_key = jax.random.split(jax.random.fold_in(key, index))
        own = jax.nn.one_hot(jax.random.permutation(order_key, len(joint)) % num_codes, num_codes)
        noise = tables.rows_normalised(jax.random.exponential(noise_key, own.shape, dtype) ** 4)
        return tables.rows_normalised(own.astype(dtype) + jnp.where(index == 0, 1e-3, 1) * noise)

    def descend(temperature: Array, encoder: Array) -> blahut_arimoto.State:
        def update(encoder: Array) -> tuple[Array, Array]:
            codes = jnp.maximum(matmul(encoder.T, table), blahut_arimoto.FLOOR)
            marginal = codes.sum(1)
            log_decoder = jnp.log(codes / marginal[:, None])
            # KL(p(y | x)‖q(y | z)), less a term in x alone.
            distortion = -matmul(conditional, log_decoder.T)
            new = blahut_arimoto.step(marginal, source, distortion, temperature)[1]
            # About KL(new‖old). Unlike a difference of objectives, it is not lost in rounding.
            return new, matmul(
                source, (new - encoder) ** 2 / (new + encoder + blahut_arimoto.FLOOR)
            ).sum()

        return blahut_arimoto.solve(update, encoder, tol, max_steps)

    starts = jax.vmap(start)(jnp.arange(num_starts))

    def solve(temperature: Array) -> Bottleneck:
        def from_start(index: Array) -> Bottleneck:
            state = descend(lax.stop_gradient(temperature), starts[index])
            encoder = state.iterate
            rate = tables.mutual_information(joint.sum(1)[:, None] * encoder)
            relevance = tables.mutual_information(matmul(encoder.T, joint))
            free_energy = jnp.where(jnp.isinf(temperature), 0, weigh(rate, temperature) - relevance)
            fixed = lax.stop_gradient((rate, relevance))
            return blahut_arimoto.finished(Bottleneck, state, *fixed, free_energy, encoder)

        results = blahut_arimoto.sweep(from_start, jnp.arange(num_starts))
        return jax.tree.map(lambda a: a[jnp.argmin(results.free_energy)], results)

    return blahut_arimoto.sweep(solve, jnp.asarray(temperature, dtype))
