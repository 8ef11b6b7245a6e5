"""How pickles name fejax's classes, so that a class can move from file to file.

A pickle gives a public class its public name, such as ``fejax.latent:Mixture``. A class that only
occurs inside results is named as an attribute of this module, which finds it wherever it is.
"""

import pkgutil
import sys
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

# Pickles of version 0.1.0 name the file of each class. These are the files that have gone since.
_MOVED: dict[str, str] = {
    "core.penalty:Penalty": "fejax:Penalty",
    "core.temperature:TemperatureSolution": "fejax:TemperatureSolution",
    "optim.simplex:Minimum": "fejax.optim:Minimum",
    "optim.simplex:MinimizeState": "fejax.optim:MinimizeState",
    "maxent.distribution:Distribution": "fejax.maxent:Distribution",
    "maxent.problem:Interval": "fejax.maxent:Interval",
    "maxent.problem:Problem": "fejax.maxent:Problem",
    "maxent.solver:State": "fejax.maxent:State",
    "variational.comparison:Ranking": "fejax.variational:Ranking",
    "variational.gaussian_fit:ApproximationWarning": "fejax.variational:ApproximationWarning",
    "variational.gaussian_fit:Posterior": "fejax.variational:Posterior",
    "variational.priors:Renyi": "fejax.variational:Renyi",
    "variational.stiffness:Stiffness": "fejax._base.stored:Stiffness",
    "variational.transforms:Interval": "fejax.variational:Interval",
    "variational.transforms:Positive": "fejax.variational:Positive",
    "variational.transforms:Simplex": "fejax.variational:Simplex",
    "variational.transforms:Transformed": "fejax.variational:Transformed",
    "latent.model:Statistics": "fejax._base.stored:Statistics",
    "latent.online:State": "fejax._base.stored:OnlineState",
    "latent.family:Family": "fejax.latent:Family",
    "latent.fitting:CollapseWarning": "fejax.latent:CollapseWarning",
    "latent.fitting:Fit": "fejax.latent:Fit",
    "latent.gaussian:Gaussian": "fejax.latent:Gaussian",
    "latent.components:GaussianComponents": "fejax.latent:GaussianComponents",
    "latent.discrete:Poisson": "fejax.latent:Poisson",
    "latent.discrete:Bernoulli": "fejax.latent:Bernoulli",
    "latent.discrete:Categorical": "fejax.latent:Categorical",
    "latent.mixture.model:Mixture": "fejax.latent:Mixture",
    "latent.mixture.annealing:Annealing": "fejax.latent.mixture:Annealing",
    "pac_bayes.networks:NetworkPosterior": "fejax.pac_bayes:NetworkPosterior",
    "information.estimate:Estimate": "fejax.information:Estimate",
    "information.estimate:UnreliableEstimateWarning": "fejax.information:UnreliableEstimateWarning",
}


def by_name[Class: type](cls: Class) -> Class:
    """Make an immutable class, and its subclasses, pickle under their stored names."""

    def reduce(self: Any) -> tuple:
        kind = _Named(type(self)) if type(self).__module__.startswith("fejax.") else type(self)
        if isinstance(self, tuple):
            return tuple.__new__, (kind, tuple(self))
        return object.__new__, (kind,), vars(self)

    cls.__reduce__, cls.__copy__ = reduce, lambda self: self  # type: ignore[assignment, method-assign, attr-defined]
    return cls


class _Named:
    """Pickles as the name of a class, and opens as the class."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple:
        return pkgutil.resolve_name, (stored_name(self.cls),)


@cache
def stored_name(cls: type) -> str:
    """The shortest name under which a package or a public module exports the class."""
    parts = cls.__module__.split(".")
    for length in range(1, len(parts) + 1):
        module, name = import_module(".".join(parts[:length])), cls.__name__
        if name in getattr(module, "__all__", ()) and getattr(module, name) is cls:
            return f"{module.__name__}:{name}"
    return f"{__name__}:{cls.__name__}"


def __getattr__(name: str) -> type:
    """The class of this name that no module exports."""
    for file in _files("fejax") if name.lstrip("_")[:1].isupper() else ():
        cls: Any = vars(import_module(file)).get(name)
        is_own = isinstance(cls, type) and cls.__module__ == file
        if is_own and stored_name(cls) == f"{__name__}:{name}":
            return cls
    raise AttributeError(f"fejax has no class {name}. Was this stored by a later version?")


def _files(package: str) -> Iterator[str]:
    for _, name, is_package in pkgutil.iter_modules(import_module(package).__path__):
        if name not in ("plot", "tour"):  # They need optional packages, and store nothing.
            yield from _files(f"{package}.{name}") if is_package else [f"{package}.{name}"]


def open_old_pickles() -> None:
    """Stand in for each file that has gone, with a module that knows where its classes went."""

    def moved(file: str, name: str) -> type:
        if f"{file}:{name}" not in _MOVED:
            raise AttributeError(name)
        return pkgutil.resolve_name(_MOVED[f"{file}:{name}"])

    for file in {old.partition(":")[0] for old in _MOVED}:
        module = sys.modules[f"fejax.{file}"] = ModuleType(f"fejax.{file}")
        vars(module)["__getattr__"] = partial(moved, file)
