"""Finding the line of code that made a NaN."""
