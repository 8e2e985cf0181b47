"""A DICOM data set's stored pixel values, whatever its transfer syntax.

The pixel data's own first bytes choose the decoder, since files often name the wrong syntax. Each
kind has one decoder, so results do not depend on which pydicom plugins are installed. Frames are
checked for completeness, since several codecs fill in what is missing in silence. Where the header
is wrong about the bits that hold the picture, the pixels decide.
"""

import struct
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import as_pixel_options, convert_color_space, get_decoder

from batchage.archive import limits
from batchage.archive.dicom import code, is_big_endian, is_monochrome, numbers, text
from batchage.archive.header import LOSSY_SYNTAXES
from batchage.arrays import Array
from batchage.reasons import NotScored

_JPEG_START = b"\xff\xd8"
J2K_START = b"\xff\x4f\xff\x51"
JP2_START = b"\0\0\0\x0cjP  "
_END = b"\xff\xd9"
_START_OF_TILE = b"\xff\x90"
_START_OF_SCAN = 0xDA
_BASELINE, _EXTENDED, _PROGRESSIVE, _JPEG_LOSSLESS, _JPEG_LS = 0xC0, 0xC1, 0xC2, 0xC3, 0xF7
_ITEM = b"\xfe\xff\x00\xe0"
_JPEG_XL_STARTS = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_JPEG_XL = [f"1.2.840.10008.1.2.4.{number}" for number in (110, 111, 112)]
_ENCAPSULATED = {
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
    *_JPEG_XL,
    uid.RLELossless,
}
_STRIP = 256  # rows
_BEFORE_A_FRAME = 2**12  # bytes, far more than one frame's table of offsets
_FRAME_COPIES = 4  # the data set's, the joined fragments, the checked stream and the decoder's
_PROBE_ROWS = 64
_RINGING = 1.25  # of the stored range


def decode(dataset: Dataset) -> Array:
    """Return the pixels as rows x columns, with a last axis of RGB for colour."""
    syntax, frame = text(dataset.file_meta, "TransferSyntaxUID"), compressed_frame(dataset)
    if frame is not None:
        limits.require_memory(_bytes_to_decode(frame, dataset))
        pixels = _decode_frame(frame, dataset, syntax)
    elif syntax in _ENCAPSULATED and _ends_early(dataset):
        raise _wrong_syntax()
    else:
        pixels = _decode_uncompressed(dataset)
    if pixels.ndim == 3 and pixels.shape[1:] == (dataset.Rows, dataset.Columns):
        pixels = np.moveaxis(pixels, 0, -1)
    _require_shape(pixels.shape[:2], dataset)
    if pixels.dtype.kind not in "iu":
        raise _not_integers()
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    if frame and frame.startswith((J2K_START, JP2_START)):
        coded = j2k_header(frame[frame.index(J2K_START) :][:64])
        if coded.signed != (dataset.get("PixelRepresentation") == 1):
            return _with_smoother_sign(pixels, dataset, lossy=syntax in LOSSY_SYNTAXES)
    pixels = _stored_bits_only(pixels, dataset, lossy=syntax in LOSSY_SYNTAXES)
    return _as_rgb(pixels, dataset) if pixels.ndim == 3 else pixels


def fits_in_memory(dataset: Dataset) -> bool:
    """Return whether `decode` stays within the limit on memory."""
    frame = compressed_frame(dataset)
    return frame is None or _bytes_to_decode(frame, dataset) <= limits.MAX_READING_BYTES


def _bytes_to_decode(frame: bytes, dataset: Dataset) -> int:
    samples = dataset.Rows * dataset.Columns * (dataset.get("SamplesPerPixel") or 1)
    width = (dataset.get("BitsAllocated") or 16) // 8
    if frame.startswith((J2K_START, JP2_START, *_JPEG_XL_STARTS)):  # these work in 32 bits
        return int(samples * (4 + width) + _FRAME_COPIES * len(frame))
    return int(samples * 2 * width + (_FRAME_COPIES - 1) * len(frame))


