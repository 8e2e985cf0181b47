"""A staging model, the paper's two published indices, and the model's JSON file."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from batchage.arrays import Array
from batchage.backends.bundle import shipped_folder
from batchage.cvm.geometry import AGE, PREDICTORS
from batchage.errors import BatchageError
from batchage.hand.ordinal import stage_probabilities

FORMAT, VERSION = "batchage-cvm-model", 1
STAGES = (1, 2, 3, 4)
GROWTH = {
    1: "before the mandibular growth peak",
    2: "in the year of the peak",
    3: "one or two years after the peak",
    4: "after the end of the peak",
}

# The paper's slopes. Its thresholds are unknown, so alone they give an index and no stage.
EQUATION_7 = {AGE: 3.172, "d3_ah3": 28.642, "angle4_deg": 0.727, "c3lp_c4up_mm": 0.453}
EQUATION_8 = {AGE: 2.139, "angle4_deg": 0.313, "ph4_mm": 1.444}
PUBLISHED_AGES = (6, 19)  # in completed years
PUBLISHED_SEX = "F"

_MAX_FILE_BYTES = 2**26


def index(slopes: Mapping[str, float], values: Mapping[str, Array]) -> Array:
    """NaN where any term is."""
    return np.sum([slope * values[name] for name, slope in slopes.items()], axis=0)


@dataclass(frozen=True)
class Link:
    """logit P(class <= j) = cuts[j] - index, with slopes in the predictors' own units."""

    slopes: dict[str, float]
    cuts: list[float]

    def probabilities(self, values: Mapping[str, Array]) -> Array:
        return stage_probabilities(index(self.slopes, values), np.array(self.cuts))


@dataclass(frozen=True)
class Model:
    primary: Link
    second: Link | None  # iCS4 against iCS3
    published: bool = False
    # The films it was fitted on. A sex or an age that none of them states is left out.
    sexes: list[str] = field(default_factory=list)
    ranges: dict[str, list[float]] = field(default_factory=dict)
    films_by_stage: list[int] = field(default_factory=list)
    # Lets an evaluation recognise the table again, and tell its two cohorts apart.
    fingerprint: str = ""
    validation_rows: list[int] = field(default_factory=list)

    @property
    def needs(self) -> list[str]:
        return list(self.primary.slopes | (self.second.slopes if self.second else {}))

    @property
    def name(self) -> str:
        return f"cvm-{hashlib.sha256(self.as_json()).hexdigest()[:12]}"

    def probabilities(self, values: Mapping[str, Array]) -> Array:
        """The second model shares out again what the first gives to iCS3 and iCS4 together."""
        first = self.primary.probabilities(values)
        if self.second is None:
            return first
        late = first[:, 2:].sum(axis=1, keepdims=True) * self.second.probabilities(values)
        return np.c_[first[:, :2], late]

    def as_json(self) -> bytes:
        content = {"format": FORMAT, "version": VERSION, **asdict(self)}
        return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()


def likeliest(probabilities: Array) -> Array:
    """1 to 4, or 0 for a film with no probabilities."""
    return np.where(np.isnan(probabilities).any(axis=1), 0, probabilities.argmax(axis=1) + 1)


def fingerprint(names: Sequence[str], values: Mapping[str, Array], stages: Array) -> str:
    table = np.nan_to_num(np.column_stack([stages, *(values[name] for name in names)]))
    # An irrational step keeps round values away from the edge where their last digit counts.
    return hashlib.sha256(np.rint(table * 100 * math.pi).astype("<i8").tobytes()).hexdigest()


def shipped_model_path() -> Path:
    return shipped_folder().parent / "cvm" / "model.json"


def load_model(path: Path | None = None) -> Model:
    path = path or shipped_model_path()
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError("it is larger than 64 MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        if content["version"] != VERSION:
            raise ValueError(f"it has version {content['version']!r}, and batchage reads {VERSION}")
        return Model(
            _link(content["primary"], cuts=3),
            None if content["second"] is None else _link(content["second"], cuts=1),
            bool(content["published"]),
            [str(sex) for sex in content["sexes"]],
            {_predictor(k): [_finite(a), _finite(b)] for k, (a, b) in content["ranges"].items()},
            [int(count) for count in content["films_by_stage"]],
            str(content["fingerprint"]),
            [int(row) for row in content["validation_rows"]],
        )
    except KeyError as error:
        raise BatchageError(f"{path} is not a usable CVM model: it lacks {error}.") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BatchageError(f"{path} is not a usable CVM model: {error}.") from None


def _link(content: Any, cuts: int) -> Link:
    slopes = {_predictor(name): _finite(slope) for name, slope in content["slopes"].items()}
    link = Link(slopes, [_finite(cut) for cut in content["cuts"]])
    if not slopes or len(link.cuts) != cuts or (np.diff(link.cuts) <= 0).any():
        raise ValueError(f"it needs at least one slope and {cuts} rising cuts")
    return link


def _predictor(name: str) -> str:
    if name not in PREDICTORS:
        raise ValueError(f"{name!r} is no parameter")
    return name


def _finite(number: Any) -> float:
    if not math.isfinite(number):
        raise ValueError(f"it holds {number}")
    return float(number)
