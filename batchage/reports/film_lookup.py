"""Find a film's row in the results, and its pixels in the archive."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import polars as pl

from batchage.archive.buckets import is_url
from batchage.archive.entry import Entry
from batchage.archive.paths import as_text, spelled
from batchage.archive.reader import read
from batchage.archive.walk import find_entry
from batchage.arrays import Film
from batchage.errors import BatchageError
from batchage.results.columns import Row
from batchage.results.current import Results
from batchage.results.identity import shows_film
from batchage.sheets.names import FILE, LOOSE, fits

_IDS = ("sop_instance_uid", "study_instance_uid", "accession_number")
_MOST_NAMED = 5


def find_row(results: Results, name: str) -> Row:
    """Return the row of the one file that `name` means: a path or its end, a UID or another id."""
    for named in _rows_named(results.films(_IDS, every_file=True, reviewed=False), name):
        found = results.rows(named["path"], ["status", "standing"])
        for preferred in (pl.col("status") != "skipped", pl.col("standing") == "current"):
            narrower = found.filter(preferred)
            found = narrower if narrower.height else found
        paths = found["path"].sort()
        if len(paths) > 1:
            some = "".join(f"\n  {path}" for path in paths[:_MOST_NAMED])
            raise BatchageError(f"{name!r} fits {len(paths):,} files. Name one by its path:{some}")
        if len(paths) == 1 and (row := results.row(paths[0])):
            return row
    raise BatchageError(
        f"{results.folder} has no film {name!r}. Give a path or its end, a UID or an accession "
        "number."
    )


def means_a_patient(results: Results, name: str) -> bool:
    """Return whether `name` is a patient id, and not also the name of one of their films."""
    theirs = results.films((), every_file=True, patient=name)["path"]
    if theirs.is_empty():
        return False
    path = None
    with suppress(BatchageError):
        path = find_row(results, name)["path"]
    if path and path not in theirs:
        raise BatchageError(
            f"{name!r} is a patient id, and also names another patient's film. Add --chart for "
            f"the patient, or name the film by its path: {path}"
        )
    return path is None


def film_of(row: Row, side: int | None = None, entry: Entry | None = None) -> Film | None:
    """Return the film in the greys that were scored, or None if it was never decoded.

    It has a size for a quick look, or with `side` up to about that many pixels squared. `entry`
    spares the search for its file. Raises if the file is gone, or is now another film.
    """
    # A film that was turned away at a first look has no hash, and a person may doubt that look.
    unhashed = row["pixel_hash"] is None
    if unhashed and row["status"] != "ok" and row["reason"] != "no_hand":
        return None
    path = row["path"]
    entry = entry or find_entry(path)
    if entry is None:
        doubt = "" if is_url(path) else " Is it mounted?"
        raise BatchageError(f"{path} is no longer in the archive.{doubt}")
    size: dict[str, Any] = {} if side is None else {"side": side}
    reading = read(entry, as_it_is=unhashed or side is not None, **size)
    if reading.film is None:
        if unhashed and (entry.size, entry.stamp) == (row["file_size"], row["file_stamp"]):
            return None  # a fault that the first look did not reach
        raise BatchageError(f"{path} no longer gives a film. {reading.columns['detail']}")
    if not shows_film(row, reading.columns):
        raise BatchageError(f"{path} has changed since it was scored. Run `batchage run` again.")
    return 255 - reading.film if "polarity_corrected" in (row["flags"] or []) else reading.film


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
