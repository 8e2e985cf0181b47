"""The shipped model on composites, through the real CPU engine."""

import cv2
import numpy as np
import pytest

from batchage.backends.bundle import load_bundle
from batchage.hand.composites import COMPOSITES
from batchage.hand.geometry import apply
from batchage.standards.bones import BONES, STAGE_COUNTS
from tests.hand.film_damage import MILD, SEEN, UNSEEN, as_film, beside
from tests.hand.helpers import MIXED, outcome
from tests.support import GIRL

FILM = GIRL.film()
ROWS, COLUMNS = FILM.shape


def assess(scorer, film, sex="F"):
    return scorer.assess([np.ascontiguousarray(film)], [sex])[0]


@pytest.fixture(scope="module")
def upright(scorer):
    return assess(scorer, FILM)


def turned(degrees, scale=1.0):
    matrix = cv2.getRotationMatrix2D((COLUMNS / 2, ROWS / 2), degrees, scale)
    matrix[:, 2] += 340 - COLUMNS / 2, 340 - ROWS / 2
    return matrix


@pytest.mark.parametrize("composite", COMPOSITES, ids=lambda c: c.name)
def test_composites_get_about_the_age_of_their_films(scorer, composite):
    found = assess(scorer, composite.film(), composite.sex)
    assert found.maturity.bone_age == pytest.approx(composite.bone_age_months / 12, abs=1)
    assert found.maturity.gp_age == pytest.approx(composite.bone_age_months / 12, abs=1)
    assert found.interval[0] < found.maturity.bone_age < found.interval[1]
    assert found.gp_interval[0] < found.maturity.gp_age < found.gp_interval[1]
    assert found.flags == [] and not found.maturity.estimated.any()


POSES = {
    **{f"{degrees} degrees": turned(degrees) for degrees in (30, 45, 90, 135, 180, 250, 315)},
    "mirrored": np.array([[-1.0, 0, 500], [0, 1, 60]]),
    "small in a corner": np.array([[0.55, 0, 10], [0, 0.55, 380]]),
    "squashed": np.array([[1.3, 0, 50], [0, 1, 60]]),
}


@pytest.mark.parametrize("pose", POSES)
def test_pose_moves_the_points_and_not_the_age(scorer, upright, pose):
    moved = assess(scorer, cv2.warpAffine(FILM, POSES[pose], (680, 680), flags=cv2.INTER_CUBIC))
    assert moved.maturity.bone_age == pytest.approx(upright.maturity.bone_age, abs=0.3)
    np.testing.assert_allclose(moved.hand.points, apply(POSES[pose], upright.hand.points), atol=5)


def test_a_negative_is_corrected_and_flagged(scorer, upright):
    negative = assess(scorer, 255 - FILM)
    assert negative.maturity.bone_age == upright.maturity.bone_age
    assert negative.flags == ["polarity_corrected"]


def test_of_two_hands_one_is_scored_whole(scorer, upright):
    both = assess(scorer, np.hstack([FILM, FILM[:, ::-1]]))
    assert both.flags == ["two_hands"]
    assert len(set(both.hand.points[:, 0] < COLUMNS)) == 1
    assert both.maturity.bone_age == pytest.approx(upright.maturity.bone_age, abs=0.3)


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_helper_s_hand_is_never_scored_as_the_child_s(scorer, seed, cut):
    child, helper = COMPOSITES[0].film(), COMPOSITES[2].film()
    found = assess(scorer, beside(child, helper, np.random.default_rng(seed), cut=cut))
    assert found.refusal.reason == "two_people"


def test_every_stage_of_every_bone_can_be_reported():
    latents = np.linspace(-40, 40, 4000)[:, None].repeat(13, axis=1)
    likeliest = load_bundle().method.scale.probabilities(latents).argmax(axis=-1)
    assert [len(set(stages)) for stages in likeliest.T] == STAGE_COUNTS.tolist()


def masked(rows=slice(None), columns=slice(None), grey=0):
    film = FILM.copy()
    film[rows, columns] = grey
    return film


LOST_BONES = {
    "fingertip off the film": (FILM[115:], ["dp3"]),
    "thumb's tip off the film": (FILM[:, :316], ["dp1"]),
    "fingertip collimated": (masked(rows=slice(0, 115)), ["dp3"]),
    "lead over a joint": (masked(slice(135, 165), slice(165, 200), 255), ["mp3"]),
}


