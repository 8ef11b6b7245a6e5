"""Weighted majority votes, certified by the tandem bound."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, labels
from fejax._base.blocks import block_rows, blocked_sum
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import matmul
from fejax._base.solver import Solution, Status, report
from fejax.core.divergences import kl_divergence
from fejax.optim.simplex import minimize
from fejax.pac_bayes import arguments
from fejax.pac_bayes.bounds import tandem_bound

_MOST_VOTERS = 8192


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
    prior = arguments.as_prior(prior, num_voters, columns)
    result = _fit(losses, held_out, prior, arguments.as_one_delta(delta), max_steps)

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
    arguments.require_table(name, table, "voters")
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


@jax.jit
def _fit(
    losses: Array, held_out: Array | None, prior: Array, delta: Array, max_steps: int
) -> MajorityVote:
    dtype = inputs.float_dtype(losses, prior)
    prior = (prior / prior.sum()).astype(dtype) * inputs.nan_unless(jnp.all(prior >= 0), dtype)
    is_voting = prior != 0
    shared = len(losses) if held_out is None else _pair_counts(held_out, None, dtype)
    n = jnp.min(jnp.where(is_voting & is_voting[:, None], shared, jnp.inf)).astype(dtype)
    tandem = _pair_counts(losses, held_out, dtype) / jnp.maximum(shared, 1)

    def voting(weights: Array) -> Array:
        weights = jnp.where(is_voting, weights, 0)
        return weights / weights.sum()

    def tandem_risk(q: Array) -> Array:
        return matmul(q, matmul(tandem, q))

    def objective(weights: Array) -> Array:
        q = voting(weights)
        value = tandem_bound(jnp.minimum(tandem_risk(q), 1), kl_divergence(q, prior), n, delta)
        # Without a cost, weight could drift to voters that the prior has removed.
        return value + jnp.sum(jnp.where(is_voting, 0, weights))

    best = minimize(objective, prior, max_steps=max_steps)
    posterior = voting(best.params)
    risk, kl = arguments.safe_risk(tandem_risk(posterior)), arguments.safe_kl(posterior, prior)
    bound = tandem_bound(risk, kl, n, delta)
    return MajorityVote(
        posterior, bound, risk, kl, n, delta, status=best.status, num_steps=best.num_steps
    )
