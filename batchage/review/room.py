"""What a reader is shown of a film, and what becomes of their answer."""

import hmac
import secrets
import threading
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import polars as pl
from pydantic import BaseModel, StringConstraints

from batchage.archive.hash_lengths import EARLIER_DIGITS
from batchage.archive.reader import read
from batchage.archive.walk import find_entry
from batchage.arrays import Film
from batchage.browser.server import FULL_SIDE
from batchage.errors import BatchageError
from batchage.hand.anatomy import REGION_OF_BONE
from batchage.hand.regions import UNIT_CORNERS
from batchage.reports import film_wording as wording
from batchage.reports.film_lookup import film_of
from batchage.results.age_gap import compare_row_with_age
from batchage.results.decision_log import (
    CHECKS,
    Answer,
    Decision,
    read_decisions,
    save_decision,
)
from batchage.results.decisions import (
    SCORED_WITH,
    changes_of,
    decisions_in_force,
    lapsed_checks,
    match_decisions,
    standard_for,
)
from batchage.results.rows import Row
from batchage.review.index import FilmIndex
from batchage.review.stage_signs import CLOSE_UPS
from batchage.review.work_lists import MOST_VISITS, Choice, WorkLists
from batchage.standards.bones import BONES

Json = dict[str, Any]

_MOST_LISTED = 1000
_GONE = "This film's row has changed or gone since the list was made. Choose the list again."


