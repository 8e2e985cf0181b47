"""The one table of cases under `evaluate`, `cohort` and `audit`.

It has a row for every file of a results folder, and no row is ever dropped. A command narrows it in
steps, each of which gives the rows that it leaves out a reason. So the cases that are analysed, the
flow diagram and the lists of what was left out all come from one column, and always add up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import polars as pl

from batchage.reports.model import FlowStep, Table
from batchage.results.current import Results
from batchage.results.derive import has_flag, likely_age
from batchage.results.identity import is_hand
from batchage.standards.tw3 import END_FLAGS, END_OF_RANGE_YEARS

Rules = Mapping[str, pl.Expr]  # each reason for leaving a row out, and the rows that it fits

LEFT_OUT = "left_out"  # the column with the first reason that fitted a row, or null
NOT_STATED = "Not stated"  # the group of the cases without a value
STILL_IN = pl.col(LEFT_OUT).is_null()
# The atlas's last plate but one. Later hands hardly differ, and a model's ages level off.
GP_MATURE_YEARS = {"F": 17.0, "M": 18.0}

_STATUS, _REASON, _STANDING = pl.col("status"), pl.col("reason"), pl.col("standing")
IS_HAND = is_hand()

NO_FILM: Rules = {
    "Not a radiograph": _STATUS == "skipped",
    "Withdrawn by its sender": _STANDING == "withdrawn",
    "A copy of another film": _STANDING == "duplicate",
}
NO_HAND: Rules = {"No hand on the film": _REASON == "no_hand"}
FURTHER_FILM: Rules = {"A further film of the same study": ~pl.col("best")}
UNSCORED: Rules = {
    "Excluded by a reader": _STANDING == "excluded",
    "The film is unreadable": _STATUS == "error",
    "The film could not be scored": _STATUS != "ok",
}

_ALWAYS = (
    "status", "reason", "flags", "standing", "film", "study", "child", "shared_id", "best", "sex",
    "model", "standard",
)  # fmt: skip


@dataclass(frozen=True)
class Cases:
    """Every file of a results folder, with the reason for each that is not analysed."""

    results: Results
    rows: pl.DataFrame  # `path`, LEFT_OUT, the columns of _ALWAYS, and those that were asked for
    steps: tuple[tuple[str, tuple[str, ...]], ...] = ()  # what each leaves in, and its reasons

    @cached_property
    def analysed(self) -> pl.DataFrame:
        """The rows that no step has left out."""
        return self.rows.filter(STILL_IN)

    def narrowed(self, remaining: str, rules: Rules) -> "Cases":
        """Return the cases after one more step, whose box in the flow is labelled `remaining`.

        The rules are tried in order, and a row keeps its first reason. A rule that gives null does
        not fit. One that compares rows can use STILL_IN, which follows the rules before it.
        """
        rows = self.rows
        for reason, fits in rules.items():
            rows = rows.with_columns(pl.col(LEFT_OUT).fill_null(pl.when(fits).then(pl.lit(reason))))
        return Cases(self.results, rows, (*self.steps, (remaining, tuple(rules))))

    def with_rows(self, rows: pl.DataFrame) -> "Cases":
        """Return the cases with further columns or in another order; every file keeps its row."""
        if rows.height != self.rows.height:
            raise ValueError("Cases are left out with `narrowed`, which gives them a reason.")
        return replace(self, rows=rows)

    def reaching(self, remaining: str) -> pl.DataFrame:
        """Return the rows that were still in after the step with this label."""
        done = self.steps[: [label for label, _ in self.steps].index(remaining) + 1]
        earlier = [reason for _, reasons in done for reason in reasons]
        return self.rows.filter(~pl.col(LEFT_OUT).is_in(earlier).fill_null(False))

    def flow(self) -> list[FlowStep]:
        """Return the counts from files to cases analysed, with what each step left out."""
        counts = dict(self.rows[LEFT_OUT].value_counts().iter_rows())
        label, count, flow = "Files in the results", self.rows.height, []
        for remaining, reasons in self.steps:
            left_out = {reason: counts.pop(reason) for reason in reasons if reason in counts}
            flow.append(FlowStep(label, count, left_out))
            label, count = remaining, count - sum(left_out.values())
        return [*flow, FlowStep(label, count)]

    def flow_table(self, name: str, title: str, notes: Sequence[str] = ()) -> Table:
        """Return the flow as a table, with a row for each step and each reason that occurs."""
        rows = []
        for step in self.flow():
            rows.append([step.label, "", f"{step.count:,}"])
            rows += [[reason, f"{count:,}", ""] for reason, count in step.left_out.items()]
        return Table(name, title, ["Step or reason", "Left out", "Remaining"], rows, notes)


def load_cases(
    source: Path | Results,
    columns: Sequence[str] = (),
    *,
    reviewed: bool = True,
    patient: str | None = None,
) -> Cases:
    """Return a results folder's files with `columns`, narrowed to its films, each counted once.

    Without `reviewed`, no reader's decision is applied, so the values are the model's own. With
    `patient`, the files are only those under that id or key.
    """
    results = source if isinstance(source, Results) else Results(source, reviewed=reviewed)
    rows = results.films([*_ALWAYS, *columns], every_file=True, reviewed=reviewed, patient=patient)
    files = Cases(results, rows.with_columns(pl.lit(None, pl.String).alias(LEFT_OUT)))
    return files.narrowed("Films", NO_FILM)


def with_ages(rows: pl.DataFrame) -> pl.DataFrame:
    """Add the ages as statistics take them: `age`, `bone_age` and `gp_age`, with two `_side`s.

    A side is 1 where the bone age means "at least", -1 for "at most", and otherwise 0. The rows
    need `age_years`, `age_precision`, `bone_age_years` and `gp_age_years`.
    """
    mature = pl.col("sex").replace_strict(GP_MATURE_YEARS, default=None, return_dtype=pl.Float64)
    gp_age, (at_minimum, at_maximum) = pl.col("gp_age_years"), map(has_flag, END_FLAGS)
    return rows.with_columns(
        age=likely_age(),
        bone_age=pl.col("bone_age_years"),
        bone_age_side=_side(at_minimum, at_maximum),
        gp_age=gp_age.clip(upper_bound=mature),
        gp_age_side=_side(gp_age < END_OF_RANGE_YEARS, gp_age >= mature),
    )


def one_spelling(groups: pl.Series) -> pl.Series:
    """Return the names of groups as text in which GHD and ghd are one, as the commoner spelling."""
    names = groups.cast(pl.String).str.normalize("NFC").str.replace_all(r"\s+", " ")
    name, same = pl.col("name"), pl.col("name").str.to_lowercase()
    commonest = name.sort_by("uses", name, descending=[True, False]).first().over(same)
    counted = names.to_frame("name").with_columns(uses=pl.len().over(name))
    return counted.select(commonest).to_series()


def _side(at_most: pl.Expr, at_least: pl.Expr) -> pl.Expr:
    return pl.when(at_least).then(1).when(at_most).then(-1).otherwise(0).cast(pl.Int8)
