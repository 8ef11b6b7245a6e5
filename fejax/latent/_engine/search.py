"""The search over starts: seed them by k-means++ (Arthur and Vassilvitskii, 2007), keep the best.

On small data every start runs to the end. On large data they are screened on a sample.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import kernels, progress
from fejax._base.inputs import PyTree
from fejax._base.numerics import matmul, positive_or_one
from fejax._base.platform import materialised, on_cpu
from fejax._base.sharding import by_shard
from fejax._base.solver import is_traced
from fejax.latent._engine import finishing, loop, partly_known
from fejax.latent._engine.finishing import Fit
from fejax.latent._engine.latent_model import LatentModel, ModelProblem
from fejax.latent._engine.loop import EMRun
from fejax.latent.families.family import Family

# Up to this many values of scratch, every start runs to the end. Beyond, they are screened.
_SMALL = 2**15
SCREENING_STEPS, SCREENING_TOL = 100, 1e-5
_DRAFT_STEPS, _MOST_ROUNDS = 20, 6
# The most values that one kernel computes with no bar, and that starts compute side by side.
_LONGEST_KERNEL, _WIDEST_CPU_STEP, _WIDEST_ACCELERATOR_STEP = 2**31, 2**24, 2**30
# The loop keeps several copies of each start's parameters.
_MOST_PARAMETERS = 2**26
_LLOYD_STEPS = 8
# With this few clusters, some start finds them all without spare seeds.
_FEW, _MOST_SPARES = 3, 32
# Some starts clip the rows to this many spreads from the centre.
_NEAR = 8.0


def from_start(
    name: str, problem: ModelProblem, start: LatentModel, origin: Any, max_steps: int, tol: Any
) -> Fit:
    """Fit from the user's start."""
    run = _begin_at(problem, start, origin, max_steps)
    return finishing.conclude(name, problem, run, origin, max_steps, tol)


def from_best(
    name: str,
    key: Array,
    problem: ModelProblem,
    origin: Any,
    k: int,
    num_starts: int,
    max_steps: int,
    tol: Any,
) -> Fit:
    """Fit from the best of several starts."""
    require_size(problem, k, num_starts, problem.most_components)
    work, size = problem.weights.size * problem.row_work(k) * num_starts, problem.draft_size(k)
    if size or not _is_small(problem, k) or work > _WIDEST_CPU_STEP:
        runs = _screened(name, key, problem, k, num_starts)
        # Windows of a sequence cannot tell in which order its states come.
        is_rescored = size is not None and problem.sample_size(size) < problem.weights.size
        run = _begin_at_best(problem, runs, max_steps, is_rescored)
    elif work * max_steps <= _LONGEST_KERNEL:
        return _fit_all(key, problem, origin, tol, k, num_starts, max_steps)
    else:
        _, run = _begin_many(key, problem, np.arange(num_starts), k, num_starts, max_steps)
    return finishing.conclude(name, problem, run, origin, max_steps, tol)


def _is_small(problem: ModelProblem, k: int) -> bool:
    """Whether it is cheaper to fit every start to the end than to compile a second loop."""
    return problem.weights.size * problem.family.scratch(k, len(problem.columns)) <= _SMALL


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


def _screened(name: str, key: Array, problem: ModelProblem, k: int, num_starts: int) -> EMRun:
    """The starts after some steps on a sample, taken in groups that are small enough."""
    size = problem.draft_size(k) or k

    def screen(indices: Any) -> EMRun:
        sample, runs = _begin_many(key, problem, indices, size, num_starts, 0, size > k)
        if size > k:
            return _split_and_merged(name, key, problem, sample, runs, indices, k)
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


def _split_and_merged(
    name: str, key: Array, problem: Any, draft: Any, drafts: EMRun, indices: Any, k: int
) -> EMRun:
    """Fits from the drafts, and then from drafts of the best fit for as long as that helps."""
    problem = lax.stop_gradient(problem)

    def fits(drafts: EMRun) -> tuple[ModelProblem, EMRun]:
        drafts = loop.solve(name, draft, drafts, _DRAFT_STEPS, SCREENING_TOL)
        sample, runs = _begin_from_drafts(key, problem, draft, drafts.params, indices, k)
        return sample, loop.solve(name, sample, runs, SCREENING_STEPS, SCREENING_TOL)

    def again(runs: EMRun, count: Any) -> tuple[EMRun, Array]:
        size = problem.draft_size(k)
        _, new = fits(_begin_drafts(key, count, sample, draft, runs, indices, size))
        return _better(sample, runs, new)

    sample, runs = fits(drafts)
    return loop.while_improving(again, runs, _MOST_ROUNDS)


