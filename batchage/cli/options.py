"""Options that several commands share."""

from pathlib import Path

import click

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)

model_option = click.option(
    "--model",
    type=EXISTING_FOLDER,
    help="A model bundle.  [default: the shipped one]",
)
backend_option = click.option(
    "--backend",
    type=click.Choice(["auto", "tensorrt", "torch", "cpu"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="What executes the networks.",
)
