"""The Gaussian of least free energy, ``J(q) = E_q[L] + T·D(q‖prior)``.

Under KL, ``−J/T`` is the ELBO of the joint density ``prior·exp(−L/T)``: Bayes's at ``T = 1`` with
``L = −log p(y | θ)``, and otherwise generalized Bayes (Bissiri et al. 2016; Knoblauch et al. 2022).
`fit` minimises it by `natural` or `quasi_newton` steps from several starts, and checks the answer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import host, inputs
from fejax._base.derivatives import unknown_slope
from fejax._base.implicit import as_minimiser, as_minimum
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.numerics import is_traced, namespace, without_gradient
from fejax._base.solver import Solution, Status, has_answer, report
from fejax._base.streams import normal, nth_key, words
from fejax.core.bounds import elbo_of_draws
from fejax.core.gaussian import Gaussian
from fejax.core.penalties import KL
from fejax.variational import checks, evidence, families, modes
from fejax.variational.constraints import Transformed, push_forward
from fejax.variational.evidence import Assessment, Misfit
from fejax.variational.families import Diagonal
from fejax.variational.numpyro_model import NumPyroModel
from fejax.variational.target import Target, explain_invalid, pose

# With more of q than this outside the support, its moments mean nothing.
_LARGEST_SHARE_OUTSIDE = 0.002
_PAIRS_FOR_DERIVATIVES = 128


def objective(q: Diagonal, target: Target, noise: Array) -> Array:
    """``J(q)/T``, with the expectation taken over the draws of ``q`` that ``noise`` gives."""
    loss, log_prior = target.map(target.terms, q.mean + q.deviations(noise))
    if target.penalty is None:
        return -elbo_of_draws(log_prior - loss / target.temperature, -q.gaussian().entropy())
    return -elbo_of_draws(-loss / target.temperature, target.penalty(q))


class ApproximationWarning(UserWarning):
    """The fit converged, but its family is far from the posterior."""


class Approximation(Solution):
    """A result that holds a distribution ``q`` of the parameters."""

    q: Gaussian | Transformed

    def draws(self, key: Array, num_samples: int = 1000) -> dict[str, np.ndarray]:
        """Draws from ``q`` as one chain, with a name for each parameter, as ArviZ takes them."""
        num_samples = inputs.as_count("num_samples", num_samples)
        return as_chains(self.q.sample(inputs.as_key(key), num_samples), self.sweep_shape)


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
    loss: Callable[..., Array] | NumPyroModel,
    init: PyTree = None,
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
            Or a model from `from_numpyro`, which needs no ``init``, ``prior`` or ``transform``.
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
    num_starts = modes.as_num_starts(num_starts, size)
    num_samples = min(max(2**17 // size, 256), 4096) if num_samples is None else num_samples
    if inputs.as_count("num_samples", num_samples) < 64:
        raise ValueError(f"num_samples = {num_samples} cannot show a tail. Pass at least 64.")
    tol = inputs.as_non_negative("tol", tol)
    data, target = modes.placed(key, target, max_steps, tol)
    with host.one_thread(namespace(data) is np):
        result, verdict, found = _fit(data, target, max_steps, tol, num_starts, num_samples)
    explain = {
        Status.INVALID: lambda: explain_invalid(target),
        Status.INFEASIBLE: lambda: checks.explain_outside(without_gradient(result.outside)),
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
        doubts = checks.doubts(*without_gradient((verdict, found)), target)
        if doubts:
            inputs.warn(" ".join(doubts), ApproximationWarning)
    if namespace(data) is np:
        result = jax.device_put(result)
    if isinstance(loss, NumPyroModel):
        # The kernels hold the model as a traced program, which cannot be pickled.
        return result.replace(q=result.q.replace(transforms=loss))
    return result


def _fit(
    key_data: Array, target: Target, max_steps: int, tol: float, num_starts: int, num_samples: int
) -> tuple[Posterior, checks.Verdict, Assessment]:
    """Minimise, weigh and check, in stages between which a direct call can be interrupted."""
    fixed = without_gradient(target)
    (solver_seed, chain_seed, slope_seed), noise = _draw(key_data, fixed.space.flat, num_samples)
    best = modes.solve("fit", solver_seed, fixed, num_starts, max_steps, tol)
    found = evidence.assess(fixed, best.q, noise)
    misfit = checks.measure_misfit(chain_seed, fixed, best.status, best.q, noise, found)
    result, verdict = _conclude(slope_seed, target, best, noise, found, misfit)
    return result, verdict, found


@partial(host.jit, static_argnames=("flat", "count"))
def _draw(key_data: Array, flat: jax.ShapeDtypeStruct, count: int) -> tuple[list[Array], Array]:
    seed, *others = words(key_data, (4, 2))
    return others, normal(seed, (count, flat.size), flat.dtype)


@host.jit
def _conclude(
    seed: Array, target: Target, best: modes.Modes, noise: Array, found: Assessment, misfit: Misfit
) -> tuple[Posterior, checks.Verdict]:
    """The result, with its derivatives by the envelope and implicit function theorems."""
    xp, fixed, is_unbounded = namespace(seed), without_gradient(target), modes.is_unbounded(best.q)
    # The gradient's noise near an edge of the support can keep the solver from settling.
    is_inside = found.outside <= xp.where(best.converged, _LARGEST_SHARE_OUTSIDE, 0)
    has_no_minimum = (best.status != Status.INVALID.value) & (~is_inside | is_unbounded)
    status = host.with_status(best, has_no_minimum, Status.INFEASIBLE).status
    verdict, has_looked = checks.judge(fixed, found, misfit, best.weights), len(best.weights) > 1
    is_reliable = (status == Status.CONVERGED.value) & xp.stack([*verdict.passes.values()]).all()
    loss_rounding = xp.where(xp.isinf(fixed.temperature), 0, fixed.temperature) * verdict.rounding

    q, values = best.q, (found.free_energy, found.log_evidence, found.gap)
    unknown = xp.zeros((), noise.dtype)
    if xp is jnp:
        q = as_minimiser(_smooth_objective, target.family.precondition, q, (target, seed))
        values = as_minimum(_estimates, values, q, (target, noise, seed))
        unknown = unknown_slope(values[0]) + unknown_slope(values[1])
    free_energy, log_evidence, gap = values
    factor = xp.where(has_answer(status), 1, np.nan).astype(noise.dtype)
    base = families.structured(q.gaussian(), target.space.unravel)
    result = Posterior(
        q=push_forward(jax.tree.map(lambda a: a * factor, base), target.space.transforms, noise),
        free_energy=free_energy * factor,
        free_energy_error=xp.hypot(found.free_energy_error, loss_rounding) * factor + unknown,
        log_evidence=log_evidence * factor,
        log_evidence_error=xp.hypot(found.log_evidence_error, verdict.rounding) * factor + unknown,
        pareto_k=found.pareto_k * factor + unknown,
        # Only under KL does q minimise the gap, which the envelope theorem needs.
        gap=gap * factor if target.penalty is None else gap * factor + unknown,
        missed_mass=(verdict.missed_mass if has_looked else np.nan) + unknown,
        outside=xp.where(is_unbounded, np.nan, found.outside) + unknown,
        is_reliable=is_reliable & has_looked,
        status=status,
        num_steps=best.num_steps,
    )
    return result, verdict


def _estimates(q: Diagonal, problem: tuple[Target, Array, Array]) -> tuple[Array, Array, Array]:
    """`evidence.estimates`, with ``J`` from matched draws: its slopes are exact for a quadratic."""
    target, noise, seed = problem
    free_energy, log_evidence, gap = evidence.estimates(q, target, noise)
    matched = families.matched_noise(nth_key(seed, 1), q, len(noise) // 4)
    is_finite = jnp.isfinite(target.temperature)
    temperature = jnp.where(is_finite, target.temperature, 1)
    error = jnp.where(is_finite, free_energy, 0) / temperature - objective(q, target, matched)
    error = jnp.where(is_finite, error, 0)
    shared = error if target.penalty is None else 0
    return free_energy - temperature * error, log_evidence + shared, gap


def _smooth_objective(q: Diagonal, problem: tuple[Target, Array]) -> Array:
    """`objective`, or NaN if kinks in the loss would make its second derivatives wrong."""
    target, seed = problem
    noise = families.matched_noise(nth_key(seed, 0), q, _PAIRS_FOR_DERIVATIVES)
    is_smooth = _is_smooth(*lax.stop_gradient((target, q)), noise)
    return objective(q, target, noise) * inputs.nan_unless(is_smooth, noise.dtype)


def _is_smooth(target: Target, q: Diagonal, noise: Array) -> Array:
    """Stein's identity ``E[∇²f·v] = E[(v·ε)·∇f]``, which fails if autodiff misses a kink."""

    def errors(row: Array) -> Array:
        # Taking away the quadratic of q keeps the identity, and removes most of its noise.
        slope = jax.grad(lambda e: target.integrand(q.mean + q.deviations(e)) - jnp.sum(e**2) / 2)
        gradient, change = jax.jvp(slope, (row,), (jnp.ones_like(row),))
        return change - row.sum() * gradient

    pairs = target.map(errors, noise).reshape(2, -1, noise.shape[1]).mean(0)
    return jnp.all(jnp.abs(pairs.mean(0)) < 0.1 + 5 * pairs.std(0) / len(pairs) ** 0.5)


def as_chains(
    draws: PyTree, sweep_shape: tuple[int, ...], num_chains: int = 1
) -> dict[str, np.ndarray]:
    """An array of shape ``(chains, draws, ...)`` for each leaf, named by its path.

    A sweep's axes come before these.
    """
    names, rank = partial(jax.tree_util.keystr, simple=True, separator="."), len(sweep_shape)
    return {
        names(path) or "params": np.stack(np.split(np.asarray(leaf), num_chains, rank), rank)
        for path, leaf in jax.tree.leaves_with_path(draws)
    }