def compressed_frame(dataset: Dataset) -> bytes | None:
    """Return the first frame, or None if the pixels are not compressed."""
    if "FloatPixelData" in dataset or "DoubleFloatPixelData" in dataset:
        raise _not_integers()
    if not (content := dataset.get("PixelData")):
        raise NotScored("truncated", "The file ends before its pixels are complete.")
    if content[:4] == _ITEM:
        limits.require_memory(_FRAME_COPIES * len(content))
        return next(generate_frames(content, number_of_frames=1))
    if content[:4] == J2K_START or content[:3] == _JPEG_START + b"\xff":
        return bytes(content) if _ends_early(dataset) else None  # compressed, but not in items
    return None


def _decode_frame(frame: bytes, dataset: Dataset, syntax: str | None) -> Array:
    if frame.startswith(_JPEG_START):
        return _decode_jpeg(frame, dataset)
    if frame.startswith((J2K_START, JP2_START)):
        stream = whole_j2k(frame, dataset)
        # Not imagecodecs.htj2k_decode: it swallows errors, and returns what it has decoded so far.
        return imagecodecs.jpeg2k_decode(stream if frame.startswith(J2K_START) else frame)
    if frame.startswith(_JPEG_XL_STARTS):
        # With this much room and no more, a frame larger than the header says is not decoded.
        size = dataset.Rows * dataset.Columns * dataset.get("SamplesPerPixel", 1)
        room: Any = np.empty(size, np.uint16).data.cast("B")
        return imagecodecs.jpegxl_decode(frame, numthreads=1, out=room)
    if frame[4:8] == b"\x40\0\0\0":  # where the first segment starts
        return _decode_runs(frame, dataset)
    if syntax in _ENCAPSULATED:
        raise NotScored("corrupt", "The compressed frame does not begin as its kind does.")
    if syntax in uid.UncompressedTransferSyntaxes:
        raise _wrong_syntax()
    raise NotScored("unsupported_encoding", "batchage has no decoder for this transfer syntax.")


def _decode_runs(frame: bytes, dataset: Dataset) -> Array:
    """pydicom's decoder is Python and far slower, but knows colour and forgives odd segments."""
    shape, width = (dataset.Rows, dataset.Columns), dataset.BitsAllocated // 8
    count, *starts = struct.unpack_from("<16I", frame)
    if dataset.SamplesPerPixel == 1 and count == width and width in (1, 2):
        with suppress(imagecodecs.PackbitsError, ValueError):
            pixels = np.zeros(shape, f"u{width}")
            for start, end in pairwise([*starts[:count], len(frame)]):  # the high byte first
                plane = imagecodecs.packbits_decode(frame[start:end], out=pixels.size)
                pixels <<= 8
                pixels |= np.frombuffer(plane, np.uint8).reshape(shape)
            return pixels
    options = _pixel_options(dataset)
    options |= {"index": 0, "raw": True, "decoding_plugin": "pydicom"}
    return get_decoder(uid.RLELossless).as_array(dataset.PixelData, **options)[0]


def _as_rgb(pixels: Array, dataset: Dataset) -> Array:
    """Some decoders convert YBR themselves. Of the two readings, the greyer is a film's."""
    if pixels.dtype != np.uint8 or "YBR" not in (code(dataset, "PhotometricInterpretation") or ""):
        return pixels
    probe = pixels[::16, ::16]
    converted = convert_color_space(probe.copy(), "YBR_FULL", "RGB")
    if np.ptp(converted, axis=2).mean() >= np.ptp(probe, axis=2).mean():
        return pixels
    pixels = pixels if pixels.flags.writeable and pixels.flags.owndata else pixels.copy()
    for top in range(0, len(pixels), _STRIP):  # since pydicom converts in floating point
        strip = pixels[top : top + _STRIP]
        strip[:] = convert_color_space(strip, "YBR_FULL", "RGB")
    return pixels


