"""Case files, and one small reader per file type."""

from .calls import (
    DumpedCall,
    DumpTree,
    Unreadable,
    calls_in,
    files_under,
    group_by_call,
    read_tree,
    try_open,
)
from .cann.encoding import Payload, write_dump
from .cann.names import dump_file_name
from .cann.statistics import write_statistics
from .case import Case, TensorSpec, parse_case, read_cases
from .kit import KitFolder, SavedCall
from .readers import open_file, open_tensor, split_spec
from .record import TENSOR_ROLES, Digest, Origin, StoredTensor, TensorFile
from .source import file_within
from .storage import holds_view, storage_for
from .text import read_text

__all__ = [
    "TENSOR_ROLES",
    "Case",
    "Digest",
    "DumpTree",
    "DumpedCall",
    "KitFolder",
    "Origin",
    "Payload",
    "SavedCall",
    "StoredTensor",
    "TensorFile",
    "TensorSpec",
    "Unreadable",
    "calls_in",
    "dump_file_name",
    "file_within",
    "files_under",
    "group_by_call",
    "holds_view",
    "open_file",
    "open_tensor",
    "parse_case",
    "read_cases",
    "read_text",
    "read_tree",
    "split_spec",
    "storage_for",
    "try_open",
    "write_dump",
    "write_statistics",
]
