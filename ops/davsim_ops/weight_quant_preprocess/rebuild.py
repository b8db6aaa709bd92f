"""A call from its dump, which has storages and formats, but no views and no attributes.

Each output's format fixes its bytes. So any call that the registry accepts, and that gives the
dumped formats, writes what the device's call wrote: the first such call is taken.
"""

from collections.abc import Iterator, Mapping, Sequence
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
    Part,
    Rebuilt,
    StoredTensor,
    ceil_div,
    row_major,
)
from davsim_ops.quant.links import SCALE_BY_COLUMN, SCALE_PART
from davsim_ops.quant.operands import GROUP

from .doubts import partial_copy, strided_copy
from .judges import WEIGHT_DTYPE, X_DTYPE, X_SCALE_DTYPE, dtypes_of
from .plugins import installed_entries, plugin_entries
from .processes import Drop
from .registry import ND_MX_SCALE, QuantDataFlow
from .request import BIAS, MX_GROUP_PAIR, OFFSET, ROLES, SCALE, WEIGHT, Role
from .rules import GROUP_SIZE_32


def rebuild(op: Op, evidence: Evidence) -> Rebuilt:
    """Rebuild a preprocess call from its dump, with a doubt for each output that is a copy."""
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
        doubt = strided_copy(evidence, role, dumped[role])
        if doubt is None:
            doubt = partial_copy(role, inputs[WEIGHT.source], inputs[SCALE.source])
        if doubt:
            doubts[role.target] = doubt
    return Rebuilt(
        tensors=call.tensors,
        attrs=call.attrs,
        inputs=[role.source for role in roles],
        outputs=[role.target for role in roles],
        stand_ins=frozenset(role.target for role in copied),
        doubts=doubts,
        parts=_parts(op, call, copied, doubts),
        has_true_views=_has_true_views(call, flow, copied, doubts),
    )


def _parts(
    op: Op, call: Call, copied: Sequence[Role], doubts: Mapping[str, Doubt]
) -> dict[str, Part]:
    """Say what each tensor is, for the links between calls.

    A copied scale's view is made up. Only a ViewCopy shows that it was a transposed one.
    """
    parts = dict(op.parts(call))
    if SCALE in copied:
        doubt = doubts.get(SCALE.target)
        order = SCALE_BY_COLUMN if doubt and doubt.before else None
        parts |= dict.fromkeys((SCALE.source, SCALE.target), Part(SCALE_PART, order))
    return parts


def _has_true_views(
    call: Call, flow: str | None, copied: Sequence[Role], doubts: Mapping[str, Doubt]
) -> bool:
    """Whether the rebuilt views are the caller's, so that the consumer can be judged by them.

    K and N are known only of a converted weight, and x's dtype only in the A8W4 flows.
    """
    if flow not in (QuantDataFlow.MM_A8F4_TCG.name, QuantDataFlow.MM_MX_A8W4.name):
        return False
    weight, scale = call.tensors[WEIGHT.source], call.tensors[SCALE.source]
    is_strided = any(doubt.before for doubt in doubts.values())
    has_extras = any(role in copied for role in (OFFSET, BIAS))
    is_known = WEIGHT not in copied and scale.shape[1:2] == weight.shape[1:]
    return is_known and not (is_strided or has_extras)


def _roles(evidence: Evidence) -> tuple[tuple[Role, ...], dict[str, Doubt]]:
    """Name the dumped inputs. Null tensors are not dumped, so a third is the offset or the bias."""
    if len(evidence.inputs) != 3:
        return ROLES[: len(evidence.inputs)], {}
    weight, scale, third = evidence.inputs
    for role in (OFFSET, BIAS):
        if _is_given(evidence, role.source):
            return (WEIGHT, SCALE, role), {}
    if _drops_offset(weight.dtype, evidence.soc.arch):
        reason = (
            f"it may be {OFFSET.target}, which is never written for {weight.dtype} weights "
            f"(the quirk offset-dropped); if so, add --given {OFFSET.source}.offset=0"
        )
        return (WEIGHT, SCALE, BIAS), {BIAS.target: Doubt(reason)}
    if (third.dtype, third.used_size) != (scale.dtype, scale.used_size):
        return (WEIGHT, SCALE, BIAS), {}
    role = BIAS if weight.dtype is DType.FLOAT4_E2M1 else OFFSET
    evidence.assumptions.append(f"the third input is {role.source}; either one is copied")
    return (WEIGHT, SCALE, role), {}


def _drops_offset(weight: DType | None, arch: NpuArch) -> bool:
    """Whether some flow for this dtype of weight never writes the offset's output."""
    return any(
        Drop(OFFSET) in entry.processes and weight in dtypes_of(entry.judge, WEIGHT_DTYPE)
        for entry in installed_entries(arch)
    )


