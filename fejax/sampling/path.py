"""Every temperature that a run passed through.

`mbar` gives each particle that the run recorded a weight, such that together they stand for the
prior. The core's `thermodynamics` of those particles is then that of the whole space.
"""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from fejax._base import inputs, kernels
from fejax._base.derivatives import unknown_slope, with_derivatives_of
from fejax._base.inputs import PyTree
from fejax._base.numerics import is_traced, namespace, weigh, without_gradient
from fejax._base.results import Result, per_member
from fejax.core.free_energy import gibbs
from fejax.core.thermodynamics import Thermodynamics, thermodynamics
from fejax.sampling import multistate
from fejax.sampling.tempering import (
    NUM_KEPT_WHOLE,
    NUM_POPULATIONS,
    NUM_SLOTS,
    Cloud,
    TemperingState,
    Walk,
    by_population,
    merged,
    standard_error,
)

# The effective particles that a temperature needs: of all, and of those with their states.
_LEAST_FOR_CURVE, _LEAST_FOR_DRAWS = 200, 50


class Curve(Thermodynamics):
    """`fejax.Thermodynamics` that was estimated, with the standard error of each field."""

    free_energy_error: Array
    energy_error: Array
    entropy_error: Array
    heat_capacity_error: Array


class Path(Result):
    """The particles that a run recorded, as ``(populations, rows)``.

    Attributes:
        loss: Their losses.
        log_ratio: Their ``log(prior/q₀)``.
        stage: The stage of each.
        states: Those of each population's first rows, in one list.
        terms: Those rows' loss and log prior, which carry the derivatives in the problem.
        betas: Each stage's ``β``.
        log_zs: Each population's ``log Z`` at each stage.
        temperature: The last ``T``.
        evidence: The run's ``log Z`` there, and its error.
        is_from_prior: Whether ``q₀`` is the prior, whose total weight is known.
        has_kept_up: Whether the particles were in equilibrium all the way.
    """

    loss: Array
    log_ratio: Array
    stage: Array
    states: PyTree
    terms: tuple[Array, Array]
    betas: Array
    log_zs: Array
    temperature: Array
    evidence: Array
    is_from_prior: Array
    has_kept_up: Array

    @classmethod
    def of(
        cls, state: TemperingState, walk: Walk, evidence: Array, is_from_prior: Any, kept_up: Array
    ) -> Self:
        xp = namespace(evidence)

        def in_rows(values: Array) -> Array:
            """From ``(..., slots, populations, particles)``, with a particle's slots together."""
            return merged(xp.moveaxis(values, -3, -1))

        states, loss, log_ratio, stage = jax.tree.map(in_rows, state.trail)
        first = loss[:, : NUM_KEPT_WHOLE * NUM_SLOTS].ravel()
        # A state of no weight could still put NaN in a derivative.
        states = jax.tree.map(
            lambda a, usable: xp.where(xp.isfinite(first), merged(a), usable[..., :1]),
            states,
            state.cloud.states,
        )
        terms = with_derivatives_of(type(walk).terms, (first, xp.zeros_like(first)), walk, states)
        return cls(
            loss,
            log_ratio,
            stage,
            without_gradient(walk).shown(states),
            jax.tree.map(by_population, terms),
            state.betas,
            state.log_zs.T,
            walk.temperature(),
            evidence,
            xp.asarray(is_from_prior),
            kept_up,
        )

    @per_member
    @kernels.jit
    def curve(self, temperatures: Array) -> Curve:
        """The mean over the populations at each temperature, and the errors from their spread."""
        fixed = lax.stop_gradient(self)
        weights, rows = fixed._log_weights(), self.terms[0].shape[1]

        def at(temperature: Array) -> Curve:
            each = _summaries(fixed.loss, weights, temperature, fixed.is_from_prior)
            value = jax.tree.map(jnp.mean, each)
            given = self.terms, weights[:, :rows], temperature, fixed.is_from_prior
            change = with_derivatives_of(_change, jax.tree.map(jnp.zeros_like, value), *given)
            value = jax.tree.map(jnp.add, value, change)

            q = gibbs(fixed.loss, lax.stop_gradient(temperature), log_prior=weights)
            errors = jax.tree.map(standard_error, lax.stop_gradient(each))
            # The populations are all made to end on one log Z, so they do not show its error.
            shared = fixed.evidence[1] * jnp.sum(q * fixed._progress(), 1).mean()
            errors = errors.replace(
                free_energy=jnp.hypot(errors.free_energy, weigh(shared, temperature)),
                entropy=jnp.hypot(errors.entropy, shared),
            )
            is_reached = fixed._reaches(temperature, q, _LEAST_FOR_CURVE)
            value = jax.tree.map(lambda a: a * inputs.nan_unless(is_reached, a.dtype), value)
            errors = as_answers(errors, is_reached, value.free_energy)
            return Curve(*jax.tree.leaves((value, errors)))

        temperatures = jnp.asarray(temperatures, self.loss.dtype)
        curve = lax.map(at, temperatures.ravel())
        return jax.tree.map(lambda a: a.reshape(temperatures.shape), curve)

    @per_member
    @partial(kernels.jit, static_argnames="num_samples")
    def resample(self, key: Array, temperature: Array, num_samples: int) -> tuple[PyTree, Array]:
        """Draws at a temperature, and whether the run reached it."""
        fixed, rows = lax.stop_gradient(self), self.terms[0].shape[1]
        q = gibbs(fixed.loss[:, :rows], temperature, log_prior=fixed._log_weights()[:, :rows])
        is_reached = fixed._reaches(temperature, q, _LEAST_FOR_DRAWS)
        chosen = jax.random.choice(key, q.size, (num_samples,), p=q.ravel())
        draws = jax.tree.map(lambda a: a[chosen], self.states)
        return as_answers(draws, is_reached, self.evidence[0] + temperature), is_reached

    def _log_weights(self) -> Array:
        """Weights under which each population's rows stand for the prior."""

        def of_population(rows: tuple) -> Array:
            loss, log_ratio, stage, log_zs, progress = rows
            counts = jnp.sum(stage[:, None] == jnp.arange(len(self.betas)), 0, loss.dtype)
            remaining = Cloud(None, loss, log_ratio, log_ratio).remaining(self.temperature)
            losses = weigh(self.betas, remaining[:, None])
            f = multistate.solve(losses, counts, -log_zs).free_energies
            log_weights = log_ratio + multistate.pooled_free_energy(losses, counts, f)
            # The run knows log Z better than these rows do, so spread their error along the way.
            return log_weights + progress * (self.evidence[0] + f[jnp.argmax(self.betas)])

        rows = self.loss, self.log_ratio, self.stage, self.log_zs, self._progress()
        return lax.map(of_population, rows)

    def _progress(self) -> Array:
        """How far along each row was, counted in stages, since each adds the same variance."""
        num_cooling = jnp.maximum(jnp.argmax(self.betas), 1)
        return jnp.minimum(self.stage.astype(self.loss.dtype) / num_cooling, 1)

    def _reaches(self, temperature: Array, q: Array, least: int) -> Array:
        """Whether the populations' weights ``q`` at this temperature can stand for ``q*``."""
        is_enough = jnp.sum((q / NUM_POPULATIONS) ** 2) <= 1 / least
        return self.has_kept_up & is_enough & (temperature >= self.temperature * (1 - 1e-5))


