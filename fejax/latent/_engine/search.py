"""The search over starts: take each some way, and keep the best.

On small data the best run goes on from where it was. On large data starts are screened on a sample,
and the best begins again on all the rows.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import host, kernels, progress
from fejax._base.numerics import is_traced, namespace, without_gradient
from fejax._base.platform import on_cpu
from fejax._base.solver import Status
from fejax.latent._engine import finishing, loop
from fejax.latent._engine.finishing import Fit
from fejax.latent._engine.latent_model import LatentModel, ModelProblem
from fejax.latent._engine.loop import EMRun

# Up to this many values of scratch, screening has no step limit and takes no sample.
_SMALL = 2**15
SCREENING_STEPS, SCREENING_TOL = 100, 1e-5
_DRAFT_STEPS, _MOST_ROUNDS = 20, 6
# The most values that starts compute side by side.
_WIDEST_CPU_STEP, _WIDEST_ACCELERATOR_STEP = 2**24, 2**30
# The loop keeps several copies of each start's parameters.
_MOST_PARAMETERS = 2**26


def from_start(
    name: str, problem: ModelProblem, start: LatentModel, origin: Any, max_steps: int, tol: Any
) -> Fit:
    """Fit from the user's start."""
    run = _begin_at(problem, start, origin, max_steps)
    return finishing.conclude(name, problem, run, origin, max_steps, tol)


class Search(NamedTuple):
    """The sizes of a search. Only those before padding may decide anything that changes its result.

    Attributes:
        num_rows: The problem's rows, before padding.
        k: The number of components, likewise.
        slots: The number of components, with spares.
    """

    num_rows: int
    k: int
    slots: int
    num_starts: int
    max_steps: int


def from_best(
    name: str, key: Array, problem: ModelProblem, origin: Any, sizes: Search, tol: Any
) -> Fit:
    """Fit from the best of several starts."""
    num_rows, k, slots, num_starts, max_steps = sizes
    require_size(problem, k, num_starts, problem.most_components)
    is_drafted = problem.draft_size(k) is not None
    is_wide = num_rows * problem.row_work(k) * num_starts > _WIDEST_CPU_STEP
    if is_drafted or is_wide or not _is_small(problem, num_rows, k):
        sample = sampled(key, problem, num_rows, problem.draft_size(k) or k, is_drafted)
        runs = _screened(name, key, problem, sample, sizes)
        # Windows of a sequence cannot tell in which order its states come.
        is_rescored = is_drafted and sample.weights.size < problem.weights.size
        run = host.run(_begin_at_best, problem.suits_numpy(), problem, runs, max_steps, is_rescored)
    else:
        runs = _begin(key, problem, np.arange(num_starts), slots, sizes)
        run = _raced(name, without_gradient(problem), runs, max_steps, tol)
        return finishing.result(problem, run, origin, tol)
    return finishing.conclude(name, problem, run, origin, max_steps, tol)


def _raced(name: str, problem: ModelProblem, runs: EMRun, max_steps: int, tol: Any) -> EMRun:
    """The run that leads when all have met the screening tolerance, taken on to its end."""

    def lap(runs: EMRun, stop: Any) -> tuple[EMRun, EMRun]:
        runs = loop.solve(name, problem, runs, max_steps, stop)
        return host.run(_leader, problem.suits_numpy(), problem, runs, stop > tol)

    rough = host.where((tol > 0) & (tol < SCREENING_TOL), SCREENING_TOL, tol)
    if not is_traced((problem, runs, tol)):
        return lap(lap(runs, rough)[0], tol)[1]
    tol = jnp.asarray(without_gradient(tol), runs.history.dtype)
    return host.rows(lax.scan(lap, runs, jnp.array([rough, tol], tol.dtype))[1], -1)


@kernels.jit
def _leader(problem: ModelProblem, runs: EMRun, goes_on: Any) -> tuple[EMRun, EMRun]:
    """The best run in a stack of the same size, so that one loop serves both laps; and alone."""
    xp, run = namespace(runs.status), finishing.best(problem, runs, _in_order(runs))
    run = host.with_status(run, run.converged & goes_on, Status.RUNNING)
    status = xp.where(np.arange(len(runs)) == 0, run.status, np.int32(Status.INVALID))
    return jax.tree.map(xp.full_like, runs, run).replace(status=status), run


