"""What a row belongs to: which film, which child and which study, and whether the row counts.

A path is only a place where a film was seen. Hospitals reuse paths, export one film many times,
and correct or withdraw what they have sent.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np
import polars as pl

from batchage.archive.fingerprint import group_copies
from batchage.archive.walk import find_entry
from batchage.arrays import Array
from batchage.reasons import REJECTED_HAND
from batchage.results.columns import Row
from batchage.results.derive import flags_with, has_flag, with_rows
from batchage.results.migrations import has_earlier_hash, hash_like
from batchage.sex import SEXES

STATUSES = ("ok", "rejected", "error", "skipped")  # the most useful first
STANDINGS = ("current", "excluded", "duplicate", "withdrawn")
TWO_CHILDREN_YEARS = 1.5  # ages in whole years alone can put two births a year apart

# The columns that `identify` and `with_standing` set, and all that they need.
IDENTITY = ("film", "patient_key", "arrival", "standing", "withdrawn", "flags")
FOR_IDENTITY = (
    *IDENTITY, "status", "reason", "pixel_hash", "sop_instance_uid", "study_instance_uid",
    "patient_id", "patient_id_issuer", "image_width", "image_height", "file_size", "file_stamp",
    "lossy", "source_instance_uids", "withdrawn_instance_uids", "header", "study_date", "run_id",
)  # fmt: skip
FOR_CHILD = (
    "study_instance_uid", "patient_key", "study_date", "age_years", "status", "reason", "standing",
    "sex",
)  # fmt: skip
FOR_BEST = ("study_instance_uid", "patient_key", "status", "reason", "flags", "confidence")

# With the child in the key, an anonymiser's constant UID does not merge two children.
STUDY = pl.struct(pl.coalesce("study_instance_uid", "path"), "patient_key").hash().alias("study")
FILE_NAME = pl.col("path").str.extract("([^/!]*)$").alias("name")
STATUS_RANK = pl.col("status").cast(pl.Enum(STATUSES)).to_physical().alias("status_rank")

_EARLIER = "/earlier-"  # under the path of a file, so that it can be no other file's
_ISSUED_BY = "^^^"  # as HL7 writes an id with its assigning authority
_CAUTIONS = ("uid_conflict", "two_hands", "polarity_corrected")
_MOST_STUDIES_OF_A_CHILD = 50
_FEW_STUDIES = 4
_PLACEHOLDERS = r"(?i)^(anon|anonymous|anonymi[sz]ed|unknown)(\^\^\^|$)"
_MANY_CHILDREN_YEARS = 3
_UID = "sop_instance_uid"


def identify(rows: pl.DataFrame, fingerprints: pl.Series | None = None) -> pl.DataFrame:
    """Return all of a folder's rows, with one `film` for all copies, `patient_key` and `arrival`.

    The rows' `fingerprints` are needed if some have not been settled yet.
    """
    rows = _with_patient_keys(rows.with_columns(own_film(), own_arrival())).with_row_index("place")
    ties = [*_ties(rows)]
    if fingerprints is not None and fingerprints.count():
        ties += _ties_by_fingerprint(rows, fingerprints)
    rows = _with_films_joined(rows, np.hstack(ties).astype(np.int64))
    # A further copy of a header says nothing new, and must not undo its correction.
    copies = rows.drop_nulls("arrival").filter(pl.col("film").is_duplicated())
    copies = copies.filter(pl.col("withdrawn").is_null())
    stated = pl.struct("film", "patient_key", "header", "study_date").hash()
    first = copies.select(pl.col("arrival").min().over(stated))
    return rows.with_columns(with_rows(rows[["arrival"]], copies["place"], first)).drop("place")


def each_alone(rows: pl.DataFrame) -> pl.DataFrame:
    """Return rows with the `film`, `patient_key` and `standing` of a file that has no copy."""
    return rows.with_columns_seq(own_film(), patient_key="patient_id", standing=pl.lit("current"))


@cache
def own_film() -> pl.Expr:
    """Return `film` for rows that have none yet. A radiograph without a hand may have no hash."""
    by_uid = pl.concat_str(_UID, "image_width", "image_height", separator="/", ignore_nulls=True)
    no_hand = pl.col("reason").eq_missing("no_hand")
    unhashed = pl.col("pixel_hash").is_null() & pl.col("status").eq_missing("rejected")
    known_by_uid = pl.col(_UID).is_not_null() & (no_hand | unhashed)
    return pl.coalesce("film", pl.when(known_by_uid).then(by_uid), "pixel_hash").alias("film")


def own_arrival() -> pl.Expr:
    """Return `arrival` for films that have none yet. It sorts by run, and then by file time."""
    stamp = pl.col("file_stamp").cast(pl.String).str.zfill(20)
    own = pl.concat_str("run_id", stamp, separator=" ", ignore_nulls=True)
    return pl.coalesce("arrival", pl.when(pl.col("pixel_hash").is_not_null()).then(own))


def known_child(column: str = "patient_key") -> pl.Expr:
    """Return the column of ids, with null for one such as ANON, which names nobody."""
    return pl.when(~pl.col(column).str.contains(_PLACEHOLDERS)).then(column)


def size_tells() -> pl.Expr:
    """Return whether each file is compressed, so that another film's would have another size."""
    return pl.col("file_size") < pl.col("image_width").cast(pl.Int64) * pl.col("image_height")


