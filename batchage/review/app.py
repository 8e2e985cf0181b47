"""The options of `batchage review`, and the requests that its page makes."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import polars as pl
from flask import Blueprint, Response, jsonify, request
from pydantic import Field

from batchage.browser.server import Json, Page, Versioned, film_response
from batchage.errors import BatchageError
from batchage.options import DateOrder, LocalPath, Options
from batchage.reports.film_wording import BONE_NAMES
from batchage.results.current import Results
from batchage.results.decisions import EXCLUSIONS, Answer
from batchage.review.readings import write_sheets
from batchage.review.room import Reader, ReadingRoom
from batchage.review.stage_signs import SIGNS
from batchage.review.work_lists import Choice, Comparison
from batchage.sheets.labels import read_labels


class ReviewOptions(Options):
    """The options of `batchage review`."""

    results: LocalPath
    labels: LocalPath | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    date_order: DateOrder | None = None
    stage_a: Literal[0, 1] | None = None
    age: Literal["tw3", "gp"] | None = None
    reader: str = ""
    blind: bool = False
    output: LocalPath = Path("batchage-readings.csv")
    port: int = Field(default=0, ge=0, le=65535)
    no_browser: bool = False


class _Submission(Versioned):
    answer: Answer


class _Withdrawal(Versioned):
    decision: str


def review_page(
    options: ReviewOptions, audit: Callable[[Results], pl.DataFrame], say: Callable[[str], None]
) -> Page:
    """Return the reading room's page. `audit` gives its first list, and `say` is told of labels."""
    comparison = None
    if options.labels:
        labels = read_labels(
            options.labels,
            columns=options.columns,
            date_order=options.date_order,
            stage_a=options.stage_a,
        )
        comparison = Comparison(labels, options.age or labels.method)
    room, api = ReadingRoom(options.results, audit, comparison), Blueprint("api", __name__)
    if comparison:
        named = room.lists.choose(Choice(name="labelled"), blind=True).height
        say("\n".join([*comparison.labels.notes, f"The labels name {named:,} film(s)."]))

    def who() -> Reader:
        asking = Reader.model_validate(request.args.to_dict())
        if options.blind and not asking.blind:
            raise BatchageError("This reading room was started for blind reading only.")
        return asking

    @api.get("/setup")
    def setup() -> Json:
        blind = room.lists.names(blind=True)
        return {
            "reader": options.reader,
            "blind_only": options.blind,
            "lists": {"check": room.lists.names(blind=False), "blind": blind, "gp": blind},
            "bones": [{"id": b, "name": name, "signs": SIGNS[b]} for b, name in BONE_NAMES.items()],
            "exclusions": EXCLUSIONS,
        }

    @api.post("/lists")
    def make_list() -> Json:
        return room.make_list(who(), Choice.model_validate(request.json))

    @api.get("/lists/<list_id>")
    def work_list(list_id: str) -> Response:
        return jsonify(room.work_list(who(), list_id))

    @api.get("/films/<film_id>")
    def film(film_id: str) -> Json:
        return room.film(who(), film_id)

    @api.get("/films/<film_id>/pixels")
    def pixels(film_id: str) -> Response:
        return film_response(room.pixels(who(), film_id))

    @api.post("/films/<film_id>/preview")
    def preview(film_id: str) -> Json:
        return room.preview(who(), film_id, Answer.model_validate(request.json))

    @api.post("/films/<film_id>/decision")
    def decide(film_id: str) -> Json:
        sent = _Submission.model_validate(request.json)
        return room.decide(who(), film_id, sent.answer, sent.version)

    @api.post("/films/<film_id>/undo")
    def undo(film_id: str) -> Json:
        sent = _Withdrawal.model_validate(request.json)
        return room.undo(who(), film_id, sent.decision, sent.version)

    @api.post("/sheet")
    def write_sheet() -> Json:
        return {"said": write_sheets(options.results, options.output.absolute())}

    return Page("batchage.review", api, options.port)
