"""Fitting each method again and again, to see how much of its answer is luck."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from gpu_iforest.arrays import empty_rows
from gpu_iforest.detectors import METHODS, Detector, Settings, fit
from gpu_iforest.detectors.detector import require_count
from gpu_iforest.errors import InputError
from gpu_iforest.review.metrics import Goals, measure
from gpu_iforest.tables.columns.labels import Labels
from gpu_iforest.wording import aligned

DEFAULT_METHODS = ("robust", "extended", "standard")
FEWEST_ROWS = 20
METRICS = ("roc_auc", "average_precision", "precision_at_k", "false_alarm_rate", "miss_rate")
LABEL_FACTS = ("anomalies", "normal", "unlabelled", "anomaly_labels", "normal_labels")


@dataclass(frozen=True)
class Trials:
    """What to compare: each of `methods` with each of `max_samples`, over `runs` seeds from `seed` up."""

    methods: Sequence[str] = DEFAULT_METHODS
    max_samples: Sequence[int | float | str] = ("auto",)
    n_estimators: int = 100
    runs: int = 5
    k: int | None = None
    seed: int = 0
    backend: str = "auto"

    def __post_init__(self) -> None:
        require_count("runs", self.runs, 2)
        Goals(self.k)
        if not self.methods or set(self.methods) - METHODS.keys():
            raise InputError(f"methods must be among {', '.join(METHODS)}; got {list(self.methods)}")


@dataclass(frozen=True)
class Spread:
    """A figure's mean and standard deviation over the seeds."""

    mean: float
    std: float

    @staticmethod
    def of(values: Sequence[float]) -> "Spread":
        return Spread(float(np.mean(values)), float(np.std(values, ddof=1)))

    def __str__(self) -> str:
        return f"{100 * self.mean:.1f} ({100 * self.std:.1f})"


@dataclass(frozen=True)
class Standing:
    """One method's results.

    seed_overlap       the mean share of their top k rows that two seeds have in common
    reference_overlap  the same, where each is also fitted to its own random half of the rows
    in_every_run       how many rows are in the top k of all those fits
    metrics            by the names in METRICS; empty without labels
    """

    method: str
    max_samples: int
    seed_overlap: float
    reference_overlap: float
    in_every_run: int
    flagged_share: Spread
    metrics: dict[str, Spread]


@dataclass(frozen=True)
class Comparison:
    """`rows` were compared, of `input_rows`. `labels` says how they were read, where there are any."""

    input_rows: int
    rows: int
    unscored: int
    k: int
    runs: int
    labels: dict[str, Any] | None
    methods: list[Standing]

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return asdict(self)

    def lines(self) -> list[str]:
        part = f"an even sample of {self.rows:,} of " if self.rows < self.input_rows else ""
        lines = [
            f"Top {self.k:,} of {part}{self.input_rows:,} rows ({self.unscored:,} without a score), "
            f"over {self.runs} seeds and {self.runs} reference samples."
        ]
        head = ["method", "samples", "same top, seeds", "same top, references", "in every top", "flagged %"]
        shown = [
            [f"{one.seed_overlap:.0%}", f"{one.reference_overlap:.0%}", one.in_every_run, one.flagged_share]
            for one in self.methods
        ]
        lines += self._table(head, shown)
        if self.labels is not None:
            head[2:] = ["ROC-AUC", "avg precision", "top precision", "false alarms", "misses"]
            lines += ["", self.labels["summary"], "Percent: the mean over seeds (standard deviation)."]
            lines += self._table(head, [list(one.metrics.values()) for one in self.methods])
        return lines

    def _table(self, head: list[str], shown: Sequence[Sequence[object]]) -> list[str]:
        pairs = zip(self.methods, shown, strict=True)
        cells = [[one.method, *map(str, [one.max_samples, *row])] for one, row in pairs]
        return aligned([head, *cells], "<" * len(head))

    def __str__(self) -> str:
        return "\n".join(self.lines())


