from pathlib import Path
from types import ModuleType

import click

from batchage.cli.options import EXISTING_FOLDER
from batchage.errors import BatchageError

_data = click.argument("data", type=EXISTING_FOLDER)
_output = click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="batchage-training",
    show_default=True,
    help="Folder for checkpoints and weights. Running again resumes.",
)


def _commands() -> ModuleType:
    try:
        from batchage.training import commands
    except ModuleNotFoundError as error:
        raise BatchageError(
            f'Training needs {error.name}. In a checkout of batchage, run: pip install ".[train]"'
        ) from None
    return commands


@click.group()
def train() -> None:
    """Train a model on labelled films."""


@train.command()
@_data
@_output
@click.option(
    "--non-hands", type=EXISTING_FOLDER, help="Radiographs that the model must learn to refuse."
)
@click.option(
    "--teacher", type=EXISTING_FOLDER, help="Earlier output; labels the films without keypoints."
)
@click.option("--steps", type=click.IntRange(1), default=3000, show_default=True)
def keypoints(
    data: Path, output: Path, non_hands: Path | None, teacher: Path | None, steps: int
) -> None:
    """Train the network that finds the ten regions."""
    written = _commands().keypoints(data, output, non_hands=non_hands, teacher=teacher, steps=steps)
    click.echo(f"Wrote {written}")


@train.command()
@_data
@_output
@click.option(
    "--keypoints", "found", type=EXISTING_FOLDER, help="Keypoints to bundle.  [default: OUTPUT]"
)
@click.option(
    "--crop-with", type=EXISTING_FOLDER, help="Other keypoints for cutting the training crops."
)
@click.option("--epochs", type=click.IntRange(1), default=15, show_default=True)
@click.option("--name", default="local", show_default=True, help="The model's name in results.")
@click.option("--training-data", default="not stated", help="Its description in the manifest.")
@click.option("--licence", default="not stated", help="The weights' terms in the manifest.")
def stages(
    data: Path, output: Path, found: Path | None, crop_with: Path | None, epochs: int, **labels: str
) -> None:
    """Train the network that stages the 13 bones, and write a model bundle."""
    written = _commands().stages(
        data,
        output,
        keypoint_folder=found or output,
        crop_folder=crop_with or found or output,
        epochs=epochs,
        labels=labels,
    )
    click.echo(f"Wrote {written}. Use it with: batchage run --model {written}")
