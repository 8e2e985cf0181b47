"""The cohort's visits: one row for each study of a hand, and the sheet of them that a user gets."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from batchage.analysis.cases import (
    FURTHER_FILM,
    NO_HAND,
    NOT_STATED,
    STILL_IN,
    UNSCORED,
    Cases,
    Rules,
    load_cases,
    one_spelling,
    with_ages,
)
from batchage.analysis.cohort import growth
from batchage.analysis.cohort.clinic import (
    OTHER_BIRTH,
    OTHER_SEX,
    Clinic,
    join_clinic,
    open_clinic_sheet,
    read_clinic,
)
from batchage.analysis.cohort.options import CohortOptions
from batchage.errors import BatchageError
from batchage.results.derive import MODIFIED_DATES, compare_with_age, has_flag
from batchage.results.identity import films_disagree
from batchage.results.pseudonyms import PSEUDONYM_INPUTS, pseudonymise
from batchage.sheets.headings import METHOD_NAMES, column_name
from batchage.sheets.matching import film_columns, key_columns
from batchage.sheets.reader import ROW, listed
from batchage.standards.height import HeightReference
from batchage.standards.tw3 import TW3_ID

EVERYONE = "All"
ADULT_YEARS = 19

_STUDIES, _VISITS = "Studies of a hand", "Visits analysed"
_COLUMNS = (
    "patient_id", "study_date", "accession_number", "sex_source", "age_years", "age_source",
    "age_precision", "bone_age_years", "bone_age_low", "bone_age_high", "gp_age_years",
    "gp_age_low", "gp_age_high", "gp_sd_score", "confidence", "manufacturer", "station",
    "stage_source", "run_id", "review", "corrected_columns", *PSEUDONYM_INPUTS, *growth.LAST_STAGES,
)  # fmt: skip
_FIGURES = (
    "group", "visit", "years_since_first_visit", "sex", "age_years", "bone_age_years",
    "bone_age_low", "bone_age_high", "bone_age_minus_age", "bone_age_bound", "gp_age_years",
    "gp_age_low", "gp_age_high", "gp_age_minus_age", "gp_age_bound", "gp_sd_score",
    *growth.GROWTH_COLUMNS, "years_on_treatment", "left_out", "reason", "flags", "age_precision",
    "review", "corrected_columns", "standard", "model",
)  # fmt: skip
_OF_THE_MATCH = ("clinic_row", "clinic_date", "days_apart", "unmatched")
_OF_THE_FILM = ("accession_number", "study_instance_uid", "path")
_PSEUDONYMS = ("patient", "study", "film", "study_year")
_WITHOUT_A_SHEET = {
    **dict.fromkeys(
        ("height_cm", "weight_kg", "midparent_cm", "age_to_the_day", "days_apart"),
        pl.lit(None, pl.Float64),
    ),
    **dict.fromkeys(("no_height_cm", "no_weight_kg", "no_midparent_cm"), pl.lit(None, pl.String)),
    **dict.fromkeys(("other_sex", "other_birth"), pl.lit(False)),
    "treatment_start": pl.lit(None, pl.Date),
    "in_sheet": pl.lit(True),
}
_GROUPS_IN_RESULTS = ("sex", "manufacturer", "station", "model", "standard")
_MOST_GROUPS = 12
_TWO_CHILDREN = "The patient's films disagree on sex or date of birth"
_SHARED_FILM = "The film also lies under another patient"
_CORRECTED_APART = "A reader corrected the sex, and the patient's other films disagree"


@dataclass(frozen=True)
class Visits:
    """The studies of a hand, in order of time within each child; `left_out` is null if analysed."""

    cases: Cases
    rows: pl.DataFrame
    clinic: Clinic | None
    height_reference: HeightReference

    @cached_property
    def analysed(self) -> pl.DataFrame:
        """The rows that are not left out."""
        return self.rows.filter(STILL_IN)

    @property
    def notes(self) -> list[str]:
        """What to tell the user about readers' decisions."""
        return self.cases.results.notes

    @property
    def left_out_in_words(self) -> str:
        """Each reason for which files were left out, with their number; empty if none were."""
        counts = (item for step in self.cases.flow() for item in step.left_out.items())
        why = "; ".join(f"{in_sentence(reason)} ({count:,})" for reason, count in counts)
        return why and f"Left out: {why}."

    def of_patient(self, patient_id: str) -> pl.DataFrame:
        """Return the rows of the one child with this id. An id of several children is refused."""
        named = self.rows.filter(
            (pl.col("patient_id") == patient_id) | (pl.col("patient_key") == patient_id)
        )
        if named["shared_id"].any():
            raise BatchageError(f"The id {patient_id!r} is shared by many children.")
        if named["child"].n_unique() > 1:
            keys = " or ".join(map(repr, named["patient_key"].unique().sort()))
            raise BatchageError(f"Several issuers use the id {patient_id!r}. Give {keys}.")
        return named

    def heights_of(self, own: pl.DataFrame) -> pl.DataFrame:
        """Return `height_age` and `height_cm` for all of a child's visits, with a film or without.

        `own` are the child's analysed rows.
        """
        filmed = own.select("height_age", "height_cm").drop_nulls()
        if not self.clinic or filmed.is_empty() or not self.clinic.dated:
            return filmed
        known = own.drop_nulls("height_cm").row(0, named=True)
        years = (pl.col("clinic_date") - known["clinic_date"]).dt.total_days() / 365.25
        others = (
            self.clinic.visits.filter(pl.col("child") == own["child"].head(1))
            .join(self.rows.select(ROW), on=ROW, how="anti")
            .select(height_age=known["height_age"] + years, height_cm="height_cm")
            .drop_nulls()
        )
        impossible = growth.is_impossible(others["height_cm"], others["height_age"])
        return pl.concat([filmed, others.filter(~impossible, pl.col("height_age") >= 0)])


