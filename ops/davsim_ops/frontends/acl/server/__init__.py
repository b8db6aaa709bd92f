"""The child process that serves a C program's calls. The shim starts it through `serve`."""

from .channel import serve

__all__ = ["serve"]
