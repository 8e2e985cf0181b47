"""A model bundle: a folder of ONNX graphs, safetensors weights and a manifest."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from batchage.arrays import Array
from batchage.errors import BatchageError
from batchage.hand.interval import Interval
from batchage.hand.refusal import Limits
from batchage.hand.regions import Cropper
from batchage.hand.scorer import Method

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
REFERENCE = "reference.npz"

# Each network's inputs and outputs, in order.
NETWORKS = {
    "keypoints": (("views",), ("heatmaps", "offsets")),
    "stages": (("wrist", "digits", "male"), ("latents", "gp_age")),
}


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: dict[str, Any]
    id: str  # the name, and a hash that changes with anything that could change a result
    method: Method

    def graph(self, network: str) -> Path:
        return self.folder / f"{network}.onnx"

    def weights(self, network: str) -> Path:
        return self.folder / f"{network}.safetensors"

    def reference(self, network: str) -> tuple[list[Array], list[Array]]:
        """Averaged inputs, and what the network gave for them when it was exported."""
        inputs, outputs = NETWORKS[network]
        with np.load(self.folder / REFERENCE, allow_pickle=False) as arrays:
            return (
                [arrays[name].astype(np.float32) for name in inputs],
                [arrays[name].astype(np.float32) for name in outputs],
            )


def shipped_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "engines" / "compact"
    return installed if installed.exists() else package.parent / "engines" / "compact"


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_bundle(folder: Path | None = None) -> Bundle:
    folder = (folder or shipped_folder()).resolve()
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise BatchageError(f"The model in {folder} needs a newer batchage.")
        weights = [f"{network}.{kind}" for network in NETWORKS for kind in ("onnx", "safetensors")]
        for name in [*weights, REFERENCE]:
            if file_hash(folder / name) != manifest["sha256"][name]:
                raise BatchageError(f"{folder / name} does not match the hash in its manifest.")
        digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
        return Bundle(folder, manifest, f"{manifest['name']}-{digest[:12]}", _method(manifest))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BatchageError(f"{folder} is not a complete model bundle: {error}") from None


def _method(manifest: dict[str, Any]) -> Method:
    widest = max(map(len, manifest["cuts"]))
    return Method(
        keypoint_size=manifest["keypoint_size"],
        cropper=Cropper(**manifest["crops"]),
        cuts=np.array([cuts + [np.inf] * (widest - len(cuts)) for cuts in manifest["cuts"]]),
        limits=Limits(**manifest["limits"]),
        interval=Interval(**manifest["interval"]),
    )
