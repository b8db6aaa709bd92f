"""aclnnInplaceCopy: the public way to ViewCopy."""

from .op import INPLACE_COPY, inplace_copy

__all__ = ["INPLACE_COPY", "inplace_copy"]
