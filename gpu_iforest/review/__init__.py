"""Making sense of scores: explanations and metrics. Each module is imported by its own name."""
