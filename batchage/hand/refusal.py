"""When a hand must get no bone age, judged from its pixels alone.

The rules on a stack of hands return the reason for each one that they refuse, by its place.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from batchage.arrays import Array
from batchage.hand.anatomy import REGION_OF_BONE, distortion, shape_error
from batchage.hand.crops import UNIT_CORNERS
from batchage.hand.geometry import apply
from batchage.hand.landmarks import Landmarks
from batchage.hand.maturity import Maturity
from batchage.reasons import NotScored
from batchage.standards.bones import BONES

Refusals = dict[int, NotScored]

NO_HAND = ("no_hand", "No flat, frontal view of a hand was found.")
_TOO_SMALL = ("too_small", "The hand covers too few pixels to show its growth plates.")
_TOO_YOUNG = ("too_young", "The hand seems to be a baby's, with too little bone to read.")
_NEWBORN_YEARS = 1.0
_MOST_ESTIMATED = 2  # finger bones
_FINGERS = [[BONES.index(f"{bone}{ray}") for bone in ("pp", "mp", "dp")] for ray in (3, 5)]
_THUMB = [BONES.index("pp1"), BONES.index("dp1")]
_INNER, _OUTER = np.array([pair for digit in (_THUMB, *_FINGERS) for pair in pairwise(digit)]).T
_FOREARM = [BONES.index("radius"), BONES.index("ulna")]


@dataclass(frozen=True, kw_only=True)
class RefusalLimits:
    """The limits beyond which a hand is refused, chosen on val films and other body parts."""

    mean_confidence: float = 0.6  # of the eight surest points
    flat_confidence: float = 0.0  # the same mean, below which a legible hand is an oblique view
    point_confidence: float = 0.55
    shape_error: float = 0.07  # hand lengths
    distortion: float = 2.2
    hand_pixels: float = 70
    flat_share: float = 0.4
    bone_legibility: float = 0.0
    mean_legibility: float = 0.0  # of the bones that can be read
    # The same, beside another sign of harm. A ring leaves the rest clear; a second hand does not.
    rest_legibility: float = 0.0
    plain_confidence: float = 0.0  # a lower mean of the eight surest points is such a sign
    bone_spread: float = 3.0  # years
    gp_gap: float = 2.0  # years
    interval_width: float = 100.0  # years


def sureness(hands: Landmarks) -> Array:
    """Return the landmarks' mean confidence, without those that may be hidden on a scored hand."""
    return np.asarray(np.sort(hands.confidence)[..., _MOST_ESTIMATED:].mean(axis=-1))


def is_a_hand(hands: Landmarks, limits: RefusalLimits) -> Array:
    """Return whether the landmarks are sure enough to be those of a hand."""
    return (hands.quality > 0) & (sureness(hands) >= limits.mean_confidence)


def not_a_hand(hands: Landmarks, limits: RefusalLimits) -> Refusals:
    """Refuse what is no hand or too small. Four sure points make a hand, however incomplete."""
    found = (hands.quality > 0) & (np.sort(hands.confidence)[:, -4] >= limits.mean_confidence)
    whole = (hands.confidence >= limits.point_confidence).sum(axis=1) >= 10 - _MOST_ESTIMATED
    shapely = (shape_error(hands.points, hands.pose) <= limits.shape_error) & (
        distortion(hands.pose) <= limits.distortion
    )
    absent = ~found | (whole & ~(shapely & is_a_hand(hands, limits)))
    small = (hands.quality > 0) & (hands.length < limits.hand_pixels)
    return {n: NotScored(*NO_HAND) for n in _rows(absent)} | {
        n: NotScored(*_TOO_SMALL) for n in _rows(small & found)
    }


def beyond_the_edge(shapes: Array, windows: Array) -> Array:
    """Return for each region (N, 10) whether its middle, with the growth plate, leaves the film."""
    cores = apply(windows, 0.4 * UNIT_CORNERS)
    beyond = (cores < -0.5) | (cores > shapes[:, None, None, ::-1] - 0.5)
    return np.asarray(beyond.any(axis=(2, 3)))


