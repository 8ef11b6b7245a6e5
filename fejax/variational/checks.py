"""Whether a fitted Gaussian can be trusted: its gap, moments, modes, support and rounding.

Importance weights see only as far as the draws of ``q`` reach. Where they leave the moments in
doubt, chains of Hamiltonian Monte Carlo (Duane et al. 1987) start from those draws, and follow a
tail or a curved ridge to its end.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.scipy.special import ndtr

from fejax._base import host, programs
from fejax._base.numerics import is_traced, namespace
from fejax._base.records import Record
from fejax._base.solver import Solution, Status, first_status, iterate, pursue
from fejax._base.streams import nth_key
from fejax.variational.evidence import LARGEST_SHIFT, LARGEST_SPREAD, Assessment, Misfit
from fejax.variational.families import Diagonal, Full
from fejax.variational.target import Target

_LARGEST_PARETO_K = 0.7
_LARGEST_GAP = 0.5
# Any skew gives a high k̂. Below this gap, the wide draws have found little mass in that tail.
_NEGLIGIBLE_GAP = 0.1
# Chains check the moments unless the weights put them this close.
_CLEAR_SHIFT, _CLEAR_SPREAD = 0.15, 1.2
_LARGEST_ROUNDING = 0.5
LARGEST_MISSED_MASS = 0.05
_NEGLIGIBLE_SHARE_OUTSIDE = 1e-4

_NUM_CHAINS, _NUM_LEAPS = 64, 12
_NUM_DISCARDED, _LEAST_KEPT, _MOST_KEPT = 16, 64, 320
_TOTAL = _NUM_LEAPS * (_NUM_DISCARDED + _MOST_KEPT) + 1
# The moments are judged again and again, so it takes this many standard errors to pass early.
_DECISIVE = 4

# Errors pass only through these, since other operations on constant data may have no derivative.
_ROUNDED = {"add", "add_any", "sub", "mul", "div", "reduce_sum", "dot_general", "cumsum"}
_ROUNDED |= {"exp", "log", "log1p", "lgamma", "logistic", "sqrt", "square", "integer_pow"}
_EXACT = {"neg", "select_n", "max", "min", "convert_element_type", "copy", "broadcast_in_dim"}
_EXACT |= {"reshape", "squeeze", "transpose", "slice", "split", "concatenate", "gather"}
_CALLS = {"jit", "pjit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"}


class Verdict(Record):
    """Whether each check passed, and what was measured for those that `Assessment` lacks."""

    passes: dict[str, Array]
    misfit: Misfit
    missed_mass: Array
    rounding: Array


def judge(target: Target, found: Assessment, misfit: Misfit, mode_weights: Array) -> Verdict:
    """Hold each measurement against its limit."""
    missed_mass = mode_weights.any() * (1 - mode_weights.max())
    rounding = rounding_at(found.point, target)
    passes = {
        "support": found.outside < _NEGLIGIBLE_SHARE_OUTSIDE,
        "rounding": rounding <= _LARGEST_ROUNDING,
        "modes": missed_mass <= LARGEST_MISSED_MASS,
    }
    # Under another penalty q is not meant to be the Gibbs posterior, which these compare it with.
    if target.penalty is None:
        passes |= {"gap": found.largest_gap <= _LARGEST_GAP, "moments": misfit.is_small}
    return Verdict(passes, misfit, missed_mass, rounding)


@host.kernel
def rounding_at(point: Array, target: Target) -> Array:
    """The `rounding_error` of the energy."""
    return rounding_error(target.energy, point)


def explain_outside(share: Array) -> str:
    if np.isnan(float(share)):
        return (
            "The free energy has no minimum: q spreads without limit, so the posterior is "
            "improper. Give each parameter a prior, or remove those that the loss ignores. If "
            "the loss is a log density, negate it."
        )
    return (
        f"The loss or the log prior is not finite on {100 * share:.2g}% of the best "
        "Gaussian found. Pass a transform for each constrained parameter, such as "
        "`transform=Positive()`. If the loss only overflows there, try another init, or float64. "
        "If it is a log density, negate it."
    )


def doubts(verdict: Verdict, found: Assessment, target: Target) -> list[str]:
    """A sentence or two for each check that failed."""
    failed = {name for name, passes in jax.device_get(verdict.passes).items() if not passes}
    if "support" in failed:
        return [explain_outside(found.outside)]
    if "rounding" in failed:
        return [
            f"Rounding moves the loss by about {verdict.rounding:.2g} nats, so the "
            "evidence is that uncertain and q cannot be checked. Enable float64, or remove large "
            "constants from the loss's terms."
        ]
    doubts = []
    if failed & {"gap", "moments"}:
        reason = (
            f"the gap may be {found.largest_gap:.2f} nats (at most {_LARGEST_GAP} is safe)"
            if "gap" in failed
            else f"a mean may be off by {verdict.misfit.shift:.2f} of q's standard deviation (at "
            f"most {LARGEST_SHIFT} is safe), and a spread may be {verdict.misfit.spread:.1f} "
            f"times q's (at most {LARGEST_SPREAD})"
        )
        wider = "" if target.family is Full else "a richer family, "
        doubts.append(
            f"q is not close to the posterior: {reason}. Its spread and the evidence may be too "
            f"low. Try {wider}another parameterisation, or `fejax.sampling.sample`, which takes "
            "the same arguments."
        )
    if "modes" in failed:
        doubts.append(
            f"q covers one mode, and others hold about {verdict.missed_mass:.0%} of the posterior. "
            "Use `fejax.sampling.sample`, or remove the symmetry from the model."
        )
    return doubts


class _Chains(Solution):
    """Whitened chains between leapfrog steps. A site is a position, its energy and its gradient."""

    kept: tuple[Array, Array, Array]
    kinetic: Array
    trial: Array
    momentum: Array
    length: Array
    moments: Array


def measure_misfit(
    seed: Array, target: Target, status: Array, q: Diagonal, noise: Array, found: Assessment
) -> Misfit:
    """How far the posterior's moments are from those of ``q``: by weights, or if need be chains."""
    if target.penalty is not None:
        return found.misfit
    is_needed, chains = _begin(noise, status, found)
    if not is_traced(is_needed) and not is_needed:
        return found.misfit
    work = _NUM_CHAINS * (target.width + q.mean.size * (1 + q.columns))
    chains = pursue("fit: checking", partial(_advance, seed, target, q), chains, _TOTAL, work)
    return _best_misfit(chains, found.misfit)


