"""Case files, and one small reader per file type."""

from .readers import open_file, open_tensor, split_spec
from .record import Digest, StoredTensor, TensorFile
from .storage import holds_view, storage_for

__all__ = [
    "Digest",
    "StoredTensor",
    "TensorFile",
    "holds_view",
    "open_file",
    "open_tensor",
    "split_spec",
    "storage_for",
]
