"""The 15 landmarks. Points are arrays of (films, 15, 2), with NaN for a point not marked."""

import re

import numpy as np

from batchage.arrays import Array

LANDMARKS = (
    *("C2p", "C2d", "C2a"),
    *("C3up", "C3um", "C3ua", "C3lp", "C3d", "C3la"),
    *("C4up", "C4um", "C4ua", "C4lp", "C4d", "C4la"),
)
REQUIRED = tuple(name for name in LANDMARKS if not name.endswith("um"))

_SPELLINGS = {name.lower(): name for name in LANDMARKS} | {"c2lp": "C2p", "c2la": "C2a"}


def landmark_named(text: str) -> str | None:
    """'C3 lp' and 'c3_LP' both give C3lp."""
    return _SPELLINGS.get(re.sub(r"[\W_]", "", text.lower()))


def coordinate_named(column: str) -> tuple[str, int] | None:
    """The landmark and axis of a heading such as c3lp_x, x_c3lp or c3lp_x_px."""
    text = re.sub("_(px|pixels?|mm)$", "", column).replace("_", "")
    for axis, rest in ((text[-1:], text[:-1]), (text[:1], text[1:])):
        if axis in ("x", "y") and (name := landmark_named(rest)):
            return name, "xy".index(axis)
    return None


def no_points(films: int) -> Array:
    return np.full((films, len(LANDMARKS), 2), np.nan)
