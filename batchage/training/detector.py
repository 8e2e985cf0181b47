"""`batchage train detector`: it learns from made-up films with up to three hands in any pose."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from batchage.arrays import Array
from batchage.backends.bundle import Bundle, shipped_folder
from batchage.errors import BatchageError
from batchage.hand import detection, geometry
from batchage.hand.anatomy import fit_pose
from batchage.hand.geometry import apply, inverse, magnification, shift, stretch, turn
from batchage.networks.build import detector_network
from batchage.networks.detector import STRIDE, DetectorNetwork
from batchage.networks.keypoints import heatmap_loss
from batchage.training.augment import add_clutter
from batchage.training.damage import damaged
from batchage.training.datasets import other_hands, read_non_hands, read_stage_data
from batchage.training.examples import Example
from batchage.training.films import CachedFilm
from batchage.training.job import Say, TrainingJob, start_job
from batchage.training.loop import Course, Machine, Objective, fit
from batchage.training.options import DetectorOptions
from batchage.training.recipe import Detector
from batchage.training.weights import SavedNetwork, load_saved, weights_file

_VAL_FILMS = 96

_Film = TypeVar("_Film")

_HANDS_A_FILM = (0.3, 0.45, 0.22, 0.03)  # the shares of films with none, one, two and three
_OTHER_HANDS_SHARE = 0.12
_FEWEST_POINTS = 3  # of a hand that the film's edge cuts
_MIDDLE = np.array([0.03, -0.45])  # in hand space
_HAND_AND_FOREARM = np.array(
    [(-0.25, 0.9), (-0.25, 0), (-0.55, -0.85), (-0.15, -1.2), (0.35, -1.15), (0.65, -0.55),
     (0.25, 0), (0.25, 0.9)]
)  # fmt: skip


@dataclass(frozen=True)
class DetectorSamples:
    """Makes batches of films with no hand, one or several, in any pose, size and polarity."""

    size: int
    hands: Sequence[Example]
    other_hands: Sequence[Example]  # from the non-hands' sources, so that the source tells nothing
    non_hands: Sequence[CachedFilm]

    def __call__(self, positions: Array, rng: Generator) -> list[Array]:
        """Films, centres, placements, the placements' weights, and whether all hands are known."""
        samples = [self._sample(self.hands[position], rng) for position in positions]
        return [np.array(column, np.float32) for column in zip(*samples, strict=True)]

    def _sample(self, hand: Example, rng: Generator) -> list[Array]:
        size, count = self.size, rng.choice(len(_HANDS_A_FILM), p=_HANDS_A_FILM)
        extent = np.full(2, float(size))
        extent[rng.integers(2)] *= rng.uniform(0.45 if rng.random() < 0.3 else 0.7, 1)
        all_known = True
        if count == 1 and self.other_hands and rng.random() < _OTHER_HANDS_SHARE:
            hand, all_known = _one_of(self.other_hands, rng), False
            film, to_view = self._whole(hand.film, rng)
            points = [apply(to_view, np.asarray(hand.points))]
        else:
            film, points = np.zeros((size, size), np.float32), []
            if self.non_hands and (count == 0 or rng.random() < 0.12):
                film = self._whole(_one_of(self.non_hands, rng), rng)[0]
                film *= rng.uniform(0.3, 0.7) if count else 1
            for place in _places(count, extent, rng):
                film, placed = _with_hand(film, hand, place + size / 2, count, extent, rng)
                points.append(placed)
                hand = _one_of(self.hands, rng)
        film = _exposed(film, points, rng)
        on_film = np.abs(np.arange(size) - (size - 1) / 2) < extent[:, None] / 2
        film *= on_film[0] & on_film[1][:, None]
        targets = _targets(points, extent, size)
        return [geometry.standardise(film)[None], *targets, np.array(all_known)]

    def _whole(self, film: CachedFilm, rng: Generator) -> tuple[Array, Array]:
        """Turned and zoomed, and the map from its pixels to the view's."""
        pixels, middle = film.load(), self.size / 2 + rng.normal(0, 0.06 * self.size, 2)
        zoom = self.size / max(pixels.shape) * np.exp(rng.uniform(-0.4, 0.7))
        centred = shift(-pixels.shape[1] / 2, -pixels.shape[0] / 2)
        to_view = shift(*middle) @ _any_turn(rng) @ stretch(zoom, zoom) @ centred
        return _warped(pixels, to_view, self.size), to_view


