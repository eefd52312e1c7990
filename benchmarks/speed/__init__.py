"""How quick the forests and the jobs are, beside peers that are timed in the same run."""
