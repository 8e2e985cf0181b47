"""The shipped model on public validation films. The model card has the figures for `test`."""

import numpy as np
import polars as pl
import pytest

from batchage.backends.bundle import shipped_folder
from batchage.hand import geometry, landmarks
from batchage.standards.bones import BONES, STAGE_COUNTS
from batchage.standards.tw3 import TW3
from batchage.training.augment import bone_window
from tests.hand.film_changes import HARMFUL, HARMLESS, quarter_of_the_frame, turned
from tests.hand.film_damage import FINGERS, absent_finger, as_film, double_exposure, over_another
from tests.support import read_file


@pytest.fixture(scope="module")
def hands(data, scorer):
    labels = pl.read_csv(data / "rsna/labels.csv").filter(split="val").gather_every(4)
    films = [read_file(data / f"rsna/images/{n}.webp").film for n in labels["id"]]
    found = scorer.assess(films, labels["sex"].to_list())
    rows = zip(films, labels["sex"], labels["bone_age_months"] / 12, found, strict=True)
    scored = [row for row in rows if row[3].maturity]
    assert len(scored) >= 0.98 * len(films)
    return scored


def changed(scorer, hands, change):
    rng = np.random.default_rng(0)
    films = [np.ascontiguousarray(change(film, a.hand.points, rng)) for film, _, _, a in hands]
    return scorer.assess(films, [sex for _, sex, _, _ in hands])


def test_ages_and_intervals(hands):
    read = np.array([age for _, _, age, _ in hands])
    clipped = np.array([np.clip(age, 2, TW3[sex].ages[-1]) for _, sex, age, _ in hands])
    assert np.abs([a.maturity.gp_age for *_, a in hands] - read).mean() < 0.58
    assert -0.4 < np.mean([a.maturity.bone_age for *_, a in hands] - clipped) < 0.1
    for name, reference in (("interval", clipped), ("gp_interval", read)):
        low, high = np.array([getattr(a, name) for *_, a in hands]).T
        assert 0.83 < np.mean((low <= reference) & (reference <= high)) < 0.97


def test_an_ulna_without_a_centre_is_stage_a(data, scorer):
    seen = pl.read_csv(shipped_folder() / "visible-stages.csv").drop_nulls("stage_ulna")
    rows = seen.join(pl.read_csv(data / "rsna/labels.csv").filter(split="val"), on="id")
    rows = rows.filter(pl.col("stage_ulna") != "A-B").sort("id").gather_every(3)
    films = [read_file(data / f"rsna/images/{n}.webp").film for n in rows["id"]]
    pairs = zip(scorer.assess(films, rows["sex"].to_list()), rows["stage_ulna"], strict=True)
    agree = [
        (a.maturity.probabilities[1].argmax() == 0) == (s == "A") for a, s in pairs if a.maturity
    ]
    assert len(agree) > 50 and np.mean(agree) > 0.92


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_changes_keep_the_age(scorer, hands, name):
    some = hands[::14]
    pairs = zip(changed(scorer, some, HARMLESS[name]), some, strict=True)
    assert np.mean([abs(a.maturity.bone_age - b.maturity.bone_age) for a, (*_, b) in pairs]) < 0.15


@pytest.mark.parametrize("name", HARMFUL)
def test_a_cut_off_bone_is_never_read(scorer, hands, name):
    found = changed(scorer, hands[::6], HARMFUL[name])
    assert sum(bool(a.maturity) and not a.maturity.estimated.any() for a in found) <= 1


@pytest.mark.parametrize("finger", FINGERS)
def test_an_absent_finger_is_never_read(scorer, hands, finger):
    def without(film, points, rng):
        return as_film(absent_finger(film, points, finger, rng))

    bones = [BONES.index(bone) for bone in FINGERS[finger][1]]
    found = changed(scorer, [h for h in hands if "two_hands" not in h[3].flags], without)
    assert sum(bool(a.maturity) and not a.maturity.estimated[bones].all() for a in found) <= 1


def test_a_double_exposure_is_refused_or_keeps_its_age(scorer, hands):
    def with_another_child(film, points, rng):
        return over_another(film, hands[rng.integers(len(hands))][0], rng)

    some = hands[::5]
    for damage in (double_exposure, with_another_child):
        found = changed(scorer, some, lambda *given, damage=damage: as_film(damage(*given)))
        pairs = [(a.maturity, b.maturity) for a, (*_, b) in zip(found, some, strict=True)]
        assert sum(bool(a) for a, _ in pairs) < len(some) / 2
        moved = sum(abs(a.gp_age - plain.gp_age) > 1 for a, plain in pairs if a)
        assert moved <= (0 if damage is double_exposure else 2)  # one hand may outshine the other


