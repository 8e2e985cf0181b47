"""What the driver and its workers tell each other, whichever way the workers were started."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

from batchage.archive.entry import Entry
from batchage.backends.select import Backend
from batchage.standards.standard import BUILT_IN, NamedStandard


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """What holds for every file of a run."""

    roots: list[Path]
    model_id: str
    backend: str  # as asked for; each machine makes its own choice
    standard: NamedStandard = BUILT_IN
    study_dates: tuple[date, date] | None = None
    sex_of: Callable[[dict[str, Any]], str | None] | None = None


class Depth(Enum):
    """How far a file is taken."""

    HEADERS = auto()
    PIXELS = auto()
    SCORES = auto()


@dataclass(frozen=True)
class Chunk:
    entries: list[Entry]
    depth: Depth = Depth.SCORES
    seconds: float = 1.0  # after these the worker hands back what it has not begun
    crashes: int = 0


@dataclass
class Worked:
    """A row without a status is a radiograph that was not scored: by request, or by a crash."""

    taken: int = 0  # from the start of the chunk; those outside the study dates have no row
    rows: list[dict[str, Any]] = field(default_factory=list)
    # Files that are not as they were listed, with the size that the worker finds, if any.
    unlike_listed: list[tuple[Entry, int | None]] = field(default_factory=list)
    new_backend: Backend | None = None  # if the worker had to give up the one that it named


@dataclass(frozen=True)
class Failed:
    message: str


class Lost(Enum):
    """Why a worker is gone."""

    CRASH = auto()
    MEMORY = auto()
    FROZEN = auto()
    NODE = auto()


Reply = Backend | Worked | Failed | Lost


class WorkerHandle(Protocol):
    """The driver's end of one worker. When that is lost, a new one starts under the same handle."""

    node: str | None  # its name in a cluster
    on_gpu: bool  # it may have engines to build, and a scorer to wait for

    def send(self, chunk: Chunk) -> None:
        """Never waits for the worker."""

    def restart(self) -> None:
        """Kill the worker and start another. Nothing more is heard from the old one."""


class Pool(Protocol):
    @property
    def workers(self) -> Sequence[WorkerHandle]: ...

    def replies(self, seconds: float) -> Iterator[tuple[WorkerHandle, Reply]]:
        """Each worker first names its `Backend`, and then answers each chunk."""
