"""The loss of a network's output on one example: the 0-1 loss, or a user's in a stated range.

Each gives training a batch's risk, scaled to run from 0 to 1, and a smooth loss to follow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fejax._base import inputs
from fejax._base.inputs import ArrayLike
from fejax._base.labels import Labels, as_codes
from fejax._base.numerics import is_traced
from fejax._base.records import Record, static
from fejax.pac_bayes.risk_bounds import Range, as_range

type ExampleLoss = Callable[[Array, Array], ArrayLike]
"""``loss(output, target)``: one number, for one example."""

# The share of its range by which rounding may take a loss outside it. Such a loss is clipped.
_SLACK = 1e-5


class BoundedLoss(Record):
    """A user's loss, the differentiable one that stands in for it, if any, and its range."""

    fn: ExampleLoss = static()
    surrogate: ExampleLoss | None = static()
    span: Range = static()

    def __call__(self, output: Array, target: Array) -> Array:
        return _one_number("loss", self.fn, output, target)

    def on_batch(self, outputs: Array, targets: Array, extremes: Array) -> tuple[Array, ...]:
        """The scaled losses, the smooth loss on that scale, and the new ``[least, greatest]``."""
        low, high = self.span
        values = smooth = jax.vmap(self)(outputs, targets)
        if self.surrogate:
            smooth = jax.vmap(partial(_one_number, "surrogate", self.surrogate))(outputs, targets)
        smooth = jnp.mean(smooth - low) / (high - low)
        return scaled(values, self.span), smooth, widened(extremes, values)


def as_bounded(loss: Any, surrogate: Any, loss_range: Range) -> BoundedLoss | None:
    """What a user passed, or None for the 0-1 loss."""
    span = as_range(loss_range)
    if loss is None and (surrogate is not None or span != (0, 1)):
        raise ValueError("loss_range and surrogate describe a loss of your own. Pass `loss` too.")
    return None if loss is None else BoundedLoss(loss, surrogate, span)


def as_targets(labels: ArrayLike, is_class: bool) -> tuple[ArrayLike, Labels]:
    """The targets as numbers, and the names of the classes if they had any."""
    codes, classes = as_codes("labels", labels)
    if not is_class:
        return codes.astype(np.int32) if classes else inputs.as_data("labels", labels), classes
    if np.ndim(codes) == 0 or np.shape(codes)[1:] not in ((), (1,)):
        raise ValueError(
            f"labels has shape {np.shape(codes)}. Pass one class for each example, with `argmax` "
            "on one-hot labels; or pass a `loss` for other targets."
        )
    return codes.reshape(-1), classes


def _one_number(name: str, fn: ExampleLoss, output: Array, target: Array) -> Array:
    if not callable(fn):
        raise ValueError(f"{name} is a {type(fn).__name__}. Pass a function `(output, target)`.")
    value = jnp.asarray(fn(output, target))
    if value.size != 1:
        raise ValueError(
            f"{name} returns shape {value.shape} for one example, whose output has shape "
            f"{output.shape} and whose target {target.shape}. Return one number, such as the mean."
        )
    return value.reshape(()).astype(inputs.float_dtype(output, value))


def scaled(values: Array, span: Range) -> Array:
    """Losses on a scale from 0 to 1."""
    return jnp.clip((values - span[0]) / (span[1] - span[0]), 0, 1)


def widened(extremes: Array, values: Array) -> Array:
    """``[least, greatest]`` once ``values`` are seen too. A NaN among them stays."""
    return jnp.stack(
        [jnp.minimum(extremes[0], values.min()), jnp.maximum(extremes[1], values.max())]
    )


def is_inside(extremes: Array, span: Range) -> Array:
    """Whether ``[least, greatest]`` keeps to the range, but for rounding."""
    low, high = span
    slack = _SLACK * (high - low) + float(jnp.finfo(extremes.dtype).eps) * max(abs(low), abs(high))
    return (extremes[0] >= low - slack) & (extremes[1] <= high + slack)


def require_inside(extremes: Array, span: Range) -> None:
    """Raise unless `is_inside`, or unless the losses are traced and so cannot be read."""
    if is_traced(extremes) or is_inside(extremes := jax.device_get(extremes), span):
        return
    raise ValueError(
        f"loss reached {extremes[int(extremes[0] >= span[0])]:.7g}, outside loss_range = {span}, "
        "so no bound holds. Gaussian weights can take any value: clip the loss, or pass the range "
        "that it keeps to for every output and target."
    )


def as_logits(output: Array) -> Array:
    """One example's output, with an entry for each class."""
    if output.ndim > 1:
        raise ValueError(
            f"network returns shape {output.shape} for each row. Return logits of shape "
            "(rows, classes), or (rows,) for two classes."
        )
    return output if output.size > 1 else jnp.pad(output.reshape(1), (1, 0))


def label_of(output: Array) -> Array:
    """The most likely class. It is −1, which is always wrong, if a logit is NaN."""
    return jnp.where(jnp.isnan(output).any(), -1, as_logits(output).argmax())


def zero_one(output: Array, label: Array) -> Array:
    return (label_of(output) != label).astype(output.dtype)


def smooth_errors(outputs: Array, labels: Array, power: ArrayLike | None) -> Array:
    """The mean of ``(1 − p^power) / power`` for the label's probability; for None, ``−log p``."""
    surprise = optax.softmax_cross_entropy_with_integer_labels(jax.vmap(as_logits)(outputs), labels)
    return jnp.mean(surprise if power is None else -jnp.expm1(-power * surprise) / power)
