"""Mirror descent: each step minimises a free energy whose prior is the current point."""

from fejax.optim.maps import Box, DensityMatrix, MirrorMap, Orthant, Unconstrained
from fejax.optim.minimisation import MinimizeState, Minimum, init, minimize, step
from fejax.optim.transforms import (
    AdaHedgeState,
    MirrorDescentState,
    centre_gradients,
    exponentiated_gradient,
    mirror_descent,
)

__all__ = [
    "AdaHedgeState",
    "Box",
    "DensityMatrix",
    "MinimizeState",
    "Minimum",
    "MirrorDescentState",
    "MirrorMap",
    "Orthant",
    "Unconstrained",
    "centre_gradients",
    "exponentiated_gradient",
    "init",
    "minimize",
    "mirror_descent",
    "step",
]
