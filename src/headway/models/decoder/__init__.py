"""Decoders: text generation over a paged KV cache."""
