"""From runs of the loop to a `Fit`: the best of them, its totals and their derivatives."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import callables, host, inputs, kernels
from fejax._base.batching import for_all
from fejax._base.derivatives import with_derivatives_of
from fejax._base.implicit import as_minimum
from fejax._base.inputs import PyTree
from fejax._base.numerics import is_traced, namespace
from fejax._base.results import per_member
from fejax._base.solver import Solution, has_answer
from fejax.latent._engine import loop, observed_information
from fejax.latent._engine.latent_model import LatentModel
from fejax.latent._engine.loop import EMProblem, EMRun

# Free energies that are this many roundings apart are the same.
_TIE = 8
# A fit whose last step is longer than this, in nats per row, is not at a fixed point.
_SETTLED = 1e-7


class Fit(Solution):
    """The result of EM.

    Attributes:
        params: The fitted model.
        log_likelihood: The total over the data, at ``params``.
        free_energy: The total at the fit's temperature; at ``T = 1``, minus the log-likelihood.
        history: The free energy at the start and after each step, then repeated to the end.
        num_rows: The number of rows, or their total weight.
        collapsed: For Gaussians, shape ``(k, columns)``: where a component has no spread of its
            own in a column, given the columns before it.
    """

    params: Any
    log_likelihood: Array
    free_energy: Array
    history: Array
    num_rows: Array
    collapsed: Array | None

    @property
    def aic(self) -> Array:
        """Akaike's criterion, ``2m − 2 log L`` for ``m`` free parameters. Lower is better."""
        return 2 * self._num_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> Array:
        """``m log n − 2 log L``: twice the description length in nats. Lower is better."""
        return _bic(self._num_parameters, self.num_rows, self.log_likelihood)

    @property
    @per_member
    def _num_parameters(self) -> Any:
        if not isinstance(self.params, LatentModel):
            raise NotImplementedError(
                "em.fit cannot tell which of your parameters are free, so it has no BIC or AIC. "
                "For m of them, BIC is `m * log(fit.num_rows) - 2 * fit.log_likelihood`."
            )
        return self.params.num_parameters

    @per_member
    def standard_errors(self, data: Any, **options: Any) -> Any:
        """Each parameter's standard error, from the observed information, shaped like `params`.

        One that is `on_boundary` has NaN, and the rest treat it as known. One held fixed has 0.
        Gaussian, t and regression components give `GaussianErrors`.

        Args:
            data: The data that was fitted.
            **options: The fit's ``mask``, ``covariates``, ``labels``, ``weights`` and ``lengths``.

        Example:
            >>> from fejax.latent import Poisson, mixture
            >>> fit = mixture.fit(jax.random.key(0), [2, 3, 5, 6], 1, family=Poisson())
            >>> print(fit.standard_errors([2, 3, 5, 6]).components.round(3))  # √(rate / rows)
            [[1.]]
        """
        return observed_information.measure(self.params, self.log_likelihood, data, options).errors

    @per_member
    def on_boundary(self, data: Any, **options: Any) -> Any:
        """Whether each parameter is at a limit of its range, or is one that the data cannot see.

        The arguments and the shapes are those of `standard_errors`.
        """
        found = observed_information.measure(self.params, self.log_likelihood, data, options)
        return found.on_boundary


@kernels.jit
def _bic(num_parameters: Array, num_rows: Array, log_likelihood: Array) -> Array:
    return num_parameters * jnp.log(num_rows) - 2 * log_likelihood


def conclude(
    name: str, problem: EMProblem, run: EMRun, origin: Any, max_steps: int, tol: Any
) -> Fit:
    """Take a run to its end, and give its `result`."""
    return result(problem, loop.solve(name, problem, run, max_steps, tol), origin, tol, run.params)


def result(problem: EMProblem, run: EMRun, origin: Any, tol: Any, start: PyTree = None) -> Fit:
    """`finish`, with as little to compile as the call allows."""
    if is_traced((problem, run)):
        return finish(problem, run, origin, None, start)
    # The loop is compiled already, so it can measure the likelihood sooner than a new kernel.
    is_at_one = float(problem.temperature) == 1
    measured = run if is_at_one else loop.measure_at_one(problem, run, tol)
    return host.run(finish, problem.suits_numpy(), problem, run, origin, measured)


