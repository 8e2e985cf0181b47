"""Fit a staging model: choose the films and parameters, hold some out, and apply a method.

The default method is multinomial logistic regression in which every stage weighs the same.
Otherwise iCS2, which lasts a year and is rare in most cohorts, is seldom the likeliest stage of
any film. The paper's method selects parameters for proportional odds, and then corrects iCS3
against iCS4 with a second model.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

from batchage.arrays import Array
from batchage.cvm.cephalograms import Cephalograms, Values
from batchage.cvm.geometry import AGE, PAPER_PREDICTORS, PARAMETERS, PREDICTORS
from batchage.cvm.model import (
    EQUATION_7,
    EQUATION_8,
    PUBLISHED_AGES,
    STAGES,
    BalancedModel,
    Link,
    Model,
    Multinomial,
    PaperModel,
    fingerprint,
    index,
    likeliest,
)
from batchage.cvm.options import Method
from batchage.cvm.regression import (
    OrdinalFit,
    SeparationError,
    balancing_weights,
    fit_cumulative,
    fit_multinomial,
    likelihood_ratio,
    variance_inflation,
)
from batchage.cvm.staging import how_to_supply
from batchage.errors import BatchageError

LEAST_COVERAGE = 0.9  # a parameter known for fewer films than this share is no candidate
FEWEST_A_STAGE = 5
PENALTIES = (0.01, 0.1, 1, 3, 10, 30, 100)  # on the slopes of z-scores
INNER_FOLDS = 5
SIGNIFICANCE = 0.05
MOST_VIF = 5.0
LEAST_RECALL = 0.9

_FEWEST_TO_TELL_COPIES = 8  # with fewer rounded parameters, two children can have the same
_BACCETTI_PAIRS = ((1, 2), (5, 6))


class NoModelError(BatchageError):
    """These films support no model."""


@dataclass(frozen=True)
class RidgeFit:
    """A multinomial regression, and how its penalty was chosen."""

    regression: Multinomial
    penalty: float
    losses: dict[float, float]  # each penalty's log loss in the inner folds


@dataclass(frozen=True)
class BalancedFit:
    """A model by the default method, with the regressions that make it up."""

    model: BalancedModel
    stages: RidgeFit
    baccetti: list[RidgeFit]  # one for each pair, or none


@dataclass(frozen=True)
class Selection:
    """An ordinal regression, with the data that it was fitted to and the candidates left out."""

    link: Link
    fit: OrdinalFit  # without slopes where those were given
    x: Array
    classes: Array
    screened: dict[str, float]  # each candidate's univariate p
    dropped: dict[str, str]  # and why it is not in the model


@dataclass(frozen=True)
class PaperFit:
    """A model by the paper's method, with the regressions that make it up."""

    model: PaperModel
    primary: Selection
    second: Selection | None
    why_second: str  # or why there is none


@dataclass(frozen=True)
class Fitted:
    """A model, the films that it was and was not fitted on, and the details for its report."""

    model: Model
    candidates: list[str]
    development: Array  # masks over the cohort
    validation: Array
    details: BalancedFit | PaperFit
    left_out: dict[str, int]


def fit_model(
    cohort: Cephalograms,
    method: Method,
    *,
    validation: float = 0.0,
    seed: int = 0,
    among: Array | None = None,
) -> Fitted:
    """Return a model fitted by `method`, with the share `validation` of each stage held out.

    Nothing outside the mask `among`, and nothing that is held out, shapes the model.
    """
    stages, published = cohort.stages, method == "published"
    require_stages(cohort)
    rows = np.ones(len(stages), bool) if among is None else among
    left_out = {}

    def keep(wanted: Array, otherwise: str) -> Array:
        left_out[otherwise] = int((rows & ~wanted).sum())
        return rows & wanted

    rows = keep(cohort.verdicts.ok, "Rejected or unreadable")
    rows = keep(stages > 0, "No known stage")
    rows = keep(first_copies(cohort) == np.arange(len(rows)), "Copy of an earlier row")
    _require_every_stage(stages[rows])
    offered = list(PREDICTORS) if method == "balanced" else PAPER_PREDICTORS
    candidates = _candidates(_subset(cohort.values, offered, rows), published)
    rows = keep(
        np.all(np.isfinite(_matrix(candidates, cohort.values)), axis=1),
        "A candidate parameter is missing",
    )
    held_out = _stratified(np.where(rows, stages, 0), validation, seed)
    rows = rows & ~held_out
    _require_every_stage(stages[rows])

    values, classes = _subset(cohort.values, candidates, rows), stages[rows] - 1
    with threadpool_limits(1, "blas"):  # more would only spin between the fits' small matrices
        details = (
            fit_balanced(values, classes, cohort.baccetti_stages[rows], seed=seed)
            if method == "balanced"
            else fit_as_in_paper(values, classes, published=published)
        )
    needs = details.model.needs
    record = {
        "sexes": sorted(set(cohort.sexes[rows]) - {""}),
        "ranges": _ranges(_subset(cohort.values, [AGE, *needs], rows), published),
        "films_by_stage": np.bincount(classes).tolist(),
        "fingerprint": fingerprint(needs, cohort.values, stages),
        "validation_rows": np.flatnonzero(held_out).tolist(),
    }
    model = details.model.model_copy(update=record)
    return Fitted(model, candidates, rows, held_out, details, left_out)


