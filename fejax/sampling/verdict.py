"""The result of a run: its draws, ``log Z`` and a verdict."""

import dataclasses
from collections.abc import Callable, Mapping
from statistics import NormalDist
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from fejax._base import inputs
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.numerics import is_traced, namespace, positive_or_one, without_gradient
from fejax._base.results import members
from fejax._base.sharding import replicated
from fejax._base.solver import Solution, Status, has_answer, report
from fejax.sampling.path import Curve, Path, as_answers
from fejax.sampling.tempering import (
    NUM_POPULATIONS,
    TemperingState,
    Walk,
    by_population,
    log_evidence,
    merged,
    ranks,
)
from fejax.variational.posterior import as_chains

_LEAST_EFFECTIVE = 400
_LARGEST_ERROR = 0.3
# Where moves leave a higher correlation, the weights alone must have been this precise.
_LARGEST_CORRELATION, _LARGEST_UNMIXED_ERROR = 0.5, 0.2


class SamplingWarning(UserWarning):
    """A run ended, but failed a check or did not reach a temperature."""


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
        curve = self._trimmed_path().curve(self._as_temperatures(temperature))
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
        key, path = inputs.as_key(key), self._trimmed_path()
        draws, is_reached = path.resample(key, temperature, num_samples)
        if not is_traced(is_reached) and not is_reached.all():
            raise ValueError(
                f"The run has too few particles near temperature = {temperature}. Sample at that "
                "temperature itself."
            )
        return draws

    def draws(self) -> dict[str, np.ndarray]:
        """The samples by name, with each population as a chain, as ArviZ takes them."""
        return as_chains(self.samples, self.sweep_shape, NUM_POPULATIONS)

    def summary(self, max_rows: int = 40) -> None:
        """Print each parameter's mean, standard deviation and quantiles, and the verdict."""
        tables = (f"{index}\n{_table(one, max_rows)}" for index, one in members(self))
        print("\n\n".join(table.lstrip("\n") for table in tables))

    def _as_temperatures(self, temperature: ArrayLike) -> Any:
        temperature = inputs.as_non_negative("temperature", temperature)
        if not is_traced(self.temperature):
            own = float(np.min(np.asarray(self.temperature)))
            advice = (
                f"is below the run's {own:.6g}. Sample at the lowest temperature that you need."
            )
            inputs.require("temperature", temperature, lambda t: t >= own * (1 - 1e-5), advice)
        return temperature

    def _trimmed_path(self) -> Path:
        """Without most of the unused stages, on which `mbar` would spend its time."""
        if is_traced(self.num_steps):
            return self.path
        length, path = 16 << int(np.max(self.num_steps) // 16).bit_length(), self.path
        return path.replace(betas=path.betas[..., :length], log_zs=path.log_zs[..., :length])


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
    xp = namespace(state.beta)
    state, fixed = without_gradient((state, walk))
    temperature = walk.temperature()

    def by_chain(values: Array) -> Array:
        """The latest stages' particles, population by population."""
        chains = merged(xp.moveaxis(by_population(values), 0, -2))
        return merged(chains[..., : -(-num_samples // NUM_POPULATIONS)])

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
        other, other_error = second[0], xp.sqrt((1 + second[1] ** 2 * final.loss.size) / ess)
        is_better = (other_error < error) & (state.beta == 1)
        log_z, error = xp.where(is_better, other, log_z), xp.where(is_better, other_error, error)
    error = xp.hypot(error, blur)
    passes["error"] = error <= _LARGEST_ERROR

    is_valid = has_answer(state.status)
    log_z = with_derivatives_of(_log_reweighted, log_z, walk, final.states)
    log_z = log_z * inputs.nan_unless(is_valid & (state.beta == 1), log_z.dtype)
    is_hot = xp.isinf(temperature)
    hot_limit = as_answers(final.loss.mean(), is_valid, xp.where(is_hot, log_z, 0))
    free_energy = xp.where(is_hot, hot_limit, -xp.where(is_hot, 1, temperature) * log_z)
    samples, error, ess = as_answers((samples, error, ess), is_valid, log_z)
    is_reliable = state.converged & xp.stack([*passes.values()]).all()
    has_kept_up = is_valid & passes.get("agreement", True) & (state.beta == 1)
    path = Path.of(state, walk, xp.stack([log_z, error]), is_from_prior, has_kept_up)
    fields = samples, log_z, error, free_energy, ess, is_reliable, temperature, path
    return replicated((Samples(*fields, status=state.status, num_steps=state.num_steps), passes))


def _log_reweighted(walk: Walk, states: PyTree) -> Array:
    """How ``log Z`` moves with the problem, to any order: the draws' mean weight under it."""
    loss, log_prior = walk.terms(states)
    energy = loss / walk.temperature() - log_prior
    return logsumexp(lax.stop_gradient(energy) - energy)


def _effective_sample_size(samples: PyTree, loss: Array) -> Array:
    """The least over the parameters and the loss, by the variance of the populations' means."""
    xp = namespace(loss)
    columns = [leaf.reshape(len(loss), -1)[:, :1024] for leaf in jax.tree.leaves((samples, loss))]
    features = xp.concatenate(columns, 1, dtype=loss.dtype).T
    features = by_population(ranks(features, features))
    between = features.mean(2).var(1, ddof=1) * features.shape[2]
    inflation = between / positive_or_one(features.var((1, 2)))
    # Chance alone makes the greatest of many variances this large (Wilson and Hilferty, 1931).
    noise = 2 / (9 * (NUM_POPULATIONS - 1))
    chance = (1 - noise + NormalDist().inv_cdf(1 - 1 / (len(features) + 1)) * noise**0.5) ** 3
    return len(loss) / xp.maximum(inflation.max() / chance, 1)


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
