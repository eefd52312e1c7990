"""The charts. The report's are SVG images with no name from an input: the page labels them, as text."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC
from typing import Any

import numpy as np
from matplotlib import dates, rc_context, style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.ticks import SECOND

INK, ALERT, USUAL, GREY, EXPECTED = "#23527c", "#c2331f", "#dcebdc", "#66707a", "#b07400"
BAR_INCHES, LANE_INCHES, AXIS_INCHES = 0.24, 1.15, 0.45
LARGEST = 1e300  # that can be drawn without overflow
DRAWABLE_DATES = np.array(["1800", "2300"], "datetime64[us]").view(np.int64)
_UNITS = {Clock.NONE: "Row", Clock.ELAPSED: "Seconds", Clock.LOCAL: "", Clock.UTC: "Time in UTC"}
_BAR: Any = {"alpha": 0.55, "linewidth": 8, "solid_capstyle": "butt", "marker": "|", "markersize": 8}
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


@dataclass(frozen=True)
class TimeAxis:
    """A row without a clock counts for `row_time`. No line crosses an `outage`."""

    clock: Clock
    row_time: int
    outage: int

    def places(self, times: Any) -> np.ndarray:
        times = np.asarray(times, np.int64)
        if self.clock.dated:
            return np.clip(times, *DRAWABLE_DATES).view("M8[us]")
        return times / (SECOND if self.clock is Clock.ELAPSED else self.row_time)

    def line(self, times: np.ndarray, *values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The x and y of one line through each point's `values` in turn."""
        steps = np.diff(times)
        after = np.flatnonzero(steps > max(self.outage, 4 * np.median(steps) if len(steps) else 0)) + 1
        y = np.insert(np.column_stack(values).astype(float), after, np.nan, axis=0).ravel()
        x = self.places(np.insert(times, after, times[after])).repeat(len(values))
        return x, np.where(np.abs(y) < LARGEST, y, np.nan)

    def label(self, axes: Axes, shown: bool = True) -> None:
        axes.set_xlabel(_UNITS[self.clock] * shown, labelpad=1)
        if self.clock.dated:
            locator = dates.AutoDateLocator(UTC, minticks=4, maxticks=10)
            clock = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%H:%M:%S.%f"]
            day = ["", "%Y", "%Y", "%d %b %Y", "%d %b %Y", "%d %b %Y"]
            zero = [clock[0], "%Y", *clock[2:3] * 2, *clock[4:]]
            axes.xaxis.set_major_locator(locator)
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, UTC, clock, day, zero))
        else:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(7, integer=self.clock is Clock.NONE))
            axes.xaxis.set_major_formatter("{x:,.10g}")
        if not shown:
            axes.xaxis.set_major_formatter(ticker.NullFormatter())


def _lanes(axis: TimeAxis, heights: Sequence[float], period: Sequence[int]) -> tuple[Figure, list[Axes]]:
    """Axes of so many inches, one below another, on one time line. The page sets their names beside them."""
    height, lanes = sum(heights) + AXIS_INCHES, []
    figure, margin = Figure((8.6, height)), max((period[1] - period[0]) // 100, 1)
    for at, own in enumerate(heights):
        bottom, gap = AXIS_INCHES + sum(heights[at + 1 :]), 0.16 * bool(at or own == LANE_INCHES)
        lanes.append(axes := figure.add_axes((0.085, bottom / height, 0.895, (own - gap) / height)))
        axes.set_xlim(*axis.places([period[0] - margin, period[1] + margin]))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(3))
        axes.yaxis.set_major_formatter(lambda value, _: f"{float(f'{value:.11g}'):.11g}")
        axis.label(axes, at == len(heights) - 1)
    return figure, lanes


def overview(
    axis: TimeAxis, period: Sequence[int], points: np.ndarray, thresholds: np.ndarray, bars: Mapping[str, Any]
) -> str:
    """A bar for each incident, and below them the score.

    Each of the `bars` has a sensor's incidents: start, end, whether it is an anomaly, and its pages' times.
    """
    figure, lanes = _lanes(axis, [BAR_INCHES * len(bars)] * bool(bars) + [LANE_INCHES], period)
    for row, incidents in enumerate(bars.values()):
        lanes[0].axhline(row, color="#e2e6ea", linewidth=0.6, zorder=0)
        for start, end, anomaly, pages in incidents:
            ends, pages = axis.places(np.clip([start, end], period[0], period[1])), axis.places(pages[:200])
            lanes[0].plot(ends, [row, row], color=ALERT if anomaly else GREY, **_BAR)
            lanes[0].plot(pages, np.full(len(pages), row), "d", color="#1c2630", markersize=3.5)
    if bars:
        lanes[0].set(ylim=(len(bars) - 0.5, -0.5), yticks=[])
        lanes[0].spines["left"].set_visible(False)
    _score(lanes[-1], axis, points, thresholds)
    return _image(figure)


