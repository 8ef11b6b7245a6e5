"""A bound on a trained network's true risk (Langford and Caruana, 2002).

Draws of the weights bound the posterior's empirical risk; `kl_bound` takes that to the true one.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from fejax._base import inputs, kernels, training
from fejax._base.callables import Traced
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.networks import over_rows
from fejax._base.results import Result, per_member
from fejax._base.sharding import fits_on_any_mesh
from fejax.core.gaussian import DiagonalGaussian
from fejax.pac_bayes.outward import safe_gaussian_kl
from fejax.pac_bayes.reparameterise import draw, trace_one_example, width
from fejax.pac_bayes.risk_bounds import as_delta, holdout_bound, kl_bound
from fejax.pac_bayes.stochastic import NetworkPosterior, label_of

# Folded into the key, so that the draws are fresh even if `train` was given the same one.
_STREAM = 2**31 - 1


class Certificate(Result):
    """With probability ``1 − delta``, `NetworkPosterior.predict` errs at a rate of at most `bound`.

    ``bound = kl_bound(risk_bound, kl + log_num_priors, n, bound_delta)``, and
    ``risk_bound = holdout_bound(risk, num_draws, monte_carlo_delta)``.

    Attributes:
        bound: The bound on the true 0-1 risk.
        risk: The empirical risk, as estimated from the draws.
        risk_bound: A bound on the posterior's exact empirical risk.
        kl: ``KL(posterior‖prior)``, in nats.
        log_num_priors: What the choice of the prior's scales costs, in nats.
        n: The number of examples in the bound.
        num_draws: The number of independent draws of the weights.
        delta: ``num_candidates · (bound_delta + monte_carlo_delta)``.
        bound_delta: The probability that the PAC-Bayes bound fails.
        monte_carlo_delta: The probability that ``risk_bound`` fails.
        num_candidates: The number of certificates that share ``delta``.
        prior_risk: The empirical risk of the one network at the prior's mean.
        prior_bound: Its test-set bound. This is a separate statement, at the same ``delta``: the
            lesser of the two bounds holds only with probability ``1 − 2·delta``.
    """

    bound: Array
    risk: Array
    risk_bound: Array
    kl: Array
    log_num_priors: Array
    n: Array
    num_draws: Array
    delta: Array
    bound_delta: Array
    monte_carlo_delta: Array
    num_candidates: Array
    prior_risk: Array
    prior_bound: Array


@fits_on_any_mesh
def certify(
    key: Array,
    trained: NetworkPosterior,
    *,
    delta: ArrayLike,
    num_passes: int = 1,
    num_candidates: int = 1,
) -> Certificate:
    """Bound the true 0-1 risk of a network whose weights are drawn afresh for each prediction.

    It uses the examples that `train` kept from the prior. Each gets its own draw of the weights,
    so one pass over them gives ``n`` independent draws.

    Args:
        key: A PRNG key.
        trained: The result of `train`, or a sweep of them. Errors are counted, so the certificate
            has no derivative in it.
        delta: The whole probability of failure. The Monte Carlo estimate gets half.
        num_passes: More passes shrink the Monte Carlo correction, as their square root.
        num_candidates: How many certificates you will choose among: of networks, settings or
            keys. Each then spends that share of ``delta``, and the best of them holds.

    Example:
        >>> from fejax import pac_bayes
        >>> key = jax.random.key(0)
        >>> x = jax.random.normal(key, (2000, 2))
        >>> linear = (lambda weights, x: x @ weights), jnp.zeros(2)
        >>> trained = pac_bayes.train(key, linear, x, x[:, 0] > x[:, 1], num_steps=200)
        >>> bool(certify(key, trained, delta=0.05).bound < 0.1)
        True
    """
    if not isinstance(trained, NetworkPosterior):
        raise ValueError(f"trained is a {type(trained).__name__}. Pass the result of `train`.")
    if not all(isinstance(q, DiagonalGaussian) for q in (trained.posterior, trained.prior)):
        raise ValueError("trained has a posterior or prior of another kind. Use DiagonalGaussian.")
    return _certify(
        undifferentiated("certify", trained),
        training.plain_key(key),
        as_delta(delta),
        inputs.as_count("num_passes", num_passes),
        inputs.as_count("num_candidates", num_candidates),
    )


@per_member
def _certify(
    trained: NetworkPosterior, key: Array, delta: Array, num_passes: int, num_candidates: int
) -> Certificate:
    forward = trace_one_example(trained.network, trained.data[0])
    count = Partial(_errors, forward, trained.posterior, trained.prior.mean, num_passes)
    # Passes take no memory, but a block of them must still end soon.
    size = width(forward) * num_passes
    errors = over_rows("certify", count, jax.random.fold_in(key, _STREAM), trained.data, size)
    trained = trained.replace(network=None, classes=None, columns=None)
    return _conclude(trained, errors, delta, float(num_passes), num_candidates)


def _errors(
    forward: Traced, q: DiagonalGaussian, fixed: PyTree, num_passes: Array, key: Array, *row: Array
) -> tuple[Array, Array]:
    """How often one example is mislabelled in so many draws from ``q``, and at fixed weights."""
    x, label = row

    def add_pass(i: Array, count: Array) -> Array:
        return count + (label_of(draw(forward, q, jax.random.fold_in(key, i + 1), x)) != label)

    is_wrong = label_of(forward(fixed, jax.random.fold_in(key, 0), x)) != label
    return lax.fori_loop(0, num_passes, add_pass, jnp.zeros_like(label, jnp.int32)), is_wrong


@kernels.jit
def _conclude(
    trained: NetworkPosterior,
    errors: tuple[Array, Array],
    delta: Array,
    num_passes: Array,
    num_candidates: Array,
) -> Certificate:
    kl, n = safe_gaussian_kl(trained.posterior, trained.prior), len(errors[0])
    num_draws = n * num_passes
    risk = jnp.minimum(errors[0].sum(dtype=kl.dtype) / num_draws, 1)
    prior_risk = jnp.minimum(errors[1].sum().astype(kl.dtype) / n, 1)
    share = delta / num_candidates * inputs.nan_unless(delta < 1, kl.dtype)
    risk_bound = holdout_bound(risk, num_draws, share / 2)
    return Certificate(
        bound=kl_bound(risk_bound, kl + trained.log_num_priors, n, share / 2),
        risk=risk,
        risk_bound=risk_bound,
        kl=kl,
        log_num_priors=trained.log_num_priors,
        n=jnp.asarray(n),
        num_draws=jnp.asarray(num_draws),
        delta=delta,
        bound_delta=share / 2,
        monte_carlo_delta=share / 2,
        num_candidates=num_candidates,
        prior_risk=prior_risk,
        prior_bound=holdout_bound(prior_risk, n, share),
    )
