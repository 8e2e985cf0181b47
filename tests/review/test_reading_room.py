"""The page in Chromium, through to the commands that use what was entered."""

import csv
import json
import shutil
import signal

import numpy as np
import polars as pl
import pydicom
import pytest

from batchage.backends.bundle import load_bundle
from batchage.demo.export import radiograph
from batchage.hand.composites import COMPOSITES
from batchage.pipeline import FilmScorer, score_file
from batchage.results.current import current_films
from batchage.results.decisions import read_decisions
from batchage.review.room import KEPT_LISTS
from batchage.standards.bones import BONES
from batchage.standards.tw3_tables import AGE_SCORES, STAGE_SCORES
from tests.browser.pages import chromium, idle, press, serving, tab
from tests.review.clinic import MARKUP, invoke, restore, score, stored, write_archive
from tests.support import save

TWICE = """async ([first, second, pause]) => {
  const use = (key) => key[0] === "#"
    ? document.querySelector(key).click()
    : document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  use(first);
  if (pause) await new Promise((done) => setTimeout(done, pause));
  use(second);
}"""
LEAVE_AND_CLICK = """(button) => {
  document.activeElement.blur();
  document.querySelector(button).click();
}"""
OUT_OF_SIGHT = """() => [...document.querySelectorAll("html, aside, aside section, #signs, footer")]
  .filter((e) => e.scrollHeight > e.clientHeight + 1 || e.scrollWidth > e.clientWidth + 1)
  .map((e) => e.id || e.tagName)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One server for most tests, on an archive of its own and labels that are all a year off."""
    folder = tmp_path_factory.mktemp("room").resolve()
    scored = stored(score(write_archive(folder / "archive"), folder / "results")).filter(
        status="ok"
    )
    scored.select("path", pl.col("bone_age_years") + 1).write_csv(folder / "labels.csv")
    for name in ("archive", "results"):
        shutil.copytree(folder / name, folder / "pristine" / name)
    options = ["--labels", folder / "labels.csv", "-o", folder / "sheets" / "readings.csv"]
    with serving("review", folder / "results", "--no-browser", *options) as address:
        yield address, folder


@pytest.fixture
def folder(server):
    """The server's folder, as it was before any test."""
    for name in ("archive", "results"):
        restore(server[1] / "pristine" / name, server[1] / name)
    shutil.rmtree(server[1] / "sheets", ignore_errors=True)
    return server[1]


@pytest.fixture
def page(browser, server, folder):
    with tab(browser, server[0]) as opened:
        yield opened


def answers(folder):
    """What readers have decided, oldest first."""
    return [d.answer for d in read_decisions(folder / "results") if d.answer.verdict != "seen"]


def readings(page, folder, name="readings.csv"):
    page.click("#write-sheet")
    idle(page)
    with (folder / "sheets" / name).open() as file:
        return list(csv.DictReader(file))


def type_in(page, field, text):
    page.fill(field, text)
    press(page, "Enter")


def correct_header(folder, file, **tags):
    dataset = pydicom.dcmread(folder / "archive" / file)
    dataset.update(tags)
    dataset.save_as(folder / "archive" / file)
    score(folder / "archive", folder / "results", file)


def begin(page, reader, mode):
    if page.is_hidden("#start"):
        page.click("#change-reader")
    page.fill("#reader", reader)
    page.click(f"#start-{mode}")
    idle(page)


def choose(page, name, patient=None):
    page.select_option("#list", name)
    idle(page)
    if patient:
        page.fill("#patient", patient)
        press(page, "Enter")


def by_name(rows):
    return {row["path"].rpartition("/")[2].removesuffix(".dcm"): row for row in rows}


def tw3_age(sex, letters):
    """Straight from the published tables."""
    stages = ["ABCDEFGHI".index(letter) for letter in letters.upper()]
    total = sum(STAGE_SCORES[sex][bone][stage] for bone, stage in zip(BONES, stages, strict=True))
    return np.interp(total, AGE_SCORES[sex], 2 + np.arange(len(AGE_SCORES[sex])) / 10)


