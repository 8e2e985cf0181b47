"""The Parquet parts that hold the rows: written with a checksum, and checked when they are read.

The checksum lies in the part's own footer, so that the two are replaced in one step. It is the
CRC-32 of every byte of the file but its own eight digits.
"""

import os
import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from typing import IO, Annotated, Any, get_args, get_origin, get_type_hints

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from batchage.errors import BatchageError
from batchage.results.columns import COLUMN_TYPES, COLUMNS, Row
from batchage.results.folder import list_parts, require_every_part, require_results
from batchage.results.migrations import FIRST_WITH_CHECKSUM, FORMAT_VERSION, latest_rows, migrated

VERSION_KEY = b"batchage_format_version"
PART = "part"  # a further column on request: the number of the row's part

_CHECKSUM_KEY = "batchage_checksum"
_MARK = b"batchage-crc32:"
_DIGITS = 8
_CLOCK_STEP_SECONDS = 2  # the coarsest of any file system's times
_PLAIN_TYPES = {
    str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_(), date: pa.date32(),
    datetime: pa.timestamp("ms", "UTC"),
}  # fmt: skip

Version = tuple[int, ...]  # of a file; any change alters it
_formats: dict[Version, int] = {}  # of checked parts; a command may read a gigabyte several times


def _arrow_type(declared: Any) -> pa.DataType:
    if get_origin(declared) is Annotated:
        return pa.type_for_alias(get_args(declared)[1])
    if get_origin(declared) is list:
        return pa.list_(_arrow_type(get_args(declared)[0]))
    if declared in _PLAIN_TYPES:
        return _PLAIN_TYPES[declared]
    fields = get_type_hints(declared, include_extras=True)
    return pa.struct([(name, _arrow_type(kind)) for name, kind in fields.items()])


SCHEMA = pa.schema(
    [(name, _arrow_type(declared)) for name, declared in COLUMN_TYPES.items()],
    metadata={VERSION_KEY: str(FORMAT_VERSION)},
)
NO_ROWS = pl.Schema(SCHEMA).to_frame()  # an Arrow table would import pandas, if that is installed

# Trying a dictionary on lists of floats would take most of the time of writing, and save nothing.
_TEXTS = [field.name for field in SCHEMA if field.type == pa.string()]


class DamagedPartError(BatchageError):
    """A part fails its checksum, or is no Parquet file."""

    def __init__(self, part: Path) -> None:
        super().__init__(
            f"{part} is damaged. Restore it from a backup, or repeat `batchage run`, which sets "
            "it aside and scores its files again."
        )


class Parts:
    """A folder's stored rows. Each column of a part is read once for as long as the part lasts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: dict[int, tuple[Version, pl.DataFrame]] = {}

    @property
    def versions(self) -> dict[int, Version]:
        """Of the parts from which the last `read` took its rows."""
        return {number: version for number, (version, _) in self._read.items()}

    def forget(self, number: int) -> None:
        """Drop what was read of a part that has just been written."""
        self._read.pop(number, None)

    def read(self, columns: Iterable[str]) -> pl.DataFrame:
        """Return `path` and these columns of every row as it is now; no rows for a new folder."""
        require_every_part(self.folder)
        wanted = list(dict.fromkeys(["path", *columns]))
        stored = [name for name in wanted if name != PART]
        before, self._read = self._read, {}
        frames = [NO_ROWS.select(stored).with_columns(pl.lit(0, pl.Int32).alias(PART))[wanted]]
        for number, part in list_parts(self.folder).items():
            # A writer may remove a part, or replace it, at any moment; so it is opened once.
            with suppress(FileNotFoundError), part.open("rb") as file:
                version = _version(file)
                was, rows = before.get(number, ((), NO_ROWS))
                if was != version:
                    rows = _read(part, file, stored)
                    numbers = pl.repeat(number, rows.height, dtype=pl.Int32, eager=True)
                    rows = rows.hstack([numbers.alias(PART)])
                elif missing := [name for name in stored if name not in rows]:
                    rows = rows.hstack(_read(part, file, missing))
                self._read[number] = version, rows
                frames.append(rows[wanted])
        return pl.concat(frames)


def stored_rows(folder: Path, columns: Sequence[str] = COLUMNS) -> pl.DataFrame:
    """Return each file's row as it is stored. Commands use `current.current_films` instead."""
    require_results(folder)
    return latest_rows(Parts(folder).read(columns))


