"""Tables and reports for a terminal, and tables as Markdown."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence

from batchage.reports.model import Report, Table
from batchage.terminal import printable

_PARAGRAPH_WIDTH = 100
# Besides markup, this stops a viewer from turning an address into a link.
_MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def report_as_text(report: Report) -> str:
    """Everything but the figures."""
    blocks = [_wrap(paragraph) for paragraph in report.introduction]
    for part in report.parts:
        if isinstance(part, Table):
            blocks.append(table_as_text(part))
        elif isinstance(part, str):
            blocks.append(_wrap(part))
    return "\n\n".join(blocks) + "\n"


def table_as_text(table: Table) -> str:
    head, *body = _padded([[*map(one_line, row)] for row in (table.headings, *table.rows)], table)
    rule = ["-" * _width(cell) for cell in head]
    lines = ["  ".join(row).rstrip() for row in (head, rule, *body)]
    return "\n".join([_wrap(table.title), *lines, *map(_wrap, table.notes)])


def table_as_markdown(table: Table) -> str:
    head, *body = _padded([[*map(_markdown, row)] for row in (table.headings, *table.rows)], table)
    dashes = ["-" * max(_width(cell) - 1, 2) for cell in head]
    rule = [f":{d}" if n < table.text_columns else f"{d}:" for n, d in enumerate(dashes)]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))
    return "\n\n".join([f"**{_markdown(table.title)}**", grid, *map(_markdown, table.notes)]) + "\n"


def _markdown(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", one_line(text))


def _wrap(text: str) -> str:
    return textwrap.fill(
        one_line(text), _PARAGRAPH_WIDTH, break_long_words=False, break_on_hyphens=False
    )


def _padded(rows: Sequence[Sequence[str]], table: Table) -> list[list[str]]:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def pad(column: int, cell: str) -> str:
        space = " " * (widths[column] - _width(cell))
        return cell + space if column < table.text_columns else space + cell

    return [[pad(column, cell) for column, cell in enumerate(row)] for row in rows]


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text)
