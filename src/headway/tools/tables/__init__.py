"""Readers for text, CSV, JSON Lines and Parquet files."""
