"""Fit the 90% interval to held-out films."""

import numpy as np
from scipy.optimize import nnls

from batchage.arrays import Array
from batchage.backends.torch_engine import TorchEngine
from batchage.hand.interval import AGE_KNOTS, Interval
from batchage.hand.maturity import read_maturity
from batchage.hand.regions import Cropper
from batchage.hand.tw3 import TW3
from batchage.training.stage_samples import LocatedHand, stage_batch

_COVERAGE = 0.9
_LEAST_TYPICAL_ERROR = 0.1  # years; keeps an age with few held-out films from a width of nothing


def calibrate_interval(
    engine: TorchEngine, hands: list[LocatedHand], cropper: Cropper, cuts: Array
) -> Interval:
    """Model the size of the error, then scale that until it covers nine films in ten."""
    all_terms, errors = [], []
    for hand in hands:
        latents, gp_age = engine(*stage_batch([hand], cropper, None)[:3])
        standard = TW3[hand.sex]
        maturity = read_maturity(latents[0], float(gp_age[0, 0]), cuts, standard)
        reference = np.clip(hand.bone_age_years, standard.ages[0], standard.ages[-1])
        all_terms.append(maturity.interval_terms)
        errors.append(abs(maturity.bone_age - reference))
    terms = np.array(all_terms)
    weights = nnls(terms, np.array(errors) - _LEAST_TYPICAL_ERROR)[0]
    weights[: len(AGE_KNOTS)] += _LEAST_TYPICAL_ERROR
    scale = np.quantile(errors / (terms @ weights), _COVERAGE, method="higher")
    return Interval((weights * scale).round(4).tolist())
