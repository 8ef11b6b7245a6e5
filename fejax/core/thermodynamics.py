"""The Gibbs distribution's energy ``U = E_q[L]``, entropy ``S`` and heat capacity ``∂U/∂T``.

They are derivatives of the minimum: ``J* = U − T·S``, ``S = −∂J*/∂T`` and ``∂U/∂T = Var[L]/T²``.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.derivatives import (
    by_rule_only,
    is_perturbed,
    sparse_jvp,
    value_and_slope,
    with_derivatives_of,
)
from fejax._base.inputs import ArrayLike
from fejax._base.results import Result
from fejax.core import duality, partition
from fejax.core.arguments import Arguments, checked, kernel, posed
from fejax.core.penalties import KL
from fejax.core.problem import GibbsProblem, lowest_score, score


class Thermodynamics(Result):
    """Summaries of ``q* = gibbs(loss, T, prior)``, with ``free_energy = energy − T·entropy``.

    Attributes:
        free_energy: ``J*``.
        energy: The mean loss ``E_q[L]``.
        entropy: ``−D(q*)``: the entropy, or ``−KL(q*‖prior)`` if there is a prior.
        heat_capacity: ``∂energy/∂T = Var_q[L] / T²``, which peaks where ``q*`` changes fastest.
    """

    free_energy: Array
    energy: Array
    entropy: Array
    heat_capacity: Array


def thermodynamics(
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis: int = -1,
) -> Thermodynamics:
    """Summaries of the KL penalty's Gibbs distribution, with the arguments of `gibbs`.

    Unless there is a ``log_prior``, a sweep never holds all of its distributions in memory.

    Example:
        >>> print(thermodynamics([0.0, 1.0], [0.1, 0.42, 10.0]).heat_capacity)
        [0.0045 0.4392 0.0025]
    """
    given = Arguments(loss, temperature, prior, log_prior, where)
    return _thermodynamics(checked(given, axis), axis)


@kernel
def _thermodynamics(given: Arguments, axis: int) -> Thermodynamics:
    _, problem = posed(given, None, axis)
    above_least = summarise(problem)
    shift = 0 if given.offset is None else given.offset
    energy = problem.least + above_least.energy + jnp.where(problem.is_empty, jnp.inf, 0)
    summary = above_least.replace(
        free_energy=duality.at_limits(problem, above_least.free_energy) + shift,
        energy=energy + shift,
    )
    return jax.tree.map(problem.result, summary)


def summarise(problem: GibbsProblem) -> Thermodynamics:
    """The summaries with the least loss as the origin: values in blocks, derivatives as defined."""
    if problem.handicap is None:
        return _summary(problem)
    constant = lax.stop_gradient(problem)
    values = _by_definition(constant).replace(entropy=-partition.optimum(constant).divergence)
    return with_derivatives_of(_by_definition, values, problem)


@jax.custom_jvp
def _summary(problem: GibbsProblem) -> Thermodynamics:
    return by_rule_only(_with_slopes(lax.stop_gradient(problem))[0], problem)


@partial(_summary.defjvp, symbolic_zeros=True)
def _summary_jvp(primals: tuple, tangents: tuple) -> tuple[Thermodynamics, Thermodynamics]:
    """The slopes in ``T`` are cumulants, so a sweep has them without its distributions."""
    (problem,), (d_problem,) = primals, tangents
    value, d_temperature = _summary(problem), d_problem.temperature
    if is_perturbed(d_problem.replace(temperature=None)) or not is_perturbed(d_temperature):
        return value, sparse_jvp(_by_definition, primals, tangents)
    _, slopes = _with_slopes(lax.stop_gradient(problem))
    slopes = with_derivatives_of(_slopes_by_definition, slopes, problem)
    return value, jax.tree.map(lambda slope: slope * d_temperature, slopes)


def _with_slopes(problem: GibbsProblem) -> tuple[Thermodynamics, Thermodynamics]:
    """The summaries, and their derivatives in ``T``."""
    (excess, divergence, _), energy, second, third = partition.cumulants(problem)
    beta = jnp.where(problem.temperature == 0, 0, 1 / problem.temperature)
    slopes = Thermodynamics(divergence, second, beta * second, beta * (third - 2 * second))
    return Thermodynamics(excess, energy, -divergence, second), slopes


def _slopes_by_definition(problem: GibbsProblem) -> Thermodynamics:
    def at(temperature: Array) -> Thermodynamics:
        return _by_definition(problem.replace(temperature=temperature))

    return value_and_slope(at, problem.temperature)[1]


def _by_definition(problem: GibbsProblem) -> Thermodynamics:
    q, tau = duality.minimiser(KL(), problem)
    # A state whose prior is zero keeps its loss: it matters to the derivative in the prior.
    gap = jnp.where(jnp.isinf(problem.gap), 0, problem.gap)
    energy = problem.sum(q * gap)
    lowest = lowest_score(gap.dtype)
    scores = jnp.clip(score(gap, problem.temperature), lowest, -lowest)
    mean_score = problem.sum(q * scores)
    return Thermodynamics(
        free_energy=duality.excess(KL(), problem),
        energy=energy,
        entropy=tau - mean_score,  # Without a prior this lacks the constant log n.
        heat_capacity=problem.sum(q * (scores - mean_score) ** 2),
    )