def _in_order(runs: EMRun) -> np.ndarray:
    """Handicaps, by which starts that screening cannot tell apart are taken in order."""
    return SCREENING_TOL * np.arange(len(runs), dtype=np.float32)


def _is_small(problem: ModelProblem, num_rows: int, k: int) -> bool:
    """Whether it is cheap to fit every start to all the rows."""
    return num_rows * problem.family.scratch(k, len(problem.columns)) <= _SMALL


def sampled(key: Array, problem: Any, num_rows: int, k: int, is_draft: bool = False) -> Any:
    """The problem, or its draft, on a sample of its rows if it has many."""
    size = problem.sample_size(k)
    size = None if num_rows <= 2 * size or _is_small(problem, num_rows, k) else size
    if not (size or is_draft):
        return problem
    return host.run(_sampled, problem.steps_suit_numpy(k), key, problem, size, is_draft)


@partial(kernels.jit, static_argnames=("size", "is_draft"))
def _sampled(key: Array, problem: ModelProblem, size: int | None, is_draft: bool) -> ModelProblem:
    problem = without_gradient(problem.draft() if is_draft else problem)
    seed = namespace(problem.weights).asarray(jax.random.key_data(key))
    return problem.sample(seed, size) if size else problem


def require_size(problem: ModelProblem, k: int, num_starts: int, most_components: int) -> None:
    """Refuse a search that would outgrow its data."""
    if k > most_components:
        raise ValueError(
            f"A search for {k:,} components or states is refused above {most_components:,}. Fit "
            "fewer, or pass `fit` a start as init, such as one with random rows for its means."
        )
    size = problem.family._parameter_size(k, len(problem.columns))
    if size * num_starts > max(_MOST_PARAMETERS, num_starts * problem.columns.size):
        raise ValueError(
            f"{num_starts} starts of {size:,} parameters each are refused above "
            f"{_MOST_PARAMETERS:,} in all. Pass fewer starts or components, diagonal covariances, "
            "or fewer categories."
        )


def _screened(name: str, key: Array, problem: ModelProblem, sample: Any, sizes: Search) -> EMRun:
    """The starts after some steps on the sample, taken in groups that are small enough."""
    num_starts, size = sizes.num_starts, problem.draft_size(sizes.k) or sizes.slots

    def screen(indices: Any) -> EMRun:
        runs = _begin(key, sample, indices, size, sizes)
        if problem.draft_size(sizes.k):
            return _split_and_merged(name, key, problem, sample, runs, indices, sizes)
        return loop.solve(name, sample, runs, SCREENING_STEPS, SCREENING_TOL)

    most = _WIDEST_CPU_STEP if on_cpu() else _WIDEST_ACCELERATOR_STEP
    fitting = max(most // (sample.weights.size * problem.row_work(size)), 1)
    width = max(math.gcd(n, num_starts) for n in range(1, min(fitting, num_starts) + 1))
    groups = np.arange(num_starts).reshape(-1, width)
    if width == num_starts:
        return screen(groups[0])
    if is_traced((key, problem)):
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), lax.map(screen, groups))
    runs = [screen(groups[i.start]) for i in progress.blocks(len(groups), 1, name)]
    return host.run(_joined, problem.suits_numpy(), runs)


def _split_and_merged(
    name: str, key: Array, problem: Any, draft: Any, drafts: EMRun, indices: Any, sizes: Search
) -> EMRun:
    """Fits from the drafts, and then from drafts of the best fit for as long as that helps."""
    problem, k, max_steps = without_gradient(problem), sizes.k, sizes.max_steps

    def fits(drafts: EMRun) -> tuple[ModelProblem, EMRun]:
        drafts = loop.solve(name, draft, drafts, _DRAFT_STEPS, SCREENING_TOL)
        sample, runs = _begin_from_drafts(key, problem, draft, drafts.params, indices, k, max_steps)
        return sample, loop.solve(name, sample, runs, SCREENING_STEPS, SCREENING_TOL)

    def again(runs: EMRun, count: Any) -> tuple[EMRun, Array]:
        size = problem.draft_size(k)
        _, new = fits(_begin_drafts(key, count, sample, draft, runs, indices, size, max_steps))
        return _better(sample, runs, new)

    sample, runs = fits(drafts)
    return loop.while_improving(again, runs, _MOST_ROUNDS)


