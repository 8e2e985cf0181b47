"""Random changes of pose and exposure."""

import cv2
import numpy as np
from numpy.random import Generator

from batchage.arrays import Array, Film
from batchage.hand.geometry import shift, stretch, turn


def jitter(rng: Generator, *, move: float, degrees: float, zoom: float, aspect: float) -> Array:
    """A map near the identity; each argument is a standard deviation."""
    scale, ratio = np.exp(rng.normal(0, zoom)), np.exp(rng.normal(0, aspect) / 2)
    turned = turn(np.radians(rng.normal(0, degrees)))
    return shift(*rng.normal(0, move, 2)) @ turned @ stretch(scale * ratio, scale / ratio)


def vary_exposure(image: Array, rng: Generator) -> Array:
    """Another grey curve, sharpness and noise level, on the scale of 0 to 255."""
    image = image.astype(np.float32).clip(0, 255)  # rounded to just under 0, a power would be NaN
    image = 255 * (image / 255) ** float(np.exp(rng.normal(0, 0.25)))
    if rng.random() < 0.5:
        blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.6, 1.6))
        image = image + rng.uniform(-0.9, 0.6) * (blurred - image)
    if rng.random() < 0.3:
        noise = rng.standard_normal(image.shape, dtype=np.float32)
        image = image + noise * rng.uniform(0, 0.04) * image.std()
    return np.clip(image, 0, 255)


def add_clutter(view: Array, rng: Generator) -> None:
    """Draw the collimator edges and side markers that real films carry."""
    size = len(view)
    ink = np.zeros((size, size), np.uint8)
    for _ in range(rng.integers(0, 3)):
        x, y = rng.integers(0, size, 2).tolist()
        edge = int(rng.choice([rng.integers(0, size // 8), size - rng.integers(0, size // 8)]))
        grey = float(rng.uniform(0.3, 1) * 255)
        if rng.random() < 0.5:
            ends = ((edge, 0), (edge, size)) if rng.random() < 0.5 else ((0, edge), (size, edge))
            cv2.line(ink, *ends, grey, int(rng.integers(1, 6)))
        else:
            origin = (edge - 8, y) if rng.random() < 0.5 else (x, edge + 4)
            cv2.putText(ink, str(rng.choice(["L", "R", "AP"])), origin, 0, 0.5, grey, 2)
    np.maximum(view, ink, out=view)


def cut_off(
    film: Film, points: Array, rng: Generator, depth: tuple[float, float] = (-0.1, 0.3)
) -> tuple[Film, Array]:
    """Blank the film beyond a line near one end of the hand, as a collimator or edge would."""
    angle = np.pi / 2 * rng.integers(4) + rng.normal(0, 0.15)
    outward = np.array([np.cos(angle), np.sin(angle)])
    reach = points @ outward
    limit = np.nanmax(reach) - rng.uniform(*depth) * (np.nanmax(reach) - np.nanmin(reach))
    far = 4 * max(film.shape)
    along = np.array([-outward[1], outward[0]]) * far
    corners = [limit * outward + along, limit * outward - along]
    corners += [corner + far * outward for corner in reversed(corners)]
    film = film.copy()
    grey = 0 if rng.random() < 0.7 else int(rng.integers(256))
    cv2.fillConvexPoly(film, np.array(corners, np.int32), grey)
    return film, np.where((reach > limit - 2)[:, None], -1e4, points)


def equalise(image: Array) -> Array:
    return cv2.equalizeHist(np.rint(image).clip(0, 255).astype(np.uint8))
