"""A NumPyro model as a loss and a prior: ``L = −log p(observed | latent)``, and ``p(latent)``.

A site's support may depend on earlier sites, so there is no transform to take from the model in
advance. Each function here runs it, and maps a site's value as the model reaches that site.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fejax._base import inputs, labels
from fejax._base.records import Record, static

# The end of the name of a site that only carries our own values out of the model's loops.
_NOTE = " (unconstrained)"


class _Run(NamedTuple):
    """A model's sites, the unconstrained value of each latent one, and the log Jacobian.

    For a site in a ``scan``, ``steps`` says which step made each row: a reversed one counts down.
    """

    sites: list[dict[str, Any]]
    free: dict[str, Array]
    log_det: Array
    steps: dict[str, Array]


class NumPyroModel(Record):
    """What `from_numpyro` returns: a model function with its arguments.

    The arrays among those are the leaves of the pytree, and the rest is part of its structure.
    """

    fn: Callable[..., Any] = static()
    data: dict[int, Any]
    others: tuple = static()
    structure: Any = static()

    def __repr__(self) -> str:
        return f"NumPyroModel({getattr(self.fn, '__name__', self.fn)})"

    def terms(self, free: dict[str, Array]) -> tuple[Array, Array]:
        """At unconstrained values: minus the log likelihood, and the log prior with Jacobians."""
        run = self._run(lambda site, _: _at_step(site, free))

        def log_prob(is_observed: bool) -> Any:
            sites = (s for s in run.sites if s["type"] == "sample")
            return sum(_log_prob(s) for s in sites if s["is_observed"] == is_observed)

        return -log_prob(True), log_prob(False) + run.log_det

    def constrain(self, free: dict[str, Array]) -> tuple[dict[str, Array], Array]:
        """The latent and the deterministic sites, and the log of the Jacobian's determinant."""
        run = self._run(lambda site, _: _at_step(site, free))
        shown = (site for site in run.sites if not site.get("is_observed"))
        return jax.tree.map(jnp.asarray, {s["name"]: s["value"] for s in shown}), run.log_det

    def unconstrain(self, params: Mapping[str, Any]) -> dict[str, Array]:
        """The inverse of `constrain`. A site that ``params`` leaves out is put at 0."""

        def inverse(site: dict[str, Any], transform: Any) -> Array:
            if site["name"] not in params:
                return _zero(site, transform)
            value = jnp.asarray(_at_step(site, params), float)
            return transform.inv(jnp.broadcast_to(value, _shape(site)))

        if params:
            order = self._run(_zero).steps
            params = {k: jnp.asarray(v)[order[k]] if k in order else v for k, v in params.items()}
        run = self._run(inverse)
        names = [site["name"] for site in run.sites if not site.get("is_observed")]
        if not run.free:
            raise ValueError("The model has no latent site. Pass one that samples a parameter.")
        if unknown := sorted(set(params) - set(names)):
            raise ValueError(f"The model has no site called {unknown[0]!r}. It has {names}.")
        return run.free

    def draw(self, key: Array) -> dict[str, Array]:
        """An ancestral draw of the prior, unconstrained; NaN for sites that cannot be sampled."""

        def sample(site: dict[str, Any], transform: Any) -> Array:
            # A prior needs only a density. Its sampler may be missing, or need another package.
            with suppress(Exception):
                if not _is_reweighted(site):
                    return transform.inv(site["fn"](**site["kwargs"]))
            return _zero(site, transform) * jnp.nan

        return self._run(sample, key).free

    def _run(self, choose: Callable[[dict[str, Any], Any], Array], key: Any = None) -> _Run:
        """Run the model, with ``choose(site, transform)`` as each unconstrained latent value."""
        from numpyro import deterministic, distributions, handlers

        def substitute(site: dict[str, Any]) -> Array | None:
            _refuse_unsupported(site)
            if site["type"] != "sample" or site["is_observed"]:
                return None
            transform = distributions.biject_to(site["fn"].support)
            value = transform(free := choose(site, transform))
            log_det = jnp.sum(transform.log_abs_det_jacobian(free, value))
            # NumPyro records the Jacobian as a factor, which a mask or a scale would change.
            deterministic(site["name"] + _NOTE, {site["name"]: (free, log_det, _step(site))})
            return value

        leaves = [self.data.get(i, leaf) for i, leaf in enumerate(self.others)]
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        seeded = self.fn if key is None else handlers.seed(self.fn, key)
        model = handlers.substitute(seeded, substitute_fn=substitute)
        sites, free, log_det, steps = [], {}, jnp.zeros(()), {}
        for site in handlers.trace(model).get_trace(*args, **kwargs).values():
            if site["name"].endswith(_NOTE):
                ((name, (free[name], part, order)),) = site["value"].items()
                log_det += jnp.sum(part)
                if order is not None:
                    free[name], steps[name] = free[name][order], order
            elif site["type"] in ("sample", "deterministic"):
                sites.append(site)
        return _Run(sites, free, log_det, steps)


