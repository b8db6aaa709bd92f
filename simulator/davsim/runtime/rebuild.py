"""The hook behind `davsim verify`: from what a dump holds to a call that can be run again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from davsim.files import DumpedCall, StoredTensor
from davsim.model import (
    Bytes,
    DavsimError,
    Descriptor,
    DType,
    Format,
    InputError,
    Soc,
    parse_shape,
    unpack,
    whole_number,
)

from .parts import Part
from .plan import Call

GIVEN_FIELDS = ("dtype", "format", "shape", "strides", "offset")
"""What a user can say of a tensor, as `--given src.strides=1,64`."""
_ONE_DTYPE_PER_WIDTH = (DType.FLOAT4_E2M1, DType.UINT8, DType.FLOAT16, DType.FLOAT, DType.INT64)


class CannotRebuild(DavsimError):
    """The bytes depend on something that the dump lacks. The message says how to supply it."""


class Doubt(NamedTuple):
    """A reason why a difference in a rebuilt call's output may be no mismatch.

    A rebuild hook makes it where the dump does not say enough, and `verify` reads it.
    """

    reason: str
    before: StoredTensor | None = None
    """What the output held before, where the dump has that."""
    explanation: Callable[[Bytes, Bytes], bool] | None = None
    """Takes the expected and the actual bytes, and says whether the reason accounts for their
    difference. Without it, the output must look moved about, or as if it was never written."""

    def explains(self, expected: Bytes, stored: StoredTensor) -> bool:
        """Whether a correct device could have left the stored bytes in place of the expected."""
        actual, before = stored.payload()[: stored.used_size], self.before
        if actual.size != expected.size:
            return False
        if self.explanation:
            return self.explanation(expected, actual)
        if before is None or before.load is None or before.used_size != actual.size:
            # Memory that nobody wrote does not resemble the input, so most bytes must differ.
            return bool(np.count_nonzero(expected != actual) > max(1, expected.size // 2))
        dtype = stored.dtype or DType.UINT8
        earlier = before.load()[: actual.size]
        wanted, found, old = (unpack(each, dtype) for each in (expected, actual, earlier))
        # Other strides move elements, but make no new values. A single one is likelier a fault.
        moved = found[(found != wanted) & (found != old)]
        return moved.size != 1 and bool(np.isin(moved, wanted).all())


class DumpedKernel(NamedTuple):
    """One dumped kernel of a call, as a rebuild hook sees it. Its outputs have no bytes."""

    name: str
    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]


@dataclass(frozen=True, kw_only=True)
class Rebuilt:
    """One reading of a dump: a call's arguments, and which dumped tensor belongs to each.

    `Op.rebuild` returns it, and `verify` runs it on the model.
    """

    tensors: Mapping[str, Descriptor]
    attrs: Mapping[str, object] = field(default_factory=dict)
    inputs: Sequence[str | None]
    """For each dumped input, the parameter that it fills, or None. An output may be filled too."""
    outputs: Sequence[str]
    """For each dumped output, the parameter that it is compared with."""
    stand_ins: frozenset[str] = frozenset()
    """Outputs whose view is made up, as any gives the same bytes. Reports use the dump's shape."""
    doubts: Mapping[str, Doubt] = field(default_factory=dict)
    filled: Mapping[str, StoredTensor] = field(default_factory=dict)
    """The parameters whose bytes come from elsewhere, such as from a kernel's inputs. One that
    takes the place of a dumped input leaves that input unchecked."""
    alternatives: Sequence["Rebuilt"] = ()
    """Other readings that the dump leaves open. The first that it does not contradict counts."""
    assumption: str | None = None
    """What sets this reading apart from the others."""
    unchecked: Sequence[str] = ()
    """What this reading cannot check, with the flag that settles it. The call then cannot pass."""
    reservation: Doubt | None = None
    """Set it on an alternative that writes only a part of the first reading's reference result.
    The alternative is then tried only if the `explanation` accounts for the difference. If the two
    readings agree on all that both write, the call is left open with the `reason`."""
    parts: Mapping[str, Part] | None = None
    """The parts to use in place of `Op.parts`, where that would rely on made-up views."""
    has_true_views: bool = True
    """False if the views only give the same bytes. `check` then derives no consumer from them."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a dump says about one call. Its outputs have no bytes, so that no hook can use them.

    Null and empty tensors are not listed, so a place in a list is not a parameter's position.
    """

    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]
    kernels: tuple[DumpedKernel, ...] = ()
    soc: Soc
    given: Mapping[str, str] = field(default_factory=dict)
    """What the user adds: attributes by name, and `tensor.field` for the `GIVEN_FIELDS`."""
    assumptions: list[str] = field(default_factory=list)
    """Append whatever the rebuilt call takes for granted. The report lists it."""

    @classmethod
    def of(
        cls,
        inputs: Sequence[StoredTensor],
        outputs: Sequence[StoredTensor],
        kernels: Sequence[DumpedCall],
        soc: Soc,
        given: Mapping[str, str],
    ) -> "Evidence":
        """Collect the evidence on a dumped call, and remove the bytes of all outputs."""
        launched = tuple(
            DumpedKernel(
                each.name or "", each.tensors("input"), _without_bytes(each.tensors("output"))
            )
            for each in kernels
        )
        return cls(
            inputs=tuple(inputs),
            outputs=_without_bytes(outputs),
            kernels=launched,
            soc=soc,
            given=given,
        )

    def require(self, inputs: int, outputs: int) -> None:
        """Raise `CannotRebuild` unless the dump lists this many inputs and outputs."""
        if (len(self.inputs), len(self.outputs)) != (inputs, outputs):
            raise CannotRebuild(
                f"the dump lists {len(self.inputs)} inputs and {len(self.outputs)} outputs, "
                f"where {inputs} and {outputs} are expected"
            )

    def describe(self, stored: StoredTensor, name: str, *, moves_bytes: bool = False) -> Descriptor:
        """Return the descriptor of parameter `name`: a dense view of a dumped storage.

        What the user gave with `--given` overrides the dump. An op that only `moves_bytes` needs no
        dtype, as the size tells the width. Raises `CannotRebuild` if something is missing.
        """
        said = {key: self.given.get(f"{name}.{key}") for key in GIVEN_FIELDS}
        if stored.format is Format.UNDEFINED and not said["format"]:
            raise CannotRebuild(
                f"the format of {name} is unknown; add --given {name}.format=FORMAT"
            )
        view = parse_shape(said["shape"]) if said["shape"] else stored.shape
        if view is None:
            cause = stored.note or "the dump has no shape for it"
            raise CannotRebuild(f"{name}: {cause}; add --given {name}.shape=SHAPE")
        storage = view if stored.shape is None else stored.shape
        dtype = DType.parse(said["dtype"]) if said["dtype"] else stored.dtype
        if dtype is None and moves_bytes:
            fitting = (d for d in _ONE_DTYPE_PER_WIDTH if d.nbytes(prod(storage)) == stored.size)
            dtype = next(fitting, None)
            self.assumptions.append(f"{name} has no dtype in the dump; {dtype} has its width")
        if dtype is None:
            raise CannotRebuild(f"the dump has no dtype for {name}; add --given {name}.dtype=DTYPE")
        try:
            offset = whole_number(said["offset"] or "0")
        except ValueError:
            raise InputError(f"{name}.offset must be one number, not {said['offset']!r}") from None
        strides = parse_shape(said["strides"]) if said["strides"] else None
        format = said["format"] or stored.format or Format.ND
        tensor = Descriptor.of(dtype, view, strides, offset, format, storage)
        if tensor.nbytes > stored.size:
            raise CannotRebuild(
                f"{name} has {stored.size:,} bytes in the dump; {tensor} needs {tensor.nbytes:,}"
            )
        return tensor

    def in_order(
        self, inputs: Sequence[str], outputs: Sequence[str], *, moves_bytes: bool = False
    ) -> Rebuilt:
        """Rebuild a call whose parameters are all dumped, in this order, as dense tensors."""
        self.require(len(inputs), len(outputs))
        pairs = zip((*inputs, *outputs), (*self.inputs, *self.outputs), strict=True)
        tensors = {name: self.describe(each, name, moves_bytes=moves_bytes) for name, each in pairs}
        return Rebuilt(tensors=tensors, inputs=inputs, outputs=outputs)


def _without_bytes(outputs: Sequence[StoredTensor]) -> tuple[StoredTensor, ...]:
    """Return the tensors with only their descriptions."""
    return tuple(replace(each, load=None, placeholder=None) for each in outputs)


class LogForm(NamedTuple):
    """How CANN's log shows an op's calls, where that does not follow from its parameters."""

    unlogged: Mapping[str, Callable[[Call], object]] = MappingProxyType({})
    """The attributes that the log leaves out, each with the value that a call's tensors suggest."""
    step: str | None = None
    """The inner step whose own list has those attributes, in a call that gets so far."""
    kernel: str | None = None
    """For a generated entry: the kernel under whose name its `AddInput` lines are tagged."""
    kernel_attributes: tuple[str | int, ...] = ()
    """Its `AddAttr` lines, in order: a parameter's name, or the number that is always passed."""
