"""From heatmaps and offsets to points."""

import numpy as np

from batchage.arrays import Array


def find_peaks(heatmaps: Array, offsets: Array) -> list[Array]:
    """The highest peak of each heatmap (N, C, H, W), moved by its offsets (N, 2C, H, W).

    Returns points (N, C, 2) in the unit square from -0.5 to 0.5, and their confidences (N, C).
    """
    count, channels, rows, columns = heatmaps.shape
    heights = heatmaps.reshape(count, channels, -1)
    cell = heights.argmax(axis=2)
    pairs = offsets.reshape(count, channels, 2, -1)
    x, y = np.moveaxis(np.take_along_axis(pairs, cell[..., None, None], axis=3)[..., 0], 2, 0)
    points = np.stack([(cell % columns + x) / columns, (cell // columns + y) / rows], axis=2)
    return [points - 0.5, np.take_along_axis(heights, cell[..., None], axis=2)[..., 0]]
