"""Mutual information from samples, by the Donsker-Varadhan bound on ``KL(p(x, y)‖p(x)·p(y))``.

``I(X; Y) ≥ E[f(x, y)] − log E[exp f(x, y′)]`` for any critic ``f``, with ``y′`` from another row.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri

from fejax._base import inputs, kernels
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul
from fejax._base.platform import members_in_turn
from fejax.information.estimators import estimate, linear, nonlinear, samples
from fejax.information.estimators.estimate import Estimate
from fejax.information.estimators.samples import Views

# The place of the plain values in `_frames`.
_PLAIN = 2
_NUM_COMPONENTS = 32
_MIXTURE_COLUMNS = 3
# Mismatched pairs: about this many in a fold, and within these limits for each row.
_NUM_PAIRS = 40_000
_SHIFTS = 2, 16
# How many more nats of linear dependence the independent components must show to be preferred.
_UNMIXING_MARGIN = 0.05
# Ranks that differ by fewer places than this lie on a lattice, which a mixture would fit.
_LEAST_RANK_NOISE = 10
# Counting distinct rows is accurate while fewer than this share of them occur once.
_MOST_SINGLES = 0.03


class _Candidates(NamedTuple):
    """Held-out values, with their shortfalls as in `estimate.HeldOut`."""

    value: Array
    shortfall: Array
    error: Array
    is_supported: Array


def estimate_mutual_information(key: Array, x: ArrayLike, y: ArrayLike) -> Estimate:
    """Estimate ``I(X; Y)`` in nats, with nothing to tune.

    Several critics are fitted: Gaussian, Gaussian mixtures, a network and a smooth curve. Each is
    scored on rows that it has not seen, and the best gives the value. What they all miss makes it
    too low. Discrete rows that repeat often enough are simply counted.

    Args:
        key: A PRNG key.
        x: Independent draws, shape ``(rows, columns)`` or ``(rows,)``. Columns may be discrete.
        y: The same rows of the other variable.
    """
    key = inputs.as_key(key)
    x, y = undifferentiated("estimate_mutual_information", samples.as_paired(x, y))
    result = _estimate(key, samples.views(x), samples.views(y))
    reason = "the dependence is too strong to check, and may be infinite"
    return estimate.announced("estimate_mutual_information", result, reason)


@kernels.jit
@members_in_turn
def _estimate(key: Array, x: Views, y: Views) -> Estimate:
    dtype, normal = inputs.float_dtype(x.normal, y.normal), jnp.hstack([x.normal, y.normal])
    of_x, of_y = (part.sum(1) for part in jnp.split(samples.hashed(normal), [x.normal.shape[1]], 1))
    labels = jnp.stack([of_x, of_y, of_x + of_y])
    surprisals, singles = lax.map(partial(samples.surprisals_by_count, dtype=dtype), labels)

    def counted() -> tuple[Array, Array, Array]:
        terms = surprisals[0] + surprisals[1] - surprisals[2]
        return terms.mean(), estimate.standard_error(terms), jnp.array(True)

    def fitted() -> tuple[Array, Array, Array]:
        candidates = _candidates(key, x, y)
        chosen = estimate.best(candidates.value - candidates.error)
        value, shortfall, error, is_supported = (field[chosen] for field in candidates)
        return value + shortfall, jnp.hypot(error, shortfall), is_supported

    value, error, is_supported = lax.cond(singles[2] < _MOST_SINGLES, counted, fitted)
    return estimate.concluded(jnp.maximum(value, 0), error, is_supported, normal)


def _candidates(key: Array, x: Views, y: Views) -> _Candidates:
    dtype, num_rows = inputs.float_dtype(x.normal, y.normal), len(x.normal)
    data = tuple(estimate.map_pair(partial(_frames, dtype=dtype), *estimate.shuffled(key, (x, y))))
    pairs, terms, columns = estimate.cross_fit(_scores, data)
    network = estimate.joined(terms[:, None], num_rows)
    pair = jnp.stack(
        [side[:, _PLAIN, column[0]] for side, column in zip(data, columns, strict=True)]
    )
    curve = lax.map(lambda pair: nonlinear.curve_terms(*pair), jnp.stack([pair, pair[::-1]]))
    parts = (
        _of_ratios(pairs, num_rows),
        _of_bound(*network, nonlinear.network_ceiling(num_rows // estimate.NUM_FOLDS) - 1),
        # Far inside the gaps between rows, noise cannot be told from a curve's misfit.
        _of_bound(
            curve, jnp.full(2, nonlinear.curve_shortfall(num_rows), dtype), math.log(num_rows) + 1
        ),
    )
    return jax.tree.map(lambda *fields: jnp.concatenate(fields), *parts)


def _of_ratios(pairs: Array, num_rows: int) -> _Candidates:
    """The bounds of log density ratios with shape ``(folds, critics, shifts, rows)``."""
    matched, shortfall = estimate.joined(pairs[:, :, 0], num_rows)
    mismatched = jnp.moveaxis(pairs[:, :, 1:], 1, 0)
    cap = 4 * mismatched.size / matched.size
    bound = lax.map(lambda s: estimate.bridged_bound(s[0], s[1], cap), (matched, mismatched))
    error = jnp.hypot(estimate.standard_error(matched), bound.error)
    return _Candidates(bound.value, shortfall, error, bound.overlap >= estimate.LEAST_OVERLAP)


def _of_bound(terms: Array, shortfall: Array, ceiling: float) -> _Candidates:
    """The means of terms that are normalised already. They saturate at ``ceiling``."""
    value = terms.mean(1)
    return _Candidates(value, shortfall, estimate.standard_error(terms), value <= ceiling)


def _frames(side: Views, dtype: Any) -> Array:
    """Four transforms of a variable, shape ``(rows, 4, columns)``.

    They are its normal scores, those of its independent components, its plain values, and the
    normal scores of its magnitudes, which show a scale that the variables share.
    None of them looks at the other variable, so all rows can be used to find them.
    """
    normal, plain = side.normal.astype(dtype), side.plain.astype(dtype)
    magnitudes = ndtri(jnp.clip(2 * ndtr(-abs(normal)), max=1 - 1 / len(normal)))
    sources = normal
    if plain.shape[1] > 1:
        sources = samples.normal_scores(matmul(plain, linear.unmixing(plain)))
    return jnp.stack([normal, sources, plain, magnitudes], 1)


def _scores(train: tuple[Array, Array], test: tuple[Array, Array]) -> tuple:
    """Log density ratios, the network's terms, and the column of each side that matters most."""

    def of_frame(frame: Array) -> tuple[Array, linear.Canonical]:
        fit = linear.canonical(train[0][:, frame], train[1][:, frame])
        return _pairs(fit.log_ratio, fit.of_x(test[0][:, frame]), fit.of_y(test[1][:, frame])), fit

    scores, fits = lax.map(of_frame, jnp.arange(train[0].shape[1]))
    # Ranks that agree in every place show only that the noise is too fine for them.
    is_resolved = (fits.slack.min(1) > 1 / len(train[0]) ** 2) | (jnp.arange(len(scores)) == _PLAIN)
    scores = jnp.where(is_resolved[:, None, None], scores, 0)
    information = -jnp.log(fits.slack * (2 - fits.slack)).sum(1) / 2
    frame = jnp.int32(information[1] > information[0] + _UNMIXING_MARGIN)
    fit = jax.tree.map(lambda a: a[frame], fits)
    x, y, test_x, test_y = (side[:, frame] for side in (*train, *test))
    terms, usage = nonlinear.network_terms(fit, (x, y), (test_x, test_y))
    pick_x = _Picker.of(usage[0], fit.of_x.matrix * (1 - fit.slack))
    pick_y = _Picker.of(usage[1], fit.of_y.matrix * (1 - fit.slack))
    picked = jnp.hstack([pick_x(x), pick_y(y)])
    for size in nonlinear.mixture_sizes((_NUM_COMPONENTS,), *picked.shape):
        model = nonlinear.mixture(picked, linear.gaussian(picked), size)
        is_smooth = fit.slack.min() > (_LEAST_RANK_NOISE / len(x)) ** 2
        of_mixture = _mixture_pairs(model, pick_x(test_x), pick_y(test_y))
        scores = jnp.vstack([scores, jnp.where(is_smooth, of_mixture, 0)[None]])
    return scores, terms, (pick_x.columns[0], pick_y.columns[0])


