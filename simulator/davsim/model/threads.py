"""Large array work on all cores. NumPy and hashlib release the GIL, so threads are enough."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import get_ident
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_WORTH_A_THREAD_BYTES = 4 << 20
_MOST_THREADS = 8  # A few threads saturate the memory bus.
_at_work: set[int] = set()
"""The threads that are working on blocks. Each keeps a core busy."""


def thread_count() -> int:
    """The cores that this process may use, or `DAVSIM_THREADS`."""
    wanted = os.environ.get("DAVSIM_THREADS", "")
    if wanted.isdecimal():
        return max(1, int(wanted))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def map_blocks(
    work: Callable[[_Item], _Result], blocks: Sequence[_Item], nbytes: int
) -> list[_Result]:
    """Call `work` on each block, and return the results in order.

    When `nbytes` in all makes that pay, the blocks are shared among the cores that are still free.
    """
    if nbytes < _WORTH_A_THREAD_BYTES:
        return [work(block) for block in blocks]
    free = thread_count() - len(_at_work - {get_ident()})
    threads = max(1, min(free, len(blocks)))

    def share(thread: int) -> list[_Result]:
        low, high = (len(blocks) * edge // threads for edge in (thread, thread + 1))
        _at_work.add(get_ident())
        try:
            return [work(block) for block in blocks[low:high]]
        finally:
            _at_work.discard(get_ident())

    if threads == 1:
        return share(0)
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(share, range(1, threads))
        return [result for results in (share(0), *others) for result in results]