def load_visits(options: CohortOptions, patient_id: str | None = None) -> Visits:
    """Return everyone's studies, or one patient's, with the clinic's facts and their figures."""
    reference = growth.load_height_reference(options.height_reference)
    sheet = open_clinic_sheet(options) if options.clinic else None
    naming = film_columns(key_columns(sheet)) if sheet else ()
    cases = load_cases(options.results, [*_COLUMNS, *naming], patient=patient_id)
    nameless = (pl.col("status") == "error") & pl.col("patient_id").is_null()
    rules = {**NO_HAND, "Unreadable, and of no known patient": nameless, **FURTHER_FILM}
    cases = cases.narrowed(_STUDIES, rules)

    order = ("patient_key", "study_date", "age_years", -pl.col("confidence"), "path")
    studies, clinic = cases.analysed.sort(order, nulls_last=True), None
    if sheet:
        clinic = read_clinic(sheet, cases.rows, studies["child"], options)
        studies = compare_with_age(join_clinic(studies, clinic, options.within_days))
    else:
        studies = studies.with_columns(**_WITHOUT_A_SHEET)
    everything = pl.concat([with_ages(studies), cases.rows.filter(~STILL_IN)], how="diagonal")
    cases = cases.with_rows(everything).narrowed(_VISITS, _reasons_not_to_analyse())

    rows = _without_other_childrens_facts(cases.reaching(_STUDIES))
    if clinic and clinic.height:
        rows = growth.without_slips(rows, clinic.sheet, clinic.height)
    rows = growth.with_growth(_with_times(rows), reference)
    return Visits(cases, _with_groups(rows, options, clinic), clinic, reference)


def visit_list(visits: Visits, options: CohortOptions, key: bytes | None) -> pl.DataFrame:
    """Return the rows of visits.csv. With a key, nothing in them names a child or gives a date."""
    rows = visits.rows.with_columns(
        *(column for measure in ("bone_age", "gp_age") for column in _beside_age(measure)),
        pl.col("flags").list.join(";").replace("", None),
        pl.col("age_years", "years_since_first_visit", "years_on_treatment").round(4),
    )
    if visits.clinic:
        rows = rows.with_columns(clinic_row=ROW)
    if key is None:
        of_the_match = _OF_THE_MATCH if visits.clinic else ()
        ours = rows.select("patient_id", "study_date", *_FIGURES, *of_the_match, *_OF_THE_FILM)
        return ours.hstack(_clinic_columns(visits, options, ours))
    shared = [*_FIGURES, "unmatched"] if visits.clinic else [*_FIGURES]
    ours = pseudonymise(rows, key, also=shared).select(*_PSEUDONYMS, *shared)
    # Further digits would give away the days between dates, and the age to the day.
    ours = ours.with_columns(
        ((pl.col("years_since_first_visit", "years_on_treatment") * 12).round() / 12).round(3),
        pl.col("height_sd_score").round(1),
    )
    ours = ours.hstack(_clinic_columns(visits, options, ours))
    return ours.sort("patient", "visit", "film", nulls_last=True)


