"""A matmul, from its dump. The contract fixes each layout, so only M, K and N have to be found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from davsim import (
    Bytes,
    CannotRebuild,
    Descriptor,
    Doubt,
    DType,
    Evidence,
    Rebuilt,
    Shape,
    StoredTensor,
    ceil_div,
    nz_storage_shape,
    unpack,
)
from davsim_ops.quant.operands import GROUP, HALVES
from davsim_ops.quant.views import (
    content_before,
    count,
    find_kernel,
    flags_for,
    given_shape,
    has_given_view,
    strided_views,
    view_of,
    view_read_by_kernel,
)
from davsim_ops.quant.weights import values_of

from .arguments import C0, CARRIED, operand_shapes, swapped
from .kernel import QuantMatmul
from .modes import E8M0, FP4, WORDS, in_family

Named = Mapping[str, StoredTensor]
"""The tensors of one level of a dump, L2 or L0, by parameter."""

_OLD_ORDER = "the L0 file has x2Scale before x1Scale, as davsim once exported them"


class Sizes(NamedTuple):
    m: int
    k: int
    n: int


class Settled(NamedTuple):
    """The kernel's own operands, and the sizes that they show."""

    tensors: Named
    sizes: Sizes
    assumption: str | None = None


def rebuild(evidence: Evidence, nz: bool) -> Rebuilt:
    """The call that a dump shows, through the entry WeightNz if `nz`, or else V5."""
    reader = _Reader(evidence, nz)
    kernels = list(reader.kernel_readings())
    if evidence.inputs:
        readings = reader.from_arguments(kernels)
    elif kernels:
        readings = [reader.from_kernel(each) for each in kernels]
    else:
        raise CannotRebuild(
            f"the L0 files of {QuantMatmul.name} must have its inputs and its output, in sizes "
            "that fit one M, K and N"
        )
    return replace(readings[0], alternatives=readings[1:])