@host.jit
def _best_misfit(chains: _Chains, by_weights: Misfit) -> Misfit:
    return host.where(chains.num_steps > 0, _misfit(chains.moments, 2), by_weights)


@host.jit
def _begin(noise: Array, status: Array, found: Assessment) -> tuple[Array, _Chains]:
    is_light = (found.pareto_k <= _LARGEST_PARETO_K) | (found.gap < _NEGLIGIBLE_GAP)
    is_close = (found.misfit.shift <= _CLEAR_SHIFT) & (found.misfit.spread <= _CLEAR_SPREAD)
    may_pass = (status == Status.CONVERGED.value) & (found.largest_gap <= _LARGEST_GAP)
    is_needed = may_pass & ~(is_light & is_close)
    xp, first = namespace(noise), noise[:_NUM_CHAINS]
    zeros, infinity = xp.zeros_like(first), xp.full(_NUM_CHAINS, np.inf, first.dtype)
    fields = (zeros, infinity, zeros), infinity, first, zeros, zeros[:, :1], xp.stack([zeros] * 2)
    chains = _Chains(*fields, status=xp.int32(Status.CONVERGED), num_steps=xp.int32(0))
    return is_needed, host.with_status(chains, is_needed, Status.RUNNING)


@host.kernel
def _advance(seed: Array, target: Target, q: Diagonal, chains: _Chains, limit: Any) -> _Chains:
    def leap(chains: _Chains) -> _Chains:
        energy, gradient = target.whitened(q, chains.trial)
        # A gradient only steers, so one that is not finite may be replaced by that of q.
        gradient = jnp.where(jnp.isfinite(gradient), gradient, chains.trial)
        chains = chains.replace(momentum=chains.momentum - chains.length / 2 * gradient)
        chains, gradient = lax.cond(
            chains.num_steps % _NUM_LEAPS == 0,
            lambda: _turn(seed, q, chains, energy, gradient),
            lambda: (chains, gradient),
        )
        momentum = chains.momentum - chains.length / 2 * gradient
        trial = chains.trial + chains.length * momentum
        return chains.replace(trial=trial, momentum=momentum, num_steps=chains.num_steps + 1)

    return iterate(leap, chains, limit)


