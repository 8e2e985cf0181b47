"""A figure with its 95% interval and sample size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchage.arrays import Array

FEWEST = 2  # below this many cases no figure is given
Z_95 = 1.959963984540054


class Estimate(NamedTuple):
    """None stands for what the data cannot give."""

    value: float | None
    low: float | None
    high: float | None
    n: int


def undefined(n: int) -> Estimate:
    return Estimate(None, None, None, n)


def exact(value: float, n: int) -> Estimate:
    """For what has no interval, such as a count or a p-value."""
    return Estimate(float(value), None, None, n) if math.isfinite(value) else undefined(n)


def share(hits: Array) -> Estimate:
    return share_of(int(np.count_nonzero(hits)), len(hits))


def share_of(count: int, n: int) -> Estimate:
    """Wilson's interval, which keeps its width at 0 and 100%, where a bootstrap has none."""
    if n < FEWEST:
        return undefined(n)
    value, pull = count / n, Z_95**2 / n
    centre = (value + pull / 2) / (1 + pull)
    half = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    low = 0.0 if count == 0 else centre - half
    high = 1.0 if count == n else centre + half
    return Estimate(value, low, high, n)


def plain_average(estimates: Sequence[Estimate]) -> Estimate:
    """The unweighted mean of figures from separate groups; undefined if any of them is.

    The groups' distances to their limits add in quadrature (the MOVER interval).
    """
    n = sum(estimate.n for estimate in estimates)
    table = np.array([estimate[:3] for estimate in estimates], float)
    if not estimates or np.isnan(table).any():
        return undefined(n)
    values, lows, highs = table.T
    value = float(values.mean())
    below, above = (float(np.linalg.norm(values - end)) / len(values) for end in (lows, highs))
    return Estimate(value, value - below, value + above, n)