def test_checks_are_saved_at_once_and_reach_export_cohort_and_report(browser, results, tmp_path):
    before = stored(results)
    with (
        serving("review", results, "--no-browser", stop=signal.SIGKILL) as address,
        tab(browser, address) as page,
    ):
        begin(page, "Smith, J", "check")
        choose(page, "patient", "GIRL")
        press(page, "v")
        assert page.inner_text("#name") == "GIRL · 2018-03-14"
        press(page, "v", "v")
        press(page, "Enter")
        shown = page.inner_text("#headline")
        press(page, "ArrowDown", "i")
        assert "The ulna has no stage I" in page.inner_text("#notice")
        press(page, "h")
        assert page.inner_text("#headline") != shown
        assert shown in page.inner_text("#model-said")
        corrected = page.inner_text("#headline")
        type_in(page, "#new-age", "9,5")
        press(page, "Enter")
        press(page, "Enter")
        assert page.inner_text("#progress") == "3 of 3 done"
        press(page, "u")
        assert page.inner_text("#progress") == "2 of 3 done"
        press(page, "x")
        page.fill("#note", "=Moved, twice")
        page.check("[value=poor_film]")
        press(page, "Enter")
        assert "Excluded by Smith, J" in page.inner_text("#state")

        choose(page, "rejected")
        page.select_option("#new-sex", "M")
        press(page, *"f" * 13)
        assert page.inner_text("#headline") == f"TW3 bone age {tw3_age('M', 'f' * 13):.1f} y"
        press(page, "Enter")
        choose(page, "patient", MARKUP)
        assert page.inner_text("#name").startswith(MARKUP)
        choose(page, "patient", "nobody")
        assert "No radiograph has this patient id" in page.inner_text("#film")

    assert stored(results).equals(before)
    said = invoke("export", results, "-o", tmp_path / "all.csv")
    assert "1 film(s) excluded, 2 corrected and 1 accepted" in said
    rows = by_name(pl.read_csv(tmp_path / "all.csv").to_dicts())
    second = rows["composite-F-106m"]
    assert corrected.startswith(f"TW3 bone age {second['bone_age_years']:.1f} y")
    assert (second["stage_ulna"], second["age_years"]) == ("H", 9.5)
    excluded = rows["composite-F-144m"]
    assert (excluded["bone_age_years"], excluded["reviewed_by"]) == (None, "Smith, J")
    assert excluded["review_note"] == "'=Moved, twice"
    assert rows["sexless"]["bone_age_years"] == pytest.approx(tw3_age("M", "f" * 13), abs=1e-3)
    for command in ("cohort", "report"):
        assert "1 film(s) excluded, 2 corrected" in invoke(
            command, results, "-o", tmp_path / command
        )
    invoke("forget", results, "--patient", "GIRL")
    kept = b"".join(file.read_bytes() for file in (results / "_decisions").iterdir())
    assert b"GIRL" not in kept and b"composite-F" not in kept and b"NOSEX" in kept


@pytest.mark.parametrize("pause", [0, 200])
def test_a_double_press_or_click_accepts_no_second_film(page, folder, pause):
    begin(page, "First", "check")
    choose(page, "sample")
    # Timed within the page, so that a busy machine cannot stretch the pause.
    page.evaluate(TWICE, ["Enter", "Enter", pause])
    idle(page)
    assert page.inner_text("#progress") == "1 of 4 done"
    page.evaluate(TWICE, ["#save", "#save", pause])
    idle(page)
    assert page.inner_text("#progress") == "2 of 4 done" and len(answers(folder)) == 2
    third = page.inner_text("#name")
    page.evaluate(TWICE, ["x", "ArrowRight", 0])
    idle(page)
    assert page.is_visible("#exclusion") and page.inner_text("#name") == third


@pytest.mark.parametrize("keys", [["Enter"], ["h", "Enter"]])
def test_no_key_lifts_another_readers_exclusion(browser, server, page, folder, keys):
    begin(page, "Second", "check")
    choose(page, "patient", "BOY3")
    with tab(browser, server[0]) as first:
        begin(first, "O\u2019Neil", "check")
        choose(first, "patient", "BOY3")
        press(first, "x")
        press(first, "2", "Enter")
    press(page, *keys)
    assert "Not saved. This film has changed" in page.inner_text("#notice")
    assert "Excluded by O\u2019Neil" in page.inner_text("#state")
    press(page, "h")
    assert "lift the exclusion first" in page.inner_text("#notice")
    press(page, "Enter")
    assert [answer.verdict for answer in answers(folder)] == ["excluded"]
    page.get_by_text("Lift the exclusion").click()
    idle(page)
    assert answers(folder)[-1].verdict == "accepted"


