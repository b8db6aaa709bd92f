"""Tests whether a differing output is right for a call with a sliced tensor.

An L2 file has a whole storage, so the sizes of a slice can fit another call by chance.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from davsim import Array, Bytes, Doubt, ErrorBound, Evidence, Kernel, Op, Shape, encode, unpack
from davsim_ops.quant.outputs import NEAR
from davsim_ops.quant.views import divisors, element_count, view_advice
from davsim_ops.quant.weights import values_of

from ..arguments import GROUP_SIZE, OFFSET, SCALE, X, Y
from .readings import Reader, Reading

_SAMPLE_COLUMNS = 8


def slice_doubt(op: Op, evidence: Evidence, reading: Reading) -> Doubt:
    """Leave the verdict open if the output is that of a call with one tensor sliced."""

    def explanation(expected: Bytes, actual: Bytes) -> bool:
        a = reading.arguments
        wanted, found = (values_of(unpack(each, a.half), a.half) for each in (expected, actual))
        if _near(found, wanted).all():
            return False
        for views in _sliced_views(reading):
            given = {key: ",".join(map(str, sizes)) for key, sizes in views.items()}
            others = Reader(op, replace(evidence, given={**given, **evidence.given})).readings()
            if any(_explains(op, evidence, other, wanted, found) for other in others):
                return True
        return False

    reason = (
        f"the output is that of a call in which x, y or {SCALE} is a slice of its storage; "
        f'{view_advice(X, Y, SCALE)}, or set "dump_level" to "all"'
    )
    return Doubt(reason, explanation=explanation)


def _sliced_views(reading: Reading) -> Iterator[dict[str, Shape]]:
    """Yield the views of some usual slices, as the flags that would give them."""
    a = reading.arguments
    x, y, scales = (element_count(reading.passed[name]) for name in (X, Y, SCALE))
    for n in divisors(a.k * a.n):  # Some rows of x or of y, beside the whole of the other.
        k = a.k * a.n // n
        if n != a.n and x % k == y % n == 0:
            m = min(x // k, y // n)
            yield {"x.shape": (m, k), "y.shape": (m, n)}
    rows = scales // a.n
    views: list[tuple[Shape, Shape | None]] = [((1, 1), None), ((a.n,), (rows,))]
    views += [((part, a.n), None) for part in divisors(rows)[:-1]]
    names = [name for name in (SCALE, OFFSET) if name in a.given]
    for shape, strides in views:
        flags = {f"{name}.shape": shape for name in names}
        if strides:
            flags |= {f"{name}.strides": strides for name in names}
        yield flags


def _explains(op: Op, evidence: Evidence, other: Reading, wanted: Array, found: Array) -> bool:
    """Whether the output fits a call with a slice, in places where it does not fit ours."""
    a = other.arguments
    is_sliced = any(a[name].numel < a[name].storage_numel for name in (X, Y, SCALE))
    bound = _error_bound(op, evidence, other) if is_sliced else None
    if bound is None:
        return False
    ours, seen = (each[: a.m * a.n].reshape(a.m, a.n) for each in (wanted, found))
    sample = np.unique(np.linspace(0, a.n - 1, _SAMPLE_COLUMNS, dtype=int))
    with np.errstate(all="ignore"):
        for columns in (sample, np.arange(a.n)):
            exact, slack = bound.estimate(columns)
            values, slack = values_of(encode(exact, a.half), a.half), np.nan_to_num(slack)
            if not _near(seen[:, columns], values, slack).all():
                return False
        return bool(np.count_nonzero(~_near(seen, ours, slack)) > 1)


def _near(found: Array, values: Array, slack: Array | float = 0) -> Array:
    with np.errstate(all="ignore"):
        is_near = np.abs(found - values) <= NEAR * np.abs(found) + slack
    both_finite = np.isfinite(found) & np.isfinite(values)
    same = (found == values) | (np.isnan(found) & np.isnan(values))
    return np.asarray(same | (is_near & both_finite))


def _error_bound(op: Op, evidence: Evidence, reading: Reading) -> ErrorBound | None:
    """The matmul's bound, which gives a few columns at a fraction of the cost of a run."""
    a = reading.arguments
    plan = op.prepare(op.bind(a.given, {GROUP_SIZE: a.group}), evidence.soc)
    if not plan.runs:
        return None
    data = {name: each.payload() for name, each in reading.passed.items() if name != Y}

    def inputs_of(kernel: Kernel) -> list[Bytes]:
        return [data[each.tensor][each.start : each.stop] for each in kernel.inputs]

    *gathers, matmul = plan.launches
    for gather in gathers:
        data[gather.output.tensor] = np.empty(gather.output.size, np.uint8)
        gather.run(inputs_of(gather), data[gather.output.tensor])
    return matmul.error_bound(inputs_of(matmul))
