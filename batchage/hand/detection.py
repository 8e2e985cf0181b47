"""Where the detector, in one look at a whole film, sees hands of any size, pose and polarity."""

from typing import NamedTuple

import numpy as np

from batchage.arrays import Array, Film
from batchage.hand.anatomy import MEAN_HAND
from batchage.hand.geometry import apply, shift, square_around, stretch, turn
from batchage.hand.sampling import plan_views
from batchage.hand.viewer import Batch

SIZE = 160  # pixels across the detector's view

# Below this, a film is not searched. The faintest hand among the val films, in any pose, has 0.14.
FAINTEST = 0.1
# A preview's scores. Of the val films in any pose, these let 15% of non-hands through, and 99.8%
# of another hospital's hands, counting those that cannot be scored.
WORTH_ANOTHER_LOOK, WORTH_DECODING = 0.07, 0.15
_ANOTHER = 0.15  # the least for a film's further hands
_MOST_HANDS = 4
_NEIGHBOURS = [(row, column) for row in range(3) for column in range(3)]


class Detections(NamedTuple):
    """Possible hands, by film and then from the surest on."""

    films: Array  # (N,) places in the batch
    scores: Array  # (N,) from 0 to 1
    poses: Array  # (N, 3, 3) from hand space to pixels; left and right are not told apart


def detect_hands(batch: Batch) -> Detections:
    """The network scores each cell of a grid for holding a hand's centre.

    Its placements say where in the cell the centre lies (x and y), the log of the hand's length as
    a share of the view, and the direction of its fingers (x and y).
    """
    frames, centres, placements = _look(batch)
    count, cells = len(frames), centres.shape[-1]
    padded = np.pad(centres[:, 0], [(0, 0), (1, 1), (1, 1)])
    around = np.max([padded[:, r : r + cells, c : c + cells] for r, c in _NEIGHBOURS], axis=0)
    peaks = np.where(centres[:, 0] == around, around, 0).reshape(count, -1)
    order = np.argsort(-peaks, axis=1, kind="stable")[:, :_MOST_HANDS]
    scores = np.take_along_axis(peaks, order, axis=1)
    films, ranks = np.nonzero(scores >= [FAINTEST, *[_ANOTHER] * (_MOST_HANDS - 1)])
    row, column = np.divmod(order[films, ranks], cells)
    x, y, log_length, along_x, along_y = placements[films, :, row, column].astype(float).T
    length = np.exp(log_length.clip(-3, 1))
    in_view = (
        shift((column + x) / cells - 0.5, (row + y) / cells - 0.5)
        @ turn(np.arctan2(along_x, -along_y))
        @ stretch(length, length)
        @ shift(0, -MEAN_HAND[:, 1].mean())
    )
    return Detections(films, scores[films, ranks], frames[films] @ in_view)


def highest_score(batch: Batch) -> float:
    """How sure the detector is of any hand at all."""
    return float(_look(batch)[1].max())


def _look(batch: Batch) -> list[Array]:
    """The square around each film, and the network's outputs for it."""
    frames, films = square_around(batch.shapes), np.arange(len(batch.films))
    return [frames, *batch.detections(plan_views(batch.shapes, films, frames, SIZE))]


def rough_points(poses: Array) -> Array:
    """The landmarks of an average hand in each pose."""
    return apply(poses, MEAN_HAND)


def as_film(preview: Array) -> Film | None:
    """Stored values on the scale of a film, or None where a few of them hide all the rest."""
    ranked = np.sort(preview[::2, ::2], axis=None)  # far quicker than np.percentile
    low, least, most, high = (ranked[int(q * len(ranked))] for q in (0.005, 0.03, 0.97, 0.998))
    if not most - least > 0.1 * (high - low):
        return None
    return ((preview - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8)
