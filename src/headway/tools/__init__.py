"""Telling an operator what to batch and how: `bench`, `simulate` and `advise`."""
