"""From a user's table, with its names, gaps, covariates and labels, to one array of numbers."""

from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fejax._base import inputs, labels, standard
from fejax._base.inputs import Numbers
from fejax._base.labels import Labels
from fejax._base.numerics import is_traced
from fejax._base.sharding import is_spread
from fejax.latent._engine.latent_model import as_row_weights
from fejax.latent._engine.partly_known import PartlyKnown
from fejax.latent.families.categorical import distinct

_TO_MASK = (
    "is not finite. To leave out missing cells, pass `mask=~np.isnan(data)`, or "
    "`mask=data.notna()` for a pandas frame."
)


class Known(NamedTuple):
    """What the user passed beside the data."""

    mask: Any = None
    covariates: Any = None
    labels: Any = None


class Table(NamedTuple):
    """Checked rows.

    Attributes:
        values: Shape ``(..., columns)``, less ``origin``: the data, the covariates, the labels.
        origin: What was taken from float64 data before it was cut to float32, or None.
        counts: Whether each row shows anything, or None if all do.
        family: With the table's categories; `PartlyKnown` if there are gaps or labels.
        classes: The names of the labels, if they had any.
    """

    values: Numbers
    origin: Numbers | None
    counts: Any
    family: Any
    classes: Labels


class Sheet(NamedTuple):
    """Data and what goes with it, as arrays ``(..., columns)`` that have the same rows.

    Attributes:
        source: The data as it was given, or its first sequence, for the sake of its names.
        given: Likewise for the rest.
        rows: Whether each row is in use, or None if all are.
        require: `inputs.require`, in the terms by which the user knows a cell.
    """

    cells: Any
    known: Known
    source: Any
    given: Known
    rows: Any = None
    require: Callable[..., None] = inputs.require

    def read(self, family: Any, k: int, classes: Labels = None, *, purpose: str = "query") -> Table:
        """The table for a first "fit", a later "step", a "query", or to "impute"."""
        cells, (mask, covariates, label) = self.cells, self.known
        d, is_used = cells.shape[-1], self._is_used()
        shown = True if is_used is None else _readable(is_used)
        if purpose == "fit":
            self._require_every_column(shown)
            declared = [_declared(column) for column in _columns(self.source, d)]
            is_seen = np.broadcast_to(True if shown is None else shown, cells.shape)
            family = family._with_categories(cells, is_seen, declared)
        values = self._numbers(family, shown)
        family = family.checked(values) if purpose == "fit" else family
        count = 0 if covariates is None else covariates.shape[-1]
        names = family._covariate_names() or labels.columns_of(self.given.covariates)
        family = family._with_covariates(count, names)
        counts = None if is_used is None else is_used.any(-1)
        if label is not None:
            label, classes = self._labels(k, classes)
        # A fit gives an empty row no weight, and a chain skips it, so neither needs gaps for that.
        needs_empty_rows = label is not None or (purpose == "query" and self.rows is None)
        has_gaps = purpose == "impute" or (mask is not None and self._has_gaps(needs_empty_rows))
        xp: Any = np if all(a is None or inputs.on_host(a) for a in (values, *self.known)) else jnp
        parts, observed = [values], [True if shown is None else shown]
        if count:
            parts, observed = [values, self._covariates(counts)], [*observed, _column(counts)]
        parts, origin = _less_origin(parts, observed, family._located(d + count))
        if has_gaps:
            family._require_marginals(
                np.broadcast_to(shown, cells.shape) if shown is not None else is_used
            )
            # A NaN that is not masked becomes an infinity, which no family accepts.
            gaps = [is_used, *[xp.isfinite(a) | _column(counts, xp) for a in parts[1:]]]
            pairs = zip(gaps, parts, strict=True)
            parts = [xp.where(g, xp.where(xp.isnan(a), np.inf, a), np.nan) for g, a in pairs]
        if label is not None:
            is_labelled = (label[..., 0] >= 0) & (True if self.rows is None else self.rows)
            if has_gaps and not family.has_marginals and purpose != "query":
                raise ValueError("For mask with labels, pass the family inside `Columns`.")
            parts, counts = [*parts, label], None if counts is None else counts | is_labelled
        if len(parts) > 1:
            dtype = inputs.float_dtype(*parts[: 1 + bool(count)])
            parts = [xp.concatenate([a.astype(dtype) for a in parts], -1)]
        if has_gaps or label is not None:
            family = PartlyKnown(family, has_gaps=has_gaps, has_labels=label is not None)
        return Table(parts[0], origin, counts, family, classes)

    def filled(self, table: Table, means: Any) -> Any:
        """The cells, with ``means`` from the table's family in their gaps."""
        d = self.cells.shape[-1]
        xp: Any = np if inputs.on_host(self.cells) and not is_traced(means) else jnp
        means = xp.asarray(means, np.float64 if xp is np else None)
        means = means if table.origin is None else means + table.origin[:d]
        if xp is jnp and self.cells.dtype == object:
            return jnp.where(self._is_used(), self._numbers(table.family, None), means)
        return xp.where(self._is_used(), self.cells, decoded(table.family, means, xp))

    def _is_used(self) -> Any:
        mask, rows = self.known.mask, None if self.rows is None else self.rows[..., None]
        if mask is None:
            return rows
        if mask.shape[-1] not in (1, self.cells.shape[-1]):
            raise ValueError(
                f"mask has shape {np.shape(self.given.mask)}. Pass that of data: True for each "
                "observed cell."
            )
        return mask if rows is None else mask & rows

    def _has_gaps(self, counts_empty_rows: bool) -> bool:
        mask = self.known.mask
        if is_traced(mask) or is_spread(mask):
            return counts_empty_rows or mask.shape[-1] > 1
        mask = np.asarray(mask)
        is_cut = ~mask.all(-1) & (counts_empty_rows or mask.any(-1))
        return bool(
            np.any(is_cut if self.rows is None or is_traced(self.rows) else is_cut & self.rows)
        )

    def _name(self, column: int) -> Any:
        names = labels.columns_of(self.source)
        return column if names is None else names[column]

    def _require_every_column(self, shown: Any) -> None:
        if self.known.mask is None or shown is None:
            return
        is_seen = np.broadcast_to(shown.reshape(-1, shown.shape[-1]).any(0), self.cells.shape[-1])
        if not is_seen.all():
            empty = inputs.listed([self._name(j) for j in np.flatnonzero(~is_seen).tolist()])
            raise ValueError(
                f"mask leaves no observed cell in columns {empty}. Drop them, or check that mask "
                "is True where a cell is observed."
            )

    def _numbers(self, family: Any, shown: Any) -> Numbers:
        """The cells with codes for their categories, checked where they are known to be shown."""
        cells, categories = self.cells, family._categories(self.cells.shape[-1])
        values, xp = cells, np if inputs.on_host(cells) else jnp
        if cells.dtype == object or not all(map(_are_codes, categories)):
            values = xp.stack([_codes(cells[..., j], own) for j, own in enumerate(categories)], -1)
        if xp is jnp or shown is None:
            return values
        with np.errstate(invalid="ignore"):
            is_allowed = np.moveaxis(family._supports(np.moveaxis(values, -1, 0)), 0, -1)
        is_allowed = is_allowed | ~np.asarray(shown)
        if not is_allowed.all():
            index = np.unravel_index(np.argmin(is_allowed), is_allowed.shape)
            cell, j = cells[index], int(index[-1])
            own, where = family._family_of(j), f"In column {self._name(j)!r},"
            advice = f"is not allowed. {where} {type(own).__name__} takes {own.support}."
            if isinstance(cell, float) and not np.isfinite(cell):
                advice = _TO_MASK
            elif categories[j] is not None:
                advice = (
                    f"is not allowed. {where} the categories are {inputs.listed(categories[j])}."
                )
            elif not isinstance(cell, Number):
                advice += " For names, pass `Categorical()`, alone or in `Columns`."
            self.require("data", cells, lambda _: is_allowed, advice)
        return values

    def _covariates(self, counts: Any) -> Numbers:
        covariates = self.known.covariates
        if not is_traced(counts):
            advice = "is not finite. Fill it in, or leave the whole row out with `mask`."
            self.require(
                "covariates", covariates, lambda x: np.isfinite(x) | ~_column(counts), advice
            )
        return covariates

    def _labels(self, k: int, classes: Labels) -> tuple[Numbers, Labels]:
        label = self.known.labels
        if label.shape[-1] != 1:
            raise ValueError(
                f"labels has shape {np.shape(self.given.labels)}. Pass one for each row."
            )
        codes = label
        if label.dtype == object:
            classes = classes or _declared(self.given.labels) or distinct(label.ravel())
            codes = np.where(np.isin(places := _codes(label, classes), -1), k, places)
        codes = (np if inputs.on_host(codes) else jnp).where(codes != codes, -1.0, codes)
        advice = f"is not one of {k} components. Number them from 0, with −1 or NaN for unknown."
        if inputs.on_host(codes):
            is_unused = False if self.rows is None or is_traced(self.rows) else ~_column(self.rows)
            self.require(
                "labels", label, lambda _: np.isin(codes, range(-1, k)) | is_unused, advice
            )
        return codes, classes


