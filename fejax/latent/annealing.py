"""Deterministic annealing (Rose, 1998): follow the least free energy as the temperature falls.

Components that have merged are a fixed point of EM at every temperature, and for learnt
covariances a small nudge does not part them. So at each temperature the most redundant component
is tried as one half of each of the others, and the best outcome is kept.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels, progress
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import is_traced, matmul, positive_or_one
from fejax.core.free_energy import gibbs
from fejax.latent._engine import finishing, fitting, loop, search
from fejax.latent._engine.finishing import Fit
from fejax.latent._engine.fitting import FitRequest
from fejax.latent._engine.latent_model import Statistics
from fejax.latent._engine.loop import EMRun

if TYPE_CHECKING:
    from fejax.latent.mixture import Mixture, MixtureProblem


_NAME = "mixture.anneal"
_POWER_STEPS = 6
# Each is tried as a start, so memory grows as the square of their number times the sample.
_MOST_COMPONENTS = 64


class Annealing(Fit):
    """The `Fit` at the last temperature, and the way there.

    Attributes:
        temperatures: The schedule.
        path: The fit at each temperature, stacked along a first axis.
    """

    temperatures: Array
    path: Fit


def anneal(
    key: Array, request: FitRequest, temperatures: ArrayLike, max_steps: int, tol: ArrayLike
) -> Annealing:
    """`mixture.anneal`, once posed."""
    _, problem, origin, k, *_ = request
    temperatures = inputs.as_non_negative("temperatures", temperatures)
    if np.ndim(temperatures) != 1 or not len(temperatures):
        raise ValueError(
            f"temperatures has shape {np.shape(temperatures)}. Pass a schedule such as "
            "`np.geomspace(10, 1, 20)`."
        )
    max_steps, tol = inputs.as_count("max_steps", max_steps, 0), inputs.as_scalar("tol", tol)
    search.require_size(problem, k, k, _MOST_COMPONENTS)
    sample = search.sampled(key, problem, request.num_rows, k)
    model = _merged(key, sample, k)
    fixed = problem, sample, origin, tol
    if is_traced((problem, model, temperatures, tol)):
        stages = [_follow(key, model, temperatures, fixed, max_steps)]
    else:
        stages = []
        for i in (block.start for block in progress.blocks(len(temperatures), 1, _NAME)):
            model, fit = _stage(key, model, i, temperatures[i], fixed, max_steps)
            stages.append(fit)
    return fitting.reported(request, _join(stages, temperatures))


@kernels.jit
def _join(stages: list[Fit], temperatures: Array) -> Annealing:
    join = jnp.concatenate if stages[0].sweep_shape else jnp.stack
    path = jax.tree.map(lambda *leaves: join(leaves), *stages)
    last = jax.tree.map(lambda leaf: leaf[-1], path)
    return Annealing(**vars(last), temperatures=temperatures, path=path)


@partial(kernels.jit, static_argnames="k")
def _merged(key: Array, sample: MixtureProblem, k: int) -> Mixture:
    key, sample = jax.random.fold_in(key, 0), lax.stop_gradient(sample)
    shares = jnp.tile(sample.weights[:, None] / k, k)
    return sample.equal_mixture(k, sample.family.init(key, sample.columns.T, shares))


@partial(kernels.jit, static_argnames="max_steps")
def _follow(key: Array, model: Mixture, temperatures: Array, fixed: tuple, max_steps: int) -> Fit:
    def stage(model: Mixture, item: tuple[Array, Array]) -> tuple[Mixture, Fit]:
        return _stage(key, model, *item, fixed, max_steps)

    return lax.scan(stage, model, (jnp.arange(len(temperatures)), temperatures))[1]


def _stage(
    key: Array, model: Mixture, index: Any, temperature: Any, fixed: tuple, max_steps: int
) -> tuple[Mixture, Fit]:
    """One temperature: split components for as long as that lowers the free energy, and fit."""
    problem, sample, origin, tol = fixed
    cooled, small = (
        p.replace(**_at(temperature, p.temperature, p.is_valid)) for p in (problem, sample)
    )
    small = lax.stop_gradient(small)

    def try_splits(run: EMRun, count: Any) -> tuple[EMRun, Array]:
        runs, spare = _begin_splits(key, index, count, small, run.params, max_steps)
        return _best_split(small, loop.solve(_NAME, small, runs, max_steps, tol), spare)

    run = loop.while_improving(try_splits, _begin(small, model, max_steps), model.num_components)
    model = small.whole(run.params)
    if sample.weights.size < problem.weights.size:
        run = loop.solve(_NAME, cooled, _begin(cooled, model, max_steps), max_steps, tol)
    return model, finishing.finish(cooled, run, origin)


_begin = kernels.jit(loop.begin, static_argnames="max_steps")


@kernels.jit
def _at(temperature: Array, like: Array, is_valid: Array) -> dict[str, Array]:
    is_valid &= temperature >= 0
    return {"temperature": temperature.astype(like.dtype), "is_valid": is_valid}


@partial(kernels.jit, static_argnames="max_steps")
def _begin_splits(
    key: Array, index: Array, count: Array, problem: MixtureProblem, params: Any, max_steps: int
) -> tuple[EMRun, Array]:
    key = jax.random.fold_in(jax.random.fold_in(key, index + 1), count)
    starts, spare = _splits(key, problem, problem.whole(params))
    return jax.vmap(lambda start: loop.begin(problem, start, max_steps))(starts), spare


@kernels.jit
def _best_split(problem: MixtureProblem, runs: EMRun, spare: Array) -> tuple[EMRun, Array]:
    """The best of the runs, and whether it is lower than where they began."""
    unsplit = runs.last.free_energy[spare]
    margin = jnp.finfo(unsplit.dtype).eps ** 0.8 * jnp.abs(unsplit)
    run = finishing.best(problem, runs, jnp.where(jnp.arange(len(runs)) == spare, 0, margin))
    # Not measured from `unsplit`: merged components may have parted in it by themselves.
    return run, run.last.free_energy < runs.history[spare, 0] - margin


def _splits(key: Array, problem: MixtureProblem, model: Mixture) -> tuple[Mixture, Array]:
    """For each component, the model with that one split; in the spare's own place, no change."""
    data, k = problem.columns.T, model.num_components
    loss, prior = model.joint_loss(problem.columns)
    q = gibbs(loss, problem.temperature, prior, axis=0)
    shares = q * problem.weights
    # Components that have merged have proportional responsibilities; an empty one is spare too.
    overlap = matmul(shares, q.T)
    norms = jnp.sqrt(overlap.diagonal())
    cosines = jnp.where(norms[:, None] < 1e-6, 2, overlap / norms[:, None] / positive_or_one(norms))
    spare, twin = jnp.divmod(jnp.argmax(jnp.where(jnp.eye(k), -1, cosines)), k)
    shares = shares.at[twin].add(shares[spare]).at[spare].set(0)
    features = problem.family.features(data, problem.weights)

    def split(index: Array, direction: Array) -> Mixture:
        share = shares[index]
        deviation = features - matmul(share, features) / positive_or_one(share.sum())

        def toward_principal_axis(_: Any, direction: Array) -> Array:
            direction = matmul(share * matmul(deviation, direction), deviation)
            return direction / positive_or_one(jnp.max(jnp.abs(direction)))

        direction = lax.fori_loop(0, _POWER_STEPS, toward_principal_axis, direction)
        half = jnp.where(matmul(deviation, direction) > 0, share, 0)
        parts = shares.at[index].set(share - half).at[spare].set(half)
        counts, statistics = (
            parts.sum(1),
            problem.family.statistics(model.components, data, parts.T),
        )
        new = model.maximise(Statistics(counts, statistics, {"weights": counts}))
        return jax.tree.map(partial(jnp.where, index == spare), model, new)

    directions = jax.random.normal(key, (k, features.shape[1]), features.dtype)
    return jax.vmap(split)(jnp.arange(k), directions), spare
