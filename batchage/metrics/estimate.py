"""A figure with its 95% interval: Wilson's for a share, and a seeded bootstrap for the rest.

A child's films err alike, so they are not independent evidence. Every statistic here and in the
other modules takes `patients=`, and its interval then counts patients.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from batchage.arrays import Array

FEWEST = 2  # below this many cases no figure is given
Z_95 = 1.959963984540054
RESAMPLES = 2000
MOST_BLOCKS = 1000

Bounds = tuple[float, float]  # what a statistic can be at least and at most
ANY: Bounds = (-math.inf, math.inf)
NOT_NEGATIVE: Bounds = (0.0, math.inf)
SHARE: Bounds = (0.0, 1.0)
CORRELATION: Bounds = (-1.0, 1.0)

_FEW = 10
_MOST_STRETCH = 2  # times Student's t: a single outlier can make the resampled t boundless


class Estimate(NamedTuple):
    """A value, the ends of its 95% interval, and its number of cases. None is "cannot be given"."""

    value: float | None
    low: float | None
    high: float | None
    n: int


def undefined(n: int) -> Estimate:
    """Return the estimate of `n` cases that give no value."""
    return Estimate(None, None, None, n)


def exact(value: float, n: int) -> Estimate:
    """Return an estimate without an interval, such as a count or a p-value. NaN is undefined."""
    return Estimate(float(value), None, None, n) if math.isfinite(value) else undefined(n)


@dataclass(frozen=True)
class Patients:
    """Which cases belong to one patient."""

    numbers: Array  # for each case, from 0 to count - 1
    count: int

    @classmethod
    def of(cls, ids: Array) -> "Patients":
        """Number the patients from each case's id, which is text or a number and never missing.

        They are numbered as they first appear, so that other ids give the same bootstrap.
        """
        _, first, numbers = np.unique(ids, return_index=True, return_inverse=True)
        return cls(first.argsort().argsort()[numbers], len(first))

    def __getitem__(self, chosen: Array) -> "Patients":
        """Return the patients of some of the cases, chosen by a mask or by positions."""
        numbers = self.numbers[chosen]
        present = np.bincount(numbers, minlength=self.count) > 0
        return Patients((np.cumsum(present) - 1)[numbers], int(present.sum()))

    @property
    def repeat(self) -> bool:
        """Whether some patient has more than one case."""
        return self.count < len(self.numbers)

    def contributions(self, values: Array) -> Array:
        """Turn a value for each case into one for each patient.

        Their mean is that of the cases, and their standard error is the cluster-robust one (Liang
        and Zeger, 1986).
        """
        average = values.mean()
        return average + np.bincount(self.numbers, values - average) * self.count / len(values)

    def correlation_of_means(self, values: Array, groups: Sequence[Array]) -> Array:
        """Return the correlations that shared patients give the means of groups of cases.

        A group is given by its positions. A negative correlation is taken for chance, and is 0.
        """
        sums = np.zeros((len(groups), self.count))
        for row, cases in zip(sums, groups, strict=True):
            if len(cases):
                np.add.at(row, self.numbers[cases], values[cases] - values[cases].mean())
        lengths = np.linalg.norm(sums, axis=1)
        sums /= np.where(lengths > 0, lengths, 1)[:, None]
        return np.maximum(sums @ sums.T, np.eye(len(groups)))


def share(hits: Array, *, patients: Patients | None = None) -> Estimate:
    """Return the mean of `hits`, which lie from 0 to 1, with Wilson's interval.

    Where patients repeat, the interval is that of the fewer independent cases which would be as
    precise (the effective sample size; Korn and Graubard, 1998).
    """
    hits = np.asarray(hits, float)
    count, n = float(hits.sum()), len(hits)
    if patients is None or not patients.repeat:
        return share_of(count, n)
    if patients.count < FEWEST:
        return exact(count / n, n)
    size = _effective_size(hits, patients)
    around = math.floor(count * size / n), math.ceil(count * size / n)
    limits = np.array([_wilson(whole, size) for whole in around])
    low, high = (float(np.interp(count * size / n, around, ends)) for ends in limits.T)
    return Estimate(count / n, low, high, n)


def share_of(count: float, n: int) -> Estimate:
    """Return `count` / `n` with Wilson's interval, which keeps its width at 0 and 100%."""
    return undefined(n) if n < FEWEST else Estimate(count / n, *_wilson(count, n), n)


