"""Keep a folder of DICOM objects in step with the results: a report and a picture a study."""

import hashlib
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from threading import Lock
from typing import Any

import polars as pl

from batchage.errors import BatchageError
from batchage.files import write_file
from batchage.pacs.connection import is_uid
from batchage.pacs.kinds import FILE_NAME
from batchage.pacs.outcome import IncompleteError, Outcome
from batchage.pacs.pool import share_out
from batchage.progress import Progress
from batchage.reports.film_lookup import film_of, reviewed_rows
from batchage.results.decisions import apply_decisions
from batchage.results.kept import standard_of
from batchage.results.read import load_results
from batchage.results.rows import Row
from batchage.results.studies import FOR_BEST, STUDY, best_films
from batchage.standards.bones import BONES

# What makes a result the same one. Where the file lies, and when it was scored, do not.
_RESULT = (
    "sop_instance_uid", "study_instance_uid", "patient_id", "accession_number", "study_date",
    "status", "reason", "detail", "flags", "sex", "age_years", "bone_age_years", "bone_age_low",
    "bone_age_high", "gp_age_years", "gp_age_low", "gp_age_high", "gp_sd_score", "rus_score",
    *(f"stage_{bone}" for bone in BONES), "estimated_bones", "stage_source", "standard", "model",
    "review", "corrected_columns",
)  # fmt: skip
# The other reasons say nothing of the body part, and only hands get a report.
_REJECTED_HAND = (
    "incomplete_hand", "poor_image", "bones_disagree", "two_people", "too_uncertain", "unknown_sex",
)  # fmt: skip
_REPORTABLE = (pl.col("status") == "ok") | pl.col("reason").is_in(_REJECTED_HAND).fill_null(False)
_OWED_NAME = re.compile(r"\.(?P<study>[0-9.]+)\.owed")
_ROWS_AT_ONCE = 2000
_THREADS = 2  # one decodes a film or waits for the disk while the other builds a report


@dataclass
class Reported(Outcome):
    """Studies: newly `scored` or `rejected`, and `unchanged`. `removed` counts outdated files."""

    scored: int = 0
    rejected: int = 0
    unchanged: int = 0
    removed: int = 0

    def __str__(self) -> str:
        removed = [f"Removed {self.removed:,} file(s) of results that have changed."]
        counts = (
            f"Reported {self.scored:,} scored and {self.rejected:,} rejected study(ies); "
            f"{self.unchanged:,} were reported before."
        )
        return "\n".join([*self.notes, *removed * bool(self.removed), counts])


def write_reports(
    results: Path, output: Path, since: date | None = None, *, progress: bool = False
) -> Reported:
    """Raises `IncompleteError`, after the other studies, if some could not be reported."""
    job = _Report(results, output)
    outcome = job.outcome
    studies = _best_films_by_study(results, since, outcome)
    output.mkdir(0o700, parents=True, exist_ok=True)
    earlier = job.list_earlier()
    due = studies.filter(pl.col("due") | pl.col("study_instance_uid").is_in(earlier))
    with (
        warnings.catch_warnings(action="ignore"),  # pydicom's quote the values of patients
        Progress(total=due.height, unit="exam", shown=progress) as bar,
    ):
        share_out(_whole_rows(results, due), job.report_study, [bar] * _THREADS)
    if outcome.failures:
        count = f"{len(outcome.failures):,} study(ies) could not be reported:"
        raise IncompleteError(outcome, [count, *outcome.causes(), str(outcome)])
    return outcome


