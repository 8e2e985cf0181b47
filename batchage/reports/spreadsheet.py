"""CSV whose text stays text when a spreadsheet opens it."""

import csv
import io
from collections.abc import Iterable, Sequence
from itertools import chain

from batchage.terminal import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_bytes(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Give numbers as numbers: text that could be a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(_inert, row) for row in chain([headings], rows))
    return text.getvalue().encode()


def _inert(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = cell if cell.isprintable() else printable(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
