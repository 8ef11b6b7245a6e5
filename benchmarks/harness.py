"""Timing of fejax and its peers on the same work."""

import importlib
import importlib.util
import platform
import statistics
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

SECONDS_PER_CONTENDER = 0.9
ROUNDS = 3


@dataclass(frozen=True)
class Contender:
    """One way to do the work: `fn(*args)`.

    Memory is XLA's scratch for a `jittable` function, and otherwise the peak of Python's and
    NumPy's allocations. `answer` extracts what is compared, and is not timed.
    """

    name: str
    fn: Callable
    args: tuple = ()
    jittable: bool = True
    answer: Callable = lambda result: result


def close(rtol=1e-4, atol=1e-5):
    """A check that two pytrees of answers agree."""

    def check(ours, theirs):
        for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
            np.testing.assert_allclose(mine, other, rtol=rtol, atol=atol)

    return check


@dataclass(frozen=True)
class Case:
    """Work to time.

    `floor` is the least acceptable ratio of the fastest peer's time to ours. `check(ours, theirs)`
    raises if two answers disagree; `describe(answer)` gives a figure to print beside each time.
    """

    name: str
    ours: Contender
    peers: Sequence[Contender] = ()
    floor: float | None = None
    check: Callable[[Any, Any], None] = field(default_factory=close)
    describe: Callable[[Any], str] | None = None


@dataclass
class Measurement:
    answer: Any
    first_call: float
    scratch_bytes: int
    samples: list[float]

    @property
    def warm(self):
        return statistics.median(self.samples)


def installed(name):
    """A peer's module, or None, so that its rows are skipped."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def duration(seconds):
    unit, size = ("s", 1) if seconds > 0.9995 else ("ms", 1e-3) if seconds > 1e-3 else ("µs", 1e-6)
    return f"{seconds / size:.3g} {unit}"


def describe_machine():
    device = jax.devices()[0].device_kind
    return f"{device}, Python {platform.python_version()}, JAX {jax.__version__}"


def timed(contender):
    start = time.perf_counter()
    result = jax.block_until_ready(contender.fn(*contender.args))
    return result, time.perf_counter() - start


def first_call(contender):
    if contender.jittable:
        result, seconds = timed(contender)
        analysis = jax.jit(contender.fn).lower(*contender.args).compile().memory_analysis()
        return Measurement(contender.answer(result), seconds, analysis.temp_size_in_bytes, [])
    result, seconds = timed(contender)
    tracemalloc.start()
    timed(contender)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Measurement(contender.answer(result), seconds, peak, [])


def measure(case):
    """Measurements of fejax, then of each peer. They take turns, so drift affects all alike."""
    jax.clear_caches()
    contenders = [case.ours, *case.peers]
    measurements = [first_call(contender) for contender in contenders]
    for peer in measurements[1:]:
        case.check(measurements[0].answer, peer.answer)
    for _ in range(ROUNDS):
        for contender, measurement in zip(contenders, measurements, strict=True):
            if sum(measurement.samples) > 3 * SECONDS_PER_CONTENDER:
                continue
            deadline = time.perf_counter() + SECONDS_PER_CONTENDER / ROUNDS
            while time.perf_counter() < deadline:
                measurement.samples.append(timed(contender)[1])
    return measurements
