"""Find one hand's ten landmarks: a rough look at the film, then at the aligned hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from batchage.arrays import Array, Film
from batchage.hand import geometry
from batchage.hand.geometry import apply, from_unit_square, shift, stretch, turn
from batchage.hand.peaks import find_peaks
from batchage.hand.pose import CLOSE_UP, distortion, fit_pose, shape_error
from batchage.hand.regions import UNIT_CORNERS

KeypointModel = Callable[[Array], Sequence[Array]]

_QUARTER_TURNS = [turn(quarter * np.pi / 2) for quarter in range(4)]
_PARTS = [shift(x, y) @ stretch(0.62, 0.62) for x in (-0.19, 0, 0.19) for y in (-0.19, 0, 0.19)]

# Views of the film, tried a round at a time until a hand is plain to see. The network knows
# hands within 55 degrees of upright; the parts find a small hand, or one of two.
_ROUNDS = [
    _QUARTER_TURNS[:1],
    _QUARTER_TURNS[1:],
    [part @ quarter for part in _PARTS for quarter in _QUARTER_TURNS],
]
_CLOSE_LOOKS = 2
_CANDIDATES_A_ROUND = 2
_WORTH_A_CLOSE_LOOK = 0.15  # mean confidence
_PLAIN_TO_SEE = 0.55
_ANOTHER_HAND = 0.35
_ROOM_FOR_TWO = 0.36  # the share of the film that the first hand takes


@dataclass(frozen=True)
class Landmarks:
    points: Array  # (10, 2) in the film's pixels
    confidence: Array  # (10,) peak heights
    runner_up: Array  # (10,) heights of the second peaks

    @property
    def pose(self) -> Array:
        return fit_pose(self.points)

    @property
    def quality(self) -> float:
        """Mean confidence, or 0 where the points cannot belong to one hand."""
        pose = self.pose
        plausible = distortion(pose) < 3 and shape_error(self.points, pose) < 0.12
        return float(self.confidence.mean()) if plausible else 0.0


@dataclass(frozen=True)
class Locator:
    model: KeypointModel
    size: int

    def locate(self, films: Sequence[Film]) -> list[Landmarks | None]:
        """The best hand on each film, if anything there resembles one."""
        best: list[Landmarks | None] = [None] * len(films)
        for views in _ROUNDS:
            pending = [i for i, hand in enumerate(best) if not hand or hand.quality < _PLAIN_TO_SEE]
            rough = self.look([(films[i], _framed(films[i]) @ v) for i in pending for v in views])
            candidates = [
                (index, hand)
                for n, index in enumerate(pending)
                for hand in _most_promising(rough[n * len(views) : (n + 1) * len(views)])
            ]
            for _ in range(_CLOSE_LOOKS):
                close = self.look([(films[i], hand.pose @ CLOSE_UP) for i, hand in candidates])
                pairs = zip(candidates, close, strict=True)
                candidates = [(index, hand) for (index, _), hand in pairs if hand.quality > 0]
            for index, hand in candidates:
                rival = best[index]
                if rival is None or hand.quality > rival.quality:
                    best[index] = hand
        return best

    def sees_another_hand(self, film: Film, hand: Landmarks) -> bool:
        """Paint this hand out and search again, if the film has room for a second one."""
        outline = apply(hand.pose @ CLOSE_UP, 0.8 * UNIT_CORNERS).astype(np.int32)
        if cv2.contourArea(outline) > _ROOM_FOR_TWO * film.size:
            return False
        rest = cv2.fillConvexPoly(film.copy(), outline, int(np.median(film[::8, ::8])))
        other = self.locate([rest])[0]
        return other is not None and other.quality > _ANOTHER_HAND

    def look(self, requests: Sequence[tuple[Film, Array]]) -> list[Landmarks]:
        """Run the network on one window of each film."""
        if not requests:
            return []
        views = np.stack([geometry.sample(film, window, self.size) for film, window in requests])
        heatmaps, offsets = self.model(geometry.standardise(views)[:, None])
        found = []
        for (_, window), heatmap, offset in zip(requests, heatmaps, offsets, strict=True):
            points, confidence = find_peaks(heatmap, offset, count=2)
            found.append(Landmarks(apply(window, points[0]), confidence[0], confidence[1]))
        return found


def _framed(film: Film) -> Array:
    """The smallest square window that holds the whole film."""
    rows, columns = film.shape
    side = max(rows, columns)
    return from_unit_square(film.shape) @ stretch(side / columns, side / rows)


def _most_promising(hands: list[Landmarks]) -> list[Landmarks]:
    confident = [hand for hand in hands if hand.confidence.mean() > _WORTH_A_CLOSE_LOOK]
    ranked = sorted(confident, key=lambda hand: -hand.quality)[:_CANDIDATES_A_ROUND]
    return [hand for hand in ranked if hand.quality > 0]
