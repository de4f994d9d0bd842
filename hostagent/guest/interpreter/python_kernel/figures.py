"""A matplotlib backend that shows figures as results."""

import contextlib
import io
from typing import Any

from matplotlib._pylab_helpers import Gcf
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends import backend_agg

from . import charts, results


class FigureManager(FigureManagerBase):
    def show(self) -> None:
        figure = self.canvas.figure
        results.emit({"text/plain": repr(figure), **render(figure)})


class FigureCanvas(backend_agg.FigureCanvasAgg):
    manager_class = FigureManager


def render(figure: Any) -> "dict[str, Any]":
    """Also closes the figure, so that it is not shown again at the end of the cell."""
    Gcf.destroy_fig(figure)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", bbox_inches="tight")
    chart = charts.unknown(None)
    # Figures can be built in endless ways. One that cannot be read must still be shown.
    with contextlib.suppress(Exception):
        chart = charts.describe(figure)
    return {"image/png": picture.getvalue(), results.CHART_TYPE: chart}


def show(*args: object, **options: object) -> None:
    try:
        for manager in Gcf.get_all_fig_managers():
            if manager.canvas.figure.axes or manager.canvas.figure.images or manager.canvas.figure.texts:
                FigureManager.show(manager)
    finally:
        Gcf.destroy_all()
