"""Time and driver memory from 10,000 to 100,000 files, and the cost of a rerun. Linux only.

One file in 500 is a hand; the others are CT headers, as most of a real archive is.

    python -m benchmarks.many_files
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pydicom.uid import CTImageStorage

from batchage.demo.composites import COMPOSITES
from batchage.demo.export import radiograph, to_bytes

# The driver's own peak, without Ray's processes.
RUN = """
import atexit
from batchage.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
main()
"""


def write_archive(folder: Path, count: int) -> Path:
    hand = to_bytes(radiograph(COMPOSITES[1].film(), "hand", "F", 120))
    dataset = radiograph(np.zeros((4, 4), np.uint8), "slice", "F", 120)
    dataset.Modality, dataset.SOPClassUID = "CT", CTImageStorage
    template, uid = to_bytes(dataset), dataset.SOPInstanceUID.encode()
    for n in range(count):
        series = folder / f"study-{n // 100:06d}"
        series.mkdir(parents=True, exist_ok=True)
        content = template.replace(uid, uid[:-7] + b"%07d" % n) if n % 500 else hand
        (series / f"IM{n:07d}").write_bytes(content)
    return folder


def run(archive: Path) -> tuple[float, int]:
    """Seconds, and the driver's peak memory in bytes."""
    started = time.perf_counter()
    command = [sys.executable, "-c", RUN, "run", archive, "-o", f"{archive}-results"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - started, 1024 * int(output.split()[-1])


def bare_walk(folder: str | Path) -> float:
    started = time.perf_counter()
    for child in os.scandir(folder):
        bare_walk(child.path) if child.is_dir() else child.stat()
    return time.perf_counter() - started


def main(base: Path) -> None:
    archives = {n: write_archive(base / str(n), n) for n in (1, 10_000, 100_000)}
    first = {n: run(archive) for n, archive in archives.items()}
    for n, (seconds, memory) in first.items():
        print(f"{n:7,} files: {seconds:5.1f} s, driver {memory / 1e6:.0f} MB")
    growth = (first[100_000][0] - first[1][0]) / (first[10_000][0] - first[1][0])
    print(f"Ten times the files take {growth:.1f}x as long, past start-up")
    print(f"The driver grows by {(first[100_000][1] - first[10_000][1]) / 90_000:.0f} B a file")
    start_up, rerun = (min(run(archives[n])[0] for _ in range(3)) for n in (1, 100_000))
    walk = min(bare_walk(archives[100_000]) for _ in range(3))
    print(f"Rerun {rerun:.2f} s, of which start-up {start_up:.2f} s; bare walk {walk:.2f} s")
    print(f"Past start-up the rerun takes {(rerun - start_up) / walk:.1f}x the bare walk")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
