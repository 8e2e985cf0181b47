"""Write a results folder.

A row stays in one part for life, and every change replaces one part in one step. So at any moment,
and after any kill, no path has two rows, and no film has lost its row.
"""

import json
import os
import secrets
import stat
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import polars as pl
import pyarrow as pa

from batchage import __version__
from batchage.errors import BatchageError
from batchage.files import remove_unfinished, set_aside, write_file
from batchage.results import folder as layout
from batchage.results import settle as settling
from batchage.results.columns import COLUMNS, Row
from batchage.results.derive import INPUTS, compare_with_age, derive_by_own_standard, with_rows
from batchage.results.folder import latest_value, list_parts, listed_parts, part_path
from batchage.results.identity import displaced_path, own_arrival, own_film
from batchage.results.migrations import FORMAT_VERSION, rename_side_files, with_outputs
from batchage.results.parts import (
    NO_ROWS,
    PART,
    DamagedPartError,
    Parts,
    as_frame,
    encode_part,
    is_outdated,
    read_part,
)
from batchage.standards.standard import BUILT_IN, NamedStandard, digest_of
from batchage.standards.tw3 import TW3_ID

_SETTLED_LATER = ("standing", "patient_key", "arrival")
_ROWS_A_PART = 5_000
_ROWS_A_FLUSH = 1_000
_SECONDS_A_FLUSH = 5.0
# A flush that replaces rows in many parts is slow. Those that follow wait this many times as long.
_PAUSE_AFTER_FLUSH = 4


