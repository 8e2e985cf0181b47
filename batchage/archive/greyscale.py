"""From stored values to a small 8-bit film with bright bone. docs/grey-scale.md has the steps."""

import math
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from pydicom import Dataset

from batchage.archive.dicom import code, is_big_endian, items, numbers, value
from batchage.archive.reduced import ReducedImage
from batchage.arrays import Array, Film
from batchage.reasons import NotScored

# A film has spare pixels for a hand that is small in its frame, so a reduced image may have this
# share of its side. A run reads the image again, whole, if the hand turns out to need them.
_ENOUGH = 0.74
_LEAST_QUICK_STEP = 1.2  # old pixels to a new one; nearer to 1, interpolating would blur
_PREVIEW_SIDE = 240  # pixels; the detector's view of a larger one would need shrinking first

_MOST_MARKED = 0.08  # of the image
# As shares of the range from the darkest to the marker, or from the brightest to a dark one.
_ANATOMY, _MARKER, _EVEN = 0.45, 0.85, 0.1
_MARGIN = 1.4  # the brightest bone may be too uneven to have been counted
_NEAR, _HALO = np.ones((3, 3), np.uint8), np.ones((5, 5), np.uint8)

_MOST_WHITENED, _MOST_BLACKENED = 0.1, 0.7  # of the middle greys
_MOST_BURNT = 0.001  # of the image
_JUST_BEYOND = 0.25  # of the window's width
_COLLIMATION = 0.6  # of a side
_SPARE_PERCENT = 0.02  # of the pixels lie beyond black, and as many beyond white


def to_film(grey: Array, dataset: Dataset, side: int) -> tuple[Film, list[str]]:
    """Return the film of at most about `side` squared pixels, and its flags.

    A picture file comes with an empty data set.
    """
    shape, padding = film_shape(grey.shape, dataset, side), _padding_mask(grey, dataset)
    if padding is None:
        return to_grey(_shrink(grey, shape), dataset)
    touched = _shrink(padding.view(np.uint8) * np.uint8(255), shape) != 0
    return to_grey(_shrink(grey, shape), dataset, touched)


def to_grey(small: Array, dataset: Dataset, padded: Array | None = None) -> tuple[Film, list[str]]:
    """Return the film and its flags, from stored values that have the film's size already.

    The maths is done once for each value that occurs, and the pixels look their grey up.
    """
    flags: list[str] = []
    levels, positions = _levels(small)
    counts = _counts(positions, len(levels), _left_out(small, padded))
    present = np.flatnonzero(counts)
    if len(present) < 2:
        raise NotScored("constant", "Every pixel has the same value.")
    values, counts = levels[present].astype(np.float64), counts[present]
    inverted = _is_inverted(dataset, flags)
    shown = _apply_modality(values, dataset)
    for windowed in _voi_choices(shown, dataset):
        ends = _flattened(windowed, inverted)
        if not (
            _hides_the_image(*ends, shown, counts) or _burns_bones(*ends, values, counts, small)
        ):
            shown = windowed
            break
        if "window_ignored" not in flags:
            flags.insert(0, "window_ignored")
    if shown is values and small.dtype == np.uint8:
        greys = levels.astype(np.uint8)
    else:  # a marker's values take the grey of the nearest that was counted
        greys = np.interp(levels, values, _full_range(shown, counts)).astype(np.uint8)
    film = (255 - greys if inverted else greys).take(positions)
    if padded is not None:
        film[padded] = 0
    return film, flags


