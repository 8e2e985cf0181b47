"""The cores that a run may use here, and keeping each worker to one of them."""

import os
import subprocess
import sys
from pathlib import Path

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "POLARS_MAX_THREADS"), "1"
)
# glibc then keeps the memory of one film for the next, in huge pages, whichever thread fetched it.
_MALLOC = {"mmap_threshold": 32 * 2**20, "trim_threshold": 64 * 2**20, "hugetlb": 1, "arena_max": 1}


def worker_variables() -> dict[str, str]:
    """Return what a worker's environment adds to this process's. The user's own tunables win."""
    tunables = [f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()]
    tunables += filter(None, [os.environ.get("GLIBC_TUNABLES")])
    return ONE_THREAD | {"GLIBC_TUNABLES": ":".join(tunables)}


def usable_cpus() -> int:
    """Return the number of cores within the affinity mask and a container's quota."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return count
    return max(1, min(count, quota // period))


def start_worker(code: str, pipe: int) -> subprocess.Popen[bytes]:
    """Run Python `code` in a silent child with one thread, and give it the descriptor `pipe`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", code, str(pipe)],
        env=os.environ | worker_variables() | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        pass_fds=[pipe],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,  # codecs may quote a file there
        process_group=0,  # Ctrl-C is for the parent, which stops in good order
    )
