"""Free energies from samples of several states: the multistate Bennett acceptance ratio.

With ``q = gibbs(losses − f, 1, counts)`` for each sample, the free energies ``f`` are those at
which ``Σ_samples q = counts`` (Bennett, 1976; Shirts and Chodera, 2008). That is the minimum of a
convex function whose Hessian is ``Σ diag(q) − q·qᵀ``, so Newton's method finds it.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels, labels, linalg
from fejax._base.derivatives import with_derivatives_of
from fejax._base.implicit import as_root
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import is_traced, log_or_minus_inf, matmul, positive_or_one
from fejax._base.results import Result, per_member
from fejax._base.sharding import fits_on_any_mesh
from fejax._base.solver import Solution, Status, first_status, has_answer, iterate, pursue, report
from fejax.core.free_energy import min_free_energy

# A difference with a larger error rests on fewer than four samples that two states share.
_LARGEST_ERROR = 0.5
# The effective samples that a state with none of its own needs.
_LEAST_BORROWED = 20
# So that a state which shares no sample gets a huge error, and leaves the others theirs.
_LEAST_SHARED = 1e-6
_MOST_STATES = 4096


class OverlapWarning(UserWarning):
    """The samples of some states say too little about the others."""


class Mean(Result):
    """A mean at each state, and its standard error."""

    value: Array
    standard_error: Array


class FreeEnergies(Solution):
    """The result of `mbar`. Errors assume that the samples are independent.

    Attributes:
        free_energies: ``−log Z`` of each state, less that of the first.
        errors: Their standard errors.
        covariance: Their covariance, for the error of any other difference.
        overlap: ``overlap[i, j]`` is the chance that a sample of state ``i`` is taken for one of
            state ``j``.
        effective_sample_size: That of each state's weights.
        is_reliable: Whether the search converged and the states overlap.
    """

    free_energies: Array
    errors: Array
    covariance: Array = dataclasses.field(repr=False)
    overlap: Array
    effective_sample_size: Array
    is_reliable: Array
    losses: Array = dataclasses.field(repr=False)
    counts: Array = dataclasses.field(repr=False)

    @per_member
    def mean(self, values: ArrayLike) -> Mean:
        """At each state, the mean of a quantity that ``values`` gives for each sample."""
        values = inputs.as_array("values", values)
        if np.shape(values) != self.losses.shape[:1]:
            raise ValueError(
                f"values has shape {np.shape(values)}. Pass one for each of the "
                f"{len(self.losses)} samples."
            )
        inputs.require("values", values, np.isfinite, "is not finite. Drop that sample.")
        return _mean(self, values[0], values - values[0])


@fits_on_any_mesh
def mbar(losses: ArrayLike, counts: ArrayLike, *, max_steps: int = 200) -> FreeEnergies:
    """The free energy of each state, from samples that were drawn at some of them.

    It warns when the states do not overlap. The free energies are differentiable in the losses.

    Args:
        losses: Shape ``(samples, states)``: each sample's loss at each state, over that state's
            temperature. The order of the samples does not matter. ``+inf`` is allowed.
        counts: How many of the samples came from each state; 0 for one that was not sampled.
        max_steps: The step limit.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(2, 5000)) * [[1], [2]]
        >>> result = mbar((x.reshape(-1, 1) / [1, 2, 1.5]) ** 2 / 2, [5000, 5000, 0])
        >>> print(np.exp(-result.free_energies).round(1))  # Z is in proportion to the width.
        [1.  2.  1.5]
    """
    counts = labels.in_order("counts", counts, labels.columns_of(losses))
    losses, counts = inputs.as_array("losses", losses), inputs.as_array("counts", counts)
    if np.ndim(losses) != 2 or np.shape(counts) != losses.shape[1:] or not losses.size:
        raise ValueError(
            f"losses has shape {np.shape(losses)} and counts {np.shape(counts)}. Pass (samples, "
            "states) and (states,); pymbar's u_kn is the transpose."
        )
    if len(counts) > _MOST_STATES:
        raise ValueError(f"losses has {len(counts)} states. Pass at most {_MOST_STATES}.")
    inputs.require("counts", counts, lambda c: c >= 0, "is not a number of samples.")
    advice = f"is not the number of samples, which is {len(losses)}."
    inputs.require(
        "counts.sum()", counts.sum(keepdims=True).reshape(()), lambda n: n == len(losses), advice
    )
    if inputs.is_narrowed(losses):
        # What a sample's losses share cancels, and would cost float32 their differences.
        with np.errstate(invalid="ignore"):
            least = losses.min(1, keepdims=True)
            losses = np.subtract(losses, least, out=np.empty(losses.shape, np.float32))
    losses = jnp.asarray(losses, inputs.float_dtype(losses))
    counts = jnp.asarray(counts, losses.dtype)
    fixed = lax.stop_gradient((losses, counts))
    search = pursue("mbar", partial(_advance, *fixed), _begin(*fixed), max_steps, losses.size)
    result = _conclude(search, losses, counts).replace(losses=losses)
    invalid = (
        "mbar needs losses that are not NaN or -inf, a finite loss for each sample at some sampled "
        "state and for each state at some sample, and counts that add up to the number of samples."
    )
    report("mbar", result, {Status.INVALID: lambda: invalid})
    if not is_traced(result.status) and result.converged and not result.is_reliable:
        apart = np.flatnonzero(~_is_connected(result.errors, result.effective_sample_size, counts))
        inputs.warn(
            f"States {inputs.listed(apart.tolist())} hardly overlap with state 0 and those linked "
            "to it, so their free energies are guesses. Sample at states in between.",
            OverlapWarning,
        )
    return result


def pooled_free_energy(losses: Array, counts: Array, f: Array) -> Array:
    """For each sample, minus the log density of the mixture of all the states."""
    return min_free_energy(losses - (f + log_or_minus_inf(counts)))


class _Balance(NamedTuple):
    """How the samples are shared among the states, at some free energies.

    Attributes:
        pooled: `pooled_free_energy`.
        excess: ``log(Σ q / counts)``, which is 0 at the solution.
        products: ``WᵀW``, where a column of ``W`` holds a state's normalised weights.
    """

    pooled: Array
    excess: Array
    products: Array


def _weights(losses: Array, pooled: Array) -> tuple[Array, Array, Array]:
    """Each state's weights over the greatest of them, their sum, and its free energy."""
    scores = pooled[:, None] - losses
    highest = lax.stop_gradient(scores.max(0))
    weights = jnp.exp(scores - highest)
    totals = weights.sum(0)
    return weights, totals, -highest - jnp.log(totals)


