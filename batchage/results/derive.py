"""How a film's ages are worked out, whoever has changed an input.

    facts: a reader's, else a sheet's, else the header's
      -> the model's output for that sex, with a reader's stages laid over it
      -> RUS score -> TW3 age -> the age under a local standard -> SD score and flags

`derive` does all of it, for a run, a sheet, a reader's check and the Python calls alike. It reads
no film, since a row keeps the model's output for both sexes.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np
import polars as pl

from batchage.arrays import Array
from batchage.results.columns import STAGE_PROBABILITIES, STAGE_VALUES, STAGES
from batchage.standards.bones import BONES, STAGE_COUNTS, STAGE_LETTERS
from batchage.standards.greulich_pyle import SD_MONTHS, sd_years, tabled_ages
from batchage.standards.standard import BUILT_IN, NamedStandard
from batchage.standards.tw3 import END_FLAGS, END_OF_RANGE_YEARS, TW3, TW3_ID, Standard

FAR_FROM_AGE = "far_from_age"
MODIFIED_DATES = "age_from_modified_dates"

# A change in one of these stored columns calls for `derive`.
INPUTS = ("sheet_sex", "sheet_age", "assumed_sex", "withdrawn")
# Further columns that `derive` takes if they are there. The stages are numbers, or null, by bone.
READERS_VALUES = pl.Schema(
    {
        "reader_sex": pl.String(),
        "reader_age": pl.Float64(),
        "reader_gp_age": pl.Float64(),
        "reader_stages": pl.List(pl.Float32),
    }
)
RESTATED = ("rus_score", "bone_age_years", "bone_age_low", "bone_age_high", "bone_spread_years")
NEEDED = ("status", "flags", "sex", "gp_age_years", "standard", "tw3", *RESTATED, *STAGE_VALUES)
# Null unless the status is `ok`.
RESULTS = (
    *RESTATED, "gp_age_years", "gp_age_low", "gp_age_high", "gp_sd_score", "standard", "tw3",
    "stage_source", "estimated_bones", *STAGES, *STAGE_VALUES, *STAGE_PROBABILITIES,
)  # fmt: skip
WITHDRAWALS = {
    "rejection_note": "A rejection note from the PACS withdrew this film.",
    "misfiled": "This film is now filed under another patient.",
}

_UNKNOWN_SEX = "TW3 needs the sex; give it with --sex or --metadata."
_HALF_A_YEAR = 0.5  # by which completed years are low on average
_FAR_SDS = 4
_FAR_YEARS = 2  # an infant's SD is far smaller than any model's error
_LAST_FLAGS = (*END_FLAGS, "duplicate", "uid_conflict", "patient_conflict", FAR_FROM_AGE)
_GIVEN = ("bone_age_low", "bone_age_high", "gp_age_years")


def derive(rows: pl.DataFrame, standard: NamedStandard = BUILT_IN) -> pl.DataFrame:
    """Return whole rows with their facts, stages, score, ages, SD score and flags set anew.

    The rows may have `READERS_VALUES` too, which are used and dropped.
    """
    rows = rows.with_columns_seq(_as_first_read(has_readers="reader_sex" in rows))
    rows = rows.with_columns_seq(_facts())
    hands = rows.select(_has_stages()).to_series().arg_true()
    if len(hands):
        found = _under_tw3(_with_stages(rows if len(hands) == rows.height else rows[hands]))
        if standard.id != TW3_ID:
            found = under_standard(found, standard)
        rows = with_rows(rows, hands, found)
    for name in READERS_VALUES:
        rows.drop_in_place(name)
    return compare_with_age(without_withdrawn_ages(rows) if rows["withdrawn"].count() else rows)


def derive_by_own_standard(
    rows: pl.DataFrame, standard_of: Callable[[str | None], NamedStandard]
) -> pl.DataFrame:
    """As `derive`, each row under the tables that `standard_of` gives for its `standard`."""
    names = rows.select(pl.when(pl.col("by_sex").is_not_null()).then("standard")).to_series()
    standards = {name: standard_of(name) for name in names.unique()}
    if len({standard.id for standard in standards.values()}) == 1:  # which spares moving rows
        return derive(rows, standards[names[0]])
    derived = rows.drop(READERS_VALUES.names(), strict=False)
    for name, standard in standards.items():
        places = names.eq_missing(name).arg_true()
        derived = with_rows(derived, places, derive(rows[places], standard))
    return derived


# For one row, building an expression or handing it to a thread takes longer than running it. So
# they are cached, and run in sequence.


@cache
def _as_first_read(*, has_readers: bool) -> list[pl.Expr]:
    """A row that is derived for the first time still holds the header's own values."""
    as_read = pl.struct(
        "sex", "age_years", "age_source", "age_precision", modified_dates=has_flag(MODIFIED_DATES)
    )
    nulls = [pl.lit(None, kind).alias(name) for name, kind in READERS_VALUES.items()]
    return [pl.coalesce("header", as_read), *([] if has_readers else nulls)]


