"""Bounds on a divergence from a critic's scores. Negate one to use it as a loss.

Each varies the second term of `dv_bound`, ``E_p[f] − log E_q[exp f]``: NWJ (Nguyen, Wainwright and
Jordan 2010), MINE (Belghazi et al. 2018), InfoNCE (van den Oord et al. 2018) and SMILE (Song and
Ermon 2020).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import ArrayLike
from fejax._base.platform import in_even_parts
from fejax._base.stored import by_name
from fejax.core.bounds import as_scores, dv_bound
from fejax.core.free_energy import min_free_energy

_log_sigmoid = in_even_parts(jax.nn.log_sigmoid)


def nwj_bound(scores_p: ArrayLike, scores_q: ArrayLike) -> Array:
    """Nguyen, Wainwright and Jordan's bound on ``KL(p‖q)``: ``E_p[f] − E_q[exp(f − 1)]``.

    It is tight at ``f = 1 + log(p/q)``. Unlike `dv_bound` it is unbiased on samples.

    Args:
        scores_p: The critic ``f`` on samples of ``p``, shape ``(..., n)``.
        scores_q: The critic on samples of ``q``, shape ``(..., m)``.

    Example:
        >>> float(nwj_bound([1.0, 3.0], [1.0, 1.0]))
        1.0
    """
    return _nwj_bound(*_checked(scores_p, scores_q))


def infonce_bound(scores: ArrayLike) -> Array:
    """The InfoNCE bound on ``I(X; Y)``: ``mean_i [f_ii − log mean_j exp f_ij]``, at most ``log n``.

    Args:
        scores: ``f(x_i, y_j)`` for a batch of pairs, shape ``(..., n, n)``.

    Example:
        >>> round(float(infonce_bound([[50.0, 0.0], [0.0, 50.0]])), 4)  # log 2
        0.6931
    """
    return _infonce_bound(_as_matrix(scores))


def smile_bound(scores_p: ArrayLike, scores_q: ArrayLike, clip: ArrayLike = 5.0) -> Array:
    """Song and Ermon's SMILE: `dv_bound` with the scores of ``q`` clipped to ``±clip``.

    Clipping trades variance for bias, and lets the value grow without limit if it is maximised.
    So the gradient is that of the Jensen-Shannon bound, whose best critic is ``log(p/q)``.

    Example:
        >>> round(float(smile_bound([3.0, 3.0], [9.0, 9.0], clip=1.0)), 4)
        2.0
    """
    return _smile_bound(*_checked(scores_p, scores_q), inputs.as_non_negative("clip", clip))


@by_name
class MovingAverage(NamedTuple):
    """The state of `mine_bound`. ``MovingAverage()`` is the state before the first batch.

    Attributes:
        log_mean: The logarithm of the running mean of ``E_q[exp f]``.
        weight: The total weight of the batches so far, which rises from 0 to 1.
    """

    log_mean: ArrayLike = 0.0
    weight: ArrayLike = 0.0


def mine_bound(
    scores_p: ArrayLike, scores_q: ArrayLike, state: MovingAverage, decay: ArrayLike = 0.99
) -> tuple[Array, MovingAverage]:
    """`dv_bound` with MINE's gradient, and the next state.

    The gradient of ``log E_q[exp f]`` divides by a batch mean, which biases it. This one divides
    by a moving average, which keeps ``decay`` of its weight at each call.

    Example:
        >>> value, state = mine_bound([1.0, 3.0], [0.0, 0.0], MovingAverage())
        >>> round(float(value), 4)
        2.0
    """
    decay = inputs.as_array("decay", decay)
    inputs.require(
        "decay", decay, lambda d: (d >= 0) & (d < 1), "is not allowed. Pass 0 ≤ decay < 1."
    )
    return _mine_bound(*_checked(scores_p, scores_q), state, decay)


def split_pairs(scores: ArrayLike) -> tuple[Array, Array]:
    """The diagonal of ``f(x_i, y_j)`` and the rest: scores of the joint, and of the product.

    Example:
        >>> print(*split_pairs([[1.0, 2.0], [3.0, 4.0]]))
        [1. 4.] [2. 3.]
    """
    scores = jnp.asarray(_as_matrix(scores))
    *batch, n, _ = scores.shape
    # In rows of n + 1, the diagonal is the first column.
    others = scores.reshape(*batch, -1)[..., :-1].reshape(*batch, n - 1, n + 1)[..., 1:]
    return jnp.diagonal(scores, axis1=-2, axis2=-1), others.reshape(*batch, -1)


def _as_matrix(scores: ArrayLike) -> Array:
    scores = as_scores("scores", scores)
    shape = np.shape(scores)
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 2:
        raise ValueError(f"scores has shape {shape}. Pass f(x_i, y_j) as (..., n, n), with n ≥ 2.")
    return scores


def _checked(scores_p: ArrayLike, scores_q: ArrayLike) -> tuple[Array, Array]:
    scores_p, scores_q = as_scores("scores_p", scores_p), as_scores("scores_q", scores_q)
    inputs.states_axis("scores_p", np.shape(scores_p), -1)
    inputs.states_axis("scores_q", np.shape(scores_q), -1)
    inputs.broadcast_shape(
        "Put the samples on the last axis.",
        **{"the batch of scores_p": scores_p.shape[:-1], "that of scores_q": scores_q.shape[:-1]},
    )
    return scores_p, scores_q


def _widened(*scores: Array) -> list[Array]:
    return [s.astype(inputs.float_dtype(*scores)) for s in scores]


def _log_mean_exp(scores: Array) -> Array:
    return -min_free_energy(-scores) - math.log(scores.shape[-1])


def _with_gradient_of(surrogate: Array, value: Array) -> Array:
    return with_derivatives_of(lambda x: x, value, surrogate)


@kernels.jit
def _nwj_bound(scores_p: Array, scores_q: Array) -> Array:
    scores_p, scores_q = _widened(scores_p, scores_q)
    return scores_p.mean(-1) - jnp.exp(scores_q - 1).mean(-1)


@kernels.jit
def _infonce_bound(scores: Array) -> Array:
    (scores,) = _widened(scores)
    return dv_bound(jnp.diagonal(scores, axis1=-2, axis2=-1)[..., None], scores).mean(-1)


@kernels.jit
def _smile_bound(scores_p: Array, scores_q: Array, clip: Array) -> Array:
    scores_p, scores_q = _widened(scores_p, scores_q)
    clip = jnp.asarray(clip, scores_q.dtype)[..., None]
    value = dv_bound(scores_p, jnp.clip(scores_q, -clip, clip))
    jensen_shannon = _log_sigmoid(scores_p).mean(-1) + _log_sigmoid(-scores_q).mean(-1)
    validity = inputs.nan_unless(clip[..., 0] >= 0, value.dtype)
    return _with_gradient_of(jensen_shannon, value) * validity


@kernels.jit
def _mine_bound(
    scores_p: Array, scores_q: Array, state: MovingAverage, decay: Array
) -> tuple[Array, MovingAverage]:
    scores_p, scores_q = _widened(scores_p, scores_q)
    log_batch = _log_mean_exp(scores_q)
    decay *= inputs.nan_unless((decay >= 0) & (decay < 1), log_batch.dtype)
    kept, added = decay * state.weight, 1 - decay
    log_total = jnp.logaddexp(jnp.log(kept) + state.log_mean, jnp.log(added) + log_batch)
    weight = jnp.broadcast_to(kept + added, log_total.shape)
    state = lax.stop_gradient(MovingAverage(log_total - jnp.log(weight), weight))
    surrogate = scores_p.mean(-1) - jnp.exp(log_batch - state.log_mean)
    return _with_gradient_of(surrogate, dv_bound(scores_p, scores_q)), state
