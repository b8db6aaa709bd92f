"""A run as the files of an operator dump, held as values and laid out from the format's spec."""

from dataclasses import dataclass, replace

import numpy as np

import davsim
from support.dump_files import DUMP_DTYPES, TIME, Entry, dump_bytes

DTYPE_CODES = DUMP_DTYPES | {"INT16": 5, "UINT16": 6, "UINT32": 9, "UINT64": 10, "BOOL": 11}
DTYPE_CODES |= {"DOUBLE": 12, "COMPLEX64": 16, "COMPLEX32": 32, "HIFLOAT8": 33}
DTYPE_CODES |= {"FLOAT8_E5M2": 34, "FLOAT4_E1M2": 40}
STEP = 100
"""Microseconds between two files, which leaves room for others."""
_EXPONENTS = {"FLOAT16": 0x7C00, "BF16": 0x7F80, "FLOAT": 0x7F80_0000}


@dataclass(frozen=True)
class Payload(Entry):
    """A dumped tensor, and what the oracle must know of its bytes."""

    name: str = ""
    live: tuple = ()
    """Some bytes that count: the call wrote them, or its result depends on them."""
    idle: tuple = ()
    """Some bytes that nobody wrote."""
    is_reference: bool = False
    """`live` then has the upper bytes of finite values, the largest first."""
    has_one_shape: bool = True
    """Whether the view, the storage and the order of memory all have this shape."""
    start: int = 0

    def with_byte(self, at, value):
        return self.but(data=self.data[:at] + bytes([value]) + self.data[at + 1 :])

    @property
    def width(self):
        """The bytes of one reference value."""
        return 4 if self.dtype == DTYPE_CODES["FLOAT"] else 2

    def spoiled(self, at):
        """With one wrong bit. A reference value gets the other sign, or becomes NaN."""
        if not self.is_reference:
            return self.with_byte(at, self.data[at] ^ 1)
        if at == self.live[0] and self.data[at] & 0x7F:
            return self.with_byte(at, self.data[at] ^ 0x80)
        return self.with_byte(at, 0x7F).with_byte(at - 1, 0xFF)

    def is_surely_not(self, data):
        if len(data) != len(self.data):
            return bool(self.live)
        if self.is_reference:
            return any((self.data[at] ^ data[at]) & 0xE0 for at in self.live[:1])
        return any((self.data[at] ^ data[at]) & 0x0F for at in self.live)


@dataclass(frozen=True)
class File:
    op: str
    call: int
    kernel: int | None
    """Its place among the call's kernels. None in an L2 file."""
    name: str
    side: str
    payloads: tuple
    time: int
    is_own: bool
    """Whether it has the call's own arguments: an L2 file, or the L0 file of a kernel op."""
    device: int = 0
    stated_time: int | None = None
    stated_name: str | None = None
    raw: bytes | None = None
    """The file's bytes, where they are no longer those of a dump."""

    def but(self, **fields):
        return replace(self, **fields)

    def with_payload(self, place, *payloads):
        return self.but(payloads=(*self.payloads[:place], *payloads, *self.payloads[place + 1 :]))

    @property
    def part(self):
        return f"{'call' if self.is_own else 'kernel'} {self.side}"

    @property
    def path(self):
        level = "L2" if self.kernel is None else "L0"
        name = f"{self.op}_{self.call}_{level}.{self.name}.1.2.{self.time}"
        return f"20260921141500/{self.device}/{name}"

    @property
    def bytes(self):
        if self.raw is not None:
            return self.raw
        time = self.time if self.stated_time is None else self.stated_time
        sides = {f"{self.side}s": self.payloads}
        return dump_bytes(**sides, op_name=self.stated_name or self.name, time=time)