def plain_average(estimates: Sequence[Estimate], correlation: Array | None = None) -> Estimate:
    """Return the unweighted mean of figures from separate groups; undefined if any of them is.

    The groups' distances to their limits add in quadrature (the MOVER interval), or by their
    `correlation` where the groups share patients.
    """
    n = sum(estimate.n for estimate in estimates)
    table = np.array([estimate[:3] for estimate in estimates], float)
    if not estimates or np.isnan(table).any():
        return undefined(n)
    values, lows, highs = table.T
    value = float(values.mean())
    correlation = np.eye(len(values)) if correlation is None else correlation
    below, above = (
        math.sqrt(d @ correlation @ d) / len(d) for d in (values - lows, highs - values)
    )
    return Estimate(value, value - below, value + above, n)


def mean(
    values: Array, *, seed: int = 0, bounds: Bounds = ANY, patients: Patients | None = None
) -> Estimate:
    """Return the mean of `values` with its bootstrap interval."""
    return bootstrap([values], lambda m: m, seed=seed, bounds=bounds, patients=patients)


def bootstrap(
    columns: Sequence[Array],
    statistic: Callable[..., Array],
    *,
    seed: int = 0,
    bounds: Bounds = ANY,
    patients: Patients | None = None,
) -> Estimate:
    """Return a function of the columns' means with its interval, at a cost linear in the cases.

    `statistic` takes each column's mean as an argument, and must work on arrays of them.
    """
    n = len(columns[0])
    if n < FEWEST:
        return undefined(n)
    block, units = blocks_of(n, patients, seed)
    sums = np.array([np.bincount(block), *(np.bincount(block, column) for column in columns)])
    return bootstrap_sums(sums, [lambda m: statistic(*m)], units, seed=seed, bounds=bounds)[0]


def blocks_of(n: int, patients: Patients | None, seed: int) -> tuple[Array, int]:
    """Return the block in which each of `n` cases is resampled, and the number of patients.

    A block is one patient. Beyond MOST_BLOCKS, patients are dealt at random into that many blocks,
    which are as independent as the patients, so that the interval means the same.
    """
    if patients is None or not patients.repeat:
        return _dealt(n, seed).astype(np.intp), n
    return _dealt(patients.count, seed)[patients.numbers].astype(np.intp), patients.count


def bootstrap_sums(
    sums: Array,
    statistics: Sequence[Callable[[Array], Array]],
    units: int,
    *,
    seed: int,
    bounds: Bounds,
) -> list[Estimate]:
    """Return several statistics of the same resamples, as `bootstrap` returns one.

    `sums` has a column for each block: its number of cases, and then its sums. Each end of an
    interval is the farther of the percentile and the studentised bootstrap's. The first alone holds
    a true limit of agreement only nine times in ten with 20 to 40 patients.
    """
    totals, n = sums.sum(axis=1, keepdims=True), round(sums[0].sum())
    blocks = sums.shape[1]

    def of_means(some: Array) -> Array:
        return np.array([statistic(some[1:] / some[0]) for statistic in statistics])

    with np.errstate(all="ignore"):
        left_out = of_means(totals - sums)  # the jackknife
        influences = (left_out.mean(axis=1, keepdims=True) - left_out) * (blocks - 1)
        # In one product, since reading the draws takes most of the time.
        drawn = np.vstack([sums, influences, influences**2]) @ _draws(blocks, seed)
        shifts, squares = np.split(drawn[len(sums) :] / blocks, 2)
        # With a floor, or rounding would decide whether a resample of equal values counts.
        studentised = shifts / np.sqrt(np.maximum(squares - shifts**2, 1e-9 * squares))
        outcomes = of_means(totals), of_means(drawn[: len(sums)]), influences, studentised
    estimates = []
    for value, replicates, influence, t in zip(*outcomes, strict=True):
        found = percentile_interval(float(value[0]), replicates, units, bounds)._replace(n=n)
        if units >= _FEW and found.low is not None and found.high is not None:
            low, high = map(float, np.clip(value + _studentised_reach(influence, t), *bounds))
            found = found._replace(low=min(found.low, low), high=max(found.high, high))
        estimates.append(found)
    return estimates


