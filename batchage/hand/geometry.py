"""Affine maps as 3 x 3 matrices, and resampling through them. Pixel centres are whole numbers."""

import cv2
import numpy as np
from PIL import Image

from batchage.arrays import Array, Film


def shift(x: float, y: float) -> Array:
    return np.array([[1.0, 0.0, x], [0.0, 1.0, y], [0.0, 0.0, 1.0]])


def stretch(x: float, y: float) -> Array:
    return np.diag([x, y, 1.0])


def turn(radians: float) -> Array:
    cos, sin = np.cos(radians), np.sin(radians)
    return np.array([[cos, -sin, 0.0], [sin, cos, 0.0], [0.0, 0.0, 1.0]])


def apply(matrix: Array, points: Array) -> Array:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def magnification(matrix: Array) -> float:
    """The factor by which lengths grow, averaged over directions."""
    return float(np.sqrt(abs(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0])))


def from_unit_square(shape: tuple[int, ...]) -> Array:
    """Map the square from -0.5 to 0.5 onto the whole of an image."""
    rows, columns = shape[:2]
    return shift((columns - 1) / 2, (rows - 1) / 2) @ stretch(columns, rows)


def between_sizes(source: tuple[int, ...], target: tuple[int, ...]) -> Array:
    """Map an image's pixels to those of a resized copy."""
    return from_unit_square(target) @ np.linalg.inv(from_unit_square(source))


def reduce(film: Film, factor: float) -> Film:
    """Shrink with the triangle filter that made the public training films."""
    rows, columns = film.shape
    size = (max(1, round(columns * factor)), max(1, round(rows * factor)))
    return np.asarray(Image.fromarray(film).resize(size, Image.Resampling.BILINEAR))


def sample(film: Film, window: Array, size: int, border: int = cv2.BORDER_CONSTANT) -> Array:
    """Cut out the square image whose place on the film is `window` (unit square to pixels)."""
    to_film = window @ np.linalg.inv(from_unit_square((size, size)))
    step = magnification(to_film)
    if step > 1.5:  # bilinear sampling alone would alias
        small = reduce(film, 1.2 / step)
        film, to_film = small, between_sizes(film.shape, small.shape) @ to_film
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        film.astype(np.float32), to_film[:2], (size, size), flags=flags, borderMode=border
    )


def standardise(images: Array) -> Array:
    """Zero mean and unit spread for each image, so that exposure does not matter."""
    centred = images - images.mean(axis=(-2, -1), keepdims=True)
    spread = np.sqrt(np.square(centred).mean(axis=(-2, -1), keepdims=True))
    return (centred / (spread + 0.5)).astype(np.float32)
