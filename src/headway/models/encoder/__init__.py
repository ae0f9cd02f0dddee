"""Encoders: a transformer, then pooling or a scoring head."""