def require_stages(cohort: Cephalograms) -> None:
    """Raise an error unless some film has a known stage."""
    if not cohort.stages.any():
        raise BatchageError(
            "No film has a known stage. Give a column `ics` (1 to 4) or `cs` (Baccetti's 1 to 6), "
            "in the table or in a sheet with --labels."
        )


def first_copies(cohort: Cephalograms) -> Array:
    """Return for each film the first row that has exactly the same parameters."""
    table = _matrix(list(PARAMETERS), cohort.values)
    _, first, copy_of = np.unique(
        np.nan_to_num(table, nan=-999), axis=0, return_index=True, return_inverse=True
    )
    telling = np.isfinite(table).sum(axis=1) >= _FEWEST_TO_TELL_COPIES
    return np.where(telling, first[copy_of], np.arange(len(table)))


def _candidates(values: Values, published: bool) -> list[str]:
    known = [name for name, v in values.items() if np.isfinite(v).mean() >= LEAST_COVERAGE]
    if not published:
        if not known:
            raise BatchageError(f"No parameter is known for {LEAST_COVERAGE:.0%} of the films.")
        return known
    if lacking := [name for name in EQUATION_7 if name not in known]:
        raise BatchageError(f"--published needs, for nearly every film, {how_to_supply(lacking)}")
    return [name for name in known if name in EQUATION_7 | EQUATION_8]


def _require_every_stage(stages: Array) -> None:
    counts = np.bincount(stages, minlength=5)[1:]
    if counts.min() < FEWEST_A_STAGE:
        scarce = " and ".join(f"iCS{s}" for s in STAGES if counts[s - 1] < FEWEST_A_STAGE)
        raise BatchageError(
            f"Too few usable films of {scarce}: the four stages have "
            f"{', '.join(map(str, counts))}, and a fit needs {FEWEST_A_STAGE} of each."
        )


def _stratified(stages: Array, share: float, seed: int) -> Array:
    generator, chosen = np.random.default_rng(seed), np.zeros(len(stages), bool)
    for stage in STAGES:
        rows = np.flatnonzero(stages == stage)
        chosen[generator.permutation(rows)[: round(share * len(rows))]] = True
    return chosen


def _ranges(values: Values, published: bool) -> dict[str, tuple[float, float]]:
    """Rounded outwards, so that the file holds no one child's measurement."""
    ranges = {}
    for name, column in values.items():
        if np.isfinite(column).any():
            steps = 100 if PREDICTORS[name].unit == "ratio" else 1
            low, high = np.nanmin(column) * steps, np.nanmax(column) * steps
            ranges[name] = math.floor(low) / steps, math.ceil(high) / steps
    if published:
        low, high = ranges[AGE]
        ranges[AGE] = max(low, float(PUBLISHED_AGES[0])), min(high, PUBLISHED_AGES[1] + 1.0)
    return ranges


def _subset(values: Mapping[str, Array], names: Sequence[str], rows: Array) -> Values:
    return {name: values[name][rows] for name in names}


# The default method


def fit_balanced(
    values: Mapping[str, Array], classes: Array, baccetti: Array, *, seed: int
) -> BalancedFit:
    """Return the default fit. Classes count from 0; `baccetti` is 1 to 6, or 0 if not known."""
    varying = {name: column for name, column in values.items() if np.ptp(column) > 1e-9}
    stages = _choose_and_fit(varying, classes, seed) if varying else None
    if stages is None or stages.losses[stages.penalty] >= np.log(classes.max() + 1):
        raise BatchageError(
            "No parameter is related to the stages: no fit does better than chance."
        )
    halves = []
    if all((baccetti == stage).sum() >= INNER_FOLDS for pair in _BACCETTI_PAIRS for stage in pair):
        for first, second in _BACCETTI_PAIRS:
            rows = np.isin(baccetti, (first, second))
            of_pair = _subset(varying, list(varying), rows)
            halves.append(_choose_and_fit(of_pair, baccetti[rows] - first, seed))
    pairs = (halves[0].regression, halves[1].regression) if halves else None
    return BalancedFit(BalancedModel(stages=stages.regression, baccetti=pairs), stages, halves)


def _choose_and_fit(values: Mapping[str, Array], classes: Array, seed: int) -> RidgeFit:
    """The penalty is chosen by cross-validation among these films alone."""
    x = np.column_stack(list(values.values()))
    shuffled = np.random.default_rng(seed).permutation(len(classes))
    folds = np.empty(len(classes), int)
    folds[shuffled[np.argsort(classes[shuffled], kind="stable")]] = np.arange(len(x)) % INNER_FOLDS
    losses = {}
    for penalty in PENALTIES:
        logits = np.empty((len(x), classes.max() + 1))
        for held_out in (folds == fold for fold in range(INNER_FOLDS)):
            slopes, intercepts = fit_multinomial(x[~held_out], classes[~held_out], penalty)
            logits[held_out] = x[held_out] @ slopes + intercepts
        own = special.log_softmax(logits, axis=1)[np.arange(len(x)), classes]
        losses[penalty] = -float(np.mean(balancing_weights(classes) * own))
    penalty = min(losses, key=losses.__getitem__)
    slopes, intercepts = fit_multinomial(x, classes, penalty)
    regression = Multinomial(
        slopes=dict(zip(values, slopes.round(5).tolist(), strict=True)),
        intercepts=intercepts.round(5).tolist(),
    )
    return RidgeFit(regression, penalty, losses)


