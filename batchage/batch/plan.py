"""Compare the archive with the stored rows, and decide which files to read."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from batchage.archive.entry import Entry
from batchage.archive.walk import walk
from batchage.batch.settings import Settings
from batchage.batch.stored import COMPLETE, OTHER_FACTS, OTHER_MODEL, RETRY, stored_verdicts
from batchage.errors import BatchageError
from batchage.reasons import TRANSIENT
from batchage.results.store import read_manifest
from batchage.tables.metadata import Metadata

_WAYS_OUT = "Use another results folder, or add --overwrite to replace those rows."


@dataclass
class Plan:
    pending: list[Entry] = field(default_factory=list)
    kept: Counter[str] = field(default_factory=Counter)  # unchanged files, by verdict
    unreachable: int = 0  # listed but not to be reached; their rows stay
    beyond_correction: int = 0  # the sheet differs from the row, but the file has left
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
    stored = stored_verdicts(settings, model, metadata)
    plan, retries, conflicts = Plan(), [], 0
    named = list(stored) if metadata else []  # a name must be unique over the nights too

    def opened(path: str) -> None:
        check_stop()
        if stored.pop(path, None):
            plan.obsolete.append(path)

    for entry in walk(roots, opened):
        size, stamp, verdict = stored.pop(entry.path, (None, None, None))
        if verdict is None:
            plan.pending.append(entry)
        elif verdict == RETRY:
            retries.append(entry)
        elif entry.fault and entry.fault.reason in TRANSIENT:
            plan.unreachable += 1
        elif size != entry.size or stamp != entry.stamp or verdict == COMPLETE:
            plan.pending.append(entry._replace(has_row=True))
        elif verdict in (OTHER_MODEL, OTHER_FACTS):
            plan.pending.append(entry._replace(has_row=True))
            conflicts += 1
        else:
            plan.kept[verdict] += 1
    plan.pending += retries  # last, or under --limit they could keep new files waiting for ever
    plan.beyond_correction = sum(verdict == OTHER_FACTS for *_, verdict in stored.values())
    if not (plan.pending or plan.kept or plan.unreachable):
        raise BatchageError("The archive holds no file. Is it mounted?")
    if conflicts and not settings.overwrite:
        raise BatchageError(
            f"{conflicts:,} rows in {settings.output} were made with another model, or another sex "
            f"or age than --metadata gives. {_WAYS_OUT}"
        )
    if metadata:
        metadata.require_match(named + [entry.path for entry in plan.pending])
    return plan
