"""Train for a few steps through the command line, then score with the bundle that results."""

import shutil

import numpy as np
import polars as pl
import pytest
from safetensors.torch import load_file

from batchage.backends.bundle import load_bundle, shipped_folder
from batchage.demo.export import radiograph
from batchage.hand.anatomy import REGIONS
from batchage.hand.composites import COMPOSITES, POINTS
from batchage.standards.bones import BONES
from batchage.training.datasets import locate_hands
from batchage.training.weights import load_saved
from tests.support import batchage, rows_by_name, save
from tests.training.helpers import command, hospital, sheet

GENTLY = ("--set", "stages.training.learning_rate=1e-4", "--set", "stages.training.batch=8")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Some stages missing, and two films with an age alone."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = hospital(folder / "pacs", 24)
    rows[3]["stage_ulna"] = rows[8]["stage_dp5"] = None
    for row in rows[:2]:
        row |= {f"stage_{bone}": None for bone in BONES}
    labels = sheet(folder / "readings.csv", rows)
    said = command(
        *("train", "stages", folder / "pacs", "--labels", labels, "-o", folder / "out"),
        *("--from", "compact", "--steps", 2, "--name", "ours", *GENTLY),
        *("--set", "stages.cuts=learnable", "--set", "split.val=0.4", "--set", "split.test=0.2"),
    )
    return folder, said


def test_a_tuned_bundle_says_what_it_is(tuned):
    folder, said = tuned
    bundle, shipped = load_bundle(folder / "out/bundle"), load_bundle()
    manifest = bundle.manifest
    assert (manifest.stage_source, manifest.tuned_from) == ("readers", shipped.id)
    assert (manifest.training_films, manifest.calibration_films) == (10, 10)
    assert manifest.inherited_terms == shipped.terms
    assert manifest.cuts != shipped.manifest.cuts
    assert manifest.interval != shipped.manifest.interval
    card = (bundle.folder / "MODEL_CARD.md").read_text()
    for words in ("4 test films", "Before tuning", "C-score(0): dp5"):
        assert words in card and words in said
    for name in ("stages-1-curves.png", "stages-1-curves.csv"):
        assert (folder / "out" / name).stat().st_size


def test_nothing_of_a_patient_leaves_with_the_bundle_or_stays_cached(tuned):
    folder, _ = tuned
    for file in (folder / "out/bundle").iterdir():
        for private in (str(folder), "film1", "MRN1", "site-packages"):
            assert private.encode() not in file.read_bytes(), (file.name, private)
    assert not [*(folder / "out").glob(".*")]
    assert all(not path.stat().st_mode & 0o077 for path in (folder / "out").glob("*.csv"))


def test_run_and_evaluate_agree_with_the_card(tuned):
    folder, said = tuned
    batchage("run", folder / "pacs", "--model", folder / "out/bundle", "-o", folder / "results")
    rows = rows_by_name(folder / "results").values()
    assert {(r["status"], r["stage_source"], r["gp_age_years"]) for r in rows} == {
        ("ok", "readers", None)
    }
    split = folder / "out/stages-split.csv"
    options = ("--split", "test", "--clip-reference", "--no-figures", "-o", folder / "evaluation")
    command("evaluate", folder / "results", "--labels", split, *options)
    metrics = pl.read_csv(folder / "evaluation/metrics.csv", infer_schema_length=None)
    mae = metrics.filter(metric="mae_years", sex="all", age_range="all")
    (line,) = [line for line in said.splitlines() if line.startswith("TW3 age: MAE  ")]
    assert mae["n"][0] == 4
    assert float(line.split()[3]) == pytest.approx(mae["value"][0], abs=0.006)


def test_no_patient_is_in_two_splits(tuned):
    split = pl.read_csv(tuned[0] / "out/stages-split.csv")
    patient = pl.col("path").str.extract(r"film(\d+)\.dcm").cast(int) // 2
    assert split.group_by(patient).agg(pl.col("split").n_unique())["split"].to_list() == [1] * 12


