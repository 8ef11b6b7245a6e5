"""Inference: the distribution over parameters that minimises ``E_q[loss] + T·D(q‖prior)``."""

from lazy_loader import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
