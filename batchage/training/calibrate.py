"""Fit a model's stage probabilities, intervals and refusal limits to held-out films."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar, nnls
from scipy.stats import binom

from batchage.arrays import Array, Film
from batchage.hand.assessment import Assessment
from batchage.hand.inference import Engine, HostNetworks
from batchage.hand.maturity import AGE_KNOTS, Interval, Maturity, StageScale
from batchage.hand.refusal import RefusalLimits, sureness
from batchage.hand.scorer import Method, Scorer
from batchage.standards.bones import BONES
from batchage.training.augment import cut_off
from batchage.training.examples import Example
from batchage.training.films import CachedFilm

# A network that judges legibility is a second check on each landmark, which may then be less sure.
# It also tells an infant's black cartilage from a mask. These were chosen on damaged val films.
_WITH_LEGIBILITY = RefusalLimits(
    mean_confidence=0.5,
    point_confidence=0.35,
    flat_share=0.8,
    bone_legibility=0.7,
    mean_legibility=0.89,
    rest_legibility=0.93,
)
_LOST_HANDS = 0.005
_PASSED_OTHERS = 0.01
_CONFIDENCE_RANGE = (0.3, 0.9)
_MOST_SPOILED = 300
_HIDDEN = (0.02, 0.2)  # of the points' extent: how far behind the mask the last one lies
_ROOM = 1.25
_BELOW_FLAT_HANDS = 0.1  # in confidence; with the shipped network, oblique views lie lower still
_LEAST_SURE_HANDS = 0.05  # whose bones must be clearer, since a second hand may lie over them
_WIDEST_USEFUL_YEARS = 7.0  # of the TW3 age; near 11 years, a few points move a boy by a year
_FILMS_TO_LIMIT_WIDTH = 100  # with fewer, every film's interval has the same width
_FILMS_AT_ONCE = 16

_FEWEST_LABELS = 100  # to fit a temperature
_FEWEST_HANDS = 30  # to estimate a bone from the others
_QUANTILES = np.linspace(0, 1, 41)

_COVERAGE, _ASSURANCE = 0.9, 0.95
_LEAST_TYPICAL_ERROR = 0.1  # years; keeps an age with few held-out films from a width of nothing
_FILMS_FOR_A_SHAPE = 100
_FOLDS = 10
_WHOLE_RANGE_YEARS = 20.0


@dataclass(frozen=True)
class Calibration:
    """What was fitted to the val films."""

    scale: StageScale
    limits: RefusalLimits
    interval: Interval
    gp_interval: Interval | None
    films: int  # that the interval rests on
    lost_hands: float  # the share that the limits refuse

    def for_manifest(self) -> dict[str, Any]:
        """Return the values as a manifest holds them."""
        values = {
            "temperature": np.round(self.scale.temperature, 3).tolist(),
            "limits": asdict(self.limits),
            "interval": asdict(self.interval),
            "gp_interval": self.gp_interval and asdict(self.gp_interval),
            "calibration_films": self.films,
        }
        if self.scale.quantiles is not None and self.scale.estimate_sd is not None:
            quantiles, sd = self.scale.quantiles.tolist(), self.scale.estimate_sd.tolist()
            values["estimates"] = {"quantiles": quantiles, "estimate_sd": sd}
        return values


def calibrate(
    method: Method,
    engines: Sequence[Engine],
    hands: Sequence[Example],
    non_hands: Sequence[CachedFilm],
    *,
    knows_damage: bool,
) -> Calibration:
    """Fit a method to val hands and other body parts, whatever its own limits and intervals.

    Legibility counts only if the network `knows_damage`.
    """
    usual = _WITH_LEGIBILITY if knows_damage else RefusalLimits()
    lenient = replace(
        usual, mean_confidence=0.25, point_confidence=0, bone_spread=np.inf, gp_gap=np.inf
    )
    scorer = Scorer(replace(method, limits=lenient), HostNetworks(*engines))
    found = _assess(scorer, ((hand.film.load(), hand.sex) for hand in hands))
    others = chain((film.load() for film in non_hands), _spoiled(hands[:_MOST_SPOILED]))
    unwanted = _assess(scorer, ((film, "F") for film in others))
    weakest = _weakest(found)
    point = point_confidence(weakest, _weakest(unwanted), usual.point_confidence)

    scored = [(a.maturity, hand) for a, hand in zip(found, hands, strict=True) if a.maturity]
    scale = method.scale
    if scored:
        latents = np.array([maturity.latents for maturity, _ in scored])
        scale = fit_stage_scale(scale, latents, np.array([h.known_stages for _, h in scored]))
    maturities = [maturity.on_scale(scale, hand.standard) for maturity, hand in scored]
    tw3_ages, gp_ages = [m.bone_age for m in maturities], [m.gp_age for m in maturities]
    interval, films = _interval(maturities, tw3_ages, [hand.tw3_age for _, hand in scored])
    gp_interval = None
    if "gp_age" in method.outputs:
        gp_interval = _interval(maturities, gp_ages, [hand.age for _, hand in scored])[0]
    widths = [2 * interval.half_width(m.interval_terms(m.bone_age)) for m in maturities]
    widest = usual.interval_width
    if len(widths) >= _FILMS_TO_LIMIT_WIDTH:
        widest = round(min(_ROOM * _nearly_all(widths), _WIDEST_USEFUL_YEARS), 2)
    limits = replace(
        usual,
        point_confidence=round(point, 3),
        mean_confidence=round(point + usual.mean_confidence - usual.point_confidence, 3),
        flat_confidence=round(_sureness_at(found, _LOST_HANDS) - _BELOW_FLAT_HANDS, 2),
        plain_confidence=round(_sureness_at(found, _LEAST_SURE_HANDS), 2),
        bone_spread=_widened(usual.bone_spread, [m.bone_spread for m in maturities]),
        gp_gap=_widened(usual.gp_gap, [m.gp_gap for m in maturities]),
        interval_width=widest,
    )
    lost = float(np.mean(weakest < point))
    return Calibration(scale, limits, interval, gp_interval, films, lost)


def _interval(
    maturities: Sequence[Maturity], ages: Sequence[Any], references: Sequence[float]
) -> tuple[Interval, int]:
    """And the number of films that it rests on."""
    errors = np.array(ages, float) - references
    terms = np.array([m.interval_terms(age) for m, age in zip(maturities, ages, strict=True)])
    known = np.isfinite(errors)
    return calibrate_interval(terms[known], errors[known]), int(known.sum())


def _assess(scorer: Scorer, films: Iterable[tuple[Film, str | None]]) -> list[Assessment]:
    assessments, films = [], iter(films)
    while some := list(islice(films, _FILMS_AT_ONCE)):
        assessments += scorer.assess(*zip(*some, strict=True))
    return assessments


def _spoiled(hands: Sequence[Example]) -> Iterator[Film]:
    """Each hand with a landmark hidden, and every third as a negative."""
    rng = np.random.default_rng(0)
    for n, hand in enumerate(hands):
        assert hand.points is not None
        film = hand.film.load()
        yield cut_off(film, hand.points, rng, _HIDDEN)[0]
        if n % 3 == 0:
            yield 255 - film


def _weakest(assessments: Sequence[Assessment]) -> Array:
    """Each film's lowest confidence; 0 if, as it stands, it is refused whatever the limit."""
    return np.array(
        [
            a.hand.confidence.min()
            if a.hand and a.maturity and "polarity_corrected" not in a.flags
            else 0
            for a in assessments
        ],
        float,
    )