@partial(kernels.jit, static_argnames="size")
def _begin_drafts(
    key: Array, count: Array, sample: Any, draft: Any, runs: EMRun, indices: Array, size: int
) -> EMRun:
    key = jax.random.fold_in(jax.random.fold_in(key, 2**31 - 1), count)
    # Even if it collapsed: a state that the data seldom visits does so beside the right others.
    lowest = jnp.nanargmin(runs.last.free_energy)
    starts = sample.redrafted(key, jax.tree.map(lambda a: a[lowest], runs.params), size, indices)
    return jax.vmap(lambda start: loop.begin(draft, start, 0))(starts)


@kernels.jit
def _better(sample: ModelProblem, old: EMRun, new: EMRun) -> tuple[EMRun, Array]:
    """The better of each pair of runs, and whether the best has gained a nat."""
    pairs = jax.tree.map(lambda a, b: jnp.stack([a, b], 1), old, new)
    runs = jax.vmap(partial(finishing.best, sample))(pairs)
    before, after = (finishing.best(sample, some).last.free_energy for some in (old, runs))
    return runs, (before - after) * sample.total > 1


@kernels.jit
def _joined(groups: list[EMRun]) -> EMRun:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *groups)


@partial(kernels.jit, static_argnames=("k", "num_starts", "max_steps"))
def _fit_all(
    key: Array,
    problem: ModelProblem,
    origin: Any,
    tol: Any,
    k: int,
    num_starts: int,
    max_steps: int,
) -> Fit:
    """A fit too short for a progress bar, as one kernel, which compiles sooner than three."""
    _, runs = _begin_many(key, problem, np.arange(num_starts), k, num_starts, max_steps)
    return finishing.finish(problem, loop.advance(problem, runs, max_steps, tol), origin)


@partial(kernels.jit, static_argnames="max_steps")
def _begin_at(
    problem: ModelProblem, init: LatentModel, origin: Array | None, max_steps: int
) -> EMRun:
    start = init.with_dtype(problem.columns.dtype).replace(family=problem.family)
    problem = problem.replace(is_valid=problem.is_valid & start.is_valid())
    return loop.begin(problem, start.shifted(origin, -1), max_steps)


@partial(kernels.jit, static_argnames=("k", "num_starts", "max_steps", "is_draft"))
def _begin_many(
    key: Array,
    problem: ModelProblem,
    indices: Array,
    k: int,
    num_starts: int,
    max_steps: int,
    is_draft: bool = False,
) -> tuple[ModelProblem, EMRun]:
    problem = lax.stop_gradient(problem.draft() if is_draft else problem)
    sample = (
        problem if _is_small(problem, k) else problem.sample(jax.random.fold_in(key, num_starts), k)
    )
    starts = sample.starts(key, k, num_starts, indices)
    return sample, jax.vmap(lambda start: loop.begin(sample, start, max_steps))(starts)


@partial(kernels.jit, static_argnames="k")
def _begin_from_drafts(
    key: Array, problem: ModelProblem, sample: ModelProblem, drafts: Any, indices: Array, k: int
) -> tuple[ModelProblem, EMRun]:
    sample, starts = problem.from_drafts(key, sample, drafts, k, indices)
    return sample, jax.vmap(lambda start: loop.begin(sample, start, 0))(starts)


@partial(kernels.jit, static_argnames=("max_steps", "is_rescored"))
def _begin_at_best(problem: ModelProblem, runs: EMRun, max_steps: int, is_rescored: bool) -> EMRun:
    def on_all_rows(params: LatentModel) -> Array:
        return problem.free_energy(problem.resume(params), problem.temperature)

    problem = lax.stop_gradient(problem)
    if is_rescored:
        values = lax.map(on_all_rows, runs.params)
        runs = runs.replace(last=runs.last._replace(free_energy=values))
    # Starts that screening cannot tell apart are taken in order.
    chosen = finishing.best(problem, runs, SCREENING_TOL * jnp.arange(len(runs.status)))
    return loop.begin(problem, problem.resume(chosen.params), max_steps)


def seeded(
    key: Array,
    family: Family,
    data: Array,
    weights: Array,
    k: int,
    num_starts: int,
    indices: Array,
    order: Array | None = None,
) -> PyTree:
    """Stacked parameters for some of the starts. Clusters are sorted by their mean ``order``."""
    features = family.features(data, weights)
    shape = num_starts, k + min(k, _MOST_SPARES) if k > _FEW else k, 2 + int(math.log(k))
    # XLA compiles a flat draw in a third of the time.
    flat = jax.random.uniform(jax.random.clone(key), (math.prod(shape),), weights.dtype)
    uniforms = materialised(flat).reshape(shape)

    def start(index: Array, uniforms: Array) -> PyTree:
        # Refining makes starts better but more alike, so half go without.
        # A fifth see outliers as close by, since scattered ones would take every seed.
        reach = jnp.where(family.has_location & (index % 5 == 4), _NEAR, jnp.inf)
        near = jnp.clip(features, -reach, reach)
        shares = cluster(
            uniforms, near, weights, k, index % 2 == 0, partly_known.num_active(family)
        )
        if order is not None:
            shares = shares[:, jnp.argsort(matmul(order, shares) / shares.sum(0))]
        return family.init(jax.random.fold_in(key, index), data, shares)

    return jax.vmap(start)(indices, uniforms[indices])


