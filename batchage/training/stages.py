"""Train the stage network on targets derived from bone ages."""

from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from batchage.files import atomic_write
from batchage.hand.anatomy import REGIONS
from batchage.hand.regions import Cropper
from batchage.training import stage_losses
from batchage.training.dataset import LabelledFilm, read_film
from batchage.training.keypoint_network import KeypointNetwork
from batchage.training.keypoints import mark
from batchage.training.loop import best_device, fit, to_tensors
from batchage.training.recipe import Recipe
from batchage.training.stage_network import StageNetwork, fixed_cuts
from batchage.training.stage_samples import LocatedHand, stage_batch

_USABLE_QUALITY = 0.25
_SMOOTH_BELOW_YEARS = 0.2


def locate_hands(
    films: list[LabelledFilm], keypoints: KeypointNetwork, recipe: Recipe, cache: Path | None = None
) -> list[LocatedHand]:
    """Crop where the keypoint network says, as scoring will; films it cannot read are left out."""
    pixels = [read_film(film.path) for film in films]
    if cache and cache.exists():
        points = np.load(cache)
    else:
        points = np.full((len(films), len(REGIONS), 2), np.nan)
        for index, hand in enumerate(mark(keypoints, recipe, pixels)):
            if hand and hand.quality > _USABLE_QUALITY:
                points[index] = hand.points
        if cache:
            cache.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(cache) as file:
                np.save(file, points)
    reduce = recipe.cropper().to_working_resolution
    return [
        LocatedHand(*reduce(image, found), film.sex, film.bone_age_years)
        for film, image, found in zip(films, pixels, points, strict=True)
        if not np.isnan(found).any()
    ]


def train_stages(
    training: list[LocatedHand],
    validation: list[LocatedHand],
    *,
    recipe: Recipe,
    epochs: int,
    checkpoint: Path,
) -> StageNetwork:
    torch.manual_seed(recipe.seed)
    device, cropper = best_device(), recipe.cropper()
    network = StageNetwork(recipe.backbone, recipe.wrist_size, recipe.digit_size, pretrained=True)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    cuts = fixed_cuts(recipe.cut_spacing).to(device)
    batch = min(recipe.stage_batch, len(training))
    steps_an_epoch = len(training) // batch

    def loss_at(step: int, rng: Generator) -> Tensor:
        if step >= recipe.freeze_after * epochs * steps_an_epoch:
            network.freeze_early_layers()
        epoch, position = divmod(step, steps_an_epoch)
        order = np.random.default_rng([recipe.seed, epoch, 1]).permutation(len(training))
        hands = [training[index] for index in order[position * batch :][:batch]]
        *inputs, stages, tw3_age, age = to_tensors(stage_batch(hands, cropper, rng), device)
        latents, gp_age = network(*inputs)
        log_probabilities = stage_losses.log_stage_probabilities(latents, cuts)
        found = stage_losses.continuous_stage(log_probabilities.exp())
        table_age = stage_losses.table_age(found, inputs[2])
        return (
            stage_losses.stage_loss(log_probabilities, stages)
            + functional.smooth_l1_loss(table_age, tw3_age, beta=_SMOOTH_BELOW_YEARS)
            + functional.smooth_l1_loss(gp_age[:, 0], age, beta=_SMOOTH_BELOW_YEARS) / 2
        )

    fit(
        network,
        loss_at,
        steps=epochs * steps_an_epoch,
        learning_rate=recipe.stage_learning_rate,
        seed=recipe.seed,
        checkpoint=checkpoint,
        report=lambda: _validate(network, cuts, validation, cropper),
        report_every=steps_an_epoch,
    )
    return network


@torch.inference_mode()
def _validate(
    network: StageNetwork, cuts: Tensor, hands: list[LocatedHand], cropper: Cropper
) -> str:
    errors = []
    for start in range(0, len(hands), 16):
        arrays = stage_batch(hands[start : start + 16], cropper, None)
        *inputs, _, tw3_age, age = to_tensors(arrays, cuts.device)
        latents, gp_age = network(*inputs)
        probabilities = stage_losses.log_stage_probabilities(latents, cuts).exp()
        found = stage_losses.table_age(stage_losses.continuous_stage(probabilities), inputs[2])
        errors.append(torch.stack([found.clamp(min=2) - tw3_age.clamp(min=2), gp_age[:, 0] - age]))
    tw3, gp = torch.cat(errors, dim=1).abs().mean(dim=1).tolist()
    return f"val MAE {tw3:.3f} y (TW3, clipped), {gp:.3f} y (Greulich-Pyle)"
