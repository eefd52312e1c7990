"""From a column of cells to numbers, times and NumPy arrays."""
