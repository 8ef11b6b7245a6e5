"""The Gaussian of least free energy, and whether it can be trusted."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import callables, inputs
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.solver import Status, first_status, has_answer, is_traced, report
from fejax.core.penalties import KL
from fejax.variational import families, starts
from fejax.variational.draws import Approximation
from fejax.variational.evidence import Assessment, assess
from fejax.variational.families import Diagonal
from fejax.variational.implicit import as_minimiser
from fejax.variational.target import Target, explain_invalid, pose
from fejax.variational.transforms import push_forward

_LARGEST_PARETO_K = 0.7
_LARGEST_GAP = 0.5
# Any skew gives a high k̂. Below this gap, the wide draws have found little mass in that tail.
_NEGLIGIBLE_GAP = 0.1
_LARGEST_MISSED_MASS = 0.05
# With more of q than this outside the support, its moments mean nothing.
_LARGEST_SHARE_OUTSIDE = 0.002
_NEGLIGIBLE_SHARE_OUTSIDE = 1e-4
_PAIRS_FOR_DERIVATIVES = 128


class ApproximationWarning(UserWarning):
    """The fit converged, but its family is far from the posterior."""


class Posterior(Approximation):
    """The result of `fit`.

    Attributes:
        q: The distribution of the parameters, with ``mean``, ``stddev``, ``sample(key, shape)``
            and ``log_prob``: a Gaussian, or a `Transformed` one.
        free_energy: ``E_q[L] + T·D(q)``; at ``T = 1`` under KL, minus the ELBO.
        free_energy_error: Its standard error.
        log_evidence: ``log E_prior[exp(−L/T)]``, by importance sampling.
        log_evidence_error: Its standard error, which is too small when ``pareto_k`` is high.
        pareto_k: The tail index k̂ of the importance weights of ``q``. Above 0.7, ``q`` misses
            a part of the posterior.
        gap: An estimate of ``KL(q‖posterior)``, in nats.
        missed_mass: The share of the posterior on other modes that the starts found.
        outside: The share of ``q`` at which the loss or the log prior is not finite.
        is_reliable: Whether the fit converged and none of the last four figures speaks against it.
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
        num_starts: By default 7 up to 8 parameters, 5 up to 16, 3 up to 32, and then 1.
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
    num_starts = starts.default_num_starts(size) if num_starts is None else num_starts
    num_samples = min(max(2**17 // size, 256), 4096) if num_samples is None else num_samples
    if inputs.as_count("num_samples", num_samples) < 64:
        raise ValueError(f"num_samples = {num_samples} cannot show a tail. Pass at least 64.")
    tol = inputs.as_non_negative("tol", tol)
    result = _fit(
        key, target, max_steps, tol, inputs.as_count("num_starts", num_starts), num_samples
    )
    explain = {
        Status.INVALID: lambda: explain_invalid(target),
        Status.INFEASIBLE: lambda: _outside_advice(result),
        Status.MAX_STEPS: lambda: (
            "fit reached max_steps before its tolerance. Check that the prior or the data pin down "
            "every parameter; if they do, raise max_steps."
        ),
    }
    report("fit", result, explain)
    if not is_traced(result.status) and result.converged and not result.is_reliable:
        warnings.warn(
            _doubts(lax.stop_gradient(result), target), ApproximationWarning, stacklevel=2
        )
    return result


@partial(callables.jit, static_argnames=("num_starts", "num_samples"))
def _fit(
    key: Array, target: Target, max_steps: int, tol: float, num_starts: int, num_samples: int
) -> Posterior:
    flat = target.space.flat
    # The solvers use only keys that are folded from this one.
    noise = jax.random.normal(key, (num_samples, flat.size), flat.dtype)
    state, modes = starts.solve(key, noise, lax.stop_gradient(target), num_starts, max_steps, tol)
    # With q held fixed, the free energy has its derivatives by the envelope theorem.
    found = assess(target, state.q, noise)
    # The gradient's noise near an edge of the support can keep the solver from settling.
    share = jnp.where(state.converged, _LARGEST_SHARE_OUTSIDE, 0)
    status = first_status(
        (state.status == Status.INVALID.value, Status.INVALID),
        (~(found.outside <= share) | _is_unbounded(state.q), Status.INFEASIBLE),
        default=state.status,
    )
    q = as_minimiser(_objective, target.family.precondition, state.q, (target, key))
    factor = inputs.nan_unless(has_answer(status), flat.dtype)
    gaussian = jax.tree.map(lambda leaf: leaf * factor, q.gaussian())
    gaussian = families.structured(gaussian, target.space.unravel)
    missed_mass = jnp.where(modes.weights.any(), 1 - modes.weights.max(), 0)
    estimates = {name: value * factor for name, value in vars(found).items() if name != "outside"}
    return Posterior(
        q=push_forward(gaussian, target.space.transforms, noise),
        **estimates,
        missed_mass=missed_mass,
        outside=jnp.where(_is_unbounded(state.q), jnp.nan, found.outside),
        is_reliable=(status == Status.CONVERGED.value) & _is_close(target, found, missed_mass),
        status=status,
        num_steps=state.num_steps,
    )


def _is_unbounded(q: Diagonal) -> Array:
    """Whether some direction has spread until its variance overflows."""
    return ~jnp.isfinite(q.gaussian().flat_stddev() ** 2).all()


def _objective(q: Diagonal, problem: tuple[Target, Array]) -> Array:
    target, key = problem
    return target.objective(q, families.matched_noise(key, q, _PAIRS_FOR_DERIVATIVES))


def _is_close(target: Target, found: Assessment, missed_mass: Array) -> Array:
    is_whole = (missed_mass <= _LARGEST_MISSED_MASS) & (found.outside < _NEGLIGIBLE_SHARE_OUTSIDE)
    if target.penalty is not None:
        # Under another penalty q is not meant to be the Gibbs posterior, which k̂ compares it with.
        return is_whole
    is_light = (found.pareto_k <= _LARGEST_PARETO_K) | (found.gap < _NEGLIGIBLE_GAP)
    return is_whole & is_light & (found.gap <= _LARGEST_GAP)


def _outside_advice(result: Posterior) -> str:
    if np.isnan(result.outside):
        return (
            "The free energy has no minimum: q spreads without limit, so the posterior is "
            "improper. Give each parameter a prior, or remove those that the loss ignores. If "
            "the loss is a log density, negate it."
        )
    return (
        f"The loss or the log prior is not finite on {100 * result.outside:.2g}% of q, so no "
        "Gaussian has a finite free energy. Pass a transform for each constrained parameter, such "
        "as `transform=Positive()`. If the loss is a log density, negate it."
    )


def _doubts(result: Posterior, target: Target) -> str:
    if result.outside >= _NEGLIGIBLE_SHARE_OUTSIDE:
        return _outside_advice(result)
    if result.missed_mass > _LARGEST_MISSED_MASS:
        return (
            f"q covers one mode, and others hold about {result.missed_mass:.0%} of the posterior. "
            "Use `fit_particles`, or remove the symmetry from the model."
        )
    wider = "" if target.family is families.Full else "a richer family, "
    return (
        f"q is not close to the posterior: k̂ = {result.pareto_k:.2f} (at most {_LARGEST_PARETO_K} "
        f"is safe), and the gap is {result.gap:.2f} nats (at most {_LARGEST_GAP}). Its spread "
        f"and the evidence may be too low. Try {wider}another parameterisation, or MCMC."
    )
