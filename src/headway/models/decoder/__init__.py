"""Generating text with the Llama family."""
