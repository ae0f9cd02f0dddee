"""Finds a checkpoint and reads its metadata. The front uses this too, so it imports no torch."""
