"""JPEG 2000 and HTJ2K at reduced size, beside the same pixels stored without compression."""

import struct

import cv2
import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from batchage.archive import reader
from batchage.archive.reduced import hash_of_reduced, reduce_pixels
from batchage.archive.walk import walk
from batchage.backends.bundle import load_bundle
from batchage.hand.geometry import apply, between_sizes
from batchage.pipeline import FilmScorer, score_file
from tests.archive.storage import (
    EIGHT_BITS,
    GREY,
    J2K,
    NO_WINDOW,
    SIGNED_TAGS,
    compressed,
    picture,
    stored,
)
from tests.support import save

# The least that is decoded at half size, with odd sides, and a marker whose edges ring.
LARGE = cv2.resize(GREY.astype(np.uint16) * 16, (749, 953))
LARGE[41:70, 41:60], LARGE[50:61, 46:55] = 4095, 0
SIZE = {"Rows": 953, "Columns": 749}


def j2k(pixels, **options):
    return bytes(imagecodecs.jpeg2k_encode(pixels, 0, **J2K | options))


def htj2k(pixels, **options):
    return bytes(imagecodecs.htj2k_encode(pixels, reversible=True, **options))


def htj2k_of_12_bits(pixels, step=None):
    """Lossy with a `step`. The encoder knows only 16 bits, so the stream is relabelled."""
    if step:
        frame = bytes(imagecodecs.htj2k_encode(pixels << 4, step * 16, reversible=False))
    else:
        frame = htj2k(pixels.astype(np.int16) - 2048)
    return frame[:42] + bytes([12 - 1]) + frame[43:]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Gives a data set's reading, and whether all of its pixels were decoded."""
    calls, decode = [], reader.decode
    monkeypatch.setattr(reader, "decode", lambda dataset: calls.append(1) or decode(dataset))

    def read(dataset, **options):
        calls.clear()
        [entry] = walk([save(tmp_path / "IM1", dataset)])
        return reader.read(entry, **options), bool(calls)

    return read


def test_the_computed_reduced_image_equals_that_of_a_codec():
    rng = np.random.default_rng(0)
    for bits in (8, 12, 14) * 10:
        shape, level = rng.integers((250, 33), (262, 70)), int(rng.integers(1, 4))
        pixels = (rng.integers(0, 2, shape) * (2**bits - 1)).astype(np.uint16)
        decoded = imagecodecs.htj2k_decode(htj2k(pixels.astype(np.int16)), skipres=level)
        np.testing.assert_array_equal(
            reduce_pixels(pixels, level).clip(-(2**15), 2**15 - 1), decoded
        )


def test_the_hash_of_pixels_whose_sums_overflow_is_the_one_that_results_hold():
    pixels = (np.arange(300 * 70, dtype=np.uint32) * np.uint32(2654435761) >> 2).reshape(300, 70)
    assert hash_of_reduced(reduce_pixels(pixels, 2)) == "aedfa946c2a3dc30105a"


