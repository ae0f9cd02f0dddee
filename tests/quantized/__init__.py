"""Quantized checkpoints, against what the formats' own libraries write and read."""
