"""What the commands and `Monitor` do. Each task has a folder or a file, and reads through `pipeline`."""