@cache
def _facts() -> list[pl.Expr]:
    """A reader outranks a sheet, a sheet the header, and the header a sex assumed for a folder."""
    header, sheet_sex, sheet_age = (pl.col(n).struct for n in ("header", "sheet_sex", "sheet_age"))
    sexes = {
        "review": pl.col("reader_sex"),
        "metadata": sheet_sex["value"],
        "header": header["sex"],
        "assumed": pl.col("assumed_sex"),
    }
    by_reader, by_sheet = pl.col("reader_age").is_not_null(), sheet_age["value"].is_not_null()

    def of_age(reader: str, sheet: pl.Expr, name: str) -> pl.Expr:
        chosen = pl.when(by_reader).then(pl.lit(reader)).when(by_sheet).then(sheet)
        return chosen.otherwise(header[name])

    given_sex = pl.coalesce(
        sheet_sex["value"], pl.when(header["sex"].is_null()).then("assumed_sex")
    )
    months = (sheet_age["value"] * 12).round().cast(pl.Int64)
    return _named(
        sex=pl.coalesce(sexes.values()),
        sex_source=pl.coalesce(pl.when(v.is_not_null()).then(pl.lit(n)) for n, v in sexes.items()),
        age_years=pl.coalesce("reader_age", sheet_age["value"], header["age_years"]),
        age_source=of_age("review", pl.lit("metadata"), "age_source"),
        age_precision=of_age("month", sheet_age["precision"], "age_precision"),
        flags=flags_with({MODIFIED_DATES: header["modified_dates"] & ~by_reader & ~by_sheet}),
        metadata=pl.when(given_sex.is_not_null() | by_sheet).then(
            pl.concat_str(given_sex, pl.lit("/"), months, ignore_nulls=True)
        ),
    )


def _all_staged() -> pl.Expr:
    """A reader has staged every bone, so that even a refused hand has an age."""
    staged = pl.col("reader_stages").list.drop_nulls().list.len() == len(BONES)
    return staged.fill_null(False) & pl.col("sex").is_not_null()


@cache
def _has_stages() -> pl.Expr:
    return pl.col("by_sex").is_not_null() | _all_staged()


def _with_stages(rows: pl.DataFrame) -> pl.DataFrame:
    """Set the status, the stages and the model's ages, from its output for the row's sex."""
    rows = rows.with_columns_seq(_output_for_sex()).with_columns_seq(_from_output())
    rows.drop_in_place("output")
    if rows["reader_stages"].count():
        rows = rows.with_columns(_readers_stages())
    if not rows["reason"].count():
        return rows
    return without_ages(rows, pl.col("reason").is_not_null(), pl.col("reason"), pl.col("detail"))


@cache
def _output_for_sex() -> pl.Expr:
    first, last = pl.col("by_sex").list.first(), pl.col("by_sex").list.last()
    return pl.when(last.struct["sex"] == pl.col("sex")).then(last).otherwise(first).alias("output")


@cache
def _from_output() -> list[pl.Expr]:
    """A row may hold the other sex's output only. It lends its stages, but no age or interval."""
    output, no_sex = pl.col("output").struct, pl.col("sex").is_null()
    own = output["sex"].eq_missing(pl.col("sex"))
    models_gp = own & pl.col("reader_gp_age").is_null()
    stages = {}
    for n, end in enumerate(STAGE_COUNTS.cumsum().tolist()):
        count = int(STAGE_COUNTS[n])
        stages[STAGES[n]] = output["stages"].str.slice(n, 1)
        stages[STAGE_VALUES[n]] = output["stage_values"].list.get(n)
        stages[STAGE_PROBABILITIES[n]] = output["stage_probabilities"].list.slice(
            end - count, count
        )
    return _named(
        **stages,
        **{name: pl.when(own).then(output[name]) for name in _GIVEN[:2]},
        **{name: pl.when(models_gp).then(output[name]) for name in ("gp_age_low", "gp_age_high")},
        gp_age_years=pl.coalesce("reader_gp_age", pl.when(own).then(output["gp_age_years"])),
        estimated_bones=output["estimated_bones"].fill_null([]),
        stage_source=output["stage_source"],
        status=pl.lit("ok"),
        reason=pl.when(no_sex).then(pl.lit("unknown_sex")).otherwise(output["reason"]),
        detail=pl.when(no_sex).then(pl.lit(_UNKNOWN_SEX)).otherwise(output["detail"]),
    )


