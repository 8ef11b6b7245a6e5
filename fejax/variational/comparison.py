"""Model selection by evidence."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import labels
from fejax._base.records import Record, static
from fejax.core.free_energy import gibbs
from fejax.variational.gaussian_fit import Posterior


class Ranking(Record):
    """The result of `compare`, best model first. It prints as a table.

    Attributes:
        names: The models' names.
        log_evidence: Their log evidence.
        log_evidence_error: Its standard error.
        probability: The posterior probability of each model.
        is_reliable: Whether each fit, and so its evidence, can be trusted.
    """

    names: tuple[str, ...] = static()
    log_evidence: Array
    log_evidence_error: Array
    probability: Array
    is_reliable: Array

    def __repr__(self) -> str:
        width = max(map(len, ("model", *self.names)))
        lines = [f"{'model':{width}}  {'log evidence':>19}  probability  reliable"]
        for name, value, error, probability, is_reliable in zip(*vars(self).values(), strict=True):
            evidence = f"{value:.3f} ± {error:.3f}"
            verdict = "yes" if is_reliable else "no"
            lines.append(f"{name:{width}}  {evidence:>19}  {probability:11.3f}  {verdict:>8}")
        return "\n".join(lines)


def compare(fits: Mapping[str, Posterior], prior: Mapping[str, float] | None = None) -> Ranking:
    """Rank models of the same data by evidence. It reads the values, so call it outside ``jit``.

    Each fit needs a proper prior, a loss that keeps its constants, and the same temperature.

    Args:
        fits: A result of `fit` for each model's name.
        prior: A weight for each name; equal by default.
    """
    is_valid = isinstance(fits, Mapping) and len(fits) > 0
    if not is_valid or any(np.shape(getattr(f, "log_evidence", [])) for f in fits.values()):
        raise ValueError('fits must map names to single results of `fit`: pass {"name": result}.')
    if prior is not None and set(names := labels.of(prior) or ()) != set(fits):
        raise ValueError(f"prior has the names {list(names)}. Pass one for each of {list(fits)}.")
    fields = "log_evidence", "log_evidence_error", "is_reliable"
    value, error, is_reliable = (np.array([getattr(f, k) for f in fits.values()]) for k in fields)
    for name, is_missing in zip(fits, np.isnan(value), strict=True):
        if is_missing:
            raise ValueError(f"fits[{name!r}] has no evidence, since it failed. Leave it out.")
    probability = gibbs(-value, prior=None if prior is None else [prior[name] for name in fits])
    order = np.lexsort((-value, -np.asarray(probability)))
    columns = (jnp.asarray(column)[order] for column in (value, error, probability, is_reliable))
    return Ranking(tuple(str(list(fits)[i]) for i in order), *columns)
