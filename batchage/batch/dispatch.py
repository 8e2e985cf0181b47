"""Hand files to workers in chunks, and see that a lost worker costs no more than the guilty file.

A worker has one chunk at a time, which bounds memory and tells whose files a crash falls on.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from batchage.archive import limits
from batchage.archive.entry import Entry
from batchage.backends.select import Backend
from batchage.batch.backlog import Backlog
from batchage.batch.messages import Chunk, Depth, Failed, Lost, Pool, Reply, Worked, WorkerHandle
from batchage.batch.reach import Reach
from batchage.errors import BatchageError
from batchage.reasons import NotScored
from batchage.results.rows import Row

_FIRST_CHUNK, _LARGEST_CHUNK = 64, 4096  # files
_CHUNKS_A_SECOND = 100  # with more workers than this, chunks last longer to spare the driver
_CRASHES_TO_BLAME = 3
_FAILED_STARTS = 3
_ENGINE_CRASHES = 5
_WAKE_SECONDS = 0.1
_SPARE_SECONDS = 10.0  # beyond a file's limit, to load engines and score the last batch
_SECONDS_TO_BUILD_ENGINES = 900.0
_PATIENCE_ON_A_GPU = 4  # longer chunks keep its scorer fed, and a scorer may have to restart
# A longer gap in the driver's loop counts as this much, since the whole run may have been paused.
_LONGEST_TICK = 2.0

Done = tuple[int, list[Row]]


class Dispatcher:
    """`limit` counts rows: files outside the study dates get none, and do not use it up."""

    def __init__(
        self,
        pool: Pool,
        files: Backlog,
        reach: Reach,
        depth: Depth,
        limit: int | None,
        announce: Callable[[str], None],
    ) -> None:
        self._pool, self._files, self._reach, self._depth = pool, files, reach, depth
        self._announce = announce
        self._allowed = limit or math.inf  # less the files that are under way
        self._returned: deque[Entry] = deque()
        self._suspects: deque[Chunk] = deque()
        self._idle: list[WorkerHandle] = []
        self._busy: dict[WorkerHandle, Chunk] = {}
        self._due: dict[WorkerHandle, float] = {}  # on `_clock`, for those starting or busy
        self._clock, self._ticked = 0.0, time.monotonic()
        self._backends: dict[WorkerHandle, str] = {}
        self._sizes: dict[WorkerHandle, int] = {}
        self._failed_starts: Counter[WorkerHandle] = Counter()
        self._engine_crashes = 0
        self._has_scored = False

    def __iter__(self) -> Iterator[Done]:
        """Yields how many files are newly done, and their rows; nothing, often, while it waits."""
        while self._expects_files() or self._busy or self._suspects or self._left():
            for worker, reply in self._pool.replies(_WAKE_SECONDS):
                done = self._hear(worker, reply)
                self._hand_out()
                yield done
            for worker in self._overdue():
                worker.restart()
                yield self._hear(worker, Lost.FROZEN)
            self._hand_out()
            yield 0, []

    def _expects_files(self) -> bool:
        return self._allowed > 0 and not self._files.complete

    def _left(self) -> int:
        return len(self._returned) + int(min(len(self._files), self._allowed))

    def _overdue(self) -> list[WorkerHandle]:
        now = time.monotonic()
        if now - self._ticked < _WAKE_SECONDS:
            return []
        self._clock, self._ticked = self._clock + min(now - self._ticked, _LONGEST_TICK), now
        for worker in set(self._pool.workers).difference(self._due, self._idle):  # it is starting
            to_start = _SECONDS_TO_BUILD_ENGINES if worker.on_gpu else limits.MAX_SECONDS_A_FILE
            self._due[worker] = self._clock + to_start + _SPARE_SECONDS
        return [worker for worker, due in self._due.items() if due < self._clock]

    def _hand_out(self) -> None:
        while self._idle and (self._suspects or self._left()):
            worker = self._idle.pop()
            chunk = self._suspects.popleft() if self._suspects else self._chunk_for(worker)
            slowest = max(entry.seconds_allowed for entry in chunk.entries)
            allowed = slowest * (_PATIENCE_ON_A_GPU if worker.on_gpu else 1) + _SPARE_SECONDS
            self._busy[worker], self._due[worker] = chunk, self._clock + chunk.seconds + allowed
            worker.send(chunk)

    def _chunk_for(self, worker: WorkerHandle) -> Chunk:
        """Chunks shrink towards the end, so that all workers finish together.

        Until then a worker takes again all that it handed back. Another could be past those files
        in a compressed tar, and would have to inflate it from its start.
        """
        workers = max(len(self._pool.workers), 1)
        share = math.ceil(self._left() / (2 * workers - 1))
        wanted = max(self._sizes.get(worker, _FIRST_CHUNK), len(self._returned))
        size = min(wanted, share, _LARGEST_CHUNK)
        entries = [self._returned.popleft() for _ in range(min(size, len(self._returned)))]
        fresh = self._files.take(size - len(entries))
        self._allowed -= len(fresh)
        seconds = max(_PATIENCE_ON_A_GPU if worker.on_gpu else 1, workers / _CHUNKS_A_SECOND)
        return Chunk(entries + fresh, self._depth, seconds)

    def _hear(self, worker: WorkerHandle, reply: Reply) -> Done:
        chunk = self._busy.pop(worker, None)
        self._due.pop(worker, None)
        match reply:
            case Failed(message):
                raise BatchageError(f"Node {worker.node}: {message}" if worker.node else message)
            case Backend():
                self._idle.append(worker)
                del self._failed_starts[worker]
                self._note_backend(worker, reply)
            case Worked():
                assert chunk
                self._idle.append(worker)
                if reply.new_backend:
                    self._note_backend(worker, reply.new_backend)
                return self._after_work(worker, chunk, reply)
            case Lost() if chunk:
                return self._after_loss(worker, chunk, reply)
            case Lost():
                self._after_idle_loss(worker, reply)
        return 0, []

    def _note_backend(self, worker: WorkerHandle, backend: Backend) -> None:
        self._backends[worker] = backend.label
        where = f"Node {worker.node}" if worker.node else "This machine"
        self._announce(f"{where}, back end {backend.label}: {backend.why}")

    def _after_work(self, worker: WorkerHandle, chunk: Chunk, worked: Worked) -> Done:
        if not self._reach.trusts(worked, worker.node):
            self._put_back(chunk)
            return 0, []
        self._returned.extendleft(reversed(chunk.entries[worked.taken :]))
        self._allowed += worked.taken - len(worked.rows)
        if not chunk.crashes:
            self._sizes[worker] = 2 * worked.taken
        self._has_scored = self._has_scored or any("confidence" in row for row in worked.rows)
        for row in worked.rows:
            row.setdefault("backend", self._backends[worker])
            if "status" not in row and self._depth is Depth.SCORES:
                row |= self._blame_engines(next(e for e in chunk.entries if e.path == row["path"]))
        return worked.taken, worked.rows

    def _blame_engines(self, entry: Entry) -> Row:
        """A film that has failed before says nothing about the engines."""
        self._engine_crashes += not entry.failed_scoring
        if self._engine_crashes >= _ENGINE_CRASHES and not self._has_scored:
            raise BatchageError(
                "Workers die whenever they score a film. Allow them more memory with fewer "
                "--workers, or try `batchage engines check`."
            )
        return NotScored("scoring_failed", "The worker died while it scored this film.").columns()

    def _after_loss(self, worker: WorkerHandle, chunk: Chunk, cause: Lost) -> Done:
        """Try each file alone, and at last without scoring, to find what is at fault."""
        crashes = chunk.crashes + 1
        if cause is Lost.NODE:
            self._put_back(chunk)
        elif crashes < _CRASHES_TO_BLAME:
            unscored = crashes == _CRASHES_TO_BLAME - 1 and chunk.depth is Depth.SCORES
            alone = replace(chunk, crashes=crashes, depth=Depth.PIXELS if unscored else chunk.depth)
            if len(chunk.entries) == 1:  # first, so that its verdict does not wait for the others
                self._suspects.appendleft(alone)
            else:
                self._suspects.extend(replace(alone, entries=[entry]) for entry in chunk.entries)
        else:
            fault = NotScored(
                "decoder_crashed", "Reading the file crashed or hung, again and again."
            )
            if cause is Lost.MEMORY:  # the machine's state, which may pass
                fault = NotScored("io_error", "There was not enough memory to read the file.")
            [entry] = chunk.entries
            return 1, [entry.columns() | fault.columns() | {"backend": self._backends[worker]}]
        return 0, []

    def _after_idle_loss(self, worker: WorkerHandle, cause: Lost) -> None:
        if worker in self._idle:
            self._idle.remove(worker)
        elif cause is Lost.FROZEN and worker.node:
            self._announce(
                f"Waiting for workers on node {worker.node} to start. Another job may hold its "
                f"{'CPUs or GPUs' if worker.on_gpu else 'CPUs'}."
            )
        elif cause is not Lost.NODE:
            self._failed_starts[worker] += 1
            if self._failed_starts[worker] >= _FAILED_STARTS:
                raise BatchageError(
                    f"Workers{f' on node {worker.node}' if worker.node else ''} die as they start. "
                    "Is there enough memory, and does the archive's storage answer?"
                )

    def _put_back(self, chunk: Chunk) -> None:
        if chunk.crashes:
            self._suspects.append(chunk)
        else:
            self._returned.extendleft(reversed(chunk.entries))
