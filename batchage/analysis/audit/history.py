"""The rows that an audit reads: which of them are new, and which form each station's baseline."""

import difflib
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime
from itertools import pairwise
from pathlib import Path
from typing import Literal

import polars as pl
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from batchage.analysis.audit.options import SMALLEST_GROUP, AuditOptions
from batchage.analysis.cases import IS_HAND, Cases, load_cases, with_ages
from batchage.errors import BatchageError
from batchage.files import write_file
from batchage.results.alerts import ALERTS, write_record
from batchage.results.current import Results
from batchage.results.derive import NEEDED, STAGE_VALUES, under_standard, within_range
from batchage.results.folder import (
    BASELINES,
    kept_standard,
    latest_value,
    list_parts,
    record_of,
    run_ids,
)
from batchage.standards.standard import BUILT_IN, NamedStandard, digest_of
from batchage.standards.tw3 import TW3_ID

EVERY_STATION = "all"
AGE_EDGES = (0, 3, 6, 9, 12, 15, 18)
AGE_RANGES = (*(f"{low} to <{high}" for low, high in pairwise(AGE_EDGES)), "18 and over")

_UNNAMED = "(not stated)"  # a station or manufacturer, also in the stored baselines
_LAST_AUDIT = "last-audit.json"
_COLUMNS = (
    "bone_age_years", "gp_age_years", "gp_sd_score", "age_years", "age_precision", "study_date",
    "patient_id", "accession_number", "manufacturer", "station", "confidence", "run_id",
    "processed_at", *STAGE_VALUES,
)  # fmt: skip


class Start(BaseModel):
    """Where a stretch of the results begins: at a date if one is given, and else at a run."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    since: date | None = None
    by: Literal["study", "processing"] = "study"
    first_run: str = ""

    def includes(self, runs: list[str]) -> pl.Expr:
        """Return whether a row lies in the stretch. `runs` are the folder's run ids, in order."""
        read_on, run = pl.col("processed_at").dt.date(), pl.col("run_id").fill_null("")
        if not self.since:
            if self.first_run not in runs:  # its record has been deleted
                return run >= self.first_run
            return run.is_in(runs[runs.index(self.first_run) :])
        if self.by == "processing":
            return (read_on >= self.since).fill_null(False)
        # Damaged files seldom have a date. Were they all new, an old backlog would raise an alert.
        day = pl.coalesce("study_date", pl.col("study_date").median().over("run_id"), read_on)
        return (day.cast(pl.Date) >= self.since).fill_null(False)


@dataclass(frozen=True)
class Period:
    """The stretch of the results that an audit takes as new."""

    words: str  # completes "12 files ..."
    start: Start
    runs: list[str]
    outcome: str  # of the latest run: running, finished, stopped or failed


@dataclass(frozen=True)
class History:
    """A results folder with the model's own values, whatever readers have corrected."""

    period: Period
    baselines: dict[str, Start]  # of the stations with an accepted change
    files: pl.DataFrame  # every row, with no more than the intake needs
    films: pl.DataFrame  # the current radiographs of the latest model
    model: str | None
    standard: NamedStandard  # of every bone age in `films`
    of_other_standards: int
    of_other_models: int
    copies: int


class _LastAudit(BaseModel):
    """The runs that the last audit without --since took as new."""

    first_run: str
    last_run: str
    rows_of_last_run: int  # that run may have gone on writing


_BASELINES = TypeAdapter(dict[str, Start])


