"""A BatchNorm and then a Dropout, in each of the ways that people write them."""

import pytest
from flax import linen

RATE = 0.3


def nnx():
    return pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))


class Train(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(x)
        return linen.Dropout(RATE, deterministic=not train)(x)


class Deterministic(linen.Module):
    def setup(self):
        self.norm, self.dropout = linen.BatchNorm(), linen.Dropout(RATE)

    def __call__(self, x, *, deterministic=True):
        return self.dropout(self.norm(x, deterministic), deterministic=deterministic)


class Field(linen.Module):
    training: bool = False

    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm()(x, use_running_average=not self.training)
        return linen.Dropout(RATE)(x, not self.training)


class Stacked(linen.Module):
    """Its layers are inside Flax's transformations."""

    @linen.compact
    def __call__(self, x):
        return linen.jit(linen.Dropout)(RATE)(linen.remat(linen.BatchNorm)()(x))


def nnx_layers(size, has_streams=True):
    rngs = nnx().Rngs(0)
    dropout = nnx().Dropout(RATE, rngs=rngs if has_streams else None)
    return nnx().Sequential(nnx().BatchNorm(size, rngs=rngs), dropout)


def nnx_with_flag(size):
    class Block(nnx().Module):
        def __init__(self):
            self.norm, self.dropout = nnx_layers(size).layers

        def __call__(self, x, training=True):
            x = self.norm(x, use_running_average=not training)
            return self.dropout(x, deterministic=not training)

    return Block()


def frozen_linen(size):
    return linen.Sequential([linen.BatchNorm(True), linen.Dropout(RATE, deterministic=True)])


def frozen_nnx(size):
    module = nnx_layers(size)
    module.eval()
    return module


STYLES = {
    "default": lambda size: linen.Sequential([linen.BatchNorm(), linen.Dropout(RATE)]),
    "fixed": lambda size: linen.Sequential(
        [linen.BatchNorm(use_running_average=False), linen.Dropout(RATE, deterministic=False)]
    ),
    "train": lambda size: Train(),
    "nested": lambda size: linen.Sequential([Train()]),
    "deterministic": lambda size: Deterministic(),
    "field": lambda size: Field(),
    "transformed": lambda size: Stacked(),
    "nnx": nnx_layers,
    "nnx without streams": lambda size: nnx_layers(size, has_streams=False),
    "nnx training": nnx_with_flag,
    "nnx nested": lambda size: nnx().Sequential(nnx_with_flag(size)),
}

both_libraries = pytest.mark.parametrize(
    "library", ["linen", pytest.param("nnx", marks=pytest.mark.slow)]
)


def mlp(library, num_inputs, num_outputs):
    """One hidden layer, with default BatchNorm and Dropout."""
    if library == "linen":
        middle = linen.BatchNorm(), linen.relu, linen.Dropout(0.05)
        return linen.Sequential([linen.Dense(32), *middle, linen.Dense(num_outputs)])
    api, rngs = nnx(), nnx().Rngs(0)
    middle = api.BatchNorm(32, rngs=rngs), api.relu, api.Dropout(0.05, rngs=rngs)
    first, last = api.Linear(num_inputs, 32, rngs=rngs), api.Linear(32, num_outputs, rngs=rngs)
    return api.Sequential(first, *middle, last)
