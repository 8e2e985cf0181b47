"""What the GPU benchmark runs: an untrained bundle of the paper's recipe, inputs and films."""

import io
import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save

from batchage.arrays import Array, Film
from batchage.backends.bundle import MANIFEST, REFERENCE, Bundle, file_hash, load_bundle, ports
from batchage.backends.migrations import FORMAT_VERSION
from batchage.backends.torch_engine import TorchEngine
from batchage.hand.composites import COMPOSITES, POINTS
from batchage.hand.geometry import apply, from_unit_square, inverse
from batchage.hand.regions import make_cropper
from batchage.hand.sampling import SamplingPlan
from batchage.hand.viewer import Batch, Viewer
from batchage.networks.build import keypoint_network, stage_network

_LARGEST_SHIFT = 6  # pixels
_FULL_SIDE = 1732  # of a square with the pixels of a 1500 x 2000 film


def untrained_paper(folder: Path, *, graphs: bool, tiny: bool = False) -> Bundle:
    """Weights do not change a network's speed. Only TensorRT and OpenVINO need the `graphs`."""
    size, crop = (64, 32) if tiny else (512, 224)
    backbones = ("test_resnet", "test_efficientnet") if tiny else ("resnet18", "mobilenetv2_100")
    shipped = load_bundle().manifest
    manifest = {key: shipped[key] for key in ("cuts", "interval", "stage_source")} | {
        "limits": {},
        "format_version": FORMAT_VERSION,
        "name": "paper-untrained",
        "film_side": 300 if tiny else 4096,
        "keypoints": {
            "network": "residual", "backbone": backbones[0], "size": size, "close_ups": False,
        },
        "stages": {
            "network": "separate",
            "members": [{"backbone": backbones[1], "context": False}],
            "gp_head": False,
        },
        "crops": {
            "kind": "boxes", "wrist_size": crop, "digit_size": crop,
            "wrist_divisors": [4, 11], "digit_divisors": [15, 15],
        },
    }  # fmt: skip
    torch.manual_seed(0)
    networks = {
        "keypoints": keypoint_network(manifest["keypoints"]),
        "stages": stage_network(manifest["stages"], make_cropper(manifest["crops"])),
    }
    shapes = {"keypoints": [(1, size, size)], "stages": [(1, crop, crop), (9, crop, crop), (1,)]}
    chance, reference = np.random.default_rng(0), {}
    for name, network in networks.items():
        inputs = [chance.standard_normal((2, *shape), np.float32) for shape in shapes[name]]
        names = ports(name, manifest[name])
        arrays = [*inputs, *TorchEngine(network)(*inputs)]
        reference |= dict(zip(chain(*names), arrays, strict=True))
        (folder / f"{name}.safetensors").write_bytes(save(network.state_dict()))
        (folder / f"{name}.onnx").write_bytes(_graph(network, names, inputs) if graphs else b"")
    np.savez(packed := io.BytesIO(), **reference)
    (folder / REFERENCE).write_bytes(packed.getvalue())
    manifest["sha256"] = {path.name: file_hash(path) for path in folder.iterdir()}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return load_bundle(folder)


def _graph(network: torch.nn.Module, names, inputs: list[Array]) -> bytes:
    from batchage.training.export import to_onnx

    return to_onnx(network, names, inputs).SerializeToString()


def varied_inputs(bundle: Bundle, network: str, count: int) -> list[Array]:
    """The reference inputs, picked and shifted at random, so that misplaced rows show."""
    chance = np.random.default_rng(count)
    examples = bundle.reference(network)[0]
    picks = chance.integers(len(examples[0]), size=count)
    inputs = [array[picks] for array in examples]
    for images in (array for array in inputs if array.ndim == 4):
        for image in images:
            shift = chance.integers(-_LARGEST_SHIFT, _LARGEST_SHIFT + 1, 2)
            image[:] = np.roll(image, shift, axis=(1, 2))
    return inputs


def decoded_films(side: int, count: int, folder: Path | None = None) -> list[Film]:
    """The demo's composites or a folder's pictures, each at about the size a reader hands over."""
    paths = [composite.path for composite in COMPOSITES]
    if folder:
        paths = sorted(p for p in folder.rglob("*") if p.suffix in Image.registered_extensions())
        paths = paths[:: max(1, len(paths) // count)]  # from all of its subfolders
    films = []
    for n in range(count):
        with Image.open(paths[n % len(paths)]) as picture:
            factor = min(side, _FULL_SIDE) / np.sqrt(np.prod(picture.size)) * (1 - 0.005 * (n % 11))
            size = [round(length * factor) for length in picture.size]
            films.append(np.array(picture.convert("L").resize(size, Image.Resampling.BICUBIC)))
    return films


class Planted:
    """Does a viewer's work and then reports the composites' landmarks, which untrained networks
    would miss. Each film thus takes one view and ten crops, as with trained ones."""

    def __init__(self, viewer: Viewer) -> None:
        self._viewer, self.capacity = viewer, viewer.capacity
        self._points = apply(inverse(from_unit_square(COMPOSITES[0].film().shape)), POINTS)

    def hold(self, films: Sequence[Film]) -> Batch:
        batch = self._viewer.hold(films)
        real = batch.peaks

        def peaks(views: SamplingPlan) -> list[Array]:
            _, heights = real(views)
            shapes = batch.shapes[views.films]
            in_frame = shapes[:, None, ::-1] / shapes.max(axis=1)[:, None, None]
            return [self._points * in_frame, np.ones_like(heights)]

        batch.peaks, batch.detects = peaks, False
        return batch
