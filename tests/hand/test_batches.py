"""Work on whole batches against the same work on one hand, or NumPy's general routines."""

import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from batchage.hand import geometry, refusal
from batchage.hand.anatomy import MEAN_HAND, RIGIDITY, distortion, fit_pose, with_hidden_points
from batchage.hand.inference import HostNetworks
from batchage.hand.landmarks import Landmarks
from batchage.standards.bones import BONES
from tests.hand.helpers import CROPPERS, found_and_plain_images, random_hands


def test_shrinking_is_an_unrounded_triangle_filter():
    def weights(old, new):
        apart = np.abs((np.arange(new)[:, None] + 0.5) * old / new - np.arange(old) - 0.5)
        triangles = np.maximum(old / new - apart, 0)
        return triangles / triangles.sum(axis=1, keepdims=True)

    rng = np.random.default_rng(0)
    for _ in range(30):
        film = rng.integers(0, 256, rng.integers(1, 200, 2), np.uint8)[::-1]
        small = geometry.reduce(film, rng.uniform(0.02, 1))
        down, across = map(weights, film.shape, small.shape)
        np.testing.assert_allclose(small, down @ film @ across.T, atol=1e-3)


def test_resizing_to_any_shape_agrees_with_pillow():
    rng = np.random.default_rng(0)
    for _ in range(60):
        before, after = np.exp(rng.uniform(0, 6.8, (2, 2))).astype(int).tolist()
        image = rng.uniform(0, 255, before).astype(np.float32)
        expected = Image.fromarray(image).resize(after[::-1], Image.Resampling.BILINEAR)
        np.testing.assert_allclose(geometry.resized(image, tuple(after)), expected, atol=1e-3)


RESIZE_LARGE_FILMS = """
import zlib, numpy as np
from batchage.hand.geometry import reduce

rng = np.random.default_rng(0)
for _ in range(40):
    film = rng.integers(0, 256, rng.integers(300, 1800, 2), np.uint8)
    print(zlib.crc32(reduce(film, rng.uniform(0.03, 1))))
"""


def test_resizing_gives_the_same_bits_in_a_program_with_several_threads():
    command = [sys.executable, "-c", RESIZE_LARGE_FILMS]
    one, several = (
        subprocess.check_output(command, env=os.environ | {"OPENBLAS_NUM_THREADS": threads})
        for threads in "14"
    )
    assert one == several


@pytest.mark.parametrize("kind", CROPPERS)
@pytest.mark.parametrize("seed", range(5))
def test_planned_cuts_equal_plain_ones(kind, seed):
    for found, plain in found_and_plain_images(HostNetworks(None), CROPPERS[kind], seed):
        np.testing.assert_allclose(found, plain, atol=0.02)


def test_stacked_poses_against_general_linear_algebra():
    points = random_hands(np.random.default_rng(0), 20)[1]
    poses, weights = fit_pose(points), np.sqrt(RIGIDITY)[:, None]
    source = np.column_stack([MEAN_HAND, np.ones(10)]) * weights
    for pose, hand in zip(poses, points, strict=True):
        np.testing.assert_allclose(pose[:2].T, np.linalg.lstsq(source, hand * weights)[0])
    np.testing.assert_allclose(geometry.inverse(poses), np.linalg.inv(poses), atol=1e-12)
    np.testing.assert_allclose(distortion(poses), np.linalg.cond(poses[:, :2, :2]))


@pytest.mark.filterwarnings("error")
def test_impossible_hands_have_no_quality_and_spoil_no_other():
    points = np.array([MEAN_HAND * scale for scale in (0, (200, 0), np.nan, 200)])
    assert Landmarks(points, np.ones((4, 10))).quality.tolist() == [0, 0, 0, 1]


def test_a_hidden_point_is_put_where_the_others_expect_it():
    hands = np.array([MEAN_HAND * 200] * 2)
    hands[:, 2:4] += 15  # a spread thumb
    hidden = np.array([np.arange(10) == 3, np.arange(10) >= 3])
    seen = np.where(hidden[..., None], 999.0, hands)
    mended = with_hidden_points(seen, hidden)
    np.testing.assert_allclose(mended[0], hands[0], atol=2)
    np.testing.assert_array_equal(mended[1], seen[1])  # too little is left to tell


