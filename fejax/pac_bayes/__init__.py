"""PAC-Bayes: bounds on the true risk, and the posteriors that minimise them."""

from lazy_loader import attach_stub

# Only `train` and `certify` wait for Flax to load.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
