"""A whole fit: several starts, the best of them, and what the user is told."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import callables, inputs, kernels, progress
from fejax._base.batching import for_all
from fejax._base.derivatives import by_rule_only, is_perturbed, sparse_jvp, with_derivatives_of
from fejax._base.inputs import PyTree
from fejax._base.platform import on_cpu
from fejax._base.results import per_member
from fejax._base.solver import Solution, Status, has_answer, is_traced
from fejax.latent import loop
from fejax.latent.family import Family
from fejax.latent.gaussian import Gaussian
from fejax.latent.model import Model, Statistics, checked_family

# Up to this many values of scratch, every start runs to the end. Beyond, they are screened.
_SMALL = 2**15
_LONG_PASS = 2**20
SCREENING_STEPS, SCREENING_TOL = 100, 1e-5
_DRAFT_STEPS = 20
# The most values that one kernel computes with no bar, and that starts compute side by side.
_LONGEST_KERNEL, _WIDEST_CPU_STEP, _WIDEST_ACCELERATOR_STEP = 2**31, 2**24, 2**30
# The loop keeps several copies of each start's parameters.
_MOST_PARAMETERS = 2**26
# Free energies that are this many roundings apart are the same.
_TIE = 8
# A fit whose last step is longer than this, in nats per row, is not at a fixed point.
_SETTLED = 1e-7


class CollapseWarning(UserWarning):
    """A component has no spread in some direction, so its density is set by a floor."""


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
        return self._num_parameters * jnp.log(self.num_rows) - 2 * self.log_likelihood

    @property
    @per_member
    def _num_parameters(self) -> Any:
        is_model = isinstance(self.params, Model)
        return self.params.num_parameters if is_model else Family().num_parameters(self.params)


class ModelProblem(loop.Problem):
    """Fitting a `Model` to data.

    Attributes:
        family: The family, prepared for this data.
        columns: The data, with its columns on the first axis.
        weights: The weight of each row. They sum to 1.
    """

    family: Family
    columns: Array
    weights: Array

    most_components: ClassVar[int] = 1024
    """The most for which starts are searched for."""

    def row_work(self, k: int) -> int:
        """About how many values a step computes for each row."""
        return self.family.scratch(k, len(self.columns))

    def work(self, params: Model) -> int:
        k = params.num_components
        return self.weights.size * self.row_work(k) + self.family.parameter_size(
            k, len(self.columns)
        )

    def expect(self, model: Any) -> tuple[Array, Statistics]:
        """The E-step: the free energy and the statistics, per row."""
        raise NotImplementedError

    def sample_size(self, k: int) -> int:
        """The number of rows in `sample`."""
        raise NotImplementedError

    def sample(self, key: Array, k: int) -> Self:
        """A problem that stands for this one and is quick to fit, or this one if it is."""
        raise NotImplementedError

    def starts(self, key: Array, k: int, num_starts: int, indices: Array) -> Any:
        """Stacked models to start from: those at ``indices`` among ``num_starts``."""
        raise NotImplementedError

    def draft_size(self, k: int) -> int | None:
        """The number of components in a `draft`, if starts need one."""
        return None

    def draft(self) -> Self:
        """A freer problem, whose fits show where to start this one."""
        raise NotImplementedError

    def from_drafts(
        self, key: Array, sample: Self, drafts: Any, k: int, indices: Array
    ) -> tuple[Self, Any]:
        """This problem on the rows of its draft's ``sample``, and a start from each fit to that."""
        raise NotImplementedError

    def resume(self, model: Any) -> Any:
        """A start for this problem, from a fit to its `sample`."""
        return model

    def bare(self, params: Model) -> Model:
        return params.replace(family=None)

    def whole(self, params: Model) -> Any:
        return params.replace(family=self.family)

    def step(self, params: Model) -> loop.Step:
        model = self.whole(params)
        free_energy, statistics = self.expect(model)
        update = model.maximise(statistics)
        return loop.Step(free_energy, self.bare(update), update.distance(model, statistics))

    def by_shortcut(self, model: Model, fn: Callable[[Any], Any]) -> Any:
        """``fn(model)``, with the family's shortcut where that is accurate and worth compiling."""
        work = self.weights.size * model.family.scratch(model.num_components, len(self.columns))
        shortcut = model.family.shortcut(model.components) if work > _LONG_PASS else None
        if shortcut is None:
            return fn(model)
        fast = model.replace(family=shortcut[1])
        return lax.cond(for_all(shortcut[0]), lambda: fn(fast), lambda: fn(model))

    def is_stationary(self) -> Any:
        return self.family.is_maximum_likelihood

    def constant(self) -> Any:
        return self.family.constant(len(self.columns))

    def extrapolate(self, new: Model, old: Model, factor: Array) -> Model:
        return self.bare(self.whole(new).extrapolate(old, factor))

    def is_small(self, k: int) -> bool:
        """Whether it is cheaper to fit every start to the end than to compile a second loop."""
        return self.weights.size * self.family.scratch(k, len(self.columns)) <= _SMALL


