"""The Gibbs distribution's energy ``U = E_q[L]``, entropy ``S`` and heat capacity ``∂U/∂T``.

They are derivatives of the minimum: ``J* = U − T·S``, ``S = −∂J*/∂T`` and ``∂U/∂T = Var[L]/T²``.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.derivatives import with_derivatives_of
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
    constant = lax.stop_gradient(problem)
    if problem.handicap is not None:
        values = _by_definition(constant).replace(entropy=-partition.optimum(constant).divergence)
        return with_derivatives_of(_by_definition, values, problem)
    moments = partition.moments(constant)
    optimum = partition.optimum(constant, moments)
    heat_capacity = partition.heat_capacity((constant, moments))
    values = Thermodynamics(optimum.excess, moments.mean, -optimum.divergence, heat_capacity)
    return with_derivatives_of(_by_definition, values, problem)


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
