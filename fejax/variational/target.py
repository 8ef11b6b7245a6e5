"""A user's problem as the Gibbs distribution ``prior·exp(−loss/T)`` of one unconstrained vector.

`pose` traces the loss and the prior once, and every solver sees only the `Target` that it returns.

A prior is a distribution with ``log_prob``, fejax's or NumPyro's; a pytree of them with the keys of
the parameters; or a function that gives the log density. A distribution over arrays applies to each
array below it, and is broadcast.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import block_diag

from fejax._base import callables, host, inputs, linalg, padding, progress
from fejax._base.callables import Traced, trace, trace_scalar
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.numerics import is_traced, namespace
from fejax._base.platform import block_rows
from fejax._base.records import Record, static
from fejax._base.rows import map_rows
from fejax._base.streams import nth_key
from fejax.core.gaussian import DiagonalGaussian, FullGaussian, Gaussian
from fejax.core.penalties import KL, Penalty
from fejax.variational import constraints, families
from fejax.variational.families import Diagonal
from fejax.variational.numpyro_model import NumPyroModel

# With this many points at once, the matrix products in a loss run at full speed.
_FULL_BATCH = 32
# A direct call takes any number of points in blocks of one size, which compiles once.
_LARGEST_BLOCK, _MANY_POINTS = 512, 4096


class Space(Record):
    """The parameters' own structure.

    Attributes:
        start: The first guess, unconstrained.
        transforms: The transform, or ``None``, of each leaf; or a model's `Traced` map of them all.
    """

    start: PyTree
    transforms: Any

    def flat_start(self, xp: Any = jnp) -> Array:
        return xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(self.start)])

    def unravel(self, point: Array) -> PyTree:
        leaves, structure = jax.tree.flatten(self.start)
        ends = np.cumsum([leaf.size for leaf in leaves[:-1]])
        parts = namespace(point).split(point, ends) if leaves[1:] else [point]
        shaped = [x.reshape(y.shape) for x, y in zip(parts, leaves, strict=True)]
        return jax.tree.unflatten(structure, shaped)

    def constrain(self, point: Array) -> tuple[PyTree, Array | float]:
        """The parameters at a flat point, and the logarithm of the Jacobian's determinant."""
        return constraints.constrain(self.transforms, self.unravel(point))

    def distribution(self, q: Gaussian, noise: Array) -> Gaussian | constraints.Transformed:
        """A Gaussian over the flat vector, as a distribution of the user's parameters."""
        base = families.structured(q, self.unravel)
        return constraints.push_forward(base, self.transforms, noise)

    @property
    def flat(self) -> jax.ShapeDtypeStruct:
        leaves = jax.tree.leaves(self.start)
        return jax.ShapeDtypeStruct((sum(leaf.size for leaf in leaves),), leaves[0].dtype)


