"""The reduced image: the small copy that JPEG 2000 and HTJ2K hold inside their codestream.

It can be decoded alone at a fraction of the cost, or computed from the pixels of any other lossless
copy. So its hash, `pixel_hash`, is the same however a film is stored and however far it is decoded.
"""

import hashlib
import io
import math
from functools import partial
from types import ModuleType
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ImageFile
from pydicom import Dataset

from batchage.archive.decode import (
    J2K_START,
    JP2_START,
    J2kHeader,
    compressed_frame,
    j2k_header,
    whole_j2k,
)
from batchage.archive.dicom import is_monochrome, numbers, stored_range
from batchage.arrays import Array

_HASH_DIGITS = 20
_LEAST_PREVIEW_SIDE = 120  # so that a film of 2,000 pixels needs a third of the time that 250 take
_LEAST_SIDE = 420  # stored hashes depend on this
_STRIP = 256  # rows at a time, which stay in the cache and need no fresh memory


class ReducedImage(NamedTuple):
    """An image halved `level` times. Sample (i, j) lies on stored pixel (i, j) * 2 ** level."""

    values: Array
    level: int


def decode_reduced(dataset: Dataset) -> ReducedImage | None:
    """Return the reduced image that every lossless copy has, or None if it needs `decode`."""
    level = _reduction_level((dataset.Rows, dataset.Columns))
    if not level or numbers(dataset, "PixelPaddingValue") or not (stream := _grey_stream(dataset)):
        return None
    header = j2k_header(stream)
    # Tiles are transformed apart, so their reduced image differs from that of other copies.
    tiled = any(np.less(header.tile_shape, header.shape))
    # Spare bits may hold an overlay or no sign, and reducing blends them into the picture for good.
    if tiled or header.precision != dataset.BitsStored:
        return None
    values = _decode(stream, header, level)
    return None if values is None else ReducedImage(values, level)