def as_cells(name: str, value: Any) -> Any:
    """`inputs.as_array`, except that a table with names keeps them, as objects beside NaN."""
    try:
        numbers = inputs.as_array(name, value)
        if not inputs.on_host(numbers) or not _has_text(value):
            return numbers
    except ValueError:
        if not _has_text(value):
            raise
    cells = np.array(value if isinstance(value, (list, tuple)) else np.asarray(value), object)
    is_missing = (
        np.asarray(value.isna()) if hasattr(value, "isna") else np.equal(cells, np.array(None))
    )
    cells[is_missing] = np.nan
    return cells


def as_mask(name: str, value: Any) -> Any:
    """Booleans, on the host if they were."""
    if isinstance(value, np.ndarray) and value.dtype == bool:
        return value
    mask = inputs.as_array(name, value)
    inputs.require(name, mask, lambda m: (m == 0) | (m == 1), "is neither True nor False.")
    return np.asarray(mask != 0) if inputs.on_host(mask) else mask != 0


CONVERTERS = Known(as_mask, inputs.as_array, as_cells)


def aligned(known: Known, data: Any, family: Any) -> Known:
    """Whatever has labels, with the rows and columns of the data, or the model's covariates."""
    pairs = known._asdict().items()
    known = Known(*(labels.on_rows(name, value, labels.rows_of(data)) for name, value in pairs))
    orders = {"mask": labels.columns_of(data), "covariates": family._covariate_names()}
    frames = {n: value for n in orders if labels.columns_of(value := getattr(known, n))}
    return known._replace(**{n: labels.in_order(n, v, orders[n]) for n, v in frames.items()})


