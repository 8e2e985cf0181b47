import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from statsmodels.miscmodels.ordinal_model import OrderedModel

from batchage.cvm.regression import SeparationError, brant, fit_cumulative, variance_inflation


def textbook(data, name):
    table = pl.read_csv(data / "ordinal-regression" / name, infer_schema_length=None).to_numpy()
    return table[:, 1:], np.unique(table[:, 0], return_inverse=True)[1]


def sample(films, cuts, seed=0, spread=0.0):
    random = np.random.default_rng(seed)
    x = random.normal([10, 0], [2, 0.1], (films, 2))
    noise = random.logistic(size=films) * np.exp(spread * (x[:, 0] - 10))
    return x, np.searchsorted(cuts, x @ [0.6, 5] + noise)


# From R's ordinal::clm.
@pytest.mark.parametrize(
    ("name", "slopes", "cuts", "log_likelihood", "test"),
    [
        (
            "ucla_ologit.csv",
            [1.047664, -0.058683, 0.615746],
            [2.203323, 4.298767],
            -358.512436,
            (4.34, 3),
        ),
        (
            "mass_survey_smoke.csv",
            [0.094877, 0.027843],
            [6.310319, 6.921373, 7.879144],
            -143.513797,
            (3.28, 4),
        ),
    ],
)
def test_published_fits(data, name, slopes, cuts, log_likelihood, test):
    x, classes = textbook(data, name)
    fit = fit_cumulative(x, classes)
    assert [*fit.slopes, *fit.cuts] == pytest.approx([*slopes, *cuts], abs=1e-5)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-5)
    assert brant(x, classes)[0] == pytest.approx(test, abs=0.005)


def test_published_variance_inflation(data):
    x, _ = textbook(data, "ucla_ologit.csv")
    assert variance_inflation(x) == pytest.approx([1.037203, 1.056126, 1.086979], abs=1e-6)


def test_slopes_errors_and_p_values_match_statsmodels():
    x, classes = sample(200, [5, 6, 7])
    theirs = OrderedModel(classes, x, distr="logit").fit(method="newton", disp=False)
    fit = fit_cumulative(x, classes)
    assert fit.slopes == pytest.approx(theirs.params[:2], rel=1e-4)
    assert fit.errors[:3] == pytest.approx(theirs.bse[:3], rel=1e-3)
    assert fit.p_values == pytest.approx(theirs.pvalues[:2], abs=1e-4)


def test_two_classes_with_an_offset_are_logistic_regression():
    x, classes = sample(300, [6])
    offset = 5 * x[:, 1]
    theirs = sm.Logit(classes, sm.add_constant(x[:, 0]), offset=offset).fit(disp=False)
    fit = fit_cumulative(x[:, :1], classes, offset)
    assert [-fit.cuts[0], fit.slopes[0]] == pytest.approx(theirs.params)
    assert fit.errors[::-1] == pytest.approx(theirs.bse)


def test_cuts_are_found_under_an_index_far_too_steep_for_the_data():
    x, classes = sample(400, [5, 6, 7])
    fit = fit_cumulative(x[:, :0], classes, 30 * x[:, 0])
    assert np.isfinite(fit.log_likelihood) and (np.diff(fit.cuts) > 0).all()


def test_brant_keeps_its_level_and_sees_unequal_slopes():
    p_values = [brant(*sample(400, [5, 6, 7], seed))[0].p for seed in range(100)]
    assert 1 <= np.less(p_values, 0.05).sum() <= 11
    assert brant(*sample(3000, [5, 6, 7], spread=0.25))[0].p < 1e-6


@pytest.mark.parametrize("x", [[1, 2, 3, 4, 5, 6], [1, 2, 3, 3, 5, 6]], ids=["complete", "quasi"])
def test_separation_gives_no_fit(x):
    with pytest.raises(SeparationError):
        fit_cumulative(np.array(x, float)[:, None], np.array([0, 0, 0, 1, 1, 1]))