def _ties(rows: pl.DataFrame) -> Iterable[Array]:
    """Pairs of places (2, n) whose rows show one film, though their `film` differs."""
    films, film = rows.filter(pl.col("film").is_not_null()), pl.col("film")

    # Rows whose hashes differ from their film's, since a fingerprint or a UID has tied them.
    tied = films.filter(film != pl.col("pixel_hash"))["pixel_hash"]
    yield _to_first(films.filter(pl.col("pixel_hash").is_in(tied.implode())), "pixel_hash")

    # One instance in two forms whose hashes cannot be compared. A file without a UID needs its name
    # and size. An anonymiser may give all films one UID, so each form must be of one film only.
    form = pl.struct(has_earlier_hash(), pl.col("lossy").fill_null(False))
    instance = pl.col(_UID)
    if films.select(has_earlier_hash().any()).item():
        stamp = pl.when(size_tells()).then(0).otherwise("file_stamp")
        instance = pl.coalesce(_UID, pl.concat_str(FILE_NAME, "file_size", stamp, separator="/"))
    keys: tuple[str, ...] = ("instance", "patient_key", "image_width", "image_height")
    twins = films.with_columns(instance=instance).drop_nulls(["instance", "pixel_hash"])
    twins = twins.filter(pl.col("instance").is_duplicated()).with_columns(form=form.hash())
    twins = twins.with_columns(alone=film.n_unique().over(*keys, "form") == 1)
    yield _to_first(twins.filter(pl.col("alone").all().over(keys)), *keys)

    # A copy that names its source, which is one film of the same child and day.
    keys = (_UID, "patient_key", "study_date")
    derived = films.select("place", "source_instance_uids", *keys[1:])
    derived = derived.filter(pl.col("source_instance_uids").list.len() > 0)
    derived = derived.explode("source_instance_uids").rename({"source_instance_uids": _UID})
    sources = films.filter(pl.col(_UID).is_in(derived[_UID].implode()))
    sources = sources.filter(film.n_unique().over(_UID) == 1).unique(keys)
    pairs = derived.join(sources.select(*keys, source="place"), on=keys, nulls_equal=True)
    yield pairs.select("place", "source").to_numpy().T


def _ties_by_fingerprint(rows: pl.DataFrame, fingerprints: pl.Series) -> Iterable[Array]:
    """A copy keeps its day, and a child's hands may be much alike at two visits."""
    day, like = pl.col("study_date"), pl.col("like")
    alike = rows.select("place", day, like=pl.Series(group_copies(fingerprints)))
    of_one_day = (day.drop_nulls().n_unique() <= 1).over(like)
    alike = alike.filter(like.is_duplicated()).with_columns(of_one_day=of_one_day)
    yield _to_first(alike.filter("of_one_day"), "like")
    # Each day is grouped anew, or a row of likenesses over other days would tie unlike films.
    rest = alike.filter(~pl.col("of_one_day"), pl.struct(like, day).is_duplicated())
    for _, some in rest.group_by(like, day):
        groups = pl.Series(group_copies(fingerprints[some["place"]]))
        yield _to_first(some.with_columns(like=groups), "like")