@dataclass(frozen=True)
class _Reader:
    evidence: Evidence
    nz: bool

    def named(self, inputs: Sequence[StoredTensor], outputs: Sequence[StoredTensor]) -> Named:
        """Tell the operands apart by their dtypes, since a dump leaves the null ones out."""
        if len(inputs) < 4 or len(outputs) != 1:
            raise CannotRebuild(
                f"the dump lists {len(inputs)} inputs and {len(outputs)} outputs; only the A8W4 "
                "modes are modelled, and they have 4 or 5 inputs and 1 output"
            )
        x1, x2, *others = inputs
        dtypes = ", ".join(str(each.dtype) for each in inputs)
        unknown = CannotRebuild(f"only the A8W4 modes are modelled, and the inputs are {dtypes}")
        if not (x1.dtype and x2.dtype and in_family(x1.dtype, x2.dtype, self.nz)):
            raise unknown
        roles: dict[tuple[DType, ...], list[str]] = {HALVES: ["x2Scale"], WORDS: ["yScale"]}
        if any(each.dtype is E8M0 for each in others):
            roles = {(E8M0,): ["x1Scale", "x2Scale"], HALVES: ["bias"]}
        found = {"x1": x1, "x2": _as_fp4(x2)}
        for each in others:
            free = next((names for kinds, names in roles.items() if each.dtype in kinds), None)
            if not free:
                raise unknown
            found[free.pop(0)] = each
        if "x2Scale" not in found or not found.keys() & {"x1Scale", "yScale"}:
            raise unknown
        return found | {"out": outputs[0]}

    def shapes(self, tensors: Named, sizes: Sizes) -> dict[str, Shape]:
        every = operand_shapes(*sizes, nz=self.nz, mx="x1Scale" in tensors)
        return {name: every[name] for name in tensors}

    def misfits(self, tensors: Named, sizes: Sizes) -> list[str]:
        """The tensors whose storage has another size than their view."""
        shapes = self.shapes(tensors, sizes)
        if self.nz:
            shapes["x2"] = nz_storage_shape(shapes["x2"], C0)
        return [name for name, each in tensors.items() if count(each) != prod(shapes[name])]

    def kernel_readings(self) -> Iterator[Settled]:
        """The ways to read the kernel's L0 files in which all sizes fit. There are at most two."""
        place = find_kernel(self.evidence, QuantMatmul.name)
        if place is None:
            return
        _, inputs, outputs = self.evidence.kernels[place]
        try:
            tensors = self.named(inputs, outputs)
        except CannotRebuild:
            if self.evidence.inputs:
                return  # The checker holds the kernel against the call all the same.
            raise
        orders: list[tuple[Named, str | None]] = [(tensors, None)]
        if "x1Scale" in tensors:
            exchanged = {**tensors, "x1Scale": tensors["x2Scale"], "x2Scale": tensors["x1Scale"]}
            if "bias" not in tensors:
                orders.append((exchanged, _OLD_ORDER))
            elif tensors["bias"] is inputs[-1]:
                orders = [(exchanged, None)]
        for order, assumption in orders:
            x1, out = order["x1"].shape, order["out"].shape
            for sizes in (_sizes(order, x1, out), _sizes(order, None, None)):
                # WeightNz dumps the whole storage of yScale.
                if set(self.misfits(order, sizes)) <= {"yScale"}:
                    yield Settled(order, sizes, assumption)
                    break

    def from_kernel(self, kernel: Settled) -> Rebuilt:
        """The call that has the kernel's dense operands as its arguments."""
        shapes = self.shapes(kernel.tensors, kernel.sizes)
        views = {name: self.dense(kernel.tensors[name], name, shapes[name]) for name in shapes}
        filled = {name: each for name, each in kernel.tensors.items() if name != "out"}
        call = self.call(views, inputs=[], outputs=[])
        return replace(call, filled=filled, assumption=kernel.assumption)

    def dense(self, stored: StoredTensor, name: str, shape: Shape) -> Descriptor:
        """A kernel's operand. What the user gives is about the arguments, and not about this."""
        return view_of(replace(self.evidence, given={}), stored, name, shape)

    def call(
        self, views: dict[str, Descriptor], inputs: Sequence[str | None], outputs: Sequence[str]
    ) -> Rebuilt:
        if "yScale" in views:  # The dump does not show that it was INT64, which may have rows.
            flat = (views["yScale"].storage_numel,)
            views = views | {"yScale": views["yScale"].replace(storage_shape=flat)}
        k_major = self.nz and "x1Scale" not in views
        attrs = {
            "transposeX1": swapped(views["x1"]),
            "transposeX2": k_major == swapped(views["x2"]),
            "groupSize": GROUP,
        }
        return Rebuilt(tensors=views, attrs=attrs, inputs=inputs, outputs=outputs)

    def from_arguments(self, kernels: Sequence[Settled]) -> list[Rebuilt]:
        """The call of the L2 files. Only the kernel's files can show a slice or strides."""
        passed = self.named(self.evidence.inputs, self.evidence.outputs)
        alike = [each for each in kernels if each.tensors.keys() == passed.keys()]
        if not alike:
            return [self.without_kernel(passed)]
        kernel = max(alike, key=lambda each: _count_same_addresses(each.tensors, passed))
        shapes, views, filled = self.shapes(passed, kernel.sizes), {}, {}
        names = [name for name in passed if name != "out"]
        for name in names:
            read = kernel.tensors[name]
            if has_given_view(self.evidence, name) or (self.nz and name in ("x2", "yScale")):
                view: Descriptor | None = view_of(self.evidence, passed[name], name, shapes[name])
            else:
                view = view_read_by_kernel(self.evidence, name, shapes[name], passed[name], read)
            if view is None:
                view, filled[name] = self.dense(read, name, shapes[name]), read
                self.evidence.assumptions.append(
                    f"{name} is what the kernel read; to check how it was gathered, "
                    + flags_for(name)
                )
            views[name] = view
        views["out"] = view_of(self.evidence, passed["out"], "out", shapes["out"])
        inputs = [None if name in filled else name for name in names]
        call = replace(self.call(views, inputs, ["out"]), filled=filled)
        return self.with_each_out(call, passed["out"], kernel.tensors["out"])

    def with_each_out(
        self, call: Rebuilt, out: StoredTensor, result: StoredTensor
    ) -> list[Rebuilt]:
        """If the result was copied into out, try the usual strides, and else judge the kernel."""
        is_last = self.evidence.kernels[-1].name.startswith(QuantMatmul.name)
        moved = out.address and result.address and out.address != result.address
        if is_last and not moved:
            return [call]
        before = content_before(self.evidence, out)
        copied = replace(call, filled={**call.filled, "out": before}) if before else call
        if has_given_view(self.evidence, "out"):
            return [copied]
        readings = [
            replace(
                copied,
                tensors={**call.tensors, "out": view},
                assumption=f"out has the strides {list(view.strides)}",
            )
            for view in strided_views(call.tensors["out"])
        ]
        reason = f"the result was copied into out through unknown strides; {flags_for('out')}"
        return [
            *readings,
            replace(call, doubts={"out": Doubt(reason, explanation=lambda *_: True)}),
        ]

    def without_kernel(self, passed: Named) -> Rebuilt:
        x1, out = (given_shape(self.evidence, name) for name in ("x1", "out"))
        sizes = _sizes(passed, x1, out)
        unknown = [n for n in self.misfits(passed, sizes) if not has_given_view(self.evidence, n)]
        if unknown:
            counts = ", ".join(f"{name} {count(each):,}" for name, each in passed.items())
            if x1 is None:
                unknown = ["x1", "out"]
            raise CannotRebuild(
                f"the element counts ({counts}) fit no one M, K and N, so a tensor may be a slice: "
                f'{flags_for(*unknown)}, or set "dump_level" to "all"'
            )
        shapes = self.shapes(passed, sizes)
        views = {name: view_of(self.evidence, passed[name], name, shapes[name]) for name in passed}
        call = self.call(views, [name for name in passed if name != "out"], ["out"])
        if has_given_view(self.evidence, "out"):
            return call
        reason = f"the output is the result transposed, as a view may be; {flags_for('out')}"
        return replace(
            call, doubts={"out": Doubt(reason, explanation=partial(_transposed, views["out"]))}
        )


