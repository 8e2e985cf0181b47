import polars as pl
import pytest

from batchage.api.results import forget_patients
from batchage.errors import BatchageError
from batchage.results import current
from batchage.results.current import REVIEW_COLUMNS, WHOLE_ROW, Results, current_films
from batchage.results.decisions import (
    LOG,
    Answer,
    Decision,
    copy_decisions,
    read_decisions,
    save_decisions,
)
from batchage.results.parts import read_part, stored_rows
from batchage.results.store import Store
from batchage.standards.bones import BONES
from batchage.standards.tw3_tables import STAGE_SCORES

EXCLUDED = {"verdict": "excluded", "exclusion": "poor_film"}


def film(name, **columns):
    """A girl's hand with every bone at stage E."""
    stages = {f"stage_{b}": "E" for b in BONES} | {f"stage_value_{b}": 4.0 for b in BONES}
    return {
        "path": f"/pacs/{name}", "status": "ok", "flags": [], "sex": "F", "age_years": 8.0,
        "age_precision": "month", "patient_id": f"patient-{name}", "pixel_hash": f"pixels-{name}",
        "sop_instance_uid": f"uid-{name}", "standard": "TW3", "rus_score": 1.0,
        "bone_age_years": 7.0, "bone_age_low": 6.0, "bone_age_high": 8.0, "gp_age_years": 7.5,
    } | stages | columns  # fmt: skip


def write(folder, *rows):
    with Store(folder) as store:
        store.add(rows)
        store.flush()


def decide(folder, name, undoes=None, **answer):
    row = film(name)
    decision = Decision(
        reader="first",
        answer=Answer(**answer),
        undoes=undoes,
        pixel_hashes=[row["pixel_hash"]],
        **{column: row[column] for column in ("path", "patient_id", "sop_instance_uid", "sex")},
    )
    save_decisions(folder, [decision])
    return decision


def reviewed(folder):
    found = current_films(folder, WHOLE_ROW, every_file=True)
    return found, {row["path"].rpartition("/")[2]: row for row in found.to_dicts()}


def test_checks_are_applied_and_counted_and_the_stored_rows_stay(tmp_path):
    write(tmp_path, *map(film, "abcde"))
    before = stored_rows(tmp_path)
    decide(tmp_path, "a", **EXCLUDED)
    decide(tmp_path, "b", verdict="corrected", stages={"ulna": "G"})
    decide(tmp_path, "c", verdict="accepted")
    decide(tmp_path, "d", verdict="read", stages={"ulna": "A"})
    found, rows = reviewed(tmp_path)
    [note] = Results(tmp_path).notes
    assert "1 film(s) excluded, 1 corrected and 1 accepted" in note
    assert list(rows) == list("abcde")
    assert (rows["a"]["status"], rows["a"]["reason"]) == ("rejected", "excluded")
    assert rows["a"]["bone_age_years"] is rows["a"]["gp_age_years"] is None
    scores = STAGE_SCORES["F"]
    assert rows["b"]["rus_score"] == sum(scores[b][6 if b == "ulna" else 4] for b in BONES)
    assert (rows["b"]["bone_age_low"], rows["b"]["gp_age_years"]) == (None, 7.5)
    assert rows["b"]["corrected_columns"] == "stage_ulna"
    unsettled = pl.exclude(*REVIEW_COLUMNS, "standing", "patient_key", "arrival")
    assert found[2:].select(unsettled).equals(before[2:].select(unsettled))
    assert stored_rows(tmp_path).equals(before)
    narrow = current_films(tmp_path, ["rus_score"])
    assert narrow["rus_score"].equals(found["rus_score"][1:])


def test_another_sex_takes_its_own_tables_and_drops_the_greulich_pyle_age(tmp_path):
    write(tmp_path, film("a"))
    decide(tmp_path, "a", verdict="corrected", sex="M")
    row = reviewed(tmp_path)[1]["a"]
    assert row["rus_score"] == sum(STAGE_SCORES["M"][bone][4] for bone in BONES)
    assert (row["sex"], row["gp_age_years"]) == ("M", None)


def test_the_sd_score_follows_a_corrected_age(tmp_path):
    write(tmp_path, film("a", age_years=15.0))
    assert stored_rows(tmp_path)["flags"].to_list() == [["far_from_age"]]
    decide(tmp_path, "a", verdict="corrected", age_years=8)
    row = reviewed(tmp_path)[1]["a"]
    assert (row["flags"], row["bone_age_low"]) == ([], 6)
    assert row["gp_sd_score"] == pytest.approx(-6 / 10.23, abs=1e-3)  # months, over the SD at 8 y


def test_a_rejected_hand_gets_an_age_only_from_all_its_stages(tmp_path):
    kept = ("path", "flags", "sex", "patient_id", "pixel_hash", "sop_instance_uid")
    write(tmp_path, {c: film("a")[c] for c in kept} | {"status": "rejected"})
    decide(tmp_path, "a", verdict="corrected", stages={"ulna": "H"})
    assert reviewed(tmp_path)[1]["a"]["bone_age_years"] is None
    mature = dict.fromkeys(BONES, "I") | {"ulna": "H"}
    decide(tmp_path, "a", verdict="corrected", stages=mature)
    row, flags = reviewed(tmp_path)[1]["a"], ["at_tw3_maximum"]
    assert (row["status"], row["bone_age_years"], row["flags"]) == ("ok", 15, flags)


