"""The training loop, on a CPU, a GPU or several, with its checkpoints and curves.

Each batch is seeded by its step, so a resumed run equals an unbroken one.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, Dataset

from batchage.arrays import Array
from batchage.cores import usable_cpus
from batchage.errors import BatchageError
from batchage.files import atomic_write, write_file
from batchage.progress import Progress
from batchage.reports.figures import Canvas, draw_figure
from batchage.reports.spreadsheet import csv_bytes
from batchage.training.recipe import Training

_LONGEST_WAIT = timedelta(days=2)  # for the first process, while it reads an archive

_CHECKPOINT_STEPS = 200
_MOST_REPORTS = 20

Point = dict[str, float]


@dataclass(frozen=True)
class Machine:
    """Where training runs: a CPU, a GPU, or one of the processes that torchrun has started."""

    device: torch.device
    half: bool = False
    rank: int = 0
    processes: int = 1
    loaders: int = 0  # processes that make batches

    @property
    def leads(self) -> bool:
        """Only the first process reports and writes."""
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        """Return a context in which networks use half precision, if this machine does."""
        return torch.autocast(self.device.type, torch.float16, enabled=self.half)

    def tensors(self, arrays: list[Array] | list[Tensor]) -> list[Tensor]:
        """Return the arrays as tensors on this machine's device."""
        return [torch.as_tensor(array).to(self.device, non_blocking=True) for array in arrays]

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The others enter once the leader has left, and find what it has cached."""
        if not self.leads:
            distributed.barrier()
        yield
        if self.leads and self.processes > 1:
            distributed.barrier()


@contextmanager
def this_machine(mixed_precision: bool, most_loaders: int = 0) -> Iterator[Machine]:
    """Yield the GPU if there is one and else the CPU, joined to torchrun's other processes."""
    gpu, processes = torch.cuda.is_available(), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if gpu else "cpu")
    loaders = 0
    if gpu:
        torch.cuda.set_device(device)
        cv2.setNumThreads(0)  # its threads would not survive into the loaders
        cores = usable_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        loaders = min(most_loaders, max(cores - 1, 0))
    if processes > 1:
        distributed.init_process_group("nccl" if gpu else "gloo", timeout=_LONGEST_WAIT)
    rank = distributed.get_rank() if processes > 1 else 0
    yield Machine(device, gpu and mixed_precision, rank, processes, loaders)
    if processes > 1:
        distributed.barrier()  # one that leaves while another still holds the group may abort
        distributed.destroy_process_group()