def _balance(losses: Array, counts: Array, f: Array) -> _Balance:
    pooled = pooled_free_energy(losses, counts, f)
    weights, totals, implied = _weights(losses, pooled)
    return _Balance(pooled, f - implied, matmul(weights.T, weights) / jnp.outer(totals, totals))


def _hessian_root(products: Array, counts: Array, damping: Any = 0.0) -> Array:
    """The Cholesky factor of the Hessian, made definite where the free energies are not fixed."""
    # As a graph's Laplacian, whose diagonal then does not cancel.
    shared = jnp.outer(counts, counts) * products * (1 - jnp.eye(len(counts), dtype=counts.dtype))
    diagonal = shared.sum(1) + damping * counts + (counts == 0) + _LEAST_SHARED
    # Pinning one state fixes the constant, and leaves a weak link its digits.
    pin = jnp.where(jnp.arange(len(counts)) == jnp.argmax(counts), counts, 0)
    return linalg.cholesky(jnp.diag(diagonal * (1 + jnp.finfo(counts.dtype).eps) + pin) - shared)


class _Newton(Solution):
    """The best free energies so far with their balance, and the next to try."""

    f: Array
    balance: _Balance
    trial: Array
    damping: Array


@kernels.jit
def _begin(losses: Array, counts: Array, guess: Array | None = None) -> _Newton:
    # A state's best sample is a typical one of its own, so this removes offsets between states.
    guess = losses.min(0) if guess is None else guess
    balance = _Balance(jnp.zeros_like(losses[:, 0]), 0 * guess, jnp.outer(guess, guess))
    damping = jnp.full((), 1e-3, losses.dtype)
    return _Newton(guess, balance, guess, damping, status=first_status(), num_steps=jnp.int32(0))


