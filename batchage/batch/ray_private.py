"""A Ray of one run's own, which talks to nothing outside this machine and leaves nothing behind.

It lives in a private folder, in which the run holds a lock that the kernel frees when the run dies.
A guard process waits for that lock, and then clears up. If it was killed too, the next run does so.
"""

import fcntl
import logging
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from batchage.archive.bucket_login import login_files
from batchage.cores import worker_variables
from batchage.errors import BatchageError

_OBJECT_STORE_BYTES_A_CPU = 96 * 2**20
_PREFIX, _LOCK = "ba-", "batchage.lock"
_LONGEST_ROOT = 21  # Ray's socket paths lie below it, and Unix allows those 103 bytes


def can_be_private() -> bool:
    """Return False once Ray is imported, which is when it reads its settings for the network."""
    return "ray" not in sys.modules


@contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[None]:
    """Run Ray with this many CPUs and GPUs during the block. Import Ray only inside it."""
    if not can_be_private():
        raise BatchageError("This program has imported Ray, so a run cannot start one of its own.")
    with _private_folder() as home, environment(_private_settings(home)):
        # Without this file, Ray's usage reporter would query cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        import ray

        try:
            _start(cpus, gpus, home / "r")  # Ray opens the folder that it is given to everyone
            yield
        finally:
            ray.shutdown()


def _start(cpus: int, gpus: int, folder: Path) -> None:
    import ray
    from ray._private import node, utils

    # `ray.init` has no switch for the autoscaler, the log forwarder, the usage reporter, or the
    # metrics and job servers of ray[default]. A run needs none, and they are half of Ray's start.
    starters = ("start_monitor", "start_log_monitor", "start_api_server")
    stand_ins: list[tuple[object, str, object]] = [
        *((node.Node, name, lambda *_, **__: None) for name in starters),
        (utils, "get_dashboard_dependency_error", ImportError),
    ]
    try:
        with ExitStack() as undo:
            for owner, name, stand_in in stand_ins:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, stand_in)
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                object_store_memory=(cpus + 1) * _OBJECT_STORE_BYTES_A_CPU,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(folder),
            )
    except Exception as error:  # Ray raises the base class when its start takes too long
        raise BatchageError(f"Ray did not start: {error!s:.300}") from None


def _private_settings(home: Path) -> dict[str, str]:
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
        # Other users of this machine can reach loopback ports, and Ray runs what it is sent.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # or a busy machine would starve readers past their limit
        # Nobody reads these reports, and idle processes would keep waking up to write them.
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_event_stats": "0",
        "HOME": str(home),
        "SPT_NOENV": "1",  # or a worker's title overwrites the HOME by which leftovers are found
        # What the workers would otherwise look for under the real home.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
        **login_files(),
        **worker_variables(),
    }


@contextmanager
def environment(settings: dict[str, str]) -> Iterator[None]:
    """Set these environment variables during the block, and then put back all as they were."""
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def _private_folder() -> Iterator[Path]:
    """Processes that have it as their HOME are killed when it is removed."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_root()))
    with (folder / "new").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "new").rename(folder / _LOCK)  # no other run may find it unlocked
        guard = subprocess.Popen(
            [sys.executable, "-ES", "-m", __name__, folder],
            cwd=Path(__file__).parents[2],  # where -m finds batchage
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            yield folder
        finally:
            _remove(folder)
            guard.kill()
            guard.wait()


def clear_leftovers() -> None:
    """Remove what this user's killed runs have left. Those that still run are not touched."""
    for folder in _root().glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and not folder.is_symlink():
                _remove_once_free(folder, fcntl.LOCK_NB)


def _root() -> Path:
    return Path(root if len(root := tempfile.gettempdir()) <= _LONGEST_ROOT else "/tmp")


def _remove_once_free(folder: Path, flags: int = 0) -> None:
    with (folder / _LOCK).open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | flags)
        _remove(folder)


def _remove(folder: Path) -> None:
    """Ray's agents would otherwise live on for a minute. Only Linux lets them be found."""
    home = b"HOME=" + bytes(folder)
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if home in (process / "environ").read_bytes().split(b"\0"):
                os.kill(int(process.name), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":  # the guard
    _remove_once_free(Path(sys.argv[1]))
