"""A `TestCase` whose comparisons take tensors, arrays, numbers, and containers of them."""

import unittest
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from davsim import Array

_ARRAYS = (torch.Tensor, np.ndarray, np.generic)
_HALVES = ("float16", "bfloat16")


def run_tests() -> None:
    """Run the tests of the main module."""
    unittest.main()


def _values(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu()
    if tensor.dtype == torch.float4_e2m1fn_x2:
        return tensor.view(torch.uint8).numpy()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)


def _dtype_name(value: Any) -> str:
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
        msg: str | None = None,
    ) -> None:
        """Fail unless x and y agree within `prec`. Text in its place is the failure's message."""
        note = msg or (prec if isinstance(prec, str) else message)
        limit = self.precision if prec is None or isinstance(prec, str) else prec
        for left, right in self._numeric_pairs(x, y, note):
            if self.exact_dtype if exact_dtype is None else exact_dtype:
                self._require_one_dtype(left, right, note)
            self._require_close(left, right, note, absolute=limit, relative=0)

    def assertNotEqual(self, x: Any, y: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        try:
            self.assertEqual(x, y, *args, **kwargs)
        except self.failureException:
            return
        self.fail(f"{x!r} == {y!r}")

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fail unless x and y agree within `prec`, absolute or relative; `prec16` if 16-bit."""
        for left, right in self._numeric_pairs(x, y, message):
            names = {_dtype_name(left), _dtype_name(right)}
            # NumPy has no bfloat16, so tests hold it against float32.
            if not auto_trans_dtype and names != {"bfloat16", "float32"}:
                self._require_one_dtype(left, right, message)
            limit = max(prec, prec16) if names.intersection(_HALVES) else prec
            exact = not any("float" in name or "complex" in name or not name for name in names)
            limit = 0 if exact else limit
            self._require_close(left, right, message, absolute=limit, relative=limit)

    def _numeric_pairs(self, x: Any, y: Any, note: str | None) -> Iterator[tuple[Any, Any]]:
        """Walk two containers together. What is not numeric must be plainly equal."""
        pair = (x, y)
        if any(isinstance(each, _ARRAYS) for each in pair) or all(
            isinstance(each, Number) for each in pair
        ):
            yield x, y
        elif all(isinstance(each, Mapping) for each in pair):
            super().assertEqual(set(x), set(y), note or None)
            for key in x:
                yield from self._numeric_pairs(x[key], y[key], note)
        elif all(map(_is_sequence, pair)):
            super().assertEqual(len(x), len(y), note or f"{x!r:.200} and {y!r:.200}")
            for left, right in zip(x, y, strict=True):
                yield from self._numeric_pairs(left, right, note)
        else:
            super().assertEqual(x, y, note or None)

    def _fail(self, problem: str, note: str | None) -> None:
        self.fail(f"{problem} : {note}" if note else problem)

    def _require_one_dtype(self, x: Any, y: Any, note: str | None) -> None:
        left, right = _dtype_name(x), _dtype_name(y)
        if left and right and left != right:
            self._fail(f"the dtypes differ: {left} != {right}", note)

    def _require_close(
        self, x: Any, y: Any, note: str | None, absolute: float, relative: float
    ) -> None:
        left, right = _values(x), _values(y)
        if isinstance(x, Number) or isinstance(y, Number):
            left, right = left.squeeze(), right.squeeze()
        if left.shape != right.shape:
            self._fail(f"the shapes differ: {list(left.shape)} != {list(right.shape)}", note)
        same = np.asarray(left == right)
        kinds = {left.dtype.kind, right.dtype.kind}
        # Whole numbers past 2**53 can be equal as floats, so they meet only a wide tolerance.
        if kinds <= set("biufc") and (kinds & set("fc") or absolute >= 1):
            wide = np.result_type(left, right, np.float64)
            a, b = left.astype(wide), right.astype(wide)
            with np.errstate(all="ignore"):
                gap, limit = abs(a - b), np.maximum(absolute, relative * np.maximum(abs(a), abs(b)))
                same |= (np.isfinite(gap) & (gap <= limit)) | (np.isnan(a) & np.isnan(b))
        if not same.all():
            first = tuple(np.argwhere(~same)[0].tolist())
            where = f" at {list(first)}; {np.count_nonzero(~same)} of {same.size} differ"
            self._fail(f"{left[first]} != {right[first]}{where if first else ''}", note)
