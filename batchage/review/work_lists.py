"""The lists of films that a reader can work through."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl
from pydantic import BaseModel, Field

from batchage.reasons import REJECTED_HAND
from batchage.results.columns import Row
from batchage.results.current import Results
from batchage.results.decisions import CHECKS
from batchage.sex import Sex
from batchage.sheets.joining import join_labels
from batchage.sheets.labels import REFERENCE, Labels

CHECK_LISTS = {
    "recheck": "To be checked again",
    "audit": "The audit's review list",
    "rejected": "Rejected hands",
    "disagreements": "Worst disagreements",
    "sample": "Random sample",
    "patient": "One patient",
    "checked": "Checked so far",
}
# No list that the model's answers or a child's age choose, since being on it would give them away.
BLIND_LISTS = {
    "sample": "Random sample",
    "labelled": "Films in the labels",
    "read": "Read by anyone",
}
# Whoever is shown these can no longer read their films blind. No other list's lines give an age.
SHOWING_AGES = ("audit", "disagreements")

_NEED_LABELS = ("disagreements", "labelled")
_COLUMNS = (
    "pixel_hash", "child", "standing", "status", "reason", "patient_id", "accession_number",
    "study_date", "sex", "age_years",
    "film", "sop_instance_uid", "patient_id_issuer", "model",  # or the first film waits for these
)  # fmt: skip
_OLDEST_STRATUM = 18
_PATIENCE_SECONDS = 1.5


class Choice(BaseModel):
    """A list and its filters. A blind reader's filters are the sample's size and nothing else."""

    name: str
    size: int = Field(default=100, ge=1, le=100_000)
    sex: Sex | None = None
    youngest: float | None = None
    oldest: float | None = None
    patient: str = ""
    hide_done: bool = False


@dataclass(frozen=True)
class Comparison:
    """Labels, and the method of the model's age that they are compared with: gp, or else TW3."""

    labels: Labels
    method: str | None = None

    def films(self, folder: Path) -> pl.DataFrame:
        """Return `path` and `why` of the labels' films, the worst first: in age, else in stages."""
        labels, age = self.labels, "gp_age_years" if self.method == "gp" else "bone_age_years"
        stages = [f"stage_{bone}" for bone in labels.bones]
        films = join_labels(labels, folder, [age, *stages]).films.drop_nulls("path")
        reference = pl.coalesce(REFERENCE, pl.mean_horizontal(labels.readers or REFERENCE))
        gap = pl.col(age) - reference
        unlike = pl.sum_horizontal(0, *((pl.col(s) != pl.col(f"label_{s}")) for s in stages))
        ages = pl.col(age).round(1), reference.round(1)
        why = pl.coalesce(
            pl.format("The model gives {} y, the labels {} y.", *ages),
            pl.when(unlike > 0).then(pl.format("{} stage(s) differ from the labels.", unlike)),
        )
        ranked = films.with_columns(why=why, gap=gap.abs(), unlike=unlike)
        return ranked.sort("gap", "unlike", descending=True, nulls_last=True).select("path", "why")


class _SlowList:
    """A list that takes seconds on a large folder. It is made in the background from the start.

    While a run is writing, the last one stands in for a new one that is not ready soon.
    """

    def __init__(self, make: Callable[[], pl.DataFrame]) -> None:
        self._make, self._worker = make, ThreadPoolExecutor(1)
        self._last: pl.DataFrame | None = None
        self._next, self.is_outdated = self._worker.submit(make), False

    def films(self) -> pl.DataFrame:
        if self._next.done():
            failed = self._next.exception()
            self._last = None if failed else self._next.result()
            if failed or self.is_outdated:
                self._next, self.is_outdated = self._worker.submit(self._make), False
        with suppress(TimeoutError):
            self._last = self._next.result(None if self._last is None else _PATIENCE_SECONDS)
        assert self._last is not None
        return self._last


