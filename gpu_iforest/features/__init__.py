"""Columns that are not watched as they are read: a status's states, and a meter's steps."""
