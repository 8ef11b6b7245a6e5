"""Run a default estimator on tasks whose answer is known, and print its errors in nats."""

import argparse

import jax
import numpy as np

from benchmarks import dependence, distributions, families
from fejax import information

GROUPS = {
    "beyond-normal": (information.estimate_mutual_information, dependence.beyond_normal),
    "other-families": (information.estimate_mutual_information, dependence.other_families),
    "design": (information.estimate_mutual_information, families.for_design),
    "report": (information.estimate_mutual_information, families.for_report),
    "kl": (information.estimate_kl, distributions.divergences),
    "entropy": (information.estimate_entropy, distributions.entropies),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1, help="the seed of the first sample")
    parser.add_argument("--samples", type=int, default=1, help="how many samples of each task")
    parser.add_argument("--tasks", type=int, nargs=2, default=(0, None), metavar=("FROM", "TO"))
    options = parser.parse_args()
    estimator, tasks = GROUPS[options.group]
    errors, covered = [], []
    print("| Task | Truth | Mean error | Standard error | Covered |\n|---|---|---|---|---|")
    for index, (name, (draw, nats)) in list(enumerate(tasks().items()))[slice(*options.tasks)]:
        results = [
            estimator(
                jax.random.key(seed), *draw(np.random.default_rng([seed, index]), options.rows)
            )
            for seed in range(options.seed, options.seed + options.samples)
        ]
        error = np.array([result.value for result in results]) - nats
        bar = np.array([result.standard_error for result in results])
        errors.extend(abs(error))
        covered.extend(hits := abs(error) <= 2 * bar)
        figures = f"{nats:.3f} | {error.mean():+.3f} | {bar.mean():.3f} | {hits.sum()}/{len(hits)}"
        flag = "" if all(result.is_reliable for result in results) else " (unreliable)"
        print(f"| {name}{flag} | {figures} |", flush=True)
    print(
        f"\nOf {len(errors)} estimates, {np.sum(np.less_equal(errors, 0.1))} are within 0.1 and "
        f"{sum(covered)} within two standard errors. Mean absolute error: {np.mean(errors):.3f}."
    )


if __name__ == "__main__":
    main()
