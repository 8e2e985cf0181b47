"""The cumulative-link model: from one latent value a bone to its stage."""

import numpy as np

from batchage.arrays import Array


def stage_probabilities(latent: Array, cuts: Array) -> Array:
    """Eq. 7 and 8: P(stage <= j) = sigmoid(cut j - latent), for (...) and (..., K - 1).

    A bone with fewer stages has infinite last cuts, which leave those stages no probability.
    """
    cumulative = 0.5 + 0.5 * np.tanh((cuts - latent[..., None]) / 2)
    return np.diff(cumulative, axis=-1, prepend=0.0, append=1.0)


def continuous_stage(probabilities: Array) -> Array:
    """Eq. 11: the mean of the likeliest stage and its neighbours, weighted by probability.

    The three weights are divided by their sum; left as they are, they pull every stage down.
    """
    stages = np.arange(probabilities.shape[-1])
    near = np.abs(stages - probabilities.argmax(axis=-1)[..., None]) <= 1
    weights = probabilities * near
    return (weights * stages).sum(axis=-1) / weights.sum(axis=-1)
