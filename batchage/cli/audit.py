from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from batchage.cli.options import (
    DATE,
    EXISTING_FILE,
    by_option,
    column_option,
    date_order_option,
    output_folder,
    parse_columns,
    results_argument,
)
from batchage.terminal import printable

if TYPE_CHECKING:
    from batchage.audit.settings import Settings

ALERT_EXIT_CODE = 4


def period_options(command: Callable[..., None]) -> Callable[..., None]:
    """What decides the review list, which `audit` writes and `show --review` draws."""
    since = click.option(
        "--since",
        type=DATE,
        metavar="DATE",
        help="Take everything from this date on as new.  [default: the latest run]",
    )
    limits = click.option(
        "--limits", type=EXISTING_FILE, help="A TOML file of alert and review limits."
    )
    return since(by_option(limits(command)))


@click.command()
@results_argument
@output_folder("batchage-audit", "The folder for index.html, audit.json and review.csv.")
@period_options
@click.option(
    "--new-baseline",
    "new_baselines",
    multiple=True,
    metavar="STATION",
    help="Accept a lasting change: from now on, compare this station (or all) only with the "
    "films that this audit takes as new, and later ones. Repeatable.",
)
@click.option(
    "--labels", type=EXISTING_FILE, help="Readings, as for `evaluate`; adds accuracy by cohort."
)
@column_option
@date_order_option
def audit(since: datetime | None, columns: tuple[str, ...], **options: Any) -> None:
    """Compare the latest run in RESULTS with what came before. Exits with 4 on an alert."""
    from batchage.audit.settings import Settings

    day = since.date() if since else None
    if audit_and_report(Settings(since=day, columns=parse_columns(columns), **options)):
        raise SystemExit(ALERT_EXIT_CODE)


def audit_and_report(settings: "Settings") -> bool:
    """Returns whether there is an alert."""
    from batchage.audit.report import write_audit

    findings = write_audit(settings)
    click.echo(printable(findings.verdict))
    if settings.new_baselines:
        stations = ", ".join(settings.new_baselines)
        click.echo(printable(f"New baseline ({stations}): the files {findings.period}."))
    click.echo(printable(f"Audit: {settings.output / 'index.html'}"))
    if findings.review.height:
        click.echo(printable(f"Review list (names patients): {settings.output / 'review.csv'}"))
    return bool(findings.alerts)