def _require_shape(shape: tuple[int, ...], dataset: Dataset, components: int = 1) -> None:
    if shape != (dataset.Rows, dataset.Columns) or components > 4:
        raise NotScored("corrupt", "The compressed frame and the header differ in size.")


def _not_integers() -> NotScored:
    return NotScored("unsupported_encoding", "The pixels are not integers.")


def _wrong_syntax() -> NotScored:
    return NotScored("corrupt", "The pixels are not stored as the file's transfer syntax says.")


def _incomplete() -> NotScored:
    return NotScored("truncated", "The compressed frame is incomplete.")


# JPEG and JPEG-LS


class _JpegHeader(NamedTuple):
    process: int  # the start-of-frame marker
    precision: int
    shape: tuple[int, int]
    components: int
    scan_start: int


def _jpeg_header(frame: bytes) -> _JpegHeader:
    at, found = 2, None
    try:
        while (marker := frame[at + 1]) != _START_OF_SCAN or not found:
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE, _JPEG_LOSSLESS, _JPEG_LS):
                precision, rows, columns, components = struct.unpack_from(">BHHB", frame, at + 4)
                found = (marker, precision, (rows, columns), components)
            at += 1 if marker == 0xFF else 2 + int.from_bytes(frame[at + 2 : at + 4])
    except (IndexError, struct.error):
        raise _incomplete() from None
    return _JpegHeader(*found, at)


def _decode_jpeg(frame: bytes, dataset: Dataset) -> Array:
    header = _jpeg_header(frame)
    _require_shape(header.shape, dataset, header.components)
    end = frame.rfind(_END, header.scan_start)
    stream: Any = memoryview(frame)[: end + 2] if end > 0 else frame.rstrip(b"\0") + _END
    if header.process == _JPEG_LS:
        try:
            return imagecodecs.jpegls_decode(stream)
        except imagecodecs.JpeglsError:
            if end > 0:
                raise
            raise _incomplete() from None
    options: dict[str, Any] = {}
    if header.process == _JPEG_LOSSLESS and header.components == 3:
        options = {"colorspace": "RGB", "outcolorspace": "RGB"}  # libjpeg cannot convert these
    pixels = imagecodecs.jpeg8_decode(stream, **options)
    if dataset.get("PixelRepresentation") != 1:  # signed, the filler's value is black
        require_no_filler(pixels, header.precision)
    # Without its end marker, a scan is whole if what follows it makes no difference.
    if end < 0 and not np.array_equal(
        pixels, imagecodecs.jpeg8_decode(bytes(stream[:-2]) + b"\xfe\xaa" * 64 + _END, **options)
    ):
        raise _incomplete()
    return pixels


def require_no_filler(pixels: Array, precision: int) -> None:
    """Raise if the last row is the exact mid-grey that libjpeg gives once its data runs out."""
    if (pixels[-1] == 2 ** (precision - 1)).all():
        raise _incomplete()


# JPEG 2000 and HTJ2K


class J2kHeader(NamedTuple):
    """What the SIZ segment of a JPEG 2000 codestream says."""

    shape: tuple[int, int]
    tile_shape: tuple[int, int]
    components: int
    precision: int
    signed: bool
    on_plain_grid: bool  # with no offset and no subsampling


def may_be_j2k(dataset: Dataset) -> bool:
    """Return False if the pixels are not JPEG 2000, without joining their fragments to see."""
    start = bytes((dataset.get("PixelData") or b"")[:_BEFORE_A_FRAME])
    return J2K_START in start or JP2_START in start


def j2k_header(stream: bytes) -> J2kHeader:
    """Return the header of a codestream, given from its first marker."""
    right, bottom, left, top, tile_width, tile_height, *rest = struct.unpack_from(
        ">8IH3B", stream, 8
    )
    tile_left, tile_top, components, depth, *steps = rest
    return J2kHeader(
        shape=(bottom - top, right - left),
        tile_shape=(tile_height, tile_width),
        components=components,
        precision=(depth & 0x7F) + 1,
        signed=depth > 0x7F,
        on_plain_grid=steps == [1, 1] and not any([left, top, tile_left, tile_top]),
    )


