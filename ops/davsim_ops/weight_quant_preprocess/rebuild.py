"""A call from its dump, which has storages and formats, but no views and no attributes.

Each output's format fixes its bytes. So any call that the registry accepts, and that gives the
dumped formats, writes what the device's call wrote: the first such call is taken.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from davsim import (
    Call,
    CannotRebuild,
    Descriptor,
    Doubt,
    DType,
    Evidence,
    NpuArch,
    Op,
    Rebuilt,
    StoredTensor,
    ceil_div,
    row_major,
)
from davsim_ops.quant.operands import GROUP

from .judges import WEIGHT_DTYPE, X_DTYPE, X_SCALE_DTYPE, dtypes_of
from .processes import Drop
from .registry import ND_MX_SCALE, REGISTRY
from .request import BIAS, MX_GROUP_PAIR, OFFSET, ROLES, SCALE, WEIGHT, Role
from .rules import GROUP_SIZE_32


def rebuild(op: Op, evidence: Evidence) -> Rebuilt:
    count = min(max(len(evidence.inputs), 2), len(ROLES))
    evidence.require(count, count)
    roles, doubts = _roles(evidence)
    dumped = dict(zip(roles, evidence.outputs, strict=True))
    inputs = {
        role.source: evidence.describe(stored, role.source)
        for role, stored in zip(roles, evidence.inputs, strict=True)
    }
    call, flow = _accepted(op, evidence, inputs, dumped)
    copied = [
        role
        for role in roles
        if call.tensors[role.target].format is inputs[role.source].format
        and not _is_given(evidence, role.source)
    ]
    evidence.assumptions.append(
        f"run as {flow} with xDtype {call.attrs['xDtype']}: a dump has no attributes, "
        "and every flow with these formats writes the same bytes"
    )
    if copied:
        names = ", ".join(role.source for role in copied)
        evidence.assumptions.append(
            f"{names}: each fills its storage, with equal dense strides on input and output"
        )
    for role in copied:
        doubts |= _strided_copy(evidence, role, dumped[role])
    return Rebuilt(
        tensors=call.tensors,
        attrs=call.attrs,
        inputs=[role.source for role in roles],
        outputs=[role.target for role in roles],
        stand_ins=frozenset(role.target for role in copied),
        doubts=doubts,
    )


def _roles(evidence: Evidence) -> tuple[tuple[Role, ...], dict[str, Doubt]]:
    """Null tensors are not dumped, so a third input is the offset or the bias."""
    if len(evidence.inputs) != 3:
        return ROLES[: len(evidence.inputs)], {}
    weight, scale, third = evidence.inputs
    if named := [role for role in (OFFSET, BIAS) if _is_given(evidence, role.source)]:
        return (WEIGHT, SCALE, named[0]), {}
    if (third.dtype, third.size) != (scale.dtype, scale.size):
        return (WEIGHT, SCALE, BIAS), {}
    if _drops_offset(weight.dtype, evidence.soc.arch):
        reason = (
            f"it may be {OFFSET.target}, which is never written for {weight.dtype} weights; "
            f"if so, add --given {OFFSET.source}.offset=0"
        )
        return (WEIGHT, SCALE, BIAS), {BIAS.target: Doubt(reason)}
    role = BIAS if weight.dtype is DType.FLOAT4_E2M1 else OFFSET
    evidence.assumptions.append(f"the third input is {role.source}; either one is copied")
    return (WEIGHT, SCALE, role), {}


def _drops_offset(weight: DType | None, arch: NpuArch) -> bool:
    """Whether some flow for this dtype of weight never writes the offset's output."""
    return any(
        Drop(OFFSET) in entry.processes and weight in dtypes_of(entry.judge, WEIGHT_DTYPE)
        for entry in REGISTRY[arch]
    )


def _attributes(arch: NpuArch) -> list[dict[str, Any]]:
    """Each set of attributes that some entry takes, in the order in which they are tried.

    A dump can fit several flows. Then the one with no scale on x wins, and then the narrowest x.
    """
    found: list[dict[str, Any]] = []
    for entry in REGISTRY[arch]:
        group_size = GROUP if GROUP_SIZE_32 in entry.checks else 0
        versions = (False, True) if entry.judge is ND_MX_SCALE.judge else (False,)
        for x, x_scale, older in product(
            dtypes_of(entry.judge, X_DTYPE), dtypes_of(entry.judge, X_SCALE_DTYPE), versions
        ):
            attrs = {
                X_DTYPE: x,
                X_SCALE_DTYPE: x_scale,
                "kGroupSize": group_size,
                "ndMxScale": older,
            }
            if attrs not in found:
                found.append(attrs)
    return sorted(found, key=lambda a: (a[X_SCALE_DTYPE] is not DType.UNDEFINED, a[X_DTYPE].bits))


