"""CPU seconds and peak memory of each command, on a usual input and on ten times that.

    python -m benchmarks commands [WORD ...] [--scale 0.1] [--inputs FOLDER]

WORDS choose the lines that begin with them. `--scale` multiplies every size, and `--inputs` keeps
the inputs for the next time. Every row of the results is a hand, each child has five, and readers
have checked one in a thousand. `pull` and `push` need Orthanc, and the right to make a network
namespace, as under `unshare -rn`.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from benchmarks.support import CHECKOUT, processor, table

Cost = tuple[str, float, float]  # a line's name, CPU seconds and peak gigabytes

ROWS = 100_000
_JSON = "application/json"
_ALERT = 4  # the exit code of an audit that has found something
_ALL_OPTIONS = "--keypoints {i}/keypoints.csv --against results --by station"
_REPORT = "report results -o reports --since 2023-01-01"
# Each line's name, its usual input in words and in rows of results, and its arguments. A line that
# ends in "again" finds what the one before it has left; any other has fresh results.
COMMANDS = [
    ("start-up, --version", "", 0, "--version"),
    ("start-up, --help", "", 0, "--help"),
    ("demo", "", 0, "demo"),
    ("audit", "{n} rows", ROWS, "audit results"),
    ("show, a film", "{n} rows", ROWS, "show results film1.dcm"),
    ("show, a child", "{n} rows", ROWS, "show results PAT1"),
    ("evaluate", "{n} rows, 1% labelled", ROWS, "evaluate results --labels {i}/labels.csv"),
    ("evaluate, every option", "{n} rows, all labelled", ROWS // 10,
     f"evaluate results --labels {{i}}/all-labels.csv {_ALL_OPTIONS}"),
    ("cohort", "{n} visits", ROWS // 10,
     "cohort results --clinic {i}/clinic.csv --group diagnosis"),
    ("export, CSV", "{n} rows", ROWS, "export results -o ages.csv"),
    ("export, pseudonymised", "{n} rows", ROWS, "export results -o ages.csv --pseudonymise"),
    ("export, Excel", "{n} rows", ROWS // 10, "export results -o ages.xlsx"),
    ("read_results, in Python", "{n} rows", ROWS // 10,
     "-c __import__('batchage').read_results('results')"),
    ("forget", "{n} rows", ROWS, "forget results --patient PAT1"),
    ("rescore", "{n} rows", ROWS, "rescore results --tables {i}/tables"),
    ("run, files gone", "{n} rows", ROWS, "run {i}/films -o results"),
    ("run, one new film", "{n} rows", ROWS, "run {i}/films {i}/new -o results"),
    ("run --metadata", "{n} rows, all in the sheet", ROWS,
     "run {i}/films -o results --metadata {i}/sexes.csv"),
    ("run --metadata, again", "{n} rows, all in the sheet", ROWS,
     "run {i}/films -o results --metadata {i}/sexes.csv"),
    ("cvm stage", "{hundredth} films", ROWS, "cvm stage {i}/landmarks.csv -o stages.csv"),
    ("cvm fit", "{hundredth} films", ROWS, "cvm fit {i}/landmarks.csv -o model.json"),
    ("cvm evaluate", "{hundredth} films", ROWS, "cvm evaluate {i}/landmarks.csv -o evaluation"),
    ("review", "{n} rows", ROWS, "review results --no-browser"),
    ("report", "{files} studies among {n} rows", ROWS, _REPORT),
    ("report, again", "{files} studies among {n} rows", ROWS, _REPORT),
    ("pull and push, again", "{files} studies", ROWS, ""),
]  # fmt: skip


def start(arguments: str, inputs: Path, work: Path) -> subprocess.Popen:
    words = [word.format(i=inputs) for word in arguments.split()]
    program = [] if words[0] == "-c" else ["-m", "batchage"]
    return subprocess.Popen(
        [sys.executable, *program, *words],
        cwd=work,
        env={"PYTHONPATH": str(CHECKOUT)} | dict(os.environ),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def cost(command: subprocess.Popen) -> tuple[float, float]:
    """Wait for a command, and return its CPU seconds and peak gigabytes, with its workers'."""
    with command:
        said = command.stdout.read()
        _, status, usage = os.wait4(command.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, _ALERT):
        raise SystemExit(f"{' '.join(command.args[2:])} failed:\n{said}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def in_the_reading_room(server: subprocess.Popen) -> Iterator[Cost]:
    """Ask what the page asks. Each step has the server's CPU seconds since the one before."""
    address = next(filter(None, (re.search(r"http://\S+", line) for line in server.stdout)))[0]
    seconds, opener = {}, build_opener(ProxyHandler({}))

    def ask(path: str, sent: dict | None = None) -> dict:
        url = f"{address}api/{path}?reader=B&mode=check"
        request = Request(url, sent and json.dumps(sent).encode(), {"Content-Type": _JSON})
        with opener.open(request) as answer:
            content = answer.read()
            return json.loads(content) if answer.headers.get_content_type() == _JSON else {}

    def done(step: str) -> None:
        seconds[step] = sum(psutil.Process(server.pid).cpu_times()[:2]) - sum(seconds.values())

    try:
        ask("setup")
        ask("lists", {"name": "audit"})
        done("from the command to the first list")
        film = ask("lists", {"name": "patient", "patient": "film1"})["films"][0]["id"]
        done("another list")
        version = ask(f"films/{film}")["version"]
        ask(f"films/{film}/pixels")
        done("a film")
        ask(f"films/{film}/decision", {"answer": {"verdict": "accepted"}, "version": version})
        done("a save")
    finally:
        server.terminate()
    peak = cost(server)[1]
    yield from ((f"review, {step}", taken, peak) for step, taken in seconds.items())


def with_a_pacs(inputs: Path, work: Path) -> Iterator[Cost]:
    from tests.pacs.servers import Orthanc, own_network

    if not (work / "reports").exists():
        cost(start(_REPORT, inputs, work))
    with own_network(), Orthanc(work / "pacs").running() as pacs:
        for film in (inputs / "films").iterdir():
            pacs.session.post(f"{pacs.rest}/instances", film.read_bytes()).raise_for_status()
        pull = f"pull {pacs.dimse} pulled --since 2023-01-01 --until 2025-12-31"
        for name, arguments in (("pull", pull), ("push", f"push reports {pacs.dimse}")):
            for line in (name, f"{name}, again"):
                yield line, *cost(start(arguments, inputs, work))


def measure(name: str, arguments: str, inputs: Path, work: Path) -> Iterator[Cost]:
    if not name.endswith("again"):
        shutil.rmtree(work, ignore_errors=True)
    work.mkdir(exist_ok=True)
    if inputs.exists() and not (work / "results").exists():
        shutil.copytree(inputs / "results", work / "results", copy_function=_link_or_copy)
    if not arguments:
        yield from with_a_pacs(inputs, work)
    elif name == "review":
        yield from in_the_reading_room(start(arguments, inputs, work))
    else:
        yield name, *cost(start(arguments, inputs, work))


def _link_or_copy(source: str, target: str) -> None:
    """No command writes into a part, so a link is as good as a copy."""
    (os.link if source.endswith(".parquet") else shutil.copy)(source, target)


def _write_inputs(folder: Path, rows: int) -> None:
    from benchmarks.support.inputs import write_inputs

    write_inputs(folder, rows)


def inputs_of(base: Path, rows: int) -> Path:
    folder = base / str(rows)
    if rows and not (folder / "tables").exists():
        shutil.rmtree(folder, ignore_errors=True)
        # In a process of its own, because a child inherits its parent's peak memory.
        writer = multiprocessing.Process(target=_write_inputs, args=(folder, rows))
        writer.start()
        writer.join()
        if writer.exitcode:
            raise SystemExit("The inputs could not be written.")
    return folder


def lines(base: Path, words: list[str], scale: float) -> Iterator[list[str]]:
    for name, usual, rows, arguments in COMMANDS:
        if words and not name.startswith(tuple(words)):
            continue
        rows = round(rows * scale)
        counts = {"n": rows, "hundredth": max(100, rows // 100), "files": max(2, rows // 2000)}
        usual = usual.format(**{key: f"{count:,}" for key, count in counts.items()})
        sizes = [
            [*measure(name, arguments, inputs_of(base, size), base / f"work-{n}")]
            for n, size in enumerate(sorted({rows, 10 * rows}))
        ]
        for (line, small, low), (_, large, high) in zip(sizes[0], sizes[-1], strict=True):
            more = [f"{large:.2f}", f"{large / max(small, 0.01):.1f}"] if rows else ["", ""]
            peaks = f"{low:.2f}, {high:.2f}" if rows else f"{low:.2f}"
            print(*(cells := [line, usual, f"{small:.2f}", *more, peaks]), file=sys.stderr)
            yield cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--inputs", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = [*lines((options.inputs or Path(scratch)).resolve(), options.words, options.scale)]
    print(processor())
    print(table(["Command", "Usual input", "CPU seconds", "Ten times", "Ratio", "Peak GB"], found))


if __name__ == "__main__":
    main()
