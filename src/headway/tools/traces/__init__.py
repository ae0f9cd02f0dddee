"""Request logs, ours and others'."""
