"""How good a fitted Gaussian is, by importance sampling from it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base.records import Record
from fejax.core.free_energy import min_free_energy
from fejax.variational.families import Diagonal
from fejax.variational.target import Target


class Assessment(Record):
    """Estimates with their standard errors; ``outside`` is the share of q where J is not finite."""

    free_energy: Array
    free_energy_error: Array
    log_evidence: Array
    log_evidence_error: Array
    gap: Array
    pareto_k: Array
    outside: Array


def assess(target: Target, q: Diagonal, noise: Array) -> Assessment:
    """Half the rows of ``noise`` are drawn from ``q``, and half from two wider copies of it.

    The wide draws reach the tails that a Gaussian misses, which hold a part of the evidence.
    """
    count, size = noise.shape
    gaussian, own = q.gaussian(), count - 2 * (count // 4)
    widths = 1 + np.array([0, 1, 2.5]) / math.sqrt(size)
    counts = np.array([own, count // 4, count // 4])
    noise = noise * jnp.asarray(np.repeat(widths, counts)[:, None], noise.dtype)
    loss, log_prior = target.map(target.terms, q.mean + gaussian.colour(noise))
    is_finite = jnp.isfinite(loss + log_prior)
    loss, log_prior = jnp.where(is_finite, loss, 0), jnp.where(is_finite, log_prior, 0)

    squares = jnp.sum(noise**2, 1)
    # The weights that turn the mixture's draws into q's.
    shifts = jnp.asarray(np.log(counts) - size * np.log(widths), noise.dtype)
    slopes = jnp.asarray((1 - widths**-2) / 2, noise.dtype)
    log_shares = -jax.nn.logsumexp(shifts + slopes * squares[:, None], 1)
    shares = jnp.where(is_finite, jnp.exp(log_shares), 0)
    outside = jnp.sum(jnp.where(is_finite, 0, jnp.exp(log_shares)))
    log_total = jnp.log(shares.sum())
    shares /= shares.sum()

    log_q = (size - squares) / 2 - gaussian.entropy()
    # Minus the log importance weight. Its mean under q is J/T, and its free energy is −log Z.
    surprise = loss / target.temperature - log_prior + log_q
    weighted = jnp.where(is_finite, surprise - log_shares, jnp.inf)
    minimum = min_free_energy(weighted)
    log_evidence = -minimum - log_total
    log_evidence_error = jnp.linalg.norm(lax.stop_gradient(jnp.exp(minimum - weighted) - shares))

    def mean(values: Array) -> Array:
        return values[0] + jnp.sum(shares * (values - values[0]))

    divergence = log_q - log_prior if target.penalty is None else target.penalty(q)[None]
    # At T = inf, q is the prior if the family holds it, and then no penalty is paid.
    is_prior = jnp.isinf(target.temperature) & (jnp.abs(mean(divergence)) < 1e-3 * size)
    terms = loss + jnp.where(is_prior, 0, target.temperature) * divergence
    rounding = 8 * jnp.finfo(noise.dtype).eps * jnp.abs(log_evidence)
    log_weights = jnp.where(is_finite, -surprise, -jnp.inf)[:own]
    free_energy = jnp.where(jnp.isinf(target.temperature) & ~is_prior, jnp.inf, mean(terms))
    return Assessment(
        free_energy,
        jnp.linalg.norm(lax.stop_gradient(shares * (terms - mean(terms)))),
        log_evidence,
        log_evidence_error,
        jnp.maximum(log_evidence + mean(surprise) - rounding, 0),
        pareto_k(*lax.stop_gradient((log_weights, 0.1 + rounding))),
        outside,
    )


def pareto_k(log_weights: Array, negligible: float | Array = 0.0) -> Array:
    """The shape of the generalized Pareto distribution that fits the largest weights.

    This is Zhang and Stephens's estimate, shrunk as in Pareto-smoothed importance sampling. It is
    0 if the tail spans under ``negligible`` nats: weights that are all alike have no shape.
    """
    length = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    top = lax.top_k(log_weights, length + 1)[0]
    # A floor keeps the quartile positive when one weight is nearly all of the sum.
    excess = jnp.maximum(jnp.exp(top[:-1] - top[0]) - jnp.exp(top[-1] - top[0]), 1e-30)
    num_grid = 30 + math.isqrt(length)
    grid = jnp.asarray(1 - np.sqrt(num_grid / (np.arange(num_grid) + 0.5)), top.dtype)
    slopes = 1 / excess[0] + grid / (3 * excess[length - int(length / 4 + 0.5)])
    shapes = jnp.mean(jnp.log1p(-slopes[:, None] * excess), 1)
    profile = length * (jnp.log(-slopes / shapes) - shapes - 1)
    slope = jnp.sum(jax.nn.softmax(jnp.nan_to_num(profile, nan=-jnp.inf)) * slopes)
    shape = (length * jnp.mean(jnp.log1p(-slope * excess)) + 5) / (length + 10)
    return jnp.where(top[0] - top[-1] < negligible, 0, shape)
