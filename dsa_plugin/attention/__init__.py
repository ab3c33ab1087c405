"""Sparse MLA: each query row attends to its own picks from the cache."""
