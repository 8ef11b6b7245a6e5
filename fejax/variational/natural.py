"""Natural-gradient descent (Amari 1998) on ``J/T = E_q[U] − H(q)``, for a full Gaussian.

In the coordinates where ``q`` is standard normal, the optimum has ``E[∇U] = 0`` and ``E[∇²U] = I``
for the energy ``U = L/T − log prior``. Both expectations come from gradients at the mean and along
a random orthonormal frame, which is exact when ``U`` is quadratic. The *search* holds those points
fixed, so that it can backtrack on the free energy. The *refinement* draws new points at each step
and averages, until the noise that is left is under the tolerance.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host, kernels, streams
from fejax._base.numerics import matmul, namespace
from fejax._base.records import Record
from fejax._base.results import per_member
from fejax._base.solver import Solution, Status, first_status
from fejax._base.streams import as_seed
from fejax.core.gaussian import FullGaussian
from fejax.variational.families import Full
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
_UNIT_ENTROPY = (1 + math.log(2 * math.pi)) / 2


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
    xp = namespace(seed)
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
    return advance(jax.tree.map(jnp.asarray, state), target, tol)


def advance(state: State, target: Target, tol: float | Array) -> State:
    """`step`, on the `host` if the state is."""

    def new_rule() -> tuple[Array, Array]:
        seed = state.key + state.num_steps.astype(np.uint32)
        return _rule(seed, _num_frames(target), state.trial.mean, state.is_searching)

    rule = host.cond(state.is_searching & (state.num_steps > 0), lambda: state.rule, new_rule)
    site = _measure(target, state.trial, rule, state.is_searching)
    new = host.cond(state.is_searching, _search, _refine, state, site, tol)
    new = new.replace(trial=_propose(new), rule=rule, num_steps=new.num_steps + 1)
    return host.like(new, state)


def _num_frames(target: Target) -> int:
    directions = min(max(_FREE_VALUES // target.width, _LEAST_DIRECTIONS), _MOST_DIRECTIONS)
    return max(round(directions / target.space.flat.size), 1)


def _rule(seed: Array, num_frames: int, mean: Array, is_fixed: Array) -> tuple[Array, Array]:
    """Points and weights whose weighted sum is unbiased for an expectation under ``N(0, I)``."""
    xp, size = namespace(seed), mean.size
    normal = streams.normal(seed, (num_frames, size + 2, size), mean.dtype)
    frames = host.factored("qr", normal[:, :size])[0].mT.reshape(-1, size)
    # Radii from χ(d + 2) remove the bias; but they can give the mean a negative weight, which
    # would leave a fixed sum with no minimum. Fixed frames take one radius each, and equal weights.
    shells = xp.repeat(xp.sum(normal[:, :size, 0] ** 2, 1), size)
    squares = xp.where(is_fixed, size * shells / shells.mean(), xp.sum(normal**2, 1).ravel())
    half = frames * xp.sqrt(squares)[:, None]
    weights = 1 / (2 * num_frames * xp.where(is_fixed, size, squares))
    centre = xp.where(is_fixed, 0, 1 - 2 * weights.sum(keepdims=True))
    points = xp.concatenate([xp.zeros_like(mean)[None], half, -half])
    return points, xp.concatenate([centre, weights, weights])


def _measure(target: Target, q: FullGaussian, rule: tuple[Array, Array], is_fixed: Array) -> Site:
    xp, (points, weights) = namespace(rule), rule
    values, gradients = target.slopes_at(q.mean + matmul(points, q.scale_tril.T))
    # The whitened gradient less that of −log q. A point that is not finite counts as 0.
    residuals = matmul(gradients, q.scale_tril) - points
    is_usable = xp.isfinite(values + residuals.sum(1))
    residuals = xp.where(is_usable[:, None], residuals, 0) * weights[:, None]
    excess = matmul(residuals.T, points)
    # On fixed points, the lower triangle is the exact gradient in the Cholesky factor.
    lower = xp.tril(excess) + xp.tril(excess, -1).T
    entropy = xp.log(q.scale_tril.diagonal()).sum() + q.mean.size * _UNIT_ENTROPY
    value = values[0] + xp.sum(weights * (values - values[0])) - entropy
    is_finite = xp.isfinite(value + excess.sum()) & (is_usable.mean() > 0.5)
    return Site(
        q,
        xp.where(is_finite, value, np.inf),
        residuals.sum(0),
        xp.where(is_fixed, lower, (excess + excess.T) / 2),
    )


def _inner(a: Site, b: Site) -> Array:
    """The Fisher inner product of two gradients; with itself, the nats that a step promises."""
    return (a.gradient * b.gradient).sum() / 2 + (a.excess * b.excess).sum() / 4


def _search(state: State, site: Site, tol: Array) -> State:
    xp = namespace(site)
    rounding = 4 * np.finfo(site.value.dtype).eps * xp.abs(site.value)
    gain = state.site.value - site.value
    is_better = (gain > -rounding) & xp.isfinite(site.value)
    is_lost = xp.isinf(state.site.value) & xp.isinf(site.value)
    # With no finite point yet, draw in towards the first guess.
    old = state.site.q
    old = old._unchecked(scale_tril=old.scale_tril * xp.where(is_lost, 0.1, 1))
    kept = host.cond(is_better, lambda: site, lambda: state.site.replace(q=old))
    length = xp.where(is_better, xp.minimum(2 * state.length, 1), state.length / 4)
    promise = _inner(kept, kept)
    # Near the optimum, a step that gains little of its promise has met rounding or a kink.
    is_flat = is_better & (gain < _SEARCH_TOL / 10) & (promise < 1)
    is_over = (length < _SHORTEST_STEP) | (~is_lost & ((promise < _SEARCH_TOL) | is_flat))
    return state.replace(
        site=kept,
        length=xp.where(is_over, 1, length),
        rate=xp.where(is_over, 0.5, state.rate),
        is_searching=~is_over,
        status=first_status((is_over & is_lost, Status.INVALID)),
    )


def _refine(state: State, site: Site, tol: Array) -> State:
    xp = namespace(site)
    # Kesten's rule: the rate falls only when steps reverse, so a slow drift is followed to its end.
    has_turned = _inner(site, state.site) < 0
    rate = 1 / (1 / state.rate + xp.where(has_turned, 0.75, 0))
    count = state.num_refined + 1
    # One wild draw moves q only so far (see `_propose`), so it counts only so much.
    promise = xp.fmin(_inner(site, site), site.gradient.size / rate**2)
    noise = state.noise + xp.maximum(rate / 2, 1 / count) * (promise - state.noise)
    is_done = (count >= _LEAST_REFINEMENTS) & (noise * rate / 2 < tol * max(site.gradient.size, 4))
    status = first_status(
        (~xp.isfinite(site.q.scale_tril).all(), Status.INFEASIBLE), (is_done, Status.CONVERGED)
    )
    return state.replace(site=site, rate=rate, noise=noise, num_refined=count, status=status)


def _propose(state: State) -> FullGaussian:
    """Move the precision by ``rate`` towards ``E[∇²U]``, and the mean by Newton's step."""
    xp, q, rate, length = namespace(state.site), state.site.q, state.rate, state.length
    values, vectors = host.factored("eigh", state.site.excess)
    precision = 1 + rate * values
    # The size of a negative curvature still says how far to go.
    move = rate * matmul(state.site.gradient, vectors) / xp.maximum(xp.abs(precision), 1 / 16)
    # Nothing checks a step of the refinement, so it stays within q's own width.
    move *= xp.where(state.is_searching, length, xp.minimum(1, 1 / xp.abs(move).max()))
    limit = xp.where(state.is_searching, 16, 4)
    variances = xp.clip(precision, 1 / limit, limit**3) ** -length
    root = host.factored("cholesky", matmul(vectors * variances, vectors.T))
    mean = q.mean - matmul(q.scale_tril, matmul(vectors, move))
    return q._unchecked(mean=mean, scale_tril=matmul(q.scale_tril, root))