def test_a_decision_follows_its_film_and_goes_stale_with_new_pixels(tmp_path):
    write(
        tmp_path,
        film("a", path="/new/moved"),
        film("a", path="/new/copy"),
        film("a", path="/new/misfiled", patient_id="another"),
        film("b", pixel_hash="new"),
        film("c", path="/new/moved-and-changed", pixel_hash="newer"),
    )
    for name in "abc":
        decide(tmp_path, name, **EXCLUDED)
    found, _ = reviewed(tmp_path)
    assert found["review"].to_list() == ["excluded"] * 3 + ["stale"] * 2
    assert found["status"].to_list() == ["rejected"] * 3 + ["ok"] * 2
    assert "2 film(s) changed" in Results(tmp_path).notes[1]


def test_an_anonymisers_one_uid_makes_no_other_film_stale(tmp_path):
    write(tmp_path, *(film("a", path=f"/new/{n}", pixel_hash=str(n)) for n in range(20)))
    decide(tmp_path, "a", **EXCLUDED)
    assert Results(tmp_path).notes == []


def test_undoing_brings_back_the_check_before(tmp_path):
    write(tmp_path, film("a"))
    decide(tmp_path, "a", verdict="accepted")
    decide(tmp_path, "a", undoes=decide(tmp_path, "a", **EXCLUDED).id, **EXCLUDED)
    assert reviewed(tmp_path)[1]["a"]["review"] == "accepted"


def test_a_kill_at_any_byte_keeps_what_was_saved_and_damage_is_named(tmp_path):
    write(tmp_path, film("a"))
    first = decide(tmp_path, "a", verdict="corrected", gp_age_years=7.6)
    log = tmp_path / LOG
    saved = log.read_bytes()
    for cut in range(0, len(saved) - 1, 17):
        log.write_bytes(saved + saved[:cut])
        assert read_decisions(tmp_path) == [first]
        second = decide(tmp_path, "a", verdict="accepted")
        assert read_decisions(tmp_path) == [first, second]
    log.write_bytes(saved.replace(b'"gp_age_years": 7.6', b'"gp_age_years": 3.6'))
    with pytest.raises(BatchageError, match=r"Line 1 .* is damaged"):
        reviewed(tmp_path)


def test_decisions_are_copied_and_forgotten(tmp_path):
    results, copy = tmp_path / "results", tmp_path / "copy"
    for folder in (results, copy):
        write(folder, film("a"), film("b"))
    decide(results, "a", undoes=decide(results, "a", **EXCLUDED).id, **EXCLUDED)
    decide(results, "b", **EXCLUDED)
    assert copy_decisions(results, copy) == 1
    assert "Erased 1 decision" in str(forget_patients(results, "patient-a"))
    assert b"patient-a" not in (results / LOG).read_bytes()
    for folder in (results, copy):
        assert reviewed(folder)[0].filter(pl.col("review") == "excluded").height == 1


@pytest.fixture
def parts_read(monkeypatch):
    """The names of the parts from which rows are fetched by their paths."""
    names = []

    def reading(part, columns):
        names.append(part.name)
        return read_part(part, columns)

    monkeypatch.setattr(current, "read_part", reading)
    return names


def test_a_corrected_row_is_read_again_only_once_its_part_has_changed(tmp_path, parts_read):
    write(tmp_path, film("a"), film("b"))
    decide(tmp_path, "a", verdict="corrected", stages={"radius": "H"})
    results, columns = Results(tmp_path), ["stage_radius", "age_years"]
    for _ in range(3):
        assert results.films(columns).row(0) == ("/pacs/a", "H", 8.0)
    assert len(parts_read) == 1
    write(tmp_path, film("a", age_years=9.0))
    assert results.films(columns).row(0) == ("/pacs/a", "H", 9.0)


def test_batches_read_each_part_once_whatever_the_order_asked_for(
    tmp_path, parts_read, monkeypatch
):
    monkeypatch.setattr("batchage.results.store._ROWS_A_PART", 2)
    write(tmp_path, *map(film, "abcdef"))
    batches = Results(tmp_path).batches([f"/pacs/{name}" for name in "acebdf"], ["sex"], 2)
    assert pl.concat(batches)["path"].to_list() == [f"/pacs/{name}" for name in "abcdef"]
    assert len(parts_read) == 3


def test_one_patients_films_are_as_they_are_among_all(tmp_path):
    write(tmp_path, film("a"), film("b"), film("c", patient_id="patient-a"))
    decide(tmp_path, "a", verdict="corrected", sex="M")
    results, columns = Results(tmp_path), [*WHOLE_ROW, "child", "best", "age"]
    own = results.films(columns, patient="patient-a")
    assert own["sex"].to_list() == ["M", "M"]
    assert own.equals(results.films(columns).filter(patient_id="patient-a"))
    assert results.films(columns, patient="nobody").is_empty()


def test_a_corrected_row_may_be_asked_for_twice(tmp_path):
    write(tmp_path, film("a"), film("b"))
    decide(tmp_path, "a", verdict="corrected", sex="M")
    rows = Results(tmp_path).rows(["/pacs/a", "/pacs/b", "/pacs/a"], ["sex"])
    assert rows["sex"].to_list() == ["M", "F", "M"]


def test_a_row_that_is_kept_at_hand_does_not_hold_the_rest_of_its_part(tmp_path):
    write(tmp_path, *(film(f"{n:0200}") for n in range(200)))
    [part] = tmp_path.glob("part-*")
    kept = Results(tmp_path)._few_rows(part, (f"/pacs/{7:0200}",), ("path", "patient_id"), None)
    assert kept["patient_id"].to_list() == [f"patient-{7:0200}"]
    assert kept.to_arrow(compat_level=pl.CompatLevel.newest()).get_total_buffer_size() < 2000
