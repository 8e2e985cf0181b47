"""A seeded bootstrap for any function of column means, at a cost linear in the cases.

Beyond MOST_BLOCKS cases, they are dealt at random into that many blocks and the blocks are
resampled. The blocks are as independent as the cases, so the interval means the same.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from scipy import special

from batchage.arrays import Array
from batchage.metrics.estimate import FEWEST, Estimate, exact, undefined

RESAMPLES = 2000
MOST_BLOCKS = 1000

Bounds = tuple[float, float]  # what a statistic can be at least and at most
ANY: Bounds = (-math.inf, math.inf)
NOT_NEGATIVE: Bounds = (0.0, math.inf)
SHARE: Bounds = (0.0, 1.0)
CORRELATION: Bounds = (-1.0, 1.0)

_FEW = 10


def bootstrap(
    columns: Sequence[Array],
    statistic: Callable[..., Array],
    *,
    seed: int = 0,
    bounds: Bounds = ANY,
) -> Estimate:
    """`statistic` takes each column's mean as an argument, and must work on arrays of them."""
    n = len(columns[0])
    if n < FEWEST:
        return undefined(n)
    block = _blocks(n, seed).astype(np.intp)
    sums = np.array([np.bincount(block), *(np.bincount(block, column) for column in columns)])
    resampled = sums @ _draws(sums.shape[1], seed).astype(float)
    with np.errstate(all="ignore"):
        value = statistic(*(sums[1:].sum(axis=1) / n))
        replicates = statistic(*(resampled[1:] / resampled[0]))
    return percentile_interval(float(value), replicates, n, bounds)


def mean(values: Array, *, seed: int = 0, bounds: Bounds = ANY) -> Estimate:
    return bootstrap([values], lambda average: average, seed=seed, bounds=bounds)


def percentile_interval(value: float, replicates: Array, n: int, bounds: Bounds = ANY) -> Estimate:
    """The expanded percentile interval: the plain one is too narrow for few cases."""
    replicates = replicates[np.isfinite(replicates)]
    if not math.isfinite(value) or len(replicates) < RESAMPLES / 2:
        return exact(value, n)
    deviations = math.sqrt(n / (n - 1)) * special.stdtrit(n - 1, 0.975)
    low, high = np.quantile(replicates, special.ndtr([-deviations, deviations]))
    if n < _FEW:  # resamples cannot reach beyond so few cases, so widen to Student's interval
        reach = deviations * replicates.std()
        low, high = np.clip([min(low, value - reach), max(high, value + reach)], *bounds)
    return Estimate(value, min(float(low), value), max(float(high), value), n)


@lru_cache(maxsize=32)
def _blocks(n: int, seed: int) -> Array:
    return (np.random.default_rng(seed).permutation(n) % MOST_BLOCKS).astype(np.int16)


@lru_cache(maxsize=32)
def _draws(blocks: int, seed: int) -> Array:
    """How often each block (row) is drawn in each resample (column)."""
    picks = np.random.default_rng([seed, blocks]).integers(blocks, size=(RESAMPLES, blocks))
    picks += blocks * np.arange(RESAMPLES)[:, None]
    counts = np.bincount(picks.ravel(), minlength=picks.size)
    return counts.reshape(picks.shape).T.astype(np.uint8)
