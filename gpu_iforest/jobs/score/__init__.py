"""Scoring files. `run` starts a job, `job` runs its tasks, and `stages` follows one input's rows."""
