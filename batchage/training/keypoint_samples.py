"""Training views and targets for the keypoint network.

The network serves both passes of `hand.locate`, so it sees whole films in many poses and aligned
close-ups. It also sees what must leave its heatmaps empty.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from batchage.arrays import Array, Film
from batchage.hand import geometry
from batchage.hand.anatomy import REGIONS
from batchage.hand.geometry import apply, from_unit_square, shift, stretch, turn
from batchage.hand.pose import CLOSE_UP, fit_pose
from batchage.training.augment import add_clutter, jitter, vary_exposure
from batchage.training.keypoint_network import STRIDE
from batchage.training.recipe import Recipe

_NOWHERE = np.full((len(REGIONS), 2), 9.0)  # outside every view, so known to be absent


@dataclass(frozen=True)
class MarkedFilm:
    film: Film
    points: Array  # NaN where unmarked


@dataclass(frozen=True)
class KeypointSamples:
    recipe: Recipe
    marked: list[MarkedFilm]
    model_marked: list[MarkedFilm]
    non_hands: list[Film]

    def batch(self, rng: Generator) -> list[Array]:
        samples = []
        for _ in range(self.recipe.keypoint_batch):
            view, points = self._draw(rng)
            view = vary_exposure(view, rng)
            if rng.random() < 0.3:
                add_clutter(view, rng)
            cells = self.recipe.keypoint_size // STRIDE
            targets = make_targets(points, cells, self.recipe.heatmap_sigma)
            samples.append((geometry.standardise(view)[None], *targets))
        return [np.stack(column).astype(np.float32) for column in zip(*samples, strict=True)]

    def _draw(self, rng: Generator) -> tuple[Array, Array]:
        size = self.recipe.keypoint_size
        kind = rng.random()
        if kind < 0.13 and self.non_hands:
            film = self.non_hands[rng.integers(len(self.non_hands))]
            around = jitter(rng, move=0.1, degrees=0, zoom=0.3, aspect=0.2) @ stretch(0.75, 0.75)
            degrees = 90 * rng.integers(4) + rng.normal(0, 20)
            window = from_unit_square(film.shape) @ around @ turn(np.radians(degrees))
            view = _view(film, window @ _mirror(rng), size, rng)
            return (255 - view if rng.random() < 0.1 else view), _NOWHERE

        pool = self.model_marked if self.model_marked and rng.random() < 0.55 else self.marked
        hand = pool[rng.integers(len(pool))]
        film, points = hand.film, hand.points
        window = _close_up(hand, rng) if rng.random() < 0.55 else _whole_film(hand, rng)
        if kind > 0.975:  # wrong polarity
            film, points = 255 - film, _NOWHERE
        elif kind > 0.94:  # another quarter turn will show this hand upright
            window, points = window @ turn(rng.uniform(0.55, 1.45) * np.pi), _NOWHERE
        elif kind > 0.84:
            film, points = _cut_off(hand, rng)
        view = _view(film, window, size, rng)
        return view, points if points is _NOWHERE else apply(np.linalg.inv(window), points)


def _view(film: Film, window: Array, size: int, rng: Generator) -> Array:
    """Sometimes with the bright surround that a collimator leaves."""
    view = geometry.sample(film, window, size)
    if rng.random() < 0.2:
        outside = 1 - geometry.sample(np.ones_like(film), window, size)
        view += outside * min(255, rng.uniform(60, 400))
    return view


def _mirror(rng: Generator) -> Array:
    return stretch(rng.choice([-1.0, 1.0]), 1.0)


def _close_up(hand: MarkedFilm, rng: Generator) -> Array:
    error = jitter(rng, move=0.035, degrees=6, zoom=0.07, aspect=0.1)
    return fit_pose(hand.points) @ CLOSE_UP @ error


def _whole_film(hand: MarkedFilm, rng: Generator) -> Array:
    zoom = rng.uniform(1.2, 2.2) if rng.random() < 0.3 else rng.uniform(0.85, 1.2)
    degrees = rng.uniform(-55, 55) if rng.random() < 0.6 else rng.normal(0, 8)
    move = rng.uniform(-0.5, 0.5, 2) * max(zoom - 1, 0.1)
    widen = np.exp(rng.uniform(-0.15, 0.4))  # public films are squashed to a square
    window = stretch(widen, 1) @ turn(np.radians(degrees)) @ shift(*move) @ stretch(zoom, zoom)
    return from_unit_square(hand.film.shape) @ window @ _mirror(rng)


def _cut_off(hand: MarkedFilm, rng: Generator) -> tuple[Film, Array]:
    """Blank the film beyond a line near one end of the hand, as a collimator or edge would."""
    angle = np.pi / 2 * rng.integers(4) + rng.normal(0, 0.15)
    outward = np.array([np.cos(angle), np.sin(angle)])
    reach = hand.points @ outward
    limit = np.nanmax(reach) - rng.uniform(-0.1, 0.3) * (np.nanmax(reach) - np.nanmin(reach))
    far = 4 * max(hand.film.shape)
    along = np.array([-outward[1], outward[0]]) * far
    corners = [limit * outward + along, limit * outward - along]
    corners += [corner + far * outward for corner in reversed(corners)]
    film = hand.film.copy()
    grey = 0 if rng.random() < 0.7 else int(rng.integers(256))
    cv2.fillConvexPoly(film, np.array(corners, np.int32), grey)
    return film, np.where((reach > limit - 2)[:, None], -1e4, hand.points)


def make_targets(points: Array, cells: int, sigma: float) -> tuple[Array, Array, Array, Array]:
    """Eq. 1's heatmaps, which points are labelled, Eq. 3's offsets, and the offsets' weights.

    The eight cells around a point's own also learn its offset, so that a peak one cell off
    still leads to the right place.
    """
    labelled = ~np.isnan(points[:, 0])
    position = (np.nan_to_num(points, nan=9.0) + 0.5) * cells
    cell = np.floor(position)
    present = ((cell >= 0) & (cell < cells)).all(axis=1)[:, None, None]
    grid = np.stack(np.meshgrid(np.arange(cells), np.arange(cells))).astype(np.float32)
    distance = np.square(grid - cell.astype(np.float32)[:, :, None, None]).sum(axis=1)
    heatmaps = np.exp(-np.minimum(distance / (2 * sigma**2), 30)) * present
    offsets = (position[:, :, None, None] - grid).reshape(-1, cells, cells)
    weights = np.where(distance == 0, 0.6, np.where(distance <= 2, 0.1, 0)) * present
    return heatmaps, labelled, offsets, weights