def preview_of(grey: Array, dataset: Dataset) -> Array:
    """Return a small float32 view with square pixels, its padding and markers clipped."""
    aspect = _pixel_aspect(dataset)
    size = np.array([grey.shape[0] * max(aspect, 1), grey.shape[1] / min(aspect, 1)])
    shape = np.ceil(size / np.ceil(size.max() / _PREVIEW_SIDE)).astype(int)
    down, across = np.maximum(np.rint(np.divide(grey.shape, shape)), 1).astype(int)
    strided = grey[down // 2 :: down, across // 2 :: across]
    small = strided.astype(np.float32)
    for mask_of in (lambda: _padding_mask(strided, dataset), lambda: _marker_mask(small)):
        if (mask := mask_of()) is not None and not mask.all():
            np.clip(small, small[~mask].min(), small[~mask].max(), out=small)
    return small if aspect == 1 else cv2.resize(small, shape[::-1].tolist())


def _levels(small: Array) -> tuple[Array, Array]:
    """A list of values, and each pixel's position in it."""
    if small.dtype.kind == "f":
        levels, positions = np.unique(small, return_inverse=True)
        return levels, positions.reshape(small.shape)
    lowest, highest = map(int, cv2.minMaxLoc(small)[:2])
    positions = np.subtract(small, small.dtype.type(lowest)).view(f"u{small.itemsize}")
    return np.arange(lowest, highest + 1), positions


def _counts(positions: Array, length: int, left_out: Array | None) -> Array:
    if positions.itemsize > 2:
        return np.bincount((positions if left_out is None else positions[~left_out]).ravel())
    counted = None if left_out is None else (~left_out).view(np.uint8)
    return cv2.calcHist([positions], [0], counted, [length], [0, length]).ravel().astype(np.int64)


def _full_range(values: Array, counts: Array) -> Array:
    """Percentiles, so that a few hot pixels do not use up the 256 levels."""
    low, high = _outer_percentiles(values, counts, _SPARE_PERCENT)
    if high <= low:
        low, high = values.min(), values.max()
    if high <= low:
        raise NotScored("constant", "Every pixel has the same value after the header's tables.")
    return np.rint(((values - low) * (255 / (high - low))).clip(0, 255))


def _outer_percentiles(values: Array, counts: Array, percent: float) -> Array:
    """As NumPy's weighted `inverted_cdf`, in a fifth of its time."""
    order = np.argsort(values, kind="stable")  # which is quick on values that are in order
    reached = counts[order].cumsum()
    shares = np.array([percent, 100 - percent]) / 100
    return values[order[np.searchsorted(reached / reached[-1], shares)]]


def _is_inverted(dataset: Dataset, flags: list[str]) -> bool:
    """MONOCHROME1 and INVERSE say the same thing twice; where they differ, the first decides."""
    monochrome1 = code(dataset, "PhotometricInterpretation") == "MONOCHROME1"
    shape = code(dataset, "PresentationLUTShape")
    if shape in ("INVERSE", "IDENTITY") and (shape == "INVERSE") != monochrome1:
        flags.append("polarity_tags_conflict")
    return monochrome1


# The size


def film_shape(stored: tuple[int, ...], dataset: Dataset, side: int) -> tuple[int, int]:
    """Return the film's rows and columns: square pixels, and at most about `side` squared."""
    aspect = _pixel_aspect(dataset)
    height, width = stored[0] * max(aspect, 1), stored[1] / min(aspect, 1)
    factor = min(1.0, side / math.sqrt(height * width))
    return max(1, round(height * factor)), max(1, round(width * factor))


def is_enough(reduced: ReducedImage, shape: tuple[int, int]) -> bool:
    """Return whether a reduced image has enough pixels for a film of this shape."""
    return all(
        has >= _ENOUGH * needs for has, needs in zip(reduced.values.shape, shape, strict=True)
    )


def _shrink(pixels: Array, shape: tuple[int, int]) -> Array:
    """Keeps 8- and 16-bit integers as they are; wider ones become floats."""
    if pixels.dtype not in (np.uint8, np.uint16, np.int16):
        pixels = pixels.astype(np.int16 if pixels.dtype == np.int8 else np.float32)
    # Halving is OpenCV's fast case; the last, uneven step then has few pixels to read.
    while pixels.shape[0] >= 2 * shape[0] and pixels.shape[1] >= 2 * shape[1]:
        rows, columns = pixels.shape[0] // 2, pixels.shape[1] // 2
        pixels = cv2.resize(pixels[: 2 * rows, : 2 * columns], (columns, rows))
    steps = np.divide(pixels.shape, shape)
    if steps.min() > _LEAST_QUICK_STEP and steps.max() < 2:
        # The mean of four samples is as smooth as an area's, in a third of the time. A single one
        # would let a scatter grid's lines through as moiré.
        return cv2.resize(cv2.resize(pixels, (2 * shape[1], 2 * shape[0])), shape[::-1])
    interpolation = cv2.INTER_CUBIC if steps.min() < 1 else cv2.INTER_AREA
    return cv2.resize(pixels, shape[::-1], interpolation=interpolation)


def resample(reduced: ReducedImage, stored: tuple[int, ...], shape: tuple[int, int]) -> Array:
    """Return a reduced image on the film's grid, where regions keep their stored place.

    A reduced image is sharper than an average of pixels, which linear interpolation evens out.
    """
    grid = np.multiply(shape, np.divide(reduced.values.shape, shape).round().clip(1)).astype(int)
    down, across = np.divide(stored, grid)
    to_reduced = (
        np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2]]) / 2**reduced.level
    )
    values = reduced.values.astype(np.int16) if reduced.values.dtype == np.int8 else reduced.values
    flags, border = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
    aligned = cv2.warpAffine(
        values, to_reduced, grid[::-1].tolist(), flags=flags, borderMode=border
    )
    return _shrink(aligned, shape)


