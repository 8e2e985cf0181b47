"""Find a film's row in the results, and its pixels in the archive."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from batchage.archive.paths import as_text, spelled
from batchage.archive.reader import read
from batchage.archive.walk import find_entry
from batchage.arrays import Film
from batchage.errors import BatchageError
from batchage.results.decisions import apply_decisions
from batchage.results.films import FILE
from batchage.results.parts import as_frame, read_part
from batchage.results.read import list_parts, load_results
from batchage.results.rows import Row
from batchage.sheets.names import LOOSE, fits

_IDS = ("sop_instance_uid", "study_instance_uid", "accession_number")
_MOST_NAMED = 5
_ATTEMPTS = 5


def find_path(results: Path, name: str) -> str:
    """The path of the one file that `name` means: a path or its end, a UID or another id."""
    rows = load_results(results, [*_IDS, "status"])
    for found in _rows_named(rows, name):
        radiographs = found.filter(pl.col("status") != "skipped")
        paths = (radiographs if radiographs.height else found)["path"].sort()
        if len(paths) == 1:
            return str(paths[0])
        if len(paths) > 1:
            some = "".join(f"\n  {path}" for path in paths[:_MOST_NAMED])
            raise BatchageError(f"{name!r} fits {len(paths):,} files. Name one by its path:{some}")
    raise BatchageError(
        f"{results} has no film {name!r}. Give a path or its end, a UID or an accession number."
    )


def _rows_named(rows: pl.DataFrame, name: str) -> Iterator[pl.DataFrame]:
    """The rows under each reading of the name, the surest reading first."""
    yield rows.filter(pl.col("path") == spelled(os.path.realpath(name)))
    yield rows.filter(pl.col("path") == name.encode(errors="replace").decode())
    names = pl.Series([as_text(name).strip()])
    by_path = fits(names, rows, "path")
    yield rows[by_path.filter(~pl.col(LOOSE))[FILE]]
    by_id = pl.concat(fits(names, rows, column) for column in _IDS)
    yield rows[by_id.filter(~pl.col(LOOSE))[FILE].unique()]
    yield rows[pl.concat([by_path, by_id])[FILE].unique()]


def whole_rows(results: Path, paths: Sequence[str]) -> dict[str, Row]:
    """Every column, read only from the parts that hold these paths."""
    for _ in range(_ATTEMPTS):
        rows: dict[str, Row] = {}
        try:
            for part in list_parts(results).values():  # a later part's row replaces an earlier one
                wanted = read_part(part, ["path"])["path"].is_in(paths)
                if wanted.any():
                    rows |= {row["path"]: row for row in read_part(part).filter(wanted).to_dicts()}
        except FileNotFoundError:  # a run has just merged this part into a later one
            continue
        return rows
    raise BatchageError(f"{results} keeps changing. Try again when its run has ended.")


def reviewed_rows(results: Path, paths: Sequence[str]) -> pl.DataFrame:
    """As `whole_rows`, with the readers' decisions applied."""
    return apply_decisions(results, as_frame([*whole_rows(results, paths).values()])).rows


def film_of(row: Row, side: int | None = None) -> Film | None:
    """The film in the greys that were scored; None if it was never decoded.

    It has a size for a quick look, or with `side` up to about that many pixels squared.
    """
    # A film that was turned away at a first look has no hash, and a person may doubt that look.
    unhashed = row["pixel_hash"] is None
    if unhashed and row["status"] != "ok" and row["reason"] != "no_hand":
        return None
    path = row["path"]
    entry = find_entry(path)
    if entry is None:
        raise BatchageError(f"{path} is no longer in the archive. Is it mounted?")
    size: dict[str, Any] = {} if side is None else {"side": side, "as_it_is": True}
    if unhashed:
        size["as_it_is"] = True
    reading = read(entry, like_hash=row["pixel_hash"], **size)
    if reading.film is None:
        if unhashed and (entry.size, entry.stamp) == (row["file_size"], row["file_stamp"]):
            return None  # a fault that the first look did not reach
        raise BatchageError(f"{path} no longer gives a film. {reading.columns['detail']}")
    same = ["image_width", "image_height", "sop_instance_uid", "patient_id"]
    same += ["file_size", "file_stamp"] if unhashed else ["pixel_hash"]
    if any(reading.columns.get(column) != row[column] for column in same):
        raise BatchageError(f"{path} has changed since it was scored. Run `batchage run` again.")
    return 255 - reading.film if "polarity_corrected" in (row["flags"] or []) else reading.film