def percentile_interval(value: float, replicates: Array, n: int, bounds: Bounds = ANY) -> Estimate:
    """Return `value` with Hesterberg's expanded percentile interval of its `replicates`.

    The plain percentile interval is too narrow for few cases.
    """
    replicates = replicates[np.isfinite(replicates)]
    if n < FEWEST or not math.isfinite(value) or len(replicates) < RESAMPLES / 2:
        return exact(value, n)
    deviations = math.sqrt(n / (n - 1)) * special.stdtrit(n - 1, 0.975)
    low, high = np.quantile(replicates, special.ndtr([-deviations, deviations]))
    if n < _FEW:  # resamples cannot reach beyond so few cases, so widen to Student's interval
        reach = deviations * replicates.std()
        low, high = np.clip([min(low, value - reach), max(high, value + reach)], *bounds)
    return Estimate(value, min(float(low), value), max(float(high), value), n)


def _studentised_reach(influence: Array, t: Array) -> Array:
    """How far the bootstrap-t interval reaches down and up. `t` is that of each resample."""
    blocks, t = len(influence), t[np.isfinite(t)]
    if len(t) < RESAMPLES / 2:
        return np.zeros(2)
    most = _MOST_STRETCH * special.stdtrit(blocks - 1, 0.975) / math.sqrt(blocks - 1)
    return -np.quantile(t, [0.975, 0.025]).clip(-most, most) * influence.std()


@lru_cache(maxsize=32)
def _dealt(n: int, seed: int) -> Array:
    return (np.random.default_rng(seed).permutation(n) % MOST_BLOCKS).astype(np.int16)


@lru_cache(maxsize=1)  # a group's figures follow each other, and this takes up to 16 MB
def _draws(blocks: int, seed: int) -> Array:
    return _draws_as_bytes(blocks, seed).astype(float)


@lru_cache(maxsize=32)
def _draws_as_bytes(blocks: int, seed: int) -> Array:
    """How often each block (row) is drawn in each resample (column)."""
    picks = np.random.default_rng([seed, blocks]).integers(blocks, size=(RESAMPLES, blocks))
    picks += blocks * np.arange(RESAMPLES)[:, None]
    counts = np.bincount(picks.ravel(), minlength=picks.size)
    return counts.reshape(picks.shape).T.astype(np.uint8)


def _wilson(count: float, n: int) -> tuple[float, float]:
    centre = (count + Z_95**2 / 2) / (n + Z_95**2)
    half = Z_95 * math.sqrt(count * (n - count) / n + Z_95**2 / 4) / (n + Z_95**2)
    return centre - half if count else 0.0, centre + half if count < n else 1.0


def _effective_size(hits: Array, patients: Patients) -> int:
    n, sizes = len(hits), np.bincount(patients.numbers)
    # A few misses cannot show how alike a patient's cases are. So one more patient is imagined
    # whose cases all agree; with no miss at all, the patients are the sample.
    wholly_alike = (sizes**2).sum() / n
    spread = patients.contributions(hits).var(ddof=1) / patients.count * n**2
    design_effect = (spread + wholly_alike**2) / (n * hits.var() + wholly_alike)
    few_patients = (special.stdtrit(n - 1, 0.975) / special.stdtrit(patients.count - 1, 0.975)) ** 2
    return max(1, round(n / max(design_effect, 1) * few_patients))
