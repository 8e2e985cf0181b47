"""One file to its header columns and, if it is a radiograph, its film.

No fault of the file is raised: it becomes the row's reason.
"""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from typing import IO, Any, NamedTuple

import numpy as np
from pydicom import Dataset

from batchage.archive import dicom, greyscale, header, limits, picture
from batchage.archive.containers import unpacking
from batchage.archive.decode import decode, fits_in_memory, may_be_j2k
from batchage.archive.dicom import QUIET, code, numbers
from batchage.archive.drawings import as_grey, require_undrawn
from batchage.archive.entry import START_BYTES, Entry
from batchage.archive.fingerprint import fingerprint_of
from batchage.archive.reduced import (
    ReducedImage,
    decode_coarsest,
    decode_reduced,
    hash_of_pixels,
    hash_of_reduced,
)
from batchage.arrays import Array, Film
from batchage.reasons import NotScored, from_os_error

Preview = Callable[[Array], bool]

_IMAGE_SUFFIXES = (".dcm", ".dicom", ".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
_SIDE_OF_HUGE_IMAGES = 1000  # at least, where memory rules out a whole decode

_UNPACK = "unpack it"
# What each is, what to do with it, and where it has which mark.
_CONTAINERS = [
    ("A disc image (ISO)", "mount it", 2**15 + 1, (b"CD001", b"BEA01")),
    ("A raw disc image (BIN)", "convert it to ISO", 0, (b"\0" + b"\xff" * 10 + b"\0\0\x02",)),
    ("A SquashFS image", "mount it", 0, (b"hsqs",)),
    ("A cpio archive", _UNPACK, 0, (b"070701", b"070702", b"070707")),
    ("An lzip or LZMA file", _UNPACK, 0, (b"LZIP\x01", b"\x5d\0\0\x80\0")),
    ("A 7z archive", _UNPACK, 0, (b"7z\xbc\xaf",)),
    ("A RAR archive", _UNPACK, 0, (b"Rar!\x1a",)),
    ("A Zstandard file", _UNPACK, 0, (b"\x28\xb5\x2f\xfd",)),
    ("An LZ4 file", _UNPACK, 0, (b"\x04\x22\x4d\x18",)),
    ("A file made by compress", _UNPACK, 0, (b"\x1f\x9d",)),
    ("A file that was compressed twice", _UNPACK, 0, (b"\x1f\x8b\x08", b"\xfd7zXZ")),
    ("A zip", "end its name in .zip, or unpack it", 0, (b"PK\x03\x04", b"PK\x07\x08")),
    ("A tar file", "end its name in .tar, or unpack it", 257, (b"ustar\0", b"ustar ")),
]
# Zips by format, which lie on every patient's CD or share.
_DOCUMENTS = (".docx", ".xlsx", ".xlsm", ".pptx", ".odt", ".ods", ".odp", ".jar", ".npz")
_MULTIPART = re.compile(
    rb"(^|\n)--\S+\r?\n([\w-]+:.*\n)*?content-type: *(application/(dicom|octet)|image/)", re.I
)


@dataclass
class Reading:
    """What a file gave. `columns` has a status unless it is a radiograph that awaits scoring."""

    columns: dict[str, Any] = field(default_factory=dict)
    film: Film | None = None
    reduced: bool = False  # decoded at reduced size
    real_pixels: int = 0  # fewer than the film has, where it was enlarged


class _Wanted(NamedTuple):
    pixels: bool
    side: int
    whole: bool
    preview: Preview | None
    dates: tuple[date, date] | None = None
    as_it_is: bool = False


def read(
    entry: Entry,
    *,
    pixels: bool = True,
    side: int = 560,
    whole: bool = False,
    preview: Preview | None = None,
    as_it_is: bool = False,
) -> Reading:
    """Return a file's columns and, with `pixels`, its film of at most about `side` squared pixels.

    `whole` rules out decoding at reduced size, and leaves the hash as it is.
    `preview` is shown a small image before the costly steps, and returns False if it is no hand.
    `as_it_is` gives the film whatever its colours and drawings, for a person to look at.
    """
    return _read(entry, _Wanted(pixels, side, whole or as_it_is, preview, as_it_is=as_it_is))


def read_within(
    entry: Entry,
    dates: tuple[date, date] | None,
    *,
    pixels: bool,
    side: int = 560,
    whole: bool = False,
    preview: Preview | None = None,
) -> Reading | None:
    """As `read`, but return None for a file outside the study dates.

    An unreadable file may lie within them, and a rejection note may speak of a film that does.
    """
    dates = None if entry.has_row else dates
    reading = _read(entry, _Wanted(pixels, side, whole, preview, dates))
    return reading if _lies_within(reading, dates) else None


def read_image(
    image: Dataset | Array, *, side: int = 560, whole: bool = False, preview: Preview | None = None
) -> Reading:
    """As `read`, for a data set, or an array that is read as a PNG of those values would be.

    The columns lack only `path` and those that begin with `file_`. The image is left as it was.
    """
    reading, wanted = Reading(), _Wanted(True, side, whole, preview)
    with _faults_into(reading):
        if isinstance(image, Dataset):
            dataset = dicom.with_file_meta(image)
            only_icon = "IconImageSequence" in dataset and not dataset.get("PixelData")
            _add_header(reading, dataset, only_icon=only_icon)
            _add_pixels(reading, dataset, wanted)
        else:
            pixels = picture.as_stored(np.asarray(image))
            _require_size(reading, pixels.shape[0], pixels.shape[1], 1)
            _add_whole(reading, pixels, Dataset(), wanted)
    return reading


def read_header(entry: Entry) -> Dataset:
    """Return a DICOM file's header up to its pixels, with values unconverted. Raise `NotScored`."""
    try:
        with QUIET, entry.open() as file:
            content, start = _open_image(entry, file, file.read(START_BYTES))
            if not dicom.looks_like_dicom(start):
                raise NotScored("not_an_image", "Not a DICOM file.")
            parser = dicom.Parser(content, start)
            parser.add_header()
    except Exception as error:
        raise _explain(error, Reading()) from None
    return parser.dataset


def needs_the_rest(start: bytes, dates: tuple[date, date] | None) -> bool:
    """Return whether `read_within` is likely to want all of a file that begins so."""
    if not dicom.looks_like_dicom(start):
        is_packed = _is_orthanc(start) or unpacking(file := io.BytesIO(start)) is not file
        return is_packed or (picture.looks_like_picture(start) and not dates)
    with _faults_into(reading := Reading()):
        _parse_header(reading, io.BytesIO(start), start, from_orthanc=False)
    # An error may only mean that the header is longer.
    return reading.columns.get("status") in (None, "error") and _lies_within(reading, dates)


def stored_pixels(entry: Entry) -> Array | None:
    """Return a radiograph's pixels as they are stored, decoded whole; None if it gives none."""
    if "status" not in read(entry, pixels=False).columns:
        with suppress(Exception), QUIET, entry.open() as file:
            content, start = _open_image(entry, file, file.read(START_BYTES))
            if not dicom.looks_like_dicom(start):
                return picture.decode_picture(picture.open_picture(content), content)
            parser = dicom.Parser(content, start)
            parser.add_header()
            parser.add_pixels()
            return decode(parser.dataset)
    return None


def _lies_within(reading: Reading, dates: tuple[date, date] | None) -> bool:
    if not dates or reading.columns.get("reason") == "rejection_note":
        return True
    day = reading.columns.get("study_date")
    return bool(dates[0] <= day <= dates[1] if day else reading.columns.get("status") == "error")


def _read(entry: Entry, wanted: _Wanted) -> Reading:
    reading = Reading(entry.columns())
    if entry.fault:
        reading.columns |= entry.fault.columns()
    else:
        with _faults_into(reading), entry.open() as file:
            _read_file(reading, entry, file, wanted)
    return reading


def _read_file(reading: Reading, entry: Entry, file: IO[bytes], wanted: _Wanted) -> None:
    stored_start = file.read(START_BYTES)
    reading.columns["file_sample"] = entry.sample(stored_start)
    content, start = _open_image(entry, file, stored_start)
    parser = None
    if dicom.looks_like_dicom(start):
        parser = _parse_header(reading, content, start, from_orthanc=_is_orthanc(stored_start))
    else:
        image = picture.open_picture(content)
        _require_size(reading, image.height, image.width, picture.bytes_a_pixel(image))
        if image.format in ("JPEG", "MPO"):
            reading.columns["lossy"] = True
    limits.require_file_size(entry.size)
    if not (wanted.pixels and _lies_within(reading, wanted.dates)):
        return
    # Two pictures may begin with the same black rows.
    reading.columns["file_sample"] = entry.sample(stored_start, file)
    if parser:
        limits.require_memory(entry.size)
        parser.add_pixels()
        while entry.members and file.read(2**20):  # a zip checks a member's CRC at its end
            pass
        _add_pixels(reading, parser.dataset, wanted)
    else:
        _add_whole(reading, picture.decode_picture(image, content), Dataset(), wanted)


# What kind of file it is


def _open_image(entry: Entry, file: IO[bytes], start: bytes) -> tuple[IO[bytes], bytes]:
    """The DICOM or picture in a file, unpacked, and its first bytes. Anything else raises."""
    if _is_orthanc(start):
        file.seek(8)
        content = dicom.inflated(file, zlib.MAX_WBITS)
    else:
        content = file if dicom.has_preamble(start) else unpacking(file)
    if content is not file:
        start = content.read(START_BYTES)
    if not start:
        raise NotScored("empty", "The file is empty.")
    _refuse_container(start, entry.path)
    is_dicom = dicom.looks_like_dicom(start)
    if not (is_dicom or picture.looks_like_picture(start)):
        picture.refuse_other_picture(start)
        name = entry.path.rpartition("/")[2].lower()
        is_side_file = name.startswith("._")  # macOS leaves one beside each file
        if (name.endswith(_IMAGE_SUFFIXES) and not is_side_file) or not any(start[:132]):
            raise NotScored("corrupt", "The file does not begin as DICOM or picture files do.")
        raise NotScored("not_an_image", "Not a DICOM, PNG, JPEG, WebP, TIFF or BMP file.")
    if entry.members:
        limits.require_file_size(entry.size)  # seeking in a zip member inflates it
    if content is not file or (entry.members and not is_dicom):
        content = _in_memory(content)
    return content, start


def _is_orthanc(start: bytes) -> bool:
    """Orthanc's compressed storage: the size in eight bytes, and then a zlib stream."""
    is_zlib = start[8:9] == b"\x78" and int.from_bytes(start[8:10]) % 31 == 0
    return is_zlib and any(start[:4]) and not any(start[4:8]) and not dicom.has_preamble(start)


def _in_memory(content: IO[bytes]) -> IO[bytes]:
    """Parsers step back, and a compressed stream would start again each time."""
    if isinstance(content, io.BytesIO):
        return content
    whole = io.BytesIO()
    content.seek(0)
    while block := content.read(2**20):
        whole.write(block)
        limits.require_file_size(whole.tell())
    return whole


def _refuse_container(start: bytes, name: str) -> None:
    """It may hold films, so it must not pass as clutter."""
    if dicom.has_preamble(start) and not start.startswith((b"--", b"\r\n--")):
        return
    if start.startswith(b"PK") and name.lower().endswith(_DOCUMENTS):
        return
    for kind, advice, offset, marks in _CONTAINERS:
        if start.startswith(marks, offset):
            raise NotScored("unsupported_container", f"{kind}, which is not read; {advice}.")
    if _MULTIPART.search(start[:2048].partition(b"\0")[0]):
        detail = "A saved multipart reply or message, which is not read; save each part as a file."
        raise NotScored("unsupported_container", detail)


# Its header


def _parse_header(
    reading: Reading, content: IO[bytes], start: bytes, *, from_orthanc: bool
) -> dicom.Parser:
    parser = dicom.Parser(content, start)
    dataset = parser.dataset
    if not header.is_plainly_other(dataset) or header.is_key_object(dataset):
        parser.add_header()
    if header.is_rejection_note(dataset) and parser.spare_bytes() < 0:  # half a UID is another's
        raise NotScored("truncated", "A rejection note that ends early; it withdraws nothing.")
    _add_header(reading, dataset, only_icon=parser.has_only_icon and not from_orthanc)
    if from_orthanc and not parser.has_pixels:
        raise NotScored("not_an_image", "The copy of a header that Orthanc keeps beside a file.")
    return parser


def _add_header(reading: Reading, dataset: Dataset, *, only_icon: bool) -> None:
    reading.columns |= header.header_columns(dataset)
    if header.is_rejection_note(dataset):
        if not (withdrawn := header.withdrawn_instance_uids(dataset)):
            raise NotScored("corrupt", "A rejection note whose list of images cannot be read.")
        reading.columns["withdrawn_instance_uids"] = withdrawn
        raise NotScored("rejection_note", "A note that withdraws the images that it lists.")
    header.require_radiograph(dataset, only_icon=only_icon)
    reading.columns |= header.copy_columns(dataset)
    rows, columns, samples, bits = (
        int(max(numbers(dataset, keyword), default=0))
        for keyword in ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated")
    )
    if not (rows and columns):
        raise NotScored("corrupt", "The header does not give the image's size.")
    is_palette = code(dataset, "PhotometricInterpretation") == "PALETTE COLOR"
    copies = 2  # as stored, and without spare bits
    _require_size(reading, rows, columns, copies * (6 if is_palette else samples * bits // 8))


def _require_size(reading: Reading, rows: int, columns: int, bytes_a_pixel: int) -> None:
    reading.columns |= {"image_width": int(columns), "image_height": int(rows)}
    if rows * columns > limits.MAX_PIXELS:
        raise NotScored("too_large", "The image has more than 100 million pixels.")
    limits.require_memory(rows * columns * bytes_a_pixel)
    if min(rows, columns) < limits.MIN_SIDE:
        reason = (
            "too_small" if reading.columns.get("modality") in header.RADIOGRAPHY else "thumbnail"
        )
        raise NotScored(reason, f"A side of the image is under {limits.MIN_SIDE} pixels.")


# Its film


def _add_pixels(reading: Reading, dataset: Dataset, wanted: _Wanted) -> None:
    if code(dataset, "BodyPartExamined") == "HAND":  # the full search will be needed anyway
        wanted = wanted._replace(preview=None)
    if not may_be_j2k(dataset):
        _add_whole(reading, decode(dataset), dataset, wanted)
        return
    if wanted.preview and (coarse := decode_coarsest(dataset)):
        _require_hand(wanted.preview, coarse.values, dataset)
        wanted = wanted._replace(preview=None)
    stored = (dataset.Rows, dataset.Columns)
    reduced = decode_reduced(dataset)
    shape = greyscale.film_shape(stored, dataset, wanted.side)
    source = reduced
    if not reduced or wanted.whole or not greyscale.is_enough(reduced, shape):
        source = None if fits_in_memory(dataset) else decode_coarsest(dataset, _SIDE_OF_HUGE_IMAGES)
    if not source:
        _add_whole(reading, decode(dataset), dataset, wanted, reduced)
        return
    film, flags = greyscale.to_grey(greyscale.resample(source, stored, shape), dataset)
    if not wanted.as_it_is:
        require_undrawn(film, dataset)
    _add_film(reading, film, flags, hash_of_reduced((reduced or source).values), source.values.size)
    reading.reduced = True


def _add_whole(
    reading: Reading,
    pixels: Array,
    dataset: Dataset,
    wanted: _Wanted,
    reduced: ReducedImage | None = None,
) -> None:
    grey = as_grey(pixels, dataset, any_colour=wanted.as_it_is)
    # As decoded, since a TIFF may say that it is turned.
    reading.columns |= {"image_width": grey.shape[1], "image_height": grey.shape[0]}
    if wanted.preview:
        _require_hand(wanted.preview, grey, dataset)
    film, flags = greyscale.to_film(grey, dataset, wanted.side)
    if not wanted.as_it_is:
        require_undrawn(film, dataset)
    # A lossy frame's reduced image cannot be computed from its pixels.
    pixel_hash = hash_of_reduced(reduced.values) if reduced else hash_of_pixels(pixels, dataset)
    _add_film(reading, film, flags, pixel_hash, grey.size)


def _add_film(reading: Reading, film: Film, flags: list[str], pixel_hash: str, size: int) -> None:
    reading.film, reading.real_pixels = film, min(size, film.size)
    reading.columns |= {
        "flags": reading.columns.get("flags", []) + flags,
        "pixel_hash": pixel_hash,
        "fingerprint": fingerprint_of(film),
    }


def _require_hand(preview: Preview, grey: Array, dataset: Dataset) -> None:
    small = greyscale.preview_of(grey, dataset)
    try:
        wanted = small.min() == small.max() or preview(small)  # a blank image has its own reason
    except Exception as error:
        raise _PreviewError from error
    if not wanted:
        raise NotScored("no_hand", "No hand was found.")


# Its faults


class _PreviewError(Exception):
    """The caller's own fault, which must not be blamed on the file."""


@contextmanager
def _faults_into(reading: Reading) -> Iterator[None]:
    try:
        with QUIET:
            yield
    except _PreviewError as error:
        raise error.__cause__ or error from None
    except Exception as error:  # damaged files make parsers and codecs raise anything
        reading.columns |= _explain(error, reading).columns()


def _explain(error: Exception, reading: Reading) -> NotScored:
    """Library messages may quote the file's content, so none is kept."""
    if isinstance(error, NotScored):
        return error
    if isinstance(error, OSError) and error.errno:
        return from_os_error(error)
    if isinstance(error, MemoryError):
        return NotScored("io_error", "There was not enough memory to read the file.")
    if isinstance(error, EOFError):
        return NotScored("truncated", "The file ends early.")
    if isinstance(error, zipfile.BadZipFile):
        return NotScored("corrupt", "The file's data in the zip is damaged.")
    if "image_width" in reading.columns:
        return NotScored("corrupt", "The pixels are damaged, or the header describes them wrongly.")
    return NotScored("corrupt", "The file is damaged before its pixels begin.")
