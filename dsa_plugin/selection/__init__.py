"""Logits and top-k together."""
