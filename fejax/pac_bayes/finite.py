"""Information risk minimisation over a finite class (Zhang, 2006).

A bound grows with ``risk + T·KL(posterior‖prior)``, so the best posterior is `gibbs` of the mean
losses, and only the temperature is searched for.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from fejax._base import callables, inputs, kernels, labels
from fejax._base.blocks import blocked_sum
from fejax._base.callables import trace_scalar
from fejax._base.implicit import as_elementwise_root
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.platform import block_rows
from fejax._base.records import static
from fejax._base.results import Result
from fejax._base.solver import Solution, Status, first_status, has_answer, iterate, report
from fejax.core.free_energy import gibbs
from fejax.core.thermodynamics import thermodynamics
from fejax.pac_bayes.outward import safe_kl, safe_risk
from fejax.pac_bayes.risk_bounds import Bound, Range, as_delta, as_loss, as_range, kl_bound

# A bound can have several local minima in the temperature, so the search starts from a grid.
_NUM_STARTS = 128
# The largest β/n on it: colder than this, a bound changes by less than rounding.
_COLDEST_RATE = 50.0


class GibbsPosterior(Result):
    """A posterior over a finite class. With probability ``1 − delta``, its risk is under `bound`.

    Attributes:
        posterior: ``∝ prior · exp(−mean loss / temperature)``.
        bound: The bound on the true risk of a hypothesis drawn from it.
        temperature: ``1/β``, in the units of the loss.
        risk: Its empirical risk.
        kl: ``KL(posterior‖prior)``, in nats.
        n: The number of examples.
        delta: The probability that the bound fails.
        loss_range: The least and greatest loss possible.
    """

    posterior: Array
    bound: Array
    temperature: Array
    risk: Array
    kl: Array
    n: Array
    delta: Array
    loss_range: Range = static(repr=False)

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.bound)


class FittedPosterior(GibbsPosterior, Solution):
    """The result of `fit`: a `GibbsPosterior` at the best temperature."""


class _TemperatureSearch(Solution):
    log_temperature: Array


def _certified(
    bound: Bound,
    risks: Array,
    prior: Array,
    temperature: Array,
    n: Array,
    delta: Array,
    span: Range,
) -> GibbsPosterior:
    """The Gibbs posterior and its bound. ``risks`` are scaled to [0, 1]; ``temperature`` is not."""
    low, high = span
    posterior = gibbs(risks, temperature / (high - low), prior)
    # The bound needs a sum of 1, however coarse the exponentials were.
    posterior /= posterior.sum(-1, keepdims=True)
    risk = safe_risk(jnp.sum(posterior * risks, -1))
    kl = safe_kl(posterior, prior / prior.sum())
    value = bound(risk, kl, jnp.asarray(n, risk.dtype), jnp.asarray(delta, risk.dtype))
    value = (high - low) * value
    value += low + 2 * jnp.finfo(value.dtype).eps * (abs(low) + value)
    risk = jnp.clip(low + (high - low) * risk, low, high)
    return GibbsPosterior(posterior, value, temperature, risk, kl, n, delta, span)


def gibbs_posterior(
    losses: ArrayLike,
    temperature: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    delta: ArrayLike,
    loss_range: Range = (0, 1),
) -> GibbsPosterior:
    """The posterior that minimises ``risk + T·KL``, with its `kl_bound`.

    That bound holds for all posteriors at once, so the temperature may be picked by looking at it.

    Args:
        losses: The loss of each hypothesis on each example: ``(examples, hypotheses)``.
        temperature: ``T = 1/β``, from 0 to ``inf``. A vector gives one result for each.
        prior: Weights of the hypotheses; equal by default. Neither they nor the hypotheses may
            depend on these examples.
        delta: The probability with which the bound may fail.
        loss_range: The least and greatest loss possible, on any example.

    Example:
        >>> losses = jnp.arange(100)[:, None] < jnp.array([10, 20])
        >>> print(gibbs_posterior(losses, [0.0, 0.1], delta=0.05).posterior)
        [[1.     0.    ]
         [0.7311 0.2689]]
    """
    risks, n, prior, loss_range = _checked(losses, prior, loss_range)
    temperature = inputs.as_non_negative("temperature", temperature)
    return _sweep(risks, prior, temperature, n, as_delta(delta), loss_range)


def fit(
    losses: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    delta: ArrayLike,
    loss_range: Range = (0, 1),
    bound: Bound = kl_bound,
    max_steps: int = 500,
) -> FittedPosterior:
    """The posterior with the least bound, which is a Gibbs posterior at some temperature.

    The result is differentiable in the losses and the prior.

    Args:
        losses: As in `gibbs_posterior`, like ``prior``, ``delta`` and ``loss_range``.
        bound: `kl_bound`, or another that holds at all temperatures at once, such as
            `quadratic_bound`, `lambda_bound` or `mcallester_bound`.
        max_steps: The limit on steps that refine the temperature.

    Example:
        >>> losses = jnp.arange(1000)[:, None] < jnp.array([100, 105, 300])
        >>> result = fit(losses, delta=0.05)
        >>> print(result.posterior.round(2), round(float(result.bound), 3))
        [0.88 0.12 0.  ] 0.142
    """
    risks, n, prior, loss_range = _checked(losses, prior, loss_range)
    scalar = jax.ShapeDtypeStruct((), inputs.float_dtype(risks, prior))
    delta = as_delta(delta)
    # The library's own bounds never change, and tracing one takes ten times as long as the fit.
    is_own = getattr(bound, "__module__", None) == kl_bound.__module__
    formula = Partial(bound) if is_own else trace_scalar("bound", bound, *[scalar] * 4)
    result = _fit(formula, risks, prior, n, delta, max_steps, loss_range)

    def invalid() -> str:
        return (
            f"fit was given a loss outside loss_range = {loss_range}, a delta outside (0, 1) or a "
            "prior that is not a set of weights. Check them, also for NaN."
        )

    return report("fit", result, {Status.INVALID: invalid})


def require_table(name: str, table: Numbers, columns: str) -> None:
    """Refuse a vector too: it may hold means, which have lost the number of examples."""
    if np.ndim(table) != 2 or 0 in np.shape(table):
        raise ValueError(
            f"{name} has shape {np.shape(table)}. Pass (examples, {columns}), with at least one "
            "of each."
        )


def as_prior(prior: ArrayLike | None, size: int, columns: labels.Labels) -> Numbers:
    """Weights of a finite class. A bound needs a prior, so None is the uniform one."""
    prior = labels.in_order("prior", prior, columns)
    prior = inputs.as_weights("prior", np.ones(size, np.float32) if prior is None else prior)
    if np.shape(prior) != (size,):
        raise ValueError(
            f"prior has shape {np.shape(prior)}, but the table has {size} columns. Pass one "
            "weight for each column; rows are examples."
        )
    return prior


def _checked(
    losses: ArrayLike, prior: ArrayLike | None, loss_range: Range
) -> tuple[Numbers, int, Numbers, Range]:
    """Each hypothesis's mean loss on a scale from 0 to 1, ``n``, the prior and the range."""
    low, high = loss_range = as_range(loss_range)
    columns, losses = labels.columns_of(losses), as_loss("losses", losses, loss_range)
    require_table("losses", losses, "hypotheses")
    if inputs.on_host(losses):
        risks = np.clip((losses.mean(0, dtype=np.float64) - low) / (high - low), 0, 1)
    else:
        risks = _unit_risks(losses, loss_range)
    return risks, len(losses), as_prior(prior, losses.shape[1], columns), loss_range


