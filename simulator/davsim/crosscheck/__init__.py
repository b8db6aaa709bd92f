"""Calls against calls. Every path is the same: read, expect, pair, check, verdict."""
