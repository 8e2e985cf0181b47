"""Where a hand lies on a film, as an affine map from hand space to pixels.

An affine map absorbs rotation, left or right, size and non-square pixels at once.
"""

import numpy as np

from batchage.arrays import Array
from batchage.hand.anatomy import MEAN_HAND, RIGIDITY
from batchage.hand.geometry import apply, shift, stretch

# The square of hand space that holds a whole hand with spread fingers.
CLOSE_UP = shift(0.05, -0.5) @ stretch(1.35, 1.45)


def fit_pose(points: Array) -> Array:
    """Weighted least squares from the mean hand to ten points; NaN points are left out."""
    known = ~np.isnan(points[:, 0])
    weights = np.sqrt(RIGIDITY[known])[:, None]
    source = np.column_stack([MEAN_HAND[known], np.ones(known.sum())])
    solution = np.linalg.lstsq(source * weights, points[known] * weights, rcond=None)[0]
    return np.vstack([solution.T, [0.0, 0.0, 1.0]])


def distortion(pose: Array) -> float:
    """Longest over shortest axis of the pose: 1 for a hand of average build."""
    longest, shortest = np.linalg.svd(pose[:2, :2], compute_uv=False)
    return float(longest / shortest) if shortest > 1e-6 else np.inf


def shape_error(points: Array, pose: Array) -> float:
    """The weighted distance of the points from the mean hand, in hand lengths."""
    squares = np.square(apply(np.linalg.inv(pose), points) - MEAN_HAND).sum(axis=1)
    return float(np.sqrt(np.average(squares, weights=RIGIDITY)))