def load_history(options: AuditOptions, results: Results | None = None) -> History:
    """Read the results, after storing any new baselines that `options` ask for.

    `results` is their folder, if it is open already.
    """
    cases = load_cases(results or options.results, _COLUMNS, reviewed=False)
    rows, standard, of_other_standards = _under_one_standard(cases, options.results)
    rows = rows.with_columns(pl.col("manufacturer", "station").fill_null(_UNNAMED))
    period = _find_period(rows, options)
    if options.new_baselines:
        _accept_baselines(options, rows["station"], period.start)
    baselines = _read_baselines(options.results)
    rows = rows.with_columns(
        _in_baseline(baselines, period), new=period.start.includes(period.runs)
    )
    # Two models differ by more than the drift that is looked for.
    radiograph = pl.col("status").is_in(["ok", "rejected"])
    model = latest_value(rows.select("model", "run_id", "status").filter(radiograph), "model")
    rules = {
        "No radiograph was read": ~radiograph,
        "Another model": pl.col("model").ne_missing(model),
    }
    cases = cases.with_rows(rows).narrowed("Radiographs of the latest model", rules)
    # That its sender withdrew a film is no fault in it.
    status = pl.when(standing="withdrawn").then(pl.lit("skipped")).otherwise("status")
    return History(
        period=period,
        baselines=baselines,
        files=rows.select(
            "path", "reason", "new", "run_id", "processed_at", "study_date", status=status
        ),
        films=describe_films(cases.analysed, standard),
        model=model,
        standard=standard,
        of_other_standards=of_other_standards,
        of_other_models=int((cases.rows["left_out"] == "Another model").sum()),
        copies=int((rows["standing"] == "duplicate").sum()),
    )


def note_as_audited(results: Path, history: History) -> None:
    """Record the period, so that the next audit takes as new every run that this one missed."""
    period, last = history.period, history.period.runs[-1]
    if not period.start.since:
        rows = int((history.files["run_id"] == last).sum())
        record = _LastAudit(first_run=period.start.first_run, last_run=last, rows_of_last_run=rows)
        write_record(results, _LAST_AUDIT, record)


def describe_films(films: pl.DataFrame, standard: NamedStandard = BUILT_IN) -> pl.DataFrame:
    """Add each film's `deviation`, its bone age minus age, to rows of the table of cases."""
    return with_ages(films).with_columns(
        sd_score="gp_sd_score",
        age_within_range=within_range(pl.col("age"), standard),
        deviation=pl.col("bone_age_years") - pl.col("age"),
    )


def studies_of_a_hand(films: pl.DataFrame) -> pl.DataFrame:
    """Return one row a study, since two views of one hand are one piece of evidence.

    A chest or a foot gets no age either, but that is the night's case mix and no fault.
    """
    return films.lazy().filter(IS_HAND).select(
        "best", "new", "child", "sex", "age", "deviation", "sd_score", "study_date",
        "manufacturer", "station", "in_baseline",
        side="bone_age_side",
        in_range=pl.col("age") == pl.col("age_within_range"),
        confidence=pl.when(pl.col("status") == "ok").then("confidence"),
        rejected=(pl.col("status") == "rejected").any().over("study"),
    ).filter("best").collect()  # fmt: skip


def large_enough(group: pl.DataFrame) -> bool:
    """Return whether enough children stand behind these rows for a statistic to be shown."""
    return group["child"].n_unique() >= SMALLEST_GROUP


def by_cohort(studies: pl.DataFrame) -> Iterator[tuple[str, str, pl.DataFrame]]:
    """Yield each sex and range of `age` that occurs, with its rows."""
    place = pl.sum_horizontal(pl.col("age") >= edge for edge in AGE_EDGES[1:]).alias("range")
    groups = studies.drop_nulls(["age", "sex"]).with_columns(place)
    parts = groups.partition_by("sex", "range", as_dict=True)
    for sex, number in sorted(parts):
        yield sex, AGE_RANGES[number], parts[sex, number]


def _under_one_standard(cases: Cases, results: Path) -> tuple[pl.DataFrame, NamedStandard, int]:
    """That of the latest run, or a change of tables would pass for drift; and how many differed."""
    rows = cases.rows
    standard = kept_standard(results, latest_value(rows, "standard") or TW3_ID)
    ids = rows["standard"].drop_nulls().unique()
    others = [name for name in ids if digest_of(name) != digest_of(standard.id)]
    paths = rows["path"].filter(rows["standard"].is_in(others))
    if len(paths):
        batches = cases.results.batches(paths, NEEDED, reviewed=False)
        restated = pl.concat(
            under_standard(some, standard).select("path", "bone_age_years", "flags")
            for some in batches
        )
        rows = rows.update(restated, on="path")
    return rows, standard, len(paths)


