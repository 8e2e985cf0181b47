"""`pixel_hash`: equal for lossless copies, however they are stored and however far decoded."""

import hashlib

import numpy as np
from pydicom import Dataset

from batchage.archive.hash_lengths import DIGITS, EARLIER_DIGITS
from batchage.archive.tags import stored_range
from batchage.archive.wavelet import reduce_pixels, reduction_level
from batchage.arrays import Array


def of_reduced(values: Array) -> str:
    digest = hashlib.sha256(np.array(values.shape, "<u4").tobytes())
    digest.update(np.ascontiguousarray(values, "<u2" if values.itemsize <= 2 else "<u4").data)
    return digest.hexdigest()[:DIGITS]


def of_pixels(pixels: Array, dataset: Dataset) -> str:
    grey = pixels[..., 1] if pixels.ndim == 3 else pixels
    reduced = reduce_pixels(grey, reduction_level(grey.shape))
    lowest, highest = stored_range(dataset, pixels.dtype.itemsize)
    probe = grey[::16]
    if probe.min() < lowest or probe.max() > highest:  # the header has too few bits
        lowest, highest = np.iinfo(grey.dtype).min, np.iinfo(grey.dtype).max
    limits = np.iinfo(reduced.dtype)
    clipped = reduced.clip(max(lowest, limits.min), min(highest, limits.max))  # as decoders do
    return of_reduced(clipped.astype(pixels.dtype))


def earlier(pixels: Array) -> str:
    """What rows hold that were written before images were decoded at reduced size."""
    return hashlib.sha256(pixels[::4].tobytes()).hexdigest()[:EARLIER_DIGITS]
