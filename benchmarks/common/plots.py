"""One style for the plots in docs/images. Drawing needs matplotlib, which the project does not install."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

IMAGES = Path(__file__).parents[2] / "docs" / "images"
GREY = "#777777"
PLOT_HELP = "draw a plot, which needs matplotlib; a bare file name goes to docs/images"

_COLORS = ["#0072b2", "#d55e00", "#009e73", GREY]  # these stay distinct under color blindness
_MARKERS = ["o", "s", "^", "D"]
_STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.markersize": 4,
    "svg.fonttype": "none",  # text stays text, which keeps the files small
    "svg.hashsalt": "",  # the same data gives the same file
}


@contextmanager
def new_plot(file: str, *, xlabel: str, ylabel: str = "") -> Iterator[Any]:
    """Yields matplotlib's axes, and then saves them with a legend of the labelled lines."""
    matplotlib = import_module("matplotlib")
    figures = import_module("matplotlib.figure")

    line_styles = matplotlib.cycler(color=_COLORS, marker=_MARKERS)
    with matplotlib.rc_context(_STYLE | {"axes.prop_cycle": line_styles}):
        figure = figures.Figure(figsize=(6, 3.2), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": xlabel, "ylabel": ylabel})
        yield axes

        labelled_lines, _ = axes.get_legend_handles_labels()
        if labelled_lines:
            axes.legend()

        path = IMAGES / file
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = {"Date": None} if path.suffix == ".svg" else None
        figure.savefig(path, metadata=metadata)
