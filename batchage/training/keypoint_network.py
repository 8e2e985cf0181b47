"""An encoder with a light top-down decoder, heatmap and offset heads, and their losses."""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from batchage.hand.anatomy import REGIONS

STRIDE = 4
_WIDTH = 48


def convolution(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class KeypointNetwork(nn.Module):
    """Views (N, 1, S, S) to heatmaps (N, 10, S/4, S/4) and offsets (N, 20, S/4, S/4)."""

    def __init__(self, backbone: str, *, pretrained: bool = False) -> None:
        super().__init__()
        source = timm.create_model(backbone, pretrained=pretrained, in_chans=1)
        blocks = list(source.get_submodule("blocks").children())
        stem = [source.get_submodule("conv_stem"), source.get_submodule("bn1")]
        levels = [stem + blocks[:2], blocks[2:3], blocks[3:5], blocks[5:6]]
        self.encoder = nn.ModuleList(nn.Sequential(*level) for level in levels)
        self.lateral = nn.ModuleList(convolution(n, _WIDTH, 1) for n in (24, 40, 112, 160))
        self.merge = nn.ModuleList(convolution(_WIDTH, _WIDTH, 3) for _ in range(3))
        self.heatmap = nn.Conv2d(_WIDTH, len(REGIONS), 1)
        self.offset = nn.Conv2d(_WIDTH, 2 * len(REGIONS), 1)
        assert self.heatmap.bias is not None
        nn.init.constant_(self.heatmap.bias, -4.6)  # nearly every cell is background

    def logits(self, views: Tensor) -> tuple[Tensor, Tensor]:
        levels = []
        for stage, lateral in zip(self.encoder, self.lateral, strict=True):
            views = stage(views)
            levels.append(lateral(views))
        features = levels.pop()
        for merge in self.merge:
            features = merge(levels.pop() + functional.interpolate(features, scale_factor=2.0))
        return self.heatmap(features), self.offset(features)

    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:
        heatmaps, offsets = self.logits(views)
        return heatmaps.sigmoid(), offsets


def heatmap_loss(logits: Tensor, targets: Tensor, labelled: Tensor) -> Tensor:
    """Eq. 2 with alpha 2 and gamma 4. `labelled` (N, C) masks points that nobody marked."""
    probability = logits.sigmoid()
    hit = (1 - probability) ** 2 * functional.logsigmoid(logits)
    miss = (1 - targets) ** 4 * probability**2 * functional.logsigmoid(-logits)
    per_point = torch.where(targets == 1, hit, miss).sum(dim=(2, 3))
    return -(per_point * labelled).mean()


def offset_loss(offsets: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Eq. 3: L1 over the cells that `weights` (N, C, H, W) picks for each point."""
    errors = (offsets - targets).abs().unflatten(1, (-1, 2)).sum(dim=2)
    return (errors * weights).sum(dim=(2, 3)).mean()
