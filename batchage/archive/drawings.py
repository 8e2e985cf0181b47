"""Tell a film from a colour picture, or from one that a program drew or drew on."""

from collections.abc import Iterator

import cv2
import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_color_lut

from batchage.archive.dicom import code
from batchage.archive.header import is_from_detector
from batchage.arrays import Array, Film
from batchage.reasons import NotScored

# How far the channels lie apart, as a share of white. Noise and colour fringes stay below these.
_COLOURED, _INK = 0.12, 0.2
_COLOURED_SHARE = 0.1  # more than a drawing covers
_WASH_SHARE = 0.01  # of faint colour, such as a heat map's
_INK_SHARE, _INK_PIXELS = 5e-5, 30  # a short word
_DEEPEST_TINT = 0.6
_GREYS = 32
_STRIP = 128  # rows at a time, so that a large image needs little memory

_LEAST_PANELS = 6  # a film may hold two or three views, and a label or two
_PAGE_SHARE, _PANEL_SHARE, _PANEL_FILL = 0.1, 0.003, 0.85
_SPECK = np.ones((3, 3), np.uint8)

_LEAST_OUTLINES = 5  # a collimated field, a ring or a marker's rim may each make one
_OUTLINE_SHARE, _NOISE_SHARE = 0.0005, 0.05
_LINE_CONTRASTS = (30, 45, 70)  # higher ones part a line from the edges of bones that it crosses
_THICKER_THAN_A_LINE = np.ones((7, 7), np.uint8)


def as_grey(pixels: Array, dataset: Dataset, *, any_colour: bool = False) -> Array:
    """Return the pixels in grey. Raise `colour_image` or `drawn_on`, unless `any_colour`."""
    if code(dataset, "PhotometricInterpretation") == "PALETTE COLOR" and pixels.ndim == 2:
        pixels = apply_color_lut(pixels, dataset)
    if pixels.ndim == 2:
        return pixels
    if pixels.shape[2] < 3:  # grey and opacity
        return pixels[..., 0]
    if any_colour:
        return cv2.cvtColor(np.ascontiguousarray(pixels[..., :3]), cv2.COLOR_RGB2GRAY)
    step = max(1, max(pixels.shape) // 256)
    probe = np.ascontiguousarray(pixels[::step, ::step, :3])
    white = max(int(probe.max()), 1)
    tint = _blue_tint(probe, white)
    strength = _colour_strength(probe, white, tint)
    coloured = np.mean(strength > _COLOURED * white)
    if coloured > _COLOURED_SHARE:
        raise NotScored("colour_image", "A colour picture, not a radiograph.")
    grey, inked = np.empty(pixels.shape[:2], pixels.dtype), 0
    for top in range(0, len(pixels), _STRIP):
        strip = np.ascontiguousarray(pixels[top : top + _STRIP, :, :3])
        grey[top : top + _STRIP] = cv2.cvtColor(strip, cv2.COLOR_RGB2GRAY)
        inked += int(np.count_nonzero(_colour_strength(strip, white, tint) > _INK * white))
    washed = coloured > _WASH_SHARE
    if washed or inked > max(_INK_PIXELS, _INK_SHARE * grey.size):
        raise NotScored("drawn_on", "A picture that was drawn on in colour, not a film.")
    return grey


def _blue_tint(probe: Array, white: int) -> Array | None:
    """For each grey, the usual excess of red and of blue over green, if the film's base is blue."""
    red, green, blue = probe.reshape(-1, 3).T.astype(np.int32)
    if np.mean(blue - red > 0.02 * white) < 0.05:
        return None
    greys = _grey_steps(green, white)
    seen = np.flatnonzero(np.bincount(greys) >= 0.002 * len(greys))
    tint = np.array([
        np.interp(range(_GREYS), seen, [np.median(excess[greys == grey]) for grey in seen])
        for excess in (red - green, blue - green)
    ])  # fmt: skip
    deepest = (tint[1] - tint[0]).max()
    return tint.astype(np.float32) if deepest < _DEEPEST_TINT * white else None


def _colour_strength(pixels: Array, white: int, tint: Array | None) -> Array:
    red, green, blue = cv2.split(pixels)
    strength = cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)
    if tint is None:
        return strength
    red, blue = np.array([red, blue], np.float32) - green - tint[:, _grey_steps(green, white)]
    beside_tint = np.maximum(np.maximum(red, blue), 0) - np.minimum(np.minimum(red, blue), 0)
    return np.minimum(strength, beside_tint)  # labels and the scanner's lid are plain grey


