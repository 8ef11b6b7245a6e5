"""Student's t: ``p(x) ∝ det W·(1 + ‖W·(x − μ)‖²/ν)^(−(ν + d)/2)`` (Peel and McLachlan, 2000).

It is a Gaussian in which each row has the weight ``u = (ν + d)/(ν + ‖W·(x − μ)‖²)``. EM's own
update of ``ν`` takes thousands of steps, so ``log ν`` takes a damped Newton step on the likelihood.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import namespace, positive_or_one
from fejax._base.results import per_member
from fejax.latent._engine import charts
from fejax.latent._engine.charts import Chart, Held
from fejax.latent.families import conditioning
from fejax.latent.families.components import GaussianComponents, GaussianErrors, moments_of
from fejax.latent.families.gaussian import Gaussian

_LEAST_FREEDOM, _FIRST_FREEDOM, _MOST_FREEDOM = 0.5, 8.0, 1000.0
_LONGEST_STEP = 0.5


class StudentTComponents(GaussianComponents):
    """The parameters of ``k`` t distributions. `StudentT.components` builds them.

    ``means`` are their centres. ``scales``, ``variances`` and ``covariances`` describe the scale
    matrix, which times ``ν/(ν − 2)`` is the covariance of the data.

    Attributes:
        degrees_of_freedom: ``ν``, shape ``(k,)``.
    """

    degrees_of_freedom: Array

    @per_member
    def distribution(self, index: Any) -> Any:
        """Refused: a component is no Gaussian."""
        raise NotImplementedError("A t component is no Gaussian. Use the model's own methods.")


class StudentT(Gaussian):
    """Components with heavy tails, whose parameters are `StudentTComponents`.

    Attributes:
        covariance: "full", "tied", "diagonal" or "spherical", as for `Gaussian`.
        degrees_of_freedom: One for all components. By default each learns its own, from ½ to 1,000.

    Example:
        >>> from fejax.latent import mixture
        >>> data = np.random.default_rng(0).standard_t(3, 3000)
        >>> fit = mixture.fit(jax.random.key(0), data, 1, family=StudentT())
        >>> print(fit.params.components.degrees_of_freedom.round())
        [3.]
    """

    degrees_of_freedom: Any = dataclasses.field(default=None, kw_only=True)

    def loss(self, params: Any, data: Array, observed: Array | None = None) -> Array:
        z, log_det = self._whitened(params, data, observed)
        return (_radial_loss(params.degrees_of_freedom, z, observed) + log_det).T

    def statistics(
        self, params: Any, data: Array, responsibilities: Array, observed: Array | None = None
    ) -> Any:
        shares, freedom = responsibilities.T, params.degrees_of_freedom
        z, _ = self._whitened(params, data, observed)
        size = z.shape[1] if observed is None else observed.sum(1)
        weights = shares * (freedom[:, None] + size) / (freedom[:, None] + _squares(z))
        first, second = moments_of(z, weights, self._is_matrix)
        if observed is not None:
            second += conditioning.uncertainty(params, observed, shares)

        def slopes(freedom: Array) -> Array:
            return jax.jvp(lambda v: _radial_loss(v, z, observed), (freedom,), (freedom,))[1]

        slope, bend = jax.jvp(slopes, (freedom,), (freedom,))
        # The slopes' squares stand in for the curvature where that is small or negative.
        curvature = jnp.maximum(jnp.sum(shares * bend, 1), jnp.sum(shares * slope**2, 1))
        return first, second, weights.sum(1), jnp.sum(shares * slope, 1), curvature

    def maximise(self, params: Any, statistics: Any, counts: Array) -> Any:
        *moments, weights, slope, curvature = statistics
        # Dividing by Σ r·u has the same fixed point as by Σ r, and gets there sooner, unless tied.
        new = super().maximise(params, moments, weights)
        if self.covariance == "tied":
            new = new.replace(whitening=new.whitening * jnp.sqrt(counts.sum() / weights.sum()))
        step = jnp.clip(-slope / positive_or_one(curvature), -_LONGEST_STEP, _LONGEST_STEP)
        return self._with_freedom(new, params.degrees_of_freedom * jnp.exp(step))

    def _with_freedom(self, params: Any, learnt: Array) -> Any:
        learnt = learnt.clip(_LEAST_FREEDOM, _MOST_FREEDOM)
        freedom = learnt if self.degrees_of_freedom is None else self.degrees_of_freedom
        return params.replace(degrees_of_freedom=namespace(learnt).full_like(learnt, freedom))

    def components(
        self, means: ArrayLike, covariances: ArrayLike = 1.0, degrees_of_freedom: ArrayLike = None
    ) -> StudentTComponents:
        """Parameters from centres and scale matrices, shaped as in `Gaussian.components`."""
        gaussian = super().components(means, covariances)
        given = degrees_of_freedom, self.degrees_of_freedom, _FIRST_FREEDOM
        freedom = _as_freedom(next(v for v in given if v is not None), len(gaussian.means))
        freedom = jnp.full_like(gaussian.means[:, 0], freedom)
        return StudentTComponents(**vars(gaussian), degrees_of_freedom=freedom)

    def sample(self, key: Array, params: Any, labels: Array) -> Array:
        noise_key, weight_key = jax.random.split(key)
        zeros, halves = jnp.zeros_like(params.means), params.degrees_of_freedom[labels] / 2
        noise = super().sample(
            noise_key, GaussianComponents(zeros, params.whitening, zeros), labels
        )
        weights = jax.random.gamma(weight_key, halves, dtype=halves.dtype) / halves
        return params.means[labels] + noise / jnp.sqrt(weights)[:, None]

    def init(self, key: Array, data: Array, responsibilities: Array) -> StudentTComponents:
        gaussian = super().init(key, data, responsibilities)
        freedom = namespace(data).full_like(gaussian.means[:, 0], _FIRST_FREEDOM)
        start = StudentTComponents(**vars(gaussian), degrees_of_freedom=freedom)
        return self._with_freedom(start, freedom)

    def _admissible(self, params: Any) -> Any:
        is_given = self.degrees_of_freedom is not None
        return self._with_freedom(params, params.degrees_of_freedom) if is_given else params

    def checked(self, data: Numbers) -> Self:
        if self.is_distortion:
            raise ValueError("StudentT learns its scale. To hold it, pass `fixed='covariances'`.")
        freedom = self.degrees_of_freedom
        freedom = None if freedom is None else _as_freedom(freedom)
        return super().checked(data).replace(degrees_of_freedom=freedom)

    def shortcut(self, params: Any) -> None:
        return None

    def distance(self, new: Any, old: Any, shares: Array) -> Array:
        step = jnp.log(new.degrees_of_freedom / old.degrees_of_freedom)
        information = new.means.shape[1] / (1 + old.degrees_of_freedom) ** 2
        return super().distance(new, old, shares) + jnp.sum(shares * information * step**2)

    def extrapolate(self, new: Any, old: Any, factor: Array) -> Any:
        freedom = new.degrees_of_freedom
        ahead = freedom * (freedom / old.degrees_of_freedom) ** factor
        return self._with_freedom(super().extrapolate(new, old, factor), ahead)

    def recentre(self, statistics: Any, counts: Array, old: Any, new: Any) -> Any:
        *moments, weights, slope, curvature = statistics
        slope += curvature * jnp.log(new.degrees_of_freedom / old.degrees_of_freedom)
        return *super().recentre(moments, weights, old, new), weights, slope, curvature

    @property
    def _components_type(self) -> type:
        return StudentTComponents

    def _parameter_names(self) -> dict[Any, tuple[str, ...]]:
        return super()._parameter_names() | {"degrees_of_freedom": ("degrees_of_freedom",)}

    def _held_freedom(self, held: Held) -> np.ndarray:
        return charts.flags(held, "degrees_of_freedom") | (self.degrees_of_freedom is not None)

    def _num_free(self, params: Any, held: Held) -> Any:
        is_held = charts.along(self._held_freedom(held), params.degrees_of_freedom)
        return super()._num_free(params, held) + int(np.sum(~is_held))

    def _chart(self, params: Any, held: Held) -> Chart:
        gaussian, freedom = super()._chart(params, held), params.degrees_of_freedom
        is_inside = (freedom > _LEAST_FREEDOM) & (freedom < _MOST_FREEDOM)
        kind = jnp.where(is_inside, charts.FREE, charts.STUCK)
        return Chart(
            (gaussian.kinds, charts.kinds(self._held_freedom(held), freedom, kind)),
            lambda u: gaussian.at(u[0]).replace(degrees_of_freedom=freedom * jnp.exp(u[1])),
        )

    def _reported(self, params: Any) -> GaussianErrors:
        return super()._reported(params).replace(degrees_of_freedom=params.degrees_of_freedom)


def _radial_loss(freedom: Array, z: Array, observed: Array | None) -> Array:
    """``−log p(z)`` under standard t distributions, shape ``(k, rows)``."""
    half, d = freedom[:, None] / 2, z.shape[1]
    sizes = jnp.arange(d + 1, dtype=z.dtype) / 2
    # log Γ(half + size) − log Γ(half) − size·log half, in a form that does not cancel for large ν.
    ratios = (half + sizes - 0.5) * jnp.log1p(sizes / half) - sizes
    ratios += _beyond_stirling(half + sizes) - _beyond_stirling(half)
    constants = sizes * math.log(2 * math.pi) - ratios
    count = np.array([d]) if observed is None else observed.sum(1)
    return constants[:, count] + (half + sizes[count]) * jnp.log1p(_squares(z) / (2 * half))


def _beyond_stirling(x: Array) -> Array:
    """``log Γ(x) − (x − ½)·log x + x − ½·log 2π``: by recurrence up to where its series holds."""
    least = 3 if x.dtype == jnp.float32 else 16
    steps, far = x[..., None] + jnp.arange(least), jnp.where(x < least, x + least, x)
    series = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / (1680 * far**2)) / far**2) / far**2) / far
    return series + jnp.where(x < least, jnp.sum((steps + 0.5) * jnp.log1p(1 / steps) - 1, -1), 0)


def _squares(z: Array) -> Array:
    return jnp.sum(jnp.minimum(jnp.abs(z), jnp.finfo(z.dtype).max ** 0.25) ** 2, 1)


def _as_freedom(value: ArrayLike, k: int | None = None) -> Numbers:
    value = inputs.as_array("degrees_of_freedom", value)
    advice = "is not allowed. Pass a positive, finite number."
    inputs.require("degrees_of_freedom", value, lambda v: (v > 0) & (v < np.inf), advice)
    if np.shape(value) not in ((), (k,)):
        each = f", or {k} of them" if k else ""
        raise ValueError(f"degrees_of_freedom has shape {np.shape(value)}. Pass a number{each}.")
    return value