@cache
def _readers_stages() -> list[pl.Expr]:
    """A reader's stage is certain, and the model's interval does not hold for the age it gives."""
    stages: dict[str, pl.Expr] = {}
    staged = []
    for n, bone in enumerate(BONES):
        stage = pl.col("reader_stages").list.get(n)
        letter = stage.cast(pl.Int8).replace_strict(dict(enumerate(STAGE_LETTERS)), default=None)
        certain = pl.concat_list((stage == k).cast(pl.Float32) for k in range(STAGE_COUNTS[n]))
        new = {STAGES[n]: letter, STAGE_VALUES[n]: stage, STAGE_PROBABILITIES[n]: certain}
        stages |= {c: pl.when(stage.is_null()).then(c).otherwise(new[c]) for c in new}
        staged.append(pl.when(stage.is_not_null()).then(pl.lit(bone)))
    return _named(
        **stages,
        **{name: pl.when(pl.col("reader_stages").is_null()).then(name) for name in _GIVEN[:2]},
        **{name: pl.when(~_all_staged()).then(name) for name in ("reason", "detail")},
        estimated_bones=pl.col("estimated_bones").list.set_difference(pl.concat_list(staged)),
        stage_source=pl.when(_all_staged()).then(pl.lit("readers")).otherwise("stage_source"),
    )


def _under_tw3(rows: pl.DataFrame) -> pl.DataFrame:
    def rated(sex: str, some: pl.DataFrame) -> dict[str, Array]:
        tables, stages = TW3[sex], _stage_values(some)
        score = tables.rus_score(stages)
        age = tables.bone_age(score)
        seen = [[b not in bones for b in BONES] for bones in some["estimated_bones"].to_list()]
        return {
            "rus_score": score.round(2),
            "bone_age_years": age.round(3),
            "bone_spread_years": tables.ages_of_bones(stages).std(axis=-1, where=seen),
            **_at_the_ends(age, some["gp_age_years"].to_numpy(), tables),
        }

    new = _for_each_sex(rows, ("rus_score", "bone_age_years", "bone_spread_years"), rated)
    new.columns = [f"new {name}" for name in new.columns]
    return _with_working(rows, new, _as_tw3())


@cache
def _as_tw3() -> list[pl.Expr]:
    return _named(
        rus_score=pl.col("new rus_score"),
        bone_age_years=pl.col("new bone_age_years"),
        bone_spread_years=pl.col("new bone_spread_years").cast(pl.Float32),
        flags=flags_with({flag: pl.col(f"new {flag}") == 1 for flag in END_FLAGS}),
        standard=pl.when(pl.col("status") == "ok").then(pl.lit(TW3_ID)),
        tw3=pl.when(False).then("tw3"),
    )


def _at_the_ends(age: Array, second_age: Array, tables: Standard) -> dict[str, Array]:
    """Whether either age lies at an end of the tables, where the bone age is only a bound."""
    return {
        END_FLAGS[0]: np.fmin(age, second_age) < tables.ages[0] + END_OF_RANGE_YEARS,
        END_FLAGS[1]: np.fmax(age, second_age) > tables.ages[-1] - END_OF_RANGE_YEARS,
    }


