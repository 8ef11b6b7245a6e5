"""The progress bar of long fits. It is drawn between jitted blocks, never from inside a kernel."""

import sys
import time
from collections.abc import Iterator

# Fits that end sooner than this draw nothing.
_QUIET_SECONDS = 2.0
# A block should take about this long, in which a core computes about this many values.
_BLOCK_SECONDS, _BLOCK_WORK = 0.4, 2**26


def blocks(total: int, size: int, description: str) -> Iterator[range]:
    """Split ``total`` steps into ranges of ``size``, with a bar in a terminal or a notebook."""
    parts = (range(start, min(start + size, total)) for start in range(0, total, size))
    return _with_bar(parts, total, description)


def paced(total: int, work: int, description: str) -> Iterator[range]:
    """`blocks` that each take under a second, if the caller waits for their results.

    ``work`` is about how many values a step computes. Later blocks are sized by the clock.
    """

    def parts() -> Iterator[range]:
        start, size = 0, max(_BLOCK_WORK // max(work, 1), 1)
        while start < total:
            began = time.perf_counter()
            yield range(start, min(start + size, total))
            ratio = _BLOCK_SECONDS / (time.perf_counter() - began + 1e-9)
            start, size = start + size, max(int(size * min(ratio, 8)), 1)

    return _with_bar(parts(), total, description)


def _with_bar(parts: Iterator[range], total: int, description: str) -> Iterator[range]:
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield from parts
        return
    # Importing it takes longer than the rest of the core does.
    from tqdm.auto import tqdm

    with tqdm(total=total, desc=description, delay=_QUIET_SECONDS, leave=False) as bar:
        for block in parts:
            yield block
            bar.update(len(block))