def hidden_bones(hands: Landmarks, limits: RefusalLimits) -> Array:
    """Return for each bone (N, 13) whether the keypoint network misses it.

    A knuckle can be plain to see on a stump, so a finger's first bone is lost with the other two.
    """
    hidden = (hands.confidence < limits.point_confidence)[:, REGION_OF_BONE]
    for first, *outer in _FINGERS:
        hidden[:, first] |= hidden[:, outer].all(axis=1)
    return np.asarray(hidden)


@dataclass(frozen=True, kw_only=True)
class BoneFaults:
    """What may keep each bone (N, 13) from being read."""

    cut: Array  # by the film's edge
    hidden: Array  # from the keypoint network
    wiped_out: Array  # bone is never of one grey; exposure, a window or a mask makes it so
    legibility: Array
    sureness: Array | float = 1.0  # (N,) of the landmarks
    gp_age: Array | None = None  # (N, 1) what the network makes of the hand as it is

    def unreadable(self, limits: RefusalLimits) -> Array:
        """Return whether each bone (N, 13) has any of the faults.

        The bone before a hidden one may be a stump, so it must be clearer than others.
        """
        needed = np.full(self.legibility.shape, limits.bone_legibility, float)
        before_a_gap = np.where(self.hidden[:, _OUTER], limits.rest_legibility, 0)
        needed[:, _INNER] = before_a_gap.clip(limits.bone_legibility)
        return np.asarray(self.cut | self.hidden | self.wiped_out | ~(self.legibility >= needed))

    def refusals(self, limits: RefusalLimits, can_estimate: bool) -> Refusals:
        """Refuse the hands with too many unreadable bones, or too little detail in the rest.

        The radius and ulna carry two fifths of the score, so neither is ever estimated.
        """
        lost = self.unreadable(limits)
        most_lost = _MOST_ESTIMATED if can_estimate else 0
        unfit = lost[:, _FOREARM].any(axis=1) | (lost.sum(axis=1) > most_lost)
        kept = self.legibility.sum(axis=1, where=~lost) / np.maximum(1, (~lost).sum(axis=1))
        spoiled = NotScored("poor_image", "Noise, blur or other damage hides the bones' detail.")
        harmed = lost.any(axis=1) | (self.sureness < limits.plain_confidence)
        needed = np.where(harmed, limits.rest_legibility, 0).clip(limits.mean_legibility)
        refusals = dict.fromkeys(_rows(kept < needed), spoiled)
        for n in _rows(unfit):
            if self.cut[n].any():
                reason, cause, bones = "incomplete_hand", "Cut by the film's edge", self.cut[n]
            elif 2 * self.hidden[n].sum() >= lost[n].sum():
                reason, cause, bones = "incomplete_hand", "Hidden, bent or unclear", lost[n]
            else:
                reason, cause, bones = "poor_image", "Covered, saturated or unclear", lost[n]
            detail = f"{cause}: {_names(bones)}."
            if (others := lost[n] & ~bones).any():
                detail += f" Also not readable: {_names(others)}."
            refusals[n] = NotScored(reason, detail)
        if self.gp_age is not None:
            mostly_seen = ~self.cut.any(axis=1) & (2 * lost.sum(axis=1) < len(BONES))
            newborn = _rows(unfit & mostly_seen & (self.gp_age[:, 0] < _NEWBORN_YEARS))
            refusals |= dict.fromkeys(newborn, NotScored(*_TOO_YOUNG))
        return refusals


def too_doubtful(
    hand: Landmarks, maturity: Maturity, margin: float, limits: RefusalLimits
) -> NotScored | None:
    """Return why an age with an interval of plus or minus `margin` is refused, or None.

    NaN fails each of these tests.
    """
    if not sureness(hand) >= limits.flat_confidence:
        return NotScored("incomplete_hand", "The hand seems to be turned or bent, and not flat.")
    if not (maturity.bone_spread <= limits.bone_spread and maturity.gp_gap <= limits.gp_gap):
        return NotScored("bones_disagree", "The bones point to ages too far apart to trust.")
    if not 2 * margin <= limits.interval_width:
        return NotScored("too_uncertain", f"The age's interval is {2 * margin:.1f} years wide.")
    return None


def _rows(mask: Array | np.bool) -> list[int]:
    return np.flatnonzero(mask).tolist()


def _names(mask: Array) -> str:
    return ", ".join(BONES[bone] for bone in _rows(mask))
