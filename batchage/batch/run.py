"""One run, from its options to a settled results folder."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, date, datetime

import polars as pl

from batchage.archive.buckets import Prefix, bucket_of
from batchage.archive.paths import is_container, spelled
from batchage.archive.walk import require_archive, require_outside, resolved
from batchage.backends.bundle import load_bundle
from batchage.backends.select import Backend, choose_backend
from batchage.batch.dispatch import Depth, Dispatcher, Done, MountCheck, Pool, WorkerSettings
from batchage.batch.facts import FOR_CORRECTIONS, GivenFacts
from batchage.batch.options import RunOptions
from batchage.batch.outcome import Outcome, opening_record
from batchage.batch.plan import Backlog, Plan, StoredRows, is_foreign
from batchage.batch.processes import ProcessPool
from batchage.batch.ray_cluster import require_cluster
from batchage.batch.ray_private import clear_leftovers
from batchage.batch.runner import FILES_WORTH_RAY, Runner, StoppedError, StopRequest, count_workers
from batchage.progress import Progress
from batchage.results.columns import Row
from batchage.results.folder import BUCKETS, CONTAINERS, bucket_endpoints, explaining_a_full_disk
from batchage.results.migrations import is_migrated
from batchage.results.parts import NO_ROWS, Parts
from batchage.results.store import Store
from batchage.sheets.local_standard import load_standard
from batchage.sheets.metadata import read_metadata_sheet
from batchage.standards.standard import BUILT_IN

_HEADERS_AS_ONE_FILM = 100
_SECONDS_TO_SIZE_UP = 1.0  # then work begins on what the listing has found, however much is to come

Say = Callable[[str], None]


def run_archive(options: RunOptions, say: Say, processes: ProcessPool | None = None) -> Outcome:
    """Score an archive into its results folder. `processes` may hold a worker started ahead."""
    started = time.monotonic()
    intact = f"The rows in {options.output} are intact; make room and run the same command again."
    pool = processes or ProcessPool(options.model, options.backend)
    with explaining_a_full_disk(intact), pool:
        outcome = _Run(options, say).score(pool)
    outcome.seconds = time.monotonic() - started
    return outcome


def dry_run(options: RunOptions) -> Outcome:
    """Count from headers alone. Radiographs that would be scored count as `to score`."""
    return _Run(options, lambda _: None).count()


class _Run:
    def __init__(self, options: RunOptions, say: Say) -> None:
        self._options, self._say, self._stop = options, say, StopRequest()
        self._said: set[str] = set()
        self._sheet = options.metadata and read_metadata_sheet(
            options.metadata, options.columns, options.date_order
        )
        self._standard = load_standard(options.tables) if options.tables else BUILT_IN
        self._roots = resolved(options.archives)
        for root in self._roots:
            require_archive(root)
            require_outside(options.output, root)
        self._bundle = load_bundle(options.model)
        first = self._roots[0]
        is_file = first.is_object if isinstance(first, Prefix) else first.is_file()
        is_one_film = len(self._roots) == 1 and is_file and not is_container(str(first))
        self._facts = GivenFacts(options, is_one_film)

    def count(self) -> Outcome:
        options, outcome = self._options, self._begin(Parts(self._options.output))
        self._list(outcome)
        files = outcome.plan.pending
        for done, rows in self._read_headers(files, options.study_dates, options.limit):
            outcome.count(done, rows)
        return outcome

    def score(self, processes: ProcessPool) -> Outcome:
        options, backend = self._options, self._choose_backend()
        clear_leftovers()
        with self._stop, Store(options.output, group_readable=options.group_readable) as store:
            for note in store.set_aside_damaged():
                self._say(note)
            outcome = self._begin(store.parts)
            self._facts = replace(self._facts, run_id=store.next_run_id())
            with self._listing(outcome) as listing:
                record = self._open_record(store, backend)
                ending = "failed"
                try:
                    store.update(outcome.plan.corrections.changes, self._origin())
                    with closing(self._work(outcome, backend, processes)) as work:
                        for rows in work:
                            origin = self._origin() | {"model": self._bundle.id}
                            store.add(row | origin | self._facts.columns(row) for row in rows)
                            if listing.done():
                                listing.result()  # raises what the listing raised
                    ending = "finished"
                except StoppedError:
                    ending = "stopped"
                    raise
                finally:
                    self._settle(store, outcome)
                    store.write_manifest(record | outcome.closing_record(ending))
        return outcome

    def _open_record(self, store: Store, backend: Backend | None) -> Row:
        standard = store.standard = self._standard
        if self._options.tables:
            self._say(f"Standard {standard.id}: {standard.range_in_words}")
        store.keep_standard(standard)
        if read := {
            bucket_of(r.url): r.server.endpoint for r in self._roots if isinstance(r, Prefix)
        }:
            store.write_json(BUCKETS, bucket_endpoints(store.folder) | read)
        record = opening_record(self._options, self._roots, self._bundle, standard.id, backend)
        store.write_manifest(record := {"run_id": self._facts.run_id} | record)
        return record

    def _origin(self) -> Row:
        return {"run_id": self._facts.run_id, "processed_at": datetime.now(UTC)}

    def _settle(self, store: Store, outcome: Outcome) -> None:
        """Also after a failure, so that the finished rows are kept and count."""
        store.flush()
        store.vacate(list(outcome.plan.obsolete))
        if restamped := self._stored.restamped.copy():
            store.update(pl.concat(restamped))
        if self._sheet and self._facts.sheet:
            # A file that was read again has inherited statements, which the sheet may take back.
            rows = store.parts.read([*FOR_CORRECTIONS, *self._sheet.columns, "standing"])
            rows = rows.filter(pl.col("standing").is_null(), ~is_migrated())
            new = rows.with_columns(gone=False, migrated=False)
            store.update(self._facts.corrections(new).changes, self._origin())
        outcome.moved = store.settle(thorough=not self._stored.all_met())
        if containers := outcome.plan.containers.copy():
            store.write_json(CONTAINERS, containers)
        rows = store.parts.read(["status", "reason", "model", "standard"])
        outcome.count_as_stored(rows)
        if self._stored.has_foreign_rows:
            foreign = rows.filter(is_foreign(self._bundle.id, self._standard.id))
            outcome.rows_of_other_models = foreign.filter(pl.col("model") != self._bundle.id).height
            outcome.rows_of_other_tables = foreign.height - outcome.rows_of_other_models

    def _choose_backend(self) -> Backend | None:
        """None where the nodes of a cluster choose their own."""
        if address := self._options.address:
            require_cluster(address)
            self._say(f"Model {self._bundle.id}, on the Ray cluster at {address}")
            return None
        backend = choose_backend(self._options.backend)
        choice = f"back end {backend.label}: {backend.why}"
        self._say(f"Model {self._bundle.id}, {choice}")
        self._said.add(f"This machine, {choice}")  # so a worker speaks only if it has fallen back
        return backend

    def _begin(self, parts: Parts) -> Outcome:
        matched_on = self._sheet.columns if self._sheet else ()
        self._stored = StoredRows(parts, self._options, self._bundle.id, self._standard, matched_on)
        self._standard = self._stored.standard
        film = spelled(str(self._roots[0])) if self._facts.is_one_film else None
        return Outcome(Plan(self._roots, self._options, self._stored), film=film)

    @contextmanager
    def _listing(self, outcome: Outcome) -> Iterator[Future[None]]:
        """List in a thread, and enter the block as soon as work may begin."""
        plan, began = outcome.plan, time.monotonic()
        with ThreadPoolExecutor(1, "listing") as thread:
            listing = thread.submit(self._list, outcome)
            try:
                while not wait([listing], 0.05).done:
                    sized_up = time.monotonic() - began > _SECONDS_TO_SIZE_UP
                    enough = len(plan.pending) >= (1 if sized_up else FILES_WORTH_RAY)
                    if enough and not plan.may_be_refused:
                        break
                else:
                    listing.result()
                yield listing
            finally:
                self._stop.abandon()  # or a failed run would wait for the whole listing

    def _list(self, outcome: Outcome) -> None:
        outcome.plan.list_files(self._stop.check)
        if self._sheet:
            found = self._sheet.among(pl.concat(self._films_to_match(outcome.plan)))
            self._facts = replace(self._facts, sheet=found, gives=self._sheet.gives)
            outcome.sheet = found.summary
        outcome.plan.finish(self._facts)

    def _films_to_match(self, plan: Plan) -> Iterator[pl.DataFrame]:
        """All of them, whatever --limit and the dates: a name must be unique over the nights."""
        assert self._sheet
        schema = NO_ROWS.select(self._sheet.columns).schema
        yield self._stored.to_match(self._sheet.columns, plan.to_be_read().blocks())
        if self._sheet.needs_headers:
            found = (rows for _, rows in self._read_headers(plan.to_be_read(), None, None))
        else:
            found = ([entry.columns() for entry in block] for block in plan.to_be_read().blocks())
        for rows in filter(None, found):
            yield pl.DataFrame({name: [row.get(name) for row in rows] for name in schema}, schema)

    def _read_headers(
        self, files: Backlog, dates: tuple[date, date] | None, limit: int | None
    ) -> Iterator[Done]:
        """In child processes on this machine, since a parser may crash or hang."""
        if most := min(len(files), limit or math.inf):
            settings = replace(self._worker_settings(), backend="cpu", study_dates=dates)
            with ProcessPool(self._options.model, "cpu") as pool:
                pool.start(
                    settings, count_workers(most / _HEADERS_AS_ONE_FILM, self._options.workers)
                )
                yield from self._dispatch(pool, files, Depth.HEADERS, limit)

    def _work(
        self, outcome: Outcome, backend: Backend | None, processes: ProcessPool
    ) -> Generator[list[Row], None, None]:
        files, limit = outcome.plan.pending, self._options.limit
        if most := min(files.added if files.complete else math.inf, limit or math.inf):
            for_workers = self._worker_settings()
            runner = Runner(self._options, for_workers, self._bundle, backend, self._say)
            with runner.started(len(files), most, processes) as (outcome.runner, pool):
                self._stop.listen()
                for done, rows in self._dispatch(pool, files, Depth.SCORES, limit):
                    outcome.count(done, rows)
                    yield rows
        while not files.complete:  # the summary says how many files --limit has left
            self._stop.check()
            time.sleep(0.05)
            yield []

    def _worker_settings(self) -> WorkerSettings:
        return WorkerSettings(
            roots=self._roots,
            model_id=self._bundle.id,
            backend=self._options.backend,
            study_dates=self._options.study_dates,
        )

    def _dispatch(
        self, pool: Pool, files: Backlog, depth: Depth, limit: int | None
    ) -> Iterator[Done]:
        announce = self._say_once if depth is Depth.SCORES else lambda _: None
        unit = "file" if depth is Depth.SCORES else "header"
        with Progress(total=min(files.added, limit or files.added), unit=unit) as progress:
            for done, rows in Dispatcher(
                pool, files, MountCheck(self._roots), depth, limit, announce
            ):
                yield done, rows
                self._stop.check()
                is_limited = limit is not None and limit < files.added
                progress.expect(min(files.added, limit or files.added), more=not files.complete)
                progress.advance(len(rows) if is_limited else done)

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._say(line)