AnyModel = TypeVar("AnyModel", bound=Model)


def family_and_start(
    family: Any, init: Any, kind: type[AnyModel], k: int, data: Any, counts: Any = None
) -> tuple[Family, AnyModel | None]:
    """The family and the user's start, checked against each other and the data."""
    if init is None:
        if counts is not None and not is_traced((data, counts)) and not counts.all():
            data = (np if inputs.on_host(data) else jnp).where(counts[..., None], data, 0)
        return checked_family(Gaussian() if family is None else family).checked(data), None
    if not isinstance(init, kind):
        raise ValueError(f"init is a {type(init).__name__}. Pass a {kind.__name__}, or None.")
    init = (init if family is None else init.replace(family=family)).checked(data.shape[-1])
    if init.num_components != k:
        raise ValueError(f"init has {init.num_components} components, but {k} were asked for.")
    return init.family, init


def search(
    name: str,
    key: Array,
    problem: ModelProblem,
    init: Model | None,
    origin: Array | None,
    k: int,
    num_starts: int,
    max_steps: int,
    tol: Any,
) -> Fit:
    """Fit from the user's start, or from the best of several."""
    num_starts, max_steps = (
        inputs.as_count("num_starts", num_starts),
        inputs.as_count("max_steps", max_steps, 0),
    )
    tol = inputs.as_scalar("tol", tol)
    if init is not None:
        run = _begin_at(problem, init, origin, max_steps)
        return conclude(name, problem, run, origin, max_steps, tol)
    require_size(problem, k, num_starts, problem.most_components)
    work, size = problem.weights.size * problem.row_work(k) * num_starts, problem.draft_size(k)
    if size or not problem.is_small(k) or work > _WIDEST_CPU_STEP:
        runs = _screened(name, key, problem, k, num_starts)
        # Windows of a sequence cannot tell in which order its states come.
        is_rescored = size is not None and problem.sample_size(size) < problem.weights.size
        run = _begin_at_best(problem, runs, max_steps, is_rescored)
    elif work * max_steps <= _LONGEST_KERNEL:
        return _fit_all(key, problem, origin, tol, k, num_starts, max_steps)
    else:
        _, run = _begin_many(key, problem, np.arange(num_starts), k, num_starts, max_steps)
    return conclude(name, problem, run, origin, max_steps, tol)


def require_size(problem: ModelProblem, k: int, num_starts: int, most_components: int) -> None:
    """Refuse a search that would outgrow its data."""
    if k > most_components:
        raise ValueError(
            f"A search for {k:,} components or states is refused above {most_components:,}. Fit "
            "fewer, or pass `fit` a start as init, such as one with random rows for its means."
        )
    size = problem.family.parameter_size(k, len(problem.columns))
    if size * num_starts > max(_MOST_PARAMETERS, num_starts * problem.columns.size):
        raise ValueError(
            f"{num_starts} starts of {size:,} parameters each are refused above "
            f"{_MOST_PARAMETERS:,} in all. Pass fewer starts or components, diagonal covariances, "
            "or categories that are numbered from 0 with no gaps."
        )


def _screened(name: str, key: Array, problem: ModelProblem, k: int, num_starts: int) -> loop.Run:
    """The starts after some steps on a sample, taken in groups that are small enough."""
    size = problem.draft_size(k) or k

    def screen(indices: Any) -> loop.Run:
        sample, runs = _begin_many(key, problem, indices, size, num_starts, 0, size > k)
        if size > k:
            runs = loop.solve(name, sample, runs, _DRAFT_STEPS, SCREENING_TOL)
            sample, runs = _begin_from_drafts(key, problem, sample, runs.params, indices, k)
        return loop.solve(name, sample, runs, SCREENING_STEPS, SCREENING_TOL)

    most = _WIDEST_CPU_STEP if on_cpu() else _WIDEST_ACCELERATOR_STEP
    fitting = max(most // (problem.sample_size(size) * problem.row_work(size)), 1)
    width = max(math.gcd(n, num_starts) for n in range(1, min(fitting, num_starts) + 1))
    groups = np.arange(num_starts).reshape(-1, width)
    if width == num_starts:
        return screen(groups[0])
    if is_traced((key, problem)):
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), lax.map(screen, groups))
    return _joined([screen(groups[i.start]) for i in progress.blocks(len(groups), 1, name)])