def under_standard(rows: pl.DataFrame, standard: NamedStandard) -> pl.DataFrame:
    """Return rows of any standards under this one. They need the columns `NEEDED`."""
    ok = pl.col("status") == "ok"
    own = pl.struct(*RESTATED, *(has_flag(name).alias(name) for name in END_FLAGS))
    tw3 = rows.select(tw3=pl.when(ok).then(pl.coalesce("tw3", own))).to_series()
    new = tw3.struct.unnest()
    if standard.id != TW3_ID:
        new = _for_each_sex(rows.with_columns(new), RESTATED, partial(_restated, standard))
    return rows.with_columns(
        *(new[name].cast(rows[name].dtype) for name in RESTATED),
        flags=flags_with({name: pl.lit(new[name].cast(pl.Boolean)) for name in END_FLAGS}),
        standard=pl.when(ok).then(pl.lit(standard.id)),
        tw3=tw3.clear(rows.height) if standard.id == TW3_ID else tw3,
    )


def _restated(standard: NamedStandard, sex: str, rows: pl.DataFrame) -> dict[str, Array]:
    tw3, local = TW3[sex], standard.by_sex[sex]
    stages = _stage_values(rows)
    tw3_low, tw3_high, gp_age = (rows[name].to_numpy() for name in _GIVEN)
    score = local.rus_score(stages)
    age = local.bone_age(score)

    def typical_score(tw3_score: Array) -> Array:
        return local.summed_scores(tw3.stages_at(tw3_score))

    # The interval says how mature the hand may be. Each end stands for a TW3 score, and so for a
    # typical hand, which the other tables rate; `offset` is how far this hand is from typical.
    offset = score - typical_score(tw3.rus_score(stages))
    low, high = (
        local.bone_age(typical_score(tw3.typical_score(end)) + offset)
        for end in (tw3_low, tw3_high)
    )
    # An end that TW3's range cut off is no limit at all.
    low = np.where(tw3_low <= tw3.ages[0], local.ages[0], np.minimum(low, age))
    high = np.where(tw3_high >= tw3.ages[-1], local.ages[-1], np.maximum(high, age))
    return {
        "rus_score": score.round(2),
        "bone_age_years": age.round(3),
        "bone_age_low": low.round(3),
        "bone_age_high": high.round(3),
        "bone_spread_years": local.ages_of_bones(stages).std(axis=-1),
        **_at_the_ends(age, local.bone_age(typical_score(tw3.typical_score(gp_age))), local),
    }


def compare_with_age(rows: pl.DataFrame) -> pl.DataFrame:
    """Return rows with `gp_sd_score` and the flag `far_from_age` set anew from sex and ages."""
    sexes, ages = rows["sex"].to_numpy(), rows["age_years"].to_numpy().astype(float)
    known = [sexes == sex for sex in SD_MONTHS]
    sds = np.select(known, [sd_years(sex, ages) for sex in SD_MONTHS], np.nan)
    return _with_working(rows, pl.Series("sd", sds, nan_to_null=True).to_frame(), _against_age())


@cache
def _against_age() -> list[pl.Expr]:
    sd, age = pl.col("sd"), pl.col("age_years")
    youngest, oldest = (_by_sex({s: tabled_ages(s)[end] for s in SD_MONTHS}) for end in (0, 1))
    given = pl.col("age_source").is_in(["metadata", "review"]).fill_null(False)
    modified = has_flag(MODIFIED_DATES) & ~given
    exact = (pl.col("age_precision") == "month") & ~modified
    score = pl.when(exact & age.is_between(youngest, oldest)).then(pl.col("gp_age_years") - age)

    bone_age = pl.coalesce("gp_age_years", "bone_age_years")
    # A mature hand ages no further.
    expected = _mid_year_age().clip(upper_bound=pl.max_horizontal(oldest, bone_age))
    far = (bone_age - expected).abs() > (_FAR_SDS * sd).clip(lower_bound=_FAR_YEARS)
    return _named(
        gp_sd_score=(score / sd).round(3),
        flags=flags_with({MODIFIED_DATES: modified, FAR_FROM_AGE: far}),
    )


def likely_age() -> pl.Expr:
    """Return `age`: the age in years, or mid-year if it is in whole years; null if in doubt."""
    return pl.when(~has_flag(MODIFIED_DATES)).then(_mid_year_age()).alias("age")


def likely_years(age_years: float, precision: str | None) -> float:
    """Return one age as `likely_age` does: half a year more if its `precision` is `year`."""
    return age_years + _HALF_A_YEAR if precision == "year" else age_years


def _mid_year_age() -> pl.Expr:
    age = pl.col("age_years")
    return pl.when(pl.col("age_precision") == "year").then(age + _HALF_A_YEAR).otherwise(age)


