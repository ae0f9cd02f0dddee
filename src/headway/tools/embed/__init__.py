"""Embedding a file of texts."""
