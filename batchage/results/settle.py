"""What a new row means for the stored ones: the row at its path, its film's copies, a moved file.

A moved file is read at its new place first. A name, size and time alone could be another child's.
Nothing here writes; `Store` does that.
"""

from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from batchage.archive.fingerprint import same_film
from batchage.archive.paths import file_on_disk
from batchage.archive.walk import missing_members, which_exist
from batchage.results.derive import INPUTS, with_rows
from batchage.results.identity import (
    FILE_NAME,
    FOR_IDENTITY,
    IDENTITY,
    TWO_CHILDREN_YEARS,
    born_by_header,
    identify,
    is_displaced,
    is_hand,
    known_child,
    size_tells,
    with_standing,
)
from batchage.results.migrations import has_earlier_hash, is_migrated
from batchage.results.parts import Parts

_STATEMENTS = ("sheet_sex", "sheet_age")
_ORIGIN = ("run_id", "processed_at")
_SETTLED = (*IDENTITY, *_STATEMENTS, "assumed_sex", *_ORIGIN, "known_as")
_RUN_OF_ARRIVAL = pl.col("arrival").str.split(" ").list.first()
_IS_RADIOGRAPH = pl.col("status").is_in(["ok", "rejected"]).fill_null(False)
_UID = "sop_instance_uid"
_FOR_MOVES = (
    "film", "pixel_hash", "patient_key", "patient_id", _UID, "known_as", "status", "standing",
    "run_id", "file_size", "file_stamp", "file_ctime",
)  # fmt: skip


class Plan(NamedTuple):
    """What settles a folder."""

    changes: pl.DataFrame  # `path` and new values
    succeeded: pl.Series  # the paths of rows whose files are now found elsewhere
    moved: int  # how many of those were found by new rows
    is_final: bool  # False if the changes alter facts, and with them which copy is the best


def plan(parts: Parts, *, thorough: bool) -> Plan:
    """Return what settles the rows. Unless `thorough`, only new rows' copies are looked for."""
    stored = parts.read([*FOR_IDENTITY, *_SETTLED, *_FOR_MOVES, "model", "standard"])
    fingerprints = None
    if stored.select((_is_new() & pl.col("pixel_hash").is_not_null()).any()).item():
        fingerprints = Parts(parts.folder).read(["fingerprint"])["fingerprint"]
    rows = _with_shared_statements(identify(stored, fingerprints)).with_row_index("row")
    rows, succeeded, moved = _after_moves(_with_childs_sex(rows), thorough)
    kept = ~pl.col("path").is_in(succeeded.implode())
    # New rows have now inherited all that they will, and compete with the others as equals.
    rows = rows.filter(kept).with_columns(pl.col("standing").fill_null("current"))
    rows, stored = with_standing(rows), stored.filter(kept)
    changes = rows.select("path", *_SETTLED).filter(differ(stored, rows, _SETTLED))
    return Plan(changes, succeeded, moved, not differ(stored, rows, INPUTS).any())


def may_find_moves(parts: Parts) -> bool:
    """Return False if a thorough `plan` would leave settled rows as they are. This reads less."""
    rows = parts.read(_FOR_MOVES).with_row_index("row")
    return bool(_with_gone(_may_have_moved(rows, thorough=True))["gone"].any())


def differ(old: pl.DataFrame, new: pl.DataFrame, columns: Iterable[str]) -> pl.Series:
    """Return whether each row differs from the other frame's in any of these columns."""
    return pl.DataFrame([old[name].ne_missing(new[name]) for name in columns]).max_horizontal()


