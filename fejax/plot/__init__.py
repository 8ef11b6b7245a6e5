"""Matplotlib views of results. Needs the ``plot`` extra."""

from fejax.plot.core import thermodynamics
from fejax.plot.maxent import balance, weights

__all__ = ["balance", "thermodynamics", "weights"]
