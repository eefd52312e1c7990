"""The report's charts, as SVG images. They hold no name from an input: the page labels them, as text."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from matplotlib import dates, rc_context, style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpu_iforest.report.timeline import SCORE_BINS, Excerpt, Timeline

INK, ALERT, USUAL, GREY, PREDICTED = "#23527c", "#c2331f", "#dcebdc", "#66707a", "#b07400"
LANE_INCHES, AXIS_INCHES = 1.15, 0.45
LARGEST = 1e300  # that can be drawn without overflow
DRAWABLE_DATES = np.array(["1800", "2300"], "datetime64[us]")
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8c0c8",
    "axes.labelcolor": GREY,
    "axes.xmargin": 0.01,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "lines.linewidth": 1.0,
    "legend.frameon": False,
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw within this, whatever the user's own settings for Matplotlib."""
    with style.context("default"), rc_context(_STYLE):  # type: ignore[arg-type]
        yield


def score_chart(timeline: Timeline, thresholds: np.ndarray, marks: Sequence[tuple[int, int, float]]) -> str:
    """The score over time. `marks` are events' ranks, and the places and scores of their peaks."""
    figure, points = Figure((11, 3.0), layout="constrained"), timeline.points
    axes, times = figure.subplots(), points["time"]
    timed = _drawable(times)
    x = times if timed else points["place"] + 1
    in_order = len(x) > 1 and (x[1:] >= x[:-1]).all()
    if in_order and timeline.width > 1:
        axes.fill_between(x, points["low"], points["score"], color=INK, alpha=0.3, linewidth=0)
        axes.plot(x, points["score"], color=INK, linewidth=0.7)
    elif in_order:
        axes.plot(x, points["score"], color=INK)
    else:
        axes.vlines(x, points["low"], points["score"], color=INK, alpha=0.25)
        axes.plot(x, points["score"], ".", color=INK, markersize=2.5)
    axes.plot(x[points["alert"]], points["score"][points["alert"]], ".", color=ALERT, markersize=4)
    _threshold(axes, thresholds)
    axes.set_ylabel("Anomaly score")
    axes.margins(y=0.12)
    _x_axis(axes, timed, "Row")
    taken: list[float] = []
    for rank, place, score in marks:
        at = x[np.abs(points["place"] - place).argmin()]
        share = float((at - x.min()) / (x.max() - x.min())) if x.max() > x.min() else 0.0
        if all(abs(share - other) > 0.018 for other in taken):
            taken.append(share)
            how = {"textcoords": "offset points", "ha": "center", "color": ALERT, "weight": "bold"}
            axes.annotate(str(rank), (at, score), (0, 5), **how)  # type: ignore[arg-type]
    return _image(figure)


def distribution_chart(counts: np.ndarray, reference: np.ndarray, thresholds: np.ndarray) -> str:
    """Two sets of `score_counts`, as shares of their rows."""
    figure = Figure((11, 2.3), layout="constrained")
    axes, edges = figure.subplots(), np.linspace(0, 1, SCORE_BINS + 1)
    ours, theirs = counts / counts.sum(), reference / reference.sum()
    floor = max(min(ours[ours > 0].min(), theirs[theirs > 0].min()) / 2, 1e-12)
    axes.stairs(
        np.maximum(theirs, floor), edges, baseline=floor, fill=True, color="#b9d6b9", label="Reference"
    )
    axes.stairs(np.maximum(ours, floor), edges, baseline=floor, color=INK, linewidth=1.5, label="These rows")
    _threshold(axes, thresholds, upright=True)
    used = np.append(edges[:-1][ours + theirs > 0], thresholds)
    axes.set(yscale="log", ylim=(floor, None), xlim=(max(used.min() - 0.03, 0), min(used.max() + 0.04, 1)))
    axes.set(xlabel="Anomaly score", ylabel="Share of rows")
    axes.yaxis.set_major_formatter(
        lambda share, _: np.format_float_positional(100 * share, 8, trim="-") + "%"
    )
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, borderaxespad=0)
    return _image(figure)


