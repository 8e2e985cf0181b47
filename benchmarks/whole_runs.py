"""Whole runs of `batchage run` beside release 0.3.1, a plain script, and reading alone.

    python -m benchmarks whole_runs [CASE...] [--repeats 3] [--backend auto] [--syntax NAME]
    python -m benchmarks whole_runs hands --quick

The cases are mixed, mixed-jpeg-2000, mixed-jpeg-ls, mixed-jpeg-lossless, hands, few, few-first,
calls and rerun; by default, all. --scale 0.002 shrinks the archives for a trial, and --data names
the folder of public films. --avx2 keeps the libraries from AVX-512, which many processors lack.

The films are public ones, enlarged to between 2 and 4.5 million pixels of 12 bits. An archive
repeats about a hundred of them as hard links, so it lies in memory. The two releases run whole and
in turn, and the median counts. The script and the limit are timed on a sample, and multiplied out.
--quick runs each release once on the whole archive, and leaves out the sample. Use an idle machine.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import polars as pl
import pydicom
from pydicom.pixels import get_decoder

from batchage.archive.decode import decode
from batchage.archive.entry import Entry
from batchage.archive.reduced import decode_coarsest, decode_reduced
from batchage.archive.walk import walk
from batchage.backends import plan_cache
from batchage.backends.bundle import load_bundle
from batchage.cores import ONE_THREAD, usable_cpus
from batchage.demo.export import to_bytes
from batchage.pipeline import FilmScorer, Pipeline
from benchmarks.support import CHECKOUT, DATA, processor, table
from benchmarks.support.films import SYNTAXES, stored_as, twelve_bits

EARLIER, EARLIER_COMMIT = "0.3.1", "9506af8"
PIXELS = (2e6, 4.5e6)  # JPEG 2000 is reduced by halves, so one size would be lucky or unlucky
HANDS, NON_HANDS, SAMPLE = 18, 94, 100  # different films, and files in a sample

# As on a network share. The wait leaves the core free, as a file server's does.
SLOW_LOOKS = """
import os, time

def slowed(call):
    def look(path=".", *arguments, **options):
        if str(path).startswith({archive!r}):
            time.sleep(0.001)
        return call(path, *arguments, **options)
    return look

os.stat, os.lstat, os.scandir = map(slowed, (os.stat, os.lstat, os.scandir))
"""

ONE_AT_A_TIME = """
import pathlib, sys, time, batchage

