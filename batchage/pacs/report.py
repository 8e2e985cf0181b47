"""`report`: keep a folder of DICOM objects in step with the results, a report for each study."""

import hashlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import takewhile
from pathlib import Path
from threading import Lock
from typing import Any

import polars as pl
from pydicom import Dataset

from batchage.archive.dicom import text
from batchage.archive.entry import Entry
from batchage.archive.reader import read_header
from batchage.archive.walk import find_entries
from batchage.errors import BatchageError
from batchage.files import write_file
from batchage.options import LocalPath, Options
from batchage.pacs import report_files
from batchage.pacs.connection import PATIENT_KEYS, UID_PATTERN, attributes_of
from batchage.pacs.purpose import ADULT_YEARS, Purpose
from batchage.pacs.report_files import EarlierReport, Instance
from batchage.pacs.transfer import IncompleteError, Outcome, share_out
from batchage.progress import Progress
from batchage.reasons import REJECTED_HAND, NotScored
from batchage.reports.film_lookup import film_of
from batchage.reports.film_wording import WITHDRAWALS
from batchage.results.alerts import Alert, AlertError, held_back, standing_alerts
from batchage.results.columns import Row
from batchage.results.current import Results
from batchage.standards.bones import BONES

# What makes a result the same one. Where the file lies, and when it was scored, do not.
_RESULT = (
    "sop_instance_uid", "study_instance_uid", "patient_id", "accession_number", "study_date",
    "status", "reason", "detail", "flags", "sex", "age_years", "bone_age_years", "bone_age_low",
    "bone_age_high", "gp_age_years", "gp_age_low", "gp_age_high", "gp_sd_score", "rus_score",
    *(f"stage_{bone}" for bone in BONES), "estimated_bones", "stage_source", "standard", "model",
    "review", "corrected_columns",
)  # fmt: skip
_FLAGS_OF_OTHER_FILES = {"duplicate", "patient_conflict"}  # they come and go with those files
_FOR_CHOOSING = (
    "status", "reason", "standing", "study", "best", "study_date", "study_instance_uid",
    "sop_instance_uid",
)  # fmt: skip
_IDENTITY = {
    "SOPInstanceUID": "sop_instance_uid",
    "StudyInstanceUID": "study_instance_uid",
    "PatientID": "patient_id",
}
_STUDIES_AT_ONCE = 2000
_THREADS = 2  # one decodes a film or waits for the disk while the other builds a report
_MOST_DESCRIPTIONS = 15


class ReportOptions(Options):
    """The options of `batchage report`."""

    results: LocalPath
    output: LocalPath
    since: date | None = None
    descriptions: tuple[str, ...] = ()
    all_studies: bool = False


@dataclass
class Reported(Outcome):
    """Studies: newly `scored` or `rejected`, `unchanged`, and `left_out` by their description.

    An alert of the audit has `held_back` others, and a reader has `to_check` those whose excluded
    film has changed. `removed` counts outdated files.
    """

    scored: int = 0
    rejected: int = 0
    unchanged: int = 0
    held_back: int = 0
    to_check: int = 0
    removed: int = 0
    left_out: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        lines = list(self.notes)
        if self.left_out:
            lines.append(
                f"Left out {self.left_out.total():,} study(ies) that are an adult's, or were made "
                "for another purpose. Take them with --description WORDS or --all:"
            )
            common = self.left_out.most_common(_MOST_DESCRIPTIONS)
            lines += [f"  {count:,} {description}" for description, count in common]
            if rest := self.left_out.total() - sum(count for _, count in common):
                lines.append(f"  {rest:,} with other descriptions")
        if self.to_check:
            lines.append(f"{self.to_check:,} report(s) wait until an exclusion is checked again.")
        if self.removed:
            lines.append(f"Removed {self.removed:,} file(s) of results that have changed.")
        counts = (
            f"Reported {self.scored:,} scored and {self.rejected:,} rejected study(ies); "
            f"{self.unchanged:,} were reported before."
        )
        return "\n".join([*lines, counts])


