"""What a report holds. Every string is plain text; each renderer escapes it for its format."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    name: str  # of its files, without extension
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    text_columns: int = 1  # this many are set to the left, and the rest to the right

    def __post_init__(self) -> None:
        if any(len(row) != len(self.headings) for row in self.rows):
            raise ValueError(f"A row of {self.name} does not fit its headings.")


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    caption: str
    svg: bytes
    png: bytes


Part = Table | Figure | str  # a string is a paragraph


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part]


@dataclass(frozen=True)
class Report:
    title: str
    introduction: Sequence[str]
    sections: Sequence[Section]

    @property
    def parts(self) -> list[Part]:
        return [part for section in self.sections for part in section.parts]
