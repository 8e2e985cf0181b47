"""A DICOM data set's stored pixel values, whatever its transfer syntax.

Each syntax has one decoder, so results do not depend on which pydicom plugins are installed.
"""

import struct
from collections.abc import Callable

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import get_decoder

from batchage.arrays import Array
from batchage.reasons import NotScored

_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_JPEG_FRAME_MARKERS = {0xC0, 0xC1, 0xC2, 0xC3, 0xF7}


def decode(dataset: Dataset) -> Array:
    """Rows x columns, with a last axis of RGB for colour; signed where the header says so."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if not dataset.get("PixelData"):
        raise NotScored("truncated", "The file ends before its pixels are complete.")
    if syntax in _CODECS:
        pixels = _decode_frame(dataset, _CODECS[syntax])
    elif syntax in uid.UncompressedTransferSyntaxes:
        if len(dataset.PixelData) * 8 < dataset.Rows * dataset.Columns * dataset.BitsAllocated:
            raise NotScored("truncated", "The file ends before its pixels are complete.")
        _require_no_surplus(dataset)
        pixels = get_decoder(syntax).as_array(dataset, index=0, correct_unused_bits=False)[0]
    elif syntax == uid.RLELossless:
        pixels = get_decoder(syntax).as_array(dataset, index=0, decoding_plugin="pydicom")[0]
    else:
        raise NotScored("unsupported_encoding", "batchage has no decoder for this transfer syntax.")
    return _stored_bits_only(pixels, dataset)


def _require_no_surplus(dataset: Dataset) -> None:
    """With a wrong width, rows wrap and the picture shears without any error."""
    row_bytes = dataset.Columns * dataset.get("SamplesPerPixel", 1) * dataset.BitsAllocated // 8
    if len(dataset.PixelData) >= (dataset.Rows + 1) * row_bytes:
        raise NotScored("corrupt", "There are more pixels than the header describes.")


def _decode_frame(dataset: Dataset, codec: Callable[[bytes], Array]) -> Array:
    frame = next(generate_frames(dataset.PixelData, number_of_frames=1))
    # Several codecs fill in a missing end without complaint.
    if _END_OF_IMAGE not in frame.rstrip(b"\0")[-3:]:
        raise NotScored("truncated", "The compressed frame is incomplete.")
    if _declared_shape(frame) != (dataset.Rows, dataset.Columns):
        raise NotScored("corrupt", "The compressed frame and the header differ in size.")
    return codec(frame)


def _jpeg_segments(frame: bytes) -> dict[int, int]:
    """The position of each marker up to the first scan."""
    positions: dict[int, int] = {}
    at = 2
    while _START_OF_SCAN not in positions:
        while frame[at + 1] == 0xFF:  # fill bytes
            at += 1
        positions[frame[at + 1]] = at
        at += 2 + int.from_bytes(frame[at + 2 : at + 4])
    return positions


def _declared_shape(frame: bytes) -> tuple[int, int]:
    """Read before decoding, so that the pixel limit holds for the frame as for the header."""
    if frame.startswith(b"\xff\xd8"):
        segments = _jpeg_segments(frame)
        start = min(at for marker, at in segments.items() if marker in _JPEG_FRAME_MARKERS)
        return struct.unpack_from(">HH", frame, start + 5)
    right, bottom, left, top = struct.unpack_from(
        ">4I", frame, frame.index(b"\xff\x4f\xff\x51") + 8
    )
    return bottom - top, right - left


def _stored_bits_only(pixels: Array, dataset: Dataset) -> Array:
    """Drop junk above BitsStored and extend the sign."""
    if pixels.dtype.kind not in "iu":
        raise NotScored("unsupported_encoding", "The pixels are not integers.")
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    width = pixels.dtype.itemsize
    stored = dataset.get("BitsStored") or 8 * width
    signed = dataset.get("PixelRepresentation") == 1
    if signed and 8 * width < stored:
        width = dataset.BitsAllocated // 8
        pixels = pixels.astype(f"i{width}")
    pixels = pixels.view(f"{'i' if signed else 'u'}{width}")
    unused = 8 * width - stored
    if unused <= 0:
        return pixels
    return (
        (pixels << unused) >> unused if signed else pixels & np.array(2**stored - 1, pixels.dtype)
    )


_CODECS: dict[str, Callable[[bytes], Array]] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, imagecodecs.jpeg8_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys([uid.JPEG2000, uid.JPEG2000Lossless], imagecodecs.jpeg2k_decode),
    **dict.fromkeys(
        [uid.HTJ2K, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL], imagecodecs.htj2k_decode
    ),
}
