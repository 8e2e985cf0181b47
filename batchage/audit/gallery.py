"""The review list as one local page of pictures."""

import base64
import io
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from batchage.audit.films import load_history
from batchage.audit.review_list import review_list
from batchage.audit.settings import Settings, read_limits
from batchage.audit.verdict import plural
from batchage.errors import BatchageError
from batchage.progress import Progress
from batchage.reports.film_lookup import film_of, whole_rows
from batchage.reports.film_picture import draw_picture
from batchage.reports.folder import PAGE, write_files
from batchage.results.kept import standard_of
from batchage.results.rows import Row
from batchage.terminal import printable


def write_gallery(settings: Settings, most: int) -> str:
    """Returns a summary in words."""
    limits, history = read_limits(settings.limits), load_history(settings)
    listed = review_list(history.films, limits.review, history.standard)
    shown = listed.head(most).to_dicts()
    rows = whole_rows(settings.results, [film["path"] for film in shown])
    cards = []
    with Progress(total=len(shown), unit="film") as progress:
        for film in shown:
            if film["path"] in rows:
                cards.append(film | _picture(settings.results, rows[film["path"]]))
            progress.advance()
    summary = f"{plural(listed.height, 'film')} to review among the files {history.period.words}."
    if listed.height > most:
        summary += f" The first {most} are shown; --most shows more."
    if failed := sum(not card["jpeg"] for card in cards):
        summary += f" {failed} could not be drawn."
    environment = jinja2.Environment(autoescape=True, finalize=lambda value: printable(str(value)))
    template = (files("batchage.audit") / "gallery.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(summary=summary, cards=cards)
    write_files(settings.output, {PAGE: page.encode()}, command="show")
    return summary


def _picture(results: Path, row: Row) -> dict[str, Any]:
    jpeg = io.BytesIO()
    try:
        draw_picture(row, film_of(row), standard_of(results, row)).save(jpeg, "JPEG", quality=90)
    except BatchageError as error:
        return {"jpeg": None, "fault": str(error)}
    return {"jpeg": base64.b64encode(jpeg.getvalue()).decode()}
