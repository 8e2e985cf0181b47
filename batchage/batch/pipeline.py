"""Stream files through Ray: reader tasks on the CPUs, then actors that hold the engines.

Films go from reader to actor through Ray's object store, and only once they are decoded, so an
engine never waits behind a slow file. A fixed number of chunks is in flight, which bounds memory.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError, WorkerCrashedError

from batchage.archive.entry import Entry
from batchage.backends.bundle import Bundle
from batchage.backends.select import Backend
from batchage.batch.workers import ScoringWorker, read_files
from batchage.errors import BatchageError
from batchage.reasons import NotScored
from batchage.results.rows import Row
from batchage.tables.metadata import Metadata

_CHUNK_FILES = 16
_CHUNKS_IN_FLIGHT_A_CPU = 3
_ACTORS_A_GPU = 4  # an actor also cuts crops on its CPU, and one alone would leave the GPU idle
_FILES_WORTH_AN_ACTOR = 32
_TRIES_ALONE = 3
_WAKE_SECONDS = 0.25

_read_files: Any = ray.remote(num_returns=2, max_retries=0)(read_files)
_ScoringWorker: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=5)(ScoringWorker)


@dataclass(frozen=True)
class _Chunk:
    entries: list[Entry]
    crashes: int = 0


class Pipeline:
    def __init__(
        self,
        entries: list[Entry],
        bundle: Bundle,
        backend: Backend,
        metadata: Metadata | None,
        study_dates: tuple[date, date] | None,
    ) -> None:
        self._metadata, self._study_dates = metadata, study_dates
        resources = ray.cluster_resources()
        cpus, gpus = int(resources["CPU"]), int(resources.get("GPU", 0))
        most = min(cpus, gpus * _ACTORS_A_GPU) if gpus else cpus
        count = min(most, math.ceil(len(entries) / _FILES_WORTH_AN_ACTOR))
        actor = _ScoringWorker.options(num_gpus=1 / math.ceil(count / gpus) if gpus else 0)
        self._actors = [actor.remote(bundle.folder, bundle.id, backend) for _ in range(count)]
        self._window = cpus * _CHUNKS_IN_FLIGHT_A_CPU
        size = min(_CHUNK_FILES, math.ceil(len(entries) / self._window))
        self._waiting = deque(_Chunk(entries[n : n + size]) for n in range(0, len(entries), size))
        self._reading: dict[Any, tuple[_Chunk, Any]] = {}
        self._scoring: dict[Any, tuple[Any, list[Row]]] = {}

    def __iter__(self) -> Iterator[tuple[int, list[Row]]]:
        """Yields how many files are newly done, and their rows; nothing, often, while it waits."""
        while self._waiting or self._reading or self._scoring:
            while self._waiting and len(self._reading) + len(self._scoring) < self._window:
                chunk = self._waiting.popleft()
                rows, films = _read_files.remote(chunk.entries, self._study_dates)
                self._reading[rows] = chunk, films
            ready, _ = ray.wait([*self._scoring, *self._reading], timeout=_WAKE_SECONDS)
            try:
                if not ready:
                    yield 0, []
                elif ready[0] in self._reading:
                    yield self._after_reading(ready[0])
                else:
                    yield self._after_scoring(ready[0])
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                if isinstance(cause, BatchageError):
                    raise cause from None
                raise BatchageError(
                    f"A worker failed ({type(cause).__name__}: {str(cause)[:300]}). "
                    "Finished rows are kept; run again to go on."
                ) from None

    def _after_reading(self, result: Any) -> tuple[int, list[Row]]:
        chunk, films = self._reading.pop(result)
        try:
            rows: list[Row] = ray.get(result)
        except (WorkerCrashedError, OutOfMemoryError) as error:
            rows = self._after_crash(chunk, error)
            if not rows:
                return 0, []
        for row in rows:
            if self._metadata and (facts := self._metadata.lookup(row)):
                row |= facts.columns()
        unscored = [row for row in rows if "status" not in row]
        if unscored:
            queued = [actor for actor, _ in self._scoring.values()]
            actor = min(self._actors, key=queued.count)
            sexes = [row.get("sex") for row in unscored]
            shapes = [(row["image_height"], row["image_width"]) for row in unscored]
            self._scoring[actor.score.remote(films, sexes, shapes)] = actor, unscored
        return len(chunk.entries) - len(unscored), [row for row in rows if "status" in row]

    def _after_crash(self, chunk: _Chunk, error: Exception) -> list[Row]:
        """Read each file alone, so that the one at fault costs its own row only."""
        if len(chunk.entries) > 1 or chunk.crashes + 1 < _TRIES_ALONE:
            self._waiting.extendleft(_Chunk([e], chunk.crashes + 1) for e in chunk.entries)
            return []
        fault = NotScored("decoder_crashed", "Reading the file crashed or hung, again and again.")
        if isinstance(error, OutOfMemoryError):  # the machine's state, which may pass
            fault = NotScored("io_error", "There was not enough memory to read the file.")
        return [chunk.entries[0].columns() | fault.columns()]

    def _after_scoring(self, result: Any) -> tuple[int, list[Row]]:
        _, rows = self._scoring.pop(result)
        for row, columns in zip(rows, ray.get(result), strict=True):
            row |= columns | {"flags": row["flags"] + columns.get("flags", [])}
        return len(rows), rows
