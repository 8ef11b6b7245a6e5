"""Fitting a mixture, to all of the data at once or a batch at a time."""

from typing import Any

from jax import Array

from fejax._base import inputs, labels
from fejax._base.inputs import ArrayLike
from fejax._base.sharding import fits_on_any_mesh
from fejax._base.solver import report
from fejax.latent import fitting, online
from fejax.latent.family import Family
from fejax.latent.fitting import Fit
from fejax.latent.mixture.model import Mixture
from fejax.latent.mixture.problem import pose
from fejax.latent.model import matched, named


@fits_on_any_mesh
def fit(
    key: Array,
    data: ArrayLike,
    num_components: int,
    temperature: ArrayLike = 1.0,
    *,
    family: Family | None = None,
    weights: ArrayLike | None = None,
    init: Mixture | None = None,
    num_starts: int = 10,
    max_steps: int = 1000,
    tol: ArrayLike = 1e-9,
) -> Fit:
    """Minimise ``Σ_rows min_q E_q[−log p(x, z)] − T·H(q)`` over a `Mixture`, by EM.

    Args:
        key: A PRNG key, for the starts.
        data: Shape ``(rows, columns)``, or ``(rows,)`` for one column.
        num_components: ``k``.
        temperature: 1 is EM, 0 is hard EM, and higher ones merge components.
        family: The kind of component. The default is that of ``init``, or else `Gaussian()`.
        weights: How many times each row counts.
        init: The start, in place of ``num_starts`` starts from k-means++.
        num_starts: How many starts to run side by side. On large data they are compared on a
            sample, and only the best goes on to all the rows.
        max_steps: The step limit.
        tol: The fit ends when a step moves the model by less than this, in nats per row. With 0
            it takes exactly ``max_steps`` steps of plain EM.

    Example:
        >>> import jax
        >>> result = fit(jax.random.key(0), [0.0, 0.5, 1.0, 9.0, 10.0, 11.0], 2)
        >>> print(result.params.components.means[:, 0].sort())
        [ 0.5 10. ]
    """
    key, (data, family, columns) = inputs.as_key(key), matched(data, family, init)
    problem, start, origin, k = _pose(data, num_components, temperature, family, weights, init)
    result = fitting.search(
        "mixture.fit", key, problem, start, origin, k, num_starts, max_steps, tol
    )
    report("mixture.fit", result, fitting.explanations("mixture.fit", problem.family))
    fitting.warn_of_collapse("mixture.fit", result)
    return named(result, columns)


@fits_on_any_mesh
def init(
    key: Array,
    data: ArrayLike,
    num_components: int,
    temperature: ArrayLike = 1.0,
    *,
    family: Family | None = None,
    weights: ArrayLike | None = None,
    init: Mixture | None = None,
    num_starts: int = 10,
) -> online.State:
    """The state of online EM from a first batch, with the arguments of `fit`.

    Without ``init`` the model is a rough fit to that batch, which should show every cluster.
    """
    key, (data, family, columns) = inputs.as_key(key), matched(data, family, init)
    problem, start, origin, k = _pose(data, num_components, temperature, family, weights, init)
    state = online.init("mixture.init", key, problem, start, origin, k, num_starts)
    return named(state, columns)


@fits_on_any_mesh
def step(
    state: online.State,
    data: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    rate: ArrayLike | None = None,
) -> online.State:
    """One step of online EM.

    Args:
        state: From `init` or an earlier step.
        data: A batch of rows.
        weights: How many times each row counts.
        rate: The batch's share of the running statistics. The default, ``(steps + 2)^−0.6``,
            converges; a constant follows drifting data; 1 is a step of plain EM.
    """
    data = state.params.matched(data)
    weights = labels.on_rows("weights", weights, labels.rows_of(data))
    data = inputs.as_columns("data", data)
    family = state.params.checked(data.shape[1]).family
    problem, origin = pose(family, data, weights, state.temperature, None)
    return online.step(state, problem, origin, online.as_rate(rate))


def _pose(
    data: ArrayLike, num_components: int, temperature: Any, family: Any, weights: Any, init: Any
) -> tuple:
    weights = labels.on_rows("weights", weights, labels.rows_of(data))
    data, k = inputs.as_columns("data", data), inputs.as_count("num_components", num_components)
    family, start = fitting.family_and_start(family, init, Mixture, k, data)
    problem, origin = pose(family, data, weights, temperature, k)
    return problem, start, origin, k