def from_numpyro(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NumPyroModel:
    """The NumPyro model ``fn(*args, **kwargs)``, in place of a loss, init, prior and transform.

    The temperature acts on its observed sites and factors. Results are dictionaries of its latent
    sites, constrained, and of its deterministic ones.

    Example:
        >>> import numpyro, numpyro.distributions as dist
        >>> from fejax.variational import pose
        >>> def counts(y):
        ...     numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2))), obs=y)
        >>> target = pose(from_numpyro(counts, jnp.array([3, 5])))
        >>> print(target.shown(jnp.zeros(1))["rate"])
        1.0
    """
    if not callable(fn):
        raise ValueError(f"fn must be a model function, but is a {type(fn).__name__}.")
    leaves, structure = jax.tree.flatten((args, kwargs), inputs.is_list_of_numbers)
    data = {
        i: inputs.as_data(f"The model's argument {i}", leaf)
        for i, leaf in enumerate(labels.same_rows_where_alike(leaves))
        if isinstance(leaf, (float, list, jax.Array)) or hasattr(leaf, "__array__")
    }
    others = tuple(None if i in data else leaf for i, leaf in enumerate(leaves))
    return NumPyroModel(fn, data, others, structure)


def _shape(site: dict[str, Any]) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def _zero(site: dict[str, Any], transform: Any) -> Array:
    return jnp.zeros(transform.inverse_shape(_shape(site)))


def _step(site: dict[str, Any]) -> Array | None:
    """How many steps NumPyro's ``scan`` has taken, if the site is inside one."""
    return site["infer"].get("_scan_current_index")


def _at_step(site: dict[str, Any], values: Mapping[str, Any]) -> Array:
    value = jnp.asarray(values[site["name"]])
    return value if _step(site) is None else value[_step(site)]


def _log_prob(site: dict[str, Any]) -> Array:
    scale = 1 if site["scale"] is None else site["scale"]
    return jnp.sum(scale * site["fn"].log_prob(site["value"]))


def _is_reweighted(site: dict[str, Any]) -> bool:
    """Whether a scale or a mask makes the site's density differ from that of its sampler."""
    distribution = site["fn"]
    while type(distribution).__name__ in ("Independent", "ExpandedDistribution"):
        distribution = distribution.base_dist
    return site["scale"] is not None or type(distribution).__name__ == "MaskedDistribution"


def _refuse_unsupported(site: dict[str, Any]) -> None:
    name, kind = site["name"], site["type"]
    if kind == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(
            f"The plate {name!r} subsamples its data, which makes the loss random. Remove "
            "subsample_size, or write the loss of a row for `fit_minibatch`."
        )
    if kind == "param" and site["value"] is None:
        raise ValueError(
            f"The site {name!r} is a `numpyro.param`, which has no posterior. Sample it from a "
            "prior, or fix its value with `numpyro.handlers.substitute`."
        )
    if kind == "sample" and not site["is_observed"] and site["fn"].support.is_discrete:
        raise ValueError(
            f"The latent site {name!r} is discrete. Pass its observations, or sum it out, as "
            "`numpyro.distributions.MixtureSameFamily` does."
        )