def _grey_steps(green: Array, white: int) -> Array:
    return np.minimum(green.astype(np.intp) * _GREYS // white, _GREYS - 1)


def require_undrawn(film: Film, dataset: Dataset) -> None:
    """Raise `drawn_on` if a grey picture is a page of panels, or has outlines drawn on it."""
    if _has_panels(film):
        raise NotScored("drawn_on", "A page of several pictures, such as a report, not a film.")
    # Lines that a detector saw are wires or pins.
    if not is_from_detector(dataset) and _has_outlines(film):
        raise NotScored("drawn_on", "A picture with outlines drawn on it, not a film.")


def _has_panels(film: Film) -> bool:
    """Separate rectangular pictures on a plain page, as `batchage show` draws them."""
    for on_page in (film < 225, film > 30):  # a white page, and its negative
        if np.count_nonzero(on_page) < (1 - _PAGE_SHARE) * film.size:
            solid = cv2.erode(on_page.view("u1"), _SPECK)  # which also parts pictures from captions
            shapes, _ = cv2.findContours(solid, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
            large = [
                shape for shape in shapes if cv2.contourArea(shape) >= _PANEL_SHARE * film.size
            ]
            if sum(_is_panel(shape, on_page) for shape in large) >= _LEAST_PANELS:
                return True
    return False


def _is_panel(shape: Array, on_page: Array) -> bool:
    left, top, width, height = cv2.boundingRect(shape)
    filled = _PANEL_FILL * width * height
    if not (cv2.contourArea(shape) > filled and 0.5 < width / height < 2):
        return False
    is_letter = np.count_nonzero(on_page[top : top + height, left : left + width]) < filled
    return not is_letter


def _has_outlines(film: Film) -> bool:
    """Thin, closed lines around anatomy, lighter or darker than it."""
    for holes in _holes_in_lines(film):
        if len(holes) >= _LEAST_OUTLINES:
            background = float(np.median(film[::8, ::8]))
            if sum(_encloses_anatomy(hole, film, background) for hole in holes) >= _LEAST_OUTLINES:
                return True
    return False


def _holes_in_lines(film: Film) -> Iterator[list[Array]]:
    """Those that are large enough, for each kind and contrast of line."""
    least_area = _OUTLINE_SHARE * film.size
    for kind in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT):
        contrast = cv2.morphologyEx(film, kind, _THICKER_THAN_A_LINE)
        for least in _LINE_CONTRASTS:
            lines = (contrast > least).view("u1")
            if cv2.countNonZero(lines) < _NOISE_SHARE * film.size:
                shapes, _ = cv2.findContours(lines, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
                # The oriented area is negative for the outside of a line.
                yield [shape for shape in shapes if cv2.contourArea(shape, True) >= least_area]


def _encloses_anatomy(hole: Array, film: Film, background: float) -> bool:
    """Lines that happen to meet leave a ragged hole, and those of a letter enclose background."""
    if cv2.contourArea(hole) < 0.9 * cv2.contourArea(cv2.convexHull(hole)):
        return False
    if max(sides := cv2.minAreaRect(hole)[1]) > 2 * min(sides):  # a bangle
        return False
    left, top, width, height = cv2.boundingRect(hole)
    middle = film[top + height // 4 :, left + width // 4 :][: height // 2, : width // 2]
    return bool(middle.std() > 3 and middle.mean() > background)
