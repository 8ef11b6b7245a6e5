"""Matplotlib views of results. Needs the ``plot`` extra."""

from fejax.plot.core import thermodynamics

__all__ = ["thermodynamics"]