def at_the_same_path(old: pl.DataFrame, new: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series]:
    """Return the new rows with what they inherit from the old ones, which are in the same order.

    The mask marks the old rows that must be kept, since the path now holds something else.
    """
    alike = [same_film(*pair) for pair in zip(old["fingerprint"], new["fingerprint"], strict=True)]
    pairs = _side_by_side(old, new)
    patient = _same("patient_id") & _may_agree("patient_id_issuer")
    has_uid, hashed = pl.col(_UID).is_not_null(), pl.col("pixel_hash").is_not_null()
    # Where two hashes cannot be compared, the file itself must vouch for the film.
    incomparable = ~hashed | pl.col("old pixel_hash").is_null() | has_earlier_hash("old pixel_hash")
    same_image = hashed & _same("image_width", "image_height") & (has_uid | size_tells())
    same_file = _same("file_size", _UID, "patient_id") & (_same("file_stamp") | same_image)
    same_file = same_file.fill_null(False)
    film = (hashed & _same("pixel_hash")) | pl.lit(pl.Series(alike)) | (incomparable & same_file)
    # An anonymiser may give all films the same UIDs, and all children the same id or none.
    vouched = known_child("patient_id").is_not_null() | (incomparable & _same("header"))
    instance = has_uid & _same(_UID, "study_instance_uid", "study_date") & _IS_RADIOGRAPH
    instance &= patient & vouched
    heir = instance | (film & _may_agree("patient_id") & _may_agree("patient_id_issuer"))
    unchanged = heir & _nothing_new() & pl.col("status").ne_missing("error")
    same_header = _same("patient_id_issuer", "header", "study_date") | is_migrated("old ")

    def inherited(name: str, holds: pl.Expr) -> pl.Expr:
        return pl.when(holds).then(pl.coalesce(f"old {name}", name)).otherwise(name).alias(name)

    heirs = pairs.with_columns(
        *(pl.coalesce(n, pl.when(heir).then(f"old {n}")) for n in (*_STATEMENTS, "assumed_sex")),
        inherited("film", film),
        inherited("known_as", film | instance),
        inherited("arrival", film & patient & same_header),
        inherited("patient_key", patient & _same("patient_id_issuer")),
        inherited("withdrawn", heir & _same(_UID) & (pl.col("old withdrawn") != "misfiled")),
    ).with_columns(inherited(name, unchanged) for name in _ORIGIN)
    is_note = pl.col("old withdrawn_instance_uids").is_not_null()
    other = pairs.select(pl.when(is_note).then(~_same(_UID)).otherwise(~(film | instance)))
    return heirs.select(new.columns), other.to_series() & old.select(is_worth_keeping()).to_series()


def is_worth_keeping() -> pl.Expr:
    """Return whether each row outlasts its path: that of a film, or of a rejection note."""
    is_known = pl.any_horizontal(pl.col("film", "pixel_hash", _UID).is_not_null())
    return (_IS_RADIOGRAPH & is_known) | pl.col("withdrawn_instance_uids").is_not_null()


def gone_among(paths: Iterable[str]) -> set[str]:
    """Return the paths that no walk can meet any more. A file out of reach is not gone."""
    return _known_to_exist(paths, False)


def _known_to_exist(paths: Iterable[str], exists: bool) -> set[str]:
    file_of = {path: file_on_disk(path) for path in paths}
    found = which_exist(file_of.values())
    return {path for path, file in file_of.items() if found.get(file) is exists}


def _is_new() -> pl.Expr:
    return pl.col("standing").is_null() & ~is_migrated()


