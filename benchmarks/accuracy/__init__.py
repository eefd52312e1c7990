"""How well the forests find anomalies. No figure here depends on the hardware."""