def event_chart(
    excerpt: Excerpt, span: tuple[int, int], usual: np.ndarray, expected: np.ndarray | None, threshold: float
) -> str:
    """A lane for each of the excerpt's sensors, whose (2, sensors) ranges are `usual`, then the score's.

    `span` is the event's first and last row, and `expected` the (bins, sensors) predictions.
    """
    lanes, kept = excerpt.low.shape[1], excerpt.rows > 0
    height = lanes * LANE_INCHES + AXIS_INCHES
    figure, rows, times = Figure((8.6, height)), excerpt.rows[kept], excerpt.times[kept]
    timed = _drawable(times) and bool((times[1:] >= times[:-1]).all())
    x = times if timed else rows
    first, last = np.maximum(np.searchsorted(rows, span, side="right") - 1, 0)
    for lane in range(lanes):
        bottom = AXIS_INCHES + (lanes - 1 - lane) * LANE_INCHES
        axes = figure.add_axes((0.085, bottom / height, 0.875, 0.86 * LANE_INCHES / height))
        axes.axvspan(x[max(first - 1, 0)], x[min(last + 1, len(x) - 1)], color=ALERT, alpha=0.1, linewidth=0)
        low, high = excerpt.low[kept, lane], excerpt.high[kept, lane]
        if lane == lanes - 1:
            _band(axes, x, low, high)
            axes.axhline(threshold, color=ALERT, linestyle="--")
        else:
            _sensor(axes, x, low, high, usual[:, lane], None if expected is None else expected[kept, lane])
        axes.yaxis.set_major_locator(ticker.MaxNLocator(3))
        axes.yaxis.set_major_formatter(lambda value, _: f"{float(f'{value:.11g}'):.11g}")
        _x_axis(axes, timed, "Row", labelled=lane == lanes - 1)
    return _image(figure)


def _sensor(
    axes: Axes,
    x: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    usual: np.ndarray,
    expected: np.ndarray | None,
) -> None:
    """Readings too large to draw, such as infinity, are arrows at the lane's edge."""
    if (np.abs(usual) < LARGEST).all():
        axes.axhspan(*usual, color=USUAL, zorder=0)
    _band(axes, x, *(np.where(np.abs(edge) < LARGEST, edge, np.nan) for edge in (low, high)))
    for beyond, level, marker in ((high >= LARGEST, 0.95, "^"), (low <= -LARGEST, 0.05, "v")):
        axes.plot(
            x[beyond], np.full(beyond.sum(), level), marker, color=ALERT, transform=axes.get_xaxis_transform()
        )
    if expected is not None:
        axes.set_ylim(axes.get_ylim())  # a wild prediction must not flatten the readings
        axes.plot(x, np.clip(expected, -LARGEST, LARGEST), color=PREDICTED, linewidth=0.8, zorder=1.5)


def _band(axes: Axes, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """One line through each bin's extremes. A reading between two gaps, which no line reaches, is a dot."""
    if np.array_equal(low, high, equal_nan=True):
        axes.plot(x, high, color=INK)
    else:
        axes.plot(np.repeat(x, 2), np.column_stack([low, high]).ravel(), color=INK, linewidth=0.7)
    gaps = np.pad(np.isnan(high), 1, constant_values=True)
    lone = gaps[:-2] & gaps[2:]
    axes.plot(x[lone], high[lone], ".", color=INK, markersize=3)


def _threshold(axes: Axes, thresholds: np.ndarray, upright: bool = False) -> None:
    """A line, or for a fleet the band between the lowest and the highest."""
    line, band = (axes.axvline, axes.axvspan) if upright else (axes.axhline, axes.axhspan)
    band(thresholds.min(), thresholds.max(), color=ALERT, alpha=0.1, linewidth=0)
    for edge in {thresholds.min(), thresholds.max()}:
        line(edge, color=ALERT, linestyle="--")


def _drawable(times: np.ndarray) -> bool:
    inside = (times > DRAWABLE_DATES[0]) & (times < DRAWABLE_DATES[1])
    return bool(inside.all() and times.min() < times.max())


def _x_axis(axes: Axes, timed: bool, name: str, labelled: bool = True) -> None:
    if timed:
        locator = dates.AutoDateLocator(minticks=4, maxticks=10)
        clock = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%H:%M:%S.%f"]
        day = ["", "%Y", "%Y", "%d %b %Y", "%d %b %Y", "%d %b %Y"]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(
            dates.ConciseDateFormatter(
                locator, None, clock, day, [clock[0], "%Y", *clock[2:3] * 2, *clock[4:]]
            )
        )
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(7, integer=True))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set_xlabel(name if labelled else "", labelpad=1)
    if not labelled:
        axes.xaxis.set_major_formatter(ticker.NullFormatter())


def _image(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
