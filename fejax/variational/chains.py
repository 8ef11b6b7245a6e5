"""The posterior's moments by Hamiltonian Monte Carlo, to check a Gaussian that is in doubt.

Importance weights see only as far as the draws of ``q`` reach. Chains that start from those draws
follow a tail, or a curved ridge, to its end.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr

from fejax._base import callables, kernels
from fejax._base.solver import Solution, Status, first_status, iterate, pursue
from fejax.variational import seeds
from fejax.variational.evidence import Misfit
from fejax.variational.families import Diagonal
from fejax.variational.quasi_newton import select
from fejax.variational.target import Target

_NUM_CHAINS, _NUM_LEAPS = 64, 12
_NUM_DISCARDED, _LEAST_KEPT, _MOST_KEPT = 16, 64, 320
_TOTAL = _NUM_LEAPS * (_NUM_DISCARDED + _MOST_KEPT) + 1
# The moments are judged again and again, so it takes this many standard errors to pass early.
_DECISIVE = 4


class _Chains(Solution):
    """Whitened chains between leapfrog steps. A site is a position, its energy and its gradient."""

    kept: tuple[Array, Array, Array]
    kinetic: Array
    trial: Array
    momentum: Array
    length: Array
    moments: Array


def misfit(seed: Array, target: Target, q: Diagonal, noise: Array, is_needed: Array) -> Misfit:
    """How far the chains' moments are from those of ``q``, whose draws at ``noise`` start them."""
    advance = partial(_advance, seed, target, q)
    work = _NUM_CHAINS * (target.width + q.mean.size * (1 + q.columns))
    chains = pursue("fit: checking", advance, _begin(noise, is_needed), _TOTAL, work)
    return _misfit(chains.moments)


@kernels.jit
def _begin(noise: Array, is_needed: Array) -> _Chains:
    first = noise[:_NUM_CHAINS]
    zeros = jnp.zeros_like(first)
    infinity = jnp.full(_NUM_CHAINS, jnp.inf, zeros.dtype)
    status = first_status((~is_needed, Status.CONVERGED))
    fields = (zeros, infinity, zeros), infinity, first, zeros, zeros[:, :1], jnp.stack([zeros] * 2)
    return _Chains(*fields, status=status, num_steps=jnp.int32(0))


@callables.jit
def _advance(seed: Array, target: Target, q: Diagonal, chains: _Chains, limit: Any) -> _Chains:
    def leap(chains: _Chains) -> _Chains:
        energy, gradient = target.whitened(q, chains.trial)
        # A gradient only steers, so one that is not finite may be replaced by that of q.
        gradient = jnp.where(jnp.isfinite(gradient), gradient, chains.trial)
        chains = chains.replace(momentum=chains.momentum - chains.length / 2 * gradient)
        chains, gradient = lax.cond(
            chains.num_steps % _NUM_LEAPS == 0,
            lambda: _turn(seed, q, chains, energy, gradient),
            lambda: (chains, gradient),
        )
        momentum = chains.momentum - chains.length / 2 * gradient
        trial = chains.trial + chains.length * momentum
        return chains.replace(trial=trial, momentum=momentum, num_steps=chains.num_steps + 1)

    return iterate(leap, chains, limit)


def _turn(
    seed: Array, q: Diagonal, chains: _Chains, energy: Array, gradient: Array
) -> tuple[_Chains, Array]:
    """Accept or refuse each trajectory, and begin the next."""
    size, gaussian = q.mean.size, q.gaussian()
    noise = jax.random.normal(
        seeds.key(seed, chains.num_steps), (_NUM_CHAINS, size + 2), energy.dtype
    )
    momentum, uniform = noise[:, :size], ndtr(noise[:, size:])
    gain = chains.kept[1] - energy + chains.kinetic - jnp.sum(chains.momentum**2, 1) / 2
    is_accepted = (jnp.log(uniform[:, 0]) < gain) & jnp.isfinite(energy)
    kept = jax.vmap(select)(is_accepted, (chains.trial, energy, gradient), chains.kept)
    # Short steps get into narrow places, and long ones far out.
    length = 0.9 * min(1, math.sqrt(math.sqrt(8 / size))) * 6 ** -uniform[:, 1:]
    scores = gaussian.colour(kept[0]) / gaussian.flat_stddev()
    count = chains.num_steps // _NUM_LEAPS - _NUM_DISCARDED
    change = jnp.stack([scores, scores**2]) - chains.moments
    moments = chains.moments + change / jnp.maximum(count, 1)
    is_decided = _misfit(moments, _DECISIVE).is_small | ~_misfit(moments, -1).is_small
    status = first_status((is_decided & (count >= _LEAST_KEPT), Status.CONVERGED))
    chains = chains.replace(kept=kept, kinetic=jnp.sum(momentum**2, 1) / 2, moments=moments)
    return chains.replace(trial=kept[0], momentum=momentum, length=length, status=status), kept[2]


@kernels.jit
def _misfit(moments: Array, num_errors: float = 2) -> Misfit:
    errors = moments.std(1, ddof=1) / math.sqrt(_NUM_CHAINS)
    return Misfit.of(moments.mean(1), num_errors * errors)
