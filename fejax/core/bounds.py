"""Two variational bounds that are free energies.

log p(y) ≥ E_q[log p(x, y)] + H(q)    the ELBO: −J(q) for the loss −log p(x, y)
KL(p‖q)  ≥ E_p[f] − log E_q[exp f]    Donsker and Varadhan: E_p[f] + J* for the loss −f
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import callables, inputs, kernels, labels
from fejax._base.callables import Traced, trace_scalar
from fejax._base.derivatives import is_perturbed, sparse_jvp
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import weigh
from fejax._base.sharding import on_any_mesh
from fejax.core.arguments import along
from fejax.core.free_energy import free_energy, gibbs, min_free_energy
from fejax.core.gaussian import Gaussian
from fejax.core.problem import finite, normalised


def elbo(
    q: Any,
    log_joint: ArrayLike | Callable[..., Array],
    *,
    key: Array | None = None,
    num_samples: int = 64,
    temperature: ArrayLike = 1.0,
    importance_weighted: bool = False,
    path_derivative: bool = False,
    args: tuple = (),
    axis: int = -1,
) -> Array:
    """The evidence lower bound ``E_q[log p(x, y)] + T·H(q)``: minus the free energy of ``−log p``.

    At ``T = 1`` it is at most ``log p(y)``, with equality at the posterior. It is exact on arrays.
    On a distribution and a function it is a Monte Carlo mean, with an unbiased gradient.

    Args:
        q: Probabilities along ``axis``; or a `DiagonalGaussian`, `FullGaussian` or NumPyro
            distribution, whose batch axes count as parts of one draw.
        log_joint: ``log p(x, y)`` for each state; or ``log_joint(draw, *args)``, a scalar.
        key: A PRNG key, for a distribution.
        num_samples: The number of draws.
        temperature: The weight of the entropy.
        importance_weighted: Whether to take the logarithm of the mean of ``p(x, y) / q(x)`` over
            the draws (Burda et al. 2016). Its expectation rises to ``log p(y)`` with their number.
        path_derivative: Whether ``q``'s gradient comes through the draws alone ("sticking the
            landing": Roeder et al. 2017, and Tucker et al. 2019 with importance weights). It has
            the same mean, and no noise once ``q`` is the posterior.
        args: Further arguments of ``log_joint``.
        axis: The axis of the states, for arrays.

    Example:
        >>> joint = jnp.array([0.1, 0.3])
        >>> round(float(jnp.exp(elbo(joint / joint.sum(), jnp.log(joint)))), 4)
        0.4
    """
    is_distribution = hasattr(q, "log_prob")
    if is_distribution != callable(log_joint):
        raise ValueError(
            f"q is a {type(q).__name__} and log_joint is a {type(log_joint).__name__}. Pass two "
            "arrays, or a distribution and a function."
        )
    temperature = inputs.as_non_negative("temperature", temperature)
    if not callable(log_joint):
        if importance_weighted or path_derivative:
            raise ValueError(
                "importance_weighted and path_derivative apply to draws, but on arrays the ELBO is "
                "exact. Pass a distribution and a function, or use `min_free_energy` for log p(y)."
            )
        log_joint, q = labels.alike(axis, log_joint=log_joint, q=q)
        log_joint = as_scores("log_joint", log_joint)
        axis = inputs.states_axis("log_joint", np.shape(log_joint), axis)
        q = inputs.as_array("q", q)
        q = inputs.as_distribution("q", q, -1 if np.ndim(q) == 1 else axis)
        return _exact_elbo(q, log_joint, temperature, axis)
    if key is None:
        raise ValueError("key is needed to sample from q. Pass `key=jax.random.key(0)`.")
    if path_derivative and not _is_reparameterised(q):
        raise ValueError(
            f"path_derivative needs differentiable draws, but q is a {type(q).__name__}."
        )
    key, num_samples = inputs.as_key(key), inputs.as_count("num_samples", num_samples)
    traced = trace_scalar("log_joint", log_joint, _draw.eval_shape(q, key), args=args)
    options = num_samples, bool(importance_weighted), bool(path_derivative)
    return _sampled_elbo(q, traced, key, temperature, *options)


def elbo_of_draws(
    log_joint: Array, log_q: Array, temperature: ArrayLike = 1.0, importance_weighted: bool = False
) -> Array:
    """The ELBO from both log densities at draws from ``q``, which lie along the last axis.

    The sampled entropy cancels the noise of the log joint as ``q`` nears the posterior. Where
    the mean of ``log_q`` is known, as minus an entropy or as a KL to a prior, that can stand in.
    """
    terms = log_joint - jnp.expand_dims(temperature, -1) * log_q
    if not importance_weighted:
        return terms.mean(-1)
    return -min_free_energy(-terms, temperature, jnp.ones(terms.shape[-1], terms.dtype))


def as_scores(name: str, scores: ArrayLike) -> Array:
    """Log-probabilities or a critic's scores: real numbers, or ``-inf``."""
    scores = inputs.as_array(name, scores)
    advice = "is not allowed. Pass real numbers, or -inf for what is impossible."
    inputs.require(name, scores, lambda values: values < np.inf, advice)
    return scores