@partial(kernels.jit, static_argnames="loss_range")
def _unit_risks(losses: Array, loss_range: Range) -> Array:
    dtype, (low, high) = inputs.float_dtype(losses), loss_range
    # The origin may be rounded up as it is cut to the losses' type.
    origin = low - float(jnp.finfo(dtype).eps) * abs(low)

    def total(block: Array) -> Array:
        block = block.astype(dtype)
        return jnp.sum(jnp.where((block >= low) & (block <= high), block - origin, jnp.nan), 0)

    return blocked_sum(total, losses, rows=block_rows(losses.shape[1])) / len(losses) / (high - low)


_sweep = kernels.jit(partial(_certified, kl_bound), static_argnums=5)


@partial(callables.jit, static_argnames="loss_range")
def _fit(
    bound: Bound,
    risks: Array,
    prior: Array,
    n: ArrayLike,
    delta: Array,
    max_steps: int,
    loss_range: Range,
) -> FittedPosterior:
    dtype = inputs.float_dtype(risks, prior)
    problem = risks.astype(dtype), prior, jnp.asarray(n, dtype), jnp.asarray(delta, dtype)
    constant = lax.stop_gradient((bound, *problem))

    def step(search: _TemperatureSearch) -> _TemperatureSearch:
        change = _mismatch(*constant, search.log_temperature)
        is_done = jnp.abs(change) < jnp.finfo(dtype).eps ** (2 / 3)
        return _TemperatureSearch(
            search.log_temperature + change,
            status=first_status((is_done, Status.CONVERGED)),
            num_steps=search.num_steps + 1,
        )

    log_n = jnp.log(constant[3])
    grid = jnp.linspace(-np.log(_COLDEST_RATE) - log_n, -log_n / 2, _NUM_STARTS, dtype=dtype)
    parts = _risk_and_kl(*constant[1:3], grid)
    values = jax.vmap(constant[0], (0, 0, None, None))(*parts, *constant[3:])
    status = first_status((jnp.isnan(values).any(), Status.INVALID))
    first = _TemperatureSearch(grid[values.argmin()], status=status, num_steps=jnp.int32(0))
    search = iterate(step, first, max_steps)

    log_temperature = as_elementwise_root(
        partial(_mismatch, bound, *problem), search.log_temperature
    )
    temperature = jnp.exp(log_temperature) * (loss_range[1] - loss_range[0])
    temperature *= inputs.nan_unless(has_answer(search.status), dtype)
    result = _certified(bound, problem[0], prior, temperature, n, delta, loss_range)
    return FittedPosterior(**vars(result), status=search.status, num_steps=search.num_steps)


def _risk_and_kl(risks: Array, prior: Array, log_temperature: Array) -> tuple[Array, Array]:
    state = thermodynamics(risks, jnp.exp(log_temperature), prior)
    return jnp.clip(state.energy, 0, 1), jnp.maximum(-state.entropy, 0)


def _mismatch(
    bound: Bound, risks: Array, prior: Array, n: Array, delta: Array, log_temperature: Array
) -> Array:
    """The log of the rate at which the bound trades KL for risk, less that of the temperature.

    A bound is concave in the two, so its tangent plane is a free energy that lies above it. The
    Gibbs posterior at that rate minimises the plane, and so lowers the bound.
    """
    parts = _risk_and_kl(risks, prior, log_temperature)
    per_risk, per_kl = jax.grad(bound, (0, 1))(*parts, n, delta)
    # A bound that has reached the largest loss is flat, and any temperature will do.
    is_flat = ~((per_risk > 0) & (per_kl > 0))
    rate = jnp.where(is_flat, 1, per_kl) / jnp.where(is_flat, 1, per_risk)
    return jnp.where(is_flat, 0, jnp.log(rate) - log_temperature)
