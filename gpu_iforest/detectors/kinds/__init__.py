"""The kinds of forest, a file each."""
