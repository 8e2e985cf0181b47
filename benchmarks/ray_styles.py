"""batchage's tasks and actors beside Ray Data, doing the same work. Needs `pip install pandas`.

python -m benchmarks.ray_styles [FILMS]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from batchage.archive.walk import walk
from batchage.backends.bundle import load_bundle
from batchage.backends.select import choose_backend
from batchage.batch.local_ray import local_ray
from batchage.batch.workers import ScoringWorker, read_files
from benchmarks.archives import seconds_of, write_full_size

CPUS = os.cpu_count()


def with_actors(entries, bundle, backend):
    from batchage.batch.pipeline import Pipeline

    return sum(len(rows) for _, rows in Pipeline(entries, bundle, backend, None, None))


def with_ray_data(entries, bundle, backend):
    import ray

    folder, model = bundle.folder, bundle.id

    def read(batch):
        rows, films = read_files([entries[n] for n in batch["id"]], None)
        return {"film": np.stack(films), "sex": np.array([row["sex"] for row in rows])}

    class Score:
        def __init__(self):
            self.worker = ScoringWorker(folder, model, backend)

        def __call__(self, batch):
            films = list(batch["film"])
            rows = self.worker.score(films, list(batch["sex"]), [film.shape for film in films])
            return {"age": np.array([row["bone_age_years"] for row in rows])}

    files = ray.data.range(len(entries), override_num_blocks=len(entries) // 16)
    pool = ray.data.ActorPoolStrategy(size=CPUS)
    scored = files.map_batches(read, batch_size=16).map_batches(
        Score, batch_size=16, compute=pool, num_cpus=0
    )
    return len(scored.take_all())


def measure(style, archive):
    entries = list(walk([archive]))
    with local_ray(CPUS, 0):
        started = time.perf_counter()
        assert globals()[style](entries, load_bundle(), choose_backend("cpu")) == len(entries)
        (archive.parent / style).write_text(str(time.perf_counter() - started))


if __name__ == "__main__":
    if len(sys.argv) == 3:  # each style gets a process, and a Ray, of its own
        measure(sys.argv[1], Path(sys.argv[2]))
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        export = write_full_size(Path(scratch, "export"), int(sys.argv[1]) if sys.argv[1:] else 320)
        taken = {}
        for style in ("with_actors", "with_ray_data"):
            seconds_of("-m", "benchmarks.ray_styles", style, export)
            taken[style] = float(Path(scratch, style).read_text())
            print(f"{style}: {taken[style]:.1f} s, {taken[style] / taken['with_actors']:.2f}x")
