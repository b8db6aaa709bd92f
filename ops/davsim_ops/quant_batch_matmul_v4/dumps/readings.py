"""The ways to read a matmul's dumped tensors. A dump has no names, no nulls and no attributes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

from davsim import (
    Call,
    CannotRebuild,
    Descriptor,
    DType,
    Format,
    Shape,
    StoredTensor,
    nz_storage_shape,
)
from davsim_ops.quant.operands import in_values
from davsim_ops.quant.views import Named, divisors, element_count

from ..formulas import input_names
from ..kernel import DUMP_ORDER
from ..modes import A8W4_MX, FP4, INT8_KC, INT8_TC, MODES, WEIGHT_NZ, Flags, Mode, Sizes, classify
from ..order import check_arguments

_WORDS = (DType.UINT64, DType.INT64)
_L2_ORDER = ("x1", "x2", "x1Scale", "x2Scale", "yScale", "x2Offset", "bias")
_ANY_SIZES, _NO_FLAGS = Sizes(1, 1, 1), Flags(False, False)
_OLD_ORDER = "the L0 file has x2Scale before x1Scale, as davsim once exported them"


@dataclass(frozen=True)
class Reading:
    """Which parameter each dumped tensor is, and the sizes and the flags that are tried."""

    op: str
    mode: Mode
    tensors: Named
    counts: Mapping[str, int]
    """The elements of each view: those of its storage, unless the user gave its shape."""
    note: str | None = None
    sizes: Sizes = _ANY_SIZES
    flags: Flags = _NO_FLAGS

    @property
    def shapes(self) -> dict[str, Shape]:
        """Each tensor's shape, once normalised."""
        every = self.mode.shapes(self.sizes, self.flags)
        if self.mode in (INT8_TC, INT8_KC) and self.counts["x2Scale"] == 1:
            every["x2Scale"] = (1,)
        return {name: every.get(name, (self.counts[name],)) for name in self.tensors}

    def fractal_storage(self, shape: Shape) -> Shape:
        """The storage of a fractal x2 with this shape."""
        return nz_storage_shape(shape, self.mode.c0(self.tensors["x2"].dtype or FP4))

    def misfits(self) -> list[str]:
        """The tensors that have another size than their view."""
        shapes = self.shapes
        if self.op == WEIGHT_NZ:
            shapes["x2"] = self.fractal_storage(shapes["x2"])
        return [name for name, shape in shapes.items() if self.counts[name] != prod(shape)]

    def count_same_shapes(self) -> int:
        """How many dumped shapes are those of this reading. One with a 1 fits either way round."""
        same = 0
        for name, shape in self.shapes.items():
            stored = self.tensors[name]
            if name == "x2" and self.op == WEIGHT_NZ:
                if stored.original_shape == shape:
                    same += 2  # It says more than the storage, which is padded.
                if stored.shape == self.fractal_storage(shape):
                    same += 1
            elif stored.shape == shape and (name in ("x1", "x2") or 1 not in shape[:2]):
                same += 1
        return same

    def dense_call(self) -> Call:
        """The call of this reading, with every tensor row-major."""
        views = {
            name: Descriptor.of(self.tensors[name].dtype or DType.UNDEFINED, shape)
            for name, shape in self.shapes.items()
        }
        if self.op == WEIGHT_NZ:
            storage = self.fractal_storage(views["x2"].shape)
            views["x2"] = views["x2"].replace(format=Format.FRACTAL_NZ, storage_shape=storage)
        return Call(self.op, views, self.attrs(_NO_FLAGS))

    def attrs(self, inverted: Flags) -> dict[str, int]:
        """The call's attributes, given which flags the strides of its views invert."""
        return {
            "transposeX1": self.flags.x1 != inverted.x1,
            "transposeX2": self.flags.x2 != inverted.x2,
            "groupSize": self.mode.groups.packed,
        }


