"""Table 3 and its companions: the model's ages against the reference."""

from collections.abc import Sequence
from functools import partial

from batchage.arrays import Array
from batchage.evaluation.cohorts import ALL, SEXES, Cohorts
from batchage.evaluation.layout import MEAN_OF_RANGES, cohort_table
from batchage.evaluation.ledger import Ledger
from batchage.metrics import agreement
from batchage.metrics.bootstrap import NOT_NEGATIVE, mean
from batchage.metrics.estimate import Estimate, plain_average
from batchage.reports.cells import percent, with_interval
from batchage.reports.model import Table


def accuracy(model: Array, reference: Array, *, seed: int = 0) -> dict[str, Estimate]:
    errors = model - reference
    lower, upper = agreement.limits_of_agreement(errors, seed=seed)
    return {
        "mae_years": agreement.mean_absolute_error(errors, seed=seed),
        "within_1y": agreement.share_within(errors, 1.0),
        "rmse_years": agreement.root_mean_square_error(errors, seed=seed),
        "bias_years": mean(errors, seed=seed),
        "loa_low_years": lower,
        "loa_high_years": upper,
        "icc": agreement.intraclass_correlation(model, reference, seed=seed),
    }


def accuracy_tables(
    ledger: Ledger, cohorts: Cohorts, model: Array, reference: Array, notes: Sequence[str] = ()
) -> list[Table]:
    ledger.measure(cohorts, [model, reference], partial(accuracy, seed=ledger.seed))
    for metric in ("mae_years", "within_1y", "rmse_years"):
        for sex in SEXES:
            ranges = [ledger.get(metric, (sex, age_range)) for age_range in cohorts.chosen]
            ledger.add(metric + MEAN_OF_RANGES, plain_average(ranges), (sex, ALL))
    errors = cohort_table(
        "table-3-accuracy",
        "Table 3. Accuracy of the bone age",
        ledger,
        cohorts,
        {
            "MAE (y)": ("mae_years", with_interval),
            "Within 1 y (%)": ("within_1y", percent),
            "RMSE (y)": ("rmse_years", with_interval),
        },
        [
            "Pooled rows count each film once. The mean of ranges is the paper's average: the "
            f"unweighted mean of {', '.join(cohorts.chosen)}, empty if one of them is.",
            *notes,
        ],
        with_mean_of_ranges=True,
    )
    limits = cohort_table(
        "table-3b-agreement",
        "Table 3b. Bias and limits of agreement",
        ledger,
        cohorts,
        {
            "Bias (y)": ("bias_years", with_interval),
            "Lower limit (y)": ("loa_low_years", with_interval),
            "Upper limit (y)": ("loa_high_years", with_interval),
            "ICC": ("icc", with_interval),
        },
        [
            "Bias is model minus reference; the limits lie 1.96 standard deviations from it. "
            "ICC(2,1) measures absolute agreement, and is lower in a narrow range of ages."
        ],
    )
    return [errors, limits]


def bias_by_prediction(ledger: Ledger, cohorts: Cohorts, model: Array, reference: Array) -> Table:
    """`cohorts` go by the model's age."""

    def metrics(errors: Array) -> dict[str, Estimate]:
        return {
            "bias_years_by_predicted_age": mean(errors, seed=ledger.seed),
            "mae_years_by_predicted_age": agreement.mean_absolute_error(errors, seed=ledger.seed),
        }

    ledger.measure(cohorts, [model - reference], metrics)
    return cohort_table(
        "table-3c-by-predicted-age",
        "Table 3c. Bias by the model's own age",
        ledger,
        cohorts,
        {
            "Bias (y)": ("bias_years_by_predicted_age", with_interval),
            "MAE (y)": ("mae_years_by_predicted_age", with_interval),
        },
        ["Here the model's age decides the range, as it is the one known for an unread film."],
    )


def coverage_table(
    ledger: Ledger, cohorts: Cohorts, reference: Array, lows: Array, highs: Array
) -> Table:
    def metrics(reference: Array, lows: Array, highs: Array) -> dict[str, Estimate]:
        return {
            "interval_coverage": agreement.coverage(reference, lows, highs),
            "interval_width_years": mean(highs - lows, seed=ledger.seed, bounds=NOT_NEGATIVE),
        }

    ledger.measure(cohorts, [reference, lows, highs], metrics)
    return cohort_table(
        "table-3d-coverage",
        "Table 3d. Coverage of the model's 90% interval",
        ledger,
        cohorts,
        {
            "Reference inside (%)": ("interval_coverage", percent),
            "Mean width (y)": ("interval_width_years", with_interval),
        },
    )
