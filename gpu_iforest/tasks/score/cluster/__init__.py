"""Scoring on a Dask cluster.

`pieces` cuts the inputs up and joins what `worker` makes of each. Those two need Dask, so they are imported
only once there is a cluster.
"""