def unmatched_films(visit_rows: pl.DataFrame, pseudonymised: bool) -> pl.DataFrame:
    """Return the rows of `visit_list` that have no row of the sheet, each with the reason."""
    naming = _PSEUDONYMS if pseudonymised else ("patient_id", "study_date", *_OF_THE_FILM)
    return visit_rows.drop_nulls("unmatched").select(*naming, reason="unmatched")


def standard_names(visits: pl.DataFrame) -> dict[str, str]:
    """Return what to call each of the two bone ages, for visits of one standard."""
    standard = visits["standard"][0] or TW3_ID
    name = "TW3-RUS" if standard == TW3_ID else standard.rpartition("-")[0]
    return {"bone_age": name, "gp_age": METHOD_NAMES["gp"]}


def same_group(name: str) -> str:
    """Return the spelling that all ways to type a group's name have in common."""
    return " ".join(unicodedata.normalize("NFC", name).lower().split())


def in_sentence(reason: str) -> str:
    """Return a reason as it reads after a colon."""
    return reason[0].lower() + reason[1:]


def _reasons_not_to_analyse() -> Rules:
    day, disagree = pl.col("study_date"), films_disagree(STILL_IN)
    corrected = (STILL_IN & pl.col("sex_source").eq_missing("review")).any().over("child")
    two_sexes = pl.col("sex").filter(STILL_IN).drop_nulls().n_unique().over("child") > 1
    checked = pl.col("review").is_in(["accepted", "corrected"]).fill_null(False)
    return {
        "The patient is not in the clinic sheet": ~pl.col("in_sheet"),
        **UNSCORED,
        _SHARED_FILM: has_flag("patient_conflict") & ~checked,
        OTHER_SEX: pl.col("other_sex"),
        OTHER_BIRTH: pl.col("other_birth"),
        "The age comes from dates that were modified": has_flag(MODIFIED_DATES),
        "No age": pl.col("age").is_null(),
        _CORRECTED_APART: corrected & two_sexes,
        _TWO_CHILDREN: disagree,
        f"Aged {ADULT_YEARS} years or more": pl.col("age") >= ADULT_YEARS,
        "A further study of the child on the same day": day.is_not_null()
        & ~pl.struct("child", day, STILL_IN).is_first_distinct(),
    }


def _without_other_childrens_facts(rows: pl.DataFrame) -> pl.DataFrame:
    for reason, in_doubt in {
        OTHER_SEX: pl.col("other_sex"),
        OTHER_BIRTH: pl.col("other_birth"),
        _SHARED_FILM: pl.col("left_out") == _SHARED_FILM,
        _TWO_CHILDREN: pl.col("left_out").is_in([_TWO_CHILDREN, _CORRECTED_APART]),
    }.items():
        for column in ("height_cm", "weight_kg", "midparent_cm"):
            rows = growth.without(rows, column, in_doubt, reason)
    return rows


def _with_times(rows: pl.DataFrame) -> pl.DataFrame:
    """Count each child's analysed visits, and time them by their dates, or failing that by age."""
    day = pl.col("study_date").cast(pl.Int32)
    dated = (day.is_not_null() | ~STILL_IN).all().over("child")
    time = pl.when(STILL_IN).then(pl.when(dated).then(day / 365.25).otherwise("age"))
    treated = (day - pl.col("treatment_start").cast(pl.Int32)) / 365.25
    return rows.with_columns(time=time).with_columns(
        visit=pl.col("time").rank("ordinal").over("child"),
        years_since_first_visit=pl.col("time") - pl.col("time").min().over("child"),
        years_on_treatment=pl.when(STILL_IN).then(treated),
        height_age=pl.coalesce("age_to_the_day", "age")
        + pl.col("days_apart").fill_null(0) / 365.25,
    )


