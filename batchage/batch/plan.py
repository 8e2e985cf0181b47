"""List the archive, compare it with the stored rows, and decide which files to read."""

import hashlib
import pickle
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import TypeAdapter, ValidationError

from batchage.archive.buckets import Prefix
from batchage.archive.entry import Entry
from batchage.archive.paths import spelled
from batchage.archive.walk import Root, find_entries, still_match, walk
from batchage.arrays import Array
from batchage.batch.facts import FOR_CORRECTIONS, Corrections, GivenFacts
from batchage.batch.options import RunOptions
from batchage.errors import BatchageError
from batchage.reasons import TRANSIENT
from batchage.results.folder import CONTAINERS
from batchage.results.identity import FILE_NAME, is_displaced
from batchage.results.migrations import is_migrated, latest_rows
from batchage.results.parts import Parts
from batchage.results.store import require_same_method
from batchage.standards.standard import NamedStandard, digest_of

# Files are looked up among the stored rows in blocks, and workers must not wait long for one.
_FILES_A_BLOCK, _SECONDS_A_BLOCK = 4096, 0.2
_OF_THE_FILE = ("file_size", "file_stamp", "file_ctime", "file_inode")
_FOR_VERDICTS = (
    *_OF_THE_FILE, "file_sample", "status", "reason", "read_again", "model", "standard", "run_id",
    "processed_at", "metadata",
)  # fmt: skip

# For the hash of a zip's or tar's path: its size, stamp and ctime; its members' count and sum.
_Containers = dict[str, tuple[int, int, int, int, int]]


class Verdict(int, Enum):
    """What a run does about a listed file."""

    KEEP_FILM = auto()
    KEEP_SKIPPED = auto()
    KEEP_ERROR = auto()
    NEW = auto()
    CHANGED = auto()
    RETRY = auto()
    RETRY_SCORING = auto()
    OTHER_METHOD = auto()  # another model, or other tables


_KEEP = (Verdict.KEEP_FILM, Verdict.KEEP_SKIPPED, Verdict.KEEP_ERROR)
_RETRY = (Verdict.RETRY, Verdict.RETRY_SCORING)


class Backlog:
    """The files that a run has yet to read, packed, since there may be millions.

    One thread may add files while another takes them.
    """

    def __init__(self) -> None:
        self.added = 0
        self.complete = False  # set it when no more will be added
        self._taken = 0
        self._packed: deque[bytes] = deque()
        self._unpacked: deque[Entry] = deque()

    def __len__(self) -> int:
        return self.added - self._taken

    def __add__(self, other: "Backlog") -> "Backlog":
        """A complete copy of both, before any file has been taken from either."""
        both = Backlog()
        both._packed, both.added = self._packed + other._packed, self.added + other.added
        both.complete = True
        return both

    def blocks(self) -> Iterator[list[Entry]]:
        """Yield the files as they were added, before any has been taken."""
        return map(_unpack, self._packed)

    def add(self, entries: Sequence[Entry]) -> None:
        """Put files at the end."""
        if entries:
            self._packed.append(zlib.compress(pickle.dumps(list(map(tuple, entries))), 1))
            self.added += len(entries)

    def take(self, count: int) -> list[Entry]:
        """Return the next `count` files, which must have been added."""
        while len(self._unpacked) < count:
            self._unpacked.extend(_unpack(self._packed.popleft()))
        self._taken += count
        return [self._unpacked.popleft() for _ in range(count)]


def _unpack(block: bytes) -> list[Entry]:
    return list(map(Entry._make, pickle.loads(zlib.decompress(block))))


