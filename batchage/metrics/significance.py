"""Tests of paired differences, and their correction for testing several."""

import math

import numpy as np
from scipy import special

from batchage.arrays import Array
from batchage.metrics.agreement import ROUNDING
from batchage.metrics.estimate import FEWEST


def paired_t_p(first: Array, second: Array) -> float:
    """Two-sided; NaN where the differences do not vary, which leaves t undefined."""
    differences = first - second
    n = len(differences)
    if n < FEWEST or np.ptp(differences) < ROUNDING:
        return math.nan
    t = differences.mean() / (differences.std(ddof=1) / math.sqrt(n))
    return float(2 * special.stdtr(n - 1, -abs(t)))


def holm(p_values: Array) -> Array:
    """Holm's step-down adjustment. A NaN stays, and does not count as a test."""
    tests = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:tests]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(tests, 0, -1)).clip(max=1)
    return adjusted
