"""Archives and timing shared by the benchmarks."""

import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np

from batchage.demo.composites import COMPOSITES
from batchage.demo.export import radiograph, to_bytes


def write_full_size(folder: Path, count: int) -> Path:
    """Uncompressed 12-bit hands of 1560 x 2000 pixels, each with its own UIDs."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    films = [cv2.resize(c.film(), (1560, 2000), interpolation=cv2.INTER_CUBIC) for c in COMPOSITES]
    films = [cv2.add(film, rng.integers(0, 5, film.shape, np.uint8)) for film in films]
    for n in range(count):
        dataset = radiograph(films[n % len(films)], str(n), COMPOSITES[n % len(films)].sex, 120)
        (folder / f"{n:05d}.dcm").write_bytes(to_bytes(dataset))
    return folder


def seconds_of(*arguments: object) -> float:
    """Wall time of a new Python process, imports included."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started