def _as_fp4(x2: StoredTensor) -> StoredTensor:
    """A weight in FLOAT words, as the call relabels it."""
    if x2.dtype is not DType.FLOAT or not x2.shape:
        return x2
    return replace(x2, dtype=FP4, shape=(*x2.shape[:-1], x2.shape[-1] * CARRIED))


def _sizes(tensors: Named, x1: Shape | None, out: Shape | None) -> Sizes:
    """M, K and N: from the shapes of x1 and out where they are matrices, or else from counts."""
    counts = {name: max(1, count(each)) for name, each in tensors.items()}
    m = k = n = 0
    if out and len(out) == 2:
        m, n = out
    if x1 and len(x1) == 2:
        m, k = x1
    if m <= 0:
        if "x1Scale" in counts:
            n = isqrt(counts["out"] * counts["x2Scale"] // counts["x1Scale"])
        else:
            n = counts["yScale"]
        m = max(1, counts["out"] // max(1, n))
    k = max(1, k or counts["x1"] // m)
    groups = 2 * ceil_div(k, 2 * GROUP) if "x1Scale" in counts else ceil_div(k, GROUP)
    return Sizes(m, k, max(1, n or counts["x2Scale"] // groups))


def _count_same_addresses(read: Named, passed: Named) -> int:
    return sum(each.address == passed[name].address for name, each in read.items())


def _transposed(out: Descriptor, expected: Bytes, actual: Bytes) -> bool:
    """Whether a payload is the result, stored column by column."""
    m, n = out.shape
    wanted, found = (values_of(unpack(each, out.dtype), out.dtype) for each in (expected, actual))
    if 1 in (m, n) or found.size != m * n:
        return False
    straight, turned = (
        np.count_nonzero(~np.isclose(each.ravel(), wanted, rtol=2**-6, atol=0, equal_nan=True))
        for each in (found, found.reshape(n, m).T)
    )
    return bool(turned < straight / 16)