SIGNED = LARGE.astype(np.int16) - 2048
GRID = np.zeros_like(LARGE)
GRID[1::32], GRID[:, 1::32] = 4096, 4096
REDUCED = {
    "12 bits": (LARGE, j2k, {}),
    "8 bits": ((LARGE >> 4).astype(np.uint8), lambda p: j2k(p, bitspersample=8), EIGHT_BITS),
    "16 bits": (LARGE * 16, htj2k, {"BitsStored": 16, "HighBit": 15, **NO_WINDOW}),
    "HTJ2K": (LARGE, htj2k_of_12_bits, {}),
    "signed": (SIGNED, j2k, SIGNED_TAGS),
    "in a JP2 box": (LARGE, lambda p: j2k(p, codecformat="jp2"), {}),
    "MONOCHROME1": (4095 - LARGE, htj2k_of_12_bits, {"PhotometricInterpretation": "MONOCHROME1"}),
}
WHOLE = {
    "tiles": (LARGE * 16, lambda p: htj2k(p, tile=(256, 256)), REDUCED["16 bits"][2]),
    "12 bits coded as 16": (LARGE, htj2k, {}),
    "overlay in bit 12": (LARGE // 2 | GRID, htj2k, {}),
    "sign not extended": (SIGNED & 0xFFF, htj2k, SIGNED_TAGS),
    "no levels": (LARGE, lambda p: j2k(p, resolutions=1), {}),
    "junk bits": (LARGE | 0x8000, htj2k, {}),
    "high bit 15": (LARGE << 4, htj2k, {"HighBit": 15}),
    "sign only in the header": (SIGNED.view(np.uint16) & 0xFFF, htj2k, SIGNED_TAGS),
    "padding": (LARGE, htj2k_of_12_bits, {"PixelPaddingValue": 4095}),
    "very tall pixels": (LARGE, htj2k_of_12_bits, {"PixelSpacing": [0.4, 0.1]}),
}


@pytest.mark.parametrize("way", [*REDUCED, *WHOLE])
def test_a_lossless_copy_has_the_same_hash_and_film(read, way):
    pixels, encode, tags = (REDUCED | WHOLE)[way]
    syntax = uid.HTJ2KLossless if b"\xff\x50" in (frame := encode(pixels))[:60] else uid.JPEG2000
    copy, decoded_whole = read(compressed(syntax, frame, **SIZE, **tags))
    source, _ = read(stored(pixels, **tags))
    assert decoded_whole == (way in WHOLE)
    assert copy.columns["pixel_hash"] == source.columns["pixel_hash"]
    assert np.abs(copy.film.astype(int) - source.film).mean() <= (0 if decoded_whole else 1)


@pytest.mark.parametrize(("side", "spacing"), [(200, [0.2, 0.1]), (560, [0.105, 0.1])])
def test_a_spot_keeps_its_place_in_the_stored_image(read, side, spacing):
    """2001 is a side at which Pillow's own reduction fails."""
    spots = [(200, 301), (1302, 1803)]
    pixels = np.zeros((2001, 1501), np.uint16)
    for x, y in spots:
        across, down = (
            np.exp(-(((np.arange(n) - c) / 30) ** 2)) for n, c in ((1501, x), (2001, y))
        )
        pixels += np.outer(4000 * down, across).astype(np.uint16)
    dataset = compressed(uid.HTJ2KLossless, htj2k_of_12_bits(pixels), Rows=2001, Columns=1501)
    dataset.PixelSpacing = spacing
    reading, decoded_whole = read(dataset, side=side)
    assert not decoded_whole
    for spot, half in zip(spots, (0, 1), strict=True):
        film = reading.film.copy()
        film[(np.arange(len(film)) > len(film) / 2) != half] = 0
        moments = cv2.moments(film)
        centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
        found = apply(between_sizes(film.shape, pixels.shape), centre)
        np.testing.assert_allclose(found, spot, atol=0.25)


def test_a_model_that_needs_more_gets_a_full_decode_and_the_same_hash(read):
    frame = imagecodecs.jpeg2k_encode(LARGE, 60, reversible=False, **J2K)
    dataset = compressed(uid.JPEG2000, frame, **SIZE)
    (small, small_whole), (full, full_whole) = read(dataset), read(dataset, side=5000)
    assert (small_whole, full_whole, full.film.shape) == (False, True, LARGE.shape)
    again, again_whole = read(dataset, whole=True)
    assert (again_whole, again.reduced, small.reduced) == (True, False, True)
    assert (small.real_pixels, again.real_pixels) == (477 * 375, again.film.size)
    assert small.columns["pixel_hash"] == full.columns["pixel_hash"] == again.columns["pixel_hash"]


@pytest.mark.parametrize("bits", [12, 16])
def test_lossy_ringing_below_black_does_not_turn_white(read, bits):
    pixels = np.where(LARGE < 1000, 0, LARGE)
    frame = imagecodecs.htj2k_encode(pixels, 0.0004, reversible=False)
    if bits == 12:
        frame = htj2k_of_12_bits(pixels, 0.0004)
    lossy, _ = read(compressed(uid.HTJ2K, frame, **SIZE))
    exact, _ = read(stored(pixels))
    assert np.abs(lossy.film.astype(int) - exact.film).max() < 128


def test_a_small_mark_changes_the_hash(read):
    marked = LARGE.copy()
    marked[701:703, 301:303] += 100
    hashes = {read(stored(pixels))[0].columns["pixel_hash"] for pixels in (LARGE, marked)}
    assert len(hashes) == 2


def test_the_stored_pixels_can_be_had_whole(tmp_path):
    dataset = compressed(uid.HTJ2KLossless, htj2k_of_12_bits(LARGE), **SIZE)
    for name, content in [("a", dataset), ("b", picture(LARGE, "PNG")), ("c", b"text")]:
        save(tmp_path / name, content)
    frame, png, text = map(reader.stored_pixels, walk([tmp_path]))
    assert frame.tobytes() == png.tobytes() == LARGE.tobytes()
    assert text is None


@pytest.mark.parametrize(("syntax", "encode"), [(uid.JPEG2000, j2k), (uid.HTJ2K, htj2k_of_12_bits)])
def test_a_frame_cut_in_the_part_that_is_not_decoded_is_an_error(read, syntax, encode):
    frame = encode(LARGE)
    at = frame.index(b"\xff\x90\x00\x0a") + 6
    cut = frame[: len(frame) * 9 // 10] + b"\xff\xd9"
    # The tile's length as it was, left open, and made to fit.
    for length in (frame[at : at + 4], bytes(4), struct.pack(">I", len(cut) - at + 4)):
        reading, _ = read(compressed(syntax, cut[:at] + length + cut[at + 4 :], **SIZE))
        assert reading.columns.get("status") == "error", length


def test_reduced_decoding_keeps_the_age_of_full_size_films(tmp_path, data):
    """Beside a film whose grey scale is set at full size, with no step of the reader's."""
    sexes = {1377: "F", 1380: "M", 1418: "F", 1511: "M", 1513: "M", 1514: "F", 1515: "F", 1516: "M"}
    scorer, differences = FilmScorer(load_bundle(), "cpu"), []
    for number, sex in sexes.items():
        grey = cv2.imread(f"{data}/rsna/full-size/{number}.png", cv2.IMREAD_GRAYSCALE)
        scale = scorer.film_side / np.sqrt(grey.size)
        film = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        plain = scorer.load().assess([film], [sex])[0].maturity.bone_age
        pixels, size = grey.astype(np.uint16) * 16, {"Rows": len(grey), "Columns": grey.shape[1]}
        copies = stored(pixels), compressed(uid.HTJ2KLossless, htj2k_of_12_bits(pixels), **size)
        rows = [score_file(save(tmp_path / "IM1", copy), scorer, sex) for copy in copies]
        differences.append([row["bone_age_years"] - plain for row in rows])
    assert np.abs(differences).mean(axis=0).max() < 0.05
