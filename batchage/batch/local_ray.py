"""A private Ray on this machine that talks to nothing outside it, and leaves nothing behind."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OBJECT_STORE_BYTES_A_CPU = 96 * 2**20
_LONGEST_TEMP_ROOT = 24  # Ray's socket paths lie below it, and Unix allows those 103 bytes


@contextmanager
def local_ray(cpus: int, gpus: int) -> Iterator[None]:
    """Import Ray only inside this block: it reads these settings as it loads."""
    root = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_ROOT else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="ba", dir=root, ignore_cleanup_errors=True) as home,
        _environment(_private_settings(home)),
    ):
        # Without this file, Ray asks cloud metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        import ray

        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                object_store_memory=(cpus + 1) * _OBJECT_STORE_BYTES_A_CPU,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
                _temp_dir=home,
            )
            yield
        finally:
            ray.shutdown()


def _private_settings(home: str) -> dict[str, str]:
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
        # Other users of this machine can reach loopback ports, and Ray runs what it is sent.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # or a busy machine would starve readers past their limit
        "HOME": home,
        # What the workers would otherwise look for under the real home.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "OPENCV_FOR_THREADS_NUM": "1",
    }


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