@partial(kernels.jit, static_argnames=("size", "max_steps"))
def _begin_drafts(
    key: Array,
    count: Array,
    sample: Any,
    draft: Any,
    runs: EMRun,
    indices: Array,
    size: int,
    max_steps: int,
) -> EMRun:
    key = jax.random.fold_in(jax.random.fold_in(key, 2**31 - 1), count)
    # Even if it collapsed: a state that the data seldom visits does so beside the right others.
    lowest = jnp.nanargmin(runs.last.free_energy)
    starts = sample.redrafted(key, host.rows(runs.params, lowest), size, indices)
    return jax.vmap(lambda start: loop.begin(draft, start, max_steps))(starts)


@kernels.jit
def _better(sample: ModelProblem, old: EMRun, new: EMRun) -> tuple[EMRun, Array]:
    """The better of each pair of runs, and whether the best has gained a nat."""
    pairs = jax.tree.map(lambda a, b: jnp.stack([a, b], 1), old, new)
    runs = jax.vmap(partial(finishing.best, sample))(pairs)
    before, after = (finishing.best(sample, some).last.free_energy for some in (old, runs))
    return runs, (before - after) * sample.total > 1


@kernels.jit
def _joined(groups: list[EMRun]) -> EMRun:
    return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves), *groups)


@partial(kernels.jit, static_argnames="max_steps")
def _begin_at(
    problem: ModelProblem, init: LatentModel, origin: Array | None, max_steps: int
) -> EMRun:
    start = init.with_dtype(problem.columns.dtype).replace(family=problem.family)
    problem = problem.replace(is_valid=problem.is_valid & start.is_valid())
    return loop.begin(problem, start.shifted(origin, -1), max_steps)


def _begin(key: Array, problem: ModelProblem, indices: Any, size: int, sizes: Search) -> EMRun:
    # Screening keeps a history as long as the fit's, so that one kernel can serve both.
    settings = size, sizes.num_starts, sizes.max_steps
    return host.run(_begin_many, problem.suits_numpy(size), key, problem, indices, *settings)


@partial(kernels.jit, static_argnames=("k", "num_starts", "max_steps"))
def _begin_many(
    key: Array, problem: ModelProblem, indices: Array, k: int, num_starts: int, max_steps: int
) -> EMRun:
    problem = without_gradient(problem)
    starts = problem.starts(key, k, num_starts, indices)
    return host.each(lambda start: loop.begin(problem, start, max_steps), starts)


@partial(kernels.jit, static_argnames=("k", "max_steps"))
def _begin_from_drafts(
    key: Array,
    problem: ModelProblem,
    sample: ModelProblem,
    drafts: Any,
    indices: Array,
    k: int,
    max_steps: int,
) -> tuple[ModelProblem, EMRun]:
    sample, starts = problem.from_drafts(key, sample, drafts, k, indices)
    return sample, jax.vmap(lambda start: loop.begin(sample, start, max_steps))(starts)


@partial(kernels.jit, static_argnames=("max_steps", "is_rescored"))
def _begin_at_best(problem: ModelProblem, runs: EMRun, max_steps: int, is_rescored: bool) -> EMRun:
    def on_all_rows(params: LatentModel) -> Array:
        return problem.free_energy(problem.resume(params), problem.temperature)

    problem = without_gradient(problem)
    if is_rescored:
        values = lax.map(on_all_rows, runs.params)
        runs = runs.replace(last=runs.last._replace(free_energy=values))
    chosen = finishing.best(problem, runs, _in_order(runs))
    return loop.begin(problem, problem.resume(chosen.params), max_steps)
