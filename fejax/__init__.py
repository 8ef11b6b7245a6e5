"""Free-energy minimisation in JAX: ``min_q E_q[L] + T·D(q)``, and the methods that follow."""

from lazy_loader import attach_stub

from fejax._base.stored import open_old_pickles as _open_old_pickles

# The names are listed in __init__.pyi and load on first use, so that only those who need optax,
# Flax or matplotlib wait for them.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
# `import *` must not need matplotlib.
__all__.remove("plot")

_open_old_pickles()

__version__ = "0.1.0"
