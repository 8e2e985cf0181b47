"""Agreement on ordered classes, such as stages. Classes are whole numbers from 0."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from batchage.arrays import Array
from batchage.metrics.bootstrap import CORRELATION, RESAMPLES, SHARE, bootstrap, percentile_interval
from batchage.metrics.estimate import FEWEST, Estimate, share, undefined

Weights = Literal["plain", "linear", "quadratic"]

_SINGLE_PRECISION = 1e-5


def c_score(first: Array, second: Array, steps: int) -> Estimate:
    """Eq. 16, cumulative: the share of cases at most `steps` classes apart."""
    return share(np.abs(first.astype(int) - second.astype(int)) <= steps)


def mean_of_shares(hits: Sequence[Array], known: Sequence[Array], *, seed: int = 0) -> Estimate:
    """The plain mean of several shares on the same cases, each over the cases it is known for."""
    count = len(hits)
    return bootstrap(
        [*(hit & present for hit, present in zip(hits, known, strict=True)), *known],
        lambda *means: np.mean(np.divide(means[:count], means[count:]), axis=0),
        seed=seed,
        bounds=SHARE,
    )


def confusion_matrix(rows: Array, columns: Array, classes: int) -> Array:
    cells = rows.astype(int) * classes + columns.astype(int)
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def kappa(confusion: Array, weights: Weights = "plain", *, seed: int = 0) -> Estimate:
    """Cohen's kappa. Distances are those of the whole scale, also where a class never occurs."""
    n = int(confusion.sum())
    if n < FEWEST:
        return undefined(n)
    rows, columns = np.nonzero(confusion)
    counts = confusion[rows, columns]
    classes = np.arange(len(confusion))
    distance = np.abs(classes[:, None] - classes)
    penalty = {"plain": distance > 0, "linear": distance, "quadratic": distance**2}[weights]
    shares = np.vstack([counts, _resampled_cells(tuple(counts), seed)]) / n
    by_chance = ((shares @ penalty[np.ix_(rows, columns)]) * shares).sum(axis=1)
    with np.errstate(all="ignore"):
        kappas = 1 - shares @ penalty[rows, columns] / by_chance
    return percentile_interval(float(kappas[0]), kappas[1:], n, CORRELATION)


@lru_cache(maxsize=1)
def _resampled_cells(counts: tuple[int, ...], seed: int) -> Array:
    """Resampling the cases is one multinomial draw over the cells, whatever their number."""
    n = sum(counts)
    return np.random.default_rng(seed).multinomial(n, np.divide(counts, n), RESAMPLES)


def exceedance(probabilities: Array) -> Array:
    """P(class > j) for each j, from (..., classes)."""
    return 1 - np.cumsum(probabilities, axis=-1, dtype=float)


def is_consistent(probabilities: Array) -> Array:
    """Eq. 17: whether P(class > j) falls from 1 to 0 and never rises."""
    above = exceedance(probabilities)
    falls = np.diff(above, axis=-1, prepend=1.0) <= _SINGLE_PRECISION
    return falls.all(axis=-1) & (np.abs(above[..., -1]) <= _SINGLE_PRECISION)
