"""What a reader is shown of a film, and what becomes of their answer.

Which films and decisions are current is for `results` to say. This module only keeps from each
reader what they may not see, and refuses an answer that rests on an outdated view.
"""

import hmac
import secrets
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from pydantic import BaseModel, field_validator

from batchage.arrays import Film
from batchage.browser.server import FULL_SIDE, Json, OutdatedError, require_version, version_of
from batchage.errors import BatchageError
from batchage.hand.anatomy import REGION_OF_BONE
from batchage.hand.crops import UNIT_CORNERS
from batchage.reports import film_wording as wording
from batchage.reports.film_lookup import film_of
from batchage.results.columns import Row
from batchage.results.current import Results
from batchage.results.decisions import (
    CHECKS,
    Answer,
    Decision,
    FilmDecisions,
    OutdatedDecisionError,
)
from batchage.review.stage_signs import CLOSE_UPS
from batchage.review.work_lists import SHOWING_AGES, Choice, Comparison, WorkLists
from batchage.sex import SEX_NAMES
from batchage.standards.bones import BONES

KEPT_LISTS = 32

_MOST_LISTED = 1000
_LONGEST_NAME = 60
_GONE = "This film's row has changed or gone since the list was made."


def name_key(name: str) -> str:
    """Return what two spellings of one reader's name share, whatever their case or punctuation."""
    signs = unicodedata.normalize("NFKC", name).casefold()
    return " ".join("".join(" " if unicodedata.category(s)[0] == "P" else s for s in signs).split())


class Reader(BaseModel):
    """Who is asking, and whether they check, stage blind or give a Greulich-Pyle age blind."""

    reader: str
    mode: Literal["check", "blind", "gp"]

    @field_validator("reader")
    @classmethod
    def _is_a_name(cls, typed: str) -> str:
        name = unicodedata.normalize("NFC", " ".join(typed.split()))
        if len(name) > _LONGEST_NAME or not any(map(str.isalnum, name)):
            raise ValueError(f"A name has up to {_LONGEST_NAME} characters, and a letter or digit.")
        return name

    @property
    def blind(self) -> bool:
        """Whether the model's answers and the child's age are kept from this reader."""
        return self.mode != "check"

    def wrote(self, decision: Decision) -> bool:
        """Return whether the decision is this reader's."""
        return name_key(decision.reader) == name_key(self.reader)

    def gives(self, answer: Answer) -> bool:
        """Return whether an answer belongs to this way of reading."""
        if not self.blind:
            return answer.verdict in CHECKS
        return answer.verdict == "read" and (answer.method == "gp") == (self.mode == "gp")

    def may_see(self, decision: Decision) -> bool:
        """Return whether it is shown: a check to all who check, a reading to its reader alone."""
        return self.gives(decision.answer) and (not self.blind or self.wrote(decision))

    def has_seen(self, decisions: FilmDecisions) -> bool:
        """Return whether this reader was ever shown the film's result."""
        every = [*decisions.in_force, *(decision for decision, _ in decisions.stale)]
        return any(self.wrote(d) and d.answer.verdict != "read" for d in every)

    def latest(self, decisions: FilmDecisions) -> tuple[Decision | None, str | None]:
        """Return the last decision that this reader may see, and why it no longer holds, if so."""
        if not self.blind:
            return decisions.latest_check, decisions.recheck
        every = [*decisions.stale, *((decision, None) for decision in decisions.in_force)]
        return next(((d, why) for d, why in reversed(every) if self.may_see(d)), (None, None))


class _MadeList(NamedTuple):
    blind: bool
    choice: Choice
    films: pl.DataFrame


