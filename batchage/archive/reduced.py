"""Decode a JPEG 2000 or HTJ2K frame at reduced size, where that can stand for the image."""

import io

import numpy as np
from PIL import ImageFile
from pydicom import Dataset

from batchage.archive.codestream import J2K_START, JP2_START, J2kHeader, j2k_header
from batchage.archive.decode import compressed_frame, whole_j2k
from batchage.archive.tags import code, numbers, stored_range
from batchage.archive.wavelet import ReducedImage, reduced_shape, reduction_level
from batchage.arrays import Array

_LEAST_PREVIEW_SIDE = 120  # so that a film of 2,000 pixels needs a third of the time that 250 take


def decode_reduced(dataset: Dataset) -> ReducedImage | None:
    """The reduced image that every lossless copy has; None where it must be decoded whole."""
    level = reduction_level((dataset.Rows, dataset.Columns))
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
    """The smallest whose longer side has that many pixels. It need not equal other copies'."""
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


def _grey_stream(dataset: Dataset) -> bytes | None:
    """The codestream, if it holds plain grey values that can be averaged."""
    stored = dataset.get("BitsStored")
    grey = code(dataset, "PhotometricInterpretation") in ("MONOCHROME1", "MONOCHROME2")
    if not (grey and stored and (dataset.get("HighBit") or 0) < stored):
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
        scaled = np.asarray(_ReducedFile(stream, reduced_shape(header.shape, level), level))
    except OSError:  # too few levels, or damage, which the whole decode will name
        return None
    # Pillow spreads any precision over 16 unsigned bits.
    bits, signed = header.precision, header.signed
    values = (scaled >> (16 - bits)).astype(np.int32) - signed * 2 ** (bits - 1)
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