class Target(Record):
    """What `pose` returns, and the solvers' ``step`` takes.

    Attributes:
        space: The parameters' structure and first guess.
        terms: At a flat point, the loss, and the log prior with the transforms' Jacobian.
        temperature: ``T``.
        penalty: ``D``, or ``None`` for KL.
        draw: A flat point from the prior, for a raw seed; NaN where the prior cannot be sampled.
        family: The class of the family.
        columns: The number of columns of the family's ``mixing``.
    """

    space: Space
    terms: Traced
    temperature: Array
    penalty: Traced | None
    draw: Traced
    family: type[Diagonal] = static()
    columns: int = static()

    def energy(self, point: Array) -> Array:
        """Minus the log density, up to a constant, of the Gibbs posterior ``p·exp(−L/T)``."""
        loss, log_prior = self.terms(point)
        return loss / self.temperature - log_prior

    def shown(self, point: Array) -> PyTree:
        """What users see of a flat point: constrained parameters, and any deterministic sites."""
        return self.space.constrain(point)[0]

    def integrand(self, point: Array) -> Array:
        """The part of ``J/T`` that is an expectation under ``q``."""
        return (
            self.energy(point) if self.penalty is None else self.terms(point)[0] / self.temperature
        )

    def regulariser(self, q: Diagonal) -> Array:
        """The rest of ``J/T``."""
        return -q.gaussian().entropy() if self.penalty is None else self.penalty(q)

    @property
    def width(self) -> int:
        """The size of the largest array that the loss makes at one point."""
        return self.terms.program.width

    @property
    def work(self) -> int:
        """About how many values a step of a solver computes."""
        size = self.space.flat.size
        points = 32 + (2 * size if self.family is families.Full else 0)
        return points * self.width + size * (32 + self.columns) * (1 + self.columns)

    @property
    def batch_size(self) -> int:
        """How many points at once the loss's scratch memory allows."""
        # A batch shares the reading of the data, so its scratch may be about as large as they are.
        data = max(map(np.size, jax.tree.leaves(self.terms)), default=0)
        least = min(max(data // self.width, 2), _FULL_BATCH)
        return 2 * max(block_rows(1) // self.width, least)

    def map(self, fn: Callable[[Array], Any], points: Array) -> Any:
        """``vmap(fn)(points)``, in batches small enough for the loss's scratch memory."""
        return map_rows(fn, points, self.batch_size)

    def _block_rows(self, most: int) -> int:
        return min(1 << max(self.batch_size, 2 * _FULL_BATCH).bit_length() - 1, most)

    def on_host(self) -> "Target":
        """For code on the `host`: the first guess and ``T`` in NumPy, and the data in JAX."""
        start, temperature = host.fetched((self.space.start, self.temperature))
        space, terms = self.space.replace(start=start), jax.device_put(self.terms)
        return self.replace(space=space, terms=terms, temperature=temperature)

    def has_gradient(self) -> bool:
        flat = self.space.flat
        try:
            jax.eval_shape(
                _slopes_at, flat.update(shape=(self._block_rows(_MANY_POINTS), flat.size)), self
            )
        except (ValueError, TypeError, NotImplementedError):  # A callback, or a while loop.
            return False
        return True

    def draws(self, seeds: Array) -> Array:
        """A `draw` for each row of seeds."""
        return _draws(seeds, self.draw)

    def terms_at(self, points: Array, name: str) -> Array:
        """A row of losses and one of log priors. A direct call shows a bar with this name."""
        if is_traced((self, points)):
            return _terms_at(points, self)
        rows = self._block_rows(_LARGEST_BLOCK)
        blocks = _blocks(points, rows)
        spells = progress.paced(len(blocks), rows * self.width, name)
        terms: Any = np.hstack([_terms_at(blocks[i], self) for spell in spells for i in spell])
        return terms[:, : len(points)]

    def slopes_at(self, points: Array) -> tuple[Array, Array]:
        """The energy at each row, and its gradient."""
        if namespace(points) is jnp:
            return self.map(jax.value_and_grad(self.energy), points)
        rows = _FULL_BATCH if len(points) < _MANY_POINTS else self._block_rows(_MANY_POINTS)
        both: Any = np.vstack([_slopes_at(block, self) for block in _blocks(points, rows)])
        return both[: len(points), 0], both[: len(points), 1:]

    def whitened(self, q: Diagonal, noise: Array) -> tuple[Array, Array]:
        """The energy at each draw that rows of ``noise`` give, and its gradient in that row."""
        values, gradients = self.slopes_at(q.mean + q.colour(noise))
        return values, q.pull_back(gradients)

    def around(self, seed: Array, mean: Array) -> Diagonal:
        """A narrow member of the family, from which the first steps are nearly Newton's."""
        scale = namespace(mean).maximum(0.1, abs(mean) / 1000)
        return families.around(seed, self.family, self.columns, mean, scale)


@host.kernel
def _terms_at(points: Array, target: Target) -> Array:
    return jnp.stack(target.map(target.terms, points))


@host.kernel
def _slopes_at(points: Array, target: Target) -> Array:
    return jnp.column_stack(target.slopes_at(points))


@host.kernel
def _draws(seeds: Array, draw: Traced) -> Array:
    return jax.vmap(draw)(seeds)


def _blocks(points: Any, rows: int) -> Any:
    count = -(-len(points) // rows)
    filled = points if len(points) == count * rows else padding.extended(points, count * rows)
    return filled.reshape(count, rows, -1)


class Renyi(Record):
    """The Rényi divergence of order ``alpha`` from a Gaussian prior, as the ``penalty`` of `fit`.

    Below 1 it gives a wider posterior than KL does, and one that a wrong prior pulls less.
    """

    alpha: ArrayLike

    def __call__(self, q: Gaussian, prior: Any) -> Array:
        gaussian = as_gaussian(prior, q.mean)
        if gaussian is None:
            raise ValueError(
                "Renyi needs a Gaussian prior: a fejax Gaussian, or NumPyro's Normal or "
                "MultivariateNormal. For another prior, pass your own function as the penalty."
            )
        return q.renyi_divergence(gaussian, self.alpha)


def pose(
    loss: Callable[..., Array] | NumPyroModel,
    init: PyTree = None,
    temperature: ArrayLike = 1.0,
    prior: Any = None,
    *,
    args: tuple = (),
    family: str | None = None,
    rank: int | None = None,
    transform: PyTree = None,
    penalty: Any = KL(),
) -> Target:
    """The problem that `fit` solves, with its arguments, for driving a solver step by step."""
    temperature = as_temperature(temperature)
    if isinstance(loss, NumPyroModel):
        space, terms, draw = _read_model(loss, init, prior, args, transform)
    else:
        space, terms, draw = _read_loss(loss, init, prior, transform)
    flat = space.flat
    kind, columns = families.choose(family, rank, flat.size)
    mixing = jax.ShapeDtypeStruct((flat.size, columns), flat.dtype) if columns else None
    example = kind(flat, flat, mixing)  # type: ignore[arg-type]

    def flat_draw(seed: Array) -> Array:
        return ravel_pytree(draw(seed))[0].astype(flat.dtype)

    return Target(
        space,
        trace("loss", terms, flat, args=args),
        (np if inputs.on_host(temperature) else jnp).asarray(temperature, flat.dtype),
        _trace_penalty(penalty, prior, space, example),
        trace("prior", flat_draw, jax.ShapeDtypeStruct((2,), np.uint32)),
        kind,
        columns,
    )


def as_temperature(temperature: ArrayLike) -> Any:
    """One temperature above 0: at 0 the answer is a point, which has no density."""
    temperature = inputs.as_one_temperature(temperature, finite=False)
    advice = "is not allowed. Pass one above 0; for the limit, minimise the loss itself."
    inputs.require("temperature", temperature, lambda t: t > 0, advice)
    return temperature


def _read_loss(
    loss: Any, init: PyTree, prior: Any, transform: PyTree
) -> tuple[Space, Callable, Callable]:
    """The space, and the functions that `pose` traces for `Target.terms` and `Target.draw`."""
    if not callable(loss):
        raise ValueError(f"loss must be a function, but is a {type(loss).__name__}.")
    space = _as_space(init, prior, transform)

    def terms(point: Array, *args: Any) -> tuple[Array, Array]:
        params, log_det = space.constrain(point)
        value = loss(params, *args)
        if not isinstance(value, (jax.Array, float, int)) or np.ndim(value):
            found = jax.tree.map(np.shape, value)
            raise ValueError(
                f"loss must return a scalar, but returns shape {found}. Sum its terms."
            )
        density = log_prior(prior, params) + log_det
        return jnp.asarray(value, point.dtype), jnp.asarray(density, point.dtype)

    def draw(seed: Array) -> PyTree:
        start = space.constrain(space.flat_start())[0]
        factors = enumerate(_factors(prior, start))
        parts = [_draw_factor(nth_key(seed, i), *factor) for i, factor in factors]
        return constraints.unconstrain(space.transforms, jax.tree.leaves(parts))

    return space, terms, draw


def _read_model(
    model: NumPyroModel, init: Any, prior: Any, args: tuple, transform: PyTree
) -> tuple[Space, Callable, Callable]:
    """`_read_loss` for a model. Its data stay concrete, as in NumPyro, and become constants."""
    if prior is not None or transform is not None or len(args):
        raise ValueError(
            "A NumPyro model brings its own prior, transform and args. Leave those out, and pass "
            "its arguments to `from_numpyro`."
        )
    if not (init is None or isinstance(init, dict)):
        raise ValueError(
            f"init = {init!r} does not name sites. Pass a dictionary of first guesses, or leave it "
            "out and pass the temperature by keyword."
        )
    start = _evaluate(trace("model", lambda: model.unconstrain(init or {})))
    space = Space(start, trace("model", model.constrain, start))

    def terms(point: Array) -> tuple[Array, ...]:
        return tuple(jnp.asarray(x, point.dtype) for x in model.terms(space.unravel(point)))

    return space, terms, lambda seed: model.draw(nth_key(seed, 0))


_evaluate = callables.jit(lambda traced: traced())


def explain_invalid(target: Target) -> str:
    """Why a solver could not start."""
    target = lax.stop_gradient(target)
    start = target.space.flat_start()
    if not target.temperature > 0:
        return f"temperature = {target.temperature} is not allowed. Pass one above 0."
    if not jnp.isfinite(start).all():
        return "init lies outside the range of its transform or prior. Start strictly inside it."
    for name, value in zip(("loss", "log prior"), target.terms(start), strict=True):
        if not jnp.isfinite(value):
            return f"The {name} is {value} at init. Start where it is finite, and check the data."
    return (
        "The loss, its gradient or the penalty is not finite close to init. Start inside the "
        "support, and pass a transform for each constrained parameter."
    )


def _as_space(init: PyTree, prior: Any, transform: PyTree) -> Space:
    """Check a first guess, and take it to the unconstrained space."""
    labelled = jax.tree.leaves(init, inputs.is_list_of_numbers)
    init = jax.tree.map(
        lambda x: inputs.as_array("init", x), init, is_leaf=inputs.is_list_of_numbers
    )
    leaves = jax.tree.leaves(init)
    if not sum(map(np.size, leaves)):
        raise ValueError(f"init = {init!r} has no parameters. Pass a first guess of them.")
    for leaf in leaves:
        inputs.require("init", leaf, np.isfinite, "is not finite. Pass a finite first guess.")
    dtype = inputs.float_dtype(*leaves)
    init = jax.tree.map(lambda x: (np if inputs.on_host(x) else jnp).asarray(x, dtype), init)
    given = constraints.per_leaf(transform, init)
    implied = [_onto_support(p) for p, part in _factors(prior, init) for _ in jax.tree.leaves(part)]
    chosen = [b if a is None else a for a, b in zip(given, implied, strict=True)]
    chosen = [constraints.in_order_of(x, t) for x, t in zip(labelled, chosen, strict=True)]
    return Space(constraints.unconstrain(chosen, init), chosen)


def _trace_penalty(penalty: Any, prior: Any, space: Space, example: Diagonal) -> Traced | None:
    """``D`` as a function of a family's coordinates; ``None`` for KL, which needs none."""
    if isinstance(penalty, KL):
        return None
    if isinstance(penalty, Penalty) or not callable(penalty):
        raise ValueError(
            f"penalty = {penalty!r} does not apply to Gaussians. Pass `fejax.KL()`, "
            "`Renyi(alpha)`, or a function of q and the prior."
        )
    if constraints.is_constrained(space.transforms):
        raise ValueError(
            "A penalty other than KL needs a loss of parameters without constraints. Apply any "
            "transform inside the loss, and put the prior on its argument."
        )
    if isinstance(penalty, Renyi):
        alpha = inputs.as_array("alpha", penalty.alpha)
        advice = "is not allowed. Pass a finite order above 0."
        inputs.require("alpha", alpha, lambda a: (a > 0) & (a < np.inf), advice)

    def divergence(q: Diagonal, penalty: Any) -> Array:
        return penalty(families.structured(q.gaussian(), space.unravel), prior)

    if isinstance(penalty, Record):
        return trace_scalar("penalty", divergence, example, args=(penalty,))
    return trace_scalar("penalty", lambda q: divergence(q, penalty), example)


def _is_function(prior: Any) -> bool:
    return callable(prior) and not hasattr(prior, "log_prob")


def _factors(prior: Any, params: PyTree) -> Iterator[tuple[Any, PyTree]]:
    """Each independent factor of the prior, or ``None``, and the parameters that it is over."""
    prior = None if _is_function(prior) else prior
    for distribution, part in constraints.spread_over("prior", prior, params, "log_prob"):
        if isinstance(distribution, Gaussian) and not jax.tree_util.all_leaves([distribution.mean]):
            yield distribution, part
            continue
        for leaf in jax.tree.leaves(part):
            shape = distribution.shape() if hasattr(distribution, "shape") else ()
            shape = np.shape(distribution.mean) if isinstance(distribution, Gaussian) else shape
            sizes = zip(reversed(shape), reversed(leaf.shape), strict=False)
            if len(shape) > leaf.ndim or any(own not in (1, size) for own, size in sizes):
                raise ValueError(
                    f"prior has shape {shape} for a parameter of shape {leaf.shape}. Pass one "
                    "that broadcasts to the parameter."
                )
            yield distribution, leaf


def log_prior(prior: Any, params: PyTree) -> Array | float:
    """The log density; parameters that the prior leaves out have a flat one."""
    if _is_function(prior):
        return jnp.sum(prior(params))
    return sum(jnp.sum(p.log_prob(x)) for p, x in _factors(prior, params) if p is not None) + 0.0


def _draw_factor(key: Array, distribution: Any, part: PyTree) -> PyTree:
    """A draw with the structure of ``part``; NaN if its prior cannot be sampled."""
    if (gaussian := _gaussian_block(distribution, part)) is not None:
        return gaussian.sample(key)
    if hasattr(distribution, "expand"):
        # A prior needs only a density. Its sampler may be missing, or need another package.
        with suppress(Exception):
            batch = part.shape[: part.ndim - distribution.event_dim]
            return distribution.expand(batch).sample(key)
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.nan), part)


def _onto_support(distribution: Any) -> Any:
    if not hasattr(distribution, "support"):
        return None
    from numpyro.distributions import biject_to
    from numpyro.distributions.constraints import real

    support = distribution.support
    return None if getattr(support, "base_constraint", support) == real else biject_to(support)


def as_gaussian(prior: Any, params: PyTree) -> Gaussian | None:
    """The prior as one Gaussian over all of ``params``, if it is one."""
    blocks = [_gaussian_block(p, part) for p, part in _factors(prior, params)]
    found = [block for block in blocks if block is not None]
    if len(found) < len(blocks):
        return None
    structure: Any = jax.tree.structure(params)
    mean = structure.unflatten(jax.tree.leaves([block.mean for block in found]))
    if all(isinstance(block, DiagonalGaussian) for block in found):
        return DiagonalGaussian(
            mean, structure.unflatten(jax.tree.leaves([b.stddev for b in found]))
        )
    if len(found) == 1:
        return found[0].replace(mean=mean) if isinstance(found[0], FullGaussian) else found[0]
    return FullGaussian(mean, linalg.cholesky(block_diag(*(b.covariance for b in found))))


def _gaussian_block(distribution: Any, part: PyTree) -> Gaussian | None:
    while type(distribution).__name__ in ("Independent", "ExpandedDistribution"):
        distribution = distribution.base_dist
    if type(distribution).__name__ == "Normal":
        distribution = DiagonalGaussian(distribution.loc, distribution.scale)
    elif type(distribution).__name__ == "MultivariateNormal" and not distribution.batch_shape:
        distribution = FullGaussian(distribution.loc, distribution.scale_tril)
    if isinstance(distribution, DiagonalGaussian):
        mean = jax.tree.map(lambda m, x: jnp.broadcast_to(m, x.shape), distribution.mean, part)
        return distribution.replace(mean=mean)
    is_whole = isinstance(distribution, Gaussian) and (
        jax.tree.map(jnp.shape, distribution.mean) == jax.tree.map(jnp.shape, part)
    )
    return distribution if is_whole else None