@pytest.mark.parametrize("fault", LOST_BONES)
def test_a_lost_finger_bone_is_estimated_from_the_others(scorer, upright, fault):
    film, bones = LOST_BONES[fault]
    found = assess(scorer, film)
    lost = found.maturity.estimated
    assert np.array(BONES)[lost].tolist() == bones
    assert found.maturity.stages[lost] == pytest.approx(upright.maturity.stages[lost], abs=1)
    assert found.maturity.bone_age == pytest.approx(upright.maturity.bone_age, abs=0.4)
    terms = found.maturity.interval_terms(found.maturity.bone_age)
    if_read = 2 * load_bundle().method.interval.half_width(terms)
    assert np.ptp(found.interval) == pytest.approx(1.15 * if_read)


@pytest.mark.parametrize("kind", MILD | SEEN | UNSEEN)
def test_a_damaged_film_gets_its_plain_age_or_none(scorer, kind):
    small = cv2.resize(FILM, None, fx=0.7, fy=0.7, interpolation=cv2.INTER_AREA)
    plain, rng = assess(scorer, small), np.random.default_rng(0)
    found = assess(scorer, as_film((MILD | SEEN | UNSEEN)[kind](small, plain.hand.points, rng)))
    if kind in ("lead glove", "zeroed tail"):
        assert "radius" in found.refusal.detail
    elif kind in MILD or found.maturity:
        assert found.maturity.bone_age == pytest.approx(plain.maturity.bone_age, abs=1)
        assert found.maturity.gp_age == pytest.approx(plain.maturity.gp_age, abs=1)


def test_a_preview_passes_hands_of_any_polarity_and_not_a_blank_ramp(scorer):
    stored = FILM[::3, ::3].astype(np.float32) * 16
    marked = stored.copy()
    marked[:20, :20] = 65535
    assert all(map(scorer.may_show_hand, [stored, 4095 - stored, np.rot90(stored), marked]))
    assert not scorer.may_show_hand(np.tile(np.arange(160, dtype=np.float32), (200, 1)))


UNFIT = {
    "fingers off the film": FILM[230:],
    "wrist off the film": FILM[:385],
    "thumb off the film": FILM[:, :235],
    "little finger off the film": FILM[:, 125:],
    "fingers collimated": masked(rows=slice(0, 230)),
    "wrist collimated": masked(rows=slice(390, None), grey=255),
    "burnt out": np.clip(FILM.astype(int) * 4, 0, 255).astype(np.uint8),
    "noise": np.random.default_rng(0).integers(0, 256, FILM.shape, np.uint8),
    "gradient": np.tile(np.arange(256, dtype=np.uint8), (300, 1)),
    "blank": np.zeros_like(FILM),
    "thumbnail": cv2.resize(FILM, None, fx=0.15, fy=0.15, interpolation=cv2.INTER_AREA),
}


@pytest.mark.parametrize("fault", UNFIT)
def test_unfit_films_get_no_age(scorer, fault):
    found = assess(scorer, UNFIT[fault])
    assert found.maturity is None
    assert found.refusal.reason in {"no_hand", "incomplete_hand", "poor_image", "too_small"}


def test_sex_changes_the_age_but_no_stage(scorer):
    girl, boy = scorer.assess([FILM] * 2, ["F", "M"])
    assert 0.7 < boy.maturity.gp_age - girl.maturity.gp_age < 3
    assert 0.7 < boy.maturity.bone_age - girl.maturity.bone_age < 3
    np.testing.assert_array_equal(boy.maturity.probabilities, girl.maturity.probabilities)


def test_a_film_scores_the_same_alone_and_in_company(scorer, monkeypatch):
    monkeypatch.setattr("batchage.hand.inference._FILMS_A_BATCH", 4)
    films, sexes = zip(*MIXED, strict=True)
    together = scorer.assess(films, sexes)
    alone = [scorer.assess([film], [sex])[0] for film, sex in MIXED]
    assert list(map(outcome, together)) == list(map(outcome, alone))
    for ours, theirs in zip(together, alone, strict=True):
        if theirs.maturity:
            assert ours.maturity.bone_age == pytest.approx(theirs.maturity.bone_age, abs=1e-9)
            assert ours.interval == pytest.approx(theirs.interval, abs=1e-9)


def test_no_films_give_no_assessments(scorer):
    assert scorer.assess([], []) == []
