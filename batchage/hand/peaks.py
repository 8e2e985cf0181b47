"""From heatmaps and offsets to points."""

import cv2
import numpy as np

from batchage.arrays import Array

_POOLING_WINDOW = np.ones((5, 5), np.uint8)


def find_peaks(heatmaps: Array, offsets: Array, count: int = 1) -> tuple[Array, Array]:
    """The `count` highest peaks of each heatmap that survive 5 x 5 max pooling.

    Takes (C, H, W) probabilities and (2C, H, W) offsets, x before y. Returns points
    (count, C, 2) in the unit square from -0.5 to 0.5, and their confidences (count, C).
    """
    channels, rows, columns = heatmaps.shape
    pooled = np.stack([cv2.dilate(heatmap, _POOLING_WINDOW) for heatmap in heatmaps])
    peaks = np.where(heatmaps == pooled, heatmaps, 0).reshape(channels, -1)
    channel = np.arange(channels)
    points, confidences = [], []
    for _ in range(count):
        cell = peaks.argmax(axis=1)
        row, column = np.divmod(cell, columns)
        x = (column + offsets[2 * channel, row, column]) / columns
        y = (row + offsets[2 * channel + 1, row, column]) / rows
        points.append(np.column_stack([x, y]) - 0.5)
        confidences.append(peaks[channel, cell])
        peaks[channel, cell] = 0
    return np.stack(points), np.stack(confidences)
