"""What runs on the host beside the training: the clock, the run log and its writers."""
