"""Readers for traces: request logs from Headway and from other systems."""
