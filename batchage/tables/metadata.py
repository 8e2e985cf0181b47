"""The `--metadata` sheet: sex and age for files whose headers lack them or have them wrong."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from batchage.errors import BatchageError
from batchage.tables import values
from batchage.tables.keys import KEY_COLUMNS, KEYS_IN_WORDS, key_columns, path_endings, plain_path
from batchage.tables.reader import ROW, Table, read_table

_AGE_COLUMNS = values.age_columns("age") | values.age_columns("chronological_age")


class Facts(NamedTuple):
    sex: str | None
    age_months: int | None
    age_precision: str

    @property
    def signature(self) -> str:
        """Stored with the row, so that a later change to the sheet is noticed."""
        return f"{self.sex or ''}/{'' if self.age_months is None else self.age_months}"

    def columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = {"metadata": self.signature}
        if self.sex:
            columns["sex"] = self.sex
        if self.age_months is not None:
            columns["age_years"] = self.age_months / 12
            columns |= {"age_source": "metadata", "age_precision": self.age_precision}
        return columns


@dataclass(frozen=True)
class Metadata:
    source: str
    key: str  # the results column that the sheet refers to
    facts: dict[str, Facts]

    def lookup(self, row: Mapping[str, Any]) -> Facts | None:
        name = self._name_of(row["path"]) if self.key == "path" else row.get(self.key)
        return self.facts.get(name or "")

    def require_match(self, paths: Iterable[str]) -> None:
        """A name that fits two images could give one child the other's sex."""
        if self.key != "path":
            return
        folders: dict[str, str] = {}
        for path in paths:
            name = self._name_of(path)
            folder = plain_path(path).rpartition("/")[0]
            if name and folders.setdefault(name, folder) != folder:
                raise BatchageError(
                    f"{self.source}: {name!r} fits files in more than one folder. "
                    "Give enough of each path to tell them apart."
                )
        if not folders:
            raise BatchageError(
                f"{self.source} names no file of the archive; its first name is "
                f"{next(iter(self.facts))!r}. Names match a path's end, with or without extension."
            )

    def _name_of(self, path: str) -> str | None:
        return next((ending for ending in path_endings(path) if ending in self.facts), None)


def read_metadata(path: Path) -> Metadata:
    known = {*KEY_COLUMNS, *values.SEX_COLUMNS, *_AGE_COLUMNS}
    table = read_table(path, known.__contains__, f"{KEYS_IN_WORDS}, and sex or age")
    if not key_columns(table):
        raise BatchageError(f"{path} needs a column that names each film: {KEYS_IN_WORDS}.")
    heading = key_columns(table)[0]
    key = KEY_COLUMNS[heading]
    facts: dict[str, Facts] = {}
    for number, name, found in zip(
        table.frame[ROW], table.frame[heading], _facts(table), strict=True
    ):
        if found.sex is None and found.age_months is None:
            continue
        if name is None:
            raise BatchageError(f"{path}, row {number}: a sex or age, but no {heading}.")
        if facts.setdefault(plain_path(name) if key == "path" else name, found) != found:
            raise BatchageError(
                f"{path}, row {number}: {name!r} is listed earlier with other values."
            )
    if not facts:
        raise BatchageError(f"{path} has no row with a sex or an age.")
    return Metadata(str(path), key, facts)


def _facts(table: Table) -> list[Facts]:
    sexes, age_column = values.sexes(table), table.first_of(_AGE_COLUMNS)
    if sexes is None and age_column is None:
        raise BatchageError(f"{table.source} needs a column sex, age_years or age_months.")
    nothing = [None] * table.frame.height
    months, precision = nothing, "month"
    if age_column:
        years = values.years(table, age_column, _AGE_COLUMNS[age_column])
        months = (years * 12).round().cast(int).to_list()
        if _AGE_COLUMNS[age_column] != "months" and (years % 1 == 0).all():
            precision = "year"
    pairs = zip(nothing if sexes is None else sexes, months, strict=True)
    return [Facts(sex, age, precision) for sex, age in pairs]
