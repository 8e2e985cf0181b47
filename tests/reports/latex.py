"""Compile a report's tables."""

import shutil
import subprocess

import pytest


def compile_tables(folder):
    """Returns pdfLaTeX's log, once it has made a PDF without an error."""
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not on PATH")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "tables.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert (folder / "tables.pdf").stat().st_size
    return done.stdout
