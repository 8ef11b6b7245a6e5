"""A bound on a trained network's true risk (Langford and Caruana, 2002).

Draws of the weights bound the posterior's empirical risk; `kl_bound` takes that to the true one.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from fejax._base import inputs, kernels, training
from fejax._base.callables import Traced, trace
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.networks import over_rows
from fejax._base.numerics import two_sum
from fejax._base.results import Result, per_member
from fejax._base.sharding import fits_on_any_mesh
from fejax.core.gaussian import DiagonalGaussian
from fejax.pac_bayes import losses
from fejax.pac_bayes.losses import BoundedLoss, ExampleLoss
from fejax.pac_bayes.outward import safe_gaussian_kl, safe_risk
from fejax.pac_bayes.reparameterise import draw, trace_one_example, width
from fejax.pac_bayes.risk_bounds import Range, as_delta, as_range, holdout_bound, kl_bound
from fejax.pac_bayes.stochastic import NetworkPosterior

# Folded into the key, so that the draws are fresh even if `train` was given the same one.
_STREAM = 2**31 - 1
# Any weights can be drawn, so a loss's range is also tried on posteriors this many times as wide.
_STRETCHES = 2.0**4, 2.0**12


class Certificate(Result):
    """With probability ``1 − delta``, the risk of `NetworkPosterior.predict` is at most `bound`.

    ``bound = kl_bound(risk_bound, kl + log_num_priors, n, bound_delta)``, and
    ``risk_bound = holdout_bound(risk, num_draws, monte_carlo_delta)``, over the loss's range.

    Attributes:
        bound: The bound on the true risk. Like every risk here, it is in the loss's units.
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
    loss: ExampleLoss | None = None,
    loss_range: Range | None = None,
    num_passes: int = 1,
    num_candidates: int = 1,
) -> Certificate:
    """Bound the true risk of a network whose weights are drawn afresh for each prediction.

    It uses the examples that `train` kept from the prior. Each gets its own draw of the weights,
    so one pass over them gives ``n`` independent draws.

    Args:
        key: A PRNG key.
        trained: The result of `train`, or a sweep of them. The certificate has no derivative in it.
        delta: The whole probability of failure. The Monte Carlo estimate gets half.
        loss: ``loss(output, target)``, as in `train`. The default is the one that was trained for.
            Another is a loss of `NetworkPosterior.sample_outputs`.
        loss_range: Its range: by default that of `train`, or (0, 1) for a new ``loss``. If the loss
            leaves it, under these draws or far wider ones, that raises a `ValueError`. Under
            ``jit`` and ``vmap``, and for a sweep, the risks and bounds are NaN instead.
        num_passes: More passes shrink the Monte Carlo correction, as their square root.
        num_candidates: How many certificates you will choose among: of networks, settings,
            losses or keys. Each then spends that share of ``delta``, and the best of them holds.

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
    if loss is None:
        loss, loss_range = trained.loss, trained.loss_range if loss_range is None else loss_range
    if loss is None and loss_range is not None:
        raise ValueError("trained has no loss of its own, for loss_range to describe. Pass `loss`.")
    span = as_range((0, 1) if loss_range is None else loss_range)
    return _certify(
        undifferentiated("certify", trained),
        None if loss is None else BoundedLoss(loss, None, span),
        training.plain_key(key),
        as_delta(delta),
        inputs.as_count("num_passes", num_passes),
        inputs.as_count("num_candidates", num_candidates),
    )


@per_member
def _certify(
    trained: NetworkPosterior,
    loss: BoundedLoss | None,
    key: Array,
    delta: Array,
    num_passes: int,
    num_candidates: int,
) -> Certificate:
    (x, targets), span = trained.data, loss.span if loss else (0.0, 1.0)
    forward = trace_one_example(trained.network, x)
    target = jax.ShapeDtypeStruct(targets.shape[1:], targets.dtype)
    traced = trace("loss", loss or losses.zero_one, forward.outputs, target)
    traced = undifferentiated("certify", traced)
    gaussians = trained.posterior, trained.prior.mean
    of_row = Partial(
        _losses, forward, traced, span, *gaussians, num_passes, _STRETCHES if loss else ()
    )
    # Passes take no memory, but a block of them must still end soon.
    size = (width(forward) + traced.program.width) * num_passes
    rows = over_rows("certify", of_row, jax.random.fold_in(key, _STREAM), trained.data, size)
    trained = trained.replace(network=None, classes=None, columns=None, loss=None)
    certificate, extremes = _conclude(
        trained, rows, delta, float(num_passes), num_candidates, span, is_count=loss is None
    )
    losses.require_inside(extremes, span)
    return certificate


def _losses(
    forward: Traced,
    loss: Traced,
    span: Range,
    q: DiagonalGaussian,
    fixed: PyTree,
    num_passes: Array,
    stretches: tuple,
    key: Array,
    x: Array,
    target: Array,
) -> tuple[Array, Array, Array]:
    """One example's scaled loss summed over draws, that at fixed weights, and the loss's extremes.

    The passes are followed by one for each of ``stretches``, which only tries the loss's range.
    """

    def add_pass(i: Array, carry: tuple) -> tuple:
        (total, lost), extremes = carry
        is_trial, stretch = (
            i >= num_passes,
            jnp.array([1.0, *stretches])[jnp.maximum(i + 1 - num_passes, 0)],
        )
        output = draw(
            forward, q, jax.random.fold_in(key, i + 1), x, None, stretch if stretches else None
        )
        value = loss(output, target)
        # A trial's output may be so large that the loss overflows, or loses digits as it cancels.
        share = jnp.minimum(64 * jnp.finfo(value.dtype).eps * jnp.abs(output).max(), 4)
        rounding = share * (span[1] - span[0])
        is_excused = ~jnp.isfinite(value) | ~(jnp.abs(value - jnp.clip(value, *span)) > rounding)
        extremes = jnp.where(is_trial & is_excused, extremes, losses.widened(extremes, value))
        return two_sum(total, jnp.where(is_trial, 0, losses.scaled(value, span)) + lost), extremes

    at_fixed = loss(forward(fixed, jax.random.fold_in(key, 0), x), target)
    first = (jnp.zeros_like(at_fixed),) * 2, jnp.stack([at_fixed, at_fixed])
    (total, _), extremes = lax.fori_loop(0, num_passes + len(stretches), add_pass, first)
    return total, losses.scaled(at_fixed, span), extremes


@partial(kernels.jit, static_argnames=("span", "is_count"))
def _conclude(
    trained: NetworkPosterior,
    rows: tuple[Array, Array, Array],
    delta: Array,
    num_passes: Array,
    num_candidates: Array,
    span: Range,
    is_count: bool,
) -> tuple[Certificate, Array]:
    """The certificate, and the least and greatest loss seen."""
    kl, n = safe_gaussian_kl(trained.posterior, trained.prior), len(rows[0])
    num_draws, extremes = n * num_passes, losses.widened(rows[2][0], rows[2])

    def mean(total: Array, count: ArrayLike) -> Array:
        unit = total.sum(dtype=kl.dtype) / count
        value = span[0] + (span[1] - span[0]) * (unit if is_count else safe_risk(unit))
        return jnp.clip(value, *span) * inputs.nan_unless(
            losses.is_inside(extremes, span), kl.dtype
        )

    risk, prior_risk = mean(rows[0], num_draws), mean(rows[1], n)
    share = delta / num_candidates * inputs.nan_unless(delta < 1, kl.dtype)
    risk_bound = holdout_bound(risk, num_draws, share / 2, loss_range=span)
    return Certificate(
        bound=kl_bound(risk_bound, kl + trained.log_num_priors, n, share / 2, loss_range=span),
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
        prior_bound=holdout_bound(prior_risk, n, share, loss_range=span),
    ), extremes
