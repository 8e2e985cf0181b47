"""Markers and windows must not cost the bones their greys."""

import cv2
import numpy as np
import pytest

from batchage.archive import greyscale
from batchage.archive.reader import read_image
from tests.archive.storage import DEEP, GREY, NO_WINDOW, stored

SIXTEEN_BITS = {"BitsStored": 16, "HighBit": 15}
NEGATIVE = {"PhotometricInterpretation": "MONOCHROME1"}


def marked(pixels, kind, level):
    pixels = cv2.resize(pixels, None, fx=2.5, fy=2.5)
    mask = np.zeros(pixels.shape, np.uint8)
    if kind == "block":
        mask[40:200, 30:170] = 255
    elif kind == "text":
        cv2.putText(mask, "LEFT 12", (20, 90), cv2.FONT_HERSHEY_SIMPLEX, 1.5, 255, 2, cv2.LINE_AA)
    return np.rint(pixels + (float(level) - pixels) * (mask / 255)).astype(np.uint16)


@pytest.mark.parametrize("kind", ["block", "text"])
@pytest.mark.parametrize(
    ("pixels", "level", "tags"),
    [
        (DEEP, 65535, SIXTEEN_BITS),
        (DEEP, 65535, SIXTEEN_BITS | NO_WINDOW),
        (DEEP // 4, 4095, {}),
        (65535 - DEEP, 0, SIXTEEN_BITS | NO_WINDOW | NEGATIVE),
    ],
)
def test_a_bright_marker_leaves_the_grey_scale_as_it_was(pixels, level, tags, kind):
    plain, with_marker = (read_image(stored(marked(pixels, k, level), **tags)) for k in ("", kind))
    assert with_marker.columns["flags"] == []
    assert with_marker.film[:120, :150].max() == 255
    assert np.abs(with_marker.film[120:].astype(int) - plain.film[120:]).max() <= 3


@pytest.mark.parametrize("shrunk", [3, 6])
def test_a_small_hand_in_a_wide_field_is_no_marker(shrunk):
    small = cv2.resize(DEEP, None, fx=1 / shrunk, fy=1 / shrunk, interpolation=cv2.INTER_AREA)
    field = np.random.default_rng(0).normal(np.median(DEEP[:, :9]), 9, (560, 560)).astype("u2")
    field[99:, 99:][: len(small), : small.shape[1]] = small
    assert np.corrcoef(read_image(field).film.ravel(), field.ravel())[0, 1] > 0.999


def test_eight_bits_keep_their_greys():
    dark = GREY // 4
    dark[9:40, 9:40] = 255
    np.testing.assert_array_equal(read_image(dark).film, dark)


@pytest.mark.parametrize("percentile", [99, 97, 93, 85, 75, 65])
@pytest.mark.parametrize("negative", [False, True])
def test_a_window_that_burns_out_bone_is_set_aside(percentile, negative):
    top = int(np.percentile(DEEP, percentile))
    pixels, tags = (4095 - DEEP, NEGATIVE) if negative else (DEEP, {})
    centre = 4095 - top // 2 if negative else top // 2
    reading = read_image(stored(pixels, WindowCenter=centre, WindowWidth=top, **tags))
    assert reading.columns["flags"] == ["window_ignored"]
    assert np.corrcoef(reading.film.ravel(), GREY.ravel())[0, 1] > 0.9999


def test_a_window_that_flattens_collimation_and_a_marker_is_kept():
    pixels = np.pad(DEEP // 2, 40, "linear_ramp", end_values=int(DEEP.max()) // 2)
    pixels = np.pad(pixels, 6, "linear_ramp", end_values=4000)
    pixels = np.pad(pixels, 20, "edge")
    pixels[90:130, 90:110] = 4000
    reading = read_image(stored(pixels, WindowCenter=1024, WindowWidth=2048))
    assert reading.columns["flags"] == []


@pytest.mark.parametrize("seed", range(12))
def test_shrinking_smooths_a_scatter_grid_as_averaging_areas_does(seed):
    rng = np.random.default_rng(seed)
    step, period = rng.uniform(1.05, 1.99), rng.uniform(2.2, 3)
    lines = 2000 + 500 * np.sin(np.arange(round(400 * step)) * 2 * np.pi / period)
    pixels = np.tile(lines, (len(lines), 1)).astype(np.uint16)
    # Each new pixel's mean, from the running sum of the old ones.
    edges = np.linspace(0, len(lines), 401)
    sums = np.interp(edges, np.arange(len(lines) + 1), np.append(0, lines.cumsum()))
    means, shrunk = np.diff(sums) / np.diff(edges), greyscale._shrink(pixels, (400, 400))[200]
    assert shrunk.std() < 1.1 * means.std()
    assert np.corrcoef(shrunk, means)[0, 1] > 0.9
