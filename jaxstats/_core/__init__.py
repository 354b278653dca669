"""Statistics, scaling, history and progress: pure JAX, with no optimizer and no I/O."""
