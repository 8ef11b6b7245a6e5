"""The constrained form of the free energy: the greatest ``E_q[L]`` with ``D(q) ≤ budget``.

By Lagrange duality it is ``min_T T·budget − J*(−L, T)``, so the worst ``q`` is a Gibbs distribution
of ``−L``. See Ben-Tal et al. 2013, and Rockafellar and Uryasev 2000 for `CVaR`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs
from fejax._base.inputs import ArrayLike
from fejax._base.solver import Solution, has_answer, report
from fejax.core import duality
from fejax.core.arguments import Arguments, checked, kernel, per_problem
from fejax.core.penalties import KL
from fejax.core.penalty import Penalty
from fejax.core.posing import as_argument
from fejax.core.problem import finite
from fejax.core.temperature import find_temperature, posed_for


class WorstCase(Solution):
    """The result of `worst_case`.

    Attributes:
        value: The greatest mean loss. Its derivative is ``q`` in the loss, and ``temperature`` in
            the budget.
        q: The distribution that has it, ``gibbs(−loss, temperature, prior)``.
        temperature: The price of the budget: 0 if the budget is too large to spend.
    """

    value: Array
    q: Array
    temperature: Array


def worst_case(
    loss: ArrayLike,
    budget: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    where: ArrayLike | None = None,
    penalty: Penalty = KL(),
    axis: int = -1,
    max_steps: int = 100,
) -> WorstCase:
    """The greatest ``E_q[loss]`` among the ``q`` whose divergence from the prior is within budget.

    Of a batch of examples' losses, it is a distributionally robust training loss. The other
    arguments are those of `gibbs`, but no prior means a uniform one.

    Args:
        loss: Finite, except where it is masked. A problem with no state left has the value −inf.
        budget: The greatest ``D(q)``, from 0 to ``inf``. It broadcasts against the batch. `CVaR`
            has the same ``q`` for any budget.
        max_steps: The step limit of the search for the temperature.

    Example:
        >>> print(worst_case([0.0, 1.0], [0.0, 0.1, 1.0]).value)
        [0.5    0.7198 1.    ]
    """
    given = Arguments(loss, 1.0, prior, log_prior, where)
    budget = inputs.as_non_negative("budget", per_problem("budget", budget, given, axis))
    loss = inputs.as_array("loss", loss)
    if where is None:
        inputs.require("loss", loss, np.isfinite, "is not finite. Leave it out with `where`.")
    negated = -given.loss if hasattr(given.loss, "iloc") else -loss
    given = checked(given._replace(loss=negated), axis)._replace(temperature=budget)
    return report("worst_case", _worst_case(given, axis, as_argument(penalty), max_steps))


@kernel
def _worst_case(given: Arguments, axis: int, penalty: Penalty | None, max_steps: int) -> WorstCase:
    penalty, problem, budget = posed_for("kl", given, penalty, axis)
    problem = problem.replace(is_valid=problem.is_valid & (budget >= 0))
    found = find_temperature("kl", penalty, problem, budget, max_steps)
    is_answered = has_answer(found.status)
    problem = problem.replace(temperature=found.temperature, is_valid=is_answered)
    # The dual is flat in T at its minimum, so an error in T hardly reaches the value.
    price = finite(found.temperature) * jnp.where(found.temperature == 0, 0, budget)
    value = (
        price - duality.minimum(penalty, problem) - (0 if given.offset is None else given.offset)
    )
    return WorstCase(
        problem.result(value),
        problem.checked(duality.minimiser(penalty, problem)[0]),
        found.temperature.squeeze(problem.axis),
        status=found.status.squeeze(problem.axis),
        num_steps=found.num_steps,
    )
