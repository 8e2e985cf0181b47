"""The rows that an audit reads, with what it derives from them."""

from dataclasses import dataclass

import polars as pl

from batchage.audit.period import Period, find_period
from batchage.audit.sd_scores import sd_scores
from batchage.audit.settings import Settings
from batchage.audit.studies import STUDY, best_of_study, has_flag, patient_key
from batchage.hand.anatomy import BONES
from batchage.hand.tw3 import TW3
from batchage.results.read import load_results

STAGE_VALUES = [f"stage_value_{bone}" for bone in BONES]
NOT_STATED = "(not stated)"

_COLUMNS = (
    "status", "reason", "flags", "bone_age_years", "gp_age_years", "sex", "age_years",
    "age_precision", "study_date", "study_instance_uid", "patient_id", "accession_number",
    "manufacturer", "station", "confidence", "model", "run_id", "processed_at", *STAGE_VALUES,
)  # fmt: skip


@dataclass(frozen=True)
class History:
    period: Period
    files: pl.DataFrame  # every row, with no more than the intake needs
    films: pl.DataFrame  # the radiographs of the latest model, without copies
    model: str | None
    of_other_models: int
    copies: int


def load_history(settings: Settings) -> History:
    rows = load_results(settings.results, _COLUMNS)
    period = find_period(rows, settings)
    rows = rows.with_columns(STUDY, new=period.is_new.fill_null(False)).drop("study_instance_uid")
    radiograph = pl.col("status").is_in(["ok", "rejected"])
    # Two models differ by more than the drift that is looked for.
    model = rows.select(pl.col("model").sort_by("run_id").filter(radiograph).last()).item()
    current = radiograph & pl.col("model").eq_missing(model)
    return History(
        period=period,
        files=rows.select("status", "reason", "new", "processed_at", "study_date"),
        films=describe_films(
            rows.drop("model", "run_id").filter(
                rows.select(current & ~has_flag("duplicate")).to_series()
            )
        ),
        model=model,
        of_other_models=rows.select((radiograph & ~current).sum()).item(),
        copies=rows.select((current & has_flag("duplicate")).sum()).item(),
    )


def describe_films(films: pl.DataFrame) -> pl.DataFrame:
    bone_age = pl.col("bone_age_years")
    # Completed years are half a year low on average.
    age = pl.col("age_years") + pl.col("age_precision").eq_missing("year") * 0.5
    at_top = has_flag("at_tw3_maximum") | (bone_age >= tw3_end(-1))
    at_bottom = has_flag("at_tw3_minimum") | (bone_age <= tw3_end(0))
    return films.with_columns(
        patient_key(),
        sd_scores(films),
        best_of_study(films),
        pl.col("manufacturer", "station").fill_null(NOT_STATED),
        age=age,
        deviation=bone_age - age,
        side=pl.when(at_top).then(1).when(at_bottom).then(-1).otherwise(0).cast(pl.Int8),
    )


def one_row_a_study(films: pl.DataFrame) -> pl.DataFrame:
    """Two views of one hand are one piece of evidence, not two."""
    return films.select(
        "best", "new", "patient", "sex", "age", "deviation", "side", "sd_score", "study_date",
        "manufacturer", "station",
        confidence=pl.when(pl.col("status") == "ok").then("confidence"),
        rejected=(pl.col("status") == "rejected").any().over("study"),
    ).filter("best")  # fmt: skip


def tw3_end(end: int) -> pl.Expr:
    ages = {sex: float(standard.ages[end]) for sex, standard in TW3.items()}
    return pl.col("sex").replace_strict(ages, default=None, return_dtype=pl.Float64)
