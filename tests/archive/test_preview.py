"""The small image by which a caller turns away what is no hand."""

import cv2
import numpy as np
import pytest
from pydicom import uid

from batchage.archive import reader
from batchage.archive.walk import walk
from batchage.errors import BatchageError
from batchage.reports.film_lookup import film_of
from tests.archive.storage import GREY, WAYS, compressed, stored
from tests.archive.test_reduced import LARGE, REDUCED, SIZE, WHOLE, j2k
from tests.support import save


def previewed(tmp_path, content, answer=False):
    seen = []
    [entry] = walk([save(tmp_path / "IM1", content)])
    return reader.read(entry, preview=lambda small: seen.append(small) or answer), seen


def likeness(small, film):
    expected = cv2.resize(film, small.shape[::-1], interpolation=cv2.INTER_AREA)
    return abs(np.corrcoef(small.ravel(), expected.ravel())[0, 1])


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_storing_shows_the_film(tmp_path, way):
    reading, [small] = previewed(tmp_path, WAYS[way], answer=True)
    plain = reader.read(*walk([tmp_path / "IM1"]))
    assert (small.dtype, 120 <= max(small.shape) <= 240) == (np.float32, True)
    assert np.divide(*small.shape) == pytest.approx(np.divide(*plain.film.shape), rel=0.02)
    assert likeness(small, plain.film) > 0.9 or way == "padding"
    assert small.max() - small.min() < 4400 or way == "palette"
    assert reading.columns == plain.columns
    np.testing.assert_array_equal(reading.film, plain.film)


@pytest.mark.parametrize("way", [*REDUCED, *WHOLE])
def test_jpeg_2000_is_not_decoded_whole_where_that_can_be_spared(tmp_path, monkeypatch, way):
    pixels, encode, tags = (REDUCED | WHOLE)[way]
    calls, decode = [], reader.decode
    monkeypatch.setattr(reader, "decode", lambda dataset: calls.append(1) or decode(dataset))
    _, [small] = previewed(tmp_path, compressed(uid.JPEG2000, encode(pixels), **SIZE, **tags))
    assert likeness(small, LARGE) > (0.6 if "overlay" in way else 0.95)  # which stays in view
    if way in (*REDUCED, "12 bits coded as 16", "very tall pixels"):
        assert not calls


@pytest.mark.parametrize(("rows", "expected"), [(952, 238), (953, 120), (1904, 238), (1905, 120)])
def test_jpeg_2000_gives_its_smallest_copy_of_120_pixels(tmp_path, rows, expected):
    frame = j2k(cv2.resize(LARGE, (600, rows)))
    _, [small] = previewed(tmp_path, compressed(uid.JPEG2000, frame, Rows=rows, Columns=600))
    assert len(small) == expected


@pytest.mark.parametrize(("part", "previews"), [("HAND", 0), ("FOOT", 1), ("", 1)])
def test_a_film_that_is_called_a_hand_gets_the_full_search(tmp_path, part, previews):
    reading, seen = previewed(tmp_path, stored(LARGE, BodyPartExamined=part))
    assert (len(seen), reading.film is None) == (previews, bool(previews))


def test_what_is_turned_away_keeps_its_header_columns(tmp_path):
    (refused, _), (kept, _) = (previewed(tmp_path, WAYS["explicit"], a) for a in (False, True))
    assert (refused.film, refused.columns["status"]) == (None, "rejected")
    assert refused.columns["reason"] == "no_hand"
    differing = {key for key in kept.columns if refused.columns.get(key) != kept.columns[key]}
    assert differing - {"file_stamp", "file_ctime"} == {"flags", "pixel_hash", "fingerprint"}


@pytest.mark.parametrize(
    "content",
    [
        WAYS["explicit"][:-900],
        compressed(uid.JPEG2000, j2k(LARGE)[:-900], **SIZE),
        stored(np.zeros_like(LARGE)),
    ],
    ids=["cut", "cut frame", "blank"],
)
def test_damage_is_still_an_error(tmp_path, content):
    assert previewed(tmp_path, content)[0].columns["status"] == "error"


def test_the_caller_s_fault_is_not_blamed_on_the_file():
    with pytest.raises(ZeroDivisionError):
        reader.read_image(GREY, preview=lambda _: 1 / 0)


def test_a_person_can_still_look_at_what_was_turned_away(tmp_path):
    row = {"pixel_hash": None, "flags": []} | previewed(tmp_path, WAYS["explicit"])[0].columns
    assert likeness(film_of(row), GREY) > 0.99
    with pytest.raises(BatchageError, match="has changed"):
        film_of(row | {"file_stamp": 1})
