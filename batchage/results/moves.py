"""Recognise a file that has moved, so that its new row replaces its old one.

The file is read at its new place first. A name, size and time alone could be another child's.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from batchage.archive.hash_lengths import EARLIER_DIGITS
from batchage.archive.paths import file_on_disk
from batchage.archive.walk import walk
from batchage.results.layout import part_path
from batchage.results.parts import read_part
from batchage.results.read import PART

CONTENT_COLUMNS = (
    "path", "file_size", "file_stamp", "patient_id", "sop_instance_uid", "pixel_hash", "reason",
)  # fmt: skip

_THREADS = 32  # they wait for a file server
_OUTCOME = ("model", "standard", "status", "reason", "metadata")


def content_key(*, by_pixels: bool = True, by_header: bool = True) -> pl.Expr:
    """A number that the rows of copies of one file share. It needs `CONTENT_COLUMNS`."""
    size, pixels = pl.col("file_size"), pl.col("pixel_hash")
    patient, uid = (pl.when(by_header).then(name) for name in ("patient_id", "sop_instance_uid"))
    # Only earlier versions hashed the films that show no hand, and the first had another hash.
    usable = (pixels.str.len_bytes() != EARLIER_DIGITS) & pl.col("reason").ne_missing("no_hand")
    pixels = pl.when(usable & by_pixels).then(pixels)
    name = pl.when(uid.is_null() & pixels.is_null()).then(pl.col("path").str.extract("([^/!]*)$"))
    stamp = pl.when(size == 0).then("file_stamp")  # all empty files are alike
    key = pl.struct(size, patient.alias("patient"), uid.alias("uid"), pixels, name, stamp).hash()
    return pl.when(size.is_not_null()).then(key).alias("content")


class Moves:
    """Pairs new rows with the rows from before this run whose files are gone.

    `earlier` has the `PART`, `content` key and `path_hash` of each of those rows.
    """

    def __init__(self, folder: Path, earlier: pl.DataFrame) -> None:
        self._folder, self._earlier = folder, earlier.drop_nulls("content")
        self._members = cache(lambda file: {entry.path for entry in walk([Path(file)])})

    def find(self, rows: pl.DataFrame) -> dict[str, str]:
        """The new path for each old one. `rows` are of paths that had no row."""
        moved: dict[str, str] = {}
        no_time = pl.lit(None, pl.Int64)
        for likeness, time in (
            (content_key(), no_time),
            (content_key(by_pixels=False), no_time),  # the old row lacks the new one's hash
            # The file could not be read in its old place, so name, size and time must do.
            (content_key(by_pixels=False, by_header=False), pl.col("file_stamp")),
        ):
            waiting = defaultdict(list)
            left = rows.filter(~pl.col("path").is_in(list(moved.values())))
            for path, key, stamp in left.select("path", likeness, stamp=time).iter_rows():
                if key is not None:
                    waiting[key, stamp].append(path)
            moved |= self._pair(waiting, time)
        return moved

    def _pair(self, waiting: dict[tuple[int, Any], list[str]], time: pl.Expr) -> dict[str, str]:
        keys = pl.Series([key for key, _ in waiting], dtype=pl.UInt64)
        wanted = pl.col("content").is_in(keys.implode())
        moved, settled = {}, []
        for (number,), alike in self._earlier.filter(wanted).group_by(PART, maintain_order=True):
            rows = read_part(part_path(self._folder, number), CONTENT_COLUMNS)
            rows = rows.select("path", content_key(), stamp=time, path_hash=pl.col("path").hash())
            rows = rows.filter(wanted, pl.col("path_hash").is_in(alike["path_hash"].implode()))
            pairable = [row for row in rows.iter_rows() if waiting.get(row[1:3])]
            gone = gone_among(path for path, *_ in pairable)
            for path, key, stamp, path_hash in pairable:
                if new_paths := waiting[key, stamp]:
                    settled.append(path_hash)  # so that no file is looked for twice
                    if path in gone or self._was_repacked(path, new_paths[0]):
                        moved[path] = new_paths.pop(0)
        if settled:
            hashes = pl.Series(settled, dtype=pl.UInt64).implode()
            self._earlier = self._earlier.filter(~pl.col("path_hash").is_in(hashes))
        return moved

    def _was_repacked(self, path: str, new_path: str) -> bool:
        container = file_on_disk(path)
        return container == file_on_disk(new_path) and path not in self._members(container)


def gone_among(paths: Iterable[str]) -> set[str]:
    """The paths that no walk can meet any more. A file that is merely out of reach is not gone."""
    file_of = {path: file_on_disk(path) for path in paths}
    files, real_path = list(set(file_of.values())), cache(os.path.realpath)

    def is_gone(file: str) -> bool:
        try:
            os.lstat(file)
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        # A link may have been left in the archive's old place, and folders go by their real paths.
        return real_path(os.path.dirname(file)) != os.path.dirname(file)

    shares = [files[n::_THREADS] for n in range(min(_THREADS, len(files)))]
    with ThreadPoolExecutor(_THREADS) as pool:
        gone = set().union(*pool.map(lambda share: set(filter(is_gone, share)), shares))
    return {path for path, file in file_of.items() if file in gone}


def after_move(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The row to keep for a file that has moved."""
    # A file that was paired without its pixels may be another, and must keep its own result.
    same_film = old["pixel_hash"] is not None or new["pixel_hash"] is None
    if same_film and old["metadata"] and not new["metadata"] and old["model"] == new["model"]:
        # The sheet that gave its sex knew it by its old path.
        return old | {"path": new["path"], "file_stamp": new["file_stamp"]}
    certain = new["sop_instance_uid"] or new["pixel_hash"] or old["file_stamp"] == new["file_stamp"]
    if certain and all(old[name] == new[name] for name in _OUTCOME):  # nothing is new to an audit
        return new | {"run_id": old["run_id"], "processed_at": old["processed_at"]}
    return new


def left_behind(rows: pl.DataFrame) -> list[str]:
    """The old paths of files that were copied, read again, and only then deleted.

    `rows` have `path`, `content`, `run_id`, `status` and `metadata`.
    """
    same = ["content", "status", "metadata"]
    copies = rows.filter(pl.col("content").is_not_null() & pl.col("content").is_duplicated())
    copies = copies.filter(pl.col("run_id").n_unique().over(same) > 1)
    if not (gone := gone_among(copies["path"])):
        return []
    copies = copies.with_columns(gone=pl.col("path").is_in(list(gone)))
    groups = copies.sort("run_id", "gone", descending=True).group_by(same).agg("path")
    found = []
    for paths in groups["path"].to_list():
        successors = 0  # copies from later runs that are still there
        for path in paths:
            if path not in gone:
                successors += 1
            elif successors:
                successors -= 1
                found.append(path)
    return found
