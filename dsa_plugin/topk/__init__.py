"""Exact top-k: ties go to the lower position, NaN ranks last, and picks ascend by position."""
