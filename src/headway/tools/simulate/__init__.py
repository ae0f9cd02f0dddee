"""Replays a trace on a virtual clock."""
