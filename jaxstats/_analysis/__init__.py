"""Reading logs, ours and others, and explaining them."""
