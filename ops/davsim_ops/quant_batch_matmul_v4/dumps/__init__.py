"""Rebuilds a matmul call from its operator dump. `rebuild.py` is the entry."""