def val_films(data, scorer, chosen):
    rows = pl.read_csv(data / "rsna/labels.csv").filter(chosen, split="val")
    films = [read_file(data / f"rsna/images/{n}.webp").film for n in rows["id"]]
    return films, rows, scorer.assess(films, rows["sex"].to_list())


def test_the_youngest_are_scored_also_where_cartilage_is_black(data, scorer):
    films, rows, found = val_films(data, scorer, pl.col("bone_age_months") <= 30)
    rng, read = np.random.default_rng(0), rows["bone_age_months"].to_numpy() / 12
    pairs = zip(films, found, strict=True)
    windowed = [as_film(bone_window(film, a.hand.points, rng)) for film, a in pairs]
    for these in (found, scorer.assess(windowed, rows["sex"].to_list())):
        ages = np.array([a.maturity.gp_age if a.maturity else np.nan for a in these])
        assert len(ages) >= 5 and np.isnan(ages).sum() <= 1
        assert np.nanmean(np.abs(ages - read)) < 0.5


def test_a_hand_with_every_last_stage_has_the_last_age(data, scorer):
    _, rows, found = val_films(data, scorer, pl.col("bone_age_months") >= 204)
    mature = [
        (a.maturity.rus_score, a.maturity.bone_age - TW3[sex].ages[-1])
        for a, sex in zip(found, rows["sex"], strict=True)
        if a.maturity and (a.maturity.probabilities.argmax(axis=1) == STAGE_COUNTS - 1).all()
    ]
    assert len(mature) >= 3 and {*mature} == {(1000, 0)}


def test_other_body_parts_get_no_age(data, scorer):
    index = pl.read_csv(data / "non-hands/index.csv").filter(split="val")
    films = [read_file(data / "non-hands" / name).film for name in index["file"]]
    found = zip(scorer.assess(films, ["M"] * len(films)), index["part"], strict=True)
    assert {a.refusal.reason for a, part in found if part != "hand_oblique"} == {"no_hand"}


def test_oblique_hands_get_no_age(data, scorer):
    index = pl.read_csv(data / "non-hands/index.csv").filter(pl.col("split") != "test")
    names = index.filter(part="hand_oblique")["file"]
    films = [read_file(data / "non-hands" / name).film for name in names]
    assert len(films) > 25 and all(a.refusal for a in scorer.assess(films, ["M"] * len(films)))


def test_a_preview_passes_faint_hands_and_turns_most_other_parts_away(data, scorer, hands):
    def passes(film):
        shape = np.rint(np.multiply(film.shape, 120 / max(film.shape))).astype(int)
        return scorer.may_show_hand(geometry.resized(film, tuple(shape)))

    rng = np.random.default_rng(0)
    for film, *_ in hands:
        small = quarter_of_the_frame(turned(film, None, rng), None, rng)
        assert passes(small) and passes(255 - small)
    index = pl.read_csv(data / "non-hands/index.csv").filter(split="val")
    others = index.filter(pl.col("part") != "hand_oblique")["file"]
    assert np.mean([passes(read_file(data / "non-hands" / name).film) for name in others]) < 0.06


def test_searches_are_spared_where_they_would_find_nothing_new(data, scorer, monkeypatch):
    def scored_and_searched(paths):
        searched.clear()
        found = scorer.assess([read_file(path).film for path in paths], ["M"] * len(paths))
        return sum(bool(a.maturity) for a in found), len(searched)

    def counted(search, batch, films):
        searched.extend(films)
        return best_hands(search, batch, films)

    searched, best_hands = [], landmarks.Search.best_hands
    monkeypatch.setattr(landmarks.Search, "best_hands", counted)
    index = pl.read_csv(data / "non-hands/index.csv").filter(split="val")
    non_hands = [data / "non-hands" / name for name in index["file"]]
    hands = sorted((data / "other-hands").glob("*.jpg"))[::4]
    (scored, _), (_, wasted) = map(scored_and_searched, (hands, non_hands))
    monkeypatch.setattr(landmarks, "_WELL_PLACED", landmarks._PLAIN_TO_SEE)
    monkeypatch.setattr(landmarks, "_SMALL_HAND", np.inf)
    (possible, _), (_, all_wasted) = map(scored_and_searched, (hands, non_hands))
    assert scored >= possible > 30
    assert wasted < all_wasted / 2


def test_full_size_films_agree_with_their_small_copies(data, scorer):
    sexes = dict(pl.read_csv(data / "rsna/labels.csv").select("id", "sex").rows())
    differences = []
    for path in (data / "rsna/full-size").iterdir():
        films = [read_file(path).film, read_file(data / f"rsna/images/{path.stem}.webp").film]
        large, small = scorer.assess(films, [sexes[int(path.stem)]] * 2)
        assert large.maturity
        if small.maturity:
            differences.append(abs(large.maturity.bone_age - small.maturity.bone_age))
    assert len(differences) >= 17 and np.mean(differences) < 0.25
