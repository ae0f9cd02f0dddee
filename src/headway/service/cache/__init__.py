"""Answers that are kept, for the tenant that asked and nobody else."""