def write_reports(options: ReportOptions, *, progress: bool = False) -> Reported:
    """Write what is new or has changed, and return the counts.

    Raises `IncompleteError`, after the other studies, if some could not be reported, and
    `AlertError` while an alert of the audit stands, whose films then get no report.
    """
    alerts = standing_alerts(options.results)
    with warnings.catch_warnings(action="ignore"):  # pydicom's quote the values of patients
        reporter = Reporter(options, Results(options.results), alerts)
        outcome = reporter.update(progress=progress)
    if alerts:
        raise AlertError(alerts, f"{outcome}\n{outcome.held_back:,} report(s) are held back")
    if outcome.failures:
        count = f"{len(outcome.failures):,} study(ies) could not be reported:"
        raise IncompleteError(outcome, [count, *outcome.causes(), str(outcome)])
    return outcome


class Reporter:
    """One pass over the folder of reports. A study that has a report is always kept in step."""

    def __init__(
        self,
        options: ReportOptions,
        results: Results,
        alerts: Sequence[Alert],
        on_report: Callable[[Row, list[Path]], None] = lambda *_: None,
    ) -> None:
        self._options, self._results, self._alerts = options, results, alerts
        self._on_report = on_report
        self._output, self._outcome, self._lock = options.output, Reported(), Lock()
        self._files: dict[str, set[str]] = {}
        self._entries: dict[str, Entry] = {}

    def update(
        self,
        study_uids: Collection[str] | None = None,
        *,
        progress: bool = False,
        stopping: Callable[[], bool] = lambda: False,
    ) -> Reported:
        """Bring these studies, or all, up to date, until `stopping()`. Failures are returned."""
        films = self._results.films(_FOR_CHOOSING, every_file=True)
        self._outcome.notes += self._results.notes
        self._output.mkdir(0o700, parents=True, exist_ok=True)
        self._files = report_files.files_by_study(self._output)
        if study_uids is not None:
            films = films.filter(pl.col("study_instance_uid").is_in(list(study_uids)))
        changed = self._changed_studies(self._chosen_paths(films))
        # In the order in which the films are stored, since a compressed tar is read forwards.
        paths = [path for paths in changed.values() for path in paths]
        self._entries = {entry.path: entry for entry in find_entries(paths)}
        place = {path: number for number, path in enumerate(self._entries)}
        in_order = sorted(changed.values(), key=lambda paths: place.get(paths[0], -1))
        with Progress(total=len(in_order), unit="exam", shown=progress) as bar:
            studies = takewhile(lambda _: not stopping(), self._whole_rows(in_order))
            share_out(studies, self._report_study, [bar] * _THREADS)
        return self._outcome

    def _chosen_paths(self, films: pl.DataFrame) -> list[str]:
        """The film that speaks for each study that is due or has been reported."""
        is_rejected_hand = pl.col("reason").is_in(REJECTED_HAND).fill_null(False)
        is_hand = ((pl.col("status") == "ok") | is_rejected_hand) & (
            pl.col("standing") != "withdrawn"
        )
        is_withdrawn = pl.col("reason").is_in(list(WITHDRAWALS)).fill_null(False)
        # Where no hand is left in a study, the film that was withdrawn says why.
        rank = pl.when(pl.col("best") & is_hand).then(0).when(is_withdrawn).then(1).otherwise(2)
        day, study_uid = pl.col("study_date"), pl.col("study_instance_uid")
        since = self._options.since
        films = (
            films.filter(pl.col("best") | is_withdrawn)
            .sort(rank, "path")
            .unique("study", keep="first", maintain_order=True)
            .with_columns(
                hand=is_hand,
                named=study_uid.str.contains(UID_PATTERN).fill_null(False)
                & pl.col("sop_instance_uid").is_not_null(),
                recent=(day >= (since or date.min)).fill_null(since is None),
            )
        )
        hands = films.filter("hand")
        if count := hands.filter(~pl.col("named"), pl.col("recent") | day.is_null()).height:
            self._outcome.notes.append(f"Left out {count:,} film(s) that belong to no DICOM study.")
        if count := hands.filter("named", ~pl.col("recent"), day.is_null()).height:
            self._outcome.notes.append(
                f"Left out {count:,} study(ies) without a date, because of --since."
            )
        due = (pl.col("hand") & pl.col("recent")) | study_uid.is_in(list(self._files))
        return films.filter("named", due)["path"].to_list()

    def _changed_studies(self, paths: list[str]) -> dict[str, list[str]]:
        """The paths of each study whose files may not be those that its rows call for.

        A study has a path for each patient, since anonymisers let patients share a UID.
        """
        by_study: dict[str, list[str]] = defaultdict(list)
        names: dict[str, set[str]] = defaultdict(set)
        rewritten = set()
        for batch in self._results.batches(paths, [*_RESULT, "file_stamp"]):
            for row in batch.iter_rows(named=True):
                study_uid = row["study_instance_uid"]
                by_study[study_uid].append(row["path"])
                names[study_uid].update(own := _file_names(row))
                if self._is_newer_than(own[0], row):
                    rewritten.add(study_uid)
        for study_uid in names.keys() - rewritten:
            if names[study_uid] == self._files.get(study_uid):
                self._outcome.unchanged += len(by_study.pop(study_uid))
        return by_study

    def _is_newer_than(self, report: str, row: Row) -> bool:
        """A corrected name, or a birth date a day off, changes the header and not the result."""
        return report in self._files.get(row["study_instance_uid"], ()) and (
            (row["file_stamp"] or 0) > (self._output / report).stat().st_mtime_ns
        )

    def _whole_rows(self, studies: list[list[str]]) -> Iterator[list[Row]]:
        for start in range(0, len(studies), _STUDIES_AT_ONCE):
            some = studies[start : start + _STUDIES_AT_ONCE]
            frame = self._results.rows([path for paths in some for path in paths])
            frame = frame.with_columns(held_back=held_back(self._alerts))
            rows = {row["path"]: row for row in frame.to_dicts()}
            yield from filter(None, ([rows[p] for p in paths if p in rows] for paths in some))

    def _report_study(self, bar: Progress, rows: list[Row]) -> None:
        study_uid = rows[0]["study_instance_uid"]
        present = self._files.get(study_uid, set())
        outdated = present - {name for row in rows for name in _file_names(row)}
        earlier = report_files.earlier_reports(self._output, outdated)
        settled = True
        for row in rows:
            replaced = [report for report in earlier if len(rows) == 1 or _is_about(report, row)]
            # Where a result has been reported, its end must be too.
            if (
                _shows_hand(row)
                or replaced
                or _file_names(row)[0] in present
                or (outdated and not earlier)
            ):
                settled &= self._report_film(row, present, replaced)
        if outdated and not settled:
            # The old result must not be pushed, but the next pass must know that it was made.
            outdated.discard(report_files.owe_report(self._output, study_uid, earlier))
        for name in outdated:
            (self._output / name).unlink(missing_ok=True)
        with self._lock:
            self._outcome.removed += sum(name.endswith(".dcm") for name in outdated)
            bar.advance()

    def _report_film(self, row: Row, present: set[str], replaced: list[EarlierReport]) -> bool:
        """Write the row's objects if they are due. Return False if they are still owed."""
        outcome, names = self._outcome, _file_names(row)
        if row["held_back"] and row["reason"] not in WITHDRAWALS:
            with self._lock:
                outcome.held_back += 1
            return False
        if self._awaits_its_reader(row):
            with self._lock:
                outcome.to_check += 1
            return False
        try:
            entry, header = self._source_of(row, present)
            if not present and not self._is_chosen(row, Purpose.of(header[:])):
                return True
            predecessors = [instance for report in replaced for instance in report.line]
            for own in report_files.earlier_reports(self._output, present & {names[0]}):
                if not _same_patient(header[:], report_files.read_object(self._output / names[0])):
                    predecessors = own.line
                elif present.issuperset(names):
                    with self._lock:
                        outcome.unchanged += 1
                    return True
                else:  # only its picture is missing
                    predecessors = own.line[1:]
            contents = self._encode(row, entry, header, list(dict.fromkeys(predecessors)))
        except BatchageError as error:
            outcome.failures[row["path"]] = str(error).replace(row["path"], "The film")
            return False
        # The structured report last, since the next pass goes by it.
        for name, content in reversed(list(zip(names, contents, strict=True))):
            write_file(self._output / name, content)
        self._on_report(row, [self._output / name for name in names])
        with self._lock:
            outcome.scored += row["status"] == "ok"
            outcome.rejected += row["status"] != "ok"
        return True

    def _awaits_its_reader(self, row: Row) -> bool:
        """A film that was excluded does not get an age merely by coming back changed."""
        check = self._results.decisions(row["path"]).latest_check if row["recheck"] else None
        return bool(row["status"] == "ok" and check and check.answer.exclusion)

    def _is_chosen(self, row: Row, purpose: Purpose) -> bool:
        options, age = self._options, row["age_years"]
        if (
            options.all_studies
            or purpose.mentions(options.descriptions)
            or purpose.is_bone_age(age)
        ):
            return True
        name = purpose.description or next(iter(purpose.texts), "without a description")
        with self._lock:
            self._outcome.left_out[f"{name} (adults)" if (age or 0) >= ADULT_YEARS else name] += 1
        return False

    def _source_of(self, row: Row, present: set[str]) -> tuple[Entry | None, Dataset]:
        """A withdrawn film is often gone, and its earlier report then stands in for its header."""
        try:
            return self._film_of(row)
        except BatchageError:
            for name in sorted(present) if row["reason"] in WITHDRAWALS else ():
                header = report_files.header_of_film(self._output / name)
                if header and text(header[:], "PatientID") == row["patient_id"]:
                    return None, header
            raise

    def _film_of(self, row: Row) -> tuple[Entry, Dataset]:
        """The film's file and its header. Raises unless it is still the film that was scored."""
        entry = self._entries.get(row["path"])
        if entry is None:
            raise BatchageError("The film is no longer in the archive. Is it mounted?")
        try:
            header = read_header(entry)
        except NotScored as error:
            raise BatchageError(f"The film can no longer be read. {error.detail}") from None
        stated = header[:]  # reading a value converts it, and names must stay bytes
        if any(text(stated, keyword) != row[column] for keyword, column in _IDENTITY.items()):
            raise BatchageError(
                "The film has changed since it was scored. Run `batchage run` again."
            )
        if not (text(header, "SeriesInstanceUID") and text(header, "SOPClassUID")):
            raise BatchageError("The film has no series or SOP class that a report could refer to.")
        return entry, header

    def _encode(
        self, row: Row, entry: Entry | None, header: Dataset, predecessors: list[Instance]
    ) -> list[bytes]:
        # highdicom is slow to load, and many nights bring nothing.
        from batchage.pacs.objects import encode_objects

        film = film_of(row, entry=entry) if row["status"] == "ok" else None
        standard = self._results.standard(row)
        try:
            return encode_objects(row, header, film, standard, _digest(row), predecessors)
        except Exception as error:  # odd headers make pydicom raise anything, and quote them
            fault = type(error).__name__
            raise BatchageError(f"The film's header cannot be used ({fault}).") from None


def _shows_hand(row: Row) -> bool:
    return bool(row["status"] == "ok" or row["reason"] in REJECTED_HAND)


def _is_about(report: EarlierReport, row: Row) -> bool:
    return report.film_uid == row["sop_instance_uid"] or report.patient_id == row["patient_id"]


def _same_patient(header: Dataset, report: Dataset) -> bool:
    keywords = [*PATIENT_KEYS, "PatientName"]
    return attributes_of(header, keywords) == attributes_of(report, keywords)


def _file_names(row: Row) -> list[str]:
    scored = row["status"] == "ok"
    return report_files.file_names(row["study_instance_uid"], _digest(row), scored=scored)


def _digest(row: Row) -> str:
    def as_reported(value: Any) -> Any:
        return round(value, 2) + 0.0 if isinstance(value, float) else value

    result = row | {"flags": sorted(set(row["flags"] or []) - _FLAGS_OF_OTHER_FILES)}
    return hashlib.sha256(
        repr([as_reported(result[name]) for name in _RESULT]).encode()
    ).hexdigest()
