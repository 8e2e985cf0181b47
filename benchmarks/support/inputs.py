"""Simulated inputs for `benchmarks.commands`, in any size."""

from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

import batchage
from batchage.demo.export import radiograph
from batchage.results.columns import STAGE_PROBABILITIES, STAGE_VALUES, STAGES
from batchage.results.current import Results
from batchage.results.decisions import Answer, Decision, save_decisions
from batchage.results.derive import without_ages
from batchage.results.parts import NO_ROWS, stored_rows
from batchage.results.store import Store
from batchage.standards.bones import STAGE_COUNTS, STAGE_LETTERS
from batchage.standards.tw3 import TW3
from tests.audit.histories import STATIONS, run_id
from tests.cohort.simulated import children, clinic_rows
from tests.cvm.helpers import PIXELS
from tests.support import GIRL, save

_ROWS_A_PART, _VISITS = 5000, 5
_UID = "1.2.840.113619.2.55.3.604688119.{}.{}"


def write_inputs(folder: Path, rows: int) -> None:
    """Write results of `rows` hands, of which one in 2,000 has a file, and sheets about them."""
    rng, results = np.random.default_rng(0), folder / "results"
    for n in range(max(2, rows // 2000)):
        # On one day, they would be copies of one film.
        film = radiograph(np.roll(GIRL.film(), n % 8, 1), f"film{n}", "F", 106, _day(n))
        film.PixelData = n.to_bytes(2, "little") + film.PixelData[2:]
        film.StudyDescription = "Bone age"
        save(folder / "films" / f"film{n}.dcm", film)
    save(folder / "new" / "film.dcm", radiograph(GIRL.film(), "new", "F", 106, _day(-1)))
    batchage.score_archive(folder / "films", results, runner="processes")
    real = stored_rows(results).head(1)
    bulk = _bulk(rng, real, min(rows, _ROWS_A_PART))
    sheets = []
    with Store(results) as store:
        for start in range(0, rows, _ROWS_A_PART):
            some = _hands(rng, start, bulk.head(rows - start), night=(rows - start) // _ROWS_A_PART)
            whole = pl.concat([NO_ROWS, some], how="diagonal_relaxed").select(NO_ROWS.columns)
            refused = pl.lit(pl.Series(rng.random(some.height) < 0.02))
            whole = without_ages(whole, refused, pl.lit("incomplete_hand"), pl.lit("It is cut."))
            store.write_part(whole.cast(NO_ROWS.schema))
            sheets.append(some.drop("rois", "fingerprint", *STAGE_PROBABILITIES))
        store.settle()
    _write_sheets(rng, folder, pl.concat(sheets), real["rois"][0].struct.unnest())
    _write_checks(results, rows // 1000)
    _landmarks(rng, max(100, rows // 100)).write_csv(folder / "landmarks.csv")
    batchage.write_tables(folder / "tables")
    ages = pl.read_csv(table := folder / "tables" / "score-to-age.csv")
    ages.with_columns(pl.col("bone_age_years") + 0.5).write_csv(table)


def _day(n: int) -> date:
    """After every simulated study."""
    return date(2023, 1, 1) + timedelta(n)


def _bulk(rng: np.random.Generator, real: pl.DataFrame, count: int) -> pl.DataFrame:
    """Most of a row's bytes, which all parts share. They compress no better than real ones."""
    regions = [
        [r | {"corners": rng.random((4, 2)).tolist()} for r in real["rois"][0]]
        for _ in range(count)
    ]
    chances = zip(STAGE_PROBABILITIES, STAGE_COUNTS, strict=True)
    same = real.select(
        "model", "backend", "standard", "stage_source", "estimated_bones", "modality", "status",
        "image_width", "image_height", "age_source", "age_precision", "sex_source", "lossy",
        "file_size", "file_stamp", "file_ctime", "file_inode",
    )  # fmt: skip
    return pl.DataFrame(
        {name: rng.dirichlet([0.3] * stages, count).tolist() for name, stages in chances}
        | {"rois": pl.Series(regions, dtype=real.schema["rois"])}
    ).join(same, how="cross")


def _hands(rng: np.random.Generator, start: int, bulk: pl.DataFrame, night: int) -> pl.DataFrame:
    count, n = bulk.height, pl.int_range(start, start + bulk.height)
    visits = children(rng, count // _VISITS + 1, _VISITS, ages=(2, 13)).head(count)
    ages, male = visits["bone_age_years"].to_numpy(), visits["sex"].to_numpy()[:, None] == "M"
    typical = (TW3[sex].stages_at(TW3[sex].typical_score(ages)) for sex in "MF")
    stages = rng.normal(np.where(male, *typical), 0.2).clip(0, STAGE_COUNTS - 1)
    noise = pl.Series([rng.bytes(144) for _ in range(count)])
    station = pl.Series(rng.choice([*STATIONS], count))
    return visits.hstack(bulk).with_columns(
        pl.DataFrame(stages, STAGE_VALUES, orient="row"),
        **dict(zip(STAGES, map(_letters, stages.T), strict=True)),
        path=pl.format("/mnt/pacs/export/{}/{}.dcm", *(pl.format(_UID, k, n) for k in (1, 2))),
        study_date=pl.col("study_date") - timedelta(1500),
        study_instance_uid=pl.format(_UID, 1, n),
        sop_instance_uid=pl.format(_UID, 2, n),
        patient_id=pl.format("PAT{}", n // _VISITS),
        accession_number=pl.format("ACC{}", n),
        pixel_hash=noise.bin.encode("hex").str.head(20),
        fingerprint=noise.bin.encode("base64"),
        header=pl.struct("sex", "age_years", "age_source", "age_precision", modified_dates=False),
        confidence=0.9 - pl.Series(rng.gamma(4, 0.02, count)),
        rus_score=500.0,
        station=station,
        manufacturer=station.replace(STATIONS),
        run_id=pl.lit(run_id(night)),
        processed_at=datetime(2025, 7, 1, tzinfo=UTC) - timedelta(night),
    )


def _letters(stages: np.ndarray) -> pl.Series:
    return pl.Series([*STAGE_LETTERS]).gather(stages.round().astype(int))


def _write_sheets(
    rng: np.random.Generator, folder: Path, films: pl.DataFrame, regions: pl.DataFrame
) -> None:
    clinic_rows(rng, films).write_csv(folder / "clinic.csv")
    films.select("accession_number", "sex").write_csv(folder / "sexes.csv")
    ages = films["bone_age_years"].to_numpy()
    readings = rng.normal(ages, 0.5, (3, len(ages))).clip(0).round(2)
    labels = films.select(*STAGES, id="sop_instance_uid").with_columns(
        pl.DataFrame(readings.T, ["bone_age_years", "reader_1", "reader_2"], orient="row")
    )
    labels.write_csv(folder / "all-labels.csv")
    labels.gather_every(100).select("id", "bone_age_years").write_csv(folder / "labels.csv")
    marks = labels.gather_every(100).select("id")
    marks = marks.join(regions.select("x", "y", point="name"), how="cross")
    off = pl.Series(rng.normal(0, 4, marks.height))
    marks.with_columns(pl.col("x", "y") + off).write_csv(folder / "keypoints.csv")


def _write_checks(results: Path, count: int) -> None:
    """Of the films that readers have checked, one in five has a stage corrected."""
    names = ["patient_id", "sop_instance_uid", "model", "sex", "age_years"]
    films = Results(results).films(["pixel_hash", *names]).gather_every(1000, 500).head(count)
    answers = [
        Answer(verdict="corrected", stages={"radius": "F"}),
        *[Answer(verdict="accepted")] * 4,
    ]
    save_decisions(
        results,
        (
            Decision(reader="A", answer=answers[n % 5], pixel_hashes=[row.pop("pixel_hash")], **row)
            for n, row in enumerate(films.iter_rows(named=True))
        ),
    )


def _landmarks(rng: np.random.Generator, count: int) -> pl.DataFrame:
    """Spines whose lower borders are the deeper, the later their stage."""
    stages = np.arange(count) % 4 + 1
    columns = {"id": np.arange(count), "ics": stages, "age_years": rng.normal(8 + 1.5 * stages)}
    for name, (x, y) in PIXELS.items():
        deeper = 4 * (stages - 2) if name.endswith("d") else 0
        columns[f"{name}_x"], columns[f"{name}_y"] = (
            rng.normal(x, 3, count),
            rng.normal(y - deeper, 3, count),
        )
    return pl.DataFrame(columns).with_columns(sex=pl.lit("F"), mm_per_pixel=0.1)