def _some(mask):
    at = np.flatnonzero(mask)
    return tuple(dict.fromkeys(at[[0, -1, len(at) // 3]].tolist())) if at.size else ()


def _in_view(view, size):
    """The bytes, from the view's offset on, that begin with one of its elements."""
    elements = np.array([view.offset])
    for length, stride in () if view.format.private else zip(view.shape, view.strides, strict=True):
        elements = np.add.outer(elements, np.arange(length) * stride).ravel()
    bits = elements * view.dtype.bits
    return np.isin(np.arange(size), bits[bits % 8 == 0] // 8 - view.byte_offset)


def payload_of(name, tensor, view, start, counts=True, is_reference=False):
    """As many bytes as the storage has, from `start` on. Past the tensor's end they are idle."""
    size = view.nbytes
    inside = tensor.raw()[start:][:size]
    data = np.pad(inside, (0, size - inside.size), constant_values=0x5A)
    idle = np.ones(size, bool)
    idle[: inside.size] = tensor.unwritten.mask(tensor.raw().size)[start:][:size]
    views = (view, tensor.descriptor)
    live = _some(~idle & counts)
    if is_reference:
        exponent, codes = _EXPONENTS[view.dtype.name], data.view(view.dtype.code_type)
        width = codes.itemsize
        finite = np.flatnonzero((codes & exponent != exponent) & ~idle[::width])
        by_size = finite[np.argsort(codes[finite] << 1)]
        uppermost = by_size * width + width - 1
        live = tuple(dict.fromkeys(uppermost[[-1, 0]].tolist())) if finite.size else ()
    return Payload(
        data=data.tobytes(),
        dtype=DTYPE_CODES[view.dtype.name],
        shape=view.storage_shape,
        format=view.format.number,
        original=view.storage_shape,
        address=(tensor.address or 1 << 40) + start,
        name=name,
        live=live,
        idle=_some(idle),
        is_reference=is_reference,
        has_one_shape=all(e.contiguous and e.shape == view.storage_shape for e in views),
        start=start,
    )


class Recorder(davsim.Observer):
    """`files` is the dump. `storages` has each call's whole tensors, as a program saves them."""

    def __init__(self):
        self.files, self.storages, self._calls = [], [], -1

    def call_started(self, outcome):
        self._op, self._calls, self._kernels = outcome.op, self._calls + 1, 0
        self._references = set()
        self._arguments(outcome, "input")

    def launching(self, kernel, tensors):
        self._operands(kernel, "input", kernel.dumped_inputs, tensors)

    def launched(self, kernel, tensors, warnings):
        copies_reference = any(each.tensor in self._references for each in kernel.inputs)
        if copies_reference or not (self._op.exact or isinstance(kernel, davsim.Mover)):
            self._references.add(kernel.output.tensor)
        self._operands(kernel, "output", [kernel.dumped_output], tensors)
        self._kernels += 1

    def call_ended(self, outcome):
        self._arguments(outcome, "output")
        self.storages.append(
            [
                payload_of(name, each, each.descriptor, 0, True, name in self._references)
                for name, each in outcome.outputs.items()
                if each.descriptor.nbytes
            ]
        )

    def _arguments(self, outcome, side):
        if not outcome.plan.runs or isinstance(self._op, davsim.KernelOp):
            return
        views = {**outcome.call.tensors, **outcome.plan.rewrites}
        read = {each.tensor for kernel in outcome.plan.launches for each in kernel.inputs}
        payloads = []
        for name in outcome.call.tensors:
            if (
                self._op.writes(name) == (side == "output")
                and views[name].numel
                and views[name].nbytes
            ):
                view = views[name]
                counts = side == "output" or (_in_view(view, view.nbytes) & (name in read))
                tensor, is_reference = outcome.tensors[name], name in self._references
                payloads += [payload_of(name, tensor, view, view.byte_offset, counts, is_reference)]
        self._add(None, self._op.name, side, payloads)

    def _operands(self, kernel, side, operands, tensors):
        if kernel.dump_name is None:
            return
        payloads = []
        for each in operands:
            name, view = each.tensor, each.descriptor
            is_target = side == "input" and each is kernel.output
            counts = side == "output" or (_in_view(view, view.nbytes) & (not is_target))
            is_reference = name in self._references and not is_target
            payloads += [payload_of(name, tensors[name], view, each.start, counts, is_reference)]
        self._add(self._kernels, kernel.dump_name, side, [e for e in payloads if e.data])

    def _add(self, kernel, name, side, payloads):
        is_own = kernel is None or isinstance(self._op, davsim.KernelOp)
        time = TIME + STEP * len(self.files)
        if payloads:
            where = (self._op.name, self._calls, kernel, name, side)
            self.files.append(File(*where, tuple(payloads), time, is_own))


def record(program, trace=None, digest_only=False):
    recorder = Recorder()
    soc = program.case and program.case.soc
    with davsim.Device(soc, trace, digest_only=digest_only, observers=[recorder]) as device:
        program.run(device)
    return recorder
