"""Films grouped by sex and age range."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from batchage.arrays import Array
from batchage.metrics.agreement import ROUNDING

ALL = "all"
SEXES = ("F", "M", ALL)
UNKNOWN = "unknown"

Cohort = tuple[str, str]  # sex and age range


@dataclass(frozen=True)
class Cohorts:
    chosen: list[str]  # the ranges that were asked for
    ranges: list[str]  # in order, with those that films outside them need
    members: dict[Cohort, Array]  # positions of the films; also for ALL of either


def make_cohorts(sexes: pl.Series, ages: Array, edges: Sequence[float]) -> Cohorts:
    """A range includes its lower edge. NaN is an unknown age."""
    chosen = [f"{low:g}-{high:g}" for low, high in pairwise(edges)]
    names = [f"0-{edges[0]:g}", *chosen, f"{edges[-1]:g}+", UNKNOWN]
    places = np.searchsorted(edges, ages + ROUNDING, side="right")
    places[np.isnan(ages)] = len(names) - 1
    in_range = {
        name: places == place
        for place, name in enumerate(names)
        if name in chosen or (places == place).any()
    }
    everyone = {ALL: np.ones(len(ages), bool)}
    of_sex = {sex: sexes.eq_missing(sex).to_numpy() for sex in SEXES[:2]} | everyone
    members = {
        (sex, name): np.flatnonzero(has_sex & has_age)
        for sex, has_sex in of_sex.items()
        for name, has_age in (in_range | everyone).items()
    }
    return Cohorts(chosen, [*in_range], members)
