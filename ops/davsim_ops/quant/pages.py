"""Lets work in blocks reuse its memory. A fresh page costs more than most passes over it."""

import numpy as np

_LARGEST_BYTES = 31 << 20  # glibc takes no notice of an array of 32 MiB or more.


def keep_freed_pages(nbytes: int) -> None:
    """Make the allocator keep the pages of freed arrays of up to about this size.

    glibc does so once it has seen an array of the size freed: see M_MMAP_THRESHOLD in mallopt(3).
    The array is never written, so it takes no memory and does no harm under another allocator.
    """
    np.empty(min(nbytes, _LARGEST_BYTES), np.uint8)
