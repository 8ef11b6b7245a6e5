"""What the estimators return, and how a fitted log-ratio becomes a divergence."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from fejax._base import inputs, kernels
from fejax._base.inputs import nan_unless
from fejax._base.platform import on_cpu
from fejax._base.results import Result
from fejax._base.solver import is_traced

# A fitted density ratio is taken to be normalised to about this, until the samples say otherwise.
_PRIOR_SCALE = 0.1
# Fewer samples than this in the region that two distributions share cannot check a ratio.
LEAST_OVERLAP = 5.0
_LEAST_ROWS_PER_COLUMN = 20


class UnreliableEstimateWarning(UserWarning):
    """The sample cannot support an estimate."""


class Estimate(Result):
    """An estimate from samples.

    Attributes:
        value: In nats.
        standard_error: The noise of ``value``, from the sample and from fitting a model to it. It
            leaves out what the models miss.
        is_reliable: False if the sample is known not to support the estimate.
    """

    value: Array
    standard_error: Array
    is_reliable: Array


def kernel(estimator: Callable[..., Estimate]) -> Callable[..., Estimate]:
    """Compile an estimator, which ``vmap`` then runs on one sample at a time on a CPU.

    A true batch would be no faster, would multiply the memory, and would fit every model even to
    samples that need only be counted.
    """

    @wraps(estimator)
    def run(*args: Any) -> Estimate:
        return (sequential_vmap(kernels.broadcasting(estimator)) if on_cpu() else estimator)(*args)

    return kernels.jit(run)


def concluded(value: Array, error: Array, is_supported: Any, *samples: Array) -> Estimate:
    """The estimate from these samples: NaN if they are not finite, unreliable if they are short."""
    is_valid = jnp.isfinite(sum(sample.sum() for sample in samples))
    has_rows = all(len(sample) >= _LEAST_ROWS_PER_COLUMN * sample.shape[1] for sample in samples)
    factor = nan_unless(is_valid, value.dtype)
    # A model that finds nothing has terms that are all 0, but the sample is still finite.
    error = jnp.hypot(error, 1 / min(map(len, samples)))
    return Estimate(value * factor, error * factor, is_valid & is_supported & has_rows)


def announced(name: str, estimate: Estimate, reason: str) -> Estimate:
    """Outside ``jit`` and ``vmap``, raise if there is no estimate and warn if it is unreliable."""
    if is_traced(estimate):
        return estimate
    if jnp.isnan(estimate.value):
        raise ValueError(
            f"{name} was given values that are not finite. Drop or fill in those rows."
        )
    if not estimate.is_reliable:
        message = (
            f"The sample cannot support {name}: {reason}, or it has fewer than "
            f"{_LEAST_ROWS_PER_COLUMN} rows for each column. Treat the value as a guess."
        )
        inputs.warn(message, UnreliableEstimateWarning)
    return estimate


class Normaliser(NamedTuple):
    """``log E_q[exp f]``, its standard error, and the number of samples that bear on it."""

    value: Array
    error: Array
    overlap: Array


def log_normaliser(scores_p: Array, scores_q: Array, cap: float) -> Normaliser:
    """The second term of `dv_bound` by bridge sampling, for a fitted ``f ≈ log(p/q)``.

    Where ``exp f`` is well below ``cap`` this is the plain mean. Where it is above, samples of
    ``q`` are too rare to average, and those of ``p`` stand in for them.
    """
    weight = scores_q.size / (scores_p.size * cap)

    def shares(offset: Array) -> tuple[Array, Array]:
        threshold = offset + math.log(cap)
        return jax.nn.sigmoid(threshold - scores_p), jax.nn.sigmoid(scores_q - threshold)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        centre, width = bracket
        of_p, of_q = shares(centre)
        # The prior lets go of a ratio that proves too high, as a density does on repeated values.
        pull = centre / (_PRIOR_SCALE**2 + jnp.maximum(centre, 0) ** 2)
        excess = of_q.sum() - weight * of_p.sum() - pull
        return centre + width * jnp.sign(excess), width / 2

    width = 16 + jnp.maximum(scores_p.mean(), 0)
    offset, _ = lax.fori_loop(0, 22, halve, (jnp.zeros_like(width), width))
    of_p, of_q = shares(offset)
    slope = jnp.sum(of_q * (1 - of_q)) + weight * jnp.sum(of_p * (1 - of_p)) + _PRIOR_SCALE**-2
    noise = jnp.sqrt(of_q.size * of_q.var() + weight**2 * of_p.size * of_p.var())
    return Normaliser(offset, noise / slope, jnp.minimum(of_q.sum(), weight * of_p.sum()))


def standard_error(terms: Array) -> Array:
    """That of the mean along the last axis."""
    return terms.std(-1) / (terms.shape[-1] - 1) ** 0.5


def best(merits: Array) -> Array:
    """The index of the largest finite merit."""
    return jnp.argmax(jnp.where(jnp.isfinite(merits), merits, -jnp.inf))
