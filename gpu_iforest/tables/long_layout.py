"""Recognising a table that holds the readings of several sensors in one column."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.arrays import codes
from gpu_iforest.tables.names import fold, words
from gpu_iforest.tables.roles import Role

_TAG_WORDS = {"tag", "tagname", "sensor", "variable", "metric", "name", "point", "channel", "signal"}
_TAG_WORDS |= {"parameter", "measurement", "item", "key", "messstelle"}
_VALUE_WORDS = {"value", "val", "reading", "wert", "messwert", "varvalue", "tagvalue"}


def refuse_long_layout(sample: pa.Table, roles: Mapping[str, Role], time: Sequence[str]) -> None:
    """Stop, with the flags to give, if the table seems to be in long layout."""
    if pair := long_layout(sample, roles, time):
        tag, value = pair
        raise InputError(
            f"this looks like long layout, with the readings of every {tag} in one column. Give "
            f"--pivot '{tag},{value}' for one row per time, --by '{tag}' for a forest each, or "
            f"--columns '{value}' to score it as it is"
        )


def long_layout(sample: pa.Table, roles: Mapping[str, Role], time: Sequence[str]) -> tuple[str, str] | None:
    """The tag and value columns, if the table seems to hold one reading a row of several sensors."""
    features = [name for name, role in roles.items() if role is Role.FEATURE]
    values = features if len(features) == 1 else [name for name in features if fold(name) in _VALUE_WORDS]
    if len(values) != 1 or len(features) > 3 or len(sample) < 4:
        return None
    tags = [name for name, role in roles.items() if role in (Role.TEXT, Role.IDENTIFIER)]
    numbered = [name for name, role in roles.items() if role in (Role.COUNTER, Role.FEATURE)]
    tags += [name for name in numbered if "tag" in words(name) and name != values[0]]
    tags = [name for name in tags if not pa.types.is_nested(sample[name].type)]
    for tag in sorted(tags, key=lambda name: not words(name) & _TAG_WORDS):
        tag_codes, distinct = codes(sample[tag])
        if not 2 <= len(distinct) <= len(sample) / 2:
            continue
        if words(tag) & _TAG_WORDS and words(values[0]) & _VALUE_WORDS:
            return tag, values[0]
        if time:
            stamps = np.column_stack([codes(sample[name])[0] for name in time])
            moments = len(np.unique(stamps, axis=0))
            pairs = len(np.unique(np.column_stack([stamps, tag_codes]), axis=0))
            if pairs >= 1.5 * moments and pairs >= 0.9 * len(sample):
                return tag, values[0]
    return None
