"""Each metric against SciPy, scikit-learn, statsmodels or a worked case."""

import math

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint
from statsmodels.stats.weightstats import DescrStatsW, ttost_paired

from batchage.metrics import agreement, keypoints, ordinal
from batchage.metrics.agreement import holm, paired_t_p
from batchage.metrics.estimate import MOST_BLOCKS, Estimate, mean, plain_average, share_of

SEEDS = range(5)


def pair(seed):
    rng = np.random.default_rng(seed)
    reference = rng.uniform(2, 18, rng.integers(5, 200))
    return reference + rng.normal(0.3, 0.8, len(reference)), reference


@pytest.mark.parametrize("seed", SEEDS)
def test_errors_agree_with_scikit_learn_and_scipy(seed):
    model, reference = pair(seed)
    errors = model - reference
    lower, upper = agreement.limits_of_agreement(errors)
    expected = [
        (agreement.mean_absolute_error(errors), sk.mean_absolute_error(reference, model)),
        (agreement.root_mean_square_error(errors), sk.root_mean_squared_error(reference, model)),
        (lower, stats.tmean(errors) - 1.96 * stats.tstd(errors)),
        (upper, stats.tmean(errors) + 1.96 * stats.tstd(errors)),
    ]
    for estimate, value in expected:
        assert estimate.value == pytest.approx(value)
        assert estimate.low < value < estimate.high
    assert paired_t_p(model, reference) == pytest.approx(stats.ttest_rel(model, reference).pvalue)


@pytest.mark.parametrize("seed", SEEDS)
def test_icc_agrees_with_a_two_way_analysis_of_variance(seed):
    ratings = np.column_stack(pair(seed))
    n, grand = len(ratings), ratings.mean()
    films, raters = ratings.mean(axis=1, keepdims=True), ratings.mean(axis=0)
    between_films = 2 * ((films - grand) ** 2).sum() / (n - 1)
    between_raters = n * ((raters - grand) ** 2).sum()
    residual = ((ratings - films - raters + grand) ** 2).sum() / (n - 1)
    expected = (between_films - residual) / (
        between_films + residual + 2 * (between_raters - residual) / n
    )
    assert agreement.intraclass_correlation(*ratings.T).value == pytest.approx(expected)


def test_icc_of_four_judges_is_shrout_and_fleisss():
    judges = [[9, 6, 8, 7, 10, 6], [2, 1, 4, 1, 5, 2], [5, 3, 6, 2, 6, 4], [8, 2, 8, 6, 9, 7]]
    assert round(agreement.intraclass_correlation(*np.array(judges, float)).value, 2) == 0.29


def test_icc_punishes_a_constant_offset():
    # Mean squares of 2 (films), 1.5 (raters) and 0 give 2 / (2 + 2 * 1.5 / 3).
    ages = np.array([1.0, 2.0, 3.0])
    assert agreement.intraclass_correlation(ages, ages + 1).value == pytest.approx(2 / 3)


def test_an_error_of_exactly_one_year_is_within_one_year():
    errors = np.array([8.3, 6.3, 8.301, 7.3]) - 7.3
    assert errors[0] > 1
    assert agreement.share_within(errors, 1).value == 0.75


@pytest.mark.parametrize(("count", "n"), [(0, 9), (9, 9), (3, 7), (812, 1159)])
def test_shares_have_wilsons_interval(count, n):
    expected = proportion_confint(count, n, method="wilson")
    assert share_of(count, n) == pytest.approx((count / n, *expected, n), abs=1e-12)


@pytest.mark.parametrize("n", [200, 3 * MOST_BLOCKS + 7])
def test_the_bootstrap_agrees_with_scipys_and_follows_its_seed(n):
    values = np.sort(np.random.default_rng(1).exponential(size=n))
    theirs = stats.bootstrap([values], np.mean, n_resamples=2000, method="percentile", rng=0)
    ours = mean(values)
    assert ours[1:3] == pytest.approx(theirs.confidence_interval, abs=0.3 * theirs.standard_error)
    assert ours == mean(values) != mean(values, seed=1)


@pytest.mark.parametrize("n", [3, 15, 2 * MOST_BLOCKS])
def test_about_95_percent_of_intervals_hold_the_truth(n):
    samples = np.random.default_rng(2).normal(size=(300, n))
    held = [low <= 0 <= high for _, low, high, _ in map(mean, samples)]
    assert 0.91 <= np.mean(held) <= 0.985


def test_a_widened_interval_stays_possible():
    estimate = agreement.mean_absolute_error(np.array([0.1, -0.9]))
    assert estimate.low == 0
    assert estimate.high == pytest.approx(stats.t.interval(0.95, 1, 0.5, 0.4)[1], rel=0.05)