@kernels.jit
def _advance(losses: Array, counts: Array, search: _Newton, limit: Any) -> _Newton:
    eps = jnp.finfo(losses.dtype).eps

    def step(search: _Newton) -> _Newton:
        new = _balance(losses, counts, search.trial)
        rounding = 8 * eps * (2 + jnp.abs(search.trial).max() + jnp.abs(new.pooled).mean())
        change = matmul(counts, search.trial - search.f) / len(losses)
        rise = jnp.mean(search.balance.pooled - new.pooled) - change
        is_better = (rise <= rounding) | (search.num_steps == 0)
        f, balance = jax.tree.map(
            partial(jnp.where, is_better), (search.trial, new), (search.f, search.balance)
        )
        # With much damping this is the self-consistent iteration, which always descends.
        damping = jnp.clip(search.damping * jnp.where(is_better, 1 / 8, 16), eps, 1e3)
        root = _hessian_root(balance.products, counts, damping)
        excess = balance.excess - matmul(counts, balance.excess) / len(losses)
        move = (1 + damping) * linalg.solve_cholesky(root, counts * excess)
        error = jnp.max(jnp.abs(balance.excess), where=counts > 0, initial=0)
        is_valid = jnp.isfinite(balance.excess).all() & (abs(counts.sum() / len(losses) - 1) < 1e-5)
        status = first_status((~is_valid, Status.INVALID), (error <= rounding, Status.CONVERGED))
        trial = f - jnp.where(counts > 0, move, balance.excess)
        return _Newton(f, balance, trial, damping, status=status, num_steps=search.num_steps + 1)

    return iterate(step, search, limit)


def solve(losses: Array, counts: Array, guess: Array | None = None) -> FreeEnergies:
    """`mbar` for use inside a kernel."""
    fixed = lax.stop_gradient((losses, counts))
    return _conclude(_advance(*fixed, _begin(*fixed, guess), 100), losses, counts)


def _balanced(f: Array, losses: Array, counts: Array) -> tuple[Callable, Callable]:
    """For `as_root`: each sampled state keeps its share of the samples."""
    root = _hessian_root(_balance(losses, counts, f).products, counts)
    return (
        lambda losses: counts * _balance(losses, counts, f).excess,
        partial(linalg.solve_cholesky, root),
    )


@kernels.jit
def _conclude(search: _Newton, losses: Array, counts: Array) -> FreeEnergies:
    f = as_root(_balanced, search.trial, losses, counts)
    solved = search.balance._replace(excess=jnp.zeros_like(f))
    _, excess, products = with_derivatives_of(_balance, solved, losses, counts, f)
    f -= excess  # This gives a state with no samples its derivatives.
    # These are the products of each state's weights less the first state's.
    against_all = products - products[:, :1]
    covariance = against_all - against_all[0] + _through_f(products, counts, against_all)
    variances = covariance.diagonal()
    errors = jnp.where(variances <= 0, 0, jnp.sqrt(jnp.where(variances <= 0, 1, variances)))
    errors = jnp.where(jnp.isnan(errors), jnp.inf, errors).at[0].set(0)
    sizes = 1 / products.diagonal()
    factor = inputs.nan_unless(has_answer(search.status), f.dtype)
    return FreeEnergies(
        free_energies=(f - f[0]) * factor,
        errors=errors * factor,
        covariance=covariance * factor,
        overlap=products * counts * factor,
        effective_sample_size=sizes * factor,
        is_reliable=search.converged & _is_connected(errors, sizes, counts).all(),
        losses=losses[:0],  # The caller adds them, since a kernel would copy them.
        counts=counts,
        status=search.status,
        num_steps=search.num_steps,
    )


def _through_f(products: Array, counts: Array, against_all: Array) -> Array:
    """The covariance that sums over the samples gain from the noise in the free energies."""
    whitened = linalg.solve_lower(_hessian_root(products, counts), counts[:, None] * against_all)
    return matmul(whitened.T, whitened)


def _is_connected(errors: Array, sizes: Array, counts: Array) -> Array:
    return (errors <= _LARGEST_ERROR) & ((counts > 0) | (sizes >= _LEAST_BORROWED))


@kernels.jit
def _mean(result: FreeEnergies, origin: Array, values: Array) -> Mean:
    pooled = pooled_free_energy(result.losses, result.counts, result.free_energies)
    weights, totals, _ = _weights(result.losses, pooled)
    weights /= totals
    means = matmul(values, weights)
    terms = weights * (values[:, None] - means)
    products, against_all = matmul(weights.T, weights), matmul(weights.T, terms)
    variances = jnp.sum(terms**2, 0) + _through_f(products, result.counts, against_all).diagonal()
    return Mean(origin + means, jnp.sqrt(positive_or_one(variances)) * (variances != 0))
