"""A linear mixed model with an intercept for each child, in which some values are only bounds.

It is fitted by maximum likelihood. A child's exact values give a normal posterior for the child's
intercept, and the chance of its bounds is integrated over that posterior on a grid.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse, special

from batchage.arrays import Array

_GRID = np.linspace(-6, 6, 61)  # in posterior SDs
_LOG_WEIGHTS = special.log_softmax(-(_GRID**2) / 2)
_LOG_SD_BOUNDS = (np.log(0.01), np.log(30))  # in years; the least keeps perfect data finite
_STEP = 1e-5


@dataclass(frozen=True)
class Fit:
    """A fitted model's coefficients, and the SDs of the values within and between children."""

    coefficients: Array
    covariance: Array  # of the coefficients; it holds however a child's visits are correlated
    sd_within: float
    sd_between: float

    @property
    def errors(self) -> Array:
        """The standard errors of the coefficients."""
        return np.sqrt(np.diag(self.covariance))


def fit_mixed(values: Array, sides: Array, design: Array, children: Array) -> Fit | None:
    """Fit the model to `values`, or return None if no maximum is found.

    `sides` is 1 for "at least", -1 for "at most", else 0, and `design` has a row for each value.
    The errors are Mancl and DeRouen's (2001) cluster-robust ones, scaled as a jackknife's are.
    """
    likelihood = _Likelihood(values, sides, design, children)
    count, fixed = likelihood.children, slice(design.shape[1])
    start = np.linalg.lstsq(design, values)[0]
    log_sd = np.log(max((values - design @ start).std() / np.sqrt(2), 0.1))

    def cost(parameters: Array) -> tuple[float, Array]:
        logs, scores = likelihood(parameters)
        return -logs.mean(), -scores.mean(axis=0)

    found = optimize.minimize(
        cost,
        [*start, log_sd, log_sd],
        jac=True,
        method="L-BFGS-B",
        bounds=[(None, None)] * len(start) + [_LOG_SD_BOUNDS] * 2,
        options={"ftol": 1e-12, "gtol": 1e-6, "maxiter": 300},
    )
    if not found.success and np.abs(found.jac[fixed]).max() > 1e-2:
        return None
    free = np.r_[np.ones(len(start), bool), ~np.isin(found.x[-2:], _LOG_SD_BOUNDS)]
    scores = likelihood(found.x)[1][:, free]
    nudged = [likelihood(found.x + step)[1][:, free] for step in _STEP * np.eye(len(free))[free]]
    each = (scores[..., None] - np.stack(nudged, axis=-1)) / _STEP  # each child's information
    information = each.sum(axis=0)
    # A child pulls the fit towards itself, so its score understates its influence.
    of_the_others = information[fixed, fixed] - each[:, fixed, fixed]
    moves = np.linalg.pinv(of_the_others, rtol=1e-8) @ scores[:, fixed, None]
    scores[:, fixed] = moves[..., 0] @ information[fixed, fixed]
    # Without repeated visits the two SDs cannot be told apart, which leaves this singular.
    scale = np.sqrt(np.abs(np.diag(information))) + _STEP
    inverse = np.linalg.pinv(information / np.outer(scale, scale), rtol=1e-4)
    influence = (scores / scale @ inverse / scale)[:, fixed]
    covariance = np.atleast_2d(np.cov(influence, rowvar=False, bias=True)) * (count - 1)
    return Fit(found.x[fixed], covariance, *np.exp(found.x[-2:]))


class _Likelihood:
    """Each child's log likelihood, less a constant, and its gradient.

    The parameters are the coefficients, then the logs of the SDs within and between children.
    """

    def __init__(self, values: Array, sides: Array, design: Array, children: Array) -> None:
        self.values, self.design, self.exact = values, design, sides == 0
        self.child = np.unique(children, return_inverse=True)[1]
        self.children = int(self.child.max()) + 1
        self.sum_by_child = _summing(self.child)
        self.sides = sides[~self.exact, None]
        self.with_bounds, self.owner = np.unique(self.child[~self.exact], return_inverse=True)
        self.sum_bounds = _summing(self.owner)

    def __call__(self, parameters: Array) -> tuple[Array, Array]:
        within, between = np.exp(2 * parameters[-2:])  # variances
        residuals = self.values - self.design @ parameters[:-2]
        exact = residuals * self.exact
        n, total, squares = (self.sum_by_child @ np.c_[self.exact, exact, exact**2]).T
        spread = within + n * between
        mean, sd = between * total / spread, np.sqrt(within * between / spread)
        misfit, shrinkage = (squares - mean * total) / within, n * between / spread
        logs = -((n - 1) * np.log(within) + np.log(spread) + misfit) / 2
        by_value = (residuals - mean[self.child]) / within
        by_within = shrinkage - n + misfit - mean * total / spread
        by_between = mean * total / spread - shrinkage

        some, owner = self.with_bounds, self.owner
        intercepts = mean[some, None] + sd[some, None] * _GRID
        beyond = self.sides * (intercepts[owner] - residuals[~self.exact, None]) / np.sqrt(within)
        log_chance = special.log_ndtr(beyond)
        joint = self.sum_bounds @ log_chance + _LOG_WEIGHTS
        peak = joint.max(axis=1, keepdims=True)  # SciPy's logsumexp is far slower
        log_total = peak + np.log(np.exp(joint - peak).sum(axis=1, keepdims=True))
        logs[some] += log_total[:, 0]
        pull = np.exp((joint - log_total)[owner] - beyond**2 / 2 - log_chance) / np.sqrt(2 * np.pi)
        slope = pull * self.sides / np.sqrt(within)

        # The bounds depend on the parameters directly, and through the posterior's mean and SD.
        by_mean, by_sd = np.zeros((2, self.children))
        by_mean[some] = self.sum_bounds @ slope.sum(axis=1)
        by_sd[some] = self.sum_bounds @ (slope @ _GRID)
        by_within[some] -= self.sum_bounds @ (pull * beyond).sum(axis=1)
        through_mean = by_mean * 2 * mean * (1 - shrinkage)
        by_within += by_sd * sd * shrinkage - through_mean
        by_between += by_sd * sd * (1 - shrinkage) + through_mean
        by_value -= (by_mean * between / spread)[self.child]
        by_value[~self.exact] = slope.sum(axis=1)
        by_coefficient = self.sum_by_child @ (by_value[:, None] * self.design)
        return logs, np.c_[by_coefficient, by_within, by_between]


def _summing(groups: Array) -> sparse.csr_array:
    """The matrix that adds up the rows of each group."""
    rows = np.arange(len(groups))
    shape = (groups.max(initial=-1) + 1, len(groups))
    return sparse.csr_array((np.ones(len(groups)), (groups, rows)), shape)
