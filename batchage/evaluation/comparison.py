"""Table 4: the model's absolute errors against each reader's and another run's."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from batchage.arrays import Array
from batchage.evaluation.cohorts import ALL, SEXES, Cohorts
from batchage.evaluation.ledger import Ledger
from batchage.metrics.bootstrap import NOT_NEGATIVE, mean
from batchage.metrics.estimate import Estimate, exact
from batchage.metrics.significance import holm, paired_t_p
from batchage.reports.cells import number, p_value, with_interval
from batchage.reports.model import Table

OTHER_RUN = "against"


def comparison_table(
    ledger: Ledger,
    cohorts: Cohorts,
    model: Array,
    reference: Array,
    others: Mapping[str, Array],
    in_reference: Sequence[str],
) -> Table:
    """`others` holds the ages of each reader and of OTHER_RUN."""
    for name, ages in others.items():
        errors = [np.abs(model - reference), np.abs(ages - reference)]
        ledger.measure(cohorts, errors, partial(_compare, _mae_of(name), ledger.seed), name)
    for pooled in (True, False):
        family = [(c, name) for c in cohorts.members if (c[1] == ALL) == pooled for name in others]
        tests = [ledger.get("paired_t_p", *key) for key in family]
        adjusted = holm(np.array([test.value for test in tests], float))
        for key, test, p in zip(family, tests, adjusted, strict=True):
            ledger.add("paired_t_p_holm", exact(p, test.n), *key)
    notes = [
        "Each row uses the films that both rated. The difference is the model's MAE less the "
        "other's, so below 0 favours the model. p is of a two-sided paired t-test on absolute "
        "errors; Holm's adjustment covers all tests in this table. A large p does not show that "
        "two are equally good."
    ]
    if in_reference:
        notes.append(
            f"Part of the reference: {', '.join(in_reference)}. That flatters a reader, whose "
            "error is then measured in part against their own reading."
        )
    elif others.keys() - {OTHER_RUN}:
        notes.append("If the reference was agreed from these readings, that favours the readers.")
    return Table(
        "table-4-readers",
        "Table 4. The model against readers and other runs",
        ["Sex", "Other", "n", "Model MAE (y)", "Other MAE (y)", "Difference (y)", "p", "Holm p"],
        [_row(ledger, sex, name) for sex in SEXES for name in others],
        notes,
        text_columns=2,
    )


def _mae_of(name: str) -> str:
    return "against_mae_years" if name == OTHER_RUN else "reader_mae_years"


def _compare(metric: str, seed: int, ours: Array, theirs: Array) -> dict[str, Estimate]:
    return {
        metric: mean(theirs, seed=seed, bounds=NOT_NEGATIVE),
        "paired_model_mae_years": mean(ours, seed=seed, bounds=NOT_NEGATIVE),
        "mae_difference_years": mean(ours - theirs, seed=seed),
        "paired_t_p": exact(paired_t_p(ours, theirs), len(ours)),
    }


def _row(ledger: Ledger, sex: str, name: str) -> list[str]:
    figure = partial(ledger.get, cohort=(sex, ALL), item=name)
    return [
        sex,
        "other run" if name == OTHER_RUN else name,
        f"{figure('paired_t_p').n:,}",
        number(figure("paired_model_mae_years").value),
        with_interval(figure(_mae_of(name))),
        with_interval(figure("mae_difference_years")),
        p_value(figure("paired_t_p").value),
        p_value(figure("paired_t_p_holm").value),
    ]
