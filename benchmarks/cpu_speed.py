"""`batchage run` beside a plain pydicom and eager PyTorch loop, on full-size DICOM.

python -m benchmarks.cpu_speed [FILMS]
"""

import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.archives import seconds_of, write_full_size

FEW = 48  # enough to start every worker on two cores


def main(base: Path, many: int) -> None:
    seconds: dict[str, list[float]] = {"plain loop": [], "batchage run": []}
    for count in (FEW, many):
        archive = write_full_size(base / f"export-{count}", count)
        run = ["-m", "batchage", "run", archive, "-o", base / str(count), "--backend", "cpu"]
        seconds["batchage run"].append(seconds_of(*run))
        seconds["plain loop"].append(
            seconds_of("-m", "benchmarks.plain_loop", archive, base / "csv")
        )
    rates = {}
    for name, (short, long) in seconds.items():
        rates[name] = (many - FEW) / (long - short)
        start_up = short - FEW / rates[name]
        print(
            f"{name:13} {rates[name]:5.1f} films/s, start-up {start_up:.1f} s, whole {long:.1f} s"
        )
    print(f"Past start-up: {rates['batchage run'] / rates['plain loop']:.1f}x")
    print(
        f"Whole run of {many} films: {seconds['plain loop'][1] / seconds['batchage run'][1]:.1f}x"
    )
    both = pl.read_parquet(base / f"{many}/*.parquet").join(pl.read_csv(base / "csv"), on="path")
    difference = (both["bone_age_years"] - both["plain_age"]).abs()
    print(f"Ages of {difference.count()} films differ by {difference.mean():.3f} y on average")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 500)
