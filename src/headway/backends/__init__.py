"""Where work is queued and run."""
