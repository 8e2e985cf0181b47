"""Every figure of an evaluation. Tables, plots and metrics.csv all read from here."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from batchage.arrays import Array
from batchage.evaluation.cohorts import ALL, Cohort, Cohorts
from batchage.metrics.estimate import Estimate, exact
from batchage.reports.spreadsheet import csv_bytes

EVERYONE = (ALL, ALL)

_HEADINGS = ("metric", "sex", "age_range", "item", "value", "ci_low", "ci_high", "n")


class Ledger:
    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self._entries: dict[str, dict[tuple[Cohort, str], Estimate]] = {}

    def add(
        self, metric: str, estimate: Estimate, cohort: Cohort = EVERYONE, item: str = ""
    ) -> None:
        self._entries.setdefault(metric, {})[cohort, item] = estimate

    def count(self, metric: str, count: int, of: int, item: str = "") -> None:
        self.add(metric, exact(count, of), item=item)

    def get(self, metric: str, cohort: Cohort = EVERYONE, item: str = "") -> Estimate:
        return self._entries[metric][cohort, item]

    def measure(
        self,
        cohorts: Cohorts,
        columns: Sequence[Array],
        metrics: Callable[..., Mapping[str, Estimate]],
        item: str = "",
    ) -> None:
        """Record `metrics(*columns)` for each cohort, over its films without a NaN."""
        complete = ~np.any([np.isnan(column) for column in columns], axis=0)
        for cohort, members in cohorts.members.items():
            films = members[complete[members]]
            for metric, estimate in metrics(*(column[films] for column in columns)).items():
                self.add(metric, estimate, cohort, item)

    def as_csv(self) -> bytes:
        return csv_bytes(_HEADINGS, self._rows())

    def _rows(self) -> Iterator[Sequence[object]]:
        for metric, entries in self._entries.items():
            for (cohort, item), (*figures, n) in entries.items():
                # The last digits of a sum depend on the processor.
                rounded = (None if x is None else float(f"{x:.12g}") for x in figures)
                yield metric, *cohort, item, *rounded, n