class Reader(BaseModel):
    """Who is asking, and whether they are reading blind. Letter case does not part two names."""

    reader: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\w[\w .'-]{0,39}$")]
    blind: bool

    def wrote(self, decision: Decision) -> bool:
        return decision.reader.casefold() == self.reader.casefold()

    def may_see(self, decision: Decision) -> bool:
        """A check is there for everyone who checks. A reading is there for its reader alone."""
        if self.blind:
            return decision.answer.verdict == "read" and self.wrote(decision)
        return decision.answer.verdict in CHECKS


class ReadingRoom:
    """The browser knows a film by an id that says nothing about it, and that a list gave it."""

    def __init__(self, folder: Path, lists: WorkLists) -> None:
        self.folder, self.lists = folder, lists
        self._index, self._standard = FilmIndex(folder), cache(partial(standard_for, folder))
        self._secret, self._decoding = secrets.token_bytes(16), threading.Lock()
        self._films: dict[str, tuple[str, str]] = {}  # each id's path and pixel hash

    def work_list(self, who: Reader, choice: Choice) -> Json:
        """The first films of a list, with what has been decided about each."""
        if choice.name not in self.lists.names(blind=who.blind):
            raise BatchageError("There is no such list here.")
        films = self._index.refresh()
        listed = self.lists.choose(films, choice, blind=who.blind)
        visible = [*filter(who.may_see, read_decisions(self.folder))]
        current, stale = decisions_in_force(visible, films)
        done = listed["path"].is_in(list(current))
        items = []
        shown = listed.filter(~done) if choice.hide_done else listed
        for row in shown.head(_MOST_LISTED).iter_rows(named=True):
            path = row["path"]
            state = current[path][-1].answer.verdict if path in current else None
            item = {"id": self._id(row), "state": state or ("stale" if path in stale else None)}
            items.append(item if who.blind else item | _names(row) | {"why": row["why"]})
        return {"films": items, "total": listed.height, "done": done.sum()}

    def pixels(self, film_id: str) -> Film:
        row = self._row(film_id)
        with self._decoding:  # the members of a container share one open file
            film = film_of(row, side=FULL_SIDE)
        assert film is not None  # the index holds only files whose pixels were read
        return film

    def film(self, who: Reader, film_id: str) -> Json:
        """All that the page shows beside the pixels. For a blind reader that is the regions."""
        row = self._row(film_id)
        current, stale = self._decisions(row)
        latest = next(filter(who.may_see, reversed(current)), None)
        told = _places(row) | {
            "decision": latest and _decision(latest, who),
            "stale": not latest and any(map(who.may_see, stale)),
            "seen": _has_seen(who, current),
        }
        if who.blind:
            return told
        if not told["seen"]:
            with suppress(OSError):  # a folder that cannot be written to can still be looked at
                save_decision(self.folder, self._about(row, who, Answer(verdict="seen")))
        model = {name: row[name] for name in ("sex", "age_years", "gp_age_years", "status")} | {
            "stages": {bone: row[f"stage_{bone}"] for bone in BONES},
            "probabilities": {bone: row[f"stage_probabilities_{bone}"] for bone in BONES},
            "estimated": row["estimated_bones"] or [],
            "headline": wording.headline(row),
            "provenance": wording.provenance(row),
        }
        return told | _names(row) | {
            "file": row["path"],
            "version": _version(row),
            "model": model,
            "result": self._result(row, latest.answer if latest else None),
            "visits": self._visits(row),
        }  # fmt: skip

    def preview(self, who: Reader, film_id: str, answer: Answer) -> Json:
        """The score and ages as this check would leave them."""
        if who.blind or answer.verdict not in CHECKS:
            raise BatchageError("Only a check has a preview.")
        return self._result(self._row(film_id), answer)

    def decide(self, who: Reader, film_id: str, answer: Answer, version: str | None) -> Json:
        """Save an answer. `version` is that of the row which a checking reader was shown."""
        if answer.verdict not in (("read",) if who.blind else CHECKS):
            raise BatchageError("That answer does not belong to this way of reading.")
        row = self._row(film_id)
        if not who.blind and version != _version(row):
            raise BatchageError("A run has just scored this film again. Open it anew to check it.")
        if answer.gp_age_years is not None and not self._result(row, answer)["has_age"]:
            raise BatchageError("A rejected hand takes a bone age only with a sex and all stages.")
        shown = {bone: row[f"stage_{bone}"] for bone in BONES if row[f"stage_{bone}"]}
        estimated = row["estimated_bones"] or []
        decision = self._about(
            row,
            who,
            answer,
            shown_stages={} if who.blind else {b: shown[b] for b in shown if b not in estimated},
            blind=who.blind and not _has_seen(who, self._decisions(row)[0]),
        )
        save_decision(self.folder, decision)
        return _decision(decision, who)

    def undo(self, who: Reader, decision_id: str) -> None:
        """Withdraw one of the reader's own decisions. The one before it then holds again."""
        for decision in filter(who.may_see, read_decisions(self.folder)):
            if decision.id == decision_id and who.wrote(decision):
                same = decision.model_dump(exclude={"id", "time", "undoes"})
                return save_decision(self.folder, Decision(**same, undoes=decision_id))
        raise BatchageError("You have no such decision to undo.")

    def _id(self, row: Row) -> str:
        film = row["path"], row["pixel_hash"]
        film_id = hmac.digest(self._secret, repr(film).encode(), "sha256")[:12].hex()
        self._films[film_id] = film
        return film_id

    def _row(self, film_id: str) -> Row:
        path, pixel_hash = self._films.get(film_id, ("", ""))
        row = self._index.row(path) if path else None
        if row is None or row["pixel_hash"] != pixel_hash:
            raise BatchageError(_GONE)
        return row

    def _decisions(self, row: Row) -> tuple[list[Decision], list[Decision]]:
        """Those that hold for a film, and those from before it changed."""
        uid, path = row["sop_instance_uid"] or "", row["path"]
        related = [
            d
            for d in read_decisions(self.folder)
            if row["pixel_hash"] in d.pixel_hashes or d.path == path or d.sop_instance_uid == uid
        ]
        current, stale = match_decisions(related, self._index.films) if related else ({}, {})
        lapsed = lapsed_checks(current.get(path, []), row)  # the row may be newer than the index
        return [d for d in current.get(path, []) if d not in lapsed], stale.get(path, []) + lapsed

    def _about(self, row: Row, who: Reader, answer: Answer, **more: Any) -> Decision:
        hashes: tuple[str, ...] = (row["pixel_hash"],)
        if len(row["pixel_hash"]) == EARLIER_DIGITS:  # scoring it again would give another kind
            with self._decoding, suppress(BatchageError):
                if film_of(row) is not None and (entry := find_entry(row["path"])):
                    hashes += (read(entry).columns["pixel_hash"],)
        names = {n: row[n] for n in ("path", "patient_id", "sop_instance_uid", *SCORED_WITH)}
        return Decision(reader=who.reader, answer=answer, pixel_hashes=hashes, **names, **more)

    def _result(self, row: Row, answer: Answer | None) -> Json:
        standard = self._standard(row["standard"])
        if answer:
            row = compare_row_with_age(row | changes_of(row, answer, standard))
        return {
            "has_age": row["status"] == "ok",
            "headline": wording.headline(row),
            "lines": wording.particulars(row, standard),
            "cautions": wording.cautions(row | {"review": None, "corrected_columns": None}),
        }

    def _visits(self, row: Row) -> list[Json]:
        theirs = self._index.films.filter(pl.col("patient_id") == pl.lit(row["patient_id"]))
        hands = pl.col("confidence").is_not_null() & ~pl.col("is_copy")
        theirs = theirs.filter(hands | (pl.col("path") == row["path"])).sort("study_date", "path")
        if theirs.height > MOST_VISITS:  # an id that many children share
            return []
        return [{"id": self._id(visit)} | _names(visit) for visit in theirs.iter_rows(named=True)]


def _has_seen(who: Reader, decisions: list[Decision]) -> bool:
    return any(who.wrote(d) and d.answer.verdict != "read" for d in decisions)


def _version(row: Row) -> str:
    return f"{row['model']} {row['processed_at']} {row['sex']}"


def _names(row: Row) -> Json:
    name = row["patient_id"] or row["path"].rpartition("/")[2]
    return {"name": name, "date": row["study_date"] and row["study_date"].isoformat()}


def _decision(decision: Decision, who: Reader) -> Json:
    told = decision.model_dump(mode="json", include={"id", "reader", "time", "answer"})
    return told | {"mine": who.wrote(decision)}


def _places(row: Row) -> Json:
    """The corners of the regions and of each bone's close-up, as shares of the film's sides."""
    size = row["image_width"], row["image_height"]
    corners = [(np.array(region["corners"]) + 0.5) / size for region in row["rois"] or []]
    close_ups = {}
    for bone, region in zip(BONES, REGION_OF_BONE, strict=True) if corners else ():
        x, y, side = CLOSE_UPS[bone]
        first, second, _, last = corners[region]
        within = UNIT_CORNERS * side + (x, y) + 0.5
        close_ups[bone] = (first + within @ [second - first, last - first]).tolist()
    return {"regions": [region.tolist() for region in corners], "close_ups": close_ups}