class _DetectorObjective(Objective):
    def __init__(self, network: DetectorNetwork, val: DetectorSamples, machine: Machine) -> None:
        super().__init__()
        self.network, self._val, self._machine = network, val, machine

    def forward(
        self, films: Tensor, centres: Tensor, placements: Tensor, weights: Tensor, known: Tensor
    ) -> Tensor:
        with self._machine.autocast():
            logits, found = (output.float() for output in self.network.logits(films))
        # Where a film may hold an unmarked hand, nothing but the marked one is judged.
        logits = torch.where((known[:, None, None, None] > 0) | (centres > 0.1), logits, -20)
        misplaced = ((found - placements).abs() * weights).sum(dim=(1, 2, 3)).mean()
        located = heatmap_loss(logits, centres, torch.ones_like(known)[:, None]) + misplaced
        return located + _verdict_loss(logits, centres)

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        batch = self._val(np.arange(len(self._val.hands))[:_VAL_FILMS], np.random.default_rng(0))
        return {"val loss": float(self(*self._machine.tensors(batch)))}


def _verdict_loss(logits: Tensor, centres: Tensor) -> Tensor:
    """For each hand's best cell, and the best cell that is far from every hand.

    The focal loss is content with any score under a tenth, which leaves a preview in doubt.
    """
    best_around = functional.max_pool2d(logits, 3, stride=1, padding=1)
    missed = (functional.softplus(-best_around) * (centres == 1)).sum(dim=(1, 2, 3))
    imagined = functional.softplus(logits.masked_fill(centres > 0.01, -20).amax(dim=(1, 2, 3)))
    return (missed + imagined).mean()


def train_detector(options: DetectorOptions, say: Say) -> Path:
    """Train a detector on hands that a keypoint network marks, and return its file."""
    with start_job(options, "detector", say) as job:
        _train(job, options)
    return weights_file(options.output, "detector")


def _train(job: TrainingJob, options: DetectorOptions) -> None:
    recipe, labels, machine = job.recipe.detector, job.labels(), job.machine
    if recipe is None:
        raise BatchageError("This recipe has no detector. Use --recipe compact.")
    if labels is None or job.options.non_hands is None:
        raise BatchageError("Give the hands with --labels FILE, and --non-hands DIR.")
    folder = job.start.folder if job.start else shipped_folder()
    keypoints = load_saved(folder, "keypoints", machine.device)
    with machine.leader_first():
        hands = read_stage_data(job, labels, keypoints, job.earlier_folders(folder)).splits
        others = other_hands(options.other_hands, keypoints, job)
        train, val = (
            DetectorSamples(
                detection.SIZE,
                hands[split],
                others if split == "train" else [],
                read_non_hands(job.options.non_hands, split, job.cache),
            )
            for split in ("train", "val")
        )
        torch.manual_seed(job.recipe.seed)
        detector = _first_detector(job.start, recipe)
        network = cast(DetectorNetwork, detector.network)
    job.say(f"{len(train.hands) + len(others):,} hands and {len(train.non_hands):,} non-hands.")
    digest = job.digest("detector", [*train.hands, *others], len(train.non_hands), keypoints.digest)
    fit(
        _DetectorObjective(network, val, machine),
        Course(
            training=recipe.training, count=len(train.hands), make_batch=train, seed=job.recipe.seed
        ),
        machine,
        checkpoint=job.output / f"detector-{digest}.checkpoint",
        curves=job.output / "detector-curves",
    )
    if machine.leads:
        _soften(network)
        written = detector.save(job.output)
        job.drop_cache()
        job.say(f"Wrote {written}")


@torch.no_grad()
def _soften(network: DetectorNetwork) -> None:
    """Halve the logits. `_verdict_loss` leaves a half-hidden hand too low for `hand`'s limits."""
    for values in network.centre.parameters():
        values.mul_(0.5)


def _first_detector(start: Bundle | None, recipe: Detector) -> SavedNetwork:
    """That of the model to fine-tune, if it has one of the recipe's design; or else a new one."""
    if start and start.manifest.detector and start.manifest.design("detector") == recipe.design:
        return load_saved(start.folder, "detector")
    network = detector_network(recipe.design, pretrained=recipe.pretrained)
    return SavedNetwork("detector", network, recipe.design)


def _warped(pixels: Array, to_view: Array, size: int) -> Array:
    factor = float(geometry.smoothing(inverse(to_view)))
    small = cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
    to_small = geometry.between_sizes(pixels.shape, small.shape) @ inverse(to_view)
    return geometry.warp(small.astype(np.float32), to_small, size, geometry.BORDER_CONSTANT)


def _one_of(films: Sequence[_Film], rng: Generator) -> _Film:
    return films[int(rng.integers(len(films)))]


