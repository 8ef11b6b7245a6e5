"""The Gaussian of least free energy, and whether it can be trusted."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import callables, inputs, kernels
from fejax._base.derivatives import unknown_slope
from fejax._base.implicit import as_minimiser, as_minimum
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.records import Record
from fejax._base.solver import Status, first_status, has_answer, is_traced, report
from fejax.core.penalties import KL
from fejax.variational import chains, families, seeds, starts
from fejax.variational.draws import Approximation
from fejax.variational.evidence import (
    LARGEST_SHIFT,
    LARGEST_SPREAD,
    Assessment,
    Misfit,
    assess,
    estimates,
)
from fejax.variational.families import Diagonal
from fejax.variational.quasi_newton import select
from fejax.variational.target import Target, explain_invalid, pose
from fejax.variational.transforms import push_forward

_LARGEST_PARETO_K = 0.7
_LARGEST_GAP = 0.5
# Any skew gives a high k̂. Below this gap, the wide draws have found little mass in that tail.
_NEGLIGIBLE_GAP = 0.1
# Chains check the moments unless the weights put them this close.
_CLEAR_SHIFT, _CLEAR_SPREAD = 0.15, 1.2
_LARGEST_ROUNDING = 0.5
_LARGEST_MISSED_MASS = 0.05
# With more of q than this outside the support, its moments mean nothing.
_LARGEST_SHARE_OUTSIDE = 0.002
_NEGLIGIBLE_SHARE_OUTSIDE = 1e-4
_PAIRS_FOR_DERIVATIVES = 128
# A fit whose steps compute fewer values than this ends too soon to need interrupting.
_MOST_WORK_AT_ONCE = 2**15


class ApproximationWarning(UserWarning):
    """The fit converged, but its family is far from the posterior."""


class Posterior(Approximation):
    """The result of `fit`.

    Attributes:
        q: The distribution of the parameters, with ``mean``, ``stddev``, ``sample(key, shape)``
            and ``log_prob``: a Gaussian, or a `Transformed` one.
        free_energy: ``E_q[L] + T·D(q)``; at ``T = 1`` under KL, minus the ELBO.
        free_energy_error: Its standard error, with the rounding of the loss.
        log_evidence: ``log E_prior[exp(−L/T)]``, by importance sampling.
        log_evidence_error: Likewise. It is too small when ``pareto_k`` is high.
        pareto_k: The tail index k̂ of the importance weights of ``q``. Above 0.7 they may
            miss a tail, so Markov chains check ``q``.
        gap: An estimate of ``KL(q‖posterior)``, in nats.
        missed_mass: The share of the posterior on other modes that the starts found; NaN if
            there was only one start.
        outside: The share of ``q`` at which the loss or the log prior is not finite.
        is_reliable: Whether the fit converged and passed every check: of the gap, the moments,
            other modes, the support and rounding.
    """

    free_energy: Array
    free_energy_error: Array
    log_evidence: Array
    log_evidence_error: Array
    pareto_k: Array
    gap: Array
    missed_mass: Array
    outside: Array
    is_reliable: Array


def fit(
    key: Array,
    loss: Callable[..., Array],
    init: PyTree,
    temperature: ArrayLike = 1.0,
    prior: Any = None,
    *,
    args: tuple = (),
    family: str | None = None,
    rank: int | None = None,
    transform: PyTree = None,
    penalty: Any = KL(),
    num_starts: int | None = None,
    num_samples: int | None = None,
    max_steps: int = 2000,
    tol: float = 5e-4,
) -> Posterior:
    """The Gaussian ``q`` that minimises ``E_q[loss] + T·D(q‖prior)``.

    With no prior, ``D`` is minus the entropy, so ``loss = −log p(x, y)`` maximises the ELBO. There
    is no learning rate. It warns when the answer cannot be trusted; see `Posterior`.

    Args:
        key: A PRNG key.
        loss: ``loss(params, *args)``, a differentiable scalar: a sum over the data, not a mean.
        init: A first guess of the parameters, as any pytree, at which the loss is finite.
        temperature: One number above 0.
        prior: A fejax Gaussian or NumPyro distribution, a pytree of them with the parameters'
            keys, or a function that gives the log density.
        args: Further arguments of ``loss``.
        family: ``"full"``, ``"diagonal"`` or ``"low_rank"``. The default is full up to 256
            parameters, and diagonal above.
        rank: The number of factors of the low-rank family; 8 by default.
        transform: `Positive`, `Interval`, `Simplex` or a NumPyro transform, or a pytree of them
            with the keys of the constrained parameters. A NumPyro prior brings its own.
        penalty: ``D``: `fejax.KL`, `Renyi`, or a differentiable function ``penalty(q, prior)``.
        num_starts: The points from which modes are sought, ``init`` among them: 33 by default, and
            17 above 256 parameters. At 1 none is sought, so the fit is never marked reliable.
        num_samples: The draws behind the free energy and the evidence: 4,096 by default, and fewer
            above 32 parameters.
        max_steps: The step limit.
        tol: How far the free energy over ``T`` may end above its minimum, for each parameter.

    Example:
        >>> result = fit(jax.random.key(0), lambda x: 2 * (x - 3) ** 2, 0.0)
        >>> print(f"{result.q.mean:.2f} ± {result.q.stddev:.2f}")
        3.00 ± 0.50
    """
    key = inputs.as_key(key)
    options = {"family": family, "rank": rank, "transform": transform, "penalty": penalty}
    target = pose(loss, init, temperature, prior, args=args, **options)
    size = target.space.flat.size
    num_starts = starts.as_num_starts(num_starts, size)
    num_samples = min(max(2**17 // size, 256), 4096) if num_samples is None else num_samples
    if inputs.as_count("num_samples", num_samples) < 64:
        raise ValueError(f"num_samples = {num_samples} cannot show a tail. Pass at least 64.")
    tol = inputs.as_non_negative("tol", tol)
    kernel = _fit_at_once if target.work <= _MOST_WORK_AT_ONCE else _fit
    result, found = kernel(key, target, max_steps, tol, num_starts, num_samples)
    explain = {
        Status.INVALID: lambda: explain_invalid(target),
        Status.INFEASIBLE: lambda: _outside_advice(result),
        Status.STALLED: lambda: (
            "fit could not refine its answer, since the loss overflows nearby. Try another init, "
            "another parameterisation, or float64."
        ),
        Status.MAX_STEPS: lambda: (
            "fit reached max_steps before its tolerance. Check that the prior or the data pin down "
            "every parameter; if they do, raise max_steps."
        ),
    }
    report("fit", result, explain)
    if not is_traced(result.status) and result.converged:
        doubts = _doubts(lax.stop_gradient(result), found, target)
        if doubts:
            inputs.warn(" ".join(doubts), ApproximationWarning)
    return result


class _Findings(Record):
    """What the checks found beyond the fields of `Posterior`."""

    assessment: Assessment
    misfit: Misfit
    passes: dict[str, Array]


def _fit(
    key: Array, target: Target, max_steps: int, tol: float, num_starts: int, num_samples: int
) -> tuple[Posterior, _Findings]:
    """Each stage is a kernel that a direct call can interrupt."""
    fixed = lax.stop_gradient(target)
    (solver_seed, chain_seed, slope_seed), noise = _draw(key, fixed.space.flat, num_samples)
    state, modes = starts.solve("fit", solver_seed, fixed, num_starts, max_steps, tol)
    q = _answer(state)
    found = assess(fixed, q, noise)
    misfit = found.misfit
    if target.penalty is None:
        misfit = chains.misfit(chain_seed, fixed, q, noise, _needs_chains(state, found))
    return _conclude(slope_seed, target, state, modes, noise, found, misfit)


_fit_at_once = callables.jit(_fit, static_argnames=("num_starts", "num_samples"))
_answer = kernels.jit(lambda state: state.q)


@partial(kernels.jit, static_argnames=("flat", "num_samples"))
def _draw(key: Array, flat: jax.ShapeDtypeStruct, num_samples: int) -> tuple[list[Array], Array]:
    seed, *others = jax.random.bits(key, (4, 2), jnp.uint32)
    return others, jax.random.normal(seeds.key(seed, 0), (num_samples, flat.size), flat.dtype)


@kernels.jit
def _needs_chains(state: Any, found: Assessment) -> Array:
    """Whether the gap is small enough to pass, but the weights leave the moments in doubt."""
    is_light = (found.pareto_k <= _LARGEST_PARETO_K) | (found.gap < _NEGLIGIBLE_GAP)
    is_clear = (
        is_light & (found.misfit.shift <= _CLEAR_SHIFT) & (found.misfit.spread <= _CLEAR_SPREAD)
    )
    return state.converged & (found.largest_gap <= _LARGEST_GAP) & ~is_clear


@callables.jit
def _conclude(
    seed: Array,
    target: Target,
    state: Any,
    modes: starts.Modes,
    noise: Array,
    found: Assessment,
    misfit: Misfit,
) -> tuple[Posterior, _Findings]:
    # The gradient's noise near an edge of the support can keep the solver from settling.
    share = jnp.where(state.converged, _LARGEST_SHARE_OUTSIDE, 0)
    is_unbounded = starts.is_unbounded(state.q)
    status = first_status(
        (state.status == Status.INVALID.value, Status.INVALID),
        (~(found.outside <= share) | is_unbounded, Status.INFEASIBLE),
        default=state.status,
    )
    missed_mass = jnp.where(modes.weights.any(), 1 - modes.weights.max(), 0)
    misfit = select(_needs_chains(state, found), misfit, found.misfit)
    passes = {
        "support": found.outside < _NEGLIGIBLE_SHARE_OUTSIDE,
        "rounding": found.rounding <= _LARGEST_ROUNDING,
        "modes": missed_mass <= _LARGEST_MISSED_MASS,
    }
    # Under another penalty q is not meant to be the Gibbs posterior, which these compare it with.
    if target.penalty is None:
        passes["gap"] = found.largest_gap <= _LARGEST_GAP
        passes["moments"] = misfit.is_small
    has_looked = len(modes.weights) > 1
    is_reliable = (status == Status.CONVERGED.value) & jnp.stack([*passes.values()]).all()

    q = as_minimiser(_objective, target.family.precondition, state.q, (target, seed))
    values = found.free_energy, found.log_evidence, found.gap
    free_energy, log_evidence, gap = as_minimum(_estimates, values, q, (target, noise, seed))
    unknown = unknown_slope(free_energy) + unknown_slope(log_evidence)
    factor = inputs.nan_unless(has_answer(status), noise.dtype)
    gaussian = jax.tree.map(lambda leaf: leaf * factor, q.gaussian())
    gaussian = families.structured(gaussian, target.space.unravel)
    result = Posterior(
        q=push_forward(gaussian, target.space.transforms, noise),
        free_energy=free_energy * factor,
        free_energy_error=found.free_energy_error * factor + unknown,
        log_evidence=log_evidence * factor,
        log_evidence_error=found.log_evidence_error * factor + unknown,
        pareto_k=found.pareto_k * factor + unknown,
        # Only under KL is the gap level in q.
        gap=gap * factor if target.penalty is None else gap * factor + unknown,
        missed_mass=(missed_mass if has_looked else jnp.nan) + unknown,
        outside=jnp.where(is_unbounded, jnp.nan, found.outside) + unknown,
        is_reliable=is_reliable & has_looked,
        status=status,
        num_steps=state.num_steps,
    )
    return result, _Findings(found, misfit, passes)


def _estimates(q: Diagonal, problem: tuple[Target, Array, Array]) -> tuple[Array, Array, Array]:
    """`estimates`, with ``J`` from matched draws, whose derivatives are exact for a quadratic."""
    target, noise, seed = problem
    free_energy, log_evidence, gap = estimates(q, target, noise)
    matched = families.matched_noise(seeds.key(seed, 1), q, len(noise) // 4)
    is_finite = jnp.isfinite(target.temperature)
    temperature = jnp.where(is_finite, target.temperature, 1)
    error = jnp.where(is_finite, free_energy, 0) / temperature - target.objective(q, matched)
    error = jnp.where(is_finite, error, 0)
    shared = error if target.penalty is None else 0
    return free_energy - temperature * error, log_evidence + shared, gap


def _objective(q: Diagonal, problem: tuple[Target, Array]) -> Array:
    target, seed = problem
    noise = families.matched_noise(seeds.key(seed, 0), q, _PAIRS_FOR_DERIVATIVES)
    is_smooth = _is_smooth(*lax.stop_gradient((target, q)), noise)
    return target.objective(q, noise) * inputs.nan_unless(is_smooth, noise.dtype)


def _is_smooth(target: Target, q: Diagonal, noise: Array) -> Array:
    """Stein's identity ``E[∇²f·v] = E[(v·ε)·∇f]``, which fails if autodiff misses a kink."""

    def errors(row: Array) -> Array:
        # Taking away the quadratic of q keeps the identity, and removes most of its noise.
        slope = jax.grad(lambda e: target.integrand(q.mean + q.deviations(e)) - jnp.sum(e**2) / 2)
        gradient, change = jax.jvp(slope, (row,), (jnp.ones_like(row),))
        return change - row.sum() * gradient

    pairs = target.map(errors, noise).reshape(2, -1, noise.shape[1]).mean(0)
    return jnp.all(jnp.abs(pairs.mean(0)) < 0.1 + 5 * pairs.std(0) / len(pairs) ** 0.5)


