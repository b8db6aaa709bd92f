"""TransData's tiling."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from davsim import (
    FRACTAL_ROWS,
    Call,
    Descriptor,
    DType,
    Evidence,
    Finding,
    Format,
    KernelOp,
    Operand,
    Plan,
    Rebuilt,
    Rule,
    Soc,
    Tiling,
    ceil_div,
    first_violation,
)

from .kernel import NdToNz, NzToNd, Strips
from .pairs import FROM_NZ, TO_NZ
from .rebuild import rebuild_conversion
from .rules import FROM_NZ_RULES, TO_NZ_RULES, Pair

_NAME = "TransData"
_KEY_TO_NZ, _KEY_TO_NZ_LARGE, _KEY_TO_ND = 21000, 21001, 21002
_THREADS = {_KEY_TO_NZ: 512, _KEY_TO_NZ_LARGE: 256, _KEY_TO_ND: 512}
_INT32_MAX = 2**31 - 1


def plan_trans_data(source: str, src: Descriptor, target: str, dst: Descriptor, soc: Soc) -> Plan:
    """Plan one TransData. Each storage shape is taken as a dense array, from its view's offset."""
    to_nd = dst.format is Format.ND
    refusal = first_violation(_NAME, FROM_NZ_RULES if to_nd else TO_NZ_RULES, Pair(src, dst))
    if refusal:
        return Plan(refusal=refusal)
    plain, tiled = (dst, src) if to_nd else (src, dst)
    registration = _registration(src.dtype, tiled.format, to_nd)
    if not registration.runs:
        return registration

    *batch, n, columns = (1, 1, *plain.storage_shape)
    per_unit, unit = max(1, 8 // src.dtype.bits), src.dtype.nbytes(1)
    h, c, c0 = prod(batch), columns // per_unit, tiled.storage_shape[-1] // per_unit
    if not c or not c0:
        return Plan(
            fault=f"TransData divides by zero: it moves 4-bit data as bytes, and {source} has "
            f"rows of {columns} elements in strips of {tiled.storage_shape[-1]}"
        )
    c1 = tiled.storage_shape[-4] if to_nd else ceil_div(c, c0)
    matrix = Strips(h, n, c * unit, c0 * unit, c1)
    fields: Tiling
    if to_nd:
        if src.shape == dst.shape:  # The same view on both sides means C0 is on the last axis.
            src = src.replace(c0_axis=src.c0_axis or -1)
        key, n1 = _KEY_TO_ND, ceil_div(n, FRACTAL_ROWS)
        fields = {"c0": c0, "c1": c1, "n0": FRACTAL_ROWS, "n1": n1, "h": h, "n": n, "c": c}
        read, written = matrix.nz_bytes, matrix.nd_bytes
    else:
        key = _KEY_TO_NZ if matrix.nz_bytes // unit <= _INT32_MAX else _KEY_TO_NZ_LARGE
        fields = {"c0": c0, "h": h, "n": n, "c": c, "tNum": _THREADS[key]}
        read, written = matrix.nd_bytes, matrix.nz_bytes
    kernel_type = NzToNd if to_nd else NdToNz
    kernel = kernel_type(
        inputs=(Operand.flat(source, src, read),),
        output=Operand.flat(target, dst, written),
        tiling={"tiling_key": key, "block_dim": soc.vector_cores, **fields},
        matrix=matrix,
        unit_bytes=unit,
        threads=_THREADS[key],
        cores=soc.vector_cores,
    )
    sheared = (_odd_rows(columns),) if columns % per_unit else ()
    c0_axes = {} if to_nd else {target: -1}
    return registration.then(Plan(launches=(kernel,), c0_axes=c0_axes, warnings=sheared))


def _odd_rows(columns: int) -> Finding:
    return Finding(
        _NAME,
        "packed-dim-odd",
        f"rows of {columns} 4-bit elements are taken to be {columns // 2} bytes, so they shear",
        f"pad the last dim to {columns + 1}",
        hazard=True,
    )


def _registration(dtype: DType, format: Format, to_nd: bool) -> Plan:
    """An empty plan if upstream has a kernel for the pair; else one that warns or is not modelled.

    Upstream looks binaries up by element width, so a listed dtype can stand in for another.
    """
    table = FROM_NZ if to_nd else TO_NZ
    if format in table.get(dtype, ()):
        return Plan()
    pair = f"{dtype} from {format} to ND" if to_nd else f"{dtype} from ND to {format}"
    twins = [other for other in table if other.bits == dtype.bits and format in table[other]]
    # Towards ND, tiling does not halve INT4 as it does the FLOAT4 types.
    if not twins or dtype is DType.HIFLOAT4 or (dtype is DType.INT4 and to_nd):
        return Plan(not_modelled=f"upstream registers no TransData kernel for {pair}")
    message = f"{pair} is not registered; the kernel for {twins[0]} is assumed to serve it"
    return Plan(warnings=(Finding(_NAME, "pair-not-registered", message),))


class TransData(KernelOp):
    """One launch of TransData on `src` and `dst`."""

    name = _NAME

    def plan_launch(self, src: Descriptor, dst: Descriptor, soc: Soc) -> Plan:
        return plan_trans_data("src", src, "dst", dst, soc)

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        """ND for an NZ source, and otherwise the dtype's first registered NZ format."""
        src = call.tensors.get("src")
        if src is None:
            return {}
        if src.format.is_nz or src.dtype not in TO_NZ:
            return {"dst": Descriptor.of(src.dtype, src.shape)}
        return {"dst": Descriptor.of(src.dtype, src.storage_shape).as_nz(TO_NZ[src.dtype][0])}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild_conversion(evidence, "src", "dst")

    def rules(self) -> Iterable[Rule[Any]]:
        return (*TO_NZ_RULES, *FROM_NZ_RULES)

    def warnings(self) -> Mapping[str, str]:
        return {
            "packed-dim-odd": "4-bit rows of an odd length shear",
            "pair-not-registered": "the kernel of another dtype of that width is assumed to serve",
        }


TRANS_DATA = TransData()
"""The op TransData: one launch of the kernel that converts between ND and NZ."""