def _pixel_aspect(dataset: Dataset) -> float:
    """A pixel's height over its width."""
    for keyword in ("PixelSpacing", "ImagerPixelSpacing", "PixelAspectRatio"):
        sizes = numbers(dataset, keyword)
        if len(sizes) == 2 and min(sizes) > 0 and 0.2 < sizes[0] / sizes[1] < 5:
            return sizes[0] / sizes[1]
    return 1.0


# What must not set the grey scale


def clip_markers(film: Film) -> Film:
    """Return a film with its markers cut back to the anatomy's range, as a deeper image's are."""
    if (markers := _marker_mask(film)) is None or markers.all():
        return film
    counts = _counts(film, 256, markers)
    low, high = _outer_percentiles(np.arange(256), counts, _SPARE_PERCENT)
    return film.clip(int(low), int(high))


def _left_out(small: Array, padded: Array | None) -> Array | None:
    """Eight bits have no greys to win back from a marker."""
    if small.dtype == np.uint8 or (padded is not None and padded.all()):
        return padded
    if padded is None:
        return _marker_mask(small)
    markers = _marker_mask(np.where(padded, small[~padded][0], small))
    return padded if markers is None else padded | markers


def _padding_mask(pixels: Array, dataset: Dataset) -> Array | None:
    """None if no pixel is padding."""
    limits = numbers(dataset, "PixelPaddingValue")
    if not limits:
        return None
    limits += numbers(dataset, "PixelPaddingRangeLimit")
    # The tag is often written unsigned for signed pixels, or the reverse.
    bounds = np.array(limits, np.int64).astype(pixels.dtype if pixels.itemsize == 2 else np.int64)
    mask = pixels >= bounds.min()
    mask &= pixels <= bounds.max()
    return mask if mask.any() else None


def _marker_mask(small: Array) -> Array | None:
    """The pixels that must not set the grey scale, with the halo that shrinking gives them.

    A histogram cannot tell a marker from a small hand in a wide field. But a hand has even areas
    at every level between the background and its brightest bone, and a marker has only edges.
    """
    probe = np.sort(small[::8, ::8].astype(np.float32), axis=None)  # bytes sort far more slowly
    edge, most = len(probe) // 100, int(len(probe) * _MOST_MARKED)
    lowest, highest = cv2.minMaxLoc(small)[:2]
    for base, bulk, extreme in (
        (float(probe[edge]), float(probe[-1 - most]), highest),
        (float(probe[-1 - edge]), float(probe[most]), lowest),
    ):
        if extreme == base or (bulk - base) / (extreme - base) > _ANATOMY:
            continue
        span = extreme - base
        even = _below(cv2.morphologyEx(small, cv2.MORPH_GRADIENT, _NEAR), 0, abs(span), _EVEN)
        even &= _below(small, base, span, _MARKER)
        ends = cv2.minMaxLoc(small, even)[:2] if even.any() else [base]
        anatomy = max((end - base) / span for end in ends)
        if 0 < anatomy < _ANATOMY:
            beyond = _below(small, extreme, -span, 1 - _MARGIN * anatomy)
            if np.count_nonzero(beyond) < _MOST_MARKED * small.size:
                return cv2.dilate(beyond, _HALO) != 0
    return None


def _below(values: Array, start: float, span: float, share: float) -> Array:
    """255 where a value has not come this share of the way from `start`; `span` may be negative."""
    limit: Any = start + share * span
    return cv2.compare(values, limit, cv2.CMP_LT if span > 0 else cv2.CMP_GT)


# The header's tables and windows


def _apply_modality(values: Array, dataset: Dataset) -> Array:
    """Returns `values` itself if the header changes nothing."""
    if (looked_up := _look_up(values, "ModalityLUTSequence", dataset)) is not None:
        return looked_up
    slope = next(iter(numbers(dataset, "RescaleSlope")), 1.0) or 1.0
    intercept = next(iter(numbers(dataset, "RescaleIntercept")), 0.0)
    if (slope, intercept) == (1, 0) or not np.isfinite(slope + intercept):
        return values
    return values * slope + intercept