def _turn(
    seed: Array, q: Diagonal, chains: _Chains, energy: Array, gradient: Array
) -> tuple[_Chains, Array]:
    """Accept or refuse each trajectory, and begin the next."""
    size = q.mean.size
    noise = jax.random.normal(
        nth_key(seed, chains.num_steps), (_NUM_CHAINS, size + 2), energy.dtype
    )
    momentum, uniform = noise[:, :size], ndtr(noise[:, size:])
    gain = chains.kept[1] - energy + chains.kinetic - jnp.sum(chains.momentum**2, 1) / 2
    is_accepted = (jnp.log(uniform[:, 0]) < gain) & jnp.isfinite(energy)
    kept = jax.vmap(host.where)(is_accepted, (chains.trial, energy, gradient), chains.kept)
    # Short steps get into narrow places, and long ones far out.
    length = 0.9 * min(1, math.sqrt(math.sqrt(8 / size))) * 6 ** -uniform[:, 1:]
    scores = q.colour(kept[0]) / q.stddev()
    count = chains.num_steps // _NUM_LEAPS - _NUM_DISCARDED
    change = jnp.stack([scores, scores**2]) - chains.moments
    moments = chains.moments + change / jnp.maximum(count, 1)
    is_decided = _misfit(moments, _DECISIVE).is_small | ~_misfit(moments, -1).is_small
    status = first_status((is_decided & (count >= _LEAST_KEPT), Status.CONVERGED))
    chains = chains.replace(kept=kept, kinetic=jnp.sum(momentum**2, 1) / 2, moments=moments)
    return chains.replace(trial=kept[0], momentum=momentum, length=length, status=status), kept[2]


def _misfit(moments: Array, num_errors: float) -> Misfit:
    errors = moments.std(1, ddof=1) / math.sqrt(_NUM_CHAINS)
    return Misfit.of(moments.mean(1), num_errors * errors)


def rounding_error(fn: Callable[[Array], Array], point: Array) -> Array:
    """The likely size of the rounding error in the scalar ``fn(point)``.

    A log density is often a small difference of huge terms, so its own size says little. To first
    order the error is ``Σ δ(v)·∂f/∂v`` over the values ``v`` that the function computes, where
    ``δ(v)`` is about ``ε·v/2`` (Linnainmaa 1976). One backward pass gives every term.
    """
    closed = jax.make_jaxpr(fn)(point)
    variance = jax.grad(lambda tally: _run(tally, closed, point)[0])(jnp.zeros((), point.dtype))
    return jnp.sqrt(variance)


def _run(tally: Array, closed: Any, *arguments: Any) -> list[Any]:
    """Evaluate a jaxpr, so that the gradient in ``tally`` is the variance of its error."""
    jaxpr = getattr(closed, "jaxpr", closed)
    given = *getattr(closed, "consts", ()), *arguments
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Any:
        is_literal = isinstance(atom, core.Literal)
        return jnp.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        results = _apply(tally, jaxpr, equation, *map(read, equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(tally: Array, jaxpr: Any, equation: Any, *operands: Any) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return _run(tally, params["jaxpr" if "jaxpr" in params else "call_jaxpr"], *operands)
    if name == "cond":
        branches = [lambda *x, b=branch: _run(tally, b, *x) for branch in params["branches"]]
        return lax.switch(operands[0], branches, *operands[1:])
    if name == "scan":
        return _scan(tally, equation, *operands)
    operands = operands if name in _ROUNDED | _EXACT else lax.stop_gradient(operands)
    results = programs.evaluate(jaxpr, equation, *operands)
    is_rounded = name in _ROUNDED and jnp.issubdtype(results[0].dtype, jnp.floating)
    return [_tallied(tally, *results)] if is_rounded else results


def _scan(tally: Array, equation: Any, *operands: Any) -> list[Any]:
    params = equation.params
    body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])

    def num_whole(outer: list[Any], inner: list[Any]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    # The operands are constants, carried values and rows; the results are the last two.
    num_carried = num_whole(equation.outvars, body.outvars)
    end = num_whole(equation.invars, body.invars)
    constants, first = operands[: end - num_carried], list(operands[end - num_carried : end])

    def step(carry: list[Any], row: tuple) -> tuple[list[Any], list[Any]]:
        results = _run(tally, params["jaxpr"], *constants, *carry, *row)
        return results[:num_carried], results[num_carried:]

    last, rows = lax.scan(step, first, operands[end:], params["length"], params["reverse"])
    return last + rows


@jax.custom_vjp
def _tallied(tally: Array, value: Array) -> Array:
    return value


def _add_variance(saved: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    tally, value = saved
    # Equal values have equal errors, which add up; others' cancel. A hash of each gives it a sign.
    bits = lax.bitcast_convert_type(value.astype(jnp.float32), jnp.uint32) * np.uint32(2654435761)
    terms = jnp.where(bits >> 31, value, -value).astype(tally.dtype) * slope.astype(tally.dtype)
    total = jnp.sum(jnp.where(jnp.isfinite(terms), terms, 0))
    return (total * float(jnp.finfo(value.dtype).eps) / 2) ** 2, slope


_tallied.defvjp(lambda tally, value: (value, (tally, value)), _add_variance)
