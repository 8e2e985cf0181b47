"""The numbers that define a model and its training."""

from dataclasses import dataclass

from batchage.hand.regions import Cropper


@dataclass(frozen=True, kw_only=True)
class Recipe:
    backbone: str = "mobilenetv3_large_100.ra_in1k"
    seed: int = 0

    keypoint_size: int = 128
    heatmap_sigma: float = 1.0  # cells
    keypoint_batch: int = 24
    keypoint_learning_rate: float = 2e-3

    wrist_size: int = 112
    digit_size: int = 56
    # The side of each region in hand lengths, in the order of anatomy.REGIONS.
    region_spans: tuple[float, ...] = (0.46, 0.24, 0.21, 0.17, 0.25, 0.18, 0.16, 0.22, 0.16, 0.15)
    working_film_size: int = 299
    working_hand_size: int = 150
    cut_spacing: float = 5.0  # logits
    stage_batch: int = 16
    stage_learning_rate: float = 1.2e-3
    freeze_after: float = 0.55  # of the steps; by then the early layers hardly move

    def cropper(self) -> Cropper:
        return Cropper(
            wrist_size=self.wrist_size,
            digit_size=self.digit_size,
            region_spans=self.region_spans,
            working_film_size=self.working_film_size,
            working_hand_size=self.working_hand_size,
        )


COMPACT = Recipe()
