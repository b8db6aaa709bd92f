"""aclnnNpuFormatCast, between ND and the NZ formats, and its CalculateSizeAndFormat."""

from .op import NPU_FORMAT_CAST, npu_format_cast
from .sizing import SizeAndFormat, calculate_size_and_format

__all__ = ["NPU_FORMAT_CAST", "SizeAndFormat", "calculate_size_and_format", "npu_format_cast"]
