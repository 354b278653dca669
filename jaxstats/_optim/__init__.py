"""The optax transformations, and the functions that read their state."""