def test_each_hand_of_a_stack_gets_its_own_reason():
    points = np.array([MEAN_HAND * scale for scale in (200, 200, 200, (80, 200), 50)])
    confidence = np.full((5, 10), 0.9)
    confidence[1, [3, 9]], confidence[2, 3:] = 0.2, 0.2
    refused = refusal.not_a_hand(Landmarks(points, confidence), refusal.RefusalLimits())
    reasons = {n: why.reason for n, why in refused.items()}
    assert reasons == {2: "no_hand", 3: "no_hand", 4: "too_small"}


def test_two_finger_bones_may_be_lost_but_no_third_and_no_forearm_bone():
    def bones(*lost):
        return [bone in lost for bone in BONES]

    none = bones()
    faults = refusal.BoneFaults(
        cut=np.array([none, bones("dp1"), bones("dp1"), none, none]),
        hidden=np.array([none, bones("mp3"), bones("mp3", "dp3"), none, none]),
        wiped_out=np.array([none] * 5),
        legibility=np.array([[1] * 13] * 3 + [[1, 0.3, *[1] * 11], [0.7] * 13]),
    )
    limits = refusal.RefusalLimits(bone_legibility=0.6, mean_legibility=0.8)
    refused = faults.refusals(limits, can_estimate=True)
    assert {n: why.reason for n, why in refused.items()} == {
        2: "incomplete_hand",
        3: "poor_image",
        4: "poor_image",
    }
    assert refused[2].detail == "Cut by the film's edge: dp1. Also not readable: mp3, dp3."
    assert 1 in faults.refusals(limits, can_estimate=False)


def test_a_baby_s_unreadable_bones_are_put_down_to_its_age():
    tips, none = np.isin(BONES, ["dp1", "dp3", "dp5"]), np.zeros(13, bool)
    faults = refusal.BoneFaults(
        cut=np.array([none, none, tips]),
        hidden=np.array([none] * 3),
        wiped_out=np.array([tips] * 3),
        legibility=np.ones((3, 13)),
        gp_age=np.array([[0.4], [6], [0.4]]),
    )
    refused = faults.refusals(refusal.RefusalLimits(), can_estimate=True)
    assert [refused[n].reason for n in range(3)] == ["too_young", "poor_image", "incomplete_hand"]


def test_a_finger_without_its_outer_joints_has_no_first_bone_either():
    confidence = np.full((2, 10), 0.9)
    confidence[0, [8, 9]], confidence[1, 9] = 0.1, 0.1
    hands = Landmarks(np.array([MEAN_HAND * 200] * 2), confidence)
    stump, tip = refusal.hidden_bones(hands, refusal.RefusalLimits())
    assert np.array(BONES)[stump].tolist() == ["pp5", "mp5", "dp5"]
    assert np.array(BONES)[tip].tolist() == ["dp5"]


LIMITS = refusal.RefusalLimits(
    bone_legibility=0.7, mean_legibility=0.89, rest_legibility=0.93, plain_confidence=0.83
)


@pytest.mark.parametrize(("tip", "before"), [("dp1", "pp1"), ("dp3", "mp3"), ("mp5", "pp5")])
def test_a_dim_bone_before_a_hidden_one_is_taken_for_a_stump(tip, before):
    gap, none = np.isin(BONES, tip), np.zeros((3, 13), bool)
    faults = refusal.BoneFaults(
        cut=none,
        hidden=np.array([gap, gap, none[0]]),
        wiped_out=none,
        legibility=np.where(np.isin(BONES, before), [[0.8], [0.95], [0.8]], 1.0),
    )
    lost = [set(np.array(BONES)[hand]) for hand in faults.unreadable(LIMITS)]
    assert lost == [{tip, before}, {tip}, set()]


def test_unsure_landmarks_and_dim_bones_are_refused_only_together():
    none = np.zeros((3, 13), bool)
    faults = refusal.BoneFaults(
        cut=none,
        hidden=none,
        wiped_out=none,
        legibility=np.repeat([[0.91], [0.91], [0.99]], 13, axis=1),
        sureness=np.array([0.78, 0.88, 0.78]),
    )
    refused = faults.refusals(LIMITS, can_estimate=True)
    assert {n: why.reason for n, why in refused.items()} == {0: "poor_image"}
