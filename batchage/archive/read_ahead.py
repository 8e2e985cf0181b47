"""Fetch the next objects while one is being scored, so that a worker never waits for a bucket.

Headers are small, and are fetched far ahead. The films among them follow as memory allows.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from batchage.archive import ranges
from batchage.archive.buckets import REQUESTS, Object
from batchage.archive.containers import stored_span
from batchage.archive.entry import START_BYTES, Entry
from batchage.archive.reader import needs_the_rest

_MOST_HEADERS = 128
_MOST_BYTES = 4 * ranges.LARGEST_RANGE  # of films


class _Header(NamedTuple):
    held: list[ranges.Range]
    wanted: range = range(0)  # the bytes to fetch next


@dataclass
class _Begun:
    header: Future[_Header]
    rest: Future[list[ranges.Range]] | None = None

    @property
    def wanted(self) -> range:
        """Waits for the header. Whatever failed there fails again in the reader."""
        return range(0) if self.header.exception() else self.header.result().wanted


class ReadAhead:
    """Fetches each object's header, and the rest only if that shows a film within `dates`."""

    def __init__(self, dates: tuple[date, date] | None) -> None:
        self._dates = dates
        self._begun: dict[Entry, _Begun] = {}  # files that are handed back mostly come again

    def of(self, entries: Sequence[Entry], *, pixels: bool) -> Iterator[Entry]:
        """Yield the entries, each once its bytes have come. Files on disk pass straight through."""
        for entry in self._begun.keys() - set(entries[: _MOST_HEADERS + 1]):
            self._begun.pop(entry).header.cancel()
        objects = [e for e in entries if isinstance(e.file, Object) and not e.fault]
        number = headers = films = size = 0  # places in `objects`, and the films' bytes
        for entry in entries:
            if number < len(objects) and entry is objects[number]:
                for later in objects[headers : number + _MOST_HEADERS]:
                    if later not in self._begun:
                        self._begun[later] = _Begun(REQUESTS.submit(self._header, later, pixels))
                    headers += 1
                current = self._begun[entry]
                size -= len(current.wanted)
                while films < headers and self._fits(objects[films], size):
                    size += self._fetch_rest(objects[films])
                    films += 1
                if current.rest:
                    current.rest.exception()
                del self._begun[entry]
                number += 1
            yield entry

    def _fits(self, entry: Entry, size: int) -> bool:
        begun = self._begun[entry]
        return begun.header.done() and size + len(begun.wanted) <= _MOST_BYTES

    def _fetch_rest(self, entry: Entry) -> int:
        begun, item = self._begun[entry], entry.file
        assert isinstance(item, Object)
        if (wanted := begun.wanted) and not begun.rest:
            begun.rest = REQUESTS.submit(ranges.fetch, item, wanted.start, wanted.stop)
        return len(wanted)

    def _header(self, entry: Entry, pixels: bool) -> _Header:
        item = entry.file
        assert isinstance(item, Object)
        start, end = stored_span(item, entry.members) or (0, 0)
        held = ranges.fetch(item, start, min(end, start + ranges.BLOCK))
        if pixels and end - start > ranges.BLOCK:
            with entry.open() as file:
                first = file.read(START_BYTES)
            if needs_the_rest(first, None if entry.has_row else self._dates):
                return _Header(held, range(start, min(end, start + ranges.LARGEST_RANGE)))
        return _Header(held)
