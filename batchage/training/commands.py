"""What `batchage train keypoints` and `batchage train stages` do to a training folder."""

import hashlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from batchage.backends.bundle import file_hash
from batchage.backends.torch_engine import TorchEngine
from batchage.errors import BatchageError
from batchage.hand.refusal import Limits
from batchage.training import export
from batchage.training.averages import reference_inputs
from batchage.training.calibrate import calibrate_interval
from batchage.training.dataset import read_dataset, read_non_hands
from batchage.training.keypoint_network import KeypointNetwork
from batchage.training.keypoints import train_keypoints
from batchage.training.loop import best_device
from batchage.training.recipe import COMPACT
from batchage.training.stage_network import fixed_cuts
from batchage.training.stages import locate_hands, train_stages


def keypoints(
    data: Path, output: Path, *, non_hands: Path | None, teacher: Path | None, steps: int
) -> Path:
    films = read_dataset(data)
    if not any(film.split == "train" and film.points is not None for film in films):
        raise BatchageError(f"No film of the train split in {data} has keypoints.")
    network = train_keypoints(
        films,
        read_non_hands(non_hands, "train") if non_hands else [],
        recipe=COMPACT,
        steps=steps,
        checkpoint=_checkpoint(output, "keypoints", data, teacher),
        teacher=_load_keypoints(teacher) if teacher else None,
    )
    export.save_weights(network, output / "keypoints.safetensors")
    return output / "keypoints.safetensors"


def stages(
    data: Path,
    output: Path,
    *,
    keypoint_folder: Path,
    crop_folder: Path,
    epochs: int,
    labels: dict[str, str],
) -> Path:
    """Crops for training come from `crop_folder`'s network; the bundle gets the other one."""
    films = read_dataset(data)
    cropping = _load_keypoints(crop_folder)
    checkpoint = _checkpoint(output, "stages", data, crop_folder)
    train_films = [film for film in films if film.split == "train"]
    training = locate_hands(train_films, cropping, COMPACT, checkpoint.with_suffix(".points"))
    held_out = [film for film in films if film.split == "val"]
    validation = locate_hands(held_out, cropping, COMPACT)
    if len(training) < 2 or not validation:
        raise BatchageError(
            f"The keypoint network finds {len(training)} train and {len(validation)} val hands. "
            "Both splits need films; if they have them, train the keypoints for longer."
        )
    network = train_stages(
        training, validation, recipe=COMPACT, epochs=epochs, checkpoint=checkpoint
    )

    shipped = _load_keypoints(keypoint_folder)
    if keypoint_folder != crop_folder:
        validation = locate_hands(held_out, shipped, COMPACT)
    cuts, cropper = fixed_cuts(COMPACT.cut_spacing).numpy(), COMPACT.cropper()
    description = {
        **labels,
        "stage_source": "age_derived",
        "training_films": len(training),
        "backbone": COMPACT.backbone,
        "keypoint_size": COMPACT.keypoint_size,
        "crops": asdict(cropper),
        "cuts": [row[np.isfinite(row)].tolist() for row in cuts],
        "limits": asdict(Limits()),
        "interval": asdict(calibrate_interval(TorchEngine(network), validation, cropper, cuts)),
    }
    networks = {"keypoints": shipped, "stages": network}
    export.write_bundle(
        output / "bundle", networks, reference_inputs(training, COMPACT), description
    )
    return output / "bundle"


def _load_keypoints(folder: Path) -> KeypointNetwork:
    weights = folder / "keypoints.safetensors"
    if not weights.is_file():
        raise BatchageError(f"{weights} is missing. Run `batchage train keypoints` first.")
    network = KeypointNetwork(COMPACT.backbone)
    network.load_state_dict(load_file(weights))
    return network.to(best_device()).eval()


def _checkpoint(output: Path, name: str, data: Path, keypoints: Path | None) -> Path:
    """Named after its inputs, so that training on other labels never resumes from it."""
    inputs = [data / "labels.csv", data / "keypoints.csv"]
    inputs += [keypoints / "keypoints.safetensors"] if keypoints else []
    digest = hashlib.sha256("".join(map(file_hash, inputs)).encode()).hexdigest()
    return output / f"{name}-{digest[:8]}.checkpoint"