class Objective(nn.Module):
    """Holds what is trained. Calling it with a batch gives the loss."""

    def prepare(self, progress: float) -> None:
        """Get ready for a step, given the share of the steps that are done."""
        self.train()

    def validate(self) -> dict[str, float]:
        """Return figures on the val films, by name."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Course:
    """The batches of one run, in order."""

    training: Training
    count: int  # examples in an epoch
    make_batch: Callable[[Array, Generator], list[Array]]  # from examples' positions
    seed: int

    @property
    def batch(self) -> int:
        """The number of examples in a step."""
        return min(self.training.batch, self.count)

    @property
    def steps_an_epoch(self) -> int:
        """The number of whole batches in the examples."""
        return self.count // self.batch

    @property
    def steps(self) -> int:
        """The number of steps in the run."""
        return self.training.steps or self.training.epochs * self.steps_an_epoch

    def learning_rate(self, step: int) -> float:
        """Return the learning rate of a step. Steps count from 1."""
        training = self.training
        if training.schedule == "cosine":
            factor = (1 + math.cos(math.pi * step / (self.steps + 1))) / 2
        else:
            drops = (step - 1) // self.steps_an_epoch // training.drop_every
            factor = training.drop_factor**drops
        warm_up = max(1, min(training.warm_up_steps, self.steps // 10))
        return training.learning_rate * min(1, step / warm_up) * factor


@dataclass(frozen=True)
class _Batches(Dataset[list[Array]]):
    course: Course
    machine: Machine

    def __getitem__(self, step: int) -> list[Array]:
        course, rank = self.course, self.machine.rank
        epoch, position = divmod(step - 1, course.steps_an_epoch)
        order = np.random.default_rng([course.seed, epoch, 1]).permutation(course.count)
        chosen = order[position * course.batch :][: course.batch]
        rng = np.random.default_rng([course.seed, step, 0, rank])
        return course.make_batch(chosen[rank :: self.machine.processes], rng)


def fit(
    objective: Objective, course: Course, machine: Machine, *, checkpoint: Path, curves: Path
) -> None:
    """Train `objective` through the course, going on from `checkpoint` if that exists."""
    if course.batch < machine.processes:
        raise BatchageError(f"A batch of {course.batch} is too small to share among processes.")
    objective.to(machine.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = _optimiser(objective, course.training)
    scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.half)
    parts: dict[str, Any] = {"network": objective, "optimiser": optimiser, "scaler": scaler}
    done, history = _resume(checkpoint, parts)
    shared: nn.Module = objective
    if machine.processes > 1:
        shared = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)
    steps = range(done + 1, course.steps + 1)
    batches = DataLoader(
        _Batches(course, machine),
        batch_size=None,
        sampler=steps,
        num_workers=machine.loaders,
        pin_memory=machine.device.type == "cuda",
    )
    epoch = course.steps_an_epoch
    report_every = epoch * math.ceil(course.steps / epoch / _MOST_REPORTS)
    losses: list[float] = []
    with Progress(total=course.steps, unit="step", done=done, shown=machine.leads) as progress:
        if done and machine.leads:
            progress.say(f"Resuming after step {done:,}")
        for step, batch in zip(steps, batches, strict=True):
            for group in optimiser.param_groups:
                group["lr"] = course.learning_rate(step)
            objective.prepare((step - 1) / course.steps)
            losses.append(_descend(shared(*machine.tensors(batch)), parts, course.training))
            progress.advance()
            reports = step % report_every == 0 or step == course.steps
            if machine.leads and reports:
                objective.eval()
                history.append({"step": step, "loss": float(np.mean(losses))})
                history[-1] |= objective.validate()
                progress.say(", ".join(f"{name} {n:.4g}" for name, n in history[-1].items()))
                _write_curves(curves, history)
                losses.clear()
            if machine.leads and (reports or step % _CHECKPOINT_STEPS == 0):
                state = {name: part.state_dict() for name, part in parts.items()}
                with atomic_write(checkpoint) as file:
                    torch.save(state | {"step": step, "history": history}, file)
    objective.eval()


def _optimiser(objective: nn.Module, training: Training) -> torch.optim.Optimizer:
    """AdamW spares biases and scales, as is usual; the paper's optimisers spare only the cuts."""
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, parameter in objective.named_parameters():
        spare = name.startswith("cuts.") or (training.optimiser == "adamw" and parameter.ndim <= 1)
        (spared if spare else decayed).append(parameter)
    groups = [
        {"params": decayed, "weight_decay": training.weight_decay},
        {"params": spared, "weight_decay": 0.0},
    ]
    if training.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=training.momentum)
    kind = torch.optim.AdamW if training.optimiser == "adamw" else torch.optim.Adam
    return kind(groups, fused=True)


def _descend(loss: torch.Tensor, parts: dict[str, Any], training: Training) -> float:
    optimiser, scaler = parts["optimiser"], parts["scaler"]
    if not math.isfinite(value := loss.item()):
        raise BatchageError("The loss is no longer a number. Set a lower learning_rate.")
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    if training.clip_norm:
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(parts["network"].parameters(), training.clip_norm, foreach=True)
    scaler.step(optimiser)
    scaler.update()
    return value


def _resume(path: Path, parts: dict[str, Any]) -> tuple[int, list[Point]]:
    if not path.exists():
        return 0, []
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            if state[name]:  # a scaler that was off has no state
                part.load_state_dict(state[name])
    except Exception:  # a damaged archive makes torch raise anything
        raise BatchageError(f"{path} is damaged. Delete it to train afresh.") from None
    return state["step"], state["history"]


def _write_curves(stem: Path, history: list[Point]) -> None:
    names = list(history[-1])
    rows = [[point.get(name) for name in names] for point in history]
    write_file(stem.with_suffix(".csv"), csv_bytes(names, rows))

    def draw(canvas: Canvas) -> None:
        steps, *columns = zip(*rows, strict=True)
        panels = canvas.subplots(1, len(columns), squeeze=False)[0]
        for axes, name, values in zip(panels, names[1:], columns, strict=True):
            axes.plot(steps, values, "o-", markersize=3)
            axes.set(title=name, xlabel="step")

    figure = draw_figure(stem.name, "", "", draw, inches=(3 * len(names[1:]), 2.6))
    write_file(stem.with_suffix(".png"), figure.png)
