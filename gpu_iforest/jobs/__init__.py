"""File-to-file fitting and scoring, in bounded memory.

    fit_files(["healthy/"], "model.npz", Settings(random_state=0))
    summary = score_files("model.npz", ["tonight.csv"], ScoreOptions(output="scores.csv"))

Fitting streams rows through `sampling`. Scoring sends each batch from a `BatchScorer` to `shaping`, which
writes it, and to a `health`, which counts it; `score_input` does that for one open input.
"""

from gpu_iforest.jobs.fit.run import fit_files
from gpu_iforest.jobs.inputs import Monitor
from gpu_iforest.jobs.score.cluster import Cluster
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.score.run import detect_files, score_files
from gpu_iforest.jobs.score.summary import Summary

__all__ = [
    "Cluster",
    "Monitor",
    "ScoreOptions",
    "Summary",
    "detect_files",
    "fit_files",
    "score_files",
]
