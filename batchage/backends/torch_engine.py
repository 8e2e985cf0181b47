"""The torch back end: the reference for parity, and the fallback on a GPU without TensorRT."""

import torch
from safetensors.torch import load_file
from torch import nn

from batchage.arrays import Array
from batchage.backends.bundle import Bundle
from batchage.training.keypoint_network import KeypointNetwork
from batchage.training.stage_network import StageNetwork

_LARGEST_BATCH = 64


class TorchEngine:
    def __init__(self, network: nn.Module) -> None:
        self._network = network.eval()
        self._device = next(network.parameters()).device

    @torch.inference_mode()
    def __call__(self, *inputs: Array) -> list[Array]:
        parts = [torch.tensor(array, device=self._device).split(_LARGEST_BATCH) for array in inputs]
        results = [self._network(*batch) for batch in zip(*parts, strict=True)]
        return [torch.cat(out).contiguous().cpu().numpy() for out in zip(*results, strict=True)]


def load_network(bundle: Bundle, network: str) -> nn.Module:
    backbone, cropper = bundle.manifest["backbone"], bundle.method.cropper
    module = (
        KeypointNetwork(backbone)
        if network == "keypoints"
        else StageNetwork(backbone, cropper.wrist_size, cropper.digit_size)
    )
    module.load_state_dict(load_file(bundle.weights(network)))
    return module.eval()


def load(bundle: Bundle, network: str, on_gpu: bool) -> TorchEngine:
    return TorchEngine(load_network(bundle, network).to("cuda" if on_gpu else "cpu"))
