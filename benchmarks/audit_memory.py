"""Peak memory and CPU time of an audit of many rows, all of them new.

python -m benchmarks.audit_memory [ROWS]
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_ROWS_A_PART = 5000


def write_results(folder: Path, rows: int) -> None:
    """Two years on 25 stations, read in one run: a first night has the longest review list."""
    import numpy as np
    import polars as pl

    from tests.audit.histories import films, run_id, write

    rng = np.random.default_rng(0)
    for part in range(rows // _ROWS_A_PART):
        some = films(rng, _ROWS_A_PART, f"ROOM{part % 25}", night=part % 24 * 30)
        write(folder, some.with_columns(run_id=pl.lit(run_id(0))))


def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results")
        # Apart, since a child starts with its parent's peak.
        writer = multiprocessing.Process(target=write_results, args=(results, rows))
        writer.start()
        writer.join()
        command = [sys.executable, "-m", "batchage", "audit", results, "-o", f"{scratch}/audit"]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        raise SystemExit("The audit failed.")
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{rows:,} rows: peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {seconds:.0f} s of CPU")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
