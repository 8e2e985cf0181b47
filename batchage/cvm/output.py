"""Write rows and models: for the owner alone, and over nothing but an earlier file of the kind."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from batchage.cvm.model import FORMAT
from batchage.errors import BatchageError
from batchage.files import atomic_write
from batchage.reports.spreadsheet import csv_bytes
from batchage.results.read import list_parts

ROW_SUFFIXES = (".csv", ".parquet")


def require_apart(output: Path, inputs: Sequence[Path]) -> None:
    for given in inputs:
        if output.exists() and output.samefile(given):
            raise BatchageError(f"{output} is an input. Give -o another name.")
        if output.resolve().is_relative_to(given.resolve()):
            raise BatchageError(
                f"{output} is inside {given}, where it would be read as landmarks next time. "
                "Give -o another place."
            )


def require_writable(output: Path, suffixes: Sequence[str], inputs: Sequence[Path]) -> None:
    if output.suffix.lower() not in suffixes:
        raise BatchageError(f"The name after -o must end in {' or '.join(suffixes)}.")
    require_apart(output, inputs)
    if list_parts(output.parent):
        raise BatchageError(f"{output.parent} is a results folder. Give -o another place.")


def require_model_or_nothing(output: Path) -> None:
    if _start(output) and FORMAT.encode() not in _start(output):
        raise BatchageError(f"{output} exists and is no CVM model. Give -o another name.")


def write_rows(frame: pl.DataFrame, output: Path) -> None:
    as_csv = output.suffix.lower() == ".csv"
    if _start(output) and _headings(output, as_csv) != frame.columns:
        raise BatchageError(f"{output} exists and holds something else. Give -o another name.")
    output.parent.mkdir(0o700, parents=True, exist_ok=True)
    with atomic_write(output) as file:
        if as_csv:
            flat = frame.with_columns(pl.col("flags").list.join(" ").replace("", None))
            file.write(csv_bytes(flat.columns, flat.iter_rows()))
        else:
            frame.write_parquet(file)


def _headings(path: Path, as_csv: bool) -> list[str]:
    if as_csv:
        return _start(path).decode(errors="replace").partition("\n")[0].split(",")
    try:
        with path.open("rb") as file:
            return list(pl.read_parquet_schema(file))
    except pl.exceptions.PolarsError:
        return []


def _start(path: Path) -> bytes:
    if not path.exists():
        return b""
    with path.open("rb") as file:
        return file.read(4096)
