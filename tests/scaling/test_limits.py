"""Oversized input under a cap on memory. Run as a program, it is the capped process."""

import os
import subprocess
import sys

import numpy as np
import pytest

from fejax import information, latent, maxent, sampling, variational
from fejax.latent import hmm, mixture

pytestmark = pytest.mark.slow

KEY = np.zeros(2, np.uint32)  # A raw key, so that JAX does not start before the cap is set.
CAP = 4 * 2**30
_rng = np.random.default_rng(0)
POINTS, WIDE = _rng.normal(size=(20_000, 2)), _rng.normal(size=(20, 20_000))
CODES = _rng.choice([10001, 94110, 20_000_000], 500)
SPINS = variational.ising(np.zeros(200_000), np.arange(199_999)[:, None] + [0, 1])

# Each of these would need many times the cap if it were done in the plain way.
ANSWERED = [
    lambda: mixture.fit(KEY, CODES, 1, family=latent.Categorical()),
    lambda: maxent.rake(np.arange(100_000) % 50_000, [np.ones(50_000)]),
]
REFUSED = [
    lambda: mixture.fit(KEY, POINTS, 2000),
    lambda: mixture.fit(KEY, WIDE, 2),
    lambda: hmm.fit(KEY, POINTS, 500),
    lambda: variational.fit(KEY, lambda x: x @ x, np.zeros(50_000), family="full"),
    lambda: sampling.sample(KEY, lambda x: x @ x, np.zeros(10**6)),
    lambda: sampling.sample_pairwise(KEY, SPINS),
    lambda: sampling.mbar(WIDE, np.bincount(np.arange(20), minlength=20_000)),
    lambda: information.estimate_entropy(KEY, WIDE),
]


def main():
    import resource

    # Each thread's stack counts against the cap, and XLA starts several for each core.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    with pytest.raises(MemoryError):
        np.ones(CAP)
    for call in ANSWERED:
        assert call().converged
    for call in REFUSED:
        with pytest.raises(ValueError, match=r"\d"):  # It states a size.
            call()


@pytest.mark.skipif(sys.platform != "linux", reason="only there does the cap cover all memory")
def test_oversized_input_is_answered_or_refused_under_a_cap_on_memory():
    program = [sys.executable, "-m", "tests.scaling.test_limits"]
    subprocess.run(program, check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})


if __name__ == "__main__":
    main()
