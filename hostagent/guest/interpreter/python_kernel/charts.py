"""Reads the data back out of a drawn matplotlib figure, as E2B's charts."""

import re
from typing import Any

import numpy
from matplotlib import dates
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import PathPatch, Wedge

from .results import MAX_VALUES

# "Time (s)" or "Time [s]"
_UNIT = re.compile(r"\s\(([^()]+)\)|\[([^\[\]]+)\]")
_BOX_CORNERS = 5


def unknown(title: "str | None") -> "dict[str, Any]":
    return {"type": "unknown", "title": title, "elements": []}


def describe(figure: Any) -> "dict[str, Any]":
    title = (figure._suptitle.get_text() if figure._suptitle else "") or None
    charts = [_chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) > 1:
        return {"type": "superchart", "title": title, "elements": charts}
    return dict(charts[0], title=charts[0]["title"] or title) if charts else unknown(title)


def _chart(axes: Any) -> "dict[str, Any]":
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or None
    for kind, read in (("pie", _slices), ("bar", _bars), ("box_and_whisker", _boxes)):
        elements = read(axes)
        if elements:
            return {"type": kind, "title": title, "elements": elements, **({} if kind == "pie" else _labels(axes))}
    # Reference lines, such as axhline's, are not in data coordinates.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData and len(line.get_xydata())]
    dots = [(item, item.get_offsets()) for item in axes.collections if isinstance(item, PathCollection)]
    series = [(line, line.get_xydata()) for line in lines] + dots
    if not series or axes.name == "3d" or sum(len(points) for _, points in series) > MAX_VALUES // 2:
        return unknown(title)
    elements = [
        {
            "label": _name(artist, f"Series {number}"),
            "points": list(zip(_values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1]))),  # noqa: B905
        }
        for number, (artist, points) in enumerate(series)
    ]
    joined = not dots and any(line.get_linestyle() != "None" for line in lines)
    return {
        "type": "line" if joined else "scatter",
        "title": title,
        "elements": elements,
        **_labels(axes),
        **_ticks(axes),
    }


def _name(artist: Any, fallback: str) -> str:
    """matplotlib starts the labels that it makes up with an underscore."""
    label = str(artist.get_label() or "_")
    return fallback if label.startswith("_") else label


def _labels(axes: Any) -> "dict[str, Any]":
    found = {}
    for name, label in (("x", axes.get_xlabel()), ("y", axes.get_ylabel())):
        unit = _UNIT.search(label)
        found[f"{name}_label"] = label or None
        found[f"{name}_unit"] = (unit.group(1) or unit.group(2)) if unit else None
    return found


def _scale(axis: Any) -> str:
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    kind = type(converter).__name__
    if "Category" in kind:
        return "categorical"
    return "datetime" if "Date" in kind else str(axis.get_scale())


def _values(axis: Any, numbers: Any) -> "list[Any]":
    values = numpy.ma.filled(numpy.ma.asarray(numbers, dtype=float), numpy.nan).tolist()
    scale = _scale(axis)
    if scale == "datetime":
        return [dates.num2date(value).isoformat() if numpy.isfinite(value) else None for value in values]
    if scale == "categorical":
        names = {position: name for name, position in axis.units._mapping.items()}
        return [names.get(value, value) for value in values]
    return values


def _ticks(axes: Any) -> "dict[str, Any]":
    found: dict[str, Any] = {}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        found[f"{name}_ticks"] = _values(axis, axis.get_ticklocs())
        found[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
        found[f"{name}_scale"] = _scale(axis)
    return found


def _tick_names(axis: Any) -> "dict[float, str]":
    labels = [label.get_text() for label in axis.get_ticklabels()]
    return {float(place): labels[index] for index, place in enumerate(axis.get_ticklocs()[: len(labels)])}


def _name_at(ticks: "dict[float, str]", position: float, reach: float) -> str:
    nearest = min(ticks, key=lambda place: abs(place - position), default=None)
    return ticks[nearest] if nearest is not None and abs(nearest - position) <= reach else f"{position:g}"


def _slices(axes: Any) -> "list[dict[str, Any]]":
    return [
        # matplotlib computes the angles in single precision.
        {"label": _name(wedge, ""), "angle": round(float(abs(wedge.theta2 - wedge.theta1)), 4), "radius": wedge.r}
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]


def _bars(axes: Any) -> "list[dict[str, Any]]":
    groups = [container for container in axes.containers if isinstance(container, BarContainer)]
    elements = []
    for number, group in enumerate(groups):
        sideways = getattr(group, "orientation", None) == "horizontal"
        ticks = _tick_names(axes.yaxis if sideways else axes.xaxis)
        for bar in group:
            start, width, value = bar.get_x(), bar.get_width(), bar.get_height()
            if sideways:
                start, width, value = bar.get_y(), value, width
            # Groups stand side by side around their tick.
            label = _name_at(ticks, start + width / 2, abs(width) * len(groups) / 2)
            elements.append({"label": label, "group": _name(group, f"Group {number}"), "value": value})
    return elements


def _boxes(axes: Any) -> "list[dict[str, Any]]":
    outlines = [patch.get_path().vertices for patch in axes.patches if isinstance(patch, PathPatch)]
    lines = [line.get_xydata() for line in axes.lines if line.get_linestyle() != "None"]
    outlines += [points for points in lines if len(points) == _BOX_CORNERS and (points[0] == points[-1]).all()]
    strokes = [points for points in lines if len(points) == 2]
    marks = [point for line in axes.lines if line.get_linestyle() == "None" for point in line.get_xydata()]
    for across, axis in ((0, axes.xaxis), (1, axes.yaxis)):
        boxes = [_box(outline[:_BOX_CORNERS], strokes, marks, across, _tick_names(axis)) for outline in outlines]
        if boxes and all(boxes):
            return boxes
    return []


def _box(outline: Any, strokes: "list[Any]", marks: "list[Any]", across: int, ticks: Any) -> "dict[str, Any]":
    """Empty unless the outline has a median across it and two whiskers along its middle."""
    along = 1 - across
    left, right = outline[:, across].min(), outline[:, across].max()
    middle = (left + right) / 2
    whiskers = [stroke[:, along] for stroke in strokes if numpy.allclose(stroke[:, across], middle)]
    medians = [stroke[0, along] for stroke in strokes if numpy.allclose(sorted(stroke[:, across]), [left, right])]
    if len(whiskers) != 2 or not medians:
        return {}
    low, high = numpy.min(whiskers), numpy.max(whiskers)
    beside = [mark[along] for mark in marks if numpy.isclose(mark[across], middle)]
    return {
        "label": _name_at(ticks, middle, 0.5),
        "min": low,
        "first_quartile": outline[:, along].min(),
        "median": medians[0],
        "third_quartile": outline[:, along].max(),
        "max": high,
        "outliers": [value for value in beside if not low <= value <= high],
    }