def test_a_refused_age_saves_nothing_until_it_is_put_right(page, folder):
    begin(page, "First", "check")
    choose(page, "patient", "BOY3")
    for text in ("114", "9-5", "-3"):
        page.fill("#new-gp-age", text)
        page.click("#save")
        idle(page)
        press(page, "Enter")
        assert "from 0 to 19" in page.inner_text("#notice") and answers(folder) == []
    type_in(page, "#new-gp-age", "9,5")
    assert page.is_hidden("#notice")
    press(page, "Enter")
    assert [answer.changes for answer in answers(folder)] == [{"gp_age_years": 9.5}]


@pytest.mark.parametrize("button", ["#accept", "#undo"])
def test_no_button_passes_over_an_age_that_was_just_typed(page, folder, button):
    begin(page, "First", "check")
    choose(page, "patient", "BOY3")
    press(page, "h", "Enter")
    page.fill("#new-gp-age", "114")
    page.evaluate(LEAVE_AND_CLICK, button)
    idle(page)
    assert "from 0 to 19" in page.inner_text("#notice")
    assert [answer.changes for answer in answers(folder)] == [{"stage_radius": "H"}]


def test_a_refused_exclusion_keeps_its_note(page, folder):
    begin(page, "First", "check")
    choose(page, "patient", "BOY3")
    press(page, "x")
    press(page, "2")
    page.fill("#note", "Moved")
    correct_header(folder, f"{COMPOSITES[3].name}.dcm", PatientAge="007Y")
    press(page, "Enter")
    assert "Not saved" in page.inner_text("#notice") and answers(folder) == []
    press(page, "x")
    press(page, "Enter")
    assert [(a.exclusion, a.note) for a in answers(folder)] == [("poor_film", "Moved")]


def test_a_saved_age_is_replaced_by_typing_and_holds_no_key_back(page, folder):
    begin(page, "First", "gp")
    press(page, *"9.5", "Shift+ArrowLeft")
    assert "W 240" in page.inner_text("#film")
    press(page, "Enter")
    press(page, "ArrowLeft")
    press(page, "ArrowRight")
    assert page.inner_text("#name") == "Film 2"
    press(page, "ArrowLeft")
    press(page, "7", "u")
    assert page.input_value("#gp-age") == "9.5"
    press(page, *"12", "Enter")
    assert [answer.gp_age_years for answer in answers(folder)] == [9.5, 12]


def test_undo_takes_back_the_last_letter_and_loses_no_reading(page, folder):
    begin(page, "First", "blind")
    press(page, *"e" * 13, "Enter")
    press(page, "f", "g", "u", "c")
    assert "".join(page.locator("#bones b").all_inner_texts()).strip() == "FC"
    press(page, "u", "u", "u")
    assert page.inner_text("#name") == "Film 2" and len(answers(folder)) == 1
    press(page, *"d" * 13, "Enter")
    press(page, "u")  # straight after a save, it takes that back, and keeps the letters
    assert page.inner_text("#name") == "Film 2" and len(answers(folder)) == 1
    press(page, "Enter")
    assert [set(answer.stages.values()) for answer in answers(folder)] == [{"E"}, {"D"}]


@pytest.mark.parametrize(("seen", "blind"), [("disagreements", "no"), ("sample", "yes")])
def test_a_list_that_shows_ages_ends_blindness_and_no_other_does(page, folder, seen, blind):
    begin(page, "O'Neil", "check")
    choose(page, seen)
    assert (" y" in page.inner_text("#films")) == (blind == "no")
    opened = {d.path for d in read_decisions(folder / "results")} if blind == "yes" else set()
    begin(page, "o\u2019neil", "gp")
    choose(page, "labelled")
    for _ in range(6):
        type_in(page, "#gp-age", "9")
    unopened = [row["blind"] for row in readings(page, folder) if row["path"] not in opened]
    assert len(unopened) == 6 - len(opened) >= 2 and set(unopened) == {blind}


