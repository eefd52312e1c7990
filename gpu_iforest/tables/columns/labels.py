"""From labels as people write them to "is this row an anomaly?". Where that is in doubt, the user says."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import codes
from gpu_iforest.tables.reader import warn

if TYPE_CHECKING:
    from gpu_iforest.tables import Batch, ReadOptions

MAX_LABELS = 1000  # distinct values; a column with more holds something else

_ANOMALY = {"1", "true", "t", "yes", "y", "anomaly", "anomalous", "abnormal", "outlier"}
_ANOMALY |= {"fault", "faulty", "failure", "failed", "fail", "bad", "broken"}
_NORMAL = {"0", "false", "f", "no", "n", "normal", "nominal", "inlier", "ok", "healthy", "good", "pass"}
_BLANK = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?", "-"}
_BLANK |= {"unknown", "unlabelled", "unlabeled"}
_SAME = {"true": "1", "false": "0", "1": "true", "0": "false"}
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


class LabelReader:
    """Reads labels batch by batch. A label means the same in every batch, or reading it is an error.

    `anomaly_label` and `normal_label` are each a label or a list of them, where the user gave any.
    `counts` is how many rows of each kind have been read.
    """

    def __init__(self, anomaly_label: Any = None, normal_label: Any = None) -> None:
        given = anomaly_label, normal_label
        self._given = [[] if each is None else list(each) if np.ndim(each) else [each] for each in given]
        self._marks = [_spellings(given) for given in self._given]
        if both := self._marks[0] & self._marks[1]:
            raise InputError(f"the label {min(both)!r} can't mark both anomalies and normal rows")
        self._found: set[str] = set()
        self.counts = {"anomalies": 0, "normal": 0}

    @staticmethod
    def of(options: "ReadOptions") -> "LabelReader":
        if not options.label and (options.steer or options.anomaly_label or options.normal_label):
            raise InputError("--steer, --anomaly-label and --normal-label need the column: give --label")
        return LabelReader(options.anomaly_label, options.normal_label)

    def truth(self, places: np.ndarray, distinct: Any) -> np.ndarray:
        """`Labels.truth` for rows whose labels are `distinct[places]`."""
        names = [spelling(label) for label in distinct[: MAX_LABELS + 1]]
        self._found.update(names)
        if max(len(self._found), len(distinct)) > MAX_LABELS:
            raise InputError(f"the labels have over {MAX_LABELS:,} distinct values; is it the right column?")
        anomalies, normals = self._meanings()
        meanings = dict.fromkeys(anomalies, 1.0) | dict.fromkeys(normals, 0.0)
        truth = np.array([meanings.get(name, np.nan) for name in names])[places]
        self.counts["anomalies"] += int(np.count_nonzero(truth == 1))
        self.counts["normal"] += int(np.count_nonzero(truth == 0))
        return truth

    def read(self, batch: "Batch") -> np.ndarray:
        """`Labels.truth` for a batch. Without --label, every row is unlabelled."""
        if (column := batch.source.label) is None:
            return np.full(len(batch), np.nan)
        try:
            return self.truth(*codes(batch.table[column]))
        except InputError as error:
            raise InputError(f"{batch.source.name}: in column {column!r}, {error}") from None

    def finish(self) -> tuple[list[str], list[str]]:
        """The labels of anomalies and of normal rows, after the checks that need every row."""
        for label in (*self._given[0], *self._given[1]):
            if not _spellings([label]) & self._found:
                found = shown(sorted(self._found))
                raise InputError(f"no row has the label {str(label)!r}; the labels are {found}")
        anomalies, normals = self._meanings()
        if not any(self._marks) and 0 < self.counts["normal"] < self.counts["anomalies"]:
            most = f"most labels are {shown(anomalies)}, which was taken to mark an anomaly"
            warn(f"{most}. Confirm or change that with {_FLAGS}")
        return anomalies, normals

    def _meanings(self) -> tuple[list[str], list[str]]:
        """The labels so far of anomalies and of normal rows. Any that is in neither list means unlabelled."""
        anomalies, normals = (sorted(self._found & marks) for marks in self._marks)
        if all(self._marks):
            return anomalies, normals
        if {"-1", "0", "1"} <= self._found:
            raise InputError(
                "the labels are -1, 0 and 1, one of which may mean unknown: "
                "give both --anomaly-label and --normal-label (anomaly_label and normal_label in Python)"
            )
        rest = sorted(self._found.difference(_BLANK, anomalies, normals))
        if any(self._marks):
            return (anomalies, rest) if self._marks[0] else (rest, normals)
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


def read_labels(labels: Any, rows: int, anomaly_label: Any = None, normal_label: Any = None) -> Labels:
    """The labels in a list, an array or a Series, one for each of `rows` rows."""
    values = np.asarray(labels)
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(f"labels must have shape ({rows},), one for each row; got {values.shape}")
    if values.dtype == object:
        values = np.array([spelling(value) for value in values.ravel()])
    distinct, places = np.unique(values.ravel(), return_inverse=True)
    reader = LabelReader(anomaly_label, normal_label)
    return Labels(reader.truth(places, distinct), *reader.finish())


def shown(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(map(repr, names[:most])) + (", ..." if len(names) > most else "")


def _spellings(labels: list[Any]) -> set[str]:
    names = {spelling(label) for label in labels}
    return names | {_SAME[name] for name in names & _SAME.keys()}
