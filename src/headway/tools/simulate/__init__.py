"""Replaying a trace on a virtual clock."""
