"""Metrics, traces, the request log, usage, and the dashboard's figures."""