model = batchage.load_model(backend=sys.argv[2])
films = sorted(pathlib.Path(sys.argv[1]).iterdir())
model.score(films[0])
started = time.perf_counter()
assert {model.score(film).status for film in films} <= {"ok", "rejected"}
print(time.perf_counter() - started)
"""

AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX512-CLX",
    "OPENCV_IPP": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


class Case(NamedTuple):
    title: str
    files: int
    share_of_hands: float
    syntax: str | None  # None for the rerun, which reads nothing
    first_run: bool = False  # so no compiled engines are cached
    by_calls: bool = False  # of `model.score`, without the time to start


CASES = {
    "mixed": Case("radiographs, 6% hands", 4000, 0.06, "uncompressed"),
    "mixed-jpeg-2000": Case("radiographs, 6% hands", 4000, 0.06, "jpeg-2000"),
    "mixed-jpeg-ls": Case("radiographs, 6% hands", 1000, 0.06, "jpeg-ls"),
    "mixed-jpeg-lossless": Case("radiographs, 6% hands", 1000, 0.06, "jpeg-lossless"),
    "hands": Case("hands", 1500, 1, "uncompressed"),
    "few": Case("hands", 64, 1, "uncompressed"),
    "few-first": Case("hands, in a machine's first run", 64, 1, "uncompressed", first_run=True),
    "calls": Case("hands, each by `model.score`", 200, 1, "uncompressed", by_calls=True),
    "rerun": Case("unchanged files, at 1 ms a look", 100_000, 0, None),
}


class ReaderOnly(FilmScorer):
    """What a worker does itself where a GPU scores for it."""

    def submit(self, films):
        return lambda: [{"status": "rejected"}] * len(films)


class Bench:
    def __init__(self, scratch: Path, data: Path, backend: str, scale: float) -> None:
        self._scratch, self._data, self._backend, self._scale = scratch, data, backend, scale
        self._releases = {"now": CHECKOUT, "earlier": scratch / "earlier"}
        sources = subprocess.check_output(["git", "archive", EARLIER_COMMIT], cwd=CHECKOUT)
        with tarfile.open(fileobj=io.BytesIO(sources)) as tar:
            tar.extractall(self._releases["earlier"], filter="data")
        self._films = cache(self._write_films)
        warm_up = self._write_archive("warm-up", CASES["few"], 1)  # compiles the sources
        for release in self._releases:
            self._run(release, warm_up)

    def measure(
        self, name: str, case: Case, repeats: int, quick: bool
    ) -> tuple[list[object], list[object] | None]:
        """Its rows in the two tables."""
        count = max(2, round(case.files * self._scale))
        title = f"{count:,} {case.title}" + (f", {case.syntax}" if case.syntax else "")
        archive = self._write_archive(name, case, count)
        if not case.syntax:
            for release in self._releases:
                self._run(release, archive)
        times = np.array([self._run_both(archive, case) for _ in range(repeats)])
        (now, earlier), ratios = np.median(times, axis=0), times[:, 1] / times[:, 0]
        spread = f" ({ratios.min():.2f} to {ratios.max():.2f})" if repeats > 1 else ""
        found = [title, f"{now:.1f}", f"{earlier:.1f}", f"{np.median(ratios):.2f}{spread}"]
        if case.by_calls or not case.syntax:
            return [*found, "", "", ""], None
        scored = " / ".join(str(self._scored(release, archive)) for release in self._releases)
        if quick:
            return [*found, scored, "", ""], None
        sample = self._write_archive(f"{name}-sample", case, min(count, SAMPLE))
        decoding, reading, whole = self._steps(sample)
        limit, over_plain = decoding * count / usable_cpus(), ""
        if get_decoder(SYNTAXES[case.syntax][0]).is_available:  # some need a plugin under the GPL
            over_plain = f"{self._plain_script(sample, count) / now:.1f}"
        steps = (decoding, reading - decoding, whole - reading)
        return (
            [*found, scored, over_plain, f"{now / limit:.2f}"],
            [title, *(f"{1000 * seconds:.1f}" for seconds in steps)],
        )

    def _run_both(self, archive: Path, case: Case) -> list[float]:
        if case.by_calls:
            return [self._call(release, archive) for release in self._releases]
        times = []
        for release in self._releases:
            if case.first_run:  # for each, or the second might load what the first has compiled
                shutil.rmtree(plan_cache.cache_folder(), ignore_errors=True)
            if case.syntax:
                shutil.rmtree(f"{archive}-{release}", ignore_errors=True)
            times.append(self._run(release, archive, slow=not case.syntax))
        return times

    def _write_archive(self, name: str, case: Case, count: int) -> Path:
        hands = 0
        for n in range(count):
            folder = self._scratch / name / ("" if case.syntax else f"{n // 100:05}")
            folder.mkdir(parents=True, exist_ok=True)
            if not case.syntax:
                (folder / str(n)).write_text("a report")
                continue
            is_hand = hands < (n + 1) * case.share_of_hands - 1e-9
            films = self._films(case.syntax, is_hand)
            film = films[(hands if is_hand else n - hands) % len(films)]
            os.link(film, folder / f"{n:05}-{'hand' if is_hand else 'other'}")
            hands += is_hand
        return self._scratch / name

    def _write_films(self, syntax: str, hands: bool) -> list[Path]:
        if hands:
            sexes = dict(pl.read_csv(self._data / "rsna/labels.csv")["id", "sex"].rows())
            paths = sorted((self._data / "rsna/full-size").iterdir())[:HANDS]
            sources = [(path, sexes[int(path.stem)]) for path in paths]
        else:
            index = pl.read_csv(self._data / "non-hands/index.csv")
            names = index.filter(pl.col("split") == "test", pl.col("part") != "hand_oblique")[
                "file"
            ]
            sources = [(self._data / "non-hands" / n, "F") for n in names.sample(NON_HANDS, seed=0)]

        def write(number: int, source: tuple[Path, str]) -> Path:
            film = cv2.imread(str(source[0]), cv2.IMREAD_GRAYSCALE)
            pixels = np.geomspace(*PIXELS, 9)[number % 9]
            rows, columns = (round(side * (pixels / film.size) ** 0.5) for side in film.shape)
            path = self._scratch / f"{syntax}-{hands}-{number}"
            dataset = stored_as(syntax, twelve_bits(film, (rows, columns)), source[1], path.name)
            dataset.pop("BodyPartExamined", None)
            path.write_bytes(to_bytes(dataset))
            return path

        with ThreadPoolExecutor(usable_cpus()) as threads:
            few = sources[: max(2, round(len(sources) * min(1, 10 * self._scale)))]
            return list(threads.map(write, range(len(few)), few))

    def _run(self, release: str, archive: Path, *, slow: bool = False) -> float:
        site = self._scratch / "site"
        site.mkdir(exist_ok=True)
        (site / "sitecustomize.py").write_text(SLOW_LOOKS.format(archive=f"{archive}/") * slow)
        paths = os.pathsep.join(map(str, [self._releases[release], site]))
        command = ["-m", "batchage", "run", archive, "-o", f"{archive}-{release}"]
        env = os.environ | {"PYTHONPATH": paths}
        return _timed(*command, "--backend", self._backend, cwd=self._scratch, env=env)[0]

    def _call(self, release: str, archive: Path) -> float:
        env = os.environ | {"PYTHONPATH": str(self._releases[release])}
        return float(
            _timed("-c", ONE_AT_A_TIME, archive, self._backend, cwd=self._scratch, env=env)[1]
        )

    def _scored(self, release: str, archive: Path) -> int:
        rows = pl.read_parquet(f"{archive}-{release}/*.parquet", columns=["status"])
        assert rows.height == len(os.listdir(archive)) and "error" not in rows["status"]
        return rows.filter(status="ok").height

    def _plain_script(self, sample: Path, count: int) -> float:
        env = {name: value for name, value in os.environ.items() if name not in ONE_THREAD}
        seconds, output = _timed(
            "-m", "benchmarks.support.plain_loop", sample, cwd=CHECKOUT, env=env
        )
        return seconds + float(output) * (count - len(os.listdir(sample)) - 1)

    def _steps(self, sample: Path) -> list[float]:
        """CPU seconds a file for reading and decoding, for all but scoring, and for all."""
        entries, bundle = list(walk([sample])), load_bundle()
        steps = [lambda some: [decode_only(entry) for entry in some]]
        steps += [Pipeline(kind(bundle)).assess for kind in (ReaderOnly, FilmScorer)]
        return [_cpu_seconds(step, entries) for step in steps]


def decode_only(entry: Entry) -> None:
    """No further than a run must: JPEG 2000 at reduced size, and smaller still without a hand."""
    dataset = pydicom.dcmread(entry.file)
    if (decode_reduced if entry.file.endswith("hand") else decode_coarsest)(dataset) is None:
        decode(dataset)


def _cpu_seconds(step: Callable, entries: list) -> float:
    step(entries)  # loads codecs, and engines in all their batch sizes
    started = time.process_time()
    step(entries)
    return (time.process_time() - started) / len(entries)


def _timed(*arguments: object, **options) -> tuple[float, str]:
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def main(options: argparse.Namespace) -> None:
    cv2.setNumThreads(1)
    if options.avx2 and not AVX2.items() <= os.environ.items():  # libraries look as they load
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)
    runs, steps, repeats = [], [], 1 if options.quick else options.repeats
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        bench = Bench(Path(scratch).resolve(), options.data, options.backend, options.scale)
        for name in options.cases or CASES:
            case = CASES[name]
            case = case._replace(syntax=case.syntax and (options.syntax or case.syntax))
            run, step = bench.measure(name, case, repeats, options.quick)
            print(*run, sep=" | ", file=sys.stderr)
            runs.append(run)
            steps += [step] if step else []
    headings = ["Archive", "Seconds", f"Seconds of {EARLIER}", f"Speed-up over {EARLIER}"]
    headings += [f"Hands scored, now / by {EARLIER}", "Speed-up over a plain script"]
    print(f"On {processor()}{', held to AVX2' * options.avx2}, with --backend {options.backend}:\n")
    print(table([*headings, "Times as long as reading and decoding alone"], runs))
    if steps:
        headings = ["Milliseconds a file on one core", "Reading and decoding"]
        headings += ["Hand detector, grey scale and hash", "Scoring on the CPU"]
        print(f"\n{table(headings, steps)}")


if __name__ == "__main__":
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; or all")
    parser.add_argument("--quick", action="store_true", help="one pair of runs, and nothing else")
    parser.add_argument("--avx2", action="store_true", help="as a processor without AVX-512")
    parser.add_argument("--scale", type=float, default=1, help="of the archives; 0.002 is a trial")
    parser.add_argument("--repeats", type=int, default=3, help="of each pair of runs")
    parser.add_argument("--backend", default="cpu", help="auto, on a machine with a GPU")
    parser.add_argument("--syntax", choices=SYNTAXES, help="in place of each case's own")
    parser.add_argument("--data", type=Path, default=DATA)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}. There are {', '.join(CASES)}.")
    main(options)
