"""Decode a PNG, JPEG or WebP file."""

from typing import IO

import numpy as np
from PIL import Image

from batchage.archive.codestream import require_no_filler
from batchage.arrays import Array
from batchage.reasons import NotScored


def looks_like_picture(start: bytes) -> bool:
    return start.startswith((b"\x89PNG", b"\xff\xd8\xff")) or start[8:12] == b"WEBP"


def open_picture(file: IO[bytes]) -> Image.Image:
    """Reads the header only."""
    file.seek(0)
    try:
        picture = Image.open(file, formats=["PNG", "JPEG", "WEBP"])
    except Image.DecompressionBombError:
        raise NotScored("too_large", "The image has more than 100 million pixels.") from None
    if picture.format != "MPO" and getattr(picture, "n_frames", 1) > 1:
        raise NotScored("multi_frame", "The file holds several frames.")
    return picture


def decode_picture(picture: Image.Image) -> Array:
    try:
        pixels = np.asarray(
            picture if picture.mode in ("L", "I", "I;16") else picture.convert("RGB")
        )
    except OSError as error:
        if "truncated" in str(error).lower():
            raise NotScored("truncated", "The file ends before its pixels are complete.") from None
        raise
    if picture.format == "JPEG":
        require_no_filler(pixels, 8)
    return pixels