class _Picker(NamedTuple):
    """Keeps the few columns that matter most, and zeroes those of them that hardly do."""

    columns: Array
    is_kept: Array

    @classmethod
    def of(cls, usage: Array, loadings: Array) -> "_Picker":
        relevance = usage + jnp.linalg.norm(loadings, axis=1)
        kept, columns = lax.top_k(relevance, min(len(usage), _MIXTURE_COLUMNS))
        return cls(columns, kept >= kept[0] / 10)

    def __call__(self, data: Array) -> Array:
        return data[:, self.columns] * self.is_kept


def _shifts(num_rows: int) -> Array:
    """0 matches the rows; any other shift of shuffled rows is a derangement."""
    return jnp.arange(1 + min(max(_NUM_PAIRS // num_rows, _SHIFTS[0]), _SHIFTS[1], num_rows - 1))


def _pairs(score: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return lax.map(lambda shift: score(x, jnp.roll(y, shift, 0)), _shifts(len(x)))


def _mixture_pairs(model: nonlinear.WhitenedMixture, x: Array, y: Array) -> Array:
    split = x.shape[1]
    of_x, of_y = estimate.map_pair(
        lambda side: model.marginal(side[0]).log_prob(side[1]),
        (jnp.arange(split), x),
        (split + jnp.arange(y.shape[1]), y),
    )

    def score(x: Array, y: Array) -> Array:
        return model.log_prob(jnp.hstack([x, y[:, :-1]])) - of_x - y[:, -1]

    return _pairs(score, x, jnp.column_stack([y, of_y]))
