"""Erase patients from a results folder.

It erases, in this order:

- readers' decisions about the patient, and about films that only the patient's rows show. A check
  that also holds for a row that stays is first saved again, under that row's names;
- the parts that a run has set aside as damaged, and the record of zips and tars;
- the patient's id from the archives and sheets that runs' records name;
- the rows without an id that are shown to be the patient's, and then the rows with the id.

A row whose path merely holds the id may be anyone's, and so may the patient's film under another
id. Those are listed for the user to decide.
"""

import hashlib
import json
import re
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import polars as pl
from pydantic import StringConstraints, model_validator

from batchage.archive.paths import spelled
from batchage.errors import BatchageError
from batchage.files import write_file
from batchage.options import LocalPath, Options
from batchage.results import folder as layout
from batchage.results.columns import Row
from batchage.results.decisions import (
    Decision,
    decisions_by_row,
    erase_decisions,
    latest_check,
    read_decisions,
    read_log,
    save_decisions,
)
from batchage.results.identity import FOR_IDENTITY, identify, is_displaced, known_child
from batchage.results.parts import Parts, read_part
from batchage.results.store import Store

# Hashes of what is being erased, so that a killed attempt can be repeated.
_UNDER_WAY = ".forgetting"
_SHARED_BY_FILES = ("study_instance_uid", "sop_instance_uid", "film")

_Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class ForgetOptions(Options):
    """The options of `batchage forget`."""

    results: LocalPath
    patients: tuple[_Name, ...] = ()
    issuer: Annotated[str, StringConstraints(strip_whitespace=True)] | None = None
    files: tuple[str, ...] = ()
    dry_run: bool = False

    @model_validator(mode="after")
    def _names_someone(self) -> Self:
        if not (self.patients or self.files):
            raise ValueError("Say what to erase, with --patient or --file.")
        if self.issuer is not None and not self.patients:
            raise ValueError("--issuer goes with --patient.")
        return self


@dataclass(frozen=True)
class Erasure:
    """What `forget` has erased, or with `dry_run` would erase. Printed, it is its summary."""

    files: list[str]
    doubtful: list[str]  # rows that are kept, though they may be the patient's
    lines: list[str] = field(repr=False)

    def __str__(self) -> str:
        return "\n".join(self.lines)


def erase(options: ForgetOptions) -> Erasure:
    """Erase the patients and files that the options name."""
    folder = options.results
    layout.require_results(folder)  # so that no lock is left in a folder that holds no results
    if options.dry_run:
        return _erasure(_rows_of(options, Parts(folder)), [])
    with Store(folder, group_readable=None, wait=layout.SECONDS_TO_WAIT) as store:
        _require_no_copy_within(folder, options.patients)
        rows = _rows_of(options, store.parts)
        begun = _under_way(folder) | {*map(_hashed, (*options.patients, *options.files))}
        store.write_file(_UNDER_WAY, "\n".join(sorted(begun)).encode())
        theirs = rows.filter("theirs")
        notes = [f"Erased the rows of {theirs['path'].n_unique():,} file(s)."]
        if decisions := _erase_decisions(options, rows):
            notes.append(f"Erased {decisions:,} decision(s) of readers.")
        if (folder / layout.DAMAGED).exists():
            shutil.rmtree(folder / layout.DAMAGED)
            notes.append(f"Deleted {folder / layout.DAMAGED}, whose parts could not be searched.")
        (folder / layout.CONTAINERS).unlink(missing_ok=True)
        if options.patients:
            _redact_run_records(folder, options.patients)
        # The rows with the id go last, since they show which others are the patient's.
        latest = rows.filter(pl.col("path").is_last_distinct(), "theirs")
        for named in (False, True):
            store.remove(latest.filter(named=named)["path"])
        store.settle(thorough=False)
        (folder / _UNDER_WAY).unlink()
    parts = set(layout.list_parts(folder).values())
    for other in sorted(set(folder.glob("[!._]*")) - parts):
        notes.append(f"{other} is no part of the results, and may still name the patient.")
    notes += [
        "Files still in the archive will be read again by the next run: remove them there too.",
        "Rescored copies, exports, review lists, pictures and backups are not changed.",
    ]
    return _erasure(rows, notes)


def _erasure(rows: pl.DataFrame, notes: list[str]) -> Erasure:
    files, doubtful = (
        rows.filter(n)["path"].unique().sort().to_list() for n in ("theirs", "doubtful")
    )
    if doubtful:
        notes.append(
            f"Kept {len(doubtful):,} row(s) whose path may name the patient, or that show their "
            "film under another id. Erase those that are theirs with --file PATH:"
        )
    return Erasure(files, doubtful, notes + [f"  {path}" for path in doubtful])