def card(
    axis: TimeAxis, points: np.ndarray, span: tuple[int, int], usual: np.ndarray, threshold: float
) -> str:
    """A lane for each sensor of some points, whose (2, sensors) ranges are `usual`, and one for the score."""
    figure, lanes = _lanes(axis, [LANE_INCHES] * (usual.shape[1] + 1), points["time"][[0, -1]].tolist())
    for lane, axes in enumerate(lanes):
        axes.axvspan(*axis.places(span), color=ALERT, alpha=0.1, linewidth=1)
        if lane < usual.shape[1]:
            _sensor(axes, axis, points, lane, usual[:, lane])
    _score(lanes[-1], axis, points, np.array([threshold]))
    return _image(figure)


class _ShownFigure(Figure):
    """A notebook shows it without pyplot."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def sensor_figure(
    axis: TimeAxis, name: str, panels: Sequence[tuple[str, np.ndarray, np.ndarray]], given: Axes | None
) -> Any:
    """Each of the `panels` is a machine's title, its points, and the sensor's usual range."""
    with styled():
        count = max(len(panels), 1)
        figure = given.figure if given else _ShownFigure((10, 0.8 + 2.4 * count), layout="constrained")
        lanes = [given] if given else figure.subplots(count, sharex=True, squeeze=False)[:, 0]
        for axes, (title, points, usual) in zip(lanes, panels, strict=False):
            _sensor(axes, axis, points, 0, usual)
            alerts = points[points["high"][:, -1] > 0]
            low, high, expected = (alerts[field][:, 0] for field in ("low", "high", "sample"))
            worst = np.where(np.abs(high - expected) < np.abs(low - expected), low, high)
            axes.plot(axis.places(alerts["time"]), worst, ".", color=ALERT, markersize=4, label="alert")
            axes.set_ylabel(name, parse_math=False)
            axes.set_title(title, parse_math=False, loc="left")
            axis.label(axes)
        if panels:
            lanes[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderaxespad=0)
    return figure


def _sensor(axes: Axes, axis: TimeAxis, points: np.ndarray, lane: int, usual: np.ndarray) -> None:
    """Readings too large to draw, such as infinity, are arrows at the lane's edge."""
    times, low, high = points["time"], points["low"][:, lane], points["high"][:, lane]
    _band(axes, axis, times, low, high)
    if (np.abs(usual) < LARGEST).all():
        axes.axhspan(*usual, color=USUAL, zorder=0, label="usual range")
    for beyond, level, marker in ((high >= LARGEST, 0.95, "^"), (low <= -LARGEST, 0.05, "v")):
        at = axis.places(times[beyond])
        axes.plot(at, np.full(len(at), level), marker, color=ALERT, transform=axes.get_xaxis_transform())
    axes.set_ylim(axes.get_ylim())  # a wild prediction must not flatten the readings
    axes.plot(*axis.line(times, points["sample"][:, lane]), color=EXPECTED, linewidth=0.8, label="expected")


def _score(axes: Axes, axis: TimeAxis, points: np.ndarray, thresholds: np.ndarray) -> None:
    """The last two series of some points. A fleet's thresholds are a band from the lowest to the highest."""
    low, (high, alerts) = points["low"][:, -2], points["high"][:, -2:].T
    _band(axes, axis, points["time"], low, high)
    axes.plot(axis.places(points["time"][alerts > 0]), high[alerts > 0], ".", color=ALERT, markersize=3)
    axes.axhspan(thresholds.min(), thresholds.max(), color=ALERT, alpha=0.1, linewidth=0)
    for edge in {thresholds.min(), thresholds.max()}:
        axes.axhline(edge, color=ALERT, linestyle="--")


def _band(axes: Axes, axis: TimeAxis, times: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """One line through each point's extremes. A reading between two gaps, which no line reaches, is a dot."""
    x, y = axis.line(times, *([high] if np.array_equal(low, high, equal_nan=True) else [low, high]))
    axes.plot(x, y, color=INK, linewidth=0.7, label="reading")
    gaps = np.pad(np.isnan(y), 1, constant_values=True)
    axes.plot(x[gaps[:-2] & gaps[2:]], y[gaps[:-2] & gaps[2:]], ".", color=INK, markersize=3)


def _image(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
