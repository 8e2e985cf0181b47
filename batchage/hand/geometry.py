"""Affine maps as 3 x 3 matrices, and resampling through them. Pixel centres are whole numbers.

The functions on maps also take stacks of them.
"""

from functools import lru_cache

import numpy as np

from batchage.arrays import Array, Film

# OpenCV's names for what lies beyond a film's edge.
BORDER_CONSTANT, BORDER_REPLICATE = 0, 1
LEAST_SPREAD = 0.5  # grey levels; keeps the noise of a blank image small

_BAND = 8  # rows of a resized image that one matrix product makes
# OpenBLAS spreads more multiplications than this over threads, and their number changes the bits.
_LARGEST_PRODUCT = 2**18


def affine(*entries: Array | float) -> Array:
    """From the six entries of the upper two rows."""
    matrix = np.zeros((*np.broadcast(*entries).shape, 9))
    for place, entry in enumerate([*entries, 0, 0, 1]):
        matrix[..., place] = entry
    return matrix.reshape(*matrix.shape[:-1], 3, 3)


def shift(x: Array | float, y: Array | float) -> Array:
    return affine(1, 0, x, 0, 1, y)


def stretch(x: Array | float, y: Array | float) -> Array:
    return affine(x, 0, 0, 0, y, 0)


def turn(radians: Array | float) -> Array:
    cos, sin = np.cos(radians), np.sin(radians)
    return affine(cos, -sin, 0, sin, cos, 0)


def inverse(matrix: Array) -> Array:
    """Not finite where a map has none, so that one such map does not fail a whole stack."""
    (a, b, x), (c, d, y) = np.moveaxis(matrix[..., :2, :], (-2, -1), (0, 1))
    with np.errstate(all="ignore"):
        return affine(*np.array([d, -b, b * y - d * x, -c, a, c * x - a * y]) / (a * d - b * c))


def apply(matrix: Array, points: Array) -> Array:
    """A stack of maps takes points (..., P, 2)."""
    offset = matrix[:2, 2] if matrix.ndim == 2 else matrix[..., None, :2, 2]
    return points @ matrix[..., :2, :2].mT + offset


def magnification(matrix: Array) -> Array:
    """The factor by which lengths grow, averaged over directions."""
    area = matrix[..., 0, 0] * matrix[..., 1, 1] - matrix[..., 0, 1] * matrix[..., 1, 0]
    return np.sqrt(np.abs(area))


def from_unit_square(shape: tuple[int, ...]) -> Array:
    """Map the square from -0.5 to 0.5 onto the whole of an image."""
    rows, columns = shape[:2]
    return affine(columns, 0, (columns - 1) / 2, 0, rows, (rows - 1) / 2)


def square_around(shapes: Array) -> Array:
    """Map the unit square onto the smallest square that holds a whole image of each shape."""
    (rows, columns), side = shapes.T, shapes.max(axis=-1)
    return affine(side, 0, (columns - 1) / 2, 0, side, (rows - 1) / 2)


def resizing(x: Array | float, y: Array | float) -> Array:
    """Map an image's pixels to those of a copy that is resized by these factors."""
    return affine(x, 0, (x - 1) / 2, 0, y, (y - 1) / 2)


def between_sizes(source: tuple[int, ...], target: tuple[int, ...]) -> Array:
    return resizing(target[1] / source[1], target[0] / source[0])


def resized(image: Array, shape: tuple[int, int]) -> Array:
    """With the triangle filter that made the public training films, as float32.

    Rounding to whole grey levels again would be noise enough to move the age of a dim film.
    """
    image = image.astype(np.float32, copy=False)
    if shape == image.shape:
        return image
    return np.ascontiguousarray(_with_rows(_with_rows(image, shape[0]).T, shape[1]).T)


def _with_rows(image: Array, count: int) -> Array:
    """Matrix products give the values of Pillow's bilinear resizing in a third of its time."""
    starts, weights = _triangle_filter(len(image), count)
    bands = np.empty((len(starts), _BAND, image.shape[1]), np.float32)
    width = max(1, _LARGEST_PRODUCT // weights[0].size)
    for left in range(0, image.shape[1], width):
        strip, parts = image[:, left : left + width], bands[..., left : left + width]
        for start, matrix, part in zip(starts, weights, parts, strict=True):
            np.matmul(matrix, strip[start : start + matrix.shape[1]], out=part)
    return bands.reshape(-1, image.shape[1])[:count]


@lru_cache(maxsize=256)
def _triangle_filter(before: int, after: int) -> tuple[list[int], Array]:
    """For each band of new rows, the first old row that it draws on, and the weights from there."""
    step = before / after
    reach = max(step, 1)
    rows = np.minimum(np.arange(after + -after % _BAND), after - 1).reshape(-1, _BAND, 1)
    centres = (rows + 0.5) * step - 0.5
    span = min(before, int((_BAND - 1) * step + 2 * reach) + 2)
    starts = np.ceil(centres[:, :1] - reach).clip(0, before - span)
    weights = np.maximum(reach - np.abs(centres - starts - np.arange(span)), 0)
    weights /= weights.sum(axis=2, keepdims=True)
    return starts.ravel().astype(int).tolist(), weights.astype(np.float32)


def reduce(film: Array, factor: float) -> Array:
    rows, columns = film.shape
    return resized(film, (max(1, round(rows * factor)), max(1, round(columns * factor))))


def smoothing(to_film: Array) -> Array:
    """The factor by which to shrink a film first, where bilinear sampling alone would alias."""
    step = magnification(to_film)
    return np.where(step > 1.5, 1.2 / np.maximum(step, 1.5), 1.0)


def warp(image: Array, to_image: Array, size: int, border: int) -> Array:
    """Bilinear samples of a float32 image."""
    import cv2  # only here, since scoring on a GPU needs no OpenCV

    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, to_image[:2], (size, size), flags=flags, borderMode=border)


def sample(film: Film, window: Array, size: int, border: int = BORDER_CONSTANT) -> Array:
    """Cut out the square image whose place on the film is `window` (unit square to pixels).

    This defines what the networks see. `hand.sampling` plans the same for whole batches.
    """
    to_film = window @ np.linalg.inv(from_unit_square((size, size)))
    if (factor := float(smoothing(to_film))) < 1:
        small = reduce(film, factor)
        film, to_film = small, between_sizes(film.shape, small.shape) @ to_film
    return warp(film.astype(np.float32, copy=False), to_film, size, border)


def standardise(images: Array) -> Array:
    """Zero mean and unit spread for each image, so that exposure does not matter."""
    centred = images - images.mean(axis=(-2, -1), keepdims=True)
    centred /= np.sqrt(np.square(centred).mean(axis=(-2, -1), keepdims=True)) + LEAST_SPREAD
    return centred.astype(np.float32, copy=False)
