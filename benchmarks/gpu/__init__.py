"""What only a GPU can measure, and the report that gathers it."""
