"""Mutual information from samples."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import inputs
from fejax._base.inputs import ArrayLike
from fejax.information import canonical, embedding, estimate, mixtures, samples
from fejax.information.estimate import Estimate
from fejax.information.samples import Views

_NUM_COMPONENTS = 32
_MIXTURE_COLUMNS = 3
# Mismatched pairs: about this many in a fold, and within these limits for each row.
_NUM_PAIRS = 40_000
_SHIFTS = 2, 32
# How many more nats of linear dependence the independent components must show to be preferred.
_UNMIXING_MARGIN = 0.05
# Ranks that differ by fewer places than this lie on a lattice, which a mixture would fit.
_LEAST_RANK_NOISE = 10


def estimate_mutual_information(key: Array, x: ArrayLike, y: ArrayLike) -> Estimate:
    """Estimate ``I(X; Y)`` in nats, with nothing to tune.

    Several critics are fitted: Gaussian, Gaussian mixtures and a network. Each is scored on rows
    that it has not seen, and the best gives the value. What they all miss makes it too low.

    Args:
        key: A PRNG key.
        x: Independent draws, shape ``(rows, columns)`` or ``(rows,)``. Columns may be discrete.
        y: The same rows of the other variable.
    """
    x, y = samples.as_paired(x, y)
    result = _estimate(key, samples.views(x), samples.views(y))
    reason = "the dependence is too strong to check, and may be infinite"
    return estimate.announced("estimate_mutual_information", result, reason)


@jax.jit
@jax.default_matmul_precision("highest")
def _candidates(key: Array, x: Views, y: Views) -> tuple[Array, Array, Array]:
    """Each critic's value, standard error and overlap."""
    order_key, fit_key = jax.random.split(key)
    dtype = inputs.float_dtype(x.normal, y.normal)
    data = tuple(_frames(side, dtype) for side in samples.shuffled(order_key, (x, y)))
    scores, terms = samples.cross_fit(_scores, fit_key, data)
    cap = 4 * (scores.shape[1] - 1)
    normaliser = lax.map(lambda s: estimate.log_normaliser(s[0], s[1:], cap), scores)
    terms = jnp.vstack([scores[:, 0] - normaliser.value[:, None], terms])
    errors = jnp.hypot(estimate.standard_error(terms), jnp.append(normaliser.error, 0))
    # The network's bound has no normaliser to check, but it saturates.
    is_saturated = terms[-1].mean() > embedding.ceiling(len(x.normal) // samples.NUM_FOLDS) - 1
    return (
        terms.mean(1),
        errors,
        jnp.append(normaliser.overlap, jnp.where(is_saturated, 0, jnp.inf)),
    )


@jax.jit
def _estimate(key: Array, x: Views, y: Views) -> Estimate:
    values, errors, overlaps = _candidates(key, x, y)
    chosen = estimate.best(values - errors)
    value, is_supported = jnp.maximum(values[chosen], 0), overlaps[chosen] >= estimate.LEAST_OVERLAP
    return estimate.concluded(value, errors[chosen], is_supported, jnp.hstack([x.normal, y.normal]))


def _frames(side: Views, dtype: Any) -> Array:
    """Shape ``(rows, 3, columns)``: normal scores, those of independent components, plain values.

    None of them looks at the other variable, so all rows can be used to find them.
    """
    normal, plain = side.normal.astype(dtype), side.plain.astype(dtype)
    if plain.shape[1] == 1:
        return jnp.stack([normal, normal, plain], 1)
    return jnp.stack([normal, samples.normal_scores(plain @ samples.unmixing(plain)), plain], 1)


def _scores(key: Array, train: tuple[Array, Array], test: tuple[Array, Array]) -> tuple:
    """Log density ratios with shape ``(critics, shifts, rows)``, and the network's terms."""

    def of_frame(frame: Array) -> tuple[Array, canonical.Canonical]:
        linear = canonical.fit(train[0][:, frame], train[1][:, frame])
        u, v = linear.of_x(test[0][:, frame]), linear.of_y(test[1][:, frame])
        return _pairs(linear.log_ratio, u, v), linear

    scores, fits = lax.map(of_frame, jnp.arange(3))
    information = -jnp.log(fits.slack * (2 - fits.slack)).sum(1) / 2
    frame = jnp.int32(information[1] > information[0] + _UNMIXING_MARGIN)
    linear = jax.tree.map(lambda a: a[frame], fits)
    x, y, test_x, test_y = (side[:, frame] for side in (*train, *test))
    terms, usage = embedding.held_out_terms(key, linear, (x, y), (test_x, test_y))
    pick_x = _picker(usage[0], linear.of_x.matrix * (1 - linear.slack))
    pick_y = _picker(usage[1], linear.of_y.matrix * (1 - linear.slack))
    model = mixtures.fit(jnp.hstack([pick_x(x), pick_y(y)]), _NUM_COMPONENTS)
    is_smooth = linear.slack.min() > (_LEAST_RANK_NOISE / len(x)) ** 2
    of_mixture = jnp.where(is_smooth, _mixture_pairs(model, pick_x(test_x), pick_y(test_y)), 0)
    return jnp.vstack([scores, of_mixture[None]]), terms


def _picker(usage: Array, loadings: Array) -> Callable[[Array], Array]:
    """Keeps the few columns that matter most, and zeroes those of them that hardly do."""
    relevance = usage + jnp.linalg.norm(loadings, axis=1)
    kept, columns = lax.top_k(relevance, min(len(usage), _MIXTURE_COLUMNS))
    return lambda data: data[:, columns] * (kept >= kept[0] / 10)


def _shifts(num_rows: int) -> Array:
    """0 matches the rows; any other shift of shuffled rows is a derangement."""
    return jnp.arange(1 + min(max(_NUM_PAIRS // num_rows, _SHIFTS[0]), _SHIFTS[1], num_rows - 1))


def _pairs(score: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return lax.map(lambda shift: score(x, jnp.roll(y, shift, 0)), _shifts(len(x)))


def _mixture_pairs(model: mixtures.Density, x: Array, y: Array) -> Array:
    split = x.shape[1]
    of_x = model.marginal(slice(split)).log_prob(x)
    of_y = model.marginal(slice(split, None)).log_prob(y)

    def score(x: Array, y: Array) -> Array:
        return model.log_prob(jnp.hstack([x, y[:, :-1]])) - of_x - y[:, -1]

    return _pairs(score, x, jnp.column_stack([y, of_y]))
