"""Case files, and one small reader per file type."""

from .record import StoredTensor, TensorFile

__all__ = ["StoredTensor", "TensorFile"]
