"""Draw figures in one style, without a display or global state, and keep them as SVG and PNG."""

import io
import warnings
from collections.abc import Callable, Sequence

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.rcsetup import cycler

from batchage.arrays import Array
from batchage.metrics.estimate import Estimate
from batchage.reports.model import Figure

Canvas = matplotlib.figure.Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
SEX_COLOURS = {"F": COLOURS[1], "M": COLOURS[0]}
SEX_NAMES = {"F": "Female", "M": "Male", "all": "All"}
GUIDE = "#555555"

_MOST_DOTS = 3000
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLOURS),
    "legend.frameon": False,
    "text.parse_math": False,  # a label from a file may hold dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "batchage",  # the same figure gives the same bytes
}


def draw_figure(
    name: str,
    title: str,
    caption: str,
    draw: Callable[[Canvas], object],
    inches: tuple[float, float] = (7.2, 3.2),
) -> Figure:
    svg, png = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        canvas = Canvas(figsize=inches, layout="constrained")
        draw(canvas)
        canvas.draw_without_rendering()
        canvas.set_layout_engine(None)  # laid out once for both files
        canvas.savefig(png, format="png", dpi=200)
        canvas.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    return Figure(name, title, caption, svg.getvalue(), png.getvalue())


def scatter(axes: Axes, x: Array, y: Array, colour: str = COLOURS[0]) -> None:
    """Dots, or their density where there are too many to see or to store."""
    if len(x) <= _MOST_DOTS:
        axes.plot(x, y, "o", color=colour, markersize=3, markeredgewidth=0, alpha=0.5)
        return
    shades = matplotlib.colors.LinearSegmentedColormap.from_list("", [f"{colour}30", colour])
    axes.hexbin(x, y, gridsize=60, bins="log", cmap=shades, linewidths=0, rasterized=True)


def percent_bars(
    axes: Axes,
    places: Array,
    shares: Sequence[Estimate],
    *,
    width: float,
    colour: str,
    label: str = "",
) -> None:
    """With their intervals. An undefined share is marked, as it would look like 0."""
    values, lows, highs = 100 * np.array([share[:3] for share in shares], float).T
    axes.bar(places, values, width, color=colour, label=label)
    axes.vlines(places, lows, highs, color="black", linewidth=0.9)
    for place in places[np.isnan(values)]:
        axes.text(place, 2, "too few films", rotation=90, ha="center", color=GUIDE, size=7)
    axes.set_ylim(0, 101)


def label_groups(axes: Axes, names: Sequence[str], room: int = 6) -> None:
    """Name the places 0, 1, ... of the x axis; more than `room` names stand upright."""
    axes.set_xticks(range(len(names)), names, rotation=90 if len(names) > room else 0)
    axes.set_xlim(-0.6, len(names) - 0.4)