def compare_rows(
    rows: Any, labels: Labels | None, trials: Trials, names: Sequence[str] | None = None
) -> Comparison:
    """Compare methods on (rows, features), dense or CSR. Labels judge the fits, and never enter them."""
    count, usable = rows.shape[0], np.flatnonzero(~empty_rows(rows))
    if len(usable) < FEWEST_ROWS:
        raise InputError(f"comparing needs at least {FEWEST_ROWS} rows with a reading; got {len(usable)}")
    k = int(trials.k or np.clip(len(usable) // 100, 5, 100))
    if k >= len(usable):
        raise InputError(f"k must be less than the {len(usable):,} rows with a reading; got {k:,}")
    contest = _Contest(rows, usable, labels, trials, k, names)
    entrants = itertools.product(dict.fromkeys(trials.methods), dict.fromkeys(trials.max_samples))
    standings = [contest.standing(*entrant) for entrant in entrants]
    return Comparison(count, count, count - len(usable), k, trials.runs, contest.counts, standings)


@dataclass
class _Contest:
    rows: Any
    usable: np.ndarray
    labels: Labels | None
    trials: Trials
    k: int
    names: Sequence[str] | None
    counts: dict[str, Any] | None = None

    def standing(self, method: str, max_samples: int | float | str) -> Standing:
        trials, count = self.trials, len(self.usable)
        settings = Settings(method, trials.n_estimators, max_samples)
        if max_samples != "auto":
            settings = replace(settings, max_samples=settings.samples(count))
        halved = settings.max_samples if max_samples == "auto" else min(int(settings.max_samples), count // 2)
        by_seed, by_reference, flagged, found = [], [], [], []
        for seed in range(trials.seed, trials.seed + trials.runs):
            scores, detector = self._run(self.rows, replace(settings, random_state=seed))
            by_seed.append(self._top(scores, seed))
            flagged.append(np.sum(alerts := scores > detector.threshold) / count)
            if self.labels is not None:
                judged = measure(scores, alerts, self.labels, detector.threshold, Goals(self.k))
                found.append(vars(judged) | vars(judged.at_threshold))
                self.counts = {name: found[-1][name] for name in LABEL_FACTS}
                self.counts["summary"] = " ".join(judged.row_lines())

            other = replace(settings, max_samples=halved, random_state=(seed := seed + trials.runs))
            by_reference.append(self._top(self._run(self._half(method, seed), other)[0], seed))
        figures = {name: Spread.of([each[name] for each in found]) for name in METRICS if found}
        always = len(set.intersection(*by_seed, *by_reference))
        overlaps = self._overlap(by_seed), self._overlap(by_reference)
        return Standing(method, detector.forest.samples, *overlaps, always, Spread.of(flagged), figures)

    def _half(self, method: str, seed: int) -> Any:
        """A random half of the rows; for a method that needs them consecutive, a random stretch."""
        rng, count = np.random.default_rng(seed), self.rows.shape[0]
        if METHODS[method].consecutive:
            start = int(rng.integers(count // 2 + 1))
            return self.rows[start : start + count // 2]
        return self.rows[np.sort(rng.choice(self.usable, len(self.usable) // 2, replace=False))]

    def _run(self, reference: Any, settings: Settings) -> tuple[np.ndarray, Detector]:
        detector = fit(reference, settings, names=self.names, backend=self.trials.backend)
        return detector.evaluate(self.rows, "score", self.trials.backend), detector

    def _top(self, scores: np.ndarray, seed: int) -> set[int]:
        """Ties are broken by lot: broken by row order, they would pass for agreement."""
        order = np.random.default_rng(seed).permutation(self.usable)
        return set(order[np.argpartition(-scores[order], self.k)[: self.k]].tolist())

    def _overlap(self, tops: list[set[int]]) -> float:
        return float(np.mean([len(one & other) for one, other in itertools.combinations(tops, 2)])) / self.k
