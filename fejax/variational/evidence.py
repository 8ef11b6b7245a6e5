"""The evidence ``Z = E_prior[exp(−L/T)]``, and the ranking of models by it.

``log Z`` is the limit of the importance-weighted ELBO (Burda et al. 2016), here on draws from a
mixture of ``q`` and two wider copies of it. The same draws give the ELBO of ``q``, the gap
``log Z − ELBO = KL(q‖posterior)``, and the posterior's moments.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import callables, kernels, labels
from fejax._base.records import Record, static
from fejax._base.solver import Solution, first_status, iterate, pursue
from fejax.core.bounds import elbo_of_draws
from fejax.core.free_energy import gibbs
from fejax.variational.families import Diagonal
from fejax.variational.target import Target

LARGEST_SHIFT, LARGEST_SPREAD = 0.2, 2.0


class Misfit(Record):
    """How far the posterior's moments may be from those of ``q``, with a margin for noise.

    Attributes:
        shift: The largest distance between means, in standard deviations of ``q``.
        spread: The posterior's largest root mean square deviation, in the same units.
    """

    shift: Array
    spread: Array

    @classmethod
    def of(cls, moments: Array, margins: Array) -> Self:
        """From rows of first and second moments in those units, and the margins for their noise."""
        shift, square = jnp.max(jnp.abs(moments) + margins, 1)
        return cls(shift, jnp.sqrt(jnp.maximum(square, 0)))

    @property
    def is_small(self) -> Array:
        return (self.shift <= LARGEST_SHIFT) & (self.spread <= LARGEST_SPREAD)


class Assessment(Record):
    """Estimates with their standard errors.

    ``largest_gap`` allows two of them for the draws. ``outside`` is the share of ``q`` where ``J``
    is not finite, and ``point`` is a draw at which it is.
    """

    free_energy: Array
    free_energy_error: Array
    log_evidence: Array
    log_evidence_error: Array
    gap: Array
    largest_gap: Array
    pareto_k: Array
    outside: Array
    point: Array
    misfit: Misfit


def assess(target: Target, q: Diagonal, noise: Array) -> Assessment:
    """Half the rows of ``noise`` are drawn from ``q``, and half from two wider copies of it.

    The wide draws reach the tails that a Gaussian misses, which hold a part of the evidence.
    """
    count = -(-len(noise) // target.batch_size)
    rows = -(-len(noise) // count)
    advance = partial(_evaluate, target, rows=rows)
    draws = pursue("fit: evidence", advance, _place(q, noise), count, rows * target.width)
    return _weigh(target, q, noise, draws.terms)


def estimates(q: Diagonal, target: Target, noise: Array) -> tuple[Array, Array, Array]:
    """The free energy, the log evidence and the gap of `assess`, in a form that has derivatives."""
    found = _weigh(target, q, noise, target.map(target.terms, _place(q, noise).points))
    return found.free_energy, found.log_evidence, found.gap


@callables.jit
def _weigh(target: Target, q: Diagonal, noise: Array, values: Any) -> Assessment:
    (widths, counts, noise), (loss, log_prior) = _layers(noise), values
    gaussian, size, temperature = q.gaussian(), q.mean.size, target.temperature
    is_finite = jnp.isfinite(loss + log_prior)
    # Set a large constant aside, or its rounding would hide the differences between draws.
    level, prior_level = (lax.stop_gradient(x[is_finite.argmax()]) for x in (loss, log_prior))
    loss = jnp.where(is_finite, loss - level, 0)
    log_prior = jnp.where(is_finite, log_prior - prior_level, 0)

    squares = jnp.sum(noise**2, 1)
    # The weights that turn the mixture's draws into q's.
    shifts = jnp.asarray(np.log(counts) - size * np.log(widths), noise.dtype)
    slopes = jnp.asarray((1 - widths**-2) / 2, noise.dtype)
    log_shares = -jax.nn.logsumexp(shifts + slopes * squares[:, None], 1)
    shares = jnp.where(is_finite, jnp.exp(log_shares), 0)
    outside = jnp.sum(jnp.where(is_finite, 0, jnp.exp(log_shares)))
    log_total = jnp.log(shares.sum())
    shares /= shares.sum()

    def mean(values: Array) -> Array:
        return values[0] + jnp.sum(shares * (values - values[0]))

    log_ratio = (size - squares) / 2 - log_prior - (gaussian.entropy() + prior_level)
    # Minus the log importance weight of a draw from q, whose mean is J/T.
    surprise = loss / temperature + log_ratio
    # The likelihood, and the density of the mixture over that of the prior.
    log_likelihood = jnp.where(is_finite, -loss / temperature, -jnp.inf)
    log_mixture = log_ratio - log_shares + (log_total - math.log(len(noise)))
    log_evidence = elbo_of_draws(log_likelihood, log_mixture, importance_weighted=True)
    weights = gibbs(log_mixture - log_likelihood)

    divergence = log_ratio if target.penalty is None else target.penalty(q)[None]
    # At T = inf, q is the prior if the family holds it, and then no penalty is paid.
    is_prior = jnp.isinf(temperature) & (jnp.abs(mean(divergence)) < 1e-3 * size)
    terms = loss + jnp.where(is_prior, 0, temperature) * divergence

    # The moments of q are known, so only the difference between the two weights is left to chance.
    deviations = gaussian.colour(noise)
    scores, excess = deviations / gaussian.flat_stddev(), (weights - shares)[:, None]
    parts = excess * scores, excess * (scores**2 - 1)
    moments = jnp.stack([parts[0].sum(0), 1 + parts[1].sum(0)])
    gap, error = jnp.maximum(log_evidence + mean(surprise), 0), jnp.linalg.norm(excess)
    return Assessment(
        free_energy=jnp.where(jnp.isinf(temperature) & ~is_prior, jnp.inf, level + mean(terms)),
        free_energy_error=jnp.linalg.norm(shares * (terms - mean(terms))),
        log_evidence=log_evidence - level / temperature,
        log_evidence_error=error,
        gap=gap,
        largest_gap=gap + 2 * error,
        pareto_k=pareto_k(jnp.where(is_finite, -surprise, -jnp.inf)[: counts[0]], 0.1),
        outside=outside,
        point=q.mean + deviations[is_finite.argmax()],
        misfit=Misfit.of(moments, 2 * jnp.linalg.norm(jnp.stack(parts), axis=1)),
    )


def _layers(noise: Array) -> tuple[np.ndarray, np.ndarray, Array]:
    """The widths of the copies of ``q``, the number of draws from each, and the widened noise."""
    count, size = noise.shape
    widths = 1 + np.array([0, 1, 2.5]) / math.sqrt(size)
    counts = np.array([count - 2 * (count // 4), count // 4, count // 4])
    return widths, counts, noise * jnp.asarray(np.repeat(widths, counts)[:, None], noise.dtype)


class _Draws(Solution):
    """Points, and the loss and the log prior at those that have been reached."""

    points: Array
    terms: Array


@kernels.jit
def _place(q: Diagonal, noise: Array) -> _Draws:
    points = q.mean + q.gaussian().colour(_layers(noise)[2])
    terms = jnp.zeros((2, len(noise)), noise.dtype)
    return _Draws(points, terms, status=first_status(), num_steps=jnp.int32(0))


@partial(callables.jit, static_argnames="rows")
def _evaluate(target: Target, draws: _Draws, limit: Any, rows: int) -> _Draws:
    def step(draws: _Draws) -> _Draws:
        # Both slices clamp a last block that would overrun, so they stay aligned.
        start = draws.num_steps * rows
        block = target.map(target.terms, lax.dynamic_slice_in_dim(draws.points, start, rows))
        terms = lax.dynamic_update_slice_in_dim(draws.terms, jnp.stack(block), start, 1)
        return draws.replace(terms=terms, num_steps=draws.num_steps + 1)

    return iterate(step, draws, limit)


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


class Ranking(Record):
    """The result of `compare`, best model first. It prints as a table.

    Attributes:
        names: The models' names.
        log_evidence: Their log evidence.
        log_evidence_error: Its standard error.
        probability: The posterior probability of each model.
        is_reliable: Whether each fit, and so its evidence, can be trusted.
    """

    names: tuple[str, ...] = static()
    log_evidence: Array
    log_evidence_error: Array
    probability: Array
    is_reliable: Array

    def __repr__(self) -> str:
        width = max(map(len, ("model", *self.names)))
        lines = [f"{'model':{width}}  {'log evidence':>19}  probability  reliable"]
        for name, value, error, probability, is_reliable in zip(*vars(self).values(), strict=True):
            evidence = f"{value:.3f} ± {error:.3f}"
            verdict = "yes" if is_reliable else "no"
            lines.append(f"{name:{width}}  {evidence:>19}  {probability:11.3f}  {verdict:>8}")
        return "\n".join(lines)


def compare(fits: Mapping[str, Any], prior: Mapping[str, float] | None = None) -> Ranking:
    """Rank models of the same data by evidence. It reads the values, so call it outside ``jit``.

    Each fit needs a proper prior, a loss that keeps its constants, and the same temperature.

    Args:
        fits: For each model's name, a result of `fit` or any other that has ``log_evidence``,
            ``log_evidence_error`` and ``is_reliable``.
        prior: A weight for each name; equal by default.
    """
    is_valid = isinstance(fits, Mapping) and len(fits) > 0
    if not is_valid or any(np.shape(getattr(f, "log_evidence", [])) for f in fits.values()):
        raise ValueError('fits must map names to single results of `fit`: pass {"name": result}.')
    if prior is not None and set(names := labels.of(prior) or ()) != set(fits):
        raise ValueError(f"prior has the names {list(names)}. Pass one for each of {list(fits)}.")
    fields = "log_evidence", "log_evidence_error", "is_reliable"
    value, error, is_reliable = (np.array([getattr(f, k) for f in fits.values()]) for k in fields)
    for name, is_missing in zip(fits, np.isnan(value), strict=True):
        if is_missing:
            raise ValueError(f"fits[{name!r}] has no evidence, since it failed. Leave it out.")
    probability = gibbs(-value, prior=None if prior is None else [prior[name] for name in fits])
    order = np.lexsort((-value, -np.asarray(probability)))
    columns = (jnp.asarray(column)[order] for column in (value, error, probability, is_reliable))
    return Ranking(tuple(str(list(fits)[i]) for i in order), *columns)
