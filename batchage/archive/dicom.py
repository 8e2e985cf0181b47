"""Parse a DICOM file once and no further than needed, with or without preamble and file meta.

Values are read so that a malformed one is missing, and never costs the row.
"""

import copy
import io
import logging
import re
import threading
import warnings
import zlib
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from datetime import date
from typing import IO, Any, BinaryIO, cast

from pydicom import Dataset, FileMetaDataset, uid
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement
from pydicom.filereader import data_element_generator, read_dataset
from pydicom.multival import MultiValue
from pydicom.sequence import Sequence

from batchage.archive import limits
from batchage.reasons import NotScored

_PREAMBLE, _PREFIX = 132, b"DICM"
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
_AFTER_IDENTIFIERS = range(0x0020000E, 2**32)  # all that a skipped file's row shows comes before
_DIRECTORY_RECORDS = 0x00041220  # of a DICOMDIR
_PIXELS = (0x7FE00008, 0x7FE00009, 0x7FE00010)
_UNDEFINED_LENGTH = 0xFFFFFFFF

_PLACEHOLDER_DATES = {date(1970, 1, 1), date(1901, 1, 1)}
_LONGEST_VALUE = 2**20  # bytes: several look-up tables, but not millions of items to parse
# The longest value that the standard allows. A damaged length makes an element swallow its
# neighbours, and the patient's name may be among them.
_LONGEST_TEXT = 64
_TEXT_VRS = {None, "AS", "CS", "DA", "LO", "SH", "UI"}
_PLAIN_TEXT = re.compile(rb"[ -\[\]-~]*\0?")  # printable ASCII, and one value


def value(dataset: Dataset, keyword: str) -> Any:
    """Return an element's value as pydicom gives it, or None if it is missing or malformed."""
    raw = dataset.get_item(keyword_dict[keyword], keep_deferred=True)
    if raw is None or (isinstance(raw, RawDataElement) and len(raw.value or b"") > _LONGEST_VALUE):
        return None
    try:
        return dataset.get(keyword)
    except Exception:  # pydicom converts on access, and fails in many ways
        return None


def text(dataset: Dataset, keyword: str) -> str | None:
    """Return an element's text without padding, or None if it has none or an overlong one."""
    found = _plain_text(dataset, keyword) or value(dataset, keyword)
    if isinstance(found, MultiValue):
        found = "\\".join(map(str, found))
    if not isinstance(found, str):
        return None
    found = found.strip(" \0")
    if len(found) > _LONGEST_TEXT or "\0" in found:
        return None
    return found.encode("utf-8", "replace").decode() or None


def _plain_text(dataset: Dataset, keyword: str) -> str | None:
    """The usual case, at a tenth of the cost of pydicom's conversion."""
    raw = dataset.get_item(keyword_dict[keyword], keep_deferred=True)
    if isinstance(raw, RawDataElement) and raw.VR in _TEXT_VRS and raw.value:
        return raw.value.decode() if _PLAIN_TEXT.fullmatch(raw.value) else None
    return None


def code(dataset: Dataset, keyword: str) -> str | None:
    """Return `text` in capitals."""
    return (text(dataset, keyword) or "").upper() or None


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    """Return an element's numbers; none if it is missing or malformed."""
    found = value(dataset, keyword)
    try:
        return [float(n) for n in (found if isinstance(found, MultiValue | list) else [found])]
    except (TypeError, ValueError):
        return []


def items(dataset: Dataset, *keywords: str) -> list[Dataset]:
    """Return the items of a sequence, or with more keywords, of the sequences inside them."""
    found = [dataset]
    for keyword in keywords:
        sequences = (value(holder, keyword) for holder in found)
        found = [item for each in sequences if isinstance(each, Sequence) for item in each]
    return found


def stored_range(dataset: Dataset, word_bytes: int) -> tuple[int, int]:
    """Return the least and the greatest value that the header allows a pixel."""
    bits = min(dataset.get("BitsStored") or 8 * word_bytes, 8 * word_bytes)
    lowest = -(2 ** (bits - 1)) if dataset.get("PixelRepresentation") == 1 else 0
    return lowest, lowest + 2**bits - 1


def date_of(dataset: Dataset, keyword: str) -> date | None:
    """Return a date, or None if it is missing or a placeholder for a removed one."""
    try:
        found = date.fromisoformat(re.sub(r"[-./]", "", text(dataset, keyword) or ""))
    except ValueError:
        return None
    return found if 1900 < found.year < 2200 and found not in _PLACEHOLDER_DATES else None


def looks_like_dicom(start: bytes) -> bool:
    """Return whether a file's first bytes are those of DICOM, with or without a preamble."""
    return has_preamble(start) or start.startswith((*_FIRST_GROUPS, _PREFIX))


def has_preamble(start: bytes) -> bool:
    """Return whether a file's first bytes hold DICOM's preamble and prefix."""
    return start[128:_PREAMBLE] == _PREFIX


def with_file_meta(dataset: Dataset) -> Dataset:
    """Return the data set, or a copy with empty file meta if it was made without any."""
    if getattr(dataset, "file_meta", None) is None:
        dataset = copy.copy(dataset)
        dataset.file_meta = FileMetaDataset()
    return dataset


def is_big_endian(dataset: Dataset) -> bool:
    """Return the byte order in which it was parsed, or else that of its transfer syntax."""
    if (little := dataset.original_encoding[1]) is not None:
        return not little
    return text(dataset.file_meta, "TransferSyntaxUID") == uid.ExplicitVRBigEndian


def is_monochrome(dataset: Dataset) -> bool:
    """Return whether the pixels are greys, and not colours or places in a palette."""
    return code(dataset, "PhotometricInterpretation") in ("MONOCHROME1", "MONOCHROME2")


