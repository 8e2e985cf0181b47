"""The current films of a results folder, with their facts and readers' decisions.

Every command and the Python calls read the results through `current_films` or `Results`, also while
a run is writing. The stored rows are never changed by it.
"""

import io
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import polars as pl

from batchage.archive.bucket_login import allow_as_before
from batchage.errors import BatchageError
from batchage.results.columns import COLUMNS, STAGE_PROBABILITIES, Row
from batchage.results.decisions import (
    EXCLUSIONS,
    LOG,
    STAGES_OF,
    Answer,
    Decision,
    FilmDecisions,
    OutdatedDecisionError,
    check_of_facts,
    decisions_by_row,
    judge,
    read_decisions,
    save_decisions,
)
from batchage.results.derive import (
    READERS_VALUES,
    RESULTS,
    derive_by_own_standard,
    likely_age,
    with_rows,
    without_ages,
    without_withdrawn_ages,
)
from batchage.results.folder import (
    UNSETTLED,
    bucket_endpoints,
    kept_standard,
    part_path,
    require_results,
)
from batchage.results.identity import (
    FOR_BEST,
    FOR_CHILD,
    FOR_IDENTITY,
    IDENTITY,
    STUDY,
    identify,
    may_be_one_child,
    with_best,
    with_children,
    with_standing,
)
from batchage.results.migrations import latest_rows
from batchage.results.parts import NO_ROWS, PART, Parts, read_part
from batchage.standards.bones import BONES
from batchage.standards.standard import NamedStandard

REVIEW_COLUMNS = ("review", "corrected_columns", "reviewed_by", "review_note", "recheck")
WHOLE_ROW = (*COLUMNS, *REVIEW_COLUMNS)

# The columns that are worked out on request, with the stored ones that they need.
_WORKED_OUT = {
    "age": ("age_years", "age_precision", "flags"),
    "study": ("study_instance_uid", "patient_key"),
    **dict.fromkeys(("child", "shared_id"), FOR_CHILD),
    **dict.fromkeys(("best", "films_in_study"), FOR_BEST),
    **dict.fromkeys(REVIEW_COLUMNS, ()),
}
_ALWAYS = (PART, "standing", "status")
_IDS = ("patient_id", "patient_key")
_FOR_DECISIONS = (
    *FOR_CHILD, "film", "pixel_hash", "sop_instance_uid", "patient_id", "patient_id_issuer",
    "model",
)  # fmt: skip
_FOLLOW_A_CORRECTION = {
    *RESULTS, "status", "reason", "detail", "flags", "sex", "sex_source", "age_years", "age_source",
    "age_precision",
}  # fmt: skip
# Most of a row's bytes. `derive` does not look at them.
_BULKY = ("rois", "fingerprint", *STAGE_PROBABILITIES)
_FEW_ROWS, _KEPT_READS = 50, 1024
_MARKS = pl.Schema({**dict.fromkeys((*REVIEW_COLUMNS, "exclusion"), pl.String()), **READERS_VALUES})


def current_films(
    folder: Path, columns: Sequence[str], *, every_file: bool = False, reviewed: bool = True
) -> pl.DataFrame:
    """Return `path` and these columns of the current films, with readers' decisions applied.

    With `every_file` it returns the duplicate, withdrawn and excluded ones too. Beside the stored
    columns there are `age`, `child`, `shared_id`, `study`, `best`, `films_in_study` and
    `REVIEW_COLUMNS`.
    """
    return Results(folder, reviewed=reviewed).films(columns, every_file=every_file)


