"""Keyed hashes in place of ids, and figures too coarse to be a film's fingerprint."""

import hmac
import os
import secrets
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import polars as pl

from batchage.errors import BatchageError
from batchage.files import atomic_write

PSEUDONYM_INPUTS = ("patient_key", "study_instance_uid", "known_as", "study_date")
OLDEST_AGE_SHARED = 90  # an age beyond it can single a person out

_KEY_BYTES = range(32, 4097)
_PSEUDONYM_BYTES = 10


def load_key(path: Path) -> tuple[bytes, list[str]]:
    """Return the key at `path`, which is made if it is missing; and what to tell the user."""
    notes = []
    if not path.exists():
        _make_key(path)
        notes.append(f"Made a new key, {path}. Keep it secret; it gives the same pseudonyms again.")
    return _read_key(path), notes


def _make_key(path: Path) -> None:
    draft = path.with_name(f".{secrets.token_hex(8)}")
    with atomic_write(draft) as file:
        file.write(secrets.token_hex(32).encode() + b"\n")
    try:
        os.link(draft, path)  # unlike a rename, this never replaces a key
    finally:
        draft.unlink()


def _read_key(path: Path) -> bytes:
    with path.open("rb") as file:
        # An editor may add a byte order mark or change the line ending.
        key = file.read(2 * _KEY_BYTES[-1]).removeprefix(b"\xef\xbb\xbf").strip()
    if len(key) not in _KEY_BYTES:
        raise BatchageError(
            f"{path} is no key, which has 32 to 4,096 bytes. Name a new file to have one made."
        )
    return key


def pseudonymise(rows: pl.DataFrame, key: bytes, also: Sequence[str] = ()) -> pl.DataFrame:
    """Return `patient`, `study`, `film`, `study_year` and the columns `also`, made coarser.

    The rows need `path` and `PSEUDONYM_INPUTS`. Their order is kept, and would give away that of
    the paths and dates, so sort them by pseudonym.
    """
    names = rows.select(
        patient="patient_key", study="study_instance_uid", film=pl.coalesce("known_as", "path")
    )
    return pl.DataFrame(
        [
            *(pseudonyms_of(names[kind], kind, key) for kind in names.columns),
            rows["study_date"].dt.year().alias("study_year"),
            *coarser(rows.select(also)),
        ]
    )


def coarser(rows: pl.DataFrame) -> pl.DataFrame:
    """Return rows without the digits that tell an analysis nothing, but would identify a film."""
    named = pl.selectors.by_name
    return rows.with_columns(
        named("age_years", require_all=False).clip(upper_bound=OLDEST_AGE_SHARED),
        (pl.selectors.matches("^(bone_age|gp)_") & pl.selectors.float()).round(1),
        named("rus_score", require_all=False).round().cast(pl.Int64),
    )


def pseudonyms_of(names: pl.Series, kind: str, key: bytes) -> pl.Series:
    """Return the keyed hash of each name. `kind`, such as `patient`, goes into it and names it."""

    @cache
    def pseudonym(name: str) -> str:
        digest = hmac.digest(key, f"{kind}:{name}".encode(), "sha256")
        # The prefix stops a spreadsheet from reading 12e34... as a number.
        return f"{kind}-{digest[:_PSEUDONYM_BYTES].hex()}"

    return pl.Series(kind, [name and pseudonym(name) for name in names], pl.String)
