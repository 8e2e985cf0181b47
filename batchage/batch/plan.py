"""Compare the archive with the stored rows, and decide which files to read."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from batchage.archive.entry import Entry
from batchage.archive.walk import walk
from batchage.batch.settings import Settings
from batchage.errors import BatchageError
from batchage.reasons import TRANSIENT
from batchage.results.read import all_rows, current_rows
from batchage.results.store import read_manifest
from batchage.tables.metadata import Metadata

_WAYS_OUT = "Use another results folder, or add --overwrite to replace those rows."


@dataclass
class Plan:
    pending: list[Entry] = field(default_factory=list)
    unchanged: int = 0
    unchanged_errors: int = 0
    held_back: int = 0  # by --limit
    # Rows of folders and zips that could not be opened before, and now give way to their contents.
    obsolete: list[str] = field(default_factory=list)


def resolve_archives(settings: Settings) -> list[Path]:
    roots = []
    for archive in settings.archives:
        root = Path(os.path.realpath(archive))
        if not root.exists():
            raise BatchageError(f"The archive {archive} does not exist. Is it mounted?")
        if root.is_dir() and next(root.iterdir(), None) is None:
            raise BatchageError(f"The archive {archive} is empty. Is it mounted?")
        if settings.output.resolve().is_relative_to(root):
            raise BatchageError(
                f"{settings.output} lies inside the archive, which batchage never writes to. "
                "Choose another place with -o."
            )
        roots.append(root)
    return roots


def make_plan(
    roots: list[Path],
    settings: Settings,
    model: str,
    metadata: Metadata | None,
    check_stop: Callable[[], None] = lambda: None,
) -> Plan:
    manifest = read_manifest(settings.output)
    if manifest and manifest["model"]["id"] != model and not settings.overwrite:
        raise BatchageError(
            f"{settings.output} holds results of {manifest['model']['id']}, not {model}. "
            + _WAYS_OUT
        )
    stored = _stored(settings, model, metadata)
    plan, paths, conflicts = Plan(), [], 0

    def opened(path: str) -> None:
        check_stop()
        if path in stored:
            plan.obsolete.append(path)

    for entry in walk(roots, opened):
        paths.append(entry.path)
        size, stamp, verdict = stored.get(entry.path, (None, None, "read"))
        if verdict == "read" or size != entry.size or stamp != entry.stamp:
            plan.pending.append(entry)
        elif verdict == "conflict":
            plan.pending.append(entry)
            conflicts += 1
        else:
            plan.unchanged += 1
            plan.unchanged_errors += verdict == "error"
    if not paths:
        raise BatchageError("The archive holds no file. Is it mounted?")
    if conflicts and not settings.overwrite:
        raise BatchageError(
            f"{conflicts:,} rows in {settings.output} were made with another model, or another sex "
            f"or age from --metadata. {_WAYS_OUT}"
        )
    if metadata:
        metadata.require_match(paths)
    return plan


def _stored(
    settings: Settings, model: str, metadata: Metadata | None
) -> dict[str, tuple[int, int, str]]:
    """Each path's size and stamp, and what to do if they still hold."""
    columns = ["file_size", "file_stamp", "status", "reason", "model", "metadata"]
    rows = current_rows(all_rows(settings.output, columns + ([metadata.key] if metadata else [])))
    corrected = pl.lit(False)
    if metadata:
        found = map(metadata.lookup, rows.select({"path", metadata.key}).iter_rows(named=True))
        signatures = pl.Series([facts and facts.signature for facts in found], dtype=pl.String)
        corrected = signatures.is_not_null() & signatures.ne_missing(rows["metadata"])  # type: ignore[assignment]
    is_error = pl.col("status") == "error"
    verdict = (
        pl.when((pl.col("model") != model) | (pl.col("status").eq("ok") & corrected))
        .then(pl.lit("conflict"))
        .when(corrected | pl.col("reason").is_in(list(TRANSIENT)) | (is_error & settings.retry))
        .then(pl.lit("read"))
        .when(is_error)
        .then(pl.lit("error"))
        .otherwise(pl.lit("keep"))
    )
    facts = rows.select("file_size", "file_stamp", verdict).iter_rows()
    return dict(zip(rows["path"].to_list(), facts, strict=True))
