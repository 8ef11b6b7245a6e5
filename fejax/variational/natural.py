"""Natural-gradient descent (Amari 1998) on ``J/T = E_q[U] − H(q)``, for a full Gaussian.

In the coordinates where ``q`` is standard normal, the optimum has ``E[∇U] = 0`` and ``E[∇²U] = I``
for the energy ``U = L/T − log prior``. Both expectations come from gradients at the mean and along
a random orthonormal frame, which is exact when ``U`` is quadratic. The *search* holds those points
fixed, so that it can backtrack on the free energy. The *refinement* draws new points at each step
and averages, until the noise that is left is under the tolerance.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import kernels, linalg
from fejax._base.numerics import einsum, matmul
from fejax._base.records import Record
from fejax._base.results import per_member
from fejax._base.solver import Solution, Status, first_status
from fejax.core.gaussian import FullGaussian
from fejax.variational import host
from fejax.variational.families import Full
from fejax.variational.streams import as_seed, nth_key
from fejax.variational.target import Target

__all__ = ["State", "init", "step"]

# Low dimensions take several frames a step: for about 8 directions, and for up to 32 while the
# loss is so small that they cost less than the rest of a step.
_LEAST_DIRECTIONS, _MOST_DIRECTIONS, _FREE_VALUES = 8, 32, 2048
# The search ends when a full step promises fewer nats than this.
_SEARCH_TOL = 0.02
_SHORTEST_STEP = 1e-12
# The noise cannot be judged from fewer steps.
_LEAST_REFINEMENTS = 8


class Site(Record):
    """A Gaussian, its ``J/T``, and its whitened ``E[∇U]`` and ``E[∇²U] − I``."""

    q: FullGaussian
    value: Array
    gradient: Array
    excess: Array


class State(Solution):
    """The solver between steps.

    Attributes:
        trial: The Gaussian that the next step measures.
        site: The last one that was accepted.
        is_searching: Whether the points are still fixed.
        length: The fraction of a full step that the search tries.
        rate: The weight of the newest measurement: 1 in the search.
        noise: The running mean, in nats, of what a full step promises.
        num_refined: The steps since the search ended.
        rule: The last points, and their weights.
        key: Raw key data.
    """

    trial: FullGaussian
    site: Site
    is_searching: Array
    length: Array
    rate: Array
    noise: Array
    num_refined: Array
    rule: tuple[Array, Array]
    key: Array

    @property
    @per_member
    def q(self) -> Full:
        """The current answer, over the flat unconstrained vector."""
        return Full.of(host.where(self.num_refined == 0, self.site.q, self.trial))

    @property
    def value(self) -> Array:
        """``J/T`` on the last points; in the search, these depend on the key alone."""
        return self.site.value


@kernels.broadcasting
def init(key: Array, target: Target, mean: Array | None = None) -> State:
    """The first state, at a flat unconstrained ``mean`` or else at the target's first guess."""
    return begin(as_seed(key), target, target.space.flat_start() if mean is None else mean)


def begin(seed: Array, target: Target, mean: Array) -> State:
    """`init` from a seed, on the `host` if that is."""
    xp = host.namespace(seed)
    q = target.around(seed, xp.asarray(mean)).gaussian()
    if not isinstance(q, FullGaussian) or target.penalty is not None:
        raise ValueError("This solver needs the full family and KL. Use `quasi_newton`.")
    one, zero = xp.ones((), mean.dtype), xp.int32(0)
    site = Site(q, one * np.inf, xp.zeros_like(mean), xp.zeros_like(q.scale_tril))
    count = 1 + 2 * _num_frames(target) * mean.size
    rule = xp.zeros((count, mean.size), mean.dtype), xp.zeros(count, mean.dtype)
    return State(
        trial=q,
        site=site,
        is_searching=xp.bool_(True),
        length=one,
        rate=one,
        noise=0 * one,
        num_refined=zero,
        rule=rule,
        key=seed,
        status=xp.int32(Status.RUNNING),
        num_steps=zero,
    )


@kernels.broadcasting
def step(state: State, target: Target, tol: float | Array = 5e-4) -> State:
    """Measure the trial Gaussian and propose the next; ``tol`` is in nats for each parameter."""

    def new_rule() -> tuple[Array, Array]:
        key = nth_key(state.key, state.num_steps)
        return _rule(key, _num_frames(target), state.trial.mean, state.is_searching)

    rule = lax.cond(state.is_searching & (state.num_steps > 0), lambda: state.rule, new_rule)
    site = _measure(target, state.trial, rule, state.is_searching)
    state = lax.cond(state.is_searching, _search, _refine, state, site, tol)
    return state.replace(trial=_propose(state), rule=rule, num_steps=state.num_steps + 1)


