"""Readers of the files in which array libraries keep tensors."""
