"""Finds which call or tensor of one side belongs to which of the other."""