def cluster(
    uniforms: Array,
    features: Array,
    weights: Array,
    k: int,
    is_refined: Array,
    num_active: Any = None,
) -> Array:
    """Weighted assignments ``(rows, k)`` from greedy k-means++; ``uniforms`` is (seeds, trials).

    Refining takes Lloyd's steps. It begins with all the seeds, so that no cluster goes without one,
    and merges the two that are cheapest to join (Ward's rule) until ``k`` are left, or
    ``num_active``, which may be traced.
    """
    slots, columns = jnp.arange(len(uniforms)), features.T
    surplus: Any
    size, surplus, has_spares = k, len(slots) - k, len(slots) > k or num_active is not None
    if num_active is not None:
        k, surplus = num_active, jnp.where(num_active > _FEW, jnp.minimum(num_active, surplus), 0)

    def distances(centres: Array) -> Array:
        return jnp.sum((columns - centres[..., None]) ** 2, 1)

    def add_seed(nearest: Array, uniforms: Array) -> tuple[Array, Array]:
        is_first = jnp.isinf(nearest[0])
        candidates = features[draw(uniforms, weights * jnp.where(is_first, 1, nearest))]
        reached = jnp.minimum(nearest, distances(candidates))
        best = jnp.where(is_first, 0, jnp.argmin(jnp.sum(reached * weights, 1)))
        return reached[best], candidates[best]

    def lloyd(carry: tuple) -> tuple:
        centres, _, steps_left = carry
        count = k + jnp.clip(steps_left - _LLOYD_STEPS // 2, 0, surplus)
        squares = distances(centres)
        squares = jnp.where(slots[:, None] < count, squares, jnp.inf) if has_spares else squares
        # Seeds that coincide share their rows, so that neither is empty.
        is_nearest = squares == jnp.min(squares, 0)
        shares = is_nearest * (weights / jnp.sum(is_nearest, 0))
        totals = jnp.sum(shares, 1, keepdims=True)
        centres = jnp.where(totals > 0, matmul(shares, features) / positive_or_one(totals), centres)
        if has_spares:
            is_merging = (count > k) & (steps_left - _LLOYD_STEPS // 2 <= surplus)
            centres = jnp.where(is_merging, _merged(centres, totals[:, 0], count), centres)
        return centres, shares[:size], steps_left - 1

    _, seeds = lax.scan(add_seed, jnp.full_like(weights, jnp.inf), uniforms)
    steps = jnp.where(is_refined, _LLOYD_STEPS + surplus, 0)
    start = seeds, jnp.zeros((size, len(weights)), weights.dtype), steps
    return lax.while_loop(lambda carry: carry[2] >= 0, lloyd, start)[1].T


def _merged(centres: Array, totals: Array, count: Array) -> Array:
    """The first ``count`` centres, in one slot fewer."""
    slots, pairs = jnp.arange(len(centres)), positive_or_one(totals[:, None] + totals)
    costs = totals[:, None] * totals / pairs * jnp.sum((centres[:, None] - centres) ** 2, -1)
    is_pair = (slots[:, None] < slots) & (slots < count)
    i, j = jnp.divmod(jnp.argmin(jnp.where(is_pair, costs, jnp.inf)), len(slots))
    joined = centres[i] + totals[j] / pairs[i, j] * (centres[j] - centres[i])
    return centres.at[j].set(centres[count - 1]).at[i].set(joined)


def stratified(key: Array, weights: Array, size: int) -> Array:
    """``size`` indices, one from each equal share of the weight."""
    return draw((jnp.arange(size) + jax.random.uniform(key, (size,))) / size, weights)


def draw(uniforms: Array, weights: Array) -> Array:
    """Indices with probabilities in proportion to ``weights``."""
    cumulative = by_shard(jnp.cumsum, weights)
    ends = jnp.cumsum(cumulative[:, -1])
    within = uniforms * ends[-1] - (ends - cumulative[:, -1])[:, None]
    method = "compare_all" if uniforms.size <= 16 else "scan"
    indices = jax.vmap(partial(jnp.searchsorted, side="right", method=method))(cumulative, within)
    indices = indices.sum(0)
    # Rounding in the sum can land on a row of no weight, or past the end.
    indices = jnp.minimum(indices, len(weights) - 1)
    return jnp.where(weights[indices] > 0, indices, jnp.argmax(weights))
