"""The new films that a person should look at, and why: as a list, or as a page of pictures."""

import base64
import io
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import polars as pl

from batchage.analysis.audit.history import load_history
from batchage.analysis.audit.options import AuditOptions, ReviewLimits, read_limits
from batchage.errors import BatchageError
from batchage.progress import Progress
from batchage.reports.film_lookup import film_of
from batchage.reports.film_picture import draw_picture
from batchage.reports.folder import PAGE, write_files
from batchage.reports.model import counted
from batchage.results.columns import STAGE_VALUES, Row
from batchage.results.current import Results
from batchage.results.derive import FAR_FROM_AGE, has_flag
from batchage.standards.bones import BONES
from batchage.standards.standard import NamedStandard
from batchage.terminal import printable

# The gravest first, which is the order of the list.
REASONS = {
    "patient_conflict": "The same film lies under another patient",
    "sex_changes": "The patient's sex differs between films",
    "bone_age_falls": "Bone age falls between visits",
    "extreme_deviation": "Bone age is very far from chronological age",
    "bone_outlier": "One bone is far from the others",
    "low_confidence": "The regions were found with low confidence",
}
_SHOWN = (
    "path", "patient_id", "accession_number", "study_date", "station", "status", "sex",
    "age_years", "bone_age_years", "gp_age_years", "sd_score", "confidence", "new",
)  # fmt: skip
# An infant's SD is a few weeks, far less than the model's own error.
_LEAST_EXTREME_YEARS = 1.0
_ULNA_FORMED, _ULNA_DUE_YEARS = 3.5, 11  # stage E begins, and should have
_FILMS_AT_ONCE = 50_000


def review_list(films: pl.DataFrame, limits: ReviewLimits, standard: NamedStandard) -> pl.DataFrame:
    """Return one row a film. Where two visits disagree both are listed, even an earlier one."""
    films = films.with_row_index()
    scored = pl.col("status") == "ok"
    visits = films.select(
        "index", "new", "child", "study_date", "sex", "bone_age_years", "best"
    ).sort("child", "study_date", "index")
    found = pl.concat(
        [
            _listed(
                films,
                pl.col("new") & has_flag("patient_conflict"),
                "patient_conflict",
                pl.lit("The same film lies under another patient."),
            ),
            *_sex_changes(visits),
            *_falls(visits, limits),
            _extremes(films, limits),
            *_bone_outliers(films, limits, standard),
            _listed(
                films,
                scored & pl.col("new") & (pl.col("confidence") < limits.low_confidence),
                "low_confidence",
                pl.format("Confidence is {}.", _rounded(pl.col("confidence"), 2)),
            ),
        ]
    )
    found = found.with_columns(gravest=pl.col("reason").cast(pl.Enum([*REASONS])))
    several = found["index"].is_duplicated()  # most films have one reason, and need no joining
    joined = found.filter(several).group_by("index").agg(
        pl.col("reason").unique(maintain_order=True).str.join(";"),
        pl.col("why").unique(maintain_order=True).str.join(" "),
        pl.col("gravest").min(),
    )  # fmt: skip
    why = pl.concat([found.filter(~several), joined]).rename({"reason": "reasons"})
    listed = why.hstack(films.select(*_SHOWN)[why["index"]])
    order = ["gravest", "patient_id", "study_date", "path"]
    return listed.sort(order).select(
        "reasons",
        "why",
        *(_rounded(pl.col(c), 2) if listed[c].dtype.is_float() else c for c in _SHOWN),
    )


def whole_review_list(results: Results) -> pl.DataFrame:
    """Return the list over every run, at the default limits."""
    history = load_history(AuditOptions(results=results.folder), results)
    return review_list(history.films.with_columns(new=True), ReviewLimits(), history.standard)


def _listed(films: pl.DataFrame, chosen: pl.Expr, reason: str, why: pl.Expr) -> pl.DataFrame:
    return films.lazy().filter(chosen).select("index", reason=pl.lit(reason), why=why).collect()


def _rounded(value: pl.Expr, digits: int = 1) -> pl.Expr:
    return value.cast(pl.Float64).round(digits)


def _with_neighbour(visits: pl.DataFrame, step: int) -> pl.DataFrame:
    """Beside each visit the patient's previous (1) or next (-1) one, if either of them is new."""
    paired = visits.with_columns(pl.all().shift(step).name.prefix("other_"))
    same_patient = pl.col("child") == pl.col("other_child")
    return paired.filter(same_patient, pl.col("new") | pl.col("other_new"))


def _sex_changes(visits: pl.DataFrame) -> Iterator[pl.DataFrame]:
    why = pl.format("Sex is {} here and {} on another film.", "sex", "other_sex")
    for step in (1, -1):
        paired = _with_neighbour(visits.drop_nulls("sex"), step)
        yield _listed(paired, pl.col("sex") != pl.col("other_sex"), "sex_changes", why)


