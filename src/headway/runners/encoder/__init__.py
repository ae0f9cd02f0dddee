"""Encoders: a transformer, then pooling."""
