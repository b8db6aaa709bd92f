"""Comparisons for a test of your own, on tensors, arrays, bytes or paths."""

import os
from collections.abc import Iterable
from typing import Any

from davsim.crosscheck.expected import Description
from davsim.crosscheck.rebuilt import Options
from davsim.files.arrays.raw import View
from davsim.jobs.compare import Comparison, compare_files
from davsim.report import comparison_lines

from .in_memory import compare_in_memory

__all__ = ["assert_matches", "compare"]


def compare(
    expected: object,
    actual: object,
    *,
    dtype: str | None = None,
    shape: Iterable[int] | str | None = None,
    format: str | None = None,
    c0_axis: int | None = None,
    strides: Iterable[int] | str | None = None,
    offset: int = 0,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> Comparison:
    """Compare two tensors bit for bit, and name the fault behind a mismatch.

    Each side is a `Tensor`, a NumPy array, a torch tensor, bytes, or a path as `compare_files`
    takes it. `dtype`, `shape`, `format`, `c0_axis`, `strides` and `offset` describe an expected
    side that is only bytes. `rtol` and `atol` widen the error bound of a reference output in a
    trace. A float that has no such bound may be off by `atol + rtol * abs(expected)`.

    Returns a result that is true only if the sides were judged, and are equal or close. Raises
    `InputError` for a side that cannot be read.
    """
    said: dict[str, Any] = {"dtype": dtype, "shape": shape, "format": format, "c0_axis": c0_axis}
    if isinstance(expected, str | os.PathLike) and isinstance(actual, str | os.PathLike):
        paths = os.fspath(expected), os.fspath(actual)
        return compare_files(*paths, **said, strides=strides, offset=offset, rtol=rtol, atol=atol)
    options = Options(rtol=rtol, atol=atol, blind_spots=True)
    return compare_in_memory(expected, actual, Description(**said), View(strides, offset), options)


def assert_matches(expected: object, actual: object, **options: Any) -> None:
    """Raise an `AssertionError` with the diagnosis, unless `compare` finds the sides to match.

    It takes the arguments of `compare`. What could not be judged fails too, such as two empty
    arrays or a tensor that was never written.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    result = compare(expected, actual, **options)
    if not result:
        raise AssertionError("\n".join(comparison_lines(result)))
