"""Draw figures in one style, without a display or global state, and keep them as SVG and PNG."""

import io
import warnings
from collections.abc import Callable

import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes

from batchage.arrays import Array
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
    "axes.prop_cycle": matplotlib.cycler(color=COLOURS),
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