def _num_frames(target: Target) -> int:
    directions = min(max(_FREE_VALUES // target.width, _LEAST_DIRECTIONS), _MOST_DIRECTIONS)
    return max(round(directions / target.space.flat.size), 1)


def _rule(key: Array, num_frames: int, mean: Array, is_fixed: Array) -> tuple[Array, Array]:
    """Points and weights whose weighted sum is unbiased for an expectation under ``N(0, I)``."""
    size = mean.size
    normal = jax.random.normal(key, (num_frames, size + 2, size), mean.dtype)
    frames = linalg.qr(normal[:, :size])[0].mT.reshape(-1, size)
    # Radii from χ(d + 2) remove the bias; but they can give the mean a negative weight, which
    # would leave a fixed sum with no minimum. Fixed frames take one radius each, and equal weights.
    shells = jnp.repeat(jnp.sum(normal[:, :size, 0] ** 2, 1), size)
    squares = jnp.where(is_fixed, size * shells / shells.mean(), jnp.sum(normal**2, 1).ravel())
    half = frames * jnp.sqrt(squares)[:, None]
    weights = 1 / (2 * num_frames * jnp.where(is_fixed, size, squares))
    centre = jnp.where(is_fixed, 0, 1 - 2 * weights.sum(keepdims=True))
    points = jnp.concatenate([jnp.zeros_like(mean)[None], half, -half])
    return points, jnp.concatenate([centre, weights, weights])


def _measure(target: Target, q: FullGaussian, rule: tuple[Array, Array], is_fixed: Array) -> Site:
    points, weights = rule
    values, gradients = target.map(jax.value_and_grad(target.energy), q.mean + q.colour(points))
    # The whitened gradient less that of −log q. A point that is not finite counts as 0.
    residuals = matmul(gradients, q.scale_tril) - points
    is_usable = jnp.isfinite(values + residuals.sum(1))
    residuals = jnp.where(is_usable[:, None], residuals, 0) * weights[:, None]
    excess = matmul(residuals.T, points)
    # On fixed points, the lower triangle is the exact gradient in the Cholesky factor.
    lower = jnp.tril(excess) + jnp.tril(excess, -1).T
    value = values[0] + jnp.sum(weights * (values - values[0])) - q.entropy()
    is_finite = jnp.isfinite(value + excess.sum()) & (is_usable.mean() > 0.5)
    return Site(
        q,
        jnp.where(is_finite, value, jnp.inf),
        residuals.sum(0),
        jnp.where(is_fixed, lower, (excess + excess.T) / 2),
    )


def _inner(a: Site, b: Site) -> Array:
    """The Fisher inner product of two gradients; with itself, the nats that a step promises."""
    return jnp.sum(a.gradient * b.gradient) / 2 + jnp.sum(a.excess * b.excess) / 4


def _search(state: State, site: Site, tol: Array) -> State:
    rounding = 4 * jnp.finfo(site.value.dtype).eps * jnp.abs(site.value)
    gain = state.site.value - site.value
    is_better = (gain > -rounding) & jnp.isfinite(site.value)
    is_lost = jnp.isinf(state.site.value) & jnp.isinf(site.value)
    # With no finite point yet, draw in towards the first guess.
    old = state.site.q
    old = old.replace(scale_tril=old.scale_tril * jnp.where(is_lost, 0.1, 1))
    kept = lax.cond(is_better, lambda: site, lambda: state.site.replace(q=old))
    length = jnp.where(is_better, jnp.minimum(2 * state.length, 1), state.length / 4)
    promise = _inner(kept, kept)
    # Near the optimum, a step that gains little of its promise has met rounding or a kink.
    is_flat = is_better & (gain < _SEARCH_TOL / 10) & (promise < 1)
    is_over = (length < _SHORTEST_STEP) | (~is_lost & ((promise < _SEARCH_TOL) | is_flat))
    return state.replace(
        site=kept,
        length=jnp.where(is_over, 1, length),
        rate=jnp.where(is_over, 0.5, state.rate),
        is_searching=~is_over,
        status=first_status((is_over & is_lost, Status.INVALID)),
    )


def _refine(state: State, site: Site, tol: Array) -> State:
    # Kesten's rule: the rate falls only when steps reverse, so a slow drift is followed to its end.
    has_turned = _inner(site, state.site) < 0
    rate = 1 / (1 / state.rate + jnp.where(has_turned, 0.75, 0))
    count = state.num_refined + 1
    # One wild draw moves q only so far (see `_propose`), so it counts only so much.
    promise = jnp.fmin(_inner(site, site), site.gradient.size / rate**2)
    noise = state.noise + jnp.maximum(rate / 2, 1 / count) * (promise - state.noise)
    is_done = (count >= _LEAST_REFINEMENTS) & (noise * rate / 2 < tol * max(site.gradient.size, 4))
    status = first_status(
        (~jnp.isfinite(site.q.scale_tril).all(), Status.INFEASIBLE), (is_done, Status.CONVERGED)
    )
    return state.replace(site=site, rate=rate, noise=noise, num_refined=count, status=status)


def _propose(state: State) -> FullGaussian:
    """Move the precision by ``rate`` towards ``E[∇²U]``, and the mean by Newton's step."""
    q, rate, length = state.site.q, state.rate, state.length
    values, vectors = linalg.eigh(state.site.excess)
    precision = 1 + rate * values
    # The size of a negative curvature still says how far to go.
    move = rate * matmul(state.site.gradient, vectors) / jnp.maximum(jnp.abs(precision), 1 / 16)
    # Nothing checks a step of the refinement, so it stays within q's own width.
    move *= jnp.where(state.is_searching, length, jnp.minimum(1, 1 / jnp.abs(move).max()))
    limit = jnp.where(state.is_searching, 16, 4)
    variances = jnp.clip(precision, 1 / limit, limit**3) ** -length
    root = linalg.cholesky(einsum("ik,k,jk->ij", vectors, variances, vectors))
    return FullGaussian(q.mean - q.colour(matmul(vectors, move)), matmul(q.scale_tril, root))
