"""Readers of the files that other debugging tools write."""
