"""What 0.1.0 offered and stored, which every later release must still offer and open.

These tests use the public surface alone. A later release may add to what is pinned in `v0.1.0/`,
so those files are never edited or recorded again: if a test here fails, fix the product.
"""
