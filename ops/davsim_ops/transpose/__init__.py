"""Transpose and Pad on dense arrays. Their tilings, and so their cores, are not modelled."""

from .kernel import Pad, Transpose

__all__ = ["Pad", "Transpose"]
