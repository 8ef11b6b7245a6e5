"""Linear regression in each component: ``y ~ N(a + B·x, Σ)`` (Quandt, 1972; Hamilton, 1989).

The M-step is weighted least squares of the current residuals on the covariates, so each step
also refines away the rounding of the one before. A row holds the responses, then the covariates.
"""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, labels, standard, triangular
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import (
    einsum,
    matmul,
    namespace,
    positive_or_one,
    two_sum,
    without_gradient,
)
from fejax._base.records import static
from fejax._base.results import per_member
from fejax.latent._engine import charts
from fejax.latent._engine.charts import Chart, Held
from fejax.latent.families.components import (
    GaussianComponents,
    GaussianErrors,
    eye,
    times,
    times_columns,
)
from fejax.latent.families.family import shared_evenly
from fejax.latent.families.gaussian import Gaussian

# The share of each row that a start gives to every component, so that none has too few to fit.
_START_BLUR = 1e-3


class RegressionComponents(GaussianComponents):
    """The parameters of ``k`` regressions. `Regression.components` builds them.

    ``variances`` and ``covariances`` are those of the residuals.

    Attributes:
        coefficients: Shape ``(k, responses, covariates)``.
        centre: The covariates at which the responses have the ``means``, ``(k, covariates)``.
    """

    coefficients: Array
    centre: Array = dataclasses.field(repr=False)

    @property
    @per_member
    def intercepts(self) -> Array:
        """The mean responses where the covariates are 0, shape ``(k, responses)``."""
        return (self.means - times(self.coefficients, self.centre)) + self.remainder

    def effects(self, covariates: Array) -> Array:
        """What rows of covariates add to the ``means``, shape ``(k, responses, rows)``."""
        if covariates.shape[1] != self.centre.shape[1]:
            raise ValueError(
                f"covariates has {covariates.shape[1]} columns, but the model has coefficients "
                f"for {self.centre.shape[1]}. Pass `covariates=` as in the fit."
            )
        return matmul(self.coefficients, covariates.T - self.centre[..., None])

    def deviation(self, data: Array) -> Array:
        d = self.means.shape[1]
        return super().deviation(data[:, :d]) - self.effects(data[:, d:])