class Results:
    """A results folder to keep open. Each call sees it as it then is, and threads may share it."""

    def __init__(self, folder: Path, *, reviewed: bool = True) -> None:
        require_results(folder)
        allow_as_before(bucket_endpoints(folder))  # so that the films can be fetched
        self.folder, self._reviewed = folder, reviewed
        self._parts, self._lock = Parts(folder), threading.RLock()
        self._standard = cache(partial(kept_standard, folder))
        # Every call asks for the corrected rows, and the reading room for one row again and again.
        self._few_rows = lru_cache(_KEPT_READS)(_rows_to_keep)
        self._versions: tuple[object, object] = (None, None)  # of the parts, and of the log
        self._rows = NO_ROWS  # all of them, with the columns that settle and decide
        self._verdicts = _Verdicts(NO_ROWS, [])

    def stored_version(self) -> object:
        """Return a value that changes whenever the stored rows do, and not with a decision."""
        with self._lock:
            self._read(())
            return self._parts.versions

    def films(
        self,
        columns: Sequence[str],
        *,
        every_file: bool = False,
        reviewed: bool = True,
        patient: str | None = None,
    ) -> pl.DataFrame:
        """As `current_films`. With `patient`, an id or a key, only that patient's rows are read."""
        needed = [name for wanted in columns for name in _WORKED_OUT.get(wanted, (wanted,))]
        with self._lock:
            if patient is None:
                rows = self._read(needed)
            else:
                ids = self._read(_IDS).filter(pl.any_horizontal(pl.col(_IDS) == patient))
                rows = self._fetch(ids["path"], needed)
            rows = self._as_decided(rows, self._verdicts.marks if reviewed else _marks({}))
        if {"child", "shared_id"} & {*columns}:
            rows = with_children(rows)
        if {"best", "films_in_study"} & {*columns}:
            rows = with_best(rows)
        extras = {"age": likely_age(), "study": STUDY}
        rows = rows.with_columns(extras[n] for n in extras if n in columns and n not in rows)
        chosen = _with_film(rows.select(*dict.fromkeys(["path", *columns])))
        current = rows["standing"] == "current"
        return chosen if every_file or current.all() else chosen.filter(current)

    def rows(
        self, paths: Iterable[str], columns: Sequence[str] = WHOLE_ROW, *, reviewed: bool = True
    ) -> pl.DataFrame:
        """Return the rows of these paths in order, of any standing. Only their parts are read.

        The columns are stored ones or `REVIEW_COLUMNS`. A path without a row is left out.
        """
        stored = [name for name in columns if name not in REVIEW_COLUMNS]
        with self._lock:
            self._read(())
            rows = self._fetch(paths, stored)
            rows = self._as_decided(rows, self._verdicts.marks if reviewed else _marks({}))
        return _with_film(rows.select(*dict.fromkeys(["path", *columns])))

    def row(self, path: str, *, reviewed: bool = True) -> Row | None:
        """Return every column of one row, or None if there is none."""
        return next(self.rows([path], reviewed=reviewed).iter_rows(named=True), None)

    def batches(
        self,
        paths: Sequence[str] | pl.Series,
        columns: Sequence[str],
        size: int = 50_000,
        *,
        reviewed: bool = True,
    ) -> Iterator[pl.DataFrame]:
        """Yield these paths' rows, `size` at a time, so that memory stays bounded.

        They come in the order in which they are stored, or every batch might need every part.
        """
        with self._lock:
            stored = self._read(())["path"]
        wanted = stored.filter(stored.is_in(pl.Series(paths, dtype=pl.String).implode()))
        for start in range(0, len(wanted), size):
            yield self.rows(wanted[start : start + size], columns, reviewed=reviewed)

    def standard(self, row: Row) -> NamedStandard:
        """Return a row's tables; for a row without a bone age, those of the latest run."""
        return self._standard(row["standard"])

    @property
    def notes(self) -> list[str]:
        """What to tell the user about readers' decisions; nothing if there are none."""
        with self._lock:
            self._read(())
            counts = self._verdicts.counts()
        notes = []
        if counts["excluded"] or counts["corrected"] or counts["accepted"]:
            notes.append(
                f"Readers' decisions were applied: {counts['excluded']:,} film(s) excluded, "
                f"{counts['corrected']:,} corrected and {counts['accepted']:,} accepted."
            )
        if counts["stale"]:
            notes.append(
                f"{counts['stale']:,} film(s) changed after a reader's decision, which no longer "
                "holds. Check them again with `batchage review`."
            )
        return notes

    def decisions(self, path: str) -> FilmDecisions:
        """Return the decisions about a row's film, over all its copies."""
        return self.all_decisions().get(path) or FilmDecisions()

    def all_decisions(self) -> dict[str, FilmDecisions]:
        """Return `decisions` by path, for the rows that have any."""
        with self._lock:
            self._read(())
            return self._verdicts.by_path

    def preview(self, path: str, answer: Answer) -> Row:
        """Return the whole row as this check would leave it."""
        with self._lock:
            self._read(())
            rows = self._fetch([path], COLUMNS)
            if rows.is_empty():
                raise BatchageError("This film's row has gone. Choose the list again.")
            row = rows.row(0, named=True)
            mark = _mark(answer, self._verdicts.sex_of_child(row)) | {"review": answer.verdict}
            marked = self._as_decided(rows, _marks({path: mark}))
        return _with_film(marked.select(WHOLE_ROW)).row(0, named=True)

    def version(self, path: str) -> str:
        """Return a text that changes with the row's film, child, model, sex and age."""
        row = self.row(path, reviewed=False) or defaultdict(str)
        names = ("pixel_hash", "patient_key", "model", "processed_at", "sex", "age_years")
        sex = self._verdicts.sex_of_child(row) if row["path"] else None
        return " ".join([*(str(row[name]) for name in names), str(sex)])

    def decision(self, path: str, reader: str, answer: Answer, **more: Any) -> Decision:
        """Return a decision on a row's film, not yet saved, with the facts that are shown."""
        is_reading = answer.verdict in ("read", "seen")
        row = self.row(path) if is_reading else self.preview(path, answer)
        if row is None:
            raise BatchageError("This film's row has gone. Choose the list again.")
        return _decision(row, reader, answer, **more)

    def seen(self, paths: Iterable[str], reader: str) -> None:
        """Record that a reader has been shown the model's answers for these rows."""
        rows = self.rows(paths, [*_FOR_DECISIONS]).iter_rows(named=True)
        save_decisions(
            self.folder, [_decision(row, reader, Answer(verdict="seen")) for row in rows]
        )

    def save(self, decision: Decision, *, after: str | None = None) -> None:
        """Save a decision. A check is refused unless the film's latest is still the one `after`."""

        def require_latest() -> None:
            latest = self.decisions(decision.path).latest_check
            if decision.is_check and (latest and latest.id) != after:
                raise OutdatedDecisionError(
                    "Another check of this film has been saved or undone since you opened it."
                )

        with self._lock:  # always before the log's lock
            save_decisions(self.folder, [decision], require_latest)

    def undo(self, decision: Decision) -> None:
        """Withdraw a reading, or a film's latest check. The one before it then holds again."""

        def require_latest() -> None:
            checks = (film.latest_check for film in self.all_decisions().values())
            if decision.is_check and decision not in checks:
                raise OutdatedDecisionError("A later check of this film has been saved.")

        same = decision.model_dump(exclude={"id", "time", "undoes"})
        with self._lock:
            save_decisions(self.folder, [Decision(**same, undoes=decision.id)], require_latest)

    def _read(self, columns: Sequence[str]) -> pl.DataFrame:
        """All rows as they now are, before any decision. It also brings the verdicts up to date."""
        log_version = None
        if self._reviewed:
            with suppress(FileNotFoundError):
                status = (self.folder / LOG).stat()
                log_version = status.st_ino, status.st_size, status.st_mtime_ns
        basis = [*_ALWAYS, *(_FOR_DECISIONS if log_version else ())]
        unsettled = (self.folder / UNSETTLED).exists()
        stored = self._parts.read([*basis, *columns])
        # The stored standings lag while a run is writing, and after one was killed.
        if unsettled or stored["standing"].has_nulls() or (self.folder / UNSETTLED).exists():
            basis += FOR_IDENTITY
            stored = latest_rows(self._parts.read([*basis, "fingerprint", *columns]))
        parts_version = self._parts.versions, basis
        if parts_version != self._versions[0]:
            rows = stored.select(*dict.fromkeys(["path", *basis]))
            if "withdrawn" in basis:
                rows = with_standing(identify(rows, stored["fingerprint"]))
            self._rows = rows
        if (parts_version, log_version) != self._versions:
            decisions = read_decisions(self.folder) if log_version else []
            self._verdicts = _Verdicts(self._rows, decisions)
            self._versions = parts_version, log_version
        settled = [self._rows[name] for name in IDENTITY if name in self._rows]
        return stored.select(*dict.fromkeys(["path", *_ALWAYS, *columns])).with_columns(settled)

    def _fetch(self, paths: Iterable[str], columns: Sequence[str]) -> pl.DataFrame:
        """Like `_read`, for some rows and from their parts only."""
        asked = pl.Series("path", paths if isinstance(paths, pl.Series) else [*paths], pl.String)
        known = self._rows.select("path", PART, *(n for n in IDENTITY if n in self._rows))
        known = known.filter(pl.col("path").is_in(asked.implode()))
        names = tuple(dict.fromkeys(["path", "status", *columns]))
        found, versions = [NO_ROWS.select(names)], self._parts.versions
        for (number,), some in known.group_by(PART):
            part, its_paths = part_path(self.folder, number), tuple(some["path"])
            with suppress(FileNotFoundError):  # a writer has just removed its last row
                if len(its_paths) <= _FEW_ROWS:
                    found.append(self._few_rows(part, its_paths, names, versions.get(number)))
                else:
                    found.append(_rows_in(part, its_paths, names))
        rows = pl.concat(found).drop(known.columns[1:], strict=False).join(known, on="path")
        return asked.to_frame().join(rows, on="path", maintain_order="left")

    def _as_decided(self, rows: pl.DataFrame, marks: pl.DataFrame) -> pl.DataFrame:
        """Rows of any columns, with `REVIEW_COLUMNS` and what follows from the marks."""
        corrected = pl.any_horizontal(pl.col(READERS_VALUES.names()).is_not_null())
        corrections = marks.filter(corrected)
        present = rows["path"].filter(rows["path"].is_in(corrections["path"].implode()))
        if len(present) and (altered := [n for n in rows.columns if n in _FOLLOW_A_CORRECTION]):
            needed = [name for name in COLUMNS if name in altered or name not in _BULKY]
            whole = self._fetch(present.unique(), needed)
            whole = whole.join(corrections.select("path", *READERS_VALUES), on="path")
            derived = derive_by_own_standard(whole, self._standard)
            places = rows["path"].is_in(derived["path"].implode()).arg_true()
            new = rows["path"][places].to_frame().join(derived, on="path", maintain_order="left")
            rows = rows.with_columns(with_rows(rows[altered], places, new))
        if "withdrawn" in rows and rows["withdrawn"].count():
            rows = without_withdrawn_ages(rows)
        told = marks.select("path", *REVIEW_COLUMNS, "exclusion")
        if told.is_empty():
            return rows.with_columns(pl.lit(None, pl.String).alias(n) for n in REVIEW_COLUMNS)
        rows = rows.hstack(rows[["path"]].join(told, "path", "left", maintain_order="left")[:, 1:])
        excluded = pl.col("exclusion").is_not_null() & (pl.col("standing") != "withdrawn")
        standing = pl.when(excluded).then(pl.lit("excluded")).otherwise("standing")
        if told["exclusion"].count():
            rows = without_ages(rows, excluded, pl.lit("excluded"), pl.col("exclusion"))
        return rows.with_columns(standing=standing).drop("exclusion")