def _rows_of(options: ForgetOptions, parts: Parts) -> pl.DataFrame:
    """Every row, and whether it is `named` by the id, shown to be `theirs`, or `doubtful`."""
    rows = identify(parts.read(FOR_IDENTITY))
    files = {name: _as_stored(name, rows) for name in options.files}
    children = _children(options, rows)
    rows = rows.with_columns(named=pl.col("patient_key").is_in(children).fill_null(False))
    _require_found(options, rows, files)
    no_id, named = pl.col("patient_id").is_null(), pl.col("named")

    def only_theirs(group: str | pl.Expr) -> pl.Expr:
        group = pl.col(group) if isinstance(group, str) else group
        return _beside(named, group) & ~_beside(~named & ~no_id & _beside(named, group), group)

    film, path = pl.col("film"), pl.col("path")
    # Their film as it was once filed under another id.
    their_film = _beside(named & pl.col("withdrawn").is_null(), film)
    shown = their_film & (pl.col("withdrawn") == "misfiled").fill_null(False)
    anonymous = known_child().is_null()
    shown |= their_film & anonymous & ~_beside(their_film & ~named & ~anonymous, film)
    shown |= no_id & pl.any_horizontal(map(only_theirs, _SHARED_BY_FILES))
    near = pl.lit(False)
    if options.patients:
        # A folder or container whose whole name is the id vouches for all but films.
        holds_id = pl.when(path.str.contains_any([*options.patients])).then(path)  # far quicker
        pattern = rf"^(.*?[/!]{_any_of(options.patients)}(\.[a-z.]+[0-9]?!|/))"
        own_folder = holds_id.str.extract(pattern)
        is_side_file = ~pl.col("status").is_in(["ok", "rejected"]).fill_null(False)
        shown |= no_id & is_side_file & only_theirs(own_folder)
        first_path = pl.when(is_displaced()).then(path).str.replace("/[^/]*$", "").fill_null(path)
        near = path.str.contains(_as_a_word(options.patients)) | _beside(named, first_path)
    theirs = named | shown.fill_null(False) | path.is_in(list(filter(None, files.values())))
    return rows.with_columns(theirs=theirs, doubtful=((no_id & near) | their_film) & ~theirs)


def _beside(few: pl.Expr, group: pl.Expr) -> pl.Expr:
    """Whether each row is in a group with one of the `few`. Null is no group."""
    return group.is_in(group.filter(few).implode()).fill_null(False)


def _as_stored(name: str, rows: pl.DataFrame) -> str | None:
    """The row's path, for a file as a listing spells it or as the shell does."""
    spellings = (name.encode(errors="replace").decode(), spelled(str(Path(name).resolve())))
    return next((path for path in spellings if path in rows["path"]), None)


def _children(options: ForgetOptions, rows: pl.DataFrame) -> list[str]:
    """The `patient_key` of each id. Where issuers share an id, --issuer must say whose is meant."""
    keys = []
    for patient in options.patients:
        found = rows.filter(patient_id=patient).select(
            "patient_key", issuer=pl.col("patient_id_issuer").fill_null("")
        )
        if options.issuer is not None:
            found = found.filter(issuer=options.issuer)
        elif found["patient_key"].n_unique() > 1:
            issuers = " and ".join(map(repr, found["issuer"].unique().sort()))
            raise BatchageError(
                f"The patient id {patient!r} is that of several children, under the issuers "
                f"{issuers}. Choose one with --issuer; nothing was erased."
            )
        keys += found["patient_key"].unique().to_list()
    return keys


def _require_found(
    options: ForgetOptions, rows: pl.DataFrame, files: dict[str, str | None]
) -> None:
    known = {*rows.filter("named")["patient_id"]}
    known |= {d.patient_id for d in read_log(options.results) if _is_under_id(d, options, rows)}
    begun = _under_way(options.results)
    for patient in options.patients:
        if patient not in known and _hashed(patient) not in begun:
            under = "" if options.issuer is None else f" under the issuer {options.issuer!r}"
            raise BatchageError(
                f"No row has the patient id {patient!r}{under}, so nothing was erased. "
                "Case and leading zeros count."
            )
    for name, path in files.items():
        if not path and _hashed(name) not in begun:
            raise BatchageError(f"No row has the path {name!r}, so nothing was erased.")