@partial(kernels.jit, static_argnames="axis")
def _exact_elbo(q: Array, log_joint: Array, temperature: Array, axis: int) -> Array:
    loss = -log_joint.astype(inputs.float_dtype(q, log_joint))
    return -free_energy(q, loss, temperature, axis=axis)


@kernels.jit
def _draw(q: Any, key: Array) -> Any:
    return q.sample(key)


def _is_reparameterised(q: Any) -> bool:
    return getattr(q, "has_rsample", True)


def _log_density(q: Any, draws: Any, count: int) -> Array:
    return q.log_prob(draws).reshape(count, -1).sum(-1)


def _draws(q: Any, key: Array, count: int) -> tuple[Any, Array]:
    """Draws, and their log density."""
    if isinstance(q, Gaussian):
        return q.sample_and_log_prob(key, count)
    draws = q.sample(key, (count,))
    draws = draws if _is_reparameterised(q) else lax.stop_gradient(draws)
    return draws, _log_density(q, draws, count)


@partial(callables.jit, static_argnames=("count", "is_weighted", "is_by_path"))
def _sampled_elbo(
    q: Any,
    log_joint: Traced,
    key: Array,
    temperature: Array,
    count: int,
    is_weighted: bool,
    is_by_path: bool,
) -> Array:
    draws, log_q = _draws(q, key, count)
    temperature = jnp.asarray(temperature, log_q.dtype)
    if is_by_path:
        bound = partial(_by_path, is_weighted, q, log_joint, draws, log_q)
        value = jnp.vectorize(bound)(temperature)
    else:
        log_p = jax.vmap(log_joint)(draws)
        value = elbo_of_draws(log_p, log_q, temperature, is_weighted)
    if not _is_reparameterised(q):
        # The score-function estimator. A draw's baseline is the bound without that draw.
        terms = log_p - temperature[..., None] * log_q
        others = lax.stop_gradient(_without_each(terms, temperature[..., None], is_weighted))
        advantage = value[..., None] - others if is_weighted else (terms - others) / count
        advantage = jnp.where(jnp.isfinite(advantage), advantage, 0)
        value += jnp.sum(jnp.expm1(log_q - lax.stop_gradient(log_q)) * advantage, -1)
    return value * inputs.nan_unless(temperature >= 0, value.dtype)


def _without_each(terms: Array, temperature: Array, is_weighted: bool) -> Array:
    others = terms.shape[-1] - 1
    if not (is_weighted and others):
        return (terms.sum(-1, keepdims=True) - terms) / max(others, 1)
    unit = jnp.maximum(temperature, jnp.finfo(terms.dtype).eps)
    padded = jnp.pad(terms / unit, [(0, 0)] * (terms.ndim - 1) + [(1, 1)], constant_values=-jnp.inf)
    before, after = (lax.cumlogsumexp(padded, terms.ndim - 1, reverse) for reverse in (False, True))
    return unit * (jnp.logaddexp(before[..., :-2], after[..., 2:]) - math.log(others))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_path(
    is_weighted: bool, q: Any, log_joint: Traced, draws: Any, log_q: Array, temperature: Array
) -> Array:
    return elbo_of_draws(jax.vmap(log_joint)(draws), log_q, temperature, is_weighted)