@kernels.jit
def _joined(groups: list[loop.Run]) -> loop.Run:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *groups)


def conclude(
    name: str, problem: loop.Problem, run: loop.Run, origin: Any, max_steps: int, tol: Any
) -> Fit:
    """Take a run to its end, and `finish` it."""
    run = loop.solve(name, problem, run, max_steps, tol)
    if is_traced((problem, run)):
        return finish(problem, run, origin)
    # The loop is compiled already, so it can measure the likelihood sooner than a new kernel.
    is_at_one = float(problem.temperature) == 1
    return finish(
        problem, run, origin, run if is_at_one else loop.measure_at_one(problem, run, tol)
    )


@partial(kernels.jit, static_argnames=("k", "num_starts", "max_steps"))
def _fit_all(
    key: Array,
    problem: ModelProblem,
    origin: Array | None,
    tol: Any,
    k: int,
    num_starts: int,
    max_steps: int,
) -> Fit:
    """A fit too short for a progress bar, as one kernel, which compiles sooner than three."""
    _, runs = _begin_many(key, problem, np.arange(num_starts), k, num_starts, max_steps)
    return finish(problem, loop.advance(problem, runs, max_steps, tol), origin)


@partial(kernels.jit, static_argnames="max_steps")
def _begin_at(problem: ModelProblem, init: Model, origin: Array | None, max_steps: int) -> loop.Run:
    start = init.with_dtype(problem.columns.dtype).replace(family=problem.family)
    problem = problem.replace(is_valid=problem.is_valid & start.is_valid())
    return loop.begin(problem, start.shifted(None if origin is None else -origin), max_steps)


@partial(kernels.jit, static_argnames=("k", "num_starts", "max_steps", "is_draft"))
def _begin_many(
    key: Array,
    problem: ModelProblem,
    indices: Array,
    k: int,
    num_starts: int,
    max_steps: int,
    is_draft: bool = False,
) -> tuple[ModelProblem, loop.Run]:
    problem = lax.stop_gradient(problem.draft() if is_draft else problem)
    sample = (
        problem if problem.is_small(k) else problem.sample(jax.random.fold_in(key, num_starts), k)
    )
    starts = sample.starts(key, k, num_starts, indices)
    return sample, jax.vmap(lambda start: loop.begin(sample, start, max_steps))(starts)


@partial(kernels.jit, static_argnames="k")
def _begin_from_drafts(
    key: Array, problem: ModelProblem, sample: ModelProblem, drafts: Any, indices: Array, k: int
) -> tuple[ModelProblem, loop.Run]:
    sample, starts = lax.stop_gradient(problem).from_drafts(key, sample, drafts, k, indices)
    return sample, jax.vmap(lambda start: loop.begin(sample, start, 0))(starts)


@partial(kernels.jit, static_argnames=("max_steps", "is_rescored"))
def _begin_at_best(
    problem: ModelProblem, runs: loop.Run, max_steps: int, is_rescored: bool
) -> loop.Run:
    def on_all_rows(params: Model) -> Array:
        return problem.free_energy(problem.resume(params), problem.temperature)

    problem = lax.stop_gradient(problem)
    if is_rescored:
        values = lax.map(on_all_rows, runs.params)
        runs = runs.replace(last=runs.last._replace(free_energy=values))
    # Starts that screening cannot tell apart are taken in order.
    chosen = best(problem, runs, SCREENING_TOL * jnp.arange(len(runs.status)))
    return loop.begin(problem, problem.resume(chosen.params), max_steps)


def _collapsed(problem: loop.Problem, params: PyTree) -> Array | None:
    is_model = isinstance(problem, ModelProblem)
    return problem.whole(params).family.collapsed(params.components) if is_model else None


def best(problem: loop.Problem, runs: loop.Run, handicaps: Any = 0.0) -> loop.Run:
    """The run of least free energy among those that collapsed least, as a collapse is no fit."""
    return _best(problem, runs, None, handicaps)[0]


def _best(problem: loop.Problem, runs: loop.Run, extra: PyTree, handicaps: Any = 0.0) -> tuple:
    """The best run, and the same member of its collapses and of ``extra``."""
    collapsed = jax.vmap(partial(_collapsed, problem))(runs.params)
    faults = 0 if collapsed is None else collapsed.sum((1, 2))
    faults = jnp.where(has_answer(runs.status), faults, jnp.iinfo(jnp.int32).max)
    values = jnp.where(faults == faults.min(), runs.last.free_energy + handicaps, jnp.inf)
    # The first of those that tie, so that rounding does not pick the order of the components.
    least = values.min()
    index = jnp.argmax(values <= least + _TIE * jnp.finfo(least.dtype).eps * jnp.abs(least))
    return jax.tree.map(lambda leaf: leaf[index], (runs, collapsed, extra))


