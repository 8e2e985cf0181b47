"""When a film must get no bone age, judged from its pixels alone."""

from dataclasses import dataclass

import numpy as np

from batchage.arrays import Array, Film
from batchage.hand.anatomy import REGIONS
from batchage.hand.geometry import apply, magnification
from batchage.hand.locate import Landmarks
from batchage.hand.pose import distortion, shape_error
from batchage.hand.regions import UNIT_CORNERS
from batchage.reasons import NotScored


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Chosen on the validation films and non-hands."""

    mean_confidence: float = 0.6
    point_confidence: float = 0.55
    shape_error: float = 0.07  # hand lengths
    distortion: float = 2.2
    hand_pixels: float = 70
    flat_share: float = 0.4
    bone_spread: float = 3.0  # years
    gp_gap: float = 2.0  # years


def require_whole_hand(hand: Landmarks | None, limits: Limits) -> Landmarks:
    no_hand = NotScored("no_hand", "No flat, frontal view of a hand was found.")
    # Four sure points make a hand, however much of it is missing.
    if hand is None or np.sort(hand.confidence)[-4] < limits.mean_confidence:
        raise no_hand
    missing = np.array(REGIONS)[hand.confidence < limits.point_confidence]
    if len(missing):
        raise NotScored("incomplete_hand", f"Out of view or hidden: {', '.join(missing)}.")
    pose = hand.pose
    misshapen = shape_error(hand.points, pose) > limits.shape_error
    if hand.quality < limits.mean_confidence or misshapen or distortion(pose) > limits.distortion:
        raise no_hand
    if magnification(pose) < limits.hand_pixels:
        raise NotScored("too_small", "The hand covers too few pixels to show its growth plates.")
    return hand


def require_regions_in_frame(film: Film, windows: list[Array]) -> None:
    """The middle of each region holds its growth plate, and must lie on the film."""
    cores = np.stack([apply(window, 0.4 * UNIT_CORNERS) for window in windows])
    outside = ((cores < -0.5) | (cores > np.array(film.shape[::-1]) - 0.5)).any(axis=(1, 2))
    if outside.any():
        names = ", ".join(np.array(REGIONS)[outside])
        raise NotScored("incomplete_hand", f"Cut by the edge of the film: {names}.")


def require_visible_bone(wrist: Array, digits: Array, limits: Limits) -> None:
    """Bone is never of one grey: where it is, exposure, a window or a mask has wiped it out."""
    for name, crop in zip(REGIONS, [*wrist, *digits], strict=True):
        margin = len(crop) // 3
        core = crop[margin:-margin, margin:-margin]
        flat = max(np.mean(core > core.max() - 1e-3), np.mean(core < core.min() + 1e-3))
        if flat > limits.flat_share:
            raise NotScored("poor_image", f"The {name} region is saturated or masked.")


def require_agreement(bone_spread: float, gp_gap: float, limits: Limits) -> None:
    if not (bone_spread <= limits.bone_spread and gp_gap <= limits.gp_gap):  # NaN fails too
        raise NotScored("bones_disagree", "The bones point to ages too far apart to trust.")
