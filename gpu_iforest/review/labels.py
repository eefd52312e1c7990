"""From labels as people write them to "is this row an anomaly?". Where that is in doubt, the user says."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_iforest.backends import on_device
from gpu_iforest.errors import DataWarning, InputError

MAX_LABELS = 1000  # distinct values; a column with more holds something else

_ANOMALY = {"1", "true", "t", "yes", "y", "anomaly", "anomalous", "abnormal", "outlier"}
_ANOMALY |= {"fault", "faulty", "failure", "failed", "fail", "bad", "broken"}
_NORMAL = {"0", "false", "f", "no", "n", "normal", "nominal", "inlier", "ok", "healthy", "good", "pass"}
_BLANK = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?", "-"}
_BLANK |= {"unknown", "unlabelled", "unlabeled"}
_WHOLE = re.compile(r"\+?(-?\d+)(?:[.,]0*(?:e\+?0+)?)?")
_FLAGS = "--anomaly-label (anomaly_label in Python)"


@dataclass(frozen=True)
class Labels:
    """truth is (rows,) float64: 1 for an anomaly, 0 for a normal row and NaN for an unlabelled one."""

    truth: np.ndarray
    anomalies: list[str]
    normals: list[str]


def spelling(label: Any) -> str:
    """One form for what people mean alike: 1, 1.0 and " 1"; True and TRUE; None and an empty cell."""
    text = "" if label is None else label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    text = text.strip().casefold().replace("−", "-")
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


class Vocabulary:
    """Numbers the distinct labels as they come, so that a row's takes two bytes."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}

    def codes(self, labels: Iterable[Any]) -> np.ndarray:
        """Each label's number, as int16."""
        codes = []
        for label in labels:
            codes.append(self._codes.setdefault(spelling(label), len(self._codes)))
            if len(self._codes) > MAX_LABELS:
                raise InputError(
                    f"the labels have over {MAX_LABELS:,} distinct values; is it the right column?"
                )
        return np.array(codes, np.int16)

    def decoded(self, codes: np.ndarray, anomaly_label: Any = None, normal_label: Any = None) -> Labels:
        """What the `codes` mean. Each of the others is a label or a list of them, where the user gave any."""
        found = sorted(self._codes)
        anomalies, normals = _meanings(found, _given(anomaly_label, found), _given(normal_label, found))
        meaning = [1 if name in anomalies else 0 if name in normals else np.nan for name in self._codes]
        truth = np.array(meaning, np.float64)[codes]
        unasked = not _given(anomaly_label, found) and not _given(normal_label, found)
        if unasked and 0 < np.sum(truth == 0) < np.sum(truth == 1):
            warnings.warn(
                f"most labels are {shown(anomalies)}, which was taken to mark an anomaly. "
                f"Confirm or change that with {_FLAGS}",
                DataWarning,
                stacklevel=4,
            )
        return Labels(truth, anomalies, normals)


def read_labels(labels: Any, rows: int, anomaly_label: Any = None, normal_label: Any = None) -> Labels:
    """The labels in a list, an array or a Series, one for each of `rows` rows."""
    values = np.asarray(labels.get() if on_device(labels) else labels)
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(f"labels must have shape ({rows},), one for each row; got {values.shape}")
    vocabulary = Vocabulary()
    if values.dtype == object:
        values = np.array([spelling(value) for value in values.ravel()])
    distinct, places = np.unique(values.ravel(), return_inverse=True)
    return vocabulary.decoded(vocabulary.codes(distinct)[places], anomaly_label, normal_label)


def shown(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(map(repr, names[:most])) + (", ..." if len(names) > most else "")


def _given(labels: Any, found: list[str]) -> list[str]:
    listed = [] if labels is None else [labels] if np.ndim(labels) == 0 else labels
    truths = {"true": "1", "false": "0", "1": "true", "0": "false"}
    names = [spelling(label) for label in listed]
    names = [name if name in found else truths.get(name, name) for name in names]
    if absent := [label for label, name in zip(listed, names, strict=True) if name not in found]:
        raise InputError(f"no row has the label {str(absent[0])!r}; the labels are {shown(found)}")
    return names


def _meanings(found: list[str], anomalies: list[str], normals: list[str]) -> tuple[list[str], list[str]]:
    """The labels of anomalies and of normal rows. Any that is in neither list means unlabelled."""
    if both := set(anomalies) & set(normals):
        raise InputError(f"the label {min(both)!r} can't mark both anomalies and normal rows")
    if anomalies and normals:
        return anomalies, normals
    rest = [name for name in found if name not in _BLANK and name not in anomalies + normals]
    if {"-1", "0", "1"} <= set(found):
        raise InputError(
            "the labels are -1, 0 and 1, one of which may mean unknown: "
            "give both --anomaly-label and --normal-label (anomaly_label and normal_label in Python)"
        )
    if anomalies or normals:
        return anomalies or rest, normals or rest
    if "-1" in rest and set(rest) <= {"-1", "0", "1"}:
        raise InputError(
            f"the labels are {shown(rest)}. To scikit-learn -1 is the anomaly, and elsewhere it is the "
            f"normal or unlabelled row: say which value marks an anomaly with {_FLAGS}"
        )
    if set(rest) - _ANOMALY - _NORMAL:
        raise InputError(
            f"the labels are {shown(rest)}: say which mark anomalies with {_FLAGS}, "
            "or which mark normal rows with --normal-label"
        )
    return [name for name in rest if name in _ANOMALY], [name for name in rest if name in _NORMAL]