def point_confidence(wanted: Array, unwanted: Array, limit: float) -> float:
    """Return `limit`, lowered to accept the `wanted` hands, then raised to refuse the others."""
    if wanted.any():
        limit = min(limit, np.quantile(wanted[wanted > 0], _LOST_HANDS, method="lower") - 0.02)
    # At least one may pass, since it may be a whole hand that was filed among the others.
    for highest in np.sort(unwanted)[::-1][max(1, round(_PASSED_OTHERS * len(unwanted))) :][:1]:
        limit = max(limit, highest + 0.01)
    return float(np.clip(limit, *_CONFIDENCE_RANGE))


def _sureness_at(assessments: Sequence[Assessment], quantile: float) -> float:
    seen = [float(sureness(a.hand)) for a in assessments if a.hand and a.maturity]
    return float(np.quantile(seen or [0], quantile))


def _nearly_all(values: Sequence[Any]) -> float:
    return float(np.quantile(values, 1 - _LOST_HANDS))


def _widened(usual: float, seen: Sequence[float]) -> float:
    """By at most half, since a poor model must not talk itself into trust."""
    needed = _ROOM * _nearly_all(seen) if seen else usual
    return round(float(np.clip(needed, usual, 1.5 * usual)), 2)


def fit_stage_scale(start: StageScale, latents: Array, known_stages: Array) -> StageScale:
    """Fit the temperature, and what one bone says of another, to hands' latents (N, 13).

    `known_stages` (N, 2, 13) are the lowest and highest stages that their labels allow.
    """
    scale = StageScale(start.cuts, start.temperature * _warming(start, latents, known_stages))
    if len(latents) < _FEWEST_HANDS:
        return scale
    scale = replace(scale, quantiles=np.quantile(latents, _QUANTILES, axis=0).round(2))
    errors = [
        (scale.implied(latents, np.broadcast_to(unknown, latents.shape)) - latents)[:, unknown]
        for unknown in np.eye(len(BONES), dtype=bool)
    ]
    return replace(scale, estimate_sd=np.sqrt(np.square(errors).mean(axis=(1, 2))).round(2))


