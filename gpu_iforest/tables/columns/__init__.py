"""What each column of a table is: a sensor, the clock, a label, or none of them."""