def _to_first(rows: pl.DataFrame, *keys: str) -> Array:
    pairs = rows.select("place", first=pl.col("place").first().over(keys))
    return pairs.filter(pl.col("place") != pl.col("first")).to_numpy().T


def _with_films_joined(rows: pl.DataFrame, ties: Array) -> pl.DataFrame:
    """Tied films take the name of the one that was stored first, which decisions may know it by."""
    films = rows["film"]
    pairs = pl.DataFrame({"one": films[ties[0]], "other": films[ties[1]]}).drop_nulls()
    pairs = pairs.filter(pl.col("one") != pl.col("other")).unique()
    if pairs.is_empty():
        return rows
    involved = rows.filter(films.is_in(pl.concat(pairs.get_columns()).implode()))
    by_age = involved.sort(pl.col("standing").is_null(), "run_id", "film")["film"]
    order = {film: n for n, film in enumerate(by_age.unique(maintain_order=True))}
    joined: dict[str, str] = {}

    def oldest(film: str) -> str:
        while film in joined:
            film = joined[film]
        return film

    for pair in pairs.iter_rows():
        first, second = sorted(map(oldest, pair), key=order.__getitem__)
        if first != second:
            joined[second] = first
    return rows.with_columns(films.replace({film: oldest(film) for film in joined}))


def _with_patient_keys(rows: pl.DataFrame) -> pl.DataFrame:
    """A child is an issuer and an id. Its key is the id alone, unless another child has that.

    Rows without an issuer join those with one only if the id has no other, and the births agree.
    A key stays with its child, also once the other is erased, since pseudonyms are made of it.
    """
    patient, issuer, key = map(pl.col, ("patient_id", "patient_id_issuer", "patient_key"))
    if not rows.select((issuer.is_not_null() | (key != patient)).any()).item():
        return rows.with_columns(patient_key=patient)
    issued = rows.select("patient_id", "patient_id_issuer").drop_nulls().unique()["patient_id"]
    reused = patient.is_in(issued.filter(issued.is_duplicated()).implode()) | (key != patient)
    partly = rows.filter(patient.is_in(rows.filter(issuer.is_null())["patient_id"].implode()))
    partly = partly.filter(patient.is_in(issued.implode()))
    with_one, without = (born_by_header().filter(issuer.is_null() == n) for n in (False, True))
    apart = pl.max_horizontal(with_one.min() - without.max(), without.min() - with_one.max())
    namesakes = partly.filter(apart.over(patient) > TWO_CHILDREN_YEARS)
    ids = pl.concat([rows.filter(reused)["patient_id"], namesakes["patient_id"]])
    reused = patient.is_in(ids.implode())
    places = rows.select(reused.fill_null(False)).to_series().arg_true()

    def of_child(holds: pl.Expr) -> pl.Expr:
        return holds.fill_null(False).any().over("patient_id", "patient_id_issuer")

    # Of those who have had the plain id, or else of all, the rows without an issuer come first.
    some = rows[places].with_columns(had=of_child(key == patient), lost=of_child(key != patient))
    had, lost = pl.col("had") & ~pl.col("lost"), pl.col("lost")
    may_keep = had | (issuer.is_null() & ~lost & ~had.any().over(patient))
    some = some.with_columns(may_keep=may_keep)
    yields = issuer.is_not_null() & (pl.col("may_keep") & issuer.is_null()).any().over(patient)
    with_issuer = pl.concat_str(patient, issuer.fill_null(""), separator=_ISSUED_BY)
    some = some.with_columns(
        patient_key=pl.when(pl.col("may_keep") & ~yields).then(patient).otherwise(with_issuer)
    )
    return with_rows(rows.with_columns(patient_key=patient), places, some)


