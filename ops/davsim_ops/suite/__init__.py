"""`davsim suite`: a small case file that would expose a wrong kernel, derived from the registry."""

from .job import Suite, write_suite

__all__ = ["Suite", "write_suite"]
