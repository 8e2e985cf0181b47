"""The benchmarks' entry point, and the GPU command where only a GPU machine's packages exist."""

import importlib
import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from PIL import Image

from batchage.backends import select
from benchmarks import gpu

ROOT = Path(__file__).parents[1]
NAMES = sorted(path.stem for path in ROOT.glob("benchmarks/[!_]*.py"))
ON_A_GPU_MACHINE = [
    "torch", "timm", "numpy", "opencv-python-headless", "onnx", "pytest", "click", "pydantic",
]  # fmt: skip


def benchmarks(*arguments, python=sys.executable):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [python, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def test_every_benchmark_is_listed_and_says_how_to_run_it():
    assert re.findall(r"^  (\w+) +\w", benchmarks().stdout, re.M) == NAMES
    assert "python -m benchmarks gpu " in benchmarks("gpu", "--help").stdout
    unknown = benchmarks("support")
    assert unknown.returncode == 1 and "There is no benchmark 'support'" in unknown.stderr


@pytest.mark.parametrize("name", [*NAMES, "support.plain_loop"])
def test_it_imports(name):
    try:
        importlib.import_module(f"benchmarks.{name}")
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "timm", "safetensors", "onnx"):
            raise
        pytest.skip("needs the train extra")


def test_the_docs_cite_each_benchmark_and_no_other():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("engines/*/*.md")]
    text = "".join(page.read_text() for page in pages)
    assert set(re.findall(r"python (?:-m )?benchmarks[ ./]([a-z_]+)", text)) == set(NAMES)


def test_commands_are_timed_at_two_sizes():
    done = benchmarks("commands", "start-up", "forget", "review", "--scale", 0.001)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^\| start-up, --help \|  \| [\d.]+ \|  \|  \| [\d.]+ \|$", done.stdout, re.M)
    timed = re.findall(r"^\| (\w+).* \| 100 rows \|(?: [\d.,]+ ?[\d.]* \|){4}$", done.stdout, re.M)
    assert timed == ["forget", *["review"] * 4]


def environment_of(folder, names):
    """Return the Python of a new environment: links to these packages and to what they require."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    wanted, seen = [(name, "") for name in names], set()
    while wanted:
        name, extra = wanted.pop()
        if (name, extra) in seen:
            continue
        seen.add((name, extra))
        package = metadata.distribution(name)
        for need in map(Requirement, package.requires or []):
            if not need.marker or need.marker.evaluate({"extra": extra}):
                wanted += [(need.name, each) for each in ("", *need.extras)]
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(package.locate_file(top))
    return folder / "bin" / "python"


def test_the_gpu_command_starts_with_only_a_gpu_machines_packages(tmp_path):
    for module in ("timm", "onnx"):
        if not importlib.util.find_spec(module):
            pytest.skip("needs the train extra")
    python = environment_of(tmp_path / "bare", ON_A_GPU_MACHINE)
    for absent in ("ray", "polars", "pydicom", "openvino", "xdist"):
        assert subprocess.call([python, "-I", "-c", f"import {absent}"], stderr=subprocess.DEVNULL)
    # With TensorRT, which this environment lacks, the paper's networks are exported as well.
    subprocess.check_call([python, "-E", "-c", "import batchage.training.export"], cwd=ROOT)
    (others := tmp_path / "others").mkdir()
    Image.linear_gradient("L").save(others / "ramp.png")

    options = ["-o", tmp_path / "report.md", "--non-hands", others, "--minutes", 20]
    done = benchmarks("gpu", "--rehearse", *options, python=python)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, report + done.stderr
    assert report.startswith("# A rehearsal on the CPU") and report.count("| passed |") == 4
    assert "| Start-up checks with TensorRT | left out |" in report
    assert "latents    differs by 0.0" in report and " 8 passed, 12 skipped" in report
    sections = report.partition("## Parity and speed")[2].split("\n## ")[1:]
    assert [section.split("-")[0] for section in sections] == ["compact", "paper"]
    assert sections[0].count("| 1 of 1 hands |") == 2
    for section, rows in zip(sections, (5, 3), strict=True):
        assert section.count("2 ages differ by 0.0") == 2
        assert section.count("| tuned torch |") == rows and "Host alone" in section


@pytest.mark.skipif(select.device_count() > 0, reason="needs a machine without a GPU")
def test_without_a_gpu_the_command_fails_and_says_so(tmp_path):
    done = benchmarks("gpu", "-o", tmp_path / "report.md")
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search("FAILED.*(no NVIDIA GPU|cannot import)", (tmp_path / "report.md").read_text())


def test_a_step_that_fails_or_runs_out_of_time_does_not_pass():
    failed = gpu.run_step(["benchmarks", "nothing"], 600)
    assert failed.verdict == "FAILED with exit code 1" and "no benchmark" in failed.output
    assert gpu.run_step(["timeit", "while True: pass"], 0.1).verdict.startswith("STOPPED")