def _warming(scale: StageScale, latents: Array, known_stages: Array) -> float:
    """The factor on the temperature under which the labels are likeliest (Guo et al., 2017)."""
    lowest, highest = np.moveaxis(known_stages, 1, 0)
    if (labelled := np.isfinite(lowest)).sum() < _FEWEST_LABELS:
        return 1.0
    stages = np.arange(scale.cuts.shape[1] + 1)

    def surprise(factor: float) -> float:
        probabilities, total = (
            StageScale(scale.cuts, factor * scale.temperature).probabilities(latents),
            0.0,
        )
        for whole in (np.floor, np.ceil):  # the mean of two readings stands for both
            within = (whole(lowest)[..., None] <= stages) & (stages <= whole(highest)[..., None])
            total -= np.log((probabilities * within).sum(axis=-1)[labelled] + 1e-9).sum()
        return total

    return round(float(minimize_scalar(surprise, bounds=(0.5, 5), method="bounded").x), 3)


def calibrate_interval(terms: Array, errors: Array) -> Interval:
    """Model the size of the error, then scale that until it covers nine films in ten.

    The scale is a conformal quantile of errors that the model of their size has not seen. Eight
    films or fewer have no such quantile, and the interval then spans all ages. The val films may
    be easy ones by chance, so the quantile is raised until that is 95% sure not to matter
    (Vovk, 2012).
    """
    errors, rank = np.abs(errors), math.ceil(_COVERAGE * (len(errors) + 1))
    weights = np.ones(len(AGE_KNOTS))  # one width for all
    if rank > len(errors):
        return Interval((weights * _WHOLE_RANGE_YEARS).tolist())
    rank = int(np.clip(binom.ppf(_ASSURANCE, len(errors), _COVERAGE) + 1, rank, len(errors)))
    expected = np.ones(len(errors))
    if len(errors) >= _FILMS_FOR_A_SHAPE:
        weights, folds = _typical_error(terms, errors), np.arange(len(errors)) % _FOLDS
        for held in (folds == fold for fold in range(_FOLDS)):
            expected[held] = terms[held] @ _typical_error(terms[~held], errors[~held])
    scale = max(np.sort(errors / expected)[rank - 1], _LEAST_TYPICAL_ERROR)
    return Interval((weights * scale).round(4).tolist())


def _typical_error(terms: Array, errors: Array) -> Array:
    """One more film at each knot, of average error, stands in for ages that have no film."""
    knots = np.eye(len(AGE_KNOTS), terms.shape[1])
    sizes = np.append(errors, np.full(len(knots), errors.mean()))
    weights = nnls(np.vstack([terms, knots]), sizes - _LEAST_TYPICAL_ERROR)[0]
    weights[: len(AGE_KNOTS)] += _LEAST_TYPICAL_ERROR
    return weights