def name_tensors(
    op: str, inputs: Sequence[StoredTensor], outputs: Sequence[StoredTensor], kernel: str | None
) -> list[Reading]:
    """Each way to name the tensors of a `kernel`, or of the call itself, that gives a mode."""
    if len(inputs) < 3 or len(outputs) != 1:
        raise CannotRebuild(
            f"the dump lists {len(inputs)} inputs and {len(outputs)} outputs; the modes that are "
            "modelled have at least 3 inputs, and 1 output"
        )
    stored = [inputs[0], _as_fp4(inputs[1], op), *inputs[2:], outputs[0]]
    readings = []
    for mode in MODES:
        if op not in mode.flags or kernel not in (None, mode.kernel):
            continue
        for order, note in _orders(mode, op, kernel):
            if len(order) != len(inputs):
                continue
            tensors = dict(zip((*order, "out"), stored, strict=True))
            if not mode.a8w4 and "yScale" in tensors and tensors["yScale"].dtype not in _WORDS:
                continue  # The call drops it, so nothing else would show that it is a stray tensor.
            counts = {name: element_count(each) for name, each in tensors.items()}
            reading = Reading(op, mode, tensors, counts, note)
            _, selected_mode = classify(reading.dense_call().tensors, op)
            if selected_mode is mode:
                readings.append(reading)
    if not readings:
        dtypes = ", ".join(str(each.dtype) for each in inputs)
        raise CannotRebuild(f"the mode is not modelled: the inputs are {dtypes}")
    return readings


def _orders(mode: Mode, op: str, kernel: str | None) -> Iterator[tuple[list[str], str | None]]:
    """Yield each list of inputs that a dump of this mode can have, and what it assumes."""
    order = DUMP_ORDER[kernel] if kernel else _L2_ORDER
    every = input_names(mode)
    without_bias = tuple(name for name in every if name != "bias")
    for present in dict.fromkeys((every, without_bias)):
        yield sorted(present, key=order.index), None
        if kernel and mode is A8W4_MX:
            yield list(present), None if "bias" in present else _OLD_ORDER
        if not kernel and op == WEIGHT_NZ and mode.mx and not mode.a8w4:  # It drops a yScale.
            yield sorted((*present, "yScale"), key=_L2_ORDER.index), None


def _as_fp4(x2: StoredTensor, op: str) -> StoredTensor:
    """A weight in FLOAT words, as the call relabels it."""
    if op != WEIGHT_NZ or x2.dtype is not DType.FLOAT or not x2.shape:
        return x2
    return replace(x2, dtype=FP4, shape=in_values(x2.shape))


def with_sizes(reading: Reading) -> Iterator[Reading]:
    """The reading with each M, K and N that fit x1 and out, under each pair of flags."""
    x1, out = (max(1, reading.counts[name]) for name in ("x1", "out"))
    for m in divisors(gcd(x1, out)):
        for flags in reading.mode.flags[reading.op]:
            yield replace(reading, sizes=Sizes(m, x1 // m, out // m), flags=flags)


def best(readings: Sequence[Reading], score: Callable[[Reading], int]) -> list[Reading]:
    """Keep the readings with the highest score."""
    if len(readings) < 2:
        return list(readings)
    scores = [score(each) for each in readings]
    top = max(scores)
    return [each for each, own in zip(readings, scores, strict=True) if own == top]


def accepted(readings: Sequence[Reading]) -> list[Reading]:
    """Keep the readings that the contract accepts, or all if none, so that it can say why."""
    return best(readings, lambda each: not check_arguments(each.dense_call()).violations)


def with_assumptions(readings: Sequence[Reading]) -> list[Reading]:
    """Give each reading a note of what it assumes and the others do not."""
    facts = [_facts(each) for each in readings]
    shared = set.intersection(*map(set, facts))
    noted = []
    for reading, own in zip(readings, facts, strict=True):
        notes = [fact for fact in own if fact not in shared]
        if reading.note:
            notes.append(reading.note)
        noted.append(replace(reading, note="; ".join(notes) or None))
    return noted


def _facts(reading: Reading) -> list[str]:
    x1, x2 = reading.flags
    return [
        f"the mode is {reading.mode.name}",
        f"the inputs are {', '.join(sorted(reading.tensors.keys() - {'out'}))}",
        f"M, K and N are {list(reading.sizes)}",
        f"x1 lies as {'[K, M]' if x1 else '[M, K]'} (--given transposeX1=... settles it)",
        f"x2 lies as {'[N, K]' if x2 else '[K, N]'} (--given transposeX2=... settles it)",
    ]
