"""The results as the rows of one flat sheet, a batch at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal, Self

import polars as pl
from pydantic import model_validator

from batchage.errors import BatchageError
from batchage.options import LocalPath, Options
from batchage.results.columns import BOOKKEEPING, STAGES
from batchage.results.current import REVIEW_COLUMNS, Results
from batchage.results.folder import PSEUDONYM_KEY
from batchage.results.parts import NO_ROWS
from batchage.results.pseudonyms import (
    PSEUDONYM_INPUTS,
    coarser,
    load_key,
    pseudonymise,
    pseudonyms_of,
)

_ROWS_A_BATCH = 40_000
_MOST_BATCHES = 8  # a sorted batch may have rows in every part, which it must then read
_LISTS = ("flags", "estimated_bones")
_PLAIN = (
    *(
        name
        for name, kind in NO_ROWS.schema.items()
        if name in _LISTS or not (kind.is_nested() or name in BOOKKEEPING)
    ),
    *REVIEW_COLUMNS,
)
# Named one by one, so that a column added to the results is not shared by accident.
_SHARED = (
    "status", "reason", "flags", "bone_age_years", "bone_age_low", "bone_age_high", "gp_age_years",
    "gp_age_low", "gp_age_high", "gp_sd_score", "rus_score", "sex", "age_years", "age_precision",
    "manufacturer", *STAGES, "estimated_bones", "stage_source", "standard", "model", "review",
    "corrected_columns", "standing",
)  # fmt: skip


class ExportOptions(Options):
    """The options of `batchage export`."""

    results: LocalPath
    output: LocalPath
    since: date | None = None
    by: Literal["study", "processing"] = "study"
    per_study: bool = False
    pseudonymise: bool = False
    key: LocalPath | None = None
    overwrite: bool = False

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.key and not self.pseudonymise:
            raise ValueError("--key goes with --pseudonymise.")
        if self.output.suffix.lower() not in (".csv", ".xlsx"):
            raise ValueError(f"{self.output} must end in .csv or .xlsx.")
        if self.output.resolve() == self.key_file.resolve():
            raise ValueError(f"{self.output} is also the key. Give -o another file.")
        if self.output.exists() and not self.overwrite:
            raise ValueError(f"{self.output} exists. Give -o another file, or add --overwrite.")
        return self

    @property
    def key_file(self) -> Path:
        """Where the pseudonyms' secret lies."""
        return self.key or self.results / PSEUDONYM_KEY


@dataclass(frozen=True)
class FlatSheet:
    """A sheet that has yet to be written. There is always one batch at least."""

    batches: Iterator[pl.DataFrame]
    height: int
    notes: list[str]


def flat_sheet(options: ExportOptions) -> FlatSheet:
    """Return the rows that the options choose, in order, without holding them all in memory."""
    results = Results(options.results)
    chosen, notes = _choose(results, options)
    key, whose = None, pl.struct(PSEUDONYM_INPUTS).hash()
    if options.pseudonymise:
        key, about_key = load_key(options.key_file)
        notes += about_key
        names = pl.concat(pseudonymise(some, key) for some in _slices(chosen))
        chosen = chosen.with_columns(whose=whose).drop(PSEUDONYM_INPUTS).hstack(names)
    order = ("patient", "study", "film") if key else ("path",)
    chosen = chosen.sort(order, nulls_last=True).drop("study_date", strict=False)

    def batch(some: pl.DataFrame) -> pl.DataFrame:
        columns = (*_SHARED, "station", *PSEUDONYM_INPUTS) if key else _PLAIN
        rows = results.rows(some["path"], columns).join(some, on="path", maintain_order="left")
        # A run may have put another child's film at a path since its pseudonyms were made.
        if key and rows.select((whose != pl.col("whose")).any()).item():
            raise BatchageError(f"{options.results} changed while it was read. Try again.")
        rows = rows.with_columns(
            pl.col(_LISTS).list.join(";").replace("", None),
            pl.selectors.datetime().dt.strftime("%FT%TZ"),
            pl.selectors.float().cast(pl.Float64).round(4).fill_nan(None),
        )
        if not key:
            return rows
        station = pseudonyms_of(rows["station"], "station", key)
        further = ["films_in_study"] if options.per_study else []
        return coarser(rows.select(*order, station, "study_year", *_SHARED, *further))

    return FlatSheet(map(batch, _slices(chosen)), chosen.height, notes)


def _choose(results: Results, options: ExportOptions) -> tuple[pl.DataFrame, list[str]]:
    """The paths to export, with what orders them and with `films_in_study`."""
    kept = [
        *(PSEUDONYM_INPUTS if options.pseudonymise else ()),
        *(["films_in_study"] if options.per_study else ()),
    ]
    dated = "study_date" if options.by == "study" else "processed_at"
    best = ["best"] if options.per_study else []
    rows = results.films([*kept, *best, dated, "status", "standing"], every_file=True)
    notes = results.notes
    if options.per_study:
        if skipped := int((rows["status"] == "skipped").sum()):
            notes.append(f"Left out {skipped:,} file(s) that are no radiographs.")
        rows = rows.filter("best", pl.col("standing").is_in(["current", "excluded"]))
    if options.since:
        day = rows[dated].cast(pl.Date)
        if undated := day.null_count():
            notes.append(f"Left out {undated:,} file(s) without a {options.by} date.")
        rows = rows.filter(day >= options.since)
    return rows.select("path", *kept), notes


def _slices(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    size = max(_ROWS_A_BATCH, math.ceil(rows.height / _MOST_BATCHES))
    return rows.iter_slices(size) if rows.height else iter([rows])