def _side_by_side(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    return new.hstack(old.rename(lambda name: f"old {name}"))


def _same(*names: str) -> pl.Expr:
    return pl.all_horizontal(pl.col(name).eq_missing(pl.col(f"old {name}")) for name in names)


def _may_agree(name: str) -> pl.Expr:
    return (pl.col(name) == pl.col(f"old {name}")).fill_null(True)


def _nothing_new() -> pl.Expr:
    """Whether a row only repeats its old one, so that an audit must not take it for new."""
    stated = (
        pl.col(name).struct["value"].eq_missing(pl.col(f"old {name}").struct["value"])
        for name in _STATEMENTS
    )
    tables = (pl.col("standard") == pl.col("old standard")).fill_null(True)
    pixels = _same("pixel_hash") | has_earlier_hash("old pixel_hash")
    # Without a UID or pixels, a file of another time may be another file.
    known = pl.any_horizontal(pl.col(_UID, "pixel_hash").is_not_null()) | _same("file_stamp")
    inputs = _same("model", "patient_id", "header", "assumed_sex", "study_date")
    return pl.all_horizontal(*stated, tables, pixels, known, inputs, _same("reason") | is_hand())


def _with_shared_statements(rows: pl.DataFrame) -> pl.DataFrame:
    """What a sheet last stated of a film holds for its copies, unless they are another child's."""
    if not any(rows[name].count() for name in (*_STATEMENTS, "assumed_sex")):
        return rows
    film, key = pl.col("film"), known_child()
    places = rows.select(film.is_not_null() & film.is_duplicated()).to_series().arg_true()
    only_child = pl.when(key.drop_nulls().n_unique() == 1).then(key.drop_nulls().first())
    copies = rows[places].with_columns(owner=pl.coalesce(key, only_child.over(film)))
    group = ["film", "owner"]
    for name in _STATEMENTS:
        stated = pl.col(name).struct["run_id"].fill_null("")
        latest = copies.drop_nulls(name).sort(stated, "path").unique(group, keep="last")
        copies = copies.join(
            latest.select(*group, latest=name),
            on=group,
            how="left",
            nulls_equal=True,
            maintain_order="left",
        )
        is_later = pl.col(name).is_null() | (pl.col("latest").struct["run_id"] > stated)
        chosen = pl.when(is_later).then("latest").otherwise(name)
        copies = copies.with_columns(chosen.alias(name)).drop("latest")
    assumed = pl.col("assumed_sex")
    copies = copies.with_columns(assumed.fill_null(assumed.drop_nulls().first().over(group)))
    return with_rows(rows, places, copies)


def _with_childs_sex(rows: pl.DataFrame) -> pl.DataFrame:
    """The sex that a sheet gave a patient holds for their later films, but not for a namesake's."""
    statement = pl.col("sheet_sex")
    if not rows["sheet_sex"].struct["of_child"].any():
        return rows
    films = rows.select(
        "row", "sheet_sex", child=known_child(), born=born_by_header(), new=_is_new()
    )
    stated = films.filter(statement.struct["of_child"]).drop("row", "new")
    pairs = films.filter("new", statement.is_null()).drop("sheet_sex").join(stated, on="child")
    apart = (pl.col("born") - pl.col("born_right")).abs() > TWO_CHILDREN_YEARS
    pairs = pairs.filter(~apart.fill_null(False)).sort("row", statement.struct["run_id"])
    latest = pairs.unique("row", keep="last", maintain_order=True)
    return with_rows(rows, latest["row"], rows[latest["row"]].with_columns(latest["sheet_sex"]))


def _after_moves(rows: pl.DataFrame, thorough: bool) -> tuple[pl.DataFrame, pl.Series, int]:
    """Pair each row whose file is gone with a later one that shows where it went."""
    candidates = _with_gone(_may_have_moved(rows, thorough))
    if not candidates["gone"].any() and not rows["withdrawn"].eq("misfiled").any():
        return rows, rows["path"].clear(), 0
    film, hashless = pl.col("film"), pl.col("old pixel_hash").is_null()
    later = (pl.col("run_id") > pl.col("old run_id")) | _is_new()
    # A copy of an outdated file does not succeed the one that corrected it.
    recent = later & (pl.col("arrival") >= pl.col("old arrival")).fill_null(True)
    live = pl.col("withdrawn").is_null() & pl.col("old withdrawn").is_null()
    # A copy that tells less, as a picture does of its DICOM file, succeeds nothing.
    tells_sex, told_sex = (pl.col(n).struct["sex"].is_not_null() for n in ("header", "old header"))
    as_good = recent & live & (tells_sex | ~told_sex) & pl.col("status").ne_missing("error")
    hashed = pl.when(pl.col("pixel_hash").is_not_null()).then(film)
    rules: list[tuple[list[str | pl.Expr], pl.Expr]] = [
        (["origin"], pl.lit(True)),  # a killed run has already paired them
        ([hashed, _UID, "patient_key", "name", "arrival"], later),
        ([hashed, _UID, "patient_key", "name"], recent),
        ([hashed, _UID, "patient_key"], recent & (pl.col(_UID).is_not_null() | as_good)),
        ([hashed, "patient_key"], as_good),
        ([hashed], as_good & pl.col("old patient_key").is_null()),
        (["likeness"], later & (hashless | pl.col("pixel_hash").is_null() & _same("film"))),
        (["unread"], later & hashless & (pl.col("old status") == "error")),
    ]
    found, unpaired = [], candidates
    for keys, holds in rules:
        found.append(pairs := _paired(unpaired, keys).filter(holds))
        settled = pl.concat([pairs["row"], pairs["old row"]])
        unpaired = unpaired.filter(~pl.col("row").is_in(settled.implode()))
    moves = pl.concat(found).sort("row")

    heirs = moves.filter(_is_new()).with_columns(
        *(pl.when(_nothing_new()).then(f"old {n}").otherwise(n).alias(n) for n in _ORIGIN),
        known_as=pl.col("old origin"),
        withdrawn=pl.when(_same(_UID) & (pl.col("old withdrawn") != "misfiled"))
        .then("old withdrawn")
        .otherwise("withdrawn"),
    )
    rows = with_rows(rows, heirs["row"], heirs)
    staying = candidates.filter(~pl.col("row").is_in(moves["old row"].implode()))
    staying = rows[staying["row"]].with_columns(staying["gone"])
    return _with_misfiled(rows, staying), moves["old path"], heirs.height


def _with_misfiled(rows: pl.DataFrame, candidates: pl.DataFrame) -> pl.DataFrame:
    """Withdraw a row whose file is gone, if its film has since been filed under another child."""
    named = candidates.drop_nulls("pixel_hash").filter(
        known_child().is_not_null(), pl.col("withdrawn").is_null()
    )
    named = named.select("path", "film", "patient_key", "gone", run=_RUN_OF_ARRIVAL)
    present = named.filter(~pl.col("gone")).drop("path", "gone").unique()
    pairs = named.filter("gone").join(present, on="film", suffix=" now")
    # Not while a copy is still in the archive under the first child.
    refiled = (pl.col("patient_key") != pl.col("patient_key now")).all().over("path")
    misfiled = pairs.filter(refiled, pl.col("run now") >= pl.col("run"))["path"]
    before = rows.filter(withdrawn="misfiled")
    there = _known_to_exist(before["path"], True)  # or a lost connection would bring it back
    back = before.filter(~is_displaced(), pl.col("path").is_in(list(there)))
    newly = pl.when(pl.col("path").is_in(misfiled.implode())).then(pl.lit("misfiled"))
    cause = newly.when(~pl.col("path").is_in(back["path"].implode())).then("withdrawn")
    return rows.with_columns(withdrawn=cause)


def _may_have_moved(rows: pl.DataFrame, thorough: bool) -> pl.DataFrame:
    """The rows that are like one of another run or another child."""
    size, uid, name = pl.col("file_size"), pl.col(_UID), pl.col("name")
    # Without a UID a file must have kept its name; all empty files are alike, so those their time.
    likeness = pl.struct(
        size,
        "patient_id",
        uid,
        pl.when(uid.is_null()).then(name),
        pl.when(size == 0).then("file_stamp"),
    )
    rows = rows.with_columns(FILE_NAME, origin=pl.coalesce("known_as", "path"))
    rows = rows.with_columns(
        likeness=pl.when(size.is_not_null()).then(likeness.hash()),
        unread=pl.when(size.is_not_null()).then(pl.struct(size, name, "file_stamp").hash()),
    )
    of_two_runs = pl.struct("run_id", _is_new()).n_unique() > 1
    unhashed = pl.col("pixel_hash").is_null()
    worth_a_look = {
        "film": of_two_runs | (pl.col("patient_key").n_unique() > 1),
        "likeness": of_two_runs & unhashed.any(),
        "unread": of_two_runs & (unhashed & (pl.col("status") == "error")).any(),
    }
    found = [rows["row"].filter(rows["origin"].is_duplicated())]
    for key, holds in worth_a_look.items():
        alike = rows.select("row", key, *{*holds.meta.root_names()} - {key})
        alike = alike.filter(pl.col(key).is_not_null() & pl.col(key).is_duplicated())
        found.append(alike.filter((holds & (thorough | _is_new().any())).over(key))["row"])
    return rows[pl.concat(found).unique().sort()]


def _with_gone(rows: pl.DataFrame) -> pl.DataFrame:
    """A member is also gone if its container has been packed anew without it."""
    is_member = pl.col("path").str.contains("!", literal=True)
    earlier = rows.filter(~_is_new())
    repacked = set(map(file_on_disk, rows.filter(_is_new(), is_member)["path"]))
    members = {p for p in earlier.filter(is_member)["path"] if file_on_disk(p) in repacked}
    gone = gone_among(earlier["path"]) | missing_members(members)
    return rows.with_columns(gone=pl.col("path").is_in(list(gone)) | is_displaced())


def _paired(rows: pl.DataFrame, keys: list[str | pl.Expr]) -> pl.DataFrame:
    """Gone rows beside present ones with the same keys, one to one: the oldest and the latest."""
    first = pl.col(keys[0]) if isinstance(keys[0], str) else keys[0]
    rows = rows.filter(first.is_not_null()).with_columns(key=pl.struct(keys).hash())
    turn = pl.int_range(pl.len()).over("key").alias("turn")
    old = rows.filter("gone").sort("run_id", "path").with_columns(turn)
    new = rows.filter(~pl.col("gone"))
    new = new.sort(_is_new(), "run_id", "path", descending=[True, True, False]).with_columns(turn)
    old = old.rename(lambda name: name if name in ("key", "turn") else f"old {name}")
    return new.join(old, on=["key", "turn"]).drop("key", "turn")