def _any_turn(rng: Generator) -> Array:
    quarters = rng.choice(4, p=(0.45, 0.15, 0.25, 0.15))
    angle = quarters * np.pi / 2 + rng.normal(0, rng.choice([0.1, 0.6]))
    return turn(angle) @ stretch(rng.choice([-1, 1]) * np.exp(rng.normal(0, 0.13)), 1)


def _places(count: int, extent: Array, rng: Generator) -> Array:
    """From the film's middle. Several hands lie in a row, and some reach beyond the edge."""
    places = rng.normal(0, rng.choice([0.06, 0.22]), (count, 2))
    row = (np.arange(count) - (count - 1) / 2) / max(count, 1) * rng.choice([-1, 1])
    axis = extent.argmax() if rng.random() < 0.8 else extent.argmin()
    if count > 1:
        places[:, axis] = row * rng.uniform(0.8, 1.3) + 0.3 * places[:, axis]
    return places.clip(-0.55, 0.55) * extent


def _with_hand(
    film: Array, hand: Example, place: Array, count: int, extent: Array, rng: Generator
) -> tuple[Array, Array]:
    assert hand.points is not None
    size, pose = len(film), fit_pose(hand.points)
    usual = extent.mean() * (0.8 if count == 1 else 0.58)
    length = usual * np.exp(-abs(rng.normal(0, 0.25 if rng.random() < 0.5 else 0.7)))
    length = max(length, 0.11 * size)
    to_view = shift(*place) @ _any_turn(rng) @ stretch(length, length) @ shift(*-_MIDDLE)
    pixels = _warped(hand.film.load(), to_view @ inverse(pose), size)
    outline = np.zeros((size, size), np.float32)
    cv2.fillPoly(outline, [apply(to_view, _HAND_AND_FOREARM).astype(np.int32)], 1)
    lit = pixels[(outline > 0) & (pixels > 0)]
    air, bone = np.percentile(lit, [25, 98]) if lit.size else (0, 255)
    if rng.random() < 0.5:  # without the edges and labels of its own film
        pixels, bone = (pixels - air) * cv2.GaussianBlur(outline, (0, 0), 1.5), bone - air
    absorbed = (pixels * rng.uniform(0.45, 0.95) / (bone + 5)).clip(0, 1)
    return film + absorbed * (255 - film), apply(to_view @ inverse(pose), hand.points)


def _exposed(film: Array, points: list[Array], rng: Generator) -> Array:
    """Any grey curve and either polarity, since the detector also sees stored values."""
    floor = rng.uniform(0, 90) if rng.random() < 0.5 else 0
    film = floor + (255 - floor) * (film / 255) ** np.exp(rng.normal(0, 0.4))
    film = film.astype(np.float32)
    if rng.random() < 0.3:
        add_clutter(film, rng)
    if rng.random() < 0.25:  # the field that a collimator leaves
        margins = rng.integers(0, len(film) // 6, 4)
        inside = film[margins[0] : len(film) - margins[1], margins[2] : len(film) - margins[3]]
        film = np.pad(inside, margins.reshape(2, 2), constant_values=rng.choice([0, 255]))
    if rng.random() < 0.2:
        harmed = damaged(film, points[0] if points else rng.uniform(0, len(film), (10, 2)), rng)
        film = film + rng.uniform(0.3, 1) * (harmed - film)
    return 255 - film if rng.random() < 0.3 else film


def _targets(hands: list[Array], extent: Array, size: int) -> list[Array]:
    """As `hand.detection` reads them. A hand's centre is that of its points on the film."""
    cells = size // STRIDE
    grid = np.stack(np.meshgrid(np.arange(cells), np.arange(cells)))
    centres, weights = np.zeros((2, 1, cells, cells))
    placements = np.zeros((5, cells, cells))
    for points in hands:
        on_film = (np.abs(points - size / 2) < extent / 2).all(axis=1)
        if on_film.sum() < _FEWEST_POINTS:
            continue
        centre, pose = (points[on_film].mean(axis=0) + 0.5) / STRIDE, fit_pose(points)
        distance = np.square(grid - np.floor(centre).clip(0, cells - 1)[:, None, None]).sum(axis=0)
        near = np.exp(-distance / 2)
        own, up = near > centres[0], -pose[:2, 1] / np.linalg.norm(pose[:2, 1])
        shape = np.array([np.log(magnification(pose) / size), *up])[:, None, None]
        placed = np.concatenate([centre[:, None, None] - grid, shape + np.zeros_like(near)])
        placements[:, own], centres[0, own] = placed[:, own], near[own]
        weights[0, own] = np.where(distance == 0, 0.4, np.where(distance <= 2, 0.1, 0))[own]
    return [centres, placements, weights]
