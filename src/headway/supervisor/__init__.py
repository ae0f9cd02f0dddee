"""Runs several fronts on one port. No request passes through the supervisor."""
