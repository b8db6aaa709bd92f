"""What a data flow does with each tensor. Every process moves bytes; none changes a value."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from davsim import (
    FRACTAL_ROWS,
    Descriptor,
    DType,
    Format,
    InputError,
    Kernel,
    Operand,
    Plan,
    Shape,
    Soc,
    align,
    first_violation,
)
from davsim_ops.trans_data import plan_trans_data
from davsim_ops.transpose import Pad, Transpose
from davsim_ops.view_copy import route_copy

from . import quirks
from .request import NAME, SCALE, WEIGHT, Request, Role
from .rules import (
    BASE,
    NCL_RANK,
    Checks,
    fractal,
    mx_scale_storage,
    paired,
    same,
    strided_copy_dtype,
)


@dataclass(frozen=True)
class Process(ABC):
    """What a data flow does with one tensor. Subclass it to launch a kernel of your own."""

    role: Role

    @abstractmethod
    def plan(self, request: Request, soc: Soc) -> Plan:
        """Plan the launches. The role's tensors are present, and every check has passed."""

    def output(self, request: Request) -> Descriptor:
        """Describe the output as a caller should build it. By default it is like the input.

        It is asked before the checks, for every call that the judge takes.
        """
        return request[self.role.source]

    def checks(self) -> Checks:
        """List the checks that `plan` relies on. A plugin's flow gets those that it leaves out."""
        return paired(self.role)


@dataclass(frozen=True)
class Copy(Process):
    """Copies a tensor through the ViewCopy routing: a memcpy, TensorMove or the ViewCopy kernel.

    For the weight, upstream calls it ProcessWeightDirectCopy.
    """

    def checks(self) -> Checks:
        return same(self.role)

    def plan(self, request: Request, soc: Soc) -> Plan:
        _, source, target = self.role
        x, y = request[source], request[target]
        if self.role is WEIGHT and x.dtype.bits == 4:
            *stack, k, n = x.shape
            shape = (*stack, n, k // 2) if request.packs_along_k else (*stack, k, n // 2)
            found = quirks.of_packed_copy(request)
            x, y = (_as_bytes(each, DType.UINT8, shape) for each in (x, y))
        elif self.role is SCALE and x.dtype is DType.FLOAT8_E8M0:
            found = quirks.of_dense_copy(request, self.role)
            x, y = (_as_bytes(each, DType.INT8, x.shape) for each in (x, y))
        else:
            if not x.contiguous:
                refusal = first_violation(NAME, [strided_copy_dtype(self.role)], request)
                if refusal:
                    return Plan(refusal=refusal)
                if x.format is not Format.ND:
                    return Plan(not_modelled=f"a strided copy in format {x.format} ({source})")
            found = quirks.of_plain_copy(request, self.role)
        kept_axis = {target: x.c0_axis} if x.c0_axis else {}
        moved = route_copy(source, x, target, y, soc)
        overwrites = tuple(each for each in found if each.rule == "whole-storage-copy")
        if overwrites:
            launches = tuple(replace(kernel, quirks=overwrites) for kernel in moved.launches)
            moved = moved.replace(launches=launches)
        return Plan(quirks=found, c0_axes=kept_axis).then(moved)


@dataclass(frozen=True)
class Drop(Process):
    """The output is validated and never written."""

    def plan(self, request: Request, soc: Soc) -> Plan:
        return Plan(quirks=quirks.of_dropping(self.role))


@dataclass(frozen=True)
class ToFractal(Process):
    """Converts the weight to an NZ format with one TransData. Upstream's ProcessWeightNd2Nz.

    C0 runs along N (-1) for a row-major weight, and along K (-2) for a transposed one.
    """

    format: Format
    c0_axis: int = -1

    def __post_init__(self) -> None:
        is_nz = isinstance(self.format, Format) and self.format.is_nz
        if self.role is not WEIGHT or not is_nz or self.c0_axis not in (-1, -2):
            raise InputError(f"ToFractal takes WEIGHT, an NZ Format and the axis -1 or -2: {self}")

    def checks(self) -> Checks:
        return (*BASE, *fractal(self.format, self.c0_axis))

    def plan(self, request: Request, soc: Soc) -> Plan:
        dense = (request.weight if self.c0_axis == -1 else request.weight.T).as_dense()
        rewritten = Plan(rewrites={WEIGHT.source: dense})
        refusal = first_violation(NAME, [NCL_RANK], request)
        if refusal:
            return rewritten.replace(refusal=refusal)
        tiled = dense.as_nz(self.format).replace(offset=request.out_weight.offset)
        moved = plan_trans_data(WEIGHT.source, dense, WEIGHT.target, tiled, soc)
        found = quirks.of_fractal(request, dense, "N" if self.c0_axis == -1 else "K")
        # TransData's own warning on odd rows is among these quirks.
        return rewritten.then(
            moved.replace(quirks=found, warnings=(), c0_axes={WEIGHT.target: self.c0_axis})
        )

    def output(self, request: Request) -> Descriptor:
        return request.weight.as_nz(self.format, self.c0_axis)


@dataclass(frozen=True)
class MxScaleToFractal(Process):
    """[N, G, 2] to [N/16, G, 16, 2] as INT8: Transpose, Pad if needed, Transpose."""

    def plan(self, request: Request, soc: Soc) -> Plan:
        groups, n, _ = request.scale.shape
        padded_n = align(n, FRACTAL_ROWS)

        def argument(name: str, shape: Shape) -> Operand:
            return Operand.flat(name, _as_bytes(request[name], DType.INT8, shape))

        def scratch(name: str, *shape: int) -> Operand:
            return Operand.flat(name, Descriptor.of(DType.INT8, shape))

        source = argument(SCALE.source, (n, groups, 2))
        turned = scratch("workspace0", groups, n, 2)
        padded = scratch("workspace1", groups, padded_n, 2) if padded_n != n else turned
        blocks = scratch(padded.tensor, groups, padded_n // FRACTAL_ROWS, FRACTAL_ROWS, 2)
        target = argument(SCALE.target, mx_scale_storage(request))
        launches: list[Kernel] = [Transpose(inputs=(source,), output=turned, permutation=(1, 0, 2))]
        if padded is not turned:
            launches.append(Pad(inputs=(turned,), output=padded))
        launches.append(Transpose(inputs=(blocks,), output=target, permutation=(1, 0, 2, 3)))
        return Plan(
            launches=tuple(launches),
            workspace={each.tensor: each.descriptor for each in (turned, padded)},
            quirks=quirks.of_mx_scale(request),
        )

    def output(self, request: Request) -> Descriptor:
        storage_shape = mx_scale_storage(request)
        return request.scale.replace(
            format=Format.FRACTAL_NZ_C0_2, storage_shape=storage_shape, offset=0
        )


def _as_bytes(tensor: Descriptor, dtype: DType, shape: Shape) -> Descriptor:
    """Describe a tensor as dense bytes, as upstream does where ViewCopy has no kernel for it."""
    return Descriptor.of(dtype, shape, offset=tensor.byte_offset)