class StoredRows:
    """The rows from before this run, in columns, since there may be millions."""

    def __init__(
        self,
        parts: Parts,
        options: RunOptions,
        model: str,
        standard: NamedStandard,
        also: Sequence[str] = (),
    ) -> None:
        """`also` names the columns on which a sheet is matched."""
        for_facts = FOR_CORRECTIONS if options.metadata or options.sex else ()
        rows = latest_rows(parts.read([*_FOR_VERDICTS, *for_facts, *also]))
        self.standard = require_same_method(parts.folder, rows, model, standard, options.overwrite)
        foreign = is_foreign(model, standard.id)
        self.has_foreign_rows: bool = rows.select(foreign.any()).item()
        self.rows = rows.with_columns(rows["path"].rechunk())
        self.restamped: list[
            pl.DataFrame
        ] = []  # files that are the same, with a new ctime or inode
        self._verdicts = rows.select(_verdict(options, foreign)).to_series().to_numpy()
        self._files = rows.select(pl.col(_OF_THE_FILE).fill_null(-1)).to_numpy()
        self._met, self._kept, self._changed = np.zeros((3, rows.height), bool)

        hashes = rows["path"].hash().to_numpy()
        self._by_hash = hashes.argsort()
        self._hashes = hashes[self._by_hash]
        is_member = pl.col("path").str.contains("!", literal=True)
        members = rows.select("path").with_row_index().filter(is_member)
        self._members = members.filter(~is_displaced()).sort("path")

    def has(self, paths: list[str]) -> list[bool]:
        """Return whether each path has a row."""
        return (self._numbers(paths) >= 0).tolist()

    def meet(self, entries: list[Entry]) -> list[Verdict]:
        """Return the verdict on each of these files, which the listing has found."""
        if self.rows.is_empty() or not entries:
            return [Verdict.NEW] * len(entries)
        numbers = self._numbers([entry.path for entry in entries])
        known, verdicts = numbers >= 0, self._verdicts[numbers]
        changed = known & self._are_other_files(entries, numbers)
        verdicts[changed & ~np.isin(verdicts, _RETRY)] = Verdict.CHANGED
        verdicts[~known] = Verdict.NEW
        self._met[numbers[known]] = True
        self._changed[numbers[changed]] = True
        self._kept[numbers[np.isin(verdicts, _KEEP)]] = True
        return list(map(Verdict, verdicts.tolist()))

    def keep_members(self, container: str, count: int, checksum: int) -> bool:
        """Keep a container's rows, if they are just those of its listing and none needs reading.

        `checksum` is the sum of the members' sizes and stamps.
        """
        paths = self._members["path"]
        first, end = (paths.search_sorted(container + sign, "left") for sign in ("!", '"'))
        numbers = self._members["index"][first:end].to_numpy()
        found = (len(numbers), self._files[numbers, :2].sum())
        if found != (count, checksum) or not np.isin(self._verdicts[numbers], _KEEP).all():
            return False
        self._met[numbers] = self._kept[numbers] = True
        return True

    def unmet_folders(self, root: str) -> list[str]:
        """Return the paths in `root` that once could not be listed, and were not found so now."""
        inside = (pl.col("path") + "/").str.starts_with(f"{root}/")
        rows = self.rows.select("path", "reason").filter(~self._met)
        return rows.filter(inside, reason="unreadable_folder")["path"].to_list()

    def all_met(self) -> bool:
        """Return whether the listing has found every row's file, so that none can have left."""
        return bool(self._met.all())

    def count_kept(self) -> Counter[Verdict]:
        """Return how many listed files keep their rows, by verdict."""
        counts = np.bincount(self._verdicts[self._kept]).tolist()
        return Counter({Verdict(verdict): n for verdict, n in enumerate(counts) if n})

    def count_stated(self) -> int:
        """Return how many of the kept rows have a sex or age from a sheet or from --sex."""
        return self.rows["metadata"].filter(self._kept).count()

    def for_corrections(self) -> pl.DataFrame:
        """Return the rows that facts bear on: not those whose path may now hold another film."""
        rows = self.rows.with_columns(gone=pl.Series(~self._met), migrated=is_migrated())
        return rows.filter(~self._changed)

    def to_match(self, columns: Sequence[str], listed: Iterable[list[Entry]]) -> pl.DataFrame:
        """Return the rows that a sheet may name, beside the `listed` files that are to be read.

        A file that has changed is known only as it now is, and by its path one that has moved too.
        """
        outdated = self._changed | self.rows["withdrawn"].eq_missing("misfiled").to_numpy()
        if "path" not in columns:
            return self.rows.select(columns).filter(~outdated)
        stored = self.rows.select("path", "file_size", "file_stamp")
        new = (pl.DataFrame([e.columns() for e in block], stored.schema) for block in listed)
        likeness = pl.struct(FILE_NAME, "file_size", "file_stamp").hash()
        found = pl.concat([stored.filter(self._met), *new]).select(likeness).to_series()
        moved = stored.select(likeness.is_in(found.implode())).to_series().to_numpy() & ~self._met
        return self.rows.select(columns).filter(~moved & ~outdated)

    def give_up(self, paths: list[str]) -> list[str]:
        """Return those of the paths whose rows were to be kept, and have them read after all."""
        numbers = self._numbers(paths)
        kept = self._kept[numbers]
        self._kept[numbers] = False
        return list(compress(paths, kept))

    def _are_other_files(self, entries: list[Entry], numbers: Array) -> Array:
        """By size and time; and where two files may have swapped names, by a sample."""
        now = np.array([(e.size, e.stamp, e.ctime, e.inode) for e in entries], np.int64)
        size, stamp, ctime, inode = (now != self._files[numbers]).T
        other, same_stamp = size | stamp, (numbers >= 0) & ~(size | stamp)
        recorded = self._files[numbers, 2] >= 0
        if (unrecorded := same_stamp & ~recorded).any():
            other |= unrecorded & (now[:, 2] > self._read_at[numbers]) & self._has_twin[numbers]
        doubtful = same_stamp & recorded & ctime
        if (same_stamp & recorded & inode).any():  # a remount changes inodes, and swaps nothing
            doubtful |= same_stamp & recorded & inode & self._has_twin[numbers]
        if len(places := np.flatnonzero(doubtful)):
            samples = self.rows["file_sample"].gather(numbers[places]).to_list()
            sampled = still_match([entries[n] for n in places], samples)
            # A fault that the listing has just met again needs no sample.
            other[places] = ~np.array(sampled) & [not entries[n].fault for n in places]
            same = [entries[n].columns() for n in places[~other[places]]]
            self.restamped.append(
                pl.DataFrame(same, self.rows.select("path", *_OF_THE_FILE).schema)
            )
        return other

    @cached_property
    def _has_twin(self) -> Array:
        twin = pl.struct("file_size", "file_stamp", "file_ctime").hash().is_duplicated()
        return self.rows.select(twin).to_series().to_numpy()

    @cached_property
    def _read_at(self) -> Array:
        return self.rows["processed_at"].dt.epoch("ns").fill_null(0).to_numpy()

    def _numbers(self, paths: list[str]) -> Array:
        """The number of each path's row, or -1."""
        if self.rows.is_empty() or not paths:
            return np.full(len(paths), -1)
        asked = pl.Series(paths, dtype=pl.String)
        places = self._hashes.searchsorted(asked.hash().to_numpy())
        numbers = self._by_hash[places.clip(max=len(self._by_hash) - 1)]
        return np.where((self.rows["path"].gather(numbers) == asked).to_numpy(), numbers, -1)