def _is_under_id(decision: Decision, options: ForgetOptions, rows: pl.DataFrame) -> bool:
    """Whether it names one of the ids, and is not about the film of another child with that id."""
    if decision.patient_id not in options.patients:
        return False
    if options.issuer is None:
        return True
    if decision.patient_id_issuer is not None:
        return decision.patient_id_issuer == options.issuer
    namesakes = rows.filter(~pl.col("named"), patient_id=decision.patient_id)
    return {*namesakes["film"], *namesakes["pixel_hash"]}.isdisjoint(decision.pixel_hashes)


def _erase_decisions(options: ForgetOptions, rows: pl.DataFrame) -> int:
    theirs = rows.filter("theirs")
    shown_by_others = pl.col("film").is_in(theirs["film"].implode()) & ~pl.col("theirs")
    films = {*theirs["film"], *theirs["pixel_hash"]}
    own_films = films - {*rows.filter(shown_by_others).select("film", "pixel_hash").to_numpy().flat}
    paths = set(theirs["path"])

    def is_theirs(decision: Decision) -> bool:
        if _is_under_id(decision, options, rows) or own_films.intersection(decision.pixel_hashes):
            return True
        return decision.path in paths and bool(
            decision.patient_id is None or films.intersection(decision.pixel_hashes)
        )

    # Or an excluded film would count again, once the id that it was first filed under is erased.
    kept = rows.filter(~pl.col("theirs"))
    about = decisions_by_row(read_decisions(options.results), kept)
    carried: dict[str, Decision] = {}
    for row in kept.filter(pl.col("path").is_in(list(about))).iter_rows(named=True):
        check, stale = latest_check(row, about[row["path"]][0])
        if check and not stale and is_theirs(check):
            carried[check.id] = _under_names_of(row, check)
    if carried:
        save_decisions(options.results, carried.values())
    return erase_decisions(options.results, is_theirs)


def _under_names_of(row: Row, check: Decision) -> Decision:
    """Without the note and the age that the reader saw, unless the patient is the same."""
    names = ("path", "patient_id", "patient_id_issuer", "sop_instance_uid")
    anew = check.model_dump(exclude={"id"}) | {name: row[name] for name in names}
    if check.patient_id != row["patient_id"]:
        anew |= {"answer": anew["answer"] | {"note": ""}, "age_years": None}
    return Decision.model_validate(anew)


def _under_way(folder: Path) -> set[str]:
    marker = folder / _UNDER_WAY
    return set(marker.read_text(errors="replace").split()) if marker.exists() else set()


def _hashed(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]


def _require_no_copy_within(folder: Path, patients: Sequence[str]) -> None:
    """Copies of parts may lie in a subfolder, or under the hidden name that rsync leaves."""
    found = {*folder.glob("[!.]*/**/*part-*.parquet*"), *folder.glob(".part-*")}
    for copy in sorted(found):
        if copy.is_relative_to(folder / layout.DAMAGED):
            continue
        with suppress(BatchageError):
            if patients and set(read_part(copy, ["patient_id"])["patient_id"]).isdisjoint(patients):
                continue
        raise BatchageError(
            f"{copy} is not one of the results' own parts, but may hold the patient's rows. Delete "
            "it or move it away, and try again; nothing was erased."
        )


def _any_of(ids: Sequence[str]) -> str:
    """A pattern that both polars and `re` read."""
    return "({})".format("|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", name) for name in ids))


def _as_a_word(ids: Sequence[str]) -> str:
    return f"(^|[^0-9A-Za-z]){_any_of(ids)}([^0-9A-Za-z]|$)"


def _redact_run_records(folder: Path, patients: Sequence[str]) -> None:
    """A run's record names its archives and its sheet, which may be named after the patient."""
    pattern = re.compile(_as_a_word(patients))

    def redacted(record: dict[str, Any]) -> dict[str, Any]:
        if "settings" in record:
            record = record | {"settings": redacted(record["settings"])}
        if pattern.search(record.get("metadata") or ""):
            record = record | {"metadata": "(erased)"}
        archives = ["(erased)" if pattern.search(a) else a for a in record.get("archives", [])]
        return record | {"archives": archives} if archives else record

    for path in [*layout.record_files(folder), *folder.glob(layout.MANIFEST)]:
        try:
            record = json.loads(path.read_bytes())
            cleaned = redacted(record)
        except (ValueError, TypeError, AttributeError):
            path.unlink()  # damaged, so it is of no use, and it may name the patient
            continue
        if cleaned != record:
            content = json.dumps(cleaned, indent=2).encode() + b"\n"
            write_file(path, content, stat.S_IMODE(path.stat().st_mode))