@partial(_by_path.defjvp, symbolic_zeros=True)
def _by_path_jvp(is_weighted: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """``q``'s density is held fixed. As a rule, and no `stop_gradient`, it holds to any order."""
    q, log_joint, draws, log_q, temperature = primals
    _, d_log_joint, d_draws, _, d_temperature = tangents

    def bound(log_joint: Traced, draws: Any, temperature: Array) -> Array:
        log_p = jax.vmap(log_joint)(draws)
        return elbo_of_draws(log_p, _log_density(q, draws, len(log_q)), temperature, is_weighted)

    if is_weighted:
        # Tucker et al.: the gradient stays unbiased if each draw counts by its weight squared.
        shares = gibbs(temperature * log_q - jax.vmap(log_joint)(draws), temperature)
        d_draws = jax.tree.map(lambda d: (d.T * shares).T if is_perturbed(d) else d, d_draws)
    moving = (log_joint, draws, temperature), (d_log_joint, d_draws, d_temperature)
    return _by_path(is_weighted, *primals), sparse_jvp(bound, *moving)


def dv_bound(
    scores_p: ArrayLike,
    scores_q: ArrayLike,
    *,
    weights_p: ArrayLike | None = None,
    weights_q: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
) -> Array:
    """The Donsker-Varadhan bound on ``KL(p‖q)``: ``E_p[f] − log E_q[exp f]``, in nats.

    It is tight at ``f = log(p/q)``. With exact weights it is a lower bound. On samples it is an
    estimate of one, biased upward once the divergence exceeds about ``log m``.

    Args:
        scores_p: The critic ``f`` on samples of ``p``, shape ``(..., n)``.
        scores_q: The critic on samples of ``q``, shape ``(..., m)``.
        weights_p: Weights of the samples of ``p``; equal by default.
        weights_q: Weights of the samples of ``q``.
        temperature: A positive number that divides the scores. It broadcasts against the batch.

    Example:
        >>> round(float(dv_bound([1.0, 3.0], [0.0, 0.0])), 4)
        2.0
    """
    scores_p, weights_p = labels.alike(scores_p=scores_p, weights_p=weights_p)
    scores_q, weights_q = labels.alike(scores_q=scores_q, weights_q=weights_q)
    scores_p, scores_q = as_scores("scores_p", scores_p), as_scores("scores_q", scores_q)
    temperature = inputs.as_array("temperature", temperature)
    inputs.require("temperature", temperature, lambda t: t > 0, "is not allowed. Pass one above 0.")
    if inputs.is_narrowed(scores_p) and inputs.is_narrowed(scores_q):
        # The bound ignores a shared offset. This one makes no score larger.
        real = np.concatenate([scores[np.isfinite(scores)] for scores in (scores_p, scores_q)])
        offset = np.clip(0, real.min(), real.max()) if real.size else 0
        scores_p, scores_q = scores_p - offset, scores_q - offset
    return _dv_bound(
        scores_p,
        scores_q,
        None if weights_p is None else inputs.as_weights("weights_p", weights_p),
        None if weights_q is None else inputs.as_weights("weights_q", weights_q),
        temperature,
    )


@kernels.jit
@on_any_mesh
def _dv_bound(
    scores_p: Array,
    scores_q: Array,
    weights_p: Array | None,
    weights_q: Array | None,
    temperature: Array,
) -> Array:
    dtype = inputs.float_dtype(scores_p, scores_q)
    inputs.states_axis("scores_p", jnp.shape(scores_p), -1)
    inputs.states_axis("scores_q", jnp.shape(scores_q), -1)
    inputs.broadcast_shape(
        "Put the samples on the last axis.",
        **{"the batch of scores_p": scores_p.shape[:-1], "that of scores_q": scores_q.shape[:-1]},
    )
    scores_p, scores_q = scores_p.astype(dtype), scores_q.astype(dtype)
    temperature = finite(jnp.asarray(temperature, dtype))
    if weights_q is not None:
        weights_q = along("weights_q", jnp.asarray(weights_q, dtype), scores_q.shape, -1)
    # Both terms carry any offset that the critic has; remove it before they cancel.
    counted = scores_q if weights_q is None else jnp.where(weights_q > 0, scores_q, -jnp.inf)
    offset = jnp.max(lax.stop_gradient(counted), -1, keepdims=True)
    offset = jnp.where(jnp.isinf(offset), 0, offset)
    is_valid = temperature > 0
    if weights_p is None:
        mean = jnp.mean(scores_p - offset, -1)
    else:
        weights_p = along("weights_p", jnp.asarray(weights_p, dtype), scores_p.shape, -1)
        weights_p, has_valid_weights = normalised(weights_p, -1)
        mean = jnp.sum(weigh(weights_p, scores_p - offset), -1)
        is_valid &= has_valid_weights[..., 0]
    # Without a prior, the free energy sums over the samples where the bound averages.
    log_count = math.log(scores_q.shape[-1]) if weights_q is None else 0
    soft_minimum = min_free_energy(offset - scores_q, temperature, weights_q)
    value = (mean + soft_minimum) / temperature + log_count
    return value * inputs.nan_unless(is_valid & (mean < jnp.inf), dtype)
