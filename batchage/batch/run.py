"""One run, from settings to a settled results folder."""

import errno
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from batchage.backends import cuda
from batchage.backends.bundle import Bundle, load_bundle
from batchage.backends.select import Backend, choose_backend
from batchage.batch.local_ray import local_ray
from batchage.batch.manifest import start_manifest
from batchage.batch.plan import Plan, make_plan, resolve_archives
from batchage.batch.settings import Settings
from batchage.batch.stopping import StoppedError, StopRequest
from batchage.batch.stored import KEEP_ERROR
from batchage.errors import BatchageError
from batchage.progress import Progress
from batchage.results.read import all_rows
from batchage.results.settle import settle
from batchage.results.store import Store
from batchage.tables.metadata import Metadata, read_metadata


@dataclass
class Outcome:
    plan: Plan
    counts: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # status, reason
    outside_dates: int = 0
    rows_of_other_models: int = 0
    sheet: str | None = None  # how the metadata sheet was used
    seconds: float = 0.0

    @property
    def unreadable(self) -> int:
        new = sum(count for (status, _), count in self.counts.items() if status == "error")
        return new + self.plan.kept[KEEP_ERROR] + self.plan.unreachable


def run_archive(settings: Settings, say: Callable[[str], None]) -> Outcome:
    started = time.monotonic()
    roots, bundle, metadata = _inputs(settings)
    backend = choose_backend(settings.backend)
    say(f"Model {bundle.id}, back end {backend.label}: {backend.why}")
    store = Store(settings.output, group_readable=settings.group_readable)
    try:
        with StopRequest() as stop, store:
            outcome = Outcome(make_plan(roots, settings, bundle.id, metadata, stop.check))
            manifest = start_manifest(settings, roots, bundle, backend)
            store.write_manifest(manifest)
            ending = "failed"
            try:
                job = _Job(settings, bundle, backend, metadata, manifest["run_id"])
                job.score(outcome, store, stop)
                ending = "finished"
            except StoppedError:
                ending = "stopped"
                raise
            finally:
                store.flush()
                settle(store, outcome.plan.obsolete)
                store.write_manifest(manifest | _closing(outcome, ending))
            models = all_rows(settings.output, ["model"])["model"]
            outcome.rows_of_other_models = int((models != bundle.id).sum())
            if metadata and not (outcome.plan.held_back or outcome.outside_dates):
                found = metadata.count_matches(all_rows(store.folder, [metadata.key])[metadata.key])
                outcome.sheet = (
                    f"Metadata from columns {', '.join(metadata.headings)}: "
                    f"{found:,} of {len(metadata.facts):,} listed films found"
                )
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise BatchageError(
            f"The disk is full ({error.strerror}). The rows in {settings.output} are intact; "
            "make room and run the same command again."
        ) from None
    outcome.seconds = time.monotonic() - started
    return outcome


def dry_run(settings: Settings) -> Outcome:
    """Count from headers alone. Radiographs that would be scored count as `to score`."""
    from batchage.archive.reader import read_within

    roots, bundle, metadata = _inputs(settings)
    outcome = Outcome(make_plan(roots, settings, bundle.id, metadata))
    _apply_limit(outcome, settings, lambda: None)
    with Progress(total=len(outcome.plan.pending), unit="file") as progress:
        for entry in outcome.plan.pending:
            if reading := read_within(entry, settings.study_dates, pixels=False):
                row = reading.columns
                outcome.counts[row.get("status", "to score"), row.get("reason")] += 1
            else:
                outcome.outside_dates += 1
            progress.advance()
    return outcome


@dataclass(frozen=True)
class _Job:
    settings: Settings
    bundle: Bundle
    backend: Backend
    metadata: Metadata | None
    run_id: str

    def score(self, outcome: Outcome, store: Store, stop: StopRequest) -> None:
        _apply_limit(outcome, self.settings, stop.check)
        pending = outcome.plan.pending
        if not pending:
            return
        cpus = min(self.settings.workers or _usable_cpus(), len(pending))
        origin = {"model": self.bundle.id, "backend": self.backend.label, "run_id": self.run_id}
        with local_ray(cpus, cuda.device_count() if self.backend.on_gpu else 0):
            from batchage.batch.pipeline import Pipeline

            stop.listen()
            dates = self.settings.study_dates
            pipeline = Pipeline(pending, self.bundle, self.backend, self.metadata, dates)
            with Progress(total=len(pending), unit="file") as progress:
                for done, rows in pipeline:
                    shared = origin | {"processed_at": datetime.now(UTC)}
                    store.add({"flags": []} | row | shared for row in rows)
                    outcome.counts.update((row["status"], row.get("reason")) for row in rows)
                    outcome.outside_dates += done - len(rows)
                    progress.advance(done)
                    stop.check()


def _inputs(settings: Settings) -> tuple[list[Path], Bundle, Metadata | None]:
    metadata = read_metadata(settings.metadata) if settings.metadata else None
    return resolve_archives(settings), load_bundle(settings.model), metadata


def _apply_limit(outcome: Outcome, settings: Settings, check_stop: Callable[[], None]) -> None:
    """Files outside the dates get no row, so they must not use up the limit night after night."""
    plan = outcome.plan
    if settings.limit is None:
        return
    chosen = plan.pending[: settings.limit]
    if settings.study_dates:
        from batchage.archive.reader import read_within

        chosen = []
        for entry in plan.pending:
            check_stop()
            if len(chosen) == settings.limit:
                break
            if read_within(entry, settings.study_dates, pixels=False):
                chosen.append(entry)
            else:
                outcome.outside_dates += 1
    plan.held_back = len(plan.pending) - len(chosen) - outcome.outside_dates
    plan.pending = chosen


def _usable_cpus() -> int:
    """Within the affinity mask and a container's quota."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return count
    return max(1, min(count, quota // period))


def _closing(outcome: Outcome, ending: str) -> dict[str, Any]:
    statuses: Counter[str] = Counter()
    for (status, _), count in outcome.counts.items():
        statuses[status] += count
    counts = {**statuses, "unchanged": outcome.plan.kept.total()}
    return {"ended": datetime.now(UTC).isoformat(), "outcome": ending, "counts": counts}