def _is_given(evidence: Evidence, name: str) -> bool:
    return any(key.startswith(f"{name}.") for key in evidence.given)


def _accepted(
    op: Op, evidence: Evidence, inputs: dict[str, Descriptor], dumped: Mapping[Role, StoredTensor]
) -> tuple[Call, str | None]:
    given = {name: value for name, value in evidence.given.items() if name in op.attributes}
    stored = inputs[WEIGHT.source]
    problem = None
    views = _weight_views(evidence, stored, dumped[WEIGHT])
    for weight, attrs in product(views, _attributes(evidence.soc.arch)):
        for scale in _scale_views(evidence, inputs[SCALE.source], weight):
            tensors = inputs | {WEIGHT.source: weight, SCALE.source: scale}
            wanted = op.auto_outputs(op.bind(tensors, {**attrs, **given}))
            outputs = {
                role.target: _as_dumped(evidence, role, wanted[role.target], output)
                for role, output in dumped.items()
            }
            if None in outputs.values():
                continue
            call = op.bind({**tensors, **outputs}, {**attrs, **given})
            if (plan := op.prepare(call, evidence.soc)).runs:
                return call, plan.flow
            if plan.flow or not plan.refusal:
                problem = problem or plan.why_not
    formats = " and ".join(str(dumped[role].format) for role in (WEIGHT, SCALE))
    raise CannotRebuild(
        f"the model does not run this call: {problem}"
        if problem
        else f"no modelled flow turns {stored} and {inputs[SCALE.source]} into {formats}"
    )


def _weight_views(evidence: Evidence, stored: Descriptor, out: StoredTensor) -> list[Descriptor]:
    if f"{WEIGHT.source}.strides" in evidence.given:
        return [stored]
    if out.format and out.format.is_nz and not stored.format.is_nz:
        if stored.rank < 2:
            raise CannotRebuild("the weight is flat in the dump; add --given weight.shape=KxN")
        return [stored, stored.T]  # The call rewrites the weight's shape to the order in memory.
    return [stored.replace(shape=(stored.numel, 1), strides=(1, stored.numel))]


def _scale_views(
    evidence: Evidence, stored: Descriptor, weight: Descriptor
) -> Iterator[Descriptor]:
    """As dumped, then per-group, per-channel and MX."""
    yield stored
    if f"{SCALE.source}.strides" in evidence.given:
        return
    for shape in ((stored.numel, 1), (stored.numel,)):
        yield stored.replace(shape=shape, strides=row_major(shape))
    if weight.rank == 2:
        groups = ceil_div(weight.shape[0], MX_GROUP_PAIR)
        yield stored.replace(shape=(groups, weight.shape[1], 2), strides=(2, 2 * groups, 1))


def _as_dumped(
    evidence: Evidence, role: Role, wanted: Descriptor, stored: StoredTensor
) -> Descriptor | None:
    """The output that a flow wants, if it is laid out as the dumped one is."""
    if _is_given(evidence, role.target):
        return evidence.describe(stored, role.target)
    format, storage = stored.format or wanted.format, stored.shape or ()
    if not (format.is_nz and wanted.format.is_nz):
        return wanted if format is wanted.format else None
    if format.strip_bits(stored.dtype or wanted.dtype) != wanted.format.strip_bits(wanted.dtype):
        return None
    # The count of groups in a GMM output is not checked.
    more_groups = len(storage) == 5 and storage[1:] == wanted.storage_shape[1:]
    return wanted.replace(storage_shape=storage) if more_groups else wanted


def _strided_copy(evidence: Evidence, role: Role, output: StoredTensor) -> dict[str, Doubt]:
    """A ViewCopy kernel shows that a view is not contiguous, so it may skip part of its storage."""
    for kernel in evidence.kernels:
        if kernel.name.startswith("ViewCopy") and kernel.inputs:
            before = kernel.inputs[0]
            if (before.address, before.size) == (output.address, output.size):
                reason = (
                    "a ViewCopy wrote it, and a dump has no strides; add --given "
                    f"{role.source}.shape=... --given {role.source}.strides=..."
                )
                return {role.target: Doubt(reason, before)}
    return {}
