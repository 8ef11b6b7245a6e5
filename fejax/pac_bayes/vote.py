"""Weighted majority votes, certified by the tandem bound (Masegosa and others, 2020).

The weights ``q`` minimise ``tandem_bound(qᵀ·tandem·q, KL(q‖prior))``, by mirror descent.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax import optim
from fejax._base import inputs, kernels, labels, padding, progress
from fejax._base.blocks import blocked_sum
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import is_traced, matmul
from fejax._base.platform import block_rows
from fejax._base.sharding import is_spread
from fejax._base.solver import Solution, Status, has_answer, iterate, pursue, report
from fejax.core.divergences import kl_divergence
from fejax.pac_bayes.finite import as_prior, require_table
from fejax.pac_bayes.outward import safe_kl, safe_risk
from fejax.pac_bayes.risk_bounds import as_delta, tandem_bound

_MOST_VOTERS = 8192
# The multiply-adds in one kernel, beyond which Ctrl-C would have to wait.
_KERNEL_WORK = 2**34


class MajorityVote(Solution):
    """The result of `fit_majority_vote`.

    Attributes:
        posterior: The voters' weights.
        bound: With probability ``1 − delta``, the weighted vote errs at no greater rate.
        tandem_risk: How often two voters drawn from the posterior both err on the examples.
        kl: ``KL(posterior‖prior)``, in nats.
        n: The fewest examples that any pair of voters is judged on.
        delta: The probability that the bound fails.
    """

    posterior: Array
    bound: Array
    tandem_risk: Array
    kl: Array
    n: Array
    delta: Array


class _TandemBound(NamedTuple):
    """``tandem`` holds the rate at which each pair of voters errs together."""

    tandem: Array
    prior: Array
    n: Array
    delta: Array

    def voting(self, weights: Array) -> Array:
        weights = jnp.where(self.prior != 0, weights, 0)
        return weights / weights.sum()

    def tandem_risk(self, q: Array) -> Array:
        return matmul(q, matmul(self.tandem, q))

    def objective(self, weights: Array) -> Array:
        q = self.voting(weights)
        risk, kl = jnp.minimum(self.tandem_risk(q), 1), kl_divergence(q, self.prior)
        # Without a cost, weight could drift to voters that the prior has removed.
        cost = jnp.sum(jnp.where(self.prior != 0, 0, weights))
        return tandem_bound(risk, kl, self.n, self.delta) + cost


def fit_majority_vote(
    losses: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    delta: ArrayLike,
    held_out: ArrayLike | None = None,
    max_steps: int = 10_000,
) -> MajorityVote:
    """The weights that minimise `tandem_bound`, by mirror descent, for any number of classes.

    Unlike `fit`, which favours the best voter, it favours voters that err on different examples.

    Args:
        losses: Whether each voter errs on each example: ``(examples, voters)``, of 0 and 1.
        prior: Weights of the voters, chosen without these examples; equal by default.
        delta: The probability with which the bound may fail.
        held_out: Whether each voter was trained without each example, as a forest's out-of-bag
            mask tells. Only those entries count. By default no voter has seen any example.
        max_steps: The step limit of `optim.minimize`.

    Example:
        >>> losses = jnp.arange(1000)[:, None] % 50 == jnp.array([0, 1, 2, 2])
        >>> print(fit_majority_vote(losses, delta=0.05).posterior.round(1))
        [0.3 0.3 0.2 0.2]
    """
    losses, held_out = labels.same_rows(losses=losses, held_out=held_out)
    columns, losses = labels.columns_of(losses), _as_indicators("losses", losses)
    num_voters = losses.shape[1]
    if num_voters > _MOST_VOTERS:
        raise ValueError(
            f"losses has {num_voters} voters, whose pairs are too many; the limit is "
            f"{_MOST_VOTERS}. Pass fewer, with examples as the rows."
        )
    if held_out is not None:
        held_out = _as_indicators("held_out", labels.in_order("held_out", held_out, columns))
        if held_out.shape != losses.shape:
            raise ValueError(
                f"held_out has shape {held_out.shape}, and losses {losses.shape}. Pass one entry "
                "for each example and voter."
            )
    prior = as_prior(prior, num_voters, columns)
    if padding.is_direct(losses, held_out, prior, delta) and padding.applies(*losses.shape):
        # A row that is held out from no voter counts for none.
        held_out = np.ones_like(losses) if held_out is None else held_out
        losses, held_out = padding.extended((losses, held_out), padding.size(len(losses)), 0)
    given = losses, held_out, prior, as_delta(delta), max_steps
    # A step passes over the pairs of voters as slowly as a product with several examples does.
    is_long = not is_traced(given) and (len(losses) + 8 * max_steps) * num_voters**2 > _KERNEL_WORK
    result = (_fit_in_blocks if is_long and not is_spread(given) else _fit)(*given)

    def invalid() -> str:
        if result.n.min() == 0:
            return "held_out leaves a pair of voters no example in common. Hold out more examples."
        return (
            "fit_majority_vote was given losses or held_out other than 0 and 1, a delta outside "
            "(0, 1) or a prior that is not a set of weights. Check them, also for NaN."
        )

    return report("fit_majority_vote", result, {Status.INVALID: invalid})


def _as_indicators(name: str, table: ArrayLike) -> Numbers:
    table = inputs.as_array(name, table)
    require_table(name, table, "voters")
    advice = "is neither 0 nor 1. Pass booleans, such as `predictions != labels[:, None]`."
    inputs.require(name, table, lambda value: (value == 0) | (value == 1), advice)
    return table


def _pair_counts(table: Array, mask: Array | None, dtype: np.dtype) -> Array:
    """For each pair of columns, the number of rows in which both are 1, in the mask too."""

    def count(table: Array, mask: Array | None) -> Array:
        block = jnp.where((table == 0) | (table == 1), table.astype(dtype), jnp.nan)
        block = block if mask is None else block * mask.astype(dtype)
        return matmul(block.T, block)

    # Each block writes a whole matrix, so it should be at least as tall as it is wide.
    width = table.shape[1]
    return blocked_sum(count, table, mask, rows=max(block_rows(width), width))


@kernels.jit
def _fit(
    losses: Array, held_out: Array | None, prior: Array, delta: Array, max_steps: int
) -> MajorityVote:
    problem = _from_counts(*_add_counts(0, 0, losses, held_out, prior), prior, delta)
    best = optim.minimize(problem.objective, problem.prior, max_steps=max_steps)
    return _conclude(problem, best)


def _fit_in_blocks(
    losses: Array, held_out: Array | None, prior: Array, delta: Array, max_steps: int
) -> MajorityVote:
    """`_fit`, with a bar and within reach of Ctrl-C."""
    name, num_pairs, counts = "fit_majority_vote", losses.shape[1] ** 2, (0, 0)
    for rows in progress.blocks(len(losses), max(_KERNEL_WORK // num_pairs, 1), name):
        tables = (a if a is None else a[rows.start : rows.stop] for a in (losses, held_out))
        counts = jax.block_until_ready(_add_counts(*counts, *tables, prior))
    problem = _from_counts(*counts, prior, delta)
    best = pursue(name, partial(_advance, problem), _start(problem), max_steps, num_pairs)
    return _conclude(problem, best)


_start = kernels.jit(lambda problem: optim.init(problem.objective, problem.prior))


@kernels.jit
def _add_counts(
    both_wrong: Array, shared: Array, losses: Array, held_out: Array | None, prior: Array
) -> tuple[Array, Array]:
    dtype = inputs.float_dtype(losses, prior)
    more = len(losses) if held_out is None else _pair_counts(held_out, None, dtype)
    return both_wrong + _pair_counts(losses, held_out, dtype), shared + more


@kernels.jit
def _from_counts(both_wrong: Array, shared: Array, prior: Array, delta: Array) -> _TandemBound:
    dtype = both_wrong.dtype
    prior = (prior / prior.sum()).astype(dtype) * inputs.nan_unless(jnp.all(prior >= 0), dtype)
    is_voting = prior != 0
    n = jnp.min(jnp.where(is_voting & is_voting[:, None], shared, jnp.inf)).astype(dtype)
    return _TandemBound(both_wrong / jnp.maximum(shared, 1), prior, n, delta)


@kernels.jit
def _advance(
    problem: _TandemBound, state: optim.MinimizeState, max_steps: Array
) -> optim.MinimizeState:
    return iterate(partial(optim.step, fun=problem.objective), state, max_steps)


@kernels.jit
def _conclude(problem: _TandemBound, best: optim.Minimum) -> MajorityVote:
    _, prior, n, delta = problem
    posterior = problem.voting(best.params) * inputs.nan_unless(has_answer(best.status), n.dtype)
    risk = safe_risk(problem.tandem_risk(posterior))
    kl = safe_kl(posterior, prior)
    bound = tandem_bound(risk, kl, n, delta)
    return MajorityVote(
        posterior, bound, risk, kl, n, delta, status=best.status, num_steps=best.num_steps
    )
