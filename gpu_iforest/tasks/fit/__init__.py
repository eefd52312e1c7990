"""Fitting a model to files and frames. `training` has the stages in order."""
