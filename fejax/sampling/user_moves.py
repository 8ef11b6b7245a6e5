"""`tempering` on any space, for which the user says how to draw from the prior and how to move."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import callables, inputs
from fejax._base.callables import Traced, trace, trace_scalar
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.platform import block_rows
from fejax._base.rows import map_rows
from fejax._base.sharding import fits_on_any_mesh
from fejax._base.solver import Status
from fejax._base.streams import nth_key
from fejax.sampling import tempering, verdict
from fejax.sampling.tempering import Cloud, TemperingState, Turn, Walk
from fejax.sampling.verdict import Samples
from fejax.variational.target import as_temperature

# The loss is evaluated, and the mixing checked, after this many of the user's moves.
_MOVES_AT_ONCE = 8
_USUAL = "threefry2x32"


def sample_with(
    key: Array,
    loss: Callable[..., Array],
    draw: Callable[[Array], PyTree],
    move: Callable[..., PyTree],
    temperature: ArrayLike = 1.0,
    *,
    args: tuple = (),
    num_samples: int = 4096,
    num_particles: int = 4096,
    max_steps: int = 255,
) -> Samples:
    """`sample` with your own move, for permutations, subsets, trees or any other states.

    Args:
        key: A PRNG key.
        loss: ``loss(state, *args)``, a scalar.
        draw: ``draw(key)``, one state from the prior, as any pytree of arrays.
        move: ``move(key, state, temperature, *args)``, a Markov step that leaves
            ``prior·exp(−loss/temperature)`` as it is. It is repeated up to 512 times in a stage.
        temperature: One number above 0.
        args: Further arguments of ``loss`` and ``move``.
        num_samples: As in `sample`, like ``num_particles`` and ``max_steps``.
    """
    sizes = tempering.as_sizes(num_particles, num_samples, max_steps)
    key, temperature = inputs.as_key(key), as_temperature(temperature)
    some_key = jax.eval_shape(partial(jax.random.key, 0, impl=_USUAL))
    prior = undifferentiated("The prior of sample_with", trace("draw", draw, some_key))
    state = prior.outputs
    energy = trace_scalar("loss", loss, state, args=args)
    dtype = inputs.float_dtype(energy.outputs)
    step = trace("move", move, some_key, state, jax.ShapeDtypeStruct((), dtype), args=args)
    kinds = [jax.tree.map(lambda a: (a.shape, a.dtype.name), s) for s in (step.outputs, state)]
    if kinds[0] != kinds[1]:
        raise ValueError(f"move returns {kinds[0]}. Return a state like draw's, {kinds[1]}.")
    walk = _UserWalk(energy, prior, step, jnp.asarray(temperature, dtype))
    return solve("sample_with", key, walk, *sizes)


@fits_on_any_mesh
def solve(name: str, key: Array, walk: Walk, *sizes: int) -> Samples:
    """A whole run, for a walk that has only its own estimate of ``log Z``."""
    state = tempering.run(name, walk, tempering.begin(key, walk, *sizes))
    invalid = f"{name} needs a temperature above 0, and a finite loss at some of its first draws."
    result, passes = _conclude(state, walk, sizes[1])
    return verdict.announced(name, result, passes, {Status.INVALID: lambda: invalid})


@partial(callables.jit, static_argnames="num_samples")
def _conclude(state: TemperingState, walk: Walk, num_samples: int) -> tuple[Samples, dict]:
    remaining = state.cloud.remaining(lax.stop_gradient(walk.temperature()))
    blur = jnp.finfo(remaining.dtype).eps * jnp.abs(remaining.min())
    return verdict.conclude(state, walk, num_samples, blur, ~state.cloud.log_ratio.any())


class _UserWalk(Walk):
    kept_share: ClassVar[float] = 0.8
    correlation: ClassVar[float] = 0.1

    loss: Traced
    draw: Traced
    step: Traced
    coldest: Array

    def temperature(self) -> Array:
        return self.coldest

    def work(self) -> int:
        return _MOVES_AT_ONCE * max(self.loss.program.width, self.step.program.width)

    def _map(self, fn: Callable[[Any], Any], rows: Any) -> Any:
        return map_rows(fn, rows, max(block_rows(1) * _MOVES_AT_ONCE // self.work(), 32))

    def terms(self, states: PyTree) -> tuple[Array, Array]:
        loss = self._map(self.loss, self.shown(states)).astype(self.coldest.dtype)
        return loss, jnp.zeros_like(loss)

    def _cloud(self, rows: PyTree) -> Cloud:
        states = jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), rows)
        loss, zeros = self.terms(states)
        return Cloud(states, jnp.where(jnp.isnan(loss), jnp.inf, loss), zeros, zeros)

    def begin(self, seed: Array, count: int) -> tuple[Cloud, None]:
        return self._cloud(jax.vmap(self.draw)(_usual_keys(nth_key(seed, 0), count))), None

    def move(self, key: Array, cloud: Cloud, tuning: None, turn: Turn) -> tuple:
        def chain(row: tuple[Array, PyTree]) -> PyTree:
            def step(state: PyTree, key: Array) -> tuple[PyTree, None]:
                return self.step(key, state, self.coldest / turn.beta), None

            return lax.scan(step, row[1], row[0])[0]

        keys = _usual_keys(key, cloud.loss.size, _MOVES_AT_ONCE)
        return self._cloud(self._map(chain, (keys, self.shown(cloud.states)))), None


def _usual_keys(key: Array, *shape: int) -> Array:
    """Keys for the user's functions, since some of JAX's samplers take no other kind."""
    return jax.random.wrap_key_data(jax.random.bits(key, (*shape, 2), "uint32"), impl=_USUAL)
