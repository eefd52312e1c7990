"""Filling the report's template with a job's words and charts."""

import re
from importlib import resources
from typing import Any

import jinja2

from gpu_iforest.report import charts
from gpu_iforest.review.readings import Reading
from gpu_iforest.wording import percent

TEXT_LIMIT = 400  # characters of any one name or message


def filled_page(words: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined, finalize=_shortened
    )
    environment.filters |= {"count": "{:,}".format, "percent": percent, "whole": "{:.0%}".format}
    environment.filters |= {"range": _range, "when": _when}
    template = resources.files("gpu_iforest.report").joinpath("template.html").read_text("utf-8")
    heights = {name: 100 * getattr(charts, f"{name.upper()}_INCHES") for name in ("bar", "lane", "axis")}
    return environment.from_string(template).render(words | heights)


def _when(event: dict[str, Any], mark: str) -> str:
    time = re.sub(r"(?<=:\d\d)\.0+(?!\d)", "", event[f"{mark}_time"] or "")  # Parquet's empty digits
    return time or f"row {event[f'{mark}_row']:,}"


def _range(ends: tuple[float | None, float | None]) -> str:
    low, high = ends
    return "-" if low is None or high is None else Reading("", low, 0, low, high).usual


def _shortened(value: Any) -> Any:
    """The page's size must not depend on what an input holds. Charts and markup are not text."""
    long = type(value) is str and len(value) > TEXT_LIMIT
    return value[:TEXT_LIMIT] + "…" if long else value
