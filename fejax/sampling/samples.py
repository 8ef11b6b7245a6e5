"""The result of a run: its draws, ``log Z``, a verdict, and every temperature on the way.

`mbar` gives each particle that the run recorded a weight, such that together they stand for the
prior. The core's `thermodynamics` of those particles is then that of the whole space.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from fejax._base import inputs, kernels
from fejax._base.derivatives import unknown_slope, with_derivatives_of
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.numerics import positive_or_one, weigh
from fejax._base.records import Record
from fejax._base.results import members, per_member
from fejax._base.solver import Solution, Status, has_answer, is_traced, report
from fejax.core.free_energy import gibbs
from fejax.core.thermodynamics import Thermodynamics, thermodynamics
from fejax.sampling import multistate
from fejax.sampling.tempering import (
    NUM_KEPT_WHOLE,
    NUM_POPULATIONS,
    TemperingState,
    Walk,
    by_population,
    log_evidence,
    ranks,
    standard_error,
)

_LEAST_EFFECTIVE = 400
_LARGEST_ERROR = 0.3
# Where moves leave a higher correlation, the weights alone must have been this precise.
_LARGEST_CORRELATION, _LARGEST_UNMIXED_ERROR = 0.5, 0.2
# Of all the recorded particles, and of those with their states, to speak for a temperature.
_LEAST_FOR_CURVE, _LEAST_FOR_DRAWS = 200, 50


class SamplingWarning(UserWarning):
    """A run ended, but failed a check or did not reach a temperature."""


class Curve(Thermodynamics):
    """`fejax.Thermodynamics` that was estimated, with the standard error of each field."""

    free_energy_error: Array
    energy_error: Array
    entropy_error: Array
    heat_capacity_error: Array


class Path(Record):
    """What a run recorded, as ``(populations, rows)``. The first rows have their states too."""

    states: PyTree
    whole_loss: Array
    whole_log_prior: Array
    loss: Array
    log_ratio: Array
    stage: Array
    betas: Array
    log_zs: Array
    is_from_prior: Array
    has_kept_up: Array


class Samples(Solution):
    """The result of `sample`, `sample_pairwise` and `sample_with`.

    Attributes:
        samples: Equally weighted draws, as a pytree whose leaves have a leading axis.
        log_evidence: ``log Z = log E_prior[exp(−L/T)]``. With no prior it is the integral or sum.
        log_evidence_error: Its standard error, with the rounding of the loss.
        free_energy: ``−T·log Z``.
        effective_sample_size: That of the worst parameter, from the spread between populations.
        is_reliable: Whether the particles settled and every check passed.
        temperature: ``T``.
    """

    samples: PyTree
    log_evidence: Array
    log_evidence_error: Array
    free_energy: Array
    effective_sample_size: Array
    is_reliable: Array
    temperature: Array
    path: Path = dataclasses.field(repr=False)

    def thermodynamics(self, temperature: ArrayLike) -> Curve:
        """Free energy, energy, entropy and heat capacity, with errors, at any of the run's ``T``.

        A run from the prior passes through every temperature above its own. With no prior, it
        passes through those at which ``q*`` is narrower than the start. Others give NaN.
        """
        curve = self._trimmed()._curve(self._as_temperatures(temperature))
        if not is_traced(curve) and np.isnan(curve.energy).any():
            inputs.warn(
                "The run did not pass through every temperature asked for, so some values are NaN. "
                "Sample from a prior, with no `start`, at the lowest of them.",
                SamplingWarning,
            )
        return curve

    def resample(self, key: Array, temperature: ArrayLike, num_samples: int = 1000) -> PyTree:
        """Draws, some of them repeated, at one temperature that the run passed through."""
        temperature = self._as_temperatures(inputs.as_scalar("temperature", temperature))
        num_samples = inputs.as_count("num_samples", num_samples)
        draws, is_reached = self._trimmed()._resample(inputs.as_key(key), temperature, num_samples)
        if not is_traced(is_reached) and not is_reached.all():
            raise ValueError(
                f"The run has too few particles near temperature = {temperature}. Sample at that "
                "temperature itself."
            )
        return draws

    def draws(self) -> dict[str, np.ndarray]:
        """The samples by name, with each population as a chain, as ArviZ takes them."""
        rank = len(self.sweep_shape)
        return {
            jax.tree_util.keystr(path, simple=True, separator=".") or "params": np.reshape(
                np.asarray(leaf), (*self.sweep_shape, NUM_POPULATIONS, -1, *leaf.shape[rank + 1 :])
            )
            for path, leaf in jax.tree.leaves_with_path(self.samples)
        }

    def summary(self, max_rows: int = 40) -> None:
        """Print each parameter's mean, standard deviation and quantiles, and the verdict."""
        print(
            "\n\n".join(f"{at}\n{_table(one, max_rows)}".lstrip("\n") for at, one in members(self))
        )

    def _as_temperatures(self, temperature: ArrayLike) -> Any:
        temperature = inputs.as_non_negative("temperature", temperature)
        if not is_traced(self.temperature):
            own = float(np.min(np.asarray(self.temperature)))
            advice = (
                f"is below the run's {own:.6g}. Sample at the lowest temperature that you need."
            )
            inputs.require("temperature", temperature, lambda t: t >= own * (1 - 1e-5), advice)
        return temperature

    def _trimmed(self) -> "Samples":
        """Without most of the unused stages, on which `mbar` would spend its time."""
        if is_traced(self.num_steps):
            return self
        length, path = 16 << int(np.max(self.num_steps) // 16).bit_length(), self.path
        betas, log_zs = path.betas[..., :length], path.log_zs[..., :length]
        return self.replace(samples=None, path=path.replace(betas=betas, log_zs=log_zs))

    @per_member
    @kernels.jit
    def _curve(self, temperature: Array) -> Curve:
        path, temperature = self.path, jnp.asarray(temperature, self.temperature.dtype)
        weights = _log_weights(self)
        shares = _shares(self)

        def means(loss: Array, log_weights: Array, temperature: Array) -> Thermodynamics:
            return _of_populations(loss, log_weights, temperature, path.is_from_prior)

        def change(loss: Array, log_prior: Array, given: tuple, temperature: Array) -> Any:
            """What the problem's data do to the curve, from the rows whose states are known."""
            log_weights, is_from_prior = given
            moved = log_weights + log_prior - lax.stop_gradient(log_prior)
            new, old = (
                _of_populations(*rows, temperature, is_from_prior)
                for rows in ((loss, moved), (lax.stop_gradient(loss), log_weights))
            )
            return jax.tree.map(lambda new, old: jnp.mean(new - old), new, old)

        def at(temperature: Array) -> Curve:
            each = means(path.loss, weights, temperature)
            value = jax.tree.map(jnp.mean, each)
            given = weights[:, : path.whole_loss.shape[1]], path.is_from_prior
            rows = path.whole_loss, path.whole_log_prior
            zeros = jax.tree.map(jnp.zeros_like, value)
            value = jax.tree.map(
                jnp.add, value, with_derivatives_of(change, zeros, *rows, given, temperature)
            )
            errors = jax.tree.map(standard_error, lax.stop_gradient(each))
            q = lax.stop_gradient(gibbs(path.loss, temperature, log_prior=weights))
            # The populations all end on the same log Z, so they do not show its error.
            shared = lax.stop_gradient(self.log_evidence_error) * jnp.sum(q * shares, 1).mean()
            errors = errors.replace(
                free_energy=jnp.hypot(errors.free_energy, weigh(shared, temperature)),
                entropy=jnp.hypot(errors.entropy, shared),
            )
            errors = jax.tree.map(
                lambda e, v: lax.stop_gradient(e) + unknown_slope(v), errors, value
            )
            factor = inputs.nan_unless(self._reaches(temperature, q, _LEAST_FOR_CURVE), q.dtype)
            return Curve(*(field * factor for field in jax.tree.leaves((value, errors))))

        curve = lax.map(at, temperature.ravel())
        return jax.tree.map(lambda a: a.reshape(temperature.shape), curve)

    def _reaches(self, temperature: Array, q: Array, least: int) -> Array:
        """Whether each population's weights ``q`` at this temperature can stand for ``q*``."""
        is_enough = self.path.has_kept_up & (jnp.sum((q / NUM_POPULATIONS) ** 2) <= 1 / least)
        return is_enough & (temperature >= self.temperature * (1 - 1e-5)) & has_answer(self.status)

    @per_member
    @partial(kernels.jit, static_argnames="num_samples")
    def _resample(self, key: Array, temperature: Array, num_samples: int) -> tuple[PyTree, Array]:
        rows = self.path.whole_loss.shape[1]
        q = gibbs(self.path.loss[:, :rows], temperature, log_prior=_log_weights(self)[:, :rows])
        is_reached = self._reaches(temperature, q, _LEAST_FOR_DRAWS)
        chosen = jax.random.choice(key, q.size, (num_samples,), p=q.ravel())
        draws = jax.tree.map(lambda a: a[chosen], self.path.states)
        return _answers(draws, is_reached, self.log_evidence + temperature), is_reached


def _shares(result: Samples) -> Array:
    """How far along the way each recorded particle was, by stages, which add equal variance."""
    num_cooling = jnp.sum(result.path.betas[1:] > result.path.betas[:-1])
    return jnp.clip(result.path.stage / jnp.maximum(num_cooling, 1), 0, 1).astype(
        result.path.loss.dtype
    )


def _log_weights(result: Samples) -> Array:
    """Weights under which each population's recorded particles stand for the prior."""
    result = lax.stop_gradient(result)
    path, betas = result.path, result.path.betas

    def of_population(rows: tuple) -> Array:
        loss, log_ratio, stage, log_zs, shares = rows
        counts = jnp.sum(stage[:, None] == jnp.arange(len(betas)), 0, loss.dtype)
        remaining = loss / result.temperature - log_ratio
        losses = weigh(betas, jnp.where(jnp.isnan(remaining), jnp.inf, remaining)[:, None])
        f = multistate.solve(losses, counts, -log_zs).free_energies
        log_weights = log_ratio + multistate.pooled_free_energy(losses, counts, f)
        # The run knows log Z better than these rows do, so spread their error along the way.
        return log_weights + shares * (result.log_evidence + f[jnp.argmax(betas)])

    rows = path.loss, path.log_ratio, path.stage, path.log_zs, _shares(result)
    return lax.map(of_population, rows)


def _of_populations(
    loss: Array, log_weights: Array, temperature: Array, is_normalised: Array
) -> Thermodynamics:
    """The core's summaries, with the total weight that it divides out put back."""
    each = thermodynamics(loss, temperature, log_prior=log_weights)
    total = logsumexp(log_weights, 1)
    total -= jnp.where(is_normalised, lax.stop_gradient(total), 0)
    return each.replace(
        free_energy=each.free_energy - weigh(total, temperature), entropy=each.entropy + total
    )


def _answers(tree: PyTree, is_valid: Array, source: Array) -> PyTree:
    """Draws or diagnostics: NaN or −1 unless valid, and with NaN for a derivative."""

    def answer(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return (
                jnp.where(is_valid, leaf, ~jnp.zeros_like(leaf))
                if jnp.issubdtype(leaf.dtype, jnp.integer)
                else leaf
            )
        return (jnp.where(is_valid, leaf, jnp.nan) + unknown_slope(source)).astype(leaf.dtype)

    return jax.tree.map(answer, lax.stop_gradient(tree))


def conclude(
    state: TemperingState,
    walk: Walk,
    num_samples: int,
    blur: Array,
    is_from_prior: Any,
    second: Array | None = None,
    checks: dict[str, Array] | None = None,
) -> tuple[Samples, dict[str, Array]]:
    """The result, and which checks it passed.

    ``blur`` is the rounding of ``L/T``, ``second`` another ``log Z`` with its error, and
    ``checks`` the walk's own.
    """
    state, fixed = lax.stop_gradient((state, walk))
    temperature = walk.temperature()

    def by_chain(values: Array) -> Array:
        """The latest stages' particles, population by population."""
        chains = lax.collapse(jnp.moveaxis(by_population(values), 0, -2), -2)
        return lax.collapse(chains[..., : -(-num_samples // NUM_POPULATIONS)], -2)

    final = jax.tree.map(by_chain, state.latest)
    samples = fixed.shown(final.states)
    ess = _effective_sample_size(samples, final.loss)

    log_z, error = log_evidence(state)
    is_mixed = state.correlations.max() <= _LARGEST_CORRELATION
    passes = {
        "size": ess >= _LEAST_EFFECTIVE,
        "mixing": is_mixed | (error <= _LARGEST_UNMIXED_ERROR),
    } | (checks or {})
    if second is not None:
        # It sees only where the draws are, and they fix no region's share better than 1/√size.
        other, other_error = second[0], jnp.sqrt((1 + second[1] ** 2 * final.loss.size) / ess)
        is_better = (other_error < error) & (state.beta == 1)
        log_z, error = jnp.where(is_better, other, log_z), jnp.where(is_better, other_error, error)
    error = jnp.hypot(error, blur)
    passes["error"] = error <= _LARGEST_ERROR

    is_valid = has_answer(state.status)
    log_z = with_derivatives_of(_log_reweighted, log_z, walk, final.states)
    log_z *= inputs.nan_unless(is_valid & (state.beta == 1), log_z.dtype)
    is_hot = jnp.isinf(temperature)
    hot_limit = _answers(final.loss.mean(), is_valid, jnp.where(is_hot, log_z, 0))
    free_energy = jnp.where(is_hot, hot_limit, -jnp.where(is_hot, 1, temperature) * log_z)
    samples, error, ess = _answers((samples, error, ess), is_valid, log_z)
    is_reliable = state.converged & jnp.stack([*passes.values()]).all()
    path = _path(state, walk, is_from_prior, passes.get("agreement", True) & (state.beta == 1))
    fields = samples, log_z, error, free_energy, ess, is_reliable, temperature, path
    return Samples(*fields, status=state.status, num_steps=state.num_steps), passes


def _log_reweighted(walk: Walk, states: PyTree) -> Array:
    """How ``log Z`` moves with the problem, to any order: the draws' mean weight under it."""
    loss, log_prior = walk.terms(states)
    energy = loss / walk.temperature() - log_prior
    return logsumexp(lax.stop_gradient(energy) - energy)


def _path(state: TemperingState, walk: Walk, is_from_prior: Any, has_kept_up: Array) -> Path:
    def in_rows(values: Array) -> Array:
        """From ``(..., slots, populations, particles)``, with each particle's slots together."""
        return lax.collapse(jnp.moveaxis(values, -3, -1), -2)

    states, loss, log_ratio, stage = jax.tree.map(in_rows, state.trail)
    states = jax.tree.map(partial(lax.collapse, start_dimension=-2), states)
    whole = loss[:, : NUM_KEPT_WHOLE * len(state.trail.loss)]
    is_usable = jnp.isfinite(whole)
    stand_in = jax.tree.map(lambda a: a[..., :1], state.cloud.states)
    usable = jax.tree.map(partial(jnp.where, is_usable.ravel()), states, stand_in)
    values = whole.ravel(), jnp.zeros_like(whole).ravel()
    terms = with_derivatives_of(type(walk).terms, values, walk, usable)
    return Path(
        lax.stop_gradient(walk).shown(usable),
        by_population(terms[0]),
        by_population(terms[1]),
        loss,
        log_ratio,
        stage,
        state.betas,
        state.log_zs.T,
        jnp.asarray(is_from_prior),
        has_kept_up,
    )


def _effective_sample_size(samples: PyTree, loss: Array) -> Array:
    """The least over the parameters and the loss, by the variance of the populations' means."""
    columns = [leaf.reshape(len(loss), -1)[:, :1024] for leaf in jax.tree.leaves((samples, loss))]
    features = jnp.concatenate(columns, 1, loss.dtype).T
    features = by_population(ranks(features, features))
    between = features.mean(2).var(1, ddof=1) * features.shape[2]
    inflation = between / positive_or_one(features.var((1, 2)))
    # Chance alone makes the greatest of many variances this large (Wilson and Hilferty, 1931).
    noise = 2 / (9 * (NUM_POPULATIONS - 1))
    chance = (1 - noise + NormalDist().inv_cdf(1 - 1 / (len(features) + 1)) * noise**0.5) ** 3
    return len(loss) / jnp.maximum(inflation.max() / chance, 1)


def announced(
    name: str, result: Samples, passes: dict[str, Array], explain: Mapping[Status, Callable]
) -> Samples:
    """Outside ``jit`` and ``vmap``, raise if there is no answer and warn of each failed check."""
    unfinished = (
        f"{name} reached max_steps before its particles settled. Check that the prior or the loss "
        "pins down every parameter; if so, raise max_steps."
    )
    report(name, result, {Status.MAX_STEPS: lambda: unfinished, **explain})
    if is_traced(result.status) or not result.converged or result.is_reliable:
        return result
    found = lax.stop_gradient(result)
    doubts = {
        "size": f"the draws are worth only {found.effective_sample_size:.0f} independent ones",
        "mixing": "the moves do not mix the particles",
        "modes": "the fit that it started from did not rule out other modes",
        "agreement": "two estimates of log Z disagree, as when the run meets a mode late",
        "error": f"log Z has an error of {found.log_evidence_error:.2g}",
    }
    failed = "; ".join(doubts[check] for check, has_passed in passes.items() if not has_passed)
    inputs.warn(
        f"{name} cannot be trusted: {failed}. Raise num_particles and num_samples, or try another "
        "parameterisation. If the loss has huge terms, enable float64.",
        SamplingWarning,
    )
    return result


def _table(result: Samples, max_rows: int) -> str:
    rows = [["", "mean", "sd", "5%", "50%", "95%"]]
    entries = [
        (name + (str(list(index)) if index else ""), draws[(..., *index)])
        for name, draws in result.draws().items()
        for index in np.ndindex(draws.shape[2:])
    ]
    for name, values in entries[:max_rows]:
        values = values.astype(float)
        numbers = values.mean(), values.std(), *np.quantile(values, [0.05, 0.5, 0.95])
        rows.append([name, *(f"{number:.4g}" for number in numbers)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    lines += [f"and {len(entries) - max_rows} more"] * (len(entries) > max_rows)
    verdict = (
        f"log Z = {result.log_evidence:.3f} ± {result.log_evidence_error:.3f}; effective sample "
        f"size {result.effective_sample_size:.0f}; {'' if result.is_reliable else 'not '}reliable"
    )
    return "\n".join([*lines, verdict])
