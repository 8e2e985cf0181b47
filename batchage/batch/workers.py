"""What runs in Ray's processes: reading files, and scoring films."""

import faulthandler
import resource
from datetime import date
from pathlib import Path
from typing import Any

from batchage.archive.entry import Entry
from batchage.archive.limits import MAX_SECONDS_A_FILE
from batchage.arrays import Film
from batchage.backends.bundle import load_bundle
from batchage.backends.select import Backend, load_scorer
from batchage.errors import BatchageError
from batchage.hand.geometry import between_sizes
from batchage.hand.scorer import Scorer
from batchage.reasons import NotScored
from batchage.results.rows import Row, assessment_columns


def read_files(
    entries: list[Entry], study_dates: tuple[date, date] | None
) -> tuple[list[Row], list[Film]]:
    """Rows, and a film for each row that has no status yet."""
    from batchage.archive.reader import read_within  # only readers need the codecs

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold a patient's file
    readings = []
    try:
        for entry in entries:
            # This watchdog is a C thread, so it ends the process even when a codec hangs.
            faulthandler.dump_traceback_later(MAX_SECONDS_A_FILE, exit=True, file=2)
            if reading := read_within(entry, study_dates, pixels=True):
                readings.append(reading)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return [r.columns for r in readings], [r.film for r in readings if r.film is not None]


class ScoringWorker:
    """Holds the engines. It is told each film's sex and size, and nothing else of the patient."""

    def __init__(self, folder: Path, model: str, backend: Backend) -> None:
        self._scorer: Scorer | BatchageError
        self._backend = backend
        try:
            self._bundle = load_bundle(folder)
            if self._bundle.id != model:
                raise BatchageError("The model changed during the run.")
            self._scorer = load_scorer(self._bundle, backend)
        except BatchageError as error:  # kept, since Ray would only report a dead actor
            self._scorer = error

    def score(self, films: list[Film], sexes: list[str | None], shapes: list[Any]) -> list[Row]:
        if isinstance(self._scorer, BatchageError):
            raise self._scorer
        try:
            assessments = self._scorer.assess(films, sexes)
        except Exception as error:
            if len(films) > 1:
                singles = zip(films, sexes, shapes, strict=True)
                return [self.score([film], [sex], [shape])[0] for film, sex, shape in singles]
            # If the engines are at fault and not the film, this stops the run.
            self._scorer = load_scorer(self._bundle, self._backend)
            detail = f"Scoring this film raised {type(error).__name__}."
            return [NotScored("scoring_failed", detail).columns()]
        source = self._bundle.manifest["stage_source"]
        return [
            assessment_columns(assessment, between_sizes(film.shape, shape), source)
            for assessment, film, shape in zip(assessments, films, shapes, strict=True)
        ]
