"""Compares two whole sides, call by call."""
