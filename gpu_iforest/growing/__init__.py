"""What the kinds of forest share: one level-by-level grower, sampling, statistics and the envelope.

All of it is NumPy, across every tree at once, so that a fit compiles nothing.
"""
