import gc
import os
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from batchage.cli.options import (
    DATE,
    EXISTING_FILE,
    EXISTING_FOLDER,
    NEW_FOLDER,
    backend_option,
    column_option,
    date_order_option,
    model_option,
    parse_columns,
)
from batchage.terminal import printable

if TYPE_CHECKING:
    from batchage.batch.options import RunOptions

_UNREADABLE_FILES = 3


@click.command()
@click.argument("archives", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    type=NEW_FOLDER,
    default="batchage-results",
    show_default=True,
    help="The results folder. Running again resumes.",
)
@click.option(
    "--metadata",
    type=EXISTING_FILE,
    help="A sheet of sex and age; pictures need one, and it overrides headers.",
)
@column_option
@date_order_option
@click.option(
    "--sex",
    metavar="F|M",
    help="The sex of one film; in a folder, of the films that have none.",
)
@model_option
@click.option(
    "--tables",
    type=EXISTING_FOLDER,
    help="Another population's stage-to-score and score-to-age tables.  [default: TW3]",
)
@backend_option
@click.option(
    "--address",
    metavar="HOST:PORT",
    help="Run on this Ray cluster.  [default: this machine; in a Ray job, its cluster]",
)
@click.option("--workers", type=click.IntRange(1), help="CPU cores to use.  [default: all]")
@click.option(
    "--runner",
    type=click.Choice(["auto", "processes", "ray"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="What starts the workers on this machine; auto takes Ray for large runs.",
)
@click.option(
    "--scorers-per-gpu",
    type=click.IntRange(1),
    help="Processes that share each GPU.  [default: one for four workers, up to 4]",
)
@click.option("--since", type=DATE, metavar="DATE", help="First study date, as 2025-01-31.")
@click.option("--until", type=DATE, metavar="DATE", help="Last study date.")
@click.option("--limit", type=click.IntRange(1), help="Read at most this many files.")
@click.option("--retry", is_flag=True, help="Read unchanged files that had errors again.")
@click.option("--overwrite", is_flag=True, help="Replace rows of another model, tables or --sex.")
@click.option("--group-readable", is_flag=True, help="Let the owner's group read new results.")
@click.option("--strict", is_flag=True, help="Exit with 3 if any file is unreadable.")
@click.option("--dry-run", is_flag=True, help="Count from headers alone, and write nothing.")
def run(
    since: datetime | None, until: datetime | None, strict: bool, dry_run: bool, **options: Any
) -> None:
    """Score every hand radiograph in ARCHIVES (folders, zips, tars or files).

    An archive may also be s3://BUCKET/PREFIX or gs://BUCKET/PREFIX. Given one film, it also prints
    that film's ages.
    """
    from pydantic import ValidationError

    from batchage.batch.options import RunOptions
    from batchage.options import first_fault

    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:  # RAY_ADDRESS alone may be a shell's habit
        options["address"] = options["address"] or os.environ.get("RAY_ADDRESS")
        if not (dry_run or options["output"].is_absolute()):
            raise click.UsageError(
                "In a Ray job, give -o an absolute path: Ray may delete the working folder."
            )
    if options["address"] == "":  # such as a variable that is not set
        raise click.UsageError("--address is empty.")
    first, last = (moment.date() if moment else None for moment in (since, until))
    options["columns"] = parse_columns(options["columns"])
    try:
        settings = RunOptions(since=first, until=last, **options)
    except ValidationError as error:
        raise click.UsageError(first_fault(error)) from None
    if score_and_report(settings, dry=dry_run) and strict:
        raise SystemExit(_UNREADABLE_FILES)


def score_and_report(settings: "RunOptions", *, dry: bool = False) -> int:
    """Run, print the summary, and return the number of unreadable files."""
    from batchage.batch.processes import ProcessPool

    with ProcessPool(settings.model, settings.backend) as processes:
        is_first_run = not (dry or settings.address or settings.output.exists())
        if is_first_run and settings.runner != "ray":  # so there will be work for it
            processes.start_ahead()
        gc.disable()  # looking for garbage among the imports would take a third of their time
        from batchage.batch.run import dry_run, run_archive

        _spare_pandas()
        gc.freeze()
        gc.enable()
        outcome = dry_run(settings) if dry else run_archive(settings, _say, processes)
    _say("\n".join(outcome.summary(dry=dry)))
    if not dry:
        for line in _in_words(settings.output, outcome.film) if outcome.film else []:
            _say(line)
        _say(f"Results: {settings.output}")
    return outcome.unreadable


def _spare_pandas() -> None:
    """pyarrow looks once for pandas, and loading that takes longer than storing a day's rows."""
    import pyarrow as pa

    class WithoutPandas:
        def find_spec(self, name: str, path: object, target: object = None) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, finder := WithoutPandas())
    pa.array([], pa.null())
    sys.meta_path.remove(finder)


def _in_words(folder: Path, path: str) -> list[str]:
    """Nothing if the film has no row, as when it lies outside the study dates."""
    from batchage.reports.film_wording import in_words
    from batchage.results.current import Results
    from batchage.results.folder import list_parts

    if not list_parts(folder):
        return []
    results = Results(folder)
    row = results.row(path)
    return in_words(row, results.standard(row)) if row else []


def _say(text: str) -> None:
    click.echo(printable(text))
