"""Draws of continuous parameters from ``q* ∝ prior·exp(−L/T)``, and ``log Z``.

This is `tempering` of `parameters`, whose moves are shaped by a fitted mixture. When the particles
have settled, `review` checks them against that mixture.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host, inputs
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.numerics import namespace, without_gradient
from fejax._base.sharding import fits_on_any_mesh
from fejax._base.solver import Status
from fejax.core.gaussian import Gaussian
from fejax.sampling import review, tempering, verdict
from fejax.sampling.parameters import ParameterWalk, Start
from fejax.sampling.tempering import TemperingState
from fejax.sampling.verdict import Samples
from fejax.variational.checks import LARGEST_MISSED_MASS, rounding_at
from fejax.variational.target import Target, explain_invalid, pose

_MOST_VALUES = 2**27


def sample(
    key: Array,
    loss: Callable[..., Array] | Any,
    init: PyTree = None,
    temperature: ArrayLike = 1.0,
    prior: Any = None,
    *,
    args: tuple = (),
    transform: PyTree = None,
    start: Any = None,
    num_samples: int = 8192,
    num_particles: int | None = None,
    max_steps: int = 511,
) -> Samples:
    """Draws from ``q* ∝ prior·exp(−loss/T)``, with ``log Z`` and every temperature above ``T``.

    There is nothing to tune. It warns when the answer cannot be trusted; see `Samples`.

    Args:
        key: A PRNG key.
        loss: ``loss(params, *args)``, a scalar that need not have a gradient; or a model from
            `variational.from_numpyro`. ``+inf`` and NaN exclude a point.
        init: A first guess of the parameters, as any pytree, at which the loss is finite.
        temperature: One number above 0.
        prior: As in `variational.fit`. Particles start from it if it can be sampled, and otherwise
            from a broad distribution around ``init``.
        args: Further arguments of ``loss``.
        transform: As in `variational.fit`.
        start: A result of `variational.fit` on the same problem, to start from instead. That is
            faster, but passes through no other temperature and leaves other modes to the fit.
        num_samples: The draws to return, rounded up to a multiple of 16.
        num_particles: 1,024 by default, and up to 4,096 for more than 8 parameters.
        max_steps: The limit on stages.

    Example:
        >>> import jax
        >>> result = sample(jax.random.key(0), lambda x: 2 * (x - 3) ** 2, 0.0)
        >>> print(f"{result.samples.mean():.1f} ± {result.samples.std():.1f}")
        3.0 ± 0.5
    """
    target = pose(loss, init, temperature, prior, args=args, transform=transform, family="diagonal")
    options = {"start": start, "num_particles": num_particles, "max_steps": max_steps}
    return _sample(key, target, num_samples, **options)


@fits_on_any_mesh
def _sample(key: Array, target: Target, num_samples: int, **options: Any) -> Samples:
    state = init(key, target, num_samples=num_samples, **options)
    return result(tempering.run("sample", ParameterWalk(target), state), target, num_samples)


def init(
    key: Array,
    target: Target,
    *,
    start: Any = None,
    num_samples: int = 8192,
    num_particles: int | None = None,
    max_steps: int = 511,
) -> TemperingState:
    """The state before the first stage of `sample`, for a problem from `variational.pose`."""
    size = target.space.flat.size
    if num_particles is None:
        num_particles = min(max(128 << (size - 1).bit_length(), 1024), 4096)
    sizes = tempering.as_sizes(num_particles, num_samples, max_steps)
    if size * (sizes[0] + sizes[1]) > _MOST_VALUES:
        raise ValueError(
            f"{sizes[0]} particles and {sizes[1]} draws of {size} parameters are more than "
            f"{_MOST_VALUES:,} values. Lower num_particles and num_samples, or use variational.fit."
        )
    walk = ParameterWalk(target, None if start is None else _as_start(start, size))
    return tempering.begin(inputs.as_key(key), walk, *sizes)


def step(state: TemperingState, target: Target) -> TemperingState:
    """One more stage. The run is over when the state has ``converged``."""
    return tempering.advance(ParameterWalk(target), state, state.num_steps + 1)


def result(state: TemperingState, target: Target, num_samples: int | None = None) -> Samples:
    """What `sample` returns, from its last state."""
    sizes = state.cloud.loss.size, num_samples or state.latest.loss.size
    outcome, passes = tempering.called(_conclude, state, ParameterWalk(target), *sizes)
    explain = {
        Status.INVALID: lambda: explain_invalid(target),
        Status.INFEASIBLE: lambda: (
            "The particles spread without limit, so the target is improper. Give each parameter a "
            "prior, or remove those that the loss ignores. If the loss is a log density, negate it."
        ),
    }
    return verdict.announced("sample", outcome, passes, explain)


def _as_start(fit: Any, size: int) -> Start:
    gaussian = getattr(getattr(fit, "q", None), "base", getattr(fit, "q", None))
    if not isinstance(gaussian, Gaussian) or gaussian.flat_mean()[0].shape != (size,):
        raise ValueError(
            f"start is a {type(fit).__name__}. Pass one result of `variational.fit` on the same "
            f"{size} parameters."
        )
    has_looked = jnp.asarray(getattr(fit, "missed_mass", jnp.nan) <= LARGEST_MISSED_MASS)
    return Start(gaussian, jnp.bool_(False), has_looked, is_own=False)


@partial(host.jit, static_argnames="num_samples")
def _conclude(state: TemperingState, walk: ParameterWalk, num_samples: int) -> tuple[Samples, dict]:
    state, target = without_gradient((state, walk.target))
    start, cloud = state.tuning.start, jax.tree.map(lambda a: a[..., 0], state.cloud)
    energy = cloud.remaining(target.temperature) - cloud.log_start
    blur = np.finfo(energy.dtype).eps * abs(energy)
    if target.has_gradient():
        blur = namespace(blur).fmax(blur, rounding_at(cloud.states, target))
    checks = {"modes": start.has_looked, "agreement": review.agree(state)}
    return verdict.conclude(
        state, walk, num_samples, blur, start.is_prior, state.tuning.bridged, checks
    )
