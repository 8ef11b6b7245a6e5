"""Gaussians: ``−log p(x) = ½‖W·(x − μ)‖² − log det W + ½·d·log 2π``, with ``WᵀW = Σ⁻¹``."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, labels, linalg, standard, triangular
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import einsum, matmul, namespace, positive_or_one, without_gradient
from fejax._base.records import static, transient
from fejax.latent._engine import charts
from fejax.latent._engine.charts import Chart, Held
from fejax.latent._engine.probabilities import LEAST_COUNT
from fejax.latent.families import conditioning
from fejax.latent.families.components import (
    GaussianComponents,
    GaussianErrors,
    eye,
    moments_of,
    outer,
    times,
    times_columns,
)
from fejax.latent.families.family import Family, columns_differ

_KINDS = ("full", "tied", "diagonal", "spherical", "fixed")
_LOG_2PI = math.log(2 * math.pi)
_MOST_FULL_COLUMNS, _MOST_COLUMNS_WITH_GAPS = 4096, 256
# The standard deviation given to a constant or redundant column, as a share of its own.
_REDUNDANT_FLOOR = 1e-3
# How thin a component may be across its own length, in roundings. Thinner, z is only noise.
_THINNEST = 128


class Gaussian(Family):
    """Gaussian components, whose parameters are `GaussianComponents`.

    Attributes:
        covariance: "full"; "tied", one full matrix for all; "diagonal"; "spherical", one variance
            for each component; or "fixed", which is k-means at ``T = 0``.
        variance: The variance of "fixed" components: a number, or one for each column. Default 1.
        ridge: Added to every learnt variance, in the data's units: a number, or one per column.
    """

    covariance: str = static(default="full")
    variance: Any = None
    ridge: Any = 0.0
    spread: Any = dataclasses.field(default=1.0, repr=False, kw_only=True)
    floor: Any = dataclasses.field(default=0.0, repr=False, kw_only=True)
    block: Any = transient()
    is_joint: bool = static(default=False, repr=False, kw_only=True)

    has_location: ClassVar[bool] = True
    has_marginals: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.covariance == "diag":
            object.__setattr__(self, "covariance", "diagonal")
        if self.covariance not in _KINDS:
            raise ValueError(f"covariance = {self.covariance!r} is not known. Use one of {_KINDS}.")

    @property
    def is_distortion(self) -> bool:
        return self.covariance == "fixed"

    @property
    def _is_maximum_likelihood(self) -> Any:
        return jnp.all(self.ridge == 0)

    @property
    def _suits_numpy(self) -> bool:
        return self._is_built_in

    @property
    def _is_matrix(self) -> bool:
        return self.covariance in ("full", "tied")

    def components(self, means: ArrayLike, covariances: ArrayLike = 1.0) -> GaussianComponents:
        """Parameters from means ``(k, d)`` and covariances in scikit-learn's shapes.

        Those are ``(k, d, d)`` if full, ``(d, d)`` if tied, ``(k, d)`` if diagonal and ``(k,)`` if
        spherical. One number is the variance of everything.

        Example:
            >>> print(Gaussian().components([-1.0, 1.0], [4.0, 9.0]).variances)
            [[4.]
             [9.]]
        """
        columns = labels.columns_of(means)
        if self.covariance == "tied" and columns and labels.rows_of(covariances) is not None:
            covariances = labels.in_order("covariances", covariances.T, columns).T
        elif self.covariance != "tied":
            covariances = labels.on_rows("covariances", covariances, labels.rows_of(means))
        if labels.columns_of(covariances):
            covariances = labels.in_order("covariances", covariances, columns)
        means = inputs.as_columns("means", means)
        (k, d), dtype = means.shape, inputs.float_dtype(means)
        if self.is_distortion:
            covariances = np.ones((k, d)) * self._in_column_order(columns).checked(means).variance
        given = inputs.as_array("covariances", covariances)
        xp: Any = np if inputs.on_host(given) else jnp
        shape = {"full": (k, d, d), "tied": (d, d), "spherical": (k,)}.get(self.covariance, (k, d))
        if np.ndim(given) == 0:
            given = given * xp.broadcast_to(xp.eye(d) if self._is_matrix else 1.0, shape)
        if given.shape != shape and not (d == 1 and given.size == math.prod(shape)):
            raise ValueError(
                f"covariances has shape {given.shape}. Pass {shape} for {self.covariance} ones."
            )
        given = given.reshape(shape if self._is_matrix else (k, -1))
        sizes = np.linalg.eigvalsh(given) if self._is_matrix and xp is np else given
        name = "eigvalsh(covariances)" if self._is_matrix else "covariances"
        inputs.require(name, sizes, lambda v: (v > 0) & (v < np.inf), "is not a variance.")
        inverse = _inverse_root(given) if self._is_matrix else given**-0.5
        whitening = xp.broadcast_to(inverse, (k, d, d) if self._is_matrix else (k, d))
        leaves = means, whitening, means - means.astype(dtype)
        return GaussianComponents(*(jnp.asarray(leaf, dtype) for leaf in leaves))

    def loss(self, params: GaussianComponents, data: Array, observed: Array | None = None) -> Array:
        if observed is not None:
            z, log_det = self._whitened(params, data, observed)
            rest = 0 if self.is_distortion else log_det + observed.sum(1, z.dtype) * _LOG_2PI / 2
            return (jnp.sum(z**2, 1) / 2 + rest).T
        if self.is_distortion:
            return jnp.sum(self._fixed(params).whiten(data) ** 2, 1).T / 2
        z = params.whiten_jointly(data) if self.is_joint else params.whiten(data)
        # XLA fuses a few additions into their neighbours, but not a reduction.
        square = sum(z[:, j] ** 2 for j in range(z.shape[1])) if z.shape[1] <= 4 else (z**2).sum(1)
        return (square / 2 + self._least_loss(params)[:, None]).T

    def _least_loss(self, params: GaussianComponents) -> Array:
        """Each component's loss at its own mean."""
        diagonal = params.whitening.diagonal(0, 1, 2) if self._is_matrix else params.whitening
        return (_LOG_2PI / 2 - namespace(diagonal).log(diagonal)).sum(1)

    def constant(self, num_columns: int) -> Any:
        if not self.is_distortion:
            return 0.0
        xp = namespace(self.variance)
        return xp.broadcast_to(_LOG_2PI + xp.log(self.variance), num_columns).sum() / 2

    def _constants(self, data: Array, observed: Array | None = None) -> Array:
        if observed is None or not self.is_distortion:
            return super()._constants(data)
        return jnp.sum(observed * (_LOG_2PI + jnp.log(self.variance)), -1) / 2

    def log_prob(
        self, params: GaussianComponents, data: Array, observed: Array | None = None
    ) -> Array:
        return -self.loss(params, data, observed) - self._constants(data, observed)[..., None]

    def _whitened(self, params: Any, data: Array, observed: Array | None) -> tuple[Array, Array]:
        """``z``, with its mean in each gap, and ``½·log det Σ`` of each row's observed cells."""
        if self.block is not None:
            return self.block
        params = self._fixed(params) if self.is_distortion else params
        if observed is None:
            diagonal = params.whitening.diagonal(0, 1, 2) if self._is_matrix else params.whitening
            return params.whiten(data), -namespace(diagonal).log(diagonal).sum(1, keepdims=True)
        deviation, log_det = conditioning.completed(params, data, observed)
        return times_columns(params.whitening, deviation), log_det

    def _for_block(self, params: Any, data: Array, observed: Array | None) -> Self:
        if observed is None:
            return self
        return self.replace(block=self._whitened(params, data, observed))

    def impute(self, params: Any, data: Array, responsibilities: Array, observed: Array) -> Array:
        deviation, _ = conditioning.completed(params, data, observed)
        return einsum("rk,kdr->rd", responsibilities, params.means[..., None] + deviation)

    def statistics(
        self,
        params: GaussianComponents,
        data: Array,
        responsibilities: Array,
        observed: Array | None = None,
    ) -> Any:
        if observed is not None:
            z, _ = self._whitened(params, data, observed)
            first, second = moments_of(z, responsibilities.T, self._is_matrix)
            return first, second + conditioning.uncertainty(params, observed, responsibilities.T)
        if self.is_distortion:
            return self._fixed(params).moments(data, responsibilities.T)[0], jnp.zeros_like(
                params.means
            )
        moments = params.moments_jointly if self.is_joint else params.moments
        return moments(data, responsibilities.T)

    def shortcut(self, params: GaussianComponents) -> tuple[Array, Self] | None:
        is_worthwhile = self._is_matrix and params.means.shape[1] > 1
        return (params.are_near(), self.replace(is_joint=True)) if is_worthwhile else None

    def maximise(self, params: GaussianComponents, statistics: Any, counts: Array) -> Any:
        xp = namespace(counts)
        first, second = statistics
        params = self._fixed(params) if self.is_distortion else params
        is_empty = counts < LEAST_COUNT
        inverse = xp.where(is_empty, 0, 1 / xp.where(is_empty, 1, counts))
        step = first * inverse[:, None]
        moved = params.moved(times(params.scales, step))
        if self.is_distortion:
            return moved
        if self._is_matrix:
            second, explained = second * inverse[:, None, None], outer(step, step)
            whitening = self._new_matrices(params, second, explained, counts)
            is_kept = is_empty[:, None, None] & (self.covariance != "tied")
        else:
            second = second * inverse[:, None]
            noise = (params.whitening * self.floor) ** 2 + params.whitening**2 * self.ridge
            ratio = xp.maximum(second - step**2, 8 * np.finfo(step.dtype).eps * second) + noise
            if self.covariance == "spherical":
                ratio = xp.mean(ratio, 1, keepdims=True)
            whitening, is_kept = params.whitening / xp.sqrt(ratio), is_empty[:, None]
        return moved.replace(whitening=xp.where(is_kept, params.whitening, whitening))

    def _maximise_holding(self, params: Any, statistics: Any, counts: Array, held: Held) -> Any:
        if held:  # About a mean that stays, the covariance is the whole second moment.
            first, *rest = statistics
            statistics = first * ~charts.along(charts.flags(held, "means"), first), *rest
        return self.maximise(params, statistics, counts)

    def _new_matrices(
        self, params: GaussianComponents, second: Array, explained: Array, counts: Array
    ) -> Array:
        xp = namespace(counts)
        floor = self._whitened_floor(params)
        second += matmul(floor, floor.mT) + matmul(
            params.whitening * self.ridge, params.whitening.mT
        )
        if self.covariance == "tied":
            second, explained = (self._pooled(a, counts) for a in (second, explained))
        # Without a margin, rounding could leave a thin covariance indefinite.
        roundings = 4 * np.finfo(second.dtype).eps * math.sqrt(second.shape[-1])
        margin = roundings * (second * eye(second)).sum(-1)  # `diagonal` compiles three kernels.
        covariance = second - explained + margin[:, None] * eye(second)
        # It is triangular already, but a derivative must not drift toward a rotation of it.
        return xp.tril(matmul(triangular.inverse_cholesky(covariance, margin), params.whitening))

    def _pooled(self, matrices: Array, counts: Array) -> Array:
        """The mean over components, weighted by their counts."""
        return ((counts / counts.sum())[:, None, None] * matrices).sum(0, keepdims=True)

    def _whitened_floor(self, params: GaussianComponents) -> Array:
        """``W·diag(floor)``, the noise that keeps a covariance invertible."""
        xp = namespace(params.means)
        thinnest = _THINNEST * jnp.finfo(params.means.dtype).eps * xp.abs(params.scales).max(-1)
        return params.whitening * xp.maximum(self.floor, thinnest)[:, None]

    def _fixed(self, params: GaussianComponents) -> GaussianComponents:
        xp = namespace(params.means)
        return params.replace(whitening=xp.full_like(params.means, self.variance**-0.5))

    def collapsed(self, params: GaussianComponents) -> Array | None:
        if self.is_distortion:
            return None
        if self._is_matrix:
            return (self._whitened_floor(params) ** 2).sum(-1) > 0.25
        return params.whitening * self.floor > 0.5

    def sample(self, key: Array, params: GaussianComponents, labels: Array) -> Array:
        noise = jax.random.normal(key, (len(labels), params.means.shape[1]), params.means.dtype)

        def fill(index: Array, draws: Array) -> Array:
            component = params.distribution(index)
            drawn = component.mean + component.colour(noise)
            return jnp.where((labels == index)[:, None], drawn, draws)

        return jax.lax.fori_loop(0, len(params.means), fill, noise)

    def init(self, key: Array, data: Array, responsibilities: Array) -> GaussianComponents:
        xp = namespace(data)
        shares, counts = responsibilities.T[:, None], responsibilities.sum(0)[:, None]
        # Each cluster is measured from a row of its own, which keeps its digits however far it is.
        anchors = data[xp.argmax(responsibilities, 0)]
        deviation = xp.where(shares > 0, data.T - anchors[..., None], 0)
        offsets = xp.sum(shares * deviation, 2) / positive_or_one(counts)
        unit = xp.maximum(xp.max(xp.abs(deviation), 2), self.spread)
        squares = xp.sum(shares * ((deviation - offsets[..., None]) / unit[..., None]) ** 2, 2)
        own = unit * xp.sqrt(squares / positive_or_one(counts))
        # Clusters pool their variances, since one could be zero, except those that span outliers.
        is_wide = (own > 2 * self.spread) & (self.covariance != "tied")
        pooled = xp.where(is_wide, 0, counts) * standard.in_units(own, self.spread) ** 2
        scale = xp.where(is_wide, own, self.spread * xp.sqrt(pooled.sum(0) / counts.sum()))
        if self.covariance == "spherical":
            largest = positive_or_one(scale.max(1, keepdims=True))
            scale = largest * xp.sqrt(xp.mean((scale / largest) ** 2, 1, keepdims=True))
        inverse = xp.broadcast_to(1 / xp.maximum(scale, self.floor), anchors.shape)
        whitening = inverse[..., None] * eye(inverse) if self._is_matrix else inverse
        start = GaussianComponents(anchors, whitening, xp.zeros_like(anchors))
        return (self._fixed(start) if self.is_distortion else start).moved(offsets)

    def num_parameters(self, params: GaussianComponents) -> int:
        return self._num_free(params, {})

    def _parameter_names(self) -> dict[Any, tuple[str, ...]]:
        return {"means": ("means", "remainder"), "covariances": ("whitening",)}

    def _flags(self, held: Held, name: str) -> Any:
        flags = charts.flags(held, name)
        is_shared = name == "covariances" and self.covariance == "tied"
        return flags.any(keepdims=True) if is_shared else flags

    def _kept(self, new: Any, old: Any, held: Held) -> Any:
        new, kept = super()._kept(new, old, held), {}
        for name, fields in self._parameter_names().items():
            for field in fields:
                after, before = getattr(new, field), getattr(old, field)
                kept[field] = jnp.where(charts.along(self._flags(held, name), after), before, after)
        return new.replace(**kept)

    def _stretches(self, params: GaussianComponents) -> np.ndarray:
        """Zeros, one for each free value of the covariances."""
        k, d = params.means.shape[-2:]
        size = {"diagonal": d, "spherical": 1, "fixed": 0}.get(self.covariance, d * (d + 1) // 2)
        return np.zeros((1 if self.covariance == "tied" else k, size), bool)

    def _num_free(self, params: GaussianComponents, held: Held) -> Any:
        values = {"means": params.means, "covariances": self._stretches(params)}
        return sum(int(np.sum(~charts.along(self._flags(held, n), v))) for n, v in values.items())

    def _chart(self, params: GaussianComponents, held: Held) -> Chart:
        # Coordinates are whitened, so that the information is well scaled in any units.
        stretches, d = self._stretches(params), params.means.shape[1]
        rows, columns = (
            np.tril_indices(d) if self._is_matrix else [np.arange(stretches.shape[1])] * 2
        )
        collapsed: Any = False if self.is_distortion else self.collapsed(params)
        kind = jnp.full(params.means.shape, jnp.where(collapsed, charts.STUCK, charts.FREE))

        def at(steps: tuple[Array, Array]) -> GaussianComponents:
            (step, stretch), whitening = steps, params.whitening
            if self._is_matrix:
                lower = jnp.zeros_like(whitening[: len(stretch)]).at[:, rows, columns].set(stretch)
                whitening += matmul(lower, whitening)
            elif not self.is_distortion:
                whitening += stretch * whitening
            return params.moved(times(params.scales, step)).replace(whitening=whitening)

        of_means = charts.kinds(self._flags(held, "means"), params.means, kind)
        of_rest = charts.kinds(
            self._flags(held, "covariances"), stretches, kind[: len(stretches), rows]
        )
        return Chart((of_means, of_rest), at)

    def _reported(self, params: GaussianComponents) -> GaussianErrors:
        return GaussianErrors(params.means, params.scales, params.variances, params.covariances)

    def _scratch_with_gaps(self, num_components: int, num_columns: int) -> int:
        return self._parameter_size(num_components, num_columns)

    def _require_marginals(self, observed: Any) -> None:
        if self._is_matrix and observed.shape[-1] > _MOST_COLUMNS_WITH_GAPS:
            raise ValueError(
                f"data has {observed.shape[-1]} columns, and missing cells under {self.covariance} "
                f"covariances are refused above {_MOST_COLUMNS_WITH_GAPS}. Pass 'diagonal' ones."
            )

    @property
    def _components_type(self) -> Any:
        return GaussianComponents

    def _columns_in(self, params: GaussianComponents) -> int:
        return params.means.shape[-1]

    def _parameter_size(self, num_components: int, num_columns: int) -> int:
        return num_components * num_columns ** (1 + self._is_matrix)

    def _in_column_order(self, columns: labels.Labels) -> Self:
        settings = {"variance": self.variance, "ridge": self.ridge}
        return self.replace(**{n: labels.in_order(n, v, columns) for n, v in settings.items()})

    def checked(self, data: Numbers) -> Self:
        d = data.shape[-1]
        if self._is_matrix and d > _MOST_FULL_COLUMNS:
            raise ValueError(
                f"data has {d} columns, and {self.covariance} covariances are refused above "
                f"{_MOST_FULL_COLUMNS}. Pass `Gaussian('diagonal')`, or transpose the data."
            )
        if self.variance is not None and not self.is_distortion:
            raise ValueError("variance is learnt. To set it, pass `Gaussian('fixed', variance)`.")
        variance = inputs.as_array("variance", 1.0 if self.variance is None else self.variance)
        inputs.require("variance", variance, lambda v: (v > 0) & (v < np.inf), "is not a variance.")
        ridge = inputs.as_non_negative("ridge", self.ridge)
        for name, value in {"variance": variance, "ridge": ridge}.items():
            if np.shape(value) not in ((), (d,)):
                raise ValueError(f"{name} has shape {value.shape}. Pass a number, or {d} of them.")
        return self.replace(variance=variance if self.is_distortion else None, ridge=ridge)

    def as_params(self, params: Any, num_columns: int | None) -> Any:
        if type(params) is not self._components_type:
            raise ValueError(
                f"components is a {type(params).__name__}. Pass `family.components(means, ...)`."
            )
        d = num_columns or params.means.shape[-1]
        if params.means.shape[-1] != d:
            raise ValueError(columns_differ(d, params.means.shape[-1]))
        if params.whitening.shape[1:] != (d,) * (1 + self._is_matrix):
            raise ValueError(
                f"components has whitening of shape {params.whitening.shape}, which does not suit "
                f"{self.covariance} covariances of data with {d} columns."
            )
        return params

    def prepare(self, data: Array, weights: Array) -> Self:
        xp = namespace(data)
        centre, spread = standard.centre_and_spread(data, weights)
        eps = jnp.finfo(data.dtype).eps
        if self.covariance in ("spherical", "fixed"):
            spread = xp.full_like(spread, xp.max(spread))
        is_redundant, spread = spread == 0, positive_or_one(spread)
        if self._is_matrix and len(data) > data.shape[1] > 1:
            # A floor that all components share makes a redundant column change none of them.
            count = max(1024, 2 * data.shape[1])
            rows = without_gradient(standard.some_weighted_rows(data, weights, count))
            central = rows[xp.argmin(xp.max(xp.abs(rows - centre) / spread, 1))]
            # Shrinking a row keeps what is dependent so, and stops an outlier drowning the rest.
            rows = (rows - central) / spread
            rows /= xp.maximum(xp.max(xp.abs(rows), 1, keepdims=True) / 4, 1)
            is_redundant |= triangular.is_dependent(rows.T) & (xp.sum(weights > 0) > len(centre))
        floor = xp.where(is_redundant, _REDUNDANT_FLOOR * spread, eps * spread)
        return self.replace(spread=spread, floor=floor)

    def features(self, data: Array, weights: Array) -> Array:
        unit = (self.variance / self.variance.max()) ** 0.5 if self.is_distortion else 1
        centre, _ = standard.centre_and_spread(data, weights)
        return standard.in_units(data - centre, self.spread * unit)

    def distance(self, new: Any, old: Any, shares: Array) -> Array:
        if self.is_distortion:
            # The variance is the user's, and at T = 0 it says nothing of the data's units.
            return jnp.sum(shares[:, None] * (new.means_less(old) / self.spread) ** 2) / 2
        step, change = times(old.whitening, new.means_less(old)), new.whitening - old.whitening
        stretch = matmul(change, old.scales) if self._is_matrix else change / old.whitening
        sizes = (step**2).sum(1) / 2 + (stretch.reshape(len(step), -1) ** 2).sum(1)
        return (shares * sizes.reshape(shares.shape)).sum(-1)

    def extrapolate(self, new: Any, old: Any, factor: Array) -> GaussianComponents:
        whitening = new.whitening + factor * (new.whitening - old.whitening)
        return new.moved(factor * new.means_less(old)).replace(whitening=whitening)

    def recentre(self, statistics: Any, counts: Array, old: Any, new: Any) -> Any:
        return old.moments_about(new, statistics, counts)

    def shift(self, params: GaussianComponents, offset: Array) -> GaussianComponents:
        return params.moved(offset)


def _inverse_root(covariances: Numbers) -> Numbers:
    """The inverse Cholesky factors, on the host at its full width if the matrices are there."""
    if inputs.on_host(covariances):
        return np.tril(np.linalg.inv(np.linalg.cholesky(covariances)))
    root = linalg.cholesky(covariances.astype(inputs.float_dtype(covariances)))
    return linalg.solve_lower(root, jnp.broadcast_to(eye(root), root.shape))
