"""One real run through Ray over a mixed archive, and what it must leave behind."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import cv2
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from pydicom.uid import CTImageStorage

from batchage.backends.bundle import load_bundle
from batchage.demo.export import radiograph, to_bytes
from batchage.hand.anatomy import REGIONS
from batchage.hand.composites import COMPOSITES
from batchage.results.parts import SCHEMA
from batchage.standards.bones import BONES
from batchage.standards.tw3 import TW3
from tests.archive.storage import picture
from tests.batch.kills import stored
from tests.batch.ray_nodes import assert_only_loopback, traced, with_site
from tests.support import COMMAND, GIRL, batchage, hand, rows_by_name, save

NAME, BORN, FOLDER = "Zyxwvut^Qponm", "20160517", "Zyxwvut-folder"
OUTCOMES = {
    "IM1": ("ok", None),
    "large.dcm": ("ok", None),
    "cd.zip!IM2": ("ok", None),
    "listed.png": ("ok", None),
    "wrong-sex.dcm": ("ok", None),
    "unlisted.png": ("rejected", "unknown_sex"),
    "noise.dcm": ("rejected", "no_hand"),
    "ct.dcm": ("skipped", "other_modality"),
    "viewer.exe": ("skipped", "not_an_image"),
    "half.dcm": ("error", "truncated"),
}
PADDING = {f"{n}.txt": ("skipped", "not_an_image") for n in range(50 - len(OUTCOMES))}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    base = tmp_path_factory.mktemp("run")
    archive, film = base / "export" / FOLDER, GIRL.film()
    save(archive / "IM1", hand(PatientName=NAME, PatientBirthDate=BORN, AccessionNumber="007"))
    save(archive / "large.dcm", radiograph(cv2.resize(film, None, fx=4, fy=4), "large", "F", 99))
    with zipfile.ZipFile(archive / "cd.zip", "w") as cd:
        cd.write(archive / "IM1", "IM2")
    for name, composite in (("listed.png", COMPOSITES[0]), ("unlisted.png", COMPOSITES[2])):
        save(archive / name, picture(composite.film(), "PNG"))
    save(archive / "wrong-sex.dcm", hand("wrong", PatientSex="M"))
    noise = np.random.default_rng(0).integers(0, 256, (300, 300))
    save(archive / "noise.dcm", radiograph(noise, "noise", "M", 99))
    save(archive / "ct.dcm", hand("ct", Modality="CT", SOPClassUID=CTImageStorage))
    save(archive / "viewer.exe", b"MZ program")
    save(archive / "half.dcm", to_bytes(hand("half", PatientName=NAME))[:50_000])
    sheet = save(base / "sheet.csv", b"File;Sex;Age (years)\nlisted.png;f;9,26\nwrong-sex;F;\n")
    for name in PADDING:
        save(base / "notes" / name, b"a report")
    (base / "home").mkdir()

    arguments = ["run", archive.parent, base / "notes", "-o", base / "results", "--metadata", sheet]
    before = {path: path.stat().st_mtime_ns for path in archive.parent.rglob("*")}
    done = subprocess.run(
        [*traced(base / "trace"), *COMMAND, *arguments, "--strict", "--workers=2", "--runner=ray"],
        env=os.environ | {"HOME": str(base / "home")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 3, done.stderr
    assert before == {path: path.stat().st_mtime_ns for path in archive.parent.rglob("*")}
    results = base / "results"
    output = done.stdout + done.stderr
    return SimpleNamespace(base=base, results=results, rows=rows_by_name(results), output=output)


def test_every_file_has_one_row_and_only_ok_rows_have_ages(run):
    outcomes = {name: (row["status"], row["reason"]) for name, row in run.rows.items()}
    assert outcomes == OUTCOMES | PADDING
    for row in run.rows.values():
        assert (row["bone_age_years"] is None) == (row["status"] != "ok") == bool(row["detail"])
    assert all(pq.read_schema(part).equals(SCHEMA) for part in run.results.glob("*.parquet"))
    copies = [run.rows[name] for name in ("IM1", "cd.zip!IM2")]
    assert sorted((row["standing"], "duplicate" in row["flags"]) for row in copies) == [
        ("current", False),
        ("duplicate", True),
    ]


def test_the_age_follows_from_the_stored_stages(run):
    row = run.rows["IM1"]
    score = TW3["F"].rus_score(np.array([row[f"stage_value_{bone}"] for bone in BONES]))
    assert row["rus_score"] == pytest.approx(score, abs=0.01)
    assert row["bone_age_years"] == pytest.approx(TW3["F"].bone_age(score), abs=0.001)
    assert row["bone_age_low"] < row["bone_age_years"] < row["bone_age_high"]
    assert row["gp_age_years"] == pytest.approx(GIRL.bone_age_months / 12, abs=1)
    for bone in BONES:
        probabilities = row[f"stage_probabilities_{bone}"]
        assert (len(probabilities), sum(probabilities)) == (9 - (bone == "ulna"), pytest.approx(1))
        assert row[f"stage_{bone}"] == "ABCDEFGHI"[np.argmax(probabilities)]
    assert row["accession_number"] == "007"
    assert row["stage_source"] == load_bundle().manifest.stage_source


def test_regions_are_in_the_stored_pixels(run):
    small, large = run.rows["IM1"]["rois"], run.rows["large.dcm"]["rois"]
    assert [region["name"] for region in large] == list(REGIONS)
    assert (small[0]["x"], small[0]["y"]) == pytest.approx((180, 410), abs=8)  # as composed
    for a, b in zip(small, large, strict=True):
        assert (b["x"], b["y"]) == pytest.approx((4 * a["x"] + 1.5, 4 * a["y"] + 1.5), abs=6)
        assert np.mean(b["corners"], axis=0) == pytest.approx((b["x"], b["y"]), abs=0.01)


def test_metadata_fills_in_and_overrides(run):
    listed, corrected = run.rows["listed.png"], run.rows["wrong-sex.dcm"]
    assert (listed["sex"], listed["age_years"], listed["age_source"]) == ("F", 9.25, "metadata")
    assert (corrected["sex"], corrected["age_source"]) == ("F", "dates")
    assert corrected["bone_age_years"] == run.rows["IM1"]["bone_age_years"]


def test_summary_and_manifest(run):
    assert re.search(r"back end \S+: \w+", run.output)
    assert re.search(r"50 of 50 files, [\d.]+/s, 00:00 left", run.output)
    assert re.search(
        r"ok +5\n +rejected +2 .*\n +skipped +42 .*\n +error +1 +truncated 1", run.output
    )
    manifest = json.loads((run.results / "_manifest.json").read_text())
    assert (manifest["outcome"], manifest["counts"]["ok"]) == ("finished", 5)
    assert (manifest["runner"], manifest["standard"]) == ("ray", "TW3")
    assert manifest["rows_by_backend"] == {run.rows["IM1"]["backend"]: 50}
    assert manifest["model"]["id"] == run.rows["IM1"]["model"]
    assert {"batchage", "ray", "pydicom"} <= set(manifest["versions"])


def test_nothing_identifying_is_kept_or_shown(run):
    kept = str(run.rows) + (run.results / "_manifest.json").read_text()
    assert NAME not in kept and BORN not in kept and "2016, 5, 17" not in kept
    assert run.rows["IM1"]["age_years"] == 106 / 12
    assert "Zyxwvut" not in run.output and "No radiograph" not in run.output
    assert [p for p in [run.results, *run.results.rglob("*")] if p.stat().st_mode & 0o077] == []
    assert [p for p in (run.base / "home").iterdir() if p.name != ".cache"] == []


def test_only_loopback_is_touched(run):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    assert_only_loopback(run.base / "trace")


def test_a_small_run_needs_no_ray_and_gives_the_same_rows(run, tmp_path):
    arguments = ["run", run.base / "export", "--metadata", run.base / "sheet.csv"]
    env = os.environ | with_site(tmp_path / "site", "import sys; sys.modules['ray'] = None")
    batchage(*arguments, "-o", tmp_path / "results", env=env)
    through_ray = stored(run.results).filter(~pl.col("path").str.ends_with(".txt"))
    assert stored(tmp_path / "results").equals(through_ray)


def test_dry_run_counts_and_writes_nothing(run, tmp_path):
    arguments = ["run", run.base / "export", "-o", tmp_path / "results", "--dry-run"]
    assert re.search(r"to score +8\n", batchage(*arguments))
    assert "A run would read 3 files" in batchage(*arguments, "--limit", "3")
    assert "or undated: 10" in batchage(*arguments, "--since", "2025-03-15")
    assert "or undated: 3" in batchage(*arguments, "--since", "2025-03-14", "--until", "2025-03-14")
    assert list(tmp_path.iterdir()) == []


def test_no_public_sample_gets_an_age(data, tmp_path):
    batchage("run", data / "dicom", "-o", tmp_path)
    rows = rows_by_name(tmp_path).values()
    assert len(rows) == sum(path.is_file() for path in (data / "dicom").rglob("*"))
    assert all(row["reason"] for row in rows)
    decodable = [row for row in rows if re.search("/(radiographs|derived|luts)/", row["path"])]
    assert {row["reason"] for row in decodable} == {"no_hand"}


def test_a_run_stores_rows_without_loading_pandas(tmp_path):
    pytest.importorskip("pandas")
    film = save(tmp_path / "IM1", hand())
    code = "import sys, batchage.cli; batchage.cli.main(standalone_mode=False); "
    code += "assert 'pandas' not in sys.modules; import pandas"
    subprocess.run([sys.executable, "-c", code, "run", film, "-o", tmp_path / "out"], check=True)
    assert rows_by_name(tmp_path / "out")["IM1"]["status"] == "ok"


def test_the_driver_starts_without_the_libraries_that_only_workers_need():
    code = "import sys, batchage.cli.run, batchage.batch.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"cv2", "openvino", "pydicom", "ray", "scipy"} & set(loaded)
