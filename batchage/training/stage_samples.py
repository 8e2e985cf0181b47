"""Crops and age-derived targets for the stage network."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from batchage.arrays import Array, Film
from batchage.hand.geometry import standardise, stretch
from batchage.hand.regions import Cropper
from batchage.hand.tw3 import TW3
from batchage.training.augment import jitter, vary_exposure


@dataclass(frozen=True)
class LocatedHand:
    film: Film  # at working resolution
    points: Array
    sex: str
    bone_age_years: float


def stage_batch(hands: list[LocatedHand], cropper: Cropper, rng: Generator | None) -> list[Array]:
    """Wrists, digits, male, typical stages, TW3 ages and ages; augmented if there is an `rng`."""
    samples = []
    for hand in hands:
        film, windows = hand.film, cropper.windows(hand.points)
        if rng is not None:
            film, windows = _augment(film, windows, rng)
        wrist, digits = cropper.cut(film, windows)
        standard, age = TW3[hand.sex], hand.bone_age_years
        targets = standard.typical_stages(age), min(age, standard.ages[-1]), age
        samples.append((standardise(wrist), standardise(digits), [hand.sex == "M"], *targets))
    return [np.array(column, np.float32) for column in zip(*samples, strict=True)]


def _augment(film: Film, windows: list[Array], rng: Generator) -> tuple[Array, list[Array]]:
    exposed = vary_exposure(film, rng)
    if rng.random() < 0.2:  # as if the film had been turned or resized on its way
        exposed = cv2.GaussianBlur(exposed, (3, 3), rng.uniform(0.4, 0.7))
    zoom, ratio = np.exp(rng.normal(0, [0.03, 0.03]))
    shared = stretch(zoom * ratio, zoom / ratio)
    return exposed, [
        window @ shared @ jitter(rng, move=0.035, degrees=5, zoom=0.03, aspect=0.03)
        for window in windows
    ]