@pytest.mark.parametrize("seed", SEEDS)
def test_holm_agrees_with_statsmodels_and_passes_over_gaps(seed):
    p_values = np.random.default_rng(seed).uniform(0, 0.6, 7) ** 2
    adjusted = holm(np.insert(p_values, 2, np.nan))
    assert np.isnan(adjusted[2])
    assert np.delete(adjusted, 2) == pytest.approx(multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("weights", ["plain", "linear", "quadratic"])
def test_kappa_agrees_with_scikit_learn(seed, weights):
    rng = np.random.default_rng(seed)
    first = rng.choice([0, 1, 2, 6, 7], 80)
    second = (first + rng.choice([-1, 0, 0, 1], 80)).clip(0, 8)
    expected = sk.cohen_kappa_score(
        first, second, labels=range(9), weights=None if weights == "plain" else weights
    )
    estimate = ordinal.kappa(ordinal.confusion_matrix(first, second, 9), weights)
    assert estimate.value == pytest.approx(expected)
    assert estimate.low < expected < estimate.high


def test_the_c_score_is_cumulative_and_safe_for_unsigned_stages():
    model, labels = np.array([[3, 3, 3, 3], [3, 2, 4, 5]], np.uint8)
    assert [ordinal.c_score(model, labels, s).value for s in (0, 1, 2)] == [0.25, 0.75, 1]


def test_consistency_fails_for_what_is_no_distribution():
    rows = np.array([[0.2, 0.5, 0.3], [0.6, -0.1, 0.5], [0.2, 0.5, 0.1], [0.2, np.nan, 0.3]])
    assert ordinal.is_consistent(rows).tolist() == [True, False, False, False]


def test_oks_of_a_worked_case():
    found = np.array([[[0, 0], [40, 90], [10, 10]]] * 2, float)  # S is 60
    marked = np.array([[[3, 0], [40, 90], [np.nan, np.nan]]] * 2)
    found[1] = np.nan
    errors = keypoints.relative_errors(found, marked)
    np.testing.assert_allclose(errors, [[0.05, 0, np.nan], [np.inf, np.inf, np.nan]])
    assert keypoints.similarity(errors, 0.05) == pytest.approx([(math.exp(-0.5) + 1) / 2, 0])


def test_average_precision_needs_more_than_the_threshold():
    oks = np.array([0.5, 0.75, 0.76, 1.0])  # above 0, 5, 6 and 10 of the ten thresholds
    assert keypoints.average_precision(oks, 0.5).value == 0.75
    assert keypoints.average_precision(oks, 0.75).value == 0.5
    assert keypoints.mean_average_precision(oks).value == pytest.approx(21 / 40)


def test_a_plain_average_adds_distances_in_quadrature():
    average = plain_average([Estimate(1, 0.7, 1.6, 10), Estimate(3, 2.6, 3.8, 90)])
    assert average == pytest.approx((2, 2 - 0.5 / 2, 2 + 1 / 2, 100))
    assert plain_average([Estimate(1, 0, 2, 10), share_of(1, 1)]) == (None, None, None, 11)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", [0, 1])
def test_fewer_than_two_cases_give_no_figure(n):
    values = np.ones(n)
    estimates = [
        mean(values),
        agreement.share_within(values, 1),
        *agreement.limits_of_agreement(values),
        agreement.intraclass_correlation(values, values),
        ordinal.kappa(ordinal.confusion_matrix(values, values, 3)),
        keypoints.mean_average_precision(values),
    ]
    assert set(estimates) == {(None, None, None, n)}


@pytest.mark.filterwarnings("error")
def test_what_does_not_vary_gives_no_kappa_icc_or_p():
    same = np.full(7, 2.1)
    assert ordinal.kappa(ordinal.confusion_matrix(same, same, 3)).value is None
    assert agreement.intraclass_correlation(same, same).value is None
    assert math.isnan(paired_t_p(np.arange(7) * 0.1 + 0.3, np.arange(7) * 0.1))


@pytest.mark.parametrize("seed", SEEDS)
def test_non_inferiority_agrees_with_statsmodels(seed):
    ours, theirs = pair(seed)
    excess, p = agreement.non_inferiority(ours - theirs, 0.4)
    assert p == pytest.approx(ttost_paired(ours, theirs, -9, 0.4)[2][1])
    assert excess[1:3] == pytest.approx(DescrStatsW(ours - theirs).tconfint_mean())
    assert (p < 0.025) == (excess.high < 0.4)


def test_a_label_tied_between_two_classes_counts_by_half_for_each():
    model, *tied = np.random.default_rng(0).integers(4, size=(3, 50))
    doubled = np.concatenate(tied), np.tile(model, 2)
    same = ordinal.c_score(model, np.array(tied), 0)
    assert (same.value, same.n) == (pytest.approx(sk.accuracy_score(*doubled)), 50)
    [kappa] = ordinal.kappas_of_cases(model, np.array(tied), 4, ["linear"])
    assert kappa.value == pytest.approx(sk.cohen_kappa_score(*doubled, weights="linear"))
    assert kappa.n == 50


@pytest.mark.parametrize("count", [0, 8])
def test_a_mean_of_shares_that_never_miss_or_never_hit_keeps_wilsons_interval(count):
    hits, known = np.full((3, 8), count / 8), np.ones((3, 8), bool)
    found = ordinal.mean_of_shares([*hits], [*known])
    assert found[1:3] == pytest.approx(proportion_confint(count, 8, method="wilson"))


def test_rounding_does_not_decide_the_interval_of_nearly_constant_values():
    values = np.append(np.zeros(24), 1)
    offsets = np.random.default_rng(0).uniform(0, 9, 20)
    highs = [mean(values + offset).high - offset for offset in offsets]
    assert np.ptp(highs) < 1e-6
