"""Serves `benchmark-mi`'s estimators from an environment of their own, which has an older JAX.

Each line of input names an estimator and an `.npz` file. Each line of output is the estimate and
its CPU seconds.
"""

import sys
import time

import bmi
import numpy as np

ESTIMATORS = {"InfoNCE": bmi.estimators.InfoNCEEstimator, "MINE": bmi.estimators.MINEEstimator}

for line in sys.stdin:
    name, path = line.strip().split(" ", 1)
    data = np.load(path)
    start = time.process_time()
    value = ESTIMATORS[name](verbose=False).estimate(data["x"], data["y"])
    print(value, time.process_time() - start, flush=True)
