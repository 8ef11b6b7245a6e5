"""Time fejax beside its peers, check that they agree, and print a Markdown table per suite."""

import argparse
import importlib
import pkgutil
import sys

from tabulate import tabulate

from benchmarks import suites
from benchmarks.harness import describe_machine, duration, measure

HEADERS = ["Work", "Library", "Warm", "First call", "Scratch", "Ratio", "Floor"]


def rows(case):
    """A row for fejax, then one for each peer, with the ratio of its time to fejax's."""
    measurements = measure(case)
    ours, *peers = measurements
    for contender, result in zip([case.ours, *case.peers], measurements, strict=True):
        ratio, is_ours = result.warm / ours.warm, result is ours
        floor = ""
        if case.floor and not is_ours and result.warm == min(peer.warm for peer in peers):
            floor = f"{round(case.floor, 2):g}×" + (" missed" if ratio < case.floor else "")
        yield [
            case.name if is_ours else "",
            contender.name + (f" ({case.describe(result.answer)})" if case.describe else ""),
            duration(result.warm),
            duration(result.first_call),
            f"{result.scratch_bytes / 1e6:.1f} MB",
            "" if is_ours else f"{ratio:.0f}×" if ratio >= 100 else f"{ratio:.3g}×",
            floor,
        ]


def main():
    available = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=available, help=f"any of {available}")
    parser.add_argument("-k", default="", metavar="TEXT", help="only work whose name has this text")
    options = parser.parse_args()
    print(describe_machine())
    for suite in options.suites:
        table = []
        for case in importlib.import_module(f"{suites.__name__}.{suite}").cases():
            if options.k in case.name:
                new = list(rows(case))
                print(*(" | ".join(row) for row in new), sep="\n", file=sys.stderr)
                table += new
        print(f"\n## {suite}\n\n{tabulate(table, HEADERS, 'github')}", flush=True)


if __name__ == "__main__":
    main()