def test_a_missing_file_is_skipped_and_a_reload_keeps_the_sample_and_the_place(page, folder):
    begin(page, "First", "blind")
    type_in(page, "#size", "3")
    press(page, *"e" * 13, "Enter")
    press(page, "ArrowRight")
    press(page, "f", "g")
    page.on("dialog", lambda question: question.accept())
    page.reload()
    page.wait_for_selector("#films button")
    idle(page)
    assert (page.inner_text("#name"), page.inner_text("#progress")) == ("Film 3", "1 of 3 done")
    assert "".join(page.locator("#bones b").all_inner_texts()).strip() == "FG"
    press(page, "Escape")
    for file in (folder / "archive").iterdir():
        file.unlink()
    for _ in range(KEPT_LISTS):  # so that the server forgets this reader's
        page.request.post(f"{page.url}api/lists?reader=Other&mode=gp", data={"name": "read"})
    page.reload()
    page.wait_for_selector("#films button")
    idle(page)
    assert "has gone" in page.inner_text("#film") and "composite" not in page.inner_text("body")
    press(page, "Enter")
    assert page.inner_text("#name") == "Film 2"
    press(page, "Enter")
    assert "except 2 that cannot be shown" in page.inner_text("#notice")
    assert len(answers(folder)) == 1


def test_blind_greulich_pyle_ages_reach_evaluate_as_they_are(browser, server, page, folder):
    replies = []
    page.on("response", lambda reply: replies.append(reply))
    begin(page, "Smith, J", "gp")
    choose(page, "labelled")
    assert page.inner_text("#child-sex") in ("Female", "Male") and page.is_hidden("#staging")
    press(page, *"114", "Enter")
    assert "from 0 to 19" in page.inner_text("#notice") and answers(folder) == []
    press(page, "u")
    for keys in ("9,5", "9y6m", "12", "7.25", "13y"):
        press(page, *keys, "Enter")
    press(page, "Space")
    assert page.inner_text("#progress") == "6 of 6 done"
    told = [r.json() for r in replies if "/films/" in r.url and "pixels" not in r.url]
    assert {key for film in told if "sex" in film for key in film} == {
        "sex", "regions", "decision", "earlier", "seen", "version",
    }  # fmt: skip
    begin(page, "Smith, J", "blind")  # staging a film replaces no age
    press(page, *"e" * 13, "Enter")
    rows = readings(page, folder)
    assert sorted(float(row["gp_age_years"]) for row in rows) == [7.25, 9.5, 9.5, 12, 13]
    assert {(row["reader"], row["blind"]) for row in rows} == {("Smith, J", "yes")}
    assert len(readings(page, folder, "readings-tw3.csv")) == 1

    sheet, output = folder / "sheets" / "readings.csv", folder / "sheets" / "evaluation"
    invoke("evaluate", folder / "results", "--labels", sheet, "--no-figures", "-o", output)
    model = dict(stored(folder / "results").select("path", "gp_age_years").rows())
    error = np.mean([abs(model[row["path"]] - float(row["gp_age_years"])) for row in rows])
    found = pl.read_csv(output / "metrics.csv").filter(sex="all", age_range="all")
    assert found.filter(metric="mae_years")["value"].item() == pytest.approx(error, abs=1e-3)


def test_a_decision_that_rests_on_a_changed_sex_comes_back(page, folder):
    begin(page, "Checker", "check")
    choose(page, "patient", "BOY3")
    type_in(page, "#new-gp-age", "6")
    press(page, "h", "Enter")
    begin(page, "Reader", "gp")
    choose(page, "labelled")
    for _ in range(6):
        type_in(page, "#gp-age", "9")
    correct_header(folder, f"{COMPOSITES[3].name}.dcm", PatientSex="F")
    assert len(readings(page, folder)) == 5 and "Left out" in page.inner_text("#notice")
    begin(page, "Reader", "gp")
    choose(page, "labelled")
    assert (page.inner_text("#progress"), page.inner_text("#child-sex")) == (
        "5 of 6 done",
        "Female",
    )
    assert "sex" in page.inner_text("#state") and page.input_value("#gp-age") == ""
    begin(page, "Checker", "check")
    assert (page.input_value("#list"), page.inner_text("#progress")) == ("recheck", "0 of 1 done")
    assert "sex" in page.inner_text("#state") and page.input_value("#new-gp-age") == ""
    press(page, "Enter")
    assert answers(folder)[-1].changes == {"stage_radius": "H"}  # which rests on no sex
    assert "stale" not in current_films(folder / "results", ["review"])["review"]


@pytest.mark.parametrize("mode", ["check", "blind", "gp"])
def test_the_film_and_every_control_fit_a_laptops_screen(page, mode):
    begin(page, "First", mode)
    choose(page, "sample")
    for keys in [[]] if mode == "gp" else [["h"], *[["ArrowDown"] * 5] * 2]:
        press(page, *keys)
        assert page.evaluate(OUT_OF_SIGHT) == []
    assert page.locator("#film").bounding_box()["width"] > 420


