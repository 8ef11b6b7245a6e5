"""The progress bar of long fits. It is drawn between jitted blocks, never from inside a kernel."""

import sys
from collections.abc import Iterator

from tqdm.auto import tqdm

# Fits that end sooner than this draw nothing.
_QUIET_SECONDS = 2.0


def blocks(total: int, size: int, description: str) -> Iterator[range]:
    """Split ``total`` steps into ranges of ``size``, with a bar in a terminal or a notebook."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    options = {"desc": description, "delay": _QUIET_SECONDS, "leave": False}
    with tqdm(total=total, disable=not is_watched, **options) as bar:
        for start in range(0, total, size):
            block = range(start, min(start + size, total))
            yield block
            bar.update(len(block))
