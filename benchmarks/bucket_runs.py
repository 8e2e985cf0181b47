"""A mixed archive from an S3 server that answers 30 ms late, beside the same from disk.

    python -m benchmarks bucket_runs [--files 1000] [--delay-ms 30] [--repeats 3] [--workers N]

Of the files, 6% are hands and 14% other radiographs, of 6 MB each; the rest are CT slices of
0.5 MB. The server is SeaweedFS, whose `weed` must be on PATH. It runs in a network namespace with
only loopback, so be root or put `unshare -rn` before the command. It shares the machine with the
run, which therefore gets half of the cores. The median counts. Use an idle machine.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import polars as pl
from pydicom.uid import CTImageStorage

from batchage.cores import usable_cpus
from batchage.demo.export import radiograph, to_bytes
from batchage.hand.composites import COMPOSITES
from benchmarks.support import CHECKOUT, processor, table
from benchmarks.support.films import stored_as, twelve_bits
from tests.batch import bucket_server
from tests.pacs.servers import own_network

HANDS, OTHER_RADIOGRAPHS = 0.06, 0.14


def mixed_archive(count: int) -> dict[str, bytes]:
    dice = np.random.default_rng(0)
    hands = [stored_as("uncompressed", twelve_bits(c.film()), c.sex, c.name) for c in COMPOSITES]
    blotches = cv2.resize(np.random.default_rng(2).integers(0, 256, (8, 6), np.uint8), (300, 400))
    other = stored_as("uncompressed", twelve_bits(blotches), name="other")
    ct = radiograph(dice.integers(0, 256, (512, 512)), "ct", "F", 120)
    ct.Modality, ct.SOPClassUID = "CT", CTImageStorage
    films, other_film, ct_slice = [*map(to_bytes, hands)], to_bytes(other), to_bytes(ct)
    files = {}
    for n, rank in enumerate(dice.permutation(count) / count):
        non_hand = other_film if rank < HANDS + OTHER_RADIOGRAPHS else ct_slice
        files[f"export/{n // 20}/IM{n}"] = films[n % len(films)] if rank < HANDS else non_hand
    return files


def timed(archive: str, results: Path, workers: int, env: dict[str, str]) -> tuple[float, float]:
    """Return a run's seconds on the clock and on the processor."""
    command = [sys.executable, "-m", "batchage", "run", archive, "-o", str(results)]
    began, used = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(
        [*command, f"--workers={workers}"], cwd=CHECKOUT, env=env, check=True, capture_output=True
    )
    return time.monotonic() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def outcomes(results: Path) -> pl.DataFrame:
    rows = pl.read_parquet(results / "*.parquet", columns=["path", "reason", "pixel_hash"])
    return rows.with_columns(pl.col("path").str.extract("(export/.*)")).sort("path")


def main() -> None:
    parser = argparse.ArgumentParser()
    defaults = {"files": 1000, "delay-ms": 30, "repeats": 3, "workers": max(1, usable_cpus() // 2)}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if not bucket_server.WEED:
        sys.exit("This needs `weed` on PATH, from conda-forge's seaweedfs.")
    files = mixed_archive(options.files)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as name,
        own_network(),
        bucket_server.serving(scratch := Path(name)) as relay,
    ):
        for key, content in files.items():
            (scratch / key).parent.mkdir(parents=True, exist_ok=True)
            (scratch / key).write_bytes(content)
        bucket_server.put(files)
        os.sync()
        env = bucket_server.environment(relay.endpoint, scratch)
        archives = {"Disk": f"{scratch}/export", "Bucket": "s3://films/export"}
        timed(f"{scratch}/export/0", scratch / "warm-up", 1, env)  # compiles the engines
        times = []
        for n in range(options.repeats):
            relay.reset()
            relay.delay = options.delay_ms / 1000
            folders = {where: scratch / f"{where}-{n}" for where in archives}
            times.append([timed(archives[w], folders[w], options.workers, env) for w in archives])
            assert outcomes(folders["Disk"]).equals(outcomes(folders["Bucket"]))
            # Or searching the other radiographs would slow both runs, and flatter the bucket.
            assert not outcomes(folders["Disk"]).filter(reason="no_hand")["pixel_hash"].count()
    disk, bucket = np.median(times, axis=0)
    rows = {"Disk": disk, "Bucket": bucket, "Ratio": bucket / disk}
    print(f"{len(files):,} files, {options.workers} worker(s), on {processor()}\n")
    cells = ([where, *(f"{value:.2f}" for value in row)] for where, row in rows.items())
    print(table(["", "Seconds", "Seconds on the processor"], cells))
    stored = sum(map(len, files.values()))
    print(f"\n{len(relay.requests):,} requests fetched {relay.sent / stored:.0%} of the bytes.")


if __name__ == "__main__":
    main()
