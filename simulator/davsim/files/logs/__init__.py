"""Reads the calls in CANN's log, and in captured output, as a stream."""
