"""Seeing where the time goes: metrics, traces, the request log, usage and the dashboard."""
