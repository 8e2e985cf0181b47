"""Files on disk, with the rows that a run would give them."""

import hashlib
import itertools
import os
import shutil
import zipfile
from datetime import UTC, datetime

import polars as pl
import pytest

from batchage.archive.walk import walk
from batchage.results.parts import Parts
from batchage.results.store import Store

FILES = {"a/hand.dcm": "hand 1", "b/hand.dcm": "hand 2", "hand.png": "hand 3", "knee.dcm": "knee 4"}
OF_THE_PLACE = ["path", "known_as", "file_ctime"]
_days = itertools.count(1)


def row_of(entry, digits):
    with entry.open() as file:
        content = file.read()
    row = entry.columns() | {"flags": [], "model": "m", "status": "skipped"}
    if entry.path.endswith(".dcm"):
        row |= {"sop_instance_uid": content.decode(), "status": "rejected", "reason": "no_hand"}
    if content.startswith(b"hand"):
        pixels = hashlib.sha256(content).hexdigest()[:digits] or None
        row |= {"pixel_hash": pixels, "status": "ok", "reason": None}
    return row


def run(archive, results, digits=20, **columns):
    known, day = set(Parts(results).read([])["path"]), next(_days)
    origin = {"run_id": f"{day:04}", "processed_at": datetime.fromtimestamp(day * 86400, UTC)}
    with Store(results) as store:
        for entry in walk([archive]):
            if entry.path not in known:
                store.add([row_of(entry, digits) | origin | columns])
                store.flush()
        store.settle()
    return pl.read_parquet(results / "*.parquet").sort("path")


def paths(archive):
    return sorted(entry.path for entry in walk([archive]))


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def pack(path, files):
    with zipfile.ZipFile(path, "w") as packed:
        for name, text in files.items():
            packed.writestr(name, text)


@pytest.fixture
def old(tmp_path):
    folder = fill(tmp_path / "old", FILES | {"copy.dcm": "hand 1", "notes": "text", "empty": ""})
    pack(folder / "cd.zip", {"IM1.dcm": "hand 5"})
    return folder


@pytest.mark.parametrize("leave_link", [False, True])
def test_a_moved_archive_keeps_its_rows_under_the_new_paths(old, tmp_path, leave_link):
    before, new = run(old, tmp_path / "results"), old.rename(tmp_path / "new")
    if leave_link:
        old.symlink_to(new)
    after = run(new, tmp_path / "results")
    assert after["path"].to_list() == paths(new)
    assert after.drop(OF_THE_PLACE).equals(before.drop(OF_THE_PLACE))


def test_an_archive_that_was_copied_and_only_later_deleted(old, tmp_path):
    before, new = run(old, tmp_path / "results"), shutil.copytree(old, tmp_path / "new")
    assert run(new, tmp_path / "results").height == 2 * before.height
    shutil.rmtree(old)
    after = run(new, tmp_path / "results")
    assert after["path"].to_list() == paths(new)
    assert after["flags"].equals(before["flags"])


def test_films_that_were_renamed_and_packed_anew(old, tmp_path):
    run(old, tmp_path / "results")
    (old / "hand.png").rename(old / "renamed.png")
    (old / "knee.dcm").unlink()
    pack(old / "cd.zip", {"x/IM2.dcm": "hand 5", "IM3.dcm": "knee 4"})
    assert run(old, tmp_path / "results")["path"].to_list() == paths(old)


def test_another_childs_file_of_the_same_name_and_size_takes_no_row(tmp_path):
    run(fill(tmp_path / "monday", FILES), tmp_path / "results")
    shutil.rmtree(tmp_path / "monday")
    others = {name: f"{text[:5]}{n + 5}" for n, (name, text) in enumerate(FILES.items())}
    assert run(fill(tmp_path / "tuesday", others), tmp_path / "results").height == 2 * len(FILES)


def test_a_sex_from_a_sheet_follows_the_file(tmp_path):
    old = fill(tmp_path / "old", {"hand.png": "hand 1"})
    run(old, tmp_path / "results", sheet_sex={"value": "F", "run_id": "0"})
    new = old.rename(tmp_path / "new")
    after = run(new, tmp_path / "results")
    assert after.select("path", "sex", "sex_source").rows() == [(*paths(new), "F", "metadata")]


@pytest.mark.parametrize("digits", [16, 0])
def test_a_row_with_an_earlier_kind_of_hash_or_none_follows_too(old, tmp_path, digits):
    run(old, tmp_path / "results", digits)
    new = old.rename(tmp_path / "new")
    assert run(new, tmp_path / "results")["path"].to_list() == paths(new)


@pytest.mark.parametrize("same_time", [True, False])
def test_a_file_that_could_not_be_read_in_its_old_place(tmp_path, same_time):
    old, unread = fill(tmp_path / "old", FILES), dict.fromkeys(["sop_instance_uid", "pixel_hash"])
    run(old, tmp_path / "results", status="error", reason="not_permitted", **unread)
    new = old.rename(tmp_path / "new")
    if not same_time:
        os.utime(new / "knee.dcm", (0, 0))
    left = [] if same_time else [str(old / "knee.dcm")]
    assert run(new, tmp_path / "results")["path"].to_list() == paths(new) + left


def test_a_hand_does_not_inherit_the_row_of_a_picture_with_its_name_and_size(tmp_path):
    old = fill(tmp_path / "old", {"1.bmp": "knee 1"})
    run(old, tmp_path / "results", sheet_sex={"value": "F"}, status="rejected", reason="no_hand")
    shutil.rmtree(old)
    after = run(fill(tmp_path / "new", {"1.bmp": "hand 1"}), tmp_path / "results")
    assert after["status"][0] == "ok"


def test_a_gone_file_that_is_like_no_other_needs_no_settling(tmp_path, monkeypatch):
    archive = fill(tmp_path / "archive", FILES)
    before = run(archive, tmp_path / "results")
    (archive / "a/hand.dcm").unlink()
    monkeypatch.setattr("batchage.results.settle.plan", None)
    assert run(archive, tmp_path / "results").equals(before)
