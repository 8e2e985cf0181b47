"""Train the keypoint network."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from batchage.arrays import Film
from batchage.backends.torch_engine import TorchEngine
from batchage.hand.locate import Landmarks, Locator
from batchage.metrics.keypoints import relative_errors
from batchage.progress import Progress
from batchage.training.dataset import LabelledFilm, read_film, read_film_and_points
from batchage.training.keypoint_network import KeypointNetwork, heatmap_loss, offset_loss
from batchage.training.keypoint_samples import KeypointSamples, MarkedFilm
from batchage.training.loop import best_device, fit, to_tensors
from batchage.training.recipe import Recipe

_TRUSTED_QUALITY = 0.35


def train_keypoints(
    films: list[LabelledFilm],
    non_hands: list[Film],
    *,
    recipe: Recipe,
    steps: int,
    checkpoint: Path,
    teacher: KeypointNetwork | None,
) -> KeypointNetwork:
    """With a teacher, start from its weights and also learn from the unmarked films it finds."""
    torch.manual_seed(recipe.seed)
    device = best_device()
    network = teacher or KeypointNetwork(recipe.backbone, pretrained=True)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    model_marked = []
    if teacher:
        unmarked = [f for f in films if f.split == "train" and f.points is None]
        pixels = [read_film(film.path) for film in unmarked]
        for film, hand in zip(pixels, mark(teacher, recipe, pixels), strict=True):
            if hand and hand.quality > _TRUSTED_QUALITY:
                model_marked.append(MarkedFilm(film, hand.points))
    samples = KeypointSamples(recipe, _marked(films, "train"), model_marked, non_hands)
    validation = _marked(films, "val")

    def loss_at(_: int, rng: Generator) -> Tensor:
        views, heatmaps, labelled, offsets, weights = to_tensors(samples.batch(rng), device)
        logits, predicted = network.logits(views)
        return heatmap_loss(logits, heatmaps, labelled) + offset_loss(predicted, offsets, weights)

    def report() -> str:
        hands = _locator(network, recipe).locate([marked.film for marked in validation])
        pairs = zip(hands, validation, strict=True)
        errors = [relative_errors(h.points[None], m.points[None]) for h, m in pairs if h]
        found = f"{len(errors)} of {len(validation)} val hands found"
        return f"{found}, mean error {np.nanmean(errors):.2%} of S" if errors else found

    fit(
        network,
        loss_at,
        steps=steps,
        learning_rate=recipe.keypoint_learning_rate / (2 if teacher else 1),
        seed=recipe.seed + bool(teacher),
        checkpoint=checkpoint,
        report=report,
        report_every=500,
    )
    return network


def mark(network: KeypointNetwork, recipe: Recipe, films: Sequence[Film]) -> list[Landmarks | None]:
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    locator = _locator(network, recipe)
    hands = []
    with Progress(total=len(films), unit="film") as progress:
        for start in range(0, len(films), 16):
            hands += locator.locate(films[start : start + 16])
            progress.advance(len(hands) - start)
    return hands


def _locator(network: KeypointNetwork, recipe: Recipe) -> Locator:
    return Locator(TorchEngine(network), recipe.keypoint_size)


def _marked(films: list[LabelledFilm], split: str) -> list[MarkedFilm]:
    chosen = (film for film in films if film.split == split)
    return [
        MarkedFilm(*read_film_and_points(film.path, film.points))
        for film in chosen
        if film.points is not None
    ]