class Regression(Gaussian):
    """Gaussians whose means are linear in ``covariates=``, with `RegressionComponents`.

    A covariate that is constant, or that follows from those before it, is left out.

    Attributes:
        covariance: Of the residuals, as for `Gaussian`; "tied" gives all components the same.
        intercept: Whether each component has one.

    Example:
        >>> import jax
        >>> from fejax.latent import mixture
        >>> x = np.linspace(-1, 1, 200)
        >>> y = np.resize([-2, 3], 200) * x + np.random.default_rng(0).normal(0, 0.05, 200)
        >>> fit = mixture.fit(jax.random.key(0), y, 2, family=Regression(), covariates=x)
        >>> print(fit.params.components.coefficients.ravel().sort().round(1))
        [-2.  3.]
    """

    intercept: bool = static(default=True, kw_only=True)
    num_covariates: int = static(default=0, repr=False, kw_only=True)
    covariates: labels.Labels = static(default=None, repr=False, kw_only=True)
    centre: Any = dataclasses.field(default=0.0, repr=False, kw_only=True)
    units: Any = dataclasses.field(default=1.0, repr=False, kw_only=True)
    is_used: Any = dataclasses.field(default=1.0, repr=False, kw_only=True)

    def loss(self, params: Any, data: Array, observed: Array | None = None) -> Array:
        return super().loss(params, data, self._of_responses(observed))

    def statistics(
        self, params: Any, data: Array, responsibilities: Array, observed: Array | None = None
    ) -> Any:
        xp = namespace(data)
        observed = self._of_responses(observed)
        _, second = super().statistics(params, data, responsibilities, observed)
        z, _ = self._whitened(params, data, observed)
        x = (data[:, z.shape[1] :].T - params.centre[..., None]) / self._each(self.units)[:, None]
        design = xp.concatenate([xp.ones_like(z[:, :1]), x], 1)
        weighted = responsibilities.T[:, None] * design
        return matmul(z, weighted.mT), second, matmul(design, weighted.mT)

    def _for_block(self, params: Any, data: Array, observed: Array | None) -> Self:
        return super()._for_block(params, data, self._of_responses(observed))

    def maximise(self, params: Any, statistics: Any, counts: Array) -> Any:
        return self._maximise_holding(params, statistics, counts, {})

    def _maximise_holding(self, params: Any, statistics: Any, counts: Array, held: Held) -> Any:
        xp = namespace(counts)
        cross, second, gram = statistics
        step = _least_squares(gram, cross, self._is_free(params, held))
        explained = matmul(step, cross.mT) if self._is_matrix else xp.sum(step * cross, -1)
        # Short of the whole, so that rounding cannot leave a perfect fit a negative variance.
        second = second - (1 - np.finfo(step.dtype).eps ** 0.5) * explained
        new = super().maximise(params, (xp.zeros_like(params.means), second), counts)
        return self._stepped(new, times_columns(params.scales, step))

    def _stepped(self, params: Any, step: Array) -> Any:
        """Add ``(k, responses, 1 + covariates)`` to the means and the standardised slopes."""
        coefficients = params.coefficients + step[..., 1:] / self.units
        return params.moved(step[..., 0]).replace(coefficients=coefficients)

    def _change(self, new: Any, old: Any) -> Array:
        """The inverse of `_stepped`."""
        slopes = (new.coefficients - old.coefficients) * self.units
        return jnp.concatenate([new.means_less(old)[..., None], slopes], -1)

    def _is_free(self, params: Any, held: Held) -> Any:
        """Whether the intercept and each slope is learnt, shape ``(k, 1 + covariates)``."""
        means = ~charts.along(charts.flags(held), params.means[:, :1]) & self.intercept
        slopes = ~charts.along(charts.flags(held, "coefficients"), params.centre)
        xp: Any = np if inputs.on_host(self.is_used) else jnp
        return xp.concatenate([means, slopes & (self.is_used > 0)], 1)

    def components(  # type: ignore[override]
        self, intercepts: ArrayLike, coefficients: ArrayLike, covariances: ArrayLike = 1.0
    ) -> RegressionComponents:
        """Parameters from intercepts ``(k, d)`` and coefficients ``(k, d, covariates)``.

        One response needs no axis. Covariances are as in `Gaussian.components`.
        """
        gaussian = super().components(intercepts, covariances)
        (k, d), given = gaussian.means.shape, inputs.as_array("coefficients", coefficients)
        if np.shape(given)[:2] != (k, d) and (d > 1 or np.shape(given)[:1] != (k,)):
            raise ValueError(
                f"coefficients has shape {np.shape(given)}. Pass ({k}, {d}, covariates)."
            )
        slopes = jnp.asarray(given, gaussian.means.dtype).reshape(k, d, given.size // (k * d))
        return RegressionComponents(**vars(gaussian), coefficients=slopes, centre=0 * slopes[:, 0])

    def impute(self, params: Any, data: Array, responsibilities: Array, observed: Array) -> Array:
        d = params.means.shape[1]
        means = super().impute(params, data, responsibilities, observed[:, :d])
        means += einsum("rk,kdr->rd", responsibilities, params.effects(data[:, d:]))
        return jnp.where(observed[:, d:].all(1, keepdims=True), means, jnp.nan)

    def _sample_given(self, key: Array, params: Any, labels: Array, covariates: Array) -> Array:
        effects = params.effects(covariates)[labels, :, jnp.arange(len(labels))]
        return self.sample(key, params, labels) + effects

    def init(self, key: Array, data: Array, responsibilities: Array) -> RegressionComponents:
        xp = namespace(data)
        shares = responsibilities + _START_BLUR * shared_evenly(responsibilities)
        level = super().init(key, self._of_responses(data), shares)
        if not self.intercept:
            level = level.replace(means=0 * level.means, remainder=0 * level.means)
        centre = xp.tile(self._each(self.centre), (len(level.means), 1))
        slopes = xp.zeros((*level.means.shape, self.num_covariates), centre.dtype)
        start = RegressionComponents(**vars(level), coefficients=slopes, centre=centre)
        start = self.maximise(start, self.statistics(start, data, shares), shares.sum(0))
        own = start.deviation(data)[shares.argmax(1), :, xp.arange(len(data))]
        return start.replace(whitening=super().init(key, own, responsibilities).whitening)

    def features(self, data: Array, weights: Array) -> Array:
        # The scores of one regression on all rows: its residuals, and those times the covariates.
        xp = namespace(data)
        y = super().features(self._of_responses(data), weights)
        x = standard.in_units(data[:, y.shape[1] :] - self.centre, self.units)
        design = xp.concatenate([xp.ones_like(y[:, :1]), x], 1)
        gram, cross = (matmul(a.T * weights, design)[None] for a in (design, y))
        is_free = xp.concatenate([xp.ones(1, bool), self._each(self.is_used) > 0])[None]
        slopes = _least_squares(gram, cross, is_free)[0]
        residuals = standard.standardised(y - matmul(design, slopes.T), weights)
        signs = xp.tanh(x) / max(self.num_covariates, 1) ** 0.25
        return xp.concatenate([residuals, *(e[:, None] * signs for e in residuals.T), y / 2], 1)

    def prepare(self, data: Array, weights: Array) -> Self:
        xp = namespace(data)
        family = super().prepare(self._of_responses(data), weights)
        if not self.num_covariates:
            return family
        x = without_gradient(data[:, -self.num_covariates :])
        centre, spread = standard.centre_and_spread(x, weights)
        centre, spread = (centre, spread) if self.intercept else (0 * centre, spread + abs(centre))
        design = xp.column_stack(
            [xp.full_like(weights, self.intercept), standard.in_units(x - centre, spread)]
        )
        is_redundant = triangular.is_dependent(design.T * (weights > 0))[1:]
        is_used = (~is_redundant).astype(x.dtype)
        return family.replace(centre=centre, units=positive_or_one(spread), is_used=is_used)

    def _admissible(self, params: Any) -> Any:
        # A user's start is centred at 0, where the normal equations may be ill-conditioned.
        centre = namespace(params).broadcast_to(self.centre, params.centre.shape)
        offset = params.effects(centre[:1])[..., 0]
        return params.moved(offset).replace(centre=centre)

    def shift(self, params: Any, offset: Array) -> Any:
        d = params.means.shape[1]
        params.effects(offset[None, d:])  # Checks the number of covariates.
        centre, lost = two_sum(params.centre, offset[d:])
        moved = params.moved(offset[:d]).moved(-times(params.coefficients, lost))
        return moved.replace(centre=centre)

    def distance(self, new: Any, old: Any, shares: Array) -> Array:
        slopes = times_columns(old.whitening, self._change(new, old)[..., 1:])
        return super().distance(new, old, shares) + jnp.sum(shares[:, None, None] * slopes**2) / 2

    def extrapolate(self, new: Any, old: Any, factor: Array) -> Any:
        coefficients = new.coefficients + factor * (new.coefficients - old.coefficients)
        return super().extrapolate(new, old, factor).replace(coefficients=coefficients)

    def recentre(self, statistics: Any, counts: Array, old: Any, new: Any) -> Any:
        cross, second, gram = statistics
        step = times_columns(old.whitening, self._change(new, old))
        left = cross - matmul(step, gram)
        removed = matmul(step, cross.mT) + matmul(left, step.mT)
        second -= removed if self._is_matrix else removed.diagonal(0, 1, 2)
        rescaled = old.replace(whitening=new.whitening)
        _, second = old.moments_about(rescaled, (left[..., 0], second), counts)
        return times_columns(new.whitening, times_columns(old.scales, left)), second, gram

    def shortcut(self, params: Any) -> None:
        return None

    def scratch(self, num_components: int, num_columns: int) -> int:
        return num_components * (num_columns + 1)

    def checked(self, data: Numbers) -> Self:
        if self.is_distortion:
            raise ValueError("Regression learns its noise. To hold it, pass `fixed='covariances'`.")
        return super().checked(data)

    def _with_covariates(self, count: int, names: labels.Labels) -> Self:
        return self.replace(num_covariates=count, covariates=names)

    def _covariate_names(self) -> labels.Labels:
        return self.covariates

    def _located(self, num_columns: int) -> np.ndarray:
        return np.full(num_columns, self.intercept)

    def _of_responses(self, cells: Any) -> Any:
        return None if cells is None else cells[:, : cells.shape[1] - self.num_covariates]

    def _each(self, value: Any) -> Array:
        return namespace(value).broadcast_to(value, self.num_covariates)

    @property
    def _components_type(self) -> type:
        return RegressionComponents

    def _parameter_names(self) -> dict[Any, tuple[str, ...]]:
        return {"covariances": ("whitening",), "coefficients": ("coefficients",)}

    def _num_free(self, params: Any, held: Held) -> Any:
        noise = super()._num_free(params, held | {"means": np.array(True)})
        return noise + self._is_free(params, held).sum() * params.means.shape[1]

    def _chart(self, params: Any, held: Held) -> Chart:
        noise = super()._chart(params, held | {"means": np.array(True)})
        is_left_out = jnp.append(1, self._each(self.is_used)) == 0
        kinds = jnp.where(self._is_free(params, held), charts.FREE, is_left_out * charts.STUCK)
        return Chart(
            (noise.kinds, jnp.repeat(kinds[:, None], params.means.shape[1], 1)),
            lambda u: self._stepped(noise.at(u[0]), times_columns(params.scales, u[1])),
        )

    def _reported(self, params: Any) -> GaussianErrors:
        lines = {"intercepts": params.intercepts, "coefficients": params.coefficients}
        return super()._reported(params).replace(**lines)


def _least_squares(gram: Array, cross: Array, is_free: Array) -> Array:
    """``cross·gram⁻¹`` over the free columns, and 0 in the rest."""
    xp = namespace(gram)
    sizes = without_gradient(gram.diagonal(0, 1, 2))
    is_free = is_free & (sizes > np.finfo(gram.dtype).tiny ** 0.5)
    inverse = xp.where(is_free, positive_or_one(sizes) ** -0.5, 0)[:, None]
    # The damping changes no fixed point, and keeps collinear covariates solvable.
    damping = 8 * np.finfo(gram.dtype).eps * gram.shape[-1]
    unit = (
        inverse * gram * inverse.mT + eye(gram) * xp.where(is_free, damping, 1 + damping)[:, None]
    )
    root = triangular.inverse_cholesky(unit, xp.full_like(sizes, damping)) * inverse
    return matmul(matmul(cross, root.mT), root)
