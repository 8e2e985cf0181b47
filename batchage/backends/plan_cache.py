"""Plans: networks that TensorRT or OpenVINO has compiled, kept for every run of one user."""

import fcntl
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from batchage.errors import BatchageError
from batchage.files import UNFINISHED_SUFFIX, atomic_write

Loaded = TypeVar("Loaded")

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MOST_KEPT = 16  # of a family; the CPU engine has six for a model
_SECONDS_TO_WRITE = 600


def cache_folder() -> Path:
    """Return the folder of this user's plans, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "batchage")


def plan_path(key: str) -> Path:
    """Return the file of the plan with this key."""
    return cache_folder() / f"{key}.plan"


def cached_keys() -> list[str]:
    """Return the keys of all plans in the cache, usable or not."""
    return sorted(path.stem for path in cache_folder().glob("*.plan"))


def read_plan(key: str) -> bytes | None:
    """Return a plan if it is intact and no one else could have written it: it is machine code."""
    try:
        with plan_path(key).open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            checksum, plan = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return plan if checksum == _checksum(key, plan) else None


def load_or_build(key: str, build: Callable[[], bytes], load: Callable[[bytes], Loaded]) -> Loaded:
    """Return what `load` makes of the cached plan, or else of one that is built and cached now.

    `load` raises BatchageError for a plan that it cannot use; a cached one is then rebuilt.
    """
    if (cached := read_plan(key)) is not None:  # without the lock, so that workers load at once
        with suppress(BatchageError):
            return load(cached)
    with _one_at_a_time(key):
        if (plan := read_plan(key)) and plan != cached:  # another has built it meanwhile
            with suppress(BatchageError):
                return load(plan)
        plan = build()
        loaded = load(plan)
        with suppress(OSError):  # without a cache, the next start only takes longer
            _write(key, plan)
        return loaded


def ensure_cached(key: str, build: Callable[[], bytes], *, force: bool = False) -> bool:
    """Build and cache a plan unless it is there already. Return whether it was built."""
    with _one_at_a_time(key):
        if not force and read_plan(key) is not None:
            return False
        plan = build()
        try:
            _write(key, plan)
        except OSError as error:
            raise BatchageError(
                f"Cannot save plans in {cache_folder()}: {error.strerror}. "
                "Point XDG_CACHE_HOME at a folder that you can write to."
            ) from None
        return True


def keep_recent(key: str, plan: bytes, family: str) -> None:
    """Save a plan that is quick to make, and drop the oldest whose keys start with `family`."""
    if not cache_folder().is_absolute():  # this user has no home folder
        return
    with suppress(OSError):
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        _write(key, plan)
        for old in sorted(cache_folder().glob(f"{family}*"), key=os.path.getmtime)[:-_MOST_KEPT]:
            old.unlink()
        for unfinished in cache_folder().glob(f".*{UNFINISHED_SUFFIX}"):  # of a killed worker
            if time.time() - unfinished.stat().st_mtime > _SECONDS_TO_WRITE:
                unfinished.unlink()


def _write(key: str, plan: bytes) -> None:
    with atomic_write(plan_path(key)) as file:
        file.write(_checksum(key, plan))
        file.write(plan)


def _checksum(key: str, plan: bytes) -> bytes:
    """Covers the key too, so that a renamed plan cannot pass for another model's."""
    return hashlib.sha256(key.encode() + plan).digest()


@contextmanager
def _one_at_a_time(key: str) -> Iterator[None]:
    """The system drops the lock of a process that dies, so a killed builder blocks no one."""
    with ExitStack() as stack:
        with suppress(OSError):  # writes are atomic, so going without only repeats work
            cache_folder().mkdir(0o700, parents=True, exist_ok=True)
            lock = os.open(cache_folder() / f"{key}.lock", os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
