"""A training folder: `images/`, `labels.csv` and `keypoints.csv`. See docs/training.md."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from batchage.archive.entry import Entry
from batchage.archive.reader import read
from batchage.arrays import Array, Film
from batchage.errors import BatchageError
from batchage.hand.anatomy import REGIONS
from batchage.hand.geometry import apply, between_sizes
from batchage.tables import values
from batchage.tables.reader import Table, read_table

_SPLITS = ("train", "val", "test")
_FEWEST_POINTS = 6  # to fit a pose


@dataclass(frozen=True)
class LabelledFilm:
    path: Path
    sex: str
    bone_age_years: float
    split: str
    points: Array | None  # in the stored image's pixels; NaN where unmarked


def read_film(path: Path) -> Film:
    return read_film_and_points(path, np.empty((0, 2)))[0]


def read_film_and_points(path: Path, points: Array) -> tuple[Film, Array]:
    """The film as scoring would read it, and the points in its pixels."""
    reading = read(Entry(str(path), (), str(path), 0, 0))
    if reading.film is None:
        raise BatchageError(f"{path}: {reading.columns['detail']}")
    stored = reading.columns["image_height"], reading.columns["image_width"]
    return reading.film, apply(between_sizes(stored, reading.film.shape), points)


def read_dataset(folder: Path) -> list[LabelledFilm]:
    table = _read(folder / "labels.csv", ("id", "sex", "bone_age_months", "split"))
    images = {path.stem: path for path in (folder / "images").glob("*")}
    ids, sexes = table.frame["id"], values.sexes(table)
    assert sexes is not None
    table.refuse(~ids.is_in(list(images)), "id", f"which has no file in {folder / 'images'}")
    table.refuse(~ids.is_first_distinct(), "id", "which is listed twice")
    table.refuse(sexes.is_null(), "sex", "but TW3 needs F or M")
    ages = values.years(table, "bone_age_months", "months")
    points = _read_points(folder / "keypoints.csv")
    return [
        LabelledFilm(images[name], sex, age, split, points.get(name))
        for name, sex, age, split in zip(ids, sexes, ages, _splits(table), strict=True)
    ]


def read_non_hands(folder: Path, split: str) -> list[Film]:
    table = _read(folder / "index.csv", ("file", "split"))
    rows = zip(table.frame["file"], _splits(table), strict=True)
    return [read_film(folder / name) for name, its_split in rows if its_split == split]


def _read_points(path: Path) -> dict[str, Array]:
    table = _read(path, ("id", "point", "x", "y"))
    names = table.frame["point"].str.to_lowercase()
    table.refuse(~names.is_in(REGIONS), "point", f"not one of {', '.join(REGIONS)}")
    points: dict[str, Array] = {}
    columns = table.frame["id"], names, values.numbers(table, "x"), values.numbers(table, "y")
    for film, name, x, y in zip(*columns, strict=True):
        points.setdefault(film, np.full((len(REGIONS), 2), np.nan))[REGIONS.index(name)] = x, y
    for film, marked in points.items():
        if np.isfinite(marked[:, 0]).sum() < _FEWEST_POINTS:
            raise BatchageError(f"{path}: film {film!r} has fewer than {_FEWEST_POINTS} points.")
    return points


def _read(path: Path, columns: tuple[str, ...]) -> Table:
    table = read_table(path, columns.__contains__, ", ".join(columns))
    for column in columns:
        if column not in table.frame.columns:
            raise BatchageError(f"{path} needs a column {column}.")
        table.refuse(table.frame[column].is_null(), column, "but needs a value")
    return table


def _splits(table: Table) -> list[str]:
    splits = table.frame["split"].str.to_lowercase()
    table.refuse(~splits.is_in(_SPLITS), "split", "not train, val or test")
    return splits.to_list()