def _falls(visits: pl.DataFrame, limits: ReviewLimits) -> Iterator[pl.DataFrame]:
    dated = visits.filter("best").drop_nulls(["study_date", "bone_age_years"])
    for step, words in ((1, "below that of {}."), (-1, "above that of {}.")):
        fall = step * (pl.col("other_bone_age_years") - pl.col("bone_age_years"))
        chosen = (_rounded(fall, 6) >= limits.fall_years) & (fall > 0)
        chosen &= pl.col("study_date") != pl.col("other_study_date")
        why = pl.format("Bone age is {} y " + words, _rounded(fall), "other_study_date")
        yield _listed(_with_neighbour(dated, step), chosen, "bone_age_falls", why)


def _extremes(films: pl.DataFrame, limits: ReviewLimits) -> pl.DataFrame:
    score, gp_gap = pl.col("sd_score"), pl.col("gp_age_years") - pl.col("age")
    by_score = (score.abs() > limits.sd_score) & (gp_gap.abs() > _LEAST_EXTREME_YEARS)
    # An adult with a mature hand is no finding.
    gap = pl.col("bone_age_years") - pl.col("age_within_range")
    why = pl.coalesce(
        pl.when(by_score).then(pl.format("The SD score is {}.", _rounded(score))),
        pl.format("Bone age minus age is {} y.", _rounded(pl.col("deviation"))),
        pl.lit("It is far from the age that the modified dates give."),
    )
    chosen = pl.col("new") & (
        by_score | (gap.abs() > limits.deviation_years) | has_flag(FAR_FROM_AGE)
    )
    return _listed(films, chosen, "extreme_deviation", why)


def _bone_outliers(
    films: pl.DataFrame, limits: ReviewLimits, standard: NamedStandard
) -> Iterator[pl.DataFrame]:
    why = pl.format("The {} points to {} y, the median bone to {} y.", "bone", "age", "median")
    for sex, tables in standard.by_sex.items():
        chosen = films.lazy().filter("new", status="ok", sex=sex).select("index", *STAGE_VALUES)
        for some in chosen.drop_nulls().collect().iter_slices(_FILMS_AT_ONCE):
            ages = tables.ages_of_bones(some.drop("index").to_numpy()).T
            median = np.median(ages, axis=0)
            gaps = np.abs(ages - median)
            # The ulna's centre appears years after the others, so its early stages say little.
            early = (some["stage_value_ulna"].to_numpy() < _ULNA_FORMED) & (
                median < _ULNA_DUE_YEARS
            )
            gaps[BONES.index("ulna"), early] = 0
            bone = gaps.argmax(axis=0)
            furthest = some.select("index").with_columns(
                bone=pl.Series(BONES).gather(bone),
                age=ages[bone, np.arange(some.height)].round(1),
                median=median.round(1),
                gap=gaps.max(axis=0),
            )
            yield _listed(furthest, pl.col("gap") > limits.bone_gap_years, "bone_outlier", why)


def write_gallery(options: AuditOptions, most: int) -> str:
    """Write the first `most` films of the list as a page of pictures, and return a summary."""
    assert options.output
    results = Results(options.results, reviewed=False)
    limits, history = read_limits(options.limits), load_history(options, results)
    listed = review_list(history.films, limits.review, history.standard)
    shown = listed.head(most).to_dicts()
    rows = {row["path"]: row for row in results.rows(listed["path"].head(most)).to_dicts()}
    cards = []
    with Progress(total=len(shown), unit="film") as progress:
        for film in shown:
            if film["path"] in rows:
                cards.append(film | _picture(results, rows[film["path"]]))
            progress.advance()
    summary = f"{counted(listed.height, 'film')} to review among the files {history.period.words}."
    if listed.height > most:
        summary += f" The first {most} are shown; --most shows more."
    if failed := sum(not card["jpeg"] for card in cards):
        summary += f" {failed} could not be drawn."
    environment = jinja2.Environment(autoescape=True, finalize=lambda value: printable(str(value)))
    template = (files("batchage.analysis.audit") / "gallery.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(summary=summary, cards=cards)
    write_files(options.output, {PAGE: page.encode()}, command="show")
    return summary


def _picture(results: Results, row: Row) -> dict[str, Any]:
    jpeg = io.BytesIO()
    try:
        draw_picture(row, film_of(row), results.standard(row)).save(jpeg, "JPEG", quality=90)
    except BatchageError as error:
        return {"jpeg": None, "fault": str(error)}
    return {"jpeg": base64.b64encode(jpeg.getvalue()).decode()}