class Store:
    """The folder's one writer. It holds the lock inside `with`, and may be entered again.

    `group_readable` opens new files to their group; None does so if the parts are open to it.
    `wait` is how many seconds to wait for another writer.
    """

    def __init__(
        self, folder: Path, *, group_readable: bool | None = False, wait: float = 0.0
    ) -> None:
        self.folder, self.parts = folder, Parts(folder)
        self.standard: NamedStandard | None = None  # for new rows; by default the latest run's
        if group_readable is None:
            modes = [part.stat().st_mode for part in list_parts(folder).values()]
            group_readable = bool(modes) and all(mode & stat.S_IRGRP for mode in modes)
        self._file_mode, self._folder_mode = (0o640, 0o750) if group_readable else (0o600, 0o700)
        self._wait = wait
        self._buffer: list[Row] = []
        self._flushed_at, self._flush_seconds = time.monotonic(), 0.0
        self._is_upgraded = False
        self._days_run: str | None = None  # of `add_now`

    def __enter__(self) -> Self:
        layout.require_own_folder(self.folder)
        modes = self._file_mode, self._folder_mode
        self._lock = layout.lock_for_writing(self.folder, *modes, self._wait)
        if list_parts(self.folder) or layout.latest_run(self.folder):  # or they are not ours
            rename_side_files(self.folder)
        for within in ("", f"{layout.RUNS}/", f"{layout.STANDARDS}/"):
            remove_unfinished(self.folder, within)
        return self

    def __exit__(self, *_: object) -> None:
        self._buffer.clear()
        os.close(self._lock)

    def add_now(
        self,
        rows: Iterable[Row],
        *,
        model: str,
        standard: NamedStandard = BUILT_IN,
        record: Mapping[str, Any] | None = None,
    ) -> None:
        """Lock the folder, store and settle a few rows of the pipeline, and unlock it.

        The calls of one day count as one run, whose record also holds `record`.
        """
        with self:
            known = self.parts.read(["model", "standard", "run_id"])
            self.standard = require_same_method(self.folder, known, model, standard)
            now = datetime.now(UTC)
            latest = layout.latest_run(self.folder)
            same_day = latest and latest.started and latest.started.date() == now.date()
            if not (latest and same_day and latest.run_id == self._days_run):
                self._days_run = self.next_run_id()
                self.keep_standard(self.standard)
                self.write_manifest(
                    {
                        "run_id": self._days_run,
                        "format_version": FORMAT_VERSION,
                        "started": now.isoformat(),
                        "outcome": "finished",
                        "versions": {"batchage": __version__},
                        "model": {"id": model},
                        "standard": self.standard.id,
                        **(record or {}),
                    }
                )
            origin = {"model": model, "run_id": self._days_run, "processed_at": now}
            self.add(row | origin for row in rows)
            self.flush()
            self.settle(thorough=False)

    def next_run_id(self) -> str:
        """Return an id that sorts after those of all runs so far."""
        return layout.next_run_id(self.folder, self.parts.read(["run_id"]))

    def set_aside_damaged(self) -> list[str]:
        """Give up damaged and missing parts, so that their files have no rows. Returns notes."""
        faults = [f"{part} is missing" for part in layout.missing_parts(self.folder)]
        for part in list_parts(self.folder).values():
            try:
                if is_outdated(part):
                    read_part(part)  # it may have no checksum
            except DamagedPartError:
                place = self._side_folder(layout.DAMAGED) / part.name
                if place.exists():
                    set_aside(place)
                part.rename(place)
                faults.append(f"{part} was damaged, and is now in {layout.DAMAGED}")
        if faults:
            self._unsettle()
            (self.folder / layout.CONTAINERS).unlink(missing_ok=True)
        self._list_as_expected(set(list_parts(self.folder)))
        return [
            f"{fault}. Its files are scored again if they are still in the archive; other rows "
            "need a backup."
            for fault in faults
        ]

    def add(self, rows: Iterable[Row]) -> None:
        """Take rows from the pipeline, and write them within a few seconds."""
        self._buffer.extend(rows)
        waited = time.monotonic() - self._flushed_at
        due = waited > _SECONDS_A_FLUSH or len(self._buffer) >= _ROWS_A_FLUSH
        if due and waited >= _PAUSE_AFTER_FLUSH * self._flush_seconds:
            self.flush()

    def flush(self) -> None:
        """Derive and write the rows that wait.

        One that succeeds the row at its path takes its place. Another film's row is set beside it.
        """
        if self._buffer:
            self._upgrade()
            started = time.monotonic()
            rows = as_frame(self._buffer).unique("path", keep="last", maintain_order=True)
            rows = rows.with_columns(
                own_film(), **dict.fromkeys(_SETTLED_LATER, pl.lit(None, pl.String))
            )
            rows = self._derived(rows)
            for number in self._parts_with(rows["path"]):
                rows = self._replace_in(number, rows)
            self._append(rows)
            self._buffer.clear()
            self._flush_seconds = time.monotonic() - started
        self._flushed_at = time.monotonic()

    def update(self, changes: pl.DataFrame, origin: Row | None = None) -> None:
        """Set columns of the rows at the `path` of `changes`, and derive what follows from them.

        A current row that gets another sex or age takes the columns of `origin` too.
        """
        if changes.is_empty():
            return
        self._upgrade()
        where = self.parts.read([PART])
        for (number,), some in changes.join(where, on="path").group_by(PART):
            stored = read_part(part_path(self.folder, number))
            places = stored["path"].is_in(some["path"].implode()).arg_true()
            old = stored[places]
            given = old.select("path").join(some.drop(PART), on="path", maintain_order="left")
            new = old.with_columns(given)
            anew = settling.differ(old, new, INPUTS).arg_true()
            new = with_rows(new, anew, self._derived(new[anew]))
            if origin:
                news = settling.differ(old, new, ("sex", "age_years")) & old["standing"].ne_missing(
                    "duplicate"
                )
                new = new.with_columns(
                    pl.when(news).then(pl.lit(value, new.schema[name])).otherwise(name).alias(name)
                    for name, value in origin.items()
                )
            self._write(with_rows(stored, places, new), number)

    def remove(self, paths: Collection[str] | pl.Series) -> None:
        """Remove the rows of these paths."""
        self._upgrade()
        gone = pl.Series(paths, dtype=pl.String)
        for number in self._parts_with(gone):
            rows = read_part(part_path(self.folder, number))
            self._write_or_remove(rows.filter(~pl.col("path").is_in(gone.implode())), number)

    def vacate(self, paths: Collection[str]) -> None:
        """Free paths at which a folder now lies. A film's row is kept, and any other removed."""
        if not paths:
            return
        self._upgrade()
        taken = pl.Series(paths, dtype=pl.String)
        for number in self._parts_with(taken):
            rows = read_part(part_path(self.folder, number))
            is_taken = pl.col("path").is_in(taken.implode())
            rows = rows.filter(~is_taken | settling.is_worth_keeping())
            places = rows.select(is_taken).to_series().arg_true()
            self._write_or_remove(with_rows(rows, places, _displaced(rows[places])), number)

    def settle(self, *, thorough: bool = True) -> int:
        """Store what only the whole folder can tell, and return how many files had moved.

        Unless `thorough`, only the new rows' copies are looked for on the disk.
        """
        if not (self._may_lag() or (thorough and settling.may_find_moves(self.parts))):
            return 0
        self._upgrade()
        plan = settling.plan(self.parts, thorough=thorough)
        self.update(plan.changes)  # first, since they hold what the other rows bequeath
        self.remove(plan.succeeded)
        if not plan.is_final:
            self.update(settling.plan(self.parts, thorough=False).changes)
        (self.folder / layout.UNSETTLED).unlink(missing_ok=True)
        return plan.moved

    def write_part(self, rows: pl.DataFrame | pa.Table, number: int | None = None) -> None:
        """Replace a part by finished rows, or add one. The caller sees that paths stay unique."""
        self._write(compare_with_age(pl.DataFrame(rows)), number)

    def keep_standard(self, standard: NamedStandard) -> None:
        """Keep a local standard's tables beside the rows that will name it."""
        if standard.id != TW3_ID:
            self.write_json(f"{layout.STANDARDS}/{digest_of(standard.id)}.json", standard.values)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        """Write a run's record, which also becomes that of the latest run."""
        for name in (f"{layout.RUNS}/{manifest['run_id']}.json", layout.MANIFEST):
            self.write_json(name, manifest)

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        """Write a side file as JSON."""
        self.write_file(name, json.dumps(content, indent=2, default=str).encode() + b"\n")

    def write_file(self, name: str, content: bytes) -> None:
        """Write a side file, in one step and with the results' permissions."""
        within, _, name = name.rpartition("/")
        write_file(self._side_folder(within) / name, content, self._file_mode)

    def _upgrade(self) -> None:
        """Bring the parts to today's format, with one row a path, before a row is changed."""
        if self._is_upgraded:
            return
        latest = self.parts.read([PART]).with_columns(keep=pl.col("path").is_last_distinct())
        keep_in = latest.select(PART, "keep").partition_by(PART, as_dict=True)
        for number, part in list_parts(self.folder).items():
            keep = keep_in.get((number,), latest.clear())["keep"]
            if not keep.all() or is_outdated(part):
                self._write_or_remove(read_part(part).filter(keep), number)
        self._is_upgraded = True

    def _may_lag(self) -> bool:
        """Whether a row has changed since the last settling, or a misfiled file may be back."""
        rows = self.parts.read(["standing", "withdrawn"])
        unsettled = (self.folder / layout.UNSETTLED).exists() or rows["standing"].has_nulls()
        return unsettled or "misfiled" in rows["withdrawn"]

    def _derived(self, rows: pl.DataFrame) -> pl.DataFrame:
        def standard_of(name: str | None) -> NamedStandard:
            if self.standard and name in (None, self.standard.id):
                return self.standard
            return layout.kept_standard(self.folder, name)

        return derive_by_own_standard(rows, standard_of)

    def _parts_with(self, paths: pl.Series) -> list[int]:
        found = self.parts.read([PART]).filter(pl.col("path").is_in(paths.implode()))
        return found[PART].unique().sort().to_list()

    def _replace_in(self, number: int, rows: pl.DataFrame) -> pl.DataFrame:
        """Put rows in the places of those that they succeed in a part, and return the others."""
        stored = read_part(part_path(self.folder, number))
        places = stored["path"].is_in(rows["path"].implode()).arg_true()
        old = stored[places].with_columns(own_film(), own_arrival())
        new = old.select("path").join(rows, on="path", maintain_order="left")
        heirs, displaced = settling.at_the_same_path(old, new)
        anew = settling.differ(new, heirs, INPUTS).arg_true()
        heirs = with_rows(heirs, anew, self._derived(heirs[anew]))
        earlier = _displaced(old.filter(displaced))
        self._write(
            with_rows(stored, places, with_rows(heirs, displaced.arg_true(), earlier)), number
        )
        return rows.filter(~pl.col("path").is_in(old["path"].filter(~displaced).implode()))

    def _append(self, rows: pl.DataFrame) -> None:
        """Fill the last part first. Small parts could not be merged later in one step."""
        stored = self.parts.read([PART, "known_as"])
        # A film's pseudonym is made of its first path, which an earlier film may have had too.
        taken = pl.col("path").is_in(stored["known_as"].drop_nulls().implode())
        own_name = pl.col("path") + f"/{secrets.token_hex(4)}"
        rows = rows.with_columns(known_as=pl.when(taken).then(own_name).otherwise("known_as"))
        last = max(list_parts(self.folder), default=0)
        room = _ROWS_A_PART - int((stored[PART] == last).sum()) if last else 0
        if rows.height and room > 0:
            self._write(pl.concat([read_part(part_path(self.folder, last)), rows[:room]]), last)
            rows = rows[room:]
        for some in rows.iter_slices(_ROWS_A_PART):
            self._write(some)

    def _write(self, rows: pl.DataFrame, number: int | None = None) -> None:
        self._unsettle()
        number = number or max(list_parts(self.folder), default=0) + 1
        content = encode_part(with_outputs(rows.select(COLUMNS)))
        write_file(part_path(self.folder, number), content, self._file_mode)
        self.parts.forget(number)
        if number not in (listed := listed_parts(self.folder)):
            self._list_as_expected(listed | list_parts(self.folder).keys())

    def _write_or_remove(self, rows: pl.DataFrame, number: int) -> None:
        """The last part stays though it is empty, so that the folder stays a results folder."""
        if rows.height or list(list_parts(self.folder)) == [number]:
            self._write(rows if rows.height else NO_ROWS, number)
        else:
            self._unsettle()
            self._list_as_expected(listed_parts(self.folder) - {number})
            part_path(self.folder, number).unlink()

    def _unsettle(self) -> None:
        (self.folder / layout.UNSETTLED).touch(self._file_mode)

    def _list_as_expected(self, parts: set[int]) -> None:
        if parts != listed_parts(self.folder):
            self.write_file(layout.INVENTORY, layout.encode_inventory(parts))

    def _side_folder(self, name: str) -> Path:
        folder = self.folder / name
        if not folder.is_dir():
            folder.mkdir(self._folder_mode)
            folder.chmod(self._folder_mode)
        return folder


def _displaced(rows: pl.DataFrame) -> pl.DataFrame:
    path = displaced_path(pl.col("path"), secrets.token_hex(4))
    return rows.with_columns(path=path, known_as=pl.coalesce("known_as", "path"))


def require_same_method(
    folder: Path, rows: pl.DataFrame, model: str, standard: NamedStandard, overwrite: bool = False
) -> NamedStandard:
    """Refuse another model or other tables than those of the latest `rows`, unless `overwrite`.

    Returns the standard, by the name that the folder already has for its tables.
    """
    model_before, before = (latest_value(rows, column) for column in ("model", "standard"))
    if model_before not in (None, model) and not overwrite:
        raise BatchageError(
            f"{folder} holds results of {model_before}, not {model}. Give that model with "
            "--model, use another results folder, or add --overwrite to replace those rows."
        )
    if before and digest_of(before) == digest_of(standard.id):
        return replace(standard, id=before)
    if before and not overwrite:
        raise BatchageError(
            f"{folder} holds bone ages by the standard {before}, not {standard.id}. Use the same "
            "--tables as before, convert the folder with `batchage rescore`, or add --overwrite to "
            "read those films again."
        )
    return standard
