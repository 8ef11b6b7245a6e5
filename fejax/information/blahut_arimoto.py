"""The Blahut-Arimoto iteration, and the three problems on known tables that it solves."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs
from fejax._base.blocks import on_cpu
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul, positive_or_one, weigh
from fejax._base.solver import Solution, Status, first_status, has_answer, iterate, report
from fejax.core.divergences import kl_divergence
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.core.problem import as_loss

# A multiplicative update could never revive a probability that had underflowed to 0.
_FLOOR = 1e-20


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


class _State(Solution):
    iterate: Any


def step(
    source: Array, distortion: Array, temperature: Array, marginal: Array
) -> tuple[Array, Array]:
    """One iteration: the encoder ``q(z | x) ∝ q(z)·exp(−d(x, z)/T)``, and its marginal ``q(z)``."""
    encoder = gibbs(distortion, temperature, marginal)
    return encoder, matmul(source, encoder)


def mutual_information(joint: ArrayLike) -> Array:
    """``I(X; Y)`` in nats, of a table of probabilities or counts with shape ``(..., X, Y)``.

    Example:
        >>> round(float(mutual_information([[5, 0], [0, 5]])), 4)  # log 2
        0.6931
    """
    return _mutual_information(_as_joint(joint))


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
    source, distortion = (
        inputs.as_weights("source", source),
        inputs.as_array("distortion", distortion),
    )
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
    joint = _as_joint(joint)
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
    return report("channel_capacity", _channel_capacity(channel, tol, max_steps))


def _as_joint(joint: ArrayLike) -> Array:
    joint = inputs.as_array("joint", joint)
    if np.ndim(joint) < 2 or 0 in joint.shape:
        raise ValueError(f"joint has shape {np.shape(joint)}. Pass a table of shape (X, Y).")
    advice = "is not a weight. Pass probabilities or counts."
    inputs.require("joint", joint, lambda v: (v >= 0) & (v < np.inf), advice)
    return inputs.as_weights("joint", joint.reshape(*joint.shape[:-2], -1)).reshape(joint.shape)


def _rows_normalised(table: Array) -> Array:
    return table / positive_or_one(table.sum(-1, keepdims=True))


@jax.jit
def _mutual_information(joint: Array) -> Array:
    joint = joint.astype(inputs.float_dtype(joint))
    joint /= joint.sum((-2, -1), keepdims=True)
    joint *= inputs.nan_unless((joint >= 0).all((-2, -1), keepdims=True), joint.dtype)
    divergences = kl_divergence(_rows_normalised(joint), joint.sum(-2, keepdims=True))
    return jnp.sum(joint.sum(-1) * divergences, -1)


def _solve(
    update: Callable[[Any], tuple[Any, Array]], start: Any, tol: Array, max_steps: int
) -> _State:
    """Apply ``update``, which also returns an error, until that is within ``tol``."""

    def advance(state: _State) -> _State:
        new, error = update(state.iterate)
        status = first_status((jnp.isnan(error), Status.INVALID), (error <= tol, Status.CONVERGED))
        return _State(new, status=status, num_steps=state.num_steps + 1)

    return iterate(advance, _State(start, status=first_status(), num_steps=jnp.int32(0)), max_steps)


def _sweep(solve: Callable[[Array], Any], values: Array) -> Any:
    """One at a time on a CPU, where ``vmap`` would make every member wait for the slowest."""
    results = lax.map(solve, values.ravel()) if on_cpu() else jax.vmap(solve)(values.ravel())
    return jax.tree.map(lambda a: a.reshape(values.shape + a.shape[1:]), results)


def _finished(kind: Any, state: _State, *fields: Array) -> Any:
    factor = inputs.nan_unless(has_answer(state.status), fields[0].dtype)
    return kind(*(a * factor for a in fields), status=state.status, num_steps=state.num_steps)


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
            new = step(*problem, marginal)[1]
            # Blahut's bound: no marginal lowers the free energy by more than T times this.
            return jnp.maximum(new, _FLOOR), jnp.log(jnp.max(new / marginal))

        state = _solve(
            update, jnp.full_like(distortion[0], 1 / distortion.shape[1]), tol, max_steps
        )
        state = state.replace(
            status=first_status((is_infeasible, Status.INFEASIBLE), default=state.status)
        )
        encoder = step(*problem, state.iterate)[0]
        rate = _mutual_information(problem[0][:, None] * encoder)
        mean = weigh(problem[0][:, None] * encoder, problem[1]).sum()
        free_energy = weigh(source, min_free_energy(distortion, temperature, state.iterate)).sum()
        gap = jnp.maximum(update(state.iterate)[1], 0)
        return _finished(RateDistortion, state, rate, mean, free_energy, gap, encoder)

    return _sweep(solve, jnp.asarray(temperature, dtype))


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
    source, conditional = table.sum(1), _rows_normalised(table)

    def start(index: Array) -> Array:
        # Codes merge easily but split slowly, so every start is nearly hard. The first is sharpest.
        order_key, noise_key = jax.random.split(jax.random.fold_in(key, index))
        own = jax.nn.one_hot(jax.random.permutation(order_key, len(joint)) % num_codes, num_codes)
        noise = _rows_normalised(jax.random.exponential(noise_key, own.shape, dtype) ** 4)
        return _rows_normalised(own.astype(dtype) + jnp.where(index == 0, 1e-3, 1) * noise)

    def descend(temperature: Array, encoder: Array) -> _State:
        def update(encoder: Array) -> tuple[Array, Array]:
            codes = jnp.maximum(matmul(encoder.T, table), _FLOOR)
            marginal = codes.sum(1)
            log_decoder = jnp.log(codes / marginal[:, None])
            # KL(p(y | x)‖q(y | z)), less a term in x alone.
            distortion = -matmul(conditional, log_decoder.T)
            new = step(source, distortion, temperature, marginal)[0]
            # About KL(new‖old). Unlike a difference of objectives, it is not lost in rounding.
            return new, matmul(source, (new - encoder) ** 2 / (new + encoder + _FLOOR)).sum()

        return _solve(update, encoder, tol, max_steps)

    starts = jax.vmap(start)(jnp.arange(num_starts))

    def solve(temperature: Array) -> Bottleneck:
        def from_start(index: Array) -> Bottleneck:
            state = descend(lax.stop_gradient(temperature), starts[index])
            encoder = state.iterate
            rate = _mutual_information(joint.sum(1)[:, None] * encoder)
            relevance = _mutual_information(matmul(encoder.T, joint))
            free_energy = jnp.where(jnp.isinf(temperature), 0, weigh(rate, temperature) - relevance)
            fixed = lax.stop_gradient((rate, relevance))
            return _finished(Bottleneck, state, *fixed, free_energy, encoder)

        results = _sweep(from_start, jnp.arange(num_starts))
        return jax.tree.map(lambda a: a[jnp.argmin(results.free_energy)], results)

    return _sweep(solve, jnp.asarray(temperature, dtype))


@jax.jit
def _channel_capacity(channel: Array, tol: Array, max_steps: int) -> Capacity:
    dtype = inputs.float_dtype(channel)
    is_valid = inputs.is_distribution(channel, -1).all() & (channel.sum(1) > 0).all()
    channel = _rows_normalised(channel.astype(dtype)) * inputs.nan_unless(is_valid, dtype)

    def gains(channel: Array, source: Array) -> Array:
        return kl_divergence(channel, jnp.maximum(matmul(source, channel), _FLOOR**1.5))

    def update(current: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        source = current[1]
        gain = gains(lax.stop_gradient(channel), source)
        # The source is the encoder of a single symbol, whose distortion is minus the gain.
        new = jnp.maximum(gibbs(-gain, 1.0, source), _FLOOR)
        return (source, new), gain.max() - matmul(source, gain)

    uniform = jnp.full(len(channel), 1 / len(channel), dtype)
    state = _solve(update, (uniform, uniform), tol, max_steps)
    source = state.iterate[0]
    gain = gains(channel, source)
    return _finished(Capacity, state, matmul(source, gain), lax.stop_gradient(gain.max()), source)
