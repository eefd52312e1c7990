"""From files and frames to scored rows, for every command and for the estimators.

    Inputs -> Readings -> Preparer -> Scorer -> Scored

Rows come oldest first, in blocks. No result depends on where a block ends, or on more than a bounded past.
"""