def _summaries(
    loss: Array, log_weights: Array, temperature: Array, is_normalised: Array
) -> Thermodynamics:
    """The core's, for each population, with the total weight that it divides out put back."""
    each = thermodynamics(loss, temperature, log_prior=log_weights)
    total = logsumexp(log_weights, 1)
    total -= jnp.where(is_normalised, lax.stop_gradient(total), 0)
    free_energy = each.free_energy - weigh(total, temperature)
    return each.replace(free_energy=free_energy, entropy=each.entropy + total)


def _change(terms: tuple[Array, Array], log_weights: Array, *rest: Array) -> Thermodynamics:
    """0, with the derivatives of the summaries in the loss and the log prior."""
    (loss, log_prior), fixed = terms, lax.stop_gradient(terms)
    new = _summaries(loss, log_weights + log_prior - fixed[1], *rest)
    old = _summaries(fixed[0], log_weights, *rest)
    return jax.tree.map(lambda new, old: jnp.mean(new - old), new, old)


def as_answers(tree: PyTree, is_valid: Array, source: Array) -> PyTree:
    """Draws or errors, whose derivative is NaN if ``source`` moves. NaN or −1 unless valid."""
    xp, slope = namespace(source), unknown_slope(source) if is_traced(source) else 0

    def answer(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return (xp.where(is_valid, leaf, np.nan) + slope).astype(leaf.dtype)
        is_signed = jnp.issubdtype(leaf.dtype, jnp.signedinteger)
        return xp.where(is_valid, leaf, -1) if is_signed else leaf

    return jax.tree.map(answer, without_gradient(tree))
