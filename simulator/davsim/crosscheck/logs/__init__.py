"""Rebuilds the calls of a log, and holds the model's verdict against the log's own."""