def inflated(file: IO[bytes], window_bits: int) -> IO[bytes]:
    """Return the rest of the file, inflated. `window_bits` is zlib's name for the wrapping."""
    inflater, content = zlib.decompressobj(window_bits), io.BytesIO()
    while not inflater.eof and (block := file.read(2**15)):
        content.write(inflater.decompress(block))
        limits.require_file_size(content.tell())
    if not inflater.eof:
        raise NotScored("truncated", "The deflated data is incomplete.")
    content.seek(0)
    return content


class Parser:
    """`dataset` begins with the identifiers, and grows by `add_header` and then `add_pixels`."""

    def __init__(self, file: IO[bytes], start: bytes) -> None:
        prefix = len(_PREFIX) if start.startswith(_PREFIX) else 0  # some drop only the preamble
        self._metered = _Metered(file, _PREAMBLE if has_preamble(start) else prefix)
        self._stream = cast(BinaryIO, self._metered)
        self._stops: Container[int] = _AFTER_IDENTIFIERS
        self._paused = False
        self._length = self._end = 0  # of the element at which it paused, and of the last one read
        with self._explained():
            meta = self._read_group(2, implicit=False)
            deflated = text(meta, "TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
            if deflated and self._peek()[:2] != b"\x08\x00":  # pydicom would not limit this
                self._metered.read_from(inflated(file, -zlib.MAX_WBITS), 0)
            else:
                self._read_group(0, implicit=True)  # the network command, which some stores keep
            # The first element shows the encoding, whatever the transfer syntax claims.
            first = self._peek()
            self._little, self._implicit = first[0] >= first[1], not first[4:6].isalpha()
            self.dataset = read_dataset(
                self._stream,
                self._implicit,
                self._little,
                stop_when=self._stop,
                defer_size=_LONGEST_VALUE,
            )
        self.dataset.file_meta = FileMetaDataset(meta)

    @property
    def has_pixels(self) -> bool:
        """After `add_header`: whether an element of pixels follows."""
        return self._paused

    @property
    def has_only_icon(self) -> bool:
        """After `add_header`: whether the file is whole, and an icon is its only picture."""
        if "IconImageSequence" not in self.dataset:
            return False
        return self._length == 0 if self._paused else self.spare_bytes() == 0

    def spare_bytes(self) -> int:
        """After `add_header` of a file without pixels: the bytes after its last element.

        The number is negative if the file ends inside that element.
        """
        return self._metered.seek(0, io.SEEK_END) - self._end

    def add_header(self) -> None:
        """Read on as far as the pixels, leaving out private elements."""
        if self._paused:
            self._stops, self._paused = _PIXELS, False
            characters = self.dataset.original_character_set
            with self._explained():
                for element in data_element_generator(
                    self._stream,
                    self._implicit,
                    self._little,
                    self._stop,
                    _LONGEST_VALUE,
                    characters,
                ):
                    if not element.tag.is_private:
                        self.dataset[element.tag] = element
                    if isinstance(element, RawDataElement) and element.length != _UNDEFINED_LENGTH:
                        self._end = element.value_tell + element.length
                    else:
                        self._end = self._metered.tell()

    def add_pixels(self) -> None:
        """After `add_header`: read the element of pixels, if there is one."""
        if self._paused:
            with self._explained():
                element = next(data_element_generator(self._stream, self._implicit, self._little))
            self.dataset[element.tag] = element

    def _read_group(self, group: int, implicit: bool) -> Dataset:
        if self._peek()[:2] != bytes([group, 0]):
            return Dataset()
        return read_dataset(self._stream, implicit, True, stop_when=lambda t, *_: t.group != group)

    def _stop(self, tag: int, vr: str | None, length: int) -> bool:
        if (number := int(tag)) not in self._stops:
            return number == _DIRECTORY_RECORDS
        self._paused, self._implicit, self._length = True, vr is None, length
        return True

    def _peek(self) -> bytes:
        first = self._metered.read(8)
        self._metered.seek(-len(first), io.SEEK_CUR)
        return first

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """pydicom turns some errors of the stream into others, and swallows some."""
        try:
            yield
        except (NotScored, MemoryError, EOFError):
            raise
        except Exception:
            if self._metered.error:
                raise self._metered.error from None
            if self._metered.ran_out:
                raise EOFError from None
            raise NotScored("corrupt", "The DICOM header is damaged.") from None


class _Metered:
    """Bounds the number of elements, since pydicom builds every item of a sequence that it passes.

    It also knows its place, which pydicom asks at each element, and a file would ask the system.
    """

    def __init__(self, file: IO[bytes], place: int) -> None:
        self._reads, self.ran_out = 0, False
        self.error: Exception | None = None
        self.read_from(file, place)

    def read_from(self, file: IO[bytes], place: int) -> None:
        self._file, self._place = file, file.seek(place)

    def read(self, size: int) -> bytes:
        self._reads += 1
        try:
            if self._reads > limits.MAX_HEADER_READS:
                raise NotScored("too_large", "The file has far more elements than an image needs.")
            content = self._file.read(size)
        except Exception as error:
            self.error = error
            raise
        self._place += len(content)
        self.ran_out = len(content) < size
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = self._file.seek(offset, whence)
        return self._place

    def tell(self) -> int:
        return self._place


class _Quiet:
    """Silences pydicom, whose complaints quote header values, for as long as any thread reads."""

    def __init__(self) -> None:
        self._lock, self._readers, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._readers += 1
            if self._readers == 1:
                logger, refuse = logging.getLogger("pydicom"), lambda _: False
                logger.addFilter(refuse)
                self._undo.callback(logger.removeFilter, refuse)
                self._undo.enter_context(warnings.catch_warnings(action="ignore"))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                self._undo.close()


QUIET = _Quiet()
