"""Time every public kernel in each way that it is called, and print a Markdown table."""

import argparse
import logging
import statistics
import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

from benchmarks.calls import CALLS
from benchmarks.harness import close, describe_machine, duration

TINY_ROWS = 101
SWEEP = np.geomspace(1, 2, 16, dtype="f")
SECONDS_PER_CELL = 0.1
HEADERS = [
    *("Function", "Rows", "First call", "Tiny", "Direct", "NumPy", "`jit`", "`vmap`", "`grad`"),
    *("float64", "10× time", "10× memory"),
]


def seconds(fn, *args):
    start = time.perf_counter()
    jax.block_until_ready(fn(*args))
    return time.perf_counter() - start


def warm(fn, *args):
    """The median of the calls after the first."""
    seconds(fn, *args)
    samples = []
    while sum(samples) < SECONDS_PER_CELL:
        samples.append(seconds(fn, *args))
    return statistics.median(samples)


def memory(kernel):
    """The bytes of a compiled kernel's arguments, scratch and results."""
    sizes = kernel.memory_analysis()
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes


def compiles(fn, *args):
    """Whether this call compiles anything."""
    messages, logger = [], logging.getLogger("jax")
    listener = logging.Handler()
    listener.emit = lambda record: messages.append(record.getMessage())
    handlers, logger.handlers = logger.handlers, [listener]
    with jax.log_compiles():
        fn(*args)
    logger.handlers = handlers
    return any("XLA compilation" in message for message in messages)


def row(name, call):
    def on_device(rows, **options):
        return jax.device_put(call.arrays(rows, **options))

    def cell(t, arrays, transform=lambda fn: fn):
        """Our time, and the plain expression's over it."""
        ours = warm(transform(call.fn), t, *arrays)
        if call.plain is None:
            return duration(ours)
        plain = jax.jit(transform(call.plain))
        return f"{duration(ours)} ({warm(plain, t, *arrays) / ours:.2g}×)"

    def swept(fn):
        return jax.jit(jax.vmap(fn, (0, *[None] * len(usual))))

    def gradient(fn):
        return jax.jit(jax.grad(lambda *args: jnp.sum(fn(*args) ** 2), 1))

    jax.clear_caches()
    tiny, usual, large = (on_device(n) for n in (TINY_ROWS, call.rows, 10 * call.rows))
    cells = [name, f"{call.rows:,}", duration(seconds(call.fn, 1.0, *tiny))]
    assert not compiles(call.fn, 1.5, *on_device(TINY_ROWS, seed=1)), f"{name} compiled again"
    if call.plain:
        close(1e-3)(call.fn(1.0, *usual), call.plain(1.0, *usual))
    cells += [cell(1.0, tiny), cell(1.0, usual), cell(1.0, call.arrays(call.rows))]
    small, big = (jax.jit(call.fn).lower(1.0, *arrays).compile() for arrays in (usual, large))
    jitted = warm(small, 1.0, *usual)
    cells.append(cell(1.0, usual, jax.jit) if call.plain else duration(jitted))
    # A sweep of training runs costs as many runs, and no derivative flows through one.
    cells.append("" if call.trains else cell(jnp.asarray(SWEEP), usual, swept))
    cells.append(cell(1.0, usual, gradient) if call.has_derivative else "")
    jax.config.update("jax_enable_x64", True)
    cells.append("" if call.trains else cell(1.0, on_device(call.rows, dtype=float)))
    jax.config.update("jax_enable_x64", False)
    return [*cells, f"{warm(big, 1.0, *large) / jitted:.1f}", f"{memory(big) / memory(small):.1f}"]


def import_time():
    code = "import jax, time; t = time.perf_counter(); import fejax; fejax.gibbs"
    command = [sys.executable, "-c", f"{code}; print(time.perf_counter() - t)"]
    return min(float(subprocess.check_output(command)) for _ in range(3))


def limits():
    """The machine's rates of arithmetic in a product, of reading, and of exponentials."""
    square, long, short = jnp.ones((2048, 2048)), jnp.ones(2**26), jnp.linspace(0, 1, 2**17)
    product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))

    @jax.jit
    def exponentials(x):
        return jax.lax.map(lambda block: jnp.exp(x[:256, None] * block).sum(1), x.reshape(8, -1))

    return (
        f"{2 * 2048**3 / warm(product, square) / 1e9:.0f} GFLOP/s, "
        f"{long.nbytes / warm(jax.jit(jnp.sum), long) / 1e9:.0f} GB/s, "
        f"{2**25 / warm(exponentials, short) / 1e9:.1f} billion exponentials a second"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CALLS), help=f"any of {list(CALLS)}")
    names = parser.parse_args().names
    # Random data makes some fits warn, which is no concern of a timing.
    warnings.simplefilter("ignore", UserWarning)
    print(f"{describe_machine()}: {limits()}. Importing fejax takes {duration(import_time())}.\n")
    table = []
    for name in names:
        table.append(row(name, CALLS[name]))
        print(*table[-1], sep=" | ", file=sys.stderr)
    print(tabulate(table, HEADERS, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