class _Report:
    def __init__(self, results: Path, output: Path) -> None:
        self.outcome = Reported()
        self._results, self._output, self._lock = results, output, Lock()
        self._earlier: dict[str, set[str]] = defaultdict(set)

    def list_earlier(self) -> list[str]:
        """The studies that have files in the folder."""
        for path in self._output.iterdir():
            if name := FILE_NAME.fullmatch(path.name) or _OWED_NAME.fullmatch(path.name):
                self._earlier[name["study"]].add(path.name)
        return list(self._earlier)

    def report_study(self, bar: Progress, item: tuple[str, list[Row]]) -> None:
        study, rows = item
        earlier, owed = self._earlier.get(study, set()), f".{study}.owed"
        outdated = set(earlier)
        for row in sorted(rows, key=lambda row: not row["reportable"]):
            # Where a result has been reported, its withdrawal must be too.
            if row["reportable"] or outdated:
                outdated -= self._report(row, earlier)
        if outdated and any(row["path"] in self.outcome.failures for row in rows):
            # The old result must not be pushed, but the next run must know that it was made.
            write_file(self._output / owed, b"")
            outdated.discard(owed)
        for name in outdated:
            (self._output / name).unlink(missing_ok=True)
        with self._lock:
            self.outcome.removed += len(outdated - {owed})
            bar.advance()

    def _report(self, row: Row, present: set[str]) -> set[str]:
        """Write the row's objects unless they are there. Returns their names."""
        digest, scored, outcome = _digest(row), row["status"] == "ok", self.outcome
        kinds = ["report", "picture"] if scored else ["report"]
        names = [f"{row['study_instance_uid']}-{digest[:16]}-{kind}.dcm" for kind in kinds]
        if present.issuperset(names):
            with self._lock:
                outcome.unchanged += 1
            return set(names)
        try:
            contents = _objects(self._results, row, digest)
        except BatchageError as error:
            outcome.failures[row["path"]] = str(error).replace(row["path"], "The film")
            return set()
        for name, content in zip(names, contents, strict=True):
            write_file(self._output / name, content)
        with self._lock:
            outcome.scored += scored
            outcome.rejected += not scored
        return set(names)


def _best_films_by_study(results: Path, since: date | None, outcome: Reported) -> pl.DataFrame:
    """`path` lists a best film for each patient, since anonymisers let patients share a UID."""
    rows = load_results(results, [*FOR_BEST, "reason", "study_date", "sop_instance_uid"])
    reviewed = apply_decisions(results, rows)
    outcome.notes += reviewed.notes
    # A rejected hand goes before the chest film of the same study.
    films = reviewed.rows.with_columns(STUDY, reportable=_REPORTABLE)
    best = best_films(
        films.filter(pl.col("reportable") == pl.col("reportable").any().over("study"))
    )
    due = best["reportable"]
    named = pl.Series([is_uid(uid or "") for uid in best["study_instance_uid"]], dtype=pl.Boolean)
    named &= best["sop_instance_uid"].is_not_null()
    recent = (best["study_date"] >= (since or date.min)).fill_null(since is None)
    if count := (due & ~named & (recent | best["study_date"].is_null())).sum():
        outcome.notes.append(f"Left out {count:,} film(s) that belong to no DICOM study.")
    if count := (due & named & ~recent & best["study_date"].is_null()).sum():
        outcome.notes.append(f"Left out {count:,} study(ies) without a date, because of --since.")
    best = best.with_columns(due=due & recent).filter(named).sort("study_date", "path")
    return best.group_by("study_instance_uid", maintain_order=True).agg("path", pl.any("due"))


def _whole_rows(results: Path, studies: pl.DataFrame) -> Iterator[tuple[str, list[Row]]]:
    for some in studies.iter_slices(_ROWS_AT_ONCE):
        frame = reviewed_rows(results, [path for paths in some["path"] for path in paths])
        rows = {row["path"]: row for row in frame.with_columns(reportable=_REPORTABLE).to_dicts()}
        for study, paths in some.select("study_instance_uid", "path").iter_rows():
            yield study, [rows[path] for path in paths if path in rows]


def _objects(results: Path, row: Row, digest: str) -> list[bytes]:
    from batchage.pacs import objects  # highdicom is slow to load, and many nights bring nothing

    try:
        film = film_of(row) if row["status"] == "ok" else None
        header = objects.header_of(row)
        made = [objects.structured_report(row, header, digest)]
        if row["status"] == "ok":
            standard = standard_of(results, row)
            made.append(objects.secondary_capture(row, header, digest, film, standard))
        return [objects.encoded(dataset) for dataset in made]
    except BatchageError:
        raise
    except Exception as error:  # odd headers make pydicom raise anything, and quote them
        raise BatchageError(f"The film's header cannot be used ({type(error).__name__}).") from None


def _digest(row: Row) -> str:
    def as_reported(value: Any) -> Any:
        return round(value, 2) + 0.0 if isinstance(value, float) else value

    result = row | {"flags": sorted(row["flags"] or [])}
    return hashlib.sha256(
        repr([as_reported(result[name]) for name in _RESULT]).encode()
    ).hexdigest()
