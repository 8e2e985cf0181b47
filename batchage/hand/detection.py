"""Where the detector, in one look at a whole film, sees hands of any size, pose and polarity."""

from typing import NamedTuple

import numpy as np

from batchage.arrays import Array, Film
from batchage.hand.anatomy import MEAN_HAND
from batchage.hand.crops import plan_views
from batchage.hand.geometry import apply, shift, square_around, stretch, turn
from batchage.hand.inference import FilmBatch, Networks

SIZE = 160  # pixels across the detector's view

# Below this, a film is not searched. The faintest hand among the val films, dim or cut, has 0.17.
_FAINTEST = 0.1
# For a preview, chosen on the same films. Four non-hands in five need only the first look.
_WORTH_A_CLOSE_LOOK, _ENOUGH_AT_FIRST, _ENOUGH_LATER = 0.08, 0.25, 0.3
_CLOSE_UP = shift(0, -0.5) @ stretch(2.2, 2.2)  # in hand space
_ANOTHER = 0.15  # the least for a film's further hands
_MOST_HANDS = 4
_NEIGHBOURS = [(row, column) for row in range(3) for column in range(3)]


class Detections(NamedTuple):
    """Possible hands, by film and then from the surest on."""

    films: Array  # (N,) places in the batch
    scores: Array  # (N,) from 0 to 1
    poses: Array  # (N, 3, 3) from hand space to pixels; left and right are not told apart


def detect_hands(batch: FilmBatch) -> Detections:
    """Return the possible hands on each film of a batch that `detects`."""
    frames = square_around(batch.shapes)
    centres, placements = _look(batch, np.arange(len(frames)), frames)
    return _read(frames, centres, placements, _FAINTEST)


def may_show_hand(networks: Networks, preview: Array) -> bool:
    """Return whether a small copy of a file's stored values is worth a full search.

    A faint hand becomes plain when it is enlarged and turned upright, or else in negative.
    """
    if (film := _as_film(preview)) is None or not (batch := networks.hold([film])).detects:
        return True
    only, frame = np.zeros(1, int), square_around(batch.shapes)
    centres, placements = _look(batch, only, frame)
    if (first := centres.max()) < _WORTH_A_CLOSE_LOOK:
        return False
    if not first < _ENOUGH_AT_FIRST:
        return True
    films, _, poses = _read(frame, centres, placements, 0)
    later = _look(batch, films, poses @ _CLOSE_UP)[0].max()
    if later < _ENOUGH_LATER and first >= _FAINTEST:
        later = _look(networks.hold([255 - film[::-1, ::-1]]), only, frame)[0].max()
    return bool(later >= _ENOUGH_LATER)


def _look(batch: FilmBatch, films: Array, windows: Array) -> list[Array]:
    return batch.detections(plan_views(batch.shapes, films, windows, SIZE))


def _read(frames: Array, centres: Array, placements: Array, faintest: float) -> Detections:
    """The network scores each cell of a grid for holding a hand's centre.

    Its placements say where in the cell the centre lies (x and y), the log of the hand's length as
    a share of the view, and the direction of its fingers (x and y).
    """
    count, cells = len(frames), centres.shape[-1]
    padded = np.pad(centres[:, 0], [(0, 0), (1, 1), (1, 1)])
    around = np.max([padded[:, r : r + cells, c : c + cells] for r, c in _NEIGHBOURS], axis=0)
    peaks = np.where(centres[:, 0] == around, around, 0).reshape(count, -1)
    order = np.argsort(-peaks, axis=1, kind="stable")[:, :_MOST_HANDS]
    scores = np.take_along_axis(peaks, order, axis=1)
    films, ranks = np.nonzero(scores >= [faintest, *[_ANOTHER] * (_MOST_HANDS - 1)])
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


def rough_points(poses: Array) -> Array:
    """Return the landmarks of an average hand in each pose."""
    return apply(poses, MEAN_HAND)


def _as_film(preview: Array) -> Film | None:
    """Stored values on the scale of a film, or None where a few of them hide all the rest."""
    ranked = np.sort(preview[::2, ::2], axis=None)  # far quicker than np.percentile
    low, least, most, high = (ranked[int(q * len(ranked))] for q in (0.005, 0.03, 0.97, 0.998))
    if not most - least > 0.1 * (high - low):
        return None
    return ((preview - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8)