class ReadingRoom:
    """The browser knows a film by an id that says nothing about it, and that a list gave it."""

    def __init__(
        self,
        folder: Path,
        audit: Callable[[Results], pl.DataFrame],
        comparison: Comparison | None = None,
    ) -> None:
        """`audit` gives a folder's review list, as `path` and `why`."""
        self._results = Results(folder)
        self.lists = WorkLists(self._results, audit, comparison)
        self._secret = secrets.token_bytes(16)
        self._films: dict[str, tuple[str, str]] = {}  # each id's path and pixel hash
        self._made: dict[str, _MadeList] = {}
        self._saving, self._decoding = threading.Lock(), threading.Lock()

    def make_list(self, who: Reader, choice: Choice) -> Json:
        """Return a new work list, as `work_list` does."""
        if choice.name not in self.lists.names(blind=who.blind):
            raise BatchageError("There is no such list here.")
        made = _MadeList(who.blind, choice, self.lists.choose(choice, blind=who.blind))
        list_id = secrets.token_hex(8)
        self._made = dict([*self._made.items(), (list_id, made)][-KEPT_LISTS:])
        return self.work_list(who, list_id) or {}

    def work_list(self, who: Reader, list_id: str) -> Json | None:
        """Return a list's first films with their states, or None if the list is no longer kept.

        It holds the films that it was made with, whatever has been scored or decided since.
        """
        made = self._made.get(list_id)
        if made is None or made.blind != who.blind:
            return None
        decided = self._results.all_decisions()
        states = {path: _state(*who.latest(found)) for path, found in decided.items()}
        films = made.films.with_row_index("number", 1)
        done = films["path"].is_in([p for p in states if states[p] not in (None, "stale")])
        rows = (films.filter(~done) if made.choice.hide_done else films)[:_MOST_LISTED].to_dicts()
        if made.choice.name in SHOWING_AGES:
            self._note_as_seen(who, [row["path"] for row in rows])
        items = [
            {"id": self._id(row), "number": row["number"], "state": states.get(row["path"])}
            | ({} if who.blind else _names(row) | {"why": row["why"]})
            for row in rows
        ]
        counts = {"total": films.height, "done": done.sum()}
        return {"id": list_id, "choice": made.choice.model_dump(), "films": items} | counts

    def pixels(self, who: Reader, film_id: str) -> Film:
        """Return the film at its own resolution, if its file still holds it."""
        row = self._row(film_id)
        try:
            with self._decoding:  # the members of a container share one open file
                film = film_of(row, side=FULL_SIDE)
        except (BatchageError, OSError):
            if not who.blind:
                raise
            # The reason names the file, and a file's name may hold the child's age.
            raise BatchageError("This film has gone from the archive, or has changed.") from None
        assert film is not None  # lists hold only files whose pixels were read
        return film

    def film(self, who: Reader, film_id: str) -> Json:
        """Return all that the page shows beside the pixels, and the `version` of that."""
        # The version comes first, so that what is shown is never older than it.
        version = self._version(who, film_id)
        row = self._row(film_id)
        path, decisions = row["path"], self._results.decisions(row["path"])
        latest, why = who.latest(decisions)
        told: Json = {"version": version, "seen": who.has_seen(decisions)}
        told |= {"decision": latest and _in_json(latest, who), "earlier": None}
        if why:
            applied = None if who.blind or not decisions.applied else decisions.applied.model_dump()
            told |= {"decision": None, "earlier": told["decision"] | {"why": why, "holds": applied}}
        if who.mode == "gp":
            return told | {"sex": SEX_NAMES.get(row["sex"]), "regions": []}
        if who.blind:
            return told | _places(row)
        told |= {
            "file": path,
            "model": self._model(path),
            "result": self._result(row),
            "visits": [{"id": self._id(v)} | _names(v) for v in self.lists.visits(path)],
        }
        self._note_as_seen(who, [path])
        return told | _places(row) | _names(row)

    def preview(self, who: Reader, film_id: str, answer: Answer) -> Json:
        """Return the score and ages as this check would leave them."""
        if who.blind or not who.gives(answer):
            raise BatchageError("Only a check has a preview.")
        return self._result(self._results.preview(self._row(film_id)["path"], answer))

    def decide(self, who: Reader, film_id: str, answer: Answer, version: str) -> Json:
        """Save an answer to the view of that `version`. Return its id, and the new version."""
        if not who.gives(answer):
            raise BatchageError("That answer does not belong to this way of reading.")
        with self._saving:
            row = self._row(film_id)
            decisions = self._results.decisions(row["path"])
            if who.blind:
                decision = self._reading(who, row, answer, blind=not who.has_seen(decisions))
            else:
                decision = self._check(who, row["path"], answer)
            # The version comes last, so that the facts just recorded are those that were shown.
            require_version(version, self._version(who, film_id))
            with _as_outdated():
                check = decisions.latest_check
                self._results.save(decision, after=check.id if check else None)
            return {"decision": decision.id, "version": self._version(who, film_id)}

    def undo(self, who: Reader, film_id: str, decision_id: str, version: str) -> Json:
        """Withdraw the reader's own last decision on a film, and return the new version."""
        with self._saving:
            require_version(version, self._version(who, film_id))
            latest, _ = who.latest(self._results.decisions(self._row(film_id)["path"]))
            if not (latest and latest.id == decision_id and who.wrote(latest)):
                raise BatchageError("You have no such decision to undo.")
            with _as_outdated():
                self._results.undo(latest)
            return {"version": self._version(who, film_id)}

    def _reading(self, who: Reader, row: Row, answer: Answer, *, blind: bool) -> Decision:
        if answer.gp_age_years is not None and not row["sex"]:
            raise BatchageError("The sex is not known, so this film has no Greulich-Pyle age.")
        return self._results.decision(row["path"], who.reader, answer, blind=blind)

    def _check(self, who: Reader, path: str, answer: Answer) -> Decision:
        if (
            answer.gp_age_years is not None
            and self._results.preview(path, answer)["status"] != "ok"
        ):
            raise BatchageError("A rejected hand takes a bone age only with a sex and all stages.")
        model = self._model(path)
        shown = {b: s for b, s in model["stages"].items() if s and b not in model["estimated"]}
        return self._results.decision(path, who.reader, answer, shown_stages=shown)

    def _model(self, path: str) -> Json:
        """What a correction is compared with: the film as it would be if it were accepted."""
        row = self._results.preview(path, Answer(verdict="accepted")) | {"review": None}
        return {name: row[name] for name in ("sex", "age_years", "status")} | {
            "stages": {bone: row[f"stage_{bone}"] for bone in BONES},
            "probabilities": {bone: row[f"stage_probabilities_{bone}"] for bone in BONES},
            "estimated": row["estimated_bones"] or [],
            "headline": _headline(row),
            "provenance": wording.provenance(row),
        }

    def _version(self, who: Reader, film_id: str) -> str:
        """Covers what this way of reading shows, so that nothing else can refuse a reading."""
        row = self._row(film_id)
        latest, why = who.latest(self._results.decisions(row["path"]))
        if who.blind:
            return version_of(latest and latest.id, why, who.mode == "gp" and row["sex"])
        return version_of(latest and latest.id, why, self._results.version(row["path"]))

    def _note_as_seen(self, who: Reader, paths: list[str]) -> None:
        decided = self._results.all_decisions()
        if new := [p for p in paths if p not in decided or not who.has_seen(decided[p])]:
            with suppress(OSError):  # a folder that cannot be written to can still be looked at
                self._results.seen(new, who.reader)

    def _id(self, row: Row) -> str:
        film = row["path"], row["pixel_hash"]
        film_id = hmac.digest(self._secret, repr(film).encode(), "sha256")[:12].hex()
        self._films[film_id] = film
        return film_id

    def _row(self, film_id: str) -> Row:
        """The film's row as it is now, with its decisions applied."""
        path, pixel_hash = self._films.get(film_id, ("", ""))
        row = self._results.row(path) if path else None
        if row is None or row["pixel_hash"] != pixel_hash or row["reason"] == "withdrawn":
            raise BatchageError(_GONE)
        return row

    def _result(self, row: Row) -> Json:
        has_age = row["status"] == "ok"
        # Without its Greulich-Pyle age, the row's particulars do not repeat the TW3 age.
        lines = wording.particulars(row | {"gp_age_years": None}, self._results.standard(row))
        if row["gp_age_years"] is not None:
            lines[0] = wording.SEPARATOR.join([wording.headline(row), lines[0]])
        return {
            "has_age": has_age,
            "headline": _headline(row),
            "gp_age_years": row["gp_age_years"],
            "lines": lines,
            "cautions": wording.cautions(row | {"review": None, "corrected_columns": None}),
        }


@contextmanager
def _as_outdated() -> Iterator[None]:
    """Another server on the same folder may save between our check of the version and our save."""
    try:
        yield
    except OutdatedDecisionError as error:
        raise OutdatedError(str(error)) from None


def _state(latest: Decision | None, why_stale: str | None) -> str | None:
    if latest is None:
        return None
    return "stale" if why_stale else latest.answer.verdict


def _headline(row: Row) -> str:
    """The TW3 age, since that is what a stage changes."""
    return wording.tw3_age(row) if row["status"] == "ok" else wording.headline(row)


def _names(row: Row) -> Json:
    name = row["patient_id"] or row["path"].rpartition("/")[2]
    return {"name": name, "date": row["study_date"] and row["study_date"].isoformat()}


def _in_json(decision: Decision, who: Reader) -> Json:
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
