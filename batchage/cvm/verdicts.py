"""Each film's status, with its reason and its cautions."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from batchage.arrays import Array

# docs/cvm.md explains them.
REASONS = (
    "unreadable", "missing_landmark", "normalised_coordinates", "implausible_geometry",
    "implausible_value", "missing_parameter",
)  # fmt: skip
FLAGS = (
    "implausible_scale", "implausible_age", "sex_outside_model", "sex_unknown",
    "age_outside_model", "beyond_fitted_range", "outside_published_population",
)  # fmt: skip


@dataclass
class Verdicts:
    reasons: Array  # "" for a film that is in order
    details: Array
    flags: dict[str, Array]

    @classmethod
    def all_ok(cls, films: int) -> "Verdicts":
        flags = {flag: np.zeros(films, bool) for flag in FLAGS}
        return cls(np.full(films, "", object), np.full(films, "", object), flags)

    @property
    def ok(self) -> Array:
        return self.reasons == ""

    def reject(self, films: Array, reason: str, detail: str) -> None:
        """The first reason stands."""
        if films.any():
            new = films & self.ok
            self.reasons[new], self.details[new] = reason, detail

    def flag(self, films: Array, flag: str) -> None:
        self.flags[flag] |= films

    def frame(self) -> pl.DataFrame:
        status = np.select([self.ok, self.reasons == "unreadable"], ["ok", "error"], "rejected")
        flags = pl.DataFrame(self.flags).select(
            pl.concat_list(pl.when(flag).then(pl.lit(flag)) for flag in FLAGS).list.drop_nulls()
        )
        return pl.DataFrame(
            {
                "status": status,
                "reason": pl.Series(self.reasons.tolist(), dtype=pl.String).replace("", None),
                "detail": pl.Series(self.details.tolist(), dtype=pl.String).replace("", None),
                "flags": flags.to_series(),
            }
        )