def _with_groups(rows: pl.DataFrame, options: CohortOptions, clinic: Clinic | None) -> pl.DataFrame:
    """A child stays in the group of its first visit."""
    if options.group is None:
        return rows.with_columns(group=pl.lit(EVERYONE), changes_group=False)
    name, own = column_name(options.group), pl.col("visit_group")
    if name in _GROUPS_IN_RESULTS and (name == "sex" or not (clinic and clinic.group)):
        rows = rows.with_columns(
            group=pl.lit(None, pl.String), visit_group=one_spelling(rows[name])
        )
        all_of_child = own.filter(STILL_IN).drop_nulls().unique().implode().over("child")
        rows, known = rows.with_columns(groups=all_of_child), rows["visit_group"]
    elif clinic and clinic.group:
        known = clinic.rows["group"]
    else:
        present = [*(clinic.columns.columns if clinic else []), *_GROUPS_IN_RESULTS]
        raise _no_such_column("--group", options.group, present)
    merged = _merged_names(options.merge, known.drop_nulls().unique().sort().to_list())
    first = own.sort_by("visit", nulls_last=True).drop_nulls().first().over("child")
    rows = rows.with_columns(
        group=pl.coalesce(first, "group").replace(merged),
        changes_group=pl.col("groups").list.eval(pl.element().replace(merged)).list.n_unique() > 1,
    )
    if (count := rows.filter(STILL_IN)["group"].drop_nulls().n_unique()) > _MOST_GROUPS:
        raise BatchageError(
            f"--group: {options.group} has {count:,} values, and a table has room for "
            f"{_MOST_GROUPS}. Gather them with --merge, or in a further column."
        )
    group = pl.col("group").replace(EVERYONE, f'"{EVERYONE}"').fill_null(NOT_STATED)
    return rows.with_columns(group=pl.when("in_sheet").then(group))


def _merged_names(pairs: Mapping[str, str], known: list[str]) -> dict[str, str]:
    """The final name of each group that `--merge` counts with another, or under a new name."""
    present = {same_group(name): name for name in known}
    spelled = {same_group(new): new.strip() for new in pairs.values()} | present
    steps = {same_group(old): same_group(new) for old, new in pairs.items()}
    if len({(same_group(old), same_group(new)) for old, new in pairs.items()}) > len(steps):
        raise BatchageError("--merge counts one group with two others.")
    merged = {}
    for old in pairs:
        if same_group(old) not in spelled:
            raise BatchageError(f"--merge: no group is {old!r}. There are {listed(known, 40)}.")
        chain = [same_group(old)]
        while (following := steps.get(chain[-1], chain[-1])) != chain[-1]:
            if following in chain:
                raise BatchageError(f"--merge: the pairs lead from {old!r} in a circle.")
            chain.append(following)
        merged[spelled[chain[0]]] = spelled[chain[-1]]
    return merged


def _beside_age(measure: str) -> list[pl.Expr]:
    apart = (pl.col(f"{measure}_years") - pl.col("age")).round(3)
    bound = pl.col(f"{measure}_side").replace_strict({1: "at_least", -1: "at_most"}, default=None)
    return [
        pl.when(pl.col("age") < ADULT_YEARS).then(apart).alias(f"{measure}_minus_age"),
        bound.alias(f"{measure}_bound"),
    ]


def _clinic_columns(visits: Visits, options: CohortOptions, ours: pl.DataFrame) -> list[pl.Series]:
    """The sheet's own columns for each study. A name of ours gets a prefix."""
    clinic = visits.clinic
    if clinic is None:
        return []

    def for_each_study(cells: pl.DataFrame) -> pl.DataFrame:
        return (
            visits.rows.select(ROW).join(cells, on=ROW, how="left", maintain_order="left").drop(ROW)
        )

    cells = for_each_study(clinic.columns)
    group = visits.rows["group"].replace(NOT_STATED, None)
    if clinic.group:
        # The group is also known at visits without a row. A merged one's own name is not shared.
        hidden = options.pseudonymise and options.merge
        cells = cells.with_columns(
            (group if hidden else cells[clinic.group].fill_null(group)).alias(clinic.group)
        )
    if options.pseudonymise:
        for typed in options.keep:
            if clinic.heading(typed) is None:
                raise _no_such_column("--keep", typed, cells.columns)
        kept = {clinic.group, *clinic.measured.columns, *map(clinic.heading, options.keep)}
        cells = cells.with_columns(for_each_study(clinic.measured).get_columns())  # without remarks
        cells = cells.select(name for name in cells.columns if name in kept)
    taken, columns = {*ours.columns, *cells.columns}, []
    for column in cells:
        name = column.name
        if name in ours:
            if column.equals(ours[name]):
                continue
            while name in taken:
                name = f"clinic_{name}"
            taken.add(name)
        columns.append(column.alias(name))
    return columns


def _no_such_column(option: str, typed: str, present: list[str]) -> BatchageError:
    choices = [name for name in dict.fromkeys(present) if name != ROW]
    return BatchageError(
        f"{option}: there is no column {typed!r}. There are {listed(choices, 40)}."
    )