def with_standing(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `identify`, with `withdrawn`, `standing` and the flags that compare rows.

    Of a film's copies one is current. Where their headers differ, the latest to arrive is, and a
    film under two children is flagged.
    """
    rows = _with_withdrawals(rows).with_row_index("place")
    film, uid, place = pl.col("film"), pl.col(_UID), pl.col("place")
    live = rows.filter(film.is_not_null() & pl.col("withdrawn").is_null())
    repeated = live.filter(uid.is_not_null() & uid.is_duplicated())
    uid_conflicts = repeated.filter(film.n_unique().over(uid) > 1)["place"]

    copies = live.filter(film.is_duplicated()).with_columns(owner=known_child())
    copies, owner = _best_first(copies), pl.col("owner")
    patient_conflicts = copies.filter(owner.drop_nulls().n_unique().over(film) > 1)["place"]
    # Whose film it is: one instance is one child's, and a copy without an id is the first child's.
    copies = copies.with_columns(
        pl.when(uid.is_null()).then(owner).otherwise(owner.drop_nulls().first().over(film, uid))
    ).with_columns(owner.fill_null(owner.drop_nulls().first().over(film)))
    duplicates = copies.filter(~pl.struct(film, owner).is_first_distinct())["place"]

    holds = {
        "duplicate": place.is_in(duplicates.implode()),
        "uid_conflict": place.is_in(uid_conflicts.implode()),
        "patient_conflict": place.is_in(patient_conflicts.implode()),
    }
    withdrawn = pl.when(pl.col("withdrawn").is_not_null()).then(pl.lit("withdrawn"))
    standing = withdrawn.when(holds["duplicate"]).then(pl.lit("duplicate"))
    rows = rows.with_columns(standing=standing.otherwise(pl.lit("current")))
    differs = pl.any_horizontal(has_flag(flag) != its for flag, its in holds.items())
    places = rows.select(differs).to_series().arg_true()
    flags = with_rows(rows[["flags"]], places, rows[places].select(flags_with(holds)))
    return rows.with_columns(flags).drop("place")


def _with_withdrawals(rows: pl.DataFrame) -> pl.DataFrame:
    """A PACS withdraws an instance. The same pixels under a new UID are its corrected copy."""
    cause, film = pl.col("withdrawn"), pl.col("film")
    noted = rows["withdrawn_instance_uids"].drop_nulls().explode().drop_nulls()
    if noted.is_empty():
        return rows
    by_note = pl.col(_UID).is_in(noted.implode()).fill_null(False)
    by_note |= pl.col("lossy") & film.is_not_null() & by_note.any().over(film, STUDY)
    found = pl.when(by_note).then(pl.lit("rejection_note"))
    return rows.with_columns(withdrawn=found.otherwise(cause))


def _best_first(copies: pl.DataFrame) -> pl.DataFrame:
    order = [
        (pl.col("owner").is_null(), False),
        (pl.col("patient_key").is_null(), False),
        (pl.col("standing").is_null(), False),  # it has yet to be given what sheets have stated
        (STATUS_RANK, False),
        (pl.col("arrival"), True),
        (pl.col("lossy").fill_null(False), False),
        (is_displaced(), False),
        (pl.col("path"), False),
    ]
    keys = [key.alias(f"key {n}") for n, (key, _) in enumerate(order)]
    return copies.sort(keys, descending=[down for _, down in order], nulls_last=True)


def displaced_path(path: pl.Expr, token: str) -> pl.Expr:
    """Return the `path` for a row whose own has been taken by another film."""
    return path + f"{_EARLIER}{token}"


def is_displaced() -> pl.Expr:
    """Return whether each row's path was made by `displaced_path`."""
    return pl.col("path").str.contains(f"{_EARLIER}[0-9a-f]{{8}}$")


def shows_film(row: Row, columns: Row) -> bool:
    """Return whether the `columns` of a new reading of a row's file are those of its film."""
    same = ["image_width", "image_height", _UID, "patient_id"]
    if not row["pixel_hash"]:
        same += ["file_size", "file_stamp"]
    if any(columns.get(name) != row[name] for name in same):
        return False
    if row["pixel_hash"] in (None, columns.get("pixel_hash")):
        return True
    entry = find_entry(row["path"])
    return bool(entry and hash_like(row["pixel_hash"], entry, None) == row["pixel_hash"])


def is_hand() -> pl.Expr:
    """Return whether each row shows a hand, with or without an age."""
    reasons = (*REJECTED_HAND, "excluded", "withdrawn")
    return ((pl.col("status") == "ok") | pl.col("reason").is_in(reasons)).fill_null(False)


def with_children(rows: pl.DataFrame) -> pl.DataFrame:
    """Return rows that have `FOR_CHILD` with `study`, `shared_id` and `child`.

    An id such as ANON is shared by many children. Under one, or none, each study is a child.
    """
    rows = rows.with_columns(STUDY, child=pl.col("patient_key").hash())
    counted = rows.select("child", "study", "sex", born=_birth(pl.col("age_years"))).filter(
        rows.select(is_hand() & (pl.col("standing") == "current")).to_series()
    )
    studies, born = pl.col("study").n_unique(), pl.col("born")
    # One visit under the wrong sex must not split a child.
    both_sexes = pl.all_horizontal(pl.col("study").filter(sex=s).n_unique() > 1 for s in SEXES)
    many = (studies > _FEW_STUDIES) & (
        both_sexes | (born.max() - born.min() > _MANY_CHILDREN_YEARS)
    )
    ids = counted.filter(pl.len().over("child") > _FEW_STUDIES).group_by("child")
    shared = ids.agg(shared=(studies > _MOST_STUDIES_OF_A_CHILD) | many).filter("shared")
    has_id = pl.col("patient_key").is_not_null()
    is_shared = pl.col("child").is_in(shared["child"].implode())
    is_shared |= known_child().is_null()
    rows = rows.with_columns(shared_id=has_id & is_shared)
    one_child = has_id & ~pl.col("shared_id")
    return rows.with_columns(child=pl.when(one_child).then("child").otherwise("study"))


def films_disagree(among: pl.Expr) -> pl.Expr:
    """Return for each row whether its `child`'s rows `among` differ in sex or date of birth.

    The rows need `child`, `sex`, `study_date` and `age`.
    """
    born, sexes = _birth(pl.col("age")).filter(among), pl.col("sex").filter(among).drop_nulls()
    apart = (born.max() - born.min() > TWO_CHILDREN_YEARS).fill_null(False)
    return ((sexes.n_unique() > 1) | apart).over("child")


def may_be_one_child(one: Row, other: Row) -> bool:
    """Return False if the `study_date` and `age_years` of two rows give different births."""
    if None in (row[name] for row in (one, other) for name in ("study_date", "age_years")):
        return True
    years = (one["study_date"] - other["study_date"]).days / 365.25
    return bool(abs(years - (one["age_years"] - other["age_years"])) <= TWO_CHILDREN_YEARS)


def born_by_header() -> pl.Expr:
    """Return the time of birth that each row's header gives, in years; null if it is in doubt."""
    header = pl.col("header").struct
    return pl.when(header["modified_dates"].ne_missing(True)).then(_birth(header["age_years"]))


def _birth(age: pl.Expr) -> pl.Expr:
    return pl.col("study_date").cast(pl.Int32) / 365.25 - age


def with_best(rows: pl.DataFrame) -> pl.DataFrame:
    """Return rows that have `FOR_BEST` and `standing` with `study`, `best` and `films_in_study`.

    The best film is current if any is, then scored, a hand, free of cautions, and surest.
    """
    rows = rows.with_columns(STUDY)
    is_film = pl.col("status").ne_missing("skipped")
    order = {
        "standing": pl.col("standing").cast(pl.Enum(STANDINGS)),
        "status": STATUS_RANK,
        "no_hand": ~is_hand(),
        "cautions": pl.sum_horizontal(*map(has_flag, _CAUTIONS)),
        "doubt": -pl.col("confidence").fill_null(0),
        "path": pl.col("path"),
    }
    rivals = rows.with_row_index("place").filter(is_film & pl.col("study").is_duplicated())
    ranked = rivals.select("study", "place", **order).sort(*order, nulls_last=True)
    beaten = ranked.filter(~pl.col("study").is_first_distinct())["place"]
    return rows.with_columns(
        best=is_film & ~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(beaten.implode()),
        films_in_study=is_film.sum().over("study"),
    )
