"""Columns that are independent within a component: ``p(x | z) = Π_groups p(x_group | z)``."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, standard
from fejax._base.inputs import Numbers
from fejax._base.labels import Labels
from fejax._base.numerics import namespace
from fejax._base.records import static
from fejax.latent._engine import charts
from fejax.latent._engine.charts import Chart, Held
from fejax.latent._engine.probabilities import Factored
from fejax.latent.families.family import Family, checked_family, columns_differ
from fejax.latent.families.regression import Regression


class Columns(Family):
    """A family for each column, or group of columns. The parameters are a dict with the same keys.

    Attributes:
        families: Its keys are names or positions, or tuples of them, and take in every column once.

    Example:
        >>> from fejax.latent import Categorical, Poisson, mixture
        >>> rows = [[0, "north"], [2, "north"], [30, "south"], [40, "south"]]
        >>> family = Columns({0: Poisson(), 1: Categorical()})
        >>> fit = mixture.fit(jax.random.key(0), rows, 2, family=family)
        >>> print(fit.params.components[0].ravel().sort().round())
        [ 1. 35.]
    """

    families: Any
    places: tuple[tuple[int, ...], ...] | None = static(default=None, repr=False, kw_only=True)

    has_marginals: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.families, Mapping) or not self.families:
            raise ValueError("Pass a dict, such as `Columns({'age': Gaussian(), ...})`.")
        if any(isinstance(checked_family(part), Columns) for part in self.families.values()):
            raise ValueError("Columns holds another. Merge their dicts.")
        # JAX sorts the keys of a plain dict, which it cannot do for names beside tuples.
        object.__setattr__(self, "families", OrderedDict(self.families))

    def log_prob(self, params: Any, data: Array, observed: Array | None = None) -> Any:
        return -sum(
            part._marginal_loss(params[key], *cells) + part._constants(*cells)[..., None]
            for key, part, cells in self._parts(data, observed)
        )

    def statistics(
        self, params: Any, data: Array, responsibilities: Array, observed: Array | None = None
    ) -> Any:
        sums = OrderedDict()
        groups = zip(self._parts(data, observed), self._places, strict=True)
        for (key, part, (cells, seen)), own in groups:
            # A group learns only from the rows that show some of it, so it has its own counts.
            shares = responsibilities * (1 if seen is None else seen[:, : len(own)].any(1)[:, None])
            sums[key] = part._marginal_statistics(params[key], cells, shares, seen), shares.sum(0)
        return sums

    def _for_block(self, params: Any, data: Array, observed: Array | None) -> Self:
        parts = self._parts(data, observed)
        return self.replace(families={k: p._for_block(params[k], *cells) for k, p, cells in parts})

    def maximise(self, params: Any, statistics: Any, counts: Array) -> Any:
        return self._fitted(params, statistics, counts, {})

    def _kept(self, new: Any, old: Any, held: Held) -> Any:
        return self._each(
            lambda key, part: part._kept(new[key], old[key], _within(held, key, part))
        )

    def impute(self, params: Any, data: Array, responsibilities: Array, observed: Array) -> Array:
        return self._joined(
            part.impute(params[key], cells, responsibilities, seen)
            for key, part, (cells, seen) in self._parts(data, observed)
        )

    def sample(self, key: Array, params: Any, labels: Array) -> Array:
        return self._sample_given(key, params, labels, jnp.zeros((len(labels), 0)))

    def _sample_given(self, key: Array, params: Any, labels: Array, covariates: Array) -> Array:
        return self._joined(
            part._sample_given(jax.random.fold_in(key, i), params[name], labels, covariates)
            for i, (name, part) in enumerate(self.families.items())
        )

    def init(self, key: Array, data: Array, responsibilities: Array) -> Any:
        return OrderedDict(
            (name, part.init(part._start_key(key, i, data), cells, responsibilities))
            for i, (name, part, (cells,)) in enumerate(self._parts(data))
        )

    def features(self, data: Array, weights: Array) -> Array:
        def scaled(part: Family, cells: Array) -> Array:
            features = part.features(cells, weights)
            # Large counts would otherwise drown every other column.
            is_raw = not part.has_location and features.shape == cells.shape
            return standard.standardised(features, weights) if is_raw else features

        groups = [scaled(part, *cells) for _, part, cells in self._parts(data)]
        return namespace(data).concatenate(groups, 1)

    def prepare(self, data: Array, weights: Array) -> Self:
        parts = self._parts(data)
        return self.replace(families={key: p.prepare(*cells, weights) for key, p, cells in parts})

    def num_parameters(self, params: Any) -> Any:
        return self._num_free(params, {})

    def _num_free(self, params: Any, held: Held) -> Any:
        return sum(self._all(lambda key, p: p._num_free(params[key], _within(held, key, p))))

    def distance(self, new: Any, old: Any, shares: Array) -> Any:
        return sum(self._all(lambda key, part: part.distance(new[key], old[key], shares)))

    def extrapolate(self, new: Any, old: Any, factor: Array) -> Any:
        return self._each(lambda key, part: part.extrapolate(new[key], old[key], factor))

    def recentre(self, statistics: Any, counts: Array, old: Any, new: Any) -> Any:
        return self._each(
            lambda key, p: (p.recentre(*statistics[key], old[key], new[key]), statistics[key][1])
        )

    def shift(self, params: Any, offset: Array) -> Any:
        parts = self._parts(offset)
        return OrderedDict((key, part.shift(params[key], *own)) for key, part, own in parts)

    def collapsed(self, params: Any) -> Array | None:
        found = self._all(lambda key, part: part.collapsed(params[key]))
        k = next((len(marks) for marks in found if marks is not None), 0)
        pairs = zip(found, self._places, strict=True)
        filled = (np.zeros((k, len(own)), bool) if m is None else m for m, own in pairs)
        return self._joined(filled) if k else None

    def scratch(self, num_components: int, num_columns: int) -> int:
        return sum(self._by_width(lambda part, d: part.scratch(num_components, d)))

    def _scratch_with_gaps(self, num_components: int, num_columns: int) -> int:
        return sum(self._by_width(lambda part, d: part._scratch_with_gaps(num_components, d)))

    def _parameter_size(self, num_components: int, num_columns: int) -> int:
        return sum(self._by_width(lambda part, d: part._parameter_size(num_components, d)))

    def _columns_in(self, params: Any) -> int:
        return sum(map(len, self._places))

    def _in_column_order(self, columns: Labels) -> Self:
        if columns is None:
            return self
        places = tuple(
            tuple(_place(name, columns) for name in _names(key, columns)) for key in self.families
        )
        _require_each_once(places, columns)
        pairs = zip(self.families.items(), places, strict=True)
        ordered = {k: p._in_column_order(tuple(columns[i] for i in own)) for (k, p), own in pairs}
        return self.replace(families=ordered, places=places)

    def checked(self, data: Numbers) -> Self:
        self._require_width(data.shape[-1])
        pairs = zip(self.families.items(), self._places, strict=True)
        return self.replace(families={k: p.checked(data[..., list(own)]) for (k, p), own in pairs})

    def as_params(self, params: Any, num_columns: int | None) -> Any:
        if not isinstance(params, Mapping) or set(params) != set(self.families):
            raise ValueError(f"Pass components as a dict with the keys {list(self.families)}.")
        if num_columns not in (None, self._columns_in(params)):
            raise ValueError(columns_differ(num_columns, self._columns_in(params)))
        pairs = zip(self.families.items(), self._places, strict=True)
        return OrderedDict((k, p.as_params(params[k], len(own))) for (k, p), own in pairs)

    def _with_categories(self, cells: Any, is_used: Any, declared: list) -> Self:
        self._require_width(cells.shape[-1])
        families = {}
        for (key, part), own in zip(self.families.items(), map(list, self._places), strict=True):
            given = cells[..., own], is_used[..., own], [declared[i] for i in own]
            families[key] = part._with_categories(*given)
        return self.replace(families=families)

    def _categories(self, num_columns: int) -> list:
        found = [item for items in self._by_width(lambda p, d: p._categories(d)) for item in items]
        return [found[i] for i in self._order]

    def _with_covariates(self, count: int, names: Labels) -> Self:
        if not self._regressions:
            return super()._with_covariates(count, names)
        changed = {
            key: self.families[key]._with_covariates(count, names) for key in self._regressions
        }
        return self.replace(families=self.families | changed)

    def _covariate_names(self) -> Labels:
        return next(filter(None, self._all(lambda _, part: part._covariate_names())), None)

    def _located(self, num_columns: int) -> np.ndarray:
        located = np.ones(num_columns, bool)
        for _, part, (own,) in self._parts(np.arange(num_columns)):
            located[own] &= part._located(len(own))
        return located

    def _supports(self, columns: Numbers) -> Any:
        xp: Any = np if inputs.on_host(columns) else jnp
        found = [
            part._supports(columns[np.array(own)])
            for part, own in zip(self.families.values(), self._places, strict=True)
        ]
        covariates = xp.isfinite(columns[len(self._order) :])
        return xp.concatenate([xp.concatenate(found)[self._order], covariates])

    def _family_of(self, column: int) -> Family:
        pairs = zip(self.families.values(), self._places, strict=True)
        return next(part for part, own in pairs if column in own)

    def _require_marginals(self, observed: Any) -> None:
        for part, own in zip(self.families.values(), self._places, strict=True):
            part._require_marginals(observed[..., list(own)])

    @property
    def _is_maximum_likelihood(self) -> Any:
        return reduce(lambda a, b: a & b, self._all(lambda _, part: part._is_maximum_likelihood))

    @property
    def _is_built_in(self) -> bool:
        return type(self) is Columns and all(self._all(lambda _, part: part._is_built_in))

    @property
    def _suits_numpy(self) -> bool:
        return self._is_built_in and all(self._all(lambda _, part: part._suits_numpy))

    @property
    def _starts_at_random(self) -> bool:
        return any(self._all(lambda _, part: part._starts_at_random))

    def _fitted(self, params: Any, statistics: Any, counts: Array, held: Held) -> Any:
        return self._each(
            lambda key, part: part._fitted(params[key], *statistics[key], _within(held, key, part))
        )

    @property
    def _can_vanish(self) -> bool:
        return any(self._all(lambda _, part: part._can_vanish))

    def _vanishing(self, params: Any) -> Any:
        return self._all(lambda key, p: p._vanishing(params[key])) if self._can_vanish else None

    def _factored(self, params: Any, data: Array, observed: Array | None = None) -> Factored:
        def of(key: Any, part: Family, cells: tuple) -> Factored:
            loss, factor = part._factored(params[key], *cells)
            return Factored(loss + part._constants(*cells)[..., None], factor)

        return reduce(Factored.times, (of(*item) for item in self._parts(data, observed)))

    def _admissible(self, params: Any) -> Any:
        return self._each(lambda key, part: part._admissible(params[key]))

    def _parameter_names(self) -> dict[Any, tuple[str, ...]]:
        inner = (name for part in self.families.values() for name in part._parameter_names())
        return dict.fromkeys([*self.families, *inner], ())

    def _chart(self, params: Any, held: Held) -> Chart:
        each = self._each(lambda key, part: part._chart(params[key], _within(held, key, part)))
        return Chart(
            self._each(lambda key, _: each[key].kinds),
            lambda u: self._each(lambda key, _: each[key].at(u[key])),
        )

    def _reported(self, params: Any) -> Any:
        return self._each(lambda key, part: part._reported(params[key]))

    @property
    def _places(self) -> tuple[tuple[int, ...], ...]:
        """Each group's columns. Until a data frame says otherwise, names are in the keys' order."""
        groups = [_names(key, ()) for key in self.families]
        if self.places or all(isinstance(name, (int, np.integer)) for g in groups for name in g):
            return self.places or tuple(groups)
        counter = iter(range(sum(map(len, groups))))
        return tuple(tuple(next(counter) for _ in group) for group in groups)

    @property
    def _order(self) -> np.ndarray:
        return np.argsort(np.concatenate(self._places))

    @property
    def _regressions(self) -> list[Any]:
        return [key for key, part in self.families.items() if isinstance(part, Regression)]

    def _require_width(self, num_columns: int) -> None:
        _require_each_once(self._places, tuple(range(num_columns)))

    def _parts(self, *tables: Any) -> Iterator[tuple[Any, Any, tuple]]:
        """Each key and family, with its columns of the tables. A regression gets the covariates."""
        covariates = tuple(range(len(self._order), tables[0].shape[-1]))
        for (key, part), own in zip(self.families.items(), self._places, strict=True):
            index = np.array(own + covariates * isinstance(part, Regression))
            is_run = (np.diff(index) == 1).all()
            taken = slice(index[0], index[-1] + 1) if is_run else index
            yield key, part, tuple(None if a is None else a[..., taken] for a in tables)

    def _joined(self, tables: Any) -> Array:
        return namespace(tables := list(tables)).concatenate(tables, -1)[..., self._order]

    def _each(self, fn: Callable[[Any, Any], Any]) -> OrderedDict:
        return OrderedDict((key, fn(key, part)) for key, part in self.families.items())

    def _all(self, fn: Callable[[Any, Any], Any]) -> list[Any]:
        return list(self._each(fn).values())

    def _by_width(self, fn: Callable[[Any, int], Any]) -> list[Any]:
        return [
            fn(p, len(own)) for p, own in zip(self.families.values(), self._places, strict=True)
        ]


def _within(held: Held, key: Any, part: Family) -> Held:
    """What one group holds: all of its parameters where its key is named."""
    own = {name: flags for name, flags in held.items() if name in part._parameter_names()}
    return own | {"components": charts.flags(held, key)} if held else {}


def _names(key: Any, columns: tuple) -> tuple:
    return tuple(key) if isinstance(key, (tuple, range)) and key not in columns else (key,)


def _place(name: Any, columns: tuple) -> int:
    if name in columns:
        return columns.index(name)
    if isinstance(name, (int, np.integer)) and 0 <= name < len(columns):
        return int(name)
    raise ValueError(f"Columns names {name!r}, but data has {inputs.listed(columns)}.")


def _require_each_once(places: tuple, columns: tuple) -> None:
    taken = [place for own in places for place in own]
    faults = {
        "names columns that data lacks,": [i for i in taken if not 0 <= i < len(columns)],
        "has no family for the columns": [c for i, c in enumerate(columns) if i not in taken],
        "has several families for": [c for i, c in enumerate(columns) if taken.count(i) > 1],
    }
    for fault, names in faults.items():
        if names:
            raise ValueError(
                f"Columns {fault} {inputs.listed(names)}. Give each column of data one family, "
                "or drop it from the data."
            )
