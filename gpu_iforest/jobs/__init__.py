"""File-to-file fitting and scoring, in bounded memory.

    fit_files(["healthy/"], "model.npz", Settings(random_state=0))
    summary = score_files("model.npz", ["tonight.csv"], ScoreOptions(output="scores.csv"))

Each task has a folder or a file. `score.stages.score_input` shows what happens to a row.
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
