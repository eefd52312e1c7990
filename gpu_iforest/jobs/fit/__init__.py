"""Fitting a model to files. `run` has the stages in order."""
