"""Scoring files and frames. `run` has the stages in order."""
