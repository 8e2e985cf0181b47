"""Films in, assessments out: find the hands, read their bones, and refuse what cannot be trusted.

It knows nothing of files, patients or any one engine. It works on whole batches, since a GPU is
only as fast as the Python that feeds it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from batchage.arrays import Array, Film
from batchage.hand import detection, refusal
from batchage.hand.anatomy import REGION_OF_BONE
from batchage.hand.assessment import Assessment, one_result
from batchage.hand.crops import Cropper, CutPlan
from batchage.hand.inference import BatchTooLargeError, FilmBatch, Networks
from batchage.hand.landmarks import Landmarks, Search
from batchage.hand.maturity import (
    GP_RANGE,
    OTHER_SEX,
    Interval,
    Maturity,
    StageScale,
    read_maturities,
)
from batchage.sex import SEXES, Sex
from batchage.standards.tw3 import TW3, Standard

_WIDER_FOR_A_BONE = 0.15  # of the interval, for each bone that was estimated

BySex = dict[Sex, Assessment]
_Outputs = dict[str, Array]


@dataclass(frozen=True, kw_only=True)
class Method:
    """All that a model consists of, apart from its networks."""

    film_side: int  # films are read at no more than the square of this many pixels
    keypoint_size: int
    close_ups: bool  # whether the keypoint network also knows aligned hands, or whole films only
    sure_confidence: float | None = None  # see `Search`
    cropper: Cropper
    outputs: tuple[str, ...]  # of the stage network
    both_sexes: bool = False  # whether one pass of the stage network serves both
    scale: StageScale
    limits: refusal.RefusalLimits
    interval: Interval
    gp_interval: Interval | None


class Scorer:
    """A model's method with its networks, wherever those run."""

    def __init__(self, method: Method, networks: Networks) -> None:
        self._method, self._networks = method, networks
        self._search = Search(
            method.keypoint_size,
            method.close_ups,
            method.limits.mean_confidence,
            method.limits.point_confidence,
            method.sure_confidence,
        )

    def may_show_hand(self, preview: Array) -> bool:
        """Return False if a small copy of a file's stored values surely shows no hand."""
        return detection.may_show_hand(self._networks, preview)

    def assess(self, films: Sequence[Film], sexes: Sequence[Sex]) -> list[Assessment]:
        """Return what each film comes to for a child of the sex at the same place."""
        found = self.assess_for_both_sexes(films)
        return [both[sex] for both, sex in zip(found, sexes, strict=True)]

    def assess_for_both_sexes(self, films: Sequence[Film]) -> list[BySex]:
        """Return what each film comes to if the child is a girl (F), and if a boy (M)."""
        done: list[BySex] = []
        while len(done) < len(films):
            with suppress(BatchTooLargeError):
                for batch in self._batches(films[len(done) :]):
                    done += self._assess(batch)
        return done

    def _batches(self, films: Sequence[Film]) -> Iterator[FilmBatch]:
        """The next batch is on its way to the networks while this one is scored."""
        held: list[FilmBatch] = []
        while len(films):
            count = self._networks.capacity(films)
            held.append(self._networks.hold(films[:count]))
            films = films[count:]
            if len(held) > 1:
                yield held.pop(0)
        yield from held

    def _assess(self, batch: FilmBatch) -> list[BySex]:
        """The keypoint network sees no hand where bone is dark, so such films are inverted."""
        films, hands = self._search.every_hand(batch)
        found = self._judge_films(batch, films, hands)
        if doubtful := np.setdiff1d(films, self._with_a_plain_hand(films, hands)).tolist():
            negatives = self._networks.hold([255 - batch.films[n] for n in doubtful])
            films, hands = self._search.every_hand(negatives)
            if len(corrected := self._with_a_plain_hand(films, hands)):
                again = self._judge_films(negatives, films, hands)
                for n in corrected:
                    found[doubtful[n]] = again[n]
                    for assessment in again[n].values():
                        assessment.flags.insert(0, "polarity_corrected")
        return found

    def _with_a_plain_hand(self, films: Array, hands: Landmarks) -> Array:
        return np.unique(films[refusal.is_a_hand(hands, self._method.limits)])

    def _judge_films(self, batch: FilmBatch, films: Array, hands: Landmarks) -> list[BySex]:
        on_film: list[list[BySex]] = [[] for _ in batch.films]
        for film, both in zip(films.tolist(), self._judge_hands(batch, films, hands), strict=True):
            on_film[film].append(both)
        return [{sex: one_result([h[sex] for h in found]) for sex in SEXES} for found in on_film]

    def _judge_hands(self, batch: FilmBatch, films: Array, hands: Landmarks) -> list[BySex]:
        cropper, limits = self._method.cropper, self._method.limits
        windows, refused = cropper.windows(hands.points), refusal.not_a_hand(hands, limits)
        found = [
            {
                sex: Assessment(
                    hand, [*windows[n]] if hand else [], refusal=refused.get(n), length=length
                )
                for sex in SEXES
            }
            for n, (hand, length) in enumerate(zip(hands.each(), hands.length, strict=True))
        ]
        if seen := [n for n in range(len(found)) if n not in refused]:
            crops = cropper.plan(batch.shapes, films[seen], hands.points[seen])
            flat, by_sex = self._read_crops(batch, crops)
            cut = refusal.beyond_the_edge(batch.shapes[crops.films], windows[seen])
            hidden = refusal.hidden_bones(hands[seen], limits)
            sureness = refusal.sureness(hands[seen])
            for sex, outputs in by_sex.items():
                faults = refusal.BoneFaults(
                    cut=cut[:, REGION_OF_BONE],
                    hidden=hidden,
                    wiped_out=(flat > limits.flat_share)[:, REGION_OF_BONE],
                    legibility=outputs.get("legibility", np.ones_like(outputs["latents"])),
                    sureness=sureness,
                    gp_age=outputs.get("gp_age"),
                )
                self._stage([found[n][sex] for n in seen], outputs, faults, TW3[sex])
        return found

    def _read_crops(self, batch: FilmBatch, crops: CutPlan) -> tuple[Array, dict[Sex, _Outputs]]:
        """Each region's flat share, and the stage network's outputs for each sex."""

        def read(*, male: bool) -> _Outputs:
            arrays = batch.latents(crops, np.full((len(crops), 1), male, np.float32))
            return dict(zip(("flat", *self._method.outputs), arrays, strict=True))

        girl = read(male=False)
        if self._method.both_sexes:
            boy = {name: girl.get(OTHER_SEX + name, output) for name, output in girl.items()}
        else:
            boy = read(male=True)
        return girl["flat"], {"F": girl, "M": boy}

    def _stage(
        self,
        hands: list[Assessment],
        outputs: _Outputs,
        faults: refusal.BoneFaults,
        standard: Standard,
    ) -> None:
        """Give each hand its maturity, or the reason why it has none."""
        scale, limits = self._method.scale, self._method.limits
        unreadable = faults.unreadable(limits)
        refused = faults.refusals(limits, scale.can_estimate)
        stages = np.where(unreadable, np.nan, scale.stages(outputs["latents"]))
        for n, hand in enumerate(hands):
            hand.legible_stages, hand.refusal = stages[n], refused.get(n)
        if rows := [n for n in range(len(hands)) if n not in refused]:
            chosen = {name: output[rows] for name, output in outputs.items()}
            maturities = read_maturities(chosen, scale, standard, unreadable[rows])
            for n, maturity in zip(rows, maturities, strict=True):
                self._conclude(hands[n], maturity, standard)

    def _conclude(self, hand: Assessment, maturity: Maturity, standard: Standard) -> None:
        method, youngest, oldest = self._method, standard.ages[0], standard.ages[-1]
        age, gp_age = maturity.bone_age, maturity.gp_age
        wider = 1 + _WIDER_FOR_A_BONE * int(maturity.estimated.sum())
        margin = wider * float(method.interval.half_width(maturity.interval_terms(age)))
        assert hand.hand
        hand.refusal = refusal.too_doubtful(hand.hand, maturity, margin, method.limits)
        if hand.refusal:
            return
        hand.maturity = maturity
        hand.interval = max(age - margin, youngest), min(age + margin, oldest)
        if method.gp_interval and gp_age is not None:
            margin = wider * float(method.gp_interval.half_width(maturity.interval_terms(gp_age)))
            low, high = np.clip([gp_age - margin, gp_age + margin], *GP_RANGE).tolist()
            hand.gp_interval = low, high
