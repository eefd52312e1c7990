"""Columns that are not watched as they are read: a status's states, a meter's steps, and context."""