def sheet_of_rows(data: Any, known: Known, family: Any, weights: Any = None) -> Sheet:
    """Independent rows. Those of no weight may hold anything finite."""
    known, cells = aligned(known, data, family), as_cells("data", data)
    if np.ndim(cells) not in (1, 2) or 0 in np.shape(cells):
        raise ValueError(
            f"data has shape {np.shape(cells)}. Pass (rows, columns), with at least one of each."
        )

    def beside(name: str, value: Any, convert: Callable[..., Any]) -> Any:
        value = convert(name, value)
        if np.ndim(value) not in (1, 2) or len(value) != len(cells):
            raise ValueError(f"{name} has shape {np.shape(value)}, but data has {len(cells)} rows.")
        return value[:, None] if value.ndim == 1 else value

    def require(name: str, value: Any, holds: Callable[..., Any], advice: str) -> None:
        if inputs.on_host(value):
            column = 0 if value.shape[-1] == 1 else slice(None)
            inputs.require(name, value[:, column], lambda _: holds(value)[:, column], advice)

    items = zip(Known._fields, known, CONVERTERS, strict=True)
    arrays = Known(*(None if item[1] is None else beside(*item) for item in items))
    cells, rows = beside("data", cells, lambda _, a: a), None
    if weights is not None and not (is_traced(weights) or is_spread(weights)):
        rows = np.asarray(as_row_weights(weights, len(cells))[0]) != 0
        if known.mask is None and cells.dtype != object:
            require("data", cells, np.isfinite, _TO_MASK)
    return Sheet(cells, arrays, data, known, rows, require)


def as_covariates(covariates: Any, num_rows: int, family: Any) -> Numbers:
    """Covariates for rows that are to be drawn, shape ``(num_rows, covariates)``."""
    if covariates is None:
        return np.zeros((num_rows, 0), np.float32)
    sheet = sheet_of_rows(np.zeros(num_rows), Known(covariates=covariates), family)
    family._with_covariates(sheet.known.covariates.shape[1], None)
    return sheet._covariates(None)


def observed_in(data: Any) -> Any:
    """The mask of the cells that are not NaN."""
    cells = as_cells("data", data)
    return cells == cells