class WorkLists:
    """Makes each list from the results as they are at that moment."""

    def __init__(
        self,
        results: Results,
        audit: Callable[[Results], pl.DataFrame],
        comparison: Comparison | None,
    ) -> None:
        self._results, self._lock = results, threading.Lock()
        self._version = results.stored_version()
        self._table: pl.DataFrame | None = None
        self._slow: dict[str, _SlowList] = {}
        self._slow["audit"] = _SlowList(lambda: self._in_order_of(audit(results)))
        if comparison:
            labelled = partial(comparison.films, results.folder)
            self._slow["labelled"] = _SlowList(lambda: self._in_order_of(labelled()))

    def names(self, *, blind: bool) -> dict[str, str]:
        """Return the lists on offer with their titles. The page opens the first."""
        titles = BLIND_LISTS if blind else CHECK_LISTS
        names = [name for name in titles if "labelled" in self._slow or name not in _NEED_LABELS]
        if not blind and not any(self._rechecks()):
            names.append(names.pop(0))
        return {name: titles[name] for name in names}

    def choose(self, choice: Choice, *, blind: bool) -> pl.DataFrame:
        """Return a list's films in order, with what names them and a column `why`."""
        if blind:
            choice = Choice(name=choice.name, size=choice.size)
        films, name = self._films(), choice.name
        if name == "sample":
            listed = sample(_narrowed(films.filter(standing="current"), choice), choice.size)
            listed = listed.with_columns(why=None)
        elif name == "patient":
            named = pl.col("patient_id", "accession_number") == choice.patient.strip()
            listed = films.filter(pl.any_horizontal(named)).sort("study_date", "path")
            listed = listed.with_columns(why=None)
        else:
            listed = _narrowed(self._with_reasons(name, films), choice)
        # Not by the sample's own lots, whose order puts the rare ages last.
        return listed.sort(pl.col("pixel_hash").str.reverse()) if blind else listed

    def visits(self, path: str) -> list[Row]:
        """Return the hand films of this film's child, itself included, by date."""
        films, this = self._films(), pl.col("path") == path
        theirs = films.filter(pl.col("child") == pl.col("child").filter(this).first())
        hands = (pl.col("status") == "ok") | pl.col("reason").is_in(REJECTED_HAND)
        theirs = theirs.filter((hands & (pl.col("standing") == "current")) | this)
        return theirs.sort("study_date", "path").to_dicts()

    def _films(self) -> pl.DataFrame:
        """The files that show a film and are not withdrawn. They are read again after a change.

        These are the model's own rows, so that no check changes which films a reader draws.
        """
        with self._lock:
            version = self._results.stored_version()
            if version != self._version:
                self._table, self._version = None, version
                for slow in self._slow.values():
                    slow.is_outdated = True
            if self._table is None:
                films = self._results.films(_COLUMNS, every_file=True, reviewed=False)
                shown = pl.col("pixel_hash").is_not_null() & (pl.col("standing") != "withdrawn")
                self._table = films.filter(shown)
            return self._table

    def _with_reasons(self, name: str, films: pl.DataFrame) -> pl.DataFrame:
        if name in self._slow:
            return self._slow[name].films()
        if name == "disagreements":
            return self._slow["labelled"].films().drop_nulls("why")
        if name == "rejected":
            hands = films.filter(pl.col("reason").is_in(REJECTED_HAND), standing="current")
            hands = hands.with_columns(why=pl.col("reason").str.replace_all("_", " "))
            return hands.sort("study_date", "path", descending=True, nulls_last=True)
        found = self._rechecks() if name == "recheck" else self._decided(name)
        whys = pl.DataFrame(found, {"path": pl.String, "why": pl.String}, orient="row")
        return self._in_order_of(whys)

    def _rechecks(self) -> list[tuple[str, str]]:
        decided = self._results.all_decisions().items()
        return [(path, found.recheck) for path, found in decided if found.recheck]

    def _decided(self, name: str) -> list[tuple[str, str]]:
        """The films that are checked, or that are read, the latest first."""
        verdicts, latest = CHECKS if name == "checked" else ("read",), []
        for path, found in self._results.all_decisions().items():
            every = [*(d for d, _ in found.stale), *found.in_force]
            if wanted := [d for d in every if d.answer.verdict in verdicts]:
                latest.append((wanted[-1], path))
        latest.sort(key=lambda pair: pair[0].time, reverse=True)
        return [(path, f"{d.reader}, {d.time:%Y-%m-%d %H:%M} UTC") for d, path in latest]

    def _in_order_of(self, whys: pl.DataFrame) -> pl.DataFrame:
        films = self._films().filter(standing="current")  # a decision holds for every copy
        return whys.select("path", "why").join(films, on="path", maintain_order="left")


def sample(films: pl.DataFrame, size: int) -> pl.DataFrame:
    """Return scored films, one for each child, spread evenly over both sexes and each year of age.

    The hash of a film's pixels is its lot, so every reader draws the same films, and a larger
    sample holds a smaller one.
    """
    lot, turn = pl.col("pixel_hash"), pl.int_range(pl.len()).over("sex", "year")
    films = films.with_columns(year=pl.col("age_years").floor().clip(upper_bound=_OLDEST_STRATUM))
    scored = films.lazy().with_row_index().filter(status="ok")
    # Only the first lots of each stratum can be drawn, so only those are sorted.
    first_lots = scored.group_by("sex", "year").agg(pl.col("index").bottom_k_by(lot, 5 * size))
    drawn = films[first_lots.collect()["index"].explode().drop_nulls()].sort(lot, "path")
    drawn = drawn.sort(turn, lot).filter(
        pl.col("child").is_first_distinct(), lot.is_first_distinct()
    )
    return drawn.sort(turn, lot).head(size)


def _narrowed(films: pl.DataFrame, choice: Choice) -> pl.DataFrame:
    if choice.sex:
        films = films.filter(sex=choice.sex)
    if choice.youngest is not None:
        films = films.filter(pl.col("age_years") >= choice.youngest)
    if choice.oldest is not None:
        films = films.filter(pl.col("age_years") <= choice.oldest)
    return films