def _find_period(rows: pl.DataFrame, options: AuditOptions) -> Period:
    runs = run_ids(options.results, rows) or [""]

    def outcome_of(run_id: str) -> str:
        record = record_of(options.results, run_id)
        return record.outcome if record else "finished"

    outcome = outcome_of(runs[-1])
    if options.since:
        words = "read since" if options.by == "processing" else "with a study date since"
        start = Start(since=options.since, by=options.by)
        return Period(f"{words} {options.since}", start, runs, outcome)
    first = _first_unaudited(options.results, runs, rows["run_id"])
    # A night that was cut short is resumed under a new id.
    while first and outcome_of(runs[first - 1]) != "finished":
        first -= 1
    record = record_of(options.results, runs[first])
    started = (record and record.started) or rows["processed_at"].filter(
        rows["run_id"] == runs[first]
    ).min()
    alone = first == len(runs) - 1
    words = "in the latest run" if alone else "in the latest runs"
    if isinstance(started, datetime):
        which = "run of" if alone else "runs since"
        words = f"in the {which} {started.astimezone(UTC):%F %R} UTC"
    return Period(words, Start(first_run=runs[first]), runs, outcome)


def _first_unaudited(results: Path, runs: list[str], run_of_each_row: pl.Series) -> int:
    """The position of that run. Where all are audited, the last audit is repeated."""
    try:
        last = _LastAudit.model_validate_json((results / ALERTS / _LAST_AUDIT).read_bytes())
        first, position = runs.index(last.first_run), runs.index(last.last_run)
    except (FileNotFoundError, ValueError):  # no audit yet, or its runs are gone
        return len(runs) - 1
    if position == len(runs) - 1:
        return first
    has_grown = (run_of_each_row == last.last_run).sum() > last.rows_of_last_run
    return position if has_grown else position + 1


def _read_baselines(folder: Path) -> dict[str, Start]:
    """Where each station's baseline begins, if not with its first film."""
    try:
        return _BASELINES.validate_json((folder / BASELINES).read_bytes())
    except FileNotFoundError:
        return {}
    except ValidationError:
        raise BatchageError(
            f"{folder / BASELINES} is damaged. Restore it, or remove it to compare every station "
            "with its whole history again."
        ) from None


def _accept_baselines(options: AuditOptions, stations: pl.Series, start: Start) -> None:
    """Let the baselines of the stations that `options` names begin at `start`."""
    known = stations.unique().sort().to_list()
    baselines = _read_baselines(options.results)
    for name in options.new_baselines:
        if name not in known and name.lower() != EVERY_STATION:
            spelled = {station.lower(): station for station in known}
            close = difflib.get_close_matches(name.lower(), spelled, 1)
            advice = f"Did you mean {spelled[close[0]]!r}?" if close else "Give one's name, or all."
            raise BatchageError(f"No film is from a station {name!r}. {advice}")
        baselines |= dict.fromkeys([name] if name in known else known, start)
    content = _BASELINES.dump_json(baselines, indent=2, exclude_defaults=True) + b"\n"
    mode = stat.S_IMODE(min(list_parts(options.results).values()).stat().st_mode)
    write_file(options.results / BASELINES, content, mode)


def _in_baseline(baselines: dict[str, Start], period: Period) -> pl.Expr:
    """Null at a station without an accepted change; otherwise, whether a row comes after it."""
    station = pl.col("station")
    return pl.coalesce(
        pl.lit(None, pl.Boolean),
        *(
            pl.when(station.is_in([s for s, its in baselines.items() if its == start])).then(
                start.includes(period.runs)
            )
            for start in set(baselines.values())
        ),
    ).alias("in_baseline")
