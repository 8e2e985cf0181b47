"""One file to its header columns and, if it is a radiograph, its film.

No fault of the file is raised: it becomes the row's reason.
"""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from typing import IO, Any, NamedTuple

import numpy as np
from pydicom import Dataset

from batchage.archive import dicom, fingerprint, packed, picture, shrink
from batchage.archive.colour import as_grey
from batchage.archive.decode import decode, fits_in_memory
from batchage.archive.drawings import require_undrawn
from batchage.archive.entry import Entry
from batchage.archive.greyscale import to_film, to_grey
from batchage.archive.hash_lengths import EARLIER_DIGITS
from batchage.archive.header import (
    RADIOGRAPHY,
    header_columns,
    is_plainly_other,
    require_radiograph,
)
from batchage.archive.limits import MAX_FILE_BYTES, MAX_PIXELS, MIN_SIDE, require_memory
from batchage.archive.preview import Preview, preview_of
from batchage.archive.quiet import QUIET
from batchage.archive.reduced import decode_coarsest, decode_reduced
from batchage.archive.tags import code, numbers
from batchage.archive.wavelet import ReducedImage
from batchage.arrays import Array, Film
from batchage.reasons import NotScored, from_os_error

_IMAGE_SUFFIXES = (".dcm", ".dicom", ".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
_SIDE_OF_HUGE_IMAGES = 1000  # at least, where memory rules out a whole decode


@dataclass
class Reading:
    """`columns` has a status unless the file is a radiograph that awaits scoring."""

    columns: dict[str, Any] = field(default_factory=dict)
    film: Film | None = None
    reduced: bool = False  # decoded at reduced size
    real_pixels: int = 0  # fewer than the film has, where it was enlarged


class _Wanted(NamedTuple):
    pixels: bool
    side: int
    dates: tuple[date, date] | None = None
    earlier_hash: bool = False
    whole: bool = False
    preview: Preview | None = None
    as_it_is: bool = False


def read(
    entry: Entry,
    *,
    pixels: bool = True,
    side: int = 560,
    like_hash: str | None = None,
    whole: bool = False,
    preview: Preview | None = None,
    as_it_is: bool = False,
) -> Reading:
    """The film has at most about `side` squared pixels; a smaller image keeps its size.

    `like_hash` is a stored `pixel_hash`; the reading's is then of the same kind.
    `whole` rules out decoding at reduced size, and leaves the hash as it is.
    `preview` is shown a small image before the costly steps, and returns False if it is no hand.
    `as_it_is` gives the film whatever its colours and drawings, for a person to look at.
    """
    earlier = len(like_hash or "") == EARLIER_DIGITS
    wanted = _Wanted(pixels, side, None, earlier, whole or as_it_is, preview, as_it_is)
    return _read(entry, wanted)


def read_within(
    entry: Entry,
    dates: tuple[date, date] | None,
    *,
    pixels: bool,
    side: int = 560,
    whole: bool = False,
    preview: Preview | None = None,
) -> Reading | None:
    """None for a file outside the study dates. An unreadable one may lie within them."""
    dates = None if entry.has_row else dates
    reading = _read(entry, _Wanted(pixels, side, dates, whole=whole, preview=preview))
    return reading if _lies_within(reading, dates) else None


def read_image(
    image: Dataset | Array, *, side: int = 560, whole: bool = False, preview: Preview | None = None
) -> Reading:
    """Like `read`, for a data set or for an array, which is read as a PNG of those values would be.

    The columns lack only `path`, `file_size` and `file_stamp`. The image is left as it was.
    """
    reading, wanted = Reading(), _Wanted(True, side, whole=whole, preview=preview)
    with _faults_into(reading):
        if isinstance(image, Dataset):
            dataset = dicom.with_file_meta(image)
            _read_header(reading, dataset)
            _read_pixels(reading, dataset, wanted)
        else:
            pixels = picture.as_stored(np.asarray(image))
            _require_size(reading, pixels.shape[0], pixels.shape[1], 1)
            _add_whole(reading, pixels, Dataset(), wanted)
    return reading


def _lies_within(reading: Reading, dates: tuple[date, date] | None) -> bool:
    if not dates:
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
    start = stored_start = file.read(dicom.START_BYTES)
    content = packed.unpacked(file, start)
    if content is not file:
        start = content.read(dicom.START_BYTES)
    if not start:
        raise NotScored("empty", "The file is empty.")
    packed.refuse_container(start, entry.path)
    is_dicom = dicom.looks_like_dicom(start)
    if not (is_dicom or picture.looks_like_picture(start)):
        picture.refuse_other_picture(start)
        if _named_like_an_image(entry) or not any(start[:132]):
            raise NotScored("corrupt", "The file does not begin as DICOM or picture files do.")
        raise NotScored("not_an_image", "Not a DICOM, PNG, JPEG, WebP, TIFF or BMP file.")
    if entry.members:
        _require_file_size(entry)  # seeking in a zip member inflates it
    if content is not file:
        content = packed.in_memory(content)
    if is_dicom:
        parser = dicom.Parser(content, start)
        if not is_plainly_other(parser.dataset):
            parser.add_header()
        _read_header(reading, parser.dataset)
        if packed.is_orthanc(stored_start) and not parser.has_pixels:
            raise NotScored(
                "not_an_image", "The copy of a header that Orthanc keeps beside a file."
            )
        if _wants_pixels(reading, entry, wanted):
            require_memory(entry.size)
            parser.add_pixels()
            _reach_end(entry, file)
            _read_pixels(reading, parser.dataset, wanted)
    else:
        if entry.members and content is file:
            content = packed.in_memory(file)
        image = picture.open_picture(content)
        _require_size(reading, image.height, image.width, picture.bytes_a_pixel(image))
        if _wants_pixels(reading, entry, wanted):
            _add_whole(reading, picture.decode_picture(image, content), Dataset(), wanted)


def _wants_pixels(reading: Reading, entry: Entry, wanted: _Wanted) -> bool:
    _require_file_size(entry)
    return wanted.pixels and _lies_within(reading, wanted.dates)


def _reach_end(entry: Entry, file: IO[bytes]) -> None:
    """A zip checks a member's CRC there."""
    while entry.members and file.read(2**20):
        pass


def _read_header(reading: Reading, dataset: Dataset) -> None:
    reading.columns |= header_columns(dataset)
    require_radiograph(dataset)
    rows, columns, samples, bits = (
        int(max(numbers(dataset, keyword), default=0))
        for keyword in ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated")
    )
    if not (rows and columns):
        raise NotScored("corrupt", "The header does not give the image's size.")
    is_palette = code(dataset, "PhotometricInterpretation") == "PALETTE COLOR"
    copies = 2  # as stored, and without spare bits
    _require_size(reading, rows, columns, copies * (6 if is_palette else samples * bits // 8))


def _read_pixels(reading: Reading, dataset: Dataset, wanted: _Wanted) -> None:
    if code(dataset, "BodyPartExamined") == "HAND":  # the full search will be needed anyway
        wanted = wanted._replace(preview=None)
    if wanted.preview and (coarse := decode_coarsest(dataset)):
        _require_hand(wanted.preview, coarse.values, dataset)
        wanted = wanted._replace(preview=None)
    stored = (dataset.Rows, dataset.Columns)
    reduced = None if wanted.earlier_hash else decode_reduced(dataset)
    shape = shrink.film_shape(stored, dataset, wanted.side)
    source = reduced
    if not reduced or wanted.whole or not shrink.is_enough(reduced, shape):
        source = None if fits_in_memory(dataset) else decode_coarsest(dataset, _SIDE_OF_HUGE_IMAGES)
    if not source:
        _add_whole(reading, decode(dataset), dataset, wanted, reduced)
        return
    film, flags = to_grey(shrink.resample(source, stored, shape), dataset)
    if not wanted.as_it_is:
        require_undrawn(film, dataset)
    pixel_hash = fingerprint.of_reduced((reduced or source).values)
    _add_film(reading, film, flags, pixel_hash, source.values.size)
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
    film, flags = to_film(grey, dataset, wanted.side)
    if not wanted.as_it_is:
        require_undrawn(film, dataset)
    if reduced:  # a lossy frame's reduced image cannot be computed from its pixels
        pixel_hash = fingerprint.of_reduced(reduced.values)
    elif wanted.earlier_hash:
        pixel_hash = fingerprint.earlier(pixels)
    else:
        pixel_hash = fingerprint.of_pixels(pixels, dataset)
    _add_film(reading, film, flags, pixel_hash, grey.size)


def _add_film(reading: Reading, film: Film, flags: list[str], pixel_hash: str, size: int) -> None:
    reading.film, reading.real_pixels = film, min(size, film.size)
    reading.columns |= {"flags": reading.columns.get("flags", []) + flags, "pixel_hash": pixel_hash}


def _require_hand(preview: Preview, grey: Array, dataset: Dataset) -> None:
    small = preview_of(grey, dataset)
    try:
        wanted = small.min() == small.max() or preview(small)  # a blank image has its own reason
    except Exception as error:
        raise _PreviewError from error
    if not wanted:
        raise NotScored("no_hand", "No hand was found.")


def _named_like_an_image(entry: Entry) -> bool:
    name = entry.path.rpartition("/")[2].lower()
    return name.endswith(_IMAGE_SUFFIXES) and not name.startswith("._")  # macOS side files


def _require_file_size(entry: Entry) -> None:
    if entry.size > MAX_FILE_BYTES:
        raise NotScored("too_large", "The file is larger than 512 MiB.")


def _require_size(reading: Reading, rows: int, columns: int, bytes_a_pixel: int) -> None:
    reading.columns |= {"image_width": int(columns), "image_height": int(rows)}
    if rows * columns > MAX_PIXELS:
        raise NotScored("too_large", "The image has more than 100 million pixels.")
    require_memory(rows * columns * bytes_a_pixel)
    if min(rows, columns) < MIN_SIDE:
        reason = "too_small" if reading.columns.get("modality") in RADIOGRAPHY else "thumbnail"
        raise NotScored(reason, f"A side of the image is under {MIN_SIDE} pixels.")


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
