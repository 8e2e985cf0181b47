import io
import os
import zipfile

import pytest

from batchage.archive.reader import read
from batchage.archive.walk import walk
from batchage.demo.export import to_bytes
from tests.support import hand, save

FILM = to_bytes(hand())


def zipped(*members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return buffer.getvalue()


def outcomes(*roots):
    found = [
        (e.path.removeprefix(f"{roots[0]}/"), read(e).columns.get("reason")) for e in walk(roots)
    ]
    assert len(dict(found)) == len(found)
    return dict(found)


def test_odd_names_links_and_pipes(tmp_path):
    root = tmp_path / "export"
    for name in ["a b/é", os.fsdecode(b"caf\xe9"), r"caf\xe9"]:
        save(root / name, FILM)
    save(tmp_path / "neighbour", FILM)
    links = {"a b/loop": root, "0 alias": "a b", "up": "..", "dangling": "gone", "self": "self"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    assert outcomes(root, root / "a b", root) == {
        "a b/é": None,
        r"caf\xe9": None,
        r"caf\x5cxe9": None,
        "dangling": "vanished",
        "self": "io_error",
        "pipe": "not_a_file",
    }


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_zips(tmp_path):
    inner = zipped(("IM2", FILM), ("3.zip", zipped(("4.zip", zipped(("IM4", FILM))))))
    members = [("DICOM/", b""), ("DICOM/IM1", FILM), ("DICOM/IM1", b"text"), ("in.zip", inner)]
    save(tmp_path / "cd.ZIP", zipped(*members))
    save(tmp_path / "half.zip", zipped(("IM1", FILM))[:5000])
    save(tmp_path / "none.zip", zipped())
    flipped = bytearray(zipped(("IM1", FILM), method=zipfile.ZIP_STORED))
    flipped[200_000] ^= 1
    save(tmp_path / "flipped.zip", bytes(flipped))
    assert outcomes(tmp_path) == {
        "cd.ZIP!DICOM/IM1": None,
        "cd.ZIP!DICOM/IM1#2": "not_an_image",
        "cd.ZIP!in.zip!IM2": None,
        "cd.ZIP!in.zip!3.zip!4.zip": "too_large",
        "half.zip": "corrupt",
        "none.zip": "empty",
        "flipped.zip!IM1": "corrupt",
    }


def test_a_file_that_leaves_after_listing(tmp_path):
    [entry] = walk([save(tmp_path / "IM1", FILM)])
    (tmp_path / "IM1").unlink()
    assert read(entry).columns["reason"] == "vanished"


def test_what_is_not_permitted(tmp_path, monkeypatch):
    save(tmp_path / "closed/IM1", FILM).parent.chmod(0)
    save(tmp_path / "IM2", FILM).chmod(0)
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may read anything
    try:
        found = outcomes(type(tmp_path)("."))
    finally:
        os.seteuid(user)
        (tmp_path / "closed").chmod(0o700)
    assert found == {"closed": "unreadable_folder", "IM2": "not_permitted"}
