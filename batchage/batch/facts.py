"""The sexes and ages that a user gives with --metadata and --sex, for new rows and stored ones.

A statement is stored with its film, and stands until a sheet states another value, or the sheet
that made it lists the film with that cell empty. `results.derive` works out what follows.
"""

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from batchage.batch.options import RunOptions
from batchage.results.columns import Row
from batchage.results.parts import NO_ROWS
from batchage.sheets.metadata import SheetFacts

_STATEMENTS = {"sheet_sex": "sex", "sheet_age": "age"}
_CHANGED = ("path", *_STATEMENTS, "assumed_sex", "read_again")
# What `GivenFacts.corrections` needs of stored rows, beside the columns that the sheet names.
FOR_CORRECTIONS = (*_CHANGED, "film", "sex", "sex_source", "confidence", "file_ctime", "withdrawn")


@dataclass
class Corrections:
    """What today's facts mean for stored rows."""

    changes: pl.DataFrame = field(default_factory=lambda: NO_ROWS.select(_CHANGED))
    altered: int = 0  # rows that get another sex or age
    unlisted: int = 0  # rows that keep what an earlier sheet stated
    contradicted: int = 0  # rows for which an earlier run's --sex was the other


@dataclass(frozen=True)
class GivenFacts:
    """A sheet outranks the header. So does --sex for one film, but not over a whole archive."""

    options: RunOptions
    is_one_film: bool
    run_id: str = ""
    sheet: SheetFacts | None = None
    gives: Collection[str] = ()  # which of sex and age the sheet has a column for

    def columns(self, row: Row) -> Row:
        """Return the columns that these facts add to a row from the pipeline."""
        stated = self._stated(row)
        columns: Row = {name: found for name, found in stated.items() if found["value"] is not None}
        if self._assumed_sex and row.get("pixel_hash") and not row.get("sex"):
            columns["assumed_sex"] = self._assumed_sex
        return columns

    def corrections(self, stored: pl.DataFrame) -> Corrections:
        """Return what changes in rows of `FOR_CORRECTIONS` that also say `gone` and `migrated`."""
        found, changed = Corrections(), []
        repeated: list[Row] = []
        named_by = self.sheet.columns if self.sheet else ()
        stored = stored.select(
            *{*FOR_CORRECTIONS, *named_by, "gone", "migrated"},
            has_copy=pl.col("film").is_not_null() & pl.col("film").is_duplicated(),
        )
        for row in stored.iter_rows(named=True):
            stated = self._stated(row) if self.sheet or not row["gone"] else {}
            new = {name: self._replacement(row, name, stated.get(name)) for name in _STATEMENTS}
            changes: Row = {name: statement for name, statement in new.items() if statement}
            is_hand, assumed = row["confidence"] is not None, self._assumed_sex
            lacks_sex = is_hand and not row["gone"] and row["sex_source"] in (None, "assumed")
            if assumed and lacks_sex and assumed != row["assumed_sex"] and not new["sheet_sex"]:
                changes["assumed_sex"] = assumed
                found.contradicted += row["assumed_sex"] is not None
            if changes:
                changed.append(row | changes | {"read_again": _needs_its_film(row, changes)})
            elif given := {n: s for n, s in stated.items() if s["value"] is not None}:
                repeated += [row | given] if row["has_copy"] else []
            elif not row["gone"]:
                found.unlisted += any(row[n] and row[n]["value"] is not None for n in _STATEMENTS)
        # What the sheet still says of one copy must not give way to what it now says of another.
        films = {row["film"] for row in changed} - {None}
        rows = changed + [row for row in repeated if row["film"] in films]
        found.changes = pl.DataFrame(
            {name: [row[name] for row in rows] for name in _CHANGED}, found.changes.schema
        )
        found.altered = len(changed)
        return found

    @property
    def _assumed_sex(self) -> str | None:
        return None if self.is_one_film else self.options.sex

    @cached_property
    def _sheet_hash(self) -> str:
        assert self.options.metadata
        return hashlib.sha256(os.fsencode(self.options.metadata.name)).hexdigest()[:12]

    def _stated(self, row: Row) -> dict[str, Row]:
        """By column. An empty cell is a statement without a value."""
        stated: dict[str, Row] = {}
        if self.sheet and (facts := self.sheet.lookup(row)):
            origin = {"sheet": self._sheet_hash, "run_id": self.run_id, "loose": facts.is_loose}
            years = None if facts.age_months is None else facts.age_months / 12
            both = {
                "sheet_sex": origin | {"value": facts.sex, "of_child": facts.of_child},
                "sheet_age": origin | {"value": years, "precision": facts.age_precision},
            }
            stated = {name: both[name] for name, fact in _STATEMENTS.items() if fact in self.gives}
        is_typed = self.is_one_film and self.options.sex and not row.get("gone")
        if is_typed and not stated.get("sheet_sex", {}).get("value"):
            stated["sheet_sex"] = {"value": self.options.sex, "run_id": self.run_id}
        return stated

    def _replacement(self, row: Row, name: str, stated: Row | None) -> Row | None:
        """The statement that takes the place of a stored row's, if any does."""
        held = row[name] or {"value": None}
        if stated and stated["value"] is not None:
            same = all(stated.get(key) == held.get(key) for key in ("value", "precision"))
            return None if same and (stated.get("loose") or not held["loose"]) else stated
        if held["value"] is None:
            return None
        if stated and (stated["sheet"] == held["sheet"] or self.options.overwrite):
            return stated
        # A match despite lost zeros holds only while no other film can be meant.
        if held["loose"] and self.sheet and self.sheet.name_of(row) in self.sheet.doubtful:
            return held | {"value": None, "run_id": self.run_id}
        return None


def _needs_its_film(row: Row, changes: Row) -> bool | None:
    """A migrated row has the model's output for one sex only, and not what its header states."""
    sex = changes.get("sheet_sex", {}).get("value") or changes.get("assumed_sex")
    other_sex = row["confidence"] is not None and sex not in (None, row["sex"])
    taken_back = any(changes[name]["value"] is None for name in _STATEMENTS if name in changes)
    return True if row["migrated"] and (other_sex or taken_back) else row["read_again"]