def is_foreign(model: str, standard: str) -> pl.Expr:
    """Return whether each row was made with another model, or has an age by other tables."""
    digest = pl.col("standard").str.extract("([^-]*)$")
    return (pl.col("model") != model) | (digest != digest_of(standard)).fill_null(False)


def _verdict(options: RunOptions, foreign: pl.Expr) -> pl.Expr:
    """Provided that the row's file is unchanged."""
    reason, is_error = pl.col("reason"), pl.col("status") == "error"
    is_radiograph = pl.col("status").is_in(["ok", "rejected"])
    cases = [
        (reason == "scoring_failed", Verdict.RETRY_SCORING),
        (reason.is_in(list(TRANSIENT)) | (is_error & options.retry), Verdict.RETRY),
        (foreign, Verdict.OTHER_METHOD),
        (
            pl.col("read_again") | (is_migrated() & is_radiograph & options.overwrite),
            Verdict.CHANGED,
        ),
        (is_error, Verdict.KEEP_ERROR),
        (pl.col("status") == "skipped", Verdict.KEEP_SKIPPED),
    ]
    first_that_holds = (pl.when(holds).then(verdict.value) for holds, verdict in cases)
    return pl.coalesce(*first_that_holds, Verdict.KEEP_FILM.value).cast(pl.Int8)


