"""The one shape that most tables have: a row for each sex and age range."""

from collections.abc import Callable, Mapping, Sequence

from batchage.evaluation.cohorts import ALL, SEXES, Cohorts
from batchage.evaluation.ledger import Ledger
from batchage.metrics.estimate import Estimate
from batchage.reports.model import Table

Column = tuple[str, Callable[[Estimate], str]]  # a metric, and how to print it

MEAN_OF_RANGES = "_mean_of_ranges"


def cohort_table(
    name: str,
    title: str,
    ledger: Ledger,
    cohorts: Cohorts,
    columns: Mapping[str, Column],
    notes: Sequence[str] = (),
    *,
    with_mean_of_ranges: bool = False,
) -> Table:
    """n is that of the first column."""
    first = next(iter(columns.values()))[0]
    lines = [(r, r, "") for r in cohorts.ranges] + [("pooled", ALL, "")]
    if with_mean_of_ranges:
        lines.append(("mean of ranges", ALL, MEAN_OF_RANGES))
    rows = []
    for sex in SEXES:
        for label, age_range, suffix in lines:
            n = ledger.get(first + suffix, (sex, age_range)).n
            if n or age_range in (*cohorts.chosen, ALL):
                cells = [
                    cell(ledger.get(metric + suffix, (sex, age_range)))
                    for metric, cell in columns.values()
                ]
                rows.append([sex, label, f"{n:,}", *cells])
    return Table(name, title, ["Sex", "Age (y)", "n", *columns], rows, notes, text_columns=2)