@callables.jit
def finish(
    problem: loop.Problem, run: loop.Run, origin: Array | None, measured: loop.Run | None = None
) -> Fit:
    """The result of a run, or of the best of stacked runs, with its derivatives.

    ``measured`` holds the same parameters' free energy at ``T = 1``, if that is known.
    """
    if run.status.ndim:
        run, collapsed, measured = _best(problem, run, measured)
    else:
        collapsed = _collapsed(problem, run.params)
    run = lax.stop_gradient(run)
    problem = problem.differentiable(run.params)
    value, params = run.last.free_energy, problem.with_derivatives(run.params)

    def at_one(problem: loop.Problem, params: PyTree) -> Array:
        return problem.free_energy(params, 1.0)

    if measured is None:
        again = partial(at_one, lax.stop_gradient(problem), run.params)
        loss = lax.cond(for_all(problem.temperature == 1), lambda: value, again)
    else:
        loss = measured.last.free_energy
    loss = with_derivatives_of(at_one, loss, problem, params)
    value = _least_free_energy(value, problem, params)
    is_past_end = jnp.arange(len(run.history)) > run.num_steps
    history = jnp.where(is_past_end, run.last.free_energy, run.history)
    # Derivatives are those of the fixed point, which says nothing of the way there.
    history = with_derivatives_of(partial(_unknown, history.shape), history, value)
    is_settled = run.converged | (run.last.distance < _SETTLED)
    params, loss, value = with_derivatives_of(
        nan_unless, (params, loss, value), is_settled, (params, loss, value)
    )
    totals = [(per_row + problem.constant()) * problem.total for per_row in (loss, value, history)]
    answer = problem.whole(params) if origin is None else problem.whole(params).shifted(origin)
    answer, (loss, value, history) = nan_unless(has_answer(run.status), (answer, totals))
    return Fit(
        answer,
        -loss,
        value,
        history,
        problem.total,
        collapsed,
        status=run.status,
        num_steps=jnp.maximum(run.num_steps, 0),
    )


def _unknown(shape: tuple[int, ...], value: Array) -> Array:
    return jnp.full(shape, jnp.nan, value.dtype) * value


@jax.custom_jvp
def _least_free_energy(value: Array, problem: loop.Problem, params: PyTree) -> Array:
    return by_rule_only(value, problem)


@partial(_least_free_energy.defjvp, symbolic_zeros=True)
def _least_free_energy_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The envelope theorem, where it holds. The parameters still move in a second derivative."""
    (_, problem, params), is_stationary = primals, primals[1].is_stationary()
    held = jax.tree.map(
        lambda t: jnp.where(is_stationary, 0, t) if is_perturbed(t) else t, tangents[2]
    )

    def free_energy(problem: loop.Problem, params: PyTree) -> Array:
        return problem.free_energy(params, problem.temperature)

    change = sparse_jvp(free_energy, (problem, params), (tangents[1], held))
    return _least_free_energy(*primals), change


def nan_unless(is_valid: Array, tree: PyTree) -> PyTree:
    """``tree``, with NaN in its floating leaves unless it is valid."""

    def check(leaf: Array) -> Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf * inputs.nan_unless(is_valid, leaf.dtype) if is_float else leaf

    return jax.tree.map(check, tree)


def explanations(name: str, family: Family) -> dict[Status, Callable[[], str]]:
    """Messages for `report`."""
    message = (
        f"{name} was given values that are not valid, or a start under which the data is "
        f"impossible. {type(family).__name__} takes {family.support}, with no NaN or infinity; "
        "weights and the temperature must not be negative, and some row must count."
    )
    return {Status.INVALID: lambda: message}


def warn_of_collapse(name: str, fit: Fit) -> None:
    """Outside ``jit`` and ``vmap``, say which components and columns collapsed."""
    if fit.collapsed is None or is_traced(fit.collapsed):
        return
    collapsed = np.asarray(fit.collapsed)
    if collapsed.any():
        components, columns = (
            inputs.listed(np.flatnonzero(collapsed.any(axis)).tolist()) for axis in (1, 0)
        )
        is_wide = fit.num_rows <= collapsed.shape[1]
        hint = " The data has no more rows than columns: is it transposed?" if is_wide else ""
        inputs.warn(
            f"{name}: components {components} collapsed in columns {columns}, where their rows are "
            "constant or follow from other columns, so a floor sets the likelihood. Drop such "
            f"columns, fit fewer components, or pass `Gaussian(ridge=...)`.{hint}",
            CollapseWarning,
        )
