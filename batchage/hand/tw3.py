"""TW3-RUS by interpolation: continuous stages (A is 0) to scores, and their sum to an age."""

from dataclasses import dataclass

import numpy as np

from batchage.arrays import Array
from batchage.hand.anatomy import BONES
from batchage.hand.tw3_tables import AGE_SCORES, STAGE_SCORES

MATURE_SCORE = 1000


@dataclass(frozen=True)
class Standard:
    """One sex's tables."""

    stage_scores: tuple[Array, ...]  # for each bone
    scores: Array
    ages: Array

    def rus_score(self, stages: Array) -> Array:
        """Stages (..., 13) to the sum of their scores."""
        scores = [
            np.interp(stages[..., bone], np.arange(len(table)), table)
            for bone, table in enumerate(self.stage_scores)
        ]
        return np.sum(scores, axis=0)

    def bone_age(self, rus_score: Array | float) -> Array:
        """Years; scores beyond the table give the age at its end."""
        return np.asarray(np.interp(rus_score, self.scores, self.ages))

    def ages_of_bones(self, stages: Array) -> Array:
        """For each bone, the age of a hand whose bones were all as mature as that one."""
        pairs = zip(stages, self.stage_scores, strict=True)
        shares = [np.interp(stage, np.arange(len(t)), t) / t[-1] for stage, t in pairs]
        return self.bone_age(MATURE_SCORE * np.array(shares))

    def typical_stages(self, age: float) -> Array:
        """The stages of a hand of this age whose bones are all equally mature.

        Below the table the score falls in a straight line to nothing at birth.
        """
        maturity = np.interp(age, [0, *self.ages], [0, *self.scores]) / MATURE_SCORE
        return np.array(
            [np.interp(maturity * t[-1], t, np.arange(len(t))) for t in self.stage_scores]
        )


TW3 = {
    sex: Standard(
        stage_scores=tuple(np.array(STAGE_SCORES[sex][bone], float) for bone in BONES),
        scores=np.array(AGE_SCORES[sex], float),
        ages=np.arange(20, 20 + len(AGE_SCORES[sex])) / 10,
    )
    for sex in ("F", "M")
}