@callables.jit
def finish(
    problem: EMProblem,
    run: EMRun,
    origin: Array | None,
    measured: EMRun | None = None,
    start: PyTree = None,
) -> Fit:
    """The result of a run, with its derivatives.

    ``measured`` holds the same parameters' free energy at ``T = 1``, if that is known.
    """
    xp, value = namespace(run.history), run.last.free_energy
    collapsed = problem.collapsed(run.params)
    loss = None if measured is None else measured.last.free_energy
    history = xp.where(xp.arange(len(run.history)) > run.num_steps, value, run.history)
    params, per_row = run.params, (loss, value, history)
    if xp is jnp:
        problem = problem.differentiable(lax.stop_gradient(params))
        params, per_row = _with_derivatives(problem, *lax.stop_gradient((run, per_row)), start)
    totals = [(mean + problem.constant()) * problem.total for mean in per_row]
    answer = problem.whole(params) if origin is None else problem.whole(params).shifted(origin)
    answer, (loss, value, history) = nan_unless(has_answer(run.status), (answer, totals))
    fields = answer, -loss, value, history, problem.total, collapsed
    return Fit(*fields, status=run.status, num_steps=xp.maximum(run.num_steps, 0))


def _with_derivatives(problem: EMProblem, run: EMRun, per_row: tuple, start: PyTree) -> tuple:
    """The parameters; and the loss at ``T = 1``, which may be None, the free energy and history."""
    (loss, value, history), params = per_row, problem.with_derivatives(run.params, start)

    def at_one(problem: EMProblem, params: PyTree) -> Array:
        return problem.free_energy(params, 1.0)

    if loss is None:
        again = partial(at_one, lax.stop_gradient(problem), run.params)
        loss = lax.cond(for_all(problem.temperature == 1), lambda: value, again)
    loss = with_derivatives_of(at_one, loss, problem, params)
    value = as_minimum(_free_energy, value, params, (problem, params))
    # Derivatives are those of the fixed point, which says nothing of the way there.
    history = with_derivatives_of(partial(_unknown, history.shape), history, value)
    is_settled = run.converged | (run.last.distance < _SETTLED)
    params, loss, value = with_derivatives_of(
        nan_unless, (params, loss, value), is_settled, (params, loss, value)
    )
    return params, (loss, value, history)


def _free_energy(minimiser: PyTree, given: tuple[EMProblem, PyTree]) -> Array:
    """For `as_minimum`. The parameters' own movement counts unless they are known to minimise."""
    (problem, params), is_stationary = given, given[0].is_stationary()
    if is_stationary is not True:  # Else left out, since even 0 times their NaN slope is NaN.
        minimiser = jax.tree.map(partial(jnp.where, is_stationary), minimiser, params)
    return problem.free_energy(minimiser, problem.temperature)


def _unknown(shape: tuple[int, ...], value: Array) -> Array:
    return jnp.full(shape, jnp.nan, value.dtype) * value


def best(problem: EMProblem, runs: EMRun, handicaps: Any = 0.0) -> EMRun:
    """The run of least free energy among those that collapsed least, as a collapse is no fit."""
    xp, collapsed = namespace(runs.status), host.each(problem.collapsed, runs.params)
    faults = 0 if collapsed is None else collapsed.sum((1, 2))
    faults = xp.where(has_answer(runs.status), faults, np.iinfo(np.int32).max)
    values = xp.where(faults == faults.min(), runs.last.free_energy + handicaps, np.inf)
    # The first of those that tie, so that rounding does not pick the order of the components.
    least = values.min()
    index = xp.argmax(values <= least + _TIE * jnp.finfo(runs.history.dtype).eps * abs(least))
    return host.rows(runs, index)


def nan_unless(is_valid: Array, tree: PyTree) -> PyTree:
    """``tree``, with NaN in its floating leaves unless it is valid."""

    def check(leaf: Array) -> Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf * inputs.nan_unless(is_valid, leaf.dtype) if is_float else leaf

    return jax.tree.map(check, tree)
