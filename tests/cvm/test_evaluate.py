import numpy as np
import polars as pl
import pytest
from sklearn import metrics

from batchage.cvm.cohort import Source, read_cohort
from batchage.cvm.cross_validation import cross_validate
from batchage.cvm.model import shipped_model_path
from tests.cvm.helpers import cvm, sheet, simulated


def figures(folder, column="value"):
    rows = pl.read_csv(folder / "metrics.csv").fill_null("").iter_rows(named=True)
    return {(r["cohort"], r["model"], r["metric"], r["item"]): r[column] for r in rows}


def test_metrics_match_scikit_learn(tmp_path, no_figures):
    random = np.random.default_rng(0)
    known = random.integers(1, 5, 200)
    predicted = (known + random.integers(-2, 3, 200) * (random.random(200) < 0.4)).clip(1, 4)
    table = sheet(tmp_path / "a.csv", {"id": range(202), "predicted_ics": [*predicted, None, 1]})
    labels = sheet(tmp_path / "l.csv", pl.DataFrame({"id": range(201), "ics": [*known, 1]})[::-1])
    cvm("evaluate", table, "--labels", labels, "-o", tmp_path / "out")
    found = {key[2:]: value for key, value in figures(tmp_path / "out").items()}
    by_stage = metrics.precision_recall_fscore_support(known, predicted)
    for name, values in zip(("precision", "recall", "f1"), by_stage, strict=False):
        assert [found[name, f"iCS{stage}"] for stage in range(1, 5)] == pytest.approx(values)
        assert found[name, "mean"] == pytest.approx(values.mean())
    for weights in ("linear", "quadratic"):
        theirs = metrics.cohen_kappa_score(known, predicted, weights=weights)
        assert found[f"kappa_{weights}", ""] == pytest.approx(theirs)
    assert found["confusion", "iCS1 as iCS3"] == metrics.confusion_matrix(known, predicted)[0, 2]
    assert found["accuracy", ""] == pytest.approx(metrics.accuracy_score(known, predicted))
    assert found["accuracy_of_all", ""] == pytest.approx((known == predicted).sum() / 201)
    left_out = pl.read_csv(tmp_path / "out" / "left-out.csv")
    assert left_out["reason"].to_list() == ["no_prediction", "no_known_stage"]


def test_a_model_knows_its_own_cohorts_and_the_report_is_whole(tmp_path):
    table, model = sheet(tmp_path / "a.csv", simulated(560)), tmp_path / "model.json"
    cvm("fit", table, "--published", "-o", model)
    text = cvm("evaluate", table, "--model", model, "-o", tmp_path / "out")
    assert "optimistic" in text
    assert figures(tmp_path / "out") == figures(tmp_path / "model-report")
    files = {path.name: path.stat().st_mode & 0o077 for path in (tmp_path / "out").iterdir()}
    wanted = {f"figure{n}.{kind}" for n in range(4, 9) for kind in ("svg", "png")}
    assert wanted | {"index.html", "table6.md", "table8.tex"} <= files.keys()
    assert not any(files.values())


def test_one_film_gives_a_report_without_figures_it_cannot_know(tmp_path):
    table = sheet(tmp_path / "a.csv", {"ics": [2], "predicted_ics": [2]})
    cvm("evaluate", table, "-o", tmp_path / "out")
    assert figures(tmp_path / "out")["All", "final", "recall", "iCS1"] is None


def test_a_folds_own_stages_and_copies_do_not_reach_its_model(public, tmp_path):
    table = pl.read_csv(public).drop("cs_official")
    # 545, in fold 4, is a copy of 326, in fold 5.
    hidden = (pl.col("fold") == 5) | (pl.col("id") == 545)
    spoiled = table.with_columns(ics=pl.when(hidden).then(5 - pl.col("ics")).otherwise("ics"))
    before, after = (
        cross_validate(read_cohort(Source(sheet(tmp_path / "a.csv", t))), published=False)[1]
        for t in (table, spoiled)
    )
    assert (before["5"].primary, before["5"].second) == (after["5"].primary, after["5"].second)
    assert before["1"].primary != after["1"].primary


def test_five_fold_accuracy_and_the_model_cards_figures(public, tmp_path, no_figures):
    cvm("evaluate", public, "--cross-validate", "-o", tmp_path / "out")
    found = {k[2:]: v for k, v in figures(tmp_path / "out").items() if k[1] == "final"}
    assert found["accuracy_of_all", ""] >= 0.73
    card = shipped_model_path().with_name("MODEL_CARD.md").read_text()
    for key in (("accuracy_of_all", ""), *(("recall", f"iCS{stage}") for stage in range(1, 5))):
        assert f"{found[key]:.1%}" in card
