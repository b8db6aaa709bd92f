"""Rebuilds the calls of a log, and compares the model's verdict with the log's own."""
