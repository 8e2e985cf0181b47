"""Averages of aligned hands: inputs that look like a hand to the networks, but are no one's."""

import numpy as np

from batchage.arrays import Array
from batchage.hand import geometry
from batchage.hand.pose import CLOSE_UP, fit_pose
from batchage.training.recipe import Recipe
from batchage.training.stage_samples import LocatedHand, stage_batch

_FILMS_IN_AN_AVERAGE = 60


def reference_inputs(hands: list[LocatedHand], recipe: Recipe) -> dict[str, list[Array]]:
    """Two samples for each network: from the younger hands, as a girl, and the older, as a boy."""
    by_age = sorted(hands, key=lambda hand: hand.bone_age_years)
    starts = [len(hands) // 5, len(hands) * 3 // 5] if len(hands) > 200 else [0, 0]
    views: list[Array] = []
    wrists, digits = [], []
    for start in starts:
        group = by_age[start : start + _FILMS_IN_AN_AVERAGE]
        window = CLOSE_UP @ geometry.turn(0.3 * len(views))  # so that the samples' peaks differ
        windows = [(hand.film, fit_pose(hand.points) @ window) for hand in group]
        close_ups = np.stack([geometry.sample(*pair, recipe.keypoint_size) for pair in windows])
        views.append(_average(geometry.standardise(close_ups)[:, None]))
        wrist, digit, *_ = stage_batch(group, recipe.cropper(), None)
        wrists.append(_average(wrist))
        digits.append(_average(digit))
    male = np.array([[0], [1]], np.float32)
    return {"keypoints": [np.stack(views)], "stages": [np.stack(wrists), np.stack(digits), male]}


def _average(standardised: Array) -> Array:
    return geometry.standardise(50 * standardised.mean(axis=0))