def _outside_advice(result: Posterior) -> str:
    if np.isnan(result.outside):
        return (
            "The free energy has no minimum: q spreads without limit, so the posterior is "
            "improper. Give each parameter a prior, or remove those that the loss ignores. If "
            "the loss is a log density, negate it."
        )
    return (
        f"The loss or the log prior is not finite on {100 * result.outside:.2g}% of the best "
        "Gaussian found. Pass a transform for each constrained parameter, such as "
        "`transform=Positive()`. If the loss only overflows there, try another init, or float64. "
        "If it is a log density, negate it."
    )


def _doubts(result: Posterior, findings: _Findings, target: Target) -> list[str]:
    """What the checks that failed have to say."""
    failed = {name for name, passes in jax.device_get(findings.passes).items() if not passes}
    if "support" in failed:
        return [_outside_advice(result)]
    if "rounding" in failed:
        return [
            f"Rounding moves the loss by about {findings.assessment.rounding:.2g} nats, so the "
            "evidence is that uncertain and q cannot be checked. Enable float64, or remove large "
            "constants from the loss's terms."
        ]
    doubts = []
    if failed & {"gap", "moments"}:
        reason = (
            f"the gap may be {findings.assessment.largest_gap:.2f} nats (at most {_LARGEST_GAP} is "
            "safe)"
            if "gap" in failed
            else f"a mean may be off by {findings.misfit.shift:.2f} of q's standard deviation (at "
            f"most {LARGEST_SHIFT} is safe), and a spread may be {findings.misfit.spread:.1f} "
            f"times q's (at most {LARGEST_SPREAD})"
        )
        wider = "" if target.family is families.Full else "a richer family, "
        doubts.append(
            f"q is not close to the posterior: {reason}. Its spread and the evidence may be too "
            f"low. Try {wider}another parameterisation, or MCMC."
        )
    if "modes" in failed:
        doubts.append(
            f"q covers one mode, and others hold about {result.missed_mass:.0%} of the posterior. "
            "Use `fit_particles`, or remove the symmetry from the model."
        )
    return doubts