def without_ages(
    rows: pl.DataFrame, chosen: pl.Expr, reason: pl.Expr, detail: pl.Expr
) -> pl.DataFrame:
    """Return rows of any columns, with the chosen ones rejected for this reason."""
    new = dict.fromkeys(RESULTS, pl.lit(None)) | {
        "status": pl.lit("rejected"),
        "reason": reason,
        "detail": detail,
        "flags": flags_with(dict.fromkeys((*END_FLAGS, FAR_FROM_AGE), pl.lit(False))),
    }
    mask = rows.with_columns(chosen=chosen)["chosen"]
    return rows.with_columns(
        pl.when(mask).then(value).otherwise(name).alias(name)
        for name, value in new.items()
        if name in rows
    )


def without_withdrawn_ages(rows: pl.DataFrame) -> pl.DataFrame:
    """Return rows with the withdrawn hands rejected. They need `withdrawn` and `status`."""
    cause = pl.col("withdrawn")
    chosen = cause.is_not_null() & (pl.col("status") == "ok")
    detail = cause.replace_strict(WITHDRAWALS, default=None, return_dtype=pl.String)
    return without_ages(rows, chosen, pl.lit("withdrawn"), detail)


@cache
def has_flag(flag: str) -> pl.Expr:
    """Return whether each row has this flag."""
    return pl.col("flags").list.contains(flag).fill_null(False)


def flags_with(holds: Mapping[str, pl.Expr]) -> pl.Expr:
    """Return `flags` with those in `holds` set or cleared, in an order that is always the same."""
    ordered = (MODIFIED_DATES, *_LAST_FLAGS)
    first, *last = (pl.when(holds.get(f, has_flag(f))).then(pl.lit(f)) for f in ordered)
    others = pl.col("flags").fill_null([]).list.filter(~pl.element().is_in(ordered))
    return pl.concat_list(first, others, *last).list.drop_nulls().alias("flags")


def end_of_range(standard: NamedStandard, end: int) -> pl.Expr:
    """Return the youngest (0) or oldest (-1) bone age for each row's sex."""
    return _by_sex({sex: float(tables.ages[end]) for sex, tables in standard.by_sex.items()})


def within_range(age: pl.Expr, standard: NamedStandard) -> pl.Expr:
    """Return the age, held to what a bone age under `standard` can be."""
    return age.clip(end_of_range(standard, 0), end_of_range(standard, -1))


def with_rows(rows: pl.DataFrame, places: pl.Series, new: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with those at the rising `places` replaced by the rows of `new`."""
    new = new if new.columns == rows.columns else new.select(rows.columns)
    if len(places) in (0, rows.height):
        return new if len(places) else rows
    order = np.arange(rows.height)
    order[places.to_numpy()] = rows.height + np.arange(new.height)
    return pl.concat([rows, new])[order]


def _for_each_sex(
    rows: pl.DataFrame,
    names: tuple[str, ...],
    rate: Callable[[str, pl.DataFrame], dict[str, Array]],
) -> pl.DataFrame:
    """These figures and the end flags for the scored rows, and null for the others."""
    new = {name: np.full(rows.height, np.nan) for name in (*names, *END_FLAGS)}
    is_ok, sexes = rows["status"].to_numpy() == "ok", rows["sex"].to_numpy()
    for sex in TW3:
        chosen = is_ok & (sexes == sex)
        if chosen.any():
            some = rows if chosen.all() else rows.filter(chosen)
            for name, values in rate(sex, some).items():
                new[name][chosen] = values
    return pl.DataFrame(new, nan_to_null=True)


def _stage_values(rows: pl.DataFrame) -> Array:
    return np.stack([rows[name].to_numpy() for name in STAGE_VALUES], axis=1).astype(float)


def _named(**columns: pl.Expr) -> list[pl.Expr]:
    return [column.alias(name) for name, column in columns.items()]


def _with_working(
    rows: pl.DataFrame, working: pl.DataFrame, columns: list[pl.Expr]
) -> pl.DataFrame:
    """Set columns that need the `working` ones, which are not kept."""
    rows = rows.hstack(working).with_columns_seq(columns)
    for name in working.columns:
        rows.drop_in_place(name)
    return rows


def _by_sex(values: dict[str, float]) -> pl.Expr:
    return pl.coalesce(pl.when(pl.col("sex") == sex).then(value) for sex, value in values.items())
