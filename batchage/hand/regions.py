"""The ten regions of a located hand, and the crops that the stage network reads."""

from dataclasses import dataclass

import cv2
import numpy as np

from batchage.arrays import Array, Film
from batchage.hand import geometry
from batchage.hand.anatomy import AXIS_END, AXIS_START
from batchage.hand.geometry import apply, shift, stretch, turn
from batchage.hand.pose import fit_pose

UNIT_CORNERS = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


@dataclass(frozen=True, kw_only=True)
class Cropper:
    wrist_size: int
    digit_size: int
    region_spans: tuple[float, ...]  # hand lengths
    working_film_size: int  # pixels; the side of a training film
    working_hand_size: int  # pixels a hand length, at least

    def windows(self, points: Array) -> list[Array]:
        """Each region as a map from the unit square to pixels: bone upright, thumb side right."""
        pose = fit_pose(points)
        hand = apply(np.linalg.inv(pose), points)
        along = hand[AXIS_END] - hand[AXIS_START]
        angles = np.arctan2(along[:, 0], -along[:, 1])
        return [
            pose @ shift(*centre) @ turn(angle) @ stretch(span, span)
            for centre, angle, span in zip(hand, angles, self.region_spans, strict=True)
        ]

    def to_working_resolution(self, film: Film, points: Array) -> tuple[Film, Array]:
        """Shrink to the training films' size, but no further than a small hand can bear."""
        factor = max(
            self.working_film_size / np.sqrt(film.size),
            self.working_hand_size / geometry.magnification(fit_pose(points)),
        )
        if factor >= 1:
            return film, points
        small = geometry.reduce(film, factor)
        return small, apply(geometry.between_sizes(film.shape, small.shape), points)

    def cut(self, film: Film, windows: list[Array]) -> tuple[Array, Array]:
        """The wrist (1, W, W) and the nine other regions (9, D, D), not yet standardised."""
        sizes = [self.wrist_size] + [self.digit_size] * (len(windows) - 1)
        crops = [
            geometry.sample(film, window, size, cv2.BORDER_REPLICATE)
            for window, size in zip(windows, sizes, strict=True)
        ]
        return crops[0][None], np.stack(crops[1:])