def _attributes(arch: NpuArch) -> list[dict[str, Any]]:
    """Each set of attributes that some entry takes, in the order in which they are tried.

    A dump can fit several flows. Then the one with no scale on x wins, and then the narrowest x.
    """
    found: list[dict[str, Any]] = []
    for entry in installed_entries(arch):
        sizes: Sequence[int] = (GROUP,) if GROUP_SIZE_32 in entry.checks else (0,)
        if entry in plugin_entries():  # Its own rules may ask for any group size.
            sizes = (GROUP, 64, 128, 16, 0)
        versions = (False, True) if entry.judge is ND_MX_SCALE.judge else (False,)
        for x, x_scale, older, group_size in product(
            dtypes_of(entry.judge, X_DTYPE), dtypes_of(entry.judge, X_SCALE_DTYPE), versions, sizes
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
    """The first call whose outputs are labelled as the dumped ones are.

    Failing that, one with their storage shapes, or with their tags: the dump is then mislabelled.
    """
    weight, problem = inputs[WEIGHT.source], None
    for tests in ((_has_tag, _has_storage), (_has_storage,), (_has_tag,)):
        for call in _candidates(op, evidence, inputs, dumped):
            pairs = [(call.tensors[role.target], stored) for role, stored in dumped.items()]
            if not all(test(*pair) for pair in pairs for test in tests):
                continue
            plan = op.prepare(call, evidence.soc)
            if plan.runs:
                return call, plan.flow
            if _has_tag in tests and (plan.flow or not plan.refusal):
                problem = problem or plan.why_not
        if problem:
            raise CannotRebuild(f"the model does not run this call: {problem}")
    formats = " and ".join(str(dumped[role].format) for role in (WEIGHT, SCALE))
    raise CannotRebuild(
        f"no modelled flow turns {weight} and {inputs[SCALE.source]} into {formats}"
    )


def _candidates(
    op: Op, evidence: Evidence, inputs: dict[str, Descriptor], dumped: Mapping[Role, StoredTensor]
) -> Iterator[Call]:
    """Each view of the inputs, with each set of attributes, and with the outputs that they need."""
    given = {name: value for name, value in evidence.given.items() if name in op.attributes}
    views = _weight_views(evidence, inputs[WEIGHT.source], dumped[WEIGHT])
    for weight, attrs in product(views, _attributes(evidence.soc.arch)):
        for scale in _scale_views(evidence, inputs[SCALE.source], weight):
            tensors = inputs | {WEIGHT.source: weight, SCALE.source: scale}
            wanted = op.auto_outputs(op.bind(tensors, attrs | given))
            outputs = {
                role.target: _as_dumped(evidence, role, wanted[role.target], output)
                for role, output in dumped.items()
            }
            yield op.bind(tensors | outputs, attrs | given)


def _has_tag(wanted: Descriptor, stored: StoredTensor) -> bool:
    tag = stored.format or wanted.format
    if not (tag.is_nz and wanted.format.is_nz):
        return tag is wanted.format
    return tag.strip_bits(stored.dtype or wanted.dtype) == wanted.format.strip_bits(wanted.dtype)


def _has_storage(wanted: Descriptor, stored: StoredTensor) -> bool:
    """Whether a dumped output has the wanted storage.

    The last size is left to the byte count, since a container dtype changes it.
    """
    outer = (stored.shape or wanted.storage_shape)[:-1]
    is_flat = not (outer and wanted.storage_shape[:-1]) and not wanted.format.is_nz
    return stored.used_size == wanted.nbytes and (is_flat or outer == wanted.storage_shape[:-1])


def _weight_views(evidence: Evidence, stored: Descriptor, out: StoredTensor) -> list[Descriptor]:
    """The views that the dumped weight can have had, the likeliest first."""
    if f"{WEIGHT.source}.strides" in evidence.given:
        return [stored]
    count = stored.numel
    if stored.dtype.bits == 4:  # Only whole bytes are copied.
        count -= count % 2
    copied = stored.replace(shape=(count, 1), strides=(1, count))
    is_converted = bool(out.format and out.format.is_nz and not stored.format.is_nz)
    if is_converted and stored.rank < 2:
        raise CannotRebuild("the weight is flat in the dump; add --given weight.shape=KxN")
    # A call that converts the weight rewrites its shape to the order in memory.
    return [stored, stored.T, copied] if is_converted else [copied, stored, stored.T]


def _scale_views(
    evidence: Evidence, stored: Descriptor, weight: Descriptor
) -> Iterator[Descriptor]:
    """The views that suit the weight's K and N, then as dumped, per-group and per-channel."""
    if f"{SCALE.source}.strides" in evidence.given:
        yield stored
        return
    if weight.rank == 2:
        k, n = weight.shape
        pairs = ceil_div(k, MX_GROUP_PAIR)
        if stored.dtype is DType.FLOAT8_E8M0 and stored.numel >= pairs * n * 2:
            yield stored.replace(shape=(pairs, n, 2), strides=(2, 2 * pairs, 1))
        if stored.numel % n == 0:
            yield stored.replace(shape=(stored.numel // n, n), strides=(n, 1))
    yield stored
    for shape in ((stored.numel, 1), (stored.numel,)):
        yield stored.replace(shape=shape, strides=row_major(shape))


def _as_dumped(
    evidence: Evidence, role: Role, wanted: Descriptor, stored: StoredTensor
) -> Descriptor:
    """The output that a flow wants, unless the user describes it."""
    if _is_given(evidence, role.target):
        return evidence.describe(stored, role.target)
    # Upstream does not check the count of experts in the storage.
    storage = stored.shape or ()
    more_experts = len(storage) == 5 and storage[1:] == wanted.storage_shape[1:]
    return wanted.replace(storage_shape=storage) if more_experts else wanted
