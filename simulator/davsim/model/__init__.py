"""dtypes, formats, descriptors, layouts, the SoC table and GM. Nothing here does I/O."""

from .arith import Array, Bytes, Shape, align, ceil_div, row_major, swap_last
from .codecs import codes_at, decode, encode, pack, to_numpy, unpack, value_table, widen
from .descriptor import MAX_RANK, Descriptor, parse_shape, whole_number
from .dtypes import DType
from .errors import (
    DavsimError,
    Fault,
    InputError,
    NotModelled,
    QuirkWarning,
    Refused,
    listed,
    unknown,
)
from .finding import Finding
from .formats import FRACTAL_ROWS, Format, nz_storage_shape
from .layout import Axis, Layout, c0_axis_of, fractal_width
from .memory import NEVER_WRITTEN, Allocation, GlobalMemory
from .names import item_name, name_key, natural_key, respell, split_item, tensor_named
from .ranges import Ranges, Run
from .soc import DEFAULT_SOC, SOCS, NpuArch, Soc
from .threads import map_blocks, thread_count
from .transpose import transpose

__all__ = [
    "DEFAULT_SOC",
    "FRACTAL_ROWS",
    "MAX_RANK",
    "NEVER_WRITTEN",
    "SOCS",
    "Allocation",
    "Array",
    "Axis",
    "Bytes",
    "DType",
    "DavsimError",
    "Descriptor",
    "Fault",
    "Finding",
    "Format",
    "GlobalMemory",
    "InputError",
    "Layout",
    "NotModelled",
    "NpuArch",
    "QuirkWarning",
    "Ranges",
    "Refused",
    "Run",
    "Shape",
    "Soc",
    "align",
    "c0_axis_of",
    "ceil_div",
    "codes_at",
    "decode",
    "encode",
    "fractal_width",
    "item_name",
    "listed",
    "map_blocks",
    "name_key",
    "natural_key",
    "nz_storage_shape",
    "pack",
    "parse_shape",
    "respell",
    "row_major",
    "split_item",
    "swap_last",
    "tensor_named",
    "thread_count",
    "to_numpy",
    "transpose",
    "unknown",
    "unpack",
    "value_table",
    "whole_number",
    "widen",
]