def whole_j2k(frame: bytes, dataset: Dataset) -> bytes:
    """Return a frame's codestream. Raise, before any decoding, if it is cut or of another size."""
    stream = _bare_j2k(frame)
    header = j2k_header(stream)
    _require_shape(header.shape, dataset, header.components)
    return stream


def _bare_j2k(frame: bytes) -> bytes:
    """The codestream without its boxes, spare bytes or a missing end marker."""
    at = start = frame.index(J2K_START)
    at += 2
    while at < len(frame) and not frame.startswith(_START_OF_TILE, at):
        at += 2 + int.from_bytes(frame[at + 2 : at + 4])
    tile = part = parts = -1
    while frame.startswith(_START_OF_TILE, at) and at + 12 <= len(frame):
        tile, length, part, parts = struct.unpack_from(">HIBB", frame, at + 4)
        # No length is allowed for the last tile: it runs to the end marker.
        at = at + length if length else max(frame.rfind(_END, at), 0)
    if at and frame.startswith(_END, at):
        return frame[start : at + 2]
    if at and part + 1 == parts and 0 <= len(frame) - at <= 1 and any(frame[at - 4 : at]):
        header = j2k_header(frame[start:])
        down, across = (-(-a // b) for a, b in zip(header.shape, header.tile_shape, strict=True))
        if tile + 1 == down * across:
            return frame[start:at] + _END
    raise _incomplete()


# Uncompressed pixels


def _ends_early(dataset: Dataset) -> bool:
    return len(dataset.PixelData) < dataset.Rows * _row_bytes(dataset)


def _decode_uncompressed(dataset: Dataset) -> Array:
    """A view of the data set's bytes. Colour is left as it is stored."""
    if dataset.get("BitsAllocated") not in (8, 16, 32):
        raise NotScored("unsupported_encoding", "BitsAllocated is not 8, 16 or 32.")
    if _ends_early(dataset):
        raise NotScored("truncated", "The file ends before its pixels are complete.")
    big = is_big_endian(dataset)
    if len(dataset.PixelData) >= (dataset.Rows + 1) * _row_bytes(dataset):
        _require_right_width(dataset, ">" if big else "<")
    if not big and _is_plain_grey(dataset):  # pydicom would take as long as reading the file does
        word = f"<{'ui'[dataset.PixelRepresentation]}{dataset.BitsAllocated // 8}"
        return np.ndarray((dataset.Rows, dataset.Columns), word, dataset.PixelData)
    options = _pixel_options(dataset)
    options |= {"correct_unused_bits": False, "view_only": True}
    options["pixel_vr"] = dataset["PixelData"].VR
    decoder = get_decoder(uid.ExplicitVRBigEndian if big else uid.ExplicitVRLittleEndian)
    return decoder.as_array(dataset.PixelData, index=0, raw=True, **options)[0]


def _is_plain_grey(dataset: Dataset) -> bool:
    return (
        is_monochrome(dataset)
        and dataset.get("SamplesPerPixel") == 1
        and dataset.get("PixelRepresentation") in (0, 1)
        and dataset.get("BitsStored") in range(1, dataset.BitsAllocated + 1)
    )


def _pixel_options(dataset: Dataset) -> dict[str, Any]:
    """For pydicom's decoders, which would go by the transfer syntax if given the data set."""
    return as_pixel_options(dataset, pixel_keyword="PixelData", number_of_frames=1)


def _row_bytes(dataset: Dataset) -> int:
    halved_colour = code(dataset, "PhotometricInterpretation") == "YBR_FULL_422"
    samples = 2 if halved_colour else max(numbers(dataset, "SamplesPerPixel"), default=1)
    return int(dataset.Columns * samples * max(numbers(dataset, "BitsAllocated"), default=8) // 8)


def _require_right_width(dataset: Dataset, byte_order: str) -> None:
    """Spare bytes are harmless; but with a wrong width, rows wrap and the picture shears.

    At the right width, each pixel is more like the one below it than at the widths beside it.
    """
    word, content = dataset.BitsAllocated // 8, dataset.PixelData
    values = np.frombuffer(content, f"{byte_order}u{word}", len(content) // word)
    width, filling = _row_bytes(dataset) // word, len(values) // dataset.Rows
    if filling < 2 * width:
        places = np.linspace(0, (dataset.Rows - 3) * width, 50_000).astype(int)
        step = width // dataset.Columns
        widths = [width, width - step, width + step, *([filling] if filling > width else [])]
        here = values[places].astype(np.int64)
        if np.argmin([np.abs(here - values[places + below]).mean() for below in widths]) == 0:
            return
    raise NotScored("corrupt", "There are more pixels than the header describes.")


# The bits that hold the picture


def _stored_bits_only(
    pixels: Array, dataset: Dataset, *, lossy: bool, signed: bool | None = None
) -> Array:
    """Drops junk above BitsStored and extends the sign, which is the header's unless given."""
    width = pixels.dtype.itemsize
    stored = dataset.get("BitsStored") or 8 * width
    signed = dataset.get("PixelRepresentation") == 1 if signed is None else signed
    if signed and 8 * width < stored:
        width = dataset.BitsAllocated // 8
        pixels = pixels.astype(f"i{width}")
    was_negative = pixels.dtype.kind == "i"
    pixels = pixels.view(f"{'i' if signed else 'u'}{width}")
    unused = 8 * width - stored
    if unused <= 0:
        return pixels
    # Some files state a high bit that they do not use, so the pixels must bear it out.
    raised = (dataset.get("HighBit") or 0) + 1 - stored
    if raised > 0 and not np.bitwise_or.reduce(pixels, axis=None) & (2**raised - 1):
        pixels = pixels >> raised
    half, highest = 2 ** (stored - 1), int(pixels.max())
    if -half <= pixels.min() and highest < half if signed else highest < 2 * half:
        return pixels
    if lossy and not (signed or was_negative) and highest < _RINGING * 2 * half:
        return pixels.clip(0, 2 * half - 1)  # ringing would wrap white to black
    probe = _probe(pixels)
    if _is_wrapped(_without(probe, unused), probe, stored):
        return pixels
    return _without(pixels, unused)


def _with_smoother_sign(pixels: Array, dataset: Dataset, *, lossy: bool) -> Array:
    """For a codestream and a header that differ in sign. The wrong one wraps white to black."""
    stated = dataset.get("PixelRepresentation") == 1
    as_stated, as_coded = (
        np.abs(_steps(_stored_bits_only(_probe(pixels), dataset, lossy=lossy, signed=sign))).sum()
        for sign in (stated, not stated)
    )
    return _stored_bits_only(pixels, dataset, lossy=lossy, signed=stated != (as_coded < as_stated))


def _without(pixels: Array, unused: int) -> Array:
    kept = pixels << unused
    kept >>= unused
    return kept


def _is_wrapped(kept: Array, whole: Array, stored: int) -> bool:
    """Whether the dropped bits were picture. If they were junk, the rest runs on smoothly."""
    changes = _steps(kept) != _steps(whole)
    if not changes.any():
        return False
    left, had = (np.median(np.abs(_steps(values)[changes])) for values in (kept, whole))
    is_marker = had > (int(whole.max()) - int(whole.min())) / 4  # with every spare bit set
    return bool(left > 2**stored / 8 and not is_marker)


def _probe(pixels: Array) -> Array:
    return pixels[:: max(1, len(pixels) // _PROBE_ROWS)]


def _steps(rows: Array) -> Array:
    return np.diff(rows.astype(np.int64), axis=1)
