"""Readers of text: delimited files, live feeds, JSON Lines, and workbooks by way of CSV."""