def decoded(family: Any, values: Any, xp: Any = jnp) -> Any:
    """Rows with categories for their codes. Names need NumPy, so traced rows keep those codes."""
    categories = family._categories(values.shape[-1])
    if all(map(_are_codes, categories)):
        return values
    is_wide = any(own and not _are_numbers(own, 2**24) for own in categories)
    xp = np if is_wide and not is_traced(values) else xp

    def column(j: int, own: Any) -> Any:
        cells = xp.asarray(values[..., j])
        if own is None or (xp is jnp and not _are_numbers(own)):
            return cells
        return xp.asarray(own, float if _are_numbers(own) else object)[cells.astype(int)]

    return xp.stack([column(j, own) for j, own in enumerate(categories)], -1)


def like(data: Any, cells: Any, columns: Labels) -> Any:
    """``cells``, whose ``columns`` may be in another order, in the form in which ``data`` came."""
    cells, names = cells.reshape(np.shape(data)), labels.columns_of(data)
    if not isinstance(cells, np.ndarray) or (names is None and labels.rows_of(data) is None):
        return cells
    if columns and names and set(columns) == set(names):
        cells = cells[:, [columns.index(name) for name in names]]
    if labels.rows_of(data) is None:
        return type(data)(dict(zip(names or (), cells.T.tolist(), strict=True)), strict=False)
    named = {"name": data.name} if names is None else {"columns": data.columns}
    result = type(data)(cells, index=data.index, **named).infer_objects()
    if names is None:
        return result.astype(data.dtype) if _declared(data) else result
    return result.astype({name: data[name].dtype for name in names if _declared(data[name])})


def _less_origin(parts: list, observed: list, is_located: np.ndarray) -> tuple[list, Any]:
    """Tables side by side, less an origin where float32 would lose a column's content."""
    if not is_located.any() or not any(map(inputs.is_narrowed, parts)):
        return parts, None
    edges = np.cumsum([part.shape[-1] for part in parts])[:-1]
    found = [
        standard.less_origin(part, is_used if own.all() else is_used & own)
        if inputs.is_narrowed(part)
        else (part, np.zeros(part.shape[-1], np.float32))
        for part, is_used, own in zip(parts, observed, np.split(is_located, edges), strict=True)
    ]
    return [part for part, _ in found], np.concatenate([origin for _, origin in found])


def _codes(cells: Any, categories: tuple | None) -> Numbers:
    """The place of each cell among the categories, or −1. With none, the cell if it is a number."""
    if cells.dtype == object:
        items, places = cells.ravel().tolist(), {c: i for i, c in enumerate(categories or ())}
        if categories is None:
            numbers = [x if isinstance(x, (float, Number, np.bool)) else np.inf for x in items]
        else:
            numbers = [places.get(x, -1) if x == x else x for x in items]
        return np.array(numbers, float).reshape(cells.shape)
    if categories is None or _are_codes(categories) or not _are_numbers(categories):
        return cells
    xp: Any = np if inputs.on_host(cells) else jnp
    order = np.argsort(categories)
    ordered = xp.asarray(np.sort(categories), cells.dtype if xp is jnp else float)
    places = xp.minimum(xp.searchsorted(ordered, cells), len(order) - 1)
    return xp.where(ordered[places] == cells, xp.asarray(order)[places], -1.0)


def _are_codes(categories: tuple | None) -> bool:
    return categories is None or categories == tuple(range(len(categories)))


def _are_numbers(categories: tuple, limit: float = np.inf) -> bool:
    return all(isinstance(item, (int, float)) and abs(item) < limit for item in categories)


def _has_text(value: Any) -> bool:
    dtypes = value.dtypes if hasattr(value, "columns") else [None]
    if all(getattr(dtype, "kind", "O") in "biuf" for dtype in dtypes):
        return False
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return False
    is_text = array.dtype.kind == "O" and any(isinstance(item, str) for item in array.flat)
    return array.ndim > 0 and (is_text or array.dtype.kind == "U")


def _columns(data: Any, count: int) -> list:
    """The columns of a pandas object, or None for each."""
    if labels.rows_of(data) is None or np.shape(data)[1:] not in ((), (count,)):
        return [None] * count
    return [data] if data.ndim == 1 else [column for _, column in data.items()]


def _declared(column: Any) -> tuple | None:
    categories: Any = getattr(getattr(column, "dtype", None), "categories", None)
    return tuple(categories) if hasattr(categories, "tolist") else None


def _column(rows: Any, xp: Any = np) -> Any:
    """A flag for each row, as a column. What NumPy cannot read counts as set."""
    return (
        np.True_ if rows is None or (xp is np and is_traced(rows)) else xp.asarray(rows)[..., None]
    )


def _readable(flags: Any) -> np.ndarray | None:
    return None if is_traced(flags) or is_spread(flags) else np.asarray(flags)
