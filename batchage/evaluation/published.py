"""Table 5: this run beside the figures that the PEARLS paper lists."""

from batchage.evaluation.ledger import Ledger
from batchage.reports.cells import percent, with_interval
from batchage.reports.model import Table

# Method, kind, MAE, share within a year, films: as printed in the paper's Table 5.
_PUBLISHED = (
    ("Reference 19", "learnt features", "", "92.29", "1,248"),
    ("Reference 21", "learnt features", "0.41", "", "200"),
    ("Reference 20", "learnt features", "0.35", "", "200"),
    ("Reference 20", "learnt features", "0.63", "", "80"),
    ("Reference 28", "TW3-C", "0.59", "91.4", "486"),
    ("Reference 28", "TW3-RUS", "0.55", "92.2", "486"),
    ("PEARLS", "TW3-RUS", "0.45", "96.8", "1,174"),
)


def published_table(ledger: Ledger, kind: str) -> Table:
    error, within = ledger.get("mae_years"), ledger.get("within_1y")
    rows = [[method, its_kind, "other data", *rest] for method, its_kind, *rest in _PUBLISHED]
    ours = ["This run", kind, "these labels", with_interval(error), percent(within), f"{error.n:,}"]
    return Table(
        "table-5-published",
        "Table 5. This run beside published methods",
        ["Method", "Kind", "Measured on", "MAE (y)", "Within 1 y (%)", "Films"],
        [*rows, ours],
        [
            "The published figures were measured on other data, with other readers and ages, so "
            "the rows are no ranking. They and the reference numbers are from Table 5 of the "
            "PEARLS paper (doi 10.1007/s10278-023-00794-0). PEARLS gives a mean of ranges and "
            "sexes; this run's row is pooled."
        ],
        text_columns=3,
    )
