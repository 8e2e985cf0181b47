"""A model bundle: a folder of ONNX graphs, safetensors weights and a manifest."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from batchage.arrays import Array
from batchage.backends.migrations import FORMAT_VERSION, upgraded
from batchage.errors import BatchageError
from batchage.hand.interval import Interval
from batchage.hand.maturity import StageScale, stage_outputs
from batchage.hand.refusal import RefusalLimits
from batchage.hand.regions import make_cropper
from batchage.hand.scorer import Method

MANIFEST = "manifest.json"
REFERENCE = "reference.npz"

NETWORKS = ("keypoints", "stages", "detector")  # a model may lack the detector


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: dict[str, Any]
    id: str  # the name, and a hash that changes with anything that could change a result
    method: Method

    @property
    def terms(self) -> dict[str, str]:
        """The licence of this model, and of each that it came from."""
        return self.manifest.get("inherited_terms", {}) | {self.id: self.manifest["licence"]}

    @property
    def networks(self) -> tuple[str, ...]:
        return tuple(network for network in NETWORKS if network in self.manifest)

    def graph(self, network: str) -> Path:
        return self.folder / f"{network}.onnx"

    def graph_hash(self, network: str) -> str:
        return str(self.manifest["sha256"][self.graph(network).name])

    def read_graph(self, network: str) -> bytes:
        """Checked again, since what is compiled from it is cached under its hash."""
        graph = self.graph(network).read_bytes()
        if hashlib.sha256(graph).hexdigest() != self.graph_hash(network):
            raise BatchageError(f"{self.graph(network)} changed after the model was loaded.")
        return graph

    def weights(self, network: str) -> Path:
        return self.folder / f"{network}.safetensors"

    def ports(self, network: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ports(network, self.manifest[network])

    def reference(self, network: str) -> tuple[list[Array], list[Array]]:
        """Averaged inputs, and what the network gave for them when it was exported."""
        inputs, outputs = self.ports(network)
        with np.load(self.folder / REFERENCE, allow_pickle=False) as arrays:
            return (
                [arrays[name].astype(np.float32) for name in inputs],
                [arrays[name].astype(np.float32) for name in outputs],
            )


def ports(network: str, design: dict[str, Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of a network's inputs and outputs, in order."""
    if network == "stages":
        return ("wrist", "digits", "male"), stage_outputs(design)
    if network == "detector":
        return ("films",), ("centres", "placements")
    return ("views",), ("heatmaps", "offsets")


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
        networks = [network for network in NETWORKS if network != "detector" or network in manifest]
        weights = [f"{network}.{kind}" for network in networks for kind in ("onnx", "safetensors")]
        for name in [*weights, REFERENCE]:
            if file_hash(folder / name) != manifest["sha256"][name]:
                raise BatchageError(f"{folder / name} does not match the hash in its manifest.")
        digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
        manifest = upgraded(
            manifest
        )  # after the digest, so that stored rows still match their model
        return Bundle(folder, manifest, f"{manifest['name']}-{digest[:12]}", method_of(manifest))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BatchageError(f"{folder} is not a complete model bundle: {error}") from None


def method_of(manifest: dict[str, Any]) -> Method:
    widest, gp_interval = max(map(len, manifest["cuts"])), manifest.get("gp_interval")
    cuts = np.array([cuts + [np.inf] * (widest - len(cuts)) for cuts in manifest["cuts"]])
    estimates = {name: np.array(values) for name, values in manifest.get("estimates", {}).items()}
    return Method(
        film_side=manifest["film_side"],
        keypoint_size=manifest["keypoints"]["size"],
        close_ups=manifest["keypoints"]["close_ups"],
        cropper=make_cropper(manifest["crops"]),
        outputs=stage_outputs(manifest["stages"]),
        scale=StageScale(cuts, np.array(manifest.get("temperature", 1.0)), **estimates),
        limits=RefusalLimits(**manifest["limits"]),
        interval=Interval(**manifest["interval"]),
        gp_interval=gp_interval and Interval(**gp_interval),
    )