class _Verdicts:
    """What the decisions come to, for all rows of a folder."""

    def __init__(self, rows: pl.DataFrame, decisions: Sequence[Decision]) -> None:
        self.by_path: dict[str, FilmDecisions] = {}
        self._decided: list[Row] = []
        self._others: list[Row] = []  # the films of the children whose sex a reader has corrected
        self._sexes: dict[str, list[tuple[Decision, Row]]] = defaultdict(list)
        if not decisions:
            return
        about = decisions_by_row(decisions, rows)
        rows = rows.select("path", *_FOR_DECISIONS)
        self._decided = rows.filter(pl.col("path").is_in(list(about))).to_dicts()
        order = {decision.id: n for n, decision in enumerate(decisions)}
        owners = defaultdict(set)
        for row in self._decided:
            if row["standing"] == "current":
                owners[row["film"]].add(row["patient_key"])
        for row in self._decided:
            check = check_of_facts(row, *about[row["path"]])
            is_anothers = owners[row["film"]] and row["patient_key"] not in owners[row["film"]]
            if check and check.answer.sex and row["patient_key"] and not is_anothers:
                corrected_age = {"age_years": check.answer.age_years or row["age_years"]}
                self._sexes[row["patient_key"]].append((check, row | corrected_age))
        if self._sexes:
            theirs = with_children(rows.filter(pl.col("patient_key").is_in(list(self._sexes))))
            self._others = theirs.filter(~pl.col("shared_id")).to_dicts()
            self._sexes = {
                key: sorted(self._sexes[key], key=lambda found: order[found[0].id])
                for key in {row["patient_key"] for row in self._others}
            }
        for row in self._decided:
            sex = self.sex_of_child(row) or row["sex"]
            self.by_path[row["path"]] = judge(row, *about[row["path"]], sex)

    def sex_of_child(self, row: Row) -> str | None:
        """The sex that a reader last gave another film of the row's child, if the row's differs."""
        for check, other in reversed(self._sexes.get(row["patient_key"], ())):
            if other["film"] != row["film"] and may_be_one_child(row, other):
                return None if check.answer.sex == row["sex"] else check.answer.sex
        return None

    @cached_property
    def marks(self) -> pl.DataFrame:
        """By `path`, the review columns and the reader's values of each row that has any."""
        marks = {}
        for row in (*self._others, *self._decided):
            film = self.by_path.get(row["path"]) or FilmDecisions()
            if mark := _mark(film.applied, self.sex_of_child(row)):
                marks[row["path"]] = mark
            if check := film.latest_check:
                marks[row["path"]] = mark | {
                    "review": "stale" if film.recheck else check.answer.verdict,
                    "recheck": film.recheck,
                    "reviewed_by": check.reader,
                    "review_note": check.answer.note or None,
                }
        return _marks(marks)

    def counts(self) -> Counter[str]:
        """The films in each state of `review`, without their duplicates."""
        films = (self.by_path[r["path"]] for r in self._decided if r["standing"] == "current")
        return Counter(
            "stale" if film.recheck else film.latest_check.answer.verdict
            for film in films
            if film.latest_check
        )