class Plan:
    """Call `list_files` and then `finish`. Meanwhile `pending` grows, and work may begin on it."""

    def __init__(self, roots: list[Root], options: RunOptions, stored: StoredRows) -> None:
        self.pending = Backlog()
        self.kept: Counter[Verdict] = Counter()  # unchanged files
        self.corrections = Corrections()
        self.unreachable = 0  # listed but not to be reached; their rows stay
        self.lacking_their_films = 0  # corrected rows that need their file, which has left
        # Rows of folders and containers that could not be opened, and now give way to their files.
        self.obsolete: list[str] = []
        self.containers = _known_containers(options.output)
        self._roots, self._options, self._stored = roots, options, stored
        self._retries = Backlog()  # last, or under --limit they could keep new files waiting
        self._conflicts = 0
        self._being_listed: Entry | None = None  # the outermost container
        self._members = self._checksum = 0

    @property
    def may_be_refused(self) -> bool:
        """If so, no work may begin before `finish`, since a refused run must change nothing."""
        options = self._options
        conflicts = self._stored.has_foreign_rows and not options.overwrite
        return bool(conflicts or options.metadata or options.sex)

    def list_files(self, check_stop: Callable[[], None]) -> None:
        """Walk the archives, and add the new and changed files to `pending`."""
        block: list[Entry] = []
        places: list[str] = []
        began = time.monotonic()

        def opened(path: str) -> None:
            check_stop()
            places.append(path)
            if (container := self._being_listed) and container.path == path:
                self.containers[_hashed(path)] = (*_state(container), self._members, self._checksum)

        for entry in walk(self._roots, opened, self._is_unchanged):
            block.append(entry)
            if entry.members:
                self._members += 1
                self._checksum += entry.size + entry.stamp
            if len(block) == _FILES_A_BLOCK or time.monotonic() - began > _SECONDS_A_BLOCK:
                check_stop()
                self._sort(block, places)
                began = time.monotonic()
        self._sort(block, places)
        # A bucket's listing names no folders, and has now passed every one that it could list.
        for root in self._roots:
            if isinstance(root, Prefix):
                self.obsolete += self._stored.unmet_folders(spelled(root.url))

    def to_be_read(self) -> Backlog:
        """Return a copy of all that `list_files` has found to read."""
        return self.pending + self._retries

    def finish(self, facts: GivenFacts) -> None:
        """Work out what the facts change in stored rows. Raises if the run must not begin."""
        options, stored = self._options, self._stored
        if options.metadata or options.sex:
            self.corrections = facts.corrections(stored.for_corrections())
        else:
            self.corrections.unlisted = stored.count_stated()
        needed = self.corrections.changes.filter("read_again")["path"].to_list()
        again = [entry._replace(has_row=True) for entry in find_entries(stored.give_up(needed))]
        self.lacking_their_films = len(needed) - len(again)
        for block in (again, *self._retries.blocks()):
            self.pending.add(block)
        self.kept = stored.count_kept()
        if not (self.pending.added or self.kept or self.unreachable):
            raise BatchageError("The archive holds no file. Is it mounted?")
        conflicts = self._conflicts + self.corrections.contradicted
        if conflicts and not options.overwrite:
            raise BatchageError(
                f"{conflicts:,} rows in {options.output} were made with another model, other "
                "tables, or another --sex. Use another results folder, or add --overwrite to "
                "replace those rows."
            )
        self.pending.complete = True

    def _is_unchanged(self, container: Entry) -> bool:
        known = self.containers.get(_hashed(container.path))
        is_same = known and known[:3] == _state(container)
        if known and is_same and self._stored.keep_members(container.path, *known[3:]):
            return True
        self._being_listed, self._members, self._checksum = container, 0, 0
        return False

    def _sort(self, entries: list[Entry], places: list[str]) -> None:
        """Empties both lists. `places` are the folders and containers that could be listed."""
        self.obsolete += compress(places, self._stored.has(places))
        pending, retries = [], []
        for entry, verdict in zip(entries, self._stored.meet(entries), strict=True):
            if verdict in _KEEP:
                continue
            if verdict is Verdict.NEW:
                pending.append(entry)
            elif verdict in _RETRY:
                retries.append(entry._replace(failed_scoring=verdict is Verdict.RETRY_SCORING))
            elif entry.fault and entry.fault.reason in TRANSIENT:
                self.unreachable += 1
            else:
                pending.append(entry._replace(has_row=True))
                self._conflicts += verdict is Verdict.OTHER_METHOD
        self.pending.add(pending)
        self._retries.add(retries)
        entries.clear()
        places.clear()


def _state(container: Entry) -> tuple[int, int, int]:
    return container.size, container.stamp, container.ctime


def _known_containers(folder: Path) -> _Containers:
    """Without this record, a run only opens them again."""
    with suppress(OSError, ValidationError):
        return TypeAdapter(_Containers).validate_json((folder / CONTAINERS).read_bytes())
    return {}


def _hashed(path: str) -> str:
    return hashlib.sha256(path.encode()).hexdigest()[:24]