def decode_coarsest(dataset: Dataset, least_side: int = _LEAST_PREVIEW_SIDE) -> ReducedImage | None:
    """Return the smallest reduced image with such a longer side, or None. Copies may differ."""
    if any(numbers(dataset, "PixelPaddingValue")) or not (stream := _grey_stream(dataset)):
        return None
    header = j2k_header(stream)
    # Reduced sides are rounded up.
    for level in range(((max(header.shape) - 1) // (least_side - 1)).bit_length() - 1, 0, -1):
        tiles = zip(header.tile_shape, header.shape, strict=True)
        if all(tile >= side or tile % 2**level == 0 for tile, side in tiles):
            if (values := _decode(stream, header, level)) is None:
                continue
            lowest, highest = stored_range(dataset, values.itemsize)
            spare_bits_used = np.mean((values < lowest) | (values > highest)) > 0.01
            return None if spare_bits_used else ReducedImage(values, level)
    return None


def hash_of_reduced(values: Array) -> str:
    """Return the `pixel_hash` of a reduced image's values."""
    digest = hashlib.sha256(np.array(values.shape, "<u4").tobytes())
    digest.update(np.ascontiguousarray(values, "<u2" if values.itemsize <= 2 else "<u4").data)
    return digest.hexdigest()[:_HASH_DIGITS]


def hash_of_pixels(pixels: Array, dataset: Dataset) -> str:
    """Return the `pixel_hash` of an image that was decoded whole."""
    grey = pixels[..., 1] if pixels.ndim == 3 else pixels
    reduced = reduce_pixels(grey, _reduction_level(grey.shape))
    lowest, highest = stored_range(dataset, pixels.dtype.itemsize)
    probe = grey[::16]
    if probe.min() < lowest or probe.max() > highest:  # the header has too few bits
        lowest, highest = np.iinfo(grey.dtype).min, np.iinfo(grey.dtype).max
    limits = np.iinfo(reduced.dtype)
    clipped = reduced.clip(max(lowest, limits.min), min(highest, limits.max))  # as decoders do
    return hash_of_reduced(clipped.astype(pixels.dtype, copy=False))


def reduce_pixels(pixels: Array, level: int) -> Array:
    """Return the image halved `level` times by the reversible 5/3 wavelet of ITU-T T.800."""
    if level == 0:
        return pixels
    # For this range, no sum of two details can pass 16 bits.
    lowest = pixels.min() if pixels.dtype.kind == "i" else 0
    kind = np.int16 if lowest >= -2048 and pixels.max() < 4096 else np.int32
    if pixels.dtype == np.uint16 and kind == np.int16:
        pixels = pixels.view(kind)
    # Only 32-bit pixels can overflow. Stored hashes depend on sums that wrap, and OpenCV's do not.
    halve = partial(_halve_rows, library=np if pixels.itemsize > 2 else cv2)
    for _ in range(level):
        halved = np.empty(_reduced_shape(pixels.shape, 1), kind)
        for top in range(0, len(pixels), _STRIP):
            strip = pixels[max(top - 2, 0) : top + _STRIP + 1]  # the filter's reach
            low = halve(strip.astype(kind, copy=False))[int(top > 0) :][: _STRIP // 2]
            halved[top // 2 :][: len(low)] = cv2.transpose(halve(cv2.transpose(low)))
        pixels = halved
    return pixels


def _halve_rows(values: Array, library: ModuleType) -> Array:
    """Both lifting steps, in place where possible. The ends are mirrored."""
    even, odd = values[::2], values[1::2]  # OpenCV reads rows with gaps twice as fast as NumPy
    details = np.empty((len(even) + 1, values.shape[1]), values.dtype)
    inner = details[1 : len(even)]
    library.add(even[:-1], even[1:], inner)
    inner >>= 1
    library.subtract(odd[: len(inner)], inner, inner)
    details[-1] = odd[-1] - even[-1] if len(odd) == len(even) else details[-2]
    details[0] = details[1]
    low = details[:-1] + details[1:]
    low += 2
    low >>= 2
    return library.add(low, even, low)


def _reduction_level(shape: tuple[int, ...]) -> int:
    """The number of halvings that leave at least 420 x 420 pixels' worth."""
    return max(0, (math.isqrt(shape[0] * shape[1]) // _LEAST_SIDE).bit_length() - 1)


def _reduced_shape(shape: tuple[int, ...], level: int) -> tuple[int, int]:
    return math.ceil(shape[0] / 2**level), math.ceil(shape[1] / 2**level)


def _grey_stream(dataset: Dataset) -> bytes | None:
    """The codestream, if it holds plain grey values that can be averaged."""
    stored = dataset.get("BitsStored")
    if not (is_monochrome(dataset) and stored and (dataset.get("HighBit") or 0) < stored):
        return None
    frame = compressed_frame(dataset)
    if not (frame and frame.startswith((J2K_START, JP2_START))):
        return None
    if b"pclr" in frame[: frame.find(J2K_START)]:  # a palette
        return None
    stream = whole_j2k(frame, dataset)
    header = j2k_header(stream)
    plain = header.components == 1 and header.on_plain_grid and header.precision <= 16
    return stream if plain and header.signed == (dataset.get("PixelRepresentation") == 1) else None


def _decode(stream: bytes, header: J2kHeader, level: int) -> Array | None:
    try:
        scaled = np.asarray(_ReducedFile(stream, _reduced_shape(header.shape, level), level))
    except OSError:  # too few levels, or damage, which the whole decode will name
        return None
    # Pillow spreads any precision over 16 unsigned bits.
    bits, signed = header.precision, header.signed
    values = (scaled >> (16 - bits)).astype(np.int32) - (2 ** (bits - 1) if signed else 0)
    return values.astype(f"{'i' if signed else 'u'}{1 if bits <= 8 else 2}")


class _ReducedFile(ImageFile.ImageFile):
    """Pillow's own `reduce` rounds the size where the standard rounds up, and then fails.

    These names are those of Pillow's guide to plugins; pyproject.toml bounds its version for them.
    """

    def __init__(self, stream: bytes, shape: tuple[int, int], level: int) -> None:
        self._size_wanted, self._options = shape[::-1], ("j2k", level, 0, -1, len(stream))
        super().__init__(io.BytesIO(stream))

    def _open(self) -> None:
        self._size, self._mode = self._size_wanted, "I;16"
        self.tile = [ImageFile._Tile("jpeg2k", (0, 0, *self.size), 0, self._options)]
