"""Figures 14 to 17 and the Bland-Altman plot: girls on the left, boys on the right."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from batchage.arrays import Array
from batchage.evaluation.cohorts import ALL, Cohorts
from batchage.evaluation.ledger import Ledger
from batchage.metrics.estimate import FEWEST
from batchage.reports import figures
from batchage.reports.figures import GUIDE, SEX_COLOURS, SEX_NAMES, Canvas
from batchage.reports.model import Figure

_REFERENCE_AXIS = "Reference bone age (years)"
_ERROR_AXIS = "Model minus reference (years)"


def all_figures(
    ledger: Ledger, cohorts: Cohorts, model: Array, reference: Array, range_by: str
) -> list[Figure]:
    plots = _Plots(ledger, cohorts, model, reference, f"{range_by.capitalize()} age (years)")
    described = [
        (
            "figure-14-absolute-errors",
            "Figure 14. Absolute errors by age range",
            "Boxes hold the middle half, whiskers reach the 5th and 95th percentiles, and a "
            "cross marks the largest error.",
            plots.absolute_errors,
        ),
        (
            "figure-15-model-and-reference",
            "Figure 15. The model's age against the reference",
            "The solid line is equality; the dotted lines lie one year from it.",
            plots.against_reference,
        ),
        (
            "figure-16-deviations",
            "Figure 16. Joint distribution of reference age and deviation",
            "The margins show the distribution of each.",
            plots.deviations,
        ),
        (
            "figure-17-within-one-year",
            "Figure 17. Accuracy by age range",
            "The share of films within one year of the reference, with 95% intervals.",
            plots.within_one_year,
        ),
        (
            "figure-bland-altman",
            "Bland-Altman plot",
            "The solid line is the bias, the dashed lines are the 95% limits of agreement, and "
            "the bands are their intervals.",
            plots.bland_altman,
        ),
    ]
    return [figures.draw_figure(*figure, inches=(7.2, 3.5)) for figure in described]


@dataclass(frozen=True)
class _Plots:
    ledger: Ledger
    cohorts: Cohorts
    model: Array
    reference: Array
    range_axis: str

    def absolute_errors(self, canvas: Canvas) -> None:
        for sex, axes in self._panels(canvas, self.range_axis, "Absolute error (years)"):
            for place, age_range in enumerate(self.cohorts.ranges):
                errors = np.abs(np.subtract(*self._ages(sex, age_range)))
                if len(errors) < FEWEST:
                    continue
                marks = np.percentile(errors, [5, 25, 50, 75, 95])
                box = dict(zip(("whislo", "q1", "med", "q3", "whishi"), marks, strict=True))
                axes.bxp(
                    [box | {"fliers": [errors.max()]}],
                    [place],
                    widths=0.55,
                    patch_artist=True,
                    manage_ticks=False,
                    boxprops={"facecolor": f"{SEX_COLOURS[sex]}80"},
                    medianprops={"color": "black"},
                    flierprops={"marker": "x", "markersize": 4},
                )
            figures.label_groups(axes, self.cohorts.ranges)
        axes.set_ylim(bottom=0)

    def against_reference(self, canvas: Canvas) -> None:
        oldest = np.max(self._ages(ALL), initial=18) + 1
        for sex, axes in self._panels(canvas, _REFERENCE_AXIS, "Model's bone age (years)"):
            model, reference = self._ages(sex)
            figures.scatter(axes, reference, model, SEX_COLOURS[sex])
            for offset, style in ((0, "-"), (-1, ":"), (1, ":")):
                axes.axline((0, offset), slope=1, color=GUIDE, linestyle=style, linewidth=0.8)
            ticks = np.arange(0, oldest, 3)
            axes.set(xticks=ticks, yticks=ticks, xlim=(0, oldest), ylim=(0, oldest))

    def deviations(self, canvas: Canvas) -> None:
        all_model, all_reference = self._ages(ALL)
        reach = np.abs(all_model - all_reference).max(initial=1) * 1.05
        oldest = np.ceil(all_reference.max(initial=18) + 0.5)
        grid = canvas.add_gridspec(2, 4, width_ratios=(6, 1, 6, 1), height_ratios=(1, 6))
        for sex, column in (("F", 0), ("M", 2)):
            model, reference = self._ages(sex)
            axes, colour = canvas.add_subplot(grid[1, column]), SEX_COLOURS[sex]
            top = canvas.add_subplot(grid[0, column], sharex=axes, title=self._title(sex))
            side = canvas.add_subplot(grid[1, column + 1], sharey=axes)
            figures.scatter(axes, reference, model - reference, colour)
            axes.axhline(0, color=GUIDE, linewidth=0.8)
            top.stairs(*np.histogram(reference, np.arange(oldest + 1)), fill=True, color=colour)
            errors = np.histogram(model - reference, 31, (-reach, reach))
            side.stairs(*errors, fill=True, color=colour, orientation="horizontal")
            top.set_axis_off()
            side.set_axis_off()
            axes.set(xlabel=_REFERENCE_AXIS, ylabel=_ERROR_AXIS if sex == "F" else "")
            axes.set(xticks=np.arange(0, oldest, 3), xlim=(0, oldest), ylim=(-reach, reach))

    def within_one_year(self, canvas: Canvas) -> None:
        ranges = self.cohorts.ranges
        for sex, axes in self._panels(canvas, self.range_axis, "Within one year (%)"):
            shares = [self.ledger.get("within_1y", (sex, ages)) for ages in ranges]
            places = np.arange(len(ranges))
            figures.percent_bars(axes, places, shares, width=0.6, colour=SEX_COLOURS[sex])
            figures.label_groups(axes, ranges)

    def bland_altman(self, canvas: Canvas) -> None:
        lines = (("bias_years", "-"), ("loa_low_years", "--"), ("loa_high_years", "--"))
        for sex, axes in self._panels(canvas, "Mean of model and reference (years)", _ERROR_AXIS):
            model, reference = self._ages(sex)
            figures.scatter(axes, (model + reference) / 2, model - reference, SEX_COLOURS[sex])
            for metric, style in lines:
                value, low, high, _ = self.ledger.get(metric, (sex, ALL))
                if value is not None and low is not None and high is not None:
                    axes.axhspan(low, high, color=GUIDE, alpha=0.12, linewidth=0)
                    axes.axhline(value, color=GUIDE, linestyle=style, linewidth=0.9)
                    beside = axes.get_yaxis_transform()
                    axes.text(1.01, value, f"{value:z.2f}", transform=beside, va="center", size=8)
            axes.locator_params("x", integer=True)

    def _ages(self, sex: str, age_range: str = ALL) -> tuple[Array, Array]:
        members = self.cohorts.members[sex, age_range]
        model, reference = self.model[members], self.reference[members]
        both = ~np.isnan(model + reference)
        return model[both], reference[both]

    def _title(self, sex: str) -> str:
        return f"{SEX_NAMES[sex]} (n = {self.ledger.get('mae_years', (sex, ALL)).n:,})"

    def _panels(self, canvas: Canvas, x_axis: str, y_axis: str) -> Iterator[tuple[str, Axes]]:
        panels = canvas.subplots(1, 2, sharex=True, sharey=True)
        panels[0].set_ylabel(y_axis)
        for sex, axes in zip("FM", panels, strict=True):
            axes.set(title=self._title(sex), xlabel=x_axis)
            yield sex, axes
