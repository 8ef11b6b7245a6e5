"""The information bottleneck, ``min T·I(X; Z) − I(Z; Y)`` (Tishby, Pereira and Bialek 1999).

It is `blahut_arimoto.step` with the distortion ``KL(p(y | x)‖q(y | z))``, which each step renews.
"""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul, weigh
from fejax._base.solver import Solution, report
from fejax.information import blahut_arimoto, tables
from fejax.information.blahut_arimoto import FLOOR, Alternation, Iterate

__all__ = ["Bottleneck", "bottleneck", "init", "result", "step"]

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


class _Relevance(Alternation):
    """The table is ``p(x, y)``, or ``p(x)·p(y | x)``, and the point is the encoder."""

    key: Any
    source: Any = None
    conditional: Any = None

    def update(self, encoder: Array) -> tuple[Array, Array]:
        codes = jnp.maximum(matmul(encoder.T, self.table), _LEAST_SHARE)
        marginal = codes.sum(1)
        # KL(p(y | x)‖q(y | z)), less a term in x alone.
        distortion = -matmul(self.conditional, jnp.log(codes / marginal[:, None]).T)
        _, new = blahut_arimoto.step(marginal, self.source, distortion, self.temperature)
        # About KL(new‖old). Unlike a difference of objectives, it is not lost in rounding.
        return new, matmul(self.source, (new - encoder) ** 2 / (new + encoder + FLOOR)).sum()

    def result(self, state: Iterate) -> Bottleneck:
        constant = lax.stop_gradient(self)
        values = jax.vmap(_free_energy, (0, None))(state.point, constant)
        best = jax.tree.map(lambda a: a[jnp.argmin(values)], state)
        error = jnp.sqrt(constant.update(best.point)[1])
        encoder = blahut_arimoto.fixed_point(best.point, self, error, self.source[:, None])
        free_energy = blahut_arimoto.optimal_value(_free_energy, encoder, self)
        fields = *_rate_and_relevance(encoder, self), free_energy, encoder
        return Bottleneck(*fields, status=best.status, num_steps=best.num_steps)

    def start(self) -> Array:
        num_rows, num_codes = self.point_shape

        def encoder(index: Array) -> Array:
            # Codes merge easily but split slowly, so starts are nearly hard. The first is sharpest.
            order_key, noise_key = jax.random.split(jax.random.fold_in(self.key, index))
            codes = jax.random.permutation(order_key, num_rows) % num_codes
            hard = jax.nn.one_hot(codes, num_codes, dtype=self.dtype)
            noise = jax.random.exponential(noise_key, hard.shape, self.dtype) ** 4
            blur = jnp.where(index == 0, 1e-3, 1) * tables.rows_normalised(noise)
            return tables.rows_normalised(hard + blur)

        return jax.vmap(encoder)(jnp.arange(self.starts_shape[0]))

    def normalised(self) -> Self:
        joint = tables.as_shares(self.table.astype(self.dtype))
        conditional = tables.rows_normalised(joint)
        return self.replace(table=joint, key=None, source=joint.sum(1), conditional=conditional)


def _rate_and_relevance(encoder: Array, problem: _Relevance) -> tuple[Array, Array]:
    given_y = matmul(tables.rows_normalised(problem.table.T), encoder)
    return tables.rate(problem.source, encoder), tables.rate(problem.table.sum(0), given_y)


def _free_energy(encoder: Array, problem: _Relevance) -> Array:
    (rate, relevance), temperature = _rate_and_relevance(encoder, problem), problem.temperature
    return jnp.where(jnp.isinf(temperature), 0, weigh(rate, temperature) - relevance)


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
    problem = _checked(inputs.as_key(key), joint, temperature, num_codes, num_starts)
    size = math.prod(problem.point_shape) * (1 + problem.table.shape[1] // 16)
    return report("bottleneck", blahut_arimoto.solve("bottleneck", problem, tol, max_steps, size))


def init(
    key: Array,
    joint: ArrayLike,
    temperature: ArrayLike,
    *,
    num_codes: int | None = None,
    num_starts: int = 3,
) -> Iterate:
    """The state from which `bottleneck` starts, with an axis of starts after the temperature's."""
    problem = _checked(inputs.as_key(key), joint, temperature, num_codes, num_starts)
    return blahut_arimoto.first_state(problem)


def step(
    state: Iterate, joint: ArrayLike, temperature: ArrayLike, *, tol: ArrayLike = 1e-7
) -> Iterate:
    """One step of `bottleneck`. Go on while any ``state.status == Status.RUNNING``."""
    problem = _resumed(state, joint, temperature)
    return blahut_arimoto.next_state(problem, state, inputs.as_scalar("tol", tol))


def result(state: Iterate, joint: ArrayLike, temperature: ArrayLike) -> Bottleneck:
    """The best start of a state at each temperature."""
    problem = _resumed(state, joint, temperature)
    return report("bottleneck", blahut_arimoto.result_of(problem, state))


def _resumed(state: Iterate, joint: ArrayLike, temperature: ArrayLike) -> _Relevance:
    num_starts, _, num_codes = state.point.shape[-3:]
    return _checked(None, joint, temperature, num_codes, num_starts)


def _checked(
    key: Any, joint: ArrayLike, temperature: ArrayLike, num_codes: int | None, num_starts: int
) -> _Relevance:
    joint, temperature = tables.as_joint(joint), inputs.as_non_negative("temperature", temperature)
    shape = len(joint), len(joint) if num_codes is None else inputs.as_count("num_codes", num_codes)
    starts = (inputs.as_count("num_starts", num_starts),)
    advice = "Pass a smaller num_codes, or fewer temperatures or starts."
    blahut_arimoto.require_room("bottleneck", np.shape(temperature) + starts + shape, advice)
    return _Relevance(joint, temperature, shape, key, starts_shape=starts)