def test_blind_readings_reach_evaluate_and_train(browser, clinic, results, tmp_path):
    sheet, letters_of = tmp_path / "readings.csv", {"First": "e" * 13, "Second": "ff" + "e" * 11}
    names = tmp_path / "names.csv"
    names.write_text("id\n" + "".join(f"{composite.name}\n" for composite in COMPOSITES))
    command = ["review", results, "--blind", "--labels", names, "--no-browser", "-o", sheet]
    with serving(*command) as address:
        for reader, keys in letters_of.items():
            with tab(browser, address) as page:
                replies = []
                page.on("response", lambda response, to=replies: to.append(response))
                assert page.locator("#start-check").count() == 0
                begin(page, reader, "blind")
                choose(page, "labelled" if reader == "First" else "read")
                assert page.inner_text("#progress") == "0 of 6 done"
                assert page.locator("#bones b").all_inner_texts() == ["\xa0"] * 13
                press(page, "Enter")
                assert "Stage every bone first" in page.inner_text("#notice")
                for _ in range(6):
                    press(page, *keys, "Enter")
                assert page.inner_text("#progress") == "6 of 6 done"
                told = [a.json() for a in replies if "/films/" in a.url and "pixels" not in a.url]
                assert {key for film in told if "regions" in film for key in film} == {
                    "regions", "close_ups", "decision", "earlier", "seen", "version",
                }  # fmt: skip
                lists = [a.json()["films"] for a in replies if "/list" in a.url]
                assert {key for films in lists for film in films for key in film} == {
                    "id",
                    "number",
                    "state",
                }
                assert ("Second" if reader == "First" else "First") not in json.dumps(told)
                unblinded = f"{address}api/films/{lists[0][0]['id']}?reader={reader}&mode=check"
                assert "blind reading only" in page.request.get(unblinded).text()
                page.click("#write-sheet")
                idle(page)

    rows = list(csv.DictReader(sheet.open()))
    assert len(rows) == 12
    for row in rows:
        letters = letters_of[row["reader"]]
        assert "".join(row[f"stage_{bone}"] for bone in BONES) == letters.upper()
        assert float(row["bone_age_years"]) == pytest.approx(tw3_age(row["sex"], letters), abs=1e-3)
        assert row["blind"] == "yes"
    invoke("evaluate", results, "--labels", sheet, "--no-figures", "-o", tmp_path / "evaluation")
    metrics = pl.read_csv(tmp_path / "evaluation" / "metrics.csv")
    same = metrics.filter(metric="c_score_0", sex="all", age_range="all", item="dp3")
    scored = stored(results).filter(status="ok")
    assert same["value"].item() == pytest.approx((scored["stage_dp3"] == "E").mean())

    pytest.importorskip("torch")
    options = ["--from", "compact", "--steps", 1, "-o", tmp_path / "model"]
    invoke("train", "stages", clinic / "archive", "--labels", sheet, *options)
    tuned = FilmScorer(load_bundle(tmp_path / "model" / "bundle"), "cpu")
    assert score_file(COMPOSITES[0].path, tuned, "F")["stage_source"] == "readers"


def test_every_key_and_drag_changes_the_view_and_z_resets_it(page):
    begin(page, "First", "check")
    choose(page, "sample")
    film = page.locator("#film")
    views = [film.screenshot()]
    for key in (*"r+tn", "Shift+ArrowLeft", "Shift+ArrowUp"):
        press(page, key)
        views.append(film.screenshot())
    for button in ("left", "right"):
        page.mouse.move(400, 300)
        page.mouse.down(button=button)
        page.mouse.move(350, 330)
        page.mouse.up(button=button)
        views.append(film.screenshot())
    assert len(set(views)) == len(views)
    press(page, "z", "r")
    assert film.screenshot() == views[0]


def test_a_film_that_a_run_has_replaced_takes_no_decision(page, folder):
    begin(page, "First", "check")
    choose(page, "patient", "BOY3")
    name = f"{COMPOSITES[3].name}.dcm"
    save(folder / "archive" / name, radiograph(COMPOSITES[4].film()[:, ::-1], "other", "M", 99))
    score(folder / "archive", folder / "results", name)
    press(page, "x")
    press(page, "1", "Enter")
    assert "Not saved. This film's row has changed" in page.inner_text("#notice")
    assert answers(folder) == []
    choose(page, "patient", "BOY3")
    assert "Enter goes on" in page.inner_text("#film")
    press(page, "Enter")
    assert answers(folder) == []