def test_a_folder_with_its_sheets_needs_no_options(tmp_path):
    data, output = tmp_path / "data", tmp_path / "training"
    (data / "images").mkdir(parents=True)
    labels, points = [], []
    for n, composite in enumerate(COMPOSITES):
        shutil.copy(composite.path, data / f"images/{n}.png")
        facts = {"sex": composite.sex, "bone_age_months": composite.bone_age_months}
        labels.append({"id": n, **facts, "split": "val" if n > 3 else "train"})
        named = zip(REGIONS, POINTS.tolist(), strict=True)
        points += [{"id": n, "point": p, "x": x, "y": y} for p, (x, y) in named if n != 2]
    sheet(data / "labels.csv", labels), sheet(data / "keypoints.csv", points)
    slowly = ("--set", "keypoints.training.learning_rate=1e-5")
    arguments = ("train", "keypoints", data, "-o", output, "--teacher", shipped_folder(), *slowly)
    said = command(*arguments, "--steps", 2)
    assert "3 train, 2 val, 0 test. Also 1 model-labelled" in said
    assert "Resuming after step 2" in command(*arguments, "--steps", 2)
    [hand] = locate_hands(load_saved(output, "keypoints"), [COMPOSITES[2].film()])
    assert np.abs(hand.points - POINTS).max() < 8

    assert "holds results or a model" in command(*arguments, "-o", shipped_folder(), code=1)
    halved = sheet(
        tmp_path / "halved.csv", [p | {"x": p["x"] / 2, "y": p["y"] / 2} for p in points]
    )
    assert "stored image's pixels" in command(*arguments, "--keypoints", halved, code=1)

    one = 'stages.members=[{backbone="mobilenetv4_conv_small"}]'
    afresh = ("--set", one, "--set", "stages.pretrained=false")
    said = command("train", "stages", data, "-o", output, "--epochs", 2, *afresh)
    assert "val Greulich-Pyle MAE" in said and "There was no test split" in said
    bundle = load_bundle(output / "bundle")
    assert (bundle.manifest.stage_source, bundle.manifest.training_films) == (
        "age_derived",
        4,
    )
    assert bundle.manifest.inherited_terms == load_bundle().terms  # through the teacher
    assert [*output.glob("polish-*.checkpoint")]
    assert min(bundle.method.interval.weights[:5]) > 15  # two films calibrate nothing


def test_a_detector_and_heads_tuned_on_ranges_of_stages_reach_the_bundle(tmp_path):
    rows, output = hospital(tmp_path / "pacs", 8), tmp_path / "out"
    ages = sheet(
        tmp_path / "ages.csv", [{k: row[k] for k in ("id", "bone_age_years")} for row in rows]
    )
    for n in range(8):
        noise = np.random.default_rng(n).integers(0, 256, (300, 300), np.uint8)
        save(tmp_path / f"others/{n}.dcm", radiograph(noise, f"other{n}", "F", 60))
    shared = (tmp_path / "pacs", "--labels", ages, "--non-hands", tmp_path / "others", "-o", output)
    afresh = ("--set", "detector.pretrained=false", "--set", "detector.training.batch=4")
    assert "val loss" in command("train", "detector", *shared, *afresh, "--steps", 2)
    assert load_saved(output, "detector").design == load_bundle().manifest.design("detector")
    command("train", "detector", *shared, *afresh, "--steps", 2, "--from", "compact")
    tuned, shipped = (load_saved(folder, "detector") for folder in (output, shipped_folder()))
    assert tuned.terms == load_bundle().terms
    weights = [saved.network.merge[0].weight.detach().ravel() for saved in (tuned, shipped)]
    assert 0.95 < np.corrcoef(weights)[0, 1] < 1

    ranges = [row | {"stage_ulna": "a - h", "stage_source": "Model-labelled"} for row in rows]
    tuning = ("train", "stages", *shared, "--from", "compact", "--detector", shipped_folder())
    wrong = sheet(tmp_path / "wrong.csv", [*ranges[:7], ranges[7] | {"stage_ulna": "D-B"}])
    assert "row 9: stage_ulna holds 'D-B'" in command(*tuning, "--stages", wrong, code=1)
    one_bone = sheet(tmp_path / "thumb.csv", [{"id": rows[0]["id"], "stage_pp1": "F"}])
    said = command(
        *(*tuning, "--stages", sheet(tmp_path / "ranges.csv", ranges), "--heads-only"),
        *("--stages", one_bone, "--steps", 2),
    )
    assert "1 of 1 rows name a film" in said
    assert "8 of 8 rows name a film" in said and "no reader has checked them" in said
    bundle = load_bundle(output / "bundle")
    assert bundle.manifest.stage_source == "model_labelled"
    before, after = (load_file(model.weights("stages")) for model in (load_bundle(), bundle))
    changed = {name.split(".")[2] for name in before if not before[name].equal(after[name])}
    assert "stage" in changed and changed.isdisjoint({"wrist", "digits"})


def test_a_study_stands_for_its_hand_among_other_views(tmp_path):
    rows = hospital(tmp_path / "pacs", 8)
    noise = np.random.default_rng(0).integers(0, 256, (300, 300), np.uint8)
    other = radiograph(noise, "other view", "F", 60)
    other.AccessionNumber = "A0"
    save(tmp_path / "pacs/other.dcm", other)
    labels = sheet(tmp_path / "labels.csv", [{"accession_number": f"A{n}"} for n in range(8)])
    named = [*zip(REGIONS, POINTS.tolist(), strict=True)]
    points = [{"id": row["id"], "point": p, "x": x, "y": y} for row in rows for p, (x, y) in named]
    command(
        *("train", "keypoints", tmp_path / "pacs", "--labels", labels, "-o", tmp_path / "out"),
        *("--keypoints", sheet(tmp_path / "points.csv", points), "--from", "compact", "--steps", 1),
    )
    used = pl.read_csv(tmp_path / "out/keypoints-split.csv")["path"]
    assert len(used) == 8 and not used.str.contains("other.dcm").any()
