"""Keeps a server with the plugin under hostile traffic, watches its resources, and compares samples with stock."""