def _voi_choices(values: Array, dataset: Dataset) -> Iterator[Array]:
    """The values through the first VOI table, and then through the first window, if sound."""
    if (looked_up := _look_up(values, "VOILUTSequence", dataset)) is not None:
        yield looked_up
    windows = zip(numbers(dataset, "WindowCenter"), numbers(dataset, "WindowWidth"), strict=False)
    centre, width = next(((c, w) for c, w in windows if w > 0 and np.isfinite(c + w)), (0, 0))
    if not width:
        return
    function = code(dataset, "VOILUTFunction")
    if function == "SIGMOID":
        yield np.tanh(2 * (values - centre) / width)
        return
    if function != "LINEAR_EXACT" and width > 1:
        centre, width = centre - 0.5, width - 1
    yield np.clip((values - centre) / width, -0.5, 0.5)


def _look_up(values: Array, keyword: str, dataset: Dataset) -> Array | None:
    """Interpolates, since a slope may have left values between the table's entries."""
    if not (tables := items(dataset, keyword)):
        return None
    word = ">u2" if is_big_endian(dataset) else "<u2"
    descriptor, words = (_words(tables[0], name, word) for name in ("LUTDescriptor", "LUTData"))
    if len(descriptor) != 3:
        return None
    count, first, bits = int(descriptor[0]) or 2**16, int(descriptor[1]), descriptor[2]
    entries = words if len(words) >= count or bits > 8 else words.astype("<u2").view(np.uint8)
    entries = entries[:count].astype(np.float64)
    # One that is cut short, or goes up and down, is damaged or was packed in some other way.
    if len(entries) < count or np.abs(np.diff(entries)).sum() > 1.5 * np.ptp(entries):
        return None
    if first >= 2**15 and dataset.get("PixelRepresentation") == 1:
        first -= 2**16
    return np.interp(values, first + np.arange(count), entries)


def _words(table: Dataset, keyword: str, word: str) -> Array:
    found = value(table, keyword)
    if isinstance(found, bytes):
        return np.frombuffer(found, word, len(found) // 2)
    return np.array(numbers(table, keyword), np.int64) % 2**16


def _flattened(windowed: Array, inverted: bool) -> tuple[Array, Array]:
    """The values that end up black, and those that end up white."""
    margin = 1e-3 * np.ptp(windowed)
    low, high = windowed <= windowed.min() + margin, windowed >= windowed.max() - margin
    return (high, low) if inverted else (low, high)


def _hides_the_image(black: Array, white: Array, before: Array, counts: Array) -> bool:
    """Judged on the middle greys, since a sound window flattens background and collimation."""
    low, high = _outer_percentiles(before, counts, 1)
    middle = (before > low + 0.1 * (high - low)) & (before < high - 0.1 * (high - low))
    if not middle.any():
        return bool(white.all())
    whitened, blackened = (
        np.average(end[middle], weights=counts[middle]) for end in (white, black)
    )
    return bool(whitened > _MOST_WHITENED or blackened > _MOST_BLACKENED)


def _burns_bones(black: Array, white: Array, values: Array, counts: Array, small: Array) -> bool:
    """Even the brightest bones matter. Markers lie far beyond white, and collimation is long."""
    kept = values[~(black | white)]
    if not len(kept):
        return False
    reach = _JUST_BEYOND * np.ptp(kept)
    just_beyond = white & (values > kept[0] - reach) & (values < kept[-1] + reach)
    if counts[just_beyond].sum() - counts[just_beyond].max(initial=0) < _MOST_BURNT * small.size:
        return False
    half, near = small[::2, ::2], values[just_beyond]
    burnt = half >= near[0] if near[0] > kept[0] else half <= near[-1]
    joined = cv2.dilate(burnt.view(np.uint8), np.ones((3, 3), np.uint8))
    _, patches, boxes, _ = cv2.connectedComponentsWithStats(joined)
    is_short = (boxes[:, 2:4] < _COLLIMATION * np.array(half.shape[::-1])).all(axis=1)
    lost = is_short[patches] & (half >= near[0]) & (half <= near[-1])
    return bool(lost.mean() > _MOST_BURNT)
