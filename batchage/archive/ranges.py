"""An object as a file, read by ranges.

A range stays at hand while it is among the latest, or while whoever fetched it ahead holds it. So
the code that reads never knows of the threads that fetch ahead.
"""

import io
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from itertools import takewhile
from typing import IO, Any
from weakref import WeakValueDictionary

from batchage.archive.buckets import Object, read_range
from batchage.reasons import NotScored

BLOCK = 2**16  # it holds nearly any header
LARGEST_RANGE = 2**24
KEPT_BYTES = 2 * LARGEST_RANGE
_GROWTH = 4  # of the ranges, while a file is read straight on


class Range(Future[memoryview]):
    """Whole blocks of an object, which one request has fetched or is fetching."""

    def __init__(self, start: int, end: int) -> None:
        super().__init__()
        self.start, self.end = start, end


_ranges: WeakValueDictionary[tuple[Object, int], Range] = WeakValueDictionary()  # by each block
_latest: deque[Range] = deque()
_latest_bytes = 0
_lock = threading.Lock()


def open_object(item: Object) -> IO[bytes]:
    """Open an object. A failed read raises `NotScored`: parsers take an OSError for damage."""
    return io.BufferedReader(_Reader(item))


def fetch(item: Object, start: int, end: int) -> list[Range]:
    """Return the ranges that hold these bytes. A failure is left for the reader to meet."""
    start, held = max(start, 0), []
    with suppress(NotScored):
        while start < min(end, item.size):
            held.append(_range_at(item, start, end))
            start = held[-1].end
    return held


def _range_at(item: Object, place: int, end: int) -> Range:
    """The one at hand, once it has come; or else a new one, as far as `end` at most."""
    first, missing = place - place % BLOCK, []
    with _lock:
        if not (found := _ranges.get((item, first))):
            starts = range(first, min(end, item.size, first + LARGEST_RANGE), BLOCK)
            missing = [*takewhile(lambda key: key not in _ranges, ((item, n) for n in starts))]
            found = Range(first, min(missing[-1][1] + BLOCK, item.size))
            _ranges.update(dict.fromkeys(missing, found))
            _keep(found)
    if missing:
        try:
            found.set_result(read_range(item, found.start, found.end))
        except BaseException as error:
            with _lock:
                for key in missing:
                    del _ranges[key]
            found.set_exception(error)
    found.result()
    return found


def _keep(new: Range) -> None:
    global _latest_bytes
    _latest.append(new)
    _latest_bytes += max(new.end - new.start, BLOCK)
    while _latest_bytes > KEPT_BYTES:
        oldest = _latest.popleft()
        _latest_bytes -= max(oldest.end - oldest.start, BLOCK)


class _Reader(io.RawIOBase):
    def __init__(self, item: Object) -> None:
        self._item, self._place = item, 0
        self._straight = 0  # bytes read since the last jump

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._place >= self._item.size or not len(buffer):
            return 0
        end = self._place + max(len(buffer), _GROWTH * self._straight)
        found = _range_at(self._item, self._place, end)
        content = found.result()[self._place - found.start :][: len(buffer)]
        buffer[: len(content)] = content
        self._place += len(content)
        self._straight += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        place = offset + (0, self._place, self._item.size)[whence]
        if place < 0:
            raise OSError("Before the start of the object.")  # as zipfile expects of a short file
        if abs(place - self._place) > BLOCK:
            self._straight = 0
        self._place = place
        return place
