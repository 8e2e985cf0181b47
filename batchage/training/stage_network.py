"""A trunk for the wrist, one for the nine small regions, and a head for each bone."""

import math

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from batchage.hand.anatomy import BONES, REGION_OF_BONE, REGIONS, STAGE_COUNTS
from batchage.training.keypoint_network import convolution

_FEATURES = 256
_HIDDEN = 64
_TRUNK_STRIDE = 16


class _Trunk(nn.Module):
    """Crops (N, R, S, S) to features (N, R, F), pooled with weights learned for each region."""

    def __init__(self, backbone: str, regions: int, size: int, pretrained: bool) -> None:
        super().__init__()
        source = timm.create_model(backbone, pretrained=pretrained, in_chans=1)
        stem = [source.get_submodule("conv_stem"), source.get_submodule("bn1")]
        blocks = list(source.get_submodule("blocks").children())[:5]
        self.layers = nn.Sequential(*stem, *blocks, convolution(112, _FEATURES, 1))
        cells = math.ceil(size / _TRUNK_STRIDE) ** 2
        self.pooling = nn.Parameter(torch.zeros(regions, _FEATURES, cells))

    def forward(self, crops: Tensor) -> Tensor:
        maps = self.layers(crops.reshape(-1, 1, *crops.shape[2:]))
        return (maps.reshape(-1, *self.pooling.shape) * (1 + 4 * self.pooling)).mean(dim=3)


class _SeparateLinear(nn.Module):
    """One linear layer for each bone: (bones, N, inputs) to (bones, N, outputs)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(len(BONES), inputs, outputs) / (3 * inputs) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(len(BONES), 1, outputs))

    def forward(self, values: Tensor) -> Tensor:
        return values @ self.weight + self.bias


class StageNetwork(nn.Module):
    """Wrist (N, 1, W, W), digits (N, 9, D, D) and male (N, 1) to latents (N, 13) and age (N, 1).

    Each latent sees its own region and the sex alone. The age is a Greulich-Pyle estimate in
    years from all regions together.
    """

    region_of_bone: Tensor

    def __init__(
        self, backbone: str, wrist_size: int, digit_size: int, *, pretrained: bool = False
    ) -> None:
        super().__init__()
        self.wrist = _Trunk(backbone, 1, wrist_size, pretrained)
        self.digits = _Trunk(backbone, len(REGIONS) - 1, digit_size, pretrained)
        self.hidden = _SeparateLinear(_FEATURES + 1, _HIDDEN)
        self.latent = _SeparateLinear(_HIDDEN + 1, 1)
        self.gp_age = nn.Sequential(
            nn.Linear(len(BONES) * (_HIDDEN + 1), _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, 1)
        )
        self.register_buffer("region_of_bone", torch.tensor(REGION_OF_BONE), persistent=False)

    def freeze_early_layers(self) -> None:
        """Up to stride 8. They take two fifths of a training step's time."""
        for trunk in (self.wrist, self.digits):
            trunk.layers[:5].requires_grad_(False).eval()

    def forward(self, wrist: Tensor, digits: Tensor, male: Tensor) -> tuple[Tensor, Tensor]:
        regions = torch.cat([self.wrist(wrist), self.digits(digits)], dim=1)
        features = regions.transpose(0, 1).index_select(0, self.region_of_bone)
        sex = (4 * male - 2).expand(len(BONES), -1, -1)
        hidden = functional.silu(self.hidden(torch.cat([features, sex], dim=2)))
        hidden = torch.cat([hidden, sex], dim=2)
        # The constants bring outputs near 1 to the ranges of the cuts and of ages.
        latents = 6 * self.latent(hidden).squeeze(2).transpose(0, 1) + 5
        return latents, 3 * self.gp_age(hidden.transpose(0, 1).flatten(1)) + 10


def fixed_cuts(spacing: float) -> Tensor:
    """Evenly spaced cut points (13, 8); infinite where a bone has no further stage."""
    boundaries = torch.arange(int(STAGE_COUNTS.max()) - 1)
    cuts = (boundaries - boundaries.float().mean()) * spacing
    return torch.where(boundaries < torch.tensor(STAGE_COUNTS)[:, None] - 1, cuts, torch.inf)
