"""Readers and writers of the files that CANN leaves: dumps, cores and kernel objects."""
