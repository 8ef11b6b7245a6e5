"""Real data that a package ships without a loader."""

import ast
from importlib.resources import files

import numpy as np


def federal_funds():
    """The quarterly rate from 1954 to 2010. Its module is read, since importing it needs pytest."""
    module = files("statsmodels") / "tsa/regime_switching/tests/test_markov_regression.py"
    nodes = [n for n in ast.parse(module.read_text("utf-8")).body if isinstance(n, ast.Assign)]
    return np.array(next(ast.literal_eval(n.value) for n in nodes if n.targets[0].id == "fedfunds"))
