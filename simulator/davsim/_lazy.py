"""Exports that load on first use, so that a program pays only for the layers that it needs."""

import sys
from collections.abc import Callable
from importlib import import_module


def lazy_exports(package: str, *submodules: str) -> Callable[[str], object]:
    """A module `__getattr__` that finds each name of `__all__` in the first submodule with it."""

    def find(name: str) -> object:
        exporter = sys.modules[package]
        if name in exporter.__all__:
            for submodule in submodules:
                module = import_module(f"{package}.{submodule}")
                if hasattr(module, name):
                    setattr(exporter, name, getattr(module, name))
                    return getattr(module, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
