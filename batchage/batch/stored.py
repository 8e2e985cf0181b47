"""What a run must do about each stored row, provided that its file is unchanged."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from batchage.batch.settings import Settings
from batchage.reasons import TRANSIENT
from batchage.results.read import all_rows, current_rows
from batchage.tables.metadata import Facts, Metadata

KEEP = "keep"
KEEP_ERROR = "keep error"
KEEP_OLD_SHEET = "keep old sheet"  # its sex or age came from a sheet that no longer lists it
RETRY = "retry"
COMPLETE = "complete"  # the sheet adds something, and no bone age is lost
OTHER_MODEL = "other model"
OTHER_FACTS = "other facts"


def stored_verdicts(
    settings: Settings, model: str, metadata: Metadata | None
) -> dict[str, tuple[int, int, str]]:
    """Each path's size, stamp and verdict."""
    columns = ["file_size", "file_stamp", "status", "reason", "model", "metadata"]
    if metadata or settings.overwrite:
        columns += ["sex", "age_years", "modality", metadata.key if metadata else "path"]
    rows = current_rows(all_rows(settings.output, columns))
    sheet = pl.when(pl.col("metadata").is_not_null()).then(pl.lit(KEEP_OLD_SHEET))
    if metadata or settings.overwrite:
        verdicts = [_against(metadata, r, settings.overwrite) for r in rows.iter_rows(named=True)]
        sheet = pl.lit(pl.Series(verdicts, dtype=pl.String))  # type: ignore[assignment]
    is_error = pl.col("status") == "error"
    verdict = (
        pl.when(pl.col("reason").is_in(list(TRANSIENT)) | (is_error & settings.retry))
        .then(pl.lit(RETRY))
        .when(pl.col("model") != model)
        .then(pl.lit(OTHER_MODEL))
        .when(is_error)
        .then(pl.lit(KEEP_ERROR))
        .otherwise(sheet.fill_null(KEEP))
    )
    facts = rows.select("file_size", "file_stamp", verdict).iter_rows()
    return dict(zip(rows["path"].to_list(), facts, strict=True))


def _against(metadata: Metadata | None, row: Mapping[str, Any], overwrite: bool) -> str:
    now = metadata.lookup(row) if metadata else None
    if now is None:
        if not row["metadata"]:
            return KEEP
        # Only a DICOM file has a header to go back to.
        return OTHER_FACTS if overwrite and row["modality"] else KEEP_OLD_SHEET
    before = Facts.from_signature(row["metadata"])
    months = None if row["age_years"] is None else round(row["age_years"] * 12)
    verdict = KEEP
    fields = ((now.sex, before.sex, row["sex"]), (now.age_months, before.age_months, months))
    for given, given_before, stored in fields:
        withdrawn = given is None and given_before is not None
        if withdrawn or given not in (None, stored):
            if row["status"] == "ok" and stored is not None:
                return OTHER_FACTS
            verdict = COMPLETE
    return verdict
