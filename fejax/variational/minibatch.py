"""Variational inference by stochastic gradients, for large data and for network weights.

``J(q) = E_q[Σ_rows L] + T·D(q)`` is estimated on a random batch of rows and a mirrored pair of
reparameterised draws (Titsias and Lázaro-Gredilla 2014; Blundell et al. 2015).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from optax.tree import where

from fejax._base import callables, inputs, kernels, training
from fejax._base.blocks import blocked_sum
from fejax._base.callables import Traced, trace
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.numerics import matmul
from fejax._base.sharding import fits_on_any_mesh, num_shards
from fejax._base.solver import Status, first_status, has_answer, report
from fejax._base.streams import as_seed
from fejax.core.bounds import elbo_of_draws
from fejax.core.gaussian import FullGaussian, Gaussian
from fejax.core.penalties import KL
from fejax.variational import families, modes, natural
from fejax.variational.constraints import is_constrained
from fejax.variational.families import Diagonal, Full
from fejax.variational.posterior import Approximation
from fejax.variational.target import Target, as_gaussian, pose

_SAMPLE_ROWS, _PILOT_STEPS = 4096, 40
_PAIRS_FOR_RESULT = 16
_PAIRS_FOR_MOMENTS = 256


class MinibatchPosterior(Approximation):
    """The result of `fit_minibatch`. It has converged if no lower free energy is in sight.

    Attributes:
        q: The distribution of the parameters, as in `Posterior`.
        free_energy: ``E_q[L] + T·D(q)`` on all the data, from a few draws.
        free_energy_error: The standard error of the loss's part, at most.
        history: Its minibatch estimate at each step.
    """

    free_energy: Array
    free_energy_error: Array
    history: Array


@fits_on_any_mesh
def fit_minibatch(
    key: Array,
    loss: Callable[..., Array],
    init: PyTree,
    data: PyTree,
    temperature: ArrayLike = 1.0,
    prior: Any = None,
    *,
    args: tuple = (),
    family: str | None = None,
    rank: int | None = None,
    transform: PyTree = None,
    penalty: Any = KL(),
    optimizer: optax.GradientTransformation | None = None,
    init_scale: float = 0.01,
    batch_size: int = 256,
    num_steps: int = 5000,
) -> MinibatchPosterior:
    """`fit`, for a loss that is a sum over the rows of ``data``, by steps on random batches.

    Each step takes a mirrored pair of draws. With the default optimiser, under KL and up to 256
    parameters, a pilot fit to a sample of the rows gives the start and the units of the steps, so
    the features need no centring or scaling.

    Args:
        key: A PRNG key.
        loss: ``loss(params, batch, *args)``: a vector with the loss of each row.
        init: A first guess of the parameters, such as a Flax module's.
        data: A pytree of arrays that have one row for each example.
        temperature: One finite number above 0.
        prior: As in `fit`.
        args: Further arguments of ``loss``.
        family: As in `fit`.
        rank: As in `fit`.
        transform: As in `fit`.
        penalty: As in `fit`.
        optimizer: Any optax optimiser. The default is Adam, with a rate that falls from 0.02 to 0,
            and steps in proportion to any mean above 1.
        init_scale: The standard deviation of the first Gaussian, where no pilot fit gives it.
        batch_size: The rows in a step.
        num_steps: The number of steps.
    """
    key, temperature = inputs.as_key(key), inputs.as_one_temperature(temperature)
    if not callable(loss):
        raise ValueError(f"loss must be a function of rows, but is a {type(loss).__name__}.")
    data = training.as_table("data", data)
    num_rows = len(jax.tree.leaves(data)[0])
    batch_size = min(inputs.as_count("batch_size", batch_size), num_rows)
    init_scale = inputs.as_array("init_scale", init_scale)
    inputs.require("init_scale", init_scale, lambda s: s > 0, "is not allowed. Pass one above 0.")
    options = {"family": family, "rank": rank, "transform": transform, "penalty": penalty}
    # Everything but the data: the space, the family and the penalty.
    target = pose(lambda params: jnp.zeros(()), init, temperature, prior, **options)
    # A number on the host would become part of the compiled step.
    target, space = target.replace(temperature=jnp.asarray(target.temperature)), target.space

    def total_loss(point: Array, batch: PyTree, *args: Any) -> Array:
        rows, values = len(jax.tree.leaves(batch)[0]), loss(space.constrain(point)[0], batch, *args)
        if jnp.shape(values) != (rows,):
            raise ValueError(
                f"loss returns shape {jnp.shape(values)} for a batch of {rows} rows. Return one "
                "value for each row, with no sum or mean over them."
            )
        return jnp.sum(values, dtype=point.dtype)

    def traced_for(rows: int) -> Traced:
        batch = jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), data)
        return trace("loss", total_loss, space.flat, batch, args=args)

    left_over = (num_rows // num_shards(data, num_rows) - 1) % batch_size + 1
    # A user's optimiser has rates in the parameters' own units, and the pilot's solver needs KL.
    is_default = optimizer is None and target.penalty is None
    sample_rows = min(_SAMPLE_ROWS, num_rows) if is_default else batch_size
    losses = {rows: traced_for(rows) for rows in {batch_size, left_over, sample_rows}}
    target, losses, data = undifferentiated("fit_minibatch", (target, losses, data))
    is_plain = target.penalty is None and not is_constrained(space.transforms)
    gaussian = as_gaussian(prior, space.start) if is_plain else None

    init_key, train_key, result_key, sample_key, pilot_key = jax.random.split(key, 5)
    seed = as_seed(init_key)
    first = families.around(seed, target.family, target.columns, space.flat_start(), init_scale)
    sampled = _on_sample(sample_key, target, losses[sample_rows], data) if is_default else None
    frame = None
    if sampled is not None and space.flat.size <= families.LARGEST_FULL_BY_DEFAULT:
        frame, first = _pilot(pilot_key, sampled, first)

    def objective(whitened: Diagonal, _: None, key: Array, batch: PyTree) -> tuple[Array, Any]:
        q = _placed(whitened, frame)
        deviation = q.deviations(jax.random.normal(key, (1, q.noise_size), q.mean.dtype))
        points = q.mean + jnp.concatenate([deviation, -deviation])
        # Per row, so that an optimiser's rate means the same for any amount of data.
        row_loss = jax.vmap(losses[batch_size], (0, None))(points, batch) / batch_size
        divergence = _divergence(target, gaussian, q, points) / num_rows
        return -elbo_of_draws(-row_loss, divergence, target.temperature), (None, None)

    optimizer = optimizer or _default_optimizer(num_steps)
    run = training.train(
        training.init(train_key, first, optimizer),
        objective,
        optimizer,
        data,
        num_steps=num_steps,
        batch_size=batch_size,
        description="fit_minibatch",
    )
    result = _conclude(result_key, run, frame, target, sampled, gaussian, losses, data, batch_size)
    advice = training.advice("fit_minibatch")
    advice[Status.MAX_STEPS] = lambda: (
        "fit_minibatch ended with its free energy still falling. Raise num_steps, or centre and "
        "scale the features."
    )
    return report("fit_minibatch", result, advice)


def _on_sample(key: Array, target: Target, loss: Traced, data: PyTree) -> Target:
    """The target, with a sample of the rows weighted to stand for them all."""
    sample = _draw_sample(key, data, _SAMPLE_ROWS)
    weight = max(len(jax.tree.leaves(data)[0]) / _SAMPLE_ROWS, 1.0)

    def terms(point: Array) -> tuple[Array, Array]:
        return weight * loss(point, sample), target.terms(point)[1]

    return target.replace(terms=trace("loss", terms, target.space.flat))


_draw_sample = kernels.jit(training.draw_batch, static_argnames="batch_size")


class _Frame(NamedTuple):
    """A pilot's mean and Cholesky factor, and its log conditional spreads: the best diagonal's."""

    mean: Array
    root: Array
    log_scale: Array


@callables.jit
def _pilot(key: Array, target: Target, first: Diagonal) -> tuple[_Frame, Diagonal]:
    """A full Gaussian from a sample of the rows, and the first ``q`` in its whitened coordinates.

    Adam scales each coordinate alone, and so stalls on a ridge while its loss looks level. If the
    sample does not pin the parameters down, the frame is the identity and ``first`` stays.
    """
    (solver_key, factor_key), size = jax.random.split(key), first.mean.size
    full = target.replace(family=Full, columns=size)
    state = lax.while_loop(
        lambda state: state.is_searching & (state.num_steps < _PILOT_STEPS),
        partial(natural.step, target=full),
        natural.init(solver_key, full),
    )
    pilot, zeros = state.q.gaussian(), jnp.zeros_like(first.mean)
    identity = jnp.eye(size, dtype=zeros.dtype)
    precisions = jnp.sum(pilot.whiten(identity) ** 2, 1)
    frame = _Frame(pilot.mean, pilot.scale_tril, -jnp.log(precisions) / 2)
    unit = families.around(as_seed(factor_key), target.family, target.columns, zeros, 1.0)
    is_usable = ~state.is_searching & jnp.isfinite(state.value + precisions.sum())
    return where(is_usable, (frame, unit), (_Frame(zeros, identity, zeros), first))


def _placed(q: Diagonal, frame: _Frame | None) -> Diagonal:
    """The member of the family whose coordinates in ``frame`` are ``q``."""
    if frame is None:
        return q
    mean, root = frame.mean + matmul(frame.root, q.mean), frame.root
    if isinstance(q, Full):
        return Full.of(FullGaussian(mean, matmul(root, q.gaussian().scale_tril)))
    mixing = jax.tree.map(partial(matmul, root), q.mixing)
    return q.replace(mean=mean, log_scale=q.log_scale + frame.log_scale, mixing=mixing)


def _default_optimizer(num_steps: int) -> optax.GradientTransformation:
    def in_proportion(updates: Any, q: Any) -> Diagonal:
        # Adam's steps have a fixed length, and would never reach a mean in the thousands.
        mean = updates.mean * jnp.maximum(jnp.abs(q.mean), 1)
        # A row of the mixing moves as a whole by about as much as its scale does.
        unit = 1 if isinstance(q, families.Full) else q.gaussian().flat_stddev()[:, None]
        mixing = jax.tree.map(lambda change: change * unit / q.columns**0.5, updates.mixing)
        return updates.replace(mean=mean, mixing=mixing)

    return optax.chain(training.default_optimizer(0.02, num_steps), optax.stateless(in_proportion))


def _divergence(target: Target, prior: Gaussian | None, q: Diagonal, points: Array) -> Array:
    """``D(q)``: exact for a Gaussian prior, and otherwise with the log prior sampled."""
    if prior is not None:
        return families.structured(q.gaussian(), target.space.unravel).kl_divergence(prior)
    return jnp.mean(jax.vmap(target.integrand)(points)) + target.regulariser(q)


@partial(callables.jit, static_argnames="batch_size")
def _conclude(
    key: Array,
    run: training.Training,
    frame: _Frame | None,
    target: Target,
    sampled: Target | None,
    prior: Gaussian | None,
    losses: dict[int, Traced],
    data: PyTree,
    batch_size: int,
) -> MinibatchPosterior:
    factor = inputs.nan_unless(has_answer(run.status) & (target.temperature > 0), run.losses.dtype)
    q = optax.tree.scale(factor, _placed(lax.stop_gradient(run.state.params), frame))
    points_key, moments_key = jax.random.split(key)
    points = q.mean + q.deviations(families.matched_noise(points_key, q, _PAIRS_FOR_RESULT))

    # A level loss proves nothing on a ridge, so q must also beat a copy that L-BFGS has moved.
    shifts = [0] if sampled is None else [0, modes.downhill(sampled, q) - q.mean]

    def loss_of_each_draw(batch: PyTree) -> Array:
        loss = jax.vmap(losses[len(jax.tree.leaves(batch)[0])], (0, None))
        return loss(jnp.concatenate([points + shift for shift in shifts]), batch)

    totals = blocked_sum(loss_of_each_draw, data, rows=batch_size)
    totals = totals.reshape(len(shifts), 2, -1).mean(1)
    copies = ((q.replace(mean=q.mean + shift), points + shift) for shift in shifts)
    divergences = [_divergence(target, prior, *copy) for copy in copies]
    values = -elbo_of_draws(-totals, jnp.stack(divergences)[:, None], target.temperature)
    # Allow a nat for each parameter for the noise of the batches, and a little for rounding.
    allowed = target.temperature * max(q.mean.size, 4) + 1e-5 * jnp.abs(values[0])
    is_beaten = run.converged & (values[-1] < values[0] - allowed)
    noise = jax.random.normal(moments_key, (_PAIRS_FOR_MOMENTS, q.mean.size), q.mean.dtype)
    return MinibatchPosterior(
        target.space.distribution(q.gaussian(), noise),
        values[0],
        totals[0].std(ddof=1) / totals.shape[1] ** 0.5,
        run.losses * len(jax.tree.leaves(data)[0]),
        status=first_status((is_beaten, Status.MAX_STEPS), default=run.status),
        num_steps=run.num_steps,
    )