def read_part(part: Path, columns: Sequence[str] = COLUMNS) -> pl.DataFrame:
    """Return these columns of a part, in today's format whatever it was written in."""
    with part.open("rb") as file:
        return _read(part, file, columns)


def is_outdated(part: Path) -> bool:
    """Return whether a part is of an earlier format. Like `read_part`, this raises on damage."""
    with part.open("rb") as file:
        return _format(part, file) < FORMAT_VERSION


def encode_part(rows: pl.DataFrame) -> bytes:
    """Return whole rows as the bytes of a part."""
    buffer = pa.BufferOutputStream()
    with pq.ParquetWriter(buffer, SCHEMA, compression="zstd", use_dictionary=_TEXTS) as writer:
        writer.write_table(rows.to_arrow().cast(SCHEMA))
        writer.add_key_value_metadata({_CHECKSUM_KEY: _MARK + b"0" * _DIGITS})
    content = buffer.getvalue().to_pybytes()
    start = content.rindex(_MARK) + len(_MARK)
    return b"".join([content[:start], _checksum(content, start), content[start + _DIGITS :]])


def as_frame(rows: Sequence[Row]) -> pl.DataFrame:
    """Return rows in the columns and types of a part. Raises KeyError for any other column."""
    _require_columns(set().union(*rows))
    return pl.Series(pa.array(rows, pa.struct(SCHEMA))).struct.unnest()  # far quicker than a table


def _require_columns(names: Iterable[str]) -> None:
    if unknown := set(names).difference(COLUMNS):
        raise KeyError(f"The results have no column {min(unknown)!r}.")


def _read(part: Path, file: IO[bytes], columns: Sequence[str]) -> pl.DataFrame:
    _require_columns(columns)
    version = _format(part, file)
    try:
        if version == FORMAT_VERSION:
            scan = pl.scan_parquet(file, schema=NO_ROWS.schema, missing_columns="insert")
            return scan.select(columns).collect()
        rows = pl.concat([NO_ROWS, pl.read_parquet(file)], how="diagonal")
        return migrated(rows, version, part.parent).select(columns)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        raise DamagedPartError(part) from None


def _format(part: Path, file: IO[bytes]) -> int:
    if (state := _version(file)) in _formats:
        return _formats[state]
    is_old = time.time() - state[-1] / 1e9 > _CLOCK_STEP_SECONDS  # so any change will be noticed
    has_checksum = _verify(part, file)
    try:
        version = pq.read_metadata(file).metadata.get(VERSION_KEY, b"")
    except (pa.ArrowException, OSError):
        raise DamagedPartError(part) from None
    file.seek(0)
    if not version.isdigit() or int(version) > FORMAT_VERSION:
        raise BatchageError(f"{part} was written by a newer batchage, or by another program.")
    if int(version) >= FIRST_WITH_CHECKSUM and not has_checksum:
        raise DamagedPartError(part)
    if has_checksum and is_old:
        _formats[state] = int(version)
    return int(version)


def _version(file: IO[bytes]) -> Version:
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _verify(part: Path, file: IO[bytes]) -> bool:
    """Returns whether there was a checksum."""
    content = file.read()
    if (mark := content.rfind(_MARK)) < 0:
        return False
    start = mark + len(_MARK)
    if content[start : start + _DIGITS] != _checksum(content, start):
        raise DamagedPartError(part)
    return True


def _checksum(content: bytes, start: int) -> bytes:
    view = memoryview(content)
    return b"%08x" % zlib.crc32(view[start + _DIGITS :], zlib.crc32(view[:start]))