# The paper's method


def fit_as_in_paper(values: Mapping[str, Array], classes: Array, *, published: bool) -> PaperFit:
    """Return the paper's fit. Classes count from 0; `published` fits only the cuts."""
    primary = _keep_slopes(EQUATION_7, values, classes) if published else _select(values, classes)
    second, why_second = _second_model(primary, values, classes, published)
    model = PaperModel(
        primary=primary.link, second=second.link if second else None, published=published
    )
    return PaperFit(model, primary, second, why_second)


def _second_model(
    primary: Selection, values: Mapping[str, Array], classes: Array, published: bool
) -> tuple[Selection | None, str]:
    predicted = likeliest(primary.link.probabilities(values)) - 1
    third, fourth = (float((predicted[classes == c] == c).mean()) for c in (2, 3))
    recalls = f"The primary model recalls {third:.1%} of iCS3 and {fourth:.1%} of iCS4"
    if min(third, fourth) >= LEAST_RECALL:
        return None, f"{recalls}, so no second model is needed."
    if published and (lacking := [name for name in EQUATION_8 if name not in values]):
        return None, f"{recalls}, but the second published index needs {how_to_supply(lacking)}"
    late = classes >= 2
    values, classes = _subset(values, list(values), late), classes[late] - 2
    try:
        second = (
            _keep_slopes(EQUATION_8, values, classes) if published else _select(values, classes)
        )
    except NoModelError as error:
        return None, f"{recalls}, but no second model could be fitted. {error}"
    return second, f"{recalls}. One is under {LEAST_RECALL:.0%}, so a second model parts the two."


def _select(values: Mapping[str, Array], classes: Array) -> Selection:
    """Univariate screening, then variance inflation, then backward elimination."""
    dropped = {name: "does not vary" for name, v in values.items() if np.ptp(v) < 1e-9}
    tests = {
        name: likelihood_ratio(_fit([name], values, classes), classes)
        for name in values
        if name not in dropped
    }
    dropped |= {n: "not significant alone" for n, test in tests.items() if test.p >= SIGNIFICANCE}
    kept = [name for name in tests if name not in dropped]
    if not kept:
        raise NoModelError(f"No parameter is related to the stages at p < {SIGNIFICANCE}.")

    while (factors := variance_inflation(_matrix(kept, values))).max() >= MOST_VIF:
        collinear = [name for name, factor in zip(kept, factors, strict=True) if factor >= MOST_VIF]
        weakest = min(collinear, key=lambda name: tests[name].chi_square)
        dropped[weakest] = f"collinear (VIF {min(factors[kept.index(weakest)], 999):.1f})"
        kept.remove(weakest)

    while (fit := _fit(kept, values, classes)).p_values.max() >= SIGNIFICANCE and len(kept) > 1:
        weakest = kept.pop(int(fit.p_values.argmax()))
        dropped[weakest] = f"not significant with the others (p {fit.p_values.max():.3f})"

    link = Link(slopes=dict(zip(kept, _stored(fit.slopes), strict=True)), cuts=_stored(fit.cuts))
    screened = {name: test.p for name, test in tests.items()}
    return Selection(link, fit, _matrix(kept, values), classes, screened, dropped)


def _keep_slopes(
    slopes: dict[str, float], values: Mapping[str, Array], classes: Array
) -> Selection:
    try:
        fit = fit_cumulative(np.empty((len(classes), 0)), classes, index(slopes, values))
    except SeparationError:
        raise NoModelError("The published index leaves these stages' thresholds open.") from None
    link = Link(slopes=slopes, cuts=_stored(fit.cuts))
    return Selection(link, fit, _matrix(list(slopes), values), classes, {}, {})


def _fit(names: Sequence[str], values: Mapping[str, Array], classes: Array) -> OrdinalFit:
    try:
        return fit_cumulative(_matrix(names, values), classes)
    except SeparationError:
        labels = ", ".join(PREDICTORS[name].label for name in names)
        raise NoModelError(
            f"Separation: the stages of these {len(classes)} films are told apart without error "
            f"by {labels}, so no finite slopes or honest probabilities exist. Add films, above "
            "all borderline ones, or leave out a column."
        ) from None


def _matrix(names: Sequence[str], values: Mapping[str, Array]) -> Array:
    return np.column_stack([values[name] for name in names])


def _stored(numbers: Array) -> list[float]:
    """Without the last digits, which depend on the processor."""
    return [float(f"{number:.9g}") for number in numbers]
