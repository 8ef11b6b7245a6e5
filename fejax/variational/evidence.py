"""The evidence ``Z = E_prior[exp(−L/T)]``, and the ranking of models by it.

``log Z`` is the limit of the importance-weighted ELBO (Burda et al. 2016), here on draws from a
mixture of ``q`` and two wider copies of it. The same draws give the ELBO of ``q``, the gap
``log Z − ELBO = KL(q‖posterior)``, and the posterior's moments.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host, labels
from fejax._base.numerics import namespace, without_gradient
from fejax._base.records import Record, static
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
        xp, (shift, square) = namespace(moments), (abs(moments) + margins).max(1)
        return cls(shift, xp.sqrt(xp.maximum(square, 0)))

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
    return _weigh(noise, target, q, target.terms_at(_points(noise, q), "fit: evidence"))


def estimates(q: Diagonal, target: Target, noise: Array) -> tuple[Array, Array, Array]:
    """The free energy, the log evidence and the gap of `assess`."""
    found = assess(target, q, noise)
    return found.free_energy, found.log_evidence, found.gap


@host.jit
def _points(noise: Array, q: Diagonal) -> Array:
    return q.mean + q.colour(_layers(noise)[2])


@host.jit
def _weigh(noise: Array, target: Target, q: Diagonal, values: Any) -> Assessment:
    (widths, counts, noise), (loss, log_prior) = _layers(noise), values
    xp, size, temperature = namespace(noise), q.mean.size, target.temperature
    is_finite = xp.isfinite(loss + log_prior)
    # Set a large constant aside, or its rounding would hide the differences between draws.
    level, prior_level = (without_gradient(x[is_finite.argmax()]) for x in (loss, log_prior))
    loss = xp.where(is_finite, loss - level, 0)
    log_prior = xp.where(is_finite, log_prior - prior_level, 0)

    squares = xp.sum(noise**2, 1)
    # The weights that turn the mixture's draws into q's.
    shifts = xp.asarray(np.log(counts) - size * np.log(widths), noise.dtype)
    slopes = xp.asarray((1 - widths**-2) / 2, noise.dtype)
    log_shares = -host.softmax(shifts[:, None] + slopes[:, None] * squares)[1]
    shares = xp.where(is_finite, xp.exp(log_shares), 0)
    outside = xp.sum(xp.where(is_finite, 0, xp.exp(log_shares)))
    log_total = xp.log(shares.sum())
    shares /= shares.sum()

    def mean(values: Array) -> Array:
        return values[0] + xp.sum(shares * (values - values[0]))

    log_peak = -q.log_det() - size * math.log(2 * math.pi) / 2
    log_ratio = (log_peak - prior_level) - squares / 2 - log_prior
    # Minus the log importance weight of a draw from q, whose mean is J/T.
    surprise = loss / temperature + log_ratio
    # The likelihood, and the density of the mixture over that of the prior.
    log_likelihood = xp.where(is_finite, -loss / temperature, -np.inf)
    log_mixture = log_ratio - log_shares + log_total
    weights, log_evidence = host.softmax(log_likelihood - log_mixture)

    divergence = log_ratio if target.penalty is None else target.penalty(q)[None]
    # At T = inf, q is the prior if the family holds it, and then no penalty is paid.
    is_prior = xp.isinf(temperature) & (xp.abs(mean(divergence)) < 1e-3 * size)
    terms = loss + xp.where(is_prior, 0, temperature) * divergence

    # The moments of q are known, so only the difference between the two weights is left to chance.
    deviations = q.colour(noise)
    scores, excess = deviations / q.stddev(), (weights - shares)[:, None]
    parts = excess * scores, excess * (scores**2 - 1)
    moments = xp.stack([parts[0].sum(0), 1 + parts[1].sum(0)])
    gap, error = xp.maximum(log_evidence + mean(surprise), 0), xp.linalg.norm(excess)
    return Assessment(
        free_energy=xp.where(xp.isinf(temperature) & ~is_prior, np.inf, level + mean(terms)),
        free_energy_error=xp.linalg.norm(shares * (terms - mean(terms))),
        log_evidence=log_evidence - level / temperature,
        log_evidence_error=error,
        gap=gap,
        largest_gap=gap + 2 * error,
        pareto_k=pareto_k(xp.where(is_finite, -surprise, -np.inf)[: counts[0]], 0.1),
        outside=outside,
        point=q.mean + deviations[is_finite.argmax()],
        misfit=Misfit.of(moments, 2 * xp.linalg.norm(xp.stack(parts), axis=1)),
    )


def _layers(noise: Array) -> tuple[np.ndarray, np.ndarray, Array]:
    """The widths of the copies of ``q``, the number of draws from each, and the widened noise."""
    count, size = noise.shape
    widths = 1 + np.array([0, 1, 2.5]) / math.sqrt(size)
    counts = np.array([count - 2 * (count // 4), count // 4, count // 4])
    return widths, counts, noise * np.repeat(widths, counts)[:, None].astype(noise.dtype)


def pareto_k(log_weights: Array, negligible: float | Array = 0.0) -> Array:
    """The shape of the generalized Pareto distribution that fits the largest weights.

    This is Zhang and Stephens's estimate, shrunk as in Pareto-smoothed importance sampling. It is
    0 if the tail spans under ``negligible`` nats: weights that are all alike have no shape.
    """
    length = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    xp = namespace(log_weights)
    top = xp.sort(log_weights)[::-1][: length + 1]
    # A floor keeps the quartile positive when one weight is nearly all of the sum.
    excess = xp.maximum(xp.exp(top[:-1] - top[0]) - xp.exp(top[-1] - top[0]), 1e-30)
    num_grid = 30 + math.isqrt(length)
    grid = xp.asarray(1 - np.sqrt(num_grid / (np.arange(num_grid) + 0.5)), top.dtype)
    slopes = 1 / excess[0] + grid / (3 * excess[length - int(length / 4 + 0.5)])
    shapes = xp.mean(xp.log1p(-slopes[:, None] * excess), 1)
    profile = length * (xp.log(-slopes / shapes) - shapes - 1)
    slope = xp.sum(host.softmax(xp.nan_to_num(profile, nan=-np.inf))[0] * slopes)
    shape = (length * xp.mean(xp.log1p(-slope * excess)) + 5) / (length + 10)
    return xp.where(top[0] - top[-1] < negligible, 0, shape)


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
