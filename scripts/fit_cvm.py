"""Refit the shipped CVM model: python scripts/fit_cvm.py cvm900-landmarks.csv

All usable sets go into the model. The cross-validation printed after it gives the figures of
engines/cvm/MODEL_CARD.md.
"""

import tempfile
from pathlib import Path

import click

from batchage.cvm.cohort import Source
from batchage.cvm.commands import write_evaluation, write_model

MODEL = Path(__file__).resolve().parents[1] / "engines" / "cvm" / "model.json"


@click.command()
@click.argument("table", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def refit(table: Path) -> None:
    source = Source(table)
    with tempfile.TemporaryDirectory() as scratch:
        fit, folds = Path(scratch, "fit"), Path(scratch, "folds")
        click.echo(write_model(source, MODEL, fit, validation=0, published=False, seed=0))
        MODEL.chmod(0o644)
        click.echo(
            write_evaluation(source, None, folds, cross_validate=True, published=False, seed=0)
        )


if __name__ == "__main__":
    refit()
