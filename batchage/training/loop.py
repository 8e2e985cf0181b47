"""AdamW with a cosine schedule, seeded by step so that a resumed run equals an unbroken one."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from batchage.arrays import Array
from batchage.errors import BatchageError
from batchage.progress import Progress

_CHECKPOINT_STEPS = 200


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def to_tensors(arrays: list[Array], device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(array).to(device) for array in arrays]


def fit(
    network: nn.Module,
    loss_at: Callable[[int, Generator], Tensor],
    *,
    steps: int,
    learning_rate: float,
    seed: int,
    checkpoint: Path,
    report: Callable[[], str],
    report_every: int,
) -> None:
    parameters = list(network.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, fused=True)
    done = _resume(checkpoint, network, optimiser, steps)
    warm_up = max(1, min(200, steps // 10))
    losses: list[float] = []
    with Progress(total=steps, unit="step", done=done) as progress:
        for step in range(done + 1, steps + 1):
            decay = (1 + math.cos(math.pi * step / (steps + 1))) / 2
            for group in optimiser.param_groups:
                group["lr"] = learning_rate * min(1, step / warm_up) * decay
            network.train()
            loss = loss_at(step - 1, np.random.default_rng([seed, step]))
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 5.0, foreach=True)
            optimiser.step()
            losses.append(loss.item())
            progress.advance()
            if step % _CHECKPOINT_STEPS == 0 or step == steps:
                state = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
                torch.save({**state, "step": step, "steps": steps}, checkpoint.with_suffix(".new"))
                checkpoint.with_suffix(".new").replace(checkpoint)
            if step % report_every == 0 or step == steps:
                network.eval()
                progress.say(f"step {step}: loss {np.mean(losses):.3f}, {report()}")
                losses.clear()
    network.eval()


def _resume(path: Path, network: nn.Module, optimiser: torch.optim.Optimizer, steps: int) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        return 0
    state = torch.load(path, map_location="cpu", weights_only=True)
    if state["steps"] != steps:
        raise BatchageError(
            f"{path} belongs to a run of {state['steps']} steps, not {steps}. "
            "Delete it, or train into another folder."
        )
    network.load_state_dict(state["network"])
    optimiser.load_state_dict(state["optimiser"])
    return int(state["step"])
