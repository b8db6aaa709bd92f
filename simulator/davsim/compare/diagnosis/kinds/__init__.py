"""The fault kinds. Importing a module registers its kinds, and ties are listed in that order."""

from importlib import import_module

for _module in ("packing", "layout", "views", "pitch", "position", "values", "coverage"):
    import_module(f"{__name__}.{_module}")
