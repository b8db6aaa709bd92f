"""`l0op::Contiguous`: gathers a strided view into a dense tensor."""

from .kernel import VIEW_IN_BOUNDS, Dense, Gather

__all__ = ["VIEW_IN_BOUNDS", "Dense", "Gather"]