def _rows_in(part: Path, paths: Sequence[str], columns: Sequence[str]) -> pl.DataFrame:
    return latest_rows(read_part(part, columns).filter(pl.col("path").is_in(paths)))


def _rows_to_keep(
    part: Path, paths: Sequence[str], columns: Sequence[str], _version: object
) -> pl.DataFrame:
    """For a cache, which goes by the version. Unless copied, rows hold all their part's texts."""
    return pl.DataFrame.deserialize(io.BytesIO(_rows_in(part, paths, columns).serialize()))


def _mark(answer: Answer | None, sex_of_child: str | None) -> Row:
    if answer and answer.exclusion:
        return {
            "exclusion": f"A reader excluded this film: {EXCLUSIONS[answer.exclusion].lower()}."
        }
    if not (answer and answer.changes):
        return {"reader_sex": sex_of_child} if sex_of_child else {}
    stages = [STAGES_OF[b].index(answer.stages[b]) if b in answer.stages else None for b in BONES]
    return {
        "corrected_columns": ";".join(answer.changes),
        "reader_sex": answer.sex or sex_of_child,
        "reader_age": answer.age_years,
        "reader_gp_age": answer.gp_age_years,
        "reader_stages": [None if n is None else float(n) for n in stages]
        if answer.stages
        else None,
    }


def _marks(by_path: dict[str, Row]) -> pl.DataFrame:
    columns = (
        pl.Series(n, [m.get(n) for m in by_path.values()], kind) for n, kind in _MARKS.items()
    )
    return pl.DataFrame([pl.Series("path", list(by_path), pl.String), *columns])


def _decision(row: Row, reader: str, answer: Answer, **more: Any) -> Decision:
    names = (
        "path",
        "patient_id",
        "patient_id_issuer",
        "sop_instance_uid",
        "model",
        "sex",
        "age_years",
    )
    hashes = tuple(dict.fromkeys(filter(None, (row["film"], row["pixel_hash"]))))
    facts = {name: row[name] for name in names}
    return Decision(reader=reader, answer=answer, pixel_hashes=hashes, **facts, **more)


def _with_film(rows: pl.DataFrame) -> pl.DataFrame:
    """A file that shows no film is its own."""
    return rows.with_columns(pl.coalesce("film", "path")) if "film" in rows else rows
